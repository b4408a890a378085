//! `copy_u_sum`: each node gets the sum of its in-neighbours' feature rows.
//!
//! A thread sums a few columns of one node. Neighbouring threads take neighbouring columns and then the
//! next node, so that a row is read in one piece and no lane idles at any width.
//!
//! A node with millions of edges would keep its threads busy long after the rest. So the edges are cut
//! into tiles, those into tiles of tiles, and so on, as in a segment tree. `sum_tiles` runs once for each
//! [`Level`], and sums the tiles that lie wholly within one node's edges. `sum_nodes` then adds the largest
//! tiles that fit and what is left at both ends, which is under `2 * TILE` rows from each level.
//!
//! No two threads share a sum, and the order of the additions depends on the graph alone. So the result has
//! the same bits with any grid and any alignment, on a GPU and on the host.

use core::array;
use core::hint::select_unpredictable;
use core::ops::Range;

use tidegate_device::mem::load_read_only;
use tidegate_device::prelude::*;

use super::Size;
use crate::share::for_share_of;

/// The edges in a tile of the first level, and the tiles in one of the next.
const TILE: u32 = 128;

/// The rows that a thread asks for before it waits for the first.
const IN_FLIGHT: usize = 4;

/// The tiles of one size. The table of their sums has a row for each tile, level after level.
#[derive(Clone, Copy, Debug)]
pub struct Level {
    /// 0 for tiles of edges, 1 for tiles of those, and so on.
    pub depth: u32,
    /// How many whole tiles the edges make.
    pub tiles: u32,
    first_row: u32,
}

impl Level {
    /// The levels that have tiles, from the lowest.
    pub fn all(edges: u32) -> impl Iterator<Item = Self> {
        core::iter::successors(Some(Self::lowest(edges)), |level| Some(level.above()))
            .take_while(|level| level.tiles > 0)
    }

    #[inline(always)]
    fn lowest(edges: u32) -> Self {
        Self { depth: 0, tiles: edges / TILE, first_row: 0 }
    }

    #[inline(always)]
    fn above(self) -> Self {
        Self { depth: self.depth + 1, tiles: self.tiles / TILE, first_row: self.first_row + self.tiles }
    }

    #[inline(always)]
    fn edges_of(self, tile: u32) -> Range<u32> {
        let shift = TILE.ilog2() * (self.depth + 1);
        tile << shift..(tile + 1) << shift
    }
}

/// The most floats that can move together in rows of `width`, in tables that begin at `addresses`.
pub fn floats_per_access(width: usize, addresses: [u64; 2]) -> u32 {
    let starts = (addresses[0] | addresses[1]) / size_of::<f32>() as u64;
    1 << (starts | width as u64).trailing_zeros().min(2)
}

/// Sums each tile of the level at `depth` whose edges all go to one node. The others' rows stay stale.
///
/// # Safety
/// `offsets` and `sources` must be a valid graph's of that size. `features` must be readable for a row of `width` for each node,
/// and `tiles` writable for one for each tile of [`Level::all`], of which `depth` is one. Every row must be
/// aligned to `N` floats.
#[kernel(instances(<1>, <2>, <4>))]
pub unsafe fn sum_tiles<const N: usize>(
    offsets: *const u32,
    sources: *const u32,
    size: Size,
    features: *const f32,
    width: usize,
    tiles: *mut f32,
    depth: u32,
) {
    let graph = Graph { offsets, sources, nodes: size[0], edges: size[1] };
    let lowest = Level::lowest(graph.edges);
    let (below, level) = (0..depth).fold((None, lowest), |(_, level), _| (Some(level), level.above()));
    // SAFETY: a tile of this level is made of edges that exist, or of tiles of the level below, which this
    // launch does not write. Its own row is in the table, and no other thread has this column of it.
    for_cells(level.tiles, width, |tile, column: Column<N>| unsafe {
        if graph.go_to_one_node(level.edges_of(tile)) {
            let (mut sum, parts) = ([0.0; N], tile * TILE..(tile + 1) * TILE);
            match below {
                None => column.add_rows(&mut sum, features, parts, |edge| graph.source(edge)),
                Some(below) => column.add_rows(&mut sum, tiles, parts, |part| below.first_row + part),
            }
            column.write(tiles, level.first_row + tile, sum);
        }
    });
}

/// Sums each node's in-neighbours, once `sum_tiles` has run for every level from the lowest.
///
/// # Safety
/// As for `sum_tiles`, but `tiles` is only read, and `sums` must be writable for a row for each node.
#[kernel(max_threads = 256, min_blocks = 6, instances(<1>, <2>, <4>))]
pub unsafe fn sum_nodes<const N: usize>(
    offsets: *const u32,
    sources: *const u32,
    size: Size,
    features: *const f32,
    width: usize,
    tiles: *const f32,
    sums: *mut f32,
) {
    let graph = Graph { offsets, sources, nodes: size[0], edges: size[1] };
    // SAFETY: the graph is valid, so a node's edges exist, as do their sources' rows and the whole tiles among
    // them. No other thread has this column of the node's sum.
    for_cells(graph.nodes, width, |node, column: Column<N>| unsafe {
        let (mut sum, mut level) = ([0.0; N], Level::lowest(graph.edges));
        let [head, mut whole, tail] = cut(graph.offset(node)..graph.offset(node + 1));
        column.add_rows(&mut sum, features, head, |edge| graph.source(edge));
        column.add_rows(&mut sum, features, tail, |edge| graph.source(edge));
        while !whole.is_empty() {
            let [head, above, tail] = cut(whole);
            column.add_rows(&mut sum, tiles, head, |tile| level.first_row + tile);
            column.add_rows(&mut sum, tiles, tail, |tile| level.first_row + tile);
            (whole, level) = (above, level.above());
        }
        column.write(sums, node, sum);
    });
}

/// The parts before the first whole tile, the numbers of the whole tiles, and the parts after the last.
#[inline(always)]
fn cut(parts: Range<u32>) -> [Range<u32>; 3] {
    let whole = parts.start.div_ceil(TILE)..parts.end / TILE;
    if whole.is_empty() {
        [parts, 0..0, 0..0]
    } else {
        [parts.start..whole.start * TILE, whole.clone(), whole.end * TILE..parts.end]
    }
}

/// Visits this thread's share of a table of `rows`.
#[inline(always)]
fn for_cells<const N: usize>(rows: u32, width: usize, mut visit: impl FnMut(u32, Column<N>)) {
    let columns = width / N;
    for_share_of(rows as usize * columns, |cell| {
        visit((cell / columns) as u32, Column { index: cell % columns, columns });
    });
}

#[derive(Clone, Copy)]
struct Graph {
    offsets: *const u32,
    sources: *const u32,
    nodes: u32,
    edges: u32,
}

impl Graph {
    #[inline(always)]
    unsafe fn offset(self, node: u32) -> u32 {
        // SAFETY: the caller gives a node, or the number of nodes.
        unsafe { self.offsets.add(node as usize).read() }
    }

    #[inline(always)]
    unsafe fn source(self, edge: u32) -> u32 {
        // SAFETY: the caller gives an edge.
        unsafe { self.sources.add(edge as usize).read() }
    }

    /// Searches for a node whose edges begin strictly within `edges`.
    #[inline(always)]
    unsafe fn go_to_one_node(self, edges: Range<u32>) -> bool {
        let mut nodes = 0..self.nodes;
        while !nodes.is_empty() {
            let middle = nodes.start.midpoint(nodes.end);
            // SAFETY: `middle` is a node, and the caller keeps the graph readable.
            match unsafe { self.offset(middle) } {
                offset if offset <= edges.start => nodes.start = middle + 1,
                offset if offset >= edges.end => nodes.end = middle,
                _ => return false,
            }
        }
        true
    }
}

/// One column of any table whose rows are `columns` cells of `N` floats.
#[derive(Clone, Copy)]
struct Column<const N: usize> {
    index: usize,
    columns: usize,
}

impl<const N: usize> Column<N> {
    #[inline(always)]
    fn cell(self, table: *const f32, row: u32) -> *const [f32; N] {
        table.cast::<[f32; N]>().wrapping_add(self.index).wrapping_add(row as usize * self.columns)
    }

    /// Adds the row of each of `parts` to `sum`, in order.
    #[inline(always)]
    unsafe fn add_rows(self, sum: &mut [f32; N], table: *const f32, mut parts: Range<u32>, row: impl Fn(u32) -> u32) {
        while !parts.is_empty() {
            let count = (parts.end - parts.start).min(IN_FLIGHT as u32);
            // A short batch reads its last row again, because a branch would make the loads wait for one another.
            let rows: [u32; IN_FLIGHT] = array::from_fn(|slot| row(parts.start + (slot as u32).min(count - 1)));
            // SAFETY: the caller gives parts whose rows are in the table, aligned, and not being written.
            let cells: [_; IN_FLIGHT] = array::from_fn(|slot| unsafe { load(self.cell(table, rows[slot])) });
            for (slot, cell) in cells.iter().enumerate() {
                *sum = array::from_fn(|at| select_unpredictable(slot < count as usize, sum[at] + cell[at], sum[at]));
            }
            parts.start += count;
        }
    }

    #[inline(always)]
    unsafe fn write(self, table: *mut f32, row: u32, sum: [f32; N]) {
        // SAFETY: the caller gives a row of the table, aligned.
        unsafe { store(self.cell(table, row).cast_mut(), sum) }
    }
}

/// Reads 1, 2 or 4 floats, which are aligned to their whole size, in one instruction.
#[inline(always)]
unsafe fn load<const N: usize>(from: *const [f32; N]) -> [f32; N] {
    // SAFETY: the caller gives floats that are readable and so aligned.
    unsafe {
        match N {
            4 => bytemuck::cast(load_read_only(&*from.cast::<Wide<f32>>())),
            2 => bytemuck::cast(load_read_only(&*from.cast::<u64>())),
            _ => load_read_only(&*from),
        }
    }
}

/// Writes them likewise, and asks the caches to evict them first.
#[inline(always)]
unsafe fn store<const N: usize>(to: *mut [f32; N], floats: [f32; N]) {
    // SAFETY: the caller gives floats that are writable and so aligned, and a cell is laid out as its element.
    unsafe {
        match N {
            4 => (*to.cast::<Cell<Wide<f32>>>()).set_streaming(bytemuck::cast(floats)),
            2 => (*to.cast::<Cell<u64>>()).set_streaming(bytemuck::cast(floats)),
            _ => (*to.cast::<Cell<[f32; N]>>()).set_streaming(floats),
        }
    }
}
