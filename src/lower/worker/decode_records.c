/* Where each column's record lies. One that reaches outside its tensor is read from a copy, which
 * has zeros there. */
#include "lower/worker/decoder.h"

#include "base/integer.h"

Node *column_of_lane(Decoder *decoder, const Point *output, int lane) {
    return put_binary(decoder->writer, LOOP_ADD, output->at[decoder->plan->column_axis].node,
                      put_with(decoder->writer, LOOP_MULTIPLY, decoder->spacing, lane));
}

Node *clamped_column(Decoder *decoder, const Point *output, int lane) {
    Writer *writer = decoder->writer;
    int axis = decoder->plan->column_axis;
    Node *length = axis_length(decoder->lowering, decoder->plan->shape->axes[axis]);
    Node *column = column_of_lane(decoder, output, lane);
    return lane ? put_binary(writer, LOOP_MINIMUM, column, put_with(writer, LOOP_ADD, length, -1))
                : column;
}

/* Of the record's own element, for the first lane alone. */
static Point element_point(Decoder *decoder, const Record *record, const Point *output) {
    Point first = *output;
    first.at[decoder->plan->column_axis].step = 0;
    first.lanes = 1;
    first.mask = NULL;
    return point_of(decoder, record->place, &first);
}

Node *record_pointer(Decoder *decoder, const Record *record, const Point *output) {
    Writer *writer = decoder->writer;
    Point point = element_point(decoder, record, output);
    Address address = lower_address(decoder->lowering, record->place->value->op, &point);
    Node *pointer = put_retype(writer, pointer_to_lane(writer, &address, 0), TYPE_U8);
    return put_offset(writer, pointer, put_i64(writer, record->first - record->byte));
}

Node *column_distance(Decoder *decoder, const Record *record) {
    const Place *place = record->place;
    Node *distance = NULL;
    if (record->crossed)
        return NULL;
    for (int a = 0; a < place->value->shape.rank; a++) {
        if (place->at[a] != ~decoder->plan->column_axis)
            continue;
        if (distance)
            return NULL;
        distance = memory_distance(decoder->lowering->mapping, place->value->op, a, 1);
        if (!distance)
            return NULL;
    }
    return put_with(decoder->writer, LOOP_MULTIPLY, distance, element_bytes(place->value->type));
}

static Point lane_output(Decoder *decoder, int lane) {
    Point point = decoder->output;
    point.at[decoder->plan->column_axis].node = clamped_column(decoder, &decoder->output, lane);
    return point;
}

static Node *unchecked_pointer(Decoder *decoder, const Record *record, int lane) {
    Writer *writer = decoder->writer;
    Node *distance = column_distance(decoder, record);
    Point point = lane_output(decoder, lane);
    if (!distance)
        return record_pointer(decoder, record, &point);
    int axis = decoder->plan->column_axis;
    Node *apart =
        put_binary(writer, LOOP_SUBTRACT, point.at[axis].node, decoder->output.at[axis].node);
    /* One pointer and a distance for each lane, which LLVM would make a pointer for each lane. */
    return put_offset(
        writer, put_unary(writer, LOOP_OPAQUE, record_pointer(decoder, record, &decoder->output)),
        put_binary(writer, LOOP_MULTIPLY, apart, distance));
}

/* Whether a byte of a lane's record, counted from the first, lies inside the tensor. */
static Node *is_inside(Decoder *decoder, const Record *record, int lane, Node *byte) {
    Writer *writer = decoder->writer;
    const Op *load = record->place->value->op;
    const TensorNodes *tensor = tensor_nodes(decoder->lowering, load->tensor);
    int bytes = element_bytes(load->tensor->type);
    Point output = lane_output(decoder, lane), point = element_point(decoder, record, &output);
    Node *further = put_with(writer, LOOP_ADD, put_with(writer, LOOP_DIVIDE, byte, bytes),
                             (record->first - record->byte) / bytes);
    Node *inside = NULL;
    for (int a = 0; a < load->tensor->rank; a++) {
        if (!(record->checked >> a & 1))
            continue;
        Node *index = lower_element(decoder->lowering, index_operand(load, a), &point).node;
        if (a == unit_axis(decoder->lowering->plan, load->tensor))
            index = put_binary(writer, LOOP_ADD, index, further);
        inside = put_both(writer, inside,
                          put_binary(writer, LOOP_LESS, put_retype(writer, index, TYPE_U64),
                                     put_retype(writer, tensor->extents[a], TYPE_U64)));
    }
    return inside;
}

static void redirect_to_copies(Decoder *decoder, const Record *record, Node **pointers) {
    Writer *writer = decoder->writer;
    int bytes = record->end - record->first;
    Node *copies = put_array(writer, TYPE_U8, (int64_t)decoder->lanes * bytes, "record");
    copies =
        put_bitcast(writer, put_bitcast(writer, copies, scalar_kind(TYPE_I64)), pointers[0]->kind);
    Node *inside = NULL, *variables[MAX_LANES] = {0};
    for (int lane = 0; lane < decoder->lanes; lane++) {
        inside = put_both(writer, inside, is_inside(decoder, record, lane, put_i64(writer, 0)));
        inside =
            put_both(writer, inside, is_inside(decoder, record, lane, put_i64(writer, bytes - 1)));
        variables[lane] = put_variable(writer, pointers[lane]);
    }
    begin_if(writer, put_not(writer, inside));
    for (int lane = 0; lane < decoder->lanes; lane++) {
        Node *copy = put_offset(writer, copies, put_i64(writer, (int64_t)lane * bytes));
        Node *byte =
            begin_for(writer, put_i64(writer, 0), put_i64(writer, bytes), put_i64(writer, 1));
        put_store(writer, put_offset(writer, copy, byte),
                  put_load(writer, put_offset(writer, pointers[lane], byte), 1,
                           is_inside(decoder, record, lane, byte)),
                  NULL);
        end_block(writer);
        put_set(writer, variables[lane], copy);
    }
    end_block(writer);
    for (int lane = 0; lane < decoder->lanes; lane++)
        pointers[lane] = put_get(writer, variables[lane]);
}

Node *const *lane_pointers(Decoder *decoder, int number) {
    const Record *record = decoder->plan->records.items[number];
    if (decoder->pointers[number])
        return decoder->pointers[number];
    Node **pointers = NEW_ARRAY(decoder->writer->context, Node *, decoder->lanes);
    for (int lane = 0; lane < decoder->lanes; lane++)
        pointers[lane] = unchecked_pointer(decoder, record, lane);
    if (record->checked)
        redirect_to_copies(decoder, record, pointers);
    return decoder->pointers[number] = pointers;
}

Node *load_across(Decoder *decoder, const Record *record) {
    Writer *writer = decoder->writer;
    const Value *value = record->place->value;
    int lanes = decoder->lanes, sharing = decoder->whole ? record->sharing : 1;
    if (sharing == 1 || sharing >= lanes || record->checked) {
        Point point = sharing >= lanes ? element_point(decoder, record, &decoder->output)
                                       : point_of(decoder, record->place, &decoder->output);
        return spread(decoder->lowering, lower_element(decoder->lowering, value, &point), lanes);
    }
    Node *pointer =
        put_retype(writer, record_pointer(decoder, record, &decoder->output), value->type);
    Node *elements = put_load(writer, pointer, lanes / sharing, NULL);
    int picks[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        picks[lane] = lane / sharing;
    return put_shuffle(writer, elements, elements, lanes, picks);
}
