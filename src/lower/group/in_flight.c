/* Products that the threads wait for later than they issue them (plan/group/in_flight.c). */
#include "lower/group/state.h"

void start_flight(Group *group, const Op *mma) {
    Cursor cursor = cursor_of(group, step_for(group, mma)->thread_loop);
    ProductRun run = declare_run(group, mma, NULL);
    load_run(group, &run, evaluate_block(&cursor, operand(mma, 2), false));
    issue_run(group, &run);
    PUSH(group->context, group->in_flight, run);
}

void end_flights(Group *group, const Op *op) {
    int ended = 0, count = group->in_flight.count;
    ProductRun *runs = group->in_flight.items;
    for (; ended < count && step_for(group, runs[ended].mma)->awaited_at == op; ended++) {
        const ProductRun *run = &runs[ended];
        const GroupStep *step = step_for(group, run->mma);
        Cursor cursor = cursor_of(group, step->thread_loop);
        await_run(group, run, count - ended - 1);
        Node **sums = NEW_ARRAY(group->context, Node *, register_count(cursor.layout));
        for (int i = 0; i < register_count(cursor.layout); i++)
            sums[i] = run->sums[i] ? put_get(group->writer, run->sums[i]) : NULL;
        define_block(&cursor, result_of(run->mma), sums);
        for (int i = 0; i < step->factors.count; i++)
            release_factor(group, step->factors.items[i]);
    }
    for (int i = ended; i < count; i++)
        runs[i - ended] = runs[i];
    group->in_flight.count -= ended;
}
