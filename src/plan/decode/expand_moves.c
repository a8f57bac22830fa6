/* Finds where an element of a reshaped, joined, indexed or changed tile comes from. */
#include "plan/decode/expander.h"

enum { MOST_ENTRIES = 2048 }; /* of a table */

/* The row-major place of the constant coordinates, where the others keep their axes and order. */
Term *expand_reshape(Expander *expander, const Op *op, const Place *place) {
    const Shape *from = &operand(op, 0)->shape, *to = &result_of(op)->shape;
    int64_t at[MAX_RANK] = {0};
    for (int a = from->rank - 1, b = to->rank - 1;; a--, b--) {
        int64_t flat = 0, size = 1;
        for (; b >= 0 && place->at[b] >= 0; b--) {
            flat += place->at[b] * size;
            size *= length_of(expander, to->axes[b]);
        }
        for (; a >= 0 && (size > 1 || is_unit_axis(from->axes[a])); a--) {
            int64_t length = length_of(expander, from->axes[a]);
            if (length < 1 || size % length)
                return NULL;
            at[a] = flat % length;
            flat /= length;
            size /= length;
        }
        if (b < 0 || a < 0)
            return a == b ? expand_element(expander, operand(op, 0), place->scope, at) : NULL;
        if (!same_axis(from->axes[a], to->axes[b]))
            return NULL;
        at[a] = place->at[b];
    }
}

Term *expand_concatenate(Expander *expander, const Op *op, Place place) {
    for (int i = 0; i < op->operands.count && place.at[op->index] >= 0; i++) {
        int64_t length = operand(op, i)->shape.axes[op->index].length;
        if (place.at[op->index] < length)
            return operand_term(expander, op, i, &place);
        place.at[op->index] -= length;
    }
    return NULL;
}

/* Whether an index is a constant or the output's own coordinate; if so, gives it as one. */
static bool as_coordinate(const Expander *expander, const Term *index, Axis axis,
                          int64_t *coordinate) {
    const Value *value = index->kind == TERM_LEAF ? index->place->value : NULL;
    *coordinate = value ? index->place->at[0] : (int64_t)index->bits;
    return value ? defined_by(value, OP_IOTA) && same_axis(value->shape.axes[0], axis)
                 : index->kind == TERM_CONSTANT && *coordinate >= 0 &&
                       *coordinate < length_of(expander, axis);
}

Term *expand_lookup(Expander *expander, const Op *op, Term *index, Place place, int axis) {
    Graph *graph = expander->graph;
    Interval range = index->range;
    if (index->varies != BY_COLUMN || range.low < 0 || range.high >= MOST_ENTRIES)
        return NULL;
    int count = (int)range.high + 1;
    place.at[axis] = INT64_MIN + count; /* which is no coordinate */
    Term *table = table_get(&expander->tables, &place, sizeof place);
    if (table)
        return lookup_term(graph, index, table);
    Term **entries = NEW_ARRAY(graph->context, Term *, count);
    ElementType type = result_of(op)->type;
    for (int i = 0; i < count; i++) {
        place.at[axis] = i;
        Term element = {TERM_ELEMENT, is_integer(type) && element_bytes(type) < 4 ? TYPE_I32 : type,
                        .bits = (Bits)i, .tensor = op->tensor, .range = type_range(type)};
        entries[i] = op->tensor ? make_term(graph, element)
                     : i < operand(op, 0)->shape.axes[axis].length
                         ? operand_term(expander, op, 0, &place)
                         : constant_term(graph, type, 0);
        if (!entries[i] || entries[i]->varies || entries[i]->type != entries[0]->type ||
            entries[i]->type == TYPE_BOOL || element_bytes(entries[i]->type) > 4 ||
            (count > SHUFFLED_ENTRIES && entries[i]->kind != TERM_CONSTANT))
            return NULL;
    }
    place.at[axis] = INT64_MIN + count;
    table = table_term(graph, entries, count);
    table_put(graph->context, &expander->tables, &place, sizeof place, table);
    return lookup_term(graph, index, table);
}

Term *expand_take(Expander *expander, const Op *op, const Place *place) {
    Place there = {operand(op, 0), place->scope, {0}};
    Term *chosen = NULL;
    int axis = 0;
    for (int a = 0; a < there.value->shape.rank; a++) {
        Term *index = operand_term(expander, op, 1 + a, place);
        if (index && as_coordinate(expander, index, there.value->shape.axes[a], &there.at[a]))
            continue;
        if (index && index->kind == TERM_CONSTANT &&
            length_of(expander, there.value->shape.axes[a]) >= 0)
            return constant_term(expander->graph, result_of(op)->type, 0);
        if (!index || chosen || there.value->shape.axes[a].span)
            return NULL;
        chosen = index;
        axis = a;
    }
    const TermRules *rules = expander->decoding->rules;
    Term *term = chosen ? expand_lookup(expander, op, chosen, there, axis)
                        : operand_term(expander, op, 0, &there);
    return term && rules ? rules->taken(expander->decoding, place, &there, term) : term;
}

/* Tries each element of the assigned part that may lie here: its axes of run-time length stand for
 * the same axes of the tile. */
Term *expand_put(Expander *expander, const Op *op, const Place *place) {
    const Shape *part = accessed_shape(op), *whole = &result_of(op)->shape;
    int64_t count = known_elements(part);
    if (count > MOST_TERMS)
        return NULL;
    for (int64_t flat = count - 1; flat >= 0; flat--) {
        Place there = *place;
        for (int64_t a = part->rank - 1, rest = flat; a >= 0; a--) {
            const Span *span = part->axes[a].span;
            if (span && __builtin_popcount(span_axes(whole, span)) != 1)
                return NULL;
            there.at[a] = span ? place->at[__builtin_ctz(span_axes(whole, span))]
                               : rest % part->axes[a].length;
            rest /= span ? 1 : part->axes[a].length;
        }
        bool here = true;
        for (int a = 0; a < whole->rank; a++) {
            Term *index = operand_term(expander, op, 2 + a, &there);
            int64_t coordinate;
            if (!index || !as_coordinate(expander, index, whole->axes[a], &coordinate) ||
                (coordinate != place->at[a] &&
                 (coordinate < 0 || place->at[a] < 0 ||
                  (whole->axes[a].span && span_axes(part, whole->axes[a].span)))))
                return NULL;
            here = here && coordinate == place->at[a];
        }
        if (here)
            return operand_term(expander, op, 1, &there);
    }
    return operand_term(expander, op, 0, place);
}

Term *expand_array(Expander *expander, const Op *op, const Place *place) {
    const Value *value = result_of(op);
    int64_t flat = 0;
    for (int a = 0; a < value->shape.rank; a++) {
        if (place->at[a] < 0)
            return NULL;
        flat = flat * value->shape.axes[a].length + place->at[a];
    }
    return constant_term(expander->graph, value->type, op->data[flat]);
}
