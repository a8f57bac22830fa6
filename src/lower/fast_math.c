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

/* Near 0 the logistic form cancels, so there it is x times a polynomial in x * x. */
static Node *hyperbolic_tangent(Writer *writer, Node *x) {
    static const double terms[] = {0.015612628, -0.0522118039, 0.133131166, -0.333325975, 1};
    Node *square = put_binary(writer, LOOP_MULTIPLY, x, x), *near = number(writer, terms[0]);
    for (int i = 1; i < COUNT_OF(terms); i++)
        near = put_fma(writer, near, square, number(writer, terms[i]));
    Node *far = put_fma(writer, logistic(writer, 2, put_unary(writer, LOOP_ABS, x)),
                        number(writer, -2), number(writer, 1));
    far = put_select(writer, put_binary(writer, LOOP_LESS, x, number(writer, 0)),
                     put_unary(writer, LOOP_NEGATE, far), far);
    return put_select(writer, put_binary(writer, LOOP_LESS, square, number(writer, 0.36)),
                      put_binary(writer, LOOP_MULTIPLY, x, near), far);
}

/* 1 + erf(scale * x). Its tail is the prelude's form of erfc, exp(-a P(a)). */
static Node *erf_gate(Writer *writer, double scale, Node *x) {
    static const double terms[] = {4.07074222e-05, -0.000380997197, 0.0012517377, 0.000205727323,
                                   -0.0193217229,  0.102814414,     0.636616468,  1.128379211};
    Node *size = put_unary(writer, LOOP_ABS, x), *decay = NULL, *zero = number(writer, 0);
    for (int i = 0; i < COUNT_OF(terms); i++) {
        Node *term = number(writer, -M_LOG2E * terms[i] * pow(fabs(scale), COUNT_OF(terms) - i));
        decay = decay ? put_fma(writer, decay, size, term) : term;
    }
    Node *tail = put_unary(writer, LOOP_FAST_EXP2, put_binary(writer, LOOP_MULTIPLY, decay, size));
    Node *rises = put_binary(writer, LOOP_LESS, scale > 0 ? zero : x, scale > 0 ? x : zero);
    Node *step = put_select(writer, rises, number(writer, 1), zero); /* one instruction */
    return put_unary(writer, LOOP_ABS, put_fma(writer, step, number(writer, -2), tail));
}

/* 1 + tanh(scale * x) */
static Node *tanh_gate(Writer *writer, double scale, Node *x) {
    return put_binary(writer, LOOP_MULTIPLY, logistic(writer, -2 * scale, x), number(writer, 2));
}

/* Takes a moderate constant factor off *x, and returns that; or 1. */
static double take_scale(Node **x) {
    enum { LARGEST = 16 };
    for (int side = 0; (*x)->code == LOOP_MULTIPLY && side < 2; side++) {
        const Node *factor = (*x)->operands[side];
        double scale = factor->code == LOOP_CONSTANT ? bits_to_double(factor->bits, TYPE_F32) : 0;
        if (fabs(scale) <= LARGEST && fabs(scale) * LARGEST >= 1) {
            *x = (*x)->operands[!side];
            return scale;
        }
    }
    return 1;
}

static bool shifts_one(const Op *op, int side) {
    return (op->code == OP_ADD || op->code == OP_SUBTRACT) && is_number(operand(op, !side), 1);
}

/* Whether it is an erf or a tanh whose small values are lost anyway, as in a gelu. */
static bool serves_only_gates(Lowering *lowering, const Value *value) {
    if ((!defined_by(value, OP_ERF) && !defined_by(value, OP_TANH)) ||
        (!is_scalar(value) && lowering->mapper->is_stored(lowering, value)))
        return false;
    const Uses *uses = uses_of(lowering->plan->analysis, value);
    for (int i = 0; i < uses->count; i++)
        if (!shifts_one(uses->items[i].op, uses->items[i].index))
            return false;
    return true;
}

/* Both functions are odd, so 1 - f(x) is 1 + f(-x), and f(x) - 1 the negative of that. */
Node *lower_gate(Lowering *lowering, const Op *op, const Point *point) {
    Writer *writer = lowering->writer;
    for (int side = 0; side < 2 && has_fast_math(lowering, result_of(op)->type); side++) {
        if (!shifts_one(op, side) || !serves_only_gates(lowering, operand(op, side)))
            continue;
        const Op *function = operand(op, side)->op;
        Node *x =
            settle(lowering, lower_element(lowering, operand(function, 0), point), point->lanes);
        double scale = take_scale(&x) * (op->code == OP_SUBTRACT ? -1 : 1);
        Node *gate = (function->code == OP_ERF ? erf_gate : tanh_gate)(writer, scale, x);
        return op->code == OP_SUBTRACT && side == 0 ? put_unary(writer, LOOP_NEGATE, gate) : gate;
    }
    return NULL;
}

Node *lower_fast_math(Writer *writer, Opcode code, Node *x) {
    return code == OP_EXP       ? exponential(writer, 1, x)
           : code == OP_EXP2    ? put_unary(writer, LOOP_FAST_EXP2, x)
           : code == OP_RSQRT   ? put_unary(writer, LOOP_FAST_RSQRT, x)
           : code == OP_SIGMOID ? logistic(writer, -1, x)
           : code == OP_TANH    ? hyperbolic_tangent(writer, x)
                                : NULL;
}
