/* A product of floats with one row, in default math. What a run of weights shares leaves the sum:
 *
 *     sum of x * (code * scale + offset)  =  scale * sum of x * code  +  offset * sum of x
 *
 * and the rest is added in several chains side by side. Two shortcuts need ordinary activations,
 * which are 0 or between 2 ** -64 and 2 ** 64 in size. An offset that leaves the sum would turn an
 * infinite one into NaN, and scaling (floats.c) would cost a tiny one its last bits. */
#include "plan/decode/product.h"

#include "base/integer.h"

enum { CHAINS = 4, SHORTEST_CHAIN = 8 };

/* A weight as core * scale + offset; the last two may be NULL. */
typedef struct {
    Term *core, *scale, *offset;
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

/* By what it has in common with another weight. An offset counts only beside a scale, where the
 * kernel's own rounding is as coarse as that of the two sums. */
static Parts parts_of(Graph *graph, Term *weight, Term *other, bool takes_offset) {
    ElementType type = weight->type;
    Parts parts = {.core = weight};
    Opcode code = weight->code;
    bool adds = takes_offset && (code == OP_ADD || code == OP_SUBTRACT || code == OP_MULTIPLY_ADD);
    int side = adds ? differing_operand(weight, other, code) : -1;
    if (side == 0 || (side == 1 && code != OP_SUBTRACT)) {
        Term *shared = weight->operands[!side];
        parts.core = weight->operands[side];
        other = other->operands[side];
        parts.scale = code == OP_MULTIPLY_ADD ? shared : NULL;
        parts.offset = code == OP_MULTIPLY_ADD ? weight->operands[2]
                       : code == OP_ADD        ? shared
                                        : operation_term(graph, OP_NEGATE, type, type, &shared);
    }
    while ((side = differing_operand(parts.core, other, OP_MULTIPLY)) >= 0) {
        Term *factor = parts.core->operands[!side];
        parts.scale =
            parts.scale ? binary_term(graph, OP_MULTIPLY, type, parts.scale, factor) : factor;
        parts.core = parts.core->operands[side];
        other = other->operands[side];
    }
    return parts.scale ? parts : (Parts){.core = weight};
}

/* How many of the first have the same scale and offset. */
static int run_length(const Parts *parts, int count) {
    int run = 1;
    while (run < count && parts[run].scale == parts[0].scale &&
           parts[run].offset == parts[0].offset)
        run++;
    return run;
}

static Term *chained_product(Graph *graph, const ProductRules *rules, ElementType type, Term **rows,
                             Term **weights, int count) {
    Term *chains[CHAINS] = {0};
    int used = (int)smaller(rules->cpu->splits_vectors ? CHAINS / 2 : CHAINS,
                            divide_up(count, SHORTEST_CHAIN));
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

static Term *compare_size(Graph *graph, Opcode code, Term *row, float size) {
    Term *operands[] = {operation_term(graph, OP_ABS, TYPE_F32, TYPE_F32, &row),
                        constant_term(graph, TYPE_F32, f32_as_bits(size))};
    return operation_term(graph, code, TYPE_F32, TYPE_BOOL, operands);
}

/* How many are not ordinary. */
static Term *count_unusual(Graph *graph, Term *const *rows, int count) {
    Term **flags = NEW_ARRAY(graph->context, Term *, count);
    for (int k = 0; k < count; k++) {
        Term *tiny =
            binary_term(graph, OP_XOR, TYPE_BOOL, compare_size(graph, OP_LESS, rows[k], 0x1p-64F),
                        compare_size(graph, OP_EQUAL, rows[k], 0));
        Term *ordinary = binary_term(graph, OP_XOR, TYPE_BOOL, tiny,
                                     compare_size(graph, OP_LESS, rows[k], 0x1p64F));
        flags[k] =
            convert_term(graph, operation_term(graph, OP_NOT, TYPE_BOOL, TYPE_BOOL, &ordinary),
                         TYPE_BOOL, TYPE_I32);
    }
    return sum_term(graph, flags, count);
}

/* The parts of each weight. A short run stays whole. */
static Parts *split_weights(Graph *graph, Term *const *weights, int count, bool takes_offsets) {
    Parts *parts = NEW_ARRAY(graph->context, Parts, count);
    for (int k = 0; k < count; k++)
        parts[k] =
            parts_of(graph, weights[k], weights[(k ^ 1) < count ? k ^ 1 : k - 1], takes_offsets);
    for (int first = 0, run; first < count; first += run) {
        run = run_length(parts + first, count - first);
        for (int k = first; run < SHORTEST_CHAIN && k < first + run; k++)
            parts[k] = (Parts){.core = weights[k]};
    }
    return parts;
}

Term *add_in_chains(Graph *graph, const ProductRules *rules, ElementType type, Term *sum,
                    Term *const *rows, Term *const *weights, int count) {
    bool converts = type == TYPE_F32 && rules->apart, shortcuts = false;
    const Parts *parts = split_weights(graph, weights, count, converts && rules->unusual);
    Term **factors = duplicate(graph->context, rows, count, sizeof *rows);
    Term **cores = NEW_ARRAY(graph->context, Term *, count);
    for (int k = 0; k < count; k++)
        cores[k] = parts[k].core;
    for (int first = 0, run; first < count; first += run) {
        run = run_length(parts + first, count - first);
        if (parts[first].offset) {
            Term *total =
                make_term(graph, (Term){TERM_SUM, type, .count = run, .operands = factors + first,
                                        .range = type_range(type)});
            sum = plus_product(graph, type, sum, parts[first].offset, total);
            shortcuts = true;
        }
        shortcuts |= converts && convert_codes(graph, rules, factors + first, cores + first, run);
        Term *product = chained_product(graph, rules, type, factors + first, cores + first, run);
        sum = parts[first].scale ? plus_product(graph, type, sum, product, parts[first].scale)
                                 : binary_term(graph, OP_ADD, type, sum, product);
    }
    if (shortcuts) {
        Term *more = count_unusual(graph, rows, count), **unusual = rules->unusual;
        *unusual = *unusual ? binary_term(graph, OP_ADD, TYPE_I32, *unusual, more) : more;
    }
    return sum;
}
