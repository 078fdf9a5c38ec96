/* A disk that misbehaves on request. It stands, by the linker's --wrap, between the library and
 * every call that changes a file or a folder. Syncs are recorded and not carried out. */
#ifndef TESS_TESTS_CHECKPOINT_DISK_H
#define TESS_TESTS_CHECKPOINT_DISK_H

#include <stdbool.h>
#include <stdint.h>

typedef enum disk_fault {
    DISK_SOUND,
    DISK_FAILS_ONCE, /* the chosen call fails */
    DISK_FAILS_FROM, /* it and all later ones fail, but for removals */
    DISK_KILLS,      /* the process dies in it; a write is half done by then */
    DISK_BLOCKS,     /* it and all later ones wait for disk_unblock */
    DISK_PAUSES      /* it takes `seconds` */
} disk_fault;

typedef struct disk_plan {
    disk_fault fault;
    int64_t call; /* counted from 0 */
    int error;    /* the errno of a failure */
    double seconds;
    bool plain; /* like NFS: no renameat2 flags, locks, reservations or direct writes */
    bool short_writes;
} disk_plan;

typedef struct disk_record {
    const char *struck; /* the name of the chosen call, if it came */
    bool struck_removal;
    /* Faults that would lose a checkpoint if the power failed. */
    bool published_unsynced; /* a name was published while written data was not yet synced */
    bool removed_early;      /* something was removed while a published name was not yet synced */
    bool left_unsynced;      /* a published name is still not synced */
    int64_t publications, opens;
} disk_record;

void disk_start(disk_plan chosen);
void disk_unblock(void);
disk_record disk_stop(void);

#endif
