// One build of the SIMD kernels. The including file defines LANES, NAME, KERNELS and perhaps TARGET.
//
// Only the code between the pragmas may use the wider instructions. With a compiler flag instead, the linker
// could keep an AVX-512 copy of some inline library function for the whole module.
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../philox.h"
#include "kernels.h"

#define PRAGMA_TEXT(text) _Pragma(#text)
#define PRAGMA(text) PRAGMA_TEXT(text)
#if defined(TARGET) && defined(__clang__)
PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
PRAGMA(GCC target(TARGET))
#endif

namespace spoof {
namespace {
// These build on each other, in this order.
#include "vector.h"
#include "shared/exact_math.h"
#include "shared/cppn_pixel.h"
#include "../elites/paint.h"
#include "../delta/activate.h"
#include "../delta/convolve.h"
#include "../delta/multiply.h"
#include "../delta/operate.h"
#include "../delta/finish.h"
}  // namespace

extern const Kernels KERNELS{NAME, LANES, run_stage, commit, breed, render};

}  // namespace spoof

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
