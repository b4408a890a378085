//! Capturing work as a graph, and replaying it.

mod edges;
mod footprint;
mod foreign;
mod layers;
mod libraries;
mod library;
mod locking;
mod refusals;
mod sharing;
mod survivors;
mod temporaries;
mod tracking;

use test_kernels::features;
use tidegate::{Buffer, CapturedGraph, Kernel, LaunchConfig, Out, Result, Stream};

use self::library::library_copy;

const LEN: usize = 1000;

/// Each edge, as its two nodes' places in the order of capture.
fn edges(graph: &CapturedGraph) -> Vec<(usize, usize)> {
    let text = graph.to_graphviz();
    let number = |name: &str| name.trim_matches([' ', 'n', ';']).parse().unwrap();
    text.lines().filter_map(|line| line.split_once("->")).map(|(from, to)| (number(from), number(to))).collect()
}

fn filled(stream: &Stream, value: u32) -> Result<Buffer<u32>> {
    let mut buffer = stream.alloc(LEN)?;
    stream.fill(&mut buffer, value).map(|()| buffer)
}

/// A graph that adds one to each element of `total`, by way of a temporary.
fn counter(stream: &Stream, total: &mut Buffer<u32>) -> Result<CapturedGraph> {
    let add_one = add_one(stream)?;
    let config = LaunchConfig::for_elements(total.len());
    let (graph, ()) = stream.capture(|stream| {
        let mut next = stream.alloc_copy(total)?;
        stream.launch(&add_one, config, (&mut next,))?;
        stream.copy(&next, total)
    })?;
    Ok(graph)
}

/// A buffer of zeros, and a graph that adds one to each.
fn total_and_counter(stream: &Stream) -> Result<(Buffer<u32>, CapturedGraph)> {
    let mut total = filled(stream, 0)?;
    counter(stream, &mut total).map(|graph| (total, graph))
}

fn add_one(stream: &Stream) -> Result<Kernel<(Out<u32>,)>> {
    stream.device().load_kernels(features::KERNELS)?.get(features::parameters::add_one)
}
