/* Converts the factors of a product of 8-bit floats that no matrix unit takes to a type that one
 * does, and that holds all their values, so every term is what it was. A CPU without such a unit
 * gets them in the type of the sums: its planner then weighs converting each once against doing so
 * at every use. */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/units.h"

enum { SEARCH_DEPTH = 10 };

/* Whether a factor is computed from a product, as attention's weights are. The threads then hold it
 * as a 16-bit instruction wants it, but not as an 8-bit one does. */
static bool follows_product(const Value *value, int depth) {
    const Op *op = behind_views(value, NULL)->op;
    bool found = op && op->code == OP_MMA;
    for (int i = 0;
         op && !found && depth && opcode_has(op->code, ELEMENTWISE) && i < op->operands.count; i++)
        found = follows_product(operand(op, i), depth - 1);
    return found;
}

static bool find_wider_type(const Scheduler *scheduler, const Op *op, ElementType *type) {
    const Gpu *gpu = scheduler->target->gpu;
    if (!is_matrix_product(op) || !is_byte_float(operand(op, 0)->type) ||
        (fastest_unit(gpu, op) && !follows_product(operand(op, 0), SEARCH_DEPTH)))
        return false;
    const Cpu *cpu = &scheduler->target->cpu;
    bool by_amx = cpu->amx.count && expected_rows(scheduler, &result_of(op)->shape) > 1;
    MatrixUnits units = gpu ? gpu->units : by_amx ? cpu->amx : cpu->units;
    for (int i = 0; i < units.count && !scheduler->options->precise; i++) {
        *type = units.items[i].left;
        if (units.items[i].sum == result_of(op)->type && !is_byte_float(*type) &&
            holds_all_of(*type, operand(op, 0)->type))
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
