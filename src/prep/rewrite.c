#include "prep/rewrite.h"

#include <math.h>

void replace_value(Rewriter *rewriter, const Value *old, Value *value) {
    while (!rewriter->replacements.items || rewriter->replacements.count <= old->id)
        PUSH(rewriter->builder.context, rewriter->replacements, NULL);
    rewriter->replacements.items[old->id] = value;
    /* A view has no storage, so the name must also reach the value that a plan may speak of. */
    for (; !value->name && !defined_by(value, OP_CONSTANT); value = operand(value->op, 0)) {
        value->name = old->name;
        if (!defined_by(value, OP_VIEW))
            break;
    }
}

Value *current_value(const Rewriter *rewriter, Value *value) {
    Value *const *replacements = rewriter->replacements.items;
    while (replacements && value->id < rewriter->replacements.count && replacements[value->id])
        value = replacements[value->id];
    return value;
}

bool replace_op(Rewriter *rewriter, Op *op, Value *value) {
    if (!value)
        return false;
    replace_value(rewriter, result_of(op), value);
    remove_op(op);
    return true;
}

void inline_region(Builder *builder, Region *region) {
    while (region->first != region->last) {
        Op *op = region->first;
        remove_op(op);
        insert_op(builder, op);
    }
}

static bool offer(Rewriter *rewriter, Rule rule, Op *op) {
    rewriter->builder.region = op->parent;
    rewriter->builder.before = op;
    rewriter->builder.position = op->position;
    return rule && rule(rewriter, op);
}

static void rewrite_region(Rewriter *rewriter, Region *region, Rule before, Rule after) {
    for (Op *op = region->first; op;) {
        Op *previous = op->previous;
        for (int i = 0; i < op->operands.count; i++)
            op->operands.items[i] = current_value(rewriter, operand(op, i));
        bool removed = offer(rewriter, before, op);
        for (int i = 0; !removed && i < 2 && op->regions[i]; i++)
            rewrite_region(rewriter, op->regions[i], before, after);
        if (removed || offer(rewriter, after, op))
            op = previous ? previous->next : region->first;
        else
            op = op->next;
    }
}

void rewrite(Context *context, Function *function, Rule before, Rule after, void *state) {
    Rewriter rewriter = {.builder = {.context = context, .function = function}, .state = state};
    rewrite_region(&rewriter, function->body, before, after);
}

int *count_uses(Context *context, const Function *function) {
    int *uses = NEW_ARRAY(context, int, function->value_count);
    EACH_OP(op, function->body)
        for (int i = 0; i < op->operands.count; i++)
            uses[operand(op, i)->id]++;
    return uses;
}

bool defined_within(const Value *value, const Region *region) {
    return region_within(home_region(value), region);
}

int whole_axis_of(const Value *index, Axis axis) {
    const Op *view = defined_by(index, OP_VIEW) ? index->op : NULL;
    const Value *source = view ? operand(view, 0) : index;
    if (!defined_by(source, OP_IOTA) || !same_axis(source->shape.axes[0], axis))
        return -1;
    return view ? view->axes[0] : 0;
}

int alias_class(const Tensor *tensor) {
    return tensor->parameter < 0 ? 1 + memory_owner(tensor)->id : 0;
}

bool is_number(const Value *value, int64_t number) {
    Bits bits;
    return is_constant(value, &bits) && bits == bits_from_integer(number, value->type);
}

bool is_power_of_two(const Value *value) {
    Bits bits;
    int exponent;
    return is_constant(value, &bits) &&
           fabs(frexp(bits_to_double(bits, value->type), &exponent)) == 0.5;
}

int64_t power_of_two_divisor(const Op *op) {
    enum { LARGEST_SHIFT = 16 };
    Bits bits;
    if ((op->code != OP_SHIFT_RIGHT && op->code != OP_FLOOR_DIVIDE) ||
        result_of(op)->type != TYPE_I64 || !is_constant(operand(op, 1), &bits))
        return 0;
    if (op->code == OP_SHIFT_RIGHT)
        return bits <= LARGEST_SHIFT ? INT64_C(1) << bits : 0;
    return bits <= 1 << LARGEST_SHIFT && !(bits & (bits - 1)) ? (int64_t)bits : 0;
}

bool constant_trips(const Op *loop, uint64_t *trips) {
    Counter counter = loop->counters.items[0];
    Bits start, stop;
    if (counter.span || !is_constant(operand(loop, 0), &start) ||
        !is_constant(operand(loop, 1), &stop) || !is_number(operand(loop->regions[0]->last, 0), 1))
        return false;
    bool rises = counter.step > 0;
    uint64_t distance = rises ? stop - start : start - stop;
    uint64_t stride = rises ? (uint64_t)counter.step : -(uint64_t)counter.step;
    bool runs = rises ? (int64_t)start < (int64_t)stop : (int64_t)start > (int64_t)stop;
    *trips = runs ? (distance - 1) / stride + 1 : 0;
    return true;
}

Op *only_effect(const Region *region) {
    Op *found = NULL;
    for (Op *op = region->first; op; op = op->next) {
        if (!opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) && !op->regions[0])
            continue;
        if (found)
            return NULL;
        found = op;
    }
    return found;
}

bool is_plain_loop(const Op *op) {
    return op->code == OP_FOR && !op->counters.items[0].span && !op->results.count &&
           is_number(operand(op->regions[0]->last, 0), 1);
}

/* Whether a value is the counter, times a small constant, plus what the region does not change. */
static bool follows_counter(const Value *value, const Value *counter, const Region *region) {
    enum { LARGEST_FACTOR = 1 << 16 };
    bool scaled = false;
    while (value != counter) {
        const Op *op = value->op;
        Bits factor;
        if (op && op->code == OP_MULTIPLY && !scaled && is_constant(operand(op, 1), &factor) &&
            factor && factor + LARGEST_FACTOR <= (Bits)2 * LARGEST_FACTOR) {
            scaled = true;
            value = operand(op, 0);
            continue;
        }
        if (!op || !is_sum(op))
            return false;
        int moving = defined_within(operand(op, 1), region);
        if (defined_within(operand(op, 1 - moving), region))
            return false;
        value = operand(op, moving);
    }
    return true;
}

int axis_run_along(const Op *access, const Op *loop, const Region *region) {
    for (int axis = access->tensor->rank - 1; axis >= 0; axis--)
        if (follows_counter(index_operand(access, axis), loop->regions[0]->arguments.items[0],
                            region))
            return axis;
    return -1;
}

uint32_t real_axes(const Value *value) {
    if (!defined_by(value, OP_VIEW))
        return (1U << value->shape.rank) - 1;
    const Shape *source = &operand(value->op, 0)->shape;
    uint32_t axes = 0;
    for (int axis = 0; axis < source->rank; axis++)
        if (value->op->axes[axis] >= 0)
            axes |= 1U << value->op->axes[axis];
    return axes;
}

uint32_t long_axes(const Value *value) {
    uint32_t axes = real_axes(value);
    for (int axis = 0; axis < value->shape.rank; axis++)
        axes &= ~((uint32_t)is_unit_axis(value->shape.axes[axis]) << axis);
    return axes;
}

Shape keep_axes(const Shape *shape, uint32_t axes, int *places) {
    Shape kept = {0};
    for (int axis = 0; axis < shape->rank; axis++)
        if (axes >> axis & 1) {
            places[kept.rank] = axis;
            kept.axes[kept.rank++] = shape->axes[axis];
        }
    return kept;
}

Value *build_narrowed(Builder *builder, Value *value, uint32_t axes) {
    if (is_scalar(value))
        return value;
    int places[MAX_RANK], moves[MAX_RANK] = {0};
    Shape shape = keep_axes(&value->shape, axes, places);
    const Op *view = defined_by(value, OP_VIEW) ? value->op : NULL;
    Value *source = view ? operand(view, 0) : value;
    for (int axis = 0; axis < source->shape.rank; axis++) {
        int place = view ? view->axes[axis] : axis;
        bool stays = place >= 0 && axes >> place & 1;
        moves[axis] = stays ? __builtin_popcount(axes & ((1U << place) - 1)) : -1;
    }
    return build_view(builder, source, &shape, moves);
}

Value *build_pick(Builder *builder, Value *tile, Value *const *at, const Shape *shape) {
    Value *operands[1 + MAX_RANK] = {tile};
    for (int a = 0, kept = 0; a < tile->shape.rank; a++)
        operands[1 + a] = at[a] ? at[a]
                                : build_view(builder, build_iota(builder, tile->shape.axes[a]),
                                             shape, (int[MAX_RANK]){kept++});
    return build_value(builder, OP_TAKE, tile->type, shape, 1 + tile->shape.rank, operands);
}

Value *build_float(Builder *builder, ElementType type, double value) {
    return build_constant(builder, type, bits_from_double(value, type));
}

Value *build_is_finite(Builder *builder, Value *value) {
    return build_binary(builder, OP_LESS, build_unary(builder, OP_ABS, value),
                        build_float(builder, value->type, INFINITY));
}

Value *build_multiply_add(Builder *builder, Value *a, Value *b, Value *c) {
    const Value *widest = !is_scalar(a) ? a : !is_scalar(b) ? b : c;
    return build_value(builder, OP_MULTIPLY_ADD, a->type, &widest->shape, 3, (Value *[]){a, b, c});
}
