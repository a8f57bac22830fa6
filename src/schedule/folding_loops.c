/* On a GPU, a scalar loop that folds gives a group too little to do in each iteration. Two kinds
 * that prep leaves take a tile of iterations at a time.
 *
 * One searches for an extreme (prep/conditions.c), as for the nearest of many rows.
 * The other folds small tiles:
 *
 *     for y in range(H):                         for y in tiles(H):
 *         for x in tiles(W):            to           for x in tiles(W):
 *             acc += X[b, y, x].sum()                    rows += X[b, y, x].sum(1)
 *                                                    acc += rows.sum()
 */
#include "ir/scalar.h"
#include "prep/passes.h"
#include "prep/sums.h"
#include "schedule/recurrence.h"
#include "schedule/slicer.h"
#include "schedule/threads.h"
#include "schedule/work.h"

enum { SHORT_LOOP = 4, SMALL_TILE = 1024 };

/* What a loop over a range carries, if it runs to its end and only reads. Otherwise NULL. */
static const Recurrence *scalar_recurrences(Context *context, const Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].span || !loop->results.count ||
        !is_number(operand(loop->regions[0]->last, 0), 1))
        return NULL;
    EACH_OP(op, loop->regions[0])
        if (opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) || is_matrix_product(op))
            return NULL;
    return find_recurrences(context, loop);
}

static bool has_fold(const Region *region) {
    EACH_OP(op, region)
        if (is_fold(op))
            return true;
    return false;
}

static const Formula *is_long(const Scheduler *scheduler, const Op *loop) {
    Context *context = scheduler->builder.context;
    return formula_of(context, FORMULA_LESS, formula_number(context, SHORT_LOOP),
                      count_formula(&scheduler->typical, loop, 0));
}

static bool may_tile(const Scheduler *scheduler, const Op *program) {
    return scheduler->target->gpu && !scheduler->options->precise && program->binding == BIND_NONE;
}

/* One that reduces a tile for each offer, or walks along rows that neighbours do not share. */
static Op *searching_loop(const Scheduler *scheduler, const Op *program) {
    const Region *body = program->regions[0];
    for (Op *loop = body->first; loop; loop = walk_next(body, loop)) {
        if (!is_scalar_search(scheduler->builder.context, loop))
            continue;
        Dependents dependents = find_dependents(scheduler->builder.context, loop, 0);
        EACH_OP(op, loop->regions[0])
            if ((is_fold(op) && !is_matrix_product(op)) ||
                (op->code == OP_LOAD && op->tensor->rank &&
                 is_dependent(&dependents, index_along_memory(scheduler, op))))
                return loop;
    }
    return NULL;
}

static bool offer_searching(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    const Op *loop = may_tile(scheduler, program) ? searching_loop(scheduler, program) : NULL;
    if (!loop)
        return false;
    offered[0] =
        (Alternative){"with its search for an extreme in tiles", .guard = is_long(scheduler, loop)};
    offered[1] = (Alternative){.description = "with that search from element to element"};
    return true;
}

static void search_tiles(Scheduler *scheduler, Op *program) {
    tile_search(&scheduler->builder, searching_loop(scheduler, program));
}

const Rewrite tile_searches = {.name = "tile-searches",
                               .for_speed = true,
                               .only_if_likely = true,
                               .offer = offer_searching,
                               .apply = search_tiles};

/* Whether the loop hands all that it carries to the one that ends it, and takes it back. */
static bool hands_down(const Op *loop) {
    const Region *body = loop->regions[0];
    const Op *inner = body->last->previous;
    bool hands = inner && inner->code == OP_FOR && inner->results.count == loop->results.count;
    for (int i = 0; hands && i < loop->results.count; i++)
        hands = operand(inner, 2 + i) == body->arguments.items[1 + i] &&
                operand(body->last, 1 + i) == inner->results.items[i];
    return hands;
}

static bool folds_small_tiles(Context *context, Op *loop) {
    const Recurrence *recurrences = scalar_recurrences(context, loop);
    if (!recurrences)
        return false;
    for (int i = 0; i < loop->results.count; i++)
        if (recurrences[i].kind != RECURRENCE_FOLD ||
            (recurrences[i].combiner != OP_ADD && recurrences[i].combiner != OP_MINIMUM &&
             recurrences[i].combiner != OP_MAXIMUM))
            return false;
    Dependents dependents = find_dependents(context, loop, 0);
    return hands_down(loop) ? can_widen(&dependents)
                            : find_steps(&dependents, &(Steps){0}) == OBSTACLE_NONE;
}

/* The last, which is the innermost of a nest. */
static Op *small_folding_loop(Context *context, const Op *program) {
    const Region *body = program->regions[0];
    Op *found = NULL;
    for (Op *op = body->first; op; op = walk_next(body, op))
        found = folds_small_tiles(context, op) ? op : found;
    return found;
}

static bool offer_folding(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Op *loop = may_tile(scheduler, program) ? small_folding_loop(context, program) : NULL;
    const Formula *elements = loop ? largest_access(scheduler, loop) : NULL;
    if (!elements)
        return false;
    const Formula *small = formula_with(context, FORMULA_LESS,
                                        formula_named(context, elements, "tile"), SMALL_TILE + 1);
    /* Without a reduction, a thread for each element may do. */
    if (!has_fold(loop->regions[0])) {
        const Formula *enough =
            threads_suffice(scheduler, results_formula(scheduler, program, &result_of(loop)->shape),
                            count_formula(&scheduler->typical, loop, 0));
        small = formula_both(context, small, formula_with(context, FORMULA_LESS, enough, 1));
    }
    offered[0] = (Alternative){"with several small tiles folded at once",
                               .guard = formula_both(context, is_long(scheduler, loop), small)};
    offered[1] = (Alternative){.description = "with one folded in each iteration"};
    return true;
}

/* The inner loop starts afresh, and the outer one folds its result. */
static void part_sums(Builder *builder, Op *loop) {
    const Recurrence *recurrences = find_recurrences(builder->context, loop);
    Op *yield = loop->regions[0]->last, *inner = yield->previous;
    for (int i = 0; i < loop->results.count; i++) {
        Value *running = operand(inner, 2 + i);
        Opcode combiner = recurrences[i].combiner;
        stand_before(builder, inner);
        inner->operands.items[2 + i] = build_broadcast(
            builder,
            build_constant(builder, running->type, combiner_identity(combiner, running->type)),
            &running->shape);
        stand_before(builder, yield);
        yield->operands.items[1 + i] =
            build_binary(builder, combiner, running, inner->results.items[i]);
    }
}

static void fold_tiles(Scheduler *scheduler, Op *program) {
    Op *loop = small_folding_loop(scheduler->builder.context, program);
    if (hands_down(loop))
        part_sums(&scheduler->builder, loop);
    tile_folding_loop(scheduler->builder, loop);
}

const Rewrite tile_small_folds = {.name = "tile-folds",
                                  .for_speed = true,
                                  .only_if_likely = true,
                                  .offer = offer_folding,
                                  .apply = fold_tiles};
