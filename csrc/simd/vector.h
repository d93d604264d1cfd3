// Vectors of LANES floats, on the compiler's vector extensions. Few operations need intrinsics.

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int32_t SignedInts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef float LooseVec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

inline Vec load(const float* place) { return *reinterpret_cast<const LooseVec*>(place); }
inline void store(float* place, Vec x) { *reinterpret_cast<LooseVec*>(place) = x; }
inline Vec splat(float x) { return x - Vec{}; }
inline Vec max(Vec x, Vec y) { return x > y ? x : y; }
inline Vec min(Vec x, Vec y) { return x < y ? x : y; }
inline Vec clamp(Vec x, float low, float high) { return min(splat(high), max(splat(low), x)); }
inline Ints as_ints(Vec x) { return Ints(x); }
inline Vec as_floats(Ints x) { return Vec(x); }
inline Vec abs(Vec x) { return as_floats(as_ints(x) & 0x7FFFFFFF); }

// x · y + z, rounded once on every processor.
inline Vec fused(Vec x, Vec y, Vec z) {
#if LANES == 16
    return _mm512_fmadd_ps(x, y, z);
#elif LANES == 8
    return _mm256_fmadd_ps(x, y, z);
#else
    for (int lane = 0; lane < LANES; ++lane) z[lane] = __builtin_fmaf(x[lane], y[lane], z[lane]);
    return z;
#endif
}

// For each signed 16-bit lane, x · y / 2¹⁵, rounded.
inline Shorts rounded_product(Shorts x, Shorts y) {
#if LANES == 16
    return Shorts(_mm512_mulhrs_epi16(__m512i(x), __m512i(y)));
#elif LANES == 8
    return Shorts(_mm256_mulhrs_epi16(__m256i(x), __m256i(y)));
#else
    for (int lane = 0; lane < 2 * LANES; ++lane) x[lane] = uint16_t((int16_t(x[lane]) * int16_t(y[lane]) + 0x4000) >> 15);
    return x;
#endif
}

inline float total(Vec x) {
    float sum = 0;
    for (int lane = 0; lane < LANES; ++lane) sum += x[lane];
    return sum;
}

inline Vec root(Vec x) {
    for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

// A store that bypasses the caches. `end_streaming` makes such stores visible to other threads.
inline void stream(float* aligned, Vec x) {
#if LANES == 16
    _mm512_stream_ps(aligned, x);
#elif LANES == 8
    _mm256_stream_ps(aligned, x);
#else
    store(aligned, x);
#endif
}

inline void end_streaming() {
#if LANES > 4
    _mm_sfence();
#endif
}

#if LANES == 8
// For each mask of eight lanes, the numbers of its set lanes, a byte each.
struct SetLanes {
    uint64_t of[256];
};
constexpr SetLanes SET_LANES = [] {
    SetLanes table{};
    for (int mask = 0; mask < 256; ++mask)
        for (int lane = 7; lane >= 0; --lane)
            if (mask >> lane & 1) table.of[mask] = table.of[mask] << 8 | lane;
    return table;
}();
#endif

// Writes the non-zero lanes, and their channels counting from `first`; returns a bit for each such lane.
// It may write a whole vector's worth.
inline uint32_t pack_non_zero(Vec x, int first, float* values, uint8_t* channels) {
#if LANES == 16
    const __mmask16 mask = _mm512_cmp_ps_mask(x, _mm512_setzero_ps(), _CMP_NEQ_UQ);
    const Ints lanes = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + first;
    store(values, _mm512_maskz_compress_ps(mask, x));
    const __m512i packed = _mm512_maskz_compress_epi32(mask, __m512i(lanes));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(channels), _mm512_maskz_cvtepi32_epi8(0xFFFF, packed));
#elif LANES == 8
    const uint32_t mask = _mm256_movemask_ps(_mm256_cmp_ps(x, _mm256_setzero_ps(), _CMP_NEQ_UQ));
    const uint64_t lanes = SET_LANES.of[mask], shifted = lanes + first * 0x0101010101010101ull;
    store(values, _mm256_permutevar8x32_ps(x, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(lanes))));
    std::memcpy(channels, &shifted, sizeof shifted);
#else
    uint32_t mask = 0;
    for (int lane = 0, count = 0; lane < LANES; ++lane) {
        values[count] = x[lane], channels[count] = uint8_t(first + lane);
        count += x[lane] != 0;
        mask |= uint32_t(x[lane] != 0) << lane;
    }
#endif
    return mask;
}
