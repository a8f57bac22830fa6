/* Where each store of a program runs along a whole axis of a product, and nothing combines elements
 * along it, that axis joins the parallel loop:
 *
 *     for b in parallel(B):                 for b, m, n in parallel(B, tiles(M), tiles(N)):
 *         C[b] = A[b] @ W[b]        to          C[b, m, n] = A[b, m, :] @ W[b, :, n]
 *
 * So does any stored axis, if the programs would leave most of the machine idle. */
#include "prep/rewrite.h"
#include "schedule/split.h"
#include "schedule/whole_products.h"

enum {
    WIDEST_SHARED = 512, /* two warpgroups can share so many columns of 64 rows */
    SHORTEST_SHARED = 16,
    MOST_COUNTERS = 8,
};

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

void widen_program(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Slice slice;
    for (Piece target; (target = find_axis(builder, program, &slice)).value;) {
        /* Matrix units take no batch axis. */
        bool tiled = axis_role(target.value->op, target.axis) != ROLE_BATCH;
        Op *wider = copy_program(&slice, ~0U, target.value->shape.axes[target.axis].length, tiled);
        remove_op(program);
        program = wider;
    }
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

const Rewrite widen_products = {
    .name = "widen-products", .for_speed = true, .offer = offer, .apply = widen_program};

/* Whether every piece would compute a whole tile again, other than indexes, or take from one. */
static bool repeats_work(const Slice *slice) {
    EACH_OP(op, slice->program->regions[0]) {
        const Value *value = op->results.count ? result_of(op) : NULL;
        if (op->code == OP_TAKE)
            return true;
        if (value && is_needed(slice, (Piece){value, NO_AXIS}) &&
            (combined_axes(op) || (opcode_has(op->code, ELEMENTWISE) && value->type != TYPE_I64 &&
                                   known_elements(&value->shape) > LONGEST_TILE)))
            return true;
    }
    return false;
}

/* The length of the outermost axis of the program's last store that can join the loop, or 0. */
static int64_t find_stored_axis(const Scheduler *scheduler, const Op *program, Slice *slice) {
    Builder *builder =
        duplicate(scheduler->builder.context, &scheduler->builder, 1, sizeof *builder);
    int64_t shortest = scheduler->target->gpu ? LONGEST_TILE : SHORTEST_SHARED;
    const Op *store = program->regions[0]->last->previous;
    if (!store || store->code != OP_STORE || program->counters.count >= MOST_COUNTERS)
        return 0;
    const Shape *shape = accessed_shape(store);
    for (int axis = 0; axis < shape->rank; axis++) {
        if (shape->axes[axis].span || shape->axes[axis].length < shortest)
            continue;
        *slice = new_slice(builder, program);
        if (slice_along(slice, (Piece){operand(store, 0), axis}) && !repeats_work(slice))
            return shape->axes[axis].length;
    }
    return 0;
}

/* Whether a GPU would give each program a group, and not for the sake of a matrix unit. */
static bool only_reduces(const Op *program) {
    bool reduces = false;
    EACH_OP(op, program->regions[0]) {
        if (is_matrix_product(op))
            return false;
        reduces |= combined_axes(op) != 0;
    }
    return reduces;
}

static bool offer_stored(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Slice slice;
    if ((scheduler->target->gpu && !only_reduces(program)) || scheduler->options->precise ||
        program->binding != BIND_NONE)
        return false;
    Workload workload = measure_workload(scheduler, program);
    offered[0] =
        (Alternative){"with a whole axis shared among programs", .guard = idles_formula(&workload)};
    offered[1] = (Alternative){.description = "with that axis in one program"};
    return find_stored_axis(scheduler, program, &slice) && only_updates(scheduler, program);
}

static void apply_stored(Scheduler *scheduler, Op *program) {
    Slice slice;
    int64_t length = find_stored_axis(scheduler, program, &slice);
    REQUIRE(scheduler->builder.context, length > 0);
    copy_program(&slice, ~0U, length, true);
    remove_op(program);
}

const Rewrite share_stored_axis = {.name = "share-stored-axis",
                                   .for_speed = true,
                                   .only_if_likely = true,
                                   .offer = offer_stored,
                                   .apply = apply_stored};
