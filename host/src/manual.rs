//! Makes a doctest of each Rust block in the manual. `tests/manual.rs` fails if a page is missing here.

/// Each page documents an item of its own, so that a failure names the page and the line.
macro_rules! pages {
    ($($name:ident: $file:literal,)*) => {$(
        #[doc = include_str!(concat!("../../", $file))]
        struct $name;
    )*};
}

pages! {
    Readme: "README.md",
    Changelog: "CHANGELOG.md",
    Contributing: "CONTRIBUTING.md",
    Architecture: "docs/architecture.md",
    Async: "docs/async.md",
    Command: "docs/command.md",
    Graphs: "docs/graphs.md",
    Kernels: "docs/kernels.md",
    Llama: "docs/llama.md",
    Memory: "docs/memory.md",
    Names: "docs/names.md",
    Operations: "docs/operations.md",
    OtherLibraries: "docs/other-libraries.md",
    Performance: "docs/performance.md",
    Python: "docs/python.md",
    PyTorch: "docs/pytorch.md",
    Safety: "docs/safety.md",
    Sharing: "docs/sharing.md",
    Sleep: "docs/sleep.md",
    Streams: "docs/streams.md",
    Testing: "docs/testing.md",
    Tiles: "docs/tiles.md",
}
