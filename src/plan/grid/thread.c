/* The thread mapping: a worker's plan, with a GPU's thread as the worker. */
#include "base/integer.h"
#include "base/text.h"
#include "plan/grid/grid.h"
#include "plan/worker/worker.h"
#include "target/gpu.h"

enum { THREAD_GROUP = 128, RESIDENT_GROUPS = 8 };
/* The workspace of all of a launch's threads together, unless one thread needs more. */
#define GLOBAL_WORKSPACE_BYTES ((int64_t)256 << 20)

void plan_thread(Plan *plan, LoopPlan *loop) {
    const Gpu *gpu = plan->target->gpu;
    plan_program(plan, loop);
    int64_t bytes = loop->workspace_bytes;
    ThreadPlan *thread = NEW(plan->context, ThreadPlan);
    thread->threads = group_threads(plan->context, gpu, plan->options->warps, THREAD_GROUP);
    thread->private_workspace = bytes <= gpu->private_bytes;
    if (!thread->private_workspace) {
        int64_t threads = larger(GLOBAL_WORKSPACE_BYTES / bytes, 1);
        thread->threads = (int)smaller(thread->threads, threads);
        thread->most_groups =
            smaller(threads / thread->threads, RESIDENT_GROUPS * gpu->multiprocessors);
    }
    loop->thread = thread;

    Decision decision = {
        .line = loop->loop->position.line,
        .choice = format_string(plan->context, "groups of %d threads", thread->threads),
        .reason = bytes == 0 ? "a program needs no workspace"
                  : thread->private_workspace
                      ? "the snapshots fit a thread's private memory"
                      : "the snapshots are too large for a thread's private "
                        "memory, so they lie in global memory",
    };
    note_decision(plan, loop, decision);
}
