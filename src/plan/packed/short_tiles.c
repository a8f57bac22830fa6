/* A round is written out for a whole tile. What lies past the end of a short one is computed from
 * anything, so it must not reach a sum, or an element that the tile has. */
#include "plan/packed/planner.h"

/* The test is in its lowest terms, so that a tile and one that merges its axis with others get the
 * same. */
Term *live_term(Decoding *decoding, Axis axis, int64_t coordinate) {
    Term *length = axis.span ? decoding->short_lengths[axis.span->id] : NULL;
    if (!length || coordinate < length->range.low)
        return NULL;
    if (length->kind == TERM_OPERATION && length->code == OP_MULTIPLY &&
        length->operands[1]->kind == TERM_CONSTANT && length->operands[1]->range.low > 0) {
        coordinate /= length->operands[1]->range.low;
        length = length->operands[0];
    }
    return operation_term(&decoding->graph, OP_LESS, TYPE_I64, TYPE_BOOL,
                          (Term *[]){integer_term(&decoding->graph, coordinate), length});
}

Term *either_live(Graph *graph, Term *a, Term *b) {
    if (!a || !b || a == b)
        return b ? a : NULL;
    bool ordered = a->kind == TERM_OPERATION && b->kind == TERM_OPERATION && a->code == OP_LESS &&
                   b->code == OP_LESS && a->operands[1] == b->operands[1] &&
                   is_integer(a->operands[0]->type) && a->operands[0]->kind == TERM_CONSTANT &&
                   b->operands[0]->kind == TERM_CONSTANT;
    return ordered && a->operands[0]->range.high <= b->operands[0]->range.low
               ? a
               : binary_term(graph, OP_OR, TYPE_BOOL, a, b);
}

Term *if_live(Graph *graph, Term *live, ElementType type, Term *term, Term *otherwise) {
    return live ? operation_term(graph, OP_SELECT, type, type, (Term *[]){live, term, otherwise})
                : term;
}

Term *within_tile(Decoding *decoding, Axis axis, int64_t coordinate, ElementType type, Term *term,
                  Term *otherwise) {
    return if_live(&decoding->graph, live_term(decoding, axis, coordinate), type, term, otherwise);
}

/* Whether the element exists only where that test holds. */
static bool needs(Decoding *decoding, const Place *element, const Term *live) {
    const Shape *shape = &element->value->shape;
    for (int a = 0; a < shape->rank; a++)
        if (live_term(decoding, shape->axes[a], element->at[a]) == live)
            return true;
    return false;
}

Term *taken_within(Decoding *decoding, const Place *to, const Place *from, Term *term) {
    Graph *graph = &decoding->graph;
    const Value *tile = from->value;
    if (term->kind == TERM_OPERATION && term->code == OP_SELECT &&
        needs(decoding, to, term->operands[0]))
        term = term->operands[1];
    for (int a = 0; a < tile->shape.rank; a++) {
        Term *live = live_term(decoding, tile->shape.axes[a], from->at[a]);
        if (live && !needs(decoding, to, live))
            term = if_live(graph, live, tile->type, term, constant_term(graph, tile->type, 0));
    }
    return term;
}
