/* The value of a term, as one thread's scalar. */
#include "lower/packed/state.h"
#include "plan/access.h"

static Node *leaf_value(Site *site, const Term *term) {
    Packer *packer = site->round->packer;
    Lowering *lowering = packer->lowering;
    Writer *writer = packer->writer;
    const Decoding *decoding = &packer->loop->decoding;
    const Place *place = term->place;
    if (!place)
        return site->round->length;
    if (place->scope && !place->value->op) {
        Node *counter = add_times(writer, scalar_of(lowering, operand(decoding->loop, 0)),
                                  site->round->number, packer->loop->step);
        return put_convert(writer, counter, term->type);
    }
    Point point = {.lanes = 1};
    for (int a = 0; a < place->value->shape.rank; a++) {
        int64_t at = place->at[a];
        Node *coordinate = at >= 0                        ? put_i64(writer, at)
                           : ~at == decoding->column_axis ? site->column
                                                          : site->row;
        point.at[a] = uniform(put_convert(writer, coordinate, TYPE_I64));
    }
    Lanes element =
        (place->scope ? compute_element : lower_element)(lowering, place->value, &point);
    return lower_convert(lowering, element.node, term->type);
}

static bool is_unchecked(const Site *site, const Term *term) {
    return site->round->inside && term->kind == TERM_LOAD;
}

/* Whether each aligned 16 bytes of a load's row lie inside the tensor or outside it, as a whole. */
static bool has_whole_chunks(const Plan *plan, const Term *load) {
    int unit = unit_axis(plan, load->tensor);
    if (load->kind != TERM_LOAD || unit < 0 || load->operands[unit]->kind != TERM_CONSTANT)
        return false;
    int64_t extent = known_extent(plan, load->tensor, unit);
    return extent && extent % (COPY_BYTES / element_bytes(load->tensor->type)) == 0;
}

/* How many neighbours one aligned load can take along with an element, and which of them that is.
 */
static int chunk_lanes(const Packer *packer, const Term *load, int *lane) {
    const Plan *plan = packer->lowering->plan;
    int unit = unit_axis(plan, load->tensor),
        lanes = COPY_BYTES / element_bytes(load->tensor->type);
    *lane = 0;
    if (unit < 0 || !has_aligned_rows(plan, load->tensor))
        return 1;
    Term *index = load->operands[unit];
    bool fixed = index->kind == TERM_CONSTANT;
    int64_t constant = fixed ? (int64_t)index->bits : peel_constant(&index);
    int64_t multiple = fixed ? 0 : index_multiple(plan, packer->loop, index, false);
    while (multiple % lanes)
        lanes /= 2;
    *lane = (int)(constant & (lanes - 1));
    return lanes;
}

/* The aligned `lanes` elements that hold a load's, which is number `lane` of them, as a vector of
 * that type. */
static Node *load_chunk(Site *site, const Term *term, Node *const *indexes, int lanes, int lane,
                        ElementType type) {
    Packer *packer = site->round->packer;
    Lowering *lowering = packer->lowering;
    Writer *writer = packer->writer;
    const TensorNodes *tensor = tensor_nodes(lowering, term->tensor);
    int unit = unit_axis(lowering->plan, term->tensor);
    Node *offset = put_i64(writer, 0), *inside = NULL;
    int64_t key[2 + 2 * MAX_TENSOR_RANK] = {-1 - term->tensor->id * COPY_BYTES - lanes, type};
    for (int a = 0; a < term->tensor->rank; a++) {
        Lanes index = {put_with(writer, LOOP_ADD, put_convert(writer, indexes[a], TYPE_I64),
                                a == unit ? -lane : 0),
                       0};
        if (!is_unchecked(site, term))
            inside = put_both(writer, inside, lanes_below(lowering, index, tensor->extents[a], 1));
        offset = put_binary(writer, LOOP_ADD, offset,
                            put_binary(writer, LOOP_MULTIPLY, index.node, tensor->strides[a]));
        key[2 + 2 * a] = index.node->code == LOOP_CONSTANT ? -1 : index.node->id;
        key[3 + 2 * a] = (int64_t)index.node->bits;
    }
    Node *chunk = table_get(site->round->loads, key, sizeof key);
    if (chunk)
        return chunk;
    Node *pointer = put_offset(writer, tensor->base, offset);
    if (type != term->tensor->type) {
        pointer = put_retype(writer, pointer, type);
        lanes = lanes * element_bytes(term->tensor->type) / element_bytes(type);
    }
    chunk = put_load(writer, pointer, lanes, inside);
    if (chunk->code == LOOP_LOAD)
        chunk->count = (int64_t)lanes * element_bytes(chunk->kind.element);
    table_put(packer->context, site->round->loads, key, sizeof key, chunk);
    return chunk;
}

static Node *load_value(Site *site, const Term *term, Node *const *indexes) {
    Packer *packer = site->round->packer;
    bool whole = is_unchecked(site, term) || has_whole_chunks(packer->lowering->plan, term);
    int lane = 0, lanes = whole ? chunk_lanes(packer, term, &lane) : 1;
    Node *chunk = load_chunk(site, term, indexes, lanes, lane, term->tensor->type);
    return lower_convert(packer->lowering, put_extract(packer->writer, chunk, lane), term->type);
}

Node *word_of_byte(Site *site, const Term *term, int *byte) {
    Packer *packer = site->round->packer;
    if (!is_unchecked(site, term) || !is_integer(term->tensor->type) ||
        element_bytes(term->tensor->type) > 1)
        return NULL;
    int lane, lanes = chunk_lanes(packer, term, &lane);
    if (lanes < 4)
        return NULL;
    Node *indexes[MAX_TENSOR_RANK] = {0};
    for (int a = 0; a < term->count; a++)
        indexes[a] = value_of(site, term->operands[a]);
    *byte = lane % 4;
    return put_extract(packer->writer, load_chunk(site, term, indexes, lanes, lane, TYPE_U32),
                       lane / 4);
}

/* The least and the greatest constant that some loads add to one index. */
typedef struct {
    const Tensor *tensor;
    int axis;
    const Term *base; /* NULL for none */
    Interval added;
} Reach;

Node *loads_are_inside(Site *site) {
    Packer *packer = site->round->packer;
    Writer *writer = packer->writer;
    const Terms *loads = &packer->loop->loads;
    LIST(Reach) reaches = {0};
    for (int i = 0; i < loads->count; i++) {
        for (int a = 0; a < loads->items[i]->count; a++) {
            Term *base = loads->items[i]->operands[a];
            bool fixed = base->kind == TERM_CONSTANT;
            int64_t added = fixed ? (int64_t)base->bits : peel_constant(&base);
            Reach own = {loads->items[i]->tensor, a, fixed ? NULL : base, {added, added}};
            int k = 0;
            while (k < reaches.count &&
                   (reaches.items[k].tensor != own.tensor || reaches.items[k].axis != a ||
                    reaches.items[k].base != own.base))
                k++;
            if (k == reaches.count)
                PUSH(packer->context, reaches, own);
            Interval *range = &reaches.items[k].added;
            *range = (Interval){smaller(range->low, added), larger(range->high, added)};
        }
    }
    Node *inside = put_with(writer, LOOP_EQUAL, site->round->length, packer->loop->step);
    for (const Reach *reach = reaches.items; reach < reaches.items + reaches.count; reach++) {
        Node *base = reach->base ? put_convert(writer, value_of(site, reach->base), TYPE_I64)
                                 : put_i64(writer, 0);
        Node *extent = tensor_nodes(packer->lowering, reach->tensor)->extents[reach->axis];
        for (int end = 0; end < 2; end++) {
            Node *index =
                put_with(writer, LOOP_ADD, base, end ? reach->added.high : reach->added.low);
            inside = put_binary(writer, LOOP_AND, inside,
                                lanes_below(packer->lowering, uniform(index), extent, 1));
        }
    }
    return inside;
}

Node *choose_among(Writer *writer, Node *index, Node *const *values, int count) {
    Node *chosen = values[0];
    for (int i = 1; i < count; i++)
        chosen = put_select(writer, put_with(writer, LOOP_EQUAL, index, i), values[i], chosen);
    return chosen;
}

Node *compute_value(Site *site, const Term *term, Node *const *operands) {
    Packer *packer = site->round->packer;
    if (term->kind == TERM_LEAF)
        return leaf_value(site, term);
    if (term->kind == TERM_LOAD)
        return load_value(site, term, operands);
    if (term->kind == TERM_BY_LANE)
        return choose_among(packer->writer, packer->lane, operands, QUAD);
    REQUIRE(packer->context, term->kind == TERM_OPERATION);
    return lower_arithmetic(packer->lowering, term->code, term->type, operands);
}

static Node *new_value(Site *site, const Term *term) {
    Writer *writer = site->round->packer->writer;
    Node *operands[MAX_TENSOR_RANK] = {0};
    if (term->kind == TERM_CONSTANT)
        return put_constant(writer, scalar_kind(term->type), term->bits);
    if (term->kind == TERM_FIELD)
        return field_value(site, term);
    if (term->kind == TERM_WORD)
        return put_convert(writer, word_value(site, term), TYPE_I32);
    if (term->kind == TERM_LOOKUP)
        return look_up(site, term);
    if (term->kind == TERM_ELEMENT) {
        operands[0] = put_i64(writer, (int64_t)term->bits);
        return load_value(site, term, operands);
    }
    if (term->kind == TERM_SUM)
        return sum_value(site, term);
    for (int i = 0; i < term->count; i++)
        operands[i] = value_of(site, term->operands[i]);
    return compute_value(site, term, operands);
}

Node *value_of(Site *site, const Term *term) {
    if (!site->nodes[term->id])
        site->nodes[term->id] = new_value(site, term);
    return site->nodes[term->id];
}
