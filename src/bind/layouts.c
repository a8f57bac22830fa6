/* Binds where each tensor's elements lie. After this, no offset within a tensor overflows. */
#include "bind/binder.h"

/* The axes that *B stands for, once neighbours are merged where their strides allow. */
typedef struct {
    int count; /* it may pass MAX_TENSOR_RANK, and the rest are then not kept */
    int64_t extents[MAX_TENSOR_RANK], strides[MAX_TENSOR_RANK];
} Merged;

/* Their product must not overflow. */
static void merge_axes(const DLTensor *tensor, int leading_rank, Merged *merged) {
    bool plain = !tensor->strides;
    for (int axis = 0; axis < tensor->ndim; axis++)
        plain |= tensor->shape[axis] == 0;
    int last = 0;
    merged->extents[0] = 1;
    merged->strides[0] = 0;
    for (int axis = 0; axis < leading_rank; axis++) {
        int64_t extent = tensor->shape[axis], stride = plain ? 0 : tensor->strides[axis], whole;
        if (extent == 1)
            continue;
        if (!plain && merged->extents[last] > 1 &&
            (__builtin_mul_overflow(stride, extent, &whole) || whole != merged->strides[last])) {
            if (++last == MAX_TENSOR_RANK)
                break;
            merged->extents[last] = 1;
        }
        merged->extents[last] *= extent;
        merged->strides[last] = stride;
    }
    merged->count = last + 1;
}

static bool take_leading_axes(Binder *binder, int index, const DLTensor *tensor) {
    Slice *slice = &binder->bound->slices[index];
    slice->leading_rank = tensor->shape ? tensor->ndim - (slice->rank - 1) : 0;
    slice->leading_shape = tensor->shape;
    int64_t product = 1;
    for (int axis = 0; axis < slice->leading_rank; axis++)
        if (__builtin_mul_overflow(product, tensor->shape[axis], &product))
            return refuse(binder, TOO_LARGE, index, 0, 0);
    Merged merged;
    merge_axes(tensor, slice->leading_rank, &merged);
    slice->facts.extra_axes = (uint8_t)(merged.count - 1);
    slice->rank += slice->facts.extra_axes;
    if (slice->rank > MAX_TENSOR_RANK)
        return refuse(binder, TOO_MANY_AXES, index, 0, 0);
    declared_extents(binder, index)[0] = product;
    return true;
}

static bool take_shape(Binder *binder, int index) {
    const Parameter *parameter = &binder->signature->parameters[index];
    const DLTensor *tensor = binder->given[index]->as.tensor;
    int rank = tensor->ndim, more = rank - parameter->rank;
    if (!tensor->shape && (rank || parameter->rank > parameter->leading_axes))
        return refuse(binder, WRONG_RANK, index, 0, 0);
    if (parameter->leading_axes ? more < -1 : more != 0)
        return refuse(binder, WRONG_RANK, index, 0, rank);
    for (int axis = 0; axis < rank; axis++)
        if (tensor->shape[axis] < 0)
            return refuse(binder, NEGATIVE_LENGTH, index, axis, tensor->shape[axis]);
    if (parameter->leading_axes && !take_leading_axes(binder, index, tensor))
        return false;
    for (int axis = parameter->leading_axes; axis < parameter->rank; axis++)
        declared_extents(binder, index)[axis] = tensor->shape[axis + more];
    return true;
}

bool bind_ranks(Binder *binder) {
    Arguments *bound = binder->bound;
    bound->word_count = binder->signature->dimension_count;
    for (int i = 0; i < binder->signature->parameter_count; i++) {
        const Parameter *parameter = &binder->signature->parameters[i];
        Slice *slice = &bound->slices[i];
        slice->word = bound->word_count;
        slice->rank = slice->tensor ? parameter->rank : 0;
        if (slice->tensor && slice->given && !take_shape(binder, i))
            return false;
        if (parameter->kind == PARAMETER_SCALAR)
            bound->words[slice->word] = (int64_t)bound->numbers[i].bits;
        if (parameter->kind != PARAMETER_CONSTANT)
            bound->word_count += 1 + 2 * slice->rank;
    }
    return true;
}

/* What one pass over a tensor's axes finds, from the last to the first. Sizes count elements. */
typedef struct {
    int64_t count;    /* taking an empty axis for 1 */
    int64_t reach;    /* from the lowest element to the highest */
    int64_t below;    /* from the lowest element to the first */
    uint64_t strides; /* all but the unit's, or-ed together */
    uint8_t unit;     /* as TensorFacts.unit_strides */
    bool empty, small;
    bool nested; /* each stride exceeds the reach of the later axes */
    bool count_overflows, reach_overflows;
} Survey;

static uint8_t bit_of(int axis) {
    return (uint8_t)(1U << ((unsigned)axis % MAX_TENSOR_RANK));
}

static void survey_long_axis(Survey *survey, int axis, int64_t extent, int64_t stride) {
    if (stride == 1 && !survey->unit)
        survey->unit = bit_of(axis);
    else
        survey->strides |= (uint64_t)stride;
    uint64_t step = stride < 0 ? -(uint64_t)stride : (uint64_t)stride;
    survey->nested &= step > (uint64_t)survey->reach;
    survey->small &= extent < SMALL_LIMIT;
    int64_t reach;
    if (step > INT64_MAX || __builtin_mul_overflow(extent - 1, (int64_t)step, &reach) ||
        __builtin_add_overflow(survey->reach, reach, &survey->reach))
        survey->reach_overflows = true;
    else if (stride < 0 && !survey->reach_overflows)
        survey->below += reach;
    if (__builtin_mul_overflow(survey->count, extent, &survey->count))
        survey->count_overflows = true;
}

/* Fills in the strides, which follow the extents. */
static Survey survey_axes(int64_t *extents, int rank, const int64_t *given) {
    Survey survey = {.count = 1, .small = true, .nested = true};
    int64_t *strides = extents + rank;
    int short_axis = -1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        int64_t extent = extents[axis];
        int64_t stride = strides[axis] = extent < 2 ? 0 : given ? given[axis] : survey.count;
        if (extent >= 2)
            survey_long_axis(&survey, axis, extent, stride);
        else if (short_axis < 0)
            short_axis = axis;
        survey.empty |= extent == 0;
    }
    if (!survey.unit && short_axis >= 0) {
        survey.unit = bit_of(short_axis);
        strides[short_axis] = 1;
    }
    return survey;
}

static Survey survey_tensor(Binder *binder, int index, const DLTensor *tensor) {
    const Slice *slice = &binder->bound->slices[index];
    int64_t *extents = &binder->bound->words[slice->word + 1];
    if (!tensor || !tensor->strides || !binder->signature->parameters[index].leading_axes)
        return survey_axes(extents, slice->rank, tensor ? tensor->strides : NULL);
    Merged merged = {0};
    merge_axes(tensor, slice->leading_rank, &merged);
    for (int axis = 0; axis < slice->rank; axis++)
        if (axis < merged.count)
            extents[axis] = merged.extents[axis];
        else
            merged.strides[axis] = tensor->strides[axis - merged.count + slice->leading_rank];
    return survey_axes(extents, slice->rank, merged.strides);
}

static bool take_facts(Binder *binder, int index, const Survey *survey, uintptr_t address) {
    Slice *slice = &binder->bound->slices[index];
    int64_t bytes = slice->element_bytes, whole;
    if (survey->count_overflows || __builtin_mul_overflow(survey->count, bytes, &whole))
        return refuse(binder, TOO_LARGE, index, 0, 0);
    slice->facts.unit_strides = survey->unit;
    uint64_t strides = survey->strides * (uint64_t)bytes;
    /* An empty tensor's address may be anything, and a GPU's copy engine would touch it. */
    slice->facts.aligned =
        !survey->empty && (address | strides) % 16 == 0 && strides < ALIGNED_STRIDE_LIMIT;
    binder->bound->small &=
        survey->small && !survey->reach_overflows && survey->reach <= INT32_MAX - SMALL_MARGIN;
    return true;
}

static bool take_span(Binder *binder, int index, const Survey *survey, uintptr_t address) {
    Slice *slice = &binder->bound->slices[index];
    int64_t bytes = slice->element_bytes, reach;
    if (survey->reach_overflows || __builtin_mul_overflow(survey->reach, bytes, &reach) ||
        __builtin_sub_overflow(address, (uintptr_t)(survey->below * bytes), &slice->low) ||
        __builtin_add_overflow(slice->low, (uintptr_t)reach + (uintptr_t)bytes, &slice->high))
        return refuse(binder, STRIDES_OVERFLOW, index, 0, 0);
    return true;
}

static bool an_output_overlaps(const Arguments *bound) {
    int count = bound->signature->parameter_count;
    for (int i = 0; i < count; i++)
        for (int other = 0; bound->signature->parameters[i].output && other < count; other++)
            if (other != i && spans_meet(&bound->slices[i], &bound->slices[other]))
                return true;
    return false;
}

/* Each stride must exceed the reach of the axes whose strides are not larger. */
static bool check_distinct_elements(Binder *binder, int index) {
    Strided tensor = tensor_argument(binder->bound, index);
    for (int axis = 0; axis < tensor.rank; axis++) {
        int64_t stride = __builtin_llabs(tensor.strides[axis]), reach = 0;
        for (int other = 0; other < tensor.rank; other++)
            if (other != axis && __builtin_llabs(tensor.strides[other]) <= stride)
                reach += (tensor.extents[other] - 1) * __builtin_llabs(tensor.strides[other]);
        if (tensor.extents[axis] >= 2 && stride <= reach)
            return refuse(binder, OVERLAPS_ITSELF, index, axis, tensor.strides[axis]);
    }
    return true;
}

/* `first` is the first tensor given. */
static bool bind_device(Binder *binder, int index, int first) {
    DLDevice device = plain_device(binder->given[index]->as.tensor->device);
    DLDevice *common = &binder->bound->device;
    if (device.device_type != kDLCPU && device.device_type != kDLCUDA &&
        device.device_type != kDLOpenCL)
        return refuse(binder, UNKNOWN_DEVICE, index, 0, device.device_type);
    if (index == first)
        *common = device;
    return (device.device_type == common->device_type && device.device_id == common->device_id) ||
           refuse(binder, OTHER_DEVICE, index, 0, first);
}

static bool check_memory(Binder *binder, int index, const Survey *survey) {
    const tilec_argument *given = binder->given[index];
    const Slice *slice = &binder->bound->slices[index];
    bool output = binder->signature->parameters[index].output;
    if (output && given->kind == TILEC_READ_ONLY_TENSOR)
        return refuse(binder, READ_ONLY, index, 0, 0);
    if (survey->empty)
        return true;
    if (!given->as.tensor->data)
        return refuse(binder, NO_DATA, index, 0, 0);
    /* A CPU reads at any address, which tensors mapped from files need. */
    bool misaligned = binder->bound->words[slice->word] & (slice->element_bytes - 1);
    if (misaligned && (output || binder->bound->device.device_type != kDLCPU))
        return refuse(binder, MISALIGNED, index, 0, 0);
    return !output || survey->nested || check_distinct_elements(binder, index);
}

bool bind_layouts(Binder *binder) {
    Arguments *bound = binder->bound;
    bound->device = (DLDevice){kDLCPU, 0};
    bound->small = true;
    bound->overlapping = false;
    for (int i = 0; i < binder->signature->dimension_count; i++)
        bound->small &= bound->words[i] < SMALL_LIMIT;
    int first = -1;
    for (int i = 0; i < binder->signature->parameter_count; i++) {
        const Slice *slice = &bound->slices[i];
        if (!slice->tensor)
            continue;
        const DLTensor *tensor = slice->given ? binder->given[i]->as.tensor : NULL;
        uintptr_t address = tensor ? (uintptr_t)tensor->data + tensor->byte_offset : 0;
        bound->words[slice->word] = (int64_t)address;
        Survey survey = survey_tensor(binder, i, tensor);
        if (!take_facts(binder, i, &survey, address))
            return false;
        if (!tensor)
            continue;
        first = first < 0 ? i : first;
        bool spans = !survey.empty && tensor->data && binder->purpose != BIND_TO_RESOLVE;
        if (!bind_device(binder, i, first) || (spans && !take_span(binder, i, &survey, address)) ||
            (binder->purpose == BIND_TO_LAUNCH && !check_memory(binder, i, &survey)))
            return false;
    }
    bound->overlapping = an_output_overlaps(bound);
    return true;
}
