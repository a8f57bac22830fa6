/* What the values of one parallel loop depend on, and from that, which counters an access's indexes
 * determine. If they determine all of a set, no two iterations of that set name one element. */
#ifndef TILEC_GRAD_DEPENDENCE_H
#define TILEC_GRAD_DEPENDENCE_H

#include "grad/writing.h"

typedef uint64_t Counters; /* a bit set over Nest.levels */
enum { MAX_NEST_LEVELS = 64, MAX_SUMMANDS = 12 };

typedef struct {
    Counters counters;
    Counters summed;  /* spans whose tile it is a sum over */
    Counters mixed;   /* spans whose cuts it may depend on in any other way */
    Counters carried; /* loops on whose earlier iterations it depends */
    bool changing;    /* it reads what the nest writes */
    bool from_data;
    /* What computing it again would take, among the operations of its own region. */
    bool takes_loop, takes_fold;
} Dependence;

typedef struct {
    Context *context;
    Op *program;
    Levels levels;
    Dependence *values; /* by id */
    int value_count;
    const bool *saved;
} Nest;

/* NULL if it has more than MAX_NEST_LEVELS counters. `saved` is NULL, or tells by parameter which
 * tensors hold saved products: what follows from one is worth keeping, as if it took a loop. */
Nest *study_nest(Context *context, const Function *function, Op *program, const bool *saved);
Dependence dependence_of(const Nest *nest, const Value *value);
Counters counter_bit(const Nest *nest, Level level);
Counters counters_around(const Nest *nest, const Region *region);

/* An integer as a sum of multiples of values that are no sums. */
typedef struct {
    const Value *value;
    int64_t factor;
    int axes[MAX_RANK];     /* where its axes lie in the whole; -1 for those of length 1 */
    const Value *beginning; /* for an iota: the span's counter, if the two make its index */
} Summand;

typedef struct {
    Summand items[MAX_SUMMANDS];
    int count;
    int64_t constant;
    bool failed;
} Sum;

Sum index_as_sum(const Value *index);

typedef struct {
    Counters counters;
    bool all_axes; /* of the accessed shape, so that one access names no element twice */
} Determined;

/* What follows from the indexes in the bit set `used`, and from the `given` counters. Without a
 * nest, every scalar counts as given. */
Determined determined_by(const Nest *nest, const Op *access, uint32_t used, Counters given);
/* The counter that an index is, element by element for a span; or 0. With `or_beyond` it may also
 * be a counter from 0 plus its own stop, as the second half of a row is. */
Counters plain_counter(const Nest *nest, const Value *index, bool or_beyond);

/* The counters that are the digits of an index, if with them it takes each value below a constant
 * extent once; or 0. */
Counters digit_counters(const Nest *nest, const Value *index, const Value *extent);

#endif
