/* Draws who holds what. The boxes' edges cut each dimension into intervals. Those of the last
 * dimension are the grid's columns, and each combination of the others' is a row. */
#include "dtensor/tensor/shards.h"
#include "dtensor/tensor/text.h"

#include <string.h>
#include <tessera/dtensor.h>

#define MAX_ROWS 32
#define MAX_COLUMNS 8
#define CELL_BYTES 48
#define CELL_LIST_BYTES 18 /* a list of holders is cut short once it is this long */
#define LABEL_BYTES (TESS_MAX_DIMS * 42)
#define ELIDED (-1)

typedef struct picture {
    const tess_shape *shape;
    const tess_box *boxes;
    const int32_t *holders;
    int64_t count;
    int64_t *edges[TESS_MAX_DIMS]; /* ascending, from 0 to the extent */
    int64_t intervals[TESS_MAX_DIMS];
    int64_t *found; /* the holders of one cell */

    int rows, columns; /* as drawn */
    char labels[MAX_ROWS][LABEL_BYTES], headings[MAX_COLUMNS][CELL_BYTES];
    char cells[MAX_ROWS][MAX_COLUMNS][CELL_BYTES];
} picture;

static int compare_numbers(const void *a, const void *b) {
    const int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    return (x > y) - (x < y);
}

/* Sorts, drops repeats, and returns how many are left. */
static int64_t sort_unique(int64_t *values, int64_t count) {
    qsort(values, (size_t)count, sizeof *values, compare_numbers);
    int64_t kept = 0;
    for (int64_t i = 0; i < count; i++) {
        if (kept == 0 || values[kept - 1] != values[i]) values[kept++] = values[i];
    }
    return kept;
}

static tess_status find_edges(picture *p, int dim) {
    TESS_TRY(TESS_NEW(p->edges[dim], 2 * p->count + 2));
    int64_t *edges = p->edges[dim], count = 0;
    edges[count++] = 0;
    edges[count++] = p->shape->dims[dim];
    for (int64_t i = 0; i < p->count; i++) {
        if (tess_box_numel(&p->boxes[i]) == 0) continue;
        edges[count++] = p->boxes[i].start[dim];
        edges[count++] = p->boxes[i].start[dim] + p->boxes[i].size[dim];
    }
    p->intervals[dim] = sort_unique(edges, count) - 1;
    return TESS_OK;
}

/* No edge runs through a cell, so its corner stands for all of it. */
static void write_holders(const picture *p, const tess_box *corner, char *cell) {
    int64_t count = 0;
    for (int64_t i = 0; i < p->count; i++) {
        if (tess_box_intersect(&p->boxes[i], corner, NULL, NULL)) p->found[count++] = p->holders[i];
    }
    count = sort_unique(p->found, count);
    size_t length = 0;
    snprintf(cell, CELL_BYTES, "-");
    for (int64_t i = 0; i < count; i++) {
        if (length >= CELL_LIST_BYTES) {
            snprintf(cell + length, CELL_BYTES - length, ",...");
            return;
        }
        int64_t last = i;
        while (last + 1 < count && p->found[last + 1] == p->found[last] + 1) last++;
        length += (size_t)snprintf(cell + length, CELL_BYTES - length, "%s%" PRId64,
                                   i > 0 ? "," : "", p->found[i]);
        if (last - i < 2) continue;
        length += (size_t)snprintf(cell + length, CELL_BYTES - length, "-%" PRId64, p->found[last]);
        i = last;
    }
}

/* Which of `total` rows or columns is drawn at `place`: the first ones, a gap, and the last. */
static int64_t shown_at(int place, int shown, int64_t total) {
    if (total == shown || place < shown - 2) return place;
    return place == shown - 2 ? ELIDED : total - 1;
}

static void append_interval(char *text, size_t bytes, const int64_t *edge) {
    const size_t length = strlen(text);
    snprintf(text + length, bytes - length, "%s%" PRId64 ":%" PRId64, length > 0 ? ", " : "",
             edge[0], edge[1]);
}

static void fill_row(picture *p, int place, int64_t row) {
    const int last = (int)p->shape->ndim - 1;
    tess_box corner = tess_box_whole(p->shape);
    int64_t interval[TESS_MAX_DIMS] = {0};
    for (int d = last - 1; d >= 0 && row != ELIDED; d--) {
        interval[d] = row % p->intervals[d];
        row /= p->intervals[d];
    }
    for (int d = 0; d < last && row != ELIDED; d++) {
        corner.start[d] = p->edges[d][interval[d]];
        append_interval(p->labels[place], LABEL_BYTES, &p->edges[d][interval[d]]);
    }
    for (int d = 0; d <= last; d++) corner.size[d] = 1;

    for (int c = 0; c < p->columns; c++) {
        const int64_t column = last < 0 ? 0 : shown_at(c, p->columns, p->intervals[last]);
        if (row == ELIDED || column == ELIDED) {
            snprintf(p->cells[place][c], CELL_BYTES, "...");
            continue;
        }
        if (last >= 0) corner.start[last] = p->edges[last][column];
        if (last >= 0 && place == 0) {
            append_interval(p->headings[c], CELL_BYTES, &p->edges[last][column]);
        }
        write_holders(p, &corner, p->cells[place][c]);
    }
}

static tess_status fill_grid(picture *p) {
    const int64_t ndim = p->shape->ndim;
    TESS_TRY(TESS_NEW(p->found, p->count + 1));
    int64_t rows = 1, columns = 1;
    for (int d = 0; d < ndim; d++) {
        TESS_TRY(find_edges(p, d));
        rows *= columns;
        columns = p->intervals[d];
    }
    p->rows = (int)tess_min(rows, MAX_ROWS);
    p->columns = (int)tess_min(columns, MAX_COLUMNS);
    for (int place = 0; place < p->rows; place++) {
        fill_row(p, place, shown_at(place, p->rows, rows));
    }
    return TESS_OK;
}

static void print_border(FILE *file, const picture *p, int margin, const int *widths) {
    fprintf(file, "%*s+", margin, "");
    for (int c = 0; c < p->columns; c++) {
        for (int i = 0; i < widths[c] + 2; i++) fputc('-', file);
        fputc('+', file);
    }
    fputc('\n', file);
}

static void print_grid(FILE *file, const picture *p) {
    int margin = 0, widths[MAX_COLUMNS] = {0};
    for (int r = 0; r < p->rows; r++) {
        if (p->labels[r][0]) margin = (int)tess_max(margin, (int64_t)strlen(p->labels[r]) + 1);
        for (int c = 0; c < p->columns; c++) {
            widths[c] = (int)tess_max(widths[c], (int64_t)strlen(p->cells[r][c]));
            widths[c] = (int)tess_max(widths[c], (int64_t)strlen(p->headings[c]));
        }
    }
    if (p->shape->ndim > 0) {
        fprintf(file, "%*s", margin, "");
        for (int c = 0; c < p->columns; c++) {
            fprintf(file, "  %-*s", c + 1 < p->columns ? widths[c] + 1 : 0, p->headings[c]);
        }
        fputc('\n', file);
    }
    print_border(file, p, margin, widths);
    for (int r = 0; r < p->rows; r++) {
        fprintf(file, "%-*s|", margin, p->labels[r]);
        for (int c = 0; c < p->columns; c++) fprintf(file, " %-*s |", widths[c], p->cells[r][c]);
        fputc('\n', file);
    }
    print_border(file, p, margin, widths);
}

static tess_status draw(picture *p, char **text) {
    TESS_TRY(fill_grid(p));
    size_t bytes = 0;
    FILE *file = open_memstream(text, &bytes);
    if (file) print_grid(file, p);
    return tess_text_close(file, text);
}

tess_status tess_boxes_draw(const tess_shape *shape, const tess_box *boxes, const int32_t *holders,
                            int64_t count, char **text) {
    TESS_REQUIRE(text);
    *text = NULL;
    TESS_REQUIRE(shape);
    if (count < 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: count is negative", __func__);
    if (count > 0) TESS_REQUIRE(boxes);
    if (count > 0) TESS_REQUIRE(holders);
    int64_t numel = 0;
    TESS_TRY(tess_shape_check(shape, "the tensor to draw", &numel));
    for (int64_t i = 0; i < count; i++) TESS_TRY(tess_box_check_inside(&boxes[i], shape, i));
    if (numel == 0) return tess_string_copy("(no elements)\n", text);

    picture *p = NULL;
    TESS_TRY(TESS_NEW(p, 1));
    p->shape = shape;
    p->boxes = boxes;
    p->holders = holders;
    p->count = count;
    const tess_status status = draw(p, text);
    for (int d = 0; d < TESS_MAX_DIMS; d++) free(p->edges[d]);
    free(p->found);
    free(p);
    return status;
}
