/* Forms of elementwise operations that show an index's constant part, or a code's range. */
#include "plan/packed/planner.h"

/* What an operation divides by, or takes the remainder of; 0 if it does neither. */
static int64_t divisor_of(Opcode code, const Term *right) {
    if (right->kind != TERM_CONSTANT || right->bits > INT32_MAX)
        return 0;
    int64_t value = (int64_t)right->bits;
    return code == OP_FLOOR_DIVIDE || code == OP_MODULO ? value
           : code == OP_SHIFT_RIGHT && value < 31       ? (int64_t)1 << value
           : code == OP_AND && !(value & (value + 1))   ? value + 1
                                                        : 0;
}

/* The loads of a round then differ only in the constant that they add last. */
static Term *with_constant_last(Graph *graph, Opcode code, Term *a, Term *b) {
    if (a->kind == TERM_CONSTANT && code == OP_MULTIPLY && b->kind != TERM_CONSTANT)
        return with_constant_last(graph, code, b, a);
    bool scales = code == OP_MULTIPLY && b->kind == TERM_CONSTANT;
    if (!scales && (code != OP_ADD || b->kind == TERM_CONSTANT || a->kind == TERM_CONSTANT))
        return NULL;
    Bits left = (Bits)peel_constant(&a), right = (Bits)peel_constant(&b);
    Bits constant = scales ? left * b->bits : left + right;
    if (!left && !right)
        return NULL;
    return binary_term(graph, OP_ADD, TYPE_I64, binary_term(graph, code, TYPE_I64, a, b),
                       integer_term(graph, (int64_t)constant));
}

static Term *simpler_index(PackedLoop *loop, Opcode code, Term **operands) {
    int64_t divisor = operands[0]->type == TYPE_I64 ? divisor_of(code, operands[1]) : 0;
    bool divides = code == OP_FLOOR_DIVIDE || code == OP_SHIFT_RIGHT;
    if (divisor)
        return divided_index(loop, divides ? OP_FLOOR_DIVIDE : OP_MODULO, operands[0], divisor);
    return with_constant_last(&loop->decoding.graph, code, operands[0], operands[1]);
}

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

Term *simpler_term(Decoding *decoding, const Op *op, Term **operands) {
    ElementType type = result_of(op)->type;
    if (operands[0]->kind == TERM_LOOKUP && (op->code == OP_CONVERT || op->code == OP_BITCAST))
        return changed_lookup(&decoding->graph, op, operands[0]);
    if (op->operands.count != 2 || !is_integer(type))
        return NULL;
    if (type == TYPE_I64 && (operands[0]->type == TYPE_I64 || operands[1]->type == TYPE_I64))
        return simpler_index((PackedLoop *)decoding, op->code, operands);
    return operands[0]->varies & BY_COLUMN ? moving_code(&decoding->graph, op->code, operands)
                                           : NULL;
}
