#include "runtime/launch_cache.h"

#include "runtime/status.h"

#include <string.h>

enum {
    CACHED_LAUNCHES = 8, /* few, as every thread of the process has room for them */
    MAX_TENSORS = 12,
    ALIGNMENT = 16, /* the most that the facts ask of an address */
};

typedef struct {
    uint8_t parameter, word;
    bool output;
    uintptr_t below, bytes; /* of its span: before its address, and in all */
} Footprint;

/* Of a launch whose outputs overlap nothing. */
typedef struct {
    const Executable *code;
    int word_count, tensor_count;
    LaunchKey key;
    int64_t words[MAX_KEY_WORDS];
    Footprint tensors[MAX_TENSORS];
} CachedLaunch;

typedef struct {
    LaunchKey key;
    Query query;
    char answer[MAX_TENSORS * sizeof(tilec_shape)];
} CachedAnswer;

typedef struct {
    uintptr_t low, high;
} Reach;

static _Thread_local struct {
    unsigned oldest, oldest_answer;
    CachedLaunch launches[CACHED_LAUNCHES];
    CachedAnswer answers[CACHED_LAUNCHES];
} recent;

void clear_launch_cache(tilec_kernel *kernel) {
    static atomic_uint_fast64_t last_stamp;
    atomic_store(&kernel->stamp, atomic_fetch_add(&last_stamp, 1) + 1);
}

static uintptr_t address_of(const DLTensor *tensor) {
    return (uintptr_t)tensor->data + tensor->byte_offset;
}

/* These return the end of what they add, or NULL. */
static uint64_t *add_tensor(const tilec_argument *argument, uint64_t *next, const uint64_t *end) {
    if (!argument->as.tensor)
        return NULL;
    DLTensor tensor = *argument->as.tensor;
    if (!tensor.data || (tensor.ndim && !tensor.shape) ||
        3 + 2 * (uint64_t)(uint32_t)tensor.ndim > (uint64_t)(end - next))
        return NULL;
    *next++ = argument->kind | (uint64_t)!tensor.strides << 32 |
              (uint64_t)(address_of(&tensor) % ALIGNMENT) << 33;
    /* The device, the rank and the type lie side by side. */
    _Static_assert(offsetof(DLTensor, shape) - offsetof(DLTensor, device) == 2 * sizeof *next, "");
    memcpy(next, (const char *)argument->as.tensor + offsetof(DLTensor, device), 2 * sizeof *next);
    next += 2;
    const int64_t *strides = tensor.strides ? tensor.strides : tensor.shape;
    for (int axis = 0; axis < tensor.ndim; axis++) {
        *next++ = (uint64_t)tensor.shape[axis];
        *next++ = (uint64_t)strides[axis];
    }
    return next;
}

static uint64_t *add_argument(const tilec_argument *argument, const Parameter *parameter,
                              uint64_t *next, const uint64_t *end) {
    bool absent = argument->kind == TILEC_ABSENT;
    if (argument->name && !absent && strcmp(argument->name, parameter->name) != 0)
        return NULL;
    if (argument->kind == TILEC_TENSOR || argument->kind == TILEC_READ_ONLY_TENSOR)
        return add_tensor(argument, next, end);
    if (end - next < 2)
        return NULL;
    *next++ = argument->kind;
    if (!absent)
        *next++ =
            argument->kind == TILEC_BOOL ? argument->as.boolean : argument->as.unsigned_integer;
    return next;
}

void make_launch_key(const Request *request, LaunchKey *key) {
    tilec_kernel *kernel = request->kernel;
    key->length = 0;
    if (!kernel || !request->list || request->count < 0 ||
        request->count > kernel->signature->parameter_count)
        return;
    if (!atomic_load(&kernel->stamp))
        clear_launch_cache(kernel);
    uint64_t *next = key->words;
    *next++ = atomic_load(&kernel->stamp);
    const Parameter *parameter = kernel->signature->parameters;
    for (const tilec_argument *argument = request->list, *last = argument + request->count;
         next && argument < last; argument++, parameter++)
        next = add_argument(argument, parameter, next, key->words + MAX_KEY_WORDS);
    key->length = next ? (int)(next - key->words) : 0;
}

static bool same_key(const LaunchKey *a, const LaunchKey *b) {
    return a->length == b->length && a->words[0] == b->words[0] &&
           !memcmp(a->words, b->words, (size_t)a->length * sizeof *a->words);
}

static const CachedLaunch *look_up(const LaunchKey *key) {
    for (int i = 0; key->length && i < CACHED_LAUNCHES; i++)
        if (same_key(&recent.launches[i].key, key))
            return &recent.launches[i];
    return NULL;
}

tilec_status answer_cached(const Request *request, Query query, void *answer, size_t each,
                           void (*work)(Context *context, void *data), void *data) {
    LaunchKey key;
    make_launch_key(request, &key);
    size_t bytes = key.length ? each * (size_t)request->kernel->signature->parameter_count : 0;
    if (!bytes || bytes > sizeof recent.answers->answer)
        return guarded(work, data);
    for (const CachedAnswer *old = recent.answers; old < recent.answers + CACHED_LAUNCHES; old++)
        if (old->query == query && same_key(&old->key, &key)) {
            memcpy(answer, old->answer, bytes);
            return TILEC_OK;
        }
    tilec_status status = guarded(work, data);
    if (status == TILEC_OK) {
        CachedAnswer *cached = &recent.answers[recent.oldest_answer++ % CACHED_LAUNCHES];
        cached->key = key;
        cached->query = query;
        memcpy(cached->answer, answer, bytes);
    }
    return status;
}

/* Whether the tensors, at the addresses in `words`, lie in the address space and apart. */
static bool lie_apart(const Footprint *tensors, int count, const int64_t *words) {
    Reach reaches[MAX_TENSORS];
    for (int i = 0; i < count; i++) {
        Reach *reach = &reaches[i];
        if (__builtin_sub_overflow((uintptr_t)words[tensors[i].word], tensors[i].below,
                                   &reach->low) ||
            __builtin_add_overflow(reach->low, tensors[i].bytes, &reach->high))
            return false;
        for (int other = 0; other < i; other++)
            if ((tensors[i].output || tensors[other].output) && reach->low < reaches[other].high &&
                reaches[other].low < reach->high)
                return false;
    }
    return true;
}

const Executable *find_cached_launch(const Request *request, const LaunchKey *key, int64_t *words) {
    const CachedLaunch *cached = look_up(key);
    if (!cached)
        return NULL;
    memcpy(words, cached->words, (size_t)cached->word_count * sizeof *words);
    for (int i = 0; i < cached->tensor_count; i++) {
        const Footprint *tensor = &cached->tensors[i];
        words[tensor->word] = (int64_t)address_of(request->list[tensor->parameter].as.tensor);
    }
    return lie_apart(cached->tensors, cached->tensor_count, words) ? cached->code : NULL;
}

void cache_launch(const LaunchKey *key, const Arguments *arguments, const Executable *code) {
    if (!key->length || arguments->word_count > MAX_KEY_WORDS)
        return;
    Footprint tensors[MAX_TENSORS];
    int count = 0;
    for (int i = 0; i < arguments->signature->parameter_count; i++) {
        const Slice *slice = &arguments->slices[i];
        if (!slice->tensor || !slice->given)
            continue;
        if (count == MAX_TENSORS || slice->low == slice->high)
            return;
        tensors[count++] =
            (Footprint){.parameter = (uint8_t)i,
                        .word = (uint8_t)slice->word,
                        .output = arguments->signature->parameters[i].output,
                        .below = (uintptr_t)arguments->words[slice->word] - slice->low,
                        .bytes = slice->high - slice->low};
    }
    if (!lie_apart(tensors, count, arguments->words))
        return;
    CachedLaunch *cached = &recent.launches[recent.oldest++ % CACHED_LAUNCHES];
    cached->code = code;
    cached->word_count = arguments->word_count;
    cached->tensor_count = count;
    cached->key = *key;
    memcpy(cached->words, arguments->words, (size_t)arguments->word_count * sizeof(int64_t));
    memcpy(cached->tensors, tensors, (size_t)count * sizeof *tensors);
}
