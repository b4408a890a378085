//! A forked child can neither use nor harm what it inherits, whichever locks other threads held at the fork.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use tidegate::{
    ContextProgress, CpuGpuEvent, Device, Error, HostAccessibleAllocator, Link, PageSet, Result, Role, Source, Stream,
    WorkBeside,
};

use crate::support::futures::{begun, block_on};
use crate::support::{LONG, MIB, alloc_from, on_device_in_child};

/// Takes each of the library's locks.
fn keep_busy(device: &Device) -> Result<()> {
    let stream = device.stream()?;
    let mut x = stream.upload(&[1u32; 100])?;
    let (graph, ()) = stream.capture(|stream| stream.fill(&mut x, 2))?;
    stream.replay(&graph)?;
    drop((alloc_from(&stream, Source::DriverPool, 100)?, device.alloc_pinned::<u8>(100)?, stream.record_event()?));
    block_on(device.thread_stream()?.download_async(&x)).map(drop)
}

/// A set whose page has been in a graph, and whose table has too.
fn set_with_a_past(stream: &Stream) -> Result<PageSet<u32>> {
    let (mut page, mut out) = (stream.alloc_zeroed(1)?, stream.alloc(1)?);
    let mut set = PageSet::new(stream, &page, 1)?;
    stream.capture(|stream| stream.fill(&mut page, 1))?;
    stream.update_pages(&mut set, vec![page], &[])?;
    stream.capture(|stream| stream.gather_from_set(&set, &[0], &mut out)).map(|_| set)
}

/// Makes one of each kind of handle, and forks. The child tries them all and drops them.
fn fork_with_handles(device: &Device) -> Result<()> {
    let (stream, other) = (device.stream()?, device.thread_stream()?);
    let (mut x, mut pinned) = (stream.alloc_zeroed::<u32>(4)?, device.alloc_pinned::<u32>(4)?);
    let others = [Source::Plain, Source::DriverPool, Source::Shareable].map(|source| alloc_from(&stream, source, 100));
    let (graph, copy) = stream.capture(|stream| stream.alloc_copy(&x))?;
    let (heap, large) = (HostAccessibleAllocator::new(device)?, stream.alloc_zeroed::<u8>(5 * MIB)?);
    let (mut table, event) = (heap.alloc::<u32>(4)?, stream.record_event()?);
    let ((mut recorder, mut waiter), (mut layers, progress)) =
        (CpuGpuEvent::pair(device), ContextProgress::pair(device, 1));
    let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
    let (lender, borrower) = (Link::new(device, near)?, Link::new(device, far)?);
    let mut lent = alloc_from(&stream, Source::Shareable, 100)?;
    let writer = stream.capture(|stream| stream.fill(&mut lent, 1))?;
    let loan = lender.lend(&stream, lent)?;
    let (set, work) = (set_with_a_past(&stream)?, WorkBeside::new().declare(Role::Main));
    let [to_lend, to_move] = [alloc_from(&stream, Source::Shareable, 1)?, alloc_from(&stream, Source::Shareable, 1)?];
    let (stall, download) = (stream.stall(LONG)?, begun(stream.download_async(&large), &Arc::default()));

    // SAFETY: the child calls only tidegate and the allocator, which glibc keeps usable, and never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it has no preconditions. It ends a child that hangs.
        unsafe { libc::alarm(LONG.as_secs() as u32) };
        let outcomes = [
            device.stream().map(drop),
            device.synchronize(),
            device.trim().map(drop),
            device.set_memory_limit(None),
            device.alloc_pinned::<u8>(1).map(drop),
            block_on(device.alloc_pinned_async::<u8>(1, Some(&work))).map(drop),
            device.pinned_pool().set_limit(None),
            stream.alloc::<u8>(1).map(drop),
            stream.fill(&mut x, 1),
            stream.copy(&x, &mut pinned),
            stream.gather(&[copy.view(..)?], &mut x),
            stream.gather_from_set(&set, &[0], &mut x.view_mut(..1)?),
            stream.verify_fill(&x, 0).map(drop),
            stream.stall(LONG).map(drop),
            stream.upload_into(&[0; 4], &mut x),
            stream.download(&x).map(drop),
            stream.wait_stream(&other),
            stream.synchronize(),
            stream.replay(&graph),
            stream.capture(|_| Ok(())).map(drop),
            stream.borrow_raw(|_| Ok(())),
            pinned.read().map(drop),
            table.write_at(0, &[1]),
            heap.alloc_raw(1).map(drop),
            recorder.record(&stream),
            waiter.wait(&stream),
            layers.record(0, &stream),
            progress.wait(0),
            loan.wait(),
            lender.lend(&stream, to_lend).map(drop).map_err(Error::from),
            lender.hand_over(&stream, to_move).map_err(Error::from),
            borrower.receive::<ContextProgress>().map(drop),
            block_on(download).map(drop),
        ];
        let pool = device.pinned_pool();
        pool.set_total_cap(0);
        let is_empty = pool.release() == 0 && (pool.stats(), device.memory_stats()) == Default::default();
        drop((x, pinned, others, graph, copy, heap, large, table, event, recorder, waiter, layers, progress));
        drop((lender, borrower, loan, writer, set, stall, stream, other));
        let are_refused = outcomes.iter().map(|outcome| matches!(outcome, Err(Error::Forked)));
        let first_wrong = are_refused.chain([is_empty]).position(|is_right| !is_right);
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(first_wrong.map_or(0, |index| index as i32 + 1)) };
    }
    let mut status = 0;
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert!(status == 0, "the child got signal {}, or went wrong at call {}", status & 127, status >> 8);

    stall.release();
    assert!(block_on(download)? == vec![0; 5 * MIB]);
    assert_eq!(borrower.receive::<tidegate::SharedSlice<u8>>()?.len(), 100);
    stream.replay(&graph)?;
    assert_eq!(stream.download(&copy)?, [0; 4]);
    Ok(())
}

#[test]
fn a_child_of_a_deliberate_fork_is_refused_every_call_and_can_drop_every_handle() {
    on_device_in_child(|device| {
        let is_done = AtomicBool::new(false);
        thread::scope(|threads| {
            for _ in 0..2 {
                threads.spawn(|| (0..).take_while(|_| !is_done.load(SeqCst)).for_each(|_| keep_busy(&device).unwrap()));
            }
            let outcome = threads.spawn(|| (0..20).try_for_each(|_| fork_with_handles(&device))).join();
            is_done.store(true, SeqCst);
            outcome.unwrap()
        })
    });
}
