#include "grad/owners.h"

#include "base/text.h"
#include "grad/batches.h"
#include "grad/mover.h"
#include "grad/tape.h"

bool has_outer_bounds(const Nest *nest, Level level) {
    return !is_inside(level_start(level), nest->program) &&
           !is_inside(level_stop(level), nest->program);
}

void note_site(Mover *mover, const Op *op, const char *text) {
    Context *context = mover->builder.context;
    add_note(context, mover->notes, format_string(context, "line %d: %s", op->position.line, text));
}

const char *counter_names(const Nest *nest, Counters counters) {
    Text text = {.context = nest->context};
    for (; counters; counters &= counters - 1)
        text_print(&text, "%s%s", text.length ? ", " : "",
                   level_counter(level_at(nest, lowest(counters))).name);
    return text_string(&text);
}

/* Whether every element is named, once the counters that index it have run through. */
bool covers_tensor(const Nest *nest, const Op *site, Counters counters, Counters masked) {
    const Op *scratch = site->tensor->scratch;
    for (int axis = 0; axis < site->tensor->rank; axis++) {
        const Value *index = index_of(site, axis), *extent = operand(scratch, axis);
        const Value *source = behind_views(index, NULL);
        Counters bit = plain_counter(nest, index, false) & counters;
        Counters digits = bit ? 0 : digit_counters(nest, index, extent);
        if (digits && !(digits & ~counters)) {
            counters &= ~digits;
            continue;
        }
        counters &= ~bit;
        bool whole =
            bit ? bit & masked || (is_number(level_start(level_at(nest, bit)), 0) &&
                                   level_stop(level_at(nest, bit)) == extent)
            : defined_by(source, OP_IOTA)
                ? !source->shape.axes[0].span && is_number(extent, source->shape.axes[0].length)
                : is_number(index, 0) && is_number(extent, 1);
        if (!whole)
            return false;
    }
    int axes = 0;
    for (int axis = 0; axis < site->tensor->rank; axis++)
        axes += long_axes(index_of(site, axis)) && !is_number(index_of(site, axis), 0);
    return !counters && nest->program->parent == scratch->parent &&
           axes == __builtin_popcount(long_axes(&(Value){.shape = *accessed_shape(site)}));
}

/* Stores the value if it is the first to reach the tensor, and all of it; else adds it. */
void add_to_tensor(Mover *mover, Builder *builder, Tensor *tensor, Value *value,
                   Value *const *indexes, bool covers) {
    if (covers && !table_get(&mover->touched, &tensor->id, sizeof tensor->id))
        tensor->written_first = true;
    else
        value = build_binary(builder, OP_ADD, build_load(builder, tensor, &value->shape, indexes),
                             value);
    table_put(builder->context, &mover->touched, &tensor->id, sizeof tensor->id, tensor);
    build_write(builder, OP_STORE, tensor, value, indexes);
}

/* The sites all add to one tensor. */
static bool programs_keep_apart(const Nest *nest, const Ops *sites) {
    const Op *first = sites->items[0];
    uint32_t agreed = 0;
    for (int axis = 0; axis < first->tensor->rank; axis++) {
        Counters counter = plain_counter(nest, index_of(first, axis), true);
        bool same = true;
        for (int i = 1; i < sites->count; i++) {
            const Value *index = index_of(sites->items[i], axis);
            same &= behind_views(index, NULL) == behind_views(index_of(first, axis), NULL) ||
                    (counter && counter == plain_counter(nest, index, true));
        }
        agreed |= (uint32_t)same << axis;
    }
    Counters programs = counters_around(nest, nest->program->regions[0]);
    for (int i = 0; i < nest->program->counters.count; i++) {
        Level level = {nest->program, i};
        if (is_number(level_start(level), 0) && is_number(level_stop(level), 1))
            programs &= ~counter_bit(nest, level);
    }
    for (int i = 0; i < sites->count; i++)
        if (programs & ~determined_by(nest, sites->items[i], agreed, 0).counters ||
            !determined_by(nest, sites->items[i], UINT32_MAX, ~(Counters)0).all_axes)
            return false;
    return true;
}

static bool always_runs(const Nest *nest, const Op *op) {
    for (op = op->parent->owner; op != nest->program; op = op->parent->owner)
        if (op->code != OP_FOR || may_break(op))
            return false;
    return true;
}

static bool covers_in_place(const Nest *nest, const Op *site) {
    return always_runs(nest, site) &&
           covers_tensor(nest, site, counters_around(nest, site->parent), 0);
}

/* Whether the program may go on to load or store the tensor after the site. */
static bool is_used_later(const Nest *nest, const Op *site) {
    const Op *from = site;
    for (const Op *op = site; op != nest->program; op = op->parent->owner)
        from = op->code == OP_FOR ? op : from;
    for (const Op *op = from; op; op = next_within(nest->program, op))
        if ((op->code == OP_LOAD || op->code == OP_STORE) && op->tensor == site->tensor)
            return true;
    return false;
}

static void add_in_place(Mover *mover, Ops *sites) {
    const Nest *nest = mover->nest;
    /* A site that covers the tensor needs no zeros if it goes first, as after a single gather. */
    Op *first = sites->items[0];
    if (sites->count == 2 && first->parent->owner == nest->program && !is_used_later(nest, first) &&
        covers_in_place(nest, sites->items[1])) {
        Builder end = builder_before(&mover->builder, first->parent->last);
        remove_op(first);
        insert_op(&end, first);
        sites->items[0] = sites->items[1];
        sites->items[1] = first;
    }
    for (int i = 0; i < sites->count; i++) {
        Op *site = sites->items[i];
        Builder builder = builder_before(&mover->builder, site);
        bool alone = i + 1 == sites->count || site->parent->owner == nest->program ||
                     sites->items[i + 1]->parent->owner == nest->program;
        add_to_tensor(mover, &builder, site->tensor, operand(site, 0), site->operands.items + 1,
                      sites->count <= 2 && alone && covers_in_place(nest, site));
        note_site(mover, site,
                  format_string(builder.context, "each program adds to its own part of %s",
                                site->tensor->name));
        remove_op(site);
    }
}

bool can_recompute(const Nest *nest, const Value *value) {
    Dependence depends = dependence_of(nest, value);
    return !depends.changing && !depends.carried;
}

static bool can_save(const Nest *nest, const Value *value) {
    Counters around = counters_around(nest, home_region(value));
    for (; around; around &= around - 1)
        if (!has_outer_bounds(nest, level_at(nest, lowest(around))))
            return false;
    return true;
}

bool can_save_by_element(const Nest *nest, const Value *value) {
    Dependence depends = dependence_of(nest, value);
    Counters spans = 0, around = counters_around(nest, home_region(value));
    for (int axis = 0; axis < value->shape.rank; axis++) {
        const Span *span = value->shape.axes[axis].span;
        Counters bit = span ? counter_bit(nest, (Level){span->loop, span->counter}) : 0;
        if (span && (!bit || spans & bit))
            return false;
        spans |= bit;
    }
    for (Counters rest = around & ~spans; rest; rest &= rest - 1)
        if (level_counter(level_at(nest, lowest(rest))).span)
            return false;
    return can_save(nest, value) && !((depends.mixed | depends.summed) & around);
}

bool can_obtain(const Nest *nest, const Value *value) {
    return can_recompute(nest, value) || can_save(nest, value);
}

int axis_indexed_by(const Nest *nest, const Op *op, Counters counter) {
    for (int axis = 0; axis < op->tensor->rank; axis++)
        if (plain_counter(nest, index_of(op, axis), false) == counter)
            return axis;
    return -1;
}

static bool spans_once(const Shape *shape, const Span *span) {
    int count = 0;
    for (int axis = 0; axis < shape->rank; axis++)
        count += shape->axes[axis].span == span;
    return count == 1;
}

static bool bounds_allow_move(const Nest *nest, Site *site) {
    Dependence term = dependence_of(nest, operand(site->op, 0));
    for (Counters rest = counters_around(nest, site->op->parent); rest; rest &= rest - 1) {
        Counters bit = lowest(rest);
        Level level = level_at(nest, bit);
        if (has_outer_bounds(nest, level))
            continue;
        Counters needs = dependence_of(nest, level_start(level)).counters |
                         dependence_of(nest, level_stop(level)).counters;
        const Span *span = level_counter(level).span;
        if (!can_recompute(nest, level_start(level)) || !can_recompute(nest, level_stop(level)) ||
            bit & site->hosted || (bit & site->sequenced && needs & site->summed))
            return false;
        if (!(bit & site->owners))
            continue;
        if (axis_indexed_by(nest, site->op, bit) < 0 ||
            (span &&
             ((term.mixed | term.summed) & bit || !spans_once(accessed_shape(site->op), span))))
            return false;
        site->masked |= bit;
    }
    return true;
}

/* Returns why the site has to keep its atomics, or NULL. */
static const char *plan_site(const Nest *nest, Site *site) {
    Op *op = site->op;
    Counters around = counters_around(nest, op->parent), involved = 0;
    bool from_data = false, recomputed = true;
    for (int axis = 0; axis < op->tensor->rank; axis++) {
        Dependence depends = dependence_of(nest, index_of(op, axis));
        involved |= depends.counters;
        from_data |= depends.from_data;
        recomputed &= can_recompute(nest, index_of(op, axis));
    }
    site->owners = determined_by(nest, op, UINT32_MAX, 0).counters;
    site->sequenced = involved & ~site->owners;
    site->summed = around & ~involved;
    bool distinct = determined_by(nest, op, UINT32_MAX, around).all_axes;
    if (from_data && (site->sequenced || !distinct))
        return "its indexes come from data";
    if (!distinct)
        return "one access may name an element twice";
    /* With the taps of a convolution fixed, each pixel goes to a place of its own. */
    Counters taps = 0;
    for (Counters rest = site->sequenced; rest; rest &= rest - 1) {
        Level level = level_at(nest, lowest(rest));
        if (level.loop->code == OP_FOR && !level_counter(level).span &&
            has_outer_bounds(nest, level))
            taps |= lowest(rest);
    }
    if (taps != site->sequenced &&
        !(involved & ~determined_by(nest, op, UINT32_MAX, taps).counters)) {
        *site = (Site){op, taps, involved & ~taps, 0, site->summed, .masked = 0};
    }
    bool movable = recomputed && !is_used_later(nest, op) && can_obtain(nest, operand(op, 0)) &&
                   __builtin_popcountll(site->owners) <= MAX_RANK && bounds_allow_move(nest, site);
    for (const Op *outer = op->parent->owner; outer != nest->program; outer = outer->parent->owner)
        movable &= outer->code == OP_IF
                       ? can_obtain(nest, operand(outer, 0)) &&
                             !(dependence_of(nest, operand(outer, 0)).mixed & site->masked)
                       : !may_break(outer);
    return movable ? NULL : "its terms cannot be computed in another order";
}

/* The program becomes a loop, so this comes after all that looks at the nest. */
static void add_in_batches(Mover *mover, const Ops *sites) {
    bool *covers = NEW_ARRAY(mover->builder.context, bool, sites->count);
    for (int i = 0; i < sites->count; i++)
        covers[i] = covers_tensor(mover->nest, sites->items[i], 0, 0);
    Batches batches = make_batches(mover->builder, mover->nest->program);
    for (int i = 0; i < sites->count; i++) {
        Op *site = sites->items[i];
        Builder builder = builder_before(&mover->builder, mover->after);
        builder.position = site->position;
        Value *index, *total = sum_batches(&builder, &batches, site, &index);
        add_to_tensor(mover, &builder, site->tensor, total, &index, covers[i]);
        note_site(
            mover, site,
            format_string(builder.context,
                          "%s is summed for batches of programs, and then over those in order",
                          site->tensor->name));
    }
}

/* Whether only loops stand round the site, whose bounds and tile sizes the program has no say in.
 */
static bool has_plain_loops(const Nest *nest, const Op *site) {
    for (Counters rest = counters_around(nest, site->parent); rest; rest &= rest - 1) {
        Level level = level_at(nest, lowest(rest));
        const Span *span = level_counter(level).span;
        if (!has_outer_bounds(nest, level) || (span && span->size))
            return false;
    }
    return always_runs(nest, site) && can_recompute(nest, operand(site, 0));
}

static void keep_atomics(Mover *mover, Op *site, const char *reason) {
    Context *context = mover->builder.context;
    table_put(context, &mover->touched, &site->tensor->id, sizeof site->tensor->id, site->tensor);
    note_site(mover, site,
              format_string(context, "%s is added to by atomics, in no fixed order: %s",
                            site->tensor->name, reason));
}

static void settle_program(Mover *mover, Op *program) {
    Context *context = mover->builder.context;
    const Function *function = mover->builder.function;
    int tensors = function->tensors.count;
    Ops *by_tensor = NEW_ARRAY(context, Ops, tensors);
    bool any = false;
    for (Op *op = program->regions[0]->first; op; op = next_within(program, op)) {
        if (op->code == OP_ATOMIC)
            PUSH(context, by_tensor[op->tensor->id], op);
        if (op->code == OP_STORE || op->code == OP_LOAD)
            table_put(context, &mover->touched, &op->tensor->id, sizeof op->tensor->id, op->tensor);
        any |= op->code == OP_ATOMIC;
    }
    const Nest *nest = mover->nest =
        any ? study_nest(context, function, program, mover->saved) : NULL;
    mover->after = program->next;
    mover->tapes = (Table){0};
    LIST(Site) moving = {0};
    Ops batched = {0};
    bool *in_place = NEW_ARRAY(context, bool, tensors);
    for (int t = 0; t < tensors; t++) {
        in_place[t] = nest && by_tensor[t].count && programs_keep_apart(nest, &by_tensor[t]);
        for (int i = 0; !in_place[t] && i < by_tensor[t].count; i++) {
            Site site = {.op = by_tensor[t].items[i]};
            const char *obstacle = nest ? plan_site(nest, &site) : "it stands among too many loops";
            if (obstacle) {
                keep_atomics(mover, site.op, obstacle);
                continue;
            }
            /* Terms that depend on where the tiles are cut must see the same cuts in every nest. */
            Counters mixed = 0;
            for (int k = 0; k < site.op->operands.count; k++)
                mixed |= dependence_of(nest, operand(site.op, k)).mixed;
            mixed &= counters_around(nest, site.op->parent);
            if (!mixed && can_batch(site.op)) {
                PUSH(context, batched, site.op);
                continue;
            }
            if (site.hosted && !mixed && has_plain_loops(nest, site.op))
                site.gather = find_gather(function, nest, site.op, site.hosted, site.owners);
            for (; mixed; mixed &= mixed - 1)
                fix_tile_size(level_counter(level_at(nest, lowest(mixed))).span);
            PUSH(context, moving, site);
        }
    }
    move_sites(mover, moving.items, moving.count);
    for (int t = 0; t < tensors; t++)
        if (in_place[t])
            add_in_place(mover, &by_tensor[t]);
    if (batched.count)
        add_in_batches(mover, &batched);
}

void give_gradients_owners(Context *context, Function *function, Op *first, const bool *saved,
                           Strings *notes) {
    Mover mover = {
        .builder = {.context = context, .function = function}, .saved = saved, .notes = notes};
    Ops programs = {0};
    for (Op *op = first; op; op = walk_next(function->body, op))
        if (op->code == OP_PARALLEL)
            PUSH(context, programs, op);
    for (int i = 0; i < programs.count; i++)
        settle_program(&mover, programs.items[i]);
}
