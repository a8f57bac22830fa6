/* Loads a product's scales ahead of the product, on a GPU's matrix units.
 *
 *     acc += (A[m, k] @ B[n, k].T) * ScaleA[m, block, None] * ScaleB[n // 128, block]
 *
 * They then arrive while the unit works, and each part of its result can be scaled and added as
 * soon as it is there, so that registers never hold the whole of it beside the sums. */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/units.h"

static bool has_marked_operand(const Op *op, const bool *marked) {
    for (int i = 0; i < op->operands.count; i++)
        if (marked[operand(op, i)->id])
            return true;
    return false;
}

/* By Value.id, what is made from a product; NULL unless all that follows it in its loop works
 * element by element, and some of that loads. */
static bool *find_followers(const Scheduler *scheduler, const Op *mma) {
    if (!is_matrix_product(mma) || mma->parent->owner->code != OP_FOR ||
        !is_number(operand(mma, 2), 0) || !fastest_unit(scheduler->target->gpu, mma))
        return NULL;
    bool *follows =
        NEW_ARRAY(scheduler->builder.context, bool, scheduler->builder.function->value_count);
    bool loads = false;
    follows[result_of(mma)->id] = true;
    for (const Op *op = mma->next; op->code != OP_YIELD; op = op->next) {
        if (!opcode_has(op->code, ELEMENTWISE) && op->code != OP_VIEW && op->code != OP_LOAD)
            return NULL;
        follows[result_of(op)->id] = has_marked_operand(op, follows);
        loads |= op->code == OP_LOAD && !follows[result_of(op)->id];
    }
    return loads ? follows : NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a product's scales loaded ahead of it"};
    offered[1] = (Alternative){.description = "with them loaded after it"};
    EACH_OP(op, program->regions[0])
        if (!scheduler->options->precise && find_followers(scheduler, op))
            return true;
    return false;
}

static void apply(Scheduler *scheduler, Op *program) {
    Region *body = program->regions[0];
    for (Op *mma = body->first; mma; mma = walk_next(body, mma)) {
        const bool *follows = find_followers(scheduler, mma);
        if (!follows)
            continue;
        stand_before(&scheduler->builder, mma);
        for (Op *op = mma->next, *next; op->code != OP_YIELD; op = next) {
            next = op->next;
            if (follows[result_of(op)->id])
                continue;
            remove_op(op);
            insert_op(&scheduler->builder, op);
        }
    }
}

const Rewrite load_scales_early = {.name = "early-scales", .offer = offer, .apply = apply};
