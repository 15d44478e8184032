//! How an op joins the graph.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use super::gradient::{Gradient, Terms};
use super::node::{Backward, Context, Edge, Node, Producer, Rule, Saved};
use super::outputs::{edge_of, is_output, output};
use super::proxy::producer;
use super::scope::requires_grad;
use super::view::View;
use crate::backend::cast;
use crate::tensor::{Fresh, Version};

/// One call of an op, whose forward kernels run apart from it.
///
/// The graph holds only the tensors that ops save. An op's backward closure captures what [`save`](Self::save) gives
/// it, and computes a term for each input that [`needs_grad`](Self::needs_grad) one.
///
/// Under `grad` the closure is recorded in its turn. So it must be written in our own ops, unless the op has a
/// [second closure](Self::when_recorded) for that.
pub struct Op {
    name: &'static str,
    inputs: Vec<Edge>,
    saved: Saved,
    when_recorded: Option<Backward>,
}

impl Op {
    pub fn new(name: &'static str, inputs: &[&Tensor]) -> Result<Self> {
        Self::on_edges(name, Vec::new()).and(inputs)
    }

    /// An op whose inputs are known only by their edges, as those of a [`Context`] are.
    pub fn on_edges(name: &'static str, inputs: Vec<Edge>) -> Self {
        Self { name, inputs, saved: Saved::new(), when_recorded: None }
    }

    /// The op with more inputs.
    pub fn and(mut self, inputs: &[&Tensor]) -> Result<Self> {
        self.inputs.reserve_exact(inputs.len());
        for input in inputs {
            self.inputs.push(if requires_grad(input) { edge_of(input)? } else { Edge::NoGrad });
        }
        Ok(self)
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Whether the input at `index` needs a gradient. False if there is no such input.
    pub fn needs_grad(&self, index: usize) -> bool {
        !matches!(self.inputs.get(index), None | Some(Edge::NoGrad))
    }

    pub fn needs_any_grad(&self) -> bool {
        (0..self.inputs.len()).any(|index| self.needs_grad(index))
    }

    /// `tensor`, for the backward closure. If it is written before that has run, the pass fails. Save it before the
    /// forward kernel reads it, since another thread may write it in between.
    pub fn save(&mut self, tensor: &Tensor) -> Tensor {
        if self.needs_any_grad() {
            // A sample takes time, and nobody calls `Var::set` on an op's output.
            let version = if tensor.track_op() && is_output(tensor) { Version::of } else { Version::sampled };
            self.saved.push(version(tensor.clone()));
        }
        tensor.clone()
    }

    /// Gives the op a backward closure in our own ops, which takes the place of a fused one in a recorded pass.
    pub fn when_recorded(
        &mut self,
        backward: impl Fn(&Context, Vec<Option<Gradient>>) -> Result<Terms> + Send + Sync + 'static,
    ) {
        self.when_recorded = Some(Box::new(backward));
    }

    /// The op's one output.
    pub fn record(
        self,
        values: Fresh,
        backward: impl Fn(Gradient) -> Result<Terms> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        self.record_with_context(values, move |_, grad| backward(grad))
    }

    /// [`record`](Self::record), for a closure that asks about the pass.
    pub fn record_with_context(
        self,
        values: Fresh,
        backward: impl Fn(&Context, Gradient) -> Result<Terms> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !self.needs_any_grad() {
            return Ok(values.into_tensor());
        }
        self.record_one(values, Rule::of_one_output(backward), false)
    }

    /// The same, for a closure that reads [`Context::output`].
    pub fn record_saving_output(
        self,
        values: Fresh,
        backward: impl Fn(&Context, Gradient) -> Result<Terms> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !self.needs_any_grad() {
            return Ok(values.into_tensor());
        }
        self.record_one(values, Rule::of_one_output(backward), true)
    }

    /// The part that is not compiled again for each op.
    fn record_one(self, values: Fresh, backward: Backward, saves_output: bool) -> Result<Tensor> {
        let (producer, rule) = self.into_producer(1, backward)?;
        let (output, untracked) = output(&producer, 0, values)?;
        if saves_output {
            // A tracked one would hold its own node.
            rule.output.get_or_init(|| Version::of(untracked));
        }
        Ok(output)
    }

    /// The op's outputs. `backward` gets `None` for each that no gradient reached.
    pub fn record_many(
        self,
        values: Vec<Fresh>,
        backward: impl Fn(&Context, Vec<Option<Gradient>>) -> Result<Terms> + Send + Sync + 'static,
    ) -> Result<Vec<Tensor>> {
        if !self.needs_any_grad() {
            return Ok(values.into_iter().map(Fresh::into_tensor).collect());
        }
        let (producer, _) = self.into_producer(values.len(), Box::new(backward))?;
        values.into_iter().enumerate().map(|(index, values)| Ok(output(&producer, index, values)?.0)).collect()
    }

    /// A contiguous copy of `first`, the op's first input. No other input gets a gradient.
    pub fn record_copy(self, first: &Tensor) -> Result<Tensor> {
        self.record(cast(first, first.dtype())?, |grad| Ok(vec![Some(grad.into())]))
    }

    /// `values`, a copy of this view of the op's one input.
    pub fn record_view(self, values: Fresh, view: Arc<View>) -> Result<Tensor> {
        if !self.needs_any_grad() {
            return Ok(values.into_tensor());
        }
        self.record_one(values, Rule::of_view(view), false)
    }

    /// A copy of `values` that is an error to differentiate, where an untracked one would give a silent zero.
    pub fn record_not_differentiable(self, values: &Tensor, reason: &'static str) -> Result<Tensor> {
        let name = self.name;
        self.record(cast(values, values.dtype())?, move |_| bail!("{name}: {reason}"))
    }

    fn into_producer(self, output_count: usize, backward: Backward) -> Result<(Producer, Arc<Rule>)> {
        let Self { name, inputs, saved, when_recorded } = self;
        let rule = Arc::new(Rule { backward, when_recorded, saved, output: Default::default() });
        Ok((producer(Node::new(name, inputs, output_count, rule.clone()))?, rule))
    }
}

/// A contiguous copy that has a node of its own, so that its gradient is told apart from that of `x`.
pub fn copy(name: &'static str, x: &Tensor) -> Result<Tensor> {
    Op::new(name, &[x])?.record_copy(x)
}
