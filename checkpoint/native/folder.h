/* The life of a sharded checkpoint's folder.
 *
 * A save works inside the folder, beside any older checkpoint: every file name carries the save's
 * id, and renaming "index-<id>.new" to "index.h5" publishes it. That needs nothing but an atomic
 * rename of a file, which every file system has, and only files of these names are ever removed. */
#ifndef TESS_CHECKPOINT_NATIVE_FOLDER_H
#define TESS_CHECKPOINT_NATIVE_FOLDER_H

#include "checkpoint/native/manifest.h"

typedef enum tess_folder_state {
    TESS_FOLDER_EMPTY,      /* or absent */
    TESS_FOLDER_FOREIGN,    /* it has other things, and nothing of ours */
    TESS_FOLDER_UNFINISHED, /* a save or a removal began and did not end */
    TESS_FOLDER_PUBLISHED   /* it has, or once had, an index of ours; it may be damaged */
} tess_folder_state;

/* Fails with EXISTS if `path` is not a folder, and with IO if it leads through a broken link. */
tess_status tess_folder_examine(const char *path, tess_folder_state *state);

/* A save in progress. All zeros is a closed one. */
typedef struct tess_folder {
    char *path;
    char *index; /* the empty file to write the index to; NULL once published */
    uint64_t id;
    int claim;
    bool made, overwrite;
} tess_folder;

/* Makes the folder if need be, and clears what killed saves left in it. */
tess_status tess_folder_begin(const char *path, uint64_t id, bool overwrite, tess_folder *folder);

/* With the index and the shards finished: checks that they are all here, publishes them durably,
 * and only then removes the older checkpoint's files. */
tess_status tess_folder_publish(tess_folder *folder, const tess_manifest *manifest);

/* Frees the save. If it is unpublished and `quiet`, meaning that no rank can still be writing, it
 * removes its files; otherwise the next save does. */
void tess_folder_close(tess_folder *folder, bool quiet);

/* Removes a checkpoint or an unfinished save, and the folder if nothing else is in it. Leaves one
 * that is being saved to. */
tess_status tess_folder_remove(const char *path);

#endif
