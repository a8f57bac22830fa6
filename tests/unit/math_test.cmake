find_path(MPFR_INCLUDE mpfr.h REQUIRED)
find_library(MPFR_LIBRARY mpfr REQUIRED)
target_include_directories(math_test SYSTEM PRIVATE ${MPFR_INCLUDE})
target_link_libraries(math_test PRIVATE ${MPFR_LIBRARY})
