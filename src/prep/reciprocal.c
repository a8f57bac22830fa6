/* Dividing many elements by one divisor is done by multiplying. One rounded reciprocal would miss
 * exact quotients, such as 41 / 41, so it is kept in two parts: x / d = x * high + x * low, in one
 * multiply-add. That is within 2**-44 of the quotient (for f32) before it is rounded.
 *
 * A divisor that is not known is first scaled so that both parts are normal, and the dividend with
 * it. Zeros, infinities and NaN come out as they do from the division. */
#include "prep/passes.h"

#include <math.h>

enum { MIN_REUSE = 4 };

/* Marks, by Value.id, what is later rounded to a whole number or compared. There the last bit
 * decides the answer, as in floor(x / step), so those divisions stay exact. Not so through an
 * exponential, which has larger errors of its own. */
static void mark_decisive(const Region *region, bool *decisive) {
    for (const Op *op = region->last; op; op = op->previous) {
        for (int i = 0; i < 2 && op->regions[i]; i++)
            mark_decisive(op->regions[i], decisive);
        Opcode code = op->code;
        if ((!opcode_has(code, ELEMENTWISE) && code != OP_VIEW) || code == OP_EXP ||
            code == OP_EXP2)
            continue;
        bool decides = decisive[result_of(op)->id] || !is_float(result_of(op)->type) ||
                       code == OP_FLOOR || code == OP_CEIL || code == OP_TRUNC ||
                       code == OP_ROUND || code == OP_FLOOR_DIVIDE || code == OP_MODULO;
        for (int i = 0; i < op->operands.count; i++)
            decisive[operand(op, i)->id] |= decides;
    }
}

static bool reused_enough(const Value *divisor, const Shape *shape) {
    int64_t reuse = 1;
    for (int a = 0; a < shape->rank; a++) {
        Axis axis = shape->axes[a];
        if (!(real_axes(divisor) >> a & 1))
            reuse *= !axis.span ? axis.length : axis.span->size ? axis.span->size : MIN_REUSE;
    }
    return reuse >= MIN_REUSE;
}

static Value *build_two_to(Builder *builder, ElementType type, int exponent) {
    return build_float(builder, type, ldexp(1, exponent));
}

/* The largest exponent of a divisor that needs no scaling. */
static int edge_of(ElementType type) {
    return type == TYPE_F32 ? 96 : 960;
}

/* Scaling a dividend overflows or underflows only where the quotient does. */
static Value *build_scale(Builder *builder, Value *divisor) {
    ElementType type = divisor->type;
    int edge = edge_of(type), shift = type == TYPE_F32 ? 32 : 80;
    Value *size = build_unary(builder, OP_ABS, divisor);
    Value *tiny = build_binary(builder, OP_LESS, size, build_two_to(builder, type, -edge));
    Value *huge = build_binary(builder, OP_LESS, build_two_to(builder, type, edge), size);
    Value *down = build_two_to(builder, type, -shift);
    Value *scale = build_select(builder, huge, down, build_two_to(builder, type, 0));
    return build_select(builder, tiny, build_two_to(builder, type, shift), scale);
}

/* `high` is a little short of the reciprocal, so `low` has its sign and is not 0. Else an infinite
 * dividend would give NaN, and -0.0 would lose its sign. */
static Value *build_quotient(Builder *builder, Value *dividend, Value *divisor) {
    ElementType type = divisor->type;
    Bits bits;
    if (!is_constant(divisor, &bits)) {
        Value *scale = build_scale(builder, divisor);
        dividend = build_binary(builder, OP_MULTIPLY, dividend, scale);
        divisor = build_binary(builder, OP_MULTIPLY, divisor, scale);
    } else if (!(fabs(logb(bits_to_double(bits, type))) < edge_of(type))) {
        return NULL;
    }
    Value *one = build_float(builder, type, 1);
    Value *whole = build_binary(builder, OP_DIVIDE, one, divisor);
    Value *most = build_float(builder, type, type == TYPE_F32 ? 1 - 0x1p-22 : 1 - 0x1p-51);
    Value *high = build_binary(builder, OP_MULTIPLY, whole, most);
    Value *rest = build_multiply_add(builder, build_unary(builder, OP_NEGATE, divisor), high, one);
    /* It is NaN for a divisor that is 0 or infinite. */
    rest = build_select(builder, build_binary(builder, OP_EQUAL, rest, rest), rest, one);
    Value *low = build_binary(builder, OP_MULTIPLY, whole, rest);
    return build_multiply_add(builder, dividend, high,
                              build_binary(builder, OP_MULTIPLY, dividend, low));
}

typedef struct {
    bool *decisive;
    bool *inverted; /* by the divisor behind its views */
    int counted;    /* values below this id */
} Marks;

static bool may_multiply(const Marks *marks, const Op *op) {
    return op->code == OP_DIVIDE && result_of(op)->id < marks->counted &&
           !marks->decisive[result_of(op)->id] && enclosing_program(op);
}

/* All divisions by one value go the same way, so that x / t - max(x) / t is 0 at the maximum. */
static bool mark_divisor(Rewriter *rewriter, Op *op) {
    Marks *marks = rewriter->state;
    if (may_multiply(marks, op) && reused_enough(operand(op, 1), &result_of(op)->shape))
        marks->inverted[behind_views(operand(op, 1), NULL)->id] = true;
    return false;
}

static bool replace_division(Rewriter *rewriter, Op *op) {
    const Marks *marks = rewriter->state;
    if (!may_multiply(marks, op))
        return false;
    int divisor = behind_views(operand(op, 1), NULL)->id;
    return (divisor < marks->counted ? marks->inverted[divisor]
                                     : reused_enough(operand(op, 1), &result_of(op)->shape)) &&
           replace_op(rewriter, op,
                      build_quotient(&rewriter->builder, operand(op, 0), operand(op, 1)));
}

void use_reciprocals(Prep *prep) {
    Context *context = prep->context;
    Function *function = prep->function;
    Marks marks = {NEW_ARRAY(context, bool, function->value_count),
                   NEW_ARRAY(context, bool, function->value_count), function->value_count};
    mark_decisive(function->body, marks.decisive);
    rewrite(context, function, mark_divisor, NULL, &marks);
    rewrite(context, function, replace_division, NULL, &marks);
}
