/* `print`: numbers as Python writes them, and tiles in NumPy's nested brackets. */
#include "interp/machine.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { SUMMARISED_ABOVE = 1000, EDGE_ITEMS = 3 };

/* With the fewest digits that give the same value back. */
static void print_float(Text *text, Bits bits, ElementType type) {
    double value = bits_to_double(bits, type);
    if (!isfinite(value)) {
        text_print(text, "%s", isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
        return;
    }
    char digits[32];
    int decimals = 0;
    for (;; decimals++) {
        (void)snprintf(digits, sizeof digits, "%.*e", decimals, value);
        if (bits_from_double(strtod(digits, NULL), type) == bits)
            break;
    }
    int exponent = (int)strtol(strchr(digits, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        text_print(text, "%s", digits);
    else
        text_print(text, "%.*f", decimals > exponent ? decimals - exponent : 1,
                   strtod(digits, NULL));
}

static void print_number(Text *text, Bits bits, ElementType type) {
    if (is_float(type))
        print_float(text, bits, type);
    else if (type == TYPE_BOOL)
        text_print(text, "%s", bits ? "True" : "False");
    else if (is_signed(type))
        text_print(text, "%lld", (long long)bits);
    else
        text_print(text, "%llu", (unsigned long long)bits);
}

static void print_axis(Machine *machine, const Value *value, const Box *box, int axis,
                       int64_t offset) {
    Text *text = &machine->printed;
    Tile *tile = tile_of(machine, value);
    if (axis == box->rank) {
        print_number(text, cells_of(tile)[offset], held_type(machine, value->type));
        return;
    }
    int64_t length = box->lengths[axis];
    bool summarised = box_elements(box) > SUMMARISED_ABOVE && length > 2 * EDGE_ITEMS;
    text_print(text, "[");
    for (int64_t i = 0; i < length; i++) {
        if (i > 0 && axis == box->rank - 1)
            text_print(text, " ");
        else if (i > 0)
            text_print(text, "\n%*s", axis + 1, "");
        if (summarised && i == EDGE_ITEMS) {
            text_print(text, "...");
            i = length - EDGE_ITEMS - 1;
        } else {
            print_axis(machine, value, box, axis + 1, offset + i * tile->strides[axis]);
        }
    }
    text_print(text, "]");
}

void run_print(Machine *machine, const Op *op) {
    if (!machine->options.print)
        return;
    Text *text = &machine->printed;
    text->length = 0;
    text_print(text, "%s", "");
    int next = 0;
    for (const char *at = op->text; *at; at++) {
        if (*at != '\1' || next == op->operands.count) {
            text_append(text, at, 1);
            continue;
        }
        const Value *value = operand(op, next++);
        Box box = box_of(machine, &value->shape);
        if (box_elements(&box) == 0)
            text_print(text, "[]");
        else
            print_axis(machine, value, &box, 0, 0);
    }
    machine->options.print(machine->options.data, text_string(text));
}
