/* Factors whose tiles lie one after another in memory, as a model's weights do once they are laid
 * out in panels. Such a tile needs no packing, and the next can be prefetched without knowing its
 * indexes. */
#include "plan/worker/candidate.h"

#include "base/integer.h"

#include <math.h>

enum {
    WIDEST_PANEL_BYTES = 512,
    /* Steps of K between two rounds of prefetches. The processor predicts the end of a short loop,
     * and that of a long one comes seldom; those between are slower than both. */
    FEW_STEPS = 16,
    MANY_STEPS = 256,
    LINES_IN_FLIGHT = 16, /* a round of more would wait for the first */
};

/* Whether a tile is a load of one unbroken stretch of a CPU's memory. */
static bool is_unbroken(const Candidate *candidate, const Value *tile) {
    if (!defined_by(tile, OP_LOAD) || candidate->plan->target->device != DEVICE_CPU)
        return false;
    int64_t elements = tile_elements(candidate->plan, &tile->shape), reach = 1, step;
    for (int a = 0; a < tile->shape.rank; a++) {
        if (!likely_memory_step(candidate->plan, tile->op, a, &step) || step < 0 || step > elements)
            return false;
        reach = saturating_sum(
            reach, saturating_product(step, larger(limit_of(candidate, &tile->shape, a) - 1, 0)));
    }
    return reach == elements;
}

bool lies_in_panels(const Candidate *candidate, const Value *tile, int inner) {
    int64_t row = limit_of(candidate, &tile->shape, inner) * element_bytes(tile->type);
    return row % CPU_LINE_BYTES == 0 && row <= WIDEST_PANEL_BYTES && is_unbroken(candidate, tile) &&
           access_class(candidate->plan, tile->op, inner) == ACCESS_CONTIGUOUS;
}

/* Without it the first block of rows, or the packing, waits for all of a tile, and memory is idle
 * while the other blocks run. */
Fetch plan_fetch(const Candidate *candidate, const Op *mma, const Contraction *plan, int side) {
    const Cpu *cpu = &candidate->plan->target->cpu;
    const Shape *outputs = &result_of(mma)->shape;
    const Value *tile = behind_views(operand(mma, side), NULL);
    Fetch fetch = {.load = tile->op};
    double size = element_bytes(tile->type), all = size, blocks = 1;
    double bytes = elements_of(candidate, &tile->shape) * size;
    for (int a = 0; a < tile->shape.rank; a++)
        all *= (double)count_along(candidate, tile->shape.axes[a]);
    for (int a = 0; a < outputs->rank; a++) {
        if (factor_has_axis(mma, side, a))
            continue;
        fetch.row_axes |= 1U << a;
        blocks *= ceil(typical_length(candidate, outputs, a) /
                       (double)(a == plan->row_axis ? plan->rows.size : 1));
    }
    if (blocks < 2 || all <= fmax(bytes, (double)cpu->level1_bytes) ||
        2 * bytes > (double)cpu->level2_bytes || !is_unbroken(candidate, tile))
        return (Fetch){0};
    double lines = MANY_STEPS * (double)plan->columns.size * size / CPU_LINE_BYTES / blocks;
    fetch.steps = larger((lines <= LINES_IN_FLIGHT ? MANY_STEPS : FEW_STEPS) / tap_count(mma), 1);
    return fetch;
}

double panel_cache_bytes(const Candidate *candidate, const Op *mma, const Contraction *plan) {
    double bytes = 0;
    for (int side = 0; side < 2 && plan->in_panels; side++) {
        const Value *tile = behind_views(operand(mma, side), NULL);
        int copies = tile->op == plan->in_panels ? 2 : !candidate->program->buffers[tile->id];
        bytes += copies * elements_of(candidate, &tile->shape) * element_bytes(tile->type);
    }
    return bytes;
}
