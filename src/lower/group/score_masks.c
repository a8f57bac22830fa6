/* The branch that masks a softmax's scores, in the few tiles that need it
 * (plan/group/score_masks.c).
 */
#include "lower/group/state.h"

#include <math.h>

enum { FAILS_GUARD = 1, IS_SHORT = 2 };

/* The result comes through a shuffle, or the assembler would work it out after the product, where
 * the other warpgroup waits for it. */
ScoreMasks find_score_masks(Group *group, const Op *loop, Node *length) {
    Writer *writer = group->writer;
    const GroupStep *step = step_for(group, loop);
    Node *fails = put_bool(writer, false), *zero = put_i32(group, 0);
    foresee_scalars(group, loop->regions[0]);
    for (int i = 0; i < step->guards.count; i++)
        fails = put_binary(writer, LOOP_OR, fails, guard_fails(group, &step->guards.items[i]));
    Node *is_full = put_binary(writer, LOOP_EQUAL, length,
                               group->lowering->lengths[loop->counters.items[0].span->id]);
    Node *needed =
        put_binary(writer, LOOP_OR, put_select(writer, fails, put_i32(group, FAILS_GUARD), zero),
                   put_select(writer, is_full, zero, put_i32(group, IS_SHORT)));
    return (ScoreMasks){length, PUT(writer, LOOP_WARP_READ, needed->kind, needed, zero)};
}

static void apply_guards(const Cursor *cursor, const Value *scores, Node *const *variables) {
    Group *group = cursor->group;
    group->granted = false;
    forget_elements(group->lowering);
    Node **masked = evaluate_block(cursor, scores, false);
    for (int i = 0; i < register_count(cursor->layout); i++)
        if (variables[i])
            put_set(group->writer, variables[i], masked[i]);
    group->granted = true;
    forget_elements(group->lowering);
}

static void mask_padding(Cursor cursor, const Span *span, Node *length, Node *const *variables) {
    Writer *writer = cursor.group->writer;
    Node **taken = &cursor.group->lowering->lengths[span->id], *full = *taken;
    *taken = length;
    cursor.lanes = 1;
    cursor.from_end = true;
    EACH_POINT(i, &cursor) {
        Node *inside =
            inside_shape(&cursor, offsets_of(cursor.layout, i), span_axes(cursor.shape, span));
        if (inside && variables[i])
            put_set(writer, variables[i],
                    put_select(writer, inside, put_get(writer, variables[i]),
                               put_float(writer, variables[i]->kind.element, -INFINITY)));
    }
    *taken = full;
}

static void begin_if_needed(Writer *writer, ScoreMasks masks, int kinds) {
    begin_if(writer,
             put_with(writer, LOOP_NOT_EQUAL, put_with(writer, LOOP_AND, masks.needed, kinds), 0));
}

void mask_scores(Group *group, const Op *loop, ScoreMasks masks) {
    Writer *writer = group->writer;
    const GroupStep *step = step_for(group, loop);
    Cursor cursor = cursor_of(group, step_for(group, step->deferred.leader)->thread_loop);
    Node **product = group->registers[result_of(step->deferred.leader)->id];
    int count = register_count(cursor.layout);
    Node **variables = NEW_ARRAY(group->context, Node *, count);
    for (int i = 0; i < count; i++)
        variables[i] = product[i] ? put_variable(writer, product[i]) : NULL;
    begin_if(writer, put_with(writer, LOOP_NOT_EQUAL, masks.needed, 0));
    begin_if_needed(writer, masks, FAILS_GUARD);
    apply_guards(&cursor, step->speculation.scores, variables);
    end_block(writer);
    begin_if_needed(writer, masks, IS_SHORT);
    mask_padding(cursor, loop->counters.items[0].span, masks.length, variables);
    end_blocks(group, 2);
    for (int i = 0; i < count; i++)
        product[i] = variables[i] ? put_get(writer, variables[i]) : NULL;
}
