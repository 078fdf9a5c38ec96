/* The parts of tess_ext_check: one trial of an extension, and the probes that trials share. */
#ifndef TESS_EXT_CHECK_H
#define TESS_EXT_CHECK_H

#include "ext/extension.h"

/* One sample parameter, bound to the extension under test. */
typedef struct tess_trial {
    tess_extension *extension;
    tess_ext_samples samples;
    tess_ext_site site;
    tess_context *context;
    tess_group *everyone;
    const char *shape_kind; /* "even" and so on */
    tess_shape shape;       /* as asked for */
    void *param;
    tess_ext_binding *binding;
    tess_ext_form form; /* the binding's */
} tess_trial;

/* Shares `status` over the mesh. A failure that is the extension's fault becomes
 * TESS_ERR_MISMATCH, with the hook, the rule and the shape before its message. */
tess_status tess_trial_verdict(const tess_trial *trial, const char *hook, const char *rule,
                               tess_status status);

/* Tries the gather hooks on the binding's form. Collective over the mesh. */
tess_status tess_trial_wires(const tess_trial *trial);

/* Every probe gives global element i of an f32 tensor the value i + 1. Pieces are in device memory.
 */

/* Writes those values into a buffer of `numel` elements, with zeros outside the boxes. Fails if two
 * elements have one place. */
tess_status tess_probe_fill(const tess_trial *trial, void *data, int64_t numel,
                            const tess_box *boxes, int64_t box_count);

/* Checks that the pieces hold those values. */
tess_status tess_probe_values(const tess_trial *trial, const tess_sharded_tensor *tensor);

/* Checks that two local tensors have the same bits. */
tess_status tess_probe_equal(const tess_trial *trial, const tess_tensor *found,
                             const tess_tensor *expected);

/* Checks that the mesh holds each element `copies` times for each of its replicas. Collective over
 * the mesh. */
tess_status tess_probe_coverage(const tess_trial *trial, const tess_sharded_tensor *tensor,
                                int64_t copies);

#endif
