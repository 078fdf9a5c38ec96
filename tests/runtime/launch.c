/* Programs that leave MPI to Tessera, outside the harness, whose own context would keep MPI going.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <tessera/group.h>

/* As a program that asks for a GPU and falls back to the CPU. With `retry` false it gives up. */
static bool starts_after_a_refusal(bool retry) {
    tess_context *context = NULL;
    const tess_context_opts impossible = TESS_CONTEXT_OPTS(.threads = -1);
    if (tess_context_create(&impossible, &context) != TESS_ERR_ARGUMENT) return false;
    if (!retry) return true;
    return tess_context_create(NULL, &context) == TESS_OK && tess_context_size(context) > 1 &&
           tess_context_destroy(&context) == TESS_OK;
}

static bool runs_without_mpi(void) {
    tess_context *context = NULL;
    int started = 1;
    return tess_context_create(NULL, &context) == TESS_OK && MPI_Initialized(&started) == 0 &&
           tess_context_destroy(&context) == TESS_OK && !started;
}

int main(int argc, char **argv) {
    if (argc == 1 && runs_without_mpi()) return 0;
    if (argc == 2 && starts_after_a_refusal(strcmp(argv[1], "retry") == 0)) return 0;
    fprintf(stderr, "%s\n", tess_error_message());
    return 1;
}
