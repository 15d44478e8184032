//! Joins a kernel's output to candle's autograd, as a custom op with any number of inputs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, MetalStorage};
use candle_core::{DType, Result, Shape, Storage, Tensor, bail};

use super::second_order::keeps_backward_graph;
use super::shortcut;
use crate::backend::cast;
use crate::tensor::Fresh;

/// One entry for each input. An input that autograd tracks must have a gradient.
pub type Gradients = Vec<Option<Tensor>>;

/// Takes the output and its gradient.
type Backward = dyn Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync;

/// Makes `output` a node that depends on `inputs`. Differentiating the gradients that `backward` gives is an error.
pub fn record(
    name: &'static str,
    inputs: &[&Tensor],
    output: Fresh,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let sources: Vec<Tensor> = inputs.iter().filter(|input| input.track_op()).map(|&input| input.clone()).collect();
    record_differentiable(name, inputs, output, move |output, grad| {
        let gradients = backward(&output.detach(), &grad.detach())?;
        if !keeps_backward_graph() {
            return Ok(gradients);
        }
        let sources: Vec<&Tensor> = sources.iter().chain([grad]).collect();
        let guard = |gradient: Tensor| record_final(name, "second", &sources, cast(&gradient, gradient.dtype())?);
        gradients.into_iter().map(|gradient| gradient.map(guard).transpose()).collect()
    })
}

/// A node that refuses to be differentiated, where an untracked tensor would give a silent zero.
pub fn record_final(name: &'static str, order: &'static str, inputs: &[&Tensor], output: Fresh) -> Result<Tensor> {
    record_differentiable(name, inputs, output, move |_, _| bail!("{name}: {order} derivatives are not supported"))
}

/// Like [`record`], for a `backward` that records nodes of its own under [`keeps_backward_graph`].
pub fn record_differentiable(
    name: &'static str,
    inputs: &[&Tensor],
    output: Fresh,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let tracked: Vec<usize> = (0..inputs.len()).filter(|&index| inputs[index].track_op()).collect();
    if tracked.is_empty() {
        return Ok(output.into_tensor());
    }
    let node = Arc::new(Node { name, backward: Box::new(backward), pending: Mutex::default() });
    CAPTURED.with_borrow_mut(|captured| captured.as_mut().map(|nodes| nodes.push(node.clone())));

    // A custom op has at most three inputs. Further ones hang from a chain of one-element tensors.
    let (mut previous, mut rest) = (None::<Tensor>, &tracked[..]);
    loop {
        let (own, later) = rest.split_at(rest.len().min(if previous.is_some() { 2 } else { 3 }));
        let parents: Vec<&Tensor> = previous.iter().chain(own.iter().map(|&index| inputs[index])).collect();
        let link = |output, is_last| Link {
            node: node.clone(),
            output: Mutex::new(Some(output)),
            inputs: own.to_vec(),
            is_first: previous.is_none(),
            is_last,
        };
        if later.is_empty() {
            return link(output, true).attach(&parents);
        }
        let token = Fresh::zeros(().into(), DType::F32, parents[0].device())?;
        (previous, rest) = (Some(link(token, false).attach(&parents)?), later);
    }
}

thread_local!(static CAPTURED: RefCell<Option<Vec<Arc<Node>>>> = const { RefCell::new(None) });

/// For tests and benchmarks: the output of `forward`, and its last op's backward kernels as a function of the
/// gradient, without the allocations and sums that candle puts around them.
#[doc(hidden)]
pub fn isolate_backward(
    forward: impl FnOnce() -> Result<Tensor>,
) -> Result<(Tensor, impl Fn(&Tensor) -> Result<Gradients>)> {
    CAPTURED.set(Some(Vec::new()));
    let (output, nodes) = (forward(), CAPTURED.take());
    let output = output?;
    let Some(node) = nodes.and_then(|mut nodes| nodes.pop()) else { bail!("no op of this crate was recorded") };
    Ok((output.clone(), move |grad: &Tensor| (node.backward)(&output, grad)))
}

struct Node {
    name: &'static str,
    backward: Box<Backward>,
    /// Gradients on their way down the chain. Each thread may be running its own backward pass.
    pending: Mutex<HashMap<ThreadId, Gradients>>,
}

/// The custom op. Its forward pass has already run, and it only hands the output over.
struct Link {
    node: Arc<Node>,
    output: Mutex<Option<Fresh>>,
    /// Which of the node's inputs are this op's, after the previous link if there is one.
    inputs: Vec<usize>,
    is_first: bool,
    is_last: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    fn attach(self, parents: &[&Tensor]) -> Result<Tensor> {
        match parents {
            [a] => a.apply_op1(self),
            [a, b] => a.apply_op2(b, self),
            [a, b, c] => a.apply_op3(b, c, self),
            _ => unreachable!("a link has one to three parents"),
        }
    }

    fn gradients<const N: usize>(
        &self,
        parents: [&Tensor; N],
        output: &Tensor,
        grad: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let thread = thread::current().id();
        let mut all = if self.is_last {
            (self.node.backward)(output, grad)?
        } else {
            lock(&self.node.pending).remove(&thread).unwrap_or_default()
        };
        let mut own = [const { None }; N];
        let first_input = usize::from(!self.is_first);
        for (position, &index) in (first_input..).zip(&self.inputs) {
            let Some(gradient) = all.get_mut(index).and_then(Option::take) else {
                bail!("{}: input {index} got no gradient", self.node.name)
            };
            own[position] = shortcut::deliver(output, parents[position], gradient)?;
        }
        if !self.is_first {
            // Any gradient will do to make candle visit the previous link.
            own[0] = Some(parents[0].detach());
            lock(&self.node.pending).insert(thread, all);
        }
        Ok(own)
    }
}

/// The forward methods of a custom op with one pair of arguments for each `$input`.
macro_rules! hand_over {
    ($($input:ident)+) => {
        fn name(&self) -> &'static str {
            self.node.name
        }

        hand_over!(@device cpu_fwd Cpu CpuStorage $($input)+);
        hand_over!(@device cuda_fwd Cuda CudaStorage $($input)+);
        hand_over!(@device metal_fwd Metal MetalStorage $($input)+);
    };
    (@device $method:ident $variant:ident $storage:ident $($input:ident)+) => {
        fn $method(&self, $($input: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match lock(&self.output).take() {
                Some(Fresh { storage: Storage::$variant(storage), shape }) => Ok((storage, shape)),
                _ => bail!("{}: the output is not on its inputs' device", self.node.name),
            }
        }
    };
}

impl CustomOp1 for Link {
    hand_over!(_a);

    fn bwd(&self, a: &Tensor, output: &Tensor, grad: &Tensor) -> Result<Option<Tensor>> {
        self.gradients([a], output, grad).map(|[gradient]| gradient)
    }
}

impl CustomOp2 for Link {
    hand_over!(_a _b);

    fn bwd(&self, a: &Tensor, b: &Tensor, output: &Tensor, grad: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b], output, grad).map(Into::into)
    }
}

impl CustomOp3 for Link {
    hand_over!(_a _b _c);

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        output: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.gradients([a, b, c], output, grad).map(Into::into)
    }
}
