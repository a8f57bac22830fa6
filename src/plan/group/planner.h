/* What the files of the group planner share. A Planner is one candidate: given tile sizes and a
 * number of threads, the passes below run in the order in which they are declared. */
#ifndef TILEC_PLAN_GROUP_PLANNER_H
#define TILEC_PLAN_GROUP_PLANNER_H

#include "base/integer.h"
#include "plan/group/group.h"

typedef struct {
    Context *context;
    Plan *plan;
    const Op *loop;
    const Region *body;
    const Gpu *gpu;
    GroupPlan *group;
    int thread_bits;
    int register_bits; /* a tile with more for each thread is not kept in registers */
    bool scalar_only;  /* plain multiply-adds and sweeps, which need no shared memory */
    Sweeps sweeps;
    LIST(Tile *) tiles;
    LIST(Contraction *) contractions;
    int registers; /* an estimate, for each thread */
    double cost;
} Planner;

#define EACH_OP(op, region) for (const Op *op = (region)->first; op; op = walk_next(region, op))

static inline Step *step_of(const Planner *planner, const Op *op) {
    return &planner->group->steps[op->id];
}

/* The passes. */

void find_ordered_accesses(Planner *planner);
void choose_stored_tiles(Planner *planner);
void find_foreseeable(Planner *planner);
void make_sweeps(Planner *planner);
void plan_contractions(Planner *planner);
void spread_layouts(Planner *planner);
void plan_feeds(Planner *planner);
void plan_conversions(Planner *planner);
void plan_loops(Planner *planner);
/* False if what must be in shared memory does not fit. */
bool plan_resources(Planner *planner);
void estimate_cost(Planner *planner);
void report_plan(const Planner *planner, LoopPlan *loop);

/* Shapes and sweeps (tiles.c). */

Extents extents_of(const Plan *plan, const Shape *shape);
AxisMap identity_map(int rank);
Sweep *add_sweep(Planner *planner, const Op *op, const Shape *shape);
/* Notes that the sweep evaluates a value of its own shape. */
void sweep_reads(Planner *planner, Sweep *sweep, const Value *value);
/* The same for one that it computes from its operands, stored or not. */
void sweep_computes(Planner *planner, Sweep *sweep, const Value *value);

/* Layouts (spread.c). */

/* Whether the sweep, under this layout, finds what it reads in its own threads' registers. */
bool reads_in_place(const Sweep *sweep, const Layout *layout, const Read *read);
/* The last axis longer than 1, else the last; NO_AXIS for a scalar. */
int last_long_axis(const Extents *extents);

/* Contractions (contraction.c). */

/* Takes the views off a factor of an mma. */
Factor find_factor(const Op *mma, int side);
/* The result's digits by the factors that vary along them, unpadded. */
Product find_product(const Plan *plan, const Op *mma);
/* Why the mma cannot use tensor cores at any size, or NULL. */
const char *why_not_matrix(const Plan *plan, const Op *mma);

/* Accesses (access.c). */

/* Whether nothing in the loop writes what the load reads. */
bool is_steady_load(const Planner *planner, const Value *value);
/* The axis of the accessed shape that steps through neighbouring elements, or NO_AXIS. */
int contiguous_axis(const Plan *plan, const Op *access);
/* Why the access cannot go in aligned 16-byte chunks along that axis, or NULL. */
const char *why_not_chunks(const Plan *plan, const Op *access);
/* Why it is not one box in this format, or NULL. Beyond `whole`, if that is not NO_AXIS, the box
 * need not reach into padding. */
const char *why_not_box(const Plan *plan, const Op *access, const Format *format, int whole,
                        Box *box);

/* Memory (resources.c). */

/* In use at `op`, to begin with. */
Buffer *add_buffer(Planner *planner, const Op *op, const char *name, ElementType type,
                   Format format, const char *reason);
/* Keeps it in use up to an operation, and through any loop that is entered on the way. */
void keep_buffer(Planner *planner, Buffer *buffer, const Op *op);
const char *value_name(const Value *value);

/* Costs (cost.c). */

double expected_programs(const Planner *planner);

#endif
