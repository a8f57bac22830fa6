/* Floats are left alone, but for moving and converting constants. Integers wrap, so their sums
 * may be regrouped: constants move outwards, where they become the offsets of addresses. */
#include "loop/fold.h"

enum { NARROWING_DEPTH = 6 };

static bool is_known(const Node *node) {
    return node->code == LOOP_CONSTANT;
}

static bool is_below(Bits a, Bits b, ElementType type) {
    return is_signed(type) ? (int64_t)a < (int64_t)b : a < b;
}

static bool compute(Code code, ElementType type, Bits a, Bits b, Bits *result) {
    bool plain_division = b != 0 && (int64_t)b > 0 && (int64_t)a >= 0;
    if (code == LOOP_ADD || code == LOOP_SUBTRACT)
        *result = code == LOOP_ADD ? a + b : a - b;
    else if (code == LOOP_MULTIPLY)
        *result = a * b;
    else if ((code == LOOP_DIVIDE || code == LOOP_REMAINDER) && plain_division)
        *result = code == LOOP_DIVIDE ? a / b : a % b;
    else if (code == LOOP_MINIMUM || code == LOOP_MAXIMUM)
        *result = is_below(a, b, type) == (code == LOOP_MINIMUM) ? a : b;
    else if (code == LOOP_AND || code == LOOP_OR || code == LOOP_XOR)
        *result = code == LOOP_AND ? a & b : code == LOOP_OR ? a | b : a ^ b;
    else if (code == LOOP_SHIFT_LEFT && b < 64)
        *result = a << b;
    else if (code == LOOP_SHIFT_RIGHT && b < 64)
        *result = is_signed(type) ? (Bits)((int64_t)a >> b) : a >> b;
    else if (code == LOOP_EQUAL || code == LOOP_NOT_EQUAL)
        *result = (a == b) == (code == LOOP_EQUAL);
    else if (code == LOOP_LESS || code == LOOP_LESS_EQUAL)
        *result = code == LOOP_LESS ? is_below(a, b, type) : !is_below(b, a, type);
    else
        return false;
    return true;
}

static bool commutes(Code code) {
    return code == LOOP_ADD || code == LOOP_MULTIPLY || code == LOOP_AND || code == LOOP_OR ||
           code == LOOP_XOR || code == LOOP_MINIMUM || code == LOOP_MAXIMUM;
}

/* Whether the node is `something code constant`. */
static bool with_constant(const Node *node, Code code) {
    return node->code == code && is_known(node->operands[1]);
}

static Node *fold_with_constant(Writer *writer, Code code, Node *a, Node *b) {
    bool zero = b->bits == 0, one = b->bits == 1;
    bool flag = b->kind.element == TYPE_BOOL;
    if (zero && (code == LOOP_ADD || code == LOOP_SUBTRACT || code == LOOP_OR || code == LOOP_XOR ||
                 code == LOOP_SHIFT_LEFT || code == LOOP_SHIFT_RIGHT))
        return a;
    if (one && (code == LOOP_MULTIPLY || code == LOOP_DIVIDE || (flag && code == LOOP_AND)))
        return a;
    if ((zero && (code == LOOP_MULTIPLY || code == LOOP_AND)) || (one && flag && code == LOOP_OR))
        return b;
    if (one && code == LOOP_REMAINDER)
        return put_constant(writer, b->kind, 0);
    if (code == LOOP_SUBTRACT)
        return put_with(writer, LOOP_ADD, a, (int64_t)(0 - b->bits));
    if (commutes(code) && with_constant(a, code))
        return put_binary(writer, code, a->operands[0],
                          put_binary(writer, code, a->operands[1], b));
    if (code == LOOP_MULTIPLY && with_constant(a, LOOP_ADD))
        return put_binary(writer, LOOP_ADD, put_binary(writer, code, a->operands[0], b),
                          put_binary(writer, code, a->operands[1], b));
    return NULL;
}

static Node *fold_integers(Writer *writer, const Node *pattern) {
    Code code = pattern->code;
    Node *a = pattern->operands[0], *b = pattern->operands[1];
    Bits bits;
    if (is_known(a) && is_known(b)) {
        if (!compute(code, a->kind.element, a->bits, b->bits, &bits))
            return NULL;
        return put_constant(writer, pattern->kind,
                            bits_from_integer((int64_t)bits, pattern->kind.element));
    }
    if (is_known(a) && commutes(code))
        return put_binary(writer, code, b, a);
    if (is_known(b))
        return fold_with_constant(writer, code, a, b);
    if (a == b && (code == LOOP_AND || code == LOOP_MINIMUM || code == LOOP_MAXIMUM))
        return a;
    if (a == b && code == LOOP_SUBTRACT)
        return put_constant(writer, a->kind, 0);
    if (code == LOOP_ADD && a->kind.lanes == 1) {
        Node *sum = with_constant(a, LOOP_ADD) ? a : b, *other = sum == a ? b : a;
        if (with_constant(sum, LOOP_ADD))
            return put_binary(writer, code, put_binary(writer, code, sum->operands[0], other),
                              sum->operands[1]);
    }
    return NULL;
}

static bool is_widened_i32(const Node *node) {
    return node->code == LOOP_CONVERT && node->operands[0]->kind.element == TYPE_I32;
}

static bool is_ring_operation(const Node *node) {
    return node->code == LOOP_ADD || node->code == LOOP_SUBTRACT || node->code == LOOP_MULTIPLY;
}

/* The low half of a sum or product depends on its operands' low halves alone. */
static Node *narrowed(Writer *writer, Node *node, int depth) {
    if (is_known(node) || is_widened_i32(node) || node->code == LOOP_SPLAT)
        return put_convert(writer, node, TYPE_I32);
    Kind kind = vector_kind(TYPE_I32, node->kind.lanes);
    if (node->code == LOOP_LANE_INDEX)
        return PUT(writer, LOOP_LANE_INDEX, kind, NULL);
    if (!depth || !is_ring_operation(node))
        return put_unfolded(
            writer,
            (Node){.code = LOOP_CONVERT, .kind = kind, .operand_count = 1, .operands = &node});
    Node *a = narrowed(writer, node->operands[0], depth - 1);
    return put_binary(writer, node->code, a, narrowed(writer, node->operands[1], depth - 1));
}

static Node *fold_convert(Writer *writer, Node *a, Kind to) {
    ElementType from = a->kind.element;
    if (from == to.element)
        return a;
    if (is_known(a))
        return put_constant(writer, to, bits_convert(a->bits, from, to.element));
    if (a->code == LOOP_SPLAT)
        return put_splat(writer, put_convert(writer, a->operands[0], to.element), to.lanes);
    if (!is_integer(from) || !is_integer(to.element))
        return NULL;
    if (a->code == LOOP_CONVERT && is_integer(a->operands[0]->kind.element) &&
        element_bytes(to.element) <= element_bytes(from))
        return put_convert(writer, a->operands[0], to.element);
    if (from == TYPE_I64 && to.element == TYPE_I32)
        return narrowed(writer, a, NARROWING_DEPTH);
    return NULL;
}

static bool same_kind(Kind a, Kind b) {
    return a.element == b.element && a.lanes == b.lanes && a.space == b.space;
}

static Node *fold_bitcast(Writer *writer, Node *a, Kind to) {
    if (same_kind(a->kind, to))
        return a;
    if (a->code == LOOP_BITCAST)
        return put_bitcast(writer, a->operands[0], to);
    if (!is_known(a) || a->kind.space || to.space || a->kind.lanes != to.lanes)
        return NULL;
    Bits raw = 0;
    bits_store(&raw, a->kind.element, a->bits);
    return put_constant(writer, to, bits_load(&raw, to.element));
}

static Node *fold_extract(Writer *writer, Node *a, int lane) {
    if (is_known(a) || a->code == LOOP_LANE_INDEX)
        return put_constant(writer, scalar_kind(a->kind.element),
                            is_known(a) ? a->bits : (Bits)lane);
    if (a->code == LOOP_SPLAT || a->code == LOOP_VECTOR)
        return a->operands[a->code == LOOP_SPLAT ? 0 : lane];
    return NULL;
}

Node *fold_node(Writer *writer, const Node *pattern) {
    Code code = pattern->code;
    if (!pattern->operand_count)
        return NULL;
    Node *a = pattern->operands[0];
    if (code == LOOP_CONVERT)
        return fold_convert(writer, a, pattern->kind);
    if (code == LOOP_BITCAST)
        return fold_bitcast(writer, a, pattern->kind);
    if (code == LOOP_EXTRACT)
        return fold_extract(writer, a, (int)pattern->count);
    if ((code == LOOP_SPLAT || code == LOOP_ANY) && is_known(a))
        return put_constant(writer, pattern->kind, a->bits);
    if (code == LOOP_ANY && a->code == LOOP_SPLAT)
        return a->operands[0];
    if (code == LOOP_SELECT && (is_known(a) || pattern->operands[1] == pattern->operands[2]))
        return pattern->operands[a->bits ? 1 : 2];
    if (code == LOOP_OFFSET)
        return is_known(pattern->operands[1]) && !pattern->operands[1]->bits ? a : NULL;
    bool arithmetic = code >= LOOP_ADD && code <= LOOP_LESS_EQUAL && pattern->operand_count == 2;
    if (arithmetic && !a->kind.space && !is_float(a->kind.element))
        return fold_integers(writer, pattern);
    return NULL;
}
