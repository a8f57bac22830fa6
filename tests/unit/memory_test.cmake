# The linker reroutes only what it links statically, which is tilec's own code and not LLVM's.
target_link_options(memory_test PRIVATE
  "LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc,--wrap=free")
