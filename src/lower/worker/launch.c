/* A parallel loop on the CPU. Each worker has a share of consecutive programs, so that it tends to
 * read what it wrote in the loop before. The shares are cut into chunks, which are numbered across
 * them: worker w starts with chunk w, and the rest are dealt in turn to queues, each of which is a
 * counter. A worker empties its own queue, and then the others. */
#include "lower/worker/launch.h"

#include "base/integer.h"
#include "base/text.h"
#include "lower/atomic.h"
#include "plan/program.h"

enum {
    MOST_QUEUES = 16,
    QUEUE_WORDS = 8, /* a cache line */
    FIRST_CAPTURE = MOST_QUEUES * QUEUE_WORDS,
    PAGE_BYTES = 4096, /* prefetchers stop here, so workers do not pull at each other's lines */
};

static Node *receive_word(Lowering *lowering, Kind kind, int index) {
    return load_word(lowering->writer, lowering->writer->routine->parameters.items[0],
                     FIRST_CAPTURE + index, kind);
}

/* How many workers the launch would repay. */
static Node *count_shares(Lowering *host, const LoopPlan *loop, const Programs *programs) {
    Writer *writer = host->writer;
    Node *share = put_float(writer, TYPE_F64, loop->program->sharing.workers_per_index);
    const Formula *growth = loop->program->sharing.growth;
    share = put_binary(writer, LOOP_MULTIPLY, share,
                       host->host ? capture(host, lower_formula(host->host, growth))
                                  : lower_formula(host, growth));
    for (int i = 0; i < loop->loop->counters.count; i++) {
        Node *indexes =
            loop->loop->counters.items[i].span
                ? put_binary(writer, LOOP_SUBTRACT, programs->stops[i], programs->starts[i])
                : programs->trips[i];
        share = put_binary(writer, LOOP_MULTIPLY, share, put_convert(writer, indexes, TYPE_F64));
    }
    return share;
}

typedef struct {
    Programs programs;
    Node *share, *longer; /* programs for each worker, and how many workers have one more */
    Node *chunk,
        *chunks; /* programs in each, and how many there are; a share's last may be empty */
    Node *workers, *queues, *workspace, *private_copy_room;
    int64_t stride; /* between two workers' workspaces */
} Launch;

/* Gives the coordinates in the variables, and moves those on to the next program's. Dividing for
 * each program would be much of a small one's time. */
static Node **count_on(Lowering *lowering, const Programs *programs, Node *const *variables) {
    Writer *writer = lowering->writer;
    int counters = programs->loop->counters.count;
    Node **coordinates = NEW_ARRAY(lowering->context, Node *, counters),
         *carry = put_i64(writer, 1);
    for (int i = counters - 1; i >= 0; i--) {
        coordinates[i] = put_get(writer, variables[i]);
        Node *next = put_binary(writer, LOOP_ADD, coordinates[i], carry);
        Node *wraps = put_binary(writer, LOOP_EQUAL, next, capture(lowering, programs->trips[i]));
        put_set(writer, variables[i],
                i ? put_select(writer, wraps, put_i64(writer, 0), next) : next);
        carry = put_convert(writer, wraps, TYPE_I64);
    }
    return coordinates;
}

/* Sets `next` to a chunk that nobody has taken, or to beyond the last.
 * `emptied` counts the queues that this worker has found empty. */
static void take_chunk(Lowering *lowering, const Launch *launch, Node *next, Node *emptied) {
    Writer *writer = lowering->writer;
    Node *counters = writer->routine->parameters.items[0];
    Node *number = writer->routine->parameters.items[1];
    Node *queues = capture(lowering, launch->queues);
    begin_forever(writer);
    Node *passed = put_get(writer, emptied);
    Node *queue =
        put_binary(writer, LOOP_REMAINDER,
                   put_convert(writer, put_binary(writer, LOOP_ADD, number, passed), TYPE_U32),
                   put_convert(writer, queues, TYPE_U32));
    queue = put_convert(writer, queue, TYPE_I64);
    Node *counter =
        put_offset(writer, counters, put_with(writer, LOOP_MULTIPLY, queue, QUEUE_WORDS));
    Node *dealt = PUT(writer, LOOP_ATOMIC_ADD, queues->kind, counter, queues);
    Node *place = put_binary(writer, LOOP_ADD, put_binary(writer, LOOP_ADD, dealt, queue),
                             capture(lowering, launch->workers));
    put_set(writer, next, place);
    put_break_if(writer, put_binary(writer, LOOP_LESS, place, capture(lowering, launch->chunks)));
    passed = put_with(writer, LOOP_ADD, passed, 1);
    put_set(writer, emptied, passed);
    put_break_if(writer, put_binary(writer, LOOP_EQUAL, passed, queues));
    end_block(writer);
}

static Node *start_of_share(Lowering *lowering, const Launch *launch, Node *worker) {
    Writer *writer = lowering->writer;
    return put_binary(writer, LOOP_ADD,
                      put_binary(writer, LOOP_MULTIPLY, worker, capture(lowering, launch->share)),
                      put_binary(writer, LOOP_MINIMUM, worker, capture(lowering, launch->longer)));
}

/* Gives its first program. */
static Node *find_chunk(Lowering *lowering, const Launch *launch, Node *number, Node **end) {
    Writer *writer = lowering->writer;
    Node *workers = capture(lowering, launch->workers), *chunk = capture(lowering, launch->chunk);
    Node *round = put_convert(writer,
                              put_binary(writer, LOOP_DIVIDE, put_convert(writer, number, TYPE_U32),
                                         put_convert(writer, workers, TYPE_U32)),
                              TYPE_I64);
    Node *owner = put_binary(writer, LOOP_SUBTRACT, number,
                             put_binary(writer, LOOP_MULTIPLY, round, workers));
    Node *first = put_binary(writer, LOOP_ADD, start_of_share(lowering, launch, owner),
                             put_binary(writer, LOOP_MULTIPLY, round, chunk));
    *end = put_binary(writer, LOOP_MINIMUM, put_binary(writer, LOOP_ADD, first, chunk),
                      start_of_share(lowering, launch, put_with(writer, LOOP_ADD, owner, 1)));
    return first;
}

static Lowering *lower_worker(Lowering *host, const LoopPlan *loop, const Launch *launch) {
    Lowering *lowering = begin_program_routine(host, ROUTINE_INTERNAL, NULL, NULL);
    Writer *writer = lowering->writer;
    lowering->receive = receive_word;
    put_parameter(writer, pointer_kind(TYPE_I64, SPACE_GLOBAL), "shared");
    Node *number = put_parameter(writer, scalar_kind(TYPE_I64), "worker");
    if (launch->workspace)
        lowering->workspace = put_offset(writer, capture(lowering, launch->workspace),
                                         put_with(writer, LOOP_MULTIPLY, number, launch->stride));
    Node *chunks = capture(lowering, launch->chunks), *next = put_variable(writer, number);
    Node *emptied = put_variable(writer, put_i64(writer, 0));
    lowering->private_copies = &loop->program->private_copies;
    lowering->private_copy_room =
        launch->private_copy_room ? capture(lowering, launch->private_copy_room) : NULL;
    open_worker_private_copies(lowering);

    begin_forever(writer);
    Node *taken = put_get(writer, next), *end;
    put_break_if(writer, put_binary(writer, LOOP_LESS_EQUAL, chunks, taken));
    Node *first = find_chunk(lowering, launch, taken, &end);
    int counters = loop->loop->counters.count;
    Node **variables = program_coordinates(lowering, &launch->programs, first);
    for (int i = 0; i < counters && counters > 1; i++)
        variables[i] = put_variable(writer, variables[i]);
    Node *index = begin_for(writer, first, end, put_i64(writer, 1));
    leave_if_stopped(lowering);
    enter_program(lowering, &launch->programs,
                  counters > 1 ? count_on(lowering, &launch->programs, variables) : &index);
    lower_program(lowering, loop);
    end_block(writer);
    put_break_if(writer,
                 put_binary(writer, LOOP_EQUAL, chunks, capture(lowering, launch->workers)));
    take_chunk(lowering, launch, next, emptied);
    end_block(writer);
    close_worker_private_copies(lowering);
    end_routine(writer);
    return lowering;
}

static bool uses_amx(const LoopPlan *loop) {
    const Region *body = loop->loop->regions[0];
    for (const Op *op = body->first; op; op = walk_next(body, op)) {
        const Contraction *plan = loop->program->steps[op->id].contraction;
        if (plan && plan->form == FORM_AMX)
            return true;
    }
    return false;
}

/* A task that gives every register of AMX its full size, and afterwards restores what the thread
 * had. Other libraries configure a thread once, and count on finding that again. */
static Writer *begin_amx_task(Lowering *host) {
    const char *name = format_string(host->context, "%s_amx%d", host->unit->hosts.items[0]->name,
                                     host->unit->hosts.count);
    host->unit->uses_amx = true;
    return begin_routine(host->context, host->unit, name, ROUTINE_INTERNAL, NO_KIND);
}

static Routine *end_amx_task(Writer *writer, Routine *worker) {
    enum { BYTES = 64, REGISTERS = 8, WIDTHS = 16, HEIGHTS = 48 };
    Bits *configuration = NEW_ARRAY(writer->context, Bits, BYTES);
    configuration[0] = 1; /* the palette */
    for (int i = 0; i < REGISTERS; i++) {
        configuration[WIDTHS + 2 * i] = AMX_ROW_BYTES;
        configuration[HEIGHTS + i] = AMX_ROWS;
    }
    Node *shared = put_parameter(writer, pointer_kind(TYPE_I64, SPACE_GLOBAL), "shared");
    Node *number = put_parameter(writer, scalar_kind(TYPE_I64), "worker");
    Node *saved = put_array(writer, TYPE_U8, BYTES, "configuration");
    PUT(writer, LOOP_AMX_SAVE, NO_KIND, saved);
    PUT(writer, LOOP_AMX_CONFIGURE, NO_KIND,
        put_node(writer, (Node){.code = LOOP_TABLE,
                                .kind = pointer_kind(TYPE_U8, SPACE_CONSTANT),
                                .count = BYTES,
                                .data = configuration}));
    PUT(writer, LOOP_CALL, NO_KIND,
        put_node(writer, (Node){.code = LOOP_ROUTINE,
                                .kind = pointer_kind(TYPE_U8, SPACE_GLOBAL),
                                .routine = worker}),
        shared, number);
    PUT(writer, LOOP_AMX_CONFIGURE, NO_KIND, saved);
    end_routine(writer);
    return writer->routine;
}

void lower_cpu_loop(Lowering *host, const LoopPlan *loop) {
    Writer *writer = host->writer;
    const Sharing *sharing = &loop->program->sharing;
    Launch launch = {.programs = count_programs(host, loop->loop)};
    begin_if(writer, put_binary(writer, LOOP_LESS, put_i64(writer, 0), launch.programs.count));
    Node *shares = count_shares(host, loop, &launch.programs);
    Node *workers =
        put_binary(writer, LOOP_MINIMUM, lower_convert(host, shares, TYPE_I64), host_workers(host));
    workers = put_with(writer, LOOP_MAXIMUM, workers, 1);
    for (int i = 0; i < loop->loop->counters.count; i++)
        if (loop->program->spreads[i])
            spread_programs(host, &launch.programs, i, workers, sharing->programs);
    Node *count = launch.programs.count;
    launch.workers = workers = put_binary(writer, LOOP_MINIMUM, workers, count);
    launch.queues = put_with(writer, LOOP_MINIMUM, workers, MOST_QUEUES);
    launch.share = put_binary(writer, LOOP_DIVIDE, count, workers);
    launch.longer = put_binary(writer, LOOP_SUBTRACT, count,
                               put_binary(writer, LOOP_MULTIPLY, launch.share, workers));
    Node *chunk = put_with(writer, LOOP_DIVIDE, launch.share, sharing->chunks);
    launch.chunk = put_select(writer, put_with(writer, LOOP_EQUAL, workers, 1), count,
                              put_with(writer, LOOP_MAXIMUM, chunk, 1));
    Node *longest = put_binary(writer, LOOP_ADD, launch.share,
                               put_with(writer, LOOP_MINIMUM, launch.longer, 1));
    launch.chunks =
        put_binary(writer, LOOP_MULTIPLY, put_divide_up(writer, longest, launch.chunk), workers);
    if (loop->program->private_copies.count) {
        Node *each =
            put_binary(writer, LOOP_DIVIDE, shares, put_convert(writer, workers, TYPE_F64));
        Node *scale = put_float(writer, TYPE_F64, sharing->slots_per_worker);
        launch.private_copy_room =
            lower_convert(host, put_binary(writer, LOOP_MULTIPLY, each, scale), TYPE_I64);
    }
    if (loop->workspace_bytes) {
        launch.stride = round_up(loop->workspace_bytes, PAGE_BYTES);
        Node *others = put_with(writer, LOOP_MULTIPLY, put_with(writer, LOOP_SUBTRACT, workers, 1),
                                launch.stride);
        launch.workspace =
            host_allocate(host, put_with(writer, LOOP_ADD, others, loop->workspace_bytes), false);
    }

    Writer *amx = uses_amx(loop) ? begin_amx_task(host) : NULL;
    Lowering *worker = lower_worker(host, loop, &launch);
    Routine *task = amx ? end_amx_task(amx, worker->writer->routine) : worker->writer->routine;
    Node *shared = store_words(writer, &worker->captures, FIRST_CAPTURE);
    Node *queue = begin_for(writer, put_i64(writer, 0), launch.queues, put_i64(writer, 1));
    put_store(writer,
              put_offset(writer, shared, put_with(writer, LOOP_MULTIPLY, queue, QUEUE_WORDS)),
              put_i64(writer, 0), NULL);
    end_block(writer);
    host_parallel_for(host, task, shared, workers);
    if (launch.workspace)
        host_release_last(host);
    end_block(writer);
}
