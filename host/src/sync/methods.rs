//! The method of `Stream` that replays a graph as a pass.

use super::progress::ProgressRecorder;
use crate::error::Result;
use crate::graph::CapturedGraph;
use crate::stream::Stream;

/// # Graphs with layers
impl Stream {
    /// As [`replay`](Self::replay), and records in `recorder` the layers that were recorded in the graph. They must be
    /// the ones that its pass is due next.
    ///
    /// ```
    /// # use tidegate::{ContextProgress, Device, Error};
    /// let stream = Device::simulated()?.stream()?;
    /// let mut cache = stream.alloc::<f32>(4 * 100)?.into_chunks(100)?;
    /// let (mut recorder, progress) = ContextProgress::pair(stream.device(), 4);
    /// let (graph, ()) = stream.capture(|stream| {
    ///     cache.iter_mut().enumerate().try_for_each(|(layer, part)| {
    ///         stream.fill(part, layer as f32)?;
    ///         recorder.record(layer, stream)
    ///     })
    /// })?;
    ///
    /// stream.replay_pass(&graph, &mut recorder)?;
    /// progress.wait(2)?;
    /// # Ok::<(), Error>(())
    /// ```
    #[track_caller]
    pub fn replay_pass(&self, graph: &CapturedGraph, recorder: &mut ProgressRecorder) -> Result<()> {
        recorder.replay(graph, self)
    }
}
