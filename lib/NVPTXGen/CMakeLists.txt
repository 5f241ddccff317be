add_weft_library(USES KernelIR LLVM NVPTX asmparser bitreader linker scalaropts)

# The math library is Library.ll and these functions of libclc, as bitcode in a
# C++ initialiser.
find_file(WEFT_LIBCLC nvptx64--.bc PATHS /usr/lib/clc /usr/lib64/clc /usr/share/clc
          REQUIRED)
set(kept weft_fmod_f32 weft_fmod_f64 weft_power_i64 weft_far_sine)
foreach(name acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1
        lgamma log log10 log1p log2 sin sinh tan tanh)
  string(LENGTH ${name} length)
  list(APPEND kept _Z${length}${name}f _Z${length}${name}d)
endforeach()
foreach(name atan2 hypot pow)
  string(LENGTH ${name} length)
  list(APPEND kept _Z${length}${name}ff _Z${length}${name}dd)
endforeach()
list(JOIN kept , kept)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Library.ll
             ${WEFT_LIBCLC})
# The tables move to global memory, as constant memory serves a warp one address
# at a time.
execute_process(
  COMMAND ${LLVM_TOOLS_BINARY_DIR}/llvm-link ${WEFT_LIBCLC} Library.ll
  COMMAND ${LLVM_TOOLS_BINARY_DIR}/opt -passes=internalize,globaldce,strip
          -internalize-public-api-list=${kept} -strip-named-metadata -S
  COMMAND sed "s/addrspace(4)/addrspace(1)/g"
  COMMAND ${LLVM_TOOLS_BINARY_DIR}/llvm-as
          -o ${CMAKE_CURRENT_BINARY_DIR}/Library.bc
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  COMMAND_ERROR_IS_FATAL ANY)
file(READ ${CMAKE_CURRENT_BINARY_DIR}/Library.bc bytes HEX)
string(REGEX REPLACE ".." "0x\\0," bytes ${bytes})
file(CONFIGURE OUTPUT Library.inc CONTENT "${bytes}")
target_include_directories(WeftNVPTXGen PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
