/* Stands in for CUDA's runtime and driver, so that the real PyTorch runs on the real library with no GPU.
 *
 * It has two cards. Their memory is the host's, copies are done at once, and kernels do nothing. It keeps the rules
 * that an allocator can break: what spoils a capture, which pages can be exported, and which card may touch them.
 * Tests queue jobs, which streams and events are then behind. Whatever is missing here comes from the idle driver of the
 * benchmarks. */

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define CARDS 2
#define MEMORY (8ul << 30)
#define PAGE (2ul << 20)
#define STREAMS 1024
#define JOBS 4096
/* A host that asks about an event this often is waiting for it. */
#define POLLS 12
#define GREEN ((void *)0x100)

/* A set of jobs. A job's number is its place in the order that they were queued. */
typedef struct {
  _Atomic unsigned long bits[JOBS / 64];
} Jobs;

/* The nodes that a stream or a node comes straight after. */
typedef struct {
  size_t count;
  struct CUgraphNode_st *nodes[8];
} Nodes;
struct CUgraphNode_st { /* It is a copy. */
  void *to;
  const void *from;
  size_t bytes;
  Nodes after;
  struct CUgraphNode_st *next;
};
struct CUuserObject_st {
  void *data;
  CUhostFn destroy;
};
struct CUgraph_st {
  struct CUgraphNode_st *first, **last;
  _Atomic int is_spoiled;
  CUuserObject kept;
};
struct CUstream_st {
  int card, is_green, is_blocking;
  _Atomic long identity;
  Jobs behind;
  struct CUgraph_st *_Atomic capture;
  Nodes after;
};
struct CUevent_st {
  Jobs behind;
  _Atomic int polls;
  struct CUgraph_st *_Atomic capture;
  Nodes after;
};
typedef struct {
  int file, card, can_be_exported;
  size_t bytes;
  _Atomic int holders, jobs_before_free;
  char *first_address;
} Page;
/* One granule of addresses. */
typedef struct {
  Page *page;
  size_t offset;
  _Atomic int cards, jobs_before_free, is_plain;
} Mapping;

/* The default ones come first: each card's, and a green context's. */
static struct CUstream_st streams[STREAMS] = {{.card = 0}, {.card = 1}, {.is_green = 1}};
static _Atomic int stream_count = CARDS + 1, job_count;
static Jobs unfinished, held;
static _Atomic long device_waits, early_unmaps, hidden_bytes, used[CARDS];
static _Thread_local int card, capture_mode, is_in_green;
static Mapping *mappings;

__attribute__((constructor)) static void start(void) {
  mappings = mmap(0, (1ul << 47) / PAGE * sizeof *mappings, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  struct rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

static CUstream named(CUstream stream) { return (size_t)stream > 2 ? stream : &streams[is_in_green ? CARDS : card]; }
static Mapping *mapping_of(const void *address) { return &mappings[(size_t)address / PAGE]; }

static int spoil(struct CUgraph_st *capture) {
  if (capture) capture->is_spoiled = 1;
  return capture ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : 0;
}

static int spoil_all(void) {
  int status = 0;
  for (int i = 0; i < stream_count; i++) status |= streams[i].card == card ? spoil(streams[i].capture) : 0;
  return status;
}

static int spoil_unless_relaxed(void) { return capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? 0 : spoil_all(); }

static int has(const Jobs *jobs, int job) { return jobs->bits[job / 64] >> job % 64 & 1; }
static void add(Jobs *jobs, int job) { jobs->bits[job / 64] |= 1ul << job % 64; }
static void drop(Jobs *jobs, int job) { jobs->bits[job / 64] &= ~(1ul << job % 64); }

static void add_all(Jobs *jobs, const Jobs *more) {
  for (int i = 0; i < JOBS / 64; i++) jobs->bits[i] |= more->bits[i];
}

/* The first that has not finished, or -1. A set has all that its jobs follow, so that one may finish next. */
static int first_unfinished(const Jobs *jobs) {
  for (int i = 0; i < JOBS / 64; i++) {
    unsigned long left = jobs->bits[i] & unfinished.bits[i];
    if (left) return 64 * i + __builtin_ctzl(left);
  }
  return -1;
}

/* Finishes them in order, as far as one that is held. */
static int finish(const Jobs *jobs) {
  int job;
  while ((job = first_unfinished(jobs)) >= 0 && !has(&held, job)) drop(&unfinished, job);
  return job < 0;
}

static int outlast(const Jobs *jobs) {
  while (!finish(jobs)) usleep(1000);
  return 0;
}

static Jobs jobs_of_card(void) {
  Jobs all = {0};
  for (int i = 0; i < stream_count; i++)
    if (streams[i].card == card) add_all(&all, &streams[i].behind);
  return all;
}

/* ---- For the tests ---- */

/* Queues a job, which finishes when the host waits for it. */
int stand_in_queue(CUstream stream) {
  int job = job_count++;
  if (job >= JOBS) abort();
  add(&unfinished, job);
  add(&named(stream)->behind, job);
  return job;
}

/* Queues one that does not finish before `stand_in_release`. */
void stand_in_stall(CUstream stream) {
  add(&held, job_count);
  stand_in_queue(stream);
}

void stand_in_release(void) {
  memset(&held, 0, sizeof held);
  memset(&unfinished, 0, sizeof unfinished);
}

/* Lets a stream finish its next job, or one that it is waiting for. */
void stand_in_advance(CUstream stream) {
  int job = first_unfinished(&named(stream)->behind);
  if (job >= 0) drop(&unfinished, job);
}

/* Every job before this one has finished. */
int stand_in_first_unfinished(void) {
  int job = first_unfinished(&unfinished);
  return job < 0 ? job_count : job;
}

/* From now on it is an early unmap if one of these pages goes before the jobs so far have finished. */
void stand_in_note_free(char *start, size_t bytes) {
  for (Mapping *it = mapping_of(start); it <= mapping_of(start + bytes - 1); it++)
    if (it->page) it->jobs_before_free = it->page->jobs_before_free = job_count;
}

CUstream stand_in_new_stream(int is_green, int is_blocking) {
  CUstream stream = &streams[stream_count++];
  *stream = (struct CUstream_st){.card = card, .is_green = is_green, .is_blocking = is_blocking};
  return stream;
}

/* Destroys a stream, and makes another that has its handle. Its jobs go on. */
void stand_in_replace_stream(CUstream stream) {
  add_all(&stand_in_new_stream(0, 0)->behind, &stream->behind);
  memset(&stream->behind, 0, sizeof stream->behind);
  stream->identity++;
}

/* Later reservations lie far below whatever a process that has not called this maps for itself. */
void stand_in_skip_addresses(void) { mmap(0, 1ul << 40, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0); }

void stand_in_enter_green_context(int is_in) { is_in_green = is_in; }
void stand_in_hide_free_memory(long bytes) { hidden_bytes = bytes; }
int stand_in_is_finished(int job) { return !has(&unfinished, job); }
long stand_in_early_unmaps(void) { return early_unmaps; }
long stand_in_device_waits(void) { return device_waits; }
long stand_in_used(int which) { return used[which]; }
char *stand_in_first_address(char *address) {
  Mapping *it = mapping_of(address);
  return it->page ? it->page->first_address + it->offset + (size_t)address % PAGE : address;
}
int stand_in_is_mapped(void *address) { return mapping_of(address)->page != 0; }

/* ---- Cards ---- */

cudaError_t cudaGetDeviceCount(int *count) {
  *count = CARDS;
  return 0;
}
cudaError_t cudaGetDevice(int *which) {
  *which = card;
  return 0;
}
cudaError_t cudaSetDevice(int which) {
  card = which;
  return 0;
}
cudaError_t cudaGetLastError(void) { return 0; }
cudaError_t cudaDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return 0;
}
cudaError_t cudaDeviceSynchronize(void) {
  device_waits++;
  Jobs all = jobs_of_card();
  return spoil_all() ?: outlast(&all);
}
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = used[card] + hidden_bytes < MEMORY ? MEMORY - used[card] - hidden_bytes : 0;
  *total = MEMORY;
  return 0;
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int a, int b) {
  *can = !getenv("STAND_IN_NO_PEERS");
  return 0;
}
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int which) {
  *properties = (struct cudaDeviceProp){.name = "stand-in",
                                        .totalGlobalMem = MEMORY,
                                        .major = 9,
                                        .multiProcessorCount = 1,
                                        .warpSize = 32,
                                        .maxThreadsPerBlock = 1024,
                                        .maxThreadsPerMultiProcessor = 2048,
                                        .maxGridSize = {1 << 30, 65535, 65535}};
  return 0;
}

CUresult cuDeviceGetCount(int *count) {
  *count = CARDS;
  return 0;
}
CUresult cuDeviceGet(CUdevice *device, int which) {
  *device = which;
  return 0;
}
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  *bytes = MEMORY;
  return 0;
}
CUresult cuDeviceCanAccessPeer(int *can, CUdevice a, CUdevice b) { return (int)cudaDeviceCanAccessPeer(can, a, b); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = (void *)(device + 1l);
  return 0;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  *is_active = 1;
  return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = is_in_green ? GREEN : (void *)(card + 1l);
  return 0;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  is_in_green = context == GREEN;
  card = is_in_green ? 0 : (long)context - 1;
  return 0;
}
CUresult cuMemGetInfo(size_t *free, size_t *total) { return (int)cudaMemGetInfo(free, total); }

/* ---- Streams and events ---- */

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  *stream = stand_in_new_stream(is_in_green, 0);
  return 0;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  *context = named(stream)->is_green ? GREEN : (void *)(named(stream)->card + 1l);
  return 0;
}
CUresult cuStreamGetGreenCtx(CUstream stream, CUgreenCtx *context) {
  *context = named(stream)->is_green ? GREEN : 0;
  return 0;
}
CUresult cuStreamGetDevice(CUstream stream, CUdevice *device) {
  *device = named(stream)->card;
  return 0;
}
CUresult cuStreamGetId(CUstream stream, unsigned long long *id) {
  *id = (named(stream) - streams) + STREAMS * named(stream)->identity;
  return spoil(named(stream)->capture);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  struct CUgraph_st *capture = named(stream)->capture;
  *status = capture ? 1 + capture->is_spoiled : 0;
  for (int i = 0; i < stream_count && !stream; i++)
    if (streams[i].is_blocking && streams[i].capture) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  return 0;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return 0;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  stream = named(stream);
  *event = (struct CUevent_st){.behind = stream->behind, .capture = stream->capture, .after = stream->after};
  return 0;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  device_waits++;
  *event = (struct CUevent_st){.behind = jobs_of_card()};
  return spoil_all();
}

CUresult cuEventQuery(CUevent event) {
  if (++event->polls > POLLS) finish(&event->behind);
  return spoil(event->capture) ?: spoil_unless_relaxed() ?: first_unfinished(&event->behind) < 0 ? 0 : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  stream = named(stream);
  add_all(&stream->behind, &event->behind);
  if (!event->capture) return spoil(stream->capture);
  stream->capture = event->capture;
  if (stream->after.count + event->after.count > 8) abort();
  for (size_t i = 0; i < event->after.count; i++) stream->after.nodes[stream->after.count++] = event->after.nodes[i];
  return 0;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  int earlier = capture_mode;
  capture_mode = *mode;
  *mode = earlier;
  return 0;
}

CUresult cuCtxSynchronize(void) { return (int)cudaDeviceSynchronize(); }

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function) {
  if (getenv("STAND_IN_BEFORE_12_5") && !strcmp(name, "cuCtxRecordEvent")) {
    *function = 0;
    return 0;
  }
#define OFFER(it) !strcmp(name, #it) ? (void *)it:
  *function = OFFER(cuStreamGetId) OFFER(cuCtxRecordEvent) OFFER(cuStreamGetGreenCtx) OFFER(cuStreamGetDevice) 0;
  return 0;
}

static CUresult unsupported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* PyTorch's expandable segments find the driver this way. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: (void *)unsupported;
  *result = cudaDriverEntryPointSuccess;
  return 0;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) { return (int)cuStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return (int)cuStreamIsCapturing(stream, (void *)status);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return spoil(named(stream)->capture) ?: outlast(&named(stream)->behind);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return (int)cuStreamWaitEvent(stream, event, 0);
}
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  return (int)cuThreadExchangeStreamCaptureMode((void *)mode);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return (int)cuEventCreate(event, flags); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { return (int)cuEventRecord(event, stream); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) { return (int)cuEventQuery(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return outlast(&event->behind); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return 0;
}
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t *handle, cudaEvent_t event) {
  memset(handle, 0, sizeof *handle);
  return 0;
}
cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle) {
  return (int)cuEventCreate(event, 0);
}

/* ---- Work and graphs ---- */

cudaError_t cudaMemcpyPeerAsync(void *to, int to_card, const void *from, int from_card, size_t bytes,
                                cudaStream_t stream) {
  struct CUgraph_st *capture = named(stream)->capture;
  if (!capture) {
    memmove(to, from, bytes);
    return 0;
  }
  cudaGraphNode_t copy = malloc(sizeof *copy);
  *copy = (struct CUgraphNode_st){to, from, bytes, stream->after, 0};
  stream->after = (Nodes){1, {copy}};
  *capture->last = copy;
  capture->last = &copy->next;
  return 0;
}

static int is_closed_to(int which, const char *start, size_t bytes) {
  for (Mapping *it = mapping_of(start); it <= mapping_of(start + bytes - 1); it++)
    if (it->page && !(it->cards >> which & 1)) return 1;
  return 0;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  int on = named(stream)->card;
  if (bytes && (is_closed_to(on, to, bytes) || is_closed_to(on, from, bytes))) return cudaErrorInvalidValue;
  return cudaMemcpyPeerAsync(to, on, from, on, bytes, stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, 0);
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return (int)cudaMemcpyAsync((void *)to, (void *)from, bytes, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) { return 0; }
int __cudaGetKernel(void) { return 0; }
int __cudaLaunchKernel(void) { return 0; }
int __cudaPushCallConfiguration(void) { return 0; }
int __cudaPopCallConfiguration(void) { return 0; }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  struct CUgraph_st *graph = calloc(1, sizeof *graph);
  graph->last = &graph->first;
  stream->capture = graph;
  return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  if (id) *id = (size_t)named(stream)->capture;
  if (graph) *graph = named(stream)->capture;
  if (nodes) *nodes = named(stream)->after.nodes;
  if (count) *count = named(stream)->after.count;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphNodeGetDependencies(cudaGraphNode_t node, cudaGraphNode_t *nodes, cudaGraphEdgeData *edges,
                                         size_t *count) {
  *count = node->after.count;
  if (nodes) memcpy(nodes, node->after.nodes, *count * sizeof *nodes);
  return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  *graph = stream->capture;
  for (int i = 0; i < stream_count; i++)
    if (streams[i].capture == *graph) {
      streams[i].capture = 0;
      streams[i].after.count = 0;
    }
  return (*graph)->is_spoiled ? cudaErrorStreamCaptureInvalidated : 0;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (cudaGraphNode_t copy = ((cudaGraph_t)graph)->first; copy; copy = copy->next)
    memmove(copy->to, copy->from, copy->bytes);
  return 0;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1;
  return 0;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
  *executable = (void *)graph;
  return 0;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return 0; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  CUuserObject kept = ((cudaGraph_t)executable)->kept;
  if (kept) kept->destroy(kept->data);
  return 0;
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, unsigned long long *id, CUgraph *graph) {
  return (int)cudaStreamGetCaptureInfo(stream, (void *)status, id, graph, 0, 0, 0);
}
CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy, unsigned references, unsigned flags) {
  *(*object = malloc(sizeof **object)) = (struct CUuserObject_st){data, destroy};
  return 0;
}
/* A graph has room for one. */
CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned references, unsigned flags) {
  if (graph->kept) abort();
  graph->kept = object;
  return 0;
}

/* The last launch, if it is of a kernel that takes a float and four words. */
struct {
  int card;
  CUstream stream;
  unsigned blocks;
  size_t values[5];
} stand_in_launch;
static int notes_launches;

void stand_in_note_launches(void) { notes_launches = 1; }

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y, unsigned z,
                        unsigned shared, CUstream stream, void **values, void **extra) {
  stand_in_launch = (typeof(stand_in_launch)){card, stream, blocks};
  for (int i = 0; i < 5 && notes_launches; i++) memcpy(&stand_in_launch.values[i], values[i], i ? 8 : 4);
  return 0;
}

/* ---- Memory ---- */

static void *addresses(size_t bytes, int access) {
  char *start = mmap(0, bytes + PAGE, access, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  return start + -(size_t)start % PAGE;
}


/* It is a file, which a handle names, so that another process can open it. */
typedef struct {
  int process, file;
  size_t bytes;
} Plain;

static Plain *plain_at(void *memory) { return (Plain *)((char *)memory - PAGE); }

static void *map_plain(Plain plain) {
  char *memory = (char *)addresses(PAGE + plain.bytes, PROT_READ | PROT_WRITE) + PAGE;
  *plain_at(memory) = plain;
  mapping_of(memory)->is_plain = 1;
  return mmap(memory, plain.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, plain.file, 0);
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
  Plain plain = {getpid(), memfd_create("plain", MFD_CLOEXEC), bytes};
  if (ftruncate(plain.file, bytes)) abort();
  *memory = map_plain(plain);
  return spoil_unless_relaxed();
}

cudaError_t cudaFree(void *memory) {
  if (!memory) return 0;
  close(plain_at(memory)->file);
  mapping_of(memory)->is_plain = 0;
  return cudaDeviceSynchronize();
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *memory) {
  if (!mapping_of(memory)->is_plain) return cudaErrorInvalidValue;
  memset(handle, 0, sizeof *handle);
  memcpy(handle, plain_at(memory), sizeof(Plain));
  return 0;
}

cudaError_t cudaIpcOpenMemHandle(void **memory, cudaIpcMemHandle_t handle, unsigned flags) {
  Plain plain;
  char path[64];
  memcpy(&plain, &handle, sizeof plain);
  snprintf(path, sizeof path, "/proc/%d/fd/%d", plain.process, plain.file);
  plain.file = open(path, O_RDWR | O_CLOEXEC);
  *memory = map_plain(plain);
  return 0;
}

cudaError_t cudaIpcCloseMemHandle(void *memory) { return cudaFree(memory); }
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
  *memory = addresses(bytes, PROT_READ | PROT_WRITE);
  return 0;
}
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  void *hinted = hint ? mmap((void *)hint, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0) : 0;
  if (hinted != (void *)hint) munmap(hinted, bytes);
  *start = hint && hinted == (void *)hint ? hint : (size_t)addresses(bytes, PROT_NONE);
  return 0;
}
CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) { return munmap((void *)start, bytes); }

static CUresult new_page(CUmemGenericAllocationHandle *handle, Page page) {
  Page *kept = malloc(sizeof page);
  *kept = page;
  kept->holders = 1;
  *handle = (size_t)kept;
  return 0;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *kind,
                     unsigned long long flags) {
  int file, owner = kind->location.id;
  if (kind->allocFlags.gpuDirectRDMACapable && getenv("STAND_IN_NO_RDMA")) return CUDA_ERROR_INVALID_DEVICE;
  if ((used[owner] += bytes) > MEMORY) {
    used[owner] -= bytes;
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  if (ftruncate(file = memfd_create("page", MFD_CLOEXEC), bytes)) abort();
  int can_be_exported = kind->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  return new_page(handle, (Page){file, owner, can_be_exported, bytes});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Page *page = (Page *)handle;
  if (--page->holders > 0) return 0;
  if (page->card >= 0) used[page->card] -= page->bytes;
  close(page->file);
  free(page);
  return 0;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  Page *page = (Page *)handle;
  Mapping *first = mapping_of((void *)start);
  if (offset || bytes != page->bytes) return CUDA_ERROR_NOT_SUPPORTED;
  for (size_t i = 0; i < bytes / PAGE; i++)
    if (first[i].page) return CUDA_ERROR_INVALID_VALUE;
  for (size_t i = 0; i < bytes / PAGE; i++) first[i] = (Mapping){page, i * PAGE};
  page->holders++;
  if (!page->first_address) page->first_address = (char *)start;
  mmap((void *)start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, page->file, 0);
  return 0;
}

static int are_whole_pages(CUdeviceptr start, size_t bytes) {
  size_t done = 0;
  for (Mapping *it; done < bytes && (it = mapping_of((char *)start + done))->page && !it->offset;) done += it->page->bytes;
  return done == bytes;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access, size_t count) {
  if (!are_whole_pages(start, bytes)) return CUDA_ERROR_INVALID_VALUE;
  for (size_t done = 0; done < bytes; done += PAGE) mapping_of((char *)start + done)->cards |= 1 << access->location.id;
  return 0;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  if (!are_whole_pages(start, bytes)) return CUDA_ERROR_INVALID_VALUE;
  for (size_t done = 0; done < bytes; done += PAGE) {
    Mapping *it = mapping_of((char *)start + done);
    if (!it->offset) {
      early_unmaps += stand_in_first_unfinished() < it->jobs_before_free;
      if (it->page->first_address == (char *)start + done)
        early_unmaps += stand_in_first_unfinished() < it->page->jobs_before_free;
      cuMemRelease((size_t)it->page);
    }
    it->page = 0;
  }
  mmap((void *)start, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE | MAP_FIXED, -1, 0);
  return 0;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
  Page *page = mapping_of(address)->page;
  if (!page) return CUDA_ERROR_INVALID_VALUE;
  page->holders++;
  *handle = (size_t)page;
  return 0;
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType kind,
                                      unsigned long long flags) {
  Page *page = (Page *)handle;
  if (!page->can_be_exported) return CUDA_ERROR_INVALID_VALUE;
  *(int *)file = dup(page->file);
  return 0;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file,
                                        CUmemAllocationHandleType kind) {
  return new_page(handle, (Page){dup((long)file), -1, 0, lseek((long)file, 0, SEEK_END)});
}

/* ---- cuBLAS, as far as PyTorch's giving it a workspace ---- */

void *stand_in_workspace;

int cublasCreate_v2(void **handle) { return !(*handle = malloc(1)); }
int cublasSetStream_v2(void) { return 0; }
int cublasSetMathMode(void) { return 0; }
int cublasSetWorkspace_v2(void *handle, void *workspace) { return !(stand_in_workspace = workspace); }

/* ---- A pool's own allocator ---- */

void *stand_in_supply(size_t bytes) {
  if (bytes > (1ul << 30) || used[card] + bytes > MEMORY) return 0;
  used[card] += bytes;
  return addresses(bytes, PROT_READ | PROT_WRITE);
}
void stand_in_take_back(void *memory, size_t bytes) { used[card] -= bytes; }
