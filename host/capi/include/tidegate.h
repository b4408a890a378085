/* tidegate's stream-ordered GPU allocator, for C and C++. Link with -ltidegate_capi.
 *
 * Every function may be called from any thread, with no current CUDA context. `device` is a CUDA
 * ordinal. A stream must belong to a device's primary context or to a green context, and need live only
 * during the call; NULL is the primary context's legacy default stream.
 *
 * Symbols, numbers and layouts are only ever added to. */

#ifndef TIDEGATE_H
#define TIDEGATE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The same type as cudaStream_t and CUstream. */
typedef struct CUstream_st *tidegate_stream;

/* Treat a number that is not listed here as a failure. */
typedef int32_t tidegate_status;
enum {
  TIDEGATE_OK = 0,
  TIDEGATE_OUT_OF_MEMORY = 1,
  TIDEGATE_CAPTURING = 2,        /* the stream is being captured into a CUDA graph */
  TIDEGATE_UNKNOWN_POINTER = 3,  /* no live block is there; nothing was changed */
  TIDEGATE_INVALID_ARGUMENT = 4,
  TIDEGATE_UNAVAILABLE = 5,      /* no such device or no driver, or the process has forked or is exiting */
  TIDEGATE_DRIVER_ERROR = 6,     /* one driver call failed; the device still works */
  TIDEGATE_FAULT = 7,            /* the device has faulted, and stays so until the process ends */
  TIDEGATE_INTERNAL_ERROR = 8    /* a bug in tidegate */
};

#define TIDEGATE_NO_LIMIT SIZE_MAX

typedef struct tidegate_stats {
  size_t live_bytes;    /* what the blocks that have not been freed asked for */
  size_t held_bytes;    /* what tidegate has from the driver: the live, the pending and the cached */
  size_t pending_bytes; /* free memory that unfinished work may still use */
  size_t peak_live_bytes;
  size_t peak_held_bytes;
  size_t limit_bytes;   /* the most that may be held, or TIDEGATE_NO_LIMIT */
} tidegate_stats;

/* ---- For any caller. These never throw. ---- */

/* Stores the address of `size` bytes, aligned to 512, with stale contents, that work queued on `stream`
 * may use at once. Stores NULL for zero bytes, and on failure. When memory is short, it blocks until the
 * work that freed blocks are behind has finished. */
tidegate_status tidegate_alloc_checked(void **block, size_t size, int device, tidegate_stream stream);

/* Frees a block without waiting. Its memory is used again only after the work that is queued by now on
 * the stream that allocated it, and on its recorded streams. NULL is ignored. The right `size` only
 * makes the call faster. */
tidegate_status tidegate_free_checked(void *block, size_t size);

/* Notes that `stream` also uses the block that `pointer` points into. A NULL pointer is ignored, and a
 * NULL stream is the default stream of the block's device. */
tidegate_status tidegate_record_stream_checked(void *pointer, tidegate_stream stream);

/* Since a stream may be destroyed at any time, tidegate learns that its work has finished from an event
 * behind the work of the whole device. That waits for every stream, a collective's too, spoils any graph
 * capture, and before CUDA 12.5 blocks the host. A stream that is vouched for gets events of its own. It
 * must then stay alive until it has been withdrawn, or the process ends. NULL needs neither call. */
tidegate_status tidegate_vouch_for_stream(int device, tidegate_stream stream);
tidegate_status tidegate_withdraw_stream(int device, tidegate_stream stream);

/* Gives the driver back the memory that is cached and idle, without waiting for any that is not, and
 * stores the bytes in `released` unless that is NULL. */
tidegate_status tidegate_trim(int device, size_t *released);

/* Limits the memory held on one device; or on each, in use or not, without creating a context on any. */
tidegate_status tidegate_set_memory_limit(int device, size_t bytes);
tidegate_status tidegate_set_memory_limit_all(size_t bytes);

/* Takes no memory that would leave less than `bytes` of the device free for other libraries. */
tidegate_status tidegate_set_headroom(int device, size_t bytes);

/* Pass sizeof *stats as `size`. Fields that an older library lacks are set to zero. */
tidegate_status tidegate_get_stats(int device, tidegate_stats *stats, size_t size);

/* Starts the peaks again from the present figures. */
tidegate_status tidegate_reset_peaks(int device);

/* Whether blocks come from the simulated device, whose number is 0: in a build without the `cuda`
 * feature, or with TIDEGATE_DEVICE=sim. */
bool tidegate_is_simulated(void);

/* The text of this thread's last failure, which its next one overwrites. Never NULL. */
const char *tidegate_last_error(void);

/* ---- With the signatures of PyTorch's hooks. ----
 *
 * If the process has loaded libstdc++.so.6, a failure throws std::runtime_error, which ends a program
 * that does not catch it. Otherwise the function returns, tidegate_alloc with NULL. Either way
 * tidegate_last_error has the text. Any library may load libstdc++, so C should use the functions above. */

/* These blocks follow PyTorch's rule. A freed one serves only the stream that allocated it, until all the
 * work that the device had queued before the free has finished. tidegate learns of that from an event behind
 * the whole device, when memory is short or would be wasted, whether or not the stream is vouched for. */
void *tidegate_alloc(size_t size, int device, tidegate_stream stream);

/* Never throws: an unknown pointer is reported on the standard error. Ignores `device` and `stream`. */
void tidegate_free(void *block, size_t size, int device, tidegate_stream stream);

/* An unknown pointer only sets the last error, since a tensor may be over another library's memory. */
void tidegate_record_stream(void *pointer, tidegate_stream stream);

/* Waits for the work queued on each device in use, and trims it. */
void tidegate_empty_cache(void);

/* Sets the limit to a part of the device's memory, from 0 to 1. 1 lifts the limit. */
void tidegate_set_memory_fraction(double fraction, int device);

#ifdef __cplusplus
}
#endif

#endif
