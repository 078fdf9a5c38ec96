/* What the trainer measures and prints. Only rank 0 prints. */
#ifndef LLAMA_REPORT_H
#define LLAMA_REPORT_H

#include "trainer.h"

/* The bytes that a rank has received along each axis, and apart from those for Muon. */
enum {
    LLAMA_PP,
    LLAMA_REPLICATE,
    LLAMA_DP,
    LLAMA_EP,
    LLAMA_CP,
    LLAMA_TP,
    LLAMA_MATRICES,
    LLAMA_LINKS
};
typedef struct llama_traffic {
    int64_t bytes[LLAMA_LINKS];
} llama_traffic;

llama_traffic llama_traffic_of(const tess_model_info *info);
llama_traffic llama_traffic_so_far(const llama_trainer *trainer);
llama_traffic llama_traffic_since(const llama_trainer *trainer, const llama_traffic *before);

/* Adds "dp_bytes" and the like. Returns false if it is out of memory. */
bool llama_traffic_to_json(const llama_traffic *traffic, json_t *object);

extern const char *const llama_link_names[LLAMA_LINKS];

/* One step's results. */
typedef struct llama_record {
    int64_t step, tokens, targets; /* the last two over all ranks */
    double epoch, loss, grad_norm, lr, val_loss;
    double imbalance; /* of the experts' loads; 0 without them */
    bool skipped, validated;
    llama_traffic muon; /* what its step added to the model's figures */
    char digest[17];    /* empty unless it was taken */
    /* llama_meter_end_step fills in the rest, and makes `stopping` true everywhere if it is
     * anywhere. Memory and exposed time are the largest of any rank. */
    bool stopping;
    double seconds, exposed_seconds, seconds_left;
    int64_t peak_rss_bytes, device_peak_bytes, host_peak_bytes;
    int64_t allocations;
    llama_traffic traffic; /* this rank's */
} llama_record;

typedef struct llama_meter {
    int64_t first_step;
    double run_started, step_started;
    tess_stats stats; /* at the start of the step, as is `traffic` */
    llama_traffic traffic;
} llama_meter;

llama_meter llama_meter_start(const llama_trainer *trainer);

void llama_meter_begin_step(llama_meter *meter, const llama_trainer *trainer);

/* Collective. */
tess_status llama_meter_end_step(llama_meter *meter, const llama_trainer *trainer,
                                 llama_record *record);

/* A line for people: on standard output, or with --json on standard error. */
void llama_note(const llama_trainer *trainer, const char *format, ...) TESS_PRINTF(2);

/* A line on standard error. */
void llama_warn(const llama_trainer *trainer, const char *format, ...) TESS_PRINTF(2);

/* Opens --log, if there is one, until the process ends. Local. */
tess_status llama_report_open_log(const llama_trainer *trainer);

/* Flushes standard output and the log. Fails from the first time that anything could not be
 * written. Local. */
tess_status llama_report_flush(void);

void llama_report_start(const llama_trainer *trainer);

/* Whether the step gets a line. */
bool llama_report_due(const llama_options *options, const llama_record *record);

void llama_report_step(const llama_trainer *trainer, const llama_record *record);

/* For a run that has no step to train. */
void llama_report_validation(const llama_trainer *trainer, const llama_record *record);

typedef struct llama_text {
    char text[192];
} llama_text;

/* Such as "1.25 GiB". */
llama_text llama_format_bytes(int64_t bytes);

/* Such as "replicate 1 x dp 2 x tp 4", with `prefix` before each name, and any other axis in use.
 */
llama_text llama_format_mesh(const llama_options *options, const char *prefix);

/* Such as "8.03 B parameters". */
llama_text llama_format_params(int64_t numel);

#endif
