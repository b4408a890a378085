//! Capturing: a mode of the calling thread, in which work becomes the nodes of a graph.
//!
//! The nodes are recorded as they come. When the capture ends, its temporaries are placed, and the driver is given the
//! nodes with the edges that their operands call for. No stream is touched, so other threads cannot spoil it. The driver's
//! own capture is used only around another library's calls, on a stream of its own.
//!
//! | Job | Modules |
//! |---|---|
//! | recording | `builder`, `node`, `scopes` |
//! | edges | `order`, over `conflicts` and `clock` |
//! | temporaries | `temporaries`, then `placement`; `layout` and `bins` say which share; `pieces` and `pool` have the memory |
//! | the result | `graph`, `graphviz` |

mod bins;
mod builder;
mod clock;
mod conflicts;
mod graphviz;
mod layout;
mod node;
mod order;
mod pieces;
mod placement;
mod pool;
mod replay;
mod scopes;
mod temporaries;

use std::cell::RefCell;
use std::panic::Location;

use crate::capturing;
use crate::error::{Error, Result};
use crate::graph::builder::Capture;
pub use crate::graph::node::{Action, Deferred, Visibility};
pub use crate::graph::pool::GraphPool;
use crate::primitives::per_thread;
use crate::stream::Stream;
pub use replay::CapturedGraph;

per_thread! {
    static CAPTURE: RefCell<Option<Capture>> = const { RefCell::new(None) };
}

impl Stream {
    /// Runs `work`, and turns what it would have queued into a graph. Nothing runs until the graph is
    /// [replayed](Self::replay). The result is the graph and what `work` returned.
    ///
    /// All that the calling thread queues on any stream of this device is captured, and nothing that another thread does.
    /// Nodes are ordered by the bytes that they read and write, so independent work runs side by side. A call that a graph
    /// cannot hold, such as a download, fails with [`NotCapturable`](Error::NotCapturable).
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
    #[track_caller]
    pub fn capture<R, E: From<Error>>(
        &self,
        work: impl FnOnce(&Self) -> Result<R, E>,
    ) -> Result<(CapturedGraph, R), E> {
        self.capture_in(&GraphPool::new(), work)
    }

    /// As [`capture`](Self::capture), with temporaries that share memory with those of the other graphs in `pool`.
    /// They take least if the largest is captured first.
    #[track_caller]
    pub fn capture_in<R, E: From<Error>>(
        &self,
        pool: &GraphPool,
        work: impl FnOnce(&Self) -> Result<R, E>,
    ) -> Result<(CapturedGraph, R), E> {
        self.uncaptured("capture")?;
        let under_way = UnderWay::begin(Capture::begin(self, pool)?);
        let result = work(self)?;
        Ok((under_way.end().finish(Location::caller())?, result))
    }
}

/// The thread's capture, which is abandoned if this is dropped.
struct UnderWay(#[expect(dead_code, reason = "it acts when dropped")] capturing::Switch);

impl UnderWay {
    fn begin(capture: Capture) -> Self {
        CAPTURE.with(|slot| slot.replace(Some(capture)));
        Self(capturing::begin())
    }

    fn end(self) -> Capture {
        CAPTURE.with(RefCell::take).expect("a capture is under way")
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        CAPTURE.with(RefCell::take);
    }
}

/// Lets `stream` add to the thread's capture.
pub(super) fn with<R>(stream: &Stream, add: impl FnOnce(&mut Capture) -> Result<R>) -> Result<R> {
    current(|capture| capture.check(stream).and_then(|()| add(capture)))
}

pub(super) fn current<R>(add: impl FnOnce(&mut Capture) -> Result<R>) -> Result<R> {
    let elsewhere = || Err(Error::invalid("a scope that is being captured can be used only by the capturing thread"));
    CAPTURE.with(|slot| slot.borrow_mut().as_mut().map_or_else(elsewhere, add))
}

/// Ends a layer of the thread's capture.
#[track_caller]
pub fn capture_layer(stream: &Stream, layer: usize) -> Result<()> {
    let caller = Location::caller();
    with(stream, |capture| capture.add_layer(layer, caller))
}
