// Prints what the kernels make of seeded noise, for builds that Python cannot load.
#include <stdio.h>

#include "kernels.c"

enum { ROWS = 7, OUTPUTS = 23, WIDTH = 101, HEADS = 4, KV_HEADS = 2, DIM = 44, PAGES = 3 };

static float draw(void) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) / (1 << 23) - 1;
}

static void fill(bf16 *values, size_t bytes) {
    for (size_t i = 0; i < bytes / 2; i++) values[i] = narrow(draw());
}

static void print(const bf16 *values, size_t bytes) {
    for (size_t i = 0; i < bytes / 2; i++) printf("%g\n", widen(values[i]));
}

#define NOISE(name, count) bf16 name[count]; fill(name, sizeof name)

int main(void) {
    puts(instructions());
    NOISE(x, ROWS * 2 * WIDTH); NOISE(residual, ROWS * WIDTH); NOISE(gain, WIDTH);
    NOISE(weight, OUTPUTS * WIDTH); NOISE(out, ROWS * OUTPUTS);
    norm_linear(out, x, residual, gain, weight, ROWS, OUTPUTS, WIDTH, 1e-5f);
    print(out, sizeof out);
    swiglu_linear(out, x, weight, ROWS, OUTPUTS, WIDTH);
    print(out, sizeof out);

    NOISE(qkv, (HEADS + 2 * KV_HEADS) * DIM); NOISE(attended, HEADS * DIM);
    NOISE(keys, PAGES * KV_HEADS * PAGE_TOKENS * DIM); NOISE(values, PAGES * KV_HEADS * PAGE_TOKENS * DIM);
    float rotation[DIM];
    for (int i = 0; i < DIM; i++) rotation[i] = draw();
    int64_t pages[PAGES] = {2, 0, 1}, owner = 0, position = 37, slot = PAGE_TOKENS + 5;
    rotary_attention(attended, qkv, rotation, keys, values, &slot, pages, &owner, &position, PAGES, 1, HEADS, KV_HEADS, DIM);
    print(attended, sizeof attended);
}
