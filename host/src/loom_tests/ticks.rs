//! The three rules by which threads share a stream, and the reuse of timelines and blocks.

use std::sync::Arc;

use super::{drop_on_a_thread, finish, interleave, interleave_on_two, spawn, word};
use crate::size::MIB;

#[test]
fn an_event_covers_no_tick_whose_work_was_queued_behind_it() {
    interleave(|device| {
        let (shared, other) = (device.stream()?, device.stream()?);
        let mut x = word(&shared, 1)?;
        let recorder = shared.clone();
        let thread = spawn(move || recorder.record_event());
        shared.fill(&mut x, 2)?;
        let _event = finish(thread);
        assert_eq!(other.download(&x)?, [2]);
        Ok(())
    });
}

#[test]
fn a_thread_skips_a_wait_only_once_another_has_queued_it() {
    interleave(|device| {
        let (writer, shared) = (device.stream()?, device.stream()?);
        let (x, mut y, mut z) = (Arc::new(word(&writer, 7)?), shared.alloc(1)?, shared.alloc(1)?);
        let (reader, source) = (shared.clone(), x.clone());
        let thread = spawn(move || reader.copy(&*source, &mut y).map(|()| y));
        shared.copy(&*x, &mut z)?;
        assert_eq!([shared.download(&finish(thread))?, shared.download(&z)?], [[7], [7]]);
        Ok(())
    });
}

#[test]
fn a_write_follows_the_reads_that_two_threads_noted_together() {
    interleave(|device| {
        let (a, b, writer) = (device.stream()?, device.stream()?, device.stream()?);
        let (x, mut y, mut z) = (Arc::new(word(&a, 7)?), a.alloc(1)?, b.alloc(1)?);
        let (reader, source) = (a.clone(), x.clone());
        let thread = spawn(move || reader.copy(&*source, &mut y).map(|()| y));
        b.copy(&*x, &mut z)?;
        let y = finish(thread);
        writer.fill(&mut Arc::into_inner(x).unwrap(), 8)?;
        assert_eq!([a.download(&y)?, b.download(&z)?], [[7], [7]]);
        Ok(())
    });
}

#[test]
fn a_timeline_passes_to_a_new_stream_while_the_old_ones_buffer_is_in_use() {
    interleave(|device| {
        let (old, reader) = (device.stream()?, device.stream()?);
        let (x, mut y, mut z) = (word(&old, 7)?, reader.alloc(1)?, reader.alloc(1)?);
        x.record_stream(&old)?;
        let device = device.clone();
        let thread = spawn(move || {
            old.synchronize()?;
            drop(old);
            let new = device.stream()?;
            new.fill(&mut z, 8).map(|()| (new, z))
        });
        reader.copy(&x, &mut y)?;
        drop(x);
        let (_new, z) = finish(thread);
        assert_eq!([reader.download(&y)?, reader.download(&z)?], [[7], [8]]);
        Ok(())
    });
}

#[test]
fn a_fault_that_is_confirmed_late_says_nothing_of_the_next_stream_on_the_timeline() {
    interleave_on_two(|simulation| {
        let [doomed, healthy] = simulation.devices() else { unreachable!() };
        let old = doomed.stream()?;
        let _x = word(&old, 7)?;
        let (end, event) = (old.queue().tail(), old.record_event()?);
        // The work finishes, and the device faults, while this thread asks about it.
        let asker = spawn(move || Ok(end.poll_over()));
        event.synchronize()?;
        simulation.raise_fault(doomed)?;
        drop(old);

        let new = healthy.stream()?;
        let (_y, unfinished) = (word(&new, 8)?, new.queue().tail());
        assert!(finish(asker) && unfinished.timeline() == end.timeline());
        assert!(!unfinished.is_over(), "the new stream's work counts as lost");
        Ok(())
    });
}

#[test]
fn a_buffer_dropped_on_one_thread_serves_another_only_after_its_work() {
    interleave(|device| {
        device.set_memory_limit(Some(6 * MIB))?;
        let (home, reader) = (device.stream()?, device.stream()?);
        let (mut x, mut y) = (home.alloc::<u8>(2 * MIB)?, reader.alloc(1)?);
        home.fill(&mut x.view_mut(..1)?, 7)?;
        reader.copy(&x.view(..1)?, &mut y)?;
        let thread = drop_on_a_thread(x);
        home.fill(&mut home.alloc::<u8>(2 * MIB)?.view_mut(..1)?, 8)?;
        finish(thread);
        assert_eq!(reader.download(&y)?, [7]);
        Ok(())
    });
}

#[test]
fn a_read_follows_the_writes_that_two_threads_made_through_disjoint_views() {
    interleave(|device| {
        let (a, b) = (device.stream()?, device.stream()?);
        let x = Box::into_raw(Box::new(a.alloc::<u32>(2)?));
        // SAFETY: loom has no scoped threads. The views are gone before the buffer is taken back.
        let (mut front, mut back) = unsafe { &mut *x }.view_mut(..)?.split_at(1)?;
        let thread = spawn(move || b.fill(&mut back, 2));
        a.fill(&mut front, 1)?;
        finish(thread);
        // SAFETY: as above.
        assert_eq!(a.download(&*unsafe { Box::from_raw(x) })?, [1, 2]);
        Ok(())
    });
}
