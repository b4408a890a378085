//! The environment variables of the Hub's own client.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Settings {
    /// The Hub's URL, with no slash at its end.
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    /// The variable that forbids the network, if one does.
    pub offline_by: Option<&'static str>,
    /// How long the Hub may be silent when it is asked about a file.
    pub lookup_timeout: Duration,
    /// How long it may be silent during a download.
    pub download_timeout: Duration,
    pub shows_progress: bool,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| expand("~/.cache"));
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| text(name).is_some());
        let tidy = |token: String| Some(token.trim().to_owned()).filter(|token| !token.is_empty());
        let saved_token = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let token = text("HF_TOKEN").or(text("HUGGING_FACE_HUB_TOKEN")).and_then(tidy);
        Ok(Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            token: token.or_else(|| tidy(saved_token()?)).filter(|_| !is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline_by: offline.filter(|name| is_true(name)),
            lookup_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            shows_progress: !is_true("HF_HUB_DISABLE_PROGRESS_BARS"),
        })
    }
}

/// An empty variable counts as unset.
fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|text| !text.is_empty())
}

fn is_true(name: &str) -> bool {
    text(name).is_some_and(|text| matches!(text.to_uppercase().as_str(), "1" | "ON" | "TRUE" | "YES"))
}

fn path(name: &str) -> Option<PathBuf> {
    text(name).as_deref().map(expand)
}

/// Replaces `~` and `$NAME`.
fn expand(path: &str) -> PathBuf {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(path, home, |name| env::var(name).ok()).as_ref().into()
}

fn timeout(name: &str) -> Result<Duration> {
    let Some(text) = text(name) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds = text.trim().parse().with_context(|| format!("{name} is {text:?}, and must be whole seconds"))?;
    Ok(if seconds == 0 { DEFAULT_TIMEOUT } else { Duration::from_secs(seconds) })
}
