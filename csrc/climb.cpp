#include "climb.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

#include "philox.h"

namespace spoof {

namespace {

void check_indices(const Images& images, const int64_t* index, int64_t count) {
    if (std::any_of(index, index + count, [&](int64_t at) { return at >= images.values(); }))
        throw std::out_of_range("an index lies outside the image");
}

}  // namespace

void draw(const Streams& streams, uint64_t seed, int64_t values, int64_t levels, int64_t depth,
          int64_t* index, float* value) {
    for (int64_t ahead = 0; ahead < depth; ++ahead)
        for (int64_t row = 0; row < streams.rows; ++row) {
            const int64_t step = streams.step[row] + ahead, slot = ahead * streams.rows + row;
            const Words bits = philox(
                seed, {uint32_t(step), uint32_t(streams.targets[row]), uint32_t(streams.repeats[row]), 0});
            const int64_t wide = int64_t(bits[0] >> 1) << 32 | bits[1];
            index[slot] = step < streams.end[row] ? wide % values : -1;
            value[slot] = levels ? float(double(bits[2] * levels >> 32) / double(levels - 1))
                                 : float(bits[2] >> 8) * 0x1p-24f;
        }
}

void swap_values(const Images& images, int64_t count, const int64_t* index, const char* value, char* old) {
    check_indices(images, index, count);
    const int64_t size = images.element_size;
    for (int64_t image = 0; image < images.shape[0]; ++image) {
        const int64_t change = image % count;
        if (index[change] < 0) {
            std::memset(old + image * size, 0, size);
            continue;
        }
        char* place = images.at(image, index[change]);
        std::memcpy(old + image * size, place, size);
        std::memcpy(place, value + change * size, size);
    }
}

void select(const Images& images, const int64_t* index, const char* old, const double* score, double* best,
            bool* accepted) {
    check_indices(images, index, images.shape[0]);
    const int64_t size = images.element_size;
    for (int64_t image = 0; image < images.shape[0]; ++image) {
        accepted[image] = false;
        if (index[image] < 0) continue;
        char* place = images.at(image, index[image]);
        accepted[image] = score[image] > best[image] && std::memcmp(place, old + image * size, size) != 0;
        if (accepted[image])
            best[image] = score[image];
        else
            std::memcpy(place, old + image * size, size);
    }
}

template <class Logit>
void log_odds(const Logit* logits, int64_t count, int64_t classes, const int64_t* targets, int64_t rows,
              double* odds, bool* top) {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    for (int64_t slot = 0; slot < count; ++slot) {
        const Logit* z = logits + slot * classes;
        const int64_t target = targets[slot % rows];
        if (target < 0 || target >= classes) throw std::out_of_range("a target is not one of the classes");
        double before = -infinity, after = -infinity;
        for (int64_t k = 0; k < target; ++k) before = std::max<double>(before, z[k]);
        for (int64_t k = target + 1; k < classes; ++k) after = std::max<double>(after, z[k]);
        const double rival = std::max(before, after), shift = std::isinf(rival) ? 0 : rival;
        double sum = 0;
        for (int64_t k = 0; k < classes; ++k)
            if (k != target) sum += std::exp(z[k] - shift);
        odds[slot] = z[target] - shift - std::log(sum);
        top[slot] = z[target] > before && z[target] >= after && !std::isnan(odds[slot]);
    }
}

template void log_odds(const float*, int64_t, int64_t, const int64_t*, int64_t, double*, bool*);
template void log_odds(const double*, int64_t, int64_t, const int64_t*, int64_t, double*, bool*);

void advance(const Climbs& climbs, const Scored& scored, double stop_odds, const Kept& kept) {
    for (int64_t row = 0; row < climbs.rows; ++row) {
        float* image = climbs.images + row * climbs.values;
        kept.depth[row] = kept.index[row] = -1;
        kept.value[row] = 0;
        for (int64_t ahead = 0; ahead < scored.depth; ++ahead) {
            const int64_t slot = ahead * climbs.rows + row, index = scored.index[slot];
            if (index < 0) break;
            const int64_t moment = climbs.step[row]++ - climbs.first;
            if (index >= climbs.values || moment < 0 || moment >= climbs.slice)
                throw std::out_of_range("a proposal lies outside the image or the slice");
            if (!(scored.score[slot] > climbs.best[row]) || scored.value[slot] == image[index]) continue;
            kept.depth[row] = ahead;
            kept.index[row] = index;
            kept.value[row] = image[index] = scored.value[slot];
            climbs.best[row] = scored.score[slot];
            climbs.odds[row] = climbs.trace_odds[row * climbs.slice + moment] = float(scored.odds[slot]);
            climbs.trace_mark[row * climbs.slice + moment] = 1 + scored.top[slot];
            if (scored.odds[slot] >= stop_odds) climbs.end[row] = climbs.step[row];
            break;
        }
    }
}

}  // namespace spoof
