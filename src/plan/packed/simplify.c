/* Forms of elementwise operations that are faster to decode or to add up. */
#include "plan/decode/divisions.h"
#include "plan/packed/planner.h"

/* Where each column's code has a place of its own in a word, it is no field. It is then shifted and
 * masked in i32, and keeps a range. */
static Term *moving_code(Graph *graph, Opcode code, Term **operands) {
    Term *word = operands[0], *right = operands[1];
    Interval range = word->range;
    bool small = right->type == TYPE_I32 && right->range.low >= 0;
    if (code == OP_AND && small && right->kind == TERM_CONSTANT && word->kind == TERM_OPERATION &&
        word->type != TYPE_I32)
        return binary_term(graph, OP_AND, TYPE_I32, convert_term(graph, word, word->type, TYPE_I32),
                           right);
    if (code != OP_SHIFT_RIGHT || !small || right->kind == TERM_CONSTANT || word->type != TYPE_I32)
        return NULL;
    int bits = range.low < 0 ? 31 : 64 - __builtin_clzll((uint64_t)range.high | 1);
    Term *count = binary_term(graph, OP_MINIMUM, TYPE_I32, right, integer_term(graph, bits));
    return make_term(graph, (Term){TERM_OPERATION, TYPE_I32, code, .count = 2,
                                   .operands = (Term *[]){word, count},
                                   .range = {smaller(range.low, 0), larger(range.high, 0)}});
}

/* A chain of dots that starts from zero, as one that starts from `start`; or NULL. */
static Term *chain_from(Graph *graph, Term *start, const Term *chain) {
    if (chain->kind != TERM_DOT)
        return chain->kind == TERM_CONSTANT && !chain->bits ? start : NULL;
    Term pattern = *chain, *operands[DOT_OPERANDS];
    memcpy((void *)operands, (const void *)chain->operands, sizeof operands);
    operands[DOT_SUM] = chain_from(graph, start, chain->operands[DOT_SUM]);
    pattern.operands = operands;
    return operands[DOT_SUM] ? make_term(graph, pattern) : NULL;
}

Term *simpler_term(Decoding *decoding, const Op *op, Term **operands) {
    ElementType type = result_of(op)->type;
    if (operands[0]->kind == TERM_LOOKUP && (op->code == OP_CONVERT || op->code == OP_BITCAST))
        return changed_lookup(&decoding->graph, op, operands[0]);
    /* This halves the registers for the sums. Those of a product in parts are kept short. */
    if (op->code == OP_ADD && type == TYPE_F32 && operands[0]->varies == BY_BOTH &&
        operands[1]->kind == TERM_DOT && !((PackedLoop *)decoding)->in_parts)
        return chain_from(&decoding->graph, operands[0], operands[1]);
    if (op->operands.count != 2 || !is_integer(type))
        return NULL;
    Term *divided = simplify_division(((PackedLoop *)decoding)->plan, decoding, op, operands);
    if (divided || !(operands[0]->varies & BY_COLUMN) || operands[0]->type == TYPE_I64)
        return divided;
    return moving_code(&decoding->graph, op->code, operands);
}
