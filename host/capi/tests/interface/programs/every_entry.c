/* Calls every function of the header, and reads every field. */

#include <string.h>

#include "expect.h"

int main(void) {
  char *block;
  void *other;
  size_t released;

  EXPECT(strcmp(tidegate_last_error(), "") == 0);
  EXPECT(tidegate_set_memory_limit_all(256 * MIB) == TIDEGATE_OK);
  EXPECT(stats().limit_bytes == 256 * MIB);

  block = tidegate_alloc(3 * MIB, 0, NULL);
  EXPECT(block && (uintptr_t)block % 256 == 0);
  EXPECT(tidegate_alloc_checked(&other, 100 * MIB, 0, NULL) == TIDEGATE_OK);
  tidegate_record_stream(block + 1, NULL);
  EXPECT(tidegate_record_stream_checked(block + MIB, NULL) == TIDEGATE_OK);
  EXPECT(tidegate_free_checked(other, 100 * MIB) == TIDEGATE_OK);
  EXPECT(tidegate_free_checked(other, 100 * MIB) == TIDEGATE_UNKNOWN_POINTER);
  EXPECT(stats().live_bytes == 3 * MIB && stats().peak_live_bytes == 103 * MIB);

  tidegate_empty_cache();
  EXPECT(stats().held_bytes < 100 * MIB && stats().peak_held_bytes >= 103 * MIB && stats().pending_bytes == 0);
  EXPECT(tidegate_trim(0, &released) == TIDEGATE_OK && released == 0);
  EXPECT(tidegate_reset_peaks(0) == TIDEGATE_OK && stats().peak_live_bytes == 3 * MIB);

  EXPECT(tidegate_alloc_checked(&other, 512 * MIB, 0, NULL) == TIDEGATE_OUT_OF_MEMORY && !other);
  EXPECT(strstr(tidegate_last_error(), "out of memory"));
  EXPECT(tidegate_set_memory_limit(-1, MIB) == TIDEGATE_INVALID_ARGUMENT);
  EXPECT(tidegate_set_memory_limit(0, TIDEGATE_NO_LIMIT) == TIDEGATE_OK && stats().limit_bytes == TIDEGATE_NO_LIMIT);
  tidegate_set_memory_fraction(0.5, 0);
  EXPECT(stats().limit_bytes != TIDEGATE_NO_LIMIT);
  tidegate_set_memory_fraction(1, 0);
  EXPECT(stats().limit_bytes == TIDEGATE_NO_LIMIT);

  /* A real driver is free to load libstdc++, and then this would throw. */
  if (tidegate_is_simulated()) {
    EXPECT(tidegate_alloc(SIZE_MAX, 0, NULL) == NULL);
    EXPECT(strstr(tidegate_last_error(), "more than can be addressed"));
  }

  tidegate_free(block, 3 * MIB, 0, NULL);
  tidegate_free(block, 3 * MIB, 0, NULL);
  EXPECT(stats().live_bytes == 0);
  return 0;
}
