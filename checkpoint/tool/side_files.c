/* Tokenizers, templates, code and licences travel with a model from folder to folder. */
#include "convert.h"

#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <sys/stat.h>

static const char *const weights[] = {"*.safetensors",
                                      "*.h5",
                                      "*.hdf5",
                                      "*.distcp",
                                      "*.pt",
                                      "*.pth",
                                      "*.ckpt",
                                      "*.gguf",
                                      "*.ggml",
                                      "*.msgpack",
                                      "*.onnx",
                                      "*.onnx?data*",
                                      "*.keras",
                                      "*.tflite",
                                      "*.ot",
                                      "*.nemo",
                                      "*.pdparams",
                                      "*.mlpackage",
                                      "*.ckpt.*",
                                      "*model*.bin",
                                      "*weight*.bin",
                                      "consolidated*.[0-9]*",
                                      NULL};
/* These describe the source's files or a run, and mean nothing in the result. */
static const char *const unwanted[] = {"*.safetensors.index*.json",
                                       "*.bin.index*.json",
                                       "*.h5.index.json",
                                       "*.msgpack.index.json",
                                       ".metadata",
                                       "index.h5",
                                       "index-*.new",
                                       "index-*.del",
                                       "shard-*-*.h5",
                                       "optimizer.*",
                                       "optimizer_[0-9]*",
                                       "scheduler.pt",
                                       "scheduler.bin",
                                       "scaler.pt",
                                       "rng_state*",
                                       "random_states_*",
                                       "trainer_state.json",
                                       "training_args.bin",
                                       "latest",
                                       NULL};
static const char *const unwanted_folders[] = {
    ".*", "checkpoint-[0-9]*", "step-[0-9]*", "global_step*", "optimizer_[0-9]*", "__pycache__",
    NULL};
static const char *const tokenizers[] = {
    "tokenizer*", "vocab.*", "merges.txt", "*piece*.model", "*_tokens*.json", "*.tiktoken", NULL};

typedef struct walk {
    conversion *c;
    json_t *taken;      /* names in the result */
    json_t *payload;    /* the files that the source's tensors are in */
    bool is_source;     /* otherwise the folder of --config */
    bool has_tokenizer; /* from --config */
    int64_t left_out;
    name_text first_left_out;
} walk;

static bool is_among(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, 0) != 0) patterns++;
    return *patterns != NULL;
}

static tess_status list_payload(walk *w) {
    const tess_stored_tensor *tensor;
    for (int64_t t = 0; (tensor = tess_reader_tensor(w->c->reader, t)); t++) {
        const tess_stored_box *boxes;
        int64_t count;
        TRY(tess_reader_boxes(w->c->reader, tensor->name, &boxes, &count));
        for (int64_t i = 0; i < count && boxes[i].file; i++)
            json_object_set_new_nocheck(w->payload, boxes[i].file, json_true());
    }
    return TESS_OK;
}

/* Weights that the source's reader did not open are not in the result in any form. */
static tess_status pass_over_weights(walk *w, const FTSENT *file, const char *name) {
    if (file->fts_level == 1 && (!w->is_source || ends_with(name, ".distcp"))) return TESS_OK;
    if (!json_object_size(w->payload)) TRY(list_payload(w));
    if (!w->is_source || !json_object_get(w->payload, name))
        complain("warning: leaving out %s, which holds other weights", file->fts_path);
    return TESS_OK;
}

static tess_status visit_file(walk *w, const FTSENT *file, const char *name) {
    const conversion *c = w->c;
    const bool is_tokenizer = file->fts_level == 1 && is_among(name, tokenizers);
    if (is_among(file->fts_name, unwanted) && !ends_with(name, ".py")) return TESS_OK;
    if (strcmp(name, "config.json") == 0 || json_object_get(w->taken, name)) return TESS_OK;
    if (c->opts->writer.adapter && strcmp(name, "adapter_config.json") == 0) return TESS_OK;
    if (c->dequantising && is_listed(name, "hf_quant_config.json recipe.yaml")) return TESS_OK;
    if (is_among(file->fts_name, weights)) return pass_over_weights(w, file, name);
    if (!writes_hugging_face_folder(c->opts)) {
        if (!w->left_out++)
            snprintf(w->first_left_out.text, sizeof w->first_left_out.text, "%s", name);
        return TESS_OK;
    }
    if (is_tokenizer && w->is_source && w->has_tokenizer) {
        complain("warning: leaving out %s, since --config has the tokenizer", file->fts_path);
        return TESS_OK;
    }
    w->has_tokenizer |= is_tokenizer && !w->is_source;
    if (json_object_set_new_nocheck(w->taken, name, json_true()) != 0)
        return FAIL(TESS_ERR_MEMORY, "out of memory");
    return tess_writer_add_file_as(c->writer, file->fts_path, name);
}

static bool is_passed_over(const walk *w, const FTSENT *folder) {
    const options *opts = w->c->opts;
    return is_among(folder->fts_name, unwanted_folders) ||
           is_or_holds(opts->paths[1], folder->fts_path) ||
           (!w->is_source && is_or_holds(opts->paths[0], folder->fts_path));
}

static int compare_entries(const FTSENT **a, const FTSENT **b) {
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

/* Links are followed, since a download cache is made of them. */
static tess_status visit_folder(walk *w, const char *root) {
    char *roots[] = {(char *)root, NULL};
    FTS *tree = fts_open(roots, FTS_LOGICAL | FTS_NOCHDIR, compare_entries);
    tess_status status = tree ? TESS_OK : FAIL(TESS_ERR_IO, "%s: %s", root, strerror(errno));
    for (FTSENT *entry; status == TESS_OK && (entry = fts_read(tree));) {
        const char *name = entry->fts_path + smaller((int64_t)strlen(root), entry->fts_pathlen);
        if (entry->fts_info == FTS_F) {
            status = visit_file(w, entry, name + strspn(name, "/"));
        } else if (entry->fts_info == FTS_D) {
            if (entry->fts_level > 0 && is_passed_over(w, entry)) fts_set(tree, entry, FTS_SKIP);
        } else if (entry->fts_info != FTS_DP) {
            complain("warning: leaving out %s: %s", entry->fts_path,
                     entry->fts_info == FTS_DC       ? "it is a link to a folder that it is in"
                     : entry->fts_info == FTS_SLNONE ? "it is a link to nothing"
                     : entry->fts_errno              ? strerror(entry->fts_errno)
                                                     : "it is not a regular file");
        }
    }
    if (tree) fts_close(tree);
    return status;
}

tess_status declare_side_files(conversion *c) {
    const options *opts = c->opts;
    const bool copies = writes_hugging_face_folder(opts);
    if (!copies &&
        (opts->writer.format == TESS_FORMAT_FULL || opts->writer.format == TESS_FORMAT_SAFETENSORS))
        return TESS_OK;
    walk w = {c, json_object(), json_object()};
    tess_status status = TESS_OK;
    const bool same = opts->config && is_or_holds(opts->config, opts->paths[0]) &&
                      is_or_holds(opts->paths[0], opts->config);
    if (copies && opts->config && !same && is_folder(opts->config))
        status = visit_folder(&w, opts->config);
    w.is_source = true;
    if (status == TESS_OK && is_folder(opts->paths[0])) status = visit_folder(&w, opts->paths[0]);
    if (w.left_out) {
        complain("warning: leaving out %s such as %s, which only a Hugging Face folder holds; "
                 "--config %s brings them into a later export",
                 format_count(w.left_out, "side file").text, w.first_left_out.text, opts->paths[0]);
    }
    json_decref(w.taken);
    json_decref(w.payload);
    return status;
}
