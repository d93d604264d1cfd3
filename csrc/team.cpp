#include "team.h"

#include <chrono>
#include <numeric>

namespace spoof {

namespace {

// Spinning answers within a microsecond; yielding keeps a machine with more threads than cores moving.
template <class Ready>
void wait_until(Ready ready) {
    for (int spins = 0; !ready(); ++spins)
        if (spins > 4000) std::this_thread::yield();
}

}  // namespace

Team::Team(int size) {
    for (int member = 1; member < size; ++member) helpers_.emplace_back(&Team::serve, this, member);
}

Team::~Team() {
    {
        std::lock_guard lock(mutex_);
        closing_ = true;
        ++job_;
    }
    wake_.notify_all();
    for (auto& helper : helpers_) helper.join();
}

void Team::run(const std::vector<int>& tasks, const Work& work) {
    {
        std::lock_guard lock(mutex_);
        const size_t counters = tasks.size() * size();
        if (taken_.size() < counters) taken_ = std::vector<std::atomic<int>>(counters);
        for (auto& taken : taken_) taken.store(0, std::memory_order_relaxed);
        tasks_ = &tasks, work_ = &work, done_ = 0, open_ = true;
        ++job_;
    }
    wake_.notify_all();
    take_tasks(0);
    const int total = std::accumulate(tasks.begin(), tasks.end(), 0);
    wait_until([&] { return done_ == total; });
    {
        std::lock_guard lock(mutex_);
        open_ = false;
    }
    wait_until([&] { return joined_ == 0; });
}

void Team::serve(int member) {
    using Clock = std::chrono::steady_clock;
    for (long seen = 0;;) {
        // The next pass usually follows at once, and waking from sleep would take longer.
        const auto bedtime = Clock::now() + std::chrono::microseconds(300);
        wait_until([&] { return job_ != seen || Clock::now() > bedtime; });
        std::unique_lock lock(mutex_);
        wake_.wait(lock, [&] { return job_ != seen; });
        if (closing_) return;
        seen = job_;
        if (!open_) continue;
        ++joined_;
        lock.unlock();
        take_tasks(member);
        --joined_;
    }
}

// Each member has its own run of every round's tasks, so it mostly reads what it wrote itself. Once that
// run is done, it helps with the others'.
void Team::take_tasks(int member) {
    const std::vector<int>& tasks = *tasks_;
    int before = 0;
    for (size_t round = 0; round < tasks.size(); before += tasks[round++]) {
        wait_until([&] { return done_ >= before; });
        for (int turn = 0; turn < size() && done_ < before + tasks[round]; ++turn) {
            const long owner = (member + turn) % size();
            const int first = int(owner * tasks[round] / size()), end = int((owner + 1) * tasks[round] / size());
            for (int task; (task = first + taken_[owner * tasks.size() + round]++) < end; ++done_)
                (*work_)(int(round), task, member);
        }
    }
}

}  // namespace spoof
