/* A scan of tiles that lie in registers. It goes through the bits of the coordinate from the lowest
 * up, and each doubles the blocks that are scanned: the upper half takes in the total of the lower.
 * That total is in another register, comes from another lane by a shuffle, or from other warps
 * through shared memory. What lies past the tile's end reaches only later elements. */
#include "lower/group/state.h"

/* One element of each of the scan's tiles. */
typedef Node **Tuple;

typedef struct {
    Group *group;
    const Op *op;
    const ThreadLayout *layout;
    int count;      /* of registers */
    Tuple *scanned; /* by register: within its block */
    /* By register, for those that are first in their block: the block's total, and the total of
     * what the thread's lower neighbours hold of it, which `scanned` still lacks. */
    Tuple *totals, *carries;
    Node *has_carry; /* NULL if no thread has */
    int within;      /* the bit set of the register's bits that the blocks cover */
    bool exchanged;
} Scan;

static Tuple new_tuple(const Scan *scan) {
    return NEW_ARRAY(scan->group->context, Node *, scan->op->results.count);
}

static Tuple combine(const Scan *scan, Tuple left, Tuple right) {
    int tiles = scan->op->results.count;
    Node **arguments = NEW_ARRAY(scan->group->context, Node *, 2 * tiles);
    for (int i = 0; i < tiles; i++) {
        arguments[i] = left[i];
        arguments[tiles + i] = right[i];
    }
    Tuple result = new_tuple(scan);
    lower_scalar_region(scan->group->lowering, scan->op->regions[0], NULL, arguments, result);
    return result;
}

static Tuple choose(const Scan *scan, Node *condition, Tuple a, Tuple b) {
    Tuple result = new_tuple(scan);
    for (int i = 0; i < scan->op->results.count; i++)
        result[i] = put_select(scan->group->writer, condition, a[i], b[i]);
    return result;
}

/* Puts `earlier` in front of a block's carry, in the threads for which `counts` holds. */
static void extend_carry(Scan *scan, int first, Node *counts, Tuple earlier) {
    Tuple carry = scan->carries[first];
    scan->carries[first] =
        !scan->has_carry
            ? earlier
            : choose(scan, counts,
                     choose(scan, scan->has_carry, combine(scan, earlier, carry), earlier), carry);
}

static void note_carries(Scan *scan, Node *counts) {
    scan->has_carry = scan->has_carry
                          ? put_binary(scan->group->writer, LOOP_OR, scan->has_carry, counts)
                          : counts;
}

static void apply_carries(Scan *scan) {
    for (int index = 0; scan->has_carry && index < scan->count; index++)
        scan->scanned[index] =
            choose(scan, scan->has_carry,
                   combine(scan, scan->carries[index & ~scan->within], scan->scanned[index]),
                   scan->scanned[index]);
    scan->has_carry = NULL;
}

static void join_registers(Scan *scan, int bit) {
    apply_carries(scan);
    for (int index = 0; index < scan->count; index++)
        if (index & bit)
            scan->scanned[index] =
                combine(scan, scan->totals[index & ~scan->within & ~bit], scan->scanned[index]);
    scan->within |= bit;
    for (int first = 0; first < scan->count; first++)
        if (!(first & scan->within))
            scan->totals[first] = combine(scan, scan->totals[first], scan->totals[first | bit]);
}

static void join_lanes_of_warp(Scan *scan, int bit) {
    Writer *writer = scan->group->writer;
    Node *thread = scan->group->thread;
    Node *lane =
        put_with(writer, LOOP_XOR, put_with(writer, LOOP_AND, thread, (1 << WARP_BITS) - 1), bit);
    Node *upper = put_with(writer, LOOP_NOT_EQUAL, put_with(writer, LOOP_AND, thread, bit), 0);
    for (int first = 0; first < scan->count; first++) {
        if (first & scan->within)
            continue;
        Tuple own = scan->totals[first], other = new_tuple(scan);
        for (int i = 0; i < scan->op->results.count; i++)
            other[i] = read_lane(writer, own[i], lane);
        extend_carry(scan, first, upper, other);
        scan->totals[first] =
            scan_combiner(scan->op)
                ? combine(scan, own, other)
                : combine(scan, choose(scan, upper, other, own), choose(scan, upper, own, other));
    }
    note_carries(scan, upper);
}

/* The buffer has 8 bytes for each tile, block and thread. */
static Node *cell_of(const Scan *scan, int tile, int block, Node *thread) {
    Group *group = scan->group;
    int64_t cells = (int64_t)(block * scan->op->results.count + tile) * group->plan->threads;
    ElementType type = memory_type(scan->op->results.items[tile]->type);
    int64_t offset = step_for(group, scan->op)->buffer->offset + cells * SCAN_CELL_BYTES;
    return put_offset(group->writer, shared_pointer(group, type, offset), thread);
}

static Tuple read_cells(const Scan *scan, int block, Node *thread) {
    Writer *writer = scan->group->writer;
    Tuple element = new_tuple(scan);
    for (int i = 0; i < scan->op->results.count; i++) {
        element[i] = put_load(writer, cell_of(scan, i, block, thread), 1, NULL);
        if (scan->op->results.items[i]->type == TYPE_BOOL)
            element[i] = put_with(writer, LOOP_NOT_EQUAL, element[i], 0);
    }
    return element;
}

static void share_totals(Scan *scan) {
    Group *group = scan->group;
    put_barrier(group, scan->exchanged || step_for(group, scan->op)->thread_loop->barrier_within);
    scan->exchanged = true;
    for (int first = 0, block = 0; first < scan->count; first++) {
        for (int i = 0; !(first & scan->within) && i < scan->op->results.count; i++) {
            Node *cell = cell_of(scan, i, block, group->thread);
            put_store(group->writer, cell,
                      put_convert(group->writer, scan->totals[first][i], cell->kind.element), NULL);
        }
        block += !(first & scan->within);
    }
    put_barrier(group, true);
}

/* `warps` gives the thread's bit for each of the next bits of the coordinate. */
static void join_warps(Scan *scan, const Digits *warps) {
    Group *group = scan->group;
    Writer *writer = group->writer;
    share_totals(scan);
    Node *base = put_with(writer, LOOP_AND, group->thread, ~digits_value(warps, 0, -1));
    Node *own = put_i32(group, 0);
    for (int i = 0; i < warps->count; i++) {
        Node *bit = put_with(writer, LOOP_SHIFT_RIGHT, group->thread, warps->at[i].bit);
        own = put_binary(writer, LOOP_OR, own,
                         put_with(writer, LOOP_SHIFT_LEFT, put_with(writer, LOOP_AND, bit, 1), i));
    }
    Node *follows = put_with(writer, LOOP_NOT_EQUAL, own, 0);
    for (int first = 0, block = 0; first < scan->count; first++) {
        if (first & scan->within)
            continue;
        Tuple total = read_cells(scan, block, base), earlier = total;
        for (int warp = 1; warp < 1 << warps->count; warp++) {
            earlier = choose(scan, put_with(writer, LOOP_EQUAL, own, warp), total, earlier);
            Node *thread = put_with(writer, LOOP_ADD, base, digits_value(warps, 0, warp));
            total = combine(scan, total, read_cells(scan, block, thread));
        }
        extend_carry(scan, first, follows, earlier);
        scan->totals[first] = total;
        block++;
    }
    note_carries(scan, follows);
}

static void join_blocks(Scan *scan) {
    const ThreadLayout *layout = scan->layout;
    int axis = scan->op->index;
    Digits warps = {0};
    for (int bit = 0;; bit++) {
        int in_thread = find_digit(&layout->threads, axis, bit);
        int in_registers = find_digit(&layout->registers, axis, bit);
        if (in_thread >= WARP_BITS) {
            push_digit(&warps, 0, in_thread);
            continue;
        }
        if (warps.count)
            join_warps(scan, &warps);
        warps.count = 0;
        if (in_thread >= 0)
            join_lanes_of_warp(scan, 1 << in_thread);
        else if (in_registers >= 0)
            join_registers(scan, 1 << in_registers);
        else
            break;
    }
    apply_carries(scan);
}

void scan_in_registers(Group *group, const Op *op) {
    Context *context = group->context;
    Cursor cursor = cursor_of(group, step_for(group, op)->thread_loop);
    int count = register_count(cursor.layout);
    Scan scan = {group,
                 op,
                 cursor.layout,
                 count,
                 NEW_ARRAY(context, Tuple, count),
                 NEW_ARRAY(context, Tuple, count),
                 .carries = NEW_ARRAY(context, Tuple, count)};
    for (int index = 0; index < count; index++)
        scan.scanned[index] = scan.totals[index] = new_tuple(&scan);
    for (int i = 0; i < op->results.count; i++) {
        Node **values = evaluate_block(&cursor, operand(op, i), false);
        for (int index = 0; index < count; index++)
            scan.scanned[index][i] = join_lanes(group, values + index, 1, operand(op, i)->type);
    }
    join_blocks(&scan);
    for (int i = 0; i < op->results.count; i++) {
        Node **values = NEW_ARRAY(context, Node *, count);
        for (int index = 0; index < count; index++)
            if (register_is_live(cursor.layout, cursor.extents, index))
                values[index] = scan.scanned[index][i];
        define_block(&cursor, op->results.items[i], values);
    }
}
