/* What every kernel shares.
 *
 * A kernel either gives its result or gives up, by returning false. The Python path then gives the result or the
 * error. So a kernel may refuse anything, but whatever it accepts must come out as it does in Python.
 * Only module.c knows of Python.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

/* Such a function is compiled into each caller, with that caller's instructions and constants. */
#define INLINE static inline __attribute__((always_inline))

/* Before a short loop. GCC would unroll it first, and then fail to vectorise it. */
#ifdef __clang__
#define AS_VECTORS
#else
#define AS_VECTORS _Pragma("GCC unroll 1")
#endif

/* Whether the functions marked AVX2 may run. It is set once, before any kernel is called. */
extern bool use_avx2;

#ifdef __x86_64__
#include <immintrin.h>
#define HAS_AVX2 1
#define AVX2 __attribute__((target("avx2,bmi,bmi2")))
#define CHOOSE(avx2_twin, portable) (use_avx2 ? avx2_twin : portable)
#else
#define HAS_AVX2 0
#define CHOOSE(avx2_twin, portable) (portable)
#endif

INLINE uint8_t clamp_to_byte(int16_t value) {
    int16_t positive = MAX(value, 0);
    return (uint8_t)MIN(positive, 255);
}

INLINE int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

INLINE int read_be16(const uint8_t *bytes) { return bytes[0] << 8 | bytes[1]; }

INLINE uint32_t read_be32(const uint8_t *bytes) {
    return (uint32_t)read_be16(bytes) << 16 | (uint32_t)read_be16(bytes + 2);
}
