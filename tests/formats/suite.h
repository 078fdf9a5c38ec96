/* The groups of test_formats. Each returns its number of failures. */
#ifndef TESS_TESTS_FORMATS_SUITE_H
#define TESS_TESTS_FORMATS_SUITE_H

#include "tests/formats/support.h"

int run_text_tests(void);
int run_safetensors_tests(void);
int run_hdf5_tests(void);
int run_pickle_tests(void);
int run_dcp_tests(void);
int run_torch_tests(void);
int run_writer_tests(void);
int run_hostile_tests(void);

#endif
