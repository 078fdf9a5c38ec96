/* Checks of layouts and boxes that come from outside, before they are used to address memory. */
#ifndef TESS_EXT_VALIDATE_H
#define TESS_EXT_VALIDATE_H

#include <tessera/ext.h>

/* Checks that `box` is a rectangle of the layout's tensor, inside one part, with valid replicas. */
tess_status tess_ext_check_box(const tess_ext_layout *layout, const tess_box *box);

/* Checks the layout's own fields, for the context rank `rank` of `size`. */
tess_status tess_ext_check_layout(const tess_ext_layout *layout, int32_t rank, int32_t size);

/* Checks that the layout's boxes lie inside a local tensor of `numel` elements. */
tess_status tess_ext_check_extent(const tess_ext_layout *layout, int64_t numel);

#endif
