#include "tests/checkpoint/suite.h"

#define LIST_TEST(name) STATE_TEST(name),

int main(void) {
    const struct CMUnitTest tests[] = {CHECKPOINT_TESTS(LIST_TEST)};
    return RUN_RANK_TESTS(tests);
}
