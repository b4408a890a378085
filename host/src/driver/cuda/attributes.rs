//! Launches that are cooperative, have clusters or overlap the kernel ahead, on a stream and in a graph.

use std::ptr;

use cust::sys::{CUDA_KERNEL_NODE_PARAMS, CUfunction, CUgraph, CUgraphNode};

use super::ffi;
use super::scope::{Scope, call};
use crate::driver::{Launch, LaunchConfig, Origin};
use crate::error::Result;

const CHECKED: &str = "a launch asks only for what the driver has";

const COOPERATIVE: ffi::LaunchAttribute = attribute(ffi::LAUNCH_COOPERATIVE, [1, 0, 0]);
const OVERLAPS: ffi::LaunchAttribute = attribute(ffi::LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, [1, 0, 0]);

const fn attribute(id: u32, [x, y, z]: [u32; 3]) -> ffi::LaunchAttribute {
    ffi::LaunchAttribute { id, padding: 0, value: [x, y, z, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0] }
}

fn clusters(config: LaunchConfig) -> ffi::LaunchAttribute {
    attribute(ffi::LAUNCH_CLUSTER_DIMENSION, [config.cluster_blocks(), 1, 1])
}

/// Whether a function can have clusters, and whether it can overlap. Code that was built for an older card has no wait in it, whatever card
/// runs it.
///
/// # Safety
/// The function must be alive.
pub unsafe fn abilities(scope: &Scope, function: CUfunction) -> Result<[bool; 2]> {
    let mut built_for = 0;
    // SAFETY: the caller gives a live function, and the pointer is to a local.
    unsafe { call!(scope, cuFuncGetAttribute(&mut built_for, ffi::FUNCTION_PTX_VERSION, function)) }?;
    let has_clusters = built_for >= 90 && ffi::LAUNCH_KERNEL_EX.is_some();
    Ok([has_clusters, has_clusters && ffi::GRAPH_ADD_DEPENDENCIES.is_some()])
}

/// For a launch that overlaps, or has clusters, or both, or else is cooperative.
///
/// # Safety
/// As for any launch. `function` must be its kernel. If it overlaps, it must wait for earlier work itself.
#[inline(never)]
pub unsafe fn launch(scope: &Scope, origin: Origin, function: CUfunction, launch: &Launch<'_>) -> Result<()> {
    if launch.config.is_cooperative() {
        // SAFETY: the contract is the same.
        return unsafe { launch_cooperative(scope, origin, function, launch) };
    }
    let both = [OVERLAPS, clusters(launch.config)];
    let attributes = &both[usize::from(!launch.overlaps)..1 + usize::from(launch.config.cluster_blocks() > 1)];
    let config = ffi::ExtendedLaunch {
        grid: launch.config.grid(),
        block: launch.config.block(),
        shared_memory: launch.config.shared_memory() as u32,
        stream: origin.raw.0 as _,
        attributes: attributes.as_ptr(),
        attribute_count: attributes.len() as u32,
    };
    let (queue, parameters) = (ffi::LAUNCH_KERNEL_EX.expect(CHECKED), launch.parameters.as_ptr() as _);
    // SAFETY: the caller vouches for the kernel and its parameters, which the driver only reads.
    scope.check("cuLaunchKernelEx", unsafe { queue(&config, function, parameters, ptr::null_mut()) })
}

/// Every driver has this call, while the attribute needs `cuLaunchKernelEx`.
///
/// # Safety
/// As for [`launch`].
unsafe fn launch_cooperative(scope: &Scope, origin: Origin, function: CUfunction, launch: &Launch<'_>) -> Result<()> {
    let ([gx, gy, gz], [bx, by, bz], stream) = (launch.config.grid(), launch.config.block(), origin.raw.0 as _);
    let (shared, parameters) = (launch.config.shared_memory() as u32, launch.parameters.as_ptr() as _);
    // SAFETY: the caller vouches for the kernel and its parameters, which the driver only reads.
    unsafe { call!(scope, cuLaunchCooperativeKernel(function, gx, gy, gz, bx, by, bz, shared, stream, parameters)) }
}

/// Makes a new kernel's node cooperative, or gives it its clusters, if it asks for either. That is no part of the node's
/// parameters, so it outlasts a change to those. If it fails, it destroys the node.
///
/// # Safety
/// The node must be alive.
pub unsafe fn set_on_node(scope: &Scope, node: CUgraphNode, config: LaunchConfig) -> Result<()> {
    let attribute = match config.cluster_blocks() {
        1 if config.is_cooperative() => COOPERATIVE,
        1 => return Ok(()),
        _ => clusters(config),
    };
    // SAFETY: the caller gives a live node, and the value is as long as the driver's union.
    unsafe {
        call!(scope, cuGraphKernelNodeSetAttribute(node, attribute.id, &attribute.value))
            .inspect_err(|_| _ = ffi::cuGraphDestroyNode(node))
    }
}

/// Adds a kernel that overlaps its parents if they are all kernels, and otherwise adds nothing.
///
/// # Safety
/// As for any node, and the kernel must wait for earlier work itself.
pub unsafe fn add_overlapping(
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
