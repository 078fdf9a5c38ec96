#include "parallel.h"

#include <stdio.h>

tess_status llama_parallel_join(llama_parallel *p, tess_context *context,
                                const llama_options *options) {
    const int64_t ranks = options->replicate * options->dp * options->tp;
    if (ranks != tess_context_size(context)) {
        return FAIL(TESS_ERR_ARGUMENT,
                    "the mesh of --replicate %lld x --dp %lld x --tp %lld has %lld ranks, but the "
                    "job has %d; change those flags, or launch with mpirun -n %lld",
                    (long long)options->replicate, (long long)options->dp, (long long)options->tp,
                    (long long)ranks, tess_context_size(context), (long long)ranks);
    }
    tess_axis axes[3];
    const int32_t axis_count = llama_plan_axes(options, axes);
    TRY(tess_mesh_create(context, axes, axis_count, NULL, &p->mesh));
    TRY(tess_mesh_axis_group(p->mesh, "tp", &p->tp_group));
    TRY(tess_mesh_axis_group(p->mesh, "dp", &p->dp_group));
    p->data_group = p->dp_group;
    if (options->replicate == 1) return TESS_OK;
    TRY(tess_mesh_axis_group(p->mesh, "replicate", &p->replicate_group));
    return tess_group_split(tess_mesh_group(p->mesh), tess_group_rank(p->tp_group), &p->data_group);
}

static tess_status agree(const llama_parallel *p, tess_status status) {
    return tess_group_agree(tess_mesh_group(p->mesh), status);
}

static tess_status make_plan(llama_parallel *p, const llama_config *config,
                             const llama_options *options) {
    TRY(llama_params_create(&p->params, config));
    TRY(llama_plan_tp(config, &p->params, &p->plan));
    return llama_sizes_of_rank(&p->sizes, config, options, p->plan, tess_group_rank(p->tp_group));
}

static tess_status describe_weights(const llama_parallel *p, llama_range range,
                                    tess_dtensor **weights, tess_param_spec *specs) {
    for (int64_t i = 0; i < range.count; i++) {
        TRY(tess_tp_plan_dtensor(p->plan, range.first + i, p->tp, TESS_F32, &weights[i]));
        const char *name = p->params.list[range.first + i].name;
        specs[i] = (tess_param_spec)TESS_PARAM_SPEC(.name = name, .param = weights[i]);
    }
    return TESS_OK;
}

static tess_status add_head(llama_parallel *p, bool tied, tess_param_spec *specs) {
    const tess_tp_loss_opts opts = TESS_TP_LOSS_OPTS(.data_group = p->data_group);
    TRY(tess_tp_loss_create(p->tp, specs[HEAD_OUTPUT].param, TESS_IGNORE_INDEX, &opts, &p->loss));
    if (tied) {
        specs[HEAD_OUTPUT].param = NULL;
        specs[HEAD_OUTPUT].tied_to = LLAMA_EMBEDDING_NAME;
    }
    return tess_fsdp_add_unit(p->fsdp, "head", specs, HEAD_PARAMS, NULL, NULL);
}

static tess_status add_layer(llama_parallel *p, int64_t layer, const tess_param_spec *specs) {
    enum { KEY_PART = 1 };
    if (layer == 0) TRY(tess_dtensor_replica_group(specs[QKV].param, KEY_PART, &p->kv_group));
    char name[32];
    snprintf(name, sizeof name, "layers.%lld", (long long)layer);
    return tess_fsdp_add_unit(p->fsdp, name, specs, LAYER_PARAMS, NULL, NULL);
}

static tess_status add_block(llama_parallel *p, const llama_config *config, int64_t block) {
    tess_dtensor *weights[LAYER_PARAMS] = {0};
    tess_param_spec specs[LAYER_PARAMS] = {0};
    tess_status status =
        agree(p, describe_weights(p, llama_params_block(&p->params, block), weights, specs));
    if (status != TESS_OK) goto cleanup;
    if (block == 0) {
        const tess_unit_opts opts = llama_plan_embedding(config);
        status = tess_fsdp_add_unit(p->fsdp, "embedding", specs, 1, &opts, NULL);
    } else if (block <= config->layers) {
        status = add_layer(p, block - 1, specs);
    } else {
        status = add_head(p, config->tied, specs);
    }
cleanup:
    for (int i = 0; i < LAYER_PARAMS; i++) tess_dtensor_release(&weights[i]);
    return status;
}

tess_status llama_parallel_shard(llama_parallel *p, const llama_config *config,
                                 const llama_options *options) {
    TRY(agree(p, make_plan(p, config, options)));
    const tess_tp_opts tp_opts =
        TESS_TP_OPTS(.sequence_parallel = options->sequence_parallel, .dtype = p->sizes.dtype,
                     .max_tokens = p->sizes.tokens, .max_width = config->hidden);
    TRY(tess_tp_create(p->mesh, "tp", &tp_opts, &p->tp));
    const tess_fsdp_opts fsdp_opts = llama_plan_fsdp(options);
    TRY(tess_fsdp_create(p->mesh, "dp", &fsdp_opts, &p->fsdp));
    for (int64_t block = 0; block < p->params.blocks; block++) TRY(add_block(p, config, block));
    /* The loss is already a mean over every rank's tokens, so gradients are summed. */
    TRY(tess_fsdp_set_grad_divisor(p->fsdp, NULL, 1));
    return tess_fsdp_prepare(p->fsdp);
}

void llama_parallel_release(llama_parallel *p) {
    tess_fsdp_release(&p->fsdp);
    tess_tp_loss_release(&p->loss);
    tess_tp_release(&p->tp);
    tess_tp_plan_release(&p->plan);
    llama_params_release(&p->params);
    tess_mesh_release(&p->mesh);
}

/* What `group` has received, unless it is the same group as `a` or `b`. */
static int64_t received(const tess_group *group, const tess_group *a, const tess_group *b) {
    return !group || group == a || group == b ? 0 : tess_group_received_bytes(group);
}

llama_traffic llama_parallel_traffic(const llama_parallel *p) {
    return (llama_traffic){.replicate = received(p->replicate_group, NULL, NULL),
                           .dp = received(p->dp_group, NULL, NULL) +
                                 received(p->data_group, p->dp_group, p->replicate_group),
                           .tp = received(p->tp_group, NULL, NULL) +
                                 received(p->kv_group, p->tp_group, NULL)};
}
