#include "functions.h"

#include "front/front.h"
#include "ir/verify.h"

#include <stdlib.h>
#include <string.h>

Function *check_source(Context *context, const char *source, const int64_t *sizes) {
    const Module *module = parse_module(context, "test.tile", source, strlen(source));
    const Signature *signature = kernel_signature(context, module, 0);
    Instance instance = {NEW_ARRAY(context, ElementType, signature->type_variable_count),
                         NEW_ARRAY(context, Number, signature->parameter_count),
                         NEW_ARRAY(context, int64_t, signature->dimension_count)};
    for (int i = 0; i < signature->type_variable_count; i++)
        instance.types[i] = TYPE_F32;
    for (int i = 0; i < signature->parameter_count; i++)
        instance.constants[i] = signature->parameters[i].default_value;
    for (int i = 0; i < signature->dimension_count; i++)
        instance.pinned[i] = UNKNOWN_SIZE;
    Function *function = check_kernel(context, module, signature, instance, sizes);
    verify_function(context, function, "check");
    return function;
}

int count_ops(const Function *function, Opcode code) {
    int count = 0;
    for (const Op *op = function->body->first; op; op = walk_next(function->body, op))
        count += op->code == code;
    return count;
}

int next_random(uint64_t *state, int limit) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    uint64_t mixed = (*state ^ *state >> 31) * 0x9E3779B97F4A7C15U;
    return (int)((mixed >> 33) % (uint64_t)limit);
}

static Bits small_number(uint64_t *state, ElementType type) {
    if (is_float(type))
        return bits_from_double((next_random(state, 2001) - 1000) / 333.0, type);
    return bits_from_integer(next_random(state, 12) - 3, type);
}

/* Sets the extents and strides, and returns the number of elements. */
static int64_t lay_out(const Parameter *parameter, const int64_t *sizes, int64_t *words) {
    int64_t count = 1;
    for (int axis = parameter->rank - 1; axis >= 0; axis--) {
        const Extent *extent = parameter->extents[axis];
        words[1 + axis] = extent->kind == EXTENT_LITERAL ? extent->value : sizes[extent->value];
        words[1 + parameter->rank + axis] = count;
        count *= words[1 + axis];
    }
    return count;
}

TestLaunch make_launch(Context *context, const Function *function, const int64_t *sizes,
                       uint64_t seed) {
    const Signature *signature = function->signature;
    int count = signature->parameter_count;
    TestLaunch launch = {NEW_ARRAY(context, int64_t, first_word(signature, count)), NULL, 0};
    memcpy(launch.words, sizes, (size_t)signature->dimension_count * sizeof *sizes);
    int64_t *elements = NEW_ARRAY(context, int64_t, count);
    for (int i = 0; i < count; i++) {
        if (signature->parameters[i].kind == PARAMETER_TENSOR)
            elements[i] =
                lay_out(&signature->parameters[i], sizes, launch.words + first_word(signature, i));
        launch.bytes += (size_t)elements[i] * sizeof(Bits);
    }
    unsigned char *at = launch.memory = allocate(context, launch.bytes, 1);
    for (int i = 0; i < count; i++) {
        const Parameter *parameter = &signature->parameters[i];
        ElementType type = parameter->type_variable < 0 ? parameter->type : TYPE_F32;
        if (parameter->kind != PARAMETER_CONSTANT)
            launch.words[first_word(signature, i)] = parameter->kind == PARAMETER_TENSOR
                                                         ? (intptr_t)at
                                                         : (int64_t)small_number(&seed, type);
        for (int64_t k = 0; k < elements[i]; k++)
            bits_store(at + k * element_bytes(type), type, small_number(&seed, type));
        at += (size_t)elements[i] * sizeof(Bits);
    }
    return launch;
}

int seed_count(int usual) {
    const char *asked = getenv("TILEC_TEST_SEEDS");
    return asked ? (int)strtol(asked, NULL, 10) : usual;
}
