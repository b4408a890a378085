/* What the library offers the adapter, from `src/torch`. It is no part of the API: `tidegate.h` is.
 *
 * A function that returns a status leaves its text for tidegate_last_error, and writes its last parameters only if it
 * succeeds. No function that is given to the library may throw. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TG_VERSION = 2 };

typedef int32_t tg_status;
enum { TG_OK = 0, TG_OUT_OF_MEMORY = 1, TG_UNKNOWN_POINTER = 3, TG_UNAVAILABLE = 5 };

typedef struct { uint64_t first, second; } tg_pool;

/* A lasting stream is never destroyed. */
typedef struct { void *handle; int device; bool is_lasting; } tg_stream;

/* It passes to the library, which may use and destroy it on any thread. Zeros stand for none. */
typedef struct { void *pointer; void (*destroy)(void *); } tg_object;

typedef struct { void *target; void (*take)(void *target, void *); } tg_each_block;
typedef struct { void *target; void (*take)(void *target, uint8_t); } tg_each_byte;

const char *tidegate_last_error(void);
uint32_t tidegate_torch_version(void);

/* ---- Blocks. A note is kept with whatever its call causes. ---- */

/* A block, and its device's totals with or without it. */
typedef struct { void *block; size_t bytes, allocated, reserved; int device; } tg_receipt;
typedef struct { size_t largest_block, free, budget, total; } tg_room;

/* `reclaim` has PyTorch free the blocks that other processes have finished with. */
tg_status tidegate_torch_allocate(size_t bytes, tg_stream, tg_object note, void (*reclaim)(void), tg_receipt *);
tg_status tidegate_torch_free(void *block, tg_object note, tg_receipt *);
tg_status tidegate_torch_record_stream(void *block, tg_stream);
tg_status tidegate_torch_empty_cache(tg_pool, tg_object note);
tg_status tidegate_torch_room(int device, tg_room *);
tg_status tidegate_torch_set_fraction(int device, double fraction);
tg_status tidegate_torch_segment_of(void *address, void **start, size_t *bytes);

/* ---- PyTorch's settings ---- */

/* They are kept until the thread's next call for some. */
typedef struct { const void *start; size_t count; } tg_nodes;
typedef struct {
  tg_nodes (*last_nodes)(void *stream, uint64_t *capture); /* `capture` is left alone if the stream is under none */
  tg_nodes (*dependencies)(void *node);
} tg_graph_calls;
typedef struct {
  size_t divisions[64]; /* of the sizes from each power of two to the next */
  double collection_threshold;
  const tg_graph_calls *graph_calls; /* null, unless recorded blocks are to be used again within a capture */
} tg_settings;

void tidegate_torch_configure(const tg_settings *);
void tidegate_torch_set_first_fraction(double fraction); /* for each device that opens with no limit */

/* ---- Statistics. None of these opens a device. ---- */

typedef struct { int64_t current, peak, rises, falls; } tg_stat;
typedef struct { tg_stat all, small, large; } tg_by_size;
typedef struct { tg_by_size count, bytes; } tg_tally;
typedef struct {
  tg_tally allocated, active, reserved;
  tg_by_size requested;
  int64_t retries, refusals, device_waits, driver_allocations, driver_frees;
} tg_stats;

tg_status tidegate_torch_stats(int device, tg_stats *);
void tidegate_torch_reset_peaks(int device);
void tidegate_torch_reset_sums(int device);

/* ---- Private pools ---- */

typedef struct {
  tg_object object;
  void *(*allocate)(const void *object, size_t bytes); /* null if it fails */
  void (*free)(const void *object, void *memory);
} tg_supplier;
typedef struct { tg_object object; bool (*accepts)(const void *object, void *stream); } tg_filter;
typedef struct tg_checkpoint tg_checkpoint;

/* Holding a pool, and beginning a route, each make it if need be, and add a user. */
tg_status tidegate_torch_hold_pool(int device, tg_pool, tg_supplier);
tg_status tidegate_torch_release_pool(int device, tg_pool);
tg_status tidegate_torch_pool_users(int device, tg_pool, size_t *);
tg_status tidegate_torch_set_pool_lends(int device, tg_pool, bool);
tg_status tidegate_torch_set_pool_never_splits(int device, tg_pool);

/* `captured` is null, unless the route is for a capture of that stream. */
tg_status tidegate_torch_begin_route(int device, tg_pool, tg_filter, const tg_stream *captured);
tg_status tidegate_torch_end_route(int device, tg_pool);

tg_status tidegate_torch_checkpoint(int device, tg_pool, tg_checkpoint **);
tg_status tidegate_torch_restore(int device, const tg_checkpoint *, tg_object note, tg_checkpoint **before);
void tidegate_torch_checkpoint_blocks(const tg_checkpoint *, tg_each_block);
void tidegate_torch_drop_checkpoint(tg_checkpoint *);

/* ---- History ---- */

typedef struct { bool is_enabled; size_t most_entries; uint32_t skipped_actions; } tg_history;
typedef struct { int32_t action; int device; size_t address, bytes; void *stream; tg_pool pool; int64_t time; } tg_event;
typedef struct {
  int device;
  size_t address, bytes;
  void *stream;
  tg_pool pool;
  int32_t supplied; /* its place among the suppliers' segments, or -1 */
  bool is_large;
} tg_segment;
typedef struct { size_t bytes, requested; bool is_allocated, is_active; } tg_part;
typedef struct {
  void *target;
  void (*segment)(void *target, const tg_segment *);
  void (*part)(void *target, const tg_part *, const void *note); /* of the latest segment */
  void (*event)(void *target, const tg_event *, const void *note);
  void (*annotation)(void *target, const void *annotation);
} tg_sink;

void tidegate_torch_set_history(tg_history, bool clear);
void tidegate_torch_set_tracker(void (*)(const tg_event *, const void *note));
void tidegate_torch_annotate(tg_object annotation);
tg_status tidegate_torch_snapshot(tg_pool, bool with_history, const tg_sink *);

/* ---- Other processes and devices ---- */

typedef struct tg_import tg_import;

/* Gives no handle for a block from a pool's own allocator, and `offset` is then into what that gave. */
tg_status tidegate_torch_share(void *block, tg_each_byte handle, size_t *offset);
tg_status tidegate_torch_import(int device, const char *handle, size_t length, void **start, tg_import **);
void tidegate_torch_drop_import(tg_import *);
tg_status tidegate_torch_enable_peer(int reader, int owner);

#ifdef __cplusplus
}
#endif
