/* Words of two or four weights, computed side by side as far back as their operations allow. */
#include "lower/packed/state.h"
#include "plan/decode/product.h"

enum { DEEPEST_WORD = 8, HALF_BITS = 16, BOTH_HALVES = 0x10001 };

static Node *put_u32(Writer *writer, uint32_t bits) {
    return put_constant(writer, scalar_kind(TYPE_U32), bits);
}

static Node *pick_bytes(Writer *writer, Node *low, Node *high, int picks) {
    Node *operands[] = {low, high};
    return put_node(writer, (Node){.code = LOOP_PICK_BYTES,
                                   .kind = low->kind,
                                   .operand_count = 2,
                                   .operands = operands,
                                   .count = picks});
}

/* Bits that each move the same distance within their bytes. */
typedef struct {
    int shift; /* to the right */
    uint32_t mask;
    Node *words[4]; /* for each byte of the result, or NULL */
    int bytes[4];   /* which of that word's */
} Move;

/* Those of two bytes of the result, or of all if they come from no more than two words. */
static Node *gather_bytes(Writer *writer, const Move *move, int first, int end) {
    Node *words[2] = {0};
    int picks = 0;
    for (int byte = first; byte < end; byte++) {
        Node *word = move->words[byte];
        if (!word)
            continue;
        int which = words[0] && words[0] != word;
        if (words[which] && words[which] != word)
            return pick_bytes(writer, gather_bytes(writer, move, 0, 2),
                              gather_bytes(writer, move, 2, 4), 0x7610);
        words[which] = word;
        picks |= (4 * which + move->bytes[byte]) << 4 * byte;
    }
    REQUIRE(writer->context, words[0]);
    return pick_bytes(writer, words[0], words[1] ? words[1] : words[0], picks);
}

static Node *moved_bits(Writer *writer, const Move *move) {
    int first = __builtin_ctz(move->mask) / 8, shift = move->shift;
    Node *word = move->words[first];
    bool slides = true;
    for (int byte = first; byte < 4; byte++)
        slides &= !move->words[byte] || (move->words[byte] == word &&
                                         move->bytes[byte] - byte == move->bytes[first] - first);
    if (slides)
        shift += 8 * (move->bytes[first] - first);
    else
        word = gather_bytes(writer, move, 0, 4);
    return put_with(writer, shift < 0 ? LOOP_SHIFT_LEFT : LOOP_SHIFT_RIGHT, word,
                    shift < 0 ? -shift : shift);
}

static Node *mask_in(Writer *writer, Node *bits, uint32_t mask, Node *others) {
    if (others->code == LOOP_CONSTANT && !others->bits)
        return mask == UINT32_MAX ? bits : put_with(writer, LOOP_AND, bits, mask);
    return PUT(writer, LOOP_MASK_IN, bits->kind, bits, put_u32(writer, mask), others);
}

/* word | bits, in one instruction with the mask that the word ends in. */
static Node *with_bits(Writer *writer, Node *word, uint32_t bits) {
    if (word->code != LOOP_AND || word->operands[1]->code != LOOP_CONSTANT)
        return put_with(writer, LOOP_OR, word, bits);
    return mask_in(writer, word->operands[0], (uint32_t)word->operands[1]->bits,
                   put_u32(writer, bits));
}

Node *assemble_word(Site *site, const Literal *literals) {
    Writer *writer = site->round->packer->writer;
    Move moves[WORD_BITS] = {0};
    uint32_t ones = 0, inverted = 0, free = 0;
    int count = 0;
    for (int bit = 0; bit < WORD_BITS; bit++) {
        Literal literal = literals[bit];
        ones |= (uint32_t)(literal == LITERAL_ONE) << bit;
        free |= (uint32_t)(literal == ANY_BIT) << bit;
        if (literal <= LITERAL_ONE)
            continue;
        inverted |= (uint32_t)(literal & 1) << bit;
        int from, byte = bit / 8, i = 0;
        Node *word = source_word(site, literal, &from);
        while (i < count && (moves[i].shift != from % 8 - bit % 8 ||
                             (moves[i].words[byte] &&
                              (moves[i].words[byte] != word || moves[i].bytes[byte] != from / 8))))
            i++;
        count += i == count;
        moves[i].shift = from % 8 - bit % 8;
        moves[i].mask |= 1U << bit;
        moves[i].words[byte] = word;
        moves[i].bytes[byte] = from / 8;
    }
    Node *word = put_u32(writer, ones);
    for (int i = 0; i < count; i++)
        word = mask_in(writer, moved_bits(writer, &moves[i]), moves[i].mask | free, word);
    return put_with(writer, LOOP_XOR, word, inverted);
}

/* The copies of a sign come from shifts. */
static Node *field_word(Site *site, const Literal *field) {
    Writer *writer = site->round->packer->writer;
    Literal literals[WORD_BITS];
    int spare = 0;
    while (spare < WORD_BITS - 1 && field[WORD_BITS - 1] > LITERAL_ONE &&
           field[WORD_BITS - 2 - spare] == field[WORD_BITS - 1])
        spare++;
    for (int bit = 0; bit < WORD_BITS; bit++)
        literals[bit] = bit < spare ? ANY_BIT : field[bit - spare];
    return put_with(writer, LOOP_SHIFT_RIGHT,
                    put_convert(writer, assemble_word(site, literals), TYPE_I32), spare);
}

Node *field_value(Site *site, const Term *field) {
    Writer *writer = site->round->packer->writer;
    Node *low = put_convert(writer, field_word(site, field->field), TYPE_U32);
    if (element_bytes(field->type) <= 4)
        return word_as(writer, low, field->type);
    Node *high = put_convert(writer, field_word(site, field->field + WORD_BITS), field->type);
    return put_binary(writer, LOOP_OR, put_with(writer, LOOP_SHIFT_LEFT, high, WORD_BITS),
                      put_convert(writer, low, field->type));
}

/* The low bits of fields and constants side by side; NULL if one is neither. */
static Node *join_fields(Site *site, Term *const *terms, int count) {
    Literal literals[WORD_BITS] = {0}, own[FIELD_BITS];
    int width = WORD_BITS / count;
    for (int i = 0; i < count; i++) {
        if (!literals_of(terms[i], own))
            return NULL;
        for (int bit = 0; bit < width; bit++)
            literals[i * width + bit] = own[bit];
    }
    return assemble_word(site, literals);
}

static Node *join_scalars(Site *site, Term *const *terms, int count) {
    Writer *writer = site->round->packer->writer;
    Node *words[4] = {0};
    bool high = count == 2;
    for (int i = 0; i < count; i++)
        high = high && terms[i]->kind == TERM_OPERATION && terms[i]->code == OP_SHIFT_RIGHT &&
               terms[i]->type == TYPE_I32 && terms[i]->operands[1]->kind == TERM_CONSTANT &&
               terms[i]->operands[1]->bits == HALF_BITS;
    REQUIRE(writer->context, count == 2 || count == 4);
    for (int i = 0; i < count; i++)
        words[i] = as_word(writer, value_of(site, high ? terms[i]->operands[0] : terms[i]));
    if (high)
        return pick_bytes(writer, words[0], words[1], 0x7632);
    if (count == 2 && words[0]->code == LOOP_CONSTANT && words[1]->code == LOOP_CONSTANT)
        return put_u32(writer, (uint32_t)(words[1]->bits << HALF_BITS) | (uint16_t)words[0]->bits);
    /* The device's compiler sees through this where both come from loads. */
    if (count == 2 && !(terms[0]->varies & BY_COLUMN))
        return put_binary(writer, LOOP_OR, put_with(writer, LOOP_AND, words[0], UINT16_MAX),
                          put_with(writer, LOOP_SHIFT_LEFT, words[1], HALF_BITS));
    if (count == 2)
        return pick_bytes(writer, words[0], words[1], 0x5410);
    return pick_bytes(writer, pick_bytes(writer, words[0], words[1], 0x40),
                      pick_bytes(writer, words[2], words[3], 0x40), 0x5410);
}

/* Whether all are the same operation on the same types; if so, gives their operands at one place.
 */
static bool operands_of(Term *const *terms, int count, Opcode code, int index, Term **operands) {
    for (int i = 0; i < count; i++) {
        if (terms[i]->kind != TERM_OPERATION || terms[i]->code != code ||
            terms[i]->operands[index]->type != terms[0]->operands[index]->type)
            return false;
        operands[i] = terms[i]->operands[index];
    }
    return true;
}

static bool fills_parts(Term *const *terms, int count) {
    Interval range = range_of_all(terms, count);
    return range.low >= 0 && range.high >> WORD_BITS / count == 0;
}

/* Codes in the parts of a word, with other bits above each. They all come out of their words by one
 * shift, which only the running thread knows, and have the bits of `mask`. NULL unless the words
 * can be joined first: if they are short, or by picking the two bytes in which a code starts. */
static Node *shifted_together(Site *site, Term *const *codes, int count, uint32_t mask) {
    Writer *writer = site->round->packer->writer;
    Term *words[4], *shifts[4];
    if (!operands_of(codes, count, OP_SHIFT_RIGHT, 0, words) ||
        !operands_of(codes, count, OP_SHIFT_RIGHT, 1, shifts))
        return NULL;
    for (int i = 1; i < count; i++)
        if (shifts[i] != shifts[0])
            return NULL;
    Interval range = shifts[0]->range;
    if (range.low < 0 || range.high >= WORD_BITS || words[0]->type != TYPE_I32)
        return NULL;
    uint64_t reach = (uint64_t)mask << range.high;
    Node *shift = as_word(writer, value_of(site, shifts[0]));
    Node *word = fills_parts(words, count) && !(reach >> WORD_BITS / count)
                     ? join_fields(site, words, count)
                     : NULL;
    if (word)
        return put_binary(writer, LOOP_SHIFT_RIGHT, word, shift);
    if (count > 2 || mask > UINT8_MAX || reach >> WORD_BITS)
        return NULL;
    Node *byte = put_with(writer, LOOP_SHIFT_RIGHT, shift, 3);
    Node *picks = put_with(writer, LOOP_AND,
                           add_times(writer, put_u32(writer, 0x5410), byte, 0x1111), 0x7777);
    word = PUT(writer, LOOP_PICK_BYTES, shift->kind, as_word(writer, value_of(site, words[0])),
               as_word(writer, value_of(site, words[1])), picks);
    return put_binary(writer, LOOP_SHIFT_RIGHT, word, put_with(writer, LOOP_AND, shift, 7));
}

/* Codes that constant masks take out of other integers; or NULL. */
static Node *masked_word(Site *site, Term *const *terms, int count) {
    Term *codes[4], *masks[4];
    if (!operands_of(terms, count, OP_AND, 0, codes) ||
        !operands_of(terms, count, OP_AND, 1, masks))
        return NULL;
    int width = WORD_BITS / count;
    uint32_t mask = 0, any = 0;
    for (int i = 0; i < count; i++) {
        if (masks[i]->kind != TERM_CONSTANT || masks[i]->bits >> width)
            return NULL;
        mask |= (uint32_t)masks[i]->bits << i * width;
        any |= (uint32_t)masks[i]->bits;
    }
    Node *word = shifted_together(site, codes, count, any);
    return put_with(site->round->packer->writer, LOOP_AND,
                    word ? word : join_scalars(site, codes, count), mask);
}

/* The sum of each integer times the weight of its part's lowest bit, modulo 2**32. Where the
 * integers fit their parts that is their word, and it is linear in them, so carries on the way do
 * no harm. NULL unless they are made of fields. */
static Node *weighted_sum(Site *site, Term *const *terms, int count, int depth) {
    Writer *writer = site->round->packer->writer;
    Term *left[4], *right[4];
    uint32_t constant = 0;
    int constants = 0;
    for (int i = 0; i < count; i++) {
        constants += terms[i]->kind == TERM_CONSTANT;
        constant += (uint32_t)terms[i]->bits << i * WORD_BITS / count;
    }
    if (constants == count)
        return put_u32(writer, constant);
    Node *word = fills_parts(terms, count) ? join_fields(site, terms, count) : NULL;
    word = word ? word : masked_word(site, terms, count);
    Opcode code = terms[0]->code;
    if (word || !depth || terms[0]->type != TYPE_I32 ||
        (code != OP_ADD && code != OP_SUBTRACT && code != OP_MULTIPLY) ||
        !operands_of(terms, count, code, 0, left) || !operands_of(terms, count, code, 1, right))
        return word;
    Node *a = weighted_sum(site, left, count, depth - 1);
    if (a && code != OP_MULTIPLY) {
        Node *b = weighted_sum(site, right, count, depth - 1);
        return b ? put_binary(writer, code == OP_ADD ? LOOP_ADD : LOOP_SUBTRACT, a, b) : NULL;
    }
    for (int i = 1; i < count; i++)
        a = right[i] == right[0] ? a : NULL;
    return a ? put_binary(writer, LOOP_MULTIPLY, a, as_word(writer, value_of(site, right[0])))
             : NULL;
}

/* Four loaded bytes side by side, or NULL. */
static Node *join_bytes(Site *site, Term *const *terms) {
    Move move = {.mask = UINT32_MAX};
    for (int i = 0; i < 4; i++)
        if (!(move.words[i] = word_of_byte(site, terms[i], &move.bytes[i])))
            return NULL;
    return moved_bits(site->round->packer->writer, &move);
}

Node *sum_value(Site *site, const Term *sum) {
    Writer *writer = site->round->packer->writer;
    Node *total = put_integer(writer, TYPE_I32, 0);
    for (int i = 0; i < sum->count;) {
        Term *const *terms = sum->operands + i;
        bool bytes = i + 4 <= sum->count && fits_type(range_of_all(terms, 4), TYPE_I8);
        Node *word = bytes ? join_bytes(site, terms) : NULL;
        total = word ? PUT(writer, LOOP_ADD_BYTES, total->kind, word, total)
                     : put_binary(writer, LOOP_ADD, total,
                                  put_convert(writer, value_of(site, terms[0]), TYPE_I32));
        i += word ? 4 : 1;
    }
    return total;
}

static Node *integer_word(Site *site, Term *const *terms, int count) {
    Node *word = terms[0]->varies & BY_COLUMN ? join_fields(site, terms, count)
                 : count == 4                 ? join_bytes(site, terms)
                                              : NULL;
    if (!word && fills_parts(terms, count))
        word = weighted_sum(site, terms, count, DEEPEST_WORD);
    return word ? word : join_scalars(site, terms, count);
}

static uint32_t pair_bits(ElementType type, double number) {
    return (uint32_t)bits_convert(f64_as_bits(number), TYPE_F64, type) * BOTH_HALVES;
}

static Node *pair_fma(Writer *writer, ElementType type, Node *a, Node *b, Node *c) {
    return PUT(writer, type == TYPE_F16 ? LOOP_FMA_F16_PAIRS : LOOP_FMA_BF16_PAIRS, a->kind, a, b,
               c);
}

static Node *pair_sum(Writer *writer, ElementType type, Node *a, double sign, Node *b) {
    return pair_fma(writer, type, b, put_u32(writer, pair_bits(type, sign)), a);
}

/* Two's complement fields, as those that count from their least value. */
static bool count_from_least(Term *const *codes, Literal *literals, int64_t *least) {
    int top = 0;
    while (top < HALF_BITS && (int64_t)1 << top < -*least)
        top++;
    for (int bit = 0; bit < WORD_BITS; bit++) {
        const Literal *field = codes[bit / HALF_BITS]->field;
        int own = bit % HALF_BITS;
        if (!field)
            return false;
        for (int above = top; !own && *least < 0 && above < FIELD_BITS; above++)
            if (field[above] != field[top])
                return false;
        literals[bit] = *least >= 0 || own < top ? field[own]
                        : own == top             ? field[own] ^ 1
                                                 : LITERAL_ZERO;
    }
    *least = *least < 0 ? -((int64_t)1 << top) : 0;
    return top < HALF_BITS;
}

/* A zero point that both codes subtract, if it is from 0 to `most`; or NULL. Leaves what they
 * subtract it from. */
static Term *peel_zero_point(Term **codes, int64_t most) {
    Term *left[2], *right[2];
    if (!operands_of(codes, 2, OP_SUBTRACT, 0, left) ||
        !operands_of(codes, 2, OP_SUBTRACT, 1, right) || right[0] != right[1] ||
        right[0]->range.low < 0 || right[0]->range.high > most || range_of_all(left, 2).low != 0 ||
        range_of_all(left, 2).high >= most)
        return NULL;
    memcpy((void *)codes, (const void *)left, sizeof left);
    return right[0];
}

/* Under an exponent that gives its lowest bit the weight 1, a code is a float as it stands, but for
 * the leading 1. A code with one bit more than the fraction is two such floats. NULL for any
 * longer. */
static Node *codes_as_floats(Site *site, Term *const *terms, ElementType type) {
    Writer *writer = site->round->packer->writer;
    Term *codes[] = {terms[0], terms[1]};
    int64_t offset = peel_constant(&codes[0]), leading = (int64_t)1 << fraction_bits(type);
    if (offset != peel_constant(&codes[1]))
        return NULL;
    Term *zero_point = offset ? NULL : peel_zero_point(codes, leading);
    Interval range = range_of_all(codes, 2);
    Literal literals[WORD_BITS];
    int64_t least = range.low;
    bool fields = count_from_least(codes, literals, &least);
    least = fields ? least : range.low;
    bool longer = range.high - least >= leading;
    double rest = (double)(least + offset - (longer ? 2 : 1) * leading);
    if (range.high - least >= 2 * leading || !holds_number(type, rest) ||
        (longer && !holds_number(type, rest + (double)leading)) || !fits_type(range, TYPE_I16))
        return NULL;
    uint32_t exponents = pair_bits(type, (double)leading), top = (uint32_t)leading * BOTH_HALVES;
    for (int bit = 0; fields && bit < WORD_BITS; bit++)
        literals[bit] = longer ? (bit % HALF_BITS > fraction_bits(type) ? ANY_BIT : literals[bit])
                        : exponents >> bit & 1 ? LITERAL_ONE
                                               : literals[bit];
    Node *word =
        fields ? assemble_word(site, literals) : weighted_sum(site, codes, 2, DEEPEST_WORD);
    if (!word)
        return NULL;
    if (!fields)
        word = with_bits(writer, put_with(writer, LOOP_ADD, word, -least * BOTH_HALVES),
                         longer ? 0 : exponents);
    Node *added = put_u32(writer, pair_bits(type, rest));
    if (zero_point) /* among these floats, the next integer is the next float */
        added = put_binary(writer, LOOP_ADD, added,
                           put_with(writer, LOOP_MULTIPLY,
                                    as_word(writer, value_of(site, zero_point)), BOTH_HALVES));
    if (longer) {
        added = pair_sum(writer, type, added, 1,
                         mask_in(writer, word, top, put_u32(writer, exponents)));
        word = mask_in(writer, word, top - BOTH_HALVES, put_u32(writer, exponents));
    }
    return pair_sum(writer, type, added, 1, word);
}

static Node *float_word(Site *site, Term *const *terms, int depth);

static Node *join_widened(Site *site, Term *const *terms, ElementType type, int depth);

/* Two selections that each go by one bit of memory, among floats of that type or f32; or NULL. */
static Node *selected_word(Site *site, Term *const *terms, ElementType type, int depth) {
    Writer *writer = site->round->packer->writer;
    Term *conditions[2];
    Node *words[2];
    if (!depth || !operands_of(terms, 2, OP_SELECT, 0, conditions) || !conditions[0]->field ||
        !conditions[1]->field)
        return NULL;
    for (int i = 0; i < 2; i++) {
        Term *choices[] = {terms[0]->operands[1 + i], terms[1]->operands[1 + i]};
        words[i] = terms[0]->type == type ? float_word(site, choices, depth - 1)
                                          : join_widened(site, choices, type, depth - 1);
        if (!words[i])
            return NULL;
    }
    Node *mask = put_with(writer, LOOP_MULTIPLY, join_fields(site, conditions, 2), UINT16_MAX);
    Node *differences = put_binary(writer, LOOP_XOR, words[0], words[1]);
    return put_binary(writer, LOOP_XOR, words[1], put_binary(writer, LOOP_AND, differences, mask));
}

/* Two f32 that are exactly of a narrower type, in that; or NULL. */
static Node *join_widened(Site *site, Term *const *terms, ElementType type, int depth) {
    Writer *writer = site->round->packer->writer;
    Term *from[2];
    if (terms[0]->kind == TERM_CONSTANT && terms[0] == terms[1] &&
        holds_number(type, bits_as_f32(terms[0]->bits)))
        return put_u32(writer, pair_bits(type, bits_as_f32(terms[0]->bits)));
    if (depth && operands_of(terms, 2, OP_NEGATE, 0, from)) {
        Node *word = join_widened(site, from, type, depth - 1);
        return word ? put_with(writer, LOOP_XOR, word, pair_bits(type, -0.0)) : NULL;
    }
    if (!operands_of(terms, 2, OP_CONVERT, 0, from))
        return selected_word(site, terms, type, depth);
    Interval range = range_of_all(from, 2);
    if (from[0]->type == TYPE_I32 && range.low >= -(2 << fraction_bits(type)) &&
        range.high <= 2 << fraction_bits(type))
        return codes_as_floats(site, from, type);
    return from[0]->type == type ? float_word(site, from, depth) : NULL;
}

/* An f32 has so many more bits that rounding to it first changes no sum or product of these. */
static Node *pair_arithmetic(Site *site, Term *const *terms, ElementType type, int depth) {
    Writer *writer = site->round->packer->writer;
    Opcode code = terms[0]->code;
    Term *left[2], *right[2];
    if ((code != OP_ADD && code != OP_SUBTRACT && code != OP_MULTIPLY) ||
        !operands_of(terms, 2, code, 0, left) || !operands_of(terms, 2, code, 1, right))
        return join_widened(site, terms, type, depth);
    Node *a = join_widened(site, left, type, depth), *b = join_widened(site, right, type, depth);
    if (!a || !b)
        return NULL;
    return code == OP_MULTIPLY
               ? pair_fma(writer, type, a, b, put_u32(writer, pair_bits(type, -0.0)))
               : pair_sum(writer, type, a, code == OP_ADD ? 1 : -1, b);
}

static Node *float_word(Site *site, Term *const *terms, int depth) {
    Packer *packer = site->round->packer;
    Writer *writer = packer->writer;
    ElementType type = terms[0]->type;
    Term *from[2], *raw[2];
    Node *word = terms[0] != terms[1] ? selected_word(site, terms, type, depth) : NULL;
    if (word)
        return word;
    if (terms[0] != terms[1] && operands_of(terms, 2, OP_BITCAST, 0, from) &&
        operands_of(from, 2, OP_CONVERT, 0, raw) && raw[0]->type == TYPE_I32)
        return integer_word(site, raw, 2);
    if (terms[0] == terms[1] || !operands_of(terms, 2, OP_CONVERT, 0, from))
        return join_scalars(site, terms, 2);
    if (from[0]->type == TYPE_I32)
        word = codes_as_floats(site, from, type);
    else if (from[0]->type == TYPE_F32 && depth)
        word = pair_arithmetic(site, from, type, depth - 1);
    if (word || (from[0]->type != TYPE_F32 &&
                 (from[0]->type != TYPE_I32 || !fits_type(range_of_all(from, 2), TYPE_I16))))
        return word ? word : join_scalars(site, terms, 2);
    Node *wide[2];
    for (int i = 0; i < 2; i++)
        wide[i] = put_convert(writer, value_of(site, from[i]), TYPE_F32);
    Node *pair = PUT(writer, LOOP_VECTOR, vector_kind(TYPE_F32, 2), wide[0], wide[1]);
    return put_bitcast(writer, lower_convert(packer->lowering, pair, type), scalar_kind(TYPE_U32));
}

Node *word_value(Site *site, const Term *word) {
    return is_float(word->operands[0]->type) ? float_word(site, word->operands, DEEPEST_WORD)
                                             : integer_word(site, word->operands, word->count);
}
