#include "runtime/cuda_queue.h"

#include <stdlib.h>
#include <string.h>

/* Scratch memory up to this size is kept between launches. */
#define KEPT_SCRATCH_BYTES ((uint64_t)1 << 30)

bool cuda_allocates(Failure *failure, const Cuda *cuda, int status, size_t bytes) {
    size_t total;
    if (status && !failure->status) {
        *failure = (Failure){.status = status, .doing = "allocate memory", .wanted = bytes};
        cuda->free_memory(&failure->available, &total);
    }
    return !status;
}

const char *load_cuda(Cuda *cuda) {
    static const char *const symbols[] = {CUDA_FUNCTIONS(VENDOR_SYMBOL)};
    return load_vendor_library(CUDA_LIBRARY, symbols, COUNT_OF(symbols), cuda);
}

/* Setting up may happen while a stream is being captured, and is no part of the graph. */
static int begin_setup(const Cuda *cuda) {
    int mode = CUDA_CAPTURE_RELAXED;
    cuda->swap_capture_mode(&mode);
    return mode;
}

static void end_setup(const Cuda *cuda, int mode) {
    cuda->swap_capture_mode(&mode);
}

/* The pool is tilec's own, so that its threshold changes nothing for the rest of the process. */
bool prepare_card(CudaCard *card, Failure *failure) {
    const Cuda *cuda = &card->cuda;
    if (!succeeds(failure, cuda->version(&card->driver_version), "start the driver") ||
        !succeeds(failure,
                  cuda->device_attribute(&card->multiprocessors, CUDA_DEVICE_MULTIPROCESSORS,
                                         card->ordinal),
                  "query the device"))
        return false;
    CudaPoolProperties properties = {.allocation_type = CUDA_ALLOCATION_PINNED,
                                     .location_type = CUDA_LOCATION_DEVICE,
                                     .device = card->ordinal};
    uint64_t kept = KEPT_SCRATCH_BYTES;
    int mode = begin_setup(cuda);
    if (cuda->create_pool(&card->pool, &properties) == 0)
        cuda->set_pool_attribute(card->pool, CUDA_POOL_RELEASE_THRESHOLD, &kept);
    else
        card->pool = NULL;
    end_setup(cuda, mode);
    return true;
}

bool load_cuda_kernels(const Cuda *cuda, const Image *image, void **module, CudaKernel *kernels,
                       Failure *failure) {
    if (!image->kernel_count)
        return true;
    int mode = begin_setup(cuda);
    /* The driver reads the cubin as aligned records. */
    void *cubin = malloc(image->code_bytes);
    if (cubin)
        memcpy(cubin, image->code, image->code_bytes);
    succeeds(failure, cubin ? cuda->load_module(module, cubin) : CUDA_OUT_OF_MEMORY,
             "load the kernels");
    free(cubin);
    for (int i = 0; i < image->kernel_count && !failure->status; i++) {
        CudaKernel *kernel = &kernels[i];
        kernel->record = image_kernel(image, i);
        if (succeeds(failure,
                     cuda->module_function(&kernel->function, *module, kernel->record.name),
                     "find a kernel"))
            succeeds(failure,
                     cuda->set_function_attribute(kernel->function, CUDA_FUNCTION_MAX_SHARED_BYTES,
                                                  kernel->record.shared_bytes),
                     "give a kernel its shared memory");
    }
    end_setup(cuda, mode);
    return !failure->status;
}

void unload_cuda_module(const Cuda *cuda, void *module) {
    int mode = begin_setup(cuda);
    if (module)
        cuda->unload_module(module);
    end_setup(cuda, mode);
}

/* With unified addressing, the device knows mapped memory by the host's address. */
bool map_assert_word(const Cuda *cuda, AssertWord *word, Failure *failure) {
    void *memory = NULL;
    int mode = begin_setup(cuda);
    int status = cuda->allocate_on_host(&memory, sizeof(int32_t), CUDA_HOST_PORTABLE_MAPPED);
    end_setup(cuda, mode);
    *word = (AssertWord){memory, memory};
    if (!status)
        *word->on_host = 0;
    return succeeds(failure, status, "map memory for asserts");
}

int32_t take_cuda_assert(const Cuda *cuda, const AssertWord *word, void *stream) {
    int capturing = 0;
    if (cuda->is_capturing(stream, &capturing) != 0 || capturing)
        return 0;
    cuda->wait_for_all();
    return __atomic_exchange_n(word->on_host, 0, __ATOMIC_SEQ_CST);
}

/* Services. */

typedef struct {
    Services services;
    const CudaCard *card;
    const CudaKernel *kernels;
    void *stream;
    Failure *failure;
    const AssertWord *asserts;
} Queue;

static void release_scratch(const Services *services, void *memory) {
    const Queue *queue = (const Queue *)services;
    const Cuda *cuda = &queue->card->cuda;
    const GraphMemory *graphs = queue->card->graph_memory;
    if (graphs && graphs->give_back(queue->card, memory))
        return;
    succeeds(queue->failure,
             queue->card->pool ? cuda->release_in_order(memory, queue->stream)
                               : cuda->release(memory),
             "release memory");
}

static void *allocate_scratch(const Services *services, int64_t bytes, int64_t zeroed) {
    const Queue *queue = (const Queue *)services;
    const CudaCard *card = queue->card;
    size_t size = bytes > 0 ? (size_t)bytes : 1;
    void *memory = card->graph_memory ? card->graph_memory->take(card, queue->stream, size) : NULL;
    int status = memory ? 0
                 : card->pool
                     ? card->cuda.allocate_in_order(&memory, size, card->pool, queue->stream)
                     : card->cuda.allocate(&memory, size);
    if (!cuda_allocates(queue->failure, &card->cuda, status, size))
        return NULL;
    if (zeroed &&
        !succeeds(queue->failure, card->cuda.fill_in_order(memory, 0, size, queue->stream),
                  "clear memory")) {
        release_scratch(services, memory);
        return NULL;
    }
    return memory;
}

static void *duplicate_memory(const Services *services, const void *from, int64_t bytes) {
    const Queue *queue = (const Queue *)services;
    char *memory = allocate_scratch(services, bytes + SERVICES_ALIGNMENT, false);
    if (!memory ||
        succeeds(queue->failure,
                 queue->card->cuda.copy_in_order(memory + (uintptr_t)from % SERVICES_ALIGNMENT,
                                                 from, (size_t)bytes, queue->stream),
                 "copy an input that an output overlaps"))
        return memory;
    release_scratch(services, memory);
    return NULL;
}

static int32_t fetch_memory(const Services *services, void *to, const void *from, int64_t bytes) {
    const Queue *queue = (const Queue *)services;
    const Cuda *cuda = &queue->card->cuda;
    int capturing = 0, status = cuda->is_capturing(queue->stream, &capturing);
    if (!status)
        status = capturing ? CUDA_NOT_WHILE_CAPTURING
                           : cuda->fetch_in_order(to, from, (size_t)bytes, queue->stream);
    if (!succeeds(queue->failure, status ? status : cuda->wait(queue->stream),
                  "read an element between parallel loops"))
        return ENTRY_LAUNCH_FAILED;
    return queue->asserts && *queue->asserts->on_host
               ? take_cuda_assert(cuda, queue->asserts, queue->stream)
               : ENTRY_OK;
}

static int64_t word_from(WordSource source, const int64_t *words) {
    return source.word < 0 ? source.constant : words[source.word];
}

/* The driver refuses an empty tensor, so one is given an element, which kernels never ask for.
 */
static int encode_map(const Cuda *cuda, const MapRecord *record, const int64_t *words,
                      CudaTensorMap *map) {
    uint64_t extents[MAP_RECORD_RANK], strides[MAP_RECORD_RANK];
    int64_t address = word_from(record->address, words), starts = address;
    for (int axis = 0; axis < record->rank; axis++) {
        int64_t extent = word_from(record->extents[axis], words);
        extents[axis] = extent > 0 ? (uint64_t)extent : 1;
        /* The stride of an axis that has one index may be anything. */
        strides[axis] = extent > 1 && axis > 0 ? (uint64_t)word_from(record->strides[axis], words) *
                                                     record->element_bytes
                                               : CUDA_LINE_BYTES;
        starts |= (int64_t)strides[axis];
    }
    uint32_t box[MAP_RECORD_RANK];
    for (int axis = 0; axis < MAP_RECORD_RANK; axis++)
        box[axis] = axis == 1 ? (uint32_t)word_from(record->rows, words) : record->box[axis];
    int type = record->rounds ? CUDA_MAP_TF32
                              : cuda_map_type(record->element_bytes, record->mantissa_bits);
    return cuda->encode_map(map, type, (uint32_t)record->rank, (void *)address, extents,
                            strides + 1, box, record->steps, 0,
                            cuda_map_swizzle(record->swizzle_bytes),
                            starts % CUDA_LINE_BYTES ? 0 : CUDA_PROMOTE_256_BYTES, 0);
}

static int64_t launch_kernel(const Services *services, int64_t number, int64_t groups,
                             const int64_t *words) {
    const Queue *queue = (const Queue *)services;
    const Cuda *cuda = &queue->card->cuda;
    const CudaKernel *kernel = &queue->kernels[number];
    const KernelRecord *record = &kernel->record;
    /* A narrow parameter is the low bytes of its word. */
    const void *parameters[MAX_KERNEL_PARAMETERS + MAX_KERNEL_MAPS];
    for (int i = 0; i < record->parameter_count; i++)
        parameters[i] = &words[i];
    CudaTensorMap maps[MAX_KERNEL_MAPS];
    for (int i = 0; i < record->map_count; i++) {
        parameters[record->parameter_count + i] = &maps[i];
        if (!succeeds(queue->failure, encode_map(cuda, &record->maps[i], words, &maps[i]),
                      "describe a tensor to the copy engine"))
            return 1;
    }
    if (groups > INT32_MAX)
        return !succeeds(queue->failure, CUDA_INVALID_VALUE, "launch 2^31 groups or more");
    static const CudaLaunchAttribute early = {CUDA_LAUNCH_EARLY, {true}};
    CudaLaunch launch = {
        .groups = {(uint32_t)groups, 1, 1},
        .threads = {(uint32_t)record->threads, 1, 1},
        .shared_bytes = (uint32_t)record->shared_bytes,
        .stream = queue->stream,
        .attributes = &early,
        .attribute_count = record->early_launch &&
                           queue->card->driver_version >= CUDA_FIRST_TO_CAPTURE_EARLY_LAUNCHES,
    };
    return !succeeds(queue->failure, cuda->launch(&launch, kernel->function, parameters, NULL),
                     "launch a kernel");
}

int32_t queue_on_cuda(const CudaCard *card, const CudaKernel *kernels, const Invocation *invocation,
                      void *stream, Failure *failure) {
    Queue queue = {{.allocate = allocate_scratch,
                    .duplicate = duplicate_memory,
                    .release = release_scratch,
                    .launch = launch_kernel,
                    .fetch = fetch_memory,
                    .workers = card->multiprocessors},
                   card,
                   kernels,
                   stream,
                   failure,
                   invocation->code->asserts};
    return invoke(invocation, &queue.services);
}
