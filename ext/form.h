/* A parameter's wire form, and the blocks of the global tensor that a rank stores in that form. It
 * needs no context, so real roots and tess_fsdp_estimate share it. */
#ifndef TESS_EXT_FORM_H
#define TESS_EXT_FORM_H

#include <tessera/ext.h>

/* Runs `describe` of an extension, which may be NULL, on a form whose inputs are set, and checks
 * the result. */
tess_status tess_ext_describe(const tess_extension *extension, tess_ext_form *form);

/* Whether the parameter's shards are its wire tensors. */
static inline bool tess_form_is_stored(const tess_ext_form *form) {
    return form->frozen && form->wire_count > 0 && form->statistic_count == 0;
}

uint64_t tess_digest_form(uint64_t digest, const tess_ext_form *form);

/* The whole blocks that one box of a local tensor touches. Blocks run through each tensor that a
 * file would hold, which is a named part or else the parameter, so they are the same on any mesh.
 *
 * Where rows are whole blocks, the cover is the box, widened. Otherwise blocks straddle rows, and
 * it is every block of the box's rows, whichever columns the box has. */
typedef struct tess_cover {
    tess_box frame; /* contiguous; the blocks are its elements from number `skip` on */
    int64_t skip, count;
    tess_box held; /* the box, as it lies in the blocks' values */

    /* The same with a block for an element, in a tensor of its own for each named part. */
    tess_shape grid;
    tess_box blocks;
    /* Those that start in the box, and those that another box answers for. Either may be empty. */
    tess_box owned, borrowed;
} tess_cover;

tess_cover tess_cover_box(const tess_ext_layout *layout, const tess_box *box, int64_t block);

/* The shape of that tensor of blocks. */
tess_shape tess_cover_grid(const tess_ext_layout *layout, int32_t part, int64_t block);

/* The blocks of all the layout's covers, one cover after another. */
typedef struct tess_covering {
    int64_t blocks;
    bool in_place; /* their values are the local tensor, as it lies */
    bool shared;   /* some hold elements that the local tensor lacks */
} tess_covering;

tess_covering tess_cover_layout(const tess_ext_layout *layout, int64_t numel, int64_t block);

#endif
