/* Integers that step evenly from lane to lane, which are computed as one scalar. */
#include "lower/core.h"

Node *spread(Lowering *lowering, Lanes value, int lanes) {
    Writer *writer = lowering->writer;
    Node *node = put_splat(writer, value.node, lanes);
    if (!value.step || lanes == 1)
        return node;
    Node *index = PUT(writer, LOOP_LANE_INDEX, node->kind, NULL);
    return put_binary(writer, LOOP_ADD, node, put_with(writer, LOOP_MULTIPLY, index, value.step));
}

Node *settle(Lowering *lowering, Lanes value, int lanes) {
    return value.step ? spread(lowering, value, lanes) : value.node;
}

Lanes combine_lanes(Lowering *lowering, Code code, Lanes a, Lanes b, int lanes) {
    Writer *writer = lowering->writer;
    if (a.node->kind.lanes == 1 && b.node->kind.lanes == 1) {
        Node *first = put_binary(writer, code, a.node, b.node);
        Bits left = (Bits)a.step, right = (Bits)b.step;
        int64_t factor;
        if (code != LOOP_MULTIPLY)
            return (Lanes){first, (int64_t)(code == LOOP_ADD ? left + right : left - right)};
        if (!left && !right)
            return uniform(first);
        if ((!right && known_integer(b.node, &factor)) || (!left && known_integer(a.node, &factor)))
            return (Lanes){first, (int64_t)((left + right) * (Bits)factor)};
    }
    return uniform(
        put_binary(writer, code, settle(lowering, a, lanes), settle(lowering, b, lanes)));
}

Lanes scale_lanes(Lowering *lowering, Lanes a, int64_t factor, int lanes) {
    Node *constant = put_integer(lowering->writer, a.node->kind.element, factor);
    return combine_lanes(lowering, LOOP_MULTIPLY, a, uniform(constant), lanes);
}

Lanes shift_lanes(Lowering *lowering, Lanes a, int64_t amount) {
    return (Lanes){put_with(lowering->writer, LOOP_ADD, a.node, amount), a.step};
}

Lanes convert_lanes(Lowering *lowering, Lanes a, ElementType type) {
    return (Lanes){put_convert(lowering->writer, a.node, type), a.step};
}

Node *lanes_below(Lowering *lowering, Lanes index, Node *limit, int lanes) {
    Writer *writer = lowering->writer;
    ElementType type = integer_type(element_bytes(index.node->kind.element), false);
    return put_binary(writer, LOOP_LESS, put_retype(writer, settle(lowering, index, lanes), type),
                      put_convert(writer, limit, type));
}
