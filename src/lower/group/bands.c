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
} Band;

/* Of bands that are so wide, but for the last. */
static Band cut_band(Writer *writer, Node *index, Node *length, Node *others, int64_t width) {
    Node *place = take_digit(writer, &index, put_with(writer, LOOP_MULTIPLY, length, width));
    Node *first = put_with(writer, LOOP_MULTIPLY, index, width);
    Node *left = put_binary(writer, LOOP_SUBTRACT, others, first);
    return (Band){first, put_with(writer, LOOP_MINIMUM, left, width), place};
}

/* Returns the value of the order's counter. `across` receives that of the others together. */
static Node *locate_in_band(Group *group, Node *index, Node *length, Node *others, Node **across) {
    Writer *writer = group->writer;
    Order order = group->plan->order;
    Band band = cut_band(writer, index, length, others, order.band);
    if (order.block > 1) {
        Band block = cut_band(writer, band.place, band.width, length, order.block);
        Node *along = take_digit(writer, &block.place, block.width);
        *across = put_binary(writer, LOOP_ADD, band.first, block.place);
        return put_binary(writer, LOOP_ADD, block.first, along);
    }
    *across = put_binary(writer, LOOP_ADD, band.first, take_digit(writer, &band.place, band.width));
    Node *last = put_with(writer, LOOP_ADD, length, -1);
    return order.uneven && !order.falls ? put_binary(writer, LOOP_SUBTRACT, last, band.place)
                                        : band.place;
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
    Node *length = trips[order.counter];
    if (left[COUNTER_BATCH]) {
        numbers[COUNTER_BATCH] = index;
        index = take_digit(writer, &numbers[COUNTER_BATCH],
                           put_binary(writer, LOOP_MULTIPLY, others, length));
    }
    numbers[COUNTER_ALONG] =
        group->mirror ? locate_mirrored(group, index, &numbers[COUNTER_ACROSS])
                      : locate_in_band(group, index, length, others, &numbers[COUNTER_ACROSS]);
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
    if (group->mirror)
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
