// Renders a population of CPPNs in one launch: blockIdx.y is the genome. All threads of a block follow the
// same program, so nothing diverges. kernels/elites/cppn.py puts the two headers in place of their includes.
#define SHARED __device__ __forceinline__

struct Vec {  // a type of its own, so that the shared code's names do not meet CUDA's
    float x;
};
typedef unsigned Ints;

SHARED Vec splat(float x) { return {x}; }
SHARED Vec operator-(Vec a) { return {-a.x}; }
SHARED Vec operator-(Vec a, float b) { return {__fsub_rn(a.x, b)}; }
SHARED Vec operator-(float a, Vec b) { return {__fsub_rn(a, b.x)}; }
SHARED Vec operator+(float a, Vec b) { return {__fadd_rn(a, b.x)}; }
SHARED Vec operator*(Vec a, Vec b) { return {__fmul_rn(a.x, b.x)}; }
SHARED Vec operator*(Vec a, float b) { return {__fmul_rn(a.x, b)}; }
SHARED Vec operator/(float a, Vec b) { return {__fdiv_rn(a, b.x)}; }
SHARED Vec fused(Vec a, Vec b, Vec c) { return {__fmaf_rn(a.x, b.x, c.x)}; }
SHARED Vec root(Vec a) { return {__fsqrt_rn(a.x)}; }
SHARED Vec abs(Vec a) { return {fabsf(a.x)}; }
SHARED Vec min(Vec a, Vec b) { return {fminf(a.x, b.x)}; }
SHARED Vec clamp(Vec a, float low, float high) { return {fminf(fmaxf(a.x, low), high)}; }
SHARED Ints as_ints(Vec a) { return __float_as_uint(a.x); }
SHARED Vec as_floats(Ints a) { return {__uint_as_float(a)}; }

#include "exact_math.h"
#include "cppn_pixel.h"

constexpr int PIXELS = 4;  // for each thread, which share the cost of reading the program

// `palette[channel][level]` is what the model takes for that level; Element is any type of that size.
template <class Element>
__global__ void render(const int* programs, long long program_length, const Element* palette, Element* images,
                       long long image_stride, long long channel_stride, long long pixel_stride, int channels,
                       int height, int width) {
    __align__(16) Vec slots[CPPN_SLOTS][PIXELS];
    const int first = blockIdx.x * blockDim.x * PIXELS + threadIdx.x;
    for (int i = 0; i < PIXELS; ++i) {
        const int pixel = first + i * blockDim.x;
        set_inputs(slots, i, splat(float(pixel % width)), splat(float(pixel / width)), width, height);
    }
    run_cppn(programs + blockIdx.y * program_length, slots);
    for (int i = 0; i < PIXELS; ++i) {
        const int pixel = first + i * blockDim.x;
        for (int channel = 0; pixel < height * width && channel < channels; ++channel)
            images[blockIdx.y * image_stride + channel * channel_stride + pixel * pixel_stride] =
                palette[channel * 256 + pixel_level(slots, i, channel, channels)];
    }
}
