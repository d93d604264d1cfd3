// One CPPN at a few places, for the CPU (Vec is a SIMD vector) and for CUDA (Vec is one float).
// Beyond what exact_math.h needs, the including code provides min, abs and root. See kernels/elites/cppn.py.

constexpr int CPPN_SLOTS = 256;

// A program is a list of pairs of words. Each node is a header (destination << 2 | activation, links),
// then its links (source, the weight's bits). It ends at a negative header. Slots 0 to 3 hold the inputs,
// and the outputs follow.
template <int N>
SHARED void run_cppn(const int* program, Vec (*slots)[N]) {
    for (int header; (header = program[0]) >= 0;) {
        const int links = program[1];
        program += 2;
        Vec p[N] = {};
        for (int link = 0; link < links; ++link, program += 2) {
            const Vec weight = as_floats(Ints{} + unsigned(program[1]));
            for (int i = 0; i < N; ++i) p[i] = fused(slots[program[0]][i], weight, p[i]);
        }
        Vec* out = slots[header >> 2];
        if ((header & 3) == 0)
            for (int i = 0; i < N; ++i) out[i] = sine(p[i]);
        else if ((header & 3) == 1)
            for (int i = 0; i < N; ++i) out[i] = 2.0f / (1.0f + exponential(-p[i])) - 1.0f;
        else if ((header & 3) == 2)
            for (int i = 0; i < N; ++i) out[i] = exponential(-(p[i] * p[i]));
        else
            for (int i = 0; i < N; ++i) out[i] = clamp(p[i], -3.0f, 3.0f) * (1.0f / 3);
    }
}

template <int N>
SHARED void set_inputs(Vec (*slots)[N], int i, Vec column, Vec row, int width, int height) {
    const Vec x = fused(column, width > 1 ? 2.0f / float(width - 1) : 0.0f, width > 1 ? -1.0f : 0.0f);
    const Vec y = fused(row, height > 1 ? 2.0f / float(height - 1) : 0.0f, height > 1 ? -1.0f : 0.0f);
    slots[0][i] = x, slots[1][i] = y, slots[2][i] = root(fused(x, x, y * y)), slots[3][i] = splat(1.0f);
}

// A channel's 8-bit level. Three outputs are hue, lightness and saturation; any other number, the channels.
template <int N>
SHARED Ints pixel_level(Vec (*slots)[N], int i, int channel, int channels) {
    Vec value = abs(slots[4 + (channels == 3 ? 1 : channel)][i]);
    if (channels == 3) {
        const Vec sector = fused(abs(slots[4][i]), 12.0f, channel == 0 ? 0.0f : channel == 1 ? 8.0f : 4.0f);
        const Vec ramp = clamp(min(abs(sector - 6.0f), abs(sector - 18.0f)) - 3.0f, -1.0f, 1.0f);
        value = fused(abs(slots[6][i]) * min(value, 1.0f - value), ramp, value);
    }
    return as_ints(fused(clamp(value, 0.0f, 1.0f), 255.0f, ROUNDER)) & 255;
}
