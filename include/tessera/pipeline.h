/* Pipeline schedules, as data for a program to step through. They need no context.
 *
 * A model is cut into ranks * interleave stages, and stage s is on rank s % ranks. The schedule is
 * 1F1B: after a warm-up of forward passes, a rank runs one forward and one backward pass in turn.
 * It cannot deadlock, even if every exchange blocks. */
#ifndef TESSERA_PIPELINE_H
#define TESSERA_PIPELINE_H

#include <tessera/base.h>

TESS_BEGIN_DECLS

typedef enum tess_action_kind {
    TESS_ACTION_FORWARD = 0,
    TESS_ACTION_BACKWARD = 1,
    TESS_ACTION_SEND = 2, /* buffer `output`, to `peer` */
    TESS_ACTION_RECV = 3, /* buffer `input`, from `peer` */
    /* Run the sends and receives since the last exchange as one batch, which may be empty. Every
     * rank has as many exchanges, as tess_group_run needs. */
    TESS_ACTION_EXCHANGE = 4
} tess_action_kind;

typedef struct tess_action {
    size_t struct_size;
    tess_action_kind kind;
    int32_t stage, micro_batch; /* of the pass; a message's is the pass that writes or reads it */
    int32_t gradient;           /* it is, or belongs to, a backward pass */
    int32_t slot;               /* holds the pass's activations from forward until backward */
    int32_t input, output;      /* message buffers; -1 at the ends of the model */
    int32_t peer;
} tess_action;

typedef struct tess_schedule_opts {
    size_t struct_size;
    int32_t ranks, rank, micro_batches;
    int32_t interleave; /* stages on each rank, which divide the idle time; default 1 */
    int32_t forward_only;
    int32_t reserved;
} tess_schedule_opts;
#define TESS_SCHEDULE_OPTS(...) TESS_SIZED(tess_schedule_opts, __VA_ARGS__)

/* One rank's part, with the numbers of slots and of buffers that it uses. */
typedef struct tess_schedule {
    size_t struct_size;
    int32_t slots, buffers;
} tess_schedule;

/* Works the schedule out by simulating all ranks. Local. */
TESS_API tess_status tess_schedule_create(const tess_schedule_opts *opts, tess_schedule **out);

/* Frees the schedule and its actions. */
TESS_API void tess_schedule_release(tess_schedule **schedule);

/* Action number `index`; NULL past the last. */
TESS_API const tess_action *tess_schedule_action(const tess_schedule *schedule, int64_t index);

/* Cuts `count` items into `stages` runs of at least one, so that the dearest run costs as little as
 * it can, and the others are as even as they can be. Stage s ends before item ends[s]. */
TESS_API tess_status tess_pipeline_partition(const double *costs, int32_t count, int32_t stages,
                                             int32_t *ends);

TESS_END_DECLS
#endif
