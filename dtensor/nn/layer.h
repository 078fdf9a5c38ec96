/* What the layers of one model have declared, and what the library's layers get beyond nn.h. */
#ifndef TESS_DTENSOR_NN_LAYER_H
#define TESS_DTENSOR_NN_LAYER_H

#include "dtensor/nn/attend.h"
#include "dtensor/nn/patterns.h"

#include <tessera/ops.h>

/* Sizes add up to at most this, which no memory holds, so that no sum overflows. */
#define TESS_NN_TOO_LARGE (INT64_C(1) << 61)

typedef struct tess_nn_param {
    char *name, *tied_to;
    tess_tp_plan *plan; /* of this parameter alone */
    tess_tp_style style;
    tess_shape local;
    int64_t summed_bytes; /* that the rank receives to complete a partial gradient */
    double mean, deviation;
    int32_t ep_owner;
    bool frozen, is_adapter;
    bool in_block; /* the weight of a linear module of attention or an MLP */
} tess_nn_param;

/* An attention path or a table in device memory, made once for all layers that ask with one key. */
typedef struct tess_nn_shared {
    uint64_t key;
    tess_attention *attention;
    void *table;
} tess_nn_shared;

/* What a rank receives along the TP axis for each token. All-gathers and reduce-scatters of an
 * activation count its row once in `moved_bytes`, and all-reduces twice. */
typedef struct tess_nn_traffic {
    int64_t moved_bytes, other_bytes;
    int64_t cp_bytes, ep_bytes; /* along those axes, for each token of setup.length */
} tess_nn_traffic;

/* The part of forward that `saved_only` leaves out is counted apart. */
typedef enum tess_nn_phase { TESS_NN_FORWARD, TESS_NN_OUTPUT, TESS_NN_BACKWARD } tess_nn_phase;

typedef struct tess_nn_common {
    void *state;
    void (*release)(void *state);
} tess_nn_common;

typedef struct tess_nn_site {
    tess_layer_setup setup; /* of the layer that is declaring itself; first, for tess_nn_site_of */
    const char *scope;
    int32_t first_param;
    tess_nn_traffic traffic[TESS_NN_BACKWARD + 1];

    int32_t tp_rank, tp_size, pp_size, threads;
    bool sequence_parallel, documents, fast_attention, exact;
    int64_t kv_heads; /* the greatest common divisor of the layers' so far, or 0 */
    double init_deviation, lora_alpha;
    int64_t lora_rank;
    tess_patterns frozen, lora_targets;
    bool declaring_adapters;
    /* The type in which the layers will see a parameter that is `in_block`. */
    tess_status (*gathered_dtype)(const struct tess_nn_site *site, const tess_nn_param *param,
                                  tess_dtype *out);
    bool float8; /* that is e4m3 for some */

    tess_nn_param *params;
    tess_nn_shared *shared;
    size_t param_capacity, shared_capacity;
    int32_t param_count, shared_count;
    int64_t workspace_bytes, table_bytes, sum_bytes;
    int64_t host_bytes; /* of a run's `host_saved`; layers append with tess_nn_take */
    /* What the layers of one kind keep between them, and how to free it. */
    tess_nn_common cp, experts;
    int64_t vocabulary; /* ids must be below it; 0 if no layer of ours reads them */
    int32_t head;       /* 1 + the index of the head's weight, or 0 */
} tess_nn_site;

static inline tess_nn_site *tess_nn_site_of(tess_layer_setup *setup) {
    return (tess_nn_site *)setup;
}

/* The parameter at place `index` of the layer that is declaring itself. */
static inline tess_nn_param *tess_nn_declared(tess_layer_setup *setup, int32_t index) {
    return &tess_nn_site_of(setup)->params[tess_nn_site_of(setup)->first_param + index];
}

/* Exact mode allows the TP sizes that divide this. */
static inline int64_t tess_nn_ways(const tess_nn_site *site) {
    return site->kv_heads ? site->kv_heads : 8;
}

void tess_nn_site_release(tess_nn_site *site);

typedef enum tess_nn_mode { TESS_NN_TRAIN, TESS_NN_EVALUATE, TESS_NN_PREDICT } tess_nn_mode;

/* The largest magnitude of the activation at `of`, from the kernel that has just written it. */
typedef struct tess_nn_measured {
    float *absmax; /* in device memory */
    const void *of;
} tess_nn_measured;

/* What is the same at every layer of a micro-batch. */
typedef struct tess_nn_run {
    const tess_nn_kernels *kernels;
    tess_dtype dtype;
    tess_nn_mode mode;
    bool scattered;                  /* sequence parallelism over more than one rank */
    int64_t tokens, rows, first_row; /* all tokens, and those that the rank holds between blocks */
    void *workspace;                 /* for the length of one kernel */
    size_t workspace_bytes;
    tess_nn_measured *measured; /* NULL in a model without fp8 products */
    bool input_split;           /* of the running layer */
    int64_t ways;               /* these three are for exact.h */
    double *sums;
    double gradient_quantum;
    tess_tp_loss *loss;
    tess_group *data_group; /* the ranks of this stage with other tokens and the same weights */
    void *host_saved; /* pinned; like `saved`, but the same for all layers, and never overlaid */
    bool recomputing; /* this micro-batch's forward pass has run before, with that `host_saved` */
    /* Some rank has samples in the filled ones, if the batch is full. */
    int64_t micro_batch, micro_batches, filled_micro_batches;
    int64_t first_sample; /* within the step */
    int64_t position;     /* tess_model_predict's, like `logits`; -1 if another rank has it */
    double *logits;
} tess_nn_run;

/* Share `index` of `total` things. Sizes differ by at most one, and none exceeds an earlier one. */
static inline tess_span tess_even_share(int64_t total, int64_t shares, int64_t index) {
    const int64_t size = total / shares, extra = total % shares;
    const int64_t begin = index * size + tess_min(index, extra);
    return (tess_span){begin, begin + size + (index < extra)};
}

static inline int64_t tess_nn_stride(int64_t width, tess_dtype dtype) {
    return tess_round_up(width, 16 / (int64_t)tess_dtype_bytes(dtype));
}

/* A padded activation for the kernels, from column `column` on. */
static inline tess_pitched tess_nn_pitched(const tess_tensor *rows, int64_t column) {
    return (tess_pitched){tess_element(rows->data, rows->dtype, column),
                          tess_nn_stride(rows->shape.dims[1], rows->dtype)};
}

/* The same with its padding as columns, for calls that want contiguous data. */
static inline tess_tensor tess_nn_with_padding(tess_tensor rows) {
    rows.shape.dims[1] = tess_nn_stride(rows.shape.dims[1], rows.dtype);
    return rows;
}

/* to = scale * from, or with `add` to += scale * from, for padded activations of one shape. */
tess_status tess_nn_scale(const tess_layer_pass *pass, const tess_tensor *to,
                          const tess_tensor *from, double scale, bool add);

/* Sets *absmax for the kernel that is about to write `rows`, the operand of the next linear module,
 * or to NULL if no module needs it. Nothing else may change `rows` in between. */
tess_status tess_nn_watch(const tess_layer_pass *pass, const tess_tensor *rows, float **absmax);

/* Appends `bytes` to a region of *total bytes, and returns their offset. */
int64_t tess_nn_take(int64_t *total, int64_t bytes);

/* The bytes of a padded activation of the largest micro-batch. */
int64_t tess_nn_activation_bytes(const tess_layer_setup *setup, int64_t width, bool split);

/* An activation in a layer's saved or scratch memory. */
typedef struct tess_nn_buffer {
    int64_t offset, width;
    bool saved, split;
} tess_nn_buffer;

enum { TESS_NN_SAVED = 1, TESS_NN_SPLIT = 2 };

tess_nn_buffer tess_nn_reserve(tess_layer_setup *setup, int64_t width, unsigned flags);
tess_tensor tess_nn_rows(const tess_layer_pass *pass, tess_nn_buffer buffer);

static inline void tess_nn_need_workspace(tess_layer_setup *setup, int64_t bytes) {
    tess_nn_site *site = tess_nn_site_of(setup);
    site->workspace_bytes = tess_max(site->workspace_bytes, bytes);
}

/* What a sum over TP into rows of `width` adds to moved_bytes. Exact mode also reserves its room.
 */
int64_t tess_nn_plan_sum(tess_layer_setup *setup, int64_t width);

/* Counts the collectives of a layer that gathers its input, or else that sums its output. */
void tess_nn_count_column(tess_layer_setup *setup, int64_t width, bool gathers_again, bool float8);
void tess_nn_count_row(tess_layer_setup *setup, int64_t width, tess_nn_phase forward, bool float8);

/* Declares `param` as "<module>.<param.name>". *index is its place in a pass's `params`. */
tess_status tess_nn_add_param(tess_layer_setup *setup, const char *module, tess_layer_param param,
                              int32_t *index, tess_shape *local);

/* The entry for `key`, which is empty the first time. It moves when another is added. */
tess_status tess_nn_share(tess_layer_setup *setup, uint64_t key, tess_nn_shared **out);

/* Checks an option that counts something. Products of two such counts and a type cannot overflow.
 */
tess_status tess_nn_check_extent(int64_t extent, const char *what);

/* Checks that the layer has an input of which ranks hold whole rows. */
tess_status tess_nn_check_whole_input(const tess_layer_setup *setup);

#endif
