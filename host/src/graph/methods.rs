//! The methods of `Stream` that capture and replay graphs.

use std::panic::Location;
use std::time::Duration;

use super::builder::Capture;
use super::captured::CapturedGraph;
use super::current;
use super::temporaries::GraphPool;
use crate::error::{Error, Result};
use crate::stream::Stream;
use crate::wait::Deadline;

/// # Graphs
impl Stream {
    /// Runs `work`, and turns what it would have queued into a graph. Nothing runs until the graph is
    /// [replayed](Self::replay). The result is the graph and what `work` returned.
    ///
    /// All that the calling thread queues on any stream of this device is captured, and nothing that another thread does.
    /// Nodes are ordered by the bytes that they read and write, so independent work runs side by side. A call that a graph
    /// cannot hold, such as a download, fails with [`NotCapturable`](crate::Error::NotCapturable).
    ///
    /// ```
    /// let stream = tidegate::Device::simulated()?.stream()?;
    /// let mut input = stream.alloc::<u32>(3)?;
    /// let (graph, output) = stream.capture(|stream| stream.alloc_copy(&input))?;
    ///
    /// for value in 0..3 {
    ///     stream.fill(&mut input, value)?;
    ///     stream.replay(&graph)?;
    ///     assert_eq!(stream.download(&output)?, [value; 3]);
    /// }
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    ///
    /// If `work` fails or panics, the graph is thrown away and its memory is freed. For an error type of your own, use
    /// [`capture_with`](Self::capture_with).
    ///
    /// ## Temporaries
    ///
    /// Buffers that `work` allocates and drops are placed when the capture ends, and share memory.
    ///
    /// | Captured | Takes |
    /// |---|---|
    /// | A chain, each written from the one before | The memory of two, even if they grow or shrink |
    /// | A chain whose buffers are zeroed first, written in parts, or also read by other work | About four. An added edge keeps each from starting too early. |
    /// | Independent chains | Memory for each, and no edge between them, up to 32 chains and three times what the code takes eagerly. Small ones may take 32 MiB, or a sixteenth of the limit if that is less. Further chains share that memory, and run one after another. |
    ///
    /// A temporary whose address is given out, by `address` or [`borrow_raw`](Self::borrow_raw), is placed at once.
    ///
    /// - A chain of them takes the memory of two if a library borrows each, and up to about eight if they grow or you ask
    ///   for their addresses.
    /// - They share memory with other temporaries only if there is no room for both kinds. The nodes then run one by one,
    ///   and a chain of both kinds takes the memory of three.
    /// - If one outlives the capture and others had its memory, two more nodes copy its contents aside and back, and it
    ///   is ready only when the replay ends. To avoid that, allocate it before the capture.
    /// - An address is final once the capture has ended, or from the start if you ask for it before the buffer's first
    ///   use and there is room.
    #[track_caller]
    pub fn capture<R>(&self, work: impl FnOnce(&Self) -> Result<R>) -> Result<(CapturedGraph, R)> {
        self.capture_in(&GraphPool::new(), work)
    }

    /// As [`capture`](Self::capture), with temporaries that share memory with those of the other graphs in `pool`.
    ///
    /// The pool takes what the largest graph needs if that is captured first, and otherwise a few times as much. A temporary
    /// whose `address` you ask for before its first use does not take an earlier graph's memory while there is room.
    #[track_caller]
    pub fn capture_in<R>(&self, pool: &GraphPool, work: impl FnOnce(&Self) -> Result<R>) -> Result<(CapturedGraph, R)> {
        self.capture_with(pool, work)
    }

    /// As [`capture_in`](Self::capture_in), for `work` that fails with an error type of your own.
    ///
    /// ```
    /// # use tidegate::{Buffer, GraphPool, Stream};
    /// fn step(stream: &Stream) -> Result<Buffer<u8>, Box<dyn std::error::Error>> {
    ///     Ok(stream.alloc_zeroed("16".parse()?)?)
    /// }
    ///
    /// let (graph, output) = tidegate::Device::simulated()?.stream()?.capture_with(&GraphPool::new(), step)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[track_caller]
    pub fn capture_with<R, E: From<Error>>(
        &self,
        pool: &GraphPool,
        work: impl FnOnce(&Self) -> Result<R, E>,
    ) -> Result<(CapturedGraph, R), E> {
        self.uncaptured("capture")?;
        let (capture, result) = current::during(Capture::begin(self, pool)?, || work(self))?;
        Ok((capture.finish(Location::caller())?, result))
    }

    /// Queues all of a graph's work, as one operation that reads and writes the buffers that it was captured with.
    ///
    /// It follows the work that conflicts with it, its own last replay included, on whichever streams that is. It is refused
    /// if the graph gathers or scatters a page that has left its set, writes a buffer that is on loan, or uses a
    /// [memory group](crate::MemoryGroup) that is asleep.
    ///
    /// The host waits only for another thread's call that has one of those buffers: an upload or download of several chunks,
    /// or a [`borrow_raw`](Self::borrow_raw) scope. Inside such a scope, a replay is refused. One on another thread that lasts
    /// ten minutes is taken for a deadlock, and this fails with [`Timeout`](crate::Error::Timeout).
    ///
    /// Its cost grows neither with its buffers nor with the graphs that share them, except that it takes a step for each part
    /// of a buffer that other graphs use separately.
    #[track_caller]
    pub fn replay(&self, graph: &CapturedGraph) -> Result<()> {
        graph.launch_on(self, Deadline::Never).map(drop)
    }

    /// As [`replay`](Self::replay), waiting for other threads' calls for `timeout` at most. After a timeout, nothing has been
    /// queued.
    #[track_caller]
    pub fn replay_timeout(&self, graph: &CapturedGraph, timeout: Duration) -> Result<()> {
        graph.launch_on(self, Deadline::after(timeout)).map(drop)
    }
}
