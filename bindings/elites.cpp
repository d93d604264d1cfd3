#include <pybind11/stl.h>

#include <optional>

#include "buffers.h"
#include "elites/genome.h"
#include "elites/select.h"
#include "simd/kernels.h"
#include "team.h"

using namespace spoof;
using Array = const py::array&;
using Released = py::gil_scoped_release;

namespace {

Canvas canvas_of(py::array images, Array palette) {
    const int64_t size = images.itemsize();
    if (images.ndim() != 4 || palette.itemsize() != size || palette.size() != images.shape(1) * 256 ||
        !(palette.flags() & py::array::c_style))
        throw py::value_error("the palette does not fit the images");
    const int64_t step = images.shape(3) > 1 ? images.strides(3) : images.strides(2);
    if (images.shape(2) > 1 && images.strides(2) != images.shape(3) * step) throw py::value_error("the images' rows have gaps");
    return {images.mutable_data(), palette.data(), size, images.strides(0) / size, images.strides(1) / size,
            step / size, int(images.shape(1)), int(images.shape(2)), int(images.shape(3))};
}

// The arrays of engine.Genomes, which has checked their contents.
struct Population {
    int64_t count;
    int outputs;
    int32_t *nodes, *links;
    uint8_t *activations, *sources, *targets;
    float* weights;

    Population(const std::array<py::array, 6>& arrays, int outputs)
        : count(arrays[0].size()), outputs(outputs), nodes(buffer<int32_t>(arrays[0], count)),
          links(buffer<int32_t>(arrays[1], count)), activations(buffer<uint8_t>(arrays[2], count * MAX_NODES)),
          sources(buffer<uint8_t>(arrays[3], count * MAX_LINKS)), targets(buffer<uint8_t>(arrays[4], count * MAX_LINKS)),
          weights(buffer<float>(arrays[5], count * MAX_LINKS)) {}

    Genome operator[](int64_t row) const {
        return {outputs, nodes[row], links[row], activations + row * MAX_NODES, sources + row * MAX_LINKS,
                targets + row * MAX_LINKS, weights + row * MAX_LINKS};
    }
};

const int64_t* rows_below(Array rows, int64_t count, int64_t limit) {
    const int64_t* values = buffer<int64_t>(rows, count);
    if (std::any_of(values, values + count, [&](int64_t row) { return row < 0 || row >= limit; }))
        throw py::index_error("a parent is not in the archive");
    return values;
}

// The threads and instruction set that make a run's images.
struct ThreadPool {
    const Kernels& kernels;
    Team team;

    ThreadPool(const std::string& instruction_set, int threads) : kernels(kernels_named(instruction_set)), team(threads) {}

    template <class Work>
    void in_parts(int64_t images, int64_t size, int64_t part, Work work) {
        Released released;
        const int64_t parts = (size + part - 1) / part;
        team.run({int(images * parts)}, [&](int, int task, int) {
            work(task / parts, task % parts * part, std::min(size, task % parts * part + part));
        });
    }
};

}  // namespace

void bind_elites(py::module_& module) {
    module.attr("MAX_NODES") = MAX_NODES, module.attr("MAX_LINKS") = MAX_LINKS;
    module.attr("PROGRAM_LENGTH") = PROGRAM_LENGTH;

    module.def("select_elites", [](Array fitness, Array best, Array winners, Array offspring, Array archive) {
        const int64_t children = fitness.shape(0), cells = fitness.shape(1), genes = offspring.shape(1);
        select_elites(buffer<double>(fitness, children * cells), children, cells, buffer<double>(best, cells),
                      buffer<int64_t>(winners, cells), buffer<int16_t>(offspring, children * genes),
                      buffer<int16_t>(archive, cells * genes), genes);
    });

    py::class_<ThreadPool>(module, "ThreadPool")
        .def(py::init<const std::string&, int>())
        .def("breed", [](ThreadPool& pool, Array archive, Array parents, Array offspring,
                         std::optional<py::array> images, Array palette, uint64_t seed, uint32_t first_child,
                         uint32_t generation, uint32_t threshold) {
            const int64_t count = offspring.shape(0), values = offspring.shape(1), cells = archive.shape(0);
            const int16_t* elites = buffer<int16_t>(archive, cells * values);
            const int64_t* rows = rows_below(parents, count, cells);
            int16_t* genes = buffer<int16_t>(offspring, count * values);
            const Canvas canvas = images ? canvas_of(*images, palette) : Canvas{};
            if (images && (images->shape(0) != count || canvas.pixels() * canvas.channels != values))
                throw py::value_error("the images do not fit the genes");
            const Canvas* painted = images ? &canvas : nullptr;
            pool.in_parts(count, (values + 3) / 4, 8192, [&](int64_t row, int64_t first, int64_t end) {
                const Breeding job{generation ? elites + rows[row] * values : nullptr, genes + row * values, seed,
                                   uint32_t(first_child + row), generation, threshold, values};
                pool.kernels.breed(job, painted, row, first, end);
            });
        })
        .def("mutate", [](ThreadPool& pool, std::array<py::array, 6> archive, Array parents,
                          std::array<py::array, 6> offspring, int outputs, uint64_t seed, uint32_t generation) {
            const Population elites(archive, outputs), children(offspring, outputs);
            const int64_t* rows = rows_below(parents, children.count, elites.count);
            pool.in_parts(1, children.count, 16, [&](int64_t, int64_t first, int64_t end) {
                for (int64_t row = first; row < end; ++row) {
                    const Lineage lineage{seed, uint32_t(row), generation};
                    generation ? mutate(elites[rows[row]], children[row], lineage) : found(children[row], lineage);
                }
            });
        })
        .def("translate", [](ThreadPool& pool, std::array<py::array, 6> arrays, int outputs, Array programs, Array live) {
            const Population genomes(arrays, outputs);
            int32_t* words = buffer<int32_t>(programs, genomes.count * PROGRAM_LENGTH);
            int32_t* counts = buffer<int32_t>(live, genomes.count);
            pool.in_parts(1, genomes.count, 16, [&](int64_t, int64_t first, int64_t end) {
                for (int64_t row = first; row < end; ++row) counts[row] = translate(genomes[row], words + row * PROGRAM_LENGTH);
            });
        })
        .def("render", [](ThreadPool& pool, Array programs, Array images, Array palette) {
            const Canvas canvas = canvas_of(images, palette);
            const int32_t* words = buffer<int32_t>(programs, images.shape(0) * PROGRAM_LENGTH);
            pool.in_parts(images.shape(0), canvas.pixels(), 8192, [&](int64_t row, int64_t first, int64_t end) {
                pool.kernels.render(words + row * PROGRAM_LENGTH, canvas, row, first, end);
            });
        });
}
