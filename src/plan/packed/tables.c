/* Makes and changes tables. A warp holds one of up to 32 entries in a register, and looks up by a
 * shuffle, which is faster than a formula such as that of a 4-bit float. */
#include "plan/packed/planner.h"

enum { INDEX_BITS = 5, FEWEST_OPERATIONS = 6, MOST_OPERATIONS = 96 };

Term *changed_lookup(Graph *graph, const Op *op, const Term *lookup) {
    const Term *table = lookup->operands[1];
    int key[] = {table->id, op->id};
    Term *changed = table_get(&graph->known, key, sizeof key);
    if (!changed) {
        Term **entries = NEW_ARRAY(graph->context, Term *, table->count);
        for (int i = 0; i < table->count; i++) {
            entries[i] = operation_term(graph, op->code, operand(op, 0)->type, result_of(op)->type,
                                        &table->operands[i]);
            if (entries[i]->type != entries[0]->type || entries[i]->type == TYPE_BOOL ||
                element_bytes(entries[i]->type) > 4 ||
                (table->count > SHUFFLED_ENTRIES && entries[i]->kind != TERM_CONSTANT))
                return NULL;
        }
        changed = table_term(graph, entries, table->count);
        table_put(graph->context, &graph->known, key, sizeof key, changed);
    }
    return lookup_term(graph, lookup->operands[0], changed);
}

/* The bits of memory that a term is a function of, lowest first. */
typedef struct {
    Literal bits[INDEX_BITS];
    int count, operations;
} Code;

static int place_of(const Code *code, Literal literal) {
    int place = 0;
    while (place < code->count && code->bits[place] < (literal & ~1))
        place++;
    return place;
}

/* False if they are too many, or the term has other inputs. */
static bool find_code(const Term *term, Code *code) {
    for (int bit = 0; term->field && bit < FIELD_BITS; bit++) {
        Literal literal = term->field[bit] & ~1;
        int place = place_of(code, literal);
        if (!literal || (place < code->count && code->bits[place] == literal))
            continue;
        if (code->count == INDEX_BITS)
            return false;
        memmove(code->bits + place + 1, code->bits + place,
                (size_t)(code->count++ - place) * sizeof literal);
        code->bits[place] = literal;
    }
    if (term->kind != TERM_OPERATION && term->kind != TERM_LOOKUP)
        return term->kind == TERM_FIELD || term->kind == TERM_CONSTANT || term->kind == TERM_TABLE;
    for (int i = 0; i < term->count; i++)
        if (code->operations > MOST_OPERATIONS || !find_code(term->operands[i], code))
            return false;
    code->operations++;
    return true;
}

/* The term with `values` in place of the code's bits. */
static Term *substituted(Graph *graph, Term *term, const Code *code, const Literal *values) {
    if (term->field) {
        Literal field[FIELD_BITS];
        for (int bit = 0; bit < FIELD_BITS; bit++) {
            Literal own = term->field[bit];
            field[bit] = own <= LITERAL_ONE ? own : values[place_of(code, own)] ^ (own & 1);
        }
        return field_term(graph, field, term->type);
    }
    if (!term->varies)
        return term;
    Term *operands[MOST_OPERANDS] = {0};
    for (int i = 0; i < term->count; i++)
        operands[i] = substituted(graph, term->operands[i], code, values);
    if (term->kind == TERM_LOOKUP && operands[0]->kind == TERM_CONSTANT)
        return operands[1]->operands[operands[0]->bits];
    if (term->kind == TERM_LOOKUP)
        return lookup_term(graph, operands[0], operands[1]);
    return operation_term(graph, term->code, term->operands[term->count - 1]->type, term->type,
                          operands);
}

/* All weights that differ only in where their bits lie get one table. NULL if it has no one type.
 */
static Term *table_of(Graph *graph, Term *term, const Code *code) {
    Literal values[INDEX_BITS];
    for (int bit = 0; bit < code->count; bit++)
        values[bit] = memory_literal(0, bit);
    int key[] = {substituted(graph, term, code, values)->id, code->count, -1};
    Term *table = table_get(&graph->known, key, sizeof key), *entries[1 << INDEX_BITS];
    if (table)
        return table;
    for (int index = 0; index < 1 << code->count; index++) {
        for (int bit = 0; bit < code->count; bit++)
            values[bit] = index >> bit & 1;
        entries[index] = substituted(graph, term, code, values);
        if (entries[index]->type != term->type)
            return NULL;
    }
    table = table_term(graph, entries, 1 << code->count);
    table_put(graph->context, &graph->known, key, sizeof key, table);
    return table;
}

static Term *as_lookup(Graph *graph, Term *term, const Code *code) {
    bool gains = code->count && code->operations >= FEWEST_OPERATIONS && term->type != TYPE_BOOL &&
                 element_bytes(term->type) <= 4;
    Term *table = gains ? table_of(graph, term, code) : NULL;
    Literal index[FIELD_BITS] = {0};
    memcpy(index, code->bits, (size_t)code->count * sizeof *index);
    return table ? lookup_term(graph, field_term(graph, index, TYPE_I32), table) : term;
}

Term *tabulated(PackedLoop *loop, Term *weight) {
    if (weight->kind != TERM_OPERATION || weight->varies != BY_COLUMN)
        return weight;
    Graph *graph = &loop->decoding.graph;
    Term *changed = table_get(&loop->tabulated, &weight->id, sizeof weight->id);
    Code code = {0};
    if (changed)
        return changed;
    if (find_code(weight, &code)) {
        changed = as_lookup(graph, weight, &code);
    } else {
        Term pattern = *weight, *operands[MOST_OPERANDS];
        for (int i = 0; i < weight->count; i++)
            operands[i] = tabulated(loop, weight->operands[i]);
        pattern.operands = operands;
        changed = make_term(graph, pattern);
    }
    table_put(graph->context, &loop->tabulated, &weight->id, sizeof weight->id, changed);
    return changed;
}
