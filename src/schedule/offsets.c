#include "schedule/offsets.h"

#include "base/integer.h"
#include "prep/rewrite.h"
#include "schedule/work.h"
#include "target/gpu.h"

enum { MOST_DEPTH = 6, LARGEST_MULTIPLE = 256 };

static void note_offsets(const Value *index, int64_t multiple, int depth, int64_t *multiples) {
    const Op *op = index->op;
    Bits bits = 0;
    if (!op || !depth || multiple < 2 || multiple > LARGEST_MULTIPLE)
        return;
    if (op->code == OP_DIMENSION)
        multiples[op->index] = larger(multiples[op->index], multiple);
    bool scales = op->operands.count == 2 && is_constant(operand(op, 1), &bits) && bits;
    if (op->code == OP_MULTIPLY && scales)
        note_offsets(operand(op, 0), multiple >> smaller(__builtin_ctzll(bits), 32), depth - 1,
                     multiples);
    else if (power_of_two_divisor(op))
        note_offsets(operand(op, 0), multiple * power_of_two_divisor(op), depth - 1, multiples);
    else if (op->code == OP_VIEW || op->code == OP_MULTIPLY || is_sum(op))
        for (int i = 0; i < op->operands.count; i++)
            note_offsets(operand(op, i), multiple, depth - 1, multiples);
}

int64_t *find_wanted_multiples(const Scheduler *scheduler, const Function *function) {
    int64_t *multiples =
        NEW_ARRAY(scheduler->builder.context, int64_t, function->signature->dimension_count + 1);
    EACH_OP(op, function->body) {
        if (!is_access(op) || !op->tensor->rank ||
            !(op->tensor->scratch || scheduler->facts->tensors[op->tensor->parameter].aligned))
            continue;
        const Value *index = index_along_memory(scheduler, op);
        if (!is_scalar(index))
            note_offsets(index, GPU_VECTOR_BYTES / element_bytes(op->tensor->type), MOST_DEPTH,
                         multiples);
    }
    return multiples;
}
