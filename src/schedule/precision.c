#include "schedule/precision.h"

#include "base/integer.h"
#include "prep/rewrite.h"

#include <math.h>

enum { SEARCH_DEPTH = 8 };

typedef struct {
    double low, high;
} Bounds;

/* Whole numbers stay whole when they are rounded, but may pass their bounds. */
static Bounds after_rounding(Bounds bounds, ElementType type) {
    double exact = ldexp(2, fraction_bits(type));
    return (Bounds){fabs(bounds.low) > exact ? -INFINITY : bounds.low,
                    fabs(bounds.high) > exact ? INFINITY : bounds.high};
}

/* Whether all finite elements are whole numbers. If so, gives bounds on them. */
static bool is_whole(Precision *precision, const Value *value, Bounds *bounds, int depth) {
    value = behind_views(value, NULL);
    const Op *op = value->op;
    Bits bits;
    Bounds other = {0, 0};
    if (is_constant(value, &bits)) {
        bounds->low = bounds->high = bits_to_double(bits, value->type);
        return bounds->low == floor(bounds->low);
    }
    *bounds = (Bounds){-INFINITY, INFINITY};
    if (value->type == TYPE_BOOL)
        *bounds = (Bounds){0, 1};
    if (is_integer(value->type) && value->type != TYPE_U64) {
        const Scheduler *scheduler = precision->scheduler;
        if (!precision->analysis)
            precision->analysis =
                analyse(scheduler->builder.context, scheduler->builder.function, scheduler->facts);
        Interval range = range_of(precision->analysis, value);
        *bounds = (Bounds){(double)range.low, (double)range.high};
    }
    if (!is_float(value->type) || !op || depth > SEARCH_DEPTH)
        return !is_float(value->type);
    if (op->code == OP_FLOOR || op->code == OP_CEIL || op->code == OP_TRUNC || op->code == OP_ROUND)
        return true;
    bool extreme = op->code == OP_MINIMUM || op->code == OP_MAXIMUM;
    if (!(is_sum(op) || extreme || op->code == OP_CONVERT) ||
        !is_whole(precision, operand(op, 0), bounds, depth + 1) ||
        (op->code != OP_CONVERT && !is_whole(precision, operand(op, 1), &other, depth + 1)))
        return false;
    if (extreme) {
        double (*pick)(double, double) = op->code == OP_MINIMUM ? fmin : fmax;
        *bounds = (Bounds){pick(bounds->low, other.low), pick(bounds->high, other.high)};
    } else {
        other = op->code == OP_SUBTRACT ? (Bounds){-other.high, -other.low} : other;
        *bounds = after_rounding((Bounds){bounds->low + other.low, bounds->high + other.high},
                                 value->type);
    }
    return true;
}

static int bits_of_whole(Precision *precision, const Value *value, ElementType type) {
    Bounds bounds;
    if (!is_whole(precision, value, &bounds, 0))
        return ANY_BITS;
    for (int bits = 1; bits <= fraction_bits(type) + 1; bits++)
        if (-ldexp(1, bits) <= bounds.low && bounds.high <= ldexp(1, bits))
            return bits;
    return ANY_BITS;
}

static int bits_of_number(Bits number, ElementType from, ElementType type) {
    double value = bits_to_double(number, from);
    if (!isfinite(value))
        return 1;
    if (bits_to_double(bits_convert(number, from, type), type) != value)
        return ANY_BITS;
    int bits = 1, exponent;
    while (fmod(ldexp(frexp(value, &exponent), bits), 1) != 0)
        bits++;
    return bits;
}

/* Of an f32 that is made by shifting an integer up to its place, as in `(u32(e) << 23).view(f32)`.
 */
static int bits_of_pattern(const Value *value) {
    const Value *pattern = behind_views(operand(value->op, 0), NULL);
    Bits shift;
    if (value->type != TYPE_F32 || !defined_by(pattern, OP_SHIFT_LEFT) ||
        !is_constant(operand(pattern->op, 1), &shift) || shift >= 32)
        return ANY_BITS;
    return 1 + (int)larger(fraction_bits(TYPE_F32) - (int64_t)shift, 0);
}

static int count_bits(Precision *precision, const Value *value, ElementType type, int depth) {
    value = behind_views(value, NULL);
    const Op *op = value->op;
    bool any_exponent = exponent_bias(type) == exponent_bias(TYPE_F32);
    int most = 1;
    Bits bits;
    if (is_constant(value, &bits))
        return bits_of_number(bits, value->type, type);
    if (is_narrow_float(value->type))
        return holds_all_of(type, value->type) ? fraction_bits(value->type) + 1 : ANY_BITS;
    if (!op || depth > SEARCH_DEPTH || !is_float(value->type))
        return bits_of_whole(precision, value, type);
    switch (op->code) {
    case OP_ARRAY:
        for (int64_t i = 0; i < known_elements(&value->shape); i++)
            most = (int)larger(most, bits_of_number(op->data[i], value->type, type));
        return most;
    case OP_CONVERT:
    case OP_RESHAPE:
    case OP_TAKE:
    case OP_NEGATE:
    case OP_ABS:
        return count_bits(precision, operand(op, 0), type, depth + 1);
    case OP_SELECT:
    case OP_CONCATENATE:
        for (int i = op->code == OP_SELECT; i < op->operands.count && most < ANY_BITS; i++)
            most = (int)larger(most, count_bits(precision, operand(op, i), type, depth + 1));
        return most;
    case OP_MULTIPLY:
        for (int i = 0; i < 2 && most < ANY_BITS; i++)
            most = bits_of_product(most, count_bits(precision, operand(op, i), type, depth + 1));
        return any_exponent && most < ANY_BITS ? most : ANY_BITS;
    case OP_EXP2:
        return any_exponent && is_whole(precision, operand(op, 0), &(Bounds){0}, 0) ? 1 : ANY_BITS;
    case OP_BITCAST:
        return any_exponent ? bits_of_pattern(value) : ANY_BITS;
    default:
        return bits_of_whole(precision, value, type);
    }
}

int significant_bits(Precision *precision, const Value *value, ElementType type) {
    return count_bits(precision, value, type, 0);
}
