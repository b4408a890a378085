//! A graph's edges are its true dependencies.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tidegate::{DriverCall, Simulation, SimulationOptions};

use super::{LEN, edges, filled, total_and_counter};
use crate::helpers::on_streams;

#[test]
fn nothing_runs_until_a_replay_and_each_replay_is_one_driver_call() {
    on_streams(|device, [stream]| {
        let (total, graph) = total_and_counter(&stream)?;
        assert_eq!(stream.download(&total)?, [0; LEN]);

        let before = device.driver_calls();
        (0..100).try_for_each(|_| stream.replay(&graph))?;
        let calls = device.driver_calls().since(&before);
        let kinds = [DriverCall::LaunchGraph, DriverCall::Launch, DriverCall::WaitEvent];
        assert_eq!(kinds.map(|kind| calls.of(kind)), [100, 0, 0]);
        assert_eq!(stream.download(&total)?, [100; LEN]);
        Ok(())
    });
}

#[test]
fn reads_go_side_by_side_and_a_write_follows_them_all() {
    on_streams(|_, [stream]| {
        let [mut x, mut y, mut z] = [filled(&stream, 0)?, filled(&stream, 0)?, filled(&stream, 0)?];
        let (graph, ()) = stream.capture(|stream| {
            stream.fill(&mut x, 1)?;
            stream.copy(&x, &mut y)?;
            stream.copy(&x, &mut z)?;
            stream.fill(&mut x, 2)
        })?;
        assert_eq!(edges(&graph), [(0, 1), (0, 2), (1, 3), (2, 3)]);
        stream.replay(&graph)?;
        assert_eq!([stream.download(&x)?, stream.download(&y)?, stream.download(&z)?], [[2; LEN], [1; LEN], [1; LEN]]);
        Ok(())
    });
}

#[test]
fn views_that_do_not_overlap_are_independent() {
    on_streams(|_, [stream]| {
        let mut x = filled(&stream, 0)?;
        let (graph, ()) = stream.capture(|stream| {
            [0..10, 10..20, 5..15].into_iter().try_for_each(|range| stream.fill(&mut x.view_mut(range)?, 1))
        })?;
        assert_eq!(edges(&graph), [(0, 2), (1, 2)]);
        Ok(())
    });
}

#[test]
fn what_cannot_be_seen_into_keeps_stream_order() {
    on_streams(|device, [stream]| {
        let (mut parts, hidden) = (stream.alloc::<u32>(4)?.into_chunks(1)?, filled(&stream, 0)?);
        let (mut recorder, _) = tidegate::ContextProgress::pair(&device, 1);
        let opaque: [&mut dyn FnMut() -> tidegate::Result<()>; 4] = [
            &mut || stream.sleep(Duration::from_micros(1)),
            &mut || stream.borrow_raw(|_| Ok(())),
            // SAFETY: nothing else uses the buffer.
            &mut || stream.fill(&mut unsafe { hidden.untracked() }, 1),
            &mut || recorder.record(0, &stream),
        ];
        for work in opaque {
            let (graph, ()) = stream.capture(|stream| {
                parts[..2].iter_mut().try_for_each(|part| stream.fill(part, 1))?;
                work()?;
                parts[2..].iter_mut().try_for_each(|part| stream.fill(part, 1))
            })?;
            assert_eq!(edges(&graph), [(0, 2), (1, 2), (2, 3), (2, 4)]);
            stream.replay(&graph)?;
            stream.synchronize()?;
        }
        Ok(())
    });
}

#[test]
fn code_for_several_streams_is_captured_unchanged() {
    on_streams(|device, [first, second]| {
        let (graph, y) = first.capture(|_| {
            let x = filled(&second, 7)?;
            first.wait_stream(&second)?;
            device.current_stream().alloc_copy(&x)
        })?;
        assert_eq!(edges(&graph), [(0, 1)]);
        second.replay(&graph)?;
        assert_eq!(first.download(&y)?, [7; LEN]);
        Ok(())
    });
}

#[test]
fn the_graphviz_text_has_each_nodes_name_and_line() {
    on_streams(|_, [stream]| {
        let ((graph, _), line) = (stream.capture(|stream| stream.alloc_zeroed::<u8>(1))?, line!());
        let expected = format!("digraph {{\n  node [shape=box];\n  n0 [label=\"fill\\n{}:{line}\"];\n}}\n", file!());
        assert_eq!(graph.to_graphviz(), expected);
        Ok(())
    });
}

#[test]
fn twenty_thousand_nodes_in_eight_chains_keep_to_their_chains() {
    on_streams(|device, [stream]| {
        let nodes = 20_000;
        let mut ends: Vec<_> = (0..8).map(|chain| stream.upload(&[chain])).collect::<Result<_, _>>()?;
        let (graph, ()) = stream.capture(|stream| {
            (0..nodes).try_for_each(|node| stream.alloc_copy(&ends[node % 8]).map(|next| ends[node % 8] = next))
        })?;
        assert!(edges(&graph).into_iter().eq((8..nodes).map(|node| (node - 8, node))));
        assert!(device.memory_stats().live_bytes < 32 * 256);
        stream.replay(&graph)?;
        assert!(ends.iter().zip(0..).all(|(end, chain)| stream.download(end).unwrap() == [chain]));
        Ok(())
    });
}

#[test]
fn schedules_run_independent_nodes_in_either_order() {
    let orders = Mutex::new(HashSet::new());
    let outcome = Simulation::explore(SimulationOptions::new(), 0..30, |simulation| {
        let (stream, ran) = (simulation.devices()[0].stream()?, Arc::new(Mutex::new(Vec::new())));
        let (module, log) = (stream.device().load_module(".version 8.0 .entry note(")?, ran.clone());
        // SAFETY: it touches no memory.
        let note =
            unsafe { module.kernel::<(u8,)>("note") }?.with_simulated_body(move |_, (n,)| log.lock().unwrap().push(n));
        let one = tidegate::LaunchConfig::new(1, 1);
        let (graph, ()) = stream.capture(|stream| (0..2).try_for_each(|n| stream.launch(&note, one, (n,))))?;
        stream.replay(&graph)?;
        stream.synchronize()?;
        orders.lock().unwrap().insert(ran.lock().unwrap().clone());
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(*orders.lock().unwrap(), [vec![0, 1], vec![1, 0]].into());
}
