/* How evenly a step's tokens chose their experts. */
#include "dtensor/nn/router.h"
#include "shard/model/model.h"

tess_status tess_model_imbalance(tess_model *model, double *imbalance) {
    TESS_REQUIRE(model);
    TESS_REQUIRE(imbalance);
    return tess_routers_imbalance(model->plan.site.experts.state, tess_mesh_group(model->mesh),
                                  imbalance);
}
