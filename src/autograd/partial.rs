//! A backward pass to some chosen tensors, which runs only the ops that lie between.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use candle_core::{Result, Tensor, TensorId, bail};

use super::backward::run_inside_candle;
use super::candle_pass::CandlePass;
use super::gradient::{Gradient, Term};
use super::node::{Edge, Graph, Node, OutputId, Serial};
use super::outputs::{base_of, edge_of};
use super::pass::{Pass, Reach};
use super::proxy::root;
use super::recorded_sum::recorded_sum;
use super::scope::{candle_creates_graph, is_recording};
use super::view::View;
use crate::tensor::{Order, Time, storage_address};

/// The part of a graph that may lead from some ends to some inputs.
pub struct PartialGraph {
    ends: Vec<Edge>,
    inputs: Vec<Input>,
    reach: Reach,
    /// Nothing older can depend on an input.
    oldest: Time,
    /// In the order in which they were made.
    nodes: BTreeMap<Serial, Arc<Node>>,
    /// Those that the nodes read, or that are ends.
    foreign: Vec<Tensor>,
}

/// A tensor whose gradient is asked for.
struct Input {
    tensor: Tensor,
    /// Its own, or if it is a view of an output of ours, that output's.
    base: Edge,
    view: Option<View>,
}

impl Input {
    /// The tensor that stands for it in candle's graph.
    fn in_candle(&self) -> &Tensor {
        self.base.producer().map_or(&self.tensor, |producer| &producer.proxy)
    }
}

impl PartialGraph {
    pub fn between(ends: &[&Tensor], inputs: &[&Tensor], reach: Reach) -> Result<Self> {
        let input = |&tensor: &&Tensor| {
            let (base, view) = base_of(tensor);
            Input { tensor: tensor.clone(), base, view }
        };
        let inputs = Vec::from_iter(inputs.iter().map(input));
        let oldest = inputs.iter().map(|input| Time::of(input.in_candle())).min().unwrap_or_default();
        let ends: Vec<Edge> = ends.iter().map(|end| edge_of(end)).collect::<Result<_>>()?;
        let mut graph = Self { ends, inputs, reach, oldest, nodes: BTreeMap::new(), foreign: Vec::new() };
        graph.walk();
        Ok(graph)
    }

    fn walk(&mut self) {
        let producers = self.inputs.iter().filter_map(|input| input.base.producer());
        let stops: HashSet<Serial> = producers.map(|producer| producer.node.serial).collect();
        let mut seen = HashSet::new();
        let mut open = self.ends.clone();
        while let Some(edge) = open.pop() {
            match edge {
                Edge::Output { producer, .. } if Time::of(&producer.proxy) >= self.oldest => {
                    let node = producer.node;
                    let stops_here = self.reach == Reach::ToInputs && stops.contains(&node.serial);
                    if !stops_here && self.nodes.insert(node.serial, node.clone()).is_none() {
                        open.extend(node.inputs.iter().cloned());
                    }
                }
                Edge::Foreign(tensor) if Time::of(&tensor) >= self.oldest && seen.insert(tensor.id()) => {
                    self.foreign.push(tensor);
                }
                _ => {}
            }
        }
    }

    /// Whether one of candle's ops, other than a view, lies between an end and an input.
    pub fn crosses_candle_op(&self) -> Result<bool> {
        let ids: HashSet<TensorId> = self.inputs.iter().map(|input| input.in_candle().id()).collect();
        let follows_an_input = |tensor: &Tensor| {
            tensor.sorted_nodes().iter().any(|source| source.id() != tensor.id() && ids.contains(&source.id()))
        };
        let is_opaque = |tensor: &&Tensor| !tensor.is_variable() && self.view_of_variable(tensor).is_none();
        let (inputs, others): (Vec<_>, Vec<_>) =
            self.foreign.iter().filter(is_opaque).partition(|tensor| ids.contains(&tensor.id()));
        if ids.len() > 1 && inputs.into_iter().any(follows_an_input) {
            return Ok(true);
        }
        // Joined, they take one search.
        let others = Vec::from_iter(others.into_iter().cloned().map(Edge::Foreign));
        Ok(!others.is_empty() && follows_an_input(&root(&others, Arc::new(CandlePass::default()))?))
    }

    /// The input, a variable, of which candle made `tensor` as a view.
    fn view_of_variable(&self, tensor: &Tensor) -> Option<(&Tensor, View)> {
        if tensor.is_variable() {
            return None;
        }
        let address = storage_address(tensor);
        let mut variables = self.inputs.iter().map(|input| &input.tensor).filter(|input| input.is_variable());
        let variable = variables.find(|variable| storage_address(variable) == address)?;
        Some((variable, View::new(tensor.layout().clone(), variable.shape().clone(), Order::RowMajor)?))
    }

    /// Each input's gradient, given those of the ends. It is recorded unless this runs under `no_grad`. No op of
    /// candle's may lie between.
    pub fn run(&self, seeds: Vec<Gradient>) -> Result<Vec<Reached>> {
        let outputs = self.outputs_of_inputs()?;
        let wanted = self.wanted(&outputs);
        let graph = if is_recording() { Graph::Create } else { Graph::Retain };
        let pass = Pass::partial(graph, move |edge| wanted.contains(edge), outputs.concat(), self.reach);
        let mut pass = self.seeded(pass, seeds)?;
        pass.run_all()?;
        self.pass_views_to_variables(&mut pass)?;
        let reached = self.collect(pass, &outputs)?.into_iter().zip(self.links(&outputs));
        Ok(reached.map(|(gradient, is_linked)| Reached { gradient, is_linked }).collect())
    }

    fn views_of_variables(&self) -> impl Iterator<Item = (&Tensor, (&Tensor, View))> {
        self.foreign.iter().filter_map(|tensor| Some((tensor, self.view_of_variable(tensor)?)))
    }

    fn wanted(&self, outputs: &[Vec<OutputId>]) -> Wanted {
        let mut wanted = Wanted { outputs: outputs.iter().flatten().copied().collect(), ..Wanted::default() };
        wanted.foreign.extend(self.inputs.iter().map(|input| input.tensor.id()));
        wanted.foreign.extend(self.views_of_variables().map(|(tensor, _)| tensor.id()));
        for node in self.nodes.values() {
            if node.inputs.iter().any(|edge| wanted.contains(edge)) {
                wanted.nodes.insert(node.serial);
            }
        }
        wanted
    }

    /// A view keeps its gradient too, since it may be an input itself.
    fn pass_views_to_variables(&self, pass: &mut Pass) -> Result<()> {
        for (tensor, (variable, view)) in self.views_of_variables() {
            let Some(gradient) = pass.take(tensor)? else { continue };
            let shared = || Gradient::shared(gradient.clone());
            pass.accumulate(&Edge::Foreign(variable.clone()), Term::OfView { grad: shared(), view: Arc::new(view) })?;
            pass.accumulate(&Edge::Foreign(tensor.clone()), shared().into())?;
        }
        Ok(())
    }

    /// For each input, whether the ends depend on it.
    fn links(&self, outputs: &[Vec<OutputId>]) -> Vec<bool> {
        let viewed = self.views_of_variables().map(|(_, (variable, _))| variable);
        let foreign: HashSet<TensorId> = self.foreign.iter().chain(viewed).map(Tensor::id).collect();
        let edges = self.nodes.values().flat_map(|node| &node.inputs).chain(&self.ends);
        let read: HashSet<OutputId> = edges.filter_map(Edge::output_id).collect();
        let is_linked = |(input, outputs): (&Input, &Vec<OutputId>)| {
            foreign.contains(&input.tensor.id()) || outputs.iter().any(|output| read.contains(output))
        };
        self.inputs.iter().zip(outputs).map(is_linked).collect()
    }

    /// [`run`](Self::run), driven by candle. That records the pass only if its own variable tells it to.
    pub fn run_through_candle(&self, seeds: Vec<Gradient>) -> Result<Vec<Reached>> {
        let is_hidden = |input: &Input| input.view.is_some() || input.base.is_candle_op();
        if let Some(index) = self.inputs.iter().position(is_hidden) {
            bail!(
                "grad: candle's ops lie between the output and an input, and candle keeps no gradient for input \
                 {index}, a view or the result of one of its ops; make that input a `Var`"
            )
        }
        let outputs = self.outputs_of_inputs()?;
        let oldest = self.oldest;
        let is_recent = move |edge: &Edge| match edge {
            Edge::Output { producer, .. } => Time::of(&producer.proxy) >= oldest,
            Edge::Foreign(tensor) => Time::of(tensor) >= oldest,
            Edge::NoGrad => false,
        };
        let graph = if is_recording() && candle_creates_graph() { Graph::Create } else { Graph::Retain };
        let pass = self.seeded(Pass::partial(graph, is_recent, outputs.concat(), self.reach), seeds)?;
        let gradients = self.collect(run_inside_candle(pass, &self.ends, oldest)?, &outputs)?;
        Ok(gradients.into_iter().map(|gradient| Reached { is_linked: gradient.is_some(), gradient }).collect())
    }

    fn seeded(&self, mut pass: Pass, seeds: Vec<Gradient>) -> Result<Pass> {
        self.ends.iter().zip(seeds).try_for_each(|(end, seed)| pass.accumulate(end, seed.into()))?;
        Ok(pass)
    }

    /// For each input, the outputs whose gradients add up to its own. A view has one for each op that has read it.
    fn outputs_of_inputs(&self) -> Result<Vec<Vec<OutputId>>> {
        let outputs = |(index, input): (usize, &Input)| {
            self.check_no_later_view(index, input)?;
            if input.view.is_none() {
                return Ok(Vec::from_iter(input.base.output_id()));
            }
            let is_own = |node: &&Arc<Node>| node.view.as_ref().is_some_and(|(id, _)| *id == input.tensor.id());
            Ok(self.nodes.values().filter(is_own).map(|node| (node.serial, 0)).collect())
        };
        self.inputs.iter().enumerate().map(outputs).collect()
    }

    /// A view's gradient goes straight to its base. So nothing tells a view of an input from a later view of its base.
    fn check_no_later_view(&self, index: usize, input: &Input) -> Result<()> {
        let of_variable = self.view_of_variable(&input.tensor);
        let Some(own) = input.view.as_ref().or(of_variable.as_ref().map(|(_, view)| view)) else { return Ok(()) };
        let is_later = |id, view: &View| Time::of_id(id) > Time::of(&input.tensor) && view.may_meet(own);
        let has_later_view = match &of_variable {
            Some((base, _)) => self
                .views_of_variables()
                .any(|(tensor, (other, view))| other.id() == base.id() && is_later(tensor.id(), &view)),
            None => {
                let of_base = self.nodes.values().filter(|node| node.inputs[0].output_id() == input.base.output_id());
                of_base.filter_map(|node| node.view.as_ref()).any(|(id, view)| is_later(*id, view))
            }
        };
        if has_later_view {
            bail!(
                "grad: input {index} is a view, and the output depends on a later view of the same elements; \
                 ask for the gradient of the tensor that both are views of"
            )
        }
        Ok(())
    }

    fn collect(&self, pass: Pass, outputs: &[Vec<OutputId>]) -> Result<Vec<Option<Tensor>>> {
        let of_outputs = |outputs: &Vec<OutputId>| {
            let gradients = outputs.iter().filter_map(|&output| pass.retained(output).cloned());
            let terms = Vec::from_iter(gradients.map(|gradient| Term::from(Gradient::shared(gradient))));
            (!terms.is_empty()).then(|| recorded_sum(terms).map(Gradient::into_tensor)).transpose()
        };
        let of_outputs: Vec<_> = outputs.iter().map(of_outputs).collect::<Result<_>>()?;
        let of_foreign = pass.into_gradients()?;
        let or_foreign = |(input, gradient): (&Input, Option<Tensor>)| {
            gradient.or_else(|| of_foreign.get(&input.tensor.id()).map(|gradient| Tensor::clone(gradient)))
        };
        Ok(self.inputs.iter().zip(of_outputs).map(or_foreign).collect())
    }
}

/// What a pass found for one input.
pub struct Reached {
    /// Whether the ends depend on it at all.
    pub is_linked: bool,
    /// `None` stands for zeros.
    pub gradient: Option<Tensor>,
}

/// What lies on a path to an input.
#[derive(Default)]
struct Wanted {
    nodes: HashSet<Serial>,
    outputs: HashSet<OutputId>,
    foreign: HashSet<TensorId>,
}

impl Wanted {
    fn contains(&self, edge: &Edge) -> bool {
        match (edge, edge.output_id()) {
            (Edge::Foreign(tensor), _) => self.foreign.contains(&tensor.id()),
            (_, Some(output @ (serial, _))) => self.nodes.contains(&serial) || self.outputs.contains(&output),
            _ => false,
        }
    }
}

/// The recorded backward pass of an op that `outputs` compute again from `inputs`. `gradients` are those of the op's
/// outputs, and an input that is `None` gets no term. There is no result if one of candle's ops lies between.
pub fn terms_of_composition(
    outputs: &[Tensor],
    gradients: Vec<Option<Gradient>>,
    inputs: &[Option<&Tensor>],
) -> Result<Option<Vec<Option<Tensor>>>> {
    let seeded = outputs.iter().zip(gradients).filter_map(|(output, gradient)| Some((output, gradient?)));
    let (ends, seeds): (Vec<_>, Vec<_>) = seeded.unzip();
    let graph = PartialGraph::between(&ends, &Vec::from_iter(inputs.iter().copied().flatten()), Reach::ToInputs)?;
    if graph.crosses_candle_op()? {
        return Ok(None);
    }
    let mut reached = graph.run(seeds)?.into_iter();
    Ok(Some(inputs.iter().map(|input| input.and_then(|_| reached.next()?.gradient)).collect()))
}
