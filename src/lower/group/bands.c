/* Which program has a given number. Most that multiply run in bands (Order in plan/group/group.h).
 * A program's first loads wait for this, so every divisor comes from the entry, with its inverse.
 */
#include "lower/group/state.h"

Node *take_digit(Writer *writer, Node **index, Node *radix) {
    Node *quotient = put_binary(writer, LOOP_DIVIDE, *index, radix);
    Node *digit = put_binary(writer, LOOP_SUBTRACT, *index,
                             put_binary(writer, LOOP_MULTIPLY, quotient, radix));
    *index = quotient;
    return digit;
}

Node *small_number(Group *group, Node *number) {
    return capture(group->lowering, put_convert(group->lowering->host->writer, number, TYPE_U32));
}

/* `length` values, cut into runs of `width` and a last one of what is left. */
typedef struct {
    Node *first; /* the first value of a program's run */
    Node *is_last;
    int64_t width;
    Node *last_width; /* in the entry */
} Run;

static Run find_run(Group *group, Node *number, Node *length, int64_t width) {
    Writer *writer = group->writer, *host = group->lowering->host->writer;
    Node *last = put_with(host, LOOP_DIVIDE, put_with(host, LOOP_ADD, length, -1), width);
    return (Run){
        put_with(writer, LOOP_MULTIPLY, number, width),
        put_binary(writer, LOOP_EQUAL, number, small_number(group, last)), width,
        put_binary(host, LOOP_SUBTRACT, length, put_with(host, LOOP_MULTIPLY, last, width))};
}

/* Divides *index by `times` the run's width, and returns the remainder. */
static Node *take_width(Group *group, Node **index, Run run, int64_t times) {
    Writer *writer = group->writer;
    Node *whole = *index, *last = *index;
    Node *in_whole = take_digit(writer, &whole, put_integer(writer, TYPE_U32, run.width * times));
    Node *in_last = take_small_digit(
        group->lowering, &last,
        put_with(group->lowering->host->writer, LOOP_MULTIPLY, run.last_width, times));
    *index = put_select(writer, run.is_last, last, whole);
    return put_select(writer, run.is_last, in_last, in_whole);
}

/* Returns the value of the order's counter, which has `length`. `across` receives that of the
 * others together. */
static Node *locate_in_band(Group *group, Node *index, Node *length, Node *others, Node **across) {
    Writer *writer = group->writer, *host = group->lowering->host->writer;
    Order order = group->plan->order;
    Node *place = take_small_digit(group->lowering, &index,
                                   put_with(host, LOOP_MULTIPLY, length, order.band));
    Run band = find_run(group, index, others, order.band);
    Node *row = take_width(group, &place, band, larger(order.block, 1));
    if (order.block > 1) {
        Run block = find_run(group, place, length, order.block);
        place = put_binary(writer, LOOP_ADD, block.first, take_width(group, &row, block, 1));
    }
    *across = put_binary(writer, LOOP_ADD, band.first, row);
    if (!order.uneven || order.falls)
        return place;
    return put_binary(writer, LOOP_SUBTRACT,
                      small_number(group, put_with(host, LOOP_ADD, length, -1)), place);
}

typedef enum { COUNTER_ALONG, COUNTER_ACROSS, COUNTER_BATCH } CounterRole;

static CounterRole role_of(Order order, int counter) {
    return counter == order.counter                  ? COUNTER_ALONG
           : order.batches && order.batches[counter] ? COUNTER_BATCH
                                                     : COUNTER_ACROSS;
}

static Node **banded_coordinates(Group *group, const Programs *programs, Node *index) {
    Writer *host = group->lowering->host->writer;
    Order order = group->plan->order;
    int count = group->loop->counters.count, left[COUNTER_BATCH + 1] = {0};
    Node **trips = NEW_ARRAY(group->context, Node *, 2 * count), **coordinates = trips + count;
    Node *others = put_i64(host, 1), *numbers[COUNTER_BATCH + 1] = {0};
    for (int i = 0; i < count; i++) {
        trips[i] = put_with(host, LOOP_MAXIMUM, programs->trips[i], 1);
        left[role_of(order, i)]++;
        if (role_of(order, i) == COUNTER_ACROSS)
            others = put_saturating_product(host, others, trips[i]);
    }
    Node *length = trips[order.counter];
    if (left[COUNTER_BATCH]) {
        numbers[COUNTER_BATCH] = index;
        index = take_small_digit(group->lowering, &numbers[COUNTER_BATCH],
                                 put_saturating_product(host, others, length));
    }
    numbers[COUNTER_ALONG] =
        group->mirror ? locate_mirrored(group, index, &numbers[COUNTER_ACROSS])
                      : locate_in_band(group, index, length, others, &numbers[COUNTER_ACROSS]);
    for (int i = count - 1; i >= 0; i--) {
        CounterRole role = role_of(order, i);
        Node *digit = --left[role] ? take_small_digit(group->lowering, &numbers[role], trips[i])
                                   : numbers[role];
        coordinates[i] = put_convert(group->writer, digit, TYPE_I64);
    }
    return coordinates;
}

/* Programs that are too many for 32 bits run in the written order. */
Node **locate_program(Group *group, const Programs *programs, Node *index) {
    Writer *writer = group->writer;
    Order order = group->plan->order;
    if (order.band <= 1)
        return quick_program_coordinates(group->lowering, programs, index);
    int count = group->loop->counters.count;
    Node **coordinates = banded_coordinates(group, programs, put_convert(writer, index, TYPE_U32));
    for (int i = 0; i < count; i++)
        coordinates[i] = put_variable(writer, coordinates[i]);
    Node *most = put_i64(writer, INT32_MAX / (order.band * larger(order.block, 1)));
    Node *too_many = put_binary(writer, LOOP_LESS, most, capture(group->lowering, programs->count));
    use_written_order_if(group->lowering, too_many, programs, index, coordinates);
    return coordinates;
}
