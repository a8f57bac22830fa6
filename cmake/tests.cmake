# Each tests/unit/NAME_test.c is a cmocka program. The other C files there are shared by all.
find_path(CMOCKA_INCLUDE cmocka.h REQUIRED)
find_library(CMOCKA_LIBRARY cmocka REQUIRED)

file(GLOB unit_tests CONFIGURE_DEPENDS tests/unit/*_test.c)
file(GLOB unit_support CONFIGURE_DEPENDS tests/unit/*.c)
list(FILTER unit_support EXCLUDE REGEX "_test\\.c$")

add_library(test_support STATIC ${unit_support})
target_include_directories(test_support SYSTEM PUBLIC ${CMOCKA_INCLUDE})
target_compile_definitions(test_support PUBLIC PROJECT_FOLDER="${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC tilec_core ${CMOCKA_LIBRARY})

foreach(source IN LISTS unit_tests)
  get_filename_component(name "${source}" NAME_WE)
  add_executable(${name} "${source}")
  target_link_libraries(${name} PRIVATE test_support)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  add_test(NAME ${name} COMMAND ${name})
  # What one test needs beyond that stands beside it.
  include("${PROJECT_SOURCE_DIR}/tests/unit/${name}.cmake" OPTIONAL)
endforeach()
add_subdirectory(tests/differential)
add_subdirectory(tests/fuzz EXCLUDE_FROM_ALL)
