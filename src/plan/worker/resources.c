/* Where each buffer lives, and how many bytes that takes. A buffer stays in registers if it is
 * small and every index into it is a constant; this is read off the very steps that the lowering
 * follows, so planned and allocated bytes cannot drift apart. */
#include "plan/worker/candidate.h"

#include "base/integer.h"
#include "base/text.h"
#include "plan/tables.h"

#include <inttypes.h>
#include <stdlib.h>

enum { CONFLICT_BYTES = 512 /* rows this far apart crowd into a few sets of the first cache */ };

static void lay_out(const Candidate *candidate, Buffer *buffer) {
    Layout *layout = &buffer->layout;
    const Shape covered = window_shape(candidate, &buffer->owner->shape, &layout->window, true);
    const Shape *shape = &covered;
    if (layout->inner == ANY_AXIS)
        layout->inner = default_inner_axis(candidate, shape);
    int64_t length = limit_of(candidate, shape, layout->inner);
    int lanes = lanes_along(candidate->program, length);
    int64_t stride =
        layout->panel ? layout->panel : round_up(length, larger(lanes, layout->multiple));
    bool many_rows = length && tile_elements(candidate->plan, shape) / length > 8;
    if (!layout->panel && many_rows && lanes > 1 &&
        stride * element_bytes(layout->type) % CONFLICT_BYTES == 0)
        stride += larger(lanes, layout->multiple);
    for (int i = 2 * shape->rank - 1; i >= 0; i--) {
        int a = i % shape->rank;
        if ((layout->outermost >> a & 1) == (i >= shape->rank))
            continue;
        layout->strides[a] = a == layout->inner ? 1 : stride;
        int64_t limit = limit_of(candidate, shape, a);
        if (layout->group && a == layout->grouped)
            limit = divide_up(limit, layout->group);
        if (layout->padded >> a & 1)
            limit = round_up(limit, candidate->program->lanes);
        if (a != layout->inner)
            stride = saturating_product(stride, limit);
    }
    if (layout->panel && layout->group) /* a row is written to every panel */
        stride = saturating_sum(stride, layout->panel);
    layout->panel_stride = stride;
    layout->elements =
        layout->panel ? saturating_product(stride, divide_up(length, layout->panel)) : stride;
    layout->origin = 0;
    for (int i = 0; i < layout->window.count; i++) {
        Overlay overlay = layout->window.overlays[i];
        int64_t step = layout->strides[overlay.folded] =
            overlay.step * layout->strides[overlay.along];
        layout->origin -=
            smaller(step, 0) * (limit_of(candidate, &buffer->owner->shape, overlay.folded) - 1);
        if (overlay.along == layout->inner) /* vectors start anywhere in a row */
            layout->elements =
                saturating_sum(layout->elements, candidate->program->lanes * llabs(overlay.step));
    }
    for (int a = 0; a < shape->rank; a++)
        if (layout->overrun >> a & 1)
            layout->elements = saturating_sum(
                layout->elements, saturating_product(larger(layout->strides[a], 0), AMX_ROWS - 1));
}

static bool loops_over_k(const Candidate *candidate, const Op *mma) {
    const Shape *shape = &operand(mma, 0)->shape;
    const Span *span = shape->axes[result_of(mma)->shape.rank].span;
    const SpanPlan *chosen = span ? &candidate->plan->spans[span->id] : NULL;
    return candidate->program->steps[mma->id].contraction->rolled || has_taps(mma) ||
           (chosen && chosen->size > 1 && !chosen->always_full);
}

static bool is_known(const Candidate *candidate, const Read *read) {
    const Op *root = read->root;
    const Step *step = &candidate->program->steps[root->id];
    if (read->indexed || step->absorbed)
        return false;
    if (root->code == OP_MMA && read->operand < 2 && loops_over_k(candidate, root))
        return false;
    if (root->code == OP_PUT && !read->operand)
        return step->copy.unrolled;
    if (!step->moves)
        return step->nest.unrolled;
    bool carried = root->code == OP_YIELD && is_sequential_loop(root->parent->owner);
    return step->moves[read->operand - (carried ? 1 : first_carried_operand(root))].unrolled;
}

static void mark_dynamic(const Candidate *candidate, const Value *value, const Op *reader) {
    Buffer *buffer = candidate->program->buffers[value->id];
    if (!buffer)
        return;
    bool small =
        tile_elements(candidate->plan, &value->shape) <= candidate->plan->options->register_tile;
    if (!buffer->dynamic && small && reader && candidate->program->steps[reader->id].contraction &&
        loops_over_k(candidate, reader))
        buffer->reason = format_string(candidate->plan->context,
                                       "the loop over K on line %d reads it at a run-time index",
                                       reader->position.line);
    buffer->dynamic = true;
}

static void check_reads(const Candidate *candidate, const Value *value) {
    const TileStorage *tile = &candidate->program->tiles[value->id];
    for (int r = 0; tile->storage == TILE_STORED && r < tile->reads.count; r++)
        if (!is_known(candidate, &tile->reads.items[r]))
            mark_dynamic(candidate, value, tile->reads.items[r].root);
}

static void check_moves(const Candidate *candidate, const Op *edge, int count, Value *const *to) {
    for (int i = 0; i < count; i++) {
        if (candidate->program->steps[edge->id].moves[i].unrolled)
            continue;
        mark_dynamic(candidate, to[i], NULL);
        if (candidate->program->asides[to[i]->id])
            candidate->program->asides[to[i]->id]->dynamic = true;
    }
}

/* A scan's region holds only scalars, and has no steps. */
static bool is_within_scan(const Op *op) {
    do
        op = op->parent->owner;
    while (op->code != OP_PARALLEL && op->code != OP_SCAN);
    return op->code == OP_SCAN;
}

static void check_op(const Candidate *candidate, const Op *op) {
    int count = op->results.count;
    if (is_within_scan(op) || candidate->program->steps[op->id].absorbed)
        return;
    for (int i = 0; i < count; i++)
        check_reads(candidate, op->results.items[i]);
    if (is_sequential_loop(op)) {
        Value *const *carried = op->regions[0]->arguments.items + first_carried_argument(op);
        for (int i = 0; i < count; i++)
            check_reads(candidate, carried[i]);
        check_moves(candidate, op, count, carried);
        check_moves(candidate, op->regions[0]->last, count, carried);
    } else if (op->code == OP_IF) {
        for (int side = 0; side < 2; side++)
            check_moves(candidate, op->regions[side]->last, count, op->results.items);
    } else if (op->code == OP_PUT || !candidate->program->steps[op->id].nest.unrolled) {
        for (int i = 0; i < count; i++)
            mark_dynamic(candidate, op->results.items[i], NULL);
    }
}

static int add_snapshot(Candidate *candidate, bool publish, const Value *value, int64_t bytes,
                        const char *reason) {
    const Plan *plan = candidate->plan;
    int64_t alignment = plan->target->device == DEVICE_CPU ? plan->target->cpu.vector_bytes : 8;
    bytes = round_up(smaller(bytes, INT64_MAX / 2), alignment);
    candidate->bytes = saturating_sum(candidate->bytes, bytes);
    if (publish) {
        const Op *op = value->op ? value->op : value->region->owner;
        Snapshot snapshot = {tile_name(candidate, value), op->position.line, bytes, reason};
        PUSH(plan->context, candidate->loop->snapshots, snapshot);
    }
    return candidate->loop->snapshots.count - 1;
}

/* Two rows of keys, and for an arg_sort two of their places, to merge to and fro; or one row of
 * whole vectors. */
static void place_merges(Candidate *candidate, bool publish, const Op *op) {
    const Value *keys = operand(op, 0);
    int64_t each = element_bytes(keys->type) + (op->code == OP_ARG_SORT ? 4 : 0);
    int64_t length = round_up(limit_of(candidate, &keys->shape, op->index), 4);
    int64_t bytes = 2 * length * each;
    if (candidate->program->steps[op->id].nest.axis == op->index)
        bytes = larger(bytes, round_up(length, lanes_along(candidate->program, length)) *
                                  element_bytes(sort_key_type(op)));
    candidate->program->steps[op->id].spare =
        add_snapshot(candidate, publish, keys, bytes, "a sort merges its rows here");
}

static void place_sides(Candidate *candidate, bool publish, const Op *loop) {
    Step *step = &candidate->program->steps[loop->id];
    step->spare = add_snapshot(candidate, publish, result_of(loop),
                               row_side_bytes(candidate->plan, step->decoding),
                               "its loop stages what all rows of weights share");
    if (step->decoding->many_rows)
        add_snapshot(candidate, publish, result_of(loop),
                     column_side_bytes(candidate->plan, step->decoding),
                     "its loop decodes a strip of weights");
}

static void place_amx_feed(Candidate *candidate, bool publish, const Op *mma, Contraction *plan) {
    AmxFeed *feed = &plan->feed;
    feed->strip_slot =
        add_snapshot(candidate, publish, behind_views(operand(mma, plan->swapped), NULL),
                     plan->rows.size * feed->strip_stride * element_bytes(plan->unit->left),
                     "AMX reads a strip of its rows");
    Buffer *panels = feed->panels;
    if (!panels)
        return;
    lay_out(candidate, panels);
    panels->slot = add_snapshot(
        candidate, publish, panels->owner,
        saturating_product(panels->layout.elements, element_bytes(panels->layout.type)),
        panels->reason);
}

/* For a tile that is filled once, has its buffer to itself, and is only read by plain steps beside
 * it: the order of the last of those. Else -1. */
static int last_read(const Candidate *candidate, const Buffer *buffer, const int *sharers) {
    const Value *value = buffer->owner;
    const ProgramPlan *program = candidate->program;
    if (!value->op || !can_be_lazy(value->op) || sharers[value->id] != 1 ||
        program->steps[value->op->id].deferred || candidate->demands[value->id])
        return -1;
    int last = -1;
    const Reads *reads = &program->tiles[value->id].reads;
    for (int r = 0; r < reads->count; r++) {
        const Op *root = reads->items[r].root;
        if (root->parent != value->op->parent || root->regions[0] ||
            program->steps[root->id].deferred)
            return -1;
        last = (int)larger(last, order_of(candidate->plan->analysis, root));
    }
    return last;
}

/* A slot that a later tile of its size may have again, so that a long pipeline of stored tiles
 * stays in the first cache. */
typedef struct {
    int slot, last_read;
    int64_t bytes;
} Lease;
typedef LIST(Lease) Leases;

static int lease_slot(Candidate *candidate, bool publish, const Buffer *buffer, int64_t bytes,
                      int last, Leases *leases) {
    for (int i = 0; last >= 0 && i < leases->count; i++) {
        Lease *lease = &leases->items[i];
        if (lease->bytes == bytes &&
            lease->last_read < order_of(candidate->plan->analysis, buffer->owner->op)) {
            lease->last_read = last;
            return lease->slot;
        }
    }
    int slot = add_snapshot(candidate, publish, buffer->owner, bytes, buffer->reason);
    if (last >= 0)
        PUSH(candidate->plan->context, *leases, ((Lease){slot, last, bytes}));
    return slot;
}

void place_buffers(Candidate *candidate, bool publish) {
    const Region *body = candidate->loop->loop->regions[0];
    candidate->bytes = 0;
    int *sharers = VALUE_TABLE(candidate->plan, int);
    Leases leases = {0};
    EACH_OP(op, body) {
        check_op(candidate, op);
        for (int i = 0; i < op->results.count; i++)
            if (candidate->program->buffers[op->results.items[i]->id])
                sharers[candidate->program->buffers[op->results.items[i]->id]->owner->id]++;
    }
    for (int i = 0; i < candidate->buffers.count; i++) {
        Buffer *buffer = candidate->buffers.items[i];
        lay_out(candidate, buffer);
        int64_t elements = tile_elements(candidate->plan, &buffer->owner->shape);
        bool registers = elements <= 1 ||
                         (!buffer->dynamic && elements <= candidate->plan->options->register_tile);
        int64_t bytes =
            saturating_product(buffer->layout.elements, element_bytes(buffer->layout.type));
        buffer->slot = registers || buffer->store
                           ? NO_SLOT
                           : lease_slot(candidate, publish, buffer, bytes,
                                        last_read(candidate, buffer, sharers), &leases);
    }
    EACH_OP(op, body)
        if (is_sort(op) && !sorts_by_network(operand(op, 0)->shape.axes[op->index]))
            place_merges(candidate, publish, op);
    EACH_OP(op, body) {
        const Step *step = &candidate->program->steps[op->id];
        if (step->decoding)
            place_sides(candidate, publish, op);
        if (step->contraction && step->contraction->form == FORM_AMX)
            place_amx_feed(candidate, publish, op, step->contraction);
    }
}

void place_private_copies(Candidate *candidate) {
    enum { VECTOR_BYTES = 256 << 10, TABLE_BYTES = 2 << 20 }; /* for one axis, and for more */
    const Plan *plan = candidate->plan;
    const Region *body = candidate->loop->loop->regions[0];
    PrivateCopies *private_copies = &candidate->program->private_copies;
    EACH_OP(op, body) {
        if (!wants_private_copy(plan, body, op, private_copies))
            continue;
        int64_t room = op->tensor->rank > 1 ? TABLE_BYTES : VECTOR_BYTES;
        int64_t bytes =
            room + 2 * plan->target->cpu.vector_bytes; /* with a vector of spare slots */
        if (bytes > plan->options->workspace_limit - candidate->bytes)
            continue;
        PrivateCopy copy = {op->tensor, op->combiner, room / element_bytes(op->tensor->type),
                            candidate->loop->snapshots.count, .atomic = op};
        PUSH(plan->context, *private_copies, copy);
        const char *reason = format_string(
            plan->context,
            "a worker gathers its atomics here and passes on the totals, if the tensor has at most "
            "%" PRId64 " elements and the launch repays it",
            copy.slots);
        PUSH(plan->context, candidate->loop->snapshots,
             ((Snapshot){op->tensor->name, op->position.line, bytes, reason}));
        candidate->bytes += bytes;
    }
}
