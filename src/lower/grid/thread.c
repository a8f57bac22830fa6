#include "lower/grid/grid.h"
#include "lower/worker/launch.h"

#include "base/integer.h"
#include "plan/grid/grid.h"

enum { WORKSPACE_ALIGNMENT = 64 };

Node *groups_for(Lowering *host, Node *count, int threads) {
    Writer *writer = host->writer;
    Node *resident = put_with(writer, LOOP_MINIMUM, count, MOST_GRID_THREADS);
    return put_divide_up(writer, resident, put_i64(writer, threads));
}

static Node *read_index(Writer *writer, Code code) {
    return PUT(writer, code, scalar_kind(TYPE_I32), NULL);
}

/* By way of u32, so that the vendor's compiler sees that the high word is 0. */
static Node *widen(Writer *writer, Node *index) {
    return put_convert(writer, put_convert(writer, index, TYPE_U32), TYPE_I64);
}

static Node *grid_thread(Lowering *kernel) {
    Writer *writer = kernel->writer;
    Node *first = put_with(writer, LOOP_MULTIPLY, read_index(writer, LOOP_GROUP_INDEX),
                           writer->routine->threads);
    return widen(writer,
                 put_binary(writer, LOOP_ADD, first, read_index(writer, LOOP_THREAD_INDEX)));
}

/* Begins a loop over this thread's share of the entry's `count` programs. */
static Node *begin_items(Lowering *kernel, Node *count) {
    Writer *writer = kernel->writer;
    Node *stop = capture(kernel, count);
    Node *threads = put_with(writer, LOOP_MULTIPLY, read_index(writer, LOOP_GROUP_COUNT),
                             writer->routine->threads);
    Node *item = begin_for(writer, grid_thread(kernel), stop, widen(writer, threads));
    item->count = 1; /* it rarely runs twice, so unrolling would only cost */
    return item;
}

void lower_thread_mapping(Lowering *host, const LoopPlan *loop) {
    const ThreadPlan *plan = loop->thread;
    int64_t bytes = round_up(loop->workspace_bytes, WORKSPACE_ALIGNMENT);
    Programs programs = count_programs(host, loop->loop);
    Node *groups = groups_for(host, programs.count, plan->threads), *memory = NULL;
    if (!plan->private_workspace) {
        groups = put_with(host->writer, LOOP_MINIMUM, groups, plan->most_groups);
        memory = host_allocate(
            host, put_with(host->writer, LOOP_MULTIPLY, groups, plan->threads * bytes), false);
    }

    Lowering *kernel = begin_program_routine(host, ROUTINE_KERNEL, NULL, NULL);
    Writer *writer = kernel->writer;
    writer->routine->threads = plan->threads;
    kernel->workspace =
        memory ? put_offset(writer, capture(kernel, memory),
                            put_with(writer, LOOP_MULTIPLY, grid_thread(kernel), bytes))
               : put_array(writer, TYPE_U8, bytes, "workspace");
    Node *program = begin_items(kernel, programs.count);
    enter_program(kernel, &programs, program_coordinates(kernel, &programs, program));
    lower_program(kernel, loop);
    end_block(writer);
    host_launch(host, kernel, groups);
    if (memory)
        host_release_last(host);
}
