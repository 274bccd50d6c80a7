# cmake -S . -B build -Dascendcl_DIR="$(cancho-gpu ascend cmake)" && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(ascend LANGUAGES C)

find_package(ascendcl CONFIG REQUIRED)

add_executable(add add.c)
target_link_libraries(add PRIVATE ascendcl::ascendcl)
