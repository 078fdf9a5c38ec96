/* NF4, the 4-bit type of QLoRA, for frozen matrices. Blocks of 64 values are stored and gathered as
 * 32 bytes of "codes" and one f32 of "scales", as bitsandbytes packs them, and are expanded to the
 * param_dtype after each gather. Other parameters are left as they are. */
#ifndef TESSERA_NF4_H
#define TESSERA_NF4_H

#include <tessera/ext.h>

TESS_BEGIN_DECLS

/* Makes the extension, around `inner` (NULL: tess_extension_dtensor). It is also the shared object
 * lib/tessera/nf4.so, whose config is "dtensor" (the default) or "plain". */
TESS_API tess_status tess_nf4_create(tess_extension *inner, tess_extension **out);

TESS_END_DECLS
#endif
