//! Trades time for memory: a closure runs again in the backward pass, instead of saving its intermediate tensors.

use std::collections::HashSet;

use candle_core::{Result, Tensor, bail};

use super::backward::propagate;
use super::gradient::Term;
use super::node::{Edge, Serial, ancestors_since, next_serial};
use super::op::Op;
use super::outputs::edge_of;
use super::replay::{run_again, run_first};
use super::scope::{creates_graph, is_recording, requires_grad, with_recording};
use crate::backend::cast;
use crate::tensor::{Fresh, check_float, check_same_device, checksum};

/// What a recomputed closure returns: a `Tensor`, or an array of them. It can't be named outside the crate.
pub trait Outputs: Sized {
    fn into_tensors(self) -> Vec<Tensor>;
    /// `None` if their number is wrong.
    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self>;
}

impl Outputs for Tensor {
    fn into_tensors(self) -> Vec<Tensor> {
        vec![self]
    }

    fn from_tensors(mut tensors: Vec<Tensor>) -> Option<Self> {
        tensors.pop()
    }
}

impl<const N: usize> Outputs for [Tensor; N] {
    fn into_tensors(self) -> Vec<Tensor> {
        self.into()
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        tensors.try_into().ok()
    }
}

/// `function(inputs)`, keeping only the inputs. The backward pass runs `function` again, as
/// `torch.utils.checkpoint` does. It returns a `Tensor` or an array of them. With second derivatives on, it is a plain
/// call.
///
/// The closure may capture layers and variables, which get their gradients. Any other tracked tensor must be one of
/// the `inputs`. In the second run Dropout and RReLU draw the same numbers, and [`BatchNorm`](crate::BatchNorm) leaves
/// its running statistics alone. candle's own random ops don't: on the CPU, a second run that gives other values is an
/// error.
///
/// ```
/// # use candle_core::{DType, Device, Module, Tensor};
/// # use candle_layers::{Generator, LinearOptions, autograd, functional, silu};
/// # let layer = LinearOptions::new(4, 4).build(DType::F32, &Device::Cpu, &mut Generator::new(0))?;
/// # let x = Tensor::ones((1, 4), DType::F32, &Device::Cpu)?;
/// let block = layer.clone(); // shares the weights
/// let y = autograd::recompute([&x], move |[x]| functional::add(x, &silu(&block.forward(x)?, Default::default())?))?;
/// assert!(autograd::backward(&y)?.get(layer.weight()).is_some());
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn recompute<const N: usize, O: Outputs>(
    inputs: [&Tensor; N],
    function: impl Fn([&Tensor; N]) -> Result<O> + Send + Sync + 'static,
) -> Result<O> {
    // Second derivatives need the intermediate tensors.
    if !is_recording() || creates_graph() {
        return function(inputs);
    }
    let tracked = inputs.map(requires_grad);
    let run = move |inputs: [&Tensor; N], is_second_run: bool| -> Result<(Vec<Leaf>, Vec<Tensor>)> {
        let leaves = inputs.iter().zip(tracked).map(|(input, tracked)| Leaf::new(input, tracked, is_second_run));
        let leaves: Vec<Leaf> = leaves.collect::<Result<_>>()?;
        let outputs = function(std::array::from_fn(|index| &leaves[index].copy))?;
        Ok((leaves, outputs.into_tensors()))
    };

    let first_inside = next_serial();
    let ((leaves, outputs), keys) = run_first(|| run(inputs, false))?;
    outputs.iter().try_for_each(|output| check_float("recompute", output.dtype()))?;
    let variables = captured_variables(&outputs, &leaves, first_inside)?;
    let sources = Vec::from_iter(inputs.into_iter().chain(&variables));
    let tracked_sources = sources.iter().copied().filter(|source| requires_grad(source));
    check_one_device(tracked_sources.chain(&outputs))?;
    let checksums = checksums_of(&outputs)?;
    let values = outputs.iter().map(|output| cast(output, output.dtype())).collect::<Result<_>>()?;

    let op = Op::new("recompute", &sources);
    let saved = inputs.map(|input| op.save(input));
    let outputs = op.record_many(values, move |gradients| {
        let (leaves, outputs) = with_recording(true, || run_again(keys.clone(), || run(saved.each_ref(), true)))?;
        if checksums_of(&outputs)? != checksums {
            bail!(
                "recompute: the closure gave other values when it ran again; it must not use candle's random ops, \
                 and its weights and inputs must not change before the backward pass"
            )
        }
        let seeds = outputs.iter().zip(gradients).filter_map(|(output, gradient)| Some((output, gradient?)));
        let mut found = propagate(seeds.collect(), true)?;
        let ends = leaves.iter().map(|leaf| leaf.end.as_ref()).chain(variables.iter().map(Some));
        Ok(ends.map(|end| found.remove(&end?.id()).map(Term::Whole)).collect())
    })?;
    match O::from_tensors(outputs) {
        Some(outputs) => Ok(outputs),
        None => bail!("recompute: the number of outputs changed"),
    }
}

/// An input as the closure sees it.
struct Leaf {
    /// Untracked floats are copied too, in case an in-place op overwrites one.
    copy: Tensor,
    /// If the input is tracked, a variable at which the closure's graph ends. A pass files the gradient under its id.
    end: Option<Tensor>,
}

impl Leaf {
    fn new(input: &Tensor, tracked: bool, is_second_run: bool) -> Result<Self> {
        if !input.dtype().is_float() {
            return Ok(Self { copy: input.detach(), end: None });
        }
        let values = cast(input, input.dtype())?;
        if !tracked {
            return Ok(Self { copy: values.into_tensor(), end: None });
        }
        let end = Fresh::placeholder(input.device())?.into_variable();
        let copy = Op::new("recompute", &[&end]).record(values, move |grad| {
            if !is_second_run {
                bail!("recompute: the loss depends on a tensor that the closure made but didn't return; return it too")
            }
            Ok(vec![Some(grad.into())])
        })?;
        Ok(Self { copy, end: Some(end) })
    }
}

/// An op has one proxy, which candle joins only to tensors on its device.
fn check_one_device<'a>(mut tensors: impl Iterator<Item = &'a Tensor>) -> Result<()> {
    let Some(first) = tensors.next() else { return Ok(()) };
    tensors.try_for_each(|other| check_same_device("recompute", ("first tensor", first), ("other", other)))
}

fn checksums_of(outputs: &[Tensor]) -> Result<Vec<Option<u64>>> {
    outputs.iter().map(checksum).collect()
}

/// The variables that `outputs` depend on, besides the ends of `leaves`. It is an error if they depend on an op of ours
/// that is older than `first_inside`.
fn captured_variables(outputs: &[Tensor], leaves: &[Leaf], first_inside: Serial) -> Result<Vec<Tensor>> {
    let mut seen: HashSet<_> = leaves.iter().flat_map(|leaf| &leaf.end).map(Tensor::id).collect();
    let mut variables = Vec::new();
    let mut nodes = Vec::new();
    for tensor in outputs.iter().flat_map(Tensor::sorted_nodes).filter(|tensor| seen.insert(tensor.id())) {
        match edge_of(tensor) {
            Edge::Output { producer, .. } => nodes.push(producer.node),
            _ if tensor.is_variable() => variables.push(tensor.clone()),
            _ => {}
        }
    }

    let inside = ancestors_since(first_inside, nodes.clone());
    let producers = inside.iter().flat_map(|node| &node.inputs).filter_map(Edge::producer);
    let mut reached = producers.map(|producer| &producer.node).chain(&nodes);
    if let Some(older) = reached.find(|node| node.serial < first_inside) {
        bail!("recompute: the closure captured a tracked tensor that comes from {}; pass it as an input", older.name)
    }
    Ok(variables)
}
