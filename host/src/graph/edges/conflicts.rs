//! Finds the earlier nodes that an access conflicts with.
//!
//! A read of a buffer whose thousand views were written apart must not cost a thousand steps, so the accesses are kept
//! in segment trees. Nothing is ever taken out of one: a later node of the same branch stands for the earlier ones.

#![forbid(unsafe_code)]

use std::ops::Range;

use super::clock::{Branch, Clock};
use crate::driver::{Access, Extent};
use crate::graph::node::{Node, NodeId};
use crate::id::DeviceAddress;

/// Memory, cut at both ends of each of a graph's accesses.
pub struct Cells(Vec<DeviceAddress>);

impl Cells {
    pub fn of(nodes: &[Node]) -> Self {
        let mut bounds: Vec<_> = extents(nodes).flat_map(|extent| [extent.start, extent.end()]).collect();
        bounds.sort_unstable();
        bounds.dedup();
        Self(bounds)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn within(&self, extent: Extent) -> Range<usize> {
        let cell_at = |address| self.0.binary_search(&address).expect("it is one of the graph's accesses");
        cell_at(extent.start)..cell_at(extent.end())
    }
}

fn extents(nodes: &[Node]) -> impl Iterator<Item = Extent> {
    nodes.iter().flat_map(|node| &node.accesses).map(|&(extent, _)| extent)
}

pub struct Conflicts {
    cells: Cells,
    /// The cells of each tree, in order. No access spans two, so a buffer that is only used whole is one segment.
    trees: Vec<Range<usize>>,
    segments: Vec<Segment>,
}

/// For each kind of access, the nodes that it conflicts with.
#[derive(Clone, Default)]
struct Segment {
    /// In all of the segment's cells.
    throughout: [Clock; 2],
    /// In any of them, leaving out what a larger segment has throughout.
    anywhere: [Clock; 2],
}

impl Conflicts {
    /// It can be asked only about the accesses of `nodes`, and has none of them yet.
    pub fn for_nodes(nodes: &[Node]) -> Self {
        let cells = Cells::of(nodes);
        let mut trees: Vec<_> = extents(nodes).map(|extent| cells.within(extent)).collect();
        trees.sort_unstable_by_key(|tree| tree.start);
        trees.dedup_by(|next, tree| (next.start < tree.end).then(|| tree.end = tree.end.max(next.end)).is_some());
        Self { segments: vec![Segment::default(); 2 * cells.count()], cells, trees }
    }

    /// Adds to `found` the nodes that an access conflicts with.
    pub fn find(&self, extent: Extent, access: Access, found: &mut Clock) {
        let (tree, cells) = self.locate(extent);
        descend(tree, &cells, &mut |segment, is_covered| {
            let Segment { throughout, anywhere } = &self.segments[segment];
            found.merge(&if is_covered { anywhere } else { throughout }[access as usize]);
        });
    }

    pub fn add(&mut self, extent: Extent, access: Access, branch: Branch, node: NodeId) {
        let (tree, cells) = self.locate(extent);
        descend(tree, &cells, &mut |segment, is_covered| {
            let Segment { throughout, anywhere } = &mut self.segments[segment];
            for later in [Access::Read, Access::Write].into_iter().filter(|&later| later.max(access) == Access::Write) {
                anywhere[later as usize].insert(branch, node);
                if is_covered {
                    throughout[later as usize].insert(branch, node);
                }
            }
        });
    }

    /// The cells of an access's tree, and its own.
    fn locate(&self, extent: Extent) -> (Range<usize>, Range<usize>) {
        let cells = self.cells.within(extent);
        (self.trees[self.trees.partition_point(|tree| tree.end <= cells.start)].clone(), cells)
    }
}

/// Visits the segments that overlap `cells`, from `segment` down to those that `cells` cover.
fn descend(segment: Range<usize>, cells: &Range<usize>, visit: &mut impl FnMut(usize, bool)) {
    if segment.end <= cells.start || cells.end <= segment.start {
        return;
    }
    let (middle, is_covered) =
        (segment.start.midpoint(segment.end), cells.start <= segment.start && segment.end <= cells.end);
    // No two segments are cut at the same place, so that names one.
    visit(if segment.len() == 1 { 2 * segment.start } else { 2 * middle - 1 }, is_covered);
    if !is_covered {
        descend(segment.start..middle, cells, visit);
        descend(middle..segment.end, cells, visit);
    }
}
