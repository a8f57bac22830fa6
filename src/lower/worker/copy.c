/* Nests that put each element of a tile somewhere: in a buffer, or in a tensor. */
#include "lower/worker/worker.h"

#include "base/integer.h"
#include "plan/access.h"
#include "schedule/interleaving.h"

typedef struct {
    const Shape *shape;
    Nest nest;
    /* From one of these, */
    const Value *value;
    bool computed;
    const Buffer *source;
    /* to one of these. */
    const Buffer *buffer;
    const Op *write;
    /* While it is transposed or grouped. */
    Point base;
    Run outer;
    int lanes;
    Reach reaches[MAX_RANK];
} Copy;

static Node *produce(Worker *worker, const Copy *copy, const Point *point) {
    Lowering *lowering = worker->lowering;
    if (copy->nest.ahead)
        prefetch_ahead(worker, copy->value->op, point, copy->nest.ahead_axis, copy->nest.ahead, 0);
    if (copy->source)
        return put_splat(worker->writer, load_buffer(worker, copy->source, point), point->lanes);
    return spread(lowering,
                  (copy->computed ? compute_element : lower_element)(lowering, copy->value, point),
                  point->lanes);
}

/* Stores the first `count` lanes by halves, which beats a mask on all but AVX-512. */
static void store_in_pieces(Worker *worker, const Address *address, Node *value, Node *count) {
    Writer *writer = worker->writer;
    int lanes = value->kind.lanes, picks[MAX_LANES];
    value = put_convert(writer, value, memory_type(value->kind.element));
    Node *full = value, *pointer = pointer_to_lane(writer, address, 0);
    begin_if(writer, put_with(writer, LOOP_LESS, count, lanes));
    count = put_with(writer, LOOP_MAXIMUM, count, 0);
    for (int width = lanes / 2; width; width /= 2) {
        Node *halves[2], *taken = put_with(writer, LOOP_AND, count, width);
        for (int half = 0; half < 2; half++) {
            for (int lane = 0; lane < width; lane++)
                picks[lane] = half * width + lane;
            halves[half] = width > 1 ? put_shuffle(writer, value, value, width, picks)
                                     : put_extract(writer, value, half);
        }
        Node *stores = put_with(writer, LOOP_NOT_EQUAL, taken, 0);
        put_store(writer, pointer, halves[0], stores);
        pointer = put_offset(writer, pointer, taken);
        value = put_select(writer, stores, halves[1], halves[0]);
    }
    begin_else(writer);
    put_store(writer, pointer_to_lane(writer, address, 0), full, NULL);
    end_block(writer);
}

/* Some processors take ten times as long to store under a mask, even a full one. */
void store_to_tensor(Worker *worker, const Op *store, const Point *point, Node *value) {
    Lowering *lowering = worker->lowering;
    if (worker->whole) {
        Point whole = *point;
        whole.mask = NULL;
        begin_if(worker->writer, worker->whole);
        Address address = lower_address(lowering, store, &whole);
        store_at(lowering, &address, value);
        begin_else(worker->writer);
    }
    Address address = lower_address(lowering, store, point);
    if (point->live && address.mask == point->mask && address.offset.step == 1 &&
        !address.as_guessed && value->kind.lanes > 1 &&
        lowering->plan->target->cpu.least_masked_bytes != 1)
        store_in_pieces(worker, &address, value, point->live);
    else
        store_at(lowering, &address, value);
    if (worker->whole)
        end_block(worker->writer);
}

static void consume(Worker *worker, const Copy *copy, const Point *point, Node *value) {
    Lowering *lowering = worker->lowering;
    const Op *op = copy->write;
    if (!op) {
        store_buffer(worker, copy->buffer, point, value);
    } else if (op->code == OP_STORE) {
        store_to_tensor(worker, op, point, value);
    } else {
        Node *inside;
        Point there = indexed_point(lowering, op, point, &inside);
        store_buffer(worker, copy->buffer, &there, value);
    }
}

static void copy_points(Worker *worker, const Point *points, int count, void *data) {
    int *starts = NEW_ARRAY(worker->lowering->context, int, count);
    for (int i = 0; i < count; i++) {
        starts[i] = worker->writer->block->nodes.count;
        consume(worker, data, &points[i], produce(worker, data, &points[i]));
    }
    interleave(worker->writer, starts, count);
}

static Node *join_vectors(Writer *writer, Node **parts, int count) {
    int picks[MAX_LANES];
    for (int lane = 0; lane < MAX_LANES; lane++)
        picks[lane] = lane;
    for (; count > 1; count /= 2)
        for (int i = 0; i < count; i += 2)
            parts[i / 2] =
                put_shuffle(writer, parts[i], parts[i + 1], 2 * parts[i]->kind.lanes, picks);
    return parts[0];
}

/* Stores a vector of pixels, given as one for each channel, with plain stores. */
static void store_interleaved(Writer *writer, const Address *first, Node **channels, int count) {
    int lanes = channels[0]->kind.lanes, picks[MAX_LANES];
    Node *parts[MOST_CHANNELS];
    for (int c = 0; c < MOST_CHANNELS; c++)
        parts[c] = put_convert(writer, channels[c % count], first->base->kind.element);
    Node *low = join_vectors(writer, parts, 2), *high = join_vectors(writer, parts + 2, 2);
    for (int start = 0; start < count * lanes; start += lanes) {
        for (int lane = 0; lane < lanes; lane++)
            picks[lane] = (start + lane) % count * lanes + (start + lane) / count;
        put_store(writer,
                  put_offset(writer, pointer_to_lane(writer, first, 0), put_i64(writer, start)),
                  put_shuffle(writer, low, high, lanes, picks), NULL);
    }
}

/* The points leave out the last axis, which has the channels. */
static void copy_pixels(Worker *worker, const Point *points, int count, void *data) {
    const Copy *copy = data;
    int last = copy->shape->rank - 1, length = (int)copy->shape->axes[last].length;
    REQUIRE(worker->writer->context, length > 0);
    for (int i = 0; i < count; i++) {
        Point at[MOST_CHANNELS];
        Node *channels[MOST_CHANNELS] = {0};
        bool whole = points[i].lanes > 1 && 2 * points[i].lanes <= MAX_LANES;
        for (int c = 0; c < length; c++) {
            at[c] = points[i];
            at[c].at[last] = uniform(put_i64(worker->writer, c));
            channels[c] = produce(worker, copy, &at[c]);
            Address address = lower_address(worker->lowering, copy->write, &at[c]);
            whole &= !address.mask && address.offset.step == length;
        }
        for (int c = 0; c < length && !whole; c++)
            consume(worker, copy, &at[c], channels[c]);
        if (whole) {
            Address first = lower_address(worker->lowering, copy->write, &at[0]);
            store_interleaved(worker->writer, &first, channels, length);
        }
    }
}

/* Swaps the off-diagonal quarters of ever larger squares. */
static void transpose(Writer *writer, Node **rows, int lanes) {
    for (int half = 1; half < lanes; half *= 2) {
        int picks[2][MAX_LANES];
        for (int lane = 0; lane < lanes; lane++) {
            picks[0][lane] = lane & half ? lanes + lane - half : lane;
            picks[1][lane] = picks[0][lane] + half;
        }
        for (int row = 0; row + half < lanes; row++) {
            if (row & half)
                continue;
            Node *upper = rows[row], *lower = rows[row + half];
            rows[row] = put_shuffle(writer, upper, lower, lanes, picks[0]);
            rows[row + half] = put_shuffle(writer, upper, lower, lanes, picks[1]);
        }
    }
}

Node *read_terms(Worker *worker, const Value *value, bool computed, const Point *base, int axis,
                 Run run, ElementType type, int lanes) {
    Lowering *lowering = worker->lowering;
    Writer *writer = worker->writer;
    bool stored = !computed && worker->program->buffers[value->id];
    bool loaded = !stored && defined_by(value, OP_LOAD) &&
                  access_class(lowering->plan, value->op, axis) == ACCESS_CONTIGUOUS;
    int each = stored || loaded ? lanes : worker->program->lanes;
    Node *parts[MAX_LANES];
    for (int i = 0; i < lanes / each; i++) {
        Point point = vector_point(worker, base, axis, run, (int64_t)i * each, each);
        point.regular &= !point.mask; /* a buffer's padding is shorter */
        Lanes terms = (computed ? compute_element : lower_element)(lowering, value, &point);
        parts[i] = lower_convert(lowering, spread(lowering, terms, each), type);
        if (point.mask)
            parts[i] =
                put_select(writer, point.mask, parts[i], put_constant(writer, parts[i]->kind, 0));
    }
    return join_vectors(writer, parts, lanes / each);
}

/* The type of each of the terms that a layout groups. */
static ElementType part_type(const Copy *copy) {
    const Layout *layout = &copy->buffer->layout;
    return is_float(copy->value->type)
               ? copy->value->type
               : integer_type(element_bytes(layout->type) / layout->group, false);
}

/* A square of whole groups, which the buffer's padding has room for. */
static void transpose_groups(Worker *worker, Run run, void *data) {
    Writer *writer = worker->writer;
    const Copy *copy = data;
    const Layout *layout = &copy->buffer->layout;
    int lanes = copy->lanes;
    Node *rows[MAX_LANES];
    for (int row = 0; row < lanes; row++) {
        Point point = copy->base;
        point.at[layout->inner] = uniform(clamped_index(worker, copy->outer, row));
        if (copy->nest.ahead) {
            point.at[layout->grouped] = uniform(run.start);
            prefetch_ahead(worker, copy->value->op, &point, layout->inner, lanes, 0);
        }
        Node *terms = read_terms(worker, copy->value, copy->computed, &point, layout->grouped, run,
                                 part_type(copy), lanes * layout->group);
        rows[row] = put_bitcast(writer, terms, vector_kind(layout->type, lanes));
    }
    transpose(writer, rows, lanes);
    Node *first = put_with(writer, LOOP_SHIFT_RIGHT, run.start, __builtin_ctz(layout->group));
    for (int row = 0; row < lanes; row++) {
        Point point = vector_point(worker, &copy->base, layout->inner, copy->outer, 0, lanes);
        point.at[layout->grouped] = uniform(put_with(writer, LOOP_ADD, first, row));
        store_buffer(worker, copy->buffer, &point, rows[row]);
    }
}

static void transpose_block(Worker *worker, Run run, void *data) {
    Writer *writer = worker->writer;
    const Copy *copy = data;
    int lanes = copy->lanes, axis = copy->nest.axis, source = copy->nest.source;
    Node *rows[MAX_LANES];
    for (int row = 0; row < lanes; row++) {
        Point point = vector_point(worker, &copy->base, source, run, 0, lanes);
        point.at[axis] = uniform(clamped_index(worker, copy->outer, row));
        rows[row] = produce(worker, copy, &point);
    }
    transpose(writer, rows, lanes);
    for (int row = 0; row < lanes && row < run.size; row++) {
        Point point = vector_point(worker, &copy->base, axis, copy->outer, 0, lanes);
        point.at[source] = uniform(put_with(writer, LOOP_ADD, run.start, row));
        if (run.limit && row)
            begin_if(writer, put_binary(writer, LOOP_LESS, point.at[source].node, run.limit));
        consume(worker, copy, &point, rows[row]);
        if (run.limit && row)
            end_block(writer);
    }
}

static void transpose_strip(Worker *worker, Run run, void *data) {
    Copy *copy = data;
    copy->outer = run;
    int group = copy->write ? 0 : copy->buffer->layout.group;
    int64_t size = copy->lanes * larger(group, 1);
    for_runs_of(worker, copy->reaches[copy->nest.source], (Blocking){.size = size, .tail = size},
                group ? transpose_groups : transpose_block, copy);
}

static void transpose_plane(Worker *worker, const Point *points, int count, void *data) {
    Copy *copy = data;
    (void)count;
    copy->base = points[0];
    bool cheap_masks = worker->lowering->plan->target->cpu.least_masked_bytes == 1;
    Blocking blocking = {
        .size = copy->lanes, .tail = copy->lanes, .all_ragged = cheap_masks || !copy->write};
    for_runs_of(worker, copy->reaches[copy->nest.axis], blocking, transpose_strip, copy);
}

static void group_points(Worker *worker, const Point *points, int count, void *data) {
    Writer *writer = worker->writer;
    const Copy *copy = data;
    const Layout *layout = &copy->buffer->layout;
    int axis = layout->grouped, group = layout->group, bytes = element_bytes(part_type(copy));
    Run run = copy->outer;
    (void)count;
    Point point = points[0];
    Node *zero = put_integer(writer, layout->type, 0), *word = zero;
    for (int i = 0; i < run.size; i++) {
        point.at[axis] = uniform(clamped_index(worker, run, i));
        Node *part = put_convert(writer, produce(worker, copy, &point), part_type(copy));
        part =
            put_convert(writer, put_retype(writer, part, integer_type(bytes, false)), layout->type);
        part = put_with(writer, LOOP_SHIFT_LEFT, part, 8L * i * bytes);
        /* The last group is filled with 0, which cancels whatever the other operand holds. */
        if (i && run.limit)
            part = put_select(
                writer,
                put_binary(writer, LOOP_LESS, put_with(writer, LOOP_ADD, run.start, i), run.limit),
                part, zero);
        word = put_binary(writer, LOOP_OR, word, part);
    }
    point.at[axis] = uniform(put_with(writer, LOOP_SHIFT_RIGHT, run.start, __builtin_ctz(group)));
    store_buffer(worker, copy->buffer, &point, word);
}

static void group_rows(Worker *worker, Run run, void *data) {
    Copy *copy = data;
    copy->outer = run;
    for_points(worker, copy->shape, all_axes(copy->shape) & ~axis_bit(copy->buffer->layout.grouped),
               copy->nest, &copy->base, group_points, copy);
}

typedef struct {
    const Buffer *buffer;
    Node *length;
    int64_t vectors;
} RowEnds;

static void clear_row_end(Worker *worker, const Point *points, int count, void *data) {
    const RowEnds *ends = data;
    const Layout *layout = &ends->buffer->layout;
    int lanes = worker->program->lanes;
    (void)count;
    for (int64_t i = 0; i < ends->vectors; i++) {
        Point point =
            vector_point(worker, points, layout->inner,
                         (Run){ends->length, ends->vectors * lanes, NULL}, i * lanes, lanes);
        store_buffer(worker, ends->buffer, &point,
                     put_constant(worker->writer, vector_kind(layout->type, lanes), 0));
    }
}

/* A ragged vector of a window reaches past the end of its row. Whatever the workspace held there
 * might be subnormal, and some processors take a hundred cycles to multiply that. The zeros may
 * reach into the next row, so they go first. */
static void clear_row_ends(Worker *worker, const Copy *copy, uint32_t axes, const Point *origin) {
    enum { MOST_VECTORS = 4 };
    const Layout *layout = &copy->buffer->layout;
    if (!is_float(layout->type) || in_registers(copy->buffer) || layout->group)
        return;
    for (int i = 0; i < layout->window.count; i++) {
        Overlay overlay = layout->window.overlays[i];
        if (overlay.along != layout->inner)
            continue;
        Nest rows = {.axis = NO_AXIS, .source = NO_AXIS, .width = 1, .window = layout->window};
        Reach reaches[MAX_RANK];
        find_reaches(worker, copy->shape, all_axes(copy->shape), rows, reaches);
        RowEnds ends = {copy->buffer, reaches[layout->inner].length,
                        smaller(larger(overlay.step, -overlay.step), MOST_VECTORS)};
        for_points(worker, copy->shape, axes & ~axis_bit(layout->inner), rows, origin,
                   clear_row_end, &ends);
    }
}

static void run_copy(Worker *worker, Copy copy) {
    const Shape *shape = copy.shape;
    Nest nest = copy.nest;
    Point origin = copy.base = origin_point(worker);
    uint32_t axes = all_axes(shape);
    for (int i = 0; i < nest.window.count; i++) {
        Overlay overlay = nest.window.overlays[i];
        axes &= ~axis_bit(overlay.folded);
        if (overlay.step < 0)
            origin.at[overlay.folded] =
                uniform(put_i64(worker->writer, shape->axes[overlay.folded].length - 1));
    }
    if (nest.window.count)
        clear_row_ends(worker, &copy, axes, &origin);
    bool grouped = !copy.write && copy.buffer->layout.group;
    if (grouped && nest.source == nest.axis) {
        const Layout *layout = &copy.buffer->layout;
        for_runs(worker, shape->axes[layout->grouped],
                 (Blocking){.size = layout->group, .tail = layout->group}, group_rows, &copy);
    } else if (nest.source != nest.axis) {
        find_reaches(worker, shape, all_axes(shape), nest, copy.reaches);
        copy.lanes = grouped ? worker->program->lanes
                             : transposed_lanes(worker->program, copy.reaches[nest.axis].most,
                                                copy.reaches[nest.source].most);
        for_points(worker, shape, axes & ~axis_bit(nest.axis) & ~axis_bit(nest.source), nest,
                   &origin, transpose_plane, &copy);
    } else if (copy.write && copy.write->code == OP_STORE &&
               stores_pixels(worker->lowering->plan, copy.write, nest.axis)) {
        for_points(worker, shape, axes & ~axis_bit(shape->rank - 1), nest, &origin, copy_pixels,
                   &copy);
    } else {
        const Interior *interior =
            find_interior(worker, nest, copy.computed ? copy.value : NULL, copy.value, copy.write);
        for_points_inside_first(worker, shape, axes, nest, &origin, interior, copy_points, &copy);
    }
    forget_elements(worker->lowering);
}

void fill_with_tile(Worker *worker, const Buffer *buffer, const Value *value, bool computed,
                    Nest nest) {
    run_copy(worker,
             (Copy){&value->shape, nest, .value = value, .computed = computed, .buffer = buffer});
}

void copy_buffer(Worker *worker, const Buffer *to, const Buffer *from, Nest nest) {
    nest.source = nest.axis;
    nest.join = (Join){0};
    run_copy(worker, (Copy){&to->owner->shape, nest, .source = from, .buffer = to});
}

static void clear_points(Worker *worker, const Point *points, int count, void *data) {
    const Buffer *buffer = data;
    (void)count;
    store_buffer(worker, buffer, points,
                 put_constant(worker->writer, scalar_kind(buffer->layout.type), 0));
}

void clear_plane(Worker *worker, const Buffer *buffer, int axis, Node *index) {
    const Shape *shape = &buffer->owner->shape;
    int inner = buffer->layout.inner;
    Point point = origin_point(worker);
    point.at[axis] = uniform(index);
    for_points(worker, shape, all_axes(shape) & ~axis_bit(axis),
               (Nest){.axis = inner, .source = inner, .width = 1, .padded = true}, &point,
               clear_points, (void *)buffer);
}

static void update_points(Worker *worker, const Point *points, int count, void *data) {
    const Op *op = data;
    for (int i = 0; i < count; i++) {
        Node *old = lower_write(worker->lowering, op, &points[i]);
        if (worker->program->buffers[result_of(op)->id])
            write_value(worker, result_of(op), &points[i], old);
    }
}

void lower_tile_write(Worker *worker, const Op *op) {
    const Value *value = operand(op, 0);
    Nest nest = worker->program->steps[op->id].nest;
    Point origin = origin_point(worker);
    if (op->code == OP_STORE)
        run_copy(worker, (Copy){&value->shape, nest, .value = value, .write = op});
    else
        for_points(worker, &value->shape, all_axes(&value->shape), nest, &origin, update_points,
                   (void *)op);
}

void lower_cpu_put(Worker *worker, const Op *op) {
    const Step *step = &worker->program->steps[op->id];
    const Buffer *buffer = worker->program->buffers[result_of(op)->id];
    const Value *value = operand(op, 1);
    if (buffer != worker->program->buffers[operand(op, 0)->id])
        fill_with_tile(worker, buffer, operand(op, 0), false, step->copy);
    if (tile_elements(worker->lowering->plan, &result_of(op)->shape))
        run_copy(worker,
                 (Copy){&value->shape, step->nest, .value = value, .buffer = buffer, .write = op});
}
