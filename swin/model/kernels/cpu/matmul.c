/* Matrix products. Inputs and results are float32, and the inputs may be rounded as they are
   packed, two steps of the depth to a word:
   - BF16 sums in float32.
   - INT16 scales each row of a and each column of b, within one block of the depth, to whole
     numbers up to LARGEST. The block's sum is exact in 32 bits.
   Each result is summed in the order of the depth, whatever the threads and the other rows. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "vector.h"

/* Three quarters of the registers hold a tile's sums, and a packed block of b fits the L2 cache. */
#if LANES == 16
#define TILE_ROWS 6
#define PANEL 4         /* vectors across a tile */
#define PANEL_FITS_L1 0 /* if so, the tiles go down a panel of b before they go across */
#else
#define TILE_ROWS 4
#define PANEL 3
#define PANEL_FITS_L1 1
#endif
#define BLOCK_WORDS 256 /* of the depth */
#define BLOCK_ROWS 48
#define BLOCK_COLUMNS 384
#define MOST_ACROSS 64                /* of BLOCK_ROWS and a panel's columns */
#define LINE 16                       /* floats in a cache line */
#define BETWEEN_FETCHES (256 / LANES) /* words */
#define A_STRIDE (BLOCK_WORDS + LANES)

enum { FLOAT, BF16, INT16 };
#define STEPS(type) ((type) == FLOAT ? 1 : 2) /* of the depth, in a word */
#define LARGEST 2047                          /* 2 * BLOCK_WORDS * LARGEST^2 < 2^31 */

/* Element (i, k) is at data[i * across + k * along], and one of the two strides is 1. */
typedef struct {
    const float *data;
    long across, along;
} Operand;

/* The lines of an operand's next block, which are fetched a few at a time between tiles. */
typedef struct {
    const float *run;
    long stride, runs, length, at;
} Ahead;

#ifdef __AVX512BF16__
INLINE vec rounded_along(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }

INLINE vec rounded_across(vec first, vec second) {
    static const int16_t turns[32] = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                                      8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(turns), (__m512i)rounded_along(first, second));
}

INLINE vec add_rounded(vec sum, vec x, vec y) { return _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)y); }
#else /* BF16 is never asked for */
#define rounded_along(first, second) (__builtin_trap(), first)
#define rounded_across rounded_along
#define add_rounded(sum, x, y) (__builtin_trap(), sum)
#endif

INLINE ivec whole(vec x) { return (ivec)WIDE(cvtps_epi32)(x); }

INLINE vec whole_along(vec first, vec second) {
    /* Packing works within each 128 bits. */
#define UNPACKED(lane, half) ((lane) % (half) / 2 * 4 + (lane) / (half) * 2 + (lane) % 2)
    vec words = (vec)WIDE(packs_epi32)((integers)whole(first), (integers)whole(second));
    return SHUFFLE(words, words, UNPACKED, LANES / 2);
}

INLINE vec whole_across(vec first, vec second) {
    return (vec)(((uvec)whole(first) & 0xFFFF) | (uvec)whole(second) << 16);
}

/* Compared as integers, so that NaN is the largest. */
INLINE vec larger_size(vec size, vec x) {
    return (vec)WIDE(max_epi32)((integers)size, (integers)((ivec)x & 0x7FFFFFFF));
}

/* What one unit of INT16 stands for in each of `count` rows. It is not finite if a value is not. */
static void find_scales(Operand x, long count, long depth, float *scales) {
    const vec least = splat(1e-30f); /* so that its inverse is finite */
    for (long i = 0; i < count; i += LANES) AT(scales + i) = least;
    for (long k = 0; x.along != 1 && k < depth; k++)
        for (long i = 0; i < count; i += LANES)
            AT(scales + i) = larger_size(AT(scales + i), load_some(x.data + k * x.along + i, count - i));
    for (long i = 0; x.along == 1 && i < count; i++) {
        const long width = depth;
        vec size = least;
        FOR_EACH_VECTOR(size = larger_size(size, READ(x.data + i * x.across));)
#define TAKE_LARGER_SIZE(bit) size = larger_size(size, SHUFFLE(size, size, PARTNER, bit));
        EACH_BIT(TAKE_LARGER_SIZE)
        scales[i] = size[0];
    }
    for (long i = 0; i < count; i += LANES) AT(scales + i) *= 1.0f / LARGEST;
}

/* A vector of words that follow one another in the depth, of which `left` steps remain. */
INLINE vec words_along(const int type, const float *from, long left, float factor) {
    vec first = load_some(from, left);
    if (type == FLOAT) return first;
    vec second = load_some(from + LANES, left - LANES);
    return type == BF16 ? rounded_along(first, second) : whole_along(first * factor, second * factor);
}

/* One word of the depth for each of `count` neighbours. */
INLINE vec words_across(const int type, const float *from, long along, long count, long left, vec factors) {
    vec first = load_some(from, count);
    if (type == FLOAT) return first;
    vec second = load_some(from + along, left > 1 ? count : 0);
    return type == BF16 ? rounded_across(first, second) : whole_across(first * factors, second * factors);
}

/* to[word][vectors * LANES], padded with zeros. */
INLINE void pack_across(const int type, Operand x, long count, long depth, long vectors, float *to,
                        float *scales) {
    const long steps = STEPS(type), width = vectors * LANES;
    float factors[MOST_ACROSS] = {0};
    if (type == INT16) {
        find_scales(x, count, depth, scales);
        for (long i = 0; i < count; i += LANES) AT(factors + i) = 1.0f / AT(scales + i);
    }
    if (x.across == 1) {
        for (long k = 0; k < depth; k += steps, to += width)
            for (long i = 0; i < width; i += LANES) {
                const float *from = x.data + k * x.along + i;
                __builtin_prefetch(from + 8 * x.along);
                if (steps > 1) __builtin_prefetch(from + 9 * x.along);
                AT(to + i) = words_across(type, from, x.along, count - i, depth - k, AT(factors + i));
            }
        return;
    }
    for (long i = 0; i < width; i += LANES)
        for (long k = 0; k < depth; k += steps * LANES) {
            vec block[LANES];
            UNROLL for (long j = 0; j < LANES; j++) {
                const float *from = x.data + (i + j) * x.across + k;
                __builtin_prefetch(from + LANES * x.across);
                if (steps > 1) __builtin_prefetch(from + LANES * x.across + LANES);
                block[j] = words_along(type, from, i + j < count ? depth - k : 0, factors[i + j]);
            }
            transpose_block((float *)block, LANES, to + k / steps * width + i, width);
        }
}

/* to[row][A_STRIDE] */
INLINE void pack_along(const int type, Operand x, long count, long depth, float *to, float *scales) {
    const long steps = STEPS(type);
    if (type == INT16) find_scales(x, count, depth, scales);
    for (long i = 0; i < ROUND_UP(count, TILE_ROWS); i++) {
        const float factor = type == INT16 && i < count ? 1.0f / scales[i] : 0;
        for (long k = 0; k < depth; k += steps * LANES)
            AT(to + i * A_STRIDE + k / steps) =
                words_along(type, x.data + i * x.across + k, i < count ? depth - k : 0, factor);
    }
}

/* Given an intrinsic, GCC moves the sums from register to register. */
INLINE vec add_product(vec sum, vec x, vec y) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
}

INLINE vec add_whole(vec sum, vec x, const vec *y, const int is_last) {
#ifdef __AVX512VNNI__
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(*y));
#else
    vec product; /* it takes the register that the last vector of b would have */
    if (is_last) __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(product) : "v"(x), "m"(*y));
    else __asm__ volatile("vpmaddwd %2, %1, %0" : "=v"(product) : "v"(x), "v"(*y));
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(product));
#endif
    return sum;
}

INLINE void add_word(const int type, const int vectors, vec sum[TILE_ROWS][PANEL], const float *a,
                     long a_row, const float *b) {
    const vec *y = (const vec *)b;
    UNROLL for (int i = 0; i < TILE_ROWS; i++) {
        vec x = splat(a[i * a_row]);
        UNROLL for (int j = 0; j < vectors; j++)
            sum[i][j] = type == INT16  ? add_whole(sum[i][j], x, y + j, j == PANEL - 1)
                        : type == BF16 ? add_rounded(sum[i][j], x, y[j])
                                       : add_product(sum[i][j], x, y[j]);
    }
}

typedef struct {
    const float *a, *b, *a_scales, *b_scales, *bias;
    float *out;
    long words, rows, columns, stride, adds;
} Tile;

INLINE void tile(const int type, const int vectors, const long a_row, const long a_word,
                 const Tile *t, Ahead *ahead) {
    vec sum[TILE_ROWS][PANEL];
    UNROLL for (int i = 0; i < TILE_ROWS; i++)
        UNROLL for (int j = 0; j < vectors; j++) {
            sum[i][j] = splat(0.0f);
            __builtin_prefetch(t->out + i * t->stride + j * LANES, 1);
        }
    const float *a = t->a, *b = t->b;
    for (long done = 0; done < t->words;) {
        if (ahead->runs > 0) {
            __builtin_prefetch(ahead->run + ahead->at, 0, 2);
            __builtin_prefetch(ahead->run + ahead->at + LINE, 0, 2);
            if ((ahead->at += 2 * LINE) >= ahead->length)
                ahead->at = 0, ahead->run += ahead->stride, ahead->runs--;
        }
        const long end = MIN(done + BETWEEN_FETCHES, t->words);
        for (; done + 4 <= end; done += 4, a += 4 * a_word, b += 4 * vectors * LANES)
            UNROLL for (int w = 0; w < 4; w++)
                add_word(type, vectors, sum, a + w * a_word, a_row, b + w * vectors * LANES);
        for (; done < end; done++, a += a_word, b += vectors * LANES)
            add_word(type, vectors, sum, a, a_row, b);
    }
    UNROLL for (int j = 0; j < vectors; j++) {
        const long count = t->columns - j * LANES;
        const vec bias = t->bias ? load_some(t->bias + j * LANES, count) : splat(0.0f);
        UNROLL for (int i = 0; i < TILE_ROWS; i++)
            if (i < t->rows) {
                float *out = t->out + i * t->stride + j * LANES;
                vec before = t->adds ? load_some(out, count) : bias;
                vec found = sum[i][j];
                if (type == INT16)
                    found = __builtin_convertvector((ivec)found, vec) * t->a_scales[i] * AT(t->b_scales + j * LANES);
                store_some(out, count, found + before);
            }
    }
}

#define TILE_OF(name, type, a_row, a_word)                                   \
    static __attribute__((noinline)) void name(const Tile *t, Ahead *a) {    \
        if (t->columns > 3 * LANES) tile(type, PANEL, a_row, a_word, t, a);  \
        else if (t->columns > 2 * LANES) tile(type, 3, a_row, a_word, t, a); \
        else if (t->columns > LANES) tile(type, 2, a_row, a_word, t, a);     \
        else tile(type, 1, a_row, a_word, t, a);                             \
    }
#define TILES_OF(type) TILE_OF(type##_along, type, A_STRIDE, 1) TILE_OF(type##_across, type, 1, BLOCK_ROWS)
TILES_OF(FLOAT) TILES_OF(BF16) TILES_OF(INT16)
static void (*const tiles[][2])(const Tile *, Ahead *) = {
    {FLOAT_across, FLOAT_along}, {BF16_across, BF16_along}, {INT16_across, INT16_along}};

INLINE Operand from(Operand x, long i, long k) {
    return (Operand){x.data + i * x.across + k * x.along, x.across, x.along};
}

/* The size of even parts, in whole units, when none may be above `most`. */
INLINE long even_part(long size, long most, long unit) {
    return ROUND_UP(CEIL_DIV(size, CEIL_DIV(size, most)), unit);
}

/* A rectangle of the result. Its work is a list of tickets, one for each block of the depth and
   block of rows, so that a thread with nothing left can help a slower one. */
typedef struct {
    Operand a, b;
    long rows, columns, depth, adds, stride;
    const float *bias;
    float *out;
    atomic_long *next_ticket, *depth_done; /* the latter for each block of rows */
} Rectangle;

INLINE void take_tickets(const int type, const Rectangle r, float *packed_a, float *packed_b) {
    float a_scales[MOST_ACROSS], b_scales[BLOCK_COLUMNS + MOST_ACROSS];
    const long steps = STEPS(type), deep = even_part(r.depth, steps * BLOCK_WORDS, steps * LANES);
    const long panel = even_part(r.columns, PANEL * LANES, LANES), along = r.a.along == 1;
    const long blocks = CEIL_DIV(r.rows, BLOCK_ROWS), tickets = blocks * CEIL_DIV(r.depth, deep);
    for (long ticket, packed = -1; (ticket = (*r.next_ticket)++) < tickets;) {
        const long k = ticket / blocks * deep, now = MIN(deep, r.depth - k);
        const long top = ticket % blocks * BLOCK_ROWS, high = MIN(BLOCK_ROWS, r.rows - top);
        for (long j = 0; packed != k && j < r.columns; j += panel) {
            const long count = MIN(panel, r.columns - j);
            pack_across(type, from(r.b, j, k), count, now, CEIL_DIV(count, LANES), packed_b + j * BLOCK_WORDS,
                        b_scales + j);
        }
        packed = k;
        if (along) pack_along(type, from(r.a, top, k), high, now, packed_a, a_scales);
        else pack_across(type, from(r.a, top, k), high, now, BLOCK_ROWS / LANES, packed_a, a_scales);
        const float *next = (top + high == r.rows ? from(r.a, 0, k + now) : from(r.a, top + high, k)).data;
        Ahead ahead = along ? (Ahead){next, r.a.across, BLOCK_ROWS, now, 0}
                            : (Ahead){next, r.a.along, now, BLOCK_ROWS, 0};

        while (r.depth_done[ticket % blocks] != k) sched_yield(); /* keeps the order of the sums */
        for (long i = 0, j = 0; i < high && j < r.columns;) {
            Tile t = {packed_a + i * (along ? A_STRIDE : 1), packed_b + j * BLOCK_WORDS, a_scales + i, b_scales + j,
                      r.bias ? r.bias + j : NULL, r.out + (top + i) * r.stride + j,
                      CEIL_DIV(now, steps), high - i, MIN(panel, r.columns - j), r.stride, r.adds || k};
            tiles[type][along](&t, &ahead);
            if (PANEL_FITS_L1 && (i += TILE_ROWS) >= high) i = 0, j += panel;
            if (!PANEL_FITS_L1 && (j += panel) >= r.columns) j = 0, i += TILE_ROWS;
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
    return memory;
}

/* out[rows, columns] = a[rows, depth] b[depth, columns], plus `out` itself if `adds` is set, or
   else plus bias[columns] if there is one. Returns 1 when memory runs out. */
int matmul(long threads, long type, long rows, long columns, long depth, const float *a_data,
            long a_row, long a_step, const float *b_data, long b_step, long b_column,
            const float *bias, long adds, float *out) {
    const Operand a = {a_data, a_row, a_step}, b = {b_data, b_column, b_step};
    /* Each rectangle packs its own operands, so the threads divide the longer side. */
    long across = CEIL_DIV(columns, BLOCK_COLUMNS), down = 1;
    while (across * down % threads)
        if (rows / down > columns / across) down++;
        else across++;
    const long wide = ROUND_UP(CEIL_DIV(columns, across), LANES);
    const long high = ROUND_UP(CEIL_DIV(rows, down), TILE_ROWS), jobs = across * down;
    const long counters_apart = LINE + CEIL_DIV(high, BLOCK_ROWS);
    atomic_long *counters = calloc(jobs * counters_apart, sizeof *counters);
    if (!counters) return 1;
    int failed = 0;
#pragma omp parallel for num_threads(threads) schedule(static) reduction(| : failed)
    for (long thread = 0; thread < threads; thread++) {
        const long a_size = BLOCK_ROWS * A_STRIDE, b_size = BLOCK_WORDS * (BLOCK_COLUMNS + PANEL * LANES);
        float *memory = workspace(a_size + b_size);
        failed |= !memory;
        /* Its own rectangles, and then its neighbour's from the far end. */
        const long own = jobs / threads, first = thread * own;
        for (long turn = 0; memory && turn < 2 * own; turn++) {
            const long job = turn < own ? first + turn : (jobs + first + own - 1 - turn) % jobs;
            const long i = job / across * high, j = job % across * wide;
            if (i >= rows || j >= columns) continue;
            atomic_long *counter = counters + job * counters_apart;
            const Rectangle r = {from(a, i, 0), from(b, j, 0), MIN(high, rows - i), MIN(wide, columns - j),
                                 depth, adds, columns, bias ? bias + j : NULL, out + i * columns + j,
                                 counter, counter + 1};
            if (type == INT16) take_tickets(INT16, r, memory, memory + a_size);
            else if (type == BF16) take_tickets(BF16, r, memory, memory + a_size);
            else take_tickets(FLOAT, r, memory, memory + a_size);
        }
    }
    free(counters);
    return failed;
}
