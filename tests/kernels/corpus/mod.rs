//! Kernels of the usual kinds are right on every device, and each one's twin, which has a planted bug, is caught.

mod cases;

use tidegate::{Device, Error, KernelBug, Result, Simulation, SimulationOptions};

use self::cases::{Bench, CASES, Case};
use crate::sanitizer;
use crate::support::{on_device, on_gpu, with_deadline};

/// The most by which a float may differ, as a part of its size. A GPU fuses products, and has its own `exp`.
const TOLERANCE: f64 = 1e-5;

#[track_caller]
fn assert_agrees(case: &Case, found: &[f64], expected: &[f64]) {
    let tolerance = if case.has_floats() { TOLERANCE } else { 0.0 };
    let is_close = |(found, expected): (&f64, &f64)| (found - expected).abs() <= tolerance * expected.abs();
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_close), "{}: {found:?}", case.name);
}

fn check_correct_kernels(device: &Device) -> Result<()> {
    let bench = Bench::on(device)?;
    for case in CASES {
        assert_agrees(case, &(case.correct)(&bench)?, &(case.expected)());
    }
    Ok(())
}

fn options() -> SimulationOptions {
    SimulationOptions::new().step_limit(100_000)
}

#[test]
fn every_correct_kernel_gives_what_the_host_computes() {
    on_device(|device| check_correct_kernels(&device));
}

#[test]
#[ignore = "needs a GPU"]
fn every_correct_kernel_gives_on_a_gpu_what_it_does_on_the_simulated_device() {
    on_gpu(|device| {
        let (gpu, simulated) = (Bench::on(&device)?, Bench::on(&Device::simulated()?)?);
        CASES.iter().try_for_each(|case| {
            assert_agrees(case, &(case.correct)(&gpu)?, &(case.correct)(&simulated)?);
            Ok(())
        })
    });
}

#[test]
fn no_correct_kernel_is_reported_under_any_seed() {
    with_deadline(|| {
        let test = |simulation: &Simulation| Ok(check_correct_kernels(&simulation.devices()[0])?);
        Simulation::explore(options().strict(true), 0..8, test).unwrap();
        Ok(())
    });
}

fn twin(case: &Case, options: SimulationOptions) -> Result<Vec<f64>> {
    (case.twin)(&Bench::on(&Simulation::new(options)?.devices()[0])?)
}

#[test]
fn every_twin_is_caught_under_every_seed_with_its_bug_its_threads_and_their_lines() {
    with_deadline(|| {
        for (case, seed) in
            CASES.iter().filter(|case| case.bug.is_some()).flat_map(|case| (0..4).map(move |seed| (case, seed)))
        {
            let mut options = options().strict(case.needs_strict()).seed(seed);
            // Each resident block of this twin spins for the whole limit. Its correct kernel shows that the lower one is fair.
            if case.name == "grid_barrier" {
                options = options.step_limit(5000);
                let simulation = Simulation::new(options.clone())?;
                assert_agrees(case, &(case.correct)(&Bench::on(&simulation.devices()[0])?)?, &(case.expected)());
            }
            let outcome = twin(case, options);
            let Some(report) = outcome.as_ref().err().and_then(Error::kernel_report) else {
                panic!("{} was missed under seed {seed}: {outcome:?}", case.name)
            };
            assert_eq!((Some(report.bug), &report.kernel), (case.bug, &format!("{}_true", case.name)), "{report}");
            assert!(report.threads.len() > usize::from(report.bug == KernelBug::Race), "{report}");
            let mut lines = report.threads.iter().flat_map(|thread| &thread.at).peekable();
            assert_eq!(lines.peek().is_some(), case.is_seen(), "{report}");
            assert!(lines.all(|line| line.file.contains("corpus/src/")), "{report}");
        }
        Ok(())
    });
}

#[test]
fn a_twin_that_leans_on_the_order_of_blocks_or_atomics_goes_wrong_in_every_twenty_seeds() {
    with_deadline(|| {
        for case in CASES.iter().filter(|case| case.bug.is_none()) {
            let result = |seed| twin(case, options().seed(seed)).unwrap();
            let (results, expected) = (Vec::from_iter((0..200).map(result)), (case.expected)());
            let is_wrong = Vec::from_iter(results.iter().map(|found| *found != expected));
            assert!(is_wrong.windows(20).all(|seeds| seeds.contains(&true)), "{}: {is_wrong:?}", case.name);
            assert!((0..20).all(|seed| result(seed) == results[seed as usize]), "{} does not replay", case.name);
            println!("{} goes wrong under {} of 200 seeds", case.name, is_wrong.iter().filter(|&&it| it).count());
        }
        Ok(())
    });
}

#[test]
fn a_seed_gives_the_same_report_each_time_and_another_seed_other_threads() {
    with_deadline(|| {
        let report = |seed| twin(&CASES[0], options().seed(seed)).unwrap_err().kernel_report().cloned().unwrap();
        assert_eq!(report(1), report(1));
        assert!((2..6).any(|seed| report(seed).threads != report(1).threads));
        Ok(())
    });
}

#[test]
fn a_check_that_is_off_reports_nothing() {
    with_deadline(|| {
        for case in CASES {
            if case.needs_strict() {
                twin(case, options())?;
            } else if ["tree_sum", "atomic_sum", "tiled_product"].contains(&case.name) {
                twin(case, options().kernel_checker(false))?;
            }
        }
        Ok(())
    });
}

/// The twins that some tool of `compute-sanitizer` catches, each with those that do.
const CAUGHT: &[(&str, &str)] = &[
    ("tree_sum", "racecheck"),
    ("lockstep_sum", "racecheck"),
    ("recursive_sum", "memcheck racecheck"),
    ("doubling_scan", "racecheck"),
    ("bitonic_sort", "racecheck"),
    ("transpose", "memcheck"),
    ("tiled_transpose", "racecheck"),
    ("tiled_product", "racecheck"),
    ("softmax", "racecheck"),
    ("reverse", "memcheck"),
    ("sum_pages", "memcheck"),
    ("row_sums", "initcheck"),
    ("padded_sums", "initcheck"),
    ("raw_double", "memcheck"),
];

#[test]
#[ignore = "needs a GPU"]
fn compute_sanitizer_catches_these_deliberate_twins_and_no_others() {
    let run = |name: &str, device: &Device| {
        (CASES.iter().find(|case| case.name == name).unwrap().twin)(&Bench::on(device)?).map(drop)
    };
    sanitizer::assert_catches(
        CASES.iter().filter(|case| case.twin_is_sure_to_end()).map(|case| case.name).collect(),
        run,
        CAUGHT,
    );
}
