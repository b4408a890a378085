//! Crates for rust-cuda 0.2 begin with `register_attr(nvvm_internal)`, which rustc no longer has.
//!
//! Their files are left alone. A wrapper around rustc gives it a copy of each such root without that, among links to the files
//! that lie around the real one.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tidegate_stamp::Package;

use crate::environment::{hash, watch};

const ATTRIBUTE: &str = "register_attr(nvvm_internal)";

/// Writes the wrapper within `folder`, if any of `packages` needs one.
pub fn wrapper(packages: &[Package], folder: &Path) -> io::Result<Option<PathBuf>> {
    let mut swaps = String::new();
    for root in packages.iter().filter_map(|package| package.root().canonicalize().ok()) {
        let text = fs::read_to_string(&root)?;
        if !text.contains(ATTRIBUTE) {
            continue;
        }
        watch(&root);
        // `rust1` is a feature that has always been stable.
        let text = text.replace(ATTRIBUTE, "allow(stable_features)").replace("register_attr", "rust1");
        let (mirror, real) =
            (folder.join(format!("{:016x}", hash(&root))), root.ancestors().nth(2).unwrap_or(Path::new("/")));
        let copy = mirror.join(root.strip_prefix(real).map_err(io::Error::other)?);
        for (own, real) in copy.ancestors().zip(root.ancestors()).take(2) {
            link_siblings(own, real)?;
        }
        if fs::read_to_string(&copy).ok().as_ref() != Some(&text) {
            fs::write(&copy, text)?;
        }
        let [root, copy, mirror, real] = [&root, &copy, &mirror, real].map(quoted);
        swaps += &format!(
            "  [ \"$argument\" -ef {root} ] && set -- \"$@\" --remap-path-prefix={mirror}={real} && argument={copy}\n"
        );
    }
    if swaps.is_empty() {
        return Ok(None);
    }
    let script = folder.join(format!("{:016x}.sh", hash(&swaps)));
    fs::write(
        &script,
        format!("#!/bin/sh\nfor argument; do\n  shift\n{swaps}  set -- \"$@\" \"$argument\"\ndone\nexec \"$@\"\n"),
    )?;
    fs::set_permissions(&script, Permissions::from_mode(0o755)).map(|()| Some(script))
}

/// Puts beside `own` a link to everything that is beside `real`.
fn link_siblings(own: &Path, real: &Path) -> io::Result<()> {
    let (Some(folder), Some(real_folder)) = (own.parent(), real.parent()) else { return Ok(()) };
    fs::create_dir_all(folder)?;
    for sibling in fs::read_dir(real_folder)? {
        let sibling = sibling?;
        let link = folder.join(sibling.file_name());
        if link != own && !link.is_symlink() {
            symlink(sibling.path(), link)?;
        }
    }
    Ok(())
}

fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
