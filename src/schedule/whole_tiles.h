/* Loops none of whose tiles is short. */
#ifndef TILEC_SCHEDULE_WHOLE_TILES_H
#define TILEC_SCHEDULE_WHOLE_TILES_H

#include "ir/ir.h"
#include "target/target.h"

int64_t greatest_divisor(int64_t a, int64_t b);
/* The positive constant that an i64 is divided by, with `//`, `%`, `>>` or `&`; else 0. */
int64_t divisor_of(const Op *op);
/* Whether a value is proved to be a multiple of `size`. */
bool is_multiple(const Value *value, int64_t size);

/* A multiple of what a `tiles` loop divides its own indexes by, but for large powers of two. */
int64_t period_of(const Op *loop);
/* Whether a `tiles` loop divides its own indexes, as by W[n, k // 2]. */
bool divides_indexes(const Op *loop);
/* Whether an operation loads a tile that may hold packed weights. */
bool loads_codes(const Op *op);
/* Whether a loop loads such tiles, and has a product; or shifts bits out of some. */
bool multiplies_codes(const Op *loop);
bool unpacks_codes(const Op *loop);
/* Of a product of floats. More repay decoding into a panel, for another form. */
int64_t most_decoded_rows(const Cpu *cpu, const Op *mma);
/* What a loop of open size is cut to a multiple of. */
int64_t whole_tile(const Op *loop);
/* Whether the count of a `for` is proved to be a multiple of `size`. */
bool has_whole_tiles(const Op *loop, int64_t size);

#endif
