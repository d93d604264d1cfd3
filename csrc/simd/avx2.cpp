#ifdef __x86_64__
#define LANES 8
#define NAME "avx2"
#define KERNELS avx2_kernels
#define TARGET "avx2,fma,popcnt"
#include "build.h"
#endif
