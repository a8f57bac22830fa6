/* On a GPU, a reduction takes a whole group to each program. Where its terms are very few, or the
 * results are many and neighbouring ones load neighbouring elements, each thread does better to go
 * through the terms of its own results. So the reduction is written out, or becomes a loop:
 *
 *     Y[b, n] = X[b, :, n].sum(0)       to       for k in range(K):
 *                                                    acc += X[b, k, n]
 *
 * That is done only if it leaves the program with elements that are independent. */
#include "ir/clone.h"
#include "ir/scalar.h"
#include "prep/rewrite.h"
#include "schedule/split.h"
#include "target/gpu.h"

enum {
    FEW_TERMS = 4,
    WRITTEN_TERMS = 16,
    MOST_TERMS = 1024,
    MOST_OPERATIONS = 200, /* of the program; this bounds the recursion too */
    MOST_FOLDS = 2,
    MANY_RESULTS = 1024, /* for each multiprocessor */
};

static uint32_t folded_axes(const Op *fold) {
    return fold->code == OP_MMA ? 1U << result_of(fold)->shape.rank : fold->reduced;
}

/* 0 if an axis is a span's. */
static int64_t count_terms(const Op *fold) {
    const Shape *shape = &operand(fold, 0)->shape;
    int64_t terms = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        terms *= folded_axes(fold) >> axis & 1 ? shape->axes[axis].length : 1;
    return terms;
}

/* The bit set of a view's operand's axes that are in the bit set of its result's. */
static uint32_t axes_behind(const Op *view, uint32_t axes) {
    uint32_t behind = 0;
    for (int a = 0; a < operand(view, 0)->shape.rank; a++)
        behind |= (uint32_t)(view->axes[a] >= 0 && axes >> view->axes[a] & 1) << a;
    return behind;
}

/* How the loads behind a fold's terms lie in memory. */
typedef struct {
    const Scheduler *scheduler;
    Table seen;
    bool sliceable;
    int across, along; /* the most long axes of a load whose rows run across the terms, or along */
} Survey;

static void survey_terms(Survey *survey, const Value *value, uint32_t folded) {
    int64_t key[] = {value->id, folded};
    if (!folded || is_scalar(value) || table_get(&survey->seen, key, sizeof key))
        return;
    table_put(survey->scheduler->builder.context, &survey->seen, key, sizeof key, survey);
    const Op *op = value->op;
    survey->sliceable &= op->code == OP_LOAD || op->code == OP_VIEW || op->code == OP_IOTA ||
                         opcode_has(op->code, ELEMENTWISE);
    if (op->code == OP_LOAD) {
        uint32_t row = long_axes(index_along_memory(survey->scheduler, op));
        int *most = row & ~folded ? &survey->across : &survey->along;
        int axes = __builtin_popcount(long_axes(value));
        *most = axes > *most ? axes : *most;
    }
    for (int i = 0; survey->sliceable && i < op->operands.count; i++)
        survey_terms(survey, operand(op, i),
                     op->code == OP_VIEW ? axes_behind(op, folded) : folded);
}

static bool suits_a_thread(const Scheduler *scheduler, const Op *fold, int64_t stored_elements) {
    int64_t terms = count_terms(fold);
    uint32_t folded = folded_axes(fold);
    if (terms < 2 || terms > (folded & (folded - 1) ? WRITTEN_TERMS : MOST_TERMS) ||
        has_taps(fold) || is_scalar(result_of(fold)) ||
        (is_matrix_product(fold) && terms > FEW_TERMS))
        return false;
    Survey survey = {scheduler, .sliceable = true};
    for (int side = 0; side < (fold->code == OP_MMA ? 2 : 1); side++)
        survey_terms(&survey, operand(fold, side), folded);
    /* Each element that a result is broadcast to would fold it again. */
    return survey.sliceable && stored_elements <= known_elements(&result_of(fold)->shape) &&
           (terms <= FEW_TERMS || survey.across > survey.along);
}

/* The most terms of the program's folds, if all suit a thread and nothing else needs a group. */
static int64_t most_terms(const Scheduler *scheduler, const Op *program, const Op **store) {
    const Region *body = program->regions[0];
    int64_t most = 0;
    int operations = 0, folds = 0;
    *store = NULL;
    EACH_OP(op, body) {
        if (op->regions[0] || op->code == OP_ATOMIC || op->code == OP_PUT || is_sort(op) ||
            op->code == OP_ARG_REDUCE || ++operations > MOST_OPERATIONS ||
            (op->code == OP_STORE && *store &&
             !same_shape(accessed_shape(op), accessed_shape(*store))))
            return 0;
        *store = op->code == OP_STORE ? op : *store;
    }
    for (const Op *op = body->first; op && *store; op = op->next) {
        if (op->code != OP_REDUCE && op->code != OP_MMA)
            continue;
        if (++folds > MOST_FOLDS ||
            !suits_a_thread(scheduler, op, known_elements(accessed_shape(*store))))
            return 0;
        most = count_terms(op) > most ? count_terms(op) : most;
    }
    return most;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Gpu *gpu = scheduler->target->gpu;
    const Op *store;
    int64_t terms = gpu && !scheduler->options->precise && program->binding == BIND_NONE &&
                            scheduler->options->warps == OPTION_AUTO
                        ? most_terms(scheduler, program, &store)
                        : 0;
    if (!terms || !writes_are_final(scheduler, program))
        return false;
    const Formula *results = formula_number(context, (double)known_elements(accessed_shape(store)));
    for (int i = 0; i < program->counters.count; i++)
        results = formula_of(context, FORMULA_MULTIPLY, results,
                             count_formula(&scheduler->typical, program, i));
    offered[0] = (Alternative){
        "with each thread folding the terms of its own results",
        .guard = formula_of(context, FORMULA_LESS,
                            formula_number(context, MANY_RESULTS * gpu->multiprocessors),
                            formula_named(context, results, "results"))};
    offered[1] = (Alternative){.description = "with a group folding them"};
    return true;
}

/* Computes tiles at one place on some of their axes, and so without those axes. */
typedef struct {
    Builder *builder;
    Table made;
} Slicer;

/* `at` has a scalar for each axis to drop, and NULL for the others. */
static Value *slice(Slicer *slicer, Value *value, Value *const *at) {
    Builder *builder = slicer->builder;
    Value *key[1 + MAX_RANK] = {value}, *inner[MAX_RANK] = {0};
    int places[MAX_RANK], renamed[MAX_RANK] = {0};
    uint32_t kept = 0;
    for (int a = 0; a < value->shape.rank; a++) {
        key[1 + a] = at[a];
        renamed[a] = __builtin_popcount(kept);
        kept |= (uint32_t)!at[a] << a;
    }
    Shape shape = keep_axes(&value->shape, kept, places);
    Value *made =
        shape.rank == value->shape.rank ? value : table_get(&slicer->made, (void *)key, sizeof key);
    if (made)
        return made;
    const Op *op = value->op;
    if (op->code == OP_IOTA) {
        made = at[0];
    } else if (op->code == OP_VIEW) {
        int axes[MAX_RANK], rank = 0;
        for (int a = 0; a < operand(op, 0)->shape.rank; a++) {
            inner[a] = op->axes[a] < 0 ? NULL : at[op->axes[a]];
            if (!inner[a])
                axes[rank++] = op->axes[a] < 0 ? -1 : renamed[op->axes[a]];
        }
        made = build_view(builder, slice(slicer, operand(op, 0), inner), &shape, axes);
    } else {
        Value **operands = NEW_ARRAY(builder->context, Value *, op->operands.count);
        for (int i = 0; i < op->operands.count; i++)
            operands[i] = slice(slicer, operand(op, i), at);
        made = build_value(builder, op->code, value->type, &shape, op->operands.count, operands);
        copy_attributes(made->op, op);
    }
    table_put(builder->context, &slicer->made, (void *)key, sizeof key, made);
    return made;
}

static Value *add_term(Builder *builder, const Op *fold, Value *running, Value *const *at) {
    Slicer slicer = {builder, {0}};
    const Value *result = result_of(fold);
    if (fold->code == OP_REDUCE)
        return build_binary(builder, fold->combiner, running, slice(&slicer, operand(fold, 0), at));
    Value *factors[2];
    for (int side = 0; side < 2; side++)
        factors[side] = build_broadcast(
            builder, build_convert(builder, slice(&slicer, operand(fold, side), at), result->type),
            &result->shape);
    return build_binary(builder, OP_ADD, running,
                        build_binary(builder, OP_MULTIPLY, factors[0], factors[1]));
}

static Value *write_out(Builder *builder, const Op *fold, Value *running) {
    const Shape *shape = &operand(fold, 0)->shape;
    for (int64_t term = 0; term < count_terms(fold); term++) {
        Value *at[MAX_RANK] = {0};
        for (int64_t a = shape->rank - 1, rest = term; a >= 0; a--) {
            if (!(folded_axes(fold) >> a & 1))
                continue;
            at[a] = build_integer(builder, rest % shape->axes[a].length);
            rest /= shape->axes[a].length;
        }
        running = add_term(builder, fold, running, at);
    }
    return running;
}

static Value *build_loop(Builder *builder, const Op *fold, Value *start) {
    Value *operands[] = {build_integer(builder, 0), build_integer(builder, count_terms(fold)),
                         start};
    Op *loop = build_op(builder, OP_FOR, COUNT_OF(operands), operands);
    add_counter(builder, loop, "(term)", 1, false, 0);
    Builder inside = *builder;
    inside.region = new_region(builder, loop);
    inside.before = NULL;
    Value *at[MAX_RANK] = {0};
    at[__builtin_ctz(folded_axes(fold))] = add_argument(builder, inside.region, TYPE_I64, NULL);
    Value *running = add_argument(builder, inside.region, start->type, &start->shape);
    Value *yielded[] = {build_constant(&inside, TYPE_BOOL, true),
                        add_term(&inside, fold, running, at)};
    build_op(&inside, OP_YIELD, COUNT_OF(yielded), yielded);
    return add_result(builder, loop, start->type, &start->shape);
}

static bool fold_alone(Rewriter *rewriter, Op *op) {
    Builder *builder = &rewriter->builder;
    if ((op->code != OP_REDUCE && op->code != OP_MMA) || enclosing_program(op) != rewriter->state)
        return false;
    const Value *result = result_of(op);
    Value *start =
        op->code == OP_MMA
            ? operand(op, 2)
            : build_constant(builder, result->type, combiner_identity(op->combiner, result->type));
    start = build_broadcast(builder, start, &result->shape);
    return replace_op(
        rewriter, op,
        (count_terms(op) <= WRITTEN_TERMS ? write_out : build_loop)(builder, op, start));
}

static void apply(Scheduler *scheduler, Op *program) {
    rewrite(scheduler->builder.context, scheduler->builder.function, fold_alone, NULL, program);
}

const Rewrite fold_own_terms = {
    .name = "own-terms", .for_speed = true, .only_if_likely = true, .offer = offer, .apply = apply};
