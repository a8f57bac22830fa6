/* Loads as terms. Those that go through memory at an even pace belong to streams, and give fields;
 * any other is made from the tensor where it is needed. */
#include "plan/decode/divisions.h"
#include "plan/packed/planner.h"
#include "schedule/whole_tiles.h"

#include <stdlib.h>

enum { LONGEST_STEP_BYTES = 1024, DEEPEST_INDEX = 12 };

typedef struct {
    const Plan *plan;
    const PackedLoop *loop;
    bool at_first;
} IndexQuery;

static int64_t leaf_multiple(const void *data, const Term *leaf) {
    const IndexQuery *query = data;
    const PackedLoop *loop = query->loop;
    const Value *value = leaf->place->value;
    if (defined_by(value, OP_IOTA))
        return !(query->at_first && leaf->varies == BY_COLUMN);
    if (value->op) {
        int64_t power = LONGEST_STEP_BYTES;
        while (!is_multiple(value, power))
            power /= 2;
        return power;
    }
    const Op *owner = value->region->owner;
    Bits start;
    if ((owner != loop->decoding.loop && owner->code != OP_PARALLEL) ||
        !is_constant(operand(owner, 2 * value->index), &start) || start > INT32_MAX)
        return 1;
    const Span *span = owner->counters.items[value->index].span;
    int64_t step = owner == loop->decoding.loop ? loop->step
                   : span                       ? query->plan->spans[span->id].size
                                                : 1;
    return step > 0 && step <= INT32_MAX ? greatest_divisor(step, (int64_t)start) : 1;
}

int64_t index_multiple(const Plan *plan, const PackedLoop *loop, const Term *index, bool at_first) {
    return multiple_of(&(Multiples){leaf_multiple, &(IndexQuery){plan, loop, at_first}, false},
                       index);
}

typedef enum { EACH_ROUND, EACH_COLUMN } Pace;

/* Whether an index grows by a constant. */
static bool find_slope(const PackedLoop *loop, const Term *index, Pace pace, int depth,
                       int64_t *slope) {
    *slope = 0;
    if (pace == EACH_COLUMN && !(index->varies & BY_COLUMN))
        return true;
    if (index->kind == TERM_LEAF && index->place) {
        const Value *value = index->place->value;
        bool counts = value == loop->decoding.loop->regions[0]->arguments.items[0];
        *slope = pace == EACH_COLUMN ? 1 : counts ? loop->step : 0;
        return pace == EACH_ROUND || defined_by(value, OP_IOTA);
    }
    if (index->kind == TERM_LEAF || index->kind == TERM_FIELD || index->kind == TERM_LOOKUP ||
        !depth)
        return false;
    int64_t slopes[2] = {0};
    bool steady = true;
    for (int i = 0; i < index->count; i++) {
        if (!find_slope(loop, index->operands[i], pace, depth - 1, &slopes[i % 2]))
            return false;
        steady = steady && !slopes[i % 2];
    }
    if (steady || !is_index_operation(index))
        return steady;
    int64_t factor = index_factor(index);
    int64_t divisor = index_divisor(index), left;
    if (index->code == OP_ADD || index->code == OP_SUBTRACT)
        *slope = index->code == OP_ADD ? slopes[0] + slopes[1] : slopes[0] - slopes[1];
    else if (index->code == OP_MULTIPLY && is_small_constant(index->operands[0], &left))
        *slope = left * slopes[1];
    else if (factor)
        *slope = factor * slopes[0];
    else if (divisor > 0 && slopes[0] % divisor == 0)
        *slope = slopes[0] / divisor;
    else
        return false;
    return llabs(*slope) <= INT32_MAX;
}

/* How many neighbouring columns have one value of an index that counts along them; or 0. */
static int64_t sharers_of(const PackedLoop *loop, const Term *index) {
    int64_t divisor = index_divisor(index), slope;
    const Term *counted = divisor > 1 ? index->operands[0] : index;
    return find_slope(loop, counted, EACH_COLUMN, DEEPEST_INDEX, &slope) && slope == 1
               ? larger(divisor, 1)
               : 0;
}

/* Finds the one axis that the rounds move along, and the one that lines run along. */
static bool find_axes(const PackedLoop *loop, Term *const *indexes, int unit, Stream *stream) {
    int column_axis = NO_AXIS, column_axes = 0;
    stream->round_axis = NO_AXIS;
    for (int a = 0; a < stream->tensor->rank; a++) {
        int64_t slope;
        if (!find_slope(loop, indexes[a], EACH_ROUND, DEEPEST_INDEX, &slope) || slope < 0 ||
            (slope && stream->round_axis != NO_AXIS))
            return false;
        if (slope) {
            stream->round_axis = a;
            stream->step = slope;
        }
        column_axes += indexes[a]->varies != 0;
        column_axis = indexes[a]->varies ? a : column_axis;
    }
    stream->sharers = column_axes == 1 ? sharers_of(loop, indexes[column_axis]) : 0;
    stream->crossed = stream->sharers && abs(column_axis - unit) < abs(stream->round_axis - unit);
    stream->line_axis = stream->crossed ? column_axis : stream->round_axis;
    return stream->round_axis != NO_AXIS;
}

int64_t known_extent(const Plan *plan, const Tensor *tensor, int axis) {
    Bits bits;
    if (tensor->scratch)
        return is_constant(operand(tensor->scratch, axis), &bits) ? (int64_t)bits : 0;
    const Extent *extent = plan->function->signature->parameters[tensor->parameter].extents[axis];
    int64_t length = extent->kind == EXTENT_LITERAL ? extent->value
                     : extent->kind == EXTENT_DIMENSION
                         ? plan->function->instance.pinned[extent->value]
                         : UNKNOWN_SIZE;
    return length == UNKNOWN_SIZE ? 0 : length;
}

/* The axes from the lines' to the unit axis make an item. Its bytes stay 0 if only a launch knows
 * them. Gives where the element lies in it. */
static bool find_item(const PackedLoop *loop, Term *const *indexes, int unit, Stream *stream,
                      int *byte) {
    int64_t bytes = element_bytes(stream->tensor->type), index;
    int towards = unit < stream->line_axis ? 1 : -1;
    *byte = 0;
    for (int a = unit; a != stream->line_axis; a += towards) {
        int64_t extent = known_extent(loop->plan, stream->tensor, a);
        if (!is_small_constant(indexes[a], &index) || index < 0 || !bytes || extent < 0 ||
            (extent ? index >= extent : a != unit) ||
            larger(extent, index) > LONGEST_STEP_BYTES / bytes)
            return false;
        *byte += (int)(index * bytes);
        stream->extents[a] = extent;
        stream->indexes[a] = NULL;
        bytes *= extent;
    }
    stream->item_bytes = (int)bytes;
    return stream->step * larger(bytes, 1) <= LONGEST_STEP_BYTES;
}

/* Loads whose indexes differ by less than a round's step share a stream. -1 if there are too many.
 */
static int find_stream(PackedLoop *loop, Stream stream, int64_t constant) {
    int64_t reach = stream.item_bytes ? stream.step - 1 : 0;
    for (int i = 0; i < loop->streams.count; i++) {
        const Stream *other = &loop->streams.items[i];
        if (other->tensor == stream.tensor && llabs(constant - other->anchor - reach) <= reach &&
            !memcmp((const void *)other->indexes, (const void *)stream.indexes,
                    sizeof stream.indexes))
            return i;
    }
    if (loop->streams.count == MOST_STREAMS)
        return -1;
    stream.anchor = constant - reach;
    stream.low = stream.high = (int)reach;
    PUSH(loop->plan->context, loop->streams, stream);
    return loop->streams.count - 1;
}

int source_number(PackedLoop *loop, BitSource source) {
    for (int i = loop->sources.count - 1; i >= 0; i--)
        if (!memcmp(&loop->sources.items[i], &source, sizeof source))
            return i;
    PUSH(loop->plan->context, loop->sources, source);
    return loop->sources.count - 1;
}

static Term *streamed_field(PackedLoop *loop, const Tensor *tensor, Term **indexes) {
    Stream found = {.tensor = tensor};
    memcpy((void *)found.indexes, (const void *)indexes, (size_t)tensor->rank * sizeof(Term *));
    int unit = unit_axis(loop->plan, tensor), bytes = element_bytes(tensor->type), byte;
    if (unit < 0 || !find_axes(loop, indexes, unit, &found) ||
        !find_item(loop, indexes, unit, &found, &byte) || !found.indexes[found.round_axis])
        return NULL;
    int64_t constant = peel_constant(&found.indexes[found.round_axis]);
    int number =
        constant < -INT32_MAX || constant > INT32_MAX ? -1 : find_stream(loop, found, constant);
    if (number < 0)
        return NULL;
    Stream *stream = &loop->streams.items[number];
    int place = (int)(constant - stream->anchor);
    stream->low = (int)smaller(stream->low, place);
    stream->high = (int)larger(stream->high, place);
    stream->used_bytes = (int)larger(stream->used_bytes, byte + bytes);
    int source =
        source_number(loop, (BitSource){.stream = number, .line = stream->crossed ? place : 0});
    byte += stream->crossed ? 0 : place * stream->item_bytes;
    Literal literals[FIELD_BITS] = {0};
    for (int bit = 0; bit < 8 * bytes; bit++)
        literals[bit] = memory_literal(source, 8 * byte + bit);
    Graph *graph = &loop->decoding.graph;
    ElementType raw = is_float(tensor->type) ? integer_type(bytes, false) : tensor->type;
    Term *field = field_term(graph, literals, raw);
    return raw == tensor->type ? field
                               : operation_term(graph, OP_BITCAST, raw, tensor->type, &field);
}

Term *load_term(Decoding *decoding, const Op *load, Term **indexes) {
    const Tensor *tensor = load->tensor;
    unsigned varies = 0;
    for (int a = 0; a < tensor->rank; a++)
        varies |= indexes[a]->varies;
    Term *field =
        varies == BY_COLUMN && tensor->type != TYPE_BOOL && !((PackedLoop *)decoding)->by_lanes
            ? streamed_field((PackedLoop *)decoding, tensor, indexes)
            : NULL;
    if (field)
        return field;
    bool narrow = is_integer(tensor->type) && element_bytes(tensor->type) < 4;
    return make_term(&decoding->graph,
                     (Term){TERM_LOAD, narrow ? TYPE_I32 : tensor->type, .tensor = tensor,
                            .count = tensor->rank, .operands = indexes,
                            .range = type_range(tensor->type)});
}

/* An item of unknown size is taken to end with the last byte that is read. */
void close_streams(PackedLoop *loop) {
    for (int i = 0; i < loop->streams.count; i++) {
        Stream *stream = &loop->streams.items[i];
        if (stream->item_bytes)
            continue;
        stream->item_bytes = stream->used_bytes;
        stream->extents[unit_axis(loop->plan, stream->tensor)] =
            stream->used_bytes / element_bytes(stream->tensor->type);
    }
}
