/* Growing arrays in a context's memory. A zeroed list is empty. */
#ifndef TILEC_BASE_LIST_H
#define TILEC_BASE_LIST_H

#include "base/context.h"

#define LIST(Type)                                                                                 \
    struct {                                                                                       \
        Type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        int count, capacity;                                                                       \
    }

/* `list` is evaluated several times, and computing `item` must not change it. */
#define PUSH(context, list, item)                                                                  \
    ((list).items = list_reserve(context, (list).items, (list).count, &(list).capacity,            \
                                 sizeof *(list).items),                                            \
     (list).items[(list).count] = (item), (void)(list).count++)

void *list_reserve(Context *context, void *items, int count, int *capacity, size_t size);

#endif
