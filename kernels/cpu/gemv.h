/* A few float rows times a packed weight. The weight is read once, and decoded no further than the first cache level. */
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
    const float *x; /* [rows, stride], padded with zeros */
    i64 rows, stride, step;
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
    uintptr_t ahead = (uintptr_t)w.codes + (first + GEMV_BAND) * w.row_bytes;
    for (i64 start = 0; start < w.columns; start += RUN) {
        const i64 count = MIN(RUN, w.columns - start);
        const float *x = job->x + start;
        uint8_t buffers[GEMV_BAND][RUN + 2 * SLACK] ALIGNED;
        const uint8_t *codes[GEMV_BAND];
        Groups groups[GEMV_BAND];
        for (int n = 0; n < GEMV_BAND; n++) {
            read_groups(groups + n, job->w, MIN(first + n, w.rows - 1), start, count);
            codes[n] = read_codes(job->w, MIN(first + n, w.rows - 1), start, count, buffers[n]);
        }
        vf sum[2][GEMV_BAND] = {0};
        EACH_GROUP(*groups, w.group, count) {
            vf scale[GEMV_BAND], zero[GEMV_BAND];
            UNROLLED for (int n = 0; n < GEMV_BAND; n++) {
                scale[n] = splat(groups[n].scale[g]);
                zero[n] = splat(kind == UNSIGNED ? groups[n].zero[g] : 0);
            }
            for (i64 i = from; i < to; i += LANES, ahead += pace) {
                __builtin_prefetch((const void *)ahead);
                UNROLLED for (int n = 0; n < GEMV_BAND; n++) {
                    vf weights = weights_of(&w, kind, codes[n] + i, scale[n], zero[n], 0);
                    UNROLLED for (int m = 0; m < rows; m++) sum[m][n] = fmadd(weights, load(x + m * stride + i), sum[m][n]);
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

static __attribute__((noinline)) void multiply_several(const Gemv *job, i64 first, vf *sums) {
    const Weight *w = job->w;
    float band[GEMV_BAND][GEMV_RUN + SLACK] ALIGNED;
    for (i64 start = 0; start < w->columns; start += GEMV_RUN) {
        i64 count = MIN(GEMV_RUN, w->columns - start);
        for (i64 n = 0; n < GEMV_BAND; n++) {
            prefetch_run(w, first + n + GEMV_BAND, start, count);
            decode_run(w, MIN(first + n, w->rows - 1), start, count, band[n]);
        }
        for (i64 m = 0; m < job->rows; m += 3) {
            const float *x = job->x + m * job->stride + start;
            if (job->rows - m >= 3) multiply_band(3, sums + m * GEMV_BAND, x, job->stride, *band, count);
            if (job->rows - m == 2) multiply_band(2, sums + m * GEMV_BAND, x, job->stride, *band, count);
            if (job->rows - m == 1) multiply_band(1, sums + m * GEMV_BAND, x, job->stride, *band, count);
        }
    }
}

static void write_sum(const Gemv *job, i64 m, i64 n, vf sum) {
    const Result *result = job->result;
    for (i64 r = 0; r < result->rank; r += LANES) {
        float left[LANES] ALIGNED, up[LANES] ALIGNED;
        read_floats(left, result->left, m * result->rank + r, MIN(LANES, result->rank - r), result->dtype);
        read_floats(up, result->up, n * result->rank + r, MIN(LANES, result->rank - r), result->dtype);
        sum = fmadd(load(left), load(up), sum);
    }
    vf value = splat(sum_of(sum) + (result->bias ? read_float(result->bias, n, result->dtype) : 0));
    write_floats(result->out, m * job->w->rows + n, (const float *)&value, 1, result->dtype);
}

static void gemv_task(const void *data, i64 index, void *scratch) {
    const Gemv *job = data;
    const Weight *w = job->w;
    int straight = job->rows <= 2 && w->kind != TABLE && (w->groups == 1 || w->group % LANES == 0);
    vf *sums = scratch;
    for (i64 first = index * job->step; first < MIN(w->rows, (index + 1) * job->step); first += GEMV_BAND) {
        memset(sums, 0, job->rows * GEMV_BAND * sizeof(vf));
        (straight ? multiply_one_or_two : multiply_several)(job, first, sums);
        for (i64 m = 0; m < job->rows; m++)
            for (i64 n = 0; n < MIN(GEMV_BAND, w->rows - first); n++) write_sum(job, m, first + n, sums[m * GEMV_BAND + n]);
    }
}
