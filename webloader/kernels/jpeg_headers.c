/* Read a JPEG's segments, up to its scan. */
#include "jpeg.h"

enum {
    BASELINE = 0xC0,
    EXTENDED = 0xC1,
    HUFFMAN_TABLES = 0xC4,
    START_OF_IMAGE = 0xD8,
    SCAN = 0xDA,
    QUANTISATION_TABLES = 0xDB,
    RESTART_INTERVAL = 0xDD,
    FIRST_APPLICATION = 0xE0,
    ADOBE = 0xEE,
    LAST_APPLICATION = 0xEF,
    COMMENT = 0xFE,

    LARGEST_SIDE = 65500, /* that libjpeg takes */
    ADOBE_YCBCR = 1,
};

/* What the segments so far have defined. */
typedef struct {
    const uint8_t *steps[4], *codes[2][4];
    const uint8_t *components; /* of the frame, three bytes each: id, sampling and quantisation table */
    bool may_be_rgb;
} Definitions;

static bool read_quantisation_tables(const uint8_t *body, size_t size, Definitions *defined) {
    for (; size >= 65 && body[0] < 4; body += 65, size -= 65) defined->steps[body[0]] = body + 1;
    return size == 0;
}

static bool read_huffman_tables(const uint8_t *body, size_t size, Definitions *defined) {
    while (size > LONGEST_CODE) {
        size_t is_ac = body[0] >> 4, number = body[0] & 15, symbols = 0;
        for (int length = 1; length <= LONGEST_CODE; length++) symbols += body[length];
        size_t used = 1 + LONGEST_CODE + symbols;
        if (is_ac > 1 || number > 3 || symbols > 256 || used > size) return false;
        defined->codes[is_ac][number] = body + 1;
        body += used, size -= used;
    }
    return size == 0;
}

static bool read_frame(const uint8_t *body, size_t size, Definitions *defined, Jpeg *jpeg) {
    if (defined->components || size < 6 || body[0] != 8) return false;
    jpeg->height = read_be16(body + 1);
    jpeg->width = read_be16(body + 3);
    jpeg->count = body[5];
    if (MIN(jpeg->height, jpeg->width) < 1 || MAX(jpeg->height, jpeg->width) > LARGEST_SIDE) return false;
    if ((jpeg->count != 1 && jpeg->count != 3) || size != 6 + 3 * (size_t)jpeg->count) return false;

    const uint8_t *listed = defined->components = body + 6;
    for (int n = 0; n < jpeg->count; n++) {
        int across = listed[3 * n + 1] >> 4, down = listed[3 * n + 1] & 15;
        if (MIN(across, down) < 1 || MAX(across, down) > (n == 0 ? 2 : 1)) return false;
        /* A lone component comes block by block, whatever its sampling says. */
        jpeg->components[n] = jpeg->count == 1 ? (Component){.across = 1, .down = 1}
                                               : (Component){.across = across, .down = down};
    }
    if (jpeg->count == 1) return true;
    defined->may_be_rgb |= listed[0] == 'R';
    return listed[0] != listed[3] && listed[0] != listed[6] && listed[3] != listed[6];
}

static bool read_scan_header(const uint8_t *body, size_t size, const Definitions *defined, Jpeg *jpeg) {
    if (!defined->components || size != 4 + 2 * (size_t)jpeg->count || body[0] != jpeg->count) return false;
    if (memcmp(body + size - 3, (uint8_t[]){0, 63, 0}, 3) != 0) return false; /* all coefficients, whole */
    if (jpeg->count == 3 && defined->may_be_rgb) return false;
    for (int n = 0; n < jpeg->count; n++) {
        const uint8_t *in_frame = defined->components + 3 * n, *in_scan = body + 1 + 2 * n;
        int dc = in_scan[1] >> 4, ac = in_scan[1] & 15;
        if (in_scan[0] != in_frame[0] || in_frame[2] > 3 || dc > 3 || ac > 3) return false;
        Component *component = &jpeg->components[n];
        component->steps = defined->steps[in_frame[2]];
        component->dc_codes = defined->codes[0][dc];
        component->ac_codes = defined->codes[1][ac];
        if (!component->steps || !component->dc_codes || !component->ac_codes) return false;
    }
    jpeg->scan = body + size;
    return true;
}

static bool read_segment(int marker, const uint8_t *body, size_t size, Definitions *defined, Jpeg *jpeg) {
    switch (marker) {
    case QUANTISATION_TABLES: return read_quantisation_tables(body, size, defined);
    case HUFFMAN_TABLES: return read_huffman_tables(body, size, defined);
    case BASELINE:
    case EXTENDED: return read_frame(body, size, defined, jpeg);
    case SCAN: return read_scan_header(body, size, defined, jpeg);
    case RESTART_INTERVAL:
        if (size == 2) jpeg->restart_interval = read_be16(body);
        return size == 2;
    case ADOBE:
        defined->may_be_rgb |= size < 12 || body[11] != ADOBE_YCBCR;
        return true;
    default: return marker == COMMENT || (FIRST_APPLICATION <= marker && marker <= LAST_APPLICATION);
    }
}

bool read_jpeg_headers(const uint8_t *data, size_t size, Jpeg *jpeg) {
    if (size < 2 || data[0] != 0xFF || data[1] != START_OF_IMAGE) return false;
    *jpeg = (Jpeg){.end = data + size};
    Definitions defined = {0};
    for (size_t at = 2; !jpeg->scan;) {
        if (size - at < 4 || data[at] != 0xFF) return false;
        size_t length = read_be16(data + at + 2); /* which counts itself */
        if (length < 2 || length > size - at - 2) return false;
        if (!read_segment(data[at + 1], data + at + 4, length - 2, &defined, jpeg)) return false;
        at += 2 + length;
    }
    return true;
}
