//! Launching `copy_u_sum`. Its kernels, in `tidegate_kernels`, explain the method.

use tidegate_kernels::graph::{Level, floats_per_access, sum_nodes, sum_tiles};

use super::device::DeviceGraph;
use crate::buffer::{Buffer, Readable, Region, View, Writable, as_one_operation};
use crate::builtin::table::{Builtins, whole_card};
use crate::error::{Error, Result};
use crate::stream::Stream;

impl Stream {
    /// Queues kernels that set each node's row of `sums` to the sum of its in-neighbours' rows of `features`,
    /// or to zeros if it has none. Both have a row of `width` for each node, one after another.
    ///
    /// The result has the same bits on every run and, but for those of a NaN, on every device. The call allocates
    /// a temporary of about one row for every 127 edges. [`DeviceGraph`] has an example.
    #[track_caller]
    pub fn copy_u_sum(
        &self,
        graph: &DeviceGraph,
        features: &impl Readable<f32>,
        width: usize,
        sums: &mut impl Writable<f32>,
    ) -> Result<()> {
        graph.check_rows(features.len(), width)?;
        graph.check_rows(sums.len(), width)?;
        let untracked = graph.untracked_words();
        let words = View::<u32>::new(untracked.as_ref().map_or(Region::of(&graph.words), Region::of));
        let size @ [nodes, edges] = graph.size;
        let (offsets, sources) = (&words.view(..=nodes as usize)?, &words.view(nodes as usize + 1..)?);

        let floats = floats_per_access(width, [Region::of(features), Region::of(sums)].map(|r| r.extent.start.get()));
        let kernels = &Builtins::of(self.device()).sums[floats.ilog2() as usize];
        let over = |rows: u32| whole_card(self.device().info(), rows as usize * (width / floats as usize));
        let tile_count: usize = Level::all(edges).map(|level| level.tiles as usize).sum();
        let mut tiles = self.alloc::<f32>(tile_count.saturating_mul(width))?;
        let _whole = as_one_operation(self, &[Region::of(features).read()])?;
        for level in Level::all(edges) {
            let (tiles, depth) = (&mut tiles, level.depth);
            let arguments = sum_tiles::Args { offsets, sources, size, features, width, tiles, depth };
            self.launch(&kernels.tiles, over(level.tiles), arguments)?;
        }
        let arguments = sum_nodes::Args { offsets, sources, size, features, width, tiles: &tiles, sums };
        self.launch(&kernels.nodes, over(nodes), arguments)
    }
}

impl DeviceGraph {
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
        let mut sums = stream.alloc(features.len())?;
        stream.copy_u_sum(self, features, width, &mut sums).map(|()| sums)
    }

    /// Fails unless `len` elements are a row of `width` for each node.
    fn check_rows(&self, len: usize, width: usize) -> Result<()> {
        // No buffer is as long as the product saturates to.
        let expected = self.node_count().saturating_mul(width);
        if len == expected { Ok(()) } else { Err(Error::LengthMismatch { expected, found: len }) }
    }
}
