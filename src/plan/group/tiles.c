/* Which tiles are stored, and the thread loops that compute them. */
#include "plan/group/planner.h"

#include "prep/rewrite.h"
#include "schedule/units.h"

/* Bounds the recursion of everything that follows a chain of tiles computed where they are read. */
enum { MAX_LAZY_DEPTH = 200 };
enum { INDEX_DEPTH = 8 };

Extents extents_of(const Plan *plan, const Shape *shape) {
    Extents extents = {.rank = shape->rank};
    for (int axis = 0; axis < shape->rank; axis++)
        extents.at[axis] = axis_limit(plan, shape->axes[axis]);
    return extents;
}

AxisMap identity_map(int rank) {
    AxisMap map = {.rank = rank};
    for (int axis = 0; axis < rank; axis++)
        map.at[axis] = axis;
    return map;
}

bool runs_to_end(const Op *loop) {
    Bits go_on;
    return loop->code == OP_FOR && is_constant(operand(loop->regions[0]->last, 0), &go_on) && go_on;
}

static bool reads_anywhere(const Op *op, int index) {
    return op->code == OP_RESHAPE || op->code == OP_CONCATENATE ||
           (op->code == OP_TAKE && index == 0);
}

/* Whether it can be computed at any point, by any thread. */
static bool is_pointwise(const Planner *planner, const Op *op) {
    return op->code == OP_LOAD ? is_steady_load(planner, result_of(op))
                               : can_be_lazy(op) || opcode_has(op->code, ELEMENTWISE) ||
                                     op->code == OP_VIEW || reads_anywhere(op, 0);
}

static Tile *add_tile(Planner *planner, const Value *value) {
    Tile *tile = MAKE(planner->context, Tile, .value = value,
                      .extents = extents_of(planner->plan, &value->shape));
    PUSH(planner->context, planner->tiles, tile);
    return planner->group->tiles[value->id] = tile;
}

static bool folds_in_order(const Planner *planner, const Op *op) {
    return op->code == OP_REDUCE && planner->plan->options->precise &&
           is_float(result_of(op)->type) && (op->combiner == OP_ADD || op->combiner == OP_MULTIPLY);
}

static bool is_read_by_unit(const Planner *planner, const Read *read, const Value *value) {
    const Value *factor = behind_views(operand(read->root, read->operand), NULL);
    return unit_skips(fastest_unit(planner->gpu, read->root), factor) &&
           behind_views(operand(factor->op, 0), NULL) == value;
}

/* Whether an integer tile leads to an index of a factor that is loaded. */
static bool indexes_factor(const Planner *planner, const Value *value, bool loaded, int depth) {
    const Uses *uses = uses_of(planner->plan->analysis, value);
    for (int i = 0; i < uses->count && depth > 0; i++) {
        const Op *op = uses->items[i].op;
        if (op->code == OP_MMA && loaded && uses->items[i].index < 2)
            return !planner->folds;
        bool passes =
            op->code == OP_VIEW || op->code == OP_LOAD ||
            (!loaded && opcode_has(op->code, ELEMENTWISE) && is_integer(result_of(op)->type));
        if (passes &&
            indexes_factor(planner, result_of(op), loaded || op->code == OP_LOAD, depth - 1))
            return true;
    }
    return false;
}

bool subtracts_rarely(const Op *op) {
    if (op->code != OP_SUBTRACT || !is_float(result_of(op)->type) ||
        !defined_by(operand(op, 1), OP_VIEW))
        return false;
    const Value *shift = operand(operand(op, 1)->op, 0);
    Bits bits;
    return defined_by(shift, OP_SELECT) && shift->shape.rank < result_of(op)->shape.rank &&
           is_constant(operand(shift->op, 2), &bits) && bits == 0;
}

/* Whether an operation ends an iteration that adds a product, after whatever scales that. */
static bool ends_scaled_product(const Op *root) {
    bool found = false;
    for (const Op *op = root && root->code == OP_YIELD ? root : NULL; op && !found;
         op = op->previous)
        found = is_matrix_product(op) && is_number(operand(op, 2), 0);
    return found;
}

static bool is_worth_storing(const Planner *planner, const Op *op, const Reads *reads) {
    const Op *root = NULL;
    bool again = false, looped = false, broadcast = false;
    for (int i = 0; i < reads->count; i++) {
        const Read *read = &reads->items[i];
        if (read->depth >= MAX_LAZY_DEPTH)
            return true;
        /* An mma loads such a factor by itself. */
        if (op->code == OP_LOAD && read->root->code == OP_MMA && read->operand < 2 &&
            (read->direct || is_read_by_unit(planner, read, result_of(op))))
            continue;
        again |=
            read->looped || (root && root != read->root) || folds_in_order(planner, read->root);
        looped |= read->looped;
        broadcast |= read->broadcast;
        root = read->root;
    }
    if (multiplies_code(op, reads))
        return true;
    Extents extents = extents_of(planner->plan, &result_of(op)->shape);
    if (subtracts_rarely(op) && !planner->folds)
        return padded_bits(&extents) <= planner->thread_bits + planner->register_bits + 1;
    if (padded_bits(&extents) > planner->thread_bits + planner->register_bits)
        return false;
    /* Integers are likely indexes, which copies that run ahead must be able to compute. */
    if (op->code == OP_LOAD)
        return !may_be_addend(planner, op) &&
               (is_float(result_of(op)->type)
                    ? again || broadcast
                    : (again || (broadcast && ends_scaled_product(root))) &&
                          !indexes_factor(planner, result_of(op), false, INDEX_DEPTH));
    /* A factor of several products would keep all that it is made from in registers. */
    if (op->code == OP_CONVERT && root && root->code == OP_MMA &&
        is_narrow_float(result_of(op)->type) &&
        !defined_by(behind_views(operand(op, 0), NULL), OP_LOAD))
        return again && !looped;
    /* In a tile of pairs, each row would compute it for itself. */
    again |= broadcast && planner->row_to_a_thread;
    return again && (op->code == OP_DIVIDE || op->code == OP_SQRT || opcode_has(op->code, PRELUDE));
}

/* Its helper runs on padding too, where a loop might not end. */
static bool scans_by_shuffles(const Planner *planner, const Op *op) {
    if (op->code != OP_SCAN || !planner->gpu->warp_size || planner->plan->options->precise ||
        planner->scalar_only)
        return false;
    EACH_OP(inner, op->regions[0])
        if (inner->regions[0])
            return false;
    Extents extents = extents_of(planner->plan, &result_of(op)->shape);
    return tile_elements(planner->plan, &result_of(op)->shape) > 0 &&
           padded_bits(&extents) + bits_for(op->results.count) <=
               planner->thread_bits + planner->register_bits;
}

/* An element and its place must make one key of 64 bits. */
static bool sorts_by_shuffles(const Planner *planner, const Op *op) {
    if (!is_sort(op) || !planner->gpu->warp_size || planner->scalar_only)
        return false;
    ElementType type = operand(op, 0)->type;
    Extents extents = extents_of(planner->plan, &result_of(op)->shape);
    return element_bytes(type) <= 4 && !is_narrow_float(type) &&
           tile_elements(planner->plan, &result_of(op)->shape) > 0 &&
           padded_bits(&extents) < planner->thread_bits + planner->register_bits;
}

static void store_results(Planner *planner, const Op *op) {
    bool scanned = scans_by_shuffles(planner, op);
    step_of(planner, op)->shuffled = scanned || sorts_by_shuffles(planner, op);
    for (int i = 0; i < op->results.count; i++) {
        const Value *result = op->results.items[i];
        bool in_memory =
            op->code == OP_SCAN || is_sort(op) || op->code == OP_PUT || op->code == OP_ATOMIC;
        if (op->code == OP_ATOMIC ? uses_of(planner->plan->analysis, result)->count == 0
                                  : is_scalar(result))
            continue;
        Tile *tile = add_tile(planner, result);
        tile->derived = in_memory;
        tile->memory_only = in_memory && !scanned;
        if (is_sequential_loop(op))
            planner->group->tiles[op->regions[0]->arguments.items[i + op->counters.count]->id] =
                tile;
    }
}

/* Whether a store runs along another axis of the load's tensor than the load does. */
static bool is_turned(const Planner *planner, const Op *load, const Reads *reads) {
    const Op *store = reads->count == 1 ? reads->items[0].root : NULL;
    if (load->code != OP_LOAD || !planner->folds || !store || store->code != OP_STORE ||
        reads->items[0].repeated || reads->items[0].indexed)
        return false;
    int from = contiguous_axis(planner->plan, load), to = contiguous_axis(planner->plan, store);
    Extents extents = extents_of(planner->plan, &result_of(load)->shape);
    return from != NO_AXIS && to != NO_AXIS &&
           !same_axis(result_of(load)->shape.axes[from], accessed_shape(store)->axes[to]) &&
           padded_bits(&extents) <= planner->thread_bits + planner->register_bits;
}

void choose_stored_tiles(Planner *planner) {
    LIST(const Op *) ops = {0};
    EACH_OP(op, planner->body)
        PUSH(planner->context, ops, op);
    Reads *reads = NEW_ARRAY(planner->context, Reads, planner->plan->function->value_count);
    for (int i = ops.count - 1; i >= 0; i--) {
        const Op *op = ops.items[i];
        bool turned = can_be_lazy(op) && is_turned(planner, op, &reads[result_of(op)->id]);
        bool lazy = !turned && can_be_lazy(op) && is_pointwise(planner, op) &&
                    !is_worth_storing(planner, op, &reads[result_of(op)->id]);
        if (!lazy)
            store_results(planner, op);
        Tile *tile = turned ? planner->group->tiles[result_of(op)->id] : NULL;
        if (tile)
            tile->turned = tile->derived = true;
        pass_demand(planner->plan, reads, op, lazy);
    }
}

static bool all_foreseeable(const Planner *planner, const Op *op, int count) {
    for (int i = 0; i < count; i++) {
        const Value *value = operand(op, i);
        if (!planner->group->foreseeable[value->id] &&
            region_within(home_region(value), planner->body))
            return false;
    }
    return true;
}

void find_foreseeable(Planner *planner) {
    bool *foreseeable = planner->group->foreseeable;
    for (int id = 0; id < planner->plan->function->value_count; id++)
        foreseeable[id] = true;
    EACH_OP(op, planner->body) {
        bool computed = op->code == OP_CONSTANT || op->code == OP_DIMENSION ||
                        op->code == OP_SCALAR || op->code == OP_EXTENT || op->code == OP_LENGTH ||
                        is_pointwise(planner, op);
        for (int i = 0; i < op->results.count; i++) {
            int id = op->results.items[i]->id;
            foreseeable[id] = computed && !planner->group->tiles[id] &&
                              all_foreseeable(planner, op, op->operands.count);
        }
        for (int i = 0; op->regions[0] && i < op->regions[0]->arguments.count; i++)
            foreseeable[op->regions[0]->arguments.items[i]->id] = i < op->counters.count;
    }
}

ThreadLoop *add_thread_loop(Planner *planner, const Op *op, const Shape *shape) {
    ThreadLoop *thread_loop =
        MAKE(planner->context, ThreadLoop, .op = op, .shape = *shape, .inner = NO_AXIS);
    thread_loop->extents = extents_of(planner->plan, shape);
    PUSH(planner->context, planner->thread_loops, thread_loop);
    return thread_loop;
}

/* A walk from a thread loop, through lazy tiles, to the stored ones and the tensors behind them. */
typedef struct {
    Planner *planner;
    ThreadLoop *thread_loop;
    Table seen;
} Walk;

static void note_access(Walk *walk, const Op *access, const AxisMap *axes) {
    ThreadLoop *thread_loop = walk->thread_loop;
    int axis = contiguous_axis(walk->planner->plan, access);
    int bytes = element_bytes(access->tensor->type);
    if (axis == NO_AXIS || (thread_loop->inner != NO_AXIS && thread_loop->inner != axes->at[axis]))
        return;
    thread_loop->element_bytes =
        thread_loop->inner == NO_AXIS ? bytes : (int)smaller(bytes, thread_loop->element_bytes);
    thread_loop->inner = axes->at[axis];
    Extents extents = extents_of(walk->planner->plan, accessed_shape(access));
    if (padded_bits(&extents) >= padded_bits(&thread_loop->extents) &&
        (!thread_loop->stream || access->tensor->rank > thread_loop->stream->tensor->rank))
        thread_loop->stream = access;
}

static void walk_value(Walk *walk, const Value *value, TileRead read);

static void walk_operands(Walk *walk, const Op *op, TileRead read) {
    walk->thread_loop->accesses += op->tensor != NULL;
    if (op->tensor && !read.anywhere)
        note_access(walk, op, &read.axes);
    for (int i = 0; i < op->operands.count; i++) {
        const Value *value = operand(op, i);
        TileRead inner = read;
        if (read.anywhere || reads_anywhere(op, i)) {
            inner = (TileRead){.anywhere = true};
        } else if (op->code == OP_VIEW) {
            inner.axes = (AxisMap){.rank = value->shape.rank};
            for (int axis = 0; axis < value->shape.rank; axis++)
                inner.axes.at[axis] = op->axes[axis] < 0 ? NO_AXIS : read.axes.at[op->axes[axis]];
        }
        walk_value(walk, value, inner);
    }
}

static void walk_value(Walk *walk, const Value *value, TileRead read) {
    if (is_scalar(value))
        return;
    int key[MAX_RANK + 2] = {value->id, read.anywhere};
    for (int axis = 0; axis < read.axes.rank; axis++)
        key[axis + 2] = read.axes.at[axis];
    if (table_get(&walk->seen, key, sizeof key))
        return;
    table_put(walk->planner->context, &walk->seen, key, sizeof key, walk);
    Tile *tile = walk->planner->group->tiles[value->id];
    if (tile) {
        read.tile = tile;
        walk->thread_loop->accesses += read.anywhere;
        PUSH(walk->planner->context, walk->thread_loop->reads, read);
    } else {
        walk_operands(walk, value->op, read);
    }
}

void note_reads(Planner *planner, ThreadLoop *thread_loop, const Value *value) {
    Walk walk = {.planner = planner, .thread_loop = thread_loop};
    walk_value(&walk, value, (TileRead){.axes = identity_map(value->shape.rank)});
}

/* As note_reads, for all the operands of an operation that it carries out. */
static void note_operands(Planner *planner, ThreadLoop *thread_loop, const Op *op) {
    Walk walk = {.planner = planner, .thread_loop = thread_loop};
    walk_operands(&walk, op, (TileRead){.axes = identity_map(thread_loop->shape.rank)});
}

static void make_moves(Planner *planner, const Op *edge, int first, Value *const *targets) {
    ThreadLoop **moves = NEW_ARRAY(planner->context, ThreadLoop *, edge->operands.count);
    for (int i = first; i < edge->operands.count; i++) {
        const Value *to = targets[i - first], *from = operand(edge, i);
        Tile *tile = planner->group->tiles[to->id];
        if (!tile || tile == planner->group->tiles[from->id])
            continue;
        moves[i] = add_thread_loop(planner, edge, &to->shape);
        moves[i]->defines = tile;
        note_reads(planner, moves[i], from);
    }
    step_of(planner, edge)->moves = moves;
}

static void plan_reduction_loop(Planner *planner, const Op *op) {
    GroupStep *step = step_of(planner, op);
    Tile *tile = planner->group->tiles[result_of(op)->id];
    step->in_order = folds_in_order(planner, op);
    if (step->in_order) {
        step->thread_loop = add_thread_loop(planner, op, &result_of(op)->shape);
        step->thread_loop->defines = tile;
        Walk walk = {.planner = planner, .thread_loop = step->thread_loop};
        walk_value(&walk, operand(op, 0), (TileRead){.anywhere = true});
        return;
    }
    step->thread_loop = add_thread_loop(planner, op, &operand(op, 0)->shape);
    note_reads(planner, step->thread_loop, operand(op, 0));
    if (tile)
        tile->derived = true;
}

/* Over the result's axes and the contracted one. */
static void plan_sum_loop(Planner *planner, const Op *op) {
    Shape shape = result_of(op)->shape;
    shape.axes[shape.rank] = operand(op, 0)->shape.axes[shape.rank];
    shape.rank++;
    ThreadLoop *thread_loop = step_of(planner, op)->thread_loop =
        add_thread_loop(planner, op, &shape);
    Walk walk = {.planner = planner, .thread_loop = thread_loop};
    for (int i = 0; i < op->operands.count; i++) {
        TileRead read = {.axes = identity_map(operand(op, i)->shape.rank)};
        for (int axis = 0; axis < read.axes.rank; axis++)
            if (!same_axis(operand(op, i)->shape.axes[axis], shape.axes[axis]))
                read.axes.at[axis] = NO_AXIS;
        walk_value(&walk, operand(op, i), read);
    }
    if (!is_scalar(result_of(op)))
        planner->group->tiles[result_of(op)->id]->derived = true;
}

/* The copy of the tile is a move of the first operand; the step's own thread loop then scatters. */
static void plan_put_loop(Planner *planner, const Op *op) {
    GroupStep *step = step_of(planner, op);
    step->moves = NEW(planner->context, ThreadLoop *);
    step->moves[0] = add_thread_loop(planner, op, &operand(op, 0)->shape);
    note_reads(planner, step->moves[0], operand(op, 0));
    step->thread_loop = add_thread_loop(planner, op, accessed_shape(op));
    for (int i = 1; i < op->operands.count; i++)
        note_reads(planner, step->thread_loop, operand(op, i));
}

/* The shape that an operation goes over if it needs a thread loop of its own, or NULL. */
static const Shape *visited_shape(const Planner *planner, const Op *op) {
    if (opcode_has(op->code, WRITES_MEMORY))
        return accessed_shape(op);
    if (op->code == OP_PRINT || op->results.count == 0)
        return NULL;
    const Value *result = result_of(op);
    bool needed =
        is_scalar(result) ? has_tile(&op->operands) : planner->group->tiles[result->id] != NULL;
    return needed ? &result->shape : NULL;
}

static void plan_plain_loop(Planner *planner, const Op *op) {
    const Shape *shape = visited_shape(planner, op);
    if (!shape)
        return;
    ThreadLoop *thread_loop = step_of(planner, op)->thread_loop =
        add_thread_loop(planner, op, shape);
    Tile *tile = op->results.count ? planner->group->tiles[result_of(op)->id] : NULL;
    thread_loop->defines = tile && !tile->memory_only ? tile : NULL;
    if (op->code == OP_MMA)
        note_reads(planner, thread_loop, operand(op, 2));
    else
        note_operands(planner, thread_loop, op);
}

void make_thread_loops(Planner *planner) {
    EACH_OP(op, planner->body) {
        const Op *owner = op->parent->owner;
        if (is_sequential_loop(op))
            make_moves(planner, op, 2 * op->counters.count, op->results.items);
        else if (op->code == OP_YIELD && owner->code != OP_SCAN)
            make_moves(planner, op, op->operands.count - owner->results.count,
                       owner->results.items);
        else if (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE)
            plan_reduction_loop(planner, op);
        else if (op->code == OP_MMA && planner->folds)
            plan_sum_loop(planner, op);
        else if (op->code == OP_PUT)
            plan_put_loop(planner, op);
        else if (op->code != OP_IF)
            plan_plain_loop(planner, op);
    }
}
