/* Computes a factor once, in a parallel loop of its own, on a GPU.
 *
 *     scale = abs(X[m, k]).max(-1) / 448
 *     acc += (f8e4m3(X[m, k] / scale[:, None]) @ W[n, k].T) * scale[:, None]
 *
 * Every program along n would compute the same left factor again, and the matrix units would wait
 * for that. Instead it goes into scratch memory, from where the copy engine brings it. So do the
 * reductions on the way to it that the program still needs.
 *
 * Copies bring a product's scales only as 32-bit words, so narrower ones are computed first too. So
 * is a loop beside the product's that only reduces one side, as for a zero point. */
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/units.h"
#include "schedule/work.h"

enum {
    SEARCH_DEPTH = 8,
    USUAL_TILE = 128,
    LEAST_REUSE = 3,
    LEAST_ELEMENTS = 1 << 18, /* computed, that repay one more parallel loop */
    MOST_BYTES = 1 << 30,
};

/* A factor, and the operations of its program that it is computed by. */
typedef struct {
    Op *program;
    Op *loop;      /* the `for` that holds the factor, or NULL */
    Op *repeating; /* a `for` round that one, as over an expert's rows, that leaves it the same */
    const Value *factor;
    int last;       /* its axis that should be contiguous in memory */
    bool *computes; /* by Op.id */
    uint32_t used;  /* the bit set of the program's counters that those depend on */
    Values saved;   /* the factor, and what else of theirs the program loads */
} Slice;

typedef LIST(Op *) Ops;

static Ops list_ops(Context *context, Region *region) {
    Ops ops = {0};
    for (Op *op = region->first; op; op = walk_next(region, op))
        PUSH(context, ops, op);
    return ops;
}

static bool has_marked_result(const Op *op, const bool *marked) {
    for (int i = 0; i < op->results.count; i++)
        if (marked[op->results.items[i]->id])
            return true;
    return false;
}

static void mark_operands(const Op *op, bool *marked) {
    for (int i = 0; i < op->operands.count; i++)
        marked[operand(op, i)->id] = true;
}

static void add_to_slice(Slice *slice, const Op *op, bool *read) {
    slice->computes[op->id] = true;
    mark_operands(op, read);
    for (int i = 0; i < slice->program->counters.count; i++) {
        const Span *span = slice->program->counters.items[i].span;
        bool uses = span && op->span == span;
        for (int r = 0; span && r < op->results.count; r++)
            uses |= span_axes(&op->results.items[r]->shape, span) != 0;
        slice->used |= (uint32_t)uses << i;
    }
    for (int side = 0; side < 2 && op->regions[side]; side++)
        for (const Op *inner = op->regions[side]->first; inner; inner = inner->next)
            add_to_slice(slice, inner, read);
}

/* Whether one of the slice's operations may differ between the iterations of a loop. */
static bool varies_with(const Op *op, const Op *loop) {
    const Span *span = loop->counters.items[0].span;
    bool varies = op->parent->owner == loop || (span && op->span == span);
    for (int i = 0; i < op->operands.count; i++)
        varies |= !operand(op, i)->op && operand(op, i)->region->owner == loop;
    for (int i = 0; span && i < op->results.count; i++)
        varies |= span_axes(&op->results.items[i]->shape, span) != 0;
    return varies;
}

/* False if the factor cannot be computed apart from the rest of its program. */
static bool trace_factor(const Scheduler *scheduler, Slice *slice, Ops ops) {
    const Function *function = scheduler->builder.function;
    bool *read = NEW_ARRAY(scheduler->builder.context, bool, function->value_count);
    slice->computes = NEW_ARRAY(scheduler->builder.context, bool, function->op_count);
    read[slice->factor->id] = true;
    for (int i = ops.count - 1; i >= 0; i--)
        if (has_marked_result(ops.items[i], read) && !slice->computes[ops.items[i]->id])
            add_to_slice(slice, ops.items[i], read);
    for (int i = 0; i < slice->program->counters.count; i++)
        slice->used |= (uint32_t)read[slice->program->regions[0]->arguments.items[i]->id] << i;
    for (int i = 0; slice->loop && i < slice->loop->results.count; i++)
        if (read[slice->loop->regions[0]->arguments.items[1 + i]->id])
            return false;
    for (int i = 0; i < ops.count; i++) {
        const Op *op = ops.items[i];
        if (slice->computes[op->id] &&
            (op->code == OP_MMA || (slice->repeating && varies_with(op, slice->repeating)) ||
             opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) ||
             (op->code == OP_LOAD && may_be_written(scheduler, slice->program, op->tensor))))
            return false;
    }
    return true;
}

static bool is_costly(const Op *op) {
    return op->regions[0] || op->code == OP_REDUCE;
}

static void find_saved(const Scheduler *scheduler, Slice *slice, Ops ops) {
    Context *context = scheduler->builder.context;
    bool *needed = NEW_ARRAY(context, bool, scheduler->builder.function->value_count);
    for (int i = ops.count - 1; i >= 0; i--) {
        const Op *op = ops.items[i];
        bool computes = slice->computes[op->id];
        if (computes && !has_marked_result(op, needed))
            continue;
        if (!computes || !(is_costly(op) || result_of(op) == slice->factor))
            mark_operands(op, needed);
        else
            for (int r = 0; r < op->results.count; r++)
                if (needed[op->results.items[r]->id])
                    PUSH(context, slice->saved, op->results.items[r]);
    }
}

/* An axis of a saved value's tensor: for a loop's counter, for an axis of the value, or for both.
 */
typedef struct {
    const Op *loop; /* or NULL */
    int counter;
    int axis; /* or NO_AXIS */
} SavedAxis;

typedef struct {
    SavedAxis at[MAX_TENSOR_RANK];
    int rank;
} SavedAxes;

static bool push_axis(SavedAxes *axes, SavedAxis axis) {
    if (axes->rank == MAX_TENSOR_RANK)
        return false;
    axes->at[axes->rank++] = axis;
    return true;
}

/* Each iteration needs a place of its own, so a tile without the span's axis needs a given size. */
static bool push_counter(SavedAxes *axes, const Op *loop, int counter, const Value *value) {
    Counter own = loop->counters.items[counter];
    uint32_t along = own.span ? span_axes(&value->shape, own.span) : 0;
    if (own.step != 1 || !is_number(operand(loop, 2 * counter), 0) ||
        defined_within(operand(loop, 2 * counter + 1), enclosing_program(value->op)->regions[0]) ||
        along & (along - 1))
        return false;
    return along ||
           ((!own.span || own.span->size) && push_axis(axes, (SavedAxis){loop, counter, NO_AXIS}));
}

/* The counters that the value has no axis for come first. False if it has no such tensor. */
static bool find_axes(const Slice *slice, const Value *value, SavedAxes *axes) {
    bool fits = value->type != TYPE_BOOL;
    *axes = (SavedAxes){.rank = 0};
    for (int i = 0; i < slice->program->counters.count; i++)
        fits &= !(slice->used >> i & 1) || push_counter(axes, slice->program, i, value);
    if (slice->loop && value->op->parent->owner == slice->loop)
        fits &= push_counter(axes, slice->loop, 0, value);
    int last = value == slice->factor ? slice->last : value->shape.rank - 1;
    for (int i = 0; i < value->shape.rank; i++) {
        int axis = i == value->shape.rank - 1 ? last : i + (i >= last);
        const Span *span = value->shape.axes[axis].span;
        fits &=
            push_axis(axes, (SavedAxis){span ? span->loop : NULL, span ? span->counter : 0, axis});
    }
    return fits;
}

/* Whether a unit reads it in 16 bits or fewer, and it is more than what copies can bring. */
static bool is_computed(const Value *factor) {
    if (!factor->op || element_bytes(factor->type) > 2 || defined_by(factor, OP_LOAD))
        return false;
    return !defined_by(factor, OP_CONVERT) || !defined_by(operand(factor->op, 0), OP_LOAD) ||
           !is_byte_float(operand(factor->op, 0)->type);
}

/* Picks what to compute first for one side of a product, into a slice's `factor` and `last`. */
typedef bool (*Picker)(const MatrixUnit *unit, const Op *mma, int side, Slice *slice);

static bool pick_factor(const MatrixUnit *unit, const Op *mma, int side, Slice *slice) {
    slice->factor = factor_source(unit, mma, side, &slice->last);
    if (slice->last == NO_AXIS || !is_computed(slice->factor))
        return false;
    if (unit->transposes)
        slice->last = slice->factor->shape.rank - 1;
    return true;
}

/* Whether it comes element by element from a load of less than a word, in the same region. */
static bool is_from_narrow_load(const Value *value, const Region *region, int depth) {
    const Op *op = value->op;
    if (!op || op->parent != region || !depth)
        return false;
    bool found = op->code == OP_LOAD && element_bytes(value->type) < 4;
    for (int i = 0; !found && opcode_has(op->code, ELEMENTWISE) && i < op->operands.count; i++)
        found = is_from_narrow_load(operand(op, i), region, depth - 1);
    return found;
}

/* Whether a value has a span, and all its spans belong to that factor alone. */
static bool is_of_side(const Op *mma, int side, const Value *value) {
    const Shape *shape = &result_of(mma)->shape;
    int spans = 0, own = 0;
    for (int a = 0; a < value->shape.rank; a++)
        spans += value->shape.axes[a].span != NULL;
    for (int a = 0; a < shape->rank; a++)
        own += shape->axes[a].span && !factor_has_axis(mma, !side, a) &&
               span_axes(&value->shape, shape->axes[a].span);
    return spans && own == spans;
}

static bool pick_sums(const MatrixUnit *unit, const Op *mma, int side, Slice *slice) {
    (void)unit;
    for (const Op *op = slice->program->regions[0]->first; op; op = op->next) {
        if (op->code != OP_FOR || op->results.count != 1 || op == mma->parent->owner ||
            !is_of_side(mma, side, result_of(op)))
            continue;
        slice->factor = result_of(op);
        slice->last = slice->factor->shape.rank - 1;
        return true;
    }
    return false;
}

static bool pick_scale(const MatrixUnit *unit, const Op *mma, int side, Slice *slice) {
    if (!unit->reads_shared || mma->parent->owner->code != OP_FOR || !is_number(operand(mma, 2), 0))
        return false;
    for (const Op *op = mma->parent->first; op; op = op->next)
        if (op->code == OP_REDUCE)
            return false;
    for (const Op *op = mma->parent->first; op; op = op->next) {
        if (!opcode_has(op->code, ELEMENTWISE) ||
            !same_shape(&result_of(op)->shape, &result_of(mma)->shape))
            continue;
        for (int i = 0; i < op->operands.count; i++) {
            uint32_t axes = long_axes(operand(op, i));
            slice->factor = behind_views(operand(op, i), NULL);
            slice->last = slice->factor->shape.rank - 1;
            if (__builtin_popcount(axes) == 1 &&
                !factor_has_axis(mma, !side, __builtin_ctz(axes)) &&
                is_from_narrow_load(slice->factor, mma->parent, SEARCH_DEPTH))
                return element_bytes(slice->factor->type) == 4;
        }
    }
    return false;
}

static bool slice_factor(const Scheduler *scheduler, Op *program, const Op *mma, Picker pick,
                         Slice *slice) {
    const MatrixUnit *unit = fastest_unit(scheduler->target->gpu, mma);
    *slice = (Slice){program, .last = NO_AXIS};
    if (!unit || !is_matrix_product(mma) || !pick(unit, mma, scheduler->side, slice))
        return false;
    Op *owner = slice->factor->op->parent->owner;
    Op *outer = owner && owner != program ? owner->parent->owner : NULL;
    if (outer && outer->code == OP_FOR && outer->parent->owner == program) {
        slice->repeating = outer;
        outer = program;
    }
    if (owner != program && (outer != program || owner->code != OP_FOR ||
                             !is_number(operand(owner->regions[0]->last, 0), 1)))
        return false;
    slice->loop = owner == program ? NULL : owner;
    Ops ops = list_ops(scheduler->builder.context, program->regions[0]);
    if (!trace_factor(scheduler, slice, ops) || !slice->used ||
        (slice->used + 1 == 1U << program->counters.count && !slice->repeating))
        return false;
    find_saved(scheduler, slice, ops);
    for (int i = 0; i < slice->saved.count; i++)
        if (!find_axes(slice, slice->saved.items[i], &(SavedAxes){.rank = 0}))
            return false;
    return true;
}

static bool find_slice(const Scheduler *scheduler, Op *program, Picker pick, Slice *slice) {
    if (scheduler->options->precise || program->binding != BIND_NONE)
        return false;
    EACH_OP(op, program->regions[0])
        if (slice_factor(scheduler, program, op, pick, slice))
            return true;
    return false;
}

/* Where a loop's bounds are data, as an expert's rows are, the program's plain counters are taken
 * to share out the axis that it stores along. */
static const Formula *mean_trips(const Scheduler *scheduler, const Op *loop) {
    Context *context = scheduler->builder.context;
    const Estimator *typical = &scheduler->typical;
    const Span *span = loop->counters.items[0].span;
    if (is_launch_value(operand(loop, 0)) && is_launch_value(operand(loop, 1)))
        return trips_formula(typical, loop, USUAL_TILE);
    const Formula *rows = formula_number(context, 1);
    EACH_OP(op, loop->regions[0])
        for (int a = 0; span && op->code == OP_STORE && a < op->tensor->rank; a++)
            if (span_axes(&behind_views(operand(op, 1 + a), NULL)->shape, span))
                rows = extent_formula(typical, op->tensor, a);
    const Op *program = loop->parent->owner;
    for (int i = 0; i < program->counters.count; i++)
        if (!program->counters.items[i].span)
            rows = formula_of(
                context, FORMULA_DIVIDE_UP, rows,
                formula_with(context, FORMULA_MAXIMUM, count_formula(typical, program, i), 1));
    return formula_with(context, FORMULA_DIVIDE_UP, rows,
                        span && span->size ? (double)span->size : USUAL_TILE);
}

static bool offer(const Scheduler *scheduler, const Op *program, Picker pick,
                  Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Slice slice;
    SavedAxes axes;
    if (!find_slice(scheduler, (Op *)program, pick, &slice))
        return false;
    find_axes(&slice, slice.factor, &axes);
    const Formula *reuse =
        slice.repeating ? mean_trips(scheduler, slice.repeating) : formula_number(context, 1);
    const Formula *elements = formula_number(context, (double)known_elements(&slice.factor->shape));
    for (const SavedAxis *axis = axes.at; axis < axes.at + axes.rank; axis++)
        if (axis->loop)
            elements = formula_of(context, FORMULA_MULTIPLY, elements,
                                  count_formula(&scheduler->typical, axis->loop, axis->counter));
    const Formula *work = elements;
    if (defined_by(slice.factor, OP_FOR))
        work = formula_of(context, FORMULA_MULTIPLY, work,
                          count_formula(&scheduler->typical, slice.factor->op, 0));
    for (int i = 0; i < program->counters.count; i++) {
        const Span *span = program->counters.items[i].span;
        if (!(slice.used >> i & 1))
            reuse = formula_of(context, FORMULA_MULTIPLY, reuse,
                               formula_with(context, FORMULA_DIVIDE_UP,
                                            count_formula(&scheduler->typical, program, i),
                                            !span        ? 1
                                            : span->size ? (double)span->size
                                                         : USUAL_TILE));
    }
    elements = formula_named(context, elements, "elements");
    reuse = formula_named(context, reuse, "reuse");
    const Formula *repays = formula_both(
        context, formula_of(context, FORMULA_LESS, formula_number(context, LEAST_REUSE), reuse),
        formula_of(context, FORMULA_LESS, formula_number(context, LEAST_ELEMENTS),
                   formula_of(context, FORMULA_MULTIPLY, formula_named(context, work, "computed"),
                              reuse)));
    const Formula *fits = formula_with(context, FORMULA_LESS, elements,
                                       (double)MOST_BYTES / element_bytes(slice.factor->type));
    const char *what = format_string(context, "%s %s", scheduler->side ? "right" : "left",
                                     pick == pick_scale  ? "scales"
                                     : pick == pick_sums ? "sums"
                                                         : "factor");
    offered[0] = (Alternative){format_string(context, "with its %s computed first, once", what),
                               .guard = formula_both(context, repays, fits)};
    offered[1] = (Alternative){
        .description = format_string(context, "with its %s computed by each program", what)};
    return true;
}

/* Along an axis that has one place for each iteration, how many lie before the loop's index. */
static Value *build_iterations(Builder *builder, const SavedAxis *axis, Value *index) {
    const Span *span = axis->loop->counters.items[axis->counter].span;
    return span && axis->axis == NO_AXIS
               ? build_binary(builder, OP_CEIL_DIVIDE, index, build_integer(builder, span->size))
               : index;
}

static Tensor *build_tensor(Builder *builder, const Value *value, const SavedAxes *axes) {
    Value *extents[MAX_TENSOR_RANK];
    for (int a = 0; a < axes->rank; a++) {
        const SavedAxis *axis = &axes->at[a];
        extents[a] =
            axis->loop ? build_binary(builder, OP_MAXIMUM,
                                      build_iterations(builder, axis,
                                                       operand(axis->loop, 2 * axis->counter + 1)),
                                      build_integer(builder, 0))
                       : build_integer(builder, value->shape.axes[axis->axis].length);
    }
    Op *scratch = build_op(builder, OP_SCRATCH, axes->rank, extents);
    scratch->tensor = new_scratch_tensor(builder, value->name ? value->name : "computed",
                                         value->type, axes->rank);
    scratch->tensor->scratch = scratch;
    scratch->tensor->written_first = true;
    return scratch->tensor;
}

/* Of the value's place in its tensor, in the loops that the copier has made or else in its own. */
static void build_indexes(const Copier *copier, const Value *value, const SavedAxes *axes,
                          Value **indexes) {
    Builder *builder = copier->builder;
    Shape shape = mapped_shape(copier, &value->shape);
    for (int a = 0; a < axes->rank; a++) {
        const SavedAxis *axis = &axes->at[a];
        Value *index =
            axis->loop
                ? build_iterations(
                      builder, axis,
                      mapped_value(copier, axis->loop->regions[0]->arguments.items[axis->counter]))
                : build_integer(builder, 0);
        if (axis->axis != NO_AXIS)
            index = build_view(
                builder,
                build_binary(builder, OP_ADD, index, build_iota(builder, shape.axes[axis->axis])),
                &shape, &axis->axis);
        indexes[a] = index;
    }
}

/* Opens a loop over these counters of other loops, and moves the builder into it. */
static void begin_loop(Copier *copier, Opcode code, const SavedAxis *counters, int count) {
    Builder *builder = copier->builder;
    Values bounds = {0};
    for (int i = 0; i < count; i++) {
        PUSH(builder->context, bounds, build_integer(builder, 0));
        PUSH(builder->context, bounds, operand(counters[i].loop, 2 * counters[i].counter + 1));
    }
    Op *loop = build_op(builder, code, bounds.count, bounds.items);
    Region *body = new_region(builder, loop);
    for (const SavedAxis *old = counters; old < counters + count; old++) {
        const Span *span = old->loop->counters.items[old->counter].span;
        Counter counter = add_counter(builder, loop, "(computed)", 1, span, span ? span->size : 0);
        if (span)
            map_span(copier, span, counter.span);
        map_value(copier, old->loop->regions[0]->arguments.items[old->counter],
                  add_argument(builder, body, TYPE_I64, NULL));
    }
    builder->region = body;
    builder->before = NULL;
}

/* The slice's operations in one of its loops, and the stores of what they save. */
static void copy_slice(Copier *copier, const Slice *slice, const Op *loop, Tensor *const *tensors) {
    Builder *builder = copier->builder;
    for (const Op *op = loop->regions[0]->first; op; op = op->next)
        if (slice->computes[op->id])
            copy_op(copier, op);
    for (int i = 0; i < slice->saved.count; i++) {
        Value *value = slice->saved.items[i], *operands[1 + MAX_TENSOR_RANK];
        SavedAxes axes;
        if (value->op->parent->owner != loop)
            continue;
        find_axes(slice, value, &axes);
        operands[0] = mapped_value(copier, value);
        build_indexes(copier, value, &axes, operands + 1);
        build_op(builder, OP_STORE, 1 + axes.rank, operands)->tensor = tensors[i];
    }
}

/* Whether a program has much to do before its loop. */
static bool has_preamble(const Slice *slice) {
    for (const Op *op = slice->program->regions[0]->first; op; op = op->next)
        if (slice->computes[op->id] && is_costly(op))
            return true;
    return false;
}

/* Without a preamble, each iteration of the program's loop becomes a program. */
static void build_first_loop(Builder builder, const Slice *slice, Tensor *const *tensors) {
    Copier copier = {.builder = &builder};
    SavedAxis counters[MAX_TENSOR_RANK] = {0}, inner = {slice->loop, 0, NO_AXIS};
    int count = 0;
    bool nests = slice->loop && has_preamble(slice);
    for (int i = 0; i < slice->program->counters.count; i++)
        if (slice->used >> i & 1)
            counters[count++] = (SavedAxis){slice->program, i, NO_AXIS};
    if (slice->loop && !nests)
        counters[count++] = inner;
    begin_loop(&copier, OP_PARALLEL, counters, count);
    copy_slice(&copier, slice, slice->program, tensors);
    Builder outer = builder;
    if (nests)
        begin_loop(&copier, OP_FOR, &inner, 1);
    if (slice->loop)
        copy_slice(&copier, slice, slice->loop, tensors);
    if (nests)
        build_op(&builder, OP_YIELD, 1, (Value *[]){build_constant(&builder, TYPE_BOOL, 1)});
    build_op(&outer, OP_YIELD, 0, NULL);
}

static void load_saved(Builder builder, const Slice *slice, const Value *value, Tensor *tensor) {
    Value *indexes[MAX_TENSOR_RANK];
    SavedAxes axes;
    find_axes(slice, value, &axes);
    stand_before(&builder, value->op);
    build_indexes(&(Copier){.builder = &builder}, value, &axes, indexes);
    Value *loaded = build_value(&builder, OP_LOAD, value->type, &value->shape, axes.rank, indexes);
    loaded->op->tensor = tensor;
    loaded->name = value->name;
    EACH_OP(op, slice->program->regions[0])
        for (int i = 0; i < op->operands.count; i++)
            if (operand(op, i) == value)
                op->operands.items[i] = loaded;
}

static void apply(Scheduler *scheduler, Op *program, Picker pick) {
    Builder *builder = &scheduler->builder;
    Slice slice;
    REQUIRE(builder->context, find_slice(scheduler, program, pick, &slice));
    Tensor **tensors = NEW_ARRAY(builder->context, Tensor *, slice.saved.count);
    for (int i = 0; i < slice.saved.count; i++) {
        SavedAxes axes;
        find_axes(&slice, slice.saved.items[i], &axes);
        tensors[i] = build_tensor(builder, slice.saved.items[i], &axes);
    }
    build_first_loop(*builder, &slice, tensors);
    for (int i = 0; i < slice.saved.count; i++)
        load_saved(*builder, &slice, slice.saved.items[i], tensors[i]);
}

static bool offer_factor(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    return offer(scheduler, program, pick_factor, offered);
}

static void apply_factor(Scheduler *scheduler, Op *program) {
    apply(scheduler, program, pick_factor);
}

static bool offer_scale(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    return offer(scheduler, program, pick_scale, offered);
}

static void apply_scale(Scheduler *scheduler, Op *program) {
    apply(scheduler, program, pick_scale);
}

static bool offer_sums(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    return offer(scheduler, program, pick_sums, offered);
}

static void apply_sums(Scheduler *scheduler, Op *program) {
    apply(scheduler, program, pick_sums);
}

#define COMPUTES(what)                                                                             \
    .for_speed = true, .only_if_likely = true, .offer = offer_##what, .apply = apply_##what
const Rewrite compute_left_factors = {"compute-left", 0, .for_many_rows = true, COMPUTES(factor)};
const Rewrite compute_right_factors = {"compute-right", 1, .for_many_rows = true, COMPUTES(factor)};
const Rewrite compute_left_scales = {"compute-left-scales", 0, COMPUTES(scale)};
const Rewrite compute_right_scales = {"compute-right-scales", 1, COMPUTES(scale)};
const Rewrite compute_left_sums = {"compute-left-sums", 0, COMPUTES(sums)};
const Rewrite compute_right_sums = {"compute-right-sums", 1, COMPUTES(sums)};
