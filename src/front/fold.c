/* Operations on constants. Plain floats use the C library, as Python would; a typed float's math
 * function is left to the prelude, whose bits it must have. */
#include "front/checker.h"

#include "ir/scalar.h"

#include <math.h>

static Bits integer_power(Bits base, Bits exponent, ElementType type) {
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
    return quotient == 0 ? copysign(0, a / b) : nearbyint(quotient);
}

static double reciprocal_root(double x) {
    return 1 / sqrt(x);
}

static double logistic(double x) {
    return x < 0 ? exp(x) / (1 + exp(x)) : 1 / (1 + exp(-x));
}

static double plain_function(Opcode code, double a, double b) {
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

bool fold_constants(Opcode code, NumberType from, ElementType to, const Bits *operands,
                    Bits *bits) {
    if (!needs_prelude(code, from.element)) {
        *bits = compute_scalar(code, from.element, to, operands);
    } else if (is_integer(from.element)) {
        *bits = integer_power(operands[0], operands[1], to);
    } else if (from.typing == TYPED) {
        return false;
    } else {
        double a = bits_to_double(operands[0], TYPE_F64), b = bits_to_double(operands[1], TYPE_F64);
        *bits = bits_from_double(plain_function(code, a, b), TYPE_F64);
    }
    return true;
}
