#include "tests/runtime/suite.h"

#define ENTRY(name) RANK_TEST(name),

int main(void) {
    const struct CMUnitTest tests[] = {RUNTIME_TESTS(ENTRY)};
    return RUN_RANK_TESTS(tests);
}
