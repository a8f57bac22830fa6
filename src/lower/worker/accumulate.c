/* The arithmetic on a contraction's accumulators that is more than a multiply-add. */
#include "lower/worker/worker.h"

/* Modulo 2^64 a product is that of the low halves, plus the two mixed ones shifted up. Those two
 * take one 32-bit multiplication of the whole vector, and are summed apart until the end. */
Node *add_halved(Writer *writer, Node *a, Node *b, Node *sum, Node *mixed) {
    Kind halves = mixed->kind;
    int picks[MAX_LANES];
    for (int lane = 0; lane < halves.lanes; lane++)
        picks[lane] = lane ^ 1;
    Node *swapped = put_bitcast(writer, a, halves);
    swapped = put_shuffle(writer, swapped, swapped, halves.lanes, picks);
    Node *both = put_binary(writer, LOOP_MULTIPLY, swapped, put_bitcast(writer, b, halves));
    put_set(writer, mixed, put_binary(writer, LOOP_ADD, put_get(writer, mixed), both));
    return put_binary(writer, LOOP_ADD, sum,
                      put_binary(writer, LOOP_MULTIPLY, put_with(writer, LOOP_AND, a, UINT32_MAX),
                                 put_with(writer, LOOP_AND, b, UINT32_MAX)));
}

Node *join_halved(Writer *writer, Node *sum, Node *mixed) {
    Node *pairs = put_bitcast(writer, put_get(writer, mixed), sum->kind);
    Node *high = put_binary(writer, LOOP_ADD, put_with(writer, LOOP_SHIFT_LEFT, pairs, 32),
                            put_with(writer, LOOP_AND, pairs, ~(int64_t)UINT32_MAX));
    return put_binary(writer, LOOP_ADD, sum, high);
}

Node *put_dot(Writer *writer, const char *unit, Node *a, Node *b, Node *sum) {
    return put_node(writer, (Node){.code = LOOP_DOT,
                                   .kind = sum->kind,
                                   .operand_count = 3,
                                   .operands = (Node *[]){a, b, sum},
                                   .name = unit});
}

/* A 16-bit sum is widened at once. */
Node *add_by_unit(Writer *writer, const Contraction *plan, Node *a, Node *b, Node *sum) {
    Kind words = vector_kind(TYPE_I32, plan->lanes);
    Node *left = put_bitcast(writer, plan->swapped ? b : a, words);
    Node *right = put_bitcast(writer, plan->swapped ? a : b, words);
    if (plan->unit->sum != TYPE_I16)
        return put_dot(writer, plan->unit->name, left, right, sum);
    Node *halves = put_dot(writer, plan->unit->name, left, right, put_constant(writer, words, 0));
    return put_dot(writer, plan->unit[1].name, halves, put_constant(writer, words, 0x10001), sum);
}

/* Each of a and b holds `count` sums, spread over equal runs of its lanes. The result holds both
 * lots over half as many lanes each; with b NULL it is half as wide. Whatever the block's shape,
 * each sum adds its lanes in the same order. */
static Node *fold_sums(Worker *worker, Node *a, Node *b, int count) {
    int lanes = a->kind.lanes, run = lanes / count, width = b ? lanes : lanes / 2;
    int picks[2][MAX_LANES];
    for (int lane = 0; lane < width; lane++) {
        picks[0][lane] = lane / (run / 2) * run + lane % (run / 2);
        picks[1][lane] = picks[0][lane] + run / 2;
    }
    Node *low = put_shuffle(worker->writer, a, b ? b : a, width, picks[0]);
    Node *high = put_shuffle(worker->writer, a, b ? b : a, width, picks[1]);
    return put_binary(worker->writer, LOOP_ADD, low, high);
}

int sum_lanes(Worker *worker, Node **vectors, int total) {
    int count = 1;
    while (count < vectors[0]->kind.lanes) {
        if (total == 1) {
            vectors[0] = fold_sums(worker, vectors[0], NULL, count);
            continue;
        }
        for (int i = 0; i < total; i += 2)
            vectors[i / 2] =
                fold_sums(worker, vectors[i], vectors[i + 1 < total ? i + 1 : i], count);
        total = (total + 1) / 2;
        count *= 2;
    }
    return count;
}
