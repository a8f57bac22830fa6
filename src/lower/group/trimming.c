/* The loads of a tile that is shorter than its box. The copy engine takes several times as long to
 * fill a row with zeros as to load one, and the slowest program holds up all. Nothing is stored
 * that depends on what lies beyond the tile, so that is left out. */
#include "lower/group/state.h"

typedef struct {
    Group *group;
    const Factor *factor;
    Node *full;  /* the mbarrier */
    int readers; /* the groups that share the load */
    Node *length;
    Node *operands[4 + MAX_BOX_RANK];
} ShortLoad;

static void issue_load(ShortLoad *load, int map, Node *start) {
    load->operands[0] = start;
    put_counted(load->group, load->readers > 1 ? LOOP_BULK_MULTICAST : LOOP_BULK_LOAD, NO_KIND, map,
                load->operands);
}

/* What each of the readers loads of so many rows. */
static Node *share_of_rows(Writer *writer, Node *rows, int readers) {
    Node *unit = put_integer(writer, rows->kind.element, readers * SWIZZLE_ROWS);
    return put_with(writer, LOOP_MULTIPLY, put_divide_up(writer, rows, unit), SWIZZLE_ROWS);
}

/* Only a counter's last tile is short, so the entry knows the box that it needs. */
static Node *last_rows(const ShortLoad *load, const Span *span) {
    Group *group = load->group;
    Writer *writer = group->lowering->host->writer;
    const Programs *programs = group->programs;
    int counter = span->counter;
    Node *count =
        put_binary(writer, LOOP_SUBTRACT, programs->stops[counter], programs->starts[counter]);
    Node *rest = put_with(writer, LOOP_MAXIMUM,
                          put_binary(writer, LOOP_REMAINDER, count, programs->steps[counter]), 1);
    return capture(group->lowering, share_of_rows(writer, rest, load->readers));
}

static void load_fewer_rows(ShortLoad *load, int map, Node *stage, const Span *span) {
    Group *group = load->group;
    Writer *writer = group->writer;
    const Format *format = &load->factor->buffer->format;
    Node *rows = writer->routine->tensor_maps.items[map].rows = last_rows(load, span);
    rows = put_convert(writer, rows, TYPE_I32);
    int64_t row_bytes = format_panels(format) * format->width * format->element_bytes;
    INSTRUCT(group, LOOP_MBARRIER_EXPECT_SOME, 0, load->full,
             put_with(writer, LOOP_MULTIPLY, rows, load->readers * row_bytes));
    if (load->readers > 1) {
        Node *first = put_binary(writer, LOOP_MULTIPLY, group->places[load->factor->side], rows);
        load->operands[3] = put_binary(writer, LOOP_ADD, load->operands[3], first);
        stage = put_offset(writer, stage, put_with(writer, LOOP_MULTIPLY, first, format->width));
    }
    for (int panel = 0; panel < format_panels(format); panel++) {
        issue_load(load, map,
                   put_offset(writer, stage, put_i32(group, panel * format->rows * format->width)));
        load->operands[2] = put_with(writer, LOOP_ADD, load->operands[2], format->width);
    }
}

/* The readers take the panels in turn. */
static void load_fewer_panels(ShortLoad *load, int map, Node *stage) {
    Group *group = load->group;
    Writer *writer = group->writer;
    const Format *format = &load->factor->buffer->format;
    Node *panels = put_divide_up(writer, load->length, put_i32(group, format->width));
    int64_t panel_bytes = load->factor->box.lengths[1] * format->width * format->element_bytes;
    INSTRUCT(group, LOOP_MBARRIER_EXPECT_SOME, 0, load->full,
             put_with(writer, LOOP_MULTIPLY, panels, panel_bytes));
    Node *panel =
        begin_for(writer, load->readers > 1 ? group->places[load->factor->side] : put_i32(group, 0),
                  panels, put_i32(group, load->readers));
    panel->count = 1;
    load->operands[2] = put_binary(writer, LOOP_ADD, load->operands[2],
                                   put_with(writer, LOOP_MULTIPLY, panel, format->width));
    issue_load(load, map,
               put_offset(writer, stage,
                          put_with(writer, LOOP_MULTIPLY, panel, format->rows * format->width)));
    end_block(writer);
}

void load_if_short(Group *group, const Factor *factor, Node *stage, Node *full) {
    Writer *writer = group->writer;
    int readers = count_readers(group, factor);
    const Format *format = &factor->buffer->format;
    int tile_axis = factor->box.tile_axes[factor->trimmed_axis];
    Axis axis = factor->source->shape.axes[tile_axis];
    BoxCopy copy = {factor->source->op, &factor->box, .format = format};
    int map = add_tensor_map(group, copy.access, copy.box, format);
    ShortLoad load = {group, factor, full, readers, length_of(group, axis), {NULL, full}};
    int64_t longest = factor->trimmed_axis ? factor->box.lengths[1] - SWIZZLE_ROWS
                                           : format->extents.at[tile_axis] - format->width;
    begin_if(writer, put_with(writer, LOOP_LESS_EQUAL, load.length, longest));
    for (int i = 0; i < factor->box.rank; i++)
        load.operands[2 + i] = box_coordinate(group, &copy, i);
    if (readers > 1)
        load.operands[2 + factor->box.rank] = reader_ranks(group, factor);
    if (factor->trimmed_axis)
        load_fewer_rows(&load, map, stage, axis.span);
    else
        load_fewer_panels(&load, map, stage);
    begin_else(writer);
}
