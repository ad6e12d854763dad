/* The row-wise kernels: GELU, layer norm and the residual addition.
   An argument that is called a map is a whole feature map, and is indexed through the row map. Any
   other holds only the `count` rows at hand. A row of padding is all zeros, and is not written
   to a map. A sum over rows goes into `slots` partial sums, each for a fixed range of rows, so that
   its order does not depend on the thread count. */
#include <math.h>

#include "kernels.h"

#define FOR_EACH_ROW(slots) \
    IN_PARALLEL(slot, slots) \
    for (long width = r.width, row = r.count * slot / slots, end = r.count * (slot + 1) / slots; row < end; row++)

/* Writes the standard normal CDF and density of x, by Abramowitz and Stegun's formula 7.1.26, whose
   absolute error is below 1e-7. */
INLINE void normal_cdf(const vec x[WAYS], vec cdf[WAYS], vec density[WAYS]) {
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    vec gaussian[WAYS], t[WAYS], p[WAYS];
    EACH_WAY gaussian[i] = x[i] * x[i] * -0.5f;
    EACH_WAY t[i] = 1.0f / ((vec)((ivec)x[i] & 0x7FFFFFFF) * (0.3275911f * 0.70710678f) + 1.0f);
    exp_negative(gaussian);
    EACH_WAY p[i] = splat(0.5f * 1.061405429f);
    UNROLL for (int term = 0; term < 4; term++) EACH_WAY p[i] = p[i] * t[i] + 0.5f * terms[term];
    EACH_WAY {
        const vec tail = p[i] * t[i] * gaussian[i];
        cdf[i] = blend(x[i] < 0.0f, tail, 1.0f - tail);
        density[i] = gaussian[i] * 0.39894228f;
    }
}

/* Returns a row's offset in a map, which is negative for padding. It also prefetches a later row,
   which the hardware cannot predict. */
INLINE long offset(Rows r, long row, const float *map) {
    const float *later = map + mapped_row(r.row_map, r.first + MIN(row + 6, r.count - 1)) * r.width;
    for (long c = 0; c < MIN(r.width, 256); c += 16) __builtin_prefetch(later + c);
    return mapped_row(r.row_map, r.first + row) * r.width;
}

/* out = GELU(x). `out` may be x. Given `stored`, it first saves each row there in 16 bits. */
void gelu(long threads, Rows r, const float *x, float *out, float *stored) {
    const long stride = stored_floats(INT16, r.width);
    FOR_EACH_ROW(threads) {
        if (stored) quantize_row(width, x + row * width, stored + row * stride);
        FOR_EACH_STEP(WAYS * LANES,
            vec z[WAYS], cdf[WAYS], density[WAYS];
            EACH_WAY __builtin_prefetch(x + (row + 1) * width + c + i * LANES);
            EACH_WAY z[i] = READ_WAY(x + row * width);
            normal_cdf(z, cdf, density);
            EACH_WAY WRITE_WAY(out + row * width, z[i] * cdf[i]);
        )
    }
}

/* Recomputes out = GELU(x), multiplies `grad` in place by GELU's derivative, and adds the result
   to sums[slots, width]. Given `stored`, x must be `out`, and is restored from there first. */
void gelu_backward(long threads, long slots, Rows r, const float *x, const float *stored, float *out, float *grad,
                   float *sums) {
    const long stride = stored_floats(INT16, r.width);
    FOR_EACH_ROW(slots) {
        if (stored) dequantize_row(width, stored + row * stride, out + row * width);
        FOR_EACH_STEP(WAYS * LANES,
            vec z[WAYS], cdf[WAYS], density[WAYS];
            EACH_WAY __builtin_prefetch(x + (row + 1) * width + c + i * LANES);
            if (stored) __builtin_prefetch(stored + (row + 1) * stride + c / 2);
            EACH_WAY z[i] = READ_WAY(x + row * width);
            normal_cdf(z, cdf, density);
            EACH_WAY {
                const vec g = READ_WAY(grad + row * width) * (cdf[i] + z[i] * density[i]);
                WRITE_WAY(out + row * width, z[i] * cdf[i]);
                WRITE_WAY(grad + row * width, g);
                WRITE_WAY(sums + slot * width, READ_WAY(sums + slot * width) + g);
            }
        )
    }
}

/* Applies layer norm to the map x. moments[rows, 2] gets each row's mean and inverse standard deviation. */
void normalize(long threads, Rows r, float eps, const float *x, const float *weight, const float *bias,
               float *out, float *moments) {
    const ivec lane = lane_indices();
    const long width = r.width;
    const float inv_width = 1.0f / width;
    IN_PARALLEL(group, CEIL_DIV(r.count, WAYS)) { /* Each way is a row, and the last row may repeat. */
        long row[WAYS], at[WAYS];
        const float *in[WAYS];
        vec sum[WAYS] = {0}, squares[WAYS] = {0}, mean[WAYS];
        EACH_WAY row[i] = MIN(group * WAYS + i, r.count - 1), at[i] = offset(r, row[i], x);
        EACH_WAY in[i] = at[i] < 0 ? bias : x + at[i]; /* For padding, any readable row will do. */
        FOR_EACH_VECTOR(EACH_WAY sum[i] += READ(in[i]);)
        EACH_WAY mean[i] = lane_sum(sum[i]) * inv_width;
        FOR_EACH_VECTOR(EACH_WAY {
            vec centered = (vec)((ivec)(READ(in[i]) - mean[i]) & (lane < (int32_t)count));
            squares[i] += centered * centered;
        })
        float rstd[WAYS];
        EACH_WAY rstd[i] = 1.0f / sqrtf(lane_sum(squares[i])[0] * inv_width + eps);
        EACH_WAY if (group * WAYS + i < r.count) { /* `out` may be x, so no row is written twice. */
            float *to = out + row[i] * width;
            if (at[i] < 0) memset(to, 0, width * sizeof(float));
            else FOR_EACH_VECTOR(WRITE(to, (READ(in[i]) - mean[i]) * rstd[i] * READ(weight) + READ(bias));)
            moments[2 * row[i]] = mean[i][0];
            moments[2 * row[i] + 1] = rstd[i];
        }
    }
}

/* Writes layer norm's input gradient, plus the map grad_residual if there is one, to the map grad_x.
   x is a map too. The gradients of the weight and the bias are added to sums[slots, 2, width]. */
void normalize_backward(long threads, long slots, Rows r, const float *x, const float *weight,
                        const float *moments, const float *grad_out, const float *grad_residual, float *grad_x,
                        float *sums) {
    const float inv_width = 1.0f / r.width;
    FOR_EACH_ROW(slots) {
        const long at = offset(r, row, grad_x);
        if (at < 0) continue;
        const float *in = x + at, *grad = grad_out + row * width;
        float *grad_weight = sums + 2 * slot * width, *grad_bias = grad_weight + width;
        const float mean = moments[2 * row], rstd = moments[2 * row + 1];
        vec sum = splat(0.0f), dot = splat(0.0f);
        FOR_EACH_VECTOR(
            vec g = READ(grad), normed = (READ(in) - mean) * rstd, scaled = g * READ(weight);
            sum += scaled;
            dot += scaled * normed;
            WRITE(grad_weight, READ(grad_weight) + g * normed);
            WRITE(grad_bias, READ(grad_bias) + g);
        )
        sum = lane_sum(sum) * inv_width;
        dot = lane_sum(dot) * inv_width;
        FOR_EACH_VECTOR(
            vec normed = (READ(in) - mean) * rstd, before = grad_residual ? READ(grad_residual + at) : splat(0.0f);
            WRITE(grad_x + at, (READ(grad) * READ(weight) - sum - normed * dot) * rstd + before);
        )
    }
}

/* out = x + scale * term, where `out` and x are maps. */
void add_residual(long threads, Rows r, const float *x, float scale, const float *term, float *out) {
    FOR_EACH_ROW(threads) {
        const long at = offset(r, row, out);
        if (at >= 0) FOR_EACH_VECTOR(WRITE(out + at, READ(x + at) + scale * READ(term + row * width));)
    }
}

/* Writes scale times the map x to `out`, and adds it to sums[slots, width]. Either may be NULL. */
void gather_rows(long threads, long slots, Rows r, const float *x, float scale, float *out, float *sums) {
    FOR_EACH_ROW(slots) {
        const long at = offset(r, row, x);
        FOR_EACH_VECTOR(
            vec value = scale * load_masked(x + at + c, at < 0 ? 0 : count);
            if (out) WRITE(out + row * width, value);
            if (sums) WRITE(sums + slot * width, READ(sums + slot * width) + value);
        )
    }
}

/* These two are Python's entry points, for a layer norm outside a fused half-block. */
int layer_norm(long threads, long rows, long width, double eps, const float *x, const float *weight,
               const float *bias, float *out, float *moments) {
    normalize(threads, (Rows){0, rows, width, NULL}, eps, x, weight, bias, out, moments);
    return 0;
}

int layer_norm_backward(long threads, long slots, long rows, long width, const float *x, const float *weight,
                        const float *moments, const float *grad_out, float *grad_x, float *sums) {
    normalize_backward(threads, slots, (Rows){0, rows, width, NULL}, x, weight, moments, grad_out, NULL, grad_x, sums);
    return 0;
}
