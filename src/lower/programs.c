/* Counting a loop's iterations, and numbering a parallel loop's programs. */
#include "lower/core.h"

static Node *as_unsigned(Writer *writer, Node *node) {
    return put_convert(writer, node, TYPE_U64);
}

/* How far `stop` lies beyond `start`: at least 0, and cut to what can ever be run through. */
static Node *distance(Writer *writer, Node *start, Node *stop) {
    int64_t first;
    if (known_integer(start, &first) && !first)
        return put_with(writer, LOOP_MAXIMUM, stop, 0);
    Node *gap = as_unsigned(writer, put_binary(writer, LOOP_SUBTRACT, stop, start));
    gap = put_convert(writer, put_with(writer, LOOP_MINIMUM, gap, INT64_MAX), TYPE_I64);
    return put_select(writer, put_binary(writer, LOOP_LESS, start, stop), gap, put_i64(writer, 0));
}

static Node *count_steps(Writer *writer, Node *start, Node *stop, int64_t step) {
    if (step == 1)
        return distance(writer, start, stop);
    Node *low = step > 0 ? start : stop, *high = step > 0 ? stop : start;
    Node *stride =
        put_constant(writer, scalar_kind(TYPE_U64), step > 0 ? (Bits)step : 0 - (Bits)step);
    Node *gap = as_unsigned(writer, put_binary(writer, LOOP_SUBTRACT, high, low));
    Node *last = put_binary(writer, LOOP_DIVIDE, put_with(writer, LOOP_SUBTRACT, gap, 1), stride);
    last = put_convert(writer, put_with(writer, LOOP_MINIMUM, last, INT64_MAX - 1), TYPE_I64);
    return put_select(writer, put_binary(writer, LOOP_LESS, low, high),
                      put_with(writer, LOOP_ADD, last, 1), put_i64(writer, 0));
}

/* The least multiple of the granule with which `trips` tiles cover `count` indexes. */
static Node *even_size(Writer *writer, const SpanPlan *span, Node *count, Node *trips) {
    Node *share = put_divide_up(writer, count, put_with(writer, LOOP_MAXIMUM, trips, 1));
    Node *granules = put_divide_up(writer, share, put_i64(writer, span->granule));
    Node *size =
        put_with(writer, LOOP_MULTIPLY, put_with(writer, LOOP_MAXIMUM, granules, 1), span->granule);
    return put_with(writer, LOOP_MINIMUM, size, span->size);
}

Node *count_trips(Lowering *lowering, Counter counter, Node *start, Node *stop, Node **step) {
    Writer *writer = lowering->writer;
    if (!counter.span) {
        *step = put_i64(writer, counter.step);
        return count_steps(writer, start, stop, counter.step);
    }
    const SpanPlan *span = &lowering->plan->spans[counter.span->id];
    Node *count = distance(writer, start, stop);
    *step = put_i64(writer, span->size);
    Node *trips = put_divide_up(writer, count, *step);
    if (span->granule)
        *step = even_size(writer, span, count, trips);
    return trips;
}

/* Whether the bounds are constants that leave no short last tile. */
static bool divides_evenly(Node *start, Node *stop, Node *step) {
    int64_t first, end, size;
    return known_integer(start, &first) && known_integer(stop, &end) &&
           known_integer(step, &size) && first < end && ((Bits)end - (Bits)first) % (Bits)size == 0;
}

Node *enter_iteration(Lowering *lowering, Counter counter, Node *start, Node *stop, Node *step,
                      Node *trip) {
    Writer *writer = lowering->writer;
    Node *index =
        put_binary(writer, LOOP_ADD, start, put_binary(writer, LOOP_MULTIPLY, trip, step));
    if (counter.span) {
        const SpanPlan *span = &lowering->plan->spans[counter.span->id];
        Node *left = as_unsigned(writer, put_binary(writer, LOOP_SUBTRACT, stop, index));
        Node *length = put_binary(writer, LOOP_MINIMUM, left, as_unsigned(writer, step));
        if (span->size == 1 || span->always_full)
            length = put_i64(writer, span->size);
        else if (divides_evenly(start, stop, step))
            length = step;
        lowering->lengths[counter.span->id] = put_convert(writer, length, TYPE_I64);
    }
    return index;
}

Node *put_saturating_product(Writer *writer, Node *a, Node *b) {
    int64_t known;
    if (known_integer(a, &known) && known == 1)
        return b;
    Node *rough = put_binary(writer, LOOP_MULTIPLY, put_convert(writer, a, TYPE_F32),
                             put_convert(writer, b, TYPE_F32));
    Node *fits = put_binary(writer, LOOP_LESS, rough, put_float(writer, TYPE_F32, SATURATED));
    return put_select(writer, fits, put_binary(writer, LOOP_MULTIPLY, a, b),
                      put_i64(writer, SATURATED));
}

static Node *multiply_trips(Writer *writer, const Programs *programs, int except) {
    Node *count = put_i64(writer, 1);
    for (int i = 0; i < programs->loop->counters.count; i++)
        if (i != except)
            count = put_saturating_product(writer, count, programs->trips[i]);
    return count;
}

Programs count_programs(Lowering *host, const Op *loop) {
    int counters = loop->counters.count;
    Node **nodes = NEW_ARRAY(host->context, Node *, 4 * counters);
    Programs programs = {loop, nodes, nodes + counters, nodes + 2 * counters, nodes + 3 * counters,
                         NULL};
    for (int i = 0; i < counters; i++) {
        programs.starts[i] = scalar_of(host, operand(loop, 2 * i));
        programs.stops[i] = scalar_of(host, operand(loop, 2 * i + 1));
        programs.trips[i] = count_trips(host, loop->counters.items[i], programs.starts[i],
                                        programs.stops[i], &programs.steps[i]);
    }
    programs.count = multiply_trips(host->writer, &programs, -1);
    return programs;
}

void spread_programs(Lowering *host, Programs *programs, int counter, Node *workers, int plenty) {
    Writer *writer = host->writer;
    const SpanPlan *span = &host->plan->spans[programs->loop->counters.items[counter].span->id];
    Node *step = put_variable(writer, programs->steps[counter]);
    Node *trips = put_variable(writer, programs->trips[counter]);
    Node *enough = put_with(writer, LOOP_MULTIPLY, workers, plenty);
    Node *some = put_binary(writer, LOOP_LESS, put_i64(writer, 0), programs->count);
    Node *shared = put_binary(writer, LOOP_LESS, put_i64(writer, 1), workers);
    begin_if(writer, put_both(writer, put_both(writer, some, shared),
                              put_binary(writer, LOOP_LESS, programs->count, enough)));
    Node *rounds = put_divide_up(writer, programs->count, workers);
    Node *wanted =
        put_binary(writer, LOOP_DIVIDE, put_binary(writer, LOOP_MULTIPLY, rounds, workers),
                   multiply_trips(writer, programs, counter));
    Node *count = distance(writer, programs->starts[counter], programs->stops[counter]);
    Node *size = even_size(writer, span, count, wanted);
    put_set(writer, step, size);
    put_set(writer, trips, put_divide_up(writer, count, size));
    end_block(writer);
    programs->steps[counter] = put_get(writer, step);
    programs->trips[counter] = put_get(writer, trips);
    programs->count = multiply_trips(writer, programs, -1);
}

void enter_program(Lowering *lowering, const Programs *programs, Node *const *coordinates) {
    const Op *loop = programs->loop;
    for (int i = 0; i < loop->counters.count; i++) {
        Node *start = capture(lowering, programs->starts[i]);
        Node *stop = capture(lowering, programs->stops[i]);
        Node *step = capture(lowering, programs->steps[i]);
        lowering->scalars[loop->regions[0]->arguments.items[i]->id] =
            enter_iteration(lowering, loop->counters.items[i], start, stop, step, coordinates[i]);
    }
}

/* For numbers below 2^31, dividing by a radix is a multiply by its scaled inverse and a shift. The
 * entry works those two out. */
Node *divide_small(Lowering *kernel, Node *number, Node *radix) {
    Writer *writer = kernel->writer, *host = kernel->host->writer;
    radix = put_with(host, LOOP_MAXIMUM, put_with(host, LOOP_MINIMUM, radix, INT64_C(1) << 31), 1);
    /* The exponent of 2 * radix - 1 is the least n with 2^n >= radix. */
    Node *odd = put_with(host, LOOP_ADD, put_with(host, LOOP_MULTIPLY, radix, 2), -1);
    Node *bits = put_retype(host, put_convert(host, odd, TYPE_F64), TYPE_I64);
    Node *shift = put_with(host, LOOP_ADD, put_with(host, LOOP_SHIFT_RIGHT, bits, 52), 31 - 1023);
    Node *inverse = put_binary(host, LOOP_DIVIDE,
                               put_binary(host, LOOP_SHIFT_LEFT, put_i64(host, 1), shift), radix);
    inverse = capture(kernel, put_convert(host, put_with(host, LOOP_ADD, inverse, 1), TYPE_U32));
    /* The shift is at least 31, so with the number doubled it starts from the product's high word.
     */
    Node *product =
        put_binary(writer, LOOP_MULTIPLY,
                   put_convert(writer, put_binary(writer, LOOP_ADD, number, number), TYPE_U64),
                   put_convert(writer, inverse, TYPE_U64));
    Node *rest = put_convert(host, put_with(host, LOOP_ADD, shift, -31), TYPE_U32);
    return put_binary(
        writer, LOOP_SHIFT_RIGHT,
        put_convert(writer, put_with(writer, LOOP_SHIFT_RIGHT, product, 32), TYPE_U32),
        capture(kernel, rest));
}

Node *take_small_digit(Lowering *kernel, Node **number, Node *radix) {
    Writer *writer = kernel->writer;
    Node *whole = *number;
    *number = divide_small(kernel, whole, radix);
    radix = put_convert(writer, capture(kernel, radix), TYPE_U32);
    return put_binary(writer, LOOP_SUBTRACT, whole,
                      put_binary(writer, LOOP_MULTIPLY, *number, radix));
}

Node **program_coordinates(Lowering *lowering, const Programs *programs, Node *index) {
    Writer *writer = lowering->writer;
    int counters = programs->loop->counters.count;
    ElementType type = integer_type(element_bytes(index->kind.element), false);
    Node **coordinates = NEW_ARRAY(lowering->context, Node *, counters);
    index = put_convert(writer, index, type);
    for (int i = counters - 1; i > 0; i--) {
        Node *trips = put_convert(writer, capture(lowering, programs->trips[i]), type);
        trips = put_with(writer, LOOP_MAXIMUM, trips, 1);
        coordinates[i] =
            put_convert(writer, put_binary(writer, LOOP_REMAINDER, index, trips), TYPE_I64);
        index = put_binary(writer, LOOP_DIVIDE, index, trips);
    }
    if (counters)
        coordinates[0] = put_convert(writer, index, TYPE_I64);
    return coordinates;
}

void use_written_order_if(Lowering *kernel, Node *condition, const Programs *programs, Node *index,
                          Node **coordinates) {
    Writer *writer = kernel->writer;
    int counters = programs->loop->counters.count;
    begin_if(writer, condition);
    Node **written = program_coordinates(kernel, programs, index);
    for (int i = 0; i < counters; i++)
        put_set(writer, coordinates[i], written[i]);
    end_block(writer);
    for (int i = 0; i < counters; i++)
        coordinates[i] = put_get(writer, coordinates[i]);
}

Node **quick_program_coordinates(Lowering *kernel, const Programs *programs, Node *index) {
    Writer *writer = kernel->writer;
    int counters = programs->loop->counters.count;
    if (counters < 2)
        return program_coordinates(kernel, programs, index);
    Node **coordinates = NEW_ARRAY(kernel->context, Node *, counters);
    Node *number = put_convert(writer, index, TYPE_U32);
    for (int i = counters - 1; i >= 0; i--) {
        Node *digit = i ? take_small_digit(kernel, &number, programs->trips[i]) : number;
        coordinates[i] = put_variable(writer, put_convert(writer, digit, TYPE_I64));
    }
    use_written_order_if(kernel, put_binary(writer, LOOP_LESS, put_i64(writer, INT32_MAX), index),
                         programs, index, coordinates);
    return coordinates;
}
