#include "tensorfile/arguments.h"

#include "base/files.h"
#include "base/integer.h"
#include "base/suggest.h"
#include "tensorfile/tensorfile.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

typedef struct {
    Context *context;
    const tilec_signature *signature;
    const ArgumentRequest *request;
    HostArguments *arguments;
    const char **type_names;    /* by type variable, once it is bound */
    const HostTensor **leading; /* by dimension: the axes that B=[2,3] gives a *B, as a list */
} Binder;

bool is_tensor_parameter(const HostArguments *arguments, int parameter) {
    return arguments->signature->parameters[parameter].kind == TILEC_TENSOR_PARAMETER &&
           arguments->operands[parameter].origin != FROM_NONE;
}

bool is_output(const HostArguments *arguments, int parameter) {
    return is_tensor_parameter(arguments, parameter) &&
           arguments->signature->parameters[parameter].output;
}

bool is_owner(const HostArguments *arguments, int parameter) {
    return is_tensor_parameter(arguments, parameter) &&
           arguments->operands[parameter].owner == parameter;
}

HostTensor *tensor_of(const HostArguments *arguments, int parameter) {
    return &arguments->operands[arguments->operands[parameter].owner].tensor;
}

DLTensor view_of(HostTensor *tensor) {
    DLTensor view = {
        .data = tensor->data, .device = {kDLCPU, 0}, .ndim = tensor->rank, .shape = tensor->shape};
    (void)tilec_type_named(element_name(tensor->type), &view.dtype);
    return view;
}

static int parameter_named(const tilec_signature *signature, const char *name) {
    for (int i = 0; i < signature->parameter_count; i++)
        if (!strcmp(signature->parameters[i].name, name))
            return i;
    return -1;
}

static int type_variable_named(const tilec_signature *signature, const char *name) {
    return find_string(signature->type_variables, signature->type_variable_count, name);
}

static _Noreturn void refuse_name(const Binder *binder, const char *name) {
    Context *context = binder->context;
    const tilec_signature *signature = binder->signature;
    Strings names = {0};
    Text usage = {.context = context};
    text_print(&usage, "it is %s(", signature->name);
    for (int i = 0; i < signature->parameter_count; i++) {
        PUSH(context, names, signature->parameters[i].name);
        text_print(&usage, "%s%s", i ? ", " : "", signature->parameters[i].declaration);
    }
    text_print(&usage, ")");
    for (int i = 0; i < signature->dimension_count; i++)
        PUSH(context, names, signature->dimensions[i]);
    for (int i = 0; i < signature->type_variable_count; i++)
        PUSH(context, names, signature->type_variables[i]);
    const char *near = suggest_name(context, name, names.items, names.count);
    fail(context, FAULT_USAGE, NOWHERE, near ? near : text_string(&usage),
         "%s has no parameter, dimension or type variable `%s`", signature->name, name);
}

static bool read_integer(const char *string, tilec_argument *argument) {
    int base = strpbrk(string, "xX") ? 16 : 10;
    char *end;
    errno = 0;
    argument->kind = TILEC_INTEGER;
    argument->as.integer = strtoll(string, &end, base);
    if (errno == ERANGE && !strchr(string, '-')) {
        errno = 0;
        argument->kind = TILEC_UNSIGNED;
        argument->as.unsigned_integer = strtoull(string, &end, base);
    }
    return end != string && !*end && !errno;
}

static tilec_argument read_number(Context *context, const char *name, const char *string) {
    tilec_argument argument = {0};
    if (!strcasecmp(string, "true") || !strcasecmp(string, "false"))
        return (tilec_argument){.kind = TILEC_BOOL, .as.boolean = !strcasecmp(string, "true")};
    if (read_integer(string, &argument))
        return argument;
    char *end;
    double real = strtod(string, &end);
    if (end == string || *end)
        FAIL(context, FAULT_USAGE, "%s takes a number, True or False, not `%s`", name, string);
    return (tilec_argument){.kind = TILEC_REAL, .as.real = real};
}

/* Where only an integer can be meant, `1e3` and `2.0` are integers. */
static tilec_argument read_whole_number(Context *context, const char *name, const char *string) {
    tilec_argument argument = read_number(context, name, string);
    if (argument.kind != TILEC_REAL || !(fabs(argument.as.real) < 0x1p53) ||
        argument.as.real != trunc(argument.as.real))
        return argument;
    return (tilec_argument){.kind = TILEC_INTEGER, .as.integer = (int64_t)argument.as.real};
}

static tilec_argument read_type(Context *context, const char *name, const char *string) {
    tilec_argument argument = {.kind = TILEC_TYPE};
    if (tilec_type_named(string, &argument.as.type))
        return argument;
    fail(context, FAULT_USAGE, NOWHERE, element_hint, "%s takes an element type, not `%s`", name,
         string);
}

/* A file's name may start with a bracket too, but no number looks like its suffix. */
static bool is_written_out(const char *string) {
    return string[strspn(string, " \t\r\n")] == '[' && !strstr(string, ".np") &&
           !strstr(string, ".safetensors") && !strstr(string, ".gguf");
}

static bool is_number(const char *string) {
    char *end;
    (void)strtod(string, &end);
    return !*end || !strcasecmp(string, "true") || !strcasecmp(string, "false");
}

static void read_tensor(const Binder *binder, int parameter, const char *string) {
    Context *context = binder->context;
    Operand *operand = &binder->arguments->operands[parameter];
    const char *name = binder->signature->parameters[parameter].name, *key;
    int other = parameter_named(binder->signature, string);
    const tilec_parameter *declared = &binder->signature->parameters[parameter];
    if (is_written_out(string) || (declared->rank == declared->leading_axes && is_number(string))) {
        operand->origin = FROM_LITERAL;
    } else if (declared->optional && !strcmp(string, "None")) {
        operand->origin = FROM_NONE;
    } else if (other >= 0 && binder->signature->parameters[other].kind == TILEC_TENSOR_PARAMETER) {
        operand->origin = FROM_PARAMETER;
        operand->owner = other;
    } else if (!strcmp(string, "random")) {
        operand->origin = FROM_RANDOM;
    } else if (!strcmp(string, "zeros") && access(string, F_OK)) {
        operand->origin = FROM_NOWHERE;
    } else if (binder->request->read) {
        operand->origin = FROM_FILE;
        operand->tensor = binder->request->read(context, binder->request->data, string, name);
    } else {
        operand->origin = FROM_FILE;
        operand->path = split_path(context, string, &key);
        if (!strpbrk(operand->path, "./") && access(operand->path, F_OK))
            fail(context, FAULT_ARGUMENT, NOWHERE,
                 "a tensor is a file, a list such as [1, 2], another tensor's name, `random` or "
                 "`zeros`",
                 "%s is a tensor, and there is no file `%s`", name, operand->path);
        operand->tensor = tensor_read(context, operand->path, key, name);
    }
}

static bool has_leading_axes(const tilec_parameter *parameter, const char *dimension) {
    return parameter->leading_axes && !strcmp(parameter->extents[0].name, dimension);
}

/* A number; or for a *B, the lengths of its axes in brackets. */
static tilec_argument read_dimension(const Binder *binder, const char *name, const char *string) {
    const tilec_signature *signature = binder->signature;
    bool leading = false;
    for (int i = 0; i < signature->parameter_count; i++)
        leading |= has_leading_axes(&signature->parameters[i], name);
    if (!leading || !is_written_out(string))
        return read_whole_number(binder->context, name, string);
    HostTensor *lengths = NEW(binder->context, HostTensor);
    *lengths = tensor_from_literal(binder->context, name, string, TYPE_U32);
    if (lengths->rank != 1)
        FAIL(binder->context, FAULT_USAGE,
             "%s takes a number, or a list of lengths such as [2,3], not `%s`", name, string);
    binder->leading[find_string(signature->dimensions, signature->dimension_count, name)] = lengths;
    int64_t product = 1;
    for (int64_t i = 0; i < lengths->shape[0]; i++)
        product = saturating_product(product, (int64_t)tensor_get(lengths, i));
    return (tilec_argument){.kind = TILEC_INTEGER, .as.integer = product};
}

static void read_setting(const Binder *binder, const char *name, const char *string) {
    Context *context = binder->context;
    const tilec_signature *signature = binder->signature;
    HostArguments *arguments = binder->arguments;
    int parameter = parameter_named(signature, name);
    if (parameter >= 0) {
        arguments->operands[parameter].string = string;
        if (is_tensor_parameter(arguments, parameter))
            read_tensor(binder, parameter, string);
        else
            arguments->list[parameter] = read_number(context, name, string);
        return;
    }
    int variable = type_variable_named(signature, name);
    if (variable < 0 && find_string(signature->dimensions, signature->dimension_count, name) < 0)
        refuse_name(binder, name);
    tilec_argument argument =
        variable < 0 ? read_dimension(binder, name, string) : read_type(context, name, string);
    argument.name = name;
    arguments->list[arguments->count++] = argument;
    if (variable >= 0)
        binder->type_names[variable] = string;
}

static void read_settings(const Binder *binder, const Strings *strings) {
    Context *context = binder->context;
    Strings names = {0};
    for (int i = 0; i < strings->count; i++) {
        const char *string = strings->items[i], *equals = strchr(string, '=');
        if (!equals || equals == string || !equals[1])
            fail(context, FAULT_USAGE, NOWHERE,
                 "write no spaces round the `=`, and quote a value that holds spaces",
                 "expected NAME=VALUE, not `%s`", string);
        const char *name = copy_string(context, string, (size_t)(equals - string));
        if (find_string(names.items, names.count, name) >= 0)
            FAIL(context, FAULT_USAGE, "%s is given twice", name);
        PUSH(context, names, name);
        read_setting(binder, name, equals + 1);
    }
}

static void read_weights(const Binder *binder, const char *path) {
    Context *context = binder->context;
    const tilec_signature *signature = binder->signature;
    TensorFile *file = open_safetensors(context, path);
    bool any = false;
    for (int i = 0; i < signature->parameter_count; i++) {
        const tilec_parameter *parameter = &signature->parameters[i];
        Operand *operand = &binder->arguments->operands[i];
        if (parameter->kind != TILEC_TENSOR_PARAMETER || parameter->output ||
            !holds_tensor(file, parameter->name))
            continue;
        any = true;
        if (operand->string)
            continue;
        operand->string = operand->path = path;
        operand->origin = FROM_FILE;
        operand->is_weight = true;
        operand->tensor = tensor_of_file(file, parameter->name);
    }
    if (!any && !holds_nothing(file)) /* as for a model that has no weights */
        FAIL(context, FAULT_ARGUMENT, "%s has no tensor that is named like an input of %s", path,
             signature->name);
}

static void find_owners(const Binder *binder) {
    const tilec_signature *signature = binder->signature;
    Operand *operands = binder->arguments->operands;
    for (int i = 0; i < signature->parameter_count; i++)
        if (signature->parameters[i].optional && !operands[i].string)
            operands[i].origin = FROM_NONE;
    for (int i = 0; i < signature->parameter_count; i++) {
        int owner = i;
        if (operands[i].origin == FROM_NONE)
            continue;
        for (int steps = 0; operands[owner].origin == FROM_PARAMETER; steps++) {
            if (steps == signature->parameter_count)
                FAIL(binder->context, FAULT_USAGE,
                     "%s=%s names no data: it leads round in a circle",
                     signature->parameters[i].name, operands[i].string);
            owner = operands[owner].owner;
        }
        if (operands[owner].origin == FROM_NONE)
            FAIL(binder->context, FAULT_USAGE, "%s=%s names no data: %s is None",
                 signature->parameters[i].name, operands[i].string,
                 signature->parameters[owner].name);
        operands[i].owner = owner;
        operands[owner].written |= signature->parameters[i].output;
        operands[owner].loaded |= signature->parameters[i].loaded;
        operands[owner].carries_over |=
            signature->parameters[i].atomic || (operands[owner].written && operands[owner].loaded);
    }
}

/* Inputs that were left out are random, but only if no tensor at all was given. An output that the
 * kernel also loads from is random unless some tensor is real data. */
static void default_inputs(const Binder *binder) {
    const tilec_signature *signature = binder->signature;
    Operand *operands = binder->arguments->operands;
    bool any_output = false, any_given = false, all_random = true;
    for (int i = 0; i < signature->parameter_count; i++) {
        any_output |= signature->parameters[i].output;
        all_random &= operands[i].origin != FROM_FILE && operands[i].origin != FROM_LITERAL;
        any_given |= !all_random ||
                     (operands[i].origin == FROM_RANDOM && !signature->parameters[i].optional);
    }
    for (int i = 0; i < signature->parameter_count; i++) {
        const tilec_parameter *parameter = &signature->parameters[i];
        if (!is_tensor_parameter(binder->arguments, i) || operands[i].string ||
            (parameter->output &&
             (!all_random || !operands[i].loaded || binder->request->zero_outputs)))
            continue;
        if (any_given && !any_output)
            fail(binder->context, FAULT_ARGUMENT, NOWHERE,
                 "a tensor is an output if the kernel stores to it, as in Y[n] = y",
                 "the kernel stores nothing, so %s is an input", parameter->name);
        if (any_given && !parameter->output)
            fail(binder->context, FAULT_ARGUMENT, NOWHERE,
                 format_string(
                     binder->context,
                     "give it as %s=FILE, %s=[...] or %s=random, or in the file of --weights",
                     parameter->name, parameter->name, parameter->name),
                 "the input %s is missing", parameter->declaration);
        operands[i].origin = FROM_RANDOM;
    }
}

/* A type variable that was not named takes the type of its first file. */
static void bind_types(const Binder *binder) {
    const tilec_signature *signature = binder->signature;
    for (int i = 0; i < signature->parameter_count; i++) {
        const Operand *owner = &binder->arguments->operands[binder->arguments->operands[i].owner];
        const char *variable = signature->parameters[i].type_variable;
        if (!variable || owner->origin != FROM_FILE || owner->tensor.untyped)
            continue;
        const char **name = &binder->type_names[type_variable_named(signature, variable)];
        if (!*name)
            *name = element_name(owner->tensor.type);
    }
}

static ElementType type_of(const Binder *binder, const tilec_parameter *parameter) {
    const char *name =
        parameter->type_variable
            ? binder->type_names[type_variable_named(binder->signature, parameter->type_variable)]
            : tilec_type_name(parameter->type);
    ElementType type;
    if (name && element_named(name, &type))
        return type;
    for (int i = 0; i < binder->signature->type_variable_count; i++)
        if (binder->type_names[i] && element_named(binder->type_names[i], &type) &&
            type == TYPE_F64)
            return type;
    return TYPE_F32;
}

/* Quantised blocks are bytes, and are never converted as numbers. A parameter that is declared as
 * bytes may take them with either sign, and with a row's blocks on one axis. */
static void settle_blocks(const Binder *binder, const tilec_parameter *parameter,
                          Operand *operand) {
    Context *context = binder->context;
    HostTensor *tensor = &operand->tensor;
    ElementType type = type_of(binder, parameter);
    bool joined = !parameter->type_variable && !parameter->leading_axes &&
                  parameter->rank == tensor->rank - 1;
    if ((type != TYPE_U8 && type != TYPE_I8) ||
        (!parameter->leading_axes && !joined && parameter->rank != tensor->rank))
        fail(context, FAULT_ARGUMENT, NOWHERE,
             "declare the parameter as those bytes, and decode them in the kernel",
             "%s cannot take %s, which is quantised: its %s blocks are %s", parameter->declaration,
             operand->string, tensor->block_format, tensor_describe(context, tensor));
    tensor->type = type;
    if (joined) {
        tensor->rank--;
        tensor->shape[tensor->rank - 1] *= tensor->shape[tensor->rank];
    }
    const char *note =
        format_string(context, "%s: %s is %s, given as its raw blocks %s", parameter->name,
                      operand->string, tensor->block_format, tensor_describe(context, tensor));
    PUSH(context, binder->arguments->notes, note);
}

static void settle_given(const Binder *binder, int index) {
    Context *context = binder->context;
    const tilec_parameter *parameter = &binder->signature->parameters[index];
    Operand *operand = &binder->arguments->operands[index];
    ElementType type = type_of(binder, parameter);
    if (operand->origin == FROM_LITERAL) {
        operand->tensor = tensor_from_literal(context, parameter->name, operand->string, type);
    } else if (operand->origin == FROM_FILE && operand->tensor.block_format) {
        settle_blocks(binder, parameter, operand);
    } else if (operand->origin == FROM_FILE && operand->tensor.type != type) {
        if (operand->tensor.untyped)
            fail(context, FAULT_ARGUMENT, NOWHERE,
                 format_string(context, "if they are f8e4m3, %s; or save them with safetensors",
                               parameter->type_variable ? format_string(context, "give %s=f8e4m3",
                                                                        parameter->type_variable)
                                                        : "declare the parameter so"),
                 "%s: the file does not say which of ml_dtypes's 8-bit types its elements have",
                 operand->string);
        const char *note =
            format_string(context, "%s: converted %s from %s to %s", parameter->name,
                          operand->string, element_name(operand->tensor.type), element_name(type));
        HostTensor converted = tensor_convert(context, parameter->name, &operand->tensor, type);
        tensor_release(&operand->tensor);
        operand->tensor = converted;
        PUSH(context, binder->arguments->notes, note);
    }
}

static void list_tensors(HostArguments *arguments) {
    for (int i = 0; i < arguments->signature->parameter_count; i++) {
        if (!tensor_of(arguments, i)->data)
            continue;
        arguments->operands[i].view = view_of(tensor_of(arguments, i));
        arguments->list[i].kind = TILEC_TENSOR;
        arguments->list[i].as.tensor = &arguments->operands[i].view;
    }
}

/* Without data, a tensor is still made if it is shared, since that shows only in its address. */
static bool must_make(const HostArguments *arguments, int parameter,
                      const ArgumentRequest *request) {
    if (!is_owner(arguments, parameter) || arguments->operands[parameter].tensor.data)
        return false;
    bool shared = false;
    for (int i = 0; i < arguments->signature->parameter_count; i++)
        shared |= i != parameter && arguments->operands[i].owner == parameter;
    return shared || !request->without_data;
}

/* The library knows only the product of lengths that were given as B=[2,3]. */
static void spell_leading_axes(const Binder *binder, const tilec_parameter *parameter,
                               HostTensor *tensor) {
    const tilec_signature *signature = binder->signature;
    const HostTensor *lengths = binder->leading[find_string(
        signature->dimensions, signature->dimension_count, parameter->extents[0].name)];
    if (!lengths)
        return;
    int rest = parameter->rank - 1;
    if (lengths->shape[0] + rest > TENSOR_RANK_LIMIT)
        FAIL(binder->context, FAULT_ARGUMENT, "%s would have more than %d axes", parameter->name,
             TENSOR_RANK_LIMIT);
    memmove(tensor->shape + lengths->shape[0], tensor->shape + tensor->rank - rest,
            (size_t)rest * sizeof *tensor->shape);
    tensor->rank = (int)lengths->shape[0] + rest;
    for (int axis = 0; axis < lengths->shape[0]; axis++)
        tensor->shape[axis] = (int64_t)tensor_get(lengths, axis);
}

static void make_missing(const Binder *binder, const tilec_kernel *kernel) {
    Context *context = binder->context;
    HostArguments *arguments = binder->arguments;
    tilec_shape *shapes = NULL;
    for (int i = 0; i < binder->signature->parameter_count; i++) {
        if (!must_make(arguments, i, binder->request))
            continue;
        if (!shapes) {
            shapes = NEW_ARRAY(context, tilec_shape, binder->signature->parameter_count);
            check_status(context, tilec_resolve(kernel, arguments->list, arguments->count, shapes));
        }
        const tilec_parameter *parameter = &binder->signature->parameters[i];
        HostTensor *tensor = tensor_of(arguments, i);
        tensor->type = type_of(binder, parameter);
        tensor->rank = shapes[i].rank;
        memcpy(tensor->shape, shapes[i].extents, sizeof tensor->shape);
        if (parameter->leading_axes)
            spell_leading_axes(binder, parameter, tensor);
        tensor_allocate(context, tensor);
        if (arguments->operands[i].origin == FROM_RANDOM && !binder->request->without_data)
            tensor_fill_random(tensor, binder->request->seed, parameter->name);
    }
}

void make_arguments(Context *context, const tilec_kernel *kernel, const ArgumentRequest *request,
                    HostArguments *arguments) {
    const tilec_signature *signature = tilec_describe(kernel);
    int count = signature->parameter_count;
    arguments->operands = NEW_ARRAY(context, Operand, count);
    arguments->signature = signature;
    arguments->list = NEW_ARRAY(context, tilec_argument, count + request->strings.count);
    arguments->count = count;
    for (int i = 0; i < count; i++)
        arguments->operands[i].owner = i;
    Binder binder = {context,
                     signature,
                     request,
                     arguments,
                     NEW_ARRAY(context, const char *, signature->type_variable_count),
                     NEW_ARRAY(context, const HostTensor *, signature->dimension_count)};

    read_settings(&binder, &request->strings);
    if (request->weights)
        read_weights(&binder, request->weights);
    find_owners(&binder);
    if (!request->without_data)
        default_inputs(&binder);
    bind_types(&binder);
    for (int i = 0; i < count; i++)
        if (is_owner(arguments, i))
            settle_given(&binder, i);
    for (int i = 0; i < count && request->without_data; i++)
        if (signature->parameters[i].optional && arguments->operands[i].origin == FROM_RANDOM)
            arguments->list[i] = (tilec_argument){.kind = TILEC_BOOL, .as.boolean = true};
    list_tensors(arguments);
    make_missing(&binder, kernel);
    list_tensors(arguments);
}

void release_arguments(HostArguments *arguments) {
    for (int i = 0; arguments->signature && i < arguments->signature->parameter_count; i++)
        tensor_release(&arguments->operands[i].tensor);
    arguments->signature = NULL;
}
