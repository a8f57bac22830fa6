/* `if j.start >= i.stop: break`, or `continue`, at the head of a loop of products becomes the
 * loop's bounds. Its factors can then be copied ahead, and its products overlap. */
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/mask_reach.h"
#include "schedule/rewrites.h"

typedef struct {
    Op *loop;
    Value *condition;
    bool works; /* its value in the steps that do something */
    Analysis *analysis;
} Guarded;

/* The loop's one branch, if that has its products and all its effects; or NULL. */
static const Op *guard_of(const Op *loop) {
    const Op *guard = NULL;
    bool multiplies = false;
    EACH_OP(op, loop->regions[0]) {
        bool outside = op->parent == loop->regions[0];
        if (outside && (op->code == OP_MMA || opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) ||
                        (op->regions[0] && (guard || op->code != OP_IF))))
            return NULL;
        guard = outside && op->code == OP_IF ? op : guard;
        multiplies |= op->code == OP_MMA;
    }
    return multiplies ? guard : NULL;
}

/* Whether a step that takes this side of the branch leaves all as it was. */
static bool is_idle(const Op *guard, const Region *side) {
    const Region *body = guard->parent;
    bool idle = side->first == side->last;
    for (int i = 1; i < body->arguments.count; i++) {
        const Value *next = operand(body->last, i);
        idle &= (next->op == guard ? operand(side->last, next->index) : next) ==
                body->arguments.items[i];
    }
    return idle;
}

/* Whether it ends at the first idle step, and at no other. */
static bool ends_when_idle(const Guarded *guarded) {
    const Value *goes_on = operand(guarded->loop->regions[0]->last, 0);
    return guarded->works
               ? goes_on == guarded->condition
               : defined_by(goes_on, OP_NOT) && operand(goes_on->op, 0) == guarded->condition;
}

static Reach reach_of(Builder *builder, const Guarded *guarded) {
    return build_exact_reach(builder, guarded->analysis, guarded->loop, guarded->condition,
                             guarded->works);
}

static bool is_guarded(const Scheduler *scheduler, Op *loop, Guarded *guarded) {
    const Op *guard =
        loop->code == OP_FOR && loop->counters.items[0].step > 0 ? guard_of(loop) : NULL;
    if (!guard)
        return false;
    bool works = is_idle(guard, guard->regions[1]);
    if (!works && !is_idle(guard, guard->regions[0]))
        return false;
    Builder aside = builder_aside(&scheduler->builder);
    *guarded = (Guarded){loop, operand(guard, 0), works,
                         analyse(aside.context, scheduler->builder.function, scheduler->facts)};
    Reach reach = reach_of(&aside, guarded);
    return is_number(operand(loop->regions[0]->last, 0), 1)
               ? reach.first || reach.last
               : ends_when_idle(guarded) && reach.last && !reach.first;
}

static bool find_guarded(const Scheduler *scheduler, const Op *program, Guarded *guarded) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op && !scheduler->options->precise; op = walk_next(body, op))
        if (is_guarded(scheduler, op, guarded))
            return true;
    return false;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a loop's guard turned into its bounds"};
    offered[1] = (Alternative){.description = "with that guard tested in each step"};
    return find_guarded(scheduler, program, &(Guarded){0});
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Guarded guarded;
    REQUIRE(builder->context, find_guarded(scheduler, program, &guarded));
    Op *loop = guarded.loop;
    stand_before(builder, loop);
    Reach reach = reach_of(builder, &guarded);
    Counter counter = loop->counters.items[0];
    int64_t step = counter.span && counter.span->size ? counter.span->size : counter.step;
    Value *start = operand(loop, 0);
    if (reach.first)
        loop->operands.items[0] = build_on_grid(builder, start, reach.first, OP_CEIL_DIVIDE, step);
    if (reach.last) {
        Value *end = build_binary(builder, OP_ADD, reach.last, build_integer(builder, 1));
        end = build_on_grid(builder, start, end, OP_CEIL_DIVIDE, step);
        loop->operands.items[1] = build_binary(builder, OP_MINIMUM, operand(loop, 1), end);
    }
    replace_uses(loop->regions[0], guarded.condition,
                 build_constant(builder, TYPE_BOOL, guarded.works));
}

const Rewrite narrow_guarded_loops = {
    .name = "guarded-steps", .for_speed = true, .offer = offer, .apply = apply};
