/* The declarations that the C files share. Start reading here.

   matmul.c     the GEMM; its header describes the blocking, the packing formats and the threading
   packing.h    packing, with conversion to bfloat16 or quantization to int16
   branch.c     a fused half-block; its header describes the data flow, forward and backward
   attention.c  shifted-window attention
   rows.c       layer norm, GELU and the residual addition
   storing.c    the 16-bit format of the activations that are saved for backward
   vector.h     SIMD helpers for AVX2 and AVX-512

   library.py compiles these files and calls them through ctypes. It also repeats their
   structs field by field. Activations, weights and gradients are float32 at this interface, apart
   from the packed and the saved ones. A kernel that returns 1 has run out of memory. */
#pragma once
#include "vector.h"

/* A parallel loop on `threads` threads. With one thread, it may be nested in another. */
#define IN_PARALLEL(job, jobs) \
    _Pragma("omp parallel for num_threads(threads) schedule(static)") for (long job = 0; job < (jobs); job++)

enum { FLOAT, BF16, INT16 }; /* the type that a GEMM packs its operands in */

/* A GEMM's A as M x K, or its B transposed, as N x K. Element (i, k) is at
   data[i * row_stride + k * col_stride], and one of the two strides is 1. */
typedef struct {
    const float *data;
    long row_stride, col_stride;
    const float *packed; /* B only: the output of `pack`, or NULL to pack on the fly */
} Operand;

/* Maps a kernel's row index to a row of a feature map [samples * map_tokens, channels]. This is how
   the kernels skip dropped samples, pad, and visit tokens in window order without a copy of the map. */
typedef struct {
    long tokens, map_tokens; /* per sample: with the padding, and without */
    const int64_t *samples;  /* the indices of the kept samples, or NULL for all */
    const int64_t *order;    /* [tokens]: places in the map, and -1 for padding; or NULL for the identity */
} RowMap;

/* Returns -1 for a row of padding. */
INLINE long mapped_row(const RowMap *p, long row) {
    if (!p || !(p->samples || p->order)) return row;
    const long sample = row / p->tokens, token = p->order ? p->order[row % p->tokens] : row % p->tokens;
    return token < 0 ? -1 : (p->samples ? p->samples[sample] : sample) * p->map_tokens + token;
}

typedef struct {
    long windows, n, heads, dim; /* windows in a sample, tokens in a window, channels in a head */
    double scale;
    const float *bias;         /* [heads, n keys, n queries] */
    const int64_t *regions;    /* [windows, n]: tokens of different regions are masked from each other */
    const float *temperatures; /* [heads], which multiply cosines; or NULL for scaled dot products */
} Attention;

/* The `count` rows from index `first` on, each of `width` floats. `row_map` may be NULL. */
typedef struct {
    long first, count, width;
    const RowMap *row_map;
} Rows;

int gemm(long threads, long type, long M, long N, long K, Operand a, Operand b, const float *bias,
         long accumulate, float *out);
int attend(long threads, long slots, const Attention *a, long first, long count, const RowMap *row_map,
           const float *qkv, float *out, const float *grad_out, float *grad_qkv, float *grad_bias,
           float *grad_temperatures);
long stored_floats(long type, long width);
void quantize_row(long width, const float *in, float *out);
void dequantize_row(long width, const float *in, float *out);
void quantize_rows(long threads, long rows, long width, const float *x, float *stored);
void dequantize_rows(long threads, long rows, long width, const float *stored, float *x);
void gelu(long threads, Rows r, const float *x, float *out, float *stored);
void gelu_backward(long threads, long slots, Rows r, const float *x, const float *stored, float *out, float *grad,
                   float *sums);
void normalize(long threads, Rows r, float eps, const float *x, const float *weight, const float *bias,
               float *out, float *moments);
void normalize_backward(long threads, long slots, Rows r, const float *x, const float *weight,
                        const float *moments, const float *grad_out, const float *grad_residual, float *grad_x,
                        float *sums);
void add_residual(long threads, Rows r, const float *x, float scale, const float *term, float *out);
void gather_rows(long threads, long slots, Rows r, const float *x, float scale, float *out, float *sums);
