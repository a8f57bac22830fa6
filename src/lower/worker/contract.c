/* An mma is plain loops round one micro-kernel: a block of accumulators in registers that shares a
 * loop over K. The Contraction says how large the block is, and which way its vectors run. */
#include "lower/worker/worker.h"

#include "base/integer.h"
#include "ir/summation.h"
#include "lower/summation.h"

/* From this many steps on, one more add for each output costs under 1%. */
enum { LEAST_STEPS_APART = 128 };

typedef struct {
    const Op *op;
    const Contraction *plan;
    const Shape *shape;
    Point base;
    Run rows, columns;
    Node *spacing;       /* if not NULL: from each of the block's columns to the next */
    int width;           /* accumulators in each row of the present block */
    Node **accumulators; /* variables, row by row */
    Node **mixed;        /* beside each, if the products are halved */
    Node *unstarted; /* if not NULL: whether the outputs are still to take their buffer's start */
    Fetcher fetcher;
} Kernel;

static Point row_point(Worker *worker, const Kernel *kernel, int row) {
    Point point = kernel->base;
    if (kernel->plan->row_axis != NO_AXIS)
        point.at[kernel->plan->row_axis] = uniform(clamped_index(worker, kernel->rows, row));
    return point;
}

/* The outputs of one accumulator of the outer form, or of one row of the dot form. */
static Point output_point(Worker *worker, const Kernel *kernel, int row, int column, int lanes) {
    Point point = row_point(worker, kernel, row);
    if (kernel->spacing) {
        Lanes lane = {put_i64(worker->writer, 0), 1};
        lane =
            combine_lanes(worker->lowering, LOOP_MULTIPLY, lane, uniform(kernel->spacing), lanes);
        point.at[kernel->plan->column_axis] =
            combine_lanes(worker->lowering, LOOP_ADD, lane, uniform(kernel->columns.start), lanes);
        point.lanes = lanes;
        point.regular = false;
        return point;
    }
    return vector_point(worker, &point, kernel->plan->column_axis, kernel->columns,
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

/* Operands are read at the tile behind their views, so that equal reads are made once. */
static Node *read_operand(Worker *worker, const Kernel *kernel, int side, const Point *point,
                          Table *read) {
    Lowering *lowering = worker->lowering;
    int axes[MAX_RANK];
    const Value *source = behind_views(operand(kernel->op, side), axes);
    Point there = source_point(worker, source, axes, operand(kernel->op, side)->shape.rank, point);
    int key[1 + MAX_RANK] = {side};
    for (int a = 0; a < source->shape.rank; a++)
        key[1 + a] = there.at[a].node->id;
    Node *node = table_get(read, key, sizeof key);
    if (node)
        return node;
    const Buffer *buffer = worker->program->buffers[source->id];
    const Contraction *plan = kernel->plan;
    if (plan->unit && plan->form == FORM_OUTER) {
        node = read_group(worker, buffer, &there);
    } else {
        node = buffer ? load_buffer(worker, buffer, &there)
                      : settle(lowering, lower_element(lowering, source, &there), there.lanes);
        node = lower_convert(lowering, node,
                             plan->unit ? unit_type(plan, side) : result_of(kernel->op)->type);
    }
    bool parts = plan->unit && plan->form == FORM_DOT;
    node = put_splat(worker->writer, node, point->lanes);
    if (parts && point->mask)
        node = put_select(worker->writer, point->mask, node,
                          put_constant(worker->writer, node->kind, 0));
    table_put(lowering->context, read, key, sizeof key, node);
    return node;
}

static void accumulate(Worker *worker, const Kernel *kernel, int index, Node *a, Node *b,
                       Node *mask) {
    Writer *writer = worker->writer;
    Node *sum = put_get(writer, kernel->accumulators[index]), *next;
    if (kernel->plan->unit) {
        put_set(writer, kernel->accumulators[index], add_by_unit(writer, kernel->plan, a, b, sum));
        return;
    }
    if (kernel->plan->halved)
        next = add_halved(writer,
                          mask ? put_select(writer, mask, a, put_constant(writer, a->kind, 0)) : a,
                          b, sum, kernel->mixed[index]);
    else
        next = lower_multiply_add(worker->lowering, a, b, sum);
    put_set(writer, kernel->accumulators[index], mask ? put_select(writer, mask, next, sum) : next);
}

/* Every second cache line is enough, and costs less where the tile is in a cache after all. */
static void prefetch_next_tile(Worker *worker, const Kernel *kernel, int side, Node *term) {
    enum { SPACING_BYTES = 128 };
    int axes[MAX_RANK], k_axis = kernel->shape->rank;
    const Value *source = behind_views(operand(kernel->op, side), axes);
    Point point = output_point(worker, kernel, 0, 0, 1);
    point.at[k_axis] = uniform(term);
    Point there = source_point(worker, source, axes, k_axis + 1, &point);
    int64_t terms = axis_limit(worker->lowering->plan, source->shape.axes[axes[k_axis]]);
    for (int at = 0; at < kernel->columns.size * element_bytes(source->type); at += SPACING_BYTES)
        prefetch_ahead(worker, source->op, &there, axes[k_axis], terms, at);
}

static Node *column_index(Worker *worker, const Kernel *kernel, int column) {
    if (!kernel->spacing)
        return clamped_index(worker, kernel->columns, column);
    return put_binary(worker->writer, LOOP_ADD, kernel->columns.start,
                      put_with(worker->writer, LOOP_MULTIPLY, kernel->spacing, column));
}

/* Which factor is read by whole vectors in the outer form. */
static int column_side(const Kernel *kernel) {
    return factor_has_axis(kernel->op, 1, kernel->plan->column_axis);
}

/* Whether the unit's left operand has the columns, so that its squares come out transposed. */
static bool turns_squares(const Kernel *kernel) {
    return column_side(kernel) == kernel->plan->swapped;
}

/* Of two rows' accumulators, the first takes both rows of two columns, and the second the rest. */
static void add_squares(Worker *worker, const Kernel *kernel, Run run) {
    Writer *writer = worker->writer;
    const Contraction *plan = kernel->plan;
    Kind words = vector_kind(TYPE_I32, plan->lanes);
    int side = column_side(kernel);
    bool turns = turns_squares(kernel);
    Table read = {0};
    for (int row = 0; row < kernel->rows.size; row += 2) {
        for (int column = 0; column < kernel->width; column++) {
            Node *terms[2], *columns = NULL;
            for (int i = 0; i < 2; i++) {
                Point point = output_point(worker, kernel, row + i, column, plan->lanes);
                point.at[kernel->shape->rank] = uniform(run.start);
                columns = read_operand(worker, kernel, side, &point, &read);
                terms[i] = read_operand(worker, kernel, !side, &point, &read);
            }
            Node *rows = put_shuffle(writer, terms[0], terms[1], 2, (int[]){0, plan->lanes});
            for (int i = 0; i < 2; i++) {
                Node *pair = put_shuffle(writer, columns, columns, 2, (int[]){2 * i, 2 * i + 1});
                Node *sums = kernel->accumulators[(row + i) * kernel->width + column];
                put_set(writer, sums,
                        put_dot(writer, plan->unit->name,
                                put_bitcast(writer, turns ? pair : rows, words),
                                put_bitcast(writer, turns ? rows : pair, words),
                                put_get(writer, sums)));
            }
        }
    }
}

/* The terms of one output of the dot form. */
static Point terms_point(Worker *worker, const Kernel *kernel, int row, int column, Run run) {
    const Contraction *plan = kernel->plan;
    Point point = row_point(worker, kernel, row);
    if (plan->column_axis != NO_AXIS)
        point.at[plan->column_axis] = uniform(column_index(worker, kernel, column));
    point = vector_point(worker, &point, kernel->shape->rank, run, 0, plan->terms);
    point.regular &= !plan->unit; /* a buffer's padding is shorter */
    return point;
}

/* In the dot form, the first accumulator of each two rows by two columns takes all four. A last row
 * or column is its own partner. */
static void add_dot_squares(Worker *worker, const Kernel *kernel, Run run) {
    Writer *writer = worker->writer;
    const Contraction *plan = kernel->plan;
    Table read = {0};
    for (int row = 0; row < kernel->rows.size; row += 2) {
        for (int column = 0; column < kernel->width; column += 2) {
            Point points[] = {terms_point(worker, kernel, row, column, run),
                              terms_point(worker, kernel,
                                          (int)smaller(row + 1, kernel->rows.size - 1),
                                          (int)smaller(column + 1, kernel->width - 1), run)};
            Node *terms[2][2], *sums = kernel->accumulators[row * kernel->width + column];
            for (int i = 0; i < 4; i++)
                terms[i / 2][i % 2] =
                    put_bitcast(writer, read_operand(worker, kernel, i / 2, &points[i % 2], &read),
                                vector_kind(TYPE_I64, 2));
            for (int half = 0; half < 2; half++) {
                const int picks[] = {half, 2 + half};
                put_set(writer, sums,
                        add_by_unit(writer, plan,
                                    put_shuffle(writer, terms[0][0], terms[0][1], 2, picks),
                                    put_shuffle(writer, terms[1][0], terms[1][1], 2, picks),
                                    put_get(writer, sums)));
            }
        }
    }
}

static void add_products(Worker *worker, const Kernel *kernel, Run run) {
    const Contraction *plan = kernel->plan;
    int k_axis = kernel->shape->rank;
    if (sums_squares(plan)) {
        (plan->form == FORM_OUTER ? add_squares : add_dot_squares)(worker, kernel, run);
        return;
    }
    Table read = {0};
    for (int side = 0; side < 2 && !kernel->columns.limit; side++)
        if (plan->streams[side])
            prefetch_next_tile(worker, kernel, side, run.start);
    for (int row = 0; row < kernel->rows.size; row++) {
        for (int column = 0; column < kernel->width; column++) {
            Point point;
            if (plan->form == FORM_OUTER) {
                point = output_point(worker, kernel, row, column, plan->lanes);
                point.at[k_axis] = uniform(run.start);
            } else {
                point = terms_point(worker, kernel, row, column, run);
            }
            Node *b = read_operand(worker, kernel, 1, &point, &read);
            Node *a = read_operand(worker, kernel, 0, &point, &read);
            accumulate(worker, kernel, row * kernel->width + column, a, b,
                       plan->form == FORM_DOT ? point.mask : NULL);
        }
    }
}

/* A loop for each axis of taps from `axis` on. The one that is written out goes innermost. */
static void add_taps(Worker *worker, Kernel kernel, Run run, int axis) {
    Writer *writer = worker->writer;
    const Shape *shape = &operand(kernel.op, 0)->shape;
    int written = kernel.plan->written_taps;
    axis += axis == written;
    if (axis < shape->rank) {
        kernel.base.at[axis] =
            uniform(begin_for(writer, put_i64(writer, 0), put_i64(writer, shape->axes[axis].length),
                              put_i64(writer, 1)));
        add_taps(worker, kernel, run, axis + 1);
        end_block(writer);
        return;
    }
    for (int64_t tap = 0; tap < (written == NO_AXIS ? 1 : shape->axes[written].length); tap++) {
        if (written != NO_AXIS)
            kernel.base.at[written] = uniform(put_i64(writer, tap));
        add_products(worker, &kernel, run);
    }
}

static void add_terms(Worker *worker, Run run, void *data) {
    const Kernel *kernel = data;
    add_taps(worker, *kernel, run, kernel->shape->rank + 1);
}

static Axis k_axis_of(const Kernel *kernel) {
    return operand(kernel->op, 0)->shape.axes[kernel->shape->rank];
}

static int64_t most_steps(Worker *worker, const Kernel *kernel) {
    return axis_limit(worker->lowering->plan, k_axis_of(kernel)) / kernel->plan->terms;
}

static int accumulator_count(const Kernel *kernel) {
    return (int)kernel->rows.size * kernel->width;
}

/* Gives the block fresh accumulators, and returns those that it had. */
static Node **begin_apart(Worker *worker, Kernel *kernel) {
    Writer *writer = worker->writer;
    Node **totals = kernel->accumulators;
    Kind kind = vector_kind(TYPE_F32, kernel->plan->lanes);
    kernel->accumulators = NEW_ARRAY(writer->context, Node *, accumulator_count(kernel));
    for (int i = 0; i < accumulator_count(kernel); i++)
        kernel->accumulators[i] =
            put_variable(writer, put_constant(writer, kind, f32_as_bits(-0.0F)));
    return totals;
}

static void end_apart(Worker *worker, Kernel *kernel, Node **totals) {
    Writer *writer = worker->writer;
    for (int i = 0; i < accumulator_count(kernel); i++)
        put_set(writer, totals[i],
                put_binary(writer, LOOP_ADD, put_get(writer, totals[i]),
                           put_get(writer, kernel->accumulators[i])));
    kernel->accumulators = totals;
}

/* From two rows of four to two squares, or back. An odd last row gets a copy for its partner. */
static void regroup_squares(Worker *worker, Kernel *kernel, bool back) {
    static const int straight[2][4] = {{0, 1, 4, 5}, {2, 3, 6, 7}};
    static const int turned[2][2][4] = {{{0, 4, 1, 5}, {2, 6, 3, 7}}, {{0, 2, 4, 6}, {1, 3, 5, 7}}};
    Writer *writer = worker->writer;
    int count = accumulator_count(kernel), width = kernel->width;
    Node **old = kernel->accumulators;
    if (!back) {
        kernel->accumulators = NEW_ARRAY(writer->context, Node *, count + width);
        for (int i = 0; i < count + (int)(kernel->rows.size % 2) * width; i++)
            kernel->accumulators[i] =
                i < count ? old[i] : put_variable(writer, put_get(writer, old[i - width]));
    }
    for (int i = 0; i < count; i++) {
        if (i / width % 2)
            continue;
        Node *pair[] = {kernel->accumulators[i], kernel->accumulators[i + width]};
        Node *upper = put_get(writer, pair[0]), *lower = put_get(writer, pair[1]);
        for (int half = 0; half < 2; half++)
            put_set(writer, pair[half],
                    put_shuffle(writer, upper, lower, 4,
                                turns_squares(kernel) ? turned[back][half] : straight[half]));
    }
}

static bool may_regroup(Worker *worker, const Kernel *kernel) {
    return result_of(kernel->op)->type == TYPE_F32 && !worker->lowering->plan->options->precise;
}

/* Whether a matrix product that is too short to be compensated adds up a run of terms at a time. */
static bool sums_in_runs(Worker *worker, const Kernel *kernel) {
    Summation summation = summation_of(kernel->op);
    int64_t steps = most_steps(worker, kernel);
    return may_regroup(worker, kernel) && is_matrix_product(kernel->op) && steps > summation.run &&
           steps <= summation.longest;
}

/* Whether the products are summed before they are added on, so that a loop of mmas has one rounding
 * in a row for each tile and not for each term. A block of one row has the time for it. */
static bool sums_apart(Worker *worker, const Kernel *kernel) {
    const Value *start = operand(kernel->op, 2);
    const Span *k = k_axis_of(kernel).span;
    const SpanPlan *tiles = k ? &worker->lowering->plan->spans[k->id] : NULL;
    Bits bits;
    if (!may_regroup(worker, kernel) || kernel->plan->form != FORM_OUTER ||
        is_constant(start, &bits) || sums_in_runs(worker, kernel))
        return false;
    bool chained = !behind_views(start, NULL)->op && (!tiles || tiles->most > tiles->size);
    return !is_matrix_product(kernel->op) ||
           (chained &&
            (most_steps(worker, kernel) >= LEAST_STEPS_APART || kernel->plan->rows.size == 1));
}

static void loop_over_k(Worker *worker, Kernel *kernel, Node *start, Node *count) {
    Writer *writer = worker->writer;
    LongSums sums = begin_long_sums(worker->lowering, kernel->op, most_steps(worker, kernel),
                                    kernel->accumulators, accumulator_count(kernel));
    const Fetch *fetch = &kernel->plan->fetch;
    if (fetch->load) {
        Node *zero = put_i64(writer, 0);
        Node *done = begin_for(writer, zero, count, put_i64(writer, fetch->steps));
        start = put_binary(writer, LOOP_ADD, start, done);
        count = put_with(writer, LOOP_MINIMUM, put_binary(writer, LOOP_SUBTRACT, count, done),
                         fetch->steps);
        fetch_lines(worker, fetch, kernel->fetcher);
    }
    Node *index =
        begin_for(writer, put_i64(writer, 0), count, put_i64(writer, kernel->plan->terms));
    index->name = "k_loop";
    add_terms(worker, (Run){put_binary(writer, LOOP_ADD, index, start), kernel->plan->terms, NULL},
              kernel);
    step_long_sums(writer, &sums);
    end_block(writer);
    if (fetch->load)
        end_block(writer);
    end_long_sums(writer, &sums);
}

static void loop_over_runs(Worker *worker, Kernel *kernel, Node *end) {
    Writer *writer = worker->writer;
    int64_t length = summation_of(kernel->op).run * kernel->plan->terms;
    Node *start = begin_for(writer, put_i64(writer, 0), end, put_i64(writer, length));
    Node *left = put_binary(writer, LOOP_SUBTRACT, end, start);
    Node **totals = begin_apart(worker, kernel);
    loop_over_k(worker, kernel, start, put_with(writer, LOOP_MINIMUM, left, length));
    end_apart(worker, kernel, totals);
    end_block(writer);
}

static void run_over_k(Worker *worker, Kernel *kernel) {
    Writer *writer = worker->writer;
    const Contraction *plan = kernel->plan;
    Axis k = k_axis_of(kernel);
    Node *length = axis_length(worker->lowering, k), *end = length;
    if (!plan->rolled && length->code == LOOP_CONSTANT) {
        for_runs(worker, k, (Blocking){.size = plan->terms, .tail = plan->terms, .unrolled = true},
                 add_terms, kernel);
        return;
    }
    if (plan->form == FORM_DOT)
        end = put_with(writer, LOOP_AND, length, -plan->terms);
    if (sums_in_runs(worker, kernel))
        loop_over_runs(worker, kernel, end);
    else
        loop_over_k(worker, kernel, put_i64(writer, 0), end);
    Node *ragged = put_binary(writer, LOOP_LESS, end, length);
    if (plan->form == FORM_DOT && !(ragged->code == LOOP_CONSTANT && !ragged->bits)) {
        begin_if(writer, ragged);
        add_terms(worker, (Run){end, plan->terms, length}, kernel);
        end_block(writer);
    }
}

/* The vectors in which a block's outputs are read and written. */
typedef struct {
    int count, width, lanes;
} Outputs;

static Outputs outputs_of(const Kernel *kernel) {
    int rows = (int)kernel->rows.size;
    return kernel->plan->form == FORM_OUTER
               ? (Outputs){rows * kernel->width, kernel->width, kernel->plan->lanes}
               : (Outputs){rows, 1, kernel->width};
}

static Point nth_output(Worker *worker, const Kernel *kernel, int index) {
    Outputs outputs = outputs_of(kernel);
    return output_point(worker, kernel, index / outputs.width, index % outputs.width,
                        outputs.lanes);
}

/* Variables that hold what the products are added onto. */
static Node **start_outputs(Worker *worker, const Kernel *kernel) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    const Value *value = operand(kernel->op, 2);
    Outputs outputs = outputs_of(kernel);
    Node **variables = NEW_ARRAY(lowering->context, Node *, outputs.count);
    for (int i = 0; i < outputs.count; i++)
        variables[i] = declare_variable(writer, vector_kind(value->type, outputs.lanes));
    if (kernel->unstarted) {
        begin_if(writer, kernel->unstarted);
        for (int i = 0; i < outputs.count; i++)
            put_set(writer, variables[i],
                    scalar_of(lowering, worker->program->buffers[value->id]->start));
        begin_else(writer);
    }
    for (int i = 0; i < outputs.count; i++) {
        Point point = nth_output(worker, kernel, i);
        put_set(writer, variables[i],
                spread(lowering, lower_element(lowering, value, &point), point.lanes));
    }
    if (kernel->unstarted)
        end_block(writer);
    return variables;
}

/* A row's outputs, from the squares that hold them. */
static Node *row_of_squares(Worker *worker, const Kernel *kernel, Node *const *sums, int row) {
    int picks[MAX_LANES], width = kernel->width;
    for (int column = 0; column < width; column++)
        picks[column] = column / 2 * 4 + (turns_squares(kernel) ? column % 2 * 2 + row % 2
                                                                : row % 2 * 2 + column % 2);
    Node *const *squares = sums + (row - row % 2) * width;
    return put_shuffle(worker->writer, squares[0], squares[width > 2 ? 2 : 0], width, picks);
}

/* Turns the accumulators' sums into a vector for each row. */
static void finish_dots(Worker *worker, const Kernel *kernel, Node **sums) {
    Writer *writer = worker->writer;
    int rows = (int)kernel->rows.size, width = kernel->width;
    Node **own = duplicate(writer->context, sums, rows * width, sizeof *sums);
    int each = sums_squares(kernel->plan) ? 0 : sum_lanes(worker, own, rows * width);
    Bits start;
    bool from_zero = is_constant(operand(kernel->op, 2), &start) && !start;
    Node **starts = from_zero ? NULL : start_outputs(worker, kernel);
    for (int row = rows - 1; row >= 0; row--) {
        int picks[MAX_LANES];
        for (int column = 0; each && column < width; column++)
            picks[column] = (row * width + column) % each;
        sums[row] = each ? put_shuffle(writer, own[row * width / each], own[row * width / each],
                                       width, picks)
                         : row_of_squares(worker, kernel, own, row);
        if (starts)
            sums[row] = put_binary(writer, LOOP_ADD, put_get(writer, starts[row]), sums[row]);
    }
}

static void prefetch_outputs(Worker *worker, const Kernel *kernel) {
    const Buffer *buffer = worker->program->buffers[result_of(kernel->op)->id];
    for (int i = 0; buffer->store && i < outputs_of(kernel).count; i++) {
        Point point = nth_output(worker, kernel, i);
        prefetch_ahead(worker, buffer->store, &point, kernel->plan->row_axis, kernel->rows.size, 0);
    }
}

/* The start of each row is enough: the processor follows it from there. */
static void prefetch_operand(Worker *worker, const Kernel *kernel, int side) {
    enum { LINES = 4 };
    int axes[MAX_RANK], k_axis = kernel->shape->rank;
    const Value *source = behind_views(operand(kernel->op, side), axes);
    int axis = axes[kernel->plan->row_axis];
    if (axis == NO_AXIS || axes[k_axis] == NO_AXIS ||
        worker->program->tiles[source->id].storage != TILE_FORWARDED)
        return;
    for (int i = 0; i < kernel->rows.size * LINES; i++) {
        Point point = row_point(worker, kernel, i / LINES);
        Point there = source_point(worker, source, axes, k_axis, &point);
        prefetch_ahead(worker, source->op, &there, axis, kernel->rows.size,
                       i % LINES * CPU_LINE_BYTES);
    }
}

static void write_sums(Worker *worker, const Kernel *kernel, Node *const *sums) {
    for (int i = 0; i < outputs_of(kernel).count; i++) {
        Point point = nth_output(worker, kernel, i);
        write_value(worker, result_of(kernel->op), &point, sums[i]);
    }
}

static void write_epilogue(Worker *worker, const Kernel *kernel, Node *const *sums) {
    Lowering *lowering = worker->lowering;
    const Op *store = worker->program->buffers[result_of(kernel->op)->id]->store;
    for (int i = 0; i < outputs_of(kernel).count; i++) {
        Point point = nth_output(worker, kernel, i);
        worker->sums = sums[i];
        Node *value =
            spread(lowering, lower_element(lowering, operand(store, 0), &point), point.lanes);
        worker->sums = NULL;
        store_to_tensor(worker, store, &point, value);
    }
    forget_elements(lowering);
}

static void write_outputs(Worker *worker, const Kernel *kernel, Node *const *sums) {
    const Value *finished = worker->program->steps[kernel->op->id].finishes;
    const Span *rounds =
        finished && finished->op != kernel->op ? finished->op->counters.items[0].span : NULL;
    const SpanPlan *tiles = rounds ? &worker->lowering->plan->spans[rounds->id] : NULL;
    if (!tiles || (tiles->exact && tiles->count <= tiles->size)) {
        (finished ? write_epilogue : write_sums)(worker, kernel, sums);
        return;
    }
    begin_if(worker->writer, is_last_tile(worker, rounds));
    write_epilogue(worker, kernel, sums);
    begin_else(worker->writer);
    write_sums(worker, kernel, sums);
    end_block(worker->writer);
}

/* A ragged block repeats its last row. All are read before any is written, so that is harmless. */
static void run_block(Worker *worker, Run columns, void *data) {
    Writer *writer = worker->writer;
    Kernel *kernel = data;
    const Contraction *plan = kernel->plan;
    bool outer = plan->form == FORM_OUTER;
    kernel->columns = columns;
    kernel->width = outer ? (int)divide_up(columns.size, plan->lanes)
                          : lanes_along(worker->program, columns.size);
    int count = accumulator_count(kernel);
    Node **sums = kernel->accumulators =
        outer ? start_outputs(worker, kernel) : NEW_ARRAY(worker->lowering->context, Node *, count);
    for (int i = 0; !outer && i < count; i++)
        sums[i] = put_variable(
            writer, put_constant(writer, vector_kind(result_of(kernel->op)->type, plan->lanes), 0));
    kernel->mixed = NEW_ARRAY(worker->lowering->context, Node *, count);
    for (int i = 0; plan->halved && i < count; i++)
        kernel->mixed[i] =
            put_variable(writer, put_constant(writer, vector_kind(TYPE_U32, 2 * plan->lanes), 0));
    if (plan->prefetches && !kernel->rows.limit)
        prefetch_outputs(worker, kernel);
    bool apart = sums_apart(worker, kernel);
    Node **totals = apart ? begin_apart(worker, kernel) : NULL;
    if (outer && sums_squares(plan))
        regroup_squares(worker, kernel, false);
    run_over_k(worker, kernel);
    if (outer && sums_squares(plan))
        regroup_squares(worker, kernel, true);
    if (apart)
        end_apart(worker, kernel, totals);
    for (int i = 0; i < count; i++) {
        sums[i] = put_get(writer, sums[i]);
        if (plan->halved)
            sums[i] = join_halved(writer, sums[i], kernel->mixed[i]);
    }
    if (!outer)
        finish_dots(worker, kernel, sums);
    write_outputs(worker, kernel, sums);
}

static Axis axis_or_single(const Shape *shape, int axis) {
    return axis == NO_AXIS ? (Axis){.length = 1} : shape->axes[axis];
}

/* The axis is cut into as many parts as a block has columns, and each block takes one from each. */
static void run_spaced_blocks(Worker *worker, Kernel *kernel, Axis columns) {
    Writer *writer = worker->writer;
    int64_t size = kernel->plan->columns.size;
    Node *length = axis_length(worker->lowering, columns);
    Node *spacing = kernel->spacing = put_with(writer, LOOP_DIVIDE, length, size);
    Node *start = begin_for(writer, put_i64(writer, 0), spacing, put_i64(writer, 1));
    run_block(worker, (Run){start, size, NULL}, kernel);
    end_block(writer);
    kernel->spacing = NULL;
    Node *end = put_with(writer, LOOP_MULTIPLY, spacing, size);
    if (length->code == LOOP_CONSTANT && (int64_t)length->bits % size == 0)
        return;
    begin_if(writer, put_binary(writer, LOOP_LESS, end, length));
    run_block(worker, (Run){end, size, length}, kernel);
    end_block(writer);
}

static void run_rows(Worker *worker, Run rows, void *data) {
    Kernel *kernel = data;
    kernel->rows = rows;
    for (int side = 0; side < 2 && kernel->plan->prefetches && !rows.limit; side++)
        prefetch_operand(worker, kernel, side);
    Axis columns = axis_or_single(kernel->shape, kernel->plan->column_axis);
    if (kernel->plan->spaced) {
        run_spaced_blocks(worker, kernel, columns);
        return;
    }
    if (kernel->plan->padded && axis_length(worker->lowering, columns)->code != LOOP_CONSTANT) {
        for_padded_runs(worker, columns, kernel->plan->columns, run_block, kernel);
        return;
    }
    if (kernel->plan->streamed) {
        begin_if(worker->writer, tensor_exceeds(worker->lowering, kernel->plan->streamed,
                                                kernel->plan->cached_bytes));
        for_runs(worker, columns, kernel->plan->narrow, run_block, kernel);
        begin_else(worker->writer);
    }
    for_runs(worker, columns, kernel->plan->columns, run_block, kernel);
    if (kernel->plan->streamed)
        end_block(worker->writer);
}

static void run_matrix(Worker *worker, const Point *points, int count, void *data) {
    Kernel *kernel = data;
    (void)count;
    kernel->base = points[0];
    for_runs(worker, axis_or_single(kernel->shape, kernel->plan->row_axis), kernel->plan->rows,
             run_rows, kernel);
}

/* A last pair of floats is filled up with zero in both factors, since one zero cancels no NaN. */
static void clear_odd_terms(Worker *worker, const Kernel *kernel) {
    Writer *writer = worker->writer;
    const Value *source = behind_views(operand(kernel->op, !column_side(kernel)), NULL);
    const Buffer *buffer = worker->program->buffers[source->id];
    Node *length = axis_length(worker->lowering, k_axis_of(kernel));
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
    Kernel kernel = {.op = op, .plan = plan, .shape = &result_of(op)->shape};
    Nest batch = {.axis = NO_AXIS, .source = NO_AXIS, .width = 1, .unrolled = plan->rows.unrolled};
    kernel.unstarted = take_unstarted(worker, op);
    if (plan->unit && plan->form == FORM_OUTER && is_float(plan->unit->sum))
        clear_odd_terms(worker, &kernel);
    if (plan->fetch.load)
        kernel.fetcher = begin_fetch(worker, op);
    Point origin = origin_point(worker);
    for_points(worker, kernel.shape,
               all_axes(kernel.shape) & ~axis_bit(plan->row_axis) & ~axis_bit(plan->column_axis),
               batch, &origin, run_matrix, &kernel);
}
