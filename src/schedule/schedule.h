/* The schedule: the versions of a kernel's code among which a launch picks.
 *
 * No one version suits every launch. A sum that is short needs no care for its rounding, an object
 * may be given strides that it was not built for, and a product with few programs wants smaller
 * tiles. Each such question is a Choice among Alternatives, which have guards and costs as
 * formulas of the launch's sizes. The entry picks with one rule (pick_alternative), so one compile
 * can serve every size.
 *
 * This stage comes after prep and before the plan. It knows the target and the facts, and may
 * rewrite the IR: schedule/rewrites.h lists how. */
#ifndef TILEC_SCHEDULE_SCHEDULE_H
#define TILEC_SCHEDULE_SCHEDULE_H

#include "prep/prep.h"
#include "schedule/counts.h"
#include "target/options.h"
#include "target/target.h"

typedef struct Choice Choice;

/* A scheduled function, and what its planner may assume. */
typedef struct {
    const Function *function;
    const Facts *facts;
    const PlanOptions *options;
    /* Between a loop and its rewriting, by the index of the `picked` that asks for each. */
    LIST(const Choice *) choices;
    /* What the planner may take sizes for. A launch that they do not fit compiles anew. */
    LIST(SizeHint) hints;
    const SizeHint *const *hints_by_value;
    /* By parameter, unless NULL: if not 0, the stride of the tensor's last axis but one. */
    const int64_t *row_strides;
    const Formula *has_row_strides; /* in an object: whether a launch may take this version */
    const int64_t
        *multiples; /* by dimension, unless NULL: if not 0, a power of two that divides it */
} Version;

typedef struct {
    const char *description;
    const Formula *guard; /* the launch may take it only if this is not 0; NULL for always */
    const Formula *cost;  /* in cycles; NULL if the guards alone decide */
    /* What it runs, unless that is a branch of a `picked`: the whole kernel, or the choice's loop
     * with other tile sizes. The plan stage fills in the last two. */
    const Version *version;
    const struct Plan *plan;
    const struct LoopPlan *loop;
} Alternative;

/* The last two are the alternatives of a rewrite. */
enum { EVERY_ALTERNATIVE = -1, REWRITTEN, AS_IT_WAS };

struct Choice {
    int line;
    LIST(Alternative) alternatives; /* the last has no guard */
    int kept;                       /* the only one that is compiled, or EVERY_ALTERNATIVE */
    bool wants_sizes;               /* as in its Rewrite */
};

typedef struct {
    const Target *target;
    const Facts *facts;
    const PlanOptions *options;
    /* If not NULL, only the rewrites that this launch picks are compiled. */
    const Sizes *sizes;
    const Sizes *likely_sizes; /* for hints; NULL if some are unknown */
    /* If not NULL, the code must serve launches for which the facts do not hold too: these get a
     * general version, with the facts and the options given here. */
    const Facts *general_facts;
    const PlanOptions *general_options;
    /* Gives NULL unless a planner takes the parallel loop whole, as it stands. No rewrite is then
     * offered, but for compensation where the formula that it gives is not 0. */
    const Formula *(*plan_whole)(Context *context, const Version *version, const Target *target,
                                 const Op *loop);
    PassObserver observer; /* told the result of each rewrite, in the version for the facts */
} ScheduleRequest;

/* Gives the choice among the kernel's versions. The first is the one for the facts. */
Choice *make_schedule(Context *context, const Function *prepared, const ScheduleRequest *request);

/* Of those whose guards hold, the cheapest; or the first, where they have no costs. */
int pick_alternative(const Choice *choice, const Sizes *sizes);
bool depends_on_sizes(const Choice *choice);

#endif
