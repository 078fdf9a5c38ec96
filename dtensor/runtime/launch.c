/* Starting and ending MPI, which can happen only once in a process. */
#include "dtensor/runtime/parts.h"

#include <stdlib.h>

/* Whether we started MPI, and how many contexts rely on that. */
static atomic_bool is_ours;
static atomic_int holders;

/* Without a launcher MPI_Init would spawn a daemon only to report one rank. */
static bool was_launched(void) {
    static const char *const marks[] = {
        "OMPI_COMM_WORLD_SIZE", "PMIX_RANK",           "PMI_RANK",    "PMI_SIZE",   "PMI_PORT",
        "SLURM_STEP_ID",        "MV2_COMM_WORLD_SIZE", "PALS_RANKID", "ALPS_APP_PE"};
    for (size_t i = 0; i < TESS_COUNT_OF(marks); i++) {
        if (getenv(marks[i])) return true;
    }
    return false;
}

tess_status tess_launch_join(MPI_Comm *comm, bool *held) {
    int started = 0, ended = 0, provided;
    *comm = MPI_COMM_NULL;
    *held = false;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (ended) {
        return TESS_FAIL(TESS_ERR_STATE, "MPI has ended and cannot start again; to make contexts "
                                         "one after another, call MPI_Init_thread yourself");
    }
    if (!started && !was_launched()) return TESS_OK;
    if (!started && MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &provided) != MPI_SUCCESS) {
        return TESS_FAIL(TESS_ERR_TRANSPORT, "MPI did not start");
    }
    if (!started) atomic_store(&is_ours, true);
    *held = atomic_load(&is_ours);
    if (*held) atomic_fetch_add(&holders, 1);
    *comm = MPI_COMM_WORLD;
    return TESS_OK;
}

static void end_unless_held(void) {
    int ended = 0;
    MPI_Finalized(&ended);
    if (!ended && atomic_load(&holders) == 0) MPI_Finalize();
}

void tess_launch_leave(const tess_context *context, bool was_created) {
    /* MPI_Finalize waits for every rank. After a failure we keep our hold instead, and the launcher
     * ends the job when this process exits. */
    if (!context->holds_mpi || tess_context_failed(context)) return;
    atomic_fetch_sub(&holders, 1);
    /* A program that was refused may try again, say on the CPU. */
    if (was_created || atexit(end_unless_held) != 0) end_unless_held();
}
