/* An operation on a table's entry is done on the table. */
#include "plan/packed/planner.h"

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
