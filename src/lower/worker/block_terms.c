/* One step of a block's loop over K: it reads each operand once, and multiplies. */
#include "lower/worker/block.h"

Point row_point(Worker *worker, const MmaBlock *block, int row) {
    Point point = block->base;
    if (block->plan->row_axis != NO_AXIS)
        point.at[block->plan->row_axis] = uniform(clamped_index(worker, block->rows, row));
    return point;
}

Point output_point(Worker *worker, const MmaBlock *block, int row, int column, int lanes) {
    Point point = row_point(worker, block, row);
    if (block->spacing) {
        Lanes lane = {put_i64(worker->writer, 0), 1};
        lane = combine_lanes(worker->lowering, LOOP_MULTIPLY, lane, uniform(block->spacing), lanes);
        point.at[block->plan->column_axis] =
            combine_lanes(worker->lowering, LOOP_ADD, lane, uniform(block->columns.start), lanes);
        point.lanes = lanes;
        point.regular = false;
        return point;
    }
    return vector_point(worker, &point, block->plan->column_axis, block->columns,
                        (int64_t)column * lanes, lanes);
}

/* The terms of one step, as the parts of an integer. */
static Node *read_group(Worker *worker, const Buffer *buffer, Point *point) {
    Writer *writer = worker->writer;
    if (buffer->layout.group) {
        Node **at = &point->at[buffer->layout.grouped].node;
        *at = put_with(writer, LOOP_SHIFT_RIGHT, *at, __builtin_ctz(buffer->layout.group));
        return load_buffer(worker, buffer, point);
    }
    Address address = buffer_address(worker, buffer, point);
    Node *pointer = put_offset(writer, address.base, address.offset.node);
    int bytes = buffer->layout.multiple * element_bytes(buffer->layout.type);
    return put_load(writer, put_retype(writer, pointer, integer_type(bytes, true)), 1, NULL);
}

Point source_point(Worker *worker, const Value *source, const int *axes, int rank,
                   const Point *point) {
    Point there = origin_point(worker);
    for (int a = 0; a < rank; a++) {
        if (axes[a] == NO_AXIS ||
            axis_limit(worker->lowering->plan, source->shape.axes[axes[a]]) == 1)
            continue;
        there.at[axes[a]] = point->at[a];
        if (varies_by_lane(point->at[a])) {
            there.lanes = point->lanes;
            there.mask = point->mask;
        }
    }
    return there;
}

Node *read_operand(Worker *worker, const MmaBlock *block, int side, const Point *point,
                   Table *read) {
    Lowering *lowering = worker->lowering;
    int axes[MAX_RANK];
    const Value *source = behind_views(operand(block->op, side), axes);
    Point there = source_point(worker, source, axes, operand(block->op, side)->shape.rank, point);
    int key[1 + MAX_RANK] = {side};
    for (int a = 0; a < source->shape.rank; a++)
        key[1 + a] = there.at[a].node->id;
    Node *node = table_get(read, key, sizeof key);
    if (node)
        return node;
    const Buffer *buffer = worker->program->buffers[source->id];
    const Contraction *plan = block->plan;
    if (plan->unit && plan->form == FORM_OUTER) {
        node = read_group(worker, buffer, &there);
    } else {
        node = buffer ? load_buffer(worker, buffer, &there)
                      : settle(lowering, lower_element(lowering, source, &there), there.lanes);
        node = lower_convert(lowering, node,
                             plan->unit ? unit_type(plan, side) : result_of(block->op)->type);
    }
    bool parts = plan->unit && plan->form == FORM_DOT;
    node = put_splat(worker->writer, node, point->lanes);
    if (parts && point->mask)
        node = put_select(worker->writer, point->mask, node,
                          put_constant(worker->writer, node->kind, 0));
    table_put(lowering->context, read, key, sizeof key, node);
    return node;
}

static void accumulate(Worker *worker, const MmaBlock *block, int index, Node *a, Node *b,
                       Node *mask) {
    Writer *writer = worker->writer;
    Node *sum = put_get(writer, block->accumulators[index]), *next;
    if (block->plan->unit) {
        put_set(writer, block->accumulators[index], add_by_unit(writer, block->plan, a, b, sum));
        return;
    }
    if (block->plan->halved)
        next = add_halved(writer,
                          mask ? put_select(writer, mask, a, put_constant(writer, a->kind, 0)) : a,
                          b, sum, block->mixed[index]);
    else
        next = lower_multiply_add(worker->lowering, a, b, sum);
    put_set(writer, block->accumulators[index], mask ? put_select(writer, mask, next, sum) : next);
}

/* Every second cache line is enough, and costs less where the tile is in a cache after all. */
static void prefetch_next_tile(Worker *worker, const MmaBlock *block, int side, Node *term) {
    enum { SPACING_BYTES = 128 };
    int axes[MAX_RANK], k_axis = block->shape->rank;
    const Value *source = behind_views(operand(block->op, side), axes);
    Point point = output_point(worker, block, 0, 0, 1);
    point.at[k_axis] = uniform(term);
    Point there = source_point(worker, source, axes, k_axis + 1, &point);
    int64_t terms = axis_limit(worker->lowering->plan, source->shape.axes[axes[k_axis]]);
    for (int at = 0; at < block->columns.size * element_bytes(source->type); at += SPACING_BYTES)
        prefetch_ahead(worker, source->op, &there, axes[k_axis], terms, at);
}

static Node *column_index(Worker *worker, const MmaBlock *block, int column) {
    if (!block->spacing)
        return clamped_index(worker, block->columns, column);
    return put_binary(worker->writer, LOOP_ADD, block->columns.start,
                      put_with(worker->writer, LOOP_MULTIPLY, block->spacing, column));
}

int column_side(const MmaBlock *block) {
    return factor_has_axis(block->op, 1, block->plan->column_axis);
}

Point terms_point(Worker *worker, const MmaBlock *block, int row, int column, Run run) {
    const Contraction *plan = block->plan;
    Point point = row_point(worker, block, row);
    if (plan->column_axis != NO_AXIS)
        point.at[plan->column_axis] = uniform(column_index(worker, block, column));
    point = vector_point(worker, &point, block->shape->rank, run, 0, plan->terms);
    point.regular &= !plan->unit; /* a buffer's padding is shorter */
    return point;
}

static void add_products(Worker *worker, const MmaBlock *block, Run run) {
    const Contraction *plan = block->plan;
    int k_axis = block->shape->rank;
    if (sums_squares(plan)) {
        (plan->form == FORM_OUTER ? add_squares : add_dot_squares)(worker, block, run);
        return;
    }
    Table read = {0};
    for (int side = 0; side < 2 && !block->columns.limit; side++)
        if (plan->streams[side])
            prefetch_next_tile(worker, block, side, run.start);
    for (int row = 0; row < block->rows.size; row++) {
        for (int column = 0; column < block->width; column++) {
            Point point;
            if (plan->form == FORM_OUTER) {
                point = output_point(worker, block, row, column, plan->lanes);
                point.at[k_axis] = uniform(run.start);
            } else {
                point = terms_point(worker, block, row, column, run);
            }
            Node *b = read_operand(worker, block, 1, &point, &read);
            Node *a = read_operand(worker, block, 0, &point, &read);
            accumulate(worker, block, row * block->width + column, a, b,
                       plan->form == FORM_DOT ? point.mask : NULL);
        }
    }
}

/* A loop for each axis of taps from `axis` on. The one that is written out goes innermost. */
static void add_taps(Worker *worker, MmaBlock block, Run run, int axis) {
    Writer *writer = worker->writer;
    const Shape *shape = &operand(block.op, 0)->shape;
    int written = block.plan->written_taps;
    axis += axis == written;
    if (axis < shape->rank) {
        block.base.at[axis] =
            uniform(begin_for(writer, put_i64(writer, 0), put_i64(writer, shape->axes[axis].length),
                              put_i64(writer, 1)));
        add_taps(worker, block, run, axis + 1);
        end_block(writer);
        return;
    }
    for (int64_t tap = 0; tap < (written == NO_AXIS ? 1 : shape->axes[written].length); tap++) {
        if (written != NO_AXIS)
            block.base.at[written] = uniform(put_i64(writer, tap));
        add_products(worker, &block, run);
    }
}

void add_terms(Worker *worker, Run run, void *data) {
    const MmaBlock *block = data;
    add_taps(worker, *block, run, block->shape->rank + 1);
}
