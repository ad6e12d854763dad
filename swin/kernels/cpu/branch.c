/* A fused half-block: out = x + scale * second(middle(first(norm(x)))), where `first` and `second`
   are linear layers with weights W1 and W2, and `middle` is window attention or GELU. V2 has the
   norm last instead: out = x + scale * norm(second(middle(first(x)))). Without a norm there is no
   residual either, which leaves a plain MLP.

   The rows (tokens) are cut into row tiles of at most `run` rows; for attention, whole windows.
   A tile goes through every step before the next tile starts, so the intermediate results live
   in a tile-sized workspace. The row map gathers x and scatters `out`, which does the padding, the
   shift and the window partition, and skips the samples that stochastic depth dropped. Those are
   only copied.

   Forward, for each tile:
     1. normed = LayerNorm(x)
     2. hidden = normed W1^T + b1      GEMM; the only activation besides x that is saved for
                                       backward, as float32 for FLOAT, else as int16 (storing.c)
     3. active = middle(hidden)
     4. y      = active W2^T + b2      GEMM
     5. out    = x + scale * y

   Backward, for each tile:
     1. grad        = scale * grad_out      its column sums are the gradient of b2
     2. grad_active = grad W2               GEMM
     3. grad_hidden = middle's backward     also recomputes `active` from the saved `hidden`; the
                                            column sums are the gradient of b1
     4. grad_W2    += grad^T active         GEMM whose K is the tile's rows; skipped if W2 is frozen
     5. grad_W1    += grad_hidden^T normed  likewise, after recomputing `normed` from x
     6. grad_normed = grad_hidden W1        GEMM
     7. grad_x      = grad_out + LayerNorm's backward of grad_normed

   With the norm last, `normed` is x itself. The norm then comes before step 5 of forward, which
   also saves y, and its backward moves from step 7 to step 1.

   branches.py chooses the threading. With several `parts`, the rows are divided among them, and
   each part runs on one thread with its own workspace and its own parameter gradients, which Python
   adds up. With one part, the tiles run in turn, and all threads share each step. */
#include "kernels.h"

typedef struct {
    long type, parts, slots, window_slots; /* a slot is one partial sum of a part (see rows.c) */
    long rows, run;                        /* the rows in all, and the most in a row tile */
    long width, hidden, inner, out_width;  /* the widths of x, `hidden`, `active` and `out` */
    long samples, kept, norms_last;
    double eps, scale;
    RowMap row_map;
    const Attention *attention;           /* or NULL for GELU */
    const float *norm_weight, *norm_bias; /* without them, there is no residual either */
    Operand first, second;                /* each GEMM's B operand: W forward, W^T backward */
    const float *first_bias, *second_bias;
    const float *x;
    float *stored; /* [rows, stored_floats], or NULL if there is to be no backward */
    float *y;      /* [rows, width] if there is to be a backward and the norm is last, else NULL */
    float *out;    /* in backward, the gradient of x */
    /* These are for backward only. A weight's gradient is [parts, ...], or NULL if it is frozen. */
    const float *grad_out;
    float *grad_first, *grad_second;
    float *sums;      /* for each part: [slots, 2, width], [slots, hidden] and [slots, out_width] */
    float *grad_bias; /* of the position bias: [parts, window_slots, heads, n, n_pad] */
    float *grad_temperatures; /* [parts, window_slots, heads], or NULL */
} Branch;

INLINE Operand row_major(const float *x, long width) { return (Operand){x, width, 1, NULL}; }
INLINE Operand col_major(const float *x, long width) { return (Operand){x, 1, width, NULL}; }

/* Allocates [run, width] floats from the workspace, aligned to a cache line. */
#define ALLOCATE(width) (memory += ROUND_UP(b->run * (width), 16), memory - ROUND_UP(b->run * (width), 16))

/* Returns the first GEMM's input, which it puts into `narrow` unless x serves as it is. */
static const float *first_input(long threads, const Branch *b, Rows r, float *narrow, float *moments) {
    if (!b->norm_weight) return b->x + r.first * r.width;
    if (b->norms_last) gather_rows(threads, threads, r, b->x, 1.0f, narrow, NULL);
    else normalize(threads, r, b->eps, b->x, b->norm_weight, b->norm_bias, narrow, moments);
    return narrow;
}

/* Runs one row tile. `narrow` holds normed, and then y. */
static int forward(long threads, const Branch *b, long start, long count, float *memory) {
    const Rows r = {start, count, b->width, &b->row_map};
    const Attention *a = b->attention;
    float *moments = ALLOCATE(2), *narrow = ALLOCATE(b->width), *active = ALLOCATE(b->inner);
    float *stored = b->stored ? b->stored + start * stored_floats(b->type, b->hidden) : NULL;
    float *hidden = stored && b->type == FLOAT ? stored : a ? ALLOCATE(b->hidden) : active;
    const int has_norm = b->norm_weight != NULL;
    float *y = !has_norm ? b->out + start * b->out_width : b->y ? b->y + start * b->width : narrow;

    const Operand input = row_major(first_input(threads, b, r, narrow, moments), b->width);
    if (gemm(threads, b->type, count, b->hidden, b->width, input, b->first, b->first_bias, 0, hidden)) return 1;
    float *quantized = stored == hidden ? NULL : stored;
    if (a && quantized) quantize_rows(threads, count, b->hidden, hidden, quantized);
    if (!a) gelu(threads, (Rows){0, count, b->hidden, NULL}, hidden, active, quantized);
    else if (attend(threads, b->window_slots, a, start / a->n, count / a->n, NULL, hidden, active, NULL, NULL, NULL, NULL))
        return 1;
    if (gemm(threads, b->type, count, b->out_width, b->inner, row_major(active, b->inner), b->second,
             b->second_bias, 0, y))
        return 1;
    if (b->norms_last)
        normalize(threads, (Rows){0, count, b->width, NULL}, b->eps, y, b->norm_weight, b->norm_bias, narrow, moments);
    if (has_norm) add_residual(threads, r, b->x, b->scale, narrow, b->out);
    return 0;
}

/* Runs one row tile. `narrow` holds normed, and then grad_normed. `accumulate` is set for every
   tile of a part but the first. */
static int backward(long threads, const Branch *b, long part, long accumulate, long start, long count, float *memory) {
    const long width = b->width, slots = b->slots, type = b->type;
    const Rows r = {start, count, width, &b->row_map}, hidden_rows = {0, count, b->hidden, NULL};
    const Attention *a = b->attention;
    float *moments = ALLOCATE(2), *narrow = ALLOCATE(width), *active = ALLOCATE(b->inner), *grad = ALLOCATE(b->out_width);
    float *grad_active = ALLOCATE(b->inner), *grad_hidden = a ? ALLOCATE(b->hidden) : grad_active;
    float *norm_sums = b->sums + part * slots * (2 * width + b->hidden + b->out_width);
    float *first_sums = norm_sums + slots * 2 * width, *second_sums = first_sums + slots * b->hidden;
    float *stored = b->stored + start * stored_floats(type, b->hidden);
    float *hidden = type == FLOAT ? stored : a ? ALLOCATE(b->hidden) : active;
    const int has_norm = b->norm_weight != NULL;

    if (b->norms_last) {
        const Rows own = {0, count, width, NULL};
        const float *y = b->y + start * width;
        normalize(threads, own, b->eps, y, b->norm_weight, b->norm_bias, narrow, moments); /* for the moments */
        gather_rows(threads, slots, r, b->grad_out, b->scale, narrow, NULL);
        normalize_backward(threads, slots, own, y, b->norm_weight, moments, narrow, NULL, grad, norm_sums);
        gather_rows(threads, slots, own, grad, 1.0f, NULL, second_sums);
    } else
        gather_rows(threads, slots, (Rows){start, count, b->out_width, r.row_map}, b->grad_out, b->scale, grad, second_sums);
    if (gemm(threads, type, count, b->inner, b->out_width, row_major(grad, b->out_width), b->second, NULL, 0, grad_active))
        return 1;
    const float *quantized = stored == hidden ? NULL : stored;
    if (a) {
        if (quantized) dequantize_rows(threads, count, b->hidden, quantized, hidden);
        const long first_job = part * b->window_slots * a->heads;
        float *grad_bias = b->grad_bias + first_job * a->n * ROUND_UP(a->n, LANES);
        if (attend(threads, b->window_slots, a, start / a->n, count / a->n, NULL, hidden, active, grad_active,
                   grad_hidden, grad_bias, b->grad_temperatures ? b->grad_temperatures + first_job : NULL))
            return 1;
        gather_rows(threads, slots, hidden_rows, grad_hidden, 1.0f, NULL, first_sums);
    } else gelu_backward(threads, slots, hidden_rows, hidden, quantized, active, grad_active, first_sums);
    if (b->grad_second && gemm(threads, type, b->out_width, b->inner, count, col_major(grad, b->out_width),
                               col_major(active, b->inner), NULL, accumulate,
                               b->grad_second + part * b->out_width * b->inner))
        return 1;

    const Operand input = col_major(first_input(threads, b, r, narrow, moments), width);
    if (b->grad_first && gemm(threads, type, b->hidden, width, count, col_major(grad_hidden, b->hidden), input,
                              NULL, accumulate, b->grad_first + part * b->hidden * width))
        return 1;
    if (gemm(threads, type, count, width, b->hidden, row_major(grad_hidden, b->hidden), b->first, NULL, 0,
             has_norm ? narrow : b->out + start * width))
        return 1;
    if (b->norms_last) add_residual(threads, r, b->grad_out, 1.0f, narrow, b->out);
    else if (has_norm)
        normalize_backward(threads, slots, r, b->x, b->norm_weight, moments, narrow, b->grad_out, b->out, norm_sums);
    return 0;
}

/* Cuts one part's rows into tiles of nearly equal size, and runs them forward or backward. */
static int run_part(long threads, const Branch *b, long part) {
    const long unit = b->attention ? b->attention->n : 1, units = b->rows / unit;
    const long first = units * part / b->parts, own = units * (part + 1) / b->parts - first;
    const long tiles = CEIL_DIV(own * unit, b->run);
    float *block = scratch(b->run * (2 + b->width + b->out_width + 2 * b->inner + (b->attention ? 2 * b->hidden : 0)) + 7 * 16);
    float *memory = aligned(block);
    int failed = !block;
    for (long tile = 0; tile < tiles && !failed; tile++) {
        const long start = (first + own * tile / tiles) * unit, count = (first + own * (tile + 1) / tiles) * unit - start;
        failed = b->grad_out ? backward(threads, b, part, tile > 0, start, count, memory)
                             : forward(threads, b, start, count, memory);
    }
    free(block);
    return failed;
}

/* Copies the dropped samples of x to `out`, or in backward those of grad_out. */
static void copy_dropped(long threads, const Branch *b) {
    const long floats = b->row_map.map_tokens * b->width;
    const float *from = b->grad_out ? b->grad_out : b->x;
    IN_PARALLEL(thread, threads)
        for (long sample = 0, kept = 0; sample < b->samples; sample++) {
            const long start = floats * thread / threads, end = floats * (thread + 1) / threads;
            if (kept < b->kept && b->row_map.samples[kept] == sample) kept++;
            else memcpy(b->out + sample * floats + start, from + sample * floats + start, (end - start) * sizeof(float));
        }
}

int branch(long threads, const Branch *b) {
    if (b->row_map.samples) copy_dropped(threads, b);
    if (b->parts == 1) return run_part(threads, b, 0);
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (long part = 0; part < b->parts; part++) failed |= run_part(1, b, part);
    return failed;
}
