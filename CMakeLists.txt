cmake_minimum_required(VERSION 3.18)
project(outcrop LANGUAGES NONE)

if(NOT "${CMAKE_SYSTEM_NAME} ${CMAKE_SYSTEM_PROCESSOR}" MATCHES "^(Linux x86_64|Windows AMD64)$")
  message(FATAL_ERROR "Outcrop runs only on Linux and Windows on x86-64, "
                      "and this is ${CMAKE_SYSTEM_NAME} on ${CMAKE_SYSTEM_PROCESSOR}.")
endif()

set(CPU ${PROJECT_SOURCE_DIR}/src/outcrop/kernels/cpu)
set(FLAGS -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math -fno-strict-aliasing -Wall -Wno-psabi -Wno-parentheses
          -Wno-sign-compare -Wno-uninitialized)

# The kernels are compiled once per instruction set. The pool picks one at run time.
set(TABLES AVX512 AVX2 PORTABLE)
set(AVX2_FLAGS -mavx2 -mfma -mf16c -mbmi2 -mtune=haswell)
set(AVX_VNNI_FLAGS ${AVX2_FLAGS} -mavxvnni -mtune=alderlake)
set(AVX512_FLAGS ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni -mavx512vbmi -mavx512vbmi2
                 -mtune=icelake-server -mprefer-vector-width=512)

if(WIN32)
  include(${CPU}/windows/build.cmake)
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(FATAL_ERROR "Outcrop needs a C++ compiler to build its CPU kernels, and found none that works. "
                      "Install one, or name yours in CXX, and then install Outcrop again:\n"
                      "  Debian, Ubuntu:  sudo apt install g++\n"
                      "  Fedora, RHEL:    sudo dnf install gcc-c++\n"
                      "  Arch:            sudo pacman -S gcc\n")
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(${FLAGS} -Wno-maybe-uninitialized)
find_package(Threads REQUIRED)

add_library(outcrop_cpu MODULE ${CPU}/pool.cpp ${CPU}/disk.cpp)
target_link_libraries(outcrop_cpu PRIVATE Threads::Threads)

include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-mavxvnni HAS_AVX_VNNI)  # It came with GCC 11.
if(HAS_AVX_VNNI)
  list(APPEND TABLES AVX_VNNI)
  target_compile_definitions(outcrop_cpu PRIVATE HAS_AVX_VNNI)
endif()
foreach(TABLE ${TABLES})
  add_library(${TABLE} OBJECT ${CPU}/kernels.cpp)
  target_compile_definitions(${TABLE} PRIVATE TABLE=${TABLE})
  target_compile_options(${TABLE} PRIVATE ${${TABLE}_FLAGS})
  target_link_libraries(outcrop_cpu PRIVATE ${TABLE})
endforeach()

install(TARGETS outcrop_cpu LIBRARY DESTINATION outcrop/kernels/cpu)
