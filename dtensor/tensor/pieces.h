/* Moving one tensor between two arbitrary sets of pieces. */
#ifndef TESS_DTENSOR_TENSOR_PIECES_H
#define TESS_DTENSOR_TENSOR_PIECES_H

#include <tessera/group.h>
#include <tessera/layout.h>

/* Whether the two are views of the same memory, element for element. */
bool tess_pieces_same(const tess_sharded_tensor *a, const tess_sharded_tensor *b);

/* Fills each member's `to` from whichever members' `from` hold the elements, converting the dtype.
 * The tensors have one shape and may be in any memory; `from` may be NULL. A member that has all it
 * needs receives nothing. Returns when the data is there. Collective over `group`; a failure may
 * reach only some members, so the caller agrees afterwards. */
tess_status tess_pieces_move(tess_group *group, const tess_sharded_tensor *from,
                             const tess_sharded_tensor *to);

#endif
