#include "shard/fsdp/arena.h"

#include <stdio.h>
#include <stdlib.h>

tess_status tess_slot_reserve(tess_context *context, tess_slot *slot, tess_memory memory,
                              int64_t bytes) {
    if (bytes < 0 || (slot->reserved && slot->bytes >= bytes)) return TESS_OK;
    void *data = NULL;
    if (!slot->freed) TESS_TRY(tess_event_create(context, &slot->freed));
    TESS_TRY(tess_memory_alloc(context, memory, (size_t)bytes, &data));
    tess_memory_free(context, slot->data);
    slot->data = data;
    slot->bytes = bytes;
    slot->reserved = true;
    return TESS_OK;
}

void tess_slot_clear(tess_context *context, tess_slot *slot) {
    tess_memory_free(context, slot->data);
    tess_event_release(&slot->freed);
    *slot = (tess_slot){0};
}

static void clear_streams(tess_streams *streams) {
    for (int i = 0; i < TESS_QUEUE_COUNT; i++) tess_stream_release(&streams->of[i]);
}

/* Those of a mesh have its number in their names: "all-gather 2". */
static tess_status create_streams(tess_context *context, tess_streams *streams, int32_t number) {
    static const char *const names[TESS_QUEUE_COUNT] = {"all-gather", "reduce-scatter",
                                                        "all-reduce", "offload"};
    for (int i = 0; i < (streams->group ? TESS_QUEUE_OFFLOAD : TESS_QUEUE_COUNT); i++) {
        char numbered[32];
        snprintf(numbered, sizeof numbered, "%s %d", names[i], number);
        TESS_TRY(tess_stream_create(context, streams->group ? numbered : names[i],
                                    TESS_STREAM_COMMUNICATION, &streams->of[i]));
    }
    return TESS_OK;
}

tess_status tess_arena_create(tess_context *context, tess_arena **out) {
    tess_arena *arena = NULL;
    TESS_TRY(TESS_NEW(arena, 1));
    arena->context = context;
    arena->references = 1;
    tess_status status = tess_event_create(context, &arena->handoff);
    if (status == TESS_OK) status = create_streams(context, &arena->streams, 1);
    if (status != TESS_OK) tess_arena_release(&arena);
    *out = arena;
    return status;
}

tess_status tess_arena_streams(tess_arena *arena, const tess_group *group, tess_streams **out) {
    tess_streams **link = &arena->streams.next;
    int32_t number = 2;
    for (; *link && (*link)->group != group; link = &(*link)->next) number++;
    if (!*link) {
        tess_streams fresh = {.group = group};
        tess_status status = create_streams(arena->context, &fresh, number);
        if (status == TESS_OK) status = TESS_NEW(*link, 1);
        if (status != TESS_OK) {
            clear_streams(&fresh);
            return status;
        }
        **link = fresh;
    }
    *out = *link;
    return TESS_OK;
}

static void clear_pool(tess_context *context, tess_pool *pool) {
    for (size_t i = 0; i < pool->capacity; i++) tess_slot_clear(context, &pool->slots[i]);
    free(pool->slots);
}

void tess_arena_release(tess_arena **handle) {
    tess_arena *arena = *handle;
    *handle = NULL;
    if (!arena || --arena->references > 0) return;
    clear_streams(&arena->streams);
    for (tess_streams *streams = arena->streams.next, *next; streams; streams = next) {
        next = streams->next;
        clear_streams(streams);
        free(streams);
    }
    for (size_t i = 0; i < arena->pools_capacity; i++) {
        clear_pool(arena->context, &arena->pools[i].gather);
        clear_pool(arena->context, &arena->pools[i].gradient);
    }
    tess_slot_clear(arena->context, &arena->upload);
    tess_slot_clear(arena->context, &arena->bounce);
    tess_event_release(&arena->handoff);
    free(arena->pools);
    free(arena->size.pools);
    free(arena->batch);
    free(arena);
}

static bool is_lent(const tess_pool *pool) {
    for (int32_t i = 0; i < pool->count; i++)
        if (pool->slots[i].holder || pool->slots[i].summons) return true;
    return false;
}

static tess_status grow_pool(tess_context *context, tess_pool *pool, const tess_pool_size *size) {
    TESS_TRY(TESS_RESERVE(pool->slots, pool->capacity, size->slots));
    for (int32_t i = 0; i < size->slots; i++)
        TESS_TRY(tess_slot_reserve(context, &pool->slots[i], TESS_MEMORY_DEVICE, size->bytes));
    pool->count = size->slots;
    return TESS_OK;
}

tess_status tess_arena_allocate(tess_arena *arena) {
    tess_context *context = arena->context;
    const tess_arena_size *size = &arena->size;
    for (size_t i = 0; i < arena->pools_capacity; i++)
        if (is_lent(&arena->pools[i].gather) || is_lent(&arena->pools[i].gradient))
            return TESS_FAIL(TESS_ERR_STATE,
                             "a root that shares the arena is using it; reshard that root first");

    TESS_TRY(TESS_RESERVE(arena->pools, arena->pools_capacity, size->pools_count));
    for (int32_t i = 0; i < size->pools_count; i++) {
        TESS_TRY(grow_pool(context, &arena->pools[i].gather, &size->pools[i].gather));
        TESS_TRY(grow_pool(context, &arena->pools[i].gradient, &size->pools[i].gradient));
    }
    TESS_TRY(tess_slot_reserve(context, &arena->upload, TESS_MEMORY_DEVICE, size->upload_bytes));
    return tess_slot_reserve(context, &arena->bounce, TESS_MEMORY_PINNED, size->bounce_bytes);
}

tess_status tess_arena_follow(tess_arena *arena, tess_stream *stream, tess_stream *leader) {
    return tess_stream_follow(stream, leader, arena->handoff);
}

tess_status tess_arena_join(tess_arena *arena) {
    for (tess_streams *streams = &arena->streams; streams; streams = streams->next) {
        for (int queue = TESS_QUEUE_REDUCE; queue < TESS_QUEUE_COUNT; queue++) {
            if (!streams->busy[queue]) continue;
            TESS_TRY(
                tess_arena_follow(arena, tess_context_stream(arena->context), streams->of[queue]));
            streams->busy[queue] = false;
        }
    }
    return TESS_OK;
}
