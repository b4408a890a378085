//! The two builds of a kernel agree on its parameters, or it is not bound.

use test_kernels::semantics::KERNELS;
use test_kernels::semantics::layouts::*;
use tidegate::LaunchConfig;
use tidegate_device::glam::{Mat2, Vec2, Vec4};

use crate::helpers::on_module;
use crate::support::on_device;

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs PTX")]
fn a_parameter_whose_type_differs_on_the_gpu_is_refused_by_name() {
    on_device(|device| {
        let module = device.load_kernels(KERNELS)?;
        let sizes = "`_second` with a size of 8 and an alignment of 8 on the GPU, and with 4 and 4";
        let alignments = "a size of 4 and an alignment of 4 on the GPU, and with 4 and 1";
        let values = "a size of 8 and an alignment of 8 on the GPU, and with 8 and 4";
        for (outcome, words) in [
            (module.get(other_size::other_size).map(drop), sizes),
            (module.get(other_alignment::other_alignment).map(drop), alignments),
            (module.get(other_value::other_value).map(drop), values),
            (module.get(other_access::other_access).map(drop), "`_second` as another kind"),
            (module.get(not_plain::not_plain).map(drop), "`_second` as another kind"),
            (module.get(not_late::not_late).map(drop), "`_second` as another kind"),
        ] {
            let refusal = outcome.unwrap_err().to_string();
            assert!(refusal.contains("kernel `semantics_kernels::layouts::") && refusal.contains(words), "{refusal}");
        }
        Ok(())
    });
}

#[test]
fn glams_types_have_one_layout() {
    on_device(|device| {
        let (kernel, stream) = (device.load_kernels(KERNELS)?.get(vectors)?, device.stream()?);
        let (floats, mut out) = (stream.upload(&[0.0f32, 1.0, 2.0, 3.0, 4.0])?, stream.alloc(2)?);
        let (matrix, shift) = (Mat2::from_diagonal(Vec2::new(2.0, 3.0)), Vec4::new(0.0, 0.0, 10.0, 20.0));
        stream.launch(&kernel, LaunchConfig::new(1, 2), (&floats.view(1..)?.cast()?, matrix, shift, &mut out))?;
        stream.download(&out).map(|out| assert_eq!(out, [Vec2::new(12.0, 26.0), Vec2::new(16.0, 32.0)]))
    });
}

#[test]
fn values_of_any_alignment_and_of_over_four_kibibytes_arrive_whole() {
    on_module(KERNELS, |module, stream| {
        let one = LaunchConfig::new(1, 1);
        let lines = [10.0, 100.0].map(|scale| Line(std::array::from_fn(|i| scale * i as f32)));
        let (mut float, mut wide) = (stream.alloc(1)?, stream.alloc(1)?);
        stream.launch(&module.get(overaligned)?, one, (7, lines, &stream.upload(&lines)?, &mut float))?;
        let table = std::array::from_fn(|i| (i as u128) << 100);
        stream.launch(&module.get(large_parameter)?, one, (299, table, &mut wide))?;
        assert_eq!((stream.download(&float)?, stream.download(&wide)?), (vec![917.0], vec![299 << 100]));
        Ok(())
    });
}
