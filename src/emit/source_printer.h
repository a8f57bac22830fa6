/* The inside of the source printer, shared by its files and by the printer of PTX.
 *
 * A vector is printed as one scalar variable for each lane, which is what a GPU has. Narrow floats
 * lanes are their 16 bits, as unsigned short. A variable's lanes can be assigned to. */
#ifndef TILEC_EMIT_SOURCE_PRINTER_H
#define TILEC_EMIT_SOURCE_PRINTER_H

#include "base/table.h"
#include "base/text.h"
#include "loop/loop.h"
#include "target/gpu.h"

typedef struct Dialect Dialect;

typedef struct {
    Context *context;
    const Gpu *gpu;
    const Dialect *dialect;
    bool precise;
    Text text;     /* the kernels */
    Text globals;  /* what stands before them: tables and helper functions */
    Text scratch;  /* for expanding one template */
    Table helpers; /* those in `globals` */
    int tables;

    const Routine *routine;
    const char ***lanes; /* by Node.id: the text of each lane */
    int temporaries;
    int depth;
} Printer;

/* Lines, names and lanes (emit/source_text.c). */

/* One indented line. */
void print_line(Printer *printer, const char *format, ...) PRINTF_LIKE(2, 3);
/* A line that ends in `{`, after which lines are indented further until close_brace. */
void open_brace(Printer *printer, const char *head);
void close_brace(Printer *printer);

/* The letters and digits of a name from the user's file, joined by single underscores. */
const char *inert_name(Context *context, const char *name);
const char *node_name(Printer *printer, const Node *node, int lane);
const char *temporary_name(Printer *printer);
const char *literal_text(Printer *printer, ElementType type, Bits bits);

/* A lane of a node: a name or a literal. A scalar is the same in every lane. */
const char *lane_text(Printer *printer, const Node *node, int lane);
/* Makes a name or a literal stand for a lane, and prints nothing. */
void alias_lane(Printer *printer, const Node *node, int lane, const char *text);
/* Declares a lane that holds an expression's value. */
void define_lane(Printer *printer, const Node *node, int lane, const char *expression);
/* Declares the lanes of a node without values, for a statement that then assigns them. */
void declare_lanes(Printer *printer, const Node *node);
/* The kernel parameter that holds the routine's tensor map of this number. */
const char *tensor_map_text(Printer *printer, int map);

/* Nodes that move bytes (emit/source_memory.c). */

void print_bitcast(Printer *printer, const Node *node);
void print_table(Printer *printer, const Node *node);
/* These two take gathers and scatters too. */
void print_load(Printer *printer, const Node *node);
void print_store(Printer *printer, const Node *node);
void print_atomic(Printer *printer, const Node *node);
void print_compare_exchange(Printer *printer, const Node *node);

/* Prints a node of loop/matrix_codes.def, whole (emit/ptx.c). */
void print_ptx_node(Printer *printer, const Node *node);
/* Declares `shared` for a routine that pins_shared. */
void print_pinned_shared(Printer *printer);

#endif
