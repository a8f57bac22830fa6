/* One program, run by one worker: the mapper that sends each root to its nest. */
#include "lower/atomic.h"
#include "lower/worker/launch.h"
#include "lower/worker/worker.h"

enum { LONG_PROGRAM = 300 /* operations */ };

typedef void (*LowerRoot)(Worker *worker, const Op *op);

static bool is_stored(Lowering *lowering, const Value *value) {
    const Worker *worker = lowering->mapping;
    return worker->program->buffers[value->id];
}

static Lanes read_stored(Lowering *lowering, const Value *value, const Point *point) {
    Worker *worker = lowering->mapping;
    if (worker->sums)
        return uniform(worker->sums);
    Node *held = load_buffer(worker, worker->program->buffers[value->id], point);
    return uniform(lower_convert(lowering, held, value->type));
}

static void lower_definition(Worker *worker, const Op *op) {
    fill_with_tile(worker, worker->program->buffers[result_of(op)->id], result_of(op), true,
                   worker->program->steps[op->id].nest);
}

static void lower_any_atomic(Lowering *lowering, const Op *op) {
    if (accessed_shape(op)->rank)
        lower_tile_write(lowering->mapping, op);
    else
        lower_plain_op(lowering, op);
}

static void lower_update(Worker *worker, const Op *op) {
    lower_both_ways(worker->lowering, op, lower_any_atomic);
}

static LowerRoot lowering_of(const Worker *worker, const Op *op) {
    Opcode code = op->code;
    if (code == OP_ATOMIC)
        return lower_update;
    if (code == OP_STORE)
        return accessed_shape(op)->rank ? lower_tile_write : NULL;
    if (code == OP_REDUCE || code == OP_ARG_REDUCE)
        return lower_cpu_reduction;
    if (code == OP_SORT || code == OP_ARG_SORT)
        return lower_cpu_sort;
    if (can_be_lazy(op))
        return worker->program->buffers[result_of(op)->id] ? lower_definition : NULL;
    return code == OP_MMA    ? lower_cpu_contraction
           : code == OP_SCAN ? lower_cpu_scan
           : code == OP_PUT  ? lower_cpu_put
                             : NULL;
}

static void lower_accumulating_loop(Worker *worker, const Op *loop) {
    Writer *writer = worker->writer;
    Buffer *const *buffers = worker->program->buffers;
    for (int i = 0; i < loop->results.count; i++) {
        const Buffer *buffer = buffers[loop->results.items[i]->id];
        if (buffer && buffer->loop == loop)
            worker->unstarted[buffer->owner->id] = put_variable(writer, put_bool(writer, true));
    }
    lower_plain_op(worker->lowering, loop);
    for (int i = 0; i < loop->results.count; i++) {
        const Buffer *buffer = buffers[loop->results.items[i]->id];
        if (!buffer || buffer->loop != loop)
            continue;
        begin_if(writer, put_get(writer, worker->unstarted[buffer->owner->id]));
        fill_with_tile(worker, buffer, operand(loop, first_carried_operand(loop) + i), false,
                       worker->program->steps[loop->id].moves[i]);
        if (buffer->store && operand(buffer->store, 0) != loop->results.items[i])
            lower_tile_write(worker, buffer->store);
        end_block(writer);
        worker->unstarted[buffer->owner->id] = NULL;
    }
}

static bool lower_root(Lowering *lowering, const Op *op) {
    Worker *worker = lowering->mapping;
    /* What every step of a long program hoisted would be live all at once, and make register
     * allocation quadratic. */
    if (worker->program->op_count > LONG_PROGRAM && !lowering->on_gpu)
        worker->writer->floor = worker->writer->block;
    if (worker->program->steps[op->id].deferred)
        return true;
    if (worker->program->steps[op->id].decoding) {
        lower_decoding_loop(worker, op);
        return true;
    }
    if (is_sequential_loop(op)) {
        lower_accumulating_loop(worker, op);
        return true;
    }
    LowerRoot lower = lowering_of(worker, op);
    if (!lower)
        return false;
    /* A root reads what it writes only at the point it writes, but for a sort and an atomic. An
     * empty tile has no point whose reading could go ahead. */
    bool empty = false;
    for (int i = 0; i < op->operands.count; i++)
        empty = empty || !tile_elements(lowering->plan, &operand(op, i)->shape);
    bool rereads = is_sort(op) || op->code == OP_ATOMIC;
    worker->writer->steady = rereads || empty ? NULL : worker->writer->block;
    lower(worker, op);
    worker->writer->steady = NULL;
    return true;
}

static void move_tiles(Lowering *lowering, const Op *edge, int count, Value *const *to,
                       Value *const *from) {
    Worker *worker = lowering->mapping;
    const ProgramPlan *program = worker->program;
    const Nest *nests = program->steps[edge->id].moves;
    enum { SET_ASIDE, MOVE, BRING_BACK };
    for (int phase = SET_ASIDE; phase <= BRING_BACK; phase++) {
        for (int i = 0; i < count; i++) {
            const Buffer *buffer = program->buffers[to[i]->id];
            const Buffer *aside = edge->code == OP_YIELD ? program->asides[to[i]->id] : NULL;
            if (!buffer || buffer == program->buffers[from[i]->id] || buffer->loop == edge)
                continue;
            if (phase == (aside ? SET_ASIDE : MOVE))
                fill_with_tile(worker, aside ? aside : buffer, from[i], false, nests[i]);
            else if (aside && phase == BRING_BACK)
                copy_buffer(worker, buffer, aside, nests[i]);
        }
    }
}

static void lower_body(Lowering *lowering, void *loop) {
    lower_region(lowering, ((const LoopPlan *)loop)->loop->regions[0]);
}

void lower_program(Lowering *lowering, const LoopPlan *loop) {
    static const Mapper mapper = {is_stored, read_stored, lower_root, move_tiles, NULL};
    Routine *routine = lowering->writer->routine;
    Worker worker = {lowering, lowering->writer, loop->program, .unstarted = lowering->marks};
    routine->loop_number = loop_number(lowering->plan, loop->loop);
    for (int i = 0; i < loop->snapshots.count; i++)
        PUSH(lowering->context, routine->slots,
             ((Slot){loop->snapshots.items[i].name, loop->snapshots.items[i].bytes}));
    lowering->mapper = &mapper;
    lowering->mapping = &worker;
    lower_bodies(lowering, loop->loop, lower_body, (void *)loop);
    lowering->writer->floor = NULL;
    lowering->mapper = NULL;
    lowering->mapping = NULL;
}
