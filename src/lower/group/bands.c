/* Which program has a given number. Most that multiply run in bands (Order in plan/group/group.h).
 */
#include "lower/group/state.h"

Node *take_digit(Writer *writer, Node **index, Node *radix) {
    Node *quotient = put_binary(writer, LOOP_DIVIDE, *index, radix);
    Node *digit = put_binary(writer, LOOP_SUBTRACT, *index,
                             put_binary(writer, LOOP_MULTIPLY, quotient, radix));
    *index = quotient;
    return digit;
}

/* The band of a program. It has `width` of the other counters' values from `first` on, each with
 * all `length` values of the order's counter. */
typedef struct {
    Node *first, *width;
    Node *place; /* the program's, within it */
    Node *descends;
} Band;

/* Of bands that are so wide, but for the last. */
static Band cut_band(Writer *writer, Node *index, Node *length, Node *others, int64_t width) {
    Node *place = take_digit(writer, &index, put_with(writer, LOOP_MULTIPLY, length, width));
    Node *first = put_with(writer, LOOP_MULTIPLY, index, width);
    Node *left = put_binary(writer, LOOP_SUBTRACT, others, first);
    return (Band){first, put_with(writer, LOOP_MINIMUM, left, width), .place = place};
}

static Band plain_band(Group *group, Node *index, Node *length, Node *others) {
    Band band = cut_band(group->writer, index, length, others, group->plan->order.band);
    band.descends = put_bool(group->writer, group->plan->order.uneven);
    return band;
}

/* Groups that take programs back and forth get equal shares if the work never jumps, and turns only
 * every few rounds. So bands go up and down in turn. The last goes down, and takes in the rest. */
static Band balanced_band(Group *group, Node *index, Node *length, Node *others) {
    enum { ROUNDS = 4 };
    Writer *writer = group->writer;
    Node *wanted = put_with(writer, LOOP_ADD, put_with(writer, LOOP_SHIFT_RIGHT, length, 1),
                            ROUNDS * group->plan->gpu->multiprocessors);
    Node *width =
        put_with(writer, LOOP_MAXIMUM, put_binary(writer, LOOP_DIVIDE, wanted, length), 1);
    Node *programs = put_binary(writer, LOOP_MULTIPLY, length, width);
    Node *bands = put_with(writer, LOOP_MAXIMUM, put_binary(writer, LOOP_DIVIDE, others, width), 1);
    Node *last = put_with(writer, LOOP_ADD, bands, -1);
    Node *number =
        put_binary(writer, LOOP_MINIMUM, put_binary(writer, LOOP_DIVIDE, index, programs), last);
    Node *later = put_binary(writer, LOOP_SUBTRACT, last, number);
    Node *first = put_binary(writer, LOOP_MULTIPLY, number, width);
    return (Band){first,
                  put_select(writer, put_with(writer, LOOP_EQUAL, later, 0),
                             put_binary(writer, LOOP_SUBTRACT, others, first), width),
                  put_binary(writer, LOOP_SUBTRACT, index,
                             put_binary(writer, LOOP_MULTIPLY, number, programs)),
                  put_with(writer, LOOP_EQUAL, put_with(writer, LOOP_AND, later, 1), 0)};
}

/* Returns the value of the order's counter. `row` receives the program's place across the band. */
static Node *place_in_band(Group *group, Band band, Node *length, Node **row) {
    Writer *writer = group->writer;
    Order order = group->plan->order;
    Node *place = band.place;
    if (order.block > 1) {
        Band block = cut_band(writer, place, band.width, length, order.block);
        *row = block.place;
        return put_binary(writer, LOOP_ADD, block.first, take_digit(writer, row, block.width));
    }
    *row = take_digit(writer, &place, band.width);
    Node *last = put_with(writer, LOOP_ADD, length, -1);
    Node *backwards = order.falls ? put_not(writer, band.descends) : band.descends;
    return put_select(writer, backwards, put_binary(writer, LOOP_SUBTRACT, last, place), place);
}

typedef enum { COUNTER_ALONG, COUNTER_ACROSS, COUNTER_BATCH } CounterRole;

static CounterRole role_of(Order order, int counter) {
    return counter == order.counter                  ? COUNTER_ALONG
           : order.batches && order.batches[counter] ? COUNTER_BATCH
                                                     : COUNTER_ACROSS;
}

/* It computes in the index's type. */
static Node **banded_coordinates(Group *group, const Programs *programs, Node *index) {
    Writer *writer = group->writer;
    Order order = group->plan->order;
    int count = group->loop->counters.count, left[COUNTER_BATCH + 1] = {0};
    Node **trips = NEW_ARRAY(group->context, Node *, 2 * count), **coordinates = trips + count;
    ElementType type = index->kind.element;
    Node *others = put_integer(writer, type, 1), *numbers[COUNTER_BATCH + 1] = {0};
    for (int i = 0; i < count; i++) {
        trips[i] = put_convert(writer, capture(group->lowering, programs->trips[i]), type);
        trips[i] = put_with(writer, LOOP_MAXIMUM, trips[i], 1);
        left[role_of(order, i)]++;
        if (role_of(order, i) == COUNTER_ACROSS)
            others = put_binary(writer, LOOP_MULTIPLY, others, trips[i]);
    }
    Node *length = trips[order.counter], *row;
    if (left[COUNTER_BATCH]) {
        numbers[COUNTER_BATCH] = index;
        index = take_digit(writer, &numbers[COUNTER_BATCH],
                           put_binary(writer, LOOP_MULTIPLY, others, length));
    }
    Band band = is_dealt_back_and_forth(group->plan) ? balanced_band(group, index, length, others)
                                                     : plain_band(group, index, length, others);
    numbers[COUNTER_ALONG] = place_in_band(group, band, length, &row);
    numbers[COUNTER_ACROSS] = put_binary(writer, LOOP_ADD, band.first, row);
    for (int i = count - 1; i >= 0; i--) {
        CounterRole role = role_of(order, i);
        Node *digit = --left[role] ? take_digit(writer, &numbers[role], trips[i]) : numbers[role];
        coordinates[i] = put_convert(writer, digit, TYPE_I64);
    }
    return coordinates;
}

static void set_each(Writer *writer, Node *const *variables, Node *const *values, int count) {
    for (int i = 0; i < count; i++)
        put_set(writer, variables[i], values[i]);
}

/* A program's first loads wait for this, and divisions of 64 bits would keep them half a
 * microsecond. So programs that are too many for 32 bits run in the written order. */
Node **locate_program(Group *group, const Programs *programs, Node *index) {
    Writer *writer = group->writer;
    Order order = group->plan->order;
    if (order.band <= 1 && !group->plan->factors.count)
        return quick_program_coordinates(group->lowering, programs, index);
    /* Uneven programs are long, and have no register to spare for joining two ways. */
    if (order.band > 1 && is_dealt_back_and_forth(group->plan))
        return banded_coordinates(group, programs, index);
    int count = group->loop->counters.count;
    Node **coordinates = NEW_ARRAY(group->context, Node *, count);
    for (int i = 0; i < count; i++)
        coordinates[i] = declare_variable(writer, scalar_kind(TYPE_I64));
    Node *most = put_i64(writer, INT32_MAX / larger(order.band, order.block));
    begin_if(writer,
             put_binary(writer, LOOP_LESS_EQUAL, capture(group->lowering, programs->count), most));
    Node *narrow = put_convert(writer, index, TYPE_U32);
    set_each(writer, coordinates,
             order.band > 1 ? banded_coordinates(group, programs, narrow)
                            : program_coordinates(group->lowering, programs, narrow),
             count);
    begin_else(writer);
    set_each(writer, coordinates, program_coordinates(group->lowering, programs, index), count);
    end_block(writer);
    for (int i = 0; i < count; i++)
        coordinates[i] = put_get(writer, coordinates[i]);
    return coordinates;
}
