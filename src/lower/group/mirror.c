/* The order of programs whose work grows along one counter, as in causal attention, for groups that
 * take them back and forth.
 *
 * Call the programs that differ only in that counter a line, and rank them from the longest. Those
 * of a line share their factors, so they should run at one time; and all groups should end
 * together. So in one round the groups take the next programs from the front, line after line, and
 * in the next each takes the mirror image of its own from the back. Any two such add up to the same
 * work.
 *
 * The last few rounds take what is left in the middle, rank after rank, so that they end with the
 * shortest. The first line of that tail may lack its long programs, and the last its short ones. */
#include "lower/group/state.h"

/* In the entry. */
struct Mirror {
    Node *groups, *both_ways; /* the programs of one round, and of two */
    Node *count, *lines, *ranks;
    Node *tail;      /* the number of its first program */
    Node *tail_line; /* its first line */
    /* The tail's first ranks have all its lines but the first, and its last ones mirror those. */
    Node *outer_ranks, *outer_lines;
    /* The ranks between have both of its end lines, or neither. */
    Node *inner, *inner_line, *inner_lines; /* the numbers of their first program and line */
};

#define OF(code, a, b) put_binary(writer, LOOP_##code, a, b)
#define WITH(code, a, b) put_with(writer, LOOP_##code, a, b)

static Node *mirrored(Writer *writer, Node *number, Node *count) {
    return OF(SUBTRACT, WITH(ADD, count, -1), number);
}

Mirror *pair_programs(Lowering *host, const Programs *programs, int counter, Node *groups) {
    enum { TAIL_LINES = 8 }; /* and a round, at least: fewer would not even out the last rounds */
    Writer *writer = host->writer;
    Mirror *mirror =
        MAKE(host->context, Mirror, .groups = WITH(MAXIMUM, groups, 1), .count = programs->count);
    Node *ranks = mirror->ranks = WITH(MAXIMUM, programs->trips[counter], 1);
    mirror->lines = OF(DIVIDE, mirror->count, ranks);

    mirror->both_ways = WITH(MULTIPLY, mirror->groups, 2);
    Node *least = OF(ADD, mirror->groups, WITH(MULTIPLY, ranks, TAIL_LINES));
    Node *spare = WITH(MAXIMUM, OF(SUBTRACT, mirror->count, least), 0);
    Node *pairs = OF(MULTIPLY, OF(DIVIDE, spare, mirror->both_ways), mirror->groups);
    mirror->tail = WITH(MULTIPLY, pairs, 2);
    mirror->tail_line = pairs;
    Node *taken = take_digit(writer, &mirror->tail_line, ranks), *left = OF(SUBTRACT, ranks, taken);
    Node *tail_lines = OF(SUBTRACT, mirror->lines, WITH(MULTIPLY, mirror->tail_line, 2));

    mirror->outer_ranks = OF(MINIMUM, taken, left);
    mirror->outer_lines = WITH(ADD, tail_lines, -1);
    Node *lacking = put_convert(writer, OF(LESS, left, taken), TYPE_I64); /* lines at each end */
    mirror->inner = OF(ADD, mirror->tail, OF(MULTIPLY, mirror->outer_ranks, mirror->outer_lines));
    mirror->inner_line = OF(ADD, mirror->tail_line, lacking);
    mirror->inner_lines = OF(SUBTRACT, tail_lines, WITH(MULTIPLY, lacking, 2));
    return mirror;
}

/* A rank, and a line. */
typedef struct {
    Node *rank, *line;
} Place;

static Place pick_place(Writer *writer, Node *condition, Place a, Place b) {
    return (Place){put_select(writer, condition, a.rank, b.rank),
                   put_select(writer, condition, a.line, b.line)};
}

Node *locate_mirrored(Group *group, Node *index, Node **line) {
    Writer *writer = group->writer;
    Lowering *kernel = group->lowering;
    const Mirror *mirror = group->mirror;
#define GIVEN(field) small_number(group, mirror->field)
    Node *rounds = index, *in_rounds = take_small_digit(kernel, &rounds, mirror->both_ways);
    Node *returns = OF(LESS_EQUAL, GIVEN(groups), in_rounds);
    Node *own =
        put_select(writer, returns, mirrored(writer, in_rounds, GIVEN(both_ways)), in_rounds);
    Place pair = {.line = OF(ADD, OF(MULTIPLY, rounds, GIVEN(groups)), own)};
    pair.rank = take_small_digit(kernel, &pair.line, mirror->ranks);

    Node *to_end = mirrored(writer, index, GIVEN(count));
    Node *ends = OF(LESS, to_end, OF(SUBTRACT, GIVEN(inner), GIVEN(tail)));
    Place outer = {.rank = put_select(writer, ends, to_end, OF(SUBTRACT, index, GIVEN(tail)))};
    outer.line = OF(ADD, take_small_digit(kernel, &outer.rank, mirror->outer_lines),
                    WITH(ADD, GIVEN(tail_line), 1));

    Place inner = {.rank = OF(SUBTRACT, index, GIVEN(inner))};
    inner.line =
        OF(ADD, take_small_digit(kernel, &inner.rank, mirror->inner_lines), GIVEN(inner_line));
    inner.rank = OF(ADD, inner.rank, GIVEN(outer_ranks));

    Node *paired = OF(LESS, index, GIVEN(tail));
    Place place = pick_place(writer, OF(OR, ends, OF(LESS, index, GIVEN(inner))), outer, inner);
    place = pick_place(writer, paired, pair, place);
    Place image = {mirrored(writer, place.rank, GIVEN(ranks)),
                   mirrored(writer, place.line, GIVEN(lines))};
    place = pick_place(writer, put_select(writer, paired, returns, ends), image, place);
    *line = place.line;
    return group->plan->order.falls ? place.rank : mirrored(writer, place.rank, GIVEN(ranks));
}
