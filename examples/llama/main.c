/* tessera-llama: trains a Hugging Face Llama with FSDP and tensor parallelism.
 *
 * To read it, start with train.c (the loop), network.c (the layers) and families.c. */
#include "estimate.h"
#include "trainer.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_USAGE = 2 };

/* Whether this is the job's first process, for use where there is no context to ask. */
static bool launched_first(void) {
    static const char *const variables[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"};
    for (int i = 0; i < COUNT(variables); i++) {
        const char *rank = getenv(variables[i]);
        if (rank) return strcmp(rank, "0") == 0;
    }
    return true;
}

static void print_error(void) {
    fprintf(stderr, "tessera-llama: %s\n", tess_error_message());
}

/* --help, --version and --plan start no job. */
static int answer(const llama_options *options) {
    if (!launched_first()) return EXIT_SUCCESS;
    if (options->help) {
        llama_options_help(stdout);
    } else if (options->version) {
        printf("tessera-llama %s\n", tess_version());
    } else if (llama_estimate_print(options) != TESS_OK) {
        print_error();
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

/* A launcher ends the job as soon as any rank fails. So that the message is not lost, the silent
 * ranks leave only after they have met the first. */
static int fail_usage(void) {
    if (launched_first()) fprintf(stderr, "tessera-llama: %s (see --help)\n", tess_error_message());
    tess_context *context = NULL;
    if (tess_context_create(NULL, &context) == TESS_OK) tess_context_destroy(&context);
    return EXIT_USAGE;
}

/* Here there is no way to meet, so they give it a moment. */
static int fail_to_join(void) {
    if (launched_first()) {
        print_error();
    } else {
        sleep(1);
    }
    return EXIT_FAILURE;
}

/* Destroying the context is collective, so no rank exits before rank 0 has printed. */
static int run(tess_context *context, const llama_options *options) {
    llama_trainer trainer;
    tess_status status = llama_trainer_create(&trainer, context, options);
    if (status == TESS_OK) status = llama_train(&trainer);
    const bool broken = status == TESS_ERR_TRANSPORT || status == TESS_ERR_TIMEOUT;
    if (status != TESS_OK && (trainer.unagreed || broken)) {
        print_error();
        tess_context_abort(context, EXIT_FAILURE);
    }
    if (status != TESS_OK && tess_context_rank(context) == 0) print_error();
    llama_trainer_release(&trainer);
    return status == TESS_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv) {
    llama_options options;
    if (llama_options_parse(&options, argc, argv) != TESS_OK) return fail_usage();
    if (options.help || options.version || options.plan) return answer(&options);
    if (options.save) llama_catch_stop_signals();

    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.device =
                              options.device == LLAMA_CUDA ? TESS_DEVICE_CUDA : TESS_DEVICE_CPU);
    tess_context *context = NULL;
    if (tess_context_create(&opts, &context) != TESS_OK) return fail_to_join();
    int exit_code = run(context, &options);
    if (tess_context_destroy(&context) != TESS_OK && exit_code == EXIT_SUCCESS) {
        print_error();
        exit_code = EXIT_FAILURE;
    }
    return exit_code;
}
