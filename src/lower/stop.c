/* Ending a launch early. All its programs share one word (Services.stop): an assert that fails
 * writes its line there, an interruption writes ENTRY_INTERRUPTED, and programs look at it as they
 * go. */
#include "lower/core.h"

#include "target/gpu.h"
#include "types/entry.h"

enum { SHORT_LOOP_TRIPS = 256, GPU_TRIPS_BETWEEN_POLLS = 1 << 14 };

static Node *stop_word(Lowering *lowering) {
    return lowering->host ? capture(lowering, lowering->host->stop) : lowering->stop;
}

/* The launch's stop word, read afresh: an i32 that is ENTRY_OK while the launch should go on. */
static Node *read_stop(Lowering *lowering) {
    return PUT(lowering->writer, LOOP_POLL, scalar_kind(TYPE_I32), stop_word(lowering));
}

void report_failure(Lowering *lowering, const Op *assertion) {
    Writer *writer = lowering->writer;
    begin_if(writer, put_with(writer, LOOP_EQUAL, read_stop(lowering), ENTRY_OK));
    put_store(writer, stop_word(lowering), put_integer(writer, TYPE_I32, assertion->position.line),
              NULL);
    end_block(writer);
}

void lower_assert(Lowering *lowering, const Op *assertion) {
    Writer *writer = lowering->writer;
    begin_if(writer, put_not(writer, scalar_of(lowering, operand(assertion, 0))));
    report_failure(lowering, assertion);
    PUT(writer, LOOP_RETURN, NO_KIND, NULL);
    end_block(writer);
}

void leave_if_stopped(Lowering *lowering) {
    Writer *writer = lowering->writer;
    begin_if(writer, put_with(writer, LOOP_NOT_EQUAL, read_stop(lowering), ENTRY_OK));
    PUT(writer, LOOP_RETURN, NO_KIND, NULL);
    end_block(writer);
}

bool is_bounded(const Lowering *lowering, const Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].span)
        return loop->code == OP_FOR;
    Analysis *analysis = lowering->plan->analysis;
    bool rises = loop->counters.items[0].step > 0;
    return range_of(analysis, operand(loop, !rises)).low >= INT32_MIN &&
           range_of(analysis, operand(loop, rises)).high <= INT32_MAX;
}

/* The word is in the host's memory, so it is read rarely. The count of iterations goes on from one
 * run of the loop to the next, and stays full once the launch has been stopped. */
void break_if_stopped(Lowering *kernel, const Op *loop) {
    Writer *writer = kernel->writer;
    if (!kernel->plan->target->gpu->interruptible || is_bounded(kernel, loop))
        return;
    Block *here = writer->block;
    writer->block = writer->routine->body;
    Node *zero = put_integer(writer, TYPE_I32, 0), *count = put_variable(writer, zero);
    writer->block = here;
    Node *trips = put_get(writer, count);
    begin_if(writer, put_with(writer, LOOP_LESS, trips, GPU_TRIPS_BETWEEN_POLLS));
    put_set(writer, count, put_with(writer, LOOP_ADD, trips, 1));
    begin_else(writer);
    Node *word = stop_word(kernel);
    begin_if(writer, put_binary(writer, LOOP_NOT_EQUAL, word, put_constant(writer, word->kind, 0)));
    Node *status = read_stop(kernel);
    if (kernel->mapper && kernel->mapper->agree)
        status = kernel->mapper->agree(kernel, status);
    put_break_if(writer, put_with(writer, LOOP_NOT_EQUAL, status, ENTRY_OK));
    end_block(writer);
    put_set(writer, count, zero);
    end_block(writer);
}

bool may_run_long(const Lowering *lowering, const Op *loop) {
    EACH_OP(op, loop->regions[0])
        if (is_sequential_loop(op))
            return true;
    return loop->code == OP_WHILE ||
           expected_count(lowering->plan, loop, 0, true) > SHORT_LOOP_TRIPS;
}
