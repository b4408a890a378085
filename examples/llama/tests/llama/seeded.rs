//! Models with random weights, saved as transformers saves them. The benchmark uses these too.

use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;
use tidegate::{bf16, f16};

/// A tensor's shape and its elements.
pub type Tensor = (Vec<usize>, Vec<bf16>);

#[derive(Clone)]
pub struct Seeded {
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Seeded {
    /// The weights are of a size that keeps activations near 1, and spreads the logits.
    pub fn new(config: Value) -> Self {
        let size = |key: &str| config[key].as_u64().unwrap() as usize;
        let (width, hidden, vocabulary) = (size("hidden_size"), size("intermediate_size"), size("vocab_size"));
        let (queries, keys) =
            (size("num_attention_heads") * size("head_dim"), size("num_key_value_heads") * size("head_dim"));
        let mut shapes =
            vec![("model.embed_tokens".into(), vec![vocabulary, width]), ("model.norm".into(), vec![width])];
        if config["tie_word_embeddings"] != true {
            shapes.push(("lm_head".into(), vec![vocabulary, width]));
        }
        for layer in 0..size("num_hidden_layers") {
            let parts = [
                ("input_layernorm", vec![width]),
                ("self_attn.q_proj", vec![queries, width]),
                ("self_attn.k_proj", vec![keys, width]),
                ("self_attn.v_proj", vec![keys, width]),
                ("self_attn.o_proj", vec![width, queries]),
                ("post_attention_layernorm", vec![width]),
                ("mlp.gate_proj", vec![hidden, width]),
                ("mlp.up_proj", vec![hidden, width]),
                ("mlp.down_proj", vec![width, hidden]),
            ];
            shapes.extend(parts.map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape)));
        }

        let mut random = fastrand::Rng::with_seed(1);
        let tensor = |(name, shape): (String, Vec<usize>)| {
            let (mean, reach) = shape.get(1).map_or((1.0, 0.5), |&columns| (0.0, 2.5 / (columns as f32).sqrt()));
            // On this grid, a weight is the same number in bf16 and in f16.
            let levels: [_; 256] = std::array::from_fn(|level| {
                bf16::from_f32(((mean + reach * (level as f32 / 127.5 - 1.0)) * 4096.0).round() / 4096.0)
            });
            let mut picks = vec![0; shape.iter().product()];
            random.fill(&mut picks);
            (name + ".weight", (shape, picks.into_iter().map(|pick| levels[usize::from(pick)]).collect()))
        };
        Self { tensors: shapes.into_iter().map(tensor).collect(), config }
    }

    pub fn save(&self, dtype: Dtype, shards: usize) -> TempDir {
        let (folder, mut index) = (TempDir::new().unwrap(), BTreeMap::new());
        for shard in 0..shards {
            let file = match shards {
                1 => "model.safetensors".into(),
                _ => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
            };
            let tensors = self.tensors.iter().skip(shard).step_by(shards);
            let tensors =
                Vec::from_iter(tensors.map(|(name, (shape, elements))| (name, shape, bytes_of(elements, dtype))));
            index.extend(tensors.iter().map(|&(name, ..)| (name, file.clone())));
            let view = |shape: &[usize], bytes| TensorView::new(dtype, shape.to_vec(), bytes).unwrap();
            let views = tensors.iter().map(|(name, shape, bytes)| (name, view(shape, bytes)));
            safetensors::serialize_to_file(views, None, &folder.path().join(file)).unwrap();
        }
        if shards > 1 {
            fs::write(folder.path().join("model.safetensors.index.json"), json!({ "weight_map": index }).to_string())
                .unwrap();
        }
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        folder
    }
}

fn bytes_of(elements: &[bf16], dtype: Dtype) -> Vec<u8> {
    match dtype {
        Dtype::F32 => elements.iter().flat_map(|it| it.to_f32().to_le_bytes()).collect(),
        Dtype::F16 => elements.iter().flat_map(|it| f16::from_f32(it.to_f32()).to_le_bytes()).collect(),
        _ => elements.iter().flat_map(|it| it.to_le_bytes()).collect(),
    }
}
