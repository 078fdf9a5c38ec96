/* Reads and writes checkpoint files in one process. Needs no context, launcher or GPU.
 *
 * One reader opens every format, which it recognises by content, and presents it under Tessera's
 * names: a Hugging Face tensor X and a PyTorch DCP tensor model.X are both "model/X", and a
 * folder's config.json is the string value "config". A reader or writer is used by one thread at a
 * time. */
#ifndef TESSERA_FILES_H
#define TESSERA_FILES_H

#include <tessera/layout.h>
#include <tessera/value.h>

TESS_BEGIN_DECLS

/* What a checkpoint may hold. Larger ones are refused, when writing and when reading. */
#define TESS_FILE_MAX_NAME_BYTES 1024
#define TESS_FILE_MAX_ENTRIES (1 << 24) /* tensors, aliases and values, each */
#define TESS_FILE_MAX_VALUE_BYTES (1 << 26)

typedef enum tess_format {
    TESS_FORMAT_SHARDED = 0,         /* Tessera's folder: index.h5 and a file per writing rank */
    TESS_FORMAT_FULL = 1,            /* Tessera's single HDF5 file */
    TESS_FORMAT_SAFETENSORS = 2,     /* one file, or a Hugging Face folder */
    TESS_FORMAT_HDF5 = 3,            /* any other HDF5 file; read only */
    TESS_FORMAT_DCP_SAFETENSORS = 4, /* PyTorch DCP's sharded safetensors; read only */
    TESS_FORMAT_DCP = 5,             /* a native PyTorch DCP folder */
    TESS_FORMAT_TORCH = 6            /* torch.save's file, or a folder of them; read only */
} tess_format;

/* "sharded", "full", "safetensors", "hdf5", "dcp-safetensors", "dcp", "torch" or "invalid". */
TESS_API const char *tess_format_name(tess_format format);

/* A tensor in a checkpoint. Lent by pointer; later versions may append fields. */
typedef struct tess_stored_tensor {
    const char *name;
    tess_shape shape;
    const char *const *aliases; /* its other names: tied weights are stored once */
    int32_t alias_count;
    tess_dtype dtype;
    /* NULL, or PyTorch's name for a type that Tessera only copies, such as "complex64". `dtype` and
     * `shape` then describe its bits as unsigned integers. */
    const char *opaque_type;
} tess_stored_tensor;

/* A small value in a checkpoint. Lent by pointer; later versions may append fields. */
typedef struct tess_stored_value {
    const char *name;
    int64_t rank; /* whose it is, or TESS_EVERY_RANK; a per-rank value has one entry per rank */
    tess_value value;
} tess_stored_value;

/* What a checkpoint is. Lent by pointer; later versions may append fields. */
typedef struct tess_file_info {
    tess_format format;
    int32_t checksummed; /* non-zero if verifying can tell damaged payload from whole */
    int64_t tensor_count;
    int64_t value_count;
    int64_t rank_count; /* how many ranks saved it; 0 if it does not say */
    tess_shape mesh;    /* their mesh; no dimensions if it does not say */
    const char *axis_names[TESS_MAX_AXES];
    uint64_t id; /* random, different for every save; 0 if the format has none */
    int64_t skipped_count;
    uint64_t run;    /* alike for the steps of a series up to a roll-back; 0 if it does not say */
    uint64_t parent; /* the id of the checkpoint that this one was trained from, or 0 */
} tess_file_info;

/* Something in another program's checkpoint that the reader cannot present, such as a complex
 * tensor. Lent by pointer; later versions may append fields. */
typedef struct tess_skipped_entry {
    const char *name;
    const char *reason;
    tess_status status; /* UNSUPPORTED, or CORRUPT if it is damaged */
    int32_t is_tensor;  /* zero for a small value, an attribute or a link */
} tess_skipped_entry;

/* A rectangle of a tensor that is stored in one piece. */
typedef struct tess_stored_box {
    tess_box box;     /* only ndim, start and size are set */
    int64_t rank;     /* the rank that wrote it; -1 if the checkpoint does not say */
    const char *file; /* the file's name inside the checkpoint's folder; NULL in a single file */
} tess_stored_box;

typedef struct tess_reader tess_reader;

typedef struct tess_reader_opts {
    size_t struct_size;
    int32_t skip_checksums; /* non-zero: tess_reader_read trusts the payload */
    int32_t reserved;
    int64_t
        max_chunk_bytes;  /* refuses to unpack larger compressed HDF5 chunks; default: no limit */
    int64_t opaque_types; /* non-zero: lists tensors that have an `opaque_type`, not skips them */
} tess_reader_opts;
#define TESS_READER_OPTS(...) TESS_SIZED(tess_reader_opts, __VA_ARGS__)

/* Opens a checkpoint file or folder and reads its table of contents, but no payload. Nothing in a
 * file is ever executed, and no name in it can lead outside its folder. Fails with NOT_FOUND if
 * there is nothing at `path`, and with CORRUPT if it is no checkpoint or a malformed one. */
TESS_API tess_status tess_reader_create(const char *path, const tess_reader_opts *opts,
                                        tess_reader **out);

/* Closes the files and frees all that the reader lent. */
TESS_API void tess_reader_release(tess_reader **reader);

/* The format, the counts and the saved mesh. */
TESS_API const tess_file_info *tess_reader_info(const tess_reader *reader);

/* The tensors in strcmp order of their names. NULL if out of range. */
TESS_API const tess_stored_tensor *tess_reader_tensor(const tess_reader *reader, int64_t index);

/* The values in order of name, then rank. NULL if out of range. */
TESS_API const tess_stored_value *tess_reader_value(const tess_reader *reader, int64_t index);

/* What is in the checkpoint but in neither of those lists. NULL if out of range. */
TESS_API const tess_skipped_entry *tess_reader_skipped(const tess_reader *reader, int64_t index);

/* The tensor with this name or alias; NULL if there is none. */
TESS_API const tess_stored_tensor *tess_reader_find(const tess_reader *reader, const char *name);

/* The value `name` that every rank shares, or else `rank`'s own; NULL if there is neither. */
TESS_API const tess_stored_value *tess_reader_find_value(const tess_reader *reader,
                                                         const char *name, int64_t rank);

/* The non-empty boxes in which a tensor is stored. Lent until the next call of this function or of
 * tess_reader_verify on `reader`. */
TESS_API tess_status tess_reader_boxes(tess_reader *reader, const char *name,
                                       const tess_stored_box **boxes, int64_t *count);

/* Fills pieces of one tensor in host memory, converted to `dtype` as tess_host_cast does. Reads
 * only what they need, and verifies it where the format has checksums. The boxes may have any
 * strides and must lie inside the tensor. After a failure the pieces' contents are unspecified. */
TESS_API tess_status tess_reader_read(tess_reader *reader, const char *name, tess_dtype dtype,
                                      const tess_piece *pieces, int64_t piece_count);

/* The same for elements [begin, begin + numel) of the tensor in row-major order. */
TESS_API tess_status tess_reader_read_range(tess_reader *reader, const char *name, tess_dtype dtype,
                                            int64_t begin, int64_t numel, void *data);

/* Checks, in a few MiB of memory, that a tensor's boxes cover it exactly once and that all of it
 * can be read and matches any checksums (unless the reader skips them). */
TESS_API tess_status tess_reader_verify(tess_reader *reader, const char *name);

/* Reads all of a tensor, in a few MiB of memory, and hashes it as tess_state_dict_digest does. */
TESS_API tess_status tess_reader_digest(tess_reader *reader, const char *name, uint64_t *digest);

/* A number that tells models apart: a hash of the names that follow `prefix`, their shapes and a
 * sample of their values, rounded to bf16. It does not depend on the format or on sharding. */
TESS_API tess_status tess_reader_fingerprint(tess_reader *reader, const char *prefix, int64_t *out);

/* The payload bytes taken from files so far, including those read only to verify or to save seeks.
 */
TESS_API int64_t tess_reader_bytes_read(const tess_reader *reader);

/* Sets *weights, for the caller to free(), to the checkpoint that `path` is or that lies in it as a
 * file, or to NULL if `path` is a folder with nothing that looks like weights. What does look so,
 * up to four folders down, and cannot be read is an error: a GGUF, a partial download, a Git LFS
 * pointer. `ignored` names data files, and series whose steps do not count; any may be NULL. */
TESS_API tess_status tess_file_find_weights(const char *path, const char *const *ignored,
                                            int64_t ignored_count, char **weights);

typedef struct tess_writer tess_writer;

typedef struct tess_writer_opts {
    size_t struct_size;
    tess_format format;     /* SHARDED, FULL, SAFETENSORS or DCP */
    int32_t overwrite;      /* non-zero: publishing replaces a checkpoint that is at the path */
    int64_t max_file_bytes; /* Hugging Face and DCP folders: payload per file, unless one tensor has
                               more; default 5 GB */
    tess_shape mesh;        /* SHARDED: the mesh that layouts refer to; default one rank */
    const char *const *axis_names; /* one per mesh axis; default "axis0", "axis1" and so on */
    int32_t
        skip_sync; /* non-zero: publishing does not wait for the payload to reach the disk, so a
                      power failure soon after may damage it; refused together with `overwrite` */
    int32_t reserved;
    int64_t adapter; /* non-zero: the Hugging Face folder is PEFT's, with the value "config" in
                        adapter_config.json and all tensors in adapter_model.safetensors */
} tess_writer_opts;
#define TESS_WRITER_OPTS(...) TESS_SIZED(tess_writer_opts, __VA_ARGS__)

/* Starts a checkpoint. Declare everything, append the payload, then publish: until then nothing
 * changes at `path`. SAFETENSORS writes one file if `path` ends in ".safetensors", and otherwise a
 * Hugging Face folder. Fails with EXISTS if `path` is taken and may not be replaced. */
TESS_API tess_status tess_writer_create(const char *path, const tess_writer_opts *opts,
                                        tess_writer **out);

/* Removes whatever was written and not published. */
TESS_API void tess_writer_release(tess_writer **writer);

/* Declares a tensor. SHARDED stores it cut by the layout's placements, one per axis of the writer's
 * mesh; other formats use only the shape. The layout has no parts and no partial placements. */
TESS_API tess_status tess_writer_add_tensor(tess_writer *writer, const char *name, tess_dtype dtype,
                                            const tess_layout *layout);

/* Says that the latest tensor holds the bits of `type`, as a reader gave them. UNSUPPORTED if the
 * format has no such type. */
TESS_API tess_status tess_writer_set_opaque_type(tess_writer *writer, const char *type);

/* Declares another name for the tensor `name`. */
TESS_API tess_status tess_writer_add_alias(tess_writer *writer, const char *alias,
                                           const char *name);

/* Declares a value of one rank, or of TESS_EVERY_RANK. */
TESS_API tess_status tess_writer_add_value(tess_writer *writer, const char *name, int64_t rank,
                                           const tess_value *value);

/* Declares a file, such as a tokenizer, to copy into a Hugging Face folder under its own name. */
TESS_API tess_status tess_writer_add_file(tess_writer *writer, const char *source_path);

/* The same under `name`, a path inside the folder. */
TESS_API tess_status tess_writer_add_file_as(tess_writer *writer, const char *source_path,
                                             const char *name);

/* Ends the declarations, checks them against each other, and lays out the files. */
TESS_API tess_status tess_writer_begin(tess_writer *writer);

/* Writes the next `numel` elements of a tensor from host memory, in its declared type and row-major
 * order. Tensors are written one after another in the order of their declaration; empty ones need
 * no call. */
TESS_API tess_status tess_writer_append(tess_writer *writer, const char *name, const void *data,
                                        int64_t numel);

/* Makes the complete checkpoint durable, unless `skip_sync` is set, and moves it to its path in one
 * step. */
TESS_API tess_status tess_writer_publish(tess_writer *writer);

/* Gives a sharded checkpoint's index.h5 the virtual datasets that a very large save leaves out,
 * replacing the index in one step. `added` (may be NULL) is false if it had them already. */
TESS_API tess_status tess_file_add_virtual_datasets(const char *path, bool *added);

/* Reads a text file of at most TESS_FILE_MAX_VALUE_BYTES as editors and Windows tools save it:
 * UTF-8 with or without a byte order mark, UTF-16, UTF-32 or Windows-1252, with any line ends.
 * *text is UTF-8 with LF line ends and a final NUL, for the caller to free(). */
TESS_API tess_status tess_file_read_text(const char *path, char **text);

/* Checks that `config`, the text of a config.json, is an object as Python's json writes it, and
 * gives it as JSON that a strict parser takes, for the caller to free(). NaN and Infinity become
 * {"__float__": "NaN"} and so on, as in transformers; integers of over 18 digits become reals; and
 * escapes of NUL and of unpaired surrogates become U+FFFD. */
TESS_API tess_status tess_config_to_json(const char *config, char **json);

TESS_END_DECLS
#endif
