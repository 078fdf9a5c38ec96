/* Tessera's collectives against MPI's own, in f32, as a Markdown table.
 *
 *     mpirun -n 2 bench_collectives [--repeats N] [--largest MiB]
 *
 * A size is that of the whole tensor. Both sides use the same separate send and receive buffers, in
 * alternating runs. A run's time is its slowest rank's, and the table gives medians. */
#include "dtensor/runtime/runtime.h"
#include "tests/bench/timing.h"

#include <tessera/ops.h>

#define MIB (1 << 20)

static void run_mpi(const tess_collective *op) {
    const int count = (int)op->numel;
    if (op->kind == TESS_ALL_GATHER) {
        MPI_Allgather(op->send, count, MPI_FLOAT, op->recv, count, MPI_FLOAT, MPI_COMM_WORLD);
    } else if (op->kind == TESS_REDUCE_SCATTER) {
        MPI_Reduce_scatter_block(op->send, op->recv, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    } else {
        MPI_Allreduce(op->send, op->recv, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
}

static double time_once(tess_context *context, const tess_collective *op, bool by_mpi) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = tess_clock_seconds();
    if (by_mpi) {
        run_mpi(op);
    } else {
        must(tess_group_run(tess_context_group(context), tess_context_stream(context), op, 1));
        must(tess_context_sync(context));
    }
    double seconds = tess_clock_seconds() - start;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static void compare(tess_context *context, tess_collective op, int64_t mib, int64_t repeats) {
    op.numel = mib * MIB / 4 / (op.kind == TESS_ALL_REDUCE ? 1 : tess_context_size(context));
    double mpi[MOST_REPEATS], tessera[MOST_REPEATS];
    for (int64_t i = 0; i < repeats; i++) {
        mpi[i] = time_once(context, &op, true);
        tessera[i] = time_once(context, &op, false);
    }
    const double theirs = median(mpi, repeats);
    const double ours = median(tessera, repeats);
    if (tess_context_rank(context) != 0) return;
    printf("| %s | %d | %" PRId64 " | %.3f | %.3f | %.2fx |\n", tess_collective_name(op.kind),
           tess_context_size(context), mib, theirs * 1e3, ours * 1e3, theirs / ours);
}

int main(int argc, char **argv) {
    int64_t repeats = 15;
    int64_t largest = 64;
    const option options[] = {{"--repeats", &repeats, MOST_REPEATS}, {"--largest", &largest, 4096}};
    parse_options(argc, argv, options, TESS_COUNT_OF(options));
    /* Thread support would slow MPI's side down with locks. */
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    tess_context *context;
    must(tess_context_create(NULL, &context));
    void *buffers[2];
    for (int i = 0; i < 2; i++) {
        must(tess_memory_alloc(context, TESS_MEMORY_DEVICE, (size_t)largest * MIB, &buffers[i]));
        must(tess_op_fill(tess_context_stream(context), buffers[i], TESS_F32, largest * MIB / 4,
                          1.5));
    }
    must(tess_context_sync(context));
    if (tess_context_rank(context) == 0) {
        puts("| collective | ranks | MiB | MPI, ms | Tessera, ms | speed-up |\n"
             "| --- | --- | --- | --- | --- | --- |");
    }
    for (tess_collective_kind kind = TESS_ALL_GATHER; kind <= TESS_ALL_REDUCE; kind++) {
        const tess_collective op = {kind, TESS_F32, .send = buffers[0], .recv = buffers[1]};
        for (int64_t mib = 1; mib <= largest; mib *= 4) compare(context, op, mib, repeats);
    }
    must(tess_context_destroy(&context));
    MPI_Finalize();
    return 0;
}
