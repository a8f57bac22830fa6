#include "grad/batches.h"

/* Enough to fill a GPU, and few enough that the partial sums are small beside the rows. */
enum { MOST_BATCHES = 512, LEAST_ROWS = 8 };

bool can_batch(const Op *site) {
    const Op *program = site->parent->owner;
    if (program->code != OP_PARALLEL || program->counters.count != 1 || site->tensor->rank != 1)
        return false;
    Counter counter = program->counters.items[0];
    const Value *index = operand(site, 1);
    return counter.step == 1 && !(counter.span && counter.span->size) &&
           defined_by(index, OP_IOTA) && index->shape.axes[0].length > 1;
}

Batches make_batches(Builder builder, Op *program) {
    stand_before(&builder, program);
    Value *start = operand(program, 0), *stop = operand(program, 1);
    Value *rows = build_trips(&builder, start, stop, 1);
    Value *share =
        build_binary(&builder, OP_CEIL_DIVIDE, rows, build_integer(&builder, MOST_BATCHES));
    share = build_binary(&builder, OP_MAXIMUM, share, build_integer(&builder, LEAST_ROWS));
    Batches batches = {.rows = program,
                       .count = build_binary(&builder, OP_CEIL_DIVIDE, rows, share)};
    Value *zero = build_integer(&builder, 0);
    batches.programs = open_parallel(&builder);
    Value *batch = level_value(add_parallel_counter(&builder, batches.programs, zero, batches.count,
                                                    (Counter){1, NULL, "batch"}));
    Value *first =
        build_binary(&builder, OP_ADD, start, build_binary(&builder, OP_MULTIPLY, batch, share));
    /* It is never less, and so the analysis need not show that the product cannot wrap. */
    first = build_binary(&builder, OP_MAXIMUM, first, start);
    program->operands.items[0] = first;
    program->operands.items[1] =
        build_binary(&builder, OP_MINIMUM, build_binary(&builder, OP_ADD, first, share), stop);
    program->code = OP_FOR;
    PUSH(builder.context, program->regions[0]->last->operands,
         build_constant(&builder, TYPE_BOOL, 1));
    remove_op(program);
    insert_op(&builder, program);
    return batches;
}

static Tensor *store_partial_sums(Builder builder, const Batches *batches, Op *site) {
    Value *term = operand(site, 0);
    stand_before(&builder, batches->programs);
    Value *extents[] = {batches->count, build_integer(&builder, term->shape.axes[0].length)};
    Tensor *partials = build_scratch(&builder, "partials", term->type, 2, extents);
    partials->written_first = true;
    stand_before(&builder, batches->rows);
    Value *sum =
        add_carried(&builder, batches->rows, build_zeros(&builder, term->type, &term->shape));
    stand_before(&builder, site);
    set_carried(batches->rows, sum, build_binary(&builder, OP_ADD, sum, term));
    stand_before(&builder, batches->rows->next);
    Value *indexes[] = {level_value((Level){batches->programs, 0}),
                        build_iota(&builder, term->shape.axes[0])};
    build_write(&builder, OP_STORE, partials, carried_result(batches->rows, sum), indexes);
    remove_op(site);
    return partials;
}

static Value *span_indexes(Builder *builder, Level level) {
    return build_binary(builder, OP_ADD, level_value(level),
                        build_iota(builder, (Axis){.span = level_counter(level).span}));
}

Value *sum_batches(Builder *builder, const Batches *batches, Op *site, Value **index) {
    Tensor *partials = store_partial_sums(*builder, batches, site);
    Value *zero = build_integer(builder, 0);
    Op *loop = open_parallel(builder);
    *index = span_indexes(builder,
                          add_parallel_counter(builder, loop, zero, operand(partials->scratch, 1),
                                               (Counter){1, &(Span){0}, "(element)"}));
    Value *zeros = build_zeros(builder, partials->type, &(*index)->shape);
    Builder inside = *builder;
    Op *adding = open_for(&inside, zero, batches->count, (Counter){1, &(Span){0}, "(batch)"});
    Value *batch = span_indexes(&inside, (Level){adding, 0});
    Shape shape = {2, {batch->shape.axes[0], (*index)->shape.axes[0]}};
    Value *indexes[] = {build_view(&inside, batch, &shape, (int[]){0}),
                        build_view(&inside, *index, &shape, (int[]){1})};
    Value *term =
        build_reduction(&inside, OP_ADD, build_load(&inside, partials, &shape, indexes), 1);
    Value *sum = add_carried(builder, adding, zeros);
    set_carried(adding, sum, build_binary(&inside, OP_ADD, sum, term));
    return carried_result(adding, sum);
}
