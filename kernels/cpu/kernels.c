/* Quench's CPU kernels: the functions that native.py calls. They need GCC or Clang, and only the C library.
 *
 * Each takes the number of threads last and returns 1 if memory ran out, else 0. None keeps state between calls.
 */
#define _GNU_SOURCE
#include "vector.h"

#include "team.h"

#include "activations.h"
#include "weights.h"

#include "gemv.h"

#include "gemm.h"

static i64 cache_bytes;

/* Rows in a task of light work: enough to pay for waking a thread. */
static i64 rows_per_task(i64 columns) { return ROUND_UP(CEIL_DIV(1 << 16, columns), GEMV_BAND); }

EXPORT const char *quench_start(Launch launcher) {
    launch = launcher;
    cache_bytes = level2_bytes();
    return VARIANT;
}

EXPORT int quench_quantize_rows(const void *x, i64 dtype, i64 rows, i64 columns, i64 stride, i64 hadamard,
                             const float *smooth, int8_t *codes, float *scale, float *total, i64 threads) {
    Quantize job = {x, dtype, rows, columns, stride, hadamard, rows_per_task(columns), codes, scale, total, smooth};
    prefer_large_pages(codes, rows * columns);
    return run(quantize_rows_task, &job, CEIL_DIV(rows, job.step), 2 * ROUND_UP(columns, LANES) * sizeof(float), threads);
}

EXPORT int quench_quantize_pixels(const void *x, i64 dtype, i64 images, i64 channels, i64 area, int8_t *codes,
                               float *scale, i64 threads) {
    Quantize job = {.x = x, .dtype = dtype, .columns = channels, .stride = area, .codes = codes, .scale = scale};
    prefer_large_pages(codes, images * channels * area);
    return run(quantize_pixels_task, &job, images * CEIL_DIV(area, PIXELS), channels * PIXELS * sizeof(float), threads);
}

EXPORT int quench_decode(const Weight *w, void *out, i64 dtype, i64 threads) {
    Expansion job = {.w = w, .out = out, .dtype = dtype, .step = rows_per_task(w->columns)};
    prefer_large_pages(out, w->rows * w->columns * size_of(dtype));
    return run(decode_task, &job, CEIL_DIV(w->rows, job.step), (RUN + SLACK) * sizeof(float), threads);
}

EXPORT int quench_row_scaled(const Weight *w, int8_t *codes, float *scale, float *zero, i64 threads) {
    Expansion job = {.w = w, .out = codes, .step = rows_per_task(w->columns), .scale = scale, .zero = zero};
    return run(row_scaled_task, &job, CEIL_DIV(w->rows, job.step), RUN + SLACK, threads);
}

EXPORT int quench_gemv(const Weight *w, const Result *result, const void *x, i64 rows, i64 stride, i64 threads) {
    Gemv job = {.w = w, .result = result, .rows = rows, .left = ROUND_UP(w->columns, 32)};
    job.stride = job.left + ROUND_UP(result->rank, 32) + 16; /* an odd number of cache lines */
    job.step = 4 * rows_per_task(w->columns * rows);
    void *memory = malloc(rows * job.stride * sizeof(float) + 64);
    if (!memory) return 1;
    float *wide = align(memory);
    for (i64 m = 0; m < rows; m++) {
        read_floats(wide + m * job.stride, x, m * stride, w->columns, result->dtype);
        if (result->rank)
            read_floats(wide + m * job.stride + job.left, result->left, m * result->rank, result->rank, result->dtype);
    }
    job.x = wide;
    int failed =
        run(gemv_task, &job, CEIL_DIV(w->rows, job.step), GEMV_BAND * (rows * sizeof(vf) + sizeof(Groups)), threads);
    free(memory);
    return failed;
}

EXPORT int quench_gemm(const Weight *w, const Result *result, const Window *window, const int8_t *codes,
                       const float *scale, i64 rows, i64 threads) {
    Gemm job = {.w = w, .result = result, .window = window, .codes = codes, .scale = scale, .rows = rows};
    if (rows * w->rows * w->columns < 1 << 21) threads = 1;
    i64 tasks = plan_gemm(&job, cache_bytes, threads);
    prefer_large_pages(result->out, rows * w->rows * size_of(result->dtype));
    return run(gemm_task, &job, tasks, lay_out(&job, &(Desk){0}, 0), threads);
}

EXPORT int quench_scale_sums(const int32_t *sums, const float *row_scale, const float *row_total, const float *scale,
                             const float *zero, const float *bias, void *out, i64 rows, i64 columns, i64 stride,
                             i64 dtype, i64 threads) {
    Scaling job = {sums, row_scale, row_total, scale,  zero,  bias,
                   out,  rows,      columns,   stride, dtype, rows_per_task(columns)};
    if (columns < stride) prefer_large_pages(out, (rows - 1) * stride * size_of(dtype));
    return run(scale_sums_task, &job, CEIL_DIV(rows, job.step), (columns + SLACK) * sizeof(float), threads);
}
