//! The graph kernels under grids like a GPU's, which the simulated device never launches.

use tidegate_device::__private::Launch;

use super::*;

/// Blocks, and the threads in each.
const GRIDS: [(u32, u32); 4] = [(1, 1), (3, 32), (7, 256), (300, 256)];

fn launch((blocks, threads): (u32, u32), thread: &dyn Fn()) {
    let launch = Launch {
        kernel: "graph",
        grid: [blocks, 1, 1],
        block: [threads, 1, 1],
        multiprocessors: 1,
        step_limit: u64::MAX,
        ..Launch::default()
    };
    launch.run(thread).unwrap();
}

fn random(size: Size, seed: u64, grid: (u32, u32)) -> Vec<u32> {
    let mut graph = vec![u32::MAX; words(size)];
    let cells = &raw mut graph[..] as *const [_];
    // SAFETY: the vector has the graph's words, and a cell is laid out as its element.
    launch(grid, &|| unsafe { random_graph(&()).into_parts().1((&*cells, size, seed)) });
    graph
}

fn with_degrees(degrees: &[u32]) -> (Vec<u32>, Size) {
    let size = [degrees.len() as u32, degrees.iter().sum()];
    let mut graph = random(size, 1, (1, 1));
    for (node, degree) in degrees.iter().enumerate() {
        graph[node + 1] = graph[node] + degree;
    }
    (graph, size)
}

/// Four floats, aligned for the widest access.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
struct Row([f32; 4]);

/// Stale memory is NaN, so that a sum which takes any in is wrong.
fn sums(graph: &[u32], size: Size, features: &[Row], floats: u32, grid: (u32, u32)) -> Vec<[f32; 4]> {
    let stale = |rows: u32| vec![Row([f32::NAN; 4]); rows as usize];
    let (mut tiles, mut sums) = (stale(Level::all(size[1]).map(|level| level.tiles).sum()), stale(size[0]));
    let (offsets, sources) = (graph.as_ptr(), graph[size[0] as usize + 1..].as_ptr());
    let (features, tiles, out) = (features.as_ptr().cast(), tiles.as_mut_ptr().cast(), sums.as_mut_ptr().cast());
    // SAFETY: the graph is valid, and each table has its rows, aligned.
    let (sum_tiles, sum_nodes) = unsafe {
        let which = floats.ilog2() as usize;
        let tiles = [sum_tiles::<1>, sum_tiles::<2>, sum_tiles::<4>][which](&());
        (tiles.into_parts().1, [sum_nodes::<1>, sum_nodes::<2>, sum_nodes::<4>][which](&()).into_parts().1)
    };
    for level in Level::all(size[1]) {
        launch(grid, &|| sum_tiles((offsets, sources, size, features, 4, tiles, level.depth)));
    }
    launch(grid, &|| sum_nodes((offsets, sources, size, features, 4, tiles, out)));
    sums.iter().map(|row| row.0).collect()
}

/// Runs of edges that begin and end on, just before and just after the tiles of two levels.
const DEGREES: [u32; 16] = [0, 128, 127, 1, 0, 129, 255, 256, 3, 15_485, 16_384, 0, 16_383, 50_001, 5, 0];

#[test]
fn every_edge_is_added_once_under_any_grid_and_access_size() {
    let (graph, size) = with_degrees(&DEGREES);
    let (offsets, sources) = graph.split_at(DEGREES.len() + 1);
    let features: Vec<_> = (0..size[0]).map(|node| Row([1.0, node as f32, -2.0, (node % 3) as f32])).collect();
    let sum_of = |ends: &[u32]| {
        let sources = &sources[ends[0] as usize..ends[1] as usize];
        std::array::from_fn(|column| sources.iter().map(|&source| features[source as usize].0[column]).sum())
    };
    let expected: Vec<[f32; 4]> = offsets.windows(2).map(sum_of).collect();
    for (grid, floats) in GRIDS.into_iter().flat_map(|grid| [1, 2, 4].map(|floats| (grid, floats))) {
        assert_eq!(sums(&graph, size, &features, floats, grid), expected, "{grid:?}, {floats} floats");
    }
}

#[test]
fn rounding_is_the_same_under_any_grid_and_access_size() {
    let (graph, size) = with_degrees(&DEGREES);
    let features: Vec<_> =
        (0..size[0]).map(|node| Row([0.1, 1e5, -7.3, 1e-3].map(|x| x / (node + 3) as f32))).collect();
    let first = sums(&graph, size, &features, 1, GRIDS[0]);
    for (grid, floats) in GRIDS.into_iter().zip([4, 2, 1, 4]) {
        assert_eq!(sums(&graph, size, &features, floats, grid), first, "{grid:?}, {floats} floats");
    }
}

#[test]
fn a_random_graph_is_valid_and_the_same_under_any_grid() {
    for size @ [nodes, edges] in [[0, 0], [1, 0], [1, 9], [3, 100_000], [10, 20], [1000, 3], [777, 30_000]] {
        let graph = random(size, 5, GRIDS[0]);
        let (offsets, sources) = graph.split_at(nodes as usize + 1);
        assert!(offsets.is_sorted() && offsets[0] == 0 && offsets[nodes as usize] == edges, "{size:?}");
        assert!(sources.iter().all(|&source| source < nodes), "{size:?}");
        assert!(GRIDS.into_iter().all(|grid| random(size, 5, grid) == graph), "{size:?}");
    }
}

#[test]
fn random_in_degrees_vary_as_those_of_independent_edges_do() {
    const NODES: u32 = 10_007;
    for mean in [1, 20, 500] {
        let offset = |node: u32| f64::from(random_word([NODES, NODES * mean], 9, node as usize));
        let squares = (0..NODES).map(|node| (offset(node + 1) - offset(node) - f64::from(mean)).powi(2));
        // A Poisson distribution's variance is its mean.
        let ratio = squares.sum::<f64>() / f64::from(NODES * mean);
        assert!((0.9..1.1).contains(&ratio), "at a mean of {mean}, the variance is {ratio} times that");
    }
}
