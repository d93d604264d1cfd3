// The operations other than convolution. Each fills the zeroed sums of one position and one block.

struct Place {
    const Pass& pass;
    const Stage& stage;
    Spot spot;
    int block, width;
    float* sums;

    // A source's Δ at (y, x), or null outside its window, where it is zero.
    const float* delta(const Stage& source, int y, int x) const {
        const int position = source.windows[spot.candidate].find(y, x);
        return position < 0 ? nullptr : source.dense + source.offset(block, position);
    }

    // Calls `visit(tap, y, x)` for each tap of the kernel that lies inside the source's map.
    template <class Visitor>
    void for_taps(Visitor visit) const {
        const Stage& source = *stage.sources[0];
        for (int down = 0; down < stage.kernel[0]; ++down)
            for (int across = 0; across < stage.kernel[1]; ++across) {
                const int y = spot.y * stage.stride[0] - stage.padding[0] + down * stage.dilation[0];
                const int x = spot.x * stage.stride[1] - stage.padding[1] + across * stage.dilation[1];
                if (y >= 0 && y < source.height && x >= 0 && x < source.width) visit(down * stage.kernel[1] + across, y, x);
            }
    }
};

inline Vec load_or_zero(const float* values, int channel) { return values ? load(values + channel) : Vec{}; }

inline void take_input(const Place& at) {
    const Stage& stage = at.stage;
    const Candidate& candidate = at.pass.candidates[at.spot.candidate];
    const Window& window = stage.windows[at.spot.candidate];
    const Box box = at.pass.box;
    for (int own = 0, channel = at.block * BLOCK; own < at.width && channel < stage.channels; ++own, ++channel) {
        const size_t plane = size_t(candidate.slot) * stage.channels + channel;
        if (at.pass.images)
            at.sums[own] = at.pass.images[(plane * stage.height + at.spot.y) * stage.width + at.spot.x];
        else if (const int layer = channel - candidate.channel; layer >= 0 && layer < box.channels)
            at.sums[own] = candidate.change[(layer * box.height + at.spot.y - window.top) * box.width + at.spot.x - window.left];
    }
}

inline void gather(const Place& at) {
    const Stage& source = *at.stage.sources[0];
    const int position = source.windows[at.spot.candidate].find(at.spot.y, at.spot.x), first = at.block * BLOCK;
    for (int own = 0; position >= 0 && own < std::min(BLOCK, at.stage.channels - first); ++own)
        if (const int channel = at.stage.gathered[first + own]; channel >= 0)
            at.sums[own] = source.dense[source.offset(channel / BLOCK, position) + channel % BLOCK];
}

// With r for 1 / std, the change is Δ·r′ + base·(r′ − r), and the last factor comes from the variance's own change.
inline void normalise(const Place& at) {
    const Stage& source = *at.stage.sources[0];
    const int position = source.windows[at.spot.candidate].find(at.spot.y, at.spot.x);
    if (position < 0) return;
    const auto for_vectors = [&](auto visit) {
        for (int block = 0; block < source.blocks(); ++block) {
            const float* base = source.base(at.spot.row, block, at.spot.y, at.spot.x);
            const float* delta = source.dense + source.offset(block, position);
            for (int c = 0; c < source.width_of(block); c += LANES) visit(load(base + c), load(delta + c), block * BLOCK + c);
        }
    };
    Vec bases{}, deltas{}, squares{}, growths{}, lanes;
    for (int lane = 0; lane < LANES; ++lane) lanes[lane] = float(lane);
    for_vectors([&](Vec base, Vec delta, int) { bases += base, deltas += delta; });
    const float count = float(source.channels), mean = total(bases) / count, mean_delta = total(deltas) / count;
    for_vectors([&](Vec base, Vec delta, int first) {
        const auto real = lanes < count - first;
        base = real ? base - mean : Vec{}, delta = real ? delta - mean_delta : Vec{};
        squares += base * base, growths += delta * (2 * base + delta);
    });
    const float variance = total(squares) / count, growth = total(growths) / count;
    const float before = std::sqrt(variance + at.stage.epsilon);
    const float after = std::sqrt(std::max(variance + growth, 0.0f) + at.stage.epsilon);
    const float by_base = at.pass.images ? 1 / before : -growth / (before * (before + after) * after);
    const float by_delta = at.pass.images ? 0 : 1 / after;
    const float *base = source.base(at.spot.row, at.block, at.spot.y, at.spot.x), *delta = at.delta(source, at.spot.y, at.spot.x);
    for (int c = 0; c < at.width; c += LANES)
        store(at.sums + c, (load(base + c) - mean) * by_base + (load(delta + c) - mean_delta) * by_delta);
}

// Only the taps that land in the source's window are visited, and their sums stay in registers.
template <int VECTORS>
void add_taps(const Place& at, int channel) {
    const Stage &stage = at.stage, &source = *stage.sources[0];
    const Window& window = source.windows[at.spot.candidate];
    const float* deltas = source.dense + source.offset(at.block, 0) + channel;
    const float* weights = stage.exact.weights.data() + at.block * BLOCK + channel;
    const int top = at.spot.y * stage.stride[0] - stage.padding[0], left = at.spot.x * stage.stride[1] - stage.padding[1];
    Vec sums[VECTORS] = {};
    for (int down = 0; down < stage.kernel[0]; ++down)
        for (int across = 0; across < stage.kernel[1]; ++across) {
            const int position = window.find(top + down * stage.dilation[0], left + across * stage.dilation[1]);
            if (position < 0) continue;
            const float *delta = deltas + size_t(position) * at.width;
            const float *weight = weights + size_t(down * stage.kernel[1] + across) * stage.padded();
            for (int v = 0; v < VECTORS; ++v) sums[v] += load(delta + v * LANES) * load(weight + v * LANES);
        }
    for (int v = 0; v < VECTORS; ++v) store(at.sums + channel + v * LANES, sums[v]);
}

inline void depthwise(const Place& at) {
    int channel = 0;
    for (; channel + PANEL_VECTORS * LANES <= at.width; channel += PANEL_VECTORS * LANES) add_taps<PANEL_VECTORS>(at, channel);
    for (; channel + 2 * ALIGN <= at.width; channel += 2 * ALIGN) add_taps<2 * ALIGN / LANES>(at, channel);
    if (channel < at.width) add_taps<ALIGN / LANES>(at, channel);
}

inline void average(const Place& at) {
    const Range down = at.stage.averaged[0][at.spot.y], across = at.stage.averaged[1][at.spot.x];
    const float share = at.stage.shares[0][at.spot.y] * at.stage.shares[1][at.spot.x];
    for (int y = down.low; y < down.high; ++y)
        for (int x = across.low; x < across.high; ++x)
            if (const float* delta = at.delta(*at.stage.sources[0], y, x))
                for (int c = 0; c < at.width; c += LANES) store(at.sums + c, load(at.sums + c) + share * load(delta + c));
}

// max(base − max(base) + Δ): the old maximum's own term is Δ exactly, so nothing cancels.
inline void maximum(const Place& at) {
    const Stage& source = *at.stage.sources[0];
    const bool fresh = at.pass.images;
    const Vec lowest = splat(-std::numeric_limits<float>::infinity());
    Vec highest[BLOCK / LANES];
    for (int c = 0; c < at.width; c += LANES) store(at.sums + c, highest[c / LANES] = lowest);
    at.for_taps([&](int, int y, int x) {
        const float* base = source.base(at.spot.row, at.block, y, x);
        for (int c = 0; c < at.width; c += LANES) highest[c / LANES] = max(highest[c / LANES], load(base + c));
    });
    if (fresh) return void(std::memcpy(at.sums, highest, at.width * sizeof(float)));
    at.for_taps([&](int, int y, int x) {
        const float *base = source.base(at.spot.row, at.block, y, x), *delta = at.delta(source, y, x);
        for (int c = 0; c < at.width; c += LANES)
            store(at.sums + c, max(load(at.sums + c), load(base + c) - highest[c / LANES] + load_or_zero(delta, c)));
    });
}

inline void product(const Place& at) {
    const Stage &map = *at.stage.sources[0], &gate = *at.stage.sources[1];
    const int y = at.spot.y, x = at.spot.x, gate_y = std::min(y, gate.height - 1), gate_x = std::min(x, gate.width - 1);
    const float *value = map.base(at.spot.row, at.block, y, x), *delta = at.delta(map, y, x);
    const float *factor = gate.base(at.spot.row, at.block, gate_y, gate_x), *factor_delta = at.delta(gate, gate_y, gate_x);
    for (int c = 0; c < at.width; c += LANES) {
        const Vec v = load(value + c), f = load(factor + c), df = load_or_zero(factor_delta, c);
        store(at.sums + c, at.pass.images ? v * f : load_or_zero(delta, c) * (f + df) + v * df);
    }
}

// Some channels of one source, within one of its blocks and one of the concatenation's.
struct Piece {
    const Stage& source;
    int block, within, channel, count;
};

// Calls `fill(spot, from, to)` for each position of the task that lies in the source's window.
template <class Filler>
void for_positions(const Stage& stage, Task task, Scratch& scratch, const Piece& piece, Filler fill) {
    const Window* windows = piece.source.windows.data();
    const float* deltas = piece.source.dense + piece.source.offset(piece.block, 0) + piece.within;
    const size_t stride = piece.source.width_of(piece.block), width = stage.width_of(task.block);
    float* to = scratch.tile + piece.channel % BLOCK;
    for (int i = 0; i < task.count; ++i, to += width) {
        const Spot spot = scratch.spots[i];
        if (const int position = windows[spot.candidate].find(spot.y, spot.x); position >= 0) fill(spot, deltas + position * stride, to);
    }
}

// A stage that borrows its sources' bases is scaled and activated here, where they are at hand.
template <bool RELU, int COUNT>
void activate_piece(const Stage& stage, Task task, Scratch& scratch, const Piece& piece) {
    const Stage& source = piece.source;
    const float* bases = source.base(0, piece.block, 0, 0) + piece.within;
    const size_t stride = source.width_of(piece.block), line = stride * source.width;
    const size_t image = size_t(source.padded()) * source.height * source.width;
    Vec scale[COUNT / LANES], bias[COUNT / LANES];
    std::memcpy(scale, stage.scale.data() + piece.channel, sizeof scale);
    std::memcpy(bias, stage.bias.data() + piece.channel, sizeof bias);
    for_positions(stage, task, scratch, piece, [&](Spot spot, const float* from, float* to) {
        const float* base = bases + spot.row * image + spot.y * line + spot.x * stride;
        for (int c = 0; c < COUNT; c += 16) __builtin_prefetch(base + line + c), __builtin_prefetch(from + AHEAD * stride + c);
        for (int v = 0; v < COUNT / LANES; ++v) {
            const Vec delta = load(from + v * LANES) * scale[v], own = load(base + v * LANES) * scale[v] + bias[v];
            store(to + v * LANES, RELU ? relu_difference(own, delta) : difference(stage, own, delta));
        }
    });
}

// Sources need not begin or end where blocks do, so the task is filled piece by piece.
inline void concatenate(const Pass& pass, const Stage& stage, Task task, Scratch& scratch) {
    const int width = stage.width_of(task.block), low = task.block * BLOCK;
    const bool borrows = stage.borrows_base() && !pass.images, relu = stage.activation == Activation::relu;
    int start = 0;
    for (const Stage* source : stage.sources) {
        const int end = std::min(start + source->channels, low + width);
        for (int channel = std::max(start, low), count; channel < end; channel += count) {
            const int block = (channel - start) / BLOCK, within = (channel - start) % BLOCK;
            count = std::min(end - channel, BLOCK - within);
            if (borrows) count = relu && count >= 2 * ALIGN ? 2 * ALIGN : ALIGN;
            const Piece piece{*source, block, within, channel, count};
            if (!borrows)
                for_positions(stage, task, scratch, piece, [count](Spot, const float* from, float* to) { std::copy_n(from, count, to); });
            else if (!relu)
                activate_piece<false, ALIGN>(stage, task, scratch, piece);
            else
                (count == ALIGN ? activate_piece<true, ALIGN> : activate_piece<true, 2 * ALIGN>)(stage, task, scratch, piece);
        }
        start += source->channels;
    }
}

void operate(const Pass& pass, const Stage& stage, Task task, Scratch& scratch) {
    const int width = stage.width_of(task.block);
    std::memset(scratch.tile, 0, size_t(task.count) * width * sizeof(float));
    if (stage.kind == Kind::convolution) return (stage.reads_lists ? convolve : multiply)(stage, task, scratch);
    if (stage.kind == Kind::copy) return concatenate(pass, stage, task, scratch);
    for (int i = 0; i < task.count; ++i) {
        const Place at{pass, stage, scratch.spots[i], task.block, width, scratch.tile + i * width};
        if (stage.kind == Kind::input) take_input(at);
        if (stage.kind == Kind::depthwise) depthwise(at);
        if (stage.kind == Kind::average) average(at);
        if (stage.kind == Kind::maximum) maximum(at);
        if (stage.kind == Kind::product) product(at);
        if (stage.kind == Kind::norm) normalise(at);
        if (stage.kind == Kind::gather) gather(at);
    }
}
