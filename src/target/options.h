/* The user's options that steer the schedule and the plan. compile/options.c names them, parses
 * them and has their defaults. */
#ifndef TILEC_TARGET_OPTIONS_H
#define TILEC_TARGET_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

enum { OPTION_AUTO = -1, MOST_CLUSTER_GROUPS = 8 };

typedef enum { FULL_TILE_AUTO, FULL_TILE_ON, FULL_TILE_OFF } FullTile;

typedef struct {
    const char *name; /* a loop variable */
    int64_t size;
} TileSize;

typedef struct {
    bool precise;
    const TileSize *tiles;
    int tile_count;
    int64_t mma_cap;   /* OPTION_AUTO, or 0 for no cap */
    int64_t mma_group; /* or OPTION_AUTO */
    FullTile full_tile;
    int64_t register_tile;
    int64_t unroll_budget; /* INT64_MAX for `none` */
    int64_t workspace_limit;
    int64_t warps, stages, split, cluster; /* or OPTION_AUTO */
    bool reference_grid;
} PlanOptions;

#endif
