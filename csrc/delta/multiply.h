// A convolution of a Δ that has few zeros, as after GELU or a norm. Several positions share each load of the weights.

constexpr int SHARING_POSITIONS = 6;
constexpr int DENSE_VECTORS = dense_vectors(LANES);

template <int VECTORS>
void add_products(const float* weights, int rows, const float* const* inputs, float* const* outputs) {
    Vec sums[SHARING_POSITIONS][VECTORS];
    for (int p = 0; p < SHARING_POSITIONS; ++p)
        for (int v = 0; v < VECTORS; ++v) sums[p][v] = load(outputs[p] + v * LANES);
#pragma GCC unroll 4
    for (int row = 0; row < rows; ++row, weights += VECTORS * LANES) {
        Vec loaded[VECTORS];
        for (int v = 0; v < VECTORS; ++v) loaded[v] = load(weights + v * LANES);
        for (int p = 0; p < SHARING_POSITIONS; ++p)
            for (int v = 0; v < VECTORS; ++v) sums[p][v] += inputs[p][row] * loaded[v];
    }
    for (int p = 0; p < SHARING_POSITIONS; ++p)
        for (int v = 0; v < VECTORS; ++v) store(outputs[p] + v * LANES, sums[p][v]);
}

template <int VECTORS = DENSE_VECTORS>
constexpr auto products_for(int vectors) {
    if constexpr (VECTORS > 1)
        if (vectors < VECTORS) return products_for<VECTORS - 1>(vectors);
    return &add_products<VECTORS>;
}

void multiply(const Stage& stage, Task task, Scratch& scratch) {
    const Stage& source = *stage.sources[0];
    const int width = stage.width_of(task.block), panels = BLOCK / (DENSE_VECTORS * LANES);
    const Panel *first = stage.exact.panels.data() + task.block * panels, *end = stage.exact.panels.data() + stage.exact.panels.size();
    float spare[DENSE_VECTORS * LANES] = {};  // takes the sums of the places that a last, short group leaves over
    for (int tap = 0; tap < stage.kernel[0] * stage.kernel[1]; ++tap) {
        const int pairs = pair_up(stage, task.count, tap / stage.kernel[1], tap % stage.kernel[1], scratch);
        for (int block = 0; pairs && block < source.blocks(); ++block) {
            const int rows = std::min(BLOCK, source.channels - block * BLOCK), stride = source.width_of(block);
            const float* values = source.dense + source.offset(block, 0);
            for (const Panel* panel = first; panel < end && panel < first + panels; ++panel) {
                const auto add = products_for(panel->columns / LANES);
                const float* weights = stage.exact.weights.data() + panel->offset + (size_t(tap) * panel->rows + block * BLOCK) * panel->columns;
                for (int pair = 0; pair < pairs; pair += SHARING_POSITIONS) {
                    const float* inputs[SHARING_POSITIONS];
                    float* outputs[SHARING_POSITIONS];
                    for (int p = 0; p < SHARING_POSITIONS; ++p) {
                        const auto [output, input] = scratch.pairs[std::min(pair + p, pairs - 1)];
                        inputs[p] = values + size_t(input) * stride;
                        outputs[p] = pair + p < pairs ? scratch.tile + output * width + panel->column % BLOCK : spare;
                    }
                    add(weights, rows, inputs, outputs);
                }
            }
        }
    }
}
