/* Dots as matrix instructions. The weights are the left factor, in registers. A warp loads the
 * activations into registers too; a warpgroup's instruction reads them from shared memory, and runs
 * while the threads decode the next weights. */
#include "loop/matrix.h"
#include "lower/packed/outputs.h"

enum { DOTS_IN_FLIGHT = 4 }; /* each keeps the registers of its weights */

static Node *weight_fragment(const Outputs *outputs, const Term *dot, int slot) {
    Writer *writer = outputs->sums->packer->writer;
    Node *words[5] = {0};
    for (int i = 0; i < 4; i++) {
        Site *site = &outputs->columns[slot + i % 2];
        Node *mask = as_word(writer, value_of(outputs->columns, dot->operands[DOT_MASKS + i / 2]));
        words[i] = as_word(writer, value_of(site, dot->operands[DOT_WEIGHTS + i / 2]));
        if (mask->code != LOOP_CONSTANT || mask->bits != UINT32_MAX)
            words[i] = put_binary(writer, LOOP_AND, words[i], mask);
    }
    return put_operands(writer, LOOP_VECTOR, vector_kind(TYPE_U32, 4), words);
}

static Node *row_fragment(const Outputs *outputs, const Term *dot, int block) {
    Node *words[2];
    for (int i = 0; i < 2; i++)
        words[i] = read_row_word(outputs->round, outputs->rows, dot->operands[DOT_ROWS + i],
                                 outputs->first_block + block);
    return PUT(outputs->sums->packer->writer, LOOP_VECTOR, vector_kind(TYPE_U32, 2), words[0],
               words[1]);
}

/* For the second row where there is none. What the last instruction left there needs no move. */
static Node *unused_sum(Writer *writer, Node *used) {
    return used->code == LOOP_EXTRACT && used->operands[0]->code == LOOP_WARP_MMA
               ? put_extract(writer, used->operands[0], (int)used->count + 1)
               : put_constant(writer, used->kind, 0);
}

static Bits unit_number(const Packer *packer, const MatrixUnit *unit) {
    return (Bits)(unit - packer->plan->gpu->units.items);
}

int multiply_in_warps(const Outputs *outputs, int first) {
    const Sums *sums = outputs->sums;
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    const Term *dot = packer->loop->mixed.items[first];
    for (int slot = 0; slot < sums->columns; slot += 2) {
        for (int block = 0; block < outputs->count / sums->pair / sums->columns; block++) {
            Node *before[5] = {0};
            for (int i = 0; i < 4; i++)
                before[i] = i % 2 && sums->pair == 1
                                ? unused_sum(writer, before[i - 1])
                                : read_term(outputs, dot->operands[DOT_SUM],
                                            output_at(sums, slot, 4 * block + i));
            Node *operands[] = {
                weight_fragment(outputs, dot, slot), row_fragment(outputs, dot, block),
                put_operands(writer, LOOP_VECTOR, vector_kind(dot->type, 4), before)};
            Node *after = put_node(writer, (Node){.code = LOOP_WARP_MMA,
                                                  .kind = operands[2]->kind,
                                                  .operand_count = 3,
                                                  .operands = operands,
                                                  .bits = unit_number(packer, dot->unit)});
            for (int i = 0; i < 4; i++)
                if (i % 2 < sums->pair)
                    mixed_of(outputs, dot)[output_at(sums, slot, 4 * block + i)] =
                        put_extract(writer, after, i);
        }
    }
    return 1;
}

static void put_edge(Writer *writer, Code code, int unfinished, Node **variables, int count) {
    put_node(
        writer,
        (Node){.code = code, .operand_count = count, .operands = variables, .count = unfinished});
}

/* `operands` has room for the two factors, and then the sums. */
static void start_product(const Outputs *outputs, const Term *dot, Node **operands, int flags) {
    Packer *packer = outputs->sums->packer;
    operands[1] = rows_descriptor(outputs->round, outputs->rows, dot);
    put_node(packer->writer,
             (Node){.code = LOOP_WARPGROUP_MMA,
                    .operand_count = 2 + 4 * outputs->sums->blocks,
                    .operands = operands,
                    .bits = unit_number(
                        packer, dot_unit(packer->plan->gpu, dot->unit->left, WARPGROUP_WARPS)),
                    .count = flags});
    PUT(packer->writer, LOOP_WARPGROUP_COMMIT, NO_KIND, NULL);
}

/* Takes a whole chain of dots, and waits for it. */
int multiply_in_warpgroups(const Outputs *outputs, int first) {
    const Sums *sums = outputs->sums;
    Packer *packer = sums->packer;
    Writer *writer = packer->writer;
    Term *const *dots = packer->loop->mixed.items + first;
    const Term *start = dots[0]->operands[DOT_SUM];
    bool overwrites = start->varies != BY_BOTH;
    int length = chain_length(packer->loop, first), each = 4 * sums->blocks;
    Node **totals = NEW_ARRAY(packer->context, Node *, outputs->count);
    for (int i = 0; i < outputs->count; i++)
        totals[i] = overwrites ? declare_variable(writer, scalar_kind(dots[0]->type))
                               : put_variable(writer, read_term(outputs, start, i));
    for (int d = 0; d < length; d++) {
        for (int slot = 0; slot < sums->columns; slot += 2) {
            Node **operands = NEW_ARRAY(packer->context, Node *, 2 + each);
            operands[0] = operands[1] =
                put_variable(writer, weight_fragment(outputs, dots[d], slot));
            for (int i = 0; i < each; i++)
                operands[2 + i] = totals[output_at(sums, slot, i)];
            put_edge(
                writer, LOOP_WARPGROUP_BEGIN, 0,
                duplicate(packer->context, (const void *)(operands + 1), 1 + each, sizeof(Node *)),
                d ? 1 : 1 + each);
            start_product(outputs, dots[d], operands, overwrites && !d ? WARPGROUP_OVERWRITE : 0);
            if (d >= DOTS_IN_FLIGHT && d + 1 < length)
                put_edge(writer, LOOP_WARPGROUP_END, DOTS_IN_FLIGHT, NULL, 0);
        }
    }
    put_edge(writer, LOOP_WARPGROUP_END, 0, totals, outputs->count);
    bool adds = overwrites && (start->kind != TERM_CONSTANT || start->bits);
    for (int i = 0; i < outputs->count; i++) {
        Node *total = put_get(writer, totals[i]);
        mixed_of(outputs, dots[length - 1])[i] =
            adds ? put_binary(writer, LOOP_ADD, total, read_term(outputs, start, i)) : total;
    }
    return length;
}
