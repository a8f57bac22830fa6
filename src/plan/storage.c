/* Three passes: forwards for the work behind each tile, backwards for who reads it and so whether
 * it is stored, and forwards again for who may take over whose storage. */
#include "plan/storage.h"

#include "base/integer.h"
#include "base/text.h"
#include "ir/scalar.h"
#include "plan/tables.h"

enum {
    MOST_REPEATED_WORK = 2, /* worth redoing for every use of an element */
    MOST_SHARED_WORK = 7,   /* worth redoing in a second root */
    MOST_SPARED_WORK = 32,  /* and to spare a tile its trip beyond a CPU's own caches */
    MOST_ROOTS = 16,        /* these two keep compile time linear, and recursion shallow */
    DEEPEST_CHAIN = 96,
    MOST_WRITES_CHECKED = 64,
};

typedef struct {
    const Plan *plan;
    const char *const *demands;
    TileStorage *tiles;
    Reads *reads;            /* by Value.id */
    int *depths;             /* by Value.id: of the lazy chain behind it */
    LIST(const Op *) ops;    /* in order */
    LIST(const Op *) writes; /* in order */
} Planner;

int operation_work(const Op *op) {
    ElementType type = result_of(op)->type;
    if (needs_prelude(op->code, type))
        return op->code == OP_EXP || op->code == OP_EXP2 || op->code == OP_RSQRT ? 12 : 30;
    if (op->code == OP_FLOOR_DIVIDE || op->code == OP_MODULO || op->code == OP_CEIL_DIVIDE)
        return 16;
    if (op->code == OP_DIVIDE || op->code == OP_SQRT)
        return 8;
    if ((op->code == OP_MINIMUM || op->code == OP_MAXIMUM) && is_float(type))
        return 3;
    if (op->code == OP_CONVERT && is_float(operand(op, 0)->type) && !is_float(type))
        return 5;
    if (op->code == OP_CONVERT && is_byte_float(type))
        return 14;
    if (op->code == OP_CONVERT && is_byte_float(operand(op, 0)->type))
        return 3;
    return op->code == OP_CONVERT && is_narrow_float(type) && type != TYPE_F16
               ? 5
               : op->code != OP_BITCAST;
}

int interleaved_ways(const Op *reshape) {
    const Shape *from = &operand(reshape, 0)->shape, *to = &result_of(reshape)->shape;
    if (from->rank < 2 || !to->rank)
        return 0;
    int64_t ways = from->axes[from->rank - 1].length, merged = to->axes[to->rank - 1].length;
    bool merges = merged && merged == ways * from->axes[from->rank - 2].length;
    return merges && (ways == 2 || ways == MOST_INTERLEAVED) ? (int)ways : 0;
}

/* Such a tile is arithmetic on its coordinates, which storing would only hide. */
static bool is_affine(const Planner *planner, const Value *value) {
    int64_t slope;
    for (int a = 0; a < value->shape.rank; a++)
        if (value->type != TYPE_I64 || !slope_along(planner->plan->analysis, value, a, &slope))
            return false;
    return true;
}

/* Adding to an index that steps evenly along the vectors is scalar work. */
static int own_work(const Planner *planner, const Op *op) {
    const Value *value = result_of(op);
    int64_t slope;
    for (int a = 0; value->type == TYPE_I64 && op->code != OP_LOAD && a < value->shape.rank; a++)
        if (slope_along(planner->plan->analysis, value, a, &slope) && slope)
            return 0;
    return opcode_has(op->code, ELEMENTWISE) ? operation_work(op) : op->code != OP_VIEW;
}

static void measure_work(Planner *planner, const Op *op) {
    const Value *value = result_of(op);
    int64_t work = own_work(planner, op);
    int depth = 0;
    for (int i = 0; i < op->operands.count; i++) {
        const Value *from = operand(op, i);
        if (is_scalar(from))
            continue;
        int behind = planner->tiles[from->id].work;
        bool shared = uses_of(planner->plan->analysis, from)->count > 1;
        bool spread = op->code == OP_VIEW && broadcasts(planner->plan, op);
        work += behind > (spread   ? MOST_REPEATED_WORK
                          : shared ? MOST_SHARED_WORK
                                   : behind)
                    ? 1
                    : behind;
        depth = (int)larger(depth, planner->depths[from->id] + 1);
    }
    planner->tiles[value->id].work = is_affine(planner, value) ? 0 : (int)smaller(work, 1 << 20);
    if (depth > DEEPEST_CHAIN && op->code != OP_VIEW) {
        planner->tiles[value->id].reason = "it ends a long chain of operations";
        depth = 0;
    }
    planner->depths[value->id] = depth;
}

static bool spoils(const Planner *planner, const Op *write, const Op *load, const Read *read) {
    Analysis *analysis = planner->plan->analysis;
    if (disjoint_accesses(analysis, load, write))
        return false;
    bool in_place = write == read->root && write->code == OP_STORE && read->same_point &&
                    !read->repeated && same_elements(analysis, load, write) &&
                    one_to_one(analysis, write);
    return !in_place;
}

static int first_write_after(const Planner *planner, int order) {
    int low = 0, high = planner->writes.count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (order_of(planner->plan->analysis, planner->writes.items[middle]) > order)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* A write that may change what a load gave before its last reader is done, or NULL. */
static const Op *overwriter(const Planner *planner, const Op *load) {
    Analysis *analysis = planner->plan->analysis;
    const TileStorage *tile = &planner->tiles[result_of(load)->id];
    int first = first_write_after(planner, order_of(analysis, load));
    for (int r = 0; r < tile->reads.count; r++) {
        const Read *read = &tile->reads.items[r];
        const Op *loop = repeating_loop(load->parent, read->root);
        int end = first_write_after(planner,
                                    order_of(analysis, loop ? loop->regions[0]->last : read->root));
        for (int w = first; w < end; w++)
            if (w - first >= MOST_WRITES_CHECKED ||
                spoils(planner, planner->writes.items[w], load, read))
                return planner->writes.items[w];
    }
    return NULL;
}

static const char *reason_to_store(const Planner *planner, const Op *op) {
    const Value *value = result_of(op);
    const TileStorage *tile = &planner->tiles[value->id];
    if (planner->demands && planner->demands[value->id])
        return planner->demands[value->id];
    if (tile->reason)
        return tile->reason;
    const Op *write = op->code == OP_LOAD ? overwriter(planner, op) : NULL;
    if (write)
        return format_string(planner->plan->context,
                             "the write on line %d may change %s before it is read",
                             write->position.line, op->tensor->name);
    int routes = most_routes(op, &tile->reads);
    const Target *target = planner->plan->target;
    bool uncached = !target->gpu && known_elements(&value->shape) >
                                        target->cpu.level2_bytes / element_bytes(value->type);
    if (tile->work > 1 &&
        (routes - 1) * tile->work > (uncached ? MOST_SPARED_WORK : MOST_SHARED_WORK))
        return "it takes work, and is read at several places at once";
    if (op->code == OP_VIEW || tile->work <= MOST_REPEATED_WORK)
        return NULL;
    for (int r = 0; r < tile->reads.count; r++)
        if (tile->reads.items[r].repeated)
            return "it takes work, and each element is read many times";
    int roots = 0;
    for (int r = 0; r < tile->reads.count; r++)
        roots += !r || tile->reads.items[r].root != tile->reads.items[r - 1].root ||
                 tile->reads.items[r].root->code == OP_YIELD;
    if (roots > MOST_ROOTS || (roots > 1 && tile->work > MOST_SHARED_WORK))
        return "it takes work, and is read more than once";
    return NULL;
}

static void store(Planner *planner, const Value *value, const char *reason) {
    TileStorage *tile = &planner->tiles[value->id];
    if (is_scalar(value))
        return;
    tile->storage = TILE_STORED;
    tile->reason =
        planner->demands && planner->demands[value->id] ? planner->demands[value->id] : reason;
    tile->home = value;
    tile->reads = planner->reads[value->id];
}

static void store_results(Planner *planner, const Op *op) {
    const char *carried = "a loop carries it";
    const char *reason = is_sequential_loop(op) ? carried
                         : op->code == OP_IF    ? "two branches give it"
                         : op->code == OP_MMA   ? "a contraction accumulates into it"
                         : op->code == OP_PUT   ? "a part of it is assigned"
                                                : "it is computed all at once";
    for (int i = 0; i < op->results.count; i++) {
        const Value *result = op->results.items[i];
        if (op->code != OP_ATOMIC || planner->reads[result->id].count)
            store(planner, result, reason);
    }
    for (int i = 0; is_sequential_loop(op) && i < op->regions[0]->arguments.count; i++)
        store(planner, op->regions[0]->arguments.items[i], carried);
}

static void decide(Planner *planner, const Op *op) {
    bool lazy = can_be_lazy(op);
    if (lazy) {
        TileStorage *tile = &planner->tiles[result_of(op)->id];
        tile->reads = planner->reads[result_of(op)->id];
        tile->storage = op->code == OP_LOAD ? TILE_FORWARDED : TILE_LAZY;
        const char *reason = reason_to_store(planner, op);
        if (reason)
            store(planner, result_of(op), reason);
        lazy = !reason;
    } else {
        store_results(planner, op);
    }
    pass_demand(planner->plan, planner->reads, op, lazy);
}

/* Whether `op` may write `value` over `old`, reading it only through that operand (or any, if -1).
 */
static bool may_take_over(const Planner *planner, const Value *value, const Value *old,
                          const Op *op, int index) {
    const TileStorage *tile = &planner->tiles[old->id];
    Analysis *analysis = planner->plan->analysis;
    if (is_scalar(old) || tile->storage != TILE_STORED || home_region(old) != op->parent ||
        old->type != value->type || !same_shape(&old->shape, &value->shape))
        return false;
    if (planner->demands && (planner->demands[old->id] || planner->demands[value->id]))
        return false;
    bool read_here = false;
    for (int r = 0; r < tile->reads.count; r++) {
        const Read *read = &tile->reads.items[r];
        if (read->root == op ? !read->same_point || (index >= 0 && read->operand != index)
                             : order_of(analysis, read->root) > order_of(analysis, op))
            return false;
        read_here = read_here || read->root == op;
    }
    return read_here;
}

static void try_take_over(Planner *planner, const Value *value, const Value *old, const Op *op,
                          int index) {
    TileStorage *tile = &planner->tiles[value->id];
    if (tile->home == value && may_take_over(planner, value, old, op, index))
        tile->home = planner->tiles[old->id].home;
}

/* A tile on its way to the next iteration goes straight into the carried tile's storage. */
static void share_with_carried(Planner *planner, const Op *op, int index) {
    const Op *loop = op->parent->owner;
    if (!is_sequential_loop(loop))
        return;
    for (int i = 0; i < loop->results.count; i++)
        if (operand(op->parent->last, 1 + i) == result_of(op) || op->code == OP_MMA)
            try_take_over(planner, result_of(op),
                          op->parent->arguments.items[first_carried_argument(loop) + i], op, index);
}

static void share(Planner *planner, const Op *op) {
    if (is_sequential_loop(op)) {
        for (int i = 0; i < op->results.count; i++) {
            int index = first_carried_operand(op) + i;
            const Value *argument = op->regions[0]->arguments.items[first_carried_argument(op) + i];
            try_take_over(planner, argument, operand(op, index), op, index);
            planner->tiles[op->results.items[i]->id].home = planner->tiles[argument->id].home;
        }
    } else if (op->code == OP_PUT) {
        try_take_over(planner, result_of(op), operand(op, 0), op, 0);
    } else if (op->code == OP_MMA) {
        try_take_over(planner, result_of(op), operand(op, 2), op, 2);
        share_with_carried(planner, op, 2);
    } else if (opcode_has(op->code, ELEMENTWISE)) {
        share_with_carried(planner, op, -1);
    }
}

static void find_spoilt_moves(Planner *planner, const Value *value) {
    TileStorage *tiles = planner->tiles;
    const TileStorage *tile = &tiles[value->id];
    for (int r = 0; tile->storage == TILE_STORED && r < tile->reads.count; r++) {
        const Read *read = &tile->reads.items[r];
        const Op *loop = read->root->parent->owner;
        if (read->root->code != OP_YIELD || !is_sequential_loop(loop))
            continue;
        Value *const *carried = loop->regions[0]->arguments.items + first_carried_argument(loop);
        int move = read->operand - 1;
        for (int i = 0; i <= move; i++) {
            bool changes = tiles[operand(read->root, 1 + i)->id].home != tile->home;
            if (tiles[carried[i]->id].home == tile->home && changes &&
                (i < move || !read->same_point))
                tiles[carried[move]->id].aside = true;
        }
    }
}

TileStorage *plan_storage(const Plan *plan, const Op *loop, const char *const *demands) {
    Context *context = plan->context;
    Planner planner = {.plan = plan, .demands = demands};
    planner.tiles = VALUE_TABLE(plan, TileStorage);
    planner.reads = VALUE_TABLE(plan, Reads);
    planner.depths = VALUE_TABLE(plan, int);
    EACH_OP(op, loop->regions[0]) {
        PUSH(context, planner.ops, op);
        if (opcode_has(op->code, WRITES_MEMORY))
            PUSH(context, planner.writes, op);
        if (can_be_lazy(op))
            measure_work(&planner, op);
    }
    for (int i = planner.ops.count - 1; i >= 0; i--)
        decide(&planner, planner.ops.items[i]);
    for (int i = 0; i < planner.ops.count; i++)
        share(&planner, planner.ops.items[i]);
    for (int i = 0; i < planner.ops.count; i++) {
        const Op *op = planner.ops.items[i];
        for (int k = 0; k < op->results.count; k++)
            find_spoilt_moves(&planner, op->results.items[k]);
        for (int k = 0; is_sequential_loop(op) && k < op->regions[0]->arguments.count; k++)
            find_spoilt_moves(&planner, op->regions[0]->arguments.items[k]);
    }
    return planner.tiles;
}
