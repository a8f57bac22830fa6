/* Recognising sums, and sums of products. The passes of the numeric core and strict mode share
 * these, so that the reason strict mode gives is the one that stopped the pass. */
#ifndef TILEC_PREP_SUMS_H
#define TILEC_PREP_SUMS_H

#include "prep/widen.h"

/* A loop with at most this many trips is better written out, unless it multiplies matrices. */
enum { SHORT_TRIPS = 16 };

/* Why a sum of products cannot become an mma. */
typedef enum {
    OBSTACLE_NONE,
    OBSTACLE_BIND,
    OBSTACLE_EARLY_EXIT,
    OBSTACLE_STORES,
    OBSTACLE_CARRIED,
    OBSTACLE_IRREGULAR,
    OBSTACLE_NARROW,
    OBSTACLE_CONDITION,
    OBSTACLE_ORDER,
    OBSTACLE_MEMORY,
    OBSTACLE_ATOMIC,
} Obstacle;

/* A product of two factors that both read data along a loop, and the sum that it goes into. */
typedef struct {
    Op *product, *sum;
    Obstacle obstacle; /* what the way from one to the other shows */
} SummedProduct;

/* The first that is summed over the dependents' counter and is worth an mma, however it is written;
 * `product` is NULL if there is none. */
SummedProduct find_summed_product(const Dependents *dependents);

/* One step of a carried value on its way through the loop's body: running = running op term. */
typedef struct {
    Op *op;
    int carried;
    Value *term;
} Step;
typedef LIST(Step) Steps;

/* Whether a loop does nothing but fold terms into what it carries, so that it can be tiled. */
Obstacle find_steps(const Dependents *dependents, Steps *steps);
/* Whether a loop of scalars reads something, and only ever along a tensor's last axis. */
bool reads_rows(const Dependents *dependents);
/* Whether a term is a product that an mma can take, under the function's math. */
bool is_contractible(const Function *function, const Dependents *dependents, const Value *term);
/* Whether tiling the steps would change an order that the function's math promises. */
bool reorders_sum(const Function *function, const Dependents *dependents, const Steps *steps);

/* For a reduce: a product that it sums, in which a factor is read more than once. `axis` receives
 * an axis that is reduced and that both factors have. */
SummedProduct find_reduced_product(const Function *function, const Op *reduce, int *axis);

/* A bit for each counter and each real axis that a value seems to depend on: a guide to costs. */
uint64_t directions_of(const Value *value);
/* acc plus the sum of a product along one axis. Factors may be regrouped unless that would change
 * precise bits. */
Value *build_contraction(Builder *builder, const Value *product, int axis, bool negative,
                         Value *acc);

#endif
