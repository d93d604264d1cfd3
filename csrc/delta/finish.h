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

// What the sizes of a list's rough values add up to. The rest of 2¹⁵ is room for each value's and product's rounding.
constexpr float ROUGH_TOTAL = 0x7FFF - 2 * BLOCK;

// A list's last vector runs over into the next list, which is written after it.
inline void round_lists(const Stage& stage, Task task) {
    constexpr float WHOLE = 0x1.8p23f;  // adding it rounds to a whole number, and leaves that in the lowest bits
    const size_t lists = stage.offset(task.block, 0);
    const Span* spans = stage.spans + size_t(task.block) * stage.positions + task.first;
    for (const Span* span = spans; span < spans + task.count; ++span) {
        const float per_unit = 1 / span->unit;
        for (size_t entry = lists + span->begin, end = entry + span->ends[BLOCK / CUT - 1]; entry < end; entry += LANES) {
            const Ints whole = as_ints(load(stage.values + entry) * per_unit + WHOLE);
            store(stage.rough_values + entry, as_floats(whole << 16 | (whole & 0xFFFF)));
        }
    }
}

enum class Rule { fresh, done, linear, relu, other };

template <Rule RULE, bool WEIGHS = false>
void finish(const Pass& pass, const Stage& stage, Task task, const Scratch& scratch) {
    const int block = task.block, width = stage.width_of(block);
    const float* scale = (stage.runs_rough() ? stage.rough_scale : stage.scale).data() + block * BLOCK;
    const float* bias = stage.bias.data() + block * BLOCK;
    const bool may_commit = !pass.rough;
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
        const float* base = has_base ? stage.base(spot.row, block, spot.y, spot.x) : nullptr;
        const float* later_base = has_base ? stage.base(later.row, block, later.y, later.x) : nullptr;
        const int added = stage.addend ? stage.addend->windows[spot.candidate].find(spot.y, spot.x) : -1;
        const float* addend = added < 0 ? nullptr : stage.addend->dense + stage.addend->offset(block, added);
        // Written in place: copying a local one would wait for every store before it to reach memory.
        Span* span = values ? stage.spans + size_t(block) * stage.positions + task.first + i : nullptr;
        if (span) span->begin = uint32_t(entry - lists);
        const size_t here = stage.in_slopes(spot.row, block, spot.y, spot.x);
        const size_t ahead = stage.in_slopes(later.row, block, later.y, later.x);
        Vec size{}, term{};
        const auto weigh = [&](const float* slopes, int c, Vec x) {
            if (!slopes) return;
            if (c % 16 == 0) __builtin_prefetch(slopes + ahead + c);
            term += load(slopes + here + c) * x;
        };
#pragma GCC unroll 4
        for (int cut = 0; cut < BLOCK / CUT; ++cut) {
            uint32_t used = 0;
#pragma GCC unroll 4
            for (int c = cut * CUT; c < cut * CUT + CUT; c += LANES) {
                if (c % ALIGN == 0 && c >= width) break;
                if (has_base && c % 16 == 0) __builtin_prefetch(later_base + c);
                if (addend && c % 16 == 0) __builtin_prefetch(addend + AHEAD * width + c);
                Vec x = RULE == Rule::done ? load(sums + c) : load(sums + c) * load(scale + c) + load_or_zero(addend, c);
                if constexpr (WEIGHS) weigh(stage.slopes->before, c, -x);
                if constexpr (RULE == Rule::fresh) {
                    x += load(bias + c);
                    if (has_base) store(stage.own_base(spot.row, block, spot.y, spot.x) + c, x);
                    // Padding stays zero whatever the activation makes of it: no weights are stored for it.
                    x = activate(stage, x);
                    for (int lane = std::max(stage.channels - block * BLOCK - c, 0); lane < LANES; ++lane) x[lane] = 0;
                } else if constexpr (RULE >= Rule::relu) {
                    if (may_commit) stream(journal + own + c, x);  // read again only if the proposal is accepted
                    x = RULE == Rule::relu ? relu_difference(load(base + c), x) : difference(stage, load(base + c), x);
                }
                if constexpr (WEIGHS) weigh(stage.slopes->after, c, x);
                if (dense) store(dense + own + c, x);
                if (values) {
                    const uint32_t mask = pack_non_zero(x, c, values + entry, channels + entry);
                    entry += __builtin_popcount(mask);
                    used |= mask << c % CUT;
                    size += abs(x);
                }
            }
            if (span) span->ends[cut] = uint8_t(entry - begin), span->used[cut] = used;
        }
        if (stage.rough_values) span->unit = total(size) / ROUGH_TOTAL;
        if constexpr (WEIGHS) stage.terms[size_t(block) * stage.positions + task.first + i] = total(term);
    }
    if (stage.rough_values) round_lists(stage, task);
    end_streaming();
}

template <bool WEIGHS>
void finish_difference(const Pass& pass, const Stage& stage, Task task, const Scratch& scratch) {
    if (stage.activation == Activation::none) return finish<Rule::linear, WEIGHS>(pass, stage, task, scratch);
    if (stage.activation == Activation::relu) return finish<Rule::relu, WEIGHS>(pass, stage, task, scratch);
    finish<Rule::other, WEIGHS>(pass, stage, task, scratch);
}

void run_stage(const Pass& pass, const Stage& stage, Task task, Scratch& scratch) {
    list_spots(pass, stage, task, scratch.spots);
    operate(pass, stage, task, scratch);
    if (pass.images) return finish<Rule::fresh>(pass, stage, task, scratch);
    if (stage.borrows_base()) return finish<Rule::done>(pass, stage, task, scratch);
    (stage.terms ? finish_difference<true> : finish_difference<false>)(pass, stage, task, scratch);
}

void commit(const Stage& stage, const Window& window, int row) {
    for (int block = 0; block < stage.blocks(); ++block)
        for (int y = 0; y < window.height; ++y) {
            float* base = stage.own_base(row, block, window.top + y, window.left);
            const float* delta = stage.journal + stage.offset(block, window.first + y * window.width);
            for (int c = 0, line = window.width * stage.width_of(block); c < line; c += LANES)
                store(base + c, load(base + c) + load(delta + c));
        }
}
