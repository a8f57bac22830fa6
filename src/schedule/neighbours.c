/* On a CPU, a program that has too little for a vector, or only a column of each cache line, is
 * joined with its neighbours. Its counter becomes a span, and vectors may then run across programs:
 *
 *     for n in parallel(N):                      for n in parallel(tiles(N)):
 *         Y[n] = X[:, n].std()         to            Y[n] = X[:, n].std(0)
 *
 * The planner may still give that span the size 1. */
#include "base/integer.h"
#include "prep/widen.h"
#include "schedule/interleaving.h"
#include "schedule/work.h"

enum {
    SHORT_TILE = 32,
    SHORT_LOOP = 64,
    SHORT_REDUCTION = 256, /* up to here, a row waits long for what is computed from its sum */
    NO_COUNTER = -1,
};

/* Whether a loop stands directly in the program, and is short. That goes by the class of its size,
 * so that no launch that shares this variant would decide otherwise. */
static bool is_short_loop(const Scheduler *scheduler, const Span *span) {
    Estimator by_class = scheduler->most;
    by_class.classes = scheduler->facts->size_classes;
    return span->loop->code == OP_FOR && span->loop->parent->owner->code == OP_PARALLEL &&
           !is_sized(scheduler, span) &&
           count_formula(&by_class, span->loop, 0)->number <= SHORT_LOOP;
}

/* Whether its tiles are small, or it has none and goes through a short row. A scalar program with a
 * branch may be right to skip most of its work. */
static bool has_little_work(const Scheduler *scheduler, const Op *program) {
    int64_t largest = 0;
    bool short_rows = false, branches = false, reduces = false;
    EACH_OP(op, program->regions[0]) {
        if (op->code == OP_ATOMIC || (op->code == OP_MMA && is_matrix_product(op)))
            return false;
        branches |= op->code == OP_IF;
        reduces |= combined_axes(op) != 0;
        if (!is_access(op))
            continue;
        const Shape *shape = accessed_shape(op);
        for (int a = 0; a < shape->rank; a++)
            if (shape->axes[a].span && !is_short_loop(scheduler, shape->axes[a].span))
                return false;
        largest = shape->rank ? larger(largest, known_elements(shape)) : largest;
        short_rows |=
            short_row_length(scheduler->builder.function, scheduler->facts, op->tensor) > 0;
    }
    return largest ? largest <= (reduces ? SHORT_REDUCTION : SHORT_TILE) : short_rows && !branches;
}

/* Whether a tile is accessed down a column, and the counter moves that along the rows. */
static bool takes_columns(const Scheduler *scheduler, const Dependents *dependents) {
    bool columns = false;
    EACH_OP(op, dependents->loop->regions[0]) {
        if (op->code == OP_MMA && is_matrix_product(op))
            return false;
        const Value *index =
            is_access(op) && accessed_shape(op)->rank ? index_along_memory(scheduler, op) : NULL;
        columns |= index && is_scalar(index) && is_dependent(dependents, index);
    }
    return columns;
}

/* Whether all programs update one and the same place, which a tile of them can do at once. */
static bool shares_atomic(const Dependents *dependents) {
    EACH_OP(op, dependents->loop->regions[0])
        if (op->code == OP_ATOMIC && !has_dependent_operand(dependents, op, first_index(op)))
            return true;
    return false;
}

/* Whether each program multiplies a vector of its own by one and the same matrix. Prep has joined
 * such programs, unless the vector is reshaped, as by `tensordot`. */
static bool shares_matrix(const Dependents *dependents) {
    EACH_OP(op, dependents->loop->regions[0])
        for (int side = 0; op->code == OP_MMA && side < 2; side++)
            if (!is_matrix_product(op) && is_float(result_of(op)->type) &&
                defined_by(behind_views(operand(op, side), NULL), OP_RESHAPE) &&
                is_dependent(dependents, operand(op, side)) &&
                !is_dependent(dependents, operand(op, !side)))
                return true;
    return false;
}

static int joined_counter(const Scheduler *scheduler, Op *program) {
    bool is_short = has_little_work(scheduler, program);
    int joined = NO_COUNTER;
    for (int i = 0; i < program->counters.count; i++) {
        const Formula *count = count_formula(&scheduler->typical, program, i);
        if (program->counters.items[i].span || (count->kind == FORMULA_NUMBER && count->number < 2))
            continue;
        Dependents dependents = find_dependents(scheduler->builder.context, program, i);
        if (!can_widen_at_all(&dependents))
            continue;
        if (takes_columns(scheduler, &dependents))
            return i;
        joined = is_short || shares_atomic(&dependents) || shares_matrix(&dependents) ? i : joined;
    }
    return joined;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with neighbouring programs joined"};
    offered[1] = (Alternative){.description = "with each program by itself"};
    return !scheduler->target->gpu && !scheduler->options->precise &&
           program->binding == BIND_NONE && joined_counter(scheduler, (Op *)program) != NO_COUNTER;
}

static void apply(Scheduler *scheduler, Op *program) {
    Dependents dependents =
        find_dependents(scheduler->builder.context, program, joined_counter(scheduler, program));
    widen_loop(scheduler->builder.function, &dependents, NULL);
}

const Rewrite join_neighbours = {
    .name = "join-neighbours", .for_speed = true, .offer = offer, .apply = apply};
