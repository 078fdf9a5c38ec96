# For programs with disk.c, whose disk misbehaves on request and spends no time on syncs.
add_library(tess_test_disk INTERFACE)
foreach(call open open64 pwrite pwrite64 fallocate fallocate64 fsync flock rename renameat2 mkdir
             unlink rmdir)
  target_link_options(tess_test_disk INTERFACE -Wl,--wrap=${call})
endforeach()

tess_add_suite(checkpoint SOURCES suite.c round_trip.c keys.c safety.c states.c disk.c files.c
               experts.c
               RANKS 1 3 4 6 DELAYED_RANKS 2 STANDIN_RANKS 1 4 LIBRARIES tess_test_disk)
tess_add_test(checkpoint.8 RANKS 8 ENV TESSERA_TEST_FILTER=a_load_reads_only_its_share
              COMMAND $<TARGET_FILE:test_checkpoint>)

tess_add_suite(checkpoint_huge SOURCES huge.c states.c files.c RANKS 1 LABELS slow)

tess_add_suite(checkpoint_format SOURCES format.c hdf5_view.c publishing.c tampering.c sample.c
               disk.c files.c OFFLINE LIBRARIES tess_test_disk)

tess_add_suite(checkpoint_history SOURCES history.c states.c disk.c files.c RANKS 1 3
               LIBRARIES tess_test_disk)

tess_add_suite(checkpoint_faults SOURCES faults.c states.c disk.c files.c RANKS 1 2
               LIBRARIES tess_test_disk tess_allocation_faults)
target_link_options(test_checkpoint_faults PRIVATE -Wl,--wrap=MPI_Test)

tess_add_suite(checkpoint_victim SOURCES victim.c states.c disk.c files.c LIBRARIES tess_test_disk)
set(kill_in_save ${CMAKE_CURRENT_SOURCE_DIR}/kill_in_save.sh)
tess_add_test(checkpoint_killed.1 COMMAND ${kill_in_save} 1 $<TARGET_FILE:test_checkpoint_victim>)
tess_add_test(checkpoint_killed.2 LABELS slow COMMAND ${kill_in_save} 2
              ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 2 $<TARGET_FILE:test_checkpoint_victim>)

tess_add_test(checkpoint_h5py LABELS python
              COMMAND sh -c [[test -n "$TESSERA_PYTHON" || exit 77 && "$TESSERA_PYTHON" "$@"]] sh
              ${CMAKE_CURRENT_SOURCE_DIR}/read_format.py $<TARGET_FILE:test_checkpoint_format>
              ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:test_checkpoint_victim>)

# These tests compute nothing, and idle kernel threads would only spin beside the writing ones.
get_property(tests DIRECTORY PROPERTY TESTS)
set_property(TEST ${tests} APPEND PROPERTY ENVIRONMENT TESSERA_THREADS=1)
