/* Math functions from a GPU's own exp2, rsqrt and reciprocal, for default math. At the speed of its
 * memory a GPU has some 25 instructions for a 16-bit element, which the prelude's would use up. */
#include "lower/core.h"
#include "prep/rewrite.h"
#include "target/gpu.h"

#include <math.h>

bool has_fast_math(const Lowering *lowering, ElementType type) {
    const Plan *plan = lowering->plan;
    return lowering->on_gpu && plan->target->gpu->fast_math && !plan->options->precise &&
           type == TYPE_F32;
}

static Node *number(Writer *writer, double value) {
    return put_float(writer, TYPE_F32, value);
}

/* Of scale * x. */
static Node *exponential(Writer *writer, double scale, Node *x) {
    return put_unary(writer, LOOP_FAST_EXP2,
                     put_binary(writer, LOOP_MULTIPLY, x, number(writer, scale * M_LOG2E)));
}

/* 1 / (1 + exp(scale * x)) */
static Node *logistic(Writer *writer, double scale, Node *x) {
    return put_unary(
        writer, LOOP_FAST_INVERSE,
        put_binary(writer, LOOP_ADD, exponential(writer, scale, x), number(writer, 1)));
}

static Node *tanh_by_logistic(Writer *writer, Node *x) {
    return put_fma(writer, logistic(writer, 2, x), number(writer, -2), number(writer, 1));
}

/* Near 0 the logistic form cancels, so there it is x times a polynomial in x * x. */
static Node *hyperbolic_tangent(Writer *writer, Node *x) {
    static const double terms[] = {0.015612628, -0.0522118039, 0.133131166, -0.333325975, 1};
    Node *square = put_binary(writer, LOOP_MULTIPLY, x, x), *near = number(writer, terms[0]);
    for (int i = 1; i < COUNT_OF(terms); i++)
        near = put_fma(writer, near, square, number(writer, terms[i]));
    Node *far = tanh_by_logistic(writer, put_unary(writer, LOOP_ABS, x));
    far = put_select(writer, put_binary(writer, LOOP_LESS, x, number(writer, 0)),
                     put_unary(writer, LOOP_NEGATE, far), far);
    return put_select(writer, put_binary(writer, LOOP_LESS, square, number(writer, 0.36)),
                      put_binary(writer, LOOP_MULTIPLY, x, near), far);
}

/* Whether it is only added to 1 or taken from it, as in a gelu, where its small values are lost. */
static bool only_shifts_one(const Plan *plan, const Value *value) {
    const Uses *uses = uses_of(plan->analysis, value);
    for (int i = 0; i < uses->count; i++) {
        Use use = uses->items[i];
        if ((use.op->code != OP_ADD && use.op->code != OP_SUBTRACT) ||
            !is_number(operand(use.op, !use.index), 1))
            return false;
    }
    return uses->count > 0;
}

/* The prelude's form, 1 - exp(-a P(a)), without the expm1 that keeps small values accurate. */
static Node *rough_erf(Writer *writer, Node *x) {
    static const double terms[] = {4.07074222e-05, -0.000380997197, 0.0012517377, 0.000205727323,
                                   -0.0193217229,  0.102814414,     0.636616468,  1.128379211};
    Node *size = put_unary(writer, LOOP_ABS, x), *decay = number(writer, -M_LOG2E * terms[0]);
    for (int i = 1; i < COUNT_OF(terms); i++)
        decay = put_fma(writer, decay, size, number(writer, -M_LOG2E * terms[i]));
    Node *tail = put_unary(writer, LOOP_FAST_EXP2, put_binary(writer, LOOP_MULTIPLY, decay, size));
    Node *rest =
        put_retype(writer, put_binary(writer, LOOP_SUBTRACT, number(writer, 1), tail), TYPE_U32);
    Node *sign = put_with(writer, LOOP_AND, put_retype(writer, x, TYPE_U32), INT64_C(1) << 31);
    return put_retype(writer, put_binary(writer, LOOP_XOR, rest, sign), TYPE_F32);
}

Node *lower_gate(Lowering *lowering, const Op *op, Node *x) {
    if ((op->code != OP_ERF && op->code != OP_TANH) ||
        !has_fast_math(lowering, result_of(op)->type) ||
        !only_shifts_one(lowering->plan, result_of(op)))
        return NULL;
    return (op->code == OP_ERF ? rough_erf : tanh_by_logistic)(lowering->writer, x);
}

Node *lower_fast_math(Writer *writer, Opcode code, Node *x) {
    return code == OP_EXP       ? exponential(writer, 1, x)
           : code == OP_EXP2    ? put_unary(writer, LOOP_FAST_EXP2, x)
           : code == OP_RSQRT   ? put_unary(writer, LOOP_FAST_RSQRT, x)
           : code == OP_SIGMOID ? logistic(writer, -1, x)
           : code == OP_TANH    ? hyperbolic_tangent(writer, x)
                                : NULL;
}
