#include "checkpoint/format/catalog.h"

#include "dtensor/core/util.h"
#include <stdlib.h>
#include <string.h>

static tess_status check_entry(const char *name, int64_t count, const char *kind) {
    if (!name || !*name) return TESS_FAIL(TESS_ERR_ARGUMENT, "a %s has an empty name", kind);
    if (strlen(name) > TESS_FILE_MAX_NAME_BYTES) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the %s name '%.60s...' has %zu bytes; the limit is %d",
                         kind, name, strlen(name), TESS_FILE_MAX_NAME_BYTES);
    }
    if (count >= TESS_FILE_MAX_ENTRIES) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s '%s' is past the limit of %d", kind, name,
                         TESS_FILE_MAX_ENTRIES);
    }
    return TESS_OK;
}

tess_status tess_catalog_add_tensor(tess_catalog *catalog, const char *name, tess_dtype dtype,
                                    const tess_shape *shape) {
    const int64_t id = catalog->info.tensor_count;
    TESS_TRY(check_entry(name, id, "tensor"));
    TESS_TRY(tess_dtype_check(dtype, name));
    TESS_TRY(tess_shape_check(shape, name, NULL));
    TESS_TRY(TESS_RESERVE(catalog->tensors, catalog->tensor_capacity, id + 1));
    char *copy = NULL;
    TESS_TRY(tess_string_copy(name, &copy));
    catalog->tensors[id] =
        (tess_catalog_tensor){.stored = {.name = copy, .shape = *shape, .dtype = dtype}, .id = id};
    catalog->info.tensor_count++;
    return TESS_OK;
}

tess_status tess_catalog_add_foreign(tess_catalog *catalog, const char *name,
                                     tess_foreign_type type, const tess_shape *shape) {
    if (type.opaque && !catalog->takes_opaque_types)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "Tessera cannot compute with %s", type.opaque);
    TESS_TRY(tess_catalog_add_tensor(catalog, name, type.dtype, shape));
    catalog->tensors[catalog->info.tensor_count - 1].stored.opaque_type = type.opaque;
    return TESS_OK;
}

tess_status tess_catalog_add_alias(tess_catalog *catalog, const char *alias, const char *target) {
    TESS_TRY(check_entry(alias, catalog->alias_count, "tied tensor"));
    TESS_TRY(check_entry(target, 0, "tensor"));
    TESS_TRY(TESS_RESERVE(catalog->aliases, catalog->alias_capacity, catalog->alias_count + 1));
    tess_catalog_alias entry = {0};
    TESS_TRY(tess_string_copy(alias, &entry.alias));
    const tess_status status = tess_string_copy(target, &entry.target);
    if (status != TESS_OK) {
        free(entry.alias);
        return status;
    }
    catalog->aliases[catalog->alias_count++] = entry;
    return TESS_OK;
}

static tess_status copy_payload(const char *name, const tess_value *value, tess_value *copy) {
    if (value->bytes < 0 || value->bytes > TESS_FILE_MAX_VALUE_BYTES) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "value '%s' has %" PRId64 " bytes; the limit is %d",
                         name, value->bytes, TESS_FILE_MAX_VALUE_BYTES);
    }
    const size_t bytes = (size_t)value->bytes;
    if (bytes && !value->data) return TESS_FAIL(TESS_ERR_ARGUMENT, "value '%s' has no data", name);
    if (bytes && value->kind == TESS_VALUE_STRING && memchr(value->data, 0, bytes)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "string '%s' contains a NUL byte", name);
    }
    char *data = NULL;
    TESS_TRY(TESS_NEW(data, bytes + 1));
    if (bytes) memcpy(data, value->data, bytes);
    copy->data = data;
    copy->bytes = value->bytes;
    return TESS_OK;
}

tess_status tess_catalog_add_value(tess_catalog *catalog, const char *name, int64_t rank,
                                   const tess_value *value) {
    const int64_t index = catalog->info.value_count;
    TESS_TRY(check_entry(name, index, "value"));
    if (rank < TESS_EVERY_RANK || rank > INT32_MAX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "value '%s' belongs to rank %" PRId64, name, rank);
    }
    TESS_TRY(TESS_RESERVE(catalog->values, catalog->value_capacity, index + 1));
    tess_value copy = {.kind = value->kind};
    switch (value->kind) {
    case TESS_VALUE_INT: copy.integer = value->integer; break;
    case TESS_VALUE_FLOAT: copy.real = value->real; break;
    case TESS_VALUE_STRING:
    case TESS_VALUE_BYTES: TESS_TRY(copy_payload(name, value, &copy)); break;
    default:
        return TESS_FAIL(TESS_ERR_ARGUMENT, "value '%s' is of unknown kind %d", name,
                         (int)value->kind);
    }
    char *name_copy = NULL;
    const tess_status status = tess_string_copy(name, &name_copy);
    if (status != TESS_OK) {
        free((void *)copy.data);
        return status;
    }
    catalog->values[index] = (tess_stored_value){.name = name_copy, .rank = rank, .value = copy};
    catalog->info.value_count++;
    return TESS_OK;
}

tess_status tess_catalog_skip(tess_catalog *catalog, const char *name, bool is_tensor,
                              tess_status status) {
    if (status != TESS_ERR_UNSUPPORTED && status != TESS_ERR_CORRUPT) return status;
    const int64_t index = catalog->info.skipped_count;
    TESS_TRY(TESS_RESERVE(catalog->skipped, catalog->skipped_capacity, index + 1));
    char *text = NULL; /* the name, then the reason */
    TESS_TRY(tess_string_format(&text, "%s %s", name, tess_error_message()));
    text[strlen(name)] = 0;
    catalog->skipped[index] =
        (tess_skipped_entry){text, text + strlen(name) + 1, status, is_tensor};
    catalog->info.skipped_count++;
    return TESS_OK;
}

tess_status tess_catalog_set_mesh(tess_catalog *catalog, const tess_shape *mesh,
                                  const char *const *axis_names) {
    int64_t ranks = 0;
    TESS_TRY(tess_shape_check(mesh, "the mesh", &ranks));
    if (ranks < 1 || ranks > INT32_MAX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the mesh %s has %" PRId64 " ranks",
                         tess_shape_format(mesh).text, ranks);
    }
    for (int axis = 0; axis < mesh->ndim; axis++) {
        char *name = NULL;
        if (axis_names) TESS_TRY(check_entry(axis_names[axis], 0, "mesh axis"));
        TESS_TRY(axis_names ? tess_string_copy(axis_names[axis], &name)
                            : tess_string_format(&name, "axis%d", axis));
        free((void *)catalog->info.axis_names[axis]);
        catalog->info.axis_names[axis] = name;
    }
    catalog->info.mesh = *mesh;
    catalog->info.rank_count = ranks;
    return TESS_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const tess_catalog_name *)a)->name, ((const tess_catalog_name *)b)->name);
}

static int compare_values(const void *a, const void *b) {
    const tess_stored_value *x = a, *y = b;
    const int order = strcmp(x->name, y->name);
    return order ? order : (x->rank > y->rank) - (x->rank < y->rank);
}

static tess_catalog_tensor *search(const tess_catalog_name *names, int64_t count,
                                   const char *name) {
    const tess_catalog_name key = {.name = name};
    const tess_catalog_name *found = bsearch(&key, names, (size_t)count, sizeof key, compare_names);
    return found ? found->tensor : NULL;
}

static tess_status repeated(const char *name) {
    return TESS_FAIL(TESS_ERR_ARGUMENT, "two tensors are named '%s'", name);
}

static tess_status sort_names(tess_catalog_name *names, int64_t count) {
    qsort(names, (size_t)count, sizeof *names, compare_names);
    for (int64_t i = 1; i < count; i++) {
        if (compare_names(&names[i - 1], &names[i]) == 0) return repeated(names[i].name);
    }
    return TESS_OK;
}

static tess_status resolve_aliases(tess_catalog *catalog) {
    const int64_t tensors = catalog->info.tensor_count;
    tess_catalog_name *names = catalog->names + tensors;
    for (int64_t i = 0; i < catalog->alias_count; i++) {
        const tess_catalog_alias *entry = &catalog->aliases[i];
        tess_catalog_tensor *tensor = search(catalog->names, tensors, entry->target);
        if (!tensor) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "'%s' is tied to '%s', which is not a tensor here",
                             entry->alias, entry->target);
        }
        if (search(catalog->names, tensors, entry->alias)) return repeated(entry->alias);
        names[i] = (tess_catalog_name){entry->alias, tensor};
        tensor->stored.alias_count++;
    }
    TESS_TRY(sort_names(names, catalog->alias_count));

    /* Each tensor gets a stretch of one array, which is then filled in name order. */
    TESS_TRY(TESS_NEW(catalog->alias_lists, catalog->alias_count + 1));
    const char **next = catalog->alias_lists;
    for (int64_t i = 0; i < tensors; i++) {
        tess_stored_tensor *stored = &catalog->tensors[i].stored;
        stored->aliases = next;
        next += stored->alias_count;
        stored->alias_count = 0;
    }
    for (int64_t i = 0; i < catalog->alias_count; i++) {
        tess_stored_tensor *stored = &names[i].tensor->stored;
        ((const char **)stored->aliases)[stored->alias_count++] = names[i].name;
    }
    return TESS_OK;
}

static tess_status sort_values(tess_catalog *catalog) {
    tess_stored_value *values = catalog->values;
    if (!values) return TESS_OK;
    qsort(values, (size_t)catalog->info.value_count, sizeof *values, compare_values);
    for (int64_t i = 1; i < catalog->info.value_count; i++) {
        const tess_stored_value *before = &values[i - 1];
        if (strcmp(before->name, values[i].name) == 0 &&
            (before->rank == values[i].rank || before->rank == TESS_EVERY_RANK)) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "two values are named '%s'", before->name);
        }
    }
    return TESS_OK;
}

tess_status tess_catalog_seal(tess_catalog *catalog) {
    const int64_t tensors = catalog->info.tensor_count;
    TESS_TRY(TESS_NEW(catalog->names, tensors + catalog->alias_count + 1));
    for (int64_t i = 0; i < tensors; i++) {
        tess_catalog_tensor *tensor = &catalog->tensors[i];
        catalog->names[i] = (tess_catalog_name){tensor->stored.name, tensor};
    }
    TESS_TRY(sort_names(catalog->names, tensors));
    TESS_TRY(resolve_aliases(catalog));
    return sort_values(catalog);
}

const tess_catalog_tensor *tess_catalog_find(const tess_catalog *catalog, const char *name) {
    const int64_t tensors = catalog->info.tensor_count;
    const tess_catalog_tensor *found = search(catalog->names, tensors, name);
    return found ? found : search(catalog->names + tensors, catalog->alias_count, name);
}

const tess_stored_value *tess_catalog_find_value(const tess_catalog *catalog, const char *name,
                                                 int64_t rank) {
    if (!catalog->values) return NULL;
    const size_t count = (size_t)catalog->info.value_count;
    const tess_stored_value shared = {.name = name, .rank = TESS_EVERY_RANK};
    const tess_stored_value own = {.name = name, .rank = rank};
    const tess_stored_value *found =
        bsearch(&shared, catalog->values, count, sizeof shared, compare_values);
    return found ? found : bsearch(&own, catalog->values, count, sizeof own, compare_values);
}

void tess_catalog_clear(tess_catalog *catalog) {
    for (int64_t i = 0; i < catalog->info.tensor_count; i++) {
        free((void *)catalog->tensors[i].stored.name);
    }
    for (int64_t i = 0; i < catalog->info.value_count; i++) {
        free((void *)catalog->values[i].name);
        free((void *)catalog->values[i].value.data);
    }
    for (int64_t i = 0; i < catalog->alias_count; i++) {
        free(catalog->aliases[i].alias);
        free(catalog->aliases[i].target);
    }
    for (int axis = 0; axis < TESS_MAX_AXES; axis++) free((void *)catalog->info.axis_names[axis]);
    for (int64_t i = 0; i < catalog->info.skipped_count; i++)
        free((void *)catalog->skipped[i].name);
    free(catalog->skipped);
    free(catalog->tensors);
    free(catalog->values);
    free(catalog->aliases);
    free(catalog->names);
    free((void *)catalog->alias_lists);
    *catalog = (tess_catalog){0};
}
