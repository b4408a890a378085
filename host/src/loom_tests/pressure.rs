//! The limit, and waiting for work beside.

use super::{drop_on_a_thread, finish, interleave, interleave_within, spawn};
use crate::size::MIB;
use crate::{AllocOptions, Buffer, Error, Result, Role, Source, Stream, WorkBeside};

const PAGE: usize = 2 * MIB;

fn page(stream: &Stream) -> Result<Buffer<u8>> {
    stream.alloc(PAGE)
}

#[test]
fn two_sources_that_race_for_the_last_page_do_not_both_get_it() {
    interleave(|device| {
        device.set_memory_limit(Some(2 * PAGE))?;
        let stream = device.stream()?;
        let (_first, theirs) = (page(&stream)?, stream.clone());
        let thread = spawn(move || Ok(theirs.alloc_with::<u8>(PAGE, AllocOptions::new().source(Source::Plain))));
        let outcomes = [page(&stream), finish(thread)];
        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 1);
        assert_eq!(device.memory_stats().peak_held_bytes, 2 * PAGE);
        Ok(())
    });
}

#[test]
fn a_request_that_fits_is_not_refused_while_another_thread_takes_and_frees_the_room() {
    interleave_within(2, |device| {
        device.set_memory_limit(Some(3 * PAGE))?;
        let stream = device.stream()?;
        let (pages, theirs) = ([page(&stream)?, page(&stream)?, page(&stream)?], stream.clone());
        drop(pages);
        let thread = spawn(move || (0..2).try_for_each(|_| page(&theirs).map(drop)));
        let _plain = stream.alloc_with::<u8>(2 * PAGE, AllocOptions::new().source(Source::Plain))?;
        finish(thread);
        Ok(())
    });
}

#[test]
fn a_waiter_gets_the_memory_of_work_that_frees_it_and_ends() {
    interleave(|device| {
        device.set_memory_limit(Some(PAGE))?;
        let (stream, beside) = (device.stream()?, WorkBeside::new());
        let (all, main, side) = (page(&stream)?, beside.declare(Role::Main), beside.declare(Role::Side));
        let thread = drop_on_a_thread((all, side));
        assert!(main.run(|| page(&stream)).is_ok());
        finish(thread);
        Ok(())
    });
}

#[test]
fn when_each_waits_for_the_other_the_side_work_fails_and_the_main_pass_finishes() {
    // Both threads poll, so each preemption multiplies the interleavings by hundreds.
    interleave_within(2, |device| {
        device.set_memory_limit(Some(2 * PAGE))?;
        let (stream, beside) = (device.stream()?, WorkBeside::new());
        let (main, side) = (beside.declare(Role::Main), beside.declare(Role::Side));
        let (_ours, theirs, their_stream) = (page(&stream)?, page(&stream)?, stream.clone());
        let thread = spawn(move || {
            let outcome = side.run(|| page(&their_stream));
            drop((theirs, side));
            Ok(outcome)
        });
        let second = main.run(|| page(&stream));
        assert!(second.is_ok());
        assert!(matches!(finish(thread), Err(Error::OutOfMemory { .. })));
        Ok(())
    });
}

#[test]
fn a_request_that_waits_behind_another_is_woken_when_that_one_leaves() {
    interleave_within(2, |device| {
        device.set_memory_limit(Some(PAGE))?;
        let stream = device.stream()?;
        let (_all, theirs) = (page(&stream)?, stream.clone());
        let thread = spawn(move || Ok(page(&theirs)));
        assert!(page(&stream).is_err() && finish(thread).is_err());
        Ok(())
    });
}

#[test]
fn a_wait_for_side_work_ends_with_its_last_guard() {
    interleave(|_| {
        let beside = WorkBeside::new();
        let threads = [(); 2].map(|()| beside.declare(Role::Side)).map(drop_on_a_thread);
        beside.wait_for_side_work(std::time::Duration::MAX)?;
        threads.into_iter().for_each(finish);
        Ok(())
    });
}
