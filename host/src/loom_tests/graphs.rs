//! The rule for graphs: each is one more owner of its buffers, and no replay is queued beside a conflicting use.

use std::sync::Arc;

use super::{drop_on_a_thread, finish, interleave, interleave_within, spawn, word};

#[test]
fn a_replay_and_a_write_on_another_thread_are_ordered_one_way_or_the_other() {
    interleave(|device| {
        let (replayer, writer) = (device.stream()?, device.stream()?);
        let (mut x, mut y) = (word(&writer, 1)?, writer.alloc(1)?);
        let (graph, ()) = replayer.capture(|stream| stream.copy(&x, &mut y))?;
        let thread = spawn(move || replayer.replay(&graph));
        writer.fill(&mut x, 2)?;
        finish(thread);
        assert!(matches!(writer.download(&y)?[..], [1 | 2]));
        Ok(())
    });
}

#[test]
fn replays_of_one_graph_and_of_two_in_conflict_never_overlap() {
    for is_another in [false, true] {
        super::explore(2, 1, move |simulation| {
            let device = &simulation.devices()[0];
            let (first, second) = (device.stream()?, device.stream()?);
            let mut x = first.alloc(1)?;
            let mut capture = || first.capture(|stream| stream.fill(&mut x, 1u32)).map(|(graph, ())| Arc::new(graph));
            let ours = capture()?;
            let theirs = if is_another { capture()? } else { ours.clone() };
            let thread = spawn(move || second.replay(&theirs));
            first.replay(&ours)?;
            finish(thread);
            assert_eq!(first.download(&x)?, [1]);
            Ok(())
        });
    }
}

#[test]
fn a_graph_captured_while_one_in_conflict_is_replayed_follows_that_replay() {
    interleave_within(2, |device| {
        let (first, second) = (device.stream()?, device.stream()?);
        let mut x = first.alloc(1)?;
        let (old, ()) = first.capture(|stream| stream.fill(&mut x, 1u32))?;
        let thread = spawn(move || second.replay(&old));
        first.replay(&first.capture(|stream| stream.fill(&mut x, 2))?.0)?;
        finish(thread);
        assert!(matches!(first.download(&x)?[..], [1 | 2]));
        Ok(())
    });
}

#[test]
fn the_host_writes_pinned_memory_only_between_replays() {
    interleave(|device| {
        let stream = device.stream()?;
        let (mut input, mut y) = (device.alloc_pinned::<u32>(1)?, stream.alloc(1)?);
        input.write()?[0] = 1;
        let (graph, ()) = stream.capture(|stream| stream.copy(&input, &mut y))?;
        let thread = spawn(move || input.write_at(0, &[2]));
        stream.replay(&graph)?;
        finish(thread);
        assert!(matches!(stream.download(&y)?[..], [1 | 2]));
        Ok(())
    });
}

#[test]
fn a_buffer_and_its_graph_dropped_together_free_the_memory_once_and_after_the_replay() {
    interleave(|device| {
        let (replayer, home) = (device.stream()?, device.stream()?);
        let (x, mut y) = (word(&home, 7)?, home.alloc(1)?);
        let (graph, ()) = replayer.capture(|stream| stream.copy(&x, &mut y))?;
        let thread = drop_on_a_thread(x);
        replayer.replay(&graph)?;
        drop(graph);
        finish(thread);
        let _reused = word(&home, 8)?;
        assert_eq!((home.download(&y)?, device.memory_stats().live_bytes), (vec![7], 8));
        Ok(())
    });
}
