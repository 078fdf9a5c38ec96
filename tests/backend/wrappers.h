/* The surroundings that tests of the CPU back end set up, through the linker's --wrap. */
#ifndef TESS_TESTS_BACKEND_WRAPPERS_H
#define TESS_TESTS_BACKEND_WRAPPERS_H

#include "tests/backend/buffers.h"

typedef struct surroundings {
    bool two_hosts; /* even ranks on one, and odd ranks on the other */
    bool no_mpi_threads;
    bool no_shared_pages, no_shared_mapping, no_reading_peers;
    bool onednn_does_nothing;
    int failing_allocation; /* counted from 1; threads count as allocations */

    atomic_int allocations, mpi_sends, peer_reads, onednn_primitives, onednn_runs;
} surroundings;

extern surroundings faked;

/* A test that starts and ends with no fakes and none of the back end's environment variables. */
#define CPU_TEST(function) cmocka_unit_test_setup_teardown(function, reset_surroundings, end_test)
int reset_surroundings(void **state);
int end_test(void **state);

/* Another context over all ranks. Collective. */
tess_context *new_context(tess_context_opts opts);

/* Enqueues an all-reduce on the world group and expects its result. */
void check_all_reduce(tess_context *context, tess_stream *stream);

void sleep_milliseconds(int milliseconds);

#endif
