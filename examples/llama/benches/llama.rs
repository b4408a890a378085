//! A model of Llama-3.2-1B's shape, with random weights, on a GPU. `benches/peers/decode.py` has the same rows for PyTorch.

#[path = "../tests/llama/seeded.rs"]
mod seeded;

use std::time::Duration;

use anyhow::{Result, ensure};
use kernels::attention::attend;
use llama::cache::Cache;
use llama::config::Config;
use llama::generate::{Continuation, Request, Sampling, generate};
use llama::launch::Attention;
use llama::model::Model;
use safetensors::Dtype;
use serde_json::json;
use tidegate::{Buffer, Device, Stream, bf16};

use crate::seeded::Seeded;

/// The steps of a timed generation. The cache has its stated length half-way through them.
const STEPS: usize = 32;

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
    for (batch, cached) in [(1, 128), (8, 2048), (1, 8192), (64, 128)] {
        let step = time(&model, batch, cached - STEPS / 2, STEPS + 1, |it| it.decode_time / STEPS as u32).await?;
        println!("a step at batch {batch}, with {cached} cached: {:.3} ms", step.as_secs_f64() * 1e3);
    }
    for len in [32, 128, 512, 8192] {
        println!("the first token after {len}: {:.2?}", time(&model, 1, len, 1, |it| it.first_token_time).await?);
    }
    println!("attention alone, for 16 sequences of 8192: {:.1?}", attention(&model, 16, 8192)?);
    Ok(())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

/// The median of `figure`, over whole calls of `generate` as the command makes them.
async fn time(
    model: &Model,
    batch: usize,
    len: usize,
    tokens: usize,
    figure: fn(&Continuation) -> Duration,
) -> Result<Duration> {
    let prompts = vec![Vec::from_iter((0..len).map(|_| fastrand::u32(..model.config.vocabulary as u32))); batch];
    let request = Request {
        prompts,
        tokens: tokens.try_into()?,
        sampling: Sampling::default(),
        ignore_end: true,
        ignore_cutoffs: false,
    };
    let mut times = Vec::new();
    for _ in 0..7 {
        times.push(figure(&generate(model, &request, None, |_| Ok(())).await?[0]));
    }
    Ok(median(times))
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
    cache.pages.iter().try_for_each(|pages| stream.scatter_to_set(&contents, &mut cache.layers[0], pages))?;

    let layout = cache.layout(&config, 1);
    let Attention { shape, mut parts, mut arrivals } = Attention::new(stream, layout, batch)?;
    let (queries, mut out) =
        (random(stream, batch * layout.queries_len())?, stream.alloc(batch * layout.queries_len())?);
    let (positions, mut sweep) = (stream.upload(&vec![len as u32 - 1; batch])?, stream.alloc::<u32>(64 << 20)?);
    let mut events = Vec::new();
    for _ in 0..200 {
        stream.fill(&mut sweep, 0)?;
        let start = stream.record_timed_event()?;
        let arguments = attend::Args {
            layout,
            queries: &queries,
            positions: &positions,
            tables: &cache.tables,
            cache: &mut cache.layers[0],
            parts: &mut parts,
            arrivals: &mut arrivals,
            out: &mut out,
        };
        stream.launch(&model.kernels.attend, shape, arguments)?;
        events.push((start, stream.record_timed_event()?));
    }
    stream.synchronize()?;
    Ok(median(events.iter().map(|(start, end)| end.elapsed_since(start)).collect::<Result<_, _>>()?))
}

fn random(stream: &Stream, len: usize) -> tidegate::Result<Buffer<bf16>> {
    stream.upload(&Vec::from_iter((0..len).map(|_| bf16::from_f32(fastrand::f32() - 0.5))))
}
