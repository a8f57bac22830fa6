/* A rough model of a parallel loop's time, as formulas of the real sizes. It runs before the plan,
 * so it guesses the tile sizes, and counts only bytes, multiply-adds and math functions. That is
 * enough to tell whether a launch fills the machine, and whether it is long enough for that to
 * matter. */
#ifndef TILEC_SCHEDULE_WORK_H
#define TILEC_SCHEDULE_WORK_H

#include "schedule/rewrites.h"

enum { PROGRAM_BYTES = 12 }; /* that one core or one group loads in a cycle, from memory */

typedef struct {
    const Scheduler *scheduler;
    const Op *loop;
    int64_t *tiles;  /* by counter: the size that a span is taken to get */
    bool multiplies; /* it has an mma */
    bool computes;   /* see measure_efficient_tiles */
} Workload;

/* Whether the kernel or an option has chosen the span's size. */
bool is_sized(const Scheduler *scheduler, const Span *span);
/* An access's index for the axis that has stride 1, or else for the last. The tensor must have
 * axes.
 */
const Value *index_along_memory(const Scheduler *scheduler, const Op *load);
bool runs_along_memory(const Scheduler *scheduler, const Op *load, const Span *span);
/* Whether it does so in one of the loop's accesses that have the span and the most axes. */
bool streams_along(const Scheduler *scheduler, const Op *loop, const Span *span);
/* The elements of a tile that has all the program's spans, over all programs. */
const Formula *results_formula(const Scheduler *scheduler, const Op *program, const Shape *tile);
/* Whether some access has as many axes as the tile, which pairs of rows do not. */
bool has_access_like(const Op *program, const Value *tile);
/* The elements of the loop's largest access, if each span took its whole loop, but for those of a
 * parallel loop round it. NULL if the kernel has
 * chosen a span's size. */
const Formula *largest_access(const Scheduler *scheduler, const Op *loop);

Workload measure_workload(const Scheduler *scheduler, const Op *loop);
/* The same with tiles twice as long each way, if tensor cores multiply them; else false. */
bool measure_large_tiles(const Workload *usual, Workload *large);
/* A GPU's plain multiply-adds run at full speed only in such tiles, and are then bound by
 * arithmetic and not by loads: the workload `computes`. So does a backward pass, which has several
 * products and atomics. Any other is as measure_workload has it. */
Workload measure_efficient_tiles(const Scheduler *scheduler, const Op *loop);
const Formula *programs_formula(const Workload *workload);
/* The cycles that one program spends in the operations from `first` up to `end`. */
const Formula *cycles_formula(const Workload *workload, const Op *first, const Op *end);
/* The elements that an access of the program moves, in all programs. */
const Formula *accessed_formula(const Workload *workload, const Op *access);
/* The cycles that it takes to load or store a tile of the program. */
const Formula *moving_formula(const Workload *workload, const Value *tile);

/* Puts the program in a branch that is always taken, to tell the analysis what a guard has found.
 */
void assume_count(Builder *builder, Op *program, const Op *loop, int64_t count);

/* An i64, the formula's value without its fraction. It may mention no workers and no facts. */
Value *build_formula(Builder *builder, const Formula *formula);

#endif
