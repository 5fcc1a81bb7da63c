/* Reading a packed weight (packing.py), one run of a row at a time, as floats or as int8.
 *
 * A run starts at a multiple of 8 columns and has at most RUN of them. Its buffer needs SLACK entries more.
 * The arithmetic is the reference's step for step, with no fused multiply-add, so that the results are equal.
 */
#define RUN 3072

enum { INT8, OFFSET, UNSIGNED, FP8, TABLE, FP4, GRID };

typedef struct {
    const uint8_t *codes;
    const void *scale, *zero;
    const float *values;               /* of each code */
    const float *outer, *scale_values; /* of a grid: each row's scale, and the value of each byte if `scale` has bytes */
    i64 rows, columns, row_bytes, group, groups, bits, kind, scale_dtype;
    i64 span;   /* columns that share an int8 scale: the row, or one tap of a convolution */
    i64 direct; /* whether codes enter an int8 matmul with no second rounding */
    i64 flip;   /* of an OFFSET code, before the offset is subtracted */
    i64 mantissa, exponent_bias, last_finite; /* of an fp8 type */
    double low, high;                         /* the range of `values` */
} Weight;

/* Spreads one field to a byte for each code. The first field sets the bytes, and later ones add their bits. */
INLINE void unpack_field(uint8_t *to, const uint8_t *from, i64 count, int width, int shift) {
    i64 i = 0;
#if HAS_AVX2
    for (; i + 32 <= count; i += 32, from += 4 * width) {
        __m256i v;
        if (width == 4) {
            v = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)from));
            v = (v | _mm256_slli_epi16(v, 4)) & _mm256_set1_epi8(15);
        } else if (width == 2) {
            v = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)from));
            v |= _mm256_slli_epi32(v, 12);
            v = (v | _mm256_slli_epi32(v, 6)) & _mm256_set1_epi8(3);
        } else {
            const i64 ones = 0x0101010101010101;
            int32_t word;
            memcpy(&word, from, 4);
            v = _mm256_shuffle_epi8(_mm256_set1_epi32(word), _mm256_setr_epi64x(0, ones, 2 * ones, 3 * ones));
            v = _mm256_min_epu8(v & _mm256_set1_epi64x(0x8040201008040201), _mm256_set1_epi8(1));
        }
        if (shift) v = _mm256_slli_epi16(v, shift) | _mm256_loadu_si256((const void *)(to + i));
        _mm256_storeu_si256((void *)(to + i), v);
    }
#endif
    for (; i < count; i += 8, from += width) {
        uint64_t v = 0, earlier = 0;
        memcpy(&v, from, width);
        v = (v | v << (32 - 4 * width)) & 0x0000000100000001u * ((1u << 4 * width) - 1);
        v = (v | v << (16 - 2 * width)) & 0x0001000100010001u * ((1u << 2 * width) - 1);
        v = (v | v << (8 - width)) & 0x0101010101010101u * ((1u << width) - 1);
        if (shift) memcpy(&earlier, to + i, 8);
        v = v << shift | earlier;
        memcpy(to + i, &v, 8);
    }
}

/* A byte for each code: in place where they are stored so and the slack is inside the plane, else in `buffer`. */
static const uint8_t *read_codes(const Weight *w, i64 row, i64 start, i64 count, uint8_t *buffer) {
    const uint8_t *from = w->codes + row * w->row_bytes;
    if (w->bits == 8) {
        int inside = row * w->row_bytes + start + count + SLACK <= w->rows * w->row_bytes;
        return inside ? from + start : memcpy(buffer, from + start, count);
    }
    i64 octets = CEIL_DIV(w->columns, 8);
    int shift = 0;
    UNROLLED for (int width = 4; width; width /= 2) {
        if (!(w->bits & width)) continue;
        unpack_field(buffer, from + start / 8 * width, count, width, shift);
        from += octets * width;
        shift += width;
    }
    return buffer;
}

/* Asks for a run ahead of its use. Runs are too short and too far apart for the hardware to see them coming. */
INLINE void prefetch_run(const Weight *w, i64 row, i64 start, i64 count) {
    if (row >= w->rows) return;
    const uint8_t *from = w->codes + row * w->row_bytes;
    UNROLLED for (int width = 8; width; width /= 2) {
        if (!(w->bits & width)) continue;
        for (i64 at = start / 8 * width; at < (start + count) / 8 * width; at += 64)
            __builtin_prefetch(from + at, 0, 2);
        from += CEIL_DIV(w->columns, 8) * width;
    }
}

/* The scales and zero points of the groups that a run touches. A grid has its outer scale in place of zero points. */
typedef struct {
    float scale[RUN + SLACK], zero[RUN + SLACK];
    i64 count, first_end; /* where the first group ends, counted from the start of the run */
} Groups;

INLINE void read_groups(Groups *groups, const Weight *w, i64 row, i64 start, i64 count) {
    i64 first = start / w->group, at = row * w->groups + first;
    groups->count = (start + count - 1) / w->group - first + 1;
    groups->first_end = (first + 1) * w->group - start;
    i64 whole = MIN(ROUND_UP(groups->count, LANES), w->rows * w->groups - at); /* whole vectors are faster to read */
    if (w->scale_values)
        for (i64 g = 0; g < groups->count; g++) groups->scale[g] = w->scale_values[((const uint8_t *)w->scale)[at + g]];
    else
        read_floats(groups->scale, w->scale, at, whole, w->scale_dtype);
    for (i64 g = 0; w->outer && g < groups->count; g += LANES) store(groups->zero + g, splat(w->outer[row]));
    if (w->zero) read_floats(groups->zero, w->zero, at, whole, w->scale_dtype);
}

/* Visits group `g`, columns `from` to `to`. A vector may spill into the next group, which then overwrites that. */
#define EACH_GROUP(groups, size, columns) \
    for (i64 g = 0, from = 0, to = MIN((groups).first_end, columns); from < (columns); \
         g++, from = to, to = MIN(to + (size), columns))

INLINE vf fp8_values(const Weight *w, const uint8_t *codes) {
    vi code = load_uint8(codes), size = code & 127;
    int mantissa = w->mantissa, bias = w->exponent_bias;
    vi normal = (size << (23 - mantissa)) + ((127 - bias) << 23);
    vi subnormal = (vi)(to_float(size) * (vf)splat_int((128 - bias - mantissa) << 23));
    vi value = choose(size < (1 << mantissa), subnormal, normal) & (size <= (int)w->last_finite);
    return (vf)((vu)value | (vu)(code & 128) << 24);
}

INLINE vf table_values(const float *values, const uint8_t *codes, int mask) { BY_LANE(vf, values[codes[i] & mask]); }

/* A sign and one of 8 magnitudes, which a register holds. */
INLINE vf fp4_values(const float *values, const uint8_t *codes) {
    if (LANES < 8) return table_values(values, codes, 15);
    vi code = load_uint8(codes);
    return (vf)((vu)permute(load(values), code & 7) | (vu)(code & 8) << 28);
}

/* `values` has 16 entries at least. */
INLINE vf grid_levels(const Weight *w, const uint8_t *codes) {
    vi code = load_uint8(codes);
    if (w->bits > 4) return to_float(code - (1 << (w->bits - 1)));
    if (LANES < 8) return table_values(w->values, codes, 15);
    vf low = permute(load(w->values), code & (LANES - 1));
    return LANES > 8 ? low : (vf)choose(code < 8, (vi)low, (vi)permute(load(w->values + 8), code & 7));
}

/* The nearest int8 but -128. */
INLINE vf on_grid(vf v) {
    vi top = (vi)splat(127), size = magnitude(v);
    return to_float(nearest((vf)(choose(size > top, top, size) | ((vi)v ^ size))));
}

INLINE vf weights_of(const Weight *w, int kind, const uint8_t *codes, vf scale, vf zero, int exact) {
    switch (kind) {
    case INT8: return to_float(load_int8(codes)) * scale;
    case OFFSET: return to_float((load_uint8(codes) ^ (int)w->flip) - (1 << (w->bits - 1))) * scale;
    case UNSIGNED:
        return exact ? to_float(load_uint8(codes)) * scale + zero : fmadd(to_float(load_uint8(codes)), scale, zero);
    case FP8: return fp8_values(w, codes) * scale;
    case FP4: return fp4_values(w->values, codes) * scale;
    case GRID: return on_grid(grid_levels(w, codes) * scale) * zero;
    default: return table_values(w->values, codes, (1 << w->bits) - 1) * scale + zero;
    }
}

/* Calls an inline function with the kind as a constant, so that each kind gets a loop of its own. */
#define BY_KIND(w, function, ...) \
    ((w)->kind == INT8       ? function(INT8, __VA_ARGS__) \
     : (w)->kind == OFFSET   ? function(OFFSET, __VA_ARGS__) \
     : (w)->kind == UNSIGNED ? function(UNSIGNED, __VA_ARGS__) \
     : (w)->kind == FP8      ? function(FP8, __VA_ARGS__) \
     : (w)->kind == FP4      ? function(FP4, __VA_ARGS__) \
     : (w)->kind == GRID     ? function(GRID, __VA_ARGS__) \
                             : function(TABLE, __VA_ARGS__))

INLINE void scale_codes(int kind, Weight w, const Groups *groups, const uint8_t *codes, i64 count, float *out) {
    EACH_GROUP(*groups, w.group, count) {
        vf scale = splat(groups->scale[g]), zero = splat(w.zero || kind == GRID ? groups->zero[g] : 0);
        for (i64 i = from; i < to; i += LANES) store(out + i, weights_of(&w, kind, codes + i, scale, zero, 1));
    }
}

/* A run as floats, followed by a vector of zeros. */
static void decode_run(const Weight *w, i64 row, i64 start, i64 count, float *out) {
    uint8_t buffer[RUN + SLACK] ALIGNED;
    Groups groups;
    read_groups(&groups, w, row, start, count);
    const uint8_t *codes = read_codes(w, row, start, count, buffer);
    BY_KIND(w, scale_codes, *w, &groups, codes, count, out);
    store(out + count, splat(0));
}

/* The scale and zero point of the int8 codes of one span: `row_scaled` in reference.py. */
static void span_scale(const Weight *w, i64 row, i64 span, float *scale, float *zero) {
    i64 start = span * w->span;
    *zero = 0;
    if (w->direct) {
        i64 at = row * w->groups + (w->groups > 1 ? span : 0);
        *scale = read_float(w->scale, at, w->scale_dtype);
        if (w->zero) *zero = read_float(w->zero, at, w->scale_dtype) + (1 << (w->bits - 1)) * *scale;
        return;
    }
    vi bound = w->outer ? magnitude(splat(127 * w->outer[row])) : (vi){0};
    for (i64 done = 0; !w->outer && done < w->span; done += RUN) {
        Groups groups;
        if (w->kind == FP8) { /* by its peak */
            decode_run(w, row, start + done, MIN(RUN, w->span - done), groups.scale);
            for (i64 i = 0; i < MIN(RUN, w->span - done); i += LANES)
                bound = larger(bound, magnitude(load(groups.scale + i)));
            continue;
        }
        read_groups(&groups, w, row, start + done, MIN(RUN, w->span - done));
        for (int g = 0; g < groups.count; g += LANES) {
            vf step = load(groups.scale + g), base = w->zero ? load(groups.zero + g) : splat(0);
            vi ends = larger(magnitude(step * (float)w->low + base), magnitude(step * (float)w->high + base));
            bound = larger(bound, ends & (lane_numbers() + g < (int)groups.count));
        }
    }
    *scale = step_for(largest_of(bound))[0];
}

#if HAS_AVX2
/* Up to 4 bits a group has 16 levels: round those, and look the codes up. */
static void round_levels(const Weight *w, i64 row, i64 start, i64 count, float step, int8_t *out) {
    uint8_t buffer[RUN + SLACK] ALIGNED;
    int8_t levels[RUN / 16 + 2][16] ALIGNED;
    float values[16] ALIGNED = {0};
    Groups groups;
    read_groups(&groups, w, row, start, count);
    read_floats(values, w->values, 0, 1 << w->bits, FLOAT32);
    const float unit = w->outer ? w->outer[row] / step : 0;
    for (i64 g = 0; g < groups.count; g++) {
        vf scale = splat(groups.scale[g]), zero = splat(w->zero ? groups.zero[g] : 0);
        UNROLLED for (int i = 0; i < 16; i += LANES) {
            vf level = load(values + i) * scale;
            store_int8(levels[g] + i, nearest(w->outer ? on_grid(level) * unit : (level + zero) / step));
        }
    }
    const uint8_t *codes = read_codes(w, row, start, count, buffer);
    const i64 group = w->group;
    EACH_GROUP(groups, group, count) {
        __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)levels[g]));
        for (i64 i = from; i < to; i += 32)
            _mm256_storeu_si256((void *)(out + i), _mm256_shuffle_epi8(table, _mm256_loadu_si256((void *)(codes + i))));
    }
}
#endif

/* A run as int8 for its span's `scale`: in place if it is stored so, else in `out`. */
static const int8_t *int8_run(const Weight *w, i64 row, i64 start, i64 count, float scale, int8_t *out) {
    if (w->direct) {
        typedef uint8_t Bytes __attribute__((vector_size(32), aligned(1), may_alias));
        const uint8_t *codes = read_codes(w, row, start, count, (uint8_t *)out), middle = 1 << (w->bits - 1);
        const uint8_t flip = w->flip;
        if (w->kind == INT8) return (const int8_t *)codes;
        for (i64 i = 0; i < count; i += 32) *(Bytes *)(out + i) = (*(const Bytes *)(codes + i) ^ flip) - middle;
        return out;
    }
#if HAS_AVX2
    if (w->bits <= 4 && w->group >= 16) {
        round_levels(w, row, start, count, scale, out);
        return out;
    }
#endif
    float values[RUN + SLACK] ALIGNED;
    decode_run(w, row, start, count, values);
    for (i64 i = 0; i < count; i += LANES) store_int8(out + i, nearest(load(values + i) / scale));
    return out;
}

/* Whole matrices, for matmuls that torch runs. */
typedef struct {
    const Weight *w;
    void *out;
    i64 dtype, step;
    float *scale, *zero;
} Expansion;

static void decode_task(const void *data, i64 index, void *scratch) {
    const Expansion *job = data;
    const Weight *w = job->w;
    for (i64 row = index * job->step; row < MIN(w->rows, (index + 1) * job->step); row++)
        for (i64 start = 0; start < w->columns; start += RUN) {
            i64 count = MIN(RUN, w->columns - start);
            decode_run(w, row, start, count, scratch);
            write_floats(job->out, row * w->columns + start, scratch, count, job->dtype);
        }
}

static void row_scaled_task(const void *data, i64 index, void *scratch) {
    const Expansion *job = data;
    const Weight *w = job->w;
    for (i64 row = index * job->step; row < MIN(w->rows, (index + 1) * job->step); row++) {
        span_scale(w, row, 0, job->scale + row, job->zero + row);
        for (i64 start = 0; start < w->columns; start += RUN) {
            i64 count = MIN(RUN, w->columns - start);
            const int8_t *codes = int8_run(w, row, start, count, job->scale[row], scratch);
            memcpy((int8_t *)job->out + row * w->columns + start, codes, count);
        }
    }
}
