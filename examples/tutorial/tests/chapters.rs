//! Compares the chapters in docs/tutorial with this package's programs.
//!
//! A `rust` block must be a run of whole lines from one of this package's files, so it is compiled with them. A chapter ends
//! in three blocks: a whole program, the command that runs it, and what it prints.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};

const RUN: &str = "cargo run -p tutorial --bin ";

struct Block {
    language: String,
    text: String,
}

fn files_in(folder: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn pages() -> impl Iterator<Item = (PathBuf, Vec<Block>)> {
    files_in("../../docs/tutorial").map(|page| {
        let markdown = fs::read_to_string(&page).unwrap();
        let (mut events, mut blocks) = (Parser::new(&markdown), Vec::new());
        while let Some(event) = events.next() {
            if let Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) = event {
                let lines = events.by_ref().map_while(|event| match event {
                    Event::Text(text) => Some(text.into_string()),
                    _ => None,
                });
                blocks.push(Block { language: language.into_string(), text: lines.collect() });
            }
        }
        (page, blocks)
    })
}

/// Each line with no indentation, and with a line break on both sides.
fn flattened(code: &str) -> String {
    code.lines().fold("\n".into(), |all, line| all + line.trim_start() + "\n")
}

/// Addresses differ from run to run.
fn without_addresses(output: &str) -> String {
    let mut pieces = output.split("0x");
    let first = pieces.next().unwrap().to_owned();
    pieces.fold(first, |all, piece| all + "0x" + piece.trim_start_matches(|digit: char| digit.is_ascii_hexdigit()))
}

#[test]
fn every_rust_block_is_quoted_from_the_package() {
    let files =
        files_in("src/bin").chain(files_in("kernels/src")).chain(["build.rs".into(), "../own_kernel/build.rs".into()]);
    let sources = Vec::from_iter(files.map(|file| flattened(&fs::read_to_string(file).unwrap())));
    for (page, blocks) in pages() {
        for Block { text, .. } in blocks.iter().filter(|block| block.language.starts_with("rust")) {
            let is_quoted = sources.iter().any(|source| source.contains(&flattened(text)));
            assert!(is_quoted, "{} shows code that no file has:\n{text}", page.display());
        }
    }
}

#[test]
fn every_chapter_ends_in_a_whole_program_and_what_it_prints() {
    let programs = Path::new(env!("CARGO_BIN_EXE_first_kernel")).parent().unwrap();
    let mut not_shown = BTreeSet::from_iter(files_in("src/bin"));
    let is_chapter = |page: &Path| page.file_name().unwrap().to_str().unwrap().starts_with(char::is_numeric);
    for (page, blocks) in pages().filter(|(page, _)| is_chapter(page)) {
        let page = page.display();
        let [.., code, command, output] = &blocks[..] else { panic!("{page} has too few blocks") };
        let name = command.text.trim().strip_prefix(RUN).unwrap_or_else(|| panic!("{page} lacks `{RUN}NAME`"));

        let file = PathBuf::from(format!("src/bin/{name}.rs"));
        let source = fs::read_to_string(&file).unwrap();
        let (_heading, program) = source.split_once("\n\n").unwrap();
        assert!(code.text == program, "{page} should show this program:\n{program}");
        not_shown.remove(&file);

        let run = Command::new(programs.join(name)).env("TIDEGATE_DEVICE", "sim").output().unwrap();
        assert!(run.status.success(), "{name} failed: {}", String::from_utf8_lossy(&run.stderr));
        let printed = String::from_utf8(run.stdout).unwrap();
        assert!(without_addresses(&output.text) == without_addresses(&printed), "{page} should show:\n{printed}");
    }
    assert!(not_shown.is_empty(), "no chapter shows {not_shown:?}");
}
