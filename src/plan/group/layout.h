/* Where the elements of a tile are, in a group's registers or in its memory. Everything here is a
 * pure function of small values.
 *
 * A ThreadLayout deals the bits of each coordinate out to the bits of a thread's index and of a
 * register's index. It so covers a block whose sides are powers of two; a longer axis is covered
 * by repeating the block in a loop. */
#ifndef TILEC_PLAN_GROUP_LAYOUT_H
#define TILEC_PLAN_GROUP_LAYOUT_H

#include "ir/axes.h"
#include "target/matrix_unit.h"

enum {
    MAX_DIGITS = 48,
    WARP_BITS = 5,
    WARPGROUP_THREAD_BITS = 7,
    CHUNK_BYTES = 16,
    SWIZZLE_ALIGNMENT = 1024
};

/* One bit of the coordinate on one axis. */
typedef struct {
    int8_t axis, bit;
} Digit;

typedef struct {
    int count;
    Digit at[MAX_DIGITS];
} Digits;

typedef struct {
    int rank;
    int64_t at[MAX_RANK];
} Extents;

/* For each axis of one tile, an axis of another, or NO_AXIS. */
typedef struct {
    int rank;
    int at[MAX_RANK];
} AxisMap;

/* On each axis, the digits present are bits 0 to n - 1, once each. Threads that differ only in
 * digits of NO_AXIS hold copies; the one in which those bits are 0 is the owner. */
typedef struct {
    Digits threads, registers; /* from the index's lowest bit up */
} ThreadLayout;

/* The least n with 2^n >= count. */
int bits_for(int64_t count);
/* The number of elements once each extent is rounded up to a power of two, as an exponent. */
int padded_bits(const Extents *extents);

void push_digit(Digits *digits, int axis, int bit);
/* Its place among them, or -1. */
int find_digit(const Digits *digits, int axis, int bit);
/* The coordinate on `axis` that these digits make of an index. */
int64_t digits_value(const Digits *digits, int axis, int64_t index);

static inline int register_count(const ThreadLayout *layout) {
    return 1 << layout->registers.count;
}

int64_t block_length(const ThreadLayout *layout, int axis);
/* Whether one block holds the whole tile. */
bool layout_covers(const ThreadLayout *layout, const Extents *extents);
/* Whether the register lies inside the tile for some thread. */
bool register_is_live(const ThreadLayout *layout, const Extents *extents, int index);
/* The register with these offsets from the thread's first element, or -1. */
int register_at(const ThreadLayout *layout, int rank, const int64_t *offsets);
/* The first register that has the same coordinates as this one on the axes in the bit set. */
int first_alike(const ThreadLayout *layout, uint32_t axes, int index);
/* How many registers in a row are neighbours along one axis, and which. */
int layout_vector(const ThreadLayout *layout, int *axis);
/* The bit set of the thread index's bits whose digits are on an axis in the bit set `axes`. */
uint32_t threads_along(const ThreadLayout *layout, uint32_t axes);
/* The same for those of NO_AXIS. */
uint32_t copying_threads(const ThreadLayout *layout);
/* One more than any coordinate on `axis` that a live register has in any thread. */
int64_t layout_reach(const ThreadLayout *layout, int axis, int64_t extent);

/* The layout of a tile whose axis a is this one's axis map->at[a]. */
ThreadLayout project_layout(const ThreadLayout *layout, const AxisMap *map);
/* The reverse, for a map that leaves out no axis with digits. */
ThreadLayout embed_layout(const ThreadLayout *layout, const AxisMap *map);
/* Whether every thread holds the same elements in both. */
bool same_threads(const ThreadLayout *a, const ThreadLayout *b);
/* And in the same registers. */
bool same_layout(const ThreadLayout *a, const ThreadLayout *b);

/* For moving through memory: 2^vector_bits neighbours along `inner` in a thread, then neighbouring
 * threads, with at most `register_bits` in all. */
ThreadLayout blocked_layout(const Extents *extents, int inner, int vector_bits, int thread_bits,
                            int register_bits);
/* The same for a tile that fits, but each warp holds one piece, so that few must wait for others.
 */
ThreadLayout warp_blocked_layout(const Extents *extents, int inner, int vector_bits,
                                 int thread_bits);
/* For a tile whose axes in the bit set `folded`, `inner` among them, are reduced. Threads go to
 * the other axes first, so that few must combine their results; but a row gets `row_bits`. */
ThreadLayout folding_layout(const Extents *extents, int inner, uint32_t folded, int vector_bits,
                            int row_bits, int thread_bits, int register_bits);

/* For a tile that is reduced along the axes in the bit set `depth` now, and along the rest of
 * `folded` later. Threads take the pairs, and each goes through the depth by itself if it can. */
ThreadLayout pairing_layout(const Extents *extents, uint32_t depth, uint32_t folded,
                            int vector_bits, int thread_bits, int register_bits);

/* A product's result, given the digits that vary with its left and with its right factor alone.
 * `by_rows` keeps each row within as few warps as may be. */
typedef struct {
    Digits rows, columns, batch;
    int thread_bits;
    bool by_rows;
    int split_bits; /* so many of the last digits of the columns go to warpgroups */
    /* Two neighbouring instructions take the even and the odd ones of 16 columns. */
    bool interleaved;
} Product;

/* For multiply-adds: each thread has a block, as square as may be, with so many bits of
 * neighbouring rows and columns. */
ThreadLayout scalar_product_layout(const Product *product, int row_bits, int column_bits,
                                   int register_bits);
static inline int fragment_row_bits(const MatrixUnit *unit) {
    return bits_for((unit->rows << WARP_BITS) / unit->threads);
}

/* For a matrix unit; the product has at least the rows and columns of a fragment. */
ThreadLayout matrix_product_layout(const Product *product, const MatrixUnit *unit);
/* Who holds one instruction's left (`side` 0) or right factor, given that layout, with the
 * contracted axis as axis `depth`. */
ThreadLayout fragment_layout(const Product *product, const MatrixUnit *unit, int side, int depth);

/* A tile in memory. Its `inner` axis is cut into panels of `width` elements; a panel holds one row
 * for each point of the other axes, in row-major order. With a swizzle, a row is that many bytes
 * and its 16-byte chunks are permuted as Hopper's copy engine and tensor cores expect. */
typedef struct {
    Extents extents; /* padded */
    int inner;       /* NO_AXIS for a scalar */
    int element_bytes, swizzle_bytes;
    int64_t width, rows;
    int64_t row_strides[MAX_RANK];
} Format;

/* One panel, whose rows are padded to spread a column over the banks. */
Format padded_format(const Extents *extents, int inner, int element_bytes);
Format swizzled_format(const Extents *extents, int inner, int element_bytes);
int64_t format_panels(const Format *format);
int64_t format_bytes(const Format *format);
/* In elements. */
int64_t format_offset(const Format *format, const int64_t *coordinates);

#endif
