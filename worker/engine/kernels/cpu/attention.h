// Attention straight from the pages. Keys and values are each [pages, KV heads, PAGE_TOKENS, head_dim].
// `size` is the bytes of one of their values: 2 for bfloat16, or 1 for FP8.

enum { PAGE_TOKENS = 16 };

INLINE void rotate(bf16 *out, const bf16 *head, const float *rotation, int64_t half) {
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
        float low = widen(head[i]), high = widen(head[half + i]);
        out[i] = narrow(low * rotation[i] - high * rotation[half + i]);
        out[half + i] = narrow(high * rotation[i] + low * rotation[half + i]);
    }
}

INLINE void store(uint8_t *cached, int64_t size, const bf16 *head, int64_t dim) {
    if (size == sizeof(bf16))
        memcpy(cached, head, dim * size);
    else
        for (int64_t i = 0; i < dim; i++) cached[i] = narrow_to_fp8(head[i]);
}

// The cached values as bfloat16: where they are, or widened into `room`.
INLINE const bf16 *load(bf16 *room, const uint8_t *cached, int64_t size, int64_t count) {
    if (size == sizeof(bf16)) return (const bf16 *)cached;
#pragma omp simd
    for (int64_t i = 0; i < count; i++) room[i] = widen_fp8(cached[i]);
    return room;
}

void rotate_and_cache(bf16 *queries, const bf16 *qkv, const float *rotations, uint8_t *keys, uint8_t *values,
                      int64_t size, const int64_t *slots, int64_t rows, int64_t heads, int64_t kv_heads,
                      int64_t dim) {
#pragma omp parallel for if (rows >= MANY_ROWS)
    for (int64_t r = 0; r < rows; r++) {
        const bf16 *head = qkv + r * (heads + 2 * kv_heads) * dim;
        const float *rotation = rotations + r * dim;
        for (int64_t h = 0; h < heads; h++, head += dim)
            rotate(queries + (r * heads + h) * dim, head, rotation, dim / 2);
        for (int64_t h = 0; h < kv_heads; h++, head += dim) {
            int64_t at = ((slots[r] / PAGE_TOKENS * kv_heads + h) * PAGE_TOKENS + slots[r] % PAGE_TOKENS) * dim;
            bf16 key[dim];
            rotate(key, head, rotation, dim / 2);
            store(keys + at * size, size, key, dim);
            store(values + at * size, size, head + kv_heads * dim, dim);
        }
    }
}

INLINE float dot(const float *split, const bf16 *row, int64_t dim) {
    floats sums = {0};
    int64_t i = 0;
    for (; i + BLOCK <= dim; i += BLOCK)
        sums += evens(row + i) * *(const floats *)(split + i) + odds(row + i) * *(const floats *)(split + i + LANES);
    float total = sum_lanes(sums);
    for (; i < dim; i++) total += widen(row[i]) * split[i];
    return total;
}

// split = split x keep + the rows, each times its weight.
INLINE void blend(float *split, float keep, const bf16 *rows, const float *weights, int64_t count, int64_t dim) {
    int64_t i = 0;
    for (; i + BLOCK <= dim; i += BLOCK) {
        floats even = *(floats *)(split + i) * keep, odd = *(floats *)(split + i + LANES) * keep;
        for (int64_t t = 0; t < count; t++) {
            even += evens(rows + t * dim + i) * weights[t];
            odd += odds(rows + t * dim + i) * weights[t];
        }
        *(floats *)(split + i) = even;
        *(floats *)(split + i + LANES) = odd;
    }
    for (; i < dim; i++) {
        split[i] *= keep;
        for (int64_t t = 0; t < count; t++) split[i] += widen(rows[t * dim + i]) * weights[t];
    }
}

INLINE void narrow_split(bf16 *out, const float *split, float scale, int64_t dim) {
    int64_t i = 0;
    for (; i + BLOCK <= dim; i += BLOCK)
        for (int lane = 0; lane < LANES; lane++) {
            out[i + 2 * lane] = narrow(split[i + lane] * scale);
            out[i + 2 * lane + 1] = narrow(split[i + LANES + lane] * scale);
        }
    for (; i < dim; i++) out[i] = narrow(split[i] * scale);
}

// One head of one token, with the softmax kept up to date page by page.
static void attend_head(bf16 *out, const bf16 *query, const uint8_t *keys, const uint8_t *values, int64_t size,
                        const int64_t *pages, int64_t page_stride, int64_t length, int64_t dim) {
    float wide[dim], blended[dim];
    bf16 room[PAGE_TOKENS * dim];
    widen_split(wide, query, dim);
    memset(blended, 0, sizeof blended);
    float scale = 1 / sqrtf((float)dim), highest = -FLT_MAX, total = 0;
    for (; length > 0; length -= PAGE_TOKENS, pages++) {
        int64_t count = least(length, PAGE_TOKENS), at = *pages * page_stride;
        int64_t next = pages[length > PAGE_TOKENS] * page_stride;
        float weights[PAGE_TOKENS] = {0}, before = highest;
        const bf16 *page_keys = load(room, keys + at, size, count * dim);
        for (int64_t t = 0; t < count; t++) {
            for (int64_t i = t * dim * size; i < (t + 1) * dim * size; i += 64) {
                __builtin_prefetch(keys + next + i);
                __builtin_prefetch(values + next + i);
            }
            weights[t] = dot(wide, page_keys + t * dim, dim) * scale;
            highest = weights[t] > highest ? weights[t] : highest;
        }
        float keep = exponential(before - highest), added = 0;
#pragma omp simd reduction(+ : added)
        for (int t = 0; t < PAGE_TOKENS; t++) {
            weights[t] = t < count ? exponential(weights[t] - highest) : 0;
            added += weights[t];
        }
        total = total * keep + added;
        blend(blended, keep, load(room, values + at, size, count * dim), weights, count, dim);
    }
    narrow_split(out, blended, 1 / total, dim);
}

void attend(bf16 *out, const bf16 *queries, const uint8_t *keys, const uint8_t *values, int64_t size,
            const int64_t *page_table, const int64_t *owners, const int64_t *positions, int64_t table_width,
            int64_t rows, int64_t heads, int64_t kv_heads, int64_t dim) {
    int64_t head_bytes = PAGE_TOKENS * dim * size;
#pragma omp parallel for schedule(guided)
    for (int64_t task = 0; task < rows * heads; task++) {
        int64_t r = task / heads, head_at = task % heads / (heads / kv_heads) * head_bytes;
        attend_head(out + task * dim, queries + task * dim, keys + head_at, values + head_at, size,
                    page_table + owners[r] * table_width, kv_heads * head_bytes, positions[r] + 1, dim);
    }
}
