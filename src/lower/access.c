/* Reading and writing memory at a point, with the cheapest instruction that its address allows. */
#include "lower/atomic.h"
#include "lower/interleaved.h"
#include "lower/patterns.h"

#include "target/gpu.h"

enum { WIDEST_SHUFFLED_STEP = 4 };

void vouch_for_index(Lowering *lowering, Lanes index, Node *length, int lanes) {
    int64_t key[] = {index.node->id, index.step, length->id, lanes};
    table_put(lowering->context, &lowering->vouched, key, sizeof key, length);
}

Node *index_inside(Lowering *lowering, const Op *access, int axis, Lanes index, Node *length,
                   int lanes) {
    const Plan *plan = lowering->plan;
    int64_t key[] = {index.node->id, index.step, length->id, lanes};
    if (index_in_bounds(plan->analysis, access, axis) ||
        table_get(&lowering->vouched, key, sizeof key))
        return NULL;
    bool short_axis = !access->tensor || (plan->facts->small && access->tensor->parameter >= 0);
    if (short_axis && fits_i32(lowering, index_operand(access, axis)))
        index = convert_lanes(lowering, index, TYPE_I32);
    return lanes_below(lowering, index, length, lanes);
}

/* Whether each element of the access lies at a constant step from the last one's. */
static bool steps_evenly(const TensorNodes *tensor, const Lanes *indexes, int rank) {
    for (int a = 0; a < rank; a++)
        if (indexes[a].node->kind.lanes > 1 ||
            (indexes[a].step && tensor->strides[a]->code != LOOP_CONSTANT))
            return false;
    return true;
}

static Lanes offset_of(Lowering *lowering, const Tensor *tensor, const TensorNodes *nodes,
                       const Lanes *indexes, int lanes) {
    bool small = lowering->plan->facts->small && tensor->parameter >= 0;
    bool gathers = !steps_evenly(nodes, indexes, tensor->rank);
    ElementType type = small && (lowering->on_gpu || gathers) ? TYPE_I32 : TYPE_I64;
    Lanes offset = uniform(put_integer(lowering->writer, type, 0));
    for (int a = 0; a < tensor->rank; a++) {
        Lanes stride = uniform(put_convert(lowering->writer, nodes->strides[a], type));
        Lanes term = combine_lanes(lowering, LOOP_MULTIPLY,
                                   convert_lanes(lowering, indexes[a], type), stride, lanes);
        offset = combine_lanes(lowering, LOOP_ADD, offset, term, lanes);
    }
    return offset;
}

Address lower_address(Lowering *lowering, const Op *access, const Point *point) {
    Writer *writer = lowering->writer;
    const Tensor *tensor = access->tensor;
    const TensorNodes *nodes = tensor_nodes(lowering, tensor);
    Lanes indexes[MAX_TENSOR_RANK];
    Node *inside = NULL;
    bool varies = false;
    for (int a = 0; a < tensor->rank; a++) {
        indexes[a] = lower_element(lowering, index_operand(access, a), point);
        inside = put_both(
            writer, inside,
            index_inside(lowering, access, a, indexes[a], nodes->extents[a], point->lanes));
        varies = varies || varies_by_lane(indexes[a]);
    }
    /* Lanes past the end of a regular point name the same element as the others. */
    bool needs_mask = varies || !point->regular || access->code != OP_LOAD;
    Address address = {.base = nodes->base,
                       .mask = put_both(writer, needs_mask ? point->mask : NULL, inside)};

    bool gathers = !steps_evenly(nodes, indexes, tensor->rank);
    address.offset = offset_of(lowering, tensor, nodes, indexes, point->lanes);
    int unit = unit_axis(lowering->plan, tensor);
    if (gathers && lowering->plan->facts->guessed_strides && !tensor->scratch && unit >= 0) {
        TensorNodes guess = *nodes;
        guess.strides[unit] = put_i64(writer, 1);
        if (steps_evenly(&guess, indexes, tensor->rank)) {
            address.as_guessed = put_with(writer, LOOP_EQUAL, nodes->strides[unit], 1);
            address.guessed_offset = offset_of(lowering, tensor, &guess, indexes, point->lanes);
            return address;
        }
    }
    int last = tensor->rank - 1;
    int64_t stride;
    if (!lowering->on_gpu && access->code == OP_LOAD && !gathers && last >= 0 &&
        known_integer(nodes->strides[last], &stride) && stride == 1)
        find_field(lowering, access, indexes[last], &address);
    address.likely_consecutive = gathers && !lowering->on_gpu &&
                                 is_mostly_consecutive(lowering->plan, access) &&
                                 varies_by_lane(indexes[unit]);
    return address;
}

static Node *reversed(Writer *writer, Node *vector) {
    if (!vector || vector->kind.lanes == 1)
        return vector;
    int lanes = vector->kind.lanes, picks[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        picks[lane] = lanes - 1 - lane;
    return put_shuffle(writer, vector, vector, lanes, picks);
}

/* Puts lane i at lane i * step, with zeros between, and after them up to a power of two: LLVM
 * takes a mask of any other length apart bit by bit. */
static Node *spaced(Writer *writer, Node *vector, int step) {
    int lanes = vector->kind.lanes, wide = lanes, picks[MAX_LANES];
    while (wide < lanes * step)
        wide *= 2;
    for (int lane = 0; lane < wide; lane++)
        picks[lane] = lane % step || lane >= lanes * step ? lanes : lane / step;
    return put_shuffle(writer, vector, put_constant(writer, vector->kind, 0), wide, picks);
}

static bool has_masks(const Lowering *lowering, const Address *address) {
    return !lowering->on_gpu &&
           cpu_masks(&lowering->plan->target->cpu, element_bytes(address->base->kind.element));
}

/* Whether a masked access to all that lies between the lanes beats a gather or a scatter. */
static bool is_shuffled(const Lowering *lowering, const Address *address, int lanes) {
    int64_t step = address->offset.step;
    return has_masks(lowering, address) && step > 1 && step <= WIDEST_SHUFFLED_STEP &&
           step * lanes <= MAX_LANES;
}

static Node *spaced_mask(Writer *writer, const Address *address, int lanes) {
    Node *mask = address->mask ? address->mask : put_bool(writer, true);
    return spaced(writer, put_splat(writer, mask, lanes), (int)address->offset.step);
}

Node *pointer_to_lane(Writer *writer, const Address *address, int lane) {
    Node *offset = put_with(writer, LOOP_ADD, address->offset.node, lane * address->offset.step);
    int64_t constant;
    /* A GPU's instruction adds a constant for nothing, but not to a sum that may wrap. */
    if (writer->routine->linkage == ROUTINE_KERNEL && offset->code == LOOP_ADD &&
        known_integer(offset->operands[1], &constant) && constant > -SMALL_MARGIN &&
        constant < SMALL_MARGIN)
        return put_offset(writer, put_offset(writer, address->base, offset->operands[0]),
                          offset->operands[1]);
    return put_offset(writer, address->base, offset);
}

static Node *any_lane(Writer *writer, Node *mask) {
    return mask ? put_unary(writer, LOOP_ANY, mask) : NULL;
}

static Node *gather(Lowering *lowering, const Address *address, Node *mask, int lanes) {
    Writer *writer = lowering->writer;
    Node *offsets = spread(lowering, address->offset, lanes);
    if (!address->likely_consecutive)
        return put_gather(writer, address->base, offsets, mask);
    Node *first = put_extract(writer, offsets, 0);
    Node *astray =
        put_binary(writer, LOOP_NOT_EQUAL, offsets, spread(lowering, (Lanes){first, 1}, lanes));
    Node *value = declare_variable(writer, vector_kind(address->base->kind.element, lanes));
    begin_if(writer, any_lane(writer, put_both(writer, astray, mask)));
    put_set(writer, value, put_gather(writer, address->base, offsets, mask));
    begin_else(writer);
    put_set(writer, value, put_load(writer, put_offset(writer, address->base, first), lanes, mask));
    end_block(writer);
    return put_get(writer, value);
}

/* On a GPU, lanes that are strided or start off a boundary are picked from the aligned chunks that
 * hold them. A chunk is read only if it holds a lane that is, so it is in mapped memory. Returns
 * NULL unless that halves the loads. */
static Node *load_in_chunks(Lowering *lowering, const Address *address, int lanes) {
    Writer *writer = lowering->writer;
    Node *rest = address->offset.node, *mask = address->mask, *values[MAX_LANES + 1] = {0};
    Kind kind = vector_kind(address->base->kind.element, lanes);
    int64_t first = 0, step = address->offset.step;
    if (rest->code == LOOP_ADD && known_integer(rest->operands[1], &first))
        rest = rest->operands[0];
    if (step < 1 || step > GPU_VECTOR_BYTES || (step == 1 && first % lanes == 0))
        return NULL;
    int bytes = known_alignment(lowering, put_offset(writer, address->base, rest));
    int each = bytes / element_bytes(kind.element);
    int64_t place = first & (each - 1);
    if (each < 2 || 2 * ((place + (lanes - 1) * step) / each + 1) > lanes)
        return NULL;
    for (int lane = 0, end; lane < lanes; lane = end) {
        int64_t chunk = (place + lane * step) / each;
        Node *wanted = NULL;
        for (end = lane; end < lanes && (place + end * step) / each == chunk; end++) {
            Node *own = mask ? put_extract(writer, mask, end) : NULL;
            wanted = wanted ? put_binary(writer, LOOP_OR, wanted, own) : own;
        }
        Node *start = put_with(writer, LOOP_ADD, rest, first - place + chunk * each);
        Node *loaded = put_load(writer, put_offset(writer, address->base, start), each, wanted);
        if (loaded->code == LOOP_LOAD)
            loaded->count = bytes;
        for (int i = lane; i < end; i++)
            values[i] = put_extract(writer, loaded, (int)((place + i * step) % each));
    }
    Node *value = put_operands(writer, LOOP_VECTOR, kind, values);
    return mask ? put_select(writer, mask, value, put_constant(writer, kind, 0)) : value;
}

/* On a GPU, lanes that are a known step apart share one address. */
static bool shares_address(const Lowering *lowering, const Address *address) {
    return lowering->on_gpu && address->offset.node->kind.lanes == 1;
}

static Node *lane_of(Writer *writer, Node *mask, int lane) {
    return mask ? put_extract(writer, mask, lane) : NULL;
}

static Node *load_each_lane(Writer *writer, const Address *address, int lanes) {
    Node *values[MAX_LANES + 1] = {0};
    for (int lane = 0; lane < lanes; lane++)
        values[lane] = put_load(writer, pointer_to_lane(writer, address, lane), 1,
                                lane_of(writer, address->mask, lane));
    return put_operands(writer, LOOP_VECTOR, vector_kind(address->base->kind.element, lanes),
                        values);
}

static Node *load_lanes(Lowering *lowering, const Address *address, int lanes) {
    Writer *writer = lowering->writer;
    Node *mask = address->mask;
    int64_t step = address->offset.step;
    if (lanes == 1 || !varies_by_lane(address->offset)) {
        Node *value =
            put_load(writer, pointer_to_lane(writer, address, 0), 1, any_lane(writer, mask));
        if (!mask || mask->kind.lanes == 1)
            return value;
        return put_select(writer, mask, value, put_constant(writer, value->kind, 0));
    }
    if (address->has_field && (!mask || mask->kind.lanes == 1))
        return load_field(lowering, address, lanes);
    bool consecutive = step == 1 || step == -1;
    Node *shuffled =
        consecutive || lowering->on_gpu ? NULL : load_by_pattern(writer, address, lanes);
    if (shuffled)
        return shuffled;
    if (mask && !lowering->on_gpu && lowering->plan->target->cpu.least_masked_bytes == 1)
        mask = put_splat(writer, mask, lanes);
    Node *picked = lowering->on_gpu && lowering->plan->target->gpu->reads_chunks
                       ? load_in_chunks(lowering, address, lanes)
                       : NULL;
    if (picked)
        return picked;
    if (step == 1)
        return put_load(writer, pointer_to_lane(writer, address, 0), lanes, mask);
    if (step == -1)
        return reversed(writer, put_load(writer, pointer_to_lane(writer, address, lanes - 1), lanes,
                                         reversed(writer, mask)));
    if (shares_address(lowering, address))
        return load_each_lane(writer, address, lanes);
    if (!is_shuffled(lowering, address, lanes))
        return gather(lowering, address, mask, lanes);
    mask = spaced_mask(writer, address, lanes);
    Node *wide = put_load(writer, pointer_to_lane(writer, address, 0), mask->kind.lanes, mask);
    int picks[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        picks[lane] = lane * (int)step;
    return put_shuffle(writer, wide, wide, lanes, picks);
}

static Address where_guess_is(const Address *address, bool right) {
    return (Address){.base = address->base,
                     .offset = right ? address->guessed_offset : address->offset,
                     .mask = address->mask};
}

static Node *load_by_guess(Lowering *lowering, const Address *address, int lanes) {
    Writer *writer = lowering->writer;
    Address right = where_guess_is(address, true), wrong = where_guess_is(address, false);
    Node *value = declare_variable(writer, vector_kind(address->base->kind.element, lanes));
    begin_if(writer, address->as_guessed);
    put_set(writer, value, put_splat(writer, load_lanes(lowering, &right, lanes), lanes));
    begin_else(writer);
    put_set(writer, value, put_splat(writer, load_lanes(lowering, &wrong, lanes), lanes));
    end_block(writer);
    return put_get(writer, value);
}

Node *load_at(Lowering *lowering, const Address *address, ElementType type, int lanes) {
    Node *value = (address->as_guessed ? load_by_guess : load_lanes)(lowering, address, lanes);
    return type == TYPE_BOOL ? put_with(lowering->writer, LOOP_NOT_EQUAL, value, 0) : value;
}

void store_at(Lowering *lowering, const Address *address, Node *value) {
    Writer *writer = lowering->writer;
    int lanes = value->kind.lanes;
    int64_t step = address->offset.step;
    if (address->as_guessed) {
        Address right = where_guess_is(address, true), wrong = where_guess_is(address, false);
        begin_if(writer, address->as_guessed);
        store_at(lowering, &right, value);
        begin_else(writer);
        store_at(lowering, &wrong, value);
        end_block(writer);
        return;
    }
    value = put_convert(writer, value, memory_type(value->kind.element));
    if (lanes == 1 || step == 1)
        put_store(writer, pointer_to_lane(writer, address, 0), value, address->mask);
    else if (step == -1)
        put_store(writer, pointer_to_lane(writer, address, lanes - 1), reversed(writer, value),
                  reversed(writer, address->mask));
    else if (is_shuffled(lowering, address, lanes))
        put_store(writer, pointer_to_lane(writer, address, 0), spaced(writer, value, (int)step),
                  spaced_mask(writer, address, lanes));
    else if (shares_address(lowering, address))
        for (int lane = 0; lane < lanes; lane++)
            put_store(writer, pointer_to_lane(writer, address, lane),
                      put_extract(writer, value, lane), lane_of(writer, address->mask, lane));
    else
        PUT(writer, LOOP_SCATTER, NO_KIND, address->base, spread(lowering, address->offset, lanes),
            value, address->mask);
}

Node *lower_write(Lowering *lowering, const Op *access, const Point *point) {
    Node *value =
        spread(lowering, lower_element(lowering, operand(access, 0), point), point->lanes);
    Address address = lower_address(lowering, access, point);
    if (access->code == OP_ATOMIC)
        return lower_atomic(lowering, access, point, &address, value);
    store_at(lowering, &address, value);
    return NULL;
}
