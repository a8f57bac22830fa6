/* A program that does all its work under `if low <= i and i < high` need not exist for other i.
 * Without the branch, its stores stay contiguous when it is widened. */
#include "prep/passes.h"

enum { MAX_CONJUNCTION_DEPTH = 8 };

/* The branch that holds every effect of the program, and does nothing otherwise; or NULL. */
static Op *guard_of(const Op *program) {
    Op *guard = only_effect(program->regions[0]);
    return guard && guard->code == OP_IF && guard->regions[1]->first->code == OP_YIELD ? guard
                                                                                       : NULL;
}

/* No counter reaches INT64_MAX, so stopping there loses nothing. */
static Value *build_successor(Builder *builder, Value *value) {
    Value *capped = build_binary(builder, OP_MINIMUM, value, build_integer(builder, INT64_MAX - 1));
    return build_binary(builder, OP_ADD, capped, build_integer(builder, 1));
}

static bool move_into_bounds(Builder *builder, Op *program, const Op *comparison) {
    const Region *body = program->regions[0];
    for (int side = 0; side < 2; side++) {
        const Value *counter = operand(comparison, side);
        Value *limit = operand(comparison, 1 - side);
        if (counter->region != body || defined_within(limit, body))
            continue;
        Counter form = program->counters.items[counter->index];
        if (form.span || form.step != 1)
            return false;
        bool from_above = side == 0;
        if (from_above != (comparison->code == OP_LESS))
            limit = build_successor(builder, limit);
        Value **bound = &program->operands.items[2 * counter->index + from_above];
        *bound = build_binary(builder, from_above ? OP_MINIMUM : OP_MAXIMUM, *bound, limit);
        return true;
    }
    return false;
}

/* Returns what is left of the condition, built at `inside`; NULL if nothing is. */
static Value *peel(Builder *outside, Builder *inside, Op *program, Value *condition, int depth) {
    const Op *op = condition->op;
    if (op && (op->code == OP_LESS || op->code == OP_LESS_EQUAL))
        return move_into_bounds(outside, program, op) ? NULL : condition;
    if (!op || op->code != OP_AND || depth == MAX_CONJUNCTION_DEPTH)
        return condition;
    Value *left = peel(outside, inside, program, operand(op, 0), depth + 1);
    Value *right = peel(outside, inside, program, operand(op, 1), depth + 1);
    if (!left || !right)
        return left ? left : right;
    return build_binary(inside, OP_AND, left, right);
}

static bool tighten_program(Rewriter *rewriter, Op *program) {
    Op *guard =
        program->code == OP_PARALLEL && program->binding == BIND_NONE ? guard_of(program) : NULL;
    if (!guard)
        return false;
    Builder inside = rewriter->builder;
    inside.region = guard->parent;
    inside.before = guard;
    Value *rest = peel(&rewriter->builder, &inside, program, operand(guard, 0), 0);
    guard->operands.items[0] = rest ? rest : build_constant(&inside, TYPE_BOOL, 1);
    return false;
}

/* If all programs go the same way, the branch goes round their loop, and hides nothing in it. */
static bool lift_guard(Rewriter *rewriter, Op *program) {
    Op *guard =
        program->code == OP_PARALLEL && program->binding == BIND_NONE ? guard_of(program) : NULL;
    if (!guard || defined_within(operand(guard, 0), program->regions[0]))
        return false;
    Builder *builder = &rewriter->builder;
    Op *branch = build_branch(builder, operand(guard, 0));
    stand_before(builder, guard);
    inline_region(builder, guard->regions[0]);
    remove_op(guard);
    remove_op(program);
    stand_before(builder, branch->regions[0]->last);
    insert_op(builder, program);
    return true;
}

void lift_guards(Prep *prep) {
    hoist_invariants(prep);
    rewrite(prep->context, prep->function, lift_guard, NULL, NULL);
}

void tighten_bounds(Prep *prep) {
    rewrite(prep->context, prep->function, tighten_program, NULL, NULL);
}
