// The rows that a matrix multiplies, in the form and the order in which its kernel reads them.

enum { MOST_GROUP_ROWS = 96, GROUP_BYTES = 512 << 10 };

// Consecutive rows that meet the same expert, few enough to stay in L2 while its weights pass.
typedef struct {
    int64_t expert, first, count;
} Group;

typedef struct {
    const Group *groups;
    int64_t count, rows;
} Grouping;

// BLOCK values for a format of codes. The offsets are what that format's zero, or a minimum of 1, adds.
typedef struct {
    int8_t steps[BLOCK];
    float scale, offsets[2];
} Rounded;

INLINE int has_codes(int64_t format) { return format > FP8; }

INLINE int64_t input_block_size(int64_t format) {
    return has_codes(format) ? sizeof(Rounded)
                             : BLOCK * (format == BF16 && MULTIPLIES_PAIRS ? sizeof(bf16) : sizeof(float));
}

INLINE int64_t input_size(const Part *part) { return pieces(part->columns, BLOCK) * input_block_size(part->format); }

// A kernel reads a strip of rows at a time, laid out as [blocks, rows].
INLINE int64_t strip_rows(int64_t format) { return has_codes(format) ? MOST_GROUP_ROWS : STRIP_ROWS; }

// Otherwise it shares the input of the part before it.
INLINE int has_own_input(const Weights *weights, int64_t index) {
    const Part *part = weights->parts + index;
    return !index || part->format != part[-1].format || part->margin != part[-1].margin ||
           part->columns != part[-1].columns;
}

static int64_t inputs_size(const Weights *weights) {
    int64_t size = 0;
    for (int64_t p = 0; p < weights->count; p++) size += has_own_input(weights, p) * input_size(weights->parts + p);
    return size;
}

static int64_t rows_of_a_group(const Weights *weights) {
    int64_t fitting = GROUP_BYTES / most(1, inputs_size(weights)) / STRIP_ROWS * STRIP_ROWS;
    return least(most(fitting, 48), MOST_GROUP_ROWS);
}

// Appends an expert's rows, as groups of about equal size.
static void add_groups(Grouping *grouping, Group *groups, int64_t expert, int64_t rows, int64_t limit) {
    for (int64_t left = pieces(rows, limit); rows > 0; left--) {
        int64_t count = least(rows, round_up(pieces(rows, left), STRIP_ROWS));
        groups[grouping->count++] = (Group){expert, grouping->rows, count};
        grouping->rows += count;
        rows -= count;
    }
}

static Grouping in_groups(const Team *team, int64_t rows, int64_t limit) {
    Group *groups = own_room(team, GROUPS, pieces(rows, limit) * sizeof(Group));
    Grouping grouping = {groups};
    add_groups(&grouping, groups, 0, rows, limit);
    return grouping;
}

static const Group *group_of(const Grouping *grouping, int64_t row) {
    const Group *group = grouping->groups;
    for (int64_t left = grouping->count; left > 1; left -= left / 2)
        if (group[left / 2].first <= row) group += left / 2;
    return group;
}

INLINE void round_block(Rounded *out, const floats *values, int64_t format) {
    enum { COUNT = BLOCK / LANES };
    floats bound = {0}, sums[2] = {0};
    UNROLLED for (int i = 0; i < COUNT; i++) {
        bound = larger(bound, magnitudes(values[i]));
        // Two neighbours times codes of 255 must fit in 16 bits.
        if (HAS_SHORT_SUMS && format == Q8_0) bound = larger(bound, magnitudes(values[i] + neighbours(values[i])));
    }
    float largest = largest_lane(bound), inverse = largest > 1e-30f ? 127 / largest : 0;
    UNROLLED for (int i = 0; i < COUNT; i++) {
        floats shifted = values[i] * inverse + 0x1.8p23f;  // whose lowest bits are the nearest integer
        ((bytes *)out->steps)[i] = __builtin_convertvector((ints)shifted, bytes);
        sums[format == Q6_K && i >= COUNT / 2] += shifted - 0x1.8p23f;
    }
    out->scale = largest * (1 / 127.0f);
    float factor = LAYOUTS[format].has_minimum ? out->scale : out->scale * (float)-LAYOUTS[format].zero;
    out->offsets[0] = factor * sum_lanes(sums[0]);
    if (format == Q6_K) out->offsets[1] = factor * sum_lanes(sums[1]);
}

INLINE void prepare_block(uint8_t *out, const float *values, int64_t format) {
    if (has_codes(format))
        round_block((Rounded *)out, (const floats *)values, format);
    else if (format == BF16 && MULTIPLIES_PAIRS)
        narrow_all((bf16 *)out, values, BLOCK);
    else
        UNROLLED for (int i = 0; i < BLOCK / LANES; i++) ((floats *)out)[i] = ((const floats *)values)[i];
}

static void prepare_for_part(uint8_t *out, int64_t stride, const Part *part, const float *row, int64_t width) {
    const int64_t format = part->format;
    for (int64_t at = -part->margin, end = part->columns - part->margin; at < end; at += BLOCK, out += stride) {
        float padded[BLOCK];
        int is_whole = at >= 0 && at + BLOCK <= width;
        for (int64_t i = 0; !is_whole && i < BLOCK; i++) padded[i] = at + i >= 0 && at + i < width ? row[at + i] : 0;
        prepare_block(out, is_whole ? row + at : padded, format);
    }
}

// One block of all a group's rows, from values of [rows, BLOCK].
static void prepare_across(uint8_t *prepared, const Part *part, const Group *group, int64_t block, const float *values) {
    const int64_t format = part->format, size = input_block_size(format);
    for (int64_t done = 0; done < group->count; done += strip_rows(format)) {
        int64_t rows = least(strip_rows(format), group->count - done);
        uint8_t *out = prepared + (group->first + done) * input_size(part) + block * rows * size;
        for (int64_t r = 0; r < rows; r++) prepare_block(out + r * size, values + (done + r) * BLOCK, format);
    }
}

typedef struct {
    const Weights *weights;
    const Grouping *grouping;
    uint8_t *prepared;
} Inputs;

static Inputs inputs_for(Team *team, Purpose purpose, const Weights *weights, const Grouping *grouping) {
    return (Inputs){weights, grouping, shared_room(team, purpose, grouping->rows * inputs_size(weights))};
}

static void prepare(const Inputs *inputs, int64_t index, const float *row) {
    const Group *group = group_of(inputs->grouping, index);
    uint8_t *prepared = inputs->prepared;
    for (int64_t p = 0; p < inputs->weights->count; p++) {
        if (!has_own_input(inputs->weights, p)) continue;
        const Part *part = inputs->weights->parts + p;
        int64_t size = input_block_size(part->format), place = (index - group->first) % strip_rows(part->format);
        int64_t first = index - place, rows = least(strip_rows(part->format), group->first + group->count - first);
        prepare_for_part(prepared + first * input_size(part) + place * size, rows * size, part, row, inputs->weights->inputs);
        prepared += inputs->grouping->rows * input_size(part);
    }
}
