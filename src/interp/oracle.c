/* What the prelude computes, from libm instead, so that it is never checked against itself. */
#include "interp/machine.h"

#include <math.h>

static double reciprocal_root(double x) {
    return 1 / sqrt(x);
}

static double sigmoid(double x) {
    double small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

static double modulo(double x, double y) {
    double rest = fmod(x, y);
    if (rest == 0)
        return copysign(0, y);
    return (rest < 0) != (y < 0) ? rest + y : rest;
}

static double floor_divide(double x, double y) {
    if (y == 0)
        return x / y;
    double rest = fmod(x, y);
    double quotient = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
    if (quotient == 0)
        return copysign(0, x / y);
    return floor(quotient) + (quotient - floor(quotient) > 0.5);
}

static Bits integer_power(Bits base, Bits exponent, ElementType type) {
    bool unit = base == 1 || base == (Bits)-1;
    if (is_signed(type) && (int64_t)exponent < 0 && !unit)
        return 0;
    Bits product = 1;
    for (; exponent; exponent >>= 1, base *= base)
        product *= exponent & 1 ? base : 1;
    return bits_wrap(product, type);
}

static const struct {
    double (*unary)(double);
    double (*binary)(double, double);
} functions[] = {
    [OP_FLOOR_DIVIDE] = {.binary = floor_divide},
    [OP_MODULO] = {.binary = modulo},
    [OP_POWER] = {.binary = pow},
    [OP_RSQRT] = {.unary = reciprocal_root},
    [OP_EXP] = {.unary = exp},
    [OP_EXP2] = {.unary = exp2},
    [OP_EXPM1] = {.unary = expm1},
    [OP_LOG] = {.unary = log},
    [OP_LOG2] = {.unary = log2},
    [OP_LOG1P] = {.unary = log1p},
    [OP_SIN] = {.unary = sin},
    [OP_COS] = {.unary = cos},
    [OP_TANH] = {.unary = tanh},
    [OP_SIGMOID] = {.unary = sigmoid},
    [OP_ERF] = {.unary = erf},
};

void oracle_row(Opcode code, ElementType type, const Row *operands, Bits *results, int64_t count) {
    Row left = operands[0], right = operands[opcode_operands(code) - 1];
    for (int64_t i = 0; i < count; i++) {
        Bits a = left.cells[i * left.step], b = right.cells[i * right.step];
        if (is_integer(type))
            results[i] = integer_power(a, b, type);
        else if (functions[code].unary)
            results[i] = f64_as_bits(functions[code].unary(bits_as_f64(a)));
        else
            results[i] = f64_as_bits(functions[code].binary(bits_as_f64(a), bits_as_f64(b)));
    }
}
