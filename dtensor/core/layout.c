/* From a layout and a mesh coordinate to boxes. */
#include "dtensor/core/util.h"

#include <string.h>
#include <tessera/layout.h>

static int32_t from_front(int32_t dim, const tess_shape *shape) {
    return dim < 0 ? dim + (int32_t)shape->ndim : dim;
}

/* Lists the axes that cut the tensor, in the order in which they cut. */
static int32_t cutting_axes(const tess_layout *layout, const tess_shape *mesh, int32_t *axes) {
    const tess_placement *placements = layout->placements;
    int32_t count = 0;
    for (int32_t axis = 0; axis < mesh->ndim; axis++) {
        const tess_placement_kind kind = placements[axis].kind;
        if (kind != TESS_PLACE_SHARD && kind != TESS_PLACE_SHARD_PARTS) continue;
        int32_t at = count++;
        for (; at > 0 && placements[axes[at - 1]].order > placements[axis].order; at--) {
            axes[at] = axes[at - 1];
        }
        axes[at] = axis;
    }
    return count;
}

static tess_status check_part(const tess_layout *layout, int32_t index) {
    const tess_part *part = &layout->parts[index];
    if (!part->name != !layout->parts[0].name) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "part %d has no name; name all parts or none",
                         part->name ? 0 : index);
    }
    for (int32_t other = 0; part->name && other < index; other++) {
        if (strcmp(layout->parts[other].name, part->name) != 0) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "part %d has the same name", other);
    }
    if (part->size < 0 || part->granule < 0 || part->groups < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "its size, granule or group count is negative");
    }
    if (part->replicate && part->groups == 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it replicates but has no groups");
    }
    const int64_t groups = tess_max(part->groups, 1), granule = tess_max(part->granule, 1);
    if (part->size % groups != 0 || part->size / groups % granule != 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "its size %" PRId64 " is not %" PRId64
                         " group(s) of whole granules of %" PRId64,
                         part->size, groups, granule);
    }
    return TESS_OK;
}

static tess_status check_parts(const tess_layout *layout) {
    if (layout->part_count == 0) return TESS_OK;
    if (layout->part_count < 0 || layout->part_count > TESS_MAX_PARTS || !layout->parts) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the layout has %d parts%s; the limit is %d",
                         layout->part_count, layout->parts ? "" : " at NULL", TESS_MAX_PARTS);
    }
    const int32_t dim = from_front(layout->part_dim, &layout->shape);
    if (dim < 0 || dim >= layout->shape.ndim) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "part_dim %d is not a dimension of shape %s",
                         layout->part_dim, tess_shape_format(&layout->shape).text);
    }
    int64_t total = 0;
    for (int32_t i = 0; i < layout->part_count; i++) {
        const tess_part *part = &layout->parts[i];
        TESS_TRY(tess_error_wrap(check_part(layout, i), "part %d (%s)", i,
                                 part->name ? part->name : "unnamed"));
        if (__builtin_add_overflow(total, part->size, &total)) total = INT64_MAX;
    }
    if (total == layout->shape.dims[dim]) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "the parts' sizes add up to %" PRId64 ", not to dimension %d of shape %s",
                     total, dim, tess_shape_format(&layout->shape).text);
}

static tess_status check_placement(const tess_layout *layout, const tess_placement *placement) {
    const int32_t dim = from_front(placement->dim, &layout->shape);
    switch (placement->kind) {
    case TESS_PLACE_REPLICATE: return TESS_OK;
    case TESS_PLACE_SHARD:
        if (dim < 0 || dim >= layout->shape.ndim) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "Shard(%d) names no dimension of shape %s",
                             placement->dim, tess_shape_format(&layout->shape).text);
        }
        if (placement->granule >= 0) return TESS_OK;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the granule %" PRId64 " is negative",
                         placement->granule);
    case TESS_PLACE_SHARD_PARTS:
        if (layout->part_count > 0) return TESS_OK;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it shards by parts, but the layout has none");
    case TESS_PLACE_PARTIAL:
        if ((uint32_t)placement->op <= TESS_MIN) return TESS_OK;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "Partial has the unknown reduction %d",
                         (int)placement->op);
    default: return TESS_FAIL(TESS_ERR_ARGUMENT, "unknown kind %d", (int)placement->kind);
    }
}

static int64_t gcd(int64_t a, int64_t b) {
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* Checks that every cut can be made on every rank's piece. */
static tess_status check_cuts(const tess_layout *layout, const tess_shape *mesh) {
    tess_shape unit = layout->shape; /* of each dimension: all its pieces are multiples of this */
    bool is_cut[TESS_MAX_DIMS] = {false};
    int32_t axes[TESS_MAX_AXES];
    const int32_t count = cutting_axes(layout, mesh, axes);
    for (int32_t i = 0; i < count; i++) {
        const tess_placement *placement = &layout->placements[axes[i]];
        const bool by_parts = placement->kind == TESS_PLACE_SHARD_PARTS;
        const int32_t dim = from_front(by_parts ? layout->part_dim : placement->dim, &unit);
        if (by_parts && is_cut[dim]) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "the placement on mesh axis %d shards by parts, so it must be the "
                             "first to cut dimension %d; give the others a higher order",
                             axes[i], dim);
        }
        int64_t granule = by_parts ? 0 : tess_max(placement->granule, 1);
        for (int32_t p = 0; by_parts && p < layout->part_count; p++) {
            granule = gcd(granule, tess_max(layout->parts[p].granule, 1));
        }
        if (granule > 1 && unit.dims[dim] % granule != 0) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "the placement on mesh axis %d has granule %" PRId64
                             ", which does not divide %s %" PRId64 " of dimension %d",
                             axes[i], granule,
                             is_cut[dim] ? "the earlier cut's granule" : "the extent",
                             unit.dims[dim], dim);
        }
        unit.dims[dim] = granule;
        is_cut[dim] = true;
    }
    return TESS_OK;
}

tess_status tess_layout_check(const tess_layout *layout, const tess_shape *mesh) {
    TESS_REQUIRE(layout);
    TESS_REQUIRE(mesh);
    int64_t ranks;
    TESS_TRY(tess_shape_check(mesh, "the mesh", &ranks));
    if (ranks < 1 || ranks > INT32_MAX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a mesh of shape %s is not possible",
                         tess_shape_format(mesh).text);
    }
    TESS_TRY(tess_shape_check(&layout->shape, "the tensor", NULL));
    TESS_TRY(check_parts(layout));
    for (int32_t axis = 0; axis < TESS_MAX_AXES; axis++) {
        const tess_placement *placement = &layout->placements[axis];
        if (axis >= mesh->ndim && placement->kind != TESS_PLACE_REPLICATE) {
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "there is a placement on mesh axis %d, but the mesh has shape %s",
                             axis, tess_shape_format(mesh).text);
        }
        TESS_TRY(tess_error_wrap(check_placement(layout, placement),
                                 "the placement on mesh axis %d", axis));
    }
    return check_cuts(layout, mesh);
}

/* What a rank has left of one part, or of a dimension that has no parts. */
typedef struct stretch {
    int64_t start, size;
    int32_t replicas, replica;
} stretch;

static void cut_by_granules(stretch *s, int64_t granule, int64_t ways, int64_t index) {
    if (granule < 1) granule = 1;
    const tess_span span = tess_chunk(s->size / granule, ways, index);
    s->start += span.begin * granule;
    s->size = (span.end - span.begin) * granule;
}

static void cut_part(stretch *s, const tess_part *part, int64_t ways, int64_t index) {
    const int64_t groups = part->groups;
    if (groups == 0 || groups >= ways) {
        cut_by_granules(s, groups ? part->size / groups : part->granule, ways, index);
        return;
    }
    const int64_t group = index * groups / ways;
    const int64_t first = tess_ceil_div(group * ways, groups);
    const int64_t sharers = tess_ceil_div((group + 1) * ways, groups) - first;
    s->size = part->size / groups;
    s->start += group * s->size;
    if (part->replicate) {
        s->replicas = (int32_t)sharers;
        s->replica = (int32_t)(index - first);
    } else {
        cut_by_granules(s, part->granule, sharers, index - first);
    }
}

static int64_t total_size(const stretch *stretches, int32_t count) {
    int64_t total = 0;
    for (int32_t i = 0; i < count; i++) total += stretches[i].size;
    return total;
}

/* Cuts the stretches laid end to end, as if they were one. */
static void cut_across(stretch *stretches, int32_t count, int64_t granule, int64_t ways,
                       int64_t index) {
    stretch kept = {.size = total_size(stretches, count)};
    cut_by_granules(&kept, granule, ways, index);
    int64_t at = 0;
    for (int32_t i = 0; i < count; i++) {
        const int64_t size = stretches[i].size;
        const int64_t begin = tess_min(size, tess_max(0, kept.start - at));
        const int64_t end = tess_min(size, tess_max(0, kept.start + kept.size - at));
        stretches[i].start += begin;
        stretches[i].size = end - begin;
        at += size;
    }
}

/* A rank's piece: one stretch for each dimension, but `parts` in place of that of `part_dim`. */
typedef struct piece {
    stretch dims[TESS_MAX_DIMS];
    stretch parts[TESS_MAX_PARTS];
    int32_t part_dim; /* -1 without parts */
} piece;

static void cut_piece(piece *p, const tess_layout *layout, const tess_shape *mesh,
                      const int64_t *coordinate) {
    const tess_shape *shape = &layout->shape;
    const int32_t part_count = layout->part_count;
    p->part_dim = part_count ? from_front(layout->part_dim, shape) : -1;
    for (int32_t d = 0; d < TESS_MAX_DIMS; d++) p->dims[d] = (stretch){0, shape->dims[d], 1, 0};
    int64_t start = 0;
    for (int32_t i = 0; i < part_count; i++) {
        p->parts[i] = (stretch){start, layout->parts[i].size, 1, 0};
        start += layout->parts[i].size;
    }

    int32_t axes[TESS_MAX_AXES];
    const int32_t cuts = cutting_axes(layout, mesh, axes);
    for (int32_t i = 0; i < cuts; i++) {
        const tess_placement *placement = &layout->placements[axes[i]];
        const int64_t ways = mesh->dims[axes[i]], index = coordinate[axes[i]];
        const int32_t dim = from_front(placement->dim, shape);
        if (placement->kind == TESS_PLACE_SHARD_PARTS) {
            for (int32_t k = 0; k < part_count; k++) {
                cut_part(&p->parts[k], &layout->parts[k], ways, index);
            }
        } else if (dim == p->part_dim) {
            cut_across(p->parts, part_count, placement->granule, ways, index);
        } else {
            cut_by_granules(&p->dims[dim], placement->granule, ways, index);
        }
    }
    if (part_count) p->dims[p->part_dim] = (stretch){0, total_size(p->parts, part_count), 1, 0};
}

/* Splits the box of the whole piece into one for each of its non-empty parts. */
static int32_t split_by_parts(const tess_box *whole, const piece *p, int32_t part_count,
                              tess_box *boxes) {
    int32_t count = 0;
    int64_t at = 0;
    for (int32_t i = 0; i < part_count; i++) {
        const stretch *s = &p->parts[i];
        if (s->size == 0) continue;
        if (boxes) {
            tess_box *box = &boxes[count];
            *box = *whole;
            box->part = i;
            box->replicas = whole->replicas * s->replicas;
            box->replica = whole->replica * s->replicas + s->replica;
            box->offset = at * whole->stride[p->part_dim];
            box->start[p->part_dim] = s->start;
            box->size[p->part_dim] = s->size;
        }
        at += s->size;
        count++;
    }
    return count;
}

tess_status tess_layout_shard(const tess_layout *layout, const tess_shape *mesh,
                              const int64_t *coordinate, tess_shape *local_shape, tess_box *boxes,
                              int32_t *box_count) {
    TESS_TRY(tess_layout_check(layout, mesh));
    TESS_REQUIRE(coordinate);
    for (int32_t axis = 0; axis < mesh->ndim; axis++) {
        if (coordinate[axis] >= 0 && coordinate[axis] < mesh->dims[axis]) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "index %" PRId64 " is outside axis %d of mesh %s",
                         coordinate[axis], axis, tess_shape_format(mesh).text);
    }
    piece p;
    cut_piece(&p, layout, mesh, coordinate);

    tess_shape local = {.ndim = layout->shape.ndim};
    for (int32_t d = 0; d < local.ndim; d++) local.dims[d] = p.dims[d].size;
    tess_box whole = tess_box_whole(&local);
    for (int32_t d = 0; d < local.ndim; d++) whole.start[d] = p.dims[d].start;
    for (int32_t axis = 0; axis < mesh->ndim; axis++) {
        if (layout->placements[axis].kind != TESS_PLACE_REPLICATE) continue;
        whole.replicas *= (int32_t)mesh->dims[axis];
        whole.replica = whole.replica * (int32_t)mesh->dims[axis] + (int32_t)coordinate[axis];
    }

    int32_t count = tess_box_numel(&whole) > 0;
    if (count && p.part_dim >= 0) {
        count = split_by_parts(&whole, &p, layout->part_count, boxes);
    } else if (count && boxes) {
        boxes[0] = whole;
    }
    if (local_shape) *local_shape = local;
    if (box_count) *box_count = count;
    return TESS_OK;
}
