#include "kernels.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>

void check_outcome(tilec_status got, tilec_status wanted, const char *words, int line) {
    if (got != wanted || !strstr(tilec_error(), words))
        fail_msg("line %d: status %d, not %d with '%s': %s", line, got, wanted, words,
                 got ? tilec_error() : "");
}

tilec_kernel *select_observed(const char *source, const tilec_observer *observer,
                              const char *const *options) {
    tilec_option list[8];
    int count = 0;
    for (; options && *options && count < COUNT_OF(list); options += 2)
        list[count++] = (tilec_option){options[0], options[1]};
    tilec_module *module;
    tilec_kernel *kernel;
    assert_ok(tilec_load("test.tile", source, strlen(source), observer, &module));
    assert_ok(tilec_select(module, NULL, list, count, &kernel));
    tilec_free_module(module);
    return kernel;
}

int use_new_cache(void **state) {
    char *folder = *state = strdup("/tmp/tilec-test-XXXXXX");
    return folder && mkdtemp(folder) ? setenv("TILEC_CACHE", folder, 1) : -1;
}

static int remove_item(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

int remove_cache(void **state) {
    int result = nftw(*state, remove_item, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result | setenv("TILEC_CACHE", "off", 1);
}
