/* The inverse DCT, at full and reduced sizes, with the constants and rounding of libjpeg's accurate integer method.
 *
 * That method multiplies and adds with no rounding within a pass, so each pass is a product with a matrix of integers.
 * The first goes down the columns and the second along the rows.
 */
#include "jpeg.h"

enum {
    /* A picture's coefficients stay within about 1,024, and the first pass's results within about 4,096. */
    LARGEST_COEFFICIENT = 1800, /* so the first pass cannot wrap round 16 bits and look small again */
    LARGEST_HALFWAY = 8191,     /* all ones, so that magnitudes can be ORed before they are compared with it */
    FRACTION_BITS = 2, /* that the first pass keeps */
};

/* Frequencies come in this order, since vectors multiply and add pairs. Even ones come first. */
static const uint8_t SLOT_OF_FREQUENCY[8] = {0, 4, 2, 5, 1, 6, 3, 7};

/* For the first half of the outputs, a weight for each slot. The second half has the odd ones negated. */
typedef struct {
    int precision;
    int32_t weights[4][8];
} Matrix;

static const Matrix EIGHT = {13, {{8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260},
                                  {8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436},
                                  {8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633},
                                  {8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363}}};
static const Matrix FOUR = {14, {{16384, 0, 15137, -6270, 20995, 7373, -4926, -4176},
                                 {16384, 0, -15137, 6270, 8697, -17799, 11893, -1730}}};
static const Matrix TWO = {15, {{32768, 0, 0, 0, 29692, -10426, 6967, -5906}}};

INLINE const Matrix *matrix_for(int size) { return size == 8 ? &EIGHT : size == 4 ? &FOUR : &TWO; }

INLINE int first_shift(int size) { return matrix_for(size)->precision - FRACTION_BITS; }

INLINE int second_shift(int size) { return matrix_for(size)->precision + FRACTION_BITS + 3; }

/* A Block is four pairs of rows, and in each the two rows alternate. */
INLINE int place_of_slots(int row, int column) { return row / 2 * 16 + column * 2 + row % 2; }

int place_in_block(int zigzag) {
    bool from_end = zigzag >= 36; /* the zigzag is the same from its other end */
    int along = from_end ? 63 - zigzag : zigzag, diagonal = 0;
    while (along > diagonal) along -= ++diagonal;
    int row = diagonal % 2 ? along : diagonal - along, column = diagonal - row;
    if (from_end) row = 7 - row, column = 7 - column;
    return place_of_slots(SLOT_OF_FREQUENCY[row], SLOT_OF_FREQUENCY[column]);
}

void make_quantiser(Quantiser *quantiser, const uint8_t *steps) {
    for (int zigzag = 0; zigzag < 64; zigzag++) {
        int place = place_in_block(zigzag);
        quantiser->steps.values[place] = steps[zigzag];
        quantiser->limits.values[place] = LARGEST_COEFFICIENT / MAX(steps[zigzag], 1);
    }
}

/* One pass over eight lines side by side. */
INLINE void pass_portable(int16_t in[8][8], int16_t out[8][8], int size, int shift) {
    AS_VECTORS for (int line = 0; line < 8; line++) {
        for (int n = 0; n < size / 2; n++) {
            const int32_t *weights = matrix_for(size)->weights[n];
            int32_t even = 1 << (shift - 1), odd = 0;
            for (int slot = 0; slot < 4; slot++) {
                even += in[slot][line] * weights[slot];
                odd += in[slot + 4][line] * weights[slot + 4];
            }
            out[n][line] = (int16_t)((even + odd) >> shift);
            out[size - 1 - n][line] = (int16_t)((even - odd) >> shift);
        }
    }
}

/* Three perfect shuffles swap the two halves of each value's index. */
INLINE void transpose_portable(int16_t from[8][8], int16_t to[8][8]) {
    int16_t first[64], second[64];
    memcpy(first, from, sizeof first);
    for (int i = 0; i < 32; i++) second[2 * i] = first[i], second[2 * i + 1] = first[32 + i];
    for (int i = 0; i < 32; i++) first[2 * i] = second[i], first[2 * i + 1] = second[32 + i];
    for (int i = 0; i < 32; i++) second[2 * i] = first[i], second[2 * i + 1] = first[32 + i];
    memcpy(to, second, sizeof second);
}

/* Negative if the value lies beyond the limit, in either direction. */
INLINE int16_t room_within(int16_t value, int16_t limit) { return (int16_t)(limit - value) | (int16_t)(limit + value); }

INLINE bool transform_portable(Block *block, const Quantiser *quantiser, uint8_t *samples, ptrdiff_t row_step,
                               int size) {
    int16_t products[64], in[8][8], out[8][8] = {{0}}, room = 0;
    for (int place = 0; place < 64; place++) {
        room |= room_within(block->values[place], quantiser->limits.values[place]);
        products[place] = (int16_t)(block->values[place] * quantiser->steps.values[place]);
    }
    memset(block->values, 0, sizeof products);
    if (room < 0) return false;
    for (int row = 0; row < 8; row += 2) {
        AS_VECTORS for (int column = 0; column < 8; column++) {
            in[row][column] = products[place_of_slots(row, column)];
            in[row + 1][column] = products[place_of_slots(row, column) + 1];
        }
    }
    pass_portable(in, out, size, first_shift(size));
    transpose_portable(out, in);
    AS_VECTORS for (int place = 0; place < 64; place++) room |= room_within(((int16_t *)in)[place], LARGEST_HALFWAY);
    if (room < 0) return false;
    pass_portable(in, out, size, second_shift(size));
    transpose_portable(out, in);
    uint8_t bytes[64];
    for (int place = 0; place < 64; place++) bytes[place] = clamp_to_byte((int16_t)(((int16_t *)in)[place] + 128));
    for (int y = 0; y < size; y++) memcpy(samples + y * row_step, bytes + 8 * y, size);
    return true;
}

#if HAS_AVX2
AVX2 INLINE __m256i weigh_pair(__m256i pair, int32_t first, int32_t second) {
    return _mm256_madd_epi16(pair, _mm256_set1_epi32((int32_t)((uint32_t)second << 16 | (uint16_t)first)));
}

/* Each vector of `pairs` holds two slots of eight lines. Outputs past `size` are zero. */
AVX2 INLINE void pass_avx2(const __m256i pairs[4], __m256i out[8], int size, int shift) {
    for (int n = size; n < 8; n++) out[n] = _mm256_setzero_si256();
    for (int n = 0; n < size / 2; n++) {
        const int32_t *w = matrix_for(size)->weights[n];
        /* The first pair is subtracted, since 16 bits hold -32768 but not 32768. */
        __m256i even = _mm256_sub_epi32(_mm256_set1_epi32(1 << (shift - 1)), weigh_pair(pairs[0], -w[0], -w[1]));
        even = _mm256_add_epi32(even, weigh_pair(pairs[1], w[2], w[3]));
        __m256i odd = _mm256_add_epi32(weigh_pair(pairs[2], w[4], w[5]), weigh_pair(pairs[3], w[6], w[7]));
        out[n] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), shift);
        out[size - 1 - n] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), shift);
    }
}

/* From four vectors that each hold the eight slots of two lines, to pairs of slots for all eight lines. */
AVX2 INLINE void lines_to_pairs(const __m256i lines[4], __m256i pairs[4]) {
    __m256 gathered[2][2];
    for (int half = 0; half < 2; half++) {
        __m256 upper = _mm256_castsi256_ps(lines[2 * half]), lower = _mm256_castsi256_ps(lines[2 * half + 1]);
        gathered[0][half] = _mm256_shuffle_ps(upper, lower, _MM_SHUFFLE(2, 0, 2, 0));
        gathered[1][half] = _mm256_shuffle_ps(upper, lower, _MM_SHUFFLE(3, 1, 3, 1));
    }
    for (int n = 0; n < 2; n++) {
        pairs[n] = _mm256_castps_si256(_mm256_permute2f128_ps(gathered[n][0], gathered[n][1], 0x20));
        pairs[n + 2] = _mm256_castps_si256(_mm256_permute2f128_ps(gathered[n][0], gathered[n][1], 0x31));
    }
}

/* Four columns of eight samples become bytes, row by row. */
AVX2 INLINE __m256i columns_to_rows(const __m256i columns[4]) {
    __m128i by_row = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m256i left = _mm256_packs_epi32(columns[0], columns[1]), right = _mm256_packs_epi32(columns[2], columns[3]);
    __m256i bytes = _mm256_add_epi8(_mm256_packs_epi16(left, right), _mm256_set1_epi8(-128));
    return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(by_row));
}

AVX2 INLINE bool transform_avx2(Block *block, const Quantiser *quantiser, uint8_t *samples, ptrdiff_t row_step,
                                int size) {
    __m256i *values = (__m256i *)block->values, pairs[4], lines[4], out[8], excess = _mm256_setzero_si256();
    const __m256i *steps = (const __m256i *)quantiser->steps.values;
    const __m256i *limits = (const __m256i *)quantiser->limits.values;
    for (int n = 0; n < 4; n++) {
        excess = _mm256_or_si256(excess, _mm256_subs_epu16(_mm256_abs_epi16(values[n]), limits[n]));
        pairs[n] = _mm256_mullo_epi16(values[n], steps[n]);
        values[n] = _mm256_setzero_si256();
    }
    pass_avx2(pairs, out, size, first_shift(size));
    __m256i magnitudes = _mm256_setzero_si256();
    for (int n = 0; n < 4; n++) {
        lines[n] = _mm256_packs_epi32(out[2 * n], out[2 * n + 1]);
        magnitudes = _mm256_or_si256(magnitudes, _mm256_abs_epi16(lines[n]));
    }
    excess = _mm256_or_si256(excess, _mm256_subs_epu16(magnitudes, _mm256_set1_epi16(LARGEST_HALFWAY)));
    lines_to_pairs(lines, pairs);
    pass_avx2(pairs, out, size, second_shift(size));

    __m256i left = columns_to_rows(out), right = columns_to_rows(out + 4);
    uint8_t rows[2][2][2][8]; /* they come in the order 0, 1, 4, 5, 2, 3, 6, 7 */
    _mm256_storeu_si256((__m256i *)rows[0], _mm256_unpacklo_epi32(left, right));
    _mm256_storeu_si256((__m256i *)rows[1], _mm256_unpackhi_epi32(left, right));
    for (int y = 0; y < size; y++) memcpy(samples + y * row_step, rows[y / 2 % 2][y / 4][y % 2], size);
    return _mm256_testz_si256(excess, excess);
}
#endif

/* At an eighth of the size, a block is its mean. */
static bool transform_to_mean(Block *block, const Quantiser *quantiser, uint8_t *samples, ptrdiff_t row_step) {
    (void)row_step;
    int sum = block->values[0] * quantiser->steps.values[0];
    memset(block->values, 0, 64 * sizeof(int16_t));
    samples[0] = clamp_to_byte((int16_t)(((sum + 4) >> 3) + 128));
    return abs(sum) <= LARGEST_COEFFICIENT;
}

/* A function for one size, in which the weights are constants. */
#define SIZED(attributes, transform, size)                                                              \
    attributes static bool transform##_##size(Block *block, const Quantiser *quantiser, uint8_t *samples, \
                                              ptrdiff_t row_step) {                                     \
        return transform(block, quantiser, samples, row_step, size);                                    \
    }

SIZED(, transform_portable, 8)
SIZED(, transform_portable, 4)
SIZED(, transform_portable, 2)
#if HAS_AVX2
SIZED(AVX2, transform_avx2, 8)
SIZED(AVX2, transform_avx2, 4)
SIZED(AVX2, transform_avx2, 2)
#endif

Transform *choose_transform(int size) {
    switch (size) {
    case 8: return CHOOSE(transform_avx2_8, transform_portable_8);
    case 4: return CHOOSE(transform_avx2_4, transform_portable_4);
    case 2: return CHOOSE(transform_avx2_2, transform_portable_2);
    default: return transform_to_mean;
    }
}
