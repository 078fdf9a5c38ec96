/* A user's list of patterns for parameters, as tess_model_opts describes it. */
#ifndef TESS_DTENSOR_NN_PATTERNS_H
#define TESS_DTENSOR_NN_PATTERNS_H

#include "dtensor/core/util.h"

typedef struct tess_patterns {
    char *text; /* the patterns, each ended by a NUL */
    bool *used;
    int32_t count;
} tess_patterns;

/* `list` may be NULL. Release `patterns` after a failure too. */
tess_status tess_patterns_create(tess_patterns *patterns, const char *list);
void tess_patterns_release(tess_patterns *patterns);

/* Whether any pattern matches. Those that do are marked as used. */
bool tess_patterns_select(tess_patterns *patterns, const char *name);

/* Fails if a pattern has matched nothing, saying that it matches no `what`. */
tess_status tess_patterns_check_used(const tess_patterns *patterns, const char *what);

#endif
