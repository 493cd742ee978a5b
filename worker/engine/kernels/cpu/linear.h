// out = x times the transpose of weight, with the weight row-major, as a checkpoint stores it.

enum {
    PANEL_BYTES = 384 << 10,  // One unit of work: these weights stay in L2 while every row of x passes them.
    PREFETCH_AHEAD = 512,     // In weights.
};

// How a block of weights meets a block of x: as pairs in one instruction, or as evens and then odds.
#ifdef MULTIPLIES_PAIRS
enum { PASSES = 1 };
typedef bf16 input;
INLINE void prepare(input *out, const bf16 *x, int64_t count) { memcpy(out, x, count * sizeof *x); }
INLINE floats operand(const bf16 *block, int pass) { return (floats)*(const pairs *)block; }
INLINE floats add_products(floats sums, floats a, floats b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
INLINE float value_of(input x) { return widen(x); }
#else
enum { PASSES = 2 };
typedef float input;
INLINE void prepare(input *out, const bf16 *x, int64_t count) { widen_split(out, x, count); }
INLINE floats operand(const bf16 *block, int pass) { return pass ? odds(block) : evens(block); }
INLINE floats add_products(floats sums, floats a, floats b) { return sums + a * b; }
INLINE float value_of(input x) { return x; }
#endif

// Sums a tile of the result in registers. Inlined with constant `rows` and `outputs`, so its loops unroll.
// The tile's outputs are `gap` apart: a core reads several long streams faster than it reads one.
INLINE void tile(bf16 *out, int64_t out_stride, const input *x, const bf16 *weight, int64_t width, int64_t gap,
                 const int rows, const int outputs) {
    floats sums[TILE_ROWS][TILE_OUTPUTS] = {0};
    int64_t i = 0;
    for (; i + BLOCK <= width; i += BLOCK) {
        for (int o = 0; o < outputs; o++) __builtin_prefetch(weight + o * gap * width + i + PREFETCH_AHEAD);
#pragma GCC unroll 2
        for (int pass = 0; pass < PASSES; pass++) {
            floats w[TILE_OUTPUTS];
            for (int o = 0; o < outputs; o++) w[o] = operand(weight + o * gap * width + i, pass);
#pragma GCC unroll 8
            for (int r = 0; r < rows; r++) {
                floats part = (floats)*(const pairs *)(x + r * width + i + pass * LANES);
                for (int o = 0; o < outputs; o++) sums[r][o] = add_products(sums[r][o], w[o], part);
            }
            // Without this the compiler keeps the loaded blocks for the second pass, and spills the sums.
            __asm__("" ::: "memory");
        }
    }
    float totals[TILE_ROWS][TILE_OUTPUTS];
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++) sum_each(totals[r], sums[r], outputs);
    for (; i < width; i++)
        for (int r = 0; r < rows; r++)
            for (int o = 0; o < outputs; o++)
                totals[r][o] += widen(weight[o * gap * width + i]) * value_of(x[r * width + i]);
    for (int r = 0; r < rows; r++) {
        bf16 narrowed[TILE_OUTPUTS];
#pragma omp simd
        for (int o = 0; o < outputs; o++) narrowed[o] = narrow(totals[r][o]);
        for (int o = 0; o < outputs; o++) out[r * out_stride + o * gap] = narrowed[o];
    }
}

INLINE void tiles(bf16 *out, int64_t out_stride, const input *x, const bf16 *weight, int64_t width,
                  const int rows, int64_t outputs) {
    int64_t gap = outputs / TILE_OUTPUTS;
    for (int64_t o = 0; o < gap; o++)
        tile(out + o, out_stride, x, weight + o * width, width, gap, rows, TILE_OUTPUTS);
    for (int64_t o = gap * TILE_OUTPUTS; o < outputs; o++)
        tile(out + o, out_stride, x, weight + o * width, width, 0, rows, 1);
}

static void panel(bf16 *out, int64_t out_stride, const input *x, const bf16 *weight, int64_t width,
                  int64_t rows, int64_t outputs) {
    for (; rows > 0; rows -= TILE_ROWS, x += TILE_ROWS * width, out += TILE_ROWS * out_stride) {
#pragma GCC unroll 8
        for (int count = 1; count <= TILE_ROWS; count++)
            if (count == least(rows, TILE_ROWS)) tiles(out, out_stride, x, weight, width, count, outputs);
    }
}

// Returns 0 if there was no memory for its copy of x.
int linear(bf16 *out, const bf16 *x, const bf16 *weight, int64_t rows, int64_t outputs, int64_t width) {
    input *ready = aligned_alloc(64, round_up(rows * width * sizeof(input) + 1, 64));
    if (!ready) return 0;
#pragma omp parallel for if (rows >= MANY_ROWS)
    for (int64_t r = 0; r < rows; r++) prepare(ready + r * width, x + r * width, width);

    int64_t panels = round_up(outputs * width * sizeof(bf16) / PANEL_BYTES + 1, omp_get_max_threads());
    int64_t each = round_up(round_up(outputs, panels) / panels, TILE_OUTPUTS);
#pragma omp parallel for schedule(dynamic)
    for (int64_t o = 0; o < outputs; o += each)
        panel(out + o, outputs, ready, weight + o * width, width, rows, least(each, outputs - o));
    free(ready);
    return 1;
}
