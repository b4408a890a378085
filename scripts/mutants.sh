#!/usr/bin/env bash
# Shows that the checks can fail: breaks the library in one small way at a time, in a scratch copy, and
# requires that the tests notice.
#
#   scripts/mutants.sh            faults for the property tests to find, with the race checker and without, or the memory tests
#   scripts/mutants.sh barriers   each barrier and fence of the scans and sorts left out, for the simulated device to find
#   scripts/mutants.sh loom       faults that only some interleavings show, for the loom tests to find
set -euo pipefail
cd "$(dirname "$0")/.."

CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
scratch=$CARGO_TARGET_DIR/mutants
export CARGO_TARGET_DIR TIDEGATE_DEVICE=sim PROPTEST_MAX_SHRINK_ITERS=0 RUST_BACKTRACE=0
# Each build differs from the last by a line.
export CARGO_INCREMENTAL=1
log="$scratch/log"

rm -rf "$scratch/tree"
mkdir -p "$scratch/tree"
tar --create --exclude=./.git --exclude=target --exclude-caches-all . | tar --extract --touch --directory "$scratch/tree"
cd "$scratch/tree"
# The copy shares the original's build folder, for its dependencies. Only a version tells cargo that it is another crate.
sed --in-place --regexp-extended 's/^(version = ".*)"$/\1+mutant"/' Cargo.toml

give_up() {
    cat "$log" >&2
    echo "error: $1" >&2
    exit 1
}

# must_fail TEST COMMAND...: the command must get as far as running the test, and then fail.
must_fail() {
    local test=$1
    shift
    if "$@" "$test" >"$log" 2>&1; then give_up "$test did not notice"; fi
    grep --quiet '^running 1 test' "$log" || give_up "$test did not run"
    echo "  caught by $test"
}

properties() {
    for test in programs_on_one_thread results_are_right_with_the_race_checker_off; do
        must_fail "$test" env TIDEGATE_CASES=5000 cargo test --test properties
    done
}

memory() {
    must_fail "$1" cargo test --test memory
}

unit() {
    must_fail "$1" cargo test --lib
}

loom_test() {
    must_fail "$1" scripts/loom.sh
}

# mutant DESCRIPTION FILE OLD NEW CHECK...: runs the check with OLD replaced by NEW.
mutant() {
    local file="host/src/$2" old=$3 new=$4 source
    echo "$1"
    shift 4
    source=$(<"$file")
    : >"$log"
    [[ $source == *"$old"* ]] || give_up "$file no longer has: $old"
    printf '%s\n' "${source/"$old"/"$new"}" >"$file"
    "$@"
    printf '%s\n' "$source" >"$file"
}

# The kernels that lean on the memory model, each with the test that must notice a barrier's or a fence's absence there.
barriers=(
    "device/src/thread.rs tidegate kernels the_grids_barrier_orders_accesses_under_every_schedule"
    "device/src/block/scan.rs tidegate kernels a_block_of_any_shape_reduces_and_scans_in_order"
    "device/src/block/shared_tile.rs tidegate kernels a_tile_goes_through_every_exchange_in_turn"
    "device/src/block/sort.rs tidegate kernels a_block_sorts_by_a_digit_twice_in_a_row"
    "device/ops/src/arrays/look_back.rs tidegate-ops ops a_reduction_and_a_scan_are_right_in_any_schedule"
    "device/ops/src/arrays/histogram.rs tidegate-ops ops a_selection_and_a_histogram_are_right_in_any_schedule"
    "device/ops/src/arrays/sort.rs tidegate-ops ops a_sort_is_right_in_any_schedule"
    "device/ops/src/arrays/top_k.rs tidegate-ops ops top_k_is_right_in_any_schedule"
)

# Makes each barrier and fence in a file depend on MUTANT, which names the one to leave out. So one build serves them all.
make_optional() {
    perl -i -pe '
        sub kept {
            my $is_named = sprintf(q{std::env::var("MUTANT").is_ok_and(|it| it == "%s:%d")}, $ARGV, $.);
            "({ static IS_NAMED: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| $is_named); !*IS_NAMED })"
        }
        next if m{^\s*//};
        s/^\s*\K(thread::)?(sync_threads|Lanes::ALL\.sync|fence)\((|Release.*?|Acquire.*?)\);/"if " . kept() . " { $& }"/e;
    ' "$1"
}

case "${1:-}" in
'')
    mutant "the tracker adds no waits" buffer/tracker.rs \
        'queue.follow_all(&missing)' 'Ok(drop(missing))' properties
    mutant "a write does not wait for reads" buffer/tracker.rs \
        'Access::Write => &self.all,' 'Access::Write => &self.writes,' properties
    mutant "a replay does not wait for other uses of its buffers" buffer/in_graphs/group.rs \
        'work.insert(point);' '_ = point;' properties
    mutant "the caching allocator reuses a piece at once" allocator/caching/arena.rs \
        'let mut state = arena.state.lock();' 'let (mut state, after, free_list) = (arena.state.lock(), Points::default(), FreeList::IDLE);' properties
    mutant "the pinned pool reuses a buffer at once" allocator/pinned/cache.rs \
        'if !is_busy {' 'if !is_busy || self.busy.withdraw(serial) {' properties
    mutant "a request gives up once it has waited for the frees" allocator/out_of_memory/request.rs \
        '&& self.space.cannot_fit(self.demand.bytes) {' '{' unit a_request_that_loses_every_race_is_served_once_it_is_alone
    mutant "a hole of less than two pages gives none back" allocator/caching/shrink.rs \
        'hole.bytes < SURE_HOLE' 'hole.bytes == 0' memory a_request_is_refused_only_if_it_cannot_fit
    mutant "the work on unassigned pieces is asked about only when the cache runs dry" allocator/caching/arena.rs \
        'if state.cache.must_collect ||' 'if' memory a_reader_that_is_always_a_batch_behind_costs_little_more_than_a_batch
    mutant "a shortened buffer gives back its pages at once" allocator/memory_group/growable.rs \
        'after(work(), release)' 'after((work(), Points::default()).1, release)' memory shortening_never_waits_and_its_pages_outlast
    mutant "a replay does not check its fixed ranges" graph/lengths.rs \
        'if needed <= present' 'if true' memory a_graph_is_refused_while_a_fixed_range_has_gone
    mutant "a sleep does not wait for the threads that are using its group" allocator/memory_group/uses.rs \
        'uses.threads.is_empty().then(|| uses.all_work())' 'Some(uses.all_work())' memory a_sleep_waits_for_another_threads_raw_scope
    ;;
barriers)
    for entry in "${barriers[@]}"; do make_optional "${entry%% *}"; done
    for entry in "${barriers[@]}"; do
        read -r file package program test <<<"$entry"
        cargo test --package "$package" --test "$program" "$test" >"$log" 2>&1 || give_up "$test fails with no mutant"
        names=$(grep -oP 'it == "\K[^"]*' "$file") || give_up "$file has no barrier"
        for name in $names; do
            echo "without $name"
            must_fail "$test" env MUTANT="$name" cargo test --package "$package" --test "$program"
        done
    done
    ;;
loom)
    mutant "a stream is said to follow a point before its wait is queued" timeline/queue.rs \
        'let wait = ||' 'self.timeline.learn(mark, false); let wait = ||' \
        loom_test a_thread_skips_a_wait_only_once_another_has_queued_it
    mutant "the count is read after the event is recorded" timeline/recording.rs \
        'Mark { point, part' 'Mark { point: self.counters.tail(), part' \
        loom_test an_event_covers_no_tick_whose_work_was_queued_behind_it
    mutant "a timeline's loss is a flag, which can land on its next stream" timeline/point.rs \
        'ended.fetch_max(self.tick.0, SeqCst)' 'ended.fetch_max(u64::MAX, SeqCst)' \
        loom_test a_fault_that_is_confirmed_late_says_nothing_of_the_next_stream_on_the_timeline
    mutant "a replay does not wait for its lock" buffer/in_graphs/lock.rs \
        'if is_granted {' 'if is_granted || true {' \
        loom_test a_replay_and_a_write_on_another_thread_are_ordered_one_way_or_the_other
    mutant "a change wakes no future" wait/signal.rs \
        '.for_each(Waker::wake);' '.for_each(drop);' \
        loom_test a_change_wakes_the_future_that_waits_for_it
    mutant "a change wakes nobody" wait/signal.rs \
        'self.changed.notify_all();' '' \
        loom_test a_recorded_layer_succeeds_and_a_later_one_is_abandoned
    mutant "the limit is checked and charged in two steps" allocator/ledger.rs \
        'self.held.fetch_update(SeqCst, SeqCst, within_limit)' \
        'within_limit(self.held.load(SeqCst)).map(|_| self.held.fetch_add(bytes, SeqCst)).ok_or(())' \
        loom_test two_sources_that_race_for_the_last_page_do_not_both_get_it
    mutant "a waiter gives up while work beside still has the memory" allocator/out_of_memory/request.rs \
        '!has_work_beside || waiter.breaks_deadlock(available)' 'true || !has_work_beside || waiter.breaks_deadlock(available)' \
        loom_test a_waiter_gets_the_memory_of_work_that_frees_it_and_ends
    ;;
*)
    echo "usage: $0 [barriers|loom]" >&2
    exit 2
    ;;
esac
echo "every mutant was caught"
