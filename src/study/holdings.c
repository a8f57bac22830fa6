#include "study/holdings.h"

#include "base/json.h"

#include <stdarg.h>

struct Holding {
    struct Holding *older;
    void (*release)(void *held);
    void *held;
};

typedef struct {
    Holdings holdings;
    void (*work)(Holdings *holdings, void *data);
    void *data;
} Job;

static void do_job(Context *context, void *data) {
    (void)context;
    Job *job = data;
    job->work(&job->holdings, job->data);
}

void with_holdings(Context *context, void (*work)(Holdings *holdings, void *data), void *data) {
    Job job = {{.context = context}, work, data};
    bool done = context_try(context, do_job, &job);
    for (struct Holding *holding = job.holdings.newest; holding; holding = holding->older)
        holding->release(holding->held);
    if (!done)
        fail_again(context);
}

void *hold(Holdings *holdings, size_t size, void (*release)(void *held)) {
    struct Holding *holding = NEW(holdings->context, struct Holding);
    *holding = (struct Holding){holdings->newest, release, allocate(holdings->context, 1, size)};
    holdings->newest = holding;
    return holding->held;
}

static void release_json(void *held) {
    json_decref(*(json_t **)held);
}

static json_t **hold_json(Holdings *holdings) {
    return hold(holdings, sizeof(json_t *), release_json);
}

static _Noreturn void fail_to_build(Context *context) {
    fail(context, FAULT_MEMORY, NOWHERE, NULL, "out of memory for a JSON document");
}

json_t *make_json(Holdings *holdings, const char *format, ...) {
    json_t **value = hold_json(holdings);
    json_error_t error;
    va_list arguments;
    va_start(arguments, format);
    *value = json_vpack_ex(&error, 0, format, arguments);
    va_end(arguments);
    if (!*value)
        fail(holdings->context, FAULT_ARGUMENT, NOWHERE, NULL, "cannot write JSON: %s", error.text);
    return *value;
}

json_t *parse_json(Holdings *holdings, const char *name, const char *bytes, size_t length) {
    Context *context = holdings->context;
    if (length > JSON_FILE_LIMIT)
        fail(context, FAULT_ARGUMENT, NOWHERE, NULL, "%s: it is over the limit of %d bytes", name,
             JSON_FILE_LIMIT);
    json_t **value = hold_json(holdings);
    json_error_t error;
    *value = json_loadb(bytes, length, JSON_REJECT_DUPLICATES, &error);
    if (*value)
        return *value;
    context->source =
        duplicate(context, &(Source){name, copy_string(context, bytes, length)}, 1, sizeof(Source));
    fail(context, FAULT_ARGUMENT, (Position){error.line, error.column},
         json_error_code(&error) == json_error_invalid_syntax
             ? "JSON has double quotes, no comments, and no comma after a last item"
             : NULL,
         "%s", error.text);
}

void append_json(Holdings *holdings, json_t *array, json_t *item) {
    if (json_array_append(array, item))
        fail_to_build(holdings->context);
}

void set_json(Holdings *holdings, json_t *object, const char *key, json_t *value) {
    if (json_object_set(object, key, value))
        fail_to_build(holdings->context);
}

json_t *json_of_text(Holdings *holdings, const char *text) {
    Text quoted = {.context = holdings->context};
    text_quote(&quoted, text);
    json_t **value = hold_json(holdings);
    *value = json_loads(text_string(&quoted), JSON_DECODE_ANY, NULL);
    if (!*value)
        fail_to_build(holdings->context);
    return *value;
}

json_t *json_of_texts(Holdings *holdings, const char *const *texts, int count) {
    json_t *array = make_json(holdings, "[]");
    for (int i = 0; i < count; i++)
        append_json(holdings, array, json_of_text(holdings, texts[i]));
    return array;
}

void unpack_json(Context *context, const char *name, json_t *value, const char *format, ...) {
    json_error_t error;
    va_list arguments;
    va_start(arguments, format);
    int failed = json_vunpack_ex(value, &error, 0, format, arguments);
    va_end(arguments);
    if (failed)
        fail(context, FAULT_ARGUMENT, NOWHERE, NULL, "%s: %s", name, error.text);
}

const char *json_text(Context *context, const json_t *value, size_t flags) {
    size_t length = json_dumpb(value, NULL, 0, flags | JSON_ENCODE_ANY);
    char *text = allocate(context, length + 1, 1);
    if (!length || json_dumpb(value, text, length, flags | JSON_ENCODE_ANY) != length)
        fail_to_build(context);
    return text;
}
