/* Brings bits of each column's record into its lane: loads 16 bytes of every column, transposes
 * their words, and moves the bits into place with as few shifts and masks as it finds. */
#include "lower/worker/decoder.h"

#include "base/integer.h"

enum { CHUNK_BYTES = 16, ANY_BIT = -1, SPREAD_BITS = 3 /* from here on, a shuffle pays */ };

Node *put_as(Writer *writer, Node *node, ElementType type) {
    int bytes = node->kind.lanes * element_bytes(node->kind.element);
    return put_bitcast(writer, node, vector_kind(type, bytes / element_bytes(type)));
}

Node *put_words(Decoder *decoder, uint32_t word, ElementType type) {
    return put_as(decoder->writer,
                  put_constant(decoder->writer, vector_kind(TYPE_U32, decoder->lanes), word), type);
}

static Node *joined(Writer *writer, Node *const *parts, int count) {
    if (count == 1)
        return parts[0];
    Node *low = joined(writer, parts, count / 2);
    int picks[MAX_LANES];
    for (int lane = 0; lane < 2 * low->kind.lanes; lane++)
        picks[lane] = lane;
    return put_shuffle(writer, low, joined(writer, parts + count / 2, count / 2),
                       2 * low->kind.lanes, picks);
}

static bool is_loaded(const Decoder *decoder, int record, int byte) {
    for (int i = 0; i < decoder->chunks.count; i++) {
        const Chunk *chunk = &decoder->chunks.items[i];
        if (chunk->record == record && byte >= chunk->start && byte < chunk->start + chunk->bytes)
            return true;
    }
    return false;
}

/* Of a chunk from `byte` on that holds `last` too. A lone scale is not worth transposing. */
static int chunk_bytes(const Decoder *decoder, int number, int byte, int last) {
    const Record *record = decoder->plan->records.items[number];
    for (int next = last + 1; next < smaller(byte + CHUNK_BYTES, record->end); next++)
        last = record->used[next] && !is_loaded(decoder, number, next) ? next : last;
    int bytes = last - byte >= 4 ? CHUNK_BYTES : last - byte >= 2 ? 4 : 2;
    while (bytes > record->end - record->first)
        bytes = bytes == CHUNK_BYTES ? 4 : bytes / 2;
    return bytes;
}

/* From `byte` on, or as near as the record's end allows. */
static Chunk load_chunk(Decoder *decoder, int number, int byte, int bytes) {
    Writer *writer = decoder->writer;
    const Record *record = decoder->plan->records.items[number];
    if (record->crossed) {
        Node *elements =
            put_retype(writer, load_across(decoder, record), integer_type(record->end, false));
        return (Chunk){number, 0, record->end, {put_convert(writer, elements, TYPE_U32)}};
    }
    Chunk chunk = {number, (int)smaller(byte, record->end - bytes), bytes, {0}};
    Node *columns[MAX_LANES + 1] = {0}, *const *pointers = lane_pointers(decoder, number);
    for (int lane = 0; lane < decoder->lanes; lane++) {
        Node *pointer =
            put_offset(writer, pointers[lane], put_i64(writer, chunk.start - record->first));
        pointer = put_retype(writer, pointer, integer_type((int)smaller(bytes, 4), false));
        columns[lane] = put_load(writer, pointer, (int)divide_up(bytes, 4), NULL);
    }
    if (bytes < CHUNK_BYTES) {
        Kind kind = vector_kind(integer_type(bytes, false), decoder->lanes);
        chunk.loaded[0] =
            put_convert(writer, put_operands(writer, LOOP_VECTOR, kind, columns), TYPE_U32);
    }
    for (int i = 0; bytes == CHUNK_BYTES && i < 4; i++) {
        Node *parts[MAX_LANES / 4] = {0};
        for (int part = 0; part < decoder->lanes / 4; part++)
            parts[part] = columns[i + 4 * part];
        chunk.loaded[i] = joined(writer, parts, decoder->lanes / 4);
    }
    return chunk;
}

Node *put_unpack(Writer *writer, Node *a, Node *b, int high) {
    int lanes = a->kind.lanes, each = CHUNK_BYTES / element_bytes(a->kind.element),
        picks[MAX_LANES];
    for (int lane = 0; lane < lanes; lane++)
        picks[lane] = lane % 2 * lanes + lane / each * each + (high * each + lane % each) / 2;
    return put_shuffle(writer, a, b, lanes, picks);
}

/* Four bytes of each column's record. */
typedef struct {
    Node *node;
    int start, bytes;
} Word;

static Word word_of(Decoder *decoder, const Chunk *chunk, int index) {
    Writer *writer = decoder->writer;
    Node *const *loaded = chunk->loaded;
    Word word = {loaded[0], chunk->start + 4 * index, (int)smaller(chunk->bytes, 4)};
    if (!loaded[1])
        return word;
    Node *first = put_as(writer, put_unpack(writer, loaded[0], loaded[1], index / 2), TYPE_U64);
    Node *second = put_as(writer, put_unpack(writer, loaded[2], loaded[3], index / 2), TYPE_U64);
    word.node = put_as(writer, put_unpack(writer, first, second, index % 2), TYPE_U32);
    return word;
}

/* One that holds the byte `first`, and if possible all up to `last`. */
static Word find_word(Decoder *decoder, int record, int first, int last) {
    for (int i = 0; i < decoder->chunks.count; i++) {
        const Chunk *chunk = &decoder->chunks.items[i];
        if (chunk->record == record && first >= chunk->start &&
            last < chunk->start + chunk->bytes &&
            (first - chunk->start) / 4 == (last - chunk->start) / 4)
            return word_of(decoder, chunk, (first - chunk->start) / 4);
    }
    int bytes = chunk_bytes(decoder, record, first, last);
    /* Joining two words takes less than loading each lane by itself. */
    if (bytes < CHUNK_BYTES && is_loaded(decoder, record, first))
        return find_word(decoder, record, first, first);
    Chunk chunk = load_chunk(decoder, record, first, bytes);
    PUSH(decoder->writer->context, decoder->chunks, chunk);
    return word_of(decoder, &chunk, (first - chunk.start) / 4);
}

/* The bits of a word that is being made, and which of them are still to come from memory. */
typedef struct {
    Literal literals[32];
    uint32_t left, free;
    Node *node;
} Assembly;

static void add_bits(Decoder *decoder, Assembly *assembly, Node *node, uint32_t bits) {
    assembly->node =
        assembly->node ? put_binary(decoder->writer, LOOP_OR, assembly->node, node) : node;
    assembly->left &= ~bits;
}

/* Those that lie as far from their places as `bit` does, within `bytes` from `start`. */
static uint32_t moving_with(const Assembly *assembly, int bit, int start, int bytes) {
    uint32_t bits = 0;
    for (int other = 0; other < 32; other++) {
        Literal literal = assembly->literals[other];
        int byte = literal_bit(literal) / 8;
        if (assembly->left >> other & 1 && byte >= start && byte < start + bytes &&
            literal / 2 - other == assembly->literals[bit] / 2 - bit)
            bits |= 1U << other;
    }
    return bits;
}

static void shift_in(Decoder *decoder, Assembly *assembly, int bit) {
    Writer *writer = decoder->writer;
    Literal literal = assembly->literals[bit];
    int first = literal_bit(literal) / 8;
    int last = 31 - __builtin_clz(moving_with(assembly, bit, first, 4));
    Word word = find_word(decoder, literal_record(literal), first,
                          literal_bit(assembly->literals[last]) / 8);
    uint32_t bits = moving_with(assembly, bit, word.start, word.bytes);
    int distance = bit - (literal_bit(literal) - 8 * word.start);
    Node *node = put_with(writer, distance < 0 ? LOOP_SHIFT_RIGHT : LOOP_SHIFT_LEFT, word.node,
                          distance < 0 ? -distance : distance);
    if (~(bits | assembly->free))
        node = put_with(writer, LOOP_AND, node, bits);
    add_bits(decoder, assembly, node, bits);
}

/* Takes a lone bit for each byte at once: copies its byte there, and tests it. */
static bool spread_in(Decoder *decoder, Assembly *assembly, int bit) {
    Writer *writer = decoder->writer;
    int record = literal_record(assembly->literals[bit]),
        first = literal_bit(assembly->literals[bit]) / 8;
    if (moving_with(assembly, bit, first, 4) != 1U << bit)
        return false;
    Word word = find_word(decoder, record, first, first);
    uint32_t tests = 0, bits = 0;
    int picks[MAX_LANES] = {0};
    for (int other = bit; other < 32; other++) {
        Literal literal = assembly->literals[other];
        int from = literal_bit(literal) / 8 - word.start, to = other / 8;
        if (!(assembly->left >> other & 1) || literal_record(literal) != record || from < 0 ||
            from >= word.bytes || tests >> 8 * to & 0xFF ||
            moving_with(assembly, other, word.start, word.bytes) != 1U << other)
            continue;
        tests |= 1U << (8 * to + literal_bit(literal) % 8);
        bits |= 1U << other;
        picks[to] = from;
    }
    if (__builtin_popcount(bits) < SPREAD_BITS)
        return false;
    for (int lane = 4; lane < 4 * decoder->lanes; lane++)
        picks[lane] = picks[lane - 4] + 4;
    Node *bytes = put_as(writer, word.node, TYPE_U8), *mask = put_words(decoder, tests, TYPE_U8);
    bytes = put_shuffle(writer, bytes, bytes, 4 * decoder->lanes, picks);
    Node *set = put_binary(writer, LOOP_EQUAL, put_binary(writer, LOOP_AND, bytes, mask), mask);
    Node *node =
        put_select(writer, set, put_words(decoder, bits, TYPE_U8), put_integer(writer, TYPE_U8, 0));
    add_bits(decoder, assembly, put_as(writer, node, TYPE_U32), bits);
    return true;
}

static Node *assemble(Decoder *decoder, Assembly *assembly) {
    uint32_t inverted = 0;
    for (int bit = 0; bit < 32; bit++) {
        Literal literal = assembly->literals[bit];
        assembly->left |= (uint32_t)(literal > LITERAL_ONE) << bit;
        assembly->free |= (uint32_t)(literal == ANY_BIT) << bit;
        inverted |= (uint32_t)(literal != ANY_BIT && literal & 1) << bit;
    }
    while (assembly->left) {
        int bit = __builtin_ctz(assembly->left);
        if (!spread_in(decoder, assembly, bit))
            shift_in(decoder, assembly, bit);
    }
    return assembly->node ? put_with(decoder->writer, LOOP_XOR, assembly->node, inverted)
                          : put_words(decoder, inverted, TYPE_U32);
}

Node *lower_low_bits(Decoder *decoder, const Term *field, int bits) {
    Assembly assembly = {0};
    for (int bit = 0; bit < 32; bit++)
        assembly.literals[bit] = bit < bits ? field->field[bit] : ANY_BIT;
    return put_as(decoder->writer, assemble(decoder, &assembly), TYPE_I32);
}

/* How many copies of a bit of memory stand below the top one. */
static int sign_copies(const Literal *literals, int width) {
    int copies = 0;
    while (literals[width - 1] > LITERAL_ONE && copies + 1 < width &&
           literals[width - 2 - copies] == literals[width - 1])
        copies++;
    return copies;
}

Node *lower_fields(Decoder *decoder, Term *const *terms, int count, int skipped) {
    Writer *writer = decoder->writer;
    Literal fields[4][FIELD_BITS];
    int width = 32 / count, copies = width - 1;
    for (int i = 0; i < count; i++) {
        if (!literals_of(terms[i], fields[i]))
            return NULL;
        copies = (int)smaller(copies, sign_copies(fields[i] + skipped, width));
    }
    /* A signed field goes to the top, and is shifted down from there. */
    Assembly assembly = {0};
    for (int bit = 0; bit < 32; bit++)
        assembly.literals[bit] =
            bit % width < copies ? ANY_BIT : fields[bit / width][skipped + bit % width - copies];
    Node *word = put_as(writer, assemble(decoder, &assembly), integer_type(width / 8, true));
    return put_as(writer, put_with(writer, LOOP_SHIFT_RIGHT, word, copies), TYPE_I32);
}
