# tilec_embed(TARGET FILE...): for each file, `#include "NAME.inc"` gives its bytes as a list of
# numbers, each followed by a comma.
if(CMAKE_SCRIPT_MODE_FILE)
  file(READ "${INPUT}" bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  file(WRITE "${OUTPUT}" "${bytes}\n")
  return()
endif()

function(tilec_embed target)
  foreach(input IN LISTS ARGN)
    get_filename_component(name "${input}" NAME)
    set(output "${PROJECT_BINARY_DIR}/generated/${name}.inc")
    add_custom_command(OUTPUT "${output}" DEPENDS "${input}" VERBATIM
      COMMAND "${CMAKE_COMMAND}" "-DINPUT=${input}" "-DOUTPUT=${output}"
              -P "${CMAKE_CURRENT_FUNCTION_LIST_FILE}")
    target_sources(${target} PRIVATE "${output}")
  endforeach()
endfunction()
