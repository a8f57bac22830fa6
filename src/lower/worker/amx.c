/* An mma in the AMX form. For each block of rows it copies their terms into a strip, and then goes
 * along the panels of the other factor with up to four registers of sums. AMX always works on whole
 * registers: K is filled up with zeros, and rows and columns past the end go to padding. */
#include "lower/worker/worker.h"

#include "base/integer.h"

/* The first register of each kind. */
enum { SUMS = 0, LEFT = 4, RIGHT = 6 };
enum { BLOCK = 2 * AMX_ROWS };

typedef struct {
    const Value *source;
    int axes[MAX_RANK]; /* as behind_views gives them */
} Factor;

/* Rows of 64 bytes and more, as AMX loads and stores them. */
typedef struct {
    Node *first, *stride; /* the latter in elements */
} Matrix;

/* Goes through the cache lines of the next strip, row by row. */
typedef struct {
    Node *stride, *row_bytes;   /* in bytes; NULL if there is nothing to prefetch */
    Node *row, *at, *rows_left; /* variables */
} Cursor;

typedef struct {
    const Op *op;
    const Contraction *plan;
    const Shape *shape; /* of the factors: the result's axes, K, and the taps */
    int k_axis;
    Factor left, right;
    const Buffer *panels, *result;
    Node *strip, *bounce;
    Node *padded;    /* K's length, in whole steps */
    Node *ragged;    /* whether that is more than it has */
    Node *unstarted; /* as in take_unstarted */
    Point base;
    Run rows, columns;
    Cursor next_strip;
    Node *place; /* in the strip: of the present row and tap */
} Product;

static void move_register(Writer *writer, Code code, int number, Matrix matrix, int64_t row,
                          int64_t column, bool passing) {
    Node *offset =
        put_with(writer, LOOP_ADD, put_with(writer, LOOP_MULTIPLY, matrix.stride, row), column);
    Node *operands[] = {
        put_offset(writer, matrix.first, offset),
        put_with(writer, LOOP_MULTIPLY, matrix.stride, element_bytes(matrix.first->kind.element))};
    put_node(writer, (Node){.code = code,
                            .operand_count = 2,
                            .operands = operands,
                            .count = number,
                            .bits = passing});
}

static Node *begin_count(Writer *writer, Node *count, int64_t step) {
    return begin_for(writer, put_i64(writer, 0), count, put_i64(writer, step));
}

static bool is_whole(Run run) {
    return !run.limit && run.size % AMX_ROWS == 0;
}

/* How many of a run's indexes exist. */
static Node *length_of(Writer *writer, Run run) {
    if (!run.limit)
        return put_i64(writer, run.size);
    return put_with(writer, LOOP_MINIMUM, put_binary(writer, LOOP_SUBTRACT, run.limit, run.start),
                    run.size);
}

static Point point_in(Worker *worker, const Product *product, const Factor *factor) {
    return source_point(worker, factor->source, factor->axes, product->shape->rank, &product->base);
}

/* Opens a loop for each axis of taps. Gives where the tap's terms start in a row of the strip. */
static Node *begin_taps(Worker *worker, Product *product) {
    Writer *writer = worker->writer;
    Node *number = put_i64(writer, 0);
    for (int a = product->k_axis + 1; a < product->shape->rank; a++) {
        int64_t length = product->shape->axes[a].length;
        Node *tap = begin_count(writer, put_i64(writer, length), 1);
        product->base.at[a] = uniform(tap);
        number = put_binary(writer, LOOP_ADD, put_with(writer, LOOP_MULTIPLY, number, length), tap);
    }
    return put_binary(writer, LOOP_MULTIPLY, number, product->padded);
}

static void end_taps(Worker *worker, Product *product) {
    for (int a = product->k_axis + 1; a < product->shape->rank; a++) {
        end_block(worker->writer);
        product->base.at[a] = uniform(put_i64(worker->writer, 0));
    }
}

static void copy_terms(Worker *worker, Run run, void *data) {
    const Product *product = data;
    const Factor *left = &product->left;
    Point point = point_in(worker, product, left);
    Node *terms = read_terms(worker, left->source, false, &point, left->axes[product->k_axis], run,
                             product->plan->unit->left, product->plan->terms);
    put_store(worker->writer, put_offset(worker->writer, product->place, run.start), terms, NULL);
}

static void fill_strip(Worker *worker, Product product) {
    Writer *writer = worker->writer;
    const Contraction *plan = product.plan;
    Node *row = begin_count(writer, length_of(writer, product.rows), 1);
    product.base.at[plan->row_axis] =
        uniform(put_binary(writer, LOOP_ADD, product.rows.start, row));
    Node *start = put_offset(writer, product.strip,
                             put_with(writer, LOOP_MULTIPLY, row, plan->feed.strip_stride));
    product.place = put_offset(writer, start, begin_taps(worker, &product));
    for_runs(worker, product.shape->axes[product.k_axis],
             (Blocking){.size = plan->terms, .tail = plan->terms}, copy_terms, &product);
    end_taps(worker, &product);
    end_block(writer);
}

/* Where the present rows lie, if AMX can read whole registers of them there; else no stride. */
static Matrix rows_in_place(Worker *worker, const Product *product) {
    const Contraction *plan = product->plan;
    const Factor *left = &product->left;
    const Buffer *buffer = worker->program->buffers[left->source->id];
    int axis = left->axes[plan->row_axis];
    if (!plan->feed.in_place ||
        (buffer ? !(buffer->layout.overrun >> axis & 1) || buffer->layout.strides[axis] < 0
                : !is_whole(product->rows)))
        return (Matrix){0};
    Point point = point_in(worker, product, left);
    point.at[left->axes[product->k_axis]].step = 1;
    point.lanes = plan->terms;
    Address address = buffer ? buffer_address(worker, buffer, &point)
                             : lower_address(worker->lowering, left->source->op, &point);
    if (address.mask || address.as_guessed || address.offset.step != 1)
        return (Matrix){0};
    return (Matrix){pointer_to_lane(worker->writer, &address, 0),
                    buffer ? put_i64(worker->writer, buffer->layout.strides[axis])
                           : memory_distance(worker, left->source->op, axis, 1)};
}

/* Of the present rows and tap, whose place in the strip is `tap`. */
static Matrix row_terms(Worker *worker, const Product *product, Node *tap) {
    Writer *writer = worker->writer;
    Matrix own = rows_in_place(worker, product);
    Matrix strip = {put_offset(writer, product->strip, tap),
                    put_i64(writer, product->plan->feed.strip_stride)};
    if (!own.stride)
        return strip;
    return (Matrix){put_select(writer, product->ragged, strip.first, own.first),
                    put_select(writer, product->ragged, strip.stride, own.stride)};
}

/* The strip's zeros cancel any integer, but no NaN. */
static void clear_last_groups(Worker *worker, const Product *product) {
    Writer *writer = worker->writer;
    const Layout *layout = &product->panels->layout;
    const Shape *shape = &product->right.source->shape;
    Node *group = put_i64(writer, layout->group);
    Node *length = axis_length(worker->lowering, shape->axes[layout->grouped]);
    clear_plane(worker, product->panels, layout->grouped,
                begin_for(writer, put_divide_up(writer, length, group),
                          put_divide_up(writer, product->padded, group), put_i64(writer, 1)));
    end_block(writer);
}

/* After the last rows come the first again, with the next terms. */
static Cursor begin_cursor(Worker *worker, const Product *product) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    const Op *load = product->plan->feed.ahead;
    int axis = product->plan->row_axis;
    Node *stride = load ? memory_distance(worker, load, product->left.axes[axis], 1) : NULL;
    if (!stride)
        return (Cursor){0};
    Node *start = product->rows.start, *size = put_i64(writer, product->rows.size);
    Node *terms = axis_length(lowering, product->shape->axes[product->k_axis]);
    Node *more = put_binary(writer, LOOP_LESS, put_binary(writer, LOOP_ADD, start, size),
                            axis_length(lowering, result_of(product->op)->shape.axes[axis]));
    Node *distance = put_select(
        writer, more, put_binary(writer, LOOP_MULTIPLY, size, stride),
        put_binary(writer, LOOP_SUBTRACT, terms, put_binary(writer, LOOP_MULTIPLY, start, stride)));
    Point point = point_in(worker, product, &product->left);
    Address address = lower_address(lowering, load, &point);
    Node *first = put_offset(writer, pointer_to_lane(writer, &address, 0), distance);
    int bytes = element_bytes(load->tensor->type);
    Cursor cursor = {put_with(writer, LOOP_MULTIPLY, stride, bytes),
                     .row_bytes = put_with(writer, LOOP_MULTIPLY, terms, bytes)};
    cursor.row = put_variable(writer, put_retype(writer, first, TYPE_U8));
    cursor.at = put_variable(writer, put_i64(writer, 0));
    cursor.rows_left = put_variable(writer, size);
    return cursor;
}

static void step_cursor(Writer *writer, const Cursor *cursor, int lines) {
    if (!cursor->stride)
        return;
    Node *left = put_get(writer, cursor->rows_left);
    begin_if(writer, put_with(writer, LOOP_NOT_EQUAL, left, 0));
    Node *row = put_get(writer, cursor->row), *at = put_get(writer, cursor->at);
    for (int line = 0; line < lines; line++) {
        put_prefetch(writer, put_offset(writer, row, at));
        at = put_with(writer, LOOP_ADD, at, CPU_LINE_BYTES);
    }
    Node *ends = put_binary(writer, LOOP_LESS_EQUAL, cursor->row_bytes, at);
    put_set(writer, cursor->at, put_select(writer, ends, put_i64(writer, 0), at));
    put_set(writer, cursor->row,
            put_select(writer, ends, put_offset(writer, row, cursor->stride), row));
    put_set(writer, cursor->rows_left,
            put_binary(writer, LOOP_SUBTRACT, left, put_convert(writer, ends, TYPE_I64)));
    end_block(writer);
}

static int registers_in(Run run) {
    return (int)divide_up(run.size, AMX_ROWS);
}

static int sums_register(int row, int column) {
    return SUMS + 2 * row + column;
}

static void multiply(Worker *worker, const Product *product, int row, int column) {
    Writer *writer = worker->writer;
    Node *operands[] = {put_integer(writer, TYPE_U8, LEFT + row),
                        put_integer(writer, TYPE_U8, RIGHT + column)};
    const MatrixUnit *units = worker->lowering->plan->target->cpu.amx.items;
    put_node(writer, (Node){.code = LOOP_AMX_PRODUCT,
                            .operand_count = 2,
                            .operands = operands,
                            .count = sums_register(row, column),
                            .bits = (Bits)(product->plan->unit - units)});
}

static void add_products(Worker *worker, Product product) {
    Writer *writer = worker->writer;
    const Contraction *plan = product.plan;
    const Layout *layout = &product.panels->layout;
    Matrix terms = row_terms(worker, &product, begin_taps(worker, &product));
    Point point = point_in(worker, &product, &product.right);
    Address address = buffer_address(worker, product.panels, &point);
    Node *panel = pointer_to_lane(writer, &address, 0);
    int64_t stride = layout->strides[layout->grouped];

    Node *k = begin_count(writer, product.padded, plan->terms);
    k->name = "k_loop";
    Matrix left = {put_offset(writer, terms.first, k), terms.stride};
    Matrix right = {
        put_offset(writer, panel, put_with(writer, LOOP_MULTIPLY, k, stride / layout->group)),
        put_i64(writer, stride)};
    for (int row = 0; row < registers_in(product.rows); row++) {
        move_register(writer, LOOP_AMX_LOAD, LEFT + row, left, (int64_t)row * AMX_ROWS, 0, false);
        for (int column = 0; column < registers_in(product.columns); column++) {
            if (!row)
                move_register(writer, LOOP_AMX_LOAD, RIGHT + column, right, 0,
                              (int64_t)column * AMX_ROWS, true);
            multiply(worker, &product, row, column);
        }
    }
    step_cursor(writer, &product.next_strip, plan->feed.lines);
    end_block(writer);
    end_taps(worker, &product);
}

/* A block's sums are loaded from the result's buffer and stored there, if they lie in whole rows.
 * Otherwise they go through `bounce`. */
typedef struct {
    Matrix matrix;
    bool in_place;
} Sums;

static Sums find_sums(Worker *worker, const Product *product) {
    Writer *writer = worker->writer;
    const Contraction *plan = product->plan;
    const Buffer *buffer = product->result;
    const Layout *layout = &buffer->layout;
    Sums bounced = {{product->bounce, put_i64(writer, BLOCK)}, false};
    Point point = vector_point(worker, &product->base, plan->column_axis,
                               (Run){product->columns.start, AMX_ROWS, NULL}, 0, AMX_ROWS);
    Node *stride = put_i64(writer, layout->strides[plan->row_axis]);
    if (buffer->store) {
        if (!is_whole(product->rows) || !is_whole(product->columns))
            return bounced;
        stride = memory_distance(worker, buffer->store, plan->row_axis, 1);
    } else if (layout->inner != plan->column_axis || layout->panel || layout->window.count ||
               layout->type != result_of(product->op)->type) {
        return bounced;
    }
    Address address = buffer_address(worker, buffer, &point);
    if (!stride || address.mask || address.as_guessed || address.offset.step != 1)
        return bounced;
    return (Sums){{pointer_to_lane(writer, &address, 0), stride}, true};
}

static void move_sums(Worker *worker, const Product *product, Code code, Matrix sums) {
    for (int row = 0; row < registers_in(product->rows); row++) {
        for (int column = 0; column < registers_in(product->columns); column++) {
            int number = sums_register(row, column);
            if (code == LOOP_AMX_ZERO)
                put_node(worker->writer, (Node){.code = code, .count = number});
            else
                move_register(worker->writer, code, number, sums, (int64_t)row * AMX_ROWS,
                              (int64_t)column * AMX_ROWS, true);
        }
    }
}

/* Into the matrix from a tile, or with `from` NULL out of it to the result. */
static void copy_sums(Worker *worker, const Product *product, Matrix sums, const Value *from) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    const Contraction *plan = product->plan;
    Point base = product->base;
    Node *row = begin_count(writer, length_of(writer, product->rows), 1);
    base.at[plan->row_axis] = uniform(put_binary(writer, LOOP_ADD, product->rows.start, row));
    Node *start =
        put_offset(writer, sums.first, put_binary(writer, LOOP_MULTIPLY, row, sums.stride));
    for (int64_t column = 0; column < product->columns.size; column += AMX_ROWS) {
        Point point =
            vector_point(worker, &base, plan->column_axis, product->columns, column, AMX_ROWS);
        Node *place = put_offset(writer, start, put_i64(writer, column));
        if (from)
            put_store(writer, place,
                      spread(lowering, lower_element(lowering, from, &point), AMX_ROWS), NULL);
        else
            write_value(worker, result_of(product->op), &point,
                        put_load(writer, place, AMX_ROWS, NULL));
    }
    end_block(writer);
}

/* `there` if the matrix holds the start already. */
static void start_sums(Worker *worker, const Product *product, Matrix sums, const Value *start,
                       bool there) {
    Bits bits;
    if (is_constant(start, &bits) && !bits) {
        move_sums(worker, product, LOOP_AMX_ZERO, sums);
        return;
    }
    if (!there)
        copy_sums(worker, product, sums, start);
    move_sums(worker, product, LOOP_AMX_LOAD, sums);
}

static void run_block(Worker *worker, Run columns, void *data) {
    Writer *writer = worker->writer;
    Product product = *(const Product *)data;
    const Value *start = operand(product.op, 2);
    product.columns = columns;
    product.base.at[product.plan->column_axis] = uniform(columns.start);
    Sums sums = find_sums(worker, &product);
    const Buffer *buffer = worker->program->buffers[start->id];
    if (product.unstarted) {
        begin_if(writer, product.unstarted);
        start_sums(worker, &product, sums.matrix, buffer->start, false);
        begin_else(writer);
    }
    start_sums(worker, &product, sums.matrix, start, sums.in_place && buffer == product.result);
    if (product.unstarted)
        end_block(writer);
    add_products(worker, product);
    move_sums(worker, &product, LOOP_AMX_STORE, sums.matrix);
    if (!sums.in_place)
        copy_sums(worker, &product, sums.matrix, NULL);
}

static void run_rows(Worker *worker, Run rows, void *data) {
    Product product = *(const Product *)data;
    const Contraction *plan = product.plan;
    product.rows = rows;
    product.base.at[plan->row_axis] = uniform(rows.start);
    begin_if(worker->writer, rows_in_place(worker, &product).stride
                                 ? product.ragged
                                 : put_bool(worker->writer, true));
    fill_strip(worker, product);
    end_block(worker->writer);
    product.next_strip = begin_cursor(worker, &product);
    (product.result->store ? for_runs : for_padded_runs)(
        worker, result_of(product.op)->shape.axes[plan->column_axis], plan->columns, run_block,
        &product);
}

static void run_matrix(Worker *worker, const Point *points, int count, void *data) {
    Product product = *(const Product *)data;
    const Contraction *plan = product.plan;
    (void)count;
    product.base = points[0];
    bool in_tensor = product.result->store || (plan->feed.in_place && !plan->packs[plan->swapped]);
    (in_tensor ? for_runs : for_padded_runs)(
        worker, result_of(product.op)->shape.axes[plan->row_axis], plan->rows, run_rows, &product);
}

void lower_amx_contraction(Worker *worker, const Op *op) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    const Contraction *plan = worker->program->steps[op->id].contraction;
    const Value *result = result_of(op);
    Product product = {.op = op,
                       .plan = plan,
                       .shape = &operand(op, 0)->shape,
                       .k_axis = result->shape.rank,
                       .result = worker->program->buffers[result->id],
                       .strip = slot_pointer(lowering, plan->feed.strip_slot, plan->unit->left),
                       .bounce = put_array(writer, result->type, (int64_t)BLOCK * BLOCK, "bounce"),
                       .unstarted = take_unstarted(worker, op)};
    product.left.source = behind_views(operand(op, plan->swapped), product.left.axes);
    product.right.source = behind_views(operand(op, !plan->swapped), product.right.axes);
    Node *length = axis_length(lowering, product.shape->axes[product.k_axis]);
    product.padded = put_with(writer, LOOP_AND, put_with(writer, LOOP_ADD, length, plan->terms - 1),
                              -plan->terms);
    product.ragged = put_binary(writer, LOOP_NOT_EQUAL, product.padded, length);
    product.panels = plan->feed.panels;
    if (product.panels)
        fill_with_tile(worker, product.panels, product.right.source, false, plan->feed.fill);
    else
        product.panels = worker->program->buffers[product.right.source->id];
    if (is_float(result->type))
        clear_last_groups(worker, &product);
    Point origin = origin_point(worker);
    for_points(worker, &result->shape,
               all_axes(&result->shape) & ~axis_bit(plan->row_axis) & ~axis_bit(plan->column_axis),
               (Nest){.axis = NO_AXIS, .source = NO_AXIS, .width = 1}, &origin, run_matrix,
               &product);
}
