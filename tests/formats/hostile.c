/* Replays fuzz/inputs: the valid seeds, random damage to them, and whatever fuzzing has found. */
#include "tests/formats/suite.h"

#include "checkpoint/format/text.h"
#include "checkpoint/io/file.h"
#include "tests/formats/fuzz/targets.h"
#include <stdlib.h>

#define MUTANTS 100

/* Each mutant has a block of exactly its size, so that a sanitizer sees any overrun. */
static int count_refused_mutants(const fuzz_target *target, const uint8_t *seed, size_t bytes) {
    uint64_t random = bytes;
    int refused = 0;
    for (int i = 0; i < MUTANTS && bytes > 0; i++) {
        const size_t kept = i % 4 ? bytes : 1 + (size_t)test_draw(&random, (int64_t)bytes);
        uint8_t *mutant = malloc(kept);
        if (!mutant) abort();
        memcpy(mutant, seed, kept);
        for (int n = 0; n < i % 4; n++)
            mutant[test_draw(&random, (int64_t)kept)] = (uint8_t)test_draw(&random, 256);
        refused += !target->run(mutant, kept);
        free(mutant);
    }
    return refused;
}

static void replay(void **state) {
    const fuzz_target *target = *state;
    const char *folder = printed(TESTS_DIR "/formats/fuzz/inputs/%s", target->name);
    tess_io_listing listing = {0};
    assert_ok(tess_io_list(folder, &listing));
    int refused = 0;
    for (int64_t i = 0; i < listing.count; i++) {
        size_t bytes = 0;
        const uint8_t *data =
            (uint8_t *)file_bytes(printed("%s/%s", folder, listing.names[i]), &bytes);
        const bool accepted = target->run(data, bytes);
        if (!tess_starts_with(listing.names[i], "valid")) continue;
        if (!accepted) fail_msg("%s: %s", listing.names[i], tess_error_message());
        refused += count_refused_mutants(target, data, bytes);
    }
    tess_io_listing_free(&listing);
    assert_true(refused > 0);
}

int run_hostile_tests(void) {
    int failures = 0;
    for (const fuzz_target *target = fuzz_targets; target->name; target++) {
        const struct CMUnitTest hostile[] = {
            {target->name, replay, enter_scratch, leave_scratch, (void *)target}};
        failures += cmocka_run_group_tests(hostile, NULL, NULL);
    }
    return failures;
}
