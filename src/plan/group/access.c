/* What the group planner needs to know of tensor accesses. */
#include "plan/group/planner.h"

enum { MAX_BOX_LENGTH = 256, MAX_BOX_STEP = 8, SEARCH_DEPTH = 12 };

static bool may_conflict(const Planner *planner, const Op *write, const Op *other) {
    Analysis *analysis = planner->plan->analysis;
    if (write->tensor != other->tensor &&
        tensor_overlap(analysis, write->tensor, other->tensor) == OVERLAP_NONE)
        return false;
    if (write->tensor == other->tensor && is_blind(planner->plan, write) &&
        is_blind(planner->plan, other) && write->combiner == other->combiner)
        return false;
    return (write != other && !is_update(analysis, other, write)) ||
           repeating_loop(planner->body, write);
}

void classify_accesses(Planner *planner) {
    EACH_OP(op, planner->body) {
        if (is_access(op))
            step_of(planner, op)->chunk_axis =
                why_not_chunks(planner->plan, op) ? NO_AXIS : contiguous_axis(planner->plan, op);
    }
    EACH_OP(write, planner->body) {
        if (!opcode_has(write->code, WRITES_MEMORY))
            continue;
        EACH_OP(other, planner->body) {
            if (is_access(other) && may_conflict(planner, write, other))
                step_of(planner, write)->ordered = step_of(planner, other)->ordered = true;
        }
    }
}

bool has_foreseeable_indexes(const Planner *planner, const Op *access) {
    for (int i = first_index(access); i < access->operands.count; i++)
        if (!planner->group->foreseeable[operand(access, i)->id])
            return false;
    return true;
}

bool is_steady_load(const Planner *planner, const Value *value) {
    return defined_by(value, OP_LOAD) && !step_of(planner, value->op)->ordered;
}

static bool moves_with(const Value *value, const Value *counter, int depth) {
    if (value == counter || depth > SEARCH_DEPTH)
        return value == counter;
    const Op *op = value->op;
    if (!op) {
        const Op *loop = value->region->owner;
        return loop && value->index < loop->counters.count &&
               moves_with(operand(loop, 2 * value->index), counter, depth + 1);
    }
    bool affine = op->code == OP_ADD || op->code == OP_SUBTRACT || op->code == OP_MULTIPLY ||
                  op->code == OP_VIEW;
    for (int i = 0; affine && i < op->operands.count; i++)
        if (moves_with(operand(op, i), counter, depth + 1))
            return true;
    return false;
}

/* Whether an inner loop slides the program's own tile on, one element at a time. */
static bool slides(const Planner *planner, const Op *load, const Value *index) {
    bool tiled = false, stepped = false;
    for (int i = 0; i < planner->loop->counters.count; i++)
        tiled |= planner->loop->counters.items[i].span &&
                 moves_with(index, planner->body->arguments.items[i], 0);
    for (const Region *region = load->parent; region != planner->body;
         region = region->owner->parent)
        stepped |= region->owner->code == OP_FOR && !region->owner->counters.items[0].span &&
                   moves_with(index, region->arguments.items[0], 0);
    return tiled && stepped;
}

bool loads_afresh(const Planner *planner, const Op *load) {
    for (int index = 0; index < load->operands.count; index++)
        if (slides(planner, load, operand(load, index)))
            return false;
    for (const Region *region = load->parent; region->owner; region = region->owner->parent) {
        for (int i = 0; i < region->owner->counters.count; i++) {
            bool moves = expected_trips(planner->plan, region->owner, i) <= 1;
            for (int index = 0; index < load->operands.count; index++)
                moves |= moves_with(operand(load, index), region->arguments.items[i], 0);
            if (!moves)
                return false;
        }
    }
    return true;
}

const char *why_not_chunks(const Plan *plan, const Op *access) {
    const Tensor *tensor = access->tensor;
    int axis = contiguous_axis(plan, access), unit = unit_axis(plan, tensor);
    if (axis == NO_AXIS || unit < 0)
        return "no axis of the tile is contiguous in memory";
    if (!has_aligned_rows(plan, tensor))
        return "the tensor's address or strides are not multiples of 16 bytes";
    for (int i = 0; i < tensor->rank; i++) {
        int64_t slope;
        const Value *index = index_operand(access, i);
        if (!slope_along(plan->analysis, index, axis, &slope) || slope != (i == unit))
            return "no axis of the tile is contiguous in memory";
    }
    if (!starts_vectors(plan, access, axis, CHUNK_BYTES / element_bytes(tensor->type)))
        return "its rows may not start at multiples of 16 bytes";
    return NULL;
}

enum { LEAST_PAGE = 8 /* rows, after which a swizzle repeats */, MOST_PAGES = 16 };

/* An axis of a tile that is cut into pages, or NO_AXIS. */
typedef struct {
    int axis;
    int64_t length;
} Page;

static bool slope_in_page(const Plan *plan, const Value *index, int axis, Page page,
                          int64_t *slope) {
    return axis == page.axis ? slope_in_runs(plan, index, axis, page.length, slope)
                             : slope_along(plan->analysis, index, axis, slope);
}

/* The one axis of the tile that an index counts along, NO_AXIS if it is the same throughout, or
 * MAX_RANK if it is neither. */
static int counted_axis(const Plan *plan, const Value *index, Page page) {
    int found = NO_AXIS;
    for (int axis = 0; axis < index->shape.rank; axis++) {
        int64_t slope;
        if (axis_limit(plan, index->shape.axes[axis]) == 1)
            continue;
        if (!slope_in_page(plan, index, axis, page, &slope) || slope < 0 || slope > MAX_BOX_STEP ||
            (slope && found != NO_AXIS))
            return MAX_RANK;
        if (slope)
            found = axis;
    }
    return found;
}

/* Adds the tensor's axes that count along `tile_axis`, and returns how many there are. */
static int add_box_axes(const Plan *plan, const Op *access, int tile_axis, int64_t length,
                        Page page, Box *box) {
    int before = box->rank;
    for (int i = 0; i < access->tensor->rank; i++) {
        if (counted_axis(plan, index_operand(access, i), page) != tile_axis)
            continue;
        box->tensor_axes[box->rank] = i;
        box->tile_axes[box->rank] = tile_axis;
        int64_t step = 1;
        if (tile_axis != NO_AXIS)
            slope_in_page(plan, index_operand(access, i), tile_axis, page, &step);
        box->steps[box->rank] = (int)step;
        box->lengths[box->rank++] = (int)smaller(length, MAX_BOX_LENGTH + 1);
    }
    return box->rank - before;
}

static bool has_short_axes(const Plan *plan, const Tensor *tensor) {
    for (int axis = 0; tensor->scratch && axis < tensor->rank; axis++)
        if (range_of(plan->analysis, operand(tensor->scratch, axis)).high > SMALL_LIMIT)
            return false;
    return plan->facts->small;
}

static const char *why_not_box_in_page(const Plan *plan, const Op *access, const Format *format,
                                       int whole, Page page, Box *box) {
    const char *reason = why_not_chunks(plan, access);
    if (reason)
        return reason;
    if (!has_short_axes(plan, access->tensor) || access->tensor->rank > MAX_BOX_RANK)
        return "the copy engine takes tensors of at most 5 axes, with 32-bit offsets";
    if (contiguous_axis(plan, access) != format->inner)
        return "the instruction wants another axis contiguous";
    Extents extents = extents_of(plan, accessed_shape(access));
    *box = (Box){0};
    bool one_each = add_box_axes(plan, access, format->inner, format->width, page, box) == 1;
    for (int axis = extents.rank - 1; axis >= 0; axis--)
        if (axis != format->inner && larger(format->extents.at[axis], extents.at[axis]) > 1)
            one_each &= add_box_axes(plan, access, axis,
                                     axis == page.axis ? page.length : format->extents.at[axis],
                                     page, box) == 1;
    const char *const scattered = "its elements are not one box of the tensor";
    if (!one_each)
        return scattered;
    int outermost = box->tile_axes[box->rank - 1];
    if (outermost != format->inner && outermost != whole && outermost != page.axis)
        box->lengths[box->rank - 1] = (int)smaller(extents.at[outermost], MAX_BOX_LENGTH + 1);
    add_box_axes(plan, access, NO_AXIS, 1, page, box);
    if (box->rank != access->tensor->rank)
        return scattered;
    for (int i = 0; i < box->rank; i++) {
        if (box->steps[i] > 1 && (access->code != OP_LOAD || box->tile_axes[i] == whole))
            return scattered;
        if (box->lengths[i] * box->steps[i] > MAX_BOX_LENGTH)
            return "a side of the tile is longer than 256";
    }
    return NULL;
}

const char *why_not_box(const Plan *plan, const Op *access, const Format *format, int whole,
                        Box *box) {
    const char *reason = why_not_box_in_page(plan, access, format, whole, (Page){NO_AXIS, 0}, box);
    int axis = 0;
    while (axis < format->extents.rank && (axis == format->inner || format->extents.at[axis] <= 1))
        axis++;
    if (!reason || access->code != OP_LOAD || axis == format->extents.rank)
        return reason;
    int64_t length = format->extents.at[axis];
    for (Page page = {axis, smaller(length & -length, MAX_BOX_LENGTH)};
         page.length >= LEAST_PAGE && length / page.length <= MOST_PAGES; page.length /= 2) {
        if (why_not_box_in_page(plan, access, format, whole, page, box))
            continue;
        box->pages = (int)(length / page.length);
        box->page_axis = axis;
        return NULL;
    }
    return reason;
}
