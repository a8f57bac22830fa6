/* An mma, by multiply-adds, by mma.sync or by wgmma. Coordinates here are those of the result,
 * with the contracted axis after them. */
#include "lower/group/state.h"

#include "loop/matrix.h"
#include "lower/summation.h"

enum { FRAGMENT_SUMS = 4 };

typedef struct {
    Group *group;
    const GroupMma *contraction;
    Cursor cursor;
    int depth_axis;
    ElementType type; /* of the factors */
    Node **sums;      /* by register */
    Table loaded;     /* pieces of the factors, by pointer or by place */
} Multiplication;

static const Factor *factor_of(const Multiplication *product, int side) {
    return &product->contraction->factors[side];
}

static ThreadLayout fragment_of(const Multiplication *product, int side) {
    const GroupMma *mma = product->contraction;
    return fragment_layout(&mma->product, mma->unit, side, product->depth_axis);
}

static Bits unit_number(const Multiplication *product) {
    return (Bits)(product->contraction->unit - product->group->plan->gpu->units.items);
}

static Offsets source_offsets(const Factor *factor, Offsets offsets) {
    Offsets source = {0};
    for (int axis = 0; axis < factor->axes.rank; axis++)
        source.at[axis] = factor->axes.at[axis] == NO_AXIS ? 0 : offsets.at[factor->axes.at[axis]];
    return source;
}

static Point factor_point(Group *group, const Factor *factor, Node *const *bases, Offsets offsets) {
    Point point = {.lanes = 1};
    for (int a = 0; a < factor->axes.rank; a++) {
        int axis = factor->axes.at[a];
        point.at[a].node = axis == NO_AXIS
                               ? put_i32(group, 0)
                               : put_with(group->writer, LOOP_ADD, bases[axis], offsets.at[axis]);
    }
    return point;
}

static Node *factor_pointer(Group *group, const Factor *factor, Node *const *bases,
                            Offsets offsets) {
    Point point = factor_point(group, factor, bases, offsets);
    return element_pointer(group, &factor->buffer->format, group->rings[factor->id].stage, &point);
}

static Offsets offsets_at(const Multiplication *product, int index, int64_t depth) {
    Offsets offsets = offsets_of(product->cursor.layout, index);
    offsets.at[product->depth_axis] = depth;
    return offsets;
}

/* cp.async brings a factor as it is. */
static Node *round_if_copied(Group *group, const Factor *factor, Node *value) {
    if (!factor->rounds || !is_copied_by_threads(factor))
        return value;
    Node *rounded = lower_tf32(group->lowering, put_retype(group->writer, value, TYPE_F32));
    return put_retype(group->writer, rounded, value->kind.element);
}

/* Loaded together with the neighbours that the thread needs too. */
static Node *factor_element(Multiplication *product, int side, Offsets offsets) {
    Group *group = product->group;
    const Factor *factor = factor_of(product, side);
    int inner = factor->axes.at[factor->buffer->format.inner];
    int64_t own = digits_value(&product->cursor.layout->registers, inner, -1);
    int lanes = (int)(inner == product->depth_axis ? product->contraction->step : (own + 1) & ~own);
    lanes = inner == NO_AXIS ? 1 : (int)smaller(lanes, CHUNK_BYTES / element_bytes(product->type));
    int lane = lanes == 1 ? 0 : (int)(offsets.at[inner] % lanes);
    if (lane)
        offsets.at[inner] -= lane;
    Node *pointer = factor_pointer(group, factor, product->cursor.bases, offsets);
    Node *vector = table_get(&product->loaded, &pointer->id, sizeof pointer->id);
    if (!vector) {
        vector = round_if_copied(group, factor, load_aligned(group, pointer, lanes, NULL));
        table_put(group->context, &product->loaded, &pointer->id, sizeof pointer->id, vector);
    }
    return lower_convert(group->lowering, put_extract(group->writer, vector, lane),
                         result_of(product->contraction->op)->type);
}

/* Down one column and up the next. Each multiply-add then shares a factor with the one before, and
 * reads only two registers. */
static int snaking_register(const Multiplication *product, int place) {
    const Digits *digits = &product->cursor.layout->registers;
    int columns = 0, index = 0;
    for (int i = 0; i < digits->count; i++)
        columns |= (axis_role(product->contraction->op, digits->at[i].axis) == ROLE_COLUMN) << i;
    int column = place >> (digits->count - __builtin_popcount((unsigned)columns));
    int row = column % 2 ? ~place : place;
    for (int i = 0; i < digits->count; i++) {
        int *rest = columns >> i & 1 ? &column : &row;
        index |= (*rest & 1) << i;
        *rest >>= 1;
    }
    return index;
}

static void multiply_in_threads(Multiplication *product) {
    Group *group = product->group;
    Writer *writer = group->writer;
    const GroupMma *contraction = product->contraction;
    int count = register_count(product->cursor.layout);
    Node **variables = NEW_ARRAY(group->context, Node *, count), **sums = product->sums;
    Nodes live = {0};
    for (int i = 0; i < count; i++) {
        if (!register_is_live(product->cursor.layout, product->cursor.extents, i))
            continue;
        variables[i] = put_variable(writer, sums[i]);
        PUSH(group->context, live, variables[i]);
    }
    LongSums runs = begin_long_sums(group->lowering, contraction->op, contraction->depth,
                                    live.items, live.count);
    /* Each iteration adds several terms. */
    runs.run /= contraction->step;
    if (runs.count)
        put_set(writer, runs.left, put_i32(group, runs.run));
    Node *stop =
        !is_rolled(contraction)
            ? put_i32(group, contraction->depth)
            : length_of(group, operand(contraction->op, 0)->shape.axes[product->depth_axis]);
    Node *depth = begin_for(writer, put_i32(group, 0), stop, put_i32(group, contraction->step));
    depth->count = contraction->unroll;
    product->cursor.bases[product->depth_axis] = depth;
    for (int term = 0; term < contraction->step; term++) {
        for (int place = 0; place < count; place++) {
            int i = contraction->outer_products ? snaking_register(product, place) : place;
            if (!variables[i])
                continue;
            Node *a = factor_element(product, 0, offsets_at(product, i, term));
            Node *b = factor_element(product, 1, offsets_at(product, i, term));
            sums[i] = lower_multiply_add(group->lowering, a, b,
                                         term ? sums[i] : put_get(writer, variables[i]));
        }
    }
    for (int i = 0; i < count; i++)
        if (variables[i])
            put_set(writer, variables[i], sums[i]);
    step_long_sums(writer, &runs);
    end_block(writer);
    end_long_sums(writer, &runs);
    for (int i = 0; i < count; i++)
        sums[i] = variables[i] ? put_get(writer, variables[i]) : NULL;
}

static bool is_transposed(const Factor *factor) {
    return factor->buffer && factor->buffer->format.inner != factor->depth;
}

static ElementType word_type(const Multiplication *product) {
    return product->type == TYPE_F64 ? TYPE_F64 : TYPE_U32;
}

/* The left fragment of the product at register `index`, from tiles in the thread's registers. */
static Node *computed_fragment(Multiplication *product, int index, int64_t depth) {
    Group *group = product->group;
    const Factor *factor = factor_of(product, 0);
    Cursor cursor = cursor_of(group, factor->thread_loop);
    ThreadLayout fragment = fragment_of(product, 0);
    cursor.lanes = product->contraction->unit->terms;
    cursor.lane_axis = factor->depth;
    /* Padding is cleared before a conversion, where a sum of the same tile clears it too. */
    const Value *masked = factor->source;
    if (defined_by(masked, OP_CONVERT) && !group->plan->tiles[masked->id] && !factor->rounds)
        masked = operand(masked->op, 0);
    Node *words[4];
    for (int i = 0; i < 4; i++) {
        Offsets offsets = offsets_at(product, index, depth),
                within = offsets_of(&fragment, i * cursor.lanes);
        for (int axis = 0; axis <= product->depth_axis; axis++)
            offsets.at[axis] += within.at[axis];
        offsets = source_offsets(factor, offsets);
        Point point = point_at(&cursor, offsets);
        Node *value =
            spread(group->lowering, lower_element(group->lowering, masked, &point), cursor.lanes);
        if (factor->rounds)
            value = lower_tf32(group->lowering, value);
        Node *inside = inside_shape(&cursor, offsets, 1u << factor->depth);
        if (inside)
            value = put_select(group->writer, inside, value,
                               put_constant(group->writer, value->kind, 0));
        if (masked != factor->source)
            value = lower_convert(group->lowering, value, factor->source->type);
        words[i] = put_bitcast(group->writer, value, scalar_kind(word_type(product)));
    }
    return join_lanes(group, words, 4, word_type(product));
}

/* Where one of the thread's elements of a fragment lies in the factor's buffer. */
static Node *fragment_pointer(Multiplication *product, int side, int index, int64_t depth,
                              int element) {
    Group *group = product->group;
    ThreadLayout fragment = fragment_of(product, side);
    Offsets offsets = offsets_at(product, index, depth), within = offsets_of(&fragment, element);
    Node *bases[MAX_RANK];
    for (int axis = 0; axis <= product->depth_axis; axis++) {
        bases[axis] = put_digits(group, &fragment.threads, axis, group->thread);
        offsets.at[axis] += within.at[axis];
    }
    return factor_pointer(group, factor_of(product, side), bases, offsets);
}

/* For what ldmatrix cannot load: f64, and TF32 that is not contiguous along the contracted axis. */
static Node *plain_fragment(Multiplication *product, int side, int index, int64_t depth) {
    Group *group = product->group;
    ThreadLayout fragment = fragment_of(product, side);
    /* A thread's two terms of f64 are neighbours. */
    int count = register_count(&fragment), lanes = is_transposed(factor_of(product, side)) ? 1 : 2;
    int half = count / lanes;
    Node *words[4];
    for (int i = 0; i < half; i++) {
        Node *terms =
            load_aligned(group, fragment_pointer(product, side, index, depth, i), lanes, NULL);
        for (int lane = 0; lane < lanes; lane++)
            words[i + lane * half] = put_retype(
                group->writer, put_extract(group->writer, terms, lane), word_type(product));
    }
    return join_lanes(group, words, count, word_type(product));
}

/* Nor can it load bytes in the order of a 16-bit fragment. Each word has two neighbouring terms. */
static Node *widened_fragment(Multiplication *product, int side, int index, int64_t depth) {
    Group *group = product->group;
    const Factor *factor = factor_of(product, side);
    int count = side == 0 ? 4 : 2, lanes = is_transposed(factor) ? 1 : 2;
    Node *words[4];
    for (int i = 0; i < count; i++) {
        Node *bytes[2];
        for (int term = 0; term < 2; term += lanes)
            bytes[term] = load_aligned(
                group, fragment_pointer(product, side, index, depth, 2 * i + term), lanes, NULL);
        Node *pair = lanes == 2 ? bytes[0] : join_lanes(group, bytes, 2, factor->source->type);
        pair = put_convert(group->writer, put_bitcast(group->writer, pair, scalar_kind(TYPE_U16)),
                           TYPE_U32);
        words[i] =
            lower_byte_pair(group->lowering, pair, 0, 1, factor->source->type, product->type);
    }
    return join_lanes(group, words, count, TYPE_U32);
}

/* ldmatrix takes the address of one row of 16 bytes from each lane. A left fragment is four
 * matrices; a right one is two, and with `pair` that of the next columns comes with it. */
static Node *loaded_fragment(Multiplication *product, int side, int index, int64_t depth,
                             bool pair) {
    Group *group = product->group;
    const Factor *factor = factor_of(product, side);
    const ThreadLayout *layout = product->cursor.layout;
    ThreadLayout fragment = fragment_of(product, side);
    const Digit *words = fragment.registers.at + bits_for(product->contraction->unit->terms);
    int8_t along = (int8_t)product->depth_axis;
    Digits rows = fragment.threads;
    for (int i = 0; i < 3; i++)
        rows.at[i] = is_transposed(factor) ? (Digit){along, (int8_t)i} : fragment.threads.at[2 + i];
    rows.at[3] = words[0];
    rows.at[4] = side == 0 ? words[1] : pair ? layout->registers.at[2] : (Digit){NO_AXIS, 0};
    static const int8_t interleaved_bits[WARP_BITS] = {0, 2, 3, 1, 4};
    for (int i = 0; side == 1 && product->contraction->product.interleaved && i < WARP_BITS; i++)
        rows.at[i] = !factor->widens ? (Digit){along, interleaved_bits[i]}
                     : i < 4         ? (Digit){along, (int8_t)i}
                                     : (Digit){NO_AXIS, 0};
    Node *bases[MAX_RANK];
    for (int axis = 0; axis <= product->depth_axis; axis++)
        bases[axis] = put_digits(group, &rows, axis, group->thread);
    Node *pointer = factor_pointer(group, factor, bases, offsets_at(product, index, depth));
    return PUT_COUNTED(group, LOOP_LOAD_MATRICES,
                       vector_kind(TYPE_U32, side == 0 || (pair && !factor->widens) ? 4 : 2),
                       is_transposed(factor), pointer);
}

/* Each word holds two terms of two columns; each should hold those of one, the even first. */
static Node *separate_columns(Multiplication *product, Node *words) {
    Group *group = product->group;
    const Factor *factor = factor_of(product, 1);
    Node *picked[4];
    for (int i = 0; i < 4; i++) {
        int odd = i / 2, first = factor->widens ? i % 2 : i % 2 * 2;
        Node *low = put_extract(group->writer, words, first);
        picked[i] = factor->widens
                        ? lower_byte_pair(group->lowering, low, odd, 2 + odd, factor->source->type,
                                          product->type)
                        : PUT_COUNTED(group, LOOP_PICK_BYTES, low->kind, odd ? 0x7531 : 0x6420, low,
                                      put_extract(group->writer, words, first + 1));
    }
    return join_lanes(group, picked, 4, TYPE_U32);
}

static Node *fragment_at(Multiplication *product, int side, int index, int64_t depth) {
    Group *group = product->group;
    const Cursor *cursor = &product->cursor;
    const Factor *factor = factor_of(product, side);
    bool interleaved = side == 1 && product->contraction->product.interleaved;
    bool plain = product->type == TYPE_F64 ||
                 (product->type == TYPE_F32 && is_transposed(factor)) ||
                 (factor->widens && !interleaved);
    /* Interleaved columns come in pairs even where the last has no neighbour. */
    bool pair =
        side == 1 && !plain && cursor->layout->registers.count > 2 &&
        (interleaved || register_is_live(cursor->layout, cursor->extents, index | FRAGMENT_SUMS));
    int second = pair && (index & FRAGMENT_SUMS);
    index -= second * FRAGMENT_SUMS;
    struct {
        int64_t side, pair;
        Offsets offsets;
    } key = {side, pair, source_offsets(factor, offsets_at(product, index, depth))};
    Node *words = table_get(&product->loaded, &key, sizeof key);
    if (!words) {
        words = factor->feed == FEED_REGISTERS ? computed_fragment(product, index, depth)
                : !plain                       ? loaded_fragment(product, side, index, depth, pair)
                : factor->widens               ? widened_fragment(product, side, index, depth)
                                               : plain_fragment(product, side, index, depth);
        words = round_if_copied(group, factor, words);
        if (interleaved)
            words = separate_columns(product, words);
        table_put(group->context, &product->loaded, &key, sizeof key, words);
    }
    if (!pair)
        return words;
    Node *low = put_extract(group->writer, words, 2 * second);
    return join_lanes(group, (Node *[]){low, put_extract(group->writer, words, 2 * second + 1)}, 2,
                      TYPE_U32);
}

static void multiply_in_warps(Multiplication *product) {
    Group *group = product->group;
    const Cursor *cursor = &product->cursor;
    ElementType type = result_of(product->contraction->op)->type;
    for (int64_t depth = 0; depth < product->contraction->depth;
         depth += product->contraction->step) {
        for (int i = 0; i < register_count(cursor->layout); i += FRAGMENT_SUMS) {
            if (!register_is_live(cursor->layout, cursor->extents, i))
                continue;
            Node *operands[3];
            for (int side = 0; side < 2; side++)
                operands[side] = fragment_at(product, side, i, depth);
            Node *before = join_lanes(group, product->sums + i, FRAGMENT_SUMS, type);
            bool promotes = product->contraction->unit->most_terms;
            operands[2] = promotes ? put_constant(group->writer, before->kind, 0) : before;
            Node *sums = put_node(group->writer, (Node){.code = LOOP_WARP_MMA,
                                                        .kind = operands[2]->kind,
                                                        .operand_count = 3,
                                                        .operands = operands,
                                                        .bits = unit_number(product)});
            if (promotes)
                sums = put_binary(group->writer, LOOP_ADD, before, sums);
            for (int lane = 0; lane < FRAGMENT_SUMS; lane++)
                product->sums[i + lane] = put_extract(group->writer, sums, lane);
        }
    }
}

/* The fields are in units of 16 bytes: the address, the distance between panels at bit 16, that
 * between groups of 8 rows at bit 32, and the swizzle at bit 62. */
Node *describe_factor(Group *group, const Op *mma, int side, Node *stage) {
    Writer *writer = group->writer;
    const GroupStep *step = step_for(group, mma);
    const Factor *factor = &step->contraction->factors[side];
    const Format *format = &factor->buffer->format;
    Node *first = put_with(writer, LOOP_AND, group->warp_start, -(1 << WARPGROUP_THREAD_BITS));
    Node *bases[MAX_RANK];
    for (int axis = 0; axis <= step->thread_loop->shape.rank; axis++)
        bases[axis] = put_digits(group, &step->thread_loop->layout.threads, axis, first);
    Point point = factor_point(group, factor, bases, (Offsets){0});
    Node *pointer = element_pointer(group, format, stage, &point);
    Bits row = (Bits)format->swizzle_bytes / CHUNK_BYTES, mode = (Bits)(4 - bits_for((int64_t)row));
    Bits panel = is_transposed(factor) ? (Bits)format->rows * row : 1;
    return put_node(writer, (Node){.code = LOOP_DESCRIPTOR,
                                   .kind = scalar_kind(TYPE_U64),
                                   .operand_count = 1,
                                   .operands = &pointer,
                                   .bits = panel << 16 | 8 * row << 32 | mode << 62});
}

static Node *descriptor_at(Multiplication *product, int side, int index, int64_t depth) {
    Group *group = product->group;
    Writer *writer = group->writer;
    const Op *mma = product->contraction->op;
    const Factor *factor = factor_of(product, side);
    const Format *format = &factor->buffer->format;
    Node *ahead = group->descriptors ? group->descriptors[2 * mma->id + side] : NULL;
    Node *origin = ahead ? put_get(writer, ahead)
                         : describe_factor(group, mma, side, group->rings[factor->id].stage);
    Offsets offsets = source_offsets(factor, offsets_at(product, index, depth));
    return put_with(writer, LOOP_ADD, origin,
                    format_offset(format, offsets.at) * format->element_bytes / CHUNK_BYTES);
}

static Multiplication begin_multiplication(Group *group, const Op *op) {
    const GroupStep *step = step_for(group, op);
    return (Multiplication){group, step->contraction, cursor_of(group, step->thread_loop),
                            .depth_axis = step->thread_loop->shape.rank,
                            .type = step->contraction->factors[0].widens
                                        ? step->contraction->unit->left
                                        : step->contraction->factors[0].source->type};
}

/* One wgmma adds onto a strip of registers: those of 64 rows, and of all columns. */
ProductRun declare_run(Group *group, const Op *mma, Node *const *sums) {
    const GroupStep *step = step_for(group, mma);
    const GroupMma *contraction = step->contraction;
    int count = register_count(&step->thread_loop->layout);
    ProductRun run = {
        mma,
        .strip = 1 << (contraction->product.columns.count - contraction->product.split_bits - 1),
        .steps = (int)(contraction->depth / contraction->step)};
    Bits bits;
    run.overwrites = is_constant(operand(mma, 2), &bits) && bits == 0;
    run.instructions = count / run.strip * run.steps;
    run.sums = NEW_ARRAY(group->context, Node *, count);
    for (int i = 0; i < count; i++) {
        if (i % run.strip >= contraction->columns / 2)
            continue;
        /* Zeros that the product overwrites would still cost the assembler registers. */
        run.sums[i] = sums && sums[i]
                          ? sums[i]
                          : PUT_COUNTED(group, LOOP_VARIABLE, scalar_kind(result_of(mma)->type),
                                        run.overwrites, NULL);
        PUSH(group->context, run.variables, run.sums[i]);
    }
    if (contraction->factors[0].feed == FEED_REGISTERS) {
        run.fragments = NEW_ARRAY(group->context, Node *, run.instructions);
        for (int i = 0; i < run.instructions; i++) {
            run.fragments[i] = declare_variable(group->writer, vector_kind(TYPE_U32, 4));
            PUSH(group->context, run.variables, run.fragments[i]);
        }
    }
    PUSH(group->context, run.variables, NULL);
    return run;
}

void load_run(Group *group, const ProductRun *run, Node *const *start) {
    Multiplication product = begin_multiplication(group, run->mma);
    for (int i = 0; !run->overwrites && i < register_count(product.cursor.layout); i++)
        if (run->sums[i])
            put_set(group->writer, run->sums[i],
                    join_lanes(group, start + i, 1, result_of(run->mma)->type));
    for (int i = 0; run->fragments && i < run->instructions; i++)
        put_set(group->writer, run->fragments[i],
                computed_fragment(&product, i / run->steps * run->strip,
                                  i % run->steps * product.contraction->step));
}

/* `operands` are the two factors, and `count` sums. */
static void start_wgmma(const Multiplication *product, Node **operands, int count, int64_t flags) {
    flags |= is_transposed(factor_of(product, 0)) * WARPGROUP_TRANSPOSE_A |
             is_transposed(factor_of(product, 1)) * WARPGROUP_TRANSPOSE_B;
    put_node(product->group->writer,
             (Node){.code = LOOP_WARPGROUP_MMA,
                    .kind = NO_KIND,
                    .operand_count = 2 + count + ((flags & WARPGROUP_ADDS_IF) != 0),
                    .operands = operands,
                    .bits = unit_number(product),
                    .count = flags});
}

void issue_run(Group *group, const ProductRun *run) {
    Multiplication product = begin_multiplication(group, run->mma);
    int used = product.contraction->columns / 2;
    Node **operands = NEW_ARRAY(group->context, Node *, 3 + used);
    operands[2 + used] = run->adds;
    put_counted(group, LOOP_WARPGROUP_BEGIN, NO_KIND, 0, run->variables.items);
    for (int i = 0; i < run->instructions; i++) {
        int first = i / run->steps * run->strip;
        int64_t depth = i % run->steps * product.contraction->step;
        operands[0] = run->fragments ? run->fragments[i] : descriptor_at(&product, 0, first, depth);
        operands[1] = descriptor_at(&product, 1, 0, depth);
        for (int sum = 0; sum < used; sum++)
            operands[2 + sum] = run->sums[first + sum];
        start_wgmma(&product, operands, used,
                    depth             ? 0
                    : run->adds       ? WARPGROUP_ADDS_IF
                    : run->overwrites ? WARPGROUP_OVERWRITE
                                      : 0);
    }
    INSTRUCT(group, LOOP_WARPGROUP_COMMIT, 0, NULL);
}

void await_run(Group *group, const ProductRun *run, int later) {
    put_counted(group, LOOP_WARPGROUP_END, NO_KIND, later, run->variables.items);
}

Node **run_results(Group *group, const ProductRun *run) {
    int count = register_count(&step_for(group, run->mma)->thread_loop->layout);
    Node **results = NEW_ARRAY(group->context, Node *, count);
    for (int i = 0; i < count; i++)
        results[i] = run->sums[i] ? put_get(group->writer, run->sums[i]) : NULL;
    return results;
}

static void multiply_in_warpgroups(Multiplication *product) {
    Group *group = product->group;
    ProductRun run = declare_run(group, product->contraction->op, NULL);
    load_run(group, &run, product->sums);
    issue_run(group, &run);
    /* Before the products end, or the assembler would move what follows them ahead of it. */
    if (step_for(group, run.mma)->waits_for_peer)
        wait_for_peer(group);
    await_run(group, &run, 0);
    product->sums = run_results(group, &run);
}

/* Adds the terms from `depth` to `end` up from zero, for the part that starts at register `first`.
 */
static Node **multiply_part(Multiplication *product, int first, int64_t depth, int64_t end,
                            bool last) {
    Group *group = product->group;
    Writer *writer = group->writer;
    const GroupMma *contraction = product->contraction;
    int count = contraction->part_columns / 2, steps = (int)((end - depth) / contraction->step);
    Node **operands = NEW_ARRAY(group->context, Node *, 2 + count + steps + 1);
    Node **sums = operands + 2, **fragments = sums + count;
    Nodes *part = &group->part;
    bool reuses = part->count == count && is_visible(writer, part->items[0]) &&
                  part->items[0]->kind.element == contraction->unit->sum;
    int64_t start = reuses ? WARPGROUP_REUSE : WARPGROUP_OVERWRITE;
    writer->routine->pins_shared = true;
    part->count = reuses ? count : 0;
    for (int i = 0; i < count; i++) {
        if (!reuses)
            PUSH(group->context, *part,
                 declare_variable(writer, scalar_kind(contraction->unit->sum)));
        sums[i] = part->items[i];
    }
    for (int i = 0; factor_of(product, 0)->feed == FEED_REGISTERS && i < steps; i++)
        fragments[i] =
            put_variable(writer, computed_fragment(product, first, depth + i * contraction->step));
    put_counted(group, LOOP_WARPGROUP_BEGIN, NO_KIND, 0, sums);
    for (int i = 0; i < steps; i++, depth += contraction->step) {
        operands[0] = fragments[i] ? fragments[i] : descriptor_at(product, 0, first, depth);
        operands[1] = descriptor_at(product, 1, first, depth);
        start_wgmma(product, operands, count, i ? 0 : start);
    }
    INSTRUCT(group, LOOP_WARPGROUP_COMMIT, 0, NULL);
    load_next_scales(group);
    if (first == 0)
        read_scales(group, contraction->op, false);
    const Op *loop = contraction->op->parent->owner;
    Nodes awaited = {0};
    for (int i = 0; i < count + steps && sums[i]; i++)
        PUSH(group->context, awaited, sums[i]);
    if (last && step_for(group, loop)->looks_ahead_at == contraction->op)
        look_ahead(group, loop, &awaited);
    PUSH(group->context, awaited, NULL);
    if (step_for(group, contraction->op)->waits_for_peer && !group->peer_waits)
        wait_for_peer(group);
    put_counted(group, LOOP_WARPGROUP_END, NO_KIND, 0, awaited.items);
    Node **values = NEW_ARRAY(group->context, Node *, count);
    for (int i = 0; i < count; i++)
        values[i] = put_get(writer, sums[i]);
    return values;
}

static void absorb_part(Multiplication *product, int first, int count) {
    Group *group = product->group;
    const Cursor *cursor = &product->cursor;
    const Value *absorber = product->contraction->absorber;
    group->registers[result_of(product->contraction->op)->id] = product->sums;
    read_scales(group, product->contraction->op, true);
    forget_elements(group->lowering);
    EACH_POINT(index, cursor) {
        if (index < first || index >= first + count)
            continue;
        Point point = point_at(cursor, offsets_of(cursor->layout, index));
        Node *next = settle(group->lowering, lower_element(group->lowering, absorber, &point),
                            cursor->lanes);
        for (int lane = 0; lane < cursor->lanes; lane++)
            group->registers[absorber->id][index + lane] = put_extract(group->writer, next, lane);
    }
}

static void multiply_in_parts(Multiplication *product) {
    Group *group = product->group;
    const GroupMma *contraction = product->contraction;
    int registers = register_count(product->cursor.layout), count = contraction->part_columns / 2;
    int strip = 1 << (contraction->product.columns.count - 1);
    int64_t terms = contraction->promotes ? contraction->unit->most_terms : contraction->depth;
    if (contraction->absorber)
        group->registers[contraction->absorber->id] = NEW_ARRAY(group->context, Node *, registers);
    for (int64_t depth = 0; depth < contraction->depth; depth += terms) {
        int64_t end = smaller(depth + terms, contraction->depth);
        for (int first = 0, next; first < registers; first = next) {
            next = first % strip + count < contraction->columns / 2 ? first + count
                                                                    : (first / strip + 1) * strip;
            Node **part = multiply_part(product, first, depth, end,
                                        next == registers && end == contraction->depth);
            Node **sums = product->sums + first;
            for (int i = 0; i < count; i++)
                sums[i] = contraction->promotes && sums[i]
                              ? put_binary(group->writer, LOOP_ADD, sums[i], part[i])
                              : part[i];
            if (contraction->absorber)
                absorb_part(product, first, count);
        }
    }
}

void lower_contraction(Group *group, const Op *op) {
    const GroupStep *step = step_for(group, op);
    Multiplication product = begin_multiplication(group, op);
    int loops = begin_blocks(&product.cursor, UINT32_MAX);
    product.sums = evaluate_block(&product.cursor, operand(op, 2), false);
    if (!step->contraction->part_columns)
        load_next_scales(group);
    if (step->contraction->part_columns)
        multiply_in_parts(&product);
    else if (reads_shared(step->contraction))
        multiply_in_warpgroups(&product);
    else if (step->contraction->unit)
        multiply_in_warps(&product);
    else
        multiply_in_threads(&product);
    define_block(&product.cursor, result_of(op), product.sums);
    end_blocks(group, loops);
}
