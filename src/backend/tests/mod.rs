//! Holds every back end against the default CPU one, which the integration tests hold against PyTorch.

#[path = "../../../tests/common/mod.rs"]
mod common;
mod convolutions;
mod emulated;
mod halves;
mod launches;
mod products;
mod waits;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::Optimizer;
use common::roster::all_checks;
use common::table::all_ops;
use common::{assert_refused, values};

use super::cpu::InstructionSet;
use crate::formula::{Bits, noise};
use crate::ops::{Unary, UnaryKernels};
use crate::optim::AdamW;
use crate::*;

const CPU: &Device = &Device::Cpu;

/// Calls its argument on another back end.
type Elsewhere<'a> = &'a (dyn Fn(&mut dyn FnMut()) + Sync);

/// Runs all checks, a thread to each dtype. The error lists every one that fails.
fn compare_with_default(elsewhere: Elsewhere, dtypes: &[DType], flushes_subnormals: bool) -> Result<()> {
    let failures_in = |dtype| {
        let mut failures = Vec::new();
        let mut largest_share = 0f64;
        for check in all_checks(&all_ops(), dtype, flushes_subnormals) {
            let mut outcome = None;
            elsewhere(&mut || outcome = Some(check.run(CPU)));
            match outcome.unwrap().and_then(|outcome| check.compare(&outcome)) {
                Ok(share) => largest_share = largest_share.max(share),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        println!("{dtype:?}: the sums take at most {:.0}% of their bounds", 100.0 * largest_share);
        failures
    };
    let failures: Vec<String> = std::thread::scope(|scope| {
        let threads = Vec::from_iter(dtypes.iter().map(|&dtype| scope.spawn(move || failures_in(dtype))));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    anyhow::ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

#[test]
fn every_instruction_set_agrees() -> Result<()> {
    for (name, set) in InstructionSet::available() {
        compare_with_default(&|run| set.force(run), &[DType::F32, DType::F16, DType::BF16], false)
            .map_err(|error| error.context(name))?;
    }
    Ok(())
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_gpu_tensor_names_the_missing_feature() {
    let job = super::job::Job {
        name: "silu",
        by_rows: false,
        random: false,
        sum_passes: 0,
        geometry: super::geometry::Geometry::new(&[1], None, Vec::new()),
        options: Default::default(),
        noise_key: 0,
        groups: super::job::RowGroups::SINGLE_ROWS,
    };
    let work = super::formula_work::FormulaWork { job, kernel: &super::basic::CAST };
    let device = Device::Cuda(candle_core::CudaDevice);
    assert_refused(super::dispatch::dispatch(&work, &device, &[], &mut []), &["silu", "`cuda` feature"]);
}

#[test]
fn a_gradient_that_aliases_its_variable_is_refused_without_a_deadlock() -> Result<()> {
    let variable = Var::ones(3, DType::F32, CPU)?;
    let mut gradients = GradStore::default();
    gradients.insert(&variable, variable.as_detached_tensor());
    assert_refused(AdamW::new_lr(vec![variable], 0.1)?.step(&gradients), &["shares its storage"]);
    Ok(())
}

impl Bits for u32 {
    fn wrapping_add(self, other: impl Into<Self>) -> Self {
        self.wrapping_add(other.into())
    }

    fn wrapping_sub(self, other: impl Into<Self>) -> Self {
        self.wrapping_sub(other.into())
    }

    fn shift_left(self, count: u32) -> Self {
        self << count
    }

    fn shift_right(self, count: u32) -> Self {
        self >> count
    }
}

/// The known answers that the generator's authors publish for 13 rounds.
#[test]
fn threefry_gives_the_published_answers() {
    assert_eq!(noise::threefry([0u32, 0], [0, 0]), [0x9d1c_5ec6, 0x8bd5_0731]);
    assert_eq!(noise::threefry([u32::MAX; 2], [u32::MAX; 2]), [0xfd36_d048, 0x2d17_272c]);
}

#[test]
fn each_element_draws_from_its_logical_index() -> Result<()> {
    struct Draw;

    impl Formula<1> for Draw {
        const NAME: &str = "draw";
        const OPTIONS: [&str; 1] = ["draw"];

        #[inline(always)]
        fn value<R: Real>(_: R, [draw]: [R; 1]) -> R {
            draw
        }
    }

    const KERNELS: UnaryKernels = UnaryKernels::of::<Draw, 1, true>();
    let x = Tensor::zeros((301, 130), DType::F32, CPU)?.t()?;
    let draw =
        |index: u32| f64::from(noise::threefry([7, 9], [index / 2, 0])[index as usize % 2] >> 9) / f64::from(1 << 23);
    let drawn = Unary::with_kernels(&KERNELS, &[], 9 << 32 | 7).apply(&x, false)?;
    assert_eq!(values(&drawn), Vec::from_iter((0..301 * 130).map(draw)));
    Ok(())
}
