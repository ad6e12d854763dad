/* Lays a product's operands out for its tiles. They may be rounded on the way, two steps of the
   depth to a word:
   - BF16 sums in float32.
   - INT16 scales each row of a and each column of b, within one block of the depth, to whole
     numbers up to LARGEST. The block's sum is exact in 32 bits. */
#pragma once
#include "kernels.h"

#define STEPS(type) ((type) == FLOAT ? 1 : 2) /* of the depth, in a word */
#define BLOCK_WORDS 256                       /* of the depth */
#define LARGEST 2047                          /* 2 * BLOCK_WORDS * LARGEST^2 < 2^31 */
#define BLOCK_COLUMNS 384                     /* of b, so that a packed block fits the L2 cache */
#define ROW_STRIDE (BLOCK_WORDS + LANES)      /* a power of two would crowd one set of the cache */

/* The other types have no scales to read. */
#define FACTOR(value) (type == INT16 ? (value) : (__typeof__(value)){0})

#ifdef __AVX512BF16__
INLINE vec rounded_along(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }

INLINE vec rounded_across(vec first, vec second) {
    static const int16_t turns[32] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                      8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(turns), (__m512i)rounded_along(first, second));
}

INLINE vec add_rounded(vec sum, vec x, vec y) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y); }
#else /* BF16 is never asked for */
#define rounded_along(first, second) (__builtin_trap(), first)
#define rounded_across rounded_along
#define add_rounded(sum, x, y) (__builtin_trap(), sum)
#endif

INLINE ivec whole(vec x) { return (ivec)WIDE(cvtps_epi32)(x); }

INLINE vec whole_along(vec first, vec second) {
    /* Packing works within each 128 bits. */
#define UNPACKED(lane, half) ((lane) % (half) / 2 * 4 + (lane) / (half) * 2 + (lane) % 2)
    vec words = (vec)WIDE(packs_epi32)((integers)whole(first), (integers)whole(second));
    return SHUFFLE(words, words, UNPACKED, LANES / 2);
}

INLINE vec whole_across(vec first, vec second) {
    return (vec)(((uvec)whole(first) & 0xFFFF) | (uvec)whole(second) << 16);
}

/* Compared as integers, so that NaN is the largest. */
INLINE vec larger_size(vec size, vec x) {
    return (vec)WIDE(max_epi32)((integers)size, (integers)((ivec)x & 0x7FFFFFFF));
}

/* What one unit of INT16 stands for in each of `count` rows. It is not finite if a value is not. */
static __attribute__((unused)) void find_scales(Operand x, long count, long depth, float *scales) {
    const vec least = splat(1e-30f); /* so that its inverse is finite */
    for (long i = 0; i < count; i += LANES) {
        vec size = least;
        if (x.along == 1) {
            vec sizes[LANES], turned[LANES];
            for (long j = 0, width = depth; j < LANES; j++) {
                vec own = least;
                if (i + j < count) FOR_EACH_VECTOR(own = larger_size(own, READ(x.data + (i + j) * x.across));)
                sizes[j] = own;
            }
            transpose_block((float *)sizes, LANES, (float *)turned, LANES);
            UNROLL for (long j = 0; j < LANES; j++) size = larger_size(size, turned[j]);
        }
        AT(scales + i) = size;
    }
    for (long k = 0; x.along != 1 && k < depth; k += 8)
        for (long i = 0; i < count; i += LANES) {
            vec size = AT(scales + i);
            UNROLL for (long j = k; j < k + 8; j++) {
                __builtin_prefetch(x.data + (j + 8) * x.along + i);
                size = larger_size(size, load_some(x.data + MIN(j, depth - 1) * x.along + i, count - i));
            }
            AT(scales + i) = size;
        }
    for (long i = 0; i < count; i += LANES) AT(scales + i) *= 1.0f / LARGEST;
}

/* A vector of words that follow one another in the depth, of which `left` steps remain. */
INLINE vec words_along(const int type, const float *from, long left, float factor) {
    vec first = load_some(from, left);
    if (type == FLOAT) return first;
    vec second = load_some(from + LANES, left - LANES);
    return type == BF16 ? rounded_along(first, second) : whole_along(first * factor, second * factor);
}

/* One word of the depth for each of `count` neighbours. */
INLINE vec words_across(const int type, const float *from, long along, long count, long left, vec factors) {
    vec first = load_some(from, count);
    if (type == FLOAT) return first;
    vec second = load_some(from + along, left > 1 ? count : 0);
    return type == BF16 ? rounded_across(first, second) : whole_across(first * factors, second * factors);
}

/* to[panel][words][width], padded with zeros. */
INLINE void pack_across(const int type, const long width, Operand x, long count, long depth, long words,
                        float *to, float *scales) {
    const long steps = STEPS(type), padded = ROUND_UP(count, width);
    float factors[BLOCK_COLUMNS];
    if (type == INT16) {
        find_scales(x, count, depth, scales);
        memset(factors, 0, padded * sizeof(float));
        for (long i = 0; i < count; i += LANES) AT(factors + i) = 1.0f / AT(scales + i);
    }
    for (long k = 0; x.across == 1 && k < depth; k += steps)
        for (long panel = 0; panel < padded; panel += width)
            UNROLL for (long j = 0; j < width; j += LANES) {
                const long i = panel + j;
                const float *from = x.data + k * x.along + i;
                for (long s = 0; type != INT16 && s < steps; s++) __builtin_prefetch(from + (8 + s) * x.along);
                AT(to + panel * words + k / steps * width + j) =
                    words_across(type, from, x.along, count - i, depth - k, FACTOR(AT(factors + i)));
            }
    for (long i = 0; x.across != 1 && i < padded; i += LANES)
        for (long k = 0; k < depth; k += steps * LANES) {
            vec block[LANES];
            UNROLL for (long j = 0; j < LANES; j++) {
                const float *from = x.data + (i + j) * x.across + k;
                for (long s = 0; type != INT16 && s < steps; s++) __builtin_prefetch(from + LANES * (x.across + s));
                block[j] = words_along(type, from, i + j < count ? depth - k : 0, FACTOR(factors[i + j]));
            }
            transpose_block((float *)block, LANES, to + (i - i % width) * words + k / steps * width + i % width, width);
        }
}

/* to[padded][ROW_STRIDE] */
INLINE void pack_along(const int type, Operand x, long count, long padded, long depth, float *to, float *scales) {
    const long steps = STEPS(type), whole = depth - depth % (steps * LANES);
    if (type == INT16) find_scales(x, count, depth, scales);
    for (long i = 0; i < padded; i++, to += ROW_STRIDE) {
        const long row = MIN(i, count - 1);
        const float *from = x.data + row * x.across, factor = FACTOR(1.0f / scales[row]);
        for (long k = 0; k < whole; k += steps * LANES)
            AT(to + k / steps) = words_along(type, from + k, steps * LANES, factor);
        if (whole < depth) AT(to + whole / steps) = words_along(type, from + whole, depth - whole, factor);
    }
}
