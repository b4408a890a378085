//! A Llama model as its paper has it, in `f64`. It shares no code with the example.

use std::f64::consts::TAU;

use crate::seeded::Seeded;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn frequency(model: &Seeded, pair: usize, head_size: usize) -> f64 {
    let rope = &model.config["rope_parameters"];
    let number = |key: &str| rope[key].as_f64().unwrap();
    let plain = number("rope_theta").powf(-2.0 * pair as f64 / head_size as f64);
    if rope["rope_type"] != "llama3" {
        return plain;
    }
    let (wavelength, context) = (TAU / plain, number("original_max_position_embeddings"));
    let (low, high) = (number("low_freq_factor"), number("high_freq_factor"));
    if wavelength < context / high {
        plain
    } else if wavelength > context / low {
        plain / number("factor")
    } else {
        let smooth = (context / wavelength - low) / (high - low);
        (1.0 - smooth) * plain / number("factor") + smooth * plain
    }
}

/// The logits that follow each of `tokens`.
pub fn logits(model: &Seeded, tokens: &[u32]) -> Vec<Vec<f64>> {
    let size = |key: &str| model.config[key].as_u64().unwrap() as usize;
    let (head_size, group) = (size("head_dim"), size("num_attention_heads") / size("num_key_value_heads"));
    let weights = |name: &str| Vec::from_iter(model.tensors[&format!("{name}.weight")].1.iter().map(|it| it.to_f64()));
    let linear = |name: &str, rows: &[Vec<f64>]| {
        let matrix = weights(name);
        Vec::from_iter(rows.iter().map(|x| Vec::from_iter(matrix.chunks(x.len()).map(|row| dot(row, x)))))
    };
    let norm = |name: &str, rows: &[Vec<f64>]| {
        let (gain, epsilon) = (weights(name), model.config["rms_norm_eps"].as_f64().unwrap());
        Vec::from_iter(rows.iter().map(|x| {
            let root = (dot(x, x) / x.len() as f64 + epsilon).sqrt();
            Vec::from_iter(x.iter().zip(&gain).map(|(x, gain)| x / root * gain))
        }))
    };
    let frequencies = Vec::from_iter((0..head_size / 2).map(|pair| frequency(model, pair, head_size)));
    let rotate = |mut rows: Vec<Vec<f64>>| {
        for (position, row) in rows.iter_mut().enumerate() {
            for (low, high) in row.chunks_mut(head_size).map(|head| head.split_at_mut(head_size / 2)) {
                for ((low, high), frequency) in low.iter_mut().zip(high).zip(&frequencies) {
                    let (sin, cos) = (position as f64 * frequency).sin_cos();
                    (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
                }
            }
        }
        rows
    };
    let add = |x: &mut [Vec<f64>], y: Vec<Vec<f64>>| x.iter_mut().flatten().zip(y.concat()).for_each(|(x, y)| *x += y);

    let (embedding, width) = (weights("model.embed_tokens"), size("hidden_size"));
    let mut x = Vec::from_iter(tokens.iter().map(|&token| embedding[token as usize * width..][..width].to_vec()));
    for layer in 0..size("num_hidden_layers") {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        let normed = norm(&name("input_layernorm"), &x);
        let [q, k, v] = ["q", "k", "v"].map(|it| linear(&name(&format!("self_attn.{it}_proj")), &normed));
        let (mut attended, k) = (rotate(q), rotate(k));
        for (position, row) in attended.iter_mut().enumerate() {
            for (head, query) in row.chunks_mut(head_size).enumerate() {
                let start = head / group * head_size;
                let weight = |key: &Vec<f64>| (dot(query, &key[start..]) / (head_size as f64).sqrt()).exp();
                let weights = Vec::from_iter(k[..=position].iter().map(weight));
                let total: f64 = weights.iter().sum();
                query.fill(0.0);
                for (weight, value) in weights.iter().zip(&v) {
                    query.iter_mut().zip(&value[start..]).for_each(|(sum, value)| *sum += weight / total * value);
                }
            }
        }
        add(&mut x, linear(&name("self_attn.o_proj"), &attended));

        let normed = norm(&name("post_attention_layernorm"), &x);
        let (mut hidden, up) = (linear(&name("mlp.gate_proj"), &normed), linear(&name("mlp.up_proj"), &normed));
        hidden.iter_mut().flatten().zip(up.concat()).for_each(|(gate, up)| *gate *= up / (1.0 + (-*gate).exp()));
        add(&mut x, linear(&name("mlp.down_proj"), &hidden));
    }
    let output = if model.config["tie_word_embeddings"] == true { "model.embed_tokens" } else { "lm_head" };
    linear(output, &norm("model.norm", &x))
}
