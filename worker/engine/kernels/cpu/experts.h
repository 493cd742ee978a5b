// Mixtures of experts: the choice, and one pass over each chosen expert for all its tokens.

// In the order of `SCORINGS` in structs.py.
typedef enum { SOFTMAX, SIGMOID, SQRT_SOFTPLUS } Scoring;

typedef struct {
    const void *weight;  // [experts, width], in bfloat16 or float32
    const float *bias, *preference;
    int64_t itemsize, experts, width;
    int64_t count, scoring, is_normalised, groups, groups_kept;
    float scale;
} Gate;

// [rows, count]
typedef struct {
    int64_t *experts;
    float *shares;
    int64_t rows, count;
} Choices;

static float logit_of(const Gate *gate, int64_t expert, const float *x) {
    const float *wide = (const float *)gate->weight + expert * gate->width;
    const bf16 *plain = (const bf16 *)gate->weight + expert * gate->width;
    float sum = gate->bias ? gate->bias[expert] : 0;
    if (gate->itemsize == sizeof(float)) {
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < gate->width; i++) sum += x[i] * wide[i];
    } else {
#pragma omp simd reduction(+ : sum)
        for (int64_t i = 0; i < gate->width; i++) sum += x[i] * widen(plain[i]);
    }
    return sum;
}

// Removes the highest value, and returns its index. What has been removed is minus infinity.
static int64_t take_highest(float *values, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
    values[best] = -INFINITY;
    return best;
}

static void score(float *logits, const Gate *gate) {
    float highest = -INFINITY, total = 0;
    for (int64_t e = 0; e < gate->experts; e++) highest = logits[e] > highest ? logits[e] : highest;
    for (int64_t e = 0; e < gate->experts; e++) {
        float x = logits[e];
        total += logits[e] = gate->scoring == SOFTMAX   ? expf(x - highest)
                             : gate->scoring == SIGMOID ? 1 / (1 + expf(-x))
                                                        : sqrtf(x > 20 ? x : log1pf(expf(x)));
    }
    if (gate->scoring == SOFTMAX)
        for (int64_t e = 0; e < gate->experts; e++) logits[e] /= total;
}

// A group is worth the sum of its two best experts.
static void drop_weak_groups(float *merits, const Gate *gate) {
    int64_t size = gate->experts / gate->groups;
    float worths[gate->groups], rest[size];
    for (int64_t g = 0; g < gate->groups; g++) {
        const float *own = merits + g * size;
        memcpy(rest, own, sizeof rest);
        worths[g] = own[take_highest(rest, size)];
        worths[g] += own[take_highest(rest, size)];
    }
    for (int64_t kept = 0; kept < gate->groups_kept; kept++) take_highest(worths, gate->groups);
    for (int64_t e = 0; e < gate->experts; e++)
        if (worths[e / size] != -INFINITY) merits[e] = -INFINITY;
}

static void route(int64_t *chosen, float *shares, float *scores, const Gate *gate) {
    float merits[gate->experts], total = 1e-20f;
    score(scores, gate);
    for (int64_t e = 0; e < gate->experts; e++) merits[e] = scores[e] + (gate->preference ? gate->preference[e] : 0);
    if (gate->groups_kept < gate->groups) drop_weak_groups(merits, gate);
    for (int64_t i = 0; i < gate->count; i++) {
        chosen[i] = take_highest(merits, gate->experts);
        total += shares[i] = scores[chosen[i]];
    }
    for (int64_t i = 0; i < gate->count; i++) shares[i] *= gate->is_normalised ? gate->scale / total : gate->scale;
}

static void choose_experts(Team *team, const Choices *choices, const float *x, const Gate *gate) {
    float *logits = shared_floats(team, LOGITS, choices->rows * gate->experts);
    meet(team);
    FOR_OWN(i, team, choices->rows * gate->experts)
        logits[i] = logit_of(gate, i % gate->experts, x + i / gate->experts * gate->width);
    meet(team);
    FOR_OWN(r, team, choices->rows)
        route(choices->experts + r * gate->count, choices->shares + r * gate->count, logits + r * gate->experts, gate);
}

// Sorts the choices of held experts by expert. `places` says where each went, or -1, and `sources` whose it is.
static Grouping sort_choices(const Team *team, int32_t *places, int32_t *sources, const Choices *choices,
                             const Feed *feed) {
    int64_t total = choices->rows * choices->count, limit = rows_of_a_feed(feed), next[feed->count + 1];
    memset(next, 0, sizeof next);
    for (int64_t i = 0; i < total; i++) {
        int64_t own = choices->experts[i] - feed->first;
        places[i] = own >= 0 && own < feed->count ? (int32_t)own : -1;
        if (places[i] >= 0) next[own]++;
    }
    Group *groups = own_room(team, GROUPS, (feed->count + total / limit) * sizeof(Group));
    Grouping grouping = {groups};
    for (int64_t expert = 0; expert < feed->count; expert++) {
        int64_t rows = next[expert];
        next[expert] = grouping.rows;
        add_groups(&grouping, groups, expert, rows, limit);
    }
    for (int64_t i = 0; i < total; i++) {
        if (places[i] < 0) continue;
        places[i] = (int32_t)next[places[i]]++;
        sources[places[i]] = (int32_t)(i / choices->count);
    }
    return grouping;
}

// Each thread adds to its own rows of `out`.
static void add_experts(Team *team, float *out, const float *x, const Choices *choices, const Feed *feed) {
    int64_t total = choices->rows * choices->count, width = feed->down->outputs;
    int32_t *places = own_room(team, ORDER, 2 * total * sizeof(int32_t)), *sources = places + total;
    float *results = shared_floats(team, EXPERT_OUTPUTS, total * width);
    meet(team);
    Grouping grouping = sort_choices(team, places, sources, choices, feed);
    feed_experts(team, results, x, sources, &grouping, feed);
    FOR_OWN(r, team, choices->rows)
        for (int64_t i = r * choices->count; i < (r + 1) * choices->count; i++)
            if (places[i] >= 0) add_scaled(out + r * width, results + places[i] * width, choices->shares[i], width);
}
