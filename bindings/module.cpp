#include "buffers.h"

PYBIND11_MODULE(_native, module) {
    bind_climb(module);
    bind_delta(module);
    bind_elites(module);
}
