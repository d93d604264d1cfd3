// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): 128 random bits from a counter and a key.
#pragma once

#include <array>
#include <cstdint>

namespace spoof {

using Words = std::array<uint32_t, 4>;

// A counter's last word keeps the uses apart; SPOOF's proposals have 0.
constexpr uint32_t DIRECT_STREAM = 1, CPPN_STREAM = 2;

__attribute__((always_inline)) inline Words philox(uint64_t seed, Words counter) {
    uint32_t low_key = uint32_t(seed), high_key = uint32_t(seed >> 32);
#pragma GCC unroll 10
    for (int round = 0; round < 10; ++round) {
        const uint64_t first = uint64_t(0xD2511F53u) * counter[0];
        const uint64_t second = uint64_t(0xCD9E8D57u) * counter[2];
        counter = {uint32_t(second >> 32) ^ counter[1] ^ low_key, uint32_t(second),
                   uint32_t(first >> 32) ^ counter[3] ^ high_key, uint32_t(first)};
        low_key += 0x9E3779B9u;
        high_key += 0xBB67AE85u;
    }
    return counter;
}

}  // namespace spoof
