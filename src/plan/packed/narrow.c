/* An f32 as the 16-bit floats that a matrix instruction takes, with nothing lost: one if it has so
 * few bits, as a code has, or else up to three bf16 that add up to it. */
#include "plan/packed/planner.h"

bool holds_number(ElementType type, double number) {
    return bits_to_double(bits_convert(f64_as_bits(number), TYPE_F64, type), type) == number;
}

static bool is_operation(const Term *term, Opcode code) {
    return term->kind == TERM_OPERATION && term->code == code;
}

static bool is_whole_within(const Term *term, int64_t most) {
    const Term *from = is_operation(term, OP_CONVERT) ? term->operands[0] : NULL;
    return from && from->type == TYPE_I32 && -most <= from->range.low && from->range.high <= most;
}

bool fits_float(const Term *term, ElementType type) {
    if (term->kind == TERM_CONSTANT)
        return holds_number(type, bits_to_double(term->bits, term->type));
    if (term->kind == TERM_LOOKUP)
        return fits_float(term->operands[1], type);
    if (term->kind == TERM_TABLE || is_operation(term, OP_SELECT)) {
        for (int i = term->kind != TERM_TABLE; i < term->count; i++)
            if (!fits_float(term->operands[i], type))
                return false;
        return true;
    }
    return is_whole_within(term, (int64_t)2 << fraction_bits(type)) ||
           (is_operation(term, OP_CONVERT) && is_float(term->operands[0]->type) &&
            holds_all_of(type, term->operands[0]->type));
}

int count_parts(const Term *term) {
    if (fits_float(term, TYPE_BF16))
        return 1;
    return fits_float(term, TYPE_F16) || is_whole_within(term, UINT16_MAX) ? 2 : MOST_PARTS;
}

static Term *reinterpreted(Graph *graph, Term *term, ElementType from, ElementType to) {
    return operation_term(graph, OP_BITCAST, from, to, &term);
}

/* Cut towards zero, which cannot overflow. */
static Term *leading_bits(Graph *graph, Term *term) {
    Term *bits =
        binary_term(graph, OP_AND, TYPE_I32, reinterpreted(graph, term, TYPE_F32, TYPE_I32),
                    integer_term(graph, ~(int64_t)UINT16_MAX));
    return reinterpreted(graph, bits, TYPE_I32, TYPE_F32);
}

static Term *narrowed(Graph *graph, Term *term, ElementType type) {
    if (is_operation(term, OP_CONVERT) && is_float(term->operands[0]->type) &&
        holds_all_of(TYPE_F32, term->operands[0]->type))
        return convert_term(graph, term->operands[0], term->operands[0]->type, type);
    if (!is_operation(term, OP_SELECT))
        return convert_term(graph, term, TYPE_F32, type);
    return operation_term(graph, OP_SELECT, type, type,
                          (Term *[]){term->operands[0], narrowed(graph, term->operands[1], type),
                                     narrowed(graph, term->operands[2], type)});
}

Term *float_part(Graph *graph, Term *term, ElementType type, int part, int parts) {
    if (term->kind == TERM_LOOKUP) {
        const Term *table = term->operands[1];
        int key[] = {table->id, type, part, parts};
        Term *changed = table_get(&graph->known, key, sizeof key);
        if (!changed) {
            Term **entries = NEW_ARRAY(graph->context, Term *, table->count);
            for (int i = 0; i < table->count; i++)
                entries[i] = float_part(graph, table->operands[i], type, part, parts);
            changed = table_term(graph, entries, table->count);
            table_put(graph->context, &graph->known, key, sizeof key, changed);
        }
        return lookup_term(graph, term->operands[0], changed);
    }
    if (parts == 1)
        return narrowed(graph, term, type);
    /* Where nothing is left, the next part is a trace of the whole, far below its last place. A
     * part of 0 would make NaN of an infinite factor. */
    Term *trace = binary_term(graph, OP_MULTIPLY, TYPE_F32, term,
                              constant_term(graph, TYPE_F32, f32_as_bits(0x1p-40F)));
    for (int i = 0; i < part; i++) {
        Term *leading = leading_bits(graph, term);
        Term *rest = binary_term(graph, OP_SUBTRACT, TYPE_F32, term, leading);
        Term *whole =
            operation_term(graph, OP_EQUAL, TYPE_F32, TYPE_BOOL, (Term *[]){term, leading});
        term = operation_term(graph, OP_SELECT, TYPE_F32, TYPE_F32, (Term *[]){whole, trace, rest});
    }
    Term *high =
        binary_term(graph, OP_SHIFT_RIGHT, TYPE_I32, reinterpreted(graph, term, TYPE_F32, TYPE_I32),
                    integer_term(graph, 16));
    return reinterpreted(graph, high, TYPE_I16, type);
}
