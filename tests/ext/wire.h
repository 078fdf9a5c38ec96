/* What the files of the wire suite share. */
#ifndef TESS_TESTS_EXT_WIRE_H
#define TESS_TESTS_EXT_WIRE_H

#include "tests/support/harness.h"

#include <tessera/tessera.h>

/* Hooks that gather a tensor as i8 under one scale, which is a statistic, and leave it so. */
tess_ext_hooks scaled_hooks(void);

/* spoiled.c */
void the_check_names_each_broken_rule_of_the_gather(void **state);
void wrappers_take_over_or_respect_the_inner_self(void **state);
void programs_built_before_the_gather_slots_work_as_they_did(void **state);

#endif
