// Number types, and arithmetic that the compiler can vectorise.

typedef uint16_t bf16;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t round_up(int64_t count, int64_t step) { return pieces(count, step) * step; }

// Of small numbers, for each tile: many CPUs divide 32 bits several times faster than 64.
INLINE int64_t quotient(int64_t a, int64_t b) { return (uint32_t)a / (uint32_t)b; }

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t word_at(const void *place) {
    uint32_t word;
    memcpy(&word, place, sizeof word);
    return word;
}

INLINE float widen(bf16 value) { return from_bits((uint32_t)value << 16); }

// Rounds to the nearest, ties to even.
INLINE bf16 narrow(float value) {
    uint32_t bits = word_at(&value);
    return (bf16)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static void widen_all(float *out, const bf16 *in, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) out[i] = widen(in[i]);
}

static void narrow_all(bf16 *out, const float *in, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) out[i] = narrow(in[i]);
}

static void add_scaled(float *sums, const float *x, float factor, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) sums[i] += factor * x[i];
}

// Of words that each hold two bfloat16s.
INLINE floats evens(words pairs) { return (floats)(pairs << 16); }
INLINE floats odds(words pairs) { return (floats)(pairs & 0xffff0000u); }

INLINE floats magnitudes(floats v) { return (floats)((words)v & 0x7fffffffu); }
INLINE floats to_floats(ints v) { return __builtin_convertvector(v, floats); }

// FP8 is E4M3: 448 at most, which NaN becomes too, and multiples of 2^-9 below 2^-6.
// Each of its values is a bfloat16 too.
typedef uint8_t fp8;

INLINE fp8 narrow_to_fp8(bf16 value) {
    int size = value & 0x7fff;
    size = size < 0x43e0 ? size : 0x43e0;
    int normal = (size - (120 << 7) + 7 + (size >> 4 & 1)) >> 4;
    int small = (int)rintf(widen((bf16)size) * 512);
    return (fp8)((value >> 8 & 0x80) | (size < 121 << 7 ? small : normal));
}

// By way of float16, whose subnormals cost nothing. The results are FP8_GAIN times too small.
enum { FP8_GAIN = 256 };
INLINE floats from_fp8(bytes values) { return from_halves(from_bytes(values) * 128 & (int16_t)0xbf80); }

// Within 1e-5 of expf: 2^whole x a series for the rest. Tiny results are zero, since subnormals are slow.
INLINE floats exponential(floats x) {
    ints matters = ~(x <= -60.0f);  // NaN does, and passes on
    x = -larger((floats){0} - 80.0f, -x);
    floats shifted = x * 1.44269504f + 0x1.8p23f, r = x - (shifted - 0x1.8p23f) * 0.69314718f;
    floats series = 1 + r * (1 + r * (1 / 2.0f + r * (1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f)))));
    return (floats)((ints)((words)series + ((words)shifted << 23)) & matters);
}

INLINE floats sigmoid(floats x) { return 1 / (1 + exponential(-x)); }
