//! Finding a model's folder, on this machine or on the Hugging Face Hub.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use indicatif::{ProgressBar, ProgressStyle};
use llama::checkpoint::{self, INDEX, SINGLE};
use llama::config::Config;

/// `model` itself if it is a folder, and otherwise the Hub's cache of the model with that name.
pub async fn folder_of(model: &Path) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.into());
    }
    let name = model.to_string_lossy();
    let is_name = !model.exists() && !name.starts_with(['/', '.', '~']) && name.matches('/').count() <= 1;
    ensure!(is_name, "{name} is not a folder");
    download(&name)
        .await
        .with_context(|| format!("{name} is not a folder, and cannot be had from the Hugging Face Hub"))
}

async fn download(name: &str) -> Result<PathBuf> {
    let (owner, name) = hf_hub::split_id(name);
    let repository = HFClient::new()?.model(owner, name);
    let absent =
        if is_offline() { "HF_HUB_OFFLINE is set, and it is not cached" } else { "its config.json is not there" };
    let mut folder = fetch(&repository, "config.json").await?.context(absent)?;
    folder.pop();
    // A model that would be refused is not worth downloading.
    Config::read(&folder)?;
    for optional in ["generation_config.json", "tokenizer.json"] {
        fetch(&repository, optional).await?;
    }
    if fetch(&repository, SINGLE).await?.is_none() {
        fetch(&repository, INDEX).await?;
        for shard in checkpoint::files(&folder)? {
            fetch(&repository, &shard).await?.with_context(|| format!("it lacks the shard {shard}"))?;
        }
    }
    Ok(folder)
}

/// `None` if the model has no such file.
async fn fetch(repository: &HFRepository<RepoTypeModel>, file: &str) -> Result<Option<PathBuf>> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
    let download = repository.download_file().filename(file).local_files_only(is_offline());
    let outcome = download.progress(Bar(bar.clone())).send().await;
    bar.finish_and_clear();
    match outcome {
        Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

fn is_offline() -> bool {
    env::var_os("HF_HUB_OFFLINE").is_some_and(|it| it == "1")
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => {}
        }
    }
}
