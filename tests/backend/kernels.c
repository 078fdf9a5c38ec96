/* Every kernel of a back end against an f64 reference, at odd sizes and addresses. */
#include "tests/backend/cases.h"

int main(void) {
    const struct CMUnitTest tests[] = {ELEMENTWISE_TESTS(LIST_TEST) OPTIMIZER_TESTS(LIST_TEST)
                                           LAYER_TESTS(LIST_TEST) GEMM_TESTS(LIST_TEST)};
    return RUN_RANK_TESTS(tests);
}
