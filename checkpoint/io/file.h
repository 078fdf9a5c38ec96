/* Files and folders by descriptor, with whole transfers and messages that name the path.
 * Opening, examining, listing and reading are tried again for a few seconds after an error that may
 * pass, as on a network file system. */
#ifndef TESS_CHECKPOINT_IO_FILE_H
#define TESS_CHECKPOINT_IO_FILE_H

#include "dtensor/core/util.h"

#include <sys/stat.h>

/* An open file. All zeros is a closed one. */
typedef struct tess_io_file {
    char *path; /* NULL when closed */
    int fd;
    int direct_fd; /* the same file past the page cache, or -1 */
    int64_t bytes; /* its size when it was opened */
    ino_t inode;
    bool skip_sync;
} tess_io_file;

/* Fails with "cannot <action> <path>: <reason>" and the status that fits errno. */
tess_status tess_io_errno(const char *action, const char *path);

/* Sleeps, longer at each try, and tells whether to try again. Start *tries at 0. Keeps errno. */
bool tess_io_back_off(int *tries);

/* stat, or without `follow` lstat. */
int tess_io_stat(const char *path, bool follow, struct stat *info);

/* Waits at most `seconds` until this host sees a folder that another has made. */
void tess_io_await(const char *path, double seconds);

/* "<folder>/<name>" on the heap, or a copy of `name` if `folder` is NULL. In a folder, a name that
 * is empty, absolute or has a ".." component is refused as CORRUPT. */
tess_status tess_io_join(const char *folder, const char *name, char **out);

/* The folder that holds `path`, and its last component, both on the heap. */
tess_status tess_io_split(const char *path, char **folder, char **name);

/* Opens tess_io_join(folder, name) for reading. Symbolic links are followed, as download caches are
 * made of them; anything but a regular file is refused, without blocking. */
tess_status tess_io_open(const char *folder, const char *name, tess_io_file *file);

/* Opens it for writing. With `create` the file must be new, and without it must exist. */
tess_status tess_io_open_output(const char *folder, const char *name, bool create,
                                tess_io_file *file);

/* Makes all writes to an output go through the page cache, and tess_io_finish only close it. */
void tess_io_skip_sync(tess_io_file *file);

/* Reads exactly `bytes`. A file that ends before them is CORRUPT. */
tess_status tess_io_read(const tess_io_file *file, void *data, int64_t bytes, int64_t offset);

/* Writes exactly `bytes` through the page cache. For bulk payload see spool.h. */
tess_status tess_io_write(const tess_io_file *file, const void *data, int64_t bytes,
                          int64_t offset);

/* Gives a new file its final size, reserving the disk space where the file system can. */
tess_status tess_io_reserve(const tess_io_file *file, int64_t bytes);

/* Makes a written file durable and closes it, whatever the result. */
tess_status tess_io_finish(tess_io_file *file);

/* Closes a written file, if it is open, that will be opened again and finished later. */
tess_status tess_io_suspend(tess_io_file *file);

/* Closes the file if it is open. */
void tess_io_close(tess_io_file *file);

/* Makes a folder's list of names durable. */
tess_status tess_io_sync_folder(const char *path);

/* Makes the folder and its missing parents, durably. `made` may be NULL. */
tess_status tess_io_make_folders(const char *path, bool *made);

/* A folder's names in strcmp order, without "." and "..". */
typedef struct tess_io_listing {
    char **names;
    int64_t count;
} tess_io_listing;

tess_status tess_io_list(const char *folder, tess_io_listing *listing);
void tess_io_listing_free(tess_io_listing *listing);

/* 64 random bits, never zero, to name files that no other writer names. */
uint64_t tess_io_new_id(void);

/* In file names an id is printed with this format. Parsing takes one from the start of `text`. */
#define TESS_IO_ID "%016" PRIx64
#define TESS_IO_ID_DIGITS 16
bool tess_io_parse_id(const char *text, uint64_t *id);

#endif
