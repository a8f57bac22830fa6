/* Makes 16-bit floats of f32 factors that are narrow values times scales, for a GPU's matrix units.
 *
 *     (f32(A[m, k]) * ScaleA[m, k // 128]) @ (f32(B[n, k]) * exp2(f32(Exponent[n, k // 32]))).T
 *
 * Only multiply-adds take full f32. But a factor keeps its *core*, as much of it as 16 bits hold
 * exactly, which here is A and all of the right factor. Its other scales multiply the product. They
 * must be the same along the whole contracted tile, so one that changes with every block of indexes
 * gives that tile its size.
 *
 * If only one factor has a core, as with attention's f32 weights beside a cache of bytes, the other
 * also takes its scales that run along the contracted axis. factor_parts.c does the rest. */
#include "base/integer.h"
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/precision.h"
#include "schedule/product_nest.h"
#include "schedule/units.h"

enum { SHORTEST_BLOCK = 16, LONGEST_TILE = 128, SEARCH_DEPTH = 12, MOST_MULTIPLICANDS = 8 };
enum { MOST_BYTE_TERMS = 1 << 15 /* whose sum fits i32 */ };
static const int64_t whole_axis = INT64_C(1) << 62;

/* The block_length of an index that is divided by a constant. */
static int64_t quotient_block(const Value *index, int axis, int64_t divisor) {
    Axis along = index->shape.axes[axis];
    int64_t tile = along.span ? along.span->size : along.length;
    int64_t block = tile && divisor % tile == 0 ? tile : divisor & -divisor;
    return long_axes(index) == 1U << axis && aligned_run(index, block, &along) == axis ? block : 1;
}

/* The value is the same throughout each block of so many indexes on that axis. */
static int64_t block_length(const Scheduler *scheduler, const Value *value, int axis, int depth) {
    if (axis == NO_AXIS || is_scalar(value))
        return whole_axis;
    const Op *op = value->op;
    if (!op || depth > SEARCH_DEPTH)
        return 1;
    if (op->code == OP_VIEW)
        return block_length(scheduler, operand(op, 0), axis_behind_view(op, axis), depth + 1);
    Bits bits;
    if ((op->code == OP_FLOOR_DIVIDE || op->code == OP_SHIFT_RIGHT) && value->type == TYPE_I64 &&
        !is_scalar(operand(op, 0)) && is_constant(operand(op, 1), &bits) && (int64_t)bits > 0) {
        int64_t divisor =
            op->code == OP_FLOOR_DIVIDE ? (int64_t)bits : INT64_C(1) << smaller((int64_t)bits, 61);
        return larger(quotient_block(operand(op, 0), axis, divisor),
                      block_length(scheduler, operand(op, 0), axis, depth + 1));
    }
    const Op *program = enclosing_program(op);
    bool can_repeat = op->code == OP_LOAD
                          ? program && !may_be_written(scheduler, program, op->tensor)
                          : opcode_has(op->code, ELEMENTWISE);
    int64_t length = can_repeat ? whole_axis : 1;
    for (int i = 0; i < op->operands.count && length > 1; i++)
        length = smaller(length, block_length(scheduler, operand(op, i), axis, depth + 1));
    return length;
}

/* The first slice, along that axis, of a value that has a block_length above 1. */
static Value *build_first_slice(Builder *builder, Value *value, int axis) {
    if (axis == NO_AXIS || is_scalar(value))
        return value;
    const Op *op = value->op;
    Shape shape = value->shape;
    shape.axes[axis] = (Axis){.length = 1};
    if (op->code == OP_IOTA)
        return build_broadcast(builder, build_integer(builder, 0), &shape);
    if (op->code == OP_VIEW)
        return build_view(builder,
                          build_first_slice(builder, operand(op, 0), axis_behind_view(op, axis)),
                          &shape, op->axes);
    Value **operands = NEW_ARRAY(builder->context, Value *, op->operands.count);
    for (int i = 0; i < op->operands.count; i++)
        operands[i] = build_first_slice(builder, operand(op, i), axis);
    Value *slice =
        build_value(builder, op->code, value->type, &shape, op->operands.count, operands);
    slice->op->tensor = op->tensor;
    return slice;
}

/* One of the values whose product, or quotient, a tile is. */
typedef struct {
    Opcode code;
    Value *value;
    int places[MAX_RANK]; /* of its axes among the tile's */
    int depth;            /* its contracted axis, or NO_AXIS */
    int64_t block;        /* its block_length along that */
    bool crosses;         /* to the other factor */
} Multiplicand;

typedef struct {
    const Value *source;  /* the factor, behind its views */
    int places[MAX_RANK]; /* of the source's axes among the factor's */
    Multiplicand multiplicands[MOST_MULTIPLICANDS];
    int count;
    int64_t core_below; /* those with a shorter block make up the core */
} Factor;

/* `room` is how many it may add. */
static void take_apart(Factor *factor, Multiplicand whole, int room) {
    const Op *op = whole.value->op;
    Multiplicand part = whole;
    if (defined_by(whole.value, OP_VIEW)) {
        part.value = operand(op, 0);
        part.depth = whole.depth == NO_AXIS ? NO_AXIS : axis_behind_view(op, whole.depth);
        for (int a = 0; a < part.value->shape.rank; a++)
            part.places[a] = op->axes[a] < 0 ? NO_AXIS : whole.places[op->axes[a]];
        take_apart(factor, part, room);
    } else if (room > 1 && whole.code == OP_MULTIPLY && whole.depth != NO_AXIS &&
               !is_scalar(whole.value) &&
               (defined_by(whole.value, OP_MULTIPLY) || defined_by(whole.value, OP_DIVIDE))) {
        int before = factor->count;
        part.value = operand(op, 0);
        take_apart(factor, part, room - 1);
        part.value = operand(op, 1);
        part.code = op->code;
        take_apart(factor, part, room - (factor->count - before));
    } else {
        factor->multiplicands[factor->count++] = whole;
    }
}

static Factor read_factor(const Scheduler *scheduler, const Op *mma, int side) {
    Factor factor = {.count = 0};
    Multiplicand whole = {OP_MULTIPLY, source_of_views(operand(mma, side), NULL, factor.places),
                          .depth = NO_AXIS};
    factor.source = whole.value;
    for (int a = 0; a < whole.value->shape.rank; a++) {
        whole.places[a] = a;
        whole.depth = factor.places[a] == result_of(mma)->shape.rank ? a : whole.depth;
    }
    take_apart(&factor, whole, MOST_MULTIPLICANDS);
    for (Multiplicand *each = factor.multiplicands; each < factor.multiplicands + factor.count;
         each++) {
        each->block = block_length(scheduler, each->value, each->depth, 0);
        if (each->block == whole_axis && contracted_length(mma) &&
            mma->parent->owner->code == OP_FOR && defined_within(each->value, mma->parent))
            each->block = contracted_length(mma); /* the next tile has another */
    }
    return factor;
}

/* Whether the type holds the product of the multiplicands whose blocks are shorter than `below`. */
static bool holds_core(Precision *precision, const Factor *factor, int64_t below,
                       ElementType type) {
    int bits = 1, count = 0;
    for (const Multiplicand *each = factor->multiplicands;
         each < factor->multiplicands + factor->count; each++) {
        if (each->block >= below)
            continue;
        int own = significant_bits(precision, each->value, type);
        bits = bits_of_product(bits, own);
        if (bits > fraction_bits(type) + 1 || (each->code == OP_DIVIDE && (own > 1 || !count)))
            return false;
        count++;
    }
    return count == 1 || (count && type == TYPE_BF16); /* a product may leave the range of f16 */
}

/* The longest block that the factor's scales can be left with, or 0. */
static int64_t find_core(Precision *precision, const Factor *factor, ElementType type) {
    int64_t longest = 0;
    for (int i = factor->count; i >= 0; i--) {
        int64_t block = i < factor->count ? factor->multiplicands[i].block : whole_axis;
        if (block > longest && holds_core(precision, factor, block, type))
            longest = block;
    }
    return longest;
}

typedef struct {
    Op *mma;
    Factor factors[2];
    ElementType type; /* of the cores */
    int64_t block;    /* what the contracted tile's size must divide */
    int wide;         /* the side of a factor that stays as it is, or -1 */
} NarrowProduct;

/* If the core is one converted value, the type that it comes from. Otherwise f32. */
static ElementType core_origin(const Factor *factor) {
    ElementType type = TYPE_F32;
    int count = 0;
    for (const Multiplicand *each = factor->multiplicands;
         each < factor->multiplicands + factor->count; each++)
        if (each->block < factor->core_below && count++ == 0 && defined_by(each->value, OP_CONVERT))
            type = operand(each->value->op, 0)->type;
    return count == 1 ? type : TYPE_F32;
}

static bool is_integer_byte(ElementType type) {
    return type == TYPE_I8 || type == TYPE_U8;
}

/* Whether scales with that block_length are the same throughout each contracted tile. */
static bool covers_tile(const Op *mma, int64_t block) {
    return block == whole_axis || (contracted_length(mma) && block >= SHORTEST_BLOCK &&
                                   block % contracted_length(mma) == 0);
}

static bool has_scales(const Factor *factor) {
    bool found = false;
    for (int i = 0; i < factor->count; i++)
        found |= factor->multiplicands[i].block >= factor->core_below;
    return found;
}

/* Whether the loop over the contracted span would do the same with shorter tiles. */
static bool can_shorten_tiles(const Op *mma) {
    const Span *span = contracted_axis(mma).span;
    if (!span || span->loop != mma->parent->owner)
        return false;
    const Value *counter = mma->parent->arguments.items[0];
    bool can = span->loop->results.count == 1 &&
               operand(mma, 2) == mma->parent->arguments.items[1] &&
               operand(mma->parent->last, 1) == result_of(mma) &&
               is_number(operand(mma->parent->last, 0), 1);
    for (const Op *op = mma->parent->first; can && op->code != OP_YIELD; op = op->next) {
        can = op == mma || opcode_has(op->code, ELEMENTWISE) || op->code == OP_LOAD ||
              op->code == OP_VIEW || op->code == OP_IOTA;
        for (int i = 0; op != mma && i < op->operands.count; i++) {
            const Value *used = operand(op, i);
            bool in_tile =
                used == counter || (defined_by(used, OP_IOTA) && used->shape.axes[0].span == span);
            can &= used != operand(mma, 2) &&
                   (!in_tile || (op->code == OP_ADD && operand(op, 0) == counter &&
                                 defined_by(operand(op, 1), OP_IOTA) &&
                                 result_of(op)->shape.axes[0].span == span));
        }
    }
    return !span->size || can;
}

static bool find_two_cores(Precision *precision, NarrowProduct *found) {
    static const ElementType types[] = {TYPE_F16, TYPE_BF16};
    for (int i = 0; i < 2; i++) {
        int64_t left = find_core(precision, &found->factors[0], types[i]);
        int64_t right = left ? find_core(precision, &found->factors[1], types[i]) : 0;
        if (smaller(left, right) <= found->block)
            continue;
        found->type = types[i];
        found->block = smaller(left, right);
        found->factors[0].core_below = left;
        found->factors[1].core_below = right;
    }
    ElementType a = core_origin(&found->factors[0]), b = core_origin(&found->factors[1]);
    /* Two different 8-bit floats in f16 would be taken for their plain product, whose sums are
     * short. */
    if (is_byte_float(a) && is_byte_float(b) && a != b)
        found->type = TYPE_BF16;
    if (is_integer_byte(a) && is_integer_byte(b) && found->block >= 2 * SHORTEST_BLOCK &&
        contracted_length(found->mma) <= MOST_BYTE_TERMS)
        found->type = TYPE_I32;
    return covers_tile(found->mma, found->block) ||
           (found->block >= SHORTEST_BLOCK && contracted_length(found->mma) % found->block == 0 &&
            can_shorten_tiles(found->mma));
}

static bool find_one_core(Precision *precision, NarrowProduct *found, int side) {
    Factor factor = found->factors[side];
    if (find_core(precision, &found->factors[!side], TYPE_BF16) == whole_axis)
        return false;
    bool both_vary = factor_has_axis(found->mma, !side, result_of(found->mma)->shape.rank);
    for (Multiplicand *each = factor.multiplicands; each < factor.multiplicands + factor.count;
         each++) {
        each->crosses = both_vary && each->depth != NO_AXIS && each->value->shape.rank == 1;
        each->block = each->crosses ? whole_axis : each->block;
    }
    factor.core_below = find_core(precision, &factor, TYPE_BF16);
    if (!covers_tile(found->mma, factor.core_below) || !has_scales(&factor))
        return false;
    found->type = TYPE_BF16;
    found->block = factor.core_below;
    found->wide = !side;
    found->factors[side] = factor;
    found->factors[!side].count = 0;
    return true;
}

static bool find_narrow_product(Precision *precision, Op *op, NarrowProduct *found) {
    if (!is_matrix_product(op) || has_taps(op) || operand(op, 0)->type != TYPE_F32 ||
        result_of(op)->type != TYPE_F32)
        return false;
    *found = (NarrowProduct){op, .wide = -1};
    for (int side = 0; side < 2; side++)
        found->factors[side] = read_factor(precision->scheduler, op, side);
    return find_two_cores(precision, found) || find_one_core(precision, found, 1) ||
           find_one_core(precision, found, 0);
}

typedef LIST(NarrowProduct) NarrowProducts;

static NarrowProducts find_narrow_products(const Scheduler *scheduler, const Op *program) {
    NarrowProducts found = {0};
    const Gpu *gpu = scheduler->target->gpu;
    if (!gpu || !gpu->units.count || scheduler->options->precise)
        return found;
    Precision precision = {scheduler, NULL};
    NarrowProduct product;
    for (Op *op = program->regions[0]->first; op; op = walk_next(program->regions[0], op))
        if (find_narrow_product(&precision, op, &product))
            PUSH(scheduler->builder.context, found, product);
    return found;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    NarrowProducts products = find_narrow_products(scheduler, program);
    if (!products.count)
        return false;
    bool scaled =
        has_scales(&products.items[0].factors[0]) || has_scales(&products.items[0].factors[1]);
    offered[0] =
        (Alternative){.description = format_string(
                          scheduler->builder.context, "with %snarrow factors converted to %s",
                          scaled ? "a product scaled in place of its factors, and " : "",
                          element_name(products.items[0].type))};
    offered[1] = (Alternative){.description = "with those factors in f32"};
    return true;
}

static Value *build_core(Builder *builder, const NarrowProduct *product, int side) {
    const Factor *factor = &product->factors[side];
    Value *core = NULL;
    for (const Multiplicand *each = factor->multiplicands;
         each < factor->multiplicands + factor->count; each++) {
        if (each->block >= factor->core_below)
            continue;
        Value *value = product->type == TYPE_I32 ? operand(each->value->op, 0) : each->value;
        value = build_view(builder, value, &factor->source->shape, each->places);
        core = core ? build_binary(builder, each->code, core, value) : value;
    }
    core = build_convert(builder, core, product->type);
    return product->wide < 0 ? core : build_convert(builder, core, TYPE_F32);
}

static Value *build_wide_factor(Builder *builder, const NarrowProduct *product, int side) {
    const Factor *other = &product->factors[!side];
    int axes[MAX_RANK];
    Value *wide = (Value *)behind_views(operand(product->mma, side), axes);
    for (const Multiplicand *each = other->multiplicands;
         each < other->multiplicands + other->count; each++) {
        if (each->crosses)
            wide = build_binary(builder, each->code, wide,
                                build_view(builder, each->value, &wide->shape,
                                           &axes[result_of(product->mma)->shape.rank]));
    }
    return wide;
}

static Value *apply_scales(Builder *builder, const Factor *factor, Value *product) {
    for (const Multiplicand *each = factor->multiplicands;
         each < factor->multiplicands + factor->count; each++) {
        if (each->block < factor->core_below || each->crosses)
            continue;
        Value *scale = build_first_slice(builder, each->value, each->depth);
        int places[MAX_RANK];
        for (int a = 0; a < scale->shape.rank; a++)
            places[a] =
                is_unit_axis(scale->shape.axes[a]) ? NO_AXIS : factor->places[each->places[a]];
        product = build_binary(
            builder, each->code, product,
            is_scalar(scale) ? scale : build_view(builder, scale, &product->shape, places));
    }
    return product;
}

static void narrow_product(Builder *builder, const NarrowProduct *found) {
    Op *mma = found->mma;
    const Shape *shape = &result_of(mma)->shape;
    Span *span = contracted_axis(mma).span;
    if (span && (!covers_tile(mma, found->block) || (found->type == TYPE_I32 && !span->size)))
        span->size = smaller(found->block, LONGEST_TILE);
    stand_before(builder, mma);
    Value *operands[3];
    for (int side = 0; side < 2; side++)
        operands[side] = build_view(builder,
                                    side == found->wide ? build_wide_factor(builder, found, side)
                                                        : build_core(builder, found, side),
                                    &operand(mma, side)->shape, found->factors[side].places);
    ElementType sum = found->type == TYPE_I32 ? TYPE_I32 : TYPE_F32;
    operands[2] = build_broadcast(builder, build_constant(builder, sum, 0), shape);
    Value *bare = build_value(builder, OP_MMA, sum, shape, 3, operands);
    Value *product = build_convert(builder, bare, TYPE_F32);
    for (int side = 0; side < 2; side++)
        product = apply_scales(builder, &found->factors[side], product);
    if (product == bare)
        bare->op->operands.items[2] = operand(mma, 2);
    else if (!is_number(operand(mma, 2), 0))
        product = build_binary(builder, OP_ADD, operand(mma, 2), product);
    replace_with_new(mma, product);
}

/* Products that share a span may want different sizes for it, so each is found anew. */
static void apply(Scheduler *scheduler, Op *program) {
    NarrowProducts products = find_narrow_products(scheduler, program);
    for (NarrowProduct *each = products.items; each < products.items + products.count; each++)
        if (find_narrow_product(&(Precision){scheduler, NULL}, each->mma, each))
            narrow_product(&scheduler->builder, each);
}

const Rewrite narrow_factors = {.name = "narrow-factors",
                                .only_if_likely = true,
                                .for_many_rows = true,
                                .offer = offer,
                                .apply = apply};
