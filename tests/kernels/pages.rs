//! Pages that are only read, sets of pages, and copies of scattered pages.

use test_kernels::features::KERNELS;
use test_kernels::features::parameters::{bump_each, first_of_each};
use tidegate::{
    Buffer, DriverCall, Error, InPtr, KernelBug, LaunchConfig, Out, PageSet, PagesPtr, ReadPages, Result,
    SimulationOptions, Stream,
};

use crate::helpers::{assert_refused, on_module, on_stream};
use crate::support::{KIB, LONG, MOMENT, on_device, on_simulation};

const PAGE: usize = 64;

/// An empty set, and the pages of its cache. Each element holds its own index.
fn cache(stream: &Stream, pages: usize) -> Result<(PageSet<u32>, Vec<Buffer<u32>>)> {
    let mut cache = stream.alloc(pages * PAGE)?;
    stream.write_sequence(&mut cache, 0, 1)?;
    Ok((PageSet::new(stream, &cache, PAGE)?, cache.into_chunks(PAGE)?))
}

fn firsts(stream: &Stream, set: &PageSet<u32>, numbers: &[u32]) -> Result<Vec<u32>> {
    let kernel = stream.device().load_kernels(KERNELS)?.get(first_of_each)?;
    let mut firsts = stream.alloc(numbers.len())?;
    stream.launch(&kernel, LaunchConfig::for_elements(numbers.len()), (set, &stream.upload(numbers)?, &mut firsts))?;
    stream.download(&firsts)
}

#[test]
fn pages_that_are_only_read_need_no_mut_and_hold_up_no_other_reader() {
    on_module(KERNELS, |module, quick| {
        let (slow, kernel) = (quick.device().stream()?, module.get(first_of_each)?);
        let ((_, pages), numbers, mut firsts) = (cache(&quick, 4)?, quick.upload(&[3, 1])?, quick.alloc(2)?);
        let stall = slow.stall(LONG)?;
        let cache = ReadPages::new(pages[0].address(), &pages[1..]);
        slow.launch(&kernel, LaunchConfig::new(1, 2), (cache, &numbers, &mut firsts))?;
        assert_eq!(quick.download(&pages[3])?[0], 3 * 64);
        stall.release();
        assert_eq!(quick.download(&firsts)?, [3 * 64, 64]);
        Ok(())
    });
}

#[test]
fn a_set_of_a_hundred_thousand_pages_is_launched_with_in_one_call_and_changed_in_another() {
    on_module(KERNELS, |module, stream| {
        let (device, bump) = (stream.device(), module.get(bump_each)?);
        let ((mut set, mut pages), numbers) = (cache(&stream, 100_001)?, stream.upload(&[0, 100_000])?);
        let spare = pages.split_off(100_000);
        stream.update_pages(&mut set, pages, &[])?;

        let before = device.driver_calls();
        let left = stream.update_pages(&mut set, spare, &[7, 99_999])?;
        stream.launch(&bump, LaunchConfig::new(1, 2), (&mut set, &numbers))?;
        let calls = device.driver_calls().since(&before);
        assert_eq!((calls.of(DriverCall::Launch), calls.of(DriverCall::Copy)), (1, 1));
        assert_eq!((set.len(), set.contains(7), set.number_of(&left[1])?), (99_999, false, 99_999));
        assert_eq!(firsts(&stream, &set, &[0, 6, 100_000])?, [1, 6 * 64, 6_400_001]);
        Ok(())
    });
}

#[test]
fn a_page_brings_its_work_into_a_set_and_takes_the_sets_work_out() {
    on_module(KERNELS, |module, before| {
        let (during, after, bump) = (before.device().stream()?, before.device().stream()?, module.get(bump_each)?);
        let ((mut set, mut pages), numbers) = (cache(&before, 1)?, during.upload(&[0])?);
        before.sleep(MOMENT).and_then(|()| before.fill(&mut pages[0], 40))?;
        after.update_pages(&mut set, pages, &[])?;
        during.sleep(2 * MOMENT)?;
        during.launch(&bump, LaunchConfig::new(1, 1), (&mut set, &numbers))?;
        let left = before.update_pages(&mut set, Vec::new(), &[0])?;
        assert_eq!(after.download(&left[0])?[..2], [41, 40]);
        Ok(())
    });
}

#[test]
fn a_graph_sees_the_pages_that_the_set_has_at_each_replay_and_keeps_them_when_it_is_dropped() {
    on_module(KERNELS, |module, stream| {
        let (other, bump, read) = (stream.device().stream()?, module.get(bump_each)?, module.get(first_of_each)?);
        let ((mut set, pages), mut number, one) = (cache(&stream, 5)?, stream.alloc(1)?, LaunchConfig::new(1, 1));
        let (graph, first) = stream.capture(|stream| {
            let mut first = stream.alloc(1)?;
            stream.launch(&bump, one, bump_each::Args { numbers: &number, cache: &mut set })?;
            stream
                .launch(&read, one, first_of_each::Args { cache: &set, numbers: &number, firsts: &mut first })
                .map(|()| first)
        })?;
        for (step, page) in pages.into_iter().enumerate() {
            for left in other.update_pages(&mut set, vec![page], &Vec::from_iter(step.checked_sub(1)))? {
                assert_eq!(other.download(&left)?[0] as usize, (step - 1) * PAGE + 1);
            }
            other.fill(&mut number, step as u32)?;
            stream.sleep(MOMENT / 10).and_then(|()| stream.replay(&graph))?;
        }
        drop(set);
        other.fill(&mut other.alloc(5 * PAGE)?, 0u32)?;
        stream.replay(&graph)?;
        assert_eq!(other.download(&first)?, [4 * 64 + 2]);
        drop((graph, first, number));
        assert_eq!(stream.device().memory_stats().live_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_graph_that_copies_a_page_by_number_is_refused_a_replay_while_that_page_is_out_of_the_set() {
    on_stream(|stream| {
        let ((mut set, pages), mut two) = (cache(&stream, 4)?, stream.alloc(2 * PAGE)?);
        stream.update_pages(&mut set, pages, &[])?;
        let (gather, ()) = stream.capture(|stream| stream.gather_from_set(&set, &[3, 1], &mut two))?;
        let (scatter, ()) = stream.capture(|stream| stream.scatter_to_set(&two, &mut set, &[1, 2]))?;

        let _unnamed = stream.update_pages(&mut set, Vec::new(), &[0])?;
        stream.replay(&gather)?;
        let mut left = stream.update_pages(&mut set, Vec::new(), &[1])?;
        stream.fill(&mut left[0], 9)?;
        for graph in [&gather, &scatter, &gather] {
            assert_refused(stream.replay(graph), "page 1, which has left its set");
        }
        assert_eq!((stream.download(&two)?[PAGE], stream.download(&left[0])?), (64, vec![9; PAGE]));

        stream.update_pages(&mut set, left, &[])?;
        stream.replay(&gather).and_then(|()| stream.replay(&scatter))?;
        assert_eq!(firsts(&stream, &set, &[1, 2, 3])?, [192, 9, 192]);
        Ok(())
    });
}

#[test]
fn a_kernel_cannot_reach_a_page_that_has_left() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let stream = simulation.devices()[0].stream()?;
        let (mut set, pages) = cache(&stream, 3)?;
        stream.update_pages(&mut set, pages, &[])?;
        let _left = stream.update_pages(&mut set, Vec::new(), &[1])?;
        assert_eq!(firsts(&stream, &set, &[0, 2])?, [0, 128]);
        let error = firsts(&stream, &set, &[1]).unwrap_err();
        assert_eq!(error.kernel_report().map(|report| report.bug), Some(KernelBug::UnlistedPage), "{error}");
        Ok(())
    });
}

#[test]
fn a_change_that_is_refused_gives_the_pages_back_and_leaves_the_set_as_it_was() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let stream = simulation.devices()[0].stream()?;
        let ((mut set, mut pages), (_, strangers)) = (cache(&stream, 4)?, cache(&stream, 1)?);
        let (mut captured, mut short, good) = (pages.split_off(3), pages.split_off(2), pages.split_off(1));
        let _graph = stream.capture(|stream| stream.fill(&mut captured[0], 0))?;
        let _rest = short[0].split_off(1)?;
        stream.update_pages(&mut set, pages, &[])?;
        simulation.fail_call(stream.device(), DriverCall::Copy, 1)?;
        for (joining, leaving, cause) in [
            (strangers, &[0][..], "not part of the cache"),
            (short, &[0], "not one of the pages"),
            (captured, &[0], "a graph uses it"),
            (Vec::new(), &[1], "page 1 is not in the set"),
            (Vec::new(), &[0, 0], "page 0 is named twice"),
            (good, &[0], "made this call fail"),
        ] {
            let (count, refused) = (joining.len(), stream.update_pages(&mut set, joining, leaving).unwrap_err());
            assert!(refused.to_string().contains(cause), "{refused}");
            assert_eq!((refused.into_inner().len(), set.len(), set.contains(1)), (count, 1, false));
        }
        assert_eq!(firsts(&stream, &set, &[0])?, [0]);
        Ok(())
    });
}

#[test]
fn a_set_is_passed_by_address_to_a_kernel_from_another_compiler() {
    on_simulation(SimulationOptions::new().strict(true), |simulation| {
        let stream = simulation.devices()[0].stream()?;
        let module =
            stream.device().load_module(".version 8.0 .entry peek(.param .u64 a, .param .u64 b, .param .u64 c)")?;
        // SAFETY: it reads one element of page 1, which is in the set.
        let peek = unsafe {
            let kernel = module.kernel::<(InPtr<u32>, Out<u32>)>("peek")?;
            kernel.with_simulated_body(|_, (cache, out)| out[0] = *cache.add(PAGE))
        };
        let ((mut set, mut pages), mut out) = (cache(&stream, 2)?, stream.alloc(1)?);
        stream.update_pages(&mut set, pages.split_off(1), &[])?;
        stream.launch(&peek, LaunchConfig::new(1, 1), (PagesPtr(&set), &mut out))?;
        assert_eq!(stream.download(&out)?, [64]);
        Ok(())
    });
}

#[test]
fn scattered_pages_of_any_size_go_to_the_host_and_back_in_one_launch_each() {
    on_device(|device| {
        let stream = device.stream()?;
        for (page_len, count) in [(1, 300), (37, 50), (16 * KIB + 16, 9), (40 * KIB + 1, 5), (64 * KIB, 1000)] {
            let bytes: Vec<u8> = (0..251).collect::<Vec<_>>().repeat((page_len * count).div_ceil(251));
            let mut pages: Vec<_> =
                stream.upload(&bytes[..page_len * count])?.into_chunks(page_len)?.into_iter().enumerate().collect();
            fastrand::Rng::with_seed(1).shuffle(&mut pages);
            let (order, mut pages): (Vec<_>, Vec<_>) = pages.into_iter().skip(1).unzip();
            let (mut pinned, before) = (device.alloc_pinned(page_len * pages.len())?, device.driver_calls());
            stream.gather(&pages, &mut pinned)?;
            let page = |number: usize| &bytes[number * page_len..][..page_len];
            assert!(pinned.read()?.chunks(page_len).eq(order.iter().map(|&number| page(number))), "{page_len}");

            pages.reverse();
            stream.scatter(&pinned, &mut pages)?;
            assert_eq!(device.driver_calls().since(&before).of(DriverCall::Launch), 2);
            for (ours, number) in pages.iter().zip(order) {
                assert!(stream.download(ours)? == page(number), "{page_len}");
            }
        }
        Ok(())
    });
}

#[test]
fn a_sets_pages_are_copied_by_number() {
    on_stream(|stream| {
        let ((mut set, mut pages), mut two) = (cache(&stream, 4)?, stream.alloc(2 * PAGE)?);
        stream.update_pages(&mut set, pages.split_off(1), &[])?;
        stream.gather_from_set(&set, &[3, 1], &mut two)?;
        stream.scatter_to_set(&two, &mut set, &[1, 2])?;
        assert_eq!(firsts(&stream, &set, &[1, 2, 3])?, [192, 64, 192]);

        let empty: [Buffer<u32>; 0] = [];
        stream.gather(&empty, &mut stream.alloc(0)?)?;
        assert!(matches!(stream.gather(&pages, &mut two), Err(Error::LengthMismatch { expected: 64, found: 128, .. })));
        assert!(matches!(stream.gather_from_set(&set, &[0, 1], &mut two), Err(Error::InvalidArgument { .. })));
        assert!(matches!(stream.scatter_to_set(&two, &mut set, &[1, 1]), Err(Error::InvalidArgument { .. })));
        let strangers = [&pages[0], &stream.alloc(PAGE)?];
        assert!(matches!(stream.gather(&strangers, &mut two), Err(Error::InvalidArgument { .. })));
        Ok(())
    });
}
