// The CPU kernels of one SPOOF step. Each is described beside its reference in kernels/.
#pragma once

#include <cstdint>

namespace spoof {

// N images of any layout and element type; strides are in bytes.
struct Images {
    char* data;
    int64_t shape[4], strides[4], element_size;

    int64_t values() const { return shape[1] * shape[2] * shape[3]; }
    char* at(int64_t image, int64_t index) const {
        const int64_t line = index / shape[3];
        return data + image * strides[0] + line / shape[2] * strides[1] + line % shape[2] * strides[2] +
               index % shape[3] * strides[3];
    }
};

struct Streams {
    int64_t rows;
    const int64_t *targets, *repeats, *step, *end;
};

// Proposal d of row r is at d * rows + r.
struct Scored {
    int64_t depth;
    const int64_t* index;
    const float* value;
    const double *score, *odds;
    const bool* top;
};

struct Climbs {
    int64_t rows, values, first, slice;
    float* images;
    int64_t *step, *end;
    double* best;
    float *odds, *trace_odds;
    int8_t* trace_mark;
};

struct Kept {
    int64_t *depth, *index;
    float* value;
};

void draw(const Streams& streams, uint64_t seed, int64_t values, int64_t levels, int64_t depth,
          int64_t* index, float* value);
void swap_values(const Images& images, int64_t count, const int64_t* index, const char* value, char* old);
void select(const Images& images, const int64_t* index, const char* old, const double* score, double* best,
            bool* accepted);
template <class Logit>
void log_odds(const Logit* logits, int64_t count, int64_t classes, const int64_t* targets, int64_t rows,
              double* odds, bool* top);
void advance(const Climbs& climbs, const Scored& scored, double stop_odds, const Kept& kept);

}  // namespace spoof
