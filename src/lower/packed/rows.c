/* The activations of a round, as the instructions read them. For warps, four words of each thread
 * of a quad lie together, for one row after another. A thread with a round of its own has all its
 * words in a row. For warpgroups one word of each does, which makes eight rows a core matrix. Then
 * come the scalars, each for all rows. */
#include "lower/packed/state.h"

enum { WORDS = COPY_BYTES / 4, ROW_BYTES = QUAD * COPY_BYTES, ROW_KERNEL_THREADS = 64 };

static int64_t scalars_offset(const Packer *packer) {
    return divide_up(packer->loop->row_words.count, WORDS) * ROW_BYTES * packer->plan->shares.rows /
           packer->loop->quad_rounds;
}

static void store_at_byte(Packer *packer, Node *bytes, Node *offset, Node *value) {
    Writer *writer = packer->writer;
    Node *operands[] = {put_retype(writer, put_offset(writer, bytes, offset), TYPE_U32), value};
    put_node(writer, (Node){.code = LOOP_STORE,
                            .operand_count = 2,
                            .operands = operands,
                            .count = 4L * value->kind.lanes});
}

static Node *lane_word(Site *site, int place, int lane) {
    Packer *packer = site->round->packer;
    const Terms *words = &packer->loop->row_words;
    const Term *word = words->items[smaller(place, words->count - 1)];
    return as_word(packer->writer,
                   value_of(site, word->kind == TERM_BY_LANE ? word->operands[lane] : word));
}

static void write_row(const Round *round, Node *row, Node *bytes) {
    Packer *packer = round->packer;
    Writer *writer = packer->writer;
    const Terms *scalars = &packer->loop->row_scalars;
    int words = (int)round_up(packer->loop->row_words.count, WORDS);
    int64_t rows = packer->plan->shares.rows;
    int lanes = QUAD / packer->loop->quad_rounds;
    bool cores = packer->plan->producers;
    Site site = site_at(round, row, NULL);
    /* No store comes between the loads, so that they are all on their way at once. */
    for (int i = 0; i < words * lanes; i++)
        lane_word(&site, i / lanes, i % lanes);
    for (int i = 0; i < scalars->count; i++)
        value_of(&site, scalars->items[i]);
    for (int place = 0; place < words; place += WORDS / lanes) {
        int own = place % WORDS, first = place - own;
        Node *four[WORDS + 1] = {0};
        for (int i = 0; i < WORDS; i++)
            four[i] = cores ? lane_word(&site, place, i) : lane_word(&site, first + i, own);
        Node *offset = put_int(packer, (cores ? place * rows : first * rows * lanes / WORDS + own) *
                                           COPY_BYTES);
        store_at_byte(packer, bytes, add_times(writer, offset, row, cores ? COPY_BYTES : ROW_BYTES),
                      put_operands(writer, LOOP_VECTOR, vector_kind(TYPE_U32, WORDS), four));
    }
    for (int i = 0; i < scalars->count; i++)
        store_at_byte(
            packer, bytes,
            add_times(writer, put_int(packer, scalars_offset(packer) + 4 * rows * i), row, 4),
            as_word(writer, value_of(&site, scalars->items[i])));
}

void stage_row(Packer *packer, Node *number, Node *row, Node *bytes) {
    Round any = round_at(packer, number, false), whole = round_at(packer, number, true);
    Site site = site_at(&any, row, NULL);
    Node *inside = loads_are_inside(&site);
    whole.inside = true;
    if (inside->code == LOOP_CONSTANT) {
        write_row(inside->bits ? &whole : &any, row, bytes);
        return;
    }
    begin_if(packer->writer, inside);
    write_row(&whole, row, bytes);
    begin_else(packer->writer);
    forget_elements(packer->lowering);
    write_row(&any, row, bytes);
    end_block(packer->writer);
}

/* A single row stands for all that an instruction has. If each thread has a round of its own, the
 * quad that holds a thread's column of the instruction has only that thread's words, and zeros. */
Node *read_row_word(const Round *round, Node *bytes, const Term *word, int block) {
    Packer *packer = round->packer;
    Writer *writer = packer->writer;
    int64_t rows = packer->plan->shares.rows, place = packer->loop->places[word->id];
    if (packer->loop->quad_rounds > 1)
        return load_in_vector(round, bytes,
                              round->unrolled * packer->pipeline->round_bytes + 4 * place, WORDS,
                              put_binary(writer, LOOP_EQUAL, packer->quad,
                                         put_with(writer, LOOP_MULTIPLY, packer->lane, 2)));
    Node *own = put_with(writer, LOOP_MULTIPLY, packer->lane, COPY_BYTES);
    if (rows > 1)
        own = add_times(writer, own, put_binary(writer, LOOP_ADD, packer->first_row, packer->quad),
                        ROW_BYTES);
    int64_t offset = round->unrolled * packer->pipeline->round_bytes +
                     (place / WORDS * rows + (int64_t)block * QUADS) * ROW_BYTES;
    return load_in_vector(round, put_offset(writer, bytes, own), offset + 4 * (place % WORDS),
                          WORDS, NULL);
}

/* Its fields count in 16 bytes: at bit 16 from the dot's first word to its second, which may wrap
 * round, and at bit 32 from eight rows to the next. */
Node *rows_descriptor(const Round *round, Node *bytes, const Term *dot) {
    enum { FIELD_MASK = 0x3fff };
    Packer *packer = round->packer;
    int64_t rows = packer->plan->shares.rows, places[2];
    for (int i = 0; i < 2; i++)
        places[i] = rows * packer->loop->places[dot->operands[DOT_ROWS + i]->id];
    Bits fields = (Bits)((places[1] - places[0]) & FIELD_MASK) << 16 | (Bits)QUADS << 32;
    Node *origin = put_node(packer->writer, (Node){.code = LOOP_DESCRIPTOR,
                                                   .kind = scalar_kind(TYPE_U64),
                                                   .operand_count = 1,
                                                   .operands = &bytes,
                                                   .bits = fields});
    return put_with(packer->writer, LOOP_ADD, origin,
                    round->unrolled * packer->pipeline->round_bytes / COPY_BYTES + places[0]);
}

Node *read_row_scalar(const Round *round, Node *bytes, const Term *scalar, int block, int second) {
    Packer *packer = round->packer;
    Writer *writer = packer->writer;
    int64_t rows = packer->plan->shares.rows, place = packer->loop->places[scalar->id];
    if (rows > 1)
        bytes = put_offset(writer, bytes,
                           put_with(writer, LOOP_MULTIPLY,
                                    add_times(writer, packer->first_row, packer->lane, 2), 4));
    int64_t offset = round->unrolled * packer->pipeline->round_bytes + scalars_offset(packer) +
                     4 * (place * rows + (int64_t)block * QUADS);
    return word_as(writer,
                   load_in_vector(round, bytes, offset + 4L * second, rows > 1 ? 2 : WORDS, NULL),
                   scalar->type);
}

/* In the entry: the programs of one tile of columns. */
static Programs row_programs(Lowering *host, const PackedPlan *plan, const Programs *programs) {
    int counters = programs->loop->counters.count;
    Programs rows = *programs;
    rows.trips = duplicate(host->context, (const void *)programs->trips, counters, sizeof(Node *));
    Node **columns = &rows.trips[plan->column_span->counter];
    *columns = put_with(host->writer, LOOP_MINIMUM, *columns, 1);
    rows.count = put_i64(host->writer, 1);
    for (int i = 0; i < counters; i++)
        rows.count = put_saturating_product(host->writer, rows.count, rows.trips[i]);
    return rows;
}

/* In the entry: the bytes that one program has in the workspace, for the loops before `end`. */
static Node *program_bytes(Lowering *host, const PackedPlan *plan, const Pipeline *end) {
    Node *bytes = put_i64(host->writer, 0), *count;
    for (const Pipeline *pipeline = plan->pipelines.items; pipeline < end; pipeline++)
        if (pipeline->feed != ROWS_COMPUTED)
            bytes = add_times(host->writer, bytes, count_rounds(host, pipeline->loop, &count),
                              pipeline->round_bytes);
    return bytes;
}

static const Pipeline *end_of(const PackedPlan *plan) {
    return plan->pipelines.items + plan->pipelines.count;
}

Node *staged_rows(Packer *packer) {
    Lowering *lowering = packer->lowering;
    Writer *writer = packer->writer;
    const PackedPlan *plan = packer->plan;
    Node *each = capture(lowering, program_bytes(lowering->host, plan, end_of(plan)));
    Node *before = capture(lowering, program_bytes(lowering->host, plan, packer->pipeline));
    return put_offset(writer, put_retype(writer, capture(lowering, packer->workspace), TYPE_U8),
                      put_binary(writer, LOOP_ADD, before,
                                 put_binary(writer, LOOP_MULTIPLY, packer->row_tile, each)));
}

static void stage_loop(Packer *packer, const Pipeline *pipeline, Node *number, Node *row) {
    Writer *writer = packer->writer;
    enter_loop(packer, pipeline);
    begin_if(writer, put_binary(writer, LOOP_LESS, number, packer->trips));
    Node *offset = put_with(writer, LOOP_MULTIPLY, number, pipeline->round_bytes);
    stage_row(packer, number, row, put_offset(writer, staged_rows(packer), offset));
    end_block(writer);
}

/* A thread takes one row of one round. */
Node *launch_row_kernel(Lowering *host, const PackedPlan *plan, const Programs *programs) {
    Writer *entry = host->writer;
    Node *rounds = NULL, *count;
    for (const Pipeline *pipeline = plan->pipelines.items; pipeline < end_of(plan); pipeline++)
        if (pipeline->feed != ROWS_COMPUTED)
            rounds = put_binary(entry, LOOP_MAXIMUM, rounds ? rounds : put_i64(entry, 1),
                                count_rounds(host, pipeline->loop, &count));
    if (!rounds)
        return NULL;
    Programs rows = row_programs(host, plan, programs);
    Node *workspace = host_allocate(
        host, put_saturating_product(entry, rows.count, program_bytes(host, plan, end_of(plan))),
        false);
    Node *items = put_saturating_product(entry, rows.count,
                                         put_with(entry, LOOP_MULTIPLY, rounds, plan->shares.rows));

    Packer *packer = begin_packer(host, plan, ROW_KERNEL_THREADS);
    Lowering *lowering = packer->lowering;
    Writer *writer = packer->writer;
    packer->workspace = workspace;
    Node *groups =
        put_with(entry, LOOP_MINIMUM,
                 put_divide_up(entry, items, put_i64(entry, ROW_KERNEL_THREADS)), MOST_GROUPS);
    Node *own = add_times(writer, put_convert(writer, packer->thread, TYPE_I64),
                          group_number(writer), ROW_KERNEL_THREADS);
    Node *item = begin_for(writer, own, capture(lowering, items),
                           put_i64(writer, (int64_t)MOST_GROUPS * ROW_KERNEL_THREADS));
    item->count = 1;
    Node *row = put_convert(writer, put_remainder(writer, item, plan->shares.rows), TYPE_I32);
    item = put_quotient(writer, item, plan->shares.rows);
    packer->row_tile = put_binary(writer, LOOP_DIVIDE, item, capture(lowering, rounds));
    Node *number =
        put_binary(writer, LOOP_SUBTRACT, item,
                   put_binary(writer, LOOP_MULTIPLY, packer->row_tile, capture(lowering, rounds)));
    enter_program(lowering, &rows, program_coordinates(lowering, &rows, packer->row_tile));
    const Pipeline *pipeline = plan->pipelines.items;
    for (const Op *op = programs->loop->regions[0]->first; pipeline < end_of(plan); op = op->next) {
        if (op->code != OP_FOR && op->results.count && op->code != OP_ATOMIC)
            lower_plain_op(lowering, op);
        if (op->code == OP_FOR && pipeline->feed != ROWS_COMPUTED)
            stage_loop(packer, pipeline, number, row);
        pipeline += op->code == OP_FOR;
    }
    end_block(writer);
    host_launch(host, lowering, groups);
    return workspace;
}
