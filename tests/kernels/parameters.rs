//! `#[kernel]` from the host's side: each kind of parameter, instances, refusals, panics and printing.

use test_kernels::features::KERNELS;
use test_kernels::features::parameters::{self as kernels, PANIC_LINE, Pair, echo, scale_reversed};
use tidegate::{Buffer, Device, Error, KernelBug, KernelOf, Kernels, LaunchConfig, Module, Pages, Result, Stream};

use crate::helpers::{assert_refused, on_module};
use crate::support::{on_device, on_device_in_child, rerun_in_child};

fn open(device: &Device) -> Result<(Module, Stream)> {
    Ok((device.load_kernels(KERNELS)?, device.stream()?))
}

fn shapes() -> [LaunchConfig; 5] {
    let (one, odd) = (LaunchConfig::new(1, 1), LaunchConfig::new(3, 33));
    [one, odd, LaunchConfig::new([2, 3], [5, 7]), LaunchConfig::new([3, 2, 2], [4, 3, 5]), LaunchConfig::new(9, 1024)]
}

#[test]
fn each_element_goes_to_one_thread_in_any_shape_and_nothing_around_is_touched() {
    on_module(KERNELS, |module, stream| {
        let (saxpy, label) = (module.get(kernels::saxpy)?, module.get(kernels::label_chunks)?);
        for (config, len) in shapes().into_iter().flat_map(|config| [0, 1, 1000].map(|len| (config, len))) {
            let (x, mut y) = (stream.upload(&vec![3.0; len])?, stream.upload(&vec![1.0; len + 2])?);
            stream.launch(&saxpy, config, (2.0, &x, &mut y.view_mut(1..=len)?))?;
            assert_eq!(stream.download(&y)?, [vec![1.0], vec![7.0; len], vec![1.0]].concat(), "{config:?}");

            let mut labels = stream.alloc(len)?;
            stream.launch(&label, config, (&mut labels,))?;
            let expected = (0..len).map(|i| i / 3 * 3).map(|first| (1000 * first + (len - first).min(3)) as u32);
            assert!(stream.download(&labels)?.into_iter().eq(expected), "{config:?}");
        }
        Ok(())
    });
}

#[test]
fn every_kind_of_argument_arrives_by_its_name_and_a_reference_to_no_element_is_refused() {
    on_module(KERNELS, |module, stream| {
        let kernel: KernelOf<echo> = module.get(echo)?;
        let (mut out, mut count) = (stream.alloc(11)?, stream.alloc(1)?);
        let mut launch = |one: &Buffer<u64>| {
            let arguments = echo::Args {
                count: &mut count,
                out: &mut out,
                seen: &stream.upload(&[0, 10])?,
                alias: &stream.upload(&[0, 9, 0])?,
                one,
                array: [0, 0, 7],
                huge: 6 << 64,
                short: -5,
                parameter_3: Pair(3, 4.5),
                parameter_2: (),
                flag: true,
                byte: 1,
            };
            stream.launch(&kernel, LaunchConfig::new(1, 1), arguments)
        };
        let refusal = launch(&stream.alloc(0)?).unwrap_err().to_string();
        assert_eq!(refusal, "`echo` takes a reference to one element as argument 7, which is empty");
        launch(&stream.upload(&[8])?)?;
        assert_eq!(stream.download(&out)?, [1, 1, 3, 4, -5i64 as u64, 6, 7, 8, 3, 9, 10]);
        assert_eq!(stream.download(&count)?, [11]);
        Ok(())
    });
}

#[test]
fn each_listed_instance_runs_within_its_bound_and_no_other_is_had() {
    on_module(KERNELS, |module, stream| {
        let floats: KernelOf<scale_reversed> = module.get(scale_reversed::<f32, 64>)?;
        let words: KernelOf<scale_reversed<u64, 32>> = module.get(scale_reversed::<u64, 32>)?;
        assert_eq!([floats.name(), words.name()], ["scale_reversed_f32_64", "scale_reversed_u64_32"]);
        let (mut x, mut y) = (stream.alloc(64)?, stream.alloc(64)?);
        stream.write_sequence(&mut x, 0.0, 1.0)?;
        stream.write_sequence(&mut y, 0, 1)?;
        stream.launch(&floats, LaunchConfig::new(1, 64), scale_reversed::Args { factor: 0.5, numbers: &mut x })?;
        stream.launch(&words, LaunchConfig::new(2, 32), scale_reversed::Args { factor: 3, numbers: &mut y })?;
        assert!(stream.download(&x)?.into_iter().eq((0..64u8).rev().map(|i| f32::from(i) / 2.0)));
        assert!(stream.download(&y)?.into_iter().eq((0..64).map(|i| 3 * (i ^ 31))));

        assert_refused(stream.launch(&words, LaunchConfig::new(1, 64), (3, &mut y)), "takes blocks of 1 to 32 threads");
        assert_refused(module.get(scale_reversed::<f32, 32>), "scale_reversed` has no instance `<f32, 32>`");
        Ok(())
    });
}

#[test]
fn ptx_from_other_sources_or_features_or_loaded_as_any_compilers_is_refused() {
    on_device(|device| {
        let with_notes = |notes: &str| {
            format!("\n.version 7.0\n.target sm_75\n.address_size 64\n.entry saxpy() {{\n{notes}\nret;\n}}")
        };
        let refusal = |ptx: String| {
            // SAFETY: nothing of it is launched.
            device.load_kernels(unsafe { tidegate::Kernels::from_ptx(ptx.leak()) })?.get(kernels::saxpy).map(drop)
        };
        // SAFETY: the function is not called.
        let ours = unsafe { kernels::saxpy(&()).into_parts() }.0;
        let (stamp, function) = (ours.stamp, ours.function);
        for (notes, cause) in [
            (String::new(), "is not in this module"),
            ("// tidegate sources another=1".into(), "other sources of the package `feature-kernels`"),
            (format!("// tidegate sources {}", stamp.replace("device=", "device=0")), "the package `tidegate-device`"),
            (format!("// tidegate sources {stamp}\n// tidegate function {function}0"), "another function of that name"),
            (
                format!("// tidegate sources {stamp}\n// tidegate function {function}\n// tidegate feature other"),
                "the features [\"other\"], and the program with []",
            ),
        ] {
            let Err(Error::BadModule { log, .. }) = refusal(with_notes(&notes)) else {
                panic!("{notes} was let through")
            };
            assert!(log.contains("kernel `feature_kernels::parameters::saxpy`") && log.contains(cause), "{log}");
        }
        // Anyone can write the right notes.
        let forged = with_notes(&format!("// tidegate sources {stamp}\n// tidegate function {function}"));
        assert_refused(device.load_module(forged)?.get(kernels::saxpy), "`load_kernels`");

        assert_eq!(KERNELS.ptx().is_empty(), !cfg!(feature = "cuda"));
        let without_ptx = device.load_kernels(Kernels::SIMULATED_ONLY).map(drop).map_err(|error| error.to_string());
        assert_eq!(without_ptx.is_err_and(|error| error.contains("has no PTX")), !device.id().is_simulated());
        Ok(())
    });
}

const PAGE_LEN: usize = 100;

/// Sums pages 3 and 1 into `to`, with page 2 alone listed as written.
fn sum_pages(device: &Device, to: usize) -> Result<Vec<f32>> {
    let (module, stream) = open(device)?;
    let numbers: Vec<_> = (0..5 * PAGE_LEN).map(|index| (index / PAGE_LEN) as f32).collect();
    let mut pages = stream.upload(&numbers)?.into_chunks(PAGE_LEN)?;
    let [zero, one, two, three, _] = &mut pages[..] else { unreachable!() };
    let (read, mut written, table) = ([&*three, one], [&mut *two], stream.upload(&[3, 1])?);
    let arguments = (Pages::new(zero.address(), &read, &mut written), &table, to);
    stream.launch(&module.get(kernels::sum_pages)?, LaunchConfig::for_elements(PAGE_LEN), arguments)?;
    stream.download(two)
}

#[test]
fn a_safe_kernel_uses_the_listed_pages_of_a_cache() {
    on_device(|device| {
        assert_eq!(sum_pages(&device, 2)?, [4.0; PAGE_LEN]);
        Ok(())
    });
}

#[test]
fn a_deliberate_write_to_a_page_that_is_listed_as_read_is_stopped_on_any_device() {
    on_device_in_child(|device| {
        let error = sum_pages(&device, 3).unwrap_err();
        let report = error.kernel_report().unwrap();
        let bug = if device.id().is_simulated() { KernelBug::UnlistedPage } else { KernelBug::Panic };
        assert!(
            report.bug == bug && report.threads[0].at.as_ref().unwrap().file.ends_with("parameters.rs"),
            "{report}"
        );
        Ok(())
    });
}

#[test]
fn pages_of_different_lengths_are_refused() {
    on_module(KERNELS, |module, stream| {
        let (mut pages, table) = (stream.alloc::<f32>(2 * PAGE_LEN - 50)?.into_chunks(PAGE_LEN)?, stream.upload(&[0])?);
        let (read, written) = pages.split_at_mut(1);
        let arguments = (Pages::new(read[0].address(), read, written), &table, 1);
        assert_refused(
            stream.launch(&module.get(kernels::sum_pages)?, LaunchConfig::new(1, 1), arguments),
            "are not one of the pages of 400 bytes",
        );
        Ok(())
    });
}

#[test]
fn a_deliberate_panic_gives_its_kernel_thread_file_and_line() {
    on_device_in_child(|device| {
        let ((module, stream), config) = (open(&device)?, LaunchConfig::new(4, 64));
        let (mut x, mut out) = (stream.alloc_zeroed(256)?, stream.alloc(256)?);
        stream.launch(&module.get(kernels::unlucky)?, config, (&x, &mut out))?;
        assert_eq!(stream.download(&out)?, [1; 256]);

        stream.fill(&mut x.view_mut(133..134)?, 13)?;
        stream.launch(&module.get(kernels::unlucky_too)?, config, (&x, &mut out))?;
        let error = stream.synchronize().unwrap_err();
        let report = error.kernel_report().unwrap();
        assert_eq!((report.bug, &*report.kernel), (KernelBug::Panic, "unlucky_too"));
        assert!(error.to_string().contains("thread 5 of block 2 panics, at "), "{error}");
        assert!(error.to_string().contains(&format!("src/parameters.rs:{PANIC_LINE}\n")), "{error}");
        assert_eq!(report.problem == "13 is unlucky", device.id().is_simulated());
        assert_eq!(device.synchronize().unwrap_err().kernel_report(), Some(report));
        Ok(())
    });
}

#[test]
fn deliberate_panics_in_every_thread_at_once_give_one_whole_report() {
    on_device_in_child(|device| {
        let (module, stream) = open(&device)?;
        let (x, mut y) = (stream.alloc(0)?, stream.alloc_zeroed(1 << 20)?);
        stream.launch(&module.get(kernels::saxpy)?, LaunchConfig::for_elements(y.len()), (1.0, &x, &mut y))?;
        let error = stream.synchronize().unwrap_err();
        let report = error.kernel_report().unwrap();
        assert!(report.kernel == "saxpy" && report.threads[0].at.as_ref().unwrap().line == 11, "{error}");
        Ok(())
    });
}

#[test]
fn what_a_kernel_prints_is_out_once_it_has_been_waited_for() -> Result<()> {
    let Some(output) = rerun_in_child() else {
        let (module, stream) = open(&Device::from_env()?)?;
        stream.launch(&module.get(kernels::greet)?, LaunchConfig::new(1, 8), (1.0 / 3.0,))?;
        return stream.synchronize().map(|()| println!("waited"));
    };
    let expected = format!("thread [3, 0, 0] says 100% of 0.33\n{}end\nwaited\n", "-".repeat(297));
    assert!(String::from_utf8_lossy(&output.stdout).contains(&expected), "{output:?}");
    Ok(())
}

#[test]
fn a_kernel_can_use_the_heap() {
    on_module(KERNELS, |module, stream| {
        let mut out = stream.alloc(64)?;
        stream.launch(&module.get(kernels::use_heap)?, LaunchConfig::new(2, 32), (&stream.upload(b"42")?, &mut out))?;
        assert!(stream.download(&out)?.into_iter().eq((0..64).map(|i| 2 + u32::from(i == 42))));
        Ok(())
    });
}
