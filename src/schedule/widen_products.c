/* Where each store of a program runs along a whole axis of a product, and nothing combines elements
 * along it, that axis joins the parallel loop:
 *
 *     for b in parallel(B):                 for b, m, n in parallel(B, tiles(M), tiles(N)):
 *         C[b] = A[b] @ W[b]        to          C[b, m, n] = A[b, m, :] @ W[b, :, n]
 */
#include "prep/rewrite.h"
#include "schedule/split.h"
#include "schedule/whole_products.h"

enum {
    USUAL_TILE = 128,
    WIDEST_SHARED = 512, /* two warpgroups can share so many columns of 64 rows */
    DEEPEST_RESIDENT = 640,
    MOST_COUNTERS = 8,
};

bool is_wide_along(const Op *op, int axis) {
    if (!is_matrix_product(op) || has_taps(op))
        return false;
    const Shape *shape = &result_of(op)->shape;
    int64_t length = shape->axes[axis].length;
    return length > LONGEST_TILE || (known_elements(shape) > USUAL_TILE * USUAL_TILE &&
                                     length > (axis_role(op, axis) == ROLE_BATCH ? 1 : USUAL_TILE));
}

bool is_wide_product(const Op *op) {
    for (int axis = 0; op->code == OP_MMA && axis < result_of(op)->shape.rank; axis++)
        if (is_wide_along(op, axis))
            return true;
    return false;
}

/* A CPU takes any depth well. A wide result leaves it too few rows for each pass over the weights.
 */
bool may_tile_products(const Scheduler *scheduler, const Op *program) {
    bool suits = scheduler->target->gpu;
    EACH_OP(op, program->regions[0])
        suits |= is_wide_product(op) && is_float(result_of(op)->type);
    return suits && !scheduler->options->precise && program->binding == BIND_NONE;
}

/* A factor that stays while a loop runs, such as attention's queries, needs no stages. */
bool is_deep_product(const Op *op) {
    if (!is_matrix_product(op) || has_taps(op))
        return false;
    bool resident = false;
    for (int side = 0; side < 2; side++)
        resident |= !defined_within(behind_views(operand(op, side), NULL), op->parent);
    return operand(op, 0)->shape.axes[result_of(op)->shape.rank].length >
           (resident ? DEEPEST_RESIDENT : LONGEST_TILE);
}

Op *copy_program(Slice *slice, uint32_t counters, int64_t length, bool tiled) {
    Builder *builder = slice->copier.builder;
    const Op *original = slice->program;
    stand_before(builder, (Op *)original);
    Value *bounds[] = {build_integer(builder, 0), build_integer(builder, length)},
          *positions = NULL;
    Op *program = build_op(builder, OP_PARALLEL, 0, NULL);
    builder->region = new_region(builder, program);
    builder->before = NULL;
    builder->before = build_op(builder, OP_YIELD, 0, NULL);
    for (int i = 0; i < original->counters.count; i++) {
        if (!(counters >> i & 1))
            continue;
        copy_counter(slice, original, i, program);
        PUSH(builder->context, program->operands, operand(original, 2 * i));
        PUSH(builder->context, program->operands, operand(original, 2 * i + 1));
    }
    if (length) {
        Axis piece = {add_counter(builder, program, "(slice)", 1, tiled, 0).span, !tiled};
        PUSH(builder->context, program->operands, bounds[0]);
        PUSH(builder->context, program->operands, bounds[1]);
        Value *first = add_argument(builder, builder->region, TYPE_I64, NULL);
        positions = build_binary(builder, OP_ADD, first, build_iota(builder, piece));
    }
    copy_slice(slice, positions);
    return program;
}

/* The axis of a write's value that is the target's, or NO_AXIS. */
static int written_axis(Builder *builder, const Op *program, const Op *write, Piece target) {
    const Shape *shape = accessed_shape(write);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (!same_axis(shape->axes[axis], target.value->shape.axes[target.axis]))
            continue;
        Slice slice = new_slice(builder, program);
        need_effect(&slice, write, axis);
        if (is_needed(&slice, target))
            return axis;
    }
    return NO_AXIS;
}

/* Whether the slice has the whole program, a piece of the target's axis at a time. A product that
 * lacks the axis is then repeated for each piece, which only the widest results are worth. */
static bool slice_along(Slice *slice, Piece target) {
    const Region *body = slice->program->regions[0];
    EACH_OP(op, body) {
        bool writes = opcode_has(op->code, WRITES_MEMORY);
        int axis =
            writes ? written_axis(slice->copier.builder, slice->program, op, target) : NO_AXIS;
        if (op->code == OP_PRINT || (writes && axis == NO_AXIS))
            return false;
        if (is_effect(op))
            need_effect(slice, op, axis);
    }
    bool repeats = false;
    EACH_OP(op, body) {
        Piece whole = {op->code == OP_MMA ? result_of(op) : NULL, NO_AXIS};
        repeats |= whole.value && is_needed(slice, whole);
    }
    return !slice->stuck && is_needed_only(slice, target) &&
           (!repeats || target.value->shape.axes[target.axis].length > WIDEST_SHARED);
}

/* Gives a NULL value if no axis can join the loop. */
static Piece find_axis(Builder *builder, const Op *program, Slice *slice) {
    EACH_OP(op, program->regions[0]) {
        for (int axis = 0; op->code == OP_MMA && axis < result_of(op)->shape.rank; axis++) {
            if (!is_wide_along(op, axis) || program->counters.count >= MOST_COUNTERS)
                continue;
            *slice = new_slice(builder, program);
            if (slice_along(slice, (Piece){result_of(op), axis}))
                return (Piece){result_of(op), axis};
        }
    }
    return (Piece){0};
}

Op *widen_program(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Slice slice;
    for (Piece target; (target = find_axis(builder, program, &slice)).value;) {
        /* Matrix units take no batch axis. */
        bool tiled = axis_role(target.value->op, target.axis) != ROLE_BATCH;
        Op *wider = copy_program(&slice, ~0U, target.value->shape.axes[target.axis].length, tiled);
        remove_op(program);
        program = wider;
    }
    return program;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Builder builder = scheduler->builder;
    Slice slice;
    offered[0] =
        (Alternative){.description = "with its products' whole axes shared among programs"};
    offered[1] = (Alternative){.description = "with those axes in one program"};
    return may_tile_products(scheduler, program) && find_axis(&builder, program, &slice).value &&
           only_updates(scheduler, program);
}

static void apply(Scheduler *scheduler, Op *program) {
    widen_program(scheduler, program);
}

const Rewrite widen_products = {
    .name = "widen-products", .for_speed = true, .offer = offer, .apply = apply};
