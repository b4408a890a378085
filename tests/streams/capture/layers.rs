//! Layers that are recorded inside a graph.

use std::thread;

use tidegate::{ContextProgress, Error, SimulationOptions};

use super::{LEN, filled};
use crate::helpers::{on_simulated_streams, on_streams};
use crate::support::{LONG, MOMENT};

#[test]
fn another_thread_exports_one_layer_tracked_while_the_next_runs() {
    on_streams(|device, [compute, export]| {
        let (mut recorder, progress) = ContextProgress::pair(&device, 5);
        let (mut cache, mut stall) = (compute.alloc::<u32>(5 * LEN)?.into_chunks(LEN)?, None);
        let (graph, ()) = compute.capture(|stream| {
            cache.iter_mut().enumerate().try_for_each(|(layer, part)| {
                if layer == 4 {
                    stall = Some(stream.stall(LONG)?);
                }
                stream.fill(part, layer as u32)?;
                recorder.record(layer, stream)
            })
        })?;
        assert!(!progress.query(0)?);

        thread::scope(|scope| {
            let exporter = scope.spawn(|| progress.wait(3).and_then(|()| export.download(&cache[3])));
            compute.replay_pass(&graph, &mut recorder)?;
            exporter.join().unwrap().map(|layer| assert_eq!(layer, [3; LEN]))
        })?;
        assert!(!progress.query(4)? && !compute.query()?);
        assert!(matches!(export.download_timeout(&cache[4], MOMENT), Err(Error::Timeout { .. })));
        drop(stall);
        assert_eq!(export.download(&cache[4])?, [4; LEN]);
        Ok(())
    });
}

#[test]
fn each_replay_is_a_pass_of_its_own() {
    on_streams(|device, [stream]| {
        let [(mut first, early), (mut second, late)] = [(); 2].map(|()| ContextProgress::pair(&device, 1));
        let (graph, ()) = stream.capture(|stream| first.record(0, stream))?;
        for _ in 0..3 {
            stream.replay(&graph)?;
            device.synchronize().and_then(|()| device.trim())?;
        }
        stream.sleep(MOMENT)?;
        stream.replay_pass(&graph, &mut first)?;
        let stall = stream.stall(LONG)?;
        stream.replay_pass(&graph, &mut second)?;
        early.wait(0)?;
        assert!(!late.query(0)?);
        stall.release();
        late.wait(0)
    });
}

#[test]
fn a_pass_can_be_made_of_graphs_and_eager_layers_but_only_in_order() {
    on_streams(|device, [stream]| {
        let (mut recorder, progress) = ContextProgress::pair(&device, 4);
        let (middle, ()) = stream.capture(|stream| {
            recorder.record(1, stream)?;
            assert!(matches!(recorder.record(3, stream), Err(Error::LayerOutOfOrder { layer: 3, expected: 2, .. })));
            recorder.record(2, stream)
        })?;
        let too_soon = stream.replay_pass(&middle, &mut recorder);
        assert!(matches!(too_soon, Err(Error::LayerOutOfOrder { layer: 1, expected: 0, .. })));
        let too_long = stream.replay_pass(&middle, &mut ContextProgress::pair(&device, 2).0);
        assert!(matches!(too_long, Err(Error::NoSuchLayer { layer: 2, .. })));

        recorder.record(0, &stream)?;
        stream.replay_pass(&middle, &mut recorder)?;
        recorder.record(3, &stream)?;
        (0..4).try_for_each(|layer| progress.wait(layer))
    });
}

#[test]
fn a_write_follows_the_graphs_last_read_and_not_only_the_layer_that_wrote() {
    on_streams(|device, [compute, other]| {
        let (mut recorder, _) = ContextProgress::pair(&device, 1);
        let (graph, (mut x, y)) = compute.capture(|stream| {
            let x = filled(stream, 1)?;
            recorder.record(0, stream)?;
            stream.sleep(MOMENT)?;
            stream.alloc_copy(&x).map(|y| (x, y))
        })?;
        compute.replay(&graph)?;
        assert_eq!(other.download(&x)?, [1; LEN]);
        other.fill(&mut x, 2)?;
        assert_eq!(other.download(&y)?, [1; LEN]);
        Ok(())
    });
}

#[test]
fn a_fault_ends_the_waits_for_a_graphs_layer_on_a_peer_too() {
    on_simulated_streams(SimulationOptions::new().devices(2), |simulation, [stream, follower]| {
        let (mut recorder, progress) = ContextProgress::pair(stream.device(), 1);
        let (graph, ()) = stream.capture(|stream| stream.sleep(LONG).and_then(|()| recorder.record(0, stream)))?;
        stream.replay_pass(&graph, &mut recorder)?;
        progress.wait_on(0, &follower)?;
        simulation.raise_fault(stream.device())?;
        assert!(matches!(progress.wait(0), Err(Error::Fault { .. })));
        assert!(matches!(follower.synchronize(), Err(Error::Fault { .. })));
        Ok(())
    });
}

#[test]
fn a_part_of_a_temporary_is_not_ready_before_the_layer_in_which_the_whole_found_its_place() {
    on_streams(|device, [compute, other]| {
        let (mut recorder, _) = ContextProgress::pair(&device, 2);
        let mut result = filled(&compute, 0)?;
        let (graph, mut back) = compute.capture(|stream| {
            let mut front = stream.alloc::<u32>(LEN)?;
            let back = front.split_off(LEN / 2)?;
            recorder.record(0, stream)?;
            let earlier = filled(stream, 1)?;
            stream.sleep(MOMENT)?;
            stream.copy(&earlier, &mut result)?;
            drop(earlier);
            recorder.record(1, stream)?;
            stream.fill(&mut front, 2).map(|()| back)
        })?;
        compute.replay(&graph)?;
        other.fill(&mut back, 3)?;
        assert_eq!(other.download(&result)?, [1; LEN]);
        Ok(())
    });
}
