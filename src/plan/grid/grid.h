/* The two GPU mappings whose threads work alone: the thread mapping, which gives each a whole
 * program, and the element grid.
 *
 * On the element grid, all stores of a loop go over one shape. A thread takes one element of it in
 * one program, or a few along one axis, and runs the whole body for those alone, reading inputs
 * straight from the caller's memory. */
#ifndef TILEC_PLAN_GRID_GRID_H
#define TILEC_PLAN_GRID_GRID_H

#include "plan/plan.h"
#include "schedule/threads.h"

/* Where a thread reads a tile along one of its axes: at its own coordinate on an axis of the grid,
 * or else one of these. */
enum { AT_ZERO = -1, ANYWHERE = -2 };

/* A tile that a thread reads at one place alone is `held`: computed where it is defined, into a
 * register. Any other is computed where it is read. */
typedef struct {
    bool read, held;
    int8_t axes[MAX_RANK];
} Reading;

/* A digit of a thread's number: its place along an axis of the shape, or its program's along one
 * of the loop's counters. */
typedef struct {
    bool is_counter;
    int index;
} GridDigit;

typedef struct GridPlan {
    Shape shape;
    Reading *readings;      /* by Value.id; a loop's results are read as its arguments */
    LIST(GridDigit) digits; /* the fastest first */
    int threads;
    /* A thread has `lanes` elements along `lane_axis`, `lane_step` apart. With a step above 1, that
     * many neighbouring threads take the elements between. */
    int lane_axis, lanes, lane_step;
    bool full_body; /* a second body, without masks, for threads whose elements all exist */
    /* With one lane, a thread may run the body for a batch of several elements, and then store them
     * all. They lie a group's threads apart, or with `flat` they are neighbours. */
    int batch;
    /* By Op.id, or NULL: the access goes through a dense tensor in the order of the digits, so that
     * of a batch is one vector. */
    bool *flat;
    /* By Op.id, for a `for`: so many iterations are computed before any of their stores, or 0. */
    int *rounds;
} GridPlan;

/* The value whose Reading and register a tile uses: itself, unless it is a loop's result. */
const Value *grid_owner(const Value *value);

/* Returns NULL after filling the shape and the readings if the threads of a grid would give the
 * program's result; else why not. Changes nothing else. */
const char *grid_obstacle(const Plan *plan, const Op *loop, GridPlan *grid);
/* After that: whether it transposes rows that are not aligned, for which the first cache level
 * would need a cycle for every few elements. */
bool transposes_slowly(const Plan *plan, const Op *loop, const GridPlan *grid);
/* Chooses the rest, and the omitted tile sizes. */
void plan_grid(Plan *plan, LoopPlan *loop, GridPlan *grid);

typedef struct ThreadPlan {
    int threads;
    /* Whether the workspace is an array of the thread's own; if not, it is a piece of global
     * memory, of which a launch has enough for `most_groups`. */
    bool private_workspace;
    int64_t most_groups;
} ThreadPlan;

void plan_thread(Plan *plan, LoopPlan *loop);

#endif
