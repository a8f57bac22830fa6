/* Goes through a program in order, giving each stored tile the inner axis that its writer likes
 * best and each root its nest. It goes twice: the first pass shapes the contractions and
 * finds the loads that lie crosswise, and the second plans the storage that those demand. */
#include "plan/worker/candidate.h"

#include "base/integer.h"
#include "plan/tables.h"

#include <math.h>

#define BYTES_PER_CYCLE 24.0 /* from the last cache level */
#define NEW_ROW_CYCLES 80.0  /* until the prefetcher has caught on */
#define PROGRAM_CYCLES 30.0
#define ITERATION_CYCLES 5.0

static bool is_stored(const Candidate *candidate, const Value *value) {
    return candidate->program->tiles[value->id].storage == TILE_STORED;
}

static Buffer *new_buffer(Candidate *candidate, const Value *owner, Layout layout,
                          const char *reason) {
    Buffer *buffer =
        MAKE(candidate->plan->context, Buffer, .owner = owner, .layout = layout, .reason = reason);
    PUSH(candidate->plan->context, candidate->buffers, buffer);
    return buffer;
}

static Buffer *buffer_for(Candidate *candidate, const Value *value) {
    ProgramPlan *program = candidate->program;
    const Value *home = program->tiles[value->id].home;
    if (!program->buffers[home->id]) {
        const Layout *wanted = candidate->wanted[home->id];
        Layout open = {.type = home->type, .inner = ANY_AXIS};
        program->buffers[home->id] =
            new_buffer(candidate, home, wanted ? *wanted : open, program->tiles[home->id].reason);
    }
    return program->buffers[value->id] = program->buffers[home->id];
}

/* The first writer with a preference decides. */
static void prefer_inner(Candidate *candidate, const Value *value, int axis) {
    if (is_scalar(value) || !is_stored(candidate, value))
        return;
    Layout *layout = &buffer_for(candidate, value)->layout;
    if (layout->inner == ANY_AXIS)
        layout->inner = limit_of(candidate, &value->shape, axis) > 1
                            ? axis
                            : default_inner_axis(candidate, &value->shape);
}

static Nest charge(Candidate *candidate, const Op *op, Costed costed) {
    double count = executions(candidate, op);
    candidate->cycles += count * costed.cycles;
    candidate->accesses += count * costed.accesses;
    return costed.nest;
}

/* Short rows end before the processor's own prefetcher has caught on. */
static void plan_prefetch(const Candidate *candidate, const Op *load, Nest *nest) {
    enum { BYTES_AHEAD = 4096 };
    const Shape *shape = accessed_shape(load);
    int axis = shape->rank - 1;
    while (axis >= 0 && (axis == nest->source || limit_of(candidate, shape, axis) <= 1))
        axis--;
    axis = nest->source == nest->axis ? axis : nest->axis;
    int64_t step;
    if (axis < 0 || nest->unrolled || nest->source == NO_AXIS ||
        candidate->plan->target->device != DEVICE_CPU ||
        access_class(candidate->plan, load, nest->source) != ACCESS_CONTIGUOUS)
        return;
    for (int i = 0; i < load->operands.count; i++)
        if (!slope_along(candidate->plan->analysis, operand(load, i), axis, &step))
            return;
    int64_t row = limit_of(candidate, shape, nest->source) * element_bytes(load->tensor->type);
    nest->ahead_axis = axis;
    nest->ahead = (int)divide_up(BYTES_AHEAD, row);
    if (nest->source != nest->axis)
        nest->ahead = transposed_lanes(candidate->program, limit_of(candidate, shape, nest->axis),
                                       limit_of(candidate, shape, nest->source));
}

static Nest plan_fill(Candidate *candidate, const Op *op, const Value *to, const Value *from,
                      bool computed) {
    Layout *layout = &buffer_for(candidate, to)->layout;
    if (!is_sound_window(candidate, from, &layout->window))
        layout->window = (Window){0};
    Costed costed = layout->group ? best_grouped_fill(candidate, from, computed, layout)
                    : computed    ? best_window_fill(candidate, from, layout->window, layout->inner)
                                  : best_fill(candidate, from, false, layout->inner);
    if (layout->panel && costed.nest.source == costed.nest.axis && !layout->group)
        costed.nest.width = (int)(layout->panel / candidate->program->lanes);
    costed.nest.interior &= !layout->panel;
    if (computed && from->op->code == OP_LOAD && !layout->window.count)
        plan_prefetch(candidate, from->op, &costed.nest);
    turn_crosswise_loads(candidate, from, costed.nest.source, computed);
    prefer_inner(candidate, to, costed.nest.axis);
    return charge(candidate, op, costed);
}

static void plan_moves(Candidate *candidate, const Op *edge, int count, Value *const *to,
                       Value *const *from) {
    ProgramPlan *program = candidate->program;
    Step *step = &program->steps[edge->id];
    step->moves = NEW_ARRAY(candidate->plan->context, Nest, count);
    for (int i = 0; i < count; i++) {
        if (is_scalar(to[i]))
            continue;
        Buffer *buffer = buffer_for(candidate, to[i]);
        if (program->buffers[from[i]->id] == buffer) {
            step->moves[i].unrolled = true;
            continue;
        }
        if (buffer->loop == edge) {
            step->moves[i] = best_fill(candidate, from[i], false, buffer->layout.inner).nest;
            step->moves[i].padded = !buffer->store;
            continue;
        }
        step->moves[i] = plan_fill(candidate, edge, to[i], from[i], false);
        if (edge->code == OP_YIELD && program->tiles[to[i]->id].aside)
            program->asides[to[i]->id] = new_buffer(candidate, to[i], buffer->layout,
                                                    "its next value needs the present ones");
    }
}

/* Bringing a tile in from beyond the private caches, or sending it out. */
static void charge_traffic(Candidate *candidate, const Op *access) {
    Window window =
        access->code == OP_LOAD && !is_scalar(result_of(access)) && candidate->may_have_windows
            ? find_window(candidate, result_of(access), NO_AXIS)
            : (Window){0};
    const Shape *whole_shape = accessed_shape(access);
    const Shape covered = window_shape(candidate, whole_shape, &window, false), *shape = &covered;
    double elements = 1, run = 0;
    for (int a = 0; a < shape->rank; a++) {
        int64_t step;
        bool even = memory_step(candidate->plan, access, a, &step);
        double length = typical_length(candidate, shape, a);
        elements *= even && !step ? 1 : length;
        const Span *span = whole_shape->axes[a].span;
        const SpanPlan *chosen = span ? &candidate->plan->spans[span->id] : NULL;
        bool whole = !chosen || chosen->size >= chosen->count;
        /* Whole rows are likely to follow one another, but a box's planes are not. */
        bool planes = a && whole_shape->axes[a - 1].span &&
                      (is_box(whole_shape) || (a > 1 && whole_shape->axes[a - 2].span));
        double following = planes ? fmin(16, typical_length(candidate, shape, a - 1)) : 16;
        if (even && step == 1 && (length > 1 || !whole))
            run = whole ? following * length : length;
    }
    double bytes = elements * element_bytes(access->tensor->type);
    bool prefetched = access->code == OP_LOAD && candidate->prefetched[result_of(access)->id];
    double rows = run > 0 && !prefetched ? elements / run : 0;
    candidate->cycles +=
        executions(candidate, access) * (bytes / BYTES_PER_CYCLE + rows * NEW_ROW_CYCLES);
    const TileStorage *tile =
        access->code == OP_LOAD ? &candidate->program->tiles[result_of(access)->id] : NULL;
    /* The next round of a nest is likely to load much the same box, if that is still cached. */
    const Op *loop = access->parent->owner;
    if (tile && is_box(shape) && is_sequential_loop(loop) &&
        is_sequential_loop(loop->parent->owner))
        candidate->streamed += bytes;
    if (tile && tile->storage == TILE_FORWARDED && tile->reads.count > 1) {
        candidate->streamed += bytes;
        candidate->accesses += executions(candidate, access) * bytes /
                               candidate->plan->target->cpu.vector_bytes * (tile->reads.count - 1);
    }
}

/* Whether nothing between two operations of a region reads or writes a tile or a tensor. */
static bool runs_straight_on(const Candidate *candidate, const Op *from, const Op *to) {
    enum { MOST_BETWEEN = 32 };
    const Op *op = from->next;
    for (int between = 0; op != to && between < MOST_BETWEEN; op = op->next, between++) {
        bool lazy = can_be_lazy(op) && !is_stored(candidate, result_of(op));
        bool scalar = op->code == OP_CONSTANT ||
                      (opcode_has(op->code, ELEMENTWISE) && is_scalar(result_of(op)));
        if (!lazy && !scalar)
            return false;
    }
    return op == to;
}

/* An elementwise chain and the reduction that follows it are one loop. */
static void join_producer(Candidate *candidate, const Op *reduce) {
    ProgramPlan *program = candidate->program;
    Step *step = &program->steps[reduce->id];
    const Op *producer = reduce->previous;
    while (producer && !(producer->results.count && is_stored(candidate, result_of(producer))))
        producer = producer->previous;
    if (!producer || !can_be_lazy(producer) || !runs_straight_on(candidate, producer, reduce))
        return;
    const Value *value = result_of(producer);
    const TileStorage *tile = &program->tiles[value->id];
    Step *own = &program->steps[producer->id];
    if (candidate->wanted[value->id] && program->buffers[value->id]->layout.group)
        return;
    for (int r = 0; r < tile->reads.count; r++) {
        if (tile->reads.items[r].root != reduce || !tile->reads.items[r].same_point ||
            own->nest.source != step->nest.axis || own->nest.axis != step->nest.axis)
            continue;
        own->deferred = true;
        step->fills = value;
        step->nest.scouts = false;
        step->nest.interior |= own->nest.interior && reduce->code == OP_REDUCE &&
                               (reduce->reduced >> step->nest.axis & 1);
        step->nest.padded = step->nest.padded && own->nest.padded;
        own->nest.unrolled = step->nest.unrolled = own->nest.unrolled && step->nest.unrolled;
    }
}

static void plan_reduction(Candidate *candidate, const Op *op) {
    Nest nest = candidate->program->steps[op->id].nest =
        charge(candidate, op, best_reduction(candidate, op));
    int inner = NO_AXIS;
    if (nest.axis != NO_AXIS && !(op->reduced >> nest.axis & 1))
        inner = __builtin_popcount(~op->reduced & ((1U << nest.axis) - 1));
    prefer_inner(candidate, result_of(op), inner);
    turn_crosswise_loads(candidate, operand(op, 0), nest.axis, false);
    join_producer(candidate, op);
}

static void plan_contraction(Candidate *candidate, const Op *op, Contraction *const *shaped) {
    Step *step = &candidate->program->steps[op->id];
    step->contraction = shaped ? shaped[op->id] : shape_contraction(candidate, op);
    step->nest.unrolled = step->contraction->rows.unrolled;
    prefer_inner(candidate, result_of(op), step->contraction->column_axis);
    bool amx = step->contraction->form == FORM_AMX;
    if (amx)
        buffer_for(candidate, result_of(op))->layout.padded |= 1U << step->contraction->row_axis;
    Costed costed = (amx ? amx_cost : contraction_cost)(candidate, op, step->contraction);
    if (!is_scalar(result_of(op)) &&
        limit_of(candidate, &result_of(op)->shape, step->contraction->column_axis) > 1 &&
        buffer_for(candidate, result_of(op))->layout.inner != step->contraction->column_axis)
        costed.cycles += 2 * elements_of(candidate, &result_of(op)->shape);
    charge(candidate, op, costed);
    plan_lone_product(candidate, op);
    candidate->streamed += panel_cache_bytes(candidate, op, step->contraction);
    /* A depthwise filter uses its window once, while the input and the output pass through too. */
    if (has_taps(op) && !is_matrix_product(op))
        candidate->streamed +=
            2 * elements_of(candidate, &result_of(op)->shape) * element_bytes(result_of(op)->type);
}

static void plan_region(Candidate *candidate, const Region *region, Contraction *const *shaped);

/* The body goes first, so that its writers lay the carried tiles out. */
static void plan_sequential_loop(Candidate *candidate, const Op *op, Contraction *const *shaped) {
    const Region *body = op->regions[0];
    Value *const *carried = body->arguments.items + first_carried_argument(op);
    int count = op->results.count;
    for (int i = 0; i < count; i++)
        if (!is_scalar(carried[i]))
            candidate->program->buffers[op->results.items[i]->id] =
                buffer_for(candidate, carried[i]);
    plan_region(candidate, body, shaped);
    plan_moves(candidate, body->last, count, carried, body->last->operands.items + 1);
    for (int i = 0; i < count; i++)
        plan_accumulator(candidate, op, i);
    plan_moves(candidate, op, count, carried, op->operands.items + first_carried_operand(op));
    candidate->cycles += executions(candidate, body->last) * ITERATION_CYCLES;
}

static void plan_decoding_loop(Candidate *candidate, const Op *op, const Decoding *decoding) {
    Step *steps = candidate->program->steps;
    const Region *body = op->regions[0];
    Value *const *carried = body->arguments.items + 1;
    int count = op->results.count;
    steps[op->id].decoding = decoding;
    EACH_OP(inner, body)
        steps[inner->id].absorbed = true;
    steps[body->last->id].moves = NEW_ARRAY(candidate->plan->context, Nest, count);
    for (int i = 0; i < count; i++) {
        candidate->program->buffers[op->results.items[i]->id] = buffer_for(candidate, carried[i]);
        prefer_inner(candidate, carried[i], decoding->column_axis);
    }
    plan_moves(candidate, op, count, carried, op->operands.items + 2);
    double vectors = count * elements_of(candidate, decoding->shape) / candidate->program->lanes;
    double stretches = ceil(expected_trips(candidate->plan, op, 0) / decoding->rounds);
    charge(candidate, op,
           (Costed){.cycles = decoding_cycles(candidate->plan, decoding),
                    .accesses = 4 * vectors * stretches});
    candidate->streamed += (double)row_side_bytes(candidate->plan, decoding);
}

static void plan_put(Candidate *candidate, const Op *op) {
    Step *step = &candidate->program->steps[op->id];
    step->copy.unrolled = true;
    if (buffer_for(candidate, result_of(op)) != candidate->program->buffers[operand(op, 0)->id])
        step->copy = plan_fill(candidate, op, result_of(op), operand(op, 0), false);
    prefer_inner(candidate, result_of(op), NO_AXIS);
    step->nest = charge(candidate, op, best_write(candidate, op));
}

/* The contraction stores its sums itself. The nest serves where that is in a loop that never ran.
 */
static void plan_deferred_store(Candidate *candidate, const Op *store) {
    const Value *value = operand(store, 0);
    int axis = contiguous_axis(candidate->plan, store);
    candidate->program->steps[store->id].nest = (Nest){.axis = axis, .source = axis, .width = 1};
    if (!is_stored(candidate, value))
        charge(
            candidate, store,
            (Costed){.cycles = elements_of(candidate, &value->shape) / candidate->program->lanes *
                               work_along(candidate, value, axis, false).instructions / 3});
}

static void plan_op(Candidate *candidate, const Op *op, Contraction *const *shaped) {
    Step *step = &candidate->program->steps[op->id];
    Opcode code = op->code;
    if (op->tensor && code != OP_EXTENT)
        charge_traffic(candidate, op);
    if (candidate->loop->decodings[op->id]) {
        plan_decoding_loop(candidate, op, candidate->loop->decodings[op->id]);
    } else if (is_sequential_loop(op)) {
        plan_sequential_loop(candidate, op, shaped);
    } else if (code == OP_IF) {
        for (int side = 0; side < 2; side++) {
            const Op *yield = op->regions[side]->last;
            plan_region(candidate, op->regions[side], shaped);
            plan_moves(candidate, yield, op->results.count, op->results.items,
                       yield->operands.items);
        }
    } else if (code == OP_MMA) {
        plan_contraction(candidate, op, shaped);
    } else if (code == OP_REDUCE || code == OP_ARG_REDUCE) {
        plan_reduction(candidate, op);
    } else if (code == OP_STORE && step->deferred) {
        plan_deferred_store(candidate, op);
    } else if (code == OP_PUT) {
        plan_put(candidate, op);
    } else if (opcode_has(code, WRITES_MEMORY) || code == OP_SCAN || is_sort(op)) {
        step->nest =
            charge(candidate, op,
                   op->tensor ? best_write(candidate, op) : best_scan_or_sort(candidate, op));
        if (code == OP_STORE) {
            step->nest.join = plan_join(candidate, op, step->nest);
            turn_crosswise_loads(candidate, operand(op, 0), step->nest.source, false);
        }
        step->nest.interior &= !step->nest.join.accesses.count;
        step->nest.unrolled &= !step->nest.join.accesses.count;
        for (int i = 0; i < op->results.count; i++)
            prefer_inner(candidate, op->results.items[i], step->nest.axis);
    } else if (can_be_lazy(op) && is_stored(candidate, result_of(op))) {
        step->nest = plan_fill(candidate, op, result_of(op), result_of(op), true);
    } else if (op->results.count && is_scalar(result_of(op))) {
        step->nest.unrolled = true;
        if (opcode_has(code, ELEMENTWISE))
            candidate->cycles += executions(candidate, op) * operation_work(op) / 3;
    }
    for (int i = 0; i < op->results.count && code != OP_VIEW; i++)
        candidate->largest = larger(candidate->largest,
                                    tile_elements(candidate->plan, &op->results.items[i]->shape));
}

static void plan_region(Candidate *candidate, const Region *region, Contraction *const *shaped) {
    for (const Op *op = region->first; op != region->last; op = op->next)
        plan_op(candidate, op, shaped);
}

static void run_pass(Candidate *candidate, const TileStorage *tiles, int lanes,
                     Contraction *const *shaped) {
    Context *context = candidate->plan->context;
    candidate->program = NEW(context, ProgramPlan);
    *candidate->program = (ProgramPlan){
        .lanes = lanes,
        .tiles = tiles,
        .buffers = VALUE_TABLE(candidate->plan, Buffer *),
        .asides = VALUE_TABLE(candidate->plan, Buffer *),
        .steps = OP_TABLE(candidate->plan, Step),
    };
    candidate->first_pass = !shaped;
    candidate->buffers.count = 0;
    candidate->cycles = candidate->accesses = candidate->streamed = 0;
    plan_region(candidate, candidate->loop->loop->regions[0], shaped);
}

/* What each access to a buffer costs beyond a hit in the first cache. */
static double spill_cycles(const Candidate *candidate) {
    const Cpu *cpu = &candidate->plan->target->cpu;
    double bytes = candidate->streamed;
    for (int i = 0; i < candidate->buffers.count; i++) {
        const Buffer *buffer = candidate->buffers.items[i];
        int64_t elements = buffer->layout.window.count
                               ? buffer->layout.elements
                               : tile_elements(candidate->plan, &buffer->owner->shape);
        if (!buffer->store)
            bytes += (double)elements * element_bytes(buffer->layout.type);
    }
    double first = fmin(1, fmax(0, bytes / (double)cpu->level1_bytes - 0.5));
    double second = fmax(0, bytes / (double)cpu->level2_bytes - 0.6);
    return (first + 16 * fmin(second, 1) + second) * cpu->vector_bytes / 64;
}

Candidate make_candidate(Plan *plan, LoopPlan *loop, int lanes, const TileStorage *undemanded,
                         const Orientation *orientations) {
    const Region *body = loop->loop->regions[0];
    Candidate candidate = {.plan = plan,
                           .loop = loop,
                           .orientations = orientations,
                           .demands = VALUE_TABLE(plan, const char *),
                           .wanted = VALUE_TABLE(plan, Layout *),
                           .prefetched = VALUE_TABLE(plan, bool),
                           .visits = VALUE_TABLE(plan, int)};
    EACH_OP(op, body)
        candidate.may_have_windows |= op->code == OP_MMA && plan->target->device == DEVICE_CPU;
    run_pass(&candidate, undemanded, lanes, NULL);
    Contraction **shaped = OP_TABLE(plan, Contraction *);
    bool contracts = false;
    EACH_OP(op, body) {
        shaped[op->id] = candidate.program->steps[op->id].contraction;
        contracts = contracts || shaped[op->id];
    }
    if (contracts || candidate.turned)
        run_pass(&candidate, plan_storage(plan, loop->loop, candidate.demands), lanes, shaped);
    place_buffers(&candidate, false);
    candidate.cycles += candidate.accesses * spill_cycles(&candidate) +
                        executions(&candidate, body->last) * PROGRAM_CYCLES;
    return candidate;
}
