/* Chooses the counters that become spans: those of scalar programs, those of the loops in them
 * whose iterations are independent, and those that give an mma its missing rows or columns. */
#include "analysis/analysis.h"
#include "prep/passes.h"
#include "prep/sums.h"

/* Two axes give every reuse that a tile can; more would only make it small along each. */
enum { WIDENED_AXES = 2 };

typedef struct {
    Op *loop;
    bool scalar;
} Program;

static bool is_write(const Op *op) {
    return opcode_has(op->code, WRITES_MEMORY);
}

static bool is_scalar_program(const Op *program) {
    for (int i = 0; i < program->counters.count; i++)
        if (program->counters.items[i].span)
            return false;
    EACH_OP(op, program->regions[0])
        if (is_write(op) && !is_scalar(operand(op, 0)))
            return false;
    return true;
}

typedef struct {
    Prep *prep;
    const Op *loop;
    Table settled;      /* the tensors whose accesses all have the same index */
    Analysis *analysis; /* made only for indexes that differ, as in `Y[2 * i]` and `Y[2 * i + 1]` */
    int proofs;
    bool needs_apart;
} Independence;

/* Whether a store has an index that differs between iterations, and every access that it may meet
 * has the same. It pays if that index is for one of the last axes. */
static bool keeps_to_its_iteration(Independence *test, const Op *store) {
    enum { MOST_PROOFS = 64 };
    Context *context = test->prep->context;
    const Region *body = test->loop->regions[0];
    int axis = axis_run_along(store, test->loop, body), proofs = test->proofs;
    if (axis < 0 || axis < store->tensor->rank - WIDENED_AXES)
        return false;
    EACH_OP(op, body) {
        if (is_access(op) && op->tensor != store->tensor)
            test->needs_apart |= op->tensor->parameter >= 0 && store->tensor->parameter >= 0;
        if (!is_access(op) || op->tensor != store->tensor ||
            index_operand(op, axis) == index_operand(store, axis))
            continue;
        if (!test->analysis)
            test->analysis = analyse(context, test->prep->function, NULL);
        if (++test->proofs > MOST_PROOFS || !disjoint_accesses(test->analysis, store, op))
            return false;
    }
    if (test->proofs == proofs)
        table_put(context, &test->settled, &store->tensor, sizeof store->tensor, test);
    return true;
}

static bool is_independent(Prep *prep, const Op *loop, bool *needs_apart) {
    Independence test = {.prep = prep, .loop = loop};
    bool stores = false;
    EACH_OP(op, loop->regions[0]) {
        if (!is_write(op))
            continue;
        bool settled = table_get(&test.settled, &op->tensor, sizeof op->tensor);
        if (op->code == OP_ATOMIC || (!settled && !keeps_to_its_iteration(&test, op)))
            return false;
        stores = true;
    }
    *needs_apart = test.needs_apart;
    return stores && (prep->assume_apart || !test.needs_apart);
}

static bool widen_if_possible(Prep *prep, Op *loop, int counter) {
    Dependents dependents = find_dependents(prep->context, loop, counter);
    if (!can_widen(&dependents))
        return false;
    widen_loop(prep->function, &dependents, NULL);
    return true;
}

/* Inner loops come first, so that the axes stand in the order of the nest. */
static bool widen_inner_loops(Prep *prep, const Region *region) {
    bool widened = false;
    for (Op *op = region->first; op; op = op->next) {
        bool needs_apart = false;
        bool independent = is_plain_loop(op) && is_independent(prep, op, &needs_apart);
        for (int i = 0; i < 2 && op->regions[i]; i++)
            widened |= widen_inner_loops(prep, op->regions[i]);
        if (independent && widen_if_possible(prep, op, 0)) {
            prep->relied_on_apart |= needs_apart;
            widened = true;
        }
    }
    return widened;
}

/* What a counter of the parallel loop is good for. */
typedef struct {
    bool possible, chosen;
    bool feeds[2];   /* it gives an axis to one factor of a product, which has none of its own */
    bool contiguous; /* it runs along the last axis of an access that matters */
    bool shares;     /* its iterations all load one and the same tile */
    int stored_axis; /* the last axis that it moves in the first write */
} Candidate;

/* The multiply under a sum, or the mma. */
static const Op *product_of(const Op *op) {
    if (op->code == OP_MMA)
        return op;
    bool sums = op->code == OP_REDUCE && op->combiner == OP_ADD;
    return sums && defined_by(operand(op, 0), OP_MULTIPLY) ? operand(op, 0)->op : NULL;
}

static void judge_product(const Dependents *dependents, const Op *product, Candidate *candidate) {
    for (int side = 0; side < 2; side++) {
        const Value *own = operand(product, side), *other = operand(product, 1 - side);
        if (!is_scalar(own) && !is_scalar(other) && is_dependent(dependents, own) &&
            !is_dependent(dependents, other) && !(long_axes(own) & ~long_axes(other)))
            candidate->feeds[side] = true;
    }
}

/* Tiles and accesses in loops outweigh the rest. */
static bool is_heavy_access(const Op *op, const Op *program) {
    for (const Op *owner = op->parent->owner; owner != program; owner = owner->parent->owner)
        if (owner->code != OP_IF)
            return true;
    return accessed_shape(op)->rank > 0;
}

static bool is_single(const Op *program, int index) {
    Bits start, stop;
    return is_constant(operand(program, 2 * index), &start) &&
           is_constant(operand(program, 2 * index + 1), &stop) && stop - start <= 1;
}

static Candidate judge_counter(Context *context, Op *program, int index) {
    Candidate candidate = {.stored_axis = -1};
    if (program->counters.items[index].span || is_single(program, index))
        return candidate;
    Dependents dependents = find_dependents(context, program, index);
    candidate.possible = can_widen(&dependents);
    bool any_heavy = false, written = false, contiguous[2] = {false, false};
    EACH_OP(op, program->regions[0]) {
        if (product_of(op))
            judge_product(&dependents, product_of(op), &candidate);
        if (!is_write(op) && op->code != OP_LOAD)
            continue;
        bool heavy = is_heavy_access(op, program);
        any_heavy |= heavy && has_dependent_operand(&dependents, op, 0);
        candidate.shares |= op->code == OP_LOAD && !is_scalar(result_of(op)) &&
                            !is_dependent(&dependents, result_of(op));
        contiguous[heavy] |=
            op->tensor->rank && has_dependent_operand(&dependents, op, op->operands.count - 1);
        for (int axis = 0; is_write(op) && !written && axis < op->tensor->rank; axis++)
            if (is_dependent(&dependents, operand(op, 1 + axis)))
                candidate.stored_axis = axis;
        written |= is_write(op);
    }
    candidate.contiguous = contiguous[any_heavy];
    return candidate;
}

typedef enum { FEEDS_LEFT, FEEDS_RIGHT, CONTIGUOUS, SHARES, ANY } Quality;

static bool has_quality(const Candidate *candidate, Quality quality) {
    const bool has[] = {candidate->feeds[0], candidate->feeds[1], candidate->contiguous,
                        candidate->shares, true};
    return has[quality];
}

/* Of those that have the quality, the one that moves the latest axis of the result. */
static bool choose(Candidate *candidates, int count, Quality quality) {
    Candidate *best = NULL;
    for (Candidate *each = candidates; each < candidates + count; each++) {
        if (has_quality(each, quality) && each->possible && !each->chosen &&
            (!best || each->stored_axis >= best->stored_axis))
            best = each;
    }
    if (best)
        best->chosen = true;
    return best != NULL;
}

/* For two counters without spans. Programs have no order, so this changes nothing they can see. */
static void swap_counters(Op *program, int a, int b) {
    Counter counter = program->counters.items[a];
    program->counters.items[a] = program->counters.items[b];
    program->counters.items[b] = counter;
    Value **bounds = program->operands.items, **arguments = program->regions[0]->arguments.items;
    Value *held[] = {bounds[2 * a], bounds[2 * a + 1], arguments[a]};
    bounds[2 * a] = bounds[2 * b];
    bounds[2 * a + 1] = bounds[2 * b + 1];
    arguments[a] = arguments[b];
    bounds[2 * b] = held[0];
    bounds[2 * b + 1] = held[1];
    arguments[b] = held[2];
    arguments[a]->index = a;
    arguments[b]->index = b;
}

/* At most two are chosen, and their axes stand in the order of the result's. */
static void widen_counters(Prep *prep, Op *program, bool scalar) {
    int count = program->counters.count;
    Candidate *candidates = NEW_ARRAY(prep->context, Candidate, count);
    for (int i = 0; i < count; i++)
        candidates[i] = judge_counter(prep->context, program, i);
    int chosen = choose(candidates, count, FEEDS_LEFT);
    chosen += choose(candidates, count, FEEDS_RIGHT);
    bool contiguous = scalar && chosen < WIDENED_AXES && choose(candidates, count, CONTIGUOUS);
    chosen += contiguous;
    while (scalar && chosen < WIDENED_AXES && choose(candidates, count, SHARES))
        chosen++;
    if (contiguous && chosen < WIDENED_AXES)
        choose(candidates, count, ANY);
    int first = 0, second = count - 1;
    while (first < second && !candidates[first].chosen)
        first++;
    while (second > first && !candidates[second].chosen)
        second--;
    if (candidates[first].stored_axis > candidates[second].stored_axis)
        swap_counters(program, first, second);
    if (candidates[second].chosen)
        widen_if_possible(prep, program, second);
    if (first != second)
        widen_if_possible(prep, program, first);
}

void widen_programs(Prep *prep) {
    const Region *body = prep->function->body;
    LIST(Program) programs = {0};
    bool changed = false;
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        if (op->code != OP_PARALLEL || op->binding != BIND_NONE)
            continue;
        bool scalar = is_scalar_program(op);
        bool widened = scalar && widen_inner_loops(prep, op->regions[0]);
        PUSH(prep->context, programs, ((Program){op, scalar && !widened}));
        changed |= widened;
    }
    if (changed)
        simplify(prep);
    for (int i = 0; i < programs.count; i++)
        widen_counters(prep, programs.items[i].loop, programs.items[i].scalar);
}
