//! The default model, beside transformers.
//!
//! `tokens.json` has what transformers 5.17 generates greedily, in f32, from HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0)
//! at revision 12fd25f. Each list stops before the best two logits come within 0.5 of each other.

use serde_json::{Value, json};

use crate::{llama, reports};

fn compare(cases: usize, tokens: usize) {
    let cases = &serde_json::from_str::<Vec<Value>>(include_str!("tokens.json")).unwrap()[..cases];
    let prompts = cases.iter().flat_map(|case| ["--prompt", case["prompt"].as_str().unwrap()]);
    let reports = reports(llama().args(prompts).args(["--tokens", &tokens.to_string()]));
    assert_eq!(reports.len(), cases.len());
    for (report, case) in reports.iter().zip(cases) {
        let [found, expected] = [report, case].map(|it| it["token_ids"].as_array().unwrap());
        let len = expected.len().min(tokens);
        assert_eq!((&report["prompt_ids"], json!(found[..len])), (&case["prompt_ids"], json!(expected[..len])));
        let [found, expected] = [report, case].map(|it| it["text"].as_str().unwrap());
        assert!(!found.is_empty() && (found.starts_with(expected) || expected.starts_with(found)), "{found}");
        for (token, logit) in case["first_top_logits"].as_object().unwrap() {
            let error = report["first_top_logits"][token].as_f64().map(|found| found - logit.as_f64().unwrap());
            assert!(error.is_some_and(|error| error.abs() < 0.15), "{report}");
        }
    }
}

#[test]
#[ignore = "downloads 270 MB"]
fn its_first_tokens_are_those_of_transformers() {
    compare(4, 4);
}

#[test]
#[ignore = "downloads 270 MB, and takes a minute or two with no GPU"]
fn all_of_its_tokens_are_those_of_transformers() {
    compare(5, 24);
}
