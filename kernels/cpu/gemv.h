/* A few float rows times a packed weight. The weight is read once, and decoded only into the nearest cache. */
#define GEMV_RUN 1024
#define GEMV_BAND 4 /* rows of the weight that are decoded together */

/* What a matmul adds to its product, and where the result goes. All of it has one dtype. */
typedef struct {
    void *out;
    const void *bias, *left, *up;
    i64 rank, dtype;
} Result;

typedef struct {
    const Weight *w;
    const Result *result;
    const float *x; /* [rows, stride]: the input, and from column `left` the low-rank factor, both zero-padded */
    i64 rows, stride, left, step;
} Gemv;

INLINE void multiply_band(int rows, vf *sums, const float *x, i64 stride, const float *band, i64 count) {
    vf sum[3][GEMV_BAND];
    UNROLLED for (int m = 0; m < rows; m++) UNROLLED for (int n = 0; n < GEMV_BAND; n++) sum[m][n] = splat(0);
    for (i64 i = 0; i < count; i += LANES) {
        vf inputs[3];
        UNROLLED for (int m = 0; m < rows; m++) inputs[m] = in_register(load(x + m * stride + i));
        UNROLLED for (int n = 0; n < GEMV_BAND; n++) {
            vf weights = in_register(load(band + n * (GEMV_RUN + SLACK) + i));
            UNROLLED for (int m = 0; m < rows; m++) sum[m][n] = fmadd(weights, inputs[m], sum[m][n]);
        }
    }
    UNROLLED for (int m = 0; m < rows; m++) UNROLLED for (int n = 0; n < GEMV_BAND; n++)
        sums[m * GEMV_BAND + n] += sum[m][n];
}

/* One or two rows take each weight straight from its code. The next band, which follows this one in memory, is
 * fetched meanwhile. Groups must be whole vectors. */
INLINE void multiply_codes(int kind, int rows, const Gemv *job, i64 first, vf *sums) {
    const Weight w = *job->w;
    const i64 stride = job->stride, pace = GEMV_BAND * LANES * w.bits / 8;
    Groups *groups = (Groups *)(sums + rows * GEMV_BAND); /* too large for a small stack */
    uintptr_t ahead = (uintptr_t)w.codes + (first + GEMV_BAND) * w.row_bytes;
    for (i64 start = 0; start < w.columns; start += RUN) {
        const i64 count = MIN(RUN, w.columns - start);
        const float *x = job->x + start;
        uint8_t buffers[GEMV_BAND][RUN + 2 * SLACK] ALIGNED;
        const uint8_t *codes[GEMV_BAND];
        for (int n = 0; n < GEMV_BAND; n++) {
            read_groups(groups + n, job->w, MIN(first + n, w.rows - 1), start, count);
            codes[n] = read_codes(job->w, MIN(first + n, w.rows - 1), start, count, buffers[n]);
        }
        vf sum[2][GEMV_BAND] = {0};
        EACH_GROUP(*groups, w.group, count) {
            vf scale[GEMV_BAND], zero[GEMV_BAND];
            UNROLLED for (int n = 0; n < GEMV_BAND; n++) {
                scale[n] = splat(groups[n].scale[g]);
                zero[n] = splat(kind == UNSIGNED || kind == GRID ? groups[n].zero[g] : 0);
            }
            for (i64 i = from; i < to; i += LANES, ahead += pace) {
                __builtin_prefetch((const void *)ahead);
                UNROLLED for (int n = 0; n < GEMV_BAND; n++) {
                    vf weights = weights_of(&w, kind, codes[n] + i, scale[n], zero[n], 0);
                    UNROLLED for (int m = 0; m < rows; m++) sum[m][n] =
                        fmadd(weights, load(x + m * stride + i), sum[m][n]);
                }
            }
        }
        UNROLLED for (int m = 0; m < rows; m++) UNROLLED for (int n = 0; n < GEMV_BAND; n++)
            sums[m * GEMV_BAND + n] += sum[m][n];
    }
}

static __attribute__((noinline)) void multiply_one_or_two(const Gemv *job, i64 first, vf *sums) {
    if (job->rows == 1)
        BY_KIND(job->w, multiply_codes, 1, job, first, sums);
    else
        BY_KIND(job->w, multiply_codes, 2, job, first, sums);
}

/* All rows from column `start` on, times a band of floats. */
static __attribute__((noinline)) void multiply_rows(const Gemv *job, i64 start, i64 count, const float *band,
                                                    vf *sums) {
    for (i64 m = 0; m < job->rows; m += 3) {
        const float *x = job->x + m * job->stride + start;
        if (job->rows - m >= 3) multiply_band(3, sums + m * GEMV_BAND, x, job->stride, band, count);
        if (job->rows - m == 2) multiply_band(2, sums + m * GEMV_BAND, x, job->stride, band, count);
        if (job->rows - m == 1) multiply_band(1, sums + m * GEMV_BAND, x, job->stride, band, count);
    }
}

static void gemv_task(const void *data, i64 index, void *scratch) {
    const Gemv *job = data;
    const Weight *w = job->w;
    const Result *result = job->result;
    const int straight = job->rows <= 2 && w->kind != TABLE && (w->groups == 1 || w->group % LANES == 0);
    float band[GEMV_BAND][GEMV_RUN + SLACK] ALIGNED;
    vf *sums = scratch;
    for (i64 first = index * job->step; first < MIN(w->rows, (index + 1) * job->step); first += GEMV_BAND) {
        memset(sums, 0, job->rows * GEMV_BAND * sizeof(vf));
        if (straight) multiply_one_or_two(job, first, sums);
        for (i64 start = 0; !straight && start < w->columns; start += GEMV_RUN) {
            i64 count = MIN(GEMV_RUN, w->columns - start);
            for (i64 n = 0; n < GEMV_BAND; n++) {
                prefetch_run(w, first + n + GEMV_BAND, start, count);
                decode_run(w, MIN(first + n, w->rows - 1), start, count, band[n]);
            }
            multiply_rows(job, start, count, *band, sums);
        }
        for (i64 start = 0; start < result->rank; start += GEMV_RUN) {
            i64 count = MIN(GEMV_RUN, result->rank - start);
            for (i64 n = 0; n < GEMV_BAND; n++)
                read_floats(band[n], result->up, MIN(first + n, w->rows - 1) * result->rank + start, count,
                            result->dtype);
            multiply_rows(job, job->left + start, count, *band, sums);
        }
        float bias[LANES] ALIGNED = {0}, out[LANES] ALIGNED = {0};
        i64 count = MIN(GEMV_BAND, w->rows - first);
        if (result->bias) read_floats(bias, result->bias, first, count, result->dtype);
        for (i64 m = 0; m < job->rows; m++) {
            UNROLLED for (int n = 0; n < GEMV_BAND; n++) out[n] = sum_of(sums[m * GEMV_BAND + n]) + bias[n];
            write_floats(result->out, m * w->rows + first, out, count, result->dtype);
        }
    }
}
