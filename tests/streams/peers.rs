//! Memory between two devices, which may or may not reach each other.

use test_kernels::features::{self, parameters};
use tidegate::{AllocOptions, Error, LaunchConfig, PageSet, SimulationOptions, Source};

use crate::helpers::on_simulated_streams;
use crate::support::futures::block_on;
use crate::support::{MIB, MOMENT};

fn two(peer_access: bool) -> SimulationOptions {
    SimulationOptions::new().devices(2).peer_access(peer_access)
}

#[test]
fn a_kernel_reads_a_peers_buffer_of_any_source_tracked_and_may_not_write_it() {
    on_simulated_streams(two(true), |_, [ours, theirs]| {
        let saxpy = ours.device().load_kernels(features::KERNELS)?.get(parameters::saxpy)?;
        let one = LaunchConfig::new(1, 1);
        // The second cached buffer is in a page that was unmapped after it had been opened.
        for source in [Source::Caching, Source::Caching, Source::Plain, Source::DriverPool, Source::Shareable] {
            let (mut x, mut y) = (theirs.alloc_with(1, AllocOptions::new().source(source))?, ours.upload(&[1.0])?);
            theirs.sleep(MOMENT / 10).and_then(|()| theirs.fill(&mut x, 2.0))?;
            ours.sleep(MOMENT / 5).and_then(|()| ours.launch(&saxpy, one, (10.0, &x, &mut y)))?;
            theirs.fill(&mut x, 0.0)?;
            assert!(matches!(ours.launch(&saxpy, one, (10.0, &y, &mut x)), Err(Error::WrongDevice { .. })));
            assert_eq!(ours.download(&y)?, [21.0]);
            drop(x);
            theirs.device().synchronize().and_then(|()| theirs.device().trim())?;
        }
        let set = PageSet::new(&theirs, &theirs.alloc::<u8>(1)?, 1)?;
        assert!(matches!(ours.gather_from_set(&set, &[], &mut ours.alloc(0)?), Err(Error::WrongDevice { .. })));
        Ok(())
    });
}

#[test]
fn every_copy_works_whether_or_not_the_devices_reach_each_other() {
    for peer_access in [true, false] {
        on_simulated_streams(two(peer_access), |_, [ours, theirs]| {
            let (bytes, mut remote) = ([1u8, 2, 3].repeat(6 * MIB), theirs.alloc(18 * MIB)?);
            let mut pinned = ours.device().alloc_pinned(bytes.len())?;
            ours.upload_into(&bytes, &mut remote)?;
            ours.copy(&remote, &mut pinned)?;
            let awaited = block_on(ours.download_async(&remote))?;
            assert!([pinned.read()?, &ours.download(&ours.alloc_copy(&remote)?)?, &awaited] == [&bytes; 3]);
            Ok(())
        });
    }
}

#[test]
fn a_kernel_and_a_graph_are_told_when_the_devices_do_not() {
    on_simulated_streams(two(false), |_, [ours, theirs]| {
        let remote = theirs.upload(&[1u32])?;
        let error = ours.verify_fill(&remote, 1).unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }) && error.to_string().contains("copy the buffer"), "{error}");
        assert!(matches!(ours.capture(|ours| ours.alloc_copy(&remote)), Err(Error::NotCapturable { .. })));
        Ok(())
    });
}
