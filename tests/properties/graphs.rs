//! A graph beside its oracle: what each replay does to the cells.

use tidegate::{CapturedGraph, ContextProgress, GraphPool, Result, Stream};

use crate::oracle::{CellValue, CheckedBuffer, LiveBlocks, Memory, WORDS, fresh_value};
use crate::program::{Cell, NODES, Node, SLOTS, Shape, Writer};

pub struct CheckedGraph {
    /// Before the graph, so that the allocations that it keeps are given up first.
    effects: Vec<Effect>,
    graph: CapturedGraph,
}

type Slots<'a> = [&'a mut Option<CheckedBuffer>];

enum Effect {
    Set(CellValue, u32),
    Copy { from: CellValue, to: CellValue },
}

impl CheckedGraph {
    pub fn capture(
        stream: &Stream,
        pool: &GraphPool,
        nodes: &[Node],
        slots: &mut Slots<'_>,
        live: &LiveBlocks,
    ) -> Result<Self> {
        let (mut recorder, mut layers) = (ContextProgress::pair(stream.device(), NODES).0, 0..);
        let (graph, (mut effects, results)) = stream.capture_in(pool, |stream| {
            let (mut effects, mut results) = (Vec::new(), Vec::new());
            for &node in nodes {
                match node {
                    Node::Write(cell, writer) => effects.extend(write(stream, slots, cell, writer)?),
                    Node::Copy { from, to, relays } => effects.extend(copy(stream, slots, from, to, relays)?),
                    Node::Result(Cell { slot, index }) => {
                        let Some(source) = &slots[slot] else { continue };
                        let result = stream.alloc_copy(&source.view(index)?)?;
                        results.push((effects.len() + results.len(), source.value(index), result, (slot + 1) % SLOTS));
                    }
                    Node::Layer => recorder.record(layers.next().unwrap(), stream)?,
                }
            }
            Ok((effects, results))
        })?;
        // Only now is it known where they are.
        for (place, from, result, slot) in results {
            let result = CheckedBuffer::new(Memory::Device(result), Shape { cells: 1, cell_bytes: 4 * WORDS }, live)?;
            effects.insert(place, Effect::Copy { from, to: result.value(0) });
            *slots[slot] = Some(result);
        }
        Ok(Self { effects, graph })
    }

    pub fn replay(&self, stream: &Stream) -> Result<()> {
        stream.replay(&self.graph)?;
        for effect in &self.effects {
            match effect {
                Effect::Set(cell, value) => cell.set(Some(*value)),
                Effect::Copy { from, to } => to.set(from.get()),
            }
        }
        Ok(())
    }
}

fn write(stream: &Stream, slots: &mut Slots<'_>, cell: Cell, writer: Writer) -> Result<Option<Effect>> {
    let (Some(buffer), value) = (&mut slots[cell.slot], fresh_value()) else { return Ok(None) };
    let is_written = buffer.queue_write(stream, cell.index, value, writer)?;
    Ok(is_written.then(|| Effect::Set(buffer.value(cell.index), value)))
}

fn copy(stream: &Stream, slots: &mut Slots<'_>, from: Cell, to: Cell, relays: usize) -> Result<Option<Effect>> {
    let Ok([Some(source), Some(target)]) = slots.get_disjoint_mut([from.slot, to.slot]) else { return Ok(None) };
    let Some(mut view) = target.view_mut(to.index)? else { return Ok(None) };
    let (first, mut relay) = (source.view(from.index)?, None);
    for _ in 0..relays {
        relay = Some(relay.map_or_else(|| stream.alloc_copy(&first), |relay| stream.alloc_copy(&relay))?);
    }
    match relay {
        Some(relay) => stream.copy(&relay, &mut view),
        None => stream.copy(&first, &mut view),
    }?;
    Ok(Some(Effect::Copy { from: source.value(from.index), to: target.value(to.index) }))
}
