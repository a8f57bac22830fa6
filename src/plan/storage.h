/* Which tiles of a parallel loop need storage, and which of those can share it. The same on every
 * target: what kind of storage a tile gets, and in what layout, is the mapping's choice.
 *
 * A tile without storage is computed again inside each operation that needs it. Such an operation
 * is a root: one that fills storage, gives a scalar, writes memory, or moves values along an edge
 * of control flow. */
#ifndef TILEC_PLAN_STORAGE_H
#define TILEC_PLAN_STORAGE_H

#include "plan/plan.h"

typedef enum {
    TILE_LAZY,      /* computed where it is read: constants and splats too */
    TILE_FORWARDED, /* a load that is read straight from its tensor */
    TILE_STORED,    /* written once, where it is defined */
} Holding;

typedef struct {
    const Op *root;
    int operand;     /* the root's operand that leads here */
    bool same_point; /* only elementwise work lies between, so it is read at that operand's point */
    bool repeated;   /* an element may be read many times for each time it is defined */
    bool indexed;    /* a take lies between, whose indexes are only known at run time */
} Read;

typedef struct {
    Holding holding;
    const char *reason; /* why it is stored */
    LIST(Read) reads;
    int work; /* a rough count of the vector instructions that computing it takes */
    /* The value that owns a stored tile's storage: itself, unless it takes over that of a tile of
     * the same type and shape that is dead by then. */
    const Value *home;
    /* For a loop's argument: its next value must be computed aside, as its own or another carried
     * tile's move would spoil what it reads. Moves run in order, and those aside first. */
    bool aside;
} TileStorage;

/* By Value.id, for the loop's tiles. `demands`, by Value.id too, may be NULL; a tile with an entry
 * is stored for that reason, and has a home of its own unless it is a loop's argument or result. */
TileStorage *plan_storage(const Plan *plan, const Op *loop, const char *const *demands);

/* Follows views back to the tile behind them. If `axes` is not NULL, axes[a] becomes the axis of
 * that tile which axis a of `value` goes along, or -1. */
const Value *behind_views(const Value *value, int *axes);

/* Where the carried values start among a loop's operands, and among its region's arguments. */
static inline int first_carried_operand(const Op *loop) {
    return loop->code == OP_FOR ? 2 : 0;
}

static inline int first_carried_argument(const Op *loop) {
    return loop->code == OP_FOR ? 1 : 0;
}

static inline bool is_sequential_loop(const Op *op) {
    return op && (op->code == OP_FOR || op->code == OP_WHILE);
}

enum { MOST_INTERLEAVED = 4 };
/* If a reshape's last axis is its operand's last two, the latter of length 2 or 4: that length.
 * Else 0. */
int interleaved_ways(const Op *reshape);

/* Whether an operation gives a tile that could be computed where it is read. */
bool can_be_lazy(const Op *op);

/* A rough count of the vector instructions of one elementwise operation. */
int operation_work(const Op *op);

#endif
