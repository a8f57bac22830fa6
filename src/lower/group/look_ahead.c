/* In a loop that adds parts, a warpgroup's next part can only start once it has added the last, and
 * the matrix units stand idle if that takes longer than the other warpgroup's part. So nothing else
 * may lie between the two. While an iteration's last part runs, the threads test whether the next
 * stage is full, and work out its descriptors. */
#include "lower/group/state.h"

static bool is_in_ring(const Group *group, const Factor *factor, const Op *loop) {
    const Factor *original = group->plan->factors.items[factor->id];
    return original->feed == FEED_BULK && original->place->parent->owner == loop;
}

static const Factor *ring_leader(const Group *group, const Op *loop) {
    Factor *const *factor = group->plan->factors.items;
    while (!is_in_ring(group, *factor, loop))
        factor++;
    return *factor;
}

static void describe_stage(Group *group, const Op *loop, Node *slot) {
    for (const Op *op = loop->regions[0]->first; op; op = op->next) {
        const GroupMma *contraction = step_for(group, op)->contraction;
        for (int side = 0; contraction && side < 2; side++) {
            const Factor *factor = &contraction->factors[side];
            if (!is_in_ring(group, factor, loop))
                continue;
            Node **variable = &group->descriptors[2 * op->id + side];
            if (!*variable)
                *variable = declare_variable(group->writer, scalar_kind(TYPE_U64));
            put_set(group->writer, *variable,
                    describe_factor(group, op, side, stage_pointer(group, factor->buffer, slot)));
        }
    }
}

void begin_looking_ahead(Group *group, const Op *loop) {
    Ring *ring = &group->rings[ring_leader(group, loop)->id];
    ring->arrived = put_variable(group->writer, put_i32(group, 0));
    group->descriptors =
        NEW_ARRAY(group->context, Node *, 2 * group->lowering->plan->function->op_count);
    describe_stage(group, loop, put_get(group->writer, ring->slot));
}

void look_ahead(Group *group, const Op *loop, Nodes *awaited) {
    const Factor *leader = ring_leader(group, loop);
    Node *full;
    describe_stage(group, loop, peek_at_ring(group, leader, &full));
    put_set(group->writer, group->rings[leader->id].arrived, full);
    for (int i = 0; i < 2 * group->lowering->plan->function->op_count; i++)
        if (group->descriptors[i])
            PUSH(group->context, *awaited, group->descriptors[i]);
}

void end_looking_ahead(Group *group) {
    for (int i = 0; i < group->plan->factors.count; i++)
        group->rings[i].arrived = NULL;
    group->descriptors = NULL;
}
