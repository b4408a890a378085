//! The decoder against what Python writes, and against what it never would.

use super::{Pickle, Value, decode};
use crate::trace::Op::{Alloc, Free};
use crate::trace::tests::{assert_refused, outline, parse};
use crate::trace::{Frame, limits, read};

/// One snapshot as Python wrote it in each protocol; `make_pickles.py` is beside them.
fn in_every_protocol() -> impl Iterator<Item = Vec<u8>> {
    (0..=5).map(|n| std::fs::read(format!("tests/data/protocol-{n}.pickle")).unwrap())
}

fn nested_lists(depth: usize) -> Vec<u8> {
    format!("{}{}.", "]".repeat(depth), "a".repeat(depth - 1)).into_bytes()
}

#[test]
fn every_protocol_gives_the_same_trace() {
    const LARGE: u64 = 5 << 30;
    for file in in_every_protocol() {
        let trace = parse(file);
        let expected = [(Alloc, 0, 300, 0), (Alloc, 1, LARGE, 1), (Free, 1, LARGE, 1)];
        assert_eq!(outline(&trace), expected);
        assert_eq!(trace.frames(1)[0], Frame { file: "C:\\users\\é\n模型🙂.py", line: 70_000, function: "<module>" });
    }
}

#[test]
fn a_pickle_that_is_cut_anywhere_is_called_truncated() {
    for file in in_every_protocol() {
        // Any shorter, and protocol 0 cannot be told from text.
        for length in 4..file.len() {
            assert_refused(&file[..length], "truncated");
        }
    }
}

#[test]
fn a_changed_byte_gives_a_sound_trace_or_a_one_line_error() {
    for file in in_every_protocol() {
        for position in 0..file.len() {
            let mut changed = file.clone();
            changed[position] ^= 1 << (position % 8);
            match read(&changed[..], 0, None) {
                Ok(trace) => assert!(trace.peak_step < trace.steps.len()),
                Err(error) => assert!(!format!("{error:#}").contains('\n')),
            }
        }
    }
}

#[test]
fn a_reference_is_the_same_object_and_sees_later_changes() {
    // `inner = []; outer = (inner, inner)`, with 7 appended to `inner` afterwards.
    let Pickle { heap, root } = decode(&b"]\x94h\0K\x07a\x86."[..]).unwrap();
    let Value::List(outer) = root else { panic!("{root:?} is no list") };
    let &[Value::List(first), Value::List(second)] = heap.items(outer) else {
        panic!("{:?} are not two lists", heap.items(outer))
    };
    assert_eq!(first, second);
    assert_eq!(heap.items(first), [Value::Int(7)]);
}

#[test]
fn doubling_references_cost_a_word_each() {
    // `x = (x, x)` a hundred times: a tree would have 2^100 leaves.
    let file = [&b"N"[..], &b"2\x86".repeat(100), b"."].concat();
    assert_eq!(decode(&file[..]).unwrap().heap.item_count(), 200);
}

#[test]
fn integers_keep_their_sign_and_width() {
    let integers: [(&[u8], i128); 6] = [
        (b"\x8a\x00.", 0),
        (b"J\xff\xff\xff\xff.", -1),
        (b"M\xff\xff.", 65_535),
        (b"\x8a\x05\0\0\0\0\xff.", -(1 << 32)),
        (b"\x8a\x09\0\0\0\0\0\0\0\x80\0.", 1 << 63),
        (b"L-5000000000L\n.", -5_000_000_000),
    ];
    for (file, expected) in integers {
        let Pickle { heap, root } = decode(file).unwrap();
        assert_eq!(heap.int(root), Some(expected));
    }
}

#[test]
fn sets_and_bytes_are_plain_data() {
    // `({1}, frozenset([2]), b"x", bytearray())`
    let file = b"\x80\x05(\x8f(K\x01\x90(K\x02\x91C\x01x\x96\0\0\0\0\0\0\0\0t.";
    assert_eq!(decode(&file[..]).unwrap().heap.item_count(), 1 + 1 + 4);
}

#[test]
fn a_pickle_that_names_code_is_refused_with_the_name() {
    let expected = "refers to Python code (`math.sqrt`)";
    assert_refused(b"\x80\x02cmath\nsqrt\nK\x04\x85R.", expected);
    assert_refused(b"\x80\x04\x8c\x04math\x8c\x04sqrt\x93K\x04\x85R.", expected);
}

#[test]
fn damage_is_reported_with_its_offset() {
    assert_refused(b"\x80\x04h\x09.", "byte 2: the pickle is damaged: a ref");
    assert_refused(b"\x80\x04\xff", "an instruction is unknown");
    assert_refused(b"\x80\x04](Na.", "lacks its operands");
    assert_refused(b"\x80\x04}(Nu.", "a key has no value");
    assert_refused(b"\x80\x04}Na.", "what is no list");
    assert_refused(b"\x80\x06}.", "uses protocol 6");
}

#[test]
fn nesting_is_allowed_up_to_the_limit() {
    assert!(decode(&nested_lists(limits::NESTING)[..]).is_ok());
    assert_refused(nested_lists(limits::NESTING + 1), "nested deeper");
    // Not even dropping these may overflow the stack.
    assert_refused(nested_lists(1_000_000), "nested deeper");
    assert_refused(format!("]{}", "(".repeat(1000)), "nested deeper");
}

#[test]
fn a_few_bytes_cannot_claim_much_memory() {
    assert_refused(b"\x80\x04Nr\xff\xff\xff\xff.", "decodes into more");
    assert_refused(b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f", "truncated");
    assert_refused("]".repeat(3_000_000), "decodes into more");
}
