/* Eight floats at a time, in the vector extension that GCC and Clang share. */
#pragma once
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define LANES 8
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))
#define UNROLL _Pragma("GCC unroll 16")

typedef float vec __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(32), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(32), aligned(4), may_alias));

#define AT(pointer) (*(vec *)(pointer))

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

INLINE vec splat(float x) { return (vec){x, x, x, x, x, x, x, x}; }

INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

/* The sum of the lanes, in every lane. */
INLINE vec lane_sum(vec v) {
    v += SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3);
    v += SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5);
    return v + SHUFFLE(v, v, 1, 0, 3, 2, 5, 4, 7, 6);
}

INLINE vec lane_max(vec v) {
    v = larger(v, SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3));
    v = larger(v, SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5));
    return larger(v, SHUFFLE(v, v, 1, 0, 3, 2, 5, 4, 7, 6));
}

/* e^x for x <= 0, within 3e-7 relative; NaN stays NaN. Below e^-50 the result is 0, because
   denormal numbers would slow every product that follows. */
INLINE vec exp_negative(vec x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves an integer in the low bits */
    vec shifted = x * 1.44269504f + rounder;
    vec n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts */
    vec p = r * (1.0f / 720) + 1.0f / 120;
    p = p * r + 1.0f / 24;
    p = p * r + 1.0f / 6;
    p = p * r + 0.5f;
    p = p * r + 1.0f;
    p = p * r + 1.0f;
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return (vec)((ivec)(p * power) & ~(x < -50.0f));
}

/* An 8 x 8 block; the strides count floats. */
INLINE void transpose_block(const float *from, long from_stride, float *to, long to_stride) {
    vec r[8], t[8];
    UNROLL for (int i = 0; i < 8; i++) r[i] = AT(from + i * from_stride);
    UNROLL for (int i = 0; i < 8; i += 2) {
        t[i] = SHUFFLE(r[i], r[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        t[i + 1] = SHUFFLE(r[i], r[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        int low = i / 2 * 4 + i % 2;
        r[2 * i] = SHUFFLE(t[low], t[low + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        r[2 * i + 1] = SHUFFLE(t[low], t[low + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        AT(to + i * to_stride) = SHUFFLE(r[i], r[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        AT(to + (i + 4) * to_stride) = SHUFFLE(r[i], r[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

/* The first `count` floats at `from`, then zeros. */
INLINE vec load_some(const float *from, long count) {
    if (count >= LANES) return AT(from);
    float some[LANES] = {0};
    memcpy(some, from, count * sizeof(float));
    return AT(some);
}

INLINE void store_some(float *to, long count, vec v) {
    if (count >= LANES) {
        AT(to) = v;
    } else {
        float all[LANES];
        AT(all) = v;
        memcpy(to, all, count * sizeof(float));
    }
}

/* Runs the body on each vector of a row of `width` floats,
   with `count` of its lanes in use. The body is written twice
   so that the compiler knows the count of the whole vectors. */
#define FOR_EACH_VECTOR(...) {                                                     \
    long c = 0;                                                                    \
    for (; c + LANES <= width; c += LANES) { const long count = LANES; __VA_ARGS__ } \
    if (c < width) { const long count = width - c; __VA_ARGS__ }                   \
}
#define READ(pointer) load_some((pointer) + c, count)
#define WRITE(pointer, value) store_some((pointer) + c, count, value)

/* Scratch space on a cache line's boundary, or NULL. */
INLINE float *scratch(long floats) { return aligned_alloc(64, ROUND_UP(floats * 4, 64)); }
