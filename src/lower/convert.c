/* Conversions between element types, with the language's rounding and saturation. */
#include "lower/core.h"
#include "target/gpu.h"

#include <math.h>

static Node *as_u32(Writer *writer, Node *narrow) {
    return put_convert(writer, put_retype(writer, narrow, held_as(narrow->kind.element)), TYPE_U32);
}

static Node *as_narrow(Writer *writer, Node *bits, ElementType type) {
    return put_retype(writer, put_convert(writer, bits, held_as(type)), type);
}

static Node *at_least(Writer *writer, Node *a, int64_t bound) {
    return put_binary(writer, LOOP_LESS_EQUAL, put_integer(writer, a->kind.element, bound), a);
}

/* Drops the low `count` bits, rounding to nearest even. */
static Node *round_off(Writer *writer, Node *bits, int count) {
    Node *odd = put_with(writer, LOOP_AND, put_with(writer, LOOP_SHIFT_RIGHT, bits, count), 1);
    Node *sum = put_binary(writer, LOOP_ADD, bits, odd);
    sum = put_with(writer, LOOP_ADD, sum, ((int64_t)1 << (count - 1)) - 1);
    return put_with(writer, LOOP_SHIFT_RIGHT, sum, count);
}

/* How a narrow float's bits lie against an f32's. */
typedef struct {
    int dropped;    /* bits of the fraction */
    int sign_shift; /* how much lower its sign is */
    int64_t rebias; /* between the exponents, in an f32's place; 0 if it is an f32 cut short */
    int64_t sign;
    double step; /* between its subnormals */
} Narrowing;

enum { F32_FRACTION = 23, F32_BIAS = 127, F32_INFINITY = 0xFF << F32_FRACTION };

static Narrowing narrowing_to(ElementType type) {
    int bits = element_table[type].bits, bias = exponent_bias(type);
    return (Narrowing){F32_FRACTION - fraction_bits(type), 32 - bits,
                       (int64_t)(F32_BIAS - bias) << F32_FRACTION, (int64_t)1 << (bits - 1),
                       ldexp(1, 1 - bias - fraction_bits(type))};
}

static Node *narrow_by_bits(Writer *writer, Node *value, ElementType type) {
    Narrowing to = narrowing_to(type);
    Node *bits = put_retype(writer, value, TYPE_U32);
    Node *nan = put_integer(writer, TYPE_U32, (int64_t)nan_bits(type));
    if (!to.rebias) { /* NaN is replaced first, or the mask would have to be narrowed too */
        bits = put_select(writer, put_binary(writer, LOOP_NOT_EQUAL, value, value),
                          put_with(writer, LOOP_SHIFT_LEFT, nan, to.dropped), bits);
        return round_off(writer, bits, to.dropped);
    }
    Node *size = put_with(writer, LOOP_AND, bits, INT32_MAX);
    Node *normal = round_off(writer, put_with(writer, LOOP_SUBTRACT, size, to.rebias), to.dropped);
    /* Beside this number, an f32's last place is the subnormal step: the addition does the
     * rounding. */
    Node *shifted = put_binary(writer, LOOP_ADD, put_retype(writer, size, TYPE_F32),
                               put_float(writer, TYPE_F32, ldexp(to.step, F32_FRACTION)));
    Node *small = put_with(writer, LOOP_AND, put_retype(writer, shifted, TYPE_U32), to.sign - 1);
    Node *narrow =
        put_select(writer, at_least(writer, size, to.rebias + (1 << F32_FRACTION)),
                   put_with(writer, LOOP_MINIMUM, normal, (int64_t)overflow_bits(type)), small);
    if (element_table[type].has_infinity) /* otherwise what overflows is NaN already */
        narrow = put_select(writer, at_least(writer, size, F32_INFINITY + 1), nan, narrow);
    Node *sign = put_with(writer, LOOP_SHIFT_RIGHT, bits, to.sign_shift);
    return put_binary(writer, LOOP_OR, narrow, put_with(writer, LOOP_AND, sign, to.sign));
}

/* A NaN stays one for a matrix unit too, which sees none of the bits that are dropped. */
Node *lower_tf32(Lowering *lowering, Node *value) {
    enum { DROPPED = 13 };
    Writer *writer = lowering->writer;
    ElementType type = value->kind.element;
    value = put_convert(writer, value, TYPE_F32);
    Node *bits = put_select(writer, put_binary(writer, LOOP_NOT_EQUAL, value, value),
                            put_integer(writer, TYPE_U32, (int64_t)nan_bits(TYPE_F32)),
                            put_retype(writer, value, TYPE_U32));
    bits = put_with(writer, LOOP_SHIFT_LEFT, round_off(writer, bits, DROPPED), DROPPED);
    return put_convert(writer, put_retype(writer, bits, TYPE_F32), type);
}

static Node *widen_by_bits(Writer *writer, Node *value) {
    ElementType type = value->kind.element;
    Narrowing from = narrowing_to(type);
    Node *bits = as_u32(writer, value);
    if (!from.rebias)
        return put_with(writer, LOOP_SHIFT_LEFT, bits, from.dropped);
    Node *size = put_with(writer, LOOP_AND, bits, from.sign - 1);
    Node *moved = put_with(writer, LOOP_SHIFT_LEFT, size, from.dropped);
    Node *small = put_convert(writer, put_retype(writer, size, TYPE_I32), TYPE_F32);
    small = put_binary(writer, LOOP_MULTIPLY, small, put_float(writer, TYPE_F32, from.step));
    Node *wide = put_select(writer, at_least(writer, size, (int64_t)1 << fraction_bits(type)),
                            put_with(writer, LOOP_ADD, moved, from.rebias),
                            put_retype(writer, small, TYPE_U32));
    wide = put_select(writer, at_least(writer, size, (int64_t)overflow_bits(type)),
                      put_with(writer, LOOP_OR, moved, F32_INFINITY), wide);
    Node *sign = put_with(writer, LOOP_AND, bits, from.sign);
    return put_binary(writer, LOOP_OR, wide,
                      put_with(writer, LOOP_SHIFT_LEFT, sign, from.sign_shift));
}

static bool machine_converts(const Lowering *lowering, ElementType narrow) {
    const Target *target = lowering->plan->target;
    return lowering->on_gpu ? target->gpu->converts[narrow]
                            : narrow == TYPE_F16 && target->cpu.f16_conversion;
}

/* A byte's bits moved into an f16, subnormals and all. That has its value, but for the difference
 * between the exponents' biases. */
static Node *byte_as_f16(Writer *writer, Node *value) {
    ElementType type = value->kind.element;
    Node *bits = put_convert(writer, put_retype(writer, value, TYPE_I8), TYPE_U16);
    bits = put_with(writer, LOOP_SHIFT_LEFT, bits, fraction_bits(TYPE_F16) - fraction_bits(type));
    if (type == TYPE_F8E4M3) {
        /* The top bit of the exponent is now a copy of the sign, and must be set only for NaN.
         * Adding one in the last place flips that bit just where all below it are ones. */
        Node *flipped = put_with(writer, LOOP_AND, put_with(writer, LOOP_ADD, bits, 0x80), 0x4000);
        bits = put_binary(writer, LOOP_XOR, bits, flipped);
    }
    return put_retype(writer, bits, TYPE_F16);
}

/* The very value of an 8-bit float as an f16, if a step or two give it; or NULL. */
static Node *widen_to_f16(Lowering *lowering, Node *value) {
    ElementType type = value->kind.element;
    if (lowering->on_gpu && lowering->plan->target->gpu->widens_to_f16[type])
        return put_convert(lowering->writer, value, TYPE_F16);
    return type == TYPE_F8E5M2 ? byte_as_f16(lowering->writer, value) : NULL;
}

/* No instruction beats a shift. */
static Node *widen(Lowering *lowering, Node *value) {
    ElementType type = value->kind.element;
    if (is_byte_float(type) && machine_converts(lowering, TYPE_F16)) {
        Writer *writer = lowering->writer;
        Node *half = widen_to_f16(lowering, value);
        if (half)
            return put_convert(writer, half, TYPE_F32);
        double rebias = ldexp(1, exponent_bias(TYPE_F16) - exponent_bias(type));
        return put_binary(writer, LOOP_MULTIPLY,
                          put_convert(writer, byte_as_f16(writer, value), TYPE_F32),
                          put_float(writer, TYPE_F32, rebias));
    }
    return machine_converts(lowering, type) && narrowing_to(type).rebias
               ? put_convert(lowering->writer, value, TYPE_F32)
               : put_retype(lowering->writer, widen_by_bits(lowering->writer, value), TYPE_F32);
}

/* The next two round to odd: what is lost shows in the last bit kept, so that rounding the result
 * to a narrow float gives what rounding once would. */

static Node *f64_to_odd_f32(Writer *writer, Node *value) {
    Node *nearest = put_convert(writer, value, TYPE_F32);
    Node *back = put_convert(writer, nearest, TYPE_F64);
    Node *beyond = put_binary(writer, LOOP_LESS, put_unary(writer, LOOP_ABS, value),
                              put_unary(writer, LOOP_ABS, back));
    Node *bits = put_binary(writer, LOOP_SUBTRACT, put_retype(writer, nearest, TYPE_U32),
                            put_convert(writer, beyond, TYPE_U32));
    Node *lost = put_convert(writer, put_binary(writer, LOOP_NOT_EQUAL, value, back), TYPE_U32);
    return put_retype(writer, put_binary(writer, LOOP_OR, bits, lost), TYPE_F32);
}

static Node *integer_to_odd_f32(Writer *writer, Node *value) {
    ElementType type = value->kind.element;
    int bytes = element_bytes(type);
    Node *size = is_signed(type) ? put_unary(writer, LOOP_ABS, value) : value;
    size = put_retype(writer, size, integer_type(bytes, false));
    /* Each round leaves between 10 and 24 bits of the values that it applies to. */
    for (int top = 24; top < 64 && top < 8 * bytes; top += 14) {
        int64_t low = ((int64_t)1 << (top - 10)) - 1;
        Node *lost = put_with(writer, LOOP_ADD, put_with(writer, LOOP_AND, value, low), low);
        Node *odd = put_with(writer, LOOP_AND, put_binary(writer, LOOP_OR, value, lost), ~low);
        value = put_select(writer, at_least(writer, size, (int64_t)1 << top), odd, value);
    }
    return put_convert(writer, value, TYPE_F32);
}

static Node *narrow_to(Lowering *lowering, Node *value, ElementType type) {
    Writer *writer = lowering->writer;
    if (value->kind.element == TYPE_F64)
        value = f64_to_odd_f32(writer, value);
    else if (is_integer(value->kind.element)) /* what f32 would round may overflow anyway */
        value = exponent_bias(type) <= F32_FRACTION ? put_convert(writer, value, TYPE_F32)
                                                    : integer_to_odd_f32(writer, value);
    if (machine_converts(lowering, type))
        return put_convert(writer, value, type);
    return as_narrow(writer, narrow_by_bits(writer, value, type), type);
}

static Node *float_to_integer(Writer *writer, Node *value, ElementType type) {
    ElementType from = value->kind.element;
    double beyond = ldexp(1, 8 * element_bytes(type) - is_signed(type));
    Node *low = put_float(writer, from, is_signed(type) ? -beyond : 0);
    Node *zero = put_float(writer, from, 0);
    /* NaN fails every comparison, so it ends as zero. */
    Node *inside = put_select(writer, put_binary(writer, LOOP_LESS_EQUAL, value, low), low, zero);
    inside = put_select(writer, put_binary(writer, LOOP_LESS, low, value), value, inside);
    if (element_bytes(type) < 4) { /* its highest value is a float too */
        Node *top = put_float(writer, from, beyond - 1);
        inside = put_select(writer, put_binary(writer, LOOP_LESS, inside, top), inside, top);
        return put_convert(writer, put_convert(writer, inside, TYPE_I32), type);
    }
    Node *high = put_binary(writer, LOOP_LESS_EQUAL, put_float(writer, from, beyond), value);
    return put_select(writer, high, put_constant(writer, scalar_kind(type), element_highest(type)),
                      put_convert(writer, inside, type));
}

Node *lower_convert(Lowering *lowering, Node *value, ElementType type) {
    Writer *writer = lowering->writer;
    ElementType from = value->kind.element;
    if (from == type || value->code == LOOP_CONSTANT)
        return put_convert(writer, value, type);
    Node *half = type == TYPE_F16 ? widen_to_f16(lowering, value) : NULL;
    if (half)
        return half;
    if (is_byte_float(from) && type == TYPE_BF16 && !machine_converts(lowering, type)) {
        Node *exact = put_retype(writer, widen(lowering, value), TYPE_U32); /* nothing to round */
        return as_narrow(writer, put_with(writer, LOOP_SHIFT_RIGHT, exact, 16), type);
    }
    if (is_narrow_float(from))
        return lower_convert(lowering, widen(lowering, value), type);
    if (type == TYPE_BOOL)
        return put_with(writer, LOOP_NOT_EQUAL, value, 0);
    if (from == TYPE_BOOL && is_float(type))
        return put_select(writer, value, put_float(writer, type, 1), put_float(writer, type, 0));
    if (is_narrow_float(type))
        return narrow_to(lowering, value, type);
    if (is_float(from) && !is_float(type))
        return float_to_integer(writer, value, type);
    return put_convert(writer, value, type);
}

static Node *pick_bytes(Writer *writer, Node *word, int64_t other, int64_t nibbles) {
    Node *operands[] = {word, put_integer(writer, TYPE_U32, other)};
    return put_node(writer, (Node){.code = LOOP_PICK_BYTES,
                                   .kind = word->kind,
                                   .operand_count = 2,
                                   .operands = operands,
                                   .count = nibbles});
}

static Node *put_pair(Writer *writer, ElementType type, double number) {
    return put_integer(writer, TYPE_U32, (int64_t)bits_from_double(number, type) * 0x10001);
}

static Node *subtract_pairs(Writer *writer, ElementType type, Node *a, Node *b) {
    return PUT(writer, type == TYPE_F16 ? LOOP_FMA_F16_PAIRS : LOOP_FMA_BF16_PAIRS, a->kind, b,
               put_pair(writer, type, -1), a);
}

/* The instruction that converts integers is slow. But under the exponent of 1024 a byte is an f16
 * as it stands, and its low seven bits are a bf16 under that of 128. */
Node *lower_byte_pair(Lowering *lowering, Node *word, int low, int high, ElementType from,
                      ElementType to) {
    Writer *writer = lowering->writer;
    if (is_float(from)) {
        Node *pair = put_convert(writer, pick_bytes(writer, word, 0, low | high << 4), TYPE_U16);
        pair = lower_convert(lowering, put_bitcast(writer, pair, vector_kind(from, 2)), to);
        return put_bitcast(writer, pair, scalar_kind(TYPE_U32));
    }
    int64_t exponent = (int64_t)bits_from_double(1 << fraction_bits(to), to) >> 8;
    if (is_signed(from) == (to == TYPE_F16))
        word = put_with(writer, LOOP_XOR, word, 0x80808080);
    Node *pair = pick_bytes(writer, word, exponent, 0x4040 | low | high << 8);
    if (to == TYPE_F16)
        return subtract_pairs(writer, to, pair,
                              put_pair(writer, to, is_signed(from) ? 1152 : 1024));
    /* The top bit, which counts -128, makes 256 of 128. */
    pair = subtract_pairs(writer, to, put_with(writer, LOOP_AND, pair, 0xff7fff7f),
                          put_with(writer, LOOP_AND, pair, 0xff80ff80));
    return is_signed(from) ? pair : subtract_pairs(writer, to, pair, put_pair(writer, to, -128));
}
