/* Stores a wgmma result in pieces (plan/group/pieces.c). A piece goes into the next slot of the
 * warpgroup's ring, and after one barrier it leaves, by the copy engine or by the threads. That
 * barrier also says that the slot after it is free. */
#include "lower/group/state.h"

enum {
    WARPGROUP_THREADS = 1 << WARPGROUP_THREAD_BITS,
    MATRIX_SIDE = 8,    /* of what stmatrix writes */
    BATCH_COLUMNS = 32, /* see stage_store */
};

/* The piece that is being stored. */
typedef struct {
    Group *group;
    const Op *store;
    const Pieces *pieces;
    const Piece *piece;
    Cursor cursor;
    int first;              /* its first register */
    int64_t columns;        /* that lie inside the extents */
    Node *origin[MAX_RANK]; /* in the tile */
    Node *slot;             /* a pointer */
    int map;
    Node **words; /* if it is held: variables, with two registers in each */
} Storing;

/* One that waits in registers until the next program's products have started. */
typedef struct {
    Storing storing;
    Node *coordinates[MAX_BOX_RANK]; /* variables */
} HeldPiece;

struct HeldPieces {
    LIST(HeldPiece) pieces;
    Node *due; /* a variable: the bit set of those that have yet to be sent */
};

/* The point of a piece that these digits of the thread's index name, so many columns on. */
static Point local_point(const Storing *storing, const Digits *digits, Offsets offsets) {
    Group *group = storing->group;
    Point point = {.lanes = 1, .regular = true};
    for (int axis = 0; axis < storing->cursor.shape->rank; axis++)
        point.at[axis] =
            uniform(put_with(group->writer, LOOP_ADD,
                             put_digits(group, digits, axis, group->thread), offsets.at[axis]));
    return point;
}

/* Two neighbouring columns, from register `index` of the piece. */
static Node *value_at(const Storing *storing, int index) {
    Lowering *lowering = storing->group->lowering;
    const Cursor *cursor = &storing->cursor;
    Point point = point_at(cursor, offsets_of(cursor->layout, storing->first + index));
    return spread(lowering, lower_element(lowering, operand(storing->store, 0), &point),
                  cursor->lanes);
}

static Node *word_at(const Storing *storing, int index) {
    return put_bitcast(storing->group->writer, value_at(storing, index), scalar_kind(TYPE_U32));
}

static void write_pair(const Storing *storing, const GroupBuffer *buffer, int index) {
    Digits digits = storing->cursor.layout->threads;
    digits.count = WARPGROUP_THREAD_BITS;
    Point point = local_point(storing, &digits, offsets_of(storing->cursor.layout, index));
    point.lanes = 2;
    point.at[storing->pieces->column_axis].step = 1;
    write_stage(storing->group, buffer, storing->slot, &point, value_at(storing, index));
}

/* Each lane gives stmatrix the address of one row in memory, of `count` matrices. */
static void write_matrices(const Storing *storing, int index, int count) {
    Group *group = storing->group;
    const Format *format = &storing->piece->format;
    const Digit *rows = storing->pieces->rows;
    int8_t column = (int8_t)storing->pieces->column_axis;
    bool transposed = format->inner != column;
    Digits digits = {
        WARPGROUP_THREAD_BITS,
        {rows[0], rows[1], rows[2], rows[3], {count == 4 ? column : NO_AXIS, 3}, rows[4], rows[5]}};
    for (int8_t bit = 0; transposed && bit < 3; bit++)
        digits.at[bit] = (Digit){column, bit};
    Point point = local_point(storing, &digits, offsets_of(storing->cursor.layout, index));
    Node *words[4];
    for (int i = 0; i < count; i++)
        words[i] = storing->words ? put_get(group->writer, storing->words[index / 2 + i])
                                  : word_at(storing, index + 2 * i);
    INSTRUCT(group, LOOP_STORE_MATRICES, transposed,
             element_pointer(group, format, storing->slot, &point),
             join_lanes(group, words, count, TYPE_U32));
}

/* Whether the tile goes on beyond so many elements from the piece's origin. */
static Node *reaches(const Storing *storing, int axis, int64_t distance) {
    Group *group = storing->group;
    return put_binary(group->writer, LOOP_LESS,
                      put_with(group->writer, LOOP_ADD, storing->origin[axis], distance),
                      length_of(group, storing->cursor.shape->axes[axis]));
}

/* The rings as one store sees them. */
static GroupBuffer ring_for(const Op *store, const Pieces *pieces, const Piece *piece) {
    GroupBuffer buffer = *pieces->buffer;
    buffer.type = store->tensor->type;
    buffer.format = piece->format;
    return buffer;
}

/* How many each thread has. */
static int piece_registers(const Storing *storing) {
    return (int)round_up(storing->columns, MATRIX_SIDE) / 2;
}

static void write_registers(const Storing *storing, int index, int end) {
    GroupBuffer buffer = ring_for(storing->store, storing->pieces, storing->piece);
    for (; index < end; index += 2) {
        if (buffer.format.element_bytes != 2)
            write_pair(storing, &buffer, index);
        else if (index % 8 == 0)
            write_matrices(storing, index, end - index < 8 ? 2 : 4);
    }
}

static void pack_registers(const Storing *storing, int index, int end) {
    for (; index < end; index += 2)
        put_set(storing->group->writer, storing->words[index / 2], word_at(storing, index));
}

/* Into its words if it has any, and else into its slot. */
static void compute_piece(const Storing *storing) {
    Group *group = storing->group;
    for (int index = 0; index < piece_registers(storing); index += BATCH_COLUMNS / 2) {
        if (index)
            begin_if(group->writer, reaches(storing, storing->pieces->column_axis, 2 * index));
        (storing->words ? pack_registers : write_registers)(
            storing, index, (int)smaller(index + BATCH_COLUMNS / 2, piece_registers(storing)));
        end_blocks(group, index > 0);
        forget_elements(group->lowering);
    }
}

static void store_by_threads(const Storing *storing) {
    Group *group = storing->group;
    Writer *writer = group->writer;
    const Pieces *pieces = storing->pieces;
    const Format *format = &storing->piece->format;
    int inner = format->inner;
    int lanes = step_for(group, storing->store)->chunk_axis == inner
                    ? CHUNK_BYTES / format->element_bytes
                    : 1;
    int64_t across = format->extents.at[inner] / lanes, rows = 1;
    for (int axis = 0; axis < format->extents.rank; axis++)
        rows *= axis == inner ? 1 : format->extents.at[axis];
    Node *chunk =
        begin_for(writer, put_with(writer, LOOP_AND, group->thread, WARPGROUP_THREADS - 1),
                  put_i32(group, across * rows), put_i32(group, WARPGROUP_THREADS));
    chunk->count = pieces->bulk ? 1 : 4;
    Point local = {.lanes = lanes, .regular = true}, point = local;
    for (int axis = 0; axis < format->extents.rank; axis++) {
        Node *place =
            axis == inner
                ? put_with(writer, LOOP_MULTIPLY, put_with(writer, LOOP_REMAINDER, chunk, across),
                           lanes)
                : put_with(writer, LOOP_REMAINDER,
                           put_with(writer, LOOP_DIVIDE, chunk, across * format->row_strides[axis]),
                           format->extents.at[axis]);
        local.at[axis] = (Lanes){place, axis == inner && lanes > 1};
        point.at[axis] = (Lanes){put_binary(writer, LOOP_ADD, storing->origin[axis], place),
                                 local.at[axis].step};
        point.mask = put_both(writer, point.mask,
                              lanes_below(group->lowering, point.at[axis],
                                          length_of(group, storing->cursor.shape->axes[axis]),
                                          axis == inner ? lanes : 1));
    }
    Node *value =
        load_aligned(group, element_pointer(group, format, storing->slot, &local), lanes, NULL);
    store_tensor(group, storing->store, &point, value);
    end_block(writer);
}

static void begin_first_of_warpgroup(Group *group) {
    Node *place = put_with(group->writer, LOOP_AND, group->thread, WARPGROUP_THREADS - 1);
    begin_if(group->writer, put_with(group->writer, LOOP_EQUAL, place, 0));
}

void await_bulk_stores(Group *group, int unfinished) {
    begin_first_of_warpgroup(group);
    INSTRUCT(group, LOOP_BULK_WAIT, unfinished, NULL);
    end_block(group->writer);
}

static BoxCopy copy_of(const Storing *storing) {
    return (BoxCopy){storing->store, &storing->piece->box, &storing->piece->format, storing->map,
                     storing->origin};
}

/* Waits until the warpgroup has filled the slot, and the one after it is free. A wait counts slots
 * as if each had a bulk store, so a piece that has none waits for all. */
static void await_slot(const Storing *storing, bool bulk) {
    Group *group = storing->group;
    if (bulk)
        INSTRUCT(group, LOOP_ASYNC_FENCE, 0, NULL);
    if (group->plan->bulk_stores)
        await_bulk_stores(group, bulk ? storing->pieces->slots - 2 : 0);
    INSTRUCT(group, LOOP_WARPGROUP_BARRIER, 0, group->warpgroup);
}

static void send_by_threads(const Storing *storing) {
    await_slot(storing, false);
    store_by_threads(storing);
}

static void send_by_engine(const Storing *storing, Node *const *coordinates) {
    BoxCopy copy = copy_of(storing);
    await_slot(storing, true);
    begin_first_of_warpgroup(storing->group);
    store_box(storing->group, &copy, storing->slot, coordinates);
    end_block(storing->group->writer);
}

static Node *take_slot(Group *group, const Op *store) {
    Writer *writer = group->writer;
    const Pieces *pieces = step_for(group, store)->pieces;
    Node *slot = put_get(writer, group->piece_slot);
    put_set(writer, group->piece_slot,
            put_select(writer, put_with(writer, LOOP_EQUAL, slot, pieces->slots - 1),
                       put_i32(group, 0), put_with(writer, LOOP_ADD, slot, 1)));
    Node *own = put_with(writer, LOOP_MULTIPLY, group->warpgroup, pieces->slots);
    GroupBuffer ring = ring_for(store, pieces, &pieces->full);
    return stage_pointer(group, &ring, put_binary(writer, LOOP_ADD, own, slot));
}

/* Where the engine cannot add a piece, each thread adds its own registers. */
static void begin_bulk_addition(const Storing *storing) {
    Group *group = storing->group;
    const Cursor *cursor = &storing->cursor;
    BoxCopy copy = copy_of(storing);
    begin_if(group->writer, is_unfit_for_engine(group, &copy));
    EACH_POINT(index, cursor) {
        Point point = point_at(cursor, offsets_of(cursor->layout, index));
        if (index >= storing->first && index < storing->first + piece_spacing(storing->pieces))
            lower_write(group->lowering, storing->store, &point);
    }
    begin_else(group->writer);
    forget_elements(group->lowering);
}

/* One serves all the bodies of a loop. */
static int map_of(const Storing *storing) {
    Group *group = storing->group;
    const Piece *piece = storing->piece;
    int key[] = {storing->store->id, piece == &storing->pieces->last};
    int *map = table_get(&group->piece_maps, key, sizeof key);
    if (!map) {
        map = NEW(group->context, int);
        *map = add_tensor_map(group, storing->store, &piece->box, &piece->format);
        table_put(group->context, &group->piece_maps, key, sizeof key, map);
    }
    return *map;
}

typedef LIST(Storing) Storings;

/* In the order in which they are stored, and as yet without origins. */
static Storings cut_into_pieces(Group *group, const Op *store) {
    const GroupStep *step = step_for(group, store);
    const Pieces *pieces = step->pieces;
    Storing storing = {group, store, pieces, .cursor = cursor_of(group, step->thread_loop)};
    const Cursor *cursor = &storing.cursor;
    Storings all = {0};
    for (; storing.first < register_count(cursor->layout); storing.first += piece_spacing(pieces)) {
        if (!register_is_live(cursor->layout, cursor->extents, storing.first))
            continue;
        int64_t column = offsets_of(cursor->layout, storing.first).at[pieces->column_axis];
        storing.columns =
            smaller(pieces->columns, cursor->extents->at[pieces->column_axis] - column);
        storing.piece = storing.columns < pieces->columns ? &pieces->last : &pieces->full;
        storing.map = pieces->bulk ? map_of(&storing) : -1;
        PUSH(group->context, all, storing);
    }
    return all;
}

static void declare_held_pieces(Group *group, const Op *store) {
    Writer *writer = group->writer;
    Storings all = cut_into_pieces(group, store);
    REQUIRE(group->context, all.items);
    group->held = MAKE(group->context, HeldPieces, .due = put_variable(writer, put_i32(group, 0)));
    for (int i = all.count - step_for(group, store)->pieces->held; i < all.count; i++) {
        HeldPiece held = {.storing = all.items[i]};
        held.storing.words = NEW_ARRAY(group->context, Node *, piece_registers(&held.storing) / 2);
        for (int word = 0; word < piece_registers(&held.storing) / 2; word++)
            held.storing.words[word] = declare_variable(writer, scalar_kind(TYPE_U32));
        for (int axis = 0; axis < held.storing.piece->box.rank; axis++)
            held.coordinates[axis] = declare_variable(writer, scalar_kind(TYPE_I32));
        PUSH(group->context, group->held->pieces, held);
    }
}

void start_pieces(Group *group) {
    EACH_OP(op, group->loop->regions[0]) {
        const Pieces *pieces = step_for(group, op)->pieces;
        if (pieces && !group->piece_slot)
            group->piece_slot = put_variable(group->writer, put_i32(group, 0));
        if (pieces && pieces->held)
            declare_held_pieces(group, op);
    }
}

static void unpack_piece(Storing *storing) {
    storing->slot = take_slot(storing->group, storing->store);
    write_registers(storing, 0, piece_registers(storing));
}

void send_held_pieces(Group *group, bool all) {
    Writer *writer = group->writer;
    if (!group->held)
        return;
    Node *due = put_get(writer, group->held->due);
    begin_if(writer, put_with(writer, LOOP_NOT_EQUAL, due, 0));
    Node *later = all ? put_i32(group, 0)
                      : put_binary(writer, LOOP_AND, due, put_with(writer, LOOP_ADD, due, -1));
    put_set(writer, group->held->due, later);
    Node *now = put_binary(writer, LOOP_XOR, due, later);
    for (int i = 0; i < group->held->pieces.count; i++) {
        HeldPiece held = group->held->pieces.items[i];
        begin_if(writer,
                 put_with(writer, LOOP_NOT_EQUAL, put_with(writer, LOOP_AND, now, 1 << i), 0));
        for (int axis = 0; axis < held.storing.piece->box.rank; axis++)
            held.coordinates[axis] = put_get(writer, held.coordinates[axis]);
        unpack_piece(&held.storing);
        send_by_engine(&held.storing, held.coordinates);
        end_block(writer);
    }
    end_block(writer);
}

static void hold_piece(const Storing *storing, int number) {
    Group *group = storing->group;
    Writer *writer = group->writer;
    BoxCopy copy = copy_of(storing);
    for (int axis = 0; axis < copy.box->rank; axis++)
        put_set(writer, group->held->pieces.items[number].coordinates[axis],
                box_coordinate(group, &copy, axis));
    put_set(writer, group->held->due,
            put_with(writer, LOOP_OR, put_get(writer, group->held->due), 1 << number));
}

/* `held` is its number among the pieces that are held, or negative. */
static void store_piece(Storing *storing, int held) {
    Group *group = storing->group;
    if (held >= 0)
        storing->words = group->held->pieces.items[held].storing.words;
    else
        storing->slot = take_slot(group, storing->store);
    compute_piece(storing);
    if (!storing->pieces->bulk) {
        send_by_threads(storing);
        return;
    }
    BoxCopy copy = copy_of(storing);
    Node *unfit = storing->store->code == OP_STORE ? is_unfit_for_engine(group, &copy)
                                                   : put_bool(group->writer, false);
    if (!is_false(unfit)) {
        begin_if(group->writer, unfit);
        if (held >= 0)
            unpack_piece(storing);
        send_by_threads(storing);
        begin_else(group->writer);
    }
    if (held >= 0)
        hold_piece(storing, held);
    else
        send_by_engine(storing, NULL);
    end_blocks(group, !is_false(unfit));
}

void store_in_pieces(Group *group, const Op *store) {
    Writer *writer = group->writer;
    const GroupStep *step = step_for(group, store);
    Digits warpgroups = step->thread_loop->layout.threads;
    for (int i = 0; i < WARPGROUP_THREAD_BITS; i++)
        warpgroups.at[i].axis = NO_AXIS;
    Storings all = cut_into_pieces(group, store);
    for (int i = 0; i < all.count; i++) {
        Storing *storing = &all.items[i];
        Offsets offsets = offsets_of(storing->cursor.layout, storing->first);
        Node *inside = owns_column(group, offsets.at[step->pieces->column_axis]);
        for (int axis = 0; axis < storing->cursor.shape->rank; axis++) {
            storing->origin[axis] =
                put_with(writer, LOOP_ADD, put_digits(group, &warpgroups, axis, group->warp_start),
                         offsets.at[axis]);
            inside = put_both(writer, inside, reaches(storing, axis, 0));
        }
        begin_if(writer, inside ? inside : put_bool(writer, true));
        if (store->code == OP_ATOMIC)
            begin_bulk_addition(storing);
        store_piece(storing, i - (all.count - step->pieces->held));
        end_blocks(group, 1 + (store->code == OP_ATOMIC));
        forget_elements(group->lowering);
    }
}
