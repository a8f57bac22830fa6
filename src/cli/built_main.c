/* The main function of an executable from `tilec build`, which holds one kernel and no compiler. */
#include "built/built.h"
#include "cli/session.h"

#include <errno.h>

static const tilec_option_info *option_at(int index) {
    static const tilec_option_info threads = {
        "threads", "auto|N", "CPU workers; auto is the cores this process may use", false};
    return index ? NULL : &threads;
}

static void open_kernel(Session *session) {
    check_status(session->context, open_built_kernel(session->options.items, session->options.count,
                                                     &session->kernel));
}

#define OPERANDS "[NAME=VALUE ...] [OPTIONS]"

static const Command commands[] = {
    {"run", OPERANDS, "runs the kernel once, and prints its outputs", NULL, RUN_FLAGS, true,
     perform_run},
    {"bench", OPERANDS, "times the kernel alone: warm-up, then samples", NULL, BENCH_FLAGS, true,
     perform_bench},
};

int main(int argument_count, char **arguments) {
    const Program program = {
        .name = program_invocation_short_name,
        .about = "Runs one kernel, which `tilec build` compiled into this executable.",
        .commands = commands,
        .command_count = COUNT_OF(commands),
        .option_at = option_at,
        .open_kernel = open_kernel,
    };
    return run_program(&program, argument_count, arguments);
}
