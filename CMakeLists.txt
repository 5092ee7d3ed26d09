# Builds the extension vispipe.base._native from every source in native/.
cmake_minimum_required(VERSION 3.24...4.1)
project(vispipe LANGUAGES CXX)

set(VISPIPE_OUTPUT "${PROJECT_SOURCE_DIR}/vispipe/base" CACHE PATH "Where an in-place build goes")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*/*.cpp)
# It reads untrusted bytes, so it keeps the stack protector that nanobind would remove.
nanobind_add_module(_native NOMINSIZE PROTECT_STACK NB_SUPPRESS_WARNINGS ${sources})
target_compile_features(_native PRIVATE cxx_std_17)
target_include_directories(_native PRIVATE native kernels)
find_package(Threads REQUIRED)
target_link_libraries(_native PRIVATE Threads::Threads)

# A fused multiply-add rounds once where the references round twice.
if(MSVC)
  target_compile_options(_native PRIVATE /W3 /fp:strict)
else()
  target_compile_options(_native PRIVATE -Wall -Wextra -fno-fast-math -ffp-contract=off)
  target_compile_options(_native PRIVATE -Wno-unknown-pragmas) # the kernels' own, in shared code
  # This changes no value, but lets GCC vectorise loops that round down or compare floats.
  set_source_files_properties(native/cpu/warp.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
endif()

# Parsing the same headers for each file would be a quarter of the build.
get_target_property(libraries _native LINK_LIBRARIES)
list(FILTER libraries INCLUDE REGEX "^nanobind-static")
set_target_properties(${libraries} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER) # ccache keeps nothing that uses a precompiled header
  set(common_headers
    <algorithm> <array> <atomic> <cmath> <functional> <memory> <stdexcept> <string> <vector>)
endif()
target_precompile_headers(_native PRIVATE ${common_headers})
set_source_files_properties(native/cpu/warp.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

# Adds a target for the tests, which makes NAME/_native.so. In the sources that match the pattern,
# it stops at any bad memory access or undefined behaviour. The other objects are those of _native.
function(add_sanitized name pattern)
  set(checked ${sources})
  list(FILTER checked INCLUDE REGEX "${pattern}")
  add_library(${name} MODULE EXCLUDE_FROM_ALL ${checked})
  set(checks -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_features(${name} PRIVATE cxx_std_17)
  target_include_directories(${name} PRIVATE native kernels)
  target_precompile_headers(${name} PRIVATE ${common_headers})
  target_compile_options(${name} PRIVATE
    ${checks} -O1 -g1 -UNDEBUG -D_GLIBCXX_ASSERTIONS -ffp-contract=off -w)
  target_link_options(${name} PRIVATE ${checks})
  target_link_libraries(${name} PRIVATE
    "$<FILTER:$<TARGET_OBJECTS:_native>,EXCLUDE,${pattern}|cmake_pch>"
    ${libraries} Python::Module Threads::Threads)
  add_dependencies(${name} _native)
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden
    PREFIX "" OUTPUT_NAME _native LIBRARY_OUTPUT_DIRECTORY ${name})
endfunction()
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_sanitized(sanitized_parsers "native/(formats/|codecs/|vp8/|samples/tiff|cuda/(jpeg|png|webp))")
  add_sanitized(sanitized_all "native/")
endif()

if(SKBUILD_STATE STREQUAL "wheel")
  install(TARGETS _native LIBRARY DESTINATION vispipe/base)
else()
  # The empty expression keeps Visual Studio from adding a folder for the configuration.
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${VISPIPE_OUTPUT}$<0:>")
endif()
if(SKBUILD_STATE STREQUAL "editable")
  # An import hook would outrank PYTHONPATH, and so tie every checkout to the installed one.
  file(WRITE "${PROJECT_BINARY_DIR}/vispipe.pth" "${PROJECT_SOURCE_DIR}\n")
  install(FILES "${PROJECT_BINARY_DIR}/vispipe.pth" DESTINATION .)
endif()
