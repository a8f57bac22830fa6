/* The search for a loop's plan: group.c runs it, and the files named below each do a part. */
#ifndef TILEC_PLAN_GROUP_SEARCH_H
#define TILEC_PLAN_GROUP_SEARCH_H

#include "plan/group/planner.h"

enum {
    USUAL_THREAD_BITS = 8,
    SHORT_AXIS = 16,
    SIZED_AXIS = 256, /* the top of the last size class that has one */
    FULL_ROUNDS = 4,  /* programs for each multiprocessor, below which they are few */
    LINE_BYTES = 128,
    SECTOR_BYTES = 32, /* the least that memory delivers */
};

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

static inline SpanPlan *span_plan(const Search *search, const Span *span) {
    return &search->plan->spans[span->id];
}

/* The option's, rounded down to a power of two; without it, the usual. */
int asked_thread_bits(const Search *search);
int most_thread_bits(const Search *search);
/* A copy that has a plan of its own, no sizes and no candidates. */
Search search_afresh(const Search *first);

/* Candidates (candidate.c). */

/* A tile with more for each of so many threads is not kept in registers. */
int register_bits(const Gpu *gpu, int thread_bits);
/* One that has yet to be planned, with the sizes that the spans have now. */
Planner new_candidate(const Search *search, int thread_bits);
/* Runs the passes. False if it does not fit. */
bool plan_candidate(Planner *planner);
/* Does both, and adds it to the search's. What does not fit is tried again with less. */
void try_threads(Search *search, int thread_bits);
/* NULL if none fits. */
const Planner *cheapest(const Search *search);
/* The indexes that one program covers. */
int64_t program_size(const Planner *planner);
void adopt_candidate(const Search *search, const Planner *planner, Plan *plan, LoopPlan *loop);
/* The loop keeps `best`, which `plan` has adopted, where `few` holds, and else takes `large`. */
void add_plan_unless(const Search *search, const Formula *few, const Planner *best,
                     const Plan *plan, const Planner *large, LoopPlan *loop);

/* Spans that no product sizes (fold_sizes.c). */

/* For Search.element_bits. */
int thread_element_bits(const Search *search);
/* Of the tiles with this span, or of all; sizes that are still 0 count as 1. */
int largest_tile_bits(const Search *search, const Span *span);
/* How many of a span's indexes fill a sector, if it runs along memory; else less than 2. */
int64_t sector_elements(const Search *search, const Span *span);
void grow_remaining_spans(Search *search);
void search_without_products(Search *search);
void add_plan_for_plenty(const Search *first, const Planner *best, LoopPlan *loop);

/* Programs with products (product_sizes.c, rivals.c and short_loops.c). */

/* Gives the free spans sizes with which each product has about so many rows, columns and bytes of
 * depth. */
void size_products(Search *search, int64_t rows, int64_t columns, int64_t depth_bytes);
void search_with_products(Search *search);
void add_rival_plans(const Search *search, const Planner *best, LoopPlan *loop);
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
