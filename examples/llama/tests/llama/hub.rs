//! Models by name, from a Hub that the tests run.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{env, fs};

use assert_cmd::Command;
use rustls::ServerConfig;
use safetensors::Dtype;
use serde_json::json;
use tempfile::TempDir;

use crate::mock_hub::{COMMIT, Ending, MODEL, Reply, Request, Server, etag_of};
use crate::recorded::texts;
use crate::{assert_fails, program, reports, tiny, write_json};

const DEADLINE: Duration = Duration::from_secs(120);
const WEIGHTS: &str = "model.safetensors";

/// A model on the Hub, and a user's empty home.
struct Fixture {
    model: Arc<TempDir>,
    home: TempDir,
}

impl Fixture {
    fn new(shards: usize) -> Self {
        let model = tiny(json!({ "num_hidden_layers": 1 })).save(Dtype::BF16, shards);
        Self { model: Arc::new(model), home: TempDir::new().unwrap() }
    }

    /// A Hub whose replies pass through `change`.
    fn hub_with(&self, change: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) -> Server {
        let model = self.model.clone();
        Server::start(move |request| change(request, Reply::from_folder(&*model, request)))
    }

    fn hub(&self) -> Server {
        self.hub_with(|_, reply| reply)
    }

    /// A Hub that ends the first `times` downloads of the weights like this.
    fn hub_that_ends(&self, ending: Ending, times: usize) -> Server {
        let count = AtomicUsize::new(0);
        self.hub_with(move |request, reply| match request.downloads_weights() && count.fetch_add(1, SeqCst) < times {
            true => Reply { ending, ..reply },
            false => reply,
        })
    }

    /// It has none of this machine's settings for the Hub.
    fn process(&self, hub: &Server) -> process::Command {
        let mut command = process::Command::new(program());
        let is_setting = |name: &str| {
            ["HF_", "HUGGING", "TRANSFORMERS_", "XDG_", "SSL_"].iter().any(|start| name.starts_with(start))
                || name.ends_with("_PROXY")
        };
        for (name, _) in env::vars_os().filter(|(name, _)| is_setting(&name.to_string_lossy().to_uppercase())) {
            command.env_remove(name);
        }
        command.env("HOME", self.home.path()).env("HF_ENDPOINT", format!("{}/", hub.url));
        // In a new home, a GPU's driver would compile the kernels again for each test.
        command.env("TIDEGATE_DEVICE", "sim");
        command.args(["--model", MODEL, "--tokens=1", "--prompt-ids=1,2"]);
        command
    }

    fn llama(&self, hub: &Server) -> Command {
        let mut command = Command::from_std(self.process(hub));
        command.timeout(DEADLINE);
        command
    }

    #[track_caller]
    fn assert_runs(&self, hub: &Server) {
        self.llama(hub).assert().success();
    }

    fn weights(&self) -> Vec<u8> {
        fs::read(self.model.path().join(WEIGHTS)).unwrap()
    }

    fn in_cache(&self, path: &str) -> PathBuf {
        self.home.path().join(".cache/huggingface/hub/models--owner--model").join(path)
    }

    fn snapshot(&self, file: &str) -> PathBuf {
        self.in_cache(&format!("snapshots/{COMMIT}/{file}"))
    }

    #[track_caller]
    fn assert_weights_are_whole(&self) {
        assert!(fs::read(self.snapshot(WEIGHTS)).unwrap() == self.weights());
        self.assert_blobs(2);
    }

    #[track_caller]
    fn assert_blobs(&self, count: usize) {
        assert_eq!(fs::read_dir(self.in_cache("blobs")).unwrap().count(), count);
    }
}

fn silent_hub() -> Server {
    Server::start(|_| Reply { ending: Ending::Silence, ..Reply::status(200) })
}

fn downloads_of_weights(hub: &Server) -> Vec<Request> {
    hub.take_requests().into_iter().filter(|request| request.downloads_weights()).collect()
}

#[test]
fn a_model_is_cached_as_the_hub_s_client_caches_it_and_then_costs_one_request() {
    let fixture = Fixture::new(1);
    let hub = fixture.hub();
    fixture.assert_runs(&hub);
    let etag = etag_of(&fixture.weights());
    assert_eq!(fs::read_link(fixture.snapshot(WEIGHTS)).unwrap(), Path::new("../../blobs").join(etag));
    assert_eq!(fs::read_to_string(fixture.in_cache("refs/main")).unwrap(), COMMIT);
    assert!(fixture.in_cache(&format!(".no_exist/{COMMIT}/tokenizer.json")).exists());
    assert!(hub.take_requests()[1..].iter().all(|it| it.path.starts_with(&format!("/{MODEL}/resolve/{COMMIT}/"))));

    fixture.assert_runs(&hub);
    assert_eq!(hub.take_requests().len(), 1);
    fs::remove_file(fixture.snapshot(WEIGHTS).canonicalize().unwrap()).unwrap();
    fixture.assert_runs(&hub);
    fixture.assert_weights_are_whole();
}

#[test]
fn every_file_that_changes_the_tokens_is_fetched() {
    let fixture = Fixture::new(1);
    let others = ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"];
    others.iter().for_each(|name| write_json(&*fixture.model, name, &json!({})));
    write_json(&*fixture.model, "tokenizer.json", &texts()["tokenizers"]["bytes"]);
    assert!(reports(&mut fixture.llama(&fixture.hub()))[0]["text"].is_string());
    assert!(others.iter().all(|name| fixture.snapshot(name).exists()));

    let fixture = Fixture::new(1);
    let hub = fixture.hub();
    write_json(&*fixture.model, "adapter_config.json", &json!({}));
    assert_fails(&mut fixture.llama(&hub), "adapter_config.json: adapters are not supported");
    assert!(downloads_of_weights(&hub).is_empty());
}

#[test]
fn an_updated_model_is_fetched_anew_but_for_the_files_that_are_the_same() {
    let (fixture, later) = (Fixture::new(1), "f".repeat(40));
    fixture.assert_runs(&fixture.hub());
    write_json(&*fixture.model, "generation_config.json", &json!({}));
    let hub = fixture.hub_with(|_, reply| reply.with("x-repo-commit", "f".repeat(40)));
    fixture.assert_runs(&hub);
    assert!(downloads_of_weights(&hub).is_empty());
    assert!(fixture.in_cache(&format!("snapshots/{later}/generation_config.json")).exists());
    assert_eq!(fs::read_to_string(fixture.in_cache("refs/main")).unwrap(), later);
}

#[test]
fn each_spelling_of_offline_makes_no_request() {
    let fixture = Fixture::new(1);
    let hub = fixture.hub();
    for name in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        for value in ["1", "true", "True", "ON", "yes"] {
            assert_fails(fixture.llama(&hub).env(name, value), &format!("{name} is set"));
        }
    }
    assert!(hub.take_requests().is_empty());
    fixture.llama(&hub).env("HF_HUB_OFFLINE", "0").env("TRANSFORMERS_OFFLINE", "1").assert().success();
}

#[test]
fn a_cached_model_runs_offline_and_when_the_hub_fails_or_never_answers() {
    for shards in [1, 3] {
        let (fixture, silent) = (Fixture::new(shards), silent_hub());
        let tokens = |command: &mut Command| reports(command)[0]["token_ids"].take();
        let expected = tokens(&mut fixture.llama(&fixture.hub()));
        // Not every client marks the files that are absent.
        fs::remove_dir_all(fixture.in_cache(".no_exist")).unwrap();
        assert_eq!(tokens(fixture.llama(&silent).env("HF_HUB_OFFLINE", "true")), expected);
        assert_eq!(tokens(fixture.llama(&silent).env("HF_HUB_ETAG_TIMEOUT", "1")), expected);
        assert_eq!(silent.take_requests().len(), 1);
        for status in [401, 503] {
            assert_eq!(tokens(&mut fixture.llama(&Server::start(move |_| Reply::status(status)))), expected);
        }
    }
}

#[test]
fn a_hub_that_never_answers_is_given_up_on() {
    assert_fails(Fixture::new(1).llama(&silent_hub()).env("HF_HUB_ETAG_TIMEOUT", "1"), "timeout");
}

#[test]
fn with_no_timeout_set_a_silent_hub_still_gives_way_to_the_cache() {
    let fixture = Fixture::new(1);
    fixture.assert_runs(&fixture.hub());
    fixture.assert_runs(&silent_hub());
}

#[test]
fn an_optional_file_that_cannot_be_had_is_not_taken_to_be_absent() {
    let fixture = Fixture::new(1);
    let hub = fixture.hub_with(|it, reply| if it.path.contains("generation") { Reply::status(403) } else { reply });
    assert_fails(&mut fixture.llama(&hub), "cannot get generation_config.json: the answer was 403");
    assert_fails(fixture.llama(&hub).env("HF_HUB_OFFLINE", "1"), "not in the cache");
}

#[test]
fn a_request_that_fails_for_a_moment_is_repeated() {
    let (fixture, count) = (Fixture::new(1), AtomicUsize::new(0));
    // Those are the first try for the commit, for the config's ETag, and for its contents.
    let fails = move || matches!(count.fetch_add(1, SeqCst), 0 | 2 | 4);
    fixture.assert_runs(&fixture.hub_with(move |_, reply| if fails() { Reply::status(503) } else { reply }));
}

#[test]
fn a_download_that_stalls_or_is_cut_goes_on_from_where_it_was() {
    for (ending, times) in [(Ending::StallAfter(1000), 1), (Ending::CloseAfter(1000), 7)] {
        let fixture = Fixture::new(1);
        let hub = fixture.hub_that_ends(ending, times);
        fixture.llama(&hub).env("HF_HUB_DOWNLOAD_TIMEOUT", "2").assert().success();
        fixture.assert_weights_are_whole();
        let last = downloads_of_weights(&hub).pop().unwrap();
        assert_eq!(last.header("range").unwrap(), format!("bytes={}-", 1000 * times));
    }
}

#[test]
fn a_download_starts_again_if_the_server_cannot_resume() {
    let fixture = Fixture::new(1);
    let whole = fixture.weights();
    let hub = fixture.hub_with(move |request, reply| match (request.downloads_weights(), request.header("range")) {
        (true, None) => Reply { ending: Ending::CloseAfter(1000), ..reply },
        (true, Some(_)) => Reply { body: whole.clone(), ..Reply::status(200) },
        _ => reply,
    });
    fixture.assert_runs(&hub);
    fixture.assert_weights_are_whole();
}

#[test]
fn a_file_that_never_comes_whole_is_an_error_and_is_not_kept() {
    let fixture = Fixture::new(1);
    let short = fixture.hub_with(|request, reply| match request.downloads_weights() {
        true => Reply { body: vec![0; 1000], ..Reply::status(200) },
        false => reply,
    });
    assert_fails(&mut fixture.llama(&short), "only 1000 of its");
    fixture.assert_blobs(1);
    let stalled = fixture.hub_that_ends(Ending::StallAfter(0), usize::MAX);
    assert_fails(fixture.llama(&stalled).env("HF_HUB_DOWNLOAD_TIMEOUT", "1"), "timeout");
    fixture.assert_blobs(1);
}

/// Starts a process, and returns once the Hub is holding its download of the weights. Dropping the sender lets that go on.
fn held_download(fixture: &Fixture) -> (Server, process::Child, mpsc::Sender<()>) {
    let ((arrive, arrival), (release, gate)) = (mpsc::channel(), mpsc::channel());
    let gate = Mutex::new(gate);
    let hub = fixture.hub_with(move |request, reply| {
        if request.downloads_weights() && arrive.send(()).is_ok() {
            _ = gate.lock().unwrap().recv_timeout(DEADLINE);
        }
        reply
    });
    let mut command = fixture.process(&hub);
    let child = command.env("HF_HUB_DOWNLOAD_TIMEOUT", "100").stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    arrival.recv_timeout(DEADLINE).unwrap();
    (hub, child.unwrap(), release)
}

#[test]
fn two_processes_at_once_share_one_download() {
    let fixture = Fixture::new(1);
    let (hub, mut first, release) = held_download(&fixture);
    let mut second = fixture.process(&hub).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut messages = BufReader::new(second.stderr.take().unwrap()).lines();
    assert!(messages.next().unwrap().unwrap().starts_with("waiting for another download"));
    drop(release);
    assert!(first.wait().unwrap().success() && second.wait().unwrap().success());
    assert_eq!(downloads_of_weights(&hub).len(), 1);
    fixture.assert_weights_are_whole();
}

#[test]
fn what_a_killed_process_leaves_is_not_used_and_is_cleared_away() {
    let fixture = Fixture::new(1);
    let (hub, mut child, _release) = held_download(&fixture);
    child.kill().unwrap();
    child.wait().unwrap();
    fixture.assert_blobs(2);
    assert_fails(fixture.llama(&hub).env("HF_HUB_OFFLINE", "1"), "not in the cache");
    fixture.assert_runs(&hub);
    fixture.assert_weights_are_whole();
}

#[test]
fn the_token_follows_a_redirect_within_the_hub_and_goes_nowhere_else() {
    let fixture = Fixture::new(1);
    let store = fixture.hub();
    let elsewhere = format!("{}/{WEIGHTS}", store.url);
    let hub = fixture.hub_with(move |request, reply| match request.header("authorization") {
        Some("Bearer secret") if !request.path.starts_with("/moved") => {
            Reply::redirect(format!("/moved{}", request.path))
        }
        Some("Bearer secret") if request.path.ends_with(WEIGHTS) => Reply::redirect(elsewhere.clone())
            .with("x-repo-commit", COMMIT)
            .with("x-linked-etag", "\"large\"")
            .with("x-linked-size", reply.body.len()),
        Some("Bearer secret") => reply,
        _ => Reply::status(401),
    });
    assert_fails(&mut fixture.llama(&hub), "set HF_TOKEN");
    fixture.llama(&hub).env("HF_TOKEN", "secret").assert().success();
    fixture.assert_weights_are_whole();
    assert!(fixture.in_cache("blobs/large").exists());
    let [download] = &store.take_requests()[..] else { panic!("the weights take one request") };
    assert_eq!(download.header("authorization"), None);
}

#[test]
fn the_token_and_the_cache_are_where_the_hub_s_client_has_them() {
    let fixture = Fixture::new(1);
    let (hub, home) = (fixture.hub(), fixture.home.path());
    for folder in [".cache/huggingface", "xdg/huggingface", "hf"] {
        fs::create_dir_all(home.join(folder)).unwrap();
        fs::write(home.join(folder).join("token"), format!("{folder}\n")).unwrap();
    }
    for (variables, token, cache) in [
        (&[("HF_TOKEN", "")][..], Some(".cache/huggingface"), ".cache/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "~/xdg")], Some("xdg/huggingface"), "xdg/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "~/xdg"), ("HF_HOME", "$HOME/hf")], Some("hf"), "hf/hub"),
        (&[("HF_HOME", "~/hf"), ("HF_HUB_CACHE", "~/a"), ("HF_TOKEN", "given")], Some("given"), "a"),
        (&[("HUGGINGFACE_HUB_CACHE", "~/b"), ("HF_TOKEN_PATH", "~/hf/token")], Some("hf"), "b"),
        (&[("HF_HUB_CACHE", "~/c"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], None, "c"),
    ] {
        fixture.llama(&hub).envs(variables.iter().copied()).assert().success();
        let token = token.map(|token| format!("Bearer {token}"));
        assert!(hub.take_requests().iter().all(|it| it.header("authorization") == token.as_deref()), "{variables:?}");
        assert!(home.join(cache).join("models--owner--model/refs/main").exists(), "{variables:?}");
    }
}

#[test]
fn an_answer_cannot_name_a_file_outside_the_cache() {
    for header in ["etag", "x-repo-commit"] {
        let fixture = Fixture::new(1);
        let hub = fixture.hub_with(move |_, reply| reply.with(header, "../../outside"));
        assert_fails(&mut fixture.llama(&hub), "the Hub gave \"../../outside\"");
    }
}

#[test]
fn a_hub_is_trusted_if_ssl_cert_file_has_its_certificate() {
    let fixture = Fixture::new(1);
    let [ours, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let key = ours.signing_key.serialize_der().try_into().unwrap();
    #[expect(deprecated, reason = "it takes ring, as the command does")]
    let tls = ServerConfig::builder().with_no_client_auth().with_single_cert(vec![ours.cert.der().clone()], key);
    let model = fixture.model.clone();
    let hub = Server::start_with(Some(tls.unwrap()), move |request| Reply::from_folder(&*model, request));

    let file = fixture.home.path().join("trusted.pem");
    fs::write(&file, other.cert.pem()).unwrap();
    assert_fails(fixture.llama(&hub).env("SSL_CERT_FILE", &file), "certificate");
    fs::write(&file, ours.cert.pem()).unwrap();
    fixture.llama(&hub).env("SSL_CERT_FILE", &file).assert().success();
}
