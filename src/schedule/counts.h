/* How far a loop counts, as a formula of the launch's sizes. A bound may depend on an outer
 * counter or on data, so these are estimates: they steer costs and accuracy, never what is safe. */
#ifndef TILEC_SCHEDULE_COUNTS_H
#define TILEC_SCHEDULE_COUNTS_H

#include "ir/ir.h"
#include "schedule/formula.h"

/* The class of a size that is computed from others: it is above `least`, and at most `most`. */
typedef struct {
    const Formula *size;
    double least, most, typical;
} SizeHint;

typedef struct {
    Context *context;
    const Function *function;
    bool most; /* the longest that any run of the loop may be, not a typical one */
    /* If not NULL, each size is guessed from its class, so that every formula is a number. */
    const SizeClass *classes;
    const SizeHint *const *hints; /* by Value.id, for use with the classes; or NULL */
    /* If not NULL, gives the size that has been chosen for a span, or 0. */
    int64_t (*tile_size)(const void *data, const Span *span);
    const void *data;
} Estimator;

/* What a size of the last class is taken for, where it is not known. */
enum { TYPICAL_LARGE_SIZE = 2048 };

/* Whether it is computed once, before any loop. */
bool is_launch_value(const Value *value);
const Formula *value_formula(const Estimator *estimator, const Value *value);
/* The same for a size that needs no estimate, such as `2 * N - 1`; NULL for any other value. */
const Formula *exact_formula(const Estimator *estimator, const Value *value);
const Formula *dimension_formula(const Estimator *estimator, int index);
const Formula *extent_formula(const Estimator *estimator, const Tensor *tensor, int axis);
/* The distance between a counter's bounds. */
const Formula *count_formula(const Estimator *estimator, const Op *loop, int counter);
/* How many programs or iterations a loop has. A span of open size counts as `open_size` long. */
const Formula *trips_formula(const Estimator *estimator, const Op *loop, int64_t open_size);

#endif
