/* Finding the forms of a loop's variables at its head.
 *
 * The head starts as the items before the loop, and widens with what each pass over the body
 * leaves. Sketches come first, until nothing widens; then a real pass, which is kept unless it
 * widens the head again. A loop inside a sketch gets a single pass, so nested loops cost their
 * depth times their size, and not a power of it. */
#include "front/carried.h"

#include "ir/cut.h"

enum { MAX_GROWTHS = 6 }; /* a rank that grows more often never settles */

typedef struct {
    const Node *node;
    const Item *range;
    Action *body;
    Scope scope;
    const Item *entry, *head; /* tuples, by variable */
    Op *op;                   /* the present pass's */
    const Item *iteration;
    bool widened;
    Position culprit; /* the last assignment of the variable that is being widened */
} Loop;

static const Span *own_span(const Loop *loop) {
    return loop->op->counters.count ? loop->op->counters.items[0].span : NULL;
}

/* NULL unless the item has the loop's own axis, or one whose length the loop computes. */
static const Item *escaping_axis(Checker *checker, const Loop *loop, const Item *item) {
    for (int a = 0; item->shape && a < item->shape->rank; a++) {
        const RunTimeAxis *axis = run_time_axis(item->shape->axes[a]);
        if (axis && region_within(home_region(axis->length), loop->op->regions[0]))
            return unusable_item(
                checker, "has an axis of run-time length, so it cannot be carried by a loop",
                "reduce over that axis first; or if a reshape made it, keep the span and the "
                "axes beside it apart",
                loop->culprit);
    }
    const Span *span = own_span(loop);
    if (!span || !item->shape || !span_axes(item->shape, span))
        return NULL;
    return unusable_item(
        checker,
        FORMAT(checker, "would carry the loop's own axis %s out of an iteration", span->name),
        "that axis changes its length; reduce over it first, as in x.sum(axis)", loop->culprit);
}

ElementType at_least_32_bits(ElementType type) {
    if (type == TYPE_BOOL || element_bytes(type) >= 4)
        return type;
    return is_float(type) ? TYPE_F32 : TYPE_I32;
}

static const Item *changed_type(Checker *checker, const Loop *loop, const Item *head,
                                ElementType type) {
    const char *old = element_name(head->type.element), *new = element_name(type);
    return unusable_item(
        checker, FORMAT(checker, "starts the loop as %s, and becomes %s in it", old, new),
        FORMAT(checker, "convert the new value with %s(x), or start it as %s", old, new),
        loop->culprit);
}

/* `head` is a number, a span or a carried form. */
static const Item *widen_number(Checker *checker, const Loop *loop, const Item *entry,
                                const Item *head, const Item *end) {
    bool carried = head->kind == ITEM_CARRIED;
    Item start = *head;
    if (head->kind == ITEM_NUMBER)
        start.kind = ITEM_CARRIED; /* whether the first value fits is asked below */
    const Item *met = meeting_form(checker, &start, end);
    if (met->kind == ITEM_UNUSABLE)
        return unusable_item(checker, met->problem.reason, met->problem.hint, loop->culprit);
    Item form = *met;
    if (entry->type.typing == TYPED && form.type.element != head->type.element)
        return changed_type(checker, loop, head, form.type.element);
    if (is_plain(entry) && !is_plain(&form))
        form.type.element = at_least_32_bits(form.type.element);
    if (!literal_fits(checker, entry, form.type.element))
        return unusable_item(checker,
                             FORMAT(checker, "is carried as %s, which its first value does not fit",
                                    element_name(form.type.element)),
                             "give the first value a type, as in u32(x)", loop->culprit);

    bool same_typing = form.type.typing == head->type.typing ||
                       (!checker->sketching && is_plain(&form) && is_plain(head));
    if (carried && form.type.element == head->type.element && same_typing &&
        same_shape(form.shape, head->shape))
        return head;
    form.growths = (carried ? head->growths : 0) + (form.shape->rank > head->shape->rank);
    if (form.growths > MAX_GROWTHS)
        return unusable_item(checker, "gains an axis in each iteration, so its axes never settle",
                             "use `unroll`, whose iterations may differ in shape", loop->culprit);
    return make_item(checker, form);
}

/* Returns `head` itself if it already covers `end`. */
static const Item *widen(Checker *checker, const Loop *loop, const Item *entry, const Item *head,
                         const Item *end) {
    spend_steps(checker, 1);
    if (end->kind == ITEM_ABSENT || head->kind == ITEM_ABSENT || head->kind == ITEM_UNUSABLE ||
        same_item(head, end))
        return head;
    if (end->kind == ITEM_UNUSABLE)
        return end;
    const Item *escaping = escaping_axis(checker, loop, end);
    if (escaping || !meet_by_parts(head, end))
        return escaping ? escaping : widen_number(checker, loop, entry, head, end);
    const Item **parts = NEW_ARRAY(checker->context, const Item *, head->count);
    bool changed = false;
    for (int i = 0; i < head->count; i++) {
        parts[i] = widen(checker, loop, entry->parts[i], head->parts[i], end->parts[i]);
        changed |= parts[i] != head->parts[i];
    }
    return changed ? with_parts(checker, *head, head->count, parts) : head;
}

static void widen_head(Checker *checker, Loop *loop) {
    const Item *next = loop->iteration->parts[ITERATION_NEXT];
    Items heads = unpack_item(checker, loop->head);
    loop->widened = false;
    for (int i = 0; next->kind == ITEM_TUPLE && i < heads.count; i++) {
        loop->culprit = loop->scope.assigned.items[i]->assigned_at;
        const Item *head =
            widen(checker, loop, loop->entry->parts[i], heads.items[i], next->parts[i]);
        loop->widened |= head != heads.items[i];
        heads.items[i] = head;
    }
    loop->head = tuple_item(checker, heads.count, heads.items);
}

static const Item *argument_leaf(Checker *checker, const Item *leaf, void *op) {
    if (leaf->kind != ITEM_CARRIED)
        return leaf;
    Region *region = ((Op *)op)->regions[0];
    return value_item(checker,
                      add_argument(&checker->builder, region, leaf->type.element, leaf->shape),
                      leaf->type.typing);
}

static void run_pass(Checker *checker, Loop *loop) {
    checker->builder.position = loop->node->position;
    Value *bounds[2];
    for (int i = 0; loop->range && i < 2; i++)
        bounds[i] = number_value(checker, loop->range->parts[i]);
    loop->op = loop->range ? build_op(&checker->builder, OP_FOR, 2, bounds)
                           : build_op(&checker->builder, OP_WHILE, 0, NULL);
    open_region(checker, loop->op);
    LoopEntry entry = {loop->node, NULL};
    if (loop->range)
        entry.counter = add_loop_counter(checker, loop->op, loop->range, child(loop->node, 0));
    int mark = checker->trail.count;
    restore_items(checker, loop->scope.assigned,
                  change_leaves(checker, loop->head, argument_leaf, loop->op));
    loop->iteration = run_scope(checker, loop->scope, loop->body, &entry);
    undo_assignments(checker, mark);
    close_region(checker);
    widen_head(checker, loop);
}

static void run_sketch(Checker *checker, const void *loop) {
    run_pass(checker, (Loop *)loop);
}

/* Takes the pass back unless the head has settled. */
static bool try_real_pass(Checker *checker, Loop *loop) {
    BuildMark mark = mark_build(checker);
    run_pass(checker, loop);
    if (loop->widened)
        discard_build(checker, mark);
    return !loop->widened;
}

/* Gives the loop one more carried value, for the argument that it has or is about to get. */
static const Item *carry_number(Checker *checker, Op *op, const Item *form, const Item *entry,
                                const Item *end) {
    Builder outside = checker->builder;
    checker->builder.before = op;
    Value *first = value_in_form(checker, entry, form);
    PUSH(checker->context, op->operands, first);
    Op *yield = op->regions[0]->last;
    checker->builder.region = op->regions[0];
    checker->builder.before = yield;
    Value *next = value_in_form(checker, end, form);
    PUSH(checker->context, yield->operands, next);
    checker->builder = outside;
    return value_item(checker, add_result(&checker->builder, op, form->type.element, form->shape),
                      form->type.typing);
}

/* Meets the head's forms in the order in which argument_leaf did. */
static const Item *carry(Checker *checker, Op *op, const Item *head, const Item *entry,
                         const Item *end) {
    if (head->kind == ITEM_CARRIED)
        return carry_number(checker, op, head, entry, end);
    if (head == entry || !meet_by_parts(head, entry))
        return head;
    const Item **parts = NEW_ARRAY(checker->context, const Item *, head->count);
    for (int i = 0; i < head->count; i++)
        parts[i] = carry(checker, op, head->parts[i], entry->parts[i],
                         end->kind == ITEM_ABSENT ? end : end->parts[i]);
    return with_parts(checker, *head, head->count, parts);
}

static const Item *exit_leaf(Checker *checker, const Item *leaf, void *data) {
    Op *op = data;
    if (!leaf_is_inside(leaf, op->regions[0]))
        return leaf;
    if (leaf->kind == ITEM_TENSOR)
        return &lost_item;
    add_argument(&checker->builder, op->regions[0], leaf->type.element, leaf->shape);
    return carry_number(checker, op, leaf, &absent_item, leaf);
}

static const Item *finish_loop(Checker *checker, const Loop *loop) {
    Op *yield = loop->op->regions[0]->last;
    Builder outside = checker->builder;
    checker->builder.region = yield->parent;
    checker->builder.before = yield;
    Value *go_on = number_value(checker, loop->iteration->parts[ITERATION_GO_ON]);
    PUSH(checker->context, yield->operands, go_on);
    checker->builder = outside;
    const Item *after =
        carry(checker, loop->op, loop->head, loop->entry, loop->iteration->parts[ITERATION_NEXT]);
    const Item *exits = loop->iteration->parts[ITERATION_EXIT];
    return exits->kind == ITEM_ABSENT ? after : change_leaves(checker, exits, exit_leaf, loop->op);
}

/* In a sketch any value of the right form will do for a result. */
static const Item *sketch_loop(Checker *checker, Loop *loop) {
    run_pass(checker, loop);
    const Item *exits = loop->iteration->parts[ITERATION_EXIT];
    if (exits->kind != ITEM_ABSENT)
        return exits;
    return change_leaves(checker, loop->head, argument_leaf, loop->op);
}

void check_ordered_loop(Checker *checker, const Node *node, const Item *range, bool endless,
                        Action *body) {
    Loop loop = {.node = node, .range = range, .body = body};
    loop.scope =
        (Scope){SCOPE_LOOP, .assigned = assigned_variables(checker, node), .exits_apart = endless};
    loop.entry = loop.head = current_items(checker, loop.scope.assigned);
    if (checker->sketching) {
        restore_items(checker, loop.scope.assigned, sketch_loop(checker, &loop));
        return;
    }
    do {
        for (loop.widened = true; loop.widened;)
            if (!sketch_action(checker, run_sketch, &loop))
                break;
    } while (!try_real_pass(checker, &loop));
    restore_items(checker, loop.scope.assigned, finish_loop(checker, &loop));
}
