/* Matches arguments to names, and binds types and numbers. */
#include "bind/refusals.h"

#include "base/text.h"
#include "types/describe.h"
#include "types/dlpack.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

void check_signature_limits(Context *context, const Signature *signature) {
    if (signature->parameter_count > MAX_PARAMETERS ||
        signature->type_variable_count > MAX_PARAMETERS)
        FAIL_AT(context, signature->position, "a kernel may have at most %d parameters",
                MAX_PARAMETERS);
    if (signature->dimension_count > MAX_DIMENSIONS)
        FAIL_AT(context, signature->position, "a kernel may have at most %d dimensions",
                MAX_DIMENSIONS);
}

void require_merged_axes(Context *context, const Arguments *arguments) {
    for (int i = 0; i < arguments->signature->parameter_count; i++)
        if (arguments->slices[i].facts.extra_axes)
            fail(context, FAULT_ARGUMENT, NOWHERE, "give it in row-major order",
                 "built code takes the leading axes of %s as one, which their strides do not allow",
                 arguments->signature->parameters[i].name);
}

static bool is_tensor(const tilec_argument *argument) {
    return argument->kind == TILEC_TENSOR || argument->kind == TILEC_READ_ONLY_TENSOR;
}

static void start_binding(Binder *binder) {
    const Signature *signature = binder->signature;
    const Instance *fixed = binder->fixed;
    Arguments *bound = binder->bound;
    size_t words = table_words(signature);
    place_tables(bound, signature,
                 words <= ARGUMENT_ROOM_WORDS ? bound->room
                                              : NEW_ARRAY(binder->context, int64_t, words));
    for (int i = 0; i < signature->dimension_count; i++) {
        bound->words[i] = fixed ? fixed->pinned[i] : UNKNOWN_SIZE;
        binder->dimension_origins[i] =
            bound->words[i] == UNKNOWN_SIZE ? FROM_NOWHERE : FROM_COMPILATION;
    }
    for (int i = 0; i < signature->type_variable_count; i++) {
        bound->types[i] = fixed ? fixed->types[i] : TYPE_F32;
        binder->type_origins[i] = fixed ? FROM_COMPILATION : FROM_NOWHERE;
    }
    for (int i = 0; i < signature->parameter_count; i++) {
        binder->given[i] = NULL;
        bound->slices[i] = (Slice){.tensor = signature->parameters[i].kind == PARAMETER_TENSOR};
        bound->numbers[i] = (Number){0};
    }
}

static _Noreturn void refuse_repeat(Binder *binder, const char *name) {
    FAIL(binder->context, FAULT_USAGE, "%s is given twice", name);
}

static void name_dimension(Binder *binder, int index, const tilec_argument *argument) {
    if (binder->dimension_origins[index] == FROM_NAME)
        refuse_repeat(binder, argument->name);
    bool integer = argument->kind == TILEC_INTEGER || argument->kind == TILEC_UNSIGNED;
    if (!integer || argument->as.integer < 0)
        REFUSE(binder, NULL, "dimension %s must be an integer from 0 to %" PRId64, argument->name,
               INT64_MAX);
    int64_t *size = &binder->bound->words[index];
    if (*size != UNKNOWN_SIZE && *size != argument->as.integer)
        REFUSE(binder, NULL, "%s is given as %" PRId64 ", but is %" PRId64 " %s", argument->name,
               argument->as.integer, *size, origin_text(binder, FROM_COMPILATION));
    *size = argument->as.integer;
    binder->dimension_origins[index] = FROM_NAME;
}

static void name_type(Binder *binder, int index, const tilec_argument *argument) {
    if (binder->type_origins[index] == FROM_NAME)
        refuse_repeat(binder, argument->name);
    ElementType type;
    if (argument->kind != TILEC_TYPE || !element_of(argument->as.type, &type))
        REFUSE(binder, NULL, "%s must be an element type, such as f32", argument->name);
    if (binder->fixed && type != binder->fixed->types[index])
        REFUSE(binder, NULL, "%s is given as %s, but is %s %s", argument->name, element_name(type),
               element_name(binder->fixed->types[index]), origin_text(binder, FROM_COMPILATION));
    binder->bound->types[index] = type;
    binder->type_origins[index] = FROM_NAME;
}

static void give_parameter(Binder *binder, int index, const tilec_argument *argument) {
    const Parameter *parameter = &binder->signature->parameters[index];
    if (binder->given[index])
        refuse_repeat(binder, parameter->name);
    if (parameter->optional && argument->kind == TILEC_BOOL && binder->purpose != BIND_TO_LAUNCH) {
        binder->bound->numbers[index].bits = argument->as.boolean;
        return;
    }
    bool wants_tensor = parameter->kind == PARAMETER_TENSOR;
    bool fits = wants_tensor ? is_tensor(argument) && argument->as.tensor
                             : argument->kind >= TILEC_INTEGER && argument->kind <= TILEC_BOOL;
    if (!fits)
        REFUSE(binder, declaration_hint(binder, index), "%s must be a %s", parameter->name,
               wants_tensor ? "tensor" : "number");
    binder->given[index] = argument;
}

/* Names mostly come in the parameters' order, so the search starts at the argument's place. */
static void match_name(Binder *binder, const tilec_argument *argument, int place) {
    const Signature *signature = binder->signature;
    for (int step = 0; step < signature->parameter_count; step++) {
        int i = (place % signature->parameter_count + step) % signature->parameter_count;
        if (!strcmp(argument->name, signature->parameters[i].name)) {
            give_parameter(binder, i, argument);
            return;
        }
    }
    Context *context = binder->context;
    int dimension = find_string(signature->dimensions, signature->dimension_count, argument->name);
    int type =
        find_string(signature->type_variables, signature->type_variable_count, argument->name);
    if (dimension >= 0)
        name_dimension(binder, dimension, argument);
    else if (type >= 0)
        name_type(binder, type, argument);
    else
        fail(context, FAULT_USAGE, NOWHERE,
             format_string(context, "it takes %s", describe_names(context, signature)),
             "%s has no parameter, dimension or type called %s", signature->name, argument->name);
}

static void match_arguments(Binder *binder, const tilec_argument *list, int count) {
    for (int i = 0; i < count; i++) {
        if (list[i].kind == TILEC_ABSENT)
            continue;
        if (list[i].name)
            match_name(binder, &list[i], i);
        else if (i < binder->signature->parameter_count)
            give_parameter(binder, i, &list[i]);
        else
            FAIL(binder->context, FAULT_USAGE, "%s takes %d arguments, but got %d or more",
                 binder->signature->name, binder->signature->parameter_count, i + 1);
    }
}

static _Noreturn void refuse_type(Binder *binder, int index, ElementType type) {
    const Parameter *parameter = &binder->signature->parameters[index];
    int variable = parameter->type_variable;
    if (variable < 0)
        REFUSE(binder, declaration_hint(binder, index), "%s has elements of %s, but must have %s",
               parameter->name, element_name(type), element_name(parameter->type));
    REFUSE(binder, declaration_hint(binder, index), "%s has elements of %s, but %s is %s %s",
           parameter->name, element_name(type), binder->signature->type_variables[variable],
           element_name(binder->bound->types[variable]),
           origin_text(binder, binder->type_origins[variable]));
}

static void bind_tensor_type(Binder *binder, int index) {
    const Parameter *parameter = &binder->signature->parameters[index];
    DLDataType given = binder->given[index]->as.tensor->dtype;
    bool lenient = binder->purpose == BIND_TO_RESOLVE;
    ElementType type;
    if (!element_of(given, &type)) {
        if (given.bits == 0 && binder->purpose != BIND_TO_LAUNCH)
            return;
        REFUSE(binder,
               given.bits <= 8 ? "pass its bytes, as x.view(uint8), and decode them in the kernel"
                               : element_hint,
               "%s has an element type that the language lacks (DLPack code %d, %d bits, %d lanes)",
               parameter->name, given.code, given.bits, given.lanes);
    }
    int variable = parameter->type_variable;
    if (variable >= 0 && binder->type_origins[variable] == FROM_NOWHERE) {
        binder->bound->types[variable] = type;
        binder->type_origins[variable] = (int16_t)index;
    }
    if (!lenient && type != (variable < 0 ? parameter->type : binder->bound->types[variable]))
        refuse_type(binder, index, type);
}

static void bind_types(Binder *binder) {
    const Signature *signature = binder->signature;
    for (int i = 0; i < signature->parameter_count; i++)
        if (binder->given[i] && signature->parameters[i].kind == PARAMETER_TENSOR)
            bind_tensor_type(binder, i);
    ElementType *types = binder->bound->types, unbound = TYPE_F32;
    for (int i = 0; i < signature->type_variable_count; i++)
        unbound = types[i] == TYPE_F64 ? TYPE_F64 : unbound;
    for (int i = 0; i < signature->type_variable_count; i++)
        types[i] = binder->type_origins[i] == FROM_NOWHERE ? unbound : types[i];
    for (int i = 0; i < signature->parameter_count; i++) {
        const Parameter *parameter = &signature->parameters[i];
        if (parameter->kind == PARAMETER_CONSTANT)
            continue;
        Slice *slice = &binder->bound->slices[i];
        int variable = parameter->type_variable;
        slice->type = variable < 0 ? parameter->type : binder->bound->types[variable];
        slice->element_bytes = element_bytes(slice->type);
    }
}

static Number number_of(const tilec_argument *argument) {
    if (argument->kind == TILEC_BOOL)
        return (Number){TYPE_BOOL, argument->as.boolean};
    /* The other three share their 64 bits. */
    Bits bits = argument->as.unsigned_integer;
    if (argument->kind == TILEC_REAL)
        return (Number){TYPE_F64, bits};
    return (Number){argument->kind == TILEC_UNSIGNED && bits > INT64_MAX ? TYPE_U64 : TYPE_I64,
                    bits};
}

/* Floats may round; any other type must hold the very number. */
static Number convert_number(Binder *binder, int index, Number number, ElementType type) {
    if (number.type == type)
        return number;
    Bits bits = bits_convert(number.bits, number.type, type);
    if (!is_float(type)) {
        double before = bits_to_double(number.bits, number.type);
        bool exact = before == bits_to_double(bits, type) &&
                     (is_float(number.type) ? fabs(before) <= 0x1p53 : bits == number.bits);
        if (!exact)
            REFUSE(binder, declaration_hint(binder, index), "%s is %s, which %s cannot hold",
                   binder->signature->parameters[index].name,
                   describe_number(binder->context, number), element_name(type));
    }
    return (Number){type, bits};
}

/* A constant keeps the kind of its default, so that an override cannot change a type. */
static Number override_constant(Binder *binder, int index) {
    Number number = number_of(binder->given[index]);
    ElementType type = binder->signature->parameters[index].default_value.type;
    if (is_integer(type) && is_float(number.type))
        REFUSE(binder, "to let it take floats, write its default as one",
               "%s must be an integer, like its default, but is %s",
               binder->signature->parameters[index].name, describe_number(binder->context, number));
    if (is_integer(type))
        type = number.type == TYPE_U64 ? TYPE_U64 : TYPE_I64;
    return convert_number(binder, index, number, type);
}

static void bind_constant(Binder *binder, int index) {
    const Parameter *parameter = &binder->signature->parameters[index];
    Number settled = binder->fixed ? binder->fixed->constants[index] : parameter->default_value;
    Number number = binder->given[index] ? override_constant(binder, index) : settled;
    if (binder->fixed && (number.type != settled.type || number.bits != settled.bits))
        REFUSE(binder, NULL, "%s is given as %s, but is %s %s", parameter->name,
               describe_number(binder->context, number), describe_number(binder->context, settled),
               origin_text(binder, FROM_COMPILATION));
    binder->bound->numbers[index] = number;
    binder->bound->slices[index].type = number.type;
    binder->bound->slices[index].given = true;
}

static void bind_scalar(Binder *binder, int index) {
    const Parameter *parameter = &binder->signature->parameters[index];
    Slice *slice = &binder->bound->slices[index];
    slice->given = binder->given[index] || parameter->has_default;
    if (slice->given) {
        Number number =
            binder->given[index] ? number_of(binder->given[index]) : parameter->default_value;
        binder->bound->numbers[index] = convert_number(binder, index, number, slice->type);
    }
}

static void bind_presence(Binder *binder, int index) {
    const Parameter *parameter = &binder->signature->parameters[index];
    bool given = binder->bound->slices[index].given = binder->given[index] != NULL;
    if (!parameter->optional)
        return;
    given |= binder->bound->numbers[index].bits; /* True stands in for a tensor */
    bool wanted = binder->fixed ? binder->fixed->constants[index].bits : given;
    if (given != wanted && (given || binder->purpose == BIND_TO_LAUNCH))
        REFUSE(binder, NULL, "%s is %s, but is %s %s", parameter->name, given ? "given" : "missing",
               given ? "None" : "a tensor", origin_text(binder, FROM_COMPILATION));
    binder->bound->numbers[index] = (Number){TYPE_BOOL, wanted};
}

static void bind_numbers(Binder *binder) {
    for (int i = 0; i < binder->signature->parameter_count; i++) {
        const Parameter *parameter = &binder->signature->parameters[i];
        switch (parameter->kind) {
        case PARAMETER_CONSTANT:
            bind_constant(binder, i);
            break;
        case PARAMETER_SCALAR:
            bind_scalar(binder, i);
            break;
        case PARAMETER_TENSOR:
            bind_presence(binder, i);
            break;
        }
        if (binder->bound->slices[i].given || parameter->optional ||
            binder->purpose != BIND_TO_LAUNCH)
            continue;
        if (parameter->kind == PARAMETER_TENSOR && stores_nothing(binder->signature))
            REFUSE(binder, "a tensor is an output if the kernel stores to it, as in Y[n] = y",
                   "the kernel stores nothing, so %s is an input", parameter->name);
        REFUSE(binder, declaration_hint(binder, i), "%s is missing", parameter->name);
    }
}

void bind_arguments(Context *context, const Signature *signature, const Instance *fixed,
                    const tilec_argument *list, int count, Purpose purpose, Arguments *arguments) {
    /* No initialiser: clearing the tables would cost as much as the rest of a launch. */
    Binder binder;
    binder.context = context;
    binder.signature = signature;
    binder.fixed = fixed;
    binder.purpose = purpose;
    binder.bound = arguments;
    start_binding(&binder);
    match_arguments(&binder, list, count);
    bind_types(&binder);
    bind_numbers(&binder);
    if (!bind_tensors(&binder))
        report_refusal(&binder);
}
