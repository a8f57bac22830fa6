/* Each comparison is solved for the loop's index, with the extremes of whatever else it has. */
#include "schedule/mask_reach.h"

#include "prep/rewrite.h"
#include "schedule/whole_tiles.h"

enum { MOST_VALUES = 2000 };

static const int64_t moderate = INT64_C(1) << 50;
static const Reach everywhere = {0};

typedef struct {
    Builder *builder;
    Analysis *analysis;
    const Op *loop;
    const Span *span; /* whose indexes are solved for; NULL for the counter */
    int budget;
    bool loose; /* the reach may hold indexes at which nothing is wanted */
} Solver;

static Reach give_up(Solver *solver) {
    solver->loose = true;
    return everywhere;
}

/* Whether no sum of MOST_VALUES such values wraps. */
static bool is_moderate(const Solver *solver, const Value *value) {
    Interval range = range_of(solver->analysis, value);
    return value->type == TYPE_I64 && range.low >= -moderate && range.high <= moderate;
}

static bool is_in_loop(const Solver *solver, const Value *value) {
    return defined_within(value, solver->loop->regions[0]);
}

static bool is_index(const Solver *solver, const Value *value) {
    const Value *counter = solver->loop->regions[0]->arguments.items[0];
    if (!solver->span)
        return value == counter;
    for (int side = 0; side < 2 && defined_by(value, OP_ADD); side++)
        if (operand(value->op, side) == counter && defined_by(operand(value->op, !side), OP_IOTA))
            return value->shape.axes[0].span == solver->span;
    return false;
}

/* The positive constant that an operation multiplies or divides by, rounding down; else 0. */
static int64_t scale_of(const Op *op) {
    Bits bits;
    if (op->code == OP_FLOOR_DIVIDE || op->code == OP_SHIFT_RIGHT)
        return divisor_of(op);
    return op->code == OP_MULTIPLY && is_constant(operand(op, 1), &bits) && (int64_t)bits > 0
               ? (int64_t)bits
               : 0;
}

static Value *combine(const Solver *solver, Opcode code, Value *a, Value *b) {
    return a && b ? build_binary(solver->builder, code, a, b) : NULL;
}

static Value *with(const Solver *solver, Opcode code, Value *a, int64_t b) {
    return combine(solver, code, a, build_integer(solver->builder, b));
}

static Reach sum_of(const Solver *solver, Reach a, Reach b) {
    return (Reach){combine(solver, OP_ADD, a.first, b.first),
                   combine(solver, OP_ADD, a.last, b.last)};
}

static Reach difference_of(const Solver *solver, Reach a, Reach b) {
    return (Reach){combine(solver, OP_SUBTRACT, a.first, b.last),
                   combine(solver, OP_SUBTRACT, a.last, b.first)};
}

static Reach hull_of(const Solver *solver, Reach a, Reach b) {
    return (Reach){combine(solver, OP_MINIMUM, a.first, b.first),
                   combine(solver, OP_MAXIMUM, a.last, b.last)};
}

static Value *tighter(const Solver *solver, Opcode code, Value *a, Value *b) {
    return !a ? b : !b ? a : combine(solver, code, a, b);
}

static Reach intersection_of(const Solver *solver, Reach a, Reach b) {
    return (Reach){tighter(solver, OP_MAXIMUM, a.first, b.first),
                   tighter(solver, OP_MINIMUM, a.last, b.last)};
}

/* Of the elements of an i64 that the loop does not change. */
static Reach extremes_of(Solver *solver, Value *value) {
    const Op *op = value->op;
    if (is_scalar(value) && !is_in_loop(solver, value))
        return (Reach){value, value};
    if (!op || --solver->budget < 0)
        return everywhere;
    if (op->code == OP_VIEW)
        return extremes_of(solver, operand(op, 0));
    if (op->code == OP_LENGTH && !solver->span && op->span->loop == solver->loop && !op->span->size)
        return (Reach){build_integer(solver->builder, 1), build_integer(solver->builder, 1)};
    if (op->code == OP_IOTA && !is_in_loop(solver, value))
        return (Reach){
            build_integer(solver->builder, 0),
            with(solver, OP_SUBTRACT, build_length(solver->builder, value->shape.axes[0]), 1)};
    bool extreme = op->code == OP_MINIMUM || op->code == OP_MAXIMUM;
    if (!(is_sum(op) || extreme || scale_of(op)) || !is_moderate(solver, value))
        return everywhere;
    Reach a = extremes_of(solver, operand(op, 0)), b = extremes_of(solver, operand(op, 1));
    if (op->code == OP_SUBTRACT)
        return difference_of(solver, a, b);
    return (Reach){combine(solver, op->code, a.first, b.first),
                   combine(solver, op->code, a.last, b.last)};
}

/* The same bounds on a moderate value, but at most 1 outside its range. */
static Reach clamped(const Solver *solver, const Value *value, Reach reach) {
    Interval range = range_of(solver->analysis, value);
    Value **bounds[] = {&reach.first, &reach.last};
    for (int i = 0; i < COUNT_OF(bounds); i++)
        *bounds[i] = with(solver, OP_MAXIMUM, with(solver, OP_MINIMUM, *bounds[i], range.high + 1),
                          range.low - 1);
    return reach;
}

/* Where some element of `value` may lie within `reach`. */
static Reach solve(Solver *solver, const Value *value, Reach reach) {
    const Op *op = value->op;
    if (--solver->budget < 0 || !is_in_loop(solver, value) || !is_moderate(solver, value))
        return give_up(solver);
    if (is_index(solver, value))
        return reach;
    if (!op)
        return give_up(solver);
    if (op->code == OP_VIEW)
        return solve(solver, operand(op, 0), reach);
    if (op->code == OP_ABS) {
        solver->loose |= reach.first != NULL;
        Value *least = combine(solver, OP_SUBTRACT, build_integer(solver->builder, 0), reach.last);
        return solve(solver, operand(op, 0), (Reach){least, reach.last});
    }
    int64_t scale = scale_of(op);
    if (scale && op->code == OP_MULTIPLY)
        return solve(solver, operand(op, 0),
                     (Reach){with(solver, OP_CEIL_DIVIDE, reach.first, scale),
                             with(solver, OP_FLOOR_DIVIDE, reach.last, scale)});
    if (scale && scale <= moderate) {
        reach = clamped(solver, value, reach);
        Value *last = with(solver, OP_MULTIPLY, reach.last, scale);
        return solve(solver, operand(op, 0),
                     (Reach){with(solver, OP_MULTIPLY, reach.first, scale),
                             with(solver, OP_ADD, last, scale - 1)});
    }
    for (int side = 0; side < 2 && is_sum(op); side++) {
        Reach other = extremes_of(solver, operand(op, !side));
        if (other.first && is_moderate(solver, operand(op, !side)))
            return solve(solver, operand(op, side),
                         op->code == OP_ADD ? difference_of(solver, reach, other)
                         : side == 0        ? sum_of(solver, reach, other)
                                            : difference_of(solver, other, reach));
    }
    return give_up(solver);
}

static Reach reach_of_comparison(Solver *solver, const Op *op, bool wanted) {
    for (int side = 0; side < 2 && operand(op, 0)->type == TYPE_I64; side++) {
        const Value *moving = operand(op, side);
        Reach other = extremes_of(solver, operand(op, !side));
        if (!other.first || !is_moderate(solver, moving))
            continue;
        if (!is_moderate(solver, operand(op, !side)))
            other = clamped(solver, moving, other);
        if (op->code == OP_EQUAL || op->code == OP_NOT_EQUAL)
            return wanted == (op->code == OP_EQUAL) ? solve(solver, moving, other)
                                                    : give_up(solver);
        bool below = wanted == (side == 0), strictly = wanted == (op->code == OP_LESS);
        return solve(solver, moving,
                     below ? (Reach){NULL, with(solver, OP_SUBTRACT, other.last, strictly)}
                           : (Reach){with(solver, OP_ADD, other.first, strictly), NULL});
    }
    return give_up(solver);
}

static Reach reach_of(Solver *solver, const Value *mask, bool wanted) {
    const Op *op = mask->op;
    if (!op || --solver->budget < 0 || !is_in_loop(solver, mask))
        return give_up(solver);
    if (op->code == OP_VIEW || op->code == OP_NOT)
        return reach_of(solver, operand(op, 0), wanted == (op->code == OP_VIEW));
    if (op->code != OP_AND && op->code != OP_OR)
        return opcode_has(op->code, COMPARES) ? reach_of_comparison(solver, op, wanted)
                                              : give_up(solver);
    Reach a = reach_of(solver, operand(op, 0), wanted);
    Reach b = reach_of(solver, operand(op, 1), wanted);
    if (wanted == (op->code == OP_AND))
        return intersection_of(solver, a, b);
    solver->loose = true;
    return hull_of(solver, a, b);
}

Reach build_reach(Builder *builder, Analysis *analysis, const Op *loop, const Value *mask,
                  bool wanted) {
    Solver solver = {builder, analysis, loop, loop->counters.items[0].span, .budget = MOST_VALUES};
    return reach_of(&solver, mask, wanted);
}

Reach build_exact_reach(Builder *builder, Analysis *analysis, const Op *loop,
                        const Value *condition, bool wanted) {
    Solver solver = {builder, analysis, loop, .budget = MOST_VALUES};
    Reach reach = reach_of(&solver, condition, wanted);
    return solver.loose ? everywhere : reach;
}

Builder builder_aside(const Builder *builder) {
    Context *context = builder->context;
    return (Builder){context, duplicate(context, builder->function, 1, sizeof(Function)),
                     .region = NEW(context, Region)};
}

Value *build_on_grid(Builder *builder, Value *start, Value *index, Opcode rounding, int64_t step) {
    Value *size = build_integer(builder, step);
    Value *distance =
        build_binary(builder, OP_MAXIMUM, build_binary(builder, OP_SUBTRACT, index, start),
                     build_integer(builder, 0));
    Value *steps = build_binary(builder, rounding, distance, size);
    return build_binary(builder, OP_ADD, start, build_binary(builder, OP_MULTIPLY, steps, size));
}
