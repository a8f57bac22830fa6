/* A softmax of scaled scores takes exp(s * c - top), where top is at least max(s) * c. With an
 * instruction for exp2, that is a multiply, a subtract and a multiply for each score, as the
 * product must be rounded as the one in `top` was. With m = max(s) the same exponent is
 *
 *     (s - m) * (c * log2(e)) + (m * c - top) * log2(e)
 *
 * which takes a subtract and a multiply-add. Neither part is above 0, so nothing cancels.
 *
 * Scores from a product of 16-bit floats are far less exact than that. For them m is 0 while `top`
 * is moderate, and the plan skips the subtraction where it is. */
#include "prep/passes.h"

#include <math.h>

enum { SEARCH_DEPTH = 3, PRODUCT_DEPTH = 8, MODERATE_TOP = 64 };

/* Within these, neither s - m nor m * c overflows where the exponential is not 0. */
static bool is_modest_scale(const Value *scale, double *value) {
    Bits bits;
    if (!is_constant(scale, &bits))
        return false;
    *value = bits_to_double(bits, scale->type);
    return *value >= 0x1p-64 && *value <= 1;
}

/* The max(s) whose product with the scale, if there is one, is a lower bound of `top`; or NULL. */
static Value *find_maximum(const Value *top, const Value *s, const Value *scale, int depth) {
    const Op *op = behind_views(top, NULL)->op;
    if (op && op->code == OP_MAXIMUM && depth) {
        Value *found = find_maximum(operand(op, 0), s, scale, depth - 1);
        return found ? found : find_maximum(operand(op, 1), s, scale, depth - 1);
    }
    if (op && scale)
        op = op->code == OP_MULTIPLY && operand(op, 1) == scale
                 ? behind_views(operand(op, 0), NULL)->op
                 : NULL;
    return op && op->code == OP_REDUCE && op->combiner == OP_MAXIMUM && operand(op, 0) == s
               ? result_of(op)
               : NULL;
}

static bool has_narrow_product(const Value *value, int depth) {
    const Op *op = value->op;
    if (op && op->code == OP_MMA)
        return is_narrow_float(operand(op, 0)->type);
    for (int i = 0; op && depth && opcode_has(op->code, ELEMENTWISE) && i < op->operands.count; i++)
        if (has_narrow_product(operand(op, i), depth - 1))
            return true;
    return false;
}

/* `base_bits` is the logarithm, to base 2, of the exponential's base. */
static Value *build_power(Builder *builder, Value *s, double c, Value *m, Value *top,
                          double base_bits, bool narrow) {
    Value *zero = build_float(builder, TYPE_F32, 0);
    int places[MAX_RANK];
    keep_axes(&s->shape, ~m->op->reduced, places);
    /* A row that is all -inf has no maximum to subtract, and may have any `top`. */
    Value *finite = build_select(builder, build_is_finite(builder, m), m, zero);
    Value *highest =
        build_view(builder, build_binary(builder, OP_MINIMUM, m, finite), &s->shape, places);
    Value *shift = build_view(builder, finite, &s->shape, places);
    if (narrow) {
        Value *large = build_binary(builder, OP_LESS, build_float(builder, TYPE_F32, MODERATE_TOP),
                                    build_unary(builder, OP_ABS, top));
        highest = build_select(builder, large, highest, zero);
        shift = build_select(builder, large, shift, zero);
    }
    highest = build_binary(builder, OP_MULTIPLY, highest, build_float(builder, TYPE_F32, c));
    Value *offset =
        build_binary(builder, OP_MULTIPLY, build_binary(builder, OP_SUBTRACT, highest, top),
                     build_float(builder, TYPE_F32, base_bits));
    return build_multiply_add(builder, build_binary(builder, OP_SUBTRACT, s, shift),
                              build_float(builder, TYPE_F32, c * base_bits), offset);
}

static bool fold_scale(Rewriter *rewriter, Op *op) {
    if ((op->code != OP_EXP && op->code != OP_EXP2) || result_of(op)->type != TYPE_F32 ||
        !defined_by(operand(op, 0), OP_SUBTRACT))
        return false;
    Value *s = operand(operand(op, 0)->op, 0), *top = operand(operand(op, 0)->op, 1);
    const Value *scale = NULL;
    double c = 1;
    if (!same_shape(&s->shape, &result_of(op)->shape))
        return false;
    Value *m = find_maximum(top, s, NULL, SEARCH_DEPTH);
    if (!m && defined_by(s, OP_MULTIPLY) && is_modest_scale(operand(s->op, 1), &c)) {
        scale = operand(s->op, 1);
        s = operand(s->op, 0);
        m = find_maximum(top, s, scale, SEARCH_DEPTH);
    }
    bool narrow = has_narrow_product(s, PRODUCT_DEPTH);
    /* Otherwise a power of two is fused as it stands. */
    if (!m || long_axes(top) & m->op->reduced ||
        (!narrow && (!scale || is_power_of_two(scale) || op->code == OP_EXP2)))
        return false;
    Value *power =
        build_power(&rewriter->builder, s, c, m, top, op->code == OP_EXP ? M_LOG2E : 1, narrow);
    return replace_op(rewriter, op, build_unary(&rewriter->builder, OP_EXP2, power));
}

/* a / (1 + exp(x)) is a * sigmoid(-x), whose division is one instruction. */
static bool find_sigmoid(Rewriter *rewriter, Op *op) {
    const Op *sum = op->code == OP_DIVIDE ? operand(op, 1)->op : NULL;
    if (!sum || sum->code != OP_ADD || result_of(op)->type != TYPE_F32 ||
        !is_number(operand(sum, 1), 1) || !defined_by(operand(sum, 0), OP_EXP))
        return false;
    Builder *builder = &rewriter->builder;
    Value *x = build_unary(builder, OP_NEGATE, operand(operand(sum, 0)->op, 0));
    return replace_op(
        rewriter, op,
        build_binary(builder, OP_MULTIPLY, operand(op, 0), build_unary(builder, OP_SIGMOID, x)));
}

/* The quotient by a constant, of a narrow product, that is masked or added to and nothing else on
 * its way to `scores`; or NULL. */
static Op *find_quotient(const Value *scores, const int *uses, int depth) {
    Op *op = scores->op;
    Bits bits;
    if (op && op->code == OP_DIVIDE && is_constant(operand(op, 1), &bits))
        return has_narrow_product(scores, PRODUCT_DEPTH) ? op : NULL;
    for (int i = 0; op && depth && (op->code == OP_SELECT || is_sum(op)) && i < op->operands.count;
         i++) {
        Op *found =
            uses[operand(op, i)->id] == 1 ? find_quotient(operand(op, i), uses, depth - 1) : NULL;
        if (found)
            return found;
    }
    return NULL;
}

/* Where no result depends on the maximum, the scores' only other use is their exponential. */
void invert_score_divisors(Prep *prep) {
    const int *uses = NULL;
    EACH_OP(op, prep->function->body) {
        if (op->code != OP_REDUCE || !op->may_lag || result_of(op)->type != TYPE_F32)
            continue;
        uses = uses ? uses : count_uses(prep->context, prep->function);
        const Value *scores = operand(op, 0);
        Op *quotient = uses[scores->id] == 2 ? find_quotient(scores, uses, SEARCH_DEPTH) : NULL;
        Bits bits;
        if (!quotient || !is_constant(operand(quotient, 1), &bits) ||
            !isnormal((float)(1 / bits_to_double(bits, TYPE_F32))))
            continue;
        Builder builder = {.context = prep->context, .function = prep->function};
        stand_before(&builder, quotient);
        quotient->code = OP_MULTIPLY;
        quotient->operands.items[1] =
            build_float(&builder, TYPE_F32, 1 / bits_to_double(bits, TYPE_F32));
    }
}

void find_sigmoids(Prep *prep) {
    rewrite(prep->context, prep->function, find_sigmoid, NULL, NULL);
}

void fold_exponent_scales(Prep *prep) {
    rewrite(prep->context, prep->function, fold_scale, NULL, NULL);
}
