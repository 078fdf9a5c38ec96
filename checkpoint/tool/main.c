/* tessera: inspects, verifies, compares and converts checkpoints. */
#include "tool.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

static tess_status run_index(const options *opts) {
    bool added = false;
    TRY(tess_file_add_virtual_datasets(opts->paths[0], &added));
    put_escaped(stdout, opts->paths[0]);
    puts(added ? ": added the virtual datasets" : ": has its virtual datasets already");
    return TESS_OK;
}

static tess_status run(options *opts, bool *clean) {
    if (opts->help) {
        print_help();
        return TESS_OK;
    }
    if (opts->version) {
        printf("tessera %s\n", tess_version());
        return TESS_OK;
    }
    switch (opts->command) {
    case INSPECT: return run_inspect(opts, clean);
    case VERIFY: return run_verify(opts, clean);
    case DIFF: return run_diff(opts, clean);
    case CONVERT: return run_convert(opts);
    default: return run_index(opts);
    }
}

int main(int argc, char **argv) {
    /* Names in files are UTF-8 whatever the user's locale. Without this one, all but ASCII is
     * escaped. */
    setlocale(LC_CTYPE, "C.UTF-8");
    /* Every tensor may have a piece in every shard, so it pays to keep all shards open. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        (void)setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    }
    options opts;
    if (options_parse(argc, argv, &opts) != TESS_OK) {
        complain("%s", tess_error_message());
        fputs("Try `tessera --help`.\n", stderr);
        options_clear(&opts);
        return EXIT_USAGE;
    }
    bool clean = true;
    tess_status status = run(&opts, &clean);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        status = FAIL(TESS_ERR_IO, "cannot write the output: %s", strerror(errno));
    }
    if (status != TESS_OK) complain("%s", tess_error_message());
    options_clear(&opts);
    return status == TESS_OK && clean ? EXIT_SUCCESS : EXIT_FAILURE;
}
