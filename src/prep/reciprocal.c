/* Default math may multiply by a reciprocal only if that is normal. A divisor that is not known is
 * first scaled into that range, and the dividend with it: x / d = (x * s) * (1 / (d * s)). Zeros,
 * infinities and NaN come out as they do from the division. */
#include "prep/passes.h"

#include <math.h>

enum { MIN_REUSE = 4 };

/* Marks, by Value.id, what is later rounded to a whole number or compared. There the last bit
 * decides the answer, as in floor(x / step), so those divisions stay exact. */
static void mark_decisive(const Region *region, bool *decisive) {
    for (const Op *op = region->last; op; op = op->previous) {
        for (int i = 0; i < 2 && op->regions[i]; i++)
            mark_decisive(op->regions[i], decisive);
        Opcode code = op->code;
        if (!opcode_has(code, ELEMENTWISE) && code != OP_VIEW)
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
    return build_constant(builder, type, bits_from_double(ldexp(1, exponent), type));
}

/* Scaling a dividend overflows or underflows only where the quotient does. */
static Value *build_scale(Builder *builder, Value *divisor) {
    ElementType type = divisor->type;
    int edge = type == TYPE_F32 ? 120 : 1000, shift = type == TYPE_F32 ? 32 : 80;
    Value *size = build_unary(builder, OP_ABS, divisor);
    Value *tiny = build_binary(builder, OP_LESS, size, build_two_to(builder, type, -edge));
    Value *huge = build_binary(builder, OP_LESS, build_two_to(builder, type, edge), size);
    Value *down = build_two_to(builder, type, -shift);
    Value *scale = build_select(builder, huge, down, build_two_to(builder, type, 0));
    return build_select(builder, tiny, build_two_to(builder, type, shift), scale);
}

static Value *build_product(Builder *builder, Value *dividend, Value *divisor) {
    Bits bits;
    if (!is_constant(divisor, &bits)) {
        Value *scale = build_scale(builder, divisor);
        dividend = build_binary(builder, OP_MULTIPLY, dividend, scale);
        divisor = build_binary(builder, OP_MULTIPLY, divisor, scale);
    } else if (!(fabs(logb(bits_to_double(bits, divisor->type))) < 120)) {
        return NULL;
    }
    Value *reciprocal =
        build_binary(builder, OP_DIVIDE, build_two_to(builder, divisor->type, 0), divisor);
    return build_binary(builder, OP_MULTIPLY, dividend, reciprocal);
}

typedef struct {
    const bool *decisive;
    int counted; /* values below this id */
} Marks;

static bool replace_division(Rewriter *rewriter, Op *op) {
    const Marks *marks = rewriter->state;
    if (op->code != OP_DIVIDE || result_of(op)->id >= marks->counted ||
        marks->decisive[result_of(op)->id] || !reused_enough(operand(op, 1), &result_of(op)->shape))
        return false;
    return replace_op(rewriter, op,
                      build_product(&rewriter->builder, operand(op, 0), operand(op, 1)));
}

void use_reciprocals(Prep *prep) {
    Context *context = prep->context;
    Function *function = prep->function;
    if (function->precise)
        return;
    bool *decisive = NEW_ARRAY(context, bool, function->value_count);
    mark_decisive(function->body, decisive);
    Marks marks = {decisive, function->value_count};
    rewrite(context, function, replace_division, NULL, &marks);
}
