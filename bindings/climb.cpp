#include "climb.h"

#include "buffers.h"
#include "philox.h"

using namespace spoof;
using Array = const py::array&;

namespace {

Images images_of(py::array array) {
    if (array.ndim() != 4) throw py::value_error("images must have four dimensions");
    Images images{static_cast<char*>(array.mutable_data()), {}, {}, array.itemsize()};
    std::copy_n(array.shape(), 4, images.shape);
    std::copy_n(array.strides(), 4, images.strides);
    return images;
}

char* elements(py::array array, const Images& images, int64_t count) {
    if (array.itemsize() != images.element_size || array.size() != count ||
        !(array.flags() & py::array::c_style))
        throw py::value_error("values must be contiguous and of the images' type");
    return static_cast<char*>(array.mutable_data());
}

template <class... Parameters, class... Arguments>
void without_gil(void (*kernel)(Parameters...), Arguments&&... arguments) {
    py::gil_scoped_release released;
    kernel(arguments...);
}

template <class Logit>
void score(Array logits, Array targets, Array odds, Array top) {
    const int64_t count = logits.shape(0), classes = logits.shape(1), rows = targets.size();
    if (count && !rows) throw py::value_error("there are no targets");
    without_gil(log_odds<Logit>, buffer<Logit>(logits, count * classes), count, classes,
                buffer<int64_t>(targets, rows), rows, buffer<double>(odds, count), buffer<bool>(top, count));
}

}  // namespace

void bind_climb(py::module_& module) {
    module.def("philox", [](uint64_t seed, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
        const Words bits = philox(seed, {a, b, c, d});
        return py::make_tuple(bits[0], bits[1], bits[2], bits[3]);
    });

    module.def("draw", [](Array targets, Array repeats, Array step, Array end, uint64_t seed, int64_t values,
                          int64_t levels, int64_t depth, Array index, Array value) {
        if (values < 1) throw py::value_error("the image is empty");
        const int64_t rows = targets.size();
        const Streams streams{rows, buffer<int64_t>(targets, rows), buffer<int64_t>(repeats, rows),
                              buffer<int64_t>(step, rows), buffer<int64_t>(end, rows)};
        without_gil(draw, streams, seed, values, levels, depth, buffer<int64_t>(index, depth * rows),
                    buffer<float>(value, depth * rows));
    });

    module.def("swap_values", [](Array batch, Array index, Array value, Array old) {
        const Images images = images_of(batch);
        const int64_t count = index.size();
        if (images.shape[0] && !count) throw py::value_error("there are no changes");
        swap_values(images, count, buffer<int64_t>(index, count), elements(value, images, count),
                    elements(old, images, images.shape[0]));
    });

    module.def("select", [](Array batch, Array index, Array old, Array score, Array best, Array accepted) {
        const Images images = images_of(batch);
        const int64_t count = images.shape[0];
        spoof::select(images, buffer<int64_t>(index, count), elements(old, images, count),
                      buffer<double>(score, count), buffer<double>(best, count), buffer<bool>(accepted, count));
    });

    module.def("log_odds", [](Array logits, Array targets, Array odds, Array top) {
        (logits.itemsize() == 8 ? score<double> : score<float>)(logits, targets, odds, top);
    });

    module.def("advance", [](Array images, Array step, Array end, Array best, Array odds, Array trace_odds,
                             Array trace_mark, Array index, Array value, Array new_score, Array new_odds,
                             Array new_top, Array kept_depth, Array kept_index, Array kept_value,
                             int64_t first, double stop_odds) {
        const int64_t rows = step.size(), depth = index.shape(0), slots = depth * rows;
        const int64_t values = images.shape(1) * images.shape(2) * images.shape(3), slice = trace_odds.shape(1);
        advance({rows, values, first, slice, buffer<float>(images, rows * values), buffer<int64_t>(step, rows),
                 buffer<int64_t>(end, rows), buffer<double>(best, rows), buffer<float>(odds, rows),
                 buffer<float>(trace_odds, rows * slice), buffer<int8_t>(trace_mark, rows * slice)},
                {depth, buffer<int64_t>(index, slots), buffer<float>(value, slots),
                 buffer<double>(new_score, slots), buffer<double>(new_odds, slots), buffer<bool>(new_top, slots)},
                stop_odds,
                {buffer<int64_t>(kept_depth, rows), buffer<int64_t>(kept_index, rows),
                 buffer<float>(kept_value, rows)});
    });
}
