// Where an encoding writes its 8-bit pixels: straight into the model's input, through a palette.
#pragma once

#include <cstdint>

namespace spoof {

// Strides are in elements. `palette[channel][level]` holds elements of `element_size` bytes.
struct Canvas {
    void* images;
    const void* palette;
    int64_t element_size, image_stride, channel_stride, pixel_stride;
    int channels, height, width;

    int64_t pixels() const { return int64_t(height) * width; }

    template <class Level>
    void paint(int64_t image, int channel, int64_t first, int count, const Level* levels) const {
        if (element_size == 4) return paint_as<uint32_t>(image, channel, first, count, levels);
        if (element_size == 2) return paint_as<uint16_t>(image, channel, first, count, levels);
        if (element_size == 1) return paint_as<uint8_t>(image, channel, first, count, levels);
        paint_as<uint64_t>(image, channel, first, count, levels);
    }

private:
    template <class Element, class Level>
    void paint_as(int64_t image, int channel, int64_t first, int count, const Level* levels) const {
        const int64_t step = pixel_stride;
        const Element* colours = static_cast<const Element*>(palette) + channel * 256;
        Element* out = static_cast<Element*>(images) + image * image_stride + channel * channel_stride + first * step;
#pragma GCC unroll 4
        for (int i = 0; i < count; ++i) out[i * step] = colours[levels[i]];
    }
};

// One child of the direct encoding. See kernels/elites/breed.py.
struct Breeding {
    const int16_t* parent;  // null in the first generation, whose genes are uniform
    int16_t* genes;
    uint64_t seed;
    uint32_t child, generation, threshold;
    int64_t values;
};

}  // namespace spoof
