/* Tile IR as versioned JSON, with its signature, instance, source and positions. The object has
 * "stage": "ir" or "prepared". What is read back is the function that clone_function would give. */
#ifndef TILEC_IR_JSON_H
#define TILEC_IR_JSON_H

#include "ir/ir.h"

enum { IR_JSON_VERSION = 1 };

const char *function_to_json(Context *context, const Function *function);

/* Verifies what it reads; an error names the file `name` and the place in it. Sets
 * context->source to the kernel's source, which is also the function's. */
Function *function_from_json(Context *context, const char *name, const char *bytes, size_t length);

#endif
