#include "tests/shard/toy.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* Activations are f32 in every precision, so that all rounding to compare against is FSDP's. */
typedef float activation[TOKENS * HIDDEN];

typedef struct toy_memory {
    float inputs[TOY_PASSES][TOKENS * INPUTS], targets[TOY_PASSES][TOKENS * INPUTS];
    activation x, dy, dmiddle, h[LAYERS + 1], dh[LAYERS + 1], middle[LAYERS][2];
    float wide[HIDDEN * WIDTH];
} toy_memory;

static int chosen(const toy *model, toy_factor factor) {
    return model->config.choice[factor];
}

static double norm_p(const toy *model) {
    return (const double[]){2, INFINITY, 1.5}[chosen(model, NORM)];
}

static tess_status double_gradients(void *user, tess_unit *unit, tess_stream *stream,
                                    const tess_tensor *shard) {
    const toy *model = user;
    EXPECT((stream == model->hook_stream) == (chosen(model, HOOK) == 2));
    return tess_op_cast(stream, shard->data, shard->dtype, shard->data, shard->dtype,
                        tess_shape_numel(&shard->shape), 2.0);
}

static void create_root(toy *model, const toy *share) {
    static const tess_dtype dtypes[][2] = {{TESS_F32, TESS_F32},
                                           {TESS_BF16, TESS_F32},
                                           {TESS_BF16, TESS_BF16},
                                           {TESS_F16, TESS_F16},
                                           {TESS_F32, TESS_BF16}};
    static const tess_offload offloads[] = {0, TESS_OFFLOAD_PINNED, TESS_OFFLOAD_PAGEABLE, 0};
    static const int32_t depths[] = {1, 2, TESS_PREFETCH_OFF};
    const int32_t ranks = tess_context_size(model->context);
    const int32_t replicas = (const int32_t[]){2 - ranks % 2, 1, ranks}[chosen(model, REPLICAS)];
    const int32_t divisor = ranks / replicas % 2 == 0 ? 2 : ranks / replicas;
    const int32_t reshards[] = {0, TESS_RESHARD_YES, TESS_RESHARD_NO, divisor};
    const tess_fsdp_opts opts =
        TESS_FSDP_OPTS(.strategy = chosen(model, STRATEGY), .replicate_axis = "replicate",
                       .storage = chosen(model, FLAT) ? TESS_STORAGE_FLAT : TESS_STORAGE_PER_PARAM,
                       .param_dtype = dtypes[chosen(model, PRECISION)][0],
                       .reduce_dtype = dtypes[chosen(model, PRECISION)][1],
                       .offload = offloads[chosen(model, OFFLOAD)],
                       .reshard_after_forward = reshards[chosen(model, RESHARD)],
                       .prefetch_depth = depths[chosen(model, DEPTH)],
                       .backward_prefetch = chosen(model, BACKWARD_PREFETCH),
                       .share = share ? share->fsdp : NULL);
    model->reference->dtype = opts.param_dtype;
    model->mesh = hybrid_mesh(model->context, replicas);
    ALL_OK(tess_fsdp_create(model->mesh, "dp", &opts, &model->fsdp));
}

static const char *numbered(const char *stem, int number) {
    enum { NAME_BYTES = 32 };
    char *name = test_host(NAME_BYTES);
    (void)snprintf(name, NAME_BYTES, "%s%d", stem, number);
    return name;
}

/* Each rank holds one expert, which is sharded only over the ranks that hold the same. */
static void add_experts(toy *model, int layer) {
    const int64_t experts = model->reference->experts;
    const int first = layer * PER_LAYER + EXPERT_A;
    const tess_layout layouts[] = {
        {TESS_SHAPE(experts * HIDDEN, WIDTH), {TESS_REPLICATE, TESS_REPLICATE, TESS_SHARD(0)}},
        {TESS_SHAPE(experts * WIDTH, HIDDEN), {TESS_REPLICATE, TESS_REPLICATE, TESS_SHARD(0)}}};
    tess_dtensor *tensors[2];
    tess_param_spec specs[2];
    for (int i = 0; i < 2; i++) {
        tensors[i] = make_dtensor(model->expert_mesh, &layouts[i],
                                  model->reference->weights[first + i], false);
        specs[i] =
            (tess_param_spec)TESS_PARAM_SPEC(.name = numbered("p", first + i), .param = tensors[i]);
    }
    const int64_t depth = !chosen(model, EXPERT_DEPTH) ? 0
                          : chosen(model, DEPTH) == 1  ? 1
                                                       : TESS_PREFETCH_OFF;
    const tess_unit_opts opts =
        TESS_UNIT_OPTS(.strategy =
                           chosen(model, EXPERTS) == 2 ? TESS_HYBRID_SHARD : TESS_FULL_SHARD,
                       .reshard_after_forward = TESS_RESHARD_YES,
                       .extension = tess_extension_dtensor(), .mesh = model->expert_mesh,
                       .replicate_axis = "replicate", .shard_axis = "copies",
                       .prefetch_depth = depth, .block = model->layers[layer]);
    tess_unit *unit = NULL;
    ALL_OK(tess_fsdp_add_unit(model->fsdp, numbered("experts", layer), specs, 2, &opts, &unit));
    EXPECT_OK(tess_fsdp_set_grad_divisor(model->fsdp, unit, tess_context_size(model->context)));
    for (int i = 0; i < 2; i++) {
        model->params[first + i] = tess_unit_param(unit, i);
        tess_dtensor_release(&tensors[i]);
    }
}

static void add_layer(toy *model, int layer, tess_unit *parent) {
    static const int roles[] = {DENSE_A, SPARE, DENSE_B};
    const tess_shape shapes[] = {TESS_SHAPE(HIDDEN, WIDTH), TESS_SHAPE(2),
                                 TESS_SHAPE(WIDTH, HIDDEN)};
    tess_param_spec specs[3];
    for (int i = 0; i < 3; i++) {
        const int p = layer * PER_LAYER + roles[i];
        specs[i] = plain_param(numbered("p", p), shapes[i], model->reference->weights[p]);
    }
    specs[0].kind = layer == FROZEN_LAYER ? TESS_PARAM_FROZEN : TESS_PARAM_TRAINABLE;
    specs[0].shard_dim = layer % 2;
    specs[2].shard_dim = layer < 2 ? -1 : 0;
    static const tess_strategy mixed[LAYERS] = {TESS_NO_SHARD, TESS_FULL_SHARD, TESS_HYBRID_ZERO2,
                                                TESS_SHARD_GRAD_OP};
    const tess_unit_opts opts =
        TESS_UNIT_OPTS(.strategy = chosen(model, STRATEGY) ? 0 : mixed[layer], .parent = parent,
                       .offload =
                           chosen(model, OFFLOAD) == 3 && layer % 2 ? TESS_OFFLOAD_PINNED : 0);
    ALL_OK(tess_fsdp_add_unit(model->fsdp, numbered("layer", layer), specs, 3, &opts,
                              &model->layers[layer]));
    for (int i = 0; i < 3; i++)
        model->params[layer * PER_LAYER + roles[i]] = tess_unit_param(model->layers[layer], i);
    if (chosen(model, EXPERTS)) add_experts(model, layer);
}

static void add_units(toy *model) {
    const tess_param_spec table =
        plain_param("table", SHAPE(WIDTH, INPUTS), model->reference->weights[TABLE]);
    const tess_unit_opts lookup =
        TESS_UNIT_OPTS(.sharded_in_backward = chosen(model, SHARDED_IN_BACKWARD));
    ALL_OK(tess_fsdp_add_unit(model->fsdp, "embed", &table, 1, &lookup, &model->embed));
    model->params[TABLE] = tess_unit_param(model->embed, 0);

    const tess_unit_opts opts =
        TESS_UNIT_OPTS(.parent = chosen(model, NESTED) ? model->embed : NULL);
    for (int layer = 0; layer < LAYERS; layer++) add_layer(model, layer, opts.parent);
    const tess_param_spec tie = TESS_PARAM_SPEC(.name = "head", .tied_to = "table");
    ALL_OK(tess_fsdp_add_unit(model->fsdp, "head", &tie, 1, &opts, &model->head));
}

static void apply_settings(toy *model) {
    if (chosen(model, HOOK) == 2)
        ALL_OK(tess_stream_create(model->context, "hook", TESS_STREAM_COMMUNICATION,
                                  &model->hook_stream));
    if (chosen(model, HOOK))
        EXPECT_OK(tess_fsdp_set_all_reduce_hook(model->fsdp, NULL, double_gradients, model,
                                                model->hook_stream));
    if (chosen(model, FORCED_SUM)) EXPECT_OK(tess_fsdp_set_grad_divisor(model->fsdp, NULL, 1));
    for (int l = 0; l < LAYERS && chosen(model, EXPLICIT_PREFETCH) == 3; l++)
        EXPECT_OK(tess_unit_set_prefetch(model->layers[l], TESS_PASS_FORWARD, model->layers, 0));
    if (chosen(model, EXPLICIT_PREFETCH) != 1) return;
    /* These lists skip a layer, so that they cannot be mistaken for the recorded order. */
    for (int l = 0; l < LAYERS; l++) {
        EXPECT_OK(tess_unit_set_prefetch(model->layers[l], TESS_PASS_FORWARD,
                                         &model->layers[(l + 2) % LAYERS], l + 2 < LAYERS));
        EXPECT_OK(tess_unit_set_prefetch(model->layers[l], TESS_PASS_BACKWARD,
                                         &model->layers[(l + 2) % LAYERS], l >= 2));
    }
}

static void upload_batches(toy *model) {
    toy_memory *host = test_host(sizeof *host);
    for (int pass = 0; pass < TOY_PASSES; pass++) {
        double inputs[TOKENS * INPUTS], targets[TOKENS * INPUTS];
        reference_batch(tess_context_rank(model->context), pass, inputs, targets);
        for (int i = 0; i < TOKENS * INPUTS; i++) {
            host->inputs[pass][i] = (float)inputs[i];
            host->targets[pass][i] = (float)targets[i];
        }
    }
    ALL_OK(tess_memory_alloc(model->context, TESS_MEMORY_DEVICE, sizeof *host,
                             (void **)&model->memory));
    ALL_OK(tess_op_upload(model->stream, model->memory, host, sizeof *host));
}

toy *toy_create(tess_context *context, toy_config config, const toy *share) {
    toy *model = test_host(sizeof *model);
    *model = (toy){.config = config, .context = context, .stream = tess_context_stream(context)};
    model->reference = test_host(sizeof *model->reference);
    reference_start(model->reference,
                    chosen(model, EXPERTS) ? 2 - tess_context_size(context) % 2 : 0);
    if (chosen(model, EXPERTS)) {
        const int64_t experts = model->reference->experts;
        const tess_axis axes[] = {{"replicate", 2 - tess_context_size(context) / experts % 2},
                                  {"copies", TESS_INFER},
                                  {"experts", experts}};
        ALL_OK(tess_mesh_create(context, axes, 3, NULL, &model->expert_mesh));
    }
    create_root(model, share);
    add_units(model);
    apply_settings(model);
    ALL_OK(tess_fsdp_prepare(model->fsdp));
    upload_batches(model);

    const tess_optim_group group =
        TESS_OPTIM_GROUP(.lr = TOY_LR, .weight_decay = TOY_DECAY, .eps = TOY_EPS);
    const tess_optim_opts opts = TESS_OPTIM_OPTS(.max_norm = TOY_MAX_NORM, .norm_p = norm_p(model));
    ALL_OK(tess_optim_create(model->fsdp, &group, 1, &opts, &model->optim));
    return model;
}

void toy_release(toy *model) {
    tess_optim_release(&model->optim);
    tess_fsdp_release(&model->fsdp);
    tess_memory_free(model->context, model->memory);
    tess_stream_release(&model->hook_stream);
    tess_mesh_release(&model->expert_mesh);
    tess_mesh_release(&model->mesh);
}

static void *value_of(const toy *model, int param) {
    tess_view view;
    if (!EXPECT_OK(tess_param_value(model->params[param], &view))) return model->memory->wide;
    EXPECT(view.local.dtype == model->reference->dtype);
    EXPECT_OK(tess_op_cast(model->stream, model->memory->wide, TESS_F32, view.local.data,
                           view.local.dtype, tess_shape_numel(&view.local.shape), 1.0));
    return model->memory->wide;
}

/* c[TOKENS, n] (+)= a[TOKENS, k] times the parameter, or its transpose. */
static void project(const toy *model, void *c, void *a, int param, bool transposed, int64_t n,
                    int64_t k, bool add) {
    const tess_gemm gemm = TESS_GEMM(.m = TOKENS, .n = n, .k = k, .a = {a, TESS_F32},
                                     .b = {value_of(model, param), TESS_F32, transposed},
                                     .c = {c, TESS_F32}, .accumulate = add);
    EXPECT_OK(tess_op_gemm(model->stream, &gemm));
}

/* The parameter's gradient is a^T b. */
static void add_gradient(const toy *model, int param, void *a, void *b) {
    tess_view grad;
    if (param == FROZEN_LAYER * PER_LAYER + DENSE_A) return;
    if (!EXPECT_OK(
            (param % 2 ? tess_param_grad_zeroed : tess_param_grad)(model->params[param], &grad)))
        return;
    const int64_t m = grad.local.shape.dims[0], n = grad.local.shape.dims[1];
    const tess_gemm gemm = TESS_GEMM(.m = m, .n = n, .k = TOKENS, .a = {a, TESS_F32, true},
                                     .b = {b, TESS_F32}, .c = {model->memory->wide, TESS_F32});
    EXPECT_OK(tess_op_gemm(model->stream, &gemm));
    EXPECT_OK((grad.accumulate ? tess_op_add : tess_op_cast)(model->stream, grad.local.data,
                                                             grad.local.dtype, model->memory->wide,
                                                             TESS_F32, m * n, 1.0));
}

static void forward_layer(const toy *model, int l) {
    toy_memory *m = model->memory;
    EXPECT_OK(tess_op_copy(model->stream, m->h[l + 1], m->h[l], sizeof m->h[l]));
    for (int b = 0, a = l * PER_LAYER; b <= (chosen(model, EXPERTS) > 0); b++, a += EXPERT_A) {
        project(model, m->middle[l][b], m->h[l], a, true, HIDDEN, WIDTH, false);
        project(model, m->h[l + 1], m->middle[l][b], a + 1, true, WIDTH, HIDDEN, true);
    }
}

static void backward_layer(const toy *model, int l) {
    toy_memory *m = model->memory;
    EXPECT_OK(tess_op_copy(model->stream, m->dh[l], m->dh[l + 1], sizeof m->dh[l]));
    for (int b = 0, a = l * PER_LAYER; b <= (chosen(model, EXPERTS) > 0); b++, a += EXPERT_A) {
        add_gradient(model, a + 1, m->dh[l + 1], m->middle[l][b]);
        project(model, m->dmiddle, m->dh[l + 1], a + 1, false, HIDDEN, WIDTH, false);
        add_gradient(model, a, m->dmiddle, m->h[l]);
        project(model, m->dh[l], m->dmiddle, a, false, WIDTH, HIDDEN, true);
    }
}

typedef tess_status (*phase_call)(tess_unit *unit);

static void run_layer(const toy *model, int l, phase_call open, phase_call close) {
    EXPECT_OK(open(model->layers[l]));
    if (chosen(model, EXPLICIT_PREFETCH) == 3 && l + 1 < LAYERS)
        EXPECT_OK(tess_unit_prefetch(model->layers[l + 1]));
    forward_layer(model, l);
    EXPECT_OK(close(model->layers[l]));
}

static void forward(const toy *model, phase_call open, phase_call close) {
    toy_memory *m = model->memory;
    const int pass = model->passes % TOY_PASSES;
    EXPECT_OK(tess_op_cast(model->stream, m->x, TESS_F32, m->inputs[pass], TESS_F32,
                           TOKENS * INPUTS, 1.0));
    if (chosen(model, EXPLICIT_PREFETCH) == 2) {
        EXPECT_OK(tess_unit_unshard(model->layers[0], NULL));
        EXPECT_OK(tess_unit_unshard(model->layers[2], NULL));
    }
    EXPECT_OK(open(model->embed));
    project(model, m->h[0], m->x, TABLE, true, WIDTH, INPUTS, false);
    if (!chosen(model, NESTED)) EXPECT_OK(close(model->embed));
    for (int l = 0; l < LAYERS; l++) run_layer(model, l, open, close);
    EXPECT_OK(open(model->head));
    project(model, m->dy, m->h[LAYERS], TABLE, false, INPUTS, WIDTH, false);
    EXPECT_OK(close(model->head));
    if (chosen(model, NESTED)) EXPECT_OK(close(model->embed));
    EXPECT_OK(tess_op_add(model->stream, m->dy, TESS_F32, m->targets[pass], TESS_F32,
                          TOKENS * INPUTS, -1.0));
}

void toy_forward(toy *model) {
    forward(model, tess_unit_pre_forward, tess_unit_post_forward);
}

void toy_backward(toy *model) {
    toy_memory *m = model->memory;
    const int recompute = chosen(model, RECOMPUTE);
    if (chosen(model, NESTED)) EXPECT_OK(tess_unit_pre_backward(model->embed));
    EXPECT_OK(tess_unit_pre_backward(model->head));
    add_gradient(model, TABLE, m->h[LAYERS], m->dy);
    project(model, m->dh[LAYERS], m->dy, TABLE, true, WIDTH, INPUTS, false);
    EXPECT_OK(tess_unit_post_backward(model->head));
    for (int l = LAYERS - 1; l >= 0; l--) {
        if (recompute == 2) run_layer(model, l, tess_unit_pre_forward, tess_unit_post_forward);
        EXPECT_OK(tess_unit_pre_backward(model->layers[l]));
        if (recompute == 1) run_layer(model, l, tess_unit_pre_forward, tess_unit_post_forward);
        backward_layer(model, l);
        EXPECT_OK(tess_unit_post_backward(model->layers[l]));
    }
    if (!chosen(model, NESTED)) EXPECT_OK(tess_unit_pre_backward(model->embed));
    add_gradient(model, TABLE, m->dh[0], m->x);
    EXPECT_OK(tess_unit_post_backward(model->embed));
    EXPECT_OK(tess_fsdp_end_backward(model->fsdp));
    model->passes++;
}

void toy_step(toy *model) {
    const int accumulation = chosen(model, ACCUMULATION);
    if (chosen(model, EVALUATE)) forward(model, tess_unit_enter, tess_unit_leave);
    for (int left = accumulation ? 2 : 0; left >= 0; left--) {
        EXPECT_OK(
            tess_fsdp_set_grad_sync(model->fsdp, NULL, left ? accumulation - 1 : TESS_SYNC_ALL));
        EXPECT_OK(tess_fsdp_set_reshard_after_backward(model->fsdp, NULL,
                                                       !chosen(model, KEEP_AFTER_BACKWARD)));
        EXPECT_OK(tess_fsdp_set_last_backward(model->fsdp, !chosen(model, DEFER_JOIN)));
        toy_forward(model);
        toy_backward(model);
    }
    EXPECT_OK(tess_optim_step(model->optim));
}

static const char *describe(const toy *model) {
    char *text = test_host(sizeof "choices " + FACTORS);
    char *digits = stpcpy(text, "choices ");
    for (int factor = 0; factor < FACTORS; factor++)
        digits[factor] = (char)('0' + chosen(model, factor));
    return text;
}

void toy_train_and_compare(toy *model) {
    /* Weights move by up to 0.15. Reductions in bf16 keep 8 bits and in f16 11, and a weight that
     * lies at a tie may round the other way than the reference's. */
    static const double weight_tolerances[] = {2e-6, 5e-4, 4e-3, 5e-4, 2e-3};
    static const double norm_tolerances[] = {1e-5, 4e-3, 2e-2, 2e-3, 1e-2};
    const int precision = chosen(model, PRECISION);
    const int32_t ranks = tess_context_size(model->context);
    const double weight =
        (chosen(model, HOOK) ? 2.0 : 1.0) / (chosen(model, FORCED_SUM) ? 1 : ranks);
    for (int step = 0; step < TOY_STEPS; step++) {
        const int32_t first = model->passes;
        toy_step(model);
        for (int32_t pass = first; pass < model->passes; pass++)
            for (int32_t rank = 0; rank < ranks; rank++)
                reference_backward(model->reference, rank, pass % TOY_PASSES, weight);
        const double expected = reference_step(model->reference, norm_p(model));
        double norm = 0;
        EXPECT_OK(tess_optim_result(model->optim, &norm, NULL));
        EXPECT_THAT(fabs(norm / expected - 1) <= norm_tolerances[precision],
                    "%s: the norm of step %d is %.7g, not %.7g", describe(model), step, norm,
                    expected);
    }
    for (int p = 0; p < PARAMS; p++)
        if (model->params[p])
            expect_shard(model->context, tess_param_shard(model->params[p]),
                         model->reference->weights[p], weight_tolerances[precision],
                         describe(model));
}

uint64_t toy_digest(toy *model) {
    uint64_t digest = 0;
    for (int p = 0; p < PARAMS; p++) {
        if (!model->params[p]) continue;
        const tess_sharded_tensor *shards[] = {tess_param_shard(model->params[p]), NULL};
        (void)tess_optim_state(model->optim, model->params[p], "exp_avg", &shards[1]);
        for (int i = 0; i < 2 && shards[i]; i++) {
            const held mine = read_shard(model->context, shards[i]);
            digest =
                tess_digest_bytes(digest, mine.values, (size_t)mine.count * sizeof *mine.values);
        }
    }
    return digest;
}
