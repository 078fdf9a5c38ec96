/* Small kernels, right and wrong, for the checks of the harness. All run on the default stream. */
#ifndef TESS_TESTS_STANDIN_CHECKS_KERNELS_H
#define TESS_TESTS_STANDIN_CHECKS_KERNELS_H

#include <stdbool.h>
#include <tessera/base.h>

TESS_BEGIN_DECLS

/* out[i] = i for a grid of 3 x 2 x 2 blocks of 5 x 4 x 3 threads. */
#define NUMBERED_THREADS (12 * 60)
void launch_numbering(int *out, unsigned block_x);

/* out[i] = 127 - i for 128 threads, through dynamic shared memory. */
void launch_reversal(int *out, bool with_barrier);

/* Five values for each of 64 threads: three shuffles of its index, a ballot and a barrier's count.
 */
void launch_warp_operations(int *out);

void launch_shuffle_against_barrier(void);
void launch_wide_copy(float *dst, const float *src);

TESS_END_DECLS
#endif
