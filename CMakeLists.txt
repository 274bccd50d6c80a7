cmake_minimum_required(VERSION 3.18)
project(cancho_gpu LANGUAGES CXX)

option(CANCHO_WERROR "Treat compiler warnings as errors" OFF)

if(NOT DEFINED SKBUILD_SCRIPTS_DIR)
  set(SKBUILD_SCRIPTS_DIR bin)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

set(warnings -Wall -Wextra -Wpedantic -Wshadow -Wconversion $<$<BOOL:${CANCHO_WERROR}>:-Werror>)

# Everything but the bindings, with no Python in it.
file(GLOB runtime_sources CONFIGURE_DEPENDS csrc/core/*.cpp csrc/cpu/*.cpp csrc/cuda/*.cpp
     csrc/hip/*.cpp csrc/metal/*.cpp)
add_library(cancho_runtime STATIC ${runtime_sources})
target_include_directories(cancho_runtime PUBLIC csrc)
target_compile_options(cancho_runtime PRIVATE ${warnings})
target_link_libraries(cancho_runtime PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
if(APPLE)
  enable_language(OBJCXX)
  target_sources(cancho_runtime PRIVATE csrc/metal/api.mm)
  set_source_files_properties(csrc/metal/api.mm PROPERTIES COMPILE_OPTIONS "-fobjc-arc;-std=c++20")
  # Without CoreGraphics, a command-line program is given no default device.
  target_link_libraries(cancho_runtime PUBLIC "-framework Metal" "-framework Foundation"
                                              "-framework CoreGraphics")
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${binding_sources}
                    csrc/bench/cpu_probes.cpp)
target_compile_options(_native PRIVATE ${warnings})
target_link_libraries(_native PRIVATE cancho_runtime Python::NumPy)
# Only NumPy's inline accessors are used, as of 2.0, so one build works with every NumPy 2.
target_compile_definitions(_native PRIVATE NPY_TARGET_VERSION=NPY_2_0_API_VERSION
                                           NPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION)
install(TARGETS _native LIBRARY DESTINATION cancho_gpu)

# Bundles, the C API and `cancho-bench` are each compiled as one unit, which keeps the build short.
file(GLOB bundle_sources CONFIGURE_DEPENDS csrc/bundle/*.cpp)
add_library(cancho_bundle STATIC ${bundle_sources})
target_link_libraries(cancho_bundle PUBLIC cancho_runtime)

add_library(cancho SHARED csrc/api/cancho.cpp)
target_link_libraries(cancho PRIVATE cancho_bundle)
install(TARGETS cancho EXPORT cancho LIBRARY DESTINATION cancho_gpu/lib
        INCLUDES DESTINATION cancho_gpu/include)
install(FILES csrc/api/cancho.h DESTINATION cancho_gpu/include)
install(EXPORT cancho FILE canchoConfig.cmake NAMESPACE cancho::
        DESTINATION cancho_gpu/lib/cmake/cancho)

file(GLOB bench_sources CONFIGURE_DEPENDS csrc/bench/*.cpp)
add_executable(cancho-bench ${bench_sources})
target_link_libraries(cancho-bench PRIVATE cancho_bundle)
install(TARGETS cancho-bench RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})

foreach(target cancho_bundle cancho cancho-bench)
  target_compile_options(${target} PRIVATE ${warnings})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endforeach()

add_subdirectory(csrc/ascend)

# `cancho-gpu explain` prints from the rule reference.
install(FILES docs/rules.md DESTINATION cancho_gpu/cli)
