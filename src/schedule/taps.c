/* Makes one contraction of a convolution's taps and channels, on a CPU.
 *
 *     for r in range(R):                              if R == 3:
 *         for c in tiles(C):                  to          for c in tiles(C):
 *             acc += A[m + r, c] @ B[r, c, n]                 acc += A[m + r, c] B[r, c, n]
 *                                                             summed over c and r = arange(3)
 *
 * The taps become further contracted axes of the mma (ir/ops.def). So the accumulators stay in
 * registers for all of them, and the planner sees that the rows of A overlap, and copies each
 * element once, with its padding. A depthwise convolution is the same with no channels. */
#include "prep/widen.h"
#include "schedule/product_nest.h"
#include "schedule/work.h"

enum {
    MOST_TAP_AXES = 4,
    MANY_CHANNELS = 16,
    DEEPEST_BOUND = 5,
    NO_PLACE = -1,
};

typedef struct {
    ProductNest nest;
    int channels;                       /* the place that stays K, or NO_PLACE */
    const Formula *counts[MOST_PLACES]; /* of the others */
} Convolution;

/* Whether one index of a load moves both with a place and along an axis of the product's result. */
static bool slides(Context *context, const ProductNest *nest, int place) {
    int k = result_of(nest->product)->shape.rank;
    bool looped = place < nest->count;
    Dependents dependents =
        looped ? find_dependents(context, nest->loops[place], 0) : (Dependents){0};
    for (int side = 0; side < 2; side++) {
        int axes[MAX_RANK];
        const Value *source = behind_views(operand(nest->product, side), axes);
        while (defined_by(source, OP_CONVERT))
            source = operand(source->op, 0);
        uint32_t terms = axes[k] == NO_AXIS ? 0 : 1U << axes[k];
        for (int i = 0; defined_by(source, OP_LOAD) && i < source->op->operands.count; i++) {
            const Value *index = operand(source->op, i);
            if (long_axes(index) & ~terms &&
                (looped ? is_dependent(&dependents, index) : long_axes(index) & terms))
                return true;
        }
    }
    return false;
}

static const Formula *place_formula(const Estimator *estimator, const ProductNest *nest,
                                    int place) {
    return place < nest->count
               ? count_formula(estimator, nest->loops[place], 0)
               : formula_number(estimator->context, (double)contracted_axis(nest->product).length);
}

/* Whether a value's formula is no estimate, and f64 holds each of its steps. */
static bool has_exact_formula(const Value *value, int depth) {
    const Op *op = value->op;
    Bits bits;
    if (!depth || !is_launch_value(value))
        return false;
    if (is_constant(value, &bits))
        return (int64_t)bits == (int32_t)bits;
    bool divides =
        op->code == OP_FLOOR_DIVIDE && is_constant(operand(op, 1), &bits) && (int64_t)bits > 0;
    return op->code == OP_DIMENSION ||
           ((is_sum(op) || divides) && has_exact_formula(operand(op, 0), depth - 1) &&
            has_exact_formula(operand(op, 1), depth - 1));
}

static bool is_counted_exactly(const Scheduler *scheduler, const ProductNest *nest, int place) {
    if (place == nest->count)
        return true;
    const Op *loop = nest->loops[place];
    const Span *span = loop->counters.items[0].span;
    if (span && is_sized(scheduler, span))
        return false;
    return has_exact_formula(operand(loop, 0), DEEPEST_BOUND) &&
           has_exact_formula(operand(loop, 1), DEEPEST_BOUND);
}

/* The channels are what the kernel contracts, unless that slides or another loop is much longer. */
static bool find_channels(const Scheduler *scheduler, Convolution *found) {
    const ProductNest *nest = &found->nest;
    Estimator guesses = scheduler->typical;
    guesses.classes = scheduler->facts->size_classes;
    bool sliding = false;
    double most = 0;
    found->channels = NO_PLACE;
    for (int i = 0; i < place_count(nest); i++) {
        double count = place_formula(&guesses, nest, i)->number;
        if (slides(guesses.context, nest, i)) {
            sliding = true;
        } else if (i == nest->contracted ? count >= most
                                         : count > most && count > MANY_CHANNELS &&
                                               is_matrix_product(nest->product)) {
            most = count;
            found->channels = i;
        }
    }
    return sliding;
}

static bool find_convolution(const Scheduler *scheduler, Op *loop, Convolution *found) {
    ProductNest *nest = &found->nest;
    if (loop->code != OP_FOR || !find_product_nest(scheduler, loop, nest))
        return false;
    const Value *factor = operand(nest->product, 0), *result = result_of(nest->product);
    if (!is_float(factor->type) || !is_float(result->type) ||
        place_count(nest) > MOST_TAP_AXES + 1 ||
        result->shape.rank + place_count(nest) + 1 > MAX_RANK - 2 ||
        !find_channels(scheduler, found))
        return false;
    /* Without a filter that several results share, nothing repays the copies. */
    uint32_t differing = long_axes(factor) ^ long_axes(operand(nest->product, 1));
    if (!(differing & ((1U << result->shape.rank) - 1)))
        return false;
    for (int side = 0; side < 2; side++)
        if (behind_views(operand(nest->product, side), NULL)->shape.rank > factor->shape.rank ||
            !has_room_for_taps(operand(nest->product, side)))
            return false;
    for (int i = 0; i < place_count(nest); i++) {
        found->counts[i] =
            i == found->channels ? NULL : place_formula(&scheduler->typical, nest, i);
        if (found->counts[i] &&
            (!is_counted_exactly(scheduler, nest, i) ||
             (found->counts[i]->kind != FORMULA_NUMBER && !scheduler->likely_sizes)))
            return false;
    }
    return true;
}

static const Formula *has_few_taps(Context *context, const Convolution *found) {
    const Formula *taps = formula_number(context, 1), *guard = NULL;
    for (int i = 0; i < place_count(&found->nest); i++) {
        if (!found->counts[i])
            continue;
        taps = formula_of(context, FORMULA_MULTIPLY, taps, found->counts[i]);
        guard = formula_both(context, guard,
                             formula_within(context, found->counts[i], 1, LONGEST_TAPS));
    }
    int most = is_matrix_product(found->nest.product) ? MOST_MATRIX_TAPS : MOST_TAPS;
    return formula_both(context, guard, formula_with(context, FORMULA_LESS, taps, most + 1));
}

static int64_t likely_count(const Scheduler *scheduler, const Formula *count) {
    return (int64_t)evaluate_formula(count, scheduler->likely_sizes);
}

typedef struct {
    LIST(Convolution) suited;
    const Formula *others; /* whether a nest that has too many taps at the likely sizes has few */
} Convolutions;

static Convolutions find_convolutions(const Scheduler *scheduler, const Op *program) {
    Context *context = scheduler->builder.context;
    const Region *body = program->regions[0];
    Convolutions all = {0};
    if (scheduler->target->gpu || scheduler->options->precise)
        return all;
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        Convolution found;
        if (!find_convolution(scheduler, op, &found))
            continue;
        const Formula *few = has_few_taps(context, &found);
        if (evaluate_formula(few, scheduler->likely_sizes) != 0) {
            PUSH(context, all.suited, found);
            op = op->regions[0]->last;
        } else if (few->kind != FORMULA_NUMBER) {
            all.others = all.others ? formula_of(context, FORMULA_MAXIMUM, all.others, few) : few;
        }
    }
    return all;
}

static bool is_first_of_its_count(const Convolution *found, int place) {
    const Formula *count = found->counts[place];
    if (!count || count->kind == FORMULA_NUMBER)
        return false;
    for (int i = 0; i < place && count->kind == FORMULA_WORD; i++)
        if (found->counts[i] && found->counts[i]->kind == FORMULA_WORD &&
            found->counts[i]->word == count->word)
            return false;
    return true;
}

/* The code serves only the counts that the likely sizes give. If no nest suits those, the guard
 * holds for the launches that should compile anew. */
static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Convolutions all = find_convolutions(scheduler, program);
    const Formula *same = all.others ? formula_with(context, FORMULA_LESS, all.others, 1) : NULL;
    for (int n = 0; n < all.suited.count; n++) {
        const Convolution *found = &all.suited.items[n];
        for (int i = 0; i < place_count(&found->nest); i++) {
            if (!is_first_of_its_count(found, i))
                continue;
            double likely = (double)likely_count(scheduler, found->counts[i]);
            same = formula_both(context, same,
                                formula_within(context, found->counts[i], likely, likely));
        }
    }
    offered[0] = (Alternative){.description = "with the taps of its convolution in one contraction",
                               .guard = all.suited.count ? same : all.others};
    offered[1] = (Alternative){.description = "with a loop over its taps"};
    return all.suited.count || all.others;
}

static Value *enter_channels(Builder *builder, const Convolution *found, Value **sum) {
    const ProductNest *nest = &found->nest;
    if (found->channels == NO_PLACE || found->channels == nest->count)
        return build_iota(builder, found->channels == NO_PLACE ? (Axis){.length = 1}
                                                               : contracted_axis(nest->product));
    Counter counter = nest->loops[found->channels]->counters.items[0];
    Value *indexes = enter_sum_loop(builder, counter.span ? counter.span->name : "(terms)",
                                    build_place_count(builder, nest, found->channels), true, sum);
    indexes->shape.axes[0].span->size = counter.span ? counter.span->size : 0;
    return indexes;
}

static void contract_taps(Scheduler *scheduler, Op *program, const Convolution *found) {
    const ProductNest *nest = &found->nest;
    Builder builder = scheduler->builder;
    stand_before(&builder, nest->loops[0]);
    Value *sum = operand(nest->loops[0], 2), *channels = enter_channels(&builder, found, &sum);
    Terms terms = {.axes = channels->shape};
    for (int i = 0; i < place_count(nest); i++) {
        terms.digits[i] = channels;
        if (!found->counts[i])
            continue;
        Axis taps = {.length = likely_count(scheduler, found->counts[i])};
        if (is_first_of_its_count(found, i))
            assume_count(&scheduler->builder, program, nest->loops[i], taps.length);
        /* A single tap that was K still needs an axis to go to. */
        if (taps.length == 1 && i != nest->contracted) {
            terms.digits[i] = build_integer(&builder, 0);
            continue;
        }
        terms.digits[i] = build_iota(&builder, taps);
        terms.homes[i] = terms.axes.rank;
        terms.axes.axes[terms.axes.rank++] = taps;
    }
    replace_nest(&builder, nest, &terms, sum);
}

static void apply(Scheduler *scheduler, Op *program) {
    Convolutions all = find_convolutions(scheduler, program);
    for (int n = 0; n < all.suited.count; n++)
        contract_taps(scheduler, program, &all.suited.items[n]);
}

const Rewrite contract_all_taps = {.name = "contract-taps",
                                   .for_speed = true,
                                   .only_if_likely = true,
                                   .wants_sizes = true,
                                   .offer = offer,
                                   .apply = apply};
