/* One group of a GPU is slow to sort a long row. So the work on the row moves into parallel loops
 * of its own, ahead of the program, which hands their results on through scratch memory.
 *
 * For a selection, that is the pass which finds the best of each group. A whole sort becomes a
 * merge sort: each run is sorted by one program, and each later loop merges pairs of runs. There an
 * element finds its rank in the other run by a binary search, and is stored at its new place. It
 * travels as one integer that holds its key and its first place, so no two are equal. */
#include "base/integer.h"
#include "ir/axes.h"
#include "ir/clone.h"
#include "schedule/select.h"
#include "schedule/split.h"
#include "target/gpu.h"

enum { LONG_ROW = 8192, FIRST_RUN = 2048, PLACE_BITS = 32, MOST_MERGED = 1 << 25 /* elements */ };

/* A copy of the program up to the sort, with one more counter. The builder stands at its end. */
typedef struct {
    Op *program;
    Value *row;     /* what is sorted */
    Value *indexes; /* along the new counter's tile, or with `run` along its run */
} Pass;

static Pass begin_pass(Builder *builder, Op *sort, int64_t count, int64_t run) {
    Op *program = sort->parent->owner;
    Copier copier = {.builder = builder};
    stand_before(builder, program);
    Value *bounds[] = {build_integer(builder, 0),
                       build_integer(builder, run ? count / run : count)};
    Pass pass = {copy_op(&copier, program), mapped_value(&copier, operand(sort, 0)), NULL};
    Region *body = pass.program->regions[0];
    for (Op *op = mapped_value(&copier, result_of(sort))->op, *next; op != body->last; op = next) {
        next = op->next;
        remove_op(op);
    }
    for (int i = 0; i < COUNT_OF(bounds); i++)
        PUSH(builder->context, pass.program->operands, bounds[i]);
    Counter counter = add_counter(builder, pass.program, run ? "run" : "(piece)", 1, !run, 0);
    Value *first = add_argument(builder, body, TYPE_I64, NULL);
    stand_before(builder, body->last);
    builder->position = sort->position;
    if (run)
        first = build_binary(builder, OP_MULTIPLY, first, build_integer(builder, run));
    pass.indexes =
        build_binary(builder, OP_ADD, build_iota(builder, (Axis){counter.span, run}), first);
    return pass;
}

static Value *counter_length(Builder *builder, const Op *program, int counter) {
    Value *count = build_binary(builder, OP_SUBTRACT, operand(program, 2 * counter + 1),
                                operand(program, 2 * counter));
    return build_binary(builder, OP_MAXIMUM, count, build_integer(builder, 0));
}

/* A scratch tensor with a row for each that is sorted. */
static Tensor *make_rows(Builder *builder, const Op *sort, ElementType type, int64_t length) {
    Op *program = sort->parent->owner;
    stand_before(builder, program);
    Value *extents[] = {build_integer(builder, 1), build_integer(builder, length)};
    for (int i = 0; i < program->counters.count; i++)
        extents[0] =
            build_binary(builder, OP_MULTIPLY, extents[0], counter_length(builder, program, i));
    Op *scratch = build_op(builder, OP_SCRATCH, COUNT_OF(extents), extents);
    scratch->tensor = new_scratch_tensor(builder, "keys", type, COUNT_OF(extents));
    scratch->tensor->scratch = scratch;
    scratch->tensor->written_first = true;
    return scratch->tensor;
}

/* The number of each element's row, in a copy of the sort's program or in that itself. */
static Value *row_numbers(Builder *builder, const Op *sort, const Shape *shape) {
    const Op *program = builder->region->owner;
    Value *number = build_integer(builder, 0);
    for (int i = 0; i < sort->parent->owner->counters.count; i++) {
        const Span *span = program->counters.items[i].span;
        Value *own = build_binary(builder, OP_SUBTRACT, builder->region->arguments.items[i],
                                  operand(program, 2 * i));
        if (span) {
            int axis = __builtin_ctz(span_axes(shape, span));
            own = build_binary(builder, OP_ADD, build_iota(builder, shape->axes[axis]), own);
            own = build_view(builder, own, shape, &axis);
        }
        number = build_binary(
            builder, OP_ADD,
            build_binary(builder, OP_MULTIPLY, number, counter_length(builder, program, i)), own);
    }
    return number;
}

static Value *load_rows(Builder *builder, const Op *sort, Tensor *rows, Value *places) {
    Value *indexes[] = {row_numbers(builder, sort, &places->shape), places};
    Value *loaded = build_value(builder, OP_LOAD, rows->type, &places->shape, 2, indexes);
    loaded->op->tensor = rows;
    return loaded;
}

static void store_rows(Builder *builder, const Op *sort, Tensor *rows, Value *places,
                       Value *value) {
    Value *operands[] = {value, row_numbers(builder, sort, &places->shape), places};
    build_op(builder, OP_STORE, COUNT_OF(operands), operands)->tensor = rows;
}

/* A tile of one axis, in the place of the sort's. */
static Value *along_row(Builder *builder, const Op *sort, const Value *row, Value *indexes) {
    Shape shape = row->shape;
    shape.axes[sort->index] = indexes->shape.axes[0];
    return build_view(builder, indexes, &shape, &sort->index);
}

/* In the program itself, before the sort. */
static Value *load_whole_rows(Builder *builder, Op *sort, Tensor *rows, int64_t length) {
    stand_before(builder, sort);
    Value *places = build_iota(builder, (Axis){.length = length});
    return load_rows(builder, sort, rows, along_row(builder, sort, operand(sort, 0), places));
}

static void select_ahead(const Selection *selection, Op *sort) {
    Builder *builder = selection->builder;
    const Value *row = operand(sort, 0);
    int64_t groups = count_groups(selection, row->shape.axes[sort->index].length);
    ElementType type =
        is_float(row->type) ? integer_type(element_bytes(row->type), true) : row->type;
    Tensor *bests = make_rows(builder, sort, type, groups);
    Pass pass = begin_pass(builder, sort, groups, 0);
    Value *best = best_of_groups(selection, pass.row, pass.indexes);
    store_rows(builder, sort, bests, along_row(builder, sort, pass.row, pass.indexes), best);
    select_instead(selection, sort, load_whole_rows(builder, sort, bests, groups));
}

static Value *with_integer(Builder *builder, Opcode code, Value *a, int64_t b) {
    return build_binary(builder, code, a, build_integer(builder, b));
}

static Tensor *sort_runs(const Selection *whole, Op *sort, int64_t length) {
    Builder *builder = whole->builder;
    Tensor *runs = make_rows(builder, sort, TYPE_I64, length);
    int64_t run = FIRST_RUN;
    Pass pass = begin_pass(builder, sort, length, run);
    Value *places = along_row(builder, sort, pass.row, pass.indexes);
    Value *keys = padded_keys(whole, pass.row, places, true);
    Value *sorted = build_binary(builder, OP_ADD, with_integer(builder, OP_AND, places, -run),
                                 build_sort(whole, OP_ARG_SORT, keys));
    keys = build_convert(builder, padded_keys(whole, pass.row, sorted, true), TYPE_I64);
    /* One bit less, so that a u32 keeps its order too. */
    keys = with_integer(builder, OP_SHIFT_LEFT, keys, PLACE_BITS - 1);
    store_rows(builder, sort, runs, places, build_binary(builder, OP_OR, keys, sorted));
    return runs;
}

static void merge_runs(Builder *builder, Op *sort, Tensor *from, Tensor *to, int64_t length,
                       int64_t run) {
    Pass pass = begin_pass(builder, sort, length, 0);
    Value *places = along_row(builder, sort, pass.row, pass.indexes);
    Value *key = load_rows(builder, sort, from, places);
    Value *other = with_integer(builder, OP_XOR, with_integer(builder, OP_AND, places, -run), run);
    Value *reached = other; /* the other run's elements before this place are less */
    for (int64_t step = run / 2, last = 0; !last; last = !step, step /= 2) {
        Value *probe = with_integer(builder, OP_ADD, reached, larger(step, 1) - 1);
        Value *less = build_binary(
            builder, OP_AND, with_integer(builder, OP_LESS, probe, length),
            build_binary(builder, OP_LESS, load_rows(builder, sort, from, probe), key));
        reached = build_select(builder, less, with_integer(builder, OP_ADD, probe, 1), reached);
    }
    Value *rank = build_binary(builder, OP_SUBTRACT, reached, other);
    store_rows(builder, sort, to,
               build_binary(builder, OP_ADD, with_integer(builder, OP_AND, places, ~run), rank),
               key);
}

static void sort_ahead(Builder *builder, Op *sort) {
    Selection whole = {.builder = builder, .axis = sort->index};
    Value *row = operand(sort, 0);
    int64_t length = row->shape.axes[sort->index].length, padded = round_up(length, FIRST_RUN);
    Tensor *from = sort_runs(&whole, sort, padded),
           *to = make_rows(builder, sort, TYPE_I64, padded);
    for (int64_t run = FIRST_RUN; run < padded; run *= 2) {
        merge_runs(builder, sort, from, to, padded, run);
        Tensor *merged = to;
        to = from;
        from = merged;
    }
    Value *places =
        with_integer(builder, OP_AND, load_whole_rows(builder, sort, from, length), INT32_MAX);
    replace_sort(sort, sort->code == OP_SORT ? take_along(&whole, row, places) : places);
}

/* Whether the program's counters number the rows. */
static bool has_a_row_for_each_index(const Op *program, const Op *sort) {
    const Shape *shape = &result_of(sort)->shape;
    uint32_t named = 1U << sort->index;
    for (int i = 0; i < program->counters.count; i++) {
        Counter counter = program->counters.items[i];
        uint32_t axes = counter.span ? span_axes(shape, counter.span) : 0;
        if (counter.step != 1 || (counter.span && __builtin_popcount(axes) != 1))
            return false;
        named |= axes;
    }
    for (int axis = 0; axis < shape->rank; axis++)
        if (!(named >> axis & 1) && !is_unit_axis(shape->axes[axis]))
            return false;
    return true;
}

/* The first long sort, if it comes before all that has an effect or a region; or NULL. */
static Op *find_long_sort(const Scheduler *scheduler, const Op *program) {
    if (!scheduler->target->gpu || program->binding != BIND_NONE || scheduler->options->precise ||
        scheduler->options->split == 1)
        return NULL;
    Op *op = program->regions[0]->first;
    for (; op && !(is_sort(op) && result_of(op)->shape.axes[op->index].length > LONG_ROW);
         op = op->next)
        if (opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) || op->regions[0] ||
            sees_cuts(op, program))
            return NULL;
    ElementType type = op ? operand(op, 0)->type : TYPE_BOOL;
    return type != TYPE_BOOL && !is_narrow_float(type) && element_bytes(type) <= 4 &&
                   result_of(op)->shape.rank < MAX_RANK && has_a_row_for_each_index(program, op) &&
                   writes_are_final(scheduler, program)
               ? op
               : NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Op *sort = find_long_sort(scheduler, program);
    if (!sort)
        return false;
    const Formula *rows = formula_number(context, 1);
    for (int i = 0; i < program->counters.count; i++)
        rows = formula_of(context, FORMULA_MULTIPLY, rows,
                          count_formula(&scheduler->typical, program, i));
    bool selects = find_selection(scheduler, sort, &(Selection){0});
    int64_t most = selects ? scheduler->target->gpu->multiprocessors
                           : MOST_MERGED / result_of(sort)->shape.axes[sort->index].length;
    offered[0] = (Alternative){selects ? "with a selection's pass over each row shared out"
                                       : "with long rows sorted in runs, which are merged",
                               .guard = formula_with(context, FORMULA_LESS, rows, (double)most)};
    offered[1] = (Alternative){.description = "with each row left to one program"};
    return true;
}

static void apply(Scheduler *scheduler, Op *program) {
    Op *sort = find_long_sort(scheduler, program);
    Selection selection = {.builder = &scheduler->builder};
    if (find_selection(scheduler, sort, &selection))
        select_ahead(&selection, sort);
    else
        sort_ahead(&scheduler->builder, sort);
}

const Rewrite share_out_sorts = {.name = "long-sorts",
                                 .for_speed = true,
                                 .only_if_likely = true,
                                 .offer = offer,
                                 .apply = apply};
