tess_add_suite(checkpoint SOURCES suite.c round_trip.c keys.c safety.c states.c files.c
               RANKS 1 2 3 4 6 DELAYED_RANKS 2 STANDIN_RANKS 1 4)
tess_add_test(checkpoint.8 RANKS 8 ENV TESSERA_TEST_FILTER=a_load_reads_only_its_share
              COMMAND $<TARGET_FILE:test_checkpoint>)
