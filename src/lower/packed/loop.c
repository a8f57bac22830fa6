/* One loop of the packed mapping:
 *
 *     for each stretch of rounds
 *         wait for its stage, and start to fill the one that the last stretch has left
 *         for each of the warp's rounds: the mixed terms, onto sums in registers
 *     write the sums to shared memory
 *
 * A thread has the sums of its columns in two of each eight rows, as the instruction gives them. */
#include "lower/packed/state.h"

enum { ROW_BLOCKS_AT_ONCE = 2, SHORT_ROUND_DOTS = 8 };

typedef struct {
    Packer *packer;
    int blocks, pair, columns; /* of eight rows; the thread's rows in each; its columns */
    Node **sums;               /* variables: by carried tile, block, row and column */
    Node *rows;                /* the program's in the workspace, if they are there */
} Sums;

/* The thread's outputs in some blocks of rows, during one round. */
typedef struct {
    const Sums *sums;
    const Round *round;
    Site *columns;
    Node *rows;
    int first_block, count;
    Node **mixed; /* for each mixed term in turn */
} Outputs;

static int output_count(const Sums *sums) {
    return sums->blocks * sums->pair * sums->columns;
}

static Node *row_of(const Sums *sums, int output) {
    Packer *packer = sums->packer;
    int row = output / sums->columns;
    return put_with(packer->writer, LOOP_ADD,
                    add_times(packer->writer, packer->first_row, packer->lane, 2),
                    row / sums->pair * QUADS + row % sums->pair);
}

static Node *column_of(Packer *packer, int slot) {
    return put_with(packer->writer, LOOP_ADD, packer->first_column,
                    column_offset(packer->plan, slot));
}

static Node **mixed_of(const Outputs *outputs, const Term *term) {
    return outputs->mixed + (int64_t)outputs->sums->packer->loop->places[term->id] * outputs->count;
}

static Node *read_term(const Outputs *outputs, const Term *term, int output) {
    const Sums *sums = outputs->sums;
    int row = output / sums->columns;
    if (term->varies == BY_BOTH)
        return mixed_of(outputs, term)[output];
    if (term->kind == TERM_CONSTANT || term->varies & BY_COLUMN)
        return value_of(&outputs->columns[output % sums->columns], term);
    return read_row_scalar(outputs->round, outputs->rows, term,
                           outputs->first_block + row / sums->pair, row % sums->pair);
}

static Node *weight_fragment(const Outputs *outputs, const Term *dot, int slot) {
    Writer *writer = outputs->sums->packer->writer;
    Node *words[5] = {0};
    for (int i = 0; i < 4; i++) {
        Site *site = &outputs->columns[slot + i % 2];
        Node *mask = as_word(writer, value_of(outputs->columns, dot->operands[DOT_MASKS + i / 2]));
        words[i] = as_word(writer, value_of(site, dot->operands[DOT_WEIGHTS + i / 2]));
        if (mask->code != LOOP_CONSTANT || mask->bits != UINT32_MAX)
            words[i] = put_binary(writer, LOOP_AND, words[i], mask);
    }
    return put_operands(writer, LOOP_VECTOR, vector_kind(TYPE_U32, 4), words);
}

static Node *row_fragment(const Outputs *outputs, const Term *dot, int block) {
    Writer *writer = outputs->sums->packer->writer;
    Node *words[2];
    for (int i = 0; i < 2; i++) {
        const Term *word = dot->operands[DOT_ROWS + i];
        words[i] = word->kind == TERM_CONSTANT ? as_word(writer, value_of(outputs->columns, word))
                                               : read_row_word(outputs->round, outputs->rows, word,
                                                               outputs->first_block + block);
    }
    return PUT(writer, LOOP_VECTOR, vector_kind(TYPE_U32, 2), words[0], words[1]);
}

/* For the second row where there is none. What the last instruction left there needs no move. */
static Node *unused_sum(Writer *writer, Node *used) {
    return used->code == LOOP_EXTRACT && used->operands[0]->code == LOOP_WARP_MMA
               ? put_extract(writer, used->operands[0], (int)used->count + 1)
               : put_constant(writer, used->kind, 0);
}

static void run_dot(const Outputs *outputs, const Term *dot) {
    const Sums *sums = outputs->sums;
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    int each = sums->pair * sums->columns;
    for (int slot = 0; slot < sums->columns; slot += 2) {
        for (int block = 0; block < outputs->count / each; block++) {
            Node *before[5] = {0};
            int places[4];
            for (int i = 0; i < 4; i++) {
                places[i] = block * each + i % 2 * sums->columns + slot + i / 2;
                before[i] = i % 2 && sums->pair == 1
                                ? unused_sum(writer, before[i - 1])
                                : read_term(outputs, dot->operands[DOT_SUM], places[i]);
            }
            Node *operands[] = {
                weight_fragment(outputs, dot, slot), row_fragment(outputs, dot, block),
                put_operands(writer, LOOP_VECTOR, vector_kind(dot->type, 4), before)};
            Node *after = put_node(
                writer, (Node){.code = LOOP_WARP_MMA,
                               .kind = operands[2]->kind,
                               .operand_count = 3,
                               .operands = operands,
                               .bits = (Bits)(dot->unit - packer->plan->gpu->units.items)});
            for (int i = 0; i < 4; i++)
                if (i % 2 < sums->pair)
                    mixed_of(outputs, dot)[places[i]] = put_extract(writer, after, i);
        }
    }
}

static void run_outputs(const Outputs *outputs) {
    const Sums *sums = outputs->sums;
    Packer *packer = sums->packer;
    const PackedLoop *loop = packer->loop;
    int first = outputs->first_block * sums->pair * sums->columns;
    for (int m = 0; m < loop->mixed.count; m++) {
        const Term *term = loop->mixed.items[m];
        if (term->kind == TERM_DOT)
            run_dot(outputs, term);
        for (int i = 0; term->kind != TERM_DOT && i < outputs->count; i++) {
            Node *operands[MAX_TENSOR_RANK] = {0};
            for (int k = 0; k < term->count; k++)
                operands[k] = read_term(outputs, term->operands[k], i);
            Site site = term->kind == TERM_LEAF ? site_at(outputs->round, row_of(sums, first + i),
                                                          column_of(packer, i % sums->columns))
                                                : outputs->columns[0];
            mixed_of(outputs, term)[i] =
                term->kind == TERM_CARRIED
                    ? put_get(packer->writer,
                              sums->sums[term->bits * output_count(sums) + first + i])
                    : compute_value(&site, term, operands);
        }
    }
    for (int r = 0; r < loop->decoding.loop->results.count; r++)
        for (int i = 0; i < outputs->count; i++)
            put_set(packer->writer, sums->sums[r * output_count(sums) + first + i],
                    read_term(outputs, loop->decoding.results[r], i));
}

/* A short round's weights are kept while its rows go by, and a long one's rows while its weights
 * do.
 */
static void run_round(const Sums *sums, const Round *round, Node *rows) {
    Packer *packer = sums->packer;
    Site *columns = NEW_ARRAY(packer->context, Site, sums->columns);
    for (int slot = 0; slot < sums->columns; slot++) {
        columns[slot] = site_at(round, NULL, column_of(packer, slot));
        columns[slot].slot = slot;
    }
    int blocks = packer->loop->dots <= SHORT_ROUND_DOTS
                     ? (int)smaller(sums->blocks, ROW_BLOCKS_AT_ONCE)
                     : sums->blocks;
    int count = blocks * sums->pair * sums->columns;
    for (int first = 0; first < sums->blocks; first += blocks)
        run_outputs(
            &(Outputs){sums, round, columns, rows, first, count,
                       NEW_ARRAY(packer->context, Node *, packer->loop->mixed.count * count)});
}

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
    Node *start = pipeline->feed == ROWS_COPIED
                      ? stretch->stage
                      : add_times(writer, put_int(packer, pipeline->offset), stretch->computed,
                                  pipeline->rounds * pipeline->round_bytes);
    return shared_at(packer, put_with(writer, LOOP_ADD, start, pipeline->rows_offset), TYPE_U8);
}

static void run_rounds(const Sums *sums, const Stretch *stretch, Node *in_stage, int count,
                       bool whole) {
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
                           in_stage, i, count, .loads = loads},
                  rows);
    }
}

/* How many of the rounds below `end` lie in so many stretches. */
static Node *rounds_from(Packer *packer, Node *first, Node *end, int stretches) {
    return at_most(packer->writer, put_binary(packer->writer, LOOP_SUBTRACT, end, first),
                   (int64_t)stretches * packer->pipeline->rounds);
}

/* The warp's rounds are written out, unless the loop ends among them. */
static void run_stretch(const Sums *sums, const Stretch *stretch) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    const PackedLoop *loop = packer->loop;
    int each = packer->pipeline->warp_rounds;
    Node *in_stage = put_with(writer, LOOP_MULTIPLY, packer->round_warp, each);
    Node *end = put_with(writer, LOOP_ADD, in_stage, each);
    Node *whole = loop->ragged ? put_quotient(writer, packer->count, loop->step) : packer->trips;
    begin_if(writer, put_binary(writer, LOOP_LESS_EQUAL, end,
                                rounds_from(packer, stretch->first, whole, 1)));
    run_rounds(sums, stretch, in_stage, each, true);
    if (each > 1 || loop->ragged) {
        begin_else(writer);
        Node *one =
            begin_for(writer, in_stage, rounds_from(packer, stretch->first, packer->trips, 1),
                      put_int(packer, 1));
        one->count = 1;
        run_rounds(sums, stretch, one, 1, false);
        end_block(writer);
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
    for (int64_t at = 0; at < pipeline->rounds * pipeline->round_bytes;
         at += (int64_t)packer->plan->threads * COPY_BYTES) {
        begin_if(writer, put_binary(writer, LOOP_LESS, put_int(packer, at), left));
        PUT(writer, LOOP_COPY, NO_KIND, put_offset(writer, to, put_int(packer, at)),
            put_offset(writer, from, put_int(packer, at)), put_int(packer, COPY_BYTES));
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
    int count = output_count(sums);
    begin_if(writer, plan->shares.rows > 1 ? put_bool(writer, true)
                                           : put_with(writer, LOOP_EQUAL, packer->lane, 0));
    for (int i = 0; i < count * packer->loop->decoding.loop->results.count; i++) {
        Node *share = put_with(writer, LOOP_ADD, packer->round_warp,
                               (int64_t)(i / count) * plan->shares.round_warps);
        Node *sum = put_get(writer, sums->sums[i]);
        put_store(writer,
                  result_pointer(packer, packer->pipeline, share, row_of(sums, i % count),
                                 column_of(packer, i % sums->columns), sum->kind.element),
                  sum, NULL);
    }
    end_block(writer);
    PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
}

Node *result_pointer(Packer *packer, const Pipeline *pipeline, Node *share, Node *row, Node *column,
                     ElementType type) {
    Writer *writer = packer->writer;
    const WarpShares *shares = &packer->plan->shares;
    Node *place = add_times(writer, column, add_times(writer, row, share, shares->rows),
                            shares->columns + RESULT_PADDING);
    return put_offset(writer, shared_at(packer, put_int(packer, pipeline->offset), type), place);
}

void run_loop(Packer *packer) {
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
    load_tables(packer);
    find_lines(packer);
    run_stretches(&sums);
    write_sums(&sums);
}
