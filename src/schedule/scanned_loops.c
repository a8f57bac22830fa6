/* On a GPU, a loop that hands values from one iteration to the next is work for one thread. If each
 * of them is a running sum, product or extreme, or is linear in itself, the loop takes a tile of
 * iterations at a time, and scans it:
 *
 *     for n in range(N):                     for n in tiles(N):
 *         acc += X[m, n]            to           Y[m, n] = acc + X[m, n].cumsum()
 *         Y[m, n] = acc                          acc += X[m, n].sum()
 *
 * For `h = a * h + b`, the scan composes the pairs (a, b). That agrees with the loop only while
 * nothing grows, so a tile with a factor above 1, or a result that is not finite, runs as written.
 */
#include "ir/clone.h"
#include "ir/cut.h"
#include "prep/loop_edits.h"
#include "prep/widen.h"
#include "schedule/slicer.h"
#include "schedule/split.h"
#include "target/gpu.h"

enum {
    MOST_CARRIED = 8,
    LARGEST_STATE = 32,
    /* Iterations, up to which a thread does as well. */
    SHORT_FOLD = 4,
    SHORT_ROW = 32,
    SHORT_COLUMN = 128,
    FEW_COLUMNS = 32, /* for each multiprocessor */
};

/* Bit sets of the carried values that a value is made from, and of those that it is not linear in.
 */
typedef struct {
    uint32_t sources, nonlinear;
} Origin;

typedef struct {
    Context *context;
    Table origins;
    int count;
    Value *before[MOST_CARRIED], *after[MOST_CARRIED]; /* an iteration */
} Carry;

static Origin origin_of(const Carry *carry, const Value *value) {
    const Origin *origin = table_get(&carry->origins, &value->id, sizeof value->id);
    return origin ? *origin : (Origin){0};
}

static void set_origin(Carry *carry, const Value *value, Origin origin) {
    table_put(carry->context, &carry->origins, &value->id, sizeof value->id,
              duplicate(carry->context, &origin, 1, sizeof origin));
}

/* A select also takes types that have no arithmetic. */
static bool is_linear_in(const Op *op, int index) {
    ElementType type = op->results.count ? result_of(op)->type : TYPE_BOOL;
    if (type == TYPE_BOOL || is_narrow_float(type))
        return false;
    return is_sum(op) || op->code == OP_NEGATE || op->code == OP_MULTIPLY ||
           (op->code == OP_DIVIDE && index == 0) || (op->code == OP_SELECT && index > 0);
}

static void trace_origins(Carry *carry, const Region *body) {
    for (int k = 0; k < carry->count; k++)
        set_origin(carry, carry->before[k], (Origin){.sources = 1U << k});
    EACH_OP(op, body) {
        Origin all = {0};
        for (int i = 0; i < op->operands.count; i++) {
            Origin own = origin_of(carry, operand(op, i));
            all.nonlinear |= is_linear_in(op, i) ? own.nonlinear : own.sources;
            all.nonlinear |= op->code == OP_MULTIPLY ? all.sources & own.sources : 0;
            all.sources |= own.sources;
        }
        if (all.sources && op->results.count)
            set_origin(carry, result_of(op), all);
    }
}

static bool is_made_from(const Carry *carry, const Value *value, int k) {
    return origin_of(carry, value).sources >> k & 1;
}

/* The term of `x = combiner(x, term)`, or NULL. */
static Value *folded_term(const Carry *carry, int k) {
    const Op *op = carry->after[k]->op;
    if (!op || (op->code != OP_ADD && op->code != OP_MULTIPLY && op->code != OP_MINIMUM &&
                op->code != OP_MAXIMUM && op->code != OP_AND && op->code != OP_OR))
        return NULL;
    int side = operand(op, 0) == carry->before[k];
    return operand(op, !side) == carry->before[k] && !is_made_from(carry, operand(op, side), k)
               ? operand(op, side)
               : NULL;
}

/* One that needs only itself and those in the bit set, and that a scan can give; or -1. */
static int next_to_scan(const Carry *carry, uint32_t scanned) {
    for (int k = 0; k < carry->count; k++) {
        Origin origin = origin_of(carry, carry->after[k]);
        if (!(scanned >> k & 1) && !(origin.sources & ~(scanned | 1U << k)) &&
            (folded_term(carry, k) || !(origin.nonlinear >> k & 1)))
            return k;
    }
    return -1;
}

static Carry find_carry(Context *context, const Op *loop) {
    const Region *body = loop->regions[0];
    Carry carry = {context, .count = loop->results.count};
    for (int k = 0; k < carry.count; k++) {
        carry.before[k] = body->arguments.items[1 + k];
        carry.after[k] = operand(body->last, 1 + k);
    }
    trace_origins(&carry, body);
    return carry;
}

static bool only_folds(const Carry *carry) {
    for (int k = 0; k < carry->count; k++)
        if (!folded_term(carry, k) || origin_of(carry, folded_term(carry, k)).sources)
            return false;
    return true;
}

static bool can_scan(Context *context, Op *loop) {
    if (loop->code != OP_FOR || !loop->results.count || loop->results.count > MOST_CARRIED)
        return false;
    Counter counter = loop->counters.items[0];
    if (counter.span || (counter.step != 1 && counter.step != -1) ||
        !is_number(operand(loop->regions[0]->last, 0), 1))
        return false;
    bool stores = false, accesses = false; /* without memory, a thread never waits */
    EACH_OP(op, loop->regions[0]) {
        if ((op->regions[0] && (op->code != OP_IF || op->results.count)) || op->code == OP_ATOMIC ||
            opcode_has(op->code, HAS_EFFECT) || is_matrix_product(op) ||
            (op->code == OP_STORE && !stores_apart(op, loop)))
            return false;
        stores |= op->code == OP_STORE;
        accesses |= is_access(op);
    }
    Carry carry = find_carry(context, loop);
    uint32_t scanned = 0;
    for (int i = 0; i < carry.count; i++) {
        int k = next_to_scan(&carry, scanned);
        if (k < 0 || known_elements(&carry.before[k]->shape) > LARGEST_STATE)
            return false;
        scanned |= 1U << k;
    }
    Dependents dependents = find_dependents(context, loop, 0);
    return accesses && (stores || !only_folds(&carry)) && can_widen(&dependents);
}

static Op *scanned_loop(Context *context, const Op *program) {
    for (Op *op = program->regions[0]->first; op; op = op->next)
        if (can_scan(context, op))
            return op;
    return NULL;
}

/* Whether each element walks along a row of its own, which neighbouring threads do not share. */
static bool walks_rows(const Scheduler *scheduler, Op *loop) {
    Dependents dependents = find_dependents(scheduler->builder.context, loop, 0);
    int rows = 0, columns = 0;
    EACH_OP(op, loop->regions[0]) {
        if (combined_axes(op))
            return false;
        if (!is_access(op) || !op->tensor->rank ||
            !has_dependent_operand(&dependents, op, first_index(op)))
            continue;
        const Value *index = index_along_memory(scheduler, op);
        /* A row of a few elements, such as a colour, counts as one. */
        const Value *line = behind_views(index, NULL);
        if (op->tensor->rank > 1 && line->shape.rank == 1 && !line->shape.axes[0].span &&
            line->shape.axes[0].length <= SHORT_FOLD)
            index = index_operand(op, op->tensor->rank - 2);
        int *most = is_dependent(&dependents, index) ? &rows : &columns;
        *most = op->tensor->rank > *most ? op->tensor->rank : *most;
    }
    return rows > 0 && rows >= columns;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Gpu *gpu = scheduler->target->gpu;
    Op *loop = gpu && !scheduler->options->precise ? scanned_loop(context, program) : NULL;
    if (!loop || !may_share_iterations(scheduler, program))
        return false;
    Carry carry = find_carry(context, loop);
    bool rows = walks_rows(scheduler, loop);
    int longest = !rows ? SHORT_COLUMN : only_folds(&carry) ? SHORT_FOLD : SHORT_ROW;
    const Formula *guard = formula_of(context, FORMULA_LESS, formula_number(context, longest),
                                      count_formula(&scheduler->typical, loop, 0));
    if (!rows)
        guard =
            formula_both(context, guard,
                         formula_with(context, FORMULA_LESS,
                                      results_formula(scheduler, program, &result_of(loop)->shape),
                                      FEW_COLUMNS * gpu->multiprocessors));
    offered[0] = (Alternative){"with its running values as scans of tiles", .guard = guard};
    offered[1] = (Alternative){.description = "with them carried from element to element"};
    return true;
}

/* The rewrite. The carry's values now have an axis of iterations in front. */

typedef struct {
    Builder *builder; /* at the end of the body */
    Op *loop;
    Carry carry;
    LIST(Op *) waiting; /* operations that have been taken out of the body */
    Value *is_sound;    /* whether the scans stand for the loop; NULL if they always do */
} Scanner;

/* Until the scans are there, each carried value has a stand-in, which is widened with the rest. */
static Carry widen_carry(Builder *builder, Op *loop) {
    Region *body = loop->regions[0];
    Carry carry = {builder->context, .count = loop->results.count};
    Value *counter = body->arguments.items[0];
    stand_before(builder, body->first);
    for (int k = 0; k < carry.count; k++) {
        Value *start = operand(loop, 2 + k);
        carry.before[k] =
            build_select(builder, build_binary(builder, OP_EQUAL, counter, counter), start, start);
        replace_uses(body, body->arguments.items[1 + k], carry.before[k]);
    }
    for (int k = 0; k < carry.count; k++)
        carry.after[k] = operand(body->last, 1 + k);
    Dependents dependents = find_dependents(builder->context, loop, 0);
    widen_loop(builder->function, &dependents, &(Values){carry.after, carry.count, MOST_CARRIED});
    trace_origins(&carry, body);
    return carry;
}

/* Puts back what needs only the carried values of the bit set, but for the stores. */
static void put_back(Scanner *scanner, uint32_t scanned) {
    for (int i = 0; i < scanner->waiting.count; i++) {
        Op *op = scanner->waiting.items[i];
        if (!op->parent && op->results.count &&
            !(origin_of(&scanner->carry, result_of(op)).sources & ~scanned))
            insert_op(scanner->builder, op);
    }
}

/* What a linear value is: factor * x + term. */
typedef struct {
    Value *factor, *term;
} Line;

static Value *build_filled(Builder *builder, const Value *like, int number) {
    Bits bits = is_float(like->type) ? bits_from_double(number, like->type) : (Bits)number;
    return build_broadcast(builder, build_constant(builder, like->type, bits), &like->shape);
}

static Line line_of(Scanner *scanner, Table *lines, int k, Value *value) {
    Builder *builder = scanner->builder;
    if (value == scanner->carry.before[k])
        return (Line){build_filled(builder, value, 1), build_filled(builder, value, 0)};
    if (!is_made_from(&scanner->carry, value, k))
        return (Line){build_filled(builder, value, 0), value};
    const Line *known = table_get(lines, &value->id, sizeof value->id);
    if (known)
        return *known;
    const Op *op = value->op;
    Value *factors[3], *terms[3];
    for (int i = 0; i < op->operands.count; i++) {
        bool scales = op->code == OP_MULTIPLY || !is_linear_in(op, i);
        Line own = scales && !is_made_from(&scanner->carry, operand(op, i), k)
                       ? (Line){operand(op, i), operand(op, i)}
                       : line_of(scanner, lines, k, operand(op, i));
        factors[i] = own.factor;
        terms[i] = own.term;
    }
    Line line = {
        build_value(builder, op->code, value->type, &value->shape, op->operands.count, factors),
        build_value(builder, op->code, value->type, &value->shape, op->operands.count, terms)};
    table_put(builder->context, lines, &value->id, sizeof value->id,
              duplicate(builder->context, &line, 1, sizeof line));
    return line;
}

/* Each line after all those before it. */
static Line compose_lines(Builder *builder, Line line) {
    Op *scan = build_op(builder, OP_SCAN, 2, (Value *[]){line.factor, line.term});
    Builder inside = *builder;
    inside.region = new_region(builder, scan);
    inside.before = NULL;
    Line sides[2];
    for (int side = 0; side < 2; side++) {
        sides[side].factor = add_argument(builder, inside.region, line.term->type, NULL);
        sides[side].term = add_argument(builder, inside.region, line.term->type, NULL);
    }
    Value *factor = build_binary(&inside, OP_MULTIPLY, sides[1].factor, sides[0].factor);
    Value *scaled = build_binary(&inside, OP_MULTIPLY, sides[1].factor, sides[0].term);
    Value *term = build_binary(&inside, OP_ADD, scaled, sides[1].term);
    build_op(&inside, OP_YIELD, 2, (Value *[]){factor, term});
    line.factor = add_result(builder, scan, line.factor->type, &line.factor->shape);
    line.term = add_result(builder, scan, line.term->type, &line.term->shape);
    return line;
}

static Value *scan_linear_value(Scanner *scanner, int k, Value *running) {
    Builder *builder = scanner->builder;
    Line each = line_of(scanner, &(Table){0}, k, scanner->carry.after[k]);
    Line all = compose_lines(builder, each);
    Value *values = build_binary(builder, OP_ADD,
                                 build_binary(builder, OP_MULTIPLY, all.factor, running), all.term);
    if (!is_float(values->type))
        return values;
    Value *shrinks = build_binary(builder, OP_LESS_EQUAL, build_unary(builder, OP_ABS, each.factor),
                                  build_float(builder, values->type, 1));
    Value *sound = build_reduce(
        builder, OP_AND, build_binary(builder, OP_AND, shrinks, build_is_finite(builder, values)),
        (1U << values->shape.rank) - 1, NULL);
    scanner->is_sound =
        scanner->is_sound ? build_binary(builder, OP_AND, scanner->is_sound, sound) : sound;
    return values;
}

/* The tile moved on by one iteration, with `first` in its first place. */
static Value *build_delayed(Builder *builder, Value *tile, Value *first) {
    const Shape *shape = &tile->shape;
    Value *place = build_view(builder, build_iota(builder, shape->axes[0]), shape, (int[1]){0});
    Value *earlier = build_take_along(
        builder, tile, shape, 0, build_binary(builder, OP_ADD, place, build_integer(builder, -1)));
    return build_select(builder, build_binary(builder, OP_EQUAL, place, build_integer(builder, 0)),
                        first, earlier);
}

static void scan_value(Scanner *scanner, int k) {
    Builder *builder = scanner->builder;
    const Region *body = scanner->loop->regions[0];
    Value *carried = body->arguments.items[1 + k], *after = scanner->carry.after[k];
    Value *running = build_broadcast(builder, carried, &after->shape), *values = after, *next;
    Value *term = folded_term(&scanner->carry, k);
    if (term) {
        Opcode combiner = after->op->code;
        values = build_binary(builder, combiner, running, build_scan(builder, combiner, term));
        next = build_binary(builder, combiner, carried,
                            build_reduce(builder, combiner, term, 1, &carried->shape));
    } else {
        if (is_made_from(&scanner->carry, after, k))
            values = scan_linear_value(scanner, k, running);
        Value *at[MAX_RANK] = {build_binary(builder, OP_ADD,
                                            build_length(builder, after->shape.axes[0]),
                                            build_integer(builder, -1))};
        next = build_pick(builder, values, at, &carried->shape);
    }
    body->last->operands.items[1 + k] = next;
    forward_result(scanner->carry.before[k]->op, build_delayed(builder, values, running));
    if (values != after && after != scanner->carry.before[k])
        forward_result(after->op, values);
}

/* Unless the scans are sound, `written` takes the tile's iterations. The builder is left where the
 * stores belong. */
static void fall_back_on(Scanner *scanner, Op *written) {
    Builder *builder = scanner->builder;
    const Region *body = scanner->loop->regions[0];
    Op *branch = build_branch(builder, scanner->is_sound);
    stand_before(builder, branch->regions[1]->last);
    bool backwards = written->counters.items[0].step < 0;
    Value *counter = body->arguments.items[0];
    Value *first =
        backwards ? build_binary(builder, OP_SUBTRACT, operand(written, 0), counter) : counter;
    written->operands.items[0] = first;
    written->operands.items[1] =
        build_binary(builder, backwards ? OP_SUBTRACT : OP_ADD, first,
                     build_length(builder, (Axis){scanner->loop->counters.items[0].span, 0}));
    insert_op(builder, written);
    for (int k = 0; k < written->results.count; k++) {
        Value *result = written->results.items[k], **next = &body->last->operands.items[1 + k];
        written->operands.items[2 + k] = body->arguments.items[1 + k];
        PUSH(builder->context, branch->regions[0]->last->operands, *next);
        PUSH(builder->context, branch->regions[1]->last->operands, result);
        *next = add_result(builder, branch, result->type, &result->shape);
    }
    stand_before(builder, branch->regions[0]->last);
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Op *loop = scanned_loop(builder->context, program);
    Op *written = copy_op(&(Copier){.builder = builder}, loop);
    remove_op(written);
    Scanner scanner = {builder, loop, .carry = widen_carry(builder, loop)};
    /* The planner cannot estimate the trips that widening counts, which are safe for any bounds. */
    stand_before(builder, loop);
    if (written->counters.items[0].step < 0)
        loop->operands.items[1] =
            build_binary(builder, OP_SUBTRACT, operand(written, 0), operand(written, 1));
    Region *body = loop->regions[0];
    while (body->first != body->last) {
        PUSH(builder->context, scanner.waiting, body->first);
        remove_op(body->first);
    }
    stand_before(builder, body->last);
    put_back(&scanner, 0);
    uint32_t scanned = 0;
    for (int k; (k = next_to_scan(&scanner.carry, scanned)) >= 0;) {
        scan_value(&scanner, k);
        scanned |= 1U << k;
        put_back(&scanner, scanned);
    }
    if (scanner.is_sound)
        fall_back_on(&scanner, written);
    for (int i = 0; i < scanner.waiting.count; i++)
        if (!scanner.waiting.items[i]->parent)
            insert_op(builder, scanner.waiting.items[i]);
}

const Rewrite scan_running_values = {
    .name = "scan-loops", .for_speed = true, .offer = offer, .apply = apply};
