/* The value of a term. Small integers that end up side by side in a word are computed that way,
 * two or four to a lane, as far back as their operations allow. */
#include "lower/worker/decoder.h"

#include "base/integer.h"

enum { NO_ENTRY = 0x80 };

static void define_scalars(Decoder *decoder, const Region *region) {
    for (const Op *op = region->first; op != region->last; op = op->next)
        if (op->results.count && is_scalar(result_of(op)) &&
            decoder->plan->plain[result_of(op)->id])
            lower_plain_op(decoder->lowering, op);
}

static void enter_scope(Decoder *decoder, const Scope *scope) {
    if (!scope || !scope->parent || scope == decoder->scope)
        return;
    enter_scope(decoder, scope->parent);
    forget_elements(decoder->lowering);
    const Op *loop = scope->region->owner;
    const Span *span = loop->code == OP_FOR ? loop->counters.items[0].span : NULL;
    if (loop->code == OP_FOR)
        decoder->lowering->scalars[scope->region->arguments.items[0]->id] =
            put_i64(decoder->writer, scope->counter);
    if (span)
        decoder->lowering->lengths[span->id] =
            put_i64(decoder->writer, decoder->plan->lengths[span->id]);
    define_scalars(decoder, scope->region);
    decoder->scope = scope;
}

void enter_round(Decoder *decoder, Node *counter) {
    const Region *body = decoder->plan->loop->regions[0];
    forget_elements(decoder->lowering);
    decoder->lowering->scalars[body->arguments.items[0]->id] = counter;
    decoder->scope = NULL;
    define_scalars(decoder, body);
}

void move_to(Decoder *decoder, const Point *output) {
    decoder->output = *output;
    decoder->chunks.count = 0;
    memset(decoder->pointers, 0, decoder->plan->records.count * sizeof *decoder->pointers);
    const Terms *terms = &decoder->plan->graph.terms;
    for (int id = 0; id < terms->count; id++)
        if (terms->items[id]->kind != TERM_ELEMENT)
            decoder->nodes[id] = NULL;
    memset(decoder->halves, 0, 2 * (size_t)terms->count * sizeof(Node *));
}

Point point_of(Decoder *decoder, const Place *place, const Point *output) {
    enter_scope(decoder, place->scope);
    Point point = {.lanes = 1};
    for (int a = 0; a < place->value->shape.rank; a++) {
        int64_t at = place->at[a];
        point.at[a] = at < 0 ? output->at[~at] : uniform(put_i64(decoder->writer, at));
        if (point.at[a].step) {
            point.lanes = output->lanes;
            point.mask = output->mask;
        }
    }
    return point;
}

static Node *read_leaf(Decoder *decoder, const Term *term, const Point *point, ElementType type) {
    Lanes element = lower_element(decoder->lowering, term->place->value, point);
    return lower_convert(decoder->lowering, spread(decoder->lowering, element, point->lanes), type);
}

Node *compute_term(Decoder *decoder, const Term *term, Node *const *operands) {
    if (term->kind == TERM_OPERATION)
        return lower_arithmetic(decoder->lowering, term->code, term->type, operands);
    if (term->kind == TERM_LEAF) {
        Point point = point_of(decoder, term->place, &decoder->output);
        return read_leaf(decoder, term, &point, term->type);
    }
    Node *words[3];
    for (int i = 0; i < 3; i++)
        words[i] = put_splat(decoder->writer, operands[i], decoder->lanes);
    Node *sum = put_dot(decoder->writer, term->unit->name, words[0], words[1], words[2]);
    /* Regrouped, a block's sums would no longer fit the registers. */
    return put_unary(decoder->writer, LOOP_OPAQUE, sum);
}

/* One byte of each entry of a table, in every 16 bytes of a vector. NULL if they are all 0. */
static Node *table_plane(Decoder *decoder, const Term *table, int plane) {
    Writer *writer = decoder->writer;
    Node *bytes[MAX_LANES + 1] = {0};
    bool used = false;
    for (int i = 0; i < 4 * decoder->lanes; i++) {
        Node *entry =
            lower_term(decoder, table->operands[smaller(i % SHUFFLED_ENTRIES, table->count - 1)]);
        ElementType bits = integer_type(element_bytes(table->type), false);
        entry = put_convert(writer, put_retype(writer, entry, bits), TYPE_U32);
        bytes[i] =
            put_convert(writer, put_with(writer, LOOP_SHIFT_RIGHT, entry, 8 * plane), TYPE_U8);
        used = used || bytes[i]->code != LOOP_CONSTANT || bytes[i]->bits;
    }
    return used || !plane
               ? put_operands(writer, LOOP_VECTOR, vector_kind(TYPE_U8, 4 * decoder->lanes), bytes)
               : NULL;
}

static Node *look_up(Decoder *decoder, Node *plane, Node *indexes) {
    Writer *writer = decoder->writer;
    indexes = put_as(writer, indexes, TYPE_U8);
    return put_as(writer, PUT(writer, LOOP_LOOKUP, plane->kind, plane, indexes), TYPE_I32);
}

/* The entries' low bytes, extended by their signs to the indexes' type. */
static Node *look_up_bytes(Decoder *decoder, const Term *table, Node *indexes) {
    Writer *writer = decoder->writer;
    int below = 8 * element_bytes(indexes->kind.element) - 8;
    Node *tops = look_up(decoder, table_plane(decoder, table, 0),
                         put_with(writer, LOOP_SHIFT_LEFT, indexes, below));
    return put_with(writer, LOOP_SHIFT_RIGHT, put_as(writer, tops, indexes->kind.element), below);
}

static Node *gather_entry(Decoder *decoder, const Term *table, Node *index) {
    Writer *writer = decoder->writer;
    Node **pointer = &decoder->nodes[table->id];
    if (!*pointer) {
        Bits *data = NEW_ARRAY(writer->context, Bits, table->count);
        for (int i = 0; i < table->count; i++)
            data[i] = table->operands[i]->bits;
        *pointer = put_node(writer, (Node){.code = LOOP_TABLE,
                                           .kind = pointer_kind(table->type, SPACE_CONSTANT),
                                           .count = table->count,
                                           .data = data});
    }
    return put_gather(writer, *pointer, index, NULL);
}

/* For a vector that has a lane for each entry. */
static Node *permute_entries(Decoder *decoder, const Term *table, const Term *index) {
    Writer *writer = decoder->writer;
    Node *entries[SHUFFLED_ENTRIES + 1] = {0};
    for (int i = 0; i < SHUFFLED_ENTRIES; i++)
        entries[i] = put_retype(
            writer, lower_term(decoder, table->operands[smaller(i, table->count - 1)]), TYPE_I32);
    Kind kind = vector_kind(TYPE_I32, SHUFFLED_ENTRIES);
    Node *indexes = index->field ? lower_low_bits(decoder, index, __builtin_ctz(SHUFFLED_ENTRIES))
                                 : put_convert(writer, lower_term(decoder, index), TYPE_I32);
    Node *vector = put_operands(writer, LOOP_VECTOR, kind, entries);
    return put_retype(writer, PUT(writer, LOOP_LOOKUP, kind, vector, indexes), table->type);
}

static Node *lower_lookup(Decoder *decoder, const Term *term) {
    Writer *writer = decoder->writer;
    const Term *table = term->operands[1];
    if (decoder->lanes == SHUFFLED_ENTRIES && table->count <= SHUFFLED_ENTRIES &&
        element_bytes(table->type) == 4)
        return permute_entries(decoder, table, term->operands[0]);
    Node *index = put_convert(writer, lower_term(decoder, term->operands[0]), TYPE_I32);
    if (table->count > SHUFFLED_ENTRIES)
        return gather_entry(decoder, table, index);
    if (fits_type(term->range, TYPE_I8))
        return look_up_bytes(decoder, table, index);
    Node *word = put_words(decoder, 0, TYPE_I32);
    for (int byte = 0; byte < 4; byte++) {
        Node *plane = table_plane(decoder, table, byte);
        if (!plane)
            continue;
        Node *others = put_words(decoder, NO_ENTRY * 0x01010101U & ~(0xFFU << 8 * byte), TYPE_I32);
        Node *indexes =
            put_binary(writer, LOOP_OR, put_with(writer, LOOP_SHIFT_LEFT, index, 8 * byte), others);
        word = put_binary(writer, LOOP_OR, word, look_up(decoder, plane, indexes));
    }
    word = put_convert(writer, word, integer_type(element_bytes(term->type), true));
    return put_retype(writer, word, term->type);
}

/* Looks up each byte of the entries for four indexes at once, and interleaves the bytes. That takes
 * neighbouring bytes to neighbouring lanes, so the indexes are transposed first. */
static Node *lower_entry(Decoder *decoder, const Term *term) {
    Writer *writer = decoder->writer;
    int picks[MAX_LANES], which = (int)term->bits;
    for (int lane = 0; lane < 4 * decoder->lanes; lane++)
        picks[lane] = lane / 16 * 16 + lane % 4 * 4 + lane % 16 / 4;
    Node *indexes = put_as(writer, lower_term(decoder, term->operands[0]), TYPE_U8), *bytes[4];
    indexes = put_shuffle(writer, indexes, indexes, 4 * decoder->lanes, picks);
    for (int byte = 0; byte < 4; byte++) {
        Node *plane = table_plane(decoder, term->operands[1], byte);
        bytes[byte] = put_as(
            writer, plane ? look_up(decoder, plane, indexes) : put_words(decoder, 0, TYPE_I32),
            TYPE_U8);
    }
    Node *low = put_as(writer, put_unpack(writer, bytes[0], bytes[1], which / 2), TYPE_U16);
    Node *high = put_as(writer, put_unpack(writer, bytes[2], bytes[3], which / 2), TYPE_U16);
    return put_as(writer, put_unpack(writer, low, high, which % 2), term->type);
}

static bool share_operation(Term *const *terms, int count) {
    for (int i = 1; i < count; i++)
        if (terms[i]->kind != terms[0]->kind || terms[i]->code != terms[0]->code ||
            terms[i]->type != terms[0]->type)
            return false;
    for (int i = 1; i < count; i++)
        for (int k = 0; k < terms[0]->count; k++)
            if (terms[i]->count != terms[0]->count ||
                terms[i]->operands[k]->type != terms[0]->operands[k]->type)
                return false;
    return true;
}

static Term **operands_at(Decoder *decoder, Term *const *terms, int count, int index) {
    Term **operands = NEW_ARRAY(decoder->writer->context, Term *, count);
    for (int i = 0; i < count; i++)
        operands[i] = terms[i]->operands[index];
    return operands;
}

static bool needs_only_low_bits(Opcode code) {
    return code == OP_ADD || code == OP_SUBTRACT || code == OP_MULTIPLY || code == OP_NOT ||
           code == OP_NEGATE || code == OP_CONVERT || code == OP_SELECT || is_bitwise(code);
}

/* Whether the operations give the same low bits in a narrower type: they need no others of their
 * operands, or there are none. */
static bool works_in(Term *const *terms, int count, ElementType type) {
    Opcode code = terms[0]->code;
    ElementType own = terms[0]->type;
    bool wraps = needs_only_low_bits(code);
    if (!wraps && code != OP_MINIMUM && code != OP_MAXIMUM && code != OP_ABS &&
        code != OP_SHIFT_LEFT && code != OP_SHIFT_RIGHT && !opcode_has(code, COMPARES))
        return false;
    if (own == TYPE_BOOL ? code == OP_CONVERT : !is_integer(own))
        return false;
    for (int i = 0; i < count; i++) {
        for (int k = 0; k < terms[i]->count; k++) {
            const Term *from = terms[i]->operands[k];
            if (from->type != TYPE_BOOL &&
                !(is_integer(from->type) && (wraps || fits_type(from->range, type))))
                return false;
        }
    }
    return true;
}

static Node *lower_parts(Decoder *decoder, Term *const *terms, int count, int depth);

static Node *operate_on_parts(Decoder *decoder, Term *const *terms, int count, int depth) {
    Writer *writer = decoder->writer;
    const Term *first = terms[0];
    Node *operands[3] = {0};
    for (int k = 0; k < first->count; k++)
        operands[k] = lower_parts(decoder, operands_at(decoder, terms, count, k), count, depth - 1);
    ElementType type = first->type == TYPE_BOOL ? TYPE_BOOL : integer_type(4 / count, true);
    Node *parts = lower_arithmetic(decoder->lowering, first->code, type, operands);
    if (type != TYPE_I16 || element_bytes(first->type) > 1)
        return parts;
    /* Bytes wrap round sooner. */
    if (!is_signed(first->type))
        return put_with(writer, LOOP_AND, parts, UINT8_MAX);
    return put_with(writer, LOOP_SHIFT_RIGHT, put_with(writer, LOOP_SHIFT_LEFT, parts, 8), 8);
}

/* Computes the even and the odd ones in parts twice as wide. */
static Node *merge_parts(Decoder *decoder, Term *const *terms, int count, int depth) {
    Writer *writer = decoder->writer;
    Node *sides[2];
    for (int odd = 0; odd < 2; odd++)
        sides[odd] = count == 4
                         ? lower_parts(decoder, (Term *[]){terms[odd], terms[odd + 2]}, 2, depth)
                         : put_splat(writer, lower_term(decoder, terms[odd]), decoder->lanes);
    for (int odd = 0; odd < 2; odd++)
        sides[odd] = put_convert(writer, sides[odd], integer_type(8 / count, true));
    int width = 32 / count;
    return put_binary(writer, LOOP_OR,
                      put_with(writer, LOOP_AND, sides[0], count == 4 ? UINT8_MAX : UINT16_MAX),
                      put_with(writer, LOOP_SHIFT_LEFT, sides[1], width));
}

/* The terms in turn in each lane: integers cut to the width that this leaves, or bools. */
static Node *lower_parts(Decoder *decoder, Term *const *terms, int count, int depth) {
    Writer *writer = decoder->writer;
    const Term *first = terms[0];
    ElementType type = integer_type(4 / count, true);
    Node *word = lower_fields(decoder, terms, count, 0);
    bool alike = !word && depth && share_operation(terms, count);
    if (alike && first->kind == TERM_OPERATION && works_in(terms, count, type))
        return operate_on_parts(decoder, terms, count, depth);
    for (int i = 0; i < count; i++)
        alike = alike && first->kind == TERM_LOOKUP && terms[i]->operands[1] == first->operands[1];
    if (alike && first->operands[1]->count <= SHUFFLED_ENTRIES &&
        (count == 4 || fits_type(first->range, TYPE_I8)))
        word = look_up_bytes(
            decoder, first->operands[1],
            lower_parts(decoder, operands_at(decoder, terms, count, 0), count, depth - 1));
    word = put_as(writer, word ? word : merge_parts(decoder, terms, count, depth), type);
    return first->type == TYPE_BOOL ? put_with(writer, LOOP_NOT_EQUAL, word, 0) : word;
}

static Node *lower_field(Decoder *decoder, Term *term) {
    Writer *writer = decoder->writer;
    Node *low = lower_fields(decoder, &term, 1, 0);
    if (term->type == TYPE_BOOL)
        return put_with(writer, LOOP_NOT_EQUAL, low, 0);
    if (element_bytes(term->type) == 4)
        return put_retype(writer, low, term->type);
    Node *high = put_convert(writer, lower_fields(decoder, &term, 1, 32), term->type);
    return put_binary(writer, LOOP_OR, put_with(writer, LOOP_SHIFT_LEFT, high, 32),
                      put_convert(writer, put_retype(writer, low, TYPE_U32), term->type));
}

/* Under an exponent that gives its lowest bit the weight 1, a code is a float as it stands. One
 * mask leaves both the code and that exponent, and subtracting the leading 1 takes the offset
 * along. */
static Node *lower_float(Decoder *decoder, const Term *term) {
    Writer *writer = decoder->writer;
    int high = term->bits > UINT16_MAX, mask = (int)(term->bits >> 16 * high);
    int place = __builtin_ctz((unsigned)mask);
    float leading = (float)(1 << (fraction_bits(TYPE_F32) - place));
    Node **half = &decoder->halves[2 * term->operands[0]->id + high];
    if (!*half) {
        Node *word = put_retype(writer, lower_term(decoder, term->operands[0]), TYPE_U32);
        word = put_with(writer, LOOP_SHIFT_RIGHT, word, 16L * high);
        *half = put_unary(writer, LOOP_OPAQUE, put_with(writer, LOOP_OR, word, 0xFFFF0000));
    }
    Node *bits = put_with(writer, LOOP_AND, *half, (int64_t)f32_as_bits(leading) | mask);
    /* Left to itself, LLVM decodes many weights ahead of their sums, and spills them. */
    bits = put_unary(writer, LOOP_OPAQUE, bits);
    return put_binary(writer, LOOP_SUBTRACT, put_retype(writer, bits, TYPE_F32),
                      put_float(writer, TYPE_F32, leading - (double)term->operands[1]->range.low));
}

/* The first and the last byte need no shuffle, which fewer of a processor's units can do. */
static Node *lower_top_byte(Decoder *decoder, const Term *term) {
    Writer *writer = decoder->writer;
    Node *word = put_unary(writer, LOOP_OPAQUE, lower_term(decoder, term->operands[0])), *top;
    int byte = (int)term->bits, picks[MAX_LANES];
    for (int lane = 0; lane < 4 * decoder->lanes; lane++)
        picks[lane] = lane % 4 == 3 ? lane - 3 + byte : 4 * decoder->lanes;
    if (byte == 0)
        top = put_with(writer, LOOP_SHIFT_LEFT, word, 24);
    else if (byte == 3)
        top = put_with(writer, LOOP_AND, word, -(1 << 24));
    else
        top = put_shuffle(writer, put_as(writer, word, TYPE_U8), put_words(decoder, 0, TYPE_U8),
                          4 * decoder->lanes, picks);
    return put_unary(writer, LOOP_OPAQUE, put_as(writer, top, TYPE_I32));
}

/* All four are converted as one long vector, in which each has a quarter. */
static Node *lower_widened(Decoder *decoder, const Term *term) {
    Writer *writer = decoder->writer;
    int lanes = decoder->lanes, picks[MAX_LANES];
    for (int lane = 0; lane < 4 * lanes; lane++)
        picks[lane] = lane % lanes * 4 + lane / lanes;
    Node *bytes = put_as(writer, lower_term(decoder, term->operands[0]), TYPE_U8);
    bytes = put_unary(writer, LOOP_OPAQUE, put_shuffle(writer, bytes, bytes, 4 * lanes, picks));
    Node *floats = lower_convert(decoder->lowering,
                                 put_retype(writer, bytes, term->operands[1]->type), TYPE_F32);
    for (int lane = 0; lane < lanes; lane++)
        picks[lane] = (int)term->bits * lanes + lane;
    return put_shuffle(writer, floats, floats, lanes, picks);
}

static Node *lower_tensor_element(Decoder *decoder, const Term *term) {
    Writer *writer = decoder->writer;
    const TensorNodes *tensor = tensor_nodes(decoder->lowering, term->tensor);
    Node *index = put_i64(writer, (int64_t)term->bits);
    Node *pointer = put_offset(writer, tensor->base,
                               put_binary(writer, LOOP_MULTIPLY, index, tensor->strides[0]));
    Node *inside = put_binary(writer, LOOP_LESS, index, tensor->extents[0]);
    return put_convert(writer, put_load(writer, pointer, 1, inside), term->type);
}

void load_entries(Decoder *decoder) {
    const Terms *terms = &decoder->plan->graph.terms;
    for (int id = 0; id < terms->count; id++)
        if (terms->items[id]->kind == TERM_ELEMENT)
            decoder->nodes[id] = lower_tensor_element(decoder, terms->items[id]);
}

static Node *lower_sum(Decoder *decoder, const Term *term) {
    enum { MOST_AT_ONCE = 32 };
    Writer *writer = decoder->writer;
    Node *total = put_constant(writer, scalar_kind(term->type), 0);
    for (int first = 0, count = MOST_AT_ONCE; first < term->count; first += count) {
        while (first + count > term->count)
            count /= 2;
        Node *sums = lower_across(decoder, term->operands + first, count, term->type);
        for (int half = count / 2; half; half /= 2) {
            int picks[MAX_LANES];
            for (int lane = 0; lane < 2 * half; lane++)
                picks[lane] = lane;
            sums = put_binary(writer, LOOP_ADD, put_shuffle(writer, sums, sums, half, picks),
                              put_shuffle(writer, sums, sums, half, picks + half));
        }
        total = put_binary(writer, LOOP_ADD, total, sums);
    }
    return total;
}

static Node *lower_new_term(Decoder *decoder, const Term *term) {
    enum { DEEPEST_PARTS = 12 };
    Writer *writer = decoder->writer;
    Node *operands[3] = {0};
    switch (term->kind) {
    case TERM_CONSTANT:
        return put_constant(writer, scalar_kind(term->type), term->bits);
    case TERM_FIELD:
        return lower_field(decoder, (Term *)term);
    case TERM_LOOKUP:
        return lower_lookup(decoder, term);
    case TERM_SUM:
        return lower_sum(decoder, term);
    case TERM_FLOAT:
        return lower_float(decoder, term);
    case TERM_TOP_BYTE:
        return lower_top_byte(decoder, term);
    case TERM_WIDENED:
        return lower_widened(decoder, term);
    case TERM_ENTRY:
        return lower_entry(decoder, term);
    case TERM_WORD:
        return put_as(writer,
                      term->varies & BY_COLUMN
                          ? lower_parts(decoder, term->operands, term->count, DEEPEST_PARTS)
                          : lower_across(decoder, (Term *[]){(Term *)term}, 1, TYPE_I32),
                      TYPE_I32);
    case TERM_LEAF:
    case TERM_OPERATION:
        for (int i = 0; i < term->count; i++)
            operands[i] = lower_term(decoder, term->operands[i]);
        return compute_term(decoder, term, operands);
    case TERM_ELEMENT:
    case TERM_CARRIED:
    case TERM_TABLE:
    case TERM_DOT:
    case TERM_LOAD:
    case TERM_BY_LANE:
        break;
    }
    UNREACHABLE(writer->context);
}

Node *lower_term(Decoder *decoder, const Term *term) {
    if (!decoder->nodes[term->id])
        decoder->nodes[term->id] = lower_new_term(decoder, term);
    return decoder->nodes[term->id];
}

bool are_alike(const Term *a, const Term *b) {
    if (a->kind != b->kind || a->type != b->type || a->code != b->code || a->count != b->count ||
        a->kind == TERM_SUM)
        return false;
    if (a->kind == TERM_LEAF)
        return a->place->value == b->place->value && a->place->scope == b->place->scope;
    return !a->count || are_alike(a->operands[0], b->operands[0]);
}

/* Leaves that are neighbours along one axis of a tile, in any order; else NULL. */
static Node *read_neighbours(Decoder *decoder, Term *const *terms, int count, ElementType type) {
    const Place *first = terms[0]->place;
    int axis = NO_AXIS, picks[MAX_LANES] = {0};
    for (int i = 1; i < count; i++) {
        if (!are_alike(terms[i], terms[0]))
            return NULL;
        for (int a = 0; a < first->value->shape.rank; a++) {
            int64_t at = terms[i]->place->at[a];
            if (at == first->at[a])
                continue;
            if (at < 0 || first->at[a] < 0 || (axis != NO_AXIS && axis != a))
                return NULL;
            axis = a;
        }
    }
    if (axis == NO_AXIS)
        return NULL;
    int64_t low = INT64_MAX, high = 0;
    for (int i = 0; i < count; i++) {
        low = smaller(low, terms[i]->place->at[axis]);
        high = larger(high, terms[i]->place->at[axis]);
    }
    if (high - low != count - 1)
        return NULL;
    for (int i = 0; i < count; i++)
        picks[i] = (int)(terms[i]->place->at[axis] - low);
    Point point = point_of(decoder, first, &decoder->output);
    point.at[axis] = (Lanes){put_i64(decoder->writer, low), 1};
    point.lanes = count;
    Node *vector = read_leaf(decoder, terms[0], &point, type);
    return put_shuffle(decoder->writer, vector, vector, count, picks);
}

Node *lower_across(Decoder *decoder, Term *const *terms, int count, ElementType type) {
    Writer *writer = decoder->writer;
    const Term *first = terms[0];
    bool alike = share_operation(terms, count), same = true;
    for (int i = 1; i < count; i++)
        same = same && terms[i] == first;
    if (alike && first->kind == TERM_WORD) {
        Term **parts = NEW_ARRAY(writer->context, Term *, count * first->count);
        for (int i = 0; i < count * first->count; i++)
            parts[i] = terms[i / first->count]->operands[i % first->count];
        return put_as(writer,
                      lower_across(decoder, parts, count * first->count,
                                   integer_type(4 / first->count, true)),
                      type);
    }
    if (same)
        return put_splat(writer, lower_convert(decoder->lowering, lower_term(decoder, first), type),
                         count);
    Node *nodes[MAX_LANES + 1] = {0};
    if (alike && first->kind == TERM_OPERATION) {
        for (int k = 0; k < first->count; k++)
            nodes[k] = lower_across(decoder, operands_at(decoder, terms, count, k), count,
                                    first->operands[k]->type);
        return lower_convert(decoder->lowering, compute_term(decoder, first, nodes), type);
    }
    Node *vector = first->kind == TERM_LEAF ? read_neighbours(decoder, terms, count, type) : NULL;
    for (int i = 0; !vector && i < count; i++)
        nodes[i] = lower_convert(decoder->lowering, lower_term(decoder, terms[i]), type);
    return vector ? vector : put_operands(writer, LOOP_VECTOR, vector_kind(type, count), nodes);
}
