/* Finds the loops of a program that can run in parts, and the places where they may be cut. */
#include "base/integer.h"
#include "prep/rewrite.h"
#include "schedule/compaction.h"
#include "schedule/partials.h"
#include "schedule/splitter.h"

#include <string.h>

enum {
    GRANULE = 128, /* a part of a `tiles` loop is a multiple of this, so its tiles stay aligned */
    ROW_GRANULE = 2048,
    GRANULE_ELEMENTS = 8192,
    NESTED_ELEMENTS = 1024, /* what an inner loop is taken to cover */
    LINE_ELEMENTS = 32,
    SHORT_LOOP = 64, /* iterations or elements */
};

bool writes_memory(const Op *op) {
    bool found = opcode_has(op->code, WRITES_MEMORY);
    for (int side = 0; side < 2 && op->regions[side]; side++)
        for (const Op *inner = op->regions[side]->first; inner && !found; inner = inner->next)
            found = writes_memory(inner);
    return found;
}

bool runs_last(const Op *loop) {
    EACH_OP(op, loop->regions[0])
        if (op->code == OP_STORE)
            return true;
    return !loop->results.count && writes_memory(loop);
}

/* Whether an index is the span's own, times a small constant, plus what its loop does not change.
 */
static bool follows_span(const Value *index, const Span *span, bool scaled) {
    enum { LARGEST_FACTOR = 1 << 16 };
    const Region *body = span->loop->regions[0];
    const Op *op = behind_views(index, NULL)->op;
    Bits factor;
    if (op && op->code == OP_SELECT && !scaled && is_number(operand(op, 2), -1))
        return follows_span(operand(op, 1), span, scaled); /* or it stores nothing */
    if (op && op->code == OP_MULTIPLY && !scaled && is_constant(operand(op, 1), &factor))
        return factor && factor + LARGEST_FACTOR <= (Bits)2 * LARGEST_FACTOR &&
               follows_span(operand(op, 0), span, true);
    for (int side = 0; op && is_sum(op) && side < 2; side++) {
        const Value *own = operand(op, side), *other = behind_views(operand(op, !side), NULL);
        if (op->code == OP_ADD && own == body->arguments.items[0])
            return defined_by(other, OP_IOTA) && other->shape.axes[0].span == span;
        if (is_scalar(other) && !defined_within(other, body))
            return follows_span(own, span, scaled);
    }
    return false;
}

bool stores_apart(const Op *store, const Op *loop) {
    const Span *span = loop->counters.items[0].span;
    for (int i = 1; span && i < store->operands.count; i++)
        if (follows_span(operand(store, i), span, false))
            return true;
    return span ? stores_at_counts(store, loop)
                : axis_run_along(store, loop, loop->regions[0]) >= 0;
}

/* On a GPU, a loop without products is cut where a group's tiles would end: finer if each of its
 * indexes stands for many elements, and coarser along a row. */
static int64_t open_granule(const Scheduler *scheduler, const Op *loop) {
    const Span *span = loop->counters.items[0].span;
    int64_t most = 1;
    bool along_memory = streams_along(scheduler, loop, span);
    EACH_OP(op, loop->regions[0]) {
        if (!scheduler->target->gpu || scheduler->options->split != OPTION_AUTO ||
            is_matrix_product(op))
            return GRANULE;
        const Shape *shape = is_access(op)           ? accessed_shape(op)
                             : op->code == OP_REDUCE ? &operand(op, 0)->shape
                                                     : NULL;
        if (!shape || !span_axes(shape, span))
            continue;
        int64_t each = known_elements(shape);
        for (int a = 0; a < shape->rank; a++) {
            const Span *other = shape->axes[a].span;
            if (other && region_within(other->loop->parent, loop->regions[0]))
                each = saturating_product(each, NESTED_ELEMENTS);
            else if (other && other != span && is_access(op) &&
                     runs_along_memory(scheduler, op, other))
                each = saturating_product(each, LINE_ELEMENTS);
        }
        most = larger(most, each);
    }
    int64_t granule = along_memory ? ROW_GRANULE : GRANULE;
    while (granule > (along_memory ? LINE_ELEMENTS : 1) &&
           saturating_product(granule, most) > GRANULE_ELEMENTS)
        granule /= 2;
    return granule;
}

int64_t granule_of(const Scheduler *scheduler, const Op *loop) {
    const PlanOptions *options = scheduler->options;
    const Span *span = loop->counters.items[0].span;
    for (int i = 0; span && !span->size && i < options->tile_count; i++)
        if (!strcmp(options->tiles[i].name, span->name))
            return options->tiles[i].size;
    return !span ? 1 : span->size ? span->size : open_granule(scheduler, loop);
}

static bool can_run_in_parts(const Scheduler *scheduler, const Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].step != 1 ||
        !is_number(operand(loop->regions[0]->last, 0), 1))
        return false;
    const Formula *count = count_formula(&scheduler->most, loop, 0);
    bool nests = false;
    EACH_OP(op, loop->regions[0]) {
        nests |= op->code == OP_FOR;
        if (op->code == OP_STORE && !stores_apart(op, loop))
            return false;
    }
    bool asked = scheduler->options->split != OPTION_AUTO;
    bool heavy = nests || (loop->counters.items[0].span && open_granule(scheduler, loop) < GRANULE);
    if (count->kind == FORMULA_NUMBER && count->number <= (heavy || asked ? 1 : SHORT_LOOP))
        return false;
    /* A scan's two runs must be cut alike, whatever tile sizes their programs get. */
    for (int i = 0; i < 2 && loop->results.count && runs_last(loop); i++)
        if (defined_within(operand(loop, i), loop->parent))
            return false;
    for (int i = 0; i < loop->results.count; i++)
        if (!fits_scratch(loop->parent->owner, loop->results.items[i]))
            return false;
    return find_recurrences(scheduler->builder.context, loop);
}

bool sees_cuts(const Op *op, const Op *program) {
    uint32_t combined = combined_axes(op);
    for (; combined; combined &= combined - 1) {
        const Span *span = operand(op, 0)->shape.axes[__builtin_ctz(combined)].span;
        if (span && span->loop == program && !span->size)
            return true;
    }
    return false;
}

Op *op_at(const Op *program, int place) {
    Op *op = program->regions[0]->first;
    while (place--)
        op = op->next;
    return op;
}

/* The loop that runs in parts and holds the operation, as its place among those; or -1. */
static int split_loop_round(const Op *program, const Split *split, const Op *op) {
    for (int i = 0; i < split->loops.count; i++)
        if (region_within(op->parent, op_at(program, split->loops.items[i])->regions[0]))
            return i;
    return -1;
}

/* A loop that only reads is over before any part stores. An update stays within one part, but a
 * loop's first run, which is for what it carries, leaves out its stores. */
static bool survives_split(const Conflict *conflict, const void *split) {
    const Op *program = enclosing_program(conflict->store);
    int read = split_loop_round(program, split, conflict->other);
    int written = split_loop_round(program, split, conflict->store);
    if (conflict->other->code != OP_LOAD || read < 0)
        return false;
    const Op *loop = op_at(program, ((const Split *)split)->loops.items[read]);
    return read == written ? loads_what_is_replaced(conflict, NULL) &&
                                 (!loop->results.count || conflict->store->parent->owner == loop)
                           : read < written && !writes_memory(loop);
}

static void mark_from(bool *marks, const Values *values, int first) {
    for (int i = first; i < values->count; i++)
        marks[values->items[i]->id] = true;
}

/* Whether what a loop writes may depend on anything that it, or a loop inside it, carries. */
static bool writes_follow_carried(const Scheduler *scheduler, const Op *loop) {
    bool *follows =
        NEW_ARRAY(scheduler->builder.context, bool, scheduler->builder.function->value_count);
    mark_from(follows, &loop->regions[0]->arguments, 1);
    EACH_OP(op, loop->regions[0]) {
        bool counted = op->code == OP_FOR && is_number(operand(op->regions[0]->last, 0), 1);
        bool carries = op->regions[0] && op->code != OP_IF;
        bool depends = counted ? any_marked(follows, op, 2)
                               : carries || any_marked(follows, op, op->operands.count);
        if (depends && writes_memory(op))
            return true;
        if (carries)
            mark_from(follows, &op->regions[0]->arguments, !depends);
        if (depends || carries)
            mark_from(follows, op->code == OP_YIELD ? &op->parent->owner->results : &op->results,
                      0);
    }
    return false;
}

/* Marks the operations that only serve to compute a value. */
static void mark_sole_sources(const Value *value, const int *uses, bool *marks) {
    if (!value->op || uses[value->id] > 1 || value->op->regions[0])
        return;
    marks[value->op->id] = true;
    for (int i = 0; i < value->op->operands.count; i++)
        mark_sole_sources(operand(value->op, i), uses, marks);
}

/* Whether the program's own tiles may be cut in one way in each of the parallel loops that it
 * becomes. What is only asserted, or only goes to an atomic, is computed in one of them. */
static bool can_be_cut_anew(const Scheduler *scheduler, const Op *program) {
    const Function *function = scheduler->builder.function;
    const int *uses = count_uses(scheduler->builder.context, scheduler->builder.function);
    bool *for_atomic = NEW_ARRAY(scheduler->builder.context, bool, function->op_count);
    EACH_OP(op, program->regions[0])
        if (op->code == OP_ATOMIC && op->parent->owner != program)
            mark_sole_sources(operand(op, 0), uses, for_atomic);
    EACH_OP(op, program->regions[0]) {
        bool only_asserted = op->code == OP_REDUCE && op->combiner == OP_AND && op->next &&
                             op->next->code == OP_ASSERT && uses[result_of(op)->id] == 1 &&
                             operand(op->next, 0) == result_of(op);
        if (!only_asserted && !(for_atomic[op->id] && op->code == OP_MMA) && sees_cuts(op, program))
            return false;
    }
    return true;
}

bool find_split(const Scheduler *scheduler, const Op *program, Split *split) {
    const Region *body = program->regions[0];
    if (scheduler->options->precise || program->binding != BIND_NONE)
        return false;
    bool written = false, reorders = false, keeps_results = false;
    int place = 0;
    for (const Op *op = body->first; op; op = op->next, place++) {
        if (can_run_in_parts(scheduler, op)) {
            PUSH(scheduler->builder.context, split->loops, place);
            split->stores_in_parts |= runs_last(op);
            reorders |= written || runs_last(op) ||
                        (writes_memory(op) && (!atomics_are_unseen(scheduler, program) ||
                                               writes_follow_carried(scheduler, op)));
        } else {
            keeps_results |= writes_memory(op) && op->results.count;
        }
        written |= writes_memory(op);
    }
    return split->loops.count && can_be_cut_anew(scheduler, program) &&
           (!reorders || (!uses_if_atomic(scheduler, program) && !keeps_results &&
                          conflicts_are_all(scheduler, program, survives_split, split)));
}
