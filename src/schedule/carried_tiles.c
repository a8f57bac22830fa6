/* On a GPU, a reduction makes a group's threads wait for one another. A loop that folds one in each
 * iteration carries the whole tile instead, and reduces that once:
 *
 *     for b in range(B):                       for b in range(B):
 *         acc += X[b, c, :, :].sum()     to        tile += X[b, c, :, :]
 *                                              acc += tile.sum()
 *
 * The loads of several iterations can then be under way at once. */
#include "ir/scalar.h"
#include "prep/sums.h"
#include "schedule/rewrites.h"

enum { LARGEST_CARRIED_TILE = 8192 /* a longer one takes its threads longer than their wait */ };

static bool can_carry(const Op *loop, const Steps *steps, Step step) {
    const Op *reduce = step.term->op;
    for (int i = 0; i < steps->count; i++)
        if (steps->items[i].carried == step.carried && steps->items[i].op != step.op)
            return false;
    if (!defined_by(step.term, OP_REDUCE) || reduce->combiner != step.op->code ||
        reduce->parent != loop->regions[0] ||
        !same_shape(&step.term->shape, &result_of(step.op)->shape))
        return false;
    const Shape *shape = &operand(reduce, 0)->shape;
    for (int a = 0; a < shape->rank; a++)
        if (shape->axes[a].span && (shape->axes[a].span->loop == loop || shape->axes[a].span->size))
            return false;
    return known_elements(shape) <= LARGEST_CARRIED_TILE;
}

/* The steps of a loop that can carry their tiles; none unless all can. */
static Steps find_carriers(Context *context, Op *loop) {
    Steps steps = {0};
    if (loop->code != OP_FOR || !loop->results.count)
        return steps;
    Dependents dependents = find_dependents(context, loop, 0);
    bool all = find_steps(&dependents, &steps) == OBSTACLE_NONE;
    for (int i = 0; all && i < steps.count; i++)
        all = can_carry(loop, &steps, steps.items[i]);
    return all ? steps : (Steps){0};
}

/* The old result moves to the operation that finishes it, so that its uses need no change. */
static void carry_tile(Builder *builder, Op *loop, Step step) {
    const Op *reduce = step.term->op;
    Value *tile = operand(reduce, 0), *start = operand(loop, 2 + step.carried);
    Value *running = loop->regions[0]->arguments.items[1 + step.carried];
    Value *result = loop->results.items[step.carried];
    stand_before(builder, loop);
    loop->operands.items[2 + step.carried] = build_broadcast(
        builder,
        build_constant(builder, tile->type, combiner_identity(reduce->combiner, tile->type)),
        &tile->shape);
    running->shape = result_of(step.op)->shape = tile->shape;
    step.op->operands.items[0] = running;
    step.op->operands.items[1] = tile;
    Value *carried = add_result(builder, loop, tile->type, &tile->shape);
    loop->results.count--;
    carried->index = step.carried;
    loop->results.items[step.carried] = carried;
    builder->before = loop->next;
    Value *total =
        build_reduce(builder, reduce->combiner, carried, reduce->reduced, &result->shape);
    result->op = build_op(builder, reduce->combiner, 2, (Value *[]){start, total});
    result->index = 0;
    PUSH(builder->context, result->op->results, result);
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    if (!scheduler->target->gpu || scheduler->options->precise)
        return false;
    offered[0] = (Alternative){.description = "with a loop's tiles reduced once, at its end"};
    offered[1] = (Alternative){.description = "with a reduction in each iteration"};
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op))
        if (find_carriers(scheduler->builder.context, op).count)
            return true;
    return false;
}

static void apply(Scheduler *scheduler, Op *program) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        Steps steps = find_carriers(scheduler->builder.context, op);
        for (int i = 0; i < steps.count; i++)
            carry_tile(&scheduler->builder, op, steps.items[i]);
    }
}

const Rewrite carry_tiles = {
    .name = "carry-tiles", .for_speed = true, .offer = offer, .apply = apply};
