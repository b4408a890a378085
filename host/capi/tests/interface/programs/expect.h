/* What the test programs share. */

#include <stdio.h>
#include <stdlib.h>

#include "tidegate.h"

#define MIB ((size_t)1 << 20)

#define EXPECT(condition)                                                                       \
  do {                                                                                          \
    if (!(condition)) {                                                                         \
      fprintf(stderr, "line %d: %s; last error: %s\n", __LINE__, #condition, tidegate_last_error()); \
      _Exit(1);                                                                                 \
    }                                                                                           \
  } while (0)

static inline tidegate_stats stats(void) {
  tidegate_stats figures;
  EXPECT(tidegate_get_stats(0, &figures, sizeof figures) == TIDEGATE_OK);
  return figures;
}
