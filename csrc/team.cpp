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
        tasks_ = &tasks, work_ = &work, next_ = done_ = 0, open_ = true;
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

void Team::take_tasks(int member) {
    const std::vector<int>& tasks = *tasks_;
    size_t round = 0;
    for (int before = 0;; ++done_) {
        const int ticket = next_++;
        while (round < tasks.size() && ticket >= before + tasks[round]) before += tasks[round++];
        if (round == tasks.size()) return;
        wait_until([&] { return done_ >= before; });
        (*work_)(int(round), ticket - before, member);
    }
}

}  // namespace spoof
