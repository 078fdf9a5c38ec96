/* Plain file operations for tests that damage checkpoints or look into their folders. */
#ifndef TESS_TESTS_CHECKPOINT_FILES_H
#define TESS_TESTS_CHECKPOINT_FILES_H

#include <stdbool.h>
#include <stdint.h>

typedef struct path_text {
    char text[512];
} path_text;

path_text path_in(const char *folder, const char *name);

/* The number of paths that match a glob pattern in `folder`, hidden ones included. */
int count_files(const char *folder, const char *pattern);

/* The last such path; empty if there is none. */
path_text find_file(const char *folder, const char *pattern);

/* -1 if there is no such file. */
int64_t file_bytes(const char *path);

/* These tell whether they succeeded. */
bool write_file(const char *path, const void *data, int64_t bytes);
bool read_file(const char *path, void *data, int64_t bytes);
bool flip_bit(const char *path, int64_t offset);
/* Flips a bit of the first f32 element that a shard file holds, or of a full file's last byte. */
bool flip_payload_bit(const char *path);

void remove_tree(const char *path);

/* An integer in [1, 113] for each element of each test tensor. */
double pattern_value(int seed, int64_t index);

#endif
