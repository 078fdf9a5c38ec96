#include "estimate.h"

#include "report.h"

#include <jansson.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { WEIGHTS, GRADIENTS, OPTIMIZER, BUFFERS, ACTIVATIONS, DEVICE, HOST, STAGING };
enum { REPLICATE = STAGING + 1, DP, TP, MATRICES, FIGURES };

static const struct {
    const char *key, *title;
} figures[FIGURES] = {
    {"weight_bytes", "weights"},
    {"gradient_bytes", "gradients"},
    {"optimizer_bytes", "optimizer"},
    {"buffer_bytes", "buffers"},
    {"activation_bytes", "activations"},
    {"device_bytes", "device"},
    {"host_bytes", "host"},
    {"staging_bytes", "async save"},
    {"replicate_bytes", "replicate"},
    {"dp_bytes", "dp"},
    {"tp_bytes", "tp"},
    {"matrix_bytes", "all (Muon)"},
};

/* What the ranks at one place on the TP axis hold and receive. */
typedef struct estimate {
    int64_t bytes[FIGURES];
    int64_t param_numel;
} estimate;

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

static tess_status estimate_rank(const llama_options *o, const llama_network *network,
                                 int64_t tp_rank, estimate *out) {
    tess_axis axes[5];
    const int32_t axis_count = llama_network_axes(o, axes);
    tess_model_info i = TESS_MODEL_INFO;
    TRY(tess_model_estimate(axes, axis_count, (int32_t)tp_rank,
                            o->device == LLAMA_CUDA ? TESS_DEVICE_CUDA : TESS_DEVICE_CPU,
                            threads_of_rank(o), network->layers, network->count, &network->opts,
                            &i));
    const int64_t copies = o->replicate * (o->strategy == LLAMA_NO_SHARD ? o->dp : 1);
    const int64_t staging = o->save_every ? (i.weight_bytes + i.optimizer_bytes) / copies : 0;
    *out = (estimate){{i.weight_bytes, i.gradient_bytes, i.optimizer_bytes, i.buffer_bytes,
                       i.activation_bytes, i.device_bytes, i.host_bytes, staging, i.replicate_bytes,
                       i.dp_bytes, i.tp_bytes, i.matrix_bytes},
                      i.param_numel};
    return TESS_OK;
}

tess_status llama_estimate_memory(const llama_options *options, const llama_network *network,
                                  int64_t tp_rank, int64_t *device_bytes, int64_t *host_bytes) {
    estimate row;
    TRY(estimate_rank(options, network, tp_rank, &row));
    *device_bytes = row.bytes[DEVICE];
    *host_bytes = row.bytes[HOST] + row.bytes[STAGING];
    return TESS_OK;
}

static tess_status print_json(const estimate *row, json_int_t first, json_int_t last) {
    json_t *line = json_pack("{sIsI}", "first_tp_rank", first, "last_tp_rank", last);
    int failed = 0;
    for (int i = 0; i < FIGURES; i++) {
        failed |= json_object_set_new(line, figures[i].key, json_integer(row->bytes[i]));
    }
    failed = failed || json_dumpf(line, stdout, 0) != 0 || putchar('\n') == EOF;
    json_decref(line);
    return failed ? FAIL(TESS_ERR_IO, "cannot print the plan") : TESS_OK;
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
        if (i == REPLICATE) printf("and receives in a step, along\n");
        if (i == REPLICATE ? o->replicate == 1 : i < REPLICATE && row->bytes[i] == 0) continue;
        if (i == MATRICES && row->bytes[i] == 0) continue;
        printf("  %-12s %9s\n", figures[i].title, llama_format_bytes(row->bytes[i]).text);
    }
}

/* Prints one entry for each run of TP ranks with the same figures. */
static tess_status print_ranks(const llama_options *o, const llama_network *network) {
    estimate row = {0}, next = {0};
    TRY(estimate_rank(o, network, 0, &row));
    if (!o->json) {
        printf("%s in %s on replicate %lld x dp %lld x tp %lld, %lld x %lld tokens a step\n",
               llama_format_params(row.param_numel).text, llama_dtype_name(o),
               (long long)o->replicate, (long long)o->dp, (long long)o->tp, (long long)o->batch,
               (long long)o->seq);
    }
    for (int64_t first = 0, end = 1; end <= o->tp; end++) {
        if (end < o->tp) TRY(estimate_rank(o, network, end, &next));
        if (end < o->tp && memcmp(&row, &next, sizeof row) == 0) continue;
        if (o->json) TRY(print_json(&row, first, end - 1));
        if (!o->json) print_text(o, &row, first, end - 1);
        row = next;
        first = end;
    }
    return TESS_OK;
}

tess_status llama_estimate_print(const llama_options *options) {
    llama_config config;
    llama_network network = {0};
    tess_status status = llama_config_read(&config, options->model);
    if (status == TESS_OK) status = llama_network_create(&network, &config, options);
    if (status == TESS_OK) status = print_ranks(options, &network);
    llama_network_release(&network);
    llama_config_release(&config);
    return status;
}
