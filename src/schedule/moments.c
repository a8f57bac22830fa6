/* A variance passes over its terms twice, and a GPU that splits both loops reads them from memory
 * twice. Where f64 is fast, the first loop sums the terms and their squares in f64 instead:
 *
 *     for m in tiles(M): total += X[m, n].sum(0)           ... and a += x * x, b += x
 *     mean = total / M                               to
 *     for m in tiles(M): q += (X[m, n] - mean) ** 2        q = a - mean * (2 * b - M * mean)
 *
 * The difference cancels, but with 29 more bits it loses less than an f32 mean's own rounding. */
#include "ir/clone.h"
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/slicer.h"
#include "schedule/split.h"
#include "target/gpu.h"

typedef struct {
    Op *first, *second; /* the outermost loops of two nests that count alike */
    Op *fold;           /* of the squares, in the innermost loop of the second */
    Value *terms, *centre;
    Table late; /* the values that are not known in the first nest */
} Variance;

/* The last loop that stands directly in another, or NULL. */
static Op *nested_loop(const Op *loop) {
    Op *op = loop->regions[0]->last;
    while (op && op->code != OP_FOR)
        op = op->previous;
    return op;
}

static bool only_reads(const Op *loop) {
    EACH_OP(op, loop->regions[0])
        if (opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT))
            return false;
    return is_number(operand(loop->regions[0]->last, 0), 1);
}

static bool count_alike(const Scheduler *scheduler, const Op *a, const Op *b) {
    Counter one = a->counters.items[0], other = b->counters.items[0];
    return operand(a, 0) == operand(b, 0) && operand(a, 1) == operand(b, 1) && one.step == 1 &&
           other.step == 1 && !one.span == !other.span && only_reads(a) && only_reads(b) &&
           (!one.span || (!is_sized(scheduler, one.span) && !is_sized(scheduler, other.span)));
}

/* The operation whose terms are all that the second nest adds to its one value; or NULL. */
static Op *sole_fold(const Scheduler *scheduler, const Op *first, const Op *second) {
    if (!first || second->results.count != 1 || !count_alike(scheduler, first, second))
        return NULL;
    const Value *running = second->regions[0]->arguments.items[1];
    Op *step = operand(second->regions[0]->last, 1)->op;
    if (step && step == nested_loop(second))
        return operand(step, 2) == running ? sole_fold(scheduler, nested_loop(first), step) : NULL;
    if (!step || nested_loop(first) || nested_loop(second))
        return NULL;
    if (step->code == OP_MMA)
        return is_fold(step) && operand(step, 2) == running ? step : NULL;
    Op *fold = step->code == OP_ADD && operand(step, 0) == running ? operand(step, 1)->op : NULL;
    return fold && fold->code == OP_REDUCE && fold->combiner == OP_ADD &&
                   same_shape(&result_of(fold)->shape, &running->shape)
               ? fold
               : NULL;
}

/* The subtraction whose squares it sums, or NULL. */
static const Op *squared_difference(const Op *fold) {
    const Op *square = fold->code == OP_MMA ? fold : operand(fold, 0)->op;
    if (!square || (square != fold && square->code != OP_MULTIPLY))
        return NULL;
    const Value *root = operand(square, 0);
    return root == operand(square, 1) && root->type == TYPE_F32 && defined_by(root, OP_SUBTRACT)
               ? root->op
               : NULL;
}

static bool is_late(const Variance *variance, const Value *value) {
    return table_get(&variance->late, &value->id, sizeof value->id);
}

static void mark_late(Context *context, Variance *variance, const Values *values, int first) {
    for (int i = first; i < values->count; i++)
        table_put(context, &variance->late, &values->items[i]->id, sizeof(int), variance);
}

static void find_late_values(Context *context, Variance *variance) {
    const Region *body = variance->first->parent;
    for (const Op *op = variance->first; op != variance->fold; op = walk_next(body, op)) {
        bool late = op->regions[0];
        for (int i = 0; i < op->operands.count; i++)
            late |= is_late(variance, operand(op, i));
        if (late)
            mark_late(context, variance, &op->results, 0);
        if (op->regions[0])
            mark_late(context, variance, &op->regions[0]->arguments, op->counters.count);
    }
}

/* Whether it is made before the second nest, and is the same for all the terms of a sum. */
static bool is_centre(const Variance *variance, const Value *value) {
    return !(long_axes(value) & folded_axes(variance->fold)) &&
           !defined_within(behind_views(value, NULL), variance->second->regions[0]);
}

static bool is_variance(const Scheduler *scheduler, Variance *variance) {
    variance->fold = sole_fold(scheduler, variance->first, variance->second);
    const Op *difference = variance->fold ? squared_difference(variance->fold) : NULL;
    if (!difference)
        return false;
    find_late_values(scheduler->builder.context, variance);
    int side = is_late(variance, operand(difference, 0));
    variance->terms = operand(difference, side);
    variance->centre = operand(difference, !side);
    for (const Op *loop = variance->second; loop; loop = nested_loop(loop)) {
        const Span *span = loop->counters.items[0].span;
        if (span && __builtin_popcount(span_axes(&variance->terms->shape, span)) != 1)
            return false;
    }
    return !is_scalar(variance->terms) && !is_late(variance, variance->terms) &&
           is_centre(variance, variance->centre);
}

static bool find_variance(const Scheduler *scheduler, const Op *program, Variance *variance) {
    Op *first = NULL;
    for (Op *op = program->regions[0]->first; op; op = op->next) {
        *variance = (Variance){.first = first, .second = op};
        if (op->code == OP_FOR && is_variance(scheduler, variance))
            return true;
        if (op->regions[0] || opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT))
            first = op->code == OP_FOR ? op : NULL;
    }
    return false;
}

/* Narrower elements come from memory faster than they are converted. */
static bool loads_wide_elements(const Op *loop) {
    EACH_OP(op, loop->regions[0])
        if (op->code == OP_LOAD && element_bytes(op->tensor->type) < element_bytes(TYPE_F32))
            return false;
    return true;
}

static bool has_fast_f64(const Gpu *gpu) {
    for (int i = 0; gpu && i < gpu->units.count; i++)
        if (gpu->units.items[i].sum == TYPE_F64)
            return true;
    return false;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Variance variance;
    if (!has_fast_f64(scheduler->target->gpu) || scheduler->options->precise ||
        scheduler->options->split == 1 || program->binding != BIND_NONE ||
        !find_variance(scheduler, program, &variance) || !loads_wide_elements(variance.second))
        return false;
    offered[0] = (Alternative){"with its variance from the first pass, in f64",
                               .guard = wants_split(scheduler, program)};
    offered[1] = (Alternative){.description = "with a second pass for it"};
    return true;
}

/* Computes the terms at the end of the first nest. Dead code takes what else is copied. */
static void copy_terms(Copier *copier, const Variance *variance) {
    const Op *twin = variance->first;
    for (const Op *loop = variance->second; loop; loop = nested_loop(loop)) {
        map_value(copier, loop->regions[0]->arguments.items[0],
                  twin->regions[0]->arguments.items[0]);
        if (loop->counters.items[0].span)
            map_span(copier, loop->counters.items[0].span, twin->counters.items[0].span);
        stand_before(copier->builder, twin->regions[0]->last);
        twin = nested_loop(twin);
    }
    const Region *body = variance->first->parent;
    for (const Op *op = variance->first->next; op != variance->fold; op = walk_next(body, op))
        if (op->results.count && !is_late(variance, result_of(op)))
            copy_op(copier, op);
}

/* Has a nest add up a value of its innermost loop. */
static Value *carry_sum(Builder *builder, Op *loop, Value *start, Value *term) {
    Region *body = loop->regions[0];
    Op *inner = nested_loop(loop);
    PUSH(builder->context, loop->operands, start);
    Value *running = add_argument(builder, body, term->type, &term->shape);
    stand_before(builder, body->last);
    Value *next = inner ? carry_sum(builder, inner, running, term)
                        : build_binary(builder, OP_ADD, running, term);
    PUSH(builder->context, body->last->operands, next);
    return add_result(builder, loop, term->type, &term->shape);
}

typedef struct {
    Value *squares, *sum, *count;
} Moments;

/* Of the terms in one sum, as an f64. */
static Value *count_terms(Builder *builder, const Variance *variance) {
    Value *count = build_integer(builder, 1);
    for (const Op *loop = variance->second; loop; loop = nested_loop(loop)) {
        Value *length = build_binary(builder, OP_SUBTRACT, operand(loop, 1), operand(loop, 0));
        count = build_binary(builder, OP_MULTIPLY, count,
                             build_binary(builder, OP_MAXIMUM, length, build_integer(builder, 0)));
    }
    for (uint32_t axes = folded_axes(variance->fold); axes; axes &= axes - 1) {
        Axis axis = variance->terms->shape.axes[__builtin_ctz(axes)];
        if (!axis.span || axis.span->loop->code == OP_PARALLEL)
            count = build_binary(builder, OP_MULTIPLY, count, build_length(builder, axis));
    }
    return build_convert(builder, count, TYPE_F64);
}

/* Leaves the builder before the second nest. */
static Moments carry_moments(Builder *builder, const Variance *variance) {
    Copier copier = {.builder = builder};
    copy_terms(&copier, variance);
    Value *terms = build_convert(builder, mapped_value(&copier, variance->terms), TYPE_F64);
    const Shape *shape = &result_of(variance->fold)->shape;
    uint32_t axes = folded_axes(variance->fold);
    Value *squares = build_reduce(builder, OP_ADD, build_binary(builder, OP_MULTIPLY, terms, terms),
                                  axes, shape);
    Value *sum = build_reduce(builder, OP_ADD, terms, axes, shape);
    stand_before(builder, variance->first);
    Value *zero = build_broadcast(builder, build_float(builder, TYPE_F64, 0), shape);
    squares = carry_sum(builder, variance->first, zero, squares);
    sum = carry_sum(builder, variance->first, zero, sum);
    stand_before(builder, variance->second);
    return (Moments){squares, sum, count_terms(builder, variance)};
}

/* With the infinity or the NaN that the second pass would give. */
static Value *build_deviation(Builder *builder, Moments moments, Value *centre) {
    Value *zero = build_float(builder, TYPE_F64, 0), *count = moments.count;
    Value *gap = build_binary(builder, OP_SUBTRACT, moments.sum,
                              build_binary(builder, OP_MULTIPLY, count, centre));
    Value *excess =
        build_binary(builder, OP_MULTIPLY, centre, build_binary(builder, OP_ADD, moments.sum, gap));
    Value *finite = build_binary(builder, OP_MAXIMUM,
                                 build_binary(builder, OP_SUBTRACT, moments.squares, excess), zero);
    Value *clash = build_select(builder, build_is_finite(builder, centre), zero,
                                build_unary(builder, OP_ABS, gap));
    Value *deviation = build_select(builder, build_is_finite(builder, moments.squares), finite,
                                    build_binary(builder, OP_ADD, moments.squares, clash));
    return build_select(builder, build_binary(builder, OP_EQUAL, count, zero), zero, deviation);
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Variance variance;
    REQUIRE(builder->context, find_variance(scheduler, program, &variance));
    Moments moments = carry_moments(builder, &variance);
    Value *at[MAX_RANK] = {0};
    for (uint32_t axes = folded_axes(variance.fold); axes; axes &= axes - 1)
        at[__builtin_ctz(axes)] = build_integer(builder, 0);
    Value *centre = slice_tile(&(Slicer){builder, {0}}, variance.centre, at);
    Value *deviation = build_deviation(builder, moments, build_convert(builder, centre, TYPE_F64));
    replace_uses(program->regions[0], result_of(variance.second),
                 build_binary(builder, OP_ADD, operand(variance.second, 2),
                              build_convert(builder, deviation, TYPE_F32)));
    remove_op(variance.second);
}

const Rewrite take_moments = {
    .name = "moments", .for_speed = true, .only_if_likely = true, .offer = offer, .apply = apply};
