/* The subtraction of a softmax's maximum, which prep/exponent.c makes 0 for most rows. */
#include "lower/group/state.h"

/* Whether the select that a rare subtraction takes away gives any of the thread's rows a number. */
static Node *has_shift(const Cursor *cursor, const Op *view) {
    Writer *writer = cursor->group->writer;
    const Value *condition = operand(operand(view, 0)->op, 0);
    Cursor single = *cursor;
    single.lanes = 1;
    Node *any = put_bool(writer, false);
    uint32_t varying = varying_axes(cursor->group->lowering->plan->analysis, result_of(view));
    EACH_POINT(index, &single) {
        if (first_alike(single.layout, varying, index) != index)
            continue;
        Point point = point_at(&single, offsets_of(single.layout, index)), row = point;
        row.mask = inside_shape(&single, offsets_of(single.layout, index), varying);
        for (int axis = 0; axis < operand(view, 0)->shape.rank; axis++)
            row.at[axis] = view->axes[axis] < 0 ? uniform(put_i32(cursor->group, 0))
                                                : point.at[view->axes[axis]];
        any = put_binary(writer, LOOP_OR, any,
                         lower_element(cursor->group->lowering, condition, &row).node);
    }
    return any;
}

Node **subtract_if_needed(const Cursor *cursor, const Op *op) {
    Writer *writer = cursor->group->writer;
    const Value *select = operand(operand(op, 1)->op, 0);
    if (cursor->group->plan->tiles[select->id]) /* then its condition may be gone */
        return evaluate_block(cursor, result_of(op), true);
    Node **values = evaluate_block(cursor, operand(op, 0), false);
    int count = register_count(cursor->layout);
    for (int i = 0; i < count; i++)
        values[i] = values[i] ? put_variable(writer, values[i]) : NULL;
    begin_if(writer, has_shift(cursor, operand(op, 1)->op));
    Node **shifts = evaluate_block(cursor, operand(op, 1), false);
    for (int i = 0; i < count; i++)
        if (values[i])
            put_set(writer, values[i],
                    lower_binary(cursor->group->lowering, OP_SUBTRACT, put_get(writer, values[i]),
                                 shifts[i]));
    end_block(writer);
    forget_elements(cursor->group->lowering);
    for (int i = 0; i < count; i++)
        values[i] = values[i] ? put_get(writer, values[i]) : NULL;
    return values;
}
