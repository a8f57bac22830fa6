#include "plan/decode/divisions.h"

#include "base/integer.h"
#include "ir/axes.h"
#include "schedule/whole_tiles.h"

#include <stdlib.h>

enum { DEEPEST_INDEX = 12, LARGEST_CODE = 1023 };

bool is_small_constant(const Term *term, int64_t *value) {
    *value = (int64_t)term->bits;
    return term->kind == TERM_CONSTANT && is_integer(term->type) && *value >= -INT32_MAX &&
           *value <= INT32_MAX;
}

bool is_index_operation(const Term *term) {
    return term->kind == TERM_OPERATION && term->type == TYPE_I64;
}

static int64_t second_operand(const Term *index, Opcode arithmetic, Opcode shift) {
    int64_t value;
    if (!is_index_operation(index) || index->count != 2 ||
        !is_small_constant(index->operands[1], &value))
        return 0;
    if (index->code == shift)
        return value >= 0 && value < 31 ? (int64_t)1 << value : 0;
    return index->code == arithmetic ? value : 0;
}

int64_t index_factor(const Term *index) {
    return second_operand(index, OP_MULTIPLY, OP_SHIFT_LEFT);
}

int64_t index_divisor(const Term *index) {
    return second_operand(index, OP_FLOOR_DIVIDE, OP_SHIFT_RIGHT);
}

static int64_t multiple_within(const Multiples *known, const Term *index, int depth) {
    int64_t value;
    if (is_small_constant(index, &value))
        return llabs(value);
    if (index->kind == TERM_LEAF && index->place)
        return known->of_leaf(known->data, index);
    if (!is_index_operation(index) || index->count != 2 || !depth)
        return 1;
    int64_t left = multiple_within(known, index->operands[0], depth - 1);
    int64_t right = multiple_within(known, index->operands[1], depth - 1);
    if (index->code == OP_ADD || index->code == OP_SUBTRACT)
        return greatest_divisor(left, right);
    int64_t divisor = index_divisor(index);
    if (divisor > 0 && left % divisor == 0 && !(known->may_wrap && divisor & (divisor - 1)))
        return left / divisor;
    int64_t factor = index->code == OP_MULTIPLY ? right : index_factor(index);
    return factor && left * factor <= INT32_MAX ? left * factor : 1;
}

int64_t multiple_of(const Multiples *known, const Term *index) {
    return multiple_within(known, index, DEEPEST_INDEX);
}

/* Of the round's step, or of a power of two in it. Other tile sizes may still change. */
static int64_t leaf_multiple(const void *data, const Term *leaf) {
    const Decoding *decoding = data;
    const Value *value = leaf->place->value;
    const Op *loop = decoding->loop;
    Counter counter = loop->counters.items[0];
    int64_t step = counter.span ? decoding->tile_size : counter.step;
    if (value == loop->regions[0]->arguments.items[0])
        value = operand(loop, 0);
    if (step < 1 || step > INT32_MAX)
        return 1;
    int64_t multiple = is_multiple(value, step) ? step : step & -step;
    while (!is_multiple(value, multiple))
        multiple /= 2;
    return multiple;
}

static bool gives_quotient(const Op *op) {
    return op->code == OP_FLOOR_DIVIDE || op->code == OP_SHIFT_RIGHT;
}

static Term *divided_index(const Plan *plan, Decoding *decoding, const Op *op, Term *index) {
    Graph *graph = &decoding->graph;
    int64_t divisor = divisor_of(op), constant = peel_constant(&index);
    Multiples known = {leaf_multiple, decoding, .may_wrap = true};
    int64_t multiple = greatest_divisor(multiple_of(&known, index), divisor);
    Interval range = integer_range(plan, operand(op, 0));
    if (range.low == INT64_MIN || range.high == INT64_MAX) /* wrapping keeps only the low bits */
        multiple &= -multiple;
    if (multiple < 2 || constant < 0 || constant > INT32_MAX)
        return NULL;
    /* What the constant has beyond a multiple cannot carry into the quotient. */
    int64_t rest = constant % multiple;
    Term *start = offset_term(graph, index, constant % divisor - rest);
    Term *by = integer_term(graph, divisor);
    if (gives_quotient(op))
        return offset_term(graph, binary_term(graph, OP_FLOOR_DIVIDE, TYPE_I64, start, by),
                           constant / divisor);
    return multiple == divisor
               ? integer_term(graph, rest)
               : offset_term(graph, binary_term(graph, OP_MODULO, TYPE_I64, start, by), rest);
}

/* (a + 1) + (b + 2) is (a + b) + 3, and (a + 1) * 5 is a * 5 + 5. */
static Term *with_constant_outside(Graph *graph, Opcode code, Term *a, Term *b) {
    if (a->kind == TERM_CONSTANT && (code == OP_ADD || code == OP_MULTIPLY))
        return b->kind == TERM_CONSTANT ? NULL : with_constant_outside(graph, code, b, a);
    bool scales = b->kind == TERM_CONSTANT &&
                  (code == OP_MULTIPLY || (code == OP_SHIFT_LEFT && b->bits < 32));
    if (a->type != TYPE_I64 || (!scales && code != OP_ADD && code != OP_SUBTRACT))
        return NULL;
    Bits factor = code == OP_SHIFT_LEFT ? (Bits)1 << (b->bits & 31) : b->bits;
    Bits left = (Bits)peel_constant(&a), right = (Bits)peel_constant(&b);
    Term *rest = scales ? binary_term(graph, OP_MULTIPLY, TYPE_I64, a,
                                      constant_term(graph, TYPE_I64, factor))
                        : binary_term(graph, code, TYPE_I64, a, b);
    Bits constant = scales ? left * factor : code == OP_ADD ? left + right : left - right;
    return binary_term(graph, OP_ADD, TYPE_I64, rest, constant_term(graph, TYPE_I64, constant));
}

/* No vector instruction divides integers. */
static Term *divided_code(Graph *graph, const Op *op, Term *code, int64_t divisor) {
    /* The factor is 2 ** shift / divisor, rounded up by too little to show in any quotient. */
    int shift = 0;
    while ((round_up((int64_t)1 << shift, divisor) - ((int64_t)1 << shift)) * code->range.high >=
           (int64_t)1 << shift)
        shift++;
    Term *factor = integer_term(graph, divide_up((int64_t)1 << shift, divisor));
    Term *quotient = binary_term(graph, OP_SHIFT_RIGHT, TYPE_I32,
                                 binary_term(graph, OP_MULTIPLY, TYPE_I32, code, factor),
                                 integer_term(graph, shift));
    if (gives_quotient(op))
        return quotient;
    Term *whole = binary_term(graph, OP_MULTIPLY, TYPE_I32, quotient, integer_term(graph, divisor));
    return make_term(graph, (Term){TERM_OPERATION, TYPE_I32, OP_SUBTRACT, .count = 2,
                                   .operands = (Term *[]){code, whole}, .range = {0, divisor - 1}});
}

Term *simplify_division(const Plan *plan, Decoding *decoding, const Op *op, Term *const *operands) {
    if (op->operands.count != 2 || !is_integer(result_of(op)->type))
        return NULL;
    Term *a = operands[0], *b = operands[1];
    int64_t by = b->kind == TERM_CONSTANT ? b->range.low : 0;
    if ((op->code == OP_FLOOR_DIVIDE || op->code == OP_MODULO) && a->type == TYPE_I32 &&
        a->varies == BY_COLUMN && a->range.low >= 0 && a->range.high <= LARGEST_CODE && by > 0 &&
        by <= LARGEST_CODE && by & (by - 1))
        return divided_code(&decoding->graph, op, a, by);
    if (result_of(op)->type != TYPE_I64)
        return NULL;
    if (divisor_of(op))
        return a->type == TYPE_I64 ? divided_index(plan, decoding, op, a) : NULL;
    return with_constant_outside(&decoding->graph, op->code, a, b);
}

int64_t sharing_columns(const Op *load, int unit, int axis, const Value **start) {
    const Op *quotient = behind_views(index_operand(load, unit), NULL)->op;
    int64_t divisor = quotient && gives_quotient(quotient) ? divisor_of(quotient) : 0;
    if (!divisor || divisor & (divisor - 1))
        return 0;
    const Value *index = behind_views(operand(quotient, 0), NULL);
    const Span *span = result_of(load)->shape.axes[axis].span;
    if (!span || !defined_by(index, OP_ADD))
        return 0;
    const Value *iota = operand(index->op, 1);
    const Value *counter = span->loop->regions[0]->arguments.items[span->counter];
    if (operand(index->op, 0) != counter || !defined_by(iota, OP_IOTA) ||
        iota->shape.axes[0].span != span)
        return 0;
    *start = counter;
    return divisor;
}
