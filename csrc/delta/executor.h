// Runs a plan on the CPU. engine/evaluate/delta/reference.py computes the same in PyTorch.
//
// Each sum is taken in an order fixed by the network alone, so results do not depend on the number of
// candidates, their order, or the threads.
#pragma once

#include <deque>

#include "../simd/kernels.h"
#include "../team.h"
#include "stage.h"

namespace spoof {

class DeltaExecutor {
public:
    DeltaExecutor(const Kernels& kernels, int threads, int max_rows, bool has_rough_form);

    // `weights` are a convolution's, as conv2d takes them, or an average's matrix for each axis.
    void add_stage(Stage stage, const std::vector<const float*>& weights, const float* scale, const float* bias);
    const Stage& stage(int number) const { return stages_.at(number); }
    Stage& stage(int number) { return stages_.at(number); }
    int stages() const { return int(stages_.size()); }
    int rows() const { return rows_; }

    // The bases of `count` images go to these `places`, of the `rows` that are in use from now on.
    void rebuild(const float* images, const int64_t* places, int count, int rows);
    void propagate(const int64_t* index, const float* change, Box box, int depth, bool rough);
    // For each slot, its Δ in every stage, weighed by that stage's slopes and summed. It needs no `rebuild`.
    void estimate(const int64_t* index, const float* change, Box box, int depth, int rows, const Slopes* slopes, float* gains);
    void commit(const int64_t* depth);
    // N×C×H×W: for each row its base, or with `delta`, for each slot of the last pass its Δ or base + Δ.
    void read(int number, bool base, bool delta, float* out, int64_t count) const;

private:
    struct Lists {
        Arena<float> values, rough_values;
        Arena<uint8_t> channels;
        Arena<Span> spans;
    };

    void list_candidates(const int64_t* index, const float* change, Box box, int depth);
    void lay_out(const Pass& pass);
    void run(const Pass& pass);

    const Kernels& kernels_;
    Team team_;
    int max_rows_, rows_ = 0, slots_ = 0;
    bool has_rough_form_, committable_ = false;
    std::deque<Stage> stages_;
    std::vector<Candidate> candidates_;
    std::vector<int> tasks_, kept_;
    Arena<Scratch> scratch_;
    Arena<float> journal_, terms_;
    std::vector<Arena<float>> dense_;
    std::vector<Lists> lists_;
};

}  // namespace spoof
