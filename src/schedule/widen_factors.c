/* Converts the factors of a product of 8-bit floats that no matrix unit takes to a type that one
 * does, and that holds all their values, so every term is what it was. A CPU without such a unit
 * gets them in the type of the sums: its planner then weighs converting each once against doing so
 * at every use. */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/units.h"

/* As in `f32(a) @ f32(b)`, which asks for exact sums. A 16-bit type that holds both gives those
 * too; but not of two different 8-bit types, which would be taken for their plain product. */
static bool find_type_between(const Op *op, ElementType *type) {
    const Value *a = behind_views(operand(op, 0), NULL), *b = behind_views(operand(op, 1), NULL);
    if (a->type != TYPE_F32 || !defined_by(a, OP_CONVERT) || !defined_by(b, OP_CONVERT))
        return false;
    ElementType left = operand(a->op, 0)->type, right = operand(b->op, 0)->type;
    *type = left == TYPE_BF16 || right == TYPE_BF16 ? TYPE_BF16 : TYPE_F16;
    return is_narrow_float(left) && is_narrow_float(right) && holds_all_of(*type, left) &&
           holds_all_of(*type, right) &&
           !(is_byte_float(left) && is_byte_float(right) && left != right);
}

static bool find_wider_type(const Scheduler *scheduler, const Op *op, ElementType *type) {
    const Gpu *gpu = scheduler->target->gpu;
    if (!is_matrix_product(op))
        return false;
    if (gpu && gpu->units.count && !scheduler->options->precise && find_type_between(op, type))
        return true;
    if (!is_byte_float(operand(op, 0)->type) || fastest_unit(gpu, op))
        return false;
    const Cpu *cpu = &scheduler->target->cpu;
    bool by_amx = cpu->amx.count && expected_rows(scheduler, &result_of(op)->shape) > 1;
    MatrixUnits units = gpu ? gpu->units : by_amx ? cpu->amx : cpu->units;
    for (int i = 0; i < units.count && !scheduler->options->precise; i++) {
        *type = units.items[i].left;
        if (units.items[i].sum == result_of(op)->type && holds_all_of(*type, operand(op, 0)->type))
            return true;
    }
    *type = result_of(op)->type;
    return !gpu;
}

static bool offer(const Scheduler *scheduler, const Op *loop, Alternative offered[2]) {
    EACH_OP(op, loop->regions[0]) {
        ElementType type;
        if (!find_wider_type(scheduler, op, &type))
            continue;
        offered[0] = (Alternative){.description = format_string(
                                       scheduler->builder.context,
                                       "with narrow factors converted to %s", element_name(type))};
        offered[1] = (Alternative){.description = "with them converted for each term"};
        return true;
    }
    return false;
}

static void apply(Scheduler *scheduler, Op *loop) {
    Region *body = loop->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        ElementType type;
        if (!find_wider_type(scheduler, op, &type))
            continue;
        stand_before(&scheduler->builder, op);
        for (int side = 0; side < 2; side++)
            op->operands.items[side] = build_convert(&scheduler->builder, operand(op, side), type);
    }
}

const Rewrite widen_factors = {.name = "widen-factors", .offer = offer, .apply = apply};
