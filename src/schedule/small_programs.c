/* A GPU starts groups only so fast, and a group has at least a warp. So where there are a great
 * many programs with small tiles, a counter becomes a span, and the plan gives each group several:
 *
 *     for b, c in parallel(B, C):                for b, c in parallel(B, tiles(C)):
 *         Y[b, c] = X[b, c, :, :].sum()    to        Y[b, c] = X[b, c, :, :].sum((1, 2))
 *
 * Programs that each load a little of the same cache lines are joined too. */
#include "prep/widen.h"
#include "schedule/work.h"
#include "target/gpu.h"

enum {
    SMALL_TILE = 1024,
    MANY_PROGRAMS = 16, /* for each multiprocessor */
    LARGE_TILE = 8192,
    SECTOR_BYTES = 32,
    NO_COUNTER = -1,
};

/* Whether a group runs it, and not for the sake of a matrix unit. */
static bool needs_group(const Op *program) {
    bool needs = false;
    const Shape *stored = NULL;
    EACH_OP(op, program->regions[0]) {
        if (is_matrix_product(op))
            return false;
        needs |= combined_axes(op) || (op->code == OP_ATOMIC && !is_scalar(result_of(op)));
        if (op->code != OP_STORE)
            continue;
        needs |= stored && !same_shape(stored, accessed_shape(op));
        stored = accessed_shape(op);
    }
    return needs;
}

/* The last that has no span. */
static int joined_counter(Context *context, Op *program) {
    for (int i = program->counters.count - 1; i >= 0; i--) {
        if (program->counters.items[i].span)
            continue;
        Dependents dependents = find_dependents(context, program, i);
        return can_widen_at_all(&dependents) ? i : NO_COUNTER;
    }
    return NO_COUNTER;
}

/* Or it is a piece of one that has been cut. */
static bool is_large(const Shape *shape) {
    for (int a = 0; a < shape->rank; a++)
        if (shape->axes[a].span && !is_users_span(shape->axes[a].span) && shape->rank > 1)
            return true;
    return known_elements(shape) >= LARGE_TILE;
}

/* Whether a large load takes less than a sector from each row, and the counter moves it along them,
 * as it does the groups of channels in `X[b, :, g * G : (g + 1) * G]`. */
static bool loads_slivers(const Scheduler *scheduler, Op *program, int counter) {
    Dependents dependents = find_dependents(scheduler->builder.context, program, counter);
    EACH_OP(op, program->regions[0]) {
        if (op->code != OP_LOAD || !is_large(&result_of(op)->shape))
            continue;
        const Value *index = index_along_memory(scheduler, op);
        uint32_t along = long_axes(index);
        Axis row = along ? index->shape.axes[__builtin_ctz(along)] : (Axis){.length = 1};
        if (is_dependent(&dependents, index) && !row.span &&
            row.length * element_bytes(op->tensor->type) < SECTOR_BYTES)
            return true;
    }
    return false;
}

static int counter_to_join(const Scheduler *scheduler, const Op *program) {
    bool may = scheduler->target->gpu && !scheduler->options->precise &&
               program->binding == BIND_NONE && needs_group(program) &&
               largest_access(scheduler, program);
    return may ? joined_counter(scheduler->builder.context, (Op *)program) : NO_COUNTER;
}

static bool offer_for_slivers(const Scheduler *scheduler, const Op *program,
                              Alternative offered[2]) {
    int counter = counter_to_join(scheduler, program);
    offered[0] = (Alternative){.description = "with programs that share cache lines joined"};
    offered[1] = (Alternative){.description = "with a group for each program"};
    return counter != NO_COUNTER && loads_slivers(scheduler, (Op *)program, counter);
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Gpu *gpu = scheduler->target->gpu;
    if (offer_for_slivers(scheduler, program, offered))
        return true;
    if (counter_to_join(scheduler, program) == NO_COUNTER)
        return false;
    const Formula *elements = largest_access(scheduler, program);
    if (elements->kind == FORMULA_NUMBER && elements->number > SMALL_TILE)
        return false;
    const Formula *programs = formula_number(context, 1);
    for (int i = 0; i < program->counters.count; i++)
        if (!program->counters.items[i].span)
            programs = formula_of(context, FORMULA_MULTIPLY, programs,
                                  count_formula(&scheduler->typical, program, i));
    if (programs->kind == FORMULA_NUMBER &&
        programs->number <= MANY_PROGRAMS * gpu->multiprocessors)
        return false;
    const Formula *many =
        formula_of(context, FORMULA_LESS,
                   formula_number(context, MANY_PROGRAMS * gpu->multiprocessors), programs);
    offered[0] =
        (Alternative){"with small programs joined",
                      .guard = formula_both(context, many,
                                            formula_with(context, FORMULA_LESS,
                                                         formula_named(context, elements, "tile"),
                                                         SMALL_TILE + 1))};
    return true;
}

static void apply(Scheduler *scheduler, Op *program) {
    Context *context = scheduler->builder.context;
    Dependents dependents = find_dependents(context, program, joined_counter(context, program));
    widen_loop(scheduler->builder.function, &dependents, NULL);
}

const Rewrite join_small_programs = {.name = "join-programs",
                                     .for_speed = true,
                                     .only_if_likely = true,
                                     .offer = offer,
                                     .apply = apply};
/* For after a cut, where a whole tile was too large to take another axis. */
const Rewrite join_slivers = {.name = "join-slivers",
                              .for_speed = true,
                              .only_if_likely = true,
                              .offer = offer_for_slivers,
                              .apply = apply};
