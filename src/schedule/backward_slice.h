/* A backward slice of a program is the operations that some of its values or effects depend on.
 * It can be copied elsewhere, and along the way one known axis can give way to a piece of it.
 *
 * That axis is followed through the data flow, not told by its length. In `Q[:, :] @ K[:, :].T` the
 * rows can thus be taken in pieces while the columns, which are as many, stay whole. */
#ifndef TILEC_SCHEDULE_BACKWARD_SLICE_H
#define TILEC_SCHEDULE_BACKWARD_SLICE_H

#include "ir/axes.h"
#include "ir/clone.h"

/* A value with a piece of one axis; or all of it, with NO_AXIS. */
typedef struct {
    const Value *value;
    int axis;
} Piece;

typedef struct {
    Context *context;
    const Op *program;
    /* By Value.id, a bit for each Piece.axis + 1: what the slice needs, and what it is given. */
    uint32_t *needed, *given;
    uint32_t *runs; /* the same by Op.id, for the operations that there were at its start */
    int op_count;
    LIST(Piece) waiting;
    bool stuck; /* it has an operation that cannot be copied as it is needed */
    Copier copier;
    Table pieces;
} Slice;

/* Its values must not be newer than it. */
Slice new_slice(Builder *builder, const Op *program);
/* The slice stops there, and its copy uses `copy`. That may be NULL if it is only inspected. */
void give_piece(Slice *slice, Piece piece, Value *copy);
/* Gives, whole and as they are, the results of all that stands before `op` in the body. */
void give_earlier_values(Slice *slice, const Op *op);

void need_piece(Slice *slice, Piece piece);
/* A write, with a piece of an axis of its value; or with NO_AXIS any effect. */
void need_effect(Slice *slice, const Op *op, int axis);
bool is_needed(const Slice *slice, Piece piece);
bool is_needed_only(const Slice *slice, Piece piece); /* and no other piece of its value */
/* Whether any part of the operation is. */
bool is_in_slice(const Slice *slice, const Op *op);

/* Gives `copy`, a loop with a region, one more counter, which stands for that of `loop`. */
void copy_counter(Slice *slice, const Op *loop, int index, Op *copy);
/* At the builder's place. `positions`, a tile of one axis, are those of the piece. */
void copy_slice(Slice *slice, Value *positions);
Value *copy_of_piece(const Slice *slice, Piece piece);

/* Whether it writes, asserts or prints. */
static inline bool is_effect(const Op *op) {
    return opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT);
}

#endif
