/* Differential testing: compiled code against the interpreter, on random kernels or kept ones. */
#include "base/list.h"
#include "base/text.h"
#include "shrink.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const char usage[] =
    "usage: differential [OPTIONS] [CASE.tile ...]\n"
    "Runs the cases named, or else those of a range of seeds, and shrinks each that fails.\n"
    "  --target NAME   cpu, opencl, cuda or interp; for a file, in place of its own\n"
    "  --arch NAME     in place of each case's own\n"
    "  --stage NAME    only compile, as far as this stage of `emit`; that needs no device\n"
    "  --formats       draw only products with packed weights and small integers\n"
    "  --products      draw only matrix products of bf16 and bytes, on CUDA also with scales\n"
    "  --whole         draw only chains of products over whole axes\n"
    "  --first SEED    the first seed (0)\n"
    "  --count N       how many seeds (100); a case that is skipped or refused is drawn again\n"
    "  --for N         start no seed after N seconds\n"
    "  --shrink N      the most attempts at a smaller case (400)\n"
    "  --seconds N     the most processor time for one case (20)\n"
    "  --out FOLDER    write failing cases there, not to standard output\n"
    "  --show          print each case, and run none\n";

static const char *const verdict_names[VERDICT_KINDS] = {"same",  "skipped", "refused", "invalid",
                                                         "error", "wrong",   "crash",   "timeout"};

enum { MOST_DRAWS = 16, DRAW_SHIFT = 40 };

typedef struct {
    const char *target, *folder;
    uint64_t seed, count;
    int attempts;
    time_t deadline; /* 0 for none */
    bool show, formats, products, whole;
    Worker worker;
    const char *path;
    int totals[VERDICT_KINDS];
    Verdict errors[64]; /* those already shrunk */
    int error_count;
} Run;

static int first_line(const char *message) {
    return (int)strcspn(message, "\n");
}

static void report(Run *run, const char *name, const Verdict *verdict) {
    run->totals[verdict->kind]++;
    if (verdict->kind >= (run->path ? VERDICT_SKIPPED : VERDICT_REFUSED))
        printf("%s: %s: %.*s\n", name, verdict_names[verdict->kind], first_line(verdict->message),
               verdict->message);
    (void)fflush(stdout);
}

static bool is_new(Run *run, const Verdict *verdict) {
    if (verdict->kind != VERDICT_ERROR && verdict->kind != VERDICT_INVALID)
        return true;
    for (int i = 0; i < run->error_count; i++)
        if (same_failure(&run->errors[i], verdict))
            return false;
    if (run->error_count < COUNT_OF(run->errors))
        run->errors[run->error_count++] = *verdict;
    return true;
}

static void save(Context *context, const Run *run, const char *name, const char *text,
                 const Verdict *verdict) {
    FILE *file = stdout;
    if (run->folder)
        file = fopen(format_string(context, "%s/%s.tile", run->folder, name), "w");
    if (!file)
        fail(context, FAULT_ARGUMENT, NOWHERE, NULL, "cannot write in %s", run->folder);
    (void)fprintf(file, "%s# %s: %.*s\n", text, verdict_names[verdict->kind],
                  first_line(verdict->message), verdict->message);
    (void)(run->folder ? fclose(file) : fflush(file));
}

static bool tested_nothing(const Verdict *verdict) {
    return verdict->kind == VERDICT_SKIPPED || verdict->kind == VERDICT_REFUSED;
}

static void run_seed(Context *context, void *data) {
    Run *run = data;
    const char *target = run->target ? run->target : "cpu";
    Subject subject = {target, run->formats, run->products, run->whole};
    if (run->show) {
        printf("%s\n", case_of_seed(context, run->seed, subject));
        return;
    }
    const char *text = NULL, *name = NULL;
    uint64_t seed = 0;
    Verdict verdict = {.kind = VERDICT_SKIPPED};
    for (uint64_t draw = 0; draw < MOST_DRAWS && tested_nothing(&verdict); draw++) {
        seed = run->seed + (draw << DRAW_SHIFT);
        text = case_of_seed(context, seed, subject);
        name = format_string(context, "%s_%llu", target, (unsigned long long)seed);
        verdict = ask_worker(&run->worker, text);
        report(run, name, &verdict);
    }
    if (verdict.kind < VERDICT_INVALID || !is_new(run, &verdict))
        return;
    if (verdict.kind != VERDICT_TIMEOUT && run->attempts > 0)
        text = shrink_case(context, &run->worker, seed, subject, run->attempts, &verdict);
    save(context, run, name, text, &verdict);
}

static void run_file(Context *context, void *data) {
    Run *run = data;
    FILE *file = fopen(run->path, "r");
    if (!file)
        fail(context, FAULT_ARGUMENT, NOWHERE, NULL, "cannot read %s", run->path);
    Text text = {.context = context};
    char block[4096];
    for (size_t length = sizeof block; length == sizeof block;)
        text_append(&text, block, length = fread(block, 1, sizeof block, file));
    (void)fclose(file);
    Verdict verdict = ask_worker(&run->worker, text_string(&text));
    report(run, run->path, &verdict);
}

static void in_context(void (*work)(Context *context, void *data), Run *run) {
    Context context = {0};
    bool finished = context_try(&context, work, run);
    context_free(&context);
    if (!finished) {
        (void)fprintf(stderr, "%s\n", context.message);
        exit(2);
    }
}

static bool read_options(Run *run, int count, char **words) {
    static const struct option options[] = {
        {"target", required_argument, NULL, 't'},  {"arch", required_argument, NULL, 'm'},
        {"stage", required_argument, NULL, 'e'},   {"first", required_argument, NULL, 'f'},
        {"count", required_argument, NULL, 'c'},   {"shrink", required_argument, NULL, 'a'},
        {"seconds", required_argument, NULL, 's'}, {"out", required_argument, NULL, 'o'},
        {"for", required_argument, NULL, 'd'},     {"formats", no_argument, NULL, 'q'},
        {"products", no_argument, NULL, 'p'},      {"whole", no_argument, NULL, 'W'},
        {"show", no_argument, NULL, 'w'},          {0}};
    for (int code; (code = getopt_long(count, words, "", options, NULL)) != -1;) {
        uint64_t number = optarg ? strtoull(optarg, NULL, 10) : 0;
        if (code == 't')
            run->target = optarg;
        else if (code == 'm')
            run->worker.override.arch = optarg;
        else if (code == 'e')
            run->worker.override.stage = optarg;
        else if (code == 'f')
            run->seed = number;
        else if (code == 'c')
            run->count = number;
        else if (code == 'd')
            run->deadline = time(NULL) + (time_t)number;
        else if (code == 'a')
            run->attempts = (int)number;
        else if (code == 's')
            run->worker.seconds = (int)number;
        else if (code == 'o')
            run->folder = optarg;
        else if (code == 'q')
            run->formats = true;
        else if (code == 'p')
            run->products = true;
        else if (code == 'W')
            run->whole = true;
        else if (code == 'w')
            run->show = true;
        else
            return false;
    }
    return true;
}

static bool is_late(const Run *run) {
    return run->deadline && time(NULL) >= run->deadline;
}

int main(int count, char **words) {
    Run run = {.count = 100, .attempts = 400, .worker.seconds = 20};
    if (!read_options(&run, count, words)) {
        (void)fputs(usage, stderr);
        return 2;
    }
    setenv("TILEC_CACHE", "off", 1);
    run.worker.override.target = optind < count ? run.target : NULL;
    for (int i = optind; i < count; i++) {
        run.path = words[i];
        in_context(run_file, &run);
    }
    for (uint64_t i = 0; optind == count && i < run.count && !is_late(&run); i++, run.seed++)
        in_context(run_seed, &run);

    int failures = stop_worker(&run.worker) != 0;
    for (int kind = 0; kind < VERDICT_KINDS && !run.show; kind++) {
        printf("%d %s%s", run.totals[kind], verdict_names[kind],
               kind + 1 < VERDICT_KINDS ? ", " : "\n");
        failures += kind >= VERDICT_INVALID ? run.totals[kind] : 0;
    }
    return failures > 0;
}
