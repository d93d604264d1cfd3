// NumPy views as checked pointers. Nothing here converts or copies.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

namespace py = pybind11;

template <class T>
T* buffer(const py::array& array, int64_t count) {
    if (!py::isinstance<py::array_t<T, py::array::c_style>>(array) || array.size() != count)
        throw py::value_error("a buffer has the wrong type, layout or size");
    return static_cast<T*>(const_cast<void*>(array.data()));
}

void bind_climb(py::module_& module);
void bind_delta(py::module_& module);
void bind_elites(py::module_& module);
