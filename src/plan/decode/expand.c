/* Writes one round of a loop out as terms. Every coordinate along an axis of known length is a
 * constant here, so slices, reshapes, joins, short inner loops and the like all vanish. */
#include "plan/decode/decoding.h"

#include "base/integer.h"
#include "ir/scalar.h"
#include "plan/decode/divisions.h"
#include "plan/decode/product.h"

enum {
    MOST_PLACES = 1 << 16, /* these two bound the time and the stack */
    DEEPEST = 512,
    MOST_TERMS = 1024, /* of one contraction or reduction */
    MOST_TRIPS = 32,
    MOST_RECORDS = 160,
    MOST_ENTRIES = 2048,
    DEEPEST_INDEX = 6,
};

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

static Term *expand(Expander *expander, const Value *value, const Scope *scope, const int64_t *at);

static Term *give_up(Expander *expander) {
    expander->failed = true;
    return NULL;
}

/* -1 if it is only known at run time. */
static int64_t length_of(const Expander *expander, Axis axis) {
    if (!axis.span)
        return axis.length;
    int64_t length = expander->decoding->lengths[axis.span->id];
    return length ? length : -1;
}

static const Scope *scope_for(Expander *expander, Scope key) {
    Scope *scope = table_get(&expander->scopes, &key, sizeof key);
    if (!scope) {
        scope = duplicate(expander->plan->context, &key, 1, sizeof key);
        table_put(expander->plan->context, &expander->scopes, &key, sizeof key, scope);
    }
    return scope;
}

static unsigned variation(const Expander *expander, const Place *place) {
    const Decoding *decoding = expander->decoding;
    unsigned varies = 0;
    for (int a = 0; a < place->value->shape.rank; a++)
        if (place->at[a] < 0)
            varies |= ~place->at[a] == decoding->column_axis ? BY_COLUMN
                      : ~place->at[a] == decoding->row_axis  ? BY_ROW
                                                             : 0;
    return varies;
}

static Term *leaf(Expander *expander, const Place *place) {
    const Value *value = place->value;
    /* Indexes stay wide, so that their constants can be taken apart. */
    bool narrow =
        is_integer(value->type) && value->type != TYPE_U64 &&
        (value->type != TYPE_I64 || !(is_scalar(value) || expander->arithmetic[value->id]));
    Interval range = narrow ? integer_range(expander->plan, value) : type_range(value->type);
    return make_term(expander->graph,
                     (Term){TERM_LEAF,
                            narrow && fits_type(range, TYPE_I32) ? TYPE_I32 : value->type,
                            .place = duplicate(expander->plan->context, place, 1, sizeof *place),
                            .varies = variation(expander, place), .range = range});
}

static Term *operand_term(Expander *expander, const Op *op, int index, const Place *place) {
    return expand(expander, operand(op, index), place->scope, place->at);
}

static ProductRules product_rules(const Expander *expander, bool apart) {
    Decoding *decoding = expander->decoding;
    return (ProductRules){&expander->plan->target->cpu, expander->plan->options->precise,
                          !decoding->many_rows, apart,
                          decoding->takes_shortcuts ? &decoding->unusual : NULL};
}

static Term *expand_elementwise(Expander *expander, const Op *op, const Place *place) {
    Term *operands[3] = {0};
    int count = op->operands.count;
    for (int i = 0; i < count; i++)
        if (!(operands[i] = operand_term(expander, op, i, place)))
            return NULL;
    const TermRules *rules = expander->decoding->rules;
    if (!rules && op->code == OP_CONVERT && is_float(result_of(op)->type)) {
        ProductRules apart = product_rules(expander, true);
        operands[0] = gathered_products(expander->graph, &apart, operands[0]);
    }
    Term *simpler = rules ? rules->simplify(expander->decoding, op, operands)
                          : simplify_division(expander->plan, expander->decoding, op, operands);
    if (simpler)
        return simpler;
    return operation_term(expander->graph, op->code, operand(op, count - 1)->type,
                          result_of(op)->type, operands);
}

/* The row-major place of the constant coordinates, where the others keep their axes and order. */
static Term *expand_reshape(Expander *expander, const Op *op, const Place *place) {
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
            return a == b ? expand(expander, operand(op, 0), place->scope, at) : NULL;
        if (!same_axis(from->axes[a], to->axes[b]))
            return NULL;
        at[a] = place->at[b];
    }
}

static Term *expand_concatenate(Expander *expander, const Op *op, Place place) {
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

/* An index that the weights decide picks from a table of a take's or a load's elements. */
static Term *expand_lookup(Expander *expander, const Op *op, Term *index, Place place, int axis) {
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

static Term *expand_take(Expander *expander, const Op *op, const Place *place) {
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
static Term *expand_put(Expander *expander, const Op *op, const Place *place) {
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
        term = leaf(expander, place);
        table_put(expander->plan->context, &expander->loads, key, sizeof key, term);
    }
    return term;
}

static Term *expand_load(Expander *expander, const Op *op, const Place *place) {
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

static Term *expand_contraction(Expander *expander, const Op *op, const Place *place) {
    Graph *graph = expander->graph;
    int rank = result_of(op)->shape.rank;
    const Shape *shape = &operand(op, 0)->shape;
    int64_t count = saturating_product(length_of(expander, shape->axes[rank]), tap_count(op));
    ElementType type = result_of(op)->type;
    Term *start = count < 0 || count > MOST_TERMS ? NULL : operand_term(expander, op, 2, place);
    if (!start)
        return NULL;
    Term **factors[2];
    unsigned varies[2] = {0};
    for (int side = 0; side < 2; side++) {
        const Value *factor = operand(op, side);
        Place there = *place;
        factors[side] = NEW_ARRAY(graph->context, Term *, count);
        for (int k = 0; k < count; k++) {
            for (int a = rank, rest = k; a < shape->rank; a++) { /* K, and then the taps */
                int length = (int)length_of(expander, shape->axes[a]);
                there.at[a] = rest % length;
                rest /= length;
            }
            Term *term = operand_term(expander, op, side, &there);
            if (!term)
                return NULL;
            factors[side][k] = convert_term(graph, term, factor->type, type);
            varies[side] |= term->varies;
        }
    }
    int weights = varies[1] & BY_COLUMN ? 1 : 0;
    if (expander->decoding->rules)
        return expander->decoding->rules->product(expander->decoding, op, start, factors[!weights],
                                                  factors[weights], (int)count);
    expander->decoding->products += (int)count;
    bool apart = !(varies[weights] & BY_ROW) && !(varies[!weights] & BY_COLUMN);
    ProductRules rules = product_rules(expander, apart);
    return product_term(graph, &rules, type, start, factors[!weights], factors[weights],
                        (int)count);
}

static Term *expand_reduction(Expander *expander, const Op *op, const Place *place) {
    Graph *graph = expander->graph;
    const Value *value = operand(op, 0);
    int64_t count = 1;
    for (int a = 0; a < value->shape.rank; a++) {
        int64_t length = op->reduced >> a & 1 ? length_of(expander, value->shape.axes[a]) : 1;
        count *= length;
        if (length < 1 || count > MOST_TERMS)
            return NULL;
    }
    Term **terms = NEW_ARRAY(graph->context, Term *, count);
    Term *identity =
        constant_term(graph, value->type, combiner_identity(op->combiner, value->type));
    const TermRules *rules = expander->decoding->rules;
    unsigned varies = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t at[MAX_RANK] = {0}, rest = i;
        for (int a = value->shape.rank - 1, kept = result_of(op)->shape.rank; a >= 0; a--) {
            int64_t length = op->reduced >> a & 1 ? length_of(expander, value->shape.axes[a]) : 0;
            at[a] = length ? rest % length : place->at[--kept];
            rest /= length ? length : 1;
        }
        if (!(terms[i] = expand(expander, value, place->scope, at)))
            return NULL;
        for (int a = 0; rules && a < value->shape.rank; a++)
            if (op->reduced >> a & 1)
                terms[i] = rules->within(expander->decoding, value->shape.axes[a], at[a],
                                         value->type, terms[i], identity);
        varies |= terms[i]->varies;
    }
    bool by_vectors = op->combiner == OP_ADD && is_signed(value->type) &&
                      element_bytes(value->type) >= 4 && !(varies & BY_COLUMN);
    Term *total = by_vectors ? sum_term(graph, terms, (int)count) : NULL;
    if (!total && rules && op->combiner == OP_ADD)
        total = rules->sum(expander->decoding, value->type, terms, (int)count);
    if (total)
        return total;
    total = identity;
    for (int64_t i = 0; i < count; i++)
        total = binary_term(graph, op->combiner, value->type, total, terms[i]);
    return total;
}

/* What an inner loop carries into one of its iterations. */
static Term *expand_carried(Expander *expander, const Place *place) {
    const Scope *scope = place->scope;
    int carried = place->value->index - 1;
    return scope->previous ? expand(expander, operand(scope->region->last, 1 + carried),
                                    scope->previous, place->at)
                           : expand(expander, operand(scope->region->owner, 2 + carried),
                                    scope->parent, place->at);
}

/* An inner `tiles` loop is written out as one tile. */
static Term *expand_loop(Expander *expander, const Op *loop, const Place *place) {
    Counter counter = loop->counters.items[0];
    Term *start = operand_term(expander, loop, 0, place), *base = NULL;
    Term *stop = operand_term(expander, loop, 1, place);
    if (expander->decoding->rules && counter.span && start && stop && stop->kind != TERM_CONSTANT &&
        start == integer_term(expander->graph, 0) && !stop->varies && stop->range.low > 0) {
        Term **length = &expander->decoding->short_lengths[counter.span->id];
        if (*length && *length != stop)
            return NULL;
        *length = stop;
        stop = integer_term(expander->graph, stop->range.high);
    }
    if (expander->decoding->rules && start && stop && start->kind != TERM_CONSTANT) {
        int64_t first = peel_constant(&start), end = peel_constant(&stop);
        base = start;
        stop = stop == base ? integer_term(expander->graph, end) : NULL;
        start = integer_term(expander->graph, first);
    }
    Bits go_on;
    if (!start || !stop || start->kind != TERM_CONSTANT || stop->kind != TERM_CONSTANT ||
        start->type != TYPE_I32 || stop->type != TYPE_I32 || counter.step < 1 ||
        counter.step > INT32_MAX || !is_constant(operand(loop->regions[0]->last, 0), &go_on) ||
        !go_on)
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
        scope = scope_for(expander, (Scope){loop->regions[0], place->scope, scope, at, base});
        term = expand(expander, operand(loop->regions[0]->last, 1 + place->value->index), scope,
                      place->at);
    }
    return term;
}

static Term *expand_branch(Expander *expander, const Op *op, const Place *place) {
    const Term *condition = operand_term(expander, op, 0, place);
    if (!condition || condition->kind != TERM_CONSTANT)
        return NULL;
    const Region *taken = op->regions[!condition->bits];
    return expand(expander, operand(taken->last, place->value->index),
                  scope_for(expander, (Scope){.region = taken, .parent = place->scope}), place->at);
}

/* The output's own coordinates, in a carried tile. On a GPU that may lack some of its axes. */
static void own_coordinates(const Decoding *decoding, const Shape *shape, int64_t *at) {
    for (int a = 0; a < shape->rank; a++) {
        int own = a;
        for (int other = 0; !same_shape(shape, decoding->shape) && other < decoding->shape->rank;
             other++)
            own = same_axis(shape->axes[a], decoding->shape->axes[other]) ? other : own;
        at[a] = ~(int64_t)own;
    }
}

static Term *expand_argument(Expander *expander, const Place *place) {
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

static Term *expand_array(Expander *expander, const Op *op, const Place *place) {
    const Value *value = result_of(op);
    int64_t flat = 0;
    for (int a = 0; a < value->shape.rank; a++) {
        if (place->at[a] < 0)
            return NULL;
        flat = flat * value->shape.axes[a].length + place->at[a];
    }
    return constant_term(expander->graph, value->type, op->data[flat]);
}

/* NULL if it cannot be taken apart. */
static Term *expand_op(Expander *expander, const Op *op, const Place *place) {
    Opcode code = op->code;
    if (opcode_has(code, ELEMENTWISE))
        return expand_elementwise(expander, op, place);
    if (code == OP_VIEW) {
        int64_t at[MAX_RANK] = {0};
        for (int a = 0; a < operand(op, 0)->shape.rank; a++)
            at[a] = op->axes[a] < 0 ? 0 : place->at[op->axes[a]];
        return expand(expander, operand(op, 0), place->scope, at);
    }
    if (code == OP_LENGTH && expander->decoding->rules &&
        expander->decoding->short_lengths[op->span->id])
        return expander->decoding->short_lengths[op->span->id];
    if (code == OP_LENGTH) {
        int64_t length = length_of(expander, (Axis){op->span, 0});
        return length < 0 ? NULL : integer_term(expander->graph, length);
    }
    if (code == OP_IOTA)
        return place->at[0] < 0 ? NULL : integer_term(expander->graph, place->at[0]);
    return code == OP_ARRAY         ? expand_array(expander, op, place)
           : code == OP_RESHAPE     ? expand_reshape(expander, op, place)
           : code == OP_CONCATENATE ? expand_concatenate(expander, op, *place)
           : code == OP_TAKE        ? expand_take(expander, op, place)
           : code == OP_PUT         ? expand_put(expander, op, place)
           : code == OP_LOAD        ? expand_load(expander, op, place)
           : code == OP_MMA         ? expand_contraction(expander, op, place)
           : code == OP_REDUCE      ? expand_reduction(expander, op, place)
           : code == OP_FOR         ? expand_loop(expander, op, place)
           : code == OP_IF          ? expand_branch(expander, op, place)
                                    : NULL;
}

static bool follows_output(const Place *place) {
    for (int a = 0; a < place->value->shape.rank; a++)
        if (place->at[a] < 0)
            return true;
    return false;
}

/* A tile from before the loop may have storage, and its operands' may be gone. One that no column
 * changes is read in vectors along K, by the code that reads any tile. */
static bool stays_whole(const Expander *expander, const Place *place) {
    const Value *value = place->value;
    if (is_scalar(value))
        return !place->scope;
    bool stored = !place->scope && expander->tiles[value->id].storage == TILE_STORED;
    if (expander->arithmetic[value->id] || defined_by(value, OP_VIEW))
        return stored && (!expander->known[value->id] || follows_output(place));
    if (expander->decoding->rules) /* a conversion shows how few bits a float has */
        return !place->scope && !defined_by(value, OP_CONVERT);
    return !place->scope || (expander->decoding->plain[value->id] && !defined_by(value, OP_TAKE) &&
                             !(variation(expander, place) & BY_COLUMN));
}

static Term *expand(Expander *expander, const Value *value, const Scope *scope, const int64_t *at) {
    if (defined_by(value, OP_CONSTANT))
        return constant_term(expander->graph, value->type, value->op->bits);
    while (scope && scope->region != home_region(value))
        scope = scope->parent;
    Place place = {value, scope, {0}};
    for (int a = 0; a < value->shape.rank; a++)
        place.at[a] = is_unit_axis(value->shape.axes[a]) ? 0 : at[a];
    Term *term = table_get(&expander->places, &place, sizeof place);
    if (term || expander->failed)
        return term;
    if (expander->places.count > MOST_PLACES || expander->depth > DEEPEST)
        return give_up(expander);
    expander->depth++;
    if (!stays_whole(expander, &place))
        term =
            value->op ? expand_op(expander, value->op, &place) : expand_argument(expander, &place);
    expander->depth--;
    if (!term && !expander->decoding->plain[value->id])
        return give_up(expander);
    term = term ? term : leaf(expander, &place);
    table_put(expander->plan->context, &expander->places, &place, sizeof place, term);
    return term;
}

static bool is_computed_at_a_point(const Op *op) {
    return !op->regions[0] && op->results.count == 1 && !combined_axes(op) && op->code != OP_MMA &&
           op->code != OP_PUT && op->code != OP_REDUCE && op->code != OP_ARG_REDUCE;
}

static void classify_values(Expander *expander) {
    const Op *loop = expander->decoding->loop;
    bool *plain = expander->decoding->plain;
    EACH_OP(op, enclosing_program(loop)->regions[0]) {
        bool inside = region_within(op->parent, loop->regions[0]);
        bool computed = is_computed_at_a_point(op), arithmetic = can_be_lazy(op) && !op->tensor;
        bool known = arithmetic;
        for (int i = 0; i < op->operands.count; i++) {
            const Value *from = operand(op, i);
            computed = computed && plain[from->id];
            arithmetic = arithmetic && (is_scalar(from) || expander->arithmetic[from->id]);
            known = known && (defined_by(from, OP_CONSTANT) || expander->known[from->id]);
        }
        for (int i = 0; i < op->results.count; i++) {
            plain[op->results.items[i]->id] = !inside || computed;
            expander->arithmetic[op->results.items[i]->id] = arithmetic;
            expander->known[op->results.items[i]->id] = known;
        }
        for (int i = 0; (inside || op == loop) && op->code == OP_FOR && i < op->results.count; i++)
            plain[op->regions[0]->arguments.items[1 + i]->id] = false;
    }
}

bool expand_round(const Plan *plan, const TileStorage *tiles, Decoding *decoding) {
    Context *context = plan->context;
    const Region *body = decoding->loop->regions[0];
    int values = plan->function->value_count, count = decoding->loop->results.count;
    Expander expander = {plan,
                         tiles,
                         decoding,
                         &decoding->graph,
                         .arithmetic = NEW_ARRAY(context, bool, values),
                         .known = NEW_ARRAY(context, bool, values)};
    decoding->graph.context = context;
    decoding->plain = memset(NEW_ARRAY(context, bool, values), true, (size_t)values);
    decoding->lengths = NEW_ARRAY(context, int64_t, plan->function->span_count);
    const Span *span = decoding->loop->counters.items[0].span;
    if (span)
        decoding->lengths[span->id] = decoding->tile_size;
    classify_values(&expander);
    int64_t at[MAX_RANK] = {0};
    const Scope *scope = scope_for(&expander, (Scope){.region = body});
    decoding->results = NEW_ARRAY(context, Term *, count);
    for (int i = 0; i < count; i++) {
        own_coordinates(decoding, &operand(body->last, 1 + i)->shape, at);
        decoding->results[i] = expand(&expander, operand(body->last, 1 + i), scope, at);
    }
    for (const Op *op = body->first; op; op = op->next)
        if (op->code == OP_ASSERT)
            PUSH(context, decoding->asserted, expand(&expander, operand(op, 0), scope, at));
    return !expander.failed;
}
