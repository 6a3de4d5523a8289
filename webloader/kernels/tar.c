/* Walk the ordinary samples of a tar archive. It follows tar/walk.py, tar/fields.py and tar/grouping.py. */
#include "tar.h"

#include <unistd.h>

enum {
    BLOCK = 512,
    NAME_SIZE = 100,
    SIZE_AT = 124,
    CHECKSUM_AT = 148,
    TYPE_AT = 156,
    PREFIX_AT = 345,

    SPARSE_READ = 1 << 12, /* the headers between two large members; a gap this long is not worth reading through */
    DENSE_READ = 1 << 16,
    COPIES_SIZE = 1 << 18,
};

/* The archive's bytes */

typedef struct {
    const Walk *walk;
    Text window;
    int64_t base;
    uint8_t *buffer; /* for a file: DENSE_READ bytes for the window, then COPIES_SIZE for what must outlast it */
    size_t amount, copied;
} Reader;

/* Valid until the next call. NULL if they cannot be had. */
static const uint8_t *bytes_at(Reader *reader, int64_t offset, int64_t size) {
    int64_t end = reader->base + (int64_t)reader->window.size;
    if (offset >= reader->base && offset + size <= end) return reader->window.bytes + (offset - reader->base);
    if (!reader->buffer || size > DENSE_READ) return NULL;
    reader->amount = offset - end > SPARSE_READ ? SPARSE_READ : MIN(2 * reader->amount, DENSE_READ);
    ssize_t got = pread(reader->walk->descriptor, reader->buffer, MAX(reader->amount, (size_t)size), offset);
    reader->window = (Text){reader->buffer, MAX(got, 0)};
    reader->base = offset;
    return got >= size ? reader->buffer : NULL;
}

/* The same bytes where they last for the whole walk. NULL if there are none, or there is no more room. */
static const uint8_t *kept(Reader *reader, const uint8_t *bytes, size_t size) {
    if (!bytes || !reader->buffer) return bytes;
    if (size > COPIES_SIZE - reader->copied) return NULL;
    reader->copied += size;
    return memcpy(reader->buffer + DENSE_READ + reader->copied - size, bytes, size);
}

/* Texts */

#define LITERAL(text) ((Text){(const uint8_t *)text, sizeof text - 1})

INLINE bool equal(Text a, Text b) { return a.size == b.size && memcmp(a.bytes, b.bytes, a.size) == 0; }

INLINE bool starts_with(Text text, Text start) {
    return text.size >= start.size && memcmp(text.bytes, start.bytes, start.size) == 0;
}

INLINE Text after(Text text, size_t count) { return (Text){text.bytes + count, text.size - count}; }

INLINE bool contains(Text text, Text part) {
    for (; text.size >= part.size; text = after(text, 1)) {
        if (starts_with(text, part)) return true;
    }
    return false;
}

/* Headers */

/* Octal digits, then any spaces, then the field's end or a zero byte. Otherwise -1. */
static int64_t read_octal(const uint8_t *field, int size) {
    int64_t value = 0;
    int at = 0;
    for (; at < size && '0' <= field[at] && field[at] <= '7'; at++) value = 8 * value + field[at] - '0';
    bool has_digits = at > 0;
    while (at < size && field[at] == ' ') at++;
    return has_digits && (at == size || field[at] == 0) ? value : -1;
}

/* The stored sum counts its own field as spaces. */
static bool has_sound_checksum(const uint8_t *header) {
    uint16_t halves[2] = {0}; /* each fits 16 bits, which vectors add twice as fast */
    for (int at = 0; at < BLOCK / 2; at++) halves[0] += header[at], halves[1] += header[BLOCK / 2 + at];
    int64_t sum = halves[0] + halves[1];
    for (int at = CHECKSUM_AT; at < CHECKSUM_AT + 8; at++) sum += ' ' - header[at];
    return sum == read_octal(header + CHECKSUM_AT, 8);
}

/* The header at `offset` and the size that it declares, or NULL. */
static const uint8_t *read_header(Reader *reader, int64_t offset, int64_t *size) {
    const uint8_t *header = bytes_at(reader, offset, BLOCK);
    if (!header || !has_sound_checksum(header)) return NULL;
    *size = read_octal(header + SIZE_AT, 12);
    return *size < 0 ? NULL : header;
}

static int64_t whole_blocks(int64_t size) { return (size + BLOCK - 1) / BLOCK * BLOCK; }

typedef struct {
    Text key, suffix; /* valid until the next read */
    int64_t offset, size;
} Member;

/* At the first dot. Where keys end at the last one, a name with more dots then has a suffix of no known kind.
   Gives up on a name that is part of no sample. */
static bool split_name(const uint8_t *header, Member *member) {
    const uint8_t *end = memchr(header, 0, NAME_SIZE);
    Text name = {header, end ? (size_t)(end - header) : NAME_SIZE};
    while (starts_with(name, LITERAL("./"))) name = after(name, 2);
    size_t folder = name.size;
    while (folder > 0 && name.bytes[folder - 1] != '/') folder--;
    Text base = after(name, folder);
    const uint8_t *dot = memchr(base.bytes, '.', base.size);
    if (!dot || dot == base.bytes || equal(base, LITERAL("Thumbs.db")) || equal(base, LITERAL("desktop.ini"))) {
        return false;
    }
    if (folder && (starts_with(name, LITERAL("__meta__/")) || contains(name, LITERAL("__MACOSX/")))) return false;
    member->key = (Text){name.bytes, dot - name.bytes};
    member->suffix = after(name, member->key.size);
    return true;
}

/* A regular file with a short name, after at most one PAX header that changes nothing of interest. */
static bool read_member(Reader *reader, int64_t offset, Member *member) {
    int64_t size;
    const uint8_t *header = read_header(reader, offset, &size);
    if (header && header[TYPE_AT] == 'x' && size <= SPARSE_READ) {
        Text records = {bytes_at(reader, offset + BLOCK, size), size};
        if (!records.bytes || contains(records, LITERAL("path=")) || contains(records, LITERAL("size=")) ||
            contains(records, LITERAL("sparse"))) {
            return false;
        }
        offset += BLOCK + whole_blocks(size);
        header = read_header(reader, offset, &size);
    }
    if (!header || (header[TYPE_AT] != '0' && header[TYPE_AT] != 0) || header[PREFIX_AT]) return false;
    member->offset = offset + BLOCK;
    member->size = size;
    return split_name(header, member);
}

/* Samples */

/* Of the kinds whose bits are set, those that have this suffix at this place. */
static unsigned kinds_with(const Walk *walk, unsigned kinds, int place, Text suffix) {
    for (int n = 0; n < walk->kind_count; n++) {
        const SampleKind *kind = &walk->kinds[n];
        if (kinds >> n & 1 && (place >= kind->count || !equal(kind->suffixes[place], suffix))) kinds &= ~(1u << n);
    }
    return kinds;
}

/* Adds the sample that begins with `member`, which is then the first of the next sample. */
static bool add_sample(Reader *reader, Member *member, Samples *samples) {
    const Walk *walk = reader->walk;
    Text key = {kept(reader, member->key.bytes, member->key.size), member->key.size};
    if (!key.bytes) return false;
    unsigned kinds = (1u << walk->kind_count) - 1;
    int row = samples->count, cell = row * walk->width, count = 0;
    do {
        if (!(kinds = kinds_with(walk, kinds, count, member->suffix))) return false;
        if (walk->kinds[__builtin_ctz(kinds)].wanted[count++]) { /* all kinds agree on a suffix */
            if (member->size > walk->largest_member) return false;
            const uint8_t *bytes = NULL;
            if (member->size <= walk->largest_inline) {
                if (!(bytes = kept(reader, bytes_at(reader, member->offset, member->size), member->size))) return false;
            }
            if (cell == (row + 1) * walk->width) return false;
            samples->offsets[cell] = member->offset, samples->sizes[cell] = member->size;
            samples->members[cell++] = bytes;
        }
        samples->ends[row] = member->offset + whole_blocks(member->size);
        if (!read_member(reader, samples->ends[row], member)) return false;
    } while (equal(member->key, key));

    int kind = 0;
    while (kind < walk->kind_count && !(kinds >> kind & 1 && walk->kinds[kind].count == count)) kind++;
    if (kind == walk->kind_count) return false;
    for (; cell < (row + 1) * walk->width; cell++) {
        samples->offsets[cell] = samples->sizes[cell] = 0;
        samples->members[cell] = NULL;
    }
    samples->keys[row] = key, samples->kinds[row] = kind;
    samples->count++;
    return true;
}

void walk_samples(const Walk *walk, Samples *samples) {
    size_t cells = (size_t)MOST_SAMPLES * walk->width + 1;
    bool is_file = walk->descriptor >= 0;
    samples->count = 0;
    samples->offsets = malloc(cells * sizeof(int64_t));
    samples->sizes = malloc(cells * sizeof(int64_t));
    samples->members = malloc(cells * sizeof(uint8_t *));
    samples->copies = is_file ? malloc(DENSE_READ + COPIES_SIZE) : NULL;
    if (!samples->offsets || !samples->sizes || !samples->members || (is_file && !samples->copies)) return;

    Reader reader = {.walk = walk, .window = walk->memory, .base = walk->base, .buffer = samples->copies};
    reader.amount = SPARSE_READ / 2;
    Member member;
    bool goes_on = read_member(&reader, walk->start, &member);
    while (goes_on && add_sample(&reader, &member, samples)) {
        goes_on = samples->count < MOST_SAMPLES && samples->ends[samples->count - 1] < walk->stop;
    }
}

void free_samples(Samples *samples) {
    free(samples->offsets), free(samples->sizes), free(samples->members), free(samples->copies);
}
