/* Packs the GEMM's operands, and converts them to bfloat16 or quantizes them to int16 on the way.
   The header of matmul.c describes the formats. Here an operand has `count` rows (rows of A, or
   columns of B) of K elements, where K is the length of one block. */
#pragma once
#include "kernels.h"

#define K_PACK(type) ((type) == FLOAT ? 1 : 2) /* elements of K in a 32-bit word */
#define KC 256                                 /* in words */
#define NC (LANES == 8 ? 768 : 384)            /* AVX-512 needs a packed block of B in the L2 cache */
#define QUANT_MAX 2047                         /* 2 * KC * QUANT_MAX^2 < 2^31 */
#define PACKED_LDA (KC + LANES)                /* with room for the next row's header */

/* A packed row has a header of two words before its first, which only INT16 uses. */
enum { SCALE_WORD = -1, OWN_PRODUCTS_WORD = -2, HEADER = 2 };

/* Without VNNI, int16 uses Winograd's inner product, which the header of matmul.c explains. */
#if defined(__AVX512VNNI__) || (defined(CPU_HAS_AVX_VNNI) && LANES == 8 && (__GNUC__ >= 11 || __clang_major__ >= 12))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif
#define USES_WINOGRAD(type) ((type) == INT16 && !HAS_VNNI && LANES == 8)

/* Only INT16 has scales, so the other types must not read them. */
#define IF_INT16(value) (type == INT16 ? (value) : (__typeof__(value)){0})

/* These turn two vectors of floats into one vector of 16-bit values. `concat` puts all of `first`
   before all of `second`, and `interleave` pairs first[i] with second[i] in word i. */
#ifdef __AVX512BF16__
#define HAS_BF16 1
INLINE vec bf16_concat(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }

INLINE vec bf16_interleave(vec first, vec second) {
    static const int16_t order[32] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                      8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(order), (__m512i)bf16_concat(first, second));
}

INLINE vec dot_bf16(vec sum, vec x, vec y) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y); }
#else /* Python asks for BF16 only on a CPU that has it. */
#define HAS_BF16 0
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

/* Multiplies the 16-bit halves of two words, and adds the two products. */
INLINE uvec dot_words(vec x, vec y) { return (uvec)INTRINSIC(madd_epi16)((native_ivec)x, (native_ivec)y); }

/* A row's quantization scale is absmax / QUANT_MAX. It is not finite if a value is not. */
#define LEAST_ABSMAX 1e-30f /* so that 1 / scale is finite */

/* Returns the scales of a row-major operand's first LANES rows, of which `count` exist. */
INLINE vec row_major_scales(const float *x, long row_stride, long count, long width) {
    vec row_max[LANES], transposed[LANES], absmax = splat(LEAST_ABSMAX);
    for (long j = 0; j < LANES; j++, x += row_stride) {
        vec lane_max = absmax;
        if (j < count) FOR_EACH_VECTOR(lane_max = max_abs(lane_max, READ(x));)
        row_max[j] = lane_max;
    }
    transpose_block((float *)row_max, LANES, (float *)transposed, LANES);
    UNROLL for (long j = 0; j < LANES; j++) absmax = max_abs(absmax, transposed[j]);
    return absmax * (1.0f / QUANT_MAX);
}

/* Sets the scales of a column-major operand's rows. Those from `count` to `padded` get the least. */
static __attribute__((unused)) void col_major_scales(Operand x, long count, long padded, long K, float *scales) {
    for (long i = 0; i < padded; i += LANES) AT(scales + i) = splat(LEAST_ABSMAX);
    for (long k = 0; k < K; k += 8)
        for (long i = 0; i < count; i += LANES) {
            vec absmax = AT(scales + i);
            UNROLL for (long j = k; j < k + 8; j++) {
                __builtin_prefetch(x.data + (j + 16) * x.col_stride + i);
                absmax = max_abs(absmax, load_masked(x.data + MIN(j, K - 1) * x.col_stride + i, count - i));
            }
            AT(scales + i) = absmax;
        }
    for (long i = 0; i < padded; i += LANES) AT(scales + i) *= 1.0f / QUANT_MAX;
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
    vec first = load_masked(from, k_left > 0 ? count : 0);
    if (type == FLOAT) return first;
    vec second = load_masked(from + col_stride, k_left > 1 ? count : 0);
    return type == BF16 ? bf16_interleave(first, second) : int16_interleave(first * inv_scales, second * inv_scales);
}

/* Returns where row i starts in column-major micro-panels, to[panels][HEADER + kc][width]. */
INLINE long panel_row(long width, long kc, unsigned long i) {
    return (i - i % width) * (HEADER + kc) + HEADER * width + i % width;
}

/* Packs a column-major operand into micro-panels, two words at a time. Rows past `count` are zeros. */
INLINE void pack_col_major(const int type, const long width, Operand x, long count, long K, long kc, float *to) {
    const long k_pack = K_PACK(type), padded = ROUND_UP(count, width);
    float scales[NC], inv_scales[NC];
    if (type == INT16) col_major_scales(x, count, padded, K, scales);
    for (long i = 0; type == INT16 && i < padded; i += LANES) {
        float *row = to + panel_row(width, kc, i);
        AT(row + SCALE_WORD * width) = AT(scales + i);
        AT(row + OWN_PRODUCTS_WORD * width) = splat(0.0f);
        AT(inv_scales + i) = 1.0f / AT(scales + i);
    }
    for (long k = 0; k < K; k += 2 * k_pack)
        for (long panel = 0; panel < padded; panel += width)
            UNROLL for (long j = 0; j < width; j += LANES) {
                const long i = panel + j;
                const float *from = x.data + k * x.col_stride + i;
                float *row = to + panel * (HEADER + kc) + panel_row(width, kc, j);
                vec words[2];
                for (long s = 0; type != INT16 && s < 2 * k_pack; s++) __builtin_prefetch(from + (8 + s) * x.col_stride);
                UNROLL for (long w = 0; w < 2; w++)
                    AT(row + (k / k_pack + w) * width) = words[w] =
                        load_col_major(type, from + w * k_pack * x.col_stride, x.col_stride, count - i,
                                       K - k - w * k_pack, IF_INT16(AT(inv_scales + i)));
                if (USES_WINOGRAD(type)) *(uvec *)(row + OWN_PRODUCTS_WORD * width) += dot_words(words[0], words[1]);
            }
}

/* Packs a row-major B into micro-panels, by transposing it. Rows past `count` are zeros. */
INLINE void pack_transposed(const int type, const long width, Operand x, long count, long K, long kc, float *to) {
    const long k_pack = K_PACK(type);
    for (long i = 0; i < ROUND_UP(count, width); i += LANES) {
        const float *rows = x.data + i * x.row_stride;
        float *row = to + panel_row(width, kc, i);
        const vec scales = IF_INT16(row_major_scales(rows, x.row_stride, count - i, K)), inv_scales = 1.0f / scales;
        uvec own_products = {0};
        for (long k = 0; k < K; k += k_pack * LANES) {
            vec block[LANES];
            UNROLL for (long j = 0; j < LANES; j++) {
                const float *from = rows + j * x.row_stride + k;
                for (long s = 0; s < k_pack; s++) __builtin_prefetch(from + LANES * (x.row_stride + s));
                block[j] = load_row_major(type, from, i + j < count ? K - k : 0, inv_scales[j]);
            }
            float *words = row + k / k_pack * width;
            transpose_block((float *)block, LANES, words, width);
            UNROLL for (long w = 0; USES_WINOGRAD(type) && w < LANES; w += 2)
                own_products += dot_words(AT(words + w * width), AT(words + (w + 1) * width));
        }
        AT(row + SCALE_WORD * width) = scales;
        AT(row + OWN_PRODUCTS_WORD * width) = (vec)own_products;
    }
}

/* Packs a row-major A[count][width] into to[padded][PACKED_LDA]. The rows past `count` repeat the last one. */
INLINE void pack_row_major(const int type, Operand x, long count, long padded, long width, float *to) {
    vec scales = {0};
    for (long i = 0; i < padded; i++, to += PACKED_LDA) {
        const long row = MIN(i, count - 1);
        const float *from = x.data + row * x.row_stride;
        if (type == INT16 && i % LANES == 0 && i < count) scales = row_major_scales(from, x.row_stride, count - i, width);
        const float inv_scale = 1.0f / (to[SCALE_WORD] = scales[row % LANES]);
        uvec own_products = {0};
        float *next = to;
        FOR_EACH_STEP(K_PACK(type) * LANES,
            const vec words = AT(next) = load_row_major(type, from + c, count, inv_scale);
            next += LANES;
            /* The shift puts each odd word beside its even one, and zeros beside itself. */
            if (USES_WINOGRAD(type)) own_products += dot_words(words, (vec)INTRINSIC(srli_epi64)((native_ivec)words, 32));
        )
#define ADD_PARTNER_WORD(bit) own_products += SHUFFLE(own_products, own_products, PARTNER, bit);
        EACH_BIT(ADD_PARTNER_WORD)
        if (USES_WINOGRAD(type)) to[OWN_PRODUCTS_WORD] = ((vec)own_products)[0];
    }
}
