/* Which products by wgmma are taken in parts. A part is some of the columns of 64 rows. Its sums
 * start at zero in registers of their own, and are then added to the whole, or go straight into
 * what the loop makes of them. So a large tile needs no second set of registers for all of it.
 * And which of the tiles that scale such a product are loaded an iteration ahead. */
#include "plan/group/planner.h"

#include "prep/rewrite.h"

enum { MOST_PART_COLUMNS = 128, MOST_SCALE_BITS = 3 /* of a thread's distinct elements */ };

/* Whether a value can be computed just after the mma, at the points of its result. */
static bool is_ready(const Planner *planner, const Op *mma, const Value *value, int depth) {
    enum { MOST_DEPTH = 8 };
    Analysis *analysis = planner->plan->analysis;
    const Op *op = value->op;
    if (!op || order_of(analysis, op) <= order_of(analysis, mma))
        return true;
    if (depth > MOST_DEPTH || is_scalar(value) || planner->group->tiles[value->id] ||
        (!opcode_has(op->code, ELEMENTWISE) && op->code != OP_VIEW))
        return false;
    for (int i = 0; i < op->operands.count; i++)
        if (!is_ready(planner, mma, operand(op, i), depth + 1))
            return false;
    return true;
}

/* The one thread loop that reads a tile, if all that it reads is in its threads' registers. */
static ThreadLoop *only_reader(const Planner *planner, const Tile *tile) {
    ThreadLoop *reader = NULL;
    for (int i = 0; i < planner->thread_loops.count; i++) {
        ThreadLoop *thread_loop = planner->thread_loops.items[i];
        for (int r = 0; r < thread_loop->reads.count; r++) {
            const TileRead *read = &thread_loop->reads.items[r];
            if (read->tile != tile)
                continue;
            for (int axis = 0; axis < read->axes.rank; axis++)
                if (read->axes.at[axis] != axis)
                    return NULL;
            if (reader)
                return NULL;
            reader = thread_loop;
        }
    }
    return reader && reader->buffers.count == 0 ? reader : NULL;
}

static bool same_registers(const ThreadLayout *a, const ThreadLayout *b) {
    for (int i = 0; i < a->registers.count; i++)
        if (a->registers.at[i].axis != b->registers.at[i].axis ||
            a->registers.at[i].bit != b->registers.at[i].bit)
            return false;
    return a->registers.count == b->registers.count;
}

/* As in `acc += (a @ b) * scale`: the result serves only for the next value of a carried tile. */
static void find_absorber(const Planner *planner, GroupMma *contraction) {
    const Op *mma = contraction->op, *yield = mma->parent->last;
    const Tile *tile = planner->group->tiles[result_of(mma)->id];
    ThreadLoop *reader = only_reader(planner, tile);
    if (!reader || reader->op != yield || mma->parent->owner->code != OP_FOR || tile->buffer ||
        !reader->defines->in_registers || !same_shape(&reader->shape, &result_of(mma)->shape) ||
        !same_registers(&reader->layout, &tile->layout))
        return;
    for (int i = 0; i < yield->operands.count; i++) {
        const Value *next = operand(yield, i);
        if (step_of(planner, yield)->moves[i] == reader && !planner->group->tiles[next->id] &&
            is_ready(planner, mma, next, 0)) {
            contraction->absorber = next;
            reader->absorbs = true;
        }
    }
}

int repeated_registers(const Plan *plan, const Op *load, const ThreadLayout *layout) {
    int repeats = 0;
    for (int i = 0; i < layout->registers.count; i++) {
        Digit digit = layout->registers.at[i];
        repeats |= (INT64_C(2) << digit.bit <= repeated_run(plan, load, digit.axis)) << i;
    }
    return repeats;
}

static bool can_load_ahead(const Planner *planner, const Op *load) {
    const Span *span = load->parent->owner->counters.items[0].span;
    const Tile *tile = planner->group->tiles[result_of(load)->id];
    if (!tile || !tile->in_registers || tile->buffer || !is_steady_load(planner, result_of(load)) ||
        (span && span_axes(&result_of(load)->shape, span)))
        return false;
    for (int i = 0; i < load->operands.count; i++)
        if (!planner->group->foreseeable[operand(load, i)->id])
            return false;
    const ThreadLayout *layout = &step_of(planner, load)->thread_loop->layout;
    int repeats = repeated_registers(planner->plan, load, layout);
    return layout->registers.count - __builtin_popcount((unsigned)repeats) <= MOST_SCALE_BITS;
}

/* In a loop whose factors run ahead, and whose one product starts from zero. */
static void plan_scales(const Planner *planner, const GroupMma *contraction) {
    const Op *mma = contraction->op;
    const Factor *right = &contraction->factors[1];
    if (planner->contractions.count > 1 || !contraction->unit || !runs_to_end(mma->parent->owner) ||
        !is_number(operand(mma, 2), 0) || right->feed < FEED_COPY || right->place != mma)
        return;
    for (const Op *op = mma->parent->first; op; op = op->next)
        if (op->code == OP_LENGTH) /* the next iteration's is not at hand */
            return;
    for (const Op *op = mma->parent->first; op; op = op->next)
        if (op->code == OP_LOAD)
            step_of(planner, op)->loaded_ahead = can_load_ahead(planner, op);
}

void plan_parts(Planner *planner) {
    for (int i = 0; i < planner->contractions.count; i++) {
        GroupMma *contraction = planner->contractions.items[i];
        plan_scales(planner, contraction);
        if (!reads_shared(contraction))
            continue;
        int most = contraction->unit->most_terms;
        bool adds = !is_number(operand(contraction->op, 2), 0);
        bool promotes = most && (adds || contraction->depth > most);
        if (!adds && !promotes)
            find_absorber(planner, contraction);
        if (!promotes && !contraction->absorber)
            continue;
        contraction->promotes = promotes;
        contraction->part_columns = contraction->columns;
        const Factor *right = &contraction->factors[1];
        const Format *format = &right->buffer->format;
        int64_t granule =
            format->inner == right->depth ? 2 * contraction->unit->columns : format->width;
        if (contraction->columns > MOST_PART_COLUMNS && contraction->columns % (2 * granule) == 0)
            contraction->part_columns /= 2;
    }
}
