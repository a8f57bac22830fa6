/* Shares a tile out among warps, and lays out the stages in shared memory. */
#include "plan/packed/planner.h"

enum {
    KIB = 1024,
    MOST_TILE_SIZE = 256,
    MOST_WARPS = 16,
    USUAL_STAGES = 4,
    THREAD_STAGE_BYTES = 80, /* what a stage grows to, for each thread */
    LARGEST_STAGE = 56 * KIB,
    LARGEST_ROW_STAGE = 32 * KIB,
    COMPUTED_BYTES = 24 * KIB, /* of rows, for which the stages may shrink to two */
    SHORT_ROUND =
        128, /* terms, whose weights a thread can keep while several blocks of rows go by */
    LIGHT_ROW_WORK = 800, /* operations, for which a group can wait on one thread */
    MOST_LANE_ROUNDS = 4,
    /* Of a multiprocessor. Their registers are what few rows, or many, need. */
    THREADS_FOR_FEW_ROWS = 512,
    THREADS_FOR_MANY_ROWS = 256,
    THREADS_FOR_INTEGERS = 384, /* of many rows and short rounds, whose sums wait to be converted */
};

int power_of_two_from(int64_t least) {
    int power = 1;
    while (power < least)
        power *= 2;
    return power;
}

int most_warp_rows(const PackedProgram *program) {
    for (int i = 0; i < program->loops.count; i++)
        if (program->loops.items[i]->terms > SHORT_ROUND)
            return 4 * QUADS;
    return 8 * QUADS;
}

bool wants_adjacent_columns(const PackedProgram *program) {
    const PackedLoop *loop = program->loops.items[0];
    const Stream *largest = NULL;
    for (int i = 0; i < loop->streams.count; i++) {
        const Stream *stream = &loop->streams.items[i];
        if (!largest || stream->step * stream->item_bytes > largest->step * largest->item_bytes)
            largest = stream;
    }
    return largest && largest->crossed && largest->item_bytes < 4;
}

static int weight_bytes(const PackedLoop *loop) {
    int64_t bytes = 0;
    for (int i = 0; i < loop->streams.count; i++)
        bytes += loop->streams.items[i].step * loop->streams.items[i].item_bytes;
    return (int)bytes;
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
    int64_t starts = index_multiple(plan, pipeline->loop, stream->indexes[stream->line_axis], true);
    if (stream->crossed) {
        stage.lines = (int)(pipeline->rounds * (beyond + 1));
        stage.line_bytes = (int)(packed->shares.columns * item);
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
    pipeline->rounds = pipeline->warp_rounds * packed->shares.round_warps;
    pipeline->streams = NEW_ARRAY(plan->context, StreamStage, loop->streams.count);
    for (int i = 0; i < loop->streams.count; i++) {
        StreamStage *stage = &pipeline->streams[i];
        *stage = stage_stream(plan, packed, pipeline, &loop->streams.items[i]);
        stage->offset = bytes;
        bytes += (int64_t)stage->lines * stage->pitch;
    }
    /* A word that is not aligned is read as two, and the second may lie past the last line. */
    pipeline->rows_offset = pipeline->stage_bytes = bytes + COPY_BYTES;
    int64_t words = round_up(loop->row_words.count, 4) * QUAD + loop->row_scalars.count;
    pipeline->round_bytes = round_up(4 * words * packed->shares.rows, COPY_BYTES);
    int64_t rows = pipeline->rounds * pipeline->round_bytes;
    pipeline->feed = packed->shares.rows == 1 && loop->row_work <= LIGHT_ROW_WORK ? ROWS_COMPUTED
                     : rows <= LARGEST_ROW_STAGE                                  ? ROWS_COPIED
                                                                                  : ROWS_IN_PLACE;
    pipeline->stage_bytes += pipeline->feed == ROWS_COPIED ? rows : 0;
}

static void choose_stages(const Plan *plan, const PackedPlan *packed, Pipeline *pipeline) {
    const PackedLoop *loop = pipeline->loop;
    const WarpShares *shares = &packed->shares;
    int64_t round = (int64_t)shares->columns * shares->round_warps * weight_bytes(loop);
    int most_terms = shares->rows <= FEW_ROWS ? SHORT_ROUND : SHORT_ROUND / 2;
    pipeline->warp_rounds = 1;
    while (round * 2 * pipeline->warp_rounds <= (int64_t)THREAD_STAGE_BYTES * packed->threads &&
           2 * pipeline->warp_rounds * loop->terms <= most_terms)
        pipeline->warp_rounds *= 2;
    lay_out_stage(plan, packed, pipeline);
    int64_t share =
        packed->gpu->multiprocessor_shared_bytes / packed->resident - RESERVED_SHARED_BYTES;
    int64_t room = smaller(packed->gpu->shared_bytes, share) - pipeline->offset;
    if (pipeline->feed == ROWS_COMPUTED) {
        int64_t each = larger(pipeline->rounds * pipeline->round_bytes, 1);
        int64_t bytes = larger(room - 3 * pipeline->stage_bytes, COMPUTED_BYTES / 4);
        bytes = larger(bytes, smaller(room - 2 * pipeline->stage_bytes, COMPUTED_BYTES));
        pipeline->computed_stretches =
            (int)larger(smaller(divide_up(loop->most_rounds, pipeline->rounds), bytes / each), 1);
        room -= pipeline->computed_stretches * each;
    }
    int64_t stages = plan->options->stages == OPTION_AUTO ? USUAL_STAGES : plan->options->stages;
    pipeline->stages = (int)larger(smaller(stages, room / pipeline->stage_bytes), 2);
    if (pipeline->feed == ROWS_COMPUTED)
        pipeline->rows_offset = pipeline->stages * pipeline->stage_bytes;
}

/* With the shares that the plan has. Returns whether they fit. */
static bool try_shares(const Plan *plan, const PackedProgram *program, PackedPlan *packed) {
    const WarpShares *shares = &packed->shares;
    packed->threads = WARP_THREADS * shares->row_warps * shares->column_warps * shares->round_warps;
    const PackedLoop *first = program->loops.items[0];
    bool converts = !first->row_parts && first->terms <= SHORT_ROUND;
    int busy = shares->rows <= FEW_ROWS ? THREADS_FOR_FEW_ROWS
               : converts               ? THREADS_FOR_INTEGERS
                                        : THREADS_FOR_MANY_ROWS;
    packed->resident = (int)larger(busy / packed->threads, 1);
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
            choose_stages(plan, packed, &pipeline);
        }
        int64_t ring = pipeline.stages * pipeline.stage_bytes +
                       pipeline.computed_stretches * pipeline.round_bytes * pipeline.rounds;
        int64_t results = round_up(4 * result_elements(packed) * shares->round_warps *
                                       loop->decoding.loop->results.count,
                                   COPY_BYTES);
        packed->shared_bytes = larger(packed->shared_bytes, offset + larger(ring, results));
        offset += results;
        PUSH(plan->context, packed->pipelines, pipeline);
        if (pipeline.stage_bytes > LARGEST_STAGE && shares->round_warps > 1)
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
    shares->row_warps = (int)divide_up(shares->rows, most_warp_rows(program));
    shares->column_warps = (int)divide_up(shares->columns, tiling.thread_columns * side_by_side);
    int tile_warps = shares->row_warps * shares->column_warps;
    int64_t warps = plan->options->warps == OPTION_AUTO ? tiling.warps : plan->options->warps;
    int64_t useful = program->loops.items[0]->usual_rounds / (program->by_lanes ? WARP_THREADS : 1);
    shares->round_warps =
        power_of_two_from(smaller(smaller(warps, MOST_WARPS) / tile_warps, useful));
    for (; shares->round_warps && tile_warps <= MOST_WARPS; shares->round_warps /= 2)
        if (try_shares(plan, program, packed))
            return packed;
    return NULL;
}
