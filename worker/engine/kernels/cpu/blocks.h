// Whole blocks of a decoder, one after another. What passes between them stays in float32.

typedef struct {
    const bf16 *weight;
    float eps;
} Norm;

// Attention if it has `qkv`. Otherwise the sum of a dense feed-forward layer and experts, or just one of them.
typedef struct {
    Norm norm;
    const Weights *qkv, *output;
    const bf16 *qkv_bias;
    Norm query_norm, key_norm;
    const Feed *dense, *experts;
    const Gate *gate;
} Block;

// What the attention of a step needs.
typedef struct {
    Cache cache;             // of the first block of attention
    uint8_t *const *caches;  // where each one's starts
    const Paging *paging;
    const float *rotations;
} Surroundings;

static void normalise(float *out, const float *x, const Norm *norm, int64_t width) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / (float)width + norm->eps);
#pragma omp simd
    for (int64_t i = 0; i < width; i++) out[i] = x[i] * scale * widen(norm->weight[i]);
}

static void attention_block(Team *team, float *out, const float *x, int64_t rows, const Block *block,
                            uint8_t *pages, const Surroundings *around) {
    Cache own = around->cache, *cache = &own;
    own.values = pages + (own.values - own.keys);
    own.keys = pages;
    int64_t dim = cache->dim, heads = block->output->inputs / dim, stride = block->qkv->outputs;
    float *qkv = shared_floats(team, PROJECTED, rows * stride);
    project(team, qkv, x, rows, block->qkv, block->qkv_bias);
    FOR_OWN(r, team, rows) {
        for (int64_t h = 0; block->query_norm.weight && h < heads + cache->heads; h++) {
            float *head = qkv + r * stride + h * dim;
            normalise(head, head, h < heads ? &block->query_norm : &block->key_norm, dim);
        }
        rotate_and_store(qkv + r * stride, heads, around->rotations + r * dim, cache, around->paging->slots[r]);
    }
    Attention job = {qkv, rows, heads, stride, cache, around->paging, 0, 1 / sqrtf((float)dim)};
    Partials partials = attend_in_parts(team, &job);
    float *attended = qkv;  // Every thread is done with the queries.
    merge(team, attended, NULL, &partials, &job);
    meet(team);
    project(team, out, attended, rows, block->output, NULL);
}

static void feed_block(Team *team, float *out, const float *x, int64_t rows, int64_t width, const Block *block) {
    if (block->dense)
        feed_densely(team, out, x, rows, block->dense);
    else
        FOR_OWN(r, team, rows) memset(out + r * width, 0, width * sizeof(float));
    if (!block->experts) return;
    Choices choices = {.rows = rows, .count = block->gate->count};
    choices.experts = shared_room(team, CHOSEN, rows * choices.count * sizeof(int64_t));
    choices.shares = shared_floats(team, SHARES, rows * choices.count);
    choose_experts(team, &choices, x, block->gate);
    add_experts(team, out, x, &choices, block->experts);
}

typedef struct {
    bf16 *out, *residual;
    const bf16 *x;
    int64_t rows, width;
    const Block *blocks;
    int64_t count;
    float gain;
    Surroundings around;
} Chain;

static void work_on_chain(Team *team, const void *job) {
    const Chain *chain = job;
    uint8_t *const *caches = chain->around.caches;
    int64_t rows = chain->rows, width = chain->width;
    float *stream = shared_floats(team, STREAM, rows * width), *x = shared_floats(team, BLOCK_OUTPUT, rows * width);
    float *normed = shared_floats(team, NORMED, rows * width);
    FOR_OWN(r, team, rows) {
        widen_all(stream + r * width, chain->residual + r * width, width);
        widen_all(x + r * width, chain->x + r * width, width);
    }
    for (const Block *block = chain->blocks; block < chain->blocks + chain->count; block++) {
        FOR_OWN(r, team, rows) {
            add_scaled(stream + r * width, x + r * width, block == chain->blocks ? 1 : chain->gain, width);
            normalise(normed + r * width, stream + r * width, &block->norm, width);
        }
        if (block->qkv)
            attention_block(team, x, normed, rows, block, *caches++, &chain->around);
        else
            feed_block(team, x, normed, rows, width, block);
    }
    FOR_OWN(r, team, rows) {
        narrow_all(chain->residual + r * width, stream + r * width, width);
        narrow_all(chain->out + r * width, x + r * width, width);
    }
}
