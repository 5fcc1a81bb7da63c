/* Quantizing activations to int8, with a scale for each token or pixel. */

typedef struct {
    const void *x;
    i64 dtype, rows, columns, stride, hadamard, step;
    int8_t *codes;
    float *scale, *total;
    const float *smooth; /* a factor for each column, or NULL */
} Quantize;

/* Entries `(at + lane) ^ flip`. */
INLINE vf load_flipped(const float *row, i64 at, int flip) {
    vf v = load(row + (at ^ (flip & -LANES)));
    return flip % LANES ? permute(v, lane_numbers() ^ (flip % LANES)) : v;
}

/* The rotation of hadamard.py, one Kronecker factor in each pass. Returns whichever buffer holds the result. */
static float *rotate_row(float *row, float *spare, i64 count, i64 hadamard) {
    int size = hadamard < 0 ? -hadamard : hadamard, by_fours = hadamard > 0 && size & 0x55555555;
    for (int step = 1; step < size; step *= by_fours ? 4 : 2) {
        vf norm = splat(by_fours ? 0.5f : 2 * step == size ? 1 / __builtin_sqrt(size) : 1);
        for (i64 at = 0; at < count; at += LANES) {
            vf own = load(row + at), next = load_flipped(row, at, step);
            if (by_fours)
                next += load_flipped(row, at, 2 * step) - load_flipped(row, at, 3 * step);
            else
                own = (vf)choose(((lane_numbers() + (int)at) & step) != 0, (vi)-own, (vi)own);
            store(spare + at, (own + next) * norm);
        }
        float *result = spare;
        spare = row, row = result;
    }
    return row;
}

static void quantize_rows_task(const void *data, i64 index, void *scratch) {
    const Quantize *job = data;
    const i64 count = job->columns, whole = count / LANES * LANES;
    for (i64 m = index * job->step; m < MIN(job->rows, (index + 1) * job->step); m++) {
        float *row = scratch;
        read_floats(row, job->x, m * job->stride, count, job->dtype);
        if (job->smooth) {
            for (i64 i = 0; i < whole; i += LANES) store(row + i, load(row + i) * load(job->smooth + i));
            for (i64 i = whole; i < count; i++) row[i] *= job->smooth[i];
        }
        if (job->hadamard) row = rotate_row(row, row + ROUND_UP(count, LANES), count, job->hadamard);
        vi largest = {0}, sum = {0};
        for (i64 i = 0; i < count; i += LANES) largest = larger(largest, magnitude(load(row + i)));
        vf scale = step_for(largest_of(largest));
        int8_t *codes = job->codes + m * count, rest[LANES];
        if (scale[0] < __builtin_inff()) {
            for (i64 i = 0; i < count; i += LANES) {
                vi code = nearest(load(row + i) / scale);
                store_int8(i < whole ? codes + i : rest, code);
                sum += code;
            }
            memcpy(codes + whole, rest, count - whole);
        } else {
            memset(codes, 0, count); /* the scale carries the NaN */
        }
        job->scale[m] = scale[0];
        job->total[m] = int_sum_of(sum) * scale[0];
    }
}

#define PIXELS 64 /* in a task: whole cache lines of each channel */

/* Images [B, columns, stride] to codes [B * stride, columns]. The channels are a multiple of 8. */
static void quantize_pixels_task(const void *data, i64 index, void *scratch) {
    const Quantize *job = data;
    const i64 channels = job->columns, area = job->stride, tasks = CEIL_DIV(area, PIXELS);
    const i64 image = index / tasks, first = index % tasks * PIXELS, count = MIN(PIXELS, area - first);
    float(*values)[PIXELS] = scratch, scale[PIXELS] ALIGNED = {0};
    for (i64 c = 0; c < channels; c++) {
        i64 at = (image * channels + c) * area + first, size = size_of(job->dtype);
        for (i64 i = 0; c + 8 < channels && i < count * size; i += 64)
            __builtin_prefetch((const char *)job->x + (at + 8 * area) * size + i);
        read_floats(values[c], job->x, at, count, job->dtype);
        for (i64 i = 0; i < count; i += LANES)
            store(scale + i, (vf)larger((vi)load(scale + i), magnitude(load(values[c] + i))));
    }
    for (i64 i = 0; i < count; i += LANES) {
        vf step = step_for(load(scale + i));
        store(scale + i, step);
        int8_t *codes = job->codes + (image * area + first + i) * channels;
        for (i64 c = 0; c < channels; c += 4) {
            vu four = {0};
            UNROLLED for (int j = 0; j < 4; j++) four |= ((vu)nearest(load(values[c + j] + i) / step) & 255) << 8 * j;
            uint32_t words[LANES] ALIGNED;
            store(words, (vf)four);
            for (i64 lane = 0; lane < MIN(LANES, count - i); lane++)
                memcpy(codes + lane * channels + c, words + lane, 4);
        }
    }
    memcpy(job->scale + image * area + first, scale, count * sizeof(float));
}
