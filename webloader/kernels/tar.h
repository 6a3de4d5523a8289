/* Walk the ordinary samples of a tar archive. */
#pragma once

#include "common.h"

enum { MOST_KINDS = 8, MOST_MEMBERS = 32, MOST_SAMPLES = 512 };

typedef struct {
    const uint8_t *bytes;
    size_t size;
} Text;

/* The members of a sample that is known to be complete: their suffixes in order, and which of them are wanted. */
typedef struct {
    Text suffixes[MOST_MEMBERS];
    bool wanted[MOST_MEMBERS];
    int count;
} SampleKind;

typedef struct {
    /* The archive is a file, or if `descriptor` is -1 then `memory`, which holds it from the offset `base` on. */
    int descriptor;
    Text memory;
    int64_t base;

    int64_t start, stop; /* a sample's first header, and an offset from which no more are begun */
    int64_t largest_inline, largest_member; /* up to the first, a wanted member's bytes are given too */
    SampleKind kinds[MOST_KINDS];
    int kind_count;
    int width; /* the most members that a kind wants */
} Walk;

/* A row for each sample. In `offsets`, `sizes` and `members` that is `width` cells: one for each wanted member, and
   then zeros. The texts lie in the walk's memory or in `copies`. */
typedef struct {
    int count;
    int64_t kinds[MOST_SAMPLES], ends[MOST_SAMPLES];
    Text keys[MOST_SAMPLES];
    int64_t *offsets, *sizes;
    const uint8_t **members; /* NULL for one that is not inline */
    uint8_t *copies;
} Samples;

/* Takes the samples that are of a known kind, and stops before the first that is not, or that has anything unusual
   about it. A sample counts only once a sound header with another key has followed it. */
void walk_samples(const Walk *walk, Samples *samples);

void free_samples(Samples *samples);
