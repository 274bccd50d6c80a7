#libascendcl, libhccl, and the extension module through which they reach Python.

set(home cancho_gpu/ascend)
set(operators_header ${CMAKE_CURRENT_SOURCE_DIR}/include/aclnnop/aclnn_ops.h)

#The entry points : the header's operators again, each with the names of its parameters.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${operators_header})
file(STRINGS ${operators_header} declarations REGEX "^ACLNN_OPERATOR")
set(definitions "#include \"ascend/entry_points.h\"\n")
foreach(declaration ${declarations})
  string(REGEX MATCH "\\(([A-Za-z0-9_]+), (.*)\\)" _ "${declaration}")
  set(name ${CMAKE_MATCH_1})
  set(parameters ${CMAKE_MATCH_2})
  string(REGEX REPLACE "[^,]* ([A-Za-z0-9]+)(,|$)" "\\1\\2" arguments "${parameters}")
  string(APPEND definitions "DEFINE_OPERATOR(${name}, (${arguments}), ${parameters})\n")
endforeach()
file(CONFIGURE OUTPUT entry_points.cpp CONTENT "${definitions}")
set(entry_points ${CMAKE_CURRENT_BINARY_DIR}/entry_points.cpp)
set_source_files_properties(${entry_points} PROPERTIES COMPILE_OPTIONS -O0
                                                       SKIP_UNITY_BUILD_INCLUSION ON)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(ascendcl SHARED ${sources} ${entry_points})
target_include_directories(ascendcl PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(ascendcl PRIVATE cancho_runtime)

file(GLOB hccl_sources CONFIGURE_DEPENDS hccl/*.cpp)
add_library(hccl SHARED ${hccl_sources})
target_link_libraries(hccl PUBLIC ascendcl PRIVATE cancho_runtime)
set_target_properties(hccl PROPERTIES INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)

foreach(target ascendcl hccl)
  target_compile_options(${target} PRIVATE ${warnings})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endforeach()

nanobind_add_module(_embedding NB_STATIC NB_SUPPRESS_WARNINGS python/embedding.cpp)
target_include_directories(_embedding PRIVATE include)
target_link_libraries(_embedding PRIVATE cancho_runtime)
target_compile_options(_embedding PRIVATE ${warnings})
target_compile_definitions(
  ascendcl PRIVATE PYTHON_NAME="python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}"
                   EMBEDDING_FILE="$<TARGET_FILE_NAME:_embedding>")

install(TARGETS _embedding LIBRARY DESTINATION ${home})
install(TARGETS ascendcl hccl EXPORT ascendcl LIBRARY DESTINATION ${home}/lib
        INCLUDES DESTINATION ${home}/include)
install(DIRECTORY include DESTINATION ${home})
install(EXPORT ascendcl FILE ascendclConfig.cmake NAMESPACE ascendcl::
        DESTINATION ${home}/lib/cmake/ascendcl)
