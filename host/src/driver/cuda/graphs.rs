//! CUDA's graphs.

use std::ffi::c_void;
use std::{ptr, slice};

use cust::sys::{CUDA_KERNEL_NODE_PARAMS, CUDA_MEMCPY3D, CUgraphNode, CUmemorytype};

use super::device::Cuda;
use super::scope::call;
use super::work::code_for;
use super::{attributes, ffi};
use crate::driver::{
    CaptureId, DriverCall, GraphCalls, Launch, Location, Origin, RawEvent, RawExecutable, RawGraph, RawNode, RawStream,
    Work,
};
use crate::error::{Error, Result};

fn handles(nodes: &[RawNode]) -> Vec<CUgraphNode> {
    nodes.iter().map(|node| node.0 as _).collect()
}

fn too_old() -> Error {
    Error::unavailable("capturing another library's work", "it needs a driver for CUDA 12.3")
}

fn describe_launch(launch: &Launch<'_>) -> CUDA_KERNEL_NODE_PARAMS {
    let (grid, block) = (launch.config.grid(), launch.config.block());
    CUDA_KERNEL_NODE_PARAMS {
        func: code_for(launch),
        gridDimX: grid[0],
        gridDimY: grid[1],
        gridDimZ: grid[2],
        blockDimX: block[0],
        blockDimY: block[1],
        blockDimZ: block[2],
        sharedMemBytes: launch.config.shared_memory() as u32,
        kernelParams: launch.parameters.as_ptr() as _,
        extra: ptr::null_mut(),
    }
}

/// A node's copy has three dimensions, so this is one row.
fn describe_copy(from: Location, to: Location, bytes: usize) -> CUDA_MEMCPY3D {
    CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        srcHost: ptr::null(),
        srcDevice: from.address.get(),
        srcArray: ptr::null_mut(),
        reserved0: ptr::null_mut(),
        srcPitch: 0,
        srcHeight: 0,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
        dstHost: ptr::null_mut(),
        dstDevice: to.address.get(),
        dstArray: ptr::null_mut(),
        reserved1: ptr::null_mut(),
        dstPitch: 0,
        dstHeight: 0,
        WidthInBytes: bytes,
        Height: 1,
        Depth: 1,
    }
}

impl GraphCalls for Cuda {
    fn create_graph(&self) -> Result<RawGraph> {
        let (scope, mut graph) = (self.enter(DriverCall::BuildGraph)?, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(scope, cuGraphCreate(&mut graph, 0)) }.map(|()| RawGraph(graph as usize))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<()> {
        let scope = self.enter(DriverCall::DestroyGraph)?;
        // SAFETY: the caller gives a live graph.
        unsafe { call!(scope, cuGraphDestroy(graph.0 as _)) }
    }

    unsafe fn add_work(&self, graph: RawGraph, after: &[RawNode], _: Origin, work: Work<'_>) -> Result<RawNode> {
        let (scope, after, mut node) = (self.enter(DriverCall::BuildGraph)?, handles(after), ptr::null_mut());
        let (graph, count, first) = (graph.0 as _, after.len(), after.as_ptr());
        // SAFETY: the caller gives live handles, and vouches for the work and its overlapping. The driver copies what describes it.
        let added = unsafe {
            match work {
                Work::Launch(launch) => {
                    let kernel = describe_launch(launch);
                    let overlapping =
                        launch.overlaps.then(|| attributes::add_overlapping(&scope, graph, &after, &kernel));
                    match overlapping.transpose()?.flatten() {
                        Some(added) => node = added,
                        None => call!(scope, cuGraphAddKernelNode(&mut node, graph, first, count, &kernel))?,
                    }
                    attributes::set_on_node(&scope, node, launch.config)
                }
                Work::Copy { from, to, bytes } => {
                    let copy = describe_copy(from, to, bytes);
                    call!(scope, cuGraphAddMemcpyNode(&mut node, graph, first, count, &copy, self.context.0))
                }
            }
        };
        added.map(|()| RawNode(node as usize))
    }

    unsafe fn add_record(&self, graph: RawGraph, after: &[RawNode], event: RawEvent) -> Result<RawNode> {
        let (scope, after, mut node) = (self.enter(DriverCall::BuildGraph)?, handles(after), ptr::null_mut());
        // SAFETY: the caller gives live handles.
        unsafe {
            call!(scope, cuGraphAddEventRecordNode(&mut node, graph.0 as _, after.as_ptr(), after.len(), event.0 as _))
        }?;
        Ok(RawNode(node as usize))
    }

    unsafe fn begin_capture(&self, graph: RawGraph, after: &[RawNode], stream: RawStream) -> Result<()> {
        // A graph of its own could not be nested in ours if it allocated, and cuBLAS does.
        let begin = ffi::STREAM_BEGIN_CAPTURE_TO_GRAPH.ok_or_else(too_old)?;
        let (scope, after, mode) =
            (self.enter(DriverCall::BuildGraph)?, handles(after), ffi::STREAM_CAPTURE_MODE_RELAXED);
        let first = if after.is_empty() { ptr::null() } else { after.as_ptr() };
        // SAFETY: the caller gives live handles.
        let status = unsafe { begin(stream.0 as _, graph.0 as _, first, ptr::null(), after.len(), mode) };
        scope.check("cuStreamBeginCaptureToGraph", status)
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<Vec<RawNode>> {
        let (scope, stream) = (self.enter(DriverCall::BuildGraph)?, stream.0 as _);
        let (mut status, mut graph, mut last, mut count) = (0, ptr::null_mut(), ptr::null(), 0);
        // SAFETY: the caller gives a live stream, and the driver's list is copied before the next call on it.
        unsafe {
            let asked = call!(
                scope,
                cuStreamGetCaptureInfo_v2(stream, &mut status, ptr::null_mut(), &mut graph, &mut last, &mut count)
            );
            let is_listed = asked.is_ok() && status == ffi::STREAM_CAPTURE_STATUS_ACTIVE && count > 0;
            let last: &[CUgraphNode] = if is_listed { slice::from_raw_parts(last, count) } else { &[] };
            let last = last.iter().map(|&node| RawNode(node as usize)).collect();
            call!(scope, cuStreamEndCapture(stream, &mut graph)).and(asked).map(|()| last)
        }
    }

    unsafe fn capture_on(&self, stream: RawStream) -> Result<Option<(CaptureId, RawGraph)>> {
        let (scope, mut status, mut id, mut graph) = (self.enter_to_ask_about(stream)?, 0, 0, ptr::null_mut());
        let (stream, last, count) = (stream.0 as _, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the caller gives a live stream, and the pointers are to locals or ask for nothing.
        unsafe { call!(scope, cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, last, count)) }?;
        Ok((status == ffi::STREAM_CAPTURE_STATUS_ACTIVE).then_some((CaptureId(id), RawGraph(graph as usize))))
    }

    unsafe fn keep_with_graph(&self, graph: RawGraph, kept: Box<dyn Send + Sync>) -> Result<()> {
        unsafe extern "C" fn destroy(kept: *mut c_void) {
            // SAFETY: it is the box from below, and this is called once.
            drop(unsafe { Box::<Box<dyn Send + Sync>>::from_raw(kept.cast()) });
        }
        let (scope, mut object) = (self.enter(DriverCall::BuildGraph)?, ptr::null_mut());
        let kept = Box::into_raw(Box::new(kept)).cast();
        // SAFETY: the caller gives a live graph. The box is ours until the object has it, and that until the graph has it.
        unsafe {
            call!(scope, cuUserObjectCreate(&mut object, kept, destroy, 1, ffi::USER_OBJECT_NO_DESTRUCTOR_SYNC))
                .inspect_err(|_| destroy(kept))?;
            call!(scope, cuGraphRetainUserObject(graph.0 as _, object, 1, ffi::GRAPH_USER_OBJECT_MOVE))
                .inspect_err(|_| _ = ffi::cuUserObjectRelease(object, 1))
        }
    }

    unsafe fn parents_of(&self, _: RawGraph, node: RawNode) -> Result<Vec<RawNode>> {
        let list = ffi::GRAPH_NODE_GET_DEPENDENCIES.ok_or_else(too_old)?;
        let (scope, mut room) = (self.enter(DriverCall::BuildGraph)?, 8);
        // Asking only for the count leaves out the edges' data, and that is refused if any edge has some.
        loop {
            let (mut parents, mut edges, mut count) = (vec![ptr::null_mut(); room], vec![[0; 8]; room], room);
            // SAFETY: the caller gives a live node, and both arrays are as long as they are said to be.
            let status = unsafe { list(node.0 as _, parents.as_mut_ptr(), edges.as_mut_ptr(), &mut count) };
            scope.check("cuGraphNodeGetDependencies", status)?;
            if count < room {
                return Ok(parents[..count].iter().map(|&parent| RawNode(parent as usize)).collect());
            }
            room *= 4;
        }
    }

    unsafe fn add_edge(&self, graph: RawGraph, parent: RawNode, child: RawNode) -> Result<()> {
        let (add, scope) = (ffi::GRAPH_ADD_DEPENDENCIES.ok_or_else(too_old)?, self.enter(DriverCall::BuildGraph)?);
        let [parent, child] = [parent, child].map(|node| node.0 as CUgraphNode);
        // SAFETY: the caller gives live handles. With no data, the edge is an ordinary one.
        scope.check("cuGraphAddDependencies", unsafe { add(graph.0 as _, &parent, &child, ptr::null(), 1) })
    }

    unsafe fn instantiate(&self, graph: RawGraph) -> Result<RawExecutable> {
        let (scope, mut executable) = (self.enter(DriverCall::BuildGraph)?, ptr::null_mut());
        // What a library allocated in the graph and never freed would make its second launch fail.
        let flags = ffi::GRAPH_AUTO_FREE_ON_LAUNCH;
        // SAFETY: the caller gives a live graph.
        unsafe { call!(scope, cuGraphInstantiateWithFlags(&mut executable, graph.0 as _, flags)) }?;
        Ok(RawExecutable(executable as usize))
    }

    unsafe fn set_launch(
        &self,
        executable: RawExecutable,
        node: RawNode,
        _: Origin,
        launch: &Launch<'_>,
    ) -> Result<()> {
        let (scope, kernel) = (self.enter(DriverCall::BuildGraph)?, describe_launch(launch));
        // SAFETY: the caller gives live handles, and vouches for the arguments, which the driver copies.
        unsafe { call!(scope, cuGraphExecKernelNodeSetParams(executable.0 as _, node.0 as _, &kernel)) }
    }

    unsafe fn destroy_executable(&self, executable: RawExecutable) -> Result<()> {
        let scope = self.enter(DriverCall::DestroyGraph)?;
        // SAFETY: the caller gives a live executable.
        unsafe { call!(scope, cuGraphExecDestroy(executable.0 as _)) }
    }

    unsafe fn launch_graph(
        &self,
        origin: Origin,
        executable: RawExecutable,
        records: &[(RawNode, RawEvent)],
    ) -> Result<()> {
        let (scope, executable) = (self.enter(DriverCall::LaunchGraph)?, executable.0 as _);
        // SAFETY: the caller gives live handles, and vouches for the graph's work.
        unsafe {
            for (node, event) in records {
                call!(scope, cuGraphExecEventRecordNodeSetEvent(executable, node.0 as _, event.0 as _))?;
            }
            call!(scope, cuGraphLaunch(executable, origin.raw.0 as _))
        }
    }
}
