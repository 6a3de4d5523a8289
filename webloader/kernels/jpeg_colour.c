/* Turn planes of Y, Cb and Cr into RGB, with libjpeg's upsampling and rounding. */
#include "jpeg.h"

/* The chroma of pixel row `y`, for the plane's whole width. A pixel takes three quarters from the nearest sample and
   one from the next nearest, along each axis. `blended` has room for a row of the plane, and one more on each side. */
INLINE const uint8_t *upsample(const Plane *plane, Upsampling by, int y, uint16_t *restrict blended,
                               uint8_t *restrict row) {
    int width = plane->width, near_y = y / by.down;
    const uint8_t *near = plane->data + near_y * plane->row_step;
    if (by.across == 1 && (by.down == 1 || !by.blends)) return near;
    if (!by.blends) {
        for (int x = 0; x < width; x++) row[2 * x] = row[2 * x + 1] = near[x];
        return row;
    }

    int far_y = by.down == 1 ? near_y : y % 2 ? MIN(near_y + 1, plane->height - 1) : MAX(near_y - 1, 0);
    const uint8_t *far = plane->data + far_y * plane->row_step;
    for (int x = 0; x < width; x++) blended[x] = (uint16_t)(3 * near[x] + far[x]);
    /* Halves are rounded up and down in turn. */
    if (by.across == 1) {
        for (int x = 0; x < width; x++) row[x] = (uint8_t)((blended[x] + 1 + y % 2) >> 2);
        return row;
    }
    uint16_t even_bias = by.down == 2 ? 8 : 4, odd_bias = by.down == 2 ? 7 : 8;
    blended[-1] = blended[0], blended[width] = blended[width - 1];
    for (int x = 0; x < width; x++) {
        row[2 * x] = (uint8_t)((uint16_t)(3 * blended[x] + blended[x - 1] + even_bias) >> 4);
        row[2 * x + 1] = (uint8_t)((uint16_t)(3 * blended[x] + blended[x + 1] + odd_bias) >> 4);
    }
    return row;
}

/* One row of each of three planes. */
typedef void ToRgb(const uint8_t *const from[3], uint8_t *const to[3], int width);

/* libjpeg's factors, in units of 1/65536. Each is split into a whole number and a rest that fits 16 bits. */
enum { RED_CR = 91881 - 65536, GREEN_CB = -22554, GREEN_CR = 65536 - 46802, BLUE_CB = 116130 - 2 * 65536 };

static void to_rgb_portable(const uint8_t *const from[3], uint8_t *const to[3], int width) {
    const uint8_t *y = from[0], *cb = from[1], *cr = from[2];
    uint8_t *red = to[0], *green = to[1], *blue = to[2];
    for (int x = 0; x < width; x++) {
        int16_t r = cr[x] - 128, rest = (int16_t)((r * RED_CR + 32768) >> 16);
        red[x] = clamp_to_byte((int16_t)(y[x] + r + rest));
    }
    for (int x = 0; x < width; x++) {
        int16_t b = cb[x] - 128, r = cr[x] - 128, rest = (int16_t)((b * GREEN_CB + r * GREEN_CR + 32768) >> 16);
        green[x] = clamp_to_byte((int16_t)(y[x] - r + rest));
    }
    for (int x = 0; x < width; x++) {
        int16_t b = cb[x] - 128, rest = (int16_t)((b * BLUE_CB + 32768) >> 16);
        blue[x] = clamp_to_byte((int16_t)(y[x] + 2 * b + rest));
    }
}

#if HAS_AVX2
/* Sixteen pixels. A rounding multiplication counts in 1/32768, and halving RED_CR changes no result. */
AVX2 INLINE void words_to_rgb(__m256i y, __m256i cb, __m256i cr, __m256i rgb[3]) {
    cb = _mm256_sub_epi16(cb, _mm256_set1_epi16(128));
    cr = _mm256_sub_epi16(cr, _mm256_set1_epi16(128));
    __m256i factors = _mm256_unpacklo_epi16(_mm256_set1_epi16(GREEN_CB), _mm256_set1_epi16(GREEN_CR));
    __m256i sums[2] = {_mm256_unpacklo_epi16(cb, cr), _mm256_unpackhi_epi16(cb, cr)};
    for (int n = 0; n < 2; n++) {
        sums[n] = _mm256_add_epi32(_mm256_madd_epi16(sums[n], factors), _mm256_set1_epi32(32768));
        sums[n] = _mm256_srai_epi32(sums[n], 16);
    }
    rgb[0] = _mm256_add_epi16(_mm256_add_epi16(y, cr), _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(RED_CR / 2)));
    rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(y, cr), _mm256_packs_epi32(sums[0], sums[1]));
    __m256i blue_rest = _mm256_mulhrs_epi16(cb, _mm256_set1_epi16((BLUE_CB + 65536) / 2));
    rgb[2] = _mm256_add_epi16(_mm256_add_epi16(y, cb), blue_rest);
}

AVX2 static void to_rgb_avx2(const uint8_t *const from[3], uint8_t *const to[3], int width) {
    if (width < 32) {
        to_rgb_portable(from, to, width);
        return;
    }
    for (int next = 0; next < width; next += 32) {
        int x = MIN(next, width - 32); /* the last vector overlaps the one before */
        __m256i front[3], back[3];
        for (int n = 0; n < 3; n++) {
            __m256i bytes = _mm256_loadu_si256((const __m256i *)(from[n] + x));
            front[n] = _mm256_unpacklo_epi8(bytes, _mm256_setzero_si256());
            back[n] = _mm256_unpackhi_epi8(bytes, _mm256_setzero_si256());
        }
        words_to_rgb(front[0], front[1], front[2], front);
        words_to_rgb(back[0], back[1], back[2], back);
        for (int n = 0; n < 3; n++) _mm256_storeu_si256((__m256i *)(to[n] + x), _mm256_packus_epi16(front[n], back[n]));
    }
}
#endif

INLINE bool convert(const Plane *planes, Upsampling by, int top, int left, const Image *to, ToRgb *to_rgb) {
    size_t width = planes[1].width;
    uint16_t *blended = malloc((width + 2) * sizeof(uint16_t) + 4 * width);
    if (!blended) return false;
    uint8_t *cb_row = (uint8_t *)(blended + width + 2), *cr_row = cb_row + 2 * width;
    for (int y = 0; y < to->height; y++) {
        const uint8_t *from[3] = {
            planes[0].data + (top + y) * planes[0].row_step + left,
            upsample(&planes[1], by, top + y, blended + 1, cb_row) + left,
            upsample(&planes[2], by, top + y, blended + 1, cr_row) + left,
        };
        uint8_t *rgb[3] = {value_at(to, y, 0, 0), value_at(to, y, 0, 1), value_at(to, y, 0, 2)};
        to_rgb(from, rgb, to->width);
    }
    free(blended);
    return true;
}

static bool convert_portable(const Plane *planes, Upsampling by, int top, int left, const Image *to) {
    return convert(planes, by, top, left, to, to_rgb_portable);
}

#if HAS_AVX2
AVX2 static bool convert_avx2(const Plane *planes, Upsampling by, int top, int left, const Image *to) {
    return convert(planes, by, top, left, to, to_rgb_avx2);
}
#endif

bool planes_to_pixels(const Plane *planes, Upsampling upsampling, int top, int left, const Image *to) {
    if (to->channels == 3) return CHOOSE(convert_avx2, convert_portable)(planes, upsampling, top, left, to);
    for (int y = 0; y < to->height; y++) {
        memcpy(value_at(to, y, 0, 0), planes[0].data + (top + y) * planes[0].row_step + left, to->width);
    }
    return true;
}
