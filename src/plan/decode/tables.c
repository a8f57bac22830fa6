/* A formula of a few bits, such as that of a 4-bit float, becomes a table that a shuffle reads. */
#include "plan/decode/tables.h"

enum { MOST_OPERATIONS = 96 };

/* The bits of memory that a term is a function of, lowest first. */
typedef struct {
    Literal bits[MOST_INDEX_BITS];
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
        if (code->count == MOST_INDEX_BITS)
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
    if (term->kind == TERM_LOOKUP) {
        Term *index = substituted(graph, term->operands[0], code, values);
        Term *table = term->operands[1];
        return index->kind == TERM_CONSTANT ? table->operands[index->bits]
                                            : lookup_term(graph, index, table);
    }
    Term *operands[MOST_OPERANDS] = {0};
    for (int i = 0; i < term->count; i++)
        operands[i] = substituted(graph, term->operands[i], code, values);
    return operation_term(graph, term->code, term->operands[term->count - 1]->type, term->type,
                          operands);
}

/* All weights that differ only in where their bits lie get one table. NULL if it has no one type.
 */
static Term *table_of(Graph *graph, Term *term, const Code *code) {
    Literal values[MOST_INDEX_BITS];
    for (int bit = 0; bit < code->count; bit++)
        values[bit] = memory_literal(0, bit);
    int key[] = {substituted(graph, term, code, values)->id, code->count, -1};
    Term *table = table_get(&graph->known, key, sizeof key), *entries[1 << MOST_INDEX_BITS];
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

static Term *as_lookup(Graph *graph, const TableRules *rules, Term *term, const Code *code) {
    bool gains = code->count && code->operations >= rules->fewest_operations &&
                 term->type != TYPE_BOOL && element_bytes(term->type) <= 4;
    Term *table = gains ? table_of(graph, term, code) : NULL;
    Literal index[FIELD_BITS] = {0};
    memcpy(index, code->bits, (size_t)code->count * sizeof *index);
    return table ? lookup_term(graph, field_term(graph, index, TYPE_I32), table) : term;
}

Term *tabulated(Graph *graph, const TableRules *rules, Term *weight) {
    if (weight->kind != TERM_OPERATION || weight->varies != BY_COLUMN)
        return weight;
    Term *changed = table_get(&graph->tabulated, &weight->id, sizeof weight->id);
    if (changed)
        return changed;
    Code code = {0};
    bool converts = weight->code == OP_CONVERT && weight->operands[0]->type == TYPE_I32;
    if (!(converts && rules->keeps_integers) && find_code(weight, &code) &&
        code.count <= rules->index_bits) {
        changed = as_lookup(graph, rules, weight, &code);
    } else {
        Term pattern = *weight, *operands[MOST_OPERANDS];
        for (int i = 0; i < weight->count; i++)
            operands[i] = tabulated(graph, rules, weight->operands[i]);
        pattern.operands = operands;
        changed = make_term(graph, pattern);
    }
    table_put(graph->context, &graph->tabulated, &weight->id, sizeof weight->id, changed);
    return changed;
}
