/* With BF16 or INT16 GEMMs, the hidden activations that backward needs are saved as int16.
   Each row is quantized symmetrically to +-32767, and is followed by its float32 scale. Within each
   2 * LANES elements, word i holds element i in its low half and element LANES + i in its high half. */
#include "packing.h"

/* Returns the size of one saved row, in floats. */
long stored_floats(long type, long width) { return type == FLOAT ? width : ROUND_UP(width, 2 * LANES) / 2 + 1; }

void quantize_row(long width, const float *in, float *out) {
    vec absmax = splat(1e-30f);
    FOR_EACH_VECTOR(absmax = max_abs(absmax, READ(in));)
#define MAX_WITH_PARTNER(bit) absmax = max_abs(absmax, SHUFFLE(absmax, absmax, PARTNER, bit));
    EACH_BIT(MAX_WITH_PARTNER)
    const vec inv_scale = 32767.0f / absmax;
    for (long c = 0; c < width; c += 2 * LANES) {
        __builtin_prefetch(out + c / 2 + 1024, 1);
        AT(out + c / 2) = int16_interleave(load_masked(in + c, width - c) * inv_scale,
                                           load_masked(in + c + LANES, width - c - LANES) * inv_scale);
    }
    out[stored_floats(INT16, width) - 1] = absmax[0] / 32767.0f;
}

void dequantize_row(long width, const float *in, float *out) {
    const float scale = in[stored_floats(INT16, width) - 1];
    for (long c = 0; c < width; c += 2 * LANES) {
        __builtin_prefetch(in + c / 2 + 1024);
        const ivec words = (ivec)AT(in + c / 2), low = (ivec)((uvec)words << 16) >> 16;
        store_masked(out + c, width - c, __builtin_convertvector(low, vec) * scale);
        store_masked(out + c + LANES, width - c - LANES, __builtin_convertvector(words >> 16, vec) * scale);
    }
}

void quantize_rows(long threads, long rows, long width, const float *x, float *stored) {
    IN_PARALLEL(row, rows) quantize_row(width, x + row * width, stored + row * stored_floats(INT16, width));
}

void dequantize_rows(long threads, long rows, long width, const float *stored, float *x) {
    IN_PARALLEL(row, rows) dequantize_row(width, stored + row * stored_floats(INT16, width), x + row * width);
}
