/* A contraction as terms. Integers go through the fastest dot-product instruction that their ranges
 * allow, and an offset of the weights leaves the sum as one term. */
#include "plan/decode/product.h"

#include "base/integer.h"
#include "plan/decode/tables.h"

enum {
    DIGIT_BITS = 4,
    DIGIT_BASE = 1 << DIGIT_BITS,
};

static int64_t magnitude(Interval range) {
    return larger(range.high, -range.low);
}

Term *sum_term(Graph *graph, Term **terms, int count) {
    Interval each = range_of_all(terms, count);
    if (!fits_type(each, TYPE_I32) || magnitude(each) * count > INT32_MAX)
        return NULL;
    return make_term(graph, (Term){TERM_SUM, TYPE_I32, .count = count, .operands = terms,
                                   .range = {each.low * count, each.high * count}});
}

Term *word_term(Graph *graph, Term **parts, int count) {
    Bits bits = 0;
    int width = 32 / count, constants = 0;
    for (int i = 0; i < count; i++) {
        constants += parts[i]->kind == TERM_CONSTANT;
        bits |= (parts[i]->bits & (((Bits)1 << width) - 1)) << i * width;
    }
    if (constants == count)
        return constant_term(graph, TYPE_I32, bits_wrap(bits, TYPE_I32));
    return make_term(graph, (Term){TERM_WORD, TYPE_I32, .count = count, .operands = parts,
                                   .range = type_range(TYPE_I32)});
}

/* How an instruction takes a product. */
typedef struct {
    const MatrixUnit *unit;
    bool weights_right; /* they are its right operand */
    int64_t offset;     /* that they are without */
    int chain;          /* instructions whose 16-bit sums may be added up; 0 if sums have 32 */
    bool moved;         /* the kernel did not write that offset, so it costs an instruction */
    bool splits;        /* whole bytes might saturate, so the rows' go in as two signed digits */
} Fit;

static int64_t common_constant(Term *const *terms, int count) {
    int64_t common = 0;
    for (int i = 0; i < count; i++) {
        Term *term = terms[i];
        int64_t own = peel_constant(&term);
        if (i && own != common)
            return 0;
        common = own;
    }
    return common;
}

int longest_chain(Interval a, Interval b) {
    int64_t high = larger(a.high * b.high, a.low * b.low);
    int64_t low = smaller(a.high * b.low, a.low * b.high);
    return (int)smaller(INT16_MAX / larger(2 * high, 1), -INT16_MIN / larger(-2 * low, 1));
}

static bool try_fit(Fit *fit, Interval rows, Interval weights, int64_t written_offset) {
    const MatrixUnit *unit = fit->unit;
    ElementType type = fit->weights_right ? unit->right : unit->left;
    if (!is_integer(type) || !fits_type(rows, fit->weights_right ? unit->left : unit->right))
        return false;
    int64_t offsets[] = {written_offset, 0, weights.low - type_range(type).low};
    for (int i = 0; i < COUNT_OF(offsets); i++) {
        Interval moved = {weights.low - offsets[i], weights.high - offsets[i]};
        if (!fits_type(moved, type))
            continue;
        fit->offset = offsets[i];
        fit->moved = i == COUNT_OF(offsets) - 1;
        fit->chain = unit->sum == TYPE_I16 ? longest_chain(rows, moved) : 0;
        if (unit->sum == TYPE_I32 || fit->chain)
            return true;
    }
    return false;
}

/* Splitting takes a few more multiplications than 16-bit factors do, but less decoding. */
static Fit find_fit(const ProductRules *rules, Interval rows, Interval weights, int64_t offset) {
    const MatrixUnits *units = &rules->cpu->units;
    Fit best = {0};
    for (int i = 0; i < 2 * units->count; i++) {
        Fit fit = {.unit = &units->items[i / 2], .weights_right = i % 2};
        if (best.unit && (!best.moved || fit.unit->rate < best.unit->rate))
            break;
        if (try_fit(&fit, rows, weights, offset) && (!best.unit || !fit.moved)) {
            best = fit;
            continue;
        }
        Interval digits = {-DIGIT_BASE / 2, larger(rows.high / DIGIT_BASE + 1, DIGIT_BASE / 2)};
        fit.splits = !best.unit && rules->one_row && fit.unit->sum == TYPE_I16 && i % 2 &&
                     (fits_type(rows, TYPE_I8) || fits_type(rows, TYPE_U8));
        fit.weights_right = false;
        if (fit.splits && try_fit(&fit, digits, weights, offset))
            best = fit;
    }
    return best;
}

int first_bit(const Term *term) {
    while (term->count)
        term = term->operands[0];
    for (int bit = 0; term->kind == TERM_FIELD && bit < FIELD_BITS; bit++)
        if (term->field[bit] > LITERAL_ONE)
            return literal_bit(term->field[bit]);
    return -1;
}

int place_in_byte(const Term *term) {
    return first_bit(term) < 0 ? 8 : first_bit(term) % 8;
}

void swap_terms(Term **rows, Term **weights, int a, int b) {
    Term *row = rows[a], *weight = weights[a];
    rows[a] = rows[b], weights[a] = weights[b];
    rows[b] = row, weights[b] = weight;
}

/* Codes at the same place in neighbouring bytes come out of a word together. */
static void sort_by_place(Term **rows, Term **weights, int count) {
    for (int i = 1; i < count; i++)
        for (int k = i; k % WINDOW && place_in_byte(weights[k]) < place_in_byte(weights[k - 1]);
             k--)
            swap_terms(rows, weights, k, k - 1);
}

static Term *dot_term(Graph *graph, const MatrixUnit *unit, Term *a, Term *b, Term *sum) {
    return make_term(graph, (Term){TERM_DOT, TYPE_I32, .unit = unit, .count = 3,
                                   .operands = (Term *[]){a, b, sum}, .varies = BY_BOTH,
                                   .range = type_range(TYPE_I32)});
}

/* Adds both halves of a word, times a factor, to a sum. */
static Term *add_halves(Graph *graph, const MatrixUnit *unit, Term *halves, int factor, Term *sum) {
    Term *each = integer_term(graph, factor);
    return dot_term(graph, unit, halves, word_term(graph, (Term *[]){each, each}, 2), sum);
}

static Term *digit_of(Graph *graph, Term *row, int digit) {
    Term *biased = offset_term(graph, row, DIGIT_BASE / 2);
    if (digit)
        return binary_term(graph, OP_SHIFT_RIGHT, TYPE_I32, biased,
                           integer_term(graph, DIGIT_BITS));
    Term *low = binary_term(graph, OP_AND, TYPE_I32, biased, integer_term(graph, DIGIT_BASE - 1));
    return offset_term(graph, low, -DIGIT_BASE / 2);
}

/* Exact modulo 2**32. `count` is a multiple of 4. */
static Term *add_by_unit(Graph *graph, Fit fit, Term *sum, Term **rows, Term **weights, int count) {
    Term *zero = integer_term(graph, 0), *halves[] = {zero, zero};
    int terms = fit.unit->terms;
    for (int k = 0; k < count; k += terms) {
        for (int digit = 0; digit <= fit.splits; digit++) {
            Term *parts[4];
            for (int i = 0; i < terms; i++)
                parts[i] = fit.splits ? digit_of(graph, rows[k + i], digit) : rows[k + i];
            Term *words[] = {word_term(graph, weights + k, terms), word_term(graph, parts, terms)};
            Term **into = fit.chain ? &halves[digit] : &sum;
            *into = dot_term(graph, fit.unit, words[fit.weights_right], words[!fit.weights_right],
                             *into);
            if (fit.chain && ((k / terms + 1) % fit.chain == 0 || k + terms == count)) {
                sum = add_halves(graph, fit.unit + 1, halves[digit], digit ? DIGIT_BASE : 1, sum);
                halves[digit] = zero;
            }
        }
    }
    return sum;
}

/* Whether a code is the bits of one byte from its place on, so that a mask alone leaves it there.
 */
static bool stays_in_place(const Term *code, const Fit *fit) {
    int place = place_in_byte(code);
    ElementType type = fit->weights_right ? fit->unit->right : fit->unit->left;
    if (!code->field || code->range.low < 0 ||
        !fits_type((Interval){0, code->range.high << place}, type))
        return false;
    for (int bit = 0; bit < 8; bit++)
        if (code->field[bit] != LITERAL_ZERO && code->field[bit] != code->field[0] + 2 * bit)
            return false;
    return true;
}

/* The codes at each place in a byte are not shifted down; their sum is. The sums also run side by
 * side. `count` is a multiple of 4. */
static Term *add_by_places(Graph *graph, Fit fit, Term *sum, Term **rows, Term **weights,
                           int count) {
    Term *zero = integer_term(graph, 0), *sums[8] = {sum};
    for (int k = 0; k < count; k += 4) {
        int place = place_in_byte(weights[k]);
        for (int i = k; i < k + 4; i++)
            place =
                place_in_byte(weights[i]) == place && stays_in_place(weights[i], &fit) ? place : 0;
        for (int i = k; place && i < k + 4; i++)
            weights[i] =
                binary_term(graph, OP_SHIFT_LEFT, TYPE_I32, weights[i], integer_term(graph, place));
        sums[place] =
            add_by_unit(graph, fit, sums[place] ? sums[place] : zero, rows + k, weights + k, 4);
    }
    for (int place = 1; place < 8; place++)
        if (sums[place])
            sums[0] = binary_term(graph, OP_ADD, TYPE_I32, sums[0],
                                  binary_term(graph, OP_SHIFT_RIGHT, TYPE_I32, sums[place],
                                              integer_term(graph, place)));
    return sums[0];
}

/* NULL if no instruction takes it. */
static Term *product_by_unit(Graph *graph, const ProductRules *rules, ElementType type, Term **rows,
                             Term **columns, int count) {
    Interval left = range_of_all(rows, count), right = range_of_all(columns, count);
    if (!fits_type(left, TYPE_I16) || !fits_type(right, TYPE_I32))
        return NULL;
    Fit fit = find_fit(rules, left, right, common_constant(columns, count));
    int64_t most = saturating_product(magnitude(left) * magnitude(right), count);
    Term *total = sum_term(graph, rows, count);
    if (!fit.unit || !total || (type != TYPE_I32 && (type != TYPE_I64 || most > INT32_MAX)))
        return NULL;
    int padded = (int)round_up(count, 4);
    Term **terms = NEW_ARRAY(graph->context, Term *, 2 * padded), **weights = terms + padded;
    Term *zero = integer_term(graph, 0);
    for (int k = 0; k < padded; k++) {
        terms[k] = k < count ? rows[k] : zero;
        weights[k] = k < count ? offset_term(graph, columns[k], -fit.offset) : zero;
    }
    sort_by_place(terms, weights, count);
    /* The halves of a word take every second byte. */
    for (int k = 1; k < padded && fit.unit->terms == 2 && right.high - right.low <= UINT8_MAX;
         k += 4)
        swap_terms(terms, weights, k, k + 1);
    Term *offset = constant_term(graph, TYPE_I32, bits_wrap((Bits)fit.offset, TYPE_I32));
    Term *sum = fit.offset ? binary_term(graph, OP_MULTIPLY, TYPE_I32, total, offset) : zero;
    bool by_places = rules->one_row && !fit.chain && fit.unit->terms == 4;
    sum = (by_places ? add_by_places : add_by_unit)(graph, fit, sum, terms, weights, padded);
    if (most <= INT32_MAX)
        sum->range = (Interval){-most, most};
    return sum;
}

/* What all the weights subtract from their codes, as in `code - Zero[n, b]`; or NULL. */
static Term *common_zero(Term *const *columns, int count) {
    for (int k = 0; k < count; k++)
        if (columns[k]->kind != TERM_OPERATION || columns[k]->code != OP_SUBTRACT ||
            columns[k]->type != TYPE_I32 || columns[k]->operands[1] != columns[0]->operands[1])
            return NULL;
    return columns[0]->operands[1];
}

/* Without the start. NULL if no instruction takes it. */
static Term *integer_product(Graph *graph, const ProductRules *rules, ElementType type, Term **rows,
                             Term **columns, int count) {
    Term *zero = type == TYPE_I32 ? common_zero(columns, count) : NULL;
    Term **codes = NEW_ARRAY(graph->context, Term *, count);
    for (int k = 0; zero && k < count; k++)
        codes[k] = columns[k]->operands[0];
    Term *product = zero ? product_by_unit(graph, rules, type, rows, codes, count) : NULL;
    if (!product)
        return product_by_unit(graph, rules, type, rows, columns, count);
    Term *excess = binary_term(graph, OP_MULTIPLY, type, sum_term(graph, rows, count), zero);
    return binary_term(graph, OP_SUBTRACT, type, product, excess);
}

Term *plus_product(Graph *graph, ElementType type, Term *sum, Term *a, Term *b) {
    if (!sum)
        return binary_term(graph, OP_MULTIPLY, type, a, b);
    if (is_float(type)) /* which precise math lowers as two operations */
        return make_term(graph, (Term){TERM_OPERATION, type, OP_MULTIPLY_ADD, .count = 3,
                                       .operands = (Term *[]){a, b, sum}, .range = sum->range});
    return binary_term(graph, OP_ADD, type, sum, binary_term(graph, OP_MULTIPLY, type, a, b));
}

typedef struct {
    Terms rows, columns, others;
} Summands;

/* Returns false if they are too many. */
static bool find_summands(Graph *graph, Term *term, Summands *summands, int *budget) {
    bool integer =
        term->kind == TERM_OPERATION && term->type == TYPE_I32 && term->varies == BY_BOTH;
    if (--*budget < 0)
        return false;
    if (integer && term->code == OP_ADD)
        return find_summands(graph, term->operands[0], summands, budget) &&
               find_summands(graph, term->operands[1], summands, budget);
    for (int side = 0; side < 2 && integer && term->code == OP_MULTIPLY; side++) {
        if (term->operands[side]->varies == BY_ROW && term->operands[!side]->varies == BY_COLUMN) {
            PUSH(graph->context, summands->rows, term->operands[side]);
            PUSH(graph->context, summands->columns, term->operands[!side]);
            return true;
        }
    }
    PUSH(graph->context, summands->others, term);
    return true;
}

Term *gathered_products(Graph *graph, const ProductRules *rules, Term *sum) {
    enum { LEAST_PRODUCTS = 8, MOST_TERMS = 1024 };
    Summands summands = {0};
    if (!find_summands(graph, sum, &summands, &(int){MOST_TERMS}) ||
        summands.rows.count < LEAST_PRODUCTS)
        return sum;
    Term *total = integer_product(graph, rules, TYPE_I32, summands.rows.items,
                                  summands.columns.items, summands.rows.count);
    for (int i = 0; total && i < summands.others.count; i++)
        total = binary_term(graph, OP_ADD, TYPE_I32, total, summands.others.items[i]);
    return total ? total : sum;
}

Term *product_term(Graph *graph, const ProductRules *rules, ElementType type, Term *start,
                   Term **rows, Term **columns, int count) {
    static const TableRules tables = {
        .index_bits = 4, .fewest_operations = 3, .keeps_integers = true};
    for (int k = 0; k < count; k++)
        columns[k] = tabulated(graph, &tables, columns[k]);
    Term *product = is_integer(type) && count > 1 && rules->apart
                        ? integer_product(graph, rules, type, rows, columns, count)
                        : NULL;
    if (product)
        return binary_term(graph, OP_ADD, type, start, product);
    if (is_float(type) && rules->one_row && !rules->precise && count > 1)
        return add_in_chains(graph, rules, type, start, rows, columns, count);
    if (type == TYPE_F32 && rules->apart)
        convert_codes(graph, rules, rows, columns, count);
    for (int k = 0; k < count; k++)
        start = plus_product(graph, type, start, rows[k], columns[k]);
    return start;
}
