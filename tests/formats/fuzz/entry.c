/* libFuzzer's entry points. TESSERA_FUZZ_TARGET names the target. */
#include "tests/formats/fuzz/targets.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

static const fuzz_target *target = fuzz_targets;

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    const char *name = getenv("TESSERA_FUZZ_TARGET");
    setlocale(LC_CTYPE, "C.UTF-8");
    while (target->name && !(name && strcmp(target->name, name) == 0)) target++;
    if (target->name) return 0;
    fputs("set TESSERA_FUZZ_TARGET to the name of a folder in tests/formats/fuzz/inputs\n", stderr);
    exit(2);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    target->run(data, bytes);
    return 0;
}
