/* Cutting axes into `tiles` loops: those whose length is known only at run time, as in X[a:b], and
 * on request known ones that are too long for a tile.
 *
 * A tile with such an axis is never computed whole. Each operation that uses the axis up (a
 * reduction, a contraction, a store) becomes a loop, in which the operations that feed it are
 * computed again, a piece at a time. A load thus moves to where its value is used, which is right
 * only if no store comes between; cut_order.c checks that. */
#ifndef TILEC_IR_CUT_H
#define TILEC_IR_CUT_H

#include "ir/axes.h"
#include "ir/build.h"

/* The span of an axis of run-time length belongs to no loop. Only IR that is about to be cut has
 * one. There a view may also map such an axis to any other, or the reverse, and the launch fails
 * unless the lengths agree. */
typedef struct {
    Span span;
    Value *length; /* not negative */
    /* If not 0, the axis is the start of a known one of this length, and may be taken for it. */
    int64_t padded;
} RunTimeAxis;

static inline const RunTimeAxis *run_time_axis(Axis axis) {
    return axis.span && !axis.span->loop ? (const RunTimeAxis *)axis.span : NULL;
}

/* Whether a view can map one to the other. */
static inline bool axes_meet(Axis a, Axis b) {
    return same_axis(a, b) || run_time_axis(a) || run_time_axis(b);
}

/* Whether it does so when `from` is broadcast, which stretches an axis of length 1 instead. */
static inline bool lines_up(Axis from, Axis to) {
    return is_unit_axis(from) ? is_unit_axis(to) : axes_meet(from, to);
}

/* How two indexes into one axis of a tensor lie. Each is a scalar or a tile, behind its views. */
typedef enum {
    INDEXES_UNRELATED,
    INDEXES_APART, /* they have no element in common */
    INDEXES_SAME,
    /* Both run by the same step, and the first starts further on, or further back. */
    INDEXES_AHEAD,
    INDEXES_BEHIND,
} IndexRelation;

typedef struct {
    int64_t long_length; /* known axes of this length or more are cut too; 0 for none */
    bool exactly;        /* but no longer ones */
    const Op *program;   /* if not NULL, only those in this parallel loop */
    /* If not 0, only this bit set of a store's axes is cut, and those that lead to them. Other axes
     * of that length stay whole. */
    uint32_t stored_axes;
    int64_t second_length; /* if not 0, so are known axes of just this length */
    /* Optional: says more than that a value is the same as itself. */
    IndexRelation (*relate)(void *data, const Value *a, const Value *b);
    void *data;
} CutRules;

/* Fails, at the line and with the reason, where an axis cannot be cut. The function must have no
 * dead code, and is left with none, but its ids are not dense. */
void cut_axes(Context *context, Function *function, const CutRules *rules);

/* With the index on one axis, and all of each other. */
Value *build_take_along(Builder *builder, Value *tile, const Shape *shape, int axis, Value *index);

#endif
