/* The element grid: a thread finds its program and its elements from its number, and runs the
 * program's body for those elements alone. */
#include "lower/grid/grid.h"

#include "base/integer.h"
#include "loop/early_loads.h"
#include "plan/grid/grid.h"
#include "target/gpu.h"

/* A store that waits for the loads of a batch's other elements, or of a loop's next iterations. */
typedef struct {
    Address address;
    Node *value;
} PendingStore;

typedef struct {
    const GridPlan *plan;
    Point place;      /* the thread's, in the grid's shape */
    Lanes *held;      /* by Value.id */
    Node **variables; /* by Value.id, for the tiles that control flow merges */
    /* In a batch. */
    int element;
    Node *exists;   /* a mask with a lane for each element */
    Node *first;    /* the first element's number */
    Node **vectors; /* by Op.id, for a flat load */
    bool puts_off_stores;
    LIST(PendingStore) pending;
} Grid;

static const Reading *reading_of(const Grid *grid, const Value *value) {
    return &grid->plan->readings[grid_owner(value)->id];
}

/* The point at which the thread holds a tile. */
static Point held_point(Lowering *kernel, const Value *value) {
    const Grid *grid = kernel->mapping;
    const Reading *reading = reading_of(grid, value);
    Point point = {.lanes = 1};
    for (int axis = 0; axis < value->shape.rank; axis++) {
        int along = (int)reading->axes[axis];
        point.at[axis] = along == AT_ZERO ? uniform(put_integer(kernel->writer, TYPE_I32, 0))
                                          : grid->place.at[along];
        if (along != AT_ZERO && along == grid->plan->lane_axis) {
            point.lanes = grid->place.lanes;
            point.mask = grid->place.mask;
            point.regular = grid->place.regular;
        }
    }
    return point;
}

static bool is_held(Lowering *kernel, const Value *value) {
    return reading_of(kernel->mapping, value)->held;
}

/* One element of a sort. Only neighbours are exchanged, which keeps it stable, and the exchanges
 * that do not bear on that element are left unused. */
static Node *select_sorted(Lowering *kernel, const Op *sort, const Point *point) {
    Writer *writer = kernel->writer;
    int64_t length = result_of(sort)->shape.axes[sort->index].length, place;
    REQUIRE(kernel->context, known_integer(point->at[sort->index].node, &place));
    Node *keys[LONGEST_SELECTION];
    Point there = *point;
    for (int i = 0; i < length; i++) {
        there.at[sort->index] = uniform(put_integer(writer, TYPE_I32, i));
        keys[i] = spread(kernel, lower_element(kernel, operand(sort, 0), &there), point->lanes);
    }
    for (int round = 0; round < length; round++) {
        for (int i = round % 2; i + 1 < length; i += 2) {
            Node *low = keys[i], *high = keys[i + 1];
            Node *exchange = lower_sorts_before(kernel, high, low);
            keys[i] = put_select(writer, exchange, high, low);
            keys[i + 1] = put_select(writer, exchange, low, high);
        }
    }
    return place >= 0 && place < length ? keys[place]
                                        : put_integer(writer, result_of(sort)->type, 0);
}

/* The tiles that the core cannot compute at a point. */
static bool is_own(Lowering *kernel, const Value *value) {
    return is_held(kernel, value) || defined_by(value, OP_SORT);
}

/* The plan has proved that a held tile is read only at the point where it is held. */
static Lanes read_own(Lowering *kernel, const Value *value, const Point *point) {
    const Grid *grid = kernel->mapping;
    int id = grid_owner(value)->id;
    if (defined_by(value, OP_SORT))
        return uniform(select_sorted(kernel, value->op, point));
    return grid->variables[id] ? uniform(put_get(kernel->writer, grid->variables[id]))
                               : grid->held[id];
}

static void declare_merged(Lowering *kernel, const Op *op) {
    const Grid *grid = kernel->mapping;
    for (int i = 0; i < op->results.count; i++) {
        const Value *value = op->results.items[i];
        if (is_held(kernel, value))
            grid->variables[grid_owner(value)->id] = declare_variable(
                kernel->writer, vector_kind(value->type, held_point(kernel, value).lanes));
    }
}

static Node *flat_pointer(Lowering *kernel, const Op *access) {
    const Grid *grid = kernel->mapping;
    return put_offset(kernel->writer, tensor_nodes(kernel, access->tensor)->base, grid->first);
}

/* With the alignment that the plan's guard ensures. */
static Node *put_flat_access(Lowering *kernel, Node pattern) {
    const Grid *grid = kernel->mapping;
    pattern.count = smaller(GPU_VECTOR_BYTES,
                            grid->plan->batch * element_bytes(pattern.operands[0]->kind.element));
    return put_node(kernel->writer, pattern);
}

static void load_flat(Lowering *kernel, const Op *load) {
    const Grid *grid = kernel->mapping;
    const Value *value = result_of(load);
    Node **vector = &grid->vectors[load->id];
    if (!*vector)
        *vector = put_flat_access(
            kernel, (Node){.code = LOOP_LOAD,
                           .kind = vector_kind(memory_type(value->type), grid->plan->batch),
                           .operand_count = 2,
                           .operands = (Node *[]){flat_pointer(kernel, load), grid->exists}});
    Node *element = put_extract(kernel->writer, *vector, grid->element);
    if (value->type == TYPE_BOOL)
        element = put_with(kernel->writer, LOOP_NOT_EQUAL, element, 0);
    if (is_scalar(value))
        kernel->scalars[value->id] = element;
    else
        grid->held[value->id] = uniform(element);
}

static void put_off_store(Lowering *kernel, const Op *store) {
    Grid *grid = kernel->mapping;
    Lanes value = lower_element(kernel, operand(store, 0), &grid->place);
    PendingStore pending = {.value = spread(kernel, value, grid->place.lanes)};
    if (!grid->plan->flat)
        pending.address = lower_address(kernel, store, &grid->place);
    if (!grid->plan->flat && grid->exists)
        pending.address.mask = put_both(kernel->writer, pending.address.mask,
                                        put_extract(kernel->writer, grid->exists, grid->element));
    PUSH(kernel->context, grid->pending, pending);
}

static void make_pending_stores(Lowering *kernel) {
    Grid *grid = kernel->mapping;
    for (int i = 0; i < grid->pending.count; i++)
        store_at(kernel, &grid->pending.items[i].address, grid->pending.items[i].value);
    grid->pending.count = 0;
}

/* Writes a loop whose body is so many iterations, and all their stores after that. */
static void lower_rounds(Lowering *kernel, const Op *loop, Node **variables, Node *start,
                         Node *stop, int rounds) {
    Writer *writer = kernel->writer;
    Grid *grid = kernel->mapping;
    const Region *body = loop->regions[0];
    Value *const *carried = body->arguments.items + 1;
    Node *first = begin_for(writer, start, stop, put_i64(writer, rounds));
    first->count = 1;
    grid->puts_off_stores = true;
    for (int round = 0; round < rounds; round++) {
        kernel->scalars[body->arguments.items[0]->id] = put_with(writer, LOOP_ADD, first, round);
        read_scalars(kernel, loop->results.count, carried, variables);
        lower_region(kernel, body);
        move_along(kernel, body->last, loop->results.count, carried, body->last->operands.items + 1,
                   variables);
    }
    grid->puts_off_stores = false;
    make_pending_stores(kernel);
    end_block(writer);
}

static void lower_in_rounds(Lowering *kernel, const Op *loop, int rounds) {
    Writer *writer = kernel->writer;
    int count = loop->results.count;
    Value *const *carried = loop->regions[0]->arguments.items + 1;
    Node **variables = declare_scalars(kernel, count, carried);
    move_along(kernel, loop, count, carried, loop->operands.items + 2, variables);
    Node *start = scalar_of(kernel, operand(loop, 0)), *stop = scalar_of(kernel, operand(loop, 1));
    Node *step, *trips = count_trips(kernel, loop->counters.items[0], start, stop, &step);
    Node *middle = put_binary(writer, LOOP_ADD, start, put_with(writer, LOOP_AND, trips, -rounds));
    lower_rounds(kernel, loop, variables, start, middle, rounds);
    lower_rounds(kernel, loop, variables, middle, stop, 1);
    read_scalars(kernel, count, loop->results.items, variables);
}

static bool lower_grid_op(Lowering *kernel, const Op *op) {
    const Grid *grid = kernel->mapping;
    if (op->code == OP_LOAD && grid->plan->flat && grid->plan->flat[op->id]) {
        load_flat(kernel, op);
        return true;
    }
    if (op->code == OP_STORE && grid->puts_off_stores) {
        put_off_store(kernel, op);
        return true;
    }
    if (op->code == OP_STORE) {
        lower_write(kernel, op, &grid->place);
        return true;
    }
    if (op->regions[0]) {
        declare_merged(kernel, op);
        if (!grid->plan->rounds[op->id] || !is_bounded(kernel, op))
            return false;
        lower_in_rounds(kernel, op, grid->plan->rounds[op->id]);
        return true;
    }
    if (op->results.count == 0 || !is_held(kernel, result_of(op)))
        return false;
    Point point = held_point(kernel, result_of(op));
    grid->held[result_of(op)->id] = compute_element(kernel, result_of(op), &point);
    return true;
}

static void move_held(Lowering *kernel, const Op *edge, int count, Value *const *to,
                      Value *const *from) {
    const Grid *grid = kernel->mapping;
    Node **values = NEW_ARRAY(kernel->context, Node *, count);
    (void)edge;
    for (int i = 0; i < count; i++) {
        if (!is_held(kernel, to[i]))
            continue;
        Point point = held_point(kernel, to[i]);
        values[i] = spread(kernel, lower_element(kernel, from[i], &point), point.lanes);
    }
    for (int i = 0; i < count; i++)
        if (values[i])
            put_set(kernel->writer, grid->variables[to[i]->id], values[i]);
}

/* In the entry: how many threads lie along an axis in each program. Where the loop is shorter than
 * one tile, none are spent on the rest of it. */
static Node *threads_along(Lowering *host, const GridPlan *plan, const Programs *programs,
                           int axis) {
    Writer *writer = host->writer;
    Axis along = plan->shape.axes[axis];
    int64_t limit = axis_limit(host->plan, along);
    int64_t step = axis == plan->lane_axis ? plan->lane_step : 1;
    int64_t chunk = axis == plan->lane_axis ? plan->lanes * step : 1;
    Node *length = put_i64(writer, limit), *unused;
    if (along.span && along.span->loop == programs->loop && limit > chunk) {
        int counter = along.span->counter;
        length = put_binary(writer, LOOP_MINIMUM, length,
                            count_trips(host, (Counter){.step = 1}, programs->starts[counter],
                                        programs->stops[counter], &unused));
    }
    return put_with(writer, LOOP_MULTIPLY, put_divide_up(writer, length, put_i64(writer, chunk)),
                    step);
}

/* The coordinate of a thread's first element along the lane axis. */
static Node *first_lane(Writer *writer, const GridPlan *plan, Node *digit) {
    Node *within = put_with(writer, LOOP_AND, digit, plan->lane_step - 1);
    Node *chunk = put_with(writer, LOOP_MULTIPLY, put_binary(writer, LOOP_SUBTRACT, digit, within),
                           plan->lanes);
    return put_binary(writer, LOOP_ADD, chunk, within);
}

/* As i64. The number is a u32 below 2^31, or else a u64. */
static Node **find_digits(Lowering *kernel, Node *const *radixes, Node *number) {
    Writer *writer = kernel->writer;
    const Grid *grid = kernel->mapping;
    ElementType type = number->kind.element;
    int count = grid->plan->digits.count;
    Node **digits = NEW_ARRAY(kernel->context, Node *, count);
    while (count > 1 && radixes[count - 1]->code == LOOP_CONSTANT && radixes[count - 1]->bits == 1)
        digits[--count] = put_i64(writer, 0);
    for (int i = 0; i < count; i++) {
        Node *value = number;
        if (i + 1 < count) {
            Node *radix = put_convert(writer, capture(kernel, radixes[i]), type);
            bool plain =
                type == TYPE_U64 || (radix->code == LOOP_CONSTANT && radixes[i]->bits <= INT32_MAX);
            number = plain ? put_binary(writer, LOOP_DIVIDE, number, radix)
                           : divide_small(kernel, number, radixes[i]);
            value = radix->code == LOOP_CONSTANT && plain
                        ? put_binary(writer, LOOP_REMAINDER, value, radix)
                        : put_binary(writer, LOOP_SUBTRACT, value,
                                     put_binary(writer, LOOP_MULTIPLY, number, radix));
        }
        digits[i] = put_convert(writer, value, TYPE_I64);
    }
    return digits;
}

/* Of first + own, where the former is 0 in all but the later launches of a huge grid. */
static Node **find_any_digits(Lowering *kernel, Node *const *radixes, Node *first, Node *own) {
    Writer *writer = kernel->writer;
    const Grid *grid = kernel->mapping;
    int count = grid->plan->digits.count, unknown = 0;
    for (int i = 0; i + 1 < count; i++)
        unknown += radixes[i]->code != LOOP_CONSTANT || radixes[i]->bits & (radixes[i]->bits - 1);
    Node *number = put_binary(writer, LOOP_ADD, first, put_convert(writer, own, TYPE_I64));
    if (!unknown)
        return find_digits(kernel, radixes, put_convert(writer, number, TYPE_U64));
    Node **digits = find_digits(kernel, radixes, own);
    for (int i = 0; i < count; i++)
        if (digits[i]->code != LOOP_CONSTANT)
            digits[i] = put_variable(writer, digits[i]);
    begin_if(writer, put_with(writer, LOOP_NOT_EQUAL, first, 0));
    Node **large = find_digits(kernel, radixes, put_convert(writer, number, TYPE_U64));
    for (int i = 0; i < count; i++)
        if (digits[i]->code != LOOP_CONSTANT)
            put_set(writer, digits[i], large[i]);
    end_block(writer);
    for (int i = 0; i < count; i++)
        if (digits[i]->code != LOOP_CONSTANT)
            digits[i] = put_get(writer, digits[i]);
    return digits;
}

/* Defines the program and the place in it that a number's digits name. */
static void enter_thread(Lowering *kernel, const Programs *programs, Node *const *digits) {
    Writer *writer = kernel->writer;
    Grid *grid = kernel->mapping;
    const GridPlan *plan = grid->plan;
    Node **coordinates = NEW_ARRAY(kernel->context, Node *, programs->loop->counters.count);
    for (int i = 0; i < plan->digits.count; i++) {
        GridDigit digit = plan->digits.items[i];
        if (digit.is_counter)
            coordinates[digit.index] = digits[i];
        else
            grid->place.at[digit.index] = uniform(put_convert(writer, digits[i], TYPE_I32));
    }
    enter_program(kernel, programs, coordinates);
    if (plan->lanes > 1) {
        Lanes *at = &grid->place.at[plan->lane_axis];
        *at = (Lanes){first_lane(writer, plan, at->node), plan->lane_step};
    }
}

static Node *length_along(Lowering *kernel, int axis) {
    const Grid *grid = kernel->mapping;
    return put_convert(kernel->writer, axis_length(kernel, grid->plan->shape.axes[axis]), TYPE_I32);
}

/* Whether the thread's first element exists; NULL if every thread's does. */
static Node *has_element(Lowering *kernel) {
    const Grid *grid = kernel->mapping;
    const GridPlan *plan = grid->plan;
    Node *exists = NULL;
    for (int axis = 0; axis < plan->shape.rank; axis++) {
        Node *at = grid->place.at[axis].node;
        int64_t first;
        bool interleaved = axis == plan->lane_axis && plan->lane_step > 1;
        if ((plan->shape.axes[axis].span || interleaved) && !(known_integer(at, &first) && !first))
            exists =
                put_both(kernel->writer, exists,
                         put_binary(kernel->writer, LOOP_LESS, at, length_along(kernel, axis)));
    }
    return exists;
}

static void lower_body(Lowering *kernel, const Region *body) {
    Writer *writer = kernel->writer;
    Grid *grid = kernel->mapping;
    const GridPlan *plan = grid->plan;
    int64_t known;
    Node *length = plan->lanes > 1 ? length_along(kernel, plan->lane_axis) : NULL;
    if (!length ||
        (known_integer(length, &known) && known % (plan->lanes * plan->lane_step) == 0)) {
        lower_region(kernel, body);
        return;
    }
    Lanes at = grid->place.at[plan->lane_axis];
    if (plan->full_body) {
        Node *last = put_with(writer, LOOP_ADD, at.node, (plan->lanes - 1) * at.step);
        begin_if(writer, put_binary(writer, LOOP_LESS, last, length));
        lower_region(kernel, body);
        begin_else(writer);
    }
    grid->place.mask = lanes_below(kernel, at, length, plan->lanes);
    lower_region(kernel, body);
    if (plan->full_body)
        end_block(writer);
}

static Node *index_of(Writer *writer, Code code) {
    return put_convert(writer, PUT(writer, code, scalar_kind(TYPE_I32), NULL), TYPE_U32);
}

/* Opens the entry's loop over as many launches as the threads need. Returns those of one. */
static Node *lower_threads(Lowering *kernel, const Programs *programs, Node *const *radixes,
                           Node *count) {
    Writer *writer = kernel->writer, *host = kernel->host->writer;
    Node *first = begin_for(host, put_i64(host, 0), count, put_i64(host, MOST_GRID_THREADS));
    Node *threads = put_with(host, LOOP_MINIMUM, put_binary(host, LOOP_SUBTRACT, count, first),
                             MOST_GRID_THREADS);
    Node *own = put_with(writer, LOOP_MULTIPLY, index_of(writer, LOOP_GROUP_INDEX),
                         writer->routine->threads);
    own = put_binary(writer, LOOP_ADD, own, index_of(writer, LOOP_THREAD_INDEX));
    begin_if(writer, put_binary(writer, LOOP_LESS, own,
                                capture(kernel, put_convert(host, threads, TYPE_U32))));
    enter_thread(kernel, programs, find_any_digits(kernel, radixes, capture(kernel, first), own));
    Node *exists = has_element(kernel);
    if (exists)
        begin_if(writer, exists);
    lower_body(kernel, programs->loop->regions[0]);
    if (exists)
        end_block(writer);
    end_block(writer);
    return threads;
}

static void store_flat(Lowering *kernel, const Region *body) {
    Writer *writer = kernel->writer;
    const Grid *grid = kernel->mapping;
    int batch = grid->plan->batch, stores = grid->pending.count / batch, number = 0;
    for (const Op *op = body->first; op; op = op->next) {
        if (op->code != OP_STORE)
            continue;
        ElementType type = memory_type(op->tensor->type);
        Node *values[MAX_LANES + 1] = {0};
        for (int i = 0; i < batch; i++)
            values[i] = put_convert(writer, grid->pending.items[i * stores + number].value, type);
        Node *operands[] = {flat_pointer(kernel, op),
                            put_operands(writer, LOOP_VECTOR, vector_kind(type, batch), values),
                            grid->exists};
        put_flat_access(kernel, (Node){.code = LOOP_STORE,
                                       .kind = NO_KIND,
                                       .operand_count = COUNT_OF(operands),
                                       .operands = operands});
        number++;
    }
}

/* There are at most 2^31 elements. Those of a batch that lie past the end compute the last one
 * again, so that no load waits for a branch. */
static void lower_batch(Lowering *kernel, const Programs *programs, Node *const *radixes,
                        Node *count) {
    Writer *writer = kernel->writer;
    Grid *grid = kernel->mapping;
    const GridPlan *plan = grid->plan;
    const Region *body = programs->loop->regions[0];
    Node *group = index_of(writer, LOOP_GROUP_INDEX), *thread = index_of(writer, LOOP_THREAD_INDEX);
    Lanes numbers = {
        put_binary(writer, LOOP_ADD,
                   put_with(writer, LOOP_MULTIPLY, group, plan->threads * plan->batch),
                   put_with(writer, LOOP_MULTIPLY, thread, plan->flat ? plan->batch : 1)),
        plan->flat ? 1 : plan->threads};
    count = put_convert(writer, capture(kernel, count), TYPE_U32);
    begin_if(writer, put_binary(writer, LOOP_LESS, numbers.node, count));
    grid->first = put_convert(writer, numbers.node, TYPE_I32);
    grid->exists = lanes_below(kernel, numbers, count, plan->batch);
    grid->puts_off_stores = true;
    grid->vectors = NEW_ARRAY(kernel->context, Node *, kernel->plan->function->op_count);
    for (grid->element = 0; grid->element < plan->batch; grid->element++) {
        Node *number = put_with(writer, LOOP_ADD, numbers.node, grid->element * numbers.step);
        if (grid->element)
            number =
                put_binary(writer, LOOP_MINIMUM, number, put_with(writer, LOOP_ADD, count, -1));
        enter_thread(kernel, programs, find_digits(kernel, radixes, number));
        lower_region(kernel, body);
    }
    if (plan->flat)
        store_flat(kernel, body);
    else
        make_pending_stores(kernel);
    end_block(writer);
}

void lower_grid_loop(Lowering *host, const LoopPlan *loop) {
    static const Mapper mapper = {
        .is_stored = is_own, .read = read_own, .lower_op = lower_grid_op, .move = move_held};
    Context *context = host->context;
    const GridPlan *plan = loop->grid;
    if (tile_elements(host->plan, &plan->shape) == 0)
        return;
    Programs programs = count_programs(host, loop->loop);
    Node **radixes = NEW_ARRAY(context, Node *, plan->digits.count);
    Node *count = put_i64(host->writer, 1);
    for (int i = 0; i < plan->digits.count; i++) {
        GridDigit digit = plan->digits.items[i];
        Node *extent = digit.is_counter ? programs.trips[digit.index]
                                        : threads_along(host, plan, &programs, digit.index);
        count = put_saturating_product(host->writer, count, extent);
        radixes[i] = put_with(host->writer, LOOP_MAXIMUM, extent, 1);
    }

    int values = host->plan->function->value_count;
    Grid grid = {
        .plan = plan,
        .place = {.lanes = plan->lanes, .regular = plan->lanes > 1 && plan->lane_step == 1},
        .held = NEW_ARRAY(context, Lanes, values),
        .variables = NEW_ARRAY(context, Node *, values),
    };
    Lowering *kernel = begin_program_routine(host, ROUTINE_KERNEL, &mapper, &grid);
    Writer *writer = kernel->writer;
    writer->routine->threads = plan->threads;
    kernel->narrow = true;
    if (plan->batch > 1) {
        lower_batch(kernel, &programs, radixes, count);
        count = put_divide_up(host->writer, count, put_i64(host->writer, plan->batch));
    } else {
        count = lower_threads(kernel, &programs, radixes, count);
    }
    align_accesses(kernel);
    start_loads_early(context, writer->routine);
    host_launch(host, kernel, groups_for(host, count, plan->threads));
    if (plan->batch == 1)
        end_block(host->writer);
}
