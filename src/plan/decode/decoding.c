/* Finds a decoding loop, splits its terms into sides, and picks its blocks. */
#include "plan/decode/decoding.h"

#include "base/integer.h"
#include "base/text.h"
#include "schedule/whole_tiles.h"

#include <math.h>

enum {
    LEAST_COLUMNS = 4,
    LEAST_FIELDS = 4,
    LEAST_BLOCK_BYTES = 8,
    LEAST_STREAM_BYTES = 256, /* of a column, for which it costs little to move its sum by itself */
    FEW_ROWS = 16,
    LEAST_WORKSPACE = 1 << 17,
    MOST_CARRIED = 4,
    LONGEST_ROUND = 512,       /* terms */
    MOST_CHECKED_BYTES = 1024, /* of a round's records, which may be copied to the stack */
    LONGEST_BODY = 3000,       /* instructions; more overflow a cache of decoded ones */
};
#define INSTRUCTIONS_PER_CYCLE 3.0
#define BYTES_PER_CYCLE 8.0 /* of weights, from memory */

static int64_t count_along(const Plan *plan, const Shape *shape, int axis) {
    if (axis == NO_AXIS)
        return 1;
    const Span *span = shape->axes[axis].span;
    return span ? plan->spans[span->id].count : shape->axes[axis].length;
}

bool sums_products(const Op *op) {
    if (op->code == OP_MMA)
        return true;
    const Value *terms = op->code == OP_REDUCE && op->combiner == OP_ADD ? operand(op, 0) : NULL;
    return terms && is_integer(terms->type) && defined_by(terms, OP_CONVERT) &&
           defined_by(operand(terms->op, 0), OP_MULTIPLY);
}

/* Whether it only computes tiles of one shape, by contracting something that it loads as codes. */
static bool may_decode(const Op *loop) {
    const Region *body = loop->regions[0];
    Bits go_on;
    if (loop->code != OP_FOR || !loop->results.count || loop->results.count > MOST_CARRIED ||
        !is_constant(operand(body->last, 0), &go_on) || !go_on)
        return false;
    for (int i = 0; i < loop->results.count; i++) {
        const Value *result = loop->results.items[i];
        if (!same_shape(&result->shape, &result_of(loop)->shape) ||
            element_bytes(result->type) != 4)
            return false;
    }
    bool contracts = false, loads = false, narrow = false;
    EACH_OP(op, body) {
        if (op->code == OP_ASSERT
                ? op->parent != body
                : opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) || op->code == OP_WHILE)
            return false;
        /* Narrow floats have instructions of their own. */
        narrow = narrow || (op->code == OP_MMA && is_byte_float(operand(op, 0)->type));
        contracts = contracts || sums_products(op);
        loads = loads || loads_codes(op);
    }
    return contracts && loads && !narrow;
}

/* Rough instructions for one vector, with its share of transposing. */
static double work_of(const Term *term) {
    switch (term->kind) {
    case TERM_CONSTANT:
    case TERM_TABLE:
    case TERM_CARRIED:
        return 0;
    case TERM_DOT:
    case TERM_FLOAT:
    case TERM_ENTRY:
        return 2;
    case TERM_WORD:
    case TERM_WIDENED:
        return 3;
    case TERM_SUM:
        return 16;
    case TERM_FIELD:
    case TERM_TOP_BYTE:
    case TERM_LEAF:
    case TERM_ELEMENT:
    case TERM_OPERATION:
    case TERM_LOOKUP:
    case TERM_LOAD:
    case TERM_BY_LANE:
        break;
    }
    return 1;
}

static void join_side(Decoding *decoding, Side *side, Term *term) {
    if (decoding->places[term->id] >= 0)
        return;
    decoding->places[term->id] = side->terms.count;
    PUSH(decoding->graph.context, side->terms, term);
}

/* A term that the mixed ones read. */
static bool is_staged(Decoding *decoding, Term *term) {
    if (term->varies == BY_BOTH || term->kind == TERM_CONSTANT)
        return true;
    join_side(decoding, term->varies & BY_COLUMN ? &decoding->column_side : &decoding->row_side,
              term);
    return element_bytes(term->type) == 4;
}

/* Returns whether any are a code's, or what one stands for. */
static bool note_bytes(Decoding *decoding, const Literal *field) {
    bool codes = false;
    for (int bit = 0; bit < FIELD_BITS; bit++) {
        if (field[bit] <= LITERAL_ONE)
            continue;
        Record *record = decoding->records.items[literal_record(field[bit])];
        record->used[literal_bit(field[bit]) / 8] = true;
        codes |= loads_codes(record->place->value->op) || record->looked_up;
    }
    return codes;
}

/* Whether the lowering can make the round's checks: of its records' bounds, and its asserts. */
static bool can_check(const Decoding *decoding) {
    int bytes = 0;
    for (int i = 0; i < decoding->records.count; i++) {
        const Record *record = decoding->records.items[i];
        bytes += record->checked ? record->end - record->first : 0;
    }
    for (const Op *op = decoding->loop->regions[0]->first; op; op = op->next)
        if (op->code == OP_ASSERT && !decoding->plain[operand(op, 0)->id])
            return false;
    return bytes <= MOST_CHECKED_BYTES;
}

/* Returns whether the sides can be staged, and the weights are fields. */
static bool split_sides(Decoding *decoding) {
    Context *context = decoding->graph.context;
    const Terms *terms = &decoding->graph.terms;
    bool *live = NEW_ARRAY(context, bool, terms->count), staged = true;
    int unpacked = 0; /* codes that share a field */
    decoding->places =
        memset(NEW_ARRAY(context, int, terms->count), -1, terms->count * sizeof(int));
    for (int i = 0; i < decoding->loop->results.count; i++)
        live[decoding->results[i]->id] = true;
    for (int id = terms->count - 1; id >= 0; id--)
        for (int i = 0; live[id] && i < terms->items[id]->count; i++)
            live[terms->items[id]->operands[i]->id] = true;
    for (int id = 0; id < terms->count; id++) {
        Term *term = terms->items[id];
        if (!live[id])
            continue;
        decoding->fields += term->field && note_bytes(decoding, term->field);
        unpacked += term->kind == TERM_FLOAT && term->operands[0]->field;
        decoding->column_leaves += term->kind == TERM_LEAF && term->varies & BY_COLUMN;
        if (term->varies != BY_BOTH) {
            bool by_column = term->varies & BY_COLUMN;
            (by_column ? &decoding->column_side : &decoding->row_side)->work +=
                work_of(term) / (by_column ? 1 : 4);
            continue;
        }
        for (int i = 0; i < term->count; i++)
            staged &= is_staged(decoding, term->operands[i]);
        join_side(decoding, &decoding->mixed, term);
        decoding->mixed.work += work_of(term);
    }
    for (int i = 0; i < decoding->loop->results.count; i++)
        staged &= is_staged(decoding, decoding->results[i]);
    /* A leaf is gathered, unless the weights lie along the columns. */
    int per_leaf = decoding->crosses ? 1 : LEAST_FIELDS;
    return staged &&
           decoding->fields + unpacked >= LEAST_FIELDS + per_leaf * decoding->column_leaves;
}

static const MatrixUnit *first_unit(const Decoding *decoding) {
    for (int i = 0; i < decoding->mixed.terms.count; i++)
        if (decoding->mixed.terms.items[i]->unit)
            return decoding->mixed.terms.items[i]->unit;
    return NULL;
}

static int64_t bytes_of_round(const Plan *plan, const Decoding *decoding) {
    return (int64_t)decoding->column_side.terms.count * decoding->vectors *
           plan->target->cpu.vector_bytes;
}

static int record_bytes(const Decoding *decoding) {
    int bytes = 0;
    for (int i = 0; i < decoding->records.count; i++)
        bytes += decoding->records.items[i]->end - decoding->records.items[i]->first;
    return bytes;
}

/* A stretch of decoded weights stays in the first cache, and serves a block of rows at a time. */
static int64_t block_many_rows(const Plan *plan, Decoding *decoding) {
    const Cpu *cpu = &plan->target->cpu;
    decoding->rows = 4;
    decoding->fills_blocks = !first_unit(decoding);
    decoding->vectors = cpu->vector_registers > 16 ? 4 : 2;
    while (decoding->vectors > 1 &&
           decoding->mixed.work * decoding->rows * decoding->vectors > LONGEST_BODY)
        decoding->vectors /= 2;
    int64_t row_bytes = 4L * decoding->rows * decoding->row_side.terms.count;
    return cpu->level1_bytes * 5 / 8 / larger(larger(bytes_of_round(plan, decoding), row_bytes), 1);
}

/* The last word of a record that a term reads, as a number that grows along memory. */
static int last_word(const Term *term, int depth) {
    int last = 0;
    for (int bit = 0; term->field && bit < FIELD_BITS; bit++)
        last = (int)larger(last, term->field[bit] / (2 * 32));
    for (int i = 0; depth && term->kind != TERM_TABLE && i < term->count; i++)
        last = (int)larger(last, last_word(term->operands[i], depth - 1));
    return last;
}

/* Where a byte holds codes of several sums, those go on side by side, so that the byte need not
 * wait in a register for the last of them. */
static void order_by_memory(Decoding *decoding) {
    enum { DEPTH = 4 };
    Terms *mixed = &decoding->mixed.terms;
    int *turns = NEW_ARRAY(decoding->graph.context, int, decoding->graph.terms.count);
    for (int i = 0; i < mixed->count; i++) {
        Term *term = mixed->items[i];
        for (int k = 0; k < term->count; k++) {
            const Term *from = term->operands[k];
            bool decodes = term->kind == TERM_DOT && from->varies == BY_COLUMN && k < 2;
            turns[term->id] =
                (int)larger(turns[term->id], decodes ? last_word(from, DEPTH) : turns[from->id]);
        }
        if (!turns[term->id] && i) /* it reads no weights, and stays where it is */
            turns[term->id] = turns[mixed->items[i - 1]->id];
        int at = i;
        for (; at && turns[mixed->items[at - 1]->id] > turns[term->id]; at--)
            mixed->items[at] = mixed->items[at - 1];
        mixed->items[at] = term;
    }
    for (int i = 0; i < mixed->count; i++)
        decoding->places[mixed->items[i]->id] = i;
}

/* The weights come from memory, which serves whole rows best. */
static int64_t stream_one_row(const Plan *plan, Decoding *decoding) {
    const Cpu *cpu = &plan->target->cpu;
    int64_t typical = expected_count(plan, decoding->loop, 0, false) / decoding->tile_size;
    int64_t terms = larger(decoding->row_side.terms.count, 1);
    /* Floats take long enough to hide short streams, and their row side is large. */
    if (!cpu->broadcasts && !first_unit(decoding) && !decoding->crosses) {
        decoding->row_lanes = cpu->vector_bytes / 4;
        return cpu->level1_bytes * 5 / 8 / (terms * cpu->vector_bytes);
    }
    if (!cpu->broadcasts && typical * terms * cpu->vector_bytes <= cpu->level1_bytes * 3 / 2)
        decoding->row_lanes = cpu->vector_bytes / 4;
    decoding->spaced = !decoding->crosses && !decoding->column_leaves &&
                       typical * record_bytes(decoding) >= LEAST_STREAM_BYTES;
    decoding->prefetches = !decoding->spaced || cpu->wants_prefetch;
    /* A strip takes only a few bytes from each of the rows that it crosses. */
    return decoding->crosses ? 1
                             : LEAST_WORKSPACE * 3 / 4 /
                                   (4 * terms * decoding->row_lanes + 8L * decoding->records.count);
}

static void choose_blocks(const Plan *plan, Decoding *decoding) {
    decoding->rows = decoding->vectors = decoding->row_lanes = 1;
    decoding->prefetches = true;
    int64_t rounds = (decoding->many_rows ? block_many_rows : stream_one_row)(plan, decoding);
    int64_t most = divide_up(expected_count(plan, decoding->loop, 0, true), decoding->tile_size);
    decoding->rounds = (int)larger(smaller(rounds, most), 1);
}

/* That share a pass over the weights. */
static int64_t most_rows(const Plan *plan, const Decoding *decoding) {
    int64_t rows = count_along(plan, decoding->shape, decoding->row_axis);
    const Span *span = rows > 1 ? decoding->shape->axes[decoding->row_axis].span : NULL;
    return span && span->size ? smaller(rows, span->size) : rows;
}

/* No decoding loop uses AMX or I8MM's matrix products. An open tile may be as long as they like. */
static bool suits_matrix_unit(const Plan *plan, const Decoding *decoding, bool plain) {
    int64_t rows = count_along(plan, decoding->shape, decoding->row_axis);
    EACH_OP(op, decoding->loop->regions[0]) {
        if (!sums_products(op))
            continue;
        if (op->code != OP_MMA || element_bytes(operand(op, 0)->type) > 1)
            return false;
        Axis k = operand(op, 0)->shape.axes[result_of(op)->shape.rank];
        int64_t terms = k.span ? plan->spans[k.span->id].size : k.length;
        if (!cpu_multiplies_matrices(&plan->target->cpu, rows, terms ? terms : INT64_MAX, plain))
            return false;
    }
    return true;
}

/* The outer and dot forms are hard to beat where they take no more instructions. */
static bool has_better_form(const Plan *plan, const Decoding *decoding) {
    const MatrixUnit *unit = first_unit(decoding);
    bool by_fours = unit && unit->terms == 4;
    bool gathers = decoding->start || divides_indexes(decoding->loop); /* they would have to */
    bool plain = decoding->tile_size > 1 && !decoding->loop->counters.items[0].span->size &&
                 larger(decoding->fields, decoding->products) <= record_bytes(decoding) && !gathers;
    if (by_fours && suits_matrix_unit(plan, decoding, plain))
        return true;
    bool floats = true, narrow = false;
    for (int i = 0; i < decoding->records.count && !gathers; i++) {
        const Record *record = decoding->records.items[i];
        floats &= is_float(record->place->value->type) && !record->looked_up;
        narrow |= record->crossed && record->end < 4;
    }
    /* 8-bit floats widen faster along K, unless many rows then sum lanes for each block. */
    if (floats && !gathers && (plain || !decoding->many_rows))
        return true;
    /* Vectors of narrow elements need no transposing there. */
    if (narrow && decoding->fields <= record_bytes(decoding))
        return !by_fours;
    int64_t rows = most_rows(plan, decoding);
    EACH_OP(op, decoding->loop->regions[0])
        if (!unit && op->code == OP_MMA &&
            rows > (plain ? FEW_ROWS : most_decoded_rows(&plan->target->cpu, op)))
            return true;
    /* Nor do whole elements along K, where no block has a sum of its own. */
    if (!decoding->many_rows)
        return plain && !(by_fours && unit->sum == TYPE_I32);
    return plain && unit && !by_fours;
}

/* Fills in the rest of a decoding that has its loop and axes. NULL if it is none. */
static Decoding *completed(const Plan *plan, const TileStorage *tiles, Decoding start) {
    Decoding *decoding = duplicate(plan->context, &start, 1, sizeof start);
    if (!expand_round(plan, tiles, decoding) || !can_check(decoding) || !split_sides(decoding))
        return NULL;
    if (!decoding->many_rows && first_unit(decoding))
        order_by_memory(decoding);
    choose_blocks(plan, decoding);
    if (!decoding->unusual)
        return decoding;
    start.takes_shortcuts = false;
    decoding->fallback = completed(plan, tiles, start);
    return decoding->fallback ? decoding : NULL;
}

static Decoding *try_axes(const Plan *plan, const Op *loop, const TileStorage *tiles, int column,
                          int64_t size) {
    const Shape *shape = &result_of(loop)->shape;
    int row = NO_AXIS;
    for (int a = 0; a < shape->rank; a++)
        if (a != column && !is_unit_axis(shape->axes[a]) &&
            count_along(plan, shape, a) >= count_along(plan, shape, row))
            row = a;
    /* A few activations make poor columns for many weights. */
    int64_t columns = count_along(plan, shape, column);
    if (columns < LEAST_COLUMNS ||
        (columns <= FEW_ROWS && count_along(plan, shape, row) > FEW_ROWS))
        return NULL;
    bool many_rows = count_along(plan, shape, row) > 1;
    return completed(plan, tiles,
                     (Decoding){loop, shape, row, column, size, .many_rows = many_rows,
                                .takes_shortcuts = !many_rows && !plan->options->precise});
}

static double cycles_for(const Plan *plan, const Decoding *decoding, double rows, double columns) {
    double lanes = plan->target->cpu.vector_bytes / 4.0, bytes = record_bytes(decoding);
    double vectors = ceil(columns / lanes / decoding->vectors) * decoding->vectors;
    double left = fmod(rows, decoding->rows); /* single rows go at half the speed */
    double extra = decoding->fills_blocks ? fmod(decoding->rows - left, decoding->rows) : left;
    double work = rows * (decoding->row_side.work +
                          (decoding->row_lanes > 1 ? 2 * decoding->row_side.terms.count : 0)) +
                  vectors * (decoding->column_side.work + (rows + extra) * decoding->mixed.work);
    return work / INSTRUCTIONS_PER_CYCLE + columns * bytes / BYTES_PER_CYCLE;
}

static double cycles_in_all(const Plan *plan, const Decoding *decoding) {
    return !decoding
               ? INFINITY
               : cycles_for(plan, decoding,
                            (double)count_along(plan, decoding->shape, decoding->row_axis),
                            (double)count_along(plan, decoding->shape, decoding->column_axis));
}

/* With that size for the loop's own tiles. */
static const Decoding *try_size(const Plan *plan, const Op *loop, const TileStorage *tiles,
                                int64_t size) {
    const Decoding *best = NULL;
    for (int column = result_of(loop)->shape.rank - 1; column >= 0 && has_whole_tiles(loop, size);
         column--) {
        const Decoding *decoding = try_axes(plan, loop, tiles, column, size);
        if (cycles_in_all(plan, decoding) < cycles_in_all(plan, best))
            best = decoding;
    }
    if (!best || has_better_form(plan, best))
        return NULL;
    /* A loop of blocks inside need not be written out, which would take long to compile. */
    for (const Op *op = loop->regions[0]->first; op && best->products > LONGEST_ROUND;
         op = op->next)
        if (plan_decoding(plan, op, tiles))
            return NULL;
    return best;
}

const Decoding *plan_decoding(const Plan *plan, const Op *loop, const TileStorage *tiles) {
    if (plan->target->device != DEVICE_CPU || plan->facts->guessed_strides ||
        plan->options->workspace_limit < LEAST_WORKSPACE || !is_sequential_loop(loop) ||
        !may_decode(loop))
        return NULL;
    const Span *span = loop->counters.items[0].span;
    int64_t given = span ? plan->spans[span->id].size : 1;
    /* A tile of open size is one block, unless that is only an element or two. */
    const Decoding *single =
        given || !divides_indexes(loop) ? try_size(plan, loop, tiles, given ? given : 1) : NULL;
    if (given || (single && record_bytes(single) >= LEAST_BLOCK_BYTES))
        return single;
    return try_size(plan, loop, tiles, whole_tile(loop));
}

static int64_t limit_along(const Plan *plan, const Shape *shape, int axis) {
    return axis == NO_AXIS ? 1 : axis_limit(plan, shape->axes[axis]);
}

static double length_along(const Plan *plan, const Shape *shape, int axis) {
    return (double)smaller(count_along(plan, shape, axis), limit_along(plan, shape, axis));
}

double decoding_cycles(const Plan *plan, const Decoding *decoding) {
    const Shape *shape = decoding->shape;
    double cycles = cycles_for(plan, decoding, length_along(plan, shape, decoding->row_axis),
                               length_along(plan, shape, decoding->column_axis));
    for (int a = 0; a < shape->rank; a++)
        if (a != decoding->row_axis && a != decoding->column_axis)
            cycles *= length_along(plan, shape, a);
    return cycles * expected_trips(plan, decoding->loop, 0);
}

int64_t prefetch_table_bytes(const Decoding *decoding) {
    return round_up(8L * decoding->rounds * decoding->records.count, CPU_LINE_BYTES);
}

int64_t row_side_bytes(const Plan *plan, const Decoding *decoding) {
    int64_t rows = limit_along(plan, decoding->shape, decoding->row_axis);
    int64_t words = round_up(rows, decoding->rows) * decoding->row_side.terms.count;
    return larger(prefetch_table_bytes(decoding) +
                      4 * words * decoding->row_lanes * decoding->rounds,
                  decoding->fallback ? row_side_bytes(plan, decoding->fallback) : 0);
}

int64_t column_side_bytes(const Plan *plan, const Decoding *decoding) {
    return decoding->many_rows ? decoding->rounds * bytes_of_round(plan, decoding) : 0;
}

const char *describe_decoding(const Plan *plan, const Decoding *decoding) {
    Text text = {.context = plan->context};
    const Span *span = decoding->shape->axes[decoding->column_axis].span;
    const MatrixUnit *unit = first_unit(decoding);
    text_print(&text, "decoding form along %s, %d x %d accumulators of %d lanes",
               span && span->name ? span->name : "the weights' rows", decoding->rows,
               decoding->vectors, plan->target->cpu.vector_bytes / 4);
    if (unit)
        text_print(&text, ", %d terms to an instruction (%s)", unit->terms, unit->name);
    text_print(&text, decoding->many_rows ? "; decodes a strip of weights once for all rows"
                                          : "; decodes the weights in registers");
    if (decoding->spaced)
        text_print(&text, "; its lanes take rows that lie far apart");
    if (decoding->fallback)
        text_print(&text, "; has slower code for tiny, huge or infinite activations");
    if (decoding->column_leaves)
        text_print(&text, "; reads %d more values for each block as it would any tile",
                   decoding->column_leaves);
    return text_string(&text);
}
