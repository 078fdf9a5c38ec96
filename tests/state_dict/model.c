#include "tests/state_dict/model.h"

#include "dtensor/core/scalar.h"
#include "dtensor/core/util.h"

#include <math.h>
#include <stdio.h>

/* Called with a host copy of one element, and its row-major index in the global tensor. */
typedef void (*visitor)(const void *user, void *element, tess_dtype dtype, int64_t index);

/* Visits every element of a rank's pieces, and keeps what the visitor changes. */
static void visit(const tess_sharded_tensor *tensor, visitor function, const void *user) {
    const size_t element_bytes = tess_dtype_bytes(tensor->dtype);
    for (int64_t p = 0; p < tensor->piece_count; p++) {
        const tess_box *box = &tensor->pieces[p].box;
        int64_t extent = 1;
        for (int32_t d = 0; d < box->ndim; d++) extent += (box->size[d] - 1) * box->stride[d];
        char *data = (char *)tensor->pieces[p].data + box->offset * element_bytes;
        char *host = tensor->memory == TESS_MEMORY_DEVICE
                         ? test_to_host(data, extent * element_bytes)
                         : data;
        bool changed = false;
        if (host == data) EXPECT_OK(tess_stream_sync(test_stream()));
        for (int64_t i = 0; i < tess_box_numel(box); i++) {
            int64_t rest = i, index = 0, offset = 0, stride = 1;
            for (int32_t d = box->ndim - 1; d >= 0; d--) {
                index += (box->start[d] + rest % box->size[d]) * stride;
                offset += rest % box->size[d] * box->stride[d];
                stride *= tensor->shape.dims[d];
                rest /= box->size[d];
            }
            char *element = host + offset * element_bytes;
            int64_t before = 0;
            memcpy(&before, element, element_bytes);
            function(user, element, tensor->dtype, index);
            changed |= memcmp(&before, element, element_bytes) != 0;
        }
        if (changed && host != data) {
            EXPECT_OK(tess_op_upload(test_stream(), data, host, extent * element_bytes));
        }
    }
}

typedef struct pattern {
    const char *name;
    int salt;
} pattern;

/* The parts of a fused parameter share one step, so integers do not depend on the name. */
static void write_pattern(const void *user, void *element, tess_dtype dtype, int64_t index) {
    const pattern *p = user;
    const uint64_t base = tess_dtype_is_float(dtype) ? tess_digest_string(0, p->name) % 256 : 0;
    const double value = (double)(base * 32 + (uint64_t)index) + 1 + 10000.0 * p->salt;
    tess_scalar_store(element, dtype, 0, value);
}

static void check_pattern(const void *user, void *element, tess_dtype dtype, int64_t index) {
    int64_t expected = 0;
    write_pattern(user, &expected, dtype, index);
    EXPECT_THAT(memcmp(element, &expected, tess_dtype_bytes(dtype)) == 0,
                "element %ld of %s is %g instead of %g", (long)index, ((const pattern *)user)->name,
                tess_scalar_load(element, dtype, 0), tess_scalar_load(&expected, dtype, 0));
}

void fill_pattern(const tess_state_dict *dict, int salt) {
    for (int64_t i = 0; i < tess_state_dict_count(dict); i++) {
        const char *name = tess_state_dict_name(dict, i);
        visit(tess_state_dict_find(dict, name), write_pattern, &(pattern){name, salt});
    }
}

void expect_tensor_pattern(const tess_state_dict *dict, const char *name, int salt) {
    const tess_sharded_tensor *tensor = tess_state_dict_find(dict, name);
    if (EXPECT_THAT(tensor, "%s is missing", name))
        visit(tensor, check_pattern, &(pattern){name, salt});
}

void expect_pattern(const tess_state_dict *dict, int salt) {
    for (int64_t i = 0; i < tess_state_dict_count(dict); i++) {
        expect_tensor_pattern(dict, tess_state_dict_name(dict, i), salt);
    }
}

typedef struct reference {
    const char *name;
    const void *data;
} reference;

static void check_bits(const void *user, void *element, tess_dtype dtype, int64_t index) {
    const reference *r = user;
    EXPECT_THAT(memcmp(element, tess_element(r->data, dtype, index), tess_dtype_bytes(dtype)) == 0,
                "element %ld of %s differs", (long)index, r->name);
}

void expect_same_bits(const tess_state_dict *dict, const tess_state_dict *whole) {
    if (!EXPECT(tess_state_dict_count(dict) == tess_state_dict_count(whole))) return;
    for (int64_t i = 0; i < tess_state_dict_count(dict); i++) {
        const char *name = tess_state_dict_name(dict, i);
        visit(tess_state_dict_find(dict, name), check_bits,
              &(reference){name, tess_state_dict_find(whole, name)->pieces->data});
    }
}

#define MAX_NUMEL 24

/* Each replica number adds its own bit to an element's tally. */
typedef struct tally {
    double *bits;
    int32_t replica, replicas;
} tally;

static void add_holder(const void *user, void *element, tess_dtype dtype, int64_t index) {
    const tally *t = user;
    t->bits[index] += (double)(1 << t->replica) / ((1 << t->replicas) - 1);
}

void expect_coverage(const tess_state_dict *dict) {
    const int64_t count = tess_state_dict_count(dict);
    double *bits = test_host(count * MAX_NUMEL * sizeof *bits);
    for (int64_t i = 0; i < count; i++) {
        const tess_sharded_tensor *tensor =
            tess_state_dict_find(dict, tess_state_dict_name(dict, i));
        tess_sharded_tensor one = *tensor;
        one.piece_count = 1;
        for (int64_t p = 0; p < tensor->piece_count; p++) {
            one.pieces = &tensor->pieces[p];
            visit(
                &one, add_holder,
                &(tally){bits + i * MAX_NUMEL, one.pieces->box.replica, one.pieces->box.replicas});
        }
    }
    ALL_OK(tess_group_host_all_reduce(tess_context_group(test_context()), bits,
                                      (int32_t)count * MAX_NUMEL, TESS_SUM));
    for (int64_t i = 0; i < count; i++) {
        const char *name = tess_state_dict_name(dict, i);
        for (int64_t e = 0; e < tess_shape_numel(&tess_state_dict_find(dict, name)->shape); e++) {
            EXPECT_THAT(fabs(bits[i * MAX_NUMEL + e] - 1) < 1e-9,
                        "element %ld of %s is held %g times", (long)e, name,
                        bits[i * MAX_NUMEL + e]);
        }
    }
}

/* A model may leave ranks out, so what follows cannot share verdicts over all of them. */
#define MUST(call)                                                                                 \
    do {                                                                                           \
        if (!EXPECT_OK(call)) tess_context_abort(test_context(), 1);                               \
    } while (0)

typedef struct param_recipe {
    const char *name;
    tess_layout layout;
    tess_param_kind kind;
    int32_t shard_dim;
} param_recipe;

static tess_dtensor *make_param(tess_mesh *tp, const param_recipe *recipe) {
    const tess_dtype dtype = recipe->kind == TESS_PARAM_BUFFER ? TESS_I64 : TESS_F32;
    tess_dtensor *param = NULL;
    tess_state_dict *parts = NULL;
    char name[32];
    (void)snprintf(name, sizeof name, "model/%s", recipe->name);
    MUST(tess_dtensor_create(tp, &recipe->layout, dtype, NULL, &param));
    EXPECT_OK(tess_state_dict_create(test_context(), NULL, &parts));
    EXPECT_OK(tess_state_dict_add_dtensor(parts, name, param));
    fill_pattern(parts, 0);
    tess_state_dict_release(&parts);
    return param;
}

static void add_unit(model *m, tess_mesh *tp, const char *name, const param_recipe *recipes,
                     int32_t count) {
    tess_param_spec specs[8] = {0};
    for (int32_t i = 0; i < count; i++) {
        specs[i] = (tess_param_spec)TESS_PARAM_SPEC(.name = recipes[i].name,
                                                    .param = make_param(tp, &recipes[i]),
                                                    .kind = recipes[i].kind,
                                                    .shard_dim = recipes[i].shard_dim);
        if (recipes[i].kind == TESS_PARAM_IGNORED) m->ignored = tess_dtensor_retain(specs[i].param);
    }
    MUST(tess_fsdp_add_unit(m->fsdp, name, specs, count, NULL, NULL));
    for (int32_t i = 0; i < count; i++) tess_dtensor_release((tess_dtensor **)&specs[i].param);
}

static void add_units(model *m, bool fused) {
    static const tess_part parts[] = {{"q", 8, 2, 2, 0}, {"k", 4, 2, 2, 1}, {"v", 4, 2, 2, 1}};
    const param_recipe root[] = {{"embed", {TESS_SHAPE(5, 3), {TESS_SHARD(0)}}},
                                 {"norm", {TESS_SHAPE(3)}},
                                 {"gain", {.shape = {0}}},
                                 {"positions", {TESS_SHAPE(4)}, TESS_PARAM_BUFFER},
                                 {"ignored", {TESS_SHAPE(2)}, TESS_PARAM_IGNORED}};
    param_recipe block[] = {{"out", {TESS_SHAPE(3, 7), {TESS_SHARD(1)}}, .shard_dim = 1},
                            {"frozen", {TESS_SHAPE(5, 2), {TESS_SHARD(0)}}, TESS_PARAM_FROZEN},
                            {"q", {TESS_SHAPE(8, 3), {TESS_SHARD_PARTS}, &parts[0], 1}},
                            {"k", {TESS_SHAPE(4, 3), {TESS_SHARD_PARTS}, &parts[1], 1}},
                            {"v", {TESS_SHAPE(4, 3), {TESS_SHARD_PARTS}, &parts[2], 1}}};
    if (fused) block[2] = (param_recipe){"qkv", {TESS_SHAPE(16, 3), {TESS_SHARD_PARTS}, parts, 3}};
    const tess_param_spec head = TESS_PARAM_SPEC(.name = "head", .tied_to = "embed");
    tess_mesh *tp = NULL;
    MUST(tess_mesh_slice(m->mesh, (const char *[]){"tp"}, 1, &tp));
    add_unit(m, tp, "root", root, 5);
    add_unit(m, tp, "block", block, fused ? 3 : 5);
    MUST(tess_fsdp_add_unit(m->fsdp, "head", &head, 1, NULL, NULL));
    tess_mesh_release(&tp);
}

static tess_status keep_weights(void *user, tess_stream *stream, const tess_update *update) {
    return TESS_OK;
}

model model_create(model_opts opts) {
    const tess_axis axes[] = {{"replicate", tess_max(1, opts.replicate)},
                              {"dp", TESS_INFER},
                              {"tp", tess_max(1, opts.tp)}};
    const tess_fsdp_opts fsdp =
        TESS_FSDP_OPTS(.strategy = opts.strategy, .storage = opts.storage,
                       .param_dtype = opts.param_dtype, .offload = opts.offload,
                       .replicate_axis = opts.replicate > 1 ? "replicate" : NULL,
                       .extension = tess_extension_dtensor());
    const tess_optim_state_spec states[] = {
        TESS_OPTIM_STATE_SPEC(.name = "velocity", .dtype = TESS_BF16),
        TESS_OPTIM_STATE_SPEC(.name = "count", .dtype = TESS_I32, .scalar = true)};
    const tess_optim_group groups[] = {TESS_OPTIM_GROUP(.pattern = "norm", .state_count = 2,
                                                        .states = states, .rule = keep_weights),
                                       TESS_OPTIM_GROUP(.lr = 0.125, .weight_decay = 0.01)};
    model m = {0};
    const tess_mesh_opts first_ranks =
        TESS_MESH_OPTS(.ranks = tess_group_ranks(tess_context_group(test_context())),
                       .rank_count = opts.ranks ? opts.ranks : test_size());
    MUST(tess_mesh_create(test_context(), axes, 3, &first_ranks, &m.mesh));
    MUST(tess_fsdp_create(m.mesh, "dp", &fsdp, &m.fsdp));
    add_units(&m, opts.fused);
    MUST(tess_fsdp_prepare(m.fsdp));
    MUST(tess_optim_create(m.fsdp, groups, 2, NULL, &m.optim));
    m.live = model_get(&m, (tess_state_dict_opts){0});
    return m;
}

void model_release(model *m) {
    tess_state_dict_release(&m->live);
    tess_optim_release(&m->optim);
    tess_fsdp_release(&m->fsdp);
    tess_dtensor_release(&m->ignored);
    tess_mesh_release(&m->mesh);
}

static void write_gradient(const void *step, void *element, tess_dtype dtype, int64_t index) {
    tess_scalar_store(element, dtype, 0, (double)((index * 7 + *(const int *)step) % 11 - 4) / 3);
}

void model_step(const model *m, int step) {
    for (int32_t u = 0; u < 3; u++) {
        MUST(tess_unit_pre_forward(tess_fsdp_unit(m->fsdp, u)));
        MUST(tess_unit_post_forward(tess_fsdp_unit(m->fsdp, u)));
    }
    for (int32_t u = 2; u >= 0; u--) {
        tess_unit *unit = tess_fsdp_unit(m->fsdp, u);
        tess_view grad;
        MUST(tess_unit_pre_backward(unit));
        for (int32_t i = 0; tess_unit_param(unit, i); i++) {
            /* Only trainable parameters have a gradient to give. */
            if (tess_param_grad(tess_unit_param(unit, i), &grad) != TESS_OK) continue;
            visit(tess_dtensor_sharded(grad.object), write_gradient, &step);
        }
        MUST(tess_unit_post_backward(unit));
    }
    MUST(tess_fsdp_end_backward(m->fsdp));
    MUST(tess_optim_step(m->optim));
}

tess_state_dict *model_get(const model *m, tess_state_dict_opts opts) {
    tess_state_dict *dict = NULL;
    opts.struct_size = sizeof opts;
    MUST(tess_state_dict_create(test_context(), &opts, &dict));
    MUST(tess_fsdp_get_state_dict(m->fsdp, dict));
    MUST(tess_optim_get_state_dict(m->optim, dict));
    return dict;
}

void model_set(const model *m, const tess_state_dict *dict) {
    MUST(tess_fsdp_set_state_dict(m->fsdp, dict, NULL));
    MUST(tess_optim_set_state_dict(m->optim, dict, NULL));
}

bool model_variant(int index, model_opts *out) {
    const int64_t two = test_size() % 2 == 0 ? 2 : 1;
    const int64_t spare = test_size() > 2 ? test_size() / two : 1;
    const model_opts variants[] = {
        {.tp = two, .fused = true, .storage = TESS_STORAGE_FLAT},
        {.param_dtype = TESS_BF16},
        {.tp = test_size(), .fused = true, .offload = TESS_OFFLOAD_PINNED},
        {.replicate = spare, .storage = TESS_STORAGE_FLAT},
        {.tp = two, .fused = true, .strategy = TESS_NO_SHARD},
        {.replicate = two,
         .fused = true,
         .strategy = TESS_FULL_SHARD,
         .offload = TESS_OFFLOAD_PAGEABLE}};
    if (index >= (int)TESS_COUNT_OF(variants)) return false;
    *out = variants[index];
    return true;
}
