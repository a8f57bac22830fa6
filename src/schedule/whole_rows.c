/* On a CPU, a span of open size that covers a short row of known length becomes a plain axis. Every
 * index along it is then a constant, and no vector needs a mask that only the run knows:
 *
 *     for m, c in parallel(tiles(M), tiles(3)):          for m in parallel(tiles(M)):
 *         Y[m, c] = 2 * X[m, c]                  to          Y[m, 0:3] = 2 * X[m, 0:3]
 *
 * On a GPU, loops that pass over a row of up to a few thousand take it as one tile. It is then
 * loaded once, and stays in registers from pass to pass.
 */
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/interleaving.h"
#include "schedule/work.h"

#include <math.h>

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

enum { EXACT_ROW = 16, LONGEST_ROW = 4096 };

/* Whether it stands directly in the program, and takes the rows of its largest accesses in tiles.
 */
static bool goes_along_rows(const Scheduler *scheduler, const Op *loop) {
    const Span *span = loop->code == OP_FOR ? loop->counters.items[0].span : NULL;
    if (!span || is_sized(scheduler, span) || !is_number(operand(loop, 0), 0) ||
        !is_launch_value(operand(loop, 1)) || !is_number(operand(loop->regions[0]->last, 0), 1))
        return false;
    EACH_OP(op, loop->regions[0])
        if (op->regions[0] && op->code != OP_SCAN)
            return false;
    return streams_along(scheduler, loop, span);
}

/* The first of the program's loops, if all go along rows of one length and a group runs them. */
static const Op *first_pass(const Scheduler *scheduler, const Op *program) {
    const Op *first = NULL;
    bool combines = false;
    for (const Op *op = program->regions[0]->first; op; op = op->next) {
        if (!is_sequential_loop(op))
            continue;
        first = first ? first : op;
        if (!goes_along_rows(scheduler, op) || operand(op, 1) != operand(first, 1))
            return NULL;
    }
    EACH_OP(op, program->regions[0]) {
        /* Pairs of rows have a plan of their own. */
        if (is_matrix_product(op) ||
            (combined_axes(op) && !has_access_like(program, operand(op, 0))))
            return NULL;
        combines |= combined_axes(op) != 0;
    }
    return combines ? first : NULL;
}

/* The lengths that one compile serves: a short one or a power of two alone, since it then needs no
 * mask; or all those between two powers of two. */
typedef struct {
    double least, most;
} Lengths;

static Lengths lengths_like(double length) {
    double size = exp2(ceil(log2(length)));
    return length <= EXACT_ROW || length == size ? (Lengths){length, length}
                                                 : (Lengths){size / 2 + 1, size - 1};
}

static int count_passes(const Op *first) {
    int passes = 0;
    for (const Op *op = first; op; op = op->next)
        passes += op->code == OP_FOR;
    return passes;
}

/* If the likely length is too long, the guard holds for the launches that should compile anew. */
static bool offer_one_tile(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    const Op *loop = scheduler->target->gpu && !scheduler->options->precise &&
                             scheduler->options->split == OPTION_AUTO &&
                             program->binding == BIND_NONE && scheduler->likely_sizes
                         ? first_pass(scheduler, program)
                         : NULL;
    const Formula *count = loop ? exact_formula(&scheduler->typical, operand(loop, 1)) : NULL;
    if (!count)
        return false;
    Lengths served = {1, count_passes(loop) > 1 ? LONGEST_ROW : EXACT_ROW};
    double likely = evaluate_formula(count, scheduler->likely_sizes);
    if (likely >= served.least && likely <= served.most)
        served = lengths_like(likely);
    offered[0] = (Alternative){
        "with each row in one tile, which all its passes share",
        .guard = formula_within(scheduler->builder.context, count, served.least, served.most)};
    offered[1] = (Alternative){.description = "with a loop over the row for each pass"};
    return true;
}

/* A row of several possible lengths becomes a span of the parallel loop, which has just one tile.
 */
static void take_one_tile(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Region *body = program->regions[0];
    const Op *first = first_pass(scheduler, program);
    Lengths served = lengths_like(evaluate_formula(
        exact_formula(&scheduler->typical, operand(first, 1)), scheduler->likely_sizes));
    Value *start = build_integer(builder, 0);
    Axis row = {.length = (int64_t)served.most};
    if (served.least == served.most) {
        assume_count(builder, program, first, row.length);
    } else {
        PUSH(builder->context, program->operands, start);
        PUSH(builder->context, program->operands, operand(first, 1));
        const char *name = first->counters.items[0].span->name;
        row = (Axis){.span = add_counter(builder, program, name, 1, true, row.length + 1).span};
        start = add_argument(builder, body, TYPE_I64, NULL);
    }
    for (Op *op = body->first, *next; op; op = next) {
        next = op->next;
        if (op->code != OP_FOR)
            continue;
        replace_span(op->counters.items[0].span, row);
        replace_uses(op->regions[0], op->regions[0]->arguments.items[0], start);
        stand_before(builder, op);
        inline_loop(builder, op);
    }
}

const Rewrite take_rows_in_one_tile = {.name = "one-tile",
                                       .for_speed = true,
                                       .only_if_likely = true,
                                       .offer = offer_one_tile,
                                       .apply = take_one_tile};
