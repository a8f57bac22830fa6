/* Loops over axes and shapes. They run over a tile's real length, so a short tile costs less. */
#include "lower/worker/worker.h"

#include "base/integer.h"
#include "schedule/interleaving.h"

#include <stdlib.h>

static Reach reach_of(Worker *worker, Axis axis) {
    return (Reach){axis_length(worker->lowering, axis), axis_limit(worker->lowering->plan, axis)};
}

static void visit_loop(Worker *worker, Node *start, Node *stop, Run run, VisitRun visit,
                       void *data) {
    run.start = begin_for(worker->writer, start, stop, put_i64(worker->writer, run.size));
    visit(worker, run, data);
    end_block(worker->writer);
}

static void for_known_runs(Worker *worker, int64_t length, Blocking blocking, VisitRun visit,
                           void *data) {
    Writer *writer = worker->writer;
    int64_t size = blocking.size, end = length - length % size;
    bool halves = !blocking.unrolled && gives_up_a_block(blocking, length);
    end -= halves ? size : 0;
    if (blocking.unrolled || end == size)
        for (int64_t start = 0; start < end; start += size)
            visit(worker, (Run){put_i64(writer, start), size, NULL}, data);
    else if (end)
        visit_loop(worker, put_i64(writer, 0), put_i64(writer, end), (Run){.size = size}, visit,
                   data);
    if (halves) {
        int64_t half = (length - end) / 2;
        visit(worker, (Run){put_i64(writer, end), half, NULL}, data);
        end += half;
    }
    if (end < length)
        visit(worker, (Run){put_i64(writer, end), length - end, NULL}, data);
}

/* block_copies counts what this writes. */
void for_runs_of(Worker *worker, Reach reach, Blocking blocking, VisitRun visit, void *data) {
    Writer *writer = worker->writer;
    Node *length = reach.length, *zero = put_i64(writer, 0);
    int64_t most = reach.most, size = blocking.size, known;
    if (known_integer(length, &known) &&
        (known % size == 0 || !blocking.all_ragged || blocking.unrolled)) {
        for_known_runs(worker, known, blocking, visit, data);
    } else if (blocking.unrolled) {
        for (int64_t start = 0; start < most; start += size) {
            Run run = {put_i64(writer, start), smaller(size, most - start),
                       size > 1 ? length : NULL};
            if (start)
                begin_if(writer, put_binary(writer, LOOP_LESS, run.start, length));
            visit(worker, run, data);
            if (start)
                end_block(writer);
        }
    } else if (most <= blocking.tail) {
        visit(worker, (Run){zero, blocking.tail, length}, data);
    } else {
        Node *end = zero;
        if (size == 1 || (most >= size && !blocking.all_ragged)) {
            Node *natural = put_convert(writer, length, TYPE_U64);
            Node *rest =
                put_convert(writer, put_with(writer, LOOP_REMAINDER, natural, size), TYPE_I64);
            end = put_binary(writer, LOOP_SUBTRACT, length, rest);
            if (gives_up_a_block(blocking, size + 1)) {
                Node *spare =
                    put_convert(writer, put_with(writer, LOOP_SUBTRACT, rest, 1), TYPE_U64);
                Node *fewer =
                    put_with(writer, LOOP_MAXIMUM, put_with(writer, LOOP_SUBTRACT, end, size), 0);
                end =
                    put_select(writer, put_with(writer, LOOP_LESS, spare, 2 * blocking.tail - size),
                               fewer, end);
            }
            visit_loop(worker, zero, end, (Run){.size = size}, visit, data);
        }
        if (blocking.middle && most >= blocking.middle) {
            Node *further = put_with(writer, LOOP_ADD, end, blocking.middle);
            Node *fits = put_binary(writer, LOOP_LESS_EQUAL, further, length);
            begin_if(writer, fits);
            visit(worker, (Run){end, blocking.middle, NULL}, data);
            end_block(writer);
            end = put_select(writer, fits, further, end);
        }
        if (size > 1)
            visit_loop(worker, end, length,
                       (Run){.size = blocking.tail, .limit = blocking.tail > 1 ? length : NULL},
                       visit, data);
    }
}

void for_runs(Worker *worker, Axis axis, Blocking blocking, VisitRun visit, void *data) {
    for_runs_of(worker, reach_of(worker, axis), blocking, visit, data);
}

typedef struct {
    Node *length;
    VisitRun visit;
    void *data;
} Padding;

static void visit_padded(Worker *worker, Run run, void *data) {
    const Padding *padding = data;
    run.limit = padding->length;
    padding->visit(worker, run, padding->data);
}

void for_padded_runs(Worker *worker, Axis axis, Blocking blocking, VisitRun visit, void *data) {
    Reach reach = reach_of(worker, axis);
    Padding padding = {reach.length, visit, data};
    Node *further = put_with(worker->writer, LOOP_ADD, reach.length, blocking.tail - 1);
    reach = (Reach){put_with(worker->writer, LOOP_AND, further, -blocking.tail),
                    round_up(reach.most, blocking.tail)};
    for_runs_of(worker, reach, blocking, visit_padded, &padding);
}

Node *is_last_tile(Worker *worker, const Span *span) {
    Lowering *lowering = worker->lowering;
    Node *start = scalar_of(lowering, span->loop->regions[0]->arguments.items[0]);
    return put_binary(worker->writer, LOOP_LESS_EQUAL, scalar_of(lowering, operand(span->loop, 1)),
                      put_binary(worker->writer, LOOP_ADD, start, lowering->lengths[span->id]));
}

Node *clamped_index(Worker *worker, Run run, int64_t offset) {
    Writer *writer = worker->writer;
    Node *index = put_with(writer, LOOP_ADD, run.start, smaller(offset, run.size - 1));
    if (!run.limit || !offset)
        return index;
    return put_binary(writer, LOOP_MINIMUM, index, put_with(writer, LOOP_SUBTRACT, run.limit, 1));
}

Point vector_point(Worker *worker, const Point *base, int axis, Run run, int64_t offset,
                   int lanes) {
    Writer *writer = worker->writer;
    Point point = *base;
    if (axis == NO_AXIS)
        return point;
    point.lanes = lanes;
    point.at[axis] = (Lanes){put_with(writer, LOOP_ADD, run.start, offset), lanes > 1};
    if (run.limit || offset + lanes > run.size) {
        Node *left = run.limit ? put_binary(writer, LOOP_SUBTRACT, run.limit, point.at[axis].node)
                               : put_i64(writer, run.size - offset);
        Lanes lane = {put_integer(writer, TYPE_I32, 0), 1};
        point.mask = put_binary(writer, LOOP_LESS, spread(worker->lowering, lane, lanes),
                                put_convert(writer, left, TYPE_I32));
        point.live = left;
        /* Only the first lane of a run is sure to exist. */
        point.regular = lanes > 1;
    }
    return point;
}

Point origin_point(Worker *worker) {
    Point point = {.lanes = 1, .regular = true};
    for (int a = 0; a < MAX_RANK; a++)
        point.at[a] = uniform(put_i64(worker->writer, 0));
    return point;
}

typedef struct {
    Nest nest;
    Reach reaches[MAX_RANK];
    int order[MAX_RANK], count, level;
    Point *points; /* the present step's vectors */
    int width;
    const Interior *interior;
    bool inside; /* the present step is in it */
    VisitPoints visit;
    void *data;
} Walk;

static void walk_on(Worker *worker, Walk *walk);

static void enter_run(Worker *worker, Run run, void *data) {
    Walk *walk = data;
    int axis = walk->order[walk->level], width = walk->width;
    Point first = walk->points[0];
    if (axis == walk->nest.axis) {
        bool scalar = walk->nest.scalar_tail && run.size == 1;
        int lanes = scalar ? 1 : lanes_along(worker->program, walk->reaches[axis].most);
        walk->width = (int)divide_up(run.size, lanes);
        for (int i = 0; i < walk->width; i++)
            walk->points[i] = vector_point(worker, &first, axis, run, (int64_t)i * lanes, lanes);
    } else {
        for (int i = 0; i < width; i++)
            walk->points[i].at[axis] = uniform(run.start);
    }
    walk->level++;
    walk_on(worker, walk);
    walk->level--;
    walk->width = width;
    walk->points[0] = first;
}

static void walk_row(Worker *worker, Walk *walk, Node *length, Blocking blocking) {
    Writer *writer = worker->writer;
    Stretch inside =
        interior_of_row(worker, walk->interior, &walk->points[0], length, (int)blocking.tail);
    Node *end = put_binary(writer, LOOP_ADD, inside.start, inside.count), *start = inside.start;
    /* The branch keeps a load that has lost its check from moving out of the loops. */
    begin_if(writer, put_binary(writer, LOOP_LESS, put_i64(writer, 0), inside.count));
    walk->inside = true;
    if (blocking.size > blocking.tail) {
        Node *rest = put_with(writer, LOOP_REMAINDER, inside.count, blocking.size);
        start = put_binary(writer, LOOP_SUBTRACT, end, rest);
        visit_loop(worker, inside.start, start, (Run){.size = blocking.size}, enter_run, walk);
    }
    visit_loop(worker, start, end, (Run){.size = blocking.tail}, enter_run, walk);
    walk->inside = false;
    end_block(writer);
    Node *edge = begin_for(writer, put_i64(writer, 0),
                           put_binary(writer, LOOP_SUBTRACT, length, inside.count),
                           put_i64(writer, blocking.tail));
    edge = put_select(writer, put_binary(writer, LOOP_LESS, edge, inside.start), edge,
                      put_binary(writer, LOOP_ADD, edge, inside.count));
    worker->whole = put_binary(writer, LOOP_LESS_EQUAL,
                               put_with(writer, LOOP_ADD, edge, blocking.tail), length);
    enter_run(worker, (Run){edge, blocking.tail, length}, walk);
    worker->whole = NULL;
    end_block(writer);
}

static bool is_tiny(Axis axis, Reach reach) {
    return !axis.span && axis.length <= MOST_CHANNELS && reach.most == axis.length;
}

static void walk_on(Worker *worker, Walk *walk) {
    if (walk->level == walk->count) {
        if (walk->inside)
            enter_interior(worker, walk->interior, walk->points, walk->width);
        walk->visit(worker, walk->points, walk->width, walk->data);
        worker->lowering->vouched = (Table){0};
        return;
    }
    int a = walk->order[walk->level];
    /* Only an axis inside the vectors' comes last without being theirs. */
    bool inside = walk->level == walk->count - 1 && walk->nest.axis != NO_AXIS && walk->level &&
                  walk->order[walk->level - 1] == walk->nest.axis;
    Blocking blocking = {.size = 1, .tail = 1, .unrolled = walk->nest.unrolled || inside};
    if (a == walk->nest.axis) {
        blocking.tail = lanes_along(worker->program, walk->reaches[a].most);
        blocking.size = blocking.tail * walk->nest.width;
        blocking.middle = walk->nest.width == MOST_PARTIALS ? blocking.size / 2 : 0;
        blocking.all_ragged = walk->nest.padded && walk->nest.width == 1;
        blocking.tail = walk->nest.scalar_tail ? 1 : blocking.tail;
    }
    if (a == walk->nest.axis && walk->interior && walk->level == walk->count - 1)
        walk_row(worker, walk, walk->reaches[a].length, blocking);
    else
        for_runs_of(worker, walk->reaches[a], blocking, enter_run, walk);
}

/* Gives the first row the elements of the others, for each axis along which the rows of every
 * access follow one another. A buffer's do only if no axis is passed over, and none is short. */
static void join_rows(Worker *worker, Nest nest, Reach *reaches) {
    Writer *writer = worker->writer;
    Join join = nest.join;
    Reach *row = &reaches[nest.source];
    Node *buffered = put_bool(writer, true);
    for (int axis = nest.source - 1; axis >= join.first; axis--) {
        Node *dense = buffered, *count = reaches[axis].length;
        for (int i = 0; i < join.accesses.count; i++) {
            Node *step = memory_distance(worker, join.accesses.items[i], axis, 1);
            dense = put_binary(writer, LOOP_AND, dense,
                               put_binary(writer, LOOP_EQUAL, step, row->length));
        }
        if (nest.source != nest.axis)
            buffered = put_binary(writer, LOOP_AND, dense,
                                  put_with(writer, LOOP_EQUAL, count, reaches[axis].most));
        row->length = put_select(
            writer, dense, put_binary(writer, LOOP_MULTIPLY, count, row->length), row->length);
        row->most = saturating_product(row->most, larger(reaches[axis].most, 1));
        reaches[axis].length =
            put_select(writer, dense, put_with(writer, LOOP_MINIMUM, count, 1), count);
    }
}

void find_reaches(Worker *worker, const Shape *shape, uint32_t axes, Nest nest, Reach *reaches) {
    Writer *writer = worker->writer;
    for (int a = 0; a < shape->rank; a++)
        if (axes >> a & 1)
            reaches[a] = reach_of(worker, shape->axes[a]);
    for (int i = 0; i < nest.window.count; i++) {
        Overlay overlay = nest.window.overlays[i];
        Reach *along = &reaches[overlay.along],
              folded = reach_of(worker, shape->axes[overlay.folded]);
        Node *further =
            put_with(writer, LOOP_MULTIPLY, put_with(writer, LOOP_SUBTRACT, folded.length, 1),
                     llabs(overlay.step));
        along->length = put_binary(writer, LOOP_ADD, along->length, further);
        along->most += (folded.most - 1) * llabs(overlay.step);
    }
    if (nest.join.accesses.count)
        join_rows(worker, nest, reaches);
}

void for_points(Worker *worker, const Shape *shape, uint32_t axes, Nest nest, const Point *base,
                VisitPoints visit, void *data) {
    for_points_inside_first(worker, shape, axes, nest, base, NULL, visit, data);
}

void for_points_inside_first(Worker *worker, const Shape *shape, uint32_t axes, Nest nest,
                             const Point *base, const Interior *interior, VisitPoints visit,
                             void *data) {
    Walk *walk =
        &(Walk){.nest = nest, .width = 1, .interior = interior, .visit = visit, .data = data};
    find_reaches(worker, shape,
                 nest.window.count || nest.join.accesses.count ? all_axes(shape) : axes, nest,
                 walk->reaches);
    walk->points = NEW_ARRAY(worker->lowering->context, Point, larger(nest.width, 1));
    walk->points[0] = *base;
    if (!(axes & axis_bit(nest.axis)))
        walk->nest.axis = NO_AXIS;
    /* A tiny last axis, as from `stack`, goes inside the vectors, where its elements share work. */
    int last = shape->rank - 1;
    bool tiny = walk->nest.axis != NO_AXIS && last != nest.axis && (axes >> last & 1) &&
                is_tiny(shape->axes[last], walk->reaches[last]);
    for (int a = 0; a < shape->rank - tiny; a++)
        if ((axes >> a & 1) && a != walk->nest.axis)
            walk->order[walk->count++] = a;
    if (walk->nest.axis != NO_AXIS)
        walk->order[walk->count++] = nest.axis;
    if (tiny)
        walk->order[walk->count++] = last;
    walk_on(worker, walk);
}
