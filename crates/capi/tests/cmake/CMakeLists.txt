# A user's project. EXAMPLE is the path of the manual's program.
cmake_minimum_required(VERSION 3.16)
project(user C CXX)

find_package(millstone 99 QUIET)
if(millstone_FOUND)
  message(FATAL_ERROR "a later version was accepted")
endif()
find_package(millstone 0.1 REQUIRED)

add_executable(shared "${EXAMPLE}")
target_link_libraries(shared millstone::millstone)

add_executable(static "${EXAMPLE}")
target_link_libraries(static millstone::static)

add_executable(both both.cpp)
target_link_libraries(both millstone::millstone millstone::blas)
