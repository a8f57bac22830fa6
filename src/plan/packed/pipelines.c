/* Shares a tile out among warps, and lays out the stages in shared memory. */
#include "plan/packed/planner.h"

enum {
    KIB = 1024,
    MOST_TILE_SIZE = 256,
    MOST_WARPS = 16,
    CORE_MATRIX_BYTES = QUADS * COPY_BYTES,
    USUAL_STAGES = 4,
    MOST_STAGES = 16,
    THREAD_STAGE_BYTES = 80, /* what a stage grows to, for each thread */
    LARGEST_STAGE = 56 * KIB,
    LARGEST_ROW_STAGE = 32 * KIB,
    COMPUTED_BYTES = 24 * KIB, /* of rows, for which the stages may shrink to two */
    SHORT_ROUND =
        128, /* terms, whose weights a thread can keep while several blocks of rows go by */
    LIGHT_ROW_WORK = 2000, /* operations, for which a group can wait on one thread */
    MOST_LANE_ROUNDS = 4,
    SUM_REGISTERS = 128, /* of a thread in a warpgroup */
    /* Of a multiprocessor. Their registers are what few rows, or many, need. */
    THREADS_FOR_FEW_ROWS = 512,
    THREADS_FOR_MANY_ROWS = 256,
    THREADS_FOR_INTEGERS = 384, /* of many rows and short rounds, whose sums wait to be converted */
};

/* Three warpgroups share the 512 registers that a multiprocessor has for each of their threads. */
static const RegisterShares lent_registers = {168, 224, 56};

int power_of_two_from(int64_t least) {
    int power = 1;
    while (power < least)
        power *= 2;
    return power;
}

/* The most mixed terms whose values are needed at one time. */
static int most_live_terms(const PackedLoop *loop) {
    int *unread = NEW_ARRAY(loop->plan->context, int, loop->mixed.count);
    int live = loop->decoding.loop->results.count, most = live;
    for (int m = 0; m < loop->mixed.count; m++) {
        const Term *term = loop->mixed.items[m];
        unread[m] = loop->readers[term->id];
        live += term->kind != TERM_CARRIED;
        for (int i = 0; i < term->count; i++)
            live -= term->operands[i]->varies == BY_BOTH &&
                    !--unread[loop->places[term->operands[i]->id]];
        most = (int)larger(most, live);
    }
    return most;
}

/* A warpgroup waits for each chain of dots. After a short one it has much else to do, which it
 * overlaps with the next only if the registers hold the sums of both. */
static int most_warpgroup_rows(const PackedLoop *loop) {
    int longest = 0;
    for (int m = 0; m < loop->mixed.count; m++)
        if (loop->mixed.items[m]->kind == TERM_DOT)
            longest = (int)larger(longest, chain_length(loop, m));
    int live = most_live_terms(loop);
    return 2 * SUM_REGISTERS / power_of_two_from(live + (live > 1 && longest == 1));
}

int most_warp_rows(const PackedProgram *program, bool by_warpgroups) {
    int most = MOST_TILE_SIZE;
    for (int i = 0; i < program->loops.count; i++) {
        const PackedLoop *loop = program->loops.items[i];
        int by_warps = loop->terms > SHORT_ROUND ? 4 * QUADS : 8 * QUADS;
        most = (int)smaller(most, by_warpgroups ? most_warpgroup_rows(loop) : by_warps);
    }
    return (int)larger(most, QUADS);
}

int64_t column_bits(const Stream *stream) {
    return 8 * stream->step * stream->item_bytes / (stream->crossed ? stream->sharers : 1);
}

const Stream *widest_stream(const PackedLoop *loop) {
    const Stream *widest = loop->streams.items;
    for (int i = 1; i < loop->streams.count; i++)
        if (column_bits(&loop->streams.items[i]) > column_bits(widest))
            widest = &loop->streams.items[i];
    return widest;
}

bool wants_adjacent_columns(const PackedProgram *program) {
    const Stream *widest = widest_stream(program->loops.items[0]);
    return widest && widest->crossed && widest->item_bytes < 4 * widest->sharers;
}

static int64_t weight_bytes(const PackedLoop *loop) {
    int64_t bits = 0;
    for (int i = 0; i < loop->streams.count; i++)
        bits += column_bits(&loop->streams.items[i]);
    return bits / 8;
}

/* The largest power of two, up to the size of a copy, that divides a number. */
static int alignment_of(int64_t number) {
    return 1 << __builtin_ctzll((uint64_t)number | COPY_BYTES);
}

static StreamStage stage_stream(const Plan *plan, const PackedPlan *packed,
                                const Pipeline *pipeline, const Stream *stream) {
    int64_t item = stream->item_bytes, beyond = stream->high - stream->low;
    StreamStage stage = {packed->shares.columns,
                         (int)(((pipeline->rounds - 1) * stream->step + beyond) * item) +
                             stream->used_bytes,
                         .granule = (int)smaller(alignment_of(item), 4)};
    const Term *along = stream->indexes[stream->line_axis];
    int64_t starts = index_multiple(plan, pipeline->loop, along, stream->crossed);
    if (stream->crossed) {
        stage.straddles =
            stream->sharers > 1 &&
            index_multiple(plan, pipeline->loop, along->operands[0], true) % stream->sharers;
        stage.lines = (int)(pipeline->rounds * (beyond + 1));
        stage.line_bytes =
            (int)((divide_up(packed->shares.columns, stream->sharers) + stage.straddles) * item);
    } else {
        starts |= (stream->anchor + stream->low) | pipeline->rounds * stream->step;
    }
    if (has_aligned_rows(plan, stream->tensor))
        stage.granule = (int)larger(stage.granule, alignment_of(starts * item));
    /* An odd number of copies spreads a warp's lines over the banks. */
    stage.pitch = COPY_BYTES *
                  ((int)divide_up(stage.line_bytes + COPY_BYTES - stage.granule, COPY_BYTES) | 1);
    return stage;
}

static void lay_out_stage(const Plan *plan, const PackedPlan *packed, Pipeline *pipeline) {
    const PackedLoop *loop = pipeline->loop;
    int64_t bytes = 0;
    pipeline->rounds = pipeline->warp_rounds * loop->quad_rounds * packed->shares.round_warps;
    pipeline->streams = NEW_ARRAY(plan->context, StreamStage, loop->streams.count);
    for (int i = 0; i < loop->streams.count; i++) {
        StreamStage *stage = &pipeline->streams[i];
        *stage = stage_stream(plan, packed, pipeline, &loop->streams.items[i]);
        stage->offset = bytes;
        bytes += (int64_t)stage->lines * stage->pitch;
    }
    /* A word that is not aligned is read as two, and the second may lie past the last line. */
    int alignment = packed->producers ? CORE_MATRIX_BYTES : COPY_BYTES;
    pipeline->rows_offset = pipeline->stage_bytes = round_up(bytes + COPY_BYTES, alignment);
    int64_t words =
        round_up(loop->row_words.count, 4) * QUAD / loop->quad_rounds + loop->row_scalars.count;
    pipeline->round_bytes = round_up(4 * words * packed->shares.rows, alignment);
    if (loop->quad_rounds > 1) /* an odd number of copies, against bank conflicts */
        pipeline->round_bytes |= COPY_BYTES;
    int64_t rows = pipeline->rounds * pipeline->round_bytes;
    if (packed->producers)
        pipeline->feed = ROWS_IN_BULK;
    else if (packed->shares.rows == 1 && loop->row_work <= LIGHT_ROW_WORK)
        pipeline->feed = ROWS_COMPUTED;
    else
        pipeline->feed = rows <= LARGEST_ROW_STAGE ? ROWS_COPIED : ROWS_IN_PLACE;
    pipeline->stage_bytes +=
        pipeline->feed == ROWS_COPIED || pipeline->feed == ROWS_IN_BULK ? rows : 0;
}

static void choose_stages(const Plan *plan, const PackedPlan *packed, Pipeline *pipeline) {
    const PackedLoop *loop = pipeline->loop;
    const WarpShares *shares = &packed->shares;
    int64_t round =
        (int64_t)shares->columns * shares->round_warps * loop->quad_rounds * weight_bytes(loop);
    int most_terms = shares->rows <= FEW_ROWS || packed->producers ? SHORT_ROUND : SHORT_ROUND / 2;
    pipeline->warp_rounds = 1;
    while (round * 2 * pipeline->warp_rounds <= (int64_t)THREAD_STAGE_BYTES * packed->threads &&
           2 * pipeline->warp_rounds * loop->terms <= most_terms)
        pipeline->warp_rounds *= 2;
    lay_out_stage(plan, packed, pipeline);
    int64_t share =
        packed->gpu->multiprocessor_shared_bytes / packed->resident - RESERVED_SHARED_BYTES;
    int64_t room = smaller(packed->gpu->shared_bytes, share) - pipeline->offset;
    while (packed->producers && pipeline->warp_rounds > 1 && 3 * pipeline->stage_bytes > room) {
        pipeline->warp_rounds /= 2;
        lay_out_stage(plan, packed, pipeline);
    }
    int64_t stretches = divide_up(loop->most_rounds, pipeline->rounds);
    if (pipeline->feed == ROWS_COMPUTED) {
        int64_t each = larger(pipeline->rounds * pipeline->round_bytes, 1);
        int64_t bytes = larger(room - 3 * pipeline->stage_bytes, COMPUTED_BYTES / 4);
        bytes = larger(bytes, smaller(room - 2 * pipeline->stage_bytes, COMPUTED_BYTES));
        pipeline->computed_stretches = (int)larger(smaller(stretches, bytes / each), 1);
        room -= pipeline->computed_stretches * each;
    }
    int64_t fitting = larger(room / pipeline->stage_bytes, 2);
    bool chosen = plan->options->stages != OPTION_AUTO;
    int64_t wanted = chosen ? smaller(plan->options->stages, MOST_STAGES) : USUAL_STAGES;
    pipeline->slots = pipeline->stages = (int)larger(smaller(wanted, fitting), 2);
    if (!chosen && loop->counted && stretches <= smaller(fitting, MOST_STAGES - 1)) {
        /* All its copies start at once. */
        pipeline->slots = (int)stretches;
        pipeline->stages = pipeline->slots + 1;
    }
    if (pipeline->feed == ROWS_COMPUTED)
        pipeline->rows_offset = pipeline->slots * pipeline->stage_bytes;
}

/* By their registers. */
static int resident_groups(const PackedProgram *program, const PackedPlan *packed) {
    const PackedLoop *first = program->loops.items[0];
    bool converts = !first->row_parts && first->terms <= SHORT_ROUND;
    int busy = packed->shares.rows <= FEW_ROWS ? THREADS_FOR_FEW_ROWS
               : converts                      ? THREADS_FOR_INTEGERS
                                               : THREADS_FOR_MANY_ROWS;
    return packed->producers ? 1 : (int)larger(busy / packed->threads, 1);
}

/* With the shares that the plan has. Returns whether they fit. */
static bool try_shares(const Plan *plan, const PackedProgram *program, PackedPlan *packed) {
    const WarpShares *shares = &packed->shares;
    packed->threads = WARP_THREADS * shares->row_warps * shares->column_warps * shares->round_warps;
    packed->resident = resident_groups(program, packed);
    packed->registers =
        packed->threads == 2 * packed->producers ? lent_registers : (RegisterShares){0};
    packed->pipelines.count = 0;
    packed->shared_bytes = 0;
    int64_t offset = 0;
    for (int i = 0; i < program->loops.count; i++) {
        const PackedLoop *loop = program->loops.items[i];
        Pipeline pipeline = {loop, .offset = offset};
        if (loop->by_lanes) {
            int64_t each = loop->usual_rounds / WARP_THREADS / shares->round_warps;
            pipeline.warp_rounds = (int)larger(smaller(each, MOST_LANE_ROUNDS), 1);
        } else {
            pipeline.mbarriers_offset = offset;
            pipeline.offset = offset +=
                packed->producers ? 2L * MOST_STAGES * (int64_t)sizeof(uint64_t) : 0;
            choose_stages(plan, packed, &pipeline);
        }
        int64_t ring = pipeline.slots * pipeline.stage_bytes +
                       pipeline.computed_stretches * pipeline.round_bytes * pipeline.rounds;
        int64_t results = round_up(4 * result_elements(packed) * shares->round_warps *
                                       loop->decoding.loop->results.count,
                                   COPY_BYTES);
        packed->shared_bytes = larger(packed->shared_bytes, offset + larger(ring, results));
        offset += results;
        PUSH(plan->context, packed->pipelines, pipeline);
        if (pipeline.stage_bytes > LARGEST_STAGE && !packed->producers && shares->round_warps > 1)
            return false;
    }
    int64_t fitting =
        packed->gpu->multiprocessor_shared_bytes / (packed->shared_bytes + RESERVED_SHARED_BYTES);
    packed->resident = program->by_lanes ? 0 : (int)smaller(packed->resident, fitting);
    return packed->shared_bytes <= packed->gpu->shared_bytes;
}

const PackedPlan *plan_pipelines(const Plan *plan, const PackedProgram *program, Tiling tiling) {
    int64_t rows = axis_limit(plan, program->row_axis);
    int64_t columns = plan->spans[program->column_span->id].size;
    if (rows > MOST_TILE_SIZE || columns > MOST_TILE_SIZE)
        return NULL;
    PackedPlan *packed = MAKE(plan->context, PackedPlan, plan->target->gpu, program->column_span,
                              program->row_axis, .adjacent = wants_adjacent_columns(program));
    WarpShares *shares = &packed->shares;
    int64_t side_by_side = program->by_lanes ? 1 : QUADS; /* a warp's threads, along the columns */
    shares->rows = rows == 1 ? 1 : power_of_two_from(larger(rows, QUADS));
    shares->columns = power_of_two_from(program->by_lanes ? columns : larger(columns, 2L * QUADS));
    shares->column_warps = (int)divide_up(shares->columns, tiling.thread_columns * side_by_side);
    shares->row_warps = (int)divide_up(shares->rows, most_warp_rows(program, tiling.by_warpgroups));
    int tile_warps = shares->row_warps * shares->column_warps, most_warps = MOST_WARPS;
    if (tiling.by_warpgroups) {
        if (!dot_unit(packed->gpu, TYPE_BF16, WARPGROUP_WARPS) ||
            shares->column_warps % WARPGROUP_WARPS || shares->row_warps > 1 || shares->rows < QUADS)
            return NULL;
        packed->producers = WARPGROUP_WARPS * WARP_THREADS;
        /* Four warpgroups have registers only for short rounds of few rows. */
        if (shares->rows > FEW_ROWS || program->loops.items[0]->terms > SHORT_ROUND)
            most_warps = 2 * WARPGROUP_WARPS;
    }
    int64_t warps = plan->options->warps == OPTION_AUTO ? tiling.warps : plan->options->warps;
    int64_t useful = program->loops.items[0]->usual_rounds /
                     (program->by_lanes ? WARP_THREADS : program->quad_rounds);
    shares->round_warps =
        power_of_two_from(smaller(smaller(warps, most_warps) / tile_warps, useful));
    for (; shares->round_warps && tile_warps <= most_warps; shares->round_warps /= 2)
        if (try_shares(plan, program, packed))
            return packed;
    return NULL;
}
