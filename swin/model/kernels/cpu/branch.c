/* Half a block in one call: x + scale * second(middle(first(norm(x)))), where `first` and `second`
   are linear, and `middle` is attention or GELU. The rows go through all of it in runs, so that
   only x, the result and the input of `middle` ever leave the cache.
   With several `parts`, each takes its share of the rows on one thread, and has its own sums.
   With one part, all threads work on each step of a run. */
#include "kernels.h"

typedef struct {
    long type, parts, slots, window_slots; /* slots for the sums of one part */
    long rows, run;                        /* in all, and at most in a run; both whole windows */
    long width, hidden, inner, out_width;  /* of x, before and after `middle`, and of the result */
    long samples, kept;
    double eps, scale;
    Places places;
    const Attention *attention;           /* or NULL for GELU */
    const float *norm_weight, *norm_bias; /* without them, there is no residual either */
    Operand first, second;                /* as each product's b, so backward has them transposed */
    const float *first_bias, *second_bias;
    const float *x;
    float *stored; /* [rows, stored_floats], or NULL if there is to be no backward */
    float *out;    /* backward, the gradient of x */
    /* Backward only. The weights' gradients are [parts, ...], and NULL where none is wanted. */
    const float *grad_out;
    float *grad_first, *grad_second;
    float *sums;      /* [parts, slots * (2 * width + hidden + out_width)], in four tables */
    float *grad_bias; /* of attention: [parts, window_slots, heads, n, n_up] */
} Branch;

INLINE Operand by_rows(const float *x, long width) { return (Operand){x, width, 1, NULL}; }
INLINE Operand by_columns(const float *x, long width) { return (Operand){x, 1, width, NULL}; }

/* The next `width` floats of each row of a run, in the scratch space. */
#define TAKE(width) (memory += ROUND_UP(b->run * (width), 16), memory - ROUND_UP(b->run * (width), 16))

static int forward(long threads, const Branch *b, long start, long count, float *memory) {
    const Rows r = {start, count, b->width, &b->places};
    const Attention *a = b->attention;
    float *moments = TAKE(2), *narrow = TAKE(b->width), *active = TAKE(b->inner);
    float *stored = b->stored ? b->stored + start * stored_floats(b->type, b->hidden) : NULL;
    float *hidden = stored && b->type == FLOAT ? stored : a ? TAKE(b->hidden) : active;
    const int whole = b->norm_weight != NULL;

    if (whole) normalize(threads, r, b->eps, b->x, b->norm_weight, b->norm_bias, narrow, moments);
    const Operand input = by_rows(whole ? narrow : b->x + start * b->width, b->width);
    if (product(threads, b->type, count, b->hidden, b->width, input, b->first, b->first_bias, 0, hidden)) return 1;
    if (stored && stored != hidden) compress(threads, count, b->hidden, hidden, stored);
    if (!a) gelu(threads, (Rows){0, count, b->hidden, NULL}, hidden, active);
    else if (attend(threads, b->window_slots, a, start / a->n, count / a->n, NULL, hidden, active, NULL, NULL, NULL))
        return 1;
    if (product(threads, b->type, count, b->out_width, b->inner, by_rows(active, b->inner), b->second,
                b->second_bias, 0, whole ? narrow : b->out + start * b->out_width))
        return 1;
    if (whole) add_rows(threads, r, b->x, b->scale, narrow, b->out);
    return 0;
}

/* `adds` is set for all but the first run of a part. */
static int backward(long threads, const Branch *b, long part, long adds, long start, long count, float *memory) {
    const long width = b->width, slots = b->slots, type = b->type;
    const Rows r = {start, count, width, &b->places}, wide = {0, count, b->hidden, NULL};
    const Attention *a = b->attention;
    float *moments = TAKE(2), *narrow = TAKE(width), *active = TAKE(b->inner), *grad = TAKE(b->out_width);
    float *grad_active = TAKE(b->inner), *grad_hidden = a ? TAKE(b->hidden) : grad_active;
    float *norm_sums = b->sums + part * slots * (2 * width + b->hidden + b->out_width);
    float *first_sums = norm_sums + slots * 2 * width, *second_sums = first_sums + slots * b->hidden;
    float *stored = b->stored + start * stored_floats(type, b->hidden);
    float *hidden = type == FLOAT ? stored : a ? TAKE(b->hidden) : active;
    const int whole = b->norm_weight != NULL;

    take_rows(threads, slots, (Rows){start, count, b->out_width, r.places}, b->grad_out, b->scale, grad, second_sums);
    if (product(threads, type, count, b->inner, b->out_width, by_rows(grad, b->out_width), b->second, NULL, 0, grad_active))
        return 1;
    if (stored != hidden) expand(threads, count, b->hidden, stored, hidden);
    if (a) {
        float *grad_bias = b->grad_bias + part * b->window_slots * a->heads * a->n * ROUND_UP(a->n, LANES);
        if (attend(threads, b->window_slots, a, start / a->n, count / a->n, NULL, hidden, active, grad_active,
                   grad_hidden, grad_bias))
            return 1;
        take_rows(threads, slots, wide, grad_hidden, 1.0f, NULL, first_sums);
    } else gelu_backward(threads, slots, wide, hidden, active, grad_active, first_sums);
    if (b->grad_second && product(threads, type, b->out_width, b->inner, count, by_columns(grad, b->out_width),
                                  by_columns(active, b->inner), NULL, adds, b->grad_second + part * b->out_width * b->inner))
        return 1;

    if (whole) normalize(threads, r, b->eps, b->x, b->norm_weight, b->norm_bias, narrow, moments);
    const Operand input = by_columns(whole ? narrow : b->x + start * width, width);
    if (b->grad_first && product(threads, type, b->hidden, width, count, by_columns(grad_hidden, b->hidden), input,
                                 NULL, adds, b->grad_first + part * b->hidden * width))
        return 1;
    if (product(threads, type, count, width, b->hidden, by_rows(grad_hidden, b->hidden), b->first, NULL, 0,
                whole ? narrow : b->out + start * width))
        return 1;
    if (whole) normalize_backward(threads, slots, r, b->x, b->norm_weight, moments, narrow, b->grad_out, b->out, norm_sums);
    return 0;
}

static int take_part(long threads, const Branch *b, long part) {
    const long unit = b->attention ? b->attention->n : 1, units = b->rows / unit;
    const long first = units * part / b->parts, own = units * (part + 1) / b->parts - first;
    const long runs = CEIL_DIV(own * unit, b->run);
    float *block = scratch(b->run * (2 + b->width + b->out_width + 2 * b->inner + (b->attention ? 2 * b->hidden : 0)) + 7 * 16);
    float *memory = aligned(block);
    int failed = !block;
    for (long run = 0; run < runs && !failed; run++) {
        const long start = (first + own * run / runs) * unit, count = (first + own * (run + 1) / runs) * unit - start;
        failed = b->grad_out ? backward(threads, b, part, run > 0, start, count, memory)
                             : forward(threads, b, start, count, memory);
    }
    free(block);
    return failed;
}

/* A dropped sample passes on as it is, and so does its gradient. */
static void pass_dropped(long threads, const Branch *b) {
    const long floats = b->places.tokens * b->width;
    const float *from = b->grad_out ? b->grad_out : b->x;
    IN_PARALLEL(thread, threads)
        for (long sample = 0, kept = 0; sample < b->samples; sample++) {
            const long start = floats * thread / threads, end = floats * (thread + 1) / threads;
            if (kept < b->kept && b->places.samples[kept] == sample) kept++;
            else memcpy(b->out + sample * floats + start, from + sample * floats + start, (end - start) * sizeof(float));
        }
}

int branch(long threads, const Branch *b) {
    if (b->places.samples) pass_dropped(threads, b);
    if (b->parts == 1) return take_part(threads, b, 0);
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(dynamic) reduction(| : failed)
    for (long part = 0; part < b->parts; part++) failed |= take_part(1, b, part);
    return failed;
}
