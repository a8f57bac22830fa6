#include "staging.h"

bool needs_staging(const Arguments *arguments) {
    if (arguments->program->device.device_type == kDLCPU)
        return false;
    for (int place = 0; place < arguments->count; place++)
        if (is_tensor(&arguments->list[place]) &&
            arguments->slots[place].tensor.device.device_type != kDLCPU)
            return false;
    return true;
}

/* Empty for an argument without elements. */
static Stage span_of(const Arguments *arguments, int place) {
    if (!is_tensor(&arguments->list[place]))
        return (Stage){0};
    const DLTensor *tensor = &arguments->slots[place].tensor;
    int64_t lowest = 0, highest = 0, dense = 1, bytes = tensor->dtype.bits / 8;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        if (tensor->shape[axis] == 0)
            return (Stage){0};
        int64_t reach =
            (tensor->shape[axis] - 1) * (tensor->strides ? tensor->strides[axis] : dense);
        *(reach < 0 ? &lowest : &highest) += reach;
        dense *= tensor->shape[axis];
    }
    char *origin = (char *)tensor->data + tensor->byte_offset;
    return (Stage){origin + lowest * bytes, origin + (highest + 1) * bytes, NULL};
}

static int compare_starts(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)((const Stage *)left)->start;
    uintptr_t b = (uintptr_t)((const Stage *)right)->start;
    return (a > b) - (a < b);
}

/* Leaves them disjoint, and returns how many there are. */
static int find_stages(const Arguments *arguments, Stage *stages) {
    for (int place = 0; place < arguments->count; place++)
        stages[place] = span_of(arguments, place);
    qsort(stages, (size_t)arguments->count, sizeof *stages, compare_starts);
    int count = 0;
    for (int k = 0; k < arguments->count; k++) {
        if (count > 0 && stages[k].start < stages[count - 1].end)
            stages[count - 1].end = Py_MAX(stages[count - 1].end, stages[k].end);
        else if (stages[k].start)
            stages[count++] = stages[k];
    }
    return count;
}

static void *copy_of(const Stage *stages, const char *address) {
    while (address >= stages->end)
        stages++;
    return (char *)stages->copy + (address - stages->start);
}

static tilec_status copy_in(tilec_kernel *kernel, Stage *stage) {
    size_t bytes = (size_t)(stage->end - stage->start);
    tilec_status status = tilec_allocate(kernel, bytes, &stage->copy);
    return status ? status : tilec_copy(kernel, stage->copy, stage->start, bytes, TILEC_TO_DEVICE);
}

static tilec_status launch_on_copies(Arguments *arguments, const Stage *stages) {
    const Program *program = arguments->program;
    for (int place = 0; place < arguments->count; place++) {
        if (!is_tensor(&arguments->list[place]))
            continue;
        DLTensor *view = &arguments->slots[place].staged;
        *view = arguments->slots[place].tensor;
        bool empty = !span_of(arguments, place).start;
        view->data = empty ? NULL : copy_of(stages, (char *)view->data + view->byte_offset);
        view->byte_offset = 0;
        view->device = program->device;
        arguments->list[place].as.tensor = view;
    }
    return tilec_launch(program->kernel, arguments->list, arguments->count, NULL);
}

static tilec_status copy_out(const Arguments *arguments, const Stage *stages) {
    const Program *program = arguments->program;
    tilec_status status = TILEC_OK;
    for (int place = 0; !status && place < program->signature->parameter_count; place++) {
        Stage span = span_of(arguments, place);
        if (span.start && program->signature->parameters[place].output)
            status = tilec_copy(program->kernel, span.start, copy_of(stages, span.start),
                                (size_t)(span.end - span.start), TILEC_TO_HOST);
    }
    return status;
}

tilec_status launch_staged(Arguments *arguments, Stage *stages) {
    tilec_kernel *kernel = arguments->program->kernel;
    int count = find_stages(arguments, stages);
    tilec_status status = TILEC_OK;
    for (int k = 0; !status && k < count; k++)
        status = copy_in(kernel, &stages[k]);
    if (!status)
        status = launch_on_copies(arguments, stages);
    if (!status)
        status = copy_out(arguments, stages);
    for (int k = 0; k < count; k++)
        if (stages[k].copy)
            tilec_release(kernel, stages[k].copy);
    return status;
}
