/* Which tensors a kernel may write, for any types and constants: found from its text alone, by
 * following tensors through variables, tuples and helpers. */
#ifndef TILEC_FRONT_OUTPUTS_H
#define TILEC_FRONT_OUTPUTS_H

#include "front/syntax.h"

void mark_outputs(Context *context, const Module *module, const Node *kernel, Signature *signature);

#endif
