/* SIMD helpers, in the vector extension that GCC and Clang share. A `vec` is one register of LANES
   floats: 16 with AVX-512, and 8 with AVX2. */
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(n, step) (((n) + (step) - 1) / (step))
#define ROUND_UP(n, step) (CEIL_DIV(n, step) * (step))
#define UNROLL _Pragma("GCC unroll 16")

/* EACH_LANE(f, n) lists f(lane, n) for every lane, and EACH_BIT(step) runs step(bit) for every bit
   of a lane index. FIRST(count) is the mask of the first `count` lanes. */
#define EIGHT(f, n, at) f(at, n), f(at + 1, n), f(at + 2, n), f(at + 3, n), \
                        f(at + 4, n), f(at + 5, n), f(at + 6, n), f(at + 7, n)
#ifdef __AVX512F__
#define LANES 16
#define EACH_LANE(f, n) EIGHT(f, n, 0), EIGHT(f, n, 8)
#define INTRINSIC(name) _mm512_##name
#define EACH_BIT(step) step(8) step(4) step(2) step(1)
#define FIRST(count) ((count) <= 0 ? 0 : (1 << (count)) - 1)
#define LOAD_FIRST(from, count) _mm512_maskz_loadu_ps(FIRST(count), from)
#define STORE_FIRST(to, count, v) _mm512_mask_storeu_ps(to, FIRST(count), v)
typedef __m512i native_ivec;
#else
#define LANES 8
#define EACH_LANE(f, n) EIGHT(f, n, 0)
#define INTRINSIC(name) _mm256_##name
#define EACH_BIT(step) step(4) step(2) step(1)
#define FIRST(count) (__m256i)(lane_indices() < (int32_t)(count))
#define LOAD_FIRST(from, count) _mm256_maskload_ps(from, FIRST(count))
#define STORE_FIRST(to, count, v) _mm256_maskstore_ps(to, FIRST(count), v)
typedef __m256i native_ivec;
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define AT(pointer) (*(vec *)(pointer))

/* Lane i of the result is lane f(i, n) of the concatenation of a and b. */
#if defined(__clang__)
#define SHUFFLE(a, b, f, n) __builtin_shufflevector(a, b, EACH_LANE(f, n))
#else
#define SHUFFLE(a, b, f, n) __builtin_shuffle(a, b, (ivec){EACH_LANE(f, n)})
#endif
#define PARTNER(lane, bit) ((lane) ^ (bit))
#define LOW_HALVES(lane, bit) ((lane) & (bit) ? LANES + (lane) - (bit) : (lane))
#define HIGH_HALVES(lane, bit) ((lane) & (bit) ? LANES + (lane) : (lane) + (bit))

INLINE vec splat(float x) { return INTRINSIC(set1_ps)(x); }

INLINE ivec lane_indices(void) { return (ivec){EACH_LANE(PARTNER, 0)}; }

INLINE vec blend(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec maximum(vec a, vec b) { return INTRINSIC(max_ps)(a, b); }

/* Returns the sum of the lanes, in every lane. */
INLINE vec lane_sum(vec v) {
#define ADD_PARTNER(bit) v += SHUFFLE(v, v, PARTNER, bit);
    EACH_BIT(ADD_PARTNER)
    return v;
}

/* A long chain of dependent operations leaves most of the vector units idle. So the functions that
   have one take WAYS vectors, and do each step for all of them before the next. */
#define WAYS 4
#define EACH_WAY UNROLL for (int i = 0; i < WAYS; i++)

/* Replaces x <= 0 by e^x, within 3e-7 relative; NaN stays NaN. Below e^-50 the result is 0,
   because denormal numbers would slow every matmul that follows. */
INLINE void exp_negative(vec x[WAYS]) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves an integer in the low bits */
    const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    vec shifted[WAYS], r[WAYS], p[WAYS];
    EACH_WAY shifted[i] = x[i] * 1.44269504f + rounder;
    EACH_WAY r[i] = x[i] - (shifted[i] - rounder) * 0.693359375f; /* ln 2 is in two parts */
    EACH_WAY r[i] += (shifted[i] - rounder) * 2.12194440e-4f, p[i] = splat(1.0f / 720);
    UNROLL for (int term = 0; term < 6; term++) EACH_WAY p[i] = p[i] * r[i] + taylor[term];
    EACH_WAY p[i] *= (vec)(((uvec)shifted[i] + 127) << 23);
    EACH_WAY x[i] = (vec)((ivec)p[i] & ~(x[i] < -50.0f));
}

/* Transposes a LANES x LANES block, by swapping each bit of the row index with that of the lane index. */
INLINE void transpose_block(const float *from, long from_stride, float *to, long to_stride) {
    vec r[LANES];
    UNROLL for (int i = 0; i < LANES; i++) r[i] = AT(from + i * from_stride);
#define SWAP_BIT(bit)                                             \
    UNROLL for (int i = 0; i < LANES; i++) if (!(i & bit)) {      \
        vec low = SHUFFLE(r[i], r[i + bit], LOW_HALVES, bit);     \
        r[i + bit] = SHUFFLE(r[i], r[i + bit], HIGH_HALVES, bit); \
        r[i] = low;                                               \
    }
    EACH_BIT(SWAP_BIT)
    UNROLL for (int i = 0; i < LANES; i++) AT(to + i * to_stride) = r[i];
}

/* Loads the first `count` floats, and fills up with zeros. Memory past them is not touched. */
INLINE vec load_masked(const float *from, long count) {
    return count >= LANES ? AT(from) : (vec)LOAD_FIRST(from, count);
}

INLINE void store_masked(float *to, long count, vec v) {
    if (count >= LANES) AT(to) = v;
    else STORE_FIRST(to, count, v);
}

/* Runs the body on each `step` floats of a row of `width`. They start at column `c`, and `count` of
   them exist. The body is expanded twice, so that `count` is a constant in the main loop. */
#define FOR_EACH_STEP(step, ...) {                                                      \
    long c = 0;                                                                         \
    for (; c + (step) <= width; c += (step)) { const long count = (step); __VA_ARGS__ } \
    if (c < width) { const long count = width - c; __VA_ARGS__ }                        \
}
#define FOR_EACH_VECTOR(...) FOR_EACH_STEP(LANES, __VA_ARGS__)
#define READ(pointer) load_masked((pointer) + c, count)
#define WRITE(pointer, value) store_masked((pointer) + c, count, value)
#define READ_WAY(pointer) load_masked((pointer) + c + i * LANES, count - i * LANES)
#define WRITE_WAY(pointer, value) store_masked((pointer) + c + i * LANES, count - i * LANES, value)

/* `scratch` allocates room for `floats` after alignment, or returns NULL, and `aligned` rounds its
   result up to a cache line. `empty` in library.py says why this is not aligned_alloc. */
INLINE float *scratch(long floats) { return malloc(floats * sizeof(float) + 64); }
INLINE float *aligned(float *block) { return (float *)ROUND_UP((uintptr_t)block, 64); }
