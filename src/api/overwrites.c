/* Which outputs a launch writes whole, so that whoever makes them need not clear them first. The
 * answer comes from the checked IR, and is kept for each instance of the kernel. */
#include "analysis/analysis.h"
#include "bind/gather.h"
#include "compile/pipeline.h"
#include "ir/clone.h"
#include "prep/prep.h"
#include "runtime/launch_cache.h"

#include <string.h>

struct Overwrites {
    const Overwrites *next;
    Bytes digest;
    const int64_t *pinned;
    const bool *tensors; /* by parameter */
};

typedef struct {
    Request request;
    bool *overwritten;
    Arguments arguments;
    Digest digest;
} Question;

static bool look_up(Question *question) {
    const Signature *signature = question->arguments.signature;
    const Overwrites *known = atomic_load(&as_kernel(question->request.kernel)->overwrites);
    for (; known; known = known->next) {
        bool fits = known->digest.length == question->digest.length &&
                    !memcmp(known->digest.data, question->digest.bytes, known->digest.length);
        for (int i = 0; fits && i < signature->dimension_count; i++)
            fits = known->pinned[i] == UNKNOWN_SIZE ||
                   known->pinned[i] == question->arguments.words[i];
        if (fits)
            return memcpy(question->overwritten, known->tensors,
                          (size_t)signature->parameter_count);
    }
    return false;
}

/* In the kernel's own memory, with its lock. */
static void remember(Context *memory, void *data) {
    const Compilation *compilation = ((void **)data)[0];
    const Question *question = ((void **)data)[1];
    const Signature *signature = question->arguments.signature;
    Kernel *kernel = as_kernel(question->request.kernel);
    Overwrites known = {
        atomic_load(&kernel->overwrites),
        {duplicate(memory, question->digest.bytes, question->digest.length, 1),
         question->digest.length},
        duplicate(memory, compilation->checked->instance.pinned, (size_t)signature->dimension_count,
                  sizeof(int64_t)),
        duplicate(memory, question->overwritten, (size_t)signature->parameter_count, sizeof(bool))};
    atomic_store(&kernel->overwrites, duplicate(memory, &known, 1, sizeof known));
}

static void work_out(Context *context, void *data) {
    Question *question = data;
    Kernel *kernel = as_kernel(question->request.kernel);
    Compilation compilation = start_compilation(context, kernel, &question->arguments);
    Function *function = clone_function(context, checked_function(&compilation));
    tidy_function(context, function, "overwrites"); /* both ways of a branch then share one store */
    Facts facts = no_facts(context, function->signature);
    facts.small = question->arguments.small; /* so that a bound such as 2 * N cannot wrap */
    Analysis *analysis = analyse(context, function, &facts);
    memset(question->overwritten, false, (size_t)function->signature->parameter_count);
    for (int i = 0; i < function->tensors.count; i++) {
        const Tensor *tensor = function->tensors.items[i];
        if (tensor->parameter >= 0)
            question->overwritten[tensor->parameter] = is_overwritten(analysis, tensor);
    }
    end_stage(&compilation.watch);
    pthread_mutex_lock(&kernel->compiling);
    bool kept = context_try(&kernel->base.memory, remember, (void *[]){&compilation, question});
    pthread_mutex_unlock(&kernel->compiling);
    if (!kept)
        require_memory(context, NULL);
}

static void answer(Context *context, void *data) {
    Question *question = data;
    bind_request(context, &question->request, BIND_TO_COMPILE, &question->arguments);
    digest_arguments(context, &question->arguments, false, &question->digest);
    if (!look_up(question))
        run_compiler(context, work_out, question);
}

tilec_status tilec_overwrites(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                              bool *overwritten) {
    Question question; /* large, and set only as far as it is used */
    question.request = (Request){kernel, arguments, count};
    question.overwritten = overwritten;
    return answer_cached(&question.request, QUERY_OVERWRITES, overwritten, sizeof *overwritten,
                         answer, &question);
}
