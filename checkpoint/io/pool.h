/* Files that a reader keeps open, as far as RLIMIT_NOFILE leaves room. */
#ifndef TESS_CHECKPOINT_IO_POOL_H
#define TESS_CHECKPOINT_IO_POOL_H

#include "checkpoint/io/file.h"

#include <sys/resource.h>

/* The process's limit on descriptors. */
static inline int64_t tess_io_descriptor_limit(void) {
    struct rlimit limit = {0};
    (void)getrlimit(RLIMIT_NOFILE, &limit);
    return limit.rlim_cur > INT32_MAX ? INT32_MAX : (int64_t)limit.rlim_cur;
}

/* tess_io_open, after closing *passing. Descriptors are handed out from 0 up, so one in the last
 * three eighths shows that the process is running short: that file becomes *passing. Readers go
 * round their files once a tensor, so to close the oldest instead would never save an open. */
static inline tess_status tess_io_open_pooled(const char *folder, const char *name,
                                              tess_io_file *file, tess_io_file **passing) {
    if (*passing) tess_io_close(*passing);
    *passing = NULL;
    TESS_TRY(tess_io_open(folder, name, file));
    if (file->fd >= tess_io_descriptor_limit() * 5 / 8) *passing = file;
    return TESS_OK;
}

#endif
