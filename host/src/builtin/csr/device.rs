//! A graph on a device.

use std::fmt;

use tidegate_kernels::graph::Size;

use crate::buffer::{Buffer, Readable, ViewMut};
use crate::error::{Error, Result};
use crate::id::DeviceAddress;
use crate::stream::{Device, Stream};

/// A [`CsrGraph`](crate::CsrGraph) in one allocation of device memory. It never changes, and is tracked like a [`Buffer`]:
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
    pub(in crate::builtin) size: Size,
    /// A valid graph of that size, once the work that writes it has run.
    pub(in crate::builtin) words: Buffer<u32>,
    is_tracked: bool,
}

impl DeviceGraph {
    /// `words` must be a valid graph of that size, once the work that writes it has run.
    pub(in crate::builtin) fn new(stream: &Stream, size: Size, words: Buffer<u32>) -> Self {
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

    /// As [`Stream::copy_u_sum`], into a new buffer, on its device's
    /// [current stream](crate::Device::current_stream).
    ///
    /// ```
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let _guard = stream.make_current();
    ///
    /// let graph = stream.random_graph(10, 20, 7)?;
    /// let in_degrees = graph.copy_u_sum(&stream.upload(&[1.0; 10])?, 1)?;
    /// assert_eq!(stream.download(&in_degrees)?.iter().sum::<f32>(), 20.0);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    #[track_caller]
    pub fn copy_u_sum(&self, features: &impl Readable<f32>, width: usize) -> Result<Buffer<f32>> {
        let stream = self.device().current_stream();
        let mut sums = stream.alloc_scratch(features.len())?;
        stream.copy_u_sum(self, features, width, &mut sums).map(|()| sums)
    }

    /// Fails unless `len` elements are a row of `width` for each node.
    pub(in crate::builtin) fn check_rows(&self, len: usize, width: usize) -> Result<()> {
        // No buffer is as long as the product saturates to.
        let expected = self.node_count().saturating_mul(width);
        if len == expected { Ok(()) } else { Err(Error::LengthMismatch { expected, found: len }) }
    }

    /// The graph's memory by the untracked route, if that is the one that it takes.
    pub(in crate::builtin) fn untracked_words(&self) -> Option<ViewMut<'_, u32>> {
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
