/* Chooses the packed mapping's tiles. */
#include "plan/packed/planner.h"

#include <inttypes.h>

/* From the largest down: a launch takes the first whose programs fill the GPU. One row is bound by
 * the time that a group takes to start, so small groups that all fit at once do best. Crossed lines
 * need the width. More rows need it too, as each group loads all of theirs. */
enum { TILINGS = 3 };
static const Tiling by_lanes[TILINGS] = {{1, 2, 2, 4, 0}};
static const Tiling one_row[TILINGS] = {{1, 32, 4, 4, 2}, {1, 32, 4, 8, 0.75}, {1, 16, 2, 8, 0}};
static const Tiling one_row_crossed[TILINGS] = {
    {1, 64, 8, 4, 0.75}, {1, 32, 4, 8, 0.75}, {1, 16, 2, 8, 0}};
static const Tiling few_rows[TILINGS] = {
    {16, 128, 4, 16, 0.75}, {16, 32, 4, 8, 0.75}, {16, 16, 2, 8, 0}};
static const Tiling many_rows[TILINGS] = {
    {64, 128, 4, 4, 0.75}, {32, 64, 4, 8, 0.75}, {16, 32, 4, 8, 0}};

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

/* Leaves the sizes that the kernel or an option gives as they are. */
static void add_alternative(const Plan *plan, const PackedProgram *program, Tiling tiling,
                            Choice *choice) {
    Context *context = plan->context;
    Plan *own = duplicate(context, plan, 1, sizeof *plan);
    own->spans =
        duplicate(context, plan->spans, (size_t)plan->function->span_count, sizeof(SpanPlan));
    size_spans(own, program, tiling.rows, tiling.columns);
    const PackedPlan *packed = plan_pipelines(own, program, tiling);
    if (!packed)
        return;
    const char *description =
        format_string(context, "%" PRId64 " rows, %" PRId64 " columns, and %d threads",
                      axis_limit(own, program->row_axis), own->spans[program->column_span->id].size,
                      packed->threads);
    for (int i = 0; i < choice->alternatives.count; i++)
        if (!strcmp(choice->alternatives.items[i].description, description))
            return;
    LoopPlan *loop = MAKE(context, LoopPlan, program->op, MAPPING_PACKED,
                          "it multiplies by weights that it decodes", .packed = packed);
    report_packed(own, loop, description);
    Estimator estimator = plan_estimator(own);
    const Formula *programs = trips_formula(&estimator, program->op, 1);
    const Formula *fills = formula_of(
        context, FORMULA_LESS,
        formula_number(context, plan->target->gpu->multiprocessors * tiling.programs), programs);
    PUSH(context, choice->alternatives,
         ((Alternative){description, .guard = fills, .plan = own, .loop = loop}));
}

static void add_alternatives(const Plan *plan, const PackedProgram *program, Choice *choice) {
    const Span *span = program->row_axis.span;
    int64_t rows = span ? plan->spans[span->id].most : program->row_axis.length;
    const Tiling *tilings = program->by_lanes                 ? by_lanes
                            : rows > FEW_ROWS                 ? many_rows
                            : rows > 1                        ? few_rows
                            : wants_adjacent_columns(program) ? one_row_crossed
                                                              : one_row;
    for (int i = 0; i < TILINGS && tilings[i].rows; i++) {
        Tiling tiling = tilings[i];
        tiling.rows =
            power_of_two_from(smaller(smaller(tiling.rows, most_warp_rows(program)), rows));
        add_alternative(plan, program, tiling, choice);
    }
}

bool plan_packed(Plan *plan, LoopPlan *loop) {
    PackedProgram program;
    if (!may_be_packed(plan->target, plan->options, loop->loop) ||
        !find_packed_program(plan, loop->loop, &program))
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
