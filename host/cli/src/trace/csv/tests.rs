//! CSV as people and spreadsheets save it, and as they get it wrong.

use crate::trace::Op::{Alloc, Free};
use crate::trace::tests::{assert_refused, origins, outline, parse};
use crate::trace::{Origin, limits};

const PLAIN: &str = "op,id,size,stream\nalloc,7,100,5\nalloc,8,50,0\nfree,7,100,5\n";

#[track_caller]
fn assert_reads_as_plain(file: impl AsRef<[u8]>) {
    let expected = [(Alloc, 0, 100, 0), (Alloc, 1, 50, 1), (Free, 0, 100, 0)];
    assert_eq!(outline(&parse(file)), expected);
}

fn below_header(rows: &str) -> String {
    format!("op,id,size,stream\n{rows}")
}

#[test]
fn every_line_end_reads_alike_and_counts_once() {
    for end in ["\n", "\r\n", "\r"] {
        let file = PLAIN.replace('\n', end);
        assert_reads_as_plain(&file);
        assert_reads_as_plain(file.trim_end());
        assert_eq!(origins(&parse(file)), [2, 3, 4].map(Origin::Line));
    }
}

#[test]
fn utf_8_and_utf_16_read_alike_with_or_without_a_mark() {
    for text in [PLAIN.to_owned(), format!("\u{feff}{PLAIN}")] {
        assert_reads_as_plain(&text);
        for encode in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_reads_as_plain(Vec::from_iter(text.encode_utf16().flat_map(encode)));
        }
    }
}

#[test]
fn the_separator_is_found_or_declared() {
    for separator in [";", "\t", "|"] {
        assert_reads_as_plain(PLAIN.replace(',', separator));
    }
    assert_reads_as_plain(format!("sep=;\n{}", PLAIN.replace(',', ";")));
    assert_reads_as_plain(format!("\"sep=:\"\n{}", PLAIN.replace(',', ":")));
}

#[test]
fn letter_case_padding_and_quotes_do_not_matter() {
    assert_reads_as_plain(PLAIN.to_uppercase());
    assert_reads_as_plain(PLAIN.replace(',', " ,\u{a0}"));
    assert_reads_as_plain(PLAIN.replace('\n', ",,\n"));
    for between in ["\",\"", "\" , \""] {
        let quote = |line: &str| format!("\"{}\"\n", line.replace(',', between));
        assert_reads_as_plain(String::from_iter(PLAIN.lines().map(quote)));
    }
}

#[test]
fn columns_may_come_in_any_order_among_others() {
    assert_reads_as_plain(
        ",stream,size,\"a\nnote\",id,op\n0,5,100,\"x, \"\"y\"\"\",7,alloc\n\
         1,0,50,,8,alloc\n2,5,100,z,7,free\n",
    );
}

#[test]
fn any_title_is_passed_over() {
    let titles: [&[u8]; 6] = [
        b"Run 3; GPT-2, batch 8\n,,,\n\n",
        b"(draft)\n",
        b"\"unclosed\n",
        b"sorted by,id,size\n",
        b"\x80 caf\xe9\n",
        b"\xef\xbb\xbf\xef\xbb\xbf\n",
    ];
    for title in titles {
        assert_reads_as_plain([title, PLAIN.as_bytes()].concat());
    }
}

#[test]
fn blank_rows_and_a_repeated_header_are_passed_over() {
    assert_reads_as_plain(PLAIN.replace('\n', "\n\n , ,,\n\u{feff}op,id,size,stream\n"));
    assert_reads_as_plain(format!("{PLAIN}\x1a"));
}

#[test]
fn a_quote_that_never_closes_in_an_extra_column_does_not_swallow_the_rest() {
    assert_refused("op,id,size,note\nalloc,0,8,\"a\nalloc,1,8,b", "line 2: a quote opens here");
}

#[test]
fn an_error_counts_titles_blank_rows_and_lines_within_quotes() {
    let file = "title\r\n\r\nop,id,size,note\r\nalloc,0,8,\"a\r\n\r\nb\"\r\n\r\n,,\r\nfree,1,8,\r\n";
    assert_refused(file, "line 9: free of unknown id 1");
}

#[test]
fn an_id_names_a_new_block_after_its_free() {
    let trace = parse(below_header("alloc,0,8,0\nfree,0,8,0\nalloc,0,0,0"));
    let expected = [(Alloc, 0, 8, 0), (Free, 0, 8, 0), (Alloc, 1, 0, 0)];
    assert_eq!(outline(&trace), expected);
}

#[test]
fn the_peak_is_at_the_first_step_that_reaches_it() {
    let trace = parse(below_header("alloc,0,8,0\nalloc,1,4,0\nfree,0,8,0\nalloc,2,8,0"));
    assert_eq!((trace.peak_live.0, trace.peak_step), (12, 1));
}

#[test]
fn a_free_takes_what_it_leaves_empty_from_its_alloc_and_may_come_from_another_stream() {
    assert_reads_as_plain(PLAIN.replace("free,7,100,5", "free,7,,"));
    let trace = parse(below_header("alloc,0,8,3\nfree,0,8,4"));
    assert_eq!(outline(&trace), [(Alloc, 0, 8, 0), (Free, 0, 8, 1)]);
}

#[test]
fn without_a_stream_column_there_is_one_stream() {
    assert_eq!(parse("op,id,size\nalloc,0,8\nalloc,1,8").stream_count, 1);
}

#[test]
fn a_faulty_header_is_explained() {
    for (header, expected) in [
        ("op,id,bytes,stream", "line 1: the header has no `size`"),
        ("op,id,size,size", "line 1: the header has two `size`"),
        ("op,id,size,stream_id", "has `stream_id` but no `stream`"),
        ("title", "line 2: a step comes before any header"),
    ] {
        assert_refused(format!("{header}\nalloc,0,8,0\n"), expected);
    }
    assert_refused(format!("alloc,0x10,8.0,0\n{PLAIN}"), "line 1: a step comes before any header");
    assert_refused(below_header("\n"), "no steps below the header");
}

#[test]
fn a_bad_row_is_refused_with_its_line_and_cause() {
    for (row, expected) in [
        ("malloc,1,8,0", "the op is `malloc`"),
        ("\x1b[2J,1,8,0", "the op is `\\u{1b}[2J`"),
        (",1,8,0", "the op is empty"),
        ("alloc,,8,0", "the id is empty"),
        ("alloc,1,,0", "the size is empty"),
        ("alloc,1,8,", "the stream is empty"),
        ("alloc,1,-8,0", "the size `-8` is not a whole number"),
        ("alloc,1,\"1,024\",0", "the size `1,024` is ambiguous"),
        ("alloc,1,1,024,0", "expected 4 cells"),
        ("free,0", "expected 4 cells"),
        ("alloc,1,\"8,0\nalloc,2,8,0", "a quote opens here"),
        ("alloc,0,8,0", "alloc of id 0, which is still live since line 2"),
        ("free,0,9,0", "free of id 0 with size 9, but line 2 allocated it with size 8"),
        ("alloc,1,18446744073709551615,0", "the sizes add up to more than 64 bits"),
    ] {
        let file = below_header(&format!("alloc,0,8,0\n{row}\n"));
        assert_refused(file, &format!("line 3: {expected}"));
    }
}

#[test]
fn streams_are_allowed_up_to_the_limit() {
    let on_streams = |count| {
        let rows = (0..count).map(|i| format!("alloc,{i},8,{i}\n"));
        below_header(&String::from_iter(rows))
    };
    let most = limits::STREAMS;
    assert_eq!(parse(on_streams(most)).stream_count, most);
    assert_refused(on_streams(most + 1), "line 1026: more than the limit");
}

#[test]
fn a_row_is_allowed_up_to_the_limit() {
    let of_length = |length: usize| below_header(&format!("alloc,0,8,0{}", ",".repeat(length - 11)));
    assert_eq!(parse(of_length(limits::ROW_BYTES)).allocations, 1);

    let too_long = "line 2: the row is longer";
    assert_refused(of_length(limits::ROW_BYTES + 1), too_long);
    let runaway_quote = format!("\"{}", "\n".repeat(2 * limits::ROW_BYTES));
    assert_refused(below_header(&runaway_quote), too_long);
}

#[test]
fn endless_titles_and_blank_rows_are_refused() {
    let titles = "title\n".repeat(limits::TITLE_LINES as usize);
    assert_reads_as_plain(format!("{titles}{PLAIN}"));
    assert_refused(format!("title\n{titles}{PLAIN}"), "no header");

    let blanks = "\n".repeat(limits::IDLE_ROWS + 1);
    assert_refused(below_header(&blanks), "rows that hold no step");
}
