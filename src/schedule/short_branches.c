/* A scalar loop whose values change under a branch cannot take a tile of iterations. On a GPU both
 * sides of a short branch are computed ahead of it, and only its stores stay:
 *
 *     if X[n] < 0:                  to        total += where(X[n] < 0, X[n] * G[n], 0)
 *         total += X[n] * G[n]
 *
 * That loads what the kernel would not, which is safe at any index. */
#include "ir/dead_code.h"
#include "prep/loop_edits.h"
#include "prep/passes.h"
#include "prep/sums.h"
#include "schedule/split.h"

enum { MOST_OPERATIONS = 32 };

static bool is_short_branch(const Op *branch, const Op *loop) {
    int operations = 0;
    if (branch->code != OP_IF || !branch->results.count || has_tile(&branch->results))
        return false;
    for (int side = 0; side < 2; side++) {
        for (const Op *op = branch->regions[side]->first; op->next; op = op->next) {
            bool fits = op->code == OP_STORE
                            ? stores_apart(op, loop)
                            : op->code == OP_LOAD || opcode_has(op->code, ELEMENTWISE);
            if (!fits || ++operations > MOST_OPERATIONS)
                return false;
        }
    }
    return true;
}

/* The first that stands directly in a loop over a range. */
static Op *find_branch(const Op *program) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        const Op *loop = op->parent->owner;
        if (loop->code == OP_FOR && loop->results.count && !loop->counters.items[0].span &&
            is_number(operand(loop->regions[0]->last, 0), 1) && is_short_branch(op, loop))
            return op;
    }
    return NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with both sides of its short branches computed"};
    offered[1] = (Alternative){.description = "with those branches as written"};
    return scheduler->target->gpu && !scheduler->options->precise &&
           program->binding == BIND_NONE && find_branch(program) &&
           writes_are_final(scheduler, program);
}

static void compute_ahead(Builder *builder, Op *branch) {
    stand_before(builder, branch);
    for (int side = 0; side < 2; side++) {
        for (Op *op = branch->regions[side]->first, *next; (next = op->next); op = next) {
            if (op->code == OP_STORE)
                continue;
            remove_op(op);
            insert_op(builder, op);
        }
    }
    Op *taken = branch->regions[0]->last, *other = branch->regions[1]->last;
    for (int i = 0; i < branch->results.count; i++) {
        Value *chosen =
            build_select(builder, operand(branch, 0), operand(taken, i), operand(other, i));
        Value *step = move_condition_to_term(builder, chosen->op);
        replace_uses(branch->parent, branch->results.items[i], step ? step : chosen);
    }
    branch->results.count = taken->operands.count = other->operands.count = 0;
    if (!taken->previous && !other->previous)
        remove_op(branch);
}

/* A sum along a row then takes tiles, as prep would have had it do. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    for (Op *branch; (branch = find_branch(program));) {
        Op *loop = branch->parent->owner;
        compute_ahead(builder, branch);
        remove_dead_code(builder->context, builder->function, false);
        Dependents dependents = find_dependents(builder->context, loop, 0);
        if (loop->parent && reads_rows(&dependents))
            tile_folding_loop(*builder, loop);
    }
}

const Rewrite flatten_short_branches = {
    .name = "short-branches", .for_speed = true, .offer = offer, .apply = apply};
