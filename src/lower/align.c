/* Finds how each vector access of a kernel is aligned, by counting the low bits of its address that
 * are sure to be 0. Wrapping changes only high bits, so the count holds for any values. */
#include "lower/core.h"

#include "base/integer.h"
#include "plan/access.h"
#include "target/gpu.h"

enum { ALL_BITS = 64, VECTOR_BITS = 4, DEEPEST = 64 };
_Static_assert(1 << VECTOR_BITS == GPU_VECTOR_BYTES, "facts speak of the widest access");

typedef struct {
    Lowering *kernel;
    Table known; /* from a node, of the kernel or of the entry, to its count + 1 */
} Aligner;

static void remember(Aligner *aligner, const Node *node, int bits) {
    table_put(aligner->kernel->context, &aligner->known, (const void *)&node, sizeof node,
              (void *)(intptr_t)(bits + 1));
}

static int element_bits(Kind kind) {
    return __builtin_ctz((unsigned)element_bytes(kind.element));
}

static int zero_bits(Aligner *aligner, const Node *node, int depth);

static int least_of(Aligner *aligner, const Node *node, int first, int second, int depth) {
    return (int)smaller(zero_bits(aligner, node->operands[first], depth + 1),
                        zero_bits(aligner, node->operands[second], depth + 1));
}

static int derive_zero_bits(Aligner *aligner, const Node *node, int depth) {
    Node *const *operands = node->operands;
    const Lowering *kernel = aligner->kernel;
    Code code = node->code;
    int64_t shift;
    if (code == LOOP_CONSTANT)
        return node->bits ? __builtin_ctzll(node->bits) : ALL_BITS;
    if (code == LOOP_PARAMETER && node->count < kernel->captures.count &&
        kernel->writer->routine->parameters.items[node->count] == node)
        return zero_bits(aligner, kernel->captures.items[node->count], depth + 1);
    if (code == LOOP_ADD || code == LOOP_SUBTRACT || code == LOOP_MINIMUM || code == LOOP_MAXIMUM ||
        code == LOOP_OR)
        return least_of(aligner, node, 0, 1, depth);
    if (code == LOOP_SELECT)
        return least_of(aligner, node, 1, 2, depth);
    if (code == LOOP_FOR)
        return least_of(aligner, node, 0, 2, depth);
    if (code == LOOP_MULTIPLY)
        return zero_bits(aligner, operands[0], depth + 1) +
               zero_bits(aligner, operands[1], depth + 1);
    if (code == LOOP_SHIFT_LEFT && known_integer(operands[1], &shift))
        return zero_bits(aligner, operands[0], depth + 1) + (int)shift;
    if (code == LOOP_SHIFT_RIGHT && known_integer(operands[1], &shift) && shift >= 0)
        return (int)larger(
            smaller(zero_bits(aligner, operands[0], depth + 1), 2 * VECTOR_BITS) - shift, 0);
    if (code == LOOP_OFFSET)
        return (int)smaller(zero_bits(aligner, operands[0], depth + 1),
                            zero_bits(aligner, operands[1], depth + 1) + element_bits(node->kind));
    bool keeps_low_bits = code == LOOP_NEGATE || code == LOOP_CONVERT || code == LOOP_BITCAST;
    if (keeps_low_bits && operands[0]->kind.lanes == 1 &&
        (operands[0]->kind.space || is_integer(operands[0]->kind.element)))
        return zero_bits(aligner, operands[0], depth + 1);
    return 0;
}

static int zero_bits(Aligner *aligner, const Node *node, int depth) {
    intptr_t known = (intptr_t)table_get(&aligner->known, (const void *)&node, sizeof node);
    if (known)
        return (int)known - 1;
    int bits = depth < DEEPEST ? (int)smaller(derive_zero_bits(aligner, node, depth), ALL_BITS) : 0;
    remember(aligner, node, bits);
    return bits;
}

static void remember_tensors(Aligner *aligner) {
    const Lowering *host = aligner->kernel->host;
    const Plan *plan = host->plan;
    for (int i = 0; i < plan->function->tensors.count; i++) {
        const Tensor *tensor = plan->function->tensors.items[i];
        const TensorNodes *nodes = &host->tensors[i];
        bool scratch = tensor->parameter < 0;
        if (!nodes->base || !(scratch || plan->facts->tensors[tensor->parameter].aligned))
            continue;
        remember(aligner, nodes->base, VECTOR_BITS);
        for (int axis = 0; axis < tensor->rank && has_aligned_rows(plan, tensor); axis++)
            if (axis != unit_axis(plan, tensor))
                remember(aligner, nodes->strides[axis],
                         VECTOR_BITS - element_bits(nodes->base->kind));
    }
}

static void remember_dimensions(Aligner *aligner) {
    const Lowering *host = aligner->kernel->host;
    const int64_t *multiples = host->plan->version->multiples;
    for (int i = 0; multiples && i < host->plan->function->signature->dimension_count; i++)
        if (multiples[i])
            remember(aligner, host->dimensions[i], __builtin_ctzll((uint64_t)multiples[i]));
}

static void align_block(Aligner *aligner, const Block *block) {
    for (int i = 0; block && i < block->nodes.count; i++) {
        Node *node = block->nodes.items[i];
        if ((node->code == LOOP_LOAD && node->kind.lanes > 1) ||
            (node->code == LOOP_STORE && node->operands[1]->kind.lanes > 1)) {
            int64_t bits = smaller(zero_bits(aligner, node->operands[0], 0), VECTOR_BITS);
            if (bits > element_bits(node->operands[0]->kind))
                node->count = larger(node->count, (int64_t)1 << bits);
        }
        align_block(aligner, node->bodies[0]);
        align_block(aligner, node->bodies[1]);
    }
}

void align_accesses(Lowering *kernel) {
    Aligner aligner = {.kernel = kernel};
    remember_tensors(&aligner);
    remember_dimensions(&aligner);
    align_block(&aligner, kernel->writer->routine->body);
}

int known_alignment(Lowering *kernel, const Node *pointer) {
    Aligner aligner = {.kernel = kernel};
    remember_tensors(&aligner);
    return 1 << smaller(zero_bits(&aligner, pointer, 0), VECTOR_BITS);
}
