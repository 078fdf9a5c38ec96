/* What FSDP costs for each unit when the units do no work, as a Markdown table.
 *
 *     bench_overhead [--repeats N]
 *
 * A unit has four parameters of 16 elements. Forward begins and ends its phase and asks for each
 * value; backward asks for each gradient too. The table gives medians on one rank. */
#include "dtensor/core/util.h"
#include "tests/bench/timing.h"

#include <tessera/optim.h>

enum { PARAMS = 4, NUMEL = 16, WARM_UP = 3 };
enum { FORWARD, BACKWARD, OPTIMIZER, PHASES };

static tess_fsdp *build(tess_mesh *mesh, const tess_fsdp_opts *opts, int32_t units) {
    tess_tensor deferred = {NULL, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(NUMEL)};
    tess_fsdp *fsdp = NULL;
    must(tess_fsdp_create(mesh, "dp", opts, &fsdp));
    for (int32_t u = 0; u < units; u++) {
        char names[PARAMS][32];
        tess_param_spec specs[PARAMS];
        for (int p = 0; p < PARAMS; p++) {
            snprintf(names[p], sizeof names[p], "%d.%d", u, p);
            specs[p] = (tess_param_spec)TESS_PARAM_SPEC(.name = names[p], .param = &deferred);
        }
        must(tess_fsdp_add_unit(fsdp, names[0], specs, PARAMS, NULL, NULL));
    }
    must(tess_fsdp_prepare(fsdp));
    return fsdp;
}

static void run_phase(int phase, tess_fsdp *fsdp, tess_optim *optim, int32_t units) {
    if (phase == OPTIMIZER) {
        must(tess_optim_step(optim));
        return;
    }
    for (int32_t u = 0; u < units; u++) {
        tess_unit *unit = tess_fsdp_unit(fsdp, phase == FORWARD ? u : units - 1 - u);
        must((phase == FORWARD ? tess_unit_pre_forward : tess_unit_pre_backward)(unit));
        for (int32_t p = 0; p < PARAMS; p++) {
            tess_view view;
            must(tess_param_value(tess_unit_param(unit, p), &view));
            if (phase == BACKWARD) must(tess_param_grad_zeroed(tess_unit_param(unit, p), &view));
        }
        must((phase == FORWARD ? tess_unit_post_forward : tess_unit_post_backward)(unit));
    }
    if (phase == BACKWARD) must(tess_fsdp_end_backward(fsdp));
}

static void measure(tess_mesh *mesh, const tess_fsdp_opts *opts, int32_t units, int64_t repeats) {
    static double seconds[PHASES][MOST_REPEATS];
    const double start = tess_clock_seconds();
    tess_fsdp *fsdp = build(mesh, opts, units);
    tess_optim *optim = NULL;
    must(tess_optim_create(fsdp, &(tess_optim_group)TESS_OPTIM_GROUP(.lr = 1e-3), 1, NULL, &optim));
    const double setup = tess_clock_seconds() - start;

    for (int64_t i = -WARM_UP; i < repeats; i++) {
        for (int phase = 0; phase < PHASES; phase++) {
            const double before = tess_clock_seconds();
            run_phase(phase, fsdp, optim, units);
            must(tess_context_sync(tess_mesh_context(mesh)));
            seconds[phase][tess_max(i, 0)] = tess_clock_seconds() - before;
        }
    }
    printf("| %s | %s | %d |", tess_dtype_name(opts->param_dtype),
           opts->storage == TESS_STORAGE_FLAT ? "flat" : "per-param", units);
    for (int phase = 0; phase < PHASES; phase++)
        printf(" %.2f |", median(seconds[phase], repeats) / units * 1e6);
    printf(" %.1f |\n", setup / units * 1e6);
    tess_optim_release(&optim);
    tess_fsdp_release(&fsdp);
}

int main(int argc, char **argv) {
    static const int32_t counts[] = {200, 1000, 2000, 4000};
    static const tess_fsdp_opts settings[] = {
        TESS_FSDP_OPTS(.param_dtype = TESS_F32), TESS_FSDP_OPTS(.param_dtype = TESS_BF16),
        TESS_FSDP_OPTS(.storage = TESS_STORAGE_FLAT, .param_dtype = TESS_BF16)};
    int64_t repeats = 51;
    const option options[] = {{"--repeats", &repeats, MOST_REPEATS}};
    parse_options(argc, argv, options, TESS_COUNT_OF(options));

    tess_context *context = NULL;
    tess_mesh *mesh = NULL;
    must(tess_context_create(NULL, &context));
    must(tess_mesh_create(context, &(tess_axis){"dp", 1}, 1, NULL, &mesh));
    puts("| compute | storage | units | forward, us a unit | backward | optimizer | set-up |\n"
         "| --- | --- | ---: | ---: | ---: | ---: | ---: |");
    for (size_t s = 0; s < TESS_COUNT_OF(settings); s++)
        for (size_t c = 0; c < TESS_COUNT_OF(counts); c++)
            measure(mesh, &settings[s], counts[c], repeats);
    tess_mesh_release(&mesh);
    must(tess_context_destroy(&context));
    return 0;
}
