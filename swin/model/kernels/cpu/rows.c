/* GELU and layer norm over the rows of a matrix. Sums over rows go to one of `slots` partial
   results, each for a fixed share of the rows, so they do not depend on the number of threads. */
#include <math.h>

#include "vector.h"

#define FOR_EACH_SLOT _Pragma("omp parallel for num_threads(threads) schedule(static)") \
    for (long slot = 0; slot < slots; slot++)
#define FOR_EACH_ROW for (long row = rows * slot / slots; row < rows * (slot + 1) / slots; row++)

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

/* out = gelu(x + bias). `out` may be x. */
int gelu(long threads, long slots, long rows, long width, const float *x, const float *bias,
         float *out) {
    FOR_EACH_SLOT FOR_EACH_ROW FOR_EACH_VECTOR(
        vec density, z = READ(x + row * width) + READ(bias);
        WRITE(out + row * width, z * normal_cdf(z, &density));
    )
    return 0;
}

/* Recomputes `out`, takes `grad` back through GELU in place, and adds to grad_bias[slots, width]. */
int gelu_backward(long threads, long slots, long rows, long width, const float *x,
                  const float *bias, float *out, float *grad, float *grad_bias) {
    FOR_EACH_SLOT FOR_EACH_ROW FOR_EACH_VECTOR(
        vec density, z = READ(x + row * width) + READ(bias);
        vec cdf = normal_cdf(z, &density);
        vec g = READ(grad + row * width) * (cdf + z * density);
        WRITE(out + row * width, z * cdf);
        WRITE(grad + row * width, g);
        WRITE(grad_bias + slot * width, READ(grad_bias + slot * width) + g);
    )
    return 0;
}

/* moments[rows, 2] gets each row's mean and inverse standard deviation. */
int layer_norm(long threads, long slots, long rows, long width, double eps, const float *x,
               const float *weight, const float *bias, float *out, float *moments) {
    const ivec lane = lane_numbers();
    FOR_EACH_SLOT FOR_EACH_ROW {
        const float *in = x + row * width;
        vec sum = splat(0.0f), squares = splat(0.0f);
        FOR_EACH_VECTOR(sum += READ(in);)
        float mean = lane_sum(sum)[0] / width;
        FOR_EACH_VECTOR(
            vec centred = (vec)((ivec)(READ(in) - mean) & (lane < (int32_t)count));
            squares += centred * centred;
        )
        float inverse = 1.0f / sqrtf(lane_sum(squares)[0] / width + (float)eps);
        FOR_EACH_VECTOR(WRITE(out + row * width, (READ(in) - mean) * inverse * READ(weight) + READ(bias));)
        moments[2 * row] = mean;
        moments[2 * row + 1] = inverse;
    }
    return 0;
}

/* Adds the gradients of the weight and the bias to grad_affine[slots, 2, width]. */
int layer_norm_backward(long threads, long slots, long rows, long width, const float *x,
                        const float *weight, const float *moments, const float *grad_out,
                        float *grad_x, float *grad_affine) {
    FOR_EACH_SLOT FOR_EACH_ROW {
        const float *in = x + row * width, *grad = grad_out + row * width;
        float *grad_weight = grad_affine + 2 * slot * width, *grad_bias = grad_weight + width;
        float mean = moments[2 * row], inverse = moments[2 * row + 1];
        vec sum = splat(0.0f), along = splat(0.0f);
        FOR_EACH_VECTOR(
            vec g = READ(grad), normed = (READ(in) - mean) * inverse, scaled = g * READ(weight);
            sum += scaled;
            along += scaled * normed;
            WRITE(grad_weight, READ(grad_weight) + g * normed);
            WRITE(grad_bias, READ(grad_bias) + g);
        )
        sum = lane_sum(sum) / (float)width;
        along = lane_sum(along) / (float)width;
        FOR_EACH_VECTOR(
            vec normed = (READ(in) - mean) * inverse;
            WRITE(grad_x + row * width, (READ(grad) * READ(weight) - sum - normed * along) * inverse);
        )
    }
    return 0;
}
