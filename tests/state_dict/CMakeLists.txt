tess_add_suite(state_dict SOURCES main.c container.c files.c keys.c kinds.c model.c stored_whole.c
               LIBRARIES tess_allocation_faults RANKS 1 2 3 4 6 DELAYED_RANKS 4 STANDIN_RANKS 4)
