/* On a GPU, a scalar loop of that kind takes a tile at a time, and can then be split:
 *
 *     for n in range(N):                     for n in tiles(N):
 *         if X[n] > 0:                           keep = X[n] > 0
 *             Y[count] = X[n]       to           Y[where(keep, count - 1 + cumsum(keep), -1)] =
 * X[n] count += 1                         count += keep.sum()
 */
#include "schedule/compaction.h"

#include "prep/loop_edits.h"
#include "prep/widen.h"
#include "schedule/conflicts.h"

enum { SHORT_LOOP = 32, MOST_DEPTH = 6, MOST_VALUES = 200 };

/* The terms of an index. */
typedef struct {
    const Op *loop;
    const Value *keep, *count;
    int counts, scans;
} Place;

static bool counts_kept(const Value *value, const Value *keep) {
    return defined_by(value, OP_CONVERT) && value->type == TYPE_I64 &&
           operand(value->op, 0) == keep;
}

static bool add_terms(Place *place, const Value *index, bool added, int depth) {
    const Region *body = place->loop->regions[0];
    const Op *op = index->op;
    if (counts_kept(index, place->keep) || (is_scalar(index) && !defined_within(index, body)))
        return true;
    if (!op) {
        place->count = index;
        place->counts++;
        return added && index->region == body && index->index > 0 && is_scalar(index);
    }
    if (op->code == OP_SCAN) {
        place->scans++;
        return added && scan_combiner(op) && scan_combiner(op)->code == OP_ADD &&
               counts_kept(operand(op, 0), place->keep);
    }
    return depth && is_sum(op) && add_terms(place, operand(op, 0), added, depth - 1) &&
           add_terms(place, operand(op, 1), added == (op->code == OP_ADD), depth - 1);
}

/* A split computes it twice, and products and sums of floats need not be rounded alike in both. */
static bool is_repeatable(const Value *value, int *budget) {
    const Op *op = value->op;
    if (!op || is_launch_value(value))
        return true;
    bool repeatable = --*budget > 0 && !op->regions[0] &&
                      !(is_float(value->type) &&
                        (op->code == OP_MULTIPLY || op->code == OP_DIVIDE || combined_axes(op)));
    for (int i = 0; repeatable && i < op->operands.count; i++)
        repeatable = is_repeatable(operand(op, i), budget);
    return repeatable;
}

bool stores_at_counts(const Op *store, const Op *loop) {
    const Op *select = store->tensor->rank && store->parent == loop->regions[0]
                           ? behind_views(index_operand(store, 0), NULL)->op
                           : NULL;
    if (!select || select->code != OP_SELECT || !is_number(operand(select, 2), -1))
        return false;
    Place place = {loop, .keep = operand(select, 0)};
    if (place.keep->shape.rank != 1 || !add_terms(&place, operand(select, 1), true, MOST_DEPTH) ||
        place.counts != 1 || place.scans != 1 || !is_repeatable(place.keep, &(int){MOST_VALUES}))
        return false;
    const Op *step = operand(loop->regions[0]->last, place.count->index)->op;
    const Op *sum = step && step->code == OP_ADD && operand(step, 0) == place.count
                        ? operand(step, 1)->op
                        : NULL;
    return sum && sum->code == OP_REDUCE && sum->combiner == OP_ADD &&
           counts_kept(operand(sum, 0), place.keep);
}

/* The branch that ends a loop over a range, and alone stores, reads the count and adds 1 to it. */
static Op *keeping_branch(Context *context, Op *loop) {
    if (loop->code != OP_FOR || loop->counters.items[0].span || loop->results.count != 1 ||
        !is_number(operand(loop->regions[0]->last, 0), 1))
        return NULL;
    const Region *body = loop->regions[0];
    const Value *count = body->arguments.items[1];
    Op *branch = operand(body->last, 1)->op;
    if (!branch || branch->code != OP_IF || branch->next != body->last ||
        branch->results.count != 1 || count->type != TYPE_I64 || !is_scalar(count))
        return NULL;
    const Op *step = operand(branch->regions[0]->last, 0)->op, *skip = branch->regions[1]->first;
    if (!step || step->code != OP_ADD || operand(step, 0) != count ||
        !is_number(operand(step, 1), 1) || skip->code != OP_YIELD || operand(skip, 0) != count)
        return NULL;
    EACH_OP(op, body) {
        bool kept = op->parent == branch->regions[0];
        if (op != branch &&
            (op->regions[0] || op->code == OP_ATOMIC || opcode_has(op->code, HAS_EFFECT)))
            return NULL;
        if (op->code == OP_STORE && (!kept || !op->tensor->rank || index_operand(op, 0) != count))
            return NULL;
        for (int i = 0; i < op->operands.count; i++)
            if (operand(op, i) == count && !kept && op != skip)
                return NULL;
    }
    Dependents dependents = find_dependents(context, loop, 0);
    return is_dependent(&dependents, operand(branch, 0)) && can_widen(&dependents) ? branch : NULL;
}

static Op *find_keeping_branch(Context *context, const Op *program) {
    Op *branch = NULL;
    for (Op *op = program->regions[0]->first; op && !branch; op = op->next)
        branch = keeping_branch(context, op);
    return branch;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    const Op *branch = scheduler->target->gpu && program->binding == BIND_NONE
                           ? find_keeping_branch(context, program)
                           : NULL;
    if (!branch || !writes_are_final(scheduler, program))
        return false;
    offered[0] = (Alternative){
        "with the elements that it keeps counted by a scan",
        .guard = formula_of(context, FORMULA_LESS, formula_number(context, SHORT_LOOP),
                            count_formula(&scheduler->typical, branch->parent->owner, 0))};
    offered[1] = (Alternative){.description = "with them counted one by one"};
    return true;
}

/* While the loop is widened, the place is made of the condition alone, and so becomes a tile. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Op *branch = find_keeping_branch(builder->context, program), *loop = branch->parent->owner;
    Region *body = loop->regions[0];
    Value *count = body->arguments.items[1];
    stand_before(builder, branch);
    Value *kept = build_convert(builder, operand(branch, 0), TYPE_I64);
    Value *place = build_binary(builder, OP_ADD, kept, kept);
    replace_uses(branch->regions[0], count, place);
    branch->results.count = 0;
    branch->regions[0]->last->operands.count = branch->regions[1]->last->operands.count = 0;
    body->last->operands.items[1] = count;
    Dependents dependents = find_dependents(builder->context, loop, 0);
    widen_loop(builder->function, &dependents, NULL);
    stand_before(builder, place->op);
    place->op->operands.items[0] = build_binary(builder, OP_ADD, count, build_integer(builder, -1));
    place->op->operands.items[1] = build_scan(builder, OP_ADD, kept);
    body->last->operands.items[1] =
        build_binary(builder, OP_ADD, count, build_reduce(builder, OP_ADD, kept, 1, NULL));
}

const Rewrite scan_counts = {.name = "scan-counts",
                             .for_speed = true,
                             .only_if_likely = true,
                             .offer = offer,
                             .apply = apply};
