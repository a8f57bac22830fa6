/* On a CPU, arithmetic on widened pixels is done in the narrowest type that is proved to hold it,
 * so that a vector has more lanes:
 *
 *     (i32(a) + i32(b)) // 2           to          i32((i16(a) + i16(b)) // 2)
 */
#include "analysis/analysis.h"
#include "base/integer.h"
#include "prep/rewrite.h"
#include "schedule/rewrites.h"

typedef struct {
    Analysis *analysis;
    ElementType *types; /* by Op.id: the type to compute in, where that is narrower */
    bool *narrowed;     /* by Op.id */
    int counted;        /* operations below this id */
} Narrowing;

static bool has_narrow_form(const Op *op) {
    Opcode code = op->code;
    Bits count;
    if (code == OP_SHIFT_LEFT || code == OP_SHIFT_RIGHT)
        return is_constant(operand(op, 1), &count) && count < 16;
    return is_sum(op) || is_bitwise(code) || opcode_has(code, COMPARES) || code == OP_MULTIPLY ||
           code == OP_FLOOR_DIVIDE || code == OP_MODULO || code == OP_NEGATE || code == OP_ABS ||
           code == OP_MINIMUM || code == OP_MAXIMUM || code == OP_SELECT;
}

/* Whether a tile has been widened, or will be once its operation is narrowed. Indexes are not. */
static bool is_widened(const Narrowing *narrowing, const Value *value) {
    const Op *op = behind_views(value, NULL)->op;
    if (!op || is_scalar(result_of(op)) || !is_integer(value->type))
        return false;
    return narrowing->narrowed[op->id] ||
           (op->code == OP_CONVERT && !is_float(operand(op, 0)->type) &&
            element_bytes(operand(op, 0)->type) <= 2);
}

static Interval widen_range(Narrowing *narrowing, Interval range, const Value *value) {
    if (value->type == TYPE_BOOL)
        return range;
    Interval own = range_of(narrowing->analysis, value);
    return (Interval){smaller(range.low, own.low), larger(range.high, own.high)};
}

static void judge(Narrowing *narrowing, const Op *op) {
    if (!has_narrow_form(op))
        return;
    bool widened = false;
    for (int i = 0; i < op->operands.count; i++)
        widened |= is_widened(narrowing, operand(op, i));
    ElementType type = operand(op, op->operands.count - 1)->type;
    if (!widened || type == TYPE_U64)
        return;
    Interval range = widen_range(narrowing, (Interval){0, 0}, result_of(op));
    for (int i = 0; i < op->operands.count; i++)
        range = widen_range(narrowing, range, operand(op, i));
    ElementType narrow = range.low >= 0 && range.high <= UINT16_MAX          ? TYPE_U16
                         : range.low >= INT16_MIN && range.high <= INT16_MAX ? TYPE_I16
                         : range.low >= INT32_MIN && range.high <= INT32_MAX ? TYPE_I32
                                                                             : type;
    narrowing->types[op->id] = narrow;
    narrowing->narrowed[op->id] = element_bytes(narrow) < element_bytes(type);
}

/* Whether it finds any. Products have instructions of their own for narrow integers. */
static bool find_narrowing(const Scheduler *scheduler, const Op *program, Narrowing *narrowing) {
    Context *context = scheduler->builder.context;
    const Function *function = scheduler->builder.function;
    bool loads_narrow = false, found = false;
    EACH_OP(op, program->regions[0]) {
        if (op->code == OP_MMA)
            return false;
        loads_narrow |= op->code == OP_LOAD && !is_scalar(result_of(op)) &&
                        !is_float(op->tensor->type) && element_bytes(op->tensor->type) <= 2;
    }
    if (!loads_narrow)
        return false;
    *narrowing = (Narrowing){analyse(context, function, scheduler->facts),
                             NEW_ARRAY(context, ElementType, function->op_count),
                             NEW_ARRAY(context, bool, function->op_count), function->op_count};
    EACH_OP(op, program->regions[0]) {
        judge(narrowing, op);
        found |= narrowing->narrowed[op->id];
    }
    return found;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with integers as narrow as their ranges allow"};
    offered[1] = (Alternative){.description = "with them as wide as their types"};
    return !scheduler->target->gpu && find_narrowing(scheduler, program, &(Narrowing){0});
}

static bool narrow_op(Rewriter *rewriter, Op *op) {
    const Narrowing *narrowing = rewriter->state;
    if (op->id >= narrowing->counted || !narrowing->narrowed[op->id])
        return false;
    Builder *builder = &rewriter->builder;
    const Value *result = result_of(op);
    ElementType type = narrowing->types[op->id];
    Value *operands[3];
    for (int i = 0; i < op->operands.count; i++)
        operands[i] = operand(op, i)->type == TYPE_BOOL
                          ? operand(op, i)
                          : build_convert(builder, operand(op, i), type);
    Value *narrow = build_value(builder, op->code, result->type == TYPE_BOOL ? TYPE_BOOL : type,
                                &result->shape, op->operands.count, operands);
    return replace_op(rewriter, op, build_convert(builder, narrow, result->type));
}

static void apply(Scheduler *scheduler, Op *program) {
    Narrowing narrowing;
    if (find_narrowing(scheduler, program, &narrowing))
        rewrite(scheduler->builder.context, scheduler->builder.function, narrow_op, NULL,
                &narrowing);
}

const Rewrite narrow_integers = {
    .name = "narrow-integers", .for_speed = true, .offer = offer, .apply = apply};
