/* Chooses the length of a loop's rounds, writes one out, and sorts its terms by who computes them.
 */
#include "plan/packed/planner.h"
#include "schedule/whole_tiles.h"

enum {
    BLOCK_TERMS = 16,  /* for each index of an open tile, from which one index makes a round */
    ROUND_TERMS = 128, /* otherwise: that of most groups which share a scale */
    ROUND_BYTES = 64,
    LONGEST_ROUND = 1024,
    LONGEST_OWN_ROUND = 384,
    LONGEST_PERIOD = 15,
    MOST_STEADY_LEAVES = 4,
};

static const TermRules rules = {load_term,    dot_terms,   sum_as_dot,
                                simpler_term, within_tile, taken_within};

/* Whether a term is one carried tile plus what no carried tile changes, so that the rounds may be
 * added in any order. */
static bool adds_to(const Term *term, Bits carried, const bool *carries) {
    if (term->kind == TERM_CARRIED)
        return term->bits == carried;
    const Term *from = NULL;
    for (int i = 0; i < term->count; i++) {
        if (!carries[term->operands[i]->id])
            continue;
        bool added = term->kind == TERM_DOT
                         ? i == DOT_SUM
                         : term->kind == TERM_OPERATION &&
                               (term->code == OP_ADD || (term->code == OP_SUBTRACT && !i) ||
                                (term->code == OP_MULTIPLY_ADD && i == 2));
        if (from || !added)
            return false;
        from = term->operands[i];
    }
    return from && adds_to(from, carried, carries);
}

static void join(PackedLoop *loop, Terms *terms, Term *term) {
    if (loop->places[term->id] >= 0)
        return;
    loop->places[term->id] = terms->count;
    PUSH(loop->plan->context, *terms, term);
}

static void note_field(PackedLoop *loop, const Literal *field) {
    for (int bit = 0; bit < FIELD_BITS; bit++) {
        if (field[bit] <= LITERAL_ONE)
            continue;
        BitSource *source = &loop->sources.items[literal_record(field[bit])];
        int byte = literal_bit(field[bit]) / 8;
        source->first = source->end ? (int)smaller(source->first, byte) : byte;
        source->end = (int)larger(source->end, byte + 1);
    }
}

/* Inside the loop, only what needs no operands can be a leaf. */
static bool can_read(const Survey *survey, const PackedLoop *loop, const Place *place) {
    const Value *value = place->value;
    if (!place->scope)
        return !survey->follows_results[value->id];
    return value->op ? !value->op->operands.count
                     : value == loop->decoding.loop->regions[0]->arguments.items[0];
}

/* Notes a mixed term's operands that no column changes, which are staged 32 bits each. */
static bool stage_operands(PackedLoop *loop, const Term *term, const bool *by_program) {
    for (int i = 0; i < (term->kind == TERM_DOT ? DOT_MASKS : term->count); i++) {
        Term *from = term->operands[i];
        bool word = term->kind == TERM_DOT && i >= DOT_ROWS;
        bool weights = term->kind == TERM_DOT && i >= DOT_WEIGHTS && !word;
        if (weights || (from->kind == TERM_CONSTANT && !word) || from->varies & BY_COLUMN)
            continue;
        if (by_program[from->id] || element_bytes(from->type) > 4)
            return false;
        join(loop, word ? &loop->row_words : &loop->row_scalars, from);
    }
    return true;
}

static int *count_readers(const PackedLoop *loop) {
    const Terms *terms = &loop->decoding.graph.terms;
    int *readers = NEW_ARRAY(loop->plan->context, int, terms->count);
    for (int i = 0; i < loop->decoding.loop->results.count; i++)
        readers[loop->decoding.results[i]->id]++;
    for (int id = terms->count - 1; id >= 0; id--)
        for (int i = 0; readers[id] && i < terms->items[id]->count; i++)
            readers[terms->items[id]->operands[i]->id]++;
    return readers;
}

static void find_steady_terms(PackedLoop *loop) {
    const Terms *terms = &loop->decoding.graph.terms;
    bool *steady = NEW_ARRAY(loop->plan->context, bool, terms->count);
    int leaves = 0;
    for (int id = 0; id < terms->count; id++) {
        Term *term = terms->items[id];
        steady[id] = term->kind == TERM_CONSTANT || term->kind == TERM_OPERATION ||
                     term->kind == TERM_LOAD ||
                     (term->place && (!term->place->scope || term->place->value->op));
        for (int i = 0; i < term->count; i++)
            steady[id] &= steady[term->operands[i]->id];
        if (!steady[id] || !loop->readers[id] || term->varies != BY_COLUMN)
            continue;
        PUSH(loop->plan->context, loop->steady, term);
        leaves += term->kind != TERM_OPERATION;
    }
    loop->steady.count = leaves <= MOST_STEADY_LEAVES ? loop->steady.count : 0;
}

/* Puts a live term in the lists that it belongs to. */
static void list_term(PackedLoop *loop, Term *term, bool by_lane) {
    bool by_column = term->varies & BY_COLUMN;
    if (term->field)
        note_field(loop, term->field);
    if (term->kind == TERM_TABLE && term->count <= WARP_THREADS)
        join(loop, &loop->tables, term);
    if (term->kind == TERM_LOAD && (loop->by_lanes || !(by_column || by_lane)))
        PUSH(loop->plan->context, loop->loads, term);
    if (term->varies == BY_BOTH)
        join(loop, &loop->mixed, term);
    loop->gathers |= term->kind == TERM_TABLE && term->count > WARP_THREADS;
    loop->dots += term->kind == TERM_DOT;
    loop->row_work += !by_column && term->kind != TERM_CONSTANT && term->type != TYPE_I64;
    loop->direct_loads += term->kind == TERM_LOAD && by_column;
}

static bool sort_terms(const Survey *survey, PackedLoop *loop) {
    Context *context = loop->plan->context;
    const Terms *terms = &loop->decoding.graph.terms;
    bool *by_program = NEW_ARRAY(context, bool, terms->count); /* by which columns it has */
    bool *by_lane = NEW_ARRAY(context, bool, terms->count);
    loop->readers = count_readers(loop);
    loop->places = memset(NEW_ARRAY(context, int, terms->count), -1, terms->count * sizeof(int));
    for (int id = 0; id < terms->count; id++) {
        Term *term = terms->items[id];
        by_program[id] = term->place && survey->follows_columns[term->place->value->id];
        by_lane[id] = term->kind == TERM_BY_LANE;
        for (int i = 0; i < term->count; i++) {
            by_program[id] |= by_program[term->operands[i]->id];
            by_lane[id] |= by_lane[term->operands[i]->id];
        }
        if (term->place && !can_read(survey, loop, term->place))
            return note_obstacle(
                survey,
                "a loop indexes a tile by a counter or by data, or reads another loop's sums");
        if (!loop->readers[id])
            continue;
        list_term(loop, term, by_lane[id]);
        if (term->varies == BY_BOTH && !stage_operands(loop, term, by_program))
            return note_obstacle(
                survey, "its activations have 64 bits, or differ between tiles of weights");
    }
    find_steady_terms(loop);
    return true;
}

static bool only_adds(const PackedLoop *loop) {
    const Terms *terms = &loop->decoding.graph.terms;
    bool *carries = NEW_ARRAY(loop->plan->context, bool, terms->count);
    for (int id = 0; id < terms->count; id++) {
        carries[id] = terms->items[id]->kind == TERM_CARRIED;
        for (int i = 0; i < terms->items[id]->count; i++)
            carries[id] |= carries[terms->items[id]->operands[i]->id];
    }
    for (int i = 0; i < loop->decoding.loop->results.count; i++)
        if (!adds_to(loop->decoding.results[i], (Bits)i, carries))
            return false;
    return true;
}

static bool can_run(const Survey *survey, const PackedLoop *loop) {
    for (int i = 0; i < loop->decoding.asserted.count; i++)
        if (loop->decoding.asserted.items[i]->varies)
            return note_obstacle(survey, "a loop asserts something of a tile");
    if (!only_adds(loop))
        return note_obstacle(survey, "a loop does more than add to what it carries");
    if (loop->by_lanes)
        return !loop->tables.count && loop->terms <= BLOCK_TERMS;
    if (loop->quad_rounds > 1) /* the other threads' zeros would make NaN of an infinite weight */
        return !loop->may_be_infinite &&
               loop->terms <= (loop->gathers ? ROUND_TERMS / 2 : LONGEST_OWN_ROUND);
    if (!loop->dots || loop->terms > LONGEST_ROUND)
        return note_obstacle(
            survey, "a round has no product of 8 to 1024 terms that tensor cores can take");
    bool scattered =
        loop->streams.count == MOST_STREAMS && QUAD * loop->direct_loads > loop->terms / 2;
    return (loop->streams.count && !scattered) ||
           note_obstacle(survey, "its weights do not advance evenly");
}

static PackedLoop *write_out(const Survey *survey, Decoding decoding, int64_t size) {
    const Op *op = decoding.loop;
    decoding.tile_size = size;
    decoding.rules = &rules;
    const Plan *plan = survey->plan;
    Context *context = plan->context;
    Counter counter = op->counters.items[0];
    Interval start = integer_range(plan, operand(op, 0)),
             stop = integer_range(plan, operand(op, 1));
    bool counted = start.low == start.high && stop.low == stop.high && fits_type(start, TYPE_I32) &&
                   fits_type(stop, TYPE_I32);
    PackedLoop *loop = MAKE(context, PackedLoop, decoding, plan, counter.span ? size : counter.step,
                            .counted = counted,
                            .ragged = size > 1 && !(counted && (stop.low - start.low) % size == 0));
    Graph *graph = &loop->decoding.graph;
    graph->context = context;
    loop->by_lanes = survey->program->by_lanes;
    loop->quad_rounds = survey->program->quad_rounds;
    loop->usual_rounds = divide_up(expected_count(plan, op, 0, false), loop->step);
    loop->most_rounds = divide_up(
        counted ? larger(stop.low - start.low, 1) : expected_count(plan, op, 0, true), loop->step);
    loop->decoding.short_lengths = NEW_ARRAY(context, Term *, plan->function->span_count);
    if (loop->ragged)
        loop->decoding.short_lengths[counter.span->id] =
            make_term(graph, (Term){TERM_LEAF, TYPE_I32, .range = {1, size}});
    if (!expand_round(plan, NEW_ARRAY(context, TileStorage, plan->function->value_count),
                      &loop->decoding))
        return NULL;
    gather_products(loop);
    close_streams(loop);
    return loop;
}

/* For a `tiles` loop whose size is open, given what one index comes to. */
static int64_t round_size(const PackedLoop *one) {
    if (one->by_lanes)
        return COPY_BYTES / 2;
    if (!one->terms || one->terms >= BLOCK_TERMS)
        return 1;
    /* The first stream has the codes, and not a scale that lies apart from them. */
    int64_t bits = one->streams.count ? column_bits(one->streams.items) : 0;
    int64_t period = period_of(one->decoding.loop);
    period >>= __builtin_ctzll((uint64_t)period); /* the factors of two come below */
    int64_t size = period <= LONGEST_PERIOD ? period : 1;
    /* An odd round takes more factors of two before a quad can share it evenly. */
    bool odd = one->quad_rounds == 1 && (size > 1 || one->terms % 2);
    int64_t most_terms = odd ? ROUND_TERMS * 3 / 2 : ROUND_TERMS;
    while (2 * size * one->terms <= most_terms && 2 * size * bits <= 8L * ROUND_BYTES)
        size *= 2;
    return size;
}

const PackedLoop *plan_round(const Survey *survey, Decoding decoding) {
    const Span *span = decoding.loop->counters.items[0].span;
    int64_t given = span ? survey->plan->spans[span->id].size : 1;
    PackedLoop *loop = write_out(survey, decoding, given ? given : 1);
    int64_t size = loop && !given ? round_size(loop) : 1;
    if (size > 1)
        loop = write_out(survey, decoding, size);
    if (!loop)
        note_obstacle(survey, "a round of its loop cannot be written out: it is too long, or "
                              "indexes a tile by a counter");
    return loop && sort_terms(survey, loop) && can_run(survey, loop) ? loop : NULL;
}
