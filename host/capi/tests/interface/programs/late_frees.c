/* Frees blocks where destructors do: after their thread's own state has gone, and after `main`. */

#include <pthread.h>

#include "expect.h"

static pthread_key_t thread_block;
static void *process_block;

static void free_block(void *block) { EXPECT(tidegate_free_checked(block, MIB) == TIDEGATE_OK); }

static void free_process_block(void) { free_block(process_block); }

static void *hold_a_block(void *unused) {
  EXPECT(pthread_setspecific(thread_block, tidegate_alloc(MIB, 0, NULL)) == 0);
  return unused;
}

int main(void) {
  pthread_t thread;

  /* Registered before the driver's handlers, so that it runs after them. */
  EXPECT(atexit(free_process_block) == 0);
  process_block = tidegate_alloc(MIB, 0, NULL);

  EXPECT(pthread_key_create(&thread_block, free_block) == 0);
  EXPECT(pthread_create(&thread, NULL, hold_a_block, NULL) == 0 && pthread_join(thread, NULL) == 0);
  EXPECT(stats().live_bytes == MIB && stats().peak_live_bytes == 2 * MIB);
  return 0;
}
