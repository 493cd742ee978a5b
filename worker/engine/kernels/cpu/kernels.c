// bfloat16 kernels that sum in float32. reference.py says what each computes; native.py calls them.
// Threads are OpenMP's, so the library shares one pool with torch and the two never fight over cores.
#include <float.h>
#include <math.h>
#include <stdlib.h>

#ifdef _OPENMP
#include <omp.h>
enum { THREADED = 1 };
#else
enum { THREADED = 0 };
static int omp_get_max_threads(void) { return 1; }
#endif

enum { MANY_ROWS = 16 };  // Below this, waking the threads costs more than a pass over the rows.

#include "vector.h"

#include "attention.h"
#include "linear.h"

const char *instructions(void) { return INSTRUCTIONS; }

int is_threaded(void) { return THREADED; }

void swiglu(bf16 *out, const bf16 *gate_and_up, int64_t rows, int64_t width) {
#pragma omp parallel for if (rows >= MANY_ROWS)
    for (int64_t r = 0; r < rows; r++) {
        const bf16 *gates = gate_and_up + 2 * r * width, *ups = gates + width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) {
            float gate = widen(gates[i]);
            out[r * width + i] = narrow(gate / (1 + exponential(-gate)) * widen(ups[i]));
        }
    }
}

void add_norm(bf16 *out, const bf16 *x, bf16 *residual, const bf16 *weight, int64_t rows, int64_t width,
              float eps) {
#pragma omp parallel for if (rows >= MANY_ROWS)
    for (int64_t r = 0; r < rows; r++) {
        bf16 *sums = residual + r * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < width; i++) {
            sums[i] = narrow(widen(sums[i]) + widen(x[r * width + i]));
            squares += widen(sums[i]) * widen(sums[i]);
        }
        float scale = 1 / sqrtf(squares / (float)width + eps);
#pragma omp simd
        for (int64_t i = 0; i < width; i++) out[r * width + i] = narrow(widen(sums[i]) * scale * widen(weight[i]));
    }
}

// Whole blocks, for a few rows: what passes from kernel to kernel is on the stack.

static int project(bf16 *out, const bf16 *x, bf16 *residual, const bf16 *norm_weight, const bf16 *weight,
                   int64_t rows, int64_t outputs, int64_t width, float eps) {
    bf16 normed[rows * width];
    add_norm(normed, x, residual, norm_weight, rows, width, eps);
    return linear(out, normed, weight, rows, outputs, width);
}

int mlp_block(bf16 *out, const bf16 *x, bf16 *residual, const bf16 *norm_weight, const bf16 *gate_and_up,
              const bf16 *down, int64_t rows, int64_t width, int64_t inner, float eps) {
    bf16 both[rows * 2 * inner], gated[rows * inner];
    if (!project(both, x, residual, norm_weight, gate_and_up, rows, 2 * inner, width, eps)) return 0;
    swiglu(gated, both, rows, inner);
    return linear(out, gated, down, rows, width, inner);
}

int attention_block(bf16 *out, const bf16 *x, bf16 *residual, const bf16 *norm_weight, const bf16 *qkv_weight,
                    const bf16 *output_weight, const float *rotations, uint8_t *keys, uint8_t *values, int64_t size,
                    const int64_t *slots, const int64_t *page_table, const int64_t *owners,
                    const int64_t *positions, int64_t table_width, int64_t rows, int64_t width, int64_t heads,
                    int64_t kv_heads, int64_t dim, float eps) {
    int64_t qkv_width = (heads + 2 * kv_heads) * dim;
    bf16 qkv[rows * qkv_width], queries[rows * heads * dim], attended[rows * heads * dim];
    if (!project(qkv, x, residual, norm_weight, qkv_weight, rows, qkv_width, width, eps)) return 0;
    rotate_and_cache(queries, qkv, rotations, keys, values, size, slots, rows, heads, kv_heads, dim);
    attend(attended, queries, keys, values, size, page_table, owners, positions, table_width, rows, heads,
           kv_heads, dim);
    return linear(out, attended, output_weight, rows, width, heads * dim);
}
