/* A formula of the launch's sizes, as the entry's code. */
#include "lower/core.h"

#include "target/gpu.h"

static Node *as_number(Writer *writer, Node *value) {
    if (value->kind.element == TYPE_BOOL)
        value = put_convert(writer, value, TYPE_I32);
    return put_convert(writer, value, TYPE_F64);
}

Node *lower_formula(Lowering *host, const Formula *formula) {
    static const Code codes[] = {
        [FORMULA_ADD] = LOOP_ADD,           [FORMULA_SUBTRACT] = LOOP_SUBTRACT,
        [FORMULA_MULTIPLY] = LOOP_MULTIPLY, [FORMULA_DIVIDE] = LOOP_DIVIDE,
        [FORMULA_LESS] = LOOP_LESS,         [FORMULA_DIVIDE_UP] = LOOP_DIVIDE,
        [FORMULA_DIVIDE_DOWN] = LOOP_DIVIDE};
    Writer *writer = host->writer;
    if (formula->kind == FORMULA_NUMBER)
        return put_float(writer, TYPE_F64, formula->number);
    if (formula->kind == FORMULA_WORD &&
        formula->word < host->plan->function->signature->dimension_count)
        return as_number(writer, host->dimensions[formula->word]);
    if (formula->kind == FORMULA_WORD)
        return as_number(writer, load_word(writer, writer->routine->parameters.items[0],
                                           formula->word, scalar_kind(formula->type)));
    if (formula->kind == FORMULA_WORKERS && !host->services)
        return put_float(writer, TYPE_F64, host->plan->target->gpu->multiprocessors);
    if (!formula->left)
        return as_number(writer, formula->kind == FORMULA_WORKERS ? host_workers(host)
                                                                  : host_facts_hold(host));
    Node *left = lower_formula(host, formula->left), *right = lower_formula(host, formula->right);
    if (formula->kind == FORMULA_GEOMETRIC_MEAN)
        return put_unary(writer, LOOP_SQRT, put_binary(writer, LOOP_MULTIPLY, left, right));
    /* As evaluate_formula has them. LOOP_MINIMUM takes several instructions to pass NaN on. */
    if (formula->kind == FORMULA_MINIMUM || formula->kind == FORMULA_MAXIMUM) {
        Node *less = put_binary(writer, LOOP_LESS, left, right);
        return formula->kind == FORMULA_MINIMUM ? put_select(writer, less, left, right)
                                                : put_select(writer, less, right, left);
    }
    Node *result = as_number(writer, put_binary(writer, codes[formula->kind], left, right));
    return formula->kind < FORMULA_DIVIDE_UP
               ? result
               : put_unary(writer, formula->kind == FORMULA_DIVIDE_UP ? LOOP_CEIL : LOOP_FLOOR,
                           result);
}
