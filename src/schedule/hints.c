/* The planner knows each dimension by its class alone. That says little of a loop over `W - S + 1`,
 * so such a bound gets a class of its own. */
#include "schedule/hints.h"

#include "ir/axes.h"

#include "prep/rewrite.h"
#include "target/gpu.h"

#include <math.h>

enum { LARGEST_CLASS = 256, LARGEST_FINEST_CLASS = 4096, SEARCH_DEPTH = 4 };

typedef struct {
    Estimator estimator;
    const Sizes *sizes;
    Version *version;
    const SizeHint **by_value;
} Hinter;

/* How many words it mentions. */
static int count_sizes(const Formula *formula, bool *scalars) {
    *scalars |= formula->kind == FORMULA_WORD && formula->scalar;
    return !formula->left
               ? formula->kind == FORMULA_WORD
               : count_sizes(formula->left, scalars) + count_sizes(formula->right, scalars);
}

/* The classes of a size: 1, 16, 64 and 256; each power of two; those up to a group's largest tile;
 * or four to each doubling. */
typedef enum { COARSE, FINE, WIDE, FINEST } Grain;

static SizeHint classify(const Formula *formula, double size, Grain grain) {
    SizeHint hint = {formula, NAN, 1, 1};
    double largest = grain >= WIDE ? LARGEST_FINEST_CLASS : LARGEST_CLASS;
    while (hint.most < size && hint.most < largest) {
        hint.least = hint.most;
        hint.most = grain == FINEST   ? hint.most + fmax(1, exp2(floor(log2(hint.most))) / 4)
                    : grain != COARSE ? 2 * hint.most
                                      : fmax(16, 4 * hint.most);
    }
    hint.typical = hint.most;
    return size > hint.most
               ? (SizeHint){formula, largest, INFINITY, fmax(largest, TYPICAL_LARGE_SIZE)}
               : hint;
}

static void add_hint(Hinter *hinter, const Value *value, Grain grain, bool always) {
    Context *context = hinter->estimator.context;
    const Formula *formula = value_formula(&hinter->estimator, value);
    bool scalars = false;
    int sizes = count_sizes(formula, &scalars);
    bool derived =
        sizes > 1 || defined_by(value, OP_EXTENT) || (sizes && formula->kind >= FORMULA_MULTIPLY);
    if (hinter->by_value[value->id] || !(always ? sizes : derived && !scalars))
        return;
    SizeHint hint = classify(formula, evaluate_formula(formula, hinter->sizes), grain);
    hinter->by_value[value->id] = duplicate(context, &hint, 1, sizeof hint);
    PUSH(context, hinter->version->hints, hint);
}

/* A part's bounds are computed from its length, which is the same in all programs. */
static void hint_within(Hinter *hinter, const Value *value, Grain grain, int depth) {
    if (is_launch_value(value) && !defined_by(value, OP_DIMENSION))
        add_hint(hinter, value, grain, true);
    for (int i = 0; depth && value->op && !is_launch_value(value) && i < value->op->operands.count;
         i++)
        hint_within(hinter, operand(value->op, i), grain, depth - 1);
}

static bool was_rewritten_for_its_sizes(const Version *version, const Op *program) {
    for (int i = 0; program && i < version->choices.count; i++) {
        const Choice *choice = version->choices.items[i];
        if (choice->wants_sizes && choice->kept == REWRITTEN &&
            choice->line == program->position.line)
            return true;
    }
    return false;
}

bool multiplies_boxes(const Op *program) {
    EACH_OP(op, program->regions[0]) {
        int spans[ROLE_BATCH + 1] = {0};
        for (int axis = 0; is_matrix_product(op) && axis < result_of(op)->shape.rank; axis++) {
            const Span *span = result_of(op)->shape.axes[axis].span;
            spans[axis_role(op, axis)] += span && !span->size;
        }
        if (spans[ROLE_ROW] > 1 || spans[ROLE_COLUMN] > 1)
            return true;
    }
    return false;
}

static void hint_at_boxes(Hinter *hinter) {
    EACH_OP(op, hinter->version->function->body) {
        const Op *program = op->code == OP_PARALLEL ? op
                            : op->code == OP_FOR    ? enclosing_program(op)
                                                    : NULL;
        for (int i = 0; program && i < op->counters.count; i++)
            if (is_launch_value(operand(op, 2 * i + 1)) && multiplies_boxes(program))
                add_hint(hinter, operand(op, 2 * i + 1), FINEST, true);
    }
}

/* A GPU's group takes such a loop in tiles of thousands, which should not be mostly padding. */
static bool folds_tiles(const Op *loop) {
    if (loop->code != OP_FOR || !loop->counters.items[0].span || !enclosing_program(loop))
        return false;
    EACH_OP(op, enclosing_program(loop)->regions[0])
        if (is_matrix_product(op))
            return false;
    return true;
}

/* Likewise for the spans of a program that folds its own. */
static bool folds_its_tiles(const Op *program) {
    bool folds = false;
    for (const Op *op = program->code == OP_PARALLEL ? program->regions[0]->first : NULL; op;
         op = walk_next(program->regions[0], op)) {
        if (is_matrix_product(op))
            return false;
        folds |= combined_axes(op) != 0;
    }
    return folds;
}

/* The span along the last axis of an access's tensor, or NULL. */
static const Span *last_span(const Op *access) {
    const Value *index =
        access->tensor->rank ? index_operand(access, access->tensor->rank - 1) : NULL;
    uint32_t axes = index ? long_axes(index) : 0;
    return axes ? index->shape.axes[__builtin_ctz(axes)].span : NULL;
}

/* Such a program's tile is padded on both sides, so short ones should be known well. */
static bool only_transposes(const Op *program) {
    const Op *store = program->code == OP_PARALLEL ? only_effect(program->regions[0]) : NULL;
    const Span *stored = store && store->code == OP_STORE ? last_span(store) : NULL;
    bool transposes = false;
    EACH_OP(op, program->regions[0]) {
        if (!stored || op->code == OP_MMA || combined_axes(op))
            return false;
        transposes |= op->code == OP_LOAD && last_span(op) && last_span(op) != stored &&
                      span_axes(accessed_shape(op), stored);
    }
    return transposes;
}

/* On a CPU, the best form for two rows against a matrix of floats is not that for sixteen. */
static void hint_at_few_rows(Hinter *hinter, const Op *program) {
    enum { FEW_ROWS = 16 };
    bool multiplies = false;
    EACH_OP(op, program->regions[0]) {
        if (op->code == OP_LOAD && !is_scalar(result_of(op)) && !is_float(op->tensor->type))
            return;
        multiplies |= is_matrix_product(op);
    }
    for (int i = 0; multiplies && i < program->counters.count; i++) {
        const Value *stop = operand(program, 2 * i + 1);
        if (program->counters.items[i].span && defined_by(stop, OP_DIMENSION) &&
            hinter->sizes->words[stop->op->index] <= FEW_ROWS)
            add_hint(hinter, stop, FINE, true);
    }
}

void hint_at_sizes(Context *context, Version *version, const Sizes *sizes, const Gpu *gpu) {
    const Function *function = version->function;
    Hinter hinter = {{context, function, .most = false},
                     sizes,
                     version,
                     NEW_ARRAY(context, const SizeHint *, function->value_count)};
    version->hints_by_value = hinter.by_value;
    if (gpu && gpu->tensor_copy)
        hint_at_boxes(&hinter);
    EACH_OP(op, function->body) {
        if (!op->counters.count)
            continue;
        if (!gpu && op->code == OP_PARALLEL)
            hint_at_few_rows(&hinter, op);
        bool special = was_rewritten_for_its_sizes(
            version, op->code == OP_PARALLEL ? op : enclosing_program(op));
        special |= gpu && (only_transposes(op) || folds_its_tiles(op));
        for (int i = 0; i < 2 * op->counters.count; i++) {
            bool fine =
                special && (op->counters.items[i / 2].span ||
                            (op->code == OP_PARALLEL && defined_by(operand(op, i), OP_CONVERT)));
            bool wide = gpu && folds_tiles(op);
            if (is_launch_value(operand(op, i)))
                add_hint(&hinter, operand(op, i), wide ? WIDE : fine ? FINE : COARSE, fine || wide);
            else if (special)
                hint_within(&hinter, operand(op, i), wide ? WIDE : COARSE, SEARCH_DEPTH);
        }
    }
}
