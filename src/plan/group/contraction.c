/* Each mma: the unit that multiplies, the layout of the result, and how the factors get there. */
#include "plan/group/planner.h"

enum {
    INSTRUCTION_BYTES = 32, /* of the contracted axis, in one matrix instruction */
    MAX_MATRIX_DEPTH = 1024,
    MAX_ACCUMULATOR_BITS = 7,
    WARPGROUP_ROW_BITS = 6,
    WARPGROUP_THREAD_BITS = 7,
    UNROLLED_MULTIPLIES = 2048,
    MAX_TENSOR_MAPS = 8, /* that a launch can pass */
};

static int source_axis(const Factor *factor, int axis) {
    for (int a = 0; a < factor->axes.rank; a++)
        if (factor->axes.at[a] == axis)
            return a;
    return NO_AXIS;
}

Factor find_factor(const Op *mma, int side) {
    const Value *value = operand(mma, side);
    int depth = value->shape.rank - 1;
    Factor factor = {.source = value, .axes = identity_map(depth + 1), .depth = depth};
    while (defined_by(factor.source, OP_VIEW)) {
        const Op *view = factor.source->op;
        Factor inner = {.source = operand(view, 0), .axes.rank = operand(view, 0)->shape.rank};
        for (int a = 0; a < inner.axes.rank; a++)
            inner.axes.at[a] = view->axes[a] < 0 ? NO_AXIS : factor.axes.at[view->axes[a]];
        inner.depth = source_axis(&inner, depth);
        if (inner.depth == NO_AXIS)
            break;
        factor = inner;
    }
    for (int a = 0; a < factor.axes.rank; a++) {
        Axis axis = factor.source->shape.axes[a];
        if (a != factor.depth && !axis.span && axis.length == 1)
            factor.axes.at[a] = NO_AXIS;
    }
    return factor;
}

AxisRole axis_role(const Factor *factors, int axis) {
    bool left = source_axis(&factors[0], axis) != NO_AXIS;
    bool right = source_axis(&factors[1], axis) != NO_AXIS;
    return left == right ? ROLE_BATCH : left ? ROLE_ROW : ROLE_COLUMN;
}

static Product find_product(const Factor *factors, const Extents *extents) {
    Product product = {0};
    for (int axis = extents->rank - 1; axis >= 0; axis--) {
        AxisRole role = axis_role(factors, axis);
        Digits *digits = role == ROLE_ROW      ? &product.rows
                         : role == ROLE_COLUMN ? &product.columns
                                               : &product.batch;
        for (int bit = 0; bit < bits_for(extents->at[axis]); bit++)
            push_digit(digits, axis, bit);
    }
    return product;
}

static void pad_digits(Digits *digits, int count) {
    while (digits->count < count) {
        Digit last = digits->at[digits->count - 1];
        push_digit(digits, last.axis, last.bit + 1);
    }
}

/* Whether the first `count` digits are all on one axis. */
static bool on_one_axis(const Digits *digits, int count) {
    return digits->at[0].axis == digits->at[count - 1].axis;
}

static const char *why_not_matrix(const Planner *planner, const Contraction *contraction) {
    const Product *product = &contraction->product;
    ElementType type = operand(contraction->op, 0)->type, sum = result_of(contraction->op)->type;
    if (!planner->gpu->warp_matrix)
        return "the target has no tensor cores";
    if (!(is_half(type) && sum == TYPE_F32) &&
        !((type == TYPE_I8 || type == TYPE_U8) && sum == TYPE_I32))
        return "tensor cores multiply only f16, bf16, i8 and u8";
    if (planner->plan->options->precise && is_float(type))
        return "precise math adds the terms in index order";
    if (product->rows.count == 0 || product->columns.count == 0 || contraction->depth == 0)
        return "a factor is a vector";
    int64_t bits =
        larger(product->rows.count, 4) + larger(product->columns.count, 3) + product->batch.count;
    if (planner->scalar_only || contraction->depth > MAX_MATRIX_DEPTH ||
        bits > planner->thread_bits + MAX_ACCUMULATOR_BITS)
        return "its tiles are too large for registers and shared memory";
    return NULL;
}

static bool rows_in_order(const Factor *left, const Digits *rows) {
    for (int i = 1; i < rows->count; i++)
        if (source_axis(left, rows->at[i].axis) > source_axis(left, rows->at[i - 1].axis))
            return false;
    return true;
}

static const char *why_not_warpgroup(const Planner *planner, const Contraction *contraction) {
    const Product *product = &contraction->product;
    if (!planner->gpu->warpgroup_matrix)
        return "the target has no wgmma";
    if (planner->thread_bits < WARPGROUP_THREAD_BITS ||
        product->rows.count - WARPGROUP_ROW_BITS < planner->thread_bits - WARPGROUP_THREAD_BITS)
        return "wgmma needs 64 rows for each four warps";
    if (product->batch.count > 0 || !on_one_axis(&product->columns, product->columns.count) ||
        !rows_in_order(&contraction->factors[0], &product->rows))
        return "wgmma takes plain matrices";
    return NULL;
}

/* Whether a contraction's result is reduced or multiplied again, which goes best within a warp. */
static bool works_by_rows(const Planner *planner) {
    bool multiplied = false;
    EACH_OP(op, planner->body) {
        if (multiplied && (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE))
            return true;
        for (int i = 0; op->code == OP_MMA && multiplied && i < 2; i++)
            if (!planner->group->foreseeable[operand(op, i)->id])
                return true;
        multiplied |= op->code == OP_MMA;
    }
    return false;
}

static void choose_unit(const Planner *planner, Contraction *contraction) {
    contraction->reason = why_not_matrix(planner, contraction);
    if (contraction->reason)
        return;
    contraction->reason = why_not_warpgroup(planner, contraction);
    contraction->unit = contraction->reason ? UNIT_WARP : UNIT_WARPGROUP;
    contraction->product.by_rows |= contraction->unit == UNIT_WARPGROUP;
    pad_digits(&contraction->product.rows, 4);
    pad_digits(&contraction->product.columns, 3);
}

/* A factor is made once, before any loop that does not change it. */
static void place_factor(Planner *planner, Factor *factor, const Op *mma) {
    factor->place = mma;
    while (factor->place->parent != home_region(factor->source))
        factor->place = factor->place->parent->owner;
    factor->id = planner->group->factors.count;
    factor->feed = FEED_SWEEP;
    factor->sweep = add_sweep(planner, factor->place, &factor->source->shape);
    sweep_reads(planner, factor->sweep, factor->source);
    PUSH(planner->context, planner->group->factors, factor);
    PUSH(planner->context, step_of(planner, factor->place)->factors, factor);
}

/* The source's axis that is contiguous in its buffer: as in its tensor, if the unit can read that.
 */
static int buffer_inner(const Contraction *contraction, int side) {
    const Factor *factor = &contraction->factors[side];
    const Digits *outer = side ? &contraction->product.columns : &contraction->product.rows;
    int inner = factor->sweep->inner;
    int first = outer->count ? source_axis(factor, outer->at[0].axis) : NO_AXIS;
    if (contraction->unit == UNIT_SCALAR)
        return inner != NO_AXIS ? inner : side == 1 && first != NO_AXIS ? first : factor->depth;
    bool transposes = is_half(factor->source->type) &&
                      on_one_axis(outer, contraction->unit == UNIT_WARP ? 3 : outer->count);
    return transposes && inner == first ? inner : factor->depth;
}

static void lay_out_scalar_product(Planner *planner, Contraction *contraction, Sweep *sweep) {
    const Product *product = &contraction->product;
    const Factor *right = &contraction->factors[1];
    int64_t vector = smaller(4, CHUNK_BYTES / element_bytes(right->source->type));
    bool along_columns =
        product->columns.count > 0 &&
        right->axes.at[buffer_inner(contraction, 1)] == product->columns.at[0].axis;
    int most = planner->gpu->warp_size && planner->thread_bits <= 8 ? MAX_ACCUMULATOR_BITS
                                                                    : planner->register_bits;
    bool fits = padded_bits(&sweep->extents) <= planner->thread_bits + most;
    sweep->layout =
        scalar_product_layout(product, along_columns ? bits_for(vector) : 0, fits ? most : 4);
    contraction->step = planner->plan->options->precise || contraction->depth < vector ? 1 : vector;
    int64_t multiplies = contraction->step * register_count(&sweep->layout);
    contraction->unroll = (int)larger(1, smaller(16, UNROLLED_MULTIPLIES / multiplies));
}

static void plan_contraction(Planner *planner, const Op *op, bool by_rows) {
    Contraction *contraction = NEW(planner->context, Contraction);
    Sweep *sweep = step_of(planner, op)->sweep;
    *contraction = (Contraction){.op = op, .factors = {find_factor(op, 0), find_factor(op, 1)}};
    contraction->depth = axis_limit(planner->plan, operand(op, 0)->shape.axes[sweep->shape.rank]);
    contraction->product = find_product(contraction->factors, &sweep->extents);
    contraction->product.thread_bits = planner->thread_bits;
    contraction->product.by_rows = by_rows;
    choose_unit(planner, contraction);
    for (int side = 0; side < 2; side++)
        place_factor(planner, &contraction->factors[side], op);
    if (contraction->unit == UNIT_SCALAR) {
        lay_out_scalar_product(planner, contraction, sweep);
    } else {
        sweep->layout = matrix_product_layout(&contraction->product);
        contraction->step = INSTRUCTION_BYTES / element_bytes(operand(op, 0)->type);
    }
    sweep->laid_out = true;
    contraction->depth = round_up(contraction->depth, contraction->step);
    for (int side = 0; side < 2; side++)
        contraction->factors[side].sweep->extents.at[contraction->factors[side].depth] =
            contraction->depth;
    step_of(planner, op)->contraction = contraction;
    PUSH(planner->context, planner->contractions, contraction);
}

void plan_contractions(Planner *planner) {
    bool by_rows = works_by_rows(planner);
    EACH_OP(op, planner->body) {
        if (op->code == OP_MMA)
            plan_contraction(planner, op, by_rows);
    }
}

/* A left factor made of tiles that the threads already hold as the instruction wants them. */
static bool feed_from_registers(const Planner *planner, Contraction *contraction) {
    Factor *left = &contraction->factors[0];
    const Sweep *result = step_of(planner, contraction->op)->sweep;
    if (contraction->unit == UNIT_SCALAR || left->sweep->reads.count == 0)
        return false;
    int depth = result->shape.rank, pack_bits = bits_for(4 / element_bytes(left->source->type));
    Layout layout = {factor_threads(&result->layout, 0, depth, pack_bits),
                     result->layout.registers};
    for (int bit = 0; bit < bits_for(contraction->depth); bit++)
        if (bit < pack_bits || bit >= pack_bits + 2)
            push_digit(&layout.registers, depth, bit);
    layout = project_layout(&layout, &left->axes);
    for (int i = 0; i < left->sweep->reads.count; i++)
        if (!reads_in_place(&layout, &left->sweep->reads.items[i]))
            return false;
    left->sweep->layout = layout;
    left->sweep->op = contraction->op;
    left->feed = FEED_REGISTERS;
    return true;
}

/* A buffer reaches as far as any thread reads, so that no read of it needs a mask. */
static Extents buffer_extents(const Planner *planner, const Contraction *contraction, int side) {
    const Factor *factor = &contraction->factors[side];
    const Layout *layout = &step_of(planner, contraction->op)->sweep->layout;
    Extents extents = factor->sweep->extents;
    for (int a = 0; a < extents.rank; a++) {
        int axis = factor->axes.at[a];
        if (a == factor->depth || axis == NO_AXIS)
            continue;
        extents.at[a] = contraction->unit != UNIT_SCALAR && side == 0
                            ? block_length(layout, axis)
                            : layout_reach(layout, axis, extents.at[a]);
    }
    return extents;
}

static bool has_foreseeable_control(const Planner *planner, const Op *op) {
    for (const Region *region = op->parent; region != planner->body;
         region = region->owner->parent) {
        const Op *owner = region->owner;
        if (owner->code != OP_IF && !runs_to_end(owner))
            return false;
        for (int i = 0; i < (owner->code == OP_IF ? 1 : 2); i++)
            if (!planner->group->foreseeable[operand(owner, i)->id])
                return false;
    }
    return true;
}

static const char *why_not_copy(const Planner *planner, const Factor *factor, int inner) {
    if (!planner->gpu->async_copy)
        return "the target has no asynchronous copies";
    if (planner->scalar_only)
        return "its stages do not fit in shared memory";
    if (!defined_by(factor->source, OP_LOAD))
        return "it is computed";
    if (!is_steady_load(planner, factor->source))
        return "the program may write what it loads";
    if (!planner->group->foreseeable[factor->source->id])
        return "its indexes are not known ahead";
    const char *reason = why_not_chunks(planner->plan, factor->source->op);
    if (!reason && factor->sweep->inner != inner)
        return "the instruction wants another axis contiguous";
    return reason;
}

static void choose_feed(Planner *planner, Factor *factor, const Format *swizzled, bool bulk) {
    factor->reason = why_not_copy(planner, factor, swizzled->inner);
    if (factor->reason)
        return;
    if (bulk && planner->tensor_maps < MAX_TENSOR_MAPS) {
        factor->reason = has_foreseeable_control(planner, factor->place)
                             ? why_not_box(planner->plan, factor->source->op, swizzled,
                                           factor->depth, &factor->box)
                             : "the loops round it depend on tiles";
        if (!factor->reason) {
            factor->feed = FEED_BULK;
            planner->tensor_maps++;
            return;
        }
    }
    if (runs_to_end(factor->place->parent->owner) && planner->plan->options->stages != 1)
        factor->feed = FEED_COPY;
    else
        factor->reason = "there is no loop, or no stage, to run ahead in";
}

static void plan_feed(Planner *planner, Contraction *contraction, int side, bool bulk) {
    Factor *factor = &contraction->factors[side];
    Extents extents = buffer_extents(planner, contraction, side);
    int inner = buffer_inner(contraction, side), bytes = element_bytes(factor->source->type);
    Format format = swizzled_format(&extents, inner, bytes);
    choose_feed(planner, factor, &format, bulk);
    factor->fenced = contraction->unit == UNIT_WARPGROUP;
    if (factor->feed >= FEED_COPY) {
        Sweep *sweep = factor->sweep;
        int chunk = CHUNK_BYTES / bytes;
        sweep->extents.at[inner] = round_up(sweep->extents.at[inner], chunk);
        extents.at[inner] = round_up(extents.at[inner], chunk);
        sweep->layout =
            blocked_layout(&sweep->extents, inner, bits_for(chunk), planner->thread_bits,
                           bits_for(chunk) + (factor->feed == FEED_COPY ? 4 : 0));
    }
    if (contraction->unit == UNIT_SCALAR && factor->feed != FEED_BULK)
        format = padded_format(&extents, inner, bytes);
    const Op *first = factor->feed == FEED_BULK   ? planner->loop
                      : factor->feed == FEED_COPY ? factor->place->parent->owner
                                                  : factor->place;
    factor->buffer = add_buffer(planner, first, value_name(factor->source), factor->source->type,
                                format, "every thread of a contraction reads it");
    factor->buffer->line =
        factor->source->op ? factor->source->op->position.line : first->position.line;
    factor->buffer->needs_shared = contraction->unit != UNIT_SCALAR || factor->feed != FEED_SWEEP;
    keep_buffer(planner, factor->buffer, contraction->op);
}

/* Whether some factor is loaded anew in each iteration of a loop. */
static bool streams(const Planner *planner) {
    for (int i = 0; i < planner->group->factors.count; i++) {
        const Factor *factor = planner->group->factors.items[i];
        if (factor->place->parent != planner->body && is_steady_load(planner, factor->source))
            return true;
    }
    return false;
}

/* A product that is stored as it stands leaves through shared memory, in whole rows, while the
 * group goes on to its next program. */
static void plan_bulk_store(Planner *planner, const Op *op) {
    Step *step = step_of(planner, op);
    int inner = contiguous_axis(planner->plan, op), bytes = element_bytes(op->tensor->type);
    if (step->ordered || inner == NO_AXIS || bytes < 2 || step->sweep->layout.registers.count < 5 ||
        !layout_covers(&step->sweep->layout, &step->sweep->extents))
        return;
    Format format = swizzled_format(&step->sweep->extents, inner, bytes);
    if (why_not_box(planner->plan, op, &format, NO_AXIS, &step->box))
        return;
    step->buffer = add_buffer(planner, planner->loop, op->tensor->name, op->tensor->type, format,
                              "the copy engine stores it");
    step->buffer->line = op->position.line;
    step->buffer->needs_shared = true;
    planner->tensor_maps++;
    keep_buffer(planner, step->buffer, op);
}

void plan_feeds(Planner *planner) {
    bool bulk = planner->gpu->tensor_copy && streams(planner) &&
                planner->group->threads < planner->gpu->max_threads && !knob("NOBULK");
    bool warpgroups = false;
    for (int i = 0; i < planner->contractions.count; i++) {
        Contraction *contraction = planner->contractions.items[i];
        for (int side = feed_from_registers(planner, contraction); side < 2; side++)
            plan_feed(planner, contraction, side, bulk);
        warpgroups |= contraction->unit == UNIT_WARPGROUP;
    }
    for (const Op *op = planner->body->first; op; op = op->next)
        if (op->code == OP_STORE && warpgroups && planner->bulk_stores &&
            planner->tensor_maps > 0 && planner->tensor_maps < MAX_TENSOR_MAPS)
            plan_bulk_store(planner, op);
}
