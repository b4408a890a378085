//! Checks the manual as text: that its links lead somewhere, and that none of its Rust escapes the compiler.
//!
//! `host/src/manual.rs` makes doctests of the pages' Rust blocks. The tutorial's blocks are quoted from its programs instead,
//! which `examples/tutorial/tests` checks.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// What may follow a block's opening fence. `no_run` is for build scripts, which work only under cargo.
const LANGUAGES: [&str; 9] = ["rust", "rust,no_run", "rust,test_harness", "c", "csv", "python", "sh", "text", "toml"];

fn pages_in(folder: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() && path.starts_with("./docs") {
            pages.extend(pages_in(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

/// The Markdown files at the top of the repository, and all those under `docs`.
fn pages() -> Vec<PathBuf> {
    pages_in(Path::new("."))
}

fn events(page: &Path) -> Vec<Event<'static>> {
    Parser::new_ext(&fs::read_to_string(page).unwrap(), Options::ENABLE_TABLES).map(Event::into_static).collect()
}

/// The text of `events`, up to the end of the heading or the code block that they begin in.
fn text_of(events: &[Event]) -> String {
    let inside = events.iter().take_while(|event| !matches!(event, Event::End(TagEnd::Heading(_) | TagEnd::CodeBlock)));
    inside
        .filter_map(|event| if let Event::Text(text) | Event::Code(text) = event { Some(&**text) } else { None })
        .collect()
}

/// Whether the page has a heading to which GitHub gives this anchor.
fn has_anchor(page: &Path, anchor: &str) -> bool {
    let events = events(page);
    (0..events.len()).filter(|&at| matches!(events[at], Event::Start(Tag::Heading { .. }))).any(|at| {
        let heading = text_of(&events[at..]).to_lowercase().replace(' ', "-");
        heading.chars().filter(|&letter| letter.is_alphanumeric() || "-_".contains(letter)).eq(anchor.chars())
    })
}

fn assert_none(problems: Vec<String>) {
    assert!(problems.is_empty(), "\n{}", problems.join("\n"));
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages().into_iter().chain(["benches/traces/README.md".into()]) {
        for event in events(&page) {
            let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event else { continue };
            let (file, anchor) = dest_url.split_once('#').unwrap_or((&dest_url, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let is_found = target.exists() && (anchor.is_empty() || has_anchor(&target, anchor));
            if !is_found && !file.starts_with("https://") {
                broken.push(format!("{} links to {dest_url}", page.display()));
            }
        }
    }
    assert_none(broken);
}

#[test]
fn every_page_outside_the_tutorial_is_a_doctest() {
    let listed = ["host/src/manual.rs", "host/ops/src/lib.rs"].map(|file| fs::read_to_string(file).unwrap()).concat();
    let pages = pages().into_iter().filter(|page| !page.starts_with("./docs/tutorial"));
    let left_out = pages.filter(|page| !listed.contains(&format!("{:?}", page.strip_prefix(".").unwrap())));
    assert_none(left_out.map(|page| format!("host/src/manual.rs lacks {}", page.display())).collect());
}

#[test]
fn no_block_of_rust_is_skipped() {
    let mut skipped = Vec::new();
    for page in pages() {
        let events = events(&page);
        for (at, event) in events.iter().enumerate() {
            let Event::Start(Tag::CodeBlock(kind)) = event else { continue };
            let language = if let CodeBlockKind::Fenced(language) = kind { &**language } else { "" };
            let code = text_of(&events[at..]);
            let problem = match language {
                _ if !LANGUAGES.contains(&language) => format!("must be marked as one of {LANGUAGES:?}"),
                "rust" if code.contains("#[test]") => "needs `rust,test_harness`, or its test is not compiled".into(),
                "rust,no_run" if !code.contains("tidegate_build") => "is no build script, so it can be run".into(),
                _ => continue,
            };
            skipped.push(format!("in {}, this block {problem}:\n{code}", page.display()));
        }
    }
    assert_none(skipped);
}
