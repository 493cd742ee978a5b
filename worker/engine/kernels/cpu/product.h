// Rows times the transpose of a matrix, for one row or thousands. Sums are in float32.

enum { TILE_PANELS = 2, PREFETCH_AHEAD = 2048 };

// The panels that are multiplied together.
typedef struct {
    const Part *part;
    int64_t expert, numbers[TILE_PANELS];
    const uint8_t *panels[TILE_PANELS];
} Tile;

typedef floats Sums[TILE_PANELS];

INLINE void prefetch(const uint8_t *place, const int size) {
    UNROLLED for (int at = 0; at < size; at += 64) __builtin_prefetch(place + PREFETCH_AHEAD + at);
}

// Formats of codes: a block is unpacked into registers once, and every row of the strip passes it.

INLINE floats add_block(floats sums, const Codes *codes, const Rounded *x, const Format format) {
    const int halves = format == Q6_K ? 2 : 1, quads = QUADS / halves;
    const int fitting = HAS_SHORT_SUMS ? 128 / (LAYOUTS[format].highest + 1) : quads, run = fitting ? fitting : 1;
    UNROLLED for (int half = 0; half < halves; half++) {
        ints total = {0}, running = {0};
        UNROLLED for (int q = half * quads; q < (half + 1) * quads; q++) {
            running = add_quads(running, codes->quads[q], word_at(x->steps + 4 * q));
            if ((q + 1) % run == 0 || (q + 1) % quads == 0) {
                total += settled(running);
                running = (ints){0};
            }
        }
        if (LAYOUTS[format].has_minimum)
            sums = sums + codes->minimum * x->offsets[0] + codes->scales[0] * (to_floats(total) * x->scale);
        else
            sums += codes->scales[half] * (to_floats(total) * x->scale + x->offsets[half]);
    }
    return sums;
}

INLINE void multiply_codes(Sums *restrict sums, const Tile *tile, const Rounded *x, int64_t rows, const Format format) {
    const int size = LAYOUTS[format].size * LANES * BLOCK / LAYOUTS[format].columns;
    memset(sums, 0, rows * sizeof *sums);
    for (int64_t block = 0, blocks = tile->part->columns / BLOCK; block < blocks; block++, x += rows)
        for (int first = 0; first < TILE_PANELS; first += HELD_PANELS) {
            Codes codes[HELD_PANELS];
            UNROLLED for (int p = 0; p < HELD_PANELS; p++) {
                prefetch(tile->panels[first + p] + block * size, size);
                codes[p] = codes_of(tile->panels[first + p], block, format);
            }
            int64_t r = 0;
            do {
                UNROLLED for (int p = 0; p < HELD_PANELS; p++)
                    sums[r][first + p] = add_block(sums[r][first + p], &codes[p], x + r, format);
            } while (++r < rows);
        }
}

// Formats of floats: the sums of a strip stay in registers. `rows` is a constant, so these loops unroll.

INLINE void add_column(Sums *sums, const floats *weights, const float *x, const int rows) {
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int p = 0; p < TILE_PANELS; p++) sums[r][p] += weights[p] * x[r * BLOCK];
}

INLINE void add_pair_of_columns(Sums *sums, const Tile *tile, int64_t pair, const uint8_t *x, const int rows) {
    words pairs[TILE_PANELS];
    floats even[TILE_PANELS], odd[TILE_PANELS];
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
        prefetch(tile->panels[p] + pair * sizeof(words), 1);
        pairs[p] = ((const words *)tile->panels[p])[pair];
    }
    if (MULTIPLIES_PAIRS) {
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int p = 0; p < TILE_PANELS; p++)
                sums[r][p] = DOT_OF_PAIRS(sums[r][p], pairs[p], (words){0} + word_at(x + r * BLOCK * sizeof(bf16)));
        return;
    }
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) even[p] = evens(pairs[p]);
    add_column(sums, even, (const float *)x, rows);
    UNROLLED for (int p = 0; p < TILE_PANELS; p++) odd[p] = odds(pairs[p]);
    add_column(sums, odd, (const float *)x + 1, rows);
}

INLINE void multiply_bf16(Sums *sums, const Tile *tile, const uint8_t *x, const int rows) {
    const int64_t size = input_block_size(BF16), pairs = pieces(tile->part->columns, 2);
    for (int64_t pair = 0; pair < pairs; x += (rows - 1) * size)
        for (int64_t end = least(pair + BLOCK / 2, pairs); pair < end; pair++, x += size / (BLOCK / 2)) {
            if (rows > 4) __builtin_prefetch(x + rows * size + pair % (BLOCK / 2) * (rows - 1) * size / (BLOCK / 2));
            add_pair_of_columns(sums, tile, pair, x, rows);
        }
}

INLINE void multiply_fp8(Sums *sums, const Tile *tile, const float *x, const floats *scales, const int rows) {
    const Part *part = tile->part;
    for (int64_t column = 0; column < part->columns; scales += TILE_PANELS)
        for (int64_t end = least(column + part->block_columns, part->columns); column < end; column++) {
            floats weights[TILE_PANELS];
            UNROLLED for (int p = 0; p < TILE_PANELS; p++) {
                prefetch(tile->panels[p] + column * LANES, 1);
                weights[p] = from_fp8(((const bytes *)tile->panels[p])[column]) * scales[p];
            }
            add_column(sums, weights, x + (column & -BLOCK) * (rows - 1) + column, rows);
        }
}

INLINE void multiply_floats(Sums *out, const Tile *tile, const void *x, const floats *scales, const int rows) {
    Sums sums[STRIP_ROWS] = {0};
    if (scales)
        multiply_fp8(sums, tile, x, scales, rows);
    else
        multiply_bf16(sums, tile, x, rows);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int p = 0; p < TILE_PANELS; p++) out[r][p] = sums[r][p];
}

static APART void multiply_strip(Sums *sums, const Tile *tile, const void *x, const floats *scales, int64_t rows) {
#define CODES(format) case format: return multiply_codes(sums, tile, x, rows, format)
    switch (tile->part->format) {
        CODES(MXFP4); CODES(Q4_0); CODES(Q4_1); CODES(Q5_0); CODES(Q5_1); CODES(Q8_0); CODES(Q4_K); CODES(Q5_K); CODES(Q6_K);
    }
#define FLOATS(count) case count: if (count <= STRIP_ROWS) multiply_floats(sums, tile, x, scales, count); return
    switch (rows) {
        FLOATS(1); FLOATS(2); FLOATS(3); FLOATS(4); FLOATS(5); FLOATS(6);
        FLOATS(7); FLOATS(8); FLOATS(9); FLOATS(10); FLOATS(11); FLOATS(12);
    }
}

static void store_sums(float *out, int64_t stride, const Sums *sums, const Tile *tile, const bf16 *bias, int64_t rows) {
    for (int p = 0; p < TILE_PANELS; p++) {
        int64_t at = tile->part->first_output + tile->numbers[p] * LANES;
        int64_t count = least(LANES, tile->part->rows - tile->numbers[p] * LANES);
        floats added = {0};
        if (bias) widen_all((float *)&added, bias + at, count);
        for (int64_t r = 0; r < rows; r++) {
            floats row = sums[r][p] + added;
            count == LANES ? memcpy(out + r * stride + at, &row, sizeof row) : memcpy(out + r * stride + at, &row, count * sizeof(float));
        }
    }
}

INLINE int64_t tiles_of(const Part *part) { return pieces(part->rows, LANES * TILE_PANELS); }

static void multiply_tile(float *out, int64_t stride, const Part *part, int64_t index, const Group *group,
                          const uint8_t *prepared, const bf16 *bias) {
    // Panels from far apart: a core reads several long streams faster than it reads one.
    Tile tile = {part, group->expert};
    for (int p = 0; p < TILE_PANELS; p++) {
        tile.numbers[p] = least(index + p * tiles_of(part), pieces(part->rows, LANES) - 1);
        tile.panels[p] = panel_of(part, group->expert, tile.numbers[p]);
    }
    int64_t scale_count = part->format == FP8 ? pieces(part->columns, part->block_columns) * TILE_PANELS : 0;
    floats scales[scale_count + 1];
    for (int64_t i = 0; i < scale_count; i++)
        scales[i] = fp8_scales(part, tile.expert, tile.numbers[i % TILE_PANELS], i / TILE_PANELS * part->block_columns);

    _Alignas(64) Sums sums[MOST_GROUP_ROWS];
    for (int64_t first = group->first, end = first + group->count; first < end; first += strip_rows(part->format)) {
        int64_t rows = least(strip_rows(part->format), end - first);
        multiply_strip(sums, &tile, prepared + first * input_size(part), scale_count ? scales : NULL, rows);
        store_sums(out + first * stride, stride, sums, &tile, bias ? bias + tile.expert * stride : NULL, rows);
    }
}

// Waits until every input is prepared, and returns once every output is there. `bias` is [experts, outputs].
static void multiply(Team *team, float *out, const Inputs *inputs, const bf16 *bias) {
    const Weights *weights = inputs->weights;
    const Grouping *grouping = inputs->grouping;
    int64_t tiles = 0;
    for (int64_t p = 0; p < weights->count; p++) tiles += tiles_of(weights->parts + p);
    meet(team);
    // Part by part, so that the threads of a NUMA node get the parts that are placed there.
    FOR_TASKS(tasks, team, tiles * grouping->count) {
        const uint8_t *prepared = inputs->prepared;
        const Part *part = weights->parts;
        int64_t task = tasks.current;
        for (; task >= tiles_of(part) * grouping->count; part++) {
            task -= tiles_of(part) * grouping->count;
            if (has_own_input(weights, part + 1 - weights->parts)) prepared += grouping->rows * input_size(part);
        }
        multiply_tile(out, weights->outputs, part, task % tiles_of(part), grouping->groups + task / tiles_of(part), prepared, bias);
    }
    meet(team);
}

// Each thread prepares its own rows of `x`, and so needs no barrier after writing them.
static void project(Team *team, float *out, const float *x, int64_t rows, const Weights *weights, const bf16 *bias) {
    Grouping grouping = in_groups(team, rows, rows_of_a_group(weights));
    Inputs inputs = inputs_for(team, weights, &grouping);
    FOR_OWN(r, team, rows) prepare(&inputs, r, x + r * weights->inputs);
    multiply(team, out, &inputs, bias);
}
