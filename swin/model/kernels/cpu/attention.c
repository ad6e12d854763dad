/* Shifted-window attention, one (window, head) at a time, so that the scores never leave the
   cache. The shift and the window partition are only the addresses that it reads and writes.
   Scores are [keys, queries], so a softmax runs down the lanes and never across them.
   Backward recomputes the probabilities. No sum's order depends on the number of threads. */
#include "kernels.h"

#define MASKED -100.0f
#define TILE_ROWS 8
#define TILE_VECTORS (LANES == 16 ? 4 : 3) /* AVX-512 also has twice the registers */

/* Per thread. Matrices are [n_up, dim_up], or their transposes, or [n, n_up]. */
typedef struct {
    long n, dim, n_up, dim_up, channels; /* `up` is rounded up to whole vectors */
    long *rows, *next_rows;              /* of this window and of the next */
    float *q, *k, *v, *turned, *grad, *result, *probs, *grad_probs, *region;
} Workspace;

INLINE void tile(const int rows, const int vectors, long depth, const float *a, long a_row,
                 long a_column, const float *b, long width, float *out) {
    vec sum[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < vectors; j++) sum[i][j] = splat(0.0f);
    for (long k = 0; k < depth; k++) /* unrolling this loop makes GCC spill the sums */
        UNROLL for (int i = 0; i < rows; i++) {
            vec x = splat(a[i * a_row + k * a_column]);
            UNROLL for (int j = 0; j < vectors; j++) sum[i][j] += x * AT(b + k * width + j * LANES);
        }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < vectors; j++) AT(out + i * width + j * LANES) = sum[i][j];
}

INLINE void strip(const int step, const int vectors, long rows, long depth, const float *a,
                  long a_row, long a_column, const float *b, long width, float *out) {
    long i = 0;
    for (; i + step <= rows; i += step)
        tile(step, vectors, depth, a + i * a_row, a_row, a_column, b, width, out + i * width);
    for (; i + 4 <= rows; i += 4)
        tile(4, vectors, depth, a + i * a_row, a_row, a_column, b, width, out + i * width);
    for (; i < rows; i++)
        tile(1, vectors, depth, a + i * a_row, a_row, a_column, b, width, out + i * width);
}

/* out[rows, width] = a[rows, depth] b[depth, width]; `a` has any strides. */
static void small_matmul(long rows, long depth, long width, const float *a, long a_row, long a_column,
                    const float *b, float *out) {
    for (long j = 0; j < width;) {
        const int tall = LANES == 16 ? TILE_ROWS : 6;
        long left = (width - j) / LANES, vectors = CEIL_DIV(left, CEIL_DIV(left, TILE_VECTORS));
        if (TILE_VECTORS == 4 && vectors == 4)
            strip(6, TILE_VECTORS, rows, depth, a, a_row, a_column, b + j, width, out + j);
        if (vectors == 3) strip(4, 3, rows, depth, a, a_row, a_column, b + j, width, out + j);
        if (vectors == 2) strip(tall, 2, rows, depth, a, a_row, a_column, b + j, width, out + j);
        if (vectors == 1) strip(tall, 1, rows, depth, a, a_row, a_column, b + j, width, out + j);
        j += vectors * LANES;
    }
}

static void read_rows(const Workspace *w, const float *from, long stride, float factor, float *to) {
    const long n = w->n, width = w->dim, width_up = w->dim_up, *rows = w->rows;
    for (long i = 0; i < n; i++, to += width_up) {
        const float *row = from + rows[i] * stride;
        FOR_EACH_VECTOR(AT(to + c) = READ(row) * factor;)
    }
}

/* Writes weights[n, n] values[n, dim] to the window's rows, with the weights transposed or not. */
static void write_product(const Workspace *w, const float *weights, int transposed, const float *values,
                          float factor, float *to, long stride) {
    const long n = w->n, width = w->dim, width_up = w->dim_up, *rows = w->rows;
    const float *from = w->result;
    small_matmul(n, n, width_up, weights, transposed ? 1 : w->n_up, transposed ? w->n_up : 1, values, w->result);
    for (long i = 0; i < n; i++, from += width_up) {
        float *row = to + rows[i] * stride;
        FOR_EACH_VECTOR(WRITE(row, AT(from + c) * factor);)
    }
}

/* A window's rows lie far apart, so the hardware cannot guess them. Asks for one token's head in
   each of `parts` tensors that are `channels` wide. */
INLINE void prefetch(const float *tensor, long token, long parts, long channels, long dim) {
    for (long part = 0; part < parts; part++)
        for (long c = 0; c < dim; c += 16)
            __builtin_prefetch(tensor + (token * parts + part) * channels + c, 0, 2);
}

/* out[n, n_up] = a[n, dim] b[n, dim]^T */
static void pair_products(const Workspace *w, const float *a, const float *b, float *out) {
    for (long i = 0; i < w->n_up; i += LANES)
        for (long c = 0; c < w->dim_up; c += LANES)
            transpose_block(b + i * w->dim_up + c, w->dim_up, w->turned + c * w->n_up + i, w->n_up);
    small_matmul(w->n, w->dim, w->n_up, a, w->dim_up, 1, w->turned, out);
}

/* Fills q (scaled), k, v and probs. Meanwhile it fetches the next rows of `next_qkv`, and this
   window's of `grad_out`, which may be NULL. */
static void probabilities(const Workspace *w, float scale, const float *qkv, const float *bias,
                          const float *next_qkv, const float *grad_out) {
    const long n = w->n, n_up = w->n_up, channels = w->channels, dim = w->dim;
    read_rows(w, qkv, 3 * channels, scale, w->q);
    read_rows(w, qkv + channels, 3 * channels, 1.0f, w->k);
    read_rows(w, qkv + 2 * channels, 3 * channels, 1.0f, w->v);
    pair_products(w, w->k, w->q, w->probs);
    const float *restrict region = w->region;
    for (long i = 0; i < n; i += LANES) {
        float *restrict probs = w->probs + i;
        vec top = splat(-1e30f), sum = splat(0.0f), own = AT(region + i);
        for (long j = 0; j < n; j++) {
            vec mask = (vec)((own != region[j]) & (ivec)splat(MASKED));
            top = larger(top, AT(probs + j * n_up) += load_some(bias + j * n + i, n - i) + mask);
        }
        for (long j = 0, row = i; j < n; j++) {
            if (j * LANES >= (row - i) * n && row < n) { /* this vector's rows, evenly spread */
                prefetch(next_qkv, w->next_rows[row], 3, channels, dim);
                if (grad_out) prefetch(grad_out, w->rows[row], 1, channels, dim);
                row++;
            }
            sum += AT(probs + j * n_up) = exp_negative(AT(probs + j * n_up) - top);
        }
        const vec factor = 1.0f / sum;
        for (long j = 0; j < n; j++) AT(probs + j * n_up) *= factor;
    }
}

static void backward_window(const Workspace *w, float scale, const float *grad_out, float *grad_qkv,
                            float *grad_bias) {
    const long n = w->n, n_up = w->n_up, channels = w->channels;
    float *restrict probs = w->probs, *restrict grad = w->grad_probs;
    read_rows(w, grad_out, channels, 1.0f, w->grad);
    write_product(w, w->probs, 0, w->grad, 1.0f, grad_qkv + 2 * channels, 3 * channels);
    pair_products(w, w->v, w->grad, grad);
    for (long i = 0; i < n; i += LANES) { /* through the softmax */
        vec mean = splat(0.0f);
        for (long j = i; j < n * n_up; j += n_up) mean += AT(grad + j) * AT(probs + j);
        for (long j = i; j < n * n_up; j += n_up) AT(grad_bias + j) += AT(grad + j) = AT(probs + j) * (AT(grad + j) - mean);
    }
    write_product(w, grad, 1, w->k, scale, grad_qkv, 3 * channels);
    write_product(w, grad, 0, w->q, 1.0f, grad_qkv + channels, 3 * channels);
}

/* `count` windows from number `first` on, whose rows are at `places`, or else follow one another
   from row 0. qkv is [rows, 3, heads, dim], and `out` [rows, heads, dim] or NULL.
   Given grad_out, it also goes backward, and adds to grad_bias[slots, heads, n keys, n_up], with
   one slot for each share of the windows. */
int attend(long threads, long slots, const Attention *a, long first, long count, const Places *places,
           const float *qkv, float *out, const float *grad_out, float *grad_qkv, float *grad_bias) {
    const long n = a->n, dim = a->dim, heads = a->heads, n_up = ROUND_UP(n, LANES), dim_up = ROUND_UP(dim, LANES);
    const long thin = n_up * dim_up, square = n * n_up, floats = 6 * thin + 2 * square + n_up;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        long rows[n], next_rows[n];
        float *block = scratch(floats), *m = aligned(block);
        if (m) memset(m, 0, floats * sizeof(float));
        failed = !m;
#pragma omp for schedule(dynamic)
        for (long job = 0; job < slots * heads; job++) {
            if (!m) continue;
            float *squares = m + 6 * thin;
            const Workspace w = {n, dim, n_up, dim_up, heads * dim, rows, next_rows,
                                 m, m + thin, m + 2 * thin, m + 3 * thin, m + 4 * thin, m + 5 * thin,
                                 squares, squares + square, squares + 2 * square};
            const long slot = job / heads, head = job % heads, own = head * dim;
            const long start = count * slot / slots, end = count * (slot + 1) / slots;
            for (long i = 0; start < end && i < n; i++) next_rows[i] = place(places, start * n + i);
            for (long at = start; at < end; at++) {
                const long is_last = at + 1 == end; /* then the next head may follow */
                const int64_t *regions = a->regions + (first + at) % a->windows * n;
                for (long i = 0; i < n; i++) {
                    rows[i] = next_rows[i], w.region[i] = regions[i];
                    next_rows[i] = place(places, (is_last ? start : at + 1) * n + i);
                }
                probabilities(&w, a->scale, qkv + own, a->bias + head * n * n, qkv + own + is_last * dim,
                              grad_out ? grad_out + own : NULL);
                if (out) write_product(&w, w.probs, 1, w.v, 1.0f, out + own, w.channels);
                if (grad_out) backward_window(&w, a->scale, grad_out + own, grad_qkv + own, grad_bias + job * square);
            }
        }
        free(block);
    }
    return failed;
}

int lanes(void) { return LANES; }
