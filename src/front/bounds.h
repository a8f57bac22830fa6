/* The front end's limits. They bound its stack, memory and time for any input. */
#ifndef TILEC_FRONT_BOUNDS_H
#define TILEC_FRONT_BOUNDS_H

enum {
    MAX_SOURCE_BYTES = 2 << 20,
    MAX_NAME_BYTES = 255,
    MAX_NESTING = 200,      /* of brackets and blocks; of regions after inlining; of tuples */
    MAX_TREE_HEIGHT = 1000, /* a + b + c is a level for each operator */
    MAX_CHECK_DEPTH = 2000, /* the same, through helpers */
    MAX_EXTENT_DEPTH = 32,
    MAX_OPERATIONS = 200000,
    MAX_CHECK_STEPS = 5000000, /* all work, with that of loop bodies that are checked again */
};

#endif
