/* A load of weights becomes a field of a record (decoding.h), or an entry of a table. */
#include "plan/decode/expander.h"

#include "base/integer.h"
#include "plan/decode/divisions.h"

enum { MOST_RECORDS = 160, DEEPEST_INDEX = 6 };

static bool reads_field(const Term *index, int depth) {
    bool reads = index->kind == TERM_FIELD;
    for (int i = 0; depth && !reads && index->kind != TERM_TABLE && i < index->count; i++)
        reads = reads_field(index->operands[i], depth - 1);
    return reads;
}

/* Loads whose indexes differ only by a constant along the tensor's unit axis share a record. With
 * NO_AXIS each has its own, and `sharing` columns have the same element. */
static Term *field_of_record(Expander *expander, const Op *op, const Place *place, Term **indexes,
                             int unit, int sharing) {
    Graph *graph = expander->graph;
    Decoding *decoding = expander->decoding;
    ElementType type = op->tensor->type;
    int bytes = element_bytes(type), each = RECORD_BYTES / bytes;
    bool crossed = unit == NO_AXIS, fixed = !crossed && indexes[unit]->kind == TERM_CONSTANT;
    Bits offset = crossed ? 0 : fixed ? indexes[unit]->bits : (Bits)peel_constant(&indexes[unit]);
    Bits key[2 + MAX_TENSOR_RANK] = {(Bits)op->tensor->id, offset / each};
    for (int a = 0; a < op->tensor->rank; a++)
        key[2 + a] = a == unit && fixed ? 0 : (Bits)indexes[a]->id + 1;
    int byte = (int)(offset % each) * bytes;
    int *number = table_get(&expander->records, key, sizeof key);
    if (!number) {
        if (decoding->records.count == MOST_RECORDS)
            return give_up(expander);
        number = MAKE(graph->context, int, decoding->records.count);
        table_put(graph->context, &expander->records, key, sizeof key, number);
        Record *record = NEW(graph->context, Record);
        record->place = duplicate(graph->context, place, 1, sizeof *place);
        record->byte = record->first = byte;
        record->sharing = sharing;
        for (int a = 0; a < op->tensor->rank; a++)
            record->looked_up |= reads_field(indexes[a], DEEPEST_INDEX);
        decoding->crosses |= record->crossed = crossed;
        PUSH(graph->context, decoding->records, record);
    }
    Record *record = decoding->records.items[*number];
    for (int a = 0; a < op->tensor->rank; a++)
        record->checked |= (uint32_t)!index_in_bounds(expander->plan->analysis, op, a) << a;
    record->first = (int)smaller(record->first, byte);
    record->end = (int)larger(record->end, byte + bytes);
    Literal literals[FIELD_BITS] = {0};
    for (int bit = 0; bit < 8 * bytes; bit++)
        literals[bit] = memory_literal(*number, 8 * byte + bit);
    ElementType raw = is_float(type) ? integer_type(bytes, true) : type;
    Term *field = field_term(graph, literals, raw);
    return raw == type ? field : operation_term(graph, OP_BITCAST, raw, type, &field);
}

/* A load whose indexes change with the column alone, as a field; or NULL. */
static Term *field_of_load(Expander *expander, const Op *op, const Place *place, Term **indexes) {
    const Plan *plan = expander->plan;
    const Tensor *tensor = op->tensor;
    int unit = unit_axis(plan, tensor);
    if (unit < 0 || (tensor->rank == 1 && reads_field(indexes[0], DEEPEST_INDEX)))
        return NULL;
    /* In a flat tensor, one index goes along both the columns and their records. */
    uint32_t axes = varying_axes(plan->analysis, index_operand(op, unit));
    if (!indexes[unit]->varies || axes & (axes - 1))
        return field_of_record(expander, op, place, indexes, unit, 1);
    if (!is_integer(tensor->type) || element_bytes(tensor->type) > 4 || tensor->rank == 1)
        return NULL;
    bool only_unit = true; /* of the tensor's axes changes with the column */
    for (int a = 0; a < tensor->rank; a++)
        only_unit &= a == unit || !indexes[a]->varies;
    for (int a = 0; a < place->value->shape.rank; a++) {
        if (place->at[a] != ~expander->decoding->column_axis)
            continue;
        int64_t step;
        if (memory_step(plan, op, a, &step) && step == 1)
            return field_of_record(expander, op, place, indexes, NO_AXIS, 1);
        int64_t sharing = only_unit ? sharing_columns(op, unit, a, &expander->decoding->start) : 0;
        if (sharing > 1)
            return field_of_record(expander, op, place, indexes, NO_AXIS, (int)sharing);
    }
    return NULL;
}

/* Elements with the same indexes, as of S[k // 128, n], are one leaf. */
static Term *leaf_of_load(Expander *expander, const Op *op, const Place *place, Term **indexes) {
    const void *key[1 + MAX_TENSOR_RANK] = {op};
    for (int a = 0; a < op->tensor->rank; a++)
        key[1 + a] = indexes[a];
    Term *term = table_get(&expander->loads, key, sizeof key);
    if (!term) {
        term = leaf_term(expander, place);
        table_put(expander->plan->context, &expander->loads, key, sizeof key, term);
    }
    return term;
}

Term *expand_load(Expander *expander, const Op *op, const Place *place) {
    Term *indexes[MAX_TENSOR_RANK] = {0};
    unsigned varies = 0;
    for (int a = 0; a < op->tensor->rank; a++) {
        if (!(indexes[a] = operand_term(expander, op, a, place)))
            return NULL;
        varies |= indexes[a]->varies;
    }
    bool weights = varies == BY_COLUMN && op->tensor->type != TYPE_BOOL;
    Term *entry = weights && op->tensor->rank == 1
                      ? expand_lookup(expander, op, indexes[0], (Place){place->value, NULL, {0}}, 0)
                      : NULL;
    if (!entry && expander->decoding->rules)
        return expander->decoding->rules->load(expander->decoding, op, indexes);
    if (entry || !weights || !expander->decoding->plain[place->value->id])
        return entry;
    Term *field = field_of_load(expander, op, place, indexes);
    return field ? field : leaf_of_load(expander, op, place, indexes);
}
