/* Causal attention may mask its scores and yet go over all keys. A step whose mask is empty changes
 * nothing, so the loop can leave it out; but only if what it multiplies by 0 is finite, since
 * 0 * inf is NaN. So a loop before it looks through those tensors, and if it finds a wild element,
 * every step runs. */
#include "ir/scalar.h"
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/mask_reach.h"
#include "schedule/recurrence.h"
#include "schedule/split.h"

#include <math.h>

enum {
    TAME_BITS = 30, /* an element of a larger magnitude is wild, and so is NaN */
    FINITE_BITS = 127,
    TERM_BITS = 24,     /* no tile has more elements */
    ALIGNED_START = 16, /* of a span of open size */
    CHECK_SHARE = 8,    /* the loop takes at least so many times as long as looking does */
    MOST_VALUES = 200,
};

/* What a value is in a step whose mask is empty. */
typedef struct {
    enum { ANYTHING, NUMBER, CARRIED /* as the step found it */ } kind;
    double number;
    bool is_top; /* of an online softmax */
} Outcome;

typedef struct {
    const Scheduler *scheduler;
    Analysis *analysis;
    Op *loop;
    const Recurrence *recurrences;
    const Value *mask;
    bool keeps;            /* the mask's value where it is not empty */
    Outcome *outcomes;     /* by Value.id */
    LIST(const Op *) tame; /* the loads and scalar parameters that must not be wild */
    int budget;
} Steps;

static Outcome number(double value) {
    return (Outcome){NUMBER, .number = value};
}

static bool equals(Outcome outcome, double value) {
    return outcome.kind == NUMBER && outcome.number == value;
}

static Outcome outcome_of(const Steps *steps, const Value *value) {
    Bits bits;
    return is_constant(value, &bits) ? number(bits_to_double(bits, value->type))
                                     : steps->outcomes[value->id];
}

static bool take_for_tame(Steps *steps, const Op *source) {
    EACH_OP(op, enclosing_program(steps->loop)->regions[0]) {
        if (source->tensor && opcode_has(op->code, WRITES_MEMORY) &&
            tensor_overlap(steps->analysis, op->tensor, source->tensor) != OVERLAP_NONE)
            return false;
    }
    for (int i = 0; i < steps->tame.count; i++)
        if (source->tensor && steps->tame.items[i]->tensor == source->tensor)
            return true;
    PUSH(steps->scheduler->builder.context, steps->tame, source);
    return true;
}

/* No element is above 2 to this power, unless a source is wild.
 *
 * A softmax's running maximum counts as finite. After a step that leaves it otherwise, its sums are
 * NaN, or 0 where the kernel guards against that, and an empty step leaves them so. */
static double magnitude_bits(Steps *steps, const Value *value) {
    const Op *op = value->op;
    Outcome outcome = outcome_of(steps, value);
    if (outcome.kind == NUMBER)
        return isfinite(outcome.number) ? log2(fmax(fabs(outcome.number), 1)) : INFINITY;
    if (!is_float(value->type))
        return 8 * element_bytes(value->type);
    if (outcome.kind == CARRIED)
        return outcome.is_top ? FINITE_BITS : INFINITY;
    if (!op || --steps->budget < 0)
        return INFINITY;
    if (op->code == OP_LOAD || op->code == OP_SCALAR)
        return take_for_tame(steps, op) ? TAME_BITS : INFINITY;
    if (op->code == OP_SELECT)
        return fmax(magnitude_bits(steps, operand(op, 1)), magnitude_bits(steps, operand(op, 2)));
    double bits = INFINITY;
    bool wide = value->type == TYPE_BF16 || !is_narrow_float(value->type);
    bool shrinks = op->code == OP_DIVIDE && outcome_of(steps, operand(op, 1)).number >= 1;
    if (op->code == OP_VIEW || op->code == OP_NEGATE || (op->code == OP_CONVERT && wide) || shrinks)
        bits = magnitude_bits(steps, operand(op, 0));
    else if (op->code == OP_REDUCE && op->combiner == OP_ADD)
        bits = magnitude_bits(steps, operand(op, 0)) + TERM_BITS;
    else if (op->code == OP_MULTIPLY || op->code == OP_MMA)
        bits = magnitude_bits(steps, operand(op, 0)) + magnitude_bits(steps, operand(op, 1));
    else if (is_sum(op))
        bits =
            fmax(magnitude_bits(steps, operand(op, 0)), magnitude_bits(steps, operand(op, 1))) + 1;
    if (op->code == OP_MMA)
        bits = fmax(bits + TERM_BITS, magnitude_bits(steps, operand(op, 2))) + 1;
    return bits <= FINITE_BITS ? bits : INFINITY;
}

static bool is_finite(Steps *steps, const Value *value) {
    steps->budget = MOST_VALUES;
    return magnitude_bits(steps, value) <= FINITE_BITS;
}

/* Whether one of the first two operands is this number, and the other finite. */
static bool meets_finite(Steps *steps, const Op *op, double value) {
    for (int side = 0; side < 2; side++)
        if (equals(outcome_of(steps, operand(op, side)), value))
            return is_finite(steps, operand(op, !side));
    return false;
}

static Outcome combined(Steps *steps, const Op *op, Outcome a, Outcome b) {
    Opcode code = op->code;
    ElementType type = result_of(op)->type;
    if (code == OP_ADD || code == OP_MULTIPLY || code == OP_MAXIMUM || code == OP_MINIMUM) {
        double identity = bits_to_double(combiner_identity(code, type), type);
        if (equals(a, identity) || equals(b, identity))
            return equals(a, identity) ? b : a;
    }
    if (code == OP_SUBTRACT && equals(b, 0))
        return a;
    if ((code == OP_MULTIPLY && meets_finite(steps, op, 0)) ||
        (code == OP_DIVIDE && equals(a, 0) && b.number >= 1))
        return number(0);
    bool scaled = (code == OP_MULTIPLY || code == OP_DIVIDE) && b.number > 0 && isfinite(b.number);
    bool shifted = is_sum(op) && (code == OP_ADD || equals(a, -INFINITY));
    if ((scaled && equals(a, -INFINITY)) || (shifted && meets_finite(steps, op, -INFINITY)))
        return number(-INFINITY);
    return (Outcome){ANYTHING};
}

/* It is 1 if the maximum stays, which is checked with all else that is carried. */
static bool is_decay(const Steps *steps, const Value *value) {
    for (int i = 0; i < steps->loop->results.count; i++)
        if (steps->recurrences[i].decay == value)
            return true;
    return false;
}

static Outcome derive_outcome(Steps *steps, const Op *op) {
    const Value *result = result_of(op);
    Opcode code = op->code;
    if (result == steps->mask)
        return number(!steps->keeps);
    if (is_decay(steps, result))
        return number(1);
    if (!op->operands.count)
        return (Outcome){ANYTHING};
    Outcome a = outcome_of(steps, operand(op, 0));
    if (code == OP_VIEW)
        return a;
    if (code == OP_SELECT && a.kind == NUMBER)
        return outcome_of(steps, operand(op, equals(a, 0) ? 2 : 1));
    if ((code == OP_CONVERT || code == OP_NEGATE || code == OP_TF32) && equals(a, 0))
        return a;
    if ((code == OP_EXP || code == OP_EXP2) && equals(a, -INFINITY))
        return number(0);
    if (code == OP_REDUCE &&
        equals(a, bits_to_double(combiner_identity(op->combiner, result->type), result->type)))
        return a;
    if (code == OP_MMA && meets_finite(steps, op, 0))
        return outcome_of(steps, operand(op, 2));
    return op->operands.count == 2 && opcode_has(code, ELEMENTWISE) && is_float(result->type)
               ? combined(steps, op, a, outcome_of(steps, operand(op, 1)))
               : (Outcome){ANYTHING};
}

static bool has_no_effect(const Steps *steps, const Op *op) {
    if (op->code == OP_ATOMIC)
        return op->combiner == OP_ADD && equals(outcome_of(steps, operand(op, 0)), 0);
    return !op->regions[0] && !opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT);
}

static bool empty_steps_do_nothing(Steps *steps) {
    const Builder *builder = &steps->scheduler->builder;
    const Region *body = steps->loop->regions[0];
    steps->outcomes = NEW_ARRAY(builder->context, Outcome, builder->function->value_count);
    for (int i = 0; i < steps->loop->results.count; i++)
        steps->outcomes[body->arguments.items[1 + i]->id] =
            (Outcome){CARRIED, .is_top = steps->recurrences[i].leads_sums};
    for (const Op *op = body->first; op != body->last; op = op->next) {
        if (!has_no_effect(steps, op))
            return false;
        steps->outcomes[result_of(op)->id] = derive_outcome(steps, op);
    }
    for (int i = 0; i < steps->loop->results.count; i++)
        if (outcome_of(steps, operand(body->last, 1 + i)).kind != CARRIED)
            return false;
    return true;
}

/* Where a maximum starts at -inf, the sums show whether the first tile is empty. They may not
 * depend on where tiles of open size end. */
static bool may_start_late(const Steps *steps) {
    const Span *span = steps->loop->counters.items[0].span;
    for (int i = 0; i < steps->loop->results.count && (!span || span->size); i++) {
        const Value *start = operand(steps->loop, 2 + i);
        Bits bits;
        if (steps->recurrences[i].leads_sums &&
            !(is_constant(start, &bits) && isfinite(bits_to_double(bits, start->type))))
            return false;
    }
    return true;
}

/* A bound that follows the program is taken to be as tight as the mask allows. */
static Reach build_narrower_reach(Builder *builder, const Steps *steps) {
    const Op *loop = steps->loop;
    Reach reach = build_reach(builder, steps->analysis, loop, steps->mask, steps->keeps);
    bool starts = is_launch_value(operand(loop, 0)) && may_start_late(steps);
    return (Reach){starts ? reach.first : NULL,
                   is_launch_value(operand(loop, 1)) ? reach.last : NULL};
}

static bool narrows(const Steps *steps) {
    Builder aside = builder_aside(&steps->scheduler->builder);
    Reach reach = build_narrower_reach(&aside, steps);
    return reach.first || reach.last;
}

static bool find_mask(Steps *steps) {
    Context *context = steps->scheduler->builder.context;
    const Region *body = steps->loop->regions[0];
    for (const Op *op = body->first; op; op = op->next) {
        if ((op->code != OP_SELECT && op->code != OP_CONVERT) ||
            operand(op, 0)->type != TYPE_BOOL || !is_float(result_of(op)->type))
            continue;
        if (!steps->analysis) {
            steps->recurrences = find_recurrences(context, steps->loop);
            if (!steps->recurrences)
                return false;
            steps->analysis =
                analyse(context, steps->scheduler->builder.function, steps->scheduler->facts);
        }
        steps->mask = behind_views(operand(op, 0), NULL);
        for (int keeps = 1; keeps >= 0; keeps--) {
            steps->keeps = keeps;
            steps->tame.count = 0;
            if (narrows(steps) && empty_steps_do_nothing(steps))
                return true;
        }
    }
    return false;
}

static bool find_steps(const Scheduler *scheduler, const Op *program, Steps *steps) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op && !scheduler->options->precise; op = walk_next(body, op)) {
        *steps = (Steps){scheduler, .loop = op};
        if (op->code == OP_FOR && op->counters.items[0].step > 0 &&
            is_number(operand(op->regions[0]->last, 0), 1) && find_mask(steps))
            return true;
    }
    return false;
}

static const Formula *checked_bytes(const Steps *steps) {
    Context *context = steps->scheduler->builder.context;
    const Formula *sum = formula_number(context, 0);
    for (int i = 0; i < steps->tame.count; i++) {
        const Tensor *tensor = steps->tame.items[i]->tensor;
        const Formula *bytes = formula_number(context, tensor ? element_bytes(tensor->type) : 0);
        for (int a = 0; tensor && a < tensor->rank; a++)
            bytes = formula_of(context, FORMULA_MULTIPLY, bytes,
                               extent_formula(&steps->scheduler->typical, tensor, a));
        sum = formula_of(context, FORMULA_ADD, sum, bytes);
    }
    return sum;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Steps steps;
    if (!find_steps(scheduler, program, &steps))
        return false;
    Workload workload = measure_workload(scheduler, program);
    offered[0] =
        (Alternative){"without the steps that its mask empties",
                      .guard = outlasts_reading(&workload, checked_bytes(&steps), CHECK_SHARE)};
    offered[1] = (Alternative){.description = "with all its steps"};
    return true;
}

static Value *build_is_wild(Builder *builder, Value *value) {
    value = build_convert(builder, value, is_narrow_float(value->type) ? TYPE_F32 : value->type);
    Value *limit = build_float(builder, value->type, ldexp(1, TAME_BITS));
    return build_unary(builder, OP_NOT,
                       build_binary(builder, OP_LESS, build_unary(builder, OP_ABS, value), limit));
}

/* Sets the flag to 1 if some element is wild. */
static void check_tensor(Builder builder, Tensor *tensor, Tensor *flag) {
    Value *indexes[MAX_TENSOR_RANK];
    uint32_t last_two = 3u << tensor->rank >> 2;
    Shape shape = enter_tensor_loop(&builder, tensor, last_two, "(checked)", indexes);
    Value *tile = build_value(&builder, OP_LOAD, tensor->type, &shape, tensor->rank, indexes);
    tile->op->tensor = tensor;
    Value *wild = build_is_wild(&builder, tile);
    if (!is_scalar(wild))
        wild = build_reduce(&builder, OP_OR, wild, (1u << wild->shape.rank) - 1, &(Shape){0});
    Op *branch = build_branch(&builder, wild);
    build_op(&builder, OP_YIELD, 0, NULL);
    stand_before(&builder, branch->regions[0]->last);
    Value *operands[] = {build_constant(&builder, TYPE_I32, 1), build_integer(&builder, 0)};
    Op *atomic = build_value(&builder, OP_ATOMIC, TYPE_I32, NULL, COUNT_OF(operands), operands)->op;
    atomic->tensor = flag;
    atomic->combiner = OP_OR;
}

/* 0, or if a source is wild, more than any index. The builder goes from the program to the loop. */
static Value *build_slack(Builder *builder, const Steps *steps) {
    Value *wild = build_constant(builder, TYPE_BOOL, false);
    Tensor *flag = NULL;
    for (int i = 0; i < steps->tame.count; i++) {
        const Op *source = steps->tame.items[i];
        if (source->tensor && !flag) {
            Op *scratch = build_op(builder, OP_SCRATCH, 1, &(Value *){build_integer(builder, 1)});
            flag = scratch->tensor = new_scratch_tensor(builder, "wild", TYPE_I32, 1);
            flag->scratch = scratch;
        }
        if (source->tensor)
            check_tensor(*builder, source->tensor, flag);
        else
            wild = build_binary(builder, OP_OR, wild, build_is_wild(builder, result_of(source)));
    }
    stand_before(builder, steps->loop);
    Value *none = build_integer(builder, 0);
    if (flag) {
        Value *found = build_value(builder, OP_LOAD, TYPE_I32, NULL, 1, &none);
        found->op->tensor = flag;
        wild = build_binary(builder, OP_OR, wild, build_convert(builder, found, TYPE_BOOL));
    }
    return build_select(builder, wild, build_integer(builder, INT64_C(1) << 62), none);
}

/* One step always runs, which makes NaN of a softmax over nothing. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Steps steps;
    REQUIRE(builder->context, find_steps(scheduler, program, &steps));
    Value *slack = build_slack(builder, &steps), *one = build_integer(builder, 1);
    Reach reach = build_narrower_reach(builder, &steps);
    Value **start = &steps.loop->operands.items[0], **stop = start + 1;
    Counter counter = steps.loop->counters.items[0];
    int64_t size = counter.span ? counter.span->size : counter.step;
    if (reach.first) {
        Value *first = build_binary(builder, OP_MINIMUM,
                                    build_binary(builder, OP_SUBTRACT, reach.first, slack),
                                    build_binary(builder, OP_SUBTRACT, *stop, one));
        *start =
            build_on_grid(builder, *start, first, OP_FLOOR_DIVIDE, size ? size : ALIGNED_START);
    }
    if (reach.last) {
        Value *last = build_binary(builder, OP_MAXIMUM, reach.last,
                                   build_binary(builder, OP_MAXIMUM, *start, slack));
        Value *end = build_binary(builder, OP_ADD, last, one);
        if (counter.span && size)
            end = build_on_grid(builder, *start, end, OP_CEIL_DIVIDE, size);
        *stop = build_binary(builder, OP_MINIMUM, *stop, end);
    }
}

const Rewrite skip_masked_steps = {.name = "masked-steps",
                                   .for_speed = true,
                                   .only_if_likely = true,
                                   .offer = offer,
                                   .apply = apply};
