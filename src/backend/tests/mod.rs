//! Holds every back end against the default CPU one, which the integration tests hold against PyTorch.

#[path = "../../../tests/common/mod.rs"]
mod common;
mod launches;
mod products;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, ModuleT, Tensor, Var};
use candle_nn::Optimizer;
use common::table::{ELEMENTWISE, Input, Medley, Op, all_ops};
use common::{FLOATS, LAYOUTS, Layout, Trial, assert_refused, check_close, place, random, values, vector};

use super::cpu::InstructionSet;
use super::gpu::emulator::{self, Dialect, emulate};
use crate::formula::{Bits, noise};
use crate::ops::{Unary, UnaryKernels};
use crate::optim::{Accumulator, AdamW};
use crate::*;

const CPU: &Device = &Device::Cpu;

/// Values at which formulas change course, and then some ordinary ones. There are not a round number of them.
fn awkward(dtype: DType) -> Tensor {
    let sizes = [0.0, 1e-42, 1e-20, 1e-7, 0.5, 1.0, 3.0, 6.0, 13.5, 20.0, 88.0, 100.0, 200.0, 6e4, 3e38, f64::INFINITY];
    let signed = sizes.into_iter().flat_map(|size| [size, -size]);
    vector(&Vec::from_iter(signed.chain([f64::NAN]).chain(values(&(random(110, 0) * 4.0).unwrap()))), CPU, dtype)
}

fn elementwise_calls() -> Vec<(String, Unary)> {
    let layers = ELEMENTWISE.iter().map(|row| row.activation().boxed());
    let custom = Custom::new(Medley, [1.5]).unwrap().boxed();
    let layers = layers.chain([RReLU::default().boxed(), Dropout::default().boxed(), custom]);
    layers.map(|layer| (layer.to_string(), layer.next_call(true).unwrap())).collect()
}

/// The value, both derivatives, and the value in place.
fn all_orders(call: Unary, dtype: DType) -> Result<Vec<f64>> {
    let x = awkward(dtype);
    let grad = place(&random(x.shape(), 1), CPU, dtype);
    let mut results = Vec::new();
    for grads in [&[][..], &[&grad], &[&grad, &grad]] {
        results.extend(values(&call.derivative(&x, grads)?.into_tensor()));
    }
    call.apply(&x, true)?;
    Ok([results, values(&x)].concat())
}

/// Two steps on accumulated, clipped gradients.
fn optimiser_steps(dtype: DType) -> Result<Vec<f64>> {
    let mut model = Container::new();
    let weight = model.register_parameter("weight", &place(&random((5, 27), 0), CPU, dtype))?;
    let mut optimiser = AdamW::new_lr(model.trainable_variables(), 0.1)?;
    let mut accumulator = Accumulator::new(&model);
    for seed in 1..=2 {
        let mut gradients = GradStore::default();
        gradients.insert(&weight, place(&random((27, 5), seed), CPU, dtype).t()?);
        accumulator.add(&gradients)?;
        accumulator.clip_norm(5.0)?;
        accumulator.step(&mut optimiser)?;
    }
    assert_eq!(optimiser.learning_rate(), 0.1);
    Ok(values(&weight))
}

/// Calls its argument on another back end.
type Backend<'a> = &'a (dyn Fn(&mut dyn FnMut()) + Sync);

fn on<T>(backend: Backend, run: impl Fn() -> T) -> T {
    let mut result = None;
    backend(&mut || result = Some(run()));
    result.unwrap()
}

/// One op from each way of launching, which meets every layout. A layout's code doesn't depend on the formula.
fn meets_every_layout(op: &Op) -> bool {
    let names = [
        "\"silu\"",
        "rrelu, t",
        "\"softmax\", \"dim\": -1",
        "\"softmin\"",
        "\"glu\", \"dim",
        "prelu",
        "cross_entropy, sm",
    ];
    op.name == "layer_norm" || names.iter().any(|name| op.name.contains(name))
}

fn functional_ops() -> Vec<Op> {
    use Input::{Features, One, Same};
    let op = |name, inputs, sums, run: fn(&[Tensor]) -> _| Op { name, inputs, run: Box::new(run), sums };
    vec![
        op("add", &[Same, Same], false, |x| functional::add(&x[0], &x[1])),
        op("add, broadcast", &[Same, Features], true, |x| functional::add(&x[0], &x[1])),
        op("mul", &[Same, Same], false, |x| functional::mul(&x[0], &x[1])),
        op("mul, broadcast", &[Same, One], true, |x| functional::mul(&x[0], &x[1])),
        op("cat", &[Same, Same], false, |x| functional::cat(x, 2)),
        op("views, summed", &[Same], false, |x| {
            let y = silu(&x[0], SiLUOptions::default())?;
            let part = functional::transpose(&functional::narrow(&y, 0, 1, 1)?, 0, 1)?;
            let flat =
                functional::add(&functional::reshape(&y, (y.dim(0)?, ()))?, &functional::reshape(&part, ((),))?)?;
            functional::mul(&flat, &flat)
        }),
    ]
}

/// The gradient of each input while only that one is tracked, for which most ops have another kernel.
fn gradients_alone(op: &Op, dtype: DType) -> Result<Vec<Vec<f64>>> {
    let input = |(seed, input): (u64, &Input)| place(&random(input.shape(&[2, 5, 48]), seed), CPU, dtype);
    let gradient = |tracked: usize| {
        let mut inputs = Vec::from_iter((0..).zip(op.inputs).map(input));
        inputs[tracked] = Var::from_tensor(&inputs[tracked])?.into_inner();
        let (output, backward) = __isolate_backward(|| (op.run)(&inputs))?;
        let gradients = backward(&place(&random(output.shape(), 99), CPU, dtype))?;
        Ok(gradients.iter().flatten().flat_map(values).collect())
    };
    (0..op.inputs.len()).map(gradient).collect()
}

fn compare_with_default(backend: Backend, dtype: DType) -> Result<()> {
    let tolerance = if dtype == DType::F64 { 1e-13 } else { 0.0 };
    for (name, call) in elementwise_calls() {
        let actual = on(backend, || all_orders(call, dtype))?;
        check_close(&actual, &all_orders(call, dtype)?, tolerance, tolerance)
            .map_err(|e| e.context(format!("{name}, {dtype:?}")))?;
    }
    let steps = on(backend, || optimiser_steps(dtype))?;
    check_close(&steps, &optimiser_steps(dtype)?, 2.0 * common::epsilon(dtype), common::epsilon(dtype))?;

    for op in all_ops().into_iter().chain(functional_ops()) {
        // Rows that fill whole packs and take a group several strides, and rows that leave a tail.
        let mut trials =
            vec![Trial::new([2, 5, 48], dtype, Layout::Contiguous), Trial::new([6, 3, 14], dtype, Layout::Contiguous)];
        if meets_every_layout(&op) {
            trials.push(Trial::new([2, 2, 2600], dtype, Layout::Contiguous));
            trials.extend(LAYOUTS.map(|layout| Trial::new([4, 5, 24], dtype, layout)));
        }
        for trial in trials {
            trial.check(&op, &on(backend, || trial.run(&op, CPU))?, &trial.run(&op, CPU)?)?;
        }
        if op.inputs.len() > 1 {
            let alone = on(backend, || gradients_alone(&op, dtype))?;
            Trial::new([2, 5, 48], dtype, Layout::Contiguous).check(&op, &alone, &gradients_alone(&op, dtype)?)?;
        }
    }
    Ok(())
}

fn compare_in_parallel(backend: Backend, dtypes: &[DType]) -> Result<()> {
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            dtypes.iter().map(|&dtype| scope.spawn(move || compare_with_default(backend, dtype))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

#[test]
fn every_instruction_set_agrees() -> Result<()> {
    for (name, set) in InstructionSet::available() {
        compare_in_parallel(&|run| set.force(run), &[DType::F32, DType::F16, DType::BF16])
            .map_err(|error| error.context(name))?;
    }
    Ok(())
}

#[test]
fn every_instruction_set_agrees_on_every_half() -> Result<()> {
    let halves = Tensor::from_iter((0..=u16::MAX).map(half::f16::from_bits), CPU)?;
    let brains = Tensor::from_iter((0..=u16::MAX).map(half::bf16::from_bits), CPU)?;
    for x in [halves, brains] {
        let run = || gelu(&x, GELUOptions::default()).map(|y| values(&y));
        for (name, set) in InstructionSet::available() {
            check_close(&set.force(run)?, &run()?, 0.0, 0.0).map_err(|error| error.context(name))?;
        }
    }
    Ok(())
}

fn check_emulated(dialect: Dialect, dtypes: &[DType]) -> Result<()> {
    compare_in_parallel(&|run| emulate(dialect, run), dtypes)?;

    emulate(dialect, launches::check_integer_and_many_operands)?;
    emulate(dialect, || {
        // Options are arguments: a second slope compiles nothing, and gives another result.
        let x = vector(&[-1.0; 8], CPU, DType::F32);
        let leaky = |slope| leaky_relu(&x, LeakyReLUOptions::default().negative_slope(slope)).map(|y| values(&y)[0]);
        assert_eq!(leaky(0.25)?, -0.25);
        let (compiled, launched) = emulator::counts();
        assert_eq!(leaky(0.5)?, -0.5);
        assert_eq!(emulator::counts(), (compiled, launched + 1));

        silu(&x.narrow(0, 0, 0)?, SiLUOptions::default())?;
        assert_eq!(emulator::counts().1, launched + 1, "an empty tensor launches nothing");

        for layout in LAYOUTS.into_iter().filter(|&layout| layout != Layout::Broadcast) {
            let x = layout.store(&random((3, 16), 0))?;
            let expected = values(&x.relu()?);
            relu(&x, ReLUOptions::default().inplace(true))?;
            assert_eq!(values(&x), expected, "in place, {layout:?}");
        }
        assert_eq!(values(&softmax(&Tensor::new(3f32, CPU)?, SoftmaxOptions::default())?), [1.0]);
        assert_refused(Custom::new(Panicky, [])?.forward_t(&x, false), &["Panicky", "on purpose"]);
        assert_eq!(leaky(2.0)?, -2.0);
        Ok(())
    })
}

struct Panicky;

impl Formula for Panicky {
    const NAME: &str = "Panicky";
    const OPTIONS: [&str; 0] = [];

    fn value<R: Real>(x: R, _: [R; 0]) -> R {
        let _ = x.exp();
        panic!("on purpose")
    }
}

#[test]
#[ignore = "needs g++ on Linux; .ci/check-cuda runs it"]
fn emulated_cuda_agrees() -> Result<()> {
    check_emulated(Dialect::Cuda, &FLOATS)
}

#[test]
#[ignore = "needs g++ on Linux; .ci/check-metal runs it"]
fn emulated_metal_agrees() -> Result<()> {
    check_emulated(Dialect::Metal, &[DType::F32, DType::F16, DType::BF16])
}

#[test]
fn gpu_launches_refuse_what_they_cannot_do() -> Result<()> {
    let run = |dialect, x: Tensor| emulate(dialect, || super::sum_rows(&x, 0, x.dtype()));
    assert_refused(run(Dialect::Metal, vector(&[1.0], CPU, DType::F64)), &["Metal has no f64"]);
    let huge = Tensor::new(1f32, CPU)?.broadcast_as((1 << 32) + 5)?;
    assert_refused(run(Dialect::Cuda, huge), &["4294967301 elements", "at most"]);
    let scattered = Tensor::zeros(vec![2; 14], DType::F32, CPU)?;
    assert_refused(run(Dialect::Cuda, Layout::Reversed.store(&scattered)?), &["at most 12"]);
    Ok(())
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_gpu_tensor_names_the_missing_feature() {
    let job = super::job::Job {
        name: "silu",
        by_rows: false,
        random: false,
        geometry: super::geometry::Geometry::new(&[1], None, Vec::new()),
        options: Default::default(),
        noise_key: 0,
        rows_per_group: 1,
    };
    let device = Device::Cuda(candle_core::CudaDevice);
    assert_refused(
        super::dispatch::dispatch(&job, &super::basic::CAST, &device, &[], &mut []),
        &["silu", "`cuda` feature"],
    );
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
