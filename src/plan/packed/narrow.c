/* An f32 as the 16-bit floats that a matrix instruction takes, with nothing lost: one if it has so
 * few bits, as a code has, or else up to three bf16 that add up to it. */
#include "plan/packed/planner.h"

#include <math.h>

enum { DEEPEST_CODE = 3 };
#define FINEST_UNIT 0x1p-14 /* the least normal f16 */

bool holds_number(ElementType type, double number) {
    return bits_to_double(bits_convert(f64_as_bits(number), TYPE_F64, type), type) == number;
}

static bool is_operation(const Term *term, Opcode code) {
    return term->kind == TERM_OPERATION && term->code == code;
}

/* The multiples of a power of two between two bounds. */
typedef struct {
    double unit, low, high;
} Grid;

static double steps_of(Grid grid) {
    return fmax(grid.high, -grid.low) / grid.unit;
}

static Grid grid_product(Grid a, Grid b) {
    double corners[] = {a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high};
    return (Grid){a.unit * b.unit, fmin(fmin(corners[0], corners[1]), fmin(corners[2], corners[3])),
                  fmax(fmax(corners[0], corners[1]), fmax(corners[2], corners[3]))};
}

/* Whether an f32 term is exact arithmetic on codes, such as `code - zero` or `code - 7.5`. */
static bool find_grid(const Term *term, int depth, Grid *grid) {
    if (term->kind == TERM_CONSTANT) {
        double number = bits_to_double(term->bits, term->type);
        *grid = (Grid){1, number, number};
        while (grid->unit >= FINEST_UNIT && fmod(number, grid->unit) != 0)
            grid->unit /= 2;
    } else if (is_operation(term, OP_CONVERT) && term->operands[0]->type == TYPE_I32) {
        Interval range = term->operands[0]->range;
        *grid = (Grid){1, (double)range.low, (double)range.high};
    } else {
        Grid from[MOST_OPERANDS] = {0};
        bool multiplies = is_operation(term, OP_MULTIPLY) || is_operation(term, OP_MULTIPLY_ADD);
        if (!depth ||
            !(multiplies || is_operation(term, OP_ADD) || is_operation(term, OP_SUBTRACT)))
            return false;
        for (int i = 0; i < term->count; i++)
            if (!find_grid(term->operands[i], depth - 1, &from[i]))
                return false;
        *grid = multiplies ? grid_product(from[0], from[1]) : from[0];
        Grid added = from[term->count - 1];
        if (term->code == OP_SUBTRACT)
            added = (Grid){added.unit, -added.high, -added.low};
        if (term->code != OP_MULTIPLY)
            *grid = (Grid){fmin(grid->unit, added.unit), grid->low + added.low,
                           grid->high + added.high};
    }
    return grid->unit >= FINEST_UNIT && steps_of(*grid) <= 2 << fraction_bits(TYPE_F32);
}

static bool has_steps_within(const Term *term, int64_t most) {
    Grid grid;
    return find_grid(term, DEEPEST_CODE, &grid) && steps_of(grid) <= (double)most;
}

/* Whether a term only picks among others or turns a sign. Those are then the operands of `*term`
 * from `*first`. */
static bool picks(const Term **term, int *first) {
    if ((*term)->kind == TERM_LOOKUP)
        *term = (*term)->operands[1];
    *first = is_operation(*term, OP_SELECT);
    return *first || (*term)->kind == TERM_TABLE || is_operation(*term, OP_NEGATE);
}

bool fits_float(const Term *term, ElementType type) {
    int choice;
    if (term->kind == TERM_CONSTANT)
        return holds_number(type, bits_to_double(term->bits, term->type));
    if (picks(&term, &choice)) {
        while (choice < term->count && fits_float(term->operands[choice], type))
            choice++;
        return choice == term->count;
    }
    return has_steps_within(term, (int64_t)2 << fraction_bits(type)) ||
           (is_operation(term, OP_CONVERT) && is_float(term->operands[0]->type) &&
            holds_all_of(type, term->operands[0]->type));
}

bool is_finite(const Term *term) {
    int choice;
    if (term->kind == TERM_CONSTANT)
        return isfinite(bits_to_double(term->bits, term->type));
    if (picks(&term, &choice)) {
        while (choice < term->count && is_finite(term->operands[choice]))
            choice++;
        return choice == term->count;
    }
    const Term *from = is_operation(term, OP_CONVERT) && is_float(term->operands[0]->type)
                           ? term->operands[0]
                           : term;
    if (from != term && holds_all_of(term->type, from->type))
        return is_finite(from);
    return element_bytes(term->type) > 1 && has_steps_within(from, INT16_MAX);
}

int count_parts(const Term *term) {
    if (fits_float(term, TYPE_BF16))
        return 1;
    return fits_float(term, TYPE_F16) || has_steps_within(term, UINT16_MAX) ? 2 : MOST_PARTS;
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
    if (is_operation(term, OP_NEGATE)) {
        Term *size =
            convert_term(graph, float_part(graph, term->operands[0], type, 0, 1), type, TYPE_F32);
        term = operation_term(graph, OP_NEGATE, TYPE_F32, TYPE_F32, &size);
    }
    if (!is_operation(term, OP_SELECT))
        return convert_term(graph, term, TYPE_F32, type);
    return operation_term(graph, OP_SELECT, type, type,
                          (Term *[]){term->operands[0],
                                     float_part(graph, term->operands[1], type, 0, 1),
                                     float_part(graph, term->operands[2], type, 0, 1)});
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
