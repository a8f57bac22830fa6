/* A loop over packed weights may carry a sum of another shape beside its product, such as that of
 * the activations' squares. A CPU decodes in registers only without it, so it gets its own loop. */
#include "ir/clone.h"
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "schedule/whole_tiles.h"

/* What a value is made from, as a bit set: the product's shape, or another that is carried. */
enum { FROM_PRODUCT = 1, FROM_OTHERS = 2 };

/* Of the loop's first product of codes, or NULL. */
static const Shape *product_shape(Context *context, const Function *function, const Op *loop) {
    bool *from_codes = NEW_ARRAY(context, bool, function->value_count);
    EACH_OP(op, loop->regions[0]) {
        bool codes = loads_codes(op) && result_of(op)->shape.rank > 1;
        for (int i = 0; i < op->operands.count; i++)
            codes |= from_codes[operand(op, i)->id];
        if (codes && op->code == OP_MMA)
            return &result_of(op)->shape;
        for (int i = 0; i < op->results.count; i++)
            from_codes[op->results.items[i]->id] = codes;
    }
    return NULL;
}

static unsigned source_of(const Value *carried, const Shape *product) {
    return same_shape(&carried->shape, product) ? FROM_PRODUCT : FROM_OTHERS;
}

/* The product's shape if the loop has both kinds of result, and neither needs the other. */
static const Shape *comes_apart(const Builder *builder, const Op *loop) {
    const Region *body = loop->regions[0];
    if (loop->code != OP_FOR || loop->results.count < 2 || !is_number(operand(body->last, 0), 1))
        return NULL;
    const Shape *product = product_shape(builder->context, builder->function, loop);
    if (!product)
        return NULL;
    unsigned *sources = NEW_ARRAY(builder->context, unsigned, builder->function->value_count);
    unsigned kinds = 0;
    for (int i = 0; i < loop->results.count; i++)
        kinds |= sources[body->arguments.items[1 + i]->id] =
            source_of(loop->results.items[i], product);
    EACH_OP(op, body) {
        if (op->regions[0] || opcode_has(op->code, WRITES_MEMORY) || op->code == OP_PRINT)
            return NULL;
        unsigned from =
            op->code == OP_MMA && same_shape(&result_of(op)->shape, product) ? FROM_PRODUCT : 0;
        for (int i = 0; i < op->operands.count; i++)
            from |= sources[operand(op, i)->id];
        if (op->results.count)
            sources[result_of(op)->id] = from;
    }
    for (int i = 0; i < loop->results.count; i++)
        if (sources[operand(body->last, 1 + i)->id] & ~source_of(loop->results.items[i], product))
            return NULL;
    return kinds == (FROM_PRODUCT | FROM_OTHERS) ? product : NULL;
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    offered[0] = (Alternative){.description = "with a loop of its own for its packed product"};
    offered[1] = (Alternative){.description = "with all its sums in one loop"};
    EACH_OP(op, program->regions[0])
        if (!scheduler->target->gpu && comes_apart(&scheduler->builder, op))
            return true;
    return false;
}

/* A copy gives the other results. Each loop then loses those that nothing reads. */
static void apply(Scheduler *scheduler, Op *program) {
    Builder *builder = &scheduler->builder;
    const Region *body = program->regions[0];
    for (Op *loop = body->first; loop; loop = walk_next(body, loop)) {
        const Shape *product = comes_apart(builder, loop);
        if (!product)
            continue;
        stand_before(builder, loop);
        Op *copy = copy_op(&(Copier){.builder = builder}, loop);
        for (int i = 0; i < loop->results.count; i++) {
            Value *result = loop->results.items[i];
            if (source_of(result, product) == FROM_PRODUCT)
                continue;
            loop->results.items[i] = copy->results.items[i];
            loop->results.items[i]->op = loop;
            copy->results.items[i] = result;
            result->op = copy;
        }
    }
}

const Rewrite separate_side_sums = {
    .name = "side-sums", .for_speed = true, .offer = offer, .apply = apply};
