/* Training in fp8. Matrices keep their shards, and are gathered as e4m3 with one scale each, which
 * does not depend on the mesh. Other parameters are left as they are.
 *
 * Give the extension to the weights of linear layers alone: as a model's linear_extension, or in
 * their tess_param_spec. Their views are e4m3 DTensors, with which tp.h's layers multiply in fp8.
 */
#ifndef TESSERA_FLOAT8_H
#define TESSERA_FLOAT8_H

#include <tessera/ext.h>

TESS_BEGIN_DECLS

/* Makes the extension, around tess_extension_dtensor. It is also the shared object
 * lib/tessera/float8.so, which takes no config. */
TESS_API tess_status tess_float8_create(tess_extension **out);

TESS_END_DECLS
#endif
