#include "prelude/prelude.h"

#include "base/table.h"
#include "base/text.h"
#include "front/front.h"

static const unsigned char prelude_text[] = {
#include "common.tile.inc"
#include "exponential.tile.inc"
#include "logarithm.tile.inc"
#include "remainder.tile.inc"
#include "trigonometric.tile.inc"
};

struct Prelude {
    Context *context;
    const Module *module; /* NULL until a routine is asked for */
    Table routines;       /* by opcode and type */
};

Prelude *new_prelude(Context *context) {
    Prelude *prelude = NEW(context, Prelude);
    prelude->context = context;
    return prelude;
}

const Function *prelude_routine(Prelude *prelude, Opcode code, ElementType type) {
    int key[] = {code, type};
    Function *routine = table_get(&prelude->routines, key, sizeof key);
    if (routine)
        return routine;

    Context *context = prelude->context;
    const Source *kernel_source = context->source;
    if (!prelude->module)
        prelude->module =
            parse_module(context, "prelude", (const char *)prelude_text, sizeof prelude_text);
    context->source = module_source(prelude->module);
    const char *name =
        format_string(context, "%s_%s", is_float(type) ? "float" : "integer", opcode_text(code));
    routine = check_routine(context, prelude->module, name, type, opcode_operands(code));
    context->source = kernel_source;
    table_put(context, &prelude->routines, key, sizeof key, routine);
    return routine;
}
