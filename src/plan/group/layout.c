#include "plan/group/layout.h"

#include "base/integer.h"

enum { LEAST_PIECE_BITS = 2 /* registers that a thread gets before a second warp has any */ };

int bits_for(int64_t count) {
    int bits = 0;
    while (bits < 62 && (INT64_C(1) << bits) < count)
        bits++;
    return bits;
}

int padded_bits(const Extents *extents) {
    int bits = 0;
    for (int axis = 0; axis < extents->rank; axis++)
        bits += bits_for(extents->at[axis]);
    return bits;
}

/* Digits beyond the most are ones that no block could hold. */
void push_digit(Digits *digits, int axis, int bit) {
    if (digits->count < MAX_DIGITS)
        digits->at[digits->count++] = (Digit){(int8_t)axis, (int8_t)bit};
}

int find_digit(const Digits *digits, int axis, int bit) {
    for (int i = 0; i < digits->count; i++)
        if (digits->at[i].axis == axis && digits->at[i].bit == bit)
            return i;
    return -1;
}

int64_t digits_value(const Digits *digits, int axis, int64_t index) {
    int64_t value = 0;
    for (int i = 0; i < digits->count; i++)
        if (digits->at[i].axis == axis)
            value |= (index >> i & 1) << digits->at[i].bit;
    return value;
}

int64_t block_length(const ThreadLayout *layout, int axis) {
    return 1 +
           (digits_value(&layout->threads, axis, -1) | digits_value(&layout->registers, axis, -1));
}

bool layout_covers(const ThreadLayout *layout, const Extents *extents) {
    for (int axis = 0; axis < extents->rank; axis++)
        if (block_length(layout, axis) < extents->at[axis])
            return false;
    return true;
}

bool register_is_live(const ThreadLayout *layout, const Extents *extents, int index) {
    for (int axis = 0; axis < extents->rank; axis++)
        if (digits_value(&layout->registers, axis, index) >= extents->at[axis])
            return false;
    return true;
}

int register_at(const ThreadLayout *layout, int rank, const int64_t *offsets) {
    int index = 0;
    for (int i = 0; i < layout->registers.count; i++) {
        Digit digit = layout->registers.at[i];
        index |= (int)(offsets[digit.axis] >> digit.bit & 1) << i;
    }
    for (int axis = 0; axis < rank; axis++)
        if (digits_value(&layout->registers, axis, index) != offsets[axis])
            return -1;
    return index;
}

int layout_vector(const ThreadLayout *layout, int *axis) {
    const Digits *registers = &layout->registers;
    int bits = 0;
    while (bits < registers->count && (1 << bits) < CHUNK_BYTES &&
           registers->at[bits].axis == registers->at[0].axis && registers->at[bits].bit == bits)
        bits++;
    *axis = bits ? registers->at[0].axis : NO_AXIS;
    return 1 << bits;
}

uint32_t threads_along(const ThreadLayout *layout, uint32_t axes) {
    uint32_t bits = 0;
    for (int i = 0; i < layout->threads.count; i++)
        if (layout->threads.at[i].axis != NO_AXIS && (axes >> layout->threads.at[i].axis & 1))
            bits |= 1u << i;
    return bits;
}

uint32_t copying_threads(const ThreadLayout *layout) {
    return ((1u << layout->threads.count) - 1) & ~threads_along(layout, UINT32_MAX);
}

int64_t layout_reach(const ThreadLayout *layout, int axis, int64_t extent) {
    int64_t block = block_length(layout, axis);
    if (block < extent)
        return round_up(extent, block);
    return round_up(extent, INT64_C(1) << bits_for(digits_value(&layout->threads, axis, -1) + 1));
}

/* `renamed` gives each axis its new number. */
static ThreadLayout rename_axes(const ThreadLayout *layout, const int *renamed) {
    ThreadLayout result = {0};
    for (int i = 0; i < layout->threads.count; i++) {
        Digit digit = layout->threads.at[i];
        int axis = digit.axis == NO_AXIS ? NO_AXIS : renamed[digit.axis];
        push_digit(&result.threads, axis, axis == NO_AXIS ? 0 : digit.bit);
    }
    for (int i = 0; i < layout->registers.count; i++) {
        Digit digit = layout->registers.at[i];
        if (renamed[digit.axis] != NO_AXIS)
            push_digit(&result.registers, renamed[digit.axis], digit.bit);
    }
    return result;
}

ThreadLayout project_layout(const ThreadLayout *layout, const AxisMap *map) {
    int renamed[MAX_RANK];
    for (int axis = 0; axis < MAX_RANK; axis++)
        renamed[axis] = NO_AXIS;
    for (int axis = 0; axis < map->rank; axis++)
        if (map->at[axis] != NO_AXIS)
            renamed[map->at[axis]] = axis;
    return rename_axes(layout, renamed);
}

ThreadLayout embed_layout(const ThreadLayout *layout, const AxisMap *map) {
    return rename_axes(layout, map->at);
}

int first_alike(const ThreadLayout *layout, uint32_t axes, int index) {
    for (int bit = 0; bit < layout->registers.count; bit++)
        if (!(axes >> layout->registers.at[bit].axis & 1))
            index &= ~(1 << bit);
    return index;
}

bool same_layout(const ThreadLayout *a, const ThreadLayout *b) {
    bool same = same_threads(a, b) && a->registers.count == b->registers.count;
    for (int i = 0; same && i < a->registers.count; i++)
        same = a->registers.at[i].axis == b->registers.at[i].axis &&
               a->registers.at[i].bit == b->registers.at[i].bit;
    return same;
}

bool same_threads(const ThreadLayout *a, const ThreadLayout *b) {
    for (int i = 0; i < a->threads.count; i++)
        if (a->threads.at[i].axis != b->threads.at[i].axis ||
            a->threads.at[i].bit != b->threads.at[i].bit)
            return false;
    return true;
}

/* Digits that are dealt out from the lowest up. */
typedef struct {
    Digits digits;
    int next;
} Deck;

static int left_in(const Deck *deck) {
    return deck->digits.count - deck->next;
}

/* At most `count`. */
static void deal(Deck *deck, Digits *to, int64_t count) {
    for (; count > 0 && left_in(deck) > 0; count--, deck->next++)
        push_digit(to, deck->digits.at[deck->next].axis, deck->digits.at[deck->next].bit);
}

static void add_copies(ThreadLayout *layout, int thread_bits) {
    while (layout->threads.count < thread_bits)
        push_digit(&layout->threads, NO_AXIS, 0);
}

static void push_axis(Digits *digits, const Extents *extents, int axis) {
    for (int bit = 0; bit < bits_for(extents->at[axis]); bit++)
        push_digit(digits, axis, bit);
}

/* Deals a vector along `inner` to the registers, and returns the tile's other digits. */
static Deck deal_vector(const Extents *extents, int inner, int vector_bits, ThreadLayout *layout) {
    Deck deck = {0};
    if (inner != NO_AXIS)
        push_axis(&deck.digits, extents, inner);
    deal(&deck, &layout->registers, vector_bits);
    for (int axis = extents->rank - 1; axis >= 0; axis--)
        if (axis != inner)
            push_axis(&deck.digits, extents, axis);
    return deck;
}

ThreadLayout warp_blocked_layout(const Extents *extents, int inner, int vector_bits,
                                 int thread_bits) {
    ThreadLayout layout = {0};
    Deck deck = deal_vector(extents, inner, vector_bits, &layout);
    deal(&deck, &layout.threads, WARP_BITS);
    deal(&deck, &layout.registers,
         larger(left_in(&deck) - (thread_bits - WARP_BITS),
                LEAST_PIECE_BITS - layout.registers.count));
    deal(&deck, &layout.threads, thread_bits - WARP_BITS);
    add_copies(&layout, thread_bits);
    return layout;
}

ThreadLayout blocked_layout(const Extents *extents, int inner, int vector_bits, int thread_bits,
                            int register_bits) {
    ThreadLayout layout = {0};
    Deck deck = deal_vector(extents, inner, vector_bits, &layout);
    deal(&deck, &layout.threads, thread_bits);
    deal(&deck, &layout.registers, register_bits - layout.registers.count);
    add_copies(&layout, thread_bits);
    return layout;
}

ThreadLayout folding_layout(const Extents *extents, int inner, uint32_t folded, int vector_bits,
                            int row_bits, int thread_bits, int register_bits) {
    Deck row = {0}, others = {0}, kept = {0};
    for (int axis = extents->rank - 1; axis >= 0; axis--)
        push_axis(&(axis == inner        ? &row
                    : folded >> axis & 1 ? &others
                                         : &kept)
                       ->digits,
                  extents, axis);
    ThreadLayout layout = {0};
    deal(&row, &layout.registers, vector_bits);
    int folding_bits = thread_bits - left_in(&kept);
    deal(&row, &layout.threads, larger(row_bits, folding_bits));
    deal(&others, &layout.threads, folding_bits - layout.threads.count);
    deal(&kept, &layout.threads, thread_bits - layout.threads.count);
    deal(&row, &layout.registers, register_bits - layout.registers.count);
    deal(&others, &layout.registers, register_bits - layout.registers.count);
    deal(&kept, &layout.registers, register_bits - layout.registers.count);
    add_copies(&layout, thread_bits);
    return layout;
}

ThreadLayout pairing_layout(const Extents *extents, uint32_t depth, uint32_t folded,
                            int vector_bits, int thread_bits, int register_bits) {
    Deck terms = {0}, later = {0}, kept = {0};
    for (int axis = extents->rank - 1; axis >= 0; axis--)
        push_axis(&(depth >> axis & 1    ? &terms
                    : folded >> axis & 1 ? &later
                                         : &kept)
                       ->digits,
                  extents, axis);
    ThreadLayout layout = {0};
    int folding_bits = thread_bits - left_in(&kept);
    deal(&later, &layout.threads, folding_bits);
    if (layout.threads.count >= folding_bits && depth >> (extents->rank - 1))
        deal(&terms, &layout.registers, vector_bits);
    deal(&terms, &layout.threads, folding_bits - layout.threads.count);
    deal(&kept, &layout.threads, thread_bits - layout.threads.count);
    deal(&later, &layout.registers, register_bits - layout.registers.count);
    deal(&kept, &layout.registers, register_bits - layout.registers.count);
    deal(&terms, &layout.registers, register_bits - layout.registers.count);
    add_copies(&layout, thread_bits);
    return layout;
}

ThreadLayout scalar_product_layout(const Product *product, int row_bits, int column_bits,
                                   int register_bits) {
    Deck rows = {product->rows, 0}, columns = {product->columns, 0}, batch = {product->batch, 0};
    deal(&batch, &rows.digits, MAX_DIGITS);
    while (left_in(&rows) + left_in(&columns) > product->thread_bits + register_bits)
        (left_in(&rows) >= left_in(&columns) ? &rows : &columns)->digits.count--;
    int64_t registers = larger(0, left_in(&rows) + left_in(&columns) - product->thread_bits);
    int64_t row_registers =
        smaller(left_in(&rows), larger(registers / 2, registers - left_in(&columns)));
    int64_t column_registers = registers - row_registers;
    int64_t column_threads = left_in(&columns) - column_registers;
    int64_t row_threads = left_in(&rows) - row_registers;
    /* A warp of 8 columns by 4 rows reads each factor in one pass over the banks. */
    int64_t first_columns = product->by_rows ? column_threads : smaller(3, column_threads);
    int64_t first_rows = smaller(2, row_threads);
    ThreadLayout layout = {0};
    deal(&columns, &layout.registers, smaller(column_bits, column_registers));
    deal(&rows, &layout.registers, smaller(row_bits, row_registers));
    deal(&columns, &layout.threads, first_columns);
    deal(&rows, &layout.threads, first_rows);
    deal(&columns, &layout.threads, column_threads - first_columns);
    deal(&rows, &layout.threads, row_threads - first_rows);
    deal(&columns, &layout.registers, MAX_DIGITS);
    deal(&rows, &layout.registers, MAX_DIGITS);
    add_copies(&layout, product->thread_bits);
    return layout;
}

static Digits fragment_digits(const Product *product, const MatrixBit *bits, int depth) {
    Digits digits = {0};
    for (; *bits != NO_BIT; bits++)
        digits.at[digits.count++] = *bits >= K0 ? (Digit){(int8_t)depth, (int8_t)(*bits - K0)}
                                    : *bits >= N0
                                        ? product->columns.at[*bits - N0 + product->interleaved]
                                        : product->rows.at[*bits - M0];
    return digits;
}

ThreadLayout matrix_product_layout(const Product *product, const MatrixUnit *unit) {
    Deck rows = {product->rows, fragment_row_bits(unit)};
    Deck columns = {product->columns, bits_for(unit->columns) + product->interleaved};
    Deck batch = {product->batch, 0};
    ThreadLayout layout = {fragment_digits(product, unit->fragments[2].threads, NO_AXIS),
                           fragment_digits(product, unit->fragments[2].elements, NO_AXIS)};
    if (product->interleaved)
        push_digit(&layout.registers, columns.digits.at[0].axis, 0);
    deal(&batch, &layout.threads, product->thread_bits - WARP_BITS);
    columns.digits.count -= product->split_bits;
    Deck split = {product->columns, columns.digits.count};
    while (layout.threads.count < product->thread_bits - product->split_bits &&
           left_in(&rows) + left_in(&columns) > 0) {
        bool row = left_in(&rows) > 0 && (product->by_rows || left_in(&rows) >= left_in(&columns));
        deal(row ? &rows : &columns, &layout.threads, 1);
    }
    deal(&split, &layout.threads, product->split_bits);
    deal(&columns, &layout.registers, MAX_DIGITS);
    deal(&rows, &layout.registers, MAX_DIGITS);
    deal(&batch, &layout.registers, MAX_DIGITS);
    add_copies(&layout, product->thread_bits);
    return layout;
}

ThreadLayout fragment_layout(const Product *product, const MatrixUnit *unit, int side, int depth) {
    ThreadLayout layout = {matrix_product_layout(product, unit).threads,
                           fragment_digits(product, unit->fragments[side].elements, depth)};
    Digits warp = fragment_digits(product, unit->fragments[side].threads, depth);
    for (int i = 0; i < warp.count; i++)
        layout.threads.at[i] = warp.at[i];
    return layout;
}

static void number_rows(Format *format) {
    format->rows = 1;
    for (int axis = format->extents.rank - 1; axis >= 0; axis--) {
        if (axis == format->inner)
            continue;
        format->row_strides[axis] = format->rows;
        format->rows = saturating_product(format->rows, format->extents.at[axis]);
    }
}

Format padded_format(const Extents *extents, int inner, int element_bytes) {
    Format format = {*extents, inner, .element_bytes = element_bytes, .width = 1};
    number_rows(&format);
    if (inner == NO_AXIS)
        return format;
    int64_t chunk = CHUNK_BYTES / element_bytes, length = larger(1, extents->at[inner]);
    format.width = round_up(length, smaller(chunk, INT64_C(1) << bits_for(length)));
    format.extents.at[inner] = format.width;
    if (format.rows > 1 && format.width % (2 * chunk) == 0)
        format.width += chunk;
    return format;
}

Format swizzled_format(const Extents *extents, int inner, int element_bytes) {
    Format format = {*extents, inner, .element_bytes = element_bytes, .swizzle_bytes = 128};
    int64_t bytes = round_up(extents->at[inner] * element_bytes, 32);
    while (bytes % format.swizzle_bytes != 0)
        format.swizzle_bytes /= 2;
    format.width = format.swizzle_bytes / element_bytes;
    format.extents.at[inner] = bytes / element_bytes;
    /* Each bit of a row's number then comes from one bit of one coordinate. */
    bool outermost = true;
    for (int axis = 0; axis < extents->rank; axis++) {
        if (axis == inner || extents->at[axis] == 1)
            continue;
        if (!outermost)
            format.extents.at[axis] = INT64_C(1) << bits_for(extents->at[axis]);
        outermost = false;
    }
    number_rows(&format);
    format.rows = round_up(format.rows, 8);
    return format;
}

int64_t format_panels(const Format *format) {
    return format->swizzle_bytes ? format->extents.at[format->inner] / format->width : 1;
}

int64_t format_bytes(const Format *format) {
    int64_t row_bytes = format_panels(format) * format->width * format->element_bytes;
    return saturating_product(format->rows, row_bytes);
}

/* What the columns of a row are xored with. */
static int64_t format_twist(const Format *format, int64_t row) {
    if (!format->swizzle_bytes)
        return 0;
    int64_t chunk = row * format->swizzle_bytes / 128 % (format->swizzle_bytes / CHUNK_BYTES);
    return chunk * CHUNK_BYTES / format->element_bytes;
}

int64_t format_offset(const Format *format, const int64_t *coordinates) {
    int64_t row = 0, column = format->inner == NO_AXIS ? 0 : coordinates[format->inner];
    for (int axis = 0; axis < format->extents.rank; axis++)
        row += coordinates[axis] * format->row_strides[axis];
    return (column / format->width * format->rows + row) * format->width +
           (column % format->width ^ format_twist(format, row));
}
