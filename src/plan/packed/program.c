/* Which programs the packed mapping takes, and the terms of their loops. */
#include "plan/packed/planner.h"

enum {
    MOST_CARRIED = 4,
    MOST_LOOPS = 4,
    BLOCK_TERMS = 16,  /* for each index of an open tile, from which one index makes a round */
    ROUND_TERMS = 128, /* otherwise: that of most groups which share a scale */
    ROUND_BYTES = 64,
    LONGEST_ROUND = 1024,
    TERMS_FOR_A_LOAD = 8,
};

typedef struct {
    const Plan *plan;
    PackedProgram *program;
    /* By Value.id, for what lies outside the loops. */
    bool *follows_results, *follows_columns;
} Survey;

static bool is_widened_load(const Value *factor) {
    const Value *value = behind_views(factor, NULL);
    const Value *from =
        defined_by(value, OP_CONVERT) ? behind_views(operand(value->op, 0), NULL) : NULL;
    return value->type == TYPE_F32 && from && is_narrow_float(from->type) &&
           defined_by(from, OP_LOAD);
}

/* Whether it multiplies by what the matrix units cannot take as it lies: integers that it computes
 * with or that come in blocks, or narrow floats beside f32. */
static bool unpacks(const Op *loop) {
    bool loads = false, computes = false, widens = false;
    EACH_OP(op, loop->regions[0]) {
        loads |= op->code == OP_LOAD && is_integer(op->tensor->type) && !is_scalar(result_of(op));
        for (int side = 0; op->code == OP_MMA && side < 2; side++) {
            computes |= !defined_by(behind_views(operand(op, side), NULL), OP_LOAD) ||
                        !operand(op, 0)->shape.axes[result_of(op)->shape.rank].span;
            widens |= is_widened_load(operand(op, side));
        }
    }
    return (loads && computes) || widens;
}

bool may_be_packed(const Target *target, const PlanOptions *options, const Op *program) {
    if (!target->gpu || !target->gpu->async_copy || options->precise || options->reference_grid ||
        options->split > 1 || program->binding != BIND_NONE)
        return false;
    bool packed = false;
    for (const Op *op = program->regions[0]->first; op; op = op->next)
        packed |= op->code == OP_FOR && unpacks(op);
    return packed;
}

static Term *simplify(Decoding *decoding, const Op *op, Term **operands) {
    if (operands[0]->kind == TERM_LOOKUP && (op->code == OP_CONVERT || op->code == OP_BITCAST))
        return changed_lookup(&decoding->graph, op, operands[0]);
    if (op->operands.count != 2 || operands[0]->type != TYPE_I64 ||
        operands[1]->kind != TERM_CONSTANT || operands[1]->bits > INT32_MAX)
        return NULL;
    int64_t right = (int64_t)operands[1]->bits;
    bool divides = op->code == OP_FLOOR_DIVIDE || op->code == OP_SHIFT_RIGHT;
    int64_t divisor = op->code == OP_FLOOR_DIVIDE || op->code == OP_MODULO ? right
                      : op->code == OP_SHIFT_RIGHT && right < 31           ? (int64_t)1 << right
                      : op->code == OP_AND && !(right & (right + 1))       ? right + 1
                                                                           : 0;
    return divisor ? divided_index((PackedLoop *)decoding, divides ? OP_FLOOR_DIVIDE : OP_MODULO,
                                   operands[0], divisor)
                   : NULL;
}

static const TermRules rules = {load_term, dot_terms, sum_as_dot, simplify, within_tile};

/* In a short tile, only contractions and reductions may see where it ends. */
static bool ignores_length(const Op *loop) {
    const Span *span = loop->counters.items[0].span;
    EACH_OP(op, loop->regions[0]) {
        if (op->code == OP_LENGTH && op->span == span)
            return false;
        if (op->code != OP_TAKE && op->code != OP_PUT)
            continue;
        for (int a = 0; a < operand(op, 0)->shape.rank; a++)
            if (operand(op, 0)->shape.axes[a].span == span &&
                !defined_by(behind_views(index_operand(op, a), NULL), OP_IOTA))
                return false;
    }
    return true;
}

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
        bool weights = term->kind == TERM_DOT && i >= DOT_WEIGHTS && i < DOT_ROWS;
        if (weights || from->kind == TERM_CONSTANT || from->varies & BY_COLUMN)
            continue;
        if (by_program[from->id] || element_bytes(from->type) > 4)
            return false;
        join(loop, from->kind == TERM_BY_LANE ? &loop->row_words : &loop->row_scalars, from);
    }
    return true;
}

static bool *find_live(const PackedLoop *loop) {
    const Terms *terms = &loop->decoding.graph.terms;
    bool *live = NEW_ARRAY(loop->plan->context, bool, terms->count);
    for (int i = 0; i < loop->decoding.loop->results.count; i++)
        live[loop->decoding.results[i]->id] = true;
    for (int id = terms->count - 1; id >= 0; id--)
        for (int i = 0; live[id] && i < terms->items[id]->count; i++)
            live[terms->items[id]->operands[i]->id] = true;
    return live;
}

static bool sort_terms(const Survey *survey, PackedLoop *loop) {
    Context *context = loop->plan->context;
    const Terms *terms = &loop->decoding.graph.terms;
    const bool *live = find_live(loop);
    bool *carries = NEW_ARRAY(context, bool, terms->count);
    bool *by_program = NEW_ARRAY(context, bool, terms->count); /* by which columns it has */
    loop->places = memset(NEW_ARRAY(context, int, terms->count), -1, terms->count * sizeof(int));
    for (int id = 0; id < terms->count; id++) {
        Term *term = terms->items[id];
        carries[id] = term->kind == TERM_CARRIED;
        by_program[id] = term->place && survey->follows_columns[term->place->value->id];
        for (int i = 0; i < term->count; i++) {
            carries[id] |= carries[term->operands[i]->id];
            by_program[id] |= by_program[term->operands[i]->id];
        }
        if (term->place && !can_read(survey, loop, term->place))
            return false;
        if (!live[id])
            continue;
        if (term->field)
            note_field(loop, term->field);
        if (term->kind == TERM_TABLE && term->count <= SHUFFLED_ENTRIES)
            join(loop, &loop->tables, term);
        if (term->kind == TERM_LOAD && (loop->by_lanes || !(term->varies & BY_COLUMN)))
            PUSH(context, loop->loads, term);
        loop->dots += term->kind == TERM_DOT;
        loop->row_work +=
            !(term->varies & BY_COLUMN) && term->kind != TERM_CONSTANT && term->type != TYPE_I64;
        loop->direct_loads +=
            term->kind == TERM_LOAD && term->varies & BY_COLUMN && term->tensor->rank > 1;
        if (term->varies != BY_BOTH)
            continue;
        join(loop, &loop->mixed, term);
        if (!stage_operands(loop, term, by_program))
            return false;
    }
    for (int i = 0; i < loop->decoding.loop->results.count; i++)
        if (!adds_to(loop->decoding.results[i], (Bits)i, carries))
            return false;
    if (loop->by_lanes)
        return !loop->tables.count && loop->terms <= BLOCK_TERMS;
    return loop->dots && loop->streams.count && loop->terms <= LONGEST_ROUND &&
           loop->direct_loads * TERMS_FOR_A_LOAD * QUAD <= loop->terms * (QUAD - 1) + QUAD;
}

/* The plan has the real sizes only where both bounds are constants. */
static bool may_end_short(const Op *op, int64_t size) {
    Bits start, stop;
    return size > 1 && !(is_constant(operand(op, 0), &start) &&
                         is_constant(operand(op, 1), &stop) && (int64_t)(stop - start) % size == 0);
}

static PackedLoop *write_out(const Survey *survey, const Op *op, int row, int column,
                             int64_t size) {
    const Plan *plan = survey->plan;
    Context *context = plan->context;
    Counter counter = op->counters.items[0];
    PackedLoop *loop =
        MAKE(context, PackedLoop, {op, &result_of(op)->shape, row, column, size, .rules = &rules},
             plan, counter.span ? size : counter.step, .ragged = may_end_short(op, size));
    Graph *graph = &loop->decoding.graph;
    graph->context = context;
    loop->by_lanes = survey->program->by_lanes;
    loop->usual_rounds = divide_up(expected_count(plan, op, 0, false), loop->step);
    loop->most_rounds = divide_up(expected_count(plan, op, 0, true), loop->step);
    if (loop->ragged && !ignores_length(op))
        return NULL;
    loop->length = make_term(graph, (Term){TERM_LEAF, TYPE_I32, .range = {1, size}});
    if (!expand_round(plan, NEW_ARRAY(context, TileStorage, plan->function->value_count),
                      &loop->decoding))
        return NULL;
    close_streams(loop);
    return loop;
}

/* Of the codes, and not of a scale that lies apart from them. */
static int64_t first_stream_bytes(const PackedLoop *loop) {
    return loop->streams.count ? loop->streams.items[0].step * loop->streams.items[0].item_bytes
                               : 0;
}

static const PackedLoop *try_axes(const Survey *survey, const Op *op, int row, int column) {
    const Span *span = op->counters.items[0].span;
    int64_t given = span ? survey->plan->spans[span->id].size : 1;
    PackedLoop *loop = write_out(survey, op, row, column, given ? given : 1);
    if (loop && !given && loop->by_lanes) {
        loop = write_out(survey, op, row, column, COPY_BYTES / 2);
    } else if (loop && !given && loop->terms && loop->terms < BLOCK_TERMS) {
        int64_t size = ROUND_TERMS;
        while (size > 1 &&
               (size * loop->terms > ROUND_TERMS || size * first_stream_bytes(loop) > ROUND_BYTES))
            size /= 2;
        loop = write_out(survey, op, row, column, size);
    }
    return loop && sort_terms(survey, loop) ? loop : NULL;
}

/* Whether the entry can count its rounds. One that may run without end must look for interrupts,
 * which these do not; a tensor's extent bounds the others. */
static bool has_plain_bounds(const Plan *plan, const Op *loop) {
    Counter counter = loop->counters.items[0];
    for (int i = 0; i < 2; i++) {
        const Value *bound = operand(loop, i);
        Interval range = range_of(plan->analysis, bound);
        if (region_within(home_region(bound), loop->parent) ||
            (!counter.span && !defined_by(bound, OP_DIMENSION) && !defined_by(bound, OP_EXTENT) &&
             !fits_type(range, TYPE_I32)))
            return false;
    }
    return counter.step > 0 && counter.step <= SMALL_LIMIT;
}

static bool only_accumulates(const Op *loop) {
    Bits go_on;
    if (!loop->results.count || loop->results.count > MOST_CARRIED ||
        !is_constant(operand(loop->regions[0]->last, 0), &go_on) || !go_on)
        return false;
    for (int i = 0; i < loop->results.count; i++) {
        const Value *result = loop->results.items[i];
        if (!same_shape(&result->shape, &result_of(loop)->shape) ||
            (result->type != TYPE_F32 && result->type != TYPE_I32))
            return false;
    }
    EACH_OP(op, loop->regions[0])
        if (opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) || op->code == OP_WHILE)
            return false;
    return true;
}

/* The results have the columns' axis, at most one other, and any of length 1. */
static const PackedLoop *find_loop(const Survey *survey, const Op *op) {
    PackedProgram *program = survey->program;
    if (!only_accumulates(op) || !has_plain_bounds(survey->plan, op))
        return NULL;
    const Shape *shape = &result_of(op)->shape;
    int row = NO_AXIS, column = NO_AXIS;
    for (int a = 0; a < shape->rank; a++) {
        int *role = shape->axes[a].span == program->column_span ? &column : &row;
        if (is_unit_axis(shape->axes[a]))
            continue;
        if (*role != NO_AXIS)
            return NULL;
        *role = a;
    }
    Axis rows = row == NO_AXIS ? (Axis){.length = 1} : shape->axes[row];
    if (column == NO_AXIS || (rows.span ? rows.span->loop != program->op : rows.length < 1) ||
        (program->loops.count && !same_axis(rows, program->row_axis)))
        return NULL;
    program->row_axis = rows;
    return try_axes(survey, op, row, column);
}

/* Whether each element of a value goes into the same element of one store, and nowhere else. */
static bool only_feeds(const Plan *plan, const Value *value, const Op *store, int depth) {
    const Uses *uses = uses_of(plan->analysis, value);
    for (int i = 0; i < uses->count; i++) {
        Use use = uses->items[i];
        const Value *next = opcode_has(use.op->code, ELEMENTWISE) ? result_of(use.op)
                            : use.op->code == OP_FOR && use.index >= 2
                                ? use.op->results.items[use.index - 2]
                                : NULL;
        if ((use.op != store || use.index) && !(next && depth && use.op->parent == store->parent &&
                                                only_feeds(plan, next, store, depth - 1)))
            return false;
    }
    return true;
}

/* Tiles are loaded where they are used, and the activations perhaps before any program runs. So
 * nothing that the program loads may be written, but for what a thread stores back itself. */
static bool loads_are_steady(const Plan *plan, const Op *write) {
    enum { DEPTH = 8 };
    EACH_OP(op, write->parent) {
        if (!is_access(op) || op == write ||
            tensor_overlap(plan->analysis, op->tensor, write->tensor) == OVERLAP_NONE ||
            (op->code != OP_LOAD && write->code != OP_LOAD))
            continue;
        if (op->parent != write->parent || is_scalar(result_of(op)) ||
            !same_elements(plan->analysis, op, write) || !one_to_one(plan->analysis, write) ||
            !only_feeds(plan, result_of(op), write, DEPTH))
            return false;
    }
    return true;
}

static bool takes_op(const Survey *survey, const Op *op) {
    PackedProgram *program = survey->program;
    if (op->code == OP_FOR) {
        const PackedLoop *loop = program->loops.count < MOST_LOOPS ? find_loop(survey, op) : NULL;
        if (loop)
            PUSH(survey->plan->context, program->loops, loop);
        return loop;
    }
    if (opcode_has(op->code, WRITES_MEMORY))
        return known_elements(accessed_shape(op)) <= WARP_THREADS &&
               (!op->results.count || !uses_of(survey->plan->analysis, result_of(op))->count) &&
               loads_are_steady(survey->plan, op);
    if (op->code == OP_YIELD || op->code == OP_ASSERT)
        return true;
    if (op->regions[0] || op->results.count != 1)
        return false;
    return can_be_lazy(op) || (is_scalar(result_of(op)) && !has_tile(&op->operands));
}

static void note_dependence(const Survey *survey, const Op *op) {
    bool results = op->code == OP_FOR;
    bool columns = op->code == OP_LENGTH && op->span == survey->program->column_span;
    for (int i = 0; i < op->operands.count; i++) {
        results |= survey->follows_results[operand(op, i)->id];
        columns |= survey->follows_columns[operand(op, i)->id];
    }
    for (int i = 0; i < op->results.count; i++) {
        survey->follows_results[op->results.items[i]->id] = results;
        survey->follows_columns[op->results.items[i]->id] = columns;
    }
}

static bool try_columns(const Plan *plan, int counter, PackedProgram *program) {
    const Region *body = program->op->regions[0];
    int values = plan->function->value_count;
    Survey survey = {plan, program, NEW_ARRAY(plan->context, bool, values),
                     NEW_ARRAY(plan->context, bool, values)};
    survey.follows_columns[body->arguments.items[counter]->id] = true;
    EACH_OP(op, body)
        note_dependence(&survey, op);
    for (const Op *op = body->first; op; op = op->next)
        if (!takes_op(&survey, op))
            return false;
    for (int i = 0; i < program->op->counters.count; i++) {
        const Span *span = program->op->counters.items[i].span;
        if (span && i != counter && span != program->row_axis.span)
            return false;
    }
    return true;
}

/* Whether the columns are the factor that has to be decoded. Narrow floats are only beside a full
 * f32: with any narrower factor, one instruction takes both as they are. */
static bool streams_weights(const PackedProgram *program) {
    for (int i = 0; i < program->loops.count; i++) {
        const PackedLoop *loop = program->loops.items[i];
        for (int k = 0; k < loop->streams.count; k++) {
            ElementType type = loop->streams.items[k].tensor->type;
            if (is_integer(type) || (is_narrow_float(type) && loop->streams.items[k].step > 1 &&
                                     loop->row_parts == MOST_PARTS))
                return true;
        }
    }
    return false;
}

static int64_t row_work(const PackedProgram *program) {
    int64_t work = 0;
    for (int i = 0; i < program->loops.count; i++)
        work += program->loops.items[i]->row_work;
    return work;
}

/* Where both factors are integers, the weights are the one with more rows, or with more to decode.
 */
static bool has_better_columns(const Plan *plan, const PackedProgram *a, const PackedProgram *b) {
    int64_t more = plan->spans[a->column_span->id].count - plan->spans[b->column_span->id].count;
    return more ? more > 0 : 2 * row_work(a) < row_work(b);
}

/* Whether it has many rows, and the copy engine can bring every factor to a matrix unit as it is.
 */
static bool suits_groups(const Plan *plan, const PackedProgram *program) {
    const Span *rows = program->row_axis.span;
    EACH_OP(op, program->op->regions[0]) {
        for (int side = 0; op->code == OP_MMA && side < 2; side++) {
            const Value *factor = behind_views(operand(op, side), NULL);
            if (!defined_by(factor, OP_LOAD) || !has_aligned_rows(plan, factor->op->tensor))
                return false;
        }
    }
    return (rows ? plan->spans[rows->id].most : program->row_axis.length) > FEW_ROWS;
}

/* Whether it has one row, and its columns are aligned rows of floats. */
static bool suits_lanes(const Plan *plan, const PackedProgram *program) {
    const Span *rows = program->row_axis.span;
    bool suits = rows ? plan->spans[rows->id].most == 1 && plan->spans[rows->id].size <= 1
                      : program->row_axis.length == 1;
    for (int i = 0; i < program->loops.count; i++) {
        const PackedLoop *loop = program->loops.items[i];
        for (const Stream *stream = loop->streams.items;
             stream < loop->streams.items + loop->streams.count; stream++)
            suits = suits && is_float(stream->tensor->type) &&
                    has_aligned_rows(plan, stream->tensor) &&
                    stream->round_axis == unit_axis(plan, stream->tensor);
    }
    return suits;
}

bool find_packed_program(const Plan *plan, const Op *op, PackedProgram *program) {
    *program = (PackedProgram){0};
    for (int i = op->counters.count - 1; i >= 0; i--) {
        PackedProgram found = {op, .column_span = op->counters.items[i].span};
        if (found.column_span && try_columns(plan, i, &found) && streams_weights(&found) &&
            (!program->op || has_better_columns(plan, &found, program)))
            *program = found;
    }
    if (!program->op || suits_groups(plan, program))
        return false;
    PackedProgram plain = {op, .column_span = program->column_span, .by_lanes = true};
    if (suits_lanes(plan, program) && try_columns(plan, program->column_span->counter, &plain))
        *program = plain;
    return true;
}
