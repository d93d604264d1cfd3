#ifdef __x86_64__
#define LANES 16
#define NAME "avx512"
#define KERNELS avx512_kernels
#define TARGET "avx512f,avx512dq,avx512bw,avx2,fma,popcnt"
#include "build.h"
#endif
