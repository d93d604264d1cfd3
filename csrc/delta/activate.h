// The activations of kernels/delta/activation.py, and their differences.

inline Vec sigmoid(Vec x) { return 1 / (1 + exponential(-x)); }

// Abramowitz and Stegun 7.1.26, good to 1.5e-7.
inline Vec normal_distribution(Vec x) {
    const Vec z = abs(x) * 0.70710678f, t = 1 / (1 + 0.3275911f * z);
    const Vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const Vec tail = 0.5f * series * exponential(-z * z);
    return x > 0 ? 1 - tail : tail;
}

inline Vec activate(const Stage& stage, Vec x) {
    switch (stage.activation) {
        case Activation::none: return x;
        case Activation::relu: return max(Vec{}, x);
        case Activation::clamp: return clamp(x, stage.a, stage.b);
        case Activation::leaky_relu: return x > 0 ? x : stage.a * x;
        case Activation::elu: return x > 0 ? x : stage.a * (exponential(x) - 1);
        case Activation::sigmoid: return sigmoid(x);
        case Activation::tanh: return 2 * sigmoid(2 * x) - 1;
        case Activation::hardsigmoid: return clamp(x + 3, 0, 6) * (1.f / 6);
        case Activation::hardswish: return x * clamp(x + 3, 0, 6) * (1.f / 6);
        case Activation::silu: return x * sigmoid(x);
        case Activation::mish: {
            const Vec grown = exponential(min(x, splat(20))), product = grown * (grown + 2);
            return x * product / (product + 2);
        }
        case Activation::gelu: return x * normal_distribution(x);
        case Activation::gelu_tanh: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    }
    return x;
}

inline Vec relu_difference(Vec base, Vec delta) { return base > 0 ? max(-base, delta) : max(Vec{}, base + delta); }

inline Vec difference(const Stage& stage, Vec base, Vec delta) {
    return delta == 0 ? Vec{} : activate(stage, base + delta) - activate(stage, base);
}
