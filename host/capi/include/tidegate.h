/* tidegate's stream-ordered GPU allocator, for C and C++. Link with -ltidegate_capi.
 *
 * Every function may be called from any thread, with no current CUDA context. `device` is a CUDA
 * ordinal. A stream must belong to a device's primary context or to a green context, and need live only
 * during the call; NULL is the primary context's legacy default stream.
 *
 * The functions that return a status never throw, and tidegate_last_error has the text of a failure.
 * PyTorch's hooks, which come last, have no room for one. If the process has loaded libstdc++.so.6, they
 * throw std::runtime_error, which ends a program that does not catch it. Otherwise they return, and only
 * set the last error. Any library may load libstdc++, so C should not use the hooks.
 *
 * Symbols, numbers and layouts are only ever added to. */

#ifndef TIDEGATE_H
#define TIDEGATE_H

/* Generated from the Rust source by `cargo run -p tidegate-headers`. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The limit that stands for none.
#define TIDEGATE_NO_LIMIT SIZE_MAX

// The same type as cudaStream_t and CUstream.
typedef struct CUstream_st *tidegate_stream;

// How a call ended. The numbers never change; treat one that is not listed here as a failure.
typedef int32_t tidegate_status;
enum {
  // It succeeded.
  TIDEGATE_OK = 0,
  // The request does not fit.
  TIDEGATE_OUT_OF_MEMORY = 1,
  // The stream is being captured into a CUDA graph.
  TIDEGATE_CAPTURING = 2,
  // No live block is at that address. Nothing was changed.
  TIDEGATE_UNKNOWN_POINTER = 3,
  // An argument is wrong.
  TIDEGATE_INVALID_ARGUMENT = 4,
  // There is no such device or no driver, or the process has forked or is exiting.
  TIDEGATE_UNAVAILABLE = 5,
  // One driver call failed. The device still works.
  TIDEGATE_DRIVER_ERROR = 6,
  // The device has faulted, and stays so until the process ends.
  TIDEGATE_FAULT = 7,
  // A bug in tidegate.
  TIDEGATE_INTERNAL_ERROR = 8,
};

// What tidegate holds of one device's memory. Fields are only ever added at the end.
typedef struct tidegate_stats {
  // What the blocks that have not been freed asked for.
  size_t live_bytes;
  // What tidegate has from the driver: the live, the pending and the cached.
  size_t held_bytes;
  // Free memory that work not yet known to have finished may still use.
  size_t pending_bytes;
  // The most that was live at once.
  size_t peak_live_bytes;
  // The most that was held at once.
  size_t peak_held_bytes;
  // The most that may be held, or `TIDEGATE_NO_LIMIT`.
  size_t limit_bytes;
  // What the blocks of sleeping groups asked for. It is neither live nor held.
  size_t sleeping_bytes;
} tidegate_stats;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Stores in `block` the address of `size` bytes, aligned to 512, with stale contents, that work queued on `stream` may
// use at once. Stores null for zero bytes, and on failure. When memory is short, it blocks until the work that freed
// blocks are behind has finished.
//
// # Safety
// `block` must be null or valid for writing. `stream` must be a live stream, or null for the default one.
tidegate_status tidegate_alloc_checked(void **block, size_t size, int device, tidegate_stream stream);

// Frees a block without waiting. Its memory is used again only after the work that is queued by now on the stream that
// allocated it, and on its recorded streams. Null is ignored. The right `size` only makes the call faster.
tidegate_status tidegate_free_checked(void *block, size_t size);

// Notes that `stream` also uses the block that `pointer` points into. A null pointer is ignored.
//
// # Safety
// `stream` must be a live stream, or null for the default stream of the block's device.
tidegate_status tidegate_record_stream_checked(void *pointer, tidegate_stream stream);

// Promises that `stream` stays alive, so that it gets events of its own. The default stream needs no promise.
//
// Any other stream may be destroyed at any time, so tidegate learns that its work has finished from an event behind the
// work of the whole device. That waits for every stream, a collective's too, invalidates any graph capture, and before
// CUDA 12.5 blocks the host.
//
// # Safety
// `stream` must be a live stream, and stay so until `tidegate_withdraw_stream` or the process's end.
tidegate_status tidegate_vouch_for_stream(int device, tidegate_stream stream);

// Ends the promise of `tidegate_vouch_for_stream`.
//
// # Safety
// `stream` must be a live stream.
tidegate_status tidegate_withdraw_stream(int device, tidegate_stream stream);

// Gives the driver back the memory that is cached and idle, without waiting for any that is not, and
// stores the bytes in `released` unless that is null.
//
// # Safety
// `released` must be null, or valid for writing.
tidegate_status tidegate_trim(int device, size_t *released);

// Limits the memory that tidegate holds on one device.
tidegate_status tidegate_set_memory_limit(int device, size_t bytes);

// Limits the memory that tidegate holds on each device, in use or not, without creating a context on any.
tidegate_status tidegate_set_memory_limit_all(size_t bytes);

// Takes no memory that would leave less than `bytes` of the device free for other libraries.
tidegate_status tidegate_set_headroom(int device, size_t bytes);

// Fills `stats`. Pass `sizeof *stats` as `size`: a caller built with an older header gets the fields that it
// knows, and one built with a newer header gets zero in those that this library lacks.
//
// # Safety
// `stats` must be null, or valid for writing `size` bytes.
tidegate_status tidegate_get_stats(int device, struct tidegate_stats *stats, size_t size);

// Starts the device's peaks again from its present figures.
tidegate_status tidegate_reset_peaks(int device);

// Whether blocks come from the simulated device, whose number is 0, and so must not be given to a GPU. They do in a
// build without the `cuda` feature, and with `TIDEGATE_DEVICE=sim`.
bool tidegate_is_simulated(void);

// The text of this thread's last failure, which its next one overwrites. It is never null.
const char *tidegate_last_error(void);

// PyTorch's hook for allocating: the address of `size` bytes that are ready on `stream`, or null for zero bytes. A
// failure throws, or else gives null.
//
// The block follows PyTorch's rule. Once freed it serves only `stream`, until all the work that the device had queued
// before the free has finished. tidegate learns of that from an event behind the whole device, when memory is short or
// would be wasted, whether or not the stream is vouched for.
//
// # Safety
// `stream` must be a live stream, or null for the default stream.
void *tidegate_alloc(size_t size, int device, tidegate_stream stream);

// PyTorch's hook for freeing, as `tidegate_free_checked`. It ignores the device and the stream, which may have been
// destroyed. Destructors call it, so it never throws: it reports an unknown pointer on the standard error.
void tidegate_free(void *block, size_t size, int _device, tidegate_stream _stream);

// PyTorch's hook for `Tensor.record_stream`, as `tidegate_record_stream_checked`. A failure throws, but an unknown
// pointer only sets the last error, since a tensor may be over another library's memory.
//
// # Safety
// `stream` must be a live stream, or null for the default stream of the block's device.
void tidegate_record_stream(void *pointer, tidegate_stream stream);

// PyTorch's hook for `torch.cuda.empty_cache`: waits for the work queued on each device in use, and trims it. A failure
// throws.
void tidegate_empty_cache(void);

// PyTorch's hook for `torch.cuda.set_per_process_memory_fraction`: limits a device to a part of its memory, from 0 to 1.
// 1 lifts the limit. A failure throws.
void tidegate_set_memory_fraction(double fraction,
                                  int device);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* TIDEGATE_H */
