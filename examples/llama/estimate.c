#include "estimate.h"

#include <jansson.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

static const struct {
    const char *key, *title;
} figures[LLAMA_MEMORY_FIGURES] = {
    {"weight_bytes", "weights"},
    {"gradient_bytes", "gradients"},
    {"optimizer_bytes", "optimizer"},
    {"buffer_bytes", "buffers"},
    {"activation_bytes", "activations"},
    {"device_bytes", "device"},
    {"host_bytes", "host"},
    {"staging_bytes", "async save"},
};

/* Each thread of the CPU's attention has a workspace. Takes all ranks to share the cores that this
 * process may run on. */
static int32_t threads_of_rank(const llama_options *o) {
    const char *chosen = getenv("TESSERA_THREADS");
    const int64_t threads = chosen ? strtol(chosen, NULL, 10) : 0;
    if (threads > 0) return (int32_t)min64(INT32_MAX, threads);
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0) return 1;
    return (int32_t)max64(1, CPU_COUNT(&cores) / llama_ranks(o));
}

tess_status llama_estimate_rank(const llama_options *o, const llama_network *network, int64_t rank,
                                llama_estimate *out) {
    tess_axis axes[5];
    const int32_t axis_count = llama_network_axes(o, axes);
    tess_model_info i = TESS_MODEL_INFO;
    TRY(tess_model_estimate(axes, axis_count, (int32_t)rank,
                            o->device == LLAMA_CUDA ? TESS_DEVICE_CUDA : TESS_DEVICE_CPU,
                            threads_of_rank(o), network->layers, network->count, &network->opts,
                            &i));
    const int64_t copies = o->replicate * (o->strategy == LLAMA_NO_SHARD ? o->dp * o->cp : 1);
    const int64_t staging = o->save_every ? (i.weight_bytes + i.optimizer_bytes) / copies : 0;
    *out = (llama_estimate){{i.weight_bytes, i.gradient_bytes, i.optimizer_bytes, i.buffer_bytes,
                             i.activation_bytes, i.device_bytes, i.host_bytes, staging},
                            llama_traffic_of(&i),
                            i.param_numel};
    return TESS_OK;
}

tess_status llama_estimate_print_json(const llama_estimate *row, json_t *line) {
    int failed = 0;
    for (int i = 0; i < COUNT(figures); i++) {
        failed |= json_object_set_new(line, figures[i].key, json_integer(row->bytes[i]));
    }
    failed = failed || !llama_traffic_to_json(&row->traffic, line) ||
             json_dumpf(line, stdout, 0) != 0 || putchar('\n') == EOF;
    json_decref(line);
    return failed ? FAIL(TESS_ERR_IO, "cannot print the plan") : TESS_OK;
}

static void print_text(const llama_options *o, const llama_estimate *row, long long pp_rank,
                       long long first, long long last) {
    printf("\nEach rank");
    if (o->pp > 1) printf(" at pp index %lld", pp_rank);
    if (last - first + 1 < o->tp) printf(" with tp index %lld", first);
    if (last - first + 1 < o->tp && first < last) printf(" to %lld", last);
    printf(" holds\n");
    for (int i = 0; i < COUNT(figures); i++) {
        if (i == LLAMA_DEVICE_BYTES) printf("in all\n");
        if (row->bytes[i])
            printf("  %-12s %9s\n", figures[i].title, llama_format_bytes(row->bytes[i]).text);
    }
    printf("and receives in a step, along\n");
    for (int i = 0; i < LLAMA_LINKS; i++) {
        const int64_t bytes = row->traffic.bytes[i];
        if (!bytes && i != LLAMA_DP && i != LLAMA_TP) continue;
        printf("  %-12s %9s\n", i == LLAMA_MATRICES ? "all (Muon)" : llama_link_names[i],
               llama_format_bytes(bytes).text);
    }
}

/* Prints one entry for each run of TP ranks with the same figures. Along the remaining axes they
 * are the first rank's, which holds the most. */
static tess_status print_ranks(const llama_options *o, const llama_network *network,
                               json_int_t pp_rank) {
    const int64_t rank = pp_rank * (llama_ranks(o) / o->pp);
    llama_estimate row = {0}, next = {0};
    TRY(llama_estimate_rank(o, network, rank, &row));
    if (!o->json && pp_rank == 0) {
        printf("%s in %s on %s, %lld x %lld tokens a step\n",
               llama_format_params(row.param_numel).text, llama_dtype_name(o),
               llama_format_mesh(o, "").text, (long long)o->batch, (long long)o->seq);
    }
    for (json_int_t first = 0, end = 1; end <= o->tp; end++) {
        if (end < o->tp) TRY(llama_estimate_rank(o, network, rank + end, &next));
        if (end < o->tp && memcmp(&row, &next, sizeof row) == 0) continue;
        if (o->json)
            TRY(llama_estimate_print_json(&row,
                                          json_pack("{sIsIsI}", "pp_rank", pp_rank, "first_tp_rank",
                                                    first, "last_tp_rank", end - 1)));
        if (!o->json) print_text(o, &row, pp_rank, first, end - 1);
        row = next;
        first = end;
    }
    return TESS_OK;
}

static tess_status print_layout(const llama_options *o, const llama_config *config) {
    llama_network network = {0};
    tess_status status = llama_network_create(&network, config, o);
    for (int64_t i = 0; i < o->pp && status == TESS_OK; i++) status = print_ranks(o, &network, i);
    llama_network_release(&network);
    return status;
}

tess_status llama_estimate_print(const llama_options *options) {
    llama_config config;
    tess_status status = llama_config_read(&config, options->model);
    if (status == TESS_OK)
        status = (options->gpus ? llama_layouts_print : print_layout)(options, &config);
    llama_config_release(&config);
    return status;
}
