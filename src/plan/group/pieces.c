/* How a wgmma result leaves: each warpgroup passes its own part through shared memory, a piece at a
 * time. So it never waits for another, and can store while that one multiplies. */
#include "plan/group/planner.h"

enum { PIECE_ROW_BYTES = 128, LEAST_SLOTS = 2, LEAST_PIECE_COLUMNS = 8, MOST_PIECE_COLUMNS = 64 };

/* Whether the layout is that of a wgmma's result whose rows are on one axis. */
static bool is_warpgroup_result(const Planner *planner, const ThreadLayout *layout) {
    static const int8_t bits[WARPGROUP_THREAD_BITS] = {1, 2, 0, 1, 2, 4, 5};
    bool multiplies = false;
    for (int i = 0; i < planner->contractions.count; i++)
        multiplies |= reads_shared(planner->contractions.items[i]);
    if (!multiplies || layout->registers.count < 2 || copying_threads(layout))
        return false;
    const Digit *registers = layout->registers.at, *threads = layout->threads.at;
    int column = registers[0].axis, row = registers[1].axis;
    bool matches = row != column && registers[0].bit == 0 && registers[1].bit == 3;
    for (int i = 0; i < WARPGROUP_THREAD_BITS; i++)
        matches &= threads[i].axis == (i < 2 ? column : row) && threads[i].bit == bits[i];
    for (int i = 2; i < bits_for(block_length(layout, column)) - 1; i++)
        matches &= registers[i].axis == column && registers[i].bit == i + 1;
    return matches;
}

/* Returns whether the copy engine can store it. */
static bool shape_piece(const Planner *planner, const Op *store, const Pieces *pieces,
                        int64_t columns, Piece *piece) {
    Extents extents = {.rank = accessed_shape(store)->rank};
    int inner = contiguous_axis(planner->plan, store);
    for (int axis = 0; axis < extents.rank; axis++)
        extents.at[axis] = axis == pieces->row_axis      ? PIECE_ROWS
                           : axis == pieces->column_axis ? columns
                                                         : 1;
    piece->format = swizzled_format(&extents, inner, element_bytes(store->tensor->type));
    int outer = inner == pieces->row_axis ? pieces->column_axis : pieces->row_axis;
    return !why_not_box(planner->plan, store, &piece->format, outer, &piece->box);
}

bool plan_pieces(Planner *planner, const Op *store) {
    GroupPlan *group = planner->group;
    GroupStep *step = step_of(planner, store);
    const ThreadLoop *thread_loop = step->thread_loop;
    const ThreadLayout *layout = &thread_loop->layout;
    if (step->ordered || !layout_covers(layout, &thread_loop->extents) ||
        !is_warpgroup_result(planner, layout))
        return false;
    Pieces pieces = {layout->registers.at[1].axis, .column_axis = layout->registers.at[0].axis};
    int inner = contiguous_axis(planner->plan, store);
    if (inner != pieces.row_axis && inner != pieces.column_axis)
        return false;
    int64_t columns = thread_loop->extents.at[pieces.column_axis];
    pieces.columns =
        smaller(larger(owned_columns(planner, columns), 1),
                smaller(MOST_PIECE_COLUMNS, PIECE_ROW_BYTES / element_bytes(store->tensor->type)));
    if (pieces.columns < columns &&
        (pieces.columns < LEAST_PIECE_COLUMNS || pieces.columns & (pieces.columns - 1)))
        return false;
    int64_t rest = columns % pieces.columns;
    int maps = rest ? 2 : 1;
    pieces.bulk = shape_piece(planner, store, &pieces, pieces.columns, &pieces.full);
    if (pieces.columns < columns &&
        pieces.full.format.extents.at[pieces.column_axis] != pieces.columns)
        return false;
    if (rest)
        pieces.bulk &= shape_piece(planner, store, &pieces, rest, &pieces.last);
    pieces.bulk &= group->tensor_maps > 0 && group->tensor_maps + maps <= MAX_TENSOR_MAPS;
    group->tensor_maps += pieces.bulk * maps;
    group->bulk_stores |= pieces.bulk;

    pieces.slots = LEAST_SLOTS;
    pieces.buffer = add_buffer(planner, planner->loop, store->tensor->name, store->tensor->type,
                               pieces.full.format,
                               pieces.bulk ? "the copy engine stores each warpgroup's pieces"
                                           : "each warpgroup stores its pieces in whole rows");
    pieces.buffer->line = store->position.line;
    pieces.buffer->needs_shared = true;
    pieces.buffer->stages =
        pieces.slots * (group->threads >> WARPGROUP_THREAD_BITS) * (1 + planner->form.teams);
    keep_buffer(planner, pieces.buffer, planner->body->last);
    step->pieces = duplicate(planner->context, &pieces, 1, sizeof pieces);
    return true;
}
