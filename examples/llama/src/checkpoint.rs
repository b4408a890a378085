//! A folder's tensors, in one safetensors file or in shards.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use tidegate::{bf16, f16};

use crate::keys::read_json;

/// The file that has all of the weights.
pub const SINGLE: &str = "model.safetensors";
/// The file that lists the shards, where there is no single one.
pub const INDEX: &str = "model.safetensors.index.json";

/// The names of the files in `folder` that have its weights.
pub fn files(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    if folder.join(SINGLE).exists() {
        return Ok([SINGLE.into()].into());
    }
    ensure!(folder.join(INDEX).exists(), "{} has neither {SINGLE} nor {INDEX}", folder.display());
    let shards: BTreeSet<_> = read_json::<Index>(&folder.join(INDEX))?.weight_map.into_values().collect();
    match shards.iter().find(|&shard| Path::new(shard).file_name() != Some(shard.as_ref())) {
        Some(shard) => bail!("{INDEX} names the shard {shard:?}, which is not beside it"),
        None => Ok(shards),
    }
}

pub(crate) struct Checkpoint {
    shards: Vec<Shard>,
    /// The names of the tensors that nobody has asked for.
    unused: RefCell<BTreeSet<String>>,
}

struct Shard {
    bytes: Mmap,
    data_start: usize,
    metadata: Metadata,
}

/// A matrix or a vector, as it was saved.
pub(crate) struct Tensor<'a> {
    name: String,
    bytes: &'a [u8],
    columns: usize,
    dtype: Dtype,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let files = files(folder)?.into_iter().map(|name| folder.join(name));
        let shards = files.map(|file| Shard::open(&file).with_context(|| format!("cannot read {}", file.display())));
        let shards = shards.collect::<Result<Vec<_>>>()?;
        // Old checkpoints have the rope's frequencies, which follow from the config.
        let names =
            shards.iter().flat_map(|shard| shard.metadata.offset_keys()).filter(|name| !name.ends_with(".inv_freq"));
        let mut unused = BTreeSet::new();
        for name in names {
            ensure!(unused.insert(name.clone()), "the tensor `{name}` is in more than one shard");
        }
        Ok(Self { unused: RefCell::new(unused), shards })
    }

    /// A tensor that is left over would have changed the model's results.
    pub fn check_all_used(&self) -> Result<()> {
        let Some(name) = self.unused.borrow().first().cloned() else { return Ok(()) };
        bail!("the tensor `{name}` has no place in the model of the config")
    }

    pub fn has(&self, name: &str) -> bool {
        self.shards.iter().any(|shard| shard.metadata.info(name).is_some())
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>> {
        self.unused.borrow_mut().remove(name);
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.metadata.info(name)?)));
        let (shard, info) = found.with_context(|| format!("the checkpoint has no tensor `{name}`"))?;
        let TensorInfo { dtype, shape: saved, data_offsets: (start, end) } = info.clone();
        ensure!(
            matches!(dtype, Dtype::BF16 | Dtype::F16 | Dtype::F32),
            "the tensor `{name}` is {dtype}, and only BF16, F16 and F32 are supported"
        );
        ensure!(saved == shape, "the tensor `{name}` has the shape {saved:?}, and the config says {shape:?}");
        let bytes = &shard.bytes[shard.data_start..][start..end];
        Ok(Tensor { name: name.into(), bytes, columns: shape[shape.len() - 1], dtype })
    }
}

impl Shard {
    fn open(file: &Path) -> Result<Self> {
        // SAFETY: like any program that maps a checkpoint, this one relies on nobody changing it while it loads.
        let bytes = unsafe { Mmap::map(&File::open(file)?) }?;
        let (header_len, metadata) = SafeTensors::read_metadata(&bytes).context("the file is damaged or cut short")?;
        Ok(Self { bytes, data_start: size_of::<u64>() + header_len, metadata })
    }
}

impl Tensor<'_> {
    /// Sets the start of `to` to a row.
    pub fn read_row(&self, row: usize, to: &mut [bf16]) -> Result<()> {
        fn convert<const N: usize>(row: &[[u8; N]], to: &mut [bf16], number: impl Fn([u8; N]) -> bf16) {
            to.iter_mut().zip(row).for_each(|(to, &bytes)| *to = number(bytes));
        }

        let row_bytes = self.columns * self.dtype.bitsize() / 8;
        let row = &self.bytes[row * row_bytes..][..row_bytes];
        match self.dtype {
            Dtype::BF16 => convert(row.as_chunks().0, to, bf16::from_le_bytes),
            Dtype::F16 => convert(row.as_chunks().0, to, |bytes| bf16::from_f32(f16::from_le_bytes(bytes).to_f32())),
            _ => convert(row.as_chunks().0, to, |bytes| bf16::from_f32(f32::from_le_bytes(bytes))),
        }
        // Unlike `all`, this never stops early, so it can be vectorised.
        let is_finite = to.iter().fold(true, |all, it| all & it.is_finite());
        ensure!(is_finite, "the tensor `{}` has a NaN or an infinity", self.name);
        Ok(())
    }
}
