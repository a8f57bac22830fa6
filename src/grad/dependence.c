#include "grad/dependence.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_KNOWN_PARTS = 32, MAX_FACTOR = 1 << 30 };

Dependence dependence_of(const Nest *nest, const Value *value) {
    return nest && value->id < nest->value_count ? nest->values[value->id] : (Dependence){0};
}

Counters counter_bit(const Nest *nest, Level level) {
    for (int i = 0; nest && i < nest->levels.count; i++)
        if (nest->levels.items[i].loop == level.loop && nest->levels.items[i].index == level.index)
            return (Counters)1 << i;
    return 0;
}

Counters counters_around(const Nest *nest, const Region *region) {
    Counters counters = 0;
    for (int i = 0; i < nest->levels.count; i++)
        if (region_within(region, nest->levels.items[i].loop->regions[0]))
            counters |= (Counters)1 << i;
    return counters;
}

static Counters span_bit(const Nest *nest, const Span *span) {
    return span ? counter_bit(nest, (Level){span->loop, span->counter}) : 0;
}

static Counters spans_on(const Nest *nest, const Shape *shape, uint32_t axes) {
    Counters spans = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        spans |= axes >> axis & 1 ? span_bit(nest, shape->axes[axis].span) : 0;
    return spans;
}

static bool is_counter(const Value *value) {
    const Op *owner = value->region ? value->region->owner : NULL;
    return owner && value->index < owner->counters.count;
}

static Level level_of(const Value *counter) {
    return (Level){counter->region->owner, counter->index};
}

static bool small_constant(const Value *value, int64_t *number) {
    Bits bits = 0;
    bool constant = value->type == TYPE_I64 && is_constant(value, &bits);
    *number = (int64_t)bits;
    return constant && *number > -MAX_FACTOR && *number < MAX_FACTOR;
}

static void add_summands(Sum *sum, const Value *value, const int *axes, int64_t factor,
                         int *budget) {
    const Op *op = value->type == TYPE_I64 ? value->op : NULL;
    Opcode code = op ? op->code : OP_YIELD;
    int64_t number;
    if (--*budget < 0 || llabs(factor) >= MAX_FACTOR || llabs(sum->constant) >= MAX_FACTOR) {
        sum->failed = true;
    } else if (small_constant(value, &number)) {
        sum->constant += factor * number;
    } else if (code == OP_VIEW) {
        int inner[MAX_RANK] = {0};
        for (int axis = 0; axis < operand(op, 0)->shape.rank; axis++)
            inner[axis] = op->axes[axis] < 0 ? -1 : axes[op->axes[axis]];
        add_summands(sum, operand(op, 0), inner, factor, budget);
    } else if (code == OP_ADD || code == OP_SUBTRACT) {
        add_summands(sum, operand(op, 0), axes, factor, budget);
        add_summands(sum, operand(op, 1), axes, code == OP_ADD ? factor : -factor, budget);
    } else if (code == OP_NEGATE) {
        add_summands(sum, operand(op, 0), axes, -factor, budget);
    } else if (code == OP_MULTIPLY && small_constant(operand(op, 1), &number)) {
        add_summands(sum, operand(op, 0), axes, factor * number, budget);
    } else if (code == OP_MULTIPLY && small_constant(operand(op, 0), &number)) {
        add_summands(sum, operand(op, 1), axes, factor * number, budget);
    } else if (factor) {
        sum->failed |= sum->count == MAX_SUMMANDS;
        Summand *summand = &sum->items[sum->failed ? 0 : sum->count++];
        *summand = (Summand){.value = value, .factor = factor};
        memcpy(summand->axes, axes, (size_t)value->shape.rank * sizeof *axes);
    }
}

static const int same_axes[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};

static Sum as_sum(const Value *value, const int *axes) {
    Sum sum = {0};
    add_summands(&sum, value, axes, 1, &(int){8 * MAX_SUMMANDS});
    for (int i = 0; i < sum.count; i++) {
        Summand *lane = &sum.items[i];
        const Span *span =
            defined_by(lane->value, OP_IOTA) ? lane->value->shape.axes[0].span : NULL;
        for (int j = 0; span && j < sum.count; j++) {
            if (sum.items[j].value == level_value((Level){span->loop, span->counter}) &&
                sum.items[j].factor == lane->factor) {
                lane->beginning = sum.items[j].value;
                sum.items[j].factor = 0;
                break;
            }
        }
    }
    int kept = 0;
    for (int i = 0; i < sum.count; i++)
        if (sum.items[i].factor)
            sum.items[kept++] = sum.items[i];
    sum.count = kept;
    return sum;
}

Sum index_as_sum(const Value *index) {
    return as_sum(index, same_axes);
}

static void join(Dependence *to, Dependence from, bool same_region) {
    to->counters |= from.counters;
    to->summed |= from.summed;
    to->mixed |= from.mixed;
    to->carried |= from.carried;
    to->changing |= from.changing;
    to->from_data |= from.from_data;
    to->takes_loop |= same_region && from.takes_loop;
    to->takes_fold |= same_region && from.takes_fold;
}

static bool is_written(const Nest *nest, const Tensor *tensor) {
    for (const Op *op = nest->program; op; op = next_within(nest->program, op))
        if (opcode_has(op->code, WRITES_MEMORY) && op->tensor == tensor)
            return true;
    return false;
}

static void study_operation(const Nest *nest, const Op *op, Dependence *found) {
    const Value *result = result_of(op);
    const Shape *first = op->operands.count ? &operand(op, 0)->shape : &result->shape;
    Opcode code = op->code;
    for (int i = 0; i < op->operands.count; i++)
        join(found, dependence_of(nest, operand(op, i)), home_region(operand(op, i)) == op->parent);
    Counters own = spans_on(nest, &result->shape, UINT32_MAX);
    found->counters |= own;
    found->mixed |= found->summed & own;
    found->from_data |= opcode_has(code, READS_MEMORY);
    found->changing |= opcode_has(code, READS_MEMORY) && is_written(nest, op->tensor);
    found->takes_loop |= code == OP_LOAD && nest->saved && !op->tensor->scratch &&
                         nest->saved[op->tensor->parameter];
    found->takes_fold |= code == OP_REDUCE || code == OP_MMA || code == OP_SORT;
    if (code == OP_REDUCE && op->combiner == OP_ADD) {
        found->summed |= spans_on(nest, first, op->reduced);
    } else if (code == OP_MMA) {
        found->summed |= spans_on(nest, first, 1U << result->shape.rank);
    } else if (code == OP_REDUCE || code == OP_ARG_REDUCE) {
        found->mixed |= spans_on(nest, first, op->reduced);
    } else if (code == OP_SORT || code == OP_ARG_SORT || code == OP_SCAN) {
        found->mixed |= spans_on(nest, first, 1U << op->index);
    } else if (code == OP_TAKE || code == OP_PUT || code == OP_IOTA) {
        found->mixed |= spans_on(nest, first, UINT32_MAX);
    } else if (code == OP_LENGTH) {
        found->counters |= span_bit(nest, op->span);
        found->mixed |= span_bit(nest, op->span);
    } else if (is_sum(op) && result->type == TYPE_I64 && found->mixed) {
        Sum sum = as_sum(result, same_axes);
        found->mixed = sum.failed ? found->mixed : 0;
        for (int i = 0; i < sum.count; i++)
            found->mixed |=
                sum.items[i].beginning ? 0 : dependence_of(nest, sum.items[i].value).mixed;
    }
}

static void study_region(Nest *nest, const Region *region);

/* Every result of a loop or a branch is taken to depend on all that any of them does. */
static Dependence study_control(Nest *nest, Op *op) {
    Dependence all = {0}, inside;
    bool loops = op->code == OP_FOR || op->code == OP_WHILE;
    Counters own = op->code == OP_FOR ? counter_bit(nest, (Level){op, 0}) : 0;
    if (op->code == OP_SCAN)
        study_operation(nest, op, &all);
    for (int i = 0; i < op->operands.count; i++) {
        Dependence given = dependence_of(nest, operand(op, i));
        /* A bound that follows the tile, as a causal loop's does, only skips what is masked. */
        if (op->code == OP_FOR && i < 2)
            given.mixed = 0;
        join(&all, given, home_region(operand(op, i)) == op->parent);
    }
    all.changing |= op->code == OP_WHILE;
    do {
        inside = all;
        const Values *arguments = &op->regions[0]->arguments;
        for (int i = op->counters.count; loops && i < arguments->count; i++) {
            Dependence *carried = &nest->values[arguments->items[i]->id];
            join(carried, all, false);
            carried->counters |= own;
            carried->carried |= own;
        }
        for (int side = 0; side < opcode_regions(op->code); side++) {
            const Op *yield = op->regions[side]->last;
            study_region(nest, op->regions[side]);
            for (int i = 0; i < yield->operands.count; i++)
                join(&all, dependence_of(nest, operand(yield, i)), true);
        }
        all.counters &= ~own;
        all.summed &= ~own;
        all.mixed &= ~own;
        all.carried &= ~own;
    } while (loops && (inside.counters != all.counters || inside.summed != all.summed ||
                       inside.mixed != all.mixed || inside.carried != all.carried ||
                       inside.changing != all.changing || inside.from_data != all.from_data));
    all.takes_loop |= loops;
    return all;
}

static void study_region(Nest *nest, const Region *region) {
    for (Op *op = region->first; op; op = op->next) {
        Dependence found = {0};
        if (op->regions[0])
            found = study_control(nest, op);
        else if (op->results.count)
            study_operation(nest, op, &found);
        for (int i = 0; i < op->results.count; i++)
            nest->values[op->results.items[i]->id] = found;
    }
}

Nest *study_nest(Context *context, const Function *function, Op *program, const bool *saved) {
    Nest *nest = NEW(context, Nest);
    *nest = (Nest){context, program, .value_count = function->value_count,
                   .values = NEW_ARRAY(context, Dependence, function->value_count), .saved = saved};
    const Region *body = program->regions[0];
    for (Op *op = program; op; op = next_within(program, op)) {
        for (int i = 0; i < op->counters.count; i++) {
            if (nest->levels.count == MAX_NEST_LEVELS)
                return NULL;
            Counters bit = (Counters)1 << nest->levels.count;
            PUSH(context, nest->levels, ((Level){op, i}));
            nest->values[level_value((Level){op, i})->id] =
                (Dependence){.counters = bit, .mixed = op->counters.items[i].span ? bit : 0};
        }
    }
    study_region(nest, body);
    return nest;
}

/* What two elements that have the same indexes must also have in common. */
typedef struct {
    const Nest *nest;
    Counters counters;
    uint32_t axes;
    Summand parts[MAX_KNOWN_PARTS]; /* quotients and remainders */
    int part_count;
} Knowledge;

static bool is_known(const Knowledge *known, const Summand *summand) {
    const Value *value = summand->value;
    Dependence depends = dependence_of(known->nest, value);
    for (int axis = 0; axis < value->shape.rank; axis++)
        if (!is_unit_axis(value->shape.axes[axis]) && !(known->axes >> summand->axes[axis] & 1))
            return false;
    Counters around = known->nest ? counters_around(known->nest, home_region(value)) : 0;
    return !((depends.changing ? around : depends.counters) & ~known->counters);
}

static bool is_fixed(const Knowledge *known, const Value *value) {
    return is_scalar(value) && is_known(known, &(Summand){.value = value});
}

static bool is_factor(const Value *part, const Value *whole) {
    return part == whole ||
           (defined_by(whole, OP_MULTIPLY) &&
            (is_factor(part, operand(whole->op, 0)) || is_factor(part, operand(whole->op, 1))));
}

/* A factor of a parallel loop's count is not 0 while a program runs. */
static bool is_nonzero(const Knowledge *known, const Value *value) {
    int64_t number;
    const Op *program = known->nest ? known->nest->program : NULL;
    for (int i = 0; program && i < program->counters.count; i++)
        if (is_number(operand(program, 2 * i), 0) && is_factor(value, operand(program, 2 * i + 1)))
            return true;
    return small_constant(value, &number) && number;
}

static bool is_product(const Value *product, const Value *a, const Value *b) {
    int64_t x, y, z;
    if (small_constant(a, &x) && small_constant(b, &y) && small_constant(product, &z))
        return x > 0 && y > 0 && x * y == z;
    const Op *op = defined_by(product, OP_MULTIPLY) ? product->op : NULL;
    return op && defined_by(a, OP_DIMENSION) + defined_by(b, OP_DIMENSION) > 0 &&
           ((operand(op, 0) == a && operand(op, 1) == b) ||
            (operand(op, 0) == b && operand(op, 1) == a));
}

/* Whether `quotient` is what `remainder` leaves out: x // d beside x % d, or x // (c * d) beside
 * x // c % d. */
static bool completes(const Summand *quotient, const Summand *remainder) {
    if (!defined_by(quotient->value, OP_FLOOR_DIVIDE) || !defined_by(remainder->value, OP_MODULO) ||
        memcmp(quotient->axes, remainder->axes, sizeof quotient->axes) != 0)
        return false;
    const Op *high = quotient->value->op, *low = remainder->value->op;
    const Op *inner = defined_by(operand(low, 0), OP_FLOOR_DIVIDE) ? operand(low, 0)->op : NULL;
    return (operand(high, 0) == operand(low, 0) && operand(high, 1) == operand(low, 1)) ||
           (inner && operand(high, 0) == operand(inner, 0) &&
            is_product(operand(high, 1), operand(inner, 1), operand(low, 1)));
}

static void learn(Knowledge *known, const Value *value, const int *axes);

static void learn_part(Knowledge *known, const Summand *part) {
    for (int i = 0; i < known->part_count; i++)
        if (known->parts[i].value == part->value)
            return;
    if (known->part_count == MAX_KNOWN_PARTS || !is_fixed(known, operand(part->value->op, 1)))
        return;
    known->parts[known->part_count++] = *part;
    for (int i = 0; i < known->part_count; i++) {
        const Summand *other = &known->parts[i];
        const Summand *low = completes(part, other) ? other : completes(other, part) ? part : NULL;
        if (low && is_nonzero(known, operand(low->value->op, 1)))
            learn(known, operand(low->value->op, 0), low->axes);
    }
}

static void learn_summand(Knowledge *known, const Summand *summand) {
    const Value *value = summand->value, *counter = summand->beginning ? summand->beginning : value;
    if (is_counter(counter))
        known->counters |= counter_bit(known->nest, level_of(counter));
    if (defined_by(value, OP_IOTA) && summand->axes[0] >= 0)
        known->axes |= 1U << summand->axes[0];
    if (defined_by(value, OP_FLOOR_DIVIDE) || defined_by(value, OP_MODULO))
        learn_part(known, summand);
}

/* How many values from 0 it can have, or MAX_FACTOR if that is not known. */
static int64_t count_of_values(const Summand *summand) {
    const Value *value = summand->value;
    int64_t stop;
    if (defined_by(value, OP_IOTA) && !value->shape.axes[0].span)
        return value->shape.axes[0].length;
    bool counts = is_counter(value) && level_counter(level_of(value)).step > 0 &&
                  is_number(level_start(level_of(value)), 0);
    return counts && small_constant(level_stop(level_of(value)), &stop) ? stop : MAX_FACTOR;
}

/* A sum gives its unknown summands if they are like the digits of a number. */
static void learn(Knowledge *known, const Value *value, const int *axes) {
    Sum sum = as_sum(value, axes);
    Summand digits[MAX_SUMMANDS];
    int count = 0;
    for (int i = 0; !sum.failed && i < sum.count; i++) {
        if (is_known(known, &sum.items[i]))
            continue;
        int at = count++;
        for (; at && llabs(digits[at - 1].factor) > llabs(sum.items[i].factor); at--)
            digits[at] = digits[at - 1];
        digits[at] = sum.items[i];
    }
    for (int i = 0; i + 1 < count; i++)
        if (llabs(digits[i].factor) * count_of_values(&digits[i]) > llabs(digits[i + 1].factor) ||
            llabs(digits[i].factor) == llabs(digits[i + 1].factor))
            return;
    for (int i = 0; i < count; i++)
        learn_summand(known, &digits[i]);
}

Determined determined_by(const Nest *nest, const Op *access, uint32_t used, Counters given) {
    Knowledge known = {.nest = nest, .counters = given};
    int first = first_index(access), count = access->operands.count - first;
    for (int round = 0; round < count; round++)
        for (int i = 0; i < count; i++)
            if (used >> i & 1)
                learn(&known, operand(access, first + i), same_axes);
    const Shape *shape = accessed_shape(access);
    bool all_axes = true;
    for (int axis = 0; axis < shape->rank; axis++)
        all_axes &= is_unit_axis(shape->axes[axis]) || known.axes >> axis & 1;
    return (Determined){known.counters, all_axes};
}

Counters plain_counter(const Nest *nest, const Value *index, bool or_beyond) {
    Sum sum = as_sum(index, same_axes);
    for (int i = 0; !sum.failed && i < sum.count; i++) {
        const Summand *summand = &sum.items[i], *other = &sum.items[!i];
        const Value *counter = summand->beginning ? summand->beginning : summand->value;
        if (summand->factor != 1 || !is_counter(counter))
            continue;
        Level level = level_of(counter);
        if (level_counter(level).step != 1 || (level_counter(level).span && !summand->beginning))
            continue;
        bool beyond = sum.count == 1 ? is_number(level_stop(level), sum.constant)
                                     : sum.count == 2 && !sum.constant && other->factor == 1 &&
                                           other->value == level_stop(level);
        if ((sum.count == 1 && !sum.constant) ||
            (or_beyond && beyond && is_number(level_start(level), 0)))
            return counter_bit(nest, level);
    }
    return 0;
}

Counters digit_counters(const Nest *nest, const Value *index, const Value *extent) {
    Sum sum = as_sum(index, same_axes);
    Counters digits = 0;
    int64_t covered = 1;
    for (int round = 0; !sum.failed && !sum.constant && round < sum.count; round++) {
        for (int i = 0; i < sum.count; i++) {
            const Summand *digit = &sum.items[i];
            if (digit->factor != covered || !is_counter(digit->value) ||
                count_of_values(digit) == MAX_FACTOR)
                continue;
            Level level = level_of(digit->value);
            if (level_counter(level).step != 1 || level_counter(level).span ||
                digits & counter_bit(nest, level))
                continue;
            digits |= counter_bit(nest, level);
            covered *= count_of_values(digit);
        }
    }
    return __builtin_popcountll(digits) == sum.count && is_number(extent, covered) ? digits : 0;
}
