/* Pixels in memory, and the kernels that take or give them. */
#pragma once

#include "common.h"

enum { MOST_CHANNELS = 4, LONGEST_SIDE = 1 << 24 }; /* so that the values of a row can be counted in an int */

/* A view, as NumPy has them: the steps are in bytes, and may be zero or negative. */
typedef struct {
    uint8_t *data;
    int height, width, channels;
    ptrdiff_t row_step, column_step, channel_step;
    bool is_float; /* from 0 to 1; only a destination may be */
} Image;

INLINE uint8_t *value_at(const Image *image, int y, int x, int channel) {
    return image->data + y * image->row_step + x * image->column_step + channel * image->channel_step;
}

INLINE ptrdiff_t value_size(const Image *image) { return image->is_float ? sizeof(float) : 1; }

/* Whether a row holds each channel's values side by side, as an image with one channel does too. */
INLINE bool is_planar(const Image *image) { return image->column_step == value_size(image); }

/* Whether a row holds whole pixels side by side. */
INLINE bool is_interleaved(const Image *image) {
    ptrdiff_t size = value_size(image);
    return image->column_step == image->channels * size && (image->channel_step == size || image->channels == 1);
}

/* image.c */

/* The caller frees `data`, which is NULL if there is no memory. */
Image new_image(int height, int width, int channels, bool planar);

/* Between images of one shape, whatever their layouts. `to` must be planar or interleaved. */
void copy_image(const Image *from, const Image *to);

/* resize.c */

/* One axis of a resize. The stretch from `start` to `end` becomes `resized` pixels, of which those from `first` on are
   made. The filter sees the whole of the source, also beyond that stretch. */
typedef struct {
    float start, end;
    int resized, first;
} Axis;

typedef struct {
    Axis rows, columns;
    bool bicubic; /* or else bilinear */
    bool down_first; /* each pass rounds to bytes, so their order shows in the result */
    bool flip;
} Resize;

bool resize_image(const Image *from, const Resize *resize, const Image *to);

/* jpeg_scan.c */

/* Checks a whole baseline JPEG, and decodes the part of it that starts at `top` and `left` and is as large as `to`.
   The picture is first shrunk by `factor`: 1, 2, 4 or 8. `to` must be planar bytes, with the file's channels. */
bool decode_jpeg(const uint8_t *data, size_t size, int factor, int top, int left, const Image *to);
