#include "schedule/units.h"

#include "prep/rewrite.h"

enum { SEARCH_DEPTH = 12 };

/* From a narrow float, or from a byte to a signed integer that holds it. */
static bool is_widened(const Value *value) {
    if (!defined_by(value, OP_CONVERT))
        return false;
    ElementType from = operand(value->op, 0)->type;
    return is_float(value->type) ? is_narrow_float(from)
                                 : (from == TYPE_I8 || from == TYPE_U8) && is_signed(value->type) &&
                                       element_bytes(value->type) > 1;
}

/* A unit of f32 ignores the last 13 bits of a factor, so they must be known to be zero. */
static bool takes_factor(const MatrixUnit *unit, ElementType type, const Value *factor) {
    factor = behind_views(factor, NULL);
    if (unit->left != unit->right)
        return is_widened(factor) && operand(factor->op, 0)->type == type &&
               (is_integer(type) || factor->type == TYPE_F16);
    return factor->type == type &&
           (type != TYPE_F32 || defined_by(factor, OP_TF32) || is_widened(factor));
}

const MatrixUnit *fastest_unit(const Gpu *gpu, const Op *op) {
    for (int i = 0; gpu && op->code == OP_MMA && i < gpu->units.count; i++) {
        const MatrixUnit *unit = &gpu->units.items[i];
        if (unit->sum == result_of(op)->type && takes_factor(unit, unit->left, operand(op, 0)) &&
            takes_factor(unit, unit->right, operand(op, 1)))
            return unit;
    }
    return NULL;
}

bool unit_skips(const MatrixUnit *unit, const Value *value) {
    return unit &&
           (defined_by(value, OP_TF32) || (unit->left != unit->right && value->type != unit->left &&
                                           value->type != unit->right && is_widened(value)));
}

const Value *factor_source(const MatrixUnit *unit, const Op *mma, int side, int *depth) {
    int axes[MAX_RANK];
    const Value *source = behind_views(operand(mma, side), axes);
    *depth = axes[result_of(mma)->shape.rank];
    if (*depth != NO_AXIS && unit_skips(unit, source)) {
        source = behind_views(operand(source->op, 0), axes);
        *depth = axes[*depth];
    }
    return source;
}

Value *source_of_views(const Value *value, const int *beyond, int *places) {
    int axes[MAX_RANK];
    const Value *source = behind_views(value, axes);
    for (int a = 0; a < source->shape.rank; a++)
        places[a] = NO_AXIS;
    for (int a = 0; a < value->shape.rank; a++)
        if (axes[a] != NO_AXIS && !(beyond && is_unit_axis(value->shape.axes[a])))
            places[axes[a]] = beyond ? beyond[a] : a;
    return (Value *)source;
}

/* Whether an index is a multiple of `multiple`, but for the one iota that it may add. */
static bool is_aligned(const Value *index, int64_t multiple, const Axis *own, const Value **iota,
                       int depth) {
    Bits bits;
    index = behind_views(index, NULL);
    const Op *op = index->op, *loop = op ? NULL : index->region->owner;
    if (is_constant(index, &bits))
        return (int64_t)bits % multiple == 0;
    if (depth > SEARCH_DEPTH || (!op && index->index >= loop->counters.count))
        return false;
    if (!op) {
        Counter counter = loop->counters.items[index->index];
        if (own && counter.span && !counter.span->size && counter.span != own->span)
            return false;
        return (counter.span ? counter.span->size : counter.step) % multiple == 0 &&
               is_aligned(operand(loop, 2 * index->index), multiple, own, iota, depth + 1);
    }
    if (op->code == OP_IOTA && !*iota) {
        *iota = index;
        return true;
    }
    if (op->code == OP_MULTIPLY && is_scalar(index))
        return is_aligned(operand(op, 0), multiple, own, iota, depth + 1) ||
               is_aligned(operand(op, 1), multiple, own, iota, depth + 1);
    return op->code == OP_ADD && is_aligned(operand(op, 0), multiple, own, iota, depth + 1) &&
           is_aligned(operand(op, 1), multiple, own, iota, depth + 1);
}

int aligned_run(const Value *index, int64_t multiple, const Axis *own) {
    const Value *iota = NULL;
    uint32_t axes = long_axes(index);
    return axes && is_aligned(index, multiple, own, &iota, 0) && iota ? __builtin_ctz(axes)
                                                                      : NO_AXIS;
}
