// Attention straight from the pages. A tile of entries is unpacked once for all the queries that share it,
// with the keys transposed so that both products are of the same kind. The softmax is kept up to date as it goes.

enum { TILE = SPAN * LANES, QUERY_STRIP = 6, BUNDLE_QUERIES = 192, SHORTEST_SPLIT = 128 };

typedef floats Span[SPAN];

typedef struct {
    const float *queries;  // [rows, heads, dim], with rows `stride` apart
    int64_t rows, heads, stride;
    const Cache *cache;
    const Paging *paging;
    int64_t window;  // or 0
    float scale;
} Attention;

// Consecutive rows of one request.
typedef struct {
    int64_t first, count;
} Bundle;

// What each split of the entries gave: [splits, rows, heads] of `dim` values and the softmax's log-denominator.
typedef struct {
    float *results;
    int64_t splits;
} Partials;

typedef struct {
    floats totals;
    float highest;
    int64_t from, to;  // the entries that it sees
} Softmax;

INLINE void add_products_of(const int rows, float *out, int64_t out_stride, const float *keep, const float *x,
                            int64_t x_stride, const Span *matrix, int64_t depth) {
    Span sums[QUERY_STRIP] = {0};
    if (keep)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < SPAN; v++) sums[r][v] = ((floats *)(out + r * out_stride))[v] * keep[r];
    for (int64_t i = 0; i < depth; i++)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < SPAN; v++) sums[r][v] += matrix[i][v] * x[r * x_stride + i];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < SPAN; v++) ((floats *)(out + r * out_stride))[v] = sums[r][v];
}

// out = out x keep + x times a matrix of [depth, TILE].
static APART void add_products(int64_t rows, float *out, int64_t out_stride, const float *keep, const float *x,
                               int64_t x_stride, const Span *matrix, int64_t depth) {
#define QUERIES(count) case count: return add_products_of(count, out, out_stride, keep, x, x_stride, matrix, depth)
    switch (rows) { QUERIES(1); QUERIES(2); QUERIES(3); QUERIES(4); QUERIES(5); QUERIES(6); }
}

// Where a tile's entries are. The last one repeats to fill it, since what follows it may never have been written.
static void locate(int64_t *offsets, const Cache *cache, const int64_t *pages, int64_t head, int64_t from, int64_t to) {
    int64_t count = least(TILE, to - from), size = cache->dim * cache->itemsize, t = 0;
    int64_t page = from / cache->page_entries, entry = from % cache->page_entries;
    for (; t < count; page++, entry = 0)
        for (int64_t at = entry_offset(cache, pages[page], head, entry); entry < cache->page_entries && t < count; entry++, at += size)
            offsets[t++] = at;
    for (; t < TILE; t++) offsets[t] = offsets[count - 1];
}

INLINE words pairs_of(const uint8_t *side, int64_t offset, int64_t next, int64_t at, const Cache *cache, const int is_regular) {
    __builtin_prefetch(side + next + at * (is_regular ? sizeof(bf16) : cache->itemsize), 0, 2);
    return is_regular ? *(const words *)(side + offset + at * sizeof(bf16)) : irregular_pairs(side + offset, at, cache);
}

// Keys become [dim, TILE]. Values become [dim / TILE, TILE, TILE], the evens of each 2 x LANES before the odds.
INLINE void unpack_entries_of(Span *keys, Span *values, const int64_t *offsets, const int64_t *next, int64_t count,
                              const Cache *cache, const int is_regular) {
    const uint8_t *key_side = cache->keys, *value_side = cache->values;
    for (int64_t first = 0, dim = round_up(cache->dim, TILE); first < count; first += LANES)
        for (int64_t at = 0; at < dim; at += 2 * LANES) {
            words square[LANES], zipped[LANES];
            UNROLLED for (int t = 0; t < LANES; t++)
                square[t] = pairs_of(key_side, offsets[first + t], next[first + t], at, cache, is_regular);
            UNROLLED for (int round = 1; round < LANES; round *= 2) {
                UNROLLED for (int t = 0; t < LANES; t++)
                    zipped[t] = (t % 2 ? zip_high : zip_low)(square[t / 2], square[LANES / 2 + t / 2]);
                UNROLLED for (int t = 0; t < LANES; t++) square[t] = zipped[t];
            }
            UNROLLED for (int i = 0; i < LANES; i++) {
                keys[at + 2 * i][first / LANES] = evens(square[i]);
                keys[at + 2 * i + 1][first / LANES] = odds(square[i]);
            }
            for (int64_t t = first; t < first + LANES; t++) {
                words pairs = pairs_of(value_side, offsets[t], next[t], at, cache, is_regular);
                floats *out = values[(at & -TILE) + t] + (at & (TILE - 1)) / LANES;
                out[0] = evens(pairs);
                out[1] = odds(pairs);
            }
        }
}

static APART void unpack_entries(Span *keys, Span *values, const int64_t *offsets, const int64_t *next, int64_t count,
                                 const Cache *cache) {
    if (cache->itemsize == sizeof(bf16) && cache->dim % TILE == 0)
        unpack_entries_of(keys, values, offsets, next, count, cache, 1);
    else
        unpack_entries_of(keys, values, offsets, next, count, cache, 0);
}

// Turns a tile's scores into weights, and returns the factor by which those before it shrink.
INLINE float weigh(Span scores, Softmax *softmax, int64_t first) {
    if (first < softmax->from || first + TILE > softmax->to) {
        int from = (int)most(softmax->from - first, 0), to = (int)most(least(softmax->to - first, TILE), 0);
#pragma omp simd
        for (int t = 0; t < TILE; t++) ((float *)scores)[t] = t >= from && t < to ? ((float *)scores)[t] : -INFINITY;
    }
    floats highest = (floats){0} + softmax->highest;
    UNROLLED for (int v = 0; v < SPAN; v++) highest = larger(highest, scores[v]);
    float top = largest_lane(highest);
    floats keep = exponential((floats){0} + (softmax->highest - top)), totals = softmax->totals * keep;
    UNROLLED for (int v = 0; v < SPAN; v++) totals += scores[v] = exponential(scores[v] - top);
    softmax->totals = totals;
    softmax->highest = top;
    return keep[0];
}

static void finish(float *result, const float *blended, const Softmax *softmax, int64_t dim) {
    float total = sum_lanes(softmax->totals), factor = total ? 1 / total : 0;
    for (int64_t at = 0; at < dim; at += 2 * LANES) {
        words even = *(const words *)(blended + at), odd = *(const words *)(blended + at + LANES);
        floats both[2] = {(floats)zip_low(even, odd) * factor, (floats)zip_high(even, odd) * factor};
        at + 2 * LANES <= dim ? memcpy(result + at, both, sizeof both) : memcpy(result + at, both, (dim - at) * sizeof(float));
    }
    result[dim] = total ? softmax->highest + logf(total) : -INFINITY;
}

INLINE int64_t first_seen(const Attention *job, int64_t row) {
    return job->window ? most(0, job->paging->positions[row] + 1 - job->window) : 0;
}

INLINE float *result_of(const Partials *partials, const Attention *job, int64_t split, int64_t row, int64_t head) {
    return partials->results + ((split * job->rows + row) * job->heads + head) * (job->cache->dim + 1);
}

// The queries of a bundle that share a KV head, over one split of its entries.
static void attend_bundle(const Team *team, const Partials *partials, const Attention *job, Bundle bundle,
                          int64_t kv_head, int64_t split) {
    const Cache *cache = job->cache;
    const int64_t *positions = job->paging->positions;
    const int64_t *pages = job->paging->page_table + job->paging->owners[bundle.first] * job->paging->table_width;
    int64_t sharers = job->heads / cache->heads, count = bundle.count * sharers, dim = round_up(cache->dim, TILE);
    int64_t from = first_seen(job, bundle.first), to = positions[bundle.first + bundle.count - 1] + 1;
    int64_t each = round_up(pieces(to - from, partials->splits), TILE);
    from += split * each;
    to = least(to, from + each);

    Span *keys = own_room(team, ATTENTION_TILES, 2 * dim * (TILE + count) * sizeof(float) + count * sizeof(Softmax));
    Span *values = keys + dim;
    float *queries = (float *)(values + dim), *blended = queries + count * dim;
    Softmax *softmaxes = (Softmax *)(blended + count * dim);
    memset(queries, 0, 2 * count * dim * sizeof(float));
    for (int64_t q = 0, row = bundle.first; q < count; row++)
        for (int64_t head = kv_head * sharers; head < (kv_head + 1) * sharers; head++, q++) {
            add_scaled(queries + q * dim, job->queries + row * job->stride + head * cache->dim, job->scale, cache->dim);
            softmaxes[q] = (Softmax){{0}, -FLT_MAX, first_seen(job, row), least(to, positions[row] + 1)};
        }

    int64_t offsets[2][TILE];
    if (from < to) locate(offsets[0], cache, pages, kv_head, from, to);
    for (int64_t first = from, turn = 0; first < to; first += TILE, turn ^= 1) {
        locate(offsets[!turn], cache, pages, kv_head, least(first + TILE, to - 1), to);
        unpack_entries(keys, values, offsets[turn], offsets[!turn], least(TILE, to - first), cache);
        for (int64_t q = 0; q < count; q += QUERY_STRIP) {
            int64_t rows = least(QUERY_STRIP, count - q), seen = least(TILE, softmaxes[q + rows - 1].to - first);
            if (seen <= 0 || softmaxes[q].from >= first + TILE) continue;
            _Alignas(64) Span scores[QUERY_STRIP];
            float keep[QUERY_STRIP];
            add_products(rows, (float *)scores, TILE, NULL, queries + q * dim, dim, keys, cache->dim);
            for (int64_t r = 0; r < rows; r++) keep[r] = weigh(scores[r], softmaxes + q + r, first);
            for (int64_t at = 0; at < dim; at += TILE)
                add_products(rows, blended + q * dim + at, dim, keep, (float *)scores, TILE, values + at, seen);
        }
    }
    for (int64_t q = 0, row = bundle.first; q < count; row++)
        for (int64_t head = kv_head * sharers; head < (kv_head + 1) * sharers; head++, q++)
            finish(result_of(partials, job, split, row, head), blended + q * dim, softmaxes + q, cache->dim);
}

// Waits until every query and entry is there. With too few bundles for the threads, it splits their entries.
static Partials attend_in_parts(Team *team, const Attention *job) {
    Bundle *bundles = own_room(team, BUNDLES, job->rows * sizeof(Bundle));
    int64_t count = 0, longest = 0, kv_heads = job->cache->heads;
    for (int64_t r = 0, limit = BUNDLE_QUERIES * kv_heads / job->heads; r < job->rows; r++) {
        if (!r || job->paging->owners[r] != job->paging->owners[r - 1] || bundles[count - 1].count >= limit)
            bundles[count++] = (Bundle){r, 0};
        bundles[count - 1].count++;
        longest = most(longest, job->paging->positions[r] + 1 - first_seen(job, r));
    }
    int64_t wanted = team->size > 1 ? pieces(4 * team->size, count * kv_heads) : 1;
    Partials partials = {.splits = most(1, least(wanted, longest / SHORTEST_SPLIT))};
    partials.results = shared_floats(team, PARTIALS, partials.splits * job->rows * job->heads * (job->cache->dim + 1));
    meet(team);
    FOR_TASKS(tasks, team, partials.splits * kv_heads * count) {
        int64_t rest = tasks.current / count;
        attend_bundle(team, &partials, job, bundles[tasks.current % count], rest % kv_heads, rest / kv_heads);
    }
    meet(team);
    return partials;
}

// One row's values of [heads, dim] and, if wanted, each head's log-denominator.
static void merge(float *values, float *weights, const Partials *partials, const Attention *job, int64_t row) {
    int64_t dim = job->cache->dim;
    for (int64_t head = 0; head < job->heads; head++, values += dim) {
        const float *own = result_of(partials, job, 0, row, head);
        float weight = own[dim];
        memcpy(values, own, dim * sizeof(float));
        for (int64_t split = 1; split < partials->splits; split++) {
            own = result_of(partials, job, split, row, head);
            if (own[dim] == -INFINITY) continue;
            float both = fmaxf(weight, own[dim]) + log1pf(expf(-fabsf(weight - own[dim]))), share = expf(own[dim] - both);
#pragma omp simd
            for (int64_t i = 0; i < dim; i++) values[i] += share * (own[i] - values[i]);
            weight = both;
        }
        if (weights) weights[head] = weight;
    }
}
