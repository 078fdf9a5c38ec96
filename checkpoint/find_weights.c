/* tess_file_find_weights: tells a folder without weights from one whose weights we cannot read. */
#include "checkpoint/format/text.h"
#include "checkpoint/io/file.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <tessera/files.h>
#include <unistd.h>

enum { MAX_DEPTH = 4 };

typedef struct search {
    const char *const *ignored;
    int64_t ignored_count;
    char *found[2];
    int count;
} search;

static bool matches_any(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, FNM_CASEFOLD) != 0) patterns++;
    return *patterns != NULL;
}

static bool is_harmless(const char *name) {
    static const char *const patterns[] = {
        ".git", "._*",  "*tokenizer*", "*.tiktoken", "training_args.bin", "meta.pkl", "*.lock",
        "*.md", "*.py", "*.png",       "*.jpg",      "*?.metadata",       "*.pdf",    NULL};
    return matches_any(name, patterns);
}

static bool is_named_like_weights(const char *name) {
    static const char *const patterns[] = {
        "*.safetensors*", "*.distcp*",     ".metadata",    "*.h5*",         "*.hdf5*",    "*.pt",
        "*.pt.*",         "*.pth*",        "*.ckpt*",      "*.gg[um][fl]*", "*.msgpack*", "*.onnx*",
        "*.npz",          "*.keras",       "*.nemo",       "*.pdparams",    "*.tflite",   "*.pb",
        "*model*.bin*",   "*weight*.bin*", "*weight*.npy", "consolidated*", "*.tar*",     "*.tgz",
        "*.incomplete",   "*.part*",       "*download",    "*.aria2",       NULL};
    return matches_any(name, patterns);
}

static bool starts_like_weights(const char *path) {
    /* torch.save's zip, a Git LFS pointer, and pickles of protocols 2 and 4. */
    static const char *const starts[] = {
        "PK\3\4", "version https://git-lfs", "\x80\x02\x8a\n", "\x80\x04\x95", "\x89HDF", "GGUF"};
    tess_io_file file = {0};
    char head[32] = {0};
    if (tess_io_open(NULL, path, &file) == TESS_OK) {
        (void)tess_io_read(&file, head, tess_min(sizeof head - 1, file.bytes), 0);
    }
    tess_io_close(&file);
    for (size_t i = 0; i < TESS_COUNT_OF(starts); i++) {
        if (tess_starts_with(head, starts[i])) return true;
    }
    return memcmp(head + 4, "\0\0\0\0{\"", 6) == 0; /* safetensors */
}

static bool is_ignored(const search *s, const struct stat *info) {
    for (int64_t i = 0; i < s->ignored_count; i++) {
        struct stat other;
        if (s->ignored[i] && stat(s->ignored[i], &other) == 0 && other.st_dev == info->st_dev &&
            other.st_ino == info->st_ino) {
            return true;
        }
    }
    return false;
}

/* Looks at the files that lie `depth` folders below `folder`, until it has found two. */
static tess_status scan(search *s, const char *folder, int depth) {
    tess_io_listing listing;
    struct stat info;
    const bool series = stat(folder, &info) == 0 && is_ignored(s, &info);
    tess_status status = tess_io_list(folder, &listing);
    for (int64_t i = 0; i < listing.count && status == TESS_OK && s->count < 2; i++) {
        const char *name = listing.names[i];
        if (is_harmless(name) || (series && strstr(name, "step-"))) continue;
        char *path = NULL;
        TESS_TRY_GOTO(tess_io_join(folder, name, &path));
        const bool there = stat(path, &info) == 0; /* a download cache's link may dangle */
        if (there && S_ISDIR(info.st_mode)) {
            if (depth > 0 && access(path, R_OK) == 0) status = scan(s, path, depth - 1);
        } else if (depth == 0 && !(there && is_ignored(s, &info)) &&
                   (is_named_like_weights(name) || starts_like_weights(path))) {
            s->found[s->count++] = path;
            path = NULL;
        }
        free(path);
    }
cleanup:
    tess_io_listing_free(&listing);
    return status;
}

static tess_status take_if_readable(const char *path, char **out) {
    tess_reader *reader = NULL;
    TESS_TRY(tess_reader_create(path, NULL, &reader));
    tess_reader_release(&reader);
    return tess_string_copy(path, out);
}

static tess_status search_folder(search *s, const char *folder, char **out) {
    TESS_TRY(scan(s, folder, 0));
    if (s->count == 1) return take_if_readable(s->found[0], out);
    if (s->count == 2) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "both %s and %s look like weights; name one",
                         s->found[0], s->found[1]);
    }
    for (int depth = 1; depth <= MAX_DEPTH && !s->count; depth++) TESS_TRY(scan(s, folder, depth));
    if (!s->count) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "%s has no weights of its own, but %s looks like some: name the folder that "
                     "has them, or finish its download",
                     folder, s->found[0]);
}

tess_status tess_file_find_weights(const char *path, const char *const *ignored,
                                   int64_t ignored_count, char **weights) {
    TESS_REQUIRE(weights);
    *weights = NULL;
    TESS_REQUIRE(path);
    TESS_REQUIRE(ignored || !ignored_count);
    struct stat info;
    tess_status status = take_if_readable(path, weights);
    if (status != TESS_ERR_NOT_FOUND || stat(path, &info) != 0 || !S_ISDIR(info.st_mode)) {
        return status;
    }
    search s = {ignored, ignored_count};
    status = search_folder(&s, path, weights);
    free(s.found[0]);
    free(s.found[1]);
    return status == TESS_ERR_NOT_FOUND ? TESS_ERR_CORRUPT : status;
}
