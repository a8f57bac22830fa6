#include "lower/patterns.h"

#include "base/integer.h"

enum {
    ALIGNMENT_DEPTH = 8,
    MOST_STEPS = 96,    /* nodes that one search may visit */
    WIDEST_BLOCK = 24,  /* bits; far from where 32-bit indexes wrap */
    MOST_WINDOWS = 4,   /* loads that stand for one gather */
    WIDEST_SPAN = 1024, /* bytes: under a page, so that what lies between two elements is mapped */
};

static int trailing_zeros(uint64_t bits) {
    return bits ? __builtin_ctzll(bits) : 64;
}

/* How many low bits of a scalar are known to be 0. */
static int alignment_of(const Node *node, int depth) {
    Code code = node->code;
    if (code == LOOP_CONSTANT)
        return trailing_zeros(node->bits);
    if (!depth-- || !is_integer(node->kind.element) || node->kind.lanes != 1 || node->kind.space)
        return 0;
    Node *const *in = node->operands;
    if (code == LOOP_CONVERT || code == LOOP_BITCAST)
        return is_integer(in[0]->kind.element) ? alignment_of(in[0], depth) : 0;
    if (code == LOOP_FOR)
        return (int)smaller(alignment_of(in[0], depth), alignment_of(in[2], depth));
    if (code == LOOP_MULTIPLY)
        return (int)smaller(64, alignment_of(in[0], depth) + alignment_of(in[1], depth));
    if (code == LOOP_AND)
        return (int)larger(alignment_of(in[0], depth), alignment_of(in[1], depth));
    if (code == LOOP_ADD || code == LOOP_SUBTRACT || code == LOOP_OR || code == LOOP_XOR ||
        code == LOOP_REMAINDER)
        return (int)smaller(alignment_of(in[0], depth), alignment_of(in[1], depth));
    int64_t by;
    if (code == LOOP_DIVIDE && known_integer(in[1], &by) && by > 0 && !(by & (by - 1)))
        return (int)larger(0, alignment_of(in[0], depth) - trailing_zeros((uint64_t)by));
    if (code == LOOP_SHIFT_RIGHT && known_integer(in[1], &by))
        return (int)larger(0, alignment_of(in[0], depth) - by);
    return 0;
}

bool is_aligned(const Node *scalar, int64_t to) {
    return !(to & (to - 1)) &&
           alignment_of(scalar, ALIGNMENT_DEPTH) >= trailing_zeros((uint64_t)to);
}

typedef struct {
    Writer *writer;
    int lanes, steps;
    Table found; /* Patterns, by Node.id */
} Search;

/* The constant part of a scalar goes to the lanes, where it cannot hide the rest's alignment. */
static Pattern pattern_of_scalar(const Search *search, Node *scalar) {
    Pattern pattern = {.base = scalar};
    int64_t part = scalar->kind.element == TYPE_BOOL;
    if (!part && known_integer(scalar, &part))
        pattern.base = put_constant(search->writer, scalar->kind, 0);
    else if (scalar->code == LOOP_ADD && known_integer(scalar->operands[1], &part))
        pattern.base = scalar->operands[0];
    for (int lane = 0; lane < search->lanes; lane++)
        pattern.at[lane] = part;
    return pattern;
}

/* The fewest low bits outside which all lanes agree. */
static int varying_bits(const Search *search, const Pattern *pattern) {
    uint64_t differing = 0;
    for (int lane = 0; lane < search->lanes; lane++)
        differing |= (uint64_t)(pattern->at[lane] ^ pattern->at[0]);
    return differing ? 64 - __builtin_clzll(differing) : 0;
}

/* Leaves just so many low bits in the lanes, and all the others in the base. Bitwise operations and
 * divisions then apply to each part by itself. */
static bool separate(const Search *search, Pattern *pattern, int bits) {
    if (bits > WIDEST_BLOCK || varying_bits(search, pattern) > bits ||
        alignment_of(pattern->base, ALIGNMENT_DEPTH) < bits)
        return false;
    int64_t low = ((int64_t)1 << bits) - 1;
    pattern->base = put_with(search->writer, LOOP_ADD, pattern->base, pattern->at[0] & ~low);
    for (int lane = 0; lane < search->lanes; lane++)
        pattern->at[lane] &= low;
    return true;
}

static bool is_known(const Search *search, const Pattern *pattern, int64_t *value) {
    int64_t base;
    if (!known_integer(pattern->base, &base) || varying_bits(search, pattern))
        return false;
    *value = (int64_t)bits_wrap((Bits)base + (Bits)pattern->at[0], pattern->base->kind.element);
    return true;
}

static int64_t combine(Code code, int64_t a, int64_t b) {
    Bits x = (Bits)a, y = (Bits)b;
    return (int64_t)(code == LOOP_ADD           ? x + y
                     : code == LOOP_SUBTRACT    ? x - y
                     : code == LOOP_MULTIPLY    ? x * y
                     : code == LOOP_SHIFT_LEFT  ? x << y
                     : code == LOOP_SHIFT_RIGHT ? x >> y
                     : code == LOOP_DIVIDE      ? x / y
                     : code == LOOP_REMAINDER   ? x % y
                     : code == LOOP_AND         ? x & y
                     : code == LOOP_OR          ? x | y
                                                : x ^ y);
}

/* a becomes a `code` b, part by part. */
static bool combine_parts(const Search *search, Code code, Pattern *a, const Pattern *b) {
    a->base = put_binary(search->writer, code, a->base, b->base);
    for (int lane = 0; lane < search->lanes; lane++)
        a->at[lane] = combine(code, a->at[lane], b->at[lane]);
    if (a->base->kind.element != TYPE_BOOL && alignment_of(a->base, ALIGNMENT_DEPTH) == 64)
        a->base = put_constant(search->writer, a->base->kind, 0);
    return true;
}

static bool apply_constant(const Search *search, Code code, Pattern *a, int64_t by) {
    ElementType type = a->base->kind.element;
    int bits = varying_bits(search, a), zeros = trailing_zeros((uint64_t)by);
    bool divides = code == LOOP_DIVIDE || code == LOOP_REMAINDER, power = !(by & (by - 1));
    if (divides && (!is_unsigned(type) || by <= 0 || (!power && zeros < bits)))
        return false;
    if ((divides || code == LOOP_SHIFT_RIGHT) && !separate(search, a, bits))
        return false;
    if (code == LOOP_REMAINDER && power && alignment_of(a->base, ALIGNMENT_DEPTH) >= zeros)
        a->base = put_constant(search->writer, a->base->kind, 0);
    Pattern b = {.base = put_integer(search->writer, type, by)};
    for (int lane = 0; lane < search->lanes; lane++)
        b.at[lane] = by;
    return combine_parts(search, code, a, &b);
}

/* With the high bits apart, lanes are ordered by their bases, or if those are equal by the rest. */
static bool compare(const Search *search, Code code, Pattern *a, const Pattern *b) {
    Writer *writer = search->writer;
    int count = 0;
    for (int lane = 0; lane < search->lanes; lane++)
        count += a->at[lane] =
            code == LOOP_LESS ? a->at[lane] < b->at[lane] : a->at[lane] == b->at[lane];
    Node *equal = put_binary(writer, LOOP_EQUAL, a->base, b->base);
    int64_t same;
    if (code == LOOP_EQUAL || (known_integer(equal, &same) && same)) {
        a->base = equal;
        return true;
    }
    if (count && count < search->lanes && equal->code != LOOP_CONSTANT)
        return false;
    *a = pattern_of_scalar(
        search,
        put_binary(writer, count == search->lanes ? LOOP_LESS_EQUAL : LOOP_LESS, a->base, b->base));
    return true;
}

static bool search_node(Search *search, Node *node, Pattern *pattern);

static bool search_binary(Search *search, const Node *node, Pattern *a) {
    Code code = node->code;
    Pattern b;
    int64_t by;
    if (!search_node(search, node->operands[0], a) || !search_node(search, node->operands[1], &b))
        return false;
    if (node->operands[0]->kind.element == TYPE_BOOL)
        return code == LOOP_AND && combine_parts(search, code, a, &b);
    if (code == LOOP_ADD || code == LOOP_SUBTRACT)
        return combine_parts(search, code, a, &b);
    bool compares = code == LOOP_LESS || code == LOOP_EQUAL;
    if (!compares && code != LOOP_AND && code != LOOP_OR && code != LOOP_XOR)
        return is_known(search, &b, &by) && apply_constant(search, code, a, by);
    int bits = (int)larger(varying_bits(search, a), varying_bits(search, &b));
    return separate(search, a, bits) && separate(search, &b, bits) &&
           (compares ? compare(search, code, a, &b) : combine_parts(search, code, a, &b));
}

static bool search_vector(Search *search, const Node *node, Pattern *pattern) {
    Writer *writer = search->writer;
    Code code = node->code;
    Kind scalar = scalar_kind(node->kind.element);
    if (code == LOOP_SPLAT)
        return search_node(search, node->operands[0], pattern);
    if (code == LOOP_CONSTANT)
        return search_node(search, put_constant(writer, scalar, node->bits), pattern);
    if (code == LOOP_LANE_INDEX || code == LOOP_VECTOR) {
        pattern->base = put_constant(writer, scalar, scalar.element == TYPE_BOOL);
        for (int lane = 0; lane < search->lanes; lane++) {
            pattern->at[lane] = lane;
            if (code == LOOP_VECTOR && !known_integer(node->operands[lane], &pattern->at[lane]))
                return false;
        }
        return true;
    }
    if (code == LOOP_CONVERT || code == LOOP_BITCAST) {
        const Kind from = node->operands[0]->kind;
        if (from.element == TYPE_BOOL || !search_node(search, node->operands[0], pattern))
            return false;
        /* Widening would show where a lane has wrapped. */
        if (element_bytes(scalar.element) > element_bytes(from.element) &&
            !separate(search, pattern, varying_bits(search, pattern)))
            return false;
        pattern->base = put_convert(writer, pattern->base, scalar.element);
        return true;
    }
    bool arithmetic = (code >= LOOP_ADD && code <= LOOP_REMAINDER) ||
                      (code >= LOOP_AND && code <= LOOP_EQUAL) || code == LOOP_LESS;
    return arithmetic && search_binary(search, node, pattern);
}

static bool search_node(Search *search, Node *node, Pattern *pattern) {
    ElementType type = node->kind.element;
    if (node->kind.space || (type != TYPE_BOOL && (!is_integer(type) || element_bytes(type) < 4)))
        return false;
    const Pattern *known = table_get(&search->found, &node->id, sizeof node->id);
    if (known || node->kind.lanes == 1) {
        *pattern = known ? *known : pattern_of_scalar(search, node);
        return true;
    }
    if (node->kind.lanes != search->lanes || search->steps++ > MOST_STEPS ||
        !search_vector(search, node, pattern))
        return false;
    Context *context = search->writer->context;
    table_put(context, &search->found, &node->id, sizeof node->id,
              duplicate(context, pattern, 1, sizeof *pattern));
    return true;
}

/* For integers and bool. Returns false if there is none. */
static bool find_pattern(Writer *writer, Lanes value, int lanes, Pattern *pattern) {
    if (!search_node(&(Search){.writer = writer, .lanes = lanes}, value.node, pattern))
        return false;
    for (int lane = 0; lane < lanes; lane++)
        pattern->at[lane] = (int64_t)((Bits)pattern->at[lane] + (Bits)lane * (Bits)value.step);
    return true;
}

Node *simplest_mask(Writer *writer, Node *mask) {
    Pattern pattern;
    int lanes = mask ? mask->kind.lanes : 1, count = 0;
    if (lanes == 1 || !find_pattern(writer, uniform(mask), lanes, &pattern))
        return mask;
    Node *flags[MAX_LANES + 1] = {0};
    for (int lane = 0; lane < lanes; lane++) {
        flags[lane] = put_bool(writer, pattern.at[lane]);
        count += pattern.at[lane] != 0;
    }
    if (!count || count == lanes)
        return count ? pattern.base : flags[0];
    return put_binary(writer, LOOP_AND, put_operands(writer, LOOP_VECTOR, mask->kind, flags),
                      pattern.base);
}

/* Runs of `width` elements that together hold all the lanes. */
typedef struct {
    int64_t starts[MOST_WINDOWS];
    int count, width;
    int picks[MAX_LANES]; /* in the windows, joined */
} Windows;

static bool cover(const Pattern *offsets, const Pattern *live, int lanes, int bytes,
                  Windows *windows) {
    int64_t low = INT32_MAX, high = INT32_MIN;
    for (int lane = 0; lane < lanes; lane++) {
        low = live->at[lane] ? smaller(low, offsets->at[lane]) : low;
        high = live->at[lane] ? larger(high, offsets->at[lane]) : high;
    }
    if (low > high || low < INT32_MIN || high > INT32_MAX || (high - low) * bytes > WIDEST_SPAN)
        return false;
    *windows = (Windows){.width = lanes};
    while (windows->width > high - low + 1)
        windows->width /= 2;
    for (int64_t next = low; next <= high; windows->count++) {
        if (windows->count == MOST_WINDOWS)
            return false;
        int64_t start = windows->starts[windows->count] = smaller(next, high - windows->width + 1);
        next = high + 1;
        for (int lane = 0; lane < lanes; lane++) {
            int64_t at = live->at[lane] ? offsets->at[lane] : INT32_MIN;
            if (at >= start + windows->width)
                next = smaller(next, at);
            else if (at >= start)
                windows->picks[lane] = windows->count * windows->width + (int)(at - start);
        }
    }
    return windows->count <= 2 || 2 * windows->width <= MAX_LANES;
}

static Node *joined(Writer *writer, Node *a, Node *b) {
    int picks[MAX_LANES];
    for (int lane = 0; lane < 2 * a->kind.lanes; lane++)
        picks[lane] = lane;
    return put_shuffle(writer, a, b, 2 * a->kind.lanes, picks);
}

Node *load_by_pattern(Writer *writer, const Address *address, int lanes) {
    Pattern offsets, live;
    Windows windows;
    Node *mask = address->mask ? address->mask : put_bool(writer, true);
    if (!find_pattern(writer, address->offset, lanes, &offsets) ||
        !find_pattern(writer, uniform(mask), lanes, &live) ||
        !cover(&offsets, &live, lanes, element_bytes(address->base->kind.element), &windows))
        return NULL;
    Node *parts[MOST_WINDOWS] = {0};
    for (int i = 0; i < MOST_WINDOWS; i++) {
        if (i >= windows.count) {
            parts[i] = parts[0];
            continue;
        }
        Node *offset = put_with(writer, LOOP_ADD, offsets.base, windows.starts[i]);
        parts[i] = put_load(writer, put_offset(writer, address->base, offset), windows.width,
                            put_both(writer, live.base, NULL));
    }
    if (windows.count > 2) {
        parts[0] = joined(writer, parts[0], parts[1]);
        parts[1] = joined(writer, parts[2], parts[3]);
    }
    Node *value = windows.width == 1
                      ? put_splat(writer, parts[0], lanes)
                      : put_shuffle(writer, parts[0], parts[1], lanes, windows.picks);
    mask = simplest_mask(writer, mask);
    return mask->kind.lanes == 1
               ? value
               : put_select(writer, mask, value, put_constant(writer, value->kind, 0));
}
