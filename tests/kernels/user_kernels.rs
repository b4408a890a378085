//! Other compilers' kernels: loading, binding and launching them.

use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use bytemuck::{Pod, Zeroable};
use tidegate::{
    Buffer, Device, DriverCall, Error, In, Kernel, LaunchConfig, Module, Out, OutPtr, Pages, Result, Scalar,
    SimulationOptions, Stream,
};

use crate::allocations;
use crate::helpers::{assert_refused, on_stream};
use crate::support::{KIB, LONG, MIB, MOMENT, on_device, on_gpu, on_simulation};

const PTX: &str = include_str!("foreign.ptx");
const LINE: Line = Line { slope: 2.0, intercept: 0.5 };
const PAGE_LEN: usize = 300;

/// The function `x * slope + intercept`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Line {
    slope: f32,
    intercept: f32,
}

type ApplyLine = (In<f32>, Out<f32>, Line);
type SumPages = (OutPtr<f32>, usize, In<u32>, u32);

fn apply_line(module: &Module) -> Result<Kernel<ApplyLine>> {
    // SAFETY: the signature is the entry's, it stays within both lengths, and every launch here is along x.
    Ok(unsafe { module.kernel::<ApplyLine>("apply_line") }?.with_simulated_body(|_, (x, y, line)| {
        y.iter_mut().zip(x).for_each(|(y, x)| *y = x * line.slope + line.intercept);
    }))
}

fn sum_pages(module: &Module) -> Result<Kernel<SumPages>> {
    // SAFETY: the signature is the entry's, and every launch here lists the pages that it names.
    unsafe {
        Ok(module.kernel::<SumPages>("sum_pages")?.with_simulated_body(|_, (cache, page_len, table, to)| {
            for index in 0..page_len {
                let element = |page: u32| cache.add(page as usize * page_len + index);
                element(to).write(table.iter().map(|&page| element(page).read()).sum());
            }
        }))
    }
}

fn reverse(module: &Module) -> Result<Kernel<(Out<u32>,)>> {
    // SAFETY: the signature is the entry's, and every launch here that runs is one block with room for the words.
    Ok(unsafe { module.kernel::<(Out<u32>,)>("reverse") }?.with_simulated_body(|_, (words,)| words.reverse()))
}

/// A cache whose page `n` is full of `n`.
fn numbered_pages(stream: &Stream, count: usize) -> Result<Vec<Buffer<f32>>> {
    let elements: Vec<_> = (0..count * PAGE_LEN).map(|index| (index / PAGE_LEN) as f32).collect();
    Ok(stream.upload(&elements)?.into_chunks(PAGE_LEN)?)
}

fn check_apply_line(device: &Device, image: &[u8]) -> Result<()> {
    let (kernel, stream) = (apply_line(&device.load_module(image)?)?, device.stream()?);
    let x: Vec<_> = (0..1000u16).map(f32::from).collect();
    let mut y = stream.alloc(x.len())?;
    stream.launch(&kernel, LaunchConfig::for_elements(x.len()), (&stream.upload(&x)?, &mut y, LINE))?;
    assert_eq!(stream.download(&y)?, x.iter().map(|x| x * 2.0 + 0.5).collect::<Vec<_>>());
    Ok(())
}

#[track_caller]
fn log_of(outcome: Result<Module>) -> String {
    match outcome {
        Err(Error::BadModule { log, .. }) => log,
        other => panic!("expected a bad module, but got {other:?}"),
    }
}

#[test]
fn a_kernel_takes_buffers_and_a_struct() {
    on_device(|device| check_apply_line(&device, PTX.as_bytes()));
}

/// Compiles the PTX for `device` with one of the toolkit's programs, and checks the whole result and cuts of it.
fn check_compiled(device: &Device, program: &str, options: &[&str]) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (major, minor) = device.info().compute_capability.unwrap();
    fs::write(folder.path().join("kernels.ptx"), PTX).unwrap();
    let mut command = Command::new(program);
    command.args(options).args([&format!("-arch=sm_{major}{minor}"), "kernels.ptx", "-o", "image"]);
    let status = command.current_dir(&folder).status().expect("the CUDA toolkit is on the PATH");
    assert!(status.success(), "{program}: {status}");
    let image = fs::read(folder.path().join("image")).unwrap();

    for len in [8, image.len() / 2, image.len() - 1] {
        assert!(log_of(device.load_module(&image[..len])).contains("cut short"), "at {len} bytes");
    }
    check_apply_line(device, &image)
}

#[test]
#[ignore = "needs a GPU"]
fn a_cubin_or_a_fatbin_runs_unless_it_is_cut_short() {
    on_gpu(|device| {
        check_compiled(&device, "ptxas", &[])?;
        check_compiled(&device, "nvcc", &["-fatbin"])
    });
}

#[test]
#[ignore = "needs a GPU"]
fn ptx_that_does_not_compile_gives_the_compilers_log() {
    on_gpu(|device| {
        let log = log_of(device.load_module(PTX.replace("mul.rn.f32", "frobnicate.f32")));
        assert!(log.contains("frobnicate") && log.contains("line"), "{log}");
        let log = log_of(device.load_module(&PTX[..PTX.find("ret;").unwrap()]));
        assert!(log.contains("syntax error"), "{log}");
        check_apply_line(&device, PTX.as_bytes())
    });
}

#[test]
fn an_image_that_is_cut_short_or_of_no_known_kind_never_reaches_the_driver() {
    on_device(|device| {
        // Headers that promise a section table at 4,096 bytes, and a body of as many.
        let cubin = [&b"\x7fELF"[..], &[0; 36], &4096u64.to_le_bytes(), &[0; 16]].concat();
        let fatbin = [&0xba55_ed50_u32.to_le_bytes()[..], &[1, 0, 16, 0], &4096u64.to_le_bytes()].concat();
        let before = device.driver_calls();
        for image in [&cubin[..], &cubin[..20], &fatbin[..], &fatbin[..4]] {
            assert!(log_of(device.load_module(image)).contains("cut short"));
        }
        for image in [&b""[..], b"fn main() {}", &[0xff; 64]] {
            assert!(log_of(device.load_module(image)).contains("not PTX"));
        }
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::Load), 0);
        Ok(())
    });
}

#[test]
fn a_kernel_that_the_module_lacks_is_named_in_the_error() {
    on_device(|device| {
        // SAFETY: nothing is launched.
        let error = unsafe { device.load_module(PTX)?.kernel::<()>("apply") }.unwrap_err();
        assert_eq!(error.to_string(), "the module has no kernel called `apply`");
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_signature_with_other_parameters_is_refused() {
    on_gpu(|device| {
        let module = device.load_module(PTX)?;
        // SAFETY: nothing is launched.
        let errors = unsafe {
            [
                module.kernel::<(In<f32>, Out<f32>)>("apply_line").unwrap_err(),
                module.kernel::<(In<f32>, Out<f32>, f32)>("apply_line").unwrap_err(),
                module.kernel::<(In<f32>, Out<f32>, Line, u32)>("apply_line").unwrap_err(),
            ]
        };
        for error in errors {
            assert!(error.to_string().contains("has parameters of [8, 8, 8, 8, 8] bytes"), "{error}");
        }
        Ok(())
    });
}

#[test]
fn a_launch_can_have_more_than_48_kib_of_shared_memory() {
    on_device(|device| {
        const LEN: usize = 60 * KIB / size_of::<u32>();
        let (kernel, stream) = (reverse(&device.load_module(PTX)?)?, device.stream()?);
        let mut words = stream.alloc(LEN)?;
        stream.write_sequence(&mut words, 0, 1)?;
        stream.launch(&kernel, LaunchConfig::new(1, 256).with_shared_memory(60 * KIB), (&mut words,))?;
        assert!(stream.download(&words)?.into_iter().eq((0..LEN as u32).rev()));
        Ok(())
    });
}

#[test]
fn a_shape_that_the_device_cannot_run_is_refused_before_the_driver() {
    on_device(|device| {
        let (kernel, stream) = (reverse(&device.load_module(PTX)?)?, device.stream()?);
        let (mut words, before) = (stream.alloc(1)?, device.driver_calls());
        for config in [
            LaunchConfig::new(1, 0),
            LaunchConfig::new(1, [64, 32]),
            LaunchConfig::new([1, 1 << 16], 1),
            LaunchConfig::new([1 << 30, 1 << 15, 1 << 15], 1024),
            LaunchConfig::new(1, 1).with_shared_memory(MIB),
        ] {
            let outcome = stream.launch(&kernel, config, (&mut words,));
            assert!(matches!(outcome, Err(Error::InvalidArgument { .. })), "{config:?}");
        }
        assert_eq!(device.driver_calls().since(&before).of(DriverCall::Launch), 0);
        Ok(())
    });
}

#[test]
fn a_launch_follows_the_writes_to_its_arguments_and_is_followed_by_later_reads_and_writes() {
    on_device(|device| {
        let kernel = apply_line(&device.load_module(PTX)?)?;
        let (before, launcher, after) = (device.stream()?, device.stream()?, device.stream()?);
        let (mut x, mut y) = (before.alloc(4)?, launcher.alloc(4)?);

        let stall = before.stall(LONG)?;
        before.fill(&mut x, 1.0)?;
        launcher.launch(&kernel, LaunchConfig::for_elements(4), (&x, &mut y, LINE))?;
        // The module outlives its last handle, for as long as the launch needs it.
        drop(kernel);
        after.fill(&mut x, 9.0)?;
        let reader = device.stream()?;
        let copy = reader.alloc_copy(&y)?;
        assert!(!launcher.query()? && !after.query()? && !reader.query()?);
        stall.release();
        assert_eq!(reader.download(&copy)?, [2.5; 4]);
        Ok(())
    });
}

#[test]
fn a_kernel_with_no_simulated_body_is_a_clear_error_there() {
    on_simulation(SimulationOptions::new(), |simulation| {
        let stream = simulation.devices()[0].stream()?;
        // SAFETY: the signature is the entry's, and it stays within both lengths.
        let kernel = unsafe { stream.device().load_module(PTX)?.kernel::<ApplyLine>("apply_line") }?;
        let outcome = stream.launch(&kernel, LaunchConfig::new(1, 1), (&stream.alloc(1)?, &mut stream.alloc(1)?, LINE));
        assert!(matches!(outcome, Err(Error::NoSimulatedBody { kernel, .. }) if kernel == "apply_line"));
        stream.synchronize()
    });
}

#[test]
fn a_kernel_or_an_argument_from_another_device_is_refused() {
    on_device(|device| {
        let (here, there) = (device.stream()?, Device::simulated()?.stream()?);
        for [kernel_on, x_on, y_on] in [[&there, &here, &here], [&here, &there, &here], [&here, &here, &there]] {
            let kernel = apply_line(&kernel_on.device().load_module(PTX)?)?;
            let outcome = here.launch(&kernel, LaunchConfig::new(1, 1), (&x_on.alloc(1)?, &mut y_on.alloc(1)?, LINE));
            assert!(matches!(outcome, Err(Error::WrongDevice { .. })));
        }
        Ok(())
    });
}

#[test]
fn other_pages_are_exported_while_a_launch_on_the_cache_is_held_up() {
    on_device(|device| {
        let kernel = sum_pages(&device.load_module(PTX)?)?;
        let (compute, export) = (device.stream()?, device.stream()?);
        let (mut pages, table) = (numbered_pages(&compute, 6)?, compute.upload(&[3, 1])?);
        let base = pages[0].address();
        compute.synchronize()?;

        let [_, one, two, three, four, _] = &mut pages[..] else { unreachable!() };
        let stall = compute.stall(LONG)?;
        let (launched, launch) = mpsc::channel();
        thread::scope(|scope| {
            let (export, one, four) = (&export, &*one, &*four);
            let exporter = scope.spawn(move || -> Result<_> {
                launch.recv().unwrap();
                // The launch only reads page 1, and never touches page 4.
                Ok([export.download(one)?, export.download(four)?])
            });
            let (read, mut written) = ([&*three, one], [&mut *two]);
            let arguments = (Pages::new(base, &read, &mut written), PAGE_LEN, &table, 2);
            compute.launch(&kernel, LaunchConfig::for_elements(PAGE_LEN), arguments)?;
            launched.send(()).unwrap();
            assert_eq!(exporter.join().unwrap()?, [[1.0; PAGE_LEN], [4.0; PAGE_LEN]]);
            Ok::<(), Error>(())
        })?;

        assert!(matches!(export.download_timeout(two, MOMENT), Err(Error::Timeout { .. })));
        export.fill(three, -1.0)?;
        stall.release();
        assert_eq!(export.download(two)?, [3.0 + 1.0; PAGE_LEN]);
        Ok(())
    });
}

#[test]
fn a_page_of_another_cache_is_refused() {
    on_device(|device| {
        let (kernel, stream) = (sum_pages(&device.load_module(PTX)?)?, device.stream()?);
        let (ours, mut theirs) = (numbered_pages(&stream, 2)?, numbered_pages(&stream, 2)?);
        let arguments =
            (Pages::new(ours[0].address(), &ours[..1], &mut theirs[1..]), PAGE_LEN, &stream.upload(&[0])?, 1);
        assert_refused(
            stream.launch(&kernel, LaunchConfig::for_elements(PAGE_LEN), arguments),
            "is not part of the cache",
        );
        Ok(())
    });
}

#[test]
fn verify_counts_every_wrong_element_of_a_vector_in_any_type() {
    fn check<T: Scalar + From<u8>>(stream: &Stream) -> Result<()> {
        let mut elements = stream.alloc::<T>(1000)?;
        stream.fill(&mut elements, 1.into())?;
        for wrong in [47..50, 52..53, 999..1000] {
            stream.fill(&mut elements.view_mut(wrong)?, 128.into())?;
        }
        let found = stream.verify_fill(&elements.view(1..)?, T::from(1))?.wait()?.unwrap();
        assert_eq!((found.count, found.first), (5, 46), "{}", std::any::type_name::<T>());
        Ok(())
    }
    on_stream(|stream| {
        [check::<u8>, check::<i16>, check::<f32>, check::<u64>].iter().try_for_each(|check| check(&stream))
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_makes_no_heap_allocation() {
    on_gpu(|device| {
        let (module, stream) = (device.load_module(PTX)?, device.stream()?);
        let (apply_line, sum_pages) = (apply_line(&module)?, sum_pages(&module)?);
        let (mut pages, table) = (numbered_pages(&stream, 64)?, stream.upload(&Vec::from_iter(0..63))?);
        let (base, config) = (pages[0].address(), LaunchConfig::for_elements(PAGE_LEN));
        let (read, written) = pages.split_at_mut(63);
        let round = || {
            stream.launch(&apply_line, config, (&read[0], &mut written[0], LINE))?;
            stream.launch(&sum_pages, config, (Pages::new(base, read, written), PAGE_LEN, &table, 63))
        };

        assert_eq!(allocations::in_warm_rounds(round)?, 0);
        assert_eq!(stream.download(&pages[63])?, [(62 * 63 / 2) as f32; PAGE_LEN]);
        Ok(())
    });
}
