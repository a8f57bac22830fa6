/* What the files that cut axes share. cut.h says what they do. */
#ifndef TILEC_IR_CUTTER_H
#define TILEC_IR_CUTTER_H

#include "base/table.h"
#include "ir/cut.h"

/* The elements of a cut axis that a piece holds. A piece has a window for each of its axes. */
typedef struct {
    Value
        *positions; /* an i64 tile of one axis, which is the piece's; NULL if the axis is not cut */
} Window;

typedef struct CutLoop {
    struct CutLoop *outer;
    Op *op;
    Axis axis;
    Value *first, *positions; /* counted from the start of the axis */
    Op *backwards;            /* the constant that says whether the tiles come last to first */
    Values next;              /* what it carries on for scans, after its own values */
} CutLoop;

typedef struct {
    const Op *load;
    const Region *region; /* where it has moved */
    Window windows[MAX_RANK];
} Reading;

typedef struct {
    Builder builder;
    const CutRules *rules;
    int original_ops; /* those with lower ids */
    const Op *user;   /* the operation that is becoming a loop */
    CutLoop *loop;    /* the innermost that is open */
    /* The last user's outermost loop, if another reduction may share it; and whether this does. */
    CutLoop *shareable;
    bool shares;
    Table pieces, checked_views;
    LIST(Reading) readings; /* the loads that moved to the user */
    int depth;
} Cutter;

#define CANNOT_CUT(cutter, op, hint, ...)                                                          \
    FAIL_HINT((cutter)->builder.context, (op)->position, hint, __VA_ARGS__)

#define BY_HAND_HINT                                                                               \
    "loop over tiles(range(start, stop)), or take a known length and mask it with where"

/* A tile of one axis, broadcast so that it runs along that axis of the shape. */
static inline Value *build_line(Builder *builder, Value *line, const Shape *shape, int axis) {
    return build_view(builder, line, shape, &axis);
}

/* cut.c */
uint32_t cut_axes_of(const Cutter *cutter, const Shape *shape); /* a bit set */
/* Those among the axes that a reduction or a contraction combines. */
uint32_t cut_among_combined(const Cutter *cutter, const Shape *shape, uint32_t axes);
Shape piece_shape(const Shape *whole, const Window *windows);
/* The operation on other operands; `shape` is NULL if it has no result. */
Op *build_alike(Builder *builder, const Op *op, const Shape *shape, Value *const *operands);
/* It is built once, outside the loops that it does not depend on. */
Value *piece_of(Cutter *cutter, Value *value, const Window *windows);
void remember_piece(Cutter *cutter, const Value *value, const Window *windows, Value *made);
/* The operands before `first` stay as they are. */
Value **operand_pieces(Cutter *cutter, const Op *op, int first, const Window *windows);

/* cut_loops.c */
/* What an operation does with one piece. */
typedef void PieceStep(Cutter *cutter, const Op *op, const Window *windows, Value **carried);
/* A nest of loops over the axes of `shape` in the bit set. It fills in their windows, and it and
 * its step change the carried values in place. */
void over_pieces(Cutter *cutter, const Op *op, const Shape *shape, uint32_t axes, Window *windows,
                 Values carried, PieceStep *step);
Value *piece_of_reduction(Cutter *cutter, const Op *op, const Window *kept);
Value *piece_of_contraction(Cutter *cutter, const Op *op, const Window *kept);
Value *piece_of_scan(Cutter *cutter, const Op *op, int result, const Window *windows);

/* cut_order.c */
IndexRelation relate_indexes(const Cutter *cutter, const Value *a, const Value *b);
/* That no store comes between a load and the user. */
void check_moved_load(const Cutter *cutter, const Op *load);
/* That no piece of the user, a store through these windows, overwrites what a later one loads. It
 * may turn the innermost loop round to see to that. */
void order_pieces(Cutter *cutter, const Window *windows);

#endif
