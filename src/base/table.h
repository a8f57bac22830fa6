/* A hash table from byte strings to pointers, in a context's memory. A zeroed table is empty.
 * It cannot be iterated, so keys that hold addresses never make output depend on them. */
#ifndef TILEC_BASE_TABLE_H
#define TILEC_BASE_TABLE_H

#include "base/context.h"

typedef struct {
    struct TableEntry *entries;
    size_t count, capacity;
} Table;

/* Not for cache keys or evidence: those take SHA-256. */
uint64_t hash_bytes(const void *bytes, size_t length);

/* NULL if absent. */
void *table_get(const Table *table, const void *key, size_t length);
/* Copies the key, and replaces an earlier value. */
void table_put(Context *context, Table *table, const void *key, size_t length, void *value);

#endif
