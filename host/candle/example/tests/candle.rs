//! Operations on candle's tensors: those of a GPU with `cuda`, and those of the CPU in any case.

use std::time::Duration;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_example::swiglu;
use tidegate::{Kernels, LaunchConfig};
use tidegate_candle::Operation;
use tidegate_device::{Cell, kernel, thread};

/// On a GPU, candle works on the per-thread default stream unless it is given one of its own.
fn devices() -> Result<Vec<Device>> {
    match cfg!(feature = "cuda") {
        true => Ok(vec![Device::Cpu, Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?]),
        false => Ok(vec![Device::Cpu]),
    }
}

fn assert_close(found: &Tensor, expected: &Tensor) -> Result<()> {
    let distance = (found - expected)?.abs()?.max_all()?.to_scalar::<f32>()?;
    assert!(distance < 1e-4, "they differ by {distance}");
    Ok(())
}

/// Copies its input, after a while.
fn late_copy() -> Operation<()> {
    Operation::new(
        "late_copy",
        tidegate::include_kernels!(),
        |_| Ok(()),
        |call, ()| {
            let (from, mut to) = (call.input::<f32>(0)?, call.output::<f32>(call.shape(0))?);
            call.stream().sleep(Duration::from_millis(20))?;
            call.stream().copy(&from, &mut to)
        },
    )
}

#[test]
fn an_operation_and_its_gradients_agree_with_candles_own() -> Result<()> {
    let operation = swiglu();
    for device in devices()? {
        let [gate, up] =
            [(); 2].map(|()| Var::from_tensor(&Tensor::randn(0f32, 1.0, (300, 70), &Device::Cpu)?.to_device(&device)?));
        let (gate, up) = (gate?, up?);
        // Parts, so that each begins inside its storage.
        let (some_gate, some_up) = (gate.narrow(0, 7, 200)?, up.narrow(0, 100, 200)?);
        let (ours, theirs) = (some_gate.apply_op2(&some_up, operation.clone())?, (some_gate.silu()? * &some_up)?);
        assert_close(&ours, &theirs)?;
        let (ours, theirs) = (ours.sqr()?.sum_all()?.backward()?, theirs.sqr()?.sum_all()?.backward()?);
        [gate, up].iter().try_for_each(|input| assert_close(ours.get(input).unwrap(), theirs.get(input).unwrap()))?;
    }
    Ok(())
}

#[test]
fn each_thread_is_in_order_with_its_own_work_in_candle() -> Result<()> {
    let operation = late_copy();
    let work = |number: usize| {
        for device in devices()? {
            let x = (Tensor::ones(1000, DType::F32, &device)? * number as f64)?;
            // Each temporary is freed while the copy still waits.
            let y = ((x + 1.0)?.apply_op1(operation.clone())? * 2.0)?;
            assert_eq!(y.to_vec1::<f32>()?, [2.0 * (number + 1) as f32; 1000]);
        }
        Ok(())
    };
    std::thread::scope(|threads| {
        let all = Vec::from_iter((0..4).map(|number| threads.spawn(move || work(number))));
        all.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn a_tensor_that_does_not_suit_is_refused_by_its_place() -> Result<()> {
    for device in devices()? {
        let x = Tensor::ones((2, 3), DType::F32, &device)?;
        let refusal = |up: &Tensor| x.apply_op2(up, swiglu()).unwrap_err().to_string();
        assert!(refusal(&x.to_dtype(DType::F64)?).contains("input 1 of `swiglu` has elements of f64, not f32"));
        assert!(refusal(&x.t()?).contains("input 1 of `swiglu` has the strides [1, 3]"));
        assert!(x.apply_op1(swiglu()).unwrap_err().to_string().contains("input 1 of `swiglu` was not given"));
    }
    Ok(())
}

#[test]
fn the_cpu_side_finds_a_race() -> Result<()> {
    #[kernel]
    fn racy_sum(x: &[f32], sum: &Cell<f32>) {
        sum.set(sum.get() + x[thread::index() as usize]);
    }
    let sum = Operation::new(
        "sum",
        Kernels::SIMULATED_ONLY,
        |module| module.get(racy_sum),
        |call, kernel| {
            let (x, mut sum) = (call.input::<f32>(0)?, call.output::<f32>(())?);
            call.stream().launch(kernel, LaunchConfig::new(1, x.len() as u32), (&x, &mut sum))
        },
    );
    let error = Tensor::new(&[1f32, 2.0], &Device::Cpu)?.apply_op1(sum).unwrap_err().to_string();
    assert!(error.contains("race in kernel `racy_sum`"), "{error}");
    Ok(())
}
