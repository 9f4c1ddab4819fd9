# Builds the DLL with the Clang of the Python package ziglang, which pip fetches for the build. That needs no Visual
# Studio, and gives the same DLL on Windows and from Linux.
#
# The commands are written out, since CMake's checks of a compiler would have Zig build all of its C++ library.

set(ZIG ${Python_EXECUTABLE} -m ziglang)
set(ZIG_TARGET -target x86_64-windows-gnu)
# The vectors that Clang takes for misaligned lie in a struct that is aligned.
set(ZIG_FLAGS -std=c++17 -g0 -fno-exceptions "-D_LIBCPP_VERBOSE_ABORT(...)=__builtin_trap()" -DNOMINMAX
              -DWIN32_LEAN_AND_MEAN ${FLAGS} -Wno-align-mismatch)
file(GLOB HEADERS ${CPU}/*.h ${CPU}/windows/*.h ${CPU}/../common/*.h)

# Any further arguments are flags.
function(add_object NAME SOURCE)
  add_custom_command(
    OUTPUT ${NAME}.obj
    COMMAND ${ZIG} c++ ${ZIG_TARGET} ${ZIG_FLAGS} ${ARGN} -c ${CPU}/${SOURCE} -o ${NAME}.obj
    DEPENDS ${CPU}/${SOURCE} ${HEADERS}
    VERBATIM)
  set(OBJECTS ${OBJECTS} ${NAME}.obj PARENT_SCOPE)
endfunction()

foreach(TABLE ${TABLES} AVX_VNNI)
  list(FILTER ${TABLE}_FLAGS EXCLUDE REGEX "^-mtune")  # Zig would use all the instructions of such a CPU.
  add_object(${TABLE} kernels.cpp -DTABLE=${TABLE} ${${TABLE}_FLAGS})
endforeach()
add_object(pool pool.cpp -DHAS_AVX_VNNI)
add_object(disk disk.cpp)
add_object(runtime windows/runtime.cpp)

# `cc` links without the C++ library, for which runtime.cpp stands in.
add_custom_command(
  OUTPUT outcrop_cpu.dll
  COMMAND ${ZIG} cc ${ZIG_TARGET} -O3 -s -shared ${OBJECTS} -o outcrop_cpu.dll
  DEPENDS ${OBJECTS}
  VERBATIM)
add_custom_target(dll ALL DEPENDS outcrop_cpu.dll)
install(FILES ${PROJECT_BINARY_DIR}/outcrop_cpu.dll DESTINATION outcrop/kernels/cpu)
