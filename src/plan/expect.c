/* Guesses at run-time sizes from the size classes. They steer costs, never what is legal. */
#include "plan/expect.h"

#include "base/integer.h"

enum { GUESS_DEPTH = 12, UNKNOWN_COUNT = 512 };

typedef struct {
    const Plan *plan;
    bool most; /* the top of each class, not its middle */
} Guesser;

static double unknown(const Guesser *guesser) {
    return guesser->most ? (double)INT32_MAX : UNKNOWN_COUNT;
}

static double guess_dimension(const Guesser *guesser, int index) {
    static const double typical[] = {[SIZE_LARGE] = 2048,
                                     [SIZE_UP_TO_256] = 256,
                                     [SIZE_UP_TO_64] = 64,
                                     [SIZE_UP_TO_16] = 8,
                                     [SIZE_ONE] = 1};
    static const double most[] = {[SIZE_LARGE] = INT32_MAX,
                                  [SIZE_UP_TO_256] = 256,
                                  [SIZE_UP_TO_64] = 64,
                                  [SIZE_UP_TO_16] = 16,
                                  [SIZE_ONE] = 1};
    int64_t pinned = guesser->plan->function->instance.pinned[index];
    if (pinned != UNKNOWN_SIZE)
        return (double)pinned;
    return (guesser->most ? most : typical)[guesser->plan->facts->size_classes[index]];
}

static double guess(const Guesser *guesser, const Value *value, int depth);

static double guess_count(const Guesser *guesser, const Op *loop, int counter, int depth) {
    const Value *start = operand(loop, 2 * counter), *stop = operand(loop, 2 * counter + 1);
    /* A span cut into smaller ones ends at its start plus its length. */
    for (int side = 0; side < 2 && defined_by(stop, OP_ADD); side++)
        if (operand(stop->op, side) == start)
            return guess(guesser, operand(stop->op, !side), depth);
    Guesser typical = {guesser->plan, false};
    double first =
        guesser->most && !defined_by(start, OP_CONSTANT) ? 0 : guess(&typical, start, depth);
    double count = guess(guesser, stop, depth) - first;
    if (loop->counters.items[counter].step < 0)
        count = -count;
    Bits bits;
    if (count < 1 && !is_constant(start, &bits)) /* two guesses have cancelled */
        return unknown(guesser);
    return count;
}

static double guess_counter(const Guesser *guesser, const Value *value, int depth) {
    const Op *loop = value->region->owner;
    if (!loop || value->index >= loop->counters.count)
        return unknown(guesser);
    double start = guess(guesser, operand(loop, 2 * value->index), depth);
    double stop = guess(guesser, operand(loop, 2 * value->index + 1), depth);
    return guesser->most ? stop - 1 : (start + stop - 1) / 2;
}

static double guess_extent(const Guesser *guesser, const Op *op, int depth) {
    const Tensor *tensor = op->tensor;
    if (tensor->scratch)
        return guess(guesser, operand(tensor->scratch, op->index), depth);
    const Extent *extent =
        guesser->plan->function->signature->parameters[tensor->parameter].extents[op->index];
    return extent->kind == EXTENT_DIMENSION ? guess_dimension(guesser, (int)extent->value)
                                            : unknown(guesser);
}

static double guess_arithmetic(const Guesser *guesser, const Op *op, int depth) {
    Opcode code = op->code;
    double a = guess(guesser, operand(op, 0), depth);
    /* What is taken away or divided by is least when the result is most. */
    bool lessens = code == OP_SUBTRACT || code == OP_FLOOR_DIVIDE || code == OP_CEIL_DIVIDE;
    bool counts = lessens && guesser->most && !defined_by(operand(op, 1), OP_CONSTANT);
    double b = counts ? 0 : guess(guesser, operand(op, 1), depth);
    if (code == OP_ADD || code == OP_SUBTRACT)
        return code == OP_ADD ? a + b : a - b;
    if (code == OP_MULTIPLY)
        return a * b;
    if (code == OP_MINIMUM || code == OP_MAXIMUM)
        return (a < b) == (code == OP_MINIMUM) ? a : b;
    if (code == OP_FLOOR_DIVIDE || code == OP_CEIL_DIVIDE)
        return b > 1 ? (a + b - 1) / b : a;
    return code == OP_MODULO ? b : unknown(guesser);
}

static double guess(const Guesser *guesser, const Value *value, int depth) {
    const Op *op = value->op;
    if (!depth-- || !is_integer(value->type) || !is_scalar(value))
        return unknown(guesser);
    if (!op)
        return guess_counter(guesser, value, depth);
    if (op->code == OP_CONSTANT)
        return bits_to_double(op->bits, value->type);
    if (op->code == OP_DIMENSION)
        return guess_dimension(guesser, op->index);
    if (op->code == OP_EXTENT)
        return guess_extent(guesser, op, depth);
    if (op->code == OP_CONVERT)
        return guess(guesser, operand(op, 0), depth);
    if (op->code == OP_LENGTH) {
        double count = guess_count(guesser, op->span->loop, op->span->counter, depth);
        int64_t size = guesser->plan->spans[op->span->id].size;
        double limit = size ? (double)size : guesser->most ? count : PRECISE_TILE_SIZE;
        return count < limit ? count : limit;
    }
    bool binary = opcode_has(op->code, ELEMENTWISE) && op->operands.count == 2;
    return binary ? guess_arithmetic(guesser, op, depth) : unknown(guesser);
}

static int64_t clamp(double value, int64_t low, int64_t high) {
    return value <= (double)low ? low : value < (double)high ? (int64_t)value : high;
}

int64_t expected_count(const Plan *plan, const Op *loop, int counter, bool most) {
    return clamp(guess_count(&(Guesser){plan, most}, loop, counter, GUESS_DEPTH), 1, INT32_MAX);
}

double expected_trips(const Plan *plan, const Op *loop, int counter) {
    Counter counts = loop->counters.items[counter];
    if (counts.span) {
        const SpanPlan *span = &plan->spans[counts.span->id];
        return (double)divide_up(span->count, larger(span->size, 1));
    }
    double step = counts.step < 0 ? -(double)counts.step : (double)counts.step;
    double trips = (double)expected_count(plan, loop, counter, false) / step;
    return trips < 1 ? 1 : trips;
}
