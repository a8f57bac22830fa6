/* Small tiles that scale a loop's product. Registers that hold one element share its load, and each
 * iteration loads the next one's, so that the tensor cores never wait for them. */
#include "lower/group/state.h"

Node **load_repeats(const Cursor *cursor, const Value *value) {
    Group *group = cursor->group;
    int repeats = repeated_registers(group->lowering->plan, value->op, cursor->layout);
    Cursor single = *cursor;
    single.lanes = 1;
    Node **values = NEW_ARRAY(group->context, Node *, register_count(cursor->layout));
    EACH_POINT(index, &single) {
        Point point = point_at(&single, offsets_of(single.layout, index));
        values[index] =
            index & repeats ? values[index & ~repeats] : load_tensor(group, value->op, &point);
    }
    return values;
}

Scales declare_scales(Group *group, const Op *loop) {
    Scales scales = {0};
    for (const Op *op = loop->regions[0]->first; op; op = op->next) {
        if (!step_for(group, op)->loaded_ahead)
            continue;
        const ThreadLoop *thread_loop = step_for(group, op)->thread_loop;
        int repeats = repeated_registers(group->lowering->plan, op, &thread_loop->layout);
        int count = register_count(&thread_loop->layout);
        Node **variables = NEW_ARRAY(group->context, Node *, count);
        for (int i = 0; i < count; i++)
            if (register_is_live(&thread_loop->layout, &thread_loop->extents, i))
                variables[i] =
                    i & repeats ? variables[i & ~repeats]
                                : declare_variable(group->writer, scalar_kind(result_of(op)->type));
        PUSH(group->context, scales, ((Scale){op, variables, repeats}));
    }
    return scales;
}

void load_scales(Group *group, const Scales *scales) {
    foresee_scalars(group, scales->items[0].load->parent);
    for (const Scale *scale = scales->items; scale < scales->items + scales->count; scale++) {
        Cursor cursor = cursor_of(group, step_for(group, scale->load)->thread_loop);
        Node **values = load_repeats(&cursor, result_of(scale->load));
        for (int i = 0; i < register_count(cursor.layout); i++)
            if (scale->variables[i] && !(i & scale->repeats))
                put_set(group->writer, scale->variables[i], values[i]);
    }
    forget_elements(group->lowering);
}

void load_next_scales(Group *group) {
    const Scales *scales = group->next_scales;
    if (!scales)
        return;
    const Region *body = scales->items[0].load->parent;
    Node **counter = &group->lowering->scalars[body->arguments.items[0]->id], *present = *counter;
    *counter = group->next_counter;
    load_scales(group, scales);
    *counter = present;
    foresee_scalars(group, body);
    group->next_scales = NULL;
}

void take_scales(Group *group, const Scales *scales) {
    for (const Scale *scale = scales->items; scale < scales->items + scales->count; scale++) {
        int count = register_count(&step_for(group, scale->load)->thread_loop->layout);
        Node **values = group->registers[result_of(scale->load)->id] =
            NEW_ARRAY(group->context, Node *, count);
        for (int i = 0; i < count; i++)
            if (scale->variables[i])
                values[i] = i & scale->repeats ? values[i & ~scale->repeats]
                                               : put_get(group->writer, scale->variables[i]);
    }
}
