/* A rough model of a parallel loop's time, as formulas of the real sizes. It runs before the plan,
 * so it guesses the tile sizes, and counts only bytes, multiply-adds and math functions. That is
 * enough to tell whether a launch fills the machine, and whether it is long enough for that to
 * matter. */
#ifndef TILEC_SCHEDULE_WORK_H
#define TILEC_SCHEDULE_WORK_H

#include "schedule/rewrites.h"

typedef struct {
    const Scheduler *scheduler;
    const Op *loop;
    int64_t *tiles;  /* by counter: the size that a span is taken to get */
    bool multiplies; /* it has an mma */
} Workload;

/* Whether the kernel or an option has chosen the span's size. */
bool is_sized(const Scheduler *scheduler, const Span *span);
bool may_overlap(const Scheduler *scheduler, const Tensor *a, const Tensor *b);
/* An access's index for the axis that has stride 1, or else for the last. The tensor must have
 * axes.
 */
const Value *index_along_memory(const Scheduler *scheduler, const Op *load);
bool runs_along_memory(const Scheduler *scheduler, const Op *load, const Span *span);

Workload measure_workload(const Scheduler *scheduler, const Op *loop);
/* The same with tiles twice as long each way, if tensor cores multiply them; else false. */
bool measure_large_tiles(const Workload *usual, Workload *large);
const Formula *programs_formula(const Workload *workload);
/* The cycles that one program spends in the operations from `first` up to `end`. */
const Formula *cycles_formula(const Workload *workload, const Op *first, const Op *end);
/* The elements that an access of the program moves, in all programs. */
const Formula *accessed_formula(const Workload *workload, const Op *access);
/* The cycles that it takes to load or store a tile of the program. */
const Formula *moving_formula(const Workload *workload, const Value *tile);

/* An i64, the formula's value without its fraction. It may mention no workers and no facts. */
Value *build_formula(Builder *builder, const Formula *formula);

#endif
