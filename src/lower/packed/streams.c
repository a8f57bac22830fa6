/* The weights' way through shared memory. A line is copied in the aligned 16 bytes that hold it, so
 * it starts as far beyond a boundary there as in its tensor: that is its skew. */
#include "lower/packed/state.h"
#include "plan/access.h"

enum { LEAST_COPIERS = 8 /* of a line, so that neighbouring threads take 128 bytes */ };

static const Stream *stream_at(const Packer *packer, int number) {
    return &packer->loop->streams.items[number];
}

static int copying_threads(const Packer *packer) {
    return packer->plan->producers ? packer->plan->producers : packer->plan->threads;
}

static Node *copying_thread(Packer *packer) {
    return put_with(packer->writer, LOOP_SUBTRACT, packer->thread,
                    packer->plan->producers ? packer->plan->threads : 0);
}

/* The threads that share a line. */
static int copiers_of(const Packer *packer, const StreamStage *stage) {
    int copiers = 1;
    while (copiers * COPY_BYTES < stage->pitch - COPY_BYTES &&
           (copiers < LEAST_COPIERS || 2 * copiers * stage->lines <= copying_threads(packer)))
        copiers *= 2;
    return copiers;
}

static int lines_of_thread(const Packer *packer, const StreamStage *stage) {
    return (int)divide_up(stage->lines, copying_threads(packer) / copiers_of(packer, stage));
}

static Node *copied_line(Packer *packer, const StreamStage *stage, int which) {
    int copiers = copiers_of(packer, stage);
    return put_with(packer->writer, LOOP_ADD,
                    put_quotient(packer->writer, copying_thread(packer), copiers),
                    (int64_t)which * (copying_threads(packer) / copiers));
}

static Node *stride_bytes(Packer *packer, const Tensor *tensor, int axis) {
    return put_with(packer->writer, LOOP_MULTIPLY,
                    tensor_nodes(packer->lowering, tensor)->strides[axis],
                    element_bytes(tensor->type));
}

/* How far the tensor's first element lies beyond a boundary. Only the entry has it as a number. */
static Node *tensor_skew(Packer *packer, const Tensor *tensor) {
    Lowering *host = packer->lowering->host;
    if (has_aligned_rows(host->plan, tensor))
        return put_int(packer, 0);
    Node *address =
        put_bitcast(host->writer, tensor_nodes(host, tensor)->base, scalar_kind(TYPE_I64));
    Node *skew =
        capture(packer->lowering, put_with(host->writer, LOOP_AND, address, COPY_BYTES - 1));
    return put_convert(packer->writer, skew, TYPE_I32);
}

static Line line_of(Packer *packer, const Stream *stream, Node *column) {
    Writer *writer = packer->writer;
    Round first = round_at(packer, put_i64(writer, 0), true);
    Site site = site_at(&first, NULL, column);
    Line line = {.offset = put_i64(writer, 0)};
    for (int a = 0; a < stream->tensor->rank; a++) {
        if (!stream->indexes[a])
            continue;
        line.indexes[a] = put_with(
            writer, LOOP_ADD, put_convert(writer, value_of(&site, stream->indexes[a]), TYPE_I64),
            a == stream->round_axis ? stream->anchor + stream->low : 0);
        line.offset = put_binary(writer, LOOP_ADD, line.offset,
                                 put_binary(writer, LOOP_MULTIPLY, line.indexes[a],
                                            stride_bytes(packer, stream->tensor, a)));
    }
    line.address = put_binary(writer, LOOP_ADD, tensor_skew(packer, stream->tensor),
                              put_convert(writer, line.offset, TYPE_I32));
    return line;
}

/* Of the line that lies so many indexes further along the round axis. Where the tensor is not as
 * dense as a line, any skew would do, if only its writers and its readers agree. */
static Node *skew_of(Packer *packer, int number, const Line *line, Node *further) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, number);
    int granule = packer->pipeline->streams[number].granule;
    Node *stride =
        stream->crossed
            ? put_convert(writer, stride_bytes(packer, stream->tensor, stream->round_axis),
                          TYPE_I32)
        : packer->pipeline->rounds * stream->step * stream->item_bytes % COPY_BYTES
            ? put_int(packer, stream->item_bytes)
            : put_int(packer, 0);
    Node *address = put_binary(
        writer, LOOP_ADD, line->address,
        put_binary(writer, LOOP_MULTIPLY, put_convert(writer, further, TYPE_I32), stride));
    return put_with(writer, LOOP_AND, address, COPY_BYTES - granule);
}

static Node *is_inside(Packer *packer, const Tensor *tensor, int axis, Node *index) {
    return lanes_below(packer->lowering, uniform(index),
                       tensor_nodes(packer->lowering, tensor)->extents[axis], 1);
}

/* Whether a line's bytes follow one another in the tensor, from an address that its readers expect.
 */
static Node *is_dense(Packer *packer, int number, const Line *line) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, number);
    const TensorNodes *nodes = tensor_nodes(packer->lowering, stream->tensor);
    int unit = unit_axis(packer->lowering->plan, stream->tensor);
    int64_t elements = 1;
    Node *dense =
        put_binary(writer, LOOP_LESS_EQUAL, put_i64(writer, 0), line->indexes[stream->line_axis]);
    for (int a = unit; a != stream->line_axis;) {
        dense = put_binary(writer, LOOP_AND, dense,
                           put_binary(writer, LOOP_LESS_EQUAL, put_i64(writer, stream->extents[a]),
                                      nodes->extents[a]));
        elements *= stream->extents[a];
        a += unit < stream->line_axis ? 1 : -1;
        dense = put_binary(writer, LOOP_AND, dense,
                           put_with(writer, LOOP_EQUAL, nodes->strides[a], elements));
    }
    int granule = packer->pipeline->streams[number].granule;
    if (has_aligned_rows(packer->lowering->plan, stream->tensor) ||
        granule <= element_bytes(stream->tensor->type))
        return dense;
    return put_binary(
        writer, LOOP_AND, dense,
        put_with(writer, LOOP_EQUAL, put_with(writer, LOOP_AND, line->address, granule - 1), 0));
}

typedef struct {
    int number;
    Line line;
    Node *inside; /* on the axes that neither the line nor an item runs along */
    Node *skew, *place;
    Node *copier;
    int copiers;
} Copy;

static Node *first_byte(Packer *packer, const Tensor *tensor) {
    return put_retype(packer->writer, tensor_nodes(packer->lowering, tensor)->base, TYPE_U8);
}

static Node *clamped(Writer *writer, Node *number, int64_t most) {
    ElementType type = number->kind.element;
    Node *zero = put_integer(writer, type, 0), *top = put_integer(writer, type, most);
    number = put_select(writer, put_binary(writer, LOOP_LESS, number, top), number, top);
    return put_select(writer, put_binary(writer, LOOP_LESS, number, zero), zero, number);
}

static void copy_chunks(Packer *packer, const Copy *copy) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, copy->number);
    const StreamStage *stage = &packer->pipeline->streams[copy->number];
    Node *extent = tensor_nodes(packer->lowering, stream->tensor)->extents[stream->line_axis];
    Node *items = put_binary(writer, LOOP_SUBTRACT, extent, copy->line.indexes[stream->line_axis]);
    items = put_convert(
        writer, clamped(writer, items, divide_up(stage->line_bytes, stream->item_bytes)), TYPE_I32);
    Node *some = put_both(writer, copy->inside, put_with(writer, LOOP_NOT_EQUAL, items, 0));
    Node *bytes = put_select(writer, some, add_times(writer, copy->skew, items, stream->item_bytes),
                             put_int(packer, 0));
    Node *own = put_with(writer, LOOP_MULTIPLY, copy->copier, COPY_BYTES);
    Node *start = put_binary(
        writer, LOOP_ADD, put_select(writer, some, copy->line.offset, put_i64(writer, 0)),
        put_convert(
            writer,
            put_binary(writer, LOOP_SUBTRACT, own,
                       put_select(writer, some, copy->skew, tensor_skew(packer, stream->tensor))),
            TYPE_I64));
    Node *from = put_offset(writer, first_byte(packer, stream->tensor), start);
    Node *to = shared_at(packer, put_binary(writer, LOOP_ADD, copy->place, own), TYPE_U8);
    Node *left = put_binary(writer, LOOP_SUBTRACT, bytes, own);
    int64_t end = round_up(stage->line_bytes + COPY_BYTES - stage->granule, COPY_BYTES);
    for (int64_t at = 0, step = (int64_t)copy->copiers * COPY_BYTES; at < end; at += step) {
        if (at + step > end)
            begin_if(writer, put_with(writer, LOOP_LESS, own, end - at));
        PUT(writer, LOOP_COPY, NO_KIND, put_offset(writer, to, put_int(packer, at)),
            put_offset(writer, from, put_int(packer, at)),
            clamped(writer, put_with(writer, LOOP_ADD, left, -at), COPY_BYTES));
        if (at + step > end)
            end_block(writer);
    }
}

/* For any strides and indexes. */
static void copy_bytes(Packer *packer, const Copy *copy) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, copy->number);
    const Tensor *tensor = stream->tensor;
    int unit = unit_axis(packer->lowering->plan, tensor), bytes = element_bytes(tensor->type);
    Node *byte = begin_for(writer, copy->copier,
                           put_int(packer, packer->pipeline->streams[copy->number].line_bytes),
                           put_int(packer, copy->copiers));
    byte->count = 1;
    Node *offset = put_binary(writer, LOOP_ADD, copy->line.offset,
                              put_convert(writer, put_remainder(writer, byte, bytes), TYPE_I64));
    Node *rest = put_quotient(writer, byte, bytes), *inside = copy->inside;
    for (int a = unit;; a += unit < stream->line_axis ? 1 : -1) {
        bool last = a == stream->line_axis;
        Node *index = put_convert(
            writer, last ? rest : put_remainder(writer, rest, stream->extents[a]), TYPE_I64);
        offset =
            put_binary(writer, LOOP_ADD, offset,
                       put_binary(writer, LOOP_MULTIPLY, index, stride_bytes(packer, tensor, a)));
        if (last)
            index = put_binary(writer, LOOP_ADD, index, copy->line.indexes[a]);
        inside = put_both(writer, inside, is_inside(packer, tensor, a, index));
        if (last)
            break;
        rest = put_quotient(writer, rest, stream->extents[a]);
    }
    Node *place =
        put_binary(writer, LOOP_ADD, put_binary(writer, LOOP_ADD, copy->place, copy->skew), byte);
    put_store(writer, shared_at(packer, place, TYPE_U8),
              put_load(writer, put_offset(writer, first_byte(packer, tensor), offset), 1, inside),
              NULL);
    end_block(writer);
}

/* So many indexes further along the round axis. */
static Line line_further(Packer *packer, const Stream *stream, Line line, Node *further) {
    Writer *writer = packer->writer;
    Node *bytes = put_binary(writer, LOOP_MULTIPLY, further,
                             stride_bytes(packer, stream->tensor, stream->round_axis));
    Node **index = &line.indexes[stream->round_axis];
    *index = put_binary(writer, LOOP_ADD, *index, further);
    line.offset = put_binary(writer, LOOP_ADD, line.offset, bytes);
    line.address = put_binary(writer, LOOP_ADD, line.address, put_convert(writer, bytes, TYPE_I32));
    return line;
}

/* `origin` is the line's in the first round, or if the stream is crossed that of its first line. */
static Copy locate_copy(Packer *packer, int number, const Line *origin, Node *line, Node *first,
                        Node *stage_start) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, number);
    const StreamStage *stage = &packer->pipeline->streams[number];
    Copy copy = {number,
                 .place = add_times(writer, put_with(writer, LOOP_ADD, stage_start, stage->offset),
                                    line, stage->pitch),
                 .copiers = copiers_of(packer, stage)};
    copy.copier = put_remainder(writer, copying_thread(packer), copy.copiers);
    Node *further = put_with(writer, LOOP_MULTIPLY, first, stream->step);
    int each = stream->high - stream->low + 1;
    if (stream->crossed && each != stream->step)
        line = add_times(writer, put_remainder(writer, line, each),
                         put_quotient(writer, line, each), stream->step);
    if (stream->crossed)
        further = add_times(writer, further, line, 1);
    copy.skew = skew_of(packer, number, origin, further);
    copy.line = line_further(packer, stream, *origin, further);
    return copy;
}

static Node *other_axes_inside(Packer *packer, const Stream *stream, const Line *line) {
    Node *inside = put_bool(packer->writer, true);
    for (int a = 0; a < stream->tensor->rank; a++)
        if (stream->indexes[a] && a != stream->line_axis)
            inside = put_binary(packer->writer, LOOP_AND, inside,
                                is_inside(packer, stream->tensor, a, line->indexes[a]));
    return inside;
}

static void copy_with_checks(Packer *packer, int number, Node *first, Node *stage_start) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, number);
    const StreamStage *stage = &packer->pipeline->streams[number];
    Node *line = begin_for(writer, copied_line(packer, stage, 0), put_int(packer, stage->lines),
                           put_int(packer, copying_threads(packer) / copiers_of(packer, stage)));
    line->count = 1;
    Line origin = line_of(packer, stream, stream->crossed ? NULL : line);
    Copy copy = locate_copy(packer, number, &origin, line, first, stage_start);
    copy.inside = other_axes_inside(packer, stream, &copy.line);
    begin_if(writer, is_dense(packer, number, stream->crossed ? &copy.line : &origin));
    copy_chunks(packer, &copy);
    begin_else(writer);
    copy_bytes(packer, &copy);
    end_block(writer);
    end_block(writer);
}

/* The last round from which a stretch of the line is dense, and inside the tensor; or below 0. */
static Node *last_plain_start(Packer *packer, int number, const Line *line) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, number);
    const Tensor *tensor = stream->tensor;
    Node *const *extents = tensor_nodes(packer->lowering, tensor)->extents;
    Node *plain = put_binary(writer, LOOP_AND, is_dense(packer, number, line),
                             other_axes_inside(packer, stream, line));
    if (stream->crossed) {
        Line next = line_further(packer, stream, *line, put_i64(writer, 1));
        Node *last =
            put_with(writer, LOOP_ADD, line->indexes[stream->line_axis],
                     packer->pipeline->streams[number].line_bytes / stream->item_bytes - 1);
        plain =
            put_both(writer, put_binary(writer, LOOP_AND, plain, is_dense(packer, number, &next)),
                     is_inside(packer, tensor, stream->line_axis, last));
    }
    int64_t reach = (packer->pipeline->rounds - 1) * stream->step + stream->high - stream->low + 1;
    Node *room = put_with(writer, LOOP_ADD,
                          put_binary(writer, LOOP_SUBTRACT, extents[stream->round_axis],
                                     line->indexes[stream->round_axis]),
                          -reach);
    plain = put_both(writer, plain, put_binary(writer, LOOP_LESS_EQUAL, put_i64(writer, 0), room));
    return put_select(writer, plain ? plain : put_bool(writer, true),
                      put_quotient(writer, room, stream->step), put_i64(writer, -1));
}

void find_lines(Packer *packer) {
    Writer *writer = packer->writer;
    int count = packer->loop->streams.count, columns = thread_columns(packer->plan);
    packer->copied = NEW_ARRAY(packer->context, Line *, count);
    packer->read = NEW_ARRAY(packer->context, Line *, count);
    packer->last_plain = packer->trips;
    for (int s = 0; s < count; s++) {
        const Stream *stream = stream_at(packer, s);
        const StreamStage *stage = &packer->pipeline->streams[s];
        int lines = stream->crossed ? 1 : lines_of_thread(packer, stage);
        Line *own = packer->copied[s] = NEW_ARRAY(packer->context, Line, lines);
        for (int i = 0; i < lines; i++) {
            own[i] =
                line_of(packer, stream, stream->crossed ? NULL : copied_line(packer, stage, i));
            packer->last_plain = put_binary(writer, LOOP_MINIMUM, packer->last_plain,
                                            last_plain_start(packer, s, &own[i]));
        }
        packer->read[s] = stream->crossed ? own : NEW_ARRAY(packer->context, Line, columns);
        for (int slot = 0; !stream->crossed && slot < columns; slot++)
            packer->read[s][slot] = line_of(packer, stream,
                                            put_with(writer, LOOP_ADD, packer->first_column,
                                                     column_offset(packer->plan, slot)));
    }
}

/* A chunk that holds none of the line's bytes may lie outside the tensor. */
static void copy_plainly(Packer *packer, int number, int which, Node *first, Node *stage_start) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, number);
    const StreamStage *stage = &packer->pipeline->streams[number];
    const Line *origin = &packer->copied[number][stream->crossed ? 0 : which];
    Node *line = copied_line(packer, stage, which);
    Copy copy = locate_copy(packer, number, origin, line, first, stage_start);
    Node *offset = stream->crossed ? copy.line.offset
                                   : add_times(writer, origin->offset, first,
                                               stream->step * stream->item_bytes);
    Node *own = put_with(writer, LOOP_MULTIPLY, copy.copier, COPY_BYTES);
    Node *start = put_binary(writer, LOOP_SUBTRACT, own, copy.skew);
    Node *from =
        put_offset(writer, first_byte(packer, stream->tensor), add_times(writer, offset, start, 1));
    Node *to = shared_at(packer, put_binary(writer, LOOP_ADD, copy.place, own), TYPE_U8);
    Node *exists = (which + 1) * (copying_threads(packer) / copy.copiers) > stage->lines
                       ? put_with(writer, LOOP_LESS, line, stage->lines)
                       : NULL;
    for (int at = 0; at < stage->line_bytes + COPY_BYTES - stage->granule;
         at += copy.copiers * COPY_BYTES) {
        bool all = at + (copy.copiers - 1) * COPY_BYTES < stage->line_bytes;
        Node *wanted =
            put_both(writer, exists,
                     all ? NULL : put_with(writer, LOOP_LESS, start, stage->line_bytes - at));
        if (wanted)
            begin_if(writer, wanted);
        PUT(writer, LOOP_COPY, NO_KIND, put_offset(writer, to, put_int(packer, at)),
            put_offset(writer, from, put_int(packer, at)), put_int(packer, COPY_BYTES));
        if (wanted)
            end_block(writer);
    }
}

void copy_streams(Packer *packer, Node *first, Node *stage_start) {
    Writer *writer = packer->writer;
    int count = packer->loop->streams.count;
    begin_if(writer, put_binary(writer, LOOP_LESS_EQUAL, first, packer->last_plain));
    for (int s = 0; s < count; s++)
        for (int i = 0; i < lines_of_thread(packer, &packer->pipeline->streams[s]); i++)
            copy_plainly(packer, s, i, first, stage_start);
    begin_else(writer);
    for (int s = 0; s < count; s++)
        copy_with_checks(packer, s, first, stage_start);
    end_block(writer);
}

/* One of four numbers, by the thread's place in its quad. */
static Node *by_lane(Packer *packer, const int *numbers) {
    Writer *writer = packer->writer;
    Node *chosen = put_with(writer, LOOP_MULTIPLY, packer->lane, numbers[1]);
    for (int lane = 2; lane < QUAD; lane++)
        if (numbers[lane] != lane * numbers[1])
            chosen = put_select(writer, put_with(writer, LOOP_EQUAL, packer->lane, lane),
                                put_int(packer, numbers[lane]), chosen);
    return chosen;
}

/* Where a source lies in a stage: a part that only the running thread knows, and one that is fixed.
 */
typedef struct {
    Node *bytes;
    int64_t multiple; /* in bits, of that and of the lanes' distances */
    int64_t fixed;    /* in bytes */
    bool common;      /* a word there has the items of several of the thread's columns */
} Whereabouts;

/* In a crossed line whose items each serve several columns: that of the thread's first column, or
 * of one so much further. */
static Node *shared_item(Packer *packer, int number, int64_t further) {
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, number);
    Node *column = put_with(writer, LOOP_ADD, packer->first_column, further);
    if (!packer->pipeline->streams[number].straddles)
        return put_quotient(writer, column, stream->sharers);
    Node *own = line_of(packer, stream, column).indexes[stream->line_axis];
    return put_convert(
        writer,
        put_binary(writer, LOOP_SUBTRACT, own, packer->read[number]->indexes[stream->line_axis]),
        TYPE_I32);
}

static Whereabouts locate_source(const Site *site, const BitSource *source) {
    const Round *round = site->round;
    Packer *packer = round->packer;
    Writer *writer = packer->writer;
    const Stream *stream = stream_at(packer, source->stream);
    const StreamStage *stage = &packer->pipeline->streams[source->stream];
    int64_t item = stream->item_bytes, column = column_offset(packer->plan, site->slot);
    Whereabouts where = {.multiple = 8L * stage->granule};
    for (int lane = 1; lane < QUAD; lane++)
        where.multiple |= source->lane_bits[lane];
    if (!stream->crossed) {
        Node *skew = skew_of(packer, source->stream, &packer->read[source->stream][site->slot],
                             put_with(writer, LOOP_MULTIPLY, round->stage_first, stream->step));
        where.bytes = add_times(writer, add_times(writer, skew, packer->first_column, stage->pitch),
                                round->in_stage, stream->step * item);
        where.multiple |= 8L * round->multiple * stream->step * item;
        where.fixed = column * stage->pitch + (round->unrolled * stream->step - stream->low) * item;
        return where;
    }
    Node *lanes = by_lane(packer, source->lane_lines);
    int each = stream->high - stream->low + 1, line = source->line - stream->low;
    Node *further =
        add_times(writer, put_with(writer, LOOP_ADD, lanes, line), round->number, stream->step);
    Node *skew = skew_of(packer, source->stream, packer->read[source->stream], further);
    where.bytes =
        add_times(writer, skew, add_times(writer, lanes, round->in_stage, each), stage->pitch);
    where.fixed = ((int64_t)round->unrolled * each + line) * stage->pitch;
    int64_t neighbours = packer->plan->adjacent ? thread_columns(packer->plan) : 1;
    Node *place = packer->first_column;
    if (!stage->straddles && neighbours % stream->sharers == 0) {
        place = put_quotient(writer, place, stream->sharers);
        where.fixed += column / stream->sharers * item;
        where.multiple |= 8 * item * neighbours / stream->sharers;
        where.common = packer->plan->adjacent && item < 4;
    } else {
        bool together =
            packer->plan->adjacent && !stage->straddles && stream->sharers % neighbours == 0;
        place = shared_item(packer, source->stream, together ? 0 : column);
        where.multiple |= 8 * item;
    }
    where.bytes = add_times(writer, where.bytes, place, item);
    return where;
}

/* In words, for a source of so many bytes. */
static int widest_load(int64_t alignment_bits, int bytes) {
    int lanes = (int)smaller(alignment_bits / WORD_BITS, COPY_BYTES / 4);
    while (lanes > 1 && 4 * lanes > bytes)
        lanes /= 2;
    return lanes;
}

Node *source_word(Site *site, Literal literal, int *bit) {
    const Round *round = site->round;
    Packer *packer = round->packer;
    Writer *writer = packer->writer;
    const BitSource *source = &packer->loop->sources.items[literal_record(literal)];
    Whereabouts where = locate_source(site, source);
    int64_t fixed = where.fixed + packer->pipeline->streams[source->stream].offset;
    int64_t alignment = where.multiple & -where.multiple, first = fixed + source->first;
    int size = source->end - source->first;
    /* Words start where the source does, unless they can be read as they lie. */
    int64_t origin = alignment >= WORD_BITS || where.common ? 0 : first % 4;
    int64_t position = 8 * (fixed - origin) + literal_bit(literal);
    bool pair = where.common && alignment == WORD_BITS / 2 && thread_columns(packer->plan) == 2;
    int width = pair ? WORD_BITS / 2 : WORD_BITS;
    int64_t offset = position / width * (width / 8);
    *bit = (int)(position % width);

    Node *stage = shared_at(packer, round->stage, TYPE_U8),
         *lanes = by_lane(packer, source->lane_bits);
    bool narrow =
        pair || (!where.common && size <= 2 && alignment >= 8L * size && first % size == 0);
    if (alignment >= WORD_BITS || narrow) {
        Node *bytes =
            put_binary(writer, LOOP_ADD, where.bytes, put_with(writer, LOOP_SHIFT_RIGHT, lanes, 3));
        Node *start = put_offset(writer, stage, bytes);
        if (alignment >= WORD_BITS)
            return load_in_vector(round, start, offset, widest_load(alignment, size), NULL);
        ElementType type = integer_type(pair ? 2 : size, false);
        return put_convert(writer, load_once(round, start, offset + origin, type, 1, NULL),
                           TYPE_U32);
    }
    Node *bits = add_times(writer, put_with(writer, LOOP_ADD, lanes, 8 * origin), where.bytes, 8);
    Node *words =
        put_offset(writer, stage,
                   put_with(writer, LOOP_MULTIPLY, put_with(writer, LOOP_SHIFT_RIGHT, bits, 5), 4));
    return PUT(writer, LOOP_FUNNEL_SHIFT, scalar_kind(TYPE_U32),
               load_once(round, words, offset, TYPE_U32, 1, NULL),
               load_once(round, words, offset + 4, TYPE_U32, 1, NULL),
               put_convert(writer, bits, TYPE_U32));
}
