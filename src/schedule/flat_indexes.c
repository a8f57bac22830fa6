/* Gives a flattened index back the counters that the kernel takes it apart into.
 *
 *     for m in parallel(tiles(P * Q)):        to      for p, q in parallel(P, tiles(Q)):
 *         Y[m // Q, m % Q] = ...                          Y[p, q] = ...
 *
 * The indexes then step evenly, so rows move as vectors and a convolution has a window. On a GPU,
 * a factor that was gathered becomes a box, which the copy engine loads. */
#include "analysis/analysis.h"
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/product_nest.h"
#include "schedule/units.h"
#include "schedule/work.h"

enum {
    MOST_FACTORS = 6,
    MOST_DIGITS = 5,
    SHORTEST_ROW = 6,
    SHORTEST_SUMMED_ROW = 24,
    INDEX_DEPTH = 8
};

/* A positive constant times values of the launch that are never negative. */
typedef struct {
    int64_t constant;
    Value *factors[MOST_FACTORS];
    int count;
} Product;

/* A value that is `index % high // low`. */
typedef struct {
    Value *value;
    Product low, high;
} Part;

typedef struct {
    Op *loop; /* the parallel loop, or on a GPU a `for` in it that sums over the pixels */
    int counter;
    LIST(Part) parts;              /* the index itself first */
    Product cuts[MOST_DIGITS + 1]; /* from 1 to the count, each of which divides the next */
    int digits;
} Flat;

static bool multiply_by(Analysis *analysis, Product *product, Value *value, int depth) {
    Bits bits;
    if (is_constant(value, &bits))
        return (int64_t)bits > 0 &&
               !__builtin_mul_overflow(product->constant, (int64_t)bits, &product->constant);
    if (depth && defined_by(value, OP_MULTIPLY))
        return multiply_by(analysis, product, operand(value->op, 0), depth - 1) &&
               multiply_by(analysis, product, operand(value->op, 1), depth - 1);
    if (product->count == MOST_FACTORS || !is_scalar(value) || !is_launch_value(value))
        return false;
    product->factors[product->count++] = value;
    return range_of(analysis, value).low >= 0;
}

static bool divide(Product *product, const Product *by) {
    for (int i = 0; i < by->count; i++) {
        int place = 0;
        while (place < product->count && product->factors[place] != by->factors[i])
            place++;
        if (place == product->count)
            return false;
        product->factors[place] = product->factors[--product->count];
    }
    bool exact = product->constant % by->constant == 0;
    product->constant /= by->constant;
    return exact;
}

static bool divides(const Product *a, Product b) {
    return divide(&b, a);
}

/* The first cut that it divides. */
static int place_of(const Flat *flat, const Product *cut) {
    int place = 0;
    while (place < flat->digits && !divides(cut, flat->cuts[place]))
        place++;
    return place;
}

static bool add_cut(Flat *flat, Product cut) {
    int place = place_of(flat, &cut);
    if (divides(&flat->cuts[place], cut))
        return true;
    if (flat->digits == MOST_DIGITS || !divides(&flat->cuts[place - 1], cut))
        return false;
    for (int i = ++flat->digits; i > place; i--)
        flat->cuts[i] = flat->cuts[i - 1];
    flat->cuts[place] = cut;
    return true;
}

static void find_parts(Context *context, Analysis *analysis, Flat *flat) {
    for (int n = 0; n < flat->parts.count; n++) {
        const Part whole = flat->parts.items[n];
        const Uses *uses = uses_of(analysis, whole.value);
        for (int i = 0; i < uses->count; i++) {
            const Op *op = uses->items[i].op;
            Product cut = whole.low;
            if ((op->code != OP_FLOOR_DIVIDE && op->code != OP_MODULO) || uses->items[i].index ||
                !multiply_by(analysis, &cut, operand(op, 1), MOST_FACTORS) ||
                !divides(&cut, whole.high) || !add_cut(flat, cut))
                continue;
            bool upper = op->code == OP_FLOOR_DIVIDE;
            PUSH(context, flat->parts,
                 ((Part){result_of(op), upper ? cut : whole.low, upper ? whole.high : cut}));
        }
    }
}

/* The span's indexes, if nothing else uses its start. */
static Value *indexes_of(Analysis *analysis, const Op *program, int counter) {
    const Uses *uses = uses_of(analysis, program->regions[0]->arguments.items[counter]);
    const Op *sum = uses->count == 1 ? uses->items[0].op : NULL;
    const Value *iota = sum && sum->code == OP_ADD ? operand(sum, !uses->items[0].index) : NULL;
    return iota && defined_by(iota, OP_IOTA) &&
                   iota->shape.axes[0].span == program->counters.items[counter].span
               ? result_of(sum)
               : NULL;
}

static bool takes_remainders(const Op *program) {
    EACH_OP(op, program->regions[0])
        if (op->code == OP_MODULO && result_of(op)->shape.rank == 1)
            return true;
    return false;
}

/* The bit set of the digits that an index is made from. */
static uint32_t digits_in(const Flat *flat, const Value *index, int depth) {
    for (int n = 0; n < flat->parts.count; n++)
        if (flat->parts.items[n].value == index)
            return (1u << place_of(flat, &flat->parts.items[n].high)) -
                   (1u << place_of(flat, &flat->parts.items[n].low));
    const Op *op = index->op;
    if (is_scalar(index) || defined_by(index, OP_IOTA))
        return 0;
    if (!op || !depth || (!is_sum(op) && op->code != OP_MULTIPLY && op->code != OP_VIEW))
        return UINT32_MAX;
    uint32_t digits = 0;
    for (int i = 0; i < op->operands.count; i++)
        digits |= digits_in(flat, operand(op, i), depth - 1);
    return digits;
}

/* Whether a matrix unit takes a factor whose tensor has an axis for each digit. */
static bool has_boxed_factor(const Gpu *gpu, const Op *program, const Flat *flat) {
    EACH_OP(op, program->regions[0]) {
        const MatrixUnit *unit = is_matrix_product(op) ? fastest_unit(gpu, op) : NULL;
        for (int side = 0; unit && side < 2; side++) {
            const Value *source = behind_views(operand(op, side), NULL);
            if (unit_skips(unit, source))
                source = behind_views(operand(source->op, 0), NULL);
            if (!defined_by(source, OP_LOAD) || source->op->operands.count > MOST_DIGITS)
                continue;
            uint32_t seen = 0;
            bool apart = true;
            for (int i = 0; i < source->op->operands.count; i++) {
                uint32_t digits = digits_in(flat, operand(source->op, i), INDEX_DEPTH);
                apart &= !(digits & seen) && !(digits & (digits - 1));
                seen |= digits;
            }
            if (apart && seen == (1u << flat->digits) - 1)
                return true;
        }
    }
    return false;
}

static bool has_flat_counter(const Scheduler *scheduler, Analysis *analysis, const Op *loop,
                             Flat *flat) {
    Context *context = scheduler->builder.context;
    const Gpu *gpu = scheduler->target->gpu;
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        *flat = (Flat){(Op *)loop, i, .cuts = {{.constant = 1}, {.constant = 1}}, .digits = 1};
        Value *index = span && !is_sized(scheduler, span) ? indexes_of(analysis, loop, i) : NULL;
        if (!index || !is_number(operand(loop, 2 * i), 0) ||
            !multiply_by(analysis, &flat->cuts[1], operand(loop, 2 * i + 1), MOST_FACTORS))
            continue;
        PUSH(context, flat->parts, ((Part){index, flat->cuts[0], flat->cuts[1]}));
        find_parts(context, analysis, flat);
        for (int n = 1; n < flat->parts.count && flat->digits > 1; n++)
            if (place_of(flat, &flat->parts.items[n].high) == 1)
                return !gpu || has_boxed_factor(gpu, loop, flat);
    }
    return false;
}

static bool find_flat(const Scheduler *scheduler, const Op *program, Flat *flat) {
    const Gpu *gpu = scheduler->target->gpu;
    if ((gpu && !gpu->tensor_copy) || scheduler->options->precise || !takes_remainders(program))
        return false;
    Analysis *analysis =
        analyse(scheduler->builder.context, scheduler->builder.function, scheduler->facts);
    if (has_flat_counter(scheduler, analysis, program, flat))
        return true;
    for (const Op *op = program->regions[0]->first; gpu && op; op = op->next)
        if (op->code == OP_FOR && is_number(operand(op->regions[0]->last, 0), 1) &&
            has_flat_counter(scheduler, analysis, op, flat))
            return true;
    return false;
}

/* A product has rows of any kind, and gains only if it has taps. NULL if the program has none. */
static const Formula *rounds_formula(const Scheduler *scheduler, const Op *program) {
    Context *context = scheduler->builder.context;
    EACH_OP(op, program->regions[0]) {
        if (!is_matrix_product(op))
            continue;
        const Formula *rounds = formula_number(context, 1);
        for (const Op *loop = op->parent->owner; loop != program; loop = loop->parent->owner)
            if (loop->code == OP_FOR && !loop->counters.items[0].span)
                rounds = formula_of(context, FORMULA_MULTIPLY, rounds,
                                    count_formula(&scheduler->typical, loop, 0));
        return rounds;
    }
    return NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Flat flat;
    if (!find_flat(scheduler, program, &flat))
        return false;
    const Formula *row = formula_number(context, (double)flat.cuts[1].constant);
    for (int i = 0; i < flat.cuts[1].count; i++)
        row = formula_of(context, FORMULA_MULTIPLY, row,
                         value_formula(&scheduler->typical, flat.cuts[1].factors[i]));
    const Formula *rounds = rounds_formula(scheduler, program);
    const Formula *guard =
        formula_of(context, FORMULA_LESS, formula_number(context, SHORTEST_ROW - 1), row);
    if (rounds)
        guard = formula_of(context, FORMULA_MINIMUM, guard,
                           formula_of(context, FORMULA_LESS, formula_number(context, 1), rounds));
    if (scheduler->target->gpu)
        guard = flat.loop == program
                    ? NULL
                    : formula_of(context, FORMULA_LESS,
                                 formula_number(context, SHORTEST_SUMMED_ROW - 1), row);
    offered[0] = (Alternative){"with a counter for each part of its flat index", .guard = guard};
    offered[1] = (Alternative){.description = "with that index divided in each program"};
    return true;
}

static Value *build_quotient(Builder *builder, Product product, const Product *by) {
    REQUIRE(builder->context, divide(&product, by));
    Value *value = build_integer(builder, product.constant);
    for (int i = 0; i < product.count; i++)
        value = build_binary(builder, OP_MULTIPLY, product.factors[i], value);
    return value;
}

/* A counter from 0 that goes before the one at `place`. */
static Value *insert_counter(Builder *builder, Op *program, int place, Value *count) {
    Region *body = program->regions[0];
    Value *zero = operand(program, 2 * place);
    Counter added = add_counter(builder, program, "(part)", 1, false, 0);
    Value *argument = add_argument(builder, body, TYPE_I64, NULL);
    PUSH(builder->context, program->operands, zero);
    PUSH(builder->context, program->operands, count);
    for (int i = program->counters.count - 1; i >= place; i--) {
        Counter counter = program->counters.items[i] =
            i > place ? program->counters.items[i - 1] : added;
        body->arguments.items[i] = i > place ? body->arguments.items[i - 1] : argument;
        body->arguments.items[i]->index = i;
        program->operands.items[2 * i] = i > place ? operand(program, 2 * i - 2) : zero;
        program->operands.items[2 * i + 1] = i > place ? operand(program, 2 * i - 1) : count;
        if (counter.span)
            counter.span->counter = i;
    }
    return argument;
}

/* One loop runs over all rows, so that it can be split whatever the number of images. */
static void count_rows(Builder *builder, const Flat *flat, Value **digits) {
    Value *rows = build_quotient(builder, flat->cuts[flat->digits], &flat->cuts[1]);
    Op *outer = wrap_in_loop(builder, flat->loop, "(part)", 1);
    outer->operands.items[1] = rows;
    Value *row = outer->regions[0]->arguments.items[0];
    for (int i = 1; i < flat->digits; i++) {
        Value *count = build_quotient(builder, flat->cuts[i + 1], &flat->cuts[i]);
        digits[i] = i + 1 < flat->digits ? build_binary(builder, OP_MODULO, row, count) : row;
        row = build_binary(builder, OP_FLOOR_DIVIDE, row, count);
    }
}

/* The span stays for the last digit. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Flat flat;
    REQUIRE(builder->context, find_flat(scheduler, program, &flat));
    Value *digits[MOST_DIGITS] = {0};
    stand_before(builder, flat.loop);
    flat.loop->operands.items[2 * flat.counter + 1] =
        build_quotient(builder, flat.cuts[1], flat.cuts);
    if (flat.loop != program)
        count_rows(builder, &flat, digits);
    for (int i = 1; flat.loop == program && i < flat.digits; i++)
        digits[i] = insert_counter(builder, program, flat.counter,
                                   build_quotient(builder, flat.cuts[i + 1], &flat.cuts[i]));
    const Op *index = flat.parts.items[0].value->op;
    stand_before(builder, flat.parts.items[0].value->op);
    digits[0] = build_binary(builder, OP_ADD, operand(index, 0), operand(index, 1));
    for (int n = 0; n < flat.parts.count; n++) {
        Part part = flat.parts.items[n];
        stand_before(builder, part.value->op);
        Value *sum = build_integer(builder, 0);
        for (int i = place_of(&flat, &part.low); i < place_of(&flat, &part.high); i++)
            sum = build_binary(builder, OP_ADD, sum,
                               build_binary(builder, OP_MULTIPLY, digits[i],
                                            build_quotient(builder, flat.cuts[i], &part.low)));
        replace_with_new(part.value->op, build_broadcast(builder, sum, &part.value->shape));
    }
}

const Rewrite unflatten_indexes = {.name = "unflatten-indexes",
                                   .for_speed = true,
                                   .only_if_likely = true,
                                   .offer = offer,
                                   .apply = apply};
