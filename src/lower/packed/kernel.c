/* The kernel of the packed mapping. Its threads all compute the program's scalars. They run each
 * loop together, and then share out the elements of each store. */
#include "lower/packed/packed.h"

#include "lower/packed/state.h"

static const Pipeline *pipeline_of(const PackedPlan *plan, const Op *loop) {
    const Pipeline *pipeline = plan->pipelines.items;
    while (pipeline->loop->decoding.loop != loop)
        pipeline++;
    return pipeline;
}

static bool is_stored(Lowering *lowering, const Value *value) {
    (void)lowering;
    return defined_by(value, OP_FOR) || defined_by(value, OP_MMA);
}

/* What the tile started as, plus each warp's share of the rounds. */
static Lanes read_result(Lowering *lowering, const Value *value, const Point *point) {
    Packer *packer = lowering->mapping;
    Writer *writer = packer->writer;
    const Pipeline *pipeline = pipeline_of(packer->plan, value->op);
    int shares = packer->plan->shares.round_warps;
    Node *row = put_int(packer, 0), *column = row, *sum = NULL;
    for (int a = 0; a < value->shape.rank; a++) {
        Axis axis = value->shape.axes[a];
        if (!is_unit_axis(axis))
            *(axis.span == packer->plan->column_span ? &column : &row) =
                put_convert(writer, point->at[a].node, TYPE_I32);
    }
    for (int i = 0; i < shares; i++) {
        Node *pointer = result_pointer(packer, pipeline, put_int(packer, value->index * shares + i),
                                       row, column, value->type);
        Node *share = put_load(writer, pointer, 1, point->mask);
        sum = sum ? put_binary(writer, LOOP_ADD, sum, share) : share;
    }
    Node *start = lower_element(lowering, operand(value->op, 2 + value->index), point).node;
    return uniform(put_binary(writer, LOOP_ADD, start, sum));
}

/* A short product outside the loops. Each thread adds up the terms of its own element. */
static Lanes compute_product(Lowering *lowering, const Op *mma, const Point *point) {
    Writer *writer = lowering->writer;
    const Value *result = result_of(mma);
    Node *sum = put_variable(writer, lower_element(lowering, operand(mma, 2), point).node);
    Point term = *point;
    term.at[result->shape.rank] =
        uniform(begin_for(writer, put_i64(writer, 0),
                          axis_length(lowering, operand(mma, 0)->shape.axes[result->shape.rank]),
                          put_i64(writer, 1)));
    Node *factors[2];
    for (int side = 0; side < 2; side++)
        factors[side] = lower_convert(
            lowering, lower_element(lowering, operand(mma, side), &term).node, result->type);
    put_set(writer, sum,
            put_binary(writer, LOOP_ADD, put_get(writer, sum),
                       put_binary(writer, LOOP_MULTIPLY, factors[0], factors[1])));
    end_block(writer);
    forget_elements(lowering);
    return uniform(put_get(writer, sum));
}

static Lanes read_tile(Lowering *lowering, const Value *value, const Point *point) {
    return defined_by(value, OP_MMA) ? compute_product(lowering, value->op, point)
                                     : read_result(lowering, value, point);
}

static void share_write(Packer *packer, const Op *write) {
    Lowering *lowering = packer->lowering;
    Writer *writer = packer->writer;
    const Shape *shape = accessed_shape(write);
    Node *rest =
        begin_for(writer, packer->thread, put_int(packer, tile_elements(lowering->plan, shape)),
                  put_int(packer, writer->routine->threads));
    Node *inside = put_bool(writer, true);
    Point point = {.lanes = 1};
    for (int a = shape->rank - 1; a >= 0; a--) {
        int64_t limit = larger(axis_limit(lowering->plan, shape->axes[a]), 1);
        point.at[a] = uniform(put_convert(writer, put_remainder(writer, rest, limit), TYPE_I64));
        rest = put_quotient(writer, rest, limit);
        inside = put_binary(
            writer, LOOP_AND, inside,
            put_binary(writer, LOOP_LESS, point.at[a].node, axis_length(lowering, shape->axes[a])));
    }
    point.mask = inside;
    lower_write(lowering, write, &point);
    end_block(writer);
    if (write->next != write->parent->last) /* a later store may have the same elements */
        PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
}

/* The threads share out the rounds. One that fails goes on, as the others wait for it at barriers.
 */
static void check_rounds(Packer *packer) {
    Writer *writer = packer->writer;
    const Decoding *decoding = &packer->loop->decoding;
    Term *const *condition = decoding->asserted.items;
    for (const Op *op = decoding->loop->regions[0]->first; op; op = op->next) {
        if (op->code != OP_ASSERT)
            continue;
        Node *number = begin_for(writer, put_convert(writer, packer->thread, TYPE_I64),
                                 packer->trips, put_i64(writer, writer->routine->threads));
        number->count = 1;
        Round round = round_at(packer, number, false);
        Site site = site_at(&round, NULL, NULL);
        begin_if(writer, put_not(writer, value_of(&site, *condition++)));
        report_failure(packer->lowering, op);
        end_block(writer);
        end_block(writer);
        forget_elements(packer->lowering);
    }
}

static bool lower_op(Lowering *lowering, const Op *op) {
    Packer *packer = lowering->mapping;
    if (op->code == OP_FOR) {
        enter_loop(packer, pipeline_of(packer->plan, op));
        (packer->loop->by_lanes ? run_loop_by_lanes : run_loop)(packer);
        check_rounds(packer);
    } else if (opcode_has(op->code, WRITES_MEMORY)) {
        share_write(packer, op);
    } else {
        return false;
    }
    return true;
}

static const Mapper mapper = {.is_stored = is_stored, .read = read_tile, .lower_op = lower_op};

Packer *begin_packer(Lowering *host, const PackedPlan *plan, int threads) {
    Packer *packer = NEW(host->context, Packer);
    Lowering *lowering = begin_program_routine(host, ROUTINE_KERNEL, &mapper, packer);
    Writer *writer = lowering->writer;
    *packer = (Packer){host->context, lowering, writer, plan,
                       .thread = PUT(writer, LOOP_THREAD_INDEX, scalar_kind(TYPE_I32), NULL)};
    writer->hoist = false;
    writer->routine->threads = threads;
    return packer;
}

static void place_thread(Packer *packer) {
    Writer *writer = packer->writer;
    const WarpShares *shares = &packer->plan->shares;
    Node *warp = put_quotient(writer, packer->thread, WARP_THREADS);
    /* This shows the assembler that the threads of a warp take the same branches. */
    warp = packer->warp = PUT(writer, LOOP_WARP_READ, warp->kind, warp, put_int(packer, 0));
    int columns = thread_columns(packer->plan);
    packer->lane = put_remainder(writer, packer->thread, QUAD);
    packer->quad = put_remainder(writer, put_quotient(writer, packer->thread, QUAD), QUADS);
    packer->first_column = add_times(
        writer, put_with(writer, LOOP_MULTIPLY, packer->quad, packer->plan->adjacent ? columns : 1),
        put_remainder(writer, warp, shares->column_warps), (int64_t)columns * QUADS);
    if (packer->plan->pipelines.items[0].loop->by_lanes)
        packer->first_column =
            put_with(writer, LOOP_MULTIPLY, put_remainder(writer, warp, shares->column_warps),
                     shares->columns / shares->column_warps);
    warp = put_quotient(writer, warp, shares->column_warps);
    packer->first_row =
        put_with(writer, LOOP_MULTIPLY, put_remainder(writer, warp, shares->row_warps),
                 shares->rows / shares->row_warps);
    packer->round_warp =
        put_remainder(writer, put_quotient(writer, warp, shares->row_warps), shares->round_warps);
}

static void enter_own_program(Packer *packer, const Programs *programs, Node *first) {
    Lowering *lowering = packer->lowering;
    Writer *writer = packer->writer;
    Node **coordinates = program_coordinates(
        lowering, programs,
        put_binary(writer, LOOP_ADD, capture(lowering, first), group_number(writer)));
    enter_program(lowering, programs, coordinates);
    packer->row_tile = put_i64(writer, 0);
    for (int i = 0; i < programs->loop->counters.count; i++)
        if (i != packer->plan->column_span->counter)
            packer->row_tile = put_binary(writer, LOOP_ADD, coordinates[i],
                                          put_binary(writer, LOOP_MULTIPLY, packer->row_tile,
                                                     capture(lowering, programs->trips[i])));
}

void lower_packed_loop(Lowering *host, const LoopPlan *planned) {
    const PackedPlan *plan = planned->packed;
    Writer *entry = host->writer;
    Programs programs = count_programs(host, planned->loop);
    Node *workspace = launch_row_kernel(host, plan, &programs);
    Node *first = begin_for(entry, put_i64(entry, 0), programs.count, put_i64(entry, MOST_GROUPS));
    Packer *packer = begin_packer(host, plan, plan->threads + plan->producers);
    packer->writer->routine->shared_bytes = plan->shared_bytes;
    packer->writer->routine->resident_groups = plan->resident;
    packer->workspace = workspace;
    place_thread(packer);
    enter_own_program(packer, &programs, first);
    lower_region(packer->lowering, planned->loop->regions[0]);
    host_launch(host, packer->lowering,
                put_with(entry, LOOP_MINIMUM,
                         put_binary(entry, LOOP_SUBTRACT, programs.count, first), MOST_GROUPS));
    end_block(entry);
    if (workspace)
        host_release_last(host);
}
