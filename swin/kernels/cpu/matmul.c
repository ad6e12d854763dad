/* The GEMM: C[M, N] = A[M, K] B[K, N], plus a bias or the old C. A, B and C are float32 in
   memory. C is row-major, and A and B are each row-major or column-major. Names follow BLIS.

   Blocking
                MR   NR   MC    NC    KC
     AVX2        6   16   48   768   256      MR is 4 for Winograd's inner product.
     AVX-512    12   32   48   384   256

   KC and kc count 32-bit words, and a word holds K_PACK consecutive elements of K: one float32 or
   two 16-bit values. K is cut into the fewest blocks that KC allows, all of kc words but the last.
   From the outside in, the loops run over partitions of C of at most NC columns (jc), blocks of K
   (pc; packs B), blocks of MC rows (ic; packs A) and MR x NR micro-tiles. With AVX2 the loop over
   ir is the inner one, so a micro-panel of B stays in L1; with AVX-512 the loop over jr is.
   The microkernel keeps MR x 2 vectors of accumulators, and has variants of 2 MR / 3 and MR / 3
   rows for the bottom edge. It prefetches the tile of C. Its K loop prefetches the next block of A,
   and then the next block of a prepacked B.

   Packing (packing.h)
   B becomes micro-panels [kc][NR], padded with zeros. `pack` can do this ahead of time for all of
   B, for weights that are used repeatedly. A keeps its orientation, so it is never transposed:
   a row-major block becomes [MC][PACKED_LDA], and a column-major block becomes panels [kc][A_PANEL].
   A header of two words precedes each packed row. These shapes count words, whatever the type:
     FLOAT  A word is one float32. The microkernel uses vfmadd231ps.
     BF16   A word is elements k and k + 1 as bfloat16. vdpbf16ps accumulates in float32.
     INT16  A word is elements k and k + 1, quantized symmetrically to +-QUANT_MAX, with one scale
            for each row of A and each column of B in each block of K. vpdpwssd (without VNNI,
            vpmaddwd and vpaddd) accumulates the block exactly in int32. The epilogue converts
            the sum to float32 and multiplies it by both scales.

   Winograd's inner product (1968)
   On AVX2 without VNNI, the multiplications crowd two of the four vector pipes. For two words of A
   and of B, a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1 trades half of them for additions.
   The last two terms are each operand's "own products", which packing sums once for each row.
   The integers wrap around, so the result is exactly that of the plain sum.

   Threading
   C is cut into a grid of partitions, the same number for each OpenMP thread. A work item is one
   (pc, ic) block of a partition, and is claimed from the partition's atomic counter. A thread
   finishes its own partitions and then steals items from the previous thread's. Each thread packs
   into its own workspace, so there is no barrier between blocks. An item waits until the previous
   block of K has been added to its rows. Every element of C is thus summed in the order of K, and
   does not depend on the thread count or on the other rows of A. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "packing.h"

/* The accumulators take three quarters of the vector registers. KC and NC are in packing.h. */
#define NR (2 * LANES)
#define MAX_MR (3 * LANES / 4)
#define MR (USES_WINOGRAD(type) ? 4 : MAX_MR)
#define MC 48
#define A_PANEL(type) (USES_WINOGRAD(type) ? LANES : MC) /* the rows in a panel of a column-major A */
#define PANEL_FITS_L1 (LANES == 8) /* whether a micro-panel of B does */
#define LINE 16                    /* floats in a cache line */
#define K_UNROLL (64 / LANES)      /* words of K between two prefetch steps */

/* A cursor over `rows` rows of `length` floats that are needed soon. Each step prefetches two lines. */
typedef struct {
    const float *row;
    long stride, rows, length, at;
} Prefetch;

INLINE void prefetch_step(Prefetch *ahead) {
    __builtin_prefetch(ahead->row + ahead->at, 0, 2);
    __builtin_prefetch(ahead->row + ahead->at + LINE, 0, 2);
    if ((ahead->at += 2 * LINE) >= ahead->length) ahead->at = 0, ahead->row += ahead->stride, ahead->rows--;
}

/* This is assembly because, given an intrinsic, GCC moves the accumulators between registers. */
INLINE vec fma_f32(vec sum, vec x, vec y) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
}

/* VEX encoding selects AVX-VNNI's instruction, where the assembler would take AVX-512's. */
INLINE vec dot_int16(vec sum, vec x, vec y) {
    if (!HAS_VNNI) return (vec)((uvec)sum + dot_words(x, y));
    if (LANES == 8) __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(y));
    else __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
}

/* Adds one word of K to the accumulators: a rank-1 update, or rank-2 for the 16-bit types. */
INLINE void rank_update(const int type, const int mr, vec sum[][2], const float *a, long rs_a, const float *b) {
    const vec y[2] = {AT(b), AT(b + LANES)};
    UNROLL for (int i = 0; i < mr; i++) {
        vec x = splat(a[i * rs_a]);
        UNROLL for (int j = 0; j < 2; j++)
            sum[i][j] = type == INT16  ? dot_int16(sum[i][j], x, y[j])
                        : type == BF16 ? dot_bf16(sum[i][j], x, y[j]) : fma_f32(sum[i][j], x, y[j]);
    }
}

/* WINOGRAD_UPDATES adds (a0 + b1)(a1 + b0) to the microkernel's four rows of accumulators, for the
   pair of words at each listed index w. It is assembly because GCC would spill registers.
   Here b0 is in register 8 and in memory, b1 in 10 and 11, a0 in 12 and a1 in 13. */
#define WINOGRAD_ROW(row, left, right)                                         \
    "vbroadcastss " #row " * %c[rs] + \\w * %c[cs](%[a]), %%ymm12\n"           \
    "vbroadcastss " #row " * %c[rs] + (\\w + 1) * %c[cs](%[a]), %%ymm13\n"     \
    "vpaddw %%ymm10, %%ymm12, %%ymm14; vpaddw %%ymm11, %%ymm12, %%ymm12\n"     \
    "vpaddw %%ymm8, %%ymm13, %%ymm15\n"                                        \
    "vpaddw \\w * 64 + 32(%[b]), %%ymm13, %%ymm13\n"                           \
    "vpmaddwd %%ymm14, %%ymm15, %%ymm14; vpmaddwd %%ymm12, %%ymm13, %%ymm12\n" \
    "vpaddd %%ymm14, %" #left ", %" #left "; vpaddd %%ymm12, %" #right ", %" #right "\n"

#define WINOGRAD_UPDATES(indices) __asm__ volatile(                                       \
    ".irp w, " indices "\n"                                                               \
    "vmovdqu \\w * 64(%[b]), %%ymm8\n"                                                    \
    "vmovdqu \\w * 64 + 64(%[b]), %%ymm10; vmovdqu \\w * 64 + 96(%[b]), %%ymm11\n"        \
    WINOGRAD_ROW(0, 0, 1) WINOGRAD_ROW(1, 2, 3) WINOGRAD_ROW(2, 4, 5) WINOGRAD_ROW(3, 6, 7) \
    ".endr"                                                                               \
    : "+x"(sum[0][0]), "+x"(sum[0][1]), "+x"(sum[1][0]), "+x"(sum[1][1]),                 \
      "+x"(sum[2][0]), "+x"(sum[2][1]), "+x"(sum[3][0]), "+x"(sum[3][1])                  \
    : [a] "r"(a), [b] "r"(b), [rs] "i"(4 * rs_a), [cs] "i"(4 * cs_a)                      \
    : "xmm8", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")

/* A block of C and its packed operands. In a micro-tile, `m` and `n` are the rows and columns that
   remain, and may exceed MR and NR. */
typedef struct {
    const float *a, *b, *bias;
    float *out;
    long words, kc, m, n, ldc, accumulate; /* `words` of each row's `kc` are in use */
} Tile;

/* The epilogue: dequantizes, adds the old C or the bias, and stores the first m x n results. */
INLINE void store_tile(const int type, const int mr, long rs_a, long cs_a, vec sum[][2], const Tile t, long m, long n) {
    UNROLL for (int j = 0; j < 2; j++) {
        const long count = n - j * LANES;
        const vec bias = t.bias ? load_masked(t.bias + j * LANES, count) : splat(0.0f);
        const float *b = t.b + j * LANES;
        float *out = t.out + j * LANES;
        UNROLL for (int i = 0; i < mr; i++, out += t.ldc)
            if (i < m) {
                const float *a = t.a + i * rs_a;
                const vec before = t.accumulate ? load_masked(out, count) : bias;
                if (type == INT16) {
                    uvec exact = (uvec)sum[i][j];
                    if (USES_WINOGRAD(type))
                        exact -= (uvec)splat(a[OWN_PRODUCTS_WORD * cs_a]) + (uvec)AT(b + OWN_PRODUCTS_WORD * NR);
                    /* An explicit FMA, or a row would round by whether its tile is at the edge. */
                    const vec scaled = __builtin_convertvector((ivec)exact, vec) * a[SCALE_WORD * cs_a];
                    store_masked(out, count, INTRINSIC(fmadd_ps)(scaled, AT(b + SCALE_WORD * NR), before));
                } else store_masked(out, count, sum[i][j] + before);
            }
    }
}

/* The microkernel. `rs_a` and `cs_a` are the strides of the packed A, in words. */
INLINE void microkernel(const int type, const int mr, const long rs_a, const long cs_a, const Tile t,
                        Prefetch ahead[2]) {
    const int step = USES_WINOGRAD(type) ? 2 : 1, unroll = step * K_UNROLL;
    vec sum[MAX_MR][2];
    UNROLL for (int i = 0; i < mr; i++) sum[i][0] = sum[i][1] = splat(0.0f);
    const float *a = t.a, *b = t.b;
    UNROLL for (int i = 0; i < mr; i++)
        for (int j = 0; j < NR; j += LINE) __builtin_prefetch(t.out + i * t.ldc + j, 1);
    long left = t.words;
    for (; left >= unroll; left -= unroll, a += unroll * cs_a, b += unroll * NR) {
        if (ahead[0].rows > 0) prefetch_step(ahead);
        else if (ahead[1].rows > 0) prefetch_step(ahead + 1);
        if (USES_WINOGRAD(type)) WINOGRAD_UPDATES("0, 2, 4, 6, 8, 10, 12, 14");
        else UNROLL for (int w = 0; w < unroll; w++) rank_update(type, mr, sum, a + w * cs_a, rs_a, b + w * NR);
    }
    for (; left > 0; left -= step, a += step * cs_a, b += step * NR)
        if (USES_WINOGRAD(type)) WINOGRAD_UPDATES("0");
        else rank_update(type, mr, sum, a, rs_a, b);
    if (t.m >= mr && t.n >= NR) store_tile(type, mr, rs_a, cs_a, sum, t, mr, NR);
    else store_tile(type, mr, rs_a, cs_a, sum, t, t.m, t.n);
}

/* The macrokernel runs the microkernel on each micro-tile of a block. */
INLINE void macrokernel(const int type, const long rs_a, const long cs_a, const Tile block, Prefetch ahead[2]) {
    for (long ir = 0, jr = 0; ir < block.m && jr < block.n;) {
        const Tile t = {rs_a == 1 ? block.a + panel_row(cs_a, block.kc, ir) : block.a + ir * rs_a,
                        block.b + jr * (HEADER + block.kc) + HEADER * NR,
                        block.bias ? block.bias + jr : NULL, block.out + ir * block.ldc + jr,
                        block.words, block.kc, block.m - ir, block.n - jr, block.ldc, block.accumulate};
        if (USES_WINOGRAD(type) || 3 * t.m > 2 * MR) microkernel(type, MR, rs_a, cs_a, t, ahead);
        else if (3 * t.m > MR) microkernel(type, 2 * MR / 3, rs_a, cs_a, t, ahead);
        else microkernel(type, MR / 3, rs_a, cs_a, t, ahead);
        if (PANEL_FITS_L1 && (ir += MR) >= block.m) ir = 0, jr += NR;
        if (!PANEL_FITS_L1 && (jr += NR) >= block.n) jr = 0, ir += MR;
    }
}

/* Instantiates the macrokernel for each type and each layout of the packed A. */
#define MACROKERNEL(name, type, rs_a, cs_a)                                          \
    static __attribute__((noinline)) void name(const Tile *block, Prefetch *ahead) { \
        if (HAS_BF16 || type != BF16) macrokernel(type, rs_a, cs_a, *block, ahead);  \
    }
#define MACROKERNELS(type) MACROKERNEL(type##_row_major, type, PACKED_LDA, 1) MACROKERNEL(type##_col_major, type, 1, A_PANEL(type))
MACROKERNELS(FLOAT) MACROKERNELS(BF16) MACROKERNELS(INT16)
static void (*const macrokernels[][2])(const Tile *, Prefetch *) = {
    {FLOAT_col_major, FLOAT_row_major}, {BF16_col_major, BF16_row_major}, {INT16_col_major, INT16_row_major}};

/* Calls an inline function with the type as a constant. */
#define WITH_TYPE(function, ...) \
    (type == INT16 ? function(INT16, __VA_ARGS__) \
     : HAS_BF16 && type == BF16 ? function(BF16, __VA_ARGS__) : function(FLOAT, __VA_ARGS__))

/* Returns the submatrix that starts at element (i, k). */
INLINE Operand submatrix(Operand x, long i, long k) {
    return (Operand){x.data + i * x.row_stride + k * x.col_stride, x.row_stride, x.col_stride, NULL};
}

/* Returns kc: K divided evenly among the fewest blocks, in words, rounded up to whole vectors. */
INLINE long choose_kc(long type, long K) {
    return ROUND_UP(CEIL_DIV(K, K_PACK(type) * CEIL_DIV(K, K_PACK(type) * KC)), LANES);
}

/* Returns the size of a packed block of B. */
INLINE long block_floats(long N, long kc) { return ROUND_UP(N, NR) * (HEADER + kc); }

static void pack_b(long type, Operand b, long N, long K, long kc, float *panels) {
    if (b.row_stride == 1) WITH_TYPE(pack_col_major, NR, b, N, K, kc, panels);
    else WITH_TYPE(pack_transposed, NR, b, N, K, kc, panels);
}

/* Returns the size of the buffer that `pack` fills. */
long packed_floats(long type, long N, long K) {
    const long kc = choose_kc(type, K);
    return CEIL_DIV(K, K_PACK(type) * kc) * block_floats(N, kc);
}

/* Prepacks all of B, as one block of N columns for each block of K. */
int pack(long threads, long type, long N, long K, const Operand *b, float *out) {
    const long kc = choose_kc(type, K), k_block = K_PACK(type) * kc, chunk = 4 * NR;
    const long n_chunks = CEIL_DIV(N, chunk);
    IN_PARALLEL(job, n_chunks * CEIL_DIV(K, k_block)) {
        const long j = job % n_chunks * chunk, k = job / n_chunks * k_block;
        float *block = out + job / n_chunks * block_floats(N, kc);
        pack_b(type, submatrix(*b, j, k), MIN(chunk, N - j), MIN(k_block, K - k), kc, block + block_floats(j, kc));
    }
    return 0;
}

/* A partition is m x nc elements of C. Its work items are numbered by block of K, then by block of rows. */
typedef struct {
    Operand a, b;
    long jc, m, nc, K, accumulate, N; /* jc is its first column; N is also the row stride of C */
    const float *bias;
    float *out;
    atomic_long *next_item, *k_done; /* for each block of rows, k_done is how much of K has been added */
} Partition;

/* Claims and computes work items until the partition has none left. That is packing, and the macrokernel. */
INLINE void run_work_items(const int type, const Partition r, float *packed_a, float *own_b) {
    const long kc = choose_kc(type, r.K), k_block = K_PACK(type) * kc, row_major = r.a.col_stride == 1;
    const long m_blocks = CEIL_DIV(r.m, MC), items = m_blocks * CEIL_DIV(r.K, k_block);
    const long b_block = block_floats(r.N, kc);
    const float *panels = own_b;
    Prefetch ahead[2] = {{0}};
    for (long item, packed_pc = -1; (item = (*r.next_item)++) < items;) {
        const long pc = item / m_blocks * k_block, k_len = MIN(k_block, r.K - pc);
        const long ic = item % m_blocks * MC, mc = MIN(MC, r.m - ic);
        if (packed_pc != pc && r.b.packed) {
            panels = r.b.packed + pc / k_block * b_block + block_floats(r.jc, kc);
            const long is_last = pc + k_len == r.K, next_jc = r.jc + r.nc;
            ahead[1] = (Prefetch){is_last ? r.b.packed + block_floats(next_jc, kc) : panels + b_block, 0,
                                  !is_last || next_jc < r.N, block_floats(r.nc, kc), 0};
        } else if (packed_pc != pc) pack_b(type, submatrix(r.b, r.jc, pc), r.nc, k_len, kc, own_b);
        packed_pc = pc;
        float *a = packed_a + (row_major ? LANES : 0); /* past the first header */
        if (row_major) pack_row_major(type, submatrix(r.a, ic, pc), mc, ROUND_UP(mc, MR), k_len, a);
        else pack_col_major(type, A_PANEL(type), submatrix(r.a, ic, pc), mc, k_len, kc, packed_a);
        const float *next = (ic + mc == r.m ? submatrix(r.a, 0, pc + k_len) : submatrix(r.a, ic + mc, pc)).data;
        const long more = item + 1 < items;
        ahead[0] = row_major ? (Prefetch){next, r.a.row_stride, more * MC, k_len, 0}
                             : (Prefetch){next, r.a.col_stride, more * k_len, MC, 0};

        while (r.k_done[item % m_blocks] != pc) sched_yield(); /* keeps the sums in the order of K */
        const Tile block = {a, panels, r.bias ? r.bias + r.jc : NULL, r.out + ic * r.N + r.jc,
                            CEIL_DIV(k_len, K_PACK(type)), kc, mc, r.nc, r.N, r.accumulate || pc};
        macrokernels[type][row_major](&block, ahead);
        r.k_done[item % m_blocks] = pc + k_len;
    }
}

static pthread_key_t workspaces;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&workspaces, free); }

/* Returns the thread's packing buffer, or NULL. It lives as long as the thread, so it tends to stay in cache. */
static float *workspace(long floats) {
    float *memory = pthread_getspecific(workspaces);
    if (!memory) pthread_setspecific(workspaces, memory = scratch(floats));
    return aligned(memory);
}

/* out[M, N] = A B, plus the old `out` if `accumulate` is set, or else plus bias[N] if there is one. */
int gemm(long threads, long type, long M, long N, long K, Operand a, Operand b, const float *bias,
         long accumulate, float *out) {
    /* Each partition packs its own operands, so the grid divides the longer side. */
    long grid_n = CEIL_DIV(N, NC), grid_m = 1;
    while (grid_n * grid_m % threads)
        if (M / grid_m > N / grid_n) grid_m++;
        else grid_n++;
    const long nc = ROUND_UP(CEIL_DIV(N, grid_n), NR);
    const long m = ROUND_UP(CEIL_DIV(M, grid_m), MR), jobs = grid_n * grid_m;
    const long counter_stride = LINE + CEIL_DIV(m, MC);
    atomic_long *counters = calloc(jobs * counter_stride, sizeof *counters);
    if (!counters) return 1;
    atomic_int failed = 0;
    IN_PARALLEL(thread, threads) {
        const long a_size = MC * PACKED_LDA;
        float *memory = workspace(a_size + block_floats(NC, KC));
        if (!memory) failed = 1;
        /* A thread takes its own partitions, and then the previous thread's, last first. */
        const long own = jobs / threads, first = thread * own;
        for (long turn = 0; memory && turn < 2 * own; turn++) {
            const long job = turn < own ? first + turn : (jobs + first + own - 1 - turn) % jobs;
            const long i = job / grid_n * m, j = job % grid_n * nc;
            if (i >= M || j >= N) continue;
            atomic_long *counter = counters + job * counter_stride;
            const Partition r = {submatrix(a, i, 0), b, j, MIN(m, M - i), MIN(nc, N - j),
                                 K, accumulate, N, bias, out + i * N, counter, counter + 1};
            WITH_TYPE(run_work_items, r, memory, memory + a_size);
        }
    }
    free(counters);
    return failed;
}

/* Python's entry point, which passes the operands by address. */
int matmul(long threads, long type, long M, long N, long K, const Operand *a, const Operand *b,
           const float *bias, long accumulate, float *out) {
    return gemm(threads, type, M, N, K, *a, *b, bias, accumulate, out);
}
