// A convolution of the non-zero values alone. Each adds one row of weights to sums held in registers.
//
// A sheet of weights (one tap, some input channels, one panel's output channels) stays in L1 while all
// positions of all candidates in the task pass over it, and meanwhile the next sheet's rows are fetched.
// Sharing a row's loads between neighbouring positions would add as much work, in zeros, as it saves.

constexpr int LONG_LIST = 28;  // entries, in a block of 128
constexpr int SHEET_BYTES = 32768;

struct Sheet {
    const float* weights;  // at its first row
    int first_row;  // within the block
    const float* values;
    const uint8_t* channels;
    const Visit* visits;
    int count;
    uint32_t used[BLOCK / CUT];
};

// Rows of weights to bring into L2 a few at a time, while the multiply-adds keep the core busy.
struct Wanted {
    const float* rows[BLOCK];
    int count;

    void weights_of(const Sheet& sheet, int stride) {
        count = 0;
        for (int cut = 0; cut < BLOCK / CUT; ++cut)
            for (uint32_t bits = sheet.used[cut]; bits; bits &= bits - 1)
                rows[count++] = sheet.weights + (cut * CUT + __builtin_ctz(bits) - sheet.first_row) * stride;
    }
};

// Calls `add(visit, row_of)` for each visit, where `row_of(entry)` is that entry's row of weights.
template <int STRIDE, class Adder>
void for_visits(const Sheet& sheet, const Wanted& wanted, Adder add) {
    const int fetches = (wanted.count + sheet.count - 1) / sheet.count;
    int fetched = 0;
    // As an integer, because the block's row 0 may lie before the weights begin.
    const uintptr_t origin = uintptr_t(sheet.weights) - size_t(sheet.first_row) * STRIDE * sizeof(float);
    const auto row_of = [origin, channels = sheet.channels](size_t entry) {
        const float* row = reinterpret_cast<const float*>(origin + size_t(channels[entry]) * STRIDE * sizeof(float));
        asm("" : "+r"(row));  // one base register: an indexed address would split each multiply-add in two
        return row;
    };
    for (const Visit *visit = sheet.visits, *last = visit + sheet.count; visit < last; ++visit) {
        for (const int end = std::min(fetched + fetches, wanted.count); fetched < end; ++fetched)
            for (int column = 0; column < STRIDE; column += 16) __builtin_prefetch(wanted.rows[fetched] + column, 0, 2);
        add(*visit, row_of);
    }
}

template <int VECTORS>
[[gnu::flatten]] void add_sheet(const Sheet& sheet, const Wanted& wanted, float* tile) {
    // A narrow panel splits its entries over several sets of sums, or each would wait for the one before.
    constexpr int WAYS = VECTORS <= 2 ? 4 : VECTORS <= 4 ? 2 : 1;
    for_visits<VECTORS * LANES>(sheet, wanted, [tile, values = sheet.values](Visit visit, auto row_of) {
        float* place = tile + visit.sums;
        Vec sums[WAYS][VECTORS] = {};
        for (int v = 0; v < VECTORS; ++v) sums[0][v] = load(place + v * LANES);
        const auto add = [&](int way, size_t entry) {
            const float* row = row_of(entry);
            for (int v = 0; v < VECTORS; ++v) sums[way][v] += values[entry] * load(row + v * LANES);
        };
        size_t entry = visit.begin;
        const size_t end = entry + visit.count;
        for (; entry + WAYS <= end; entry += WAYS)
            for (int way = 0; way < WAYS; ++way) add(way, entry + way);
        for (; WAYS > 1 && entry < end; ++entry) add(0, entry);
        for (int v = 0; v < VECTORS; ++v) {
            for (int way = 1; way < WAYS; ++way) sums[0][v] += sums[way][v];
            store(place + v * LANES, sums[0][v]);
        }
    });
}

// The same with 16-bit values, weights and sums, which halves the loads. Even lanes hold one vector's columns, and
// odd lanes the next one's. `round_lists` chooses each list's unit so that no sum can overflow.
template <int VECTORS>
[[gnu::flatten]] void add_rough_sheet(const Sheet& sheet, const Wanted& wanted, float* tile) {
    constexpr int PAIRS = (VECTORS + 1) / 2;
    for_visits<PAIRS * LANES>(sheet, wanted, [tile, values = sheet.values](Visit visit, auto row_of) {
        Shorts sums[PAIRS] = {};
        for (size_t entry = visit.begin, end = entry + visit.count; entry < end; ++entry) {
            const float* row = row_of(entry);
            uint32_t twice;
            std::memcpy(&twice, values + entry, sizeof twice);
            for (int p = 0; p < PAIRS; ++p) sums[p] += rounded_product(Shorts(Ints{} + twice), Shorts(load(row + p * LANES)));
        }
        float* place = tile + visit.sums;
        const float unit = visit.unit / 0x10000;
#pragma GCC unroll 16
        for (int v = 0; v < VECTORS; ++v) {
            const Ints raised = v % 2 ? Ints(sums[v / 2]) & 0xFFFF0000 : Ints(sums[v / 2]) << 16;
            store(place + v * LANES, load(place + v * LANES) + unit * __builtin_convertvector(SignedInts(raised), Vec));
        }
    });
}

template <int VECTORS = 2 * PANEL_VECTORS>
constexpr auto adder_for(int vectors, bool rough) {
    if constexpr (VECTORS > 1)
        if (vectors < VECTORS) return adder_for<VECTORS - 1>(vectors, rough);
    if constexpr (VECTORS <= PANEL_VECTORS)
        if (!rough) return &add_sheet<VECTORS>;
    return &add_rough_sheet<VECTORS>;
}

// The task's positions whose tap (down, across) lands in the source's window.
inline int pair_up(const Stage& stage, int count, int down, int across, Scratch& scratch) {
    const Window* windows = stage.sources[0]->windows.data();
    const int stride_y = stage.stride[0], dy = down * stage.dilation[0] - stage.padding[0];
    const int stride_x = stage.stride[1], dx = across * stage.dilation[1] - stage.padding[1];
    int pairs = 0;
    for (int output = 0; output < count; ++output) {
        const Spot spot = scratch.spots[output];
        const int input = windows[spot.candidate].find(spot.y * stride_y + dy, spot.x * stride_x + dx);
        scratch.pairs[pairs] = {output, input};
        pairs += input >= 0;
    }
    return pairs;
}

inline Sheet collect_sheet(const Stage& source, bool rough, int low, int high, const float* weights, int tile_width,
                           const Scratch& scratch, int pairs, Visit* visits) {
    const int block = low / BLOCK, first_cut = low % BLOCK / CUT, last_cut = (high - 1) % BLOCK / CUT;
    const size_t lists = source.offset(block, 0);
    const Span* spans = source.spans + size_t(block) * source.positions;
    uint32_t used[BLOCK / CUT] = {};
    int count = 0;
    for (int pair = 0; pair < pairs; ++pair) {
        const Span& span = spans[scratch.pairs[pair].input];
        const uint32_t skipped = first_cut ? span.ends[first_cut - 1] : 0, entries = span.ends[last_cut] - skipped;
        visits[count] = {uint32_t(scratch.pairs[pair].output * tile_width), span.begin + skipped, entries, span.unit};
        count += entries != 0;
        for (int cut = 0; cut < BLOCK / CUT; ++cut) used[cut] |= span.used[cut];
    }
    const float* values = rough ? source.rough_values : source.values;
    Sheet sheet{weights, low % BLOCK, values + lists, source.value_channels + lists, visits, count, {}};
    for (int cut = first_cut; cut <= last_cut; ++cut) sheet.used[cut] = used[cut];
    return sheet;
}

void convolve(const Stage& stage, Task task, Scratch& scratch) {
    const Stage& source = *stage.sources[0];
    int entries_per_span = 0;
    const size_t spans = size_t(source.positions) * source.blocks();
    for (size_t sample = 0; spans && sample < 32; ++sample)
        entries_per_span += source.spans[sample * spans / 32].ends[BLOCK / CUT - 1];
    entries_per_span /= 32;
    Wanted wanted;
    const bool rough = stage.runs_rough();
    const Packed& packed = rough ? stage.rough : stage.exact;
    for (const Panel& panel : packed.panels) {
        if (panel.column / BLOCK != task.block) continue;
        const auto add = adder_for(panel.columns / LANES, rough);
        // Only wide panels are halved, and their sums do not depend on where the lists are cut. With short
        // lists, loading and storing the sums twice would cost more than the misses in L1.
        const bool halved = panel.stride * BLOCK * int(sizeof(float)) > SHEET_BYTES && entries_per_span >= LONG_LIST;
        const int sheet_rows = halved ? BLOCK / 2 : BLOCK;
        float* tile = scratch.tile + panel.column % BLOCK;
        Sheet waiting{};
        for (int tap = 0; tap < stage.kernel[0] * stage.kernel[1]; ++tap) {
            const int pairs = pair_up(stage, task.count, tap / stage.kernel[1], tap % stage.kernel[1], scratch);
            for (int low = panel.first_row, high; pairs && low < panel.first_row + panel.rows; low = high) {
                high = std::min(low / sheet_rows * sheet_rows + sheet_rows, panel.first_row + panel.rows);
                const size_t row = size_t(tap) * panel.rows + low - panel.first_row;
                const float* weights = packed.weights.data() + panel.offset + row * panel.stride;
                const Sheet next = collect_sheet(source, rough, low, high, weights, stage.width_of(task.block), scratch, pairs,
                                                 scratch.visits[waiting.visits == scratch.visits[0]]);
                if (!next.count) continue;
                wanted.weights_of(next, panel.stride);
                if (waiting.count) add(waiting, wanted, tile);
                waiting = next;
            }
        }
        wanted.count = 0;
        if (waiting.count) add(waiting, wanted, tile);
    }
}
