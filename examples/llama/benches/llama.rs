//! A model of Llama-3.2-1B's shape, with random weights, on a GPU. It takes turns with compiled PyTorch, which runs in a child process.
//! Words on the command line pick rows, and `--alone` leaves PyTorch out.

#[path = "../../../benches/support/peer.rs"]
mod peer;
#[path = "../tests/llama/seeded.rs"]
mod seeded;

use std::env;
use std::time::Duration;

use anyhow::{Result, ensure};
use llama::attention::Attention;
use llama::cache::Cache;
use llama::config::Config;
use llama::generate::{Continuation, Request, Sampling, generate};
use llama::model::Model;
use safetensors::Dtype;
use serde_json::json;
use tidegate::{Buffer, Device, Stream, bf16};

use crate::peer::Peer;
use crate::seeded::Seeded;

/// The steps of a timed generation. The cache has its stated length half-way through them.
const STEPS: usize = 32;
const TURNS: usize = 9;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let device = Device::from_env()?;
    ensure!(!device.id().is_simulated(), "this benchmark needs a GPU, and `--features cuda`");
    let config = json!({
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131_072,
        "tie_word_embeddings": true, "rope_theta": 500_000.0,
    });
    let folder = Seeded::new(config).save(Dtype::BF16, 1);
    let model = Model::load(&device, Config::read(folder.path())?, folder.path())?;

    println!("{device}");
    let (flags, words): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|word| word.starts_with("--"));
    let has_peer = !flags.iter().any(|flag| flag == "--alone");
    let mut peer = has_peer.then(|| Peer::start(include_str!("../../../benches/peers/decode.py")));
    let steps = [(1, 128), (8, 2048), (1, 8192), (64, 128)].map(|(batch, cached)| Row::Step { batch, cached });
    let prompts = [32, 128, 512, 8192].map(|len| Row::Prompt { len });
    for row in steps.into_iter().chain(prompts).chain([Row::Attention { batch: 16, cached: 8192 }]) {
        let (name, request) = row.describe();
        if !words.is_empty() && !words.iter().any(|word| name.contains(word)) {
            continue;
        }
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..TURNS {
            theirs.extend(peer.as_mut().map(|peer| Duration::from_secs_f64(peer.time(&request))));
            ours.push(row.time(&model).await?);
        }
        let ours = median(ours);
        match has_peer.then(|| median(theirs)) {
            Some(theirs) => println!(
                "{name}: {ours:.3?}; PyTorch {theirs:.3?}; speed over PyTorch: {:.2}",
                theirs.div_duration_f64(ours)
            ),
            None => println!("{name}: {ours:.3?}"),
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Row {
    Step { batch: usize, cached: usize },
    Prompt { len: usize },
    Attention { batch: usize, cached: usize },
}

impl Row {
    /// Its name, and what the peer is asked for.
    fn describe(self) -> (String, String) {
        match self {
            Self::Step { batch, cached } => {
                (format!("a step at batch {batch}, with {cached} cached"), format!("pass {batch} 1 {cached}"))
            }
            Self::Prompt { len } => (format!("the first token after {len}"), format!("pass 1 {len} {len}")),
            Self::Attention { batch, cached } => {
                (format!("attention alone, for {batch} sequences of {cached}"), format!("attention {batch} {cached}"))
            }
        }
    }

    async fn time(self, model: &Model) -> Result<Duration> {
        Ok(match self {
            Self::Step { batch, cached } => {
                run(model, batch, cached - STEPS / 2, STEPS + 1).await?.decode_time / STEPS as u32
            }
            Self::Prompt { len } => {
                // The peer, too, has run just before it is timed.
                run(model, 1, len, 1).await?;
                run(model, 1, len, 1).await?.first_token_time
            }
            Self::Attention { batch, cached } => attention(model, batch, cached)?,
        })
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// A whole call of `generate`, as the command makes it.
async fn run(model: &Model, batch: usize, len: usize, tokens: usize) -> Result<Continuation> {
    let prompts = vec![Vec::from_iter((0..len).map(|_| fastrand::u32(..model.config.vocabulary as u32))); batch];
    let request = Request {
        prompts,
        tokens: tokens.try_into()?,
        sampling: Sampling::default(),
        ignore_end: true,
        cutoffs: Default::default(),
        ignore_cutoffs: false,
    };
    Ok(generate(model, &request, None, |_| Ok(())).await?.swap_remove(0))
}

/// One layer's attention for a decode step. It is timed as `triton.testing.do_bench` times the peer: between two events, after
/// writing 256 MB to empty the L2 cache.
fn attention(model: &Model, batch: usize, len: usize) -> Result<Duration> {
    let (stream, mut config) = (&model.stream, model.config.clone());
    config.layers = 1;
    let mut cache = Cache::new(stream, &config, &vec![len; batch])?;
    // Sequences that grow together have their pages mixed.
    (1..=len).try_for_each(|len| cache.grow(stream, vec![len; batch]))?;
    let contents = random(stream, cache.pages[0].len() * cache.page_len)?;
    cache.pages.iter().try_for_each(|pages| stream.scatter_to_set(&contents, &mut cache.layers[0].set, pages))?;

    let layout = cache.layout(&config, 1);
    let mut attention = Attention::split(stream, &model.kernels, layout, batch)?;
    let (queries, mut out) =
        (random(stream, batch * layout.queries_len())?, stream.alloc(batch * layout.queries_len())?);
    let (positions, mut sweep) = (stream.upload(&vec![len as u32 - 1; batch])?, stream.alloc::<u32>(64 << 20)?);
    let mut events = Vec::new();
    for _ in 0..25 {
        stream.fill(&mut sweep, 0)?;
        let start = stream.record_timed_event()?;
        attention.attend(&queries, &positions, &cache.tables.view(..)?, &mut cache.layers[0].set, &mut out)?;
        events.push((start, stream.record_timed_event()?));
    }
    stream.synchronize()?;
    Ok(median(events.iter().map(|(start, end)| end.elapsed_since(start)).collect::<Result<_, _>>()?))
}

fn random(stream: &Stream, len: usize) -> tidegate::Result<Buffer<bf16>> {
    stream.upload(&Vec::from_iter((0..len).map(|_| bf16::from_f32(fastrand::f32() - 0.5))))
}
