/* A softmax over a whole axis of a product becomes an online one, whose single loop finds the
 * maximum and the sums that are weighted by it:
 *
 *     s = q @ K[:, :].T                     for n in tiles(N):
 *     e = exp(s - s.max(-1))        to          s = q @ K[n, :].T
 *     o = (e / e.sum(-1)) @ V[:, :]             new = maximum(top, s.max(-1))
 *                                               e, decay = exp(s - new), exp(top - new)
 *                                               total = total * decay + e.sum(-1)
 *                                               top, o = new, o * decay + e @ V[n, :]
 *                                           o = o / total
 *
 * (The views that line the rows up are left out.) */
#include "ir/scalar.h"
#include "prep/rewrite.h"
#include "schedule/slicer.h"
#include "schedule/whole_products.h"

#include <float.h>
#include <math.h>

enum { MOST_DEPTH = 8, LONGEST_WHOLE_ROW = 128 };

/* A reduction or a product whose terms are multiples of the exponential. */
typedef struct {
    Op *op;
    int side;             /* the operand that has the weights */
    int places[MAX_RANK]; /* of the maximum's axes among the result's */
    /* Unless NULL: the weights are the result of this, which scales the exponential by rows. */
    const Op *normaliser;
    ElementType rounded; /* the narrowest type that they pass through */
} WeightedSum;

typedef struct {
    Builder *builder;
    const Op *program;
    Op *maximum;
    int axis;
    const Op *exponential;
    const Value *scores, *top; /* which it subtracts: both may be scaled, after the maximum */
    Value *scale;              /* of its argument, or NULL */
    bool *follows;             /* by Value.id: it depends on the maximum */
    LIST(WeightedSum) sums;    /* the first is the exponential's own */
} Softmax;

/* By Value.id: whether it depends on the operation's result. */
static bool *find_followers(const Builder *builder, const Op *source) {
    bool *follows = NEW_ARRAY(builder->context, bool, builder->function->value_count);
    follows[result_of(source)->id] = true;
    for (const Op *op = source->next, *end; op; op = op->next) {
        bool any = false;
        end = op->next;
        for (const Op *inner = op; inner != end; inner = walk_next(source->parent, inner))
            for (int i = 0; i < inner->operands.count; i++)
                any |= follows[operand(inner, i)->id];
        for (const Op *inner = op; inner != end; inner = walk_next(source->parent, inner))
            for (int i = 0; i < inner->results.count; i++)
                follows[inner->results.items[i]->id] = any;
        for (const Op *inner = op; inner != end; inner = walk_next(source->parent, inner))
            for (int i = 0; inner->regions[0] && i < inner->regions[0]->arguments.count; i++)
                follows[inner->regions[0]->arguments.items[i]->id] = any;
    }
    return follows;
}

/* Takes a constant factor above 0 off the value, and gives it; or NULL. */
static Value *take_scale(const Value **value) {
    Bits bits;
    Value *scale = defined_by(*value, OP_MULTIPLY) ? operand((*value)->op, 1) : NULL;
    if (!scale || !is_scalar(scale) || !is_constant(scale, &bits) ||
        !(bits_to_double(bits, scale->type) > 0))
        return NULL;
    *value = operand((*value)->op, 0);
    return scale;
}

/* Whether the operation is exp(s - top) or exp((s - top) * c); or exp2. */
static bool match_exponential(Softmax *softmax, const Op *op) {
    if (op->code != OP_EXP && op->code != OP_EXP2)
        return false;
    const Value *step = operand(op, 0);
    softmax->scale = take_scale(&step);
    if (!defined_by(step, OP_SUBTRACT))
        return false;
    int axes[MAX_RANK];
    const Value *scores = softmax->scores = operand(step->op, 0);
    const Value *top = softmax->top = behind_views(operand(step->op, 1), axes);
    if (top->op != softmax->maximum && take_scale(&top) != take_scale(&scores))
        return false;
    if (top->op != softmax->maximum || scores != operand(softmax->maximum, 0))
        return false;
    for (int a = 0; a < result_of(op)->shape.rank; a++)
        if (a != softmax->axis && axes[a] != a - (a > softmax->axis))
            return false;
    return true;
}

/* Whether it is the exponential, times what does not depend on the maximum. */
static bool is_weight(const Softmax *softmax, const Value *value, WeightedSum *sum, int depth) {
    const Op *op = value->op;
    if (op == softmax->exponential)
        return true;
    if (!op || depth > MOST_DEPTH || !is_float(value->type))
        return false;
    if (element_bytes(value->type) < element_bytes(sum->rounded))
        sum->rounded = value->type;
    if (op->code == OP_CONVERT)
        return is_weight(softmax, operand(op, 0), sum, depth + 1);
    if (op->code == OP_SELECT)
        return !softmax->follows[operand(op, 0)->id] && is_number(operand(op, 2), 0) &&
               is_weight(softmax, operand(op, 1), sum, depth + 1);
    if (op->code != OP_MULTIPLY && op->code != OP_DIVIDE)
        return false;
    for (int side = 0; side < (op->code == OP_MULTIPLY ? 2 : 1); side++) {
        const Value *weight = operand(op, side), *other = operand(op, !side);
        if (!softmax->follows[other->id])
            return is_weight(softmax, weight, sum, depth + 1);
        if (weight->op == softmax->exponential && !(real_axes(other) >> softmax->axis & 1)) {
            sum->normaliser = op;
            return true;
        }
    }
    return false;
}

/* Weights are rounded at another scale in the loop. That may show only in stores that round as
 * much themselves. */
static bool hides_rounding(const Softmax *softmax, const WeightedSum *sum) {
    if (!is_narrow_float(sum->rounded))
        return sum->rounded == result_of(softmax->exponential)->type;
    const bool *follows = find_followers(softmax->builder, sum->op);
    EACH_OP(op, softmax->program->regions[0]) {
        for (int i = 0; is_effect(op) && i < op->operands.count; i++)
            if (follows[operand(op, i)->id] && operand(op, i)->type != sum->rounded)
                return false;
    }
    return !is_byte_float(sum->rounded);
}

static bool match_sum(const Softmax *softmax, Op *op, int side, WeightedSum *sum) {
    *sum = (WeightedSum){op, side, .rounded = result_of(softmax->exponential)->type};
    bool contracts = op->code == OP_MMA;
    uint32_t combined = combined_axes(op);
    if (contracts ? softmax->follows[operand(op, !side)->id] || !is_number(operand(op, 2), 0)
                  : op->code != OP_REDUCE || op->combiner != OP_ADD || side)
        return false;
    int axes[MAX_RANK], summed = __builtin_ctz(combined | 1U << MAX_RANK);
    const Value *weights = behind_views(operand(op, side), axes);
    if (combined != 1U << summed || axes[summed] != softmax->axis ||
        result_of(op)->type != result_of(softmax->exponential)->type ||
        !is_weight(softmax, weights, sum, 0))
        return false;
    for (int a = 0; a < weights->shape.rank; a++)
        sum->places[a] = -1;
    for (int a = 0; a < operand(op, side)->shape.rank; a++)
        if (a != summed && axes[a] != NO_AXIS)
            sum->places[axes[a] - (axes[a] > softmax->axis)] = a - (a > summed);
    return !is_wide_product(op) && hides_rounding(softmax, sum);
}

static Piece scores_of(const Softmax *softmax) {
    return (Piece){softmax->scores, softmax->axis};
}

/* The slice of a sum's terms, which stops at the exponential. `piece` stands for that. */
static void need_terms(Slice *slice, const Softmax *softmax, const WeightedSum *sum, Value *piece) {
    give_piece(slice, (Piece){result_of(softmax->exponential), softmax->axis}, piece);
    if (sum->normaliser)
        give_piece(slice, (Piece){result_of(sum->normaliser), softmax->axis}, piece);
    for (int i = 0; i < (sum->op->code == OP_MMA ? 2 : 1); i++)
        need_piece(slice, (Piece){operand(sum->op, i), __builtin_ctz(combined_axes(sum->op))});
}

static Slice slice_for_loop(const Softmax *softmax) {
    Slice slice = new_slice(softmax->builder, softmax->program);
    give_earlier_values(&slice, softmax->maximum);
    return slice;
}

/* Whether the scores come from a product along their axis, and that is better computed again than
 * kept, if it is needed again. */
static bool has_wide_scores(const Softmax *softmax) {
    Slice slice = slice_for_loop(softmax);
    need_piece(&slice, (Piece){operand(softmax->maximum, 0), softmax->axis});
    Axis axis = operand(softmax->maximum, 0)->shape.axes[softmax->axis];
    bool wide = false, deep = false, stored = false;
    EACH_OP(op, softmax->program->regions[0]) {
        bool scores = is_matrix_product(op) && is_in_slice(&slice, op);
        wide |= scores;
        deep |= scores && (is_deep_product(op) || op->parent != softmax->maximum->parent);
        for (int a = 0; op->code == OP_STORE && a < accessed_shape(op)->rank; a++)
            stored |= same_axis(accessed_shape(op)->axes[a], axis);
    }
    return wide && !(deep && stored) && !slice.stuck;
}

static bool writes_at(const Op *op) {
    for (const Op *inner = op; inner != op->next; inner = walk_next(op->parent, inner))
        if (opcode_has(inner->code, WRITES_MEMORY))
            return true;
    return false;
}

/* Their loads move to the loop, so it takes only those that come before any write. */
static void find_sums(Softmax *softmax) {
    softmax->follows = find_followers(softmax->builder, softmax->maximum);
    softmax->exponential = NULL;
    softmax->sums.count = 0;
    PUSH(softmax->builder->context, softmax->sums, (WeightedSum){0});
    for (Op *op = softmax->maximum->next; op && !writes_at(op); op = op->next) {
        if (!softmax->exponential && match_exponential(softmax, op))
            softmax->exponential = op;
        for (int side = 0; softmax->exponential && side < 2; side++) {
            WeightedSum sum;
            if (!match_sum(softmax, op, side, &sum))
                continue;
            Slice slice = slice_for_loop(softmax);
            need_terms(&slice, softmax, &sum, NULL);
            if (op->code == OP_REDUCE && operand(op, 0)->op == softmax->exponential &&
                !softmax->sums.items[0].op)
                softmax->sums.items[0] = sum;
            else if (!slice.stuck)
                PUSH(softmax->builder->context, softmax->sums, sum);
        }
    }
}

static bool find_softmax(Softmax *softmax) {
    for (Op *op = softmax->program->regions[0]->first; op && !writes_at(op); op = op->next) {
        if (op->code != OP_REDUCE || op->combiner != OP_MAXIMUM ||
            __builtin_popcount(op->reduced) != 1)
            continue;
        softmax->maximum = op;
        softmax->axis = __builtin_ctz(op->reduced);
        if (operand(op, 0)->shape.axes[softmax->axis].length <= LONGEST_WHOLE_ROW ||
            !has_wide_scores(softmax))
            continue;
        find_sums(softmax);
        if (softmax->sums.items[0].op)
            return true;
    }
    return false;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Builder builder = scheduler->builder;
    offered[0] = (Alternative){.description = "with its softmax taken online, a tile at a time"};
    offered[1] = (Alternative){.description = "with that softmax over whole rows"};
    return may_tile_products(scheduler, program) &&
           find_softmax(&(Softmax){&builder, .program = program});
}

/* A value with the maximum's shape, spread over a sum's. */
static Value *along_rows(Builder *builder, Value *rows, const WeightedSum *sum) {
    return build_view(builder, rows, &result_of(sum->op)->shape, sum->places);
}

static Value *build_exponential(const Softmax *softmax, Value *value, Value *top) {
    Builder *builder = softmax->builder;
    Value *power = build_binary(builder, OP_SUBTRACT, value, top);
    if (softmax->scale)
        power = build_binary(builder, OP_MULTIPLY, power, softmax->scale);
    return build_unary(builder, softmax->exponential->code, power);
}

static Value *add_terms(Builder *builder, const Slice *terms, const Op *sum, Value *total) {
    int axis = __builtin_ctz(combined_axes(sum));
    Value *first = copy_of_piece(terms, (Piece){operand(sum, 0), axis});
    if (sum->code == OP_REDUCE)
        return build_binary(builder, OP_ADD, total,
                            build_reduce(builder, OP_ADD, first, sum->reduced, &total->shape));
    Value *operands[] = {first, copy_of_piece(terms, (Piece){operand(sum, 1), axis}), total};
    Value *result = build_value(builder, OP_MMA, total->type, &total->shape, 3, operands);
    result->op->position = sum->position;
    return result;
}

/* It carries the maximum, and then the sums. The maximum starts finite, so that scores of -inf in
 * the first tiles have no weight. */
static Op *build_loop(const Softmax *softmax) {
    Builder *builder = softmax->builder;
    Context *context = builder->context;
    Slice scores = slice_for_loop(softmax), terms = slice_for_loop(softmax);
    const Value *maximum = result_of(softmax->maximum);
    Values operands = {0}, next = {0};
    PUSH(context, operands, build_integer(builder, 0));
    PUSH(context, operands,
         build_length(builder, scores_of(softmax).value->shape.axes[softmax->axis]));
    for (int i = -1; i < softmax->sums.count; i++) {
        const Value *like = i < 0 ? maximum : result_of(softmax->sums.items[i].op);
        double start = i >= 0 ? 0 : like->type == TYPE_F32 ? -FLT_MAX : -DBL_MAX;
        PUSH(context, operands,
             build_broadcast(builder, build_float(builder, like->type, start), &like->shape));
    }
    PUSH(context, next, build_constant(builder, TYPE_BOOL, true));
    Op *loop = build_op(builder, OP_FOR, operands.count, operands.items);
    Region *body = builder->region = new_region(builder, loop);
    builder->before = NULL;
    Axis tile = {add_counter(builder, loop, "(slice)", 1, true, 0).span, 0};
    for (int i = 1; i < operands.count; i++)
        add_argument(builder, body, operands.items[i]->type, &operands.items[i]->shape);
    Value **arguments = body->arguments.items;
    Value *positions = build_binary(builder, OP_ADD, arguments[0], build_iota(builder, tile));

    need_piece(&scores, scores_of(softmax));
    copy_slice(&scores, positions);
    Value *piece = copy_of_piece(&scores, scores_of(softmax));
    Value *top = build_binary(
        builder, OP_MAXIMUM, arguments[1],
        build_reduce(builder, OP_MAXIMUM, piece, softmax->maximum->reduced, &maximum->shape));
    int places[MAX_RANK];
    keep_axes(&piece->shape, ~softmax->maximum->reduced, places);
    Value *weights =
        build_exponential(softmax, piece, build_view(builder, top, &piece->shape, places));
    Value *decay = build_exponential(softmax, arguments[1], top);
    PUSH(context, next, top);

    give_piece(&terms, scores_of(softmax), piece);
    for (int i = 0; i < softmax->sums.count; i++)
        need_terms(&terms, softmax, &softmax->sums.items[i], weights);
    copy_slice(&terms, positions);
    for (int i = 0; i < softmax->sums.count; i++) {
        const WeightedSum *sum = &softmax->sums.items[i];
        Value *decayed =
            build_binary(builder, OP_MULTIPLY, arguments[2 + i], along_rows(builder, decay, sum));
        PUSH(context, next, add_terms(builder, &terms, sum->op, decayed));
    }
    build_op(builder, OP_YIELD, next.count, next.items);
    for (int i = 1; i < next.count; i++)
        add_result(builder, loop, next.items[i]->type, &next.items[i]->shape);
    return loop;
}

/* A row whose scores are all -inf has a total of 0, where the whole row gives NaN. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Softmax softmax = {builder, .program = program};
    REQUIRE(builder->context, find_softmax(&softmax));
    stand_before(builder, softmax.maximum);
    Value **results = build_loop(&softmax)->results.items;
    stand_before(builder, softmax.maximum);
    ElementType type = results[0]->type;
    Value *empty = build_binary(builder, OP_EQUAL, results[1], build_float(builder, type, 0));
    forward_result(softmax.top->op,
                   build_select(builder, empty, build_float(builder, type, -INFINITY), results[0]));
    for (int i = 0; i < softmax.sums.count; i++) {
        const WeightedSum *sum = &softmax.sums.items[i];
        const Op *normaliser = sum->normaliser;
        stand_before(builder, sum->op);
        Value *total = build_select(builder, along_rows(builder, empty, sum),
                                    build_float(builder, type, NAN), results[1 + i]);
        if (normaliser) {
            Value *factor = operand(normaliser, operand(normaliser, 0)->op == softmax.exponential);
            factor = build_narrowed(builder, factor, ~(1U << softmax.axis));
            total = build_binary(builder, normaliser->code, total,
                                 is_scalar(factor) ? factor : along_rows(builder, factor, sum));
        }
        forward_result(sum->op, total);
    }
}

const Rewrite take_softmax_online = {
    .name = "online-softmax", .for_speed = true, .offer = offer, .apply = apply};
