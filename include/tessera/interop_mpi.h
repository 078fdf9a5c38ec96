/* For programs that use MPI themselves. */
#ifndef TESSERA_INTEROP_MPI_H
#define TESSERA_INTEROP_MPI_H

#include <mpi.h>
#include <tessera/context.h>

TESS_BEGIN_DECLS

/* tess_context_create over the ranks of `comm`, which is duplicated. Collective over `comm`.
 * Streams get threads of their own only if MPI was started with MPI_THREAD_MULTIPLE.
 * TESS_ERR_TIMEOUT and TESS_ERR_TRANSPORT leave collectives pending, which MPI cannot cancel: after
 * either, make no MPI call other than MPI_Abort. */
TESS_API tess_status tess_context_create_on_comm(MPI_Comm comm, const tess_context_opts *opts,
                                                 tess_context **out);

TESS_END_DECLS
#endif
