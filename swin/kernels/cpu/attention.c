/* Shifted-window attention, forward and backward, in float32 whatever type the GEMMs use.
   It works on one (window, head) at a time in a per-thread workspace, so the scores are never stored
   for a whole batch. The shift and the window partition are only the addresses that it reads and
   writes. Scores are [keys, queries], so each SIMD lane has a query, and the softmax needs no
   horizontal reduction. Backward recomputes the probabilities. A parallel job is one head of one
   slot (a fixed range of windows), so no sum's order depends on the number of threads.
   For V2's cosine attention, q and k are scaled to length 1 as they enter the workspace. */
#include <math.h>

#include "kernels.h"

#define MASKED -100.0f
#define TILE_ROWS 8
#define TILE_VECTORS (LANES == 16 ? 4 : 3) /* AVX-512 also has twice the registers */

/* A thread's buffers. Matrices are [n_pad, dim_pad], or their transposes, or [n, n_pad]. */
typedef struct {
    long n, dim, n_pad, dim_pad, channels; /* padded sizes are rounded up to whole vectors */
    long *rows, *next_rows;              /* the row indices of this window and of the next */
    float *q, *k, *v, *b_transposed, *grad, *result, *probs, *grad_probs, *region;
    float *q_inv_norms, *k_inv_norms; /* [n], or NULL for dot products */
} Workspace;

/* The microkernel computes `rows` x `vectors` vectors of the result, from unpacked operands. */
INLINE void microkernel(const int rows, const int vectors, long K, const float *a, long rs_a,
                        long cs_a, const float *b, long N, float *out) {
    vec sum[TILE_ROWS][TILE_VECTORS];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < vectors; j++) sum[i][j] = splat(0.0f);
    for (long k = 0; k < K; k++) /* unrolling this loop makes GCC spill the sums */
        UNROLL for (int i = 0; i < rows; i++) {
            vec x = splat(a[i * rs_a + k * cs_a]);
            UNROLL for (int j = 0; j < vectors; j++) sum[i][j] += x * AT(b + k * N + j * LANES);
        }
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < vectors; j++) AT(out + i * N + j * LANES) = sum[i][j];
}

/* Computes a column strip that is `vectors` wide, in tiles of `step` rows, then of 4, then of 1. */
INLINE void strip(const int step, const int vectors, long M, long K, const float *a,
                  long rs_a, long cs_a, const float *b, long N, float *out) {
    long i = 0;
    for (; i + step <= M; i += step)
        microkernel(step, vectors, K, a + i * rs_a, rs_a, cs_a, b, N, out + i * N);
    for (; i + 4 <= M; i += 4)
        microkernel(4, vectors, K, a + i * rs_a, rs_a, cs_a, b, N, out + i * N);
    for (; i < M; i++)
        microkernel(1, vectors, K, a + i * rs_a, rs_a, cs_a, b, N, out + i * N);
}

/* out[M, N] = a[M, K] b[K, N]. `a` has any strides, and N is a multiple of LANES. */
static void small_matmul(long M, long K, long N, const float *a, long rs_a, long cs_a, const float *b, float *out) {
    for (long j = 0; j < N;) {
        const int mr = LANES == 16 ? TILE_ROWS : 6;
        long left = (N - j) / LANES, vectors = CEIL_DIV(left, CEIL_DIV(left, TILE_VECTORS));
        if (TILE_VECTORS == 4 && vectors == 4)
            strip(6, TILE_VECTORS, M, K, a, rs_a, cs_a, b + j, N, out + j);
        if (vectors == 3) strip(4, 3, M, K, a, rs_a, cs_a, b + j, N, out + j);
        if (vectors == 2) strip(mr, 2, M, K, a, rs_a, cs_a, b + j, N, out + j);
        if (vectors == 1) strip(mr, 1, M, K, a, rs_a, cs_a, b + j, N, out + j);
        j += vectors * LANES;
    }
}

/* Returns the dot product of two rows of the workspace, in every lane. */
INLINE vec dot(const float *a, const float *b, long width_pad) {
    vec sum = splat(0.0f);
    for (long c = 0; c < width_pad; c += LANES) sum += AT(a + c) * AT(b + c);
    return lane_sum(sum);
}

/* Gathers one head of the window's rows into the workspace. Given `inv_norms`, it scales each row
   to length 1, and keeps the factors there. A row of zeros, such as padding's key, gets 0. */
static void gather_head(const Workspace *w, const float *from, long stride, float *to, float *inv_norms) {
    const long n = w->n, width = w->dim, width_pad = w->dim_pad, *rows = w->rows;
    for (long i = 0; i < n; i++) {
        const float *row = from + rows[i] * stride;
        FOR_EACH_VECTOR(AT(to + i * width_pad + c) = READ(row);)
    }
    for (long i = 0; inv_norms && i < n; i++, to += width_pad) {
        const float norm = sqrtf(dot(to, to, width_pad)[0]);
        const float factor = inv_norms[i] = norm == 0.0f ? 0.0f : 1.0f / (norm < 1e-12f ? 1e-12f : norm);
        for (long c = 0; c < width_pad; c += LANES) AT(to + c) *= factor;
    }
}

/* result[n, dim] = weights[n, n] values[n, dim]. The weights may be transposed. */
static void weighted_sums(const Workspace *w, const float *weights, int transposed, const float *values) {
    small_matmul(w->n, w->n, w->dim_pad, weights, transposed ? 1 : w->n_pad, transposed ? w->n_pad : 1, values, w->result);
}

/* Scatters factor * result to the window's rows. */
static void scatter_head(const Workspace *w, float factor, float *to, long stride) {
    const long n = w->n, width = w->dim, width_pad = w->dim_pad, *rows = w->rows;
    const float *from = w->result;
    for (long i = 0; i < n; i++, from += width_pad) {
        float *row = to + rows[i] * stride;
        FOR_EACH_VECTOR(WRITE(row, AT(from + c) * factor);)
    }
}

/* Turns `result` from the gradient of rows of length 1 into that of the rows that they were scaled
   from. Returns the sum of the parts that it takes out, which lie along the rows. */
static float unit_backward(const Workspace *w, const float *units, const float *inv_norms) {
    const long width_pad = w->dim_pad;
    float *grad = w->result, total = 0.0f;
    for (long i = 0; i < w->n; i++, grad += width_pad, units += width_pad) {
        const vec along = dot(grad, units, width_pad);
        for (long c = 0; c < width_pad; c += LANES) AT(grad + c) = (AT(grad + c) - along * AT(units + c)) * inv_norms[i];
        total += along[0];
    }
    return total;
}

/* Prefetches one token's head in each of `parts` tensors that are `channels` wide. A window's rows
   lie far apart, so the hardware cannot predict them. */
INLINE void prefetch(const float *tensor, long token, long parts, long channels, long dim) {
    for (long part = 0; part < parts; part++)
        for (long c = 0; c < dim; c += 16)
            __builtin_prefetch(tensor + (token * parts + part) * channels + c, 0, 2);
}

/* out[n, n_pad] = a[n, dim] b[n, dim]^T */
static void matmul_nt(const Workspace *w, const float *a, const float *b, float *out) {
    for (long i = 0; i < w->n_pad; i += LANES)
        for (long c = 0; c < w->dim_pad; c += LANES)
            transpose_block(b + i * w->dim_pad + c, w->dim_pad, w->b_transposed + c * w->n_pad + i, w->n_pad);
    small_matmul(w->n, w->dim, w->n_pad, a, w->dim_pad, 1, w->b_transposed, out);
}

/* Replaces `keys` scores, at most WAYS, by e^(score - max_score), and returns `sum` plus those. */
INLINE vec exponentiate(float *scores, long stride, long keys, vec max_score, vec sum) {
    vec values[WAYS];
    EACH_WAY values[i] = AT(scores + MIN(i, keys - 1) * stride) - max_score;
    exp_negative(values);
    EACH_WAY if (i < keys) sum += AT(scores + i * stride) = values[i];
    return sum;
}

/* Fills q, k, v and probs. Meanwhile it prefetches the next window's rows of `next_qkv`,
   and this window's rows of `grad_out`, which may be NULL. */
static void probabilities(const Workspace *w, float scale, const float *qkv, const float *bias,
                          const float *next_qkv, const float *grad_out) {
    const long n = w->n, n_pad = w->n_pad, channels = w->channels, dim = w->dim;
    gather_head(w, qkv, 3 * channels, w->q, w->q_inv_norms);
    gather_head(w, qkv + channels, 3 * channels, w->k, w->k_inv_norms);
    gather_head(w, qkv + 2 * channels, 3 * channels, w->v, NULL);
    matmul_nt(w, w->k, w->q, w->probs);
    const float *restrict region = w->region;
    for (long first = 0; first < n; first += LANES) { /* the first of a vector's queries */
        float *restrict probs = w->probs + first;
        vec max_score = splat(-1e30f), sum = splat(0.0f), query_region = AT(region + first);
        for (long j = 0; j < n; j++) {
            vec mask = (vec)((query_region != region[j]) & (ivec)splat(MASKED));
            vec score = AT(probs + j * n_pad) * scale + load_masked(bias + j * n + first, n - first) + mask;
            max_score = maximum(max_score, AT(probs + j * n_pad) = score);
        }
        long j = 0;
        for (long row = first; j + WAYS <= n; j += WAYS) { /* The prefetches are spread over the loop. */
            for (int turn = 0; turn < LANES / 8 && row < MIN(first + LANES, n); turn++, row++) {
                prefetch(next_qkv, w->next_rows[row], 3, channels, dim);
                if (grad_out) prefetch(grad_out, w->rows[row], 1, channels, dim);
            }
            sum = exponentiate(probs + j * n_pad, n_pad, WAYS, max_score, sum);
        }
        if (j < n) sum = exponentiate(probs + j * n_pad, n_pad, n - j, max_score, sum);
        const vec factor = 1.0f / sum;
        for (long j = 0; j < n; j++) AT(probs + j * n_pad) *= factor;
    }
}

static void backward_window(const Workspace *w, float scale, const float *grad_out, float *grad_qkv,
                            float *grad_bias, float *grad_temperature) {
    const long n = w->n, n_pad = w->n_pad, channels = w->channels;
    float *restrict probs = w->probs, *restrict grad = w->grad_probs;
    gather_head(w, grad_out, channels, w->grad, NULL);
    weighted_sums(w, w->probs, 0, w->grad);
    scatter_head(w, 1.0f, grad_qkv + 2 * channels, 3 * channels);
    matmul_nt(w, w->v, w->grad, grad);
    for (long i = 0; i < n; i += LANES) { /* the softmax's backward */
        vec mean = splat(0.0f);
        for (long j = i; j < n * n_pad; j += n_pad) mean += AT(grad + j) * AT(probs + j);
        for (long j = i; j < n * n_pad; j += n_pad) AT(grad_bias + j) += AT(grad + j) = AT(probs + j) * (AT(grad + j) - mean);
    }
    weighted_sums(w, grad, 1, w->k);
    if (w->q_inv_norms) *grad_temperature += unit_backward(w, w->q, w->q_inv_norms);
    scatter_head(w, scale, grad_qkv, 3 * channels);
    weighted_sums(w, grad, 0, w->q);
    if (w->k_inv_norms) unit_backward(w, w->k, w->k_inv_norms);
    scatter_head(w, scale, grad_qkv + channels, 3 * channels);
}

/* Runs `count` windows from index `first` on. `row_map` gives their rows; if it is NULL, they are
   consecutive from row 0. qkv is [rows, 3, heads, dim], and `out` is [rows, heads, dim] or NULL.
   Given grad_out, it also writes grad_qkv and adds to grad_bias[slots, heads, n keys, n_pad],
   and for cosines to grad_temperatures[slots, heads]. The row map must have no padding. */
int attend(long threads, long slots, const Attention *a, long first, long count, const RowMap *row_map,
           const float *qkv, float *out, const float *grad_out, float *grad_qkv, float *grad_bias,
           float *grad_temperatures) {
    const long n = a->n, dim = a->dim, heads = a->heads, n_pad = ROUND_UP(n, LANES), dim_pad = ROUND_UP(dim, LANES);
    const long thin = n_pad * dim_pad, square = n * n_pad, floats = 6 * thin + 2 * square + 3 * n_pad;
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
            float *squares = m + 6 * thin, *lines = squares + 2 * square;
            const Workspace w = {n, dim, n_pad, dim_pad, heads * dim, rows, next_rows,
                                 m, m + thin, m + 2 * thin, m + 3 * thin, m + 4 * thin, m + 5 * thin,
                                 squares, squares + square, lines,
                                 a->temperatures ? lines + n_pad : NULL, a->temperatures ? lines + 2 * n_pad : NULL};
            const long slot = job / heads, head = job % heads, head_offset = head * dim;
            const float scale = a->temperatures ? a->scale * a->temperatures[head] : a->scale;
            float grad_scale = 0.0f;
            const long start = count * slot / slots, end = count * (slot + 1) / slots;
            for (long i = 0; start < end && i < n; i++) next_rows[i] = mapped_row(row_map, start * n + i);
            for (long at = start; at < end; at++) {
                const long is_last = at + 1 == end; /* then the next head may follow */
                const int64_t *regions = a->regions + (first + at) % a->windows * n;
                for (long i = 0; i < n; i++) {
                    rows[i] = next_rows[i], w.region[i] = regions[i];
                    next_rows[i] = mapped_row(row_map, (is_last ? start : at + 1) * n + i);
                }
                probabilities(&w, scale, qkv + head_offset, a->bias + head * n * n, qkv + head_offset + is_last * dim,
                              grad_out ? grad_out + head_offset : NULL);
                if (out) {
                    weighted_sums(&w, w.probs, 1, w.v);
                    scatter_head(&w, 1.0f, out + head_offset, w.channels);
                }
                if (grad_out)
                    backward_window(&w, scale, grad_out + head_offset, grad_qkv + head_offset, grad_bias + job * square,
                                    &grad_scale);
            }
            if (grad_temperatures) grad_temperatures[job] += grad_scale * a->scale;
        }
        free(block);
    }
    return failed;
}

int lanes(void) { return LANES; }
