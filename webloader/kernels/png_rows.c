/* Undo the filters of a PNG's rows, and make pixels of them. */
#include "png.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };

/* Whichever of the three is nearest to left + above - corner. Only the corner's place among the others decides it. */
INLINE int paeth(int left, int above, int corner) {
    int low = MIN(left, above), high = MAX(left, above), place = 3 * corner - above - left;
    int unless_high = high <= place ? low : corner;
    return place <= low ? high : unless_high;
}

/* The pixel to the left is kept in registers, since each value waits for it. */
INLINE void unfilter_pixels(int type, uint8_t *restrict row, const uint8_t *restrict above, size_t length,
                            int pixel_bytes) {
    int left[4] = {0}, corner[4] = {0};
    for (size_t at = 0; at < length; at += pixel_bytes) {
        for (int n = 0; n < pixel_bytes; n++) {
            int up = above[at + n];
            int guess = type == SUB ? left[n] : type == AVERAGE ? (left[n] + up) / 2 : paeth(left[n], up, corner[n]);
            left[n] = row[at + n] = (uint8_t)(row[at + n] + guess);
            corner[n] = up;
        }
    }
}

/* Each size of a pixel gets a loop of its own. */
INLINE void unfilter_with(int type, uint8_t *row, const uint8_t *above, size_t length, int pixel_bytes) {
    if (pixel_bytes == 1) unfilter_pixels(type, row, above, length, 1);
    else if (pixel_bytes == 2) unfilter_pixels(type, row, above, length, 2);
    else if (pixel_bytes == 3) unfilter_pixels(type, row, above, length, 3);
    else unfilter_pixels(type, row, above, length, 4);
}

static void unfilter_paeth_portable(uint8_t *row, const uint8_t *above, size_t length, int pixel_bytes) {
    unfilter_with(PAETH, row, above, length, pixel_bytes);
}

#if HAS_AVX2
/* A pixel of three bytes is loaded with the byte after it, unless it is the row's last. */
AVX2 INLINE __m128i load_pixel(const uint8_t *bytes, size_t available) {
    int32_t pixel;
    if (available >= 4) memcpy(&pixel, bytes, 4);
    else pixel = bytes[0] | bytes[1] << 8 | bytes[2] << 16;
    return _mm_cvtepu8_epi16(_mm_cvtsi32_si128(pixel));
}

AVX2 INLINE void unfilter_paeth_pixels(uint8_t *row, const uint8_t *above, size_t length, size_t pixel_bytes) {
    __m128i left = _mm_setzero_si128(), corner = left;
    for (size_t at = 0; at < length; at += pixel_bytes) {
        __m128i up = load_pixel(above + at, length - at), filtered = load_pixel(row + at, length - at);
        __m128i low = _mm_min_epi16(left, up), high = _mm_max_epi16(left, up);
        __m128i place = _mm_sub_epi16(_mm_sub_epi16(_mm_mullo_epi16(corner, _mm_set1_epi16(3)), up), left);
        __m128i unless_high = _mm_blendv_epi8(low, corner, _mm_cmpgt_epi16(high, place));
        __m128i guess = _mm_blendv_epi8(high, unless_high, _mm_cmpgt_epi16(place, low));
        left = _mm_add_epi8(filtered, guess), corner = up;
        int32_t pixel = _mm_cvtsi128_si32(_mm_packus_epi16(left, left));
        memcpy(row + at, &pixel, pixel_bytes);
    }
}

AVX2 static void unfilter_paeth_avx2(uint8_t *row, const uint8_t *above, size_t length, int pixel_bytes) {
    if (pixel_bytes == 3) unfilter_paeth_pixels(row, above, length, 3);
    else if (pixel_bytes == 4) unfilter_paeth_pixels(row, above, length, 4);
    else unfilter_paeth_portable(row, above, length, pixel_bytes);
}
#endif

/* In place. Returns false for a filter type that the format does not have. */
static bool unfilter_row(int type, uint8_t *restrict row, const uint8_t *restrict above, size_t length,
                         int pixel_bytes) {
    switch (type) {
    case NONE: return true;
    case SUB: unfilter_with(SUB, row, above, length, pixel_bytes); return true;
    case AVERAGE: unfilter_with(AVERAGE, row, above, length, pixel_bytes); return true;
    case PAETH: CHOOSE(unfilter_paeth_avx2, unfilter_paeth_portable)(row, above, length, pixel_bytes); return true;
    case UP:
        for (size_t at = 0; at < length; at++) row[at] += above[at];
        return true;
    default: return false;
    }
}

/* Indices of under 8 bits are packed from the top of each byte. */
static void look_up_row(const Png *png, const uint8_t *row, uint8_t *rgb) {
    size_t depth = png->depth, mask = (1u << depth) - 1;
    for (size_t x = 0; x < (size_t)png->width; x++) {
        size_t bit = x * depth;
        memcpy(rgb + 3 * x, png->palette[row[bit / 8] >> (8 - depth - bit % 8) & mask], 3);
    }
}

/* Lays pixels whose last value is alpha on white. It divides by 255 with rounding. */
static void lay_on_white(uint8_t *row, size_t length, int pixel_bytes) {
    for (uint8_t *pixel = row; pixel < row + length; pixel += pixel_bytes) {
        unsigned alpha = pixel[pixel_bytes - 1];
        for (int n = 0; alpha < 255 && n < pixel_bytes - 1; n++) {
            pixel[n] = (uint8_t)((pixel[n] * alpha + 255 * (255 - alpha) + 127) / 255);
        }
    }
}

static bool store_looked_up(const Png *png, Image from, const Image *to) {
    Image rgb = new_image(1, png->width, 3, false), target = *to;
    if (!rgb.data) return false;
    rgb.channels = to->channels, target.height = 1;
    for (int y = 0; y < png->height; y++) {
        look_up_row(png, value_at(&from, y, 0, 0), rgb.data);
        target.data = value_at(to, y, 0, 0);
        copy_image(&rgb, &target);
    }
    free(rgb.data);
    return true;
}

bool unfilter_png(const Png *png, uint8_t *inflated, const Image *to) {
    Image from = {
        .data = inflated + 1, /* each row comes after its filter type */
        .height = png->height,
        .width = png->width,
        .channels = to->channels,
        .row_step = 1 + png->row_bytes,
        .column_step = png->pixel_bytes,
        .channel_step = png->pixel_bytes >= 3, /* grey stands for every channel */
    };
    uint8_t *zeros = calloc(png->row_bytes, 1);
    bool sound = zeros && (is_planar(to) || is_interleaved(to));
    for (int y = 0; sound && y < png->height; y++) {
        uint8_t *row = value_at(&from, y, 0, 0);
        sound = unfilter_row(row[-1], row, y ? row - from.row_step : zeros, png->row_bytes, png->pixel_bytes);
    }
    free(zeros);
    if (!sound) return false;
    if (png->has_palette) return store_looked_up(png, from, to);
    bool loses_alpha = png->pixel_bytes % 2 == 0 && to->channels == 3;
    for (int y = 0; loses_alpha && y < png->height; y++) {
        lay_on_white(value_at(&from, y, 0, 0), png->row_bytes, png->pixel_bytes);
    }
    copy_image(&from, to);
    return true;
}
