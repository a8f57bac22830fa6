/* Tile IR as text for people. Values are numbered in program order, whatever their ids. */
#ifndef TILEC_IR_TEXT_H
#define TILEC_IR_TEXT_H

#include "ir/ir.h"

const char *function_to_text(Context *context, const Function *function);

#endif
