#include "schedule/slicer.h"

#include "ir/clone.h"
#include "prep/rewrite.h"

bool is_fold(const Op *op) {
    return op->code == OP_REDUCE || (op->code == OP_MMA && !has_taps(op));
}

uint32_t folded_axes(const Op *fold) {
    return fold->code == OP_MMA ? 1U << result_of(fold)->shape.rank : fold->reduced;
}

bool slices_through(const Op *op) {
    return op && (op->code == OP_LOAD || op->code == OP_VIEW || op->code == OP_IOTA ||
                  op->code == OP_TAKE || is_fold(op) || opcode_has(op->code, ELEMENTWISE));
}

/* For each axis of an operand, the result's that it goes along, or NO_AXIS. */
static void find_result_axes(const Op *op, int index, int *axes) {
    uint32_t folded = is_fold(op) ? folded_axes(op) : 0;
    for (int a = 0, kept = 0; a < operand(op, index)->shape.rank; a++)
        axes[a] = op->code == OP_VIEW                                      ? op->axes[a]
                  : (op->code == OP_TAKE && index == 0) || folded >> a & 1 ? NO_AXIS
                                                                           : kept++;
}

uint32_t axes_behind(const Op *op, int index, uint32_t axes) {
    int along[MAX_RANK];
    uint32_t behind = 0;
    find_result_axes(op, index, along);
    for (int a = 0; a < operand(op, index)->shape.rank; a++)
        behind |= (uint32_t)(along[a] != NO_AXIS && axes >> along[a] & 1) << a;
    return behind;
}

/* `renamed` has the place that each of the result's axes takes in the slice. */
static Value *slice_operands(Slicer *slicer, const Op *op, Value *const *at, const Shape *shape,
                             const int *renamed) {
    Builder *builder = slicer->builder;
    Value **operands = NEW_ARRAY(builder->context, Value *, op->operands.count);
    int view_axes[MAX_RANK] = {0};
    uint32_t reduced = 0;
    for (int i = 0; i < op->operands.count; i++) {
        Value *inner[MAX_RANK] = {0}, *tile = operand(op, i);
        int along[MAX_RANK];
        find_result_axes(op, i, along);
        for (int a = 0, rank = 0; a < tile->shape.rank; a++) {
            inner[a] = along[a] == NO_AXIS ? NULL : at[along[a]];
            if (inner[a] && op->code == OP_MMA && is_unit_axis(tile->shape.axes[a]))
                inner[a] = build_integer(builder, 0); /* it is stretched */
            if (inner[a])
                continue;
            reduced |= (uint32_t)(along[a] == NO_AXIS) << rank;
            view_axes[rank++] = along[a] == NO_AXIS ? -1 : renamed[along[a]];
        }
        operands[i] = slice_tile(slicer, tile, inner);
    }
    if (op->code == OP_VIEW)
        return build_view(builder, operands[0], shape, view_axes);
    Value *made =
        build_value(builder, op->code, result_of(op)->type, shape, op->operands.count, operands);
    copy_attributes(made->op, op);
    made->op->reduced = op->code == OP_REDUCE ? reduced : 0;
    return made;
}

Value *slice_tile(Slicer *slicer, Value *tile, Value *const *at) {
    Builder *builder = slicer->builder;
    Value *key[1 + MAX_RANK] = {tile};
    int places[MAX_RANK], renamed[MAX_RANK] = {0};
    uint32_t kept = 0;
    for (int a = 0; a < tile->shape.rank; a++) {
        key[1 + a] = at[a];
        renamed[a] = __builtin_popcount(kept);
        kept |= (uint32_t)!at[a] << a;
    }
    Shape shape = keep_axes(&tile->shape, kept, places);
    Value *made =
        shape.rank == tile->shape.rank ? tile : table_get(&slicer->made, (void *)key, sizeof key);
    if (made)
        return made;
    made = defined_by(tile, OP_IOTA)  ? at[0]
           : slices_through(tile->op) ? slice_operands(slicer, tile->op, at, &shape, renamed)
                                      : build_pick(builder, tile, at, &shape);
    table_put(builder->context, &slicer->made, (void *)key, sizeof key, made);
    return made;
}

FoldingLoop begin_folding_loop(Builder *builder, int64_t count, Value *start) {
    Value *operands[] = {build_integer(builder, 0), build_integer(builder, count), start};
    Op *op = build_op(builder, OP_FOR, COUNT_OF(operands), operands);
    add_counter(builder, op, "(term)", 1, false, 0);
    FoldingLoop loop = {.inside = *builder};
    loop.inside.region = new_region(builder, op);
    loop.inside.before = NULL;
    loop.counter = add_argument(builder, loop.inside.region, TYPE_I64, NULL);
    loop.running = add_argument(builder, loop.inside.region, start->type, &start->shape);
    return loop;
}

Value *end_folding_loop(FoldingLoop *loop, Value *next) {
    Value *yielded[] = {build_constant(&loop->inside, TYPE_BOOL, true), next};
    build_op(&loop->inside, OP_YIELD, COUNT_OF(yielded), yielded);
    return add_result(&loop->inside, loop->inside.region->owner, next->type, &next->shape);
}

void forward_result(Op *op, Value *value) {
    op->code = OP_VIEW;
    op->operands.count = 1;
    op->operands.items[0] = value;
    for (int a = 0; a < value->shape.rank; a++)
        op->axes[a] = a;
}
