/* The int8 matmul, and the convolution as the same matmul with a gathered left side.
 *
 * A task owns some rows and columns of the result. It cuts the depth into pieces, none of which crosses a tap. It
 * unpacks a block of pieces of its weights into panels that stay in the second cache level, and passes its rows over
 * them in strips. A piece's integer sums are exact and cannot overflow; they are scaled and then added up in fp32.
 */
#include "tile.h"

#define PIECES 32           /* at most, in a block */
#define WIDEST 256          /* columns in a task */
#define TALLEST 2016        /* rows in a task, which bounds the scratch memory */
#define BATCH 96            /* pixels that are written together */

typedef struct {
    i64 input[3], output[3], kernel[3], stride[3], padding[3], dilation[3];
} Window;

typedef struct {
    const Weight *w;
    const Result *result;
    const Window *window; /* NULL for a matmul */
    const int8_t *codes;
    const float *scale;
    i64 rows;
    i64 taps, piece, pieces_per_tap, pieces_per_block, height, width;
} Gemm;

typedef struct {
    i64 tap, start, count; /* columns inside the tap */
    i64 offset, bytes;     /* in a buffered row */
    i64 corner[3];         /* of the tap in the window */
} Piece;

/* One piece of a strip. */
typedef struct {
    const int8_t *codes[2 * STRIP]; /* zeros outside the image; twice over, so that any AHEAD of them can be read */
    float scale[STRIP];
} Source;

static const int8_t ZEROS[DEPTH];

/* A worker's scratch memory, and the part of the result that it is working on. */
typedef struct {
    char *panels;                                 /* [width / PANEL][DEPTH / 4][PANEL] words */
    char *rows;                                   /* [8][PITCH]: a strip, or weights on their way into a panel */
    float *sums, *scale, *zero, *bias, *up, *left; /* all but `left` have rows of `width` */
    int32_t *offset;                              /* [PIECES][width] */
    i64 top, bottom, first, columns;
    Piece pieces[PIECES];
    int count;
} Desk;

static i64 lay_out(const Gemm *job, Desk *desk, uintptr_t base) {
    uintptr_t at = base;
    i64 line = job->width * sizeof(float), rank = ROUND_UP(job->result->rank, 16);
    int one_block = job->pieces_per_block >= job->taps * job->pieces_per_tap;
#define TAKE(field, bytes) desk->field = (void *)at, at += ROUND_UP(bytes, 64)
    TAKE(panels, job->width * DEPTH);
    TAKE(rows, 8 * PITCH);
    TAKE(scale, job->taps * line);
    TAKE(zero, job->taps * line);
    TAKE(offset, job->pieces_per_block * line);
    TAKE(bias, line);
    TAKE(up, rank * line);
    TAKE(left, 8 * rank * sizeof(float));
    TAKE(sums, (one_block ? BATCH : ROUND_UP(job->height, BATCH)) * line);
    return at - base;
}

/* What belongs to each column: scales, zero points, the bias and the low-rank factor. */
static void read_columns(const Gemm *job, Desk *desk) {
    const Result *result = job->result;
    const i64 width = job->width, rank = ROUND_UP(result->rank, 16);
    for (i64 n = 0; n < width; n++)
        for (i64 tap = 0; tap < job->taps; tap++) {
            float *scale = desk->scale + tap * width + n, *zero = desk->zero + tap * width + n;
            *scale = *zero = 0;
            if (n < desk->columns) span_scale(job->w, desk->first + n, tap, scale, zero);
        }
    memset(desk->bias, 0, width * sizeof(float));
    if (result->bias) read_floats(desk->bias, result->bias, desk->first, desk->columns, result->dtype);
    for (i64 n = 0; rank && n < width; n += 8) {
        memset(desk->left, 0, 8 * rank * sizeof(float));
        for (i64 i = 0; i < MIN(8, desk->columns - n); i++)
            read_floats(desk->left + i * rank, result->up, (desk->first + n + i) * result->rank, result->rank,
                        result->dtype);
        for (i64 r = 0; r < rank; r += 8) transpose(desk->up + r * width + n, 4 * width, desk->left + r, 4 * rank);
    }
}

static void list_pieces(const Gemm *job, Desk *desk, i64 first) {
    desk->count = MIN(job->pieces_per_block, job->taps * job->pieces_per_tap - first);
    for (int p = 0, offset = 0; p < desk->count; offset += desk->pieces[p++].bytes) {
        Piece *piece = desk->pieces + p;
        piece->tap = (first + p) / job->pieces_per_tap;
        piece->start = (first + p) % job->pieces_per_tap * job->piece;
        piece->count = MIN(job->piece, job->w->span - piece->start);
        piece->offset = offset;
        piece->bytes = ROUND_UP(piece->count * ITEM, 16);
        for (i64 d = 2, rest = piece->tap; job->window && d >= 0; rest /= job->window->kernel[d--])
            piece->corner[d] = rest % job->window->kernel[d] * job->window->dilation[d];
    }
}

static void fill_panels(const Gemm *job, const Desk *desk) {
    const Weight *w = job->w;
    const Piece *last = desk->pieces + desk->count - 1;
    int8_t buffer[RUN + SLACK] ALIGNED;
    for (i64 n = 0; n < ROUND_UP(desk->columns, PANEL); n += 8) {
        for (i64 i = n; i < MIN(n + 8, desk->columns); i++)
            for (const Piece *piece = desk->pieces; piece <= last; piece++) {
                i64 row = desk->first + i, start = piece->tap * w->span + piece->start;
                prefetch_run(w, row + 2, start, piece->count);
                const int8_t *codes =
                    int8_run(w, row, start, piece->count, desk->scale[piece->tap * job->width + i], buffer);
                char *buffered = desk->rows + (i - n) * PITCH + piece->offset;
                buffer_codes(buffered, codes, piece->count, piece->bytes, 1);
                desk->offset[(piece - desk->pieces) * job->width + i] =
                    VNNI ? -128 * sum_operands(buffered, piece->bytes, 1) : -sum_pairs(buffered, piece->bytes);
            }
        /* Columns past the last get whatever the buffer held. Their sums are never written out. */
        char *panel = desk->panels + n / PANEL * PANEL * DEPTH + n % PANEL * 4;
        for (i64 at = 0; at < last->offset + last->bytes; at += 32)
            transpose(panel + at * PANEL, 4 * PANEL, desk->rows + at, PITCH);
    }
}

static void find_sources(const Gemm *job, const Desk *desk, i64 top, Source *sources) {
    const Window *window = job->window;
    for (int m = 0; m < STRIP; m++) {
        i64 image = top + m, origin[3];
        for (int d = 2; window && d >= 0; image /= window->output[d--])
            origin[d] = image % window->output[d] * window->stride[d] - window->padding[d];
        for (int p = 0; p < desk->count; p++) {
            i64 row = image;
            int inside = top + m < desk->bottom;
            UNROLLED for (int d = 0; d < 3; d++) {
                if (!window) break;
                i64 at = origin[d] + desk->pieces[p].corner[d];
                inside &= (uint64_t)at < (uint64_t)window->input[d];
                row = row * window->input[d] + at;
            }
            sources[p].codes[m] = sources[p].codes[STRIP + m] =
                inside ? job->codes + row * job->w->span + desk->pieces[p].start : ZEROS;
            sources[p].scale[m] = inside ? job->scale[row] : 0;
        }
    }
}

static void multiply_strip(const Gemm *job, const Desk *desk, const Source *now, const Source *next, float *sums,
                           int fresh) {
    int32_t row_sums[PIECES][STRIP], row_offset[PIECES][STRIP];
    int zeros = job->w->direct && job->w->zero;
    for (int p = 0; p < desk->count; p++)
        for (int m = 0; m < STRIP; m++) {
            const Piece *piece = desk->pieces + p;
            char *row = desk->rows + m * PITCH + piece->offset;
            buffer_codes(row, now[p].codes[m], piece->count, piece->bytes, 0);
            if (zeros) row_sums[p][m] = sum_operands(row, piece->bytes, 0) - (VNNI ? 128 * piece->count : 0);
            if (!VNNI) row_offset[p][m] = -sum_pairs(row, piece->bytes);
        }
    for (i64 n = 0; n < desk->columns; n += PANEL)
        for (int p = 0; p < desk->count; p++) {
            const Piece *piece = desk->pieces + p;
            i64 column = piece->tap * job->width + n;
            int from_bias = fresh && !p;
            multiply_tile(&(Tile){
                .strip = desk->rows + piece->offset,
                .panel = desk->panels + n * DEPTH + piece->offset * PANEL,
                .bytes = piece->bytes,
                .row_scale = now[p].scale,
                .scale = desk->scale + column,
                .zero = zeros ? desk->zero + column : NULL,
                .row_sums = row_sums[p],
                .row_offset = row_offset[p],
                .offset = desk->offset + p * job->width + n,
                .upcoming = next[p].codes + n / PANEL * AHEAD % STRIP,
                .from = (from_bias ? desk->bias : sums) + n,
                .to = sums + n,
                .from_stride = from_bias ? 0 : job->width,
                .to_stride = job->width,
            });
        }
}

static void add_low_rank(const Gemm *job, const Desk *desk, i64 top, float *sums) {
    const Result *result = job->result;
    const i64 width = job->width, rank = result->rank, stride = ROUND_UP(rank, 16);
    for (i64 m = 0; m < MIN(STRIP, desk->bottom - top); m++)
        read_floats(desk->left + m * stride, result->left, (top + m) * rank, rank, result->dtype);
    for (i64 n = 0; n < desk->columns; n += PANEL) {
        vf sum[STRIP][VECTORS];
        UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++)
            sum[m][v] = load(sums + m * width + n + v * LANES);
        for (i64 r = 0; r < rank; r++)
            UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++) sum[m][v] =
                fmadd(splat(desk->left[m * stride + r]), load(desk->up + r * width + n + v * LANES), sum[m][v]);
        UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++)
            store(sums + m * width + n + v * LANES, sum[m][v]);
    }
}

/* Sums [pixels, channels] into images [B, channels, area]. */
static void write_pixels(const Gemm *job, const Desk *desk, i64 top, i64 count, const float *sums) {
    const i64 *size = job->window->output, area = size[0] * size[1] * size[2];
    float planes[8][BATCH + SLACK] ALIGNED;
    for (i64 n = 0; n < desk->columns; n += 8) {
        for (i64 m = 0; m < count; m += 8)
            transpose(*planes + m, sizeof *planes, sums + m * job->width + n, 4 * job->width);
        for (i64 done = 0, run; done < count; done += run) {
            i64 image = (top + done) / area, pixel = (top + done) % area;
            run = MIN(count - done, area - pixel);
            for (i64 i = 0; i < MIN(8, desk->columns - n); i++) {
                i64 at = (image * job->w->rows + desk->first + n + i) * area + pixel;
                write_floats(job->result->out, at, planes[i] + done, run, job->result->dtype);
            }
        }
    }
}

static void gemm_task(const void *data, i64 index, void *scratch) {
    const Gemm *job = data;
    const Result *result = job->result;
    const i64 columns = job->w->rows, across = CEIL_DIV(columns, job->width), pieces = job->taps * job->pieces_per_tap;
    const i64 size = size_of(result->dtype);
    Desk desk = {.top = index / across * job->height, .first = index % across * job->width};
    desk.bottom = MIN(job->rows, desk.top + job->height);
    desk.columns = MIN(job->width, columns - desk.first);
    lay_out(job, &desk, (uintptr_t)scratch);
    read_columns(job, &desk);
    for (i64 first = 0; first < pieces; first += job->pieces_per_block) {
        list_pieces(job, &desk, first);
        fill_panels(job, &desk);
        int last = first + desk.count == pieces, turn = 0;
        Source sources[2][PIECES];
        find_sources(job, &desk, desk.top, sources[0]);
        for (i64 top = desk.top; top < desk.bottom; top += STRIP, turn ^= 1) {
            i64 height = MIN(STRIP, desk.bottom - top), batched = (top - desk.top) % BATCH;
            float *sums = desk.sums + (first || !last ? top - desk.top : job->window ? batched : 0) * job->width;
            for (i64 m = 0; last && !job->window && m < height; m++)
                for (i64 at = 0; at < desk.columns * size; at += 64)
                    __builtin_prefetch((char *)result->out + ((top + m) * columns + desk.first) * size + at, 0, 2);
            find_sources(job, &desk, top + STRIP, sources[!turn]);
            multiply_strip(job, &desk, sources[turn], sources[!turn], sums, !first);
            if (!last) continue;
            if (result->rank) add_low_rank(job, &desk, top, sums);
            if (!job->window)
                for (i64 m = 0; m < height; m++)
                    write_floats(result->out, (top + m) * columns + desk.first, sums + m * job->width, desk.columns,
                                 result->dtype);
            else if (batched + STRIP == BATCH || top + STRIP >= desk.bottom)
                write_pixels(job, &desk, top - batched, batched + height, sums - batched * job->width);
        }
    }
}

/* Chooses the pieces and the size of a task. Pieces depend on the weight alone, so threads never change a result. */
static i64 plan_gemm(Gemm *job, i64 cache_bytes, i64 threads) {
    const i64 span = job->w->span, columns = job->w->rows;
    job->taps = job->w->columns / span;
    job->piece = MIN(span, ROUND_UP(CEIL_DIV(span, CEIL_DIV(span, DEPTH / ITEM)), 64));
    job->pieces_per_tap = CEIL_DIV(span, job->piece);
    job->pieces_per_block = MIN(PIECES, DEPTH / ROUND_UP(job->piece * ITEM, 16));
    i64 panels = MAX(1, MIN(WIDEST, cache_bytes * 9 / 16 / DEPTH) / PANEL);
    i64 across = CEIL_DIV(columns, panels * PANEL), down = CEIL_DIV(job->rows, TALLEST);
    for (;;) {
        job->width = ROUND_UP(CEIL_DIV(columns, across), PANEL);
        job->height = ROUND_UP(CEIL_DIV(job->rows, down), STRIP);
        i64 tasks = CEIL_DIV(columns, job->width) * CEIL_DIV(job->rows, job->height);
        if (threads == 1 || tasks >= 6 * threads) return tasks;
        /* Each cut of the rows unpacks the weights once more, which costs more than buffering the rows again. */
        if (job->width > PANEL && job->height < 8 * job->width)
            across++;
        else if (job->height > BATCH && (tasks < threads || job->height > 4 * BATCH))
            down++;
        else
            return tasks;
    }
}

/* The same ending for int32 sums [rows, columns] that torch's matmul made, as a part of a wider result. */
typedef struct {
    const int32_t *sums;
    const float *row_scale, *row_total, *scale, *zero, *bias; /* the last two may be NULL */
    void *out;
    i64 rows, columns, stride, dtype, step;
} Scaling;

static void scale_sums_task(const void *data, i64 index, void *scratch) {
    const Scaling *job = data;
    float *restrict row = scratch;
    for (i64 m = index * job->step; m < MIN(job->rows, (index + 1) * job->step); m++) {
        const int32_t *sums = job->sums + m * job->columns;
        const float scale = job->row_scale[m], total = job->row_total[m];
        for (i64 n = 0; n < job->columns; n++) row[n] = sums[n] * job->scale[n] * scale;
        for (i64 n = 0; job->zero && n < job->columns; n++) row[n] += total * job->zero[n];
        for (i64 n = 0; job->bias && n < job->columns; n++) row[n] += job->bias[n];
        write_floats(job->out, m * job->stride, row, job->columns, job->dtype);
    }
}
