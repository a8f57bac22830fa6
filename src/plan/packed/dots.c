/* A contraction as matrix instructions. A scale that its weights share leaves the sum as one
 * factor, so that the instruction gets the codes themselves. An offset of floats stays in the
 * weights: summed apart, it would cancel large activations badly, and infinite ones to NaN. */
#include "plan/decode/product.h"
#include "plan/decode/tables.h"
#include "plan/packed/planner.h"

enum {
    SHORTEST_DOT = 8,
    LONGEST_PLAIN_SUM = 16,
    LONGEST_SPLIT_DOT =
        64, /* a matrix unit rounds its sums towards zero, so those are kept short */
};

/* A warp holds a table of up to 32 entries in a register. */
static const TableRules warp_tables = {.index_bits = MOST_INDEX_BITS, .fewest_operations = 6};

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

static Term *add_plainly(Graph *graph, ElementType type, Term *sum, const Product *products,
                         int count) {
    Term *zero = constant_term(graph, type, 0);
    for (const Product *product = products; product < products + count; product++)
        sum = add_product(graph, type, sum, product->row,
                          if_live(graph, product->live, type, product->weight, zero));
    return sum;
}

/* The products of a contraction as a quad holds them. */
typedef struct {
    const MatrixUnit *unit;
    const Product *dealt;
    int each;
    int row_parts, weight_parts; /* 0 for integers */
} Dealt;

static const Product *dealt_to(const PackedLoop *loop, const Dealt *dealt, int lane) {
    return loop->quad_rounds > 1 ? dealt->dealt : dealt->dealt + (int64_t)lane * dealt->each;
}

static Term *part_of(Graph *graph, Term *term, ElementType type, int part, int parts) {
    return parts ? float_part(graph, term, type, part, parts) : term;
}

static Term *weight_word(PackedLoop *loop, const Dealt *dealt, int first, int part) {
    Term *parts[4], *lanes[QUAD];
    for (int i = 0; i < dealt->unit->terms; i++) {
        for (int lane = 0; lane < QUAD; lane++)
            lanes[lane] = part_of(graph_of(loop), dealt_to(loop, dealt, lane)[first + i].weight,
                                  dealt->unit->left, part, dealt->weight_parts);
        parts[i] = merge_lanes(loop, lanes);
    }
    return word_term(graph_of(loop), parts, dealt->unit->terms);
}

static Term *row_word(PackedLoop *loop, const Dealt *dealt, int first, int part) {
    Graph *graph = graph_of(loop);
    Term *parts[4], *lanes[QUAD];
    for (int lane = 0; lane < QUAD; lane++) {
        for (int i = 0; i < dealt->unit->terms; i++)
            parts[i] = part_of(graph, dealt_to(loop, dealt, lane)[first + i].row,
                               dealt->unit->right, part, dealt->row_parts);
        lanes[lane] = word_term(graph, parts, dealt->unit->terms);
    }
    return loop->quad_rounds > 1 ? lanes[0] : by_lane_term(graph, lanes);
}

/* What lies past a short tile's end may decode to NaN, which an activation of 0 would not hide. */
static Term *mask_word(PackedLoop *loop, const Dealt *dealt, int first) {
    Graph *graph = graph_of(loop);
    Term *parts[2], *lanes[QUAD], *ones = integer_term(graph, -1);
    if (!dealt->weight_parts)
        return ones;
    for (int lane = 0; lane < QUAD; lane++) {
        for (int i = 0; i < 2; i++) {
            const Product *product = &dealt_to(loop, dealt, lane)[first + i];
            parts[i] = if_live(graph, is_finite(product->weight) ? NULL : product->live, TYPE_I32,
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
            operands[DOT_ROWS + i] = row_word(loop, dealt, at, row_part);
            operands[DOT_MASKS + i] = mask_word(loop, dealt, at);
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
    bool halves = true, finite = true;
    for (int k = 0; k < count; k++) {
        dealt.row_parts = (int)larger(dealt.row_parts, count_parts(products[k].row));
        dealt.weight_parts = (int)larger(dealt.weight_parts, count_parts(products[k].weight));
        halves = halves && fits_float(products[k].row, TYPE_F16) &&
                 fits_float(products[k].weight, TYPE_F16);
        finite = finite && is_finite(products[k].weight);
    }
    if (halves)
        dealt.row_parts = dealt.weight_parts = 1;
    ElementType type = halves ? TYPE_F16 : TYPE_BF16;
    if (!(dealt.unit = dot_unit(loop->plan->target->gpu, type, 1)))
        return NULL;
    Term *zero = constant_term(graph, TYPE_F32, 0);
    bool splits = dealt.row_parts + dealt.weight_parts > 2;
    if (loop->quad_rounds > 1 && splits && (!finite || dealt.weight_parts > 1))
        return add_plainly(graph, TYPE_F32, sum, products, count);
    loop->may_be_infinite |= !finite;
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

/* Which factor of a product is its own, if it has the other in common with a second; or -1. */
static int own_factor(const Term *weight, const Term *other) {
    if (weight->kind != TERM_OPERATION || other->kind != TERM_OPERATION ||
        weight->code != OP_MULTIPLY || other->code != OP_MULTIPLY)
        return -1;
    bool first = weight->operands[0] != other->operands[0];
    return first == (weight->operands[1] != other->operands[1]) ? -1 : !first;
}

static Term *add_floats(PackedLoop *loop, Term *sum, Product *products, int count) {
    Graph *graph = graph_of(loop);
    const Term *first = products[0].weight;
    int own = count > 1 ? own_factor(first, products[1].weight) : -1, run = 1;
    while (own >= 0 && run < count && own_factor(first, products[run].weight) == own)
        run++;
    if (run < SHORTEST_DOT)
        return add_narrow_floats(loop, sum, products, count);
    Term *live = products[0].live;
    for (int k = 0; k < run; k++) {
        live = either_live(graph, live, products[k].live);
        products[k].weight = products[k].weight->operands[own];
    }
    Term *inner = add_floats(loop, NULL, products, run);
    if (!inner)
        return NULL;
    Term *scale =
        if_live(graph, live, TYPE_F32, first->operands[!own], constant_term(graph, TYPE_F32, 0));
    sum = add_product(graph, TYPE_F32, sum, inner, scale);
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
        products[k].weight = tabulated(graph_of(loop), &warp_tables, products[k].weight);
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
        products[k].weight = weights[k];
    return add_plainly(graph, type, start, products, count);
}
