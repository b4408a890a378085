//! A fused operation for candle, from the very kernels that the Python example has.

use candle_core::Tensor;
use tidegate::{KernelOf, LaunchConfig, include_kernels};
use tidegate_candle::Operation;

/// `silu(gate) * up`
pub fn swiglu() -> Operation<KernelOf<kernels::swiglu<f32>>> {
    let forward = Operation::new(
        "swiglu",
        include_kernels!(),
        |module| module.get(kernels::swiglu::<f32>),
        |call, kernel| {
            let (gate, up, mut out) =
                (call.input::<f32>(0)?, call.input::<f32>(1)?, call.output::<f32>(call.shape(0))?);
            call.stream().launch(kernel, LaunchConfig::for_elements(out.len()), (&gate, &up, &mut out))
        },
    );

    // An operation has one output, so this has both gradients, one after the other.
    let bind = |module: &tidegate::Module| module.get(kernels::swiglu_backward::<f32>);
    let backward = Operation::new("swiglu_backward", include_kernels!(), bind, |call, kernel| {
        let [gate, up, of_out] = [call.input::<f32>(0)?, call.input(1)?, call.input(2)?];
        let (mut of_gate, mut of_up) = call.output::<f32>((2, gate.len()))?.split_at(gate.len())?;
        call.stream().launch(
            kernel,
            LaunchConfig::for_elements(gate.len()),
            (&gate, &up, &of_out, &mut of_gate, &mut of_up),
        )
    });
    forward.with_backward(move |inputs: &[&Tensor], out, of_out| {
        let both = inputs[0].apply_op3_no_bwd(inputs[1], &of_out.contiguous()?, &backward)?;
        (0..2).map(|nth| both.get(nth)?.reshape(out.shape()).map(Some)).collect()
    })
}
