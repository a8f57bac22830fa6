/* On a CPU, a span of open size that covers a short row of known length becomes a plain axis. Every
 * index along it is then a constant, and no vector needs a mask that only the run knows:
 *
 *     for m, c in parallel(tiles(M), tiles(3)):          for m in parallel(tiles(M)):
 *         Y[m, c] = 2 * X[m, c]                  to          Y[m, 0:3] = 2 * X[m, 0:3]
 */
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/interleaving.h"
#include "schedule/work.h"

/* The length that a span would have if it took its whole loop, if that is a short row's; or 0. */
static int64_t row_length(const Scheduler *scheduler, const Span *span) {
    Bits start, stop;
    if (!span || is_sized(scheduler, span) ||
        !is_constant(operand(span->loop, 2 * span->counter), &start) ||
        !is_constant(operand(span->loop, 2 * span->counter + 1), &stop) ||
        (int64_t)stop <= (int64_t)start || stop - start > LONGEST_SHORT_ROW)
        return 0;
    bool along_rows = false;
    EACH_OP(op, span->loop->regions[0]) {
        if (op->code == OP_MMA && is_matrix_product(op))
            return 0;
        along_rows |=
            is_access(op) && op->tensor->rank > 1 && runs_along_memory(scheduler, op, span);
    }
    return along_rows ? (int64_t)(stop - start) : 0;
}

static Span *next_span(const Scheduler *scheduler, const Op *program) {
    const Region *body = program->regions[0];
    for (const Op *op = program; op; op = op == program ? body->first : walk_next(body, op))
        for (int i = 0; i < op->counters.count; i++)
            if (row_length(scheduler, op->counters.items[i].span))
                return op->counters.items[i].span;
    return NULL;
}

/* A `for` that is left with one trip gives way to its body. */
static void inline_loop(Builder *builder, Op *loop) {
    Region *body = loop->regions[0];
    for (int i = 0; i < loop->results.count; i++)
        replace_uses(body, body->arguments.items[1 + i], operand(loop, 2 + i));
    for (int i = 0; i < loop->results.count; i++)
        replace_uses(loop->parent, loop->results.items[i], operand(body->last, 1 + i));
    inline_region(builder, body);
    remove_op(loop);
}

static void take_whole(Builder *builder, Span *span, int64_t length) {
    Op *loop = span->loop;
    const Region *body = loop->regions[0];
    fix_span_length(span, length);
    Value **bounds = loop->operands.items + 2 * span->counter;
    replace_uses(body, body->arguments.items[span->counter], bounds[0]);
    stand_before(builder, loop);
    bounds[1] = build_binary(builder, OP_ADD, bounds[0], build_integer(builder, 1));
    if (loop->code == OP_FOR)
        inline_loop(builder, loop);
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with each short row in one tile"};
    offered[1] = (Alternative){.description = "with such rows cut into tiles"};
    return !scheduler->target->gpu && !scheduler->options->precise && next_span(scheduler, program);
}

static void apply(Scheduler *scheduler, Op *program) {
    for (Span *span; (span = next_span(scheduler, program));)
        take_whole(&scheduler->builder, span, row_length(scheduler, span));
}

const Rewrite take_whole_rows = {
    .name = "whole-rows", .for_speed = true, .offer = offer, .apply = apply};
