/* Device memory as one mapping that faults when host code touches it.
 *
 * Where the CPU has protection keys, only the thread that has opened the memory can touch it.
 * Elsewhere every thread can while any has it open. That still catches nearly every access, because
 * the device's thread mostly works while the host waits for it. */
#include "internal.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Changing the protection of huge pages is far quicker. */
#define HUGE_PAGE_BYTES ((size_t)2 << 20)
#define NO_KEY (-1)

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *arena;
static size_t used_bytes;
static int key = NO_KEY;
static int openers;
static struct sigaction outer_handler;

static void reserve(void) {
    char *mapping = mmap(NULL, STANDIN_DEVICE_BYTES + HUGE_PAGE_BYTES, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) standin_violation("cannot reserve addresses for device memory");
    arena = mapping + (HUGE_PAGE_BYTES - (uintptr_t)mapping % HUGE_PAGE_BYTES);
    madvise(arena, STANDIN_DEVICE_BYTES, MADV_HUGEPAGE);
    if (standin_setting("STANDIN_KEYS", 1)) key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
}

char *standin_arena(void) {
    pthread_once(&once, reserve);
    return arena;
}

bool standin_in_arena(const void *pointer) {
    return (uintptr_t)pointer - (uintptr_t)standin_arena() < STANDIN_DEVICE_BYTES;
}

static void protect(void) {
    const int access = key != NO_KEY || openers > 0 ? PROT_READ | PROT_WRITE : PROT_NONE;
    if (pkey_mprotect(arena, used_bytes, access, key) != 0) standin_violation("mprotect failed");
}

static void change_openers(int change) {
    pthread_once(&once, reserve);
    if (key != NO_KEY) {
        pkey_set(key, change > 0 ? 0 : PKEY_DISABLE_ACCESS);
        return;
    }
    pthread_mutex_lock(&lock);
    openers += change;
    protect();
    pthread_mutex_unlock(&lock);
}

void standin_memory_open(void) {
    change_openers(1);
}

void standin_memory_close(void) {
    change_openers(-1);
}

/* Explains the fault, then lets it happen again for whoever handled faults before. */
static void on_fault(int number, siginfo_t *info, void *context) {
    (void)context;
    static const char text[] = "CUDA stand-in: host code touched device memory\n";
    const bool ours = (uintptr_t)info->si_addr - (uintptr_t)arena < STANDIN_DEVICE_BYTES;
    if (ours && write(STDERR_FILENO, text, sizeof text - 1) < 0) abort();
    sigaction(number, &outer_handler, NULL);
}

void standin_arena_grow(size_t bytes) {
    pthread_mutex_lock(&lock);
    if (bytes > used_bytes) {
        used_bytes = (bytes + HUGE_PAGE_BYTES - 1) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        protect();
    }
    /* Each time, since test frameworks put their own handler in place for each test. */
    const struct sigaction ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    struct sigaction previous;
    sigaction(SIGSEGV, &ours, &previous);
    if (previous.sa_sigaction != on_fault) outer_handler = previous;
    pthread_mutex_unlock(&lock);
}
