// Lays out a stage's weights as its kernel reads them. A convolution's are given as conv2d takes them.
#pragma once

#include "../team.h"
#include "stage.h"

namespace spoof {

void fill_padded(Arena<float>& arena, const Stage& stage, const float* values);
void pack_depthwise(Stage& stage, const float* weights);
void pack_average(Stage& stage, int axis, const float* matrix);
void pack_convolution(Stage& stage, const float* weights, int lanes, Team& team);
void pack_rough(Stage& stage, const float* weights, int lanes, Team& team);

}  // namespace spoof
