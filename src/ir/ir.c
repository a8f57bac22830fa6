#include "ir/ir.h"

#include "base/integer.h"

static const struct {
    const char *text;
    int operands;
    int traits;
} opcodes[] = {
#define OP(name, text, operands, traits) {text, operands, traits},
#include "ir/ops.def"
#undef OP
};

const char *opcode_text(Opcode code) {
    return opcodes[code].text;
}

int opcode_operands(Opcode code) {
    return opcodes[code].operands;
}

bool opcode_has(Opcode code, Trait traits) {
    return (opcodes[code].traits & (int)traits) != 0;
}

bool opcode_uses(Opcode code, Attribute attributes) {
    static const Attribute used[COUNT_OF(opcodes)] = {
        [OP_CONSTANT] = ATTRIBUTE_BITS,
        [OP_ARRAY] = ATTRIBUTE_DATA,
        [OP_DIMENSION] = ATTRIBUTE_INDEX,
        [OP_SCALAR] = ATTRIBUTE_INDEX,
        [OP_EXTENT] = ATTRIBUTE_TENSOR | ATTRIBUTE_INDEX,
        [OP_LENGTH] = ATTRIBUTE_SPAN,
        [OP_PICKED] = ATTRIBUTE_INDEX,
        [OP_VIEW] = ATTRIBUTE_AXES,
        [OP_CONCATENATE] = ATTRIBUTE_INDEX,
        [OP_REDUCE] = ATTRIBUTE_REDUCED | ATTRIBUTE_COMBINER,
        [OP_ARG_REDUCE] = ATTRIBUTE_REDUCED | ATTRIBUTE_COMBINER,
        [OP_SCAN] = ATTRIBUTE_INDEX,
        [OP_SORT] = ATTRIBUTE_INDEX,
        [OP_ARG_SORT] = ATTRIBUTE_INDEX,
        [OP_SCRATCH] = ATTRIBUTE_TENSOR,
        [OP_LOAD] = ATTRIBUTE_TENSOR,
        [OP_STORE] = ATTRIBUTE_TENSOR,
        [OP_ATOMIC] = ATTRIBUTE_TENSOR | ATTRIBUTE_COMBINER,
        [OP_PARALLEL] = ATTRIBUTE_COUNTERS | ATTRIBUTE_BINDING,
        [OP_FOR] = ATTRIBUTE_COUNTERS,
        [OP_PRINT] = ATTRIBUTE_TEXT,
    };
    return (used[code] & attributes) != 0;
}

Opcode extent_opcode(ExtentKind kind) {
    static const Opcode codes[] = {
        [EXTENT_ADD] = OP_ADD,
        [EXTENT_SUBTRACT] = OP_SUBTRACT,
        [EXTENT_MULTIPLY] = OP_MULTIPLY,
        [EXTENT_FLOOR_DIVIDE] = OP_FLOOR_DIVIDE,
        [EXTENT_CEIL_DIVIDE] = OP_CEIL_DIVIDE,
        [EXTENT_MODULO] = OP_MODULO,
        [EXTENT_POWER] = OP_POWER,
        [EXTENT_SHIFT_LEFT] = OP_SHIFT_LEFT,
        [EXTENT_SHIFT_RIGHT] = OP_SHIFT_RIGHT,
        [EXTENT_MINIMUM] = OP_MINIMUM,
        [EXTENT_MAXIMUM] = OP_MAXIMUM,
    };
    return codes[kind];
}

int opcode_regions(Opcode code) {
    if (code == OP_IF)
        return 2;
    return code == OP_PARALLEL || code == OP_FOR || code == OP_WHILE || code == OP_SCAN;
}

bool same_shape(const Shape *a, const Shape *b) {
    if (a->rank != b->rank)
        return false;
    for (int axis = 0; axis < a->rank; axis++)
        if (!same_axis(a->axes[axis], b->axes[axis]))
            return false;
    return true;
}

int64_t known_elements(const Shape *shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        if (!shape->axes[axis].span)
            count = saturating_product(count, shape->axes[axis].length);
    return count;
}

const Shape *accessed_shape(const Op *op) {
    if (op->code == OP_LOAD || op->code == OP_TAKE)
        return &result_of(op)->shape;
    return &operand(op, first_index(op) - 1)->shape;
}

bool region_within(const Region *inner, const Region *outer) {
    while (inner && inner != outer)
        inner = inner->owner ? inner->owner->parent : NULL;
    return inner != NULL;
}

Op *enclosing_program(const Op *op) {
    Op *owner = op->parent->owner;
    while (owner && owner->code != OP_PARALLEL)
        owner = owner->parent->owner;
    return owner;
}

uint32_t span_axes(const Shape *shape, const Span *span) {
    uint32_t axes = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        axes |= (uint32_t)(shape->axes[axis].span == span) << axis;
    return axes;
}

bool any_marked(const bool *marks, const Op *op, int operands) {
    for (int i = 0; i < operands; i++)
        if (marks[operand(op, i)->id])
            return true;
    return false;
}

bool has_tile(const Values *values) {
    for (int i = 0; i < values->count; i++)
        if (!is_scalar(values->items[i]))
            return true;
    return false;
}

bool same_place(const Op *a, const Op *b) {
    for (int axis = 0; a->tensor == b->tensor && axis < a->tensor->rank; axis++)
        if (index_operand(a, axis) != index_operand(b, axis))
            return false;
    return a->tensor == b->tensor;
}

static Op *first_inside(const Op *op, int from_region) {
    for (int i = from_region; i < 2; i++)
        if (op->regions[i] && op->regions[i]->first)
            return op->regions[i]->first;
    return NULL;
}

Op *walk_next(const Region *root, const Op *op) {
    Op *inside = first_inside(op, 0);
    while (!inside && !op->next) {
        const Region *region = op->parent;
        if (region == root)
            return NULL;
        op = region->owner;
        inside = region == op->regions[0] ? first_inside(op, 1) : NULL;
    }
    return inside ? inside : op->next;
}

bool is_constant(const Value *value, Bits *bits) {
    while (defined_by(value, OP_VIEW) || defined_by(value, OP_RESHAPE))
        value = operand(value->op, 0);
    if (!defined_by(value, OP_CONSTANT))
        return false;
    *bits = value->op->bits;
    return true;
}

const Op *scan_combiner(const Op *scan) {
    const Region *region = scan->regions[0];
    const Op *op = region->first;
    bool plain = scan->operands.count == 1 && op->next == region->last &&
                 (op->code == OP_ADD || op->code == OP_MINIMUM || op->code == OP_MAXIMUM) &&
                 operand(region->last, 0) == result_of(op) && operand(op, 0) != operand(op, 1) &&
                 operand(op, 0)->region == region && operand(op, 1)->region == region;
    return plain ? op : NULL;
}
