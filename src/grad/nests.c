/* Writes a gradient's own nest: its programs, the loops that sum its terms, and those terms, which
 * are computed again or read from scratch. */
#include "base/text.h"
#include "grad/mover.h"
#include "grad/skipping.h"
#include "grad/tape.h"

static Value *obtain(Mover *mover, Value *value);

static Value *read_saved(Mover *mover, Value *value, bool by_element) {
    Builder *builder = &mover->builder;
    Tape *tape = table_get(&mover->tapes, &value->id, sizeof value->id);
    if (!tape) {
        tape = record_value(builder, mover->nest->program, value, by_element, NULL);
        table_put(builder->context, &mover->tapes, &value->id, sizeof value->id, tape);
        note_site(mover, value->op ? value->op : value->region->owner,
                  "a value from here is saved in scratch, for the loops that sum gradients");
    }
    Values places = {0};
    for (int i = 0; i < tape->levels.count; i++) {
        Level level = tape->levels.items[i];
        PUSH(builder->context, places, mapped_value(&mover->copier, level_value(level)));
        PUSH(builder->context, places, level_start(level));
    }
    Shape shape = mapped_shape(&mover->copier, &value->shape);
    return read_tape(builder, tape, &shape, places.items);
}

/* What a bias sums is not saved again if it has been saved rounded, for a product. */
static Value *saved_rounding(const Mover *mover, const Value *value) {
    const Op *sum = operand(mover->site, 0)->op;
    if (!sum || sum->code != OP_REDUCE || operand(sum, 0) != value)
        return NULL;
    for (const Op *op = value->op; op; op = op->next)
        if (op->code == OP_CONVERT && operand(op, 0) == value &&
            is_narrow_float(result_of(op)->type) && !is_byte_float(result_of(op)->type) &&
            table_get(&mover->tapes, &result_of(op)->id, sizeof value->id))
            return result_of(op);
    return NULL;
}

static void recompute(Mover *mover, const Op *op) {
    for (const Op *inner = op; inner; inner = next_within(op, inner))
        for (int i = 0; i < inner->operands.count; i++)
            if (!is_inside(operand(inner, i), op))
                obtain(mover, operand(inner, i));
    /* The copy of a loop leaves its effects with the original. */
    Op *copy = copy_op(&mover->copier, op);
    for (Op *inner = copy, *next; inner; inner = next) {
        next = next_within(copy, inner);
        if (opcode_has(inner->code, WRITES_MEMORY | HAS_EFFECT))
            remove_op(inner);
    }
}

static bool all_obtainable(const Nest *nest, const Op *op) {
    for (const Op *inner = op; inner; inner = next_within(op, inner))
        for (int i = 0; i < inner->operands.count; i++)
            if (!is_inside(operand(inner, i), op) && !can_obtain(nest, operand(inner, i)))
                return false;
    return true;
}

/* The value, in the nest that is being written. */
static Value *obtain(Mover *mover, Value *value) {
    const Nest *nest = mover->nest;
    Value *copy = mapped_value(&mover->copier, value);
    if (copy != value || !is_inside(value, nest->program))
        return copy;
    Dependence depends = dependence_of(nest, value);
    bool costly =
        depends.takes_loop || (depends.takes_fold && home_region(value) != mover->site->parent);
    bool by_element = can_save_by_element(nest, value);
    if (!defined_by(value, OP_VIEW) && (!can_recompute(nest, value) || (costly && by_element))) {
        Value *rounded = saved_rounding(mover, value);
        map_value(&mover->copier, value,
                  build_convert(&mover->builder,
                                read_saved(mover, rounded ? rounded : value, by_element),
                                value->type));
    } else {
        REQUIRE(nest->context, value->op && all_obtainable(nest, value->op));
        recompute(mover, value->op);
    }
    return mapped_value(&mover->copier, value);
}

typedef struct {
    Level original, copy;
} Moved;
typedef LIST(Moved) MovedLevels;

static void map_level(Mover *mover, MovedLevels *moved, Level original, Level copy) {
    map_value(&mover->copier, level_value(original), level_value(copy));
    if (level_counter(original).span)
        map_span(&mover->copier, level_counter(original).span, level_counter(copy).span);
    PUSH(mover->builder.context, *moved, ((Moved){original, copy}));
}

/* The index after the last that a counter has in the present program of the new nest. */
static Value *end_of_owner(Mover *mover, Level level) {
    Shape axis = mapped_shape(
        &mover->copier, &(Shape){1, {{level_counter(level).span, !level_counter(level).span}}});
    return build_binary(&mover->builder, OP_ADD, mapped_value(&mover->copier, level_value(level)),
                        build_axis_length(&mover->builder, axis.axes[0]));
}

static Value *obtain_for(void *mover, Value *value) {
    return obtain(mover, value);
}

/* The terms are masked in any case. A loop whose cuts matter must keep them. */
static void skip_masked(Mover *mover, Skipping *skipping, Counters masked) {
    const Span *span = level_counter(skipping->outer).span;
    for (; span && !span->size && masked; masked &= masked - 1) {
        Level inner = level_at(mover->nest, lowest(masked));
        if (!level_counter(inner).span || mover->skipping & lowest(masked) ||
            !can_skip(skipping, inner))
            continue;
        skip_unreached(skipping, inner, mapped_value(&mover->copier, level_value(inner)),
                       end_of_owner(mover, inner));
        mover->skipping |= lowest(masked);
    }
}

static void open_loops(Mover *mover, MovedLevels *moved, Counters counters, Counters masked,
                       Ops *opened) {
    for (; counters; counters &= counters - 1) {
        Level level = level_at(mover->nest, lowest(counters));
        Skipping bounds = {mover->nest,
                           &mover->builder,
                           level,
                           counters,
                           obtain_for,
                           mover,
                           .start = obtain(mover, level_start(level))};
        bounds.stop = obtain(mover, level_stop(level));
        skip_masked(mover, &bounds, masked);
        Op *loop = open_for(&mover->builder, bounds.start, bounds.stop, level_counter(level));
        map_level(mover, moved, level, (Level){loop, 0});
        if (opened)
            PUSH(mover->builder.context, *opened, loop);
    }
}

/* The programs go in the order of the tensor's axes. */
static void open_programs(Mover *mover, MovedLevels *moved, const Site *site) {
    const Nest *nest = mover->nest;
    Builder *builder = &mover->builder;
    if (!site->owners) {
        ensure_program(builder);
        return;
    }
    Value *zero = build_integer(builder, 0);
    Op *loop = open_parallel(builder);
    Counters left = site->owners;
    for (int axis = 0; axis < site->op->tensor->rank; axis++) {
        Counters here =
            left & dependence_of(nest, behind_views(index_of(site->op, axis), NULL)).counters;
        for (left &= ~here; here; here &= here - 1) {
            Level level = level_at(nest, lowest(here));
            Value *start = level_start(level), *stop = level_stop(level);
            if (lowest(here) & site->masked) {
                start = zero;
                stop = operand(site->op->tensor->scratch,
                               axis_indexed_by(nest, site->op, lowest(here)));
            }
            map_level(mover, moved, level,
                      add_parallel_counter(builder, loop, start, stop, level_counter(level)));
        }
    }
}

static void open_branch(Mover *mover, Value *condition, Ops *opened) {
    Op *branch = build_branch(&mover->builder, condition);
    stand_before(&mover->builder, branch->regions[0]->last);
    PUSH(mover->builder.context, *opened, branch);
}

/* Keeps what stood round the site: its branches, and the bounds of the masked counters. */
static void open_conditions(Mover *mover, const Site *site, const Region *region, Ops *opened) {
    Builder *builder = &mover->builder;
    Op *owner = region->owner;
    if (owner == mover->nest->program)
        return;
    open_conditions(mover, site, owner->parent, opened);
    if (owner->code == OP_IF) {
        Value *condition = obtain(mover, operand(owner, 0));
        open_branch(mover,
                    region == owner->regions[0] ? condition
                                                : build_unary(builder, OP_NOT, condition),
                    opened);
    } else if (counter_bit(mover->nest, (Level){owner, 0}) & site->masked & ~mover->skipping) {
        Level level = {owner, 0};
        Value *first = mapped_value(&mover->copier, level_value(level));
        Value *end = end_of_owner(mover, level);
        Value *started = build_binary(builder, OP_LESS, obtain(mover, level_start(level)), end);
        Value *going = build_binary(builder, OP_LESS, first, obtain(mover, level_stop(level)));
        open_branch(mover, build_binary(builder, OP_AND, started, going), opened);
    }
}

/* Zero where `inside`, whose one axis is a span, fails. A product's computed factor takes the
 * mask if it can, so that the product still adds straight onto its sum. */
static Value *mask_term(Builder *builder, Value *term, Value *inside) {
    int axes[MAX_RANK];
    const Op *mma =
        defined_by(term, OP_MMA) && is_number(operand(term->op, 2), 0) ? term->op : NULL;
    int axis = __builtin_ctz(span_axes(&term->shape, inside->shape.axes[0].span));
    for (int side = 0; mma && side < 2; side++) {
        Value *factor = operand(mma, side), *source = (Value *)behind_views(factor, axes);
        if (!factor_has_axis(mma, side, axis) || factor_has_axis(mma, !side, axis) ||
            axes[axis] == NO_AXIS || defined_by(source, OP_LOAD))
            continue;
        int places[MAX_RANK];
        source = build_select(builder, build_view(builder, inside, &source->shape, &axes[axis]),
                              source, build_constant(builder, source->type, 0));
        for (int a = 0; a < source->shape.rank; a++)
            places[a] = -1;
        for (int a = 0; a < factor->shape.rank; a++)
            if (axes[a] != NO_AXIS)
                places[axes[a]] = a;
        Value *operands[] = {operand(mma, 0), operand(mma, 1), operand(mma, 2)};
        operands[side] = build_view(builder, source, &factor->shape, places);
        return build_value(builder, OP_MMA, term->type, &term->shape, 3, operands);
    }
    return build_select(builder, build_view(builder, inside, &term->shape, &axis), term,
                        build_constant(builder, term->type, 0));
}

static Value *obtain_term(Mover *mover, const Site *site) {
    Builder *builder = &mover->builder;
    Value *term = obtain(mover, operand(site->op, 0));
    for (Counters rest = site->masked; rest; rest &= rest - 1) {
        Level level = level_at(mover->nest, lowest(rest));
        if (!level_counter(level).span)
            continue;
        Shape axis =
            mapped_shape(&mover->copier, &(Shape){1, {{.span = level_counter(level).span}}});
        Value *index =
            build_binary(builder, OP_ADD, mapped_value(&mover->copier, level_value(level)),
                         build_iota(builder, axis.axes[0]));
        Value *inside = build_binary(builder, OP_LESS, index, obtain(mover, level_stop(level)));
        if (!is_number(level_start(level), 0))
            inside = build_binary(
                builder, OP_AND, inside,
                build_binary(builder, OP_LESS_EQUAL, obtain(mover, level_start(level)), index));
        term = mask_term(builder, term, inside);
    }
    return term;
}

/* Threads a sum through the loops and branches that stand round its term. */
static Value *sum_through(Mover *mover, const Ops *opened, int depth, Value *sum, Value *term) {
    Builder *builder = &mover->builder;
    if (depth == opened->count)
        return build_binary(builder, OP_ADD, sum, term);
    Op *op = opened->items[depth];
    if (op->code == OP_IF)
        return add_branch_result(builder, op, sum_through(mover, opened, depth + 1, sum, term),
                                 sum);
    Value *argument = add_carried(builder, op, sum);
    set_carried(op, argument, sum_through(mover, opened, depth + 1, argument, term));
    return carried_result(op, argument);
}

/* Each program gathers what the taps scatter to its elements. */
static void write_gathering_nest(Mover *mover, const Site *site) {
    const Nest *nest = mover->nest;
    Builder *builder = &mover->builder;
    Op *op = site->op;
    Gathering gathering = {site->gather, builder, &mover->copier,
                           obtain_for,   mover,   .indexes = {0}};
    open_gathering(&gathering);
    Shape shape = mapped_shape(&mover->copier, accessed_shape(op));
    Value *zeros = build_zeros(builder, op->tensor->type, &shape);
    Builder end = *builder;
    MovedLevels moved = {0};
    Ops opened = {0};
    open_loops(mover, &moved, site->hosted, 0, &opened);
    Value *inside = map_sources(&gathering);
    open_loops(mover, &moved, site->summed, 0, &opened);
    Value *term = obtain(mover, operand(op, 0));
    if (inside)
        term = is_scalar(inside)
                   ? build_select(builder, inside, term, build_constant(builder, term->type, 0))
                   : mask_term(builder, term, inside);
    add_to_tensor(mover, &end, op->tensor, sum_through(mover, &opened, 0, zeros, term),
                  gathering.indexes, site->gather->covers);
    note_site(mover, op,
              format_string(nest->context,
                            "%s has a loop of its own, which gathers its terms in order over %s",
                            op->tensor->name, counter_names(nest, site->hosted | site->summed)));
}

/* The sites stand side by side, have the same plan, and add to different tensors. */
static void write_nest(Mover *mover, const Site *sites, int count) {
    const Nest *nest = mover->nest;
    Builder *builder = &mover->builder;
    const Site *plan = &sites[0];
    stand_before(builder, mover->after);
    builder->position = plan->op->position;
    mover->copier = (Copier){.builder = builder};
    mover->site = plan->op;
    mover->skipping = 0;
    if (plan->gather) {
        write_gathering_nest(mover, plan);
        return;
    }
    MovedLevels moved = {0};
    open_loops(mover, &moved, plan->hosted, 0, NULL);
    open_programs(mover, &moved, plan);
    open_loops(mover, &moved, plan->sequenced, 0, NULL);
    Values *indexes = NEW_ARRAY(nest->context, Values, count), zeros = {0};
    for (int i = 0; i < count; i++) {
        const Op *op = sites[i].op;
        for (int axis = 0; axis < op->tensor->rank; axis++)
            PUSH(nest->context, indexes[i], obtain(mover, index_of(op, axis)));
        Shape shape = mapped_shape(&mover->copier, accessed_shape(op));
        PUSH(nest->context, zeros, build_zeros(builder, op->tensor->type, &shape));
    }
    Builder end = *builder;
    Ops opened = {0};
    open_loops(mover, &moved, plan->summed, plan->masked, &opened);
    open_conditions(mover, plan, plan->op->parent, &opened);
    for (int i = 0; i < count; i++) {
        Op *op = sites[i].op;
        Value *sum = sum_through(mover, &opened, 0, zeros.items[i], obtain_term(mover, &sites[i]));
        add_to_tensor(mover, &end, op->tensor, sum, indexes[i].items,
                      !plan->hosted && !plan->sequenced &&
                          covers_tensor(nest, op, plan->owners, plan->masked));
        Counters serial = plan->hosted | plan->sequenced | plan->summed;
        note_site(mover, op,
                  format_string(nest->context,
                                "%s has a loop of its own, which computes its terms again%s%s",
                                op->tensor->name, serial ? " and sums them in order over " : "",
                                counter_names(nest, serial)));
    }
    for (int i = 0; i < moved.count; i++)
        if (level_counter(moved.items[i].copy).span)
            level_counter(moved.items[i].copy).span->size =
                level_counter(moved.items[i].original).span->size;
}

static bool can_share_nest(const Site *group, int count, const Site *site) {
    bool shares = group->op->parent == site->op->parent && group->hosted == site->hosted &&
                  group->owners == site->owners && group->sequenced == site->sequenced &&
                  group->masked == site->masked && !group->gather && !site->gather;
    for (int i = 0; i < count; i++)
        shares &= group[i].op->tensor != site->op->tensor;
    return shares;
}

/* Masked counters run over their tensor's axis, so tensors that share a nest must agree on it. */
static bool same_masked_extents(const Nest *nest, const Site *a, const Site *b) {
    for (Counters rest = a->masked; rest; rest &= rest - 1)
        if (operand(a->op->tensor->scratch, axis_indexed_by(nest, a->op, lowest(rest))) !=
            operand(b->op->tensor->scratch, axis_indexed_by(nest, b->op, lowest(rest))))
            return false;
    return true;
}

void move_sites(Mover *mover, Site *sites, int count) {
    for (int first = 0, size; first < count; first += size) {
        size = 1;
        for (int i = first + 1; i < count; i++) {
            Site site = sites[i];
            if (can_share_nest(&sites[first], size, &site) &&
                same_masked_extents(mover->nest, &sites[first], &site)) {
                sites[i] = sites[first + size];
                sites[first + size++] = site;
            }
        }
        write_nest(mover, &sites[first], size);
    }
    for (int i = 0; i < count; i++)
        remove_op(sites[i].op);
}
