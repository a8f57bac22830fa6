/* The nest of a decoding loop:
 *
 *     for each stretch of rounds
 *         stage the row side of every row
 *         for each strip of columns
 *             stage its column side, if there are many rows
 *             for each block of rows
 *                 for each round: the mixed terms, onto accumulators in registers
 *
 * If the loop has a fallback, a look at the activations first picks one of two such nests. */
#include "lower/worker/decoder.h"

#include "base/integer.h"

enum { MOST_PARTS = 32 /* of the row side in one vector */ };

typedef struct {
    Decoder decoder;
    Worker *worker;
    const Decoding *plan;
    Node *row_stage, *column_stage; /* pointers to i32 */
    Node *prefetch_distances;       /* to i64, for each round and record */
    Point base;                     /* along the other axes */
    Node *rows, *columns;           /* the tile's lengths */
    Node *start, *stop, *step;      /* of the loop's counter */
    Node *trips;
    Node *first, *rounds; /* of the present stretch */
    Node *strip;          /* its first column */
} Nesting;

static Node *plus_times(Writer *writer, Node *a, Node *b, int64_t factor) {
    return put_binary(writer, LOOP_ADD, a, put_with(writer, LOOP_MULTIPLY, b, factor));
}

static Node *begin_count(Writer *writer, Node *count, int64_t step) {
    return begin_for(writer, put_i64(writer, 0), count, put_i64(writer, step));
}

static void enter_stretch(Nesting *nest, Node *round) {
    Writer *writer = nest->worker->writer;
    Node *trip = put_binary(writer, LOOP_ADD, nest->first, round);
    enter_round(&nest->decoder,
                enter_iteration(nest->worker->lowering, nest->plan->loop->counters.items[0],
                                nest->start, nest->stop, nest->step, trip));
}

static Point row_point(const Nesting *nest, Node *row) {
    Writer *writer = nest->worker->writer;
    Point point = nest->base;
    if (nest->plan->row_axis != NO_AXIS)
        point.at[nest->plan->row_axis] = uniform(
            nest->plan->fills_blocks
                ? put_binary(writer, LOOP_MINIMUM, row, put_with(writer, LOOP_ADD, nest->rows, -1))
                : row);
    return point;
}

/* A vector past the last column repeats the last vector. All are read before any is written. */
static Point output_point(const Nesting *nest, Node *row, Node *vector) {
    Lowering *lowering = nest->worker->lowering;
    Writer *writer = lowering->writer;
    int lanes = nest->decoder.lanes, axis = nest->plan->column_axis;
    Node *column = plus_times(writer, nest->strip, vector, lanes);
    Node *last = put_with(writer, LOOP_AND, put_with(writer, LOOP_ADD, nest->columns, -1), -lanes);
    Point point = row_point(nest, row);
    point.at[axis] =
        (Lanes){nest->plan->spaced ? column : put_binary(writer, LOOP_MINIMUM, column, last), 1};
    point.lanes = lanes;
    point.mask =
        nest->decoder.whole ? NULL : lanes_below(lowering, point.at[axis], nest->columns, lanes);
    point.regular = axis_limit(lowering->plan, nest->plan->shape->axes[axis]) >= lanes;
    return point;
}

/* Those of the tile, and those that fill its last block. */
static Node *computed_rows(const Nesting *nest) {
    Writer *writer = nest->worker->writer;
    int rows = nest->plan->fills_blocks ? nest->plan->rows : 1;
    return put_with(writer, LOOP_MULTIPLY, put_divide_up(writer, nest->rows, put_i64(writer, rows)),
                    rows);
}

/* The rows of a block lie together for each round. */
static Node *row_words(const Nesting *nest, Node *row, Node *round, bool starts_block) {
    Writer *writer = nest->worker->writer;
    const Decoding *plan = nest->plan;
    Node *within =
        starts_block ? put_i64(writer, 0) : put_with(writer, LOOP_REMAINDER, row, plan->rows);
    Node *place = put_binary(writer, LOOP_MULTIPLY, put_binary(writer, LOOP_SUBTRACT, row, within),
                             nest->rounds);
    place = plus_times(writer, put_binary(writer, LOOP_ADD, place, within), round, plan->rows);
    return put_offset(writer, nest->row_stage,
                      put_with(writer, LOOP_MULTIPLY, place,
                               (int64_t)plan->row_side.terms.count * plan->row_lanes));
}

static Node *column_words(const Nesting *nest, Node *vector, Node *round) {
    Writer *writer = nest->worker->writer;
    Node *place = plus_times(writer, vector, round, nest->plan->vectors);
    int64_t words = (int64_t)nest->plan->column_side.terms.count * nest->decoder.lanes;
    return put_offset(writer, nest->column_stage, put_with(writer, LOOP_MULTIPLY, place, words));
}

static Node *word_at(Writer *writer, Node *words, int64_t index, ElementType type) {
    return put_retype(writer, put_offset(writer, words, put_i64(writer, index)), type);
}

/* The round's asserts come before its loads. */
static void enter_row(Nesting *nest, Node *row, Node *round) {
    Point point = row_point(nest, row);
    enter_stretch(nest, round);
    for (const Op *op = nest->plan->loop->regions[0]->first; op; op = op->next)
        if (op->code == OP_ASSERT)
            lower_assert(nest->worker->lowering, op);
    move_to(&nest->decoder, &point);
}

static void stage_rows(Nesting *nest) {
    Writer *writer = nest->worker->writer;
    const Terms *terms = &nest->plan->row_side.terms;
    Node *row = begin_count(writer, computed_rows(nest), 1),
         *round = begin_count(writer, nest->rounds, 1);
    enter_row(nest, row, round);
    Node *words = row_words(nest, row, round, false);
    int lanes = nest->plan->row_lanes;
    for (int i = 0, count; i < terms->count; i += count) {
        const Term *term = terms->items[i];
        int most = term->kind == TERM_WORD ? MOST_PARTS / term->count : nest->decoder.lanes;
        for (count = 1;
             count < most && i + count < terms->count && are_alike(term, terms->items[i + count]);)
            count++;
        count = 1 << (31 - __builtin_clz((unsigned)count));
        Node *vector = lower_across(&nest->decoder, terms->items + i, count, term->type);
        for (int k = 0; k < (lanes > 1 ? count : 1); k++)
            put_store(writer, word_at(writer, words, (int64_t)(i + k) * lanes, term->type),
                      lanes > 1 ? put_splat(writer, put_extract(writer, vector, k), lanes) : vector,
                      NULL);
    }
    end_block(writer);
    end_block(writer);
}

static void stage_columns(Nesting *nest) {
    Writer *writer = nest->worker->writer;
    const Terms *terms = &nest->plan->column_side.terms;
    Node *vector = begin_count(writer, put_i64(writer, nest->plan->vectors), 1);
    Node *round = begin_count(writer, nest->rounds, 1);
    Point point = output_point(nest, put_i64(writer, 0), vector);
    enter_stretch(nest, round);
    move_to(&nest->decoder, &point);
    Node *words = column_words(nest, vector, round);
    int lanes = nest->decoder.lanes;
    for (int i = 0; i < terms->count; i++)
        put_store(writer, word_at(writer, words, (int64_t)i * lanes, terms->items[i]->type),
                  put_splat(writer, lower_term(&nest->decoder, terms->items[i]), lanes), NULL);
    end_block(writer);
    end_block(writer);
}

static int64_t strip_step(const Nesting *nest) {
    return nest->plan->spaced ? 1 : (int64_t)nest->decoder.lanes * nest->plan->vectors;
}

static Node *prefetch_distance(const Nesting *nest, Node *round, int record) {
    Writer *writer = nest->worker->writer;
    return put_offset(
        writer, nest->prefetch_distances,
        plus_times(writer, put_i64(writer, record), round, nest->plan->records.count));
}

/* A strip is many short streams, which end before a processor's prefetcher has found them. So each
 * round asks for its share of the next strip, column after column. This notes how far that lies
 * from the round's own first record, taking it that a column's records follow one another. */
static void stage_prefetches(Nesting *nest) {
    Writer *writer = nest->worker->writer;
    int64_t columns = (int64_t)nest->decoder.lanes * nest->plan->vectors;
    Node *round = begin_count(writer, nest->rounds, 1);
    Node *done = put_with(writer, LOOP_MULTIPLY, round, columns);
    Node *column =
        put_binary(writer, LOOP_DIVIDE, done, put_with(writer, LOOP_MAXIMUM, nest->rounds, 1));
    Node *later = put_binary(writer, LOOP_SUBTRACT, put_binary(writer, LOOP_SUBTRACT, done, round),
                             put_binary(writer, LOOP_MULTIPLY, column, nest->rounds));
    for (int i = 0; i < nest->plan->records.count; i++) {
        const Record *record = nest->plan->records.items[i];
        Node *distance = column_distance(&nest->decoder, record);
        if (!distance)
            continue;
        distance =
            put_binary(writer, LOOP_MULTIPLY, distance,
                       put_with(writer, LOOP_ADD,
                                put_binary(writer, LOOP_MULTIPLY, column, nest->decoder.spacing),
                                strip_step(nest)));
        put_store(writer, prefetch_distance(nest, round, i),
                  plus_times(writer, distance, later, record->end - record->first), NULL);
    }
    end_block(writer);
}

static void prefetch_share(Nesting *nest, const Point *first, Node *round) {
    enum { FIRST_CACHE = 3 };
    Writer *writer = nest->worker->writer;
    int64_t columns = (int64_t)nest->decoder.lanes * nest->plan->vectors;
    for (int i = 0; i < nest->plan->records.count; i++) {
        const Record *record = nest->plan->records.items[i];
        if (!column_distance(&nest->decoder, record))
            continue;
        Node *start = put_unary(writer, LOOP_OPAQUE, record_pointer(&nest->decoder, record, first));
        start =
            put_offset(writer, start, put_load(writer, prefetch_distance(nest, round, i), 1, NULL));
        for (int64_t byte = 0; byte < columns * (record->end - record->first);
             byte += CPU_LINE_BYTES) {
            Node *pointer = put_offset(writer, start, put_i64(writer, byte));
            put_node(writer, (Node){.code = LOOP_PREFETCH,
                                    .operand_count = 1,
                                    .operands = &pointer,
                                    .count = FIRST_CACHE});
        }
    }
}

/* One round of a block of outputs. */
typedef struct {
    int count; /* outputs: the vectors of one row, then of the next */
    Point *points;
    Node **accumulators; /* variables, for each carried tile in turn */
    Node **mixed;        /* for each mixed term in turn */
    Node *row_words, *column_words;
} Outputs;

static Node *read_term(Nesting *nest, const Outputs *outputs, const Term *term, int output) {
    Writer *writer = nest->worker->writer;
    const Decoding *plan = nest->plan;
    int64_t place = plan->places[term->id];
    int lanes = nest->decoder.lanes;
    if (term->varies == BY_BOTH)
        return outputs->mixed[place * outputs->count + output];
    if (term->kind == TERM_CONSTANT || (term->varies & BY_COLUMN && !plan->many_rows))
        return lower_term(&nest->decoder, term);
    if (term->varies & BY_COLUMN) {
        place += (int64_t)(output % plan->vectors) * plan->column_side.terms.count;
        return put_load(writer, word_at(writer, outputs->column_words, place * lanes, term->type),
                        lanes, NULL);
    }
    place += (int64_t)(output / plan->vectors) * plan->row_side.terms.count;
    return put_load(writer,
                    word_at(writer, outputs->row_words, place * plan->row_lanes, term->type),
                    plan->row_lanes, NULL);
}

static void run_round(Nesting *nest, const Outputs *outputs) {
    Writer *writer = nest->worker->writer;
    const Decoding *plan = nest->plan;
    int count = outputs->count;
    move_to(&nest->decoder, &outputs->points[0]);
    for (int i = 0; i < plan->mixed.terms.count * count; i++) {
        const Term *term = plan->mixed.terms.items[i / count];
        Node *operands[3] = {0};
        /* A load that came before the decoding could not be folded into its instruction. */
        for (int k = 0; k < 2 * term->count; k++) {
            const Term *from = term->operands[k % term->count];
            if (!(from->varies & BY_COLUMN) == (k >= term->count))
                operands[k % term->count] = read_term(nest, outputs, from, i % count);
        }
        nest->decoder.output = outputs->points[i % count];
        outputs->mixed[i] =
            term->kind == TERM_CARRIED
                ? put_get(writer, outputs->accumulators[term->bits * count + i % count])
                : compute_term(&nest->decoder, term, operands);
    }
    for (int i = 0; i < plan->loop->results.count * count; i++)
        put_set(writer, outputs->accumulators[i],
                put_convert(writer, read_term(nest, outputs, plan->results[i / count], i % count),
                            outputs->accumulators[i]->kind.element));
}

static Node *load_sums(Nesting *nest, const Value *carried, const Point *point) {
    Worker *worker = nest->worker;
    const Buffer *buffer = worker->program->buffers[carried->id];
    if (!nest->plan->spaced)
        return put_splat(worker->writer, load_buffer(worker, buffer, point), point->lanes);
    Node *sums[MAX_LANES + 1] = {0};
    for (int lane = 0; lane < point->lanes; lane++) {
        Point one = {.lanes = 1};
        memcpy(one.at, point->at, sizeof one.at);
        one.at[nest->plan->column_axis] = uniform(clamped_column(&nest->decoder, point, lane));
        sums[lane] = load_buffer(worker, buffer, &one);
    }
    return put_operands(worker->writer, LOOP_VECTOR, vector_kind(carried->type, point->lanes),
                        sums);
}

static void store_sums(Nesting *nest, const Value *carried, const Point *point, Node *sums) {
    Writer *writer = nest->worker->writer;
    if (!nest->plan->spaced)
        write_value(nest->worker, carried, point, sums);
    for (int lane = 0; nest->plan->spaced && lane < point->lanes; lane++) {
        Node *column = column_of_lane(&nest->decoder, point, lane);
        Point one = {.lanes = 1};
        memcpy(one.at, point->at, sizeof one.at);
        one.at[nest->plan->column_axis] = uniform(column);
        begin_if(writer, put_binary(writer, LOOP_LESS, column, nest->columns));
        write_value(nest->worker, carried, &one, put_extract(writer, sums, lane));
        end_block(writer);
    }
}

static void run_block(Nesting *nest, Node *row, int rows) {
    Worker *worker = nest->worker;
    Writer *writer = worker->writer;
    const Decoding *plan = nest->plan;
    const Values *carried = &plan->loop->results;
    int count = rows * plan->vectors;
    Outputs outputs = {count, NEW_ARRAY(writer->context, Point, count),
                       NEW_ARRAY(writer->context, Node *, carried->count * count),
                       .mixed =
                           NEW_ARRAY(writer->context, Node *, plan->mixed.terms.count * count)};
    for (int i = 0; i < count; i++)
        outputs.points[i] = output_point(nest, put_with(writer, LOOP_ADD, row, i / plan->vectors),
                                         put_i64(writer, i % plan->vectors));
    for (int i = 0; i < carried->count * count; i++)
        outputs.accumulators[i] = put_variable(
            writer, load_sums(nest, carried->items[i / count], &outputs.points[i % count]));
    Node *round = begin_count(writer, nest->rounds, 1);
    round->name = "k_loop";
    enter_stretch(nest, round);
    if (plan->prefetches)
        prefetch_share(nest, &outputs.points[0], round);
    outputs.row_words = row_words(nest, row, round, rows == plan->rows);
    if (plan->many_rows)
        outputs.column_words = column_words(nest, put_i64(writer, 0), round);
    run_round(nest, &outputs);
    end_block(writer);
    for (int i = 0; i < carried->count * count; i++)
        store_sums(nest, carried->items[i / count], &outputs.points[i % count],
                   put_get(writer, outputs.accumulators[i]));
}

static void run_rows(Nesting *nest) {
    Writer *writer = nest->worker->writer;
    int rows = nest->plan->rows;
    Node *all = computed_rows(nest);
    Node *end = put_binary(writer, LOOP_SUBTRACT, all, put_with(writer, LOOP_REMAINDER, all, rows));
    run_block(nest, begin_count(writer, end, rows), rows);
    end_block(writer);
    if (rows == 1 || nest->plan->fills_blocks)
        return;
    run_block(nest, begin_for(writer, end, nest->rows, put_i64(writer, 1)), 1);
    end_block(writer);
}

static Node *is_whole_strip(const Nesting *nest) {
    Writer *writer = nest->worker->writer;
    const Decoding *plan = nest->plan;
    int lanes = nest->decoder.lanes;
    Node *end = put_with(writer, LOOP_ADD, nest->strip, (int64_t)lanes * plan->vectors);
    Node *whole = put_binary(writer, LOOP_LESS_EQUAL, end, nest->columns);
    for (int i = 0; i < plan->records.count; i++) {
        int64_t sharing = smaller(plan->records.items[i]->sharing, lanes);
        if (sharing == 1)
            continue;
        Node *rest =
            put_with(writer, LOOP_AND, scalar_of(nest->worker->lowering, plan->start), sharing - 1);
        whole = put_both(writer, whole, put_with(writer, LOOP_EQUAL, rest, 0));
    }
    return whole;
}

/* Crossed records are loaded under a mask, or gathered, which a whole strip can do without. */
static void run_strip(Nesting *nest) {
    Writer *writer = nest->worker->writer;
    const Decoding *plan = nest->plan;
    void (*decode)(Nesting *) = plan->many_rows ? stage_columns : run_rows;
    if (plan->crosses) {
        begin_if(writer, is_whole_strip(nest));
        nest->decoder.whole = true;
        decode(nest);
        nest->decoder.whole = false;
        begin_else(writer);
    }
    decode(nest);
    if (plan->crosses)
        end_block(writer);
    if (plan->many_rows)
        run_rows(nest);
}

static void run_stretches(Nesting *nest) {
    Lowering *lowering = nest->worker->lowering;
    Writer *writer = lowering->writer;
    const Decoding *plan = nest->plan;
    Node *trips = nest->trips;
    Node *stretches = put_divide_up(writer, trips, put_i64(writer, plan->rounds));
    Node *each = put_divide_up(writer, trips, put_with(writer, LOOP_MAXIMUM, stretches, 1));
    nest->first = put_binary(writer, LOOP_MULTIPLY, begin_count(writer, stretches, 1), each);
    nest->rounds = put_binary(writer, LOOP_MINIMUM, each,
                              put_binary(writer, LOOP_SUBTRACT, trips, nest->first));
    leave_if_stopped(lowering);
    /* What lies further out would be computed for loops that do not run, and hold registers. */
    Block *floor = writer->floor;
    writer->floor = writer->block;
    load_entries(&nest->decoder);
    stage_rows(nest);
    if (plan->prefetches)
        stage_prefetches(nest);
    nest->strip =
        begin_count(writer, plan->spaced ? nest->decoder.spacing : nest->columns, strip_step(nest));
    run_strip(nest);
    end_block(writer);
    writer->floor = floor;
    end_block(writer);
}

/* An odd one keeps the lanes out of each other's cache sets, for at most one more strip. */
static Node *spacing_of(Writer *writer, Node *columns, int lanes) {
    enum { MANY_STRIPS = 32 };
    Node *strips = put_divide_up(writer, columns, put_i64(writer, lanes));
    return put_select(writer, put_with(writer, LOOP_LESS, strips, MANY_STRIPS), strips,
                      put_with(writer, LOOP_OR, strips, 1));
}

static Nesting start_nesting(Worker *worker, const Decoding *plan, const Point *base) {
    Lowering *lowering = worker->lowering;
    const Op *loop = plan->loop;
    const Step *step = &worker->program->steps[loop->id];
    const Shape *shape = plan->shape;
    Nesting nest = {
        .decoder = {lowering, worker->writer, plan, worker->program->lanes,
                    .nodes = NEW_ARRAY(lowering->context, Node *, plan->graph.terms.count),
                    .halves = NEW_ARRAY(lowering->context, Node *, 2 * plan->graph.terms.count),
                    .pointers = NEW_ARRAY(lowering->context, Node **, plan->records.count)},
        .worker = worker,
        .plan = plan,
        .base = *base,
        .prefetch_distances = slot_pointer(lowering, step->spare, TYPE_I64),
        .row_stage = put_offset(worker->writer, slot_pointer(lowering, step->spare, TYPE_I32),
                                put_i64(worker->writer, prefetch_table_bytes(plan) / 4)),
        .column_stage = plan->many_rows ? slot_pointer(lowering, step->spare + 1, TYPE_I32) : NULL,
        .rows = axis_length(lowering, plan->row_axis == NO_AXIS ? (Axis){.length = 1}
                                                                : shape->axes[plan->row_axis]),
        .columns = axis_length(lowering, shape->axes[plan->column_axis]),
        .start = scalar_of(lowering, operand(loop, 0)),
        .stop = scalar_of(lowering, operand(loop, 1)),
    };
    nest.decoder.spacing = plan->spaced
                               ? spacing_of(worker->writer, nest.columns, nest.decoder.lanes)
                               : put_i64(worker->writer, 1);
    nest.trips = count_trips(lowering, loop->counters.items[0], nest.start, nest.stop, &nest.step);
    return nest;
}

/* The plan expects one row, but holds for any number. */
static Node *has_ordinary_rows(Nesting *nest) {
    Writer *writer = nest->worker->writer;
    Node *found = put_variable(writer, put_integer(writer, TYPE_I32, 0));
    nest->first = put_i64(writer, 0);
    load_entries(&nest->decoder);
    Node *row = begin_count(writer, nest->rows, 1);
    enter_row(nest, row, begin_count(writer, nest->trips, 1));
    Node *unusual = lower_term(&nest->decoder, nest->plan->unusual);
    put_set(writer, found, put_binary(writer, LOOP_OR, put_get(writer, found), unusual));
    end_block(writer);
    end_block(writer);
    return put_with(writer, LOOP_EQUAL, put_get(writer, found), 0);
}

static void run_loop(Worker *worker, const Point *points, int count, void *data) {
    const Decoding *plan = data;
    (void)count;
    Nesting nest = start_nesting(worker, plan, points);
    if (plan->fallback) {
        begin_if(worker->writer, has_ordinary_rows(&nest));
        run_stretches(&nest);
        begin_else(worker->writer);
        nest = start_nesting(worker, plan->fallback, points);
    }
    run_stretches(&nest);
    if (plan->fallback)
        end_block(worker->writer);
}

void lower_decoding_loop(Worker *worker, const Op *loop) {
    Lowering *lowering = worker->lowering;
    const Decoding *plan = worker->program->steps[loop->id].decoding;
    int count = loop->results.count;
    move_along(lowering, loop, count, loop->regions[0]->arguments.items + 1,
               loop->operands.items + 2, NEW_ARRAY(lowering->context, Node *, count));
    uint32_t others =
        all_axes(plan->shape) & ~axis_bit(plan->row_axis) & ~axis_bit(plan->column_axis);
    Point origin = origin_point(worker);
    for_points(worker, plan->shape, others, (Nest){.axis = NO_AXIS, .source = NO_AXIS, .width = 1},
               &origin, run_loop, (void *)plan);
}
