#include <pybind11/stl.h>

#include "buffers.h"
#include "delta/executor.h"

using namespace spoof;
using Array = const py::array&;
using Released = py::gil_scoped_release;

namespace {

int64_t values_of(const Stage& stage) { return int64_t(stage.channels) * stage.height * stage.width; }

void set_windows(Stage& stage, const std::array<py::array, 2>& windows) {
    for (int axis : {0, 1}) {
        const int* bounds = buffer<int>(windows[axis], 2 * windows[axis].shape(0));
        stage.reach[axis].clear();
        for (int p = 0; p < windows[axis].shape(0); ++p) stage.reach[axis].push_back({bounds[2 * p], bounds[2 * p + 1]});
    }
}

void add_stage(DeltaExecutor& executor, int kind, std::array<int, 3> shape, std::vector<int> sources, int addend,
               std::array<int, 9> geometry, std::tuple<int, float, float> activation, bool keeps_base, bool reads_lists,
               std::array<int, 2> buffers, std::vector<py::array> weights, Array scale, Array bias,
               std::array<py::array, 2> windows, std::vector<int> gathered, float epsilon) {
    Stage stage{};
    stage.kind = Kind(kind);
    stage.channels = shape[0], stage.height = shape[1], stage.width = shape[2];
    for (int source : sources) stage.sources.push_back(&executor.stage(source));
    if (addend >= 0) stage.addend = &executor.stage(addend);
    stage.groups = geometry[0];
    for (int axis : {0, 1}) {
        stage.kernel[axis] = geometry[1 + axis], stage.stride[axis] = geometry[3 + axis];
        stage.padding[axis] = geometry[5 + axis], stage.dilation[axis] = geometry[7 + axis];
    }
    set_windows(stage, windows);
    stage.activation = Activation(std::get<0>(activation));
    stage.a = std::get<1>(activation), stage.b = std::get<2>(activation);
    stage.keeps_base = keeps_base, stage.reads_lists = reads_lists;
    stage.gathered = std::move(gathered), stage.epsilon = epsilon;
    stage.dense_buffer = buffers[0], stage.list_buffer = buffers[1];

    std::vector<const float*> arrays;
    if (stage.kind == Kind::average) {
        arrays.push_back(buffer<float>(weights.at(0), int64_t(stage.height) * stage.sources.at(0)->height));
        arrays.push_back(buffer<float>(weights.at(1), int64_t(stage.width) * stage.sources.at(0)->width));
    } else if (stage.kind == Kind::convolution || stage.kind == Kind::depthwise) {
        const int64_t inputs = stage.sources.at(0)->channels / stage.groups;
        arrays.push_back(buffer<float>(weights.at(0), inputs * stage.channels * stage.kernel[0] * stage.kernel[1]));
    }
    executor.add_stage(std::move(stage), arrays, buffer<float>(scale, shape[0]), buffer<float>(bias, shape[0]));
}

Box box_of(Array change) { return {int(change.shape(2)), int(change.shape(3)), int(change.shape(4))}; }

void estimate(DeltaExecutor& executor, Array index, Array change, std::vector<std::array<std::optional<py::array>, 3>> maps,
              Array gains) {
    const int depth = int(index.shape(0)), rows = int(index.shape(1));
    std::vector<Slopes> slopes;
    for (int number = 0; number < executor.stages(); ++number) {
        const Stage& stage = executor.stage(number);
        const auto values = [&](const std::optional<py::array>& map) -> const float* {
            return map ? buffer<float>(*map, int64_t(rows) * stage.height * stage.width * stage.padded()) : nullptr;
        };
        const auto& [base, before, after] = maps.at(number);
        if (stage.borrows_base() || (stage.keeps_base && !base)) throw std::invalid_argument("a stage has no base");
        slopes.push_back({values(base), values(before), values(after)});
    }
    const Box box = box_of(change);
    const int64_t* places = buffer<int64_t>(index, int64_t(depth) * rows);
    const float* changes = buffer<float>(change, index.size() * box.channels * box.height * box.width);
    float* out = buffer<float>(gains, index.size());
    Released released;
    executor.estimate(places, changes, box, depth, rows, slopes.data(), out);
}

}  // namespace

void bind_delta(py::module_& module) {
    using namespace py::literals;
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Kernels* kernels : available_kernels()) names.push_back(kernels->name);
        return names;
    });

    py::class_<DeltaExecutor>(module, "Delta")
        .def(py::init([](const std::string& instruction_set, int threads, int rows, bool has_rough_form) {
            return std::make_unique<DeltaExecutor>(kernels_named(instruction_set), threads, rows, has_rough_form);
        }))
        .def("add_stage", add_stage, "kind"_a, "shape"_a, "sources"_a, "addend"_a, "geometry"_a, "activation"_a,
             "keeps_base"_a, "reads_lists"_a, "buffers"_a, "weights"_a, "scale"_a, "bias"_a, "windows"_a, "gathered"_a, "epsilon"_a)
        .def("set_windows", [](DeltaExecutor& executor, int number, std::array<py::array, 2> windows) {
            set_windows(executor.stage(number), windows);
        })
        .def("rebuild", [](DeltaExecutor& executor, Array images, Array places, int rows) {
            const int count = int(images.shape(0));
            const float* values = buffer<float>(images, count * values_of(executor.stage(0)));
            const int64_t* own = buffer<int64_t>(places, count);
            Released released;
            executor.rebuild(values, own, count, rows);
        })
        .def("propagate", [](DeltaExecutor& executor, Array index, Array change, bool rough) {
            const int depth = int(index.shape(0));
            const int64_t* places = buffer<int64_t>(index, int64_t(depth) * executor.rows());
            const Box box = box_of(change);
            const float* changes = buffer<float>(change, index.size() * box.channels * box.height * box.width);
            Released released;
            executor.propagate(places, changes, box, depth, rough);
        })
        .def("estimate", estimate)
        .def("commit", [](DeltaExecutor& executor, Array depth) {
            const int64_t* depths = buffer<int64_t>(depth, executor.rows());
            Released released;
            executor.commit(depths);
        })
        .def("read", [](DeltaExecutor& executor, int number, bool base, bool delta, Array out) {
            const int64_t count = out.shape(0);
            float* values = buffer<float>(out, count * values_of(executor.stage(number)));
            Released released;
            executor.read(number, base, delta, values, count);
        });
}
