/* Flash attention with both matmuls in int16, which x86 multiplies twice as fast as float32. cpu.py calls it.
 *
 * Queries lie across the lanes of a vector, so the softmax never sums along one, and its result is already laid out as
 * an operand of the second matmul. Every vector of numbers has its own step, chosen so that no sum can pass 2**31.
 */
#define _GNU_SOURCE
#include <float.h>
#include <math.h>

#include "../cpu/vector.h"

#include "../cpu/team.h"

#define STRIP 4                       /* keys or channels in a tile */
#define VECTORS (LANES == 16 ? 4 : 2) /* of queries across a tile */
#define PANEL (VECTORS * LANES)
#define KEYS (LANES == 16 ? 128 : 256) /* in a block, whose scores for one panel stay in the first cache */
#define QUERIES 128 /* in a task: they share each block while it is in the second cache */

#define LARGEST 16000.0f /* code, so that the sum of two is an int16 */
#define LONGEST 46000.0f /* Euclidean length of a query's or key's codes: the root of 2**31, less room for rounding */
#define HEAVIEST 133000.0f /* sum of a channel's codes in a block: 2**31 / LARGEST, less room for rounding */

/* A sheet holds LANES vectors of numbers side by side: two words about each, then its codes, two in a word. */
enum { OFFSET, STEP, CODES };
#define SHEET(depth) (CODES + (depth) / 2)

typedef struct {
    const void *data;
    i64 batch, head, row; /* strides, in entries */
} View;

typedef struct {
    View q, k, v, mask; /* mask.data may be NULL */
    void *out;
    i64 batches, heads, key_heads, queries, keys, width, value_width, dtype;
    double scale;
} Problem;

typedef struct {
    Problem p;
    i64 depth, value_depth, pitch; /* the widths, padded; and the floats in a buffered row */
    i64 blocks, key_words, block_words;
    vi *packed; /* for each head of keys and each block, the sheets of its keys and then those of its channels */
} Job;

INLINE i64 start_of(const View *x, i64 batch, i64 head, i64 row) {
    return batch * x->batch + head * x->head + row * x->row;
}

/* The larger one, or `b` if either is NaN. */
INLINE vf at_least(vf a, vf b) {
#if BITS == 512
    return _mm512_max_ps(a, b);
#elif BITS
    return _mm256_max_ps(a, b);
#else
    return (vf)choose(a > b, (vi)a, (vi)b);
#endif
}

INLINE vi dot_halves(vi sum, vi a, vi b) {
#if BITS == 512 && VNNI
    __asm__ volatile("vpdpwssd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif BITS && VNNI
    __asm__ volatile("%{vex%} vpdpwssd %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif VNNI
    sum += ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16) + (a >> 16) * (b >> 16);
#else
    sum = dot(sum, a, b);
#endif
    return sum;
}

/* unit * e**x for x <= 0, within 1e-4. It is exact at 0, zero for what is masked, and NaN for NaN. */
INLINE vf decay(vf x, float unit) {
    const vf log2e = splat(1.44269504f), shift = splat(0x1.8p23f + 127); /* leaves the exponent in the lowest bits */
    x = at_least(splat(-88.0f), x);
    vf whole = fmadd(x, log2e, shift), rest = fmadd(x, log2e, shift - whole);
    vf power = fmadd(splat(0.05500893f * unit), rest, splat(0.24221096f * unit));
    power = fmadd(fmadd(power, rest, splat(0.69328293f * unit)), rest, splat(unit));
    return power * (vf)((vu)whole << 23);
}

/* Stores four codes, and returns the sheet's offset with their share. See tile.h for Winograd's inner product. */
INLINE vi put_codes(vi *to, vi offset, const vf codes[4], uint32_t low_half) {
    UNROLLED for (int i = 0; i < 2; i++)
        to[i] = (vi)(((vu)nearest(codes[2 * i]) & low_half) | (vu)nearest(codes[2 * i + 1]) << 16);
    return VNNI ? offset : dot_halves(offset, to[0], to[1]);
}

/* Rounds `depth` rows of LANES floats. A vector that is not finite gets a step that is not, which reaches the result. */
INLINE void round_sheet(vi *sheet, const float *from, i64 stride, i64 depth, int values, float scale) {
    vi largest = {0}, offset = {0};
    vf size[4] = {{0}};
    for (i64 d = 0; d < depth; d += 4) UNROLLED for (int i = 0; i < 4; i++) {
        vf x = load(from + (d + i) * stride);
        largest = larger(largest, magnitude(x));
        size[i] = values ? size[i] + (vf)magnitude(x) : fmadd(x, x, size[i]);
    }
    vf step = (size[0] + size[1]) + (size[2] + size[3]);
    for (int i = 0; i < LANES; i++) step[i] = values ? step[i] / HEAVIEST : sqrtf(step[i]) / LONGEST;
    step = (vf)larger(larger(magnitude(step), magnitude((vf)largest / LARGEST)), (vi)splat(0x1p-60f));
    vf inverse = 1.0f / step, codes[4];
    for (i64 d = 0; d < depth; d += 4) {
        UNROLLED for (int i = 0; i < 4; i++) codes[i] = load(from + (d + i) * stride) * inverse;
        offset = put_codes(sheet + CODES + d / 2, offset, codes, 0xFFFF);
    }
    sheet[OFFSET] = (vi)-(vu)offset;
    sheet[STEP] = (vi)(step * scale);
}

/* Reads `count` rows into `padded` rows of the buffer. Each is filled up to whole vectors and to a multiple of 8. */
static void read_rows(float *to, i64 pitch, const View *x, i64 at, i64 count, i64 padded, i64 width, i64 dtype) {
    for (i64 r = 0; r < count; r++) {
        if (LANES < 8) memset(to + r * pitch + width, 0, 8 * sizeof(float));
        read_floats(to + r * pitch, x->data, at + r * x->row, width, dtype);
    }
    memset(to + count * pitch, 0, (padded - count) * pitch * sizeof(float));
}

static void turn(float *to, i64 to_pitch, const float *from, i64 from_pitch, i64 rows, i64 columns) {
    for (i64 r = 0; r < rows; r += 8)
        for (i64 c = 0; c < columns; c += 8)
            transpose(to + c * to_pitch + r, 4 * to_pitch, from + r * from_pitch + c, 4 * from_pitch);
}

/* The sheets of a panel of buffered queries or keys. */
static void round_panel(const Job *job, vi *sheets, const float *rows, float *columns, float scale) {
    turn(columns, PANEL, rows, job->pitch, PANEL, job->depth);
    for (int v = 0; v < VECTORS; v++)
        round_sheet(sheets + v * SHEET(job->depth), columns + v * LANES, PANEL, job->depth, 0, scale);
}

/* One head of keys and values. The softmax does not see what all keys have in common, so their mean is left out. */
static void pack_task(const void *data, i64 index, void *scratch) {
    const Job *job = data;
    const Problem *p = &job->p;
    const i64 batch = index / p->key_heads, head = index % p->key_heads, pitch = job->pitch;
    float *rows = scratch, *columns = rows + KEYS * pitch, *mean = columns + PANEL * pitch;
    memset(mean, 0, pitch * sizeof(float));
    for (i64 key = 0; key < p->keys; key++) {
        read_rows(rows, pitch, &p->k, start_of(&p->k, batch, head, key), 1, 1, p->width, p->dtype);
        for (i64 d = 0; d < job->depth; d += LANES) store(mean + d, load(mean + d) + load(rows + d) * (1.0f / p->keys));
    }
    for (i64 first = 0; first < p->keys; first += KEYS) {
        const i64 count = MIN(KEYS, p->keys - first), padded = ROUND_UP(count, 4);
        vi *block = job->packed + (index * job->blocks + first / KEYS) * job->block_words;
        for (i64 key = 0; key < count; key += PANEL) {
            const i64 present = MIN(PANEL, count - key), at = start_of(&p->k, batch, head, first + key);
            read_rows(rows, pitch, &p->k, at, present, PANEL, p->width, p->dtype);
            for (float *row = rows; row < rows + present * pitch; row += pitch)
                for (i64 d = 0; d < job->depth; d += LANES) store(row + d, load(row + d) - load(mean + d));
            round_panel(job, block + key / LANES * SHEET(job->depth), rows, columns, 1);
        }
        read_rows(rows, pitch, &p->v, start_of(&p->v, batch, head, first), count, padded, p->value_width, p->dtype);
        for (i64 c = 0; c < job->value_depth; c += LANES)
            round_sheet(block + job->key_words + c / LANES * SHEET(KEYS), rows + c, pitch, padded, 1, 1);
    }
}

/* to[m] = strip[m] . panel + (fade ? to[m] * fade : bias[m]) for the STRIP lanes of a sheet from `strip` on. */
INLINE void multiply(vf *to, const int32_t *strip, const vi *panel, i64 sheet, i64 depth, const vf *fade,
                     const float *bias) {
    vi sum[STRIP][VECTORS];
    UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++)
        sum[m][v] = VNNI ? (vi){0} : (vi)((vu)panel[v * sheet + OFFSET] + (uint32_t)strip[OFFSET * LANES + m]);
    const int32_t *left = strip + CODES * LANES;
    const vi *right = panel + CODES, *end = right + depth / 2;
    do {
#if VNNI
        UNROLLED for (int i = 0; i < 2; i++) {
            vi w[VECTORS];
            UNROLLED for (int v = 0; v < VECTORS; v++) w[v] = right[v * sheet + i];
            UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++)
                sum[m][v] = dot_halves(sum[m][v], w[v], splat_int(left[i * LANES + m]));
        }
#else
        vi w[VECTORS][2];
        UNROLLED for (int v = 0; v < VECTORS; v++) w[v][0] = right[v * sheet], w[v][1] = right[v * sheet + 1];
        UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++)
            sum[m][v] = crossed_dot(sum[m][v], splat_int(left[m]), splat_int(left[LANES + m]), w[v][0], w[v][1]);
#endif
        left += 2 * LANES, right += 2;
    } while (right < end);
    __asm__ volatile("" ::: "memory"); /* else what follows is loaded early, and takes the loop's registers */
    UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++) {
        vf product = to_float(sum[m][v]) * (vf)splat_int(strip[STEP * LANES + m]);
        vf rest = bias ? splat(bias[m]) : to[m * VECTORS + v] * fade[v];
        to[m * VECTORS + v] = fmadd(product, (vf)panel[v * sheet + STEP], rest);
    }
}

#ifdef __clang__
#define INNER static __attribute__((noinline, nonnull))
#else /* or GCC copies sums from register to register in the loop */
#define INNER static __attribute__((noinline, nonnull, optimize("no-tree-coalesce-vars")))
#endif

INLINE const int32_t *strip_of(const vi *sheets, uint64_t row, i64 depth) {
    return (const int32_t *)(sheets + row / LANES * SHEET(depth)) + row % LANES;
}

INNER void score(vf *scores, const vi *keys, i64 count, const vi *queries, i64 depth, const float *bias) {
    for (i64 key = 0; key < count; key += STRIP)
        multiply(scores + key * VECTORS, strip_of(keys, key, depth), queries, SHEET(depth), depth, NULL, bias + key);
}

INNER void weigh(vf *sums, const vi *values, i64 channels, const vi *weights, i64 count, const vf *fade) {
    for (i64 c = 0; c < channels; c += STRIP)
        multiply(sums + c * VECTORS, strip_of(values, c, KEYS), weights, SHEET(KEYS), count, fade, NULL);
}

/* Zero where it would lead to subnormal numbers, which are slow. */
INLINE vf share(vf x) { return (vf)((vi)decay(x, 1) & ~(x < -30.0f)); }

/* One block's step of the running softmax, for one vector of queries. Returns the factor for the earlier sums.
 * Weights are rounded against the block's own largest, so that a faint block keeps its detail. */
static vf soften(vi *sheet, const vf *scores, i64 count, vf *top, vf *total) {
    vf peaks[4], sum = {0}, weights[4];
    UNROLLED for (int i = 0; i < 4; i++) peaks[i] = splat(-FLT_MAX);
    for (i64 key = 0; key < count; key += 4)
        UNROLLED for (int i = 0; i < 4; i++) peaks[i] = at_least(scores[(key + i) * VECTORS], peaks[i]);
    const vf peak = at_least(at_least(peaks[0], peaks[1]), at_least(peaks[2], peaks[3]));
    vi offset = {0};
    for (i64 key = 0; key < count; key += 4) {
        UNROLLED for (int i = 0; i < 4; i++) weights[i] = decay(scores[(key + i) * VECTORS] - peak, LARGEST);
        sum += (weights[0] + weights[1]) + (weights[2] + weights[3]);
        offset = put_codes(sheet + CODES + key / 2, offset, weights, ~0u);
    }
    const vf higher = at_least(*top, peak), fade = share(*top - higher), step = share(peak - higher);
    sheet[OFFSET] = (vi)-(vu)offset;
    sheet[STEP] = (vi)step;
    *total = fmadd(sum, step, *total * fade);
    *top = higher;
    return fade;
}

typedef struct {
    vf top[QUERIES / LANES], total[QUERIES / LANES], scores[KEYS * VECTORS], mask[KEYS * VECTORS];
    vi weights[VECTORS * SHEET(KEYS)];
    float bias[KEYS + SLACK], mask_rows[PANEL * (KEYS + 16)];
    float rest[] ALIGNED;
} Desk;

static i64 desk_bytes(const Job *job) {
    i64 floats = 2 * PANEL * job->pitch + QUERIES * (job->value_depth + SHEET(job->depth));
    return sizeof(Desk) + floats * sizeof(float);
}

static void attend_task(const void *data, i64 index, void *scratch) {
    const Job *job = data;
    const Problem *p = &job->p;
    const i64 parts = CEIL_DIV(p->queries, QUERIES), head = index / parts % p->heads, batch = index / parts / p->heads;
    const i64 first = index % parts * QUERIES, queries = MIN(QUERIES, p->queries - first);
    const i64 depth = job->depth, channels = job->value_depth, pitch = job->pitch;
    Desk *desk = scratch;
    float *rows = desk->rest, *columns = rows + PANEL * pitch, *sums = columns + PANEL * pitch;
    vi *sheets = (vi *)(sums + QUERIES * channels);

    for (i64 q = 0; q < queries; q += PANEL) {
        const i64 at = start_of(&p->q, batch, head, first + q);
        read_rows(rows, pitch, &p->q, at, MIN(PANEL, queries - q), PANEL, p->width, p->dtype);
        round_panel(job, sheets + q / LANES * SHEET(depth), rows, columns, p->scale);
    }
    memset(sums, 0, ROUND_UP(queries, PANEL) * channels * sizeof(float));
    for (int i = 0; i < QUERIES / LANES; i++) desk->top[i] = splat(-FLT_MAX), desk->total[i] = splat(0);

    const i64 key_head = batch * p->key_heads + head / (p->heads / p->key_heads);
    for (i64 key = 0; key < p->keys; key += KEYS) {
        const vi *block = job->packed + (key_head * job->blocks + key / KEYS) * job->block_words;
        const i64 count = MIN(KEYS, p->keys - key), padded = ROUND_UP(count, 4);
        const i64 mask_at = start_of(&p->mask, batch, head, first) + key;
        if (p->mask.data && !p->mask.row)
            read_floats(desk->bias, p->mask.data, mask_at, count, p->dtype);
        else
            memset(desk->bias, 0, count * sizeof(float));
        for (i64 i = count; i < padded; i++) desk->bias[i] = -INFINITY;
        for (i64 q = 0; q < queries; q += PANEL) {
            score(desk->scores, block, padded, sheets + q / LANES * SHEET(depth), depth, desk->bias);
            if (p->mask.data && p->mask.row) {
                const i64 at = mask_at + q * p->mask.row;
                read_rows(desk->mask_rows, KEYS + 16, &p->mask, at, MIN(PANEL, queries - q), PANEL, count, p->dtype);
                turn((float *)desk->mask, PANEL, desk->mask_rows, KEYS + 16, PANEL, count);
                for (i64 i = 0; i < count * VECTORS; i++) desk->scores[i] += desk->mask[i];
            }
            vf fade[VECTORS], *top = desk->top + q / LANES, *total = desk->total + q / LANES;
            for (int v = 0; v < VECTORS; v++)
                fade[v] = soften(desk->weights + v * SHEET(KEYS), desk->scores + v, padded, top + v, total + v);
            weigh((vf *)(sums + q * channels), block + job->key_words, channels, desk->weights, padded, fade);
        }
    }

    for (i64 q = 0; q < queries; q += PANEL) {
        vf *panel = (vf *)(sums + q * channels);
        for (int v = 0; v < VECTORS; v++) { /* a query that sees no key gets zeros, as in torch */
            const vf total = desk->total[q / LANES + v], inverse = (vf)((vi)(1.0f / total) & ~(total == 0.0f));
            for (i64 c = 0; c < channels; c++) panel[c * VECTORS + v] *= inverse;
        }
        turn(rows, pitch, (float *)panel, PANEL, channels, PANEL);
        for (i64 r = 0; r < MIN(PANEL, queries - q); r++) {
            const i64 row = (batch * p->queries + first + q + r) * p->heads + head;
            write_floats(p->out, row * p->value_width, rows + r * pitch, p->value_width, p->dtype);
        }
    }
}

EXPORT const char *quench_start(Launch launcher) {
    (void)level2_bytes;
    launch = launcher;
    return VARIANT;
}

/* Writes [batches, queries, heads, value_width]. Returns 1 if memory ran out, else 0. */
EXPORT int quench_attend(const Problem *p, i64 threads) {
    Job job = {*p, ROUND_UP(p->width, 8), ROUND_UP(p->value_width, 8), .blocks = CEIL_DIV(p->keys, KEYS)};
    job.pitch = ROUND_UP(MAX(job.depth, job.value_depth), 32) + 16; /* an odd number of cache lines */
    job.key_words = KEYS / LANES * SHEET(job.depth);
    job.block_words = job.key_words + CEIL_DIV(job.value_depth, LANES) * SHEET(KEYS);
    const i64 heads = p->batches * p->key_heads, bytes = heads * job.blocks * job.block_words * sizeof(vi);
    void *memory = malloc(bytes + 64);
    if (!memory) return 1;
    job.packed = align(memory);
    if (p->keys >= KEYS) prefer_large_pages(memory, bytes); /* else most of it is never touched */
    prefer_large_pages(p->out, p->batches * p->queries * p->heads * p->value_width * size_of(p->dtype));
    const i64 tasks = p->batches * p->heads * CEIL_DIV(p->queries, QUERIES);
    int failed = run(pack_task, &job, heads, (KEYS + PANEL + 1) * job.pitch * sizeof(float), threads) ||
                 run(attend_task, &job, tasks, desk_bytes(&job), threads);
    free(memory);
    return failed;
}
