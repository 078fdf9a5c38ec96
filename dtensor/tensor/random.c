/* Random fills of sharded tensors. The generator itself is a back-end kernel. */
#include "dtensor/runtime/runtime.h"
#include "dtensor/tensor/shards.h"

#include <math.h>
#include <tessera/random.h>

static tess_status check_piece(const tess_piece *piece, const tess_shape *shape, int64_t index) {
    TESS_TRY(tess_box_check_inside(&piece->box, shape, index));
    if (!piece->data && tess_box_numel(&piece->box) > 0) {
        return TESS_FAIL(TESS_ERR_STATE, "the tensor to fill has no storage");
    }
    return TESS_OK;
}

static tess_status fill(tess_stream *stream, tess_rng *rng, const tess_sharded_tensor *tensor,
                        tess_random_kind kind, float a, float b) {
    TESS_TRY(tess_dtype_check(tensor->dtype, "the tensor to fill"));
    TESS_TRY(tess_shape_check(&tensor->shape, "the tensor to fill", NULL));
    if (kind != TESS_RANDOM_BERNOULLI && !tess_dtype_is_float(tensor->dtype)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "this fill needs a floating-point type, not %s",
                         tess_dtype_name(tensor->dtype));
    }
    if (tensor->piece_count > 0) TESS_REQUIRE(tensor->pieces);
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        TESS_TRY(check_piece(&tensor->pieces[i], &tensor->shape, i));
    }

    const tess_box whole = tess_box_whole(&tensor->shape);
    tess_random_args args = {
        .dtype = tensor->dtype, .kind = kind, .a = a, .b = b, .seed = rng->seed, .draw = rng->draw};
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        if (!tess_strided_plan(&tensor->pieces[i].box, &whole, &args.walk)) continue;
        args.dst = tensor->pieces[i].data;
        TESS_TRY(tess_kernels(stream, tensor->memory)->random(stream, &args));
    }
    rng->draw++;
    return TESS_OK;
}

tess_status tess_random_uniform(tess_stream *stream, tess_rng *rng,
                                const tess_sharded_tensor *tensor, float low, float high) {
    TESS_REQUIRE(stream);
    TESS_REQUIRE(rng);
    TESS_REQUIRE(tensor);
    if (!(low <= high) || !isfinite(high - low)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "[%g, %g) is not a finite range", low, high);
    }
    return fill(stream, rng, tensor, TESS_RANDOM_UNIFORM, low, high);
}

tess_status tess_random_normal(tess_stream *stream, tess_rng *rng,
                               const tess_sharded_tensor *tensor, float mean, float deviation) {
    TESS_REQUIRE(stream);
    TESS_REQUIRE(rng);
    TESS_REQUIRE(tensor);
    if (!isfinite(mean) || !isfinite(deviation) || deviation < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "no normal distribution has mean %g and deviation %g",
                         mean, deviation);
    }
    return fill(stream, rng, tensor, TESS_RANDOM_NORMAL, mean, deviation);
}

tess_status tess_random_dropout_mask(tess_stream *stream, tess_rng *rng,
                                     const tess_sharded_tensor *tensor, float drop) {
    TESS_REQUIRE(stream);
    TESS_REQUIRE(rng);
    TESS_REQUIRE(tensor);
    if (!(drop >= 0 && drop <= 1)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the drop probability %g is not in [0, 1]", drop);
    }
    const float keep = 1 - drop;
    const float kept = tess_dtype_is_float(tensor->dtype) && keep > 0 ? 1 / keep : 1;
    return fill(stream, rng, tensor, TESS_RANDOM_BERNOULLI, keep, kept);
}
