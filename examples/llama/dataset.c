#include "dataset.h"

#include "common.h"

#include <jansson.h>
#include <limits.h>
#include <zlib.h>

static const char *const names[] = {"tokens", "loss_mask", "document_starts"};

static tess_status open_array(llama_dataset *set, const char *path, llama_array array) {
    const char *name = names[array];
    const tess_reader *reader = set->readers[LLAMA_TOKENS];
    const tess_skipped_entry *skipped;
    for (int64_t i = 0; (skipped = tess_reader_skipped(reader, i)); i++) {
        if (strcmp(skipped->name, name) != 0) continue;
        return FAIL(skipped->status, "cannot read `%s`: %s", name, skipped->reason);
    }
    const tess_stored_tensor *stored = tess_reader_find(reader, name);
    if (!stored && array != LLAMA_TOKENS) return TESS_OK;
    if (!stored) return FAIL(TESS_ERR_NOT_FOUND, "this HDF5 file has no array called `tokens`");
    if (tess_dtype_is_float(stored->dtype) || (stored->dtype == TESS_BOOL && array != LLAMA_MASK)) {
        return FAIL(TESS_ERR_UNSUPPORTED, "`%s` must be integers, not %s", name,
                    tess_dtype_name(stored->dtype));
    }
    set->numel[array] = tess_shape_numel(&stored->shape);
    return array == LLAMA_TOKENS ? TESS_OK : tess_reader_create(path, NULL, &set->readers[array]);
}

tess_status llama_dataset_open(llama_dataset *set, const char *path, char *warning, size_t bytes) {
    TRY(tess_reader_create(path, NULL, &set->readers[LLAMA_TOKENS]));
    for (llama_array array = 0; array < LLAMA_ARRAYS; array++) TRY(open_array(set, path, array));
    if (set->readers[LLAMA_MASK] && set->numel[LLAMA_MASK] != set->numel[LLAMA_TOKENS]) {
        return FAIL(TESS_ERR_MISMATCH, "it has %lld tokens, but `loss_mask` has %lld entries",
                    (long long)set->numel[LLAMA_TOKENS], (long long)set->numel[LLAMA_MASK]);
    }
    int64_t first = -1;
    if (set->numel[LLAMA_STARTS]) TRY(llama_dataset_read(set, LLAMA_STARTS, 0, 1, &first));
    if (set->readers[LLAMA_STARTS] && first != 0) {
        return FAIL(TESS_ERR_CORRUPT, "`document_starts` must begin with 0");
    }
    /* A mask under another name would otherwise go unnoticed. */
    const tess_stored_tensor *other;
    for (int64_t i = 0; (other = tess_reader_tensor(set->readers[LLAMA_TOKENS], i)); i++) {
        bool known = other->alias_count > 0;
        for (int k = 0; k < COUNT(names); k++) known |= strcmp(other->name, names[k]) == 0;
        if (known) continue;
        snprintf(warning, bytes, "`%s` is not used; only `%s`, `%s` and `%s` are", other->name,
                 names[0], names[1], names[2]);
    }
    return TESS_OK;
}

void llama_dataset_close(llama_dataset *set) {
    for (int i = 0; i < LLAMA_ARRAYS; i++) tess_reader_release(&set->readers[i]);
}

tess_status llama_dataset_read(const llama_dataset *set, llama_array array, int64_t first,
                               int64_t count, int64_t *out) {
    TRY(tess_reader_read_range(set->readers[array], names[array], TESS_I64, first, count, out));
    for (int64_t i = 0; array == LLAMA_STARTS && i < count; i++) {
        if (out[i] >= (i ? out[i - 1] : 0) && out[i] <= set->numel[LLAMA_TOKENS]) continue;
        return FAIL(TESS_ERR_CORRUPT,
                    "document_starts[%lld] is %lld, but they must ascend within the %lld tokens",
                    (long long)(first + i), (long long)out[i], (long long)set->numel[LLAMA_TOKENS]);
    }
    return TESS_OK;
}

static int64_t token_hash(json_int_t id, const char *text, size_t bytes) {
    return text ? (int64_t)crc32((uLong)id, (const Bytef *)text, (uInt)bytes) : 0;
}

static int64_t string_hash(json_int_t id, const json_t *string) {
    return token_hash(id, json_string_value(string), json_string_length(string));
}

/* The sum over the vocabulary of each token's CRC-32, begun from its id, as tessera-prepare has it.
 * Saving a tokenizer again, or changing its chat template, leaves it as it is. */
static int64_t fingerprint(json_t *tokenizer) {
    json_t *vocab = json_object_get(json_object_get(tokenizer, "model"), "vocab");
    const json_t *added = json_object_get(tokenizer, "added_tokens");
    int64_t sum = 0;
    for (void *at = json_object_iter(vocab); at; at = json_object_iter_next(vocab, at)) {
        const char *token = json_object_iter_key(at);
        sum += token_hash(json_integer_value(json_object_iter_value(at)), token, strlen(token));
    }
    for (size_t i = 0; i < json_array_size(vocab); i++) {
        sum += string_hash((json_int_t)i, json_array_get(json_array_get(vocab, i), 0));
    }
    for (size_t i = 0; i < json_array_size(added); i++) {
        const json_t *token = json_array_get(added, i);
        const json_int_t id = json_integer_value(json_object_get(token, "id"));
        if ((size_t)id < json_object_size(vocab) + json_array_size(vocab)) continue;
        sum += string_hash(id, json_object_get(token, "content"));
    }
    return sum;
}

tess_status llama_dataset_check_tokenizer(const llama_dataset *set, const char *model) {
    const tess_reader *reader = set->readers[LLAMA_TOKENS];
    const tess_stored_value *used =
        reader ? tess_reader_find_value(reader, "tokenizer_fingerprint", 0) : NULL;
    char path[PATH_MAX + 32];
    snprintf(path, sizeof path, "%s/tokenizer.json", model);
    if (!used || access(path, F_OK) != 0) return TESS_OK;
    json_error_t error;
    json_t *tokenizer = json_load_file(path, JSON_ALLOW_NUL, &error);
    if (!tokenizer) {
        return FAIL(TESS_ERR_CORRUPT, "cannot compare its tokenizer with %s: %s", path, error.text);
    }
    const bool same = fingerprint(tokenizer) == used->value.integer;
    json_decref(tokenizer);
    if (same) return TESS_OK;
    const tess_stored_value *name = tess_reader_find_value(reader, "tokenizer", 0);
    return FAIL(TESS_ERR_MISMATCH, "it was prepared with another tokenizer (%s) than that of %s",
                name && name->value.kind == TESS_VALUE_STRING ? (const char *)name->value.data
                                                              : "?",
                model);
}
