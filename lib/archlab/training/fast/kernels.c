// The fast path's fp32 kernels for a CPU, which compiled.py builds and calls.
// Widths and lengths are multiples of 8. No sum is split among threads, so their number changes no result.

#include <math.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 4")
#define IN_PARALLEL _Pragma("omp parallel for num_threads(threads)")
#define AT(p) (*(vec *)(p))

typedef int64_t num;
typedef float vec __attribute__((vector_size(32), aligned(4)));
typedef int32_t bits __attribute__((vector_size(32)));

static const vec ZERO;

INLINE float total(vec x) { return ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7])); }

INLINE vec where(bits which, vec a, vec b) { return (vec)((which & (bits)a) | (~which & (bits)b)); }

// Softmax

// e^x for x <= 0, as 2^n times a series in the rest. Below e^-60 it is 0, since tiny floats are slow.
INLINE vec exponential(vec x) {
    vec shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;  // adding 1.5 * 2^23 rounds
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f, rr = r * r;
    vec series = (1 + r) + rr * ((0.5f + r * (1.f / 6)) + rr * (1.f / 24 + r * (1.f / 120) + rr * (1.f / 720)));
    return where(x < -60, ZERO, series * (vec)(((bits)shifted + 127) << 23));
}

// Of four rows of length n, in place. They are taken together so that none waits for its own last result.
INLINE void softmax_of_four(float *x, num down, num n) {
    vec most[4], sum[4];
    float top[4], share[4];
    UNROLLED for (int i = 0; i < 4; i++) most[i] = AT(x + i * down), sum[i] = ZERO;
    for (num j = 8; j < n; j += 8)
        UNROLLED for (int i = 0; i < 4; i++) {
            vec next = AT(x + i * down + j);
            most[i] = where(next > most[i], next, most[i]);
        }
    UNROLLED for (int i = 0; i < 4; i++) {
        top[i] = most[i][0];
        _Pragma("GCC unroll 8") for (int j = 1; j < 8; j++) top[i] = most[i][j] > top[i] ? most[i][j] : top[i];
    }
    for (num j = 0; j < n; j += 8)
        UNROLLED for (int i = 0; i < 4; i++) sum[i] += AT(x + i * down + j) = exponential(AT(x + i * down + j) - top[i]);
    UNROLLED for (int i = 0; i < 4; i++) share[i] = 1 / total(sum[i]);
    for (num j = 0; j < n; j += 8)
        UNROLLED for (int i = 0; i < 4; i++) AT(x + i * down + j) *= share[i];
}

// Of each row of x [m, n], in place.
void softmax(num threads, num m, num n, float *x) {
    IN_PARALLEL for (num i = 0; i < m; i += 4) softmax_of_four(x + i * n, n, n);
}

// Attention

typedef struct {
    float *at;
    num down, across;
} matrix;

// [B, H, T, Dh], by its first three strides.
typedef struct {
    float *at;
    num batch, head, down;
} heads;

INLINE matrix one_of(heads x, num b, num h) { return (matrix){x.at + b * x.batch + h * x.head, x.down, 1}; }

INLINE matrix from(matrix x, num i, num j) { return (matrix){x.at + i * x.down + j * x.across, x.down, x.across}; }

INLINE matrix flipped(matrix x) { return (matrix){x.at, x.across, x.down}; }

// c = a b, for 4 rows and 8 * `wide` columns, which are all held in registers. Only a may be flipped.
INLINE void tile(int wide, num depth, matrix a, matrix b, matrix c) {
    vec sum[4][3];
    UNROLLED for (int i = 0; i < 4; i++)
        UNROLLED for (int j = 0; j < wide; j++) sum[i][j] = ZERO;
    for (num k = 0; k < depth; k++, a.at += a.across, b.at += b.down)
        UNROLLED for (int i = 0; i < 4; i++)
            UNROLLED for (int j = 0; j < wide; j++) sum[i][j] += a.at[i * a.down] * AT(b.at + 8 * j);
    UNROLLED for (int i = 0; i < 4; i++)
        UNROLLED for (int j = 0; j < wide; j++) AT(c.at + i * c.down + 8 * j) = sum[i][j];
}

// c [4, width] = a [4, depth] b [depth, width].
INLINE void product(num width, num depth, matrix a, matrix b, matrix c) {
    for (num j = 0; j < width; j += 24) {
        if (width - j >= 24) tile(3, depth, a, from(b, 0, j), from(c, 0, j));
        else if (width - j == 16) tile(2, depth, a, from(b, 0, j), from(c, 0, j));
        else tile(1, depth, a, from(b, 0, j), from(c, 0, j));
    }
}

// x [length, width] times a factor, transposed into `space`.
INLINE matrix transposed(matrix x, num length, num width, float factor, float *space) {
    for (num t = 0; t < length; t += 8)
        for (num d = 0; d < width; d++) {
            const float *p = x.at + t * x.down + d;
            num s = x.down;
            AT(space + d * length + t) = factor * (vec){p[0], p[s], p[2 * s], p[3 * s], p[4 * s], p[5 * s], p[6 * s], p[7 * s]};
        }
    return (matrix){space, length, 1};
}

// Ask for a head's rows now. They are short and far apart, so the processor would not foresee them.
INLINE void fetch(matrix x, num length, num width) {
    for (num t = 0; t < length; t++)
        for (num d = 0; d < width + 8; d += 16) __builtin_prefetch(x.at + t * x.down + d);
}

// How many keys the four queries from i on can see, rounded up to 8.
INLINE num seen(num i, num length, num causal) { return causal ? i / 8 * 8 + 8 : length; }

// out = softmax(scale q k^T) v. The patterns [B, H, T, T] are kept for the gradients.
void attention(num threads, num batch, num n_heads, num length, num width, num causal, float scale, heads qs,
               heads ks, heads vs, heads outs, heads patterns) {
    IN_PARALLEL for (num index = 0; index < batch * n_heads; index++) {
        num b = index / n_heads, h = index % n_heads;
        float space[width * length];
        matrix q = one_of(qs, b, h), v = one_of(vs, b, h), out = one_of(outs, b, h), pattern = one_of(patterns, b, h);
        fetch(v, length, width);
        matrix keys = transposed(one_of(ks, b, h), length, width, scale, space);
        for (num i = 0; i < length; i += 4) {
            num n = seen(i, length, causal);
            matrix rows = from(pattern, i, 0);
            product(n, width, from(q, i, 0), keys, rows);
            for (int row = 0; row < 4 && causal; row++) {
                float *last = from(rows, row, n - 8).at;
                AT(last) = where((bits){0, 1, 2, 3, 4, 5, 6, 7} > (int)(i + row) % 8, ZERO - INFINITY, AT(last));
            }
            softmax_of_four(rows.at, rows.down, n);
            product(width, causal ? i + 4 : length, rows, v, from(out, i, 0));
        }
    }
}

void attention_gradients(num threads, num batch, num n_heads, num length, num width, num causal, float scale,
                         heads qs, heads ks, heads vs, heads grads, heads patterns, heads to_qs, heads to_ks,
                         heads to_vs) {
    IN_PARALLEL for (num index = 0; index < batch * n_heads; index++) {
        num b = index / n_heads, h = index % n_heads;
        float space[width * length], more_space[length * length];
        matrix q = one_of(qs, b, h), k = one_of(ks, b, h), grad = one_of(grads, b, h), pattern = one_of(patterns, b, h);
        fetch(k, length, width), fetch(q, length, width);
        matrix values = transposed(one_of(vs, b, h), length, width, scale, space), to_scores = {more_space, length, 1};
        for (num i = 0; i < length; i += 4) {
            num n = seen(i, length, causal);
            product(n, width, from(grad, i, 0), values, from(to_scores, i, 0));
            UNROLLED for (int row = 0; row < 4; row++) {
                float *p = from(pattern, i + row, 0).at, *to = from(to_scores, i + row, 0).at;
                vec along = ZERO;
                for (num j = 0; j < n; j += 8) along += AT(p + j) * AT(to + j);
                float mean = total(along);
                for (num j = 0; j < n; j += 8) AT(to + j) = AT(p + j) * (AT(to + j) - mean);
            }
            product(width, causal ? i + 4 : length, from(to_scores, i, 0), k, from(one_of(to_qs, b, h), i, 0));
        }
        for (num j = 0; j < length; j += 4) {
            num i = causal ? j : 0;  // the first query that sees one of these four keys
            product(width, length - i, flipped(from(to_scores, i, j)), from(q, i, 0), from(one_of(to_ks, b, h), j, 0));
            product(width, length - i, flipped(from(pattern, i, j)), from(grad, i, 0), from(one_of(to_vs, b, h), j, 0));
        }
    }
}

// RMSNorm over the last axis of [B, H, T, n]

void rms_norm(num threads, num batch, num n_heads, num length, num n, heads xs, const float *gain, float eps,
              float *out, float *scales) {
    IN_PARALLEL for (num b = 0; b < batch; b++)
        for (num h = 0, row = b * n_heads * length; h < n_heads; h++)
            for (num t = 0; t < length; t++, row++) {
                const float *x = from(one_of(xs, b, h), t, 0).at;
                vec squares = ZERO;
                for (num j = 0; j < n; j += 8) squares += AT(x + j) * AT(x + j);
                float scale = scales[row] = 1 / sqrtf(total(squares) / n + eps);
                for (num j = 0; j < n; j += 8) AT(out + row * n + j) = AT(x + j) * scale * AT(gain + j);
            }
}

// The gain's gradient is added to `to_gain` [B, n], for the caller to sum.
void rms_norm_gradients(num threads, num batch, num n_heads, num length, num n, heads xs, const float *gain,
                        const float *scales, heads grads, float *to_x, float *to_gain) {
    IN_PARALLEL for (num b = 0; b < batch; b++)
        for (num h = 0, row = b * n_heads * length; h < n_heads; h++)
            for (num t = 0; t < length; t++, row++) {
                const float *x = from(one_of(xs, b, h), t, 0).at, *grad = from(one_of(grads, b, h), t, 0).at;
                float scale = scales[row];
                vec along = ZERO;
                for (num j = 0; j < n; j += 8) {
                    vec both = AT(grad + j) * AT(x + j) * scale;
                    AT(to_gain + b * n + j) += both;
                    along += both * AT(gain + j);
                }
                float back = total(along) * scale * scale / n;
                for (num j = 0; j < n; j += 8)
                    AT(to_x + row * n + j) = AT(grad + j) * AT(gain + j) * scale - AT(x + j) * back;
            }
}
