/* The innermost step of the int8 matmul: a strip of rows times a panel of columns, summed in registers.
 *
 * Without VNNI, multiplying is the bottleneck, and Winograd's inner product halves it:
 *     x0 w0 + x1 w1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1
 * where the last two terms belong to a row or a column alone. In int16 that is exact.
 */
#define STRIP (VNNI ? 6 : 4)          /* rows in a tile */
#define VECTORS (LANES == 16 ? 4 : 2) /* across a tile: as many as the registers hold */
#define PANEL (VECTORS * LANES)
#define ITEM (VNNI ? 1 : 2) /* bytes that a code takes as an operand */
#define DEPTH (VNNI ? 3072 : 2048) /* bytes of each row in a block */
#define PITCH (DEPTH + 64)  /* of buffered rows: no multiple of 1024, so that they fall into different cache sets */
#define AHEAD (4 * ITEM)    /* rows that one tile fetches: the turns of its loop that use up a cache line of codes */

/* Buffers codes as operands, padded with zeros to `bytes`. VNNI takes activations unsigned, 128 higher. */
INLINE void buffer_codes(char *to, const int8_t *from, i64 count, i64 bytes, int weights) {
    i64 i = 0;
#if VNNI
    for (; i + 4 * LANES <= count; i += 4 * LANES) store(to + i, (vf)((vu)load(from + i) ^ (weights ? 0 : 0x80808080)));
    for (; i + 8 <= count; i += 8) {
        uint64_t eight;
        memcpy(&eight, from + i, 8);
        eight ^= weights ? 0 : 0x8080808080808080;
        memcpy(to + i, &eight, 8);
    }
    for (; i < count; i++) to[i] = from[i] ^ (weights ? 0 : 0x80);
#else
#if HAS_AVX2
    for (; i + 16 <= count; i += 16)
        _mm256_storeu_si256((void *)(to + 2 * i), _mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)(from + i))));
#endif
    for (; i < count; i++) ((int16_t *)to)[i] = from[i];
#endif
    if (count * ITEM < bytes) memset(to + count * ITEM, 0, bytes - count * ITEM);
}

INLINE vi add_operands(vi sum, vi operands, int weights) {
    const vi ones = splat_int(VNNI ? 0x01010101 : 0x00010001);
    return weights ? dot(sum, operands, ones) : dot(sum, ones, operands);
}

INLINE int32_t sum_operands(const char *row, i64 bytes, int weights) {
    vi even = {0}, odd = {0};
    i64 i = 0;
    for (; i + 8 * LANES <= bytes; i += 8 * LANES) {
        even = add_operands(even, (vi)load(row + i), weights);
        odd = add_operands(odd, (vi)load(row + i + 4 * LANES), weights);
    }
    for (; i < bytes; i += 4 * LANES)
        even = add_operands(even, (vi)load(row + i) & (lane_numbers() < (int)(bytes - i) / 4), weights);
    return int_sum_of(even + odd);
}

/* The sum of x0 x1 over a buffered row, where x0 and x1 lie in neighbouring words. */
INLINE int32_t sum_pairs(const char *row, i64 bytes) {
    typedef uint64_t Pairs __attribute__((vector_size(4 * LANES)));
    vi sum = {0};
    i64 i = 0;
    for (; i + 4 * LANES <= bytes; i += 4 * LANES) sum = dot(sum, (vi)load(row + i), (vi)((Pairs)load(row + i) >> 32));
    if (i < bytes) {
        vi rest = (vi)load(row + i) & (lane_numbers() < (int)(bytes - i) / 4);
        sum = dot(sum, rest, (vi)((Pairs)rest >> 32));
    }
    return int_sum_of(sum);
}

/* Adds the products of four words of depth to a tile. */
INLINE void multiply_words(vi sum[STRIP][VECTORS], const char *strip, const char *panel) {
    UNROLLED for (int word = 0; word < 4; word += ITEM) {
        vi w[ITEM][VECTORS], x[ITEM];
        UNROLLED for (int i = 0; i < ITEM; i++) UNROLLED for (int v = 0; v < VECTORS; v++)
            w[i][v] = (vi)load(panel + 4 * ((word + i) * PANEL + v * LANES));
        UNROLLED for (int m = 0; m < STRIP; m++) {
            UNROLLED for (int i = 0; i < ITEM; i++) x[i] =
                splat_int(*(const int32_t *)(strip + m * PITCH + 4 * (word + i)));
            UNROLLED for (int v = 0; v < VECTORS; v++)
#if VNNI
                sum[m][v] = dot(sum[m][v], w[0][v], x[0]);
#else
                sum[m][v] = crossed_dot(sum[m][v], x[0], x[1], w[0][v], w[1][v]);
#endif
        }
    }
}

typedef struct {
    const char *strip, *panel;
    i64 bytes;
    const float *row_scale, *scale, *zero; /* zero may be NULL */
    const int32_t *row_sums;
    const int32_t *row_offset, *offset; /* where the sums start, to cancel what the products hold too much */
    const int8_t *const *upcoming; /* the next strip's codes, to be fetched meanwhile */
    const float *from;             /* what the tile is added to */
    float *to;
    i64 from_stride, to_stride;
} Tile;

#ifndef __clang__
__attribute__((optimize("no-tree-coalesce-vars"))) /* else GCC copies sums from register to register in the loop */
#endif
static __attribute__((noinline)) void multiply_tile(const Tile *tile) {
    vi sum[STRIP][VECTORS];
    UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++) {
        sum[m][v] = (vi)load(tile->offset + v * LANES) + (VNNI ? 0 : tile->row_offset[m]);
        __builtin_prefetch(tile->from + m * tile->from_stride + v * LANES, 0, 2);
    }
    const char *strip = tile->strip, *panel = tile->panel, *end = strip + tile->bytes;
    const int8_t *const *upcoming = tile->upcoming;
    uint64_t turn = 0;
    do { /* one flat loop with no branch, which compilers keep in registers: each turn fetches one line of one row */
        __builtin_prefetch(upcoming[turn % AHEAD] + turn / AHEAD * 64, 0, 2);
        multiply_words(sum, strip, panel);
        strip += 16, panel += 16 * PANEL, turn++;
    } while (strip < end);
    const Tile t = *tile;
    UNROLLED for (int m = 0; m < STRIP; m++) UNROLLED for (int v = 0; v < VECTORS; v++) {
        vf value = to_float(sum[m][v]) * load(t.scale + v * LANES);
        if (t.zero) value = fmadd(splat(t.row_sums[m]), load(t.zero + v * LANES), value);
        value = fmadd(value, splat(t.row_scale[m]), load(t.from + m * t.from_stride + v * LANES));
        store(t.to + m * t.to_stride + v * LANES, value);
    }
}
