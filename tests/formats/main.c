#include "tests/formats/suite.h"

int main(void) {
    const int failures = run_text_tests() + run_safetensors_tests() + run_hdf5_tests() +
                         run_pickle_tests() + run_dcp_tests() + run_torch_tests() +
                         run_writer_tests() + run_hostile_tests();
    return failures != 0;
}
