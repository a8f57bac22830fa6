/* Moves the bounds checks that only the sizes decide out of a parallel loop, to the launch:
 *
 *     for m in parallel(tiles(M)):              if 64 <= N:
 *         Y[m, :] = X[m, 32:64]         to          for m in parallel(tiles(M)): ...
 *
 * The guard is the branch's condition, so the branch is always taken. It is there for the analysis,
 * which drops a check only if it can prove it from the condition. So the estimates in this file
 * need not be bounds. */
#include "analysis/analysis.h"
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/whole_tiles.h"

#include <math.h>

enum { MOST_SIZES = 8, MOST_VALUES = 40, MOST_CONDITIONS = 8 };
#define LARGEST_FACTOR 65536.0 /* keeps a guard exact, for sizes that are `small` */

/* A dimension of the kernel, divided by a constant and rounded down. */
typedef struct {
    int64_t dimension, divisor;
    double factor;
} Size;

/* A constant plus multiples of sizes. */
typedef struct {
    double constant;
    Size sizes[MOST_SIZES];
    int count;
} Linear;
typedef LIST(Linear) Conditions; /* each is at least 0 */

/* Its place in the sum, or the sum's count. */
static int find_size(const Linear *sum, Size size) {
    int i = 0;
    while (i < sum->count &&
           (sum->sizes[i].dimension != size.dimension || sum->sizes[i].divisor != size.divisor))
        i++;
    return i;
}

static bool add_size(const Function *function, Linear *sum, Size size) {
    int64_t pinned = function->instance.pinned[size.dimension];
    int place = find_size(sum, size);
    if (size.divisor < 1 || size.divisor >= SMALL_LIMIT || place == MOST_SIZES)
        return false;
    if (pinned != UNKNOWN_SIZE)
        sum->constant += size.factor * (double)(int64_t)(pinned / size.divisor);
    else if (place == sum->count)
        sum->sizes[sum->count++] = size;
    else if ((sum->sizes[place].factor += size.factor) == 0)
        sum->sizes[place] = sum->sizes[--sum->count];
    return true;
}

static bool is_known_extent(const Function *function, const Extent *extent, int64_t *value) {
    *value = extent->value;
    if (extent->kind != EXTENT_PARAMETER)
        return extent->kind == EXTENT_LITERAL;
    if (function->signature->parameters[extent->value].kind != PARAMETER_CONSTANT)
        return false;
    Number number = function->instance.constants[extent->value];
    *value = (int64_t)number.bits;
    return number.type == TYPE_I64;
}

static bool add_extent(const Function *function, Linear *sum, const Extent *extent, double times) {
    int64_t known;
    if (is_known_extent(function, extent, &known)) {
        sum->constant += times * (double)known;
        return true;
    }
    if (extent->kind == EXTENT_DIMENSION)
        return add_size(function, sum, (Size){extent->value, 1, times});
    if (extent->kind == EXTENT_PARAMETER || extent->kind == EXTENT_ANY)
        return false;
    Opcode code = extent_opcode(extent->kind);
    if (code == OP_ADD || code == OP_SUBTRACT)
        return add_extent(function, sum, extent->left, times) &&
               add_extent(function, sum, extent->right, code == OP_ADD ? times : -times);
    const Extent *sides[] = {extent->left, extent->right};
    for (int side = 0; side < 2 && code == OP_MULTIPLY; side++)
        if (is_known_extent(function, sides[side], &known))
            return add_extent(function, sum, sides[!side], times * (double)known);
    return code == OP_FLOOR_DIVIDE && extent->left->kind == EXTENT_DIMENSION &&
           is_known_extent(function, extent->right, &known) &&
           add_size(function, sum, (Size){extent->left->value, known, times});
}

/* Adds the least that `times` the value can be. A span's counter stands for all of its indexes. */
static bool add_least(const Function *function, Linear *sum, const Value *value, double times,
                      int *budget) {
    const Op *op = value->op;
    if (--*budget < 0 || value->type != TYPE_I64)
        return false;
    if (!op) {
        const Op *loop = value->region->owner;
        if (value->index >= loop->counters.count || loop->counters.items[value->index].step != 1)
            return false;
        sum->constant -= times < 0 ? times : 0;
        return add_least(function, sum, operand(loop, 2 * value->index + (times < 0)), times,
                         budget);
    }
    if (op->code == OP_CONSTANT)
        sum->constant += times * (double)(int64_t)op->bits;
    if (op->code == OP_IOTA && times < 0 && !value->shape.axes[0].span)
        sum->constant += times * (double)(value->shape.axes[0].length - 1);
    if (op->code == OP_DIMENSION)
        return add_size(function, sum, (Size){op->index, 1, times});
    if (op->code == OP_VIEW)
        return add_least(function, sum, operand(op, 0), times, budget);
    if (is_sum(op))
        return add_least(function, sum, operand(op, 0), times, budget) &&
               add_least(function, sum, operand(op, 1), op->code == OP_ADD ? times : -times,
                         budget);
    Bits factor;
    for (int side = 0; side < 2 && op->code == OP_MULTIPLY; side++)
        if (is_constant(operand(op, side), &factor))
            return add_least(function, sum, operand(op, !side), times * (double)(int64_t)factor,
                             budget);
    if (op->code == OP_FLOOR_DIVIDE && defined_by(operand(op, 0), OP_DIMENSION) &&
        is_constant(operand(op, 1), &factor))
        return add_size(function, sum, (Size){operand(op, 0)->op->index, (int64_t)factor, times});
    int64_t divisor =
        op->code == OP_FLOOR_DIVIDE || op->code == OP_SHIFT_RIGHT ? divisor_of(op) : 0;
    if (divisor && !(divisor & (divisor - 1))) { /* so that the share is exact */
        double share = times / (double)divisor;
        sum->constant -= times > 0 ? times - share : 0;
        return add_least(function, sum, operand(op, 0), share, budget);
    }
    return op->code == OP_CONSTANT || op->code == OP_IOTA;
}

static bool is_whole(const Linear *sum) {
    bool whole = sum->constant == floor(sum->constant);
    for (int i = 0; i < sum->count; i++)
        whole &= sum->sizes[i].factor == floor(sum->sizes[i].factor);
    return whole;
}

/* For a lower bound on an integer: a sum of whole numbers that is at least 0 if that is above -1.
 */
static Linear without_fractions(Linear bound) {
    bound.constant += 1;
    for (int doublings = 0; doublings < MOST_VALUES && !is_whole(&bound); doublings++) {
        bound.constant *= 2;
        for (int i = 0; i < bound.count; i++)
            bound.sizes[i].factor *= 2;
    }
    bound.constant -= 1;
    return bound;
}

/* Whether it is at least 0 for some sizes, and for others not. */
static bool sizes_decide(const Linear *room) {
    bool rises = false, falls = false;
    for (int i = 0; i < room->count; i++) {
        if (fabs(room->sizes[i].factor) > LARGEST_FACTOR)
            return false;
        rises |= room->sizes[i].factor > 0;
        falls |= room->sizes[i].factor < 0;
    }
    return fabs(room->constant) < SMALL_LIMIT && (room->constant < 0 ? rises : falls);
}

static bool is_never_negative(const Linear *bound) {
    for (int i = 0; i < bound->count; i++)
        if (bound->sizes[i].factor < 0)
            return false;
    return bound->constant > -1;
}

/* How far the index stays below the end of the axis, if only the sizes decide that it is inside. */
static bool find_room(const Function *function, const Op *access, int axis, Linear *room) {
    const Value *index = index_operand(access, axis);
    const Parameter *parameter = &function->signature->parameters[access->tensor->parameter];
    Linear least = {0};
    *room = (Linear){.constant = -1};
    if (!add_least(function, &least, index, 1, &(int){MOST_VALUES}) || !is_never_negative(&least) ||
        !add_extent(function, room, parameter->extents[axis], 1) ||
        !add_least(function, room, index, -1, &(int){MOST_VALUES}))
        return false;
    *room = without_fractions(*room);
    return is_whole(room) && sizes_decide(room);
}

static bool same_sizes(const Linear *a, const Linear *b) {
    for (int i = 0; i < a->count; i++) {
        int place = find_size(b, a->sizes[i]);
        if (place == b->count || b->sizes[place].factor != a->sizes[i].factor)
            return false;
    }
    return a->count == b->count;
}

static void add_condition(Context *context, Conditions *conditions, Linear room) {
    for (int i = 0; i < conditions->count; i++) {
        Linear *known = &conditions->items[i];
        if (same_sizes(known, &room)) {
            known->constant = fmin(known->constant, room.constant);
            return;
        }
    }
    if (conditions->count < MOST_CONDITIONS)
        PUSH(context, *conditions, room);
}

static Conditions find_conditions(const Scheduler *scheduler, const Op *program) {
    Context *context = scheduler->builder.context;
    const Function *function = scheduler->builder.function;
    const Region *body = program->regions[0];
    Conditions conditions = {0};
    Analysis *analysis = NULL;
    for (const Op *op = body->first; op && scheduler->facts->small; op = walk_next(body, op)) {
        if (!opcode_has(op->code, READS_MEMORY | WRITES_MEMORY) || op->tensor->parameter < 0 ||
            !accessed_shape(op)->rank)
            continue;
        for (int axis = 0; axis < op->tensor->rank; axis++) {
            Linear room;
            if (!find_room(function, op, axis, &room))
                continue;
            analysis = analysis ? analysis : analyse(context, function, scheduler->facts);
            if (!index_in_bounds(analysis, op, axis))
                add_condition(context, &conditions, room);
        }
    }
    return conditions;
}

/* The terms of one sign, made positive. */
static const Formula *side_formula(const Scheduler *scheduler, const Linear *sum, double sign) {
    Context *context = scheduler->builder.context;
    const Formula *side = formula_number(context, fmax(sign * sum->constant + (sign > 0), 0));
    for (int i = 0; i < sum->count; i++) {
        Size size = sum->sizes[i];
        if (sign * size.factor <= 0)
            continue;
        const Formula *term = dimension_formula(&scheduler->typical, (int)size.dimension);
        if (size.divisor > 1)
            term = formula_with(context, FORMULA_DIVIDE_DOWN, term, (double)size.divisor);
        side = formula_of(context, FORMULA_ADD,
                          formula_with(context, FORMULA_MULTIPLY, term, sign * size.factor), side);
    }
    return sign < 0 && sum->constant < 0 ? formula_with(context, FORMULA_ADD, side, -1) : side;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Conditions conditions = find_conditions(scheduler, program);
    const Formula *guard = NULL;
    for (int i = 0; i < conditions.count; i++) {
        const Formula *holds =
            formula_of(context, FORMULA_LESS, side_formula(scheduler, &conditions.items[i], -1),
                       side_formula(scheduler, &conditions.items[i], 1));
        guard = guard ? formula_of(context, FORMULA_MINIMUM, guard, holds) : holds;
    }
    offered[0] = (Alternative){.description = "without the bounds checks that the sizes settle",
                               .guard = guard};
    offered[1] = (Alternative){.description = "with those checks"};
    return guard;
}

static Value *build_linear(Builder *builder, const Linear *sum) {
    Value *value = build_integer(builder, (int64_t)sum->constant);
    for (int i = 0; i < sum->count; i++) {
        Value *size = build_value(builder, OP_DIMENSION, TYPE_I64, NULL, 0, NULL);
        size->op->index = (int)sum->sizes[i].dimension;
        if (sum->sizes[i].divisor > 1)
            size = build_binary(builder, OP_FLOOR_DIVIDE, size,
                                build_integer(builder, sum->sizes[i].divisor));
        Value *factor = build_integer(builder, (int64_t)sum->sizes[i].factor);
        value =
            build_binary(builder, OP_ADD, value, build_binary(builder, OP_MULTIPLY, size, factor));
    }
    return value;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Conditions conditions = find_conditions(scheduler, program);
    for (int i = 0; i < conditions.count; i++) {
        Value *room = build_linear(builder, &conditions.items[i]);
        Op *branch = build_branch(
            builder, build_binary(builder, OP_LESS_EQUAL, build_integer(builder, 0), room));
        remove_op(program);
        stand_before(builder, branch->regions[0]->last);
        insert_op(builder, program);
        stand_before(builder, program);
    }
}

const Rewrite hoist_checks = {
    .name = "hoist-checks", .for_speed = true, .offer = offer, .apply = apply};
