/* Formulas as tables. */
#ifndef TILEC_PLAN_DECODE_TABLES_H
#define TILEC_PLAN_DECODE_TABLES_H

#include "plan/decode/term.h"

enum { MOST_INDEX_BITS = 5 };

typedef struct {
    int index_bits;
    int fewest_operations; /* that a lookup is faster than */
    bool keeps_integers;   /* their tables are smaller, so they become floats afterwards */
} TableRules;

/* An equal term, with a lookup for each formula in it that gains from one. */
Term *tabulated(Graph *graph, const TableRules *rules, Term *weight);

#endif
