#include "tests/checkpoint/files.h"

#include "checkpoint/native/header.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

path_text path_in(const char *folder, const char *name) {
    path_text path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static int match_files(const char *folder, const char *pattern, path_text *last) {
    tess_io_listing listing;
    int count = 0;
    *last = (path_text){""};
    if (tess_io_list(folder, &listing) != TESS_OK) return 0;
    for (int64_t i = 0; i < listing.count; i++) {
        if (fnmatch(pattern, listing.names[i], 0) != 0) continue;
        *last = path_in(folder, listing.names[i]);
        count++;
    }
    tess_io_listing_free(&listing);
    return count;
}

int count_files(const char *folder, const char *pattern) {
    path_text last;
    return match_files(folder, pattern, &last);
}

path_text find_file(const char *folder, const char *pattern) {
    path_text last;
    match_files(folder, pattern, &last);
    return last;
}

int64_t file_bytes(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

bool write_file(const char *path, const void *data, int64_t bytes) {
    /* Truncating to nothing first would make some file systems flush the file when it closes. */
    const int fd = open(path, O_WRONLY | O_CREAT, 0666);
    if (fd < 0) return false;
    const bool written = write(fd, data, (size_t)bytes) == bytes && ftruncate(fd, bytes) == 0;
    return close(fd) == 0 && written;
}

bool read_file(const char *path, void *data, int64_t bytes) {
    const int fd = open(path, O_RDONLY);
    if (fd < 0) return false;
    const bool whole = read(fd, data, (size_t)bytes) == bytes;
    return close(fd) == 0 && whole;
}

bool flip_bit(const char *path, int64_t offset) {
    const int fd = open(path, O_RDWR);
    if (fd < 0) return false;
    unsigned char byte = 0;
    bool flipped = pread(fd, &byte, 1, offset) == 1;
    byte ^= 1U << offset % 8;
    flipped = flipped && lseek(fd, offset, SEEK_SET) == offset && write(fd, &byte, 1) == 1;
    return close(fd) == 0 && flipped;
}

bool flip_payload_bit(const char *path) {
    tess_header header;
    return read_file(path, &header, sizeof header) &&
           flip_bit(path, header.kind == TESS_HEADER_SHARD ? header.regions[TESS_F32].offset
                                                           : header.file_bytes - 1);
}

static int remove_one(const char *path, const struct stat *info, int type, struct FTW *walk) {
    return remove(path);
}

void remove_tree(const char *path) {
    (void)nftw(path, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

double pattern_value(int seed, int64_t index) {
    const uint32_t mixed = ((uint32_t)index + 7919U * (uint32_t)seed) * 2654435761U;
    return (mixed >> 9) % 113 + 1;
}
