/* Runs a kernel's threads as fibers on the device's thread.
 *
 * A thread runs until it ends or waits, and a warp runs alone until all of it has ended or reached
 * a barrier. That is as far apart as CUDA lets threads get, so a missing barrier gives a wrong
 * result. Every other launch takes its blocks, warps and lanes in reverse. A thread that never
 * waits needs no fiber of its own: the next one starts on the same stack. */
#include "fiber.h"
#include "internal.h"

#include <standin_harness.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_THREADS 1024
#define WARP 32
#define MAX_SHARED_BYTES ((size_t)48 * 1024)
/* Not a power of two, so that the tops of the stacks fall in different cache sets. */
#define STACK_BYTES ((size_t)256 * 1024 + 320)
#define NO_THREAD (-1)

typedef struct cuda_thread {
    standin_fiber fiber;
    char *stack; /* NULL until it starts */
    uint3 index;
    unsigned mask; /* of the warp operation that it waits in */
    int source;
    uint64_t value, result;
} cuda_thread;

/* Sets of lanes. */
typedef struct warp_state {
    unsigned alive, runnable, waiting;
} warp_state;

uint3 threadIdx, blockIdx, blockDim, gridDim;

static struct {
    const standin_launch *launch;
    bool reversed;
    uint64_t blocks, blocks_started;
    int thread_count, warp_count;
    int turn;    /* how many warps have had theirs since the last barrier */
    int current; /* the running thread */
    int votes, barrier_votes;
    standin_fiber outside;
    cuda_thread threads[MAX_THREADS];
    warp_state warps[MAX_THREADS / WARP];
    char *free_stacks[MAX_THREADS];
    int free_stack_count;
    _Alignas(16) char shared[MAX_SHARED_BYTES];
} run;

static uint3 unflatten(uint64_t index, uint3 extent) {
    return (uint3){(unsigned)(index % extent.x), (unsigned)(index / extent.x % extent.y),
                   (unsigned)(index / extent.x / extent.y)};
}

static bool start_block(void) {
    if (run.blocks_started == run.blocks) return false;
    const uint64_t block = run.blocks_started++;
    blockIdx = unflatten(run.reversed ? run.blocks - 1 - block : block, gridDim);
    memset(run.shared, 0xFF, run.launch->shared_bytes);
    for (int w = 0; w < run.warp_count; w++) {
        const int lanes = run.thread_count - w * WARP;
        run.warps[w].alive = run.warps[w].runnable = lanes >= WARP ? ~0U : (1U << lanes) - 1;
    }
    return true;
}

/* Completes the warp operation among `lanes`. A source outside them gives NaN bits; no source, the
 * lanes whose value is true. */
static void complete(cuda_thread *threads, unsigned lanes) {
    unsigned ballot = 0;
    for (unsigned rest = lanes; rest; rest &= rest - 1) {
        const int lane = __builtin_ctz(rest);
        ballot |= (unsigned)(threads[lane].value != 0) << lane;
    }
    for (unsigned rest = lanes; rest; rest &= rest - 1) {
        cuda_thread *thread = &threads[__builtin_ctz(rest)];
        if (thread->source < 0) {
            thread->result = ballot;
        } else {
            thread->result =
                lanes >> thread->source & 1 ? threads[thread->source].value : UINT64_MAX;
        }
    }
}

static bool share_mask(const cuda_thread *threads, unsigned lanes, unsigned mask) {
    while (lanes && threads[__builtin_ctz(lanes)].mask == mask) lanes &= lanes - 1;
    return lanes == 0;
}

static void resolve(int w) {
    warp_state *warp = &run.warps[w];
    cuda_thread *threads = &run.threads[w * WARP];
    for (unsigned rest = warp->waiting; rest; rest &= rest - 1) {
        const unsigned mask = threads[__builtin_ctz(rest)].mask;
        const unsigned lanes = mask & warp->alive;
        if (lanes & ~warp->waiting || !share_mask(threads, lanes, mask)) continue;
        complete(threads, lanes);
        warp->waiting &= ~lanes;
        warp->runnable = lanes;
        return;
    }
    standin_violation("a warp operation waits for lanes that are at __syncthreads or in another");
}

static bool release_barrier(void) {
    unsigned anyone = 0;
    for (int w = 0; w < run.warp_count; w++) anyone |= run.warps[w].runnable = run.warps[w].alive;
    run.barrier_votes = run.votes;
    run.votes = 0;
    return anyone != 0;
}

static int choose_thread(void) {
    for (;;) {
        if (run.turn == run.warp_count) {
            if (!release_barrier() && !start_block()) return NO_THREAD;
            run.turn = 0;
        }
        const int w = run.reversed ? run.warp_count - 1 - run.turn : run.turn;
        warp_state *warp = &run.warps[w];
        if (!warp->runnable && warp->waiting) resolve(w);
        if (!warp->runnable) {
            run.turn++;
            continue;
        }
        const int lane =
            run.reversed ? WARP - 1 - __builtin_clz(warp->runnable) : __builtin_ctz(warp->runnable);
        warp->runnable &= ~(1U << lane);
        run.current = w * WARP + lane;
        threadIdx = run.threads[run.current].index;
        return run.current;
    }
}

static void fiber_main(void) {
    for (;;) {
        run.launch->thread(run.launch->call);
        cuda_thread *ended = &run.threads[run.current];
        char *stack = ended->stack;
        ended->stack = NULL;
        run.warps[run.current / WARP].alive &= ~(1U << run.current % WARP);
        const int next = choose_thread();
        if (next != NO_THREAD && !run.threads[next].stack) {
            run.threads[next].stack = stack;
            continue;
        }
        run.free_stacks[run.free_stack_count++] = stack;
        standin_fiber_switch(&ended->fiber,
                             next == NO_THREAD ? &run.outside : &run.threads[next].fiber);
    }
}

static void pass_on(standin_fiber *from) {
    cuda_thread *next = &run.threads[choose_thread()];
    if (!next->stack) {
        next->stack = run.free_stacks[--run.free_stack_count];
        standin_fiber_prepare(&next->fiber, next->stack, STACK_BYTES, fiber_main);
    }
    if (from != &next->fiber) standin_fiber_switch(from, &next->fiber);
}

int standin_lane(void) {
    return run.current % WARP;
}

void *standin_dynamic_shared(void) {
    return run.shared;
}

int standin_block_barrier(bool predicate) {
    run.votes += predicate;
    pass_on(&run.threads[run.current].fiber);
    return run.barrier_votes;
}

uint64_t standin_warp_exchange(unsigned mask, uint64_t value, int source) {
    cuda_thread *self = &run.threads[run.current];
    const unsigned lane = 1U << run.current % WARP;
    if (!(mask & lane)) standin_violation("a lane is missing from its own warp operation's mask");
    self->mask = mask;
    self->value = value;
    self->source = source;
    run.warps[run.current / WARP].waiting |= lane;
    pass_on(&self->fiber);
    return self->result;
}

unsigned standin_warp_ballot(unsigned mask, bool predicate) {
    return (unsigned)standin_warp_exchange(mask, predicate, -1);
}

static void reserve_stacks(void) {
    char *stacks = mmap(NULL, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED) standin_violation("cannot reserve stacks for a block's threads");
    madvise(stacks, MAX_THREADS * STACK_BYTES, MADV_NOHUGEPAGE);
    for (int i = 0; i < MAX_THREADS; i++) run.free_stacks[i] = stacks + (size_t)i * STACK_BYTES;
    run.free_stack_count = MAX_THREADS;
}

static standin_progress run_kernel(void *payload) {
    if (run.free_stack_count == 0) reserve_stacks();
    run.launch = payload;
    run.reversed = !run.reversed;
    gridDim = run.launch->grid;
    blockDim = run.launch->block;
    run.blocks = (uint64_t)gridDim.x * gridDim.y * gridDim.z;
    run.blocks_started = 0;
    run.thread_count = (int)(blockDim.x * blockDim.y * blockDim.z);
    run.turn = run.warp_count = (run.thread_count + WARP - 1) / WARP;
    for (int i = 0; i < run.thread_count; i++)
        run.threads[i].index = unflatten((uint64_t)i, blockDim);
    pass_on(&run.outside);
    return STANDIN_DONE;
}

static bool fits_a_gpu(const standin_launch *launch) {
    const uint3 grid = launch->grid;
    const uint3 block = launch->block;
    const uint64_t threads = (uint64_t)block.x * block.y * block.z;
    return threads >= 1 && threads <= MAX_THREADS && block.z <= 64 && grid.x >= 1 &&
           grid.x <= INT32_MAX && grid.y >= 1 && grid.y <= UINT16_MAX && grid.z >= 1 &&
           grid.z <= UINT16_MAX;
}

/* Here a kernel could read pageable memory, so look for its addresses among the arguments. */
void standin_refuse_host_pointers(const void *argument, size_t bytes) {
    const uint64_t lowest_address = (uint64_t)5 << 44;
    const size_t page = (size_t)getpagesize();
    for (size_t at = 0; at + sizeof(void *) <= bytes; at += sizeof(void *)) {
        char *word = NULL;
        unsigned char resident = 0;
        memcpy((void *)&word, (const char *)argument + at, sizeof word);
        if ((uintptr_t)word < lowest_address || (uintptr_t)word >> 48) continue;
        if (standin_memory_type(word) != cudaMemoryTypeUnregistered) continue;
        if (mincore(word - (uintptr_t)word % page, 1, &resident) != 0) continue;
        standin_violation("a kernel's argument of %zu bytes points to pageable memory at byte %zu",
                          bytes, at);
    }
}

cudaError_t standin_launch_kernel(const standin_launch *launch) {
    STANDIN_ENTER();
    if (!fits_a_gpu(launch)) return standin_result(cudaErrorInvalidConfiguration);
    if (launch->shared_bytes > MAX_SHARED_BYTES) return standin_result(cudaErrorInvalidValue);
    if (standin_stream_device(launch->stream) != standin_current_device) {
        return standin_result(cudaErrorInvalidResourceHandle);
    }

    struct {
        standin_launch launch;
        max_align_t call[];
    } *copy = standin_new(sizeof *copy + launch->call_bytes);
    copy->launch = *launch;
    copy->launch.call = memcpy(copy->call, launch->call, launch->call_bytes);
    standin_counts.kernels++;
    standin_enqueue(launch->stream, run_kernel, copy);
    return cudaSuccess;
}
