/* tessera-llama: trains a Hugging Face Llama with FSDP and tensor parallelism.
 *
 * To read it, start with train.c (the loop), network.c (the layers) and families.c. */
#include "estimate.h"
#include "report.h"
#include "trainer.h"

#include <fcntl.h>
#include <signal.h>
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
    tess_status status = TESS_OK;
    if (options->help) {
        llama_options_help(stdout);
    } else if (options->version) {
        printf("tessera-llama %s\n", tess_version());
    } else {
        status = llama_estimate_print(options);
    }
    if (status == TESS_OK && llama_report_flush() == TESS_OK) return EXIT_SUCCESS;
    print_error();
    return EXIT_FAILURE;
}

/* A launcher ends the job as soon as any rank fails. So that the message is not lost, the silent
 * ranks leave only after they have met the first. */
static int fail_usage(const llama_options *options) {
    char cause[512];
    snprintf(cause, sizeof cause, "%s (see --help)", tess_error_message());
    if (launched_first()) fprintf(stderr, "tessera-llama: %s\n", cause);
    tess_context *context = NULL;
    if (tess_context_create(NULL, &context) != TESS_OK) return EXIT_USAGE;
    (void)llama_settings_agree_on_flags(tess_context_group(context), options,
                                        FAIL(TESS_ERR_ARGUMENT, "%s", cause));
    tess_context_destroy(&context);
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
static int run(tess_context *context, llama_options *options) {
    tess_status status =
        llama_settings_agree_on_flags(tess_context_group(context), options, TESS_OK);
    if (status == TESS_ERR_ARGUMENT || status == TESS_ERR_MISMATCH) {
        if (tess_context_rank(context) == 0) print_error();
        return status == TESS_ERR_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE;
    }
    llama_trainer trainer = {0};
    if (status == TESS_OK) status = llama_trainer_create(&trainer, context, options);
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
    /* If standard output is closed, the log must fail and not go to the next file that is opened.
     */
    for (int fd = 0; fd <= STDERR_FILENO; fd++) {
        if (fcntl(fd, F_GETFD) < 0) (void)open("/dev/null", O_RDONLY);
    }
    llama_options options;
    if (llama_options_parse(&options, argc, argv) != TESS_OK) return fail_usage(&options);
    if (options.help || options.version || options.plan) return answer(&options);
    signal(SIGPIPE, SIG_IGN); /* so that a run whose log is lost still saves */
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
