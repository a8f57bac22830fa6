/* The rules of simplify for elementwise operations. In precise math each keeps every bit. */
#include "ir/scalar.h"
#include "prep/passes.h"

#include <math.h>

enum { MAX_FLOAT_POWER = 16, MAX_INTEGER_POWER = 64 };

static bool is_normal_in(double value, ElementType type) {
    return type == TYPE_F32 ? isnormal((float)value) : isnormal(value);
}

/* The C library is within the bounds of default math, but need not match the prelude's bits. */
static Value *fold_math(Builder *builder, const Op *op, const Bits *bits) {
    ElementType type = result_of(op)->type;
    if (builder->function->precise || !is_float(type) || !opcode_has(op->code, PRELUDE) ||
        op->code == OP_SIGMOID || op->code == OP_SCALE)
        return NULL;
    double a = bits_to_double(bits[0], type), b = bits_to_double(bits[1], type);
    return build_float(builder, type, compute_by_libm(op->code, a, b));
}

static Value *fold_constants(Builder *builder, const Op *op) {
    Bits bits[3] = {0};
    for (int i = 0; i < op->operands.count; i++)
        if (!is_constant(operand(op, i), &bits[i]))
            return NULL;
    ElementType from = operand(op, op->operands.count - 1)->type, to = result_of(op)->type;
    if (needs_prelude(op->code, from))
        return fold_math(builder, op, bits);
    return build_constant(builder, to, compute_scalar(op->code, from, to, bits));
}

/* Whether every value of one type is also a value of the other, of the same kind. */
static bool widens(ElementType from, ElementType to) {
    if (from == TYPE_BOOL)
        return true;
    return is_float(from) == is_float(to) && element_bytes(from) < element_bytes(to) &&
           !(is_signed(from) && is_unsigned(to));
}

/* Whether it clips floats at or beyond where converting them to an integer type saturates. */
static bool clips_in_vain(const Value *value, ElementType type) {
    bool above = defined_by(value, OP_MINIMUM);
    Bits bits;
    if (!is_float(value->type) || !is_integer(type) || element_bytes(type) > 4 ||
        !(above || defined_by(value, OP_MAXIMUM)) || !is_constant(operand(value->op, 1), &bits))
        return false;
    double bound = bits_to_double(bits, value->type);
    return above ? bound >= bits_to_double(element_highest(type), type)
                 : bound <= bits_to_double(element_lowest(type), type);
}

static Value *simplify_cast(Builder *builder, const Op *op) {
    Value *value = operand(op, 0);
    ElementType type = result_of(op)->type;
    if (value->type == type)
        return value;
    if (op->code == OP_CONVERT && clips_in_vain(value, type))
        return build_convert(builder, operand(value->op, 0), type);
    if (!defined_by(value, op->code))
        return NULL;
    Value *source = operand(value->op, 0);
    if (op->code == OP_BITCAST)
        return source->type == type ? source : NULL;
    return widens(source->type, value->type) ? build_convert(builder, source, type) : NULL;
}

/* Multiplying by a positive constant keeps the order of floats, and their infinities. */
static bool is_scaled(const Value *value) {
    Bits bits;
    if (!is_float(value->type) || !defined_by(value, OP_MULTIPLY) ||
        !is_constant(operand(value->op, 1), &bits))
        return false;
    double scale = bits_to_double(bits, value->type);
    return scale > 0 && is_normal_in(scale, value->type);
}

static bool is_infinite(const Value *value) {
    Bits bits;
    return is_constant(value, &bits) && isinf(bits_to_double(bits, value->type));
}

/* The scale moves out of a mask, and from there out of the maximum that follows. */
static Value *scale_after_mask(Builder *builder, Value *condition, Value *a, Value *b) {
    if (!(is_scaled(a) && is_infinite(b)) && !(is_scaled(b) && is_infinite(a)))
        return NULL;
    const Op *product = is_scaled(a) ? a->op : b->op;
    Value *masked = build_select(builder, condition, a->op == product ? operand(product, 0) : a,
                                 b->op == product ? operand(product, 0) : b);
    return build_binary(builder, OP_MULTIPLY, masked, operand(product, 1));
}

Value *scale_after_extreme(Builder *builder, const Op *reduce) {
    const Value *tile = operand(reduce, 0), *result = result_of(reduce);
    if ((reduce->combiner != OP_MAXIMUM && reduce->combiner != OP_MINIMUM) || !is_scaled(tile))
        return NULL;
    Value *extreme = build_reduce(builder, reduce->combiner, operand(tile->op, 0), reduce->reduced,
                                  &result->shape);
    extreme->op->may_lag = reduce->may_lag;
    return build_binary(builder, OP_MULTIPLY, extreme, operand(tile->op, 1));
}

/* Whether `b` is a view of `a` whose axes go along those in `a_axes`. */
static bool is_view_of(const Value *a, const int *a_axes, const Value *b) {
    int axes[MAX_RANK];
    bool same = behind_views(b, axes) == a;
    for (int axis = 0; same && axis < b->shape.rank; axis++)
        same = is_unit_axis(b->shape.axes[axis]) || axes[axis] == a_axes[axis];
    return same;
}

/* Derived gradients guard a product g * y by `where((g == 0) & isnan(g * y), 0, g * y)`. A finite
 * constant needs no guard, and another factor only the first test. */
static Value *lighten_guard(Builder *builder, Value *condition, Value *zero, Value *product) {
    if (builder->function->precise || !is_float(product->type) || !is_number(zero, 0) ||
        !defined_by(product, OP_MULTIPLY) || !defined_by(condition, OP_AND))
        return NULL;
    for (int side = 0; side < 2; side++) {
        int axes[MAX_RANK];
        Value *vanishes = operand(condition->op, side);
        const Op *lost = operand(condition->op, !side)->op,
                 *test = behind_views(vanishes, axes)->op;
        if (!lost || lost->code != OP_NOT_EQUAL || operand(lost, 0) != product ||
            operand(lost, 1) != product || !test || test->code != OP_EQUAL ||
            !is_number(operand(test, 1), 0) || is_scalar(vanishes) != is_scalar(product))
            continue;
        Bits bits;
        for (int i = 0; i < 2; i++) {
            const Value *other = operand(product->op, !i);
            if (is_view_of(operand(test, 0), axes, operand(product->op, i)))
                return is_constant(other, &bits) && isfinite(bits_to_double(bits, other->type))
                           ? product
                           : build_select(builder, vanishes, zero, product);
        }
    }
    return NULL;
}

static Value *simplify_select(Builder *builder, const Op *op) {
    Value *condition = operand(op, 0), *a = operand(op, 1), *b = operand(op, 2);
    Bits bits;
    if (is_constant(condition, &bits))
        return bits ? a : b;
    if (a->type == TYPE_BOOL && (b == condition || is_number(b, 0)))
        return build_binary(builder, OP_AND, condition, a);
    if (a->type == TYPE_BOOL && (a == condition || is_number(a, 1)))
        return build_binary(builder, OP_OR, condition, b);
    Value *simpler = a == b ? a : lighten_guard(builder, condition, a, b);
    return simpler ? simpler : scale_after_mask(builder, condition, a, b);
}

static Value *build_power(Builder *builder, Value *base, uint64_t exponent) {
    if (exponent <= 1)
        return exponent ? base
                        : build_constant(builder, base->type, bits_from_integer(1, base->type));
    Value *half = build_power(builder, base, exponent / 2);
    Value *square = build_binary(builder, OP_MULTIPLY, half, half);
    return exponent % 2 ? build_binary(builder, OP_MULTIPLY, square, base) : square;
}

static Value *times(Builder *builder, Value *product, Value *factor) {
    return product ? build_binary(builder, OP_MULTIPLY, product, factor) : factor;
}

/* A power in quarters is products, square roots and at most one division. */
static Value *simplify_float_power(Builder *builder, Value *base, double exponent) {
    double size = fabs(exponent);
    if (!(size <= MAX_FLOAT_POWER) || 4 * size != floor(4 * size))
        return NULL;
    unsigned quarters = (unsigned)(4 * size);
    ElementType type = base->type;
    if (quarters %
        4) { /* unlike a root, such a power takes no notice of the sign of 0 and infinity */
        Value *lowest =
            build_binary(builder, OP_EQUAL, base, build_float(builder, type, -INFINITY));
        base = build_select(builder, lowest, build_float(builder, type, INFINITY),
                            build_binary(builder, OP_ADD, base, build_float(builder, type, 0)));
    }
    Value *power = quarters >= 4 || !quarters ? build_power(builder, base, quarters / 4) : NULL;
    Value *root = build_unary(builder, OP_SQRT, base);
    if (quarters & 2)
        power = times(builder, power, root);
    if (quarters & 1)
        power = times(builder, power, build_unary(builder, OP_SQRT, root));
    return exponent < 0 ? build_binary(builder, OP_DIVIDE, build_float(builder, type, 1), power)
                        : power;
}

/* x * c1 * c2 and the like, as one operation. For floats it would skip the rounding of x * c1. */
static Value *merge_constants(Builder *builder, Opcode code, Value *a, Bits bits) {
    Bits inner;
    if (!defined_by(a, code) || !is_constant(operand(a->op, 1), &inner))
        return NULL;
    Bits merged = compute_scalar(code, a->type, a->type, (Bits[]){inner, bits});
    return build_binary(builder, code, operand(a->op, 0), build_constant(builder, a->type, merged));
}

static Value *float_with_constant(Builder *builder, Opcode code, Value *a, const Value *b,
                                  Bits bits) {
    double c = bits_to_double(bits, a->type);
    bool precise = builder->function->precise;
    if ((code == OP_MULTIPLY || code == OP_DIVIDE) && c == 1)
        return a;
    if (c == 0 && code == (signbit(c) ? OP_ADD : OP_SUBTRACT))
        return a;
    if ((code == OP_MAXIMUM && c == -INFINITY) || (code == OP_MINIMUM && c == INFINITY))
        return a;
    if (code == OP_DIVIDE && is_power_of_two(b) && is_normal_in(1 / c, a->type))
        return build_binary(builder, OP_MULTIPLY, a, build_float(builder, a->type, 1 / c));
    return code == OP_POWER && !precise ? simplify_float_power(builder, a, c) : NULL;
}

static Value *integer_with_constant(Builder *builder, Opcode code, Value *a, Value *b, Bits bits) {
    Bits ones = bits_from_integer(-1, a->type);
    if (bits == 0 && (code == OP_ADD || code == OP_SUBTRACT || code == OP_OR || code == OP_XOR ||
                      code == OP_SHIFT_LEFT || code == OP_SHIFT_RIGHT))
        return a;
    if (bits == 1 && (code == OP_MULTIPLY || code == OP_FLOOR_DIVIDE || code == OP_CEIL_DIVIDE))
        return a;
    if (bits == ones && (code == OP_AND || code == OP_OR))
        return code == OP_AND ? a : b;
    if ((bits == 0 && (code == OP_MULTIPLY || code == OP_AND)) || (bits == 1 && code == OP_MODULO))
        return build_constant(builder, a->type, 0);
    if (code == OP_POWER && bits <= MAX_INTEGER_POWER)
        return build_power(builder, a, bits);
    if (code == OP_SUBTRACT)
        return build_binary(builder, OP_ADD, a, build_unary(builder, OP_NEGATE, b));
    return code == OP_ADD || code == OP_MULTIPLY ? merge_constants(builder, code, a, bits) : NULL;
}

static Value *with_itself(Builder *builder, Opcode code, Value *a) {
    if (code == OP_MINIMUM || code == OP_MAXIMUM || code == OP_AND || code == OP_OR)
        return a;
    if (is_float(a->type))
        return NULL;
    if (opcode_has(code, COMPARES))
        return build_constant(builder, TYPE_BOOL, code == OP_EQUAL || code == OP_LESS_EQUAL);
    return code == OP_SUBTRACT || code == OP_XOR ? build_constant(builder, a->type, 0) : NULL;
}

static Value *simplify_binary(Builder *builder, Opcode code, Value *a, Value *b) {
    Bits bits;
    if (is_constant(b, &bits))
        return is_float(a->type) ? float_with_constant(builder, code, a, b, bits)
                                 : integer_with_constant(builder, code, a, b, bits);
    if (opcode_has(code, COMMUTES) && is_constant(a, &bits))
        return build_binary(builder, code, b, a);
    if (code == OP_POWER && is_float(a->type) && is_number(a, 2) && !builder->function->precise)
        return build_unary(builder, OP_EXP2, b);
    return a == b ? with_itself(builder, code, a) : NULL;
}

static Value *apply_identities(Builder *builder, const Op *op) {
    Value *a = operand(op, 0);
    if (op->code == OP_SELECT)
        return simplify_select(builder, op);
    if (op->code == OP_CONVERT || op->code == OP_BITCAST)
        return simplify_cast(builder, op);
    if (op->operands.count == 2)
        return simplify_binary(builder, op->code, a, operand(op, 1));
    bool undoes = (op->code == OP_NEGATE || op->code == OP_NOT) && defined_by(a, op->code);
    return undoes ? operand(a->op, 0) : NULL;
}

Value *simplify_arithmetic(Builder *builder, const Op *op) {
    Value *simpler = fold_constants(builder, op);
    if (!simpler)
        simpler = apply_identities(builder, op);
    return simpler ? build_broadcast(builder, simpler, &result_of(op)->shape) : NULL;
}
