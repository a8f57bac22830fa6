/* Float weights that are made from small codes, without converting each: a code is masked where it
 * lies in a word, or four are looked up at once. */
#include "plan/decode/product.h"

#include "base/integer.h"

/* The integer or the table's entry that a float weight is made from, where it first differs from
 * another; or NULL. */
static Term *code_of(const Term *weight, const Term *other) {
    if (weight->kind == TERM_LOOKUP && weight->type == TYPE_F32)
        return (Term *)weight;
    if (weight->kind != TERM_OPERATION || other->kind != TERM_OPERATION ||
        weight->code != other->code || weight->type != TYPE_F32)
        return NULL;
    for (int i = 0; i < weight->count; i++) {
        Term *from = weight->operands[i];
        if (from != other->operands[i])
            return weight->code == OP_CONVERT && from->type == TYPE_I32
                       ? from
                       : code_of(from, other->operands[i]);
    }
    return NULL;
}

static Term *with_float(Graph *graph, Term *weight, const Term *code, Term *converted) {
    if (weight == code)
        return converted;
    if (weight->kind != TERM_OPERATION || weight->type != TYPE_F32)
        return weight;
    if (weight->code == OP_CONVERT)
        return weight->operands[0] == code ? converted : weight;
    Term pattern = *weight, *operands[3] = {0};
    pattern.operands = operands;
    for (int i = 0; i < weight->count; i++)
        operands[i] = with_float(graph, weight->operands[i], code, converted);
    return make_term(graph, pattern);
}

static Term *float_term(Graph *graph, Term *word, Bits mask, int64_t offset) {
    return make_term(graph, (Term){TERM_FLOAT, TYPE_F32, .bits = mask, .count = 2,
                                   .operands = (Term *[]){word, integer_term(graph, offset)},
                                   .range = type_range(TYPE_F32)});
}

/* If a code is a constant plus a run of bits in one byte: the lowest of them. Else 0. */
static Literal start_of_run(Term *code, int *width) {
    peel_constant(&code);
    const Literal *field = code->field;
    if (!field || field[0] <= LITERAL_ONE || field[0] & 1)
        return 0;
    for (*width = 1;
         literal_bit(field[0]) % 8 + *width < 8 && field[*width] == field[0] + 2 * *width;)
        ++*width;
    for (int bit = *width; bit < FIELD_BITS; bit++)
        if (field[bit] != LITERAL_ZERO)
            return 0;
    return field[0];
}

/* Codes at the same place in halves of words share their masks. */
static int place_in_half(const Term *code) {
    int width;
    return literal_bit(start_of_run((Term *)code, &width)) % 16;
}

/* Makes each float straight from the word that holds its code, if all are such runs in whole words.
 */
static bool convert_in_place(Graph *graph, Term *const *codes, Term **floats, int count) {
    Literal first = INT32_MAX, last = 0;
    int width = 0;
    for (int k = 0; k < count; k++) {
        first = (Literal)smaller(first, start_of_run(codes[k], &width));
        last = (Literal)larger(last, start_of_run(codes[k], &width));
    }
    int start = literal_bit(first) / 8 * 8;
    if (!first || !fits_type(range_of_all(codes, count), TYPE_I16) ||
        literal_record(first) != literal_record(last) || (literal_bit(last) - start) % 32 < 24)
        return false;
    for (int k = 0; k < count; k++) {
        Term *code = codes[k];
        int bit = literal_bit(start_of_run(code, &width)) - start;
        Literal literals[FIELD_BITS] = {0};
        for (int i = 0; i < 32; i++)
            literals[i] = memory_literal(literal_record(first), start + bit / 32 * 32 + i);
        floats[k] = float_term(graph, field_term(graph, literals, TYPE_I32),
                               (((Bits)1 << width) - 1) << bit % 32, peel_constant(&code));
    }
    return true;
}

static void look_up_by_fours(Graph *graph, Term *const *codes, Term **floats) {
    Term *indexes[4], *table = codes[0]->operands[1];
    for (int i = 0; i < 4; i++) {
        if (codes[i]->type != TYPE_F32 || codes[i]->operands[1] != table ||
            table->count > SHUFFLED_ENTRIES)
            return;
        indexes[i] = codes[i]->operands[0];
    }
    Term *operands[] = {word_term(graph, indexes, 4), table};
    for (int i = 0; i < 4; i++)
        floats[i] = make_term(graph, (Term){TERM_ENTRY, TYPE_F32, .bits = (Bits)i, .count = 2,
                                            .operands = operands, .range = table->range});
}

/* Makes floats from a word of four codes, where those fit bytes. */
static void convert_by_fours(Graph *graph, Term *const *codes, Term **floats) {
    if (codes[0]->type == TYPE_F32) {
        look_up_by_fours(graph, codes, floats);
        return;
    }
    Interval range = range_of_all(codes, 4);
    int64_t offset = fits_type(range, TYPE_U8) ? 0 : range.low;
    if (!fits_type(range, TYPE_I16) || range.high - offset > UINT8_MAX)
        return;
    Term *bytes[4];
    for (int i = 0; i < 4; i++)
        bytes[i] = offset_term(graph, codes[i], -offset);
    for (int i = 0; i < 4; i++)
        floats[i] = float_term(graph, word_term(graph, bytes, 4), (Bits)UINT8_MAX << 8 * i, offset);
}

/* The most bits that an f32 needs, if it is a product of integers and halves; or more than any has.
 * Two halves are far from overflowing or underflowing. */
static int significant_bits(const Term *term, int depth) {
    enum { TOO_MANY = 64 };
    if (term->kind != TERM_OPERATION || term->type != TYPE_F32 || !depth)
        return TOO_MANY;
    const Term *from = term->operands[0];
    if (term->code == OP_MULTIPLY)
        return significant_bits(from, depth - 1) + significant_bits(term->operands[1], depth - 1);
    if (term->code != OP_CONVERT || (from->type != TYPE_F16 && from->type != TYPE_I32))
        return TOO_MANY;
    return from->type == TYPE_F16
               ? fraction_bits(TYPE_F16) + 1
               : 64 - __builtin_clzll((Bits)larger(from->range.high, -from->range.low) | 1);
}

/* Prep fuses no difference; but `code * scale - least` has no rounding to lose. */
static Term *fuse_exact_product(Graph *graph, Term *weight) {
    enum { DEPTH = 4 };
    if (weight->kind != TERM_OPERATION || weight->code != OP_SUBTRACT)
        return weight;
    Term *product = weight->operands[0], *least = weight->operands[1];
    if (product->kind != TERM_OPERATION || product->code != OP_MULTIPLY ||
        significant_bits(product, DEPTH) > fraction_bits(TYPE_F32) + 1)
        return weight;
    Term *negated = operation_term(graph, OP_NEGATE, TYPE_F32, TYPE_F32, &least);
    return operation_term(graph, OP_MULTIPLY_ADD, TYPE_F32, TYPE_F32,
                          (Term *[]){product->operands[0], product->operands[1], negated});
}

void convert_codes(Graph *graph, Term **rows, Term **weights, int count, bool any_order) {
    Term **codes = NEW_ARRAY(graph->context, Term *, 3 * count), **floats = codes + count,
         **rests = floats + count;
    for (int k = 0; k < count; k++)
        weights[k] = fuse_exact_product(graph, weights[k]);
    for (int k = 0; k < count; k++) {
        codes[k] = count % 4 ? NULL : code_of(weights[k], weights[k ^ 1]);
        if (!codes[k] || codes[k]->varies != BY_COLUMN)
            return;
        rests[k] = with_float(graph, weights[k], codes[k], constant_term(graph, TYPE_F32, 0));
    }
    bool in_place = count && convert_in_place(graph, codes, floats, count);
    int (*key)(const Term *) = in_place ? place_in_half : place_in_byte;
    for (int i = 1; any_order && i < count; i++) {
        for (int k = i; k % WINDOW && rests[k] == rests[k - 1] && key(codes[k]) < key(codes[k - 1]);
             k--) {
            swap_terms(rows, weights, k, k - 1);
            swap_terms(codes, floats, k, k - 1);
        }
    }
    for (int k = 0; k < count; k++) {
        if (!in_place && k % 4 == 0)
            convert_by_fours(graph, codes + k, floats + k);
        if (floats[k])
            weights[k] = with_float(graph, weights[k], codes[k], floats[k]);
    }
}
