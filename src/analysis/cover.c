/* Whether the stores of parallel loops reach every element of a tensor. Each index must spell a
 * number in mixed radix, whose digits are counters of the loops round the store and axes of the
 * stored tile, and no digit may serve twice. Several stores may share one short axis, as its two
 * halves or its even and odd places. */
#include "analysis/cover.h"

#include "analysis/state.h"
#include "ir/axes.h"

enum { LONGEST_SHARED_AXIS = 1 << 16 };

typedef struct {
    const Op *loop;
    int counter;
    bool used;
} Digit;

typedef struct {
    Analysis *analysis;
    const Op *store;
    LIST(Digit) digits;
    uint32_t used_axes;
} Cover;

static Form counter_form(const Cover *cover, const Digit *digit) {
    return form_of(cover->analysis, digit->loop->regions[0]->arguments.items[digit->counter]);
}

static Span *span_of(const Digit *digit) {
    return digit->loop->counters.items[digit->counter].span;
}

/* How many values a counter takes from 0 on; void if it does not count like that. */
static Form use_counter(const Cover *cover, Digit *digit) {
    Form start = form_of(cover->analysis, operand(digit->loop, 2 * digit->counter));
    if (digit->used || digit->loop->counters.items[digit->counter].step != 1 ||
        !same_form(start, form_constant(0)))
        return VOID_FORM;
    digit->used = true;
    return exact_form(cover->analysis, operand(digit->loop, 2 * digit->counter + 1));
}

/* Takes the digit of this weight out of `index`, and returns how many values it has. */
static Form take_digit(Cover *cover, Form *index, int64_t weight) {
    const Span *span = NULL;
    for (int i = 0; i < index->count && !span; i++) {
        const Atom *atom = index->terms[i].atom;
        if (index->terms[i].factor != weight || !is_coordinate(atom))
            continue;
        Axis axis = accessed_shape(cover->store)->axes[atom->variable.axes[0] - 1];
        if (cover->used_axes & atom->axes)
            return VOID_FORM;
        cover->used_axes |= atom->axes;
        *index = form_combine(1, *index, -weight, form_of_atom(atom));
        if (!axis.span)
            return form_constant(axis.length);
        span = axis.span;
    }
    for (int i = 0; i < cover->digits.count; i++) {
        Digit *digit = &cover->digits.items[i];
        Form rest = form_combine(1, *index, -weight, counter_form(cover, digit));
        if (span_of(digit) != span || (!span && rest.count != index->count - 1))
            continue;
        *index = rest;
        return use_counter(cover, digit);
    }
    return VOID_FORM;
}

static bool covers_axis(Cover *cover, int axis) {
    Form index = form_of(cover->analysis, index_operand(cover->store, axis));
    Form reach = form_constant(1);
    while (index.count > 0 && !reach.count && reach.constant > 0)
        reach = form_scale(take_digit(cover, &index, reach.constant), reach.constant);
    return same_form(index, form_constant(0)) &&
           same_form(reach, extent_form(cover->analysis, cover->store->tensor, axis));
}

bool traverses_axis(Analysis *analysis, const Op *access, int axis, Traversal *traversal) {
    Cover cover = {.analysis = analysis, .store = access};
    const Op *program = enclosing_program(access);
    for (int i = 0; i < program->counters.count; i++)
        PUSH(analysis->context, cover.digits, ((Digit){program, i, false}));
    if (!covers_axis(&cover, axis))
        return false;
    *traversal = (Traversal){-1, -1};
    int digits = 0;
    for (int i = 0; i < cover.digits.count; i++) {
        traversal->counter = cover.digits.items[i].used ? i : traversal->counter;
        digits += cover.digits.items[i].used;
    }
    for (int a = 0; a < accessed_shape(access)->rank; a++) {
        bool used = cover.used_axes >> a & 1 && !accessed_shape(access)->axes[a].span;
        traversal->axis = used ? a : traversal->axis;
        digits += used;
    }
    return digits <= 1;
}

/* What no index uses must not be empty, or the store would not happen at all. */
static bool always_happens(Cover *cover) {
    const Shape *shape = accessed_shape(cover->store);
    for (int axis = 0; axis < shape->rank; axis++)
        if (!(cover->used_axes >> axis & 1) && !shape->axes[axis].span && !shape->axes[axis].length)
            return false;
    for (int i = 0; i < cover->digits.count; i++)
        if (!cover->digits.items[i].used &&
            form_bounds(use_counter(cover, &cover->digits.items[i])).low < 1)
            return false;
    return true;
}

/* Whether the store reaches all of every axis but `shared`, which may be NO_AXIS. On that one it
 * must reach evenly spaced places, which it marks. */
static bool covers(Analysis *analysis, const Op *loop, const Op *store, int shared, bool *marks,
                   int64_t length) {
    Cover cover = {.analysis = analysis, .store = store};
    for (const Op *outer = store; outer != loop;) {
        outer = outer->parent->owner;
        Bits go_on = 0;
        if (outer != loop && (outer->code != OP_FOR ||
                              !is_constant(operand(outer->regions[0]->last, 0), &go_on) || !go_on))
            return false;
        for (int i = 0; i < outer->counters.count; i++)
            PUSH(analysis->context, cover.digits, ((Digit){outer, i, false}));
    }
    for (int axis = 0; axis < store->tensor->rank; axis++)
        if (axis != shared && !covers_axis(&cover, axis))
            return false;
    if (shared == NO_AXIS)
        return always_happens(&cover);
    Form index = form_of(analysis, operand(store, 1 + shared));
    int64_t step = index.count == 1 ? index.terms[0].factor : 1;
    Form count = index.count == 1 ? take_digit(&cover, &index, step) : form_constant(1);
    if (index.count || count.count || step < 1 || step > length || !always_happens(&cover))
        return false;
    for (int64_t i = 0, at = index.constant; i < count.constant && at >= 0 && at < length; i++) {
        marks[at] = true;
        at += step;
    }
    return true;
}

/* The stores so far to one tensor, in loops that come one after another. */
typedef struct {
    const Tensor *tensor;
    bool *marks[MAX_TENSOR_RANK]; /* by shared axis */
} Progress;

static bool completes(Analysis *analysis, const Op *loop, Progress *progress, int shared) {
    const Tensor *tensor = progress->tensor;
    Form extent = shared == NO_AXIS ? form_constant(0) : extent_form(analysis, tensor, shared);
    if (extent.count || extent.constant < 0 || extent.constant > LONGEST_SHARED_AXIS)
        return false;
    if (shared != NO_AXIS && !progress->marks[shared])
        progress->marks[shared] = NEW_ARRAY(analysis->context, bool, extent.constant);
    bool *marks = shared == NO_AXIS ? NULL : progress->marks[shared], any = false;
    EACH_OP(op, loop->regions[0])
        if (op->code == OP_STORE && op->tensor == tensor)
            any |= covers(analysis, loop, op, shared, marks, extent.constant);
    return any && (!marks || !memchr(marks, false, (size_t)extent.constant));
}

/* The first access within the operation, of those traits, to the owner's memory. */
static const Op *find_access(const Op *op, const Tensor *owner, Trait traits) {
    if (opcode_has(op->code, traits) && memory_owner(op->tensor) == owner)
        return op;
    for (int i = 0; i < 2 && op->regions[i]; i++)
        EACH_OP(inner, op->regions[i])
            if (opcode_has(inner->code, traits) && memory_owner(inner->tensor) == owner)
                return inner;
    return NULL;
}

static bool runs_at_least_once(Analysis *analysis, const Op *loop) {
    return loop->code == OP_WHILE ||
           (loop->counters.items[0].step > 0 &&
            range_of(analysis, operand(loop, 0)).high < range_of(analysis, operand(loop, 1)).low);
}

/* Whether the operations from `op` to the end of its region store all before they read any. */
static bool overwrites_from(Analysis *analysis, const Op *op, const Tensor *owner) {
    Progress progress = {0};
    for (; op; op = op->next) {
        const Op *access = find_access(op, owner, READS_MEMORY | WRITES_MEMORY);
        if (!access)
            continue;
        if (op->code == OP_IF)
            return overwrites_from(analysis, op->regions[0]->first, owner) &&
                   overwrites_from(analysis, op->regions[1]->first, owner);
        if (is_sequential_loop(op))
            return runs_at_least_once(analysis, op) &&
                   overwrites_from(analysis, op->regions[0]->first, owner);
        if (op->code != OP_PARALLEL || find_access(op, owner, READS_MEMORY))
            return false;
        if (!progress.tensor || progress.tensor != access->tensor)
            progress = (Progress){.tensor = access->tensor};
        for (int shared = NO_AXIS; shared < access->tensor->rank; shared++)
            if (completes(analysis, op, &progress, shared))
                return true;
    }
    return false;
}

bool is_overwritten(Analysis *analysis, const Tensor *tensor) {
    const Op *first = tensor->scratch ? tensor->scratch : analysis->function->body->first;
    while (first && !find_access(first, tensor, READS_MEMORY | WRITES_MEMORY))
        first = first->next;
    if (!first || tensor->written_first)
        return tensor->scratch;
    return overwrites_from(analysis, first, tensor);
}
