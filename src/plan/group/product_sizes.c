/* Sizes the spans of a program's products, and tries the usual tiles. */
#include "plan/group/search.h"

#include "schedule/hints.h"
#include "schedule/units.h"

#include <string.h>

static void size_axis(const Search *search, Axis axis, int64_t wanted) {
    if (!axis.span || span_plan(search, axis.span)->size != 0)
        return;
    SpanPlan *plan = span_plan(search, axis.span);
    /* An odd size serves only to even out the programs. */
    if (axis.span->loop != search->loop)
        wanted = INT64_C(1) << (bits_for(larger(wanted, 1) + 1) - 1);
    plan->size = larger(1, smaller(wanted, INT64_C(1) << bits_for(plan->count)));
}

/* Doubles the open span of a role that this pads the least; of equals, the one with most tiles
 * left, whose count is the least likely to hide padding. False if all are whole. */
static bool double_least_padded(const Search *search, const Op *mma, uint32_t open) {
    SpanPlan *best = NULL;
    double least = 0;
    for (; open; open &= open - 1) {
        SpanPlan *span = span_plan(search, result_of(mma)->shape.axes[__builtin_ctz(open)].span);
        double padding = (double)round_up(span->count, 2 * span->size) /
                         (double)round_up(span->count, span->size);
        if (span->size < span->count &&
            (!best || padding < least ||
             (padding == least && span->count / span->size >= best->count / best->size))) {
            best = span;
            least = padding;
        }
    }
    if (best)
        best->size *= 2;
    return best;
}

/* Where a role has several open spans, as a convolution's images, rows and columns are. */
static void size_box(const Search *search, const Op *mma, AxisRole role, int64_t wanted) {
    const Shape *shape = &result_of(mma)->shape;
    uint32_t open = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        if (axis_role(mma, axis) == role && shape->axes[axis].span &&
            span_plan(search, shape->axes[axis].span)->size == 0)
            open |= 1u << axis;
    if (__builtin_popcount(open) < 2 || !search->gpu->tensor_copy)
        return;
    for (uint32_t rest = open; rest; rest &= rest - 1) {
        const Span *span = shape->axes[__builtin_ctz(rest)].span;
        SpanPlan *plan = span_plan(search, span);
        /* Rows that are stored along this span should fill a sector. */
        int64_t sector = sector_elements(search, span);
        for (plan->size = 1; wanted > 1 && plan->size < smaller(plan->count, sector); wanted /= 2)
            plan->size *= 2;
    }
    while (wanted > 1 && double_least_padded(search, mma, open))
        wanted /= 2;
}

/* Shares `wanted` out among the result's axes of one role, the last first. */
static void size_role(const Search *search, const Op *mma, AxisRole role, int64_t wanted) {
    const Shape *shape = &result_of(mma)->shape;
    for (int axis = 0; axis < shape->rank; axis++)
        if (axis_role(mma, axis) == role)
            wanted >>= bits_for(axis_limit(search->plan, shape->axes[axis]));
    size_box(search, mma, role, wanted);
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        if (axis_role(mma, axis) != role || axis_limit(search->plan, shape->axes[axis]) != 0)
            continue;
        size_axis(search, shape->axes[axis], wanted);
        /* Tensor cores can pad two rows, and are worth it even if only one is real. */
        SpanPlan *span = shape->axes[axis].span ? span_plan(search, shape->axes[axis].span) : NULL;
        if (span && role == ROLE_ROW && wanted >= SHORT_AXIS &&
            element_bytes(operand(mma, 0)->type) <= 2)
            span->size = larger(span->size, 2);
        wanted >>= bits_for(axis_limit(search->plan, shape->axes[axis]));
    }
}

static bool is_new_candidate(Search *search) {
    int64_t *sizes = NEW_ARRAY(search->plan->context, int64_t, search->free.count + 1);
    for (int i = 0; i < search->free.count; i++)
        sizes[i] = span_plan(search, search->free.items[i])->size;
    for (int i = 0; i < search->tried.count; i++)
        if (memcmp(sizes, search->tried.items[i], (size_t)search->free.count * sizeof *sizes) == 0)
            return false;
    PUSH(search->plan->context, search->tried, sizes);
    return true;
}

void size_products(Search *search, int64_t rows, int64_t columns, int64_t depth_bytes) {
    for (int i = 0; i < search->free.count; i++)
        span_plan(search, search->free.items[i])->size = 0;
    EACH_OP(op, search->loop->regions[0]) {
        if (op->code != OP_MMA)
            continue;
        const Value *left = operand(op, 0);
        const Span *depth = left->shape.axes[left->shape.rank - 1].span;
        bool open = depth && span_plan(search, depth)->size == 0;
        size_role(search, op, ROLE_ROW, rows);
        size_role(search, op, ROLE_COLUMN, columns);
        size_role(search, op, ROLE_BATCH, 1);
        const MatrixUnit *unit = fastest_unit(search->gpu, op);
        int bytes = element_bytes(unit ? unit->left : left->type);
        size_axis(search, left->shape.axes[left->shape.rank - 1], depth_bytes / bytes);
        /* Copies want every tile to start on a chunk, even if there is likely to be only one. */
        if (open && unit)
            span_plan(search, depth)->size =
                larger(span_plan(search, depth)->size, CHUNK_BYTES / bytes);
    }
    grow_remaining_spans(search);
}

static void try_sizes(Search *search, int64_t rows, int64_t columns, int64_t depth_bytes) {
    size_products(search, rows, columns, depth_bytes);
    if (!is_new_candidate(search))
        return;
    int most = most_thread_bits(search);
    if (search->plan->options->warps != OPTION_AUTO) {
        try_threads(search, (int)smaller(asked_thread_bits(search), most));
        return;
    }
    /* A warpgroup waits for its products after each tap, so a large tile needs a second one. */
    if (!multiplies_boxes(search->loop) || !search->gpu->moves_registers ||
        largest_tile_bits(search, NULL) <= USUAL_THREAD_BITS + 5)
        try_threads(search, (int)smaller(USUAL_THREAD_BITS - 1, most));
    try_threads(search, (int)smaller(USUAL_THREAD_BITS, most));
}

void search_with_products(Search *search) {
    static const int64_t columns[] = {256, 192, 128, 64, 32, 16};
    for (int64_t rows = multiplies_boxes(search->loop) ? 256 : 128; rows >= 16; rows /= 2)
        for (int i = 0; i < COUNT_OF(columns); i++)
            for (int64_t depth_bytes = 64; depth_bytes <= (rows < 64 ? 512 : 256); depth_bytes *= 2)
                try_sizes(search, rows, columns[i], depth_bytes);
}
