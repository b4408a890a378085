//! Programmatic dependent launch, on a stream and in a graph.

use std::ptr;

use cust::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraph, CUgraphNode};

use super::ffi;
use super::scope::{Scope, call};
use crate::driver::{Launch, Origin};
use crate::error::Result;

const CHECKED: &str = "a kernel overlaps only where the driver can";

/// Code that was built for an older card has no wait in it, whatever card runs it.
///
/// # Safety
/// The function must be alive.
pub unsafe fn is_supported(scope: &Scope, function: CUfunction) -> Result<bool> {
    let mut built_for = 0;
    // SAFETY: the caller gives a live function, and the pointer is to a local.
    unsafe { call!(scope, cuFuncGetAttribute(&mut built_for, ffi::FUNCTION_PTX_VERSION, function)) }?;
    Ok(built_for >= 90 && ffi::LAUNCH_KERNEL_EX.is_some() && ffi::GRAPH_ADD_DEPENDENCIES.is_some())
}

/// # Safety
/// As for any launch. `function` must be its kernel, which must wait for earlier work itself.
#[inline(never)]
pub unsafe fn launch(scope: &Scope, origin: Origin, function: CUfunction, launch: &Launch<'_>) -> Result<()> {
    let mut allowed =
        ffi::LaunchAttribute { id: ffi::LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, padding: 0, value: [0; 16] };
    allowed.value[0] = 1;
    let config = ffi::ExtendedLaunch {
        grid: launch.config.grid(),
        block: launch.config.block(),
        shared_memory: launch.config.shared_memory() as u32,
        stream: origin.raw.0 as _,
        attributes: &allowed,
        attribute_count: 1,
    };
    let (queue, parameters) = (ffi::LAUNCH_KERNEL_EX.expect(CHECKED), launch.parameters.as_ptr() as _);
    // SAFETY: the caller vouches for the kernel and its parameters, which the driver only reads.
    scope.check("cuLaunchKernelEx", unsafe { queue(&config, function, parameters, ptr::null_mut()) })
}

/// Adds a kernel that overlaps its parents if they are all kernels, and otherwise adds nothing.
///
/// # Safety
/// As for any node, and the kernel must wait for earlier work itself.
pub unsafe fn add_node(
    scope: &Scope,
    graph: CUgraph,
    parents: &[CUgraphNode],
    kernel: &CUDA_KERNEL_NODE_PARAMS,
) -> Result<Option<CUgraphNode>> {
    let (link, mut node, mut kind) = (ffi::GRAPH_ADD_DEPENDENCIES.expect(CHECKED), ptr::null_mut(), 0);
    // SAFETY: the caller gives live handles and vouches for the kernel, and the other pointers are to locals.
    unsafe {
        for &parent in parents {
            call!(scope, cuGraphNodeGetType(parent, &mut kind))?;
            if kind != ffi::GRAPH_NODE_TYPE_KERNEL {
                return Ok(None);
            }
        }
        call!(scope, cuGraphAddKernelNode(&mut node, graph, ptr::null(), 0, kernel))?;
        let follow =
            |parent| scope.check("cuGraphAddDependencies", link(graph, parent, &node, &ffi::PROGRAMMATIC_EDGE, 1));
        // Without its edges, the node would run at once in every replay.
        parents.iter().map(ptr::from_ref).try_for_each(follow).inspect_err(|_| _ = ffi::cuGraphDestroyNode(node))?;
    }
    Ok(Some(node))
}
