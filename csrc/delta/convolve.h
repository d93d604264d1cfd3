// A convolution of the non-zero values alone. Each adds one row of weights to sums held in registers.
//
// A sheet of weights (one tap, some input channels, one panel's output channels) stays in L1 while all
// positions of all candidates in the task pass over it, and meanwhile the next sheet's rows are fetched.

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

    void weights_of(const Sheet& sheet, int columns) {
        count = 0;
        for (int cut = 0; cut < BLOCK / CUT; ++cut)
            for (uint32_t bits = sheet.used[cut]; bits; bits &= bits - 1)
                rows[count++] = sheet.weights + (cut * CUT + __builtin_ctz(bits) - sheet.first_row) * columns;
    }
};

template <int VECTORS>
void add_sheet(const Sheet& sheet, const Wanted& wanted, float* tile) {
    // A narrow panel splits its entries over several sets of sums, or each would wait for the one before.
    constexpr int WAYS = VECTORS <= 2 ? 4 : VECTORS <= 4 ? 2 : 1, COLUMNS = VECTORS * LANES;
    const int fetches = (wanted.count + sheet.count - 1) / sheet.count;
    int fetched = 0;
    // As an integer, because the block's row 0 may lie before the weights begin.
    const uintptr_t origin = uintptr_t(sheet.weights) - size_t(sheet.first_row) * COLUMNS * sizeof(float);
    const float* const values = sheet.values;
    const uint8_t* const channels = sheet.channels;
    for (const Visit *visit = sheet.visits, *last = visit + sheet.count; visit < last; ++visit) {
        for (const int end = std::min(fetched + fetches, wanted.count); fetched < end; ++fetched)
            for (int column = 0; column < COLUMNS; column += 16) __builtin_prefetch(wanted.rows[fetched] + column, 0, 2);
        float* place = tile + visit->sums;
        Vec sums[WAYS][VECTORS] = {};
        for (int v = 0; v < VECTORS; ++v) sums[0][v] = load(place + v * LANES);
        const auto add = [&](int way, size_t entry) {
            const float* row = reinterpret_cast<const float*>(origin + size_t(channels[entry]) * COLUMNS * sizeof(float));
            asm("" : "+r"(row));  // one base register: an indexed address would split each multiply-add in two
            for (int v = 0; v < VECTORS; ++v) sums[way][v] += values[entry] * load(row + v * LANES);
        };
        size_t entry = visit->begin;
        const size_t end = entry + visit->count;
        for (; entry + WAYS <= end; entry += WAYS)
            for (int way = 0; way < WAYS; ++way) add(way, entry + way);
        for (; WAYS > 1 && entry < end; ++entry) add(0, entry);
        for (int v = 0; v < VECTORS; ++v) {
            for (int way = 1; way < WAYS; ++way) sums[0][v] += sums[way][v];
            store(place + v * LANES, sums[0][v]);
        }
    }
}

constexpr void (*ADD_SHEET[PANEL_VECTORS])(const Sheet&, const Wanted&, float*) = {
    add_sheet<1>, add_sheet<2>, add_sheet<3>, add_sheet<4>, add_sheet<5>, add_sheet<6>, add_sheet<7>, add_sheet<8>};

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

inline Sheet collect_sheet(const Stage& source, int low, int high, const float* weights, int tile_width,
                           const Scratch& scratch, int pairs, Visit* visits) {
    const int block = low / BLOCK, first_cut = low % BLOCK / CUT, last_cut = (high - 1) % BLOCK / CUT;
    const size_t lists = source.offset(block, 0);
    const Span* spans = source.spans + size_t(block) * source.positions;
    uint32_t used[BLOCK / CUT] = {};
    int count = 0;
    for (int pair = 0; pair < pairs; ++pair) {
        const Span& span = spans[scratch.pairs[pair].input];
        const uint32_t skipped = first_cut ? span.ends[first_cut - 1] : 0, entries = span.ends[last_cut] - skipped;
        visits[count] = {uint32_t(scratch.pairs[pair].output * tile_width), span.begin + skipped, entries};
        count += entries != 0;
        for (int cut = 0; cut < BLOCK / CUT; ++cut) used[cut] |= span.used[cut];
    }
    Sheet sheet{weights, low % BLOCK, source.values + lists, source.value_channels + lists, visits, count, {}};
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
    for (const Panel& panel : stage.panels) {
        if (panel.column / BLOCK != task.block) continue;
        const auto add = ADD_SHEET[panel.columns / LANES - 1];
        // Only wide panels are halved, and their sums do not depend on where the lists are cut. With short
        // lists, loading and storing the sums twice would cost more than the misses in L1.
        const bool halved = panel.columns * BLOCK * int(sizeof(float)) > SHEET_BYTES && entries_per_span >= LONG_LIST;
        const int sheet_rows = halved ? BLOCK / 2 : BLOCK;
        float* tile = scratch.tile + panel.column % BLOCK;
        Sheet waiting{};
        for (int tap = 0; tap < stage.kernel[0] * stage.kernel[1]; ++tap) {
            const int pairs = pair_up(stage, task.count, tap / stage.kernel[1], tap % stage.kernel[1], scratch);
            for (int low = panel.first_row, high; pairs && low < panel.first_row + panel.rows; low = high) {
                high = std::min(low / sheet_rows * sheet_rows + sheet_rows, panel.first_row + panel.rows);
                const size_t row = size_t(tap) * panel.rows + low - panel.first_row;
                const Sheet next = collect_sheet(source, low, high, stage.weights.data() + panel.offset + row * panel.columns,
                                                 stage.width_of(task.block), scratch, pairs,
                                                 scratch.visits[waiting.visits == scratch.visits[0]]);
                if (!next.count) continue;
                wanted.weights_of(next, panel.columns);
                if (waiting.count) add(waiting, wanted, tile);
                waiting = next;
            }
        }
        wanted.count = 0;
        if (waiting.count) add(waiting, wanted, tile);
    }
}
