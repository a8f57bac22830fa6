/* Joins the programs that stream the same factor because they divide their counter, as the query
 * heads of one key head do:
 *
 *     for h in parallel(H):                       for kv, g in parallel(H // G, tiles(G)):
 *         for n in tiles(N):              to          for n in tiles(N):
 *             s = K[h // G, n, :] @ Q[h]                  s = Q[kv * G + g] @ K[kv, n, :].T
 *
 * The factor is then loaded once for all of them. */
#include "prep/widen.h"
#include "schedule/work.h"

enum { SEARCH_DEPTH = 4, MOST_ROWS = 16 /* that a program may have already */ };

typedef struct {
    int counter;
    Value *size; /* of a group */
} Groups;

static bool is_argument(const Value *value) {
    return defined_by(value, OP_DIMENSION) || defined_by(value, OP_CONSTANT);
}

/* Whether a guard's formula for it is exact, and no estimate. */
static bool has_exact_formula(const Value *value) {
    return is_argument(value) ||
           (defined_by(value, OP_FLOOR_DIVIDE) && is_argument(operand(value->op, 0)) &&
            is_argument(operand(value->op, 1)));
}

static bool is_group_of(const Op *op, const Value *counter) {
    return op->code == OP_FLOOR_DIVIDE && operand(op, 0) == counter &&
           has_exact_formula(operand(op, 1));
}

/* The group's size, if a load, which may be converted or scaled, has the counter's group as an
 * index; or NULL. */
static Value *size_in(const Value *factor, const Value *counter, int depth) {
    factor = behind_views(factor, NULL);
    Value *size = NULL;
    if (depth && (defined_by(factor, OP_CONVERT) || defined_by(factor, OP_MULTIPLY)))
        for (int i = 0; !size && i < factor->op->operands.count; i++)
            size = size_in(operand(factor->op, i), counter, depth - 1);
    for (int i = 0; defined_by(factor, OP_LOAD) && i < factor->op->operands.count; i++) {
        const Value *index = operand(factor->op, i);
        if (index == counter)
            return NULL;
        if (index->op && is_group_of(index->op, counter))
            size = operand(index->op, 1);
    }
    return size;
}

static Groups find_groups(const Scheduler *scheduler, const Op *program) {
    const Region *body = program->regions[0];
    for (int i = 0; i < program->counters.count; i++) {
        Counter counter = program->counters.items[i];
        if (counter.span || counter.step != 1 || !is_number(operand(program, 2 * i), 0) ||
            !has_exact_formula(operand(program, 2 * i + 1)))
            continue;
        Value *size = NULL;
        EACH_OP(op, body) {
            for (int side = 0; !size && op->code == OP_MMA && op->parent != body && side < 2;
                 side++)
                size = size_in(operand(op, side), body->arguments.items[i], SEARCH_DEPTH);
        }
        if (!size || defined_within(size, body))
            continue;
        Dependents dependents = find_dependents(scheduler->builder.context, (Op *)program, i);
        if (can_widen(&dependents))
            return (Groups){i, size};
    }
    return (Groups){0};
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Groups groups = program->binding == BIND_NONE && !scheduler->options->precise
                        ? find_groups(scheduler, program)
                        : (Groups){0};
    if (!groups.size)
        return false;
    const Formula *rows = formula_number(context, 1);
    for (int i = 0; i < program->counters.count; i++) {
        const Span *span = program->counters.items[i].span;
        if (span && is_sized(scheduler, span))
            return false;
        if (span)
            rows = formula_of(context, FORMULA_MULTIPLY, rows,
                              count_formula(&scheduler->typical, program, i));
    }
    const Formula *size = value_formula(&scheduler->typical, groups.size);
    const Formula *count = count_formula(&scheduler->typical, program, groups.counter);
    const Formula *whole = formula_of(context, FORMULA_MULTIPLY, size,
                                      formula_of(context, FORMULA_DIVIDE_DOWN, count,
                                                 formula_with(context, FORMULA_MAXIMUM, size, 1)));
    const Formula *several =
        formula_both(context, formula_of(context, FORMULA_LESS, formula_number(context, 1), size),
                     formula_with(context, FORMULA_LESS,
                                  formula_of(context, FORMULA_SUBTRACT, count, whole), 1));
    offered[0] = (Alternative){
        "with the programs of a group joined, to share its factor",
        .guard = formula_both(context, several, formula_within(context, rows, 0, MOST_ROWS))};
    offered[1] = (Alternative){.description = "with each of them loading that factor"};
    return true;
}

/* The guard has seen that the size divides the count. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Groups groups = find_groups(scheduler, program);
    Region *body = program->regions[0];
    Value **stop = &program->operands.items[2 * groups.counter + 1];
    Value *zero = build_integer(builder, 0), *one = build_integer(builder, 1);
    Value *size = build_binary(builder, OP_MAXIMUM, groups.size, one);
    *stop = build_binary(builder, OP_FLOOR_DIVIDE, *stop, size);
    add_counter(builder, program, "(member)", 1, false, 0);
    PUSH(builder->context, program->operands, zero);
    PUSH(builder->context, program->operands, size);
    Value *member = add_argument(builder, body, TYPE_I64, NULL);

    Value *counter = body->arguments.items[groups.counter];
    Op *rest = body->first;
    stand_before(builder, rest);
    Value *first = build_binary(builder, OP_MULTIPLY, counter, size);
    Value *own = build_binary(builder, OP_ADD, first, member);
    for (Op *op = rest; op; op = walk_next(body, op)) {
        bool shared = is_group_of(op, counter) && operand(op, 1) == groups.size;
        for (int i = 0; i < op->operands.count; i++)
            if (operand(op, i) == counter)
                op->operands.items[i] = shared ? first : own;
    }
    Dependents dependents = find_dependents(builder->context, program, member->index);
    widen_loop(builder->function, &dependents, NULL);
}

const Rewrite join_groups = {.name = "join-groups",
                             .for_speed = true,
                             .only_if_likely = true,
                             .wants_sizes = true,
                             .offer = offer,
                             .apply = apply};
