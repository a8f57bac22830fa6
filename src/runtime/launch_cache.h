/* The launch cache. Binding and the search for code are most of a small launch's cost, so each
 * thread keeps the results of its last few. A launch that differs from one of them only in its
 * tensors' addresses reuses its bound arguments and its code. */
#ifndef TILEC_RUNTIME_LAUNCH_CACHE_H
#define TILEC_RUNTIME_LAUNCH_CACHE_H

#include "runtime/launch.h"

enum { MAX_KEY_WORDS = 128 };

/* All that binding reads of a request, but for the high bits of addresses. */
typedef struct {
    int length; /* 0 for a request that is not remembered, such as a long or a faulty one */
    uint64_t words[MAX_KEY_WORDS]; /* the kernel's stamp, and then the arguments */
} LaunchKey;

void make_launch_key(const Request *request, LaunchKey *key);
/* The code for the request, and in `words` its Entry's words; or NULL. */
const Executable *find_cached_launch(const Request *request, const LaunchKey *key, int64_t *words);
/* The code must run on the caller's own tensors. */
void cache_launch(const LaunchKey *key, const Arguments *arguments, const Executable *code);
/* What is asked before a launch, to make its outputs. */
typedef enum { QUERY_SHAPES, QUERY_OVERWRITES } Query;
/* Fills `answer`, which has `each` bytes for each parameter, from the cache or by a guarded `work`.
 */
tilec_status answer_cached(const Request *request, Query query, void *answer, size_t each,
                           void (*work)(Context *context, void *data), void *data);
/* After this, every thread asks the kernel for code again. */
void clear_launch_cache(tilec_kernel *kernel);

#endif
