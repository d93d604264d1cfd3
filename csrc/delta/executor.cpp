#include "executor.h"

#include <limits>
#include <numeric>
#include <stdexcept>

#include "packing.h"

namespace spoof {

namespace {

constexpr int FRESH_ROWS = 4;  // images in one fresh pass, whose windows are whole maps

// Enough tasks for the threads to finish together, but few, since each reads its weights again.
int count_chunks(const Stage& stage, int threads) {
    int chunks = (stage.positions + MAX_TASK_POSITIONS - 1) / MAX_TASK_POSITIONS;
    // Whole chunks for each thread keep a candidate's data with one core from stage to stage.
    if (stage.positions >= 100 * round_up(chunks, threads)) return round_up(chunks, threads);
    while (chunks && stage.positions > 24 * chunks && chunks * stage.blocks() < 8 * threads &&
           chunks * stage.blocks() % threads)
        ++chunks;
    return chunks;
}

}  // namespace

DeltaExecutor::DeltaExecutor(const Kernels& kernels, int threads, int max_rows, bool has_rough_form)
    : kernels_(kernels), team_(threads), max_rows_(max_rows), has_rough_form_(has_rough_form) {
    scratch_.reserve(team_.size());
}

void DeltaExecutor::add_stage(Stage given, const std::vector<const float*>& weights, const float* scale,
                              const float* bias) {
    Stage& stage = stages_.emplace_back(std::move(given));
    fill_padded(stage.scale, stage, scale);
    fill_padded(stage.bias, stage, bias);
    if (stage.kind == Kind::convolution) pack_convolution(stage, weights[0], kernels_.lanes, team_);
    if (stage.reads_lists && has_rough_form_) pack_rough(stage, weights[0], kernels_.lanes, team_);
    if (stage.kind == Kind::depthwise) pack_depthwise(stage, weights[0]);
    if (stage.kind == Kind::average)
        for (int axis : {0, 1}) pack_average(stage, axis, weights[axis]);
    if (stage.keeps_base) stage.bases.reserve(size_t(max_rows_) * stage.padded() * stage.height * stage.width);
    dense_.resize(std::max<int>(dense_.size(), stage.dense_buffer + 1));
    lists_.resize(std::max<int>(lists_.size(), stage.list_buffer + 1));
}

void DeltaExecutor::rebuild(const float* images, const int64_t* places, int count, int rows) {
    if (rows > max_rows_ || std::any_of(places, places + count, [&](int64_t row) { return row < 0 || row >= rows; }))
        throw std::length_error("more images than the wave holds");
    rows_ = rows, slots_ = 0;
    for (int first = 0; first < count; first += FRESH_ROWS) {
        candidates_.clear();
        for (int slot = first; slot < std::min(first + FRESH_ROWS, count); ++slot)
            candidates_.push_back({slot, int(places[slot]), 0, 0, 0, nullptr});
        run({candidates_.data(), {}, images, false});
    }
    candidates_.clear();
}

void DeltaExecutor::list_candidates(const int64_t* index, const float* change, Box box, int depth) {
    const Stage& input = stage(0);
    const int width = int(input.reach[1].size());  // of the canvas
    const int64_t area = int64_t(input.reach[0].size()) * width, values = int64_t(box.channels) * box.height * box.width;
    slots_ = depth * rows_;
    candidates_.clear();
    // One row's candidates follow each other, since they read the same bases.
    for (int row = 0; row < rows_; ++row)
        for (int slot = row; slot < slots_; slot += rows_) {
            if (index[slot] >= area * input.channels) throw std::out_of_range("an index lies outside the image");
            const float* own = change + slot * values;
            if (index[slot] < 0 || std::all_of(own, own + values, [](float x) { return x == 0; })) continue;
            const int place = int(index[slot] % area);
            const Range down = input.reach[0][place / width], across = input.reach[1][place % width];
            if (down.high - down.low > box.height || across.high - across.low > box.width)
                throw std::length_error("a box is smaller than its window");
            candidates_.push_back({slot, row, int(index[slot] / area), place / width, place % width, own});
        }
}

void DeltaExecutor::propagate(const int64_t* index, const float* change, Box box, int depth, bool rough) {
    list_candidates(index, change, box, depth);
    run({candidates_.data(), box, nullptr, rough});
    committable_ = !rough;
}

void DeltaExecutor::estimate(const int64_t* index, const float* change, Box box, int depth, int rows, const Slopes* slopes,
                             float* gains) {
    if (max_rows_) throw std::logic_error("an executor that keeps bases makes no estimates");
    rows_ = rows;
    list_candidates(index, change, box, depth);
    run({candidates_.data(), box, nullptr, true, slopes});
    std::fill_n(gains, slots_, 0.0f);
    for (size_t candidate = 0; candidate < candidates_.size(); ++candidate) {
        double gain = 0;
        for (const Stage& stage : stages_)
            for (int block = 0; stage.terms && block < stage.blocks(); ++block) {
                const Window& window = stage.windows[candidate];
                const float* terms = stage.terms + size_t(block) * stage.positions + window.first;
                gain = std::accumulate(terms, terms + window.height * window.width, gain);
            }
        gains[candidates_[candidate].slot] = float(gain);
    }
    rows_ = 0;
    candidates_.clear();
}

void DeltaExecutor::lay_out(const Pass& pass) {
    const bool fresh = pass.images;
    constexpr double slack = 0.5;
    size_t journal = 0, terms = 0;
    const Slopes* slopes = pass.slopes;
    tasks_.clear();
    for (Stage& stage : stages_) {
        stage.windows.clear();
        int64_t positions = 0;
        for (const Candidate& candidate : candidates_) {
            const Range down = fresh ? Range{0, stage.height} : stage.reach[0][candidate.y];
            const Range across = fresh ? Range{0, stage.width} : stage.reach[1][candidate.x];
            stage.windows.push_back({down.low, across.low, down.high - down.low, across.high - across.low, int(positions)});
            positions += int64_t(down.high - down.low) * (across.high - across.low);
            if (positions > std::numeric_limits<uint32_t>::max() / BLOCK)
                throw std::length_error("too many positions in one pass: use a smaller batch_size");
        }
        stage.positions = int(positions);
        stage.chunks = count_chunks(stage, team_.size());
        tasks_.push_back(stage.chunks * stage.blocks());
        const size_t size = size_t(stage.positions) * stage.padded();
        stage.slopes = slopes ? slopes++ : nullptr;
        if (stage.has_journal()) journal += size;
        if (stage.is_weighed()) terms += size_t(stage.positions) * stage.blocks();
        if (stage.dense_buffer >= 0) dense_[stage.dense_buffer].reserve(size, slack);
        if (stage.list_buffer >= 0) {
            Lists& lists = lists_[stage.list_buffer];
            lists.values.reserve(size, slack);
            if (pass.rough) lists.rough_values.reserve(size, slack);
            lists.channels.reserve(size, slack);
            lists.spans.reserve(size_t(stage.positions) * stage.blocks(), slack);
        }
    }
    float *next = journal_.reserve(journal, slack), *next_terms = terms_.reserve(terms, slack);
    for (Stage& stage : stages_) {
        stage.journal = stage.has_journal() ? next : nullptr;
        if (stage.has_journal()) next += size_t(stage.positions) * stage.padded();
        stage.terms = stage.is_weighed() ? next_terms : nullptr;
        if (stage.is_weighed()) next_terms += size_t(stage.positions) * stage.blocks();
        const bool unchanged = stage.activation == Activation::none;
        stage.dense = stage.dense_buffer >= 0 ? dense_[stage.dense_buffer].data() : unchanged ? stage.journal : nullptr;
        const Lists* lists = stage.list_buffer >= 0 ? &lists_[stage.list_buffer] : nullptr;
        stage.values = lists ? lists->values.data() : nullptr;
        stage.rough_values = lists && pass.rough ? lists->rough_values.data() : nullptr;
        stage.value_channels = lists ? lists->channels.data() : nullptr;
        stage.spans = lists ? lists->spans.data() : nullptr;
    }
}

void DeltaExecutor::run(const Pass& pass) {
    lay_out(pass);
    team_.run(tasks_, [this, &pass](int number, int task, int member) {
        const Stage& stage = stages_[number];
        const int64_t chunk = task / stage.blocks();
        const int first = int(chunk * stage.positions / stage.chunks);
        const int end = int((chunk + 1) * stage.positions / stage.chunks);
        kernels_.run_stage(pass, stage, {task % stage.blocks(), first, end - first}, scratch_.data()[member]);
    });
}

void DeltaExecutor::commit(const int64_t* depth) {
    kept_.clear();
    for (size_t number = 0; number < candidates_.size(); ++number)
        if (depth[candidates_[number].row] == candidates_[number].slot / rows_) kept_.push_back(int(number));
    if (kept_.empty()) return;
    if (!committable_) throw std::logic_error("a rough pass keeps no journal");
    tasks_.assign(1, int(kept_.size() * stages_.size()));
    team_.run(tasks_, [this](int, int task, int) {
        const Stage& stage = stages_[task / kept_.size()];
        const int candidate = kept_[task % kept_.size()];
        if (stage.keeps_base) kernels_.commit(stage, stage.windows[candidate], candidates_[candidate].row);
    });
}

void DeltaExecutor::read(int number, bool base, bool delta, float* out, int64_t count) const {
    const Stage& stage = this->stage(number);
    if (!stage.keeps_base || count != (delta ? slots_ : rows_)) throw std::length_error("no such output");
    const size_t area = size_t(stage.height) * stage.width, size = area * stage.channels;
    const auto add = [&](int slot, int block, int y, int x, const float* values) {
        float* place = out + slot * size + block * BLOCK * area + size_t(y) * stage.width + x;
        const int channels = std::min(BLOCK, stage.channels - block * BLOCK);
        for (int channel = 0; channel < channels; ++channel) place[channel * area] += values[channel];
    };
    std::fill_n(out, count * size, 0.0f);
    for (int block = 0; block < stage.blocks(); ++block) {
        for (int slot = 0; base && slot < count; ++slot)
            for (int y = 0; y < stage.height; ++y)
                for (int x = 0; x < stage.width; ++x) add(slot, block, y, x, stage.base(slot % rows_, block, y, x));
        for (size_t candidate = 0; delta && candidate < candidates_.size(); ++candidate) {
            const Window& window = stage.windows[candidate];
            for (int y = window.top; y < window.top + window.height; ++y)
                for (int x = window.left; x < window.left + window.width; ++x)
                    add(candidates_[candidate].slot, block, y, x, stage.journal + stage.offset(block, window.find(y, x)));
        }
    }
}

}  // namespace spoof
