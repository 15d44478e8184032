//! Seeded random programs that mix ops with all that can spoil a gradient. Each gives that of finite differences, or
//! an error that it has earned.

use anyhow::{Context, Result, bail};
use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_layers::optim::{Optimizer, OptimizerConfig};
use candle_layers::{Container, SiLUOptions, autograd, functional, silu};
use rand_mt::Mt64;

use crate::common::*;
use crate::random_graphs::{OPS, SIZE};
use crate::{CPU, PASSES, derivative, tanh, variable};

const VARIABLES: usize = 3;

/// Each names an op by its index in [`OPS`], or a variable by its own.
#[derive(Clone, Copy, Debug)]
enum Action {
    Ours(usize),
    OnAnotherThread(usize),
    Recomputed(usize),
    Candles(usize),
    /// One of candle's ops, whose result is then a constant.
    NoGrad(usize),
    CandlesView,
    InPlace,
    /// The gradient for a variable, as one more tensor.
    Grad(usize),
    Step(usize),
    CandlesStep(usize),
    /// The index of a pass whose gradients are thrown away.
    Pass(usize),
}

#[derive(Debug)]
struct Program {
    /// With their inputs, counted back from the latest tensor.
    actions: Vec<(Action, [usize; 3])>,
    has_candles_ops: bool,
    /// The indexes of the passes that it may end with.
    last_passes: &'static [usize],
}

/// One run of a program.
struct Run {
    variables: Vec<Tensor>,
    tensors: Vec<Tensor>,
    /// What came out of each `no_grad`.
    constants: Vec<Tensor>,
}

impl Program {
    fn random(seed: u64) -> Self {
        let mut generator = Mt64::new(seed);
        let mut below = move |bound: usize| generator.next_u64() as usize % bound;
        // A variable that one of candle's ops read is watched only if we write it and we begin the pass.
        let [has_candles_ops, has_writes] = [below(2) == 0, below(2) == 0];
        // The last two twins have a `recompute` with candle's ops and a `no_grad` of their own.
        let ops = OPS.len() - if has_candles_ops { 1 } else { 2 };
        let length = 2 + below(10);
        let action = |_| {
            let op = below(ops);
            let action = match below(16) {
                0 => Action::OnAnotherThread(op),
                1 | 2 => Action::Recomputed(op),
                3..=5 if has_candles_ops => Action::Candles(op),
                6 => Action::NoGrad(op),
                7 => Action::CandlesView,
                8 => Action::InPlace,
                9 => Action::Grad(below(VARIABLES)),
                10 if has_writes => Action::Step(below(VARIABLES)),
                11 if has_writes && !has_candles_ops => Action::CandlesStep(below(VARIABLES)),
                12 => Action::Pass(below(PASSES.len())),
                _ => Action::Ours(op),
            };
            (action, [below(2), below(5), below(100)])
        };
        let actions = (0..length).map(action).collect();
        Self { actions, has_candles_ops, last_passes: if has_candles_ops && has_writes { &[1] } else { &[0, 0, 1] } }
    }

    /// Phrases of the errors that its actions may cause.
    fn earned_errors(&self) -> Vec<&str> {
        let count =
            |is_counted: fn(Action) -> bool| self.actions.iter().filter(|(action, _)| is_counted(*action)).count();
        let grads = count(|action| matches!(action, Action::Grad(_)));
        let causes = [
            (count(|action| matches!(action, Action::Step(_) | Action::CandlesStep(_))) > 0, "has changed since"),
            (count(|action| matches!(action, Action::Pass(1))) > 0, "freed what this op kept"),
            (grads > 0 && self.has_candles_ops, "went through one of candle's own ops"),
            (grads > 2, "past the third"),
        ];
        causes.into_iter().filter(|&(is_there, _)| is_there).map(|(_, phrase)| phrase).collect()
    }

    /// The terms of the loss. With `frozen`, `no_grad` gives what it gave in that run, and no pass is made.
    fn run(&self, run: &mut Run, frozen: Option<&Run>) -> Result<Tensor> {
        for &(action, distances) in &self.actions {
            let inputs = distances.map(|distance| run.back(distance));
            let inputs @ [first, ..] = inputs.each_ref();
            let outputs = match action {
                Action::Ours(op) => (OPS[op].ours)(inputs)?,
                Action::OnAnotherThread(op) => {
                    std::thread::scope(|scope| scope.spawn(|| (OPS[op].ours)(inputs)).join().unwrap())?
                }
                Action::Recomputed(op) => {
                    vec![autograd::recompute(inputs, move |inputs| Ok((OPS[op].ours)(inputs)?.remove(0)))?]
                }
                Action::Candles(op) => (OPS[op].stock)(inputs)?,
                Action::NoGrad(op) => {
                    let constant = match frozen {
                        Some(frozen) => frozen.constants[run.constants.len()].clone(),
                        None => autograd::no_grad(|| (OPS[op].stock)(inputs)?.remove(0) * 0.5)?,
                    };
                    run.constants.push(constant.clone());
                    vec![constant]
                }
                Action::CandlesView => vec![first.t()?.narrow(0, 1, 1)?.broadcast_as((SIZE, SIZE))?],
                Action::InPlace => vec![functional::add(&silu(first, SiLUOptions::default().inplace(true))?, first)?],
                Action::Grad(index) => {
                    let variable = &run.variables[index];
                    vec![tanh(&derivative(&tanh(&functional::mul(first, variable)?)?, variable)?)?]
                }
                Action::Step(index) | Action::CandlesStep(index) => {
                    step(&run.variables[index], matches!(action, Action::Step(_)))?;
                    continue;
                }
                Action::Pass(index) => {
                    if frozen.is_none() {
                        PASSES[index].1(&functional::add(first, &run.variables[0])?)?;
                    }
                    continue;
                }
            };
            run.tensors.extend(outputs);
        }
        let ends = functional::cat(&[&[run.back(0), run.back(2)], &run.variables[..]].concat(), 0)?;
        Ok(functional::mul(&ends, fixed(ends.dims(), 99))?)
    }
}

fn fixed(shape: &[usize], seed: u64) -> Tensor {
    place(&random(shape, seed), CPU, DType::F64)
}

/// Moves a variable by the same amount wherever it stands.
fn step(variable: &Tensor, is_ours: bool) -> Result<()> {
    let mut gradients = GradStore::default();
    gradients.insert(variable, fixed(variable.dims(), 7));
    if !is_ours {
        return Ok(candle_nn::SGD::new(vec![Var::from_tensor(variable)?], 0.5)?.step(&gradients)?);
    }
    let mut model = Container::new();
    model.register_parameter("weight", variable)?;
    let config: OptimizerConfig = serde_json::from_str(r#"{"type": "sgd", "lr": 0.5}"#)?;
    Ok(config.build(&model)?.step(&gradients)?)
}

fn direction(index: usize) -> Tensor {
    fixed(&[SIZE, SIZE], 50 + index as u64)
}

impl Run {
    /// With each variable moved by `shift` along its direction.
    fn new(shift: f64) -> Self {
        let start = |index| (fixed(&[SIZE, SIZE], index as u64) + direction(index) * shift).unwrap();
        let variables = Vec::from_iter((0..VARIABLES).map(|index| variable(&start(index))));
        Self { tensors: [&[fixed(&[SIZE, SIZE], 9)], &variables[..]].concat(), variables, constants: Vec::new() }
    }

    fn back(&self, distance: usize) -> Tensor {
        self.tensors[self.tensors.len() - 1 - distance % self.tensors.len()].clone()
    }

    fn slope(&self, gradients: &GradStore) -> f64 {
        let gradients =
            self.variables.iter().enumerate().filter_map(|(index, variable)| Some((index, gradients.get(variable)?)));
        gradients.flat_map(|(index, gradient)| values(&(gradient * direction(index)).unwrap())).sum()
    }
}

/// The variables' gradients by `grad`, which is asked for that of one more tensor too. `None` if it refuses that one.
fn by_grad(loss: &Tensor, run: &Run) -> Result<Option<GradStore>> {
    let [a, b, c] = [0, 1, 2].map(|index| &run.variables[index]);
    let gradients = match autograd::grad(loss, [a, b, c, &run.back(3)]) {
        Err(error) if error.to_string().contains("input 3") => return Ok(None),
        gradients => gradients?,
    };
    let mut store = GradStore::default();
    for (variable, gradient) in run.variables.iter().zip(gradients) {
        store.insert(variable, gradient);
    }
    Ok(Some(store))
}

/// Runs `program`, and gives the gradients of each of its last passes.
fn all_gradients(program: &Program, run: &mut Run) -> Result<Vec<GradStore>> {
    let loss = &program.run(run, None)?;
    let mut all = Vec::from_iter(by_grad(loss, run)?);
    // Those that keep the graph run side by side.
    let (&last, others) = program.last_passes.split_last().expect("there is a pass");
    let side_by_side = std::thread::scope(|scope| {
        let threads = Vec::from_iter(others.iter().map(|&index| scope.spawn(move || PASSES[index].1(loss))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Result<Vec<_>, _>>()
    });
    all.extend(side_by_side?);
    all.push(PASSES[last].1(loss)?);
    Ok(all)
}

/// Whether the program gave gradients. They are right if it did.
fn check(program: &Program) -> Result<bool> {
    const STEP: f64 = 1e-6;
    let mut run = Run::new(0.0);
    let is_earned =
        |error: &anyhow::Error| program.earned_errors().iter().any(|phrase| error.to_string().contains(phrase));
    let all_gradients = match all_gradients(program, &mut run) {
        Ok(all_gradients) => all_gradients,
        Err(error) if is_earned(&error) => return Ok(false),
        Err(error) => bail!("an error that nothing caused: {error}"),
    };

    let loss_at = |shift| anyhow::Ok(values(&program.run(&mut Run::new(shift), Some(&run))?).iter().sum::<f64>());
    let expected = (loss_at(STEP)? - loss_at(-STEP)?) / (2.0 * STEP);
    all_gradients.iter().try_for_each(|gradients| check_close(&[run.slope(gradients)], &[expected], 1e-5, 1e-5))?;
    Ok(true)
}

#[test]
fn a_program_gives_the_right_gradient_or_an_error_that_it_has_earned() -> Result<()> {
    const PROGRAMS: usize = 3000;
    let mut right = 0;
    for seed in 0..PROGRAMS {
        let program = Program::random(seed as u64);
        right += usize::from(check(&program).with_context(|| format!("seed {seed}: {program:?}"))?);
    }
    assert!(
        (PROGRAMS / 2..PROGRAMS * 19 / 20).contains(&right),
        "both outcomes must be common, but {right} were right"
    );
    Ok(())
}
