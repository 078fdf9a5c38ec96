/* One safetensors file: a 64-bit length, that much JSON, then the payload with no gaps. */
#ifndef TESS_CHECKPOINT_FOREIGN_SAFETENSORS_SAFETENSORS_H
#define TESS_CHECKPOINT_FOREIGN_SAFETENSORS_SAFETENSORS_H

#include "checkpoint/format/catalog.h"
#include "checkpoint/format/text.h"
#include "checkpoint/io/file.h"

#define TESS_SAFETENSORS_MAX_HEADER_BYTES 100000000
#define TESS_SAFETENSORS_INDEX "model.safetensors.index.json"
#define TESS_SAFETENSORS_SINGLE "model.safetensors"
#define TESS_MODEL_PREFIX "model/"

typedef struct tess_safetensors_entry {
    const char *name; /* lent by the header's text */
    tess_foreign_type type;
    tess_shape shape;   /* of a type of under 8 bits, the last extent counts bytes */
    char *unsupported;  /* NULL, or why it has neither; freed with the header */
    int64_t begin, end; /* bytes from the start of the payload */
} tess_safetensors_entry;

typedef struct tess_safetensors_header {
    char *text;
    json_t *metadata;                /* an object of strings, or NULL */
    tess_safetensors_entry *entries; /* by name */
    size_t capacity;
    int64_t count;
    int64_t payload_position;
} tess_safetensors_header;

/* Reads a header and checks it against the file's size. Clear it after a failure too. */
tess_status tess_safetensors_header_read(const tess_io_file *file, tess_safetensors_header *header);
void tess_safetensors_header_clear(tess_safetensors_header *header);
bool tess_safetensors_header_has(const tess_safetensors_header *header, const char *name);

/* The bytes that start a file of these entries, for free(). Sorts the entries as the reference
 * implementation does, widest type first, which aligns them all, and sets their begin and end. */
tess_status tess_safetensors_header_write(tess_safetensors_entry **entries, int64_t count,
                                          json_t *metadata, char **data, int64_t *bytes);

/* The `opaque_type` of a tess_writer_format. */
tess_foreign_type tess_safetensors_opaque_type(const char *name);

/* Reads a JSON array of non-negative integers as a shape. */
tess_status tess_safetensors_parse_shape(const json_t *array, const char *what, tess_shape *shape);

/* What the format has no place for travels as JSON under the metadata key "tessera":
 *     {"verbatim": {name: true}, "aliases": {alias: name}, "values": [{"name", "rank", ...}],
 *      "files": {name of an unusual file that was copied into the folder: true}}
 * Verbatim tensors are those whose names are not under "model/". Other keys of the metadata are the
 * string values "metadata/<key>". */
#define TESS_SAFETENSORS_NOTES "tessera"

/* Adds the small values and aliases in a file's metadata to the catalog. `seen` is a JSON object
 * that remembers keys from file to file. *verbatim is a JSON object to release, or NULL. */
tess_status tess_safetensors_notes_read(const tess_safetensors_header *header, json_t *seen,
                                        tess_catalog *catalog, json_t **verbatim);

/* The "files" in a file's notes, to release; NULL if it has none or cannot be read. */
tess_status tess_safetensors_copied_files(const char *folder, const char *name, json_t **files);

/* Puts one value into a file's metadata, or into the "values" array of its notes. */
tess_status tess_safetensors_notes_put(const tess_stored_value *value, json_t *metadata,
                                       json_t *values);

#endif
