/* Shifted-window attention, one (window, head) at a time, so that the scores never leave the
   cache. The shift and the window partition are only the addresses that it reads and writes.
   Backward recomputes the probabilities. No sum's order depends on the number of threads. */
#include "vector.h"

#define MASKED -100.0f
#define PADDING -1e30f
#define TILE_ROWS 8
#define TILE_VECTORS (LANES == 16 ? 4 : 3) /* AVX-512 also has twice the registers */

typedef struct {
    long batch, windows, n, heads, dim; /* n tokens in a window; dim channels in a head */
    long n_up, dim_up;                  /* both rounded up to whole vectors */
    const float *qkv;                   /* [batch, windows * n, 3, heads, dim] */
    const int64_t *tokens, *regions;    /* [windows, n] */
    float scale;
} Problem;

/* Per thread. Matrices are [n_up, dim_up], or their transposes, or [n_up, n_up]. */
typedef struct {
    float *q, *k, *v, *turned, *grad, *result, *bias, *probs, *grad_probs, *region;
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

static void read_rows(const Problem *p, const int64_t *tokens, const float *from, long stride,
                      float factor, float *to) {
    const long n = p->n, width = p->dim, width_up = p->dim_up;
    for (long i = 0; i < n; i++, to += width_up) {
        const float *row = from + tokens[i] * stride;
        FOR_EACH_VECTOR(AT(to + c) = READ(row) * factor;)
    }
}

static void write_rows(const Problem *p, const int64_t *tokens, const float *from, float factor,
                       float *to, long stride) {
    const long n = p->n, width = p->dim, width_up = p->dim_up;
    for (long i = 0; i < n; i++, from += width_up) {
        float *row = to + tokens[i] * stride;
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
static void pair_products(const Problem *p, Workspace *w, const float *a, const float *b, float *out) {
    for (long i = 0; i < p->n_up; i += LANES)
        for (long c = 0; c < p->dim_up; c += LANES)
            transpose_block(b + i * p->dim_up + c, p->dim_up, w->turned + c * p->n_up + i, p->n_up);
    small_matmul(p->n, p->dim, p->n_up, a, p->dim_up, 1, w->turned, out);
}

/* Fills q (scaled), k, v and probs for window `at` of the batch. The window's rows of `grad_out`
   (which may be NULL) and `out` are fetched meanwhile, and the next window's of qkv. */
static void probabilities(const Problem *p, Workspace *w, long at, long head, const float *grad_out,
                          const float *out) {
    const long n = p->n, n_up = p->n_up, dim = p->dim, channels = p->heads * dim;
    const long image = at / p->windows, window = at % p->windows;
    const long next = MIN(at + 1, p->batch * p->windows - 1), next_window = next % p->windows;
    const int64_t *tokens = p->tokens + window * n;
    const float *qkv = p->qkv + image * p->windows * n * 3 * channels + head * p->dim;
    read_rows(p, tokens, qkv, 3 * channels, p->scale, w->q);
    read_rows(p, tokens, qkv + channels, 3 * channels, 1.0f, w->k);
    read_rows(p, tokens, qkv + 2 * channels, 3 * channels, 1.0f, w->v);
    pair_products(p, w, w->q, w->k, w->probs);
    for (long i = 0; i < n; i++) w->region[i] = p->regions[window * n + i];

    /* Three passes over all rows, not one per row: each row's steps wait for one another. */
    float *restrict probs = w->probs, *restrict row_value = w->result;
    const float *restrict bias = w->bias, *restrict region = w->region;
    for (long i = 0; i < n; i++) {
        long token = (at - window) * n + tokens[i];
        prefetch(out + head * dim, token, grad_out ? 3 : 1, channels, dim);
        if (grad_out) prefetch(grad_out + head * dim, token, 1, channels, dim);
        vec top = splat(PADDING);
        for (long j = 0; j < n_up; j += LANES) {
            vec mask = (vec)((AT(region + j) != region[i]) & (ivec)splat(MASKED));
            top = larger(top, AT(probs + i * n_up + j) += AT(bias + i * n_up + j) + mask);
        }
        row_value[i] = lane_max(top)[0];
    }
    for (long i = 0; i < n; i++) {
        long token = (next - next_window) * n + p->tokens[next_window * n + i];
        prefetch(p->qkv + head * dim, token, 3, channels, dim);
        vec sum = splat(0.0f), top = splat(row_value[i]);
        for (long j = i * n_up; j < (i + 1) * n_up; j += LANES)
            sum += AT(probs + j) = exp_negative(AT(probs + j) - top);
        row_value[i] = 1.0f / lane_sum(sum)[0];
    }
    for (long i = 0; i < n; i++) {
        vec factor = splat(row_value[i]);
        for (long j = i * n_up; j < (i + 1) * n_up; j += LANES) AT(probs + j) *= factor;
    }
}

static void backward_window(const Problem *p, Workspace *w, const int64_t *tokens,
                            const float *grad_out, float *grad_qkv, float *grad_bias) {
    const long n = p->n, n_up = p->n_up, channels = p->heads * p->dim;
    float *probs = w->probs, *grad = w->grad_probs;
    read_rows(p, tokens, grad_out, channels, 1.0f, w->grad);
    small_matmul(n, n, p->dim_up, probs, 1, n_up, w->grad, w->result);
    write_rows(p, tokens, w->result, 1.0f, grad_qkv + 2 * channels, 3 * channels);

    pair_products(p, w, w->grad, w->v, grad);
    for (long row = 0; row < n * n_up; row += n_up) { /* through the softmax */
        vec mean = splat(0.0f);
        for (long j = row; j < row + n_up; j += LANES) mean += AT(grad + j) * AT(probs + j);
        mean = lane_sum(mean);
        for (long j = row; j < row + n_up; j += LANES) {
            vec value = AT(probs + j) * (AT(grad + j) - mean);
            AT(grad + j) = value;
            AT(grad_bias + j) += value;
        }
    }
    small_matmul(n, n, p->dim_up, grad, n_up, 1, w->k, w->result);
    write_rows(p, tokens, w->result, p->scale, grad_qkv, 3 * channels);
    small_matmul(n, n, p->dim_up, grad, 1, n_up, w->q, w->result);
    write_rows(p, tokens, w->result, 1.0f, grad_qkv + channels, 3 * channels);
}

/* Forward when grad_out is NULL: `out` is [batch, tokens, channels].
   Backward otherwise: `out` is the gradient of qkv, and grad_bias, which starts at zero, is
   [slots, heads, n, n_up] with one slot for each share of the windows.
   Returns 1 when memory runs out. */
int attention(long threads, long slots, long batch, long windows, long n, long heads, long dim,
              double scale, const float *qkv, const float *bias, const int64_t *tokens,
              const int64_t *regions, const float *grad_out, float *out, float *grad_bias) {
    const Problem p = {batch, windows, n, heads, dim, ROUND_UP(n, LANES), ROUND_UP(dim, LANES),
                       qkv, tokens, regions, (float)scale};
    const long thin = p.n_up * p.dim_up, square = p.n_up * p.n_up, channels = heads * dim;
    const long floats = 6 * thin + 3 * square + p.n_up, total = batch * windows;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        float *m = scratch(floats);
        if (m) memset(m, 0, floats * sizeof(float));
        failed = !m;
#pragma omp for schedule(dynamic)
        for (long job = 0; job < slots * heads; job++) {
            if (!m) continue;
            float *squares = m + 6 * thin;
            Workspace w = {m, m + thin, m + 2 * thin, m + 3 * thin, m + 4 * thin, m + 5 * thin,
                           squares, squares + square, squares + 2 * square, squares + 3 * square};
            long slot = job / heads, head = job % heads;
            for (long i = 0; i < n; i++) {
                memcpy(w.bias + i * p.n_up, bias + (head * n + i) * n, n * sizeof(float));
                for (long j = n; j < p.n_up; j++) w.bias[i * p.n_up + j] = PADDING;
            }
            for (long at = total * slot / slots; at < total * (slot + 1) / slots; at++) {
                long image = at / windows, window = at % windows;
                long start = image * windows * n * channels;
                probabilities(&p, &w, at, head, grad_out, out);
                if (grad_out) {
                    backward_window(&p, &w, tokens + window * n, grad_out + start + head * dim,
                                    out + 3 * start + head * dim, grad_bias + job * n * p.n_up);
                } else {
                    small_matmul(n, n, p.dim_up, w.probs, p.n_up, 1, w.v, w.result);
                    write_rows(&p, tokens + window * n, w.result, 1.0f, out + start + head * dim, channels);
                }
            }
        }
        free(m);
    }
    return failed;
}

int lanes(void) { return LANES; }
