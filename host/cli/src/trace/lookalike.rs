//! Names the text files that people have to hand when they think that they have a trace.
//!
//! A CSV trace may have any title, so a file is judged here only once it has failed to read as one.

/// A page that PyTorch writes imports its viewer or, up to 2.0, holds `alloc_data`. One that a browser
/// saved has the viewer's address.
const VIEWER_MARKS: [&str; 4] = ["MemoryViz", "memory_viz", "Active Memory Timeline", "alloc_data"];
/// A profiler may write any amount of metadata before its events, or a bare list of them.
const PROFILER_MARKS: [&str; 3] = [r#""traceEvents""#, r#""deviceProperties""#, r#""ph""#];

const LFS_POINTER: &str = "version https://git-lfs";
/// How Chrome starts a page that it saves as a single file.
const WEB_ARCHIVE: &str = "From: <Saved by";

/// What a file that starts with `head` is, if that is plain to see.
pub fn describe(head: &str) -> Option<&'static str> {
    let head = head.trim_start();
    let has_any = |marks: &[&str]| marks.iter().any(|mark| head.contains(mark));
    let is_markup = head.starts_with('<') || head.starts_with(WEB_ARCHIVE);
    if is_json(head) && has_any(&PROFILER_MARKS) {
        Some("a profiler's Chrome trace, not a memory snapshot")
    } else if is_json(head) {
        Some("JSON, which is neither a PyTorch memory snapshot nor a CSV trace")
    } else if is_markup && has_any(&VIEWER_MARKS) {
        Some("a page of PyTorch's memory viewer, not the snapshot that it shows")
    } else if is_markup {
        Some("a web page or a drawing, not a memory snapshot")
    } else {
        head.starts_with(LFS_POINTER)
            .then_some("a Git LFS pointer, and `git lfs pull` fetches the file that it stands for")
    }
}

/// Whether `head` opens an object, or a list of objects or of lists. A log's `[rank 0]` does not.
fn is_json(head: &str) -> bool {
    let mut visible = head.chars().filter(|c| !c.is_whitespace());
    matches!((visible.next(), visible.next()), (Some('{'), Some('"')) | (Some('['), Some('{' | '[')))
}
