/* Matrix products of float32 inputs and results, which packing.h may round in between.
   Each result is summed in the order of the depth, whatever the threads and the other rows. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "packing.h"

/* Three quarters of the registers hold a tile's sums. */
#define PANEL (2 * LANES)          /* columns of a tile */
#define TILE_ROWS (3 * LANES / 4)  /* at the last rows, a third or two of these */
#define PANEL_FITS_L1 (LANES == 8) /* if so, the tiles go down a panel of b before they go across */
#define BLOCK_ROWS 48
#define LINE 16                      /* floats in a cache line */
#define BETWEEN_FETCHES (64 / LANES) /* words */

/* Lines that will soon be needed, which are fetched two at a time within the tiles. */
typedef struct {
    const float *run;
    long stride, runs, length, at;
} Ahead;

INLINE void fetch(Ahead *ahead) {
    __builtin_prefetch(ahead->run + ahead->at, 0, 2);
    __builtin_prefetch(ahead->run + ahead->at + LINE, 0, 2);
    if ((ahead->at += 2 * LINE) >= ahead->length) ahead->at = 0, ahead->run += ahead->stride, ahead->runs--;
}

/* Given an intrinsic, GCC moves the sums from register to register. */
INLINE vec add_product(vec sum, vec x, vec y) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
}

INLINE vec add_whole(vec sum, vec x, vec y) {
#ifdef __AVX512VNNI__
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#else
    vec product;
    __asm__ volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(x), "v"(y));
#endif
    return sum;
}

INLINE void add_word(const int type, const int rows, vec sum[TILE_ROWS][2], const float *a, long a_row,
                     const float *b) {
    const vec y[2] = {AT(b), AT(b + LANES)};
    UNROLL for (int i = 0; i < rows; i++) {
        vec x = splat(a[i * a_row]);
        UNROLL for (int j = 0; j < 2; j++)
            sum[i][j] = type == INT16  ? add_whole(sum[i][j], x, y[j])
                        : type == BF16 ? add_rounded(sum[i][j], x, y[j])
                                       : add_product(sum[i][j], x, y[j]);
    }
}

typedef struct {
    const float *a, *b, *a_scales, *b_scales, *bias;
    float *out;
    long words, rows, columns, stride, adds;
} Tile;

INLINE void store_tile(const int type, const int rows, vec sum[TILE_ROWS][2], const Tile t, long high, long wide) {
    UNROLL for (int j = 0; j < 2; j++) {
        const long count = wide - j * LANES;
        const vec bias = t.bias ? load_some(t.bias + j * LANES, count) : splat(0.0f);
        const vec b_scales = FACTOR(load_some(t.b_scales + j * LANES, count));
        float *out = t.out + j * LANES;
        UNROLL for (int i = 0; i < rows; i++, out += t.stride)
            if (i < high) {
                const vec before = t.adds ? load_some(out, count) : bias;
                vec found = sum[i][j];
                if (type == INT16) found = __builtin_convertvector((ivec)found, vec) * t.a_scales[i] * b_scales;
                store_some(out, count, found + before);
            }
    }
}

INLINE void tile(const int type, const int rows, const long a_row, const long a_word, const Tile *t,
                 Ahead ahead[2]) {
    vec sum[TILE_ROWS][2];
    UNROLL for (int i = 0; i < rows; i++) sum[i][0] = sum[i][1] = splat(0.0f);
    const float *a = t->a, *b = t->b, *out = t->out, *const last = out + rows * t->stride;
    long left = t->words;
    for (; left >= BETWEEN_FETCHES; left -= BETWEEN_FETCHES) {
        if (out < last) {
            for (int j = 0; j < PANEL; j += LINE) __builtin_prefetch(out + j, 1);
            out += t->stride;
        } else if (ahead[0].runs > 0) fetch(ahead);
        else if (ahead[1].runs > 0) fetch(ahead + 1);
        UNROLL for (int w = 0; w < BETWEEN_FETCHES; w++, a += a_word, b += PANEL) add_word(type, rows, sum, a, a_row, b);
    }
    for (; left; left--, a += a_word, b += PANEL) add_word(type, rows, sum, a, a_row, b);
    if (t->rows >= rows && t->columns >= PANEL) store_tile(type, rows, sum, *t, rows, PANEL);
    else store_tile(type, rows, sum, *t, t->rows, t->columns);
}

#define TILE_OF(name, type, a_row, a_word)                                                  \
    static __attribute__((noinline)) void name(const Tile *t, Ahead *a) {                   \
        if (3 * t->rows > 2 * TILE_ROWS) tile(type, TILE_ROWS, a_row, a_word, t, a);        \
        else if (3 * t->rows > TILE_ROWS) tile(type, TILE_ROWS / 3 * 2, a_row, a_word, t, a); \
        else tile(type, TILE_ROWS / 3, a_row, a_word, t, a);                                \
    }
#define TILES_OF(type) TILE_OF(type##_along, type, ROW_STRIDE, 1) TILE_OF(type##_across, type, 1, BLOCK_ROWS)
TILES_OF(FLOAT) TILES_OF(BF16) TILES_OF(INT16)
static void (*const tiles[][2])(const Tile *, Ahead *) = {
    {FLOAT_across, FLOAT_along}, {BF16_across, BF16_along}, {INT16_across, INT16_along}};

/* Calls an inline function with the type as a constant. */
#define WITH_TYPE(function, ...) \
    (type == INT16 ? function(INT16, __VA_ARGS__) : type == BF16 ? function(BF16, __VA_ARGS__) : function(FLOAT, __VA_ARGS__))

INLINE Operand from(Operand x, long i, long k) {
    return (Operand){x.data + i * x.across + k * x.along, x.across, x.along, NULL};
}

/* The words in each of the even blocks of a depth. */
INLINE long block_words(long type, long depth) {
    return ROUND_UP(CEIL_DIV(depth, STEPS(type) * CEIL_DIV(depth, STEPS(type) * BLOCK_WORDS)), LANES);
}

/* A packed block of b is the scales of its columns, and then its panels. */
INLINE long block_floats(long columns, long words) { return ROUND_UP(columns, PANEL) * (1 + words); }

static void pack_b(long type, Operand b, long columns, long depth, long words, float *panels, float *scales) {
    WITH_TYPE(pack_across, PANEL, b, columns, depth, words, panels, scales);
}

long packed_floats(long type, long columns, long depth) {
    const long words = block_words(type, depth);
    return CEIL_DIV(depth, STEPS(type) * words) * block_floats(columns, words);
}

/* All of b, for the products that will use it. */
int pack(long threads, long type, long columns, long depth, const Operand *b, float *out) {
    const long words = block_words(type, depth), deep = STEPS(type) * words, wide = 4 * PANEL;
    const long across = CEIL_DIV(columns, wide);
    IN_PARALLEL(job, across * CEIL_DIV(depth, deep)) {
        const long j = job % across * wide, k = job / across * deep;
        float *block = out + job / across * block_floats(columns, words);
        pack_b(type, from(*b, j, k), MIN(wide, columns - j), MIN(deep, depth - k), words,
               block + ROUND_UP(columns, PANEL) + j * words, block + j);
    }
    return 0;
}

/* A rectangle of the result. Its work is a list of tickets, one for each block of the depth and
   block of rows, so that a thread with nothing left can help a slower one. */
typedef struct {
    Operand a, b;
    long left, rows, columns, depth, adds, stride; /* `left` is its first column */
    const float *bias;
    float *out;
    atomic_long *next_ticket, *depth_done; /* the latter for each block of rows */
} Rectangle;

INLINE void take_tickets(const int type, const Rectangle r, float *packed_a, float *own_b) {
    const long words = block_words(type, r.depth), deep = STEPS(type) * words, along = r.a.along == 1;
    const long blocks = CEIL_DIV(r.rows, BLOCK_ROWS), tickets = blocks * CEIL_DIV(r.depth, deep);
    const long b_block = block_floats(r.stride, words);
    const float *b_scales = own_b, *panels = own_b + BLOCK_COLUMNS;
    float a_scales[BLOCK_ROWS];
    Ahead ahead[2] = {{0}};
    for (long ticket, ready = -1; (ticket = (*r.next_ticket)++) < tickets;) {
        const long k = ticket / blocks * deep, now = MIN(deep, r.depth - k);
        const long top = ticket % blocks * BLOCK_ROWS, high = MIN(BLOCK_ROWS, r.rows - top);
        if (ready != k && r.b.packed) {
            const float *block = r.b.packed + k / deep * b_block, *first = r.b.packed + ROUND_UP(r.stride, PANEL);
            b_scales = block + r.left, panels = first + k / deep * b_block + r.left * words;
            const long is_last = k + now == r.depth, beside = r.left + r.columns;
            ahead[1] = (Ahead){is_last ? first + beside * words : panels + b_block, 0,
                               !is_last || beside < r.stride, r.columns * words, 0};
        } else if (ready != k)
            pack_b(type, from(r.b, r.left, k), r.columns, now, words, own_b + BLOCK_COLUMNS, own_b);
        ready = k;
        if (along) pack_along(type, from(r.a, top, k), high, ROUND_UP(high, TILE_ROWS), now, packed_a, a_scales);
        else pack_across(type, BLOCK_ROWS, from(r.a, top, k), high, now, words, packed_a, a_scales);
        const float *next = (top + high == r.rows ? from(r.a, 0, k + now) : from(r.a, top + high, k)).data;
        const long more = ticket + 1 < tickets;
        ahead[0] = along ? (Ahead){next, r.a.across, more * BLOCK_ROWS, now, 0}
                         : (Ahead){next, r.a.along, more * now, BLOCK_ROWS, 0};

        while (r.depth_done[ticket % blocks] != k) sched_yield(); /* keeps the order of the sums */
        for (long i = 0, j = 0; i < high && j < r.columns;) {
            Tile t = {packed_a + i * (along ? ROW_STRIDE : 1), panels + j * words, a_scales + i, b_scales + j,
                      r.bias ? r.bias + r.left + j : NULL, r.out + (top + i) * r.stride + r.left + j,
                      CEIL_DIV(now, STEPS(type)), high - i, r.columns - j, r.stride, r.adds || k};
            tiles[type][along](&t, ahead);
            if (PANEL_FITS_L1 && (i += TILE_ROWS) >= high) i = 0, j += PANEL;
            if (!PANEL_FITS_L1 && (j += PANEL) >= r.columns) j = 0, i += TILE_ROWS;
        }
        r.depth_done[ticket % blocks] = k + now;
    }
}

static pthread_key_t workspaces;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&workspaces, free); }

/* Kept until its thread ends, so that it stays in that core's cache. */
static float *workspace(long floats) {
    float *memory = pthread_getspecific(workspaces);
    if (!memory) pthread_setspecific(workspaces, memory = scratch(floats));
    return aligned(memory);
}

/* out[rows, columns] = a[rows, depth] b[depth, columns], plus `out` itself if `adds` is set, or
   else plus bias[columns] if there is one. */
int product(long threads, long type, long rows, long columns, long depth, Operand a, Operand b,
            const float *bias, long adds, float *out) {
    /* Each rectangle packs its own operands, so the threads divide the longer side. */
    long across = CEIL_DIV(columns, BLOCK_COLUMNS), down = 1;
    while (across * down % threads)
        if (rows / down > columns / across) down++;
        else across++;
    const long wide = ROUND_UP(CEIL_DIV(columns, across), PANEL);
    const long high = ROUND_UP(CEIL_DIV(rows, down), TILE_ROWS), jobs = across * down;
    const long counters_apart = LINE + CEIL_DIV(high, BLOCK_ROWS);
    atomic_long *counters = calloc(jobs * counters_apart, sizeof *counters);
    if (!counters) return 1;
    atomic_int failed = 0;
    IN_PARALLEL(thread, threads) {
        const long a_size = BLOCK_ROWS * ROW_STRIDE;
        float *memory = workspace(a_size + block_floats(BLOCK_COLUMNS, BLOCK_WORDS));
        if (!memory) failed = 1;
        /* Its own rectangles, and then its neighbour's from the far end. */
        const long own = jobs / threads, first = thread * own;
        for (long turn = 0; memory && turn < 2 * own; turn++) {
            const long job = turn < own ? first + turn : (jobs + first + own - 1 - turn) % jobs;
            const long i = job / across * high, j = job % across * wide;
            if (i >= rows || j >= columns) continue;
            atomic_long *counter = counters + job * counters_apart;
            const Rectangle r = {from(a, i, 0), b, j, MIN(high, rows - i), MIN(wide, columns - j),
                                 depth, adds, columns, bias, out + i * columns, counter, counter + 1};
            WITH_TYPE(take_tickets, r, memory, memory + a_size);
        }
    }
    free(counters);
    return failed;
}

int matmul(long threads, long type, long rows, long columns, long depth, const Operand *a, const Operand *b,
           const float *bias, long adds, float *out) {
    return product(threads, type, rows, columns, depth, *a, *b, bias, adds, out);
}
