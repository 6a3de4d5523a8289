/* The parts of the JPEG kernel.
 *
 * jpeg_headers.c reads the segments before the scan. jpeg_scan.c walks every Huffman code of the scan, with tables from
 * jpeg_huffman.c, so that damage is found wherever it lies. Only the blocks that are wanted go on to
 * jpeg_transform.c, and their planes to jpeg_colour.c. The pixels have the bits of libjpeg-turbo's vector code.
 */
#pragma once

#include "image.h"

/* Headers */

typedef struct {
    int across, down;                  /* its blocks in a unit, which the standard calls an MCU */
    const uint8_t *steps;              /* 64 quantisation steps, in zigzag order */
    const uint8_t *dc_codes, *ac_codes; /* how many codes there are of each of 16 lengths, then their symbols */
} Component;

typedef struct {
    int height, width, count;
    Component components[3];
    int restart_interval; /* in units, or 0 */
    const uint8_t *scan, *end;
} Jpeg;

/* It points into `data`. Gives up on all but one interleaved 8-bit sequential scan of grey or YCbCr, in which only
   the first component has more than one block in a unit, and at most two by two. */
bool read_jpeg_headers(const uint8_t *data, size_t size, Jpeg *jpeg);

/* Huffman tables */

enum {
    PEEK = 11,          /* bits that index a table */
    LONGEST_CODE = 16,
    END_OF_BLOCK = 128, /* how far that symbol advances in a block: further than any other can */
    TOO_FAR = 64,       /* in place of an advance, it sends the reader to the loop over single symbols */
};

/* What the next PEEK bits hold of a block's AC coefficients. A symbol's advance is its run of zeros, plus one.
   The last symbol of a step needs only its code to lie within those bits, and its value may follow beyond them. */
typedef struct {
    /* To read them: one coefficient whose value is known, or else a zero, and then one more symbol. */
    int8_t first_value;
    uint8_t first_advance, advance, bits, last_size;
    /* To pass over them: as many symbols as there are. */
    uint8_t skip_before_last, skip_advance, skip_bits;
} Step;

typedef struct {
    Step steps[1 << PEEK];       /* in an AC table */
    uint16_t symbols[1 << PEEK]; /* a code's length times 256 plus its symbol, or 0 for a longer code */
    int32_t limits[LONGEST_CODE + 1];  /* by length, the first code that is not in use */
    int32_t offsets[LONGEST_CODE + 1]; /* by length, from a code to its symbol's place in `codes` */
    uint8_t codes[LONGEST_CODE + 256];
    size_t codes_size; /* 0 until the table is made */
} HuffmanTable;

/* Keeps the table if it was made from the same codes. Gives up on codes or symbols that baseline JPEG does not have. */
bool make_huffman_table(HuffmanTable *table, const uint8_t *codes, bool is_ac);

/* The coefficient that `size` bits stand for. Those that begin with a zero are negative. */
INLINE int coefficient_of(uint64_t bits, int size) {
    int mask = (1 << size) - 1, raw = (int)(bits & (unsigned)mask);
    return raw - (mask & ((2 * raw - mask - 1) >> 31));
}

INLINE int advance_of(int symbol) { return symbol ? (symbol >> 4) + 1 : END_OF_BLOCK; }

/* The inverse transform */

/* Coefficients in the order that the transform takes them. The place after the last is for what is thrown away. */
typedef struct {
    _Alignas(32) int16_t values[64 + 1];
} Block;

typedef struct {
    Block steps, limits;
} Quantiser;

/* Where in a Block the coefficient lies that is so far along the zigzag. */
int place_in_block(int zigzag);

void make_quantiser(Quantiser *quantiser, const uint8_t *steps);

/* Writes `size` by `size` samples, where size is 8, 4, 2 or 1, and leaves the block's coefficients zero. Gives up on
   values that no picture gives: there libjpeg-turbo overflows, and in another way on each processor. */
typedef bool Transform(Block *block, const Quantiser *quantiser, uint8_t *samples, ptrdiff_t row_step);

Transform *choose_transform(int size);

/* Colour */

/* The samples of one component in the wanted units. */
typedef struct {
    uint8_t *data;
    ptrdiff_t row_step;
    int height, width; /* without those that only pad the picture's last blocks */
} Plane;

/* How many pixels a chroma sample covers, and whether it is blended with its neighbours or just repeated. */
typedef struct {
    int across, down;
    bool blends;
} Upsampling;

/* Fills `to` from the pixels that start at `top` and `left` of the planes. Gives up if there is no memory. */
bool planes_to_pixels(const Plane *planes, Upsampling upsampling, int top, int left, const Image *to);
