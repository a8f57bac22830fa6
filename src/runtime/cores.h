/* How many threads the process can keep busy. */
#ifndef TILEC_RUNTIME_CORES_H
#define TILEC_RUNTIME_CORES_H

/* The least of the affinity mask, the control group's quota and MAX_THREADS; at least 1. */
int usable_cores(void);
/* The tightest CPU quota, in cores rounded up, of the control groups that `membership` lists and of
 * their parents, under the folder `root`. INT_MAX if there is none. */
int quota_cores(const char *membership, const char *root);

#endif
