/* A forked child may free what it inherited, and is refused whatever needs a lock, which another thread of its
 * parent may have held. */

#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

int main(void) {
  void *block = tidegate_alloc(MIB, 0, NULL), *another;
  tidegate_stats figures;
  int status;

  if (fork() == 0) {
    EXPECT(tidegate_alloc_checked(&another, MIB, 0, NULL) == TIDEGATE_UNAVAILABLE);
    EXPECT(tidegate_alloc_checked(&another, MIB, 1, NULL) == TIDEGATE_UNAVAILABLE);
    EXPECT(tidegate_free_checked(block, MIB) == TIDEGATE_OK);
    /* Not "unknown pointer": the child never looks in the table. */
    EXPECT(tidegate_record_stream_checked(block, NULL) == TIDEGATE_UNAVAILABLE);
    EXPECT(tidegate_get_stats(0, &figures, sizeof figures) == TIDEGATE_UNAVAILABLE);
    EXPECT(tidegate_trim(0, NULL) == TIDEGATE_UNAVAILABLE);
    EXPECT(tidegate_set_headroom(0, MIB) == TIDEGATE_UNAVAILABLE);
    EXPECT(tidegate_set_memory_limit(0, MIB) == TIDEGATE_UNAVAILABLE);
    EXPECT(tidegate_set_memory_limit_all(MIB) == TIDEGATE_UNAVAILABLE);
    _Exit(0);
  }
  EXPECT(wait(&status) > 0 && status == 0);
  EXPECT(tidegate_free_checked(block, MIB) == TIDEGATE_OK && stats().live_bytes == 0);
  return 0;
}
