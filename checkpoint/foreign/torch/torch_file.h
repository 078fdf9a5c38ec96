/* One file of torch.save: the zip archive, or what PyTorch wrote before 1.6. */
#ifndef TESS_CHECKPOINT_FOREIGN_TORCH_TORCH_FILE_H
#define TESS_CHECKPOINT_FOREIGN_TORCH_TORCH_FILE_H

#include "checkpoint/foreign/torch/torch_save.h"
#include "checkpoint/format/weight_files.h"

typedef struct tess_torch_file {
    tess_pickle pickle;
    tess_zip zip;
    json_t *storages; /* NULL in an archive; otherwise key -> [position, bytes] */
} tess_torch_file;

bool tess_torch_file_starts(const tess_file_head *head);

/* Reads the pickle and finds the storages. Close it after a failure too. */
tess_status tess_torch_file_open(const tess_io_file *file, tess_torch_file *out);
void tess_torch_file_close(tess_torch_file *file);

tess_status tess_torch_file_storage(const tess_torch_file *file, const char *key,
                                    tess_zip_record *storage);

#endif
