/* Copy pixels from one layout to another. */
#include "image.h"

Image new_image(int height, int width, int channels, bool planar) {
    ptrdiff_t row_step = (ptrdiff_t)width * channels;
    return (Image){
        .data = malloc((size_t)height * row_step),
        .height = height,
        .width = width,
        .channels = channels,
        .row_step = row_step,
        .column_step = planar ? 1 : channels,
        .channel_step = planar ? width : 1,
    };
}

INLINE void copy_values(const uint8_t *restrict from, ptrdiff_t from_step, void *restrict to, ptrdiff_t to_step,
                        int count, bool as_float) {
    if (as_float) {
        for (int i = 0; i < count; i++) ((float *)to)[i * to_step] = from[i * from_step] / 255.0f;
    } else {
        for (int i = 0; i < count; i++) ((uint8_t *)to)[i * to_step] = from[i * from_step];
    }
}

/* The usual steps are written out, since a loop is vectorised only where they are constants. */
INLINE void copy_rows(const Image *from, const Image *to) {
    bool whole_rows = is_interleaved(from) && is_interleaved(to), planar = is_planar(to), as_float = to->is_float;
    int width = to->width;
    for (int y = 0; y < to->height; y++) {
        if (whole_rows) {
            copy_values(value_at(from, y, 0, 0), 1, value_at(to, y, 0, 0), 1, width * to->channels, as_float);
            continue;
        }
        for (int channel = 0; channel < to->channels; channel++) {
            const uint8_t *source = value_at(from, y, 0, channel);
            uint8_t *target = value_at(to, y, 0, channel);
            if (planar && from->column_step == 1) {
                copy_values(source, 1, target, 1, width, as_float);
            } else if (planar && from->column_step == 3) {
                copy_values(source, 3, target, 1, width, as_float);
            } else {
                copy_values(source, from->column_step, target, planar ? 1 : to->channels, width, as_float);
            }
        }
    }
}

static void copy_portable(const Image *from, const Image *to) { copy_rows(from, to); }

#if HAS_AVX2
AVX2 static void copy_avx2(const Image *from, const Image *to) { copy_rows(from, to); }
#endif

void copy_image(const Image *from, const Image *to) { CHOOSE(copy_avx2, copy_portable)(from, to); }
