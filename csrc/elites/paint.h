// The SIMD kernels that make MAP-Elites' images. Each does one part of one image, and writes the model's input.

// Plain loops over short arrays, which the compiler turns into vectors.
void breed(const Breeding& job, const Canvas* canvas, int64_t image, int64_t first, int64_t end) {
    constexpr int RUN = 256, TOP_GENE = 255 << 7;
    const int64_t quarter = (job.values + 3) / 4;
    const uint32_t threshold = job.threshold;
    const float inverse = 2.0f / float(threshold);
    uint32_t words[4][RUN];
    int32_t levels[RUN];
    for (; first < end; first += RUN) {
        for (int i = 0; i < RUN; ++i) {
            const Words bits = philox(job.seed, {uint32_t(first + i), job.child, job.generation, DIRECT_STREAM});
            words[0][i] = bits[0], words[1][i] = bits[1], words[2][i] = bits[2], words[3][i] = bits[3];
        }
        for (int word = 0; word < 4; ++word) {
            const int64_t start = word * quarter + first;
            const int count = int(std::min<int64_t>({RUN, end - first, job.values - start}));
            if (count <= 0) break;
            int16_t* __restrict genes = job.genes + start;
            const int16_t* __restrict parent = job.parent ? job.parent + start : nullptr;
            if (!parent)
                for (int i = 0; i < count; ++i) genes[i] = int16_t((words[word][i] >> 16) * (TOP_GENE + 1) >> 16);
            else
                for (int i = 0; i < count; ++i) {
                    const uint32_t draw = words[word][i], mirrored = threshold - 1 - draw;
                    const int32_t nearer = int32_t((draw < mirrored ? draw : mirrored) & 0x7FFFFFFF);
                    const float edge = (float(nearer) + 0.5f) * inverse, capped = edge < 1.0f ? edge : 1.0f;
                    const float sixteenth = __builtin_sqrtf(__builtin_sqrtf(__builtin_sqrtf(__builtin_sqrtf(capped))));
                    const int32_t step = (TOP_GENE - int32_t(sixteenth * TOP_GENE)) & -int32_t(draw < threshold);
                    const int32_t moved = parent[i] + (draw < mirrored ? -step : step);
                    genes[i] = int16_t(moved < 0 ? 0 : moved > TOP_GENE ? TOP_GENE : moved);
                }
            if (!canvas) continue;
            for (int i = 0; i < count; ++i) levels[i] = ((genes[i] + 64) >> 7) & 255;
            for (int done = 0, part; done < count; done += part) {  // a run may cross into the next channel
                const int64_t pixel = (start + done) % canvas->pixels();
                part = int(std::min<int64_t>(count - done, canvas->pixels() - pixel));
                canvas->paint(image, int((start + done) / canvas->pixels()), pixel, part, levels + done);
            }
        }
    }
}

void render(const int* program, const Canvas& canvas, int64_t image, int64_t first, int64_t end) {
    constexpr int VECTORS = 8, RUN = VECTORS * LANES;  // enough independent work to hide each step's latency
    Vec slots[CPPN_SLOTS][VECTORS];
    float columns[RUN], rows[RUN];
    int32_t levels[RUN];
    for (; first < end; first += RUN) {
        for (int done = 0, part; done < RUN; done += part) {
            const int row = int((first + done) / canvas.width), column = int((first + done) % canvas.width);
            part = std::min(RUN - done, canvas.width - column);
            for (int i = 0; i < part; ++i) columns[done + i] = float(column + i), rows[done + i] = float(row);
        }
        for (int i = 0; i < VECTORS; ++i)
            set_inputs(slots, i, load(columns + i * LANES), load(rows + i * LANES), canvas.width, canvas.height);
        run_cppn(program, slots);
        for (int channel = 0; channel < canvas.channels; ++channel) {
            for (int i = 0; i < VECTORS; ++i) {
                const Ints level = pixel_level(slots, i, channel, canvas.channels);
                std::memcpy(levels + i * LANES, &level, sizeof level);
            }
            canvas.paint(image, channel, first, int(std::min<int64_t>(RUN, end - first)), levels);
        }
    }
}
