// A team of threads that work through numbered tasks, round after round, without sleeping in between.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace spoof {

class Team {
public:
    // `work(round, task, member)` must not throw.
    using Work = std::function<void(int round, int task, int member)>;

    explicit Team(int size);
    ~Team();
    int size() const { return int(helpers_.size()) + 1; }

    // Runs tasks[round] tasks in each round. A round starts when the one before is done.
    void run(const std::vector<int>& tasks, const Work& work);

private:
    void serve(int member);
    void take_tasks(int member);

    std::vector<std::thread> helpers_;
    std::mutex mutex_;
    std::condition_variable wake_;
    const std::vector<int>* tasks_ = nullptr;
    const Work* work_ = nullptr;
    bool open_ = false, closing_ = false;
    std::atomic<long> job_{0};
    std::vector<std::atomic<int>> taken_;  // by member and round
    alignas(64) std::atomic<int> done_{0};
    alignas(64) std::atomic<int> joined_{0};
};

}  // namespace spoof
