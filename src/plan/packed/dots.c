/* A contraction as matrix instructions. A scale that its weights share leaves the sum as one
 * factor, and an offset of their codes as one term, so that the instruction gets the codes
 * themselves. */
#include "plan/decode/product.h"
#include "plan/packed/planner.h"

enum {
    SHORTEST_DOT = 8,
    LONGEST_PLAIN_SUM = 16,
    LONGEST_SPLIT_DOT =
        64, /* a matrix unit rounds its sums towards zero, so those are kept short */
};

static Graph *graph_of(PackedLoop *loop) {
    return &loop->decoding.graph;
}

const MatrixUnit *dot_unit(const Gpu *gpu, ElementType type, int warps) {
    const MatrixUnits *units = &gpu->units;
    for (const MatrixUnit *unit = units->items; unit < units->items + units->count; unit++)
        if (unit->threads == warps * WARP_THREADS && unit->left == type && unit->right == type &&
            unit->rows == warps * 2 * QUADS && unit->depth == 2 * QUAD * unit->terms)
            return unit;
    return NULL;
}

int chain_length(const PackedLoop *loop, int first) {
    Term *const *dots = loop->mixed.items + first;
    int length = 1;
    while (first + length < loop->mixed.count && dots[length]->kind == TERM_DOT &&
           dots[length]->operands[DOT_SUM] == dots[length - 1] &&
           loop->readers[dots[length - 1]->id] == 1)
        length++;
    return length;
}

static bool is_zero(const Term *term) {
    return term->kind == TERM_CONSTANT && !term->bits;
}

/* sum + a * b, where `sum` may be NULL. */
static Term *add_product(Graph *graph, ElementType type, Term *sum, Term *a, Term *b) {
    if (!sum || is_zero(sum))
        return binary_term(graph, OP_MULTIPLY, type, a, b);
    return is_float(type)
               ? operation_term(graph, OP_MULTIPLY_ADD, type, type, (Term *[]){a, b, sum})
               : binary_term(graph, OP_ADD, type, sum, binary_term(graph, OP_MULTIPLY, type, a, b));
}

/* The products of a contraction as a quad holds them. */
typedef struct {
    const MatrixUnit *unit;
    const Product *dealt;
    int each;
    int row_parts, weight_parts; /* 0 for integers */
} Dealt;

static Term *part_of(Graph *graph, Term *term, ElementType type, int part, int parts) {
    return parts ? float_part(graph, term, type, part, parts) : term;
}

static Term *weight_word(PackedLoop *loop, const Dealt *dealt, int first, int part) {
    Term *parts[4], *lanes[QUAD];
    for (int i = 0; i < dealt->unit->terms; i++) {
        for (int lane = 0; lane < QUAD; lane++)
            lanes[lane] =
                part_of(graph_of(loop), dealt->dealt[lane * dealt->each + first + i].weight,
                        dealt->unit->left, part, dealt->weight_parts);
        parts[i] = merge_lanes(loop, lanes);
    }
    return word_term(graph_of(loop), parts, dealt->unit->terms);
}

static Term *row_word(Graph *graph, const Dealt *dealt, int first, int part) {
    Term *parts[4], *lanes[QUAD];
    for (int lane = 0; lane < QUAD; lane++) {
        for (int i = 0; i < dealt->unit->terms; i++)
            parts[i] = part_of(graph, dealt->dealt[lane * dealt->each + first + i].row,
                               dealt->unit->right, part, dealt->row_parts);
        lanes[lane] = word_term(graph, parts, dealt->unit->terms);
    }
    return by_lane_term(graph, lanes);
}

/* Whether it is a small integer, as a float. */
static bool is_code(const Term *weight) {
    return weight->kind == TERM_OPERATION && weight->code == OP_CONVERT &&
           weight->operands[0]->type == TYPE_I32 && fits_type(weight->operands[0]->range, TYPE_I16);
}

/* What lies past a short tile's end may decode to NaN, which an activation of 0 would not hide. */
static Term *mask_word(Graph *graph, const Dealt *dealt, int first) {
    Term *parts[2], *lanes[QUAD], *ones = integer_term(graph, -1);
    if (!dealt->weight_parts)
        return ones;
    for (int lane = 0; lane < QUAD; lane++) {
        for (int i = 0; i < 2; i++) {
            const Product *product = &dealt->dealt[lane * dealt->each + first + i];
            parts[i] = if_live(graph, is_code(product->weight) ? NULL : product->live, TYPE_I32,
                               ones, integer_term(graph, 0));
        }
        lanes[lane] = word_term(graph, parts, 2);
    }
    return by_lane_term(graph, lanes);
}

static Term *add_dots(PackedLoop *loop, const Dealt *dealt, Term *sum, int row_part,
                      int weight_part) {
    Graph *graph = graph_of(loop);
    const MatrixUnit *unit = dealt->unit;
    for (int first = 0; first < dealt->each; first += 2 * unit->terms) {
        Term *operands[DOT_OPERANDS] = {sum};
        for (int i = 0; i < 2; i++) {
            int at = first + i * unit->terms;
            operands[DOT_WEIGHTS + i] = weight_word(loop, dealt, at, weight_part);
            operands[DOT_ROWS + i] = row_word(graph, dealt, at, row_part);
            operands[DOT_MASKS + i] = mask_word(graph, dealt, at);
        }
        sum = make_term(graph, (Term){TERM_DOT, unit->sum, .unit = unit, .count = DOT_OPERANDS,
                                      .operands = operands, .varies = BY_BOTH,
                                      .range = type_range(unit->sum)});
    }
    return sum;
}

/* Products of parts are added from the smallest up, but for those below an f32's last place. */
static Term *add_narrow_floats(PackedLoop *loop, Term *sum, const Product *products, int count) {
    Graph *graph = graph_of(loop);
    Dealt dealt = {0};
    bool halves = true;
    for (int k = 0; k < count; k++) {
        dealt.row_parts = (int)larger(dealt.row_parts, count_parts(products[k].row));
        dealt.weight_parts = (int)larger(dealt.weight_parts, count_parts(products[k].weight));
        halves = halves && fits_float(products[k].row, TYPE_F16) &&
                 fits_float(products[k].weight, TYPE_F16);
    }
    if (halves)
        dealt.row_parts = dealt.weight_parts = 1;
    ElementType type = halves ? TYPE_F16 : TYPE_BF16;
    if (!(dealt.unit = dot_unit(loop->plan->target->gpu, type, 1)))
        return NULL;
    Term *zero = constant_term(graph, TYPE_F32, 0);
    bool splits = dealt.row_parts + dealt.weight_parts > 2;
    loop->in_parts |= splits;
    loop->row_parts = (int)larger(loop->row_parts, dealt.row_parts);
    for (int first = 0, length; first < count; first += length) {
        length = splits ? (int)smaller(count - first, LONGEST_SPLIT_DOT) : count;
        dealt.dealt = deal_products(loop, products + first, length, 2, zero, &dealt.each);
        Term *own = splits || !sum ? zero : sum;
        for (int order = MOST_PARTS - 1; order >= 0; order--)
            for (int part = 0; part <= order && part < dealt.weight_parts; part++)
                if (order - part < dealt.row_parts)
                    own = add_dots(loop, &dealt, own, order - part, part);
        sum = splits && sum && !is_zero(sum) ? binary_term(graph, OP_ADD, TYPE_F32, sum, own) : own;
    }
    return sum;
}

/* The one operand in which two weights differ that are made by the same arithmetic, or -1. */
static int own_operand(const Term *weight, const Term *other) {
    Opcode code = weight->code;
    if (weight->kind != TERM_OPERATION || other->kind != TERM_OPERATION || code != other->code ||
        (code != OP_MULTIPLY && code != OP_MULTIPLY_ADD && code != OP_ADD && code != OP_SUBTRACT))
        return -1;
    int own = -1;
    for (int i = 0; i < weight->count; i++) {
        if (weight->operands[i] != other->operands[i] && own >= 0)
            return -1;
        own = weight->operands[i] != other->operands[i] ? i : own;
    }
    return own;
}

/* Whether a weight is a code that may be 0, or a multiple of one. An offset of anything else may
 * cancel nearly all of it, and so the digits of its sum. */
static bool is_scaled_code(const Term *weight, const Term *other) {
    int own = own_operand(weight, other);
    if (own >= 0 && weight->code == OP_MULTIPLY)
        return is_scaled_code(weight->operands[own], other->operands[own]);
    Interval range = is_code(weight) ? weight->operands[0]->range : type_range(TYPE_I32);
    return range.low <= 0 && range.high >= 0 && range.high - range.low <= UINT8_MAX;
}

/* weight = operands[own] * scale + offset, where either may be NULL. */
typedef struct {
    int own;
    Term *scale, *offset;
} Affine;

/* How many of the first weights share a scale or an offset. */
static int find_affine(Graph *graph, const Product *products, int count, Affine *affine) {
    const Term *first = products[0].weight;
    int own = count > 1 ? own_operand(first, products[1].weight) : -1, run = 1;
    if (own < 0 || (first->code != OP_MULTIPLY &&
                    !is_scaled_code(first->operands[own], products[1].weight->operands[own])))
        return 0;
    while (run < count && own_operand(first, products[run].weight) == own &&
           (first->code == OP_MULTIPLY ||
            is_scaled_code(products[run].weight->operands[own], first->operands[own])))
        run++;
    Term *const *operands = first->operands, *other = operands[!own];
    *affine = (Affine){.own = own};
    if (first->code == OP_MULTIPLY)
        affine->scale = other;
    else if (first->code == OP_MULTIPLY_ADD && own < 2)
        *affine = (Affine){own, other, operands[2]};
    else if (first->code == OP_MULTIPLY_ADD)
        affine->offset = binary_term(graph, OP_MULTIPLY, TYPE_F32, operands[0], operands[1]);
    else if (first->code == OP_SUBTRACT && own)
        *affine = (Affine){own, constant_term(graph, TYPE_F32, f32_as_bits(-1)), other};
    else if (first->code == OP_SUBTRACT)
        affine->offset = operation_term(graph, OP_NEGATE, TYPE_F32, TYPE_F32, &other);
    else
        affine->offset = other;
    return run;
}

static Term *add_floats(PackedLoop *loop, Term *sum, Product *products, int count) {
    Graph *graph = graph_of(loop);
    Term *zero = constant_term(graph, TYPE_F32, 0);
    Affine affine;
    int run = find_affine(graph, products, count, &affine);
    if (run < SHORTEST_DOT)
        return add_narrow_floats(loop, sum, products, count);
    Term *total = NULL, *live = products[0].live;
    for (int k = 0; k < run; k++) {
        live = either_live(graph, live, products[k].live);
        products[k].weight = products[k].weight->operands[affine.own];
        total = k ? binary_term(graph, OP_ADD, TYPE_F32, total, products[k].row) : products[k].row;
    }
    Term *inner = add_floats(loop, affine.scale ? NULL : sum, products, run);
    if (!inner)
        return NULL;
    sum = !affine.scale ? inner
                        : add_product(graph, TYPE_F32, sum, inner,
                                      if_live(graph, live, TYPE_F32, affine.scale, zero));
    if (affine.offset)
        sum = add_product(graph, TYPE_F32, sum, total,
                          if_live(graph, live, TYPE_F32, affine.offset, zero));
    return run == count ? sum : add_floats(loop, sum, products + run, count - run);
}

/* Codes without a sign take fewer instructions, where they fit. */
static Term *sum_of_integers(PackedLoop *loop, ElementType type, Product *products, int count) {
    Graph *graph = graph_of(loop);
    Term **rows = NEW_ARRAY(graph->context, Term *, 2 * count), **weights = rows + count;
    for (int k = 0; k < count; k++) {
        rows[k] = products[k].row;
        weights[k] = products[k].weight;
    }
    Interval left = range_of_all(rows, count), right = range_of_all(weights, count);
    ElementType bytes = fits_type(left, TYPE_I8) ? TYPE_I8 : TYPE_U8;
    Dealt dealt = {.unit = dot_unit(loop->plan->target->gpu, bytes, 1)};
    if (!dealt.unit || !fits_type(left, bytes) || !fits_type(right, TYPE_I16) ||
        right.high - right.low > UINT8_MAX || element_bytes(type) < 4)
        return NULL;
    bool as_they_are = fits_type(right, bytes) && (right.low >= 0 || right.high - right.low > 127 ||
                                                   weights[0]->kind == TERM_LOOKUP);
    int64_t offset = as_they_are                    ? 0
                     : right.high - right.low > 127 ? right.low - type_range(bytes).low
                                                    : right.low;
    for (int k = 0; k < count; k++) {
        products[k].weight = offset_term(graph, weights[k], -offset);
        if (products[k].weight->type != TYPE_I32 || rows[k]->type != TYPE_I32)
            return NULL;
    }
    Term *sum = integer_term(graph, 0);
    dealt.dealt = deal_products(loop, products, count, 4, sum, &dealt.each);
    if (offset)
        sum = binary_term(graph, OP_MULTIPLY, TYPE_I32, sum_term(graph, rows, count),
                          integer_term(graph, offset));
    sum = add_dots(loop, &dealt, sum, 0, 0);
    int64_t most = larger(left.high, -left.low) * larger(right.high, -right.low) * count;
    if (most > INT32_MAX)
        return type == TYPE_I32 ? sum : NULL;
    sum->range = (Interval){-most, most};
    return sum;
}

Term *add_as_dots(PackedLoop *loop, ElementType type, Term *start, Product *products, int count) {
    unsigned by_rows = 0, by_weights = 0;
    for (int k = 0; k < count; k++) {
        by_rows |= products[k].row->varies;
        by_weights |= products[k].weight->varies;
    }
    if (loop->by_lanes || by_weights != BY_COLUMN || by_rows & BY_COLUMN || count < SHORTEST_DOT)
        return NULL;
    for (int k = 0; k < count; k++)
        products[k].weight = tabulated(loop, products[k].weight);
    if (type == TYPE_F32)
        return add_floats(loop, start, products, count);
    Term *sum = is_signed(type) ? sum_of_integers(loop, type, products, count) : NULL;
    return sum ? binary_term(graph_of(loop), OP_ADD, type, start, sum) : NULL;
}

Term *dot_terms(Decoding *decoding, const Op *mma, Term *start, Term **rows, Term **weights,
                int count) {
    PackedLoop *loop = (PackedLoop *)decoding;
    Graph *graph = &decoding->graph;
    ElementType type = result_of(mma)->type;
    Axis depth = operand(mma, 0)->shape.axes[result_of(mma)->shape.rank];
    Term *zero = constant_term(graph, type, 0);
    Product *products = NEW_ARRAY(graph->context, Product, count);
    unsigned varies = 0;
    for (int k = 0; k < count; k++) {
        Term *live = live_term(decoding, depth, k);
        products[k] = (Product){if_live(graph, live, type, rows[k], zero), weights[k], live, 0};
        varies |= weights[k]->varies;
    }
    loop->terms += varies & BY_COLUMN ? count : 0;
    Term *sum = add_as_dots(loop, type, start, products, count);
    if (sum || (varies & BY_COLUMN && count > LONGEST_PLAIN_SUM))
        return sum;
    for (int k = 0; k < count; k++)
        start = add_product(graph, type, start, products[k].row,
                            if_live(graph, products[k].live, type, weights[k], zero));
    return start;
}
