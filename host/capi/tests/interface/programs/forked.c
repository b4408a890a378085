/* A forked child may free what it inherited, and can do nothing else with it. */

#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

int main(void) {
  void *block = tidegate_alloc(MIB, 0, NULL), *another;
  int status;

  if (fork() == 0) {
    EXPECT(tidegate_alloc_checked(&another, MIB, 0, NULL) == TIDEGATE_UNAVAILABLE);
    EXPECT(tidegate_free_checked(block, MIB) == TIDEGATE_OK);
    /* Not "unknown pointer": the child never looks in the table, whose locks may be held for good. */
    EXPECT(tidegate_record_stream_checked(block, NULL) == TIDEGATE_UNAVAILABLE);
    _Exit(0);
  }
  EXPECT(wait(&status) > 0 && status == 0);
  EXPECT(tidegate_free_checked(block, MIB) == TIDEGATE_OK && stats().live_bytes == 0);
  return 0;
}
