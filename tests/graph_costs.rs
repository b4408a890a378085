//! What graphs take of the heap. The test has a program to itself, whose allocator counts.

#[path = "../benches/support/graph_costs.rs"]
#[expect(dead_code, reason = "times are for the benchmark")]
mod graph_costs;
pub mod support;

use graph_costs::{CASES, cost_at};
use support::with_deadline;

#[test]
fn at_ten_times_the_graphs_chains_nodes_or_replays_each_takes_at_most_twice_the_heap() {
    with_deadline(|| {
        let mut dearer = Vec::new();
        for &(name, size, case) in CASES {
            let (small, large) = (cost_at(size, case)?.heap, cost_at(10 * size, case)?.heap);
            dearer.extend((large > 2 * small).then(|| format!("{name}: {small} bytes at {size}, and then {large}")));
        }
        assert!(dearer.is_empty(), "{dearer:#?}");
        Ok(())
    });
}
