/* A product of floats with one row, in default math. What a run of weights shares leaves the sum:
 *
 *     sum of x * (code * scale)  =  scale * sum of x * code
 *
 * and the rest is added in several chains side by side. An offset stays in the weights: times the
 * sum of x, it would turn an infinite x into NaN. */
#include "plan/decode/product.h"

#include "base/integer.h"

enum { CHAINS = 4, SHORTEST_CHAIN = 8 };

/* A weight as core * scale; the scale may be NULL. */
typedef struct {
    Term *core, *scale;
} Parts;

/* The only operand in which two such operations differ, or -1. */
static int differing_operand(const Term *a, const Term *b, Opcode code) {
    int found = -1;
    if (a->kind != TERM_OPERATION || b->kind != TERM_OPERATION || a->code != code ||
        b->code != code)
        return -1;
    for (int i = 0; i < a->count; i++) {
        if (a->operands[i] != b->operands[i] && found >= 0)
            return -1;
        found = a->operands[i] != b->operands[i] ? i : found;
    }
    return found;
}

/* By what it has in common with another weight. */
static Parts parts_of(Graph *graph, Term *weight, Term *other) {
    ElementType type = weight->type;
    Parts parts = {.core = weight};
    for (int side; (side = differing_operand(parts.core, other, OP_MULTIPLY)) >= 0;) {
        Term *factor = parts.core->operands[!side];
        parts.scale =
            parts.scale ? binary_term(graph, OP_MULTIPLY, type, parts.scale, factor) : factor;
        parts.core = parts.core->operands[side];
        other = other->operands[side];
    }
    return parts;
}

/* How many of the first have the same scale. */
static int run_length(const Parts *parts, int count) {
    int run = 1;
    while (run < count && parts[run].scale == parts[0].scale)
        run++;
    return run;
}

static Term *chained_product(Graph *graph, const ProductRules *rules, ElementType type, Term **rows,
                             Term **weights, int count) {
    Term *chains[CHAINS] = {0};
    int used = (int)smaller(rules->cpu->splits_vectors ? CHAINS / 2 : CHAINS,
                            divide_up(count, SHORTEST_CHAIN));
    if (type == TYPE_F32 && rules->apart)
        convert_codes(graph, rules, rows, weights, count);
    for (int k = 0; k < count; k++) {
        Term *sum = chains[k % used];
        /* It is mixed even if the result has no axis for the one row, so that the row is staged. */
        chains[k % used] =
            make_term(graph, (Term){TERM_OPERATION, type, sum ? OP_MULTIPLY_ADD : OP_MULTIPLY,
                                    .count = sum ? 3 : 2, .varies = BY_BOTH,
                                    .operands = (Term *[]){rows[k], weights[k], sum},
                                    .range = type_range(type)});
    }
    for (; used > 1; used = (used + 1) / 2)
        for (int i = 0; i < used / 2; i++)
            chains[i] = binary_term(graph, OP_ADD, type, chains[i], chains[used - 1 - i]);
    return chains[0];
}

Term *add_in_chains(Graph *graph, const ProductRules *rules, ElementType type, Term *sum,
                    Term **rows, Term **weights, int count) {
    Parts *parts = NEW_ARRAY(graph->context, Parts, count);
    for (int k = 0; k < count; k++)
        parts[k] = parts_of(graph, weights[k], weights[(k ^ 1) < count ? k ^ 1 : k - 1]);
    for (int first = 0, run; first < count; first += run) {
        run = run_length(parts + first, count - first);
        for (int k = first; k < first + run; k++) {
            parts[k] = run < SHORTEST_CHAIN ? (Parts){.core = weights[k]} : parts[k];
            weights[k] = parts[k].core;
        }
    }
    for (int first = 0, run; first < count; first += run) {
        run = run_length(parts + first, count - first);
        Term *product = chained_product(graph, rules, type, rows + first, weights + first, run);
        sum = parts[first].scale ? plus_product(graph, type, sum, product, parts[first].scale)
                                 : binary_term(graph, OP_ADD, type, sum, product);
    }
    return sum;
}
