/* PNG, but for the inflating, which the caller does between these two steps. */
#pragma once

#include "image.h"

typedef struct {
    int height, width, depth, colour_type;
    int pixel_bytes; /* at least 1 */
    size_t row_bytes;
    bool has_palette;
    uint8_t palette[256][3];
    const uint8_t *stream; /* the zlib stream */
    size_t stream_size, inflated_size;
    uint8_t *joined; /* holds the stream if the file has it in several chunks; the caller frees it in any case */
} Png;

/* Call it once, before any file is read. */
void prepare_png_checksums(void);

/* Gives up unless the picture has the size of `to`, at most 8 bits a value and no interlacing, and is one that can be
   turned into as many channels as `to` has: grey for 1, RGBA for 4, and any for 3. It also gives up on a chunk that
   changes how the pixels are shown: a transparent colour, or EXIF. */
bool read_png_chunks(const uint8_t *data, size_t size, const Image *to, Png *png);

/* Undoes the filters of the inflated stream in place, and fills `to`. Gives up on a filter type that does not exist. */
bool unfilter_png(const Png *png, uint8_t *inflated, const Image *to);
