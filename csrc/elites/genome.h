// CPPN genomes: their mutation, and their translation into programs for shared/cppn_pixel.h.
#pragma once

#include <cstdint>

namespace spoof {

constexpr int MAX_NODES = 256, MAX_LINKS = 1024, CPPN_INPUTS = 4;
constexpr int PROGRAM_LENGTH = 2 * (MAX_NODES + MAX_LINKS) + 2;

// A view of one row of the flat arrays. Nodes are the inputs, then the outputs, then the hidden ones.
struct Genome {
    int outputs;
    int32_t &nodes, &links;
    uint8_t *activations, *sources, *targets;
    float* weights;
};

struct Lineage {
    uint64_t seed;
    uint32_t child, generation;
};

void found(const Genome& genome, Lineage lineage);
void mutate(const Genome& parent, const Genome& child, Lineage lineage);
// Returns the number of nodes that can reach an output: only those are in the program.
int translate(const Genome& genome, int32_t* program);

}  // namespace spoof
