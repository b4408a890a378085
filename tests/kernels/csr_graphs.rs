//! Graphs, their sums, and what protects memory that crosses streams.

use tidegate::{Buffer, CsrGraph, Device, DeviceGraph, Error, Result, Simulation, SimulationOptions, Stall, Stream};

use crate::helpers::on_stream;
use crate::support::{LONG, MOMENT, on_device, on_gpu, on_simulation};

const NODES: usize = 10;
const EDGES: usize = 20;
const WIDTH: usize = 10;

/// Features between -1 and 1, whose sums round.
fn features(len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| random.f32() * 2.0 - 1.0).collect()
}

/// Whether `sums` are those that the host gets in `f64`, but for rounding.
fn are_sums_of(graph: &CsrGraph, features: &[f32], width: usize, sums: &[f32]) -> bool {
    let is_right = |(index, &sum): (usize, &f32)| {
        let sources = graph.in_neighbours(index / width).unwrap();
        let terms = sources.iter().map(|&source| f64::from(features[source as usize * width + index % width]));
        let (exact, magnitude) = terms.fold((0.0, 0.0), |(exact, magnitude), x| (exact + x, magnitude + x.abs()));
        (f64::from(sum) - exact).abs() <= 1e-5 * magnitude
    };
    sums.len() == features.len() && sums.iter().enumerate().all(is_right)
}

/// Sums into a buffer of NaN, so that an element that is never written shows.
fn sum(stream: &Stream, graph: &DeviceGraph, features: &[f32], width: usize) -> Result<Vec<f32>> {
    let mut sums = stream.alloc(features.len())?;
    stream.fill(&mut sums, f32::NAN)?;
    stream.copy_u_sum(graph, &stream.upload(features)?, width, &mut sums)?;
    stream.download(&sums)
}

#[track_caller]
fn check_sum(stream: &Stream, graph: &CsrGraph, width: usize) -> Result<()> {
    let features = features(graph.node_count() * width);
    let sums = sum(stream, &stream.upload_graph(graph)?, &features, width)?;
    assert!(are_sums_of(graph, &features, width, &sums), "{graph:?} at width {width}");
    Ok(())
}

/// A few nodes with thousands of edges, and a long tail with few or none.
fn skewed(nodes: u32, edges: usize) -> Result<CsrGraph> {
    let mut random = fastrand::Rng::with_seed(1);
    let edge = |_| (random.u32(..nodes), (random.f64().powi(6) * f64::from(nodes)) as u32);
    CsrGraph::from_edges(nodes as usize, &(0..edges).map(edge).collect::<Vec<_>>())
}

/// Sleeps for 50 ms in cycles, and then stalls, so that a slow host cannot miss the delay.
fn delay(stream: &Stream) -> Result<Stall> {
    stream.sleep_cycles(50 * stream.device().cycles_per_millisecond()?)?;
    stream.stall(LONG)
}

#[test]
fn copy_u_sum_agrees_on_any_stream() {
    on_device(|device| {
        let (graph, features) = (CsrGraph::random(NODES, EDGES, 1)?, features(NODES * WIDTH));
        let upload = || -> Result<_> {
            let stream = device.current_stream();
            Ok((stream.upload_graph(&graph)?, stream.upload(&features)?))
        };
        let agrees = |(uploaded, x): &(DeviceGraph, Buffer<f32>)| -> Result<_> {
            let sums = device.current_stream().download(&uploaded.copy_u_sum(x, WIDTH)?)?;
            Ok(are_sums_of(&graph, &features, WIDTH, &sums))
        };
        assert!(agrees(&upload()?)?);

        let guard = device.stream()?.make_current();
        let uploads = upload()?;
        assert!(agrees(&uploads)?);
        drop(guard);

        assert_eq!(device.current_stream(), device.default_stream());
        assert!(agrees(&uploads)?);
        Ok(())
    });
}

#[test]
fn a_graphs_own_sum_is_queued_on_the_current_stream() {
    on_device(|device| {
        let (current, other) = (device.stream()?, device.stream()?);
        let (graph, ones) = (other.random_graph(NODES, EDGES, 1)?, other.upload(&[1.0; NODES])?);
        let (_guard, stall) = (current.make_current(), current.stall(LONG)?);

        let degrees = graph.copy_u_sum(&ones, 1)?;
        assert!(matches!(other.download_timeout(&degrees, MOMENT), Err(Error::Timeout { .. })));
        stall.release();
        assert_eq!(other.download(&degrees)?.iter().sum::<f32>(), EDGES as f32);
        Ok(())
    });
}

#[test]
fn record_stream_delays_reuse_of_a_buffer() {
    on_device(|device| {
        let (main, side) = (device.stream()?, device.stream()?);
        let (pinned, mut copy) = (device.pin(vec![1.0f32, 2.0, 3.0, 4.0])?, main.alloc::<f32>(4)?);

        let temporary = side.alloc_copy(&pinned)?;
        let first_address = temporary.address();
        main.wait_stream(&side)?;
        temporary.record_stream(&main)?;
        let delay = delay(&main)?;
        // SAFETY: `main` has waited for the upload, and is recorded.
        main.copy(&unsafe { temporary.untracked() }, &mut copy)?;
        drop(temporary);

        let second = side.alloc_zeroed::<f32>(4)?;
        assert_ne!(second.address(), first_address);
        delay.release();
        assert_eq!(main.download(&copy)?, [1.0, 2.0, 3.0, 4.0]);
        main.synchronize()?;
        assert_eq!(side.alloc::<f32>(4)?.address(), first_address);
        Ok(())
    });
}

/// What keeps a dropped graph's memory from the next graph.
#[derive(Clone, Copy, PartialEq)]
enum Protection {
    Tracking,
    RecordStream,
    Nothing,
}

#[derive(Debug, PartialEq)]
struct Outcome {
    memory_was_reused: bool,
    sum_is_right: bool,
}

/// Uploads a graph on a side stream, sums it on the main one after a delay, and drops it. During the delay,
/// builds another graph on the side stream.
fn sum_a_dropped_graph(device: &Device, protection: Protection) -> Result<Outcome> {
    let (first, second) = (CsrGraph::random(NODES, EDGES, 1)?, CsrGraph::random(NODES, EDGES, 2)?);
    let degree = |graph: &CsrGraph, node| graph.in_neighbours(node).map(<[u32]>::len);
    assert!((0..NODES).any(|node| degree(&first, node) != degree(&second, node)));

    let (main, side, features) = (device.stream()?, device.stream()?, features(NODES * WIDTH));
    let (x, mut sums) = (main.upload(&features)?, main.alloc(features.len())?);
    let mut graph = side.upload_graph(&first)?;
    let first_address = graph.address();
    if protection != Protection::Tracking {
        main.wait_stream(&side)?;
        // SAFETY: `main` has waited for the upload. With no protection the contract is broken on purpose, but
        // what the kernel then reads is a whole graph of the same size, so it stays in bounds.
        graph = unsafe { graph.into_untracked() };
    }
    if protection == Protection::RecordStream {
        graph.record_stream(&main)?;
    }
    let delay = delay(&main)?;
    main.copy_u_sum(&graph, &x, WIDTH, &mut sums)?;
    drop(graph);

    let next = side.random_graph(NODES, EDGES, 2)?;
    side.synchronize()?;
    delay.release();
    Ok(Outcome {
        memory_was_reused: next.address() == first_address,
        sum_is_right: are_sums_of(&first, &features, WIDTH, &main.download(&sums)?),
    })
}

#[test]
fn record_stream_protects_a_graph() {
    on_device(|device| {
        let outcome = sum_a_dropped_graph(&device, Protection::RecordStream)?;
        assert_eq!(outcome, Outcome { memory_was_reused: false, sum_is_right: true });
        Ok(())
    });
}

#[test]
fn missing_record_stream_corrupts_a_graph() {
    on_device(|mut device| {
        if device.id().is_simulated() {
            assert!(matches!(sum_a_dropped_graph(&device, Protection::Nothing), Err(Error::Race { .. })));
            device = Simulation::new(SimulationOptions::new().race_checker(false))?.devices()[0].clone();
        }
        let outcome = sum_a_dropped_graph(&device, Protection::Nothing)?;
        assert_eq!(outcome, Outcome { memory_was_reused: true, sum_is_right: false });
        Ok(())
    });
}

#[test]
fn tracking_protects_a_graph_with_no_record_stream() {
    on_device(|device| {
        let outcome = sum_a_dropped_graph(&device, Protection::Tracking)?;
        assert_eq!(outcome, Outcome { memory_was_reused: false, sum_is_right: true });
        Ok(())
    });
}

#[test]
fn an_edge_list_keeps_its_order_its_duplicates_and_its_self_loops() -> Result<()> {
    let graph = CsrGraph::from_edges(4, &[(3, 2), (0, 0), (1, 2), (3, 2)])?;
    assert_eq!((graph.node_count(), graph.edge_count()), (4, 4));
    let rows = [0, 1, 2, 3, 4, usize::MAX].map(|node| graph.in_neighbours(node));
    assert_eq!(rows, [Some(&[0][..]), Some(&[]), Some(&[3, 1, 3]), Some(&[]), None, None]);
    Ok(())
}

#[test]
fn an_edge_that_names_no_node_is_refused() {
    for edge in [(3, 0), (0, 3), (u32::MAX, u32::MAX)] {
        let error = CsrGraph::from_edges(3, &[(0, 1), edge]).unwrap_err();
        assert!(matches!(&error, Error::InvalidArgument { reason, .. } if reason.starts_with("edge 1 ")), "{error}");
    }
}

#[test]
fn a_size_that_no_graph_can_have_is_refused() {
    on_device(|device| {
        for (nodes, edges) in [(0, 1), (1 << 32, 0), (1, 1 << 32), (usize::MAX, usize::MAX)] {
            assert!(matches!(CsrGraph::random(nodes, edges, 0), Err(Error::InvalidArgument { .. })));
            assert!(matches!(device.stream()?.random_graph(nodes, edges, 0), Err(Error::InvalidArgument { .. })));
        }
        Ok(())
    });
}

#[test]
fn a_seed_gives_the_same_graph_on_the_host_and_on_the_device() {
    on_stream(|stream| {
        for (nodes, edges) in [(0, 0), (1, 5), (NODES, EDGES), (1001, 3), (20_011, 400_000)] {
            let (built, features) = (stream.random_graph(nodes, edges, 7)?, features(nodes * 2));
            let uploaded = stream.upload_graph(&CsrGraph::random(nodes, edges, 7)?)?;
            assert!(sum(&stream, &built, &features, 2)? == sum(&stream, &uploaded, &features, 2)?, "{built:?}");
        }
        Ok(())
    });
}

#[test]
fn a_sum_has_one_term_for_each_edge_and_no_other_even_of_features_that_are_not_finite() {
    on_stream(|stream| {
        let graph = stream.upload_graph(&CsrGraph::from_edges(3, &[(1, 2), (0, 0), (1, 2), (2, 2)])?)?;
        assert_eq!(sum(&stream, &graph, &[1.0, 10.0, 100.0], 1)?, [1.0, 0.0, 120.0]);
        let graph = stream.upload_graph(&CsrGraph::from_edges(3, &[(0, 1), (1, 2)])?)?;
        assert_eq!(sum(&stream, &graph, &[f32::INFINITY, 1.0, f32::NAN], 1)?, [0.0, f32::INFINITY, 1.0]);
        Ok(())
    });
}

#[test]
fn graphs_with_no_nodes_no_edges_or_no_features_are_summed() {
    on_device(|device| {
        for (nodes, edges, width) in [(0, 0, 0), (0, 0, 8), (5, 0, 3), (5, 1000, 0)] {
            check_sum(&device.stream()?, &CsrGraph::random(nodes, edges, 1)?, width)?;
        }
        Ok(())
    });
}

#[test]
fn sums_agree_with_the_host_at_any_width() {
    on_device(|device| {
        let (stream, graph) = (device.stream()?, skewed(300, 5000)?);
        [1, 2, 3, 4, 10, 31, 32, 33, 128, 130, 1028].into_iter().try_for_each(|width| check_sum(&stream, &graph, width))
    });
}

#[test]
fn a_node_with_millions_of_edges_gets_each_of_them_once() {
    on_stream(|stream| {
        // The hub begins off a tile's edge, and is long enough to hold a whole tile of the third level.
        const HUB: u32 = 4_300_001;
        let into_hub = (0..HUB).map(|edge| (edge % 4, 1));
        let edges: Vec<_> = [(3, 0); 77].into_iter().chain(into_hub).chain([(1, 3); 300]).collect();
        let graph = stream.upload_graph(&CsrGraph::from_edges(4, &edges)?)?;

        // Whole numbers under 2^24 add exactly.
        let sums = sum(&stream, &graph, &[1.0, 0.0, 1.0, 1.0, 1.0, 2.0, 1.0, 3.0], 2)?;
        assert_eq!(sums, [77, 231, HUB, HUB / 4 * 6, 0, 0, 300, 300].map(|sum| sum as f32));
        Ok(())
    });
}

#[test]
fn sums_have_the_same_bits_on_every_run_at_any_alignment_and_on_any_device() {
    on_stream(|stream| {
        let (graph, features) = (skewed(2000, 200_000)?, features(2000 * 8));
        let simulated = Device::simulated()?.stream()?;
        let expected = sum(&simulated, &simulated.upload_graph(&graph)?, &features, 8)?;
        assert!(are_sums_of(&graph, &features, 8, &expected));

        let graph = stream.upload_graph(&graph)?;
        let (mut x, mut sums) = (stream.alloc(features.len() + 4)?, stream.alloc(features.len() + 4)?);
        for (x_start, sums_start) in [(0, 0), (0, 0), (1, 0), (0, 3), (2, 4), (4, 2)] {
            let mut x = x.view_mut(x_start..x_start + features.len())?;
            let mut sums = sums.view_mut(sums_start..sums_start + features.len())?;
            stream.upload_into(&features, &mut x)?;
            stream.fill(&mut sums, f32::NAN)?;
            stream.copy_u_sum(&graph, &x, 8, &mut sums)?;
            assert!(stream.download(&sums)? == expected, "from elements {x_start} and {sums_start}");
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a GPU"]
fn rows_beyond_four_billion_elements_are_read_and_written() {
    on_gpu(|device| {
        // Past 2^31 would show a signed index, and past 2^32 an unsigned one. It takes 32 GiB.
        const WIDTH: usize = 1024;
        const LAST: u32 = (1 << 22) + 1;
        const MIDDLE: u32 = (1 << 21) + 1;
        let row = |node: u32| node as usize * WIDTH..(node as usize + 1) * WIDTH;
        let stream = device.stream()?;
        let edges = [&[(LAST, 0), (MIDDLE, 0), (0, MIDDLE)][..], &[(LAST, LAST); 1000]].concat();
        let graph = stream.upload_graph(&CsrGraph::from_edges(LAST as usize + 1, &edges)?)?;

        let (mut x, mut sums) = (stream.alloc(row(LAST).end)?, stream.alloc(row(LAST).end)?);
        stream.fill(&mut x, 1.0)?;
        stream.fill(&mut x.view_mut(row(MIDDLE))?, 20.0)?;
        stream.fill(&mut x.view_mut(row(LAST))?, 300.0)?;
        stream.fill(&mut sums, f32::NAN)?;
        stream.copy_u_sum(&graph, &x, WIDTH, &mut sums)?;

        let between = |first: u32, second: u32| (row(first).end..row(second).start, 0.0);
        let expected =
            [(row(0), 320.0), between(0, MIDDLE), (row(MIDDLE), 1.0), between(MIDDLE, LAST), (row(LAST), 3e5)];
        for (range, value) in expected {
            assert_eq!(stream.verify_fill(&sums.view(range.clone())?, value)?.wait()?, None, "{range:?}");
        }
        Ok(())
    });
}

#[test]
fn features_and_sums_of_the_wrong_length_are_refused() {
    on_stream(|stream| {
        let graph = stream.random_graph(4, 9, 1)?;
        // The last width wraps round to the right length.
        for (x_len, width, sums_len) in [(7, 2, 8), (8, 2, 7), (9, 2, 9), (8, 0, 8), (8, (1 << 62) + 2, 8)] {
            let outcome = stream.copy_u_sum(&graph, &stream.alloc(x_len)?, width, &mut stream.alloc(sums_len)?);
            assert!(matches!(outcome, Err(Error::LengthMismatch { .. })), "{x_len}, {width}, {sums_len}");
        }
        Ok(())
    });
}

#[test]
fn a_graph_on_a_peer_is_read_in_place_and_one_of_another_simulation_is_refused() {
    on_simulation(SimulationOptions::new().devices(2), |simulation| {
        let (here, there) = (simulation.devices()[0].stream()?, simulation.devices()[1].stream()?);
        let (ones, mut sums) = (here.upload(&[1.0; 4])?, here.alloc(4)?);
        here.copy_u_sum(&there.random_graph(4, 9, 1)?, &ones, 1, &mut sums)?;
        assert_eq!(here.download(&sums)?.iter().sum::<f32>(), 9.0);
        let outcome = here.copy_u_sum(&Device::simulated()?.stream()?.random_graph(4, 9, 1)?, &ones, 1, &mut sums);
        assert!(matches!(outcome, Err(Error::WrongDevice { .. })));
        Ok(())
    });
}
