/* How a wgmma result leaves: each warpgroup passes its own part through shared memory, a piece at a
 * time. So it never waits for another, and can store while that one multiplies. */
#include "plan/group/planner.h"

#include "prep/rewrite.h"
#include "schedule/counts.h"

enum { PIECE_ROW_BYTES = 128, LEAST_SLOTS = 2, LEAST_PIECE_COLUMNS = 8, MOST_PIECE_COLUMNS = 64 };

/* The columns of a wgmma's result that one warpgroup has. */
static int64_t warpgroup_columns(const ThreadLayout *layout) {
    return 1 + (digits_value(&layout->registers, layout->registers.at[0].axis, -1) | 7);
}

/* Whether the layout is that of a wgmma's result; if so, gives the pieces its rows and columns. */
static bool is_warpgroup_result(const Planner *planner, const ThreadLayout *layout,
                                Pieces *pieces) {
    bool multiplies = false;
    for (int i = 0; i < planner->contractions.count; i++)
        multiplies |= reads_shared(planner->contractions.items[i]);
    if (!multiplies || layout->registers.count < 2 || copying_threads(layout))
        return false;
    const Digit *registers = layout->registers.at, *threads = layout->threads.at;
    int8_t column = registers[0].axis;
    int bits[MAX_RANK] = {0};
    *pieces = (Pieces){{threads[2], threads[3], threads[4], registers[1], threads[5], threads[6]},
                       .column_axis = column};
    bool matches = registers[0].bit == 0;
    for (int i = 0; i < 2; i++)
        matches &= threads[i].axis == column && threads[i].bit == i + 1;
    for (int i = 0; i < PIECE_ROW_BITS; i++)
        matches &=
            pieces->rows[i].axis != column && pieces->rows[i].bit == bits[pieces->rows[i].axis]++;
    for (int i = 2; i < bits_for(warpgroup_columns(layout)) - 1; i++)
        matches &= registers[i].axis == column && registers[i].bit == i + 1;
    return matches;
}

/* Returns whether the copy engine can store it. */
static bool shape_piece(const Planner *planner, const Op *store, const Pieces *pieces,
                        int64_t columns, Piece *piece) {
    Extents tile = extents_of(planner->plan, accessed_shape(store)), extents = tile;
    int inner = contiguous_axis(planner->plan, store), outermost = NO_AXIS;
    for (int axis = extents.rank - 1; axis >= 0; axis--) {
        extents.at[axis] = axis == pieces->column_axis ? columns : 1;
        for (int i = 0; i < PIECE_ROW_BITS; i++)
            extents.at[axis] <<= pieces->rows[i].axis == axis;
        outermost = axis != inner && larger(extents.at[axis], tile.at[axis]) > 1 ? axis : outermost;
    }
    piece->format = swizzled_format(&extents, inner, element_bytes(store->tensor->type));
    return !why_not_box(planner->plan, store, &piece->format, outermost, &piece->box);
}

/* An atomic in a loop comes first. With a third slot it need not wait for its own last piece. */
static void share_rings(Planner *planner, const Op *store, Pieces *pieces) {
    const Pieces *first = planner->first_pieces;
    if (first) {
        pieces->slots = first->slots;
        pieces->buffer = first->buffer;
        pieces->buffer->stage_bytes =
            larger(pieces->buffer->stage_bytes,
                   round_up(format_bytes(&pieces->full.format), SWIZZLE_ALIGNMENT));
        return;
    }
    pieces->slots = LEAST_SLOTS + (store->parent != planner->body);
    GroupBuffer *buffer = pieces->buffer = add_buffer(
        planner, planner->loop, store->tensor->name, store->tensor->type, pieces->full.format,
        store->code == OP_ATOMIC ? "the copy engine adds each warpgroup's pieces"
        : pieces->bulk           ? "the copy engine stores each warpgroup's pieces"
                                 : "each warpgroup stores its pieces in whole rows");
    buffer->line = store->position.line;
    buffer->needs_shared = true;
    buffer->stages = pieces->slots * (planner->group->threads >> WARPGROUP_THREAD_BITS) *
                     (1 + planner->form.teams);
    keep_buffer(planner, buffer, planner->body->last);
}

bool plan_pieces(Planner *planner, const Op *store) {
    GroupPlan *group = planner->group;
    GroupStep *step = step_of(planner, store);
    const ThreadLoop *thread_loop = step->thread_loop;
    const ThreadLayout *layout = &thread_loop->layout;
    Pieces pieces;
    if (step->ordered || !layout_covers(layout, &thread_loop->extents) ||
        !is_warpgroup_result(planner, layout, &pieces))
        return false;
    int inner = contiguous_axis(planner->plan, store);
    Digit top = pieces.rows[PIECE_ROW_BITS - 1];
    if (inner != pieces.column_axis && (inner != top.axis || top.bit != PIECE_ROW_BITS - 1))
        return false;
    int64_t columns = thread_loop->extents.at[pieces.column_axis];
    /* Those of a split depth divide its blocks. */
    int64_t block = larger(owned_columns(planner, columns), 1);
    pieces.columns =
        smaller(block < columns ? block & -block : columns,
                smaller(MOST_PIECE_COLUMNS, PIECE_ROW_BYTES / element_bytes(store->tensor->type)));
    if (pieces.columns < columns && pieces.columns < LEAST_PIECE_COLUMNS)
        return false;
    /* Warpgroups that share the columns run the same code, so all their pieces are full. */
    int64_t rest = columns > warpgroup_columns(layout) ? 0 : columns % pieces.columns;
    int maps = rest ? 2 : 1;
    pieces.bulk = shape_piece(planner, store, &pieces, pieces.columns, &pieces.full);
    if (pieces.columns < columns &&
        pieces.full.format.extents.at[pieces.column_axis] != pieces.columns)
        return false;
    if (rest)
        pieces.bulk &= shape_piece(planner, store, &pieces, rest, &pieces.last);
    pieces.bulk &= group->tensor_maps > 0 && group->tensor_maps + maps <= MAX_TENSOR_MAPS;
    if (store->code == OP_ATOMIC && !pieces.bulk)
        return false;
    group->tensor_maps += pieces.bulk * maps;
    group->bulk_stores |= pieces.bulk;

    share_rings(planner, store, &pieces);
    step->pieces = duplicate(planner->context, &pieces, 1, sizeof pieces);
    planner->first_pieces = planner->first_pieces ? planner->first_pieces : step->pieces;
    return true;
}

/* The program's one store, or NULL. */
static const Op *only_store(const Planner *planner) {
    const Op *store = NULL;
    EACH_OP(op, planner->body) {
        if (op->code == OP_STORE && store)
            return NULL;
        store = op->code == OP_STORE ? op : store;
    }
    return store;
}

/* Whether each program's first products may overwrite the sums. If one program has none then no
 * other has, so the sums stay as they start. */
static bool may_overwrite(const Planner *planner, const Op *chain) {
    bool may = step_of(planner, chain)->chained;
    for (int i = 0; i < chain->results.count; i++)
        may &= is_number(operand(chain, 2 + i), 0);
    for (const Op *loop = chain; loop; loop = step_of(planner, loop)->nested)
        may &= is_launch_value(operand(loop, 0)) && is_launch_value(operand(loop, 1));
    return may;
}

/* The copy engine takes several iterations' time to store a tile, and without a second team the
 * tensor cores would wait for that. Narrow results take half the registers of their sums, so all
 * pieces but the first may fit beside the next program's sums. */
void plan_held_pieces(Planner *planner) {
    GroupPlan *group = planner->group;
    const Op *chain = planner->form.lone ? lone_chain(planner) : NULL, *store = only_store(planner);
    if (!chain || !store || !may_overwrite(planner, chain) || !group->persistent ||
        group->teams > 1)
        return;
    Pieces *pieces = step_of(planner, store)->pieces;
    const ThreadLoop *thread_loop = step_of(planner, store)->thread_loop;
    if (!pieces->bulk || element_bytes(store->tensor->type) != 2)
        return;
    int count = 0, spacing = piece_spacing(pieces);
    for (int first = 0; first < register_count(&thread_loop->layout); first += spacing)
        count += register_is_live(&thread_loop->layout, &thread_loop->extents, first);
    while (pieces->held + 1 < count && reserve_registers(planner, spacing / 2))
        pieces->held++;
    group->seamless = pieces->held ? chain : NULL;
}
