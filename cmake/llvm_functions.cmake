# tilec_list_llvm_functions(TARGET SOURCE...): writes the two lists that src/emit/llvm/api.h
# includes, of the functions of LLVM that the sources name.
if(CMAKE_SCRIPT_MODE_FILE)
  foreach(source IN LISTS SOURCES)
    file(READ "${source}" text)
    string(REGEX MATCHALL "LLVMBuild[A-Z][A-Za-z0-9]*|LLVM[A-Z][A-Za-z0-9]*\\(" found "${text}")
    list(APPEND names ${found})
  endforeach()
  list(TRANSFORM names REPLACE "\\(" "")
  list(REMOVE_DUPLICATES names)
  foreach(name IN LISTS names)
    string(APPEND functions "LLVM_FUNCTION(${name})\n")
    string(APPEND macros "#define ${name} (llvm_api.${name})\n")
  endforeach()
  file(WRITE "${FOLDER}/llvm_functions.inc" "${functions}")
  file(WRITE "${FOLDER}/llvm_macros.inc" "${macros}")
  return()
endif()

function(tilec_list_llvm_functions target)
  set(folder "${PROJECT_BINARY_DIR}/generated")
  set(outputs "${folder}/llvm_functions.inc" "${folder}/llvm_macros.inc")
  add_custom_command(OUTPUT ${outputs} DEPENDS ${ARGN} VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-DSOURCES=${ARGN}" "-DFOLDER=${folder}"
            -P "${CMAKE_CURRENT_FUNCTION_LIST_FILE}")
  target_sources(${target} PRIVATE ${outputs})
endfunction()
