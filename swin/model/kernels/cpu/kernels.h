/* What the files share, and Python calls. A kernel that returns 1 has run out of memory. */
#pragma once
#include "vector.h"

/* A loop over jobs, on `threads` threads. One thread may already be part of a team. */
#define IN_PARALLEL(job, jobs) \
    _Pragma("omp parallel for num_threads(threads) schedule(static)") for (long job = 0; job < (jobs); job++)

enum { FLOAT, BF16, INT16 }; /* what a product rounds to */

/* Element (i, k) is at data[i * across + k * along], and one of the two strides is 1. */
typedef struct {
    const float *data;
    long across, along;
    const float *packed; /* of a product's b: all of it as `pack` leaves it, or NULL */
} Operand;

/* Where a map's tokens lie, in the order in which a kernel takes them. */
typedef struct {
    long tokens;            /* of one sample */
    const int64_t *samples; /* those that are taken, or NULL for all */
    const int64_t *order;   /* [tokens], or NULL for the map's own */
} Places;

INLINE long place(const Places *p, long row) {
    if (!p || !(p->samples || p->order)) return row;
    const long sample = row / p->tokens, token = row % p->tokens;
    return (p->samples ? p->samples[sample] : sample) * p->tokens + (p->order ? p->order[token] : token);
}

typedef struct {
    long windows, n, heads, dim; /* windows in a sample, tokens in a window, channels in a head */
    double scale;
    const float *bias;      /* [heads, n keys, n queries] */
    const int64_t *regions; /* [windows, n] */
} Attention;

/* Some rows, of which the first is number `first` among `places`. */
typedef struct {
    long first, count, width;
    const Places *places;
} Rows;

int product(long threads, long type, long rows, long columns, long depth, Operand a, Operand b,
            const float *bias, long adds, float *out);
int attend(long threads, long slots, const Attention *a, long first, long count, const Places *places,
           const float *qkv, float *out, const float *grad_out, float *grad_qkv, float *grad_bias);
long stored_floats(long type, long width);
void compress(long threads, long rows, long width, const float *x, float *stored);
void expand(long threads, long rows, long width, const float *stored, float *x);
void gelu(long threads, Rows r, const float *x, float *out);
void gelu_backward(long threads, long slots, Rows r, const float *x, float *out, float *grad, float *sums);
void normalize(long threads, Rows r, float eps, const float *x, const float *weight, const float *bias,
               float *out, float *moments);
void normalize_backward(long threads, long slots, Rows r, const float *x, const float *weight,
                        const float *moments, const float *grad_out, const float *passed, float *grad_x,
                        float *sums);
void add_rows(long threads, Rows r, const float *x, float scale, const float *term, float *out);
void take_rows(long threads, long slots, Rows r, const float *x, float scale, float *out, float *sums);
