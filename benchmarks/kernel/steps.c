// Inner steps as protocol/training/optimizers.py takes them: Muon on the hidden matrices, and
// AdamW on all else.

#include "llama.h"

typedef struct {
    float rate, weight_decay, beta1, beta2, epsilon, muon_momentum, momentum_share, clip_norm;
} Settings;

// What every parameter's update shares within a step.
typedef struct {
    Settings settings;
    float gradient_scale, mean_correction, square_correction;
} Step;

static Weights gradient ALIGNED;
static ALIGNED float direction[HIDDEN * INNER], flipped[HIDDEN * INNER], update[HIDDEN * INNER];
static ALIGNED Square gram, factor, spare, factors[2];

static void adamw(Step step, int count, float weight_decay, float *restrict w,
                  const float *restrict g, float *restrict mean, float *restrict square) {
    Settings s = step.settings;
    FOR(i, count) {
        float scaled = g[i] * step.gradient_scale;
        mean[i] += (1 - s.beta1) * (scaled - mean[i]);
        square[i] += (1 - s.beta2) * (scaled * scaled - square[i]);
        float spread = sqrtf(square[i] * step.square_correction) + s.epsilon;
        w[i] -= s.rate * (weight_decay * w[i] + step.mean_correction * mean[i] / spread);
    }
}

static __attribute__((noinline)) void times(const float *a, const float *b, float *out) {
    product(HIDDEN, HIDDEN, HIDDEN, a, b, out, SET);
}

static __attribute__((noinline)) void times_symmetric(const float *a, const float *b, float *out) {
    symmetric_product(HIDDEN, HIDDEN, a, b, out);
}

// The matrix by which one Newton-Schulz iteration multiplies, given `gram`.
static void next_factor(float *out) {
    times_symmetric(gram, gram, out);
    FOR(i, HIDDEN * HIDDEN) out[i] = 2.0315f * out[i] - 4.775f * gram[i];
    FOR(i, HIDDEN) out[i * HIDDEN + i] += 3.4445f;
}

// From `direction` to `update`.
static void orthogonalise_square(void) {
    FOR(i, 5) {
        float *x = i % 2 ? update : direction, *next = i % 2 ? direction : update;
        transpose(HIDDEN, HIDDEN, x, flipped);
        times_symmetric(x, flipped, gram);
        next_factor(factor);
        times(factor, x, next);
    }
}

// The same for the MLP's matrices, iterating on the Gram matrix of the short side.
static void orthogonalise_oblong(int rows, int columns) {
    int is_wide = rows < columns;
    transpose(rows, columns, direction, flipped);
    symmetric_product(HIDDEN, INNER, is_wide ? direction : flipped, is_wide ? flipped : direction,
                      gram);
    next_factor(factors[0]);
    FOR(i, 4) {
        float *last = i ? factor : factors[0];
        times(last, gram, spare);
        times_symmetric(spare, last, gram);
        next_factor(factor);
        times(factor, factors[i % 2], factors[1 - i % 2]);
    }
    if (is_wide) {
        product(HIDDEN, HIDDEN, INNER, factors[0], direction, update, SET);
    } else {
        transpose(HIDDEN, HIDDEN, factors[0], spare);
        product(INNER, HIDDEN, HIDDEN, direction, spare, update, SET);
    }
}

static void muon(Step step, int rows, int columns, float *restrict w, const float *restrict g,
                 float *restrict momentum) {
    Settings s = step.settings;
    int count = rows * columns;
    FOR(i, count) {
        float scaled = g[i] * step.gradient_scale;
        momentum[i] += (1 - s.muon_momentum) * (scaled - momentum[i]);
        direction[i] = scaled + s.momentum_share * (momentum[i] - scaled);
    }
    float shrink = 1 / fmaxf(sqrtf(dot(count, direction, direction)), 1e-12f);
    FOR(i, count) direction[i] *= shrink;
    if (rows == columns) orthogonalise_square();
    else orthogonalise_oblong(rows, columns);
    float length = 0.2f * sqrtf(rows > columns ? rows : columns);
    FOR(i, count) w[i] -= s.rate * (s.weight_decay * w[i] + length * update[i]);
}

static void optimise(Step step, Weights *w, Weights *mean, Weights *square) {
#define ADAMW(name, decay) \
    adamw(step, sizeof w->name / 4, decay, w->name, gradient.name, mean->name, square->name)
#define MUON(name, rows, columns) muon(step, rows, columns, w->name, gradient.name, mean->name)
    ADAMW(head, step.settings.weight_decay);
    ADAMW(embedding, step.settings.weight_decay);
    ADAMW(norm, 0);
    FOR(l, LAYERS) {
        ADAMW(layers[l].attention_norm, 0);
        ADAMW(layers[l].mlp_norm, 0);
        MUON(layers[l].query, HIDDEN, HIDDEN);
        MUON(layers[l].key, HIDDEN, HIDDEN);
        MUON(layers[l].value, HIDDEN, HIDDEN);
        MUON(layers[l].out, HIDDEN, HIDDEN);
        MUON(layers[l].gate_and_up, INNER, HIDDEN);
        MUON(layers[l].gate_and_up + INNER * HIDDEN, INNER, HIDDEN);
        MUON(layers[l].down, HIDDEN, INNER);
    }
}

// One step on a page of `rows` rows, each of LENGTH + 1 tokens. `number` counts steps from 1.
void take_step(Weights *w, Weights *mean, Weights *square, const int64_t *page, int rows,
               int number, const Settings *s) {
    memset(&gradient, 0, sizeof gradient);
    FOR(r, rows) {
        forward(w, page + r * (LENGTH + 1));
        backward(w, page + r * (LENGTH + 1), &gradient);
    }
    const float *flat = (const float *)&gradient;
    float tokens = rows * LENGTH, norm = sqrtf(dot(sizeof gradient / 4, flat, flat)) / tokens;
    Step step = {
        .settings = *s,
        .gradient_scale = 1 / (tokens * fmaxf(norm / s->clip_norm, 1)),
        .mean_correction = 1 / (1 - pow(s->beta1, number)),
        .square_correction = 1 / (1 - pow(s->beta2, number)),
    };
    optimise(step, w, mean, square);
}
