// A Llama's loss and gradient on one row of tokens.
// The compiler is given HIDDEN, INNER, LAYERS, HEADS, VOCABULARY and LENGTH.
// An activation has a row for each feature and a column for each token, so that norms and
// softmaxes work on a vector of tokens at a time.

#include "matrices.h"

#define HEAD (HIDDEN / HEADS)
#define SPANS (LENGTH / LANES)
#define WIDEST (2 * INNER > VOCABULARY ? 2 * INNER : VOCABULARY)
#define AT(activation, feature, span) VECTORS((activation) + (feature) * LENGTH)[span]

// In the order of the flat weights: sorted by name.
typedef float Square[HIDDEN * HIDDEN];
typedef struct {
    float attention_norm[HIDDEN], down[HIDDEN * INNER], gate_and_up[2 * INNER * HIDDEN];
    float mlp_norm[HIDDEN];
    Square key, out, query, value;
} Layer;
typedef struct {
    float head[VOCABULARY * HIDDEN], embedding[VOCABULARY * HIDDEN];
    Layer layers[LAYERS];
    float norm[HIDDEN];
} Weights;

// What the backward pass needs of the forward pass.
typedef float Hidden[HIDDEN * LENGTH];
typedef struct { Hidden unit, out; float scale[LENGTH]; } Normed;
typedef struct {
    Normed before_attention, before_mlp;
    Hidden query, key, value, attended;
    float attention[HEADS][LENGTH * LENGTH];  // A row for each key, a column for each query.
    float gate_and_up[2 * INNER * LENGTH], sigmoid[INNER * LENGTH], gated[INNER * LENGTH];
} Saved;

static Saved saved[LAYERS] ALIGNED;
static Normed before_head ALIGNED;
static ALIGNED Hidden stream, d_stream, d_normed, d_query, d_key, d_value;
static ALIGNED float wide[WIDEST * LENGTH], by_token[WIDEST * LENGTH], d_gated[INNER * LENGTH];
static ALIGNED float cosines[HEAD / 2 * LENGTH], sines[HEAD / 2 * LENGTH];

__attribute__((constructor)) static void tabulate_rotations(void) {
    FOR(pair, HEAD / 2) FOR(t, LENGTH) {
        double angle = t * pow(10000, -2.0 * pair / HEAD);
        cosines[pair * LENGTH + t] = cos(angle);
        sines[pair * LENGTH + t] = sin(angle);
    }
}

static void rotate(float *x, float direction) {
    FOR(h, HEADS) FOR(i, HEAD / 2 * SPANS) {
        Vector *first = &AT(x, h * HEAD, i), *second = first + HEAD / 2 * SPANS;
        Vector a = *first, b = *second, c = VECTORS(cosines)[i], s = VECTORS(sines)[i] * direction;
        *first = a * c - b * s;
        *second = b * c + a * s;
    }
}

static void normalise(const float *gain, Normed *n) {
    FOR(t, SPANS) {
        Vector squares = {0};
        FOR(f, HIDDEN) squares += AT(stream, f, t) * AT(stream, f, t);
        AT(n->scale, 0, t) = squares / HIDDEN + 1e-6f;
    }
    FOR(t, LENGTH) n->scale[t] = 1 / sqrtf(n->scale[t]);
    FOR(f, HIDDEN) FOR(t, SPANS) {
        AT(n->unit, f, t) = AT(stream, f, t) * AT(n->scale, 0, t);
        AT(n->out, f, t) = AT(n->unit, f, t) * gain[f];
    }
}

// From `d_normed` into `d_stream`.
static void normalise_backward(const float *gain, const Normed *n, float *d_gain) {
    Vector along[SPANS] = {0};
    FOR(f, HIDDEN) {
        d_gain[f] += dot(LENGTH, d_normed + f * LENGTH, n->unit + f * LENGTH);
        FOR(t, SPANS) along[t] += AT(d_normed, f, t) * AT(n->unit, f, t) * (gain[f] / HIDDEN);
    }
    FOR(f, HIDDEN) FOR(t, SPANS)
        AT(d_stream, f, t) +=
            (AT(d_normed, f, t) * gain[f] - AT(n->unit, f, t) * along[t]) * AT(n->scale, 0, t);
}

// Down the first `rows` of one span of tokens.
static void softmax(float *x, int rows, int t, float scale) {
    Vector top = AT(x, 0, t), sum = {0};
    FOR(r, rows) top = maximum(top, AT(x, r, t));
    FOR(r, rows) sum += AT(x, r, t) = exponential((AT(x, r, t) - top) * scale);
    Vector share = 1 / sum;
    FOR(r, rows) AT(x, r, t) *= share;
}

INLINE void linear(int outputs, int inputs, const float *w, const float *x, float *y, Mode mode) {
    product(outputs, inputs, LENGTH, w, x, y, mode);
}

// The layer's input must be in `by_token`, transposed.
INLINE void linear_backward(int outputs, int inputs, const float *w, const float *d_y, float *d_w,
                            float *d_x, Mode mode) {
    product(outputs, LENGTH, inputs, d_y, by_token, d_w, ADD);
    transposed_product(inputs, outputs, LENGTH, w, d_y, d_x, mode);
}

static void attend(const Layer *w, Saved *s) {
    Integers lane;
    FOR(i, LANES) lane[i] = i;
    normalise(w->attention_norm, &s->before_attention);
    linear(HIDDEN, HIDDEN, w->query, s->before_attention.out, s->query, SET);
    linear(HIDDEN, HIDDEN, w->key, s->before_attention.out, s->key, SET);
    linear(HIDDEN, HIDDEN, w->value, s->before_attention.out, s->value, SET);
    rotate(s->query, 1);
    rotate(s->key, 1);
    FOR(h, HEADS) {
        float *scores = s->attention[h];
        int at = h * HEAD * LENGTH;
        transposed_product(LENGTH, HEAD, LENGTH, s->key + at, s->query + at, scores, SET);
        FOR(t, SPANS) {
            // A true comparison is -1, so keys that come after their query get -1e9.
            FOR(key, LANES)
                AT(scores, t * LANES + key, t) += __builtin_convertvector(lane < key, Vector) * 1e9f;
            softmax(scores, (t + 1) * LANES, t, 1 / sqrtf(HEAD));
            for (int key = (t + 1) * LANES; key < LENGTH; key++) AT(scores, key, t) = (Vector){0};
        }
        product(HEAD, LENGTH, LENGTH, s->value + at, scores, s->attended + at, SET);
    }
    linear(HIDDEN, HIDDEN, w->out, s->attended, stream, ADD);
}

static void attend_backward(const Layer *w, const Saved *s, Layer *d) {
    float *d_attended = d_normed, *d_scores = wide;
    transpose(HIDDEN, LENGTH, s->attended, by_token);
    linear_backward(HIDDEN, HIDDEN, w->out, d_stream, d->out, d_attended, SET);
    FOR(h, HEADS) {
        int at = h * HEAD * LENGTH;
        transposed_product(LENGTH, HEAD, LENGTH, s->value + at, d_attended + at, d_scores, SET);
        FOR(t, SPANS) {
            Vector mean = {0};
            FOR(f, HEAD) mean += AT(d_attended + at, f, t) * AT(s->attended + at, f, t);
            FOR(key, LENGTH)
                AT(d_scores, key, t) =
                    (AT(d_scores, key, t) - mean) * AT(s->attention[h], key, t) * (1 / sqrtf(HEAD));
        }
        product(HEAD, LENGTH, LENGTH, s->key + at, d_scores, d_query + at, SET);
        transpose(LENGTH, LENGTH, d_scores, by_token);
        product(HEAD, LENGTH, LENGTH, s->query + at, by_token, d_key + at, SET);
        transpose(LENGTH, LENGTH, s->attention[h], by_token);
        product(HEAD, LENGTH, LENGTH, d_attended + at, by_token, d_value + at, SET);
    }
    rotate(d_query, -1);
    rotate(d_key, -1);
    transpose(HIDDEN, LENGTH, s->before_attention.out, by_token);
    linear_backward(HIDDEN, HIDDEN, w->query, d_query, d->query, d_normed, SET);
    linear_backward(HIDDEN, HIDDEN, w->key, d_key, d->key, d_normed, ADD);
    linear_backward(HIDDEN, HIDDEN, w->value, d_value, d->value, d_normed, ADD);
    normalise_backward(w->attention_norm, &s->before_attention, d->attention_norm);
}

static void mlp(const Layer *w, Saved *s) {
    normalise(w->mlp_norm, &s->before_mlp);
    linear(2 * INNER, HIDDEN, w->gate_and_up, s->before_mlp.out, s->gate_and_up, SET);
    FOR(i, INNER * SPANS) {
        Vector gate = AT(s->gate_and_up, 0, i), up = AT(s->gate_and_up, INNER, i);
        AT(s->sigmoid, 0, i) = 1 / (1 + exponential(-maximum(gate, (Vector){0} - 40)));
        AT(s->gated, 0, i) = gate * AT(s->sigmoid, 0, i) * up;
    }
    linear(HIDDEN, INNER, w->down, s->gated, stream, ADD);
}

static void mlp_backward(const Layer *w, const Saved *s, Layer *d) {
    transpose(INNER, LENGTH, s->gated, by_token);
    linear_backward(HIDDEN, INNER, w->down, d_stream, d->down, d_gated, SET);
    FOR(i, INNER * SPANS) {
        Vector gate = AT(s->gate_and_up, 0, i), up = AT(s->gate_and_up, INNER, i);
        Vector sigmoid = AT(s->sigmoid, 0, i), shared = AT(d_gated, 0, i) * sigmoid;
        AT(wide, 0, i) = shared * up * (1 + gate * (1 - sigmoid));
        AT(wide, INNER, i) = shared * gate;
    }
    transpose(HIDDEN, LENGTH, s->before_mlp.out, by_token);
    linear_backward(2 * INNER, HIDDEN, w->gate_and_up, wide, d->gate_and_up, d_normed, SET);
    normalise_backward(w->mlp_norm, &s->before_mlp, d->mlp_norm);
}

// Leaves the probabilities of each next token in `wide`.
static void forward(const Weights *w, const int64_t *row) {
    FOR(t, LENGTH) memcpy(by_token + t * HIDDEN, w->embedding + row[t] * HIDDEN, 4 * HIDDEN);
    transpose(LENGTH, HIDDEN, by_token, stream);
    FOR(l, LAYERS) {
        attend(&w->layers[l], &saved[l]);
        mlp(&w->layers[l], &saved[l]);
    }
    normalise(w->norm, &before_head);
    linear(VOCABULARY, HIDDEN, w->head, before_head.out, wide, SET);
    FOR(t, SPANS) softmax(wide, VOCABULARY, t, 1);
}

// Adds to `d` the gradient of the row's summed cross-entropy.
static void backward(const Weights *w, const int64_t *row, Weights *d) {
    FOR(t, LENGTH) wide[row[t + 1] * LENGTH + t] -= 1;
    transpose(HIDDEN, LENGTH, before_head.out, by_token);
    linear_backward(VOCABULARY, HIDDEN, w->head, wide, d->head, d_normed, SET);
    memset(d_stream, 0, sizeof d_stream);
    normalise_backward(w->norm, &before_head, d->norm);
    for (int l = LAYERS - 1; l >= 0; l--) {
        mlp_backward(&w->layers[l], &saved[l], &d->layers[l]);
        attend_backward(&w->layers[l], &saved[l], &d->layers[l]);
    }
    transpose(HIDDEN, LENGTH, d_stream, by_token);
    FOR(t, LENGTH) FOR(f, HIDDEN) d->embedding[row[t] * HIDDEN + f] += by_token[t * HIDDEN + f];
}
