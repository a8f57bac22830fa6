/* Fusing a product into an add skips its rounding. That is harmless unless the same product is
 * also seen rounded: x * s - max(x * s) would then be far from 0 at a large maximum.
 *
 * The same product may be written twice, or computed again in another loop, so products are put in
 * classes by how they are made, whatever indexes they are loaded at. A class is fused only if all
 * its members that one launch runs are terms of one sum. A difference is never fused, as its other
 * side may be that product from another launch. A product with a power of two has no rounding to
 * skip. */
#include "base/table.h"
#include "prep/passes.h"

typedef struct {
    uint64_t *classes; /* by Value.id */
    const int *uses;   /* by Value.id */
    Op **users;        /* by Value.id: the last one */
    const Op **totals; /* by Value.id: the add that ends the sum of which the value is a term */
    Table sums;        /* by class: the total that all its members have, or else `scattered` */
    Op scattered;
} Products;

static uint64_t mix(uint64_t a, uint64_t b) {
    return hash_bytes((uint64_t[]){a, b}, 2 * sizeof a);
}

/* The operand of which an operation only moves, converts or picks elements; or NULL. */
static const Value *passed_on(const Op *op) {
    Bits bits;
    Opcode code = op->code;
    if (code == OP_SELECT && is_constant(operand(op, 1), &bits))
        return operand(op, 2);
    if (code == OP_SELECT && is_constant(operand(op, 2), &bits))
        return operand(op, 1);
    bool picks = code == OP_REDUCE && (op->combiner == OP_MAXIMUM || op->combiner == OP_MINIMUM);
    bool moves = code == OP_VIEW || code == OP_RESHAPE || code == OP_TAKE || code == OP_SORT;
    return picks || moves || code == OP_CONVERT ? operand(op, 0) : NULL;
}

static uint64_t classify(const Products *products, const Op *op) {
    const Value *source = passed_on(op);
    if (source)
        return products->classes[source->id];
    if (op->code == OP_LOAD)
        return mix(op->code, (uint64_t)op->tensor->id);
    uint64_t operands = op->code == OP_CONSTANT ? op->bits : (uint64_t)op->index;
    for (int i = 0; i < op->operands.count; i++)
        operands += mix(opcode_has(op->code, COMMUTES) ? 0 : (uint64_t)i,
                        products->classes[operand(op, i)->id]);
    return mix(op->code, operands);
}

static void survey(Products *products, const Region *body) {
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        for (int i = 0; i < op->operands.count; i++)
            products->users[operand(op, i)->id] = op;
        for (int i = 0; i < op->results.count; i++)
            products->classes[op->results.items[i]->id] = classify(products, op);
        /* What a loop carries is known by its place, and all counters are alike. */
        const Values *arguments = op->regions[0] ? &op->regions[0]->arguments : NULL;
        for (int i = op->counters.count; arguments && i < arguments->count; i++)
            products->classes[arguments->items[i]->id] = mix(op->code, (uint64_t)i);
    }
}

/* The add or subtract that alone uses a value, element for element; or NULL. */
static Op *sole_sum(const Products *products, const Value *value) {
    Op *user = products->users[value->id];
    return products->uses[value->id] == 1 && is_sum(user) && user->parent == value->op->parent &&
                   same_shape(&value->shape, &result_of(user)->shape)
               ? user
               : NULL;
}

static bool is_difference(const Op *sum) {
    Bits bits;
    bool negates = sum->code == OP_SUBTRACT;
    for (int i = 0; i < 2; i++) {
        if (is_constant(operand(sum, i), &bits))
            return false;
        negates |= defined_by(behind_views(operand(sum, i), NULL), OP_NEGATE);
    }
    return negates;
}

/* Whether they lie in different alternatives of a choice, of which a launch runs only one. */
static bool exclude_each_other(const Op *a, const Op *b) {
    for (const Region *side = a->parent; side->owner; side = side->owner->parent) {
        const Op *branch = side->owner;
        if (branch->code == OP_IF && defined_by(operand(branch, 0), OP_PICKED) &&
            region_within(b->parent, branch->regions[side == branch->regions[0]]))
            return true;
    }
    return false;
}

static void find_totals(Context *context, Products *products, const Region *region) {
    for (const Op *op = region->last; op; op = op->previous) {
        for (int i = 0; i < 2 && op->regions[i]; i++)
            find_totals(context, products, op->regions[i]);
        if ((op->code != OP_MULTIPLY && !is_sum(op)) || !is_float(result_of(op)->type))
            continue;
        int id = result_of(op)->id;
        const Op *sum = sole_sum(products, result_of(op));
        if (sum && !is_difference(sum)) {
            const Op *further = products->totals[result_of(sum)->id];
            products->totals[id] = further ? further : sum;
        }
        if (op->code != OP_MULTIPLY)
            continue;
        const uint64_t *class = &products->classes[id];
        const Op *total = products->totals[id];
        const Op *others = table_get(&products->sums, class, sizeof *class);
        bool together =
            total && (!others || others == total ||
                      (others != &products->scattered && exclude_each_other(total, others)));
        table_put(context, &products->sums, class, sizeof *class,
                  together ? result_of(total)->op : &products->scattered);
    }
}

static bool may_fuse(const Products *products, const Value *value) {
    if (!defined_by(value, OP_MULTIPLY) || !sole_sum(products, value))
        return false;
    const uint64_t *class = &products->classes[value->id];
    return is_power_of_two(operand(value->op, 1)) ||
           table_get(&products->sums, class, sizeof *class) != &products->scattered;
}

static bool fuse_sum(Rewriter *rewriter, Op *op) {
    Builder *builder = &rewriter->builder;
    if (!is_sum(op) || !is_float(result_of(op)->type) || !enclosing_program(op))
        return false;
    for (int side = 1; side >= 0; side--) {
        const Value *product = operand(op, side);
        if (!may_fuse(rewriter->state, product))
            continue;
        Value *a = operand(product->op, 0), *b = operand(product->op, 1), *c = operand(op, !side);
        if (op->code == OP_SUBTRACT && side)
            b = build_unary(builder, OP_NEGATE, b);
        else if (op->code == OP_SUBTRACT)
            c = build_unary(builder, OP_NEGATE, c);
        return replace_op(rewriter, op, build_multiply_add(builder, a, b, c));
    }
    return false;
}

void fuse_products(Prep *prep) {
    Context *context = prep->context;
    Function *function = prep->function;
    Products products = {.classes = NEW_ARRAY(context, uint64_t, function->value_count),
                         .uses = count_uses(context, function),
                         .users = NEW_ARRAY(context, Op *, function->value_count),
                         .totals = NEW_ARRAY(context, const Op *, function->value_count)};
    survey(&products, function->body);
    find_totals(context, &products, function->body);
    rewrite(context, function, fuse_sum, NULL, &products);
}
