/* The checking mode: compiled code against the interpreter, each on copies of the arguments. */
#include "base/text.h"
#include "compile/pipeline.h"
#include "compile/variants.h"
#include "interp/interp.h"
#include "ir/axes.h"
#include "runtime/mirror.h"
#include "runtime/status.h"
#include "verify/compare.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* No planner picks it, so a kernel that leans on the size of its tiles is found out. */
enum { ORACLE_TILE_SIZE = 47 };

typedef struct {
    Request request;
    double tolerance;
    char **report;
    Arguments arguments;
    const Function *function;
    bool short_sums; /* tensor cores may add products of 8-bit floats, keeping few bits */
    bool cut;        /* there was a run at smaller tiles */
    Mirror compiled, oracle;
    Mirror second; /* for the plain interpreter in precise math, else for smaller tiles */
} Verifying;

typedef struct {
    Kernel *kernel;
    const Function *function;
    const Hazard *hazards;
    const Arguments *arguments;
    bool cut_all;    /* every loop over several indexes gets several tiles */
    bool left_whole; /* some such loop did not */
} Interpreting;

/* Precise math promises the size of an omitted tile, so there a kernel may lean on it. Otherwise
 * even a short parallel loop gets two programs, or their races would not show on small data. */
static int64_t choose_tile_size(void *data, const Span *span, int64_t count) {
    Interpreting *run = data;
    if (run->kernel->options.plan.precise)
        return tile_option(run->kernel, span, count);
    if (count > ORACLE_TILE_SIZE)
        return ORACLE_TILE_SIZE;
    if (run->cut_all || span->loop->code == OP_PARALLEL)
        return count / 2 | 1;
    run->left_whole |= count > 1;
    return ORACLE_TILE_SIZE;
}

static void check_function(Context *context, void *data) {
    Interpreting *run = data;
    /* The interpreter's share is no part of the time to compile. */
    Compilation compilation = start_compilation(context, run->kernel, run->arguments);
    compilation.watch.observer = &(tilec_observer){0};
    run->function = function_to_interpret(&compilation);
    run->hazards = kernel_hazards(&compilation);
}

static Interpreting bind_on_host(Context *context, const Request *request, Arguments *arguments) {
    bind_request(context, request, BIND_TO_LAUNCH, arguments);
    if (arguments->device.device_type != kDLCPU)
        fail(context, FAULT_ARGUMENT, NOWHERE, "the target option says where the kernel runs",
             "checking needs tensors in the host's memory");
    Interpreting run = {.kernel = as_kernel(request->kernel), .arguments = arguments};
    run_compiler(context, check_function, &run);
    return run;
}

static void run_interpreter(Context *context, Interpreting *run, const Arguments *arguments,
                            InterpretOptions options) {
    options.tile_size = choose_tile_size;
    options.data = run;
    options.stop = (int32_t *)&tilec_this_thread()->stop;
    const int64_t *words = words_to_interpret(context, arguments, run->hazards);
    check_entry_status(context, interpret(context, run->function, words, &options));
}

/* The order of atomics is outside every promise, and a sum of floats depends on it. */
static bool is_summed_atomically(const Function *function, int parameter) {
    EACH_OP(op, function->body)
        if (op->code == OP_ATOMIC && op->combiner == OP_ADD && op->tensor->parameter == parameter)
            return is_float(op->tensor->type);
    return false;
}

static bool multiplies_bytes(const Function *function) {
    EACH_OP(op, function->body) {
        int bytes = 0;
        for (int side = 0; op->code == OP_MMA && side < 2; side++) {
            const Value *factor = behind_views(operand(op, side), NULL);
            bytes += is_byte_float((defined_by(factor, OP_CONVERT) && factor->type == TYPE_F16
                                        ? operand(factor->op, 0)
                                        : factor)
                                       ->type);
        }
        if (bytes == 2)
            return true;
    }
    return false;
}

static void check_output(Context *context, const Verifying *verifying, int index, Text *report) {
    const char *name = verifying->arguments.signature->parameters[index].name;
    Strided actual = tensor_argument(&verifying->arguments, index);
    double tolerance = tolerance_for(actual.type, verifying->tolerance);
    if (verifying->short_sums && is_float(actual.type))
        tolerance = fmax(tolerance, element_table[TYPE_F16].tolerance);
    Comparison oracle =
        compare_tensors(actual, tensor_argument(&verifying->oracle.copy, index), tolerance);
    int64_t count = element_count(actual);
    text_print(report, "%s: %" PRId64 " element%s ", name, count, count == 1 ? "" : "s");
    if (as_kernel(verifying->request.kernel)->options.plan.precise &&
        !is_summed_atomically(verifying->function, index)) {
        Comparison plain =
            compare_tensors(actual, tensor_argument(&verifying->second.copy, index), SAME_BITS);
        check_comparison(context, name, actual, &plain, SAME_BITS, "the interpreter");
        text_print(report, "with the interpreter's very bits, %.2g from f64\n", oracle.distance);
        return;
    }
    check_comparison(context, name, actual, &oracle, tolerance, "the interpreter in f64");
    if (verifying->cut) {
        Comparison cut =
            compare_tensors(actual, tensor_argument(&verifying->second.copy, index), tolerance);
        check_comparison(context, name, actual, &cut, tolerance,
                         "the interpreter in f64, at smaller tile sizes,");
        oracle.distance = fmax(oracle.distance, cut.distance);
    }
    if (is_float(actual.type))
        text_print(report, "within %.2g of f64 (tolerance %g)\n", oracle.distance, tolerance);
    else
        text_print(report, "equal to the interpreter's\n");
}

static void verify(Context *context, void *data) {
    Verifying *verifying = data;
    tilec_kernel *kernel = verifying->request.kernel;
    const Arguments *arguments = &verifying->arguments;
    Interpreting run = bind_on_host(context, &verifying->request, &verifying->arguments);
    verifying->function = run.function;
    Place place = open_place(context, choose_device(context, kernel, arguments));
    verifying->short_sums = verifying->tolerance < 0 && place.id.device_type == kDLCUDA &&
                            multiplies_bytes(run.function);
    make_mirror(context, &verifying->compiled, arguments, place, MIRROR_GUARDED);
    const Executable *code = kernel->find_code(context, kernel, &verifying->compiled.copy, place);

    make_mirror(context, &verifying->oracle, arguments, HOST_PLACE, MIRROR_WRITTEN);
    run_interpreter(context, &run, &verifying->oracle.copy,
                    (InterpretOptions){.oracle = true, .check_races = true});
    verifying->cut = run.cut_all = run.left_whole;
    if (run.cut_all || run.kernel->options.plan.precise) {
        make_mirror(context, &verifying->second, arguments, HOST_PLACE, MIRROR_WRITTEN);
        run_interpreter(context, &run, &verifying->second.copy,
                        (InterpretOptions){.oracle = run.cut_all});
    }

    double microseconds; /* asking for it waits for a GPU */
    run_executable(context, kernel, code, &verifying->compiled.copy, NULL, 1, &microseconds);
    fetch_outputs(context, &verifying->compiled);
    check_only_outputs_changed(context, &verifying->compiled);
    Text report = {.context = context};
    for (int i = 0; i < arguments->signature->parameter_count; i++)
        if (arguments->signature->parameters[i].output && !is_none(arguments, i))
            check_output(context, verifying, i, &report);
    if (verifying->report)
        *verifying->report = hand_over(context, text_string(&report), report.length);
}

tilec_status tilec_verify(tilec_kernel *kernel, const tilec_argument *arguments, int count,
                          double tolerance, char **report) {
    if (report)
        *report = NULL;
    Verifying *verifying = calloc(1, sizeof *verifying);
    if (!verifying)
        return report_no_memory();
    verifying->request = (Request){kernel, arguments, count};
    verifying->tolerance = tolerance;
    verifying->report = report;
    tilec_status status = guarded(verify, verifying);
    free_mirror(&verifying->compiled);
    free_mirror(&verifying->oracle);
    free_mirror(&verifying->second);
    free(verifying);
    return status;
}

static void consult_oracle(Context *context, void *data) {
    const Request *request = data;
    Arguments *arguments = NEW(context, Arguments);
    Interpreting run = bind_on_host(context, request, arguments);
    run_interpreter(context, &run, arguments, (InterpretOptions){.oracle = true});
}

tilec_status tilec_oracle(tilec_kernel *kernel, const tilec_argument *arguments, int count) {
    return guarded(consult_oracle, &(Request){kernel, arguments, count});
}
