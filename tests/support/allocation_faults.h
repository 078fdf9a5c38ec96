/* Failing each of the library's allocations in turn. Link with the target tess_allocation_faults.
 */
#ifndef TESS_TESTS_SUPPORT_ALLOCATION_FAULTS_H
#define TESS_TESTS_SUPPORT_ALLOCATION_FAULTS_H

#include <tessera/base.h>

/* Runs the collective `attempt` again and again, failing the last rank's first allocation, then its
 * second, and so on, until a run needs no more. Each failed run must give TESS_ERR_MEMORY on all
 * ranks and leave no Tessera memory behind; the last must succeed. */
void fail_each_allocation(tess_status (*attempt)(void *user), void *user);

#endif
