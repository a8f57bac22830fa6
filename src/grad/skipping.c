#include "grad/skipping.h"

/* A loop starts at a multiple of this, so that its loads stay aligned. */
enum { START_MULTIPLE = 16 };
/* A window may be as wide as its type allows. Within this, no sum of two distances overflows. */
static const int64_t farthest = INT64_C(1) << 61;

/* How often a sum has the tile's first index, and how often its length. */
typedef struct {
    int counters, lengths;
    bool failed;
} Terms;

static bool is_fixed(const Skipping *skipping, const Value *value) {
    return !(dependence_of(skipping->nest, value).counters & skipping->unopened);
}

static void count_terms(const Skipping *skipping, const Value *value, int sign, int depth,
                        Terms *terms) {
    const Op *op = value->op;
    if (is_fixed(skipping, value))
        return;
    if (value == level_value(skipping->outer)) {
        terms->counters += sign;
    } else if (op && op->code == OP_LENGTH && op->span == level_counter(skipping->outer).span) {
        terms->lengths += sign;
    } else if (op && is_sum(op) && depth) {
        count_terms(skipping, operand(op, 0), sign, depth - 1, terms);
        count_terms(skipping, operand(op, 1), op->code == OP_ADD ? sign : -sign, depth - 1, terms);
    } else {
        terms->failed = true;
    }
}

/* `is_stop` says which of the inner loop's bounds it is a part of. */
static bool follows_tile(const Skipping *skipping, const Value *bound, bool is_stop, int depth) {
    if (is_fixed(skipping, bound))
        return true;
    if (depth && defined_by(bound, is_stop ? OP_MINIMUM : OP_MAXIMUM))
        return follows_tile(skipping, operand(bound->op, 0), is_stop, depth - 1) &&
               follows_tile(skipping, operand(bound->op, 1), is_stop, depth - 1);
    Terms terms = {0};
    count_terms(skipping, bound, 1, depth, &terms);
    return !terms.failed && terms.counters == 1 && terms.lengths == is_stop;
}

bool can_skip(const Skipping *skipping, Level inner) {
    enum { SEARCH_DEPTH = 8 };
    return follows_tile(skipping, level_start(inner), false, SEARCH_DEPTH) &&
           follows_tile(skipping, level_stop(inner), true, SEARCH_DEPTH);
}

/* The sum without the tile's terms. */
static Value *distance_of(const Skipping *skipping, Value *sum) {
    if (is_fixed(skipping, sum))
        return skipping->obtain(skipping->data, sum);
    if (!sum->op || !is_sum(sum->op))
        return build_integer(skipping->builder, 0);
    Value *left = distance_of(skipping, operand(sum->op, 0));
    return build_binary(skipping->builder, sum->op->code, left,
                        distance_of(skipping, operand(sum->op, 1)));
}

/* `edge` is the first index of the range for the inner loop's stop, and its end for its start. */
static void narrow(Skipping *skipping, Value *bound, bool is_stop, Value *edge) {
    Builder *builder = skipping->builder;
    if (is_fixed(skipping, bound)) {
        Value *fixed = skipping->obtain(skipping->data, bound);
        Value *meets =
            build_binary(builder, OP_LESS, is_stop ? edge : fixed, is_stop ? fixed : edge);
        skipping->stop = build_select(builder, meets, skipping->stop, skipping->start);
    } else if (defined_by(bound, is_stop ? OP_MINIMUM : OP_MAXIMUM)) {
        narrow(skipping, operand(bound->op, 0), is_stop, edge);
        narrow(skipping, operand(bound->op, 1), is_stop, edge);
    } else {
        Value *distance = distance_of(skipping, bound);
        distance = build_binary(builder, OP_MINIMUM, distance, build_integer(builder, farthest));
        distance = build_binary(builder, OP_MAXIMUM, distance, build_integer(builder, -farthest));
        Value **narrowed = is_stop ? &skipping->start : &skipping->stop;
        *narrowed = build_binary(builder, is_stop ? OP_MAXIMUM : OP_MINIMUM, *narrowed,
                                 build_binary(builder, OP_SUBTRACT, edge, distance));
    }
}

void skip_unreached(Skipping *skipping, Level inner, Value *first, Value *end) {
    Builder *builder = skipping->builder;
    if (!is_number(level_start(inner), 0))
        narrow(skipping, level_start(inner), false, end);
    narrow(skipping, level_stop(inner), true, first);
    if (!is_number(level_start(skipping->outer), 0))
        return;
    Value *multiple = build_integer(builder, START_MULTIPLE);
    skipping->start =
        build_binary(builder, OP_MULTIPLY,
                     build_binary(builder, OP_FLOOR_DIVIDE, skipping->start, multiple), multiple);
}
