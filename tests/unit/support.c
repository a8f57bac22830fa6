#include "support.h"

#include "base/text.h"

#include <stdio.h>

void run_in_context(void (*body)(Context *context, void *data), void *data) {
    Context context = {0};
    bool finished = context_try(&context, body, data);
    context_free(&context);
    if (!finished)
        fail_msg("%s", context.message);
}

const char *read_project_file(Context *context, const char *path) {
    FILE *file = fopen(format_string(context, "%s/%s", PROJECT_FOLDER, path), "rb");
    if (!file)
        fail(context, FAULT_ARGUMENT, NOWHERE, NULL, "cannot open %s", path);
    Text text = {.context = context};
    char block[4096];
    for (size_t length; (length = fread(block, 1, sizeof block, file)) > 0;)
        text_append(&text, block, length);
    (void)fclose(file);
    return text_string(&text);
}
