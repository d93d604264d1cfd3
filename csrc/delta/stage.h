// A stage of the plan (engine/evaluate/delta/plan.py), and how its differences lie in memory.
//
// Channels are cut into blocks of 128. Within a block, the windows of all candidates follow each other,
// position by position. A task is one block of a range of positions, so all that it touches is a stream.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "../arena.h"

namespace spoof {

constexpr int BLOCK = 128;
constexpr int CUT = 32;  // a position's list can be entered at every 32nd channel
constexpr int ALIGN = 16;  // channels are padded to this, with zeros
constexpr int MAX_TASK_POSITIONS = 512;  // their sums, 256 KB, stay in L2
constexpr int AHEAD = 8;  // positions between asking memory for a base and using it
constexpr int PANEL_VECTORS = 8;  // sums held in registers

constexpr int round_up(int count, int step) { return (count + step - 1) / step * step; }

// Of a convolution that reads whole windows: for six positions, their sums fill the registers.
constexpr int dense_vectors(int lanes) { return lanes == 16 ? 4 : 2; }

enum class Kind { input, copy, convolution, depthwise, average, maximum, product, norm, gather };

enum class Activation {
    none, relu, clamp, leaky_relu, elu, sigmoid, tanh, hardsigmoid, hardswish, silu, mish, gelu, gelu_tanh
};

// The part of a map that one candidate can change.
struct Window {
    int top, left, height, width, first;

    // The position of (y, x) among all candidates' windows, or -1 outside this one.
    int find(int y, int x) const {
        const unsigned down = y - top, across = x - left;
        return (down < unsigned(height)) & (across < unsigned(width)) ? int(first + down * width + across) : -1;
    }
};

// Where one block of one position has its non-zero values in the lists.
struct Span {
    uint32_t begin;
    uint8_t ends[BLOCK / CUT];
    uint32_t used[BLOCK / CUT];  // a bit for each channel
    float unit;  // of its values in a rough pass
};

// The weights of some output channels, as [tap][input channel][output channel].
struct Panel {
    int column, columns, first_row, rows;
    int stride;  // from row to row, in floats
    size_t offset;
};

struct Packed {
    Arena<float> weights;
    std::vector<Panel> panels;
};

struct Range {
    int low, high;
};

// What an estimate reads in place of a stage's own bases. Each is N×H×W×padded channels, or null.
struct Slopes {
    const float* base;
    const float *before, *after;  // the estimate is the sum of after · Δ after the activation, less before · Δ before it
};

struct Stage {
    Kind kind;
    int channels, height, width;
    std::vector<const Stage*> sources;
    const Stage* addend = nullptr;
    int groups, kernel[2], stride[2], padding[2], dilation[2];
    Activation activation;
    float a, b;  // the activation's parameters
    bool keeps_base, reads_lists;
    int dense_buffer, list_buffer;
    std::vector<Range> reach[2];  // by the changed pixel's coordinate
    Arena<float> scale, bias, bases;
    Packed exact;
    Packed rough;  // two 16-bit weights in the place of each float, if the stage has that form
    Arena<float> rough_scale;  // `scale`, times the unit of each channel's rough weights
    std::vector<Range> averaged[2];
    std::vector<float> shares[2];
    std::vector<int> gathered;  // for each channel, the source's, or -1 for zeros
    float epsilon;

    // Set for each pass.
    std::vector<Window> windows;
    int positions, chunks;
    float *journal, *dense;  // Δ before the activation, kept until the verdict; Δ after it
    float *values, *rough_values;  // a rough value is 16 bits, twice over; null in other passes
    uint8_t* value_channels;
    Span* spans;
    const Slopes* slopes;  // null unless the pass is an estimate
    float* terms;  // of the estimate, for each block and position; null if the stage has no weight in it

    bool borrows_base() const { return activation != Activation::none && !keeps_base; }
    bool has_journal() const { return keeps_base && (!slopes || activation == Activation::none); }
    bool is_weighed() const { return slopes && (slopes->before || slopes->after); }
    bool runs_rough() const { return !rough.panels.empty() && sources[0]->rough_values; }
    int padded() const { return round_up(channels, ALIGN); }
    int blocks() const { return (channels + BLOCK - 1) / BLOCK; }
    int width_of(int block) const { return std::min(BLOCK, padded() - block * BLOCK); }
    size_t offset(int block, int position) const {
        return size_t(block) * BLOCK * positions + size_t(position) * width_of(block);
    }
    size_t in_slopes(int row, int block, int y, int x) const {
        return ((size_t(row) * height + y) * width + x) * padded() + block * BLOCK;
    }
    const float* base(int row, int block, int y, int x) const {
        return slopes ? slopes->base + in_slopes(row, block, y, x) : own_base(row, block, y, x);
    }
    float* own_base(int row, int block, int y, int x) const {
        const size_t area = size_t(height) * width;
        return bases.data() + (size_t(row) * padded() + block * BLOCK) * area + (size_t(y) * width + x) * width_of(block);
    }
};

struct Candidate {
    int slot, row, channel, y, x;
    const float* change;  // a box, from that channel and the corner of the first stage's window
};

struct Box {
    int channels, height, width;
};

struct Pass {
    const Candidate* candidates;
    Box box;
    const float* images;  // set for a fresh pass, which carries whole values and writes the bases
    bool rough;  // in 16 bits where a stage can be, and never committed
    const Slopes* slopes = nullptr;  // for each stage, in an estimate
};

struct Task {
    int block, first, count;
};

struct Spot {
    int candidate, row, y, x;
};

// One position's entries to add to one row of the tile.
struct Visit {
    uint32_t sums, begin, count;
    float unit;
};

struct alignas(64) Scratch {
    float tile[MAX_TASK_POSITIONS * BLOCK];
    Spot spots[MAX_TASK_POSITIONS];
    struct {
        int output, input;
    } pairs[MAX_TASK_POSITIONS];
    Visit visits[2][MAX_TASK_POSITIONS];
};

}  // namespace spoof
