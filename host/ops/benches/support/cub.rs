//! The toolkit's CUB, compiled for this card and loaded into this program. It needs `nvcc` on the `PATH`.

use std::ffi::c_void;
use std::fs;
use std::process::Command;

use libloading::Library;
use tidegate::{Device, RawStream};

/// What is timed. The items are `u32`s, except in the float scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Work {
    Reduce,
    Scan,
    /// It keeps those below 2³¹.
    Select,
    FloatScan,
    SortKeys,
    SortPairs,
}

type Queue = unsafe extern "C" fn(Work, u64, &mut usize, u64, u64, u64, u64, u64, i32, *mut c_void) -> i32;

/// It is never unloaded.
pub struct Cub(Queue);

impl Cub {
    pub fn compile(device: &Device) -> Self {
        let ((major, minor), folder) = (device.info().compute_capability.unwrap(), tempfile::tempdir().unwrap());
        let [source, library] = ["cub.cu", "libcub.so"].map(|name| folder.path().join(name));
        fs::write(&source, include_str!("../../../../benches/peers/cub.cu")).unwrap();
        let mut nvcc = Command::new("nvcc");
        nvcc.args(["-O3", "-shared", "-Xcompiler=-fPIC", &format!("-arch=sm_{major}{minor}"), "-o"])
            .args([&library, &source]);
        assert!(nvcc.status().expect("nvcc is on the PATH").success());
        // SAFETY: the library is that source, in which the function has this type.
        unsafe { Self(*Box::leak(Box::new(Library::new(&library).unwrap())).get("queue").unwrap()) }
    }

    pub fn scratch_bytes(&self, work: Work, len: usize) -> usize {
        let mut bytes = 0;
        // SAFETY: with no scratch, it touches no memory of the device.
        assert_eq!(unsafe { self.0(work, 0, &mut bytes, 0, 0, 0, 0, 0, len as i32, std::ptr::null_mut()) }, 0);
        bytes
    }

    /// # Safety
    /// The stream must be allowed to write at each address: `scratch_bytes`, four arrays of `len` words, and a `u64`.
    pub unsafe fn queue(&self, stream: RawStream, work: Work, len: usize, addresses: [u64; 6]) {
        let ([scratch, items, out, values, spare, count], mut bytes) = (addresses, self.scratch_bytes(work, len));
        // SAFETY: the contract is the same.
        let error = unsafe {
            self.0(work, scratch, &mut bytes, items, out, values, spare, count, len as i32, stream.as_ptr().cast())
        };
        assert_eq!(error, 0, "CUB has failed");
    }
}
