/* What the C tests share. Each is a program that takes a seed and a number of steps. */
#ifndef WORKSPACES_TESTING_H
#define WORKSPACES_TESTING_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__, #condition);               \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

static _Thread_local uint64_t seed;

static inline uint64_t below(uint64_t n)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (seed ^ seed >> 32) % n;
}

/* From 1 to 2^bits, with each magnitude about as likely as another. */
static inline uint64_t any_size(unsigned bits) { return 1 + below((uint64_t)2 << below(bits)); }

#endif
