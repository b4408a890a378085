//! Requests to the Hub for one model's files.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::settings::Settings;

/// How many times a request is repeated after a [`Transient`] failure, and the pause before each.
const RETRIES: usize = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

const MAX_REDIRECTS: usize = 20;

/// What a file's name cannot have in a URL.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    model: &'a str,
}

/// What the Hub says about a file.
pub enum Lookup {
    Present(RemoteFile),
    Absent {
        /// Whether the answer named a commit, and so was not merely a proxy's.
        is_certain: bool,
    },
}

pub struct RemoteFile {
    revision: String,
    name: String,
    /// The commit that the revision is.
    pub commit: String,
    /// Identifies its contents.
    pub etag: String,
    len: Option<u64>,
}

/// Marks a failure after which the same request may succeed.
#[derive(Debug)]
struct Transient;

impl fmt::Display for Transient {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("the request failed")
    }
}

/// Repeats `attempt` while its failures are [`Transient`], a few times.
pub fn retrying<T>(attempt: impl FnMut() -> Result<T>) -> Result<T> {
    retrying_with(&ProgressBar::hidden(), attempt)
}

/// The same, but it counts the retries anew whenever `progress` has got further than before.
fn retrying_with<T>(progress: &ProgressBar, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let (mut furthest, mut retries) = (0, 0);
    loop {
        let outcome = attempt();
        if progress.position() > furthest {
            (furthest, retries) = (progress.position(), 0);
        }
        match outcome {
            Err(error) if error.is::<Transient>() && retries < RETRIES => {
                progress.suspend(|| eprintln!("{error:#}; trying again"));
            }
            outcome => return outcome,
        }
        thread::sleep(RETRY_PAUSE);
        retries += 1;
    }
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, model: &'a str) -> Self {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it compiles far sooner than aws-lc")]
        let cryptography = rustls::crypto::ring::default_provider();
        // It fails only if there is one already.
        _ = cryptography.install_default();
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let config = Agent::config_builder().tls_config(tls).max_redirects(0).http_status_as_error(false);
        Self { agent: config.build().into(), settings, model }
    }

    pub fn look_up(&self, revision: &str, name: &str) -> Result<Lookup> {
        let response = self.request(Method::HEAD, revision, name, 0)?;
        let header = |name| header(&response, name);
        if response.status() == 404 && header("x-error-code").is_none_or(|code| code == "EntryNotFound") {
            return Ok(Lookup::Absent { is_certain: header("x-repo-commit").is_some() });
        }
        check_status(&response)?;

        // Both become names of files.
        let checked = |what: &str, text: Option<&str>| {
            let text = text.with_context(|| format!("{} gave no {what}, as a Hub would", self.settings.endpoint))?;
            let is_plain = !text.is_empty() && !text.starts_with('.') && !text.contains('/');
            ensure!(is_plain, "the Hub gave {text:?} as the {what}");
            Ok(text.to_owned())
        };
        let etag = header("x-linked-etag").or(header("etag")).map(|it| it.trim_start_matches("W/").trim_matches('"'));
        let len = header("x-linked-size").or(header("content-length").filter(|_| response.status().is_success()));
        Ok(Lookup::Present(RemoteFile {
            revision: revision.into(),
            name: name.into(),
            commit: checked("commit", header("x-repo-commit"))?,
            etag: checked("ETag", etag)?,
            len: len.and_then(|len| len.parse().ok()),
        }))
    }

    /// Writes a whole file to `to`. It goes on after any number of interruptions, as long as it is getting further.
    pub fn download(&self, file: &RemoteFile, to: &mut File) -> Result<()> {
        let len = file.len.unwrap_or(0);
        let bar = if self.settings.shows_progress { ProgressBar::new(len) } else { ProgressBar::hidden() };
        bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")?);
        bar.set_message(file.name.clone());
        retrying_with(&bar, || self.download_rest(file, to, &bar))
    }

    fn download_rest(&self, file: &RemoteFile, to: &mut File, bar: &ProgressBar) -> Result<()> {
        let len = file.len;
        let mut done = to.stream_position()?;
        if len == Some(done) {
            return Ok(());
        }
        let response = self.request(Method::GET, &file.revision, &file.name, done)?;
        check_status(&response)?;
        if response.status() == 206 {
            let range = header(&response, "content-range").unwrap_or_default();
            ensure!(range.starts_with(&format!("bytes {done}-")), "asked for the bytes from {done}, and got {range:?}");
        } else {
            // Not every server can resume.
            to.set_len(0).and_then(|()| to.rewind())?;
            done = 0;
        }

        let (mut body, mut buffer) = (response.into_body().into_reader(), vec![0; 1 << 20]);
        while len.is_none_or(|len| done <= len)
            && let count @ 1.. = body.read(&mut buffer).context(Transient)?
        {
            to.write_all(&buffer[..count]).context("cannot write to the cache")?;
            done += count as u64;
            bar.set_position(done);
        }
        match len {
            Some(len) if done < len => Err(anyhow!("only {done} of its {len} bytes came").context(Transient)),
            Some(len) if done > len => bail!("more than its {len} bytes came"),
            _ => Ok(()),
        }
    }

    /// Asks for a file from the byte `start` on, and follows redirects. Only the Hub itself is sent the token.
    fn request(&self, method: Method, revision: &str, name: &str, start: u64) -> Result<Response<Body>> {
        let Settings { endpoint, token, lookup_timeout, download_timeout, .. } = self.settings;
        let timeout = Some(if method == Method::HEAD { *lookup_timeout } else { *download_timeout });
        let first = format!("{endpoint}/{}/resolve/{revision}/{}", self.model, utf8_percent_encode(name, ESCAPED));
        let first = first.parse::<Uri>().ok().filter(|it| it.scheme().is_some());
        let first = first.with_context(|| format!("HF_ENDPOINT is {endpoint:?}, which is not a URL"))?;
        let is_hub = |url: &Uri| (url.scheme(), url.authority()) == (first.scheme(), first.authority());

        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(&url).header("accept-encoding", "identity");
            if let Some(token) = token.as_ref().filter(|_| is_hub(&url)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let request = self.agent.configure_request(request.body(()).context("the token is not plain text")?);
            let request = request.timeout_resolve(timeout).timeout_connect(timeout).timeout_per_write(timeout);
            let response = self.agent.run(request.timeout_per_read(timeout).build());
            let response = response.with_context(|| url.host().unwrap_or_default().to_owned()).context(Transient)?;

            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            let Some(location) = location else { return Ok(response) };
            url = join(&url, location)?;
            // A large file is kept elsewhere, and the redirect to it is what describes it.
            if method == Method::HEAD && (!is_hub(&url) || header(&response, "x-linked-etag").is_some()) {
                return Ok(response);
            }
        }
        bail!("it was redirected more than {MAX_REDIRECTS} times")
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn check_status(response: &Response<Body>) -> Result<()> {
    let reason = header(response, "x-error-message").map(|it| format!(" ({it})")).unwrap_or_default();
    let answer = format!("the answer was {}{reason}", response.status());
    match response.status().as_u16() {
        200 | 206 => Ok(()),
        301..=308 if header(response, "location").is_some() => Ok(()),
        401 | 403 => bail!("{answer}. Check the name, and set HF_TOKEN for a gated or private model"),
        408 | 429 | 500.. => Err(anyhow!(answer).context(Transient)),
        _ => bail!(answer),
    }
}

/// Where a redirect from `url` leads. The `url` crate would bring in Unicode's tables for this.
fn join(url: &Uri, location: &str) -> Result<Uri> {
    let (scheme, host) = (url.scheme_str().unwrap_or_default(), url.authority().map_or("", |it| it.as_str()));
    let joined = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.into(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}/{location}", url.path().rsplit_once('/').unwrap_or_default().0),
    };
    joined.parse().context("it was redirected to something that is not a URL")
}
