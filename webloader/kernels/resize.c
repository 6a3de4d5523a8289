/* Resize with antialiasing, to the bits that Pillow gives.
 *
 * Each pass makes a new line as a weighted sum of old ones. Going down, the lines are rows. Going across, a band of
 * rows is transposed first, so that the same loop serves. Transposing also changes between planar and interleaved.
 */
#include <math.h>

#include "image.h"

enum {
    PRECISION = 22, /* bits of a weight after the point, as in Pillow */
    LOW_BITS = 11,  /* a weight is split in two here, since vectors multiply 16 bits at a time */
    BAND = 32,      /* rows, so that a column of one channel fills a vector */
    WIDEST = 1 << 16, /* a band takes the room of all its rows, however few the image has */
    TILE = 16,      /* the side of a square that is transposed at a time */
    PIECE = 16,     /* bytes whose sums fit in registers */
};

/* The weights of two neighbouring lines. */
typedef struct {
    int16_t high[2], low[2];
} WeightPair;

/* For each new line, the first old line that it draws on, and `taps` weights. Together they use `begin` to `end`. */
typedef struct {
    int *firsts;
    WeightPair *weights;
    int count, taps, begin, end;
} Filter;

/* Weights */

static double bilinear(double x) { return x < 1 ? 1 - x : 0; }

static double bicubic(double x) {
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* Where a new line lies among the old ones, and which of them it reaches. */
typedef struct {
    double centre;
    int first, last;
} Reach;

static Reach reach_of(const Axis *axis, int line, double scale, double support, int limit) {
    double centre = axis->start + (axis->first + line + 0.5) * scale;
    return (Reach){centre, MAX((int)(centre - support + 0.5), 0), MIN((int)(centre + support + 0.5), limit)};
}

/* For `count` new lines out of `limit` old ones. The order of the operations on doubles is Pillow's. */
static bool make_filter(Filter *filter, const Axis *axis, bool cubic, int limit, int count) {
    bool inside = 0 <= axis->start && axis->start < axis->end && axis->end <= (float)limit;
    if (!inside || axis->first < 0 || axis->resized < count || axis->first > axis->resized - count) return false;
    double scale = (double)(axis->end - axis->start) / axis->resized;
    double stretch = MAX(scale, 1), support = (cubic ? 2 : 1) * stretch, shrink = 1 / stretch;

    int taps = 0;
    for (int line = 0; line < count; line++) {
        Reach reach = reach_of(axis, line, scale, support, limit);
        if (reach.first >= reach.last) return false;
        taps = MAX(taps, reach.last - reach.first);
    }
    size_t pairs = (taps + 1) / 2;
    *filter = (Filter){
        .firsts = malloc(count * sizeof(int)),
        .weights = calloc(count * pairs, sizeof(WeightPair)),
        .count = count,
        .taps = taps,
        .begin = reach_of(axis, 0, scale, support, limit).first,
        .end = reach_of(axis, count - 1, scale, support, limit).last,
    };
    double *exact = malloc(taps * sizeof(double));
    bool allocated = filter->firsts && filter->weights && exact;

    for (int line = 0; allocated && line < count; line++) {
        Reach reach = reach_of(axis, line, scale, support, limit);
        double sum = 0;
        for (int old = reach.first; old < reach.last; old++) {
            double distance = fabs((old - reach.centre + 0.5) * shrink);
            sum += exact[old - reach.first] = cubic ? bicubic(distance) : bilinear(distance);
        }
        /* A line that reaches fewer than `taps` gets weights of zero, on the side where there are old lines. */
        int first = MIN(reach.first, filter->end - taps);
        filter->firsts[line] = first - filter->begin;
        for (int old = reach.first; sum != 0 && old < reach.last; old++) {
            double share = exact[old - reach.first] / sum * (1 << PRECISION);
            int32_t weight = (int32_t)(share < 0 ? share - 0.5 : share + 0.5);
            WeightPair *pair = &filter->weights[line * pairs + (old - first) / 2];
            /* Towards zero, so that neither half is larger than the weight, and thousands of them cannot overflow. */
            pair->high[(old - first) % 2] = (int16_t)(weight / (1 << LOW_BITS));
            pair->low[(old - first) % 2] = (int16_t)(weight % (1 << LOW_BITS));
        }
    }
    free(exact);
    return allocated;
}

/* Weighted sums */

/* Rows or columns of bytes. Line n starts at `data + n * step`. */
typedef struct {
    uint8_t *data;
    ptrdiff_t step;
} Lines;

/* At most PIECE bytes of one new line. */
INLINE void weigh_bytes(const uint8_t *old, ptrdiff_t step, const WeightPair *weights, int taps, uint8_t *restrict new,
                        int count) {
    int32_t high[PIECE] = {0}, low[PIECE] = {0};
    for (int tap = 0; tap < taps; tap++) {
        const uint8_t *values = old + tap * step;
        int16_t high_weight = weights[tap / 2].high[tap % 2], low_weight = weights[tap / 2].low[tap % 2];
        AS_VECTORS for (int i = 0; i < count; i++) high[i] += values[i] * high_weight, low[i] += values[i] * low_weight;
    }
    AS_VECTORS for (int i = 0; i < count; i++) {
        int32_t sum = high[i] + ((low[i] + (1 << (PRECISION - 1))) >> LOW_BITS);
        new[i] = clamp_to_byte((int16_t)(sum >> (PRECISION - LOW_BITS)));
    }
}

/* Makes all the filter's new lines. Line 0 of `from` is its `begin`. */
static void weigh_portable(Lines from, const Filter *filter, Lines to, int length) {
    const WeightPair *weights = filter->weights;
    for (int line = 0; line < filter->count; line++, weights += (filter->taps + 1) / 2) {
        const uint8_t *old = from.data + filter->firsts[line] * from.step;
        uint8_t *new = to.data + line * to.step;
        int at = 0;
        for (; at + PIECE <= length; at += PIECE) {
            weigh_bytes(old + at, from.step, weights, filter->taps, new + at, PIECE);
        }
        if (at < length) weigh_bytes(old + at, from.step, weights, filter->taps, new + at, length - at);
    }
}

#if HAS_AVX2
AVX2 INLINE __m256i both_halves(const int16_t halves[2]) {
    int32_t both;
    memcpy(&both, halves, sizeof both);
    return _mm256_set1_epi32(both);
}

AVX2 INLINE void weigh_32_bytes(const uint8_t *old, ptrdiff_t step, const WeightPair *weights, int taps, uint8_t *new) {
    __m256i zero = _mm256_setzero_si256(), high[4], low[4];
    for (int i = 0; i < 4; i++) high[i] = zero, low[i] = _mm256_set1_epi32(1 << (PRECISION - 1));
    for (int tap = 0; tap < taps; tap += 2) {
        __m256i first = _mm256_loadu_si256((const __m256i *)(old + tap * step));
        __m256i second = tap + 1 < taps ? _mm256_loadu_si256((const __m256i *)(old + (tap + 1) * step)) : zero;
        __m256i front = _mm256_unpacklo_epi8(first, second), back = _mm256_unpackhi_epi8(first, second);
        __m256i pairs[4] = {_mm256_unpacklo_epi8(front, zero), _mm256_unpackhi_epi8(front, zero),
                            _mm256_unpacklo_epi8(back, zero), _mm256_unpackhi_epi8(back, zero)};
        for (int i = 0; i < 4; i++) {
            high[i] = _mm256_add_epi32(high[i], _mm256_madd_epi16(pairs[i], both_halves(weights[tap / 2].high)));
            low[i] = _mm256_add_epi32(low[i], _mm256_madd_epi16(pairs[i], both_halves(weights[tap / 2].low)));
        }
    }
    for (int i = 0; i < 4; i++) {
        high[i] = _mm256_add_epi32(high[i], _mm256_srai_epi32(low[i], LOW_BITS));
        high[i] = _mm256_srai_epi32(high[i], PRECISION - LOW_BITS);
    }
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(high[0], high[1]), _mm256_packs_epi32(high[2], high[3]));
    _mm256_storeu_si256((__m256i *)new, bytes);
}

AVX2 INLINE void weigh_with_taps(Lines from, const Filter *filter, Lines to, int length, int taps) {
    const WeightPair *weights = filter->weights;
    for (int line = 0; line < filter->count; line++, weights += (taps + 1) / 2) {
        const uint8_t *old = from.data + filter->firsts[line] * from.step;
        for (int next = 0; next < length; next += 32) {
            int at = MIN(next, length - 32); /* the last vector overlaps the one before */
            weigh_32_bytes(old + at, from.step, weights, taps, to.data + line * to.step + at);
        }
    }
}

/* The usual numbers of taps are written out, so that their loops are unrolled. */
AVX2 static void weigh_avx2(Lines from, const Filter *filter, Lines to, int length) {
    if (length < 32) weigh_portable(from, filter, to, length);
    else if (filter->taps == 2) weigh_with_taps(from, filter, to, length, 2);
    else if (filter->taps == 3) weigh_with_taps(from, filter, to, length, 3);
    else if (filter->taps == 4) weigh_with_taps(from, filter, to, length, 4);
    else weigh_with_taps(from, filter, to, length, filter->taps);
}
#endif

/* Transposing */

/* Of 16 lines of 16 bytes. Four perfect shuffles swap the two halves of each byte's index, and compile to vectors. */
static void transpose_tile_portable(Lines from, Lines to) {
    enum { HALF = TILE * TILE / 2 };
    uint8_t tile[2 * HALF], shuffled[2 * HALF];
    for (int line = 0; line < TILE; line++) memcpy(tile + line * TILE, from.data + line * from.step, TILE);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < HALF; i++) shuffled[2 * i] = tile[i], shuffled[2 * i + 1] = tile[HALF + i];
        for (int i = 0; i < HALF; i++) tile[2 * i] = shuffled[i], tile[2 * i + 1] = shuffled[HALF + i];
    }
    for (int line = 0; line < TILE; line++) memcpy(to.data + line * to.step, tile + line * TILE, TILE);
}

#if HAS_AVX2
/* A vector holds line n and line n + 8. Three shuffles and a move across the halves then make two new lines of it. */
AVX2 static void transpose_tile_avx2(Lines from, Lines to) {
    __m256i lines[8], shuffled[8];
    for (int i = 0; i < 8; i++) {
        __m128i upper = _mm_loadu_si128((const __m128i *)(from.data + i * from.step));
        __m128i lower = _mm_loadu_si128((const __m128i *)(from.data + (i + 8) * from.step));
        lines[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(upper), lower, 1);
    }
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 4; i++) {
            shuffled[2 * i] = _mm256_unpacklo_epi8(lines[i], lines[i + 4]);
            shuffled[2 * i + 1] = _mm256_unpackhi_epi8(lines[i], lines[i + 4]);
        }
        for (int i = 0; i < 8; i++) lines[i] = shuffled[i];
    }
    for (int i = 0; i < 8; i++) {
        __m256i two = _mm256_permute4x64_epi64(lines[i], _MM_SHUFFLE(3, 1, 2, 0));
        _mm_storeu_si128((__m128i *)(to.data + 2 * i * to.step), _mm256_castsi256_si128(two));
        _mm_storeu_si128((__m128i *)(to.data + (2 * i + 1) * to.step), _mm256_extracti128_si256(two, 1));
    }
}
#endif

/* From `count` lines of `length` bytes to `length` lines of `count`. */
static void transpose(Lines from, Lines to, int count, int length) {
    if (count < TILE || length < TILE) {
        for (int line = 0; line < count; line++) {
            for (int at = 0; at < length; at++) to.data[at * to.step + line] = from.data[line * from.step + at];
        }
        return;
    }
    for (int next_line = 0; next_line < count; next_line += TILE) {
        for (int next = 0; next < length; next += TILE) {
            int line = MIN(next_line, count - TILE), at = MIN(next, length - TILE); /* the last tiles overlap */
            Lines source = {from.data + line * from.step + at, from.step};
            Lines target = {to.data + at * to.step + line, to.step};
            CHOOSE(transpose_tile_avx2, transpose_tile_portable)(source, target);
        }
    }
}

/* The passes. Their images are bytes, planar or interleaved, and `from` starts at the filter's `begin`. */

/* A row is one run of bytes if it is interleaved, and one for each channel if it is planar. */
static int runs_in_row(const Image *image) { return is_planar(image) ? image->channels : 1; }

static int run_length(const Image *image) { return image->width * image->channels / runs_in_row(image); }

static Lines rows_from(const Image *image, int y, int run) {
    return (Lines){value_at(image, y, 0, run), image->row_step};
}

/* The lines of a transposed band that a run fills. A band holds BAND bytes for each channel of each column. */
static Lines columns_in(uint8_t *band, const Image *image, int run) {
    return (Lines){band + run * BAND, runs_in_row(image) * BAND};
}

/* `to` has the layout of `from`. */
static void resize_down(const Image *from, const Filter *filter, const Image *to) {
    for (int run = 0; run < runs_in_row(from); run++) {
        CHOOSE(weigh_avx2, weigh_portable)(rows_from(from, 0, run), filter, rows_from(to, 0, run), run_length(from));
    }
}

static bool resize_across(const Image *from, const Filter *filter, bool flip, const Image *to) {
    ptrdiff_t column = from->channels * BAND;
    uint8_t *old = calloc((size_t)from->width + to->width, column);
    if (!old) return false;
    uint8_t *new = old + from->width * column;
    Lines new_columns = flip ? (Lines){new + (to->width - 1) * column, -column} : (Lines){new, column};
    for (int next = 0; next < from->height; next += BAND) {
        int y = MAX(MIN(next, from->height - TILE), 0), rows = MIN(from->height - y, BAND);
        for (int run = 0; run < runs_in_row(from); run++) {
            transpose(rows_from(from, y, run), columns_in(old, from, run), rows, run_length(from));
        }
        CHOOSE(weigh_avx2, weigh_portable)((Lines){old, column}, filter, new_columns, (int)column);
        for (int run = 0; run < runs_in_row(to); run++) {
            transpose(columns_in(new, to, run), rows_from(to, y, run), run_length(to), rows);
        }
    }
    free(old);
    return true;
}

/* `from` is just the part that the filters use. */
static bool resize_both(const Image *from, const Filter *down, const Filter *across, const Resize *resize,
                        const Image *to) {
    Image half = resize->down_first ? new_image(to->height, from->width, to->channels, is_planar(from))
                                    : new_image(from->height, to->width, to->channels, is_planar(to));
    bool done = half.data != NULL;
    if (done && resize->down_first) {
        resize_down(from, down, &half);
        done = resize_across(&half, across, resize->flip, to);
    } else if (done) {
        done = resize_across(from, across, resize->flip, &half);
        if (done) resize_down(&half, down, to);
    }
    free(half.data);
    return done;
}

/* The passes take only bytes in one of the two layouts, so anything else goes through a copy. */
static bool resize_any_layout(Image from, const Filter *down, const Filter *across, const Resize *resize,
                              const Image *to) {
    if (from.channel_step == 0) from.channels = 1; /* grey that stands for RGB is resized once */
    Image source = from, result = *to;
    bool copies_source = !is_planar(&from) && !is_interleaved(&from);
    bool copies_result = to->is_float || from.channels < to->channels;
    if (copies_source) source = new_image(from.height, from.width, from.channels, true);
    if (copies_result) result = new_image(to->height, to->width, from.channels, is_planar(to));

    bool done = source.data && result.data;
    if (done && copies_source) copy_image(&from, &source);
    done = done && resize_both(&source, down, across, resize, &result);
    if (done && copies_result) {
        if (result.channels < to->channels) result.channels = to->channels, result.channel_step = 0;
        copy_image(&result, to);
    }
    if (copies_source) free(source.data);
    if (copies_result) free(result.data);
    return done;
}

bool resize_image(const Image *from, const Resize *resize, const Image *to) {
    if (from->is_float || from->channels != to->channels || !(is_planar(to) || is_interleaved(to))) return false;
    if (!from->height || !from->width || !to->height || !to->width) return false;
    if (MAX(from->width, to->width) > WIDEST) return false;
    Filter down = {0}, across = {0};
    bool done = make_filter(&down, &resize->rows, resize->bicubic, from->height, to->height) &&
                make_filter(&across, &resize->columns, resize->bicubic, from->width, to->width);
    if (done) {
        Image used = *from;
        used.data = value_at(from, down.begin, across.begin, 0);
        used.height = down.end - down.begin;
        used.width = across.end - across.begin;
        done = resize_any_layout(used, &down, &across, resize, to);
    }
    free(down.firsts), free(down.weights), free(across.firsts), free(across.weights);
    return done;
}
