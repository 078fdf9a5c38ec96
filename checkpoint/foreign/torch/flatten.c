#include "checkpoint/foreign/torch/flatten.h"

#include "checkpoint/format/text.h"
#include "dtensor/core/util.h"
#include <stdio.h>
#include <stdlib.h>

#define MAX_DEPTH 48
#define SEARCH_NODES 256 /* how far to look for tensors in an object of an unknown class */

typedef struct walk {
    tess_leaves *leaves;
    const tess_pickled *ancestors[MAX_DEPTH];
    int32_t depth, levels; /* a module's children are no new level */
    char path[TESS_FILE_MAX_NAME_BYTES + 1];
} walk;

static bool holds_tensors(const tess_pickled *node, int *nodes) {
    if (!node || node->kind < TESS_PICKLED_TUPLE || --*nodes < 0) return false;
    if (node->kind == TESS_PICKLED_OBJECT && tess_starts_with(node->items[0]->text, "torch.") &&
        strstr(node->items[0]->text, "._rebuild_"))
        return true;
    for (uint32_t i = 0; i < node->count && i < SEARCH_NODES; i++) {
        if (holds_tensors(node->items[i], nodes)) return true;
    }
    return false;
}

static bool is_plain(walk *w, const tess_pickled *node, int depth) {
    if (--w->leaves->budget < 0 || depth > MAX_DEPTH) return false;
    for (int64_t i = 0; i < tess_pickled_length(node); i++) {
        if (!is_plain(w, node->items[i], depth + 1)) return false;
    }
    return node->kind != TESS_PICKLED_DICT && node->kind != TESS_PICKLED_OBJECT;
}

static tess_status add_leaf(walk *w, const tess_pickled *node, const char *path) {
    tess_leaves *leaves = w->leaves;
    int nodes = SEARCH_NODES;
    TESS_TRY(TESS_RESERVE(leaves->items, leaves->capacity, leaves->count + 1));
    tess_leaf *leaf = &leaves->items[leaves->count++];
    *leaf =
        (tess_leaf){.node = node, .depth = w->levels, .holds_tensors = holds_tensors(node, &nodes)};
    leaves->budget -= (int64_t)strlen(path);
    return tess_string_copy(*path ? path : leaf->holds_tensors ? "tensor" : "value", &leaf->path);
}

static tess_status visit(walk *w, const tess_pickled *node, char separator);

/* `separator` goes before the key. One that is no text or integer is named by its position. */
static tess_status visit_child(walk *w, char separator, const tess_pickled *key, int64_t index,
                               const tess_pickled *child, char next_separator) {
    const size_t length = strlen(w->path), room = sizeof w->path - length;
    const char before[] = {(char)(length ? separator : 0), 0}, *text = tess_pickled_string(key);
    const bool numbered = !key || key->kind == TESS_PICKLED_INT;
    const int bytes = text && *text && tess_text_is_utf8(text, strlen(text))
                          ? snprintf(w->path + length, room, "%s%s", before, text)
                          : snprintf(w->path + length, room, "%s%s%" PRId64, before,
                                     numbered ? "" : "#", key && numbered ? key->integer : index);
    if ((size_t)bytes >= room) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "the name '%.60s...' has over %d bytes", w->path,
                         TESS_FILE_MAX_NAME_BYTES);
    }
    const int32_t level = separator == '/';
    w->levels += level;
    const tess_status status = visit(w, child, next_separator);
    w->levels -= level;
    w->path[length] = 0;
    return status;
}

static bool is_among(walk *w, const tess_pickled *key, const tess_pickled *list) {
    const char *text = tess_pickled_string(key);
    for (int64_t i = 0; text && i < tess_pickled_length(list) && --w->leaves->budget > 0; i++) {
        const char *other = tess_pickled_string(list->items[i]);
        if (other && strcmp(text, other) == 0) return true;
    }
    return false;
}

static tess_status visit_module(walk *w, const tess_pickled *module, char separator) {
    static const char *const fields[] = {"_parameters", "_buffers", "_modules"};
    const tess_pickled *unsaved = tess_pickled_field(module, "_non_persistent_buffers_set");
    for (size_t f = 0; f < TESS_COUNT_OF(fields); f++) {
        const tess_pickled *dict = tess_pickled_field(module, fields[f]);
        for (uint32_t i = 0; tess_pickled_is(dict, TESS_PICKLED_DICT) && i < dict->count; i += 2) {
            const tess_pickled *key = dict->items[i], *child = dict->items[i + 1];
            w->leaves->budget--;
            if (child->kind == TESS_PICKLED_NONE || is_among(w, key, unsaved)) continue;
            TESS_TRY(visit_child(w, separator, key, i / 2, child, '.'));
        }
    }
    return TESS_OK;
}

static tess_status visit_children(walk *w, const tess_pickled *node, char separator) {
    if (node->kind == TESS_PICKLED_OBJECT) return visit_module(w, node, separator);
    const bool dict = node->kind == TESS_PICKLED_DICT;
    for (uint32_t i = 0, index = 0; i < node->count; i++, index++) {
        const tess_pickled *key = dict ? node->items[i++] : NULL;
        TESS_TRY(visit_child(w, '/', key, index, node->items[i], '/'));
    }
    return TESS_OK;
}

static tess_status visit(walk *w, const tess_pickled *node, char separator) {
    if (--w->leaves->budget < 0)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "it repeats its parts too often");
    if (tess_pickled_is_a(node, "argparse.Namespace") && node->items[2]) node = node->items[2];
    bool opens = node->kind == TESS_PICKLED_DICT || tess_pickled_field(node, "_modules") ||
                 (tess_pickled_length(node) && !is_plain(w, node, 0));
    for (int32_t i = 0; i < w->depth; i++) opens &= w->ancestors[i] != node;
    if (!opens || w->depth == MAX_DEPTH) return add_leaf(w, node, w->path);
    w->ancestors[w->depth++] = node;
    const tess_status status = visit_children(w, node, separator);
    w->depth--;
    return status;
}

tess_status tess_pickle_flatten(const tess_pickle *pickle, tess_leaves *leaves) {
    *leaves = (tess_leaves){.budget = (1 << 20) + 32 * (int64_t)pickle->bytes};
    walk w = {.leaves = leaves};
    return visit(&w, pickle->root, '/');
}

void tess_leaves_clear(tess_leaves *leaves) {
    for (size_t i = 0; i < leaves->count; i++) free(leaves->items[i].path);
    free(leaves->items);
}
