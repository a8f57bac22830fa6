#include "schedule/counts.h"

#include "base/text.h"
#include "types/entry.h"

#include <math.h>

enum { MOST_VALUES = 400, UNKNOWN_COUNT = 512, EXACT_DEPTH = 3 };
enum { INDEX_DEPTH = 3, BOUND_DEPTH = 6, LARGEST_PAGE = 1 << 10 };

bool is_launch_value(const Value *value) {
    const Op *owner = home_region(value)->owner;
    while (owner && owner->code == OP_IF)
        owner = owner->parent->owner;
    return !owner && value->op && !value->op->regions[0];
}

static const Formula *unknown(const Estimator *estimator) {
    return formula_number(estimator->context, estimator->most ? INT32_MAX : UNKNOWN_COUNT);
}

static const Formula *word(const Estimator *estimator, int number, ElementType type,
                           const char *name, bool scalar) {
    return estimator->classes ? unknown(estimator)
                              : formula_leaf(estimator->context,
                                             (Formula){FORMULA_WORD, .word = number, .type = type,
                                                       .scalar = scalar, .name = name});
}

const Formula *dimension_formula(const Estimator *estimator, int index) {
    static const double guesses[][2] = {[SIZE_LARGE] = {TYPICAL_LARGE_SIZE, INT32_MAX},
                                        [SIZE_UP_TO_256] = {256, 256},
                                        [SIZE_UP_TO_64] = {64, 64},
                                        [SIZE_UP_TO_16] = {8, 16},
                                        [SIZE_ONE] = {1, 1}};
    int64_t pinned = estimator->function->instance.pinned[index];
    if (pinned != UNKNOWN_SIZE)
        return formula_number(estimator->context, (double)pinned);
    if (estimator->classes)
        return formula_number(estimator->context,
                              guesses[estimator->classes[index]][estimator->most]);
    return word(estimator, index, TYPE_I64, estimator->function->signature->dimensions[index],
                false);
}

static const Formula *estimate(const Estimator *estimator, const Value *value, int *budget);

static const Formula *distance(const Estimator *estimator, const Op *loop, int counter,
                               int *budget) {
    bool falls = loop->counters.items[counter].step < 0;
    const Value *low = operand(loop, 2 * counter + falls),
                *high = operand(loop, 2 * counter + !falls);
    /* A part of a range ends at its start plus its length, or at the range's end. */
    for (int side = 0; side < 2 && defined_by(high, OP_MINIMUM); side++) {
        const Op *sum = operand(high->op, side)->op;
        if (sum && sum->code == OP_ADD && (operand(sum, 0) == low || operand(sum, 1) == low))
            high = result_of(sum);
    }
    for (int side = 0; side < 2 && defined_by(high, OP_ADD); side++)
        if (operand(high->op, side) == low)
            return estimate(estimator, operand(high->op, !side), budget);
    const Formula *count = estimate(estimator, high, budget);
    bool fixed = defined_by(low, OP_CONSTANT);
    if (fixed || !estimator->most)
        count = formula_of(estimator->context, FORMULA_SUBTRACT, count,
                           estimate(estimator, low, budget));
    bool cancelled = !fixed && count->kind == FORMULA_NUMBER && count->number < 1;
    return cancelled ? unknown(estimator) : count;
}

static const Formula *counter_value(const Estimator *estimator, const Value *value, int *budget) {
    Context *context = estimator->context;
    const Op *loop = value->region->owner;
    if (!loop || value->index >= loop->counters.count)
        return unknown(estimator);
    const Formula *start = estimate(estimator, operand(loop, 2 * value->index), budget);
    const Formula *last =
        formula_with(context, FORMULA_SUBTRACT,
                     estimate(estimator, operand(loop, 2 * value->index + 1), budget), 1);
    if (estimator->most)
        return loop->counters.items[value->index].step < 0 ? start : last;
    return formula_with(context, FORMULA_DIVIDE, formula_of(context, FORMULA_ADD, start, last), 2);
}

static const Formula *extent(const Estimator *estimator, const Tensor *tensor, int axis,
                             int *budget) {
    const Signature *signature = estimator->function->signature;
    if (tensor->scratch)
        return estimate(estimator, operand(tensor->scratch, axis), budget);
    return word(estimator, first_word(signature, tensor->parameter) + 1 + axis, TYPE_I64,
                format_string(estimator->context, "%s.shape[%d]", tensor->name, axis), false);
}

/* What `value` divides `source` by, if it is made of that by so few operations; else 0. */
static int64_t divisor_of_source(const Value *value, const Value *source, int depth) {
    const Op *op = value->op;
    if (value == source || !op || !depth ||
        !(op->code == OP_VIEW || opcode_has(op->code, ELEMENTWISE)))
        return value == source;
    Bits bits = 1;
    if (op->code == OP_FLOOR_DIVIDE || op->code == OP_CEIL_DIVIDE)
        return is_constant(operand(op, 1), &bits) && bits <= LARGEST_PAGE
                   ? (int64_t)bits * divisor_of_source(operand(op, 0), source, depth - 1)
                   : 0;
    bool keeps = op->code == OP_VIEW || op->code == OP_CONVERT || op->code == OP_MINIMUM ||
                 op->code == OP_ADD || op->code == OP_SUBTRACT;
    for (int i = 0; keeps && i < op->operands.count; i++) {
        int64_t divisor = divisor_of_source(operand(op, i), source, depth - 1);
        if (divisor)
            return divisor;
    }
    return 0;
}

/* How far a loop's counter can go within an argument that has an axis for it alone; or NULL. */
static const Formula *room_for_counter(const Estimator *estimator, const Op *loop) {
    const Region *body = loop->regions[0];
    const Value *counter = body->arguments.items[0];
    EACH_OP(op, body) {
        for (int axis = 1; op->code == OP_LOAD && !op->tensor->scratch && axis < op->tensor->rank;
             axis++) {
            const Extent *extent =
                estimator->function->signature->parameters[op->tensor->parameter].extents[axis];
            int64_t page = divisor_of_source(operand(op, axis), counter, INDEX_DEPTH);
            if (page && extent->kind == EXTENT_DIMENSION)
                return formula_with(estimator->context, FORMULA_MULTIPLY,
                                    dimension_formula(estimator, (int)extent->value), (double)page);
        }
    }
    return NULL;
}

/* A length that is loaded for each row of a tensor, as of a sequence in a cache, may be anything
 * that the row has room for. */
static const Formula *loaded_length(const Estimator *estimator, const Op *load) {
    const Op *program = enclosing_program(load);
    if (estimator->most || !program)
        return unknown(estimator);
    EACH_OP(op, program->regions[0]) {
        int64_t page = op->code == OP_FOR
                           ? divisor_of_source(operand(op, 1), result_of(load), BOUND_DEPTH)
                           : 0;
        const Formula *room = page ? room_for_counter(estimator, op) : NULL;
        if (room)
            return formula_of(
                estimator->context, FORMULA_GEOMETRIC_MEAN, unknown(estimator),
                formula_with(estimator->context, FORMULA_MAXIMUM,
                             formula_with(estimator->context, FORMULA_MULTIPLY, room, (double)page),
                             UNKNOWN_COUNT));
    }
    return unknown(estimator);
}

static const Formula *arithmetic(const Estimator *estimator, const Op *op, int *budget) {
    static const FormulaKind kinds[] = {
        [OP_ADD] = FORMULA_ADD,
        [OP_SUBTRACT] = FORMULA_SUBTRACT,
        [OP_MULTIPLY] = FORMULA_MULTIPLY,
        [OP_MINIMUM] = FORMULA_MINIMUM,
        [OP_MAXIMUM] = FORMULA_MAXIMUM,
        [OP_DIVIDE] = FORMULA_DIVIDE,
        [OP_FLOOR_DIVIDE] = FORMULA_DIVIDE_DOWN,
        [OP_CEIL_DIVIDE] = FORMULA_DIVIDE_UP,
    };
    if (op->code == OP_MODULO)
        return estimate(estimator, operand(op, 1), budget);
    FormulaKind kind = (int)op->code < COUNT_OF(kinds) ? kinds[op->code] : FORMULA_NUMBER;
    if (kind == FORMULA_NUMBER)
        return unknown(estimator);
    const Formula *left = estimate(estimator, operand(op, 0), budget);
    /* What is taken away or divided by is least when the result is most. */
    bool lessens = kind == FORMULA_SUBTRACT || kind == FORMULA_DIVIDE || kind >= FORMULA_DIVIDE_UP;
    bool exact = !estimator->classes && is_launch_value(operand(op, 1));
    if (lessens && estimator->most && !exact && !defined_by(operand(op, 1), OP_CONSTANT))
        return left;
    Estimator typical = *estimator;
    typical.most &= !lessens;
    const Formula *right = estimate(&typical, operand(op, 1), budget);
    if (kind >= FORMULA_DIVIDE_UP)
        right = formula_with(estimator->context, FORMULA_MAXIMUM, right, 1);
    return formula_of(estimator->context, kind, left, right);
}

static int64_t tile_size(const Estimator *estimator, const Span *span) {
    return estimator->tile_size ? estimator->tile_size(estimator->data, span) : span->size;
}

static const Formula *estimate(const Estimator *estimator, const Value *value, int *budget) {
    const Signature *signature = estimator->function->signature;
    const Op *op = value->op;
    if (--*budget < 0 || !is_scalar(value))
        return unknown(estimator);
    const SizeHint *hint = estimator->hints ? estimator->hints[value->id] : NULL;
    if (hint)
        return formula_number(estimator->context,
                              fmin(estimator->most ? hint->most : hint->typical, INT32_MAX));
    if (!op)
        return counter_value(estimator, value, budget);
    if (op->code == OP_CONSTANT)
        return formula_number(estimator->context, bits_to_double(op->bits, value->type));
    if (op->code == OP_DIMENSION)
        return dimension_formula(estimator, op->index);
    if (op->code == OP_SCALAR)
        return word(estimator, first_word(signature, op->index), value->type,
                    signature->parameters[op->index].name, true);
    if (op->code == OP_LOAD)
        return loaded_length(estimator, op);
    if (op->code == OP_EXTENT)
        return extent(estimator, op->tensor, op->index, budget);
    if (op->code == OP_CONVERT && is_float(operand(op, 0)->type) && is_integer(value->type))
        return formula_named(estimator->context,
                             formula_with(estimator->context, FORMULA_DIVIDE_DOWN,
                                          estimate(estimator, operand(op, 0), budget), 1),
                             value->name);
    if (op->code == OP_CONVERT)
        return estimate(estimator, operand(op, 0), budget);
    if (op->code == OP_SQRT)
        return formula_with(estimator->context, FORMULA_GEOMETRIC_MEAN,
                            estimate(estimator, operand(op, 0), budget), 1);
    if (op->code == OP_CEIL || op->code == OP_FLOOR)
        return formula_with(estimator->context,
                            op->code == OP_CEIL ? FORMULA_DIVIDE_UP : FORMULA_DIVIDE_DOWN,
                            estimate(estimator, operand(op, 0), budget), 1);
    if (op->code != OP_LENGTH)
        return arithmetic(estimator, op, budget);
    const Formula *count = distance(estimator, op->span->loop, op->span->counter, budget);
    int64_t size = tile_size(estimator, op->span);
    return !size && estimator->most ? count
                                    : formula_with(estimator->context, FORMULA_MINIMUM, count,
                                                   size ? (double)size : PRECISE_TILE_SIZE);
}

const Formula *value_formula(const Estimator *estimator, const Value *value) {
    return estimate(estimator, value, &(int){MOST_VALUES});
}

static bool is_exact(const Value *value, int depth) {
    const Op *op = value->op;
    if (!op || !depth)
        return false;
    if (op->code == OP_ADD || op->code == OP_SUBTRACT || op->code == OP_MULTIPLY)
        return is_exact(operand(op, 0), depth - 1) && is_exact(operand(op, 1), depth - 1);
    return op->code == OP_CONSTANT || op->code == OP_DIMENSION ||
           (op->code == OP_EXTENT && !op->tensor->scratch);
}

const Formula *exact_formula(const Estimator *estimator, const Value *value) {
    return is_exact(value, EXACT_DEPTH) ? value_formula(estimator, value) : NULL;
}

const Formula *extent_formula(const Estimator *estimator, const Tensor *tensor, int axis) {
    return extent(estimator, tensor, axis, &(int){MOST_VALUES});
}

const Formula *count_formula(const Estimator *estimator, const Op *loop, int counter) {
    return distance(estimator, loop, counter, &(int){MOST_VALUES});
}

const Formula *trips_formula(const Estimator *estimator, const Op *loop, int64_t open_size) {
    Context *context = estimator->context;
    const Formula *trips = loop->code == OP_WHILE ? unknown(estimator) : formula_number(context, 1);
    for (int i = 0; i < loop->counters.count; i++) {
        Counter counter = loop->counters.items[i];
        double step =
            counter.span ? (double)tile_size(estimator, counter.span) : fabs((double)counter.step);
        step = step ? step : (double)open_size;
        const Formula *count = count_formula(estimator, loop, i);
        trips =
            formula_of(context, FORMULA_MULTIPLY, trips,
                       step == 1 ? count : formula_with(context, FORMULA_DIVIDE_UP, count, step));
    }
    return trips;
}
