/* Moves sums of products onto mma: loops that add up one term at a time, and reductions of a
 * broadcast product. Other sums that run along memory are tiled too. */
#include "ir/scalar.h"
#include "prep/passes.h"
#include "prep/sums.h"

bool reads_rows(const Dependents *dependents) {
    bool reads = false;
    EACH_OP(op, dependents->loop->regions[0]) {
        if (op->results.count && !is_scalar(result_of(op)))
            return false;
        if (op->code != OP_LOAD || !is_dependent(dependents, result_of(op)))
            continue;
        for (int i = 0; i + 1 < op->operands.count; i++)
            if (is_dependent(dependents, operand(op, i)))
                return false;
        reads = true;
    }
    return reads;
}

static bool worth_tiling(const Function *function, const Dependents *dependents,
                         const Steps *steps) {
    for (int i = 0; i < steps->count; i++)
        if (is_contractible(function, dependents, steps->items[i].term) &&
            find_summed_product(dependents).product)
            return true;
    uint64_t trips;
    return steps->count && !(constant_trips(dependents->loop, &trips) && trips <= SHORT_TRIPS) &&
           reads_rows(dependents);
}

static bool is_loaded(const Value *value) {
    while (defined_by(value, OP_CONVERT) || defined_by(value, OP_VIEW))
        value = operand(value->op, 0);
    return defined_by(value, OP_LOAD) || defined_by(value, OP_TAKE);
}

/* Computed factors that are each read once, as in (a - b) ** 2, fuse better into a reduction. Only
 * an mma keeps the order of precise math, though. */
static bool gains_from_mma(const Function *function, const Value *product) {
    const Value *a = operand(product->op, 0), *b = operand(product->op, 1);
    return function->precise || directions_of(a) != directions_of(b) || is_loaded(a) ||
           is_loaded(b);
}

/* The wide term's first axis is the loop's. */
static Value *build_step(Builder *builder, Opcode code, Value *running, Value *term,
                         bool contracts) {
    Shape shape = {running->shape.rank + 1, {term->shape.axes[0]}};
    int axes[MAX_RANK];
    for (int axis = 0; axis < shape.rank; axis++) {
        axes[axis] = axis;
        shape.axes[axis] = axis ? running->shape.axes[axis - 1] : shape.axes[0];
    }
    if (contracts && same_shape(&term->shape, &shape))
        return build_contraction(builder, term, 0, code == OP_SUBTRACT, running);
    term = build_view(builder, term, &shape, axes);
    Value *folded =
        build_reduce(builder, code == OP_SUBTRACT ? OP_ADD : code, term, 1, &running->shape);
    return build_binary(builder, code, running, folded);
}

static void tile_steps(Builder builder, Dependents *dependents, const Steps *steps, bool by_mma) {
    Region *body = dependents->loop->regions[0];
    bool *contracts = NEW_ARRAY(builder.context, bool, steps->count);
    Values terms = {0};
    for (int i = 0; i < steps->count; i++) {
        Step step = steps->items[i];
        contracts[i] = by_mma && is_sum(step.op) &&
                       is_contractible(builder.function, dependents, step.term) &&
                       gains_from_mma(builder.function, step.term);
        PUSH(builder.context, terms, step.term);
        body->last->operands.items[1 + step.carried] = body->arguments.items[1 + step.carried];
        remove_op(step.op);
    }
    widen_loop(builder.function, dependents, &terms);
    builder.region = body;
    builder.before = body->last;
    for (int i = 0; i < steps->count; i++) {
        Step step = steps->items[i];
        Value **running = &body->last->operands.items[1 + step.carried];
        builder.position = step.op->position;
        *running = build_step(&builder, step.op->code, *running, terms.items[i], contracts[i]);
        (*running)->name = result_of(step.op)->name;
    }
}

static bool tile_sum(Rewriter *rewriter, Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].span || !loop->results.count ||
        !enclosing_program(loop))
        return false;
    const Function *function = rewriter->builder.function;
    Dependents dependents = find_dependents(rewriter->builder.context, loop, 0);
    Steps steps = {0};
    if (find_steps(&dependents, &steps) == OBSTACLE_NONE &&
        !reorders_sum(function, &dependents, &steps) && worth_tiling(function, &dependents, &steps))
        tile_steps(rewriter->builder, &dependents, &steps, true);
    return false;
}

void tile_folding_loop(Builder builder, Op *loop) {
    Dependents dependents = find_dependents(builder.context, loop, 0);
    Steps steps = {0};
    if (find_steps(&dependents, &steps) != OBSTACLE_NONE)
        return;
    tile_steps(builder, &dependents, &steps, false);
}

void tile_sums(Prep *prep) {
    rewrite(prep->context, prep->function, NULL, tile_sum, NULL);
}

static bool contract_reduce(Rewriter *rewriter, Op *op) {
    Builder *builder = &rewriter->builder;
    int axis, places[MAX_RANK];
    if (op->code != OP_REDUCE)
        return false;
    SummedProduct found = find_reduced_product(builder->function, op, &axis);
    if (!found.product || found.obstacle != OBSTACLE_NONE)
        return false;
    const Value *product = operand(op, 0);
    Shape shape = keep_axes(&product->shape, ~(1U << axis), places);
    Value *zero = build_constant(builder, product->type, combiner_identity(OP_ADD, product->type));
    Value *sum =
        build_contraction(builder, product, axis, false, build_broadcast(builder, zero, &shape));
    uint32_t below = (1U << axis) - 1, others = (op->reduced & below) | (op->reduced >> 1 & ~below);
    if (others) {
        sum = build_reduce(builder, OP_ADD, sum, others, &result_of(op)->shape);
    }
    return replace_op(rewriter, op, sum);
}

void contract_products(Prep *prep) {
    rewrite(prep->context, prep->function, contract_reduce, NULL, NULL);
}
