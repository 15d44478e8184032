//! How an op joins the graph.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor, bail};

use super::gradient::{Gradient, Term, Terms};
use super::node::{Backward, Edge, Node, Producer};
use super::outputs::{edge_of, output, register_view, takes_views};
use super::proxy::producer;
use super::scope::{creates_graph, requires_grad};
use crate::backend::cast;
use crate::tensor::Fresh;

/// One call of an op, whose forward kernels run apart from it.
///
/// The graph holds neither inputs nor outputs. An op's backward closure captures what [`save`](Self::save) gives it,
/// and computes a term for each input that [`needs_grad`](Self::needs_grad) one.
pub struct Op {
    name: &'static str,
    inputs: Vec<Edge>,
    /// While second derivatives are on: the tracked inputs, on which the op's gradients depend.
    sources: Vec<Tensor>,
    records_its_backward: bool,
}

impl Op {
    pub fn new(name: &'static str, inputs: &[&Tensor]) -> Self {
        let edge = |input: &&Tensor| if requires_grad(input) { edge_of(input) } else { Edge::NoGrad };
        let mut sources = Vec::new();
        if creates_graph() {
            sources.extend(inputs.iter().filter(|input| requires_grad(input)).map(|&input| input.clone()));
        }
        Self { name, inputs: inputs.iter().map(edge).collect(), sources, records_its_backward: false }
    }

    /// For an op whose backward closure records ops of its own while second derivatives are on. For any other,
    /// differentiating its gradients is an error.
    pub fn twice_differentiable(self) -> Self {
        Self { records_its_backward: true, ..self }
    }

    /// Whether the input at `index` needs a gradient. False if there is no such input.
    pub fn needs_grad(&self, index: usize) -> bool {
        !matches!(self.inputs.get(index), None | Some(Edge::NoGrad))
    }

    fn needs_any_grad(&self) -> bool {
        (0..self.inputs.len()).any(|index| self.needs_grad(index))
    }

    /// The values of `tensor`, for the backward closure.
    pub fn save(&self, tensor: &Tensor) -> Tensor {
        if self.records_its_backward && creates_graph() { tensor.clone() } else { tensor.detach() }
    }

    /// The op's one output.
    pub fn record(
        self,
        values: Fresh,
        backward: impl Fn(Gradient) -> Result<Terms> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !self.needs_any_grad() {
            return Ok(values.into_tensor());
        }
        self.record_one(values, Backward::OneOutput(Arc::new(backward)))
    }

    /// The part of [`record`](Self::record) that is not compiled again for each op.
    fn record_one(self, values: Fresh, backward: Backward) -> Result<Tensor> {
        output(&self.into_producer(1, backward)?, 0, values)
    }

    /// [`record`](Self::record), for a backward closure that reads the output too.
    pub fn record_saving_output(
        self,
        values: Fresh,
        backward: impl Fn(&Tensor, Gradient) -> Result<Terms> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        debug_assert!(!creates_graph() || !self.records_its_backward, "the saved output is untracked");
        let slot = Arc::new(OnceLock::new());
        let saved = slot.clone();
        let output = self.record(values, move |grad| backward(saved.wait(), grad))?;
        slot.get_or_init(|| output.detach());
        Ok(output)
    }

    /// The op's outputs. `backward` gets `None` for each that no gradient reached.
    pub fn record_many(
        self,
        values: Vec<Fresh>,
        backward: impl Fn(Vec<Option<Gradient>>) -> Result<Terms> + Send + Sync + 'static,
    ) -> Result<Vec<Tensor>> {
        if !self.needs_any_grad() {
            return Ok(values.into_iter().map(Fresh::into_tensor).collect());
        }
        let producer = self.into_producer(values.len(), Backward::ManyOutputs(Arc::new(backward)))?;
        values.into_iter().enumerate().map(|(index, values)| output(&producer, index, values)).collect()
    }

    /// The output of an op whose one input is `source`, given the `view` of it that candle made. It is the view itself
    /// where our ops can recognise it, and otherwise a copy.
    pub fn record_view(
        self,
        source: &Tensor,
        view: Tensor,
        backward: impl Fn(Gradient) -> Result<Terms> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        if !source.track_op() || !source.dtype().is_float() {
            return Ok(view.detach());
        }
        if self.needs_any_grad() && view.id() == source.id() {
            return Ok(view);
        }
        // Under `no_grad`, an untracked view would let an in-place op overwrite a tracked tensor.
        if !self.needs_any_grad() || !takes_views(source) {
            return self.record(cast(&view, view.dtype())?, backward);
        }
        register_view(source, &view, self.into_producer(1, Backward::OneOutput(Arc::new(backward)))?);
        Ok(view)
    }

    /// An output that refuses to be differentiated, where an untracked tensor would give a silent zero.
    pub fn record_not_differentiable(self, order: &'static str, values: Fresh) -> Result<Tensor> {
        let name = self.name;
        self.twice_differentiable().record(values, move |_| bail!("{name}: {order} derivatives are not supported"))
    }

    fn into_producer(self, output_count: usize, backward: Backward) -> Result<Producer> {
        let Self { name, inputs, sources, records_its_backward } = self;
        if records_its_backward || sources.is_empty() {
            return producer(Node::new(name, inputs, output_count, backward));
        }
        let guarded = move |gradients: Vec<Option<Gradient>>| {
            let incoming: Vec<Tensor> = gradients.iter().flatten().map(|gradient| Tensor::clone(gradient)).collect();
            let sources: Vec<&Tensor> = sources.iter().chain(&incoming).collect();
            let guard = |term: Option<Term>| term.map(|term| refusing_derivative(name, &sources, term)).transpose();
            backward.run(gradients)?.into_iter().map(guard).collect()
        };
        producer(Node::new(name, inputs, output_count, Backward::ManyOutputs(Arc::new(guarded))))
    }
}

/// A copy of `term` that depends on `sources`, and is an error to differentiate.
fn refusing_derivative(name: &'static str, sources: &[&Tensor], term: Term) -> Result<Term> {
    let gradient = term.evaluate()?;
    let guarded = Op::new(name, sources).record_not_differentiable("second", cast(&gradient, gradient.dtype())?)?;
    Ok(Gradient::shared(guarded).into())
}
