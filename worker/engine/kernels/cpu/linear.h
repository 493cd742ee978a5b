// out = x times the transpose of weight, with the weight row-major, as a checkpoint stores it.

enum {
    PANEL_BYTES = 384 << 10,  // One unit of work: these weights stay in L2 while every row of x passes them.
    PREFETCH_AHEAD = 512,     // In weights.
};

// Sums a tile of the result in registers. Inlined with constant `rows` and `outputs`, so its loops unroll.
// The tile's outputs are `gap` apart: a core reads several long streams faster than it reads one.
INLINE void tile(bf16 *out, int64_t out_stride, const float *x, const bf16 *weight, int64_t width, int64_t gap,
                 const int rows, const int outputs) {
    floats sums[TILE_ROWS][TILE_OUTPUTS] = {0};
    int64_t i = 0;
    for (; i + BLOCK <= width; i += BLOCK) {
        for (int o = 0; o < outputs; o++) __builtin_prefetch(weight + o * gap * width + i + PREFETCH_AHEAD);
#pragma GCC unroll 2
        for (int odd = 0; odd < 2; odd++) {
            floats w[TILE_OUTPUTS];
            for (int o = 0; o < outputs; o++) {
                const bf16 *block = weight + o * gap * width + i;
                w[o] = odd ? odds(block) : evens(block);
            }
#pragma GCC unroll 8
            for (int r = 0; r < rows; r++) {
                floats input = *(const floats *)(x + r * width + i + odd * LANES);
                for (int o = 0; o < outputs; o++) sums[r][o] += w[o] * input;
            }
            // Without this the compiler keeps the loaded blocks for the second pass, and spills the sums.
            __asm__("" ::: "memory");
        }
    }
    float totals[TILE_ROWS][TILE_OUTPUTS];
#pragma GCC unroll 8
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 8
        for (int o = 0; o < outputs; o++) totals[r][o] = sum_lanes(sums[r][o]);
    for (; i < width; i++)
        for (int r = 0; r < rows; r++)
            for (int o = 0; o < outputs; o++) totals[r][o] += widen(weight[o * gap * width + i]) * x[r * width + i];
    for (int r = 0; r < rows; r++)
        for (int o = 0; o < outputs; o++) out[r * out_stride + o * gap] = narrow(totals[r][o]);
}

INLINE void tiles(bf16 *out, int64_t out_stride, const float *x, const bf16 *weight, int64_t width,
                  const int rows, int64_t outputs) {
    int64_t gap = outputs / TILE_OUTPUTS;
    for (int64_t o = 0; o < gap; o++)
        tile(out + o, out_stride, x, weight + o * width, width, gap, rows, TILE_OUTPUTS);
    for (int64_t o = gap * TILE_OUTPUTS; o < outputs; o++)
        tile(out + o, out_stride, x, weight + o * width, width, 0, rows, 1);
}

static void panel(bf16 *out, int64_t out_stride, const float *x, const bf16 *weight, int64_t width,
                  int64_t rows, int64_t outputs) {
    for (; rows > 0; rows -= TILE_ROWS, x += TILE_ROWS * width, out += TILE_ROWS * out_stride) {
#pragma GCC unroll 8
        for (int count = 1; count <= TILE_ROWS; count++)
            if (count == least(rows, TILE_ROWS)) tiles(out, out_stride, x, weight, width, count, outputs);
    }
}

// Returns 0 if there was no memory for the widened x.
int linear(bf16 *out, const bf16 *x, const bf16 *weight, int64_t rows, int64_t outputs, int64_t width) {
    float *wide = aligned_alloc(64, round_up(rows * width * sizeof(float) + 1, 64));
    if (!wide) return 0;
#pragma omp parallel for if (rows >= MANY_ROWS)
    for (int64_t r = 0; r < rows; r++) widen_split(wide + r * width, x + r * width, width);

    int64_t panels = round_up(outputs * width * sizeof(bf16) / PANEL_BYTES + 1, omp_get_max_threads());
    int64_t each = round_up(round_up(outputs, panels) / panels, TILE_OUTPUTS);
#pragma omp parallel for schedule(dynamic)
    for (int64_t o = 0; o < outputs; o += each)
        panel(out + o, outputs, wide, weight + o * width, width, rows, least(each, outputs - o));
    free(wide);
    return 1;
}
