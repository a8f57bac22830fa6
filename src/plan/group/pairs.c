/* Loops that compare each of many rows with each of many others, as distances do:
 *
 *     ((X[m, None, :] - Centres[n, :]) ** 2).sum(-1)
 *
 * No load is as large as the tile that is reduced, so there is no stream to lay the threads along.
 * A thread instead takes a few pairs whole, and uses each element that it loads several times. */
#include "plan/group/planner.h"

enum {
    SIZED_AXIS = 256, /* the top of the last size class that has one */
    TILE_SIDE = 32,   /* rows, to each of which a group of 128 gives four threads */
    MOST_ROWS = 256,
    PAIRS = 1024, /* of a program, where its rows are long */
    SHORT_PAIR = 4,
    THREAD_TERMS = 64, /* that a thread takes without a loop */
};

static int count_long_axes(const Shape *shape) {
    int count = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        count += !is_unit_axis(shape->axes[axis]);
    return count;
}

/* The reduction with the most axes, if no access has as many. */
static const Op *pairing_reduction(const Region *body) {
    const Op *widest = NULL;
    int most = 1, accessed = 0;
    EACH_OP(op, body) {
        if (op->code == OP_SCAN || is_sort(op) || op->code == OP_PUT ||
            (op->code == OP_TAKE && defined_by(behind_views(operand(op, 0), NULL), OP_LOAD)) ||
            op->code == OP_RESHAPE)
            return NULL;
        if (is_access(op) && op->code != OP_STORE)
            accessed |= 1 << count_long_axes(accessed_shape(op));
        if ((op->code == OP_REDUCE || op->code == OP_ARG_REDUCE) &&
            count_long_axes(&operand(op, 0)->shape) > most) {
            widest = op;
            most = count_long_axes(&operand(op, 0)->shape);
        }
    }
    return accessed >> most ? NULL : widest;
}

/* Whether one load goes along both, so that neighbouring threads should too. */
static bool are_loaded_together(const Region *body, const Span *a, const Span *b) {
    EACH_OP(op, body)
        if (op->code == OP_LOAD && span_axes(accessed_shape(op), a) &&
            span_axes(accessed_shape(op), b))
            return true;
    return false;
}

/* The open spans of the reduced tile; each may be NULL. */
typedef struct {
    const Span *rows, *columns, *depth;
    int64_t known_depth, known_columns; /* the other axes' elements, padded to powers of two */
} Pairing;

static bool find_pairing(const Plan *plan, const Op *loop, const Op *reduce, Pairing *pairing) {
    const Shape *shape = &operand(reduce, 0)->shape;
    /* The program's own spans come first, and those that are reduced last. */
    for (int turn = 0; turn < 3 * shape->rank; turn++) {
        int axis = turn % shape->rank;
        const Span *span = shape->axes[axis].span;
        bool reduced = reduce->reduced >> axis & 1;
        if (turn / shape->rank != (reduced ? 2 : span && span->loop != loop))
            continue;
        int64_t length = axis_limit(plan, shape->axes[axis]);
        if (!span || length) {
            *(reduced ? &pairing->known_depth : &pairing->known_columns) <<= bits_for(length);
            continue;
        }
        const Span **role = !pairing->rows ? &pairing->rows
                            : are_loaded_together(loop->regions[0], pairing->rows, span)
                                ? &pairing->depth
                                : &pairing->columns;
        if (*role || (role == &pairing->rows && (reduced || span->loop != loop)) ||
            (role == &pairing->depth && (!reduced || !pairing->columns)))
            return false;
        *role = span;
    }
    return pairing->rows && plan->spans[pairing->rows->id].most > SIZED_AXIS / 4;
}

static int64_t size_span(Plan *plan, const Span *span, int64_t wanted) {
    SpanPlan *own = span ? &plan->spans[span->id] : &(SpanPlan){.count = 1};
    return own->size = larger(1, smaller(wanted, INT64_C(1) << bits_for(own->count)));
}

double size_pairs(Plan *plan, const Op *loop) {
    const Op *reduce = pairing_reduction(loop->regions[0]);
    Pairing pairing = {.known_depth = 1, .known_columns = 1};
    if (!reduce || !plan->target->gpu->warp_size || !find_pairing(plan, loop, reduce, &pairing))
        return 0;
    int64_t depth = pairing.known_depth * size_span(plan, pairing.depth, TILE_SIDE);
    int64_t terms = saturating_product(depth, pairing.known_columns);
    if (!pairing.columns && terms <= THREAD_TERMS) {
        size_span(plan, pairing.rows, 1 << PAIR_THREAD_BITS);
    } else if (pairing.columns && pairing.columns->loop != loop && terms <= THREAD_TERMS / 2) {
        int64_t rows = size_span(plan, pairing.rows, TILE_SIDE);
        size_span(plan, pairing.columns, (THREAD_TERMS << PAIR_THREAD_BITS) / rows / terms);
    } else {
        int64_t columns = pairing.known_columns * size_span(plan, pairing.columns, TILE_SIDE);
        size_span(plan, pairing.rows,
                  smaller((pairing.columns ? PAIRS : 2 * PAIRS) / columns, MOST_ROWS));
    }
    /* A loop makes a program long, and one warp to a scheduler would wait through most of it. But
     * any other plan gains little from the rows that it loads, if those are very short. */
    if (pairing.columns && pairing.columns->loop != loop)
        return terms <= SHORT_PAIR ? 0.5 : 2.5;
    return 1;
}
