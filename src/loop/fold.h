/* The algebra that the writer applies to a pure node before it makes one. */
#ifndef TILEC_LOOP_FOLD_H
#define TILEC_LOOP_FOLD_H

#include "loop/write.h"

/* A simpler node with the same value, or NULL. */
Node *fold_node(Writer *writer, const Node *pattern);

/* put_node without that step, for fold_node itself. */
Node *put_unfolded(Writer *writer, Node pattern);

#endif
