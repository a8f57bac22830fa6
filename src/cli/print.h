/* Tensors and numbers as text, on the standard output. */
#ifndef TILEC_CLI_PRINT_H
#define TILEC_CLI_PRINT_H

#include "tensorfile/tensor.h"

/* As NumPy's print() does with its default options, and with a final newline. */
void print_tensor(Context *context, const HostTensor *tensor);

/* JSON is printed directly, since jansson has no u64 and no shortest form of a float. */
void print_json_tensor(const HostTensor *tensor);
/* Exact; NaN and the infinities are strings. */
void print_json_real(double value);
void print_json_string(Context *context, const char *string);

#endif
