/* Some tiles of a program that multiplies over whole axes get a parallel loop of their own, and
 * reach the program through scratch memory. Each loop can then have the tiles that suit it.
 *
 * - A wide, deep product that is needed more than once, as by a norm of its rows.
 * - A deep factor that takes a reduction to compute, and that several tiles of columns need.
 * - Any other long reduction that the programs along some span would all repeat. */
#include "base/integer.h"
#include "ir/dead_code.h"
#include "prep/rewrite.h"
#include "schedule/split.h"
#include "schedule/whole_products.h"

enum { ROW_ALIGNMENT = 8, LONGEST_EPILOGUE = 100 };
static const double most_bytes = 0x1p32;

static Slice slice_of(Builder *builder, const Op *program, Piece piece) {
    Slice slice = new_slice(builder, program);
    need_piece(&slice, piece);
    return slice;
}

/* What the program's effects need, if they are given `kept`. */
static Slice slice_of_effects(Builder *builder, const Op *program, const Value *kept) {
    Slice slice = new_slice(builder, program);
    give_piece(&slice, (Piece){kept, NO_AXIS}, NULL);
    EACH_OP(op, program->regions[0])
        if (is_effect(op))
            need_effect(&slice, op, NO_AXIS);
    return slice;
}

/* Whether the slice uses a span only through its indexes, the counter plus the iota. Otherwise it
 * could tell that the new loop has other tiles. */
static bool ignores_tiles(const Slice *slice, int counter) {
    const Op *program = slice->program;
    const Span *span = program->counters.items[counter].span;
    const Value *first = program->regions[0]->arguments.items[counter];
    EACH_OP(op, program->regions[0]) {
        if (!is_in_slice(slice, op) && !(op->code == OP_YIELD && op->parent->owner != program &&
                                         is_in_slice(slice, op->parent->owner)))
            continue;
        int firsts = 0, iotas = 0;
        for (int i = 0; i < op->operands.count; i++) {
            firsts += operand(op, i) == first;
            iotas += defined_by(operand(op, i), OP_IOTA) && span_axes(&operand(op, i)->shape, span);
        }
        if (((firsts || iotas) && (op->code != OP_ADD || firsts != iotas)) || op->span == span ||
            op->code == OP_TAKE || sees_cuts(op, program))
            return false;
    }
    return true;
}

static const Span *span_of(const Op *program, int counter) {
    return program->counters.items[counter].span;
}

/* The bit set of the counters that a value varies with, and the bit after the last counter's; or 0
 * if no loop of its own can compute it. */
static uint32_t find_counters(const Slice *slice, const Value *value) {
    const Op *program = slice->program;
    uint32_t counters = 0;
    int rank = value->shape.rank;
    for (int i = 0; i < program->counters.count; i++) {
        const Span *span = span_of(program, i);
        int axes = span ? __builtin_popcount(span_axes(&value->shape, span)) : 0;
        bool varies = is_needed(slice, (Piece){program->regions[0]->arguments.items[i], NO_AXIS});
        if (program->counters.items[i].step != 1 ||
            (span && (axes != varies || (!span->size && !ignores_tiles(slice, i)))))
            return 0;
        counters |= (uint32_t)varies << i;
        rank += varies && !span;
    }
    if (!counters &&
        (is_scalar(value) || slice_of(slice->copier.builder, program, (Piece){value, 0}).stuck))
        return 0;
    return slice->stuck || rank > MAX_TENSOR_RANK ? 0 : counters | 1U << program->counters.count;
}

static bool combines_long_axis(const Op *op) {
    for (uint32_t axes = combined_axes(op); axes; axes &= axes - 1)
        if (operand(op, 0)->shape.axes[__builtin_ctz(axes)].length > LONGEST_TILE)
            return true;
    return false;
}

static bool slice_has(const Slice *slice, bool (*test)(const Op *)) {
    EACH_OP(op, slice->program->regions[0])
        if (is_in_slice(slice, op) && test(op))
            return true;
    return false;
}

static bool combines(const Op *op) {
    return combined_axes(op) != 0;
}

static bool lacks_span(const Op *program, const Value *value) {
    for (int i = 0; i < program->counters.count; i++)
        if (span_of(program, i) && !span_axes(&value->shape, span_of(program, i)))
            return true;
    return false;
}

/* The product whose wide axis the value has, if a loop of its own could share that axis out. */
static const Op *wide_source(Builder *builder, const Op *program, const Value *value) {
    for (int axis = 0; axis < value->shape.rank; axis++) {
        if (value->shape.axes[axis].length <= LONGEST_TILE)
            continue;
        Slice slice = slice_of(builder, program, (Piece){value, axis});
        const Op *source = NULL;
        bool whole = slice.stuck;
        EACH_OP(op, program->regions[0]) {
            whole |= op->code == OP_MMA && is_needed(&slice, (Piece){result_of(op), NO_AXIS});
            if (is_in_slice(&slice, op) && is_wide_product(op))
                source = op;
        }
        if (source && !whole)
            return source;
    }
    return NULL;
}

/* Of the values that could be kept in place of a product's, the last of the narrowest. */
static Value *end_of_epilogue(Builder *builder, const Op *program, Value *product) {
    Value *best = product;
    int seen = 0;
    for (const Op *op = product->op->next; op && ++seen < LONGEST_EPILOGUE; op = op->next) {
        if (opcode_has(op->code, WRITES_MEMORY))
            break;
        Value *value = opcode_has(op->code, ELEMENTWISE) ? result_of(op) : NULL;
        if (!value || !same_shape(&value->shape, &product->shape) ||
            element_bytes(value->type) > element_bytes(best->type) ||
            !wide_source(builder, program, value))
            continue;
        Slice own = slice_of(builder, program, (Piece){value, NO_AXIS});
        Slice rest = slice_of_effects(builder, program, value);
        if (!is_needed(&rest, (Piece){product, NO_AXIS}) && find_counters(&own, value) &&
            is_needed(&own, (Piece){product, NO_AXIS}))
            best = value;
    }
    return best;
}

/* Whether it is a factor of a deep product that would compute it for each tile of its result. */
static bool is_repeated_factor(const Op *program, const Value *value) {
    EACH_OP(op, program->regions[0]) {
        for (int side = 0; is_deep_product(op) && side < 2; side++)
            if (behind_views(operand(op, side), NULL) == value &&
                (is_wide_product(op) || lacks_span(program, value)))
                return true;
    }
    return false;
}

/* A wide product, or a factor, that gains by a loop of its own; or NULL. One that is needed just
 * once, by programs that do not share it, is better used up a tile at a time. */
static Value *product_or_factor(const Scheduler *scheduler, const Slice *slice, Value *value) {
    const Op *program = slice->program, *op = value->op;
    Builder *builder = slice->copier.builder;
    const Op *source =
        op->code == OP_MMA || op->code == OP_FOR ? wide_source(builder, program, value) : NULL;
    if (source && (source != op || is_deep_product(op)) &&
        (lacks_span(program, value) || !cuts_without_repeats(scheduler, program)))
        return end_of_epilogue(builder, program, value);
    return is_repeated_factor(program, value) && slice_has(slice, combines) ? value : NULL;
}

static bool has_long_product(const Op *program) {
    EACH_OP(op, program->regions[0])
        if (is_wide_product(op) || is_deep_product(op))
            return true;
    return false;
}

/* The first that gains by a loop of its own, or NULL. That loop runs before any of the program's
 * writes. */
static Value *find_separable(const Scheduler *scheduler, const Op *program) {
    Builder builder = scheduler->builder;
    const Region *body = program->regions[0];
    Value *reduction = NULL;
    const int *uses = count_uses(builder.context, builder.function);
    for (const Op *op = body->first; op && !opcode_has(op->code, WRITES_MEMORY);
         op = walk_next(body, op)) {
        for (int i = 0; op->parent == body && i < op->results.count; i++) {
            Value *value = op->results.items[i];
            /* A loop may still carry a value that has been replaced. */
            if (!uses[value->id] ||
                (!combines(op) && op->code != OP_FOR && !is_repeated_factor(program, value)))
                continue;
            Slice slice = slice_of(&builder, program, (Piece){value, NO_AXIS});
            if (!find_counters(&slice, value))
                continue;
            Value *found = product_or_factor(scheduler, &slice, value);
            if (found)
                return found;
            if (!reduction && combines_long_axis(op) && lacks_span(program, value) &&
                !is_wide_product(op))
                reduction = value;
        }
    }
    return reduction;
}

/* A tensor with an axis for each of the counters that have no span, and then the value's. Its rows
 * are padded so that they are aligned. Gives the indexes of a program's place in it. */
static Tensor *build_scratch(Builder *builder, const Op *program, uint32_t counters,
                             const Value *value, Value **indexes) {
    Builder outside = *builder;
    stand_before(&outside, (Op *)program);
    const Shape *shape = &value->shape;
    Value *extents[MAX_TENSOR_RANK];
    int rank = 0;
    for (int i = 0; i < program->counters.count + shape->rank; i++) {
        int axis = i - program->counters.count;
        const Span *span = axis < 0 ? NULL : shape->axes[axis].span;
        if (axis < 0 && (span_of(program, i) || !(counters >> i & 1)))
            continue;
        Value *index = axis < 0 ? NULL : build_iota(builder, shape->axes[axis]);
        if (axis < 0 || span) {
            int counter = span ? span->counter : i;
            Value *start = operand(program, 2 * counter), *stop = operand(program, 2 * counter + 1);
            Value *own = build_binary(builder, OP_SUBTRACT,
                                      program->regions[0]->arguments.items[counter], start);
            index = index ? build_binary(builder, OP_ADD, own, index) : own;
            extents[rank] = build_binary(&outside, OP_MAXIMUM, build_integer(&outside, 0),
                                         build_binary(&outside, OP_SUBTRACT, stop, start));
        } else {
            int64_t length = shape->axes[axis].length;
            bool pads = axis == shape->rank - 1 && length > ROW_ALIGNMENT;
            extents[rank] =
                build_integer(&outside, pads ? round_up(length, ROW_ALIGNMENT) : length);
        }
        indexes[rank++] = axis < 0 ? index : build_view(builder, index, shape, &axis);
    }
    Op *scratch = build_op(&outside, OP_SCRATCH, rank, extents);
    scratch->tensor =
        new_scratch_tensor(builder, value->name ? value->name : "product", value->type, rank);
    scratch->tensor->scratch = scratch;
    scratch->tensor->written_first = true;
    return scratch->tensor;
}

static void separate(Scheduler *scheduler, Op *program, Value *value) {
    Builder *builder = &scheduler->builder;
    Slice slice = slice_of(builder, program, (Piece){value, NO_AXIS});
    uint32_t counters = find_counters(&slice, value);
    stand_before(builder, value->op->next);
    builder->position = value->op->position;
    Value *stored[1 + MAX_TENSOR_RANK] = {value};
    Tensor *scratch = build_scratch(builder, program, counters, value, stored + 1);
    Op *store = build_op(builder, OP_STORE, 1 + scratch->rank, stored);
    Value *loaded =
        build_value(builder, OP_LOAD, value->type, &value->shape, scratch->rank, stored + 1);
    store->tensor = loaded->op->tensor = scratch;
    loaded->name = value->name;

    /* What all programs have in common is shared out along its first axis. */
    bool common = counters == 1U << program->counters.count;
    slice = new_slice(builder, program);
    need_effect(&slice, store, common ? 0 : NO_AXIS);
    widen_program(scheduler,
                  copy_program(&slice, counters, common ? value->shape.axes[0].length : 0, true));
    remove_op(store);
    for (Op *op = loaded->op; op; op = walk_next(program->regions[0], op))
        for (int i = 0; i < op->operands.count; i++)
            if (operand(op, i) == value)
                op->operands.items[i] = loaded;
    remove_dead_code(builder->context, builder->function, true);
}

/* The bytes of the widest tile that could be kept, in all programs. */
static const Formula *kept_bytes(const Scheduler *scheduler, const Op *program) {
    Context *context = scheduler->builder.context;
    const Formula *most = formula_number(context, 0);
    EACH_OP(op, program->regions[0]) {
        if (!is_wide_product(op))
            continue;
        const Value *result = result_of(op);
        const Formula *bytes = formula_number(context, (double)known_elements(&result->shape) *
                                                           element_bytes(result->type));
        for (int i = 0; i < program->counters.count; i++)
            if (!span_of(program, i) || span_axes(&result->shape, span_of(program, i)))
                bytes = formula_of(context, FORMULA_MULTIPLY, bytes,
                                   count_formula(&scheduler->typical, program, i));
        most = formula_of(context, FORMULA_MAXIMUM, most, bytes);
    }
    return formula_named(context, most, "kept");
}

/* The bytes that the widest product reads for any one row. */
static const Formula *weight_bytes(const Scheduler *scheduler, const Op *program) {
    Context *context = scheduler->builder.context;
    const Formula *most = formula_number(context, 0);
    EACH_OP(op, program->regions[0]) {
        if (!is_wide_product(op))
            continue;
        const Value *weights = behind_views(operand(op, 1), NULL);
        const Span *depth = operand(op, 1)->shape.axes[result_of(op)->shape.rank].span;
        const Formula *bytes = formula_number(context, (double)known_elements(&weights->shape) *
                                                           element_bytes(weights->type));
        if (depth)
            bytes = formula_of(context, FORMULA_MULTIPLY, bytes,
                               count_formula(&scheduler->typical, depth->loop, depth->counter));
        most = formula_of(context, FORMULA_MAXIMUM, most, bytes);
    }
    return formula_named(context, most, "weights");
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    const Value *value = may_tile_products(scheduler, program) && has_long_product(program)
                             ? find_separable(scheduler, program)
                             : NULL;
    if (!value)
        return false;
    Context *context = scheduler->builder.context;
    const Formula *guard =
        formula_with(context, FORMULA_LESS, kept_bytes(scheduler, program), most_bytes);
    if (!scheduler->target->gpu)
        guard = formula_both(
            context, guard,
            formula_of(context, FORMULA_LESS,
                       formula_number(context, (double)scheduler->target->cpu.level2_bytes),
                       weight_bytes(scheduler, program)));
    offered[0] = (Alternative){
        format_string(context, "with the tile of line %d computed first, by a loop of its own",
                      value->op->position.line),
        .guard = guard};
    offered[1] = (Alternative){.description = "with it computed where it is needed"};
    return true;
}

static void apply(Scheduler *scheduler, Op *program) {
    for (Value *value; (value = find_separable(scheduler, program));)
        separate(scheduler, program, value);
}

const Rewrite separate_products = {
    .name = "separate-products", .for_speed = true, .offer = offer, .apply = apply};
