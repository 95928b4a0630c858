# cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(all_gather CXX)

find_package(HetuRuntime 0.1 REQUIRED)

add_executable(all_gather all_gather.cpp)
target_compile_features(all_gather PRIVATE cxx_std_17)
target_link_libraries(all_gather PRIVATE HetuRuntime::hetu)
