/* A scalar loop that updates what it carries under an `if` is given a form that can be tiled. A
 * condition on a step moves to its term:
 *
 *     if X[n] > 0:                 to        total += where(X[n] > 0, X[n], 0)
 *         total += X[n]
 *
 * And a search for the best element first finds each tile's own:
 *
 *     for n in range(N):                     for n in tiles(N):
 *         if X[n] > best:          to            first = n.start + X[n].argmax()
 *             best, at = X[n], n                 if X[first] > best:
 *                                                    best, at = X[first], first
 *
 * Both keep every bit of the result. */
#include "ir/scalar.h"
#include "prep/passes.h"
#include "prep/sums.h"

static bool is_carried(const Value *value) {
    const Op *loop = value->op ? NULL : value->region->owner;
    return loop && loop->code == OP_FOR && value->index >= first_carried_argument(loop);
}

/* The term that leaves any value as it is: for a sum of floats, that is -0.0. */
static Value *build_neutral_term(Builder *builder, Opcode step, ElementType type) {
    if (step == OP_ADD && is_float(type))
        return build_float(builder, type, -0.0);
    return build_constant(builder, type, combiner_identity(step, type));
}

Value *move_condition_to_term(Builder *builder, const Op *op) {
    for (int taken = 1; taken <= 2; taken++) {
        Value *running = operand(op, 3 - taken);
        const Op *step = operand(op, taken)->op;
        if (!is_carried(running) || !step ||
            (!is_sum(step) && step->code != OP_MINIMUM && step->code != OP_MAXIMUM))
            continue;
        int side = operand(step, 0) == running;
        if (!side && (operand(step, 1) != running || step->code == OP_SUBTRACT))
            continue;
        Value *term = operand(step, side);
        Value *neutral = build_neutral_term(builder, step->code, term->type);
        term = build_select(builder, operand(op, 0), taken == 1 ? term : neutral,
                            taken == 1 ? neutral : term);
        return build_binary(builder, step->code, running, term);
    }
    return NULL;
}

static bool select_term(Rewriter *rewriter, Op *op) {
    return op->code == OP_SELECT && is_scalar(result_of(op)) && enclosing_program(op) &&
           replace_op(rewriter, op, move_condition_to_term(&rewriter->builder, op));
}

/* The comparison of an element with the best so far, if that alone decides whether all that the
 * loop carries is replaced, and nothing else reads any of it. Otherwise NULL. */
static Op *search_test(const Op *loop) {
    const Region *body = loop->regions[0];
    const Op *first = operand(body->last, 1)->op;
    Op *test = first && first->code == OP_SELECT ? operand(first, 0)->op : NULL;
    if (!test || test->code != OP_LESS || test->parent != body)
        return NULL;
    bool keeps_best = false;
    for (int i = 1; i <= loop->results.count; i++) {
        const Value *carried = body->arguments.items[i];
        const Op *update = operand(body->last, i)->op;
        if (!update || update->code != OP_SELECT || operand(update, 0) != result_of(test) ||
            operand(update, 2) != carried)
            return NULL;
        for (int side = 0; side < 2; side++)
            keeps_best |=
                operand(test, side) == carried && operand(test, !side) == operand(update, 1);
    }
    int reads = 0;
    EACH_OP(op, body) {
        if (opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT))
            return NULL;
        for (int i = 0; i < op->operands.count; i++) {
            const Value *read = operand(op, i);
            bool updated = defined_by(read, OP_SELECT) && operand(read->op, 0) == result_of(test);
            reads += (is_carried(read) && read->region == body) + (read->op == test) + updated;
        }
    }
    return keeps_best && reads == 3 * loop->results.count + 1 ? test : NULL;
}

/* No comparison lets a NaN win, though argmax would. */
static Value *build_first_extreme(Builder *builder, Opcode combiner, Value *tile,
                                  const Shape *rest) {
    if (is_float(tile->type))
        tile = build_select(
            builder, build_binary(builder, OP_EQUAL, tile, tile), tile,
            build_constant(builder, tile->type, combiner_identity(combiner, tile->type)));
    Value *place = build_value(builder, OP_ARG_REDUCE, TYPE_I64, rest, 1, &tile);
    place->op->combiner = combiner;
    place->op->reduced = 1;
    return place;
}

bool is_scalar_search(Context *context, Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].span || !loop->results.count ||
        !is_number(operand(loop->regions[0]->last, 0), 1) || !search_test(loop))
        return false;
    for (int i = 0; i < loop->results.count; i++)
        if (!same_shape(&loop->results.items[i]->shape, &result_of(search_test(loop))->shape))
            return false;
    Dependents dependents = find_dependents(context, loop, 0);
    return can_widen(&dependents);
}

void tile_search(Builder *builder, Op *loop) {
    Region *body = loop->regions[0];
    Op *test = search_test(loop);
    const Shape *shape = &result_of(test)->shape;
    int best = !(is_carried(operand(test, 0)) && operand(test, 0)->region == body);
    int place_of_best = operand(test, best)->index - 1;
    Values offers = {0};
    stand_before(builder, body->last);
    for (int i = 1; i <= loop->results.count; i++) {
        Op *update = operand(body->last, i)->op;
        PUSH(builder->context, offers, build_broadcast(builder, operand(update, 1), shape));
        body->last->operands.items[i] = body->arguments.items[i];
        remove_op(update);
    }
    remove_op(test);
    Dependents dependents = find_dependents(builder->context, loop, 0);
    widen_loop(builder->function, &dependents, &offers);
    builder->position = test->position;
    Value *at[MAX_RANK] = {build_first_extreme(builder, best ? OP_MINIMUM : OP_MAXIMUM,
                                               offers.items[place_of_best], shape)};
    for (int i = 0; i < offers.count; i++)
        offers.items[i] = build_pick(builder, offers.items[i], at, shape);
    test->operands.items[!best] = offers.items[place_of_best];
    insert_op(builder, test);
    for (int i = 1; i <= offers.count; i++)
        body->last->operands.items[i] =
            build_select(builder, result_of(test), offers.items[i - 1], body->arguments.items[i]);
}

static bool tile_row_search(Rewriter *rewriter, Op *loop) {
    Context *context = rewriter->builder.context;
    const Op *program = enclosing_program(loop);
    uint64_t trips;
    if (!program || program->binding != BIND_NONE || !is_scalar_search(context, loop) ||
        (constant_trips(loop, &trips) && trips <= SHORT_TRIPS))
        return false;
    Dependents dependents = find_dependents(context, loop, 0);
    if (reads_rows(&dependents))
        tile_search(&rewriter->builder, loop);
    return false;
}

void fold_conditions(Prep *prep) {
    rewrite(prep->context, prep->function, select_term, tile_row_search, NULL);
}
