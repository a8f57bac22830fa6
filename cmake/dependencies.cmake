# Finds the libraries and gathers them in tilec_dependencies. Packages unpacked in .deps come first.
list(PREPEND CMAKE_PREFIX_PATH "${PROJECT_SOURCE_DIR}/.deps/usr")

set(TILEC_LLVM 22 21 20 19 18 17 CACHE STRING "The LLVM versions to look for, in order")
foreach(version IN LISTS TILEC_LLVM)
  find_path(LLVM_C_INCLUDE llvm-c/LLJIT.h NO_CACHE NO_DEFAULT_PATH
            PATHS ${CMAKE_PREFIX_PATH} /usr /usr/local
            PATH_SUFFIXES lib/llvm-${version}/include include/llvm-c-${version})
  find_library(LLVM_LIBRARY NAMES LLVM-${version} libLLVM-${version}.so.1 libLLVM.so.${version}.1
               NO_CACHE PATH_SUFFIXES llvm-${version}/lib)
  if(LLVM_C_INCLUDE AND LLVM_LIBRARY)
    set(llvm_major ${version})
    break()
  endif()
  unset(LLVM_C_INCLUDE)
  unset(LLVM_LIBRARY)
endforeach()
if(NOT LLVM_LIBRARY)
  message(FATAL_ERROR "No LLVM of these versions: ${TILEC_LLVM}. `make` installs one.")
endif()

# It is loaded at run time, not linked: see src/emit/llvm/api.h.
get_filename_component(llvm_path "${LLVM_LIBRARY}" REALPATH)
get_filename_component(llvm_folder "${llvm_path}" DIRECTORY)
get_filename_component(llvm_file "${llvm_path}" NAME)
set_source_files_properties(src/emit/llvm/api.c PROPERTIES
  COMPILE_DEFINITIONS "LLVM_FOLDER=\"${llvm_folder}\";LLVM_FILE=\"${llvm_file}\"")

find_package(Threads REQUIRED)
find_path(DLPACK_INCLUDE dlpack/dlpack.h REQUIRED)
find_path(JANSSON_INCLUDE jansson.h REQUIRED)
find_library(JANSSON_LIBRARY jansson REQUIRED)
find_path(NETTLE_INCLUDE nettle/sha2.h REQUIRED)
find_library(NETTLE_LIBRARY nettle REQUIRED)

add_library(tilec_dependencies INTERFACE)
target_include_directories(tilec_dependencies SYSTEM INTERFACE
  ${LLVM_C_INCLUDE} ${DLPACK_INCLUDE} ${JANSSON_INCLUDE} ${NETTLE_INCLUDE})
target_link_libraries(tilec_dependencies INTERFACE
  ${JANSSON_LIBRARY} ${NETTLE_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} m)
