#include "plan/kernel/floor.h"

#include "base/text.h"
#include "plan/access.h"
#include "plan/group/group.h"
#include "plan/program.h"
#include "schedule/units.h"

#include <math.h>
#include <string.h>

enum {
    FUNCTION_OPERATIONS = 12, /* for exp and its like */
    USUAL_GROUP = 256,        /* threads */
    /* On a GPU: */
    LONG_LOOP = 32,
    HIDING_GROUPS = 8,  /* on a multiprocessor, so many cover one another's waits */
    HELD_ELEMENTS = 32, /* of a tile, in one thread of a large group */
    LAUNCH_CYCLES = 2000,
};

typedef struct {
    const Plan *plan;
    const LoopPlan *loop;
    const Sizes *sizes;
    Floor floor;
} Survey;

static double count_of(Survey *survey, const Op *loop, int counter) {
    Estimator typical = plan_estimator(survey->plan), most = typical;
    most.most = true;
    const Formula *longest = count_formula(&most, loop, counter);
    survey->floor.guessed |= longest->kind == FORMULA_NUMBER && longest->number == INT32_MAX;
    return fmax(0, evaluate_formula(count_formula(&typical, loop, counter), survey->sizes));
}

static double trips_of(Survey *survey, const Op *loop, int index) {
    Counter counter = loop->counters.items[index];
    int64_t step = counter.span ? survey->plan->spans[counter.span->id].size : counter.step;
    return ceil(count_of(survey, loop, index) / fmax(1, fabs((double)step)));
}

/* How many elements of a shape an operation goes through in the whole launch. */
static double elements_in_launch(Survey *survey, const Op *op, const Shape *shape) {
    double elements = 1;
    for (const Op *outer = op->parent->owner; outer; outer = outer->parent->owner) {
        for (int i = 0; i < outer->counters.count; i++)
            elements *= trips_of(survey, outer, i);
        survey->floor.guessed |= outer->code == OP_WHILE;
        if (outer->code == OP_IF && !is_launch_value(operand(outer, 0))) {
            survey->floor.guessed = true;
            elements /= 2;
        }
    }
    for (int a = 0; a < shape->rank; a++) {
        const Span *span = shape->axes[a].span;
        elements *= span ? count_of(survey, span->loop, span->counter) /
                               fmax(1, trips_of(survey, span->loop, span->counter))
                         : (double)shape->axes[a].length;
    }
    return elements;
}

static double tensor_elements(const Survey *survey, const Tensor *tensor) {
    Estimator estimator = plan_estimator(survey->plan);
    double elements = 1;
    for (int a = 0; a < tensor->rank; a++)
        elements *= fmax(0, evaluate_formula(extent_formula(&estimator, tensor, a), survey->sizes));
    return elements;
}

static double bytes_moved(Survey *survey, unsigned direction) {
    const Function *function = survey->plan->function;
    double *touched = NEW_ARRAY(survey->plan->context, double, function->tensors.count), bytes = 0;
    EACH_OP(op, survey->loop->loop->regions[0])
        if (opcode_has(op->code, direction))
            touched[op->tensor->id] += elements_in_launch(survey, op, accessed_shape(op));
    for (int i = 0; i < function->tensors.count; i++) {
        const Tensor *tensor = function->tensors.items[i];
        if (touched[tensor->id] > 0)
            bytes += fmin(touched[tensor->id], tensor_elements(survey, tensor)) *
                     element_bytes(tensor->type);
    }
    return bytes;
}

/* Multiply-adds in a cycle of one core or multiprocessor; 0 if no matrix unit takes such a product.
 */
static double matrix_rate(const Survey *survey, const Op *mma) {
    const ProgramPlan *program = survey->loop->program;
    const Contraction *plan = program ? program->steps[mma->id].contraction : NULL;
    if (plan && plan->form == FORM_AMX) /* it takes a cycle for each row */
        return (double)plan->lanes * plan->terms;
    const Gpu *gpu = survey->plan->target->gpu;
    const MatrixUnit *unit = is_matrix_product(mma) ? fastest_unit(gpu, mma) : NULL;
    return unit ? gpu->rates.matrix * unit->rate : 0;
}

/* For each element. Indexes, masks and conversions are not what the kernel is there to compute. */
static double operations_of(const Survey *survey, const Op *op) {
    const Value *result = result_of(op);
    if (result->type == TYPE_I64 || result->type == TYPE_BOOL || op->code == OP_CONVERT ||
        op->code == OP_BITCAST)
        return 0;
    const Uses *uses = uses_of(survey->plan->analysis, result);
    const Op *user = uses->count == 1 ? uses->items[0].op : NULL;
    if (op->code == OP_MULTIPLY && user &&
        (user->code == OP_ADD || user->code == OP_SUBTRACT || user->code == OP_REDUCE))
        return 0;
    bool instruction = survey->plan->target->gpu && survey->plan->target->gpu->fast_math;
    return opcode_has(op->code, PRELUDE) && !instruction ? FUNCTION_OPERATIONS : 1;
}

static void count_operations(Survey *survey, const Op *op) {
    Floor *floor = &survey->floor;
    if (op->code == OP_MMA) {
        Shape products = result_of(op)->shape;
        products.axes[products.rank] = operand(op, 0)->shape.axes[products.rank];
        products.rank++;
        double count = elements_in_launch(survey, op, &products) * (double)tap_count(op);
        double rate = matrix_rate(survey, op);
        *(rate > 0 ? &floor->matrix_operations : &floor->operations) += count;
        if (rate > 0) {
            floor->matrix_type = operand(op, 0)->type;
            floor->arithmetic_cycles += count / rate;
        }
    } else if (op->code == OP_REDUCE || op->code == OP_ARG_REDUCE || op->code == OP_SCAN ||
               is_sort(op)) {
        floor->operations += elements_in_launch(survey, op, &operand(op, 0)->shape);
    } else if (opcode_has(op->code, ELEMENTWISE) && operations_of(survey, op) > 0) {
        floor->operations +=
            operations_of(survey, op) * elements_in_launch(survey, op, &result_of(op)->shape);
    }
}

/* For one core or multiprocessor, from the nearest level that holds its share of the bytes. */
static double bytes_per_cycle(const Target *target, double bytes, double workers) {
    enum { FROM_MEMORY = 8, FROM_LEVEL3 = 24, FROM_LEVEL2 = 32 };
    const Cpu *cpu = &target->cpu;
    if (target->gpu)
        return target->gpu->rates.level2 / (bytes > (double)target->gpu->level2_bytes ? 2 : 1);
    return bytes <= workers * (double)cpu->level1_bytes   ? 2 * cpu->vector_bytes
           : bytes <= workers * (double)cpu->level2_bytes ? FROM_LEVEL2
           : bytes <= (double)cpu->level3_bytes           ? FROM_LEVEL3
                                                          : FROM_MEMORY;
}

static void hinder(Survey *survey, const char *kind, const Op *op, const char *description) {
    Floor *floor = &survey->floor;
    for (int i = 0; i < floor->hindrances.count; i++)
        if (floor->hindrances.items[i].line == op->position.line &&
            !strcmp(floor->hindrances.items[i].description, description))
            return;
    PUSH(survey->plan->context, floor->hindrances,
         ((Hindrance){kind, op->position.line, description}));
}

/* How often a program runs an operation. */
static double repeats_of(Survey *survey, const Op *op) {
    double repeats = 1;
    for (const Op *outer = op->parent->owner; outer != survey->loop->loop;
         outer = outer->parent->owner)
        repeats *= outer->code == OP_FOR ? trips_of(survey, outer, 0) : 1;
    return repeats;
}

/* How many cores or multiprocessors the loop can give work to. */
static double busy_workers(Survey *survey) {
    const LoopPlan *plan = survey->loop;
    const Op *loop = plan->loop;
    double units = 1;
    for (int i = 0; i < loop->counters.count; i++) {
        const Span *span = loop->counters.items[i].span;
        if (span && plan->mapping == MAPPING_SIMD && plan->program->spreads[i])
            units *=
                ceil(count_of(survey, loop, i) / (double)survey->plan->spans[span->id].granule);
        else
            units *= trips_of(survey, loop, i);
    }
    if (plan->mapping == MAPPING_GROUP)
        units *= plan->group->cluster.parts;
    EACH_OP(op, loop->regions[0])
        if (plan->mapping == MAPPING_ELEMENT_GRID && opcode_has(op->code, WRITES_MEMORY))
            units = fmax(units, elements_in_launch(survey, op, accessed_shape(op)) /
                                    fmax(1, repeats_of(survey, op)));
    return plan->mapping != MAPPING_ELEMENT_GRID && plan->mapping != MAPPING_THREAD
               ? units
               : ceil(units / USUAL_GROUP);
}

static void find_idleness(Survey *survey, double workers) {
    double busy = busy_workers(survey);
    if (busy > 0 && busy < workers)
        hinder(survey, "idle", survey->loop->loop,
               format_string(survey->plan->context, "too few programs: %.0f of %.0f %s are idle",
                             workers - busy, workers,
                             survey->plan->target->gpu ? "multiprocessors" : "cores"));
}

static bool goes_by_element(const Plan *plan, const Op *access) {
    const Shape *shape = accessed_shape(access);
    bool scattered = false;
    for (int a = 0; a < shape->rank; a++) {
        if (axis_limit(plan, shape->axes[a]) <= 1)
            continue;
        AccessClass moves = access_class(plan, access, a);
        if (moves == ACCESS_CONTIGUOUS || moves == ACCESS_REVERSED)
            return false;
        scattered |= moves == ACCESS_GATHERED;
    }
    return scattered;
}

/* A decoding loop takes a column's bytes together, however the kernel loads them. */
static bool is_transposed_whole(const Survey *survey, const Op *access) {
    const Plan *plan = survey->plan;
    const ProgramPlan *program =
        plan->loops.items[loop_number(plan, enclosing_program(access))]->program;
    return program && program->steps[access->id].absorbed;
}

static void inspect_access(Survey *survey, const Op *access) {
    const Plan *plan = survey->plan;
    const char *name = access->tensor->name;
    if (goes_by_element(plan, access) && !is_transposed_whole(survey, access))
        hinder(survey, "gather", access,
               format_string(plan->context, "%s is %s an element at a time", name,
                             access->code == OP_LOAD ? "gathered" : "scattered to"));
    for (int a = 0; a < access->tensor->rank; a++)
        if (!index_in_bounds(plan->analysis, access, a))
            hinder(
                survey, "check", access,
                format_string(plan->context, "a bounds check remains on axis %d of %s", a, name));
}

/* Whether it lies in the `else` of a branch that data decides, as a scan's fallback does. */
static bool is_exception(const Op *op) {
    for (const Op *owner; (owner = op->parent->owner)->code != OP_PARALLEL; op = owner)
        if (owner->code == OP_IF && op->parent == owner->regions[1])
            return true;
    return false;
}

static bool multiplies_matrices(const Op *loop) {
    EACH_OP(op, loop->regions[0])
        if (is_matrix_product(op))
            return true;
    return false;
}

static void find_serial_loops(Survey *survey, double workers) {
    if (busy_workers(survey) >= HIDING_GROUPS * workers)
        return;
    EACH_OP(op, survey->loop->loop->regions[0]) {
        if (op->code != OP_FOR || is_exception(op) || multiplies_matrices(op))
            continue;
        double trips = trips_of(survey, op, 0) * repeats_of(survey, op);
        if (trips >= LONG_LOOP)
            hinder(survey, "serial", op,
                   format_string(survey->plan->context,
                                 "%.0f iterations run one after another, and too few programs "
                                 "cover their waits",
                                 trips));
    }
}

/* The elements of a tensor that the loop's accesses of one kind go through. */
static double elements_accessed(Survey *survey, const Op *loop, const Op *like) {
    double elements = 0;
    EACH_OP(op, loop->regions[0])
        if (op->code == like->code && op->tensor == like->tensor && !is_exception(op))
            elements += elements_in_launch(survey, op, accessed_shape(op));
    return elements;
}

static bool has_access(const Op *loop, Opcode code, const Tensor *tensor) {
    EACH_OP(op, loop->regions[0])
        if (op->code == code && op->tensor == tensor)
            return true;
    return false;
}

/* Whether the loop takes partial results from another that a split made, which loads the tensor. */
static bool follows_pass(const Survey *survey, const Tensor *tensor) {
    const Op *loop = survey->loop->loop;
    EACH_OP(op, survey->plan->function->body) {
        const Op *other = op->code == OP_STORE ? enclosing_program(op) : NULL;
        if (other && other != loop && other->position.line == loop->position.line &&
            has_access(loop, OP_LOAD, op->tensor) && op->tensor->scratch &&
            has_access(other, OP_LOAD, tensor))
            return true;
    }
    return false;
}

/* Whether a group cannot keep the tile, and goes over tiles of its shape more than once. */
static bool is_loaded_for_each_use(const Survey *survey, const Op *load) {
    const Value *tile = result_of(load);
    if (survey->loop->mapping != MAPPING_GROUP || survey->loop->group->tiles[tile->id] ||
        known_elements(&tile->shape) <= (int64_t)HELD_ELEMENTS * survey->loop->group->threads)
        return false;
    int passes = 0;
    EACH_OP(op, survey->loop->loop->regions[0])
        passes += (combined_axes(op) || op->code == OP_STORE) &&
                  same_shape(&operand(op, 0)->shape, &tile->shape);
    return passes > 1;
}

static void find_repeats(Survey *survey, const Op *access) {
    Context *context = survey->plan->context;
    const Op *loop = survey->loop->loop;
    const char *name = access->tensor->name;
    double elements = elements_accessed(survey, loop, access);
    double times = elements / fmax(1, tensor_elements(survey, access->tensor));
    bool large = elements * element_bytes(access->tensor->type) >= survey->floor.bytes_read / 4;
    if (access->code == OP_ATOMIC && times >= 2)
        hinder(survey, "atomic", access,
               format_string(context, "about %.0f atomics meet at each place of %s", times, name));
    if (access->code != OP_LOAD || !large || multiplies_matrices(loop))
        return;
    if (follows_pass(survey, access->tensor))
        hinder(survey, "reread", loop,
               format_string(context, "%s is loaded again, after an earlier pass", name));
    if (is_loaded_for_each_use(survey, access))
        hinder(
            survey, "reread", access,
            format_string(context, "%s is too large for registers, so each pass loads it", name));
    if (times >= 1.5 && !goes_by_element(survey->plan, access))
        hinder(survey, "reread", loop,
               format_string(context, "%s is loaded %.0f times over", name, times));
}

static void inspect_gpu_loop(Survey *survey, double workers) {
    const LoopPlan *plan = survey->loop;
    find_serial_loops(survey, workers);
    EACH_OP(op, plan->loop->regions[0])
        if (is_access(op))
            find_repeats(survey, op);
    for (int i = 0; plan->mapping == MAPPING_GROUP && i < plan->group->buffers.count; i++)
        if (!plan->group->buffers.items[i]->shared)
            hinder(survey, "memory", plan->loop,
                   "a tile is so large that it lies in global memory");
    if (!survey->floor.hindrances.count &&
        fmax(survey->floor.memory_cycles, survey->floor.arithmetic_cycles) < LAUNCH_CYCLES &&
        plan->cost < 2 * LAUNCH_CYCLES)
        hinder(survey, "launch", plan->loop, "starting a kernel takes longer than that");
}

Floor find_floor(const Plan *plan, const LoopPlan *loop, const Sizes *sizes) {
    Survey survey = {.plan = plan, .loop = loop, .sizes = sizes};
    Floor *floor = &survey.floor;
    const Target *target = plan->target;
    double workers = fmax(1, (double)sizes->workers);
    floor->bytes_read = bytes_moved(&survey, READS_MEMORY);
    floor->bytes_written = bytes_moved(&survey, WRITES_MEMORY);
    find_idleness(&survey, workers);
    EACH_OP(op, loop->loop->regions[0]) {
        count_operations(&survey, op);
        if (opcode_has(op->code, READS_MEMORY | WRITES_MEMORY))
            inspect_access(&survey, op);
    }
    double bytes = floor->bytes_read + floor->bytes_written;
    double rate = target->gpu ? target->gpu->rates.scalar
                              : 2.0 * target->cpu.vector_bytes / element_bytes(TYPE_F32);
    floor->memory_cycles = bytes / bytes_per_cycle(target, bytes, workers) / workers;
    floor->arithmetic_cycles = fmax(floor->arithmetic_cycles, floor->operations / rate) / workers;
    if (target->gpu)
        inspect_gpu_loop(&survey, workers);
    return *floor;
}
