/* On a GPU, a reduction takes a whole group to each program. Where its terms are very few, or the
 * results are many and neighbouring ones load neighbouring elements, each thread does better to go
 * through the terms of its own results. So the reduction is written out, or becomes a loop:
 *
 *     Y[b, n] = X[b, :, n].sum(0)       to       for k in range(K):
 *                                                    acc += X[b, k, n]
 *
 * A `tiles` loop whose tiles are folded then takes one index at a time. All that is done only if it
 * leaves the program with elements that are independent. */
#include "base/integer.h"
#include "ir/dead_code.h"
#include "ir/scalar.h"
#include "prep/rewrite.h"
#include "schedule/interleaving.h"
#include "schedule/slicer.h"
#include "schedule/split.h"
#include "schedule/threads.h"
#include "schedule/units.h"

enum {
    FEW_TERMS = 4,
    WRITTEN_TERMS = 16,
    SMALL_MATRIX = 256,
    MOST_OPERATIONS = 200, /* of the program; this bounds the recursion too */
    MOST_FOLDS = 6,
};

/* What lies behind a fold's terms. */
typedef struct {
    const Scheduler *scheduler;
    Table seen;
    bool sliceable;
    int across, along; /* the most long axes of a load whose rows run across the terms, or along */
    int64_t inner_terms; /* the most that one term folds itself, on known axes */
} Survey;

static int64_t known_terms(const Op *fold) {
    int places[MAX_RANK];
    Shape folded = keep_axes(&operand(fold, 0)->shape, folded_axes(fold), places);
    return known_elements(&folded);
}

/* Or an arg_reduce that is short enough to write out. */
static bool is_own_fold(const Op *op) {
    if (op->code != OP_ARG_REDUCE)
        return is_fold(op);
    int places[MAX_RANK];
    Shape searched = keep_axes(&operand(op, 0)->shape, op->reduced, places);
    for (int a = 0; a < searched.rank; a++)
        if (searched.axes[a].span)
            return false;
    return known_terms(op) <= WRITTEN_TERMS;
}

static bool has_inner_span(const Shape *shape) {
    for (int a = 0; a < shape->rank; a++)
        if (shape->axes[a].span && shape->axes[a].span->loop->code == OP_FOR)
            return true;
    return false;
}

static void survey_terms(Survey *survey, const Value *value, uint32_t folded, int64_t terms) {
    int64_t key[] = {value->id, folded, terms};
    if (!folded || is_scalar(value) || table_get(&survey->seen, key, sizeof key))
        return;
    table_put(survey->scheduler->builder.context, &survey->seen, key, sizeof key, survey);
    const Op *op = value->op;
    if (defined_by(value, OP_RESHAPE) && !has_inner_span(&value->shape)) {
        const Shape *source = &operand(op, 0)->shape;
        uint32_t known = 0;
        for (int a = 0; a < source->rank; a++)
            known |= (uint32_t)!source->axes[a].span << a;
        survey_terms(survey, operand(op, 0), known, terms);
        survey->sliceable &= survey->inner_terms == terms;
        return;
    }
    if (!slices_through(op)) {
        /* A thread can compute these at any place. */
        survey->sliceable &=
            op && !op->regions[0] && !combined_axes(op) && !has_inner_span(&value->shape);
        survey->along = op && op->code == OP_ARRAY ? survey->along : MAX_RANK;
        return;
    }
    if (op->code == OP_LOAD) {
        uint32_t row = long_axes(index_along_memory(survey->scheduler, op));
        int *most = row & ~folded ? &survey->across : &survey->along;
        *most = (int)larger(*most, __builtin_popcount(long_axes(value)));
    }
    if (op->code == OP_TAKE)
        survey->along = MAX_RANK;
    terms = is_fold(op) ? saturating_product(terms, known_terms(op)) : terms;
    survey->inner_terms = larger(survey->inner_terms, terms);
    for (int i = 0; survey->sliceable && i < op->operands.count; i++)
        survey_terms(survey, operand(op, i),
                     axes_behind(op, i, folded) | (is_fold(op) && i < 2 ? folded_axes(op) : 0),
                     terms);
}

static Survey survey_fold(const Scheduler *scheduler, const Op *fold) {
    Survey survey = {scheduler, .sliceable = true, .inner_terms = 1};
    for (int side = 0; side < (fold->code == OP_MMA ? 2 : 1); side++)
        survey_terms(&survey, operand(fold, side), folded_axes(fold), 1);
    return survey;
}

/* The known elements on a bit set of axes, times the counts of the spans' loops. */
static const Formula *elements_formula(const Scheduler *scheduler, const Shape *shape,
                                       uint32_t axes) {
    Context *context = scheduler->builder.context;
    const Formula *elements = formula_number(context, 1);
    for (; axes; axes &= axes - 1) {
        Axis axis = shape->axes[__builtin_ctz(axes)];
        elements = formula_of(
            context, FORMULA_MULTIPLY, elements,
            axis.span ? count_formula(&scheduler->typical, axis.span->loop, axis.span->counter)
                      : formula_number(context, (double)axis.length));
    }
    return elements;
}

/* Threads that share no factor suit a product of matrices only if its terms are very few, or if it
 * is one of a batch of small ones that tensor cores cannot take. Gives the most terms. */
static const Formula *most_product_terms(const Scheduler *scheduler, const Op *program,
                                         const Op *mma) {
    Context *context = scheduler->builder.context;
    const Shape *shape = &result_of(mma)->shape;
    bool batched = false;
    for (int i = 0; i < program->counters.count; i++)
        batched |= !program->counters.items[i].span;
    const Op *owner = mma->parent->owner;
    bool tiled = owner->code == OP_FOR && owner->parent->owner == program &&
                 span_axes(&operand(mma, 0)->shape, owner->counters.items[0].span);
    if (!batched || fastest_unit(scheduler->target->gpu, mma) || (owner != program && !tiled))
        return formula_number(context, owner == program ? FEW_TERMS : 0);
    const Formula *small =
        formula_with(context, FORMULA_LESS,
                     elements_formula(scheduler, shape, (1U << shape->rank) - 1), SMALL_MATRIX + 1);
    return formula_with(context, FORMULA_MAXIMUM,
                        formula_with(context, FORMULA_MULTIPLY, small, WRITTEN_TERMS), FEW_TERMS);
}

static bool folds_own_spans(const Scheduler *scheduler, const Op *fold) {
    const Shape *shape = &operand(fold, 0)->shape;
    for (uint32_t axes = folded_axes(fold); axes; axes &= axes - 1) {
        const Span *span = shape->axes[__builtin_ctz(axes)].span;
        if (span && (span->loop->code != OP_FOR || is_sized(scheduler, span)))
            return false;
    }
    return true;
}

/* Whether a launch with so many results should leave the fold to threads; NULL if none should. */
static const Formula *suits_a_thread(const Scheduler *scheduler, const Op *program, const Op *fold,
                                     const Shape *stored, const Formula *results) {
    Context *context = scheduler->builder.context;
    Survey survey = survey_fold(scheduler, fold);
    if (!survey.sliceable || !known_terms(fold) || !folds_own_spans(scheduler, fold))
        return NULL;
    const Formula *terms = elements_formula(scheduler, &operand(fold, 0)->shape, folded_axes(fold));
    /* Each element that a result is broadcast to folds it again. */
    bool repeated = known_elements(stored) > known_elements(&result_of(fold)->shape);
    const Formula *most = is_matrix_product(fold) ? most_product_terms(scheduler, program, fold)
                          : repeated || survey.across <= survey.along
                              ? formula_number(context, FEW_TERMS)
                              : NULL;
    if (repeated && (fold->parent != program->regions[0] || survey.inner_terms > 1))
        return NULL;
    const Formula *fills = threads_suffice(scheduler, results, terms);
    if (!most)
        return fills;
    const Formula *few =
        formula_of(context, FORMULA_LESS, terms, formula_with(context, FORMULA_ADD, most, 1));
    if (few->kind != FORMULA_NUMBER)
        return most->kind != FORMULA_NUMBER || most->number > 0 ? formula_both(context, few, fills)
                                                                : NULL;
    return few->number != 0 ? fills : NULL;
}

/* The shape of all the program's stores, if nothing but its folds needs a group; or NULL. */
static const Shape *stored_shape(const Op *program) {
    const Shape *stored = NULL;
    int operations = 0, folds = 0;
    EACH_OP(op, program->regions[0]) {
        folds += is_own_fold(op);
        if ((combined_axes(op) && !is_own_fold(op) && !is_short_selection(op)) ||
            op->code == OP_ATOMIC || op->code == OP_PUT || ++operations > MOST_OPERATIONS ||
            (op->code == OP_TAKE && has_inner_span(&operand(op, 0)->shape)) ||
            (op->code == OP_STORE && stored && !same_shape(accessed_shape(op), stored)))
            return NULL;
        stored = op->code == OP_STORE ? accessed_shape(op) : stored;
    }
    return folds && folds <= MOST_FOLDS && stored && !has_inner_span(stored) ? stored : NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Shape *stored = scheduler->target->gpu && !scheduler->options->precise &&
                                  program->binding == BIND_NONE &&
                                  scheduler->options->warps == OPTION_AUTO
                              ? stored_shape(program)
                              : NULL;
    if (!stored || !stored->rank)
        return false;
    const Formula *results = results_formula(scheduler, program, stored);
    const Formula *guard = NULL;
    EACH_OP(op, program->regions[0]) {
        const Formula *suits =
            is_own_fold(op) ? suits_a_thread(scheduler, program, op, stored, results) : NULL;
        if (is_own_fold(op) && !suits)
            return false;
        guard = suits ? formula_both(context, guard, suits) : guard;
    }
    offered[0] =
        (Alternative){"with each thread folding the terms of its own results", .guard = guard};
    offered[1] = (Alternative){.description = "with a group folding them"};
    return writes_are_final(scheduler, program);
}

/* Folds in the terms at one place on the first folded axis. Those on the others get a new fold. */
static Value *add_terms(Builder *builder, const Op *fold, Value *running, Value *place) {
    Slicer slicer = {builder, {0}};
    const Value *result = result_of(fold);
    int axis = __builtin_ctz(folded_axes(fold));
    Value *at[MAX_RANK] = {0};
    at[axis] = place;
    Value *terms = slice_tile(&slicer, operand(fold, 0), at);
    if (fold->code == OP_REDUCE) {
        uint32_t others = fold->reduced >> (axis + 1) << axis;
        if (others)
            terms = build_reduce(builder, fold->combiner, terms, others, &result->shape);
        return build_binary(builder, fold->combiner, running, terms);
    }
    Value *factors[] = {terms, slice_tile(&slicer, operand(fold, 1), at)};
    for (int side = 0; side < 2; side++)
        factors[side] = build_broadcast(
            builder, build_convert(builder, factors[side], result->type), &result->shape);
    return build_binary(builder, OP_ADD, running,
                        build_binary(builder, OP_MULTIPLY, factors[0], factors[1]));
}

static Value *unfold_first_axis(Scheduler *scheduler, Op *fold) {
    Builder *builder = &scheduler->builder;
    const Value *result = result_of(fold);
    Value *running = fold->code == OP_MMA
                         ? operand(fold, 2)
                         : build_constant(builder, result->type,
                                          combiner_identity(fold->combiner, result->type));
    running = build_broadcast(builder, running, &result->shape);
    Axis axis = operand(fold, 0)->shape.axes[__builtin_ctz(folded_axes(fold))];
    int64_t terms = saturating_product(known_terms(fold), survey_fold(scheduler, fold).inner_terms);
    if (axis.span || terms <= WRITTEN_TERMS) {
        for (int64_t i = 0; i < (axis.span ? 1 : axis.length); i++)
            running = add_terms(builder, fold, running, build_integer(builder, i));
    } else {
        FoldingLoop loop = begin_folding_loop(builder, axis.length, running);
        running =
            end_folding_loop(&loop, add_terms(&loop.inside, fold, loop.running, loop.counter));
    }
    return running;
}

static Value *write_out_search(Builder *builder, const Op *search) {
    const Shape *shape = &operand(search, 0)->shape;
    Value *best = NULL;
    Value *place = build_broadcast(builder, build_integer(builder, 0), &result_of(search)->shape);
    for (int64_t term = 0; term < known_terms(search); term++) {
        Value *at[MAX_RANK] = {0};
        for (int64_t a = shape->rank - 1, rest = term; a >= 0; a--) {
            if (!(search->reduced >> a & 1))
                continue;
            at[a] = build_integer(builder, rest % shape->axes[a].length);
            rest /= shape->axes[a].length;
        }
        Value *offer = slice_tile(&(Slicer){builder, {0}}, operand(search, 0), at);
        if (best)
            place = build_select(builder, build_beats(builder, search->combiner, offer, best),
                                 build_integer(builder, term), place);
        best = best ? build_binary(builder, search->combiner, best, offer) : offer;
    }
    return place;
}

static Op *last_fold(const Op *program) {
    Op *last = NULL;
    for (Op *op = program->regions[0]->first; op; op = walk_next(program->regions[0], op))
        last = is_own_fold(op) ? op : last;
    return last;
}

/* A fold comes before those that it reads, so that it can still slice them. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    LIST(Span *) spans = {0};
    for (Op *fold; (fold = last_fold(program));) {
        Span *span = operand(fold, 0)->shape.axes[__builtin_ctz(folded_axes(fold))].span;
        if (span && !span->size) {
            span->size = 1;
            PUSH(builder->context, spans, span);
        }
        stand_before(builder, fold);
        forward_result(fold, fold->code == OP_ARG_REDUCE ? write_out_search(builder, fold)
                                                         : unfold_first_axis(scheduler, fold));
    }
    if (!spans.count)
        return;
    remove_dead_code(builder->context, builder->function, false);
    for (Span **span = spans.items; span < spans.items + spans.count; span++) {
        bool mentioned = false;
        EACH_OP(op, (*span)->loop->regions[0])
            mentioned |=
                op->span == *span || (op->results.count && span_axes(&result_of(op)->shape, *span));
        (*span)->loop->counters.items[0].span = mentioned ? *span : NULL;
    }
}

const Rewrite fold_own_terms = {
    .name = "own-terms", .for_speed = true, .only_if_likely = true, .offer = offer, .apply = apply};

static bool is_small_window(const Scheduler *scheduler, const Op *fold) {
    const Shape *shape = &operand(fold, 0)->shape;
    for (int a = 0; a < shape->rank; a++)
        if (fold->reduced >> a & 1 && shape->axes[a].span)
            return false;
    Survey survey = survey_fold(scheduler, fold);
    int64_t most = __builtin_popcount(fold->reduced) > 1 ? WRITTEN_TERMS : MOST_CHANNELS;
    return fold->code == OP_REDUCE && !is_scalar(result_of(fold)) && known_terms(fold) &&
           known_terms(fold) <= most && survey.sliceable && survey.inner_terms == 1;
}

static bool offer_windows(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with the terms of its small windows written out"};
    offered[1] = (Alternative){.description = "with loops over those terms"};
    if (scheduler->target->gpu || scheduler->options->precise || !stored_shape(program))
        return false;
    EACH_OP(op, program->regions[0])
        if (is_own_fold(op) && !is_small_window(scheduler, op))
            return false;
    return writes_are_final(scheduler, program);
}

/* On a CPU the terms then fuse with the store, as those of loops that prep has written out do. */
const Rewrite write_out_windows = {
    .name = "small-windows", .for_speed = true, .offer = offer_windows, .apply = apply};
