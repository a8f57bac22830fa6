/* On a CPU, a sum or an extreme whose length changes from run to run gets a second loop, for few
 * terms. Scalars then beat masking a vector and adding up its lanes. The last terms of a plain sum
 * are taken so, which in a triangular solve have also just been stored:
 *
 *     for k in tiles(j):                        for k in tiles(whole): acc += X[k].sum()
 *         acc += X[k].sum()             to      for k in range(whole, j): acc += X[k]
 *
 * A sum that gathers, as over a row of a sparse matrix, is taken so altogether if it turns out
 * short. A processor that gathers under a mask takes one vector at a time there, which mispredicts
 * less. */
#include "ir/clone.h"
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/work.h"

enum { FEW_TERMS = 16, FEW_GATHERED_TERMS = 128, LIGHT_WORK = 20, INDEX_DEPTH = 4 };

static bool is_loaded_tile(const Value *index, int depth) {
    const Op *op = index->op;
    if (!op || is_scalar(index) || !depth)
        return false;
    for (int i = 0; op->code != OP_LOAD && i < op->operands.count; i++)
        if (is_loaded_tile(operand(op, i), depth - 1))
            return true;
    return op->code == OP_LOAD;
}

typedef struct {
    int64_t below; /* the terms of a sum that is short, or 0 if the loop should stay alone */
    int64_t step;  /* those that its loop takes at a time */
    bool gathers;
} ShortForm;

static ShortForm short_form(const Scheduler *scheduler, const Op *loop) {
    const Span *span = loop->code == OP_FOR ? loop->counters.items[0].span : NULL;
    if (!span || is_sized(scheduler, span) || !is_number(operand(loop->regions[0]->last, 0), 1) ||
        !loop->results.count || has_tile(&loop->results) ||
        (is_launch_value(operand(loop, 0)) && is_launch_value(operand(loop, 1))))
        return (ShortForm){0};
    int work = 0;
    bool gathers = false;
    EACH_OP(op, loop->regions[0]) {
        if (op->regions[0] || opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT | PRELUDE) ||
            (op->results.count &&
             (result_of(op)->shape.rank > 1 || known_elements(&result_of(op)->shape) != 1)))
            return (ShortForm){0};
        work += op->results.count && !is_scalar(result_of(op));
        for (int i = 0; op->code == OP_LOAD && i < op->operands.count; i++)
            gathers |= is_loaded_tile(operand(op, i), INDEX_DEPTH);
    }
    const Cpu *cpu = &scheduler->target->cpu;
    if (work > LIGHT_WORK)
        return (ShortForm){0};
    if (!gathers)
        return (ShortForm){FEW_TERMS, 1, false};
    return (ShortForm){FEW_GATHERED_TERMS,
                       cpu->scatters ? cpu->vector_bytes / element_bytes(TYPE_F32) : 1, true};
}

static void take_scalars(Op *loop) {
    fix_span_length(loop->counters.items[0].span, 1);
    for (Op *op = loop->regions[0]->first; op; op = op->next) {
        if (op->code != OP_REDUCE)
            continue;
        op->code = OP_VIEW;
        op->axes[0] = NO_AXIS;
        op->reduced = 0;
    }
}

/* The loop then counts from 0 to at most `below`, so that later stages see how short it is. */
static void shorten(Builder builder, Op *loop, Value *start, Value *count, ShortForm form) {
    stand_before(&builder, loop);
    loop->operands.items[0] = build_integer(&builder, 0);
    loop->operands.items[1] =
        build_binary(&builder, OP_MINIMUM, count, build_integer(&builder, form.below));
    const Region *body = loop->regions[0];
    stand_before(&builder, body->first);
    Value *trip = body->arguments.items[0];
    Value *index = build_binary(&builder, OP_ADD, start, start);
    replace_uses(body, trip, index);
    index->op->operands.items[1] = trip;
    loop->counters.items[0].span->size = form.step;
    if (form.step == 1)
        take_scalars(loop);
}

/* A copy takes the whole runs of terms, and the loop itself the last run. */
static void peel_last_terms(Builder *builder, Op *loop, ShortForm form) {
    stand_before(builder, loop);
    Value *start = operand(loop, 0), *stop = operand(loop, 1), *one = build_integer(builder, 1);
    Value *last =
        build_binary(builder, OP_SUBTRACT, build_binary(builder, OP_SUBTRACT, stop, start), one);
    Value *count = build_binary(builder, OP_AND, last, build_integer(builder, form.below - 1));
    count = build_select(builder, build_binary(builder, OP_LESS, start, stop),
                         build_binary(builder, OP_ADD, count, one), build_integer(builder, 0));
    /* The same numbers again, in a form from which the loop's bounds checks can be proved. */
    Value *middle =
        build_binary(builder, OP_MAXIMUM, build_binary(builder, OP_SUBTRACT, stop, count), start);
    count = build_binary(builder, OP_SUBTRACT, stop, middle);
    Op *bulk = copy_op(&(Copier){.builder = builder}, loop);
    bulk->operands.items[1] = middle;
    for (int i = 0; i < bulk->results.count; i++)
        loop->operands.items[2 + i] = bulk->results.items[i];
    shorten(*builder, loop, middle, count, form);
}

/* The branch takes over the loop's results. A difference that wraps leaves the loop to itself. */
static void branch_on_length(Builder *builder, Op *loop, ShortForm form) {
    stand_before(builder, loop);
    Value *start = operand(loop, 0), *stop = operand(loop, 1);
    Value *count = build_binary(builder, OP_SUBTRACT, stop, start);
    Value *few = build_binary(builder, OP_LESS, build_convert(builder, count, TYPE_U64),
                              build_constant(builder, TYPE_U64, (Bits)form.below));
    Op *branch =
        build_branch(builder, build_binary(builder, OP_AND, few,
                                           build_binary(builder, OP_LESS_EQUAL, start, stop)));
    stand_before(builder, branch->regions[0]->last);
    Op *copy = copy_op(&(Copier){.builder = builder}, loop);
    shorten(*builder, copy, start, count, form);
    for (int i = 0; i < copy->results.count; i++)
        PUSH(builder->context, branch->regions[0]->last->operands, copy->results.items[i]);
    stand_before(builder, branch->regions[1]->last);
    move_inside(builder, loop, branch);
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a second loop for sums that turn out short"};
    offered[1] = (Alternative){.description = "with one loop for sums of any length"};
    EACH_OP(op, program->regions[0])
        if (!scheduler->target->gpu && !scheduler->options->precise &&
            short_form(scheduler, op).below)
            return true;
    return false;
}

static void apply(Scheduler *scheduler, Op *program) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        ShortForm form = short_form(scheduler, op);
        if (form.below)
            (form.gathers ? branch_on_length : peel_last_terms)(&scheduler->builder, op, form);
    }
}

const Rewrite add_short_sums = {
    .name = "short-sums", .for_speed = true, .offer = offer, .apply = apply};
