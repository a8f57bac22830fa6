/* Arm's I8MM sums a square of two rows by two columns in each accumulator, so the terms and the
 * sums are shuffled on their way in and out. */
#include "lower/worker/block.h"

#include "base/integer.h"

/* Whether the unit's left operand has the columns, so that its squares come out transposed. */
static bool turns_squares(const MmaBlock *block) {
    return column_side(block) == block->plan->swapped;
}

void add_squares(Worker *worker, const MmaBlock *block, Run run) {
    Writer *writer = worker->writer;
    const Contraction *plan = block->plan;
    Kind words = vector_kind(TYPE_I32, plan->lanes);
    int side = column_side(block);
    bool turns = turns_squares(block);
    Table read = {0};
    for (int row = 0; row < block->rows.size; row += 2) {
        for (int column = 0; column < block->width; column++) {
            Node *terms[2], *columns = NULL;
            for (int i = 0; i < 2; i++) {
                Point point = output_point(worker, block, row + i, column, plan->lanes);
                point.at[block->shape->rank] = uniform(run.start);
                columns = read_operand(worker, block, side, &point, &read);
                terms[i] = read_operand(worker, block, !side, &point, &read);
            }
            Node *rows = put_shuffle(writer, terms[0], terms[1], 2, (int[]){0, plan->lanes});
            for (int i = 0; i < 2; i++) {
                Node *pair = put_shuffle(writer, columns, columns, 2, (int[]){2 * i, 2 * i + 1});
                Node *sums = block->accumulators[(row + i) * block->width + column];
                put_set(writer, sums,
                        put_dot(writer, plan->unit->name,
                                put_bitcast(writer, turns ? pair : rows, words),
                                put_bitcast(writer, turns ? rows : pair, words),
                                put_get(writer, sums)));
            }
        }
    }
}

void add_dot_squares(Worker *worker, const MmaBlock *block, Run run) {
    Writer *writer = worker->writer;
    const Contraction *plan = block->plan;
    Table read = {0};
    for (int row = 0; row < block->rows.size; row += 2) {
        for (int column = 0; column < block->width; column += 2) {
            Point points[] = {terms_point(worker, block, row, column, run),
                              terms_point(worker, block,
                                          (int)smaller(row + 1, block->rows.size - 1),
                                          (int)smaller(column + 1, block->width - 1), run)};
            Node *terms[2][2], *sums = block->accumulators[row * block->width + column];
            for (int i = 0; i < 4; i++)
                terms[i / 2][i % 2] =
                    put_bitcast(writer, read_operand(worker, block, i / 2, &points[i % 2], &read),
                                vector_kind(TYPE_I64, 2));
            for (int half = 0; half < 2; half++) {
                const int picks[] = {half, 2 + half};
                put_set(writer, sums,
                        add_by_unit(writer, plan,
                                    put_shuffle(writer, terms[0][0], terms[0][1], 2, picks),
                                    put_shuffle(writer, terms[1][0], terms[1][1], 2, picks),
                                    put_get(writer, sums)));
            }
        }
    }
}

void regroup_squares(Worker *worker, MmaBlock *block, bool back) {
    static const int straight[2][4] = {{0, 1, 4, 5}, {2, 3, 6, 7}};
    static const int turned[2][2][4] = {{{0, 4, 1, 5}, {2, 6, 3, 7}}, {{0, 2, 4, 6}, {1, 3, 5, 7}}};
    Writer *writer = worker->writer;
    int count = accumulator_count(block), width = block->width;
    Node **old = block->accumulators;
    if (!back) {
        block->accumulators = NEW_ARRAY(writer->context, Node *, count + width);
        for (int i = 0; i < count + (int)(block->rows.size % 2) * width; i++)
            block->accumulators[i] =
                i < count ? old[i] : put_variable(writer, put_get(writer, old[i - width]));
    }
    for (int i = 0; i < count; i++) {
        if (i / width % 2)
            continue;
        Node *pair[] = {block->accumulators[i], block->accumulators[i + width]};
        Node *upper = put_get(writer, pair[0]), *lower = put_get(writer, pair[1]);
        for (int half = 0; half < 2; half++)
            put_set(writer, pair[half],
                    put_shuffle(writer, upper, lower, 4,
                                turns_squares(block) ? turned[back][half] : straight[half]));
    }
}

Node *row_of_squares(Worker *worker, const MmaBlock *block, Node *const *sums, int row) {
    int picks[MAX_LANES], width = block->width;
    for (int column = 0; column < width; column++)
        picks[column] = column / 2 * 4 + (turns_squares(block) ? column % 2 * 2 + row % 2
                                                               : row % 2 * 2 + column % 2);
    Node *const *squares = sums + (row - row % 2) * width;
    return put_shuffle(worker->writer, squares[0], squares[width > 2 ? 2 : 0], width, picks);
}
