// exp and sin that give the same bits on every processor and GPU. A deep CPPN magnifies the last bit of an
// activation into a different picture, so every product that feeds a sum is an explicit `fused`.
//
// The including code provides the types Vec and Ints, and for them: splat, fused, clamp, as_ints, as_floats.
#ifndef SHARED
#define SHARED inline
#endif

constexpr float ROUNDER = 12582912.0f;  // 1.5 · 2^23: adding it leaves the nearest integer in the low bits

SHARED Vec fused(Vec x, float y, float z) { return fused(x, splat(y), splat(z)); }

SHARED Vec exponential(Vec x) {
    x = clamp(x, -87.0f, 88.0f);
    const Vec rounded = fused(x, 1.44269504f, ROUNDER), power = rounded - ROUNDER;
    const Vec r = fused(power, splat(2.12194440e-4f), fused(power, splat(-0.693359375f), x));  // ln 2, in two parts
    Vec series = fused(r, 1.0f / 720, 1.0f / 120);
    series = fused(series, r, splat(1.0f / 24));
    series = fused(series, r, splat(1.0f / 6));
    series = fused(series, r, splat(0.5f));
    series = fused(series, r, splat(1.0f));
    series = fused(series, r, splat(1.0f));
    return as_floats(as_ints(series) + (as_ints(rounded) << 23));
}

SHARED Vec sine(Vec x) {
    const Vec rounded = fused(x, 0.318309886f, ROUNDER), turns = rounded - ROUNDER;
    const Vec r = fused(turns, splat(8.74227766e-8f), fused(turns, splat(-3.14159274f), x)), square = r * r;
    Vec series = fused(square, -1.0f / 39916800, 1.0f / 362880);
    series = fused(series, square, splat(-1.0f / 5040));
    series = fused(series, square, splat(1.0f / 120));
    series = fused(series, square, splat(-1.0f / 6));
    return as_floats(as_ints(fused(series * square, r, r)) ^ (as_ints(rounded) << 31));  // odd turns change the sign
}
