/* The inside of the source printer, shared by its files and by the printer of PTX.
 *
 * A vector is printed as one scalar variable for each lane, which is what a GPU has. f16 and bf16
 * lanes are their 16 bits, as unsigned short. A variable's lanes can be assigned to. */
#ifndef TILEC_EMIT_SOURCE_PRINTER_H
#define TILEC_EMIT_SOURCE_PRINTER_H

#include "base/text.h"
#include "loop/loop.h"
#include "target/gpu.h"

typedef struct Dialect Dialect;

typedef struct {
    Context *context;
    const Gpu *gpu;
    const Dialect *dialect;
    const Routine *routine;
    Text text;    /* the kernels */
    Text globals; /* what stands before them: tables and helper functions */
    int depth;
    const char **names; /* by Node.id */
    LIST(const char *) helpers;
} Printer;

/* One indented line. */
void print_line(Printer *printer, const char *format, ...) PRINTF_LIKE(2, 3);
/* A lane of a node: a name or a literal. A scalar is the same in every lane. */
const char *lane_text(Printer *printer, const Node *node, int lane);
/* Declares the lanes of a node without values, for a statement that then assigns them. */
void declare_lanes(Printer *printer, const Node *node);
/* The kernel parameter that holds the routine's tensor map of this number. */
const char *tensor_map_text(Printer *printer, int map);

/* Prints a node of loop/matrix_codes.def, whole (emit/ptx.c). */
void print_ptx_node(Printer *printer, const Node *node);

#endif
