#include "estimate.h"

#include "report.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { WEIGHTS, GRADIENTS, OPTIMIZER, BUFFERS, ACTIVATIONS, DEVICE, HOST, STAGING, FIGURES };

static const struct {
    const char *key, *title;
} figures[FIGURES] = {
    [WEIGHTS] = {"weight_bytes", "weights"},
    [GRADIENTS] = {"gradient_bytes", "gradients"},
    [OPTIMIZER] = {"optimizer_bytes", "optimizer"},
    [BUFFERS] = {"buffer_bytes", "buffers"},
    [ACTIVATIONS] = {"activation_bytes", "activations"},
    [DEVICE] = {"device_bytes", "device"},
    [HOST] = {"host_bytes", "host"},
    [STAGING] = {"staging_bytes", "async save"},
};

/* What the ranks at one place on the TP axis hold and receive. */
typedef struct estimate {
    int64_t bytes[FIGURES];
    llama_traffic traffic;
} estimate;

typedef struct estimator {
    const llama_options *options;
    llama_config config;
    llama_params params;
    tess_tp_plan *plan;
    tess_param_outline *weights;
    tess_unit_outline *units;
} estimator;

static tess_status fsdp_costs(const estimator *e, int64_t tp_rank, tess_fsdp_costs *costs) {
    const llama_options *o = e->options;
    for (int64_t i = 0; i < e->params.count; i++) {
        tess_box boxes[3];
        TRY(llama_local_shape(e->plan, i, o->tp, tp_rank, &e->weights[i].shape, boxes));
    }
    for (int64_t block = 0; block < e->params.blocks; block++) {
        const llama_range range = llama_params_block(&e->params, block);
        const bool borrows = e->config.tied && block == e->params.blocks - 1;
        e->units[block] =
            (tess_unit_outline)TESS_UNIT_OUTLINE(.params = e->weights + range.first,
                                                 .param_count = (int32_t)range.count - borrows,
                                                 .shard_ranks = (int32_t)o->dp,
                                                 .replicate_ranks = (int32_t)o->replicate,
                                                 .tied = e->config.tied && block == 0);
    }
    const tess_unit_opts embedding = llama_plan_embedding(&e->config);
    e->units[0].opts = &embedding;
    const tess_fsdp_opts opts = llama_plan_fsdp(o);
    return tess_fsdp_estimate(e->units, (int32_t)e->params.blocks, &opts, costs);
}

/* What the TP layers exchange in one micro-batch. An all-gather or a reduce-scatter of the residual
 * stream counts as one move, and an all-reduce as two. */
static int64_t activation_traffic(const llama_options *o, const llama_sizes *s, int64_t tokens) {
    enum { LOSS_BYTES_PER_TOKEN = 3 * sizeof(float) };
    const int64_t row_bytes = s->hidden * (int64_t)tess_dtype_bytes(s->dtype);
    const int64_t loss = (o->tp - 1) * tokens * LOSS_BYTES_PER_TOKEN;
    if (o->sequence_parallel) {
        const int64_t moves = 4 + s->layers * (o->recompute ? 13 : 10);
        return loss + moves * (o->tp - 1) * ceil_div(tokens, o->tp) * row_bytes;
    }
    const int64_t moves = 4 + s->layers * (o->recompute ? 10 : 8);
    return loss + moves * (o->tp - 1) * (tokens * row_bytes / o->tp);
}

static int64_t all_reduce_traffic(int64_t floats, int64_t ranks) {
    return 2 * floats * (int64_t)sizeof(float) * (ranks - 1) / ranks;
}

static tess_status tp_traffic(const estimator *e, const llama_sizes *s, int64_t tp_rank,
                              int64_t *bytes) {
    const llama_options *o = e->options;
    /* Partial gradients: of KV heads that several ranks hold, and of norms that see some tokens. */
    tess_shape shape;
    tess_box boxes[3];
    TRY(llama_local_shape(e->plan, 1 + QKV, o->tp, tp_rank, &shape, boxes));
    int64_t partial = 0;
    for (int i = 0; i < COUNT(boxes); i++) {
        if (boxes[i].replicas <= 1) continue;
        partial += s->layers * all_reduce_traffic(tess_box_numel(&boxes[i]), boxes[i].replicas);
    }
    if (o->sequence_parallel) partial += all_reduce_traffic((2 * s->layers + 1) * s->hidden, o->tp);
    *bytes = 0;
    for (int64_t pass = 0; pass < o->accumulate; pass++) {
        const int64_t samples = even_share(s->step_tokens / s->seq, o->accumulate, pass).count;
        *bytes += activation_traffic(o, s, samples * s->seq) + partial;
    }
    return TESS_OK;
}

/* Each thread of the CPU's attention has a workspace. Takes all ranks to share the cores that this
 * process may run on. */
static int32_t threads_of_rank(const llama_options *o) {
    const char *chosen = getenv("TESSERA_THREADS");
    const int64_t threads = chosen ? strtol(chosen, NULL, 10) : 0;
    if (threads > 0) return (int32_t)min64(INT32_MAX, threads);
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
    return (int32_t)max64(1, CPU_COUNT(&cores) / (o->replicate * o->dp * o->tp));
}

static int64_t activation_bytes(const llama_options *o, const llama_sizes *s) {
    enum { LOSS_BYTES_PER_RANK = 3 * sizeof(float) * 4096 };
    /* A build without CUDA still plans for GPUs, with the workspace of the CPU's kernels. */
    const llama_kernels *kernels = llama_kernels_for(o);
    if (!kernels) kernels = llama_cpu_kernels(TESS_ISA_BASELINE);
    llama_activations buffers = {0};
    int64_t bytes = llama_activations_place(&buffers, s, kernels, threads_of_rank(o), NULL);
    if (o->sequence_parallel && o->tp > 1) {
        bytes += 2 * o->tp * s->outer_tokens * s->hidden * (int64_t)tess_dtype_bytes(s->dtype);
    }
    return bytes + o->tp * LOSS_BYTES_PER_RANK;
}

static tess_status estimate_rank(const estimator *e, int64_t tp_rank, estimate *out) {
    const llama_options *o = e->options;
    llama_sizes sizes;
    tess_fsdp_costs costs = TESS_FSDP_COSTS;
    TRY(llama_sizes_of_rank(&sizes, &e->config, o, e->plan, tp_rank));
    TRY(fsdp_costs(e, tp_rank, &costs));
    int64_t *bytes = out->bytes;
    bytes[WEIGHTS] = costs.weight_bytes;
    bytes[GRADIENTS] = costs.gradient_bytes;
    bytes[OPTIMIZER] = costs.optimizer_bytes;
    bytes[BUFFERS] = costs.arena_bytes;
    const bool sharded = o->strategy != LLAMA_NO_SHARD;
    const int64_t copies = o->replicate * (sharded ? 1 : o->dp);
    /* Offloaded gradients wait on the device for their one all-reduce of the step. */
    if (o->offload && o->accumulate > 1 && copies > 1) bytes[BUFFERS] += costs.gradient_bytes;
    bytes[ACTIVATIONS] = activation_bytes(o, &sizes);
    bytes[DEVICE] = -costs.host_bytes;
    for (int i = WEIGHTS; i <= ACTIVATIONS; i++) bytes[DEVICE] += bytes[i];
    bytes[HOST] = costs.host_bytes + IDS_COUNT * sizes.step_tokens * (int64_t)sizeof(int32_t);
    bytes[STAGING] = o->save_every ? (bytes[WEIGHTS] + bytes[OPTIMIZER]) / copies : 0;

    out->traffic = (llama_traffic){.dp = o->accumulate *
                                         (costs.all_gather_bytes + costs.reduce_scatter_bytes)};
    *(sharded || o->dp == 1 ? &out->traffic.replicate : &out->traffic.dp) += costs.all_reduce_bytes;
    return tp_traffic(e, &sizes, tp_rank, &out->traffic.tp);
}

static void print_json(const estimate *row, int64_t first, int64_t last) {
    printf("{\"first_tp_rank\": %lld, \"last_tp_rank\": %lld", (long long)first, (long long)last);
    for (int i = 0; i < FIGURES; i++) {
        printf(", \"%s\": %lld", figures[i].key, (long long)row->bytes[i]);
    }
    printf(", \"replicate_bytes\": %lld, \"dp_bytes\": %lld, \"tp_bytes\": %lld}\n",
           (long long)row->traffic.replicate, (long long)row->traffic.dp,
           (long long)row->traffic.tp);
}

static void print_text(const llama_options *o, const estimate *row, int64_t first, int64_t last) {
    if (last - first + 1 == o->tp) {
        printf("\nEach rank holds\n");
    } else if (first == last) {
        printf("\nEach rank with tp index %lld holds\n", (long long)first);
    } else {
        printf("\nEach rank with tp index %lld to %lld holds\n", (long long)first, (long long)last);
    }
    for (int i = 0; i < FIGURES; i++) {
        if (i == DEVICE) printf("in all\n");
        if (row->bytes[i] == 0) continue;
        printf("  %-12s %9s\n", figures[i].title, llama_format_bytes(row->bytes[i]).text);
    }
    printf("and receives in a step, along\n");
    if (o->replicate > 1) {
        printf("  %-12s %9s\n", "replicate", llama_format_bytes(row->traffic.replicate).text);
    }
    printf("  %-12s %9s\n", "dp", llama_format_bytes(row->traffic.dp).text);
    printf("  %-12s %9s\n", "tp", llama_format_bytes(row->traffic.tp).text);
}

/* Prints one entry for each run of TP ranks with the same figures. */
static tess_status print_ranks(const estimator *e) {
    const llama_options *o = e->options;
    estimate row = {0}, next = {0};
    TRY(estimate_rank(e, 0, &row));
    if (!o->json) {
        printf("%s in %s on replicate %lld x dp %lld x tp %lld, %lld x %lld tokens a step\n",
               llama_format_params(&e->params, e->config.tied).text,
               tess_dtype_name(llama_compute_dtype(o)), (long long)o->replicate, (long long)o->dp,
               (long long)o->tp, (long long)o->batch, (long long)o->seq);
    }
    for (int64_t first = 0, end = 1; end <= o->tp; end++) {
        if (end < o->tp) TRY(estimate_rank(e, end, &next));
        if (end < o->tp && memcmp(&row, &next, sizeof row) == 0) continue;
        if (o->json) {
            print_json(&row, first, end - 1);
        } else {
            print_text(o, &row, first, end - 1);
        }
        row = next;
        first = end;
    }
    return TESS_OK;
}

static tess_status prepare(estimator *e) {
    TRY(llama_params_create(&e->params, &e->config));
    TRY(llama_plan_tp(&e->config, &e->params, &e->plan));
    e->weights = calloc(e->params.count, sizeof *e->weights);
    e->units = calloc(e->params.blocks, sizeof *e->units);
    return e->weights && e->units ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory");
}

static void release(estimator *e) {
    free(e->units);
    free(e->weights);
    tess_tp_plan_release(&e->plan);
    llama_params_release(&e->params);
}

tess_status llama_estimate_memory(const llama_options *options, const llama_config *config,
                                  int64_t tp_rank, int64_t *device_bytes, int64_t *host_bytes) {
    estimator e = {options, *config};
    estimate row = {0};
    tess_status status = prepare(&e);
    if (status == TESS_OK) status = estimate_rank(&e, tp_rank, &row);
    release(&e);
    *device_bytes = row.bytes[DEVICE];
    *host_bytes = row.bytes[HOST] + row.bytes[STAGING];
    return status;
}

tess_status llama_estimate_print(const llama_options *options) {
    estimator e = {options};
    tess_status status = llama_config_read(&e.config, options->model);
    if (status == TESS_OK) status = prepare(&e);
    if (status == TESS_OK) status = print_ranks(&e);
    if (status == TESS_OK && !llama_kernels_for(options)) {
        fputs(
            "tessera-llama: warning: this build has no CUDA kernels, so their workspace is missing "
            "from the activations\n",
            stderr);
    }
    release(&e);
    llama_config_release(&e.config);
    return status;
}
