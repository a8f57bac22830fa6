/* Finds nests of loops that do nothing but hand one accumulator down to an mma, and builds them
 * anew with other contracted axes. Each loop is a *place* of the sum, and so is the mma's K if its
 * length is known. */
#ifndef TILEC_SCHEDULE_PRODUCT_NEST_H
#define TILEC_SCHEDULE_PRODUCT_NEST_H

#include "ir/axes.h"
#include "schedule/rewrites.h"

enum { MOST_LOOPS = 6, MOST_PLACES = MOST_LOOPS + 1 };
/* The taps that one mma may have: along an axis, and in all. They are added in a row, so there are
 * no more than ir/summation.h allows. */
enum { LONGEST_TAPS = 32, MOST_TAPS = 64, MOST_MATRIX_TAPS = 256 };

typedef struct {
    Op *loops[MOST_LOOPS]; /* the outermost first; one may have a span, the mma's K */
    int count;
    int contracted; /* that one, or `count` if K has a known length */
    Op *product;
} ProductNest;

static inline Axis contracted_axis(const Op *product) {
    return operand(product, 0)->shape.axes[result_of(product)->shape.rank];
}

/* 0 if the planner is to choose it. */
static inline int64_t contracted_length(const Op *product) {
    Axis axis = contracted_axis(product);
    return axis.span ? axis.span->size : axis.length;
}

static inline int place_count(const ProductNest *nest) {
    return nest->count + (nest->contracted == nest->count);
}

/* Whether `op` is such a nest's outermost loop, and its factors can be built anew. */
bool find_product_nest(const Scheduler *scheduler, Op *op, ProductNest *nest);
/* Whether a factor would stay well below the largest tile, if the planner made its spans short. */
bool has_room_for_taps(const Value *factor);

/* The terms of a new mma. */
typedef struct {
    Shape axes; /* that it contracts */
    /* For each place: how far it has come from its start. That is a scalar, or a tile along the
     * axis that `homes` names. */
    Value *digits[MOST_PLACES];
    int homes[MOST_PLACES];
} Terms;

Value *build_place_count(Builder *builder, const ProductNest *nest, int place);
/* Starts a loop from 0 that carries `*sum`, and moves the builder and the sum into it. Gives its
 * indexes. */
Value *enter_sum_loop(Builder *builder, const char *name, Value *count, bool tiled, Value **sum);
/* Ends such loops with `sum`, until the builder is in `region`. Gives the outermost's result. */
Value *leave_sum_loops(Builder *builder, const Region *region, Value *sum);
/* Removes an operation of one result, whose uses get the value that has just been built. */
void replace_with_new(Op *op, const Value *value);
/* Adds the terms onto `sum`, ends the loops that were entered, and removes the old nest. */
void replace_nest(Builder *builder, const ProductNest *nest, const Terms *terms, Value *sum);

#endif
