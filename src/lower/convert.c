/* Conversions between element types, with the language's rounding and saturation. */
#include "lower/core.h"

#include "target/gpu.h"

#include <math.h>

static Node *as_u32(Writer *writer, Node *half) {
    return put_convert(writer, put_retype(writer, half, TYPE_U16), TYPE_U32);
}

static Node *as_half(Writer *writer, Node *bits, ElementType type) {
    return put_retype(writer, put_convert(writer, bits, TYPE_U16), type);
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

static Node *f32_to_bf16(Writer *writer, Node *value) {
    Node *rounded = round_off(writer, put_retype(writer, value, TYPE_U32), 16);
    Node *nan = put_binary(writer, LOOP_NOT_EQUAL, value, value);
    return as_half(writer, put_select(writer, nan, put_integer(writer, TYPE_U32, 0x7FC0), rounded),
                   TYPE_BF16);
}

enum { F16_REBIAS = (127 - 15) << 23, F16_LEAST_NORMAL = 113 << 23, F32_INFINITY = 0xFF << 23 };

static Node *f32_to_f16(Writer *writer, Node *value) {
    Node *bits = put_retype(writer, value, TYPE_U32);
    Node *size = put_with(writer, LOOP_AND, bits, INT32_MAX);
    Node *normal = round_off(writer, put_with(writer, LOOP_SUBTRACT, size, F16_REBIAS), 13);
    /* Beside 0.5, an f32's last place is f16's subnormal step: the addition does the rounding. */
    Node *shifted = put_binary(writer, LOOP_ADD, put_retype(writer, size, TYPE_F32),
                               put_float(writer, TYPE_F32, 0.5));
    Node *small = put_with(writer, LOOP_AND, put_retype(writer, shifted, TYPE_U32), 0xFFFF);
    Node *half = put_select(writer, at_least(writer, size, F16_LEAST_NORMAL),
                            put_with(writer, LOOP_MINIMUM, normal, 0x7C00), small);
    half = put_select(writer, at_least(writer, size, F32_INFINITY + 1),
                      put_integer(writer, TYPE_U32, 0x7E00), half);
    Node *sign = put_with(writer, LOOP_AND, put_with(writer, LOOP_SHIFT_RIGHT, bits, 16), 0x8000);
    return as_half(writer, put_binary(writer, LOOP_OR, half, sign), TYPE_F16);
}

static Node *f16_to_f32(Writer *writer, Node *value) {
    Node *bits = as_u32(writer, value);
    Node *size = put_with(writer, LOOP_AND, bits, 0x7FFF);
    Node *moved = put_with(writer, LOOP_SHIFT_LEFT, size, 13);
    Node *small = put_convert(writer, put_retype(writer, size, TYPE_I32), TYPE_F32);
    small = put_binary(writer, LOOP_MULTIPLY, small, put_float(writer, TYPE_F32, 0x1p-24));
    Node *wide = put_select(writer, at_least(writer, size, 0x0400),
                            put_with(writer, LOOP_ADD, moved, F16_REBIAS),
                            put_retype(writer, small, TYPE_U32));
    wide = put_select(writer, at_least(writer, size, 0x7C00),
                      put_with(writer, LOOP_OR, moved, F32_INFINITY), wide);
    Node *sign = put_with(writer, LOOP_SHIFT_LEFT, put_with(writer, LOOP_AND, bits, 0x8000), 16);
    return put_retype(writer, put_binary(writer, LOOP_OR, wide, sign), TYPE_F32);
}

static bool machine_converts(const Lowering *lowering, ElementType half) {
    const Target *target = lowering->plan->target;
    if (lowering->on_gpu)
        return half == TYPE_F16 ? target->gpu->f16_conversion : target->gpu->bf16_conversion;
    return half == TYPE_F16 && target->cpu.f16_conversion;
}

static Node *widen_half(Lowering *lowering, Node *value) {
    Writer *writer = lowering->writer;
    if (value->kind.element == TYPE_BF16)
        return put_retype(writer, put_with(writer, LOOP_SHIFT_LEFT, as_u32(writer, value), 16),
                          TYPE_F32);
    return machine_converts(lowering, TYPE_F16) ? put_convert(writer, value, TYPE_F32)
                                                : f16_to_f32(writer, value);
}

/* The next two round to odd: what is lost shows in the last bit kept, so that rounding the result
 * to a half type gives what rounding once would. */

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

static Node *narrow_to_half(Lowering *lowering, Node *value, ElementType type) {
    Writer *writer = lowering->writer;
    if (value->kind.element == TYPE_F64)
        value = f64_to_odd_f32(writer, value);
    else if (is_integer(value->kind.element)) /* what f32 would round is infinite in f16 */
        value = type == TYPE_F16 ? put_convert(writer, value, TYPE_F32)
                                 : integer_to_odd_f32(writer, value);
    if (machine_converts(lowering, type))
        return put_convert(writer, value, type);
    return type == TYPE_F16 ? f32_to_f16(writer, value) : f32_to_bf16(writer, value);
}

static Node *float_to_integer(Writer *writer, Node *value, ElementType type) {
    ElementType from = value->kind.element;
    double beyond = ldexp(1, 8 * element_bytes(type) - is_signed(type));
    Node *low = put_float(writer, from, is_signed(type) ? -beyond : 0);
    Node *zero = put_float(writer, from, 0);
    /* NaN fails every comparison, so it ends as zero. */
    Node *inside = put_select(writer, put_binary(writer, LOOP_LESS, value, low), low, zero);
    inside = put_select(writer, put_binary(writer, LOOP_LESS_EQUAL, low, value), value, inside);
    Node *high = put_binary(writer, LOOP_LESS_EQUAL, put_float(writer, from, beyond), value);
    Node *whole = put_convert(writer, inside, element_bytes(type) < 4 ? TYPE_I32 : type);
    return put_select(writer, high, put_constant(writer, scalar_kind(type), element_highest(type)),
                      put_convert(writer, whole, type));
}

Node *lower_convert(Lowering *lowering, Node *value, ElementType type) {
    Writer *writer = lowering->writer;
    ElementType from = value->kind.element;
    if (from == type || value->code == LOOP_CONSTANT)
        return put_convert(writer, value, type);
    if (is_half(from))
        return lower_convert(lowering, widen_half(lowering, value), type);
    if (type == TYPE_BOOL)
        return put_with(writer, LOOP_NOT_EQUAL, value, 0);
    if (from == TYPE_BOOL && is_float(type))
        return put_select(writer, value, put_float(writer, type, 1), put_float(writer, type, 0));
    if (is_half(type))
        return narrow_to_half(lowering, value, type);
    if (is_float(from) && !is_float(type))
        return float_to_integer(writer, value, type);
    return put_convert(writer, value, type);
}
