/* Rounds and sites, and the small things that the other files use. */
#include "lower/packed/state.h"

static Node *divided(Writer *writer, Code code, Node *number, int64_t divisor) {
    ElementType type = number->kind.element;
    Node *natural = put_convert(writer, number, integer_type(element_bytes(type), false));
    return put_convert(writer, put_with(writer, code, natural, divisor), type);
}

Node *put_quotient(Writer *writer, Node *number, int64_t divisor) {
    return divided(writer, LOOP_DIVIDE, number, divisor);
}

Node *put_remainder(Writer *writer, Node *number, int64_t divisor) {
    return divided(writer, LOOP_REMAINDER, number, divisor);
}

Node *group_number(Writer *writer) {
    Node *number = PUT(writer, LOOP_GROUP_INDEX, scalar_kind(TYPE_I32), NULL);
    return put_convert(writer, put_convert(writer, number, TYPE_U32), TYPE_I64);
}

Node *shared_at(Packer *packer, Node *offset, ElementType type) {
    Writer *writer = packer->writer;
    Node *start = PUT(writer, LOOP_SHARED, pointer_kind(TYPE_U8, SPACE_SHARED), NULL);
    return put_retype(writer, put_offset(writer, start, offset), type);
}

Node *load_once(const Round *round, Node *start, int64_t offset, ElementType type, int lanes,
                Node *mask) {
    Writer *writer = round->packer->writer;
    int64_t key[] = {start->id, offset, type, lanes};
    Node *value = table_get(round->loads, key, sizeof key);
    if (value)
        return value;
    Node *pointer = put_offset(writer, start, put_int(round->packer, offset));
    value = put_load(writer, put_retype(writer, pointer, type), lanes, mask);
    value->count = (int64_t)lanes * element_bytes(type);
    table_put(writer->context, round->loads, key, sizeof key, value);
    return value;
}

Node *load_in_vector(const Round *round, Node *start, int64_t offset, int lanes, Node *mask) {
    int64_t within = offset % (4L * lanes);
    return put_extract(round->packer->writer,
                       load_once(round, start, offset - within, TYPE_U32, lanes, mask),
                       (int)(within / 4));
}

Node *as_word(Writer *writer, Node *value) {
    ElementType type = value->kind.element;
    if (is_float(type))
        value = put_retype(writer, value, integer_type(element_bytes(type), false));
    return put_convert(writer, value, TYPE_U32);
}

Node *word_as(Writer *writer, Node *word, ElementType type) {
    if (type == TYPE_BOOL)
        return put_with(writer, LOOP_NOT_EQUAL, word, 0);
    return put_retype(writer, put_convert(writer, word, integer_type(element_bytes(type), false)),
                      type);
}

Node *sum_over_lanes(Packer *packer, Node *sum, int lanes) {
    Writer *writer = packer->writer;
    Node *lane = put_remainder(writer, packer->thread, WARP_THREADS);
    for (int bit = lanes / 2; bit; bit /= 2)
        sum = put_binary(
            writer, LOOP_ADD, sum,
            PUT(writer, LOOP_WARP_READ, sum->kind, sum, put_with(writer, LOOP_XOR, lane, bit)));
    return sum;
}

Node *count_rounds(Lowering *lowering, const PackedLoop *loop, Node **count) {
    Writer *writer = lowering->writer;
    const Op *op = loop->decoding.loop;
    Node *step;
    *count = count_trips(lowering, (Counter){.step = 1}, scalar_of(lowering, operand(op, 0)),
                         scalar_of(lowering, operand(op, 1)), &step);
    return put_divide_up(writer, *count, put_i64(writer, loop->step));
}

void enter_loop(Packer *packer, const Pipeline *pipeline) {
    packer->pipeline = pipeline;
    packer->loop = pipeline->loop;
    Node *count, *trips = count_rounds(packer->lowering->host, packer->loop, &count);
    packer->count = capture(packer->lowering, count);
    packer->trips = capture(packer->lowering, trips);
}

Node *at_most(Writer *writer, Node *number, int64_t most) {
    return put_convert(writer, put_with(writer, LOOP_MINIMUM, number, most), TYPE_I32);
}

Round round_at(Packer *packer, Node *number, bool whole) {
    Writer *writer = packer->writer;
    int64_t step = packer->loop->step;
    return (Round){packer, number,
                   whole || !packer->loop->ragged
                       ? put_int(packer, step)
                       : at_most(writer, add_times(writer, packer->count, number, -step), step),
                   .loads = NEW(packer->context, Table)};
}

static Node *within_axis(Packer *packer, Node *place, Axis axis) {
    Writer *writer = packer->writer;
    if (!place || axis_limit(packer->lowering->plan, axis) == 1)
        return put_int(packer, 0);
    Node *length = put_convert(writer, axis_length(packer->lowering, axis), TYPE_I32);
    return put_select(writer, put_binary(writer, LOOP_LESS, place, length), place,
                      put_with(writer, LOOP_ADD, length, -1));
}

Site site_at(const Round *round, Node *row, Node *column) {
    Packer *packer = round->packer;
    return (Site){round, within_axis(packer, row, packer->plan->row_axis),
                  within_axis(packer, column, (Axis){(Span *)packer->plan->column_span, 0}),
                  .nodes =
                      NEW_ARRAY(packer->context, Node *, packer->loop->decoding.graph.terms.count)};
}
