//! The kernels, beside the plain reference.

use std::process::Command;

use llama::config::{Config, Cutoffs};
use llama::disaggregate::Prefiller;
use llama::generate::{Continuation, Request, Sampling, generate};
use llama::launch::Kernels;
use llama::model::Model;
use safetensors::Dtype;
use serde_json::json;
use tidegate::{Device, DriverCall, Simulation, SimulationOptions};

use crate::seeded::Seeded;
use crate::{is_simulated, llama3_rope, reference, tiny};

/// How far the token that is picked may be from the reference's best. The logits' own spread is about 1.5.
const TOLERANCE: f64 = 0.1;
/// How far bf16 activations may take the logits from the reference's, as the root of the mean square.
const MEAN_TOLERANCE: f64 = 0.04;
/// The same for the worst of 301, which is three or four times that root.
const WORST_TOLERANCE: f64 = 0.125;

fn load(seeded: &Seeded) -> Model {
    let simulated = || Simulation::new(SimulationOptions::new().strict(true)).unwrap().devices()[0].clone();
    load_on(&if is_simulated() { simulated() } else { Device::from_env().unwrap() }, seeded)
}

fn load_on(device: &Device, seeded: &Seeded) -> Model {
    let folder = seeded.save(Dtype::BF16, 1);
    Model::load(device, Config::read(folder.path()).unwrap(), folder.path()).unwrap()
}

fn request(lengths: &[usize], tokens: usize) -> Request {
    let mut random = fastrand::Rng::with_seed(2);
    let prompts = lengths.iter().map(|&len| (0..len).map(|_| random.u32(..301)).collect()).collect();
    let tokens = tokens.try_into().unwrap();
    Request {
        prompts,
        tokens,
        sampling: Sampling::default(),
        ignore_end: false,
        cutoffs: Cutoffs::default(),
        ignore_cutoffs: false,
    }
}

async fn run(model: &Model, request: &Request) -> Vec<Continuation> {
    generate(model, request, None, |_| Ok(())).await.unwrap()
}

/// The first logits must be the reference's, and each token one that it would pick after the same tokens.
async fn compare(seeded: Seeded, lengths: &[usize], tokens: usize) {
    compare_on(&load(&seeded), &seeded, lengths, tokens).await;
}

async fn compare_on(model: &Model, seeded: &Seeded, lengths: &[usize], tokens: usize) {
    let request = request(lengths, tokens);
    for (prompt, continuation) in request.prompts.iter().zip(run(model, &request).await) {
        assert_eq!((continuation.tokens.len(), continuation.first_logits.len()), (tokens, 301));
        let len = prompt.len();
        let expected = &reference::logits(seeded, &[&prompt[..], &continuation.tokens].concat())[len - 1..];
        for (token, (&found, expected)) in continuation.first_logits.iter().zip(&expected[0]).enumerate() {
            assert!((f64::from(found) - expected).abs() < WORST_TOLERANCE, "token {token} has {found} for {expected}");
        }
        let squares = continuation
            .first_logits
            .iter()
            .zip(&expected[0])
            .map(|(&found, expected)| (f64::from(found) - expected).powi(2));
        assert!(
            squares.sum::<f64>() / 301.0 < MEAN_TOLERANCE.powi(2),
            "the logits after {len} tokens are off as a whole"
        );
        for (step, (&token, logits)) in continuation.tokens.iter().zip(expected).enumerate() {
            let shortfall = logits.iter().copied().fold(f64::MIN, f64::max) - logits[token as usize];
            assert!(shortfall < TOLERANCE, "after {len} + {step} tokens, the pick is {shortfall} from the best");
        }
    }
}

#[tokio::test]
async fn a_batch_of_uneven_prompts_matches_as_it_grows_into_new_pages() {
    compare(tiny(json!({})), &[1, 31, 32, 64, 97], 36).await;
}

#[tokio::test]
async fn large_heads_with_llama_3_s_rope_and_tied_weights_match() {
    let changes = json!({
        "head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": true,
        "rope_parameters": llama3_rope(),
    });
    compare(tiny(changes), &[5, 150], 8).await;
}

#[tokio::test]
async fn heads_that_share_nothing_and_a_group_larger_than_a_tile_match() {
    compare(tiny(json!({ "num_key_value_heads": 3 })), &[40], 4).await;
    compare(tiny(json!({ "num_attention_heads": 20 })), &[3, 40], 4).await;
}

#[tokio::test]
async fn rows_so_long_that_each_warp_loops_match() {
    compare(tiny(json!({ "intermediate_size": 4500, "num_hidden_layers": 1 })), &[2, 66], 3).await;
}

#[tokio::test]
async fn a_prompt_of_two_passes_and_attention_that_is_split_among_blocks_match() {
    let seeded = tiny(json!({ "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2 }));
    let mut model = load(&seeded);
    model.max_pass_tokens = 600;
    compare_on(&model, &seeded, &[1100, 607, 7], 6).await;
}

#[tokio::test]
async fn the_kernels_for_older_cards_match() {
    let seeded = tiny(json!({}));
    let mut model = load(&seeded);
    for (major, minor) in [(7, 5), (8, 0)] {
        model.kernels = Kernels::load_up_to(model.stream.device(), &model.config, major, minor).unwrap();
        compare_on(&model, &seeded, &[3, 70], 3).await;
    }
}

#[tokio::test]
async fn a_batch_so_large_that_it_takes_the_tiled_products_matches() {
    compare(tiny(json!({ "num_hidden_layers": 1 })), &[2; 70], 3).await;
}

#[tokio::test]
async fn a_step_is_one_replay_and_steps_are_queued_before_a_token_is_shown() {
    let (plain, penalized) = (calls_at_each_token(1.0).await, calls_at_each_token(1.5).await);
    assert_eq!(plain, [2, 3, 4, 5, 5, 5].map(|replays| [replays, plain[0][1]]));
    assert_eq!(penalized, plain);
}

/// The replays and the launches so far.
async fn calls_at_each_token(repetition_penalty: f32) -> Vec<[u64; 2]> {
    // A card's counts are shared with the other tests.
    let device = Device::simulated().unwrap();
    let model = load_on(&device, &tiny(json!({ "repetition_penalty": repetition_penalty })));
    let mut counts = Vec::new();
    let note = |_: &[Continuation]| {
        counts.push([DriverCall::LaunchGraph, DriverCall::Launch].map(|call| device.driver_calls().of(call)));
        Ok(())
    };
    generate(&model, &request(&[30], 6), None, note).await.unwrap();
    counts
}

#[tokio::test]
async fn a_sequence_stops_at_its_end_token_while_the_others_go_on() {
    let (mut model, mut request) = (load(&tiny(json!({}))), request(&[4, 9], 6));
    let tokens = |continuations: Vec<Continuation>| Vec::from_iter(continuations.into_iter().map(|it| it.tokens));
    let whole = tokens(run(&model, &request).await);
    let end = whole[0][2];
    assert!(!whole[0][..2].contains(&end) && !whole[1].contains(&end));

    model.config.generation.end_tokens = vec![end];
    assert_eq!(tokens(run(&model, &request).await), [&whole[0][..3], &whole[1]]);
    request.ignore_end = true;
    assert_eq!(tokens(run(&model, &request).await), whole);
}

#[tokio::test]
async fn tokens_are_drawn_from_the_softmax_at_the_temperature() {
    check_draws(1, 1.0, Cutoffs::default()).await;
}

#[tokio::test]
async fn a_penalty_comes_before_the_draw() {
    check_draws(40, 0.4, Cutoffs::default()).await;
}

#[tokio::test]
async fn top_k_comes_after_the_penalty_and_top_p_after_that() {
    check_draws(40, 0.4, Cutoffs { top_k: Some(12), top_p: Some(0.9) }).await;
}

#[tokio::test]
async fn a_draw_among_few_tokens_or_thousands_is_the_plain_one_where_those_include_it() {
    let model = load(&tiny(json!({ "vocab_size": 5000, "num_hidden_layers": 1, "repetition_penalty": 1.3 })));
    let tokens = async |temperature, top_k, top_p| {
        let (sampling, cutoffs) = (Sampling { seed: 3, temperature }, Cutoffs { top_k, top_p });
        let request = Request { sampling, cutoffs, ignore_end: true, ..request(&[3, 5], 3) };
        Vec::from_iter(run(&model, &request).await.into_iter().map(|it| it.tokens))
    };
    let (greedy, plain) = (tokens(0.0, None, None).await, tokens(3.0, None, None).await);
    assert_ne!(greedy, plain);
    assert_eq!(tokens(3.0, Some(1), None).await, greedy);
    assert_eq!(tokens(3.0, None, Some(0.0)).await, greedy);
    assert_eq!(tokens(3.0, Some(4999), None).await, plain);
    assert_eq!(tokens(3.0, None, Some(0.9999)).await, plain);
}

async fn check_draws(prompt_len: usize, penalty: f32, cutoffs: Cutoffs) {
    const DRAWS: usize = 600;
    let changes = json!({
        "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1,
        "repetition_penalty": penalty,
    });
    let (model, mut request) = (load(&tiny(changes)), request(&[prompt_len], 1));
    (request.prompts, request.sampling) =
        (vec![request.prompts[0].clone(); DRAWS], Sampling { seed: 5, temperature: 0.6 });
    request.cutoffs = cutoffs;
    let draws = run(&model, &request).await;

    let penalized = |(token, &logit): (u32, &f32)| match request.prompts[0].contains(&token) {
        true => logit / penalty.powf(logit.signum()),
        false => logit,
    };
    let mut weights = Vec::from_iter((0..).zip(&draws[0].first_logits).map(|it| (penalized(it) / 0.6).exp()));
    let mut likeliest = Vec::from_iter(0..weights.len());
    likeliest.sort_by(|&a, &b| weights[b].total_cmp(&weights[a]));
    likeliest.iter().skip(cutoffs.top_k.unwrap_or(usize::MAX)).for_each(|&token| weights[token] = 0.0);
    let mut left = cutoffs.top_p.unwrap_or(2.0) * weights.iter().sum::<f32>();
    for &token in &likeliest {
        (weights[token], left) = (if left > 0.0 { weights[token] } else { 0.0 }, left - weights[token]);
    }
    assert!(draws.iter().all(|draw| weights[draw.tokens[0] as usize] > 0.0), "a token that is cut off was drawn");
    for class in [&likeliest[..1], &likeliest[1..4], &likeliest[4..20], &likeliest[20..]] {
        let chance = class.iter().map(|&token| weights[token]).sum::<f32>() / weights.iter().sum::<f32>();
        let count = draws.iter().filter(|draw| class.contains(&(draw.tokens[0] as usize))).count() as f32;
        let (mean, deviation) = (DRAWS as f32 * chance, (DRAWS as f32 * chance * (1.0 - chance)).sqrt());
        assert!((count - mean).abs() <= 4.0 * deviation, "{count} draws where {mean} were expected");
    }
}

#[tokio::test]
async fn a_prefilling_process_that_has_ended_is_an_error_with_its_status() {
    let failing = || Prefiller::spawn(Command::new("false")).unwrap();
    assert_eq!(failing().ready().unwrap_err().to_string(), "the prefilling process has ended with exit status: 1");

    // Whether it is found out at the prompts or at the first pages depends on when it ends.
    let (model, request) = (load(&tiny(json!({}))), request(&[4], 2));
    let error = generate(&model, &request, Some(failing()), |_| Ok(())).await.unwrap_err();
    assert!(error.to_string().contains("process has") && !error.is::<std::io::Error>(), "{error}");
}
