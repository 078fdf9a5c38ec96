# These two suites hold both back ends to dtensor/runtime/backend.h and kernels.h.
tess_add_suite(backend_kernels SOURCES kernels.c buffers.c elementwise.c optimizer.c layers.c gemm.c
               products.c
               RANKS 1 DELAYED_RANKS 1 STANDIN_RANKS 1)
tess_add_suite(backend_collectives SOURCES collectives.c streams.c buffers.c
               RANKS 1 2 4 6 DELAYED_RANKS 3 STANDIN_RANKS 2 3)

# The CPU back end's other code paths. An ISA that the machine lacks falls to the next.
foreach(isa baseline avx2)
  tess_add_test(backend_kernels.${isa} ENV TESSERA_ISA=${isa} TESSERA_GEMM=packed TESSERA_THREADS=1
                COMMAND $<TARGET_FILE:test_backend_kernels>)
endforeach()
tess_add_test(backend_kernels.onednn ENV TESSERA_GEMM=onednn TESSERA_THREADS=6 OMP_THREAD_LIMIT=2
              COMMAND $<TARGET_FILE:test_backend_kernels>)
tess_add_test(backend_kernels.6_threads
              ENV TESSERA_GEMM=packed TESSERA_THREADS=6 OMP_WAIT_POLICY=passive
              COMMAND $<TARGET_FILE:test_backend_kernels>)
tess_add_test(backend_collectives.window.2 RANKS 2 ENV TESSERA_SHM=window
              COMMAND $<TARGET_FILE:test_backend_collectives>)
tess_add_test(backend_collectives.direct.3 RANKS 3 ENV TESSERA_SHM=direct
              COMMAND $<TARGET_FILE:test_backend_collectives>)
tess_add_test(backend_collectives.mpi.2 RANKS 2 ENV TESSERA_SHM=0
              COMMAND $<TARGET_FILE:test_backend_collectives>)
tess_add_test(backend_collectives.mpi.5 RANKS 5 LABELS threads
              ENV TESSERA_SHM=0 TESSERA_STREAMS=threads
              COMMAND $<TARGET_FILE:test_backend_collectives>)

# What only the CPU back end promises. The wrapped calls fake hosts and faults, and count.
tess_add_suite(backend_cpu SOURCES cpu.c cpu_streams.c cpu_gemm.c wrappers.c buffers.c products.c
               RANKS 3 LABELS threads)
foreach(name calloc posix_memalign mmap mmap64 posix_fallocate posix_fallocate64 process_vm_readv
             pthread_create MPI_Comm_split_type MPI_Comm_dup MPI_Query_thread MPI_Isend
             dnnl_primitive_create dnnl_primitive_execute)
  target_link_options(test_backend_cpu PRIVATE LINKER:--wrap=${name})
endforeach()

tess_add_suite(backend_huge SOURCES huge.c RANKS 2 LABELS slow)
tess_add_test(backend_huge.mpi.2 RANKS 2 LABELS slow ENV TESSERA_SHM=0
              COMMAND $<TARGET_FILE:test_backend_huge>)

tess_add_suite(float8_kernels SOURCES float8.c buffers.c RANKS 1 STANDIN_RANKS 1)
if(TARGET tessera_standin)
  # The stand-in is an sm_80 by default, which emulates every product.
  foreach(case "sm_89;STANDIN_SM=89" "refused;STANDIN_SM=89;STANDIN_FLOAT8=0")
    list(POP_FRONT case name)
    tess_add_test(float8_kernels.standin.${name} LABELS standin
                  ENV ${case} TESSERA_TEST_DEVICE=cuda TESSERA_TEST_FILTER=products_*
                  COMMAND $<TARGET_FILE:test_float8_kernels_standin>)
  endforeach()
endif()
