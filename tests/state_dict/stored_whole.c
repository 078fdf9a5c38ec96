/* Attention weights that a file holds fused, and perhaps transposed, under a by-heads rule. */
#include "dtensor/core/util.h"
#include "tests/state_dict/suite.h"

#include <stdio.h>
#include <string.h>

/* Six query heads and two KV heads, of two features each. Three ranks and more replicate KV heads,
 * and cut the queries unevenly. */
enum { WIDTH = 5, HEAD_SIZE = 2, KV_HEADS = 2, QUERIES = 12, KEYS = 4, FUSED = 20, COUNT = 4 };

static const tess_tp_param out_by_in[COUNT] = {{"qkv.weight", TESS_SHAPE(FUSED, WIDTH)},
                                               {"qkv.bias", TESS_SHAPE(FUSED)},
                                               {"proj.weight", TESS_SHAPE(WIDTH, QUERIES)},
                                               {"proj.bias", TESS_SHAPE(WIDTH)}};
static const tess_tp_param in_by_out[COUNT] = {{"qkv.weight", TESS_SHAPE(WIDTH, FUSED)},
                                               {"qkv.bias", TESS_SHAPE(FUSED)},
                                               {"proj.weight", TESS_SHAPE(QUERIES, WIDTH)},
                                               {"proj.bias", TESS_SHAPE(WIDTH)}};

static tess_tp_plan *plan_by_heads(const tess_tp_param *params) {
    const tess_part qkv[] = {{NULL, QUERIES, HEAD_SIZE, KV_HEADS},
                             {NULL, KEYS, HEAD_SIZE, KV_HEADS, .replicate = true},
                             {NULL, KEYS, HEAD_SIZE, KV_HEADS, .replicate = true}};
    const bool transposed = params == in_by_out;
    const tess_tp_rule rules[] = {
        {"qkv", transposed ? TESS_TP_COLUMN_TRANSPOSED : TESS_TP_COLUMN, 3, qkv},
        {"proj", transposed ? TESS_TP_ROW_TRANSPOSED : TESS_TP_ROW, 1, qkv}};
    tess_tp_plan *plan = NULL;
    ALL_OK(tess_tp_plan_create(rules, 2, params, COUNT, &plan));
    return plan;
}

static model attention_create(const tess_tp_param *params, int64_t tp_size, tess_storage storage) {
    tess_mesh *mesh = test_mesh(test_size() / tp_size, tp_size);
    tess_tp_plan *plan = plan_by_heads(params);
    tess_tp *tp = NULL;
    tess_param_spec specs[COUNT];
    ALL_OK(tess_tp_create(mesh, "tp", NULL, &tp));
    for (int i = 0; i < COUNT; i++) {
        tess_dtensor *param = NULL;
        ALL_OK(tess_tp_plan_dtensor(plan, i, tp, TESS_F32, &param));
        specs[i] = (tess_param_spec)TESS_PARAM_SPEC(.name = params[i].name, .param = param);
    }
    const tess_fsdp_opts opts =
        TESS_FSDP_OPTS(.storage = storage, .extension = tess_extension_dtensor());
    model m = {.mesh = tess_mesh_retain(mesh)};
    ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &m.fsdp));
    ALL_OK(tess_fsdp_add_unit(m.fsdp, "attention", specs, COUNT, NULL, NULL));
    ALL_OK(tess_fsdp_prepare(m.fsdp));
    ALL_OK(
        tess_optim_create(m.fsdp, &(tess_optim_group)TESS_OPTIM_GROUP(.lr = 1), 1, NULL, &m.optim));
    m.live = model_get(&m, (tess_state_dict_opts){0});
    for (int i = 0; i < COUNT; i++) tess_dtensor_release((tess_dtensor **)&specs[i].param);
    tess_tp_release(&tp);
    tess_tp_plan_release(&plan);
    return m;
}

/* The weights as plain tensors, in the order of `params`. */
static tess_state_dict *plain_weights(const tess_tp_param *params, int salt) {
    tess_state_dict *dict = NULL;
    ALL_OK(tess_state_dict_create(test_context(), NULL, &dict));
    for (int i = 0; i < COUNT; i++) {
        const tess_tensor whole = {test_host(sizeof(float) * FUSED * WIDTH), TESS_F32,
                                   TESS_MEMORY_HOST, params[i].shape};
        char name[32];
        (void)snprintf(name, sizeof name, "model/%s", params[i].name);
        ALL_OK(tess_state_dict_add_tensor(dict, name, &whole, TESS_SCOPE_REPLICATED));
    }
    fill_pattern(dict, salt);
    return dict;
}

static void write_safetensors(const tess_state_dict *weights, const char *path) {
    const tess_writer_opts opts =
        TESS_WRITER_OPTS(.format = TESS_FORMAT_SAFETENSORS, .skip_sync = true);
    tess_writer *writer = NULL;
    EXPECT_OK(tess_writer_create(path, &opts, &writer));
    for (int i = 0; i < COUNT; i++) {
        const char *name = tess_state_dict_name(weights, i);
        const tess_layout layout = {tess_state_dict_find(weights, name)->shape};
        EXPECT_OK(tess_writer_add_tensor(writer, name, TESS_F32, &layout));
    }
    EXPECT_OK(tess_writer_begin(writer));
    for (int i = 0; i < COUNT; i++) {
        const char *name = tess_state_dict_name(weights, i);
        const tess_sharded_tensor *whole = tess_state_dict_find(weights, name);
        EXPECT_OK(
            tess_writer_append(writer, name, whole->pieces->data, tess_shape_numel(&whole->shape)));
    }
    EXPECT_OK(tess_writer_publish(writer));
    tess_writer_release(&writer);
}

/* Reads as an export does. Each weight has two moments and a step. */
static void expect_saved_as_it_came(const char *path, const tess_state_dict *weights) {
    tess_reader *reader = NULL;
    if (!EXPECT_OK(tess_reader_create(path, NULL, &reader))) return;
    EXPECT(tess_reader_info(reader)->tensor_count == (int64_t)4 * COUNT);
    for (int i = 0; i < COUNT; i++) {
        const char *name = tess_state_dict_name(weights, i);
        const tess_sharded_tensor *whole = tess_state_dict_find(weights, name);
        const int64_t numel = tess_shape_numel(&whole->shape);
        float found[FUSED * WIDTH] = {0};
        if (!EXPECT_OK(tess_reader_verify(reader, name))) continue;
        EXPECT(tess_shape_equal(&tess_reader_find(reader, name)->shape, &whole->shape));
        EXPECT_OK(tess_reader_read_range(reader, name, TESS_F32, 0, numel, found));
        EXPECT(memcmp(found, whole->pieces->data, (size_t)numel * sizeof *found) == 0);
    }
    tess_reader_release(&reader);
}

static void load_and_save(const model *m, tess_state_kind kind, const char *from, const char *to) {
    const tess_state_dict_opts opts = {.kind = kind};
    const tess_load_opts weights_only = TESS_LOAD_OPTS(.allow = TESS_KEY_MISSING);
    const tess_save_opts format =
        TESS_SAVE_OPTS(.format = kind % 2 ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED,
                       .check_replicas = true);
    tess_state_dict *dict = model_get(m, opts);
    ALL_OK(tess_checkpoint_load(m->mesh, dict, from, &weights_only, NULL));
    model_set(m, dict);
    tess_state_dict_release(&dict);
    dict = model_get(m, opts);
    ALL_OK(tess_checkpoint_save(m->mesh, dict, to, &format));
    tess_state_dict_release(&dict);
}

/* Each model loads what the one before saved, with another mesh, storage and kind of dict. */
void weights_that_a_file_fuses_or_transposes_are_saved_as_they_came(void **state) {
    const int64_t tp_sizes[] = {test_size(), test_size() % 2 ? 1 : test_size() / 2};
    for (int transposed = 0; transposed < 2; transposed++) {
        const tess_tp_param *params = transposed ? in_by_out : out_by_in;
        tess_state_dict *weights = plain_weights(params, 3);
        const char *from =
            test_path(transposed ? "in_by_out.safetensors" : "out_by_in.safetensors");
        if (test_rank() == 0) write_safetensors(weights, from);
        for (int i = 0; i < 4; i++) {
            const char *to = test_path((const char[]){(char)('a' + 4 * transposed + i), '\0'});
            model m = attention_create(params, tp_sizes[i % 2],
                                       i < 2 ? TESS_STORAGE_FLAT : TESS_STORAGE_PER_PARAM);
            load_and_save(&m, (tess_state_kind)((i + transposed + test_size()) % 4), from, to);
            for (int p = 0; p < COUNT; p++) {
                expect_tensor_pattern(m.live, tess_state_dict_name(weights, p), 3);
            }
            if (test_rank() == 0) expect_saved_as_it_came(to, weights);
            model_release(&m);
            from = to;
        }
        tess_state_dict_release(&weights);
    }
}

void a_weight_with_unnamed_parts_has_one_index(void **state) {
    model m = attention_create(in_by_out, test_size(), TESS_STORAGE_PER_PARAM);
    tess_state_dict *dict = model_get(&m, (tess_state_dict_opts){.optim_keys = TESS_KEYS_BY_INDEX});
    for (int i = 0; i < COUNT; i++) {
        char name[32];
        (void)snprintf(name, sizeof name, "optim/%d/exp_avg", i);
        const tess_sharded_tensor *moment = tess_state_dict_find(dict, name);
        EXPECT(moment && tess_shape_equal(&moment->shape, &in_by_out[i].shape));
    }
    tess_state_dict_release(&dict);
    model_release(&m);
}
