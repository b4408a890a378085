//! A graph on the host.

use std::fmt;

use tidegate_kernels::graph::{self, Size};

use crate::error::{Error, Result};

/// A directed graph on the host, in compressed sparse rows: for each node, the sources of the edges into
/// it. Self-loops and duplicate edges are allowed, and there can be up to `u32::MAX` nodes and as many edges.
///
/// [`Stream::upload_graph`](crate::Stream::upload_graph) puts it on a device.
///
/// ```
/// let graph = tidegate::CsrGraph::from_edges(3, &[(0, 2), (1, 0), (1, 2)])?;
/// assert_eq!(graph.in_neighbours(2), Some(&[0, 1][..]));
/// assert!(tidegate::CsrGraph::from_edges(3, &[(0, 3)]).is_err());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct CsrGraph {
    pub(in crate::builtin) size: Size,
    /// A valid graph of that size, laid out as the kernels take it.
    pub(in crate::builtin) words: Vec<u32>,
}

impl CsrGraph {
    /// The graph of `nodes` nodes with these edges, each a source and then a target. The edges into a node
    /// keep their order. An edge that names no node is an error.
    pub fn from_edges(nodes: usize, edges: &[(u32, u32)]) -> Result<Self> {
        let size = checked_size(nodes, edges.len())?;
        if let Some(index) = edges.iter().position(|&(source, target)| source.max(target) as usize >= nodes) {
            let (source, target) = edges[index];
            return Err(Error::invalid(format!(
                "edge {index} goes from node {source} to node {target}, but the graph has {nodes} nodes"
            )));
        }

        // A counting sort. Each offset first marks the end of its node's edges, and moves down as they are placed.
        let mut words = vec![0; graph::words(size)];
        let (offsets, sources) = words.split_at_mut(nodes + 1);
        for &(_, target) in edges {
            offsets[target as usize] += 1;
        }
        for node in 0..nodes {
            offsets[node + 1] += offsets[node];
        }
        for &(source, target) in edges.iter().rev() {
            offsets[target as usize] -= 1;
            sources[offsets[target as usize] as usize] = source;
        }
        Ok(Self { size, words })
    }

    /// A graph in which each end of each edge is any node with the same chance. A seed gives the same graph
    /// here and in [`Stream::random_graph`](crate::Stream::random_graph).
    pub fn random(nodes: usize, edges: usize, seed: u64) -> Result<Self> {
        let size = checked_size(nodes, edges)?;
        Ok(Self { size, words: (0..graph::words(size)).map(|index| graph::random_word(size, seed, index)).collect() })
    }

    /// How many nodes there are.
    pub fn node_count(&self) -> usize {
        self.size[0] as usize
    }

    /// How many edges there are.
    pub fn edge_count(&self) -> usize {
        self.size[1] as usize
    }

    /// The source of each edge into `node`, or `None` if there is no such node.
    pub fn in_neighbours(&self, node: usize) -> Option<&[u32]> {
        let (offsets, sources) = self.words.split_at(self.node_count() + 1);
        let &[start, end] = offsets.get(node..)?.first_chunk()?;
        Some(&sources[start as usize..end as usize])
    }
}

impl fmt::Debug for CsrGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CsrGraph").field("nodes", &self.node_count()).field("edges", &self.edge_count()).finish()
    }
}

/// Fails unless a valid graph can have this size.
pub fn checked_size(nodes: usize, edges: usize) -> Result<Size> {
    match (u32::try_from(nodes), u32::try_from(edges)) {
        (Ok(0), Ok(1..)) => Err(Error::invalid(format!("a graph with no nodes cannot have {edges} edges"))),
        (Ok(nodes), Ok(edges)) => Ok([nodes, edges]),
        _ => Err(Error::invalid(format!(
            "a graph has at most {} nodes and as many edges, not {nodes} and {edges}",
            u32::MAX
        ))),
    }
}
