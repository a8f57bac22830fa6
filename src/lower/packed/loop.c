/* One loop of the packed mapping:
 *
 *     for each stretch of rounds
 *         wait for its stage, and start to fill the one that the last stretch has left
 *         for each of the warp's rounds: the mixed terms, onto sums in registers
 *     write the sums to shared memory */
#include "lower/packed/outputs.h"

/* A stretch's place among the rounds, and in shared memory. */
typedef struct {
    Node *first;
    Node *stage; /* its offset */
    Node
        *computed; /* how many stretches lie before it among the rows that were computed together */
} Stretch;

static Node *rows_of_stretch(const Sums *sums, const Stretch *stretch) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    const Pipeline *pipeline = packer->pipeline;
    if (pipeline->feed == ROWS_IN_PLACE)
        return put_offset(writer, sums->rows,
                          put_with(writer, LOOP_MULTIPLY, stretch->first, pipeline->round_bytes));
    Node *start = pipeline->feed != ROWS_COMPUTED
                      ? stretch->stage
                      : add_times(writer, put_int(packer, pipeline->offset), stretch->computed,
                                  pipeline->rounds * pipeline->round_bytes);
    return shared_at(packer, put_with(writer, LOOP_ADD, start, pipeline->rows_offset), TYPE_U8);
}

static void run_rounds(const Sums *sums, const Stretch *stretch, Node *in_stage, int count,
                       bool whole, Node *counts) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    Node *rows =
        put_offset(writer, rows_of_stretch(sums, stretch),
                   put_with(writer, LOOP_MULTIPLY, in_stage, packer->pipeline->round_bytes));
    Node *first = add_times(writer, stretch->first, in_stage, 1);
    Table *loads = NEW(packer->context, Table);
    for (int i = 0; i < count; i++) {
        Round round = round_at(packer, put_with(writer, LOOP_ADD, first, i), whole);
        run_round(sums,
                  &(Round){packer, round.number, round.length, stretch->stage, stretch->first,
                           in_stage, i, count, .loads = loads, .counts = counts},
                  rows);
    }
}

/* How many of the rounds below `end` lie in so many stretches. */
static Node *rounds_from(Packer *packer, Node *first, Node *end, int stretches) {
    return at_most(packer->writer, put_binary(packer->writer, LOOP_SUBTRACT, end, first),
                   (int64_t)stretches * packer->pipeline->rounds);
}

/* The warp's last rounds, one at a time. Threads that have none left repeat the last, as they must
 * all run each instruction. */
static void run_last_rounds(const Sums *sums, const Stretch *stretch, Node *start) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    int together = packer->loop->quad_rounds;
    Node *end = rounds_from(packer, stretch->first, packer->trips, 1), *counts = NULL;
    Node *own = begin_for(writer, start, end, put_int(packer, together));
    own->count = 1;
    if (together > 1) {
        own = put_binary(writer, LOOP_ADD, own, packer->lane);
        counts = put_binary(writer, LOOP_LESS, own, end);
        own = put_select(writer, counts, own, put_with(writer, LOOP_ADD, end, -1));
    }
    run_rounds(sums, stretch, own, 1, false, counts);
    end_block(writer);
}

/* The warp's rounds are written out, unless the loop ends among them. */
static void run_stretch(const Sums *sums, const Stretch *stretch) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    const PackedLoop *loop = packer->loop;
    int each = packer->pipeline->warp_rounds, all = each * loop->quad_rounds;
    Node *start = put_with(writer, LOOP_MULTIPLY, packer->round_warp, all);
    Node *whole = loop->ragged ? put_quotient(writer, packer->count, loop->step) : packer->trips;
    begin_if(writer, put_binary(writer, LOOP_LESS_EQUAL, put_with(writer, LOOP_ADD, start, all),
                                rounds_from(packer, stretch->first, whole, 1)));
    run_rounds(sums, stretch, all > each ? add_times(writer, start, packer->lane, each) : start,
               each, true, NULL);
    if (all > 1 || loop->ragged) {
        begin_else(writer);
        run_last_rounds(sums, stretch, start);
    }
    end_block(writer);
}

static void copy_rows(const Sums *sums, Node *first, Node *stage) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    const Pipeline *pipeline = packer->pipeline;
    Node *own = put_with(writer, LOOP_MULTIPLY, packer->thread, COPY_BYTES);
    Node *from = put_offset(
        writer, sums->rows,
        add_times(writer, put_convert(writer, own, TYPE_I64), first, pipeline->round_bytes));
    Node *to = shared_at(
        packer,
        put_with(writer, LOOP_ADD, put_binary(writer, LOOP_ADD, stage, own), pipeline->rows_offset),
        TYPE_U8);
    Node *rounds = rounds_from(packer, first, packer->trips, 1);
    Node *left = put_binary(writer, LOOP_SUBTRACT,
                            put_with(writer, LOOP_MULTIPLY, rounds, pipeline->round_bytes), own);
    int64_t bytes = pipeline->rounds * pipeline->round_bytes;
    int64_t step = (int64_t)packer->plan->threads * COPY_BYTES;
    for (int64_t at = 0; at < bytes; at += step) {
        bool always = at + step <= pipeline->round_bytes;
        if (!always)
            begin_if(writer, put_binary(writer, LOOP_LESS, put_int(packer, at), left));
        PUT(writer, LOOP_COPY, NO_KIND, put_offset(writer, to, put_int(packer, at)),
            put_offset(writer, from, put_int(packer, at)), put_int(packer, COPY_BYTES));
        if (!always)
            end_block(writer);
    }
}

/* Computes the rows of many stretches, if the variable `due` says that it is time. The first do not
 * wait for their turn: their loads would queue behind those of all the stages. */
static void compute_rows(Packer *packer, Node *first, Node *due) {
    Writer *writer = packer->writer;
    const Pipeline *pipeline = packer->pipeline;
    int rows = packer->plan->shares.rows;
    Node *from = put_get(writer, due), *later = put_with(writer, LOOP_NOT_EQUAL, from, 0);
    Node *second = put_i64(writer, (int64_t)(2 - pipeline->stages) * pipeline->rounds);
    begin_if(writer,
             put_binary(writer, LOOP_EQUAL, first, put_select(writer, later, from, second)));
    put_set(
        writer, due,
        put_with(writer, LOOP_ADD, from, (int64_t)pipeline->computed_stretches * pipeline->rounds));
    begin_if(writer, later);
    PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
    end_block(writer);
    Node *rounds = rounds_from(packer, from, packer->trips, pipeline->computed_stretches);
    Node *item = begin_for(writer, packer->thread, put_with(writer, LOOP_MULTIPLY, rounds, rows),
                           put_int(packer, packer->plan->threads));
    item->count = 1;
    Node *round = put_quotient(writer, item, rows);
    Node *bytes = add_times(writer, put_int(packer, pipeline->offset + pipeline->rows_offset),
                            round, pipeline->round_bytes);
    stage_row(packer, add_times(writer, from, round, 1), put_remainder(writer, item, rows),
              shared_at(packer, bytes, TYPE_U8));
    end_block(writer);
    end_block(writer);
}

/* Counts round from 0 to before `count`. */
static Node *next_in_turn(Writer *writer, Node *number, int count) {
    Node *next = put_with(writer, LOOP_ADD, number, 1);
    return put_select(writer, put_with(writer, LOOP_LESS, next, count), next,
                      put_integer(writer, TYPE_I32, 0));
}

static Node *stage_at(Packer *packer, Node *slot) {
    return add_times(packer->writer, put_int(packer, packer->pipeline->offset), slot,
                     packer->pipeline->stage_bytes);
}

static void await_copies(Writer *writer, int unfinished) {
    put_node(writer, (Node){.code = LOOP_COPY_WAIT, .count = unfinished});
    PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
}

/* The first iterations only start copies. */
static void run_stretches(const Sums *sums) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    const Pipeline *pipeline = packer->pipeline;
    int64_t ahead = (int64_t)(pipeline->stages - 1) * pipeline->rounds;
    Node *filled = put_variable(writer, put_int(packer, 0));
    Node *computed = put_variable(writer, put_int(packer, 0));
    Node *due = put_variable(writer, put_i64(writer, 0));
    Node *first = begin_for(writer, put_i64(writer, -ahead), packer->trips,
                            put_i64(writer, pipeline->rounds));
    first->count = 1;
    Node *started = put_binary(writer, LOOP_LESS_EQUAL, put_i64(writer, 0), first);
    Node *slot = put_get(writer, filled), *next = next_in_turn(writer, slot, pipeline->stages);
    Stretch present = {first, stage_at(packer, next), put_get(writer, computed)};
    put_set(writer, filled, next);
    if (pipeline->feed == ROWS_COMPUTED)
        compute_rows(packer, first, due);
    begin_if(writer, started);
    if (pipeline->feed == ROWS_COMPUTED)
        put_set(writer, computed,
                next_in_turn(writer, present.computed, pipeline->computed_stretches));
    await_copies(writer, pipeline->stages - 2);
    end_block(writer);
    Node *later = put_with(writer, LOOP_ADD, first, ahead);
    begin_if(writer, put_binary(writer, LOOP_LESS, later, packer->trips));
    copy_streams(packer, later, stage_at(packer, slot));
    if (pipeline->feed == ROWS_COPIED)
        copy_rows(sums, later, stage_at(packer, slot));
    end_block(writer);
    PUT(writer, LOOP_COPY_COMMIT, NO_KIND, NULL);
    begin_if(writer, started);
    run_stretch(sums, &present);
    end_block(writer);
    end_block(writer);
    await_copies(writer, 0);
}

static void write_sums(const Sums *sums) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    const PackedPlan *plan = packer->plan;
    int count = output_count(sums), all = count * packer->loop->decoding.loop->results.count;
    for (int i = 0; i < all && packer->loop->quad_rounds > 1; i++)
        put_set(writer, sums->sums[i],
                sum_over_lanes(packer, put_get(writer, sums->sums[i]), QUAD));
    begin_if(writer, plan->shares.rows > 1 ? put_bool(writer, true)
                                           : put_with(writer, LOOP_EQUAL, packer->lane, 0));
    for (int i = 0; i < all; i++) {
        Node *share = put_with(writer, LOOP_ADD, packer->round_warp,
                               (int64_t)(i / count) * plan->shares.round_warps);
        Node *sum = put_get(writer, sums->sums[i]);
        put_store(writer,
                  result_pointer(packer, packer->pipeline, share, row_of(sums, i % count),
                                 column_of(packer, i % sums->columns), sum->kind.element),
                  sum, NULL);
    }
    end_block(writer);
}

Node *result_pointer(Packer *packer, const Pipeline *pipeline, Node *share, Node *row, Node *column,
                     ElementType type) {
    Writer *writer = packer->writer;
    const WarpShares *shares = &packer->plan->shares;
    Node *place = add_times(writer, column, add_times(writer, row, share, shares->rows),
                            shares->columns + RESULT_PADDING);
    return put_offset(writer, shared_at(packer, put_int(packer, pipeline->offset), type), place);
}

static Sums start_sums(Packer *packer) {
    Writer *writer = packer->writer;
    const WarpShares *shares = &packer->plan->shares;
    const Values *results = &packer->loop->decoding.loop->results;
    Sums sums = {packer, (int)divide_up(shares->rows / shares->row_warps, QUADS),
                 shares->rows > 1 ? 2 : 1, thread_columns(packer->plan),
                 .rows = packer->pipeline->feed == ROWS_COMPUTED ? NULL : staged_rows(packer)};
    int count = output_count(&sums);
    sums.sums = NEW_ARRAY(packer->context, Node *, results->count * count);
    for (int i = 0; i < results->count * count; i++)
        sums.sums[i] = put_variable(
            writer, put_constant(writer, scalar_kind(results->items[i / count]->type), 0));
    Round *first = NEW(packer->context, Round);
    *first = round_at(packer, put_i64(writer, 0), true);
    sums.steady = NEW_ARRAY(packer->context, Site, sums.columns);
    for (int slot = 0; slot < sums.columns; slot++) {
        sums.steady[slot] = site_at(first, NULL, column_of(packer, slot));
        for (int i = 0; i < packer->loop->steady.count; i++)
            value_of(&sums.steady[slot], packer->loop->steady.items[i]);
    }
    load_tables(packer);
    find_lines(packer);
    return sums;
}

/* Each stage has two mbarriers, which tell when it has been filled, and when emptied. */
enum { FILLED, EMPTIED };

static Node *mbarrier_at(Packer *packer, Node *slot, int which) {
    Node *all = shared_at(packer, put_int(packer, packer->pipeline->mbarriers_offset), TYPE_U64);
    return put_offset(packer->writer, all,
                      add_times(packer->writer, put_int(packer, which), slot, 2));
}

/* Each producer arrives when its copies end and for what it has stored, and one for the rows. */
static void start_mbarriers(Packer *packer) {
    Writer *writer = packer->writer;
    const PackedPlan *plan = packer->plan;
    int arrivals[] = {[FILLED] = 2 * plan->producers + 1, [EMPTIED] = plan->threads};
    begin_if(writer, put_with(writer, LOOP_LESS, packer->thread, packer->pipeline->stages));
    for (int which = FILLED; which <= EMPTIED; which++) {
        Node *own = mbarrier_at(packer, packer->thread, which);
        put_node(writer, (Node){.code = LOOP_MBARRIER_INIT,
                                .operand_count = 1,
                                .operands = &own,
                                .count = arrivals[which]});
    }
    end_block(writer);
    PUT(writer, LOOP_ASYNC_FENCE, NO_KIND, NULL);
    PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
}

/* Opens a loop over the stretches, each of which waits until its stage is as `awaited` says. Gives
 * in `slot` that stage's number. */
static Node *begin_stretches(Packer *packer, int awaited, Node **slot) {
    Writer *writer = packer->writer;
    Node *turn = put_variable(writer, put_int(packer, 0));
    Node *parity = put_variable(writer, put_int(packer, awaited == EMPTIED));
    Node *first = begin_for(writer, put_i64(writer, 0), packer->trips,
                            put_i64(writer, packer->pipeline->rounds));
    first->count = 1;
    *slot = put_get(writer, turn);
    Node *next = next_in_turn(writer, *slot, packer->pipeline->stages),
         *phase = put_get(writer, parity);
    PUT(writer, LOOP_MBARRIER_WAIT, NO_KIND, mbarrier_at(packer, *slot, awaited), phase);
    put_set(writer, turn, next);
    put_set(writer, parity,
            put_binary(writer, LOOP_XOR, phase,
                       put_convert(writer, put_with(writer, LOOP_EQUAL, next, 0), TYPE_I32)));
    return first;
}

static void produce(Packer *packer) {
    Writer *writer = packer->writer;
    const Pipeline *pipeline = packer->pipeline;
    Node *rows = staged_rows(packer), *slot;
    find_lines(packer);
    Node *first = begin_stretches(packer, EMPTIED, &slot);
    Node *stage = stage_at(packer, slot), *filled = mbarrier_at(packer, slot, FILLED);
    begin_if(writer, put_with(writer, LOOP_EQUAL, packer->thread, packer->plan->threads));
    Node *bytes = put_with(writer, LOOP_MULTIPLY, rounds_from(packer, first, packer->trips, 1),
                           pipeline->round_bytes);
    PUT(writer, LOOP_MBARRIER_EXPECT_SOME, NO_KIND, filled, bytes);
    PUT(writer, LOOP_BULK_COPY, NO_KIND,
        shared_at(packer, put_with(writer, LOOP_ADD, stage, pipeline->rows_offset), TYPE_U8),
        put_offset(writer, rows, put_with(writer, LOOP_MULTIPLY, first, pipeline->round_bytes)),
        bytes, filled);
    end_block(writer);
    copy_streams(packer, first, stage);
    PUT(writer, LOOP_MBARRIER_COPIED, NO_KIND, filled);
    PUT(writer, LOOP_MBARRIER_ARRIVE_EACH, NO_KIND, filled);
    end_block(writer);
}

static void consume(Packer *packer) {
    Writer *writer = packer->writer;
    Sums sums = start_sums(packer);
    Node *slot, *first = begin_stretches(packer, FILLED, &slot);
    run_stretch(&sums, &(Stretch){first, .stage = stage_at(packer, slot)});
    PUT(writer, LOOP_MBARRIER_ARRIVE_EACH, NO_KIND, mbarrier_at(packer, slot, EMPTIED));
    end_block(writer);
    put_node(writer, (Node){.code = LOOP_PARTIAL_BARRIER, .count = packer->plan->threads});
    write_sums(&sums);
}

static void change_registers(Packer *packer, int from, int to) {
    if (from != to)
        put_node(
            packer->writer,
            (Node){.code = to > from ? LOOP_TAKE_REGISTERS : LOOP_GIVE_REGISTERS, .count = to});
}

/* The producers take their registers back only when the others have had them. */
static void run_with_producers(Packer *packer) {
    Writer *writer = packer->writer;
    RegisterShares registers = packer->plan->registers;
    start_mbarriers(packer);
    begin_if(writer,
             put_with(writer, LOOP_LESS, packer->warp, packer->plan->threads / WARP_THREADS));
    change_registers(packer, registers.usual, registers.consumer);
    consume(packer);
    change_registers(packer, registers.consumer, registers.usual);
    PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
    begin_else(writer);
    forget_elements(packer->lowering);
    change_registers(packer, registers.usual, registers.producer);
    produce(packer);
    PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
    change_registers(packer, registers.producer, registers.usual);
    end_block(writer);
    PUT(writer, LOOP_BARRIER, NO_KIND, NULL); /* racecheck follows none that lies in a branch */
}

void run_loop(Packer *packer) {
    if (packer->plan->producers) {
        run_with_producers(packer);
        return;
    }
    Sums sums = start_sums(packer);
    run_stretches(&sums);
    write_sums(&sums);
    PUT(packer->writer, LOOP_BARRIER, NO_KIND, NULL);
}
