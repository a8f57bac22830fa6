/* Chooses the packed mapping's tiles. */
#include "plan/packed/planner.h"

#include <inttypes.h>

/* From the largest down: a launch takes the first whose programs fill the GPU. One row is bound by
 * the time that a group takes to start, so small groups that all fit at once do best. Crossed lines
 * need the width. More rows need it too, as each group loads all of theirs. */
enum { TILINGS = 8 };
static const Tiling by_lanes[TILINGS] = {{1, 2, 2, 4, .programs = 0}};
static const Tiling one_row[TILINGS] = {
    {1, 32, 4, 4, .programs = 2}, {1, 32, 4, 8, .programs = 0.75}, {1, 16, 2, 8, .programs = 0}};
static const Tiling own_rounds[TILINGS] = {{1, 32, 2, 4, .programs = 2},
                                           {1, 16, 2, 8, .programs = 0}};
static const Tiling own_short_rounds[TILINGS] = {{1, 16, 2, 4, .programs = 2},
                                                 {1, 16, 2, 8, .programs = 0}};
static const Tiling one_row_crossed[TILINGS] = {
    {1, 64, 8, 4, .programs = 0.75}, {1, 32, 4, 8, .programs = 0.75}, {1, 16, 2, 8, .programs = 0}};
static const Tiling few_rows[TILINGS] = {{16, 128, 2, 16, 0.75, .by_warpgroups = true},
                                         {16, 128, 4, 16, .programs = 0.75},
                                         {16, 64, 2, 16, 0.4, .by_warpgroups = true},
                                         {16, 32, 4, 8, .programs = 0.75},
                                         {16, 16, 2, 8, .programs = 0}};
static const Tiling many_rows[TILINGS] = {{64, 128, 4, 4, .programs = 0.75},
                                          {32, 64, 4, 8, .programs = 0.75},
                                          {16, 32, 4, 8, .programs = 0}};
/* Of these a launch takes the cheapest. Each multiprocessor runs one group at a time. */
static const Tiling for_warpgroups[TILINGS] = {
    {256, 128, 2, 8, .by_warpgroups = true}, {128, 128, 2, 8, .by_warpgroups = true},
    {64, 128, 2, 8, .by_warpgroups = true},  {32, 128, 2, 8, .by_warpgroups = true},
    {128, 64, 2, 8, .by_warpgroups = true},  {64, 64, 2, 8, .by_warpgroups = true},
    {32, 64, 2, 8, .by_warpgroups = true},   {16, 32, 4, 8, .by_warpgroups = false}};

static void set_size(Plan *plan, const Span *span, int64_t size, const char *reason) {
    if (!span || plan->spans[span->id].size)
        return;
    plan->spans[span->id].size = size;
    plan->spans[span->id].reason = reason;
}

static void size_spans(Plan *plan, const PackedProgram *program, int rows, int columns) {
    const char *fills = "the largest with which the programs fill the GPU";
    set_size(plan, program->row_axis.span, rows, fills);
    set_size(plan, program->column_span, columns, fills);
    for (int i = 0; i < program->loops.count; i++) {
        const Decoding *decoding = &program->loops.items[i]->decoding;
        for (const Op *op = decoding->loop; op;
             op = op == decoding->loop ? op->regions[0]->first
                                       : walk_next(decoding->loop->regions[0], op)) {
            const Span *span = op->counters.count ? op->counters.items[0].span : NULL;
            set_size(plan, span, span ? larger(decoding->lengths[span->id], 1) : 0,
                     "a round of the loop is written out");
        }
    }
}

/* Whether an earlier plan has the same tiles, and as many threads or faster instructions. */
static bool is_needless(const PackedPlan *packed, const Choice *choice) {
    for (int i = 0; i < choice->alternatives.count; i++) {
        const PackedPlan *other = choice->alternatives.items[i].loop->packed;
        if (other->shares.rows == packed->shares.rows &&
            other->shares.columns == packed->shares.columns &&
            (other->producers || other->threads == packed->threads))
            return true;
    }
    return false;
}

/* Leaves the sizes that the kernel or an option gives as they are. NULL if it adds none. */
static Alternative *add_alternative(const Plan *plan, const PackedProgram *program, Tiling tiling,
                                    Choice *choice) {
    Context *context = plan->context;
    Plan *own = duplicate(context, plan, 1, sizeof *plan);
    own->spans =
        duplicate(context, plan->spans, (size_t)plan->function->span_count, sizeof(SpanPlan));
    size_spans(own, program, tiling.rows, tiling.columns);
    const PackedPlan *packed = plan_pipelines(own, program, tiling);
    if (!packed || is_needless(packed, choice))
        return NULL;
    const char *description =
        format_string(context, "%" PRId64 " rows, %" PRId64 " columns, and %d threads",
                      axis_limit(own, program->row_axis), own->spans[program->column_span->id].size,
                      packed->threads + packed->producers);
    LoopPlan *loop = MAKE(context, LoopPlan, program->op, MAPPING_PACKED,
                          "it multiplies by weights that it decodes", .packed = packed);
    report_packed(own, loop, description);
    PUSH(context, choice->alternatives, ((Alternative){description, .plan = own, .loop = loop}));
    return &choice->alternatives.items[choice->alternatives.count - 1];
}

static const Formula *programs_of(const Alternative *alternative) {
    Estimator estimator = plan_estimator(alternative->plan);
    return trips_formula(&estimator, alternative->loop->loop, 1);
}

/* In cycles. Decoding a weight takes as long as multiplying so many rows by it. */
static const Formula *cost_of(const Alternative *alternative) {
    enum { DECODING_ROWS = 96, MULTIPLY_ADDS_IN_A_CYCLE = 2048 };
    Context *context = alternative->plan->context;
    const PackedPlan *packed = alternative->loop->packed;
    const Formula *waves = formula_with(context, FORMULA_DIVIDE_UP, programs_of(alternative),
                                        packed->gpu->multiprocessors);
    double each = (double)packed->shares.columns * (packed->shares.rows + DECODING_ROWS) /
                  MULTIPLY_ADDS_IN_A_CYCLE * (packed->producers ? 1 : 1.5);
    return formula_of(context, FORMULA_MULTIPLY,
                      formula_with(context, FORMULA_MULTIPLY, waves, each),
                      packed_terms(alternative->plan, packed));
}

static const Formula *fills_gpu(const Alternative *alternative, double programs) {
    const Plan *plan = alternative->plan;
    return formula_of(plan->context, FORMULA_LESS,
                      formula_number(plan->context, plan->target->gpu->multiprocessors * programs),
                      programs_of(alternative));
}

static void add_tilings(const Plan *plan, const PackedProgram *program, const Tiling *tilings,
                        Choice *choice) {
    for (int i = 0; i < TILINGS && tilings[i].rows; i++) {
        Tiling tiling = tilings[i];
        int64_t rows =
            smaller(most_rows(plan, program), most_warp_rows(program, tiling.by_warpgroups));
        tiling.rows = power_of_two_from(smaller(tiling.rows, rows));
        Alternative *added = add_alternative(plan, program, tiling, choice);
        if (added && tilings == for_warpgroups)
            added->cost = cost_of(added);
        else if (added)
            added->guard = fills_gpu(added, tiling.programs);
    }
}

static const Tiling *for_one_row(const PackedProgram *program) {
    enum { FEW_WORDS = 16 }; /* of a round's activations, which each group puts in order */
    const PackedLoop *first = program->loops.items[0];
    if (program->by_lanes)
        return by_lanes;
    if (program->quad_rounds > 1)
        return first->dots && first->row_words.count <= FEW_WORDS ? own_short_rounds : own_rounds;
    return wants_adjacent_columns(program) ? one_row_crossed : one_row;
}

static void add_alternatives(const Plan *plan, const PackedProgram *program, Choice *choice) {
    int64_t rows = most_rows(plan, program);
    if (rows > FEW_ROWS) {
        add_tilings(plan, program, for_warpgroups, choice);
        if (choice->alternatives.count && choice->alternatives.items[0].loop->packed->producers)
            return;
        choice->alternatives.count = 0;
    }
    add_tilings(plan, program,
                rows > FEW_ROWS ? many_rows
                : rows > 1      ? few_rows
                                : for_one_row(program),
                choice);
}

bool plan_packed(Plan *plan, LoopPlan *loop, const char **obstacle) {
    PackedProgram program = {0};
    bool found = may_be_packed(plan->target, plan->options, loop->loop) &&
                 find_packed_program(plan, loop->loop, &program);
    *obstacle = program.obstacle;
    if (!found)
        return false;
    Choice *choice = NEW(plan->context, Choice);
    *choice = (Choice){loop->loop->position.line, .kept = EVERY_ALTERNATIVE};
    add_alternatives(plan, &program, choice);
    if (!choice->alternatives.count)
        return false;
    Alternative *first = &choice->alternatives.items[0];
    choice->alternatives.items[choice->alternatives.count - 1].guard = NULL;
    if (!depends_on_sizes(choice)) {
        *first = choice->alternatives.items[pick_alternative(choice, NULL)];
        choice->alternatives.count = 1;
    }
    memcpy(plan->spans, first->plan->spans, (size_t)plan->function->span_count * sizeof(SpanPlan));
    *loop = *first->loop;
    first->plan = plan;
    first->loop = loop;
    loop->choice = choice->alternatives.count > 1 ? choice : NULL;
    return true;
}

const Formula *packed_terms(const Plan *plan, const PackedPlan *packed) {
    Estimator estimator = plan_estimator(plan);
    const Formula *most = formula_number(plan->context, 0);
    for (int i = 0; i < packed->pipelines.count; i++) {
        const PackedLoop *loop = packed->pipelines.items[i].loop;
        const Formula *count = count_formula(&estimator, loop->decoding.loop, 0);
        most = formula_of(
            plan->context, FORMULA_MAXIMUM, most,
            formula_with(plan->context, FORMULA_MULTIPLY, count, loop->terms / (double)loop->step));
    }
    return most;
}
