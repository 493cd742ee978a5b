// Prints what the kernels make of seeded noise, for builds that Python cannot load.
#include <stdio.h>

#include "kernels.c"

enum { ROWS = 7, INNER = 23, WIDTH = 101, HEADS = 4, KV_HEADS = 2, DIM = 44, PAGES = 3 };

static float draw(void) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) / (1 << 23) - 1;
}

static void fill(bf16 *values, size_t bytes, float scale) {
    for (size_t i = 0; i < bytes / 2; i++) values[i] = narrow(draw() * scale);
}

static void print(const bf16 *values, size_t bytes) {
    for (size_t i = 0; i < bytes / 2; i++) printf("%g\n", widen(values[i]));
}

#define NOISE(name, count, scale) bf16 name[count]; fill(name, sizeof name, scale)

int main(void) {
    puts(instructions());
    NOISE(x, ROWS * WIDTH, 1); NOISE(residual, ROWS * WIDTH, 1); NOISE(gain, WIDTH, 1); NOISE(out, ROWS * WIDTH, 1);
    NOISE(gate_and_up, 2 * INNER * WIDTH, 0.3f); NOISE(down, WIDTH * INNER, 0.3f);
    mlp_block(out, x, residual, gain, gate_and_up, down, ROWS, WIDTH, INNER, 1e-5f);
    print(out, sizeof out);

    NOISE(qkv, (HEADS + 2 * KV_HEADS) * DIM * WIDTH, 0.3f); NOISE(output, WIDTH * HEADS * DIM, 0.3f);
    NOISE(keys, PAGES * KV_HEADS * PAGE_TOKENS * DIM, 1); NOISE(values, PAGES * KV_HEADS * PAGE_TOKENS * DIM, 1);
    float rotation[DIM];
    for (int i = 0; i < DIM; i++) rotation[i] = draw();
    int64_t pages[PAGES] = {2, 0, 1}, owner = 0, position = 37, slot = PAGE_TOKENS + 5;
    attention_block(out, x, residual, gain, qkv, output, rotation, (uint8_t *)keys, (uint8_t *)values, 2, &slot,
                    pages, &owner, &position, PAGES, 1, WIDTH, HEADS, KV_HEADS, DIM, 1e-5f);
    print(out, WIDTH * sizeof(bf16));

    fp8 narrow_keys[sizeof keys / 2], narrow_values[sizeof values / 2];
    store(narrow_keys, 1, keys, sizeof narrow_keys);
    store(narrow_values, 1, values, sizeof narrow_values);
    attention_block(out, x, residual, gain, qkv, output, rotation, narrow_keys, narrow_values, 1, &slot, pages,
                    &owner, &position, PAGES, 1, WIDTH, HEADS, KV_HEADS, DIM, 1e-5f);
    print(out, WIDTH * sizeof(bf16));
}
