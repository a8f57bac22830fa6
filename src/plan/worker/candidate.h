/* One candidate plan for a program, worked out in full so that it can be admitted and costed.
 * The search varies the tile sizes and each contraction's Orientation; the rest follows from those.
 * Costs are in cycles of a core that does two vector multiply-adds and two loads in each. */
#ifndef TILEC_PLAN_WORKER_CANDIDATE_H
#define TILEC_PLAN_WORKER_CANDIDATE_H

#include "plan/access.h"
#include "plan/decode/decoding.h"
#include "plan/program.h"

/* Which way the vectors of an mma run. */
typedef struct {
    Form form;
    int axis;  /* the columns */
    bool lean; /* spend no workspace on speed */
} Orientation;

typedef struct {
    Plan *plan;
    LoopPlan *loop;
    ProgramPlan *program;
    const Orientation *orientations; /* by Op.id */
    bool may_have_windows;

    const char **demands; /* by Value.id: why a contraction or a nest wants it stored */
    Layout **wanted;      /* by Value.id: and how; only the type, inner, panel and group count */
    bool *prefetched;     /* by Value.id: a contraction brings the load in ahead of time */
    bool first_pass;
    bool turning; /* estimates demand storage for the loads that they find to lie crosswise */
    int turned;   /* how many */
    LIST(Buffer *) buffers;
    int *visits, visit; /* by Value.id: marks what one estimate has counted */

    double cycles;   /* of the whole loop */
    double accesses; /* vectors moved to and from buffers, which a larger cache level slows */
    double streamed; /* bytes of forwarded tiles that compete with the buffers for the cache */
    int64_t bytes;   /* of workspace */
    int64_t largest; /* elements of the largest tile */
} Candidate;

/* Sizes (nest.c). */

int64_t limit_of(const Candidate *candidate, const Shape *shape, int axis);
/* These two are expected values, and take NO_AXIS. */
double typical_length(const Candidate *candidate, const Shape *shape, int axis);
double elements_of(const Candidate *candidate, const Shape *shape);
/* How often an operation runs in the whole launch. */
double executions(const Candidate *candidate, const Op *op);
int default_inner_axis(const Candidate *candidate, const Shape *shape);

/* Whether a tile has three spans or more, as when programs have been joined. */
bool is_box(const Shape *shape);

/* Nests (nest.c). */

typedef struct {
    double instructions; /* for each vector */
    double buffers;      /* how many of them read a buffer */
    bool touches_tensor;
    bool branches; /* an access needs a mask that the processor lacks, so its code is long */
    bool checks;   /* an index that steps evenly along the vectors is not proved inside */
    bool gathers;
    bool shuffles; /* an access steps by a few elements, and a mask would make that a gather */
    bool streams;  /* an access steps evenly along every axis, so a prefetcher could follow it */
    bool evicts;   /* one goes down a column that is too long for the cache */
} Work;

/* Of reading a tile with vectors along an axis, or with `computed` of computing it afresh. */
Work work_along(Candidate *candidate, const Value *value, int axis, bool computed);

/* Demands that loads which such a read would gather, as in `A + B.T`, be transposed into buffers.
 */
void turn_crosswise_loads(Candidate *candidate, const Value *value, int axis, bool computed);

typedef struct {
    Nest nest;
    double cycles, accesses;
} Costed;

/* The best nest to fill a buffer whose inner axis is given, or with ANY_AXIS still open. */
enum { ANY_AXIS = -2 };
Costed best_fill(Candidate *candidate, const Value *value, bool computed, int inner);
/* For a layout with groups. */
Costed best_grouped_fill(Candidate *candidate, const Value *value, bool computed,
                         const Layout *layout);
/* The same for a tile that is computed into a window, which may be empty. */
Costed best_window_fill(Candidate *candidate, const Value *value, Window window, int inner);
/* For a store, an atomic, or the changed part of a put. */
Costed best_write(Candidate *candidate, const Op *op);
Costed best_reduction(Candidate *candidate, const Op *op);
/* For a scan or a sort. */
Costed best_scan_or_sort(Candidate *candidate, const Op *op);
bool may_unroll(const Candidate *candidate, const Shape *shape, double instructions);

/* Joined rows (join.c). */

/* For a store's nest. */
Join plan_join(Candidate *candidate, const Op *store, Nest nest);
/* For a fill that reads a tile along its last axis, and writes it along `axis`. */
Join plan_transposed_join(Candidate *candidate, const Value *value, int axis);

/* Windows (window.c). */

/* For a tile that is computed into a buffer. It does not fold `inner`, which may be NO_AXIS. */
Window find_window(const Candidate *candidate, const Value *value, int inner);
/* Whether it still holds, now that more tiles may be stored. */
bool is_sound_window(const Candidate *candidate, const Value *value, const Window *window);
/* With the expected lengths of the axes that it changes, or with `most` their limits. */
Shape window_shape(const Candidate *candidate, const Shape *shape, const Window *window, bool most);

/* Contractions (contraction.c, contraction_cost.c, factors.c). */

typedef LIST(Orientation) Orientations;
/* The first is the default. */
Orientations orientations_of(const Candidate *candidate, const Op *mma);
/* How many indexes the axis is expected to cover, over all its tiles. */
int64_t count_along(const Candidate *candidate, Axis axis);
/* For a few rows against a large matrix: the result's axis along that matrix. Else NO_AXIS. */
int large_matrix_axis(const Candidate *candidate, const Op *mma);
/* Picks the blocks and the packing, and records what that demands of the operands. */
Contraction *shape_contraction(Candidate *candidate, const Op *mma);
Costed contraction_cost(Candidate *candidate, const Op *mma, const Contraction *plan);

/* Panels (panels.c). */

/* Whether a tensor holds a tile much as a packed copy would: in rows of a few whole cache lines. */
bool lies_in_panels(const Candidate *candidate, const Value *tile, int inner);
/* For the factor that has the columns. Its load is NULL if that would not pay. */
Fetch plan_fetch(const Candidate *candidate, const Op *mma, const Contraction *plan, int side);
/* What the second cache must hold where a panel is read in place: it, the next, and the other
 * factor, unless that has a buffer. */
double panel_cache_bytes(const Candidate *candidate, const Op *mma, const Contraction *plan);

/* The AMX form (amx.c). */

bool may_use_amx(const Plan *plan, const Op *mma, int column_axis);
/* As the two above. The first gives NULL if the tiles are too small, or the sums must be
 * compensated. */
Contraction *shape_amx(Candidate *candidate, const Op *mma, int column_axis);
Costed amx_cost(Candidate *candidate, const Op *mma, const Contraction *plan);

/* Whether an instruction's operand of that type holds every value of a factor (units.c). */
bool unit_takes(const Plan *plan, ElementType type, const Value *factor);
/* Sets the unit and the terms, if there is an instruction for the plan's form and lanes (units.c).
 */
void find_unit(const Candidate *candidate, const Op *mma, Contraction *plan);
/* Changes its unit for one that takes two rows by two columns, if there is one. The dot form has to
 * interleave both factors for that, which only a large block repays. */
bool find_squares(const Candidate *candidate, const Op *mma, Contraction *plan);

/* Accumulators (accumulator.c). */

/* Sets the start, loop and store of one carried tile's buffer, where they apply. */
void plan_accumulator(Candidate *candidate, const Op *loop, int carried);
/* Sets the store of a contraction that starts a tile of its own. */
void plan_lone_product(Candidate *candidate, const Op *mma);

/* Candidates (candidate.c). */

/* At the plan's present tile sizes. `undemanded` is the loop's storage without any packing. */
Candidate make_candidate(Plan *plan, LoopPlan *loop, int lanes, const TileStorage *undemanded,
                         const Orientation *orientations);

/* Resources (resources.c). */

/* Lays the buffers out, puts each in registers or in the workspace, and totals the bytes. With
 * `publish` it also lists the loop's snapshots. */
void place_buffers(Candidate *candidate, bool publish);
/* Adds them to the chosen candidate, as far as the workspace limit allows. */
void place_private_copies(Candidate *candidate);

/* Reports (report.c). */

const char *describe_orientation(const Candidate *candidate, const Op *mma, Orientation choice);
const char *tile_name(const Candidate *candidate, const Value *value);
/* Fills in the loop's contractions and decisions. */
void report_candidate(const Candidate *candidate);

#endif
