/* Short rows that follow one another in every tensor are best stored as one long row. The launch
 * then runs past the end of the first row, so all that depends on the column must be an address. */
#include "plan/worker/candidate.h"

#include "base/integer.h"

enum { LONGEST_JOINED_ROW = 256 };

static bool is_computed_in_place(const Candidate *candidate, const Value *value) {
    return value->op && candidate->program->tiles[value->id].storage != TILE_STORED;
}

static bool is_sum_of_iotas(const Candidate *candidate, const Value *index, int depth) {
    if (is_scalar(index))
        return true;
    if (!depth || !is_computed_in_place(candidate, index))
        return false;
    const Op *op = index->op;
    bool sum = op->code == OP_IOTA || op->code == OP_ADD || op->code == OP_VIEW;
    for (int i = 0; sum && i < op->operands.count; i++)
        sum = is_sum_of_iotas(candidate, operand(op, i), depth - 1);
    return sum;
}

enum { DEPTH = 6 };

static bool has_plain_rows(const Candidate *candidate, const Op *access) {
    Analysis *analysis = candidate->plan->analysis;
    int columns = accessed_shape(access)->rank - 1;
    int64_t step;
    for (int a = 0; a < access->tensor->rank; a++) {
        const Value *index = index_operand(access, a);
        if (!is_sum_of_iotas(candidate, index, DEPTH) || !index_in_bounds(analysis, access, a))
            return false;
        for (int axis = 0; axis < columns; axis++)
            if (!slope_along(analysis, index, axis, &step))
                return false;
    }
    Axis row = accessed_shape(access)->axes[columns];
    if (!row.span && columns && memory_step(candidate->plan, access, columns - 1, &step) &&
        step != row.length)
        return false;
    return access_class(candidate->plan, access, columns) == ACCESS_CONTIGUOUS;
}

/* Adds the loads behind a tile to `join`, and leaves out the axes that a broadcast varies along. */
static bool can_join(Candidate *candidate, const Value *value, Join *join) {
    if (is_scalar(value) || candidate->visits[value->id] == candidate->visit)
        return true;
    candidate->visits[value->id] = candidate->visit;
    if (!is_computed_in_place(candidate, value))
        return false;
    const Op *op = value->op;
    if (op->code == OP_LOAD) {
        PUSH(candidate->plan->context, join->accesses, op);
        return has_plain_rows(candidate, op);
    }
    bool can = op->code == OP_VIEW || opcode_has(op->code, ELEMENTWISE);
    for (int a = 0; op->code == OP_VIEW && a < operand(op, 0)->shape.rank; a++)
        join->first = (int)larger(join->first, op->axes[a] + 1);
    for (int i = 0; can && op->code != OP_VIEW && i < op->operands.count; i++)
        can = can_join(candidate, operand(op, i), join);
    return can;
}

static bool has_ragged_short_rows(const Candidate *candidate, const Shape *shape) {
    int64_t limit = limit_of(candidate, shape, shape->rank - 1);
    return limit <= LONGEST_JOINED_ROW &&
           (shape->axes[shape->rank - 1].span || limit % candidate->program->lanes != 0);
}

Join plan_join(Candidate *candidate, const Op *store, Nest nest) {
    const Shape *shape = accessed_shape(store);
    int columns = shape->rank - 1;
    Join join = {0};
    bool suits = columns > 0 && nest.axis == columns && nest.source == columns &&
                 (!nest.unrolled || shape->axes[columns].span) &&
                 tile_elements(candidate->plan, shape) > limit_of(candidate, shape, columns) &&
                 has_ragged_short_rows(candidate, shape) && has_plain_rows(candidate, store);
    candidate->visit++;
    if (!suits || !can_join(candidate, operand(store, 0), &join) || join.first >= columns)
        return (Join){0};
    PUSH(candidate->plan->context, join.accesses, store);
    return join;
}

/* A convolution's filter has rows of a few taps, which would fill little of a transposed block. */
Join plan_transposed_join(Candidate *candidate, const Value *value, int axis) {
    const Shape *shape = &value->shape;
    Analysis *analysis = candidate->plan->analysis;
    int columns = shape->rank - 1;
    Join join = {.first = axis + 1};
    if (!defined_by(value, OP_LOAD) || join.first >= columns || shape->axes[columns].span ||
        !has_ragged_short_rows(candidate, shape) ||
        access_class(candidate->plan, value->op, columns) != ACCESS_CONTIGUOUS)
        return (Join){0};
    for (int a = 0; a < value->op->tensor->rank; a++) {
        const Value *index = index_operand(value->op, a);
        uint32_t varying = varying_axes(analysis, index) >> join.first;
        int64_t slope;
        if (!is_sum_of_iotas(candidate, index, DEPTH) ||
            (varying &&
             (varying & (varying - 1) || !index_in_bounds(analysis, value->op, a) ||
              !slope_along(analysis, index, join.first + __builtin_ctz(varying), &slope))))
            return (Join){0};
    }
    PUSH(candidate->plan->context, join.accesses, value->op);
    return join;
}
