/* Make the look-up tables for a JPEG's Huffman codes. */
#include "jpeg.h"

enum { LARGEST_DC_SIZE = 11, LARGEST_AC_SIZE = 10, SIXTEEN_ZEROS = 0xF0 };

/* An AC symbol is a run of zeros and the size of the coefficient after them, four bits each. */
static bool is_symbol(int symbol, bool is_ac) {
    if (!is_ac) return symbol <= LARGEST_DC_SIZE;
    return symbol & 15 ? (symbol & 15) <= LARGEST_AC_SIZE : symbol == 0 || symbol == SIXTEEN_ZEROS;
}

/* Codes are handed out in order of length, counting upwards. */
static bool assign_codes(HuffmanTable *table, bool is_ac) {
    memset(table->symbols, 0, sizeof table->symbols);
    int code = 0, place = LONGEST_CODE;
    for (int length = 1; length <= LONGEST_CODE; length++, code *= 2) {
        int count = table->codes[length - 1];
        if (code + count >= 1 << length) return false; /* no code may be all ones */
        table->offsets[length] = place - code;
        table->limits[length] = code + count;
        for (; count > 0; count--, code++, place++) {
            int symbol = table->codes[place];
            if (!is_symbol(symbol, is_ac)) return false;
            for (int rest = 0; length <= PEEK && rest < 1 << (PEEK - length); rest++) {
                table->symbols[code << (PEEK - length) | rest] = (uint16_t)(length << 8 | symbol);
            }
        }
    }
    return true;
}

/* `bits` counts its code and its value, and is 0 if the code does not lie within what is peeked at. */
typedef struct {
    int bits, size, advance;
} Symbol;

INLINE Symbol symbol_at(const HuffmanTable *table, int peeked, int used) {
    int entry = used < PEEK ? table->symbols[(peeked << used) & ((1 << PEEK) - 1)] : 0, length = entry >> 8;
    if (!entry || used + length > PEEK) return (Symbol){0};
    return (Symbol){length + (entry & 15), entry & 15, advance_of(entry & 255)};
}

static Step step_for(const HuffmanTable *table, int peeked) {
    Symbol first = symbol_at(table, peeked, 0);
    if (!first.bits) return (Step){.first_advance = TOO_FAR, .skip_before_last = TOO_FAR};

    Step step = {.first_advance = 1, .advance = first.advance, .bits = first.bits, .last_size = first.size};
    Symbol second = symbol_at(table, peeked, first.bits);
    if (second.bits && first.advance != END_OF_BLOCK && first.size < 8) {
        step.first_value = (int8_t)coefficient_of(peeked >> (PEEK - first.bits), first.size);
        step.first_advance = first.advance;
        step.advance += second.advance;
        step.bits += second.bits;
        step.last_size = second.size;
    }
    for (Symbol next = first; next.bits && step.skip_advance < 63; next = symbol_at(table, peeked, step.skip_bits)) {
        step.skip_before_last = step.skip_advance;
        step.skip_advance += next.advance;
        step.skip_bits += next.bits;
    }
    return step;
}

bool make_huffman_table(HuffmanTable *table, const uint8_t *codes, bool is_ac) {
    size_t size = LONGEST_CODE;
    for (int length = 0; length < LONGEST_CODE; length++) size += codes[length];
    if (size == table->codes_size && memcmp(codes, table->codes, size) == 0) return true;

    table->codes_size = 0;
    if (size > sizeof table->codes) return false;
    memcpy(table->codes, codes, size);
    if (!assign_codes(table, is_ac)) return false;
    for (int peeked = 0; is_ac && peeked < 1 << PEEK; peeked++) table->steps[peeked] = step_for(table, peeked);
    table->codes_size = size;
    return true;
}
