/* Attention between its projections, on one rank or along "cp". */
#include "dtensor/nn/cp.h"

#include <math.h>
#include <stdlib.h>
#include <tessera/sdpa.h>

struct tess_sdpa {
    tess_sdpa *next;
    tess_attention *path;
    tess_attention_shape shape; /* of whole samples */
    int64_t lse;                /* its offset in saved memory */
    tess_cp_plan cp;            /* has no carrier unless samples are split */
};

typedef struct common {
    tess_sdpa *declared;
    tess_cp_carrier carrier;
} common;

static void release(void *state) {
    common *all = state;
    tess_cp_carrier_release(&all->carrier);
    for (tess_sdpa *next; all->declared; all->declared = next) {
        next = all->declared->next;
        free(all->declared);
    }
    free(all);
}

static tess_status find_common(tess_layer_setup *setup, common **out) {
    tess_nn_site *site = tess_nn_site_of(setup);
    *out = site->cp.state;
    if (*out) return TESS_OK;
    TESS_TRY(TESS_NEW(*out, 1));
    site->cp = (tess_nn_common){*out, release};
    if (setup->cp_size == 1 || !setup->context) return TESS_OK;
    return tess_cp_carrier_create(&(*out)->carrier, setup);
}

static tess_status settle(const tess_layer_setup *setup, const tess_sdpa_opts *given,
                          tess_attention_shape *shape) {
    tess_sdpa_opts o;
    TESS_TRY(TESS_IMPORT(tess_sdpa_opts, &o, given));
    TESS_TRY(tess_reserved_check(o.reserved, "tess_sdpa_opts"));
    *shape = (tess_attention_shape){.dtype = setup->dtype,
                                    .causal = o.causal != 0,
                                    .samples = setup->samples,
                                    .queries = setup->whole_length,
                                    .keys = setup->whole_length,
                                    .heads = o.heads,
                                    .kv_heads = o.kv_heads ? o.kv_heads : o.heads,
                                    .head_dim = o.head_dim,
                                    .window = o.window < setup->whole_length ? o.window : 0,
                                    .scale = o.scale ? o.scale : 1 / sqrt((double)o.head_dim)};
    return tess_attention_check(shape);
}

tess_status tess_layer_add_sdpa(tess_layer_setup *setup, const tess_sdpa_opts *opts,
                                tess_sdpa **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(setup);
    const tess_nn_site *site = tess_nn_site_of(setup);
    common *all = NULL;
    tess_sdpa *sdpa = NULL;
    TESS_TRY(find_common(setup, &all));
    TESS_TRY(TESS_NEW(sdpa, 1));
    sdpa->next = all->declared;
    all->declared = sdpa;
    TESS_TRY(settle(setup, opts, &sdpa->shape));
    tess_attention_request request = {sdpa->shape,     setup->device,        site->threads,
                                      site->documents, site->fast_attention, site->exact};
    int64_t lse_numel = setup->samples * setup->length * sdpa->shape.heads;
    if (setup->cp_size > 1) {
        sdpa->cp = tess_cp_declare(setup, &all->carrier, &sdpa->shape);
        request.shape = sdpa->cp.largest;
        /* A stretch of one token runs as a document. */
        request.documents |= setup->whole_length / setup->cp_size < 4;
        lse_numel = sdpa->cp.lse_numel;
    }
    tess_nn_shared *shared = NULL;
    TESS_TRY(tess_nn_share(setup, tess_digest_bytes(1, &request, sizeof request), &shared));
    if (!shared->attention) {
        TESS_TRY(tess_attention_create(setup->context, &request, &shared->attention));
    }
    sdpa->path = shared->attention;
    tess_nn_need_workspace(setup, tess_attention_workspace_bytes(sdpa->path));
    sdpa->lse = tess_nn_take(&setup->saved_bytes, lse_numel * (int64_t)sizeof(float));
    *out = sdpa;
    return TESS_OK;
}

static tess_status take_rows(const tess_sdpa_args *given, tess_attention_args *args) {
    const tess_attention_shape *s = &args->shape;
    const struct {
        const char *name;
        const tess_matrix *from;
        tess_pitched *to;
        int64_t heads;
    } all[] = {{"q", &given->q, &args->q, s->heads},
               {"k", &given->k, &args->k, s->kv_heads},
               {"v", &given->v, &args->v, s->kv_heads},
               {"out", &given->out, &args->out, s->heads},
               {"out_grad", &given->out_grad, &args->dout, s->heads},
               {"q_grad", &given->q_grad, &args->dq, s->heads},
               {"k_grad", &given->k_grad, &args->dk, s->kv_heads},
               {"v_grad", &given->v_grad, &args->dv, s->kv_heads}};
    for (int i = 0; i < (args->backward ? 8 : 4); i++) {
        const tess_matrix *m = all[i].from;
        const int64_t width = all[i].heads * s->head_dim;
        *all[i].to = (tess_pitched){m->data, m->row_stride ? m->row_stride : width};
        if (s->queries == 0) continue;
        if (m->data && m->dtype == s->dtype && !m->transposed && all[i].to->stride >= width)
            continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "attention needs %s as rows of %" PRId64 " in %s",
                         all[i].name, width, tess_dtype_name(s->dtype));
    }
    return TESS_OK;
}

tess_status tess_layer_sdpa(const tess_layer_pass *pass, const tess_sdpa *sdpa,
                            const tess_sdpa_args *args) {
    TESS_REQUIRE(pass);
    TESS_REQUIRE(sdpa);
    tess_sdpa_args given;
    TESS_TRY(TESS_IMPORT(tess_sdpa_args, &given, args));
    if (pass->samples == 0) return TESS_OK;
    tess_attention_args own = {.shape = sdpa->shape,
                               .backward = pass->grads != NULL,
                               .lse = (float *)((char *)pass->saved + sdpa->lse),
                               .workspace = pass->run->workspace,
                               .order = pass->order};
    own.shape.samples = pass->samples;
    own.shape.queries = own.shape.keys = pass->length;
    TESS_TRY(take_rows(&given, &own));
    if (sdpa->cp.carrier) return tess_cp_attend(&sdpa->cp, sdpa->path, pass, &own);
    return tess_attention_run(sdpa->path, pass->stream, &own, pass->document_starts,
                              pass->document_count);
}
