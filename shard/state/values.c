/* A state dict's small values. */
#include "dtensor/core/util.h"
#include "shard/state/entries.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

tess_state_value *tess_state_find_value(const tess_state_dict *dict, const char *name) {
    const tess_state_key *key = tess_state_find_key(dict, name);
    return key && key->kind == TESS_STATE_KEY_VALUE ? (tess_state_value *)key->name : NULL;
}

static tess_status add_value(tess_state_dict *dict, const char *name, tess_state_value **out) {
    tess_state_value *entry = NULL;
    TESS_TRY(TESS_RESERVE(dict->values, dict->value_capacity, dict->value_count + 1));
    TESS_TRY(TESS_NEW(entry, 1));
    const tess_status status = tess_state_add_key(dict, TESS_STATE_KEY_VALUE, &entry->name, name);
    if (status != TESS_OK) {
        free(entry);
        return status;
    }
    *out = dict->values[dict->value_count++] = entry;
    return TESS_OK;
}

tess_status tess_state_put_value(tess_state_dict *dict, const char *name, const tess_value *value,
                                 tess_scope scope) {
    if (!dict || !name) return TESS_FAIL(TESS_ERR_ARGUMENT, "a state dict or a name is NULL");
    if ((unsigned)scope > TESS_SCOPE_PER_RANK) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the scope of \"%s\" is %d", name, (int)scope);
    }
    char *data = NULL;
    if (value->kind == TESS_VALUE_STRING || value->kind == TESS_VALUE_BYTES) {
        TESS_TRY(TESS_NEW(data, value->bytes + 1));
        if (value->bytes > 0) memcpy(data, value->data, (size_t)value->bytes);
    }

    tess_state_value *entry = tess_state_find_value(dict, name);
    const tess_status status = entry ? TESS_OK : add_value(dict, name, &entry);
    if (status != TESS_OK) {
        free(data);
        return status;
    }
    free((void *)entry->value.data);
    entry->scope = scope;
    entry->value = *value;
    entry->value.data = data;
    return TESS_OK;
}

tess_status tess_state_dict_set_int(tess_state_dict *dict, const char *name, int64_t value,
                                    tess_scope scope) {
    return tess_state_put_value(dict, name, &(tess_value){TESS_VALUE_INT, .integer = value}, scope);
}

tess_status tess_state_dict_set_float(tess_state_dict *dict, const char *name, double value,
                                      tess_scope scope) {
    return tess_state_put_value(dict, name, &(tess_value){TESS_VALUE_FLOAT, .real = value}, scope);
}

tess_status tess_state_dict_set_string(tess_state_dict *dict, const char *name, const char *value,
                                       tess_scope scope) {
    TESS_REQUIRE(value);
    const tess_value text = {TESS_VALUE_STRING, .data = value, .bytes = (int64_t)strlen(value)};
    return tess_state_put_value(dict, name, &text, scope);
}

tess_status tess_state_dict_set_bytes(tess_state_dict *dict, const char *name, const void *data,
                                      size_t bytes, tess_scope scope) {
    if (bytes > 0) TESS_REQUIRE(data);
    if (bytes >= INT64_MAX) return TESS_FAIL(TESS_ERR_ARGUMENT, "a value has %zu bytes", bytes);
    const tess_value value = {TESS_VALUE_BYTES, .data = data, .bytes = (int64_t)bytes};
    return tess_state_put_value(dict, name, &value, scope);
}

tess_status tess_state_dict_set_rng(tess_state_dict *dict, const char *name, const tess_rng *rng,
                                    tess_scope scope) {
    TESS_REQUIRE(rng);
    const uint64_t words[2] = {htole64(rng->seed), htole64(rng->draw)};
    return tess_state_dict_set_bytes(dict, name, words, sizeof words, scope);
}

static tess_status look_up(const tess_state_dict *dict, const char *name, tess_value_kind kind,
                           const tess_value **out) {
    static const char *const kinds[] = {"nothing", "an integer", "a float", "a string", "bytes"};
    if (!dict || !name) return TESS_FAIL(TESS_ERR_ARGUMENT, "a state dict or a name is NULL");
    const tess_state_value *entry = tess_state_find_value(dict, name);
    if (!entry) return TESS_FAIL(TESS_ERR_NOT_FOUND, "the state dict has no value \"%s\"", name);
    if (entry->value.kind != kind) {
        return TESS_FAIL(TESS_ERR_MISMATCH, "the value \"%s\" is %s, not %s", name,
                         kinds[entry->value.kind], kinds[kind]);
    }
    *out = &entry->value;
    return TESS_OK;
}

tess_status tess_state_dict_get_int(const tess_state_dict *dict, const char *name, int64_t *value) {
    TESS_REQUIRE(value);
    const tess_value *found = NULL;
    TESS_TRY(look_up(dict, name, TESS_VALUE_INT, &found));
    *value = found->integer;
    return TESS_OK;
}

tess_status tess_state_dict_get_float(const tess_state_dict *dict, const char *name,
                                      double *value) {
    TESS_REQUIRE(value);
    const tess_value *found = NULL;
    TESS_TRY(look_up(dict, name, TESS_VALUE_FLOAT, &found));
    *value = found->real;
    return TESS_OK;
}

tess_status tess_state_dict_get_string(const tess_state_dict *dict, const char *name,
                                       const char **value) {
    TESS_REQUIRE(value);
    const tess_value *found = NULL;
    TESS_TRY(look_up(dict, name, TESS_VALUE_STRING, &found));
    *value = found->data;
    return TESS_OK;
}

tess_status tess_state_dict_get_bytes(const tess_state_dict *dict, const char *name,
                                      const void **data, size_t *bytes) {
    TESS_REQUIRE(data);
    TESS_REQUIRE(bytes);
    const tess_value *found = NULL;
    TESS_TRY(look_up(dict, name, TESS_VALUE_BYTES, &found));
    *data = found->data;
    *bytes = (size_t)found->bytes;
    return TESS_OK;
}

tess_status tess_state_dict_get_rng(const tess_state_dict *dict, const char *name, tess_rng *rng) {
    TESS_REQUIRE(rng);
    const tess_value *found = NULL;
    uint64_t words[2];
    TESS_TRY(look_up(dict, name, TESS_VALUE_BYTES, &found));
    if (found->bytes != sizeof words) {
        return TESS_FAIL(TESS_ERR_MISMATCH,
                         "the value \"%s\" has %" PRId64 " bytes; a generator has %zu", name,
                         found->bytes, sizeof words);
    }
    memcpy(words, found->data, sizeof words);
    *rng = (tess_rng){le64toh(words[0]), le64toh(words[1])};
    return TESS_OK;
}
