#include "loop/early_loads.h"

#include "base/integer.h"

/* Each takes a register until it is used. */
enum { MOST_VALUES_IN_FLIGHT = 48 };

static bool is_load(const Node *node) {
    return node->code == LOOP_LOAD || node->code == LOOP_GATHER;
}

static bool is_masked(const Node *load) {
    return load->operand_count > (load->code == LOOP_LOAD ? 1 : 2);
}

static bool may_move(const Node *node) {
    return code_is_pure(node->code) || is_load(node) || node->code == LOOP_GET ||
           node->code == LOOP_SET;
}

static const Node *changed_by(const Node *node) {
    return node->code == LOOP_SET ? node->operands[0] : node;
}

/* `waits` has, by node, how many loads in a row its value waits for within the run. */
static void order_run(Context *context, Node **nodes, int count, int *waits) {
    int *rounds = NEW_ARRAY(context, int, count), last = 0;
    for (int i = 0; i < count; i++) {
        for (int k = 0; k < nodes[i]->operand_count; k++)
            rounds[i] = (int)larger(rounds[i], waits[nodes[i]->operands[k]->id]);
        waits[changed_by(nodes[i])->id] = rounds[i] + is_load(nodes[i]);
        last = (int)larger(last, rounds[i]);
    }
    Node **before = (Node **)duplicate(context, (void *)nodes, (size_t)count, sizeof *nodes);
    for (int round = 0; round <= last; round++)
        for (int i = 0; i < count; i++)
            if (rounds[i] == round)
                *nodes++ = before[i];
    for (int i = 0; i < count; i++)
        waits[changed_by(before[i])->id] = 0;
}

static void order_block(Context *context, Block *block, int *waits) {
    for (int first = 0, end; block && first < block->nodes.count; first = end + (end == first)) {
        Node **nodes = block->nodes.items;
        int values = 0, masked = 0;
        for (end = first; end < block->nodes.count && may_move(nodes[end]); end++) {
            if (!is_load(nodes[end]))
                continue;
            if (values >= MOST_VALUES_IN_FLIGHT)
                break;
            values += nodes[end]->kind.lanes;
            masked += is_masked(nodes[end]);
        }
        if (masked > 1)
            order_run(context, nodes + first, end - first, waits);
        for (int side = 0; end == first && side < 2; side++)
            order_block(context, nodes[first]->bodies[side], waits);
    }
}

void start_loads_early(Context *context, Routine *kernel) {
    order_block(context, kernel->body, NEW_ARRAY(context, int, kernel->node_count));
}
