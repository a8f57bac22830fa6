/* On a CPU, a product with narrow integers takes its last, short tile in a loop of its own:
 *
 *     for k in tiles(K):                   for k in tiles(K // 32 * 32):
 *         acc += A[m, k] @ B[k, n]   to        acc += A[m, k] @ B[k, n]
 *                                          for k in tiles(range(K // 32 * 32, K)): the same
 *
 * Each round of the first then has a known length, as a decoding loop needs. */
#include "schedule/whole_tiles.h"

#include "ir/axes.h"
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/rewrites.h"

#include <math.h>

enum {
    DEPTH = 8,
    FEW_ROWS = 16,
    LARGEST_TILE = 1024,
    BLOCK = 8, /* elements for each index, from which a tile of one is enough to decode */
};

/* Of a power of two, so that wrapping changes nothing. */
static bool is_multiple(const Value *value, int64_t size, int depth) {
    const Op *op = value->op;
    if (defined_by(value, OP_CONSTANT))
        return (int64_t)op->bits % size == 0;
    if (!depth || size & (size - 1))
        return false;
    if (!op) {
        const Op *loop = value->region->owner;
        return loop->code == OP_FOR && !value->index && loop->counters.items[0].step % size == 0 &&
               is_multiple(operand(loop, 0), size, depth - 1);
    }
    if (op->code == OP_SHIFT_LEFT)
        return defined_by(operand(op, 1), OP_CONSTANT) &&
               operand(op, 1)->op->bits >= (Bits)__builtin_ctzll((Bits)size);
    bool either = op->code == OP_MULTIPLY || op->code == OP_AND;
    if (!either && !is_sum(op) && op->code != OP_MINIMUM && op->code != OP_MAXIMUM)
        return false;
    return is_multiple(operand(op, 0), size, depth - 1) +
               is_multiple(operand(op, 1), size, depth - 1) >
           !either;
}

bool has_whole_tiles(const Op *loop, int64_t size) {
    return size == 1 || (is_multiple(operand(loop, 0), size, DEPTH) &&
                         is_multiple(operand(loop, 1), size, DEPTH));
}

int64_t expected_rows(const Scheduler *scheduler, const Shape *shape) {
    Estimator estimator = scheduler->typical;
    estimator.classes = scheduler->facts->size_classes;
    double longest = 1, second = 1;
    for (int a = 0; a < shape->rank; a++) {
        const Span *span = shape->axes[a].span;
        double length = span ? count_formula(&estimator, span->loop, span->counter)->number
                             : (double)shape->axes[a].length;
        second = fmax(second, fmin(longest, length));
        longest = fmax(longest, length);
    }
    return (int64_t)fmin(second, INT32_MAX);
}

/* Otherwise a plain product of integers is as fast in any tiles. */
static bool takes_any_bytes(const Cpu *cpu) {
    for (int i = 0; i < cpu->units.count; i++)
        if (cpu->units.items[i].terms == 4 && cpu->units.items[i].sum == TYPE_I32)
            return true;
    return false;
}

static int64_t size_of(const Op *loop) {
    const Span *span = loop->counters.items[0].span;
    return span->size ? span->size : WHOLE_TILE;
}

static bool gains(const Scheduler *scheduler, const Op *loop) {
    const Span *span = loop->code == OP_FOR ? loop->counters.items[0].span : NULL;
    if (!span || !is_number(operand(loop, 0), 0) || !loop->results.count ||
        is_scalar(result_of(loop)) || !is_number(operand(loop->regions[0]->last, 0), 1) ||
        (scheduler->options->precise && !span->size))
        return false;
    int64_t size = size_of(loop);
    const Value *stop = operand(loop, 1);
    if (size > LARGEST_TILE || has_whole_tiles(loop, size) ||
        (defined_by(stop, OP_CONSTANT) ? (int64_t)stop->op->bits < size : size & (size - 1)))
        return false;
    bool contracts = false, whole = is_integer(result_of(loop)->type), blocks = false,
         narrow = false, words = false, unpacks = false;
    for (const Op *op = loop->regions[0]->first; op; op = op->next) {
        if (op->regions[0] || opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT))
            return false;
        if (!op->results.count)
            continue;
        const Value *result = result_of(op);
        if (op->code == OP_MMA && operand(op, 0)->shape.axes[result->shape.rank].span == span)
            contracts |=
                result->type == TYPE_I32 ||
                (result->type == TYPE_F32 && expected_rows(scheduler, &result->shape) <= FEW_ROWS);
        bool loads = op->code == OP_LOAD && is_integer(result->type) && result->shape.rank > 1 &&
                     span_axes(&result->shape, span);
        blocks |= loads && !span->size && known_elements(&result->shape) >= BLOCK;
        narrow |= loads && element_bytes(result->type) < 4;
        words |= loads && element_bytes(result->type) == 4;
        unpacks |= (op->code == OP_SHIFT_RIGHT || op->code == OP_AND || op->code == OP_TAKE) &&
                   !is_scalar(result) && span_axes(&result->shape, span);
    }
    bool by_matrices =
        whole && cpu_multiplies_matrices(&scheduler->target->cpu,
                                         expected_rows(scheduler, &result_of(loop)->shape),
                                         span->size ? size : INT64_MAX, !span->size && !unpacks);
    return contracts && !blocks && !by_matrices &&
           (unpacks ? narrow || words
                    : narrow && (!whole || span->size || takes_any_bytes(&scheduler->target->cpu)));
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a short last tile in a loop of its own"};
    offered[1] = (Alternative){.description = "with all tiles in one loop"};
    EACH_OP(op, program->regions[0])
        if (!scheduler->target->gpu && gains(scheduler, op))
            return true;
    return false;
}

static void peel_last_tile(Builder *builder, Op *loop) {
    stand_before(builder, loop);
    Value *size = build_integer(builder, size_of(loop));
    Value *count = build_binary(builder, OP_MAXIMUM, operand(loop, 1), operand(loop, 0));
    Value *end = build_binary(builder, OP_MULTIPLY,
                              build_binary(builder, OP_FLOOR_DIVIDE, count, size), size);
    Op *whole = copy_op(&(Copier){.builder = builder}, loop);
    whole->operands.items[1] = loop->operands.items[0] = end;
    for (int i = 0; i < loop->results.count; i++)
        loop->operands.items[2 + i] = whole->results.items[i];
}

static void apply(Scheduler *scheduler, Op *program) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op))
        if (gains(scheduler, op))
            peel_last_tile(&scheduler->builder, op);
}

const Rewrite peel_short_tiles = {
    .name = "whole-tiles", .for_speed = true, .offer = offer, .apply = apply};
