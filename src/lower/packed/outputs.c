/* The mixed terms of one round, for each of a thread's outputs. */
#include "lower/packed/outputs.h"

enum { ROW_BLOCKS_AT_ONCE = 2, SHORT_ROUND_DOTS = 8 };

Node *row_of(const Sums *sums, int output) {
    Packer *packer = sums->packer;
    int row = output / sums->columns;
    return put_with(packer->writer, LOOP_ADD,
                    add_times(packer->writer, packer->first_row, packer->lane, 2),
                    row / sums->pair * QUADS + row % sums->pair);
}

Node *column_of(Packer *packer, int slot) {
    return put_with(packer->writer, LOOP_ADD, packer->first_column,
                    column_offset(packer->plan, slot));
}

Node **mixed_of(const Outputs *outputs, const Term *term) {
    return outputs->mixed + (int64_t)outputs->sums->packer->loop->places[term->id] * outputs->count;
}

Node *read_term(const Outputs *outputs, const Term *term, int output) {
    const Sums *sums = outputs->sums;
    int row = output / sums->columns;
    if (term->varies == BY_BOTH)
        return mixed_of(outputs, term)[output];
    if (term->kind == TERM_CONSTANT || term->varies & BY_COLUMN)
        return value_of(&outputs->columns[output % sums->columns], term);
    return read_row_scalar(outputs->round, outputs->rows, term,
                           outputs->first_block + row / sums->pair, row % sums->pair);
}

static Node *mixed_value(const Outputs *outputs, const Term *term, int output) {
    const Sums *sums = outputs->sums;
    Packer *packer = sums->packer;
    int own = outputs->first_block * sums->pair * sums->columns + output;
    if (term->kind == TERM_CARRIED)
        return put_get(packer->writer, sums->sums[term->bits * output_count(sums) + own]);
    Node *operands[MAX_TENSOR_RANK] = {0};
    for (int k = 0; k < term->count; k++)
        operands[k] = read_term(outputs, term->operands[k], output);
    Site site = term->kind == TERM_LEAF ? site_at(outputs->round, row_of(sums, own),
                                                  column_of(packer, output % sums->columns))
                                        : outputs->columns[0];
    return compute_value(&site, term, operands);
}

static void set_sum(const Round *round, Node *sum, Node *value) {
    Writer *writer = round->packer->writer;
    put_set(writer, sum,
            round->counts ? put_select(writer, round->counts, value, put_get(writer, sum)) : value);
}

static void run_outputs(const Outputs *outputs) {
    const Sums *sums = outputs->sums;
    Packer *packer = sums->packer;
    const PackedLoop *loop = packer->loop;
    for (int m = 0; m < loop->mixed.count;) {
        const Term *term = loop->mixed.items[m];
        if (term->kind == TERM_DOT) {
            m += (packer->plan->producers ? multiply_in_warpgroups : multiply_in_warps)(outputs, m);
            continue;
        }
        for (int i = 0; i < outputs->count; i++)
            mixed_of(outputs, term)[i] = mixed_value(outputs, term, i);
        m++;
    }
    int first = outputs->first_block * sums->pair * sums->columns;
    for (int r = 0; r < loop->decoding.loop->results.count; r++)
        for (int i = 0; i < outputs->count; i++)
            set_sum(outputs->round, sums->sums[r * output_count(sums) + first + i],
                    read_term(outputs, loop->decoding.results[r], i));
}

/* A short round's weights are kept while its rows go by, and a long one's rows while its weights
 * do. */
void run_round(const Sums *sums, const Round *round, Node *rows) {
    Packer *packer = sums->packer;
    const Terms *steady = &packer->loop->steady;
    Site *columns = NEW_ARRAY(packer->context, Site, sums->columns);
    for (int slot = 0; slot < sums->columns; slot++) {
        columns[slot] = site_at(round, NULL, column_of(packer, slot));
        columns[slot].slot = slot;
        for (int i = 0; i < steady->count; i++)
            columns[slot].nodes[steady->items[i]->id] =
                value_of(&sums->steady[slot], steady->items[i]);
    }
    int blocks = packer->loop->dots <= SHORT_ROUND_DOTS && !packer->plan->producers
                     ? (int)smaller(sums->blocks, ROW_BLOCKS_AT_ONCE)
                     : sums->blocks;
    int count = blocks * sums->pair * sums->columns;
    for (int first = 0; first < sums->blocks; first += blocks)
        run_outputs(
            &(Outputs){sums, round, columns, rows, first, count,
                       NEW_ARRAY(packer->context, Node *, packer->loop->mixed.count * count)});
}
