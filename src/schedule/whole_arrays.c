/* On a CPU, a program that computes a large array at once has it cut into tiles, which become
 * programs. Their temporaries then stay in the cache, and threads can share them:
 *
 *     for _ in parallel(1):                      for m in parallel(tiles(M)):
 *         e = exp(X[:, :])              to           e = exp(X[m, :])
 *         Y[:, :] = e / e.sum(1)[:, None]            Y[m, :] = e / e.sum(1)[:, None]
 *
 * A product of loads, as `A[m, :] @ B`, is cut along each long axis, so that the planner can block
 * it. */
#include "base/integer.h"
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/long_axes.h"
#include "schedule/split.h"

enum {
    LARGE_TILE = 1 << 15,
    CUTTABLE_AXIS = 16,
    WHOLE_SIDE = 256, /* of a product */
    SMALL_SIDE = 64,  /* the same if its result has no span, by which threads could share it */
};

/* Whether some operation combines elements along an axis of this length. If that is the one that is
 * cut, what lies before it is computed twice. */
static bool combines_along(const Op *program, int64_t length) {
    EACH_OP(op, program->regions[0])
        for (uint32_t axes = combined_axes(op); axes; axes &= axes - 1)
            if (operand(op, 0)->shape.axes[__builtin_ctz(axes)].length == length)
                return true;
    return false;
}

/* `long_length` is 0 if there is nothing to cut. */
static CutRules choose_cut(const Op *program) {
    const Op *store = only_effect(program->regions[0]);
    CutRules rules = {0, true, .program = program};
    if (!store || store->code != OP_STORE)
        return rules;
    int64_t largest = 0, longest = 0;
    bool multiplies = false;
    EACH_OP(op, program->regions[0]) {
        const Shape *shape = is_access(op)        ? accessed_shape(op)
                             : op->code == OP_MMA ? &result_of(op)->shape
                                                  : &(Shape){0};
        largest = larger(largest, known_elements(shape));
        for (int a = 0; a < shape->rank; a++)
            longest = larger(longest, shape->axes[a].length);
        if (has_taps(op))
            return rules;
        multiplies |= op->code == OP_MMA && is_float(result_of(op)->type);
    }
    const Shape *shape = accessed_shape(store);
    bool tiled = false;
    for (int a = 0; a < shape->rank; a++)
        tiled |= shape->axes[a].span != NULL;
    int64_t side = tiled ? WHOLE_SIDE : SMALL_SIDE;
    if (multiplies && only_multiplies_loads(program) && longest > side)
        return (CutRules){side + 1, false, .program = program};
    for (int a = 0; a < shape->rank && !shape->axes[a].span && largest >= LARGE_TILE; a++) {
        int64_t length = shape->axes[a].length;
        if (length >= CUTTABLE_AXIS &&
            (multiplies ? a + 1 < shape->rank : !combines_along(program, length)))
            return (CutRules){length, true, program, .stored_axes = 1U << a};
    }
    return rules;
}

/* A few rows that go through several products, as through a perceptron, have only the deepest one's
 * terms to share out. */
static CutRules choose_depth(const Op *program) {
    int64_t deepest = 0;
    EACH_OP(op, program->regions[0])
        if (is_matrix_product(op) && is_float(result_of(op)->type) && !has_taps(op))
            deepest = larger(deepest, operand(op, 0)->shape.axes[result_of(op)->shape.rank].length);
    return (CutRules){deepest > WHOLE_SIDE ? deepest : 0, true, .program = program};
}

static CutRules choose_rules(const Op *program) {
    CutRules rules = choose_cut(program);
    return rules.long_length ? rules : choose_depth(program);
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with its large arrays cut into tiles"};
    offered[1] = (Alternative){.description = "with those arrays whole"};
    if (scheduler->target->gpu || scheduler->options->precise || program->binding != BIND_NONE)
        return false;
    CutRules rules = choose_rules(program);
    if (rules.long_length && !choose_cut(program).long_length) {
        Workload workload = measure_workload(scheduler, program);
        offered[0].guard = idles_formula(&workload);
    }
    return rules.long_length && writes_are_final(scheduler, program) && can_cut(scheduler, rules);
}

/* The loop that stores the pieces, unless each would then repeat work that comes before it. */
static Op *loop_of_pieces(const Op *program) {
    const Region *body = program->regions[0];
    Op *loop = body->last->previous;
    for (const Op *op = body->first; op != loop; op = op->next)
        if (op->regions[0] || combined_axes(op) || opcode_has(op->code, PRELUDE))
            return NULL;
    return loop->code == OP_FOR && !loop->results.count ? loop : NULL;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    CutRules rules = choose_rules(program);
    bool joins = choose_cut(program).long_length != 0;
    cut_axes(builder->context, builder->function, &rules);
    for (Op *loop; joins && (loop = loop_of_pieces(program));) {
        for (int i = 0; i < 2; i++) {
            stand_before(builder, program);
            loop->operands.items[i] = build_integer(builder, (int64_t)operand(loop, i)->op->bits);
        }
        join_to_program(builder, program, loop);
    }
}

const Rewrite cut_whole_arrays = {
    .name = "whole-arrays", .for_speed = true, .offer = offer, .apply = apply};
