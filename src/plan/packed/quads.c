/* Sharing a contraction among the four threads of a quad. They run the same code, so their weights
 * must be alike but for where their bits lie, as those from neighbouring words mostly are. */
#include "plan/decode/product.h"
#include "plan/packed/planner.h"

#include <stdlib.h>

enum { WORD_BITS = 32 };

/* The first bit of memory that a weight has and its neighbour has not: a code's, not a scale's. */
static Literal own_literal(const Term *weight, const Term *other) {
    for (int bit = 0; weight->kind == TERM_FIELD && bit < FIELD_BITS; bit++)
        if (weight->field[bit] > LITERAL_ONE)
            return weight->field[bit];
    for (int i = 0; i < weight->count && weight->varies & BY_COLUMN; i++) {
        const Term *beside = other && other->count == weight->count ? other->operands[i] : NULL;
        if (weight->operands[i] != beside && weight->operands[i]->varies & BY_COLUMN)
            return own_literal(weight->operands[i], beside);
    }
    return other ? own_literal(weight, NULL) : LITERAL_ZERO; /* they may have one code */
}

/* In bits, as if each column's items followed one another. */
static int64_t position_of(const PackedLoop *loop, Literal literal) {
    if (literal == LITERAL_ZERO)
        return 0;
    const BitSource *source = &loop->sources.items[literal_record(literal)];
    int64_t item_bits = 8L * loop->streams.items[source->stream].item_bytes;
    return ((int64_t)source->stream << WORD_BITS) + source->line * item_bits + literal_bit(literal);
}

static Product *sort_products(PackedLoop *loop, const Product *products, int count) {
    Product *sorted = NEW_ARRAY(loop->plan->context, Product, count);
    for (int i = 0; i < count; i++) {
        Product product = products[i];
        const Term *other = count > 1 ? products[i ? i - 1 : 1].weight : NULL;
        product.position = position_of(loop, own_literal(product.weight, other));
        int at = i;
        for (; at && sorted[at - 1].position > product.position; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = product;
    }
    return sorted;
}

Product *deal_products(PackedLoop *loop, const Product *products, int count, int in_word,
                       Term *zero, int *each) {
    const Product *sorted = sort_products(loop, products, count);
    int lanes = QUAD / loop->quad_rounds, share = (int)divide_up(count, lanes), run = 1;
    while (run < count && sorted[run].position < sorted[0].position / 8 * 8 + WORD_BITS)
        run++;
    run = count % (lanes * run) ? share : run;
    /* Codes come out of a word together if they lie at the same place in its bytes. */
    int apart = run % in_word ? 1 : run / in_word;
    *each = (int)round_up(share, 2L * in_word);
    Product *dealt = NEW_ARRAY(loop->plan->context, Product, (size_t)lanes * *each);
    for (int i = 0; i < lanes * *each; i++)
        dealt[i] = (Product){.row = zero, .weight = zero};
    for (int i = 0; i < count; i++) {
        int within = i % run, lane = i / run % lanes;
        dealt[lane * *each + i / run / lanes * run + within % apart * in_word + within / apart] =
            sorted[i];
    }
    return dealt;
}

Term *by_lane_term(Graph *graph, Term *const *terms) {
    if (terms[0]->kind == TERM_CONSTANT && terms[0] == terms[1] && terms[0] == terms[2] &&
        terms[0] == terms[3])
        return terms[0];
    return make_term(graph, (Term){TERM_BY_LANE, terms[0]->type, .count = QUAD,
                                   .operands = (Term **)terms, .range = range_of_all(terms, QUAD)});
}

/* The first thread's literal, from a source that takes the others to theirs; or -1. */
static Literal merge_literals(PackedLoop *loop, Term *const *terms, int bit) {
    Literal first = terms[0]->field[bit];
    BitSource merged = {0};
    if (first > LITERAL_ONE)
        merged = loop->sources.items[literal_record(first)];
    for (int lane = 1; lane < QUAD; lane++) {
        Literal own = terms[lane]->field[bit];
        if (own == first)
            continue;
        if (own <= LITERAL_ONE || first <= LITERAL_ONE || (own ^ first) & 1)
            return -1;
        const BitSource *source = &loop->sources.items[literal_record(own)];
        if (source->stream != merged.stream)
            return -1;
        merged.lane_lines[lane] = source->line - merged.line;
        merged.lane_bits[lane] = literal_bit(own) - literal_bit(first);
    }
    return first <= LITERAL_ONE
               ? first
               : memory_literal(source_number(loop, merged), literal_bit(first)) | (first & 1);
}

static Term *merge_alike(PackedLoop *loop, Term *const *terms) {
    Graph *graph = &loop->decoding.graph;
    Term pattern = *terms[0];
    if (pattern.kind == TERM_FIELD) {
        Literal literals[FIELD_BITS];
        for (int bit = 0; bit < FIELD_BITS; bit++)
            if ((literals[bit] = merge_literals(loop, terms, bit)) < 0)
                return NULL;
        return field_term(graph, literals, pattern.type);
    }
    pattern.operands = NEW_ARRAY(graph->context, Term *, pattern.count);
    pattern.range = range_of_all(terms, QUAD);
    pattern.unwrapped = NULL;
    for (int i = 0; i < pattern.count; i++) {
        Term *operands[QUAD];
        for (int lane = 0; lane < QUAD; lane++) {
            const Term *first = terms[0]->operands[i];
            operands[lane] = terms[lane]->operands[i];
            if (operands[lane]->type != first->type ||
                (first->kind == TERM_TABLE && operands[lane] != first))
                return NULL;
        }
        pattern.operands[i] = merge_lanes(loop, operands);
    }
    return make_term(graph, pattern);
}

Term *merge_lanes(PackedLoop *loop, Term *const *terms) {
    const Term *first = terms[0];
    bool same = true, alike = first->kind == TERM_FIELD || first->kind == TERM_OPERATION ||
                              first->kind == TERM_LOOKUP || first->kind == TERM_LOAD;
    for (int lane = 1; lane < QUAD; lane++) {
        same = same && terms[lane] == first;
        alike = alike && terms[lane]->kind == first->kind && terms[lane]->code == first->code &&
                terms[lane]->type == first->type && terms[lane]->tensor == first->tensor;
    }
    Term *merged =
        same ? terms[0] : table_get(&loop->merged, (const void *)terms, QUAD * sizeof(Term *));
    if (merged)
        return merged;
    merged = alike ? merge_alike(loop, terms) : NULL;
    merged = merged ? merged : by_lane_term(&loop->decoding.graph, terms);
    table_put(loop->plan->context, &loop->merged, (const void *)terms, QUAD * sizeof(Term *),
              merged);
    return merged;
}
