/* State dicts: named tensors and small values, which checkpoints save and load into.
 *
 *     save:    create, get the model's and the optimizer's state, add your own, save
 *     resume:  create, get and add in the same way, load, set the model's and the optimizer's state
 *
 * Names are "model/<parameter>" and "optim/<parameter>/<state>". A fused tensor has an entry for
 * each named part, so fused and unfused programs read each other's state. With unnamed parts it is
 * one entry. */
#ifndef TESSERA_STATE_DICT_H
#define TESSERA_STATE_DICT_H

#include <tessera/dtensor.h>
#include <tessera/random.h>

TESS_BEGIN_DECLS

typedef struct tess_fsdp tess_fsdp;
typedef struct tess_optim tess_optim;
typedef struct tess_state_dict tess_state_dict;

/* What getting a model's or an optimizer's state puts in the dict. */
typedef enum tess_state_kind {
    TESS_STATE_LOCAL = 0,      /* live views of this rank's shards: no copy, no communication */
    TESS_STATE_SHARD_LIST = 1, /* copies of the shards that the extension's chunk_tensor gives */
    TESS_STATE_DTENSOR = 2,    /* copies, as the DTensors that its chunk_dtensor gives */
    TESS_STATE_FULL = 3        /* copies of the whole tensors, over all mesh axes */
} tess_state_kind;

typedef enum tess_optim_keys {
    TESS_KEYS_BY_NAME = 0,
    TESS_KEYS_BY_INDEX = 1 /* "optim/0/exp_avg": the optimizer's parameters, group by group as in
                              PyTorch, each named part counting as one */
} tess_optim_keys;

typedef struct tess_state_dict_opts {
    size_t struct_size;
    tess_state_kind kind;
    int32_t offload_to_cpu; /* SHARD_LIST and FULL: keep the copies in host memory */
    int32_t rank0_only;     /* FULL: only the first rank of the mesh (for a plain tensor, of the
                               context) holds tensors; the others have names and shapes. Setting state
                               from the dict broadcasts it. */
    tess_optim_keys optim_keys;
    const char *model_prefix; /* default "model/" */
    const char *optim_prefix; /* default "optim/" */
} tess_state_dict_opts;
#define TESS_STATE_DICT_OPTS(...) TESS_SIZED(tess_state_dict_opts, __VA_ARGS__)

/* Makes an empty dict. */
TESS_API tess_status tess_state_dict_create(tess_context *context, const tess_state_dict_opts *opts,
                                            tess_state_dict **out);

/* Frees the dict and the copies in it. */
TESS_API void tess_state_dict_release(tess_state_dict **dict);

/* Fills `opts`, which was initialised with its macro, with the settings in force. */
TESS_API void tess_state_dict_settings(const tess_state_dict *dict, tess_state_dict_opts *opts);

/* Adds the model's master weights, ignored parameters and buffers; the other names of a tied
 * parameter become aliases. Live views last as long as the model, so a LOCAL dict can be saved
 * again and again. Local for a LOCAL dict, otherwise collective over the model's mesh. On failure
 * the dict is as it was. */
TESS_API tess_status tess_fsdp_get_state_dict(tess_fsdp *fsdp, tess_state_dict *dict);

/* The same for the optimizer's state, registered state included. Frozen parameters have none. */
TESS_API tess_status tess_optim_get_state_dict(tess_optim *optim, tess_state_dict *dict);

typedef struct tess_set_state_opts {
    size_t struct_size;
    int32_t allow_missing;    /* tensors that the dict lacks keep their values */
    int32_t allow_unexpected; /* entries under the prefix that match nothing are passed over */
    /* Told of each name that was allowed: `missing` is true for the first kind. May be NULL. */
    void (*report)(void *user, const char *name, bool missing);
    void *user;
} tess_set_state_opts;
#define TESS_SET_STATE_OPTS(...) TESS_SIZED(tess_set_state_opts, __VA_ARGS__)

/* Gives the model the dict's values, converting between float types. The dict may be of any kind
 * and may come from a model with another mesh, storage or fusing. Call it also after loading into
 * live views: it copies nothing then, but drops gathered copies of the old weights. Missing,
 * unexpected and mis-shaped names give TESS_ERR_MISMATCH before anything has changed. Call it
 * between steps. Collective over the model's mesh. */
TESS_API tess_status tess_fsdp_set_state_dict(tess_fsdp *fsdp, const tess_state_dict *dict,
                                              const tess_set_state_opts *opts);

/* The same for the optimizer's state. */
TESS_API tess_status tess_optim_set_state_dict(tess_optim *optim, const tess_state_dict *dict,
                                               const tess_set_state_opts *opts);

/* Renames the optimizer's entries to `keys`, which becomes the dict's setting. */
TESS_API tess_status tess_optim_rekey_state_dict(tess_optim *optim, tess_state_dict *dict,
                                                 tess_optim_keys keys);

typedef enum tess_scope {
    TESS_SCOPE_REPLICATED = 0, /* the same on every rank of the context; stored once */
    TESS_SCOPE_PER_RANK = 1    /* each rank gets its own back, on the same number of ranks */
} tess_scope;

/* The three calls below add live views, so the memory must outlast the dict's use. A name that is
 * taken gives TESS_ERR_EXISTS. A named part replaces what follows the last '/' of `name`. */

/* Adds a plain tensor. A per-rank one is row `rank` of an entry with a leading dimension. */
TESS_API tess_status tess_state_dict_add_tensor(tess_state_dict *dict, const char *name,
                                                const tess_tensor *tensor, tess_scope scope);

/* Adds a DTensor that has storage and no partial placement. */
TESS_API tess_status tess_state_dict_add_dtensor(tess_state_dict *dict, const char *name,
                                                 const tess_dtensor *dtensor);

/* Adds this rank's pieces of any global tensor. */
TESS_API tess_status tess_state_dict_add_sharded(tess_state_dict *dict, const char *name,
                                                 const tess_sharded_tensor *tensor);

/* Makes `alias` another name of the tensor called `name`, which is still stored once. */
TESS_API tess_status tess_state_dict_add_alias(tess_state_dict *dict, const char *alias,
                                               const char *name);

/* Renames a tensor, an alias or a value. */
TESS_API tess_status tess_state_dict_rename(tess_state_dict *dict, const char *name,
                                            const char *new_name);

/* Removes a value, an alias, or a tensor with its aliases. */
TESS_API tess_status tess_state_dict_remove(tess_state_dict *dict, const char *name);

/* The number of tensors, not counting aliases. */
TESS_API int64_t tess_state_dict_count(const tess_state_dict *dict);

/* The name of tensor number `index` in the order of adding, or NULL if there is none. */
TESS_API const char *tess_state_dict_name(const tess_state_dict *dict, int64_t index);

/* This rank's pieces of the tensor with this name or alias, or NULL. A non-empty tensor of a FULL
 * dict is one piece, row-major at its `data`. Device memory is ready on the compute stream. */
TESS_API const tess_sharded_tensor *tess_state_dict_find(const tess_state_dict *dict,
                                                         const char *name);

/* In a DTENSOR dict, the DTensor that the entry with this name or alias is, or is a part of;
 * otherwise NULL. */
TESS_API tess_dtensor *tess_state_dict_find_dtensor(const tess_state_dict *dict, const char *name);

/* A hash of the tensors' names, types, shapes and bits that does not depend on the mesh. It is the
 * sum of tess_reader_digest over a checkpoint of the dict. Collective over `mesh`. */
TESS_API tess_status tess_state_dict_digest(tess_mesh *mesh, const tess_state_dict *dict,
                                            uint64_t *digest);

/* Small values are copied in, and replace an earlier value of that name. Loading a checkpoint puts
 * its values in the dict. A getter gives TESS_ERR_NOT_FOUND for an unknown name and
 * TESS_ERR_MISMATCH for a value of another type; what it lends lasts until the value is replaced.
 */

/* Sets an integer. */
TESS_API tess_status tess_state_dict_set_int(tess_state_dict *dict, const char *name, int64_t value,
                                             tess_scope scope);

/* Sets a floating-point number. */
TESS_API tess_status tess_state_dict_set_float(tess_state_dict *dict, const char *name,
                                               double value, tess_scope scope);

/* Sets a string. */
TESS_API tess_status tess_state_dict_set_string(tess_state_dict *dict, const char *name,
                                                const char *value, tess_scope scope);

/* Sets `bytes` of any data. */
TESS_API tess_status tess_state_dict_set_bytes(tess_state_dict *dict, const char *name,
                                               const void *data, size_t bytes, tess_scope scope);

/* Sets a generator's state, as 16 bytes: its seed and its draw, little-endian. */
TESS_API tess_status tess_state_dict_set_rng(tess_state_dict *dict, const char *name,
                                             const tess_rng *rng, tess_scope scope);

/* Reads an integer. */
TESS_API tess_status tess_state_dict_get_int(const tess_state_dict *dict, const char *name,
                                             int64_t *value);

/* Reads a floating-point number. */
TESS_API tess_status tess_state_dict_get_float(const tess_state_dict *dict, const char *name,
                                               double *value);

/* Lends a string. */
TESS_API tess_status tess_state_dict_get_string(const tess_state_dict *dict, const char *name,
                                                const char **value);

/* Lends bytes. */
TESS_API tess_status tess_state_dict_get_bytes(const tess_state_dict *dict, const char *name,
                                               const void **data, size_t *bytes);

/* Reads a generator's state. */
TESS_API tess_status tess_state_dict_get_rng(const tess_state_dict *dict, const char *name,
                                             tess_rng *rng);

TESS_END_DECLS
#endif
