/* The parameters of a backward kernel, and of a forward one that saves for it. */
#include "grad/grad.h"

#include "base/text.h"

#include <string.h>

static bool may_be_float(const Parameter *parameter) {
    return parameter->kind == PARAMETER_TENSOR &&
           (parameter->type_variable >= 0 || is_float(parameter->type));
}

static bool is_taken(const Signature *signature, const char *name) {
    bool taken = false;
    for (int i = 0; i < signature->parameter_count; i++)
        taken |= !strcmp(signature->parameters[i].name, name);
    for (int i = 0; i < signature->dimension_count; i++)
        taken |= !strcmp(signature->dimensions[i], name);
    for (int i = 0; i < signature->type_variable_count; i++)
        taken |= !strcmp(signature->type_variables[i], name);
    return taken;
}

static Parameter renamed(Context *context, const Signature *signature, Parameter model,
                         const char *prefix, const char *suffix) {
    model.name = format_string(context, "%s%s%s", prefix, model.name, suffix);
    while (is_taken(signature, model.name))
        model.name = format_string(context, "%s_", model.name);
    model.output = model.updated = model.atomic = false;
    model.loaded = true;
    return model;
}

/* Whether the inputs that are always given bind every dimension of an extent. */
static bool follows_from_inputs(const Signature *signature, const Extent *extent) {
    if (extent->left)
        return follows_from_inputs(signature, extent->left) &&
               follows_from_inputs(signature, extent->right);
    for (int i = 0; extent->kind == EXTENT_DIMENSION && i < signature->parameter_count; i++) {
        const Parameter *input = &signature->parameters[i];
        bool binds = input->kind == PARAMETER_TENSOR && !input->output && !input->optional;
        for (int axis = 0; binds && axis < input->rank; axis++)
            if (input->extents[axis]->kind == EXTENT_DIMENSION &&
                input->extents[axis]->value == extent->value)
                return true;
    }
    return extent->kind != EXTENT_DIMENSION;
}

static bool binds_nothing(const Signature *signature, const Parameter *output) {
    bool follows = output->type_variable < 0;
    for (int i = 0; i < signature->parameter_count; i++) {
        const Parameter *input = &signature->parameters[i];
        follows |= input->kind == PARAMETER_TENSOR && !input->output && !input->optional &&
                   input->type_variable == output->type_variable;
    }
    for (int axis = 0; axis < output->rank; axis++)
        follows &= follows_from_inputs(signature, output->extents[axis]);
    return follows;
}

static bool *chosen_tensors(Context *context, const Signature *forward, const char *const *names,
                            int count) {
    bool *chosen = NEW_ARRAY(context, bool, forward->parameter_count), any = count > 0;
    Text floats = {.context = context};
    for (int i = 0; i < forward->parameter_count; i++) {
        const Parameter *parameter = &forward->parameters[i];
        if (may_be_float(parameter))
            text_print(&floats, "%s%s", floats.length ? ", " : "it has ", parameter->name);
        any |= chosen[i] = !count && may_be_float(parameter) && !parameter->output;
    }
    for (int n = 0; n < count; n++) {
        int i = 0;
        while (i < forward->parameter_count && strcmp(forward->parameters[i].name, names[n]) != 0)
            i++;
        if (i == forward->parameter_count || !may_be_float(&forward->parameters[i]))
            fail(context, FAULT_USAGE, NOWHERE, floats.length ? text_string(&floats) : NULL,
                 "%s has no float tensor called %s", forward->name, names[n]);
        chosen[i] = true;
    }
    if (!any)
        FAIL_AT(context, forward->position, "%s has no float input, and so no gradient",
                forward->name);
    return chosen;
}

const Saving *declare_saving(Context *context, const Signature *forward, int count) {
    int inherited = forward->parameter_count, output = 0;
    const Parameter *model = forward->parameters;
    while (output < inherited &&
           !(model[output].output && !model[output].optional && may_be_float(&model[output])))
        output++;
    enum { ROW_VALUES = 2 /* an online softmax's maximum and sum */ };
    bool has_output = count < 0;
    count = output == inherited ? 0 : has_output ? 1 + ROW_VALUES * (count == SAVE_ROWS) : count;
    Saving *saving = MAKE(context, Saving, *forward, output, count, has_output);
    Signature *signature = &saving->signature;
    signature->parameters = NEW_ARRAY(context, Parameter, inherited + count);
    memcpy(signature->parameters, model, (size_t)inherited * sizeof *model);
    for (int i = 0; i < saving->count; i++) {
        const char *suffix = !has_output ? format_string(context, "_saved%d", i)
                             : i         ? format_string(context, "_rows%d", i - 1)
                                         : "_saved";
        Parameter saved = renamed(context, signature, model[output], "", suffix);
        saved.optional = has_output && !i && count > 1; /* the caller may keep Y itself */
        saved.rank -= has_output && i && saved.rank > saved.leading_axes;
        if (!has_output || i) {
            saved.type = TYPE_F32;
            saved.type_variable = -1;
        }
        saved.output = true;
        saved.loaded = false;
        signature->parameters[signature->parameter_count++] = saved;
    }
    return saving;
}

Instance saving_instance(Context *context, const Saving *saving, Instance forward) {
    Instance instance = forward;
    int count = saving->signature.parameter_count;
    instance.constants = NEW_ARRAY(context, Number, count);
    memcpy(instance.constants, forward.constants, (size_t)(count - saving->count) * sizeof(Number));
    for (int i = count - saving->count; i < count; i++)
        instance.constants[i] = (Number){TYPE_BOOL, true};
    return instance;
}

const Derivative *declare_derivative(Context *context, const Signature *forward,
                                     const char *const *names, int count, int saved) {
    int inherited = forward->parameter_count, outputs = 0, float_outputs = 0;
    Signature written = *forward;
    written.parameter_count -= saved;
    const bool *chosen = chosen_tensors(context, &written, names, count);
    Derivative *derivative = NEW(context, Derivative);
    *derivative =
        (Derivative){forward, *forward, NEW_ARRAY(context, int, inherited),
                     NEW_ARRAY(context, int, inherited), NEW_ARRAY(context, bool, 3 * inherited)};
    Signature *signature = &derivative->signature;
    Parameter *parameters = signature->parameters = NEW_ARRAY(context, Parameter, 3 * inherited);
    signature->name = format_string(context, "%s_grad", forward->name);
    for (int i = 0; i < inherited; i++) {
        parameters[i] = forward->parameters[i];
        derivative->saved[i] = i >= written.parameter_count;
        parameters[i].output &= !derivative->saved[i];
        parameters[i].optional &= !derivative->saved[i];
        parameters[i].loaded |= derivative->saved[i];
        if (parameters[i].output)
            parameters[i].name = "";
        outputs += parameters[i].output;
        float_outputs += parameters[i].output && may_be_float(&parameters[i]);
    }
    if (!float_outputs)
        FAIL_AT(context, forward->position, "%s has no float output, and so no gradient",
                forward->name);
    for (int i = 0; i < inherited; i++) {
        const Parameter *model = &forward->parameters[i];
        derivative->before[i] = derivative->gradient[i] = -1;
        if (!model->output || derivative->saved[i])
            continue;
        parameters[i] = renamed(context, signature, *model, "D", "");
        parameters[i].optional |= outputs > 1 && binds_nothing(forward, model);
        if (!model->loaded && !model->atomic)
            continue;
        Parameter before = renamed(context, signature, *model, "", "_before");
        before.optional = true;
        parameters[derivative->before[i] = signature->parameter_count++] = before;
    }
    for (int i = 0; i < written.parameter_count; i++) {
        const Parameter *model = &forward->parameters[i];
        if (!chosen[i])
            continue;
        Parameter gradient =
            renamed(context, signature, *model, "D", model->output ? "_before" : "");
        gradient.output = true;
        gradient.loaded = false;
        parameters[derivative->gradient[i] = signature->parameter_count++] = gradient;
    }
    return derivative;
}

Instance backward_instance(Context *context, const Derivative *derivative, Instance forward) {
    Instance backward = forward;
    backward.constants = NEW_ARRAY(context, Number, derivative->signature.parameter_count);
    for (int i = 0; i < derivative->forward->parameter_count; i++) {
        const Parameter *parameter = &derivative->forward->parameters[i];
        bool given = !parameter->optional || forward.constants[i].bits;
        backward.constants[i] =
            parameter->kind == PARAMETER_TENSOR ? (Number){TYPE_BOOL, given} : forward.constants[i];
        if (derivative->gradient[i] >= 0)
            backward.constants[derivative->gradient[i]] = backward.constants[i];
    }
    return backward;
}

Instance forward_instance(Context *context, const Derivative *derivative, Instance backward) {
    Instance forward = backward;
    forward.constants = duplicate(context, backward.constants,
                                  (size_t)derivative->forward->parameter_count, sizeof(Number));
    for (int i = 0; i < derivative->forward->parameter_count; i++)
        if (derivative->saved[i])
            forward.constants[i] = (Number){TYPE_BOOL, true};
    return forward;
}
