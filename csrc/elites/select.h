// MAP-Elites' selection. See kernels/elites/replace.py.
#pragma once

#include <cstdint>
#include <cstring>

namespace spoof {

inline void select_elites(const double* fitness, int64_t children, int64_t cells, double* best, int64_t* winners,
                          const int16_t* offspring, int16_t* archive, int64_t genes) {
    for (int64_t cell = 0; cell < cells; ++cell) winners[cell] = -1;
    for (int64_t child = 0; child < children; ++child)
        for (int64_t cell = 0; cell < cells; ++cell)
            if (fitness[child * cells + cell] > best[cell]) best[cell] = fitness[child * cells + cell], winners[cell] = child;
    for (int64_t cell = 0; genes && cell < cells; ++cell)
        if (winners[cell] >= 0)
            std::memcpy(archive + cell * genes, offspring + winners[cell] * genes, genes * sizeof *offspring);
}

}  // namespace spoof
