/* What the files that write a round out as terms share. The functions for each kind of operation
 * give NULL if they cannot take it apart; the element is then a leaf, if it can be. */
#ifndef TILEC_PLAN_DECODE_EXPANDER_H
#define TILEC_PLAN_DECODE_EXPANDER_H

#include "plan/decode/decoding.h"

enum { MOST_TERMS = 1024 }; /* of one contraction, reduction or assignment */

typedef struct {
    const Plan *plan;
    const TileStorage *tiles;
    Decoding *decoding;
    Graph *graph;
    bool *arithmetic; /* by Value.id: it is made of scalars and coordinates, and reads no storage */
    bool *known;      /* and those scalars are constants */
    Table places, scopes, records, tables, loads;
    int depth;
    bool failed;
} Expander;

/* NULL only once the expander has given up (expand.c). */
Term *expand_element(Expander *expander, const Value *value, const Scope *scope, const int64_t *at);
Term *leaf_term(Expander *expander, const Place *place);

static inline Term *give_up(Expander *expander) {
    expander->failed = true;
    return NULL;
}

/* -1 if it is only known at run time. */
static inline int64_t length_of(const Expander *expander, Axis axis) {
    if (!axis.span)
        return axis.length;
    int64_t length = expander->decoding->lengths[axis.span->id];
    return length ? length : -1;
}

static inline Term *operand_term(Expander *expander, const Op *op, int index, const Place *place) {
    return expand_element(expander, operand(op, index), place->scope, place->at);
}

/* Operations that move elements (expand_moves.c). */

Term *expand_array(Expander *expander, const Op *op, const Place *place);
Term *expand_reshape(Expander *expander, const Op *op, const Place *place);
Term *expand_concatenate(Expander *expander, const Op *op, Place place);
Term *expand_take(Expander *expander, const Op *op, const Place *place);
Term *expand_put(Expander *expander, const Op *op, const Place *place);
/* An index that the weights decide picks from a table of a take's or a load's elements. */
Term *expand_lookup(Expander *expander, const Op *op, Term *index, Place place, int axis);

/* Loads (expand_loads.c). */

Term *expand_load(Expander *expander, const Op *op, const Place *place);

/* Loops and branches (expand_control.c). */

/* Equal scopes are one. */
const Scope *find_scope(Expander *expander, Scope key);
/* The output's own coordinates, in a carried tile. On a GPU that may lack some of its axes. */
void own_coordinates(const Decoding *decoding, const Shape *shape, int64_t *at);
Term *expand_argument(Expander *expander, const Place *place);
Term *expand_loop(Expander *expander, const Op *loop, const Place *place);
Term *expand_branch(Expander *expander, const Op *op, const Place *place);

#endif
