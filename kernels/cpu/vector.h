/* One vector type and a few primitives for each instruction set. Everything else is written once on top of them.
 *
 * Two defines exist for tests. QUENCH_EMULATE_VNNI=8 or 16 builds the logic of the VNNI variants from portable
 * primitives, so that it runs on any CPU. QUENCH_PORTABLE builds what a CPU other than x86 gets.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && !defined(QUENCH_PORTABLE)
#include <immintrin.h>
#define HAS_AVX2 1
#else
#define HAS_AVX2 0
#endif

/* BITS: the width of the intrinsics, or 0 for none. VNNI: whether a lane multiplies four bytes or two int16. */
#if defined(QUENCH_EMULATE_VNNI)
#define BITS 0
#define LANES QUENCH_EMULATE_VNNI
#define VNNI 1
#define VARIANT "emulated"
#elif HAS_AVX2 && defined(__AVX512BW__) && defined(__AVX512VNNI__)
#define BITS 512
#define VNNI 1
#define VARIANT "vnni512"
#elif HAS_AVX2 && defined(__AVX512BW__)
#define BITS 512
#define VNNI 0
#define VARIANT "avx512"
#elif HAS_AVX2 && defined(__AVXVNNI__)
#define BITS 256
#define VNNI 1
#define VARIANT "vnni256"
#elif HAS_AVX2
#define BITS 256
#define VNNI 0
#define VARIANT "avx2"
#else
#define BITS 0
#define LANES 4
#define VNNI 0
#define VARIANT "portable"
#endif
#if BITS
#define LANES (BITS / 32)
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define SLACK 32 /* entries past the end of a scratch buffer that a whole vector may touch */

typedef int64_t i64;
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef float loose_vf __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

enum { FLOAT32, BFLOAT16, FLOAT16 };

INLINE i64 size_of(i64 dtype) { return dtype == FLOAT32 ? 4 : 2; }
INLINE vf load(const void *from) { return *(const loose_vf *)from; }
INLINE void store(void *to, vf v) { *(loose_vf *)to = v; }
INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vf to_float(vi v) { return __builtin_convertvector(v, vf); }
INLINE vi choose(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }

/* Keeps a compiler from loading the value again for each use. */
INLINE vf in_register(vf v) {
#if BITS
    __asm__("" : "+v"(v));
#endif
    return v;
}

#define BY_LANE(type, value) \
    type made; \
    for (int i = 0; i < LANES; i++) made[i] = (value); \
    return made

INLINE vi lane_numbers(void) { BY_LANE(vi, i); }

#if BITS == 512
INLINE vf fmadd(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vi larger(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vi nearest(vf v) { return (vi)_mm512_cvtps_epi32(v); }
INLINE vf permute(vf v, vi order) { return _mm512_permutexvar_ps((__m512i)order, v); }
INLINE vi load_int8(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE vi load_uint8(const void *from) { return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vi load_uint16(const void *from) { return (vi)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vf load_half(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void store_int8(void *to, vi v) { _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE void store_uint16(void *to, vi v) { _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)v)); }
INLINE void store_half(void *to, vf v) { _mm256_storeu_si256(to, _mm512_cvtps_ph(v, 0)); }
#elif BITS == 256
#define HALVES(v) _mm256_castsi256_si128((__m256i)(v)), _mm256_extracti128_si256((__m256i)(v), 1)
INLINE vf fmadd(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vi larger(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vi nearest(vf v) { return (vi)_mm256_cvtps_epi32(v); }
INLINE vf permute(vf v, vi order) { return _mm256_permutevar8x32_ps(v, (__m256i)order); }
INLINE vi load_int8(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE vi load_uint8(const void *from) { return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vi load_uint16(const void *from) { return (vi)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vf load_half(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void store_int8(void *to, vi v) {
    __m128i words = _mm_packs_epi32(HALVES(v));
    _mm_storel_epi64(to, _mm_packs_epi16(words, words));
}
INLINE void store_uint16(void *to, vi v) { _mm_storeu_si128(to, _mm_packus_epi32(HALVES(v))); }
INLINE void store_half(void *to, vf v) { _mm_storeu_si128(to, _mm256_cvtps_ph(v, 0)); }
#else
INLINE vf fmadd(vf a, vf b, vf c) { return a * b + c; }
INLINE vi larger(vi a, vi b) { return choose(a > b, a, b); }
/* Adding 1.5 * 2**23 leaves the nearest integer, ties to even, in the lowest bits. */
INLINE vi nearest(vf v) { return (vi)((vu)(v + 0x1.8p23f) - 0x4B400000u); }
INLINE vf permute(vf v, vi order) { BY_LANE(vf, v[order[i]]); }
INLINE vi load_int8(const void *from) { BY_LANE(vi, ((const int8_t *)from)[i]); }
INLINE vi load_uint8(const void *from) { BY_LANE(vi, ((const uint8_t *)from)[i]); }
INLINE vi load_uint16(const void *from) { BY_LANE(vi, ((const uint16_t *)from)[i]); }
INLINE vf load_half(const void *from) { BY_LANE(vf, ((const _Float16 *)from)[i]); }
INLINE void store_int8(void *to, vi v) {
    for (int i = 0; i < LANES; i++) ((int8_t *)to)[i] = v[i];
}
INLINE void store_uint16(void *to, vi v) {
    for (int i = 0; i < LANES; i++) ((uint16_t *)to)[i] = v[i];
}
INLINE void store_half(void *to, vf v) {
    for (int i = 0; i < LANES; i++) ((_Float16 *)to)[i] = v[i];
}
#endif

/* Adds each lane's products to `sum`, exactly. With VNNI `w` holds signed bytes and `x` unsigned ones; without it both
 * hold int16, because vpmaddubsw saturates. Assembly, since compilers shuffle and spill the sums around the intrinsics.
 */
INLINE vi dot(vi sum, vi w, vi x) {
#if BITS == 512 && VNNI
    __asm__ volatile("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(w), "v"(x));
#elif BITS && VNNI
    __asm__ volatile("%{vex%} vpdpbusd %1, %2, %0" : "+x"(sum) : "x"(w), "x"(x));
#elif BITS
    vi product;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(w), "v"(x));
#elif VNNI
    UNROLLED for (int at = 0; at < 32; at += 8) sum += (x >> at & 255) * ((vi)((vu)w << (24 - at)) >> 24);
#else
    sum += ((vi)((vu)w << 16) >> 16) * ((vi)((vu)x << 16) >> 16) + (w >> 16) * (x >> 16);
#endif
    return sum;
}

/* dot(sum, x0 + w1, x1 + w0) in int16. In one piece, so that it takes only the two registers that are free. */
INLINE vi crossed_dot(vi sum, vi x0, vi x1, vi w0, vi w1) {
#if BITS
    vi a, b;
    __asm__ volatile("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpmaddwd %1, %2, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(a), "=&v"(b)
            : "v"(x0), "v"(x1), "v"(w0), "v"(w1));
    return sum;
#else
    typedef int16_t Halves __attribute__((vector_size(4 * LANES)));
    return dot(sum, (vi)((Halves)x0 + (Halves)w1), (vi)((Halves)x1 + (Halves)w0));
#endif
}

/* As integers, magnitudes keep their order and a NaN is the largest, so that a maximum cannot lose it. */
INLINE vi magnitude(vf v) { return (vi)v & 0x7FFFFFFF; }

#define FOLD(v, combine) \
    UNROLLED for (int step = LANES / 2; step; step /= 2) { \
        vf other = permute((vf)v, lane_numbers() ^ step); \
        v = combine; \
    }

INLINE float sum_of(vf v) { FOLD(v, v + other) return v[0]; }
INLINE int32_t int_sum_of(vi v) { FOLD(v, v + (vi)other) return v[0]; }
INLINE vf largest_of(vi v) { FOLD(v, larger(v, (vi)other)) return (vf)v; }

/* The int8 step for a largest magnitude. It is never zero, and not finite if the magnitude is not. */
INLINE vf step_for(vf largest) { return (vf)larger(magnitude(largest / 127.0f), (vi)splat(0x1p-126f)); }

INLINE vf load_as(const void *from, i64 dtype) {
    return dtype == FLOAT32 ? load(from) : dtype == FLOAT16 ? load_half(from) : (vf)((vu)load_uint16(from) << 16);
}

INLINE void store_as(void *to, vf v, i64 dtype) {
    if (dtype == FLOAT32) {
        store(to, v);
    } else if (dtype == FLOAT16) {
        store_half(to, v);
    } else {
        vu rounded = ((vu)v + 0x7FFF + ((vu)v >> 16 & 1)) >> 16;
        store_uint16(to, choose(v == v, (vi)rounded, splat_int(0x7FC0)));
    }
}

/* Reads exactly `count` values from entry `at` on, and fills the last vector with zeros. */
static void read_floats(float *to, const void *base, i64 at, i64 count, i64 dtype) {
    i64 size = size_of(dtype), i = 0;
    const char *from = (const char *)base + at * size;
    for (; i + LANES <= count; i += LANES) store(to + i, load_as(from + i * size, dtype));
    if (i < count) {
        char rest[4 * LANES] ALIGNED = {0};
        memcpy(rest, from + i * size, (count - i) * size);
        store(to + i, load_as(rest, dtype));
    }
}

/* Writes exactly `count` values from entry `at` on. */
static void write_floats(void *base, i64 at, const float *from, i64 count, i64 dtype) {
    i64 size = size_of(dtype), i = 0;
    char *to = (char *)base + at * size;
    for (; i + LANES <= count; i += LANES) store_as(to + i * size, load(from + i), dtype);
    if (i < count) {
        char rest[4 * LANES] ALIGNED;
        store_as(rest, load(from + i), dtype);
        memcpy(to + i * size, rest, (count - i) * size);
    }
}

INLINE float read_float(const void *base, i64 at, i64 dtype) {
    if (dtype == FLOAT32) return ((const float *)base)[at];
    uint16_t bits = ((const uint16_t *)base)[at];
    if (dtype == BFLOAT16) return ((vf)splat_int((uint32_t)bits << 16))[0];
    vi pairs = splat_int(bits);
    return load_half(&pairs)[0];
}

/* An 8 x 8 block of 32-bit words. Strides are in bytes. */
INLINE void transpose(void *to, i64 to_stride, const void *from, i64 from_stride) {
#if HAS_AVX2
    UNROLLED for (int half = 0; half < 2; half++) {
        __m256 r[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const char *row = (const char *)from + i * from_stride + 16 * half;
            __m256 low = _mm256_castps128_ps256(_mm_loadu_ps((const float *)row));
            r[i] = _mm256_insertf128_ps(low, _mm_loadu_ps((const float *)(row + 4 * from_stride)), 1);
        }
        __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
        __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
        char *row = (char *)to + 4 * half * to_stride;
        _mm256_storeu_ps((float *)row, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps((float *)(row + to_stride), _mm256_shuffle_ps(a, b, 0xEE));
        _mm256_storeu_ps((float *)(row + 2 * to_stride), _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps((float *)(row + 3 * to_stride), _mm256_shuffle_ps(c, d, 0xEE));
    }
#else
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++)
            memcpy((char *)to + i * to_stride + 4 * j, (const char *)from + j * from_stride + 4 * i, 4);
#endif
}
