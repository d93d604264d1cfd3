// The SIMD kernels are written once and compiled for each instruction set. This picks one at run time.
#pragma once

#include <string>
#include <vector>

#include "../delta/stage.h"
#include "../elites/canvas.h"

namespace spoof {

struct Kernels {
    const char* name;
    int lanes;
    void (*run_stage)(const Pass&, const Stage&, Task, Scratch&);
    void (*commit)(const Stage&, const Window&, int row);
    // Parts of one image: counters of the direct encoding, or pixels of a CPPN.
    void (*breed)(const Breeding&, const Canvas*, int64_t image, int64_t first, int64_t end);
    void (*render)(const int* program, const Canvas&, int64_t image, int64_t first, int64_t end);
};

// Those that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace spoof
