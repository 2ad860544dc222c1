cmake_minimum_required(VERSION 3.18)
project(core_cpu LANGUAGES CXX)

option(CORE_CPU_EMULATE "For tests: build the x86 kernels on SIMDe, to run on any processor" OFF)
set(CORE_CPU_SANITIZE "" CACHE STRING "For tests: the value of -fsanitize")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

# The compiler must not fuse or reorder arithmetic: a row gets the same bits from every tile shape
# only because each spells out the same operations.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
if(CORE_CPU_SANITIZE)
  add_compile_options(-fsanitize=${CORE_CPU_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${CORE_CPU_SANITIZE})
endif()

# pip builds each time in a new folder. Through a link in that folder, the sources have the same
# relative paths in every build, so ccache gets hits. CCACHE_DISABLE=1 turns it off.
set(csrc ${CMAKE_CURRENT_SOURCE_DIR}/csrc)
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  file(CREATE_LINK ${csrc} ${CMAKE_CURRENT_BINARY_DIR}/linked SYMBOLIC)
  set(csrc ${CMAKE_CURRENT_BINARY_DIR}/linked)
  set(CMAKE_CXX_COMPILER_LAUNCHER
    ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${CMAKE_CURRENT_BINARY_DIR} ${CCACHE})
endif()
include_directories(${csrc})

set(sources adapters api arena attention dispatch encoder engine experts head_linear instructions
  linear links lora noise packed pool profile program recurrent routing rows sampler screen step)
list(TRANSFORM sources REPLACE ".+" "${csrc}/\\0.cpp")
add_library(core_cpu SHARED ${sources})
target_link_libraries(core_cpu PRIVATE Threads::Threads)
set_target_properties(core_cpu PROPERTIES SUFFIX .so)

# The float kernels are one translation unit, and the integer kernels another. Each is compiled once
# for each instruction set, into a namespace of that name.
function(add_kernels source isa)
  string(TOUPPER ${isa} upper)
  string(MAKE_C_IDENTIFIER ${source}_${isa} target)
  add_library(${target} OBJECT ${csrc}/${source}/table.cpp)
  target_compile_definitions(${target} PRIVATE ISA=${isa} ISA_${upper})
  if(CORE_CPU_EMULATE AND ARGN)
    target_compile_options(${target} PRIVATE -DEMULATE -O1)
  else()
    target_compile_options(${target} PRIVATE ${ARGN})
  endif()
  target_link_libraries(core_cpu PRIVATE ${target})
endfunction()

add_kernels(kernels portable)
add_kernels(kernels/integer portable)
if(CORE_CPU_EMULATE OR CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(kernels avx2 ${avx2})
  add_kernels(kernels avx512 ${avx512})
  add_kernels(kernels avx512_bf16 ${avx512} -mavx512bf16)
  add_kernels(kernels/integer avx2 ${avx2})
  add_kernels(kernels/integer avx512_vnni ${avx512} -mavx512vnni)
  add_kernels(kernels/amx amx ${avx512} -mavx512bf16 -mavx512vnni)
  set_property(SOURCE ${csrc}/dispatch.cpp
    PROPERTY COMPILE_DEFINITIONS X86_KERNELS $<$<BOOL:${CORE_CPU_EMULATE}>:EMULATE>)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(kernels/integer neon_dot -march=armv8.2-a+dotprod)
  add_kernels(kernels neon_i8mm -march=armv8.2-a+dotprod+i8mm+bf16)
  add_kernels(kernels/integer neon_i8mm -march=armv8.2-a+dotprod+i8mm+bf16)
  set_property(SOURCE ${csrc}/dispatch.cpp PROPERTY COMPILE_DEFINITIONS ARM_KERNELS)
endif()

install(TARGETS core_cpu LIBRARY DESTINATION core_plugin_cpu)
