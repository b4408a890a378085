//! A `libcuda.so.1` that does nothing, so that a profile holds tidegate's own work alone. Its memory is
//! only addresses, and its work has always finished.

#![allow(non_snake_case, reason = "the names are CUDA's")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const CONTEXT: usize = 1;
const GRANULE: usize = 2 << 20;
const MEMORY: usize = 1 << 40;

/// A handle or an address that has not been given before.
fn fresh(bytes: usize) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 48);
    NEXT.fetch_add(bytes.next_multiple_of(GRANULE), Relaxed)
}

fn attribute(number: c_int) -> c_int {
    match number {
        39 => 2048, // Threads for each multiprocessor.
        75 => 9,    // The major compute capability.
        _ => 1,
    }
}

fn newer_function(name: &CStr) -> *const c_void {
    match name.to_bytes() {
        b"cuStreamGetId" => cuStreamGetId as _,
        b"cuCtxRecordEvent" | b"cuStreamBatchMemOp" => cuEventRecord as _,
        _ => std::ptr::null(),
    }
}

/// Defines functions that succeed. Each declares only the leading parameters that it uses.
macro_rules! succeed {
    ($($name:ident $(($($parameter:ident: $type:ty),*) $body:block)?;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($($parameter: $type),*)?) -> u32 {
            $($body;)?
            0
        }
    )*};
}

succeed! {
    cuGetProcAddress(name: *const c_char, found: &mut *const c_void) {
        // SAFETY: a function's name is a C string.
        *found = newer_function(unsafe { CStr::from_ptr(name) })
    };
    cuDriverGetVersion(version: &mut c_int) { *version = 13_000 };
    cuDeviceGetCount(count: &mut c_int) { *count = 1 };
    cuDeviceGetAttribute(value: &mut c_int, number: c_int) { *value = attribute(number) };
    cuDeviceTotalMem_v2(bytes: &mut usize) { *bytes = MEMORY };
    cuDevicePrimaryCtxRetain(context: &mut usize) { *context = CONTEXT };
    cuCtxGetCurrent(context: &mut usize) { *context = CONTEXT };

    cuStreamCreateWithPriority(stream: &mut usize) { *stream = fresh(1) };
    cuStreamGetCtx(_stream: usize, context: &mut usize) { *context = CONTEXT };
    cuStreamGetId(stream: usize, id: &mut usize) { *id = stream };
    cuEventCreate(event: &mut usize) { *event = fresh(1) };
    cuFuncGetAttribute(value: &mut c_int, number: c_int) { *value = if number == 0 { 1024 } else { 0 } };
    cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: &mut c_int) { *blocks = 1 };

    cuMemGetInfo_v2(free: &mut usize, total: &mut usize) { (*free, *total) = (MEMORY, MEMORY) };
    cuMemGetAllocationGranularity(bytes: &mut usize) { *bytes = GRANULE };
    cuMemAddressReserve(address: &mut usize, bytes: usize) { *address = fresh(bytes) };
    cuMemHostAlloc(host: &mut *mut u64, bytes: usize) { *host = vec![0; bytes.div_ceil(8)].leak().as_mut_ptr() };
    cuMemHostGetDevicePointer_v2(address: &mut usize, host: usize) { *address = host };

    cuInit; cuGetErrorString; cuDeviceGet; cuDeviceGetName; cuDevicePrimaryCtxRelease_v2;
    cuCtxSetCurrent; cuCtxSynchronize; cuCtxGetStreamPriorityRange; cuThreadExchangeStreamCaptureMode;
    cuCtxGetLimit; cuCtxSetLimit;
    cuStreamDestroy_v2; cuStreamIsCapturing; cuStreamQuery; cuStreamSynchronize; cuStreamWaitEvent;
    cuEventDestroy_v2; cuEventRecord; cuEventQuery; cuEventSynchronize; cuEventElapsedTime;
    cuMemAddressFree; cuMemCreate; cuMemRelease; cuMemMap; cuMemSetAccess; cuMemUnmap; cuMemAlloc_v2; cuMemFree_v2;
    cuMemFreeHost; cuMemHostRegister_v2; cuMemHostUnregister; cuMemcpyAsync; cuMemcpyHtoDAsync_v2; cuMemcpyPeerAsync;
    cuMemPoolCreate; cuMemPoolDestroy; cuMemPoolTrimTo; cuMemAllocFromPoolAsync; cuMemFreeAsync;
    cuDeviceGetMemPool; cuDeviceGetDefaultMemPool; cuDeviceSetMemPool;
    cuModuleLoadDataEx; cuModuleUnload; cuModuleGetFunction; cuModuleGetGlobal_v2; cuFuncSetAttribute; cuLaunchKernel;
    cuLaunchCooperativeKernel;
    cuGraphCreate; cuGraphDestroy; cuGraphAddKernelNode; cuGraphAddMemcpyNode; cuGraphAddEventRecordNode;
    cuStreamGetCaptureInfo_v2; cuStreamEndCapture; cuGraphInstantiateWithFlags; cuGraphExecDestroy;
    cuGraphExecEventRecordNodeSetEvent; cuGraphLaunch; cuGraphNodeGetType; cuGraphDestroyNode; cuGraphKernelNodeSetAttribute;
    cuUserObjectCreate; cuUserObjectRelease; cuGraphRetainUserObject;
    cuDeviceGetUuid_v2; cuDeviceCanAccessPeer; cuCtxEnablePeerAccess; cuPointerGetAttribute; cuMemPoolSetAccess;
    cuMemExportToShareableHandle; cuMemImportFromShareableHandle; cuMemRetainAllocationHandle; cuGraphExecKernelNodeSetParams;
}
