/* Where products are rounded, what backward needs is stored in 16 bits too: each row as whole
   numbers, two vectors to a vector of words, and then its scale. */
#include "packing.h"

long stored_floats(long type, long width) { return type == FLOAT ? width : ROUND_UP(width, 2 * LANES) / 2 + 1; }

void compress(long threads, long rows, long width, const float *x, float *stored) {
    const long stride = stored_floats(INT16, width);
    IN_PARALLEL(row, rows) {
        const float *in = x + row * width;
        float *out = stored + row * stride;
        vec size = splat(1e-30f);
        FOR_EACH_VECTOR(size = larger_size(size, READ(in));)
#define TAKE_LARGER_SIZE(bit) size = larger_size(size, SHUFFLE(size, size, PARTNER, bit));
        EACH_BIT(TAKE_LARGER_SIZE)
        const vec factor = 32767.0f / size;
        for (long c = 0; c < width; c += 2 * LANES) {
            __builtin_prefetch(out + c / 2 + 1024, 1);
            AT(out + c / 2) = whole_across(load_some(in + c, width - c) * factor,
                                           load_some(in + c + LANES, width - c - LANES) * factor);
        }
        out[stride - 1] = size[0] / 32767.0f;
    }
}

void expand(long threads, long rows, long width, const float *stored, float *x) {
    const long stride = stored_floats(INT16, width);
    IN_PARALLEL(row, rows) {
        const float *in = stored + row * stride, scale = in[stride - 1];
        float *out = x + row * width;
        for (long c = 0; c < width; c += 2 * LANES) {
            __builtin_prefetch(in + c / 2 + 1024);
            const ivec words = (ivec)AT(in + c / 2), low = (ivec)((uvec)words << 16) >> 16;
            store_some(out + c, width - c, __builtin_convertvector(low, vec) * scale);
            store_some(out + c + LANES, width - c - LANES, __builtin_convertvector(words >> 16, vec) * scale);
        }
    }
}
