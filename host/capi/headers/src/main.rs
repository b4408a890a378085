//! Generates the C interface's header and the adapter's from the Rust source. Both are committed, so that users need no
//! cbindgen. Running this writes them, and its test fails while one is stale.

use std::fs;
use std::path::{Path, PathBuf};

use cbindgen::{Builder, Config};

/// Each header's path and text.
fn headers() -> [(PathBuf, String); 2] {
    let capi = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let generate = |config: &str, sources: &[&str]| {
        let builder = Builder::new().with_config(Config::from_file(capi.join("headers").join(config)).unwrap());
        let builder = sources.iter().fold(builder, |builder, source| builder.with_src(capi.join("src").join(source)));
        let mut text = Vec::new();
        builder.generate().unwrap().write(&mut text);
        String::from_utf8(text).unwrap()
    };
    // A status is a plain number, since a newer library may give one that the header does not list.
    let public = generate("tidegate.toml", &["checked.rs", "failure.rs", "hooks.rs"])
        .replace("typedef enum tidegate_status {", "typedef int32_t tidegate_status;\nenum {")
        .replace("} tidegate_status;", "};")
        .replace("enum tidegate_status ", "tidegate_status ")
        .replace("TIDEGATE_STATUS_", "TIDEGATE_");
    let adapter = generate("adapter.toml", &["failure.rs", "tensor.rs", "torch/mod.rs"]);
    [(capi.join("include/tidegate.h"), public), (capi.join("python/tidegate/adapter.h"), adapter)]
}

fn main() -> std::io::Result<()> {
    headers().into_iter().try_for_each(|(path, text)| fs::write(path, text))
}

#[test]
fn the_headers_are_up_to_date() {
    for (path, text) in headers() {
        let is_fresh = fs::read_to_string(&path).unwrap() == text;
        assert!(is_fresh, "{} is stale. Run: cargo run -p tidegate-headers", path.display());
    }
}
