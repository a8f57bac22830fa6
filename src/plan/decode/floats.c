/* Float weights that are made from small codes, in the fewest instructions that give them exactly:
 *
 *     a vector holds 16 entries    a shift, and a lookup by the four bits round the code
 *     in place, or in a word of    a mask that leaves the code under an exponent, and a subtraction
 *       four assembled bytes       or a mask and a conversion, if the other factor takes the power
 *                                  of two that is left over
 *     a table of floats            its bytes are looked up for four codes at once
 *     an 8-bit float               the four in a word are widened at once */
#include "plan/decode/product.h"

#include "base/integer.h"

#include <math.h>

enum { NIBBLE_BITS = 4, DEEPEST_CODE = 8, DEEPEST_WEIGHT = 8 };

/* The weights of a product, and for each the code that it is made from and that as a float. */
typedef struct {
    Graph *graph;
    Term **rows, **weights, **codes, **floats;
    int count;
    bool scales; /* a float may be its code times a power of two, which its row then loses */
    bool scaled;
} Conversion;

static bool is_float_operation(const Term *term) {
    return term->kind == TERM_OPERATION && is_float(term->type);
}

/* The integer, 8-bit float or table's entry that a float weight is made from, where it first
 * differs from another; or NULL. */
static Term *code_of(const Term *weight, const Term *other, int depth) {
    if (weight->kind == TERM_LOOKUP && weight->type == TYPE_F32)
        return (Term *)weight;
    if (!depth || !is_float_operation(weight) || !is_float_operation(other) ||
        weight->code != other->code)
        return NULL;
    for (int i = 0; i < weight->count; i++) {
        Term *from = weight->operands[i];
        bool converts = weight->code == OP_CONVERT && weight->type == TYPE_F32 &&
                        (from->type == TYPE_I32 || is_byte_float(from->type));
        if (from != other->operands[i])
            return converts ? from : code_of(from, other->operands[i], depth - 1);
    }
    return NULL;
}

static Term *with_float(Graph *graph, Term *weight, const Term *code, Term *converted, int depth) {
    bool converts =
        is_float_operation(weight) && weight->code == OP_CONVERT && weight->operands[0] == code;
    if (weight->type == TYPE_F32 && (weight == code || converts))
        return converted;
    if (!depth || !is_float_operation(weight))
        return weight;
    Term pattern = *weight, *operands[MOST_OPERANDS] = {0};
    pattern.operands = operands;
    for (int i = 0; i < weight->count; i++)
        operands[i] = with_float(graph, weight->operands[i], code, converted, depth - 1);
    return make_term(graph, pattern);
}

/* A code that is a constant plus neighbouring bits of one byte, some of them inverted. */
typedef struct {
    int record, bit, width; /* a width of 0 if it is no such code */
    uint32_t inverted;
    int64_t offset;
} Run;

static Run run_of(Graph *graph, Term *code) {
    Run run = {.offset = fits_type(code->range, TYPE_I16) ? peel_constant(&code) : 0};
    if (!code->field || !fits_type(code->range, TYPE_I16))
        return run;
    if (code->range.low < 0) {
        run.offset += code->range.low;
        code = offset_term(graph, code, -code->range.low);
    }
    const Literal *field = code->field;
    if (!field || field[0] <= LITERAL_ONE)
        return run;
    run.record = literal_record(field[0]);
    run.bit = literal_bit(field[0]);
    for (; run.bit % 8 + run.width < 8 && field[run.width] / 2 == field[0] / 2 + run.width;
         run.width++)
        run.inverted |= (uint32_t)(field[run.width] & 1) << run.width;
    for (int bit = run.width; bit < FIELD_BITS; bit++)
        if (field[bit] != LITERAL_ZERO)
            return (Run){0};
    return run;
}

/* `width` bits of a record from `first` on, of which those in `inverted` are. */
static Term *record_bits(Graph *graph, int record, int first, int width, uint32_t inverted) {
    Literal literals[FIELD_BITS] = {0};
    for (int i = 0; i < width; i++)
        literals[i] = memory_literal(record, first + i) ^ (Literal)(inverted >> i & 1);
    return field_term(graph, literals, TYPE_I32);
}

static Term *with_integer(Graph *graph, Opcode code, Term *term, int64_t value) {
    return binary_term(graph, code, TYPE_I32, term, integer_term(graph, value));
}

static Term *as_float(Graph *graph, Term *term) {
    return convert_term(graph, term, term->type, TYPE_F32);
}

/* For a CPU that looks up whole lanes. NULL if the code has too many values. */
static Term *entry_for(Graph *graph, Term *code) {
    const Term *table = code->kind == TERM_LOOKUP ? code->operands[1] : NULL;
    Term *index = table ? code->operands[0] : code, *entries[SHUFFLED_ENTRIES];
    Run run = run_of(graph, index);
    int place = run.bit % NIBBLE_BITS;
    bool in_nibble = run.width && place + run.width <= NIBBLE_BITS;
    if (table ? table->count > SHUFFLED_ENTRIES : !in_nibble)
        return NULL;
    int count = in_nibble ? SHUFFLED_ENTRIES : table->count;
    for (int i = 0; i < count; i++) {
        int64_t value =
            in_nibble ? run.offset + ((i >> place & ((1 << run.width) - 1)) ^ run.inverted) : i;
        entries[i] = as_float(graph, table ? table->operands[value] : integer_term(graph, value));
    }
    if (in_nibble)
        index = record_bits(graph, run.record, run.bit - place, NIBBLE_BITS, 0);
    return lookup_term(graph, index, table_term(graph, entries, count));
}

static bool look_up_lanes(Conversion *conversion) {
    for (int k = 0; k < conversion->count; k++)
        if (!(conversion->floats[k] = entry_for(conversion->graph, conversion->codes[k])))
            return false;
    return true;
}

/* The float that is `integer`, which holds code `k` shifted left by `place`. */
static void convert_shifted(Conversion *conversion, int k, Term *integer, int place) {
    Graph *graph = conversion->graph;
    Term *factor = constant_term(graph, TYPE_F32, f32_as_bits(ldexpf(1, -place)));
    conversion->floats[k] = as_float(graph, integer);
    conversion->scaled = true;
    conversion->rows[k] = binary_term(graph, OP_MULTIPLY, TYPE_F32, conversion->rows[k], factor);
}

/* Code `k` is the bits of a word under a mask, plus an offset. */
static void convert_masked(Conversion *conversion, int k, Term *word, uint32_t mask,
                           int64_t offset) {
    Graph *graph = conversion->graph;
    if (!conversion->scales || offset) {
        conversion->floats[k] =
            make_term(graph, (Term){TERM_FLOAT, TYPE_F32, .bits = mask, .count = 2,
                                    .operands = (Term *[]){word, integer_term(graph, offset)},
                                    .range = type_range(TYPE_F32)});
        return;
    }
    int place = __builtin_ctz(mask), down = mask > INT32_MAX ? place : 0;
    if (down)
        word = with_integer(graph, OP_SHIFT_RIGHT, word, down);
    convert_shifted(conversion, k, with_integer(graph, OP_AND, word, mask >> down), place - down);
}

/* Makes each float straight from the word that holds its code, if all are runs in whole words.
 * A code that can be converted as it stands needs fewer masks by fours. */
static bool convert_in_place(Conversion *conversion) {
    Graph *graph = conversion->graph;
    Run first = run_of(graph, conversion->codes[0]);
    int start = first.bit, last = first.bit;
    for (int k = 0; k < conversion->count; k++) {
        Run run = run_of(graph, conversion->codes[k]);
        if (!run.width || run.record != first.record ||
            (conversion->scales && (!run.offset || (run.width == 8 && run.offset == INT8_MIN))))
            return false;
        start = (int)smaller(start, run.bit / 8 * 8);
        last = (int)larger(last, run.bit);
    }
    if ((last - start) % 32 < 24)
        return false;
    for (int k = 0; k < conversion->count; k++) {
        Run run = run_of(graph, conversion->codes[k]);
        int place = (run.bit - start) % 32;
        uint32_t inverted = 0; /* as if the word were full of such codes, so that they share it */
        for (int at = place % run.width; at < 32; at += run.width)
            inverted |= run.inverted << at;
        convert_masked(conversion, k, record_bits(graph, run.record, run.bit - place, 32, inverted),
                       ((1U << run.width) - 1) << place, run.offset);
    }
    return true;
}

static int first_record(const Term *field) {
    for (int bit = 0; bit < FIELD_BITS; bit++)
        if (field->field[bit] > LITERAL_ONE)
            return literal_record(field->field[bit]);
    return -1;
}

/* Whether four codes come from one record by the same steps, so that a word takes them at once. */
static bool are_side_by_side(Term *const *codes, int depth) {
    const Term *first = codes[0];
    bool same = true, alike = depth > 0;
    for (int i = 1; i < 4; i++) {
        same = same && codes[i] == first;
        alike = alike && codes[i]->kind == first->kind && codes[i]->type == first->type &&
                codes[i]->code == first->code &&
                (!first->field || first_record(codes[i]) == first_record(first));
    }
    if (same || !alike || first->kind == TERM_FIELD || first->kind == TERM_CONSTANT)
        return same || alike;
    if (first->kind == TERM_LOOKUP ? first->operands[1]->count > SHUFFLED_ENTRIES
                                   : first->kind != TERM_OPERATION)
        return false;
    for (int k = 0; k < first->count; k++) {
        Term *operands[4];
        for (int i = 0; i < 4; i++)
            operands[i] = codes[i]->operands[k];
        if (!are_side_by_side(operands, depth - 1))
            return false;
    }
    return true;
}

static void look_up_by_fours(Graph *graph, Term *const *codes, Term **floats) {
    Term *indexes[4], *table = codes[0]->operands[1];
    for (int i = 0; i < 4; i++)
        indexes[i] = codes[i]->operands[0];
    Term *operands[] = {word_term(graph, indexes, 4), table};
    for (int i = 0; i < 4; i++)
        floats[i] = make_term(graph, (Term){TERM_ENTRY, TYPE_F32, .bits = (Bits)i, .count = 2,
                                            .operands = operands, .range = table->range});
}

static void widen_by_fours(Graph *graph, Term *const *codes, Term **floats) {
    Term *bytes[4];
    for (int i = 0; i < 4; i++) {
        if (codes[i]->kind != TERM_OPERATION || codes[i]->code != OP_BITCAST ||
            !is_integer(codes[i]->operands[0]->type))
            return;
        bytes[i] = codes[i]->operands[0];
    }
    Term *operands[] = {word_term(graph, bytes, 4), constant_term(graph, codes[0]->type, 0)};
    for (int i = 0; i < 4; i++)
        floats[i] = make_term(graph, (Term){TERM_WIDENED, TYPE_F32, .bits = (Bits)i, .count = 2,
                                            .operands = operands, .range = type_range(TYPE_F32)});
}

/* Signed bytes go to the top of their lanes, and fields to the top of their bytes. */
static void convert_signed(Conversion *conversion, int first, Interval range) {
    Graph *graph = conversion->graph;
    Term *const *codes = conversion->codes + first;
    Term *bytes[4];
    int up = 0;
    for (int i = 0; i < 4; i++) {
        Term *code = codes[i];
        int64_t constant = peel_constant(&code);
        bytes[i] = offset_term(graph, code, constant); /* which a field may absorb */
    }
    while (bytes[0]->field &&
           fits_type((Interval){range.low * (2 << up), range.high * (2 << up)}, TYPE_I8))
        up++;
    for (int i = 0; up && i < 4; i++)
        bytes[i] = with_integer(graph, OP_SHIFT_LEFT, bytes[i], up);
    Term *word = word_term(graph, bytes, 4);
    for (int i = 0; i < 4; i++)
        convert_shifted(
            conversion, first + i,
            make_term(graph, (Term){TERM_TOP_BYTE, TYPE_I32, .bits = (Bits)i, .count = 1,
                                    .operands = &word, .range = type_range(TYPE_I32)}),
            24 + up);
}

/* Makes floats from a word of the four codes from `first` on, where those fit bytes. */
static void convert_by_fours(Conversion *conversion, int first) {
    Graph *graph = conversion->graph;
    Term *const *codes = conversion->codes + first;
    if (!are_side_by_side(codes, DEEPEST_CODE))
        return;
    if (codes[0]->type == TYPE_F32) {
        if (codes[0]->operands[1]->count <= SHUFFLED_ENTRIES)
            look_up_by_fours(graph, codes, conversion->floats + first);
        return;
    }
    if (is_byte_float(codes[0]->type)) {
        widen_by_fours(graph, codes, conversion->floats + first);
        return;
    }
    Interval range = range_of_all(codes, 4);
    if (conversion->scales && range.low < 0 && fits_type(range, TYPE_I8)) {
        convert_signed(conversion, first, range);
        return;
    }
    int64_t offset = fits_type(range, TYPE_U8) ? 0 : range.low;
    if (!fits_type(range, TYPE_I16) || range.high - offset > UINT8_MAX)
        return;
    Term *bytes[4];
    for (int i = 0; i < 4; i++)
        bytes[i] = offset_term(graph, codes[i], -offset);
    uint32_t mask = range.high - offset > INT8_MAX ? UINT8_MAX : INT8_MAX;
    for (int i = 0; i < 4; i++)
        convert_masked(conversion, first + i, word_term(graph, bytes, 4), mask << 8 * i, offset);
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

/* Codes at the same place in halves of words share their masks. */
static int place_in_half(const Term *code) {
    return first_bit(code) % 16;
}

/* Among weights that differ only in their codes. */
static void sort_weights(Conversion *conversion, int (*key)(const Term *)) {
    Graph *graph = conversion->graph;
    Term **codes = conversion->codes,
         **rests = NEW_ARRAY(graph->context, Term *, conversion->count);
    for (int i = 0; i < conversion->count; i++) {
        rests[i] = with_float(graph, conversion->weights[i], codes[i],
                              constant_term(graph, TYPE_F32, 0), DEEPEST_WEIGHT);
        for (int k = i; k % WINDOW && rests[k] == rests[k - 1] && key(codes[k]) < key(codes[k - 1]);
             k--) {
            swap_terms(conversion->rows, conversion->weights, k, k - 1);
            swap_terms(codes, conversion->floats, k, k - 1);
        }
    }
}

static bool convert_all(Graph *graph, const ProductRules *rules, Term **rows, Term **weights,
                        int count) {
    Term **codes = NEW_ARRAY(graph->context, Term *, 2 * count), **floats = codes + count;
    Conversion conversion = {graph, rows, weights, codes, floats, count, .scales = rules->unusual};
    for (int k = 0; k < count; k++) {
        codes[k] = code_of(weights[k], weights[k ^ 1], DEEPEST_WEIGHT);
        if (!codes[k] || codes[k]->varies != BY_COLUMN)
            return false;
        conversion.scales &= weights[k]->code == OP_CONVERT && weights[k]->operands[0] == codes[k];
    }
    if (rules->cpu->vector_bytes / 4 < SHUFFLED_ENTRIES || !look_up_lanes(&conversion)) {
        memset(floats, 0, count * sizeof *floats);
        bool in_place = convert_in_place(&conversion);
        if (!rules->precise)
            sort_weights(&conversion, in_place ? place_in_half : place_in_byte);
        for (int k = 0; !in_place && k < count; k += 4)
            convert_by_fours(&conversion, k);
    }
    for (int k = 0; k < count; k++)
        if (floats[k])
            weights[k] = with_float(graph, weights[k], codes[k], floats[k], DEEPEST_WEIGHT);
    return conversion.scaled;
}

/* Whether an f32 is arithmetic on integers and bf16, so that the low half of any NaN is 0. */
static bool has_short_nans(const Term *term, int depth) {
    if (term->kind == TERM_FLOAT)
        return true;
    if (!depth || !is_float_operation(term))
        return false;
    if (term->code == OP_CONVERT)
        return term->operands[0]->type == TYPE_I32 || term->operands[0]->type == TYPE_BF16;
    bool short_nans = term->code == OP_ADD || term->code == OP_SUBTRACT ||
                      term->code == OP_MULTIPLY || term->code == OP_MULTIPLY_ADD;
    for (int i = 0; i < term->count && short_nans; i++)
        short_nans = has_short_nans(term->operands[i], depth - 1);
    return short_nans;
}

/* A weight that is rounded to bf16 needs no test for NaN if rounding cannot carry out of one. */
static Term *rounded_on_bits(Graph *graph, Term *weight) {
    const Term *narrow =
        is_float_operation(weight) && weight->code == OP_CONVERT ? weight->operands[0] : NULL;
    if (!narrow || narrow->type != TYPE_BF16 || !is_float_operation(narrow) ||
        narrow->code != OP_CONVERT || narrow->operands[0]->type != TYPE_F32 ||
        !has_short_nans(narrow->operands[0], DEEPEST_WEIGHT))
        return weight;
    Term *bits = operation_term(graph, OP_BITCAST, TYPE_F32, TYPE_I32, narrow->operands);
    Term *odd = with_integer(graph, OP_AND, with_integer(graph, OP_SHIFT_RIGHT, bits, 16), 1);
    bits = binary_term(graph, OP_ADD, TYPE_I32, with_integer(graph, OP_ADD, bits, INT16_MAX), odd);
    bits = with_integer(graph, OP_AND, bits, -(1 << 16));
    return operation_term(graph, OP_BITCAST, TYPE_I32, TYPE_F32, &bits);
}

bool convert_codes(Graph *graph, const ProductRules *rules, Term **rows, Term **weights,
                   int count) {
    for (int k = 0; k < count; k++)
        weights[k] = fuse_exact_product(graph, weights[k]);
    bool scaled = count && count % 4 == 0 && convert_all(graph, rules, rows, weights, count);
    for (int k = 0; k < count; k++)
        weights[k] = rounded_on_bits(graph, weights[k]);
    return scaled;
}
