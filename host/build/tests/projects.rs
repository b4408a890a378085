//! Users' projects, outside the checkout, built by cargo. They share its target folder, so they are built one at a time.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::TempDir;

const KERNEL: &str = "use tidegate_device::prelude::*;
#[kernel]
pub fn mark(out: &[Cell<u32>]) {
    out[0].set(1001);
    out[1].set(helper::NUMBER);
    out[2].set(if cfg!(feature = \"wide\") { 3003 } else { 4004 });
}";
const WITH_MEMBER: &str = "workspace.members = ['kernels']";
const COMPILE: &str = "tidegate_build::compile(\"kernels\")";

/// A program that prints its PTX, a kernel crate, and a crate that the kernels depend on.
struct Project {
    folder: TempDir,
    _alone: MutexGuard<'static, ()>,
}

impl Project {
    fn new(script: &str) -> Self {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let project = Self { folder: TempDir::with_prefix("a project ").unwrap(), _alone };
        project.program(WITH_MEMBER);
        project.write(
            "src/main.rs",
            r#"fn main() { print!("{}", include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"))) }"#,
        );
        project.script(script);
        let dependencies =
            format!("dependencies = {{ tidegate-device = {}, helper.path = '../helper' }}", ours("device"));
        project.package("kernels", "kernels", &format!("features.wide = []\n{dependencies}"));
        project.kernels(KERNEL);
        project.package("helper", "helper", "");
        project.write("helper/src/lib.rs", "#![no_std]\npub const NUMBER: u32 = 2002;");
        project.write("Cargo.lock", &fs::read_to_string(root().join("Cargo.lock")).unwrap());
        project
    }

    fn write(&self, file: &str, text: &str) {
        let file = self.folder.path().join(file);
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text)).unwrap();
    }

    fn package(&self, folder: &str, name: &str, rest: &str) {
        let manifest = format!("package = {{ name = '{name}', edition = '2024' }}\n{rest}");
        self.write(&format!("{folder}/Cargo.toml"), &manifest);
    }

    /// Writes the program's manifest, which has `rest` beside its dependency on the builder.
    fn program(&self, rest: &str) {
        self.package(".", "program", &format!("build-dependencies.tidegate-build = {}\n{rest}", ours("host/build")));
    }

    fn kernels(&self, source: &str) {
        self.write("kernels/src/lib.rs", source);
    }

    fn script(&self, body: &str) {
        self.write("build.rs", &format!("use tidegate_build::*;\nfn main() -> Result<()> {{ {body} }}"));
    }

    /// The PTX if it builds, and what cargo said.
    fn run_with(&self, variables: &[(&str, &str)]) -> (Option<String>, String) {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.arg("run").env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
        // It must not reach the build for the GPU, whose code it would change.
        cargo.env("CARGO_INCREMENTAL", "1");
        let output = cargo.envs(variables.iter().copied()).current_dir(&self.folder).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.success().then(|| text(output.stdout)), text(output.stderr))
    }

    #[track_caller]
    fn ptx(&self) -> String {
        let (ptx, log) = self.run_with(&[]);
        ptx.unwrap_or_else(|| panic!("{log}"))
    }

    #[track_caller]
    fn assert_ptx_has(&self, words: &[&str]) {
        let ptx = self.ptx();
        words.iter().for_each(|words| assert!(ptx.contains(words), "there is no {words} in {ptx}"));
    }

    #[track_caller]
    fn assert_fails_with(&self, words: &[&str]) {
        let (ptx, log) = self.run_with(&[]);
        assert!(ptx.is_none() && words.iter().all(|words| log.contains(words)), "{log}");
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

fn ours(folder: &str) -> String {
    format!("{{ path = {:?} }}", root().join(folder))
}

/// Makes the rest of a build script see a toolchain that has no source.
const NO_SOURCE: &str = "unsafe { std::env::set_var(\"RUSTC\", \"true\") };";

#[test]
#[ignore = "needs rust-src"]
fn a_change_to_the_crate_or_a_dependency_is_compiled_and_nothing_else_is() {
    let project = Project::new(COMPILE);
    project.assert_ptx_has(&["1001", "2002", "4004", ".target sm_75"]);
    assert!(!project.run_with(&[]).1.contains("Compiling"));
    project.kernels(&KERNEL.replace("1001", "55055"));
    project.assert_ptx_has(&["55055"]);
    project.write("helper/src/lib.rs", "pub const NUMBER: u32 = 66066;");
    project.assert_ptx_has(&["66066"]);

    // The host's build would have another stamp, though the GPU's compiles none of this file.
    let stamp_with = |text| {
        project.write("helper/src/for_the_host.rs", text);
        project.ptx().lines().find(|line| line.contains("// tidegate sources")).unwrap().to_owned()
    };
    project.write("helper/src/lib.rs", "pub const NUMBER: u32 = 1; #[cfg(unix)] mod for_the_host;");
    assert_ne!(stamp_with("// one"), stamp_with("// another"));
}

#[test]
#[ignore = "needs rust-src"]
fn a_mistake_reads_as_usual() {
    let project = Project::new(COMPILE);
    project.kernels(&KERNEL.replace("1001", "\"text\""));
    project.assert_fails_with(&["error[E0308]: mismatched types", "src/lib.rs:4:16", "did not compile for the GPU"]);
    project.script("compile(\"kernel\")");
    project.assert_fails_with(&["there is no kernel crate in"]);
}

#[test]
#[ignore = "needs rust-src"]
fn features_architectures_and_line_information_reach_the_ptx() {
    let options = "features([\"wide\"]).architectures([NvvmArch::Compute75, NvvmArch::Compute90a]).line_info(true)";
    let project = Project::new(&format!("Builder::new(\"kernels\").{options}.compile()"));
    let (feature, file) = ("// tidegate feature wide", "kernels/src/lib.rs\"");
    project.assert_ptx_has(&["3003", feature, ".target sm_75", ".target sm_90a", ".loc\t", file]);
}

#[test]
#[ignore = "needs rust-src"]
fn shipped_ptx_needs_no_rust_source_until_its_sources_change() {
    let shipping = "Builder::new(\"kernels\").shipped(\"shipped.ptx\").compile()";
    let project = Project::new(shipping);
    let (ptx, log) = project.run_with(&[("TIDEGATE_WRITE_PTX", "shipped.ptx")]);
    project.script(&format!("{NO_SOURCE} {shipping}"));
    assert_eq!(Some(project.ptx()), ptx, "{log}");

    project.kernels(&KERNEL.replace("1001", "55055"));
    project.assert_fails_with(&["rustup component add rust-src"]);

    // As in a published package.
    project.program("workspace = {}");
    fs::remove_dir_all(project.folder.path().join("kernels")).unwrap();
    assert_eq!(Some(project.ptx()), ptx);
}

#[test]
#[ignore = "needs rust-src"]
fn a_package_can_be_its_own_kernel_crate() {
    let project = Project::new("compile(\".\")");
    let dependencies = format!("dependencies = {{ tidegate-device = {}, helper.path = 'helper' }}", ours("device"));
    project.program(&format!("{WITH_MEMBER}\n{dependencies}"));
    project.write("src/lib.rs", KERNEL);
    project.assert_ptx_has(&[".entry mark("]);
}

#[test]
#[ignore = "needs rust-src"]
fn a_build_script_and_a_crate_for_rust_cuda_compile_unchanged() {
    let project = Project::new(COMPILE);
    let renamed = |name: &str, folder: &str| ours(folder).replace('}', &format!(", package = '{name}' }}"));
    let (builder, device) = (renamed("tidegate-build", "host/build"), renamed("tidegate-device", "device"));
    project.package(".", "program", &format!("{WITH_MEMBER}\nbuild-dependencies.cuda_builder = {builder}"));
    project.write(
        "build.rs",
        r#"fn main() {
            let out = std::path::PathBuf::from(std::env::var("OUT_DIR").unwrap());
            cuda_builder::CudaBuilder::new("kernels").copy_to(out.join("kernels.ptx")).build().unwrap();
        }"#,
    );
    let library = format!("lib.crate-type = ['cdylib', 'rlib']\ndependencies.cuda_std = {device}");
    project.package("kernels", "kernels", &library);
    project.kernels(&fs::read_to_string(root().join("tests/kernel_crates/rust_cuda/src/lib.rs")).unwrap());
    project.assert_ptx_has(&[".entry add(", "ld.shared", "atom.relaxed.gpu.shared.add"]);
}

#[test]
#[ignore = "needs rust-src"]
fn a_crate_with_rust_cudas_old_header_compiles_unchanged() {
    let project = Project::new(COMPILE);
    let header =
        "#![cfg_attr(target_os = \"cuda\", no_std, feature(register_attr), register_attr(nvvm_internal))]\nmod inner;";
    let inner = "use tidegate_device::*;
        #[address_space(constant)]
        static TABLE: [u32; 2] = [include!(\"../number.rs\"), 2];
        #[kernel]
        pub unsafe fn old(i: usize, out: *mut u32) {
            let tile = shared_array![u32; 4];
            unsafe { *tile.add(i) = TABLE[i]; thread::sync_threads(); *out = *tile }
        }";
    project.kernels(header);
    project.write("kernels/src/inner.rs", inner);
    project.write("kernels/number.rs", "77");
    project.assert_ptx_has(&[".entry old(", "ld.const", "st.shared", "{77, "]);
    // The copy of the root is newer than the first run of the build script, so cargo runs that once more.
    project.ptx();
    assert!(!project.run_with(&[]).1.contains("Compiling"));
    project.kernels(&format!("{header}\nconst _: u8 = \"text\";"));
    project.assert_fails_with(&["mismatched types", "kernels/src/lib.rs:3:"]);
}

#[test]
#[ignore = "needs rust-src"]
fn the_features_that_the_program_gives_local_crates_reach_the_gpu_unless_they_need_the_host() {
    let project = Project::new(COMPILE);
    let dependencies = "dependencies.kernels = { path = 'kernels', features = ['wide'] }
        dependencies.helper = { path = 'helper', features = ['single', 'files'] }";
    project.program(&format!("workspace = {{}}\n{dependencies}"));
    project.package("helper", "helper", "features = { single = ['narrow'], narrow = [], files = ['std'], std = [] }");
    let helper =
        "pub const NUMBER: u32 = if cfg!(all(feature = \"single\", feature = \"narrow\")) { 7007 } else { 2002 };
        #[cfg(feature = \"files\")]
        pub use std::fs;";
    project.write("helper/src/lib.rs", helper);
    project.assert_ptx_has(&["7007", "3003", "// tidegate feature wide"]);
}

#[test]
#[ignore = "needs rust-src"]
fn overflow_checks_follow_the_release_profile() {
    let project = Project::new(COMPILE);
    project.kernels("use tidegate_device::*;\n#[kernel]\npub fn add(x: &Cell<u32>) { x.update(|x| x + 1) }");
    let can_panic = |variables| project.run_with(variables).0.unwrap().contains("panic_const_add_overflow");
    assert!(!can_panic(&[]));
    project.script(&format!("{COMPILE} // again\n"));
    assert!(can_panic(&[("CARGO_PROFILE_RELEASE_OVERFLOW_CHECKS", "true")]));
}

#[test]
#[ignore = "needs rust-src"]
fn what_cannot_become_ptx_that_loads_fails_with_its_kernel_and_its_cause() {
    let project = Project::new(COMPILE);
    let cases = [
        (
            "unsafe extern \"C\" { safe fn nowhere(x: u32) -> u32; } out.set(nowhere(1))",
            "it uses `nowhere`, which nothing defines",
        ),
        ("shared![u32; 12289][out.get() as usize].set(1)", "49156 bytes of static shared memory"),
        ("out.set(core::hint::black_box([0; 150_000])[7])", "KiB of stack"),
        ("out.set(core::intrinsics::sinf32(out.get() as f32) as u32)", "LLVM cannot compile it: Cannot select"),
        (
            "#[repr(C, align(32))] struct Line(u32); #[inline(never)] extern \"C\" fn far(line: Line) -> u32 { line.0 }
             out.set(far(Line(out.get())))",
            "rustc crashed",
        ),
    ];
    for (body, cause) in cases {
        project.kernels(&format!(
            "#![feature(core_intrinsics)]
             use tidegate_device::prelude::*;
             #[kernel] pub fn first(out: &Cell<u32>) {{ out.set(1) }}
             #[kernel] pub fn culprit(out: &Cell<u32>) {{ {body} }}
             #[kernel] pub fn last(out: &Cell<u32>) {{ out.set(1) }}"
        ));
        project.assert_fails_with(&["`culprit` cannot be built for a GPU", cause]);
    }
}

#[test]
#[ignore = "needs rust-src"]
fn long_loops_are_unrolled_only_where_a_kernel_asks() {
    let project = Project::new(COMPILE);
    let is_on_stack = |option: &str| {
        let kernel = format!(
            "use tidegate_device::prelude::*;
             #[kernel({option})]
             pub fn powers(x: &[f32], out: &Cell<f32>) {{
                 let mut sums = [0.0; 128];
                 x.iter().for_each(|x| (0..128).for_each(|i| sums[i] = sums[i] * x + i as f32));
                 out.set((0..128).map(|i| sums[i] * sums[127 - i]).sum());
             }}"
        );
        project.kernels(&kernel);
        project.ptx().contains("[512];")
    };
    assert!(is_on_stack("") && !is_on_stack("unroll"));
}

#[test]
#[ignore = "needs rust-src and ptxas"]
fn a_kernel_whose_wgmma_ptxas_serialises_is_refused_and_another_gets_machine_code() {
    let kernel = "use tidegate_device::{pipeline::Block, prelude::*, tile::*};
        fn fibonacci(n: u32) -> u32 { if n < 2 { n } else { fibonacci(n - 1) ^ 3 * fibonacci(n - 2) } }
        #[kernel]
        pub fn square(x: TensorMap<bf16>, y: TensorMapMut<f32>) {
            let mut block = Block::<1>::new();
            let ((mut sender, mut receiver), mut staging) = (block.ring::<bf16, 64, 64>(1), block.staging(1));
            block.specialize(|producer| sender.load(producer, x, At::new(0, 0)), |group| {
                let tile = receiver.receive(group);
                let running = tile.view().times(tile.view()).start();
                let row = ROW;
                staging.store(group, running.wait(), y, At::new(row, 0));
            });
        }";
    let project = Project::new("Builder::new(\"kernels\").architectures([NvvmArch::Compute90a]).compile()");
    project.kernels(&kernel.replace("ROW", "fibonacci(x.rows())"));
    project.assert_fails_with(&["fibonacci", "ptxas says", "serialized"]);

    project.kernels(&kernel.replace("ROW", "0"));
    let elf =
        r#"include_bytes!(concat!(env!("OUT_DIR"), "/kernels.cubins")).windows(4).any(|bytes| bytes == b"\x7fELF")"#;
    project.write("src/main.rs", &format!("fn main() {{ print!(\"{{}}\", {elf}) }}"));
    assert_eq!(project.ptx(), "true");
}
