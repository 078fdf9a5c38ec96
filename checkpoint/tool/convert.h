/* The parts of `tessera convert`. */
#ifndef TESSERA_TOOL_CONVERT_H
#define TESSERA_TOOL_CONVERT_H

#include "tool.h"

typedef struct view view;
typedef struct adapters adapters;

/* A run of indices that a view takes from another. */
typedef struct segment {
    const view *input;
    int64_t from, to, size;
} segment;

typedef enum view_kind { STORED, PIECED, TRANSPOSED, SCALED, ADAPTED } view_kind;

/* A tensor that is worked out from stored ones, a box at a time, as it is read. */
struct view {
    view_kind kind;
    tess_dtype dtype;
    tess_shape shape;
    bool computed; /* it takes arithmetic, which is done in f32 */
    bool is_step;
    const char *opaque_type; /* as in tess_stored_tensor */
    const char *name;        /* that it is written under, once declared */
    view *next;              /* in the list that owns them all */
    union {
        struct {
            tess_reader *reader;
            const char *name;
        } stored;
        struct {
            segment *segments;
            int64_t count;
            int dim;
        } pieced;
        struct {
            const view *input;
            const view *left;  /* SCALED: a factor for each block. ADAPTED: [rows, rank] */
            const view *right; /* ADAPTED: [rank, columns] */
            union {
                double factor;    /* ADAPTED: of left x right, which is added */
                int64_t block[2]; /* SCALED: the extents of a block in the last two dimensions */
            };
        };
    };
};

/* A name in the result. Those of one view are tied. */
typedef struct output {
    char *name;
    view *tensor;
} output;

typedef struct conversion {
    options *opts;
    tess_reader *reader;
    tess_writer *writer;
    tensor_list tensors; /* of the source */
    view *views;
    output *outputs;
    int64_t output_count, output_room;
    json_t *stored_config, *given_config; /* either may be NULL */
    char *config;                         /* the text to write in place of the source's, or NULL */
    bool quantised, dequantising, transposes;
    adapters *adapters; /* those of --merge */
    plan *plan;
    char *buffer;
    int64_t buffer_bytes, written_bytes, written_count;
    progress bar;
} conversion;

/* convert.c */

bool is_folder(const char *path);
bool is_or_holds(const char *outer, const char *inner);
tess_status add_output(conversion *c, const char *name, view *tensor);

/* view.c */

#define VIEW_BYTES (2 * MIB) /* what reading transposed and adapted views allocates */

/* A view of this kind with the shape and type of `like`, which the conversion owns. */
tess_status view_derive(conversion *c, view_kind kind, const view *like, view **out);
tess_status view_stored(conversion *c, tess_reader *reader, const tess_stored_tensor *stored,
                        view **out);
tess_status view_transpose(conversion *c, view **tensor);
void views_release(view *first);

/* Elements in row-major order. A computed view is read as f32. */
tess_status view_read_range(const view *v, tess_dtype dtype, int64_t begin, int64_t numel,
                            void *data);
/* The same in any type, adding to *overflows the finite values that did not stay so. `data` has
 * view_element_bytes for each element. */
tess_status view_cast_range(const view *v, tess_dtype dtype, int64_t begin, int64_t numel,
                            void *data, int64_t *overflows);
int64_t view_element_bytes(const view *v, tess_dtype dtype);

/* reshape.c: applies each --split, --join and --transpose to the outputs. */
tess_status reshape_outputs(conversion *c);

/* quantised.c */

/* Sets `quantised` and `dequantising`, and refuses what would break a quantised model. */
tess_status survey_quantisation(conversion *c);
/* Applies a weight's scales. Sets *tensor to NULL if it is one of them. */
tess_status dequantise(conversion *c, const tess_stored_tensor *stored, view **tensor);

/* config.c */

/* Parses a config as Python writes it. */
tess_status parse_config(const char *text, json_t **config);
/* A reader's "config", or NULL if it has none that parses. */
json_t *config_of(const tess_reader *reader);
/* Replaces the config that is to be written. */
tess_status set_config(conversion *c, const json_t *config);
tess_status read_configs(conversion *c);
/* Checks --config against the outputs and the stored one, and drops keys that no longer hold. */
tess_status settle_config(conversion *c);

static inline const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* Whether `word` is in a list like "one two three". */
bool is_listed(const char *word, const char *list);
/* False for a missing value, null, false, and an empty list or object. */
bool is_set(const json_t *value);

/* adapters.c: LoRA. */

/* Opens those of --merge, and refuses to export a checkpoint of adapters as a model. */
tess_status open_adapters(conversion *c);
tess_status merge_adapter(conversion *c, const tess_stored_tensor *stored, view **tensor);
void close_adapters(adapters *a);
/* Gives the outputs PEFT's names, and makes the config PEFT's. */
tess_status prepare_for_peft(conversion *c);

/* side_files.c: copies what is not weights into a Hugging Face folder. */
tess_status declare_side_files(conversion *c);

#endif
