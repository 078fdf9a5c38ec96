/* All of Tessera that needs no other library's header. interop_mpi.h is apart for that reason. */
#ifndef TESSERA_TESSERA_H
#define TESSERA_TESSERA_H

#include <tessera/base.h>
#include <tessera/checkpoint.h>
#include <tessera/context.h>
#include <tessera/dlpack.h>
#include <tessera/dtensor.h>
#include <tessera/ext.h>
#include <tessera/files.h>
#include <tessera/float8.h>
#include <tessera/fsdp.h>
#include <tessera/group.h>
#include <tessera/interop_cuda.h>
#include <tessera/layout.h>
#include <tessera/mesh.h>
#include <tessera/model.h>
#include <tessera/nf4.h>
#include <tessera/nn.h>
#include <tessera/ops.h>
#include <tessera/optim.h>
#include <tessera/pipeline.h>
#include <tessera/random.h>
#include <tessera/sdpa.h>
#include <tessera/state_dict.h>
#include <tessera/tp.h>
#include <tessera/value.h>

#endif
