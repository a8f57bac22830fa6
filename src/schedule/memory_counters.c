/* A GPU's threads should run along memory in every large access. Where only a counter does that, it
 * becomes a span, so that the planner sees a transpose or a row of atomics:
 *
 *     for b, c in parallel(B, C):                for b, c in parallel(B, tiles(C)):
 *         Y[b, c] = X[b, :, :, c]        to          Y[b, c] = X[b, :, :, c].transpose((2, 0, 1))
 *
 * In a transpose so does the counter of a plane's rows, since those may be too short on their own.
 */
#include "prep/widen.h"
#include "schedule/work.h"

enum { NO_COUNTER = -1 };

/* The write with the most axes; NULL unless the program works element by element. */
static const Op *largest_write(const Op *program) {
    const Op *write = NULL;
    EACH_OP(op, program->regions[0]) {
        if (combined_axes(op) || op->code == OP_PUT)
            return NULL;
        if (opcode_has(op->code, WRITES_MEMORY) &&
            (!write || accessed_shape(op)->rank > accessed_shape(write)->rank))
            write = op;
    }
    /* Prep has chosen the spans of a program that stores scalars. */
    return write && (write->code == OP_ATOMIC || accessed_shape(write)->rank) ? write : NULL;
}

/* Whether it is a load along a span that the write has, but does not run along memory with. */
static bool is_transposed(const Scheduler *scheduler, const Op *load, const Op *write) {
    const Value *index = index_along_memory(scheduler, load);
    const Span *row =
        long_axes(index) ? index->shape.axes[__builtin_ctz(long_axes(index))].span : NULL;
    return load->code == OP_LOAD && row && write->tensor->rank &&
           span_axes(accessed_shape(write), row) && !runs_along_memory(scheduler, write, row);
}

static bool moves_along_memory(const Scheduler *scheduler, const Op *access, const Op *write,
                               const Value *counter) {
    int rank = access->tensor->rank;
    if (!rank || accessed_shape(access)->rank < accessed_shape(write)->rank)
        return false;
    return index_along_memory(scheduler, access) == counter ||
           (rank > 2 && behind_views(index_operand(access, rank - 2), NULL) == counter &&
            is_transposed(scheduler, access, write));
}

static int memory_counter(const Scheduler *scheduler, Op *program) {
    const Op *write = largest_write(program);
    for (int i = program->counters.count - 1; write && i >= 0; i--) {
        const Value *counter = program->regions[0]->arguments.items[i];
        bool moves = false;
        EACH_OP(op, program->regions[0])
            moves |= is_access(op) && moves_along_memory(scheduler, op, write, counter);
        if (!moves || program->counters.items[i].span)
            continue;
        Dependents dependents = find_dependents(scheduler->builder.context, program, i);
        return can_widen(&dependents) ? i : NO_COUNTER;
    }
    return NO_COUNTER;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with programs that are neighbours in memory joined"};
    offered[1] = (Alternative){.description = "with them apart"};
    return scheduler->target->gpu && program->binding == BIND_NONE &&
           memory_counter(scheduler, (Op *)program) != NO_COUNTER;
}

static void apply(Scheduler *scheduler, Op *program) {
    for (int counter; (counter = memory_counter(scheduler, program)) != NO_COUNTER;) {
        Dependents dependents = find_dependents(scheduler->builder.context, program, counter);
        widen_loop(scheduler->builder.function, &dependents, NULL);
    }
}

const Rewrite span_memory_counters = {
    .name = "memory-counters", .for_speed = true, .offer = offer, .apply = apply};
