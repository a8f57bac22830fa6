/* For tests of the stages between the front end and the planner. */
#ifndef TILEC_TESTS_FUNCTIONS_H
#define TILEC_TESTS_FUNCTIONS_H

#include "support.h"

#include "interp/interp.h"

/* The source's first kernel with f32 for each type variable and its constants' defaults. `sizes`
 * has one for each dimension, and only those that a tile's length needs are pinned. */
Function *check_source(Context *context, const char *source, const int64_t *sizes);

/* How many operations have this code. */
int count_ops(const Function *function, Opcode code);

/* A seeded stream of numbers below `limit`. */
int next_random(uint64_t *state, int limit);

/* The words of a launch, with dense tensors of seeded small numbers. Each extent must be a literal
 * or a dimension, and a scalar is small too. */
typedef struct {
    int64_t *words;
    unsigned char *memory; /* of all tensors */
    size_t bytes;
} TestLaunch;
TestLaunch make_launch(Context *context, const Function *function, const int64_t *sizes,
                       uint64_t seed);

/* How many seeds a randomised test tries: `usual`, or $TILEC_TEST_SEEDS. */
int seed_count(int usual);

#endif
