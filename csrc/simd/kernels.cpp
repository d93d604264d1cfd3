#include "kernels.h"

#include <stdexcept>

namespace spoof {

extern const Kernels avx512_kernels, avx2_kernels, portable_kernels;

std::vector<const Kernels*> available_kernels() {
    std::vector<const Kernels*> available;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) available.push_back(&avx512_kernels);
        available.push_back(&avx2_kernels);
    }
#endif
    available.push_back(&portable_kernels);
    return available;
}

const Kernels& kernels_named(const std::string& name) {
    for (const Kernels* kernels : available_kernels())
        if (name == kernels->name) return *kernels;
    throw std::invalid_argument("this processor cannot run " + name);
}

}  // namespace spoof
