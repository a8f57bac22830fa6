#include "schedule/units.h"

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
        return is_widened(factor) && operand(factor->op, 0)->type == type;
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
