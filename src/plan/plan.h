/* The plan: every choice about how a scheduled function runs. For each parallel loop it has the
 * mapping (how programs go onto vectors, threads or groups), the size of each tile, and what is
 * stored where. A choice is kept with its reason, which `explain` prints. Planning does not
 * change the IR, and lowering obeys the plan and chooses nothing. */
#ifndef TILEC_PLAN_PLAN_H
#define TILEC_PLAN_PLAN_H

#include "analysis/analysis.h"
#include "analysis/lifetimes.h"
#include "base/table.h"
#include "schedule/counts.h"
#include "schedule/schedule.h"

typedef enum {
    MAPPING_SIMD,
    MAPPING_ELEMENT_GRID,
    MAPPING_GROUP,
    MAPPING_THREAD,
    MAPPING_PACKED,
} Mapping;

typedef struct {
    int64_t size;     /* the most that a tile holds */
    int64_t granule;  /* if not 0, a launch may use any smaller multiple of it, to divide evenly */
    int64_t count;    /* how many indexes the loop is expected to cover: for costs alone */
    int64_t most;     /* and at most, if its dimensions stay in their size classes */
    bool exact;       /* `count` is no guess */
    bool always_full; /* every tile has `size` elements */
    bool full_body;   /* full tiles get a body of their own, in which the length is a constant */
    const char *reason;
} SpanPlan;

typedef struct {
    const char *name;
    int line;
    int64_t bytes;
    const char *reason;
} Snapshot;

typedef struct {
    int line;
    bool rolled;
    int k_loops;             /* loops over K in the emitted code */
    int group;               /* accumulators that share one */
    const char *description; /* its form and why, for a kernel's author */
} MmaReport;

/* Any other choice, or a candidate that lost. */
typedef struct {
    int line;
    const char *choice, *reason;
    double cost; /* estimated cycles for the whole loop, or 0 */
    bool rejected;
} Decision;

/* One parallel loop. */
typedef struct LoopPlan {
    const Op *loop;
    Mapping mapping;
    const char *reason;
    double cost;             /* estimated cycles, at the expected sizes */
    int64_t workspace_bytes; /* for each worker: the sum of the snapshots */
    LIST(Snapshot) snapshots;
    LIST(MmaReport) mmas;
    LIST(Decision) decisions;
    const struct Decoding **decodings; /* for simd, by Op.id: plan/decode/decoding.h */
    struct ProgramPlan *program;       /* for simd and thread: plan/program.h */
    struct GridPlan *grid;             /* for element-grid */
    struct ThreadPlan *thread;         /* for thread */
    struct GroupPlan *group;           /* for group */
    const struct PackedPlan *packed;   /* for packed */
    /* If not NULL, the plans for this loop among which a launch picks. This one is the first. */
    Choice *choice;
} LoopPlan;

typedef struct Plan {
    Context *context;
    const Version *version; /* the next three are its */
    const Function *function;
    const Facts *facts;
    const PlanOptions *options;
    const Target *target;
    Analysis *analysis;
    SpanPlan *spans; /* by Span.id */
    LIST(LoopPlan *) loops;
    struct LoopTables *tables; /* plan/tables.h */
    Table searched;            /* on a CPU: what each search found, by its loop's likeness */
    const ScratchUses
        *lifetimes; /* by Op.id; NULL on a GPU, where scratch lasts to its region's end */
} Plan;

/* The most elements along an axis. */
static inline int64_t axis_limit(const Plan *plan, Axis axis) {
    return axis.span ? plan->spans[axis.span->id].size : axis.length;
}

/* The most elements of a tile; 0 while one of its spans has no size. */
int64_t tile_elements(const Plan *plan, const Shape *shape);

/* A copy whose tile sizes can be chosen apart from this one's. */
Plan *fork_plan(const Plan *plan);
/* A parallel loop's place in Plan.loops. */
int loop_number(const Plan *plan, const Op *loop);
/* Formulas of the real sizes, at the tile sizes chosen so far. */
Estimator plan_estimator(const Plan *plan);
/* The distance between a counter's bounds, at least 1: typically, or with `most` at the top of
 * the size classes. */
int64_t expected_count(const Plan *plan, const Op *loop, int counter, bool most);
/* How many iterations one counter of a loop is expected to have, once its span has a size. */
double expected_trips(const Plan *plan, const Op *loop, int counter);
/* Records a choice, or with `rejected` a candidate that lost. */
void note_decision(const Plan *plan, LoopPlan *loop, Decision decision);

/* The axis of a tensor that has stride 1, or -1. */
int unit_axis(const Plan *plan, const Tensor *tensor);
/* The stride that a parameter's axis is known to have, or 0. */
int64_t given_stride(const Plan *plan, const Tensor *tensor, int axis);
/* Whether stepping along `axis` of an access's shape moves through memory by a constant number
 * of elements, which is 0 where the access does not vary. */
bool memory_step(const Plan *plan, const Op *access, int axis, int64_t *step);
/* The same if the tensor is row-major, which only a choice that affects speed alone may assume. */
bool likely_memory_step(const Plan *plan, const Op *access, int axis, int64_t *step);
/* Whether a gather is likely to name consecutive elements in most vectors, as when an index is
 * clipped or wrapped at an edge. */
bool is_mostly_consecutive(const Plan *plan, const Op *access);

#endif
