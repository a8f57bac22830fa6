/* Puts a finished candidate into words. */
#include "plan/worker/candidate.h"

#include "base/integer.h"
#include "base/text.h"

#include <inttypes.h>

const char *tile_name(const Candidate *candidate, const Value *value) {
    Context *context = candidate->plan->context;
    if (value->name)
        return value->name;
    const Op *op = value->op;
    if (op && op->code == OP_LOAD)
        return format_string(context, "%s[...]", op->tensor->name);
    /* An unnamed step on the way to a variable goes by that variable's name. */
    for (int steps = 0; steps < 4; steps++) {
        const Uses *uses = uses_of(candidate->plan->analysis, value);
        if (uses->count != 1 || !can_be_lazy(uses->items[0].op))
            break;
        value = result_of(uses->items[0].op);
        if (value->name)
            return format_string(context, "part of %s", value->name);
    }
    return op ? format_string(context, "(%s)", opcode_text(op->code)) : "(carried)";
}

static const char *axis_name(const Candidate *candidate, const Shape *shape, int axis) {
    const Span *span = shape->axes[axis].span;
    if (span && span->name)
        return span->name;
    return format_string(candidate->plan->context, "the axis of %" PRId64,
                         limit_of(candidate, shape, axis));
}

const char *describe_orientation(const Candidate *candidate, const Op *mma, Orientation choice) {
    Text text = {.context = candidate->plan->context};
    text_print(&text, choice.form == FORM_DOT   ? "dot form"
                      : choice.form == FORM_AMX ? "AMX form"
                                                : "outer-product form");
    if (choice.axis != NO_AXIS)
        text_print(&text, choice.form == FORM_DOT ? " with outputs along %s" : " along %s",
                   axis_name(candidate, &result_of(mma)->shape, choice.axis));
    if (choice.lean)
        text_print(&text, ", without packing");
    return text_string(&text);
}

/* The loops round an operation, outermost first, that have a body for full tiles. */
typedef LIST(const Op *) Loops;

static bool has_full_body(const Candidate *candidate, const Span *span) {
    return span && candidate->plan->spans[span->id].full_body;
}

static void find_split_loops(const Candidate *candidate, const Op *op, Loops *loops) {
    const Op *outer = op->parent->owner;
    if (outer->code != OP_PARALLEL)
        find_split_loops(candidate, outer, loops);
    for (int i = 0; i < outer->counters.count; i++) {
        if (has_full_body(candidate, outer->counters.items[i].span)) {
            PUSH(candidate->plan->context, *loops, outer);
            break;
        }
    }
}

/* In the copy of the code where the first `full` of those loops have full tiles. */
static bool is_known(const Candidate *candidate, const Shape *shape, int axis, const Loops *loops,
                     int full) {
    const Span *span = axis == NO_AXIS ? NULL : shape->axes[axis].span;
    if (!span || candidate->plan->spans[span->id].size == 1 ||
        candidate->plan->spans[span->id].always_full)
        return true;
    for (int i = 0; i < full; i++)
        if (loops->items[i] == span->loop)
            return has_full_body(candidate, span);
    return false;
}

static int count_k_loops(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    const Shape *shape = &result_of(mma)->shape, *terms = &operand(mma, 0)->shape;
    Loops loops = {0};
    find_split_loops(candidate, mma, &loops);
    int total = 0;
    for (int full = 0; full <= loops.count; full++) {
        int copies = plan->rolled || !is_known(candidate, terms, shape->rank, &loops, full);
        for (int a = 0; a < shape->rank; a++) {
            Blocking plain = {.size = 1, .tail = 1, .unrolled = plan->rows.unrolled};
            Blocking blocking = a == plan->row_axis      ? plan->rows
                                : a == plan->column_axis ? plan->columns
                                                         : plain;
            int64_t limit = limit_of(candidate, shape, a);
            bool known = is_known(candidate, shape, a, &loops, full);
            limit = a == plan->column_axis && plan->padded && !known ? round_up(limit, plan->lanes)
                                                                     : limit;
            bool narrows = a == plan->column_axis && plan->streamed;
            copies *= block_copies(blocking, limit, known) +
                      (narrows ? block_copies(plan->narrow, limit, known) : 0);
        }
        total += copies;
    }
    return total;
}

static void report_contraction(const Candidate *candidate, const Op *mma) {
    const Contraction *plan = candidate->program->steps[mma->id].contraction;
    Text text = {.context = candidate->plan->context};
    bool amx = plan->form == FORM_AMX;
    int64_t rows = plan->rows.size / (amx ? AMX_ROWS : 1);
    text_print(
        &text, "%s, %" PRId64 " x %" PRId64 " accumulators of %s%d lanes",
        describe_orientation(candidate, mma, (Orientation){plan->form, plan->column_axis, false}),
        rows, plan->group / rows, amx ? "16 rows by " : "", plan->lanes);
    if (plan->unit)
        text_print(&text, ", %d terms to an instruction (%s)",
                   amx ? plan->terms : plan->unit->terms, plan->unit->name);
    for (int side = 0; side < 2; side++)
        if (plan->packs[side] || plan->streams[side])
            text_print(&text, "; %s %s", plan->packs[side] ? "packs" : "prefetches",
                       tile_name(candidate, behind_views(operand(mma, side), NULL)));
    if (plan->fetch.load)
        text_print(&text, "; fetches the next tile of %s meanwhile",
                   plan->fetch.load->tensor->name);
    if (has_taps(mma))
        text_print(&text, "; each step has %" PRId64 " taps", tap_count(mma));
    if (plan->streamed)
        text_print(&text,
                   "; takes %" PRId64 " columns at a time if %s has over %" PRId64 " elements",
                   plan->narrow.size, plan->streamed->name,
                   plan->cached_bytes / element_bytes(plan->streamed->type));
    if (plan->rolled)
        text_print(&text, "; K is a loop, as %s", plan->rolling_reason);
    else
        text_print(&text, "; K is unrolled");
    MmaReport report = {mma->position.line, plan->rolled, count_k_loops(candidate, mma, plan),
                        plan->group, text_string(&text)};
    PUSH(candidate->plan->context, candidate->loop->mmas, report);
}

static void report_decoding(const Candidate *candidate, const Decoding *decoding) {
    MmaReport report = {.group = decoding->rows * decoding->vectors,
                        .description = describe_decoding(candidate->plan, decoding)};
    EACH_OP(op, decoding->loop->regions[0]) {
        if (!sums_products(op) || op->position.line == report.line)
            continue;
        report.line = op->position.line;
        PUSH(candidate->plan->context, candidate->loop->mmas, report);
    }
}

static void note(const Candidate *candidate, const Op *op, const char *choice, const char *reason) {
    note_decision(candidate->plan, candidate->loop,
                  (Decision){op->position.line, choice, reason, 0, false});
}

static void report_nest(const Candidate *candidate, const Op *op, const char *what,
                        const Shape *shape) {
    Context *context = candidate->plan->context;
    Nest nest = candidate->program->steps[op->id].nest;
    if (candidate->program->lanes == 1 || tile_elements(candidate->plan, shape) <= 1)
        return;
    if (nest.window.count)
        note(candidate, op, format_string(context, "%s is held as a window", what),
             "its taps overlap, so each element is copied once");
    if (nest.interior)
        note(candidate, op, format_string(context, "%s checks bounds only at the edges", what),
             "each row finds the vectors that are wholly inside");
    if (nest.axis == NO_AXIS)
        note(candidate, op, format_string(context, "%s is scalar", what),
             op->code == OP_REDUCE && candidate->plan->options->precise
                 ? "precise math keeps the order of its terms"
                 : "no axis makes vectors pay");
    else if (nest.source != nest.axis)
        note(candidate, op, format_string(context, "%s is transposed in blocks", what),
             format_string(context, "it is read best along %s and written along %s",
                           axis_name(candidate, shape, nest.source),
                           axis_name(candidate, shape, nest.axis)));
}

static void report_op(const Candidate *candidate, const Op *op) {
    Context *context = candidate->plan->context;
    const ProgramPlan *program = candidate->program;
    const Step *step = &program->steps[op->id];
    if (step->decoding)
        report_decoding(candidate, step->decoding);
    if (step->absorbed)
        return;
    if (op->code == OP_MMA)
        report_contraction(candidate, op);
    if (step->contraction && step->contraction->spaced)
        note(candidate, op, "a block takes rows that lie far apart",
             "each is then a long stream from memory");
    if (op->code == OP_STORE && step->nest.join.accesses.count)
        note(
            candidate, op,
            format_string(
                context,
                "the store to %s takes its rows as one, if they follow one another in every tensor",
                op->tensor->name),
            "they are short");
    if (op->code == OP_STORE && step->deferred && !program->buffers[operand(op, 0)->id])
        note(candidate, op,
             format_string(context, "the contraction stores each block to %s", op->tensor->name),
             "little work lies between, which it does in registers");
    else if (op->code == OP_STORE && step->deferred)
        note(candidate, op,
             format_string(context, "%s accumulates straight in %s",
                           tile_name(candidate, operand(op, 0)), op->tensor->name),
             "nothing else touches either");
    else if (op->code == OP_STORE)
        report_nest(candidate, op, format_string(context, "the store to %s", op->tensor->name),
                    accessed_shape(op));
    if (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE)
        report_nest(candidate, op, "the reduction", &operand(op, 0)->shape);
    if (step->fills)
        note(candidate, op,
             format_string(context, "%s is computed inside the reduction",
                           tile_name(candidate, step->fills)),
             "one loop serves both");
    if (!can_be_lazy(op))
        return;
    const Value *value = result_of(op);
    if (program->tiles[value->id].storage == TILE_STORED)
        report_nest(candidate, op, tile_name(candidate, value), &value->shape);
    if (program->tiles[value->id].storage == TILE_FORWARDED)
        note(candidate, op,
             format_string(context, "%s is read in place", tile_name(candidate, value)),
             "no store can reach it, and a copy would not pay");
}

void report_candidate(const Candidate *candidate) {
    EACH_OP(op, candidate->loop->loop->regions[0])
        report_op(candidate, op);
    for (int i = 0; i < candidate->buffers.count; i++) {
        const Value *owner = candidate->buffers.items[i]->owner;
        if (in_registers(candidate->buffers.items[i]) && owner->name &&
            tile_elements(candidate->plan, &owner->shape) > 1)
            note(candidate, owner->op ? owner->op : owner->region->owner,
                 format_string(candidate->plan->context, "%s stays in registers", owner->name),
                 "it is small, and read only at known indexes");
    }
}
