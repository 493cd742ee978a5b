// All that differs between instruction sets: the vector's width, the register budget, a horizontal sum.
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
// The Xeons that have AMX take longer over one product of pairs than over the two that it replaces.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define MULTIPLIES_PAIRS
#define INSTRUCTIONS "AVX-512 BF16"
#else
#define INSTRUCTIONS "AVX-512"
#endif
enum { LANES = 16, TILE_OUTPUTS = 4, TILE_ROWS = 6 };
#elif defined(__AVX2__)
#include <immintrin.h>
#define INSTRUCTIONS "AVX2"
enum { LANES = 8, TILE_OUTPUTS = 2, TILE_ROWS = 5 };
#elif defined(__aarch64__)
#include <arm_neon.h>
#define INSTRUCTIONS "NEON"
enum { LANES = 4, TILE_OUTPUTS = 4, TILE_ROWS = 5 };
#else
#define INSTRUCTIONS "portable"
enum { LANES = 4, TILE_OUTPUTS = 2, TILE_ROWS = 4 };
#endif

#define INLINE static inline __attribute__((always_inline))

typedef uint16_t bf16;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t pairs __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

// One load brings in a block of bfloat16s. A shift makes floats of the even ones and a mask of the odd
// ones, so whatever multiplies them is kept in "split order": each block's evens, then its odds.
enum { BLOCK = 2 * LANES };

INLINE floats evens(const bf16 *block) { return (floats)(*(const pairs *)block << 16); }
INLINE floats odds(const bf16 *block) { return (floats)(*(const pairs *)block & 0xffff0000u); }

INLINE float sum_lanes(floats v) {
#if defined(__AVX512F__)
    return _mm512_reduce_add_ps((__m512)v);
#elif defined(__AVX2__)
    __m128 half = _mm256_castps256_ps128((__m256)v) + _mm256_extractf128_ps((__m256)v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
#elif defined(__aarch64__)
    return vaddvq_f32((float32x4_t)v);
#else
    return (v[0] + v[1]) + (v[2] + v[3]);
#endif
}

// `v` has TILE_OUTPUTS vectors, and the first `count` matter. With AVX-512 they share the steps of their sums.
INLINE void sum_each(float *totals, const floats *v, const int count) {
#if defined(__AVX512F__)
    __m512 ab = _mm512_unpacklo_ps(v[0], v[1]) + _mm512_unpackhi_ps(v[0], v[1]);
    __m512 cd = _mm512_unpacklo_ps(v[2], v[3]) + _mm512_unpackhi_ps(v[2], v[3]);
    __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    all += _mm512_shuffle_f32x4(all, all, 0x4e);
    _mm_storeu_ps(totals, _mm512_castps512_ps128(all) + _mm512_extractf32x4_ps(all, 1));
#else
#pragma GCC unroll 8
    for (int o = 0; o < count; o++) totals[o] = sum_lanes(v[o]);
#endif
}

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float widen(bf16 value) { return from_bits((uint32_t)value << 16); }

// Rounds to the nearest, ties to even.
INLINE bf16 narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (bf16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// FP8 is E4M3: 448 at most, and multiples of 2^-9 below 2^-6. Each of its values is a bfloat16 too.
typedef uint8_t fp8;

INLINE fp8 narrow_to_fp8(bf16 value) {
    int size = value & 0x7fff;
    size = size < 0x43e0 ? size : 0x43e0;
    int normal = (size - (120 << 7) + 7 + (size >> 4 & 1)) >> 4;
    int small = (int)rintf(widen((bf16)size) * 512);
    return (fp8)((value >> 8 & 0x80) | (size < 121 << 7 ? small : normal));
}

INLINE bf16 widen_fp8(fp8 value) {
    int size = value & 0x7f;
    return (bf16)((value & 0x80) << 8 | (size < 8 ? narrow((float)size / 512) : (size << 4) + (120 << 7)));
}

// What is left after the last whole block stays in its order.
INLINE void widen_split(float *out, const bf16 *in, int64_t count) {
    int64_t i = 0;
    for (; i + BLOCK <= count; i += BLOCK) {
        *(floats *)(out + i) = evens(in + i);
        *(floats *)(out + i + LANES) = odds(in + i);
    }
    for (; i < count; i++) out[i] = widen(in[i]);
}

// Within 1e-5 of expf and, unlike a call to it, vectorised by the compiler: 2^whole x a series for the rest.
INLINE float exponential(float x) {
    x = x < -87.0f ? -87.0f : x > 87.0f ? 87.0f : x;
    int32_t biased = (int32_t)(x * 1.44269504f + 127.5f);
    float r = x - (float)(biased - 127) * 0.69314718f;
    float series = 1 + r * (1 + r * (1 / 2.0f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f)))));
    return series * from_bits((uint32_t)biased << 23);
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }
