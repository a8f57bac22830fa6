# tests/test_differential.py runs this. It reaches the compiler through tilec.h alone.
file(GLOB sources CONFIGURE_DEPENDS *.c)
tilec_sources(base_sources base)
add_library(differential_parts OBJECT ${sources} ${base_sources}
            "${PROJECT_SOURCE_DIR}/src/types/element.c")
target_include_directories(differential_parts PRIVATE "${PROJECT_SOURCE_DIR}/src"
                                                      "${PROJECT_SOURCE_DIR}/include")
target_include_directories(differential_parts SYSTEM PRIVATE ${JANSSON_INCLUDE} ${DLPACK_INCLUDE})
target_link_libraries(differential_parts PUBLIC "${JANSSON_LIBRARY}" m)
add_executable(differential)
target_link_libraries(differential PRIVATE differential_parts tilec)

# The same, with a libtilec whose processor seems to have AMX.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_library(tilec_amx SHARED amx/emulator.c)
  target_link_libraries(tilec_amx PRIVATE -Wl,--whole-archive tilec_core -Wl,--no-whole-archive)
  target_link_options(tilec_amx PRIVATE "LINKER:--version-script=${exports}" "LINKER:--build-id"
                      "LINKER:--wrap=detect_host_cpu,--wrap=request_amx,--wrap=pthread_sigmask")
  add_executable(differential_amx)
  target_link_libraries(differential_amx PRIVATE differential_parts tilec_amx)
endif()
