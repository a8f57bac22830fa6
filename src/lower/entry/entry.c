#include "lower/entry/entry.h"

#include "loop/merge.h"
#include "lower/entry/dispatch.h"
#include "lower/entry/launcher.h"
#include "lower/gpu/mapping.h"
#include "lower/worker/launch.h"
#include "types/entry.h"

static void lower_parallel_loop(Lowering *host, const Alternative *planned) {
    (host->plan->target->gpu ? lower_gpu_loop : lower_cpu_loop)(host, planned->loop);
}

static void lower_host_statement(Lowering *host, const Op *op) {
    const Plan *plan = host->plan;
    Writer *writer = host->writer;
    Node *stop = host->mapping;
    const Op *owner = op->parent->owner;
    if (!op->previous && owner && is_sequential_loop(owner))
        host_return_if_stopped(host, PUT(writer, LOOP_POLL, scalar_kind(TYPE_I32), stop));
    if (op->code == OP_ASSERT) {
        host_return_if(host, put_not(host->writer, scalar_of(host, operand(op, 0))),
                       op->position.line);
    } else if (op->code == OP_PICKED) {
        Node *picked = lower_pick(host, plan->version->choices.items[op->index]);
        host->scalars[result_of(op)->id] = put_with(writer, LOOP_EQUAL, picked, 0);
    } else if (op->code == OP_LOAD) {
        host->scalars[result_of(op)->id] = host_load_element(host, op);
    } else if (op->code == OP_SCRATCH) {
        host_make_scratch(host, op);
    } else if (op->code == OP_PARALLEL && has_launchers(plan)) {
        call_launcher(host, plan->loops.items[loop_number(plan, op)]);
    } else if (op->code == OP_PARALLEL) {
        const LoopPlan *loop = plan->loops.items[loop_number(plan, op)];
        if (loop->choice)
            lower_choice(host, loop->choice, lower_parallel_loop);
        else
            lower_parallel_loop(host, &(Alternative){.loop = loop});
        host_return_if_stopped(host, put_load(writer, stop, 1, NULL));
    } else {
        lower_plain_op(host, op);
    }
}

static bool lower_host_op(Lowering *host, const Op *op) {
    ScratchUses uses = host->plan->lifetimes ? host->plan->lifetimes[op->id] : (ScratchUses){0};
    for (int i = 0; i < uses.first.count; i++)
        host_begin_lifetime(host, uses.first.items[i]);
    lower_host_statement(host, op);
    for (int i = 0; i < uses.last.count; i++)
        host_end_lifetime(host, uses.last.items[i]);
    return true;
}

static void lower_version(Lowering *host, const Alternative *version) {
    const Function *function = version->plan->function;
    start_function(host);
    for (int i = 0; i < function->tensors.count; i++)
        if (function->tensors.items[i]->parameter >= 0)
            host_load_tensor_at(
                host, function->tensors.items[i], host->writer->routine->parameters.items[0],
                first_word(function->signature, function->tensors.items[i]->parameter));
    lower_region(host, function->body);
}

Routine *lower_entry(Context *context, const Choice *schedule, Unit *unit, const char *name) {
    static const Mapper mapper = {.lower_op = lower_host_op};
    const Plan *plan = schedule->alternatives.items[0].plan;
    const Function *function = plan->function;
    Lowering *host = new_lowering(plan, unit, name, ROUTINE_EXPORTED, scalar_kind(TYPE_I32));
    Writer *writer = host->writer;
    host->mapper = &mapper;
    host->prelude = new_prelude(context);
    Node *words = put_parameter(writer, pointer_kind(TYPE_I64, SPACE_GLOBAL), "words");
    host->services = put_parameter(writer, pointer_kind(TYPE_I64, SPACE_GLOBAL), "services");
    host->dimensions = NEW_ARRAY(context, Node *, function->signature->dimension_count);
    for (int i = 0; i < function->signature->dimension_count; i++)
        host->dimensions[i] = load_word(writer, words, i, scalar_kind(TYPE_I64));
    if (schedule->alternatives.count == 1) {
        begin_if(writer, put_binary(writer, LOOP_EQUAL, host->services,
                                    put_constant(writer, host->services->kind, 0)));
        return_unless_compiled(host, plan->version);
        PUT(writer, LOOP_RETURN, NO_KIND, put_integer(writer, TYPE_I32, ENTRY_OK));
        end_block(writer);
    }
    host->mapping = host->stop =
        load_word(writer, host->services, SERVICE(stop), pointer_kind(TYPE_I32, SPACE_GLOBAL));
    if (plan->target->device != DEVICE_CPU)
        host->stop = load_word(writer, host->services, SERVICE(device_stop), host->stop->kind);

    lower_choice(host, schedule, lower_version);
    PUT(writer, LOOP_RETURN, NO_KIND, put_integer(writer, TYPE_I32, ENTRY_OK));
    end_routine(writer);
    merge_equal_routines(context, unit);
    return writer->routine;
}
