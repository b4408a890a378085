//! Finding a model's folder, on this machine or on the Hugging Face Hub.
//!
//! It follows the Hub's own client, `huggingface_hub`, and shares its settings and its cache. The crates for the Hub either take
//! minutes to compile, or have no timeouts and no way to do without the network.

mod cache;
mod client;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use llama::checkpoint::{self, INDEX, SINGLE};
use llama::config::{self, CONFIG, Config};
use llama::tokenizer;

use self::cache::{Cache, Snapshot};
use self::client::{Client, Lookup, retrying};
use self::settings::Settings;

/// `model` itself if it is a folder, and otherwise the Hub's cache of the model with that name.
pub fn folder_of(model: &Path) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.into());
    }
    let name = model.to_string_lossy();
    ensure!(!model.exists() && is_name(&name), "{name} is not a folder");
    get(&name).with_context(|| format!("{name} is not a folder, and cannot be had from the Hugging Face Hub"))
}

fn is_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|it: char| it.is_ascii_alphanumeric() || it == '_')
            && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
    };
    name.splitn(2, '/').all(is_part) && !name.contains("--")
}

fn get(name: &str) -> Result<PathBuf> {
    let settings = Settings::from_env()?;
    let cache = Cache::new(&settings.cache, name);
    if let Some(variable) = settings.offline_by {
        return cached(&cache).with_context(|| format!("{variable} is set"));
    }
    let client = Client::new(&settings, name);
    let newest = retrying(|| match client.look_up("main", CONFIG) {
        Ok(Lookup::Present(file)) => Ok(Some(file.commit)),
        _ if cached(&cache).is_ok() => Ok(None),
        Ok(Lookup::Absent { .. }) => bail!("it has no config.json"),
        Err(error) => Err(error),
    })?;
    // Every file comes from the one commit, even if the model is updated meanwhile.
    newest.map_or_else(|| cached(&cache), |commit| download(&client, &cache.snapshot(&commit)))
}

/// The model as it was when the Hub was last asked, if its config and all of its weights are here.
fn cached(cache: &Cache) -> Result<PathBuf> {
    let folder = cache.main().context("it is not in the cache")?.folder();
    let weights = checkpoint::files(&folder).context("its weights are not in the cache")?;
    for file in weights.into_iter().chain([CONFIG.into()]) {
        ensure!(folder.join(&file).exists(), "its {file} is not in the cache");
    }
    Ok(folder)
}

fn download(client: &Client, snapshot: &Snapshot) -> Result<PathBuf> {
    let folder = snapshot.folder();
    let fetch = |file: &str| fetch(client, snapshot, file).with_context(|| format!("cannot get {file}"));
    let require = |file: &str| fetch(file)?.then_some(()).with_context(|| format!("it has no {file}"));

    require(CONFIG)?;
    config::OPTIONAL_FILES.into_iter().try_for_each(|file| fetch(file).map(drop))?;
    // A model that would be refused is not worth downloading.
    Config::read(&folder)?;
    // The weights come last, so a snapshot that has them lacks no file that would change the tokens.
    tokenizer::OPTIONAL_FILES.into_iter().try_for_each(|file| fetch(file).map(drop))?;
    if !fetch(SINGLE)? {
        fetch(INDEX)?;
        checkpoint::files(&folder)?.iter().try_for_each(|shard| require(shard))?;
    }
    snapshot.make_main()?;
    Ok(folder)
}

/// Puts a file in the snapshot, and returns whether the model has it.
fn fetch(client: &Client, snapshot: &Snapshot, name: &str) -> Result<bool> {
    if let Some(exists) = snapshot.has(name) {
        return Ok(exists);
    }
    match retrying(|| client.look_up(&snapshot.commit, name))? {
        Lookup::Present(file) => {
            snapshot.add(name, &file.etag, |to| client.download(&file, to))?;
            Ok(true)
        }
        Lookup::Absent { is_certain } => {
            if is_certain {
                snapshot.mark_absent(name);
            }
            Ok(false)
        }
    }
}
