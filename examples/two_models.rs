//! Serves two models in turn, in the memory of one.
//!
//! Each model has two memory groups. Its weights sleep in pinned memory. Its activations are discarded, since every request
//! writes them again. Its forward pass is captured once, and the graph stays valid, because both wake at the same addresses.

use tidegate::{Buffer, CapturedGraph, Contents, Device, Error, MemoryGroup, Result, Stream};

const MIB: usize = 1 << 20;
const LAYERS: u32 = 4;
/// The elements of each layer's weights.
const WEIGHTS: usize = MIB;
/// Room for one model's 16 MiB of weights, and its activations.
const LIMIT: usize = 24 * MIB;

struct Model {
    weights: MemoryGroup,
    activations: MemoryGroup,
    /// It keeps the weights allocated.
    forward: CapturedGraph,
    output: Buffer<u32>,
}

impl Model {
    /// Layer `n` has the value `first + n` throughout.
    fn load(stream: &Stream, name: &str, first: u32) -> Result<Self> {
        let weights = MemoryGroup::new(stream.device(), format!("{name}'s weights"))?;
        let activations = MemoryGroup::new(stream.device(), format!("{name}'s activations"))?;
        let upload = |value| weights.run(|| stream.upload(&vec![value; WEIGHTS]));
        let layers = (first..first + LAYERS).map(upload).collect::<Result<Vec<_>>>()?;
        let (forward, output) = activations.run(|| stream.capture(|stream| forward_pass(stream, &layers)))?;
        Ok(Self { weights, activations, forward, output })
    }

    fn answer(&self, stream: &Stream) -> Result<Vec<u32>> {
        stream.replay(&self.forward)?;
        stream.download(&self.output)
    }

    fn sleep(&self) -> Result<()> {
        self.activations.sleep(Contents::Discard)?;
        self.weights.sleep(Contents::Keep)
    }

    fn wake(&self) -> Result<()> {
        self.weights.wake()?;
        self.activations.wake()
    }
}

/// Stands in for a model's kernels: it takes one element from each layer, by way of a temporary.
fn forward_pass(stream: &Stream, layers: &[Buffer<u32>]) -> Result<Buffer<u32>> {
    let mut output = stream.alloc(layers.len())?;
    for (at, layer) in layers.iter().enumerate() {
        let hidden = stream.alloc_copy(&layer.view(WEIGHTS - 1024..)?)?;
        stream.copy(&hidden.view(..1)?, &mut output.view_mut(at..=at)?)?;
    }
    Ok(output)
}

fn main() -> Result<()> {
    let device = Device::from_env()?;
    println!("on {device}");
    device.set_memory_limit(Some(LIMIT))?;
    let stream = device.stream()?;

    let mut models = Vec::new();
    for (name, first) in [("chat", 100), ("code", 200)] {
        let model = Model::load(&stream, name, first)?;
        model.sleep()?;
        models.push((name, first, model));
    }

    let mut awake: Option<&Model> = None;
    for request in [0, 1, 1, 0, 1] {
        let (name, first, model) = &models[request];
        if !awake.is_some_and(|awake| std::ptr::eq(awake, model)) {
            awake.replace(model).map_or(Ok(()), Model::sleep)?;
            model.wake()?;
        }
        let (answer, stats) = (model.answer(&stream)?, device.memory_stats());
        assert!(answer.iter().copied().eq(*first..first + LAYERS), "{name} has lost its weights");
        println!(
            "{name}: {answer:?}, with {} MiB held and {} MiB asleep",
            stats.held_bytes / MIB,
            stats.sleeping_bytes / MIB
        );
    }

    // A mistake is an error, and harms neither model.
    let (_, _, sleeping) = &models[0];
    let (Err(asleep @ Error::Asleep { .. }), Err(full @ Error::OutOfMemory { .. })) =
        (sleeping.answer(&stream), sleeping.wake())
    else {
        panic!("the second model should neither answer nor fit");
    };
    println!("asking the other: {asleep}\nwaking it too: {full}");
    Ok(())
}
