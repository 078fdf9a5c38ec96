/* What the files of dtensor/runtime/ provide to each other. */
#ifndef TESS_DTENSOR_RUNTIME_PARTS_H
#define TESS_DTENSOR_RUNTIME_PARTS_H

#include "dtensor/runtime/runtime.h"

/* settings.c: fills context->opts from the caller's options, the environment and the defaults. */
tess_status tess_settings_load(tess_context *context, const tess_context_opts *opts);

/* launch.c: the communicator of all launched ranks, or MPI_COMM_NULL for a lone process. If *held,
 * MPI is ours and tess_launch_leave must follow. It ends MPI with the last holder, or at exit if
 * that one's creation was refused. */
tess_status tess_launch_join(MPI_Comm *comm, bool *held);
void tess_launch_leave(const tess_context *context, bool was_created);

/* topology.c: finds the hosts and this rank's share of cores. Collective over the context. */
tess_status tess_topology_discover(tess_context *context);

/* memory.c, group.c: free all that the context still has. */
void tess_memory_free_all(tess_context *context);
void tess_group_free_all(tess_context *context);

/* group.c: makes context->world. Collective over the context. */
tess_status tess_group_create_world(tess_context *context);

/* stream.c */
void tess_stream_free(tess_stream *stream);

/* trace.c. Opening and closing are collective over the context, and closing writes the file. */
tess_status tess_trace_open(tess_context *context);
tess_status tess_trace_close(tess_context *context);

#endif
