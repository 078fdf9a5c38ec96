/* A file or folder that is built under a hidden name beside its path and then takes that path in
 * one step, so that a crash leaves the whole old one or the whole new one. */
#ifndef TESS_CHECKPOINT_IO_DRAFT_H
#define TESS_CHECKPOINT_IO_DRAFT_H

#include "checkpoint/io/file.h"

/* All zeros is a closed draft. */
typedef struct tess_draft {
    char *temporary; /* the empty file or folder to fill; NULL once published */
    char *path, *parent;
    int lock; /* held while the writer lives, so that no other takes the draft for a leftover */
    bool is_folder, overwrite;
} tess_draft;

/* Makes missing parent folders, clears what killed writers of `path` left, and creates the draft.
 * Fails with EXISTS if `path` is of the other kind (file or folder), or is taken and `overwrite` is
 * false; an empty folder is not taken. Whether what is there may be destroyed is for the caller to
 * check first. Close the draft after a failure too. */
tess_status tess_draft_begin(const char *path, bool is_folder, bool overwrite, tess_draft *draft);

/* Only clears what killed writers of `folder`/`name` left. */
tess_status tess_draft_clear(const char *folder, const char *name);

/* Moves the draft, whose files the caller has finished (tess_io_finish), to its path, durably, and
 * only then removes the old one. Where folders cannot be exchanged, as on NFS, the old one is moved
 * aside first; if the process dies just then, the next tess_draft_begin puts it back. */
tess_status tess_draft_publish(tess_draft *draft);

/* Removes an unpublished draft and frees the rest. Leaves the thread's error message alone. */
void tess_draft_close(tess_draft *draft);

#endif
