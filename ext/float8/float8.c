/* A matrix's one statistic is its largest magnitude, which stands for its scale. Every rank has it
 * before a gather, so only the codes travel. */
#include <tessera/float8.h>
#include <tessera/ops.h>

static tess_status describe(void *self, tess_ext_form *form) {
    (void)self;
    if (form->shape.ndim != 2 || !tess_dtype_is_float(form->compute_dtype)) return TESS_OK;
    form->compute_dtype = TESS_F8_E4M3;
    form->wires[0] = (tess_ext_wire){"codes", TESS_F8_E4M3, 1};
    form->wire_count = 1;
    form->statistic_count = 1;
    return TESS_OK;
}

static tess_status statistics(void *self, const tess_ext_call *call,
                              const tess_ext_blocks *blocks) {
    (void)self;
    return tess_op_absmax(call->stream, call->statistics, blocks->values, blocks->dtype,
                          blocks->count);
}

static tess_status pre_gather(void *self, const tess_ext_call *call,
                              const tess_ext_blocks *blocks) {
    (void)self;
    return tess_op_quantize(call->stream, blocks->wires[0], TESS_F8_E4M3, blocks->values,
                            blocks->dtype, blocks->count, call->statistics);
}

static tess_status post_unflatten(void *self, const tess_ext_call *call, tess_view_kind kind,
                                  tess_tensor *local, void **param) {
    const tess_ext_hooks *inner = tess_extension_hooks(tess_extension_dtensor());
    const tess_status status = inner->post_unflatten_transform(self, call, kind, local, param);
    if (status != TESS_OK || local->dtype != TESS_F8_E4M3) return status;
    return tess_dtensor_bind_absmax(*param, call->statistics);
}

tess_status tess_float8_create(tess_extension **out) {
    const tess_ext_hooks hooks =
        TESS_EXT_HOOKS(.name = "float8", .inner = tess_extension_dtensor(),
                       .post_unflatten_transform = post_unflatten, .describe = describe,
                       .statistics = statistics, .pre_gather = pre_gather);
    return tess_extension_create(&hooks, out);
}
