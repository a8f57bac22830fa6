/* The search for a loop's plan: what group.c, which runs it, shares with chains.c. */
#ifndef TILEC_PLAN_GROUP_SEARCH_H
#define TILEC_PLAN_GROUP_SEARCH_H

#include "plan/group/planner.h"

typedef struct {
    Plan *plan;
    const Op *loop;
    const Gpu *gpu;
    LIST(const Span *) free; /* the spans whose size is ours to choose, outermost first */
    bool folds;
    bool plenty; /* the launch is taken to have programs enough, however large they are */
    bool row_to_a_thread;
    int element_bits; /* of a tile, for each thread */
    LIST(const int64_t *) tried;
    LIST(Planner) candidates; /* those that fit */
} Search;

/* Gives the free spans sizes with which each product has about so many rows, columns and bytes of
 * depth. */
void size_products(Search *search, int64_t rows, int64_t columns, int64_t depth_bytes);
/* One that has yet to be planned, with the sizes that the spans have now. */
Planner new_candidate(const Search *search, int thread_bits);
/* Runs the passes. False if it does not fit. */
bool plan_candidate(Planner *planner);
/* The option's, rounded down to a power of two; without it, the usual. */
int asked_thread_bits(const Search *search);
/* The indexes that one program covers. */
int64_t program_size(const Planner *planner);
void adopt_candidate(const Search *search, const Planner *planner, Plan *plan, LoopPlan *loop);
/* A copy that has a plan of its own, no sizes and no candidates. */
Search search_afresh(const Search *first);
/* The loop keeps `best`, which `plan` has adopted, where `few` holds, and else takes `large`. */
void add_plan_unless(const Search *search, const Formula *few, const Planner *best,
                     const Plan *plan, const Planner *large, LoopPlan *loop);
void add_plan_for_short_loops(const Search *first, const Planner *best, LoopPlan *loop);

/* Plans a program that is a lone_chain (chains.c). False if it cannot be one. */
bool plan_chains(Search *search, LoopPlan *loop);

/* What the time of such a program depends on (chain_cost.c). */
typedef struct {
    const Formula **counts; /* by counter of the parallel loop */
    const Formula *depth;   /* the count of the chained loop; in a nest, of the innermost */
    const Formula *taps;    /* how often the loops round that one run it */
    const Formula *multiprocessors;
} ChainSizes;
/* In cycles. */
const Formula *chain_cost(const Planner *planner, const ChainSizes *sizes);

#endif
