/* Starting and ending MPI, which can happen only once in a process. */
#include "dtensor/runtime/parts.h"

#include <stdlib.h>

/* Whether we started MPI, and how many contexts rely on that. */
static atomic_bool is_ours;
static atomic_int holders;

static long number_in(const char *variable, long fallback) {
    const char *text = getenv(variable);
    return text ? strtol(text, NULL, 10) : fallback;
}

static bool is_under_mpirun(void) {
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("MPI_LOCALNRANKS") || getenv("PMI_PORT") ||
           getenv("MV2_COMM_WORLD_SIZE") || getenv("PALS_RANKID") || getenv("ALPS_APP_PE");
}

/* Without a launcher MPI_Init would spawn a daemon only to report one rank, and in a shell that
 * srun started it would abort. */
static bool was_launched(void) {
    if (is_under_mpirun()) return true;
    const bool has_pmi = getenv("PMIX_RANK") || getenv("PMI_RANK") || getenv("PMI_SIZE");
    if (!getenv("SLURM_STEP_ID")) return has_pmi;
    const long tasks =
        number_in("SLURM_STEP_NUM_TASKS", number_in("SLURM_NTASKS", has_pmi ? 2 : 1));
    if (has_pmi) return number_in("PMI_SIZE", tasks) > 1;
    /* Slurm numbers the steps that are not srun's, such as salloc's shell, from 2^32 down. */
    const bool shell = getenv("SLURM_PTY_PORT") || number_in("SLURM_STEP_ID", 0) > INT32_MAX;
    return number_in("SLURM_PROCID", 0) > 0 || (tasks > 1 && !shell);
}

/* Job scripts set torchrun's variables under srun too, where they do no harm. */
static tess_status refuse_torchrun(void) {
    const long copies = getenv("RANK") ? number_in("WORLD_SIZE", 1) : 1;
    if (copies <= 1 || is_under_mpirun() || (was_launched() && !getenv("TORCHELASTIC_RUN_ID"))) {
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_STATE,
                     "RANK and WORLD_SIZE say that torchrun or the like started %ld copies, but it "
                     "starts no MPI, so each would run alone; use `mpirun -n %ld`, or unset "
                     "WORLD_SIZE to run alone",
                     copies, copies);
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
    if (!started) TESS_TRY(refuse_torchrun());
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
