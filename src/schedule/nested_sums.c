/* Makes one contraction of a nest of loops round a short one.
 *
 *     for r in range(R):                          for k in tiles(R * C):
 *         for c in tiles(C):              to          r, c = k // C, k % C
 *             acc += A[m + r, c] @ B[r, c, n]         acc += A[m + r, c] @ B[r, c, n]
 *
 * With a small C the first loads and stores its accumulators for every few terms, or fills little
 * of a tensor core. The second keeps them in registers, but has to gather its factors. The terms
 * keep their order.
 *
 * If one of the outer loops is long, it is better to contract that one alone, and to make the short
 * one an outer loop. That changes the order. */
#include "prep/widen.h"
#include "schedule/product_nest.h"
#include "schedule/whole_tiles.h"
#include "schedule/work.h"

enum {
    EVERY_LOOP = -1,
    /* The longest contraction that gains, if the larger factor then moves element by element; and
     * if it still moves in rows. */
    SHORT_GATHERED = 4,
    SHORT_IN_ROWS = 16,
    SHORT_ON_GPU = 7,
};

static bool suits(const Scheduler *scheduler, const ProductNest *nest) {
    const Span *span = contracted_axis(nest->product).span;
    if (nest->count <= (span != NULL) || !is_matrix_product(nest->product) ||
        (span && is_sized(scheduler, span)))
        return false;
    int k = result_of(nest->product)->shape.rank;
    for (int side = 0; side < 2; side++) {
        int axes[MAX_RANK];
        behind_views(operand(nest->product, side), axes);
        if (axes[k] == NO_AXIS)
            return false;
    }
    return true;
}

static bool find_first_nest(const Scheduler *scheduler, const Op *program, ProductNest *nest) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op))
        if (op->code == OP_FOR && find_product_nest(scheduler, op, nest) && suits(scheduler, nest))
            return true;
    return false;
}

/* Whether a factor is loaded in rows that run along an axis of the result. */
static bool has_rows(const Scheduler *scheduler, const Op *product, int side) {
    int axes[MAX_RANK], k = result_of(product)->shape.rank;
    const Value *source = behind_views(operand(product, side), axes);
    const Value *index = defined_by(source, OP_LOAD) && source->op->tensor->rank
                             ? index_along_memory(scheduler, source->op)
                             : NULL;
    return index && long_axes(index) & ~(1U << axes[k]);
}

/* The factor that changes with more of the program's counters is the one that is shared least. */
static int larger_side(Context *context, const Op *program, const Op *product) {
    int lead = 0;
    for (int i = 0; i < program->counters.count; i++) {
        Dependents dependents = find_dependents(context, (Op *)program, i);
        lead += is_dependent(&dependents, operand(product, 1)) -
                is_dependent(&dependents, operand(product, 0));
    }
    return lead > 0;
}

static const Formula *terms_formula(const Estimator *estimator, const ProductNest *nest) {
    Axis k = contracted_axis(nest->product);
    return k.span ? count_formula(estimator, k.span->loop, 0)
                  : formula_number(estimator->context, (double)k.length);
}

/* Whether a factor has the same elements in every iteration of one of the nest's loops. */
static bool leaves_a_factor(Context *context, const ProductNest *nest, int loop) {
    Dependents dependents = find_dependents(context, nest->loops[loop], 0);
    return !is_dependent(&dependents, operand(nest->product, 0)) ||
           !is_dependent(&dependents, operand(nest->product, 1));
}

/* By the classes of their sizes, the loop that is longer than the others and the contraction; or
 * -1. */
static int longest_loop(const Scheduler *scheduler, const ProductNest *nest) {
    Estimator guesses = scheduler->typical;
    guesses.classes = scheduler->facts->size_classes;
    double most = terms_formula(&guesses, nest)->number;
    int longest = -1;
    for (int i = 0; i < nest->count; i++) {
        double count = count_formula(&guesses, nest->loops[i], 0)->number;
        if (count > most && !leaves_a_factor(guesses.context, nest, i)) {
            most = count;
            longest = i;
        }
    }
    return longest;
}

static bool offer_exchange(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    ProductNest nest;
    int longest = !scheduler->options->precise && find_first_nest(scheduler, program, &nest)
                      ? longest_loop(scheduler, &nest)
                      : -1;
    if (longest < 0 || (!scheduler->target->gpu && unpacks_codes(nest.loops[nest.count - 1])))
        return false;
    const Formula *terms = terms_formula(&scheduler->typical, &nest);
    const Formula *count = count_formula(&scheduler->typical, nest.loops[longest], 0);
    offered[0] = (Alternative){
        .description = "with the longest of its nested sums as the contraction",
        .guard = formula_of(
            context, FORMULA_MINIMUM, formula_with(context, FORMULA_LESS, terms, SHORT_ON_GPU + 1),
            formula_of(context, FORMULA_LESS, formula_number(context, SHORT_IN_ROWS), count))};
    offered[1] = (Alternative){.description = "with its contraction as written"};
    return true;
}

static bool offer_merge(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    ProductNest nest;
    if (!find_first_nest(scheduler, program, &nest))
        return false;
    const Formula *one = formula_number(context, 1), *rounds = one;
    for (int i = 0; i < nest.count; i++)
        if (i != nest.contracted)
            rounds = formula_of(context, FORMULA_MULTIPLY, rounds,
                                count_formula(&scheduler->typical, nest.loops[i], 0));
    const Formula *terms = terms_formula(&scheduler->typical, &nest);
    bool in_rows = has_rows(scheduler, nest.product, larger_side(context, program, nest.product));
    int longest = scheduler->target->gpu ? SHORT_ON_GPU : in_rows ? SHORT_IN_ROWS : SHORT_GATHERED;
    offered[0] =
        (Alternative){.description = "with nested sums merged into one contraction",
                      .guard = formula_of(context, FORMULA_MINIMUM,
                                          formula_of(context, FORMULA_LESS, one, rounds),
                                          formula_with(context, FORMULA_LESS, terms, longest + 1))};
    offered[1] = (Alternative){.description = "with a contraction in each round of the nest"};
    return true;
}

/* Builds the nest anew. The loop `only` is contracted and the others go round it, or with
 * EVERY_LOOP all are contracted. */
static void rebuild_nest(Builder builder, const ProductNest *nest, int only) {
    int places = place_count(nest);
    stand_before(&builder, nest->loops[0]);
    Value *total = build_integer(&builder, 1);
    Value *counts[MOST_PLACES], *sum = operand(nest->loops[0], 2);
    for (int i = 0; i < places; i++) {
        counts[i] = build_place_count(&builder, nest, i);
        if (only == EVERY_LOOP || only == i)
            total = build_binary(&builder, OP_MULTIPLY, total, counts[i]);
    }
    Terms terms = {0};
    for (int i = 0; i < places && only != EVERY_LOOP; i++)
        if (i != only)
            terms.digits[i] = enter_sum_loop(&builder, "(rounds)", counts[i], false, &sum);
    Value *rest = enter_sum_loop(&builder, "(terms)", total, true, &sum);
    for (int i = places - 1; i > 0 && only == EVERY_LOOP; i--) {
        terms.digits[i] = build_binary(&builder, OP_MODULO, rest, counts[i]);
        rest = build_binary(&builder, OP_FLOOR_DIVIDE, rest, counts[i]);
    }
    terms.digits[only == EVERY_LOOP ? 0 : only] = rest;
    terms.axes = rest->shape;
    replace_nest(&builder, nest, &terms, sum);
}

static void merge(Scheduler *scheduler, Op *program) {
    ProductNest nest;
    REQUIRE(scheduler->builder.context, find_first_nest(scheduler, program, &nest));
    rebuild_nest(scheduler->builder, &nest, EVERY_LOOP);
}

static void exchange(Scheduler *scheduler, Op *program) {
    ProductNest nest;
    REQUIRE(scheduler->builder.context, find_first_nest(scheduler, program, &nest));
    rebuild_nest(scheduler->builder, &nest, longest_loop(scheduler, &nest));
}

const Rewrite exchange_sums = {.name = "exchange-sums",
                               .for_speed = true,
                               .only_if_likely = true,
                               .wants_sizes = true,
                               .offer = offer_exchange,
                               .apply = exchange};
const Rewrite merge_sums = {.name = "merge-sums",
                            .for_speed = true,
                            .only_if_likely = true,
                            .wants_sizes = true,
                            .offer = offer_merge,
                            .apply = merge};
