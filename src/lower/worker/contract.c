/* The loops of an mma: over its batch axes, its blocks of rows, and its blocks of columns. */
#include "lower/worker/block.h"

#include "base/integer.h"

/* The start of each row is enough: the processor follows it from there. */
static void prefetch_operand(Worker *worker, const MmaBlock *block, int side) {
    enum { LINES = 4 };
    int axes[MAX_RANK], k_axis = block->shape->rank;
    const Value *source = behind_views(operand(block->op, side), axes);
    int axis = axes[block->plan->row_axis];
    if (axis == NO_AXIS || axes[k_axis] == NO_AXIS ||
        worker->program->tiles[source->id].storage != TILE_FORWARDED)
        return;
    for (int i = 0; i < block->rows.size * LINES; i++) {
        Point point = row_point(worker, block, i / LINES);
        Point there = source_point(worker, source, axes, k_axis, &point);
        prefetch_ahead(worker, source->op, &there, axis, block->rows.size,
                       i % LINES * CPU_LINE_BYTES);
    }
}

/* A ragged block repeats its last row. All are read before any is written, so that is harmless. */
static void compute_block(Worker *worker, MmaBlock *block) {
    Writer *writer = worker->writer;
    const Contraction *plan = block->plan;
    bool outer = plan->form == FORM_OUTER;
    block->width = outer ? (int)divide_up(block->columns.size, plan->lanes)
                         : lanes_along(worker->program, block->columns.size);
    int count = accumulator_count(block);
    Node **sums = block->accumulators =
        outer ? start_outputs(worker, block) : NEW_ARRAY(worker->lowering->context, Node *, count);
    for (int i = 0; !outer && i < count; i++)
        sums[i] = put_variable(
            writer, put_constant(writer, vector_kind(result_of(block->op)->type, plan->lanes), 0));
    block->mixed = NEW_ARRAY(worker->lowering->context, Node *, count);
    for (int i = 0; plan->halved && i < count; i++)
        block->mixed[i] =
            put_variable(writer, put_constant(writer, vector_kind(TYPE_U32, 2 * plan->lanes), 0));
    if (plan->prefetches && !block->rows.limit)
        prefetch_outputs(worker, block);
    warm_epilogue_lines(worker, block);
    sum_over_k(worker, block);
    for (int i = 0; i < count; i++) {
        sums[i] = put_get(writer, sums[i]);
        if (plan->halved)
            sums[i] = join_halved(writer, sums[i], block->mixed[i]);
    }
    if (!outer)
        finish_dots(worker, block, sums);
    write_outputs(worker, block, sums);
}

/* In the whole loop, of the block's first element along one of the program's spans, or its last. */
static Node *corner_index(Worker *worker, const MmaBlock *block, int axis, bool last) {
    const Span *span = block->shape->axes[axis].span;
    Run run = axis == block->plan->row_axis      ? block->rows
              : axis == block->plan->column_axis ? block->columns
                                                 : (Run){block->base.at[axis].node, 1, NULL};
    Node *start =
        scalar_of(worker->lowering, span->loop->regions[0]->arguments.items[span->counter]);
    return put_binary(worker->writer, LOOP_ADD, start,
                      put_with(worker->writer, LOOP_ADD, run.start, last ? run.size - 1 : 0));
}

/* Unless it lies wholly outside the triangle that is needed. */
static void run_block(Worker *worker, Run columns, void *data) {
    MmaBlock *block = data;
    block->columns = columns;
    uint32_t triangle = block->op->triangle;
    if (triangle) {
        int axes[] = {__builtin_ctz(triangle), __builtin_ctz(triangle & (triangle - 1))};
        bool turned =
            block->shape->axes[axes[0]].span->counter > block->shape->axes[axes[1]].span->counter;
        Node *least = corner_index(worker, block, axes[!turned], false);
        Node *most = corner_index(worker, block, axes[turned], true);
        begin_if(worker->writer, put_binary(worker->writer, LOOP_LESS_EQUAL, least, most));
    }
    compute_block(worker, block);
    if (triangle)
        end_block(worker->writer);
}

static Axis axis_or_single(const Shape *shape, int axis) {
    return axis == NO_AXIS ? (Axis){.length = 1} : shape->axes[axis];
}

/* The axis is cut into as many parts as a block has columns, and each block takes one from each. */
static void run_spaced_blocks(Worker *worker, MmaBlock *block, Axis columns) {
    Writer *writer = worker->writer;
    int64_t size = block->plan->columns.size;
    Node *length = axis_length(worker->lowering, columns);
    Node *spacing = block->spacing = put_with(writer, LOOP_DIVIDE, length, size);
    Node *start = begin_for(writer, put_i64(writer, 0), spacing, put_i64(writer, 1));
    run_block(worker, (Run){start, size, NULL}, block);
    end_block(writer);
    block->spacing = NULL;
    Node *end = put_with(writer, LOOP_MULTIPLY, spacing, size);
    if (length->code == LOOP_CONSTANT && (int64_t)length->bits % size == 0)
        return;
    begin_if(writer, put_binary(writer, LOOP_LESS, end, length));
    run_block(worker, (Run){end, size, length}, block);
    end_block(writer);
}

static void run_rows(Worker *worker, Run rows, void *data) {
    MmaBlock *block = data;
    block->rows = rows;
    for (int side = 0; side < 2 && block->plan->prefetches && !rows.limit; side++)
        prefetch_operand(worker, block, side);
    Axis columns = axis_or_single(block->shape, block->plan->column_axis);
    if (block->plan->spaced) {
        run_spaced_blocks(worker, block, columns);
        return;
    }
    if (block->plan->padded && axis_length(worker->lowering, columns)->code != LOOP_CONSTANT) {
        for_padded_runs(worker, columns, block->plan->columns, run_block, block);
        return;
    }
    if (block->plan->streamed) {
        begin_if(worker->writer, tensor_exceeds(worker->lowering, block->plan->streamed,
                                                block->plan->cached_bytes));
        for_runs(worker, columns, block->plan->narrow, run_block, block);
        begin_else(worker->writer);
    }
    for_runs(worker, columns, block->plan->columns, run_block, block);
    if (block->plan->streamed)
        end_block(worker->writer);
}

static void run_matrix(Worker *worker, const Point *points, int count, void *data) {
    MmaBlock *block = data;
    (void)count;
    block->base = points[0];
    for_runs(worker, axis_or_single(block->shape, block->plan->row_axis), block->plan->rows,
             run_rows, block);
}

/* A last pair of floats is filled up with zero in both factors, since one zero cancels no NaN. */
static void clear_odd_terms(Worker *worker, const MmaBlock *block) {
    Writer *writer = worker->writer;
    const Value *source = behind_views(operand(block->op, !column_side(block)), NULL);
    const Buffer *buffer = worker->program->buffers[source->id];
    Node *length = axis_length(worker->lowering, k_axis_of(block));
    Node *odd = put_with(writer, LOOP_NOT_EQUAL, put_with(writer, LOOP_AND, length, 1), 0);
    if (is_false(odd))
        return;
    begin_if(writer, odd);
    clear_plane(worker, buffer, buffer->layout.inner, length);
    end_block(writer);
}

Node *take_unstarted(Worker *worker, const Op *mma) {
    const Buffer *buffer = worker->program->buffers[result_of(mma)->id];
    Node *variable = buffer ? worker->unstarted[buffer->owner->id] : NULL;
    if (!variable)
        return NULL;
    Node *unstarted = put_get(worker->writer, variable);
    put_set(worker->writer, variable, put_bool(worker->writer, false));
    return unstarted;
}

void lower_cpu_contraction(Worker *worker, const Op *op) {
    const Contraction *plan = worker->program->steps[op->id].contraction;
    if (plan->form == FORM_AMX) {
        lower_amx_contraction(worker, op);
        return;
    }
    MmaBlock block = {.op = op, .plan = plan, .shape = &result_of(op)->shape};
    Nest batch = {.axis = NO_AXIS, .source = NO_AXIS, .width = 1, .unrolled = plan->rows.unrolled};
    block.unstarted = take_unstarted(worker, op);
    if (plan->unit && plan->form == FORM_OUTER && is_float(plan->unit->sum))
        clear_odd_terms(worker, &block);
    if (plan->fetch.load)
        block.fetcher = begin_fetch(worker, op);
    Point origin = origin_point(worker);
    for_points(worker, block.shape,
               all_axes(block.shape) & ~axis_bit(plan->row_axis) & ~axis_bit(plan->column_axis),
               batch, &origin, run_matrix, &block);
}
