/* Inner loops are written out, and branches on their counters are settled. */
#include "plan/decode/expander.h"

enum { MOST_TRIPS = 32 };

const Scope *find_scope(Expander *expander, Scope key) {
    Scope *scope = table_get(&expander->scopes, &key, sizeof key);
    if (!scope) {
        scope = duplicate(expander->plan->context, &key, 1, sizeof key);
        table_put(expander->plan->context, &expander->scopes, &key, sizeof key, scope);
    }
    return scope;
}

/* What an inner loop carries into one of its iterations. */
static Term *expand_carried(Expander *expander, const Place *place) {
    const Scope *scope = place->scope;
    int carried = place->value->index - 1;
    return scope->previous ? expand_element(expander, operand(scope->region->last, 1 + carried),
                                            scope->previous, place->at)
                           : expand_element(expander, operand(scope->region->owner, 2 + carried),
                                            scope->parent, place->at);
}

/* On a GPU, gives an inner loop constant bounds if it runs over a tile that may be short, or from a
 * start that changes. Returns that start, which the counter adds to, or NULL. */
static Term *settle_bounds(Expander *expander, const Span *span, Term **start, Term **stop) {
    Graph *graph = expander->graph;
    if (span && (*stop)->kind != TERM_CONSTANT && *start == integer_term(graph, 0) &&
        !(*stop)->varies && (*stop)->range.low > 0) {
        Term **length = &expander->decoding->short_lengths[span->id];
        if (*length && *length != *stop)
            return NULL;
        *length = *stop;
        *stop = integer_term(graph, (*stop)->range.high);
    }
    Term *base = *start, *end = *stop;
    int64_t first = peel_constant(&base), last = peel_constant(&end);
    if (base->kind == TERM_CONSTANT || base != end)
        return NULL;
    *start = integer_term(graph, first);
    *stop = integer_term(graph, last);
    return base;
}

/* An inner `tiles` loop is written out as one tile. */
Term *expand_loop(Expander *expander, const Op *loop, const Place *place) {
    Counter counter = loop->counters.items[0];
    Term *start = operand_term(expander, loop, 0, place);
    Term *stop = operand_term(expander, loop, 1, place);
    if (!start || !stop)
        return NULL;
    Term *base =
        expander->decoding->rules ? settle_bounds(expander, counter.span, &start, &stop) : NULL;
    Bits go_on;
    if (start->kind != TERM_CONSTANT || stop->kind != TERM_CONSTANT || start->type != TYPE_I32 ||
        stop->type != TYPE_I32 || counter.step < 1 || counter.step > INT32_MAX ||
        !is_constant(operand(loop->regions[0]->last, 0), &go_on) || !go_on)
        return NULL;
    int64_t first = start->range.low, end = stop->range.low, step = counter.step;
    if (counter.span && first < end) {
        int64_t *length = &expander->decoding->lengths[counter.span->id];
        int64_t given = expander->plan->spans[counter.span->id].size;
        step = end - first;
        if ((*length && *length != step) || (given && given < step))
            return NULL;
        *length = step;
    }
    if (end - first > MOST_TRIPS * step)
        return NULL;
    const Scope *scope = NULL;
    Term *term = operand_term(expander, loop, 2 + place->value->index, place);
    for (int64_t at = first; at < end; at += step) {
        scope = find_scope(expander, (Scope){loop->regions[0], place->scope, scope, at, base});
        term = expand_element(expander, operand(loop->regions[0]->last, 1 + place->value->index),
                              scope, place->at);
    }
    return term;
}

Term *expand_branch(Expander *expander, const Op *op, const Place *place) {
    const Term *condition = operand_term(expander, op, 0, place);
    if (!condition || condition->kind != TERM_CONSTANT)
        return NULL;
    const Region *taken = op->regions[!condition->bits];
    return expand_element(expander, operand(taken->last, place->value->index),
                          find_scope(expander, (Scope){.region = taken, .parent = place->scope}),
                          place->at);
}

void own_coordinates(const Decoding *decoding, const Shape *shape, int64_t *at) {
    for (int a = 0; a < shape->rank; a++) {
        int own = a;
        for (int other = 0; !same_shape(shape, decoding->shape) && other < decoding->shape->rank;
             other++)
            own = same_axis(shape->axes[a], decoding->shape->axes[other]) ? other : own;
        at[a] = ~(int64_t)own;
    }
}

Term *expand_argument(Expander *expander, const Place *place) {
    const Value *value = place->value;
    const Scope *scope = place->scope;
    REQUIRE(expander->plan->context, scope);
    if (scope->base && !value->index)
        return offset_term(expander->graph, scope->base, scope->counter);
    if (scope->parent)
        return value->index ? expand_carried(expander, place)
                            : integer_term(expander->graph, scope->counter);
    /* An output may read only itself. */
    int64_t own[MAX_RANK];
    own_coordinates(expander->decoding, &value->shape, own);
    for (int a = 0; a < value->shape.rank; a++)
        if (place->at[a] != own[a] && !is_unit_axis(value->shape.axes[a]))
            return NULL;
    if (!value->index)
        return NULL;
    return make_term(expander->graph,
                     (Term){TERM_CARRIED, value->type, .bits = (Bits)value->index - 1,
                            .varies = BY_BOTH, .range = type_range(value->type)});
}
