/* A parallel loop's floor: the time that its bytes and its operations would take, at the launch's
 * sizes, on a machine that lost nothing. Beside it stand the things in the plan that are known to
 * hold the loop above that. Only `explain` reads this; no choice depends on it. */
#ifndef TILEC_PLAN_KERNEL_FLOOR_H
#define TILEC_PLAN_KERNEL_FLOOR_H

#include "plan/plan.h"

typedef struct {
    const char *kind; /* as docs/planner.md lists them */
    int line;
    const char *description;
} Hindrance;

/* All figures are those of the whole launch. */
typedef struct {
    double bytes_read, bytes_written; /* each element counts once */
    double operations;                /* a multiply-add counts as one */
    double matrix_operations;         /* multiply-adds on a GPU's matrix units, besides those */
    ElementType matrix_type;          /* of their factors */
    double memory_cycles, arithmetic_cycles;
    bool guessed; /* data decides how often something runs */
    LIST(Hindrance) hindrances;
} Floor;

Floor find_floor(const Plan *plan, const LoopPlan *loop, const Sizes *sizes);

#endif
