/* Writes one round of a loop out as terms. Every coordinate along an axis of known length is a
 * constant here, so slices, reshapes, joins, short inner loops and the like all vanish. */
#include "plan/decode/expander.h"

#include "base/integer.h"
#include "ir/scalar.h"
#include "plan/decode/divisions.h"
#include "plan/decode/product.h"

enum { MOST_PLACES = 1 << 16, DEEPEST = 512 }; /* these bound the time and the stack */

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

Term *leaf_term(Expander *expander, const Place *place) {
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
        if (!(terms[i] = expand_element(expander, value, place->scope, at)))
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

/* NULL if it cannot be taken apart. */
static Term *expand_op(Expander *expander, const Op *op, const Place *place) {
    Opcode code = op->code;
    if (opcode_has(code, ELEMENTWISE))
        return expand_elementwise(expander, op, place);
    if (code == OP_VIEW) {
        int64_t at[MAX_RANK] = {0};
        for (int a = 0; a < operand(op, 0)->shape.rank; a++)
            at[a] = op->axes[a] < 0 ? 0 : place->at[op->axes[a]];
        return expand_element(expander, operand(op, 0), place->scope, at);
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

Term *expand_element(Expander *expander, const Value *value, const Scope *scope,
                     const int64_t *at) {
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
    term = term ? term : leaf_term(expander, &place);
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
    const Scope *scope = find_scope(&expander, (Scope){.region = body});
    decoding->results = NEW_ARRAY(context, Term *, count);
    for (int i = 0; i < count; i++) {
        own_coordinates(decoding, &operand(body->last, 1 + i)->shape, at);
        decoding->results[i] = expand_element(&expander, operand(body->last, 1 + i), scope, at);
    }
    for (const Op *op = body->first; op; op = op->next)
        if (op->code == OP_ASSERT)
            PUSH(context, decoding->asserted, expand_element(&expander, operand(op, 0), scope, at));
    return !expander.failed;
}
