/* Making and finding groups, and their exchanges in host memory. */
#include "dtensor/runtime/parts.h"

#include <stdlib.h>
#include <string.h>

static const char *const creating = "creating a group";

/* Finds the caller among `ranks`, which must be distinct ranks of the context. */
static tess_status check_members(const tess_context *context, const int32_t *ranks, int32_t count,
                                 int32_t *position) {
    const int32_t size = context->control.size;
    if (count < 1 || count > size) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the list has %d ranks, but the job has %d", count,
                         size);
    }
    *position = -1;
    bool ascending = true;
    for (int32_t i = 0; i < count; i++) {
        if (ranks[i] < 0 || ranks[i] >= size) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "rank %d is listed, but the job has %d ranks",
                             ranks[i], size);
        }
        ascending &= i == 0 || ranks[i] > ranks[i - 1];
        for (int32_t j = 0; !ascending && j < i; j++) {
            if (ranks[j] != ranks[i]) continue;
            return TESS_FAIL(TESS_ERR_ARGUMENT, "rank %d is listed twice", ranks[i]);
        }
        if (ranks[i] == context->control.rank) *position = i;
    }
    if (*position >= 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "the calling rank is not in the list of ranks");
}

/* Sends the list's digest to one member and compares it with that of another. */
static tess_status trade_digests(tess_context *context, uint64_t mine, int32_t to, int32_t from) {
    uint64_t theirs = 0;
    MPI_Request requests[2];
    MPI_Comm world = tess_control_comm(&context->control);
    int code = MPI_Irecv(&theirs, 1, MPI_UINT64_T, from, TESS_TAG_MEETING, world, &requests[0]);
    TESS_TRY(tess_mpi_check(context, code, creating));
    code = MPI_Isend(&mine, 1, MPI_UINT64_T, to, TESS_TAG_MEETING, world, &requests[1]);
    TESS_TRY(tess_mpi_check(context, code, creating));
    TESS_TRY(tess_mpi_wait(context, requests, 2, creating));
    if (mine == theirs) return TESS_OK;
    return tess_context_fail(
        context,
        TESS_FAIL(TESS_ERR_MISMATCH, "%s: rank %d passed another list of ranks", creating, from));
}

/* MPI_Comm_create_group would wait for ever for a member that never comes or has another list. So
 * members first trade at doubling distances, under the time-out, until each has heard of all. */
static tess_status meet_members(const tess_control *members, const int32_t *ranks) {
    const int64_t count = members->size;
    const uint64_t digest = tess_digest_bytes(0, ranks, (size_t)count * sizeof *ranks);
    for (int64_t distance = 1; distance < count; distance *= 2) {
        TESS_TRY(trade_digests(members->context, digest, ranks[(members->rank + distance) % count],
                               ranks[(members->rank + count - distance) % count]));
    }
    return TESS_OK;
}

static tess_status connect_members(tess_control *members, const int32_t *ranks) {
    if (members->size == 1) return TESS_OK;
    tess_context *context = members->context;
    TESS_TRY(meet_members(members, ranks));
    MPI_Comm world = tess_control_comm(&context->control), own;
    MPI_Group all, some;
    TESS_TRY(tess_mpi_check(context, MPI_Comm_group(world, &all), creating));
    int code = MPI_Group_incl(all, members->size, ranks, &some);
    if (code == MPI_SUCCESS) {
        code = MPI_Comm_create_group(world, some, TESS_TAG_CREATION, &own);
        MPI_Group_free(&some);
    }
    MPI_Group_free(&all);
    return tess_control_connect(members, code, &own, creating);
}

/* Makes the group around `members`, which it takes over. NULL `ranks` are those of the context. */
static tess_status create(tess_control members, const int32_t *ranks, tess_group **out) {
    tess_context *context = members.context;
    tess_group *group = NULL;
    tess_status status = TESS_NEW(group, 1);
    if (status == TESS_OK) status = TESS_NEW(group->ranks, members.size);
    TESS_TRY_GOTO(tess_control_agree(&members, status, 0, creating));
    group->control = members;
    for (int32_t i = 0; i < members.size; i++) group->ranks[i] = ranks ? ranks[i] : i;
    if (members.size > 1) TESS_TRY_GOTO(context->backend->groups->create(group));
    group->next = context->groups;
    context->groups = *out = group;
    return TESS_OK;
cleanup:
    tess_control_free(&members);
    if (group) free(group->ranks);
    free(group);
    return status;
}

tess_status tess_group_create_world(tess_context *context) {
    tess_control members;
    TESS_TRY(tess_control_duplicate(&context->control, &members));
    return create(members, NULL, &context->world);
}

tess_status tess_group_get(tess_context *context, const int32_t *ranks, int32_t count,
                           tess_group **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(context);
    TESS_REQUIRE(ranks);
    for (tess_group *group = context->groups; group; group = group->next) {
        if (group->control.size != count) continue;
        if (memcmp(group->ranks, ranks, (size_t)count * sizeof *ranks) != 0) continue;
        *out = group;
        return TESS_OK;
    }
    tess_control members = {context, 0, count};
    TESS_TRY(check_members(context, ranks, count, &members.rank));
    TESS_TRY(tess_context_status(context));
    TESS_TRY(connect_members(&members, ranks));
    return create(members, ranks, out);
}

tess_status tess_group_split(tess_group *group, int64_t color, tess_group **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(group);
    const char *what = "splitting a group";
    const tess_control *control = &group->control;
    int64_t *colors = NULL;
    int32_t *ranks = NULL, count = 0;
    tess_status status = TESS_NEW(colors, control->size);
    if (status == TESS_OK) status = TESS_NEW(ranks, control->size);
    TESS_TRY_GOTO(tess_control_agree(control, status, 0, what));
    TESS_TRY_GOTO(tess_control_all_gather(control, &color, colors, sizeof color, what));
    for (int32_t i = 0; i < control->size; i++) {
        if (colors[i] == color) ranks[count++] = group->ranks[i];
    }
    status =
        tess_control_agree(control, tess_group_get(control->context, ranks, count, out), 0, what);
    if (status != TESS_OK) *out = NULL;
cleanup:
    free(colors);
    free(ranks);
    return status;
}

void tess_group_free_all(tess_context *context) {
    /* Newest first: members made their common groups in one order, so they free them in one. */
    while (context->groups) {
        tess_group *group = context->groups;
        if (group->control.size > 1) context->backend->groups->destroy(group);
        context->groups = group->next;
        tess_control_free(&group->control);
        free(group->ranks);
        free(group);
    }
}

tess_group *tess_context_group(tess_context *context) {
    return context->world;
}

tess_context *tess_group_context(const tess_group *group) {
    return group->control.context;
}

int32_t tess_group_size(const tess_group *group) {
    return group->control.size;
}

int32_t tess_group_rank(const tess_group *group) {
    return group->control.rank;
}

const int32_t *tess_group_ranks(const tess_group *group) {
    return group->ranks;
}

int64_t tess_group_received_bytes(const tess_group *group) {
    return group->received_bytes;
}

tess_status tess_group_agree(tess_group *group, tess_status status) {
    TESS_REQUIRE(group);
    return tess_control_agree(&group->control, status, 0, "tess_group_agree");
}

/* In the checking mode, compares a host exchange across the members before it runs. */
static tess_status compare(const tess_group *group, int64_t size, int64_t detail,
                           const char *what) {
    if (!group->control.context->opts.check) return TESS_OK;
    const uint64_t digest = tess_digest_int(tess_digest_int(0, size), detail);
    return tess_control_agree(&group->control, TESS_OK, digest, what);
}

tess_status tess_group_host_all_gather(tess_group *group, const void *send, void *recv,
                                       size_t bytes) {
    TESS_REQUIRE(group);
    if (bytes > 0) TESS_REQUIRE(send);
    if (bytes > 0) TESS_REQUIRE(recv);
    TESS_TRY(compare(group, (int64_t)bytes, 0, __func__));
    return tess_control_all_gather(&group->control, send, recv, bytes, __func__);
}

tess_status tess_group_host_broadcast(tess_group *group, void *data, size_t bytes, int32_t root) {
    TESS_REQUIRE(group);
    if (bytes > 0) TESS_REQUIRE(data);
    if (root < 0 || root >= group->control.size) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "root %d is outside a group of %d", root,
                         group->control.size);
    }
    TESS_TRY(compare(group, (int64_t)bytes, root, __func__));
    return tess_control_broadcast(&group->control, data, bytes, root, __func__);
}

tess_status tess_group_host_all_reduce(tess_group *group, double *values, int32_t count,
                                       tess_reduce_op op) {
    TESS_REQUIRE(group);
    if (count > 0) TESS_REQUIRE(values);
    if (count < 0 || (uint32_t)op > TESS_MIN) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "cannot reduce %d values by operation %d", count,
                         (int)op);
    }
    TESS_TRY(compare(group, count, op, __func__));
    TESS_TRY(tess_control_all_reduce(&group->control, values, count, TESS_F64, op, __func__));
    for (int32_t i = 0; op == TESS_AVG && i < count; i++) values[i] /= group->control.size;
    return TESS_OK;
}

bool tess_group_on_one_host(const tess_group *group) {
    const int32_t *hosts = group->control.context->hosts;
    for (int32_t i = 1; i < group->control.size; i++) {
        if (hosts[group->ranks[i]] != hosts[group->ranks[0]]) return false;
    }
    return true;
}

const tess_control *tess_group_control(const tess_group *group) {
    return &group->control;
}
