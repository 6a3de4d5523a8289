/* Read a PNG's chunks. The pixels are guarded by the zlib stream's checksum, and all else that is used by its CRC. */
#include "png.h"

enum {
    GREY = 0,
    RGB = 2,
    INDEXED = 3,
    GREY_ALPHA = 4,
    RGBA = 6,

    CHUNK_FRAME = 12,    /* bytes of length, type and CRC */
    BEST_DEFLATE = 1032, /* no stream inflates by more than this factor */
};

static uint32_t crc_table[256];

void prepare_png_checksums(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
        crc_table[byte] = crc;
    }
}

typedef struct {
    const uint8_t *type, *body;
    size_t size;
} Chunk;

/* Takes the chunk at `*at`, and moves on. */
static bool next_chunk(const uint8_t *data, size_t size, size_t *at, Chunk *chunk) {
    if (size - *at < CHUNK_FRAME) return false;
    *chunk = (Chunk){data + *at + 4, data + *at + 8, read_be32(data + *at)};
    if (chunk->size > size - *at - CHUNK_FRAME) return false;
    *at += CHUNK_FRAME + chunk->size;
    return true;
}

static bool has_type(const Chunk *chunk, const char *type) { return memcmp(chunk->type, type, 4) == 0; }

static bool is_sound(const Chunk *chunk) {
    uint32_t crc = 0xFFFFFFFF;
    for (size_t n = 0; n < 4 + chunk->size; n++) crc = crc >> 8 ^ crc_table[(crc ^ chunk->type[n]) & 255];
    return ~crc == read_be32(chunk->body + chunk->size);
}

/* The chunks that a decoder may pass over have a type that begins in lower case. */
static bool is_ancillary(const Chunk *chunk) { return 'a' <= chunk->type[0] && chunk->type[0] <= 'z'; }

static bool read_header(const Chunk *chunk, const Image *to, Png *png) {
    if (!has_type(chunk, "IHDR") || chunk->size != 13 || !is_sound(chunk)) return false;
    const uint8_t *body = chunk->body;
    if (read_be32(body) != (uint32_t)to->width || read_be32(body + 4) != (uint32_t)to->height) return false;
    if (!to->width || !to->height || body[10] || body[11] || body[12]) return false; /* methods and interlacing */

    int depth = body[8], type = body[9];
    int values = type == GREY || type == INDEXED ? 1 : type == GREY_ALPHA ? 2 : type == RGB ? 3 : type == RGBA ? 4 : 0;
    if (!values || !(depth == 8 || (values == 1 && (depth == 1 || depth == 2 || depth == 4)))) return false;
    bool converts = to->channels == 3 || (to->channels == 1 && type == GREY) || (to->channels == 4 && type == RGBA);
    if (!converts) return false;

    png->height = to->height, png->width = to->width, png->depth = depth, png->colour_type = type;
    png->pixel_bytes = values;
    png->row_bytes = ((size_t)to->width * values * depth + 7) / 8;
    png->inflated_size = (1 + png->row_bytes) * to->height;
    return true;
}

/* Grey of under 8 bits gets a palette too. An index past the palette's end is black. */
static bool read_palette(const Chunk *chunk, Png *png) {
    png->has_palette = png->colour_type == INDEXED || png->depth < 8;
    if (png->colour_type == INDEXED) {
        if (!chunk->size || chunk->size % 3 || chunk->size > sizeof png->palette) return false;
        memset(png->palette, 0, sizeof png->palette);
        memcpy(png->palette, chunk->body, chunk->size);
    } else if (png->has_palette) {
        int white = (1 << png->depth) - 1;
        for (int level = 0; level <= white; level++) memset(png->palette[level], level * 255 / white, 3);
    }
    return true;
}

/* From the first IDAT chunk, which ends at `*at`. It moves past the last one. */
static bool read_stream(const uint8_t *data, size_t size, size_t *at, Chunk chunk, Png *png) {
    png->stream = chunk.body, png->stream_size = chunk.size;
    for (size_t after = *at; next_chunk(data, size, &after, &chunk) && has_type(&chunk, "IDAT"); *at = after) {
        if (!png->joined) {
            if (!(png->joined = malloc(size))) return false;
            png->stream = memcpy(png->joined, png->stream, png->stream_size);
        }
        memcpy(png->joined + png->stream_size, chunk.body, chunk.size);
        png->stream_size += chunk.size;
    }
    return png->inflated_size / BEST_DEFLATE <= png->stream_size;
}

bool read_png_chunks(const uint8_t *data, size_t size, const Image *to, Png *png) {
    png->joined = NULL, png->stream = NULL;
    size_t at = 8;
    Chunk chunk, palette = {0};
    if (size < at || memcmp(data, "\x89PNG\r\n\x1a\n", at) != 0) return false;
    if (!next_chunk(data, size, &at, &chunk) || !read_header(&chunk, to, png)) return false;
    while (next_chunk(data, size, &at, &chunk)) {
        if (has_type(&chunk, "IEND")) return png->stream && read_palette(&palette, png);
        if (has_type(&chunk, "IDAT") && !png->stream) {
            if (!read_stream(data, size, &at, chunk, png)) return false;
        } else if (has_type(&chunk, "PLTE") && !png->stream && !palette.type && is_sound(&chunk)) {
            palette = chunk;
        } else if (!is_ancillary(&chunk) || has_type(&chunk, "tRNS") || has_type(&chunk, "eXIf")) {
            return false;
        }
    }
    return false;
}
