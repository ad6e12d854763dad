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

/* Returns the standard normal CDF, by Abramowitz and Stegun's formula 7.1.26 (whose absolute error
   is below 1e-7), and writes the density. */
INLINE vec normal_cdf(vec x, vec *density) {
    vec magnitude = (vec)((ivec)x & 0x7FFFFFFF), gaussian = exp_negative(x * x * -0.5f);
    vec t = 1.0f / (magnitude * (0.3275911f * 0.70710678f) + 1.0f);
    vec p = t * (0.5f * 1.061405429f) - 0.5f * 1.453152027f;
    p = p * t + 0.5f * 1.421413741f;
    p = p * t - 0.5f * 0.284496736f;
    p = p * t + 0.5f * 0.254829592f;
    vec tail = p * t * gaussian;
    *density = gaussian * 0.39894228f;
    return blend(x < 0.0f, tail, 1.0f - tail);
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
        FOR_EACH_VECTOR(
            __builtin_prefetch(x + (row + 1) * width + c);
            vec density, z = READ(x + row * width);
            WRITE(out + row * width, z * normal_cdf(z, &density));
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
        FOR_EACH_VECTOR(
            __builtin_prefetch(x + (row + 1) * width + c);
            if (stored) __builtin_prefetch(stored + (row + 1) * stride + c / 2);
            vec density, z = READ(x + row * width);
            vec cdf = normal_cdf(z, &density);
            vec g = READ(grad + row * width) * (cdf + z * density);
            WRITE(out + row * width, z * cdf);
            WRITE(grad + row * width, g);
            WRITE(sums + slot * width, READ(sums + slot * width) + g);
        )
    }
}

/* Applies layer norm to the map x. moments[rows, 2] gets each row's mean and inverse standard deviation. */
void normalize(long threads, Rows r, float eps, const float *x, const float *weight, const float *bias,
               float *out, float *moments) {
    const ivec lane = lane_indices();
    const float inv_width = 1.0f / r.width;
    FOR_EACH_ROW(threads) {
        const long at = offset(r, row, x);
        if (at < 0) {
            memset(out + row * width, 0, width * sizeof(float));
            continue;
        }
        const float *in = x + at;
        vec sum = splat(0.0f), squares = splat(0.0f);
        FOR_EACH_VECTOR(sum += READ(in);)
        const vec mean = lane_sum(sum) * inv_width;
        FOR_EACH_VECTOR(
            vec centered = (vec)((ivec)(READ(in) - mean) & (lane < (int32_t)count));
            squares += centered * centered;
        )
        const float rstd = 1.0f / sqrtf(lane_sum(squares)[0] * inv_width + eps);
        FOR_EACH_VECTOR(WRITE(out + row * width, (READ(in) - mean) * rstd * READ(weight) + READ(bias));)
        moments[2 * row] = mean[0];
        moments[2 * row + 1] = rstd;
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
