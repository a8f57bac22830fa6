/* Lookups. A warp holds a short table in a register and shuffles it; a long one lies in memory. */
#include "lower/packed/state.h"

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
        packer->tables[i] = choose_among(writer, own, entries, table->count);
    }
}

/* Lookups that one load serves, as those of `Book[code, :]` are. Their tables lie interleaved. */
typedef struct {
    const Term *lookups[COPY_BYTES];
    int count;
    ElementType type; /* in memory */
} Gather;

/* The narrowest type that holds every entry of a constant table. */
static ElementType stored_type(const Term *table) {
    if (table->type == TYPE_I32)
        return fits_type(table->range, TYPE_U8)   ? TYPE_U8
               : fits_type(table->range, TYPE_I8) ? TYPE_I8
                                                  : TYPE_I32;
    return table->type == TYPE_F32 && fits_float(table, TYPE_BF16) ? TYPE_BF16 : table->type;
}

static Gather find_gather(const Site *site, const Term *lookup) {
    const PackedLoop *loop = site->round->packer->loop;
    const Terms *terms = &loop->decoding.graph.terms;
    Gather gather = {{lookup}, 1, stored_type(lookup->operands[1])};
    int most = COPY_BYTES / element_bytes(gather.type);
    for (int id = lookup->operands[0]->id; id < terms->count && gather.count < most; id++) {
        const Term *other = terms->items[id];
        if (other->kind == TERM_LOOKUP && other != lookup && loop->readers[id] &&
            !site->nodes[id] && other->operands[0] == lookup->operands[0] &&
            other->operands[1]->count == lookup->operands[1]->count &&
            stored_type(other->operands[1]) == gather.type)
            gather.lookups[gather.count++] = other;
    }
    return gather;
}

static Node *interleaved_tables(const Round *round, const Gather *gather, int lanes) {
    Writer *writer = round->packer->writer;
    int key[1 + COPY_BYTES] = {gather->count};
    for (int k = 0; k < gather->count; k++)
        key[1 + k] = gather->lookups[k]->operands[1]->id;
    Node *pointer = table_get(round->loads, key, sizeof key);
    if (pointer)
        return pointer;
    int count = lanes * gather->lookups[0]->operands[1]->count;
    Bits *data = NEW_ARRAY(writer->context, Bits, count);
    for (int i = 0; i < count; i++) {
        const Term *table = gather->lookups[i % lanes % gather->count]->operands[1];
        data[i] = bits_convert(table->operands[i / lanes]->bits, table->type, gather->type);
    }
    pointer = put_node(writer, (Node){.code = LOOP_TABLE,
                                      .kind = pointer_kind(gather->type, SPACE_CONSTANT),
                                      .count = count,
                                      .data = data});
    table_put(writer->context, round->loads, key, sizeof key, pointer);
    return pointer;
}

static Node *gather_entry(Site *site, const Term *lookup) {
    Packer *packer = site->round->packer;
    Writer *writer = packer->writer;
    Node *index = put_convert(writer, value_of(site, lookup->operands[0]), TYPE_I32);
    Gather gather = find_gather(site, lookup);
    int lanes = power_of_two_from(gather.count);
    Node *entries = put_load(writer,
                             put_offset(writer, interleaved_tables(site->round, &gather, lanes),
                                        put_with(writer, LOOP_MULTIPLY, index, lanes)),
                             lanes, NULL);
    entries->count = (int64_t)lanes * element_bytes(gather.type);
    for (int k = 0; k < gather.count; k++)
        site->nodes[gather.lookups[k]->id] = lower_convert(
            packer->lowering, put_extract(writer, entries, k), gather.lookups[k]->type);
    return site->nodes[lookup->id];
}

Node *look_up(Site *site, const Term *term) {
    Packer *packer = site->round->packer;
    Writer *writer = packer->writer;
    const Term *index = term->operands[0], *table = term->operands[1];
    if (table->count > WARP_THREADS)
        return gather_entry(site, term);
    Literal literals[WORD_BITS];
    for (int bit = 0; index->field && bit < WORD_BITS; bit++)
        literals[bit] = bit < index_bits(table) ? index->field[bit] : ANY_BIT;
    Node *holder = index->field ? assemble_word(site, literals) : value_of(site, index);
    Node *entry =
        PUT(writer, LOOP_WARP_READ, scalar_kind(TYPE_U32),
            packer->tables[packer->loop->places[table->id]], put_convert(writer, holder, TYPE_I32));
    return word_as(writer, entry, term->type);
}
