/* Stands in for CUDA's runtime and driver, so that the real PyTorch runs on the real library with no GPU.
 *
 * It has two cards. Their memory is the host's, copies are done at once, and kernels do nothing. It keeps the rules
 * that an allocator can break: what spoils a capture, which pages can be exported, and which card may touch them. A
 * stalled stream's events do not finish. Whatever is missing here comes from the idle driver of the benchmarks. */

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define CARDS 2
#define MEMORY (8ul << 30)
#define PAGE (2ul << 20)
#define STREAMS 1024

typedef struct Copy {
  void *to;
  const void *from;
  size_t bytes;
  struct Copy *next;
} Copy;
struct CUgraph_st {
  Copy *first, **last;
  _Atomic int is_spoiled;
};
struct CUstream_st {
  int card;
  _Atomic long stalled_in;
  struct CUgraph_st *_Atomic capture;
};
struct CUevent_st {
  _Atomic long stalled_in;
  struct CUgraph_st *_Atomic capture;
};
typedef struct {
  int file, card, can_be_exported;
  _Atomic int holders;
} Page;
typedef struct {
  Page *page;
  _Atomic int cards;
} Mapping;

static struct CUstream_st streams[STREAMS] = {{.card = 0}, {.card = 1}}; /* The default ones come first. */
static _Atomic int stream_count = CARDS;
static _Atomic long epoch = 1, device_waits, used[CARDS];
static _Thread_local int card, capture_mode;
static Mapping *mappings;

__attribute__((constructor)) static void start(void) {
  mappings = mmap(0, (1ul << 47) / PAGE * sizeof *mappings, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  struct rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
}

static CUstream named(CUstream stream) { return (size_t)stream <= 2 ? &streams[card] : stream; }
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

static long card_stalled_in(void) {
  for (int i = 0; i < stream_count; i++)
    if (streams[i].card == card && streams[i].stalled_in == epoch) return epoch;
  return 0;
}

static int outlast(long stalled_in) {
  while (stalled_in == epoch) usleep(1000);
  return 0;
}

/* ---- For the tests ---- */

void stand_in_stall(CUstream stream) { named(stream)->stalled_in = epoch; }
void stand_in_release(void) { epoch++; }
long stand_in_device_waits(void) { return device_waits; }
long stand_in_used(int which) { return used[which]; }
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
  return spoil_all() ?: outlast(card_stalled_in());
}
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = MEMORY - used[card];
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
  *context = (void *)(card + 1l);
  return 0;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  card = (long)context - 1;
  return 0;
}
CUresult cuMemGetInfo(size_t *free, size_t *total) { return (int)cudaMemGetInfo(free, total); }

/* ---- Streams and events ---- */

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  *stream = &streams[stream_count++];
  (*stream)->card = card;
  return 0;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  *context = (void *)(named(stream)->card + 1l);
  return 0;
}
CUresult cuStreamGetId(CUstream stream, unsigned long long *id) {
  *id = (size_t)stream;
  return spoil(named(stream)->capture);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  struct CUgraph_st *capture = named(stream)->capture;
  *status = capture ? 1 + capture->is_spoiled : 0;
  return 0;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  *event = calloc(1, sizeof **event);
  return 0;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  event->stalled_in = named(stream)->stalled_in;
  event->capture = named(stream)->capture;
  return 0;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  device_waits++;
  event->stalled_in = card_stalled_in();
  event->capture = 0;
  return spoil_all();
}

CUresult cuEventQuery(CUevent event) {
  return spoil(event->capture) ?: spoil_unless_relaxed() ?: event->stalled_in == epoch ? CUDA_ERROR_NOT_READY : 0;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  stream = named(stream);
  if (event->stalled_in == epoch) stream->stalled_in = epoch;
  if (!event->capture) return spoil(stream->capture);
  stream->capture = event->capture;
  return 0;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  int earlier = capture_mode;
  capture_mode = *mode;
  *mode = earlier;
  return 0;
}

#undef cuGetProcAddress
CUresult cuGetProcAddress(const char *name, void **function) {
  *function = !strcmp(name, "cuStreamGetId")      ? (void *)cuStreamGetId
              : !strcmp(name, "cuCtxRecordEvent") ? (void *)cuCtxRecordEvent
                                                  : 0;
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
  return spoil(named(stream)->capture) ?: outlast(named(stream)->stalled_in);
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
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return outlast(event->stalled_in); }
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
  Copy *copy = malloc(sizeof *copy);
  *copy = (Copy){to, from, bytes, 0};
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
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  *graph = stream->capture;
  for (int i = 0; i < stream_count; i++)
    if (streams[i].capture == *graph) streams[i].capture = 0;
  return (*graph)->is_spoiled ? cudaErrorStreamCaptureInvalidated : 0;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (Copy *copy = ((cudaGraph_t)graph)->first; copy; copy = copy->next) memmove(copy->to, copy->from, copy->bytes);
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
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return 0; }

/* ---- Memory ---- */

static void *addresses(size_t bytes, int access) {
  char *start = mmap(0, bytes + PAGE, access, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  return start + -(size_t)start % PAGE;
}

cudaError_t cudaMalloc(void **memory, size_t bytes) {
  *memory = addresses(bytes, PROT_READ | PROT_WRITE);
  return spoil_unless_relaxed();
}
cudaError_t cudaFree(void *memory) { return memory ? cudaDeviceSynchronize() : 0; }
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) {
  *memory = addresses(bytes, PROT_READ | PROT_WRITE);
  return 0;
}
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  *start = (size_t)addresses(bytes, PROT_NONE);
  return 0;
}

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
  if (bytes != PAGE) return CUDA_ERROR_NOT_SUPPORTED;
  if ((used[owner] += PAGE) > MEMORY) {
    used[owner] -= PAGE;
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  if (ftruncate(file = memfd_create("page", MFD_CLOEXEC), PAGE)) abort();
  return new_page(handle, (Page){file, owner, kind->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR});
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  Page *page = (Page *)handle;
  if (--page->holders > 0) return 0;
  if (page->card >= 0) used[page->card] -= PAGE;
  close(page->file);
  free(page);
  return 0;
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  Mapping *mapping = mapping_of((void *)start);
  if (mapping->page) return CUDA_ERROR_INVALID_VALUE;
  mapping->page = (Page *)handle;
  mapping->page->holders++;
  mapping->cards = 0;
  mmap((void *)start, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, mapping->page->file, 0);
  return 0;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t bytes, const CUmemAccessDesc *access, size_t count) {
  for (char *page = (char *)start; page < (char *)start + bytes; page += PAGE) {
    if (!mapping_of(page)->page) return CUDA_ERROR_INVALID_VALUE;
    mapping_of(page)->cards |= 1 << access->location.id;
  }
  return 0;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
  for (char *page = (char *)start; page < (char *)start + bytes; page += PAGE) {
    if (!mapping_of(page)->page) return CUDA_ERROR_INVALID_VALUE;
    cuMemRelease((size_t)mapping_of(page)->page);
    mapping_of(page)->page = 0;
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
  return new_page(handle, (Page){dup((long)file), -1, 0});
}

/* ---- A pool's own allocator ---- */

void *stand_in_supply(size_t bytes) {
  if (bytes > (1ul << 30) || used[card] + bytes > MEMORY) return 0;
  used[card] += bytes;
  return addresses(bytes, PROT_READ | PROT_WRITE);
}
void stand_in_take_back(void *memory, size_t bytes) { used[card] -= bytes; }
