#include "dtensor/nn/patterns.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PATTERN_BYTES = 500 };

tess_status tess_patterns_create(tess_patterns *patterns, const char *list) {
    if (!list) return TESS_OK;
    TESS_TRY(tess_string_copy(list, &patterns->text));
    char *end = patterns->text;
    patterns->count = 1;
    for (; *list; list++) {
        if (*list != ' ') *end++ = (char)(*list == ',' ? 0 : *list);
        patterns->count += *list == ',';
    }
    *end = 0;
    return TESS_NEW(patterns->used, patterns->count);
}

void tess_patterns_release(tess_patterns *patterns) {
    free(patterns->text);
    free(patterns->used);
}

bool tess_patterns_select(tess_patterns *patterns, const char *name) {
    static const char *const around[][2] = {{"", ""}, {"*.", ""}, {"", ".*"}, {"*.", ".*"}};
    bool any = false;
    const char *pattern = patterns->text;
    for (int32_t i = 0; i < patterns->count; i++, pattern += strlen(pattern) + 1) {
        for (size_t j = 0; j < TESS_COUNT_OF(around) && strlen(pattern) <= MAX_PATTERN_BYTES; j++) {
            char whole[MAX_PATTERN_BYTES + 5];
            snprintf(whole, sizeof whole, "%s%s%s", around[j][0], pattern, around[j][1]);
            if (fnmatch(whole, name, 0) == 0) any = patterns->used[i] = true;
        }
    }
    return any;
}

tess_status tess_patterns_check_used(const tess_patterns *patterns, const char *what) {
    const char *pattern = patterns->text;
    for (int32_t i = 0; i < patterns->count; i++, pattern += strlen(pattern) + 1) {
        if (patterns->used[i]) continue;
        return TESS_FAIL(TESS_ERR_NOT_FOUND, "the pattern \"%s\" matches no %s", pattern, what);
    }
    return TESS_OK;
}
