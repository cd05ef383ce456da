// Small row-major float32 matrices, in the compiler's portable vectors.
// Sizes are multiples of 16 (rows of a product: of 8), and constants once these are inlined.

#include <math.h>
#include <stdint.h>
#include <string.h>

// gcc splits a vector that is wider than the CPU's into single floats.
#ifdef __AVX512F__
#define LANES 16
#define HALVINGS 4
#define TILE_VECTORS 4
#define LOWER 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define UPPER 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#else
#define LANES 8
#define HALVINGS 3
#define TILE_VECTORS 2
#define LOWER 0, 8, 1, 9, 2, 10, 3, 11
#define UPPER 4, 12, 5, 13, 6, 14, 7, 15
#endif
#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define FOR(i, count) for (int i = 0; i < (count); i++)
#define UNROLLED(i, count) _Pragma("GCC unroll 16") FOR(i, count)

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
#define VECTORS(floats) ((Vector *)(floats))

typedef enum { SET, ADD } Mode;

INLINE Vector maximum(Vector a, Vector b) {
    Integers first = a > b;
    return (Vector)((first & (Integers)a) | (~first & (Integers)b));
}

// e^x as 2^n e^r, with a polynomial for the small rest r. For x up to 88.
INLINE Vector exponential(Vector x) {
    x = maximum(x, (Vector){0} - 40);
    Integers biased = __builtin_convertvector(x * 1.44269504f + 127.5f, Integers);
    Vector r = x - __builtin_convertvector(biased - 127, Vector) * 0.69314718f;
    Vector rest = 1 + r * (1 + r * (.49999f + r * (.166665f + r * (.041917f + r * .008369f))));
    return rest * (Vector)(biased << 23);
}

// A tile of a product, small enough that its sums stay in registers.
INLINE void tile(int rows, int vectors, int inner, const float *a, int a_down, int a_across,
                 const float *b, float *out, int width, Mode mode) {
    Vector sums[8][4];
    UNROLLED(m, rows) UNROLLED(n, vectors)
        sums[m][n] = mode == ADD ? VECTORS(out + m * width)[n] : (Vector){0};
    _Pragma("GCC unroll 2") FOR(k, inner) UNROLLED(m, rows) UNROLLED(n, vectors)
        sums[m][n] += a[m * a_down + k * a_across] * VECTORS(b + k * width)[n];
    UNROLLED(m, rows) UNROLLED(n, vectors) VECTORS(out + m * width)[n] = sums[m][n];
}

// The first `columns` of a product whose right factor and result have rows of `width`.
INLINE void strided_product(int rows, int inner, int columns, const float *a, int a_down,
                            int a_across, const float *b, float *out, int width, Mode mode) {
    int n = 0;
    UNROLLED(narrower, TILE_VECTORS / 2 + 1) {
        int vectors = TILE_VECTORS >> narrower, height = narrower ? 8 : 4;
        for (; n + vectors * LANES <= columns; n += vectors * LANES)
            for (int m = 0; m < rows; m += height)
                tile(height, vectors, inner, a + m * a_down, a_down, a_across, b + n,
                     out + m * width + n, width, mode);
    }
}

// a @ b
INLINE void product(int rows, int inner, int columns, const float *a, const float *b, float *out,
                    Mode mode) {
    strided_product(rows, inner, columns, a, inner, 1, b, out, columns, mode);
}

// a.T @ b
INLINE void transposed_product(int rows, int inner, int columns, const float *a, const float *b,
                               float *out, Mode mode) {
    strided_product(rows, inner, columns, a, 1, rows, b, out, columns, mode);
}

// Interleaving a block's upper and lower half, once for each halving of LANES, transposes it.
static void transpose_block(const float *in, int in_width, float *out, int out_width) {
    Vector rows[LANES], mixed[LANES];
    UNROLLED(i, LANES) rows[i] = *VECTORS(in + i * in_width);
    UNROLLED(pass, HALVINGS) {
        UNROLLED(i, LANES / 2) {
            mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], LOWER);
            mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], UPPER);
        }
        UNROLLED(i, LANES) rows[i] = mixed[i];
    }
    UNROLLED(i, LANES) *VECTORS(out + i * out_width) = rows[i];
}

INLINE void transpose(int rows, int columns, const float *in, float *out) {
    for (int m = 0; m < rows; m += LANES)
        for (int n = 0; n < columns; n += LANES)
            transpose_block(in + m * columns + n, columns, out + n * rows + m, rows);
}

// a @ b where that is known to be symmetric: most of what lies above the diagonal is mirrored.
INLINE void symmetric_product(int size, int inner, const float *a, const float *b, float *out) {
    const int band = 2 * LANES;
    UNROLLED(i, size / band) {
        int top = i * band;
        strided_product(band, inner, top + band, a + top * inner, inner, 1, b, out + top * size,
                        size, SET);
        for (int m = top; m < top + band; m += LANES)
            for (int n = 0; n < top; n += LANES)
                transpose_block(out + m * size + n, size, out + n * size + m, size);
    }
}

INLINE float dot(int count, const float *a, const float *b) {
    float sum = 0;
    FOR(i, count) sum += a[i] * b[i];
    return sum;
}
