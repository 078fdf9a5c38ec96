/* Tensor parallelism on four ranks: small cases with known answers, plans, and errors. */
#include "tests/dtensor/matrix.h"

#include <math.h>
#include <string.h>

static tess_tp *make_tp(tess_mesh *mesh, bool sequence_parallel) {
    const tess_tp_opts opts =
        TESS_TP_OPTS(.sequence_parallel = sequence_parallel, .max_tokens = 4, .max_width = 2);
    tess_tp *tp = NULL;
    ALL_OK(tess_tp_create(mesh, "tp", &opts, &tp));
    return tp;
}

/* A parameter of zeros under a plan of one rule. */
static tess_dtensor *styled(const tess_tp *tp, tess_tp_rule rule, tess_shape shape) {
    tess_tp_plan *plan = NULL;
    ALL_OK(tess_tp_plan_create(&rule, 1, &(tess_tp_param){"w", shape}, 1, &plan));
    tess_dtensor *param = planned_param(plan, 0, tp, TESS_F32, zeros(1, tess_shape_numel(&shape)));
    tess_tp_plan_release(&plan);
    return param;
}

static tess_dtensor *vocabulary_of(const tess_tp *tp, int64_t words) {
    return styled(tp, (tess_tp_rule){"w", TESS_TP_VOCABULARY}, (tess_shape)TESS_SHAPE(words, 2));
}

static tess_tensor ids_of(values ids) {
    return device_tensor((tess_shape)TESS_SHAPE(ids.count), TESS_I32, ids.items);
}

/* The loss of zero logits over five words. */
static double uniform_loss(tess_tp *tp, values targets) {
    tess_dtensor *head = vocabulary_of(tp, 5);
    tess_tp_loss *loss = NULL;
    ALL_OK(tess_tp_loss_create(tp, head, TESS_IGNORE_INDEX, NULL, &loss));
    const tess_tensor wanted = ids_of(targets);
    const tess_tensor logits = upload(zeros(targets.count, local_numel(head) / 2), TESS_F32);
    double mean = -1;
    EXPECT_OK(tess_tp_loss_begin(loss, &wanted, 1));
    EXPECT_OK(tess_tp_cross_entropy(loss, &logits, &wanted, NULL));
    EXPECT_OK(tess_tp_loss_end(loss));
    EXPECT_OK(tess_tp_loss_read(loss, &mean, NULL));
    tess_tp_loss_release(&loss);
    tess_dtensor_release(&head);
    return mean;
}

static void an_uneven_vocabulary_is_not_padded(void **state) {
    tess_tp *tp = make_tp(test_mesh(2, 2), false);
    EXPECT_NEAR(uniform_loss(tp, VALUES(4)), log(5), 1e-6);
    EXPECT_NEAR(uniform_loss(tp, VALUES(TESS_IGNORE_INDEX)), 0, 0);
    EXPECT(isnan(uniform_loss(tp, VALUES(1, 5))));
    tess_tp_release(&tp);
}

/* More tokens than the loss takes at once; each has its own loss and gradient. */
static void the_loss_takes_any_number_of_tokens(void **state) {
    enum { TOKENS = 9001 };
    tess_tp *tp = make_tp(test_mesh(2, 2), false);
    tess_dtensor *head = vocabulary_of(tp, 2);
    const int word = test_rank() % 2;
    const matrix own = seeded(word, TOKENS, 1), other = seeded(1 - word, TOKENS, 1);
    const matrix targets = zeros(TOKENS, 1), expected_grad = zeros(TOKENS, 1);
    double expected = 0, mean = 0;
    for (int64_t t = 0; t < TOKENS; t++) {
        targets.items[t] = t % 3 == 0;
        const bool is_target = targets.items[t] == word;
        const double chance = 1 / (1 + exp(other.items[t] - own.items[t]));
        expected -= log(is_target ? chance : 1 - chance) / TOKENS;
        expected_grad.items[t] = (chance - is_target) / TOKENS;
    }
    const tess_tensor logits = upload(own, TESS_F32), grad = upload(other, TESS_F32);
    const tess_tensor wanted = upload(targets, TESS_I32);
    tess_tp_loss *loss = NULL;
    ALL_OK(tess_tp_loss_create(tp, head, TESS_IGNORE_INDEX, NULL, &loss));
    EXPECT_OK(tess_tp_loss_begin(loss, &wanted, 1));
    EXPECT_OK(tess_tp_cross_entropy(loss, &logits, &wanted, &grad));
    EXPECT_OK(tess_tp_loss_end(loss));
    EXPECT_OK(tess_tp_loss_read(loss, &mean, NULL));
    EXPECT_NEAR(mean, expected, 1e-6);
    expect_matrix(&grad, expected_grad, tolerance_of(TESS_F32), "logits_grad");
    expect_matrix(&logits, own, 0, "logits");
    tess_tp_loss_release(&loss);
    tess_dtensor_release(&head);
    tess_tp_release(&tp);
}

/* Ranks have (loss sum, tokens) of (3, 1), (3, 3) in two micro-batches, (0, 0) with only an ignored
 * token, and no batch at all. */
static void the_mean_weighs_tokens_not_ranks(void **state) {
    tess_mesh *mesh = test_mesh(4, 1);
    tess_tp *tp = make_tp(mesh, false);
    tess_dtensor *head = vocabulary_of(tp, 2);
    const values batches[4][2] = {
        {VALUES(0)}, {VALUES(0, 0), VALUES(0)}, {VALUES(TESS_IGNORE_INDEX)}};
    const int32_t count = (int32_t[]){1, 2, 1, 0}[test_rank()];
    const tess_tensor targets[] = {ids_of(batches[test_rank()][0]),
                                   ids_of(batches[test_rank()][1])};
    const double token_loss = test_rank() == 0 ? 3 : 1, rival = log(exp(token_loss) - 1);

    tess_tp_loss_opts opts = TESS_TP_LOSS_OPTS(.grad_scale = 4);
    tess_tp_loss *loss = NULL;
    ALL_OK(tess_mesh_axis_group(mesh, "dp", &opts.data_group));
    ALL_OK(tess_tp_loss_create(tp, head, TESS_IGNORE_INDEX, &opts, &loss));
    for (int step = 0; step < 2; step++) {
        EXPECT_OK(tess_tp_loss_begin(loss, targets, count));
        for (int32_t i = 0; i < count; i++) {
            const matrix rows = {targets[i].shape.dims[0], 2, (double[]){0, rival, 0, rival}};
            const tess_tensor logits = upload(rows, TESS_F32);
            EXPECT_OK(tess_tp_cross_entropy(loss, &logits, &targets[i], &logits));
            EXPECT_NEAR(read_values(&logits)[1], test_rank() == 2 ? 0 : 1 - exp(-token_loss), 1e-6);
        }
        EXPECT_OK(tess_tp_loss_end(loss));
        const double *result = test_to_host(tess_tp_loss_device(loss), 2 * sizeof(double));
        EXPECT_NEAR(result[0], 1.5, 1e-6);
        EXPECT_NEAR(result[1], 4, 0);
    }
    tess_tp_loss_release(&loss);
    tess_dtensor_release(&head);
    tess_tp_release(&tp);
}

/* loss = sum(W[1]) + sum(W @ [1, 2]) */
static void a_tied_weight_gets_both_gradients(void **state) {
    tess_tp *tp = make_tp(test_mesh(2, 2), false);
    tess_dtensor *weight = vocabulary_of(tp, 5);
    const tess_shape *shape = &tess_dtensor_local(weight)->shape;
    double ones[] = {1, 1, 1};
    const tess_tensor grad = device_tensor(*shape, TESS_F32, NULL), ids = ids_of(VALUES(1));
    const tess_tensor x = upload((matrix){1, 2, (double[]){1, 2}}, TESS_F32);
    const tess_tensor embedded_grad = upload((matrix){1, 2, ones}, TESS_F32);
    const tess_tensor logits_grad = upload((matrix){1, shape->dims[0], ones}, TESS_F32);
    const tess_tp_linear head =
        TESS_TP_LINEAR(.weight = weight, .input = &x, .output_grad = &logits_grad,
                       .weight_grad = {&grad, .add = true});
    EXPECT_OK(
        tess_tp_embedding_backward(tp, weight, &ids, &embedded_grad, (tess_tp_result){&grad}));
    EXPECT_OK(tess_tp_column_backward(tp, &head));
    expect_values(&grad, test_rank() % 2 == 0 ? VALUES(1, 2, 2, 3, 1, 2) : VALUES(1, 2, 1, 2));
    tess_dtensor_release(&weight);
    tess_tp_release(&tp);
}

static void replicated_kv_heads_sum_their_gradients(void **state) {
    tess_tp *tp = make_tp(test_mesh(1, 4), false);
    const tess_part heads = {NULL, 2, 1, 2, true};
    tess_dtensor *weight =
        styled(tp, (tess_tp_rule){"w", TESS_TP_COLUMN, 1, &heads}, (tess_shape)TESS_SHAPE(2, 1));
    const tess_box *box = &tess_dtensor_sharded(weight)->pieces[0].box;
    EXPECT(box->start[0] == test_rank() / 2 && box->size[0] == 1);
    const tess_tensor grad = upload((matrix){1, 1, &(double){test_rank() + 1}}, TESS_F32);
    EXPECT_OK(tess_dtensor_sum_partial_grad(weight, test_stream(), &grad));
    expect_values(&grad, test_rank() < 2 ? VALUES(3) : VALUES(7));

    double squares = box->replica == 0 ? pow(read_values(&grad)[0], 2) : 0;
    EXPECT_OK(tess_group_host_all_reduce(tess_mesh_group(tess_tp_mesh(tp)), &squares, 1, TESS_SUM));
    EXPECT_NEAR(squares, 58, 0);
    tess_dtensor_release(&weight);
    tess_tp_release(&tp);
}

/* The replicated part lies in strided columns, beside a part that differs in width. */
static void replicated_columns_sum_their_gradients(void **state) {
    const tess_part parts[] = {{"q", 1}, {"k", 1, 0, 1, true}};
    const tess_layout layout = {TESS_SHAPE(2, 2), {TESS_SHARD_PARTS}, parts, 2, 1};
    const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.partial_grads = true);
    tess_dtensor *param = NULL;
    ALL_OK(tess_dtensor_create_meta(test_mesh(4, 1), &layout, TESS_F32, &opts, &param));
    const tess_tensor grad =
        device_tensor(tess_dtensor_local(param)->shape, TESS_F32, (double[]){1, 10, 100, 1000});
    EXPECT_OK(tess_dtensor_sum_partial_grad(param, test_stream(), &grad));
    expect_values(&grad, test_rank() == 0 ? VALUES(1, 13, 100, 1030) : VALUES(13, 1030));
    tess_dtensor_release(&param);

    /* FSDP's cuts of the two different TP pieces do not line up. */
    const tess_part rows[] = {{"q", 1}, {"k", 5, 0, 1, true}};
    const tess_layout cut = {TESS_SHAPE(6), {TESS_SHARD_ORDERED(0, 1), TESS_SHARD_PARTS}, rows, 2};
    tess_group *group = NULL;
    ALL_OK(tess_dtensor_create_meta(test_mesh(2, 2), &cut, TESS_F32, &opts, &param));
    EXPECT_ERROR(tess_dtensor_replica_group(param, 1, &group), TESS_ERR_UNSUPPORTED,
                 "cut in different places");
    tess_dtensor_release(&param);
}

static void norm_weights_sum_their_gradients_under_sequence_parallelism(void **state) {
    for (int sequence = 0; sequence < 2; sequence++) {
        tess_tp *tp = make_tp(test_mesh(2, 2), sequence);
        const tess_shape shape = TESS_SHAPE(2);
        tess_dtensor *norm = styled(tp, (tess_tp_rule){"w", TESS_TP_SEQUENCE}, shape);
        tess_dtensor *shared = styled(tp, (tess_tp_rule){"w", TESS_TP_SHARED}, shape);
        EXPECT(tess_dtensor_has_partial_grads(norm) == sequence);
        EXPECT(tess_dtensor_has_partial_grads(shared));
        const values local = test_rank() % 2 == 0 ? VALUES(1, 2) : VALUES(3, 4);
        const tess_tensor grad = device_tensor(shape, TESS_F32, local.items);
        EXPECT_OK(tess_dtensor_sum_partial_grad(norm, test_stream(), &grad));
        expect_values(&grad, sequence ? VALUES(4, 6) : local);
        tess_dtensor_release(&norm);
        tess_dtensor_release(&shared);
        tess_tp_release(&tp);
    }
}

static void norm_replicas_stay_bit_equal(void **state) {
    enum { WIDTH = 33 };
    tess_tp *tp = make_tp(test_mesh(1, 4), true);
    const tess_shape shape = TESS_SHAPE(WIDTH);
    tess_dtensor *norm = styled(tp, (tess_tp_rule){"w", TESS_TP_SEQUENCE}, shape);
    const tess_tensor *weight = tess_dtensor_local(norm);
    for (int step = 0; step < 10; step++) {
        const matrix partial = seeded(4 * step + test_rank(), 1, WIDTH);
        for (int i = 0; i < WIDTH; i++)
            partial.items[i] /= 3 + test_rank(); /* so that sums round */
        const tess_tensor grad = device_tensor(shape, TESS_F32, partial.items);
        EXPECT_OK(tess_dtensor_sum_partial_grad(norm, test_stream(), &grad));
        EXPECT_OK(
            tess_op_add(test_stream(), weight->data, TESS_F32, grad.data, TESS_F32, WIDTH, -0.1));
    }
    double *first = read_values(weight);
    EXPECT_OK(tess_group_host_broadcast(tess_context_group(test_context()), first,
                                        WIDTH * sizeof *first, 0));
    EXPECT(first[0] != 0);
    expect_values(weight, (values){first, WIDTH});
    tess_dtensor_release(&norm);
    tess_tp_release(&tp);
}

static const tess_tp_param llama[] = {{"embed_tokens.weight", TESS_SHAPE(11, 8)},
                                      {"layers.3.input_layernorm.weight", TESS_SHAPE(8)},
                                      {"layers.3.self_attn.qkv_proj.weight", TESS_SHAPE(16, 8)},
                                      {"layers.3.self_attn.qkv_proj.bias", TESS_SHAPE(16)},
                                      {"layers.3.self_attn.o_proj.weight", TESS_SHAPE(8, 8)},
                                      {"layers.3.self_attn.o_proj.bias", TESS_SHAPE(8)},
                                      {"temperature"}};
enum { LLAMA_COUNT = TESS_COUNT_OF(llama) };

static void a_plan_gives_layouts_and_part_names(void **state) {
    const int32_t head_size = 2, kv_heads = 2;
    const tess_part qkv[] = {
        {.name = "q_proj", .size = 8, .granule = head_size, .groups = kv_heads},
        {.name = "k_proj", .size = 4, .granule = head_size, .groups = kv_heads, .replicate = true},
        {.name = "v_proj", .size = 4, .granule = head_size, .groups = kv_heads, .replicate = true},
    };
    const tess_part heads[] = {{.size = 8, .granule = head_size, .groups = kv_heads}};
    const tess_tp_rule rules[] = {
        {"embed_tokens", TESS_TP_VOCABULARY},
        {"layers.*.self_attn.qkv_proj", TESS_TP_COLUMN, 3, qkv},
        {"layers.*.self_attn.o_proj", TESS_TP_ROW, 1, heads},
        {"*norm.weight", TESS_TP_SEQUENCE},
    };
    tess_tp_plan *plan = NULL;
    ALL_OK(tess_tp_plan_create(rules, 4, llama, LLAMA_COUNT, &plan));
    const tess_placement_kind kinds[] = {TESS_PLACE_SHARD,       TESS_PLACE_REPLICATE,
                                         TESS_PLACE_SHARD_PARTS, TESS_PLACE_SHARD_PARTS,
                                         TESS_PLACE_SHARD_PARTS, TESS_PLACE_REPLICATE,
                                         TESS_PLACE_REPLICATE};
    for (int i = 0; i < LLAMA_COUNT; i++) {
        EXPECT(tess_tp_plan_layout(plan, i)->placements[0].kind == kinds[i]);
    }
    EXPECT(
        !strcmp(tess_tp_plan_layout(plan, 2)->parts[1].name, "layers.3.self_attn.k_proj.weight"));
    EXPECT(!strcmp(tess_tp_plan_layout(plan, 3)->parts[2].name, "layers.3.self_attn.v_proj.bias"));
    EXPECT(tess_tp_plan_layout(plan, 4)->part_dim == 1);
    EXPECT(tess_tp_plan_layout(plan, 4)->parts[0].name == NULL);
    EXPECT(tess_tp_plan_layout(plan, LLAMA_COUNT) == NULL);
    tess_tp_plan_release(&plan);
}

static void expect_bad_rule(tess_tp_rule rule, tess_status status, const char *text) {
    const tess_tp_rule rules[] = {{"embed*", TESS_TP_VOCABULARY}, rule};
    tess_tp_plan *plan = NULL;
    EXPECT_ERROR(tess_tp_plan_create(rules, 2, llama, LLAMA_COUNT, &plan), status, text);
    EXPECT(plan == NULL);
}

static void bad_rules_are_named(void **state) {
    const tess_part replicated = {NULL, 8, 0, 2, true};
    expect_bad_rule((tess_tp_rule){"*.up_proj", TESS_TP_COLUMN}, TESS_ERR_NOT_FOUND,
                    "\"*.up_proj\" matches no parameter");
    expect_bad_rule((tess_tp_rule){"embed_tokens", TESS_TP_ROW}, TESS_ERR_ARGUMENT,
                    "earlier rules take all");
    expect_bad_rule((tess_tp_rule){"temperature", TESS_TP_COLUMN}, TESS_ERR_ARGUMENT,
                    "neither a weight nor a bias");
    expect_bad_rule((tess_tp_rule){"*qkv_proj", TESS_TP_COLUMN, 1, &replicated}, TESS_ERR_ARGUMENT,
                    "qkv_proj.weight\" under rule \"*qkv_proj\": the parts' sizes add up to 8");
    expect_bad_rule((tess_tp_rule){"*o_proj", TESS_TP_ROW, 1, &replicated}, TESS_ERR_ARGUMENT,
                    "cannot replicate");
    expect_bad_rule((tess_tp_rule){"*o_proj", TESS_TP_ROW_TRANSPOSED, 1, &replicated},
                    TESS_ERR_ARGUMENT, "cannot replicate");
    expect_bad_rule((tess_tp_rule){"*o_proj", TESS_TP_ROW, 0, &replicated}, TESS_ERR_ARGUMENT,
                    "part_count is 0");
}

static void bad_set_up_is_named_on_every_rank(void **state) {
    tess_mesh *mesh = test_mesh(2, 2);
    tess_tp *tp = NULL;
    EXPECT_ERROR(tess_tp_create(mesh, "model", NULL, &tp), TESS_ERR_NOT_FOUND, "model");
    tess_tp_opts opts = TESS_TP_OPTS(.sequence_parallel = true, .max_tokens = 8,
                                     .max_width = test_rank() == 3 ? 0 : 8);
    EXPECT_ERROR(tess_tp_create(mesh, "tp", &opts, &tp), TESS_ERR_ARGUMENT, "max_width");
    opts.max_width = test_rank() == 3 ? INT64_MAX : 8;
    EXPECT_ERROR(tess_tp_create(mesh, "tp", &opts, &tp), TESS_ERR_ARGUMENT, "9223372036854775807");
    opts = (tess_tp_opts)TESS_TP_OPTS(.chunks = -1);
    EXPECT_ERROR(tess_tp_create(mesh, "tp", &opts, &tp), TESS_ERR_ARGUMENT, "chunks is negative");
    opts.chunks = test_rank() == 3 ? 2 : 3;
    EXPECT_ERROR(tess_tp_create(mesh, "tp", &opts, &tp), TESS_ERR_MISMATCH, "tess_tp_create");
    EXPECT(tp == NULL);
}

static void layers_refuse_what_does_not_fit(void **state) {
    tess_tp *tp = make_tp(test_mesh(2, 2), true);
    tess_dtensor *weight = vocabulary_of(tp, 6);
    const tess_tensor x = upload(zeros(2, 2), TESS_F32), y = upload(zeros(4, 3), TESS_F32);
    const tess_tensor long_x = upload(zeros(5, 2), TESS_F32),
                      long_y = upload(zeros(10, 3), TESS_F32);
    const tess_tensor half_x = upload(zeros(2, 2), TESS_F16), ids = ids_of(VALUES(0, 1, 2, 3));
    tess_tp_linear args = TESS_TP_LINEAR(.weight = weight, .input = &x, .output = {&y});
    EXPECT_OK(tess_tp_column_forward(tp, &args));
    EXPECT_ERROR(tess_tp_row_forward(tp, &args), TESS_ERR_ARGUMENT, "sharded on dimension 1");
    args.input = &half_x;
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_ARGUMENT, "input is f16");
    args.input = &long_x;
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_ARGUMENT,
                 "input has shape [5, 2], expected 2 rows of 2");
    args.output.tensor = &long_y;
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_ARGUMENT, "raise max_tokens");
    EXPECT_ERROR(tess_tp_embedding_forward(tp, weight, &x, &x), TESS_ERR_ARGUMENT, "expected i32");

    tess_tp_loss *loss = NULL;
    ALL_OK(tess_tp_loss_create(tp, weight, TESS_IGNORE_INDEX, NULL, &loss));
    EXPECT_ERROR(tess_tp_cross_entropy(loss, &y, &ids, NULL), TESS_ERR_STATE, "tess_tp_loss_begin");
    EXPECT_OK(tess_tp_loss_begin(loss, &ids, 1));
    EXPECT_ERROR(tess_tp_cross_entropy(loss, &x, &ids, NULL), TESS_ERR_ARGUMENT, "4 rows of 3");
    EXPECT_ERROR(tess_tp_loss_read(loss, NULL, NULL), TESS_ERR_STATE, "tess_tp_loss_end");
    tess_tp_loss_release(&loss);

    const tess_part shared = {NULL, 2, 0, 1, true};
    const tess_layout repeated = {TESS_SHAPE(5, 2), {TESS_SHARD_PARTS}, &shared, 1, 1};
    tess_dtensor *row = NULL;
    ALL_OK(tess_dtensor_from_local(tess_tp_mesh(tp), &repeated, &long_x, NULL, &row));
    EXPECT_ERROR(tess_tp_row_forward(tp, &(tess_tp_linear)TESS_TP_LINEAR(.weight = row)),
                 TESS_ERR_ARGUMENT, "replicated part");
    tess_dtensor_release(&row);

    EXPECT_OK(tess_dtensor_bind(weight, NULL));
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_STATE, "without storage");
    tess_dtensor_release(&weight);
    tess_tp_release(&tp);
}

static void layers_refuse_what_would_be_silently_wrong(void **state) {
    tess_tp *tp = make_tp(test_mesh(2, 2), false);
    const tess_part parts[] = {{"gate", 2}, {"up", 2}};
    const tess_tp_rule fused = {"w", TESS_TP_COLUMN, 2, parts}, plain = {"w", TESS_TP_COLUMN};
    tess_dtensor *weight = styled(tp, fused, (tess_shape)TESS_SHAPE(4, 2));
    tess_dtensor *bias = styled(tp, fused, (tess_shape)TESS_SHAPE(4));
    tess_dtensor *plain_bias = styled(tp, plain, (tess_shape)TESS_SHAPE(4));
    const tess_tensor x = upload(zeros(3, 2), TESS_F32), y = upload(zeros(3, 2), TESS_F32);
    const tess_tensor dw = upload(zeros(2, 2), TESS_F32);
    tess_tp_linear args =
        TESS_TP_LINEAR(.weight = weight, .bias = bias, .input = &x, .output = {&y},
                       .output_grad = &y, .input_grad = {&x}, .weight_grad = {&dw});
    EXPECT_OK(tess_tp_column_forward(tp, &args));
    EXPECT_ERROR(tess_tp_column_backward(tp, &args), TESS_ERR_ARGUMENT,
                 "input overlaps input_grad");
    args.weight_grad.tensor = NULL; /* the input is then not read, and may be overwritten */
    EXPECT_OK(tess_tp_column_backward(tp, &args));
    args.output.tensor = &x;
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_ARGUMENT, "input overlaps output");
    args.output.tensor = &y;
    args.workspace = x.data;
    args.workspace_bytes = 16;
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_ARGUMENT, "input overlaps workspace");
    args.workspace = (float *)dw.data + 1;
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_ARGUMENT, "not on 16 bytes");
    args.workspace_bytes = 0;
    args.output = (tess_tp_result){&y, .reserved = 1};
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_UNSUPPORTED, "output sets `reserved`");
    args.bias = plain_bias;
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_ARGUMENT, "bias is not cut like");

    const tess_tp_rule flipped = {"w", TESS_TP_COLUMN_TRANSPOSED, 2, parts};
    tess_dtensor *in_by_out = styled(tp, flipped, (tess_shape)TESS_SHAPE(2, 4));
    args.weight = in_by_out;
    args.output.reserved = 0;
    EXPECT_ERROR(tess_tp_column_forward(tp, &args), TESS_ERR_ARGUMENT, "bias is not cut like");
    args.bias = bias;
    EXPECT_OK(tess_tp_column_forward(tp, &args));
    EXPECT_ERROR(tess_tp_row_forward(tp, &args), TESS_ERR_ARGUMENT, "0 (style ROW_TRANSPOSED)");
    EXPECT_ERROR(tess_tp_embedding_forward(tp, in_by_out, &x, &y), TESS_ERR_ARGUMENT, "transposed");
    tess_dtensor_release(&in_by_out);

    tess_dtensor *head = vocabulary_of(tp, 5);
    tess_tp_loss *loss = NULL;
    const tess_tp_loss_opts everyone =
        TESS_TP_LOSS_OPTS(.data_group = tess_context_group(test_context()));
    EXPECT_ERROR(tess_tp_loss_create(tp, head, TESS_IGNORE_INDEX, &everyone, &loss),
                 TESS_ERR_ARGUMENT, "data_group includes rank 1");
    tess_dtensor_release(&head);
    tess_dtensor_release(&plain_bias);
    tess_dtensor_release(&bias);
    tess_dtensor_release(&weight);
    tess_tp_release(&tp);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(an_uneven_vocabulary_is_not_padded),
        RANK_TEST(the_loss_takes_any_number_of_tokens),
        RANK_TEST(the_mean_weighs_tokens_not_ranks),
        RANK_TEST(a_tied_weight_gets_both_gradients),
        RANK_TEST(replicated_kv_heads_sum_their_gradients),
        RANK_TEST(replicated_columns_sum_their_gradients),
        RANK_TEST(norm_weights_sum_their_gradients_under_sequence_parallelism),
        RANK_TEST(norm_replicas_stay_bit_equal),
        RANK_TEST(a_plan_gives_layouts_and_part_names),
        RANK_TEST(bad_rules_are_named),
        RANK_TEST(bad_set_up_is_named_on_every_rank),
        RANK_TEST(layers_refuse_what_does_not_fit),
        RANK_TEST(layers_refuse_what_would_be_silently_wrong),
    };
    return RUN_RANK_TESTS(tests);
}
