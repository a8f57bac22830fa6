/* Keeps in registers a sum of products that the kernel keeps in a tensor, on a GPU.
 *
 *     C[m, n] = 0                               acc = 0
 *     for k in tiles(K):               to       for k in tiles(K):
 *         C[m, n] += A[m, k] @ B[k, n]              acc += A[m, k] @ B[k, n]
 *                                               C[m, n] = acc
 */
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "prep/stored_sums.h"
#include "schedule/conflicts.h"
#include "schedule/work.h"

static const Op *load_of(Update update) {
    return operand(update.loaded.op, update.loaded.index)->op;
}

/* Whether an operation, or one in it, may touch what the update does, and is not part of that. */
static bool meets(const Scheduler *scheduler, const Op *op, Update update) {
    for (int side = 0; side < 2 && op->regions[side]; side++)
        for (const Op *inner = op->regions[side]->first; inner; inner = inner->next)
            if (meets(scheduler, inner, update))
                return true;
    return is_access(op) && op != update.store && op != load_of(update) &&
           may_overlap(scheduler, op->tensor, update.store->tensor);
}

/* Where nothing is summed, the place could be another program's. Storing back what it holds does no
 * harm if no program sums anything then, and none writes any other place of the tensor. */
static bool may_always_store(const Scheduler *scheduler, const Op *store, const Op *program) {
    for (const Op *loop = store->parent->owner; loop != program; loop = loop->parent->owner)
        if (loop->code != OP_FOR || !is_number(operand(loop->regions[0]->last, 0), 1) ||
            !is_launch_value(operand(loop, 0)) || !is_launch_value(operand(loop, 1)))
            return false;
    EACH_OP(op, program->regions[0])
        if (op != store && opcode_has(op->code, WRITES_MEMORY) &&
            may_overlap(scheduler, op->tensor, store->tensor) &&
            (op->code != OP_STORE || op->parent->owner != program || !same_place(op, store)))
            return false;
    return true;
}

/* Returns the loop, which stands directly in the program; or NULL. */
static Op *find_stored_product(const Scheduler *scheduler, const Op *program, Updates *updates) {
    for (Op *loop = program->regions[0]->first; loop; loop = loop->next) {
        const Region *body = loop->regions[0];
        for (Op *op = loop->code == OP_FOR ? body->first : NULL; op; op = walk_next(body, op)) {
            const Op *step = op->code == OP_STORE ? behind_views(operand(op, 0), NULL)->op : NULL;
            if (!step || !is_matrix_product(step) || !may_always_store(scheduler, op, program))
                continue;
            *updates = find_stored_sum(scheduler->builder.context, scheduler->builder.function,
                                       scheduler->facts, loop, op);
            if (updates->count == 1 && !meets(scheduler, loop, updates->items[0]))
                return loop;
        }
    }
    return NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with its sums stored once, after their loop"};
    offered[1] = (Alternative){.description = "with them stored in each iteration"};
    return scheduler->target->gpu && find_stored_product(scheduler, program, &(Updates){0});
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Updates updates;
    Op *loop = find_stored_product(scheduler, program, &updates);
    REQUIRE(builder->context, loop);
    Op *store = updates.items[0].store, *earlier = loop->previous;
    while (earlier && !meets(scheduler, earlier, updates.items[0]))
        earlier = earlier->previous;
    carry_stored_sum(builder, loop, &updates);
    if (earlier && earlier->code == OP_STORE && same_place(earlier, store) &&
        same_shape(&operand(earlier, 0)->shape, accessed_shape(store))) {
        loop->operands.items[loop->operands.count - 1] = operand(earlier, 0);
        remove_op(earlier);
    }
    store->operands.items[0] = loop->results.items[loop->results.count - 1];
    remove_op(store);
    stand_before(builder, loop->next);
    insert_op(builder, store);
}

const Rewrite carry_stored_products = {
    .name = "stored-products", .for_speed = true, .offer = offer, .apply = apply};
