/* A backward pass multiplies what it has computed from other products. A matrix unit takes such a
 * factor straight from registers only on its left, and only if it keeps the rows of the product
 * that it came from. So this transposes the products for which that would fail. It also starts
 * first the products that wait for no other, so that one runs while the threads work on the result
 * of the one before. */
#include "prep/rewrite.h"
#include "schedule/rewrites.h"
#include "target/gpu.h"

enum { MOST_PRODUCTS = 32 };

/* The matrix products that stand directly in one region. */
typedef struct {
    Region *region;
    Op *products[MOST_PRODUCTS];
    int count;
    uint32_t *sources; /* by Value.id: the bit set of the products that it is computed from */
    uint32_t slow;     /* those that a math function waits for */
} Chain;

static bool is_pure(const Op *op) {
    return !op->regions[0] && !opcode_has(op->code, WRITES_MEMORY | HAS_EFFECT);
}

static Chain find_chain(Region *region, uint32_t *sources) {
    Chain chain = {region, .sources = sources};
    for (Op *op = region->first; op && chain.count < MOST_PRODUCTS; op = op->next) {
        uint32_t from = 0;
        for (int i = 0; i < op->operands.count; i++)
            if (home_region(operand(op, i)) == region)
                from |= sources[operand(op, i)->id];
        if (opcode_has(op->code, PRELUDE))
            chain.slow |= from;
        if (is_matrix_product(op) && element_bytes(operand(op, 0)->type) == 2) {
            from = UINT32_C(1) << chain.count;
            chain.products[chain.count++] = op;
        }
        for (int i = 0; i < op->results.count; i++)
            sources[op->results.items[i]->id] = from;
    }
    return chain;
}

static uint32_t sources_of(const Chain *chain, const Value *value) {
    return home_region(value) == chain->region ? chain->sources[value->id] : 0;
}

static uint32_t factor_sources(const Chain *chain, const Op *mma) {
    return sources_of(chain, operand(mma, 0)) | sources_of(chain, operand(mma, 1));
}

static bool has_computed_right(const Chain *chain, const Op *mma) {
    return sources_of(chain, operand(mma, 1)) && !sources_of(chain, operand(mma, 0));
}

/* Whether more of the later products contract its rows than its columns. */
static bool has_rows_contracted(const Chain *chain, int index) {
    const Op *source = chain->products[index];
    const Shape *shape = &result_of(source)->shape;
    int votes = 0;
    for (int i = index + 1; i < chain->count; i++) {
        const Shape *left = &operand(chain->products[i], 0)->shape;
        const Span *depth = left->axes[left->rank - 1].span;
        if (!depth || !(factor_sources(chain, chain->products[i]) >> index & 1))
            continue;
        for (int axis = 0; axis < shape->rank; axis++)
            if (shape->axes[axis].span == depth)
                votes += (axis_role(source, axis) == ROLE_ROW) -
                         (axis_role(source, axis) == ROLE_COLUMN);
    }
    return votes > 0;
}

static bool wants_swap(const Chain *chain, int index) {
    const Op *mma = chain->products[index];
    if (__builtin_popcount(long_axes(result_of(mma))) != 2)
        return false;
    return factor_sources(chain, mma) ? has_computed_right(chain, mma)
                                      : has_rows_contracted(chain, index);
}

/* Those that wait for no other, if there are others. */
static uint32_t leading_products(const Chain *chain) {
    uint32_t leading = 0;
    bool follows = false;
    for (int i = 0; i < chain->count; i++) {
        const Op *mma = chain->products[i];
        follows |= factor_sources(chain, mma) != 0;
        leading |= (uint32_t) !(factor_sources(chain, mma) | sources_of(chain, operand(mma, 2)))
                   << i;
    }
    return follows ? leading : 0;
}

/* Moves an operation, and those of its region that it needs, ahead of `*rest`. */
static void move_ahead(Builder *builder, bool *moved, Op *op, Op **rest) {
    if (moved[op->id])
        return;
    moved[op->id] = true;
    for (int i = 0; i < op->operands.count; i++)
        if (operand(op, i)->op && operand(op, i)->op->parent == op->parent)
            move_ahead(builder, moved, operand(op, i)->op, rest);
    if (op == *rest) {
        *rest = op->next;
        return;
    }
    stand_before(builder, *rest);
    remove_op(op);
    insert_op(builder, op);
}

/* A product that starts from a loaded bias would have to wait for the load. Returns the product. */
static Op *add_bias_afterwards(Builder *builder, Op *mma) {
    Value *bias = operand(mma, 2), *sum = result_of(mma);
    if (!defined_by(bias, OP_VIEW) || is_number(bias, 0) || long_axes(bias) == long_axes(sum))
        return mma;
    stand_before(builder, mma);
    Value *zeros = build_broadcast(builder, build_constant(builder, sum->type, 0), &sum->shape);
    Value *product = build_value(builder, OP_MMA, sum->type, &sum->shape, 3,
                                 (Value *[]){operand(mma, 0), operand(mma, 1), zeros});
    mma->code = OP_ADD;
    mma->operands.count = 2;
    mma->operands.items[0] = product;
    mma->operands.items[1] = bias;
    return product->op;
}

/* Reverses the first `count` axes; `axes` receives the view's. */
static Value *reversed(Builder *builder, Value *value, int count, int *axes) {
    Shape shape = value->shape;
    for (int axis = 0; axis < shape.rank; axis++) {
        axes[axis] = axis < count ? count - 1 - axis : axis;
        shape.axes[axes[axis]] = value->shape.axes[axis];
    }
    return build_view(builder, value, &shape, axes);
}

/* a @ b becomes (b.T @ a.T).T. */
static void transpose_product(Builder *builder, Op *mma) {
    int rank = result_of(mma)->shape.rank;
    Value *operands[3];
    stand_before(builder, mma);
    for (int i = 0; i < 3; i++)
        operands[i] = reversed(builder, operand(mma, i < 2 ? !i : i), rank, mma->axes);
    mma->code = OP_VIEW;
    mma->operands.count = 1;
    mma->operands.items[0] =
        build_value(builder, OP_MMA, operands[2]->type, &operands[2]->shape, 3, operands);
}

/* Math functions follow, ahead of the work that waits for the other products. Only within the part
 * of the region before its first effect. */
static void start_early(Builder *builder, const Chain *chain, uint32_t leading) {
    bool *moved = NEW_ARRAY(builder->context, bool, builder->function->op_count);
    Op *rest = chain->region->first;
    int last = -1;
    LIST(Op *) functions = {0};
    for (Op *op = rest; op && is_pure(op); op = op->next) {
        last += last + 1 < chain->count && op == chain->products[last + 1];
        if (opcode_has(op->code, PRELUDE) && chain->sources[result_of(op)->id] & leading)
            PUSH(builder->context, functions, op);
    }
    for (int fast = 0; fast < 2; fast++)
        for (int i = 0; i <= last; i++)
            if (leading >> i & 1 && (int)(chain->slow >> i & 1) != fast)
                move_ahead(builder, moved, chain->products[i], &rest);
    for (int i = 0; i < functions.count; i++)
        move_ahead(builder, moved, functions.items[i], &rest);
}

static bool has_several(uint32_t set) {
    return set & (set - 1);
}

static void arrange_chain(Builder *builder, const Chain *chain) {
    uint32_t swapped = 0, leading = leading_products(chain);
    for (int i = 0; i < chain->count; i++)
        swapped |= (uint32_t)wants_swap(chain, i) << i;
    if (has_several(leading))
        start_early(builder, chain, leading);
    for (int i = 0; i < chain->count; i++) {
        Op *mma = chain->products[i];
        if (has_several(leading) && leading >> i & 1)
            mma = add_bias_afterwards(builder, mma);
        if (swapped >> i & 1)
            transpose_product(builder, mma);
    }
}

typedef LIST(Chain) Chains;

static void find_chains(Context *context, uint32_t *sources, Region *region, Chains *chains) {
    Chain chain = find_chain(region, sources);
    bool wanted = has_several(leading_products(&chain));
    for (int i = 0; i < chain.count; i++)
        wanted |= wants_swap(&chain, i);
    if (wanted)
        PUSH(context, *chains, chain);
    for (const Op *op = region->first; op; op = op->next)
        for (int side = 0; side < opcode_regions(op->code); side++)
            find_chains(context, sources, op->regions[side], chains);
}

static Chains chains_of(const Builder *builder, const Op *loop) {
    Chains chains = {0};
    uint32_t *sources = NEW_ARRAY(builder->context, uint32_t, builder->function->value_count);
    find_chains(builder->context, sources, loop->regions[0], &chains);
    return chains;
}

static bool offer(const Scheduler *scheduler, const Op *loop, Alternative offered[2]) {
    const Gpu *gpu = scheduler->target->gpu;
    offered[0] = (Alternative){.description = "with its products ordered to feed one another"};
    offered[1] = (Alternative){.description = "with them as they are written"};
    return gpu && gpu->units.count && !scheduler->options->precise &&
           chains_of(&scheduler->builder, loop).count;
}

static void apply(Scheduler *scheduler, Op *loop) {
    Chains chains = chains_of(&scheduler->builder, loop);
    for (int i = 0; i < chains.count; i++)
        arrange_chain(&scheduler->builder, &chains.items[i]);
}

const Rewrite chain_products = {.name = "chain-products", .offer = offer, .apply = apply};
