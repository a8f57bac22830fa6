#include "schedule/work.h"

#include "base/integer.h"
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/units.h"
#include "types/entry.h"

#include <string.h>

enum {
    USUAL_TILE = 64,
    OUTER_TILE = 4,
    CPU_ROW = 1024,      /* elements along memory, below which a core's loads are not a stream */
    FUNCTION_STEPS = 12, /* multiply-adds that take as long as an exp */
    PAIR_STEPS = 16,     /* and as it takes to compute and fold a term of a tile of pairs */
};

bool is_sized(const Scheduler *scheduler, const Span *span) {
    for (int i = 0; i < scheduler->options->tile_count; i++)
        if (!strcmp(scheduler->options->tiles[i].name, span->name))
            return true;
    return span->size;
}

const Value *index_along_memory(const Scheduler *scheduler, const Op *load) {
    const Tensor *tensor = load->tensor;
    unsigned units =
        tensor->scratch ? 0 : scheduler->facts->tensors[tensor->parameter].unit_strides;
    return index_operand(load, units ? __builtin_ctz(units) : tensor->rank - 1);
}

bool runs_along_memory(const Scheduler *scheduler, const Op *load, const Span *span) {
    const Value *index = index_along_memory(scheduler, load);
    for (int a = 0; a < index->shape.rank; a++)
        if (index->shape.axes[a].span == span && real_axes(index) >> a & 1)
            return true;
    return false;
}

const Formula *largest_access(const Scheduler *scheduler, const Op *loop) {
    Context *context = scheduler->builder.context;
    const Formula *largest = formula_number(context, 1);
    EACH_OP(op, loop->regions[0]) {
        const Shape *shape = is_access(op) ? accessed_shape(op) : &(Shape){0};
        const Formula *elements = formula_number(context, (double)known_elements(shape));
        for (int a = 0; a < shape->rank; a++) {
            const Span *span = shape->axes[a].span;
            if (span && is_sized(scheduler, span))
                return NULL;
            if (span && (span->loop == loop || span->loop->code != OP_PARALLEL))
                elements = formula_of(context, FORMULA_MULTIPLY, elements,
                                      count_formula(&scheduler->most, span->loop, span->counter));
        }
        if (shape->rank)
            largest = formula_of(context, FORMULA_MAXIMUM, largest, elements);
    }
    return largest;
}

static int long_rank(const Op *access) {
    int rank = 0;
    for (int a = 0; a < accessed_shape(access)->rank; a++)
        rank += !is_unit_axis(accessed_shape(access)->axes[a]);
    return rank;
}

bool streams_along(const Scheduler *scheduler, const Op *loop, const Span *span) {
    int most = 0, most_along = 0;
    EACH_OP(op, loop->regions[0]) {
        if (!is_access(op) || !op->tensor->rank || !span_axes(accessed_shape(op), span))
            continue;
        most = (int)larger(most, long_rank(op));
        if (runs_along_memory(scheduler, op, span))
            most_along = (int)larger(most_along, long_rank(op));
    }
    return most && most_along == most;
}

const Formula *results_formula(const Scheduler *scheduler, const Op *program, const Shape *tile) {
    Context *context = scheduler->builder.context;
    const Formula *results = formula_number(context, (double)known_elements(tile));
    for (int i = 0; i < program->counters.count; i++)
        results = formula_of(context, FORMULA_MULTIPLY, results,
                             count_formula(&scheduler->typical, program, i));
    return formula_named(context, results, "results");
}

bool has_access_like(const Op *program, const Value *tile) {
    EACH_OP(op, program->regions[0])
        if (is_access(op) && long_rank(op) >= __builtin_popcount(long_axes(tile)))
            return true;
    return false;
}

/* Spans that make up one side of a product share a tile's rows, and the last gets most. */
static void share_rows(Workload *workload, const Op *mma) {
    const Shape *shape = &result_of(mma)->shape;
    int later[ROLE_BATCH + 1] = {0};
    for (int a = shape->rank - 1; a >= 0; a--) {
        const Span *span = shape->axes[a].span;
        if (!span || span->size || span->loop != workload->loop)
            continue;
        int place = later[axis_role(mma, a)]++;
        if (place)
            workload->tiles[span->counter] = place == 1 ? OUTER_TILE : 1;
    }
}

/* A CPU multiplies a matrix by a vector a vector of results at a time. */
static void take_rows_by_vectors(Workload *workload, const Op *mma) {
    const Shape *shape = &result_of(mma)->shape;
    int lanes = workload->scheduler->target->cpu.vector_bytes / element_bytes(TYPE_F32);
    for (int a = 0; a < shape->rank; a++) {
        const Span *span = shape->axes[a].span;
        if (span && !span->size && span->loop == workload->loop &&
            axis_role(mma, a) != ROLE_BATCH && workload->tiles[span->counter] < lanes)
            workload->tiles[span->counter] = lanes;
    }
}

Workload measure_workload(const Scheduler *scheduler, const Op *loop) {
    Workload workload = {scheduler, loop,
                         NEW_ARRAY(scheduler->builder.context, int64_t, loop->counters.count),
                         .multiplies = false};
    const Region *body = loop->regions[0];
    for (const Op *op = body->first; op; op = walk_next(body, op))
        workload.multiplies |=
            op->code == OP_MMA && __builtin_popcount(long_axes(result_of(op))) > 1;
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        workload.tiles[i] = span && span->size ? span->size : workload.multiplies ? USUAL_TILE : 1;
        bool may_stream = span && (!scheduler->target->gpu || streams_along(scheduler, loop, span));
        for (const Op *op = body->first; op && may_stream && !span->size && !workload.multiplies;
             op = walk_next(body, op))
            if (op->code == OP_LOAD && op->tensor->rank && runs_along_memory(scheduler, op, span))
                workload.tiles[i] = scheduler->target->gpu ? USUAL_TILE : CPU_ROW;
    }
    for (const Op *op = body->first; op; op = walk_next(body, op))
        if (is_matrix_product(op))
            share_rows(&workload, op);
        else if (op->code == OP_MMA && !scheduler->target->gpu)
            take_rows_by_vectors(&workload, op);
    return workload;
}

static int64_t guessed_size(const void *data, const Span *span) {
    const Workload *workload = data;
    return span->loop == workload->loop ? workload->tiles[span->counter] : span->size;
}

static Estimator estimator_of(const Workload *workload) {
    Estimator estimator = workload->scheduler->typical;
    estimator.tile_size = guessed_size;
    estimator.data = workload;
    return estimator;
}

const Formula *programs_formula(const Workload *workload) {
    Estimator estimator = estimator_of(workload);
    return trips_formula(&estimator, workload->loop, 1);
}

/* So many cycles for each element of the parallel loop's spans in a bit set. */
typedef struct {
    uint64_t spans;
    double cycles;
} Term;
typedef LIST(Term) Terms;

static void add_term(const Workload *workload, Terms *terms, const Shape *shape, double cycles) {
    uint64_t spans = 0;
    for (int a = 0; a < shape->rank; a++) {
        const Span *span = shape->axes[a].span;
        if (span && span->loop == workload->loop && span->counter < 64)
            spans |= (uint64_t)(workload->tiles[span->counter] > 1) << span->counter;
        else
            cycles *= (double)(!span        ? shape->axes[a].length
                               : span->size ? span->size
                                            : USUAL_TILE);
    }
    for (int i = 0; i < terms->count; i++) {
        if (terms->items[i].spans == spans) {
            terms->items[i].cycles += cycles;
            return;
        }
    }
    PUSH(workload->scheduler->builder.context, *terms, ((Term){spans, cycles}));
}

static const Formula *sum_of_terms(const Workload *workload, const Terms *terms) {
    Context *context = workload->scheduler->builder.context;
    const Formula *sum = formula_number(context, 0);
    for (int i = 0; i < terms->count; i++) {
        const Formula *term = formula_number(context, terms->items[i].cycles);
        for (uint64_t spans = terms->items[i].spans; spans; spans &= spans - 1) {
            int counter = __builtin_ctzll(spans);
            const Formula *count =
                count_formula(&workload->scheduler->typical, workload->loop, counter);
            term = formula_of(
                context, FORMULA_MULTIPLY, term,
                formula_with(context, FORMULA_MINIMUM, count, (double)workload->tiles[counter]));
        }
        sum = formula_of(context, FORMULA_ADD, sum, term);
    }
    return sum;
}

/* Multiply-adds in a cycle. */
static double rate_of(const Target *target, const Op *op) {
    if (!target->gpu)
        return 2.0 * target->cpu.vector_bytes / element_bytes(TYPE_F32);
    const MatrixUnit *unit = fastest_unit(target->gpu, op);
    return unit ? target->gpu->rates.matrix * unit->rate : target->gpu->rates.scalar;
}

static bool uses_tensor_cores(const Workload *workload) {
    EACH_OP(op, workload->loop->regions[0])
        if (is_matrix_product(op) && fastest_unit(workload->scheduler->target->gpu, op))
            return true;
    return false;
}

/* Returns how many spans it has doubled. */
static int double_tiles(Workload *workload) {
    int doubled = 0;
    for (int i = 0; i < workload->loop->counters.count; i++) {
        const Span *span = workload->loop->counters.items[i].span;
        if (workload->tiles[i] == USUAL_TILE && span && !is_sized(workload->scheduler, span)) {
            workload->tiles[i] *= 2;
            doubled++;
        }
    }
    return doubled;
}

bool measure_large_tiles(const Workload *usual, Workload *large) {
    *large = measure_workload(usual->scheduler, usual->loop);
    return uses_tensor_cores(usual) && double_tiles(large) == 2;
}

Workload measure_efficient_tiles(const Scheduler *scheduler, const Op *loop) {
    Workload workload = measure_workload(scheduler, loop);
    int products = 0;
    EACH_OP(op, loop->regions[0])
        products += is_matrix_product(op);
    workload.computes =
        scheduler->target->gpu && workload.multiplies &&
        (!uses_tensor_cores(&workload) || (products > 2 && uses_if_atomic(scheduler, loop)));
    if (workload.computes)
        double_tiles(&workload);
    return workload;
}

const Formula *cycles_formula(const Workload *workload, const Op *first, const Op *end) {
    Context *context = workload->scheduler->builder.context;
    const Target *target = workload->scheduler->target;
    Estimator estimator = estimator_of(workload);
    const Formula *nested = formula_number(context, 0);
    Terms terms = {0};
    for (const Op *op = first; op != end; op = op->next) {
        if (op->code == OP_FOR || op->code == OP_WHILE || op->code == OP_IF) {
            const Formula *body = cycles_formula(workload, op->regions[0]->first, NULL);
            if (op->code != OP_IF)
                body = formula_of(context, FORMULA_MULTIPLY,
                                  trips_formula(&estimator, op, USUAL_TILE), body);
            nested = formula_of(context, FORMULA_ADD, nested, body);
        } else if (is_access(op)) {
            add_term(workload, &terms, accessed_shape(op),
                     element_bytes(op->tensor->type) / (target->gpu && workload->multiplies
                                                            ? target->gpu->rates.level2
                                                            : PROGRAM_BYTES));
        } else if (op->code == OP_MMA) {
            Shape products = result_of(op)->shape;
            products.axes[products.rank] = operand(op, 0)->shape.axes[products.rank];
            products.rank++;
            add_term(workload, &terms, &products, (double)tap_count(op) / rate_of(target, op));
        } else if (op->code == OP_REDUCE && target->gpu && !workload->multiplies &&
                   !has_access_like(workload->loop, operand(op, 0))) {
            add_term(workload, &terms, &operand(op, 0)->shape, PAIR_STEPS / rate_of(target, op));
        } else if (opcode_has(op->code, PRELUDE)) {
            add_term(workload, &terms, &result_of(op)->shape, FUNCTION_STEPS / rate_of(target, op));
        }
    }
    return formula_of(context, FORMULA_ADD, nested, sum_of_terms(workload, &terms));
}

const Formula *accessed_formula(const Workload *workload, const Op *access) {
    Context *context = workload->scheduler->builder.context;
    Estimator estimator = estimator_of(workload);
    Terms terms = {0};
    add_term(workload, &terms, accessed_shape(access), 1);
    const Formula *elements = sum_of_terms(workload, &terms);
    for (const Op *owner = access->parent->owner; owner != workload->loop;
         owner = owner->parent->owner)
        if (owner->code != OP_IF)
            elements = formula_of(context, FORMULA_MULTIPLY, elements,
                                  trips_formula(&estimator, owner, USUAL_TILE));
    return formula_of(context, FORMULA_MULTIPLY, elements, programs_formula(workload));
}

const Formula *moving_formula(const Workload *workload, const Value *tile) {
    Terms terms = {0};
    add_term(workload, &terms, &tile->shape, (double)element_bytes(tile->type) / PROGRAM_BYTES);
    return sum_of_terms(workload, &terms);
}

void assume_count(Builder *builder, Op *program, const Op *loop, int64_t count) {
    stand_before(builder, program);
    Value *size = build_binary(builder, OP_SUBTRACT, operand(loop, 1), operand(loop, 0));
    Op *branch =
        build_branch(builder, build_binary(builder, OP_EQUAL, size, build_integer(builder, count)));
    remove_op(program);
    stand_before(builder, branch->regions[0]->last);
    insert_op(builder, program);
}

static Value *build_word(Builder *builder, const Formula *word) {
    const Function *function = builder->function;
    const Signature *signature = function->signature;
    Value *value = build_value(builder, OP_DIMENSION, word->type, NULL, 0, NULL);
    value->op->index = word->word;
    for (int i = 0; i < signature->parameter_count && first_word(signature, i) <= word->word; i++) {
        value->op->code = signature->parameters[i].kind == PARAMETER_TENSOR ? OP_EXTENT : OP_SCALAR;
        value->op->index =
            value->op->code == OP_SCALAR ? i : word->word - first_word(signature, i) - 1;
        value->op->tensor = NULL;
        for (int t = 0; t < function->tensors.count; t++)
            if (function->tensors.items[t]->parameter == i)
                value->op->tensor = function->tensors.items[t];
    }
    return build_convert(builder, value, TYPE_F64);
}

static Value *build_in_f64(Builder *builder, const Formula *formula) {
    static const Opcode codes[] = {
        [FORMULA_ADD] = OP_ADD,           [FORMULA_SUBTRACT] = OP_SUBTRACT,
        [FORMULA_MULTIPLY] = OP_MULTIPLY, [FORMULA_DIVIDE] = OP_DIVIDE,
        [FORMULA_LESS] = OP_LESS,         [FORMULA_MINIMUM] = OP_MINIMUM,
        [FORMULA_MAXIMUM] = OP_MAXIMUM,   [FORMULA_DIVIDE_UP] = OP_DIVIDE,
        [FORMULA_DIVIDE_DOWN] = OP_DIVIDE};
    if (formula->kind == FORMULA_NUMBER)
        return build_constant(builder, TYPE_F64, bits_from_double(formula->number, TYPE_F64));
    if (formula->kind == FORMULA_WORD)
        return build_word(builder, formula);
    REQUIRE(builder->context, formula->left);
    Value *left = build_in_f64(builder, formula->left),
          *right = build_in_f64(builder, formula->right);
    if (formula->kind == FORMULA_GEOMETRIC_MEAN)
        return build_unary(builder, OP_SQRT, build_binary(builder, OP_MULTIPLY, left, right));
    Value *result =
        build_convert(builder, build_binary(builder, codes[formula->kind], left, right), TYPE_F64);
    return formula->kind < FORMULA_DIVIDE_UP
               ? result
               : build_unary(builder, formula->kind == FORMULA_DIVIDE_UP ? OP_CEIL : OP_FLOOR,
                             result);
}

Value *build_formula(Builder *builder, const Formula *formula) {
    return build_convert(builder, build_in_f64(builder, formula), TYPE_I64);
}
