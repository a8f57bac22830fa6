/* Copies a factor's tensor into a layout that can be loaded in rows.
 *
 * `Filter[f, c, r, s]` with tiles of f and c has no contiguous rows, so it is gathered. A GPU's
 * asynchronous copies also want rows to start on multiples of 16 bytes, which those of `X[c, x +
 * s]` and of a matrix of odd width do not. If such a factor is loaded many times over, it pays to
 * copy the tensor first, with a better axis last and padded. The copy has the tensor's extents, or
 * zeros past them, so loads outside still give 0.
 *
 * Those copies cannot convert either. So 8-bit floats that tensor cores take widened are widened on
 * their way into such a tensor, once, and not by the threads each time that they are loaded.
 *
 * A product's scales, as in `Scale[m, block]`, are gathered too, and take a line of the cache for
 * each element. Where rows and columns both have such, they get the same copy. */
#include "prep/loop_edits.h"
#include "prep/rewrite.h"
#include "schedule/conflicts.h"
#include "schedule/units.h"
#include "schedule/work.h"

enum {
    SEARCH_DEPTH = 12,
    LEAST_REUSE = 3,
    LEAST_REUSE_FOR_UNIT = 16, /* of aligned rows, which slower instructions can read */
    GATHERED_WASTE = 4,        /* a gather moves at least so many times the bytes that it wants */
    /* Elements loaded, that repay one more parallel loop. */
    LEAST_ON_CPU = 1 << 17,
    LEAST_ON_GPU = 1 << 20,
    MOST_BYTES = 1 << 30,
    CACHES_ON_CPU = 8, /* a copy may be so many times a core's share of the last cache */
};

static int chunk_lanes(ElementType type) {
    return GPU_VECTOR_BYTES / element_bytes(type);
}

/* Whether an index is an iota along an axis, plus terms that do not change along it. */
static bool counts_along(const Value *index, int axis, int depth) {
    const Op *op = index->op;
    if (axis == NO_AXIS || !op || depth > SEARCH_DEPTH)
        return false;
    if (op->code == OP_VIEW)
        return counts_along(operand(op, 0), axis_behind_view(op, axis), depth + 1);
    for (int side = 0; side < 2 && op->code == OP_ADD; side++)
        if (!(long_axes(operand(op, !side)) >> axis & 1))
            return counts_along(operand(op, side), axis, depth + 1);
    return op->code == OP_IOTA;
}

/* The axis of the tile along which an index counts, from any start; or NO_AXIS. */
static int any_run(const Value *index) {
    for (uint32_t axes = long_axes(index); axes; axes &= axes - 1)
        if (counts_along(index, __builtin_ctz(axes), 0))
            return __builtin_ctz(axes);
    return NO_AXIS;
}

typedef struct {
    Op *load;
    Op *widening;      /* of the loaded tile, which the copy takes over; or NULL */
    ElementType type;  /* of the copy */
    bool only_along_k; /* the fastest matrix unit reads no other layout from memory */
    bool across_k;     /* any other axis is better */
    int last;          /* the tensor's axis that goes last in the copy */
} Relayout;

/* An axis that has stride 1 already is best, and then the contracted one. Tensor cores can take
 * another only from a factor that is a matrix. */
static bool choose_last_axis(const Scheduler *scheduler, Relayout *relayout, int k) {
    enum { USELESS, OTHER, CONTRACTED, PRESENT, ACROSS };
    const Op *load = relayout->load;
    const Gpu *gpu = scheduler->target->gpu;
    TensorFacts facts = scheduler->facts->tensors[load->tensor->parameter];
    bool any_axis =
        !gpu || (!relayout->only_along_k && __builtin_popcount(long_axes(result_of(load))) <= 2);
    int best = USELESS;
    for (int a = load->tensor->rank - 1; a >= 0; a--) {
        int run = gpu ? aligned_run(operand(load, a), chunk_lanes(relayout->type), NULL)
                      : any_run(operand(load, a));
        if (!gpu && run == NO_AXIS && __builtin_popcount(long_axes(operand(load, a))) > 1)
            return false; /* a table's entries are gathered from any layout */
        int merit = run == NO_AXIS || (run != k && !any_axis) ? USELESS
                    : facts.unit_strides >> a & 1             ? PRESENT
                    : run == k                                ? CONTRACTED
                    : relayout->across_k                      ? ACROSS
                                                              : OTHER;
        if (merit > best) {
            best = merit;
            relayout->last = a;
        }
    }
    return best == PRESENT && !relayout->widening ? gpu && gpu->async_copy && !facts.aligned
                                                  : best != USELESS;
}

/* Whether it is a load of f32 in aligned rows along k. Multiply-adds would take four terms of one
 * row from each such load, and so read one bank of registers twice as often. */
static bool is_better_across(const Scheduler *scheduler, const Value *source, int k) {
    const Gpu *gpu = scheduler->target->gpu;
    const Tensor *tensor = defined_by(source, OP_LOAD) ? source->op->tensor : NULL;
    return gpu && gpu->tensor_copy && !scheduler->options->precise && source->type == TYPE_F32 &&
           tensor && !tensor->scratch && tensor->rank && k != NO_AXIS &&
           scheduler->facts->tensors[tensor->parameter].aligned &&
           any_run(index_along_memory(scheduler, source->op)) == k;
}

static bool find_relayout(const Scheduler *scheduler, const Op *program, Relayout *relayout) {
    EACH_OP(op, program->regions[0]) {
        if (!is_matrix_product(op) || has_taps(op))
            continue;
        const MatrixUnit *unit =
            scheduler->options->precise ? NULL : fastest_unit(scheduler->target->gpu, op);
        int k;
        const Value *source = factor_source(unit, op, scheduler->side, &k);
        bool widened = scheduler->target->gpu && defined_by(source, OP_CONVERT) &&
                       is_byte_float(operand(source->op, 0)->type) && is_narrow_float(source->type);
        *relayout = (Relayout){.widening = widened ? source->op : NULL,
                               .type = source->type,
                               .only_along_k = unit && unit->reads_shared && !unit->transposes};
        relayout->across_k = !unit && is_better_across(scheduler, source, k);
        source = widened ? operand(source->op, 0) : source;
        relayout->load = source->op;
        if (defined_by(source, OP_LOAD) && !source->op->tensor->scratch &&
            source->op->tensor->rank && !may_be_written(scheduler, program, source->op->tensor) &&
            choose_last_axis(scheduler, relayout, k))
            return true;
    }
    return false;
}

static const Formula *copied_elements(const Scheduler *scheduler, const Relayout *relayout) {
    Context *context = scheduler->builder.context;
    const Tensor *tensor = relayout->load->tensor;
    const Formula *elements = formula_number(context, chunk_lanes(relayout->type));
    for (int a = 0; a < tensor->rank; a++) {
        const Formula *extent = extent_formula(&scheduler->typical, tensor, a);
        if (a == relayout->last)
            extent = formula_with(context, FORMULA_DIVIDE_UP, extent, chunk_lanes(relayout->type));
        elements = formula_of(context, FORMULA_MULTIPLY, elements, extent);
    }
    return elements;
}

/* Nor may it be empty, as the copy engine takes no such tensor. */
static const Formula *copy_fits(const Scheduler *scheduler, const Relayout *relayout,
                                const Formula *elements) {
    Context *context = scheduler->builder.context;
    int64_t most =
        scheduler->target->gpu ? MOST_BYTES : CACHES_ON_CPU * scheduler->target->cpu.level3_bytes;
    const Formula *fits =
        formula_with(context, FORMULA_LESS, elements, (double)most / element_bytes(relayout->type));
    return formula_of(context, FORMULA_MINIMUM, fits, elements);
}

static bool offer(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Relayout relayout;
    if (!find_relayout(scheduler, program, &relayout))
        return false;
    const Tensor *tensor = relayout.load->tensor;
    const Formula *elements =
        formula_named(context, copied_elements(scheduler, &relayout), "copied");
    Workload workload = measure_workload(scheduler, program);
    bool gathered = any_run(index_along_memory(scheduler, relayout.load)) == NO_AXIS;
    const Formula *loaded = formula_named(context,
                                          formula_with(context, FORMULA_MULTIPLY,
                                                       accessed_formula(&workload, relayout.load),
                                                       gathered ? GATHERED_WASTE : 1),
                                          "loaded");
    /* Where wgmma takes 8-bit floats, mma.sync only emulates that, at a quarter of the rate. */
    bool usable = (relayout.only_along_k || relayout.across_k) && !gathered &&
                  !is_byte_float(relayout.type) &&
                  scheduler->facts->tensors[tensor->parameter].aligned;
    const Formula *least = formula_with(context, FORMULA_MAXIMUM,
                                        formula_with(context, FORMULA_MULTIPLY, elements,
                                                     usable ? LEAST_REUSE_FOR_UNIT : LEAST_REUSE),
                                        scheduler->target->gpu ? LEAST_ON_GPU : LEAST_ON_CPU);
    const Formula *fits = copy_fits(scheduler, &relayout, elements);
    offered[0] =
        (Alternative){.description = format_string(
                          context, "with %s %s first into aligned rows along axis %d", tensor->name,
                          relayout.widening ? "widened" : "copied", relayout.last),
                      .guard = formula_of(context, FORMULA_MINIMUM,
                                          formula_of(context, FORMULA_LESS, least, loaded), fits)};
    offered[1] = (Alternative){
        .description = format_string(context, "with %s loaded where it is", tensor->name)};
    return true;
}

/* Moves one of a list of indexes or extents to its end. */
static void move_last(Value **values, int count, int which) {
    Value *moved = values[which];
    for (int i = which; i + 1 < count; i++)
        values[i] = values[i + 1];
    values[count - 1] = moved;
}

/* A parallel loop over the copy's axes. The last two have tiles, as have those that the tensor has
 * along memory, so that both sides of a transposition move in rows. */
static void build_copy(Scheduler *scheduler, Tensor *from, Tensor *to, int last) {
    Builder inside = scheduler->builder;
    int rank = to->rank;
    uint32_t units = scheduler->facts->tensors[from->parameter].unit_strides, tiled = 0;
    for (int a = 0; a < rank; a++)
        tiled |= (uint32_t)(a >= rank - 2 || units >> (a + (a >= last)) & 1) << a;
    Value *stored[1 + MAX_TENSOR_RANK], **indexes = stored + 1, *sources[MAX_TENSOR_RANK];
    Shape shape = enter_tensor_loop(&inside, to, tiled, "(copied)", indexes);
    for (int a = 0; a < rank; a++)
        sources[a] = indexes[a == last ? rank - 1 : a - (a > last)];
    stored[0] = build_value(&inside, OP_LOAD, from->type, &shape, rank, sources);
    stored[0]->op->tensor = from;
    stored[0] = build_convert(&inside, stored[0], to->type);
    build_op(&inside, OP_STORE, 1 + rank, stored)->tensor = to;
    build_op(&inside, OP_YIELD, 0, NULL);
}

static void copy_tensor(Scheduler *scheduler, Relayout relayout) {
    Builder *builder = &scheduler->builder;
    Tensor *tensor = relayout.load->tensor;
    Value *extents[MAX_TENSOR_RANK];
    for (int a = 0; a < tensor->rank; a++)
        extents[a] = build_tensor_extent(builder, tensor, a);
    /* The guard keeps a row below this limit. Saying so lets the plan count in 32 bits. */
    Value *lanes = build_integer(builder, chunk_lanes(relayout.type));
    Value *chunks = build_binary(
        builder, OP_MINIMUM, build_binary(builder, OP_CEIL_DIVIDE, extents[relayout.last], lanes),
        build_integer(builder, MOST_BYTES / GPU_VECTOR_BYTES));
    extents[relayout.last] = build_binary(builder, OP_MULTIPLY, chunks, lanes);
    move_last(extents, tensor->rank, relayout.last);
    Op *scratch = build_op(builder, OP_SCRATCH, tensor->rank, extents);
    Tensor *copy =
        new_scratch_tensor(builder, format_string(builder->context, "%s_copy", tensor->name),
                           relayout.type, tensor->rank);
    scratch->tensor = copy;
    copy->scratch = scratch;
    copy->written_first = true;
    if (relayout.widening) { /* others may still want the bytes, so it gets a load of its own */
        Builder beside = *builder;
        stand_before(&beside, relayout.load);
        Value *wide = build_value(&beside, OP_LOAD, relayout.type, &result_of(relayout.load)->shape,
                                  tensor->rank, relayout.load->operands.items);
        relayout.widening->operands.items[0] = wide;
        relayout.load = wide->op;
    }
    move_last(relayout.load->operands.items, tensor->rank, relayout.last);
    relayout.load->tensor = copy;
    build_copy(scheduler, tensor, copy, relayout.last);
}

static void apply(Scheduler *scheduler, Op *program) {
    Relayout relayout;
    REQUIRE(scheduler->builder.context, find_relayout(scheduler, program, &relayout));
    copy_tensor(scheduler, relayout);
}

/* The tensor's axis along which a load takes a vector, if that is not contiguous; or NO_AXIS. */
static int strided_axis(const Scheduler *scheduler, const Op *program, const Op *load) {
    const Tensor *tensor = load->tensor;
    if (tensor->scratch || __builtin_popcount(long_axes(result_of(load))) != 1 ||
        may_be_written(scheduler, program, tensor))
        return NO_AXIS;
    for (int a = 0; a < tensor->rank; a++)
        if (any_run(operand(load, a)) != NO_AXIS)
            return scheduler->facts->tensors[tensor->parameter].unit_strides >> a & 1 ? NO_AXIS : a;
    return NO_AXIS;
}

typedef LIST(Relayout) Relayouts;

/* The strided vectors in the first loop that has any beside a product by wgmma. */
static Relayouts find_strided_scales(const Scheduler *scheduler, const Op *program) {
    Relayouts found = {0};
    EACH_OP(mma, program->regions[0]) {
        const MatrixUnit *unit = fastest_unit(scheduler->target->gpu, mma);
        if (found.count || !unit || !unit->reads_shared || mma->parent->owner->code != OP_FOR ||
            !is_matrix_product(mma) || scheduler->options->precise)
            continue;
        for (Op *op = mma->parent->first; op; op = op->next) {
            int last = op->code == OP_LOAD ? strided_axis(scheduler, program, op) : NO_AXIS;
            if (last != NO_AXIS && op->tensor->rank > 1)
                PUSH(scheduler->builder.context, found,
                     ((Relayout){op, .type = op->tensor->type, .last = last}));
        }
    }
    return found;
}

static bool offer_scales(const Scheduler *scheduler, const Op *program, Alternative offered[2]) {
    Context *context = scheduler->builder.context;
    Relayouts scales = find_strided_scales(scheduler, program);
    if (scales.count < 2) /* the lines of one mostly stay in the first cache level */
        return false;
    Workload workload = measure_workload(scheduler, program);
    const Formula *guard = NULL;
    for (const Relayout *scale = scales.items; scale < scales.items + scales.count; scale++) {
        const Formula *elements = copied_elements(scheduler, scale);
        const Formula *loaded = accessed_formula(&workload, scale->load);
        const Formula *least = formula_with(
            context, FORMULA_MAXIMUM,
            formula_with(context, FORMULA_MULTIPLY, elements, LEAST_REUSE), LEAST_ON_GPU);
        guard = formula_both(context, guard,
                             formula_both(context, formula_of(context, FORMULA_LESS, least, loaded),
                                          copy_fits(scheduler, scale, elements)));
    }
    offered[0] = (Alternative){"with a product's scales transposed first", .guard = guard};
    offered[1] = (Alternative){.description = "with them loaded where they are"};
    return true;
}

static void apply_scales(Scheduler *scheduler, Op *program) {
    Relayouts scales = find_strided_scales(scheduler, program);
    for (int i = 0; i < scales.count; i++)
        copy_tensor(scheduler, scales.items[i]);
}

const Rewrite copy_left_factors = {
    .name = "copy-left", .for_speed = true, .only_if_likely = true, .offer = offer, .apply = apply};
const Rewrite copy_right_factors = {.name = "copy-right",
                                    .side = 1,
                                    .for_speed = true,
                                    .only_if_likely = true,
                                    .offer = offer,
                                    .apply = apply};
const Rewrite copy_scales_first = {.name = "copy-scales",
                                   .for_speed = true,
                                   .only_if_likely = true,
                                   .offer = offer_scales,
                                   .apply = apply_scales};
