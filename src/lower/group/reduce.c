/* Reductions: within each thread, then across a warp by shuffles, then through shared memory. All
 * threads that hold an element of the result fold in the same order, so they get the same bits. */
#include "lower/group/state.h"

#include "ir/scalar.h"
#include "lower/summation.h"

enum {
    EXCHANGE_BITS = 4, /* of the thread index, folded in one pass through memory */
    CHAIN_TERMS = 8,
    MOST_DEFERRED = 32, /* iterations, which are added in a row */
};

typedef struct {
    Node *value, *place; /* the latter, an i32, for an arg_reduce only */
} Partial;

typedef struct {
    Group *group;
    const Op *op;
    Cursor cursor;
    Fold fold;
    AxisMap kept;
    Extents extents; /* the result's */
    ThreadLayout layout;
    Partial *partials; /* by the result's register */
    int *live, live_count;
    bool exchanged; /* an earlier batch has been through the buffer */
} Reduction;

static Partial identity_of(const Reduction *reduction) {
    const Op *op = reduction->op;
    ElementType type = reduction->fold.type;
    Node *value = put_constant(reduction->group->writer, scalar_kind(type),
                               combiner_identity(reduction->fold.combiner, type));
    return (Partial){value,
                     op->code == OP_ARG_REDUCE ? put_i32(reduction->group, INT32_MAX) : NULL};
}

static Partial choose(Writer *writer, Node *condition, Partial a, Partial b) {
    return (Partial){put_select(writer, condition, a.value, b.value),
                     a.place ? put_select(writer, condition, a.place, b.place) : NULL};
}

/* Commutative: of equals, the earlier place wins. */
static Partial combine(const Reduction *reduction, Partial a, Partial b) {
    Lowering *lowering = reduction->group->lowering;
    Writer *writer = lowering->writer;
    Opcode combiner = reduction->fold.combiner;
    if (!a.place)
        return (Partial){lower_binary(lowering, combiner, a.value, b.value), NULL};
    Node *earlier = put_binary(writer, LOOP_LESS, b.place, a.place);
    Node *holds = put_not(writer, lower_displaces(lowering, combiner, a.value, b.value));
    Node *wins = lower_displaces(lowering, combiner, b.value, a.value);
    return choose(writer, put_select(writer, earlier, holds, wins), b, a);
}

static Partial combine_all(const Reduction *reduction, const Partial *partials, int count) {
    if (count <= 1)
        return count ? partials[0] : identity_of(reduction);
    Partial first = combine_all(reduction, partials, count / 2);
    return combine(reduction, first,
                   combine_all(reduction, partials + count / 2, count - count / 2));
}

static Partial term_at(const Reduction *reduction, Node *value, int index) {
    Group *group = reduction->group;
    Writer *writer = group->writer;
    Cursor single = reduction->cursor;
    single.lanes = 1;
    /* A softmax masks its terms twice. Were the masks spelled alike, the assembler would keep them
     * all from the maximum to the sum, packed into registers, which costs more than comparing. */
    single.from_end =
        reduction->fold.combiner == OP_MAXIMUM && reduction->group->plan->factors.count;
    Offsets offsets = offsets_of(single.layout, index);
    Partial term = {value, reduction->op->code == OP_ARG_REDUCE ? put_i32(group, 0) : NULL};
    for (int axis = 0; term.place && axis < single.shape->rank; axis++) {
        if (!(reduction->fold.axes >> axis & 1))
            continue;
        Node *before = put_binary(writer, LOOP_MULTIPLY, term.place,
                                  length_of(group, single.shape->axes[axis]));
        term.place =
            put_with(writer, LOOP_ADD, put_binary(writer, LOOP_ADD, before, single.bases[axis]),
                     offsets.at[axis]);
    }
    Node *inside = inside_shape(&single, offsets, reduction->fold.axes);
    return inside ? choose(writer, inside, term, identity_of(reduction)) : term;
}

static int result_register(const Reduction *reduction, int index) {
    Offsets offsets = offsets_of(reduction->cursor.layout, index), kept;
    for (int axis = 0; axis < reduction->kept.rank; axis++)
        kept.at[axis] = offsets.at[reduction->kept.at[axis]];
    return register_at(&reduction->layout, reduction->kept.rank, kept.at);
}

/* One side of an mma, over the result's axes and the contracted one. */
static Node **evaluate_factor(const Reduction *reduction, int side) {
    const Cursor *cursor = &reduction->cursor;
    const Value *factor = operand(reduction->op, side);
    Lowering *lowering = reduction->group->lowering;
    Node **values = NEW_ARRAY(lowering->context, Node *, register_count(cursor->layout));
    EACH_POINT(index, cursor) {
        Point point = point_at(cursor, offsets_of(cursor->layout, index));
        for (int axis = 0; axis < cursor->shape->rank; axis++)
            if (!same_axis(factor->shape.axes[axis], cursor->shape->axes[axis]))
                point.at[axis] = uniform(put_i32(reduction->group, 0));
        Node *vector = spread(lowering, lower_element(lowering, factor, &point), point.lanes);
        vector = lower_convert(lowering, vector, reduction->fold.type);
        for (int lane = 0; lane < cursor->lanes; lane++)
            values[index + lane] = put_extract(lowering->writer, vector, lane);
    }
    return values;
}

/* The block's terms by register, each the product of two if `right` is not NULL. */
typedef struct {
    Node **left, **right;
} Terms;

static Terms evaluate_terms(const Reduction *reduction) {
    const Op *op = reduction->op;
    const Cursor *cursor = &reduction->cursor;
    const Value *terms = operand(op, 0);
    if (op->code == OP_MMA) {
        Node **left = evaluate_factor(reduction, 0);
        return (Terms){left, evaluate_factor(reduction, 1)};
    }
    if (op->code != OP_REDUCE || op->combiner != OP_ADD || !is_float(terms->type) ||
        !defined_by(terms, OP_MULTIPLY) || reduction->group->plan->tiles[terms->id])
        return (Terms){evaluate_block(cursor, terms, false), NULL};
    Node **left = evaluate_block(cursor, operand(terms->op, 0), false);
    return (Terms){left, evaluate_block(cursor, operand(terms->op, 1), false)};
}

/* The terms in these registers: a few products go into one chain of multiply-adds. */
static Partial fold_chain(const Reduction *reduction, Terms terms, const int *indexes, int count) {
    Lowering *lowering = reduction->group->lowering;
    int first = indexes[0];
    if (!terms.right)
        return term_at(reduction, terms.left[first], first);
    Partial sum =
        term_at(reduction,
                lower_binary(lowering, OP_MULTIPLY, terms.left[first], terms.right[first]), first);
    Cursor single = reduction->cursor;
    single.lanes = 1;
    for (int i = 1; i < count; i++) {
        int index = indexes[i];
        Node *next = lower_multiply_add(lowering, terms.left[index], terms.right[index], sum.value);
        Node *inside =
            inside_shape(&single, offsets_of(single.layout, index), reduction->fold.axes);
        sum.value = inside ? put_select(lowering->writer, inside, next, sum.value) : next;
    }
    return sum;
}

static void fold_block(Reduction *reduction) {
    Context *context = reduction->group->context;
    const Cursor *cursor = &reduction->cursor;
    int count = register_count(cursor->layout), each = count / register_count(&reduction->layout);
    Terms terms = evaluate_terms(reduction);
    int *indexes = NEW_ARRAY(context, int, count), *counts = NEW_ARRAY(context, int, count);
    for (int index = 0; index < count; index++) {
        if (!register_is_live(cursor->layout, cursor->extents, index))
            continue;
        int target = result_register(reduction, index);
        indexes[target * each + counts[target]++] = index;
    }
    Partial *chains = NEW_ARRAY(context, Partial, each);
    int length = terms.right ? CHAIN_TERMS : 1;
    for (int i = 0; i < reduction->live_count; i++) {
        int target = reduction->live[i], made = 0;
        for (int first = 0; first < counts[target]; first += length)
            chains[made++] = fold_chain(reduction, terms, indexes + target * each + first,
                                        (int)smaller(length, counts[target] - first));
        reduction->partials[target] = combine_all(reduction, chains, made);
    }
}

static Partial get_partial(Writer *writer, Partial variables) {
    Node *value = put_get(writer, variables.value);
    return (Partial){value, variables.place ? put_get(writer, variables.place) : NULL};
}

/* Variables that start at the identity. */
static Partial start_running(const Reduction *reduction) {
    Writer *writer = reduction->group->writer;
    Partial identity = identity_of(reduction);
    Node *value = put_variable(writer, identity.value);
    return (Partial){value, identity.place ? put_variable(writer, identity.place) : NULL};
}

static void add_to_running(const Reduction *reduction, Partial variables, Partial term) {
    Writer *writer = reduction->group->writer;
    Partial sum = combine(reduction, get_partial(writer, variables), term);
    put_set(writer, variables.value, sum.value);
    if (sum.place)
        put_set(writer, variables.place, sum.place);
}

static void fold_in_thread(Reduction *reduction) {
    Writer *writer = reduction->group->writer;
    Partial *running = NEW_ARRAY(reduction->group->context, Partial, reduction->live_count);
    Node **values = NEW_ARRAY(reduction->group->context, Node *, reduction->live_count);
    const Cursor *cursor = &reduction->cursor;
    int64_t blocks = 1;
    for (int axis = 0; axis < cursor->shape->rank; axis++)
        if (reduction->fold.axes >> axis & 1)
            blocks *=
                larger(1, divide_up(cursor->extents->at[axis], block_length(cursor->layout, axis)));
    if (blocks == 1) {
        fold_block(reduction);
        return;
    }
    for (int i = 0; i < reduction->live_count; i++) {
        running[i] = start_running(reduction);
        values[i] = running[i].value;
    }
    LongSums sums = begin_long_sums(reduction->group->lowering, reduction->op, blocks, values,
                                    reduction->live_count);
    int loops = begin_blocks(&reduction->cursor, reduction->fold.axes);
    fold_block(reduction);
    for (int i = 0; i < reduction->live_count; i++)
        add_to_running(reduction, running[i], reduction->partials[reduction->live[i]]);
    step_long_sums(writer, &sums);
    end_blocks(reduction->group, loops);
    end_long_sums(writer, &sums);
    for (int i = 0; i < reduction->live_count; i++)
        reduction->partials[reduction->live[i]] = get_partial(writer, running[i]);
}

Node *read_lane(Writer *writer, Node *value, Node *lane) {
    ElementType type = value->kind.element;
    if (element_bytes(type) >= 4)
        return PUT(writer, LOOP_WARP_READ, value->kind, value, lane);
    if (is_float(type)) {
        Node *bits = put_retype(writer, value, integer_type(element_bytes(type), false));
        return put_retype(writer, read_lane(writer, bits, lane), type);
    }
    Node *wide = read_lane(writer, put_convert(writer, value, TYPE_I32), lane);
    return type == TYPE_BOOL ? put_with(writer, LOOP_NOT_EQUAL, wide, 0)
                             : put_convert(writer, wide, type);
}

static void fold_in_warp(Reduction *reduction, uint32_t threads) {
    Writer *writer = reduction->group->writer;
    Node *own = put_with(writer, LOOP_AND, reduction->group->thread, (1 << WARP_BITS) - 1);
    for (int bit = 0; bit < WARP_BITS; bit++) {
        for (int i = 0; (threads >> bit & 1) && i < reduction->live_count; i++) {
            Partial *partial = &reduction->partials[reduction->live[i]];
            Node *lane = put_with(writer, LOOP_XOR, own, 1 << bit);
            Node *value = read_lane(writer, partial->value, lane);
            Partial other = {value,
                             partial->place ? read_lane(writer, partial->place, lane) : NULL};
            *partial = combine(reduction, *partial, other);
        }
    }
}

void finish_late_sum(Group *group, const LateSum *sum) {
    Writer *writer = group->writer;
    Node *const *variables = group->registers[sum->tile->value->id];
    Node *own = put_with(writer, LOOP_AND, group->thread, (1 << WARP_BITS) - 1);
    for (int bit = 0; bit < WARP_BITS; bit++) {
        for (int i = 0; (sum->threads >> bit & 1) && i < register_count(&sum->tile->layout); i++) {
            if (!variables[i])
                continue;
            Node *part = put_get(writer, variables[i]);
            Node *other = read_lane(writer, part, put_with(writer, LOOP_XOR, own, 1 << bit));
            put_set(writer, variables[i], lower_binary(group->lowering, OP_ADD, part, other));
        }
    }
}

/* Pointers to the cells of one thread for one register of a batch. */
static Partial cells_of(const Reduction *reduction, Node *thread, int number) {
    Group *group = reduction->group;
    const GroupBuffer *buffer = step_for(group, reduction->op)->buffer;
    ElementType type = memory_type(reduction->fold.type);
    int64_t cells =
        smaller(register_count(&reduction->layout), EXCHANGE_BATCH) * group->plan->threads;
    Node *cell = put_with(group->writer, LOOP_ADD, thread, number * group->plan->threads);
    Node *places = shared_pointer(group, TYPE_I32, buffer->offset + cells * element_bytes(type));
    return (Partial){put_offset(group->writer, shared_pointer(group, type, buffer->offset), cell),
                     reduction->op->code == OP_ARG_REDUCE ? put_offset(group->writer, places, cell)
                                                          : NULL};
}

/* Folds the cells of the threads that differ from this one only in the bit set `threads`. */
static void gather_batch(Reduction *reduction, uint32_t threads, const int *live, int count) {
    Group *group = reduction->group;
    Writer *writer = group->writer;
    Digits digits = {0};
    for (int bit = 0; threads >> bit; bit++)
        if (threads >> bit & 1)
            push_digit(&digits, 0, bit);
    Partial running[EXCHANGE_BATCH];
    for (int i = 0; i < count; i++)
        running[i] = start_running(reduction);
    bool owners = step_for(group, reduction->op)->for_owners;
    if (owners)
        begin_if(writer, put_with(writer, LOOP_EQUAL,
                                  put_with(writer, LOOP_AND, group->thread, threads), 0));
    Node *other =
        begin_for(writer, put_i32(group, 0), put_i32(group, 1 << digits.count), put_i32(group, 1));
    other->count = group->plan->gpu->warp_size ? 1 << digits.count : 1;
    Node *thread =
        put_binary(writer, LOOP_ADD, put_with(writer, LOOP_AND, group->thread, ~(int64_t)threads),
                   put_digits(group, &digits, 0, other));
    for (int i = 0; i < count; i++) {
        Partial cells = cells_of(reduction, thread, i);
        Node *value = put_load(writer, cells.value, 1, NULL);
        if (reduction->fold.type == TYPE_BOOL)
            value = put_with(writer, LOOP_NOT_EQUAL, value, 0);
        add_to_running(
            reduction, running[i],
            (Partial){value, cells.place ? put_load(writer, cells.place, 1, NULL) : NULL});
    }
    end_blocks(group, 1 + owners);
    for (int i = 0; i < count; i++)
        reduction->partials[live[i]] = get_partial(writer, running[i]);
}

static void exchange_batch(Reduction *reduction, uint32_t threads, const int *live, int count) {
    Group *group = reduction->group;
    put_barrier(group, reduction->exchanged ||
                           step_for(group, reduction->op)->thread_loop->barrier_within);
    reduction->exchanged = true;
    for (int i = 0; i < count; i++) {
        Partial cells = cells_of(reduction, group->thread, i), own = reduction->partials[live[i]];
        put_store(group->writer, cells.value,
                  put_convert(group->writer, own.value, cells.value->kind.element), NULL);
        if (own.place)
            put_store(group->writer, cells.place, own.place, NULL);
    }
    put_barrier(group, true);
    gather_batch(reduction, threads, live, count);
}

static void fold_across_threads(Reduction *reduction) {
    uint32_t threads = threads_along(reduction->cursor.layout, reduction->fold.axes);
    if (reduction->group->plan->gpu->warp_size) {
        fold_in_warp(reduction, threads);
        threads &= ~((1u << WARP_BITS) - 1);
    }
    while (threads) {
        uint32_t rest = threads;
        for (int i = 0; i < EXCHANGE_BITS; i++)
            rest &= rest - 1;
        for (int i = 0; i < reduction->live_count; i += EXCHANGE_BATCH)
            exchange_batch(reduction, threads & ~rest, reduction->live + i,
                           (int)smaller(EXCHANGE_BATCH, reduction->live_count - i));
        threads = rest;
    }
}

static void define_result(const Reduction *reduction) {
    Group *group = reduction->group;
    Writer *writer = group->writer;
    const Value *result = result_of(reduction->op);
    Cursor cursor = make_cursor(group, &result->shape, &reduction->extents, &reduction->layout);
    for (int axis = 0; axis < reduction->kept.rank; axis++)
        cursor.bases[axis] = reduction->cursor.bases[reduction->kept.at[axis]];
    bool adds_on = reduction->op->code == OP_MMA;
    Node **values = adds_on ? evaluate_block(&cursor, operand(reduction->op, 2), false)
                            : NEW_ARRAY(group->context, Node *, register_count(&reduction->layout));
    for (int i = 0; i < reduction->live_count; i++) {
        Partial partial = reduction->partials[reduction->live[i]];
        if (partial.place) {
            Node *none = put_with(writer, LOOP_EQUAL, partial.place, INT32_MAX);
            partial.value = put_convert(
                writer, put_select(writer, none, put_i32(group, 0), partial.place), TYPE_I64);
        }
        Node **value = &values[reduction->live[i]];
        *value =
            adds_on ? lower_binary(group->lowering, OP_ADD, *value, partial.value) : partial.value;
    }
    define_block(&cursor, result, values);
}

static Reduction new_reduction(Group *group, const Op *op) {
    const GroupStep *step = step_for(group, op);
    Reduction reduction = {group, op, .fold = fold_of(op), .kept = kept_axes(op)};
    reduction.layout = project_layout(&step->thread_loop->layout, &reduction.kept);
    reduction.extents = extents_of(group->lowering->plan, &result_of(op)->shape);
    int count = register_count(&reduction.layout);
    reduction.partials = NEW_ARRAY(group->context, Partial, count);
    reduction.live = NEW_ARRAY(group->context, int, count);
    for (int index = 0; index < count; index++)
        if (register_is_live(&reduction.layout, &reduction.extents, index))
            reduction.live[reduction.live_count++] = index;
    return reduction;
}

/* Variables: a thread's parts of a deferred reduction, and the iterations that are in them. */
typedef struct {
    Partial *parts;
    Node *iterations;
} KeptParts;

void begin_deferred_folds(Group *group, const Op *loop) {
    EACH_OP(op, loop->regions[0]) {
        if (step_for(group, op)->deferred_in != loop)
            continue;
        Reduction reduction = new_reduction(group, op);
        for (int i = 0; i < reduction.live_count; i++)
            reduction.partials[reduction.live[i]] = start_running(&reduction);
        table_put(group->context, &group->kept_parts, &op->id, sizeof op->id,
                  MAKE(group->context, KeptParts, reduction.partials,
                       put_variable(group->writer, put_i32(group, 0))));
    }
}

/* Whether all the loops that the reduction is deferred in are in their last iteration. */
static Node *is_last_iteration(Group *group, const Op *op) {
    Lowering *lowering = group->lowering;
    Node *last = NULL;
    for (const Op *loop = op; loop != step_for(group, op)->deferred_in;) {
        loop = loop->parent->owner;
        const Span *span = loop->counters.items[0].span;
        Node *end = put_binary(group->writer, LOOP_ADD,
                               scalar_of(lowering, loop->regions[0]->arguments.items[0]),
                               span ? lowering->lengths[span->id] : put_i64(group->writer, 1));
        last = put_both(
            group->writer, last,
            put_binary(group->writer, LOOP_EQUAL, end, scalar_of(lowering, operand(loop, 1))));
    }
    return last;
}

/* Most iterations add to the thread's parts, and give the identity. */
static void defer_or_fold_across(Reduction *reduction) {
    Group *group = reduction->group;
    Writer *writer = group->writer;
    const Op *op = reduction->op;
    const KeptParts *kept = table_get(&group->kept_parts, &op->id, sizeof op->id);
    Partial *results = NEW_ARRAY(group->context, Partial, reduction->live_count);
    for (int i = 0; i < reduction->live_count; i++) {
        int index = reduction->live[i];
        add_to_running(reduction, kept->parts[index], reduction->partials[index]);
        reduction->partials[index] = get_partial(writer, kept->parts[index]);
        results[i] = start_running(reduction);
    }
    Node *iterations = put_with(writer, LOOP_ADD, put_get(writer, kept->iterations), 1);
    put_set(writer, kept->iterations, iterations);
    begin_if(writer, put_binary(writer, LOOP_OR, is_last_iteration(group, op),
                                put_with(writer, LOOP_EQUAL, iterations, MOST_DEFERRED)));
    reduction->exchanged = true; /* other work may have used the memory */
    fold_across_threads(reduction);
    put_barrier(group, step_for(group, op)->buffer);
    for (int i = 0; i < reduction->live_count; i++) {
        put_set(writer, results[i].value, reduction->partials[reduction->live[i]].value);
        put_set(writer, kept->parts[reduction->live[i]].value, identity_of(reduction).value);
    }
    put_set(writer, kept->iterations, put_i32(group, 0));
    end_block(writer);
    for (int i = 0; i < reduction->live_count; i++)
        reduction->partials[reduction->live[i]] = get_partial(writer, results[i]);
}

static void reduce_together(Group *group, const Op *op) {
    const GroupStep *step = step_for(group, op);
    Reduction reduction = new_reduction(group, op);
    reduction.cursor = cursor_of(group, step->thread_loop);
    /* PoCL copies all code after a barrier that might be skipped, so these loops are constant. */
    reduction.cursor.padding = step->buffer && !group->plan->gpu->warp_size;
    int loops = begin_blocks(&reduction.cursor, ~reduction.fold.axes);
    reduction.cursor.padding = false;
    fold_in_thread(&reduction);
    if (step->deferred_in)
        defer_or_fold_across(&reduction);
    else if (!step->stays_in_threads)
        fold_across_threads(&reduction);
    put_barrier(group, loops && step->buffer);
    define_result(&reduction);
    end_blocks(group, loops);
}

/* One element of the result, from its terms in row-major order. */
static Node *fold_in_order(const Cursor *cursor, const Op *op, int index) {
    Group *group = cursor->group;
    Writer *writer = group->writer;
    const Value *terms = operand(op, 0);
    Point kept = point_at(cursor, offsets_of(cursor->layout, index)),
          point = {.lanes = 1, .mask = kept.mask};
    Node *sum = put_variable(writer, put_constant(writer, scalar_kind(terms->type),
                                                  combiner_identity(op->combiner, terms->type)));
    for (int axis = 0, next = 0; axis < terms->shape.rank; axis++)
        point.at[axis] =
            !(op->reduced >> axis & 1)
                ? kept.at[next++]
                : uniform(begin_for(writer, put_i32(group, 0),
                                    length_of(group, terms->shape.axes[axis]), put_i32(group, 1)));
    Node *term = lower_element(group->lowering, terms, &point).node;
    put_set(writer, sum, lower_binary(group->lowering, op->combiner, put_get(writer, sum), term));
    end_blocks(group, terms->shape.rank - cursor->shape->rank);
    return put_get(writer, sum);
}

static void reduce_in_order(Group *group, const Op *op) {
    Cursor cursor = cursor_of(group, step_for(group, op)->thread_loop);
    cursor.lanes = 1;
    int loops = begin_blocks(&cursor, UINT32_MAX);
    Node **values = NEW_ARRAY(group->context, Node *, register_count(cursor.layout));
    EACH_POINT(index, &cursor)
        values[index] = fold_in_order(&cursor, op, index);
    define_block(&cursor, result_of(op), values);
    end_blocks(group, loops);
}

void lower_reduction(Group *group, const Op *op) {
    if (step_for(group, op)->in_order)
        reduce_in_order(group, op);
    else
        reduce_together(group, op);
}
