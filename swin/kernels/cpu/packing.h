/* Packs the GEMM's operands, and converts them to bfloat16 or quantizes them to int16 on the way.
   The header of matmul.c describes the formats. Here an operand has `count` rows (rows of A, or
   columns of B) of K elements, where K is the length of one block. */
#pragma once
#include "kernels.h"

#define K_PACK(type) ((type) == FLOAT ? 1 : 2) /* elements of K in a 32-bit word */
#define KC 256                                 /* in words */
#define NC 384                                 /* so that a packed block of B fits the L2 cache */
#define QUANT_MAX 2047                         /* 2 * KC * QUANT_MAX^2 < 2^31 */
#define PACKED_LDA (KC + LANES)                /* a power of two would cause cache set conflicts */

/* Only INT16 has scales, so the other types must not read them. */
#define IF_INT16(value) (type == INT16 ? (value) : (__typeof__(value)){0})

/* These turn two vectors of floats into one vector of 16-bit values. `concat` puts all of `first`
   before all of `second`, and `interleave` pairs first[i] with second[i] in word i. */
#ifdef __AVX512BF16__
INLINE vec bf16_concat(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }

INLINE vec bf16_interleave(vec first, vec second) {
    static const int16_t order[32] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                      8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(order), (__m512i)bf16_concat(first, second));
}

INLINE vec dot_bf16(vec sum, vec x, vec y) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y); }
#else /* Python asks for BF16 only on a CPU that has it. */
#define bf16_concat(first, second) (__builtin_trap(), first)
#define bf16_interleave bf16_concat
#define dot_bf16(sum, x, y) (__builtin_trap(), sum)
#endif

INLINE ivec round_to_int(vec x) { return (ivec)INTRINSIC(cvtps_epi32)(x); }

INLINE vec int16_concat(vec first, vec second) {
    /* vpackssdw works within each 128-bit lane, and the shuffle restores the order. */
#define UNPACKED(lane, half) ((lane) % (half) / 2 * 4 + (lane) / (half) * 2 + (lane) % 2)
    vec pairs = (vec)INTRINSIC(packs_epi32)((native_ivec)round_to_int(first), (native_ivec)round_to_int(second));
    return SHUFFLE(pairs, pairs, UNPACKED, LANES / 2);
}

INLINE vec int16_interleave(vec first, vec second) {
    return (vec)(((uvec)round_to_int(first) & 0xFFFF) | (uvec)round_to_int(second) << 16);
}

/* Returns max(absmax, |x|). It compares the bits as integers, so that a NaN wins. */
INLINE vec max_abs(vec absmax, vec x) {
    return (vec)INTRINSIC(max_epi32)((native_ivec)absmax, (native_ivec)((ivec)x & 0x7FFFFFFF));
}

/* Sets each row's quantization scale to absmax / QUANT_MAX. It is not finite if a value is not. */
static __attribute__((unused)) void find_scales(Operand x, long count, long K, float *scales) {
    const vec minimum = splat(1e-30f); /* so that 1 / scale is finite */
    for (long i = 0; i < count; i += LANES) {
        vec absmax = minimum;
        if (x.col_stride == 1) {
            vec row_max[LANES], transposed[LANES];
            for (long j = 0, width = K; j < LANES; j++) {
                vec lane_max = minimum;
                if (i + j < count) FOR_EACH_VECTOR(lane_max = max_abs(lane_max, READ(x.data + (i + j) * x.row_stride));)
                row_max[j] = lane_max;
            }
            transpose_block((float *)row_max, LANES, (float *)transposed, LANES);
            UNROLL for (long j = 0; j < LANES; j++) absmax = max_abs(absmax, transposed[j]);
        }
        AT(scales + i) = absmax;
    }
    for (long k = 0; x.col_stride != 1 && k < K; k += 8)
        for (long i = 0; i < count; i += LANES) {
            vec absmax = AT(scales + i);
            UNROLL for (long j = k; j < k + 8; j++) {
                __builtin_prefetch(x.data + (j + 8) * x.col_stride + i);
                absmax = max_abs(absmax, load_masked(x.data + MIN(j, K - 1) * x.col_stride + i, count - i));
            }
            AT(scales + i) = absmax;
        }
    for (long i = 0; i < count; i += LANES) AT(scales + i) *= 1.0f / QUANT_MAX;
}

/* Returns LANES consecutive words of one row, of which `k_left` elements remain. */
INLINE vec load_row_major(const int type, const float *from, long k_left, float inv_scale) {
    vec first = load_masked(from, k_left);
    if (type == FLOAT) return first;
    vec second = load_masked(from + LANES, k_left - LANES);
    return type == BF16 ? bf16_concat(first, second) : int16_concat(first * inv_scale, second * inv_scale);
}

/* Returns one word for each of LANES consecutive rows, of which `count` exist. */
INLINE vec load_col_major(const int type, const float *from, long col_stride, long count, long k_left, vec inv_scales) {
    vec first = load_masked(from, count);
    if (type == FLOAT) return first;
    vec second = load_masked(from + col_stride, k_left > 1 ? count : 0);
    return type == BF16 ? bf16_interleave(first, second) : int16_interleave(first * inv_scales, second * inv_scales);
}

/* Packs an operand of either layout into column-major micro-panels, to[panels][kc][width].
   The rows past `count` are zeros. */
INLINE void pack_col_major(const int type, const long width, Operand x, long count, long K, long kc,
                           float *to, float *scales) {
    const long k_pack = K_PACK(type), padded = ROUND_UP(count, width);
    float inv_scales[NC];
    if (type == INT16) {
        find_scales(x, count, K, scales);
        memset(inv_scales, 0, padded * sizeof(float));
        for (long i = 0; i < count; i += LANES) AT(inv_scales + i) = 1.0f / AT(scales + i);
    }
    for (long k = 0; x.row_stride == 1 && k < K; k += k_pack)
        for (long panel = 0; panel < padded; panel += width)
            UNROLL for (long j = 0; j < width; j += LANES) {
                const long i = panel + j;
                const float *from = x.data + k * x.col_stride + i;
                for (long s = 0; type != INT16 && s < k_pack; s++) __builtin_prefetch(from + (8 + s) * x.col_stride);
                AT(to + panel * kc + k / k_pack * width + j) =
                    load_col_major(type, from, x.col_stride, count - i, K - k, IF_INT16(AT(inv_scales + i)));
            }
    for (long i = 0; x.row_stride != 1 && i < padded; i += LANES)
        for (long k = 0; k < K; k += k_pack * LANES) {
            vec block[LANES];
            UNROLL for (long j = 0; j < LANES; j++) {
                const float *from = x.data + (i + j) * x.row_stride + k;
                for (long s = 0; type != INT16 && s < k_pack; s++) __builtin_prefetch(from + LANES * (x.row_stride + s));
                block[j] = load_row_major(type, from, i + j < count ? K - k : 0, IF_INT16(inv_scales[i + j]));
            }
            transpose_block((float *)block, LANES, to + (i - i % width) * kc + k / k_pack * width + i % width, width);
        }
}

/* Packs a row-major A into to[padded][PACKED_LDA]. The rows past `count` repeat the last one. */
INLINE void pack_row_major(const int type, Operand x, long count, long padded, long K, float *to, float *scales) {
    const long k_pack = K_PACK(type), k_full = K - K % (k_pack * LANES);
    if (type == INT16) find_scales(x, count, K, scales);
    for (long i = 0; i < padded; i++, to += PACKED_LDA) {
        const long row = MIN(i, count - 1);
        const float *from = x.data + row * x.row_stride, inv_scale = IF_INT16(1.0f / scales[row]);
        for (long k = 0; k < k_full; k += k_pack * LANES)
            AT(to + k / k_pack) = load_row_major(type, from + k, k_pack * LANES, inv_scale);
        if (k_full < K) AT(to + k_full / k_pack) = load_row_major(type, from + k_full, K - k_full, inv_scale);
    }
}
