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

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Lookalike {
    #[error("a profiler's Chrome trace, not a memory snapshot")]
    ChromeTrace,
    #[error("a page of PyTorch's memory viewer, not the snapshot that it shows")]
    ViewerPage,
    #[error("a web page or a drawing, not a memory snapshot")]
    OtherMarkup,
    #[error("JSON, which is neither a PyTorch memory snapshot nor a CSV trace")]
    OtherJson,
    #[error("a Git LFS pointer, and `git lfs pull` fetches the file that it stands for")]
    LfsPointer,
}

impl Lookalike {
    /// What a file that starts with `head` is, if that is plain to see.
    pub fn of(head: &str) -> Option<Self> {
        let head = head.trim_start();
        let has_any = |marks: &[&str]| marks.iter().any(|mark| head.contains(mark));
        if is_json(head) {
            Some(if has_any(&PROFILER_MARKS) { Self::ChromeTrace } else { Self::OtherJson })
        } else if head.starts_with('<') || head.starts_with(WEB_ARCHIVE) {
            Some(if has_any(&VIEWER_MARKS) { Self::ViewerPage } else { Self::OtherMarkup })
        } else {
            head.starts_with(LFS_POINTER).then_some(Self::LfsPointer)
        }
    }
}

/// Whether `head` opens an object, or a list of objects or of lists. A log's `[rank 0]` does not.
fn is_json(head: &str) -> bool {
    let mut visible = head.chars().filter(|c| !c.is_whitespace());
    matches!((visible.next(), visible.next()), (Some('{'), Some('"')) | (Some('['), Some('{' | '[')))
}
