// A task from start to end: the operation, then in one sweep its scale, addend, activation and packing.

inline void list_spots(const Pass& pass, const Stage& stage, Task task, Spot* spots) {
    int candidate = 0;
    for (int done = 0; done < task.count; ++candidate) {
        const Window& window = stage.windows[candidate];
        const int skipped = task.first + done - window.first;
        if (skipped >= window.height * window.width) continue;
        for (int y = skipped / window.width, x = skipped % window.width; y < window.height; ++y, x = 0)
            for (; x < window.width && done < task.count; ++x)
                spots[done++] = {candidate, pass.candidates[candidate].row, window.top + y, window.left + x};
    }
}

enum class Rule { fresh, done, linear, relu, other };

template <Rule RULE>
void finish(const Stage& stage, Task task, const Scratch& scratch) {
    const int block = task.block, width = stage.width_of(block);
    const float *scale = stage.scale.data() + block * BLOCK, *bias = stage.bias.data() + block * BLOCK;
    const bool has_base = RULE == Rule::fresh ? stage.keeps_base : RULE >= Rule::relu;
    const size_t lists = stage.offset(block, 0);
    float *const dense = stage.dense, *const journal = stage.journal, *const values = stage.values;
    uint8_t* const channels = stage.value_channels;
    // Where the task's lists would begin if no value before it were zero, so that tasks never overlap.
    size_t entry = stage.offset(block, task.first);
    for (int i = 0; i < task.count; ++i) {
        const Spot spot = scratch.spots[i], later = scratch.spots[std::min(i + AHEAD, task.count - 1)];
        const size_t own = stage.offset(block, task.first + i), begin = entry;
        const float* sums = scratch.tile + i * width;
        float* base = has_base ? stage.base(spot.row, block, spot.y, spot.x) : nullptr;
        const float* later_base = has_base ? stage.base(later.row, block, later.y, later.x) : nullptr;
        const int added = stage.addend ? stage.addend->windows[spot.candidate].find(spot.y, spot.x) : -1;
        const float* addend = added < 0 ? nullptr : stage.addend->dense + stage.addend->offset(block, added);
        // Written in place: copying a local one would wait for every store before it to reach memory.
        Span* span = values ? stage.spans + size_t(block) * stage.positions + task.first + i : nullptr;
        if (span) span->begin = uint32_t(entry - lists);
#pragma GCC unroll 4
        for (int cut = 0; cut < BLOCK / CUT; ++cut) {
            uint32_t used = 0;
#pragma GCC unroll 4
            for (int c = cut * CUT; c < cut * CUT + CUT; c += LANES) {
                if (c % ALIGN == 0 && c >= width) break;
                if (has_base && c % 16 == 0) __builtin_prefetch(later_base + c);
                if (addend && c % 16 == 0) __builtin_prefetch(addend + AHEAD * width + c);
                Vec x = RULE == Rule::done ? load(sums + c) : load(sums + c) * load(scale + c) + load_or_zero(addend, c);
                if constexpr (RULE == Rule::fresh) {
                    x += load(bias + c);
                    if (has_base) store(base + c, x);
                    // Padding stays zero whatever the activation makes of it: no weights are stored for it.
                    x = activate(stage, x);
                    for (int lane = std::max(stage.channels - block * BLOCK - c, 0); lane < LANES; ++lane) x[lane] = 0;
                } else if constexpr (RULE >= Rule::relu) {
                    stream(journal + own + c, x);  // read again only if the proposal is accepted
                    x = RULE == Rule::relu ? relu_difference(load(base + c), x) : difference(stage, load(base + c), x);
                }
                if (dense) store(dense + own + c, x);
                if (values) {
                    const uint32_t mask = pack_non_zero(x, c, values + entry, channels + entry);
                    entry += __builtin_popcount(mask);
                    used |= mask << c % CUT;
                }
            }
            if (span) span->ends[cut] = uint8_t(entry - begin), span->used[cut] = used;
        }
    }
    end_streaming();
}

void run_stage(const Pass& pass, const Stage& stage, Task task, Scratch& scratch) {
    list_spots(pass, stage, task, scratch.spots);
    operate(pass, stage, task, scratch);
    if (pass.images) return finish<Rule::fresh>(stage, task, scratch);
    if (stage.borrows_base()) return finish<Rule::done>(stage, task, scratch);
    if (stage.activation == Activation::none) return finish<Rule::linear>(stage, task, scratch);
    if (stage.activation == Activation::relu) return finish<Rule::relu>(stage, task, scratch);
    finish<Rule::other>(stage, task, scratch);
}

void commit(const Stage& stage, const Window& window, int row) {
    for (int block = 0; block < stage.blocks(); ++block)
        for (int y = 0; y < window.height; ++y) {
            float* base = stage.base(row, block, window.top + y, window.left);
            const float* delta = stage.journal + stage.offset(block, window.first + y * window.width);
            for (int c = 0, line = window.width * stage.width_of(block); c < line; c += LANES)
                store(base + c, load(base + c) + load(delta + c));
        }
}
