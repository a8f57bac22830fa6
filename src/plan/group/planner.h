/* What the files of the group planner share. It plans many candidates, each a choice of tile sizes
 * and a number of threads, and keeps the cheapest. A Planner is one candidate; the passes below
 * fill it in, in the order in which they are declared. */
#ifndef TILEC_PLAN_GROUP_PLANNER_H
#define TILEC_PLAN_GROUP_PLANNER_H

#include "base/integer.h"
#include "base/table.h"
#include "plan/access.h"
#include "plan/group/group.h"

enum { MAX_TENSOR_MAPS = 12 /* that a launch can pass */ };

/* What a candidate asks of its products, beyond their sizes. See GroupMma and GroupPlan. */
typedef struct {
    bool lone; /* it is to be a lone_chain, in a group that has its multiprocessor to itself */
    bool swapped, teams;
    Cluster cluster;
} ProductForm;

typedef struct {
    Context *context;
    Plan *plan;
    const Op *loop;
    const Region *body;
    const Gpu *gpu;
    GroupPlan *group;
    int thread_bits;
    int register_bits;    /* a tile with more for each thread is not kept in registers */
    bool folds;           /* every mma is_plain_sum, and is planned as a reduction */
    bool row_to_a_thread; /* a few threads fold all the terms of each of the program's indexes */
    ProductForm form;
    bool staged_stores, no_producers;
    bool scalar_only; /* plain multiply-adds and thread loops, which need no shared memory */
    bool compact;     /* loops in place of long straight code */
    ThreadLoops thread_loops;
    LIST(Tile *) tiles;
    LIST(GroupMma *) contractions;
    GroupBuffer *last_exchange;
    const Pieces *first_pieces;
    LIST(Decision) barriers;

    int registers;          /* an estimate, for each thread */
    int reserved_registers; /* among those */
    bool spills_registers;
    double cost;
} Planner;

static inline GroupStep *step_of(const Planner *planner, const Op *op) {
    return &planner->group->steps[op->id];
}

static inline bool is_split(const Planner *planner) {
    return planner->form.cluster.parts > 1;
}

/* The passes. */

void classify_accesses(Planner *planner);
void choose_stored_tiles(Planner *planner);
void find_foreseeable(Planner *planner);
void make_thread_loops(Planner *planner);
void plan_contractions(Planner *planner);
void spread_layouts(Planner *planner);
void plan_feeds(Planner *planner);
/* Part of plan_feeds. */
void plan_addends(Planner *planner);
void plan_conversions(Planner *planner);
void plan_parts(Planner *planner);
void plan_loops(Planner *planner);
void plan_order(Planner *planner);
void plan_staged_scales(Planner *planner);
void plan_flights(Planner *planner);
/* False if the loop cannot have the form that is asked for. */
bool plan_cluster(Planner *planner);
bool plan_teams(Planner *planner);
void plan_overlap(Planner *planner);
/* False if what must be in shared memory does not fit. */
bool plan_resources(Planner *planner);
void plan_held_pieces(Planner *planner);
void place_barriers(Planner *planner);
void estimate_cost(Planner *planner);
void report_plan(const Planner *planner, LoopPlan *loop);
void plan_private_copies(const Plan *plan, LoopPlan *loop);
/* Its tile sizes and threads. */
const char *describe_candidate(const Planner *planner);

/* Shapes and thread loops (tiles.c). */

AxisMap identity_map(int rank);
ThreadLoop *add_thread_loop(Planner *planner, const Op *op, const Shape *shape);
/* Notes that the thread loop evaluates a value of its own shape. */
void note_reads(Planner *planner, ThreadLoop *thread_loop, const Value *value);

/* Layouts (spread.c). */

/* Whether a thread loop under this layout finds what it reads in its own threads' registers. */
bool reads_in_place(const ThreadLayout *layout, const TileRead *read);
/* A tile too large for registers is visited in blocks of this many bits for each thread. */
int block_bits(const Planner *planner);

/* Contractions (contraction.c). */

/* Whether shared memory has nothing to offer: a factor's elements are each used once, and it is
 * computed, or is loaded in rows along the contracted axis. */
bool is_plain_sum(const Plan *plan, const Op *mma);
/* The source's axis that is contiguous in its buffer: the tensor's, if the unit can read that. */
int buffer_inner(const GroupMma *contraction, int side);

/* The program's one loop, if that is chained and all that follows is stored in pieces; or NULL. */
const Op *lone_chain(const Planner *planner);
/* Whether programs that differ only in that counter multiply by some same factor (clusters.c). */
bool has_common_factor(const Planner *planner, int counter);
/* The columns of a block in a DepthSplit, or all of them without one (clusters.c). */
int64_t owned_columns(const Planner *planner, int64_t columns);
/* False if the store is not of a wgmma's result (pieces.c). */
bool plan_pieces(Planner *planner, const Op *store);

/* For a `for` that runs to its end (late_sums.c). */
void plan_late_sums(Planner *planner, const Op *loop);
/* For a reduction that threads share. */
void plan_deferred_fold(Planner *planner, const Op *fold);
/* Registers for a second left factor of the product, if there are any (overlap.c). */
bool reserve_fragments(Planner *planner, const Op *mma);
/* Whether no other warp can tell if one does it twice, or not at all (speculation.c). */
bool is_private(const Planner *planner, const Op *op);
/* For one that has a deferred product (speculation.c). */
void plan_speculation(Planner *planner, const Op *loop);
/* For one that has a Speculation (score_masks.c). */
void plan_score_masks(Planner *planner, const Op *loop);
/* Guards (guards.c), for a loop that has a body for full tiles. */
void find_guards(Planner *planner, const Op *loop);
/* Gives it a GroupStep.fed if it is worth copying ahead (fed_loads.c). */
void plan_fed_load(Planner *planner, const Op *load);

/* Pairs (pairs.c). */

enum { PAIR_THREAD_BITS = 7 };
/* If the loop reduces pairs of rows, sizes their spans for a group of so many threads, and
 * returns how many programs each multiprocessor then needs. Otherwise 0. */
double size_pairs(Plan *plan, const Op *loop);

/* Accesses (access.c). */

bool has_foreseeable_indexes(const Planner *planner, const Op *access);
/* Whether nothing in the loop writes what the load reads. */
bool is_steady_load(const Planner *planner, const Value *value);
/* Whether it is likely to load other elements in each iteration of each program. */
bool loads_afresh(const Planner *planner, const Op *load);
/* Why the access cannot go in aligned 16-byte chunks along that axis, or NULL. */
const char *why_not_chunks(const Plan *plan, const Op *access);
/* Why it is not one box in this format, or NULL. The box covers the padding of axis `whole`. */
const char *why_not_box(const Plan *plan, const Op *access, const Format *format, int whole,
                        Box *box);

/* Addends (addends.c). */

/* As far as is known before anything is planned. Such a load needs no tile. */
bool may_be_addend(const Planner *planner, const Op *load);

/* Memory (resources.c). */

/* In use at `op`, to begin with. */
GroupBuffer *add_buffer(Planner *planner, const Op *op, const char *name, ElementType type,
                        Format format, const char *reason);
/* Keeps it in use up to an operation, and through any loop that is entered on the way. */
void keep_buffer(Planner *planner, GroupBuffer *buffer, const Op *op);
/* Whether a factor is loaded only once, by programs whose number only the launch knows. */
bool is_open_stream(const Planner *planner);
/* Adds to the estimate for each thread, unless it would then spill. */
bool reserve_registers(Planner *planner, int count);
const char *value_name(const Value *value);
int live_registers(const ThreadLayout *layout, const Extents *extents);

/* Costs (cost.c). */

double expected_programs(const Planner *planner);
/* Of one program, while so many share a multiprocessor. */
double round_cycles(const Planner *planner, int together);

#endif
