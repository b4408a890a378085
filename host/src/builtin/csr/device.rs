//! A graph on a device.

use std::fmt;

use tidegate_kernels::graph::{self, Size};

use super::host::{CsrGraph, checked_size};
use crate::buffer::{Buffer, ViewMut};
use crate::builtin::table::{Builtins, whole_card};
use crate::error::Result;
use crate::id::DeviceAddress;
use crate::stream::{Device, Stream, capturing};

/// A [`CsrGraph`] in one allocation of device memory. It never changes, and is tracked like a [`Buffer`]:
/// any stream may use it, and it can be dropped at any time.
///
/// ```
/// let device = tidegate::Device::simulated()?;
/// let (upload, compute) = (device.stream()?, device.stream()?);
///
/// let graph = upload.upload_graph(&tidegate::CsrGraph::from_edges(3, &[(0, 2), (1, 0), (1, 2)])?)?;
/// let features = upload.upload(&[1.0, 2.0, 10.0, 20.0, 100.0, 200.0])?;
/// let mut sums = compute.alloc(3 * 2)?;
/// compute.copy_u_sum(&graph, &features, 2, &mut sums)?; // waits for the uploads by itself
/// drop(graph);                                          // reused only once `compute` has read it
/// assert_eq!(compute.download(&sums)?, [10.0, 20.0, 0.0, 0.0, 11.0, 22.0]);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub struct DeviceGraph {
    device: Device,
    pub(super) size: Size,
    /// A valid graph of that size, once the work that writes it has run.
    pub(super) words: Buffer<u32>,
    is_tracked: bool,
}

impl Stream {
    /// Allocates a graph, and queues a copy of `graph` into it. As with [`upload`](Self::upload), this does not
    /// wait for the GPU, and `graph` can be dropped at once.
    #[track_caller]
    pub fn upload_graph(&self, graph: &CsrGraph) -> Result<DeviceGraph> {
        let _at_once = capturing::suspend();
        Ok(DeviceGraph::new(self, graph.size, self.upload(&graph.words)?))
    }

    /// Allocates a graph, and queues a kernel that builds in it what [`CsrGraph::random`] builds on the host.
    #[track_caller]
    pub fn random_graph(&self, nodes: usize, edges: usize, seed: u64) -> Result<DeviceGraph> {
        let size = checked_size(nodes, edges)?;
        // Kernels trust it, so it must be whole before any replay.
        let _at_once = capturing::suspend();
        let mut words = self.alloc(graph::words(size))?;
        let config = whole_card(self.device().info(), words.len());
        self.launch(&Builtins::of(self.device()).random_graph, config, (&mut words, size, seed))?;
        Ok(DeviceGraph::new(self, size, words))
    }
}

impl DeviceGraph {
    fn new(stream: &Stream, size: Size, words: Buffer<u32>) -> Self {
        Self { device: stream.device().clone(), size, words, is_tracked: true }
    }

    /// How many nodes there are.
    pub fn node_count(&self) -> usize {
        self.size[0] as usize
    }

    /// How many edges there are.
    pub fn edge_count(&self) -> usize {
        self.size[1] as usize
    }

    /// The device that has it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Where its allocation begins.
    pub fn address(&self) -> DeviceAddress {
        self.words.address()
    }

    /// The same graph, which operations from now on neither wait for nor note.
    ///
    /// # Safety
    /// The caller orders all work on the result after the work that built the graph. If work on any stream but
    /// the one that built it may be unfinished when it is dropped, the caller passes that stream to
    /// [`record_stream`](Self::record_stream) first. A kernel that reads anything else as a graph can go out
    /// of bounds.
    #[must_use]
    pub unsafe fn into_untracked(self) -> Self {
        Self { is_tracked: false, ..self }
    }

    /// As [`Buffer::record_stream`], for all of the graph's arrays. Only a graph from
    /// [`into_untracked`](Self::into_untracked) needs this.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        self.words.record_stream(stream)
    }

    /// The graph's memory by the untracked route, if that is the one that it takes.
    pub(super) fn untracked_words(&self) -> Option<ViewMut<'_, u32>> {
        // SAFETY: the caller of `into_untracked` took on this contract.
        (!self.is_tracked).then(|| unsafe { self.words.untracked() })
    }
}

impl fmt::Debug for DeviceGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceGraph")
            .field("device", &self.device.id())
            .field("nodes", &self.node_count())
            .field("edges", &self.edge_count())
            .finish()
    }
}
