#include "base/table.h"

#include <string.h>

/* Open addressing; an entry without a key is free. */
struct TableEntry {
    uint64_t hash;
    const void *key;
    size_t length;
    void *value;
};

uint64_t hash_bytes(const void *bytes, size_t length) {
    const unsigned char *at = bytes;
    uint64_t hash = length;
    for (size_t done = 0; done < length; done += 8) {
        uint64_t word = 0;
        memcpy(&word, at + done, length - done < 8 ? length - done : 8);
        hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
        hash ^= hash >> 29;
    }
    return hash;
}

static struct TableEntry *find(const Table *table, uint64_t hash, const void *key, size_t length) {
    for (size_t i = hash;; i++) {
        struct TableEntry *entry = &table->entries[i & (table->capacity - 1)];
        if (!entry->key ||
            (entry->hash == hash && entry->length == length && !memcmp(entry->key, key, length)))
            return entry;
    }
}

void *table_get(const Table *table, const void *key, size_t length) {
    return table->count ? find(table, hash_bytes(key, length), key, length)->value : NULL;
}

static void grow(Context *context, Table *table) {
    Table grown = {.count = table->count, .capacity = table->capacity ? 2 * table->capacity : 16};
    grown.entries = NEW_ARRAY(context, struct TableEntry, grown.capacity);
    for (size_t i = 0; i < table->capacity; i++) {
        const struct TableEntry *old = &table->entries[i];
        if (old->key)
            *find(&grown, old->hash, old->key, old->length) = *old;
    }
    *table = grown;
}

void table_put(Context *context, Table *table, const void *key, size_t length, void *value) {
    if (2 * table->count >= table->capacity)
        grow(context, table);
    uint64_t hash = hash_bytes(key, length);
    struct TableEntry *entry = find(table, hash, key, length);
    if (!entry->key) {
        *entry = (struct TableEntry){hash, duplicate(context, key, length, 1), length, NULL};
        table->count++;
    }
    entry->value = value;
}
