// The baseline of any processor: SSE2 on x86-64, NEON on Arm.
#define LANES 4
#define NAME "portable"
#define KERNELS portable_kernels
#include "build.h"
