#include "schedule/whole_products.h"

#include "prep/rewrite.h"

enum { USUAL_TILE = 128, DEEPEST_RESIDENT = 640 };

bool is_wide_along(const Op *op, int axis) {
    if (!is_matrix_product(op) || has_taps(op))
        return false;
    const Shape *shape = &result_of(op)->shape;
    int64_t length = shape->axes[axis].length;
    return length > LONGEST_TILE || (known_elements(shape) > USUAL_TILE * USUAL_TILE &&
                                     length > (axis_role(op, axis) == ROLE_BATCH ? 1 : USUAL_TILE));
}

bool is_wide_product(const Op *op) {
    for (int axis = 0; op->code == OP_MMA && axis < result_of(op)->shape.rank; axis++)
        if (is_wide_along(op, axis))
            return true;
    return false;
}

/* A CPU takes any depth well. A wide result leaves it too few rows for each pass over the weights.
 */
bool may_tile_products(const Scheduler *scheduler, const Op *program) {
    bool suits = scheduler->target->gpu;
    EACH_OP(op, program->regions[0])
        suits |= is_wide_product(op) && is_float(result_of(op)->type);
    return suits && !scheduler->options->precise && program->binding == BIND_NONE;
}

/* A factor that stays while a loop runs, such as attention's queries, needs no stages. */
bool is_deep_product(const Op *op) {
    if (!is_matrix_product(op) || has_taps(op))
        return false;
    bool resident = false;
    for (int side = 0; side < 2; side++)
        resident |= !defined_within(behind_views(operand(op, side), NULL), op->parent);
    return operand(op, 0)->shape.axes[result_of(op)->shape.rank].length >
           (resident ? DEEPEST_RESIDENT : LONGEST_TILE);
}
