/* Fills the machine where a parallel loop has few programs and each runs long loops.
 *
 *     for n in parallel(tiles(N)):            for n, part in parallel(tiles(N), parts):
 *         acc = 0                                 acc = 0
 *         for m in tiles(M):           to         for m in tiles(the part's share of M): acc += ...
 *             acc += X[m, n].sum(0)               Partial[part, n] = acc
 *         Y[n] = acc                          for n in parallel(tiles(N)):
 *                                                 Y[n] = Partial[:, n].sum(0)
 *
 * Each loop that carries something gets a parallel loop of its own for its partial results, in
 * which the loops before it are replaced by combining theirs. A loop that stores runs last, in
 * parts too, each of which starts from the combination of those before it: that is a parallel scan.
 * A loop that only has atomics beside its sums, as a backward pass does, makes them in its parts.
 * Partial results are combined in a fixed order, and the number of parts depends only on the sizes.
 */
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/partials.h"
#include "schedule/splitter.h"

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Split split = {0};
    if (!find_split(scheduler, program, &split))
        return false;
    weigh_split(scheduler, program, &split, offered);
    return true;
}

static Value *add_part_counter(Builder *builder, Op *program, Value *parts) {
    stand_before(builder, program);
    Value *zero = build_integer(builder, 0);
    PUSH(builder->context, program->operands, zero);
    PUSH(builder->context, program->operands, parts);
    add_counter(builder, program, "part", 1, false, 0);
    Value *part = add_argument(builder, program->regions[0], TYPE_I64, NULL);
    part->name = "part";
    return part;
}

static void keep_to_share(Scheduler *scheduler, Op *loop, Value *part, Value *parts) {
    Builder *builder = &scheduler->builder;
    stand_before(builder, loop);
    Value *start = operand(loop, 0), *granule = build_integer(builder, granule_of(scheduler, loop));
    Value *count = build_binary(builder, OP_SUBTRACT, operand(loop, 1), start);
    count = build_binary(builder, OP_MAXIMUM, count, build_integer(builder, 0));
    Value *granules = build_binary(builder, OP_CEIL_DIVIDE, count, granule);
    Value *share = build_binary(builder, OP_MULTIPLY,
                                build_binary(builder, OP_CEIL_DIVIDE, granules, parts), granule);
    Value *first =
        build_binary(builder, OP_ADD, start, build_binary(builder, OP_MULTIPLY, part, share));
    /* It is never less, and so the analysis need not show that the product cannot wrap. */
    first = build_binary(builder, OP_MAXIMUM, first, start);
    loop->operands.items[0] = first;
    loop->operands.items[1] = build_binary(
        builder, OP_MINIMUM, build_binary(builder, OP_ADD, first, share), operand(loop, 1));
}

static void remove_writes(Region *region) {
    for (Op *op = region->first, *next; op; op = next) {
        next = walk_next(region, op);
        if (op->code == OP_STORE)
            remove_op(op);
    }
}

/* What follows the loop takes the combination of all its parts in place of its results. */
static void combine_after(Builder *builder, Op *loop, const Partials *partials, Value *parts) {
    stand_before(builder, loop->next);
    Op *rest = loop->next;
    Values combined = combine_partials(builder, loop, partials, parts);
    for (Op *op = rest; op; op = walk_next(loop->parent, op))
        for (int i = 0; i < op->operands.count; i++)
            if (operand(op, i)->op == loop)
                op->operands.items[i] = combined.items[operand(op, i)->index];
}

static Op **find_loops(Context *context, const Op *program, const Split *split) {
    Op **loops = NEW_ARRAY(context, Op *, split->loops.count);
    for (int i = 0; i < split->loops.count; i++)
        loops[i] = op_at(program, split->loops.items[i]);
    return loops;
}

/* A copy of the program that goes as far as one loop, and stores that loop's partial results. */
static void add_partial_loop(Scheduler *scheduler, Op *program, const Split *split, int number,
                             const Partials *partials, Value *parts) {
    Builder *builder = &scheduler->builder;
    stand_before(builder, program);
    Op *copy = copy_op(&(Copier){.builder = builder}, program);
    Op **loops = find_loops(builder->context, copy, split), *loop = loops[number];
    while (loop->next->next)
        remove_op(loop->next);
    remove_writes(copy->regions[0]);
    for (int i = 0; i < number; i++) {
        combine_after(builder, loops[i], &partials[i], parts);
        remove_op(loops[i]);
    }
    Value *part = add_part_counter(builder, copy, parts);
    keep_to_share(scheduler, loop, part, parts);
    store_partials(builder, loop, &partials[number], part);
}

static void run_in_first_part(Builder *builder, Op *op, Value *part) {
    stand_before(builder, op);
    Op *branch =
        build_branch(builder, build_binary(builder, OP_EQUAL, part, build_integer(builder, 0)));
    remove_op(op);
    stand_before(builder, branch->regions[0]->last);
    insert_op(builder, op);
}

/* A GPU's threads go along memory, and for the sums of rows that is best done across the parts. */
static bool keeps_parts_together(const Scheduler *scheduler, const Op *loop) {
    for (int i = 0; i < loop->results.count; i++) {
        const Shape *shape = &loop->results.items[i]->shape;
        for (int a = 0; a < shape->rank; a++) {
            const Span *span = shape->axes[a].span;
            if (!span && shape->axes[a].length > 1)
                return false;
            EACH_OP(op, loop->regions[0])
                if (span && (is_matrix_product(op) || (op->code == OP_LOAD && op->tensor->rank &&
                                                       runs_along_memory(scheduler, op, span))))
                    return false;
        }
    }
    return scheduler->target->gpu;
}

static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    Split split = {0};
    find_split(scheduler, program, &split);
    Workload workload = measure_efficient_tiles(scheduler, program);
    Value *parts = build_formula(builder, parts_formula(&workload, &split));
    parts->name = "parts";
    Op **loops = find_loops(builder->context, program, &split);
    Partials *partials = NEW_ARRAY(builder->context, Partials, split.loops.count);
    for (int i = 0; i < split.loops.count; i++) {
        stand_before(builder, program);
        partials[i] =
            make_partials(builder, loops[i], parts, keeps_parts_together(scheduler, loops[i]));
        if (loops[i]->results.count)
            add_partial_loop(scheduler, program, &split, i, partials, parts);
    }
    Value *part = split.stores_in_parts ? add_part_counter(builder, program, parts) : NULL;
    for (Op *op = program->regions[0]->first, *next, **loop = loops; op; op = next) {
        next = op->next;
        if (loop < loops + split.loops.count && op == *loop)
            loop++;
        else if (part && writes_memory(op))
            run_in_first_part(builder, op, part);
    }
    for (int i = 0; i < split.loops.count; i++) {
        Op *loop = loops[i];
        combine_after(builder, loop, &partials[i], parts);
        if (!runs_last(loop)) {
            remove_op(loop);
            continue;
        }
        stand_before(builder, loop);
        Values before = combine_partials(builder, loop, &partials[i], part);
        for (int k = 0; k < before.count; k++)
            loop->operands.items[2 + k] = before.items[k];
        keep_to_share(scheduler, loop, part, parts);
    }
}

const Rewrite split_loops = {
    .name = "split", .for_speed = true, .wants_sizes = true, .offer = offer, .apply = apply};
