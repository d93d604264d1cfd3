#include "genome.h"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <cstring>

#include "../philox.h"

namespace spoof {

namespace {

constexpr float MAX_WEIGHT = 10;

class Dice {
public:
    explicit Dice(Lineage lineage) : lineage_(lineage) {}

    float uniform() { return float(word() >> 8) * 0x1p-24f; }
    bool chance(float probability) { return uniform() < probability; }
    int below(int count) { return int(uint64_t(word()) * count >> 32); }
    float weight() { return float((2.0 * uniform() - 1) * MAX_WEIGHT); }

    // Polynomial mutation with η = 15. Square roots round alike on every machine, unlike pow.
    float polynomial() {
        const float u = uniform(), root = std::sqrt(std::sqrt(std::sqrt(std::sqrt(2 * std::min(u, 1 - u)))));
        return u < 0.5f ? root - 1 : 1 - root;
    }

private:
    uint32_t word() {
        if (drawn_ % 4 == 0) words_ = philox(lineage_.seed, {drawn_ / 4, lineage_.child, lineage_.generation, CPPN_STREAM});
        return words_[drawn_++ % 4];
    }

    Lineage lineage_;
    Words words_{};
    uint32_t drawn_ = 0;
};

// The links into each node, as a linked list in the genome's order.
struct Incoming {
    int16_t first[MAX_NODES], next[MAX_LINKS];

    explicit Incoming(const Genome& genome) {
        std::fill_n(first, genome.nodes, -1);
        for (int link = genome.links - 1; link >= 0; --link)
            next[link] = first[genome.targets[link]], first[genome.targets[link]] = int16_t(link);
    }

    // Calls `done` on the node and on all that it depends on, each after its own sources.
    template <class Done>
    void walk(const Genome& genome, int node, std::bitset<MAX_NODES>& seen, Done done) const {
        if (seen[node]) return;
        seen[node] = true;
        for (int link = first[node]; link >= 0; link = next[link]) walk(genome, genome.sources[link], seen, done);
        done(node);
    }
};

void connect(const Genome& genome, int source, int target, float weight) {
    genome.sources[genome.links] = uint8_t(source), genome.targets[genome.links] = uint8_t(target);
    genome.weights[genome.links++] = weight;
}

void disconnect(const Genome& genome, int link) {
    const int last = --genome.links;
    genome.sources[link] = genome.sources[last], genome.targets[link] = genome.targets[last];
    genome.weights[link] = genome.weights[last];
}

// Uniform over the pairs that are new and make no cycle. Outputs feed nothing.
void add_link(const Genome& genome, Dice& dice) {
    const Incoming incoming(genome);
    for (int attempt = 0; attempt < 64 && genome.links < MAX_LINKS; ++attempt) {
        const int drawn = dice.below(genome.nodes - genome.outputs);
        const int source = drawn < CPPN_INPUTS ? drawn : drawn + genome.outputs;
        const int target = CPPN_INPUTS + dice.below(genome.nodes - CPPN_INPUTS);
        std::bitset<MAX_NODES> upstream;
        incoming.walk(genome, source, upstream, [](int) {});
        bool taken = upstream[target];
        for (int link = incoming.first[target]; link >= 0; link = incoming.next[link]) taken |= genome.sources[link] == source;
        if (!taken) return connect(genome, source, target, dice.weight());
    }
}

void split_link(const Genome& genome, Dice& dice) {
    if (!genome.links || genome.links == MAX_LINKS || genome.nodes == MAX_NODES) return;
    const int link = dice.below(genome.links), node = genome.nodes++;
    genome.activations[node] = uint8_t(dice.below(4));
    connect(genome, node, genome.targets[link], genome.weights[link]);
    genome.targets[link] = uint8_t(node);
}

void delete_node(const Genome& genome, Dice& dice) {
    const int fixed = CPPN_INPUTS + genome.outputs;
    if (genome.nodes == fixed) return;
    const int node = fixed + dice.below(genome.nodes - fixed), last = --genome.nodes;
    for (int link = genome.links - 1; link >= 0; --link)
        if (genome.sources[link] == node || genome.targets[link] == node) disconnect(genome, link);
    genome.activations[node] = genome.activations[last];
    for (uint8_t* ends : {genome.sources, genome.targets}) std::replace(ends, ends + genome.links, uint8_t(last), uint8_t(node));
}

// Equal genomes should be equal arrays.
void clear_rest(const Genome& genome) {
    std::fill(genome.activations + genome.nodes, genome.activations + MAX_NODES, 0);
    for (uint8_t* ends : {genome.sources, genome.targets}) std::fill(ends + genome.links, ends + MAX_LINKS, 0);
    std::fill(genome.weights + genome.links, genome.weights + MAX_LINKS, 0.0f);
}

}  // namespace

void found(const Genome& genome, Lineage lineage) {
    Dice dice(lineage);
    genome.nodes = CPPN_INPUTS + genome.outputs, genome.links = 0;
    std::fill_n(genome.activations, CPPN_INPUTS, 0);
    for (int output = CPPN_INPUTS; output < genome.nodes; ++output) {
        genome.activations[output] = uint8_t(dice.below(4));
        for (int input = 0; input < CPPN_INPUTS; ++input) connect(genome, input, output, dice.weight());
    }
    clear_rest(genome);
}

void mutate(const Genome& parent, const Genome& child, Lineage lineage) {
    Dice dice(lineage);
    child.nodes = parent.nodes, child.links = parent.links;
    std::copy_n(parent.activations, parent.nodes, child.activations);
    std::copy_n(parent.sources, parent.links, child.sources);
    std::copy_n(parent.targets, parent.links, child.targets);
    for (int link = 0; link < child.links; ++link) {
        const double moved = parent.weights[link] + (dice.chance(0.1f) ? 20.0 * dice.polynomial() : 0.0);
        child.weights[link] = std::clamp(float(moved), -MAX_WEIGHT, MAX_WEIGHT);
    }
    for (int node = CPPN_INPUTS; node < child.nodes; ++node)
        if (dice.chance(0.1f)) child.activations[node] = uint8_t(dice.below(4));
    if (dice.chance(0.5f)) add_link(child, dice);
    if (dice.chance(0.3f) && child.links) disconnect(child, dice.below(child.links));
    if (dice.chance(0.5f)) split_link(child, dice);
    if (dice.chance(0.2f)) delete_node(child, dice);
    clear_rest(child);
}

int translate(const Genome& genome, int32_t* program) {
    const Incoming incoming(genome);
    const int fixed = CPPN_INPUTS + genome.outputs;
    int order[MAX_NODES], live = 0, readers[MAX_NODES] = {};
    std::bitset<MAX_NODES> seen((1 << CPPN_INPUTS) - 1);
    for (int output = CPPN_INPUTS; output < fixed; ++output)
        incoming.walk(genome, output, seen, [&](int node) { order[live++] = node; });
    for (int link = 0; link < genome.links; ++link) readers[genome.sources[link]] += seen[genome.targets[link]];

    // A hidden node's slot is used again after its last reader, so that the values stay in the cache.
    int slots[MAX_NODES], free[MAX_NODES], free_count = 0, used = fixed;
    for (int node = 0; node < fixed; ++node) slots[node] = node;
    for (const int* node = order; node < order + live; ++node) {
        int32_t* header = program;
        program += 2;
        for (int link = incoming.first[*node]; link >= 0; link = incoming.next[link], program += 2) {
            const int source = genome.sources[link];
            program[0] = slots[source];
            std::memcpy(program + 1, genome.weights + link, sizeof(float));
            if (--readers[source] == 0 && source >= fixed) free[free_count++] = slots[source];
        }
        if (*node >= fixed) slots[*node] = free_count ? free[--free_count] : used++;
        header[0] = slots[*node] << 2 | genome.activations[*node];
        header[1] = int32_t(program - header) / 2 - 1;
    }
    program[0] = -1;
    return live;
}

}  // namespace spoof
