/* The language's elementwise operations, none of which may fail, in the machine's. */
#include "lower/core.h"

#include "ir/scalar.h"
#include "target/gpu.h"

static Node *zero_like(Writer *writer, const Node *node) {
    return put_integer(writer, node->kind.element, 0);
}

/* No CPU divides vectors of integers, but f64 holds each quotient of 32-bit ones closely enough. */
static Node *truncated_quotient(Lowering *lowering, Node *a, Node *b) {
    Writer *writer = lowering->writer;
    ElementType type = a->kind.element;
    bool vector = a->kind.lanes > 1 || b->kind.lanes > 1;
    if (!vector || b->code == LOOP_CONSTANT || element_bytes(type) == 8 || lowering->on_gpu)
        return put_binary(writer, LOOP_DIVIDE, a, b);
    Node *ratio = put_binary(writer, LOOP_DIVIDE, put_convert(writer, a, TYPE_F64),
                             put_convert(writer, b, TYPE_F64));
    return put_convert(writer, ratio, type);
}

static Node *divide_integers(Lowering *lowering, Opcode code, Node *a, Node *b) {
    Writer *writer = lowering->writer;
    bool with_sign = is_signed(a->kind.element);
    Node *by_zero = put_with(writer, LOOP_EQUAL, b, 0);
    Node *by_minus_one = with_sign ? put_with(writer, LOOP_EQUAL, b, -1) : put_bool(writer, false);
    Node *divisor = put_select(writer, put_binary(writer, LOOP_OR, by_zero, by_minus_one),
                               put_integer(writer, b->kind.element, 1), b);
    Node *quotient = truncated_quotient(lowering, a, divisor);
    Node *rest =
        put_binary(writer, LOOP_SUBTRACT, a, put_binary(writer, LOOP_MULTIPLY, quotient, divisor));
    Node *inexact = put_with(writer, LOOP_NOT_EQUAL, rest, 0);
    Node *negative = with_sign ? put_with(writer, LOOP_LESS, put_binary(writer, LOOP_XOR, a, b), 0)
                               : put_bool(writer, false);
    bool up = code == OP_CEIL_DIVIDE;
    Node *adjust = put_binary(writer, LOOP_AND, inexact, up ? put_not(writer, negative) : negative);
    if (code == OP_MODULO)
        return put_select(writer, adjust, put_binary(writer, LOOP_ADD, rest, b), rest);
    quotient = put_binary(writer, up ? LOOP_ADD : LOOP_SUBTRACT, quotient,
                          put_convert(writer, adjust, a->kind.element));
    quotient = put_select(writer, by_minus_one,
                          put_binary(writer, LOOP_SUBTRACT, zero_like(writer, a), a), quotient);
    return put_select(writer, by_zero, zero_like(writer, a), quotient);
}

static Node *shift(Writer *writer, Code code, Node *a, Node *count) {
    ElementType type = a->kind.element;
    int width = 8 * element_bytes(type);
    Node *size = put_retype(writer, count, integer_type(element_bytes(type), false));
    Node *safe = put_retype(writer, put_with(writer, LOOP_MINIMUM, size, width - 1), type);
    Node *shifted = put_binary(writer, code, a, safe);
    if (code == LOOP_SHIFT_RIGHT && is_signed(type))
        return shifted;
    return put_select(writer, put_with(writer, LOOP_LESS, size, width), shifted,
                      zero_like(writer, a));
}

static bool may_fuse(const Lowering *lowering, ElementType type) {
    const Plan *plan = lowering->plan;
    return is_float(type) && !plan->options->precise &&
           (lowering->on_gpu ? plan->target->gpu->fma : plan->target->cpu.fma);
}

Node *lower_multiply_add(Lowering *lowering, Node *a, Node *b, Node *c) {
    Writer *writer = lowering->writer;
    if (may_fuse(lowering, a->kind.element))
        return put_fma(writer, a, b, c);
    return put_binary(writer, LOOP_ADD, c, put_binary(writer, LOOP_MULTIPLY, a, b));
}

Node *lower_fused(Lowering *lowering, Opcode code, Node *const *operands, uint32_t products) {
    Writer *writer = lowering->writer;
    if ((code != OP_ADD && code != OP_SUBTRACT) || !may_fuse(lowering, operands[0]->kind.element))
        return NULL;
    for (int side = 1; side >= 0; side--) {
        Node *product = operands[side], *other = operands[!side];
        if (!(products >> side & 1) || product->code != LOOP_MULTIPLY)
            continue;
        Node *a = product->operands[0], *b = product->operands[1];
        if (code == OP_SUBTRACT && side)
            b = put_unary(writer, LOOP_NEGATE, b);
        else if (code == OP_SUBTRACT)
            other = put_unary(writer, LOOP_NEGATE, other);
        return put_fma(writer, a, b, other);
    }
    return NULL;
}

static Node *lower_math(Lowering *lowering, Opcode code, ElementType type, Node *const *operands) {
    Writer *writer = lowering->writer;
    const Plan *plan = lowering->plan;
    Node *x = operands[0];
    Node *quick = has_fast_math(lowering, type) ? lower_fast_math(writer, code, x) : NULL;
    if (quick)
        return quick;
    const Cpu *cpu = &plan->target->cpu;
    if (code == OP_SCALE && !lowering->on_gpu && cpu->scaling &&
        x->kind.lanes == operands[1]->kind.lanes &&
        x->kind.lanes * element_bytes(type) == cpu->vector_bytes)
        return put_binary(writer, LOOP_SCALE, x, operands[1]);
    return lower_routine(lowering, prelude_routine(lowering->prelude, code, type), operands);
}

Node *lower_arithmetic(Lowering *lowering, Opcode code, ElementType type, Node *const *operands) {
    /* The operations that are one node; LOOP_CONSTANT, which is 0, marks the others. */
    static const Code direct[OP_ERF + 1] = {
        [OP_ADD] = LOOP_ADD,
        [OP_SUBTRACT] = LOOP_SUBTRACT,
        [OP_MULTIPLY] = LOOP_MULTIPLY,
        [OP_DIVIDE] = LOOP_DIVIDE,
        [OP_NEGATE] = LOOP_NEGATE,
        [OP_ABS] = LOOP_ABS,
        [OP_MINIMUM] = LOOP_MINIMUM,
        [OP_MAXIMUM] = LOOP_MAXIMUM,
        [OP_AND] = LOOP_AND,
        [OP_OR] = LOOP_OR,
        [OP_XOR] = LOOP_XOR,
        [OP_EQUAL] = LOOP_EQUAL,
        [OP_NOT_EQUAL] = LOOP_NOT_EQUAL,
        [OP_LESS] = LOOP_LESS,
        [OP_LESS_EQUAL] = LOOP_LESS_EQUAL,
        [OP_FLOOR] = LOOP_FLOOR,
        [OP_CEIL] = LOOP_CEIL,
        [OP_TRUNC] = LOOP_TRUNC,
        [OP_ROUND] = LOOP_ROUND,
        [OP_SQRT] = LOOP_SQRT,
    };
    Writer *writer = lowering->writer;
    Node *a = operands[0];
    REQUIRE(lowering->context, opcode_has(code, ELEMENTWISE));
    if (needs_prelude(code, type))
        return lower_math(lowering, code, type, operands);
    if (code == OP_ABS && is_unsigned(type))
        return a;
    if (direct[code])
        return opcode_operands(code) == 1 ? put_unary(writer, direct[code], a)
                                          : put_binary(writer, direct[code], a, operands[1]);
    if (code == OP_SHIFT_LEFT || code == OP_SHIFT_RIGHT)
        return shift(writer, code == OP_SHIFT_LEFT ? LOOP_SHIFT_LEFT : LOOP_SHIFT_RIGHT, a,
                     operands[1]);
    if (code == OP_MULTIPLY_ADD)
        return lower_multiply_add(lowering, a, operands[1], operands[2]);
    if (code == OP_NOT)
        return put_not(writer, a);
    if (code == OP_SELECT)
        return put_select(writer, a, operands[1], operands[2]);
    if (code == OP_CONVERT)
        return lower_convert(lowering, a, type);
    if (code == OP_TF32)
        return lower_tf32(lowering, a);
    if (code == OP_BITCAST)
        return put_retype(writer, a, type);
    REQUIRE(lowering->context,
            code == OP_FLOOR_DIVIDE || code == OP_MODULO || code == OP_CEIL_DIVIDE);
    return divide_integers(lowering, code, a, operands[1]);
}

Node *lower_binary(Lowering *lowering, Opcode code, Node *a, Node *b) {
    ElementType type = opcode_has(code, COMPARES) ? TYPE_BOOL : a->kind.element;
    return lower_arithmetic(lowering, code, type, (Node *[]){a, b, NULL});
}

Node *lower_sorts_before(Lowering *lowering, Node *a, Node *b) {
    Writer *writer = lowering->writer;
    if (!is_float(a->kind.element))
        return put_binary(writer, LOOP_LESS, a, b);
    return put_binary(writer, LOOP_AND, put_binary(writer, LOOP_EQUAL, a, a),
                      put_not(writer, put_binary(writer, LOOP_LESS_EQUAL, b, a)));
}

Node *put_ordinal(Writer *writer, Node *value) {
    int bytes = element_bytes(value->kind.element);
    ElementType type = integer_type(bytes, true);
    Node *bits = put_retype(writer, value, type);
    Node *flip = put_with(writer, LOOP_SHIFT_RIGHT, bits, 8 * bytes - 1);
    return put_binary(writer, LOOP_XOR, bits,
                      put_with(writer, LOOP_AND, flip, (int64_t)element_highest(type)));
}

Node *lower_displaces(Lowering *lowering, Opcode combiner, Node *candidate, Node *best) {
    Writer *writer = lowering->writer;
    Node *low = combiner == OP_MINIMUM ? candidate : best;
    Node *high = combiner == OP_MINIMUM ? best : candidate;
    Node *better = put_binary(writer, LOOP_LESS, low, high);
    if (!is_float(best->kind.element))
        return better;
    Node *nan = put_binary(writer, LOOP_NOT_EQUAL, candidate, candidate);
    return put_binary(writer, LOOP_AND, put_binary(writer, LOOP_EQUAL, best, best),
                      put_binary(writer, LOOP_OR, nan, better));
}
