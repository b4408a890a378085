//! The CUDA driver's functions that tidegate calls, declared to return plain integers.
//!
//! `cust::sys` has these too, but returns a Rust enum of CUDA 11.4's codes, and a newer code in
//! that enum would be undefined behaviour. Its types are used as they are. Functions newer than
//! 11.4 are looked up at run time, so that an older driver loses only what needs them.

#![allow(non_snake_case, reason = "the names are CUDA's")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use cust::sys::{
    CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUcontext, CUdevice, CUdeviceptr, CUevent, CUfunction, CUgraph,
    CUgraphExec, CUgraphNode, CUjit_option, CUmemAccessDesc, CUmemAllocationProp, CUmemGenericAllocationHandle,
    CUmemPoolProps, CUmemoryPool, CUmodule, CUstream, CUuserObject,
};
use once_cell::sync::Lazy;

use crate::error::Error;

/// A `CUresult`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use]
pub struct Status(pub u32);

impl Status {
    pub const SUCCESS: Self = Self(0);
    pub const OUT_OF_MEMORY: Self = Self(Error::OUT_OF_MEMORY);
    pub const DEINITIALIZED: Self = Self(4);
    pub const STUB_LIBRARY: Self = Self(34);
    pub const NO_DEVICE: Self = Self(100);
    pub const NOT_FOUND: Self = Self(500);
    pub const PEER_ACCESS_ALREADY_ENABLED: Self = Self(704);
    pub const TOO_MANY_PEERS: Self = Self(711);
    pub const NOT_SUPPORTED: Self = Self(801);
    pub const STREAM_CAPTURE_UNSUPPORTED: Self = Self(900);
    pub const STREAM_CAPTURE_IMPLICIT: Self = Self(906);
    pub const NOT_READY: Self = Self(600);

    /// Whether the context is lost: the codes after which `cuda.h` says that the process must restart, and the two for
    /// hardware errors that cannot be corrected.
    pub fn is_sticky(self) -> bool {
        matches!(self.0, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }

    /// What the driver says it means, and its number.
    pub fn explain(self) -> String {
        format!("{} (code {})", self.describe(), self.0)
    }

    pub fn describe(self) -> String {
        let mut text = ptr::null();
        // SAFETY: the driver writes a pointer to a static string, or fails.
        if unsafe { cuGetErrorString(self, &mut text) } != Self::SUCCESS || text.is_null() {
            return "an error that the driver cannot name".into();
        }
        // SAFETY: the string is static and ends in NUL.
        unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
    }
}

pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub const STREAM_CAPTURE_STATUS_ACTIVE: c_uint = 1;
pub const GRAPH_AUTO_FREE_ON_LAUNCH: u64 = 1;
pub const USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;
pub const GRAPH_USER_OBJECT_MOVE: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
/// `CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP`, and the same two for registering.
pub const HOST_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
pub const HOST_WRITE_COMBINED: c_uint = 4;
pub const LIMIT_STACK_SIZE: c_uint = 0;
pub const DEVICE_MULTIPROCESSOR_COUNT: c_uint = 16;
pub const DEVICE_KERNEL_EXEC_TIMEOUT: c_uint = 17;
pub const DEVICE_MAX_THREADS_PER_MULTIPROCESSOR: c_uint = 39;
pub const DEVICE_COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
pub const DEVICE_COMPUTE_CAPABILITY_MINOR: c_uint = 76;
pub const DEVICE_COOPERATIVE_LAUNCH: c_uint = 95;
pub const DEVICE_MAX_SHARED_MEMORY_OPTIN: c_uint = 97;
pub const DEVICE_VIRTUAL_MEMORY_SUPPORTED: c_uint = 102;
pub const DEVICE_FILE_DESCRIPTOR_SUPPORTED: c_uint = 103;
pub const DEVICE_RDMA_WITH_VIRTUAL_MEMORY_SUPPORTED: c_uint = 110;
pub const DEVICE_MEMORY_POOLS_SUPPORTED: c_uint = 115;
pub const HANDLE_TYPE_FILE_DESCRIPTOR: c_uint = 1;
pub const POINTER_CONTEXT: c_uint = 1;
pub const POINTER_MEMORY_POOL: c_uint = 17;
pub const FUNCTION_MAX_THREADS_PER_BLOCK: c_uint = 0;
pub const FUNCTION_SHARED_SIZE_BYTES: c_uint = 1;
pub const FUNCTION_LOCAL_SIZE_BYTES: c_uint = 3;
pub const FUNCTION_PTX_VERSION: c_uint = 5;
pub const FUNCTION_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_uint = 8;

pub const STREAM_MEM_OP_WRITE_VALUE_32: c_uint = 2;
/// How many operations a batch may have.
pub const STREAM_BATCH_LIMIT: usize = 255;

/// A `CUstreamBatchMemOpParams`, as its member `writeValue` has it.
#[repr(C)]
pub struct WriteWord {
    pub operation: c_uint,
    pub address: CUdeviceptr,
    pub value: u64,
    pub flags: c_uint,
    pub reserved: [u64; 2],
}

pub const GRAPH_NODE_TYPE_KERNEL: c_uint = 0;
/// A `CUgraphEdgeData` of the programmatic type, from the programmatic port.
pub const PROGRAMMATIC_EDGE: [u8; 8] = [1, 0, 1, 0, 0, 0, 0, 0];
pub const LAUNCH_COOPERATIVE: c_uint = 2;
pub const LAUNCH_CLUSTER_DIMENSION: c_uint = 4;
pub const LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;

/// A `CUlaunchAttribute` whose value is one integer or several.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub id: c_uint,
    pub padding: c_uint,
    pub value: [c_uint; 16],
}

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct ExtendedLaunch {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_memory: c_uint,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// A `CUtensorMap`.
#[repr(C, align(128))]
pub struct TensorMap(pub [u64; 16]);

pub const TENSOR_MAP_SWIZZLE_128B: c_uint = 3;
pub const TENSOR_MAP_L2_PROMOTION_128B: c_uint = 2;

// cust links the driver.
unsafe extern "C" {
    pub fn cuInit(flags: c_uint) -> Status;
    fn cuGetErrorString(status: Status, text: *mut *const c_char) -> Status;
    fn cuGetProcAddress(name: *const c_char, function: *mut *mut c_void, version: c_int, flags: u64) -> Status;
    pub fn cuDriverGetVersion(version: *mut c_int) -> Status;
    pub fn cuDeviceGetCount(count: *mut c_int) -> Status;
    pub fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> Status;
    pub fn cuDeviceGetName(name: *mut c_char, bytes: c_int, device: CUdevice) -> Status;
    pub fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: CUdevice) -> Status;
    pub fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice) -> Status;
    pub fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice) -> Status;
    pub fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice) -> Status;
    pub fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: CUdevice) -> Status;

    pub fn cuCtxGetCurrent(context: *mut CUcontext) -> Status;
    pub fn cuCtxSetCurrent(context: CUcontext) -> Status;
    pub fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint) -> Status;
    pub fn cuCtxSynchronize() -> Status;
    pub fn cuCtxGetLimit(value: *mut usize, limit: c_uint) -> Status;
    pub fn cuCtxSetLimit(limit: c_uint, value: usize) -> Status;
    pub fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int) -> Status;
    pub fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint) -> Status;

    pub fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) -> Status;
    pub fn cuStreamDestroy_v2(stream: CUstream) -> Status;
    pub fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext) -> Status;
    pub fn cuStreamIsCapturing(stream: CUstream, status: *mut c_uint) -> Status;
    pub fn cuStreamQuery(stream: CUstream) -> Status;
    pub fn cuStreamSynchronize(stream: CUstream) -> Status;
    pub fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> Status;

    pub fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> Status;
    pub fn cuEventDestroy_v2(event: CUevent) -> Status;
    pub fn cuEventRecord(event: CUevent, stream: CUstream) -> Status;
    pub fn cuEventQuery(event: CUevent) -> Status;
    pub fn cuEventSynchronize(event: CUevent) -> Status;
    pub fn cuEventElapsedTime(millis: *mut f32, start: CUevent, end: CUevent) -> Status;

    pub fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Status;
    pub fn cuMemGetAllocationGranularity(bytes: *mut usize, kind: *const CUmemAllocationProp, option: c_uint)
    -> Status;
    pub fn cuMemAddressReserve(
        address: *mut CUdeviceptr,
        bytes: usize,
        alignment: usize,
        hint: CUdeviceptr,
        flags: u64,
    ) -> Status;
    pub fn cuMemAddressFree(address: CUdeviceptr, bytes: usize) -> Status;
    pub fn cuMemCreate(
        page: *mut CUmemGenericAllocationHandle,
        bytes: usize,
        kind: *const CUmemAllocationProp,
        flags: u64,
    ) -> Status;
    pub fn cuMemRelease(page: CUmemGenericAllocationHandle) -> Status;
    pub fn cuMemRetainAllocationHandle(page: *mut CUmemGenericAllocationHandle, address: *mut c_void) -> Status;
    pub fn cuMemMap(
        address: CUdeviceptr,
        bytes: usize,
        offset: usize,
        page: CUmemGenericAllocationHandle,
        flags: u64,
    ) -> Status;
    pub fn cuMemSetAccess(address: CUdeviceptr, bytes: usize, access: *const CUmemAccessDesc, count: usize) -> Status;
    pub fn cuMemUnmap(address: CUdeviceptr, bytes: usize) -> Status;
    pub fn cuMemExportToShareableHandle(
        descriptor: *mut c_int,
        memory: CUmemGenericAllocationHandle,
        kind: c_uint,
        flags: u64,
    ) -> Status;
    pub fn cuMemImportFromShareableHandle(
        memory: *mut CUmemGenericAllocationHandle,
        descriptor: *mut c_void,
        kind: c_uint,
    ) -> Status;
    pub fn cuPointerGetAttribute(value: *mut c_void, attribute: c_uint, address: CUdeviceptr) -> Status;
    pub fn cuMemAlloc_v2(address: *mut CUdeviceptr, bytes: usize) -> Status;
    pub fn cuMemFree_v2(address: CUdeviceptr) -> Status;

    pub fn cuMemHostAlloc(host: *mut *mut c_void, bytes: usize, flags: c_uint) -> Status;
    pub fn cuMemFreeHost(host: *mut c_void) -> Status;
    pub fn cuMemHostRegister_v2(host: *mut c_void, bytes: usize, flags: c_uint) -> Status;
    pub fn cuMemHostUnregister(host: *mut c_void) -> Status;
    pub fn cuMemHostGetDevicePointer_v2(address: *mut CUdeviceptr, host: *mut c_void, flags: c_uint) -> Status;

    pub fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps) -> Status;
    pub fn cuMemPoolDestroy(pool: CUmemoryPool) -> Status;
    pub fn cuMemPoolSetAccess(pool: CUmemoryPool, access: *const CUmemAccessDesc, count: usize) -> Status;
    pub fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize) -> Status;
    pub fn cuDeviceGetMemPool(pool: *mut CUmemoryPool, device: CUdevice) -> Status;
    pub fn cuDeviceGetDefaultMemPool(pool: *mut CUmemoryPool, device: CUdevice) -> Status;
    pub fn cuDeviceSetMemPool(device: CUdevice, pool: CUmemoryPool) -> Status;
    pub fn cuMemAllocFromPoolAsync(
        address: *mut CUdeviceptr,
        bytes: usize,
        pool: CUmemoryPool,
        stream: CUstream,
    ) -> Status;
    pub fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) -> Status;

    pub fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream) -> Status;
    pub fn cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream) -> Status;
    pub fn cuMemcpyPeerAsync(
        to: CUdeviceptr,
        to_context: CUcontext,
        from: CUdeviceptr,
        from_context: CUcontext,
        bytes: usize,
        stream: CUstream,
    ) -> Status;

    pub fn cuModuleLoadDataEx(
        module: *mut CUmodule,
        image: *const c_void,
        count: c_uint,
        options: *mut CUjit_option,
        values: *mut *mut c_void,
    ) -> Status;
    pub fn cuModuleUnload(module: CUmodule) -> Status;
    pub fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) -> Status;
    pub fn cuModuleGetGlobal_v2(
        address: *mut CUdeviceptr,
        bytes: *mut usize,
        module: CUmodule,
        name: *const c_char,
    ) -> Status;
    pub fn cuFuncGetAttribute(value: *mut c_int, attribute: c_uint, function: CUfunction) -> Status;
    pub fn cuFuncSetAttribute(function: CUfunction, attribute: c_uint, value: c_int) -> Status;
    pub fn cuLaunchKernel(
        function: CUfunction,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_memory: c_uint,
        stream: CUstream,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Status;
    pub fn cuLaunchCooperativeKernel(
        function: CUfunction,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_memory: c_uint,
        stream: CUstream,
        parameters: *mut *mut c_void,
    ) -> Status;
    pub fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int,
        function: CUfunction,
        threads: c_int,
        shared_memory: usize,
    ) -> Status;

    pub fn cuGraphCreate(graph: *mut CUgraph, flags: c_uint) -> Status;
    pub fn cuGraphDestroy(graph: CUgraph) -> Status;
    pub fn cuGraphAddKernelNode(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        count: usize,
        launch: *const CUDA_KERNEL_NODE_PARAMS,
    ) -> Status;
    pub fn cuGraphDestroyNode(node: CUgraphNode) -> Status;
    pub fn cuGraphNodeGetType(node: CUgraphNode, kind: *mut c_uint) -> Status;
    pub fn cuGraphAddMemcpyNode(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        count: usize,
        copy: *const CUDA_MEMCPY3D,
        context: CUcontext,
    ) -> Status;
    pub fn cuGraphAddEventRecordNode(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        count: usize,
        event: CUevent,
    ) -> Status;
    pub fn cuStreamGetCaptureInfo_v2(
        stream: CUstream,
        status: *mut c_uint,
        id: *mut u64,
        graph: *mut CUgraph,
        last: *mut *const CUgraphNode,
        count: *mut usize,
    ) -> Status;
    pub fn cuUserObjectCreate(
        object: *mut CUuserObject,
        data: *mut c_void,
        destroy: unsafe extern "C" fn(*mut c_void),
        references: c_uint,
        flags: c_uint,
    ) -> Status;
    pub fn cuUserObjectRelease(object: CUuserObject, references: c_uint) -> Status;
    pub fn cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, references: c_uint, flags: c_uint) -> Status;
    pub fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) -> Status;
    pub fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64) -> Status;
    pub fn cuGraphExecDestroy(executable: CUgraphExec) -> Status;
    pub fn cuGraphExecEventRecordNodeSetEvent(executable: CUgraphExec, node: CUgraphNode, event: CUevent) -> Status;
    pub fn cuGraphExecKernelNodeSetParams(
        executable: CUgraphExec,
        node: CUgraphNode,
        kernel: *const CUDA_KERNEL_NODE_PARAMS,
    ) -> Status;
    pub fn cuGraphKernelNodeSetAttribute(node: CUgraphNode, attribute: c_uint, value: *const [c_uint; 16]) -> Status;
    pub fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream) -> Status;
}

/// Declares functions that a driver may lack, each with the CUDA version that brought it.
macro_rules! newer {
    ($($item:ident = $name:literal, $version:literal, fn($($parameter:ty),*);)*) => {$(
        pub static $item: Lazy<Option<unsafe extern "C" fn($($parameter),*) -> Status>> = Lazy::new(|| {
            // SAFETY: `cuda.h` gives the function of this name and version this signature.
            look_up($name, $version).map(|function| unsafe {
                std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($parameter),*) -> Status>(function)
            })
        });
    )*};
}

newer! {
    STREAM_WRITE_VALUE_64 = c"cuStreamWriteValue64", 11070, fn(CUstream, CUdeviceptr, u64, c_uint);
    STREAM_BATCH_MEM_OP = c"cuStreamBatchMemOp", 11070, fn(CUstream, c_uint, *mut WriteWord, c_uint);
    STREAM_GET_ID = c"cuStreamGetId", 12000, fn(CUstream, *mut u64);
    STREAM_BEGIN_CAPTURE_TO_GRAPH = c"cuStreamBeginCaptureToGraph", 12030,
        fn(CUstream, CUgraph, *const CUgraphNode, *const c_void, usize, c_uint);
    LAUNCH_KERNEL_EX = c"cuLaunchKernelEx", 11060, fn(*const ExtendedLaunch, CUfunction, *mut *mut c_void, *mut *mut c_void);
    GRAPH_ADD_DEPENDENCIES = c"cuGraphAddDependencies", 12030,
        fn(CUgraph, *const CUgraphNode, *const CUgraphNode, *const [u8; 8], usize);
    STREAM_GET_GREEN_CTX = c"cuStreamGetGreenCtx", 12040, fn(CUstream, *mut *mut c_void);
    STREAM_GET_DEVICE = c"cuStreamGetDevice", 12080, fn(CUstream, *mut CUdevice);
    GRAPH_NODE_GET_DEPENDENCIES = c"cuGraphNodeGetDependencies", 12030,
        fn(CUgraphNode, *mut CUgraphNode, *mut [u8; 8], *mut usize);
    CTX_RECORD_EVENT = c"cuCtxRecordEvent", 12050, fn(CUcontext, CUevent);
    TENSOR_MAP_ENCODE_TILED = c"cuTensorMapEncodeTiled", 12000,
        fn(*mut TensorMap, c_uint, u32, CUdeviceptr, *const u64, *const u64, *const u32, *const u32, c_uint, c_uint, c_uint, c_uint);
    FUNC_GET_PARAM_INFO = c"cuFuncGetParamInfo", 12040, fn(CUfunction, usize, *mut usize, *mut usize);
}

fn look_up(name: &CStr, version: c_int) -> Option<*mut c_void> {
    let mut function = ptr::null_mut();
    // SAFETY: both pointers are valid for the call.
    let status = unsafe { cuGetProcAddress(name.as_ptr(), &mut function, version, 0) };
    (status == Status::SUCCESS && !function.is_null()).then_some(function)
}
