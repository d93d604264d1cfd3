// Uninitialised memory that only grows, aligned for SIMD and, where the system has them, for huge pages.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace spoof {

template <class T>
class Arena {
public:
    // Growing discards the contents. `slack` leaves room, for needs that vary from call to call.
    T* reserve(size_t count, double slack = 0) {
        if (count > capacity_ || !memory_) {
            constexpr size_t huge_page = 2 << 20;
            const size_t wanted = count + size_t(count * slack);
            const size_t bytes = wanted * sizeof(T) + 1, alignment = bytes >= huge_page ? huge_page : 64;
            void* memory = nullptr;
            memory_.reset();
            if (posix_memalign(&memory, alignment, bytes)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
            if (alignment == huge_page) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
            memory_.reset(static_cast<T*>(memory));
            capacity_ = wanted;
        }
        return data();
    }
    T* data() const { return memory_.get(); }

private:
    struct Free {
        void operator()(T* memory) const { std::free(memory); }
    };
    std::unique_ptr<T, Free> memory_;
    size_t capacity_ = 0;
};

}  // namespace spoof
