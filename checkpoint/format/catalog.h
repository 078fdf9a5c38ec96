/* A checkpoint's table of contents: tensors, aliases and small values. Start from a zeroed one. */
#ifndef TESS_CHECKPOINT_FORMAT_CATALOG_H
#define TESS_CHECKPOINT_FORMAT_CATALOG_H

#include <tessera/files.h>

/* An element type of another format. */
typedef struct tess_foreign_type {
    tess_dtype dtype;
    const char *opaque; /* as in tess_stored_tensor; static */
} tess_foreign_type;

typedef struct tess_catalog_tensor {
    tess_stored_tensor stored; /* its aliases are set by tess_catalog_seal */
    int64_t id;                /* its place in the order of adding */
} tess_catalog_tensor;

typedef struct tess_catalog_alias {
    char *alias, *target;
} tess_catalog_alias;

typedef struct tess_catalog_name {
    const char *name;
    tess_catalog_tensor *tensor;
} tess_catalog_name;

typedef struct tess_catalog {
    tess_file_info info;          /* the functions below keep its counts and axis names */
    tess_catalog_tensor *tensors; /* in the order of adding */
    tess_stored_value *values;    /* once sealed, by name and rank */
    tess_catalog_alias *aliases;
    tess_skipped_entry *skipped;
    int64_t alias_count;
    bool takes_opaque_types;
    size_t tensor_capacity, value_capacity, alias_capacity, skipped_capacity;
    /* Made by tess_catalog_seal: the tensors' names in order, then the aliases in order. */
    tess_catalog_name *names;
    const char **alias_lists;
} tess_catalog;

/* These copy their arguments, and refuse with ARGUMENT what is malformed or over a limit. A
 * reader's front end reports that as CORRUPT. */
tess_status tess_catalog_add_tensor(tess_catalog *catalog, const char *name, tess_dtype dtype,
                                    const tess_shape *shape);
/* The same, or UNSUPPORTED for an opaque type unless the catalog takes those. */
tess_status tess_catalog_add_foreign(tess_catalog *catalog, const char *name,
                                     tess_foreign_type type, const tess_shape *shape);
tess_status tess_catalog_add_alias(tess_catalog *catalog, const char *alias, const char *target);
tess_status tess_catalog_add_value(tess_catalog *catalog, const char *name, int64_t rank,
                                   const tess_value *value);
/* Records an entry as skipped, with this thread's message as the reason, if `status` is UNSUPPORTED
 * or CORRUPT. Returns any other status as it is. */
tess_status tess_catalog_skip(tess_catalog *catalog, const char *name, bool is_tensor,
                              tess_status status);
/* Sets the mesh, its axis names (NULL: "axis0" and so on) and rank_count. */
tess_status tess_catalog_set_mesh(tess_catalog *catalog, const tess_shape *mesh,
                                  const char *const *axis_names);

/* Ends the adding: sorts, resolves aliases and refuses repeated names. The front ends call it. */
tess_status tess_catalog_seal(tess_catalog *catalog);

/* Look-ups in a sealed catalog, as tess_reader_find and tess_reader_find_value. */
const tess_catalog_tensor *tess_catalog_find(const tess_catalog *catalog, const char *name);
const tess_stored_value *tess_catalog_find_value(const tess_catalog *catalog, const char *name,
                                                 int64_t rank);

void tess_catalog_clear(tess_catalog *catalog);

#endif
