//! What a build gives, and the two files that hold it.

use std::fs;
use std::path::Path;

use crate::environment::{hash, out_folder, watch};
use crate::error::{Error, Result};

const EXTENSION: &str = "cubins";

#[derive(Default)]
pub struct Code {
    /// A heading, and then one module after another.
    ptx: String,
    /// For each module, the length of its machine code as 8 bytes, and then that.
    machine_code: Vec<u8>,
}

impl Code {
    pub fn new(heading: String) -> Self {
        Self { ptx: heading + "\n", machine_code: Vec::new() }
    }

    pub fn heading(&self) -> Option<&str> {
        self.ptx.lines().next()
    }

    pub fn add_module(&mut self, ptx: &str, machine_code: &[u8]) {
        self.ptx += ptx;
        self.machine_code.extend((machine_code.len() as u64).to_le_bytes().iter().chain(machine_code));
    }

    /// Where `include_kernels!` looks.
    pub fn write_for_program(&self, name: &str) -> Result<()> {
        let folder = out_folder()?;
        write(&folder.join(format!("{name}.ptx")), self.ptx.as_bytes())?;
        write(&folder.join(format!("{name}.{EXTENSION}")), &self.machine_code)
    }

    /// The machine code begins with a hash of its PTX, so that it is never taken for another's.
    pub fn ship(&self, file: &Path) -> Result<()> {
        write(file, self.ptx.as_bytes())?;
        if self.machine_code.iter().all(|&byte| byte == 0) {
            return Ok(());
        }
        write(&file.with_extension(EXTENSION), &[&hash(&self.ptx).to_le_bytes(), &self.machine_code[..]].concat())
    }

    /// Reads what `ship` has written.
    pub fn shipped(file: &Path) -> Result<Self> {
        let beside = file.with_extension(EXTENSION);
        watch(file);
        let ptx = fs::read_to_string(file).map_err(Error::at(file))?;
        let machine_code = fs::read(&beside).inspect(|_| watch(&beside)).ok();
        let machine_code = machine_code.and_then(|bytes| Some(bytes.strip_prefix(&hash(&ptx).to_le_bytes())?.to_vec()));
        Ok(Self { ptx, machine_code: machine_code.unwrap_or_default() })
    }
}

fn write(file: &Path, bytes: &[u8]) -> Result<()> {
    fs::write(file, bytes).map_err(Error::at(file))
}
