/* Whether a program is one that the packed mapping is for, and which of its factors the weights
 * are. */
#include "plan/packed/planner.h"

#include "prep/rewrite.h"
#include "schedule/units.h"

/* Of this many, each weight is loaded often enough to be widened once, for a group's product. */
enum { VERY_MANY_ROWS = 256 };
enum { INDEX_DEPTH = 8 };

static bool is_widened_load(const Value *factor) {
    const Value *value = behind_views(factor, NULL);
    const Value *from =
        defined_by(value, OP_CONVERT) ? behind_views(operand(value->op, 0), NULL) : NULL;
    return value->type == TYPE_F32 && from && is_narrow_float(from->type) &&
           defined_by(from, OP_LOAD);
}

static bool loads_byte_floats(const Op *loop) {
    EACH_OP(op, loop->regions[0])
        if (op->code == OP_LOAD && is_byte_float(op->tensor->type))
            return true;
    return false;
}

/* Whether it multiplies by what the matrix units cannot take as it lies: integers that it computes
 * with or that come in blocks, or narrow floats beside f32. */
static bool unpacks(const Op *loop) {
    bool loads = false, computes = false, widens = false;
    EACH_OP(op, loop->regions[0]) {
        widens |=
            op->code == OP_MMA && !is_byte_float(operand(op, 0)->type) && loads_byte_floats(loop);
        loads |= op->code == OP_LOAD && is_integer(op->tensor->type) && !is_scalar(result_of(op));
        for (int side = 0; op->code == OP_MMA && side < 2; side++) {
            computes |= !defined_by(behind_views(operand(op, side), NULL), OP_LOAD) ||
                        is_float(operand(op, side)->type) ||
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

/* Whether the activations all come from tensors of more than a byte. */
static bool has_wide_rows(const PackedLoop *loop) {
    for (int i = 0; i < loop->loads.count; i++)
        if (is_byte_float(loop->loads.items[i]->tensor->type))
            return false;
    return true;
}

/* Whether the columns are the factor that has to be decoded. Floats are if the rows are wider, and
 * 16 bits only beside a full f32: one instruction takes any other pair as it is. */
static bool streams_weights(const PackedProgram *program) {
    for (int i = 0; i < program->loops.count; i++) {
        const PackedLoop *loop = program->loops.items[i];
        for (int k = 0; k < loop->streams.count; k++) {
            ElementType type = loop->streams.items[k].tensor->type;
            bool narrower = loop->row_parts == MOST_PARTS
                                ? is_narrow_float(type)
                                : is_byte_float(type) && has_wide_rows(loop);
            if (is_integer(type) || (narrower && loop->streams.items[k].step > 1))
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

int64_t most_rows(const Plan *plan, const PackedProgram *program) {
    const Span *span = program->row_axis.span;
    return span ? plan->spans[span->id].most : program->row_axis.length;
}

/* Whether an index may depend on what a tensor holds. */
static bool is_loaded(const Value *value, int depth) {
    bool loaded = defined_by(value, OP_LOAD) || !depth;
    for (int i = 0; !loaded && value->op && i < value->op->operands.count; i++)
        loaded = is_loaded(operand(value->op, i), depth - 1);
    return loaded;
}

static bool is_loaded_by_codes(const Op *load) {
    for (int a = 0; a < load->tensor->rank; a++)
        if (is_loaded(operand(load, a), INDEX_DEPTH) &&
            __builtin_popcount(long_axes(operand(load, a))) > 1)
            return true;
    return false;
}

/* Whether it has many rows, and the copy engine can bring every factor to a matrix unit as it is.
 * It cannot if the factor is looked up by a code. With many rows of 8-bit floats a group is always
 * faster. */
static bool suits_groups(const Plan *plan, const PackedProgram *program) {
    int64_t rows = most_rows(plan, program);
    bool multiplies = false;
    if (rows > FEW_ROWS && !has_wide_rows(program->loops.items[0]))
        return true;
    EACH_OP(op, program->op->regions[0]) {
        for (int side = 0; op->code == OP_MMA && side < 2; side++) {
            int depth;
            const Value *factor =
                factor_source(fastest_unit(plan->target->gpu, op), op, side, &depth);
            if (rows > VERY_MANY_ROWS && defined_by(factor, OP_CONVERT) &&
                is_narrow_float(factor->type) && is_byte_float(operand(factor->op, 0)->type))
                factor = behind_views(operand(factor->op, 0), NULL);
            if (!defined_by(factor, OP_LOAD) || !has_aligned_rows(plan, factor->op->tensor) ||
                (is_float(factor->type) && is_loaded_by_codes(factor->op)))
                return false;
        }
        multiplies |= op->code == OP_MMA;
    }
    return multiplies && rows > FEW_ROWS;
}

static bool has_one_row(const Plan *plan, const PackedProgram *program) {
    const Span *rows = program->row_axis.span;
    return rows ? plan->spans[rows->id].most == 1 && plan->spans[rows->id].size <= 1
                : program->row_axis.length == 1;
}

/* Whether each column's codes follow one another, in enough rounds for the threads of a quad, and a
 * stage can hold that many. */
static bool suits_own_rounds(const Plan *plan, const PackedProgram *program) {
    enum { LARGEST_STAGE_BITS = 8 * 32 * 1024 };
    int64_t columns = larger(plan->spans[program->column_span->id].size, 2L * QUADS);
    for (int i = 0; i < program->loops.count; i++) {
        const PackedLoop *loop = program->loops.items[i];
        const Stream *codes = widest_stream(loop);
        if (codes->crossed || loop->most_rounds < QUAD ||
            column_bits(codes) * QUAD > LARGEST_STAGE_BITS / columns)
            return false;
    }
    return true;
}

/* Whether its columns are aligned rows of floats. */
static bool suits_lanes(const Plan *plan, const PackedProgram *program) {
    bool suits = true;
    for (int i = 0; i < program->loops.count; i++) {
        const PackedLoop *loop = program->loops.items[i];
        for (const Stream *stream = loop->streams.items;
             stream < loop->streams.items + loop->streams.count; stream++)
            suits = suits && loop->row_parts == MOST_PARTS && is_float(stream->tensor->type) &&
                    has_aligned_rows(plan, stream->tensor) &&
                    stream->round_axis == unit_axis(plan, stream->tensor);
    }
    return suits;
}

/* Whether it loads integers along two axes, as codes are, and not just a list of indexes. */
static bool loads_codes(const Op *program) {
    EACH_OP(op, program->regions[0]) {
        uint32_t axes = 0;
        for (int a = 0; op->code == OP_LOAD && is_integer(op->tensor->type) && a < op->tensor->rank;
             a++)
            axes |= long_axes(operand(op, a));
        if (__builtin_popcount(axes) > 1)
            return true;
    }
    return false;
}

bool find_packed_program(const Plan *plan, const Op *op, PackedProgram *program) {
    *program = (PackedProgram){0};
    const char *obstacle = NULL; /* with the longest span for the columns */
    int64_t longest = 0;
    for (int i = op->counters.count - 1; i >= 0; i--) {
        PackedProgram found = {op, .column_span = op->counters.items[i].span, .quad_rounds = 1};
        if (!found.column_span)
            continue;
        if (try_columns(plan, &found) && streams_weights(&found) &&
            (!program->op || has_better_columns(plan, &found, program)))
            *program = found;
        obstacle = plan->spans[found.column_span->id].count > longest ? found.obstacle : obstacle;
        longest = larger(longest, plan->spans[found.column_span->id].count);
    }
    if (!program->op && loads_codes(op))
        program->obstacle = obstacle;
    if (!program->op || suits_groups(plan, program))
        return false;
    if (!has_one_row(plan, program))
        return true;
    PackedProgram plain = {op, .column_span = program->column_span, .by_lanes = true,
                           .quad_rounds = 1};
    PackedProgram own = {op, .column_span = program->column_span, .quad_rounds = QUAD};
    if (suits_lanes(plan, program) && try_columns(plan, &plain))
        *program = plain;
    else if (suits_own_rounds(plan, program) && try_columns(plan, &own))
        *program = own;
    return true;
}
