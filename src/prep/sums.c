#include "prep/sums.h"

/* How far back along operands the searches look. */
enum { SEARCH_DEPTH = 5, COUNTER_BITS = 64 - MAX_RANK };

static uint64_t counter_bit(const Value *argument) {
    int place = argument->index;
    for (const Op *loop = argument->region->owner->parent->owner; loop; loop = loop->parent->owner)
        place += loop->counters.count;
    return (uint64_t)1 << (MAX_RANK + place % COUNTER_BITS);
}

static uint64_t counters_behind(const Value *value, int depth) {
    if (!value->op)
        return value->index < value->region->owner->counters.count ? counter_bit(value) : 0;
    uint64_t bits = 0;
    for (int i = 0; depth > 0 && i < value->op->operands.count && i <= MAX_TENSOR_RANK; i++)
        bits |= counters_behind(operand(value->op, i), depth - 1);
    return bits;
}

uint64_t directions_of(const Value *value) {
    return counters_behind(value, SEARCH_DEPTH + 2) | real_axes(value);
}

static bool reads_along(const Dependents *dependents, const Value *value, int depth) {
    const Op *op = value->op;
    if (!op || !is_dependent(dependents, value))
        return false;
    if (op->code == OP_LOAD || op->code == OP_TAKE)
        return true;
    if (!depth || (!opcode_has(op->code, ELEMENTWISE) && op->code != OP_VIEW))
        return false;
    for (int i = 0; i < op->operands.count; i++)
        if (reads_along(dependents, operand(op, i), depth - 1))
            return true;
    return false;
}

static bool multiplies_data(const Dependents *dependents, const Value *value) {
    return defined_by(value, OP_MULTIPLY) &&
           reads_along(dependents, operand(value->op, 0), SEARCH_DEPTH) &&
           reads_along(dependents, operand(value->op, 1), SEARCH_DEPTH);
}

/* Looks through scale factors, conversions and selects, and notes what they stand for. */
static SummedProduct product_in(const Dependents *dependents, const Value *term, int depth) {
    Op *op = term->op;
    if (multiplies_data(dependents, term))
        return (SummedProduct){.product = op};
    if (!op || !depth ||
        (op->code != OP_VIEW && op->code != OP_MULTIPLY && op->code != OP_CONVERT &&
         op->code != OP_SELECT))
        return (SummedProduct){0};
    for (int i = op->code == OP_SELECT; i < op->operands.count; i++) {
        SummedProduct found = product_in(dependents, operand(op, i), depth - 1);
        if (op->code == OP_CONVERT || op->code == OP_SELECT)
            found.obstacle = op->code == OP_SELECT ? OBSTACLE_CONDITION : OBSTACLE_NARROW;
        if (found.product)
            return found;
    }
    return (SummedProduct){0};
}

static bool stores_to(const Region *region, const Tensor *tensor) {
    for (const Op *op = region->first; op; op = op->next)
        if (op->code == OP_STORE && op->tensor == tensor)
            return true;
    return false;
}

/* Whether a value is a running sum over the counter; `obstacle` says if it is kept in memory. */
static bool is_running_sum(const Dependents *dependents, const Value *value, Obstacle *obstacle) {
    for (int depth = 0; depth < SEARCH_DEPTH && defined_by(value, OP_CONVERT); depth++) {
        value = operand(value->op, 0);
        *obstacle = OBSTACLE_NARROW;
    }
    if (!value->op)
        return value->region->owner == dependents->loop &&
               value->index >= dependents->loop->counters.count;
    if (*obstacle == OBSTACLE_NONE)
        *obstacle = OBSTACLE_MEMORY;
    return value->op->code == OP_LOAD && dependents->loop->code != OP_PARALLEL &&
           !is_dependent(dependents, value) && stores_to(value->op->parent, value->op->tensor);
}

static SummedProduct product_summed_by(const Dependents *dependents, Op *op) {
    SummedProduct found = {0};
    Obstacle obstacle = OBSTACLE_NONE;
    if (op->code == OP_ATOMIC && op->combiner == OP_ADD &&
        !has_dependent_operand(dependents, op, 1)) {
        found = product_in(dependents, operand(op, 0), SEARCH_DEPTH);
        obstacle = OBSTACLE_ATOMIC;
    }
    int sides = op->code == OP_ADD ? 2 : op->code == OP_SUBTRACT;
    for (int side = 0; side < sides && !found.product; side++) {
        obstacle = OBSTACLE_NONE;
        if (is_running_sum(dependents, operand(op, side), &obstacle))
            found = product_in(dependents, operand(op, 1 - side), SEARCH_DEPTH);
    }
    found.sum = op;
    found.obstacle = obstacle != OBSTACLE_NONE ? obstacle : found.obstacle;
    return found;
}

/* Tiles of one shape that are multiplied and added are read once each, so an mma gains nothing. */
static bool worth_an_mma(const Op *loop, const Op *product) {
    const Value *a = operand(product, 0), *b = operand(product, 1);
    uint64_t trips, left = directions_of(a), right = directions_of(b);
    if (loop->code == OP_FOR && constant_trips(loop, &trips) && trips <= SHORT_TRIPS)
        return trips > 1 && left & ~right && right & ~left;
    return is_scalar(result_of(product)) || real_axes(a) != real_axes(b);
}

/* Whether each iteration multiplies large tiles of narrow floats. A matrix unit takes those best
 * one at a time, even if they are scaled before they are added. */
static bool multiplies_narrow_tiles(const Op *loop) {
    EACH_OP(op, loop->regions[0]) {
        if (!is_matrix_product(op) || !is_narrow_float(operand(op, 0)->type))
            continue;
        int spans = 0;
        for (int axis = 0; axis < result_of(op)->shape.rank; axis++)
            spans += result_of(op)->shape.axes[axis].span != NULL;
        if (spans > 1)
            return true;
    }
    return false;
}

SummedProduct find_summed_product(const Dependents *dependents) {
    const Op *loop = dependents->loop;
    const Region *body = loop->regions[0];
    /* A sum over a span's tiles is made of their reductions, which are judged on their own. */
    bool tiled =
        loop->code == OP_FOR && (loop->counters.items[0].span || multiplies_narrow_tiles(loop));
    for (Op *op = body->first; op && !tiled; op = walk_next(body, op)) {
        SummedProduct found = product_summed_by(dependents, op);
        if (found.product && worth_an_mma(loop, found.product))
            return found;
    }
    return (SummedProduct){0};
}

/* By value: its one user in the region, or the region's owner if it has several. */
static Table find_users(Context *context, const Region *region) {
    Table users = {0};
    for (Op *op = region->first; op; op = walk_next(region, op))
        for (int i = 0; i < op->operands.count; i++) {
            const int *id = &operand(op, i)->id;
            table_put(context, &users, id, sizeof *id,
                      table_get(&users, id, sizeof *id) ? region->owner : op);
        }
    return users;
}

static bool is_step(const Op *op, const Value *running, const Op *previous) {
    bool adds = op->code == OP_ADD || (op->code == OP_SUBTRACT && operand(op, 0) == running);
    if (!adds && op->code != OP_MINIMUM && op->code != OP_MAXIMUM)
        return false;
    bool added = previous && is_sum(previous);
    return (!previous || (adds ? added : previous->code == op->code)) &&
           same_shape(&running->shape, &result_of(op)->shape);
}

static bool follow_steps(Context *context, const Region *body, const Table *users, int carried,
                         Steps *steps) {
    for (const Value *running = body->arguments.items[1 + carried];;) {
        Op *user = table_get(users, &running->id, sizeof running->id);
        if (user == body->last)
            return operand(user, 1 + carried) == running;
        if (!user || user->parent != body || !is_step(user, running, running->op))
            return false;
        PUSH(context, *steps, ((Step){user, carried, operand(user, operand(user, 0) == running)}));
        running = result_of(user);
    }
}

Obstacle find_steps(const Dependents *dependents, Steps *steps) {
    const Op *loop = dependents->loop, *program = enclosing_program(loop);
    const Region *body = loop->regions[0];
    if (program && program->binding != BIND_NONE)
        return OBSTACLE_BIND;
    if (loop->code != OP_FOR || !is_number(operand(body->last, 0), 1))
        return OBSTACLE_EARLY_EXIT;
    EACH_OP(op, body)
        if (opcode_has(op->code, WRITES_MEMORY))
            return OBSTACLE_STORES;
    Table users = find_users(dependents->context, body);
    for (int i = 0; i < loop->results.count; i++)
        if (!follow_steps(dependents->context, body, &users, i, steps))
            return OBSTACLE_CARRIED;
    return can_widen(dependents) ? OBSTACLE_NONE : OBSTACLE_IRREGULAR;
}

static bool keeps_order(const Function *function, ElementType type) {
    return function->precise && is_float(type);
}

bool is_contractible(const Function *function, const Dependents *dependents, const Value *term) {
    if (!defined_by(term, OP_MULTIPLY))
        return false;
    if (multiplies_data(dependents, term))
        return true;
    return !keeps_order(function, term->type) &&
           (multiplies_data(dependents, operand(term->op, 0)) ||
            multiplies_data(dependents, operand(term->op, 1)));
}

bool reorders_sum(const Function *function, const Dependents *dependents, const Steps *steps) {
    for (int i = 0; i < steps->count; i++) {
        Step step = steps->items[i];
        if (is_sum(step.op) && keeps_order(function, step.term->type) &&
            ((i && steps->items[i - 1].carried == step.carried) ||
             !is_contractible(function, dependents, step.term)))
            return true;
    }
    return false;
}

/* The longest of the axes, or -1 for none. A span counts as long. */
static int longest_axis(const Shape *shape, uint32_t axes) {
    int best = -1;
    int64_t longest = -1;
    for (int a = 0; a < shape->rank; a++) {
        int64_t length = shape->axes[a].span ? MAX_TILE_ELEMENTS : shape->axes[a].length;
        if (axes >> a & 1 && length >= longest) {
            best = a;
            longest = length;
        }
    }
    return best;
}

/* A product whose factors both have a reduced axis, and one of which lacks a kept one. */
static Op *broadcast_product(const Value *value, uint32_t reduced, int depth, int *axis) {
    if (!defined_by(value, OP_MULTIPLY))
        return NULL;
    const Shape *shape = &value->shape;
    uint32_t left = long_axes(operand(value->op, 0));
    uint32_t right = long_axes(operand(value->op, 1));
    *axis = longest_axis(shape, left & right & reduced);
    Op *found = *axis >= 0 && (left ^ right) & ~reduced ? value->op : NULL;
    for (int i = 0; !found && depth && i < 2; i++)
        found = broadcast_product(operand(value->op, i), reduced, depth - 1, axis);
    return found;
}

SummedProduct find_reduced_product(const Function *function, const Op *reduce, int *axis) {
    const Value *term = operand(reduce, 0);
    SummedProduct found = {.sum = result_of(reduce)->op};
    for (int depth = 0; depth < SEARCH_DEPTH && term->op; depth++) {
        if (term->op->code == OP_CONVERT) {
            found.obstacle = OBSTACLE_NARROW;
            term = operand(term->op, 0);
        } else if (term->op->code == OP_SELECT) {
            found.obstacle = OBSTACLE_CONDITION;
            term = operand(term->op, is_scalar(operand(term->op, 1)) ? 2 : 1);
        }
    }
    if (reduce->combiner == OP_ADD)
        found.product = broadcast_product(term, reduce->reduced, 1, axis);
    const Op *program = enclosing_program(reduce);
    bool plain = found.product == term->op && !(reduce->reduced & (reduce->reduced - 1));
    if (program && program->binding != BIND_NONE)
        found.obstacle = OBSTACLE_BIND;
    else if (found.obstacle == OBSTACLE_NONE && !plain && keeps_order(function, term->type))
        found.obstacle = OBSTACLE_ORDER;
    return found;
}

static Value *build_factor(Builder *builder, Value *factor, const Shape *shape, int axis) {
    Shape moved = {shape->rank, {{0}}};
    int axes[MAX_RANK] = {0};
    for (int a = 0; a < shape->rank; a++) {
        axes[a] = a == axis ? shape->rank - 1 : a - (a > axis);
        moved.axes[axes[a]] = shape->axes[a];
    }
    return build_view(builder, build_broadcast(builder, factor, shape), &moved, axes);
}

/* (x * y) * z is taken as (x * z) * y if z is a mere scale of x, and y is not. */
static bool regroup(Builder *builder, const Value *pair, Value *z, Value **factors) {
    if (!defined_by(pair, OP_MULTIPLY))
        return false;
    uint64_t ways[2] = {directions_of(operand(pair->op, 0)), directions_of(operand(pair->op, 1))};
    uint64_t scale = directions_of(z);
    int smaller = __builtin_popcountll(ways[1]) < __builtin_popcountll(ways[0]);
    for (int turn = 0; turn < 2; turn++) {
        int i = turn ^ smaller;
        Value *x = operand(pair->op, i), *y = operand(pair->op, 1 - i);
        if (scale & ~ways[i] || !(ways[1 - i] & ~scale))
            continue;
        factors[i] = build_binary(builder, OP_MULTIPLY, x, z);
        factors[1 - i] = y;
        return true;
    }
    return false;
}

Value *build_contraction(Builder *builder, const Value *product, int axis, bool negative,
                         Value *acc) {
    Value *a = operand(product->op, 0), *b = operand(product->op, 1), *factors[2] = {a, b};
    builder->position = product->op->position;
    if (!keeps_order(builder->function, product->type) && !regroup(builder, a, b, factors))
        regroup(builder, b, a, factors);
    if (negative)
        factors[0] = build_unary(builder, OP_NEGATE, factors[0]);
    a = build_factor(builder, factors[0], &product->shape, axis);
    b = build_factor(builder, factors[1], &product->shape, axis);
    /* Narrow integers wrap to the same bits whether that happens at each step or at the end. */
    Value *wide = element_bytes(acc->type) < 4 ? build_convert(builder, acc, TYPE_I32) : acc;
    wide = build_value(builder, OP_MMA, wide->type, &acc->shape, 3, (Value *[]){a, b, wide});
    return build_convert(builder, wide, acc->type);
}
