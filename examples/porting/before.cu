/* A trainer for one GPU, before it adopts Tessera.    porting_before STEPS */
#include "engine.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: porting_before STEPS\n");
        return 2;
    }
    memory_pool pool = {};
    engine e = engine_create(&pool, BATCH);

    float *weights[LAYERS], *grads[LAYERS], *moments[LAYERS];
    for (int i = 0; i < LAYERS; i++) {
        weights[i] = (float *)pool_alloc(&pool, sizeof(float) * WEIGHTS);
        grads[i] = (float *)pool_alloc(&pool, sizeof(float) * WEIGHTS);
        moments[i] = (float *)pool_alloc(&pool, sizeof(float) * WEIGHTS * 2);
        engine_init_weight(&e, i, weights[i]);
    }

    for (int step = 0; step < strtol(argv[1], NULL, 10); step++) {
        engine_load(&e, step * BATCH);
        for (int i = 0; i < LAYERS; i++) engine_forward(&e, i, weights[i]);
        const double loss = engine_loss(&e, 1.0F / (BATCH * WIDTH));
        for (int i = LAYERS - 1; i >= 0; i--) engine_backward(&e, i, weights[i], grads[i], false);
        for (int i = 0; i < LAYERS; i++) {
            engine_adam(&e, weights[i], grads[i], moments[i], step + 1, 0.03F);
        }
        printf("step %d loss %.6f\n", step + 1, loss / (BATCH * WIDTH));
    }

    engine_destroy(&e);
    pool_destroy(&pool);
    return 0;
}
