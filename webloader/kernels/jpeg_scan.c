/* Walk all of a JPEG's scan, and decode the blocks that a part of the picture needs. */
#include "jpeg.h"

enum {
    FIRST_RESTART = 0xD0,
    END_OF_IMAGE = 0xD9,
    LARGEST_DC = 2047,
    MOST_BLOCKS = 6, /* in a unit */
    /* The end of the data is checked once a unit. This is how far one can read beyond it, at 27 bits a coefficient. */
    OVERRUN = MOST_BLOCKS * 64 * 27 / 8 + 32,
};

/* Bits */

/* Between calls it holds at least PEEK bits, so that a look-up need not wait for a refill. */
typedef struct {
    const uint8_t *next;
    uint64_t bits; /* from the top down */
    unsigned count;
} BitReader;

/* To at least 56 bits. */
INLINE void refill(BitReader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    reader->bits |= word >> reader->count;
    reader->next += (63 - reader->count) / 8;
    reader->count |= 56;
}

/* At least one bit. */
INLINE uint64_t peek(const BitReader *reader, unsigned count) { return reader->bits >> (64 - count); }

INLINE void drop(BitReader *reader, unsigned count) {
    reader->bits <<= count;
    reader->count -= count;
}

/* Reads a symbol and the value that follows it. Returns the symbol, or -1 for a code that the table lacks. */
INLINE int read_symbol(BitReader *reader, const HuffmanTable *table, int *value) {
    int entry = table->symbols[peek(reader, PEEK)], length = entry >> 8, symbol = entry & 255;
    refill(reader);
    if (!LIKELY(entry)) {
        for (length = PEEK + 1; (int)peek(reader, length) >= table->limits[length]; length++) {
            if (length == LONGEST_CODE) return -1;
        }
        symbol = table->codes[table->offsets[length] + (int)peek(reader, length)];
    }
    *value = coefficient_of(peek(reader, length + (symbol & 15)), symbol & 15);
    drop(reader, length + (symbol & 15));
    return symbol;
}

/* Blocks. `at` is how far along the zigzag the last coefficient was. A block ends at 63, or with END_OF_BLOCK, and
   a step is taken only if all its symbols belong to this block. */

INLINE bool ended_well(unsigned at) { return at == 63 || at >= END_OF_BLOCK; }

INLINE bool skip_ac(BitReader *reader, const HuffmanTable *table) {
    unsigned at = 0;
    do {
        const Step *step = &table->steps[peek(reader, PEEK)];
        if (LIKELY(at + step->skip_before_last < 63)) {
            refill(reader);
            drop(reader, step->skip_bits);
            at += step->skip_advance;
        } else {
            int value, symbol = read_symbol(reader, table, &value);
            if (symbol < 0) return false;
            at += advance_of(symbol);
        }
    } while (at < 63);
    return ended_well(at);
}

/* `places` has an entry for wherever a step can end. */
INLINE bool read_ac(BitReader *reader, const HuffmanTable *table, const uint8_t *places, int16_t *restrict values) {
    size_t at = 0;
    do {
        const Step *step = &table->steps[peek(reader, PEEK)];
        int value;
        if (LIKELY(at + step->first_advance < 63)) {
            refill(reader);
            value = coefficient_of(peek(reader, step->bits), step->last_size);
            drop(reader, step->bits);
            values[places[at + step->first_advance]] = step->first_value;
            at += step->advance;
        } else {
            int symbol = read_symbol(reader, table, &value);
            if (symbol < 0) return false;
            at += advance_of(symbol);
        }
        values[places[at]] = (int16_t)value;
    } while (at < 63);
    return ended_well(at);
}

/* Units */

/* What is done with one of a unit's blocks. */
typedef struct {
    const HuffmanTable *dc_table, *ac_table;
    const Quantiser *quantiser;
    Transform *transform;
    int component;
    uint8_t *samples; /* where it goes in the first wanted unit */
    ptrdiff_t row_step, unit_across, unit_down; /* bytes to the next row of samples, and to the next units */
} BlockPlan;

typedef struct {
    int first, end;
} Range;

typedef struct {
    Block blocks[MOST_BLOCKS];
    Quantiser quantisers[3];
    BlockPlan plans[MOST_BLOCKS];
    int block_count, units_across, units_down;
    Range rows, columns; /* of the wanted units */
    uint8_t places[64 + END_OF_BLOCK];
} Scan;

/* Decodes the units from `first` to `end`, which must take up all of the coded data but for the bits that pad its last
   byte. OVERRUN bytes after it may be read. */
INLINE bool decode_interval(Scan *scan, const uint8_t *coded, size_t size, int first, int end) {
    BitReader reader = {.next = coded};
    refill(&reader);
    int dc[3] = {0}, x = first % scan->units_across, y = first / scan->units_across;
    for (int unit = first; unit < end; unit++) {
        if (reader.next > coded + size + sizeof reader.bits) return false;
        bool wanted = scan->rows.first <= y && y < scan->rows.end && scan->columns.first <= x && x < scan->columns.end;
        for (int n = 0; n < scan->block_count; n++) {
            const BlockPlan *plan = &scan->plans[n];
            int difference;
            if (read_symbol(&reader, plan->dc_table, &difference) < 0) return false;
            if (abs(dc[plan->component] += difference) > LARGEST_DC) return false;
            if (wanted) {
                scan->blocks[n].values[0] = (int16_t)dc[plan->component];
                if (!read_ac(&reader, plan->ac_table, scan->places, scan->blocks[n].values)) return false;
            } else if (!skip_ac(&reader, plan->ac_table)) {
                return false;
            }
        }
        for (int n = 0; wanted && n < scan->block_count; n++) {
            const BlockPlan *plan = &scan->plans[n];
            ptrdiff_t offset = (y - scan->rows.first) * plan->unit_down + (x - scan->columns.first) * plan->unit_across;
            if (!plan->transform(&scan->blocks[n], plan->quantiser, plan->samples + offset, plan->row_step)) {
                return false;
            }
        }
        if (++x == scan->units_across) x = 0, y++;
    }
    ptrdiff_t spare_bits = 8 * (coded + size - reader.next) + reader.count;
    return 0 <= spare_bits && spare_bits < 8;
}

static bool decode_interval_portable(Scan *scan, const uint8_t *coded, size_t size, int first, int end) {
    return decode_interval(scan, coded, size, first, end);
}

#if HAS_AVX2
AVX2 static bool decode_interval_avx2(Scan *scan, const uint8_t *coded, size_t size, int first, int end) {
    return decode_interval(scan, coded, size, first, end);
}
#endif

/* Copies coded data up to the next marker, less the zero that follows each 0xFF in it, and moves `from` past that
   marker. Returns the marker, or -1 if there is none. */
static int unstuff(const uint8_t **from, const uint8_t *end, uint8_t *coded, size_t *size) {
    for (*size = 0;;) {
        const uint8_t *mark = memchr(*from, 0xFF, end - *from);
        if (!mark || end - mark < 2) return -1;
        memcpy(coded + *size, *from, mark + 1 - *from);
        *size += mark - *from;
        *from = mark + 2;
        if (mark[1] != 0) return mark[1];
        *size += 1;
    }
}

/* `coded` has room for the rest of the file, and OVERRUN more. */
static bool decode_intervals(Scan *scan, const Jpeg *jpeg, uint8_t *coded) {
    int units = scan->units_across * scan->units_down;
    int interval = jpeg->restart_interval ? jpeg->restart_interval : units;
    const uint8_t *from = jpeg->scan;
    for (int first = 0; first < units; first += interval) {
        int end = MIN(first + interval, units);
        int marker = end == units ? END_OF_IMAGE : FIRST_RESTART + first / interval % 8;
        size_t size;
        if (unstuff(&from, jpeg->end, coded, &size) != marker) return false;
        memset(coded + size, 0, OVERRUN);
        if (!CHOOSE(decode_interval_avx2, decode_interval_portable)(scan, coded, size, first, end)) return false;
    }
    return true;
}

/* Planning */

/* Most photos have the same codes, and making their tables takes as long as decoding a small one. */
static _Thread_local struct {
    HuffmanTable dc, ac;
} kept_tables[3];

/* Adds a component's blocks to the plan. `size` is a block's side in samples. The caller frees the plane. */
static bool plan_component(Scan *scan, const Jpeg *jpeg, int number, int size, Plane *plane) {
    const Component *component = &jpeg->components[number], *luma = &jpeg->components[0];
    int owner = 0; /* components with the same codes share a table, which leaves more of the cache */
    while (jpeg->components[owner].dc_codes != component->dc_codes ||
           jpeg->components[owner].ac_codes != component->ac_codes) {
        owner++;
    }
    if (!make_huffman_table(&kept_tables[owner].dc, component->dc_codes, false)) return false;
    if (!make_huffman_table(&kept_tables[owner].ac, component->ac_codes, true)) return false;
    make_quantiser(&scan->quantisers[number], component->steps);

    int unit_height = component->down * size, unit_width = component->across * size;
    int rows = (scan->rows.end - scan->rows.first) * unit_height;
    int columns = (scan->columns.end - scan->columns.first) * unit_width;
    *plane = (Plane){
        .data = malloc((size_t)rows * columns + 1),
        .row_step = columns,
        .height = MIN(rows, divide_up(jpeg->height * unit_height, 8 * luma->down) - scan->rows.first * unit_height),
        .width = MIN(columns, divide_up(jpeg->width * unit_width, 8 * luma->across) - scan->columns.first * unit_width),
    };
    if (!plane->data) return false;
    for (int n = 0; n < component->across * component->down; n++) {
        ptrdiff_t offset = (n / component->across * plane->row_step + n % component->across) * size;
        scan->plans[scan->block_count++] = (BlockPlan){
            .dc_table = &kept_tables[owner].dc,
            .ac_table = &kept_tables[owner].ac,
            .quantiser = &scan->quantisers[number],
            .transform = choose_transform(size),
            .component = number,
            .samples = rows && columns ? plane->data + offset : NULL,
            .row_step = plane->row_step,
            .unit_across = unit_width,
            .unit_down = unit_height * plane->row_step,
        };
    }
    return true;
}

/* The units that hold `count` pixels from `first` on, and the chroma samples that are blended into those. */
static Range units_for(int first, int count, int upsampling, int unit_size, int units) {
    int margin = upsampling - 1;
    if (count == 0) return (Range){0, 0};
    return (Range){MAX(first - margin, 0) / unit_size, MIN(divide_up(first + count + margin, unit_size), units)};
}

bool decode_jpeg(const uint8_t *data, size_t size, int factor, int top, int left, const Image *to) {
    Jpeg jpeg;
    if (factor != 1 && factor != 2 && factor != 4 && factor != 8) return false;
    if (!read_jpeg_headers(data, size, &jpeg)) return false;
    int height = divide_up(jpeg.height, factor), width = divide_up(jpeg.width, factor);
    if (top < 0 || left < 0 || top > height - to->height || left > width - to->width) return false;
    bool only_checks = !to->height || !to->width;
    if (to->channels != jpeg.count || to->is_float || !(only_checks || is_planar(to))) return false;

    /* Where it shrinks 4:2:0, libjpeg shrinks the chroma less, and so has nothing to upsample. */
    int across = jpeg.components[0].across, down = jpeg.components[0].down, luma_size = 8 / factor;
    int chroma_gain = factor > 1 && across == 2 && down == 2 ? 2 : 1;
    Upsampling upsampling = {across / chroma_gain, down / chroma_gain, factor < 8};
    if (upsampling.across == 2 && width <= 4) upsampling.blends = false; /* nor does it blend so few columns */

    Scan scan = {.units_across = divide_up(jpeg.width, 8 * across), .units_down = divide_up(jpeg.height, 8 * down)};
    scan.rows = units_for(top, to->height, upsampling.down, down * luma_size, scan.units_down);
    scan.columns = units_for(left, to->width, upsampling.across, across * luma_size, scan.units_across);
    for (size_t at = 0; at < sizeof scan.places; at++) scan.places[at] = at < 64 ? place_in_block((int)at) : 64;

    Plane planes[3] = {{0}};
    uint8_t *coded = malloc(jpeg.end - jpeg.scan + OVERRUN);
    bool done = coded != NULL;
    for (int n = 0; done && n < jpeg.count; n++) {
        done = plan_component(&scan, &jpeg, n, n ? luma_size * chroma_gain : luma_size, &planes[n]);
    }
    done = done && decode_intervals(&scan, &jpeg, coded);
    if (done && !only_checks) {
        int plane_top = scan.rows.first * down * luma_size, plane_left = scan.columns.first * across * luma_size;
        done = planes_to_pixels(planes, upsampling, top - plane_top, left - plane_left, to);
    }
    free(coded), free(planes[0].data), free(planes[1].data), free(planes[2].data);
    return done;
}
