/* The steps of the derivation, and how the kernel's parameters enter and leave it. Inside, every
 * output of the forward kernel and every gradient is a scratch tensor. */
#include "grad/grad.h"

#include "analysis/analysis.h"
#include "grad/dependence.h"
#include "grad/owners.h"
#include "grad/state.h"
#include "prep/prep.h"

/* A parameter of the forward kernel. */
typedef struct {
    Tensor *tensor;   /* the input, or the scratch that stands for the output; NULL if absent */
    Tensor *incoming; /* DY, if it is given */
    Tensor *gradient; /* DX, if it is wanted */
    Tensor *sum;      /* the scratch in which that is summed */
    Op *copy_out;
} Port;

Tensor *parameter_tensor(const Function *function, int parameter) {
    if (parameter < 0 || (function->signature->parameters[parameter].optional &&
                          !function->instance.constants[parameter].bits))
        return NULL;
    for (int i = 0; i < function->tensors.count; i++)
        if (function->tensors.items[i]->parameter == parameter)
            return function->tensors.items[i];
    return NULL;
}

static ElementType parameter_type(const Function *function, const Parameter *parameter) {
    return parameter->type_variable < 0 ? parameter->type
                                        : function->instance.types[parameter->type_variable];
}

static Value *build_extent(Builder *builder, const Extent *extent) {
    const Function *function = builder->function;
    if (extent->left) {
        Value *left = build_extent(builder, extent->left);
        return build_binary(builder, extent_opcode(extent->kind), left,
                            build_extent(builder, extent->right));
    }
    if (extent->kind == EXTENT_LITERAL)
        return build_integer(builder, extent->value);
    bool is_dimension = extent->kind == EXTENT_DIMENSION;
    const Parameter *named = is_dimension ? NULL : &function->signature->parameters[extent->value];
    if (named && named->kind == PARAMETER_CONSTANT)
        return build_integer(builder, (int64_t)function->instance.constants[extent->value].bits);
    Value *value = build_value(builder, named ? OP_SCALAR : OP_DIMENSION,
                               named ? parameter_type(function, named) : TYPE_I64, NULL, 0, NULL);
    value->op->index = (int)extent->value;
    return build_convert(builder, value, TYPE_I64);
}

static Tensor *scratch_like(Builder *builder, const Parameter *model, ElementType type) {
    Value *extents[MAX_TENSOR_RANK];
    for (int axis = 0; axis < model->rank; axis++)
        extents[axis] = build_extent(builder, model->extents[axis]);
    return build_scratch(builder, model->name, type, model->rank, extents);
}

/* A parallel loop that sets `to` from `from`, or to zeros if that is NULL. */
static Op *build_copy(Builder builder, const Tensor *scratch, Tensor *to, Tensor *from) {
    Value *zero = build_integer(&builder, 0), *indexes[MAX_TENSOR_RANK];
    if (!to->rank)
        ensure_program(&builder);
    Op *loop = to->rank ? open_parallel(&builder) : builder.region->owner;
    Shape shape = {0};
    for (int axis = 0; axis < to->rank; axis++) {
        bool tiled = axis >= to->rank - 2;
        Level level = add_parallel_counter(&builder, loop, zero, operand(scratch->scratch, axis),
                                           (Counter){1, tiled ? &(Span){0} : NULL, "(element)"});
        indexes[axis] = level_value(level);
        if (tiled)
            shape.axes[shape.rank++].span = level_counter(level).span;
    }
    for (int axis = 0; axis < shape.rank; axis++) {
        Value **index = &indexes[to->rank - shape.rank + axis];
        *index = build_binary(&builder, OP_ADD, *index, build_coordinate(&builder, &shape, axis));
    }
    build_write(&builder, OP_STORE, to,
                from ? build_load(&builder, from, &shape, indexes)
                     : build_zeros(&builder, to->type, &shape),
                indexes);
    return loop;
}

static Port *copy_forward(Grad *grad, const Derivative *derivative, const Function *forward) {
    Builder *builder = &grad->builder;
    const Signature *signature = derivative->forward;
    Port *ports = NEW_ARRAY(grad->context, Port, signature->parameter_count);
    for (int i = 0; i < signature->parameter_count; i++) {
        const Parameter *parameter = &signature->parameters[i];
        Port *port = &ports[i];
        port->tensor = parameter_tensor(grad->function, i);
        port->gradient = parameter_tensor(grad->function, derivative->gradient[i]);
        if (port->gradient && !is_float(port->gradient->type))
            fail(grad->context, FAULT_KERNEL, parameter->position,
                 "name the inputs that get gradients, as in --grad=X,W",
                 "%s holds %s, which has no gradient", parameter->name,
                 element_name(port->gradient->type));
        if (derivative->saved[i]) /* it may not write to what is now an input */
            port->tensor = scratch_like(builder, parameter, port->tensor->type);
        if (!parameter->output || derivative->saved[i])
            continue;
        port->incoming = port->tensor && is_float(port->tensor->type) ? port->tensor : NULL;
        port->tensor = scratch_like(builder, parameter, parameter_type(grad->function, parameter));
        Tensor *before = parameter_tensor(grad->function, derivative->before[i]);
        if (before)
            build_copy(*builder, port->tensor, port->tensor, before);
    }
    Op *last = builder->region->last;
    Copier copier = {.builder = builder};
    for (const Op *op = forward->body->first; op; op = op->next)
        copy_op(&copier, op);
    for (Op *op = last->next; op; op = walk_next(builder->region, op))
        if (op->tensor && op->tensor->parameter >= 0)
            op->tensor = ports[op->tensor->parameter].tensor;
    return ports;
}

/* Programs that stored to one element would race, so only a program's own stores can collide. */
static bool may_hide(Grad *grad, Analysis *analysis, const Op *store, const Op *earlier) {
    Op *program = enclosing_program(store);
    if (!may_follow(earlier, store))
        return false;
    for (const Op *outer = program->parent->owner; outer; outer = outer->parent->owner)
        if (outer->code == OP_FOR && region_within(outer->parent, store->tensor->scratch->parent))
            return true;
    if (program != enclosing_program(earlier))
        return true;
    if (store != earlier)
        return !disjoint_accesses(analysis, earlier, store);
    const Nest *nest = study_nest(grad->context, grad->function, program, NULL);
    return !nest ||
           counters_around(nest, store->parent) &
               ~determined_by(nest, store, UINT32_MAX, counters_around(nest, program->regions[0]))
                    .counters;
}

static void find_hiding_stores(Grad *grad, const Port *ports, int port_count) {
    const Region *body = grad->function->body;
    Analysis *analysis = analyse(grad->context, grad->function, NULL);
    for (const Op *store = body->first; store; store = walk_next(body, store)) {
        if (store->code != OP_STORE || !grad->varied_tensors[store->tensor->id])
            continue;
        const Op *source = operand(store, 0)->op;
        if (source && source->code == OP_LOAD && source->tensor->parameter >= port_count)
            continue; /* from Y_before, whose gradient is what this would clear */
        bool *clears = &grad->clears[store->id];
        for (int i = 0; i < port_count; i++)
            *clears |= ports[i].tensor == store->tensor && ports[i].gradient;
        for (const Op *op = body->first; op && !*clears; op = walk_next(body, op))
            *clears = opcode_has(op->code, WRITES_MEMORY) && op->tensor == store->tensor &&
                      may_hide(grad, analysis, store, op);
    }
}

static void study_forward(Grad *grad, const Derivative *derivative, const Port *ports) {
    Context *context = grad->context;
    const Function *function = grad->function;
    int port_count = derivative->forward->parameter_count;
    count_iterations(grad);
    grad->varied = NEW_ARRAY(context, bool, function->value_count);
    grad->frozen = NEW_ARRAY(context, bool, function->value_count);
    grad->adjoints = NEW_ARRAY(context, Adjoint, function->value_count);
    grad->online_top = NEW_ARRAY(context, int, function->op_count);
    grad->clears = NEW_ARRAY(context, bool, function->op_count);
    grad->varied_tensors = NEW_ARRAY(context, bool, function->tensors.count);
    grad->shadows = NEW_ARRAY(context, Tensor *, function->tensors.count);
    for (int i = 0; i < port_count; i++)
        if (ports[i].tensor && ports[i].gradient)
            grad->varied_tensors[ports[i].tensor->id] = true;
    freeze_extremes(grad);
    find_varied(grad);
    find_hiding_stores(grad, ports, port_count);
}

static bool is_loaded(const Grad *grad, const Tensor *tensor, bool or_cleared) {
    const Region *body = grad->function->body;
    for (const Op *op = body->first; op != grad->forward_end; op = walk_next(body, op))
        if (op->tensor == tensor && (op->code == OP_LOAD || (or_cleared && grad->clears[op->id])))
            return true;
    return false;
}

/* DY is itself the adjoint of an output, unless the backward pass has to change that. */
static void open_shadows(Grad *grad, const Derivative *derivative, Port *ports) {
    Builder *builder = &grad->builder;
    for (const Op *op = grad->function->body->first; op != grad->forward_end; op = op->next)
        if (op->code == OP_SCRATCH && is_loaded(grad, op->tensor, false))
            make_shadow(grad, op->tensor);
    for (int i = 0; i < derivative->forward->parameter_count; i++) {
        Port *port = &ports[i];
        Tensor **shadow = port->tensor ? &grad->shadows[port->tensor->id] : NULL;
        if (port->gradient) {
            port->sum =
                scratch_like(builder, &derivative->signature.parameters[derivative->gradient[i]],
                             computed_type(port->gradient->type));
            if (shadow)
                *shadow = port->sum;
        }
        if (!shadow || !port->incoming || !grad->varied_tensors[port->tensor->id])
            continue;
        if (!*shadow && is_loaded(grad, port->tensor, true))
            make_shadow(grad, port->tensor);
        if (*shadow)
            build_copy(*builder, *shadow, *shadow, port->incoming);
        else
            *shadow = port->incoming;
    }
}

/* A narrow gradient is summed in place only if that rounds no element more than twice. */
static bool can_sum_in_place(const Function *function, const Port *port) {
    int stores = 0;
    for (const Op *op = function->body->first; op; op = walk_next(function->body, op)) {
        if (op->tensor != port->sum || op->code == OP_SCRATCH)
            continue;
        stores += op->code == OP_STORE;
        bool repeats = op->code == OP_ATOMIC;
        for (const Op *outer = op; outer; outer = outer->parent->owner)
            repeats |= op->code == OP_LOAD && outer->code == OP_FOR;
        if (is_narrow_float(port->gradient->type) && (repeats || stores > 2))
            return false;
    }
    return true;
}

static void sum_in_place(Grad *grad, const Port *port) {
    const Region *body = grad->function->body;
    Tensor *gradient = port->gradient;
    remove_op(port->copy_out);
    for (Op *op = body->first; op; op = walk_next(body, op)) {
        if (op->tensor != port->sum || op->code == OP_SCRATCH)
            continue;
        Builder builder = builder_before(&grad->builder, op);
        op->tensor = gradient;
        if (op->code == OP_STORE) {
            op->operands.items[0] = build_convert(&builder, operand(op, 0), gradient->type);
        } else if (op->code == OP_LOAD) {
            Value *loaded =
                build_load(&builder, gradient, &result_of(op)->shape, op->operands.items);
            *op = (Op){op->id,
                       OP_CONVERT,
                       op->position,
                       .results = op->results,
                       .parent = op->parent,
                       .previous = op->previous,
                       .next = op->next};
            PUSH(grad->context, op->operands, loaded);
        }
    }
    if (!port->sum->written_first)
        build_copy(builder_before(&grad->builder, port->sum->scratch), port->sum, gradient, NULL);
}

Function *function_like(Context *context, const Signature *signature, const Function *forward,
                        Instance instance) {
    if (forward->prepared)
        FAIL_HINT(context, forward->signature->position, "use its source, or the stage ir",
                  "cannot differentiate prepared IR");
    instance.pinned = forward->instance.pinned;
    Function *function = new_function(context, signature, instance);
    function->source = forward->source;
    function->loop_names = forward->loop_names;
    function->precise = true; /* so that tidying it keeps every bit, whichever math it will get */
    return function;
}

Function *differentiate(Context *context, const Derivative *derivative, const Function *forward,
                        Instance instance, Strings *notes) {
    for (int i = 0; i < forward->tensors.count; i++)
        if (forward->tensors.items[i]->shares)
            FAIL_HINT(context, forward->tensors.items[i]->scratch->position,
                      "take the gradient of the source file",
                      "a stored stage that reshapes a scratch tensor has no gradient");
    Function *function = function_like(context, &derivative->signature, forward, instance);
    Position position = forward->signature->position;
    int port_count = derivative->forward->parameter_count;
    Grad grad = {
        context, function, {context, function, function->body, NULL, position}, .notes = notes};
    grad.copier.builder = &grad.builder;
    Port *ports = copy_forward(&grad, derivative, forward);
    normalize_forward(&grad);
    for (int i = 0; i < port_count; i++)
        if (derivative->saved[i]) /* only the output beside the rows is optional */
            take_saving_store(&grad, ports[i].tensor, parameter_tensor(function, i),
                              derivative->forward->parameters[i].optional);
    study_forward(&grad, derivative, ports);

    stand_before(&grad.builder, function->body->last);
    const Op *last = function->body->last->previous;
    /* Being an effect, it marks where the backward pass starts until all its dead code is gone. */
    Tensor *marker = build_scratch(&grad.builder, "start", TYPE_I64, 0, (Value *[]){NULL});
    grad.forward_end = marker->scratch;
    open_shadows(&grad, derivative, ports);
    reverse_from(&grad, last);
    grad.builder.position = position;
    for (Port *port = ports; port < ports + port_count; port++)
        if (port->gradient)
            port->copy_out = build_copy(grad.builder, port->sum, port->gradient, port->sum);
    record_recalls(&grad);

    tidy_function(context, function, "grad");
    give_gradients_owners(context, function, grad.forward_end, derivative->saved, notes);
    for (const Port *port = ports; port < ports + port_count; port++)
        if (port->gradient && can_sum_in_place(function, port))
            sum_in_place(&grad, port);
    remove_dead_stores(context, function);
    tidy_function(context, function, "grad");
    function->precise = false;
    return function;
}
