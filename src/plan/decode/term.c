/* Making terms: folding, ranges, and the type in which each integer is held. */
#include "plan/decode/term.h"

#include "base/integer.h"
#include "ir/scalar.h"

#include <math.h>

static const Interval anything = {INT64_MIN, INT64_MAX};

Interval type_range(ElementType type) {
    if (type == TYPE_BOOL)
        return (Interval){0, 1};
    if (!is_integer(type) || element_bytes(type) == 8)
        return anything;
    return (Interval){(int64_t)element_lowest(type), (int64_t)element_highest(type)};
}

Interval integer_range(const Plan *plan, const Value *value) {
    if (!is_integer(value->type) || value->type == TYPE_U64)
        return type_range(value->type);
    Interval proved = range_of(plan->analysis, value);
    return fits_type(proved, value->type) && proved.low <= proved.high ? proved
                                                                       : type_range(value->type);
}

Term *make_term(Graph *graph, Term pattern) {
    Context *context = graph->context;
    uint64_t head[] = {pattern.kind,
                       pattern.type,
                       pattern.code,
                       pattern.bits,
                       (uintptr_t)pattern.unit,
                       (uintptr_t)pattern.tensor,
                       (uintptr_t)pattern.place,
                       (uint64_t)pattern.range.low,
                       (uint64_t)pattern.range.high};
    size_t tail = pattern.field ? FIELD_BITS * sizeof(Literal) : pattern.count * sizeof(Term *);
    char *key = allocate(context, 1, sizeof head + tail);
    memcpy(key, head, sizeof head);
    if (tail)
        memcpy(key + sizeof head, pattern.field ? (const void *)pattern.field : pattern.operands,
               tail);
    Term *term = table_get(&graph->known, key, sizeof head + tail);
    if (term)
        return term;
    term = duplicate(context, &pattern, 1, sizeof pattern);
    if (pattern.field)
        term->field = (const Literal *)(key + sizeof head);
    else
        term->operands = (Term **)(key + sizeof head);
    for (int i = 0; i < pattern.count; i++)
        term->varies |= pattern.operands[i]->varies;
    term->id = graph->terms.count;
    PUSH(context, graph->terms, term);
    table_put(context, &graph->known, key, sizeof head + tail, term);
    return term;
}

Term *constant_term(Graph *graph, ElementType type, Bits bits) {
    bool exact = !is_float(type) && (type != TYPE_U64 || (int64_t)bits >= 0);
    Interval range = exact ? (Interval){(int64_t)bits, (int64_t)bits} : anything;
    bool narrow = is_integer(type) && fits_type(range, TYPE_I32);
    return make_term(graph,
                     (Term){TERM_CONSTANT, narrow ? TYPE_I32 : type, .bits = bits, .range = range});
}

Term *integer_term(Graph *graph, int64_t value) {
    return constant_term(graph, TYPE_I64, (Bits)value);
}

/* An operation on the operands as they are held. */
static Term *instruction(Graph *graph, Opcode code, ElementType type, Interval range,
                         Term *const *operands) {
    return make_term(graph, (Term){TERM_OPERATION, type, code, .count = opcode_operands(code),
                                   .operands = (Term **)operands, .range = range});
}

static Term *held_in(Graph *graph, Term *term, ElementType type) {
    if (term->type == type)
        return term;
    if (term->kind == TERM_CONSTANT)
        return make_term(graph,
                         (Term){TERM_CONSTANT, type, .bits = term->bits, .range = term->range});
    return instruction(graph, OP_CONVERT, type, term->range, &term);
}

static Interval hull(Interval a, Interval b) {
    return (Interval){smaller(a.low, b.low), larger(a.high, b.high)};
}

Interval range_of_all(Term *const *terms, int count) {
    Interval range = terms[0]->range;
    for (int i = 1; i < count; i++)
        range = hull(range, terms[i]->range);
    return range;
}

static Interval product_range(Interval a, Interval b) {
    int64_t corners[] = {a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high};
    Interval range = {corners[0], corners[0]};
    for (int i = 1; i < COUNT_OF(corners); i++)
        range = hull(range, (Interval){corners[i], corners[i]});
    return range;
}

static Interval bitwise_range(Opcode code, Interval a, Interval b) {
    if (code == OP_AND && (a.low >= 0 || b.low >= 0))
        return (Interval){0, smaller(a.low < 0 ? b.high : a.high, b.low < 0 ? a.high : b.high)};
    Interval both = hull(a, b);
    int64_t power = 1;
    while (power <= both.high || -power > both.low)
        power *= 2;
    return (Interval){both.low < 0 ? -power : 0, power - 1};
}

/* Of the operation on whole numbers that fit i32, if nothing wrapped. */
static Interval exact_range(Opcode code, Term *const *operands) {
    Interval a = operands[0]->range, b = opcode_operands(code) > 1 ? operands[1]->range : a;
    bool counted = b.low == b.high && b.low >= 0 && b.low < 32;
    if (code == OP_ADD)
        return (Interval){a.low + b.low, a.high + b.high};
    if (code == OP_SUBTRACT)
        return (Interval){a.low - b.high, a.high - b.low};
    if (code == OP_MULTIPLY)
        return product_range(a, b);
    if (code == OP_NEGATE)
        return (Interval){-a.high, -a.low};
    if (code == OP_ABS)
        return (Interval){0, larger(a.high, -a.low)};
    if (code == OP_MINIMUM)
        return (Interval){smaller(a.low, b.low), smaller(a.high, b.high)};
    if (code == OP_MAXIMUM)
        return (Interval){larger(a.low, b.low), larger(a.high, b.high)};
    if (code == OP_SELECT)
        return hull(b, operands[2]->range);
    if (is_bitwise(code))
        return bitwise_range(code, a, b);
    if (code == OP_SHIFT_LEFT && counted)
        return product_range(a, (Interval){(int64_t)1 << b.low, (int64_t)1 << b.low});
    if (code == OP_SHIFT_RIGHT && counted)
        return (Interval){a.low >> b.low, a.high >> b.low};
    if (code == OP_FLOOR_DIVIDE && a.low >= 0 && b.low > 0)
        return (Interval){a.low / b.high, a.high / b.low};
    if (code == OP_MODULO && b.low > 0)
        return (Interval){0, b.high - 1};
    return anything;
}

int64_t peel_constant(Term **term) {
    const Term *sum = *term;
    if (sum->kind != TERM_OPERATION || sum->code != OP_ADD || !is_integer(sum->type) ||
        sum->operands[1]->kind != TERM_CONSTANT)
        return 0;
    /* Only an index may wrap, for which just the low bits count. */
    if (sum->type != TYPE_I64 &&
        (sum->type != TYPE_I32 || !fits_type(exact_range(OP_ADD, sum->operands), TYPE_I32)))
        return 0;
    *term = sum->operands[0];
    return (int64_t)sum->operands[1]->bits;
}

Term *table_term(Graph *graph, Term **entries, int count) {
    return make_term(graph, (Term){TERM_TABLE, entries[0]->type, .count = count,
                                   .operands = entries, .range = range_of_all(entries, count)});
}

Term *lookup_term(Graph *graph, Term *index, Term *table) {
    return make_term(graph, (Term){TERM_LOOKUP, table->type, .count = 2,
                                   .operands = (Term *[]){index, table}, .range = table->range});
}

Term *offset_term(Graph *graph, Term *term, int64_t amount) {
    amount += peel_constant(&term);
    if (!amount)
        return term;
    if (term->kind == TERM_LOOKUP) {
        const Term *table = term->operands[1];
        Term **entries = NEW_ARRAY(graph->context, Term *, table->count);
        for (int i = 0; i < table->count; i++)
            entries[i] = offset_term(graph, table->operands[i], amount);
        return lookup_term(graph, term->operands[0], table_term(graph, entries, table->count));
    }
    Term *field = recentred_field(graph, term, amount);
    return field ? field : binary_term(graph, OP_ADD, TYPE_I64, term, integer_term(graph, amount));
}

static Term *converted(Graph *graph, Term *term, ElementType from, ElementType to) {
    if (is_integer(from) && is_integer(to)) {
        Term *exact =
            term->unwrapped && element_bytes(to) <= element_bytes(from) ? term->unwrapped : term;
        if (exact->type != TYPE_I32 || (to == TYPE_U64 && exact->range.low < 0))
            return NULL;
        if (fits_type(exact->range, to))
            return exact;
        /* If every value wraps round once, that is an offset. */
        int64_t turn = element_bytes(to) < 4 ? (int64_t)1 << 8 * element_bytes(to) : 0;
        return fits_type((Interval){exact->range.low - turn, exact->range.high - turn}, to)
                   ? offset_term(graph, exact, -turn)
                   : NULL;
    }
    if (from == TYPE_BOOL && is_integer(to))
        return instruction(graph, OP_CONVERT, TYPE_I32, term->range, &term);
    if (term->type != TYPE_I32 || !is_float(to))
        return NULL;
    return instruction(graph, OP_CONVERT, to, anything, &term);
}

static bool holds_exactly(ElementType type, Interval range) {
    int64_t most = (int64_t)2 << fraction_bits(type);
    return element_bytes(type) > 1 && fits_type(range, TYPE_I16) && -most <= range.low &&
           range.high <= most;
}

/* The small integer that a float was exactly made from, or NULL. */
static Term *whole_number(const Term *term) {
    Term *from =
        term->kind == TERM_OPERATION && term->code == OP_CONVERT ? term->operands[0] : NULL;
    return from && is_float(term->type) && from->type == TYPE_I32 &&
                   holds_exactly(term->type, from->range)
               ? from
               : NULL;
}

/* A code stays an integer for as long as the floats made from it are whole and exact. */
static Term *on_whole_floats(Graph *graph, Opcode code, ElementType to, Term *const *operands) {
    Term *whole = whole_number(operands[0]);
    if (!whole || !is_float(to))
        return NULL;
    if (code == OP_CONVERT)
        return convert_term(graph, whole, TYPE_I32, to);
    if ((code != OP_ADD && code != OP_SUBTRACT) || operands[1]->kind != TERM_CONSTANT)
        return NULL;
    double amount = bits_to_double(operands[1]->bits, to) * (code == OP_ADD ? 1 : -1);
    if (!(fabs(amount) <= INT16_MAX) || amount != floor(amount))
        return NULL;
    return convert_term(graph, offset_term(graph, whole, (int64_t)amount), TYPE_I32, to);
}

static Term *folded(Graph *graph, Opcode code, ElementType from, ElementType to,
                    Term *const *operands) {
    Bits bits[3] = {0};
    for (int i = 0; i < MOST_OPERANDS && i < opcode_operands(code); i++) {
        if (operands[i]->kind != TERM_CONSTANT)
            return NULL;
        bits[i] = operands[i]->bits;
    }
    if (code == OP_POWER && is_integer(to) && bits[1] < FIELD_BITS) {
        Bits power = 1;
        while (bits[1]--)
            power *= bits[0];
        return constant_term(graph, to, bits_wrap(power, to));
    }
    return needs_prelude(code, to) ? NULL
                                   : constant_term(graph, to, compute_scalar(code, from, to, bits));
}

/* In the tile IR's own types, which is right for any operation. */
static Term *as_written(Graph *graph, Opcode code, ElementType from, ElementType to,
                        Term *const *operands) {
    Term *typed[3] = {0};
    for (int i = 0; i < MOST_OPERANDS && i < opcode_operands(code); i++)
        typed[i] = held_in(graph, operands[i], code == OP_SELECT && !i ? TYPE_BOOL : from);
    Term *term = instruction(graph, code, to, type_range(to), typed);
    return is_integer(to) && element_bytes(to) < 4 ? held_in(graph, term, TYPE_I32) : term;
}

static Term *on_integers(Graph *graph, Opcode code, ElementType from, ElementType to,
                         Term *const *operands) {
    for (int i = code == OP_SELECT; i < MOST_OPERANDS && i < opcode_operands(code); i++)
        if (operands[i]->type != TYPE_I32)
            return as_written(graph, code, from, to, operands);
    if (opcode_has(code, COMPARES))
        return instruction(graph, code, to, type_range(to), operands);
    Interval range = exact_range(code, operands);
    if (!fits_type(range, TYPE_I32))
        return as_written(graph, code, from, to, operands);
    Term *exact = code == OP_SUBTRACT && operands[1]->kind == TERM_CONSTANT
                      ? offset_term(graph, operands[0], -operands[1]->range.low)
                      : instruction(graph, code, TYPE_I32, range, operands);
    if (fits_type(range, to) && (to != TYPE_U64 || range.low >= 0))
        return exact;
    Term *wrapped = as_written(graph, code, from, to, operands);
    wrapped->unwrapped = exact;
    return wrapped;
}

/* Constants move outwards, where an address or a product can take them apart. */
static Term *add_integers(Graph *graph, ElementType type, Term *a, Term *b) {
    if (a->kind == TERM_CONSTANT)
        return add_integers(graph, type, b, a);
    if (b->kind == TERM_CONSTANT && !b->bits)
        return a;
    Term *rest = a;
    int64_t inner = peel_constant(&rest);
    if (b->kind == TERM_CONSTANT && inner && a->type == TYPE_I64)
        return add_integers(graph, type, rest, constant_term(graph, type, b->bits + (Bits)inner));
    return on_integers(graph, OP_ADD, type, type, (Term *[]){a, b, b});
}

Term *operation_term(Graph *graph, Opcode code, ElementType from, ElementType to,
                     Term *const *operands) {
    Term *term = folded(graph, code, from, to, operands);
    if (term)
        return term;
    if (code == OP_SELECT && operands[0]->kind == TERM_CONSTANT)
        return operands[operands[0]->bits ? 1 : 2];
    if (code == OP_BITCAST && is_integer(from) && is_integer(to))
        code = OP_CONVERT;
    if (code == OP_SUBTRACT && is_signed(to) && operands[1]->kind == TERM_CONSTANT &&
        operands[1]->bits != element_lowest(to))
        return binary_term(graph, OP_ADD, to, operands[0],
                           constant_term(graph, to, 0 - operands[1]->bits));
    if (!is_float(from) && !is_float(to))
        term = field_operation(graph, code, to, operands);
    else
        term = on_whole_floats(graph, code, to, operands);
    if (!term && code == OP_CONVERT)
        term = converted(graph, operands[0], from, to);
    if (term)
        return term;
    if (code == OP_CONVERT || code == OP_BITCAST || !is_integer(from))
        return as_written(graph, code, from, to, operands);
    return code == OP_ADD ? add_integers(graph, to, operands[0], operands[1])
                          : on_integers(graph, code, from, to, operands);
}

Term *binary_term(Graph *graph, Opcode code, ElementType type, Term *a, Term *b) {
    return operation_term(graph, code, type, type, (Term *[]){a, b, b});
}

Term *convert_term(Graph *graph, Term *term, ElementType from, ElementType to) {
    return from == to ? term
                      : operation_term(graph, OP_CONVERT, from, to, (Term *[]){term, term, term});
}
