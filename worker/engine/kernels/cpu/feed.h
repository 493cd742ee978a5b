// The gated feed-forward layer, whether dense or a stack of experts.

// In the order of `ACTIVATIONS` in structs.py.
typedef enum { SWIGLU, GPT_OSS, SITU } ActivationKind;

typedef struct {
    const Weights *gate_and_up, *down;
    const bf16 *gate_and_up_bias, *down_bias;
    int64_t first, count;  // of the experts that are held
    int64_t activation;
    float gate_limit, up_limit;
} Feed;

INLINE floats at_most(floats x, float limit) { return -larger(-x, (floats){0} - limit); }

INLINE floats softly_within(floats x, float limit) {
    floats u = x / limit, tanh = 2 * sigmoid(2 * u) - 1;
    ints is_small = magnitudes(u) < 0.1f;  // where that difference cancels
    return limit * (floats)(((ints)(u - u * u * u / 3) & is_small) | ((ints)tanh & ~is_small));
}

INLINE floats activated(floats gate, floats up, const Feed *feed) {
    if (feed->activation == SITU)
        return softly_within(gate, feed->gate_limit) * sigmoid(gate) * softly_within(up, feed->up_limit);
    gate = at_most(gate, feed->gate_limit);
    up = -at_most(-at_most(up, feed->up_limit), feed->up_limit);
    return feed->activation == GPT_OSS ? gate * sigmoid(1.702f * gate) * (up + 1) : gate * sigmoid(gate) * up;
}

// `out` has room for a last whole vector.
static void activate(float *restrict out, const float *gates, int64_t width, const Feed *feed) {
    int64_t i = 0;
    for (; i + LANES <= width; i += LANES)
        *(floats *)(out + i) = activated(*(const floats *)(gates + i), *(const floats *)(gates + width + i), feed);
    if (i == width) return;
    floats gate = {0}, up = {0};
    memcpy(&gate, gates + i, (width - i) * sizeof(float));
    memcpy(&up, gates + width + i, (width - i) * sizeof(float));
    *(floats *)(out + i) = activated(gate, up, feed);
}

INLINE int64_t rows_of_a_feed(const Feed *feed) { return least(rows_of_a_group(feed->gate_and_up), rows_of_a_group(feed->down)); }

static void feed_together(Team *team, float *out, const float *x, const int32_t *sources, const Grouping *grouping,
                          const Feed *feed) {
    int64_t width = feed->gate_and_up->inputs, inner = feed->down->inputs;
    float *both = shared_floats(team, PROJECTED, grouping->rows * 2 * inner);
    Inputs inputs = inputs_for(team, feed->gate_and_up, grouping);
    FOR_OWN(r, team, grouping->rows) prepare(&inputs, r, x + (sources ? sources[r] : r) * width);
    multiply(team, both, &inputs, feed->gate_and_up_bias);

    inputs = inputs_for(team, feed->down, grouping);
    float *row = own_room(team, ROW, round_up(inner, LANES) * sizeof(float));
    FOR_OWN(r, team, grouping->rows) {
        activate(row, both + r * 2 * inner, inner, feed);
        prepare(&inputs, r, row);
    }
    multiply(team, out, &inputs, feed->down_bias);
}

// Row r of `out` comes from row `sources[r]` of `x`, or without them from row r.
static void feed_forward(Team *team, float *out, const float *x, const int32_t *sources, const Grouping *grouping,
                         const Feed *feed) {
    if (grouping->count < 3 * team->size || (sources && team->workspace->nodes.count > 1))
        return feed_together(team, out, x, sources, grouping, feed);
    // With groups enough, each goes through on one thread, and what is between the products stays in its cache.
    meet(team);
    FOR_TASKS(tasks, team, grouping->count) {
        const Group *group = grouping->groups + tasks.current, own = {group->expert, 0, group->count};
        Team one = alone(team);
        feed_together(&one, out + group->first * feed->down->outputs,
                      sources ? x : x + group->first * feed->gate_and_up->inputs, sources ? sources + group->first : NULL,
                      &(Grouping){&own, 1, own.count}, feed);
    }
    meet(team);
}

static void feed_densely(Team *team, float *out, const float *x, int64_t rows, const Feed *feed) {
    Grouping grouping = in_groups(team, rows, rows_of_a_feed(feed));
    feed_forward(team, out, x, NULL, &grouping, feed);
}
