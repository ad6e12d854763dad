/* What goes row by row: GELU, layer norm, and a residual's sums. Sums over rows are added to one of
   `slots` partial results, each for a fixed share of the rows, so that their order is fixed.
   A whole map is read and written at the rows' places, and all else holds these rows alone. */
#include <math.h>

#include "kernels.h"

#define FOR_EACH_ROW(slots) \
    IN_PARALLEL(slot, slots) \
    for (long width = r.width, row = r.count * slot / slots, end = r.count * (slot + 1) / slots; row < end; row++)

/* The normal distribution's function, by Abramowitz and Stegun 7.1.26 (absolute error below
   1e-7), and its density. */
INLINE vec normal_cdf(vec x, vec *density) {
    vec size = (vec)((ivec)x & 0x7FFFFFFF), bell = exp_negative(x * x * -0.5f);
    vec t = 1.0f / (size * (0.3275911f * 0.70710678f) + 1.0f);
    vec p = t * (0.5f * 1.061405429f) - 0.5f * 1.453152027f;
    p = p * t + 0.5f * 1.421413741f;
    p = p * t - 0.5f * 0.284496736f;
    p = p * t + 0.5f * 0.254829592f;
    vec tail = p * t * bell;
    *density = bell * 0.39894228f;
    return choose(x < 0.0f, tail, 1.0f - tail);
}

/* A row's offset in a map. Also asks for a later row, which the hardware could not guess. */
INLINE long offset(Rows r, long row, const float *map) {
    const float *later = map + place(r.places, r.first + MIN(row + 6, r.count - 1)) * r.width;
    for (long c = 0; c < MIN(r.width, 256); c += 16) __builtin_prefetch(later + c);
    return place(r.places, r.first + row) * r.width;
}

/* `out` may be x. */
void gelu(long threads, Rows r, const float *x, float *out) {
    FOR_EACH_ROW(threads) FOR_EACH_VECTOR(
        vec density, z = READ(x + row * width);
        WRITE(out + row * width, z * normal_cdf(z, &density));
    )
}

/* Recomputes `out`, takes `grad` back through GELU in place, and adds it to sums[slots, width].
   `out` may be x. */
void gelu_backward(long threads, long slots, Rows r, const float *x, float *out, float *grad, float *sums) {
    FOR_EACH_ROW(slots) FOR_EACH_VECTOR(
        __builtin_prefetch(x + row * width + c + 1024);
        vec density, z = READ(x + row * width);
        vec cdf = normal_cdf(z, &density);
        vec g = READ(grad + row * width) * (cdf + z * density);
        WRITE(out + row * width, z * cdf);
        WRITE(grad + row * width, g);
        WRITE(sums + slot * width, READ(sums + slot * width) + g);
    )
}

/* Of the map x. moments[rows, 2] gets each row's mean and inverse standard deviation. */
void normalize(long threads, Rows r, float eps, const float *x, const float *weight, const float *bias,
               float *out, float *moments) {
    const ivec lane = lane_numbers();
    const float share = 1.0f / r.width;
    FOR_EACH_ROW(threads) {
        const float *in = x + offset(r, row, x);
        vec sum = splat(0.0f), squares = splat(0.0f);
        FOR_EACH_VECTOR(sum += READ(in);)
        const vec mean = lane_sum(sum) * share;
        FOR_EACH_VECTOR(
            vec centred = (vec)((ivec)(READ(in) - mean) & (lane < (int32_t)count));
            squares += centred * centred;
        )
        const float inverse = 1.0f / sqrtf(lane_sum(squares)[0] * share + eps);
        FOR_EACH_VECTOR(WRITE(out + row * width, (READ(in) - mean) * inverse * READ(weight) + READ(bias));)
        moments[2 * row] = mean[0];
        moments[2 * row + 1] = inverse;
    }
}

/* The map grad_x also gets the map `passed`, if there is one. The gradients of the weight and the
   bias are added to sums[slots, 2, width]. */
void normalize_backward(long threads, long slots, Rows r, const float *x, const float *weight,
                        const float *moments, const float *grad_out, const float *passed, float *grad_x,
                        float *sums) {
    const float share = 1.0f / r.width;
    FOR_EACH_ROW(slots) {
        const long at = offset(r, row, grad_x);
        const float *in = x + at, *grad = grad_out + row * width;
        float *grad_weight = sums + 2 * slot * width, *grad_bias = grad_weight + width;
        const float mean = moments[2 * row], inverse = moments[2 * row + 1];
        vec sum = splat(0.0f), along = splat(0.0f);
        FOR_EACH_VECTOR(
            vec g = READ(grad), normed = (READ(in) - mean) * inverse, scaled = g * READ(weight);
            sum += scaled;
            along += scaled * normed;
            WRITE(grad_weight, READ(grad_weight) + g * normed);
            WRITE(grad_bias, READ(grad_bias) + g);
        )
        sum = lane_sum(sum) * share;
        along = lane_sum(along) * share;
        FOR_EACH_VECTOR(
            vec normed = (READ(in) - mean) * inverse, before = passed ? READ(passed + at) : splat(0.0f);
            WRITE(grad_x + at, (READ(grad) * READ(weight) - sum - normed * along) * inverse + before);
        )
    }
}

/* out = x + scale * term, where `out` and x are maps. */
void add_rows(long threads, Rows r, const float *x, float scale, const float *term, float *out) {
    FOR_EACH_ROW(threads) {
        const long at = offset(r, row, out);
        FOR_EACH_VECTOR(WRITE(out + at, READ(x + at) + scale * READ(term + row * width));)
    }
}

/* Adds scale times the map x to sums[slots, width], and writes it to `out` if there is one. */
void take_rows(long threads, long slots, Rows r, const float *x, float scale, float *out, float *sums) {
    FOR_EACH_ROW(slots) {
        const float *in = x + offset(r, row, x);
        FOR_EACH_VECTOR(
            vec value = scale * READ(in);
            if (out) WRITE(out + row * width, value);
            WRITE(sums + slot * width, READ(sums + slot * width) + value);
        )
    }
}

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
