#include "ir/scalar.h"

#include <math.h>

/* Each meaning is written once, for any type. compute_row inlines them into loops in which the
 * operation and the common types are constants, and only that case's code is left. */
#define SPECIALISED static inline __attribute__((always_inline))

bool needs_prelude(Opcode code, ElementType type) {
    return opcode_has(code, is_float(type) ? PRELUDE | PRELUDE_FOR_FLOATS : PRELUDE);
}

Bits combiner_identity(Opcode combiner, ElementType type) {
    if (combiner == OP_MINIMUM)
        return element_highest(type);
    if (combiner == OP_MAXIMUM)
        return element_lowest(type);
    if (combiner == OP_AND)
        return bits_from_integer(-1, type);
    return bits_from_integer(combiner == OP_MULTIPLY, type);
}

/* f32 arithmetic may be done in f64 and rounded again: with over twice the digits, + - * / and
 * sqrt give the same result. */
SPECIALISED double number(Bits bits, ElementType type) {
    return type == TYPE_F32 ? bits_as_f32(bits) : bits_as_f64(bits);
}

static float nearest_tf32(float value) {
    Bits bits = f32_as_bits(value);
    return bits_as_f32((bits + 0xFFF + (bits >> 13 & 1)) & ~(Bits)0x1FFF);
}

SPECIALISED Bits rounded(double value, ElementType type) {
    return type == TYPE_F32 ? f32_as_bits((float)value) : f64_as_bits(value);
}

SPECIALISED Bits float_sign(ElementType type) {
    return (Bits)1 << (type == TYPE_F32 ? 31 : 63);
}

SPECIALISED bool less(Bits a, Bits b, ElementType type) {
    if (is_float(type))
        return number(a, type) < number(b, type);
    return is_signed(type) ? (int64_t)a < (int64_t)b : a < b;
}

SPECIALISED bool equal(Bits a, Bits b, ElementType type) {
    return is_float(type) ? number(a, type) == number(b, type) : a == b;
}

SPECIALISED Bits extreme(bool greatest, Bits a, Bits b, ElementType type) {
    if (equal(a, b, type))
        return greatest ? a & b : a | b; /* zeros may differ in their signs */
    if (!equal(a, a, type) || !equal(b, b, type))
        return equal(a, a, type) ? b : a;
    return less(a, b, type) == greatest ? b : a;
}

static Bits floor_divide(Bits a, Bits b, ElementType type) {
    if (b == 0)
        return 0;
    if (!is_signed(type))
        return a / b;
    int64_t x = (int64_t)a, y = (int64_t)b;
    return y == -1 ? -a : (Bits)(x / y - (x % y != 0 && (x < 0) != (y < 0)));
}

static Bits modulo(Bits a, Bits b, ElementType type) {
    return b == 0 ? 0 : a - floor_divide(a, b, type) * b;
}

/* A negative count is a huge one here, and the bits above the width already hold the sign. */
SPECIALISED Bits shift_right(Bits a, Bits count, ElementType type) {
    if (is_signed(type))
        return (Bits)((int64_t)a >> (count < 63 ? count : 63));
    return count < 64 ? a >> count : 0;
}

SPECIALISED Bits convert(Bits a, ElementType from, ElementType to) {
    if ((from == TYPE_F32 && to == TYPE_F64) || (from == TYPE_F64 && to == TYPE_F32))
        return rounded(number(a, from), to);
    if (!is_float(from) && is_integer(to))
        return bits_wrap(a, to);
    return bits_convert(a, from, to);
}

SPECIALISED Bits compute(Opcode code, ElementType from, ElementType to, Bits a, Bits b, Bits c) {
    bool real = is_float(from);
    double x = number(a, from), y = number(b, from);
    switch (code) {
    case OP_ADD:
        return real ? rounded(x + y, from) : bits_wrap(a + b, from);
    case OP_SUBTRACT:
        return real ? rounded(x - y, from) : bits_wrap(a - b, from);
    case OP_MULTIPLY:
        return real ? rounded(x * y, from) : bits_wrap(a * b, from);
    case OP_MULTIPLY_ADD:
        return from == TYPE_F32 ? f32_as_bits(fmaf((float)x, (float)y, bits_as_f32(c)))
                                : f64_as_bits(fma(x, y, bits_as_f64(c)));
    case OP_DIVIDE:
        return rounded(x / y, from);
    case OP_FLOOR_DIVIDE:
        return bits_wrap(floor_divide(a, b, from), from);
    case OP_MODULO:
        return modulo(a, b, from);
    case OP_CEIL_DIVIDE:
        return bits_wrap(floor_divide(a, b, from) + (modulo(a, b, from) != 0), from);
    case OP_NEGATE:
        return real ? a ^ float_sign(from) : bits_wrap(-a, from);
    case OP_ABS:
        return real ? a & ~float_sign(from) : bits_wrap(less(a, 0, from) ? -a : a, from);
    case OP_MINIMUM:
    case OP_MAXIMUM:
        return extreme(code == OP_MAXIMUM, a, b, from);
    case OP_AND:
        return a & b;
    case OP_OR:
        return a | b;
    case OP_XOR:
        return a ^ b;
    case OP_NOT:
        return bits_wrap(~a, from);
    case OP_SHIFT_LEFT:
        return b < 64 ? bits_wrap(a << b, from) : 0;
    case OP_SHIFT_RIGHT:
        return shift_right(a, b, from);
    case OP_EQUAL:
        return equal(a, b, from);
    case OP_NOT_EQUAL:
        return !equal(a, b, from);
    case OP_LESS:
        return less(a, b, from);
    case OP_LESS_EQUAL:
        return less(a, b, from) || equal(a, b, from);
    case OP_SELECT:
        return a ? b : c;
    case OP_CONVERT:
        return convert(a, from, to);
    case OP_BITCAST:
        return bits_wrap(a, to);
    case OP_FLOOR:
        return rounded(floor(x), from);
    case OP_CEIL:
        return rounded(ceil(x), from);
    case OP_TRUNC:
        return rounded(trunc(x), from);
    case OP_ROUND:
        return rounded(rint(x), from);
    case OP_TF32:
        return isnan(x) ? a : rounded(nearest_tf32((float)x), from);
    case OP_SQRT:
        return rounded(sqrt(x), from);
    default:
        return 0;
    }
}

Bits compute_scalar(Opcode code, ElementType from, ElementType to, const Bits *operands) {
    int count = opcode_operands(code);
    return compute(code, from, to, operands[0], count > 1 ? operands[1] : 0,
                   count > 2 ? operands[2] : 0);
}

SPECIALISED void typed_loop(Opcode code, int arity, ElementType from, ElementType to,
                            const Row *operands, Bits *results, int64_t count) {
    Row a = operands[0], b = operands[arity > 1 ? 1 : 0], c = operands[arity > 2 ? 2 : 0];
    for (int64_t i = 0; i < count; i++)
        results[i] =
            compute(code, from, to, a.cells[i * a.step], b.cells[i * b.step], c.cells[i * c.step]);
}

SPECIALISED void loop(Opcode code, int arity, ElementType from, ElementType to, const Row *operands,
                      Bits *results, int64_t count) {
    if (from == TYPE_F32)
        typed_loop(code, arity, TYPE_F32, to, operands, results, count);
    else if (from == TYPE_F64)
        typed_loop(code, arity, TYPE_F64, to, operands, results, count);
    else if (from == TYPE_I64)
        typed_loop(code, arity, TYPE_I64, to, operands, results, count);
    else
        typed_loop(code, arity, from, to, operands, results, count);
}

void compute_row(Opcode code, ElementType from, ElementType to, const Row *operands, Bits *results,
                 int64_t count) {
    switch (code) {
#define OP(name, text, arity, traits)                                                              \
    case OP_##name:                                                                                \
        if (((traits) & (ELEMENTWISE | PRELUDE)) == ELEMENTWISE)                                   \
            loop(OP_##name, arity, from, to, operands, results, count);                            \
        break;
#include "ir/ops.def"
#undef OP
    case OPCODE_COUNT:
        break;
    }
}

Bits integer_power(Bits base, Bits exponent, ElementType type) {
    if (is_signed(type) && (int64_t)exponent < 0) {
        bool unit = base == 1 || base == (Bits)-1;
        return !unit ? 0 : exponent & 1 ? base : 1;
    }
    Bits power = 1;
    for (; exponent; exponent >>= 1, base *= base)
        if (exponent & 1)
            power *= base;
    return bits_from_integer((int64_t)power, type);
}

static double floored_remainder(double a, double b) {
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static double floored_quotient(double a, double b) {
    if (b == 0)
        return a / b;
    double rest = fmod(a, b);
    double quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    return quotient == 0 ? copysign(0, a / b)
                         : floor(quotient) + (quotient - floor(quotient) > 0.5);
}

static double reciprocal_root(double x) {
    return 1 / sqrt(x);
}

static double logistic(double x) {
    return x < 0 ? exp(x) / (1 + exp(x)) : 1 / (1 + exp(-x));
}

double compute_by_libm(Opcode code, double a, double b) {
    static double (*const unary[])(double) = {
        [OP_RSQRT] = reciprocal_root,
        [OP_EXP] = exp,
        [OP_EXP2] = exp2,
        [OP_EXPM1] = expm1,
        [OP_LOG] = log,
        [OP_LOG2] = log2,
        [OP_LOG1P] = log1p,
        [OP_SIN] = sin,
        [OP_COS] = cos,
        [OP_TANH] = tanh,
        [OP_ERF] = erf,
        [OP_SIGMOID] = logistic,
    };
    static double (*const binary[])(double, double) = {
        [OP_FLOOR_DIVIDE] = floored_quotient, [OP_MODULO] = floored_remainder, [OP_POWER] = pow};
    return opcode_operands(code) == 1 ? unary[code](a) : binary[code](a, b);
}
