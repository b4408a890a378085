//! A graph in Graphviz's DOT language.
//!
//! It shows the true dependencies, without the edges that keep the driver's graph to a few branches. There can be far more
//! of those than nodes, so they are worked out only here.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::fmt::Write;

use super::edges::Cells;
use super::node::{Node, NodeId, Visibility};
use crate::driver::Access;

pub fn text(nodes: &[Node]) -> String {
    let mut text = String::from("digraph {\n  node [shape=box];\n");
    for (id, (Node { name, caller, .. }, parents)) in nodes.iter().zip(true_parents(nodes)).enumerate() {
        let place = format!("{}:{}", caller.file(), caller.line());
        let [name, place] = [name, &place].map(|text| text.replace('\\', "\\\\").replace('"', "\\\""));
        _ = writeln!(text, "  n{id} [label=\"{name}\\n{place}\"];");
        parents.iter().for_each(|parent| _ = writeln!(text, "  n{parent} -> n{id};"));
    }
    text + "}\n"
}

/// For each node, in rising order, those that it must follow and that no other of them follows.
pub fn true_parents(nodes: &[Node]) -> Vec<Vec<NodeId>> {
    let conflicts = direct_conflicts(nodes);
    // A node continues the chain of a parent that has no other child yet. Most questions are then answered with no search.
    let (mut chains, mut has_child, mut all) = (Vec::new(), vec![false; nodes.len()], Vec::new());
    for (id, candidates) in conflicts.iter().enumerate() {
        let (mut left, mut parents) = (candidates.clone(), Vec::new());
        // Ancestors of the parents so far. Only those later than a candidate can show that it is one too.
        let mut ancestors = BTreeSet::new();
        while let Some(&candidate) = left.last() {
            let node = match ancestors.last() {
                Some(&ancestor) if ancestor > candidate && has_child[candidate] => ancestors.pop_last(),
                _ => left.pop_last().inspect(|&parent| parents.push(parent)),
            };
            let (node, earlier) = node.map(|node| (node, &conflicts[node])).expect("it has a last");
            match left.len() <= earlier.len() {
                true => left.retain(|&it| !earlier.contains(&it) && (it > node || chains[it] != chains[node])),
                false => earlier.iter().for_each(|it| _ = left.remove(it)),
            }
            ancestors.extend(left.first().into_iter().flat_map(|first| earlier.range(first..)));
        }
        chains.push(parents.iter().filter(|&&it| !has_child[it]).map(|&it| chains[it]).min().unwrap_or(id));
        parents.iter().for_each(|&parent| has_child[parent] = true);
        all.push(parents.into_iter().rev().collect());
    }
    all
}

/// For each node, the latest writes of the bytes that it uses, and the reads since of those that it writes.
fn direct_conflicts(nodes: &[Node]) -> Vec<BTreeSet<NodeId>> {
    let cells = Cells::of(nodes);
    let (mut uses, mut opaque) = (vec![(None, Vec::new()); cells.count()], None);
    let conflicts = |(id, node): (NodeId, &Node)| {
        if node.visibility == Visibility::Opaque {
            return (opaque.replace(id).unwrap_or(0)..id).collect();
        }
        let mut found = BTreeSet::from_iter(opaque);
        for &(extent, access) in &node.accesses {
            for (write, reads) in &mut uses[cells.within(extent)] {
                found.extend(*write);
                match access {
                    Access::Read => reads.push(id),
                    Access::Write => (*write, ()) = (Some(id), found.extend(reads.drain(..))),
                }
            }
        }
        found.retain(|&earlier| earlier != id && Some(earlier) >= opaque);
        found
    };
    nodes.iter().enumerate().map(conflicts).collect()
}
