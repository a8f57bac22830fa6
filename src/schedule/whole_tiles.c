/* On a CPU, a product with packed weights takes its last, short tile in a loop of its own:
 *
 *     for k in tiles(K):                   for k in tiles(K // 32 * 32):
 *         acc += A[m, k] @ B[k, n]   to        acc += A[m, k] @ B[k, n]
 *                                          for k in tiles(range(K // 32 * 32, K)): the same
 *
 * Each round of the first then has a known length, as a decoding loop needs. In a flat tensor, as
 * in Q[(n * K + k) // 2], a guard asks that each row is whole tiles too. */
#include "schedule/whole_tiles.h"

#include "base/integer.h"
#include "ir/axes.h"
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "target/gpu.h"

#include <math.h>

enum {
    DEPTH = 8,
    DECODED_ROWS = 256,
    DECODED_ROWS_BESIDE_UNITS = 16,
    LARGEST_TILE = 1024,
    LEAST_TERMS = 32, /* of a round */
    MOST_TERMS = 128,
    BLOCK = 8, /* elements for each index, from which a tile of one is enough to decode */
};

static bool multiple_within(const Value *value, int64_t size, int depth) {
    const Op *op = value->op;
    if (defined_by(value, OP_CONSTANT))
        return (int64_t)op->bits % size == 0;
    if (depth && defined_by(value, OP_VIEW))
        return multiple_within(operand(op, 0), size, depth - 1);
    if (defined_by(value, OP_MULTIPLY) && is_number(operand(op, 1), size) &&
        defined_by(operand(op, 0), OP_FLOOR_DIVIDE) &&
        is_number(operand(operand(op, 0)->op, 1), size))
        return true;
    if (!depth || size & (size - 1)) /* wrapping keeps only the low bits */
        return false;
    if (!op) {
        const Op *loop = value->region->owner;
        return loop->code == OP_FOR && !value->index && loop->counters.items[0].step % size == 0 &&
               multiple_within(operand(loop, 0), size, depth - 1);
    }
    if (op->code == OP_SHIFT_LEFT)
        return defined_by(operand(op, 1), OP_CONSTANT) &&
               operand(op, 1)->op->bits >= (Bits)__builtin_ctzll((Bits)size);
    bool either = op->code == OP_MULTIPLY || op->code == OP_AND;
    if (!either && !is_sum(op) && op->code != OP_MINIMUM && op->code != OP_MAXIMUM)
        return false;
    return multiple_within(operand(op, 0), size, depth - 1) +
               multiple_within(operand(op, 1), size, depth - 1) >
           !either;
}

bool is_multiple(const Value *value, int64_t size) {
    return size == 1 || multiple_within(value, size, DEPTH);
}

bool has_whole_tiles(const Op *loop, int64_t size) {
    return is_multiple(operand(loop, 0), size) && is_multiple(operand(loop, 1), size);
}

int64_t greatest_divisor(int64_t a, int64_t b) {
    return b ? greatest_divisor(b, a % b) : a;
}

int64_t divisor_of(const Op *op) {
    Bits bits;
    Opcode code = op->code;
    if ((code != OP_FLOOR_DIVIDE && code != OP_MODULO && code != OP_SHIFT_RIGHT &&
         code != OP_AND) ||
        result_of(op)->type != TYPE_I64 || !is_constant(operand(op, 1), &bits) ||
        bits > (code == OP_SHIFT_RIGHT ? 30 : INT32_MAX - 1))
        return 0;
    if (code == OP_AND)
        return bits & (bits + 1) ? 0 : (int64_t)bits + 1;
    return code == OP_SHIFT_RIGHT ? (int64_t)1 << bits : (int64_t)bits;
}

/* Whether an index is a sum of multiples, one of them of the span's indexes. */
static bool follows_span(const Value *index, const Span *span, int depth) {
    const Op *op = index->op;
    if (!op || !depth || !span_axes(&index->shape, span))
        return false;
    bool follows = op->code == OP_IOTA;
    if (is_sum(op) || op->code == OP_MULTIPLY || op->code == OP_VIEW)
        for (int i = 0; i < op->operands.count; i++)
            follows |= follows_span(operand(op, i), span, depth - 1);
    return follows;
}

int64_t period_of(const Op *loop) {
    const Span *span = loop->counters.items[0].span;
    int64_t period = 1;
    EACH_OP(op, loop->regions[0]) {
        int64_t divisor = span ? divisor_of(op) : 0;
        if (divisor && period <= INT32_MAX && follows_span(operand(op, 0), span, DEPTH))
            period *= divisor / greatest_divisor(period, divisor);
    }
    while (period > MOST_TERMS && period % 2 == 0)
        period /= 2;
    return period;
}

bool divides_indexes(const Op *loop) {
    return period_of(loop) > 1;
}

bool loads_codes(const Op *op) {
    return op->code == OP_LOAD && !is_scalar(result_of(op)) &&
           (is_integer(op->tensor->type) || is_byte_float(op->tensor->type));
}

bool multiplies_codes(const Op *loop) {
    bool codes = false, multiplies = false;
    EACH_OP(op, loop->regions[0]) {
        codes |= loads_codes(op) && result_of(op)->shape.rank > 1;
        multiplies |= op->code == OP_MMA;
    }
    return codes && multiplies;
}

bool unpacks_codes(const Op *loop) {
    bool loads = false, shifts = false;
    EACH_OP(op, loop->regions[0]) {
        loads |= loads_codes(op);
        shifts |= op->code == OP_SHIFT_RIGHT && result_of(op)->shape.rank > 1;
    }
    return loads && shifts;
}

/* A round takes all the terms that share a scale. An index may stand for several. */
int64_t whole_tile(const Op *loop) {
    int64_t size = period_of(loop), terms = 1;
    EACH_OP(op, loop->regions[0])
        if (size > 1 && op->results.count &&
            span_axes(&result_of(op)->shape, loop->counters.items[0].span))
            terms = larger(terms, known_elements(&result_of(op)->shape));
    while (saturating_product(size, terms) < LEAST_TERMS)
        size *= 2;
    return size;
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

int64_t most_decoded_rows(const Cpu *cpu, const Op *mma) {
    bool has_unit = cpu->amx.count;
    for (int i = 0; i < cpu->units.count; i++)
        has_unit |= is_float(cpu->units.items[i].sum);
    if (has_unit && operand(mma, 0)->type == TYPE_BF16)
        return DECODED_ROWS_BESIDE_UNITS;
    /* The other forms pass over their sums for each product, and again if it has its own. */
    Axis terms = operand(mma, 0)->shape.axes[result_of(mma)->shape.rank];
    int64_t length = terms.span ? terms.span->size : terms.length;
    bool is_short = length && length < (operand(mma, 2)->op ? MOST_TERMS : LEAST_TERMS);
    return is_short ? INT64_MAX : DECODED_ROWS;
}

/* That share a pass over the weights; fewer if the kernel's own tiles are small. */
static int64_t rows_of_tile(const Scheduler *scheduler, const Shape *shape) {
    int64_t rows = expected_rows(scheduler, shape);
    for (int a = 0; a < shape->rank; a++)
        if (shape->axes[a].span && shape->axes[a].span->size)
            rows = smaller(rows, shape->axes[a].span->size);
    return rows;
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
    return span->size ? span->size : whole_tile(loop);
}

static bool gains(const Scheduler *scheduler, const Op *loop) {
    const Span *span = loop->code == OP_FOR ? loop->counters.items[0].span : NULL;
    if (!span || !loop->results.count || is_scalar(result_of(loop)) ||
        !is_number(operand(loop->regions[0]->last, 0), 1) ||
        (scheduler->options->precise && !span->size))
        return false;
    int64_t size = size_of(loop);
    const Value *stop = operand(loop, 1);
    if (size > LARGEST_TILE || !is_multiple(operand(loop, 0), size) || is_multiple(stop, size) ||
        (defined_by(stop, OP_CONSTANT) && (int64_t)stop->op->bits < size))
        return false;
    bool contracts = false, whole = is_integer(result_of(loop)->type), blocks = false,
         narrow = false, words = false, unpacks = false;
    EACH_OP(op, loop->regions[0]) {
        if (op->code == OP_WHILE ||
            (opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT) && op->code != OP_ASSERT))
            return false;
        if (!op->results.count)
            continue;
        const Value *result = result_of(op);
        const Span *terms =
            op->code == OP_MMA ? operand(op, 0)->shape.axes[result->shape.rank].span : NULL;
        /* A tile of blocks is reshaped into terms: of a known count, or in a loop of their own. */
        if (terms ? terms == span || region_within(terms->loop->parent, loop->regions[0])
                  : op->code == OP_MMA && span->size)
            contracts |=
                result->type == TYPE_I32 ||
                (result->type == TYPE_F32 && rows_of_tile(scheduler, &result->shape) <=
                                                 most_decoded_rows(&scheduler->target->cpu, op));
        bool loads = loads_codes(op) && result->shape.rank > 1 && span_axes(&result->shape, span) &&
                     (is_integer(result->type) || span->size || divides_indexes(loop));
        blocks |= loads && !span->size && known_elements(&result->shape) >= BLOCK &&
                  !divides_indexes(loop);
        narrow |= loads && element_bytes(result->type) < 4;
        words |= loads && element_bytes(result->type) == 4;
        unpacks |= (op->code == OP_SHIFT_RIGHT || op->code == OP_AND || op->code == OP_TAKE) &&
                   !is_scalar(result) && span_axes(&result->shape, span);
    }
    unpacks |= divides_indexes(loop);
    bool by_matrices =
        whole && cpu_multiplies_matrices(&scheduler->target->cpu,
                                         expected_rows(scheduler, &result_of(loop)->shape),
                                         span->size ? size : INT64_MAX, !span->size && !unpacks);
    return contracts && !blocks && !by_matrices &&
           (unpacks ? narrow || words
                    : narrow && (!whole || span->size || takes_any_bytes(&scheduler->target->cpu)));
}

/* The dimension that an index multiplies a row's number by, or NULL. A guard knows it exactly. */
static Value *row_length(const Value *index, int depth) {
    const Op *op = index->op;
    Value *length = NULL;
    if (!op || !depth || (!is_sum(op) && op->code != OP_MULTIPLY && op->code != OP_VIEW))
        return NULL;
    for (int i = 0; i < op->operands.count && !length; i++) {
        Value *from = operand(op, i);
        bool size = defined_by(from, OP_DIMENSION) && is_launch_value(from);
        length = !size ? row_length(from, depth - 1) : op->code == OP_MULTIPLY ? from : NULL;
    }
    return length;
}

/* Of the flat tensor whose indexes the loop divides, or NULL. */
static Value *flat_row_length(const Op *loop) {
    Value *length = NULL;
    EACH_OP(op, loop->regions[0])
        if (!length && divisor_of(op) &&
            follows_span(operand(op, 0), loop->counters.items[0].span, DEPTH))
            length = row_length(operand(op, 0), DEPTH);
    return length;
}

static const Formula *is_whole_tiles(const Scheduler *scheduler, const Op *loop,
                                     const Value *length) {
    Context *context = scheduler->builder.context;
    const Formula *count = value_formula(&scheduler->typical, length);
    const Formula *tiles = formula_with(context, FORMULA_DIVIDE_DOWN, count, (double)size_of(loop));
    const Formula *end = formula_with(context, FORMULA_MULTIPLY, tiles, (double)size_of(loop));
    return formula_of(context, FORMULA_LESS, count, formula_with(context, FORMULA_ADD, end, 1));
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a short last tile in a loop of its own"};
    offered[1] = (Alternative){.description = "with all tiles in one loop"};
    Context *context = scheduler->builder.context;
    bool any = false;
    EACH_OP(op, program->regions[0]) {
        if (scheduler->target->gpu || !gains(scheduler, op))
            continue;
        any = true;
        const Value *length = flat_row_length(op);
        if (!length)
            continue;
        offered[0].guard =
            formula_both(context, offered[0].guard, is_whole_tiles(scheduler, op, length));
    }
    return any;
}

static Value *build_whole_count(Builder *builder, const Op *loop, Value *count) {
    Value *size = build_integer(builder, size_of(loop));
    return build_binary(builder, OP_MULTIPLY, build_binary(builder, OP_FLOOR_DIVIDE, count, size),
                        size);
}

static void peel_last_tile(Builder *builder, Op *loop) {
    stand_before(builder, loop);
    Value *end = build_whole_count(
        builder, loop, build_binary(builder, OP_MAXIMUM, operand(loop, 1), operand(loop, 0)));
    Op *whole = copy_op(&(Copier){.builder = builder}, loop);
    whole->operands.items[1] = loop->operands.items[0] = end;
    for (int i = 0; i < loop->results.count; i++)
        loop->operands.items[2 + i] = whole->results.items[i];
}

/* Gives the program the same length, in a form that shows it to be a multiple. */
static void restate_length(Builder *builder, Op *program, const Op *loop, Value *length) {
    stand_before(builder, program);
    Value *whole = build_whole_count(builder, loop, length);
    EACH_OP(op, program->regions[0])
        for (int i = 0; op->code == OP_MULTIPLY && i < 2; i++)
            op->operands.items[i] = operand(op, i) == length ? whole : operand(op, i);
}

static void apply(Scheduler *scheduler, Op *program) {
    const Region *body = program->regions[0];
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        if (!gains(scheduler, op))
            continue;
        Value *length = flat_row_length(op);
        if (length)
            restate_length(&scheduler->builder, program, op, length);
        peel_last_tile(&scheduler->builder, op);
    }
}

const Rewrite peel_short_tiles = {
    .name = "whole-tiles", .for_speed = true, .offer = offer, .apply = apply};

/* A GPU's packed mapping takes short tiles as they are, and needs only the rows to be whole. */
static const Op *loop_over_flat_codes(const Op *program) {
    for (const Op *loop = program->regions[0]->first; loop; loop = loop->next) {
        const Value *length =
            loop->code == OP_FOR && loop->counters.items[0].span ? flat_row_length(loop) : NULL;
        if (length && size_of(loop) <= LARGEST_TILE && !is_multiple(length, size_of(loop)) &&
            multiplies_codes(loop))
            return loop;
    }
    return NULL;
}

static bool offer_whole_rows(const Scheduler *scheduler, const Op *program,
                             Alternative offered[2]) {
    const Gpu *gpu = scheduler->target->gpu;
    const Op *loop = gpu && gpu->async_copy && !scheduler->options->precise
                         ? loop_over_flat_codes(program)
                         : NULL;
    if (!loop)
        return false;
    offered[0] = (Alternative){"with rows of whole blocks in a flat tensor",
                               .guard = is_whole_tiles(scheduler, loop, flat_row_length(loop))};
    offered[1] = (Alternative){.description = "with rows that start anywhere"};
    return true;
}

static void apply_whole_rows(Scheduler *scheduler, Op *program) {
    const Op *loop = loop_over_flat_codes(program);
    restate_length(&scheduler->builder, program, loop, flat_row_length(loop));
}

const Rewrite align_flat_rows = {
    .name = "flat-rows", .for_speed = true, .offer = offer_whole_rows, .apply = apply_whole_rows};
