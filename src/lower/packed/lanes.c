/* A loop of one row whose weights are plain floats. There is nothing to decode or to share, so each
 * thread takes other rounds of a few columns, with wide loads straight from the tensor. */
#include "lower/packed/state.h"

typedef struct {
    Packer *packer;
    int columns;
    Node **sums; /* variables: by carried tile and column */
} LaneSums;

static Site column_site(const Round *round, int slot) {
    Packer *packer = round->packer;
    return site_at(round, NULL, put_with(packer->writer, LOOP_ADD, packer->first_column, slot));
}

static Node *round_number(Packer *packer, Node *first, int unrolled) {
    return put_with(packer->writer, LOOP_ADD, first,
                    (int64_t)unrolled * WARP_THREADS * packer->plan->shares.round_warps);
}

/* All loads come first, so that they are on their way together. */
static void add_rounds(const LaneSums *sums, Node *first, int count, bool inside) {
    Packer *packer = sums->packer;
    const PackedLoop *loop = packer->loop;
    int carried = loop->decoding.loop->results.count;
    Round *rounds = NEW_ARRAY(packer->context, Round, count);
    Site *sites = NEW_ARRAY(packer->context, Site, count * sums->columns);
    for (int i = 0; i < count * sums->columns; i++) {
        Round *round = &rounds[i / sums->columns];
        if (i % sums->columns == 0)
            *round = round_at(packer, round_number(packer, first, i / sums->columns), inside);
        round->inside = inside;
        sites[i] = column_site(round, i % sums->columns);
        for (int k = 0; inside && k < loop->loads.count; k++)
            value_of(&sites[i], loop->loads.items[k]);
    }
    for (int i = 0; i < count * sums->columns; i++) {
        Node **own = sums->sums + i % sums->columns;
        for (int m = 0; m < loop->mixed.count; m++)
            if (loop->mixed.items[m]->kind == TERM_CARRIED)
                sites[i].nodes[loop->mixed.items[m]->id] =
                    put_get(packer->writer, own[loop->mixed.items[m]->bits * sums->columns]);
        for (int r = 0; r < carried; r++)
            put_set(packer->writer, own[(int64_t)r * sums->columns],
                    value_of(&sites[i], loop->decoding.results[r]));
    }
}

static Node *is_plain_round(const LaneSums *sums, Node *number) {
    Packer *packer = sums->packer;
    Round round = round_at(packer, number, false);
    Node *inside = put_binary(packer->writer, LOOP_LESS, number, packer->trips);
    for (int slot = 0; slot < sums->columns; slot++) {
        Site site = column_site(&round, slot);
        inside = put_binary(packer->writer, LOOP_AND, inside, loads_are_inside(&site));
    }
    return inside;
}

/* Adds so many rounds if none needs a check, and opens the branch in which some do. */
static void try_rounds(const LaneSums *sums, Node *first, int count) {
    Packer *packer = sums->packer;
    Node *inside = NULL;
    for (int i = 0; i < count; i++)
        inside =
            put_both(packer->writer, inside, is_plain_round(sums, round_number(packer, first, i)));
    begin_if(packer->writer, inside ? inside : put_bool(packer->writer, true));
    add_rounds(sums, first, count, true);
    begin_else(packer->writer);
    forget_elements(packer->lowering);
}

static void run_passes(const LaneSums *sums) {
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    int each = packer->pipeline->warp_rounds;
    Node *zero = put_i64(writer, 0);
    Node *own = add_times(writer, put_remainder(writer, packer->thread, WARP_THREADS),
                          packer->round_warp, WARP_THREADS);
    Node *number = begin_for(writer, put_convert(writer, own, TYPE_I64), packer->trips,
                             round_number(packer, zero, each));
    number->count = 1;
    if (each > 1) {
        try_rounds(sums, number, each);
        Node *end =
            put_binary(writer, LOOP_MINIMUM, packer->trips, round_number(packer, number, each));
        number = begin_for(writer, number, end, round_number(packer, zero, 1));
        number->count = 1;
    }
    try_rounds(sums, number, 1);
    add_rounds(sums, number, 1, false);
    for (int blocks = each > 1 ? 4 : 2; blocks; blocks--)
        end_block(writer);
}

void run_loop_by_lanes(Packer *packer) {
    Writer *writer = packer->writer;
    const WarpShares *shares = &packer->plan->shares;
    const Values *results = &packer->loop->decoding.loop->results;
    LaneSums sums = {packer, shares->columns / shares->column_warps, NULL};
    int count = results->count * sums.columns;
    sums.sums = NEW_ARRAY(packer->context, Node *, count);
    for (int i = 0; i < count; i++)
        sums.sums[i] = put_variable(
            writer, put_constant(writer, scalar_kind(results->items[i / sums.columns]->type), 0));
    run_passes(&sums);
    Node *lane = put_remainder(writer, packer->thread, WARP_THREADS);
    for (int i = 0; i < count; i++) {
        Node *sum = sum_over_lanes(packer, put_get(writer, sums.sums[i]), WARP_THREADS);
        Node *share = put_with(writer, LOOP_ADD, packer->round_warp,
                               (int64_t)(i / sums.columns) * shares->round_warps);
        Node *column = put_with(writer, LOOP_ADD, packer->first_column, i % sums.columns);
        put_store(writer,
                  result_pointer(packer, packer->pipeline, share, put_int(packer, 0), column,
                                 sum->kind.element),
                  sum, put_with(writer, LOOP_EQUAL, lane, 0));
    }
    PUT(writer, LOOP_BARRIER, NO_KIND, NULL);
}
