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

static Node *load_value(Site *site, const Term *term, Node *const *indexes) {
    Packer *packer = site->round->packer;
    Lowering *lowering = packer->lowering;
    Writer *writer = packer->writer;
    const TensorNodes *tensor = tensor_nodes(lowering, term->tensor);
    bool unchecked = site->round->inside && term->kind == TERM_LOAD;
    int lane = 0, lanes = unchecked ? chunk_lanes(packer, term, &lane) : 1;
    int unit = unit_axis(lowering->plan, term->tensor);
    Node *offset = put_i64(writer, 0), *inside = NULL;
    int64_t key[1 + 2 * MAX_TENSOR_RANK] = {-1 - term->tensor->id * COPY_BYTES - lanes};
    for (int a = 0; a < term->tensor->rank; a++) {
        Lanes index = {put_with(writer, LOOP_ADD, put_convert(writer, indexes[a], TYPE_I64),
                                a == unit ? -lane : 0),
                       a == unit && lanes > 1};
        if (!unchecked)
            inside = put_both(writer, inside, lanes_below(lowering, index, tensor->extents[a], 1));
        offset = put_binary(writer, LOOP_ADD, offset,
                            put_binary(writer, LOOP_MULTIPLY, index.node, tensor->strides[a]));
        key[1 + 2 * a] = index.node->code == LOOP_CONSTANT ? -1 : index.node->id;
        key[2 + 2 * a] = (int64_t)index.node->bits;
    }
    Node *chunk = table_get(site->round->loads, key, sizeof key);
    if (!chunk) {
        chunk = put_load(writer, put_offset(writer, tensor->base, offset), lanes, inside);
        if (chunk->code == LOOP_LOAD)
            chunk->count = (int64_t)lanes * element_bytes(chunk->kind.element);
        table_put(packer->context, site->round->loads, key, sizeof key, chunk);
    }
    return lower_convert(lowering, put_extract(writer, chunk, lane), term->type);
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

static Node *choose(Writer *writer, Node *index, Node *const *values, int count) {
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
        return choose(packer->writer, packer->lane, operands, QUAD);
    REQUIRE(packer->context, term->kind == TERM_OPERATION);
    return lower_arithmetic(packer->lowering, term->code, term->type, operands);
}

static int index_bits(const Term *table) {
    int bits = 0;
    while (1 << bits < table->count)
        bits++;
    return bits;
}

/* The entries repeat through the warp, so that the bits above an index do not matter. */
void load_tables(Packer *packer) {
    Writer *writer = packer->writer;
    const Terms *tables = &packer->loop->tables;
    Round first = round_at(packer, put_i64(writer, 0), true);
    Site site = site_at(&first, NULL, NULL);
    packer->tables = NEW_ARRAY(packer->context, Node *, tables->count);
    for (int i = 0; i < tables->count; i++) {
        const Term *table = tables->items[i];
        Node *entries[WARP_THREADS] = {0};
        for (int k = 0; k < table->count; k++)
            entries[k] = as_word(writer, value_of(&site, table->operands[k]));
        Node *own = put_with(writer, LOOP_AND, packer->thread, (1 << index_bits(table)) - 1);
        packer->tables[i] = choose(writer, own, entries, table->count);
    }
}

static Node *gather_entry(Site *site, const Term *table, Node *index) {
    Writer *writer = site->round->packer->writer;
    int64_t key[] = {table->id};
    Node *pointer = table_get(site->round->loads, key, sizeof key);
    if (!pointer) {
        Bits *data = NEW_ARRAY(writer->context, Bits, table->count);
        for (int i = 0; i < table->count; i++)
            data[i] = table->operands[i]->bits;
        pointer = put_node(writer, (Node){.code = LOOP_TABLE,
                                          .kind = pointer_kind(table->type, SPACE_CONSTANT),
                                          .count = table->count,
                                          .data = data});
        table_put(writer->context, site->round->loads, key, sizeof key, pointer);
    }
    return put_load(writer, put_offset(writer, pointer, put_convert(writer, index, TYPE_I32)), 1,
                    NULL);
}

static Node *look_up(Site *site, const Term *term) {
    Packer *packer = site->round->packer;
    Writer *writer = packer->writer;
    const Term *index = term->operands[0], *table = term->operands[1];
    if (table->count > WARP_THREADS)
        return gather_entry(site, table, value_of(site, index));
    Literal literals[WORD_BITS];
    for (int bit = 0; index->field && bit < WORD_BITS; bit++)
        literals[bit] = bit < index_bits(table) ? index->field[bit] : ANY_BIT;
    Node *holder = index->field ? assemble_word(site, literals) : value_of(site, index);
    Node *entry =
        PUT(writer, LOOP_WARP_READ, scalar_kind(TYPE_U32),
            packer->tables[packer->loop->places[table->id]], put_convert(writer, holder, TYPE_I32));
    return word_as(writer, entry, term->type);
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
    if (term->kind == TERM_SUM) {
        Node *sum = put_integer(writer, TYPE_I32, 0);
        for (int i = 0; i < term->count; i++)
            sum = put_binary(writer, LOOP_ADD, sum,
                             put_convert(writer, value_of(site, term->operands[i]), TYPE_I32));
        return sum;
    }
    for (int i = 0; i < term->count; i++)
        operands[i] = value_of(site, term->operands[i]);
    return compute_value(site, term, operands);
}

Node *value_of(Site *site, const Term *term) {
    if (!site->nodes[term->id])
        site->nodes[term->id] = new_value(site, term);
    return site->nodes[term->id];
}
