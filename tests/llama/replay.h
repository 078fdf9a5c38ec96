/* Holds a run to what PyTorch did on one process, as tests/oracle/record.py recorded it. */
#ifndef TESS_TESTS_LLAMA_REPLAY_H
#define TESS_TESTS_LLAMA_REPLAY_H

#include "tests/llama/launch.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static inline void expect_series(const run *r, const json_t *recording, const char *key,
                                 double absolute, double relative) {
    const json_t *series = json_object_get(recording, key);
    assert_int_equal(json_array_size(r->lines), json_array_size(series));
    for (size_t i = 0; i < json_array_size(series); i++) {
        const double expected = json_number_value(json_array_get(series, i));
        const double found = figure(r, (int)i + 1, key);
        if (fabs(found - expected) <= absolute + relative * expected) continue;
        fail_msg("step %zu of %s: %s is %.7f, and %.7f in PyTorch", i + 1, r->flags, key, found,
                 expected);
    }
}

/* PyTorch's own f32 and bf16 losses lie closer together than two bf16 runs need to, so no tolerance
 * tells them apart. A bf16 run must also fail the test that the f32 run passes. */
static inline void expect_bf16_rounding(const run *r, const char *name) {
    const char *twin = text_of("%.*s", (int)(strlen(name) - strlen("-bf16")), name);
    const json_t *losses =
        json_object_get(json_object_get(read_json("recordings.json"), twin), "loss");
    assert_int_equal(json_array_size(r->lines), json_array_size(losses));
    for (size_t i = 0; i < json_array_size(losses); i++) {
        const double in_f32 = json_number_value(json_array_get(losses, i));
        if (fabs(figure(r, (int)i + 1, "loss") - in_f32) > 1e-4) return;
    }
    fail_msg("%s gives the losses of f32", r->flags);
}

/* Replays the recording called `name` with more flags, which must not change the results. */
static inline run replay(const char *name, const char *flags) {
    const json_t *recording = json_object_get(read_json("recordings.json"), name);
    assert_non_null(recording);
    if (!exists(text_of("%s.model", name))) {
        char changes[512] = {0};
        json_dumpb(json_object_get(recording, "config"), changes, sizeof changes - 1, 0);
        derive_model(text_of("%s.model", name),
                     json_string_value(json_object_get(recording, "model")), changes, true);
    }
    const run r = train("--model %s.model --data %s.model/tokens.bin %s %s", name, name,
                        json_string_value(json_object_get(recording, "flags")), flags);
    const bool bf16 = strstr(r.flags, "--dtype bf16");
    const bool muon = strstr(r.flags, "muon"); /* it orthogonalizes in bf16 */
    expect_series(&r, recording, "loss", bf16 ? 1e-2 : muon ? 5e-3 : 1e-4, 0);
    if (bf16) expect_bf16_rounding(&r, name);
    expect_series(&r, recording, "grad_norm", 0, bf16 || muon ? 2e-2 : 1e-3);
    if (json_object_get(recording, "val_loss")) expect_series(&r, recording, "val_loss", 1e-4, 0);
    if (json_object_get(recording, "imbalance"))
        expect_series(&r, recording, "imbalance", bf16 ? 0.2 : 1e-6, 0);
    const int steps = (int)json_array_size(r.lines);
    for (int step = 3; step <= steps; step++) assert_true(figure(&r, step, "allocations") == 0);
    return r;
}

/* The same where a missing wait gives a wrong number, with every collective compared. */
static inline void replay_delayed(const char *name, const char *flags) {
    setenv("TESSERA_STREAMS", "delayed", 1);
    setenv("TESSERA_CHECK", "1", 1);
    replay(name, flags);
    unsetenv("TESSERA_STREAMS");
    unsetenv("TESSERA_CHECK");
}

#endif
