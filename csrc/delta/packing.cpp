#include "packing.h"

#include <cmath>
#include <cstring>

namespace spoof {

namespace {

// Calls `put(row, column in the panel, output channel, weight)` for each weight, on zeroed rows.
// A grouped convolution becomes narrow panels, each over the input channels that its groups read.
template <class Stride, class Putter>
void pack_panels(Packed& packed, const Stage& stage, const float* weights, int step, Team& team, Stride stride_of, Putter put) {
    const size_t taps = stage.kernel[0] * stage.kernel[1];
    const int inputs = stage.sources[0]->channels / stage.groups, outputs = stage.channels / stage.groups;
    while (stage.groups > 1 && step > CUT && step > outputs) step /= 2;
    size_t size = 0;
    for (int column = 0; column < stage.padded(); column += step) {
        const int columns = std::min(step, stage.padded() - column);
        const int last = std::min(column + columns, stage.channels) - 1;
        const int first_row = std::min(column, last) / outputs * inputs / CUT * CUT;  // a panel may be all padding
        const int rows = round_up((last / outputs + 1) * inputs, CUT) - first_row;
        packed.panels.push_back({column, columns, first_row, rows, stride_of(columns), size});
        size += taps * rows * stride_of(columns);
    }
    packed.weights.reserve(size);
    team.run({int(packed.panels.size())}, [&](int, int number, int) {
        const Panel& panel = packed.panels[number];
        float* sheets = packed.weights.data() + panel.offset;
        std::fill_n(sheets, taps * panel.rows * panel.stride, 0.0f);
        const int end = std::min(panel.column + panel.columns, stage.channels);
        for (int input = 0; input < inputs; ++input)
            for (int output = panel.column; output < end; ++output) {
                const size_t row = output / outputs * inputs + input - panel.first_row;
                const float* kernel = weights + (size_t(output) * inputs + input) * taps;
                for (size_t tap = 0; tap < taps; ++tap)
                    put(sheets + (tap * panel.rows + row) * panel.stride, output - panel.column, output, kernel[tap]);
            }
    });
}

}  // namespace

void fill_padded(Arena<float>& arena, const Stage& stage, const float* values) {
    std::fill_n(arena.reserve(stage.padded()), stage.padded(), 0.0f);
    std::copy_n(values, stage.channels, arena.data());
}

void pack_depthwise(Stage& stage, const float* weights) {
    const size_t taps = stage.kernel[0] * stage.kernel[1], padded = stage.padded();
    float* packed = stage.exact.weights.reserve(taps * padded);
    for (size_t tap = 0; tap < taps; ++tap)
        for (size_t channel = 0; channel < padded; ++channel)
            packed[tap * padded + channel] = int(channel) < stage.channels ? weights[channel * taps + tap] : 0;
}

// Each row of an averaging matrix is one share, over one range.
void pack_average(Stage& stage, int axis, const float* matrix) {
    const Stage& source = *stage.sources[0];
    const int inputs = axis ? source.width : source.height, outputs = axis ? stage.width : stage.height;
    for (const float* row = matrix; row < matrix + size_t(outputs) * inputs; row += inputs) {
        const float* low = std::find_if(row, row + inputs, [](float share) { return share != 0; });
        const float* high = std::find(low, row + inputs, 0.0f);
        stage.averaged[axis].push_back({int(low - row), int(high - row)});
        stage.shares[axis].push_back(low < high ? *low : 0);
    }
}

void pack_convolution(Stage& stage, const float* weights, int lanes, Team& team) {
    const int step = (stage.reads_lists ? PANEL_VECTORS : dense_vectors(lanes)) * lanes;
    pack_panels(
        stage.exact, stage, weights, step, team, [](int columns) { return columns; },
        [](float* row, int column, int, float weight) { row[column] = weight; });
}

// Each output channel's largest weight becomes the largest 16-bit number.
void pack_rough(Stage& stage, const float* weights, int lanes, Team& team) {
    const size_t count = size_t(stage.sources[0]->channels / stage.groups) * stage.kernel[0] * stage.kernel[1];
    fill_padded(stage.rough_scale, stage, stage.scale.data());
    std::vector<double> per_unit(stage.channels);
    team.run({stage.channels}, [&](int, int output, int) {
        float largest = 0;
        for (size_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(weights[output * count + i]));
        per_unit[output] = largest ? 0x7FFF / double(largest) : 0;
        stage.rough_scale.data()[output] *= largest * (float(0x8000) / 0x7FFF);
    });
    pack_panels(
        stage.rough, stage, weights, std::min(2 * PANEL_VECTORS * lanes, BLOCK), team,
        [lanes](int columns) { return round_up(columns, 2 * lanes) / 2; },
        [&per_unit, lanes](float* row, int column, int output, float weight) {
            const int16_t whole = int16_t(std::lrint(weight * per_unit[output]));
            const int pair = column & -2 * lanes, lane = 2 * (column & (lanes - 1)) + bool(column & lanes);
            std::memcpy(reinterpret_cast<char*>(row) + (pair + lane) * sizeof whole, &whole, sizeof whole);
        });
}

}  // namespace spoof
