//! Text as it is printed, token by token.

use llama::tokenizer::{TextStream, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::recorded::texts;
use crate::{llama_on, reports, tiny_folder, write_json};

fn model_with(tokenizer: &Value) -> TempDir {
    let folder = tiny_folder(json!({}));
    write_json(&folder, "tokenizer.json", tokenizer);
    folder
}

fn read(folder: &TempDir) -> Tokenizer {
    Tokenizer::read(folder.path()).unwrap().unwrap()
}

#[test]
fn the_pieces_of_any_tokens_add_up_to_their_text() {
    let mut random = fastrand::Rng::with_seed(3);
    for saved in texts()["tokenizers"].as_object().unwrap().values() {
        let tokenizer = read(&model_with(saved));
        for _ in 0..3000 {
            // The special tokens and the bytes come first, and the last ids are not in the vocabulary.
            let end = *random.choice(&[9, 30]).unwrap();
            let tokens = Vec::from_iter((0..random.usize(..12)).map(|_| random.u32(..end)));
            let mut stream = TextStream::new(&tokenizer);
            let pieces = String::from_iter(tokens.iter().map(|&token| stream.push(token).unwrap()));
            assert_eq!(pieces + &stream.finish().unwrap(), tokenizer.decode(&tokens).unwrap(), "of {tokens:?}");
        }
    }
}

#[test]
fn text_is_held_back_only_while_a_later_token_could_change_it() {
    for (name, tokens, pieces) in [
        ("sentencepiece", ["▁a", "<0xC3>", "<0xA9>", "▁b", "a"], ["a", "", "", "é b", "a"]),
        ("sentencepiece", ["▁a", "<0x0A>", "<0xE2>", "▁b", "a"], ["a", "", "", "\u{fffd}\u{fffd} b", "a"]),
        ("bytes", ["a", "Ã", "©", "â", "Ġb"], ["a", "", "é", "", "\u{fffd} b"]),
    ] {
        let saved = &texts()["tokenizers"][name];
        let tokenizer = read(&model_with(saved));
        let (mut stream, id) = (TextStream::new(&tokenizer), |token| saved["model"]["vocab"][token].as_u64().unwrap());
        assert_eq!(tokens.map(|token| stream.push(id(token) as u32).unwrap()), pieces);
    }
}

#[test]
fn a_stray_byte_token_does_not_end_the_run_and_a_last_one_is_printed() {
    let mut saved = texts()["tokenizers"]["sentencepiece"].take();
    let prompt = ["▁a", "<0x0A>", "<0xE2>", "▁b", "<0xE2>"].map(|token| saved["model"]["vocab"][token].clone());
    let arguments = ["--tokens=2", &format!("--prompt-ids={}", json!(prompt))];
    let added = reports(llama_on(&model_with(&saved)).args(arguments))[0]["token_ids"].take();
    for (piece, token) in ["▁next", "<0xF0>"].into_iter().zip(added.as_array().unwrap()) {
        saved["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id != token);
        saved["model"]["vocab"][piece] = token.clone();
    }
    saved["model"]["merges"] = json!([]);
    let text = "a\u{fffd}\u{fffd} b\u{fffd} next\u{fffd}\n";
    llama_on(&model_with(&saved)).args(arguments).assert().success().stdout(text);
}
